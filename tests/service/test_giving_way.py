"""An absent subscriber is reclaimed only for a push that this can help."""

from dataclasses import replace

import pytest

from eventservice.errors import Refused
from tests.in_process import InProcess

EVENT = bytes(1000)


@pytest.fixture
def world():
    """g/c is nearly at its quota, because of `absent`."""
    world = InProcess(settings={"quota": 100_000, "edsize": 20_000, "contime": 10})
    world.absent, world.pusher = world.connect(), world.supplier()
    world.push(world.pusher, *[EVENT] * 85)
    world.advance(11)
    return world


def test_it_is_reclaimed_for_a_push_that_lacks_room(world):
    with pytest.raises(Refused):  # what it leaves is dead letters
        world.push(world.pusher, *[EVENT] * 10)
    assert not world.channel.queues


@pytest.mark.parametrize("payloads", [[bytes(30_000)], [EVENT] * 100], ids=["edsize", "quota"])
def test_it_is_kept_if_the_push_could_never_fit(world, payloads):
    with pytest.raises(Refused):
        world.push(world.pusher, *payloads)
    assert world.pull(world.absent) == [EVENT]


def test_it_is_kept_if_the_channel_is_blocked(world):
    world.change(world.broker.configure, channels=[replace(world.channel.record, blocked=True)])
    with pytest.raises(Refused):
        world.push(world.pusher, *[EVENT] * 10)
    assert world.pull(world.absent) == [EVENT]


def test_it_is_kept_by_a_dry_run(world):
    source = world.make("source", ptp=True)
    world.push(world.supplier(source), *[EVENT] * 10)
    assert world.admin("copy_events", path="g/source", to="g/c", dry_run=True)["queued"] == 10
    assert world.pull(world.absent) == [EVENT]
