"""Commits that are written in slices, with a crash or a failing disk at every step. Slices are made tiny."""

import tracemalloc

import pytest

from eventservice.core import schema
from eventservice.core.clients.session import SourceOptions, key_digest
from eventservice.core.event import PendingEvent
from eventservice.core.timers import RETRY_SECONDS
from eventservice.core.transaction import slices
from eventservice.errors import Cause, Damaged, Refused
from eventservice.filters import FilterInput
from eventservice.maintenance.repair import salvage
from eventservice.service.values import Request, Undelivered
from eventservice.store.memory import MemoryStore
from tests.in_process import InProcess, Worker

JOBS = [b"job %d" % number for number in range(12)]
RESULTS = [b"result %d" % number for number in range(10)]


@pytest.fixture(autouse=True)
def _tiny_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_WEIGHT", 4)
    monkeypatch.setattr(slices, "MAX_WEIGHT", 8)


class Disk(MemoryStore):
    def __init__(self, rows=()):
        super().__init__()
        super().write(dict(rows), grows=False)
        self.states = []  # what a crash after each write would leave
        self.refusal = lambda rows, grows: None
        self.kept_free = 0

    def rows(self, prefix=b""):
        return dict(self.scan(prefix, prefix + b"\xff", None))

    def set_aside(self, size):
        self.kept_free = size

    def write(self, rows, *, grows):
        if cause := self.refusal(rows, grows):
            raise Refused(cause)
        super().write(rows, grows=grows)
        self.states.append(self.rows())

    def fail_slices_after(self, count):
        """Only the writes that apply a slice fail, once this many have been made."""
        applied = []

        def refusal(rows, _):
            if any(key.startswith(schema.STORED_WORK) and row is None for key, row in rows.items()):
                applied.append(rows)
                return Cause.WRITE_FAILED if len(applied) > count else None

        self.refusal = refusal

    def mend(self):
        self.refusal = lambda rows, grows: None


class World(InProcess):
    """A worker takes jobs from g/c, and sends results to the two subscribers of g/out."""

    def __init__(self):
        super().__init__(Disk(), ptp=True)
        self.make("out")
        self.worker = Worker(self, "w")
        self.subscribers = [Worker(self, name, "g/out") for name in "ab"]
        self.push(self.supplier(), *JOBS)
        self.advance(1)
        self.store.states.clear()

    def work(self):
        """Commit number 1: it confirms eight jobs, rejects three, checkpoints one, and sends the results."""
        held = self.worker.receive(len(JOBS))
        rejected, checkpoint = {each.id: "bad" for each in held[8:11]}, (held[11].id, b"half way")
        self.worker.commit(held[:8], keyed(RESULTS), rejected=rejected, checkpoint=checkpoint)

    def repeat(self):
        """As after a lost reply. Returns how many events were skipped."""
        return self.worker.call("commit", Request(1), ())

    def restart_from(self, rows):
        self.store = Disk(rows)
        self.restart()
        self.change(self.broker.start_serving)

    def results(self):
        first, second = (each.drain() for each in self.subscribers)
        assert first == second
        return first

    def outcome(self):
        """Whether all of `work` has happened. Otherwise none of it has."""
        committed = self.broker.sessions.by_name["w"].record.committed == 1
        self.worker.call("rollback", None)
        left = self.worker.call("receive", 100, 0)
        found = left.payloads, list(left.checkpoints.values()), self.channel.dead_letters.length
        assert found == ((JOBS[11:], [b"half way"], 3) if committed else (JOBS, [], 0))
        assert self.results() == (RESULTS if committed else [])
        self.check_nothing_is_left()
        return committed

    def check_nothing_is_left(self):
        self.advance(RETRY_SECONDS * 2)
        assert self.problems() == []
        assert (self.store.rows(schema.STORED_WORK), self.store.kept_free, self.broker.disk.reserved) == (
            {},
            0,
            0,
        )


def keyed(payloads):
    return [("g/out", PendingEvent(each, key=key_digest(each.decode()))) for each in payloads]


def half_applied():
    """A world, and its rows at a moment when some of the results are queued."""
    world = World()
    world.work()
    ledger = world.broker.channel("g/out").keys.ledger
    return world, next(rows for rows in world.store.states if ledger in rows)


def stalled():
    world = World()
    world.store.fail_slices_after(6)
    world.work()
    assert 0 < world.broker.channel("g/out").ledger.accepted < len(RESULTS)
    return world


# ---- Crashes ----


