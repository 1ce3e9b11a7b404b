"""Commands and links whose source changes while they work."""

from itertools import count
from unittest import mock

import pytest

from eventservice.core.event import PendingEvent
from eventservice.core.ledger import QUEUED
from eventservice.errors import Cause, Refused
from eventservice.service.operations import selection
from tests.in_process import NUMBERS, InProcess, Worker

PAYLOADS = [b"1", b"2", b"3", b"4"]


def busy_world(ptp):
    """A worker holds the second of two events, and two more are delayed."""
    world = InProcess(ptp=ptp, reader=NUMBERS)
    world.make("to", ptp=True)
    worker, events = Worker(world, "w"), list(map(PendingEvent, PAYLOADS))
    for event in events[2:]:
        event.due_rank = world.service.rank_after(1)
    world.publish(world.supplier(), events)
    first, second = worker.receive(2)
    world.change(lambda: worker.session.participant.release([first]))
    return world, worker, second


def run_with_a_change(world, step, change, verb, **arguments):
    """Make the change at this one of the command's pauses. Returns its outcome, and if it had so many."""
    steps = count()
    world.use(sleep=lambda _: next(steps) == step and change())
    outcome = world.admin(f"{verb}_events", path="g/c", **arguments)
    return outcome, next(steps) > step


@pytest.mark.parametrize("conditions", [{}, {"ids": [1, 2, 3, 4]}, {"where": "$ > 0"}], ids=str)
@pytest.mark.parametrize("ptp", [True, False])
@pytest.mark.parametrize("verb", ["copy", "move", "remove"])
def test_no_event_is_overlooked_because_it_comes_due_or_is_postponed(monkeypatch, verb, ptp, conditions):
    monkeypatch.setattr(selection, "PAGE", 1)
    for step in count():
        world, worker, held = busy_world(ptp)

        def change(world=world, worker=worker, held=held):
            worker.postpone(held, 1.5)
            world.advance(1.2)

        target = {} if verb == "remove" else {"to": "g/to"}
        outcome, changed = run_with_a_change(world, step, change, verb, **target, **conditions)
        done = outcome["removed" if verb == "remove" else "queued"]
        assert done + outcome["held"] == 4
        assert world.channel.ledger.counts[QUEUED] == (4 if verb == "copy" else outcome["held"])
        if verb == "copy":
            world.advance(2)
            assert sorted(Worker(world, "reader", "g/to").drain()) == PAYLOADS
        assert world.problems() == []
        if not changed:
            break


def during_next_write(world, action):
    """Run it when the rows can be read, and memory has yet to change."""
    write = world.store.write

    def write_and_act(rows, *, grows):
        world.store.write = write
        write(rows, grows=grows)
        action()

    world.store.write = write_and_act


def copy_during_a_write(world):
    """The outcome of a dry run that began just before the next write, once that has been made."""
    outcome = {}

    def copy():
        with mock.patch.object(world.engine, "flush"):
            outcome.update(world.admin("copy_events", path="g/c", to="g/to", dry_run=True))

    during_next_write(world, copy)
    return outcome


def test_a_copy_finds_an_event_whose_postponement_is_being_written():
    world, worker, held = busy_world(ptp=True)
    outcome = copy_during_a_write(world)
    worker.postpone(held, 60)
    assert outcome["queued"] == 4


def test_an_event_that_is_being_consumed_is_not_reported_as_damaged():
    world = InProcess(ptp=True, settings={"keep": 0})
    world.make("to", ptp=True)
    worker = Worker(world, "w")
    world.push(world.supplier(), bytes(5000))
    received = worker.receive(1)
    outcome = copy_during_a_write(world)
    worker.commit(received)
    assert (outcome["queued"], outcome["unreadable"]) == (0, 0)


def test_a_link_gets_no_room_from_a_channel_that_has_been_removed():
    world = InProcess(ptp=True, persistent=False)
    world.set_quota(10_000)
    far = world.supplier(world.make("to", ptp=True, persistent=False))
    link = world.push_consumer()
    world.push(world.supplier(), bytes(6000))
    link.outbox.next(1, 0)
    consumer, taken = link.outbox._consumer, link.outbox.taken
    world.change(world.broker.remove_channels, [world.channel])
    world.push(far, bytes(6000))
    with pytest.raises(Refused) as refusal:
        world.engine.run(link.link._forward, consumer, taken, far, [PendingEvent(bytes(6000))])
    assert refusal.value.cause is Cause.OVER_QUOTA
