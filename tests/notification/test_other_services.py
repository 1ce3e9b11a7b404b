"""What clients of other Notification services expect: their properties, reliability, a default channel."""

import re

import pytest
from omniORB import CORBA

from eventservice.core.notification.vendors import IGNORED
from eventservice.errors import Cause
from tests import name_server, notify
from tests.harness import ROOT, Channel, free_port, orb, refused, wait_until
from tests.notify import as_dict, connect, consumer, drain, event, properties, short, supplier, ticks

import CosNotification as CN
import CosNotifyChannelAdmin as NCA

names = name_server.names
BEST_EFFORT, PERSISTENT = short(CN.BestEffort), short(CN.Persistent)


def test_a_vendors_property_is_logged_once_and_its_neighbours_are_set(service):
    admin = {"NumPushThreads": 4, "MaxConsumers": 7}
    channel = notify.create(service, admin, MaxRetries=3, BlockingPolicy=ticks(1), Priority=short(2))
    assert as_dict(channel.object.get_qos())["Priority"] == 2
    assert as_dict(channel.object.get_admin())["MaxConsumers"] == 7
    outlet = consumer(channel)
    for priority, node in enumerate((channel.object, outlet.MyAdmin, outlet), 3):
        request = properties(MaxReconnectAttempts=5, ThreadPool=event_as_struct(), Priority=priority)
        node.validate_qos(request)
        node.set_qos(request)
        assert as_dict(node.get_qos())["Priority"] == priority
    channel.object.set_admin(properties(**dict.fromkeys(IGNORED, 1)))
    wait_until(lambda: "RetryTimeout" in service.log)
    assert re.findall(r"action=qos_ignored .*properties=(\S+)", service.log) == [
        "BlockingPolicy,MaxRetries,NumPushThreads",
        *["MaxReconnectAttempts,ThreadPool"] * 3,
        ",".join(sorted(IGNORED)),
    ]
    for misspelt in ("MaxRetrys", "maxretries", "BlockingPolicy ", "Priorty"):
        with pytest.raises(CN.UnsupportedQoS) as caught:
            notify.factory(service).create_channel(properties(**{misspelt: 1, "MaxRetries": 1}), [])
        assert [(each.name, each.code) for each in caught.value.qos_err] == [(misspelt, CN.BAD_PROPERTY)]


def event_as_struct():
    return CORBA.Any(CN._tc_StructuredEvent, event())


def test_the_page_lists_each_vendors_property():
    page = (ROOT / "docs/reference/notification.md").read_text()
    section = page.partition("### Other services' properties")[2].partition("\n#")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == IGNORED


def test_persistent_connections_with_best_effort_events_outlive_a_kill(service):
    channel = notify.create(service, EventReliability=BEST_EFFORT, ConnectionReliability=PERSISTENT)
    outlet, inlet = consumer(channel, EventReliability=BEST_EFFORT), supplier(channel)
    service.restart()
    inlet.push_structured_events([event(1)])
    assert drain(outlet) == [1]
    assert [each["durable"] for each in channel.clients()] == [True, True]


def test_best_effort_on_what_clients_share_takes_nothing_from_the_others(service):
    channel = service.make()
    outlet = consumer(channel)
    for node in (channel.object, outlet.MyAdmin):
        node.set_qos(properties(EventReliability=BEST_EFFORT, ConnectionReliability=BEST_EFFORT))
    supplier(channel, EventReliability=BEST_EFFORT).push_structured_events([event(1)])
    service.restart()
    in_force = as_dict(outlet.get_qos())
    assert in_force["EventReliability"] == in_force["ConnectionReliability"] == CN.Persistent
    assert all(each["durable"] for each in channel.clients()) and drain(outlet) == [1]


@pytest.mark.parametrize("on", ["proxy", "admin"])
def test_a_best_effort_connection_to_a_static_channel_is_not_durable(service, on):
    channel = service.make()
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    clients = [notify.client("consumer", "push") for _ in range(2)]
    durable = connect(channel, "consumer", "push", client=clients[0])
    passing = connect(channel, "consumer", "push", client=clients[1], admin=admin)
    (admin if on == "admin" else passing).set_qos(properties(ConnectionReliability=BEST_EFFORT))
    service.restart()
    assert as_dict(passing.get_qos())["ConnectionReliability"] == CN.BestEffort
    for client in clients:
        poa = client._default_POA()
        poa.deactivate_object(poa.servant_to_id(client))
    supplier(channel).push_structured_events([event(1)])
    wait_until(passing._non_existent)
    assert not durable._non_existent() and channel.ledger()["queued"] == 1


def test_channel_0_is_made_once_when_it_is_asked_for(service, background):
    factory = notify.factory(service)
    _, other = factory.create_channel([], [])
    assert factory.get_all_channels() == [other]
    first, *rest = [each.result(30) for each in [background(factory.get_event_channel, 0) for _ in range(8)]]
    assert all(first._is_equivalent(each) for each in rest)
    channel = Channel(service, "notify-default")
    outlet = consumer(channel, admin=first.default_consumer_admin)
    supplier(channel).push_structured_events([event(1)])
    service.restart()
    assert factory.get_all_channels() == [0, other] and drain(outlet) == [1]
    first.destroy()
    assert factory.get_all_channels() == [other]
    service.set(dchmax=1)
    with refused(Cause.TOO_MANY_CHANNELS):
        factory.get_event_channel(0)
    service.set(dchmax=2)
    first.set_qos(properties(Priority=1))
    assert outlet._non_existent() and factory.get_all_channels() == [0, other]


def test_the_default_channel_has_omninotifys_and_taos_names(stopped, names):
    stopped.set(naming=names.uri)
    names.start()
    stale = orb().string_to_object(f"corbaloc::127.0.0.1:{free_port()}/notifd")
    names.root.bind(names.root.to_name("EventChannel.EventChannel"), stale)
    service = stopped.start()
    wait_until(lambda: names.find("NotifyEventChannel"))
    found = names.find("EventChannel.EventChannel")._narrow(NCA.EventChannel)
    assert not found._non_existent() and service.admin("channels") == []
    admin, number = found.new_for_consumers(NCA.AND_OP)
    for same in (names.find("NotifyEventChannel"), notify.factory(service).get_event_channel(0)):
        assert same.get_consumeradmin(number)._is_equivalent(admin)

    own = notify.create(service).object
    names.root.rebind(names.root.to_name("EventChannel.EventChannel"), own)
    names.root.unbind(names.root.to_name("NotifyEventChannel"))
    service.restart()
    wait_until(lambda: names.find("NotifyEventChannel"))
    assert names.find("EventChannel.EventChannel")._is_equivalent(own)
