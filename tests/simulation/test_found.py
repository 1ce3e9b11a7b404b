"""Bugs that the simulation has found, each as a short story that does not depend on a seed."""

from eventservice.core.channel import retention, schedule
from eventservice.core.event import PendingEvent
from eventservice.errors import Cause, Refused
from eventservice.service.values import SourceOptions
from eventservice.store.memory import MemoryStore
from tests.in_process import NUMBERS, InProcess, Worker


class FailingStore(MemoryStore):
    failures = 0  # of the next writes

    def write(self, rows, *, grows):
        if self.failures:
            self.failures -= 1
            raise Refused(Cause.WRITE_FAILED)
        super().write(rows, grows=grows)


def push(world, payload, *, delay=0, lifetime=0, priority=None):
    event = PendingEvent(payload, priority, lifetime and world.wall() + lifetime)
    event.due_rank = delay and world.service.rank_after(delay)
    world.service.proxies.push(world.caller, world.supplier().record.key, [event])


def test_a_push_works_after_a_subscription_with_a_filtered_worker_is_removed():
    world = InProcess(reader=NUMBERS)
    other = world.connect()
    Worker(world, "w", options=SourceOptions("team", "$ == 1"))
    world.admin("remove_subscription", path="g/c", name="team")
    push(world, b"1")
    assert world.pull(other) == [b"1"]


def test_a_volatile_event_expires_in_a_subscription_that_follows_the_log():
    world = InProcess(persistent=False)
    world.connect()
    push(world, b"first")
    push(world, b"brief", lifetime=5)
    push(world, b"last")
    world.advance(10)
    assert world.channel.ledger.summary()["expired"] == 1


def test_a_named_subscription_is_away_after_contime_whatever_its_dead_consumer_does():
    world = InProcess(settings={"contime": 100})
    subscription = world.admin("add_subscription", path="g/c", name="team")["id"]
    consumer = world.connect(subscription=subscription)
    world.advance(50)
    world.kill(consumer)
    world.advance(101)
    assert world.clients.subscriptions.by_name["team"].away


def test_a_worker_that_has_just_started_again_is_not_taken_for_silent():
    world = InProcess(settings={"contime": 100})
    Worker(world, "w")
    world.advance(90)
    worker = Worker(world, "w")
    world.advance(20)
    assert not worker.session.reader.consumer.subscription.away


def test_delayed_events_keep_their_order_when_a_write_fails(monkeypatch):
    monkeypatch.setattr(schedule, "PER_TURN", 1)
    world = InProcess(store := FailingStore())
    consumer, payloads = world.connect(), [b"%d" % each for each in range(6)]
    for payload in payloads:
        push(world, payload, delay=5)
    store.failures = 1
    world.advance(10)
    assert world.pull(consumer, 10) == payloads


def test_history_learns_when_an_unwanted_event_was_due_though_a_write_failed():
    world = InProcess(store := FailingStore(), settings={"chkcon": "no"})
    push(world, b"later", delay=5)
    push(world, b"sooner")
    store.failures = 1
    world.advance(10)
    assert [row["size"] for row in world.listing(path="g/c", history=True)] == [6, 5]


def test_a_delayed_event_that_nobody_wants_keeps_its_lifetime():
    world = InProcess(settings={"chkcon": "no"})
    push(world, b"event", delay=5, lifetime=60)
    assert [row["expires_at"] for row in world.listing(path="g/c")] == [world.wall() + 60]


def test_old_history_is_trimmed_though_the_write_for_one_page_failed(monkeypatch):
    monkeypatch.setattr(retention, "TRIM_ROWS", 2)
    world = InProcess(store := FailingStore(), settings={"keep": 10})
    consumer = world.connect()
    for _ in range(2):
        push(world, b"event")
        world.pull(consumer)
    world.advance(5)
    store.failures = 1
    world.advance(30)
    assert world.listing(path="g/c", history=True) == []


def test_history_is_not_trimmed_under_a_fill():
    world = InProcess(settings={"keep": 10})
    consumer = world.connect()
    push(world, b"event")
    world.pull(consumer)
    world.time += 20  # so that the trim is due before the fill's first step
    worker = Worker(world, "w", options=SourceOptions(since=1))
    world.advance(1)
    assert worker.drain() == [b"event"]


def test_a_backlog_that_is_handed_over_keeps_its_age():
    world = InProcess(settings={"ltime": 100})
    gone = world.connect()
    push(world, b"event")
    world.advance(90)
    heir = world.connect()
    world.admin("reclaim", path="g/c", client_id=gone.record.id, to=heir.record.id)
    world.advance(20)
    assert (world.pull(heir), world.channel.ledger.summary()["expired"]) == ([], 1)


def test_a_push_is_not_charged_for_the_subscriber_that_was_reclaimed_for_it():
    world = InProcess()
    absent, present = world.connect(), world.connect()
    push(world, b"x" * 1000)
    world.pull(present)
    world.kill(absent)
    world.set_quota(2450)  # for the event and one row
    push(world, b"y" * 2200, priority=1)
    assert world.pull(present) == [b"y" * 2200]


def test_a_delayed_event_that_a_redo_has_queued_a_second_time_becomes_due():
    world = InProcess(settings={"awaytime": 10})
    world.kill(world.connect())
    push(world, b"event", delay=100)
    world.advance(20)
    world.admin("add_subscription", path="g/c", name="team", since=1)
    world.admin("redo_events", path="g/c", name="team")
    world.advance(100)
    assert world.problems() == []
    assert {row["state"] for row in world.listing(path="g/c")} == {"queued"}


def test_large_old_events_leave_history_only_as_far_as_it_must_shrink():
    world = InProcess(settings={"keepsize": 2_200_000})
    supplier, consumer = world.supplier(), world.connect()
    for payloads in [[bytes(100_000)]] * 20 + [[b"small"] * 100] * 40:
        world.push(supplier, *payloads)
        while world.pull(consumer, 100):
            world.advance(1)
    (row,) = world.admin("channels")
    assert 2_000_000 < row["history_bytes"] <= 2_200_000


def test_a_postponed_event_with_an_order_key_still_waits_after_a_hand_over():
    world = InProcess()
    giver = Worker(world, "giver", options=SourceOptions("old"))
    event = PendingEvent(b"later")
    event.order_key = "A"
    world.publish(world.supplier(), [event])
    giver.postpone(giver.receive(1)[0], 100)
    heir = Worker(world, "heir", options=SourceOptions("new"))
    ids = {row["name"]: row["id"] for row in world.admin("subscriptions", path="g/c")}
    world.admin("reclaim", path="g/c", client_id=ids["old"], to=ids["new"])
    world.advance(90)
    assert heir.drain() == []
    world.advance(11)
    assert heir.drain() == [b"later"]


def test_an_heir_gets_an_event_once_though_the_backlog_has_it_twice():
    world = InProcess()
    rejecter = Worker(world, "rejecter", options=SourceOptions("gone"))
    world.admin("add_subscription", path="g/c", name="old")
    push(world, b"1")
    rejecter.commit(rejected={rejecter.receive(1)[0].id: "it is bad"})
    world.admin("remove_subscription", path="g/c", name="gone", force=True)
    world.admin("redo_events", path="g/c", name="old")
    heir = Worker(world, "heir", options=SourceOptions("new"))
    rows = {row["name"]: row for row in world.admin("subscriptions", path="g/c")}
    assert rows["old"]["queued"] == 2
    world.admin("reclaim", path="g/c", client_id=rows["old"]["id"], to=rows["new"]["id"])
    world.advance(1)
    assert heir.drain() == [b"1"]
    assert world.problems() == []
