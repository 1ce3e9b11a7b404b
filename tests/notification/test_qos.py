"""Each property has its effect where it is accepted, and is refused elsewhere."""

import time

import pytest
from omniORB import CORBA

from eventservice.core.notification.qos import UTC_EPOCH_TICKS
from eventservice.errors import Cause
from tests import notify
from tests.harness import refused, wait_until
from tests.notify import (
    SECOND,
    as_dict,
    bodies,
    connect,
    consumer,
    drain,
    event,
    properties,
    short,
    supplier,
    ticks,
)

import CosEventComm
import CosNotification as CN
import CosNotifyChannelAdmin as NCA
import TimeBase

INSTANT, HOUR = ticks(1e-6), ticks(3600)


def moment(seconds_from_now):
    utc = TimeBase.UtcT(UTC_EPOCH_TICKS + int((time.time() + seconds_from_now) * SECOND), 0, 0, 0)
    return CORBA.Any(TimeBase._tc_UtcT, utc)


def errors(call, **values):
    with pytest.raises((CN.UnsupportedQoS, CN.UnsupportedAdmin)) as caught:
        call(properties(**values))
    problems = caught.value.qos_err if isinstance(caught.value, CN.UnsupportedQoS) else caught.value.admin_err
    return {problem.name: problem.code for problem in problems}


def ranges(named):
    return {each.name: (each.range.low_val.value(), each.range.high_val.value()) for each in named}


def mixed():
    """Their order by age, by priority and by deadline all differ."""
    return [
        event(body, header={"Priority": short(priority), "Timeout": ticks(seconds)})
        for body, priority, seconds in [("a", 1, 2000), ("b", 3, 0), ("c", -2, 3000), ("d", 3, 1000)]
    ]


@pytest.mark.parametrize("persistent", [True, False])
def test_order_and_discard_policies(service, persistent):
    channel = service.make(persistent=persistent)
    bounded = {"OrderPolicy": CN.FifoOrder, "MaxEventsPerConsumer": 2}
    cases = [
        ({}, "bdac"),
        ({"OrderPolicy": CN.FifoOrder}, "abcd"),
        ({"OrderPolicy": CN.PriorityOrder}, "bdac"),
        ({"OrderPolicy": CN.DeadlineOrder}, "dacb"),
        ({"MaxEventsPerConsumer": 3}, "bdc"),
        (bounded | {"DiscardPolicy": CN.FifoOrder}, "cd"),
        (bounded | {"DiscardPolicy": CN.LifoOrder}, "ab"),
        (bounded | {"DiscardPolicy": CN.PriorityOrder}, "bd"),
        (bounded | {"DiscardPolicy": CN.DeadlineOrder}, "bc"),
    ]
    outlets = [consumer(channel, **qos) for qos, _ in cases]
    inlet = supplier(channel)
    inlet.push_structured_events(mixed()[:3])
    if persistent:
        service.restart()
    inlet.push_structured_events(mixed()[3:])
    assert ["".join(drain(outlet)) for outlet in outlets] == [expected for _, expected in cases]
    assert channel.ledger()["queued"] == 0


def test_priorities_and_filters_outlive_a_kill_with_a_long_backlog(service):
    channel = notify.create(service)
    outlet, inlet = consumer(channel, where="$n != 7"), supplier(channel)
    events = [event(n, n=n % 10, header={"Priority": short(n % 5)}) for n in range(1500)]
    inlet.push_structured_events(events[:1000])
    service.restart()
    inlet.push_structured_events(events[1000:])
    assert drain(outlet) == sorted((n for n in range(1500) if n % 10 != 7), key=lambda n: -(n % 5))


@pytest.mark.parametrize("ptp", [False, True])
def test_the_nearest_priority_and_timeout_win(service, ptp):
    channel = service.make(ptp=ptp, persistent=False)
    channel.object.set_qos(properties(Priority=short(2), Timeout=HOUR))
    outlet = consumer(channel)
    admin, _ = channel.object.new_for_suppliers(NCA.AND_OP)
    admin.set_qos(properties(Priority=short(3)))
    supplier(channel).push_structured_events([event("event 1", header={"Priority": 1}), event("channel 2")])
    supplier(channel, admin=admin).push_structured_events([event("admin 3")])
    connect(channel, "supplier", "push", "any", admin=admin, Priority=4).push(notify.to_any("proxy 4"))
    assert drain(outlet) == ["proxy 4", "admin 3", "channel 2", "event 1"]

    supplier(channel, Timeout=INSTANT).push_structured_events([event(0), event(1, header={"Timeout": HOUR})])
    channel.object.set_qos(properties(Timeout=INSTANT))
    supplier(channel).push_structured_events([event(2), event(3, header={"Timeout": ticks(0)})])
    supplier(channel, Timeout=ticks(0)).push_structured_events([event(4)])
    assert drain(outlet) == [1, 3, 4]
    assert channel.ledger()["expired"] == 2


