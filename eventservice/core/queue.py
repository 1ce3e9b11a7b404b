"""A queue of deliveries. Memory holds its head, and whatever is in flight or delayed.

    put ──> ready ── take ──> in flight ── remove ──> (gone)
             ^  ^──── requeue ────┤
             └─ resume ─ delayed <┘ delay

Every ready delivery up to `horizon` is in memory, and those beyond it are only in the store. A volatile
queue has no stored deliveries, so its horizon never leaves the end.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Protocol

from sortedcontainers import SortedList

from eventservice.core.event import PLAIN_RANK, Delivery
from eventservice.core.ledger import Ledger
from eventservice.core.schema import (
    BY_AGE,
    BY_DISCARD,
    BY_EXPIRY,
    POSITION,
    ChannelKeys,
    Store,
    end_of,
    rows_under,
    u64,
)
from eventservice.errors import Damaged

WINDOW = 256  # ready deliveries that a persistent queue keeps in memory


class Waiter(Protocol):
    wake: Callable[[], None]


class Queue:
    def __init__(
        self,
        queue_id: int,
        keys: ChannelKeys,
        store: Store,
        ledger: Ledger,
        stand_in: Callable[[int, bytes, bytes], Delivery],
        *,
        persistent: bool,
    ) -> None:
        """`stand_in` makes the delivery for a damaged row, from the queue's id, the key and the row."""
        self._stand_in = stand_in
        self.id = queue_id
        self.prefix, self._index_prefix, self.length_key = keys.queue(queue_id)
        self._key_size = len(self.prefix) + POSITION.size
        self._store = store
        self._ledger = ledger
        self._persistent = persistent
        self._end = self._horizon = end_of(self.prefix)
        self._order: SortedList[bytes] = SortedList()
        self._ready: dict[bytes, Delivery] = {}
        self.in_flight: dict[bytes, Delivery] = {}  # with a transaction, a call, or a commit being written
        self.delayed: dict[bytes, Delivery] = {}  # awaiting a retry
        self.length = 0
        self.indexed = False  # whether it may have index entries
        self.waiters: dict[Waiter, None] = {}  # any event suits them, so they are woken one at a time
        self.watchers: dict[Waiter, None] = {}  # may not want the event, so all are woken
        self.on_ready: list[Callable[[bytes], None]] = []  # told the key of each delivery that becomes ready

    def load(self, length: int) -> None:
        self.length = length
        self._horizon = self.prefix
        self.indexed = bool(self._store.scan(self._index_prefix, end_of(self._index_prefix), 1))

    @property
    def waiting(self) -> int:
        """How many are ready or delayed."""
        return self.length - len(self.in_flight)

    @property
    def has_ready(self) -> bool:
        return self.length > len(self.in_flight) + len(self.delayed)

    @property
    def missing(self) -> int:
        """How many deliveries the length counts that have no row. That shows once all rows have been read."""
        known = len(self._ready) + len(self.in_flight) + len(self.delayed)
        return self.length - known if self._horizon == self._end else 0

    # ---- Moving deliveries ----

    def put(self, deliveries: Iterable[Delivery], *, new: bool = True, wake: bool = True) -> None:
        """Make stored deliveries ready, each in its own position."""
        ready, order = self._ready, self._order
        for delivery in deliveries:
            key = delivery.key
            self.length += new
            for tell in self.on_ready:
                tell(key)
            if key <= self._horizon:
                ready[key] = delivery
                order.add(key)
                if len(ready) > WINDOW and self._persistent:
                    del ready[order.pop()]
                    self._horizon = order[-1]
        if wake and (self.waiters or self.watchers):
            self.wake()

    def take_first(self) -> Delivery | None:
        while not self._ready:
            if self._horizon == self._end:
                return None
            page, self._horizon = self._read(self._horizon, WINDOW)
            self._ready = {delivery.key: delivery for delivery in page}
            self._order.update(self._ready)
        key = self._order.pop(0)
        delivery = self.in_flight[key] = self._ready.pop(key)
        return delivery

    def take(self, deliveries: Iterable[Delivery]) -> None:
        """Take ready or delayed deliveries that `find` or a listing has just returned."""
        for delivery in deliveries:
            key = delivery.key
            assert key not in self.in_flight
            if self._ready.pop(key, None):
                self._order.remove(key)
            elif self.delayed.pop(key, None):
                self.wake()  # it may have held the others back
            self.in_flight[key] = delivery

    def remove(self, deliveries: Iterable[Delivery]) -> None:
        """Forget in-flight deliveries whose rows have been deleted."""
        for delivery in deliveries:
            del self.in_flight[delivery.key]
            self.length -= 1

    def restore(self, deliveries: Iterable[Delivery]) -> None:
        """The reverse of `remove`."""
        for delivery in deliveries:
            self.in_flight[delivery.key] = delivery
            self.length += 1

    def requeue(self, deliveries: Iterable[Delivery], *, wake: bool = True) -> None:
        self.put([self.in_flight.pop(delivery.key) for delivery in deliveries], new=False, wake=wake)

    def delay(self, delivery: Delivery) -> None:
        self.delayed[delivery.key] = self.in_flight.pop(delivery.key)

    def resume(self, keys: Iterable[bytes]) -> None:
        """Make ready those of these deliveries that are still delayed."""
        self.put([self.delayed.pop(key) for key in keys if key in self.delayed], new=False)

    # ---- Waking consumers ----

    def wake(self) -> None:
        """Wake the longest waiter, and every watcher. A waiter that leaves events behind wakes the next."""
        if self.waiters:
            waiter = next(iter(self.waiters))
            del self.waiters[waiter]
            waiter.wake()
        while self.watchers:
            self.watchers.popitem()[0].wake()

    # ---- Looking without taking ----

    def find(self, key: bytes) -> Delivery | None:
        known = self._ready.get(key) or self.in_flight.get(key) or self.delayed.get(key)
        if known or key <= self._horizon:
            return known
        (row,) = self._store.get_many([key])
        return self._decode(key, row) if row and self._is_applied(key) else None

    def has_ready_before(self, key: bytes) -> bool:
        """May be true when there is none."""
        return self._order[0] < key if self._order else self._horizon < key

    def ready_after(self, cursor: bytes, limit: int) -> list[Delivery]:
        keys = self._order.irange(cursor, inclusive=(False, True))
        found = [self._ready[key] for key in islice(keys, limit)]
        cursor = max(cursor, self._horizon)
        while len(found) < limit and cursor != self._end:
            page, cursor = self._read(cursor, limit - len(found))
            found += page
        return found

    def listing(self, cursor: bytes, limit: int) -> list[Delivery]:
        """Deliveries in every state, in the queue's order."""
        busy = [delivery for key, delivery in (self.in_flight | self.delayed).items() if key > cursor]
        return sorted(busy + self.ready_after(cursor, limit), key=lambda delivery: delivery.key)[:limit]

    def oldest(self, limit: int) -> list[Delivery]:
        """The oldest deliveries that are not in flight, whatever their rank."""
        plain = self.prefix + u64(PLAIN_RANK)
        found = [*self.ready_after(plain, limit), *self.delayed.values()]
        found = [delivery for delivery in found if delivery.key.startswith(plain)]
        found += islice(self.by_index(BY_AGE, limit), limit)
        return sorted(found, key=lambda delivery: delivery.key[-8:])[:limit]

    def by_index(self, index: bytes, page: int) -> Iterator[Delivery]:
        """Deliveries that are not in flight, in the order of one index."""
        if self.indexed:
            for _, key in rows_under(self._store, self._index_prefix + index, page):
                if type(key) is not Damaged and key not in self.in_flight and (delivery := self.find(key)):
                    yield delivery

    def index_keys(self, delivery: Delivery) -> list[bytes]:
        return index_keys(self._index_prefix, delivery)

    def _read(self, cursor: bytes, limit: int) -> tuple[list[Delivery], bytes]:
        """The ready deliveries among the next `limit` rows, and the key up to which the store was read."""
        rows = self._store.scan(cursor + b"\0", self._end, limit)
        page = [
            self._decode(key, row)
            for key, row in rows
            if key not in self.in_flight and key not in self.delayed and self._is_applied(key)
        ]
        return page, rows[-1][0] if len(rows) == limit else self._end

    def _decode(self, key: bytes, row: bytes) -> Delivery:
        return self._stand_in(self.id, key, row) if type(row) is Damaged else Delivery.decode(key, row)

    def _is_applied(self, key: bytes) -> bool:
        # A batch's rows can be read a moment before it is applied, which then puts them here itself.
        # Only a damaged key has another length.
        return int.from_bytes(key[-8:]) < self._ledger.next_id and len(key) == self._key_size


def index_keys(prefix: bytes, delivery: Delivery) -> list[bytes]:
    """Indexes give a queue's other orders. A plain delivery is in none of them."""
    rank, sequence = POSITION.unpack(delivery.key[-16:])
    keys = []
    if rank != PLAIN_RANK:
        keys.append(prefix + BY_AGE + u64(sequence))
    if delivery.expires_at:
        keys.append(prefix + BY_EXPIRY + POSITION.pack(int(delivery.expires_at * 1000), sequence))
    if delivery.discard_rank:
        keys.append(prefix + BY_DISCARD + POSITION.pack(delivery.discard_rank, sequence))
    return keys
