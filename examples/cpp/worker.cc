// Turns each order into an invoice exactly once, whatever is killed: one commit confirms and sends.
#include "common.h"

static void bill(const ES::Received& order, const std::wstring& target, ES::Work& work) {
  const char* text;
  if (order.body._d() != ES::ANY_FORM || !(order.body.data() >>= text)) {
    append(work.rejected, ES::Rejection{order.id, L"an order must be a string"});  // a dead letter
    return;
  }
  CORBA::Any data;
  data <<= ("invoice for " + std::string(text)).c_str();
  ES::Outgoing invoice{target.c_str(), L"", {}};
  invoice.body.data(data);
  append(work.sent, invoice);
  append(work.confirmed, order.id);
}

int main(int argc, char** argv) {
  return run(argc, argv, 4, "HOST:PORT SOURCE TARGET NAME", [&](ES::Service_ptr service) {
    // Opening the name fences this worker's former self, and frees the events that it held.
    ES::OpenedSession_var opened = service->open_session(wide(argv[4]).c_str(), wide(argv[2]).c_str());
    ES::Session_var session = opened->handle;
    CORBA::ULongLong number = opened->last_number;
    const std::wstring target = wide(argv[3]);

    auto transaction = [&] {
      ES::ReceivedSeq_var orders = session->receive(100, 10000);
      if (orders->length() == 0) return;
      ES::Work work{};
      work.number = ++number;
      for (CORBA::ULong i = 0; i < orders->length(); ++i) bill(orders[i], target, work);
      session->commit(work);
    };
    // settle() makes the outcome of the last commit final. Either its orders are gone and its invoices
    // are queued, or its orders come again; so this worker need not even look at the answer.
    for (;;) persist(transaction, [&] { session->settle(number); });
  });
}
