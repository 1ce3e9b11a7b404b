"""A queue of deliveries. Memory holds its head, and whatever is in flight or delayed.

    put ──> ready ── take ──> in flight ── remove ──> (gone)
             ^  ^──── requeue ────┤
             └─ resume ─ delayed <┘ delay

Every ready delivery up to `horizon` is in memory, and those beyond it are only in the store. A volatile
queue has no stored deliveries, so its horizon never leaves the end. An event that follows another of its
order key is not ready but *blocked*: see ordering.py.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from functools import partial
from hashlib import blake2b
from heapq import heappop, merge
from itertools import islice
from typing import Protocol

from sortedcontainers import SortedDict, SortedList

from eventservice.core.event import PLAIN_RANK, Delivery
from eventservice.core.ledger import Ledger
from eventservice.core.ordering import Chains, HeldKeys
from eventservice.core.schema import (
    BY_AGE,
    BY_DISCARD,
    BY_EXPIRY,
    BY_ORDER_KEY,
    DEAD_LETTERS,
    POSITION,
    SCHEDULED,
    ChannelKeys,
    Store,
    end_of,
    rows_under,
    u64,
)
from eventservice.errors import Damaged

WINDOW = 256  # ready deliveries that a persistent queue keeps in memory
PAGES_PER_TURN = 4  # of blocked events, after which other callers get the lock
MAX_PASSES = 50  # over the held events of a volatile queue, to list them
MAX_UNHASHED = 40  # bytes of an order key in its index
_PLAIN = u64(PLAIN_RANK)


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
        self._plain = self.prefix + _PLAIN  # events with order keys have no other rank
        self._ordered = keeps_order(queue_id)
        self.index_keys = partial(index_keys, self._ordered, self._index_prefix)
        self._key_size = len(self.prefix) + POSITION.size
        self._store = store
        self._ledger = ledger
        self._persistent = persistent
        self._end = self._horizon = end_of(self.prefix)
        self._order: SortedList[bytes] = SortedList()
        self._ready: dict[bytes, Delivery] = {}
        self.in_flight: dict[bytes, Delivery] = {}  # with a transaction, a call, or a commit being written
        self.delayed: dict[bytes, Delivery] = {}  # awaiting a retry
        self._blocked: MutableMapping[bytes, Delivery] = {} if persistent else SortedDict()
        self.chains = Chains(self._blocked, self._is_waiting, self._read_chain if persistent else None)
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
    def head_is_ready(self) -> bool:
        """Whether an event can be taken with no read of the store."""
        return bool(self._ready)

    @property
    def missing(self) -> int:
        """How many deliveries the length counts that have no row. That shows once all rows have been read."""
        known = len(self._ready) + len(self.in_flight) + len(self.delayed)
        return self.length - known if self._horizon == self._end and not self.chains.members else 0

    # ---- Moving deliveries ----

    def put(
        self, deliveries: Iterable[Delivery], *, new: bool = True, wake: bool = True, heads: bool = False
    ) -> None:
        """Make stored deliveries ready, each in its own position. `heads` are first in their chains."""
        ready, order, chains = self._ready, self._order, self.chains
        joining = self._ordered and not heads
        for delivery in deliveries:
            key = delivery.key
            self.length += new
            for tell in self.on_ready:
                tell(key)
            if key > self._horizon:
                if delivery.order_key in chains.members:
                    chains.cut(delivery)
                continue
            if delivery.order_key and joining and (head := chains.join(delivery, True)):
                if key > head.key:
                    continue
                if key < head.key and head.key in ready:  # an earlier one has come back
                    del ready[head.key]
                    order.remove(head.key)
                    self._blocked[head.key] = head
            ready[key] = delivery
            order.add(key)
            if len(ready) > WINDOW and self._persistent:
                if (evicted := ready.pop(order.pop())).order_key:
                    chains.cut(evicted)
                self._horizon = order[-1]
        if wake and (self.waiters or self.watchers):
            self.wake()

    def take_first(self, held: HeldKeys | None = None) -> Delivery | None:
        """With None, `unread` says whether to look again. What follows `held` events may be taken too."""
        pages = 0
        # Older events that have yet to be read come before a follower that lies beyond the horizon.
        while not (self._ready or (held and held.followers and held.followers[0] <= self._horizon)):
            if self._horizon == self._end or pages == PAGES_PER_TURN:
                return None
            pages += 1
            self._page_in()
            if held:
                held.refresh()
        if held and held.followers and not (self._ready and self._order[0] < held.followers[0]):
            delivery = self._blocked.pop(heappop(held.followers), None)
            if delivery is None:  # reading on has cut its chain
                return self.take_first(held)
        else:
            delivery = self._ready.pop(self._order.pop(0))
        self.in_flight[delivery.key] = delivery
        return delivery

    @property
    def unread(self) -> bool:
        return self._horizon != self._end

    def _page_in(self) -> None:
        page, self._horizon = self._read(self._horizon, WINDOW)
        for delivery in page:
            waiting = delivery.key not in self.in_flight and delivery.key not in self.delayed
            head = self.chains.join(delivery, waiting) if delivery.order_key and self._ordered else None
            if waiting and (head is None or head.key >= delivery.key):
                self._ready[delivery.key] = delivery
        self._order.update(self._ready)

    def take(self, deliveries: Iterable[Delivery]) -> None:
        """Take waiting or delayed deliveries that `find` or a listing has just returned."""
        for delivery in deliveries:
            key = delivery.key
            assert key not in self.in_flight
            self._blocked.pop(key, None)
            if self._ready.pop(key, None):
                self._order.remove(key)
            elif self.delayed.pop(key, None):
                self.wake()  # it may have held the others back
            self.in_flight[key] = delivery

    def remove(self, deliveries: Iterable[Delivery]) -> None:
        """Forget in-flight deliveries whose rows have been deleted. Their keys' next events become ready."""
        by_key: dict[str, list[Delivery]] = {}
        heads = []
        for delivery in deliveries:
            del self.in_flight[delivery.key]
            self.length -= 1
            if delivery.order_key and self._ordered:
                by_key.setdefault(delivery.order_key, []).append(delivery)
        for order_key, gone in by_key.items():
            if head := self.chains.leave(order_key, gone):
                heads.append(head)
            elif self.on_ready and self.unread and (key := self._stored_head(order_key)):
                for tell in self.on_ready:  # a filtered consumer looks beyond the horizon
                    tell(key)
                self.wake()
        if heads:
            self.put(heads, new=False, heads=True)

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
        return self._known(key) or self.find_many([key]).get(key)

    def find_many(self, keys: Iterable[bytes]) -> dict[bytes, Delivery]:
        """Those that are still there, with one read of the store."""
        found, unread = {}, []
        for key in keys:
            if known := self._known(key):
                found[key] = known
            elif self._persistent and (key > self._horizon or self.chains.members):
                unread.append(key)
        for key, row in zip(unread, self._store.get_many(unread) if unread else (), strict=True):
            if row and self._is_applied(key):
                found[key] = self._decode(key, row)
        return found

    def _known(self, key: bytes) -> Delivery | None:
        return (
            self._ready.get(key) or self.in_flight.get(key) or self.delayed.get(key) or self._blocked.get(key)
        )

    def _is_waiting(self, key: bytes) -> bool:
        return key not in self.in_flight and key not in self.delayed

    def find_ready(self, key: bytes) -> Delivery | None:
        if key <= self._horizon or not self._is_waiting(key):
            return self._ready.get(key)
        found = self.find(key)
        return None if found and found.order_key and self._stored_head(found.order_key) != key else found

    def has_ready_before(self, key: bytes) -> bool:
        """May be true when there is none."""
        return self._order[0] < key if self._order else self._horizon < min(key, self._end)

    def ready_after(self, cursor: bytes, limit: int) -> list[Delivery]:
        """The ready deliveries after a position, and the blocked ones."""
        keys: Iterable[bytes] = self._order.irange(cursor, inclusive=(False, True))
        if isinstance(self._blocked, SortedDict):
            keys = merge(keys, self._blocked.irange(cursor, inclusive=(False, True)))
            return [self._ready.get(key) or self._blocked[key] for key in islice(keys, limit)]
        found = []
        if not self.chains.members:  # otherwise some before the horizon are only in the store
            found, cursor = [self._ready[key] for key in islice(keys, limit)], max(cursor, self._horizon)
        while len(found) < limit and cursor != self._end:
            page, cursor = self._read(cursor, max(limit - len(found), min(len(self.in_flight), WINDOW)))
            found += [delivery for delivery in page if self._is_waiting(delivery.key)]
        return found[:limit]

    def between(self, start: int, stop: int) -> list[Delivery]:
        """Of a persistent queue: the events with ids in this range that are where they were first put."""
        plain, by_age = self._plain, self._index_prefix + BY_AGE
        rows = self._store.scan(plain + u64(start), plain + u64(stop), stop - start) if self.length else []
        found = [self._decode(key, row) for key, row in rows]
        ranked = (
            self._store.scan(by_age + u64(start), by_age + u64(stop), stop - start) if self.indexed else []
        )
        found += filter(None, (self.find(key) for _, key in ranked))
        return [delivery for delivery in found if delivery.id == delivery.sequence]

    def listing(self, cursor: bytes, limit: int) -> list[Delivery]:
        """The next deliveries in every state, in the queue's order: about `limit`, or none at its end."""
        page: list[Delivery] = []
        if self._persistent:
            while not page and cursor != self._end:
                page, cursor = self._read(cursor, limit)
            return page
        busy = self.in_flight | self.delayed
        limit = max(limit, len(busy) // MAX_PASSES)  # each call has to look at all of them
        page = [busy[key] for key in sorted(filter(cursor.__lt__, busy))[:limit]]
        return sorted(page + self.ready_after(cursor, limit), key=lambda delivery: delivery.key)[:limit]

    def oldest(self, limit: int) -> list[Delivery]:
        """The oldest deliveries that are not in flight, whatever their rank."""
        found = [*self.ready_after(self._plain, limit), *self.delayed.values()]
        found = [delivery for delivery in found if delivery.key.startswith(self._plain)]
        found += islice(self.by_index(BY_AGE, limit), limit)
        return sorted(found, key=lambda delivery: delivery.key[-8:])[:limit]

    def by_index(self, index: bytes, page: int) -> Iterator[Delivery]:
        """Deliveries that are not in flight, in the order of one index."""
        if self.indexed:
            for _, key in rows_under(self._store, self._index_prefix + index, page):
                if type(key) is not Damaged and key not in self.in_flight and (delivery := self.find(key)):
                    yield delivery

    def _stored_with(self, order_key: str, after: bytes, page: int) -> Iterator[Delivery]:
        """A key's events, in order. A damaged row that has left the queue has left its index entry behind."""
        prefix = self._index_prefix + _by_order_key(order_key)
        while entries := self._store.scan(prefix + after[-8:] + b"\0", prefix + b"\xff", page):
            keys = [self._plain + entry[-8:] for entry, _ in entries]
            after = keys[-1]
            for key, row in zip(keys, self._store.get_many(keys), strict=True):
                if row is None or not self._is_applied(key):
                    continue
                if (delivery := self._known(key)) is None:
                    delivery = self._decode(key, row)
                    delivery.order_key = order_key  # a damaged row does not say
                if delivery.order_key:
                    yield delivery

    def _stored_head(self, order_key: str) -> bytes | None:
        return next((each.key for each in self._stored_with(order_key, b"", 1) if not each.damaged), None)

    def _read_chain(self, order_key: str, after: bytes, limit: int) -> list[Delivery]:
        stored = islice(self._stored_with(order_key, after, limit), limit)
        return [delivery for delivery in stored if delivery.key <= self._horizon]

    def _read(self, cursor: bytes, limit: int) -> tuple[list[Delivery], bytes]:
        """The deliveries of the next `limit` rows, in any state, and the key up to which it has read."""
        rows = self._store.scan(cursor + b"\0", self._end, limit)
        known = (
            self._known if self._ready or self.in_flight or self.delayed or self._blocked else self._ready.get
        )
        page = [known(key) or self._decode(key, row) for key, row in rows if self._is_applied(key)]
        return page, rows[-1][0] if len(rows) == limit else self._end

    def _decode(self, key: bytes, row: bytes) -> Delivery:
        return self._stand_in(self.id, key, row) if type(row) is Damaged else Delivery.decode(key, row)

    def _is_applied(self, key: bytes) -> bool:
        # A batch's rows can be read a moment before it is applied, which then puts them here itself.
        # Only a damaged key has another length.
        return int.from_bytes(key[-8:]) < self._ledger.next_id and len(key) == self._key_size


Place = tuple[Queue, bytes]  # with a delivery's key


class Trail:
    """Where deliveries have gone since it was made. One that comes due or is postponed gets another place."""

    def __init__(self, next_id: int) -> None:
        self._next_id = next_id
        self._moves: SortedDict[bytes, Place] = SortedDict()
        self._watched: SortedList[bytes] = SortedList()

    def watch(self, keys: Iterable[bytes]) -> None:
        """Their moves may be being written. They then have no row, and no new place yet."""
        self._watched.update(keys)

    def note(self, old: Delivery, place: Place) -> None:
        if old.id < self._next_id:
            self._moves[old.key] = place

    def is_new(self, key: bytes) -> bool:
        return int.from_bytes(key[-8:]) >= self._next_id

    def vacated(self, start: bytes, stop: bytes) -> Iterable[bytes]:
        """The keys in this range that a listing may have missed."""
        return [*self._moves.irange(start, stop), *self._watched.irange(start, stop)]

    def follow(self, place: Place) -> Place:
        while place[1] in self._moves:
            place = self._moves[place[1]]
        return place


def keeps_order(queue_id: int) -> bool:
    """Whether order keys count in this queue."""
    return queue_id != DEAD_LETTERS and not queue_id & SCHEDULED


def index_keys(ordered: bool, prefix: bytes, delivery: Delivery) -> list[bytes]:
    """Indexes give a queue's other orders. A plain delivery is in none of them."""
    sequence, keys = delivery.key[-8:], []
    if delivery.key[-16:-8] != _PLAIN:
        keys.append(prefix + BY_AGE + sequence)
    if delivery.expires_at:
        keys.append(prefix + BY_EXPIRY + u64(int(delivery.expires_at * 1000)) + sequence)
    if delivery.discard_rank:
        keys.append(prefix + BY_DISCARD + u64(delivery.discard_rank) + sequence)
    if delivery.order_key and ordered:
        keys.append(prefix + _by_order_key(delivery.order_key) + sequence)
    return keys


def _by_order_key(order_key: str) -> bytes:
    """No key's result begins with another's. A short key needs no hash, and keeps its neighbours."""
    text = order_key.encode("utf-8", "replace")
    if len(text) > MAX_UNHASHED:
        return BY_ORDER_KEY + b"\xfd" + blake2b(text, digest_size=16).digest()
    return BY_ORDER_KEY + text + b"\xfe"  # neither byte occurs in UTF-8
