// Prints each event, and only then lets the service delete it. It goes on across restarts of the service.
#include "common.h"

int main(int argc, char** argv) {
  return run(argc, argv, 2, "HOST:PORT GROUP/CHANNEL", [&](ES::Service_ptr service) {
    ES::ChannelInfo_var info = service->describe(wide(argv[2]).c_str());
    ES::ChannelUtil_var util = util_of(info->channel);
    CosEventChannelAdmin::ProxyPullSupplier_var proxy = connect_consumer(info->channel);

    auto transaction = [&] {
      wait_for_event(util, proxy);
      util->local_begin(proxy);
      CORBA::Any_var event = proxy->pull();  // returns at once; the event stays stored
      const char* text;
      std::cout << ((event.in() >>= text) ? text : "(not a string)") << std::endl;
      if (!std::cout) std::exit(1);  // not printed, so it must not be committed
      util->local_commit(proxy);     // deletes it
    };
    // The proxy outlives a restart. An event whose commit failed comes again: at least once.
    for (;;) persist(transaction, [&] { util->local_rollback(proxy); });
  });
}
