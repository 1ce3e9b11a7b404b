"""History: the events of a persistent channel that have ended, with how, when and by whom.

The events that one commit ends share a row, so that a batch pays for one. Rows are grouped in *buckets* of
consecutive event ids. That lets a reader go through history in the order of the pushes, a bucket at a time,
and find a time by bisection. A small payload is copied into the row. A large or shared one stays in its
own row, which passes to the entry that ends its event.

History gives way first. It is not charged to the quota, and is trimmed to what the quota, -keepsize and
the disk leave.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from eventservice.core.commit import Commit, Runtime
from eventservice.core.event import COPY, PLAIN_RANK, SMALL_PAYLOAD, Delivery
from eventservice.core.ledger import DEAD, REMOVED
from eventservice.core.quota import Quota
from eventservice.core.schema import (
    BUCKET_BITS,
    HISTORY_ENTRY,
    HISTORY_ROW,
    HISTORY_TOTALS,
    POSITION,
    ChannelKeys,
    Rows,
    Store,
    end_of,
    rows_under,
    u64,
)
from eventservice.core.timers import NEVER, RETRY_SECONDS, Timer
from eventservice.errors import Damaged

# An entry's flags. The two lowest bits are its delivery's `replayed`.
INLINE = 4  # its payload follows it
FINAL = 8  # no other subscriber still had the event
UNWANTED = 16  # its supplier's own filters dropped it
DELAYED = 32  # it ends with the rank at which it is due
MOVED_TO = "moved to "  # starts the actor of an event that an operator moved to another channel
ROW_OVERHEAD = 50  # bytes, as charged against -keepsize
TRIM_ROWS, TRIM_BYTES = 256, 4 << 20  # at one time
SWEEP_BYTES = 512 << 10  # read at one time, to find expired rows
TRIM_TO = 0.98  # of the limit, so that one trim makes room for many commits


class Entry(NamedTuple):
    """How one delivery ended. A `fate` of QUEUED or DEAD only notes that it moved to another queue."""

    id: int
    pushed_at: float
    size: int
    flags: int
    order_key: str
    payload: bytes | None  # None if it has a row of its own
    fate: int  # a state of the ledger
    ended_at: float
    origin: int  # its subscription's id
    actor: str
    due_rank: int

    @property
    def replayed(self) -> int:
        return self.flags & 3

    @property
    def has_ended(self) -> bool:
        return self.fate > DEAD

    @property
    def was_moved(self) -> bool:
        return self.fate == REMOVED and self.actor.startswith(MOVED_TO)

    @property
    def is_original(self) -> bool:
        """Whether a pass through history should deliver it. The others are repeats, or were never wanted."""
        return not (self.replayed == COPY or self.flags & UNWANTED or self.was_moved)


def decode(row: bytes) -> list[Entry]:
    """A damaged row has no entries."""
    if isinstance(row, Damaged):
        return []
    ended_at, _, _, origin, fate, _, _, actor_size = HISTORY_ROW.unpack_from(row)
    at = HISTORY_ROW.size + actor_size
    actor, entries = row[HISTORY_ROW.size : at].decode(), []
    while at < len(row):
        event_id, pushed_at, size, flags, key_size = HISTORY_ENTRY.unpack_from(row, at)
        at += HISTORY_ENTRY.size + key_size
        order_key, payload = row[at - key_size : at].decode(), row[at : at + size] if flags & INLINE else None
        at += (size if flags & INLINE else 0) + (8 if flags & DELAYED else 0)
        due = int.from_bytes(row[at - 8 : at]) if flags & DELAYED else 0
        entries.append(
            Entry(event_id, pushed_at, size, flags, order_key, payload, fate, ended_at, origin, actor, due)
        )
    return entries


class History:
    def __init__(self, channel_id: int, keys: ChannelKeys, store: Store, runtime: Runtime) -> None:
        self._channel_id = channel_id
        self.keys = keys
        self.store = store
        self._runtime = runtime
        self.keep = 0.0
        self.size = self.count = 0  # bytes, and events
        self.sequence = 0  # of its next row
        self.complete_from = 0  # no event with this id or a higher one has been trimmed or left out
        self.oldest_at: float | None = None  # when its first row was written, if that has been looked up
        self.timer = Timer(runtime.timers, self._expire)
        self._cursor, self._next_expiry = keys.history, NEVER  # of the sweep under way

    def load(self, row: bytes) -> None:
        self.size, self.count, self.sequence, self.complete_from = HISTORY_TOTALS.unpack(row)

    def configure(self, keep: float) -> None:
        self.keep = keep
        if self.size:
            self.timer.start_in(0)

    # ---- Reading. It needs no lock. ----

    def buckets(self, first_id: int = 0, stop: int = 1 << 64) -> Iterator[list[Entry]]:
        """The entries of this range of events, a bucket at a time, by event id."""
        prefix, cutoff = self.keys.history, self._runtime.wall() - self.keep
        start, bucket = prefix + u64(first_id >> BUCKET_BITS), b""
        entries: list[Entry] = []
        while rows := self.store.scan(start, prefix + u64(((stop - 1) >> BUCKET_BITS) + 1), 32):
            for key, row in rows:
                if key[:-8] != bucket and entries:
                    yield sorted(entries, key=_by_id)
                    entries = []
                bucket = key[:-8]
                entries += [
                    each for each in decode(row) if first_id <= each.id < stop and each.ended_at > cutoff
                ]
            start = rows[-1][0] + b"\0"
        if entries:
            yield sorted(entries, key=_by_id)

    def payloads(self, entries: Sequence[Entry | Delivery]) -> list[bytes | None]:
        """None for one that has gone meanwhile, or is damaged."""
        keys = [self.keys.payloads + u64(each.id) for each in entries if each.payload is None]
        stored = (
            None if isinstance(row, Damaged) else row for row in (self.store.get_many(keys) if keys else ())
        )
        return [next(stored) if each.payload is None else each.payload for each in entries]

    def rows_between(self, first_id: int, stop: int) -> list[bytes]:
        """All rows that may have entries of this range of events, also those that are due to be trimmed."""
        buckets = range(first_id >> BUCKET_BITS, ((stop - 1) >> BUCKET_BITS) + 1)
        return [row for each in buckets for _, row in rows_under(self.store, self.keys.history + u64(each))]

    def first_id_since(self, wall: float, next_id: int) -> int:
        """An id below which every event was pushed before this time."""
        prefix, low, high, found = self.keys.history, 0, (next_id >> BUCKET_BITS) + 1, 0
        while low < high:
            middle = (low + high) // 2
            rows = self.store.scan(prefix + u64(middle), prefix + u64(high), 1)
            if rows and (entries := decode(rows[0][1])) and entries[0].pushed_at < wall:
                found = entries[0].id
                low = (found >> BUCKET_BITS) + 1
            else:
                high = middle
        return found

    # ---- Trimming ----

    def trimming(self, keys: Sequence[bytes]) -> Commit:
        commit = Commit({}, self._channel_id)
        commit.trimmed = keys
        return commit

    def oldest_rows(self, wanted_bytes: float) -> list[bytes]:
        keys, size = [], 0
        for key, row in rows_under(self.store, self.keys.history, 32):
            keys.append(key)
            size += totals(row)[0]
            if size >= min(wanted_bytes, TRIM_BYTES) or len(keys) == TRIM_ROWS:
                break
        return keys

    def oldest(self) -> float:
        if self.oldest_at is None:
            rows = self.store.scan(self.keys.history, end_of(self.keys.history), 1)
            self.oldest_at = _times(rows[0][1])[0] if rows else 0
        return self.oldest_at

    def _expire(self) -> None:
        """Sweep the rows of events that were pushed more than -keep ago. Some of those ended later."""
        wall = self._runtime.wall()
        # Rows are from 100 bytes to 128 KB, and the heap would keep the size of a large page.
        sample = self.store.scan(self._cursor, end_of(self.keys.history), 4)
        limit = min(max(SWEEP_BYTES // max((len(row) + 1 for _, row in sample), default=1), 4), TRIM_ROWS)
        rows = self.store.scan(self._cursor, end_of(self.keys.history), limit)
        times = [[each + self.keep for each in _times(row)] for _, row in rows]
        if expired := [key for (key, _), (expiry, _) in zip(rows, times, strict=True) if expiry <= wall]:
            self._runtime.defer(self.trimming(expired))
        self._next_expiry = min([self._next_expiry, *(expiry for expiry, _ in times if expiry > wall)])
        if len(rows) == limit and times[-1][1] <= wall:
            self._cursor = rows[-1][0] + b"\0"
            self.timer.start_in(0)
            return
        due = min(self._next_expiry, times[-1][1] if len(rows) == limit else NEVER)
        self._cursor, self._next_expiry = self.keys.history, NEVER
        if self.size:  # a failed write leaves expired rows
            self.timer.start_at_wall(max(wall if expired else due, wall + max(self.keep / 100, 0.5)))


def _by_id(entry: Entry) -> tuple[int, float]:
    return entry.id, entry.ended_at


def _times(row: bytes) -> tuple[float, float]:
    """When its events ended, and when the first was pushed."""
    return (0, 0) if isinstance(row, Damaged) else HISTORY_ROW.unpack_from(row)[:2]


def totals(row: bytes) -> tuple[int, int, int]:
    """The bytes and the events that it accounts for, and its highest event id."""
    if isinstance(row, Damaged):
        return len(row) + ROW_OVERHEAD, 0, 0
    _, _, last_id, _, _, finals, owned, _ = HISTORY_ROW.unpack_from(row)
    return len(row) + ROW_OVERHEAD + owned, finals, last_id


class HistoryDelta:
    """What a batch does to one channel's history. Memory changes in `apply`."""

    def __init__(self, history: History, rows: Rows, wall: float, *, recording: bool) -> None:
        self._history = history
        self._rows = rows
        self._wall = wall
        self.recording = recording
        self._size, self._count, self._sequence = history.size, history.count, history.sequence
        self._complete_from = history.complete_from
        self._trimmed = False

    def add(self, ended: Sequence[tuple[Delivery, int]], fate: int, actor: str, wall: float = 0) -> None:
        """Record deliveries of one subscription, each with its flags."""
        if not self.recording:
            self._complete_from = max(self._complete_from, max(delivery.id for delivery, _ in ended) + 1)
            self.write_totals()
            return
        buckets: dict[int, list[tuple[Delivery, int]]] = {}
        for each in ended:
            buckets.setdefault(each[0].id >> BUCKET_BITS, []).append(each)
        name = actor.encode(errors="replace")[:1000]
        for bucket, members in buckets.items():
            parts, finals, owned, last_id = [name], 0, 0, 0
            for delivery, flags in members:
                inline = delivery.size <= SMALL_PAYLOAD and not (delivery.shared or delivery.damaged)
                key = delivery.order_key.encode("utf-8", "replace") if delivery.order_key else b""
                pushed_at = delivery.pushed_at or delivery.accepted_at
                flags |= delivery.replayed | (inline and INLINE) | (delivery.rank and DELAYED)
                parts += HISTORY_ENTRY.pack(delivery.id, pushed_at, delivery.size, flags, len(key)), key
                if inline:
                    parts.append(delivery.payload or b"")
                if delivery.rank:
                    parts.append(u64(delivery.not_before))
                if flags & FINAL:
                    finals += 1
                    owned += 0 if inline else delivery.size
                if delivery.id > last_id:
                    last_id = delivery.id
            first = members[0][0]
            times = wall or self._wall, first.pushed_at or first.accepted_at
            row = HISTORY_ROW.pack(*times, last_id, first.origin, fate, finals, owned, len(name)) + b"".join(
                parts
            )
            self._rows[self._history.keys.history + POSITION.pack(bucket, self._sequence)] = row
            self._sequence += 1
            self._size += len(row) + ROW_OVERHEAD + owned
            self._count += finals
        self.write_totals()

    def trim(self, keys: Sequence[bytes]) -> None:
        for key, row in zip(keys, self._history.store.get_many(keys), strict=True):
            if row is not None and key not in self._rows:  # otherwise another commit has removed it
                size, _, last_id = self._drop(key, row)
                self._complete_from = max(self._complete_from, last_id + 1)
                if size > len(row) + ROW_OVERHEAD:
                    self._drop_payloads(decode(row))
        self.write_totals()

    def erase(self, ids: Collection[int], origin: int | None = None) -> None:
        """Remove these events' entries, and their payloads.

        With an `origin` they are being queued there again: only its entries go, and the payloads stay.
        """
        for key, row in self._rows_of({each >> BUCKET_BITS for each in ids}):
            entries = decode(row)
            if not (matching := [each for each in entries if each.id in ids]):
                continue
            self._drop(key, row)
            if origin is None:
                self._drop_payloads(matching)
            first = entries[0]
            stays = origin is not None and first.origin != origin
            if kept := [
                _as_delivery(each, each.id in ids) for each in entries if stays or each.id not in ids
            ]:
                recording, self.recording = self.recording, True
                self.add(kept, first.fate, first.actor, first.ended_at)
                self.recording = recording
        self.write_totals()

    def _rows_of(self, buckets: Iterable[int]) -> list[tuple[bytes, bytes]]:
        """As this batch has left them so far."""
        prefixes = tuple(self._history.keys.history + u64(bucket) for bucket in buckets)
        found: Rows = {
            key: row for prefix in prefixes for key, row in rows_under(self._history.store, prefix)
        }
        found |= {key: row for key, row in self._rows.items() if key.startswith(prefixes)}
        return [(key, row) for key, row in found.items() if row]

    def _drop(self, key: bytes, row: bytes) -> tuple[int, int, int]:
        size, count, _ = found = totals(row)
        self._rows[key] = None
        self._size, self._count, self._trimmed = max(self._size - size, 0), max(self._count - count, 0), True
        return found

    def _drop_payloads(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.flags & FINAL and entry.payload is None:
                self._rows[self._history.keys.payloads + u64(entry.id)] = None

    def write_totals(self) -> None:
        row = HISTORY_TOTALS.pack(self._size, self._count, self._sequence, self._complete_from)
        self._rows[self._history.keys.history_totals] = row

    def apply(self) -> int:
        """Returns by how many bytes it has grown."""
        history = self._history
        growth = self._size - history.size
        if self._trimmed or not history.size:
            history.oldest_at = None
        history.size, history.count, history.sequence = self._size, self._count, self._sequence
        history.complete_from = self._complete_from
        if growth > 0 and history.timer.due == NEVER:
            history.timer.start_at_wall(self._wall + history.keep)
        return growth


def _as_delivery(entry: Entry, queued_again: bool) -> tuple[Delivery, int]:
    """What `add` takes, to write an entry back."""
    delivery = Delivery(
        b"", entry.id, entry.size, entry.pushed_at, entry.payload is None, entry.origin, entry.payload
    )
    delivery.order_key, delivery.not_before = entry.order_key, entry.due_rank
    delivery.rank = entry.flags & DELAYED and PLAIN_RANK
    return delivery, entry.flags & ~(FINAL if queued_again else 0)


class HistoryLimit:
    """Keeps all channels' history within -keepsize, and within what events leave of the quota."""

    def __init__(self, histories: Callable[[], Iterable[History]], disk: Quota, runtime: Runtime) -> None:
        self._histories = histories
        self.disk = disk
        self._runtime = runtime
        self.size = 0
        self.keepsize = 0
        self.suspended = False  # the disk is full, so the batch being written records none
        self.timer = Timer(runtime.timers, self._trim)

    def _trim(self) -> None:
        limit = max(min(self.keepsize, self.disk.limit - self.disk.used), 0)
        if self.size > limit and (commit := self.giving_way(self.size - limit * TRIM_TO)):
            self._runtime.defer(commit)
            self.timer.start_in(RETRY_SECONDS)  # if the write succeeds, it brings this forward

    def giving_way(self, wanted_bytes: float = TRIM_BYTES) -> Commit | None:
        """The commit that removes some of the oldest history, or None if there is none."""
        while history := min(
            (each for each in self._histories() if each.size), key=History.oldest, default=None
        ):
            if keys := history.oldest_rows(wanted_bytes):
                return history.trimming(keys)
            self.size -= history.size  # its totals were wrong, as after damage
            history.size = history.count = 0
        return None
