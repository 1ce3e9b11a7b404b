// Texts and sequences vary in length from one event to the next, as real ones do.
#include "payloads.h"

using CosNotification::StructuredEvent;

namespace {

CORBA::Any make_trade(const Stamp& stamp) {
  static const char* const symbols[] = {"ACME", "GLOBEX", "INITECH.L"};
  const size_t number = stamp.number;
  auto* trade = new Bench::Trade;
  trade->supplier = stamp.supplier;
  trade->number = number;
  trade->sent = stamp.sent.time_since_epoch().count();
  trade->reference = ("T-" + std::to_string(number)).c_str();
  trade->symbol = symbols[number % 3];
  trade->direction = number % 2 ? Bench::BUY : Bench::SELL;
  trade->quantity = 100 + number % 900;
  trade->price = 17.25 + number % 50;
  trade->currency = "EUR";
  trade->customer.name = ("Customer " + std::to_string(number % 200)).c_str();
  trade->customer.country = "Norway";
  trade->customer.account = 40'000 + number % 200;
  trade->venue = "Oslo";
  trade->urgent = number % 10 == 0;
  trade->commission = 0.15;
  trade->settlement_days = 2;
  trade->trader = "Ada Lovelace";
  trade->fills.length(2 + number % 4);
  for (size_t i = 0; i < trade->fills.length(); ++i) trade->fills[i] = trade->price + 0.01 * i;
  trade->flags = 5;
  trade->desk = 12;
  trade->exchange_rate = 11.42;
  trade->note = "Confirmed by telephone before the close";
  CORBA::Any event;
  event <<= trade;  // takes ownership
  return event;
}

template <class Value>
void add_field(StructuredEvent& event, const char* name, Value value) {
  const size_t count = event.filterable_data.length();
  event.filterable_data.length(count + 1);
  event.filterable_data[count].name = name;
  event.filterable_data[count].value <<= value;
}

void add_alarm_fields(StructuredEvent& event, size_t number) {
  add_field(event, "alarm_id", CORBA::ULongLong(number));
  add_field(event, "raised_at", CORBA::LongLong(1'700'000'000'000 + number));
  add_field(event, "element", ("router-" + std::to_string(number % 200)).c_str());
  add_field(event, "port", CORBA::UShort(number % 48));
  add_field(event, "region", "north");
  add_field(event, "category", "communications");
  add_field(event, "cause", number % 2 ? "lossOfSignal" : "thresholdCrossed");
  add_field(event, "severity", CORBA::Short(2 + number % 4));
  add_field(event, "state", "raised");
  add_field(event, "acknowledged", CORBA::Any::from_boolean(false));
  add_field(event, "repeats", CORBA::Long(number % 7));
  add_field(event, "observed", -31.5 - number % 9);
  add_field(event, "threshold", -28.0);
  add_field(event, "text", "The received power is below its threshold");
}

}  // namespace

std::function<CORBA::Any(const Stamp&)> any_maker(const Options& options) {
  if (options.is("payload", "trade")) return make_trade;
  return [size = options.number("size", USUAL_SIZE)](const Stamp& stamp) { return make_event(stamp, size); };
}

std::function<StructuredEvent(const Stamp&)> structured_maker(const Options& options) {
  const bool alarm = options.is("payload", "alarm");
  const size_t sites = options.number("subscribers", 1);
  return [=](const Stamp& stamp) {
    StructuredEvent event;
    event.header.fixed_header.event_type.domain_name = "bench";
    event.header.fixed_header.event_type.type_name = alarm ? "alarm" : "load";
    if (alarm) add_alarm_fields(event, stamp.number);
    add_field(event, "site", CORBA::Long(stamp.number % sites));
    event.remainder_of_body = make_event(stamp, alarm ? sizeof stamp : USUAL_SIZE);
    return event;
  };
}
