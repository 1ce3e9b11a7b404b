"""subscription_change selects where there is no filter, and -lonefilter."""

import json

import pytest

from eventservice.core.notification import endpoint
from tests import notify
from tests.harness import to_any
from tests.in_process import InProcess
from tests.notify import bodies, connect, consumer, drain, event, new_filter, pairs, supplier, types

import CosNotifyChannelAdmin as NCA

A, B, OTHER, STAR, ALL = ("d", "a"), ("d", "b"), ("e", "a"), ("*", "*"), ("*", "%ALL")
EVERY = "da db ea any"


@pytest.fixture
def channel(service):
    return service.make()


def push_one_of_each(channel):
    events = [event(domain + kind, domain=domain, kind=kind) for domain, kind in (A, B, OTHER)]
    supplier(channel).push_structured_events(events)
    channel.supplier().push("any")


def got(outlet):
    return " ".join(drain(outlet))


def change(node, added=(), removed=()):
    node.subscription_change(types(*added), types(*removed))


CASES = [  # the calls, each as (added, removed), and what then arrives
    ([([A], [])], "da"),
    ([([A], [STAR])], "da"),
    ([([A], [ALL]), ([B], [])], "da db"),
    ([([A, B], []), ([], [A])], "db"),
    ([([A], []), ([B], [STAR])], "db"),
    ([([A], []), ([], [A])], ""),
    ([([A], []), ([], [A]), ([B], [])], "db"),
    ([([], [STAR])], ""),
    ([([ALL], []), ([], [("", "")])], ""),
    ([([A, B, OTHER], []), ([], [("d", "*")])], "ea"),
    ([([], [])], EVERY),
    ([([], [A])], EVERY),
    *(([([A], []), ([every], [])], EVERY) for every in (STAR, ALL, ("", ""), ("", "%ALL"))),
    ([([STAR], [STAR])], EVERY),
    ([([("d", "*")], [])], "da db"),
    ([([("d", "%ALL")], [])], "da db"),
    ([([("*", "a")], [])], "da ea"),
    ([([("d*", "*b")], [])], "db"),
    ([([("", "%ANY")], [])], "any"),
    ([([("*", "%ANY"), B], [])], "db any"),
]


@pytest.mark.parametrize("on", ["proxy", "admin"])
def test_the_subscribed_types_select_and_outlive_a_kill(channel, on):
    outlets = []
    for number, (calls, _) in enumerate(CASES):
        admin, _ = channel.object.new_for_consumers(NCA.OR_OP if number % 2 else NCA.AND_OP)
        outlets.append(consumer(channel, admin=admin))
        for call in calls:
            change(admin if on == "admin" else outlets[-1], *call)
    for _ in range(2):
        push_one_of_each(channel)
        assert list(map(got, outlets)) == [expected for _, expected in CASES]
        channel.service.restart()


def test_an_alma_consumer(channel):
    """Its own admin and a proxy, then one call on the admin for each type, and the connection last."""
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    proxy, client = notify.obtain(admin, "consumer", "push", "structured"), notify.client("consumer", "push")
    change(admin, [("ALMA", "Temperature")])
    proxy.connect_structured_push_consumer(client._this())
    inlet = supplier(channel)

    def publish(body):
        kinds = ("Pressure", "Temperature")
        inlet.push_structured_events([event(f"{kind} {body}", domain="ALMA", kind=kind) for kind in kinds])

    publish(1)
    change(admin, removed=[STAR])
    publish(2)
    change(admin, [STAR])
    publish(3)
    assert bodies(client.next() for _ in range(3)) == ["Temperature 1", "Pressure 3", "Temperature 3"]


def test_a_proxy_starts_from_its_admins_types_and_follows_its_changes(channel):
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    change(admin, [A])
    outlets = _, wider, narrower = [consumer(channel, admin=admin) for _ in range(3)]
    change(wider, [B])
    change(narrower, removed=[A])
    push_one_of_each(channel)
    assert list(map(got, outlets)) == ["da", "da db", ""]
    change(admin, [OTHER], [A])
    channel.service.restart()
    push_one_of_each(channel)
    assert list(map(got, outlets)) == ["ea", "db ea", "ea"]


