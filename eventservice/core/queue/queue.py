"""A queue of deliveries. Memory holds its head, and whatever is in flight or delayed.

    put ──> ready ── take ──> in flight ── remove ──> (gone)
             ^  ^──── requeue ────┤
             └─ resume ─ delayed <┘ delay

Every ready delivery up to its *horizon* is in memory, and those beyond it are only in the store. New
broadcasts are read from the log when the queue is next used, so an idle queue costs a push nothing. An event
that follows another of its order key is not ready but *blocked*: see ordering.py.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop
from itertools import islice
from typing import Protocol

from eventservice.core.log.log import Log
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.ordering import Chains, HeldKeys
from eventservice.core.queue.stored import StoredQueue
from eventservice.core.schema import BY_AGE, u64

WINDOW = 256  # ready deliveries that a queue keeps in memory
PAGES_PER_TURN = 4  # of blocked events, after which other callers get the lock


class Waiter(Protocol):
    wake: Callable[[], None]


class Waiters:
    """The calls that wait for a queue's events."""

    def __init__(self, stored: StoredQueue) -> None:
        self._stored = stored
        self.takers: dict[Waiter, None] = {}  # any event suits them, so they are woken one at a time
        self.watchers: dict[Waiter, None] = {}  # may not want the event, so all are woken

    def add(self, waiter: Waiter, *, watching: bool) -> None:
        self.takers.pop(waiter, None)  # it may have gained a filter
        (self.watchers if watching else self.takers)[waiter] = None
        self.listen_to_log()

    def listen_to_log(self) -> None:
        if self._stored.cursor.position and (self.takers or self.watchers):
            self._stored.log.listeners[self.wake] = None

    def remove(self, waiter: Waiter) -> None:
        self.takers.pop(waiter, None)
        self.watchers.pop(waiter, None)
        if not (self.takers or self.watchers):
            self._stored.log.listeners.pop(self.wake, None)

    def wake(self) -> None:
        """Wake the longest waiter, and every watcher. One that leaves events behind wakes the next."""
        if self.takers:
            waiter = next(iter(self.takers))
            del self.takers[waiter]
            waiter.wake()
        while self.watchers:
            self.watchers.popitem()[0].wake()
        if self.takers:
            self.listen_to_log()


