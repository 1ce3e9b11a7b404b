// Pushes one Shop::Order, with no prices. Each line of standard input is an article and a quantity.
#include "common.h"
#include "shop.hh"

int main(int argc, char** argv) {
  return run(argc, argv, 3, "HOST:PORT GROUP/CHANNEL NUMBER < LINES", [&](ES::Service_ptr service) {
    Shop::Order order{};
    order.number = std::atol(argv[3]);
    order.status = Shop::NEW;
    std::string article;
    for (CORBA::UShort quantity; std::cin >> article >> quantity;) {
      append(order.lines, Shop::Line{article.c_str(), quantity, 0});
    }
    CORBA::Any event;
    event <<= order;

    ES::ChannelInfo_var info = service->describe(wide(argv[2]).c_str());
    CosEventChannelAdmin::ProxyPushConsumer_var proxy = connect_supplier(info->channel);
    proxy->push(event);
    proxy->disconnect_push_consumer();
  });
}
