"""Who waits for whom, and for how long. The model does not judge that, so these are single stories."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from eventservice.core.clients.presence import DORMANT
from eventservice.core.event import PendingEvent
from eventservice.core.subscription.consumer import RESERVATION_SECONDS
from eventservice.core.transaction import slices
from eventservice.errors import Cause, CommandError, Refused
from eventservice.service.api import Service
from eventservice.service.values import SourceOptions
from tests.in_process import InProcess, Worker
from tests.simulation.machine import Disk, Process, Scheduler


class Story(InProcess):
    """With simulated threads. The test's own calls never block."""

    def __init__(self, seed=0, **flags):
        self.scheduler, self.disk = Scheduler(Random(seed)), Disk()
        self.disk.sync_seconds = 0.01
        process = Process(self.scheduler, self.disk)
        self.service = Service(process, lambda: pytest.fail("it broke"), None, process.platform)
        self.engine, self.peer = self.service._engine, "127.0.0.1:1"
        self.broker = self.engine.broker
        self.make("c", **flags)

    def spawn(self, function):
        return self.scheduler.spawn(function, "")

    def finish(self, *threads):
        while not all(thread.dead for thread in threads):
            self.scheduler.step()
            assert self.scheduler.steps < 100_000

    finish_prepared = InProcess.finish

    def crowd(self, suppliers, pushes):
        def pusher(supplier):
            return lambda: [self.push(supplier, b"event") for _ in range(pushes)]

        return [self.spawn(pusher(self.supplier())) for _ in range(suppliers)]


@pytest.mark.parametrize("seed", range(5))
def test_suppliers_share_their_writes_and_one_that_is_left_alone_goes_on(seed):
    story = Story(seed, ptp=True)
    threads, writes = story.crowd(8, pushes=20), story.disk.writes
    story.finish(*threads)
    assert story.disk.writes - writes <= 25
    story.finish(*story.crowd(1, pushes=1))
    assert story.channel.ledger.accepted == 161


@pytest.mark.parametrize("seed", range(5))
def test_a_change_to_a_record_does_not_wait_for_a_crowd_of_suppliers_to_pause(seed):
    story, waited = Story(seed, ptp=True), []

    def change():
        story.scheduler.wait(lambda: story.channel.ledger.accepted > 30)
        before = story.disk.writes
        story.make("other")
        waited.append(story.disk.writes - before)

    story.finish(story.spawn(change), *story.crowd(8, pushes=20))
    assert waited[0] <= 3  # the one under way, what is pending, and its own


def test_a_batch_whose_commits_are_all_refused_writes_nothing():
    story = Story(tran=True)
    supplier, consumer = story.supplier(), story.connect()
    story.call("local_begin", supplier)
    story.push(supplier, b"event")
    story.disconnect(consumer)
    writes = story.disk.writes
    with pytest.raises(Refused) as caught:
        story.call("local_commit", supplier)
    assert (caught.value.cause, story.disk.writes) == (Cause.NO_CONSUMER, writes)


@pytest.mark.parametrize(
    ("flags", "pauses"),
    [({}, True), ({"settings": {"edmax": 10}}, False), ({"qos": {"MaxEventsPerConsumer": 5000}}, False)],
    ids=["roomy", "short", "discarding"],
)
def test_a_push_consumers_run_is_left_to_build_only_where_nothing_can_overflow(flags, pauses):
    story = Story(persistent=False, **flags)
    supplier = story.supplier()
    outbox = story.service.dispatcher(story.connect(mode="push", callback="IOR:").record.key).outbox

    def stream():
        for _ in range(3):
            story.push(supplier, b"one", b"two")
            assert outbox.next(64, 0) == [b"one", b"two"]

    story.finish(story.spawn(stream))
    assert (story.scheduler.now > 0) == pauses


