"""Filters and mapping filters as objects, and what attaching them does."""

import threading
from itertools import count

import pytest
from omniORB import CORBA

from eventservice.core.notification import filter as filters
from eventservice.core.queue.queue import WINDOW
from eventservice.errors import Cause
from tests import notify
from tests.harness import refused, to_any, wait_until
from tests.notify import (
    bodies,
    connect,
    constraint,
    consumer,
    drain,
    event,
    new_filter,
    new_mapping,
    short,
    supplier,
    ticks,
)

import CosNotifyChannelAdmin as NCA
import CosNotifyFilter as NF
import CosNotifyFilter__POA


@pytest.fixture
def channel(service):
    return service.make()


def numbered(numbers):
    return [event(n, n=n) for n in numbers]


def texts(infos):
    return {info.constraint_id: info.constraint_expression.constraint_expr for info in infos}


def test_constraints_are_added_changed_and_removed(channel):
    factory = channel.object.default_filter_factory
    assert [factory.create_filter(g).constraint_grammar for g in ("EXTENDED_TCL", "ETCL")] == [
        "EXTENDED_TCL",
        "ETCL",
    ]
    with pytest.raises(NF.InvalidGrammar):
        factory.create_filter("SQL92")
    made = factory.create_filter("TCL")
    assert not made.match(to_any(1))
    infos = made.add_constraints([constraint("$ == 1"), constraint("$n == 2", ("Telecom", "*"))])
    one, two = texts(infos)
    assert made.match(to_any(1)) and not made.match(to_any(2))
    assert made.match_structured(event(n=2)) and not made.match_structured(event(n=2, domain="Power"))
    with pytest.raises(NF.UnsupportedFilterableData):
        made.match_typed([])

    made.modify_constraints([one], [NF.ConstraintInfo(constraint("$ == '東'", ("", "%ANY")), two)])
    channel.service.restart()
    assert texts(made.get_all_constraints()) == texts(made.get_constraints([two])) == {two: "$ == '東'"}
    assert notify.pairs(made.get_constraints([two])[0].constraint_expression.event_types) == [("", "%ANY")]
    assert made.match(to_any("東")) and not made.match(to_any(1))
    assert made.add_constraints([constraint("")])[0].constraint_id not in (one, two)
    made.remove_all_constraints()
    assert made.get_all_constraints() == [] and not made.match(to_any("東"))
    made.destroy()
    channel.service.restart()
    assert made._non_existent()


def test_a_refused_change_changes_nothing(channel):
    made = new_filter(channel, "TRUE")
    before = texts(made.get_all_constraints())
    (known,) = before
    for bad in ("$n ==", "(" * 5000 + "1" + ")" * 5000, "1 + " * 20_000 + "1"):
        with pytest.raises(NF.InvalidConstraint) as caught:
            made.add_constraints([constraint("FALSE"), constraint(bad)])
        assert caught.value.constr.constraint_expr == bad
    with pytest.raises(NF.InvalidConstraint):
        made.modify_constraints([], [NF.ConstraintInfo(constraint("and"), known)])
    for call in (lambda: made.modify_constraints([known, 99], []), lambda: made.get_constraints([99])):
        with pytest.raises(NF.ConstraintNotFound) as caught:
            call()
        assert caught.value.id == 99
    for too_much in ([constraint("")] * filters.MAX_CONSTRAINTS, [constraint(" " * 60_000)] * 20):
        with refused(Cause.TOO_MANY_CLIENTS):
            made.add_constraints(too_much)
    assert texts(made.get_all_constraints()) == before


def test_any_attached_filter_lets_an_event_through(channel):
    outlet, inlet = consumer(channel), supplier(channel)

    def arriving():
        inlet.push_structured_events(numbered(range(4)))
        return drain(outlet)

    first = new_filter(channel, "$n == 1")
    one, two = outlet.add_filter(first), outlet.add_filter(new_filter(channel, "$n == 2"))
    channel.service.restart()
    assert outlet.get_all_filters() == [one, two] and outlet.get_filter(one)._is_equivalent(first)
    assert arriving() == [1, 2]
    first.add_constraints([constraint("$n == 3")])
    outlet.remove_filter(two)
    assert arriving() == [1, 3]
    for call in (outlet.get_filter, outlet.remove_filter):
        with pytest.raises(NF.FilterNotFound):
            call(two)
    first.remove_all_constraints()
    assert arriving() == []
    outlet.remove_all_filters()
    assert arriving() == [0, 1, 2, 3]


