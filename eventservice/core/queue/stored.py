"""A queue as the store has it: the broadcasts in its cursor's spans, merged with its own rows.

A delivery needs a row only if something sets it apart: a filter chose it, it has a priority or a lifetime,
it has failed, or it came from another queue. A batch's rows can be read a moment before it is applied.
Applying it puts its deliveries into their queues, so they are left out here until then.
"""

from collections.abc import Container, Iterable, Iterator
from heapq import merge
from itertools import groupby
from operator import attrgetter

from eventservice.core.event import PLAIN_RANK
from eventservice.core.log.entry import MARK, Entry
from eventservice.core.log.log import Log
from eventservice.core.queue.cursor import Cursor
from eventservice.core.queue.delivery import DAMAGED_REASON, Delivery
from eventservice.core.schema import (
    BY_AGE,
    BY_DISCARD,
    BY_EXPIRY,
    DEAD_LETTERS,
    PLACE,
    QUEUE_ROW,
    SCHEDULED,
    by_order_key,
    end_of,
    is_sound,
    number_in,
    rows_under,
    u64,
)
from eventservice.errors import Damaged

_PLAIN = u64(PLAIN_RANK)


class StoredQueue:
    def __init__(self, queue_id: int, log: Log) -> None:
        self.id = queue_id
        self.keys = log.keys.queue(queue_id)
        self.prefix, self.end = self.keys.deliveries, end_of(self.keys.deliveries)
        self.plain = self.prefix + _PLAIN  # broadcasts, and events with order keys, have no other rank
        self.ordered = queue_id != DEAD_LETTERS and not queue_id & SCHEDULED  # only these have indexes
        self.log = log
        self.cursor = Cursor(self.keys.spans, log.store)
        self.offset = 0  # its length, less the ledger's broadcasts while it follows the log
        self.rows = 0
        self.has_record = False  # when it was loaded
        self.dead = 0  # the dead letters that came from it
        self.arriving: Container[bytes] = ()  # rows that are being written at old sequences

    def load(self, row: bytes) -> None:
        self.offset, position, spans, self.rows, self.dead = QUEUE_ROW.unpack(row)
        self.has_record = True
        self.cursor.load(position, spans, self.log.ledger.next_id)

    @property
    def length(self) -> int:
        return self.offset + self.log.ledger.broadcasts if self.cursor.position else self.offset

    def read(self, after: bytes, limit: int) -> tuple[list[Delivery], bytes]:
        """About `limit` deliveries that come after this key, and the key up to which it has read."""
        # Spans first: a delivery that leaves them for a row meanwhile is then seen at least once.
        page, stop = self.read_log(after, limit)
        if not self.rows and self.cursor.is_in_memory:
            return page, stop
        rows = self.log.store.scan(after + b"\0", stop + b"\0" if stop != self.end else stop, limit)
        if len(rows) == limit:
            stop = rows[-1][0]
        own = [self._decode(key, row) for key, row in rows if self._is_applied(key)]
        if not page:
            return own, stop
        merged = {each.key: each for each in (*page, *own) if each.key <= stop}
        return sorted(merged.values(), key=attrgetter("key")), stop

    def read_log(self, after: bytes, limit: int) -> tuple[list[Delivery], bytes]:
        """As `read`, of the broadcasts alone."""
        if self.cursor.is_empty or after >= self.plain + b"\xff":
            return [], self.end
        start, end = self._first_after(after), self.log.ledger.last_broadcast + 1
        entries: list[Entry] = []
        while len(entries) < limit:
            spans = [(max(first, start), min(stop, end)) for first, stop in self.cursor.spans(start, limit)]
            if not spans or spans[0][0] >= end:
                return self._from_log(entries), self.end
            found, start = self.log.read(spans, limit - len(entries))
            entries += found
        return self._from_log(entries), self.plain + u64(start - 1)

    def newer_than(self, seen: int, limit: int) -> tuple[list[Delivery], bytes]:
        """As `read_log`, for the broadcasts after this id. It reads none if they may exceed `limit`."""
        if self.log.ledger.last_broadcast - seen >= limit:
            return [], self.plain + u64(seen)
        if 0 < self.cursor.position <= seen + 1 and (entries := self.log.latest(seen)):  # in the open span
            return self._from_log(entries), self.end
        return self.read_log(self.plain + u64(seen), limit)

    def _first_after(self, key: bytes) -> int:
        """The lowest id of a broadcast that comes after this key, which may be cut short."""
        if key <= self.plain:
            return 0
        sequence = key[len(self.plain) :]
        return number_in(sequence[:8].ljust(8, b"\0")) + (len(sequence) >= 8)

    def find(self, keys: Iterable[bytes]) -> dict[bytes, Delivery]:
        """Those that it has."""
        keys, last = list(keys), self.log.ledger.last_broadcast
        plain = (number_in(key) for key in keys if key.startswith(self.plain))
        ids = [] if self.cursor.is_empty else [each for each in plain if each <= last]
        entries = self.log.get((each, True) for each in ids if self.cursor.holds(each))
        found = {each.key: each for each in self._from_log(entries.values())}
        unread = (
            [key for key in keys if key not in found] if self.rows or not self.cursor.is_in_memory else []
        )
        for key, row in zip(unread, self.log.store.get_many(unread) if unread else (), strict=True):
            if row is not None and self._is_applied(key):
                found[key] = self._decode(key, row)
        return found

    def keys_by(self, index: bytes, page: int) -> Iterator[bytes]:
        rows = rows_under(self.log.store, self.keys.indexes + index, page) if self.rows else ()
        return (key for _, key in rows if is_sound(key))

    def keys_with(self, order_key: str, after: bytes, page: int) -> Iterator[bytes]:
        """Where events of this key may be, in order."""
        start, prefix = self._first_after(after), self.keys.indexes + by_order_key(order_key)
        spans = self.cursor.spans(start, 1)
        logged = self.log.with_key(order_key, max(start, spans[0][0]), page) if spans else ()
        has_rows = self.rows or not self.cursor.is_in_memory
        own = rows_under(self.log.store, prefix, page, prefix + u64(start)) if has_rows else ()
        return (self.plain + u64(each) for each, _ in groupby(merge(logged, (number_in(k) for k, _ in own))))

    def index_keys(self, delivery: Delivery) -> list[bytes]:
        """Indexes give the other orders of its rows. A plain delivery is in none of them."""
        prefix, sequence, keys = self.keys.indexes, delivery.key[-8:], []
        if delivery.key[-16:-8] != _PLAIN:
            keys.append(prefix + BY_AGE + sequence)
        if delivery.expires_at:
            keys.append(prefix + BY_EXPIRY + u64(int(delivery.expires_at * 1000)) + sequence)
        if delivery.discard_rank:
            keys.append(prefix + BY_DISCARD + u64(delivery.discard_rank) + sequence)
        if delivery.order_key:
            keys.append(prefix + by_order_key(delivery.order_key) + sequence)
        return keys if self.ordered else []

    def _from_log(self, entries: Iterable[Entry]) -> list[Delivery]:
        return [Delivery(self.plain + u64(each.id), each, self.id, each.link + 1) for each in entries]

    def _decode(self, key: bytes, row: bytes) -> Delivery:
        if type(row) is not Damaged:
            return Delivery.decode(key, row)
        # No field can be trusted. Unless the event has been moved, its position is in the key.
        place, origin = number_in(key[:-8] if self.id == DEAD_LETTERS else key), self.id & ~SCHEDULED
        entry = self.log.find([place]).get(place)
        if entry and entry.flags & MARK:
            entry = self.log.find([entry.link]).get(entry.link)
        entry = entry or Entry(number_in(key), None, 0, 0, 0)
        delivery = Delivery(key, entry, origin)
        delivery.damaged, delivery.reason = True, DAMAGED_REASON
        (checkpoint,) = self.log.store.get_many([self.log.keys.checkpoint(origin, entry.id)])
        delivery.checkpoint_size = len(checkpoint or b"")
        delivery.rank = PLAIN_RANK if self.id & SCHEDULED else 0
        return delivery

    def _is_applied(self, key: bytes) -> bool:
        is_whole = len(key) == len(self.prefix) + PLACE.size  # only a damaged key has another length
        return is_whole and number_in(key) < self.log.ledger.next_id and key not in self.arriving
