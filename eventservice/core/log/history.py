"""History: the entries of a persistent channel that have ended, and notes of how, when and by whom.

An ended entry simply stays in the log. The deliveries that one commit ends share a row of notes, so that a
batch pays for one. Of all the notes about an ended event exactly one is *final*: trimming it deletes the
entry. Rows are grouped in buckets of consecutive ids, so that an entry's notes can be found.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, Protocol

from eventservice.core.ledger import REMOVED
from eventservice.core.log.entry import SMALL_PAYLOAD, Entry
from eventservice.core.log.log import Log
from eventservice.core.log.tally import PLACE_MASK
from eventservice.core.schema import BUCKET_BITS, HISTORY_ROW, HISTORY_TOTALS, PLACE, Rows, rows_under, u64
from eventservice.errors import Damaged

FINAL = 0x80  # added to an event's place in its bucket
MOVED_TO = "moved to "  # starts the actor of an event that an operator moved to another channel
ROW_OVERHEAD = 50  # bytes, as charged against -keepsize for an entry or a row of notes


class Ended(Protocol):
    """A delivery."""

    id: int
    size: int
    origin: int
    pushed_at: float


class Note(NamedTuple):
    """How one delivery ended."""

    id: int
    final: bool
    fate: int  # a state of the ledger
    ended_at: float
    origin: int  # its subscription's id
    actor: str

    @property
    def was_moved(self) -> bool:
        return self.fate == REMOVED and self.actor.startswith(MOVED_TO)


def bucket_in(key: bytes) -> int:
    return int.from_bytes(key[-16:-8])


def decode(key: bytes, row: bytes) -> list[Note]:
    """A damaged row has no notes."""
    if type(row) is Damaged:
        return []
    ended_at, _, origin, fate, actor_size = HISTORY_ROW.unpack_from(row)
    at, first = HISTORY_ROW.size + actor_size, bucket_in(key) << BUCKET_BITS
    actor = row[HISTORY_ROW.size : at].decode(errors="replace")
    return [
        Note(first + (each & PLACE_MASK), each >= FINAL, fate, ended_at, origin, actor) for each in row[at:]
    ]


def times_of(row: bytes) -> tuple[float, float]:
    """When its events ended, and when the first was pushed."""
    return (0, 0) if type(row) is Damaged else HISTORY_ROW.unpack_from(row)[:2]


class History:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.keep = 0.0
        self.size = self.count = 0  # bytes, and events
        self.sequence = 0  # of its next row
        self.complete_from = 0  # no event with this id or a higher one has been trimmed or left out
        self.lost_until = 0.0  # nor any that was pushed after this
        self.due_from = 0  # nor any that became due at this position or later
        self.pins: dict[int, range] = {}  # by subscription: the buckets that it has yet to be filled from

    def load(self, row: bytes) -> None:
        totals = HISTORY_TOTALS.unpack(row)
        self.size, self.count, self.sequence, self.complete_from, self.lost_until, self.due_from = totals

    def encode(self) -> bytes:
        return HISTORY_TOTALS.pack(
            self.size, self.count, self.sequence, self.complete_from, self.lost_until, self.due_from
        )

    def is_pinned(self, key: bytes) -> bool:
        return any(bucket_in(key) in buckets for buckets in self.pins.values())

    def rows_about(self, ids: Iterable[int]) -> Iterator[tuple[bytes, bytes]]:
        """Needs no lock."""
        for bucket in sorted({each >> BUCKET_BITS for each in ids}):
            yield from rows_under(self.log.store, self.log.keys.history + u64(bucket))

    def is_whole(self, start: int, stop: int, page: Sequence[Entry]) -> bool:
        """Whether this page, just read from this range of ids, is sound and has all the ended events."""
        prefix, there = self.log.keys.history, {each.id for each in page}
        for key, row in rows_under(self.log.store, prefix, 100, prefix + u64(start >> BUCKET_BITS)):
            if bucket_in(key) << BUCKET_BITS >= stop:
                break
            ended = (each.id for each in decode(key, row) if each.final and start <= each.id < stop)
            if type(row) is Damaged or not there.issuperset(ended):
                return False
        delayed = {each.id: each.position for each in page if each.position not in (0, each.id)}
        found = self.log.get((each, False) for each in (*delayed, *delayed.values()))  # one may be trimmed
        has_marks = all(mark in found for each, mark in delayed.items() if each in found)
        return has_marks and not any(each.damaged for each in page)

    def notes(self, ids: Collection[int]) -> dict[int, list[Note]]:
        """Of those events that have any, oldest first. Needs no lock."""
        found: dict[int, list[Note]] = {}
        for key, row in self.rows_about(ids):
            for note in decode(key, row):
                if note.id in ids:
                    found.setdefault(note.id, []).append(note)
        return found


class HistoryDelta:
    """What a batch does to one channel's history. Memory changes in `apply`."""

    def __init__(self, history: History, rows: Rows) -> None:
        self._history = history
        self._log = history.log
        self._rows = rows
        self._totals = copy(history)  # as the batch leaves them
        self._written = b""

    def note(
        self, deliveries: Sequence[Ended], finals: Container[Ended], fate: int, actor: str, wall: float
    ) -> None:
        """Of deliveries of one subscription. The `finals` among them end their events, which join history."""
        name, first = actor.encode("utf-8", "replace")[:1000], deliveries[0]
        head = HISTORY_ROW.pack(wall, first.pushed_at, first.origin, fate, len(name)) + name
        rows: dict[int, bytearray] = {}
        for each in deliveries:
            place = each.id & PLACE_MASK
            if each in finals:
                place, self._totals.count = place | FINAL, self._totals.count + 1
                self._totals.size += each.size + ROW_OVERHEAD
            if (bucket := each.id >> BUCKET_BITS) not in rows:
                rows[bucket] = bytearray(head)
            rows[bucket].append(place)
        for bucket, row in rows.items():
            self._rows[self._log.keys.history + PLACE.pack(bucket, self._totals.sequence)] = bytes(row)
            self._totals.sequence += 1
            self._totals.size += len(row) + ROW_OVERHEAD

    def _subtract(self, count: int, entries: Iterable[Entry]) -> None:
        """So many events have left it, of which these were found."""
        self._totals.count = max(self._totals.count - count, 0)
        self._totals.size -= count * ROW_OVERHEAD + sum(each.size for each in entries)

    def lose(self, event_id: int, position: int, pushed_at: float) -> None:
        self._totals.due_from = max(self._totals.due_from, position + 1)
        self._totals.complete_from = max(self._totals.complete_from, event_id + 1)
        self._totals.lost_until = max(self._totals.lost_until, pushed_at)

    def trim(self, keys: Sequence[bytes]) -> None:
        finals = []
        for key, row in zip(keys, self._log.store.get_many(keys), strict=True):
            # Another commit may have changed it, or a subscription may have come to need it.
            if row is not None and key not in self._rows and not self._history.is_pinned(key):
                self._rows[key] = None
                self._totals.size -= len(row) + ROW_OVERHEAD
                finals += [each.id for each in decode(key, row) if each.final]
        for entry in self._delete(finals):
            self.lose(entry.id, entry.position, entry.pushed_at)

    def erase(self, ids: Collection[int]) -> None:
        """Remove all notes about these events, and the entries of those that have ended."""
        self._delete(self._edit(ids, None))

    def revive(self, ids: Collection[int], origin: int = -1) -> set[int]:
        """These events are being queued again, so drop the notes of `origin`. Returns the ended ones."""
        ended = self._edit(ids, origin)
        self._subtract(len(ended), self._log.find(ended).values())
        return set(ended)

    def _edit(self, ids: Collection[int], origin: int | None) -> list[int]:
        """Drop these events' notes, of one origin or of all. None stays final. Returns the ids that were."""
        prefixes = tuple({self._log.keys.history + u64(each >> BUCKET_BITS) for each in ids})
        rows: Rows = dict(self._history.rows_about(ids))
        rows |= {key: row for key, row in self._rows.items() if key.startswith(prefixes)}
        finals = []
        for key, row in rows.items():
            if not (row and (notes := decode(key, row))):
                continue
            finals += [each.id for each in notes if each.final and each.id in ids]
            stays = origin not in (None, notes[0].origin)
            pairs = zip(notes, row[-len(notes) :], strict=True)
            kept = bytes(b & ~FINAL if n.id in ids else b for n, b in pairs if stays or n.id not in ids)
            if (new := row[: -len(notes)] + kept) != row:
                self._rows[key] = new if kept else None
                self._totals.size -= len(row) - len(new) if kept else len(row) + ROW_OVERHEAD
        return finals

    def _delete(self, ids: Sequence[int]) -> Collection[Entry]:
        entries = self._log.find(ids).values()
        for entry in entries:
            delete_entry(self._log, self._rows, entry.id, entry.broadcast, entry.size, entry.position)
        self._subtract(len(ids), entries)
        return entries

    def write_totals(self) -> None:
        if self._totals.size < 0:  # a damaged row's size is a guess
            self._totals.size = 0
        self._written = self._rows[self._log.keys.history_totals] = self._totals.encode()

    def apply(self) -> int:
        """Returns by how many bytes it has grown."""
        growth = self._totals.size - self._history.size
        self._history.load(self._written)
        return growth


def delete_entry(log: Log, rows: Rows, event_id: int, broadcast: bool, size: int, position: int) -> None:
    rows[log.keys.entry(event_id, broadcast)] = None
    if size > SMALL_PAYLOAD:
        rows[log.keys.payloads + u64(event_id)] = None
    if position not in (0, event_id):
        rows[log.keys.entry(position, False)] = None
