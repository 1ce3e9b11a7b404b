"""A filter is held open at the worst moment: nobody else may wait for it, and no event may go astray."""

import threading
from types import SimpleNamespace

import pytest

from eventservice.core.notification.filter import Constraint
from eventservice.core.subscription import selector
from eventservice.errors import Cause, Refused
from tests.in_process import InProcess

LARGE = b"yes" * 1000  # so that it has a row of its own


class World(InProcess):
    """Its filters pass the payloads that start with "yes", and wait while `go_on` is clear."""

    def __init__(self, **flags):
        super().__init__(reader=SimpleNamespace(filter_input=bytes), **flags)
        self.testing, self.go_on = threading.Event(), threading.Event()
        self.go_on.set()
        self.tested = 0
        self.supplier = self.supplier()

    def _test(self, payload):
        self.engine.run(lambda: None)  # this would hang if the lock were held
        self.testing.set()
        self.tested += 1
        assert self.go_on.wait(30)
        return payload.startswith(b"yes")

    def connect(self, *arguments, filtered=False, home=None, **fields):
        proxy = super().connect(*arguments, **fields)
        if filtered:
            made = self.change(self.broker.clients_of(home or self.channel).filters.create, "TCL")
            self.change(made.edit, add=[Constraint({"types": [], "expression": ""}, self._test)])
            self.change(proxy.attach_filter, made.record.key)
        return proxy

    def push(self, *payloads, priority=None):
        super().push(self.supplier, *payloads, priority=priority)

    def stall(self, background, *call):
        self.testing.clear()
        self.go_on.clear()
        future = background(*call)
        assert self.testing.wait(10)
        return future


def test_a_rival_takes_events_while_they_are_being_tested(background):
    world = World(ptp=True)
    choosy, rival = world.connect(filtered=True), world.connect()
    world.push(b"yes 1", LARGE, b"no", b"yes 2")
    pulling = world.stall(background, world.pull, choosy)
    assert world.pull(rival, 2) == [b"yes 1", LARGE]
    world.push(b"yes, urgent", priority=1)
    world.go_on.set()
    assert pulling.result(30) + world.pull(choosy, 9) == [b"yes, urgent", b"yes 2"]
    assert world.pull(rival, 9) == [b"no"]


def test_a_filter_changed_during_its_test_gives_no_stale_answer(background):
    world = World(ptp=True)
    choosy = world.connect(filtered=True)
    world.push(b"yes")
    pulling = world.stall(background, world.pull, choosy)
    world.change(world.clients.filters.destroy, *world.clients.filters.by_key.values())
    world.go_on.set()
    assert pulling.result(30) == []


@pytest.mark.parametrize("urgent", [1, selector.MAX_REMEMBERED + 1])
def test_pull_wait_keeps_its_event_while_newer_ones_are_tested(background, urgent):
    world = World(ptp=True)
    choosy, rival = world.connect(filtered=True), world.connect()
    world.push(b"yes")
    world.call("pull_wait", choosy)
    world.push(*[b"no"] * urgent, priority=1)
    pulling = world.stall(background, world.pull, choosy)
    assert world.pull(rival, 2000) == [b"no"] * urgent
    world.go_on.set()
    assert pulling.result(30) == [b"yes"]


def test_a_flood_of_urgent_events_does_not_have_the_backlog_tested_again():
    world = World(ptp=True)
    choosy = world.connect(filtered=True)
    world.push(*[b"no"] * 5000)
    assert world.pull(choosy) == []
    world.push(*[b"no"] * 1500, b"yes, urgent", priority=1)
    world.push(b"yes")
    assert world.pull(choosy) + world.pull(choosy) == [b"yes, urgent", b"yes"]
    assert world.tested <= 6502 + selector.TESTS_PER_TURN


@pytest.mark.parametrize("held", [1, selector.MAX_REMEMBERED + 500])
def test_a_rivals_rollback_does_not_have_the_backlog_tested_again(held):
    world = World(ptp=True, tran=True, qos={"MaximumBatchSize": held})
    choosy, rival = world.connect(filtered=True), world.connect()
    world.push(*[b"no"] * 5000)
    world.call("local_begin", choosy)
    assert world.pull(choosy) == []
    world.call("local_begin", rival)
    assert len(world.pull(rival, held)) == held
    world.call("local_rollback", rival)
    world.push(b"yes")
    assert world.pull(choosy) == [b"yes"]
    assert 5001 < world.tested <= 5001 + held + selector.TESTS_PER_TURN


def test_a_call_that_never_catches_up_ends_at_the_wait_time():
    world = World(ptp=True)
    choosy, clock = world.connect(filtered=True), iter(range(10**6))
    world.now = lambda: next(clock)
    world.push(*[b"no"] * 100, b"yes")
    assert world.pull(choosy) == []
    assert [b"yes"] in (world.pull(choosy) for _ in range(100))


def test_a_filter_that_goes_with_its_channel_frees_the_reserved_event():
    world = World(ptp=True)
    other = world.make("other")
    choosy, rival = world.connect(filtered=True, home=other), world.connect()
    world.push(b"yes")
    world.call("pull_wait", choosy)
    world.change(world.broker.remove_channels, [other])
    assert world.pull(rival) == [b"yes"]


def test_a_commit_filters_for_a_new_subscriber_outside_the_lock(background):
    world = World(tran=True)
    world.connect()
    world.call("local_begin", world.supplier)
    world.push(b"no", b"yes")
    late = world.connect(filtered=True)
    committing = world.stall(background, world.call, "local_commit", world.supplier)
    world.call("local_begin", late)
    world.go_on.set()
    committing.result(30)
    assert world.pull(late, 9) == [b"yes"]


def test_an_overtaken_commit_leaves_the_next_transaction_alone(background):
    world = World(tran=True)
    world.connect()
    world.call("local_begin", world.supplier)
    world.push(b"yes")
    world.connect(filtered=True)
    committing = world.stall(background, world.call, "local_commit", world.supplier)
    world.call("local_rollback", world.supplier)
    world.call("local_begin", world.supplier)
    world.go_on.set()
    with pytest.raises(Refused) as caught:
        committing.result(30)
    assert caught.value.cause is Cause.ROLLED_BACK and world.supplier.participant.running
