"""Order keys where the store, the window and the filters meet. In process, so that each step is exact."""

from types import SimpleNamespace

import pytest

from eventservice.core.channel.routing import order_key_of
from eventservice.core.clients.session import SourceOptions
from eventservice.core.event import MAX_ORDER_KEY, PendingEvent
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.queue import ordering
from eventservice.errors import Damaged, Refused
from eventservice.service.values import Undelivered
from eventservice.values import Enumerator, Struct
from tests.in_process import InProcess, Worker
from tests.service.test_order_keys import NUMBERS, send


@pytest.fixture(autouse=True)
def _short_chains(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_CHAIN", 2)
    monkeypatch.setattr(ordering, "MIN_REFILL", 2)


def numbers(worker):
    return list(map(int, worker.drain()))


@pytest.mark.parametrize("backlog", range(1, 7))
def test_one_commit_ends_a_keys_events_and_adds_its_next(backlog):
    world = InProcess(ptp=True)
    worker, seen = Worker(world, "w"), []
    for number in range(backlog):
        send(world, number, "a")
    for number in range(backlog, 20):
        taken, pending = worker.receive(2), PendingEvent(b"%d" % number)
        pending.order_key = "a"
        seen += map(int, world.channel.payloads(taken))
        worker.commit(taken, [("g/c", pending)])
    assert seen + numbers(worker) == list(range(20))
    assert world.problems() == []


@pytest.mark.parametrize("constraint", ["", "$ >= 0"])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("damaged", [[2], [2, 3], [2, 3, 4, 7]], ids=str)
def test_damaged_events_become_dead_letters_and_their_key_goes_on(damaged, restart, constraint):
    world = InProcess(reader=NUMBERS, ptp=True)
    worker = Worker(world, "w", options=SourceOptions(constraint=constraint))
    for number in range(10):
        send(world, number, "a")
    prefix = world.channel.keys.broadcasts if constraint == "" else world.channel.queues[1].prefix
    rows = world.store.scan(prefix, prefix + b"\xff", 10)
    world.store.write({rows[number][0]: Damaged(rows[number][1]) for number in damaged}, grows=False)
    if restart:
        world.restart()
    lost = damaged if restart or constraint else []  # else memory still has them
    assert numbers(worker) == [number for number in range(10) if number not in lost]
    for number in range(10, 20):
        send(world, number, "a")
    world.restart()
    assert numbers(worker) == list(range(10, 20))
    counts = world.channel.ledger.counts
    assert (counts[QUEUED], counts[DEAD]) == (0, len(lost))


def test_orderby_all_is_strict_even_for_events_with_keys_of_their_own():
    world = InProcess(ptp=True, settings={"orderby": "all"})
    first, second = Worker(world, "first"), Worker(world, "second")
    for number, key in enumerate(["a", "b", ""]):
        send(world, number, key)
    held = first.receive(1)
    assert numbers(second) == []
    first.commit(held)
    assert numbers(second) == [1, 2]


def test_a_shared_subscription_goes_on_collecting_for_a_worker_that_is_away():
    world = InProcess(reader=NUMBERS)

    def start(name, constraint):
        return Worker(world, name, options=SourceOptions("pool", constraint))

    low, _ = start("low", "$ < 10"), start("high", "$ >= 20")
    low.call("close")
    high = start("high", "$ >= 30")
    for number in 1, 15, 25, 35:
        send(world, number)
    assert (numbers(high), numbers(start("low", "$ < 10"))) == ([35], [1])
    assert world.channel.ledger.counts[QUEUED] == 0


def test_any_value_gives_a_key_that_can_be_stored():
    account = Struct("Account", "", ("branch", "number"), (12, [Enumerator("Kind", "", "loan", 0), b"\x01"]))
    assert [order_key_of(each) for each in (7, "7", account, None, "")] == ["7", "7", "12/loan/01", "", '""']
    vast = [1]
    for _ in range(200):
        vast = [vast, vast]
    for value in vast, 10**5000, "\ud800", "é" * 5000:
        key = order_key_of(value)
        assert 0 < len(key.encode().decode()) <= MAX_ORDER_KEY


def test_a_transaction_cannot_commit_past_an_event_whose_reply_was_lost():
    world = InProcess(ptp=True, tran=True)
    consumer, reply = world.connect(), SimpleNamespace(fit=len)
    send(world, 0, "a"), send(world, 1, "a")
    world.call("local_begin", consumer)
    world.pull(consumer, 1, reply)
    assert world.pull(consumer) == [b"1"]
    reply.undo(Undelivered.ABANDONED)
    with pytest.raises(Refused):
        world.call("local_commit", consumer)
    assert numbers(Worker(world, "w")) == [0, 1]


def test_an_event_that_comes_due_waits_for_a_subscription_to_catch_up():
    world = InProcess(settings={"edmax": 1000})
    history = [PendingEvent(b"%d" % number) for number in range(900)]
    first = Worker(world, "first")
    first.commit(sent=[("g/c", pending) for pending in history])
    late = Worker(world, "late", options=SourceOptions(since=1))
    send(world, 900, due_rank=world.service.rank_after(1))
    world.advance(2)  # the channel has no room for all that it has missed
    seen = []
    for _ in range(5):
        first.drain()
        seen += numbers(late)
        world.advance(1)
    assert seen == list(range(901))
    assert world.problems() == []


@pytest.mark.parametrize("restart", [False, True])
def test_one_transaction_can_pull_more_of_a_key_than_memory_keeps(restart):
    world = InProcess(ptp=True, tran=True)
    for number in range(9):
        send(world, number, "a")
    if restart:
        world.restart()
    consumer = world.connect()
    world.call("local_begin", consumer)
    assert [world.pull(consumer) for _ in range(9)] == [[b"%d" % number] for number in range(9)]


def test_keys_that_begin_alike_are_kept_apart_in_the_index():
    world = InProcess(reader=NUMBERS, ptp=True)
    keys = ["a", "a\0", "aa", "b", "a" * 40, "a" * 41, "a" * 42]
    for number, key in enumerate(keys * 2):
        send(world, number, key)
    world.restart()
    filtered = Worker(world, "w", options=SourceOptions(constraint="$ >= 0"))
    assert [each.order_key for each in filtered.receive(99)] == keys


@pytest.mark.parametrize("ptp", [True, False])
def test_dead_letters_are_redone_in_their_first_order_however_often_they_have_died(ptp):
    world = InProcess(ptp=ptp, settings={"redeliver": 1})
    worker = Worker(world, "w")
    for number in range(3):
        send(world, number, "account")
    first = None
    while held := worker.receive(1):
        first = first or held[0].id
        worker.fail()
    world.admin("redo_events", path="g/c", ids=[first])
    worker.receive(1), worker.fail()
    world.admin("redo_events", path="g/c")
    assert numbers(worker) == [0, 1, 2]