@pytest.mark.parametrize("role", ["consumer", "supplier"])
def test_an_admin_combines_its_filters_with_its_proxys(channel, role):
    everyone = consumer(channel)
    cases = []
    for operator, of_admin, of_proxy, expected in [
        (NCA.AND_OP, "$n < 2", "$n == 1 or $n == 2", [1]),
        (NCA.AND_OP, "$n < 2", None, [0, 1]),
        (NCA.AND_OP, None, "$n == 2", [2]),
        (NCA.OR_OP, "$n < 2", "$n == 1 or $n == 2", [0, 1, 2]),
        (NCA.OR_OP, None, "$n == 2", [0, 1, 2, 3]),
    ]:
        admin, _ = getattr(channel.object, f"new_for_{role}s")(operator)
        proxy = (consumer if role == "consumer" else supplier)(channel, admin=admin, where=of_proxy)
        if of_admin:
            admin.add_filter(new_filter(channel, of_admin))
        cases.append((proxy, expected))
    channel.service.restart()
    if role == "consumer":
        supplier(channel).push_structured_events(numbered(range(4)))
    for proxy, expected in cases:
        if role == "supplier":
            proxy.push_structured_events(numbered(range(4)))
        assert drain(proxy if role == "consumer" else everyone) == expected


def test_only_a_filter_of_ours_that_lasts_can_be_attached(service, channel):
    outlet = consumer(channel)
    foreign = type("Foreign", (CosNotifyFilter__POA.Filter,), {})()._this()
    destroyed = new_filter(channel, "TRUE")
    destroyed.destroy()
    volatile = new_filter(service.make("g/volatile", persistent=False), "TRUE")
    for reference in (None, foreign, destroyed, volatile):
        with refused(Cause.BAD_ARGUMENT):
            outlet.add_filter(reference)
    with refused(Cause.BAD_ARGUMENT):
        outlet.priority_filter = new_mapping(channel, to_any("not a number"), {})

    anothers = new_filter(service.make("g/other"), "$n == 1")
    outlet.add_filter(anothers)
    supplier(channel).push_structured_events(numbered(range(3)))
    anothers.add_constraints([constraint("$n == 4")])
    supplier(channel).push_structured_events(numbered(range(3, 6)))
    assert drain(outlet) == [1, 4]


@pytest.mark.parametrize("ptp", [False, True])
def test_a_destroyed_filter_costs_nobody_an_event(service, ptp):
    channel = service.make(ptp=ptp, persistent=False)
    outlet, inlet = consumer(channel, where="$n == 1"), supplier(channel)
    (number,) = outlet.get_all_filters()
    inlet.push_structured_events(numbered([1]))
    assert drain(outlet) == [1]
    outlet.get_filter(number).destroy()
    inlet.push_structured_events(numbered(range(3)))
    if ptp:
        assert drain(outlet) == []
        outlet.remove_filter(number)
    assert outlet.get_all_filters() == []
    assert drain(outlet) == [0, 1, 2]


@pytest.mark.parametrize("ptp", [False, True])
def test_a_filter_changes_during_traffic(service, background, ptp):
    channel = service.make(ptp=ptp)
    client = notify.client("consumer", "push", "sequence")
    outlet = connect(channel, "consumer", "push", "sequence", client=client, where="$always")
    changing = new_filter(channel, "FALSE")
    outlet.add_filter(changing)
    (number,) = texts(changing.get_all_constraints())
    inlet, enough = supplier(channel), threading.Event()

    def supply():
        for n in count():
            inlet.push_structured_events([event(n, always=n % 4 == 0, part=n % 4)])
            if enough.is_set() and n % 4 == 0:
                return n

    supplying, received = background(supply), []
    for turn in range(20):
        part = 1 + turn % 2
        changing.modify_constraints([], [NF.ConstraintInfo(constraint(f"$part == {part}"), number)])
        seen = len(received)
        while part not in [n % 4 for n in received[seen:]]:
            received += bodies(client.next())
    enough.set()
    last = supplying.result(30)
    while last not in received:
        received += bodies(client.next())
    assert [n for n in received if n % 4 == 0] == list(range(0, last + 1, 4))
    assert len(set(received)) == len(received) and not [n for n in received if n % 4 == 3]


