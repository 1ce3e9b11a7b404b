"""What is left of one queue's place in the log."""

from bisect import bisect_left
from collections.abc import Sequence

from eventservice.core.log.log import Span
from eventservice.core.queue.cursor import OPEN
from eventservice.core.schema import QUEUE_ROW, QueueKeys, Rows, Store, number_in, rows_under, u64


class Place:
    def __init__(self, store: Store, keys: QueueKeys, broadcasts: int | None) -> None:
        """`broadcasts` is the old ledger's count, if that is left."""
        (row,) = store.get_many([keys.record])
        offset, self.position, closed, _, _ = QUEUE_ROW.unpack(row or bytes(QUEUE_ROW.size))
        self._keys = keys
        self.spans: list[Span] = [
            (number_in(row), number_in(key)) for key, row in rows_under(store, keys.spans)
        ]
        self.has_row = row is not None
        self.lacks_spans = len(self.spans) < closed
        known = row is not None and not (self.position and broadcasts is None)
        self.old_length: int | None = offset + (broadcasts or 0) * bool(self.position) if known else None
        self.rows = self.dead = self.dropped = 0

    def parts(self, ids: Sequence[int]) -> list[range]:
        """Where its spans are among these sorted ids."""
        spans = [*self.spans, *([(self.position, OPEN)] if self.position else [])]
        return [range(bisect_left(ids, start), bisect_left(ids, stop)) for start, stop in spans]

    def holds(self, event_id: int) -> bool:
        at = bisect_left(self.spans, (event_id + 1, 0))
        return 0 < self.position <= event_id or (at > 0 and event_id < self.spans[at - 1][1])

    def length(self, ids: Sequence[int]) -> int:
        return self.rows + sum(map(len, self.parts(ids)))

    def new_rows(self, ids: Sequence[int]) -> Rows:
        """For a log that has only the broadcasts `ids`, and a ledger that counts just those."""
        rows: Rows = {self._keys.spans + u64(stop): None for _, stop in self.spans}
        closed = [part for part in self.parts(ids)[: len(self.spans)] if part]
        rows |= {self._keys.spans + u64(ids[part[-1]] + 1): u64(ids[part[0]]) for part in closed}
        position = min(self.position, ids[-1] + 1 if ids else 1)
        offset = self.length(ids) - len(ids) * bool(position)
        return rows | {self._keys.record: QUEUE_ROW.pack(offset, position, len(closed), self.rows, self.dead)}