def test_pull_wait_renews_its_reservation_unless_another_consumer_waits():
    story = Story(ptp=True, tran=True, settings={"wtime": 1})
    first, rival, got = story.connect(), story.connect(), []
    story.push(story.supplier(), b"event")
    story.call("local_begin", rival)
    for _ in range(3):
        story.call("pull_wait", first)
        story.scheduler.now += RESERVATION_SECONDS - 1
        story.engine.run_timers()
        assert story.pull(rival) == []

    def ask_again():
        story.scheduler.sleep(0.1)
        with pytest.raises(Refused, match="no event came"):
            story.call("pull_wait", first)

    waiter = story.spawn(
        lambda: got.extend(story.service.proxies.pull(story.caller, rival.record.key, 1, wait=True))
    )
    story.finish(waiter, story.spawn(ask_again))
    assert got == [b"event"]


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("ptp", [True, False])
def test_pull_wait_finds_an_event_behind_an_expired_one_of_its_key(ptp, persistent):
    story = Story(ptp=ptp, persistent=persistent, tran=True, settings={"orderby": "all"})
    consumer, brief = story.connect(), PendingEvent(b"brief", expires_at=story.engine.platform.wall() + 1)
    story.service.proxies.push(story.caller, story.supplier().record.key, [brief, PendingEvent(b"lasting")])
    story.scheduler.now += 2
    story.finish(story.spawn(lambda: story.call("pull_wait", consumer)))
    assert story.scheduler.now < 3
    story.call("local_begin", consumer)
    assert story.pull(consumer) == [b"lasting"]


def behind_a_brief_event(story):
    """Its key's next event, and one without a key. The brief one has expired, and no timer has run since."""
    events = [PendingEvent(each) for each in (b"brief", b"first", b"second")]
    events[0].expires_at = story.engine.platform.wall() + 1
    events[0].order_key = events[1].order_key = "k"
    story.publish(story.supplier(), events)
    story.scheduler.now += 2


@pytest.mark.parametrize("writes_fail", [0, 2])
@pytest.mark.parametrize("ended_by", ["timer", "itself", "operator"])
@pytest.mark.parametrize("kind", ["push", "pull", "pull_wait"])
def test_a_lone_consumer_does_not_pass_a_key_whose_first_event_is_ending(kind, ended_by, writes_fail):
    story, got = Story(tran=True), []
    consumer = story.connect(**{"mode": "push", "callback": "IOR:"} if kind == "push" else {})
    dispatcher = story.service.dispatcher(consumer.record.key)
    behind_a_brief_event(story)
    if kind != "push":
        story.call("local_begin", consumer)
    story.disk.faults = [Cause.WRITE_FAILED] * writes_fail

    def end():
        if ended_by == "operator":
            with suppress(CommandError, Refused):
                story.admin("remove_events", path="g/c", ids=[story.channel.ledger.next_id - 3])
        elif ended_by == "itself":
            story.scheduler.sleep(0.5)
        while len(got) < 2:
            story.engine.run_timers()
            story.scheduler.sleep(0.1)

    def consume():
        story.scheduler.wait(lambda: ended_by == "itself" or consumer.consumer.queue.in_flight)
        while len(got) < 2:
            if kind == "pull_wait":
                story.call("pull_wait", consumer)
            got.extend(dispatcher.outbox.next(1, 10) if kind == "push" else story.pull(consumer))
            story.scheduler.sleep(0.02)

    story.finish(story.spawn(end), story.spawn(consume))
    assert got == [b"first", b"second"]
    assert story.scheduler.now < 6, "it was not woken"
    assert story.scheduler.steps < 1000, "it has not slept while the write awaited its retry"


@pytest.mark.parametrize("write_fails", [False, True])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
@pytest.mark.parametrize("ptp", [True, False])
def test_what_a_session_sends_as_its_reader_goes_dormant_is_committed(ptp, moment, write_fails):
    story = Story(ptp=ptp, settings={"contime": 100})
    target = story.make("target", ptp=True)
    worker = Worker(story, "w", options=SourceOptions("team"))
    story.push(story.supplier(), b"in")
    presence, states = worker.session.reader.presence, []
    story.scheduler.now += 101
    story.engine.run_timers()  # the silence is noted, and is to be acted on in a moment
    story.scheduler.now += 1
    story.disk.faults = [Cause.WRITE_FAILED] * write_fails

    def review():
        story.scheduler.wait(lambda: moment != "before" or states)
        with suppress(Refused):
            story.engine.run_timers()

    def send():
        story.scheduler.wait(lambda: moment == "before" or presence.state is DORMANT)
        story.scheduler.sleep(moment == "after")
        worker.call("send", [("g/target", PendingEvent(b"out"))])
        states.append(presence.state)

    story.finish(story.spawn(review), story.spawn(send))
    assert states == [
        {"before": "connected", "after": "dormant" if write_fails else "closed"}.get(moment, DORMANT)
    ]
    story.disk.faults = []
    worker.commit(worker.receive(1), sent_ahead=1)
    assert (story.channel.ledger.summary()["consumed"], target.ledger.accepted) == (1, 1)


