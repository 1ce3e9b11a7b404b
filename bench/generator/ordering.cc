// Order keys and delays, through ES::Session.
#include <utility>

#include "session.h"
#include "tally.h"

namespace {

// Sends events numbered from 0, `batch` to a commit. Each has one of `keys` order keys in turn, if any.
// With `member=1` they are structured events, and the key is only in their field "customer".
class Sender {
 public:
  explicit Sender(const Options& options)
      : session_(options, "", ""),
        channel_(wide(options.text("target"))),
        prefix_(options.text("prefix")),
        batch_(options.number("batch")),
        keys_(options.number("keys", 0)),
        delay_ms_(options.number("delay_ms", 0)),
        member_(options.number("member", 0)) {}
  ~Sender() { session_->close(); }

  size_t sent() const { return sent_; }

  void send(size_t count) {
    for (const size_t end = sent_ + count; sent_ < end;) {
      ES::Work work = session_.work();
      ES::Placements places;
      work.sent.length(std::min(batch_, end - sent_));
      places.length((keys_ && !member_) || delay_ms_ ? work.sent.length() : 0);
      for (size_t i = 0; i < work.sent.length(); ++i, ++sent_) {
        const std::string key = keys_ ? prefix_ + std::to_string(sent_ % keys_) : "";
        work.sent[i].channel = channel_.c_str();
        work.sent[i].body = body(key);
        if (places.length()) places[i] = {wide(key).c_str(), delay_ms_};
      }
      ES::Details_var details;
      CORBA::ULong skipped;
      ES::ReceivedSeq_var none = session_->commit_placed(work, places, 0, 0, details, skipped);
    }
  }

 private:
  ES::Event body(const std::string& key) const {
    ES::Event body;
    if (!member_) {
      body.data(make_event({0, sent_}));
      return body;
    }
    CosNotification::StructuredEvent event;
    event.filterable_data.length(1);
    event.filterable_data[0].name = "customer";
    event.filterable_data[0].value <<= key.c_str();
    event.remainder_of_body = make_event({0, sent_});
    body.structured(event);
    return body;
  }

  Session session_;
  const std::wstring channel_;
  const std::string prefix_;
  const size_t batch_, keys_, delay_ms_;
  const bool member_;
  size_t sent_ = 0;
};

Stamp stamp_in(const ES::Event& body) {
  return stamp_of(body._d() == ES::ANY_FORM ? body.data() : body.structured().remainder_of_body);
}

}  // namespace

Figures place_backlog(const Options& options) {
  Sender(options).send(options.number("count"));
  return {};
}

// Takes the first event and puts it off for a day. That holds back its order key.
Figures stick_head(const Options& options) {
  Session session(options, "", options.text("target"));
  ES::ReceivedSeq_var received = session->receive(1, 0);
  if (!received->length()) throw std::runtime_error("the channel has no event");
  session->postpone(received[0].id, 86'400'000);
  session->close();
  return {};
}

// Sends `count` events and consumes them, again and again. The rate covers both.
Figures ordered_rounds(const Options& options) {
  const size_t count = options.number("count"), batch = options.number("batch");
  const size_t keys = options.number("keys", 0);
  Sender sender(options);
  Session worker(options, "", options.text("target"));
  Tally tally(1, 1);
  std::map<size_t, size_t> last;  // by key
  const auto start = Clock::now(), end = start + span(options.number("seconds"));
  do {
    tally.expect(count);
    sender.send(count);
    ES::Details_var details;
    CORBA::ULong skipped;
    ES::ReceivedSeq_var received = worker->receive_detailed(batch, 0, details);
    while (received->length()) {
      for (size_t i = 0; i < received->length(); ++i) {
        const Stamp stamp = stamp_in(received[i].body);
        tally.receive(0, stamp);
        if (keys && std::exchange(last[stamp.number % keys], stamp.number) > stamp.number)
          throw std::runtime_error("an event came out of order");
      }
      received = worker->commit_placed(worker.work(received), {}, batch, 0, details, skipped);
    }
  } while (Clock::now() < end);
  Figures figures = tally.losses();
  figures["rate"] = sender.sent() / seconds(Clock::now() - start);
  worker->close();
  return figures;
}

// Sends one delayed event at a time and waits for it. Its lateness counts from just before it was sent.
Figures due_events(const Options& options) {
  Sender sender(options);
  Session worker(options, "", options.text("target"));
  std::vector<double> late;
  for (const auto end = Clock::now() + span(options.number("seconds")); Clock::now() < end;) {
    sender.send(1);
    ES::ReceivedSeq_var received = worker->receive(1, 30'000);
    if (!received->length()) throw std::runtime_error("a delayed event did not come");
    late.push_back(1e3 * seconds(Clock::now() - stamp_in(received[0].body).sent) - options.number("delay_ms"));
    worker->commit(worker.work(received));
  }
  worker->close();
  std::sort(late.begin(), late.end());
  if (late.front() < 0) throw std::runtime_error("a delayed event came early");
  return {{"late_ms", late[late.size() / 2]}, {"late_p99_ms", late[late.size() * 99 / 100]}};
}
