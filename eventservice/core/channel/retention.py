"""Trimming history. It gives way first: to -keep, to -keepsize, to the quotas, and to a full disk."""

from collections.abc import Collection

from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Commit, Runtime
from eventservice.core.log.history import ROW_OVERHEAD, decode, times_of
from eventservice.core.quota import Quota
from eventservice.core.schema import BUCKET_BITS, end_of, u64
from eventservice.core.timers import NEVER, RETRY_SECONDS, Timer

TRIM_ROWS, TRIM_EVENTS, TRIM_BYTES = 256, 2000, 4 << 20  # at one time
TRIM_TO = 0.98  # of the limit, so that one trim makes room for many commits


def _rows_from(channel: Channel, start: bytes) -> tuple[list[tuple[bytes, bytes]], bool]:
    """The next rows of notes that may be trimmed, and whether there may be more."""
    history, prefix = channel.history, channel.keys.history
    while rows := channel.store.scan(start, end_of(prefix), TRIM_ROWS):
        if free := [each for each in rows if not history.is_pinned(each[0])]:
            events = 0
            for count, (_, row) in enumerate(free, 1):
                if (events := events + min(len(row), 1 << BUCKET_BITS)) > TRIM_EVENTS * 2:
                    return free[:count], True
            return free, len(rows) == TRIM_ROWS
        start = prefix + u64(
            min(each.stop for each in history.pins.values() if prefix + u64(each.stop) > rows[-1][0])
        )
    return [], False


def _oldest(channel: Channel, wanted_bytes: float) -> list[bytes]:
    """The keys of rows that free about this much. The mean size only limits how many entries are read."""
    mean, guess, rows = channel.history.size / max(channel.history.count, 1), 0.0, []
    for key, row in _rows_from(channel, channel.keys.history)[0]:
        rows.append(
            (key, len(row) + ROW_OVERHEAD, ids := [each.id for each in decode(key, row) if each.final])
        )
        if (guess := guess + (mean * len(ids) or len(row) + ROW_OVERHEAD)) >= wanted_bytes:
            break
    entries, keys = channel.log.find(each for _, _, ids in rows for each in ids), []
    for key, size, ids in rows:
        keys.append(key)
        wanted_bytes -= size + sum(entries[each].size + ROW_OVERHEAD for each in ids if each in entries)
        if wanted_bytes <= 0:
            break
    return keys


class Sweep:
    """Removes what ended more than -keep ago. It looks at all that was pushed before then."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._cursor, self._next_expiry = channel.keys.history, NEVER

    def __call__(self) -> None:
        channel = self._channel
        wall, keep = channel.runtime.wall(), channel.history.keep
        rows, more = _rows_from(channel, self._cursor)
        times = [[each + keep for each in times_of(row)] for _, row in rows]
        if expired := [key for (key, _), (expiry, _) in zip(rows, times, strict=True) if expiry <= wall]:
            channel.runtime.defer(Commit.of_upkeep(channel.id, trimmed=expired))
        self._next_expiry = min([self._next_expiry, *(expiry for expiry, _ in times)])  # a write may fail
        if more and times[-1][1] <= wall:
            self._cursor = rows[-1][0] + b"\0"
            channel.history_timer.start_in(0)
            return
        due = min(self._next_expiry, times[-1][1] if more else NEVER)
        self._cursor, self._next_expiry = channel.keys.history, NEVER
        if channel.history.size:
            channel.history_timer.start_at_wall(max(due, wall + max(keep / 100, 0.5)))


class Retention:
    """Keeps history within each -keepsize, and within what events leave of each quota."""

    def __init__(self, channels: Collection[Channel], runtime: Runtime) -> None:
        self._channels = channels
        self._runtime = runtime
        self.suspended = False  # the disk is full, so the batch being written records none
        self.timer = Timer(runtime.timers, self._trim)

    def count(self, channel: Channel, growth: int) -> None:
        """A batch has been applied, and has added this many bytes to the channel's history."""
        for quota in channel.room.quotas:
            quota.history += growth
            if quota.crowds_history():
                self.timer.start_in(0)
        if growth > 0 and channel.history_timer.due == NEVER:
            channel.history_timer.start_at_wall(self._runtime.wall() + channel.history.keep)

    def _trim(self) -> None:
        quotas = dict.fromkeys(
            quota for each in self._channels if each.history.size for quota in each.room.quotas
        )
        for quota in reversed(quotas):
            excess = quota.history - max(min(quota.keepsize, quota.limit - quota.used), 0) * TRIM_TO
            if quota.crowds_history() and (commit := self.giving_way(excess, quota)):
                self._runtime.defer(commit)
                self.timer.start_in(RETRY_SECONDS)  # if the write succeeds, it brings this forward
                return

    def giving_way(self, wanted_bytes: float = TRIM_BYTES, quota: Quota | None = None) -> Commit | None:
        """The commit that trims the oldest history of the channel that has the most, if any has some."""
        covered = [
            each for each in self._channels if each.history.size and quota in (None, *each.room.quotas)
        ]
        for channel in sorted(covered, key=lambda each: -each.history.size):
            if keys := _oldest(channel, min(wanted_bytes, TRIM_BYTES)):
                return Commit.of_upkeep(channel.id, trimmed=keys)
        return None
