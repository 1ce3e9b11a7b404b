"""Following deliveries while an operator's command works through a queue."""

from collections.abc import Iterable

from sortedcontainers import SortedDict, SortedList

from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import number_in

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
        return number_in(key) >= self._next_id

    def vacated(self, start: bytes, stop: bytes) -> Iterable[bytes]:
        """The keys in this range that a listing may have missed."""
        return [*self._moves.irange(start, stop), *self._watched.irange(start, stop)]

    def follow(self, place: Place) -> Place:
        while place[1] in self._moves:
            place = self._moves[place[1]]
        return place
