"""What a batch does to one queue."""

from collections.abc import Sequence

from eventservice.core.ledger import Ledger
from eventservice.core.queue.cursor import Plan
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.quota import Charges
from eventservice.core.schema import PLACE, QUEUE_ROW, Rows, number_in


class QueueDelta:
    """Fill it in, then `write` it, and once its rows are stored, apply it."""

    __slots__ = ("_offset", "_plan", "_position", "_rows", "_switch_at", "added", "dead", "gone", "queue",
                 "restored", "updated")  # fmt: skip

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.added: list[Delivery] = []
        self.restored: Sequence[Delivery] = ()  # added too, but as in flight
        self.updated: dict[bytes, Delivery] = {}
        self.gone: list[Delivery] = []
        self.dead = 0  # the change in the count of its dead letters
        self._offset = self._rows = 0  # the changes in these two of StoredQueue's
        self._switch_at = 0  # the id at which it starts or stops following the log
        self._plan: Plan | None = None
        self._position = 0  # in place of a plan, if its cursor only moves on to here

    def switch(self, ledger: Ledger) -> None:
        """Start following the log at its end, or else stop."""
        self._switch_at = ledger.last_broadcast + 1
        self._offset = ledger.broadcasts if self.queue.stored.cursor.position else -ledger.broadcasts

    def write(self, rows: Rows, charges: Charges, persistent: bool) -> int:
        """Returns by how many bytes the queue's charge grows."""
        stored, growth = self.queue.stored, 0
        self._offset -= len(self.gone)
        if self.dead < -stored.dead:  # damage has hidden some
            self.dead = -stored.dead
        if self.added or self.updated or self.restored or self._switch_at or not self._ends_in_turn():
            growth = self._write_rows(rows, charges)
        if persistent:
            cursor, offset = self._plan or stored.cursor, stored.offset + self._offset
            position = self._position or cursor.position
            row = QUEUE_ROW.pack(
                offset, position, cursor.closed, stored.rows + self._rows, stored.dead + self.dead
            )
            rows[stored.keys.record] = row if offset or stored.ordered else None  # see `check_counts`
        return growth

    def _ends_in_turn(self) -> bool:
        """The usual case: it loses just the broadcasts that are next after its position."""
        position = self.queue.stored.cursor.position
        for each in self.gone:
            if not 0 < each.span_start <= position <= each.id:
                return False
            position = each.id + 1
        self._position = position
        return True

    def _write_rows(self, rows: Rows, charges: Charges) -> int:
        stored = self.queue.stored
        for each in self.gone if self.updated else ():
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
        self._offset += len(self.added) + len(self.restored)
        key_size = len(stored.prefix) + PLACE.size  # a stand-in for a missing one had no row
        self._rows = max(len(new) - sum([len(each.key) == key_size for each in old]), -stored.rows)
        stored.arriving = {each.key for each in (*self.added, *self.restored)}
        return charges.row * (len(new) - len(old)) + charges.index_entry * indexed

    def _leave_log(self, rows: Rows) -> set[bytes]:
        """Plan the cursor's change. Returns the keys of the deliveries that it loses."""
        cursor = self.queue.stored.cursor
        leaving = [each for each in (*self.gone, *self.updated.values()) if each.span_start]
        if not (leaving or self._switch_at):
            return set()
        # One that was read from the log may have been given a row since.
        self._plan, missed = cursor.plan(sorted([(e.span_start, e.id + 1) for e in leaving]), self._switch_at)
        cursor.write(self._plan, rows)
        return {each.key for each in leaving if not (missed and number_in(each.key) in missed)}

    def apply(self) -> None:
        """Call this after the ledger's change."""
        queue, stored = self.queue, self.queue.stored
        stored.offset += self._offset
        stored.dead += self.dead
        if self._position:
            stored.cursor.move_on(self._position)
        else:
            stored.rows, stored.arriving = stored.rows + self._rows, ()
            if self._plan:
                stored.cursor.apply(self._plan)
            if self._switch_at:
                queue.waiters.listen_to_log()
            for delivery in self.updated.values():
                delivery.span_start = 0
            for delivery in self.restored:
                queue.in_flight[delivery.key] = delivery
            if self.added:
                queue.put(self.added)
        # Last, since this may read a key's next events from the store, and would find the new ones there.
        queue.remove(self.gone)
