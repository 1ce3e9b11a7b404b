"""A subscription's only consumer gets events in the order of their commits, with order keys or without."""

from unittest import mock

from eventservice.core.event import PendingEvent
from eventservice.core.queue.queue import WINDOW
from tests.in_process import InProcess, Worker


def push(world, order_keys):
    events = [PendingEvent(b"%d" % number) for number in range(len(order_keys))]
    for event, order_key in zip(events, order_keys, strict=True):
        event.order_key = order_key
    world.publish(world.supplier(), events)
    return [event.payload for event in events]


def test_a_keys_later_event_waits_for_older_ones_that_are_not_in_memory():
    world = InProcess()
    worker = Worker(world, "w")
    pushed = push(world, ["a", *[""] * (WINDOW - 1)])
    pushed += push(world, ["a"])
    world.push(world.supplier(), b"urgent", b"urgent", priority=1)  # these push older ones out of memory
    assert worker.call("receive", 1000, 0).payloads == [b"urgent", b"urgent", *pushed]


def test_a_push_consumer_gets_a_keys_next_event_before_later_ones():
    world = InProcess()
    outbox = world.push_consumer().outbox
    pushed, got = push(world, ["a", "a", "", "b", "a", ""]), []
    while payloads := outbox.next(1, 0):
        got += payloads
    assert got == pushed


def test_a_waiting_push_consumer_gets_a_keys_next_event_first_while_its_ack_is_unwritten():
    world = InProcess()
    outbox = world.push_consumer().outbox
    push(world, ["a"])
    outbox.next(1, 0)
    committer = world.broker.committer

    def push_ahead_of_the_ack(timeout):
        """As when the push's write had begun before the ack came."""
        acks, committer.pending = committer.pending, []
        push(world, ["a", ""])
        committer.pending += acks

    signal = mock.Mock(get=push_ahead_of_the_ack)
    world.use(signal=lambda: signal)
    assert outbox.next(2, 1) == [b"0", b"1"]


def test_a_push_consumer_that_is_suspended_while_its_acks_are_written_takes_nothing():
    world = InProcess()
    proxy = world.connect(mode="push", callback="IOR:")
    dispatcher = world.service.dispatcher(proxy.record.key)
    dispatcher.attach()
    push(world, ["a", "a"])
    dispatcher.outbox.next(1, 0)
    flush = world.engine.flush

    def flush_and_suspend():
        flush()
        world.engine.unlocked(world.change, proxy.suspend, True)

    with mock.patch.object(world.engine, "flush", flush_and_suspend):
        assert dispatcher.outbox.next(1, 0) == []
    assert proxy.record.suspended