def test_one_client_of_the_default_admin_cannot_undo_anothers_choice(channel):
    admin, plain = channel.object.default_consumer_admin, channel.consumer()
    before, after, follower = consumer(channel), consumer(channel), consumer(channel)
    change(before, [A])
    change(admin, [STAR])  # as TMF 814 clients do
    change(after, [A])
    change(admin, [B], [STAR])
    push_one_of_each(channel)
    assert list(map(got, (before, after, follower))) == ["da db", "da db", "db"]
    assert len(plain.drain()) == 4


@pytest.mark.parametrize("on", ["proxy", "admin"])
def test_with_a_filter_the_types_only_inform(channel, on):
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    outlet = consumer(channel, admin=admin)
    change(outlet, [A])
    filtered = admin if on == "admin" else outlet
    filtered.add_filter(new_filter(channel, "", B))
    push_one_of_each(channel)
    filtered.remove_all_filters()
    push_one_of_each(channel)
    assert got(outlet) == "db da"


def test_on_point_to_point_other_types_wait_for_other_consumers(service):
    channel = service.make(ptp=True, persistent=False)
    picky, other = consumer(channel), consumer(channel)
    push_one_of_each(channel)
    change(picky, [B])
    assert got(picky) == "db"
    change(picky, removed=[B])
    assert got(picky) == ""
    assert got(other) == "da ea any"


def test_suppliers_are_told_what_is_really_wanted(channel):
    inlet, outlet = supplier(channel), consumer(channel)

    def wanted():
        return pairs(inlet.obtain_subscription_types(NCA.ALL_NOW_UPDATES_OFF))

    change(outlet, removed=[STAR])
    assert wanted() == []
    change(outlet.MyAdmin, [A])
    assert wanted() == [A]
    channel.consumer()
    assert wanted() == [ALL, A]


def test_as_many_types_as_the_limit_allows_select(channel):
    outlet = consumer(channel)
    change(outlet, [B, *(("d", f"a long type name {n}") for n in range(endpoint.MAX_TYPES - 1))])
    push_one_of_each(channel)
    assert got(outlet) == "db"


def test_types_that_an_earlier_release_stored_select_only_after_the_next_change():
    system = InProcess()
    proxy = system.connect(event_types=[list(A)])
    stored = vars(proxy.record).copy()
    del stored["selects"]
    system.store.write({proxy.row_key: json.dumps(stored).encode()}, grows=False)
    system.restart()
    proxy = system.clients.proxies[proxy.record.key]
    assert proxy.test() is None
    system.change(proxy.subscribe, frozenset([B]), frozenset())
    assert proxy.test() and proxy.record.event_types == [list(A), list(B)]


@pytest.mark.parametrize("ptp", [False, True])
@pytest.mark.parametrize("on", ["proxy", "admin"])
def test_lonefilter_lets_one_filter_decide_under_or_op(service, on, ptp):
    channel = service.make(ptp=ptp, persistent=False)
    admin, _ = channel.object.new_for_consumers(NCA.OR_OP)
    outlet = consumer(channel, admin=admin)
    (admin if on == "admin" else outlet).add_filter(new_filter(channel, "", A))
    push_one_of_each(channel)
    assert got(outlet) == EVERY
    service.set(lonefilter="yes")
    push_one_of_each(channel)
    assert got(outlet) == "da"
    (outlet if on == "admin" else admin).add_filter(new_filter(channel, "", OTHER))
    push_one_of_each(channel)
    assert got(outlet) == ("ea da ea" if ptp else "da ea")


def test_lonefilter_holds_for_suppliers_and_after_a_kill(service):
    channel = service.make(lonefilter="yes")
    outlet, (admin, _) = consumer(channel), channel.object.new_for_suppliers(NCA.OR_OP)
    inlet = connect(channel, "supplier", "push", "any", admin=admin, where="$ > 1")
    service.restart()
    for number in (1, 2):
        inlet.push(to_any(number))
    assert drain(outlet) == [2]