def test_a_consumers_own_priority_and_timeout(service):
    channel = service.make()
    eager, hasty = consumer(channel, Priority=5), consumer(channel, Timeout=INSTANT)
    supplier(channel).push_structured_events([event(0, header={"Priority": 1, "Timeout": HOUR}), event(1)])
    assert (drain(eager), drain(hasty)) == ([1, 0], [0])


def test_events_expire_unattended_and_across_a_kill(service):
    channel = service.make()
    outlet = consumer(channel)
    headers = [{"Timeout": ticks(1)}, {"StopTime": moment(1)}, {"StopTime": moment(-5)}]
    headers += [{"Timeout": ticks(600)}, {"StopTime": moment(600)}, {"StartTime": moment(-5)}]
    supplier(channel).push_structured_events([event(n, header=h) for n, h in enumerate(headers)])
    service.restart()
    wait_until(lambda: channel.ledger()["expired"] == 3)
    assert drain(outlet) == [3, 4, 5]


def test_a_header_that_cannot_be_honoured_is_refused(service):
    inlet = supplier(service.make(persistent=False), StartTimeSupported=False, StopTimeSupported=False)
    for name, value, code in [
        ("Priority", 40_000, CN.BAD_VALUE),
        ("Priority", True, CN.BAD_TYPE),
        ("Timeout", -1, CN.BAD_VALUE),
        ("StartTime", moment(600), CN.UNAVAILABLE_PROPERTY),
        ("StopTime", moment(600), CN.UNAVAILABLE_PROPERTY),
        ("EventReliability", short(CN.Persistent), CN.UNAVAILABLE_VALUE),
    ]:
        assert errors(inlet.validate_event_qos, **{name: value}) == {name: code}
        with refused(Cause.UNSUPPORTED_QOS):
            inlet.push_structured_events([event(header={name: value})])
    assert service.ledger()["accepted"] == 0
    assert errors(inlet.validate_event_qos, OrderPolicy=1) == {"OrderPolicy": CN.UNSUPPORTED_PROPERTY}
    assert ranges(inlet.validate_event_qos(properties(Timeout=HOUR))) == {
        "EventReliability": (0, 0),
        "Priority": (-32767, 32767),
    }


def test_a_refused_header_spoils_the_transaction(service):
    channel = service.make(ptp=True)
    inlet = supplier(channel)
    channel.util.local_begin(inlet)
    inlet.push_structured_events([event(header={"EventReliability": short(CN.Persistent)})])
    with refused(Cause.UNSUPPORTED_QOS):
        inlet.push_structured_events([event(header={"Priority": "high"})])
    with refused(Cause.ROLLED_BACK):
        channel.util.local_commit(inlet)


def test_a_pulled_event_is_kept_despite_its_header(service):
    channel = service.make()
    outlet, source = consumer(channel), notify.client("supplier", "pull", "sequence")
    source.to_give.put([event(0, header={"Priority": "high"}), event(1, header={"Priority": 1})])
    connect(channel, "supplier", "pull", "sequence", client=source, MaximumBatchSize=7)
    assert bodies(outlet.pull_structured_events(5)) == [1, 0]
    assert source.polls[0] == (7,)


def test_batches_fill_up_or_go_when_the_interval_ends(service, background):
    channel = service.make()
    clients = [notify.client("consumer", "push", "sequence") for _ in range(3)]
    for client, interval in zip(clients, (ticks(0), ticks(0.5), HOUR), strict=True):
        connect(
            channel,
            "consumer",
            "push",
            "sequence",
            client=client,
            MaximumBatchSize=3,
            PacingInterval=interval,
        )
    at_once, soon, patient = clients
    puller, inlet = consumer(channel, MaximumBatchSize=3, PacingInterval=HOUR), supplier(channel)
    began = time.monotonic()
    inlet.push_structured_events([event(n) for n in range(4)])
    for client in clients:
        assert bodies(client.next()) == [0, 1, 2]
    assert bodies(puller.pull_structured_events(100)) == [0, 1, 2]
    pulling = background(puller.pull_structured_events, 100)
    assert bodies(at_once.next()) == bodies(soon.next()) == [3]
    assert time.monotonic() - began >= 0.5 and patient.calls.empty() and not pulling.done()
    inlet.push_structured_events([event(4)])
    inlet.push_structured_events([event(5)])
    assert bodies(patient.next()) == bodies(pulling.result(30)) == [3, 4, 5]


