// Streams of structured events through standard CosNotification interfaces.
#include <COS/CosNotifyChannelAdmin.hh>

#include "modes.h"
#include "payloads.h"
#include "supply.h"

using namespace CosNotifyChannelAdmin;
using CosNotification::EventBatch;
using CosNotification::EventTypeSeq;
using CosNotification::StructuredEvent;

namespace {

class BatchConsumer : public POA_CosNotifyComm::SequencePushConsumer {
 public:
  explicit BatchConsumer(Tally& tally) : tally_(tally) {}
  void push_structured_events(const EventBatch& events) override {
    for (size_t i = 0; i < events.length(); ++i) tally_.receive(0, stamp_of(events[i].remainder_of_body));
  }
  void disconnect_sequence_push_consumer() override {}
  void offer_change(const EventTypeSeq&, const EventTypeSeq&) override {}

 private:
  Tally& tally_;
};

// The subscribers share the stream by site, so together they are one consumer to the tally.
class SiteConsumer : public POA_CosNotifyComm::StructuredPushConsumer {
 public:
  SiteConsumer(Tally& tally, size_t site, size_t sites) : tally_(tally), site_(site), sites_(sites) {}
  void push_structured_event(const StructuredEvent& event) override {
    Stamp stamp = stamp_of(event.remainder_of_body);
    if (stamp.number % sites_ == site_)
      tally_.receive(0, stamp);
    else
      tally_.receive_stray();
  }
  void disconnect_structured_push_consumer() override {}
  void offer_change(const EventTypeSeq&, const EventTypeSeq&) override {}

 private:
  Tally& tally_;
  size_t site_, sites_;
};

CosNotifyFilter::Filter_ptr make_filter(EventChannel_ptr channel, const std::string& constraint) {
  auto filter = channel->default_filter_factory()->create_filter("EXTENDED_TCL");
  CosNotifyFilter::ConstraintExpSeq constraints;
  constraints.length(1);
  constraints[0].constraint_expr = constraint.c_str();
  delete filter->add_constraints(constraints);
  return filter;
}

template <class Proxy>
auto obtain_for_supplier(EventChannel_ptr channel, ClientType form) {
  ProxyID id;
  return Proxy::_narrow(channel->default_supplier_admin()->obtain_notification_push_consumer(form, id));
}

template <class Proxy>
auto obtain_for_consumer(EventChannel_ptr channel, ClientType form) {
  ProxyID id;
  return Proxy::_narrow(channel->default_consumer_admin()->obtain_notification_push_supplier(form, id));
}

}  // namespace

Figures batch_stream(const Options& options) {
  auto channel = find<EventChannel>(options.text("channel"));
  const size_t batch = options.number("batch");
  static Tally tally(1, 1);  // static: the servant outlives this call

  auto outlet = obtain_for_consumer<SequenceProxyPushSupplier>(channel, SEQUENCE_EVENT);
  CosNotification::QoSProperties qos;
  qos.length(1);
  qos[0].name = CosNotification::MaximumBatchSize;
  qos[0].value <<= CORBA::Long(batch);
  outlet->set_qos(qos);
  outlet->connect_sequence_push_consumer((new BatchConsumer(tally))->_this());

  auto inlet = obtain_for_supplier<SequenceProxyPushConsumer>(channel, SEQUENCE_EVENT);
  inlet->connect_sequence_push_supplier(CosNotifyComm::SequencePushSupplier::_nil());
  const auto make = structured_maker(options);
  Push push = [=](Stamp stamp) {
    EventBatch events(batch);
    events.length(batch);
    for (size_t i = 0; i < batch; ++i, ++stamp.number) events[i] = make(stamp);
    inlet->push_structured_events(events);
  };

  Figures figures = supply(options, tally, {push});
  inlet->disconnect_sequence_push_consumer();
  outlet->disconnect_sequence_push_supplier();
  figures.merge(tally.losses());
  return figures;
}

// Each subscriber's filter is `constraint` followed by its site, so each event matches exactly one.
// An empty `constraint` means no filter.
Figures structured_stream(const Options& options) {
  auto channel = find<EventChannel>(options.text("channel"));
  const size_t sites = options.number("subscribers", 1);
  const std::string constraint = options.text("constraint");
  static Tally tally(1, 1);

  std::vector<StructuredProxyPushSupplier_ptr> outlets;
  std::vector<CosNotifyFilter::Filter_ptr> filters;
  for (size_t site = 0; site < sites; ++site) {
    auto outlet = obtain_for_consumer<StructuredProxyPushSupplier>(channel, STRUCTURED_EVENT);
    outlets.push_back(outlet);
    if (!constraint.empty())
      outlet->add_filter(filters.emplace_back(make_filter(channel, constraint + std::to_string(site))));
    outlet->connect_structured_push_consumer((new SiteConsumer(tally, site, sites))->_this());
  }

  auto inlet = obtain_for_supplier<StructuredProxyPushConsumer>(channel, STRUCTURED_EVENT);
  inlet->connect_structured_push_supplier(CosNotifyComm::StructuredPushSupplier::_nil());
  const auto make = structured_maker(options);
  Push push = [=](Stamp stamp) { inlet->push_structured_event(make(stamp)); };

  Figures figures = supply(options, tally, {push});
  inlet->disconnect_structured_push_consumer();
  for (auto outlet : outlets) outlet->disconnect_structured_push_supplier();
  for (auto filter : filters) filter->destroy();
  figures.merge(tally.losses());
  return figures;
}
