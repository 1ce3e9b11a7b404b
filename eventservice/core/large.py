"""Large commits. One is written a slice at a time, so that other channels do not wait for all of it.

1. Each slice is stored as a row of its own.
2. One small write decides the commit. It can then no longer fail, and a restart finishes it.
3. Each slice is applied, by a write that also deletes its row.

During step 3, other events for its channels wait, and so do changes of subscriptions. So its events stay
together, and a subscriber gets all of them or none. If a write of step 3 fails, the commit is *stalled* until
a retry succeeds, and those are refused instead.
"""

import json
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter

from eventservice.core.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import CONSUMED
from eventservice.core.prepared import decode_work, encode_work, room_for
from eventservice.core.schema import DEAD_LETTERS, LARGE, Rows, u32
from eventservice.core.sessions import Sessions
from eventservice.core.timers import RETRY_SECONDS, Timer, Timers

# Weights count deliveries, each about 5 µs of work.
SLICE_WEIGHT, MAX_WEIGHT = 1000, 3000
MOVE_WEIGHT = 4
BYTES_PER_WEIGHT = 4096
DECISION_KEY_SIZE = len(LARGE) + 16
NO_SESSION = ("", 0)

_charge, _targets = attrgetter("charge"), attrgetter("targets")

# Yields the commits to write, one after another. None waits for a retry.
Steps = Generator[Commit | None, None, None]


def weight_of(commit: Commit) -> int:
    weight = len(commit.updates)
    for _, deliveries, _ in commit.acks:
        weight += len(deliveries)
    for move in commit.moves:
        weight += MOVE_WEIGHT * len(move.deliveries)
    for events in commit.publishes.values():
        # A lone event cannot be divided.
        weight += min(len(events[0].targets), SLICE_WEIGHT) if len(events) == 1 else _weight_of_events(events)
    return weight


def _weight_of_events(events: Sequence[PendingEvent]) -> int:
    deliveries = sum(map(len, map(_targets, events)))
    return max(deliveries, len(events)) + sum(map(_charge, events)) // BYTES_PER_WEIGHT


