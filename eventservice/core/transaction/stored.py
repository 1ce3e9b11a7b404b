"""Work that is stored before it is applied: that of a prepared transaction, and of a large commit.

1. If it is large, each slice is stored as a row of its own, so that other channels do not wait for all of it.
2. Its head is stored. Whatever could refuse it is checked in that write. It then keeps the room of the events
   that it publishes, and those that it ends stay in flight; loading restores both.
3. A prepared one waits here for its outcome. Small work is in its head, and is applied in one write.
4. Once its head says that it is decided, each slice is applied, by a write that also deletes its row.

During step 4, other events for its channels wait, and so do changes of subscriptions. So its events stay
together, and a subscriber gets all of them or none. If a write of step 4 fails, the work is *stalled* until
a retry succeeds, and those are refused instead.
"""

import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Change, Commit, Runtime, Work
from eventservice.core.records import Heuristic
from eventservice.core.schema import HEURISTICS, STORED_WORK, Rows, u32
from eventservice.core.subscription.backoff import Failure
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.timers import NEVER, RETRY_SECONDS, Timer
from eventservice.core.transaction import slices
from eventservice.core.transaction.slices import Decoder, encode, room_for
from eventservice.core.transaction.transaction import (
    COMMITTED,
    MAX_UNCOMMITTED_BYTES,
    PREPARED,
    ROLLED_BACK,
    Transaction,
)
from eventservice.errors import Cause, Refused

MAX_XID_BYTES = 300
MAX_PREPARED = 100_000
XA = "xa:"  # begins the id of a client that will ask for an operator's decision, and forget it
HEAD_KEY_SIZE = len(STORED_WORK) + 16

# Yields the commits to write, one after another. None waits for a retry.
Steps = Generator[Commit | None, None, None]


class Preparer(NamedTuple):
    label: str = ""
    token: str = ""  # this and the next three are a session's
    name: str = ""
    epoch: int = 0
    number: int = 0
    source: int = 0  # a local transaction's channel, which lists it even if it holds nothing there
    target: int = 0
    coordinator: Sequence[Any] = ()  # of a global transaction

    def heuristic(self, xid: str, committed: bool, wall: float) -> Rows:
        """The record of a decision that was taken for it, if it will ask."""
        row = Heuristic(xid, committed, wall, self.name, self.coordinator).encode()
        return {HEURISTICS + xid.encode(): row} if self.coordinator or xid.startswith(XA) else {}


class StoredWork:
    def __init__(
        self, work: Work, by: Preparer, xid: str = "", prepared_at: float = 0, key: bytes = b""
    ) -> None:
        self.work = work
        self.by = by
        self.xid = xid  # empty for a large commit
        self.prepared_at = prepared_at
        self.key = key or STORED_WORK + secrets.token_hex(8).encode()  # of its head; its slices' start so
        self.slices: list[tuple[Change, Rows]] = []  # each with the deletion of its row, if it has one
        self.needs_consumer = False
        self.consumers: list[Consumer] = []  # that took what it ends; not known after a restart
        self.transaction: Transaction | None = None  # nor is this
        self.has_head = self.is_prepared = False
        self.decision: Commit | None = None  # the step after which its slices are applied
        self.writing: Commit | None = None  # what the caller who is storing or finishing it waits for
        self.error: Exception | None = None  # of a slice that is waiting to be written again
        self.size = self.room = 0  # bytes of its rows, and set aside for it in the store
        self.warned = False

    @property
    def sources(self) -> set[int]:
        return {self.by.source, *(change.channel for change in self.work if not change.events)} - {0}

    @property
    def targets(self) -> set[int]:
        return {self.by.target, *(change.channel for change in self.work if change.events)} - {0}

    def head(self, *, decided: bool) -> Rows:
        work = self.work
        if self.slices:  # which have all but the checkpoints; a decision's write applies those
            work = tuple(
                Change(e.channel, checkpoint=e.checkpoint) for e in work if e.checkpoint and not decided
            )
        fields = {"xid": self.xid, "by": self.by, "prepared_at": self.prepared_at, "decided": decided}
        return {self.key: encode(work, needs_consumer=self.needs_consumer, **fields)}

    def deletions(self) -> Rows:
        return dict.fromkeys([self.key, *(key for _, rows in self.slices for key in rows)])


class Sessions(Protocol):
    """What stored work has to tell the session that it came from."""

    def undoing(self, by: Preparer) -> Rows: ...

    def finished(self, stored: StoredWork, *, committed: bool, made_dead_letter: bool = False) -> None: ...


