"""What a batch does to one queue."""

from eventservice.core.queue.cursor import Plan
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.quota import Charges
from eventservice.core.schema import PLACE, QUEUE_ROW, Rows, number_in


class QueueDelta:
    """Fill it in, then `write` it, and once its rows are stored, apply it."""

    _change: Plan | None = None
    _position = 0  # if its cursor only moves on to here
    _offset = _rows = 0

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.added: list[Delivery] = []
        self.restored: list[Delivery] = []  # added too, but they stay in flight
        self.updated: dict[bytes, Delivery] = {}
        self.gone: list[Delivery] = []
        self.follows = bool(queue.stored.cursor.position)
        self.dead = queue.stored.dead

    def write(self, rows: Rows, charges: Charges, persistent: bool) -> int:
        """Returns by how many bytes the queue's charge grows. The ledger must be as before the batch."""
        stored = self.queue.stored
        cursor, ledger = stored.cursor, stored.log.ledger
        if self._ends_in_turn():
            self._offset, self._rows = stored.offset - len(self.gone), stored.rows
            if persistent:
                row = QUEUE_ROW.pack(self._offset, self._position, cursor.closed, self._rows, self.dead)
                rows[stored.keys.record] = row
            return 0
        if self.updated:
            for each in self.gone:
                self.updated.pop(each.key, None)
        from_log = self._leave_log(rows)
        new = [*self.added, *self.restored, *(d for d in self.updated.values() if d.key in from_log)]
        old = [each for each in self.gone if each.key not in from_log]
        indexed = 0
        for delivery in (*new, *self.updated.values()):
            rows[delivery.key] = delivery.encode()
        for delivery in new:
            for key in stored.index_keys(delivery):
                rows[key], indexed = delivery.key, indexed + 1
        for delivery in old:
            rows[delivery.key] = None
            for key in stored.index_keys(delivery):
                rows[key], indexed = None, indexed - 1

        length = stored.length + len(self.added) + len(self.restored) - len(self.gone)
        self._offset = length - ledger.broadcasts if self.follows else length
        key_size = len(stored.prefix) + PLACE.size  # a stand-in for a missing one had no row
        self._rows = stored.rows + len(new) - sum([len(each.key) == key_size for each in old])
        if persistent:
            position, spans = self._change[2:] if self._change else (cursor.position, cursor.closed)
            row = QUEUE_ROW.pack(self._offset, position, spans, max(self._rows, 0), self.dead)
            rows[stored.keys.record] = row if length or stored.ordered else None  # see `check_counts`
        stored.arriving = {each.key for each in self.added} if self.added else ()
        return charges.row * (len(new) - len(old)) + charges.index_entry * indexed

    def _ends_in_turn(self) -> bool:
        """The usual case: it loses just the broadcasts that are next after its position."""
        if self.added or self.updated or self.restored or not self.follows:
            return False
        position = self.queue.stored.cursor.position
        for each in self.gone:
            if not 0 < each.span_start <= position <= each.id:
                return False
            position = each.id + 1
        self._position = position
        return position > 0

    def _leave_log(self, rows: Rows) -> set[bytes]:
        """Plan the cursor's change. Returns the keys of the deliveries that it loses."""
        stored = self.queue.stored
        leaving = [each for each in (*self.gone, *self.updated.values()) if each.span_start]
        if not leaving and self.follows == bool(stored.cursor.position):
            return set()
        runs = sorted([(each.span_start, each.id + 1) for each in leaving])
        # One that was read from the log may have been given a row since.
        self._change, missed = stored.cursor.plan(runs, self.follows, stored.log.ledger.last_broadcast + 1)
        stored.cursor.write(self._change, rows)
        return {each.key for each in leaving if not (missed and number_in(each.key) in missed)}

    def apply(self) -> None:
        """Call this after the ledger's change."""
        stored = self.queue.stored
        stored.offset, stored.rows, stored.arriving = self._offset, max(self._rows, 0), ()
        stored.dead = self.dead
        if self._position:
            stored.cursor.move_on(self._position)
        elif self._change:
            started = self.follows and not stored.cursor.position
            stored.cursor.apply(self._change)
            if started:
                self.queue.waiters.listen_to_log()
        for delivery in self.updated.values():
            delivery.span_start = 0
        if self.added:
            self.queue.put(self.added)
        # Last, since this may read a key's next events from the store, and would find the new ones there.
        if self.gone:
            self.queue.remove(self.gone)
