"""Who waits for whom, and for how long. The model does not judge that, so these are single stories."""

from random import Random

import pytest

from eventservice.core.consumer import RESERVATION_SECONDS
from eventservice.core.records import ChannelRecord
from eventservice.errors import Cause, Refused
from eventservice.service.api import Service
from eventservice.service.dispatcher import Dispatcher
from tests.in_process import InProcess
from tests.simulation.machine import Disk, Process, Scheduler


class Story(InProcess):
    """With simulated threads. The test's own calls never block."""

    def __init__(self, seed=0, **flags):
        self.scheduler, self.disk = Scheduler(Random(seed)), Disk()
        self.disk.sync_seconds = 0.01
        process = Process(self.scheduler, self.disk)
        self.service = Service(process, lambda: pytest.fail("it broke"), None, process.platform)
        self.broker = self.service.broker
        self.service.make_channel(ChannelRecord("g", "c", **flags))

    def spawn(self, function):
        return self.scheduler.spawn(function, "")

    def finish(self, *threads):
        while not all(thread.dead for thread in threads):
            self.scheduler.step()
            assert self.scheduler.steps < 100_000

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
    story.change(story.service.disconnect, consumer, "it has left")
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
    supplier, dispatcher = (
        story.supplier(),
        Dispatcher(story.service, story.connect(mode="push", callback="IOR:")),
    )

    def stream():
        taken = ()
        for _ in range(3):
            story.push(supplier, b"one", b"two")
            taken = dispatcher.next(taken, 64, 0)
            assert len(taken) == 2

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
        story.service.run_timers()
        assert story.pull(rival) == []

    def ask_again():
        story.scheduler.sleep(0.1)
        with pytest.raises(Refused, match="no event came"):
            story.call("pull_wait", first)

    waiter = story.spawn(lambda: got.extend(story.service.pull(rival.record.key, 1, wait=True)))
    story.finish(waiter, story.spawn(ask_again))
    assert got == [b"event"]
