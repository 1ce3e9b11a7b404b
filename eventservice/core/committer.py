"""The commits that wait for a write: which go into the next batch, and what becomes of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter

from eventservice.core import large
from eventservice.core.batch import ChannelDelta
from eventservice.core.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.history import HistoryLimit
from eventservice.core.large import LargeCommits
from eventservice.core.prepared import PreparedTransactions
from eventservice.core.schema import DEAD_LETTERS, Rows
from eventservice.core.sessions import Sessions
from eventservice.core.timers import RETRY_SECONDS, Timer, Timers
from eventservice.errors import Cause, Refused

FLUSH_SECONDS = 0.1  # the longest that a deferred commit waits to share another's write

_weight = attrgetter("weight")


class Committer:
    """The commits that wait for a write. Only one batch may be between `stage` and `apply`."""

    sessions: Sessions
    prepared: PreparedTransactions
    history_limit: HistoryLimit
    large: LargeCommits

    def __init__(
        self, channels: Mapping[int, Channel], timers: Timers, is_locked: Callable[[], bool]
    ) -> None:
        self._channels = channels
        self._timers = timers
        self._is_locked = is_locked
        self.pending: list[Commit] = []
        self.last_deferred: Commit | None = None
        self.crowded: dict[Channel, None] = {}  # channels that may have to discard
        self._flush = Timer(timers, lambda: None)  # whoever runs the timers then writes what is pending

    def submit(self, commit: Commit) -> Commit:
        """A small commit that needs no write is applied at once."""
        assert self._is_locked()
        stored = bool(commit.records or commit.session or (self.large.all and self.large.in_the_way(commit)))
        for channel_id in (commit.source, *commit.publishes):
            if (channel := self._channels.get(channel_id)) and channel.persistent:
                stored = True
        commit.weight = large.weight_of(commit)
        if commit.weight > large.MAX_WEIGHT and self._divide(commit, stored):
            return commit
        if stored:
            self.pending.append(commit)
        elif error := self._refusal(commit):
            self.fail(commit, error)
        else:
            self.apply([commit], ())
        return commit

    def _divide(self, commit: Commit, stored: bool) -> bool:
        if not large.is_divisible(commit):
            return False
        if not commit.retried:
            if divided := large.is_transaction(commit):
                self.large.start(commit)
            return divided
        if commit.publishes or not stored:
            return False
        *slices, last = large.slices_of(commit)  # nobody was promised that these end together
        commit.updates, commit.acks, commit.moves = last.updates, last.acks, last.moves
        for each in (*slices, commit):
            each.retried = True
            self.enqueue(each)
        return True

    def enqueue(self, commit: Commit) -> None:
        """Have it written as it is, and soon, even if nobody waits for it."""
        commit.weight = large.weight_of(commit)
        self.pending.append(commit)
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
        waiting, self.pending = self.pending, []
        if not self.large.all and (len(waiting) < 2 or sum(map(_weight, waiting)) <= large.SLICE_WEIGHT):
            return waiting
        batch: list[Commit] = []
        loads: dict[int, int] = {}  # by channel; a source's id is negated, so that its acks delay no push
        for commit in waiting:
            decides = self.large.deciding(commit)
            if ((first := self.large.in_the_way(commit)) and not first.error) or (decides and not deciding):
                self.pending.append(commit)
                continue
            ends = [-commit.source, *commit.publishes] if commit.source else commit.publishes
            fits = all(loads.get(each, 0) < large.SLICE_WEIGHT for each in ends)
            for each in ends:
                loads[each] = loads.get(each, 0) + (commit.weight if fits else large.SLICE_WEIGHT)
            (batch if fits else self.pending).append(commit)
            deciding = deciding and not decides
        if self.pending:
            self._flush.start_in(FLUSH_SECONDS)
        return batch

    def discard_excess(self) -> None:
        while self.crowded:
            channel = self.crowded.popitem()[0]
            if not channel.removed:
                channel.discard_excess()

    def stage(self, commits: Sequence[Commit], rows: Rows) -> tuple[list[Commit], list[ChannelDelta]]:
        """Add the commits' rows to `rows`. Returns those that were not refused, and what to apply."""
        staged = []
        parts: dict[Channel, list[Commit]] = {}
        for commit in commits:
            if error := self._refusal(commit):
                self.fail(commit, error)
                continue
            staged.append(commit)
            # It may have been staged before, in a batch that did not fit the disk.
            commit.skipped = commit.session.unstored if commit.session else 0
            for channel_id in {commit.source: None, **commit.publishes}:
                if (channel := self._channels.get(channel_id)) and channel.persistent:
                    parts.setdefault(channel, []).append(commit)
        deltas = []
        for channel, its_commits in parts.items():
            deltas.append(ChannelDelta(channel, its_commits, rows, not self.history_limit.suspended))
        for commit in staged:
            if commit.records:
                rows.update(commit.records)
            if commit.session:
                self.sessions.stage(commit.session, commit.skipped, rows)
            elif commit.skipped:
                self.sessions.count_skipped(*commit.counts_for, commit.skipped, rows)
        return staged, deltas

    def _refusal(self, commit: Commit) -> Exception | None:
        """Check what may have changed since the commit was submitted."""
        work = self.prepared.work_to_check(commit) if commit.xid else commit
        if self.large.all:
            if error := self.large.stall_in_the_way(commit):
                return error
            work = self.large.deciding(commit) or work
        if work is None or commit.decided:
            return None
        if commit.xid and work.source and work.source not in self._channels:
            return Refused(Cause.ROLLED_BACK, "the channel was removed")
        for channel_id, events in work.publishes.items():
            channel = self._channels.get(channel_id)
            if channel is None:
                return Refused(Cause.ROLLED_BACK, "the channel was removed")
            if not channel.queues and (channel.limits.chkcon or work.needs_consumer):
                return Refused(Cause.NO_CONSUMER)
            if events and events[0].only and events[0].only not in channel.queues:
                return Refused(Cause.ROLLED_BACK, "the subscriber has left")
            if work.needs_targets and not channel.wants_all(events):
                return Refused(Cause.ROLLED_BACK, "the subscribers or their filters have changed")
        if commit.moves and (source := self._channels.get(commit.source)):
            for move in commit.moves:
                if move.source is source.dead_letters and not source.is_live(move.target):
                    return Refused(Cause.ROLLED_BACK, "the dead letter's subscriber has left")
        return self.sessions.refusal(commit.session) if commit.session else None

    def apply(self, commits: Sequence[Commit], deltas: Sequence[ChannelDelta]) -> None:
        """Bring memory up to date, and finish the commits. Failed ones only give back their room."""
        for delta in deltas:
            delta.apply(self.crowded, self.history_limit)
        for commit in commits:
            for channel_id, events in {commit.source: (), **commit.publishes}.items():
                if channel := self._channels.get(channel_id):
                    # The volatile part cannot fail, so it has waited until the stored part was safe.
                    if not (channel.persistent or commit.error):
                        ChannelDelta(channel, [commit], {}).apply(self.crowded, self.history_limit)
                    if events and not (commit.decided and commit.error):
                        channel.release(events)
            for move in commit.moves:
                if move.source.id == DEAD_LETTERS and (channel := self._channels.get(commit.source)):
                    channel.reserved -= len(move.deliveries)
            commit.done = True
            if commit.session:
                self.sessions.finish(commit)
            elif commit.skipped and not commit.error:
                self.sessions.count_skipped(*commit.counts_for, commit.skipped)
            if commit.xid:
                self.prepared.finish(commit)
            if self.large.all:
                self.large.step_ended(commit)

    def fail(self, commit: Commit, error: Exception) -> None:
        # A volatile slice needs no write. If it stalled, a new subscriber could get only the rest.
        commit.error = None if commit.decided and not commit.records else error
        if commit.decided:
            pass  # if it has failed, it will be written again
        elif not commit.retried:
            for queue, deliveries, _ in commit.acks:
                queue.requeue(deliveries)
            for move in commit.moves:
                move.source.requeue(move.deliveries)
            if commit.checkpoint:
                commit.checkpoint[0].requeue([commit.checkpoint[1]])
        elif commit.acks or commit.moves or commit.bequests:
            # Its deliveries stay in flight, or a consumer would get them again for as long as writes fail.
            again = Commit({}, commit.source, commit.acks)
            again.moves, again.bequests, again.actor = commit.moves, commit.bequests, commit.actor
            Timer(self._timers, partial(self._retry, again)).start_in(RETRY_SECONDS)
        self.apply([commit], ())

    def _retry(self, commit: Commit) -> None:
        self.defer(commit)
