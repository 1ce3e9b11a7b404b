"""A subscription with `since` on a busy channel."""

from unittest import mock

import pytest

from eventservice.core.subscription.fill import ENTRIES_PER_STEP
from eventservice.errors import Cause, CommandError, Refused
from tests.in_process import InProcess


def test_newer_events_do_not_keep_a_subscription_from_getting_the_older_ones():
    world = InProcess(settings={"edmax": 2000, "chkcon": "no"})
    supplier, payloads = world.supplier(), [b"%d" % each for each in range(4100)]
    for start in range(0, 3000, 500):
        world.push(supplier, *payloads[start : start + 500])
    subscription = world.admin("add_subscription", path="g/c", name="late", since=1)["id"]
    consumer, got = world.connect(subscription=subscription), []
    for start in range(3000, 4100, 100):
        got += world.pull(consumer, 100)
        world.push(supplier, *payloads[start : start + 100])
    for _ in range(100):
        got += world.pull(consumer, 100)
        world.advance(0.2)
        assert world.channel.ledger.summary()["queued"] <= 1100 + 2 * ENTRIES_PER_STEP
    assert got == payloads


def test_a_backlog_is_not_handed_to_a_subscription_that_will_get_it_from_history():
    world = InProcess(settings={"edmax": 1000})
    gone, payloads = world.connect(), [b"%d" % each for each in range(1000)]
    world.push(world.supplier(), *payloads)
    heir = world.admin("add_subscription", path="g/c", name="late", since=1)["id"]
    with pytest.raises(CommandError, match="still getting events from history"):
        world.admin("reclaim", path="g/c", client_id=gone.record.id, to=heir)


def test_it_tells_of_history_that_gave_way_to_its_own_record():
    world = InProcess(settings={"chkcon": "no"})
    world.push(world.supplier(), b"old")
    outcomes = [Refused(Cause.DISK_FULL), *[mock.DEFAULT] * 9]
    with mock.patch.object(world.store, "write", wraps=world.store.write, side_effect=outcomes):
        added = world.admin("add_subscription", path="g/c", name="late", since=1)
    world.restart()
    assert world.pull(world.connect(subscription=added["id"])) == []
    assert added["complete_since"] == world.admin("subscriptions")[0]["complete_since"] == world.wall()


def test_history_is_not_trimmed_under_it():
    world = InProcess(settings={"edmax": 1000, "chkcon": "no", "keep": 60})
    supplier, payloads = world.supplier(), [b"%d" % each for each in range(1500)]
    for start in range(0, 1500, 500):
        world.push(supplier, *payloads[start : start + 500])
    subscription = world.admin("add_subscription", path="g/c", name="late", since=1)["id"]
    world.advance(120)  # it has no room for all of them
    consumer, got = world.connect(subscription=subscription), []
    for _ in range(30):
        got += world.pull(consumer, 100)
        world.advance(0.2)
    assert got == payloads
