// Pulls batches until none is left, and prints each event's name and each failure.
// Usage: batch_consumer PROXY [UTIL]. With UTIL it commits after every pull, even one that failed.
// From a CosEvent proxy it pulls single anys, and prints "event" for each.
#include <iostream>

#include "ES.hh"

int main(int argc, char** argv) {
  CORBA::ORB_var orb = CORBA::ORB_init(argc, argv);
  CORBA::Object_var object = orb->string_to_object(argv[1]);
  CosNotifyChannelAdmin::SequenceProxyPullSupplier_var proxy =
      CosNotifyChannelAdmin::SequenceProxyPullSupplier::_narrow(object);
  CosEventComm::PullSupplier_var single = CosEventComm::PullSupplier::_narrow(object);
  ES::ChannelUtil_var util;
  if (argc > 2) util = ES::ChannelUtil::_narrow(CORBA::Object_var(orb->string_to_object(argv[2])));

  for (CORBA::Boolean more = true; more;) {
    if (!CORBA::is_nil(util)) util->local_begin(proxy);
    try {
      if (CORBA::is_nil(single)) {
        CosNotification::EventBatch_var batch = proxy->try_pull_structured_events(100, more);
        for (CORBA::ULong i = 0; i < batch->length(); ++i)
          std::cout << batch[i].header.fixed_header.event_name << "\n";
      } else {
        CORBA::Any_var event = single->try_pull(more);
        if (more) std::cout << "event\n";
      }
    } catch (const CORBA::SystemException& error) {
      std::cout << error._name() << "\n";
      more = true;
    }
    try {
      if (!CORBA::is_nil(util)) util->local_commit(proxy);
    } catch (const CORBA::SystemException& error) {
      std::cout << error._name() << "\n";
    }
  }
  orb->destroy();
}