def test_a_crash_after_any_write_leaves_all_or_nothing():
    world = World()
    world.work()
    world.advance(1)
    outcomes = []
    for rows in world.store.states:
        world.restart_from(rows)
        for again in [rows, *world.store.states]:  # and another crash, while the restart finishes it
            world.restart_from(again)
            world.subscribers = [Worker(world, name, "g/out") for name in "ab"]
            world.worker = Worker(world, "w")
            outcomes.append(world.outcome())
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) >= 10


@pytest.mark.parametrize("xid", [None, "x"], ids=["large", "prepared"])
def test_a_restart_keeps_the_room_that_a_stored_commit_needs_for_each_subscriber(xid):
    world = World()
    world.store.fail_slices_after(0)
    Worker(world, "sender", "").commit(sent=keyed(RESULTS), xid=xid)
    before = world.broker.disk.reserved, world.store.kept_free
    assert min(before) > 0
    world.store = Disk(world.store.rows())
    world.restart()
    assert (world.broker.disk.reserved, world.store.kept_free) == before


def test_a_command_on_a_crashed_store_sees_the_whole_commit():
    world, rows = half_applied()
    world.store = Disk(rows)
    world.restart()
    assert [each["queued"] for each in world.admin("channels")] == [1, len(RESULTS)]


# ---- A failing disk ----


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
def test_a_failure_of_any_write_leaves_all_or_nothing_and_the_caller_is_told_which(lasting):
    outcomes = set()
    for first in range(24):
        world, writes = World(), iter(range(-first, 1000))
        fails = (lambda number: number >= 0) if lasting else (lambda number: number == 0)
        world.store.refusal = lambda *_, f=fails, w=writes: f(next(w)) and Cause.WRITE_FAILED
        try:
            world.work()
            answer = True
        except Refused:
            answer = False
        world.store.mend()
        world.advance(RETRY_SECONDS)
        assert world.outcome() == answer
        outcomes.add(answer)
    assert outcomes == {False, True}


def test_a_stalled_commit_lets_nothing_into_its_channel_and_then_finishes():
    world = stalled()
    sender, other = Worker(world, "sender", ""), world.make("other", ptp=True)
    sender.commit(sent=keyed([b"prepared"]), xid="x")
    for overtake in (
        lambda: sender.commit(sent=keyed([b"later"])),
        lambda: world.finish("x", commit=True),
    ):
        world.advance(RETRY_SECONDS)
        with pytest.raises(Refused) as caught:
            overtake()
        assert caught.value.cause is Cause.WRITE_FAILED
    world.push(world.supplier(other), b"elsewhere")

    world.store.mend()
    world.advance(RETRY_SECONDS)
    assert world.finish("x", commit=True)
    assert world.results() == [*RESULTS, b"prepared"]
    world.check_nothing_is_left()


def test_nobody_subscribes_to_the_rest_of_a_stalled_commit():
    world = stalled()
    with pytest.raises(Refused) as caught:
        Worker(world, "late", "g/out")
    assert caught.value.cause is Cause.WRITE_FAILED
    world.store.mend()
    world.advance(RETRY_SECONDS)
    assert Worker(world, "late", "g/out").drain() == []
    assert world.outcome()


def test_nobody_subscribes_to_the_rest_of_a_commit_to_a_volatile_channel():
    world = InProcess(Disk(), persistent=False)
    early, supplier = world.connect(), world.supplier()
    world.store.refusal = lambda *_: world.channel.ledger.accepted and Cause.WRITE_FAILED
    world.push(supplier, *JOBS)
    world.store.mend()
    late = world.connect()
    world.advance(RETRY_SECONDS)
    assert (world.pull(early, 100), world.pull(late, 100)) == (JOBS, [])


def test_a_stalled_commits_channel_can_be_removed():
    world = stalled()
    world.change(world.broker.remove_channels, [world.broker.channel("g/out")])
    rows = world.store.rows()
    world.store.mend()
    world.check_nothing_is_left()
    world.restart_from(rows)
    world.check_nothing_is_left()


def test_the_code_set_stays_while_a_stalled_commit_has_events_in_it():
    world = InProcess(Disk(), ptp=True)
    world.store.fail_slices_after(0)
    world.push(world.supplier(), *JOBS)
    world.admin("change_settings", texts={"codeset": "ISO-8859-1"}, group="", channel="")
    world.restart()
    assert world.change(world.broker.start_serving) == "UTF-8"


def test_a_plain_pull_of_many_can_be_undone_whatever_the_disk_does_to_slices():
    class Reply:
        fit = staticmethod(len)

    world, reply = InProcess(Disk()), Reply()
    consumer = world.connect()
    world.push(world.supplier(), *JOBS)
    world.advance(1)
    world.store.fail_slices_after(1)
    assert world.pull(consumer, 100, reply) == JOBS
    reply.undo(Undelivered.ABANDONED)
    world.store.mend()
    world.advance(RETRY_SECONDS)
    assert world.pull(consumer, 100) == JOBS
    assert world.problems() == []


