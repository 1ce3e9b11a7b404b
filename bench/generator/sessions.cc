// Work through ES::Session.
#include "session.h"
#include "tally.h"

namespace {

constexpr size_t BULK = 1000;  // events per commit in the work that is not timed

void fill(const Options& options, const std::string& channel, size_t count) {
  Session session(options, "", "");
  for (size_t number = 0; number < count;) {
    ES::Work work = session.work();
    work.sent.length(std::min(BULK, count - number));
    for (size_t i = 0; i < work.sent.length(); ++i) {
      work.sent[i].channel = wide(channel).c_str();
      work.sent[i].body.data(make_event({0, number++}));
    }
    session->commit(work);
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
