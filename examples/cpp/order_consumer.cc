// Prints the Shop::Orders that are queued, and exits.
#include "common.h"
#include "shop.hh"

static void print(const CORBA::Any& event) {
  const Shop::Order* order;
  if (!(event >>= order)) {
    std::cout << "(not an order)" << std::endl;
    return;
  }
  std::cout << "order " << order->number << (order->status == Shop::PRICED ? " priced: " : " new: ");
  for (CORBA::ULong i = 0; i < order->lines.length(); ++i) {
    const Shop::Line& line = order->lines[i];
    std::cout << line.quantity << " " << line.article << " at " << line.price << ", ";
  }
  std::cout << "total " << order->total << " (" << order->note << ")" << std::endl;
}

int main(int argc, char** argv) {
  return run(argc, argv, 2, "HOST:PORT GROUP/CHANNEL", [&](ES::Service_ptr service) {
    ES::ChannelInfo_var info = service->describe(wide(argv[2]).c_str());
    ES::ChannelUtil_var util = util_of(info->channel);
    CosEventChannelAdmin::ProxyPullSupplier_var proxy = connect_consumer(info->channel);
    for (CORBA::Boolean has_event = true; has_event;) {
      util->local_begin(proxy);
      CORBA::Any_var event = proxy->try_pull(has_event);
      if (has_event) print(event);
      if (!std::cout) std::exit(1);  // not printed, so it must not be committed
      util->local_commit(proxy);
    }
    proxy->disconnect_pull_supplier();
  });
}
