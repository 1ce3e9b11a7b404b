"""A dead letter means that the event is bad, not that its consumer's database was down."""

import time
from itertools import pairwise

import pytest
from omniORB import CORBA

from eventservice.core.ledger import CONSUMED, DEAD
from eventservice.core.subscription.backoff import Failure
from tests.callbacks import PushConsumer
from tests.harness import wait_until
from tests.in_process import InProcess, Worker

STEP = 0.25


class Scene(InProcess):
    """One consumer, on a clock that the test moves. `fails` is asked about each event."""

    def __init__(self, kind, ptp, batch=1):
        super().__init__(ptp=ptp, tran=True)
        self.batch = batch
        self.done, self.tries, self.deaths = {}, [], []
        self.attempt = getattr(self, f"_{kind}")
        if kind == "session":
            self.worker = Worker(self, "w")
        else:
            self.proxy = self.connect(
                mode="push" if kind == "push" else "pull", callback="IOR:" * (kind == "push")
            )
        self.source = self.supplier()

    def send(self, numbers):
        self.push(self.source, *(b"%d" % number for number in numbers))

    def _local(self, work):
        self.call("local_begin", self.proxy)
        payloads = []
        while len(payloads) < self.batch and (pulled := self.pull(self.proxy)):
            payloads += pulled
        self.call("local_commit" if work(payloads) else "local_rollback", self.proxy)
        return payloads

    def _session(self, work):
        taken = self.worker.receive(self.batch)
        if work(payloads := self.channel.payloads(taken)):
            self.worker.commit(taken)
        else:
            self.worker.fail()
        return payloads

    def _push(self, work):
        outbox = self.service.dispatcher(self.proxy.record.key).outbox
        if work(payloads := outbox.next(self.batch, 0)):
            outbox.settle(len(payloads))
        else:
            outbox.settle(0, len(payloads), Failure("it raised", splits=True))
        return payloads

    def run(self, seconds, fails):
        def work(payloads):
            numbers = list(map(int, payloads))
            self.tries += [self.time] * bool(numbers)
            if any(map(fails, numbers)):
                return False
            self.done |= dict.fromkeys(numbers, self.time)
            return True

        end = self.time + seconds
        while self.time < end:
            while self.attempt(work):
                pass
            self.advance(STEP)
            self.deaths += [self.time] * (self.channel.ledger.counts[DEAD] - len(self.deaths))


KINDS = [(kind, batch) for kind in ("local", "session", "push") for batch in (1, 10)]
every_consumer = pytest.mark.parametrize(("kind", "batch"), KINDS)
both_models = pytest.mark.parametrize("ptp", [True, False], ids=["ptp", "multicast"])


@every_consumer
@both_models
@pytest.mark.parametrize("count", [1, 4, 500])
def test_an_outage_of_a_minute_costs_no_dead_letter(kind, batch, ptp, count):
    scene = Scene(kind, ptp, batch)
    scene.send(range(count))
    scene.run(60, lambda _: True)
    assert len(scene.tries) < 40
    scene.run(125, lambda _: False)
    assert sorted(scene.done) == list(range(count))
    assert scene.channel.ledger.counts[CONSUMED] == count


@every_consumer
@both_models
@pytest.mark.parametrize("count", [4, 30])
def test_a_long_outage_costs_at_most_one_in_five_minutes(kind, batch, ptp, count):
    scene = Scene(kind, ptp, batch)
    scene.send([-1])
    scene.run(1, lambda _: False)
    scene.send(range(count))
    scene.run(1300, lambda _: True)
    assert all(later - earlier >= 300 for earlier, later in pairwise(scene.deaths))
    assert sum(each > 700 for each in scene.tries) <= 11 * min(count, 4)
    scene.run(125, lambda _: False)
    assert len(scene.done) + len(scene.deaths) == count + 1


@every_consumer
def test_bad_events_among_good_ones_die_and_hold_nobody_up(kind, batch):
    scene = Scene(kind, True, batch)
    bad = {3, 20, 21, 22, *range(40, 46), *range(60, 100, 7)}
    scene.send(range(100))
    scene.run(100, bad.__contains__)
    scene.send([100])  # after the bad ones have failed for long with nothing between them
    scene.run(400, bad.__contains__)
    assert set(scene.done) == set(range(101)) - bad
    assert len(scene.deaths) == len(bad)
    assert scene.done.pop(100) == 100 and max(scene.done.values()) < 10


@every_consumer
def test_a_bad_event_on_multicast_dies_and_the_rest_keep_their_order(kind, batch):
    scene = Scene(kind, False, batch)
    scene.send(range(12))
    scene.run(700, lambda number: number == 3)
    assert (list(scene.done), len(scene.deaths)) == ([n for n in range(12) if n != 3], 1)


def test_a_postponed_event_waits_across_a_restart_and_is_not_counted():
    scene = Scene("session", False)
    scene.send([1, 2])
    (first,) = scene.worker.receive(1)
    scene.worker.postpone(first, 900)
    scene.worker.call("rollback", None)
    scene.restart()
    scene.run(899, lambda _: False)
    assert list(scene.done) == [2]
    scene.advance(1.01)
    (again,) = scene.worker.receive(1)
    assert (again.id, again.failures) == (first.id, 0)


# ---- Over IIOP ----


def test_a_local_consumer_whose_database_is_away(service):
    channel = service.make(ptp=True, backoff=0.05, backoffmax=1)
    channel.supplier().push(*range(500))
    consumer, done = channel.consumer(), []
    back_at = time.monotonic() + 1
    while len(done) < 500:
        consumer.wait()
        consumer.begin()
        number = consumer.pull()
        if time.monotonic() < back_at:
            consumer.rollback()
        else:
            consumer.commit()
            done.append(number)
    assert (sorted(done), channel.ledger()["dead"]) == (list(range(500)), 0)


def test_push_consumers_whose_database_is_away(service):
    channel = service.make(ptp=True, backoff=0.01, backoffmax=0.05, redeliver=3)
    channel.supplier().push(*range(100))

    def react(_):
        if sum(len(each.offered) for each in consumers) <= 30:
            raise CORBA.UNKNOWN()

    consumers = [PushConsumer(react) for _ in range(3)]
    for consumer in consumers:
        channel.subscribe(consumer._this())
    wait_until(lambda: channel.ledger()["consumed"] == 100)