def test_a_full_queue_rejects_unless_told_to_discard(service):
    channel = notify.create(service, admin={"MaxQueueLength": 3})
    outlet, inlet = consumer(channel), supplier(channel)
    inlet.push_structured_events([event(n) for n in range(3)])
    service.restart()
    with refused(Cause.CHANNEL_FULL):
        inlet.push_structured_events([event(3)])
    channel.object.set_admin(properties(RejectNewEvents=False))
    inlet.push_structured_events([event(n) for n in range(3, 2500)])
    assert channel.ledger()["discarded"] == 2497
    channel.object.set_admin(properties(MaxQueueLength=2))
    assert drain(outlet) == [2498, 2499]


@pytest.mark.parametrize(("policy", "kept"), [(CN.FifoOrder, [4, 6, 5, 7]), (CN.LifoOrder, [0, 2, 1, 3])])
def test_the_queue_length_bounds_all_subscriptions_together(service, policy, kept):
    channel = notify.create(service, {"MaxQueueLength": 4, "RejectNewEvents": False}, DiscardPolicy=policy)
    even, odd = (consumer(channel, where=f"$n == {n}") for n in (0, 1))
    supplier(channel).push_structured_events([event(n, n=n % 2) for n in range(8)])
    assert drain(even) + drain(odd) == kept


@pytest.mark.parametrize(("role", "name"), [("consumer", "MaxConsumers"), ("supplier", "MaxSuppliers")])
def test_the_number_of_clients_is_limited(service, role, name):
    channel = notify.create(service, admin={name: 1})
    first = connect(channel, role, "push", client=notify.client(role, "push"))
    admin = getattr(channel.object, f"for_{role}s")()
    with pytest.raises(NCA.AdminLimitExceeded) as caught:
        notify.obtain(admin, role, "pull", "any")
    assert as_dict([caught.value.admin_property_err]) == {name: 1}
    with refused(Cause.TOO_MANY_CLIENTS):
        notify.obtain(admin, role, "pull", "event")
    getattr(first, f"disconnect_structured_push_{'supplier' if role == 'consumer' else 'consumer'}")()
    assert notify.obtain(admin, role, "pull", "any").MyType == NCA.PULL_ANY


def test_a_tmf814_gateway_gets_its_channel(service):
    qos = {
        "ConnectionReliability": short(CN.BestEffort),
        "StartTimeSupported": False,
        "OrderPolicy": short(CN.FifoOrder),
        "DiscardPolicy": short(CN.FifoOrder),
        "MaxEventsPerConsumer": 10_000,
    }
    channel = notify.create(service, {"RejectNewEvents": True}, **qos)
    assert as_dict(channel.object.get_qos()).items() >= as_dict(properties(**qos)).items()
    assert as_dict(channel.object.get_admin())["RejectNewEvents"] is True
    outlet = consumer(channel)
    supplier(channel).push_structured_events([event(n, header={"Priority": n % 3}) for n in range(10_005)])
    service.restart()
    assert drain(outlet) == list(range(5, 10_005))


def test_event_reliability_decides_what_outlives_a_kill(service):
    kept, lost = notify.create(service), notify.create(service, EventReliability=short(CN.BestEffort))
    outlets = [consumer(channel) for channel in (kept, lost)]
    old_admin, _ = lost.object.new_for_consumers(NCA.AND_OP)
    for channel in (kept, lost):
        supplier(channel).push_structured_events([event(1)])
    service.restart()
    lost.object.new_for_consumers(NCA.AND_OP)
    lost.object.new_for_consumers(NCA.AND_OP)
    assert drain(outlets[0]) == [1]
    assert outlets[1]._non_existent() and old_admin._non_existent() and lost.ledger()["queued"] == 0


def test_connection_reliability_keeps_an_absent_consumers_events(service):
    channel = notify.create(service)
    clients = [notify.client("consumer", "push") for _ in range(2)]
    durable, passing = (
        connect(channel, "consumer", "push", client=client, ConnectionReliability=short(reliability))
        for client, reliability in zip(clients, (CN.Persistent, CN.BestEffort), strict=True)
    )
    for client in clients:
        poa = client._default_POA()
        poa.deactivate_object(poa.servant_to_id(client))
    supplier(channel).push_structured_events([event(1)])
    wait_until(passing._non_existent)
    successor = notify.client("consumer", "push")
    durable.connect_structured_push_consumer(successor._this())
    assert bodies([successor.next()]) == [1]


