"""Checking a store's rows against its ledgers and against each other, in one pass and bounded memory.

Where rows refer to other rows, one side adds each reference's hash to a total and the other side subtracts
what it is. The totals end at zero only if both sides name the same things.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterable

from eventservice.core import history
from eventservice.core.broker import Broker
from eventservice.core.channel import Channel
from eventservice.core.event import SMALL_PAYLOAD, Delivery
from eventservice.core.ledger import DEAD, QUEUED, STATES, RefCount
from eventservice.core.quota import ROW_BYTES
from eventservice.core.records import ProxyRecord
from eventservice.core.schema import BULK, DEAD_LETTERS, RECORDS, is_sound, u64

_BULK_PREFIX = len(BULK) + 4

_MISMATCHES = {
    "payloads": "payloads are missing, left over or of the wrong size",
    "copies": "the counts of shared events do not match their deliveries",
    "checkpoints": "checkpoints are missing, left over or of the wrong size",
    "indexes": "the indexes do not match the deliveries",
    "keys": "remembered keys do not match their list by age",
}


def audit(
    broker: Broker, rows: Iterable[tuple[bytes, bytes]], readable: Callable[[bytes], bool]
) -> list[str]:
    """What is wrong, given every row of the store that `broker` was loaded from."""
    books = {c.keys.bulk: _ChannelAudit(c, readable) for c in broker.channels.values() if c.persistent}
    strays = 0
    for key, row in rows:
        prefix = key[:_BULK_PREFIX]
        if book := books.get(prefix):
            book.enter(key, row)
        elif key.startswith(BULK):
            strays += int.from_bytes(prefix[len(BULK) :]) not in broker.tombstones
        else:
            strays += not key.startswith(RECORDS)
    problems = [f"{book.channel.path}: {problem}" for book in books.values() for problem in book.problems()]
    return problems + ([f"{strays} rows belong to no channel"] if strays else [])


class _ChannelAudit:
    """One channel's ledger, as its rows give it."""

    def __init__(self, channel: Channel, readable: Callable[[bytes], bool]) -> None:
        self.channel = channel
        self._readable = readable
        self._queues = {queue.id: queue for queue in channel.all_queues()}
        self._lengths: Counter[int] = Counter()
        self._states: Counter[int] = Counter()
        self._totals: Counter[str] = Counter()
        self._size = self._history_size = 0
        self._damaged_rows = 0
        self._bad_rows = 0
        self._bad_payloads = 0

    def enter(self, key: bytes, row: bytes) -> None:
        kind, rest = key[_BULK_PREFIX : _BULK_PREFIX + 1], key[_BULK_PREFIX + 1 :]
        if not is_sound(row):
            self._damaged_rows += 1
            return
        try:
            match kind:
                case b"q":
                    self._delivery(int.from_bytes(rest[:4]), key, row)
                case b"c":
                    self._shared_event(int.from_bytes(rest), RefCount.decode(row))
                case b"e":
                    self._tally("payloads", -1, key, len(row))
                    self._bad_payloads += not self._readable(row)
                case b"s" if row:
                    self._tally("checkpoints", -1, key, len(row))
                    self._bad_payloads += not self._readable(row)
                case b"x":
                    self._tally("indexes", -1, key, row)
                case b"k":
                    self._tally("keys", 1, key)
                    self._size += ROW_BYTES
                case b"t":
                    self._tally("keys", -1, row)
                case b"y":
                    self._history_row(row)
                case b"z":
                    ProxyRecord.decode(row)
                case _:
                    self._bad_rows += kind != b"s"
        except (ValueError, TypeError, OverflowError, struct.error):
            self._bad_rows += 1

    def _tally(self, what: str, times: int, *reference: object) -> None:
        self._totals[what] += times * hash(reference)

    def _delivery(self, queue_id: int, key: bytes, row: bytes) -> None:
        channel, delivery = self.channel, Delivery.decode(key, row)
        state = DEAD if queue_id == DEAD_LETTERS else QUEUED
        inline = not delivery.shared and delivery.size <= SMALL_PAYLOAD
        self._lengths[queue_id] += 1
        self._size += ROW_BYTES + delivery.checkpoint_size
        self._bad_rows += not delivery.id <= delivery.sequence < channel.ledger.next_id
        for index_key in self._queues[queue_id].index_keys(delivery) if queue_id in self._queues else ():
            self._tally("indexes", 1, index_key, key)
        if delivery.checkpoint_size:
            checkpoint_key = channel.keys.checkpoint(delivery.origin, delivery.id)
            self._tally("checkpoints", 1, checkpoint_key, delivery.checkpoint_size)
        if delivery.shared:
            self._tally("copies", -1, delivery.id, delivery.size, state)
        else:
            self._count_event(delivery.id, delivery.size, state, inline=inline)
        self._damaged_rows += delivery.damaged
        if inline and not delivery.damaged:
            payload = delivery.payload or b""
            self._bad_payloads += len(payload) != delivery.size or not self._readable(payload)

    def _history_row(self, row: bytes) -> None:
        self._history_size += len(row) + history.ROW_OVERHEAD
        for entry in history.decode(row):
            self._bad_payloads += entry.payload is not None and not self._readable(entry.payload)
            if entry.flags & history.FINAL and entry.payload is None:
                self._history_size += entry.size
                self._tally("payloads", 1, self.channel.keys.payloads + u64(entry.id), entry.size)

    def _shared_event(self, event_id: int, refcount: RefCount) -> None:
        (payload,) = self.channel.store.get_many([self.channel.keys.payloads + u64(event_id)])
        size = len(payload or b"")
        self._tally("copies", refcount.queued, event_id, size, QUEUED)
        self._tally("copies", refcount.dead, event_id, size, DEAD)
        self._count_event(event_id, size, QUEUED if refcount.queued else DEAD, inline=False)

    def _count_event(self, event_id: int, size: int, state: int, *, inline: bool) -> None:
        self._states[state] += 1
        self._size += size
        if not inline:
            self._tally("payloads", 1, self.channel.keys.payloads + u64(event_id), size)

    def problems(self) -> list[str]:
        ledger = self.channel.ledger
        found = [f"{self._damaged_rows} rows are damaged"] if self._damaged_rows else []
        if ledger.accepted != sum(ledger.counts):
            found.append(f"the ledger has {ledger.accepted} accepted and accounts for {sum(ledger.counts)}")
        for state in (QUEUED, DEAD):
            recorded, seen = ledger.counts[state], self._states[state]
            if recorded != seen:
                found.append(f"the ledger has {recorded} {STATES[state]} and the rows {seen}")
        if ledger.size != self._size:
            found.append(f"the ledger has {ledger.size} bytes and the rows {self._size}")
        if self.channel.history.size != self._history_size:
            found.append(f"history has {self.channel.history.size} bytes and its rows {self._history_size}")
        for queue_id in sorted({*self._queues, *self._lengths}):
            recorded = self._queues[queue_id].length if queue_id in self._queues else 0
            if recorded != self._lengths[queue_id]:
                found.append(f"queue {queue_id} has length {recorded} and {self._lengths[queue_id]} rows")
        found += [text for what, text in _MISMATCHES.items() if self._totals[what]]
        if self._bad_rows:
            found.append(f"{self._bad_rows} rows are malformed")
        if self._bad_payloads:
            found.append(f"{self._bad_payloads} payloads cannot be read")
        return found
