"""Reading a channel's log.

A *broadcast* is an entry that went to every queue that follows the log, so it is all that its push writes.
A volatile channel's entries are only in memory. A persistent one keeps its latest unfinished ones there too.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import Protocol

from eventservice.core.ledger import Ledger
from eventservice.core.log.entry import DAMAGED, EARLY, MARK, SMALL_PAYLOAD, Entry
from eventservice.core.schema import ChannelKeys, Store, by_order_key, is_sound, number_in, rows_under, u64

MAX_CACHED = 512  # entries of a persistent channel
SHORT_SPAN = 8  # ids; to look each of them up costs less than a scan

Span = tuple[int, int]  # ids, from the first up to and without the second


class Pointer(Protocol):
    """An entry, or a delivery of one."""

    id: int
    size: int
    broadcast: bool
    payload: bytes | None


class Log:
    def __init__(self, keys: ChannelKeys, store: Store, ledger: Ledger, *, persistent: bool) -> None:
        self.keys = keys
        self.store = store
        self.ledger = ledger
        self.persistent = persistent
        self._cached: dict[int, Entry] = {}
        self._cached_ids: list[int] = []  # in order, with some that have ended
        self._cached_from = 0  # every unfinished broadcast from this id on is cached
        self.listeners: dict[Callable[[], None], None] = {}  # each is called once, at the next broadcast
        self.tap: Callable[[Sequence[Entry]], None] | None = None  # is shown the entries that it adds

    def load(self, ledger_row: bytes) -> None:
        self.ledger.load(ledger_row)
        self._cached_from = self.ledger.next_id

    def add(self, entries: Sequence[Entry]) -> None:
        """Once they are written. They are broadcasts, or volatile."""
        ids = self._cached_ids
        if self.tap:
            self.tap(entries)
        for entry in entries:
            self._cached[entry.id] = entry
            if entry.broadcast and not (ids and entry.id <= ids[-1]):  # a restored one is found by its row
                ids.append(entry.id)
        if self.persistent and len(ids) > MAX_CACHED:
            for event_id in ids[: -MAX_CACHED // 2]:
                self._cached.pop(event_id, None)
            del ids[: -MAX_CACHED // 2]
            self._cached_from = max(self._cached_from, ids[0])  # a restored one may be older

    def forget(self, ended: Iterable[int]) -> None:
        cached, ids = self._cached, self._cached_ids
        for event_id in ended:
            cached.pop(event_id, None)
        if len(ids) > 2 * len(cached) + MAX_CACHED:
            ids[:] = [each for each in ids if each in cached]

    def announce(self) -> None:
        listeners, self.listeners = self.listeners, {}
        for wake in listeners:
            wake()

    # ---- Broadcasts ----

    def read(self, spans: Sequence[Span], limit: int) -> tuple[list[Entry], int]:
        """Up to about `limit` broadcasts from the start of these spans, and the id that it has read up to."""
        start, stop = spans[0]
        if start >= self._cached_from:
            first = bisect_left(self._cached_ids, start)
            ids = self._cached_ids[first : min(bisect_left(self._cached_ids, stop), first + limit)]
            return [*filter(None, map(self._cached.get, ids))], ids[-1] + 1 if len(ids) == limit else stop
        if stop - start > SHORT_SPAN:
            found = self._scan(start, stop, limit, broadcast=True)
            return found, found[-1].id + 1 if len(found) == limit else stop
        ids = []
        for start, after in spans:
            if after - start > SHORT_SPAN or len(ids) >= limit:
                break
            ids += range(start, stop := after)
        return list(self.get((each, True) for each in ids).values()), stop

    def latest(self, seen: int) -> list[Entry] | None:
        """The broadcasts after this id, if memory has them all."""
        found, at = [], self.ledger.last_broadcast
        while at > seen and (entry := self._cached.get(at)):
            found.append(entry)
            at = entry.link
        found.reverse()
        return found if at == seen else None

    def with_key(self, order_key: str, start: int, page: int) -> Iterator[int]:
        """The ids of the unfinished broadcasts that have this order key."""
        prefix = self.keys.bulk + by_order_key(order_key)
        return (number_in(key) for key, _ in rows_under(self.store, prefix, page, prefix + u64(start)))

    # ---- Any entries. These need no lock. ----

    def get(self, wanted: Iterable[tuple[int, bool]]) -> dict[int, Entry]:
        """Those that are there. Each is named by its id, and by whether it is a broadcast."""
        found, unread = {}, []
        for event_id, broadcast in wanted:
            if (entry := self._cached.get(event_id)) and entry.broadcast == broadcast:
                found[event_id] = entry
            elif self.persistent:
                unread.append((event_id, broadcast))
        rows = self.store.get_many([self.keys.entry(*each) for each in unread]) if unread else ()
        for (event_id, broadcast), row in zip(unread, rows, strict=True):
            if row is not None:
                found[event_id] = Entry.decode(event_id, row, broadcast)
        return dict(sorted(found.items())) if unread else found

    def find(self, ids: Iterable[int]) -> dict[int, Entry]:
        return self.get((each, broadcast) for each in ids for broadcast in (True, False))

    def payloads(self, events: Sequence[Pointer]) -> list[bytes | None]:
        """None for one that has gone, or is damaged."""
        payloads = [each.payload for each in events]
        unread = {place: events[place] for place, payload in enumerate(payloads) if payload is None}
        large = {
            place: each for place, each in unread.items() if self.persistent and each.size > SMALL_PAYLOAD
        }
        keys = [self.keys.payloads + u64(each.id) for each in large.values()]
        for place, row in zip(large, self.store.get_many(keys) if keys else (), strict=True):
            payloads[place] = row if is_sound(row) else None
        entries = self.get((each.id, each.broadcast) for place, each in unread.items() if place not in large)
        for place, each in unread.items():
            if entry := entries.get(each.id):
                payloads[place] = entry.payload
        return payloads

    def page(self, start: int, stop: int, limit: int) -> list[Entry]:
        """Of a persistent channel: the first entries and marks in this range, by id."""
        parts = (self._scan(start, stop, limit, broadcast=each) for each in (True, False))
        return list(islice(merge(*parts, key=attrgetter("id")), limit))

    def in_due_order(self, page: Sequence[Entry]) -> list[tuple[Entry, float]]:
        """The events that became due in this page, each with the time at which it did."""
        delayed = self.get((each.link, False) for each in page if each.flags & MARK)
        events = (
            (delayed.get(each.link) if each.flags & MARK else each, each.pushed_at)
            for each in page
            if not (each.due_rank and each.position)
        )
        return [(entry, due_at) for entry, due_at in events if entry]

    def first_id_since(self, wall: float) -> int:
        """An id below which every event was pushed before this time."""
        low, high = 0, self.ledger.next_id
        while low < high:
            middle = (low + high) // 2
            first = next(
                (each for each in self.page(middle, high, 2) if not each.flags & (DAMAGED | EARLY)), None
            )
            if first and first.pushed_at < wall:
                low = first.id + 1
            else:
                high = middle
        return low

    def _scan(self, start: int, stop: int, limit: int, *, broadcast: bool) -> list[Entry]:
        first = self.keys.entry(start, broadcast)
        rows = self.store.scan(first, self.keys.entry(stop, broadcast), limit)
        # Only a damaged key has another length.
        return [Entry.decode(number_in(key), row, broadcast) for key, row in rows if len(key) == len(first)]
