"""The rows of formats 1 and 2 that format 3 does not have. Format 1 has only some of them.

r x XID    a prepared transaction         r l ID    a large commit's decision, and under it:  N  a slice
r c CHANNEL
    l  LEDGER_ROW    q QUEUE  its length    h  HISTORY_TOTALS    o QUEUE  what becomes of a backlog
b CHANNEL
    q QUEUE RANK SEQUENCE    DELIVERY_ROW, with the payload if that is small and not shared
    x                        the indexes of those
    c EVENT                  REFCOUNT_ROW of a shared event, whose payload has a row whatever its size
    y BUCKET SEQUENCE        HISTORY_ROW, who ended the events, and a HISTORY_ENTRY for each
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from eventservice.core.ledger import CONSUMED
from eventservice.core.log.entry import UNWANTED, Entry
from eventservice.core.queue.delivery import Delivery
from eventservice.core.schema import ChannelKeys

PREPARED, LARGE = b"rx", b"rl"
HELD_BACK = 1 << 61  # the rank at which live events waited in the schedule of one that was catching up
BUCKET_BITS = 7

LEDGER_ROW = struct.Struct(">9Q")  # next id, accepted, bytes, and the count of each state
HISTORY_TOTALS = struct.Struct(">4Q")  # bytes, events, next sequence, complete from
REFCOUNT_ROW = struct.Struct(">IIB")  # queued, dead, outcome; then the subscriptions that were given it
_SEEN = 0x80  # in its outcome

DELIVERY_ROW = struct.Struct(">QIddQIIIB?H")
_DELIVERY_EXTRA = struct.Struct(">QdQBH")
_RETRY_ALONE, _HAS_EXTRA, _DAMAGED = 1, 2, 4

HISTORY_ROW = struct.Struct(">ddQIBHQH")
_HISTORY_ENTRY = struct.Struct(">QdIBH")
_INLINE, _FINAL, _UNWANTED, _DELAYED = 4, 8, 16, 32


class OldKeys:
    def __init__(self, keys: ChannelKeys) -> None:
        self.ledger, self.lengths = keys.record + b"l", keys.record + b"q"
        self.history_totals, self.successions = keys.record + b"h", keys.record + b"o"
        self.deliveries, self.indexes = keys.bulk + b"q", keys.bulk + b"x"
        self.refcounts, self.history = keys.bulk + b"c", keys.bulk + b"y"


class RefCount(NamedTuple):
    queued: int
    dead: int
    was_consumed: bool
    loss: int  # the state in which a subscriber first lost it, or 0
    given_to: set[int]

    @classmethod
    def decode(cls, row: bytes) -> "RefCount":
        queued, dead, outcome = REFCOUNT_ROW.unpack_from(row)
        given_to = {each for (each,) in struct.iter_unpack(">I", row[REFCOUNT_ROW.size :])}
        state = outcome & ~_SEEN
        return cls(queued, dead, bool(outcome & _SEEN), 0 if state == CONSUMED else state, given_to)


def decode_delivery(key: bytes, row: bytes) -> tuple[Delivery, bool]:
    """Also says whether other queues have the event too."""
    (
        event_id, size, accepted_at, expires_at, discard_rank, origin,
        failures, checkpoint_size, flags, shared, reason_size,
    ) = DELIVERY_ROW.unpack_from(row)  # fmt: skip
    new, at = Delivery(key, Entry(event_id, None, size, accepted_at, 1), origin), DELIVERY_ROW.size
    if flags & _HAS_EXTRA:
        new.rank, pushed_at, new.not_before, new.replayed, length = _DELIVERY_EXTRA.unpack_from(row, at)
        at += _DELIVERY_EXTRA.size + length
        new.pushed_at, new.order_key = pushed_at or accepted_at, row[at - length : at].decode()
    new.expires_at, new.discard_rank = expires_at, discard_rank
    new.failures, new.checkpoint_size = failures, checkpoint_size
    new.retry_alone, new.damaged = bool(flags & _RETRY_ALONE), bool(flags & _DAMAGED)
    new.reason, new.payload = row[at : at + reason_size].decode(), row[at + reason_size :] or None
    return new, shared


class Ending(NamedTuple):
    """A row of history."""

    ended_at: float
    origin: int
    fate: int
    actor: bytes
    entries: list[tuple[Entry, bool]]  # each with whether this ended the event

    @classmethod
    def decode(cls, row: bytes) -> "Ending":
        ended_at, _, _, origin, fate, _, _, actor_size = HISTORY_ROW.unpack_from(row)
        at = HISTORY_ROW.size + actor_size
        return cls(ended_at, origin, fate, row[HISTORY_ROW.size : at], list(_entries(row, at)))


def _entries(row: bytes, at: int) -> Iterator[tuple[Entry, bool]]:
    while at < len(row):
        event_id, pushed_at, size, flags, key_size = _HISTORY_ENTRY.unpack_from(row, at)
        entry = Entry(event_id, None, size, pushed_at, 1, flags & 3 | (UNWANTED if flags & _UNWANTED else 0))
        at += _HISTORY_ENTRY.size + key_size
        entry.order_key = row[at - key_size : at].decode()
        if flags & _INLINE:
            entry.payload, at = row[at : at + size], at + size
        if flags & _DELAYED:
            entry.due_rank, at = int.from_bytes(row[at : at + 8]), at + 8
        entry.position = 0 if entry.due_rank else event_id
        yield entry, bool(flags & _FINAL)
