"""Clearing up after a subscription or channel, when writes fail or other work comes between."""

import pytest

from eventservice.core.channel.channel import PER_TURN
from eventservice.core.timers import NEVER
from eventservice.errors import Cause, Refused
from eventservice.store.memory import MemoryStore
from tests.in_process import InProcess, Worker


class Disk(MemoryStore):
    failing = full = False

    def write(self, rows, *, grows):
        if self.failing or (self.full and grows):
            raise Refused(Cause.WRITE_FAILED if self.failing else Cause.DISK_FULL)
        super().write(rows, grows=grows)


def numbered(count):
    return [b"%d" % each for each in range(count)]


def test_a_subscription_that_could_not_be_deleted_takes_no_later_event():
    world = InProcess(disk := Disk(), settings={"keep": 0})
    staying, leaving, supplier = world.connect(), world.connect(), world.supplier()
    world.disconnect(leaving)
    disk.failing = True
    world.advance(0.2)
    disk.failing = False
    world.push(supplier, b"event")
    world.restart()
    world.advance(5)
    assert world.pull(staying) == [b"event"]
    assert world.problems() == []


def test_an_ended_backlog_stays_on_disk_while_writes_fail():
    world = InProcess(disk := Disk(), settings={"edmax": 100_000})
    leaving = world.connect()
    world.push(world.supplier(), *numbered(5 * PER_TURN))
    queue = leaving.consumer.queue
    world.disconnect(leaving)
    disk.failing = True
    world.advance(10)
    assert len(queue.in_flight) <= PER_TURN
    disk.failing = False
    world.advance(10)
    assert world.channel.ledger.summary()["removed"] == 5 * PER_TURN


def test_a_removed_channel_leaves_no_work_behind():
    world = InProcess(settings={"edmax": 100_000})
    leaving = world.connect()
    world.push(world.supplier(), *numbered(3 * PER_TURN))
    world.disconnect(leaving)

    def remove():
        world.clients.subscriptions.drain()  # as its timer does while the removal is being written
        world.broker.remove_channels([world.channel])

    world.change(remove)
    world.advance(100)
    assert world.engine.run_timers() == NEVER


def test_the_store_opens_though_a_removed_channels_timer_was_waiting_for_the_turn():
    world = InProcess(disk := Disk(), ptp=True)
    world.advance(1)
    disk.full = True
    world.connect()
    disk.full = False
    with_turn = world.engine.with_turn

    def after_the_removal(fire):
        world.engine.with_turn = with_turn
        with_turn(world.broker.remove_channels, [world.channel])
        with_turn(fire)

    world.advance(4)
    world.engine.with_turn = after_the_removal
    world.advance(2)
    world.restart()
    assert not world.broker.channels


@pytest.mark.parametrize("persistent", [True, False])
def test_an_heir_of_two_subscriptions_gets_each_event_once(persistent):
    world = InProcess(persistent=persistent)
    gone = [world.connect(), world.connect()]
    world.push(world.supplier(), *numbered(3))
    heir = world.connect()
    for each in gone:
        world.change(world.clients.unsubscribe, each.own_subscription, "handed over", heir.record.id)
    world.advance(5)
    assert (world.pull(heir, 10), world.pull(heir, 10)) == (numbered(3), [])
    world.advance(5)
    ledger = world.channel.ledger.summary()
    assert (ledger["consumed"], ledger["queued"], ledger["dead"]) == (3, 0, 0)
    assert world.problems() == []


@pytest.mark.parametrize("where", ["postponed", "dead"])
def test_an_heir_is_not_handed_an_event_that_it_has_put_aside(where):
    world = InProcess(settings={"redeliver": 1})
    first, second = world.connect(), world.connect()
    world.push(world.supplier(), b"event")
    heir = Worker(world, "heir")
    to = heir.session.reader.record.id
    world.admin("reclaim", path="g/c", client_id=first.record.id, to=to)
    (held,) = heir.receive(1)
    heir.fail() if where == "dead" else heir.postpone(held, 60)
    world.admin("reclaim", path="g/c", client_id=second.record.id, to=to)
    world.advance(61)
    assert heir.drain() == ([] if where == "dead" else [b"event"])
    assert world.problems() == []
