"""The commits that wait for a write: which go into the next batch, and what becomes of them."""

from collections.abc import Callable, Mapping, Reversible, Sequence
from functools import partial
from operator import attrgetter
from typing import Protocol

from eventservice.core.channel.batch import ChannelDelta
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.retention import Retention
from eventservice.core.channel.upkeep import discard_excess
from eventservice.core.commit import Change, Commit, SessionStep
from eventservice.core.schema import DEAD_LETTERS, Rows
from eventservice.core.timers import RETRY_SECONDS, Timer, Timers
from eventservice.core.transaction import slices
from eventservice.core.transaction.stored import StoredWorks
from eventservice.errors import Cause, Refused

FLUSH_SECONDS = 0.1  # the longest that a deferred commit waits to share another's write

_weight = attrgetter("weight")


class Numbering(Protocol):
    """A session's commit also changes the session."""

    def refusal(self, step: SessionStep) -> Exception | None: ...

    def stage(self, step: SessionStep, skipped: int, rows: Rows) -> None: ...

    def count_skipped(self, token: str, number: int, count: int, rows: Rows | None = None) -> None: ...

    def finish(self, commit: Commit) -> None: ...


class Committer:
    """The commits that wait for a write. Only one batch may be between `stage` and `apply`."""

    sessions: Numbering
    stored: StoredWorks
    retention: Retention

    def __init__(
        self, channels: Mapping[int, Channel], timers: Timers, is_locked: Callable[[], bool]
    ) -> None:
        self._channels = channels
        self._timers = timers
        self._is_locked = is_locked
        self.pending: list[Commit] = []
        self.last_deferred: Commit | None = None
        self.crowded: dict[Channel, None] = {}  # channels that may have to discard
        self._spare: dict[Channel, ChannelDelta] = {}  # applied, and so ready for the next batch
        self._flush = Timer(timers, lambda: None)  # whoever runs the timers then writes what is pending

    def submit(self, commit: Commit) -> Commit:
        """A small commit that needs no write is applied at once."""
        assert self._is_locked()
        needs_write = bool(commit.records or commit.session)
        if self.stored.applying and self.stored.in_the_way(commit):
            needs_write = True
        for change in commit.work:
            if (channel := self._channels.get(change.channel)) and channel.persistent:
                needs_write = True
        commit.weight = slices.weight_of(commit.work)
        if commit.weight > slices.MAX_WEIGHT and self._divide(commit, needs_write):
            return commit
        if needs_write:
            self.pending.append(commit)
        elif error := self._refusal(commit):
            self.fail(commit, error)
        else:
            self._apply(commit)
        return commit

    def _divide(self, commit: Commit, needs_write: bool) -> bool:
        if commit.records or commit.in_one_piece or any(change.upkeep for change in commit.work):
            return False
        if not commit.retried:
            if divided := slices.is_storable(commit.work):
                self.stored.commit_in_slices(commit)
            return divided
        if not needs_write or any(change.events for change in commit.work):
            return False
        *first, last = slices.slices_of(commit.work)  # nobody was promised that these end together
        commit.work = (last,)
        for each in (*map(Commit, first), commit):
            each.retried = True
            self.enqueue(each)
        return True

    def enqueue(self, commit: Commit, *, awaited: bool = False) -> None:
        """Have it written as it is, and soon."""
        commit.weight = slices.weight_of(commit.work)
        self.pending.append(commit)
        if not awaited:
            self._flush.start_in(0 if commit.decided else FLUSH_SECONDS)

    def defer(self, commit: Commit) -> Commit:
        commit.retried = True
        self.submit(commit)
        if not commit.done:
            self.last_deferred = commit
        if not commit.done or self.crowded:
            self._flush.start_in(FLUSH_SECONDS)
        return commit

    def next_batch(self, *, deciding: bool = True) -> list[Commit]:
        """Take pending commits, up to about a slice for each channel. Those of one channel stay in order.

        It holds the decision of at most one large commit, and only if `deciding`.
        """
        waiting, self.pending, stored = self.pending, [], self.stored
        is_light = len(waiting) < 2 or sum(map(_weight, waiting)) <= slices.SLICE_WEIGHT
        if is_light and not (stored.running and stored.has_slices):
            return waiting
        batch: list[Commit] = []
        loads: dict[tuple[int, bool], int] = {}  # a channel's acks are apart, so that they delay no push
        for commit in waiting:
            decides = stored.deciding(commit)
            is_free = not ((first := stored.in_the_way(commit)) and not first.error) and (
                deciding or not decides
            )
            (batch if is_free and _fits(commit, loads) else self.pending).append(commit)
            deciding = deciding and not (decides and is_free)
        if self.pending:
            self._flush.start_in(FLUSH_SECONDS)
        return batch

    def forget(self, channel: Channel) -> None:
        self._spare.pop(channel, None)

    def discard_excess(self) -> None:
        while self.crowded:
            channel = self.crowded.popitem()[0]
            if not channel.removed:
                discard_excess(channel)

    # ---- Writing a batch ----

    def stage(self, commits: Sequence[Commit], rows: Rows) -> tuple[list[Commit], Reversible[ChannelDelta]]:
        """Add the commits' rows to `rows`. Returns those that were not refused, and what to apply."""
        staged = []
        deltas: dict[Channel, ChannelDelta] = {}
        for commit in commits:
            if error := self._refusal(commit):
                self.fail(commit, error)
                continue
            staged.append(commit)
            # It may have been staged before, in a batch that did not fit the disk.
            commit.skipped = commit.session.unstored if commit.session else 0
            for change in commit.work:
                if (channel := self._channels.get(change.channel)) and channel.persistent:
                    if channel not in deltas:
                        deltas[channel] = self._delta(channel)
                    deltas[channel].add(commit, change)
        for delta in deltas.values():
            rows.update(delta.write())
        for commit in staged:
            if commit.records:
                rows.update(commit.records)
            if commit.session:
                self.sessions.stage(commit.session, commit.skipped, rows)
            elif commit.skipped:
                self.sessions.count_skipped(*commit.counts_for, commit.skipped, rows)
        return staged, deltas.values()

    def _delta(self, channel: Channel) -> ChannelDelta:
        return self._spare.pop(channel) if channel in self._spare else ChannelDelta(channel, self.retention)

    def _refusal(self, commit: Commit) -> Exception | None:
        """Check what may have changed since the commit was submitted."""
        if self.stored.applying and (error := self.stored.stall_in_the_way(commit)):
            return error
        if commit.decided:
            return None
        for change in commit.checks or commit.work:
            if (change.events or change.moves or commit.checks) and (error := self._obstacle(change, commit)):
                return error
        return self.sessions.refusal(commit.session) if commit.session else None

    def _obstacle(self, change: Change, commit: Commit) -> Refused | None:
        channel, events = self._channels.get(change.channel), change.events
        if channel is None:
            return Refused(Cause.ROLLED_BACK, "the channel was removed") if events or commit.checks else None
        if events and not channel.queues and (channel.limits.chkcon or commit.needs_consumer):
            return Refused(Cause.NO_CONSUMER)
        if events and events[0].only and events[0].only not in channel.queues:
            return Refused(Cause.ROLLED_BACK, "the subscriber has left")
        if commit.needs_targets and channel.route_stale(events) and not all(e.audience for e in events):
            return Refused(Cause.ROLLED_BACK, "the subscribers or their filters have changed")
        for move in change.moves:
            if move.source is channel.dead_letters and not channel.is_live(move.target):
                return Refused(Cause.ROLLED_BACK, "the dead letter's subscriber has left")
        return None

    def apply(self, commits: Sequence[Commit], deltas: Reversible[ChannelDelta]) -> None:
        """Bring memory up to date, and finish the commits."""
        for delta in reversed(deltas):  # a consumer that the newest commit wakes gets going meanwhile
            delta.apply(self.crowded)
            self._spare[delta.channel] = delta
        for commit in commits:
            self._apply(commit)

    def _apply(self, commit: Commit) -> None:
        """All but its stored part. One that has failed only gives back its room."""
        for change in commit.work:
            if not (channel := self._channels.get(change.channel)):
                continue
            # The volatile part cannot fail, so it has waited until the stored part was safe.
            if not (channel.persistent or commit.error):
                delta = self._delta(channel)
                delta.add(commit, change)
                delta.write()
                delta.apply(self.crowded)
                self._spare[channel] = delta
            if change.events and not (commit.error and commit.decided):
                channel.room.release(change.events)
            for move in change.moves:
                channel.room.reserved -= len(move.deliveries) if move.source.id == DEAD_LETTERS else 0
        if commit.session:
            self.sessions.finish(commit)
        elif commit.skipped and not commit.error:
            self.sessions.count_skipped(*commit.counts_for, commit.skipped)
        commit.finish()

    def fail(self, commit: Commit, error: Exception) -> None:
        # A volatile slice needs no write. If it stalled, a new subscriber could get only the rest.
        commit.error = None if commit.decided and not commit.records else error
        for change in () if commit.decided else commit.work:  # one that is decided will be written again
            if not commit.retried:
                for queue, deliveries in change.held:
                    queue.requeue(deliveries)
            elif change.held:
                # Its deliveries stay in flight, or a consumer would get them again while writes fail.
                for queue, _ in change.held:
                    queue.is_stalled = bool(queue.unblocking)
                again = Commit(Change(change.channel, acks=change.acks, moves=change.moves))
                again.in_one_piece = commit.in_one_piece
                Timer(self._timers, partial(self.defer, again)).start_in(RETRY_SECONDS)
        self._apply(commit)


def _fits(commit: Commit, loads: dict[tuple[int, bool], int]) -> bool:
    """Whether the batch has room for it. If not, the later commits of its channels have to wait too."""
    ends = {(change.channel, bool(change.events)) for change in commit.work}
    fits = all(loads.get(each, 0) < slices.SLICE_WEIGHT for each in ends)
    for each in ends:
        loads[each] = loads.get(each, 0) + (commit.weight if fits else slices.SLICE_WEIGHT)
    return fits