def slices_of(whole: Commit) -> Iterator[Commit]:
    """What it ends comes first, since what it publishes may be counting on that room."""

    def new(**parts: object) -> Commit:
        part = Commit({}, 0 if "publishes" in parts else whole.source)
        vars(part).update(parts, actor=whole.actor, needs_consumer=whole.needs_consumer)
        return part

    for at in range(0, len(whole.updates), SLICE_WEIGHT):
        yield new(updates=whole.updates[at : at + SLICE_WEIGHT])
    for queue, deliveries, outcome in whole.acks:
        for at in range(0, len(deliveries), SLICE_WEIGHT):
            yield new(acks=[(queue, deliveries[at : at + SLICE_WEIGHT], outcome)])
    count = max(SLICE_WEIGHT // MOVE_WEIGHT, 1)
    for move in whole.moves:
        for at in range(0, len(move.deliveries), count):
            yield new(moves=[move._replace(deliveries=move.deliveries[at : at + count])])
    for channel_id, events in whole.publishes.items():
        start, weight = 0, 0
        for end, event in enumerate(events, 1):
            weight += (len(event.targets) or 1) + event.charge // BYTES_PER_WEIGHT
            if weight >= SLICE_WEIGHT or end == len(events):
                yield new(publishes={channel_id: events[start:end]})
                start, weight = end, 0


def is_divisible(commit: Commit) -> bool:
    """Whether `slices_of` covers all that it does to its channels, but for a checkpoint."""
    others = (
        commit.records,
        commit.bequests,
        commit.erased,
        commit.restores,
        commit.expired_keys,
        commit.trimmed,
    )
    return not (commit.xid or commit.in_one_piece or any(others))


def is_transaction(commit: Commit) -> bool:
    """Whether it only does what a client's transaction can, which is what `encode_work` can store."""
    return (
        not commit.updates
        and all(outcome == CONSUMED for _, _, outcome in commit.acks)
        and all(move.target.id == DEAD_LETTERS for move in commit.moves)
    )


class LargeCommit:
    steps: Steps

    def __init__(self, whole: Commit, key: bytes) -> None:
        self.whole = whole  # what its caller waits for; it is not written itself
        self.key = key  # of its decision's row, and the start of its slices'
        self.session = (whole.session.token, whole.session.number) if whole.session else NO_SESSION
        self.targets = set(whole.publishes)
        self.decision: Commit | None = None
        self.decided = False
        self.error: Exception | None = None  # of a slice that is waiting to be written again
        self.rows_left: Rows = {}  # the deletion of its decision's row
        self.room = 0  # that is set aside for it in the store


class LargeCommits:
    def __init__(
        self,
        channels: Mapping[int, Channel],
        sessions: Sessions,
        timers: Timers,
        enqueue: Callable[[Commit], None],
        fail: Callable[[Commit, Exception], None],
        set_aside: Callable[[int], None],
    ) -> None:
        """`enqueue` has a commit written as it is. `set_aside` adds to the room that the store keeps."""
        self._channels = channels
        self._sessions = sessions
        self._timers = timers
        self._enqueue = enqueue
        self._fail = fail
        self._set_aside = set_aside
        self.all: list[LargeCommit] = []
        self._by_step: dict[Commit, LargeCommit] = {}

    def start(self, whole: Commit) -> None:
        large = LargeCommit(whole, LARGE + secrets.token_hex(8).encode())
        self._run(large, self._write(large))

    def _run(self, large: LargeCommit, steps: Steps) -> None:
        large.steps = steps
        self.all.append(large)
        self._advance(large)

    def _advance(self, large: LargeCommit) -> None:
        try:
            step = next(large.steps)
        except StopIteration:
            self.all.remove(large)
            self._keep_room(large, -large.room)
            return
        if step:
            self._by_step[step] = large
            self._enqueue(step)
        else:
            Timer(self._timers, partial(self._advance, large)).start_in(RETRY_SECONDS)

    # ---- Its steps ----

    def _write(self, large: LargeCommit) -> Steps:
        whole, slices = large.whole, []
        stored: Rows = {}  # the deletions of its rows
        for part in slices_of(whole):
            slices.append(part)
            if not self._is_persistent(part):
                continue
            key = large.key + u32(len(slices))
            part.records, stored[key] = {key: None}, None
            self._keep_room(large, room_for(part))
            yield (step := Commit.of_records({key: encode_work(part)}, grows=bool(part.publishes)))
            if step.error:  # a nearly full disk may still take it in one piece, or else will refuse it
                self._keep_room(large, -large.room)
                yield (step := Commit.of_records(stored))  # first, since it may need their room
                self._enqueue(whole)
                yield from _delete(stored if step.error else {})
                return

        decision = large.decision = Commit({}, whole.source)
        if stored:
            decision.records, large.rows_left = (
                {large.key: json.dumps(large.session).encode()},
                {large.key: None},
            )
        decision.session, decision.checkpoint = whole.session, whole.checkpoint
        whole.session = whole.checkpoint = None
        yield decision
        if decision.error:
            self._fail(whole, decision.error)
            yield from _delete(stored)
            return
        whole.skipped = decision.skipped
        if decision.session and (session := self._sessions.by_token.get(decision.session.token)):
            session.committing = whole
        yield from self._apply(large, slices)

    def _apply(self, large: LargeCommit, slices: list[Commit]) -> Steps:
        large.decided = True
        for part in slices:
            part.decided, part.counts_for = True, large.session
            yield (step := part.copy())
            while step.error:
                large.error = step.error
                self._answer(large)  # it has committed, and must not hold its caller up for ever
                yield None
                yield (step := part.copy())
            large.error = None
            large.whole.skipped += step.skipped
            self._keep_room(large, -room_for(part) if part.records else 0)
        self._answer(large)
        large.decided = False  # it is in nobody's way any more
        yield from _delete(large.rows_left)

    def _answer(self, large: LargeCommit) -> None:
        large.whole.done = True
        session = self._sessions.by_token.get(large.session[0])
        if session and session.committing is large.whole:
            session.committing = None

    def _is_persistent(self, part: Commit) -> bool:
        channel = self._channels.get(next(iter(part.publishes), part.source))
        return bool(channel and channel.persistent)

    def _keep_room(self, large: LargeCommit, size: int) -> None:
        large.room += size
        self._set_aside(size)

    # ---- For the committer ----

    def step_ended(self, commit: Commit) -> None:
        """Call this for any commit that has been applied, or has failed."""
        if large := self._by_step.pop(commit, None):
            self._advance(large)

    def deciding(self, commit: Commit) -> Commit | None:
        """The large commit that this one decides, if any."""
        large = self._by_step.get(commit)
        return large.whole if large and large.decision is commit else None

    def in_the_way(self, commit: Commit) -> LargeCommit | None:
        """The one whose events must be queued before this commit's."""
        targets = (self.deciding(commit) or commit).publishes
        for large in self.all:
            if large.decided and not large.targets.isdisjoint(targets):
                return None if self._by_step.get(commit) is large else large
        return None

    def stall_in_the_way(self, commit: Commit) -> Exception | None:
        """The error of a stalled one whose events this would overtake, or give to other subscribers."""
        if (first := self.in_the_way(commit)) and first.error:
            return first.error
        for large in self.all:
            for channel in filter(None, map(self._channels.get, large.targets)) if large.error else ():
                written = (key for key, row in (commit.records or {}).items() if row)
                if not channel.record.ptp and any(key.startswith(channel.keys.clients) for key in written):
                    return large.error
        return None

    @property
    def unanswered(self) -> list[Commit]:
        return [large.whole for large in self.all if not large.whole.done]

    @property
    def applying(self) -> bool:
        return any(large.decided and not large.error for large in self.all)

    def abandon(self, error: Exception) -> None:
        """The store has to be loaded again, which will finish those that are decided."""
        for large in self.all:
            if not large.whole.done:
                large.whole.error, large.whole.done = None if large.decided else error, True
        self.all.clear()

    # ---- Loading, once the queues have been ----

    def load(self, rows: Mapping[bytes, bytes]) -> None:
        """All of their rows, in order."""
        decided: dict[bytes, list[Commit]] = {}
        undecided: Rows = {}
        for key, row in rows.items():
            if len(key) == DECISION_KEY_SIZE:
                decided[key] = []
            elif key[:-4] in decided:
                part = decode_work(row, self._channels)[0]
                part.records = {key: None}
                decided[key[:-4]].append(part)
            else:
                undecided[key] = None
        abandoned = LargeCommit(Commit({}), b"")
        self._answer(abandoned)
        self._run(abandoned, _delete(undecided))
        for key, slices in decided.items():
            large = LargeCommit(Commit({}), key)
            large.session, large.rows_left = tuple(json.loads(rows[key])), {key: None}
            large.targets = {channel_id for part in slices for channel_id in part.publishes}
            self._keep_room(large, sum(map(room_for, slices)))
            self._run(large, self._apply(large, slices))


def _delete(rows: Rows) -> Steps:
    while rows:
        yield (step := Commit.of_records(rows))
        if not step.error:
            return
        yield None