class Queue:
    def __init__(self, queue_id: int, log: Log) -> None:
        self.id = queue_id
        self.stored = stored = StoredQueue(queue_id, log)
        self.prefix = stored.prefix
        self._ledger = log.ledger
        self._end = self._horizon = stored.end
        self._seen = log.ledger.last_broadcast  # memory takes no account of later ones yet
        self._order: list[bytes] = []  # the keys of the ready ones, sorted
        self._ready: dict[bytes, Delivery] = {}
        self.in_flight: dict[bytes, Delivery] = {}  # with a transaction, a call, or a commit being written
        self.delayed: dict[bytes, Delivery] = {}  # awaiting a retry
        self.unblocking: list[Delivery] = []  # in flight only to be ended, which frees their order keys
        self.is_stalled = False  # the write for those has failed, and awaits its retry
        self.chains = Chains(self._is_waiting, self._read_chain)
        self._blocked = self.chains.blocked
        self.waiters = Waiters(stored)
        self.on_ready: list[Callable[[bytes], None]] = []  # told the key of each delivery that becomes ready
        self.prepared = 0  # transactions that hold some of it

    def load(self, row: bytes) -> None:
        self.stored.load(row)
        self._horizon, self._seen = self.prefix, self._ledger.last_broadcast

    @property
    def length(self) -> int:
        return self.stored.length

    @property
    def waiting(self) -> int:
        """How many are ready or delayed."""
        return self.stored.length - len(self.in_flight)

    @property
    def has_ready(self) -> bool:
        return self.stored.length > len(self.in_flight) + len(self.delayed)

    @property
    def head_is_ready(self) -> bool:
        """Whether an event can be taken with no read of the store."""
        self.look_at_log()
        return bool(self._ready)

    @property
    def unread(self) -> bool:
        return self._horizon != self._end

    @property
    def missing(self) -> int:
        """How many deliveries the length counts that are not there. That shows once all have been read."""
        self.look_at_log()
        known = len(self._ready) + len(self.in_flight) + len(self.delayed)
        return max(self.length - known, 0) if self._horizon == self._end and not self.chains.members else 0

    def look_at_log(self) -> None:
        """Take in the broadcasts that have come since it last looked, up to its horizon."""
        seen, self._seen = self._seen, self._ledger.last_broadcast
        if seen == self._seen or self.stored.cursor.is_empty:
            return
        if self._horizon == self._end or self.stored.plain + u64(seen) < self._horizon:
            page, stop = self.stored.newer_than(seen, WINDOW)
            if stop < self._horizon:
                self._horizon = stop
                while self._order and self._order[-1] > stop:
                    del self._ready[self._order.pop()]
            self._place(page, self.stored.ordered)

    # ---- Moving deliveries ----

    def put(self, deliveries: Iterable[Delivery], *, wake: bool = True, heads: bool = False) -> None:
        """Make stored deliveries ready, each in its own place. `heads` are first in their chains."""
        self.look_at_log()
        self._place(deliveries, self.stored.ordered and not heads)
        if wake:
            self.waiters.wake()

    def _place(self, deliveries: Iterable[Delivery], joining: bool) -> None:
        ready, order, chains = self._ready, self._order, self.chains
        for delivery in deliveries:
            key = delivery.key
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
            insort(order, key)
            if len(ready) > WINDOW:
                if (evicted := ready.pop(order.pop())).order_key:
                    chains.cut(evicted)
                self._horizon = order[-1]

    def take_first(self, held: HeldKeys) -> Delivery | None:
        """With None, `unread` says whether to look again. What follows `held` events may be taken too.

        Call `look_at_log` first.
        """
        pages = 0
        # Older events that have yet to be read come before a follower that lies beyond the horizon.
        while not (self._ready or (held.followers and held.followers[0] <= self._horizon)):
            if self._horizon == self._end or pages == PAGES_PER_TURN:
                return None
            pages += 1
            self._page_in()
            held.refresh()
        if held.followers and not (self._ready and self._order[0] < held.followers[0]):
            delivery = self._blocked.pop(heappop(held.followers), None)
            if delivery is None:  # reading on has cut its chain
                return self.take_first(held)
        else:
            delivery = self._ready.pop(self._order.pop(0))
        self.in_flight[delivery.key] = delivery
        return delivery

    def _page_in(self) -> None:
        page, self._horizon = self._read(self._horizon, WINDOW)
        for delivery in page:
            waiting = delivery.key not in self.in_flight and delivery.key not in self.delayed
            head = self.chains.join(delivery, waiting) if delivery.order_key and self.stored.ordered else None
            if waiting and (head is None or head.key >= delivery.key):
                self._ready[delivery.key] = delivery
        self._order = sorted(self._ready)

    def take(self, deliveries: Iterable[Delivery]) -> None:
        """Take waiting or delayed deliveries that `find` or a listing has just returned."""
        for delivery in deliveries:
            key = delivery.key
            assert key not in self.in_flight
            self._blocked.pop(key, None)
            if self._ready.pop(key, None):
                self._order.remove(key)
            elif self.delayed.pop(key, None):
                self.waiters.wake()  # it may have held the others back
            self.in_flight[key] = delivery

    def note_ending(self, deliveries: Iterable[Delivery] = ()) -> None:
        """Add those that have order keys to `unblocking`, and drop from it what is no longer in flight."""
        listed = (*self.unblocking, *deliveries)
        self.unblocking = [each for each in listed if each.order_key and each.key in self.in_flight]
        if self.is_stalled and not self.unblocking:
            self.is_stalled = False
            self.waiters.wake()

    def remove(self, deliveries: Iterable[Delivery]) -> None:
        """Forget in-flight deliveries that the store no longer has. Their keys' next events become ready."""
        by_key: dict[str, list[Delivery]] = {}
        for delivery in deliveries:
            del self.in_flight[delivery.key]
            if delivery.order_key and self.stored.ordered:
                by_key.setdefault(delivery.order_key, []).append(delivery)
        if by_key:
            self._unblock(by_key)
        if self.unblocking:
            self.note_ending()

    def _unblock(self, by_key: dict[str, list[Delivery]]) -> None:
        self.look_at_log()
        heads = []
        for order_key, gone in by_key.items():
            if head := self.chains.leave(order_key, gone):
                heads.append(head)
            elif self.on_ready and self.unread and (key := self._stored_head(order_key)):
                for tell in self.on_ready:  # a filtered consumer looks beyond the horizon
                    tell(key)
                self.waiters.wake()
        if heads:
            self.put(heads, heads=True)

    def requeue(self, deliveries: Iterable[Delivery], *, wake: bool = True) -> None:
        self.put([self.in_flight.pop(delivery.key) for delivery in deliveries], wake=wake)

    def delay(self, delivery: Delivery) -> None:
        self.delayed[delivery.key] = self.in_flight.pop(delivery.key)

    def resume(self, keys: Iterable[bytes]) -> None:
        """Make ready those of these deliveries that are still delayed."""
        self.put([self.delayed.pop(key) for key in keys if key in self.delayed])

    # ---- Looking without taking ----

    def find(self, key: bytes) -> Delivery | None:
        return self._known(key) or self.find_many([key]).get(key)

    def find_many(self, keys: Iterable[bytes]) -> dict[bytes, Delivery]:
        """Those that are still there."""
        self.look_at_log()
        found, unread = {}, []
        for key in keys:
            if known := self._known(key):
                found[key] = known
            elif key > self._horizon or self.chains.members:
                unread.append(key)
        return found | self.stored.find(unread) if unread else found

    def _known(self, key: bytes) -> Delivery | None:
        return (
            self._ready.get(key) or self.in_flight.get(key) or self.delayed.get(key) or self._blocked.get(key)
        )

    def _is_waiting(self, key: bytes) -> bool:
        return key not in self.in_flight and key not in self.delayed

    def find_ready(self, key: bytes) -> Delivery | None:
        self.look_at_log()
        if key <= self._horizon or not self._is_waiting(key):
            return self._ready.get(key)
        found = self.find(key)
        is_keyed = found and found.order_key and not found.damaged
        return None if found and is_keyed and self._stored_head(found.order_key) != key else found

    def has_ready_before(self, key: bytes) -> bool:
        """May be true when there is none."""
        self.look_at_log()
        return self._order[0] < key if self._order else self._horizon < min(key, self._end)

    def ready_after(self, cursor: bytes, limit: int) -> list[Delivery]:
        """The ready deliveries after a key, and the blocked ones."""
        self.look_at_log()
        found = []
        if not self.chains.members:  # otherwise some before the horizon are only in the store
            keys = self._order[bisect_right(self._order, cursor) :][:limit]
            found, cursor = [self._ready[key] for key in keys], max(cursor, self._horizon)
        while len(found) < limit and cursor != self._end:
            page, cursor = self._read(cursor, max(limit - len(found), min(len(self.in_flight), WINDOW)))
            found += [delivery for delivery in page if self._is_waiting(delivery.key)]
        return found[:limit]

    def listing(self, cursor: bytes, limit: int) -> list[Delivery]:
        """The next deliveries in every state, in the queue's order: about `limit`, or none at its end."""
        self.look_at_log()
        page: list[Delivery] = []
        while not page and cursor != self._end:
            page, cursor = self._read(cursor, limit)
        return page

    def oldest(self, limit: int) -> list[Delivery]:
        """The oldest deliveries that are not in flight, whatever their rank."""
        found = [*self.ready_after(self.stored.plain, limit), *self.delayed.values()]
        found = [delivery for delivery in found if delivery.key.startswith(self.stored.plain)]
        found += islice(self.by_index(BY_AGE, limit), limit)
        return sorted(found, key=lambda delivery: delivery.key[-8:])[:limit]

    def by_index(self, index: bytes, page: int) -> Iterator[Delivery]:
        """Deliveries that are not in flight, in the order of one index."""
        return filter(
            None, (self.find(k) for k in self.stored.keys_by(index, page) if k not in self.in_flight)
        )

    def _stored_with(self, order_key: str, after: bytes, page: int) -> Iterator[Delivery]:
        """A key's events, in order. The indexes also name some that have left."""
        candidates = self.stored.keys_with(order_key, after, page)
        while keys := list(islice(candidates, page)):
            stored = self.stored.find(keys)
            for key in filter(stored.__contains__, keys):
                stored[key].order_key = order_key  # a damaged row does not say
                if (delivery := self._known(key) or stored[key]).order_key:
                    yield delivery

    def _stored_head(self, order_key: str) -> bytes | None:
        return next((each.key for each in self._stored_with(order_key, b"", 8) if not each.damaged), None)

    def _read_chain(self, order_key: str, after: bytes, limit: int) -> list[Delivery]:
        stored = islice(self._stored_with(order_key, after, limit), limit)
        return [delivery for delivery in stored if delivery.key <= self._horizon]

    def _read(self, cursor: bytes, limit: int) -> tuple[list[Delivery], bytes]:
        page, stop = self.stored.read(cursor, limit)
        if self._ready or self.in_flight or self.delayed or self._blocked:
            page = [self._known(each.key) or each for each in page]
        return page, stop