def test_connection_reliability_outlives_silence_and_a_kill(service):
    channel = notify.create(service, ConnectionReliability=short(CN.Persistent))
    durable, passing = consumer(channel), consumer(channel, ConnectionReliability=short(CN.BestEffort))
    supplier(channel).push_structured_events([event(n) for n in range(5)])
    service.restart()
    service.set(contime=1, awaytime=1)
    wait_until(lambda: [each["role"] for each in channel.clients()].count("consumer") == 1)
    with pytest.raises(CosEventComm.Disconnected):
        drain(passing)
    assert drain(durable) == list(range(5))


def test_what_cannot_be_honoured_is_refused_with_its_code(service):
    channel, shared = service.make(), service.make("g/shared", ptp=True)
    volatile = service.make("g/volatile", persistent=False)
    single, competitor = connect(channel, "consumer", "pull"), consumer(shared)
    for node, name, value, code in [
        (channel.object, "Colour", 1, CN.BAD_PROPERTY),
        (channel.object, "Priority", "high", CN.BAD_TYPE),
        (channel.object, "Priority", short(-32768), CN.BAD_VALUE),
        (channel.object, "OrderPolicy", CN.LifoOrder, CN.BAD_VALUE),
        (channel.object, "MaximumBatchSize", 0, CN.BAD_VALUE),
        (channel.object, "StopTime", moment(5), CN.UNSUPPORTED_PROPERTY),
        (channel.object, "MaxConsumers", 5, CN.UNSUPPORTED_PROPERTY),
        (volatile.object, "EventReliability", CN.Persistent, CN.UNAVAILABLE_VALUE),
        (channel.object, "PointToPoint", True, CN.UNAVAILABLE_VALUE),
        (volatile.object, "ConnectionReliability", CN.Persistent, CN.UNAVAILABLE_VALUE),
        (single, "PacingInterval", HOUR, CN.UNSUPPORTED_PROPERTY),
        (single, "MaximumBatchSize", 5, CN.UNSUPPORTED_PROPERTY),
        (supplier(channel), "MaximumBatchSize", 5, CN.UNSUPPORTED_PROPERTY),
        (channel.object.default_supplier_admin, "OrderPolicy", CN.FifoOrder, CN.UNSUPPORTED_PROPERTY),
        (shared.object, "MaxEventsPerConsumer", 5, CN.UNAVAILABLE_PROPERTY),
        (shared.object.default_consumer_admin, "DiscardPolicy", CN.LifoOrder, CN.UNAVAILABLE_PROPERTY),
        (competitor, "OrderPolicy", CN.FifoOrder, CN.UNAVAILABLE_PROPERTY),
        (competitor, "Timeout", HOUR, CN.UNAVAILABLE_PROPERTY),
    ]:
        before = node.get_qos()
        for call in (node.validate_qos, node.set_qos):
            assert errors(call, **{name: value}) == {name: code}
        node.set_qos(before)  # what is in force can always be asked for
        assert as_dict(node.get_qos()) == as_dict(before)


def test_a_request_is_set_whole_or_not_at_all(service):
    channel = service.make().object
    assert errors(channel.set_qos, Priority=1, Colour=1, Timeout=1.5).keys() == {"Colour", "Timeout"}
    with pytest.raises(CN.UnsupportedAdmin) as caught:
        channel.set_admin(properties(MaxConsumers=5, MaxQueueLength=-1))
    (problem,) = caught.value.admin_err
    assert (problem.name, problem.available_range.low_val.value()) == ("MaxQueueLength", 0)
    available = ranges(channel.validate_qos(properties(Priority=1)))
    assert "Priority" not in available
    assert (available["OrderPolicy"], available["EventReliability"]) == ((0, 3), (0, 1))
    assert as_dict(channel.get_qos())["Priority"] == as_dict(channel.get_admin())["MaxConsumers"] == 0

    factory = notify.factory(service)
    with pytest.raises(CN.UnsupportedQoS):
        factory.create_channel(properties(EventReliability=0, ConnectionReliability=2), [])
    with pytest.raises(CN.UnsupportedAdmin):
        factory.create_channel([], properties(RejectNewEvents=1))
    assert factory.get_all_channels() == []


def test_a_proxy_follows_its_admin_and_channel(service):
    channel = service.make()
    outlet = consumer(channel, Priority=3)
    channel.object.set_qos(properties(Priority=1, OrderPolicy=1, MaximumBatchSize=1))
    outlet.MyAdmin.set_qos(properties(Priority=2, MaximumBatchSize=2))
    service.restart()
    found = {each.name: each.value for each in outlet.get_qos()}
    assert [found[name].value() for name in ("Priority", "MaximumBatchSize", "OrderPolicy")] == [3, 2, 1]
    assert found["Priority"].typecode().equal(CORBA.TC_short)