@pytest.mark.parametrize("fits", [True, False])
def test_a_nearly_full_disk_takes_it_in_one_piece_or_not_at_all(fits):
    world = World()

    def refusal(rows, grows):
        """Room for it once, at most. What a write deletes is free only after that write."""
        stored = len(world.store.rows(schema.STORED_WORK))
        is_slice = any(row for key, row in rows.items() if key.startswith(schema.STORED_WORK))
        return grows and (stored >= 7 if is_slice else stored or not fits) and Cause.DISK_FULL

    world.store.refusal = refusal
    if fits:
        world.work()
    else:
        with pytest.raises(Refused) as caught:
            world.work()
        assert caught.value.cause is Cause.DISK_FULL
    world.store.mend()
    assert world.outcome() == fits


# ---- Memory ----


class Reader:
    @staticmethod
    def filter_input(payload):
        return FilterInput(int(payload), False)


@pytest.mark.parametrize(
    ("fields", "constraint", "bytes_per_delivery"),
    [({"priority": 1}, "", 3), ({"expires_at": 2e9}, "", 3), ({}, "$ >= 0", 15)],
    ids=["priority", "timeout", "filter"],
)
def test_an_open_transaction_holds_little_for_each_subscriber(fields, constraint, bytes_per_delivery):
    world, count = InProcess(reader=Reader), 200
    for number in range(count):
        Worker(world, f"subscriber {number}", options=SourceOptions(constraint=constraint))
    sender = Worker(world, "sender", "")
    events = [("g/c", PendingEvent(b"%d" % number, **fields)) for number in range(count)]
    sender.call("send", events[:1])  # which makes the router
    tracemalloc.start()
    try:
        sender.call("send", events[1:])
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert used < bytes_per_delivery * count * count
    assert {len(event.targets) for _, event in events} == {count}


# ---- Keys ----


def test_known_keys_are_counted_across_slices_and_for_a_repeat_after_any_crash():
    world = World()
    Worker(world, "earlier", "").commit(sent=keyed(RESULTS[::4]))
    world.store.states.clear()
    assert world.worker.call("commit", Request(1), keyed(RESULTS + RESULTS[1:3])) == 5
    assert world.repeat() == 5
    counts = []
    for rows in world.store.states:
        world.restart_from(rows)
        if world.broker.sessions.by_name["w"].record.committed:
            counts.append(world.repeat())
            assert world.broker.channel("g/out").ledger.accepted == len(RESULTS)
    assert len(counts) > 3
    assert set(counts) == {5}


def test_a_commit_to_a_volatile_and_a_persistent_channel_reaches_both_or_neither():
    world = World()
    volatile, sender = world.make("volatile", ptp=True, persistent=False), Worker(world, "sender", "")

    def send():
        sender.commit(sent=[("g/volatile", PendingEvent(each)) for each in JOBS] + keyed(RESULTS))

    world.store.refusal = lambda rows, _: (
        any(key.startswith(schema.SESSIONS) for key in rows) and Cause.WRITE_FAILED
    )
    with pytest.raises(Refused):
        send()
    assert (volatile.ledger.accepted, volatile.room.reserved, world.results()) == (0, 0, [])
    world.store.mend()
    send()
    assert (Worker(world, "v", "g/volatile").drain(), world.results()) == (JOBS, RESULTS)
    world.check_nothing_is_left()


# ---- Damage ----


def salvaged(world, rows, damaged):
    """The losses of the service as a whole."""
    store = Disk()
    _, losses = salvage((rows | {damaged: Damaged(rows[damaged])}).items(), store)
    world.restart_from(store.rows())
    return losses[""]


def test_salvage_keeps_a_commit_whose_decision_is_damaged():
    world, rows = half_applied()
    losses = salvaged(world, rows, min(key for key in rows if key.startswith(schema.STORED_WORK)))
    (xid,) = world.broker.stored.by_xid  # an operator has to say how it ended
    assert any(xid in line for line in losses) and world.finish(xid, commit=True)
    assert world.outcome()


def test_salvage_says_that_a_damaged_slice_was_committed():
    world, rows = half_applied()
    losses = salvaged(world, rows, max(key for key in rows if key.startswith(schema.STORED_WORK)))
    assert any("large commit" in line for line in losses)
    assert world.results() == RESULTS[:-2]
    world.check_nothing_is_left()
