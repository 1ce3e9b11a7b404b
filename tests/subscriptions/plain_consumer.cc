// A consumer that knows nothing of subscriptions. It takes a new proxy at each start, prints each number,
// and exits at the first error.
//
//   plain_consumer push|pull|transaction CHANNEL
#include <unistd.h>

#include <iostream>
#include <string>

#include "ES.hh"

static void handle(const CORBA::Any& event) {
  CORBA::Long number = -1;
  event >>= number;
  usleep(1000);  // so that kills come both before and after an event has had its effect
  std::cout << std::to_string(number) + "\n" << std::flush;
  usleep(1000);
}

struct Consumer : POA_CosEventComm::PushConsumer {
  void push(const CORBA::Any& event) override { handle(event); }
  void disconnect_push_consumer() override { _exit(1); }
};

int main(int argc, char** argv) try {
  auto orb = CORBA::ORB_init(argc, argv);
  PortableServer::POA::_narrow(orb->resolve_initial_references("RootPOA"))->the_POAManager()->activate();
  std::string mode = argv[1];
  auto channel = CosEventChannelAdmin::EventChannel::_narrow(orb->string_to_object(argv[2]));
  if (mode == "push") {
    channel->for_consumers()->obtain_push_supplier()->connect_push_consumer((new Consumer)->_this());
    orb->run();
  }
  auto proxy = channel->for_consumers()->obtain_pull_supplier();
  proxy->connect_pull_consumer(CosEventComm::PullConsumer::_nil());
  while (mode == "pull") handle(CORBA::Any_var(proxy->pull()));
  auto util = ES::ChannelUtil::_narrow(ES::EventChannel::_narrow(channel)->create_util(ES::CHANNEL_UTIL));
  for (;;) {
    util->local_begin(proxy);
    handle(CORBA::Any_var(proxy->pull()));
    util->local_commit(proxy);
  }
} catch (const CORBA::Exception& error) {
  std::cerr << error._name() << std::endl;
  _exit(1);
}