# ---- Beside a large commit ----

MANY = [b"%d" % number for number in range(40)]


@pytest.fixture
def _tiny_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_WEIGHT", 4)
    monkeypatch.setattr(slices, "MAX_WEIGHT", 8)


def beside_a_large_push(story, when, act):
    """Run `act` once `when()` holds, while MANY are being pushed."""
    supplier = story.supplier()

    def other():
        story.scheduler.wait(lambda: story.broker.stored.running and when())
        act()

    story.finish(story.spawn(lambda: story.push(supplier, *MANY)), story.spawn(other))


@pytest.mark.usefixtures("_tiny_slices")
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_large_push_holds_up_its_own_channel_and_no_other(seed, persistent):
    story, queued = Story(seed, persistent=persistent), []
    consumer, same, other = story.connect(), story.supplier(), story.supplier(story.make("other", ptp=True))
    story.scheduler.step_seconds = 0.001

    def push():
        story.push(other, b"elsewhere")
        queued.append(story.channel.ledger.accepted)
        story.push(same, b"after")

    beside_a_large_push(story, lambda: story.channel.ledger.accepted, push)
    assert queued[0] < len(MANY)
    assert story.pull(consumer, 100) == [*MANY, b"after"]


@pytest.mark.usefixtures("_tiny_slices")
@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("queued", [0, 4, 32])
def test_a_subscriber_gets_all_of_a_large_push_or_none(queued, persistent):
    story, late = Story(persistent=persistent), []
    story.connect()
    beside_a_large_push(
        story, lambda: story.channel.ledger.accepted >= queued, lambda: late.append(story.connect())
    )
    assert story.pull(late[0], 100) in ([], MANY)


@pytest.mark.usefixtures("_tiny_slices")
def test_no_event_of_a_large_push_arrives_after_its_channel_was_stopped():
    story, queued = Story(ptp=True), []

    def stop():
        story.change(story.broker.configure, channels=[replace(story.channel.record, stopped=True)])
        queued.append(story.channel.ledger.accepted)

    beside_a_large_push(story, lambda: True, stop)
    assert queued == [len(MANY)]


@pytest.mark.usefixtures("_tiny_slices")
def test_a_large_commit_that_is_being_written_cannot_be_fenced():
    story = Story(ptp=True)
    worker = Worker(story, "w", "")

    def take_over():
        story.scheduler.wait(lambda: story.broker.stored.running)
        Worker(story, "w", "")

    sent = [("g/c", PendingEvent(each)) for each in MANY]
    story.finish(story.spawn(lambda: worker.commit(sent=sent)), story.spawn(take_over))
    assert story.channel.ledger.accepted == len(MANY)


@pytest.mark.usefixtures("_tiny_slices")
def test_a_gentle_stop_lets_a_large_volatile_push_drain():
    story, got = Story(persistent=False), []
    consumer, supplier = story.connect(), story.supplier()

    def consume():
        story.scheduler.sleep(0.5)
        got.extend(story.pull(consumer, 100))

    def stop():
        story.scheduler.wait(lambda: story.broker.stored.running)
        story.service.wind_down(gently=True)
        assert got == MANY

    story.finish(story.spawn(lambda: story.push(supplier, *MANY)), story.spawn(consume), story.spawn(stop))


def test_an_heir_gets_the_volatile_events_that_were_pushed_while_it_was_being_declared():
    story = Story(persistent=False)
    gone, other, supplier = story.connect(), story.connect(), story.supplier()

    def push():
        story.scheduler.wait(lambda: story.engine.writer.changing_records)
        story.push(supplier, b"event")

    story.finish(
        story.spawn(lambda: story.admin("add_subscription", path="g/c", name="heir")), story.spawn(push)
    )
    heir = story.clients.subscriptions.by_name["heir"]
    assert (heir.backlog, story.pull(other)) == (0, [b"event"])
    story.admin("reclaim", path="g/c", client_id=gone.record.id, to=heir.id)
    assert heir.backlog == 1
