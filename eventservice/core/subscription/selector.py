"""A filtered consumer's search of a queue that it shares.

A filter can be slow, so it runs outside the lock, on events that other consumers may take meanwhile. Only
its results are kept. Whether a match is still ready is checked when it is wanted.
"""

from collections.abc import Callable

from sortedcontainers import SortedSet

from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue

TESTS_PER_TURN = 128
TURN_SECONDS = 0.05  # of testing; after that a consumer gets a smaller batch
MAX_REMEMBERED = 1024


class Selector:
    def __init__(
        self, queue: Queue, accepts: Callable[[Delivery], bool | None], now: Callable[[], float]
    ) -> None:
        """`accepts` gives None for an event that no other consumer wants either."""
        self._queue = queue
        self._accepts = accepts
        self._now = now
        self._cursor = queue.prefix  # nothing ready up to here matches, but for these two sets
        self._untested: SortedSet[bytes] = SortedSet()
        self._matches: SortedSet[bytes] = SortedSet()
        self._clear = b"", b""  # nor after the first up to the second, if the cursor has gone back
        self._spent = 0.0  # seconds of testing since an event was taken

    def on_ready(self, key: bytes) -> None:
        if self._clear[0] < key <= self._clear[1]:
            self._clear = key, self._clear[1]
        if key <= self._cursor and key not in self._matches:
            self._untested.add(key)
            if len(self._untested) > MAX_REMEMBERED:
                if self._clear[1] <= self._cursor:
                    self._clear = max([self._untested[-1], *self._matches[-1:]]), self._cursor
                self._cursor = self._untested[0][:-1]  # just before it
                self._untested.clear()
                del self._matches[self._matches.bisect(self._cursor) :]

    def keep(self, key: bytes) -> None:
        """A match is being requeued, and nothing untested comes before it."""
        self._cursor = max(self._cursor, key)
        self._untested.discard(key)
        self._matches.add(key)

    def has(self, count: int) -> bool:
        """Whether this many ready matches are known, with nothing untested before them."""
        checked = 0
        while checked < count <= self._in_front():
            if self._queue.find_ready(self._matches[checked]):
                checked += 1
            else:
                del self._matches[checked]
        return checked >= count

    def unfinished(self) -> bool:
        return bool(self._untested or self._queue.ready_after(self._cursor, 1))

    def must_test(self, max_events: int, reserved: Delivery | None) -> bool:
        """Whether more should be tested before up to `max_events` events are taken."""
        if reserved and (reserved.key > self._cursor or self._untested.bisect_left(reserved.key)):
            return self.unfinished()  # a more urgent event may match
        enough = max_events if self._spent < TURN_SECONDS else 1
        return not self.has(enough - bool(reserved)) and self.unfinished()

    def take_first(self, _held: object = None) -> Delivery | None:
        while self._in_front():
            if delivery := self._queue.find_ready(self._matches.pop(0)):
                self._queue.take([delivery])
                self._spent = 0
                return delivery
        return None

    # ---- One turn of testing is these three, in order ----

    def next_page(self) -> list[Delivery]:
        if self._untested:
            found = {key: self._queue.find_ready(key) for key in self._untested[:TESTS_PER_TURN]}
            self._untested -= {key for key, delivery in found.items() if not delivery}
            return list(filter(None, found.values()))
        page = self._queue.ready_after(self._cursor, TESTS_PER_TURN)
        if page:
            self._untested.update(delivery.key for delivery in page)
            self._cursor = page[-1].key
            if self._clear[0] <= self._cursor < self._clear[1]:
                self._cursor = self._clear[1]
        return page

    def test(self, page: list[Delivery]) -> dict[bytes, bool | None]:
        """Needs no lock."""
        began, results = self._now(), {}
        for delivery in page:
            results[delivery.key] = self._accepts(delivery)
            if self._now() - began >= TURN_SECONDS:
                break
        self._spent += self._now() - began
        return results

    def record(self, results: dict[bytes, bool | None]) -> None:
        for key, matches in results.items():
            if key in self._untested:  # otherwise the cursor has gone back
                self._untested.remove(key)
                if matches:
                    self._matches.add(key)

    def _in_front(self) -> int:
        return self._matches.bisect(self._untested[0]) if self._untested else len(self._matches)
