"""Each row of a channel in turn is damaged, or vanishes. Nothing is delivered wrong, or lost unnoticed."""

import pytest

from eventservice.core.channel.channel import Channel
from eventservice.core.clients.session import SourceOptions
from eventservice.core.event import PendingEvent
from eventservice.core.schema import BULK, CHANNELS, u32, u64
from eventservice.errors import CommandError, Damaged
from eventservice.maintenance.repair import salvage
from eventservice.store.memory import MemoryStore
from tests.in_process import InProcess, Worker

NAMES = "first", "second"
CHANGES = pytest.mark.parametrize("change", [Damaged, lambda _: None], ids=["damaged", "vanished"])
EVENTS = [b"event %d" % number + b"." * 2000 * (number == 5) for number in range(1, 9)]


def rows_of(store):
    return dict(store.scan(b"", b"\xff", 10**9))


def load(world, rows):
    world.store = MemoryStore()
    world.store.write(rows, grows=True)
    world.restart()


@pytest.fixture
def reports(monkeypatch):
    found = []
    monkeypatch.setattr(Channel, "report_damage", lambda _, what, **__: found.append(what))
    return found


def busy_world(ptp):
    """It has spans, rows, an index, a payload, tallies, notes and a delayed event."""
    world = InProcess(ptp=ptp)
    first, second = (Worker(world, name) for name in NAMES)
    supplier = world.supplier()
    world.push(supplier, *EVENTS)
    taken = first.receive(4)
    first.commit([taken[0], taken[2]])
    world.restart()
    if not ptp:
        second.commit(second.receive(1))
    world.push(supplier, b"urgent", priority=5)
    delayed = PendingEvent(b"delayed")
    delayed.due_rank = 1
    world.service.proxies.push(world.caller, supplier.record.key, [delayed])
    world.advance(1)
    assert world.problems() == []
    return world


def drained(world):
    found = {(name, payload) for name in NAMES for payload in Worker(world, name).drain()}
    world.advance(1)
    return found


@CHANGES
@pytest.mark.parametrize("ptp", [True, False], ids=["ptp", "multicast"])
def test_every_loss_is_noticed_and_salvage_leaves_a_sound_store(ptp, change, reports):
    world = busy_world(ptp)
    rows = rows_of(world.store)
    expected = drained(world)
    counts = CHANNELS + u32(1) + b"g", CHANNELS + u32(1) + b"u", CHANNELS + u32(1) + b"y"
    keys = [key for key in rows if key.startswith((BULK, *counts))]
    assert {key[5:6] for key in keys} >= {bytes([each]) for each in b"dehilmv" + b"n" * (not ptp)}
    for key in keys:
        harmed = rows | {key: change(rows[key])}
        try:
            load(world, harmed)
        except CommandError as error:
            assert key.startswith(counts) and "--salvage" in str(error), key
        else:
            assert world.problems(), key
            found = drained(world)
            assert found <= expected and len(expected - found) <= world.channel.dead_letters.length, key
            world.restart()

        _, losses = salvage(
            ((k, row) for k, row in harmed.items() if row is not None), store := MemoryStore()
        )
        load(world, rows_of(store))
        assert world.problems() == [], key
        found = drained(world)
        assert losses or found == expected, key
        lost = {payload for _, payload in expected - found}
        assert len(lost) <= (key[5:6] in b"delm"), key
        assert {payload for _, payload in found} <= {*EVENTS, b"urgent", b"delayed"}, key
        assert world.problems() == [], key


@CHANGES
@pytest.mark.parametrize("lost", [2, 8])
def test_a_fill_and_a_replay_tell_of_an_entry_that_history_has_lost(change, lost, reports):
    world = InProcess()
    reader = Worker(world, "reader")
    world.push(world.supplier(), *EVENTS)
    assert reader.drain() == EVENTS
    rows, key = rows_of(world.store), BULK + u32(1) + b"l" + u64(lost)
    load(world, rows | {key: change(rows[key])})
    rest = EVENTS[: lost - 1] + EVENTS[lost:]

    late = Worker(world, "late", options=SourceOptions(since=1))
    world.advance(1)
    assert (late.drain(), reports) == (rest, ["history"])
    assert world.admin("replay_events", path="g/c", name="reader")["gap"]
    assert reader.drain() == rest


@CHANGES
def test_a_fill_tells_of_a_delayed_event_that_has_lost_its_mark(change, reports):
    world = busy_world(ptp=False)
    rows = rows_of(world.store)
    key = max(each for each in rows if each.startswith(BULK + u32(1) + b"m"))
    load(world, rows | {key: change(rows[key])})
    late = Worker(world, "late", options=SourceOptions(since=1))
    world.advance(1)
    assert (late.drain(), reports) == ([*EVENTS, b"urgent"], ["history"])
