"""What the core asks of a store, and the key and layout of every row in it.

A store is an ordered map of bytes with atomic, durable writes. Records are read whole at start. A
channel's bulk rows are only read in pages, so neither memory nor start-up time grows with the backlog.

    r s                            ServiceRecord          r g NAME           GroupRecord
    r n TOKEN                      SessionRecord          r d EPOCH N NAME   Decision
    r e                            EpochRecord            r h                the health check's probe
    r x XID                        a prepared transaction      r k           the steady clock's leads
    r l ID                         a large commit's decision, and under it:  N  a slice
    r t CHANNEL                    a removed channel whose bulk rows are still to be cleared
    r o                            where this store and those that it was copied from have been served
    r c CHANNEL                    ChannelRecord, and under it:
        a ID  AdminRecord    f KEY  FilterRecord    p KEY  ProxyRecord    l  LEDGER_ROW    q QUEUE  its length
        h  HISTORY_TOTALS    o QUEUE  Succession: what becomes of the backlog of a subscriber that has gone
        j NAME  JobRecord: how far an operator's unfinished command has come
    b CHANNEL                      the bulk rows:
        q QUEUE RANK SEQUENCE      DELIVERY_ROW, its reason, and the payload if that is small and not shared
        x QUEUE INDEX VALUE SEQ    an index entry: the delivery's key
        e EVENT                    a payload               c EVENT           REFCOUNT_ROW of a shared event
        s QUEUE EVENT              a checkpoint            z KEY             ProxyRecord of a dormant client
        k HASH                     a remembered key        t TIME HASH       the same, by age
        y BUCKET SEQUENCE          HISTORY_ROW, who ended the events, and a HISTORY_ENTRY for each

Numbers are big-endian, so that they sort. Records are JSON. store/format.py says how to change any of this.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, TypeGuard

from eventservice.errors import Damaged

Rows = dict[bytes, bytes | None]  # None deletes

u32 = struct.Struct(">I").pack
u64 = struct.Struct(">Q").pack

RECORDS = b"r"
SERVICE_KEY = b"rs"
SERVED_KEY = b"ro"
EPOCHS_KEY = b"re"
PROBE_KEY = b"rh"
CLOCK_KEY = b"rk"
PREPARED = b"rx"
LARGE = b"rl"
GROUPS = b"rg"
SESSIONS = b"rn"
DECISIONS = b"rd"
TOMBSTONES = b"rt"
CHANNELS = b"rc"
BULK = b"b"

# A channel's own queues. A subscription's queue has its proxy's id.
DEAD_LETTERS, SHARED = 0, 1
SCHEDULED = 1 << 31  # added to a queue's id: where its events wait until they are due

POSITION = struct.Struct(">QQ")  # rank and sequence: the end of a delivery's key
BY_AGE, BY_EXPIRY, BY_DISCARD, BY_ORDER_KEY = b"a", b"e", b"d", b"o"  # the indexes

LEDGER_ROW = struct.Struct(">9Q")  # next id, accepted, bytes, and the count of each state
REFCOUNT_ROW = struct.Struct(">IIB")  # queued, dead, outcome; then the id of each subscription in `given_to`
# event id, size, accepted at, expires at, discard rank, origin, failures, checkpoint size, flags, shared,
# length of the reason
DELIVERY_ROW = struct.Struct(">QIddQIIIB?H")
RETRY_ALONE, HAS_EXTRA, DAMAGED = 1, 2, 4  # its flags
# With HAS_EXTRA it goes on: rank, pushed at, not before, replayed, length of the order key; then that key.
DELIVERY_EXTRA = struct.Struct(">QdQBH")

BUCKET_BITS = 7  # of an event's id, which are left out of its history bucket's number
HISTORY_TOTALS = struct.Struct(">4Q")  # bytes, events, next sequence, complete from
# ended at, first pushed at, highest id, origin, fate, final entries, their payload rows' bytes, actor length
HISTORY_ROW = struct.Struct(">ddQIBHQH")
# id, pushed at, size, flags, length of the order key; then that key, a small payload, and a due rank
HISTORY_ENTRY = struct.Struct(">QdIBH")


class ChannelKeys:
    """The keys, and the prefixes of keys, of one channel's rows."""

    def __init__(self, channel_id: int) -> None:
        self.record = CHANNELS + u32(channel_id)
        self.ledger = self.record + b"l"
        self.clients = self.record + b"a", self.record + b"f", self.record + b"p"  # admins, filters, proxies
        self.bulk = BULK + u32(channel_id)
        self.history_totals = self.record + b"h"
        self.history = self.bulk + b"y"
        self.payloads = self.bulk + b"e"
        self.refcounts = self.bulk + b"c"
        self.remembered = self.bulk + b"k"
        self.remembered_by_age = self.bulk + b"t"

    def admin(self, role: str, number: int) -> bytes:
        return self.record + b"a" + role[:1].encode() + u32(number)

    def filter(self, key: str) -> bytes:
        return self.record + b"f" + key.encode()

    def proxy(self, key: str) -> bytes:
        return self.record + b"p" + key.encode()

    def succession(self, queue_id: int) -> bytes:
        return self.record + b"o" + u32(queue_id)

    def job(self, name: str) -> bytes:
        return self.record + b"j" + name.encode()

    def dormant(self, key: str) -> bytes:
        return self.bulk + b"z" + key.encode()

    def queue(self, queue_id: int) -> tuple[bytes, bytes, bytes]:
        """The prefixes of its deliveries and of its index entries, and the key of its length."""
        number = u32(queue_id)
        return self.bulk + b"q" + number, self.bulk + b"x" + number, self.record + b"q" + number

    def checkpoint(self, queue_id: int, event_id: int) -> bytes:
        return self.bulk + b"s" + u32(queue_id) + u64(event_id)


def decision_key(name: str, epoch: int, number: int) -> bytes:
    return DECISIONS + u64(epoch) + u64(number) + name.encode()


class Store(Protocol):
    """Reads may run beside one write. Failures are `Refused`. A value that fails its checksum is `Damaged`.

    After STORE_UNAVAILABLE or OUTCOME_UNKNOWN memory may no longer match the store, so the store refuses
    every later call and the service must load it again. Any other cause leaves the store whole and usable.
    """

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` rows with start <= key < stop, in order."""

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        """All or nothing, and durable on return. Only a write that does not `grow` may use the reserve."""

    def set_aside(self, size: int) -> None:
        """From now on, keep room for this many bytes from writes that grow. This does no I/O."""


def is_sound(row: bytes | None) -> TypeGuard[bytes]:
    return row is not None and type(row) is not Damaged


def end_of(prefix: bytes) -> bytes:
    """The first key after all that start with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def rows_under(store: Store, prefix: bytes, page: int = 1000) -> Iterator[tuple[bytes, bytes]]:
    start, stop = prefix, end_of(prefix)
    while rows := store.scan(start, stop, page):
        yield from rows
        start = rows[-1][0] + b"\0"
