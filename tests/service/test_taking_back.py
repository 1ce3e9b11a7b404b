"""Taking back a plain pull whose reply was lost. In process, so that each step is exact."""

from types import SimpleNamespace

import pytest

from eventservice.core.event import PendingEvent
from eventservice.core.log import tally
from eventservice.errors import Refused
from eventservice.service.values import Undelivered
from eventservice.store.memory import MemoryStore
from tests.in_process import InProcess


class RecordingStore(MemoryStore):
    """It keeps what a crash after each write would leave."""

    def __init__(self):
        super().__init__()
        self.states = []

    def write(self, rows, *, grows):
        super().write(rows, grows=grows)
        self.states.append(dict(self.scan(b"", b"\xff", 10**9)))


class WatchedStore(MemoryStore):
    after_write = None  # is called once

    def write(self, rows, *, grows):
        super().write(rows, grows=grows)
        action, self.after_write = self.after_write, None
        if action:
            action()


def push(world, payload, *, order_key="", delay=0, lifetime=0):
    event = PendingEvent(payload, None, lifetime and world.wall() + lifetime)
    event.order_key, event.due_rank = order_key, delay and world.service.rank_after(delay)
    world.publish(world.supplier(), [event])


def pull(world, consumer, count=1):
    """Returns the function that undoes it."""
    reply = SimpleNamespace(fit=len)
    assert len(world.pull(consumer, count, reply)) == count
    return reply.undo


def counts(world):
    return {state: count for state, count in world.channel.ledger.summary().items() if count}


@pytest.mark.parametrize("why", [Undelivered.RESET, Undelivered.IN_DOUBT, Undelivered.UNSENDABLE])
def test_it_makes_a_dead_letter_whatever_redeliver_is(why):
    world = InProcess(settings={"redeliver": 0})
    consumer = world.connect()
    push(world, b"1")
    pull(world, consumer)(why)
    assert world.pull(consumer) == []
    assert counts(world) == {"accepted": 1, "dead": 1}
    assert world.problems() == []


def test_no_crash_lets_an_event_that_may_have_arrived_come_again():
    world = InProcess(store := RecordingStore())
    consumer = world.connect()
    push(world, b"1")
    undo, store.states = pull(world, consumer), []
    undo(Undelivered.RESET)
    assert store.states
    for rows in store.states:
        world.store = MemoryStore()
        world.store.write(rows, grows=True)
        world.restart()
        assert counts(world) == {"accepted": 1, "dead": 1}


@pytest.mark.parametrize("persistent", [True, False])
def test_an_event_that_waits_for_its_retry_holds_back_its_key(persistent):
    world = InProcess(persistent=persistent)
    consumer = world.connect()
    push(world, b"1", order_key="a")
    push(world, b"2", order_key="a")
    for _ in range(3):
        pull(world, consumer)(Undelivered.UNREAD)
    assert world.pull(consumer) == []
    world.advance(2)
    assert world.pull(consumer) + world.pull(consumer) == [b"1", b"2"]
    assert world.problems() == []


@pytest.mark.parametrize("persistent", [True, False])
def test_delayed_events_are_redone_in_the_order_in_which_they_became_due(persistent):
    world = InProcess(persistent=persistent, settings={"keep": 0})
    consumer = world.connect()
    push(world, b"later", delay=5)
    push(world, b"sooner")
    world.advance(10)
    pull(world, consumer, 2)(Undelivered.RESET)
    assert world.problems() == []
    world.admin("redo_events", path="g/c")
    assert world.pull(consumer, 2) == [b"sooner", b"later"]
    assert world.problems() == []


@pytest.mark.parametrize("persistent", [True, False])
def test_the_ledger_still_counts_another_subscriptions_loss(persistent):
    world = InProcess(persistent=persistent)
    consumer = world.connect()
    push(world, b"1")
    world.pull(consumer)
    other = world.connect()
    push(world, b"2")
    world.disconnect(other)
    world.advance(1)
    pull(world, consumer)(Undelivered.ABANDONED)
    assert counts(world) == {"accepted": 2, "consumed": 1, "queued": 1}
    assert world.pull(consumer) == [b"2"]
    assert counts(world) == {"accepted": 2, "consumed": 1, "removed": 1}
    assert world.problems() == []


def test_the_ledger_balances_when_that_loss_has_been_forgotten(monkeypatch):
    monkeypatch.setattr(tally, "MAX_MIXED", 1)
    world = InProcess()
    consumer, other = world.connect(), world.connect()
    world.push(world.supplier(), b"1", b"2", b"3")
    world.disconnect(other)
    world.advance(1)
    pull(world, consumer, 3)(Undelivered.ABANDONED)
    assert counts(world) == {"accepted": 3, "queued": 3}
    assert world.pull(consumer, 3) == [b"1", b"2", b"3"]
    assert world.problems() == []


def test_others_get_the_waiting_events_while_it_is_being_written():
    world = InProcess(store := WatchedStore(), ptp=True)
    first, second, taken = world.connect(), world.connect(), []
    world.push(world.supplier(), b"1", b"2")
    undo = pull(world, first)
    store.after_write = lambda: taken.extend(world.engine.run(second.consumer.take, 2))
    undo(Undelivered.ABANDONED)
    assert world.channel.payloads(taken) == [b"2"]
    assert world.pull(first, 2) == [b"1"]


def test_an_event_keeps_its_lifetime_if_history_was_erased_meanwhile():
    world = InProcess()
    consumer, since = world.connect(), world.wall() - 1
    push(world, b"1", lifetime=5)
    undo = pull(world, consumer)
    world.admin("remove_events", path="g/c", history=True)
    undo(Undelivered.ABANDONED)
    late = world.admin("add_subscription", path="g/c", name="late", since=since)["id"]
    world.advance(1)
    assert world.channel.queues[late].length == 1
    world.advance(10)
    assert world.pull(world.connect(subscription=late)) == []
    assert world.problems() == []


def test_it_counts_toward_edmax_while_a_subscriber_is_absent():
    world = InProcess(settings={"edmax": 4})
    consumer, absent, supplier = world.connect(), world.connect(), world.supplier()
    world.kill(absent)
    world.push(supplier, b"1", b"2", b"3", b"4")
    undo = pull(world, consumer, 3)
    world.push(supplier, b"5")
    undo(Undelivered.ABANDONED)
    with pytest.raises(Refused, match="-edmax"):
        world.push(supplier, b"6")


def test_a_large_reply_after_a_restart_hides_no_waiting_event():
    world, payloads = InProcess(settings={"keep": 0}), [b"%d" % each for each in range(2000)]
    key = world.connect().record.key
    world.push(world.supplier(), *payloads)
    world.restart()
    consumer = world.broker.directory.proxies[key]
    pull(world, consumer, 600)(Undelivered.ABANDONED)
    assert world.pull(consumer, 2000) == payloads
    assert world.problems() == []
