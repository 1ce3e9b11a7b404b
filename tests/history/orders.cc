// A supplier and a consumer of IDL structs on a stock omniORB. They know nothing of this service.
//
//   push CHANNEL FIRST COUNT   push orders; every third is in yen
//   consume CHANNEL            print each order
#include "orders.hh"

#include <CosEventChannelAdmin.hh>
#include <iostream>
#include <string>

struct Consumer : POA_CosEventComm::PushConsumer {
  void push(const CORBA::Any& event) override {
    const Shop::Order* order;
    if (event >>= order) {
      std::cout << order->id << ' ' << order->items[0] << std::endl;
    } else {
      std::cout << "not an order" << std::endl;
    }
  }
  void disconnect_push_consumer() override {}
};

int main(int argc, char** argv) {
  auto orb = CORBA::ORB_init(argc, argv);
  auto channel = CosEventChannelAdmin::EventChannel::_narrow(orb->string_to_object(argv[2]));
  if (std::string(argv[1]) == "push") {
    auto proxy = channel->for_suppliers()->obtain_push_consumer();
    proxy->connect_push_supplier(CosEventComm::PushSupplier::_nil());
    for (int id = std::stoi(argv[3]), end = id + std::stoi(argv[4]); id < end; id++) {
      Shop::Order order{id, id % 3 ? Shop::EUR : Shop::JPY, {}};
      order.items.length(1);
      order.items[0] = ("item-" + std::to_string(id)).c_str();
      CORBA::Any event;
      event <<= order;
      proxy->push(event);
    }
    proxy->disconnect_push_consumer();
  } else {
    PortableServer::POA::_narrow(orb->resolve_initial_references("RootPOA"))->the_POAManager()->activate();
    channel->for_consumers()->obtain_push_supplier()->connect_push_consumer((new Consumer)->_this());
    orb->run();
  }
  orb->destroy();
}
