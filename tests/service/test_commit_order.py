"""A subscription's only consumer gets events in the order of their commits, with order keys or without."""

from dataclasses import replace
from unittest import mock

from eventservice.core.event import PendingEvent
from eventservice.core.queue.queue import WINDOW
from eventservice.service.dispatcher import Dispatcher
from tests.in_process import InProcess, Worker


def push(world, order_keys):
    events = [PendingEvent(b"%d" % number) for number in range(len(order_keys))]
    for event, order_key in zip(events, order_keys, strict=True):
        event.order_key = order_key
    world.service.push(world.supplier().record.key, events)
    return [event.payload for event in events]


def test_a_keys_later_event_waits_for_older_ones_that_are_not_in_memory():
    world = InProcess()
    worker = Worker(world, "w")
    pushed = push(world, ["a", *[""] * (WINDOW - 1)])
    pushed += push(world, ["a"])
    world.push(world.supplier(), b"urgent", b"urgent", priority=1)  # these push older ones out of memory
    assert [each.payload for each in worker.receive(1000)] == [b"urgent", b"urgent", *pushed]


def test_a_push_consumer_gets_a_keys_next_event_before_later_ones():
    world = InProcess()
    dispatcher = Dispatcher(world.service, world.connect(mode="push", callback="IOR:"))
    pushed, taken, got = push(world, ["a", "a", "", "b", "a", ""]), (), []
    while taken := dispatcher.next(taken, 1, 0):
        got += [each.payload for each in taken]
    assert got == pushed


def test_a_waiting_push_consumer_gets_a_keys_next_event_first_while_its_ack_is_unwritten():
    world = InProcess()
    dispatcher = Dispatcher(world.service, world.connect(mode="push", callback="IOR:"))
    push(world, ["a"])
    taken, committer = dispatcher.next((), 1, 0), world.broker.committer

    def push_ahead_of_the_ack(timeout):
        """As when the push's write had begun before the ack came."""
        acks, committer.pending = committer.pending, []
        push(world, ["a", ""])
        committer.pending += acks

    signal = mock.Mock(get=push_ahead_of_the_ack)
    world.service.platform = replace(world.service.platform, signal=lambda: signal)
    assert [each.payload for each in dispatcher.next(taken, 2, 1)] == [b"0", b"1"]


def test_a_push_consumer_that_is_suspended_while_its_acks_are_written_takes_nothing():
    world = InProcess()
    dispatcher = Dispatcher(world.service, proxy := world.connect(mode="push", callback="IOR:"))
    dispatcher.attach()
    push(world, ["a", "a"])
    taken, flush = dispatcher.next((), 1, 0), world.service.flush

    def flush_and_suspend():
        flush()
        world.service.without_lock(world.change, proxy.suspend, True)

    with mock.patch.object(world.service, "flush", flush_and_suspend):
        assert dispatcher.next(taken, 1, 0) == []
    assert proxy.record.suspended
