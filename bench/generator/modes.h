// What the generator can do. Each mode returns its figures.
#pragma once

#include <omniORB4/CORBA.h>

#include "options.h"

// cos_event.cc: CosEvent only, so the same code drives any channel.
Figures push_stream(const Options&);
Figures pull_stream(const Options&);
Figures bare_calls(const Options&);

// notification.cc: CosNotification only.
Figures batch_stream(const Options&);
Figures structured_stream(const Options&);

// local_transactions.cc: ES::ChannelUtil.
Figures cycle_stream(const Options&);
Figures turn_backlog(const Options&);
Figures block_consumers(const Options&);

// sessions.cc: ES::Session.
Figures fill_backlog(const Options&);
Figures transfer(const Options&);
Figures hold_events(const Options&);

// ordering.cc: ES::Session, with order keys and delays.
Figures place_backlog(const Options&);
Figures stick_head(const Options&);
Figures ordered_rounds(const Options&);
Figures due_events(const Options&);

extern CORBA::ORB_ptr orb;

template <class Interface>
typename Interface::_ptr_type find(const char* uri) {
  CORBA::Object_var object = orb->string_to_object(uri);
  auto narrowed = Interface::_narrow(object);
  if (CORBA::is_nil(narrowed)) throw std::runtime_error(std::string(uri) + " has another interface");
  return narrowed;
}
