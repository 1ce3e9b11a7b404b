// Work through ES::Session.
#include "payloads.h"
#include "session.h"
#include "tally.h"

namespace {

constexpr size_t BULK = 1000;  // events per commit in the work that is not timed

// With `atomic=1` there is only one commit.
void fill(const Options& options, const std::string& channel, size_t count) {
  Session session(options, "", "");
  const auto make = any_maker(options);
  const bool atomic = options.number("atomic", 0);
  for (size_t number = 0; number < count;) {
    ES::Work work = session.work();
    if (atomic) work.sent_ahead = number;
    work.sent.length(std::min(BULK, count - number));
    for (size_t i = 0; i < work.sent.length(); ++i) {
      work.sent[i].channel = wide(channel).c_str();
      work.sent[i].body.data(make({0, number++}));
    }
    atomic && number < count ? session->send(work.sent) : session->commit(work);
  }
  session->close();
}

void drain(const Options& options, const std::string& channel, Tally& tally) {
  Session session(options, "", channel);
  ES::ReceivedSeq_var received = session->receive(BULK, 0);
  while (received->length()) {
    for (size_t i = 0; i < received->length(); ++i) tally.receive(0, stamp_of(received[i].body.data()));
    received = session->commit_and_receive(session.work(received), BULK, 0);
  }
  session->close();
}

// Returns events moved per second.
double move_events(const Options& options) {
  const size_t batch = options.number("batch");
  const std::wstring target = wide(options.text("target"));
  Session session(options, "mover", options.text("source"));
  const auto start = Clock::now(), end = start + span(options.number("seconds"));
  size_t moved = 0;
  ES::ReceivedSeq_var received = session->receive(batch, 0);
  while (received->length() && Clock::now() < end) {
    ES::Work work = session.work(received);
    work.sent.length(received->length());
    for (size_t i = 0; i < received->length(); ++i) {
      work.sent[i].channel = target.c_str();
      work.sent[i].body = received[i].body;
    }
    received = session->commit_and_receive(work, batch, 0);
    moved += work.sent.length();
  }
  const double rate = moved / seconds(Clock::now() - start);
  session->close();
  return rate;
}

}  // namespace

Figures fill_backlog(const Options& options) {
  fill(options, options.text("target"), options.number("count"));
  return {};
}

// Takes `count` events into one transaction and prints a line. Then it reads how to end the transaction:
// "confirm", "reject" or "rollback".
Figures hold_events(const Options& options) {
  const size_t count = options.number("count");
  Session session(options, "", options.text("source"));
  ES::Work confirming = session.work(), rejecting = confirming;
  confirming.confirmed.length(count);
  rejecting.rejected.length(count);
  for (size_t held = 0; held < count;) {
    ES::ReceivedSeq_var received = session->receive(std::min(BULK, count - held), 0);
    if (!received->length()) throw std::runtime_error("the channel has too few events");
    for (size_t i = 0; i < received->length(); ++i, ++held) {
      confirming.confirmed[held] = rejecting.rejected[held].id = received[i].id;
      rejecting.rejected[held].reason = L"unwanted";
    }
  }
  std::cout << "held" << std::endl;
  std::string way;
  std::cin >> way;
  if (way == "confirm" || way == "reject")
    session->commit(way == "confirm" ? confirming : rejecting);
  else
    session->rollback(false, L"");
  session->close();
  return {};
}

// Fills the source and moves events to the target. Each must then be in exactly one of the two.
Figures transfer(const Options& options) {
  const size_t count = options.number("count");
  Tally tally(1, 1);
  tally.expect(count);
  fill(options, options.text("source"), count);
  Figures figures = {{"rate", move_events(options)}};
  drain(options, options.text("source"), tally);
  drain(options, options.text("target"), tally);
  figures.merge(tally.losses());
  return figures;
}