class Writes(Protocol):
    def enqueue(self, commit: Commit, *, awaited: bool = False) -> None: ...

    def fail(self, commit: Commit, error: Exception) -> None: ...


class StoredWorks:
    def __init__(
        self,
        channels: Mapping[int, Channel],
        sessions: Sessions,
        runtime: Runtime,
        committer: Writes,
        set_aside: Callable[[int], None],
    ) -> None:
        self._channels = channels
        self._sessions = sessions
        self._runtime = runtime
        self._committer = committer
        self._set_aside = set_aside
        self.by_xid: dict[str, StoredWork] = {}
        self.running: dict[StoredWork, Steps] = {}  # those that are being written in steps
        self.applying: dict[StoredWork, set[int]] = {}  # those in step 4, with their target channels
        self._by_step: dict[Commit, StoredWork] = {}
        self._size = self._room = 0
        self._warn_after = 0.0
        self._timer = Timer(runtime.timers, self._warn)

    def configure(self, warn_after: float) -> None:
        self._warn_after = warn_after
        self._timer.stop()
        if self.by_xid:
            self._timer.start_in(0)

    def channels_of(self, stored: StoredWork) -> list[Channel]:
        return list(
            filter(None, map(self._channels.get, (*stored.sources, *stored.targets - stored.sources)))
        )

    # ---- Storing. Each of these finishes its caller's commit, which is not written itself. ----

    def check(self, xid: str) -> None:
        """Call this before the transaction that is to be prepared is ended."""
        if not (xid.isprintable() and 0 < len(xid.encode()) <= MAX_XID_BYTES) or xid in self.by_xid:
            raise Refused(Cause.BAD_ARGUMENT)
        if len(self.by_xid) >= MAX_PREPARED or self._size > MAX_UNCOMMITTED_BYTES:
            raise Refused(Cause.TOO_MUCH_UNCOMMITTED)

    def prepare(self, xid: str, whole: Commit, by: Preparer, transaction: Transaction | None) -> None:
        stored = self.by_xid[xid] = StoredWork(whole.work, by, xid, self._runtime.wall())
        if transaction:
            stored.transaction, whole.on_done = transaction, None
            stored.consumers = [party.consumer for party in transaction.parties if party.consumer]
        self._hold(stored, 1)
        self._run(stored, self._store(stored, whole))

    def commit_in_slices(self, whole: Commit) -> None:
        step = whole.session
        stored = StoredWork(
            whole.work, Preparer(token=step.token, number=step.number) if step else Preparer()
        )
        self._run(stored, self._store(stored, whole))

    def _store(self, stored: StoredWork, whole: Commit) -> Steps:
        stored.writing, stored.needs_consumer = whole, whole.needs_consumer
        self._keep_room(stored, room_for(whole.work))
        if slices.weight_of(whole.work) > slices.MAX_WEIGHT and not (yield from self._store_slices(stored)):
            # A nearly full disk may still take it in one piece, or else will refuse it.
            rows = stored.deletions()
            yield (step := Commit.of_records(rows))  # first, since it may need their room
            stored.slices = []
            if step.error:
                self._run(StoredWork((), Preparer()), _delete(rows))
            if not stored.xid:
                stored.writing = None
                self._committer.enqueue(whole)
                return
        step = self._head_step(stored, decided=not stored.xid)
        step.checks, step.needs_consumer = whole.work, whole.needs_consumer
        step.session, whole.session = whole.session, None
        yield step
        whole.skipped = step.skipped
        if step.error:
            yield from self._refused(stored, whole, step.error)
        elif stored.xid:
            self._prepared(stored)
            self._answer(stored)
        else:
            yield from self._apply(stored)

    def _store_slices(self, stored: StoredWork) -> Generator[Commit, None, bool]:
        for part in slices.slices_of(stored.work):
            channel, key = self._channels.get(part.channel), stored.key + u32(len(stored.slices))
            is_durable = channel and (channel.persistent or (stored.xid and part.events))
            stored.slices.append((part, {key: None} if is_durable else {}))
            if is_durable:
                self._count(stored, len(row := encode((part,))))
                yield (step := Commit.of_records({key: row}, grows=bool(part.events)))
                if step.error:
                    return False
        return True

    def _head_step(self, stored: StoredWork, *, decided: bool) -> Commit:
        kept = (Change(each.channel, checkpoint=each.checkpoint) for each in stored.work if each.checkpoint)
        step = Commit(*kept) if decided else Commit()
        stored.decision = step if decided else None
        stored.has_head = bool(stored.xid) or any(rows for _, rows in stored.slices)
        if stored.has_head:
            step.records = stored.head(decided=decided) | ((stored.writing and stored.writing.records) or {})
        if not decided:
            step.grows = any(change.events for change in stored.work)
            self._count(stored, len(step.records[stored.key] or b"") if step.records else 0)
        return step

    def _refused(self, stored: StoredWork, whole: Commit, error: Exception) -> Steps:
        if not stored.xid:  # the head's failure has given its checkpoints back
            whole.work = tuple(replace(change, checkpoint=None) for change in whole.work)
        self._end(stored, committed=False)
        stored.writing = None
        self._committer.fail(whole, error)
        yield from _delete(stored.deletions() if stored.slices else {})

    def _prepared(self, stored: StoredWork) -> None:
        stored.is_prepared = True
        if stored.transaction:
            stored.transaction.state = PREPARED
        if self._timer.due == NEVER:  # else it is set for an older one
            self._timer.start_at_wall(stored.prepared_at + self._warn_after)

    # ---- Finishing. Each returns a commit to wait for. If that fails, the work stays prepared. ----

    def commit(self, stored: StoredWork, rows: Rows) -> Commit:
        """The `rows` are written with the decision."""
        whole = stored.writing = Commit.of_records(rows)
        self._run(stored, self._commit(stored, whole))
        return whole

    def _commit(self, stored: StoredWork, whole: Commit) -> Steps:
        step = self._head_step(stored, decided=True) if stored.slices else Commit(*stored.work)
        step.records = step.records or {stored.key: None, **(whole.records or {})}
        step.decided, step.needs_consumer = True, stored.needs_consumer
        yield step
        whole.error = step.error
        if not step.error:
            self._end(stored, committed=True)
            self._sessions.finished(stored, committed=True)
            for consumer in stored.consumers if any(change.held for change in stored.work) else ():
                consumer.backoff.succeeded()
        if stored.slices and not step.error:
            yield from self._apply(stored)
        self._answer(stored)

    def rollback(self, stored: StoredWork, failure: Failure | None, rows: Rows) -> Commit:
        whole = stored.writing = Commit()
        self._run(stored, self._rollback(stored, whole, failure, rows))
        return whole

    def _rollback(self, stored: StoredWork, whole: Commit, failure: Failure | None, rows: Rows) -> Steps:
        yield (step := Commit.of_records(stored.deletions() | self._sessions.undoing(stored.by) | rows))
        whole.error = step.error
        if not step.error:
            self._end(stored, committed=False)
            died = sum(self._give_back(change, stored.consumers, failure) for change in stored.work) > 0
            self._sessions.finished(stored, committed=False, made_dead_letter=died)
        self._answer(stored)

    def _give_back(self, change: Change, consumers: list[Consumer], failure: Failure | None) -> bool:
        if channel := self._channels.get(change.channel):
            channel.room.release(change.events)
        held = sorted((each for _, listed in change.held for each in listed), key=lambda each: each.key)
        if not held:
            return False
        queue = change.held[0][0]
        if consumer := next((each for each in consumers if each.queue is queue), None):
            return consumer.requeue(held, failure)
        queue.requeue(held)
        return False

    def _apply(self, stored: StoredWork) -> Steps:
        self.applying[stored] = stored.targets
        for part, rows in stored.slices:
            while True:
                step = Commit(part)
                step.records, step.decided, step.needs_consumer = rows, True, stored.needs_consumer
                step.counts_for = stored.by.token, stored.by.number
                yield step
                stored.error = step.error
                if not step.error:
                    break
                self._answer(stored)  # it has committed, and must not hold its caller up for ever
                yield None
            if stored.writing:
                stored.writing.skipped += step.skipped
            self._keep_room(stored, -min(room_for((part,)), stored.room))
        del self.applying[stored]
        self._answer(stored)
        yield from _delete({stored.key: None} if stored.has_head else {})

    def _answer(self, stored: StoredWork) -> None:
        whole, stored.writing = stored.writing, None
        if whole:
            whole.finish()

    def _end(self, stored: StoredWork, *, committed: bool) -> None:
        """It is no longer prepared, or will never be."""
        if stored.xid:
            del self.by_xid[stored.xid]
            self._hold(stored, -1)
            stored.is_prepared = False
            if stored.transaction:
                stored.transaction.finish(COMMITTED if committed else ROLLED_BACK)

    # ---- What it keeps ----

    def _hold(self, stored: StoredWork, count: int) -> None:
        for change in stored.work:
            for queue, _ in change.held:
                queue.prepared += count

    def _count(self, stored: StoredWork, size: int) -> None:
        stored.size += size
        self._size += size

    def _keep_room(self, stored: StoredWork, size: int) -> None:
        """Applying it writes its events again, before the store can reuse the space of its rows."""
        if size:
            stored.room += size
            self._room += size
            self._set_aside(self._room)

    def _warn(self) -> None:
        for stored in self.by_xid.values():
            if (due := stored.prepared_at + self._warn_after) > self._runtime.wall():
                self._timer.start_at_wall(due)
            elif not stored.warned:
                stored.warned = True
                log.warning(
                    "in_doubt", xid=stored.xid, client=stored.by.label,
                    cure="restart its worker or transaction manager, or see: estran list",
                )  # fmt: skip

    def load(self, rows: Mapping[bytes, bytes]) -> None:
        """All of their rows, in order, once the queues have been loaded. Slices with no head are deleted."""
        found: dict[bytes, StoredWork] = {}
        decided, undecided = [], Rows()
        for key, row in rows.items():
            if len(key) == HEAD_KEY_SIZE:
                head = (decoded := Decoder(row, self._channels)).head
                found[key] = StoredWork((), Preparer(*head["by"]), head["xid"], head["prepared_at"], key)
                found[key].needs_consumer, found[key].has_head = head["needs_consumer"], True
                decided += [key] if head["decided"] else []
            elif key[:HEAD_KEY_SIZE] in found:
                work = (decoded := Decoder(row, self._channels)).work
                found[key[:HEAD_KEY_SIZE]].slices.append((work[0] if work else Change(0), {key: None}))
            else:
                undecided[key] = None
                continue
            stored = found[key[:HEAD_KEY_SIZE]]
            stored.work += decoded.work
            self._count(stored, len(row))
            self._keep_room(stored, room_for(decoded.work))
        self._run(StoredWork((), Preparer()), _delete(undecided))
        for key, stored in found.items():
            if key in decided:
                self._run(stored, self._apply(stored))
            else:
                self.by_xid[stored.xid] = stored
                self._hold(stored, 1)
                self._prepared(stored)

    # ---- For the committer ----

    def deciding(self, commit: Commit) -> StoredWork | None:
        stored = self._by_step.get(commit)
        return stored if stored and stored.decision is commit else None

    def in_the_way(self, commit: Commit) -> StoredWork | None:
        """The one whose events must be queued before this commit's."""
        targets = {each.channel for each in (self.deciding(commit) or commit).work if each.events}
        for stored, channels in self.applying.items():
            if not channels.isdisjoint(targets):
                return None if self._by_step.get(commit) is stored else stored
        return None

    def stall_in_the_way(self, commit: Commit) -> Exception | None:
        """The error of a stalled one whose events this would overtake, or give to other subscribers."""
        if (first := self.in_the_way(commit)) and first.error:
            return first.error
        for stored, channels in self.applying.items():
            for channel in filter(None, map(self._channels.get, channels)) if stored.error else ():
                written = (key for key, row in (commit.records or {}).items() if row)
                if not channel.record.ptp and any(key.startswith(channel.keys.clients) for key in written):
                    return stored.error
        return None

    @property
    def unanswered(self) -> list[Commit]:
        return [stored.writing for stored in self.running if stored.writing]

    @property
    def has_slices(self) -> bool:
        return any(stored.slices for stored in self.running)

    @property
    def is_applying(self) -> bool:
        return any(not stored.error for stored in self.applying)

    def abandon(self, error: Exception) -> None:
        """The store has to be loaded again, which will finish those that are decided."""
        for stored in self.running:
            if stored.writing:
                stored.writing.error, stored.writing.done = None if stored in self.applying else error, True
        self.running.clear()
        self.applying.clear()

    # ---- Running the steps ----

    def _run(self, stored: StoredWork, steps: Steps) -> None:
        self.running[stored] = steps
        self._advance(stored)

    def _advance(self, stored: StoredWork, last: Commit | None = None) -> None:
        if last:
            del self._by_step[last]
        if stored not in self.running:
            return
        try:
            step = next(self.running[stored])
        except StopIteration:
            del self.running[stored]
            if not stored.is_prepared:
                self._keep_room(stored, -stored.room)
                self._count(stored, -stored.size)
            return
        if step:
            self._by_step[step], step.on_done = stored, partial(self._advance, stored)
            self._committer.enqueue(step, awaited=bool(stored.writing))
        else:
            Timer(self._runtime.timers, partial(self._advance, stored)).start_in(RETRY_SECONDS)


def _delete(rows: Rows) -> Steps:
    while rows:
        yield (step := Commit.of_records(rows))
        if not step.error:
            return
        yield None
