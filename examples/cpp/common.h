// What the examples share: starting the ORB, finding the service, connecting, and riding out a restart.
#pragma once

#include <chrono>
#include <clocale>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>

#include "ES.hh"

// Names are wstring in the IDL.
inline std::wstring wide(const std::string& text) {
  std::wstring result(text.size(), 0);
  size_t length = std::mbstowcs(result.data(), text.c_str(), result.size());
  if (length == size_t(-1)) throw CORBA::DATA_CONVERSION();
  return result.substr(0, length);
}

template <class Sequence, class Item>
void append(Sequence& sequence, const Item& item) {
  sequence.length(sequence.length() + 1);
  sequence[sequence.length() - 1] = item;
}

// The ORB that run() has started.
inline CORBA::ORB_ptr the_orb() {
  int no_arguments = 0;
  return CORBA::ORB_init(no_arguments, nullptr, "omniORB4");
}

// Calls body(service) with the service at argv[1], and turns an exception into a message.
template <class Body>
int run(int argc, char** argv, int arguments, const char* usage, Body body) {
  std::setlocale(LC_CTYPE, "C.UTF-8");
  const char* options[][2] = {{"nativeCharCodeSet", "UTF-8"}, {nullptr, nullptr}};
  CORBA::ORB_var orb = CORBA::ORB_init(argc, argv, "omniORB4", options);
  if (argc != arguments + 1) {
    std::cerr << "usage: " << argv[0] << " " << usage << "\n";
    return 2;
  }
  int status = 1;
  try {
    CORBA::Object_var object = orb->string_to_object(("corbaloc::1.2@" + std::string(argv[1]) + "/EventService").c_str());
    ES::Service_var bare = ES::Service::_unchecked_narrow(object);
    ES::Service_var service = bare->full_reference();  // a corbaloc reference cannot carry wstring
    body(service.in());
    status = 0;
  } catch (const ES::NoSuchChannel&) {
    std::cerr << "no such channel; make it with esmkchnl\n";
  } catch (const CORBA::SystemException& error) {
    std::cerr << error._name() << ", minor code 0x" << std::hex << error.minor() << "; is the service at " << argv[1]
              << " running? If so, eserror explains the code\n";
  } catch (const CORBA::UserException& error) {
    std::cerr << error._name() << "\n";
  }
  orb->destroy();
  return status;
}

// The object that begins, commits and rolls back the channel's local transactions.
inline ES::ChannelUtil_ptr util_of(ES::EventChannel_ptr channel) {
  CORBA::Object_var object = channel->create_util(ES::CHANNEL_UTIL);
  return ES::ChannelUtil::_narrow(object);
}

inline CosEventChannelAdmin::ProxyPullSupplier_ptr connect_consumer(ES::EventChannel_ptr channel) {
  CosEventChannelAdmin::ConsumerAdmin_var admin = channel->for_consumers();
  CosEventChannelAdmin::ProxyPullSupplier_var proxy = admin->obtain_pull_supplier();
  proxy->connect_pull_consumer(CosEventComm::PullConsumer::_nil());
  return proxy._retn();
}

inline CosEventChannelAdmin::ProxyPushConsumer_ptr connect_supplier(ES::EventChannel_ptr channel) {
  CosEventChannelAdmin::SupplierAdmin_var admin = channel->for_suppliers();
  CosEventChannelAdmin::ProxyPushConsumer_var proxy = admin->obtain_push_consumer();
  proxy->connect_push_supplier(CosEventComm::PushSupplier::_nil());
  return proxy._retn();
}

// No transaction is open here, so waiting uses up none of its time.
inline void wait_for_event(ES::ChannelUtil_ptr util, CORBA::Object_ptr proxy) {
  for (;;) {
    try {
      return util->pull_wait(proxy);
    } catch (const CORBA::COMM_FAILURE& error) {
      if (error.minor() != ES::MINOR_WAIT_TIMEOUT) throw;
    }
  }
}

// Whether rolling back and trying again can cure this: the service is away or has restarted, the
// call or the transaction has timed out, or the channel is full.
inline bool passes(const CORBA::SystemException& error) {
  return CORBA::COMM_FAILURE::_downcast(&error) || CORBA::TRANSIENT::_downcast(&error) ||
         CORBA::TIMEOUT::_downcast(&error) || error.minor() == ES::MINOR_NO_TRANSACTION ||
         error.minor() == ES::MINOR_NOTHING_TO_COMMIT || error.minor() == ES::MINOR_ROLLED_BACK ||
         error.minor() == ES::MINOR_CHANNEL_FULL;
}

// Calls attempt() until it succeeds. After a failure, recover() has to succeed first.
template <class Attempt, class Recover>
void persist(Attempt attempt, Recover recover) {
  for (bool failed = false;; failed = true) {
    try {
      if (failed) recover();
      return attempt();
    } catch (const CORBA::SystemException& error) {
      if (!passes(error)) throw;
      if (!failed) std::cerr << error._name() << "; trying again\n";
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }
}