def test_on_point_to_point_the_rest_stays_queued(service):
    channel = service.make(ptp=True)
    total, util = 6 * WINDOW, channel.util
    thirds, rare = consumer(channel, where="$third"), consumer(channel, where=f"$n == {total - 1}")
    supplier(channel).push_structured_events([event(n, n=n, third=n % 3 == 0) for n in range(total)])

    def take(proxy, end=util.local_commit):
        util.local_begin(proxy)
        taken = drain(proxy)
        end(proxy)
        return taken

    assert take(thirds, util.local_rollback) == list(range(0, total, 3))
    service.restart()
    assert take(rare) == [total - 1]
    assert take(thirds) == list(range(0, total, 3))
    assert take(thirds) == take(rare) == []
    rest = [n for n in range(total - 1) if n % 3]
    assert channel.ledger()["queued"] == len(rest)
    assert take(consumer(channel)) == rest


def test_on_point_to_point_a_waiter_wakes_only_for_a_match(service, background):
    channel = service.make(ptp=True, persistent=False)
    ones, twos = (consumer(channel, where=f"$n == {n}") for n in (1, 2))
    pulls = [background(proxy.pull_structured_events, 5) for proxy in (ones, twos)]
    wait_until(lambda: channel.waiting() == 2)
    supplier(channel).push_structured_events(numbered([0, 2]))
    assert bodies(pulls[1].result(30)) == [2] and not pulls[0].done()
    ones.get_filter(ones.get_all_filters()[0]).add_constraints([constraint("$n == 0")])
    assert bodies(pulls[0].result(30)) == [0]


def test_a_mapping_filter_gives_its_highest_matching_value(channel):
    made = new_mapping(channel, short(-1), {"$n > 0": short(1), "$n > 5": short(9)})
    channel.service.restart()
    assert made.value_type.equal(CORBA.TC_short) and made.default_value.value() == -1

    def outcome(n):
        matched, value = made.match_structured(event(n=n))
        return matched, value.value()

    assert [outcome(n) for n in (0, 1, 6)] == [(False, -1), (True, 1), (True, 9)]
    low, high = texts(made.get_all_mapping_constraints())
    with pytest.raises(NF.InvalidValue) as caught:
        made.add_mapping_constraints([NF.MappingConstraintPair(constraint(""), to_any("nine"))])
    assert caught.value.value.value() == "nine"
    made.modify_mapping_constraints([high], [NF.MappingConstraintInfo(constraint("$ == 4"), low, short(4))])
    assert [info.value.value() for info in made.get_mapping_constraints([low])] == [4]
    assert made.match(to_any(4))[1].value() == 4 and outcome(6) == (False, -1)
    made.remove_all_mapping_constraints()
    assert not made.match(to_any(4))[0]


def test_a_priority_filter_orders_its_consumers_events(channel):
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    mapped, under_admin, plain = consumer(channel), consumer(channel, admin=admin), consumer(channel)
    mapping = new_mapping(channel, short(5), {"$urgent": short(9)})
    mapped.priority_filter = under_admin.priority_filter = mapping
    admin.priority_filter = new_mapping(channel, short(0), {"$urgent": short(-9)})
    channel.service.restart()
    assert mapped.priority_filter._is_equivalent(mapping) and mapped.lifetime_filter is None
    events = [
        event("own 1", header={"Priority": 1}),
        event("none"),
        event("urgent", header={"Priority": -1}, urgent=True),
        event("own 7", header={"Priority": 7}),
    ]
    supplier(channel).push_structured_events(events)
    assert drain(mapped) == ["urgent", "own 7", "none", "own 1"]
    assert drain(plain) == drain(under_admin) == ["own 7", "own 1", "none", "urgent"]
    mapped.priority_filter = None
    supplier(channel).push_structured_events(events)
    assert drain(mapped) == ["own 7", "own 1", "none", "urgent"]


def test_a_lifetime_filter_expires_its_consumers_events(channel):
    mapped, plain = consumer(channel), consumer(channel)
    mapped.lifetime_filter = new_mapping(
        channel, ticks(1e-6), {"$n == 1": ticks(3600), "$n == 2": ticks(1e-6)}
    )
    long_lived = {"Timeout": ticks(3600)}
    events = [event(0), event(1, n=1), event(2, n=2, header=long_lived), event(3, header=long_lived)]
    supplier(channel).push_structured_events(events)
    assert (drain(mapped), drain(plain)) == ([1, 3], [0, 1, 2, 3])


def test_a_shared_queue_takes_no_mapping_filter(service):
    channel = service.make(ptp=True)
    for node in (consumer(channel), channel.object.default_consumer_admin):
        with refused(Cause.WRONG_MODEL):
            node.priority_filter = new_mapping(channel, short(0), {})
