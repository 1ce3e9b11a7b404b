// The events that a run sends. The option `payload` chooses a realistic one in place of plain octets.
#pragma once

#include <COS/CosNotification.hh>
#include <functional>

#include "event.h"
#include "options.h"

// `size` octets, or with `payload=trade` a Bench::Trade.
std::function<CORBA::Any(const Stamp&)> any_maker(const Options&);

// Octets and the field "site", or with `payload=alarm` 15 fields. The stamp is in the body.
std::function<CosNotification::StructuredEvent(const Stamp&)> structured_maker(const Options&);
