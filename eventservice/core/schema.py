"""What the core asks of a store, and the key and layout of every row in it.

A store is an ordered map of bytes with atomic, durable writes. Records are read whole at start. A
channel's bulk rows are only read in pages, so neither memory nor start-up time grows with the backlog.

    r s                            ServiceRecord          r g NAME           GroupRecord
    r n TOKEN                      SessionRecord          r d EPOCH N NAME   Decision
    r u TOKEN                      the number of a session's commit that was prepared and then rolled back
    r e                            EpochRecord            r h                the health check's probe
    r w ID                         the head of stored work, and under it:  N  a slice
    r k                            the steady clock's leads     r m          rows of an older format remain
    r t CHANNEL                    a removed channel whose bulk rows are still to be cleared
    r o                            where this store and those that it was copied from have been served
    r j KIND 0 NAME                a named document, such as a token, which the core does not read
    r v XID                        a Heuristic: an operator's decision that its coordinator has yet to forget
    r c CHANNEL                    ChannelRecord, and under it:
        a ID  AdminRecord    f KEY  FilterRecord    p KEY  ProxyRecord    s ID  SubscriptionRecord
        g  LEDGER_ROW        u QUEUE  QUEUE_ROW     y  HISTORY_TOTALS
        j NAME  JobRecord: how far an operator's unfinished command has come
    b CHANNEL                      the bulk rows. First the log:
        l ID                       ENTRY_ROW of a broadcast, which went to every queue that follows the log
        m ID                       ENTRY_ROW of any other event, or the mark of where a delayed one became due
        e ID                       a payload that is not small
        o KEY ID                   an unfinished broadcast with this order key
        n BUCKET                   the tallies of events that some of their subscriptions have finished
        h BUCKET SEQUENCE          HISTORY_ROW, who ended the events, and a byte for each
                                   Then the queues:
        v QUEUE STOP               the start of a span of the log that is unfinished, behind the position
        d QUEUE RANK SEQUENCE      DELIVERY_ROW, which points at an entry
        i QUEUE INDEX VALUE SEQ    an index entry: the delivery's key
        s QUEUE ID                 a checkpoint
                                   And the rest:
        z KEY                      ProxyRecord of a dormant client
        k HASH                     a remembered key        t TIME HASH       the same, by age
    x XID                          a global transaction has committed. With no XID: the last row dropped

Numbers are big-endian, so that they sort. Records are JSON. store/format.py says how to change any of this.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol, TypeGuard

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
UNMIGRATED_KEY = b"rm"
STORED_WORK = b"rw"
GROUPS = b"rg"
SESSIONS = b"rn"
UNDONE = b"ru"
DECISIONS = b"rd"
TOMBSTONES = b"rt"
NAMED = b"rj"
CHANNELS = b"rc"
HEURISTICS = b"rv"  # not "rx" or "rl", which salvage and migration read as older formats' work
BULK = b"b"
COMMITS = b"x"

# A queue has its subscription's id. These two are the channel's own; the second is for Point-To-Point.
DEAD_LETTERS, SHARED = 0, 1
SCHEDULED = 1 << 31  # added to a queue's id: where its events wait until they are due

PLACE = struct.Struct(">QQ")  # rank and sequence: the end of a delivery's key
BY_AGE, BY_EXPIRY, BY_DISCARD, BY_ORDER_KEY = b"a", b"e", b"d", b"o"  # the indexes
MAX_UNHASHED = 40  # bytes of an order key in an index

# next id, accepted, bytes, broadcasts, the last broadcast's id, the latest push's time, each state's count
LEDGER_ROW = struct.Struct(">5Qd6Q")
# length (less the ledger's broadcasts, if it follows the log), position or 0, spans, rows, dead letters
QUEUE_ROW = struct.Struct(">q4Q")

# flags, size, audience, pushed at, link, length of the order key; then any extra, that key, a small payload
ENTRY_ROW = struct.Struct(">BIIdQH")
ENTRY_EXTRA = struct.Struct(">dQQ")  # expires at, due rank, position

# id, size, audience, position, pushed at, accepted at, expires at, discard rank, rank, not before, origin,
# failures, checkpoint size, flags, replayed, length of the order key; then that key, and the reason
DELIVERY_ROW = struct.Struct(">QIIQdddQQQIIIBBH")

BUCKET_BITS = 6  # of an event's id, which are left out of its bucket's number
# bytes, events, next sequence, the id from which it is complete, the latest push that it has lost,
# and the position from which it is complete
HISTORY_TOTALS = struct.Struct(">4QdQ")
HISTORY_ROW = struct.Struct(">ddIBH")  # ended at, first pushed at, origin, fate, length of the actor


class QueueKeys(NamedTuple):
    record: bytes
    deliveries: bytes  # this and the rest are prefixes
    indexes: bytes
    spans: bytes


class ChannelKeys:
    """The keys, and the prefixes of keys, of one channel's rows."""

    def __init__(self, channel_id: int) -> None:
        record = self.record = CHANNELS + u32(channel_id)
        self.ledger = record + b"g"
        self.history_totals = record + b"y"
        # Admins, filters, proxies and subscriptions: all that decides who gets an event.
        self.clients = record + b"a", record + b"f", record + b"p", record + b"s"
        bulk = self.bulk = BULK + u32(channel_id)
        self.broadcasts = bulk + b"l"
        self.other_entries = bulk + b"m"
        self.payloads = bulk + b"e"
        self.tallies = bulk + b"n"
        self.history = bulk + b"h"
        self.remembered = bulk + b"k"
        self.remembered_by_age = bulk + b"t"

    def admin(self, role: str, number: int) -> bytes:
        return self.record + b"a" + role[:1].encode() + u32(number)

    def filter(self, key: str) -> bytes:
        return self.record + b"f" + key.encode()

    def proxy(self, key: str) -> bytes:
        return self.record + b"p" + key.encode()

    def subscription(self, number: int) -> bytes:
        return self.record + b"s" + u32(number)

    def job(self, name: str) -> bytes:
        return self.record + b"j" + name.encode()

    def dormant(self, key: str) -> bytes:
        return self.bulk + b"z" + key.encode()

    def entry(self, event_id: int, broadcast: bool) -> bytes:
        return (self.broadcasts if broadcast else self.other_entries) + u64(event_id)

    def queue(self, queue_id: int) -> QueueKeys:
        number, bulk = u32(queue_id), self.bulk
        return QueueKeys(self.record + b"u" + number, *(bulk + kind + number for kind in (b"d", b"i", b"v")))

    def checkpoint(self, queue_id: int, event_id: int) -> bytes:
        return self.bulk + b"s" + u32(queue_id) + u64(event_id)


def by_order_key(order_key: str) -> bytes:
    """No key's result begins with another's. A short key needs no hash, and keeps its neighbours."""
    text = order_key.encode("utf-8", "replace")
    if len(text) > MAX_UNHASHED:
        return BY_ORDER_KEY + b"\xfd" + blake2b(text, digest_size=16).digest()
    return BY_ORDER_KEY + text + b"\xfe"  # neither byte occurs in UTF-8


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


def number_in(key: bytes) -> int:
    """The id or sequence that it ends with."""
    return int.from_bytes(key[-8:])


def rows_under(
    store: Store, prefix: bytes, page: int = 1000, start: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    start, stop = max(start, prefix), end_of(prefix)
    while True:
        rows = store.scan(start, stop, page)
        yield from rows
        if len(rows) < page:
            return
        start = rows[-1][0] + b"\0"


def numbers_under(store: Store, prefix: bytes) -> Iterator[int]:
    """The channel or queue ids that follow a prefix in the store's keys."""
    start = prefix
    while rows := store.scan(start, end_of(prefix), 1):
        number = rows[0][0][len(prefix) :][:4]
        yield int.from_bytes(number)
        start = end_of(prefix + number) if len(number) == 4 else rows[0][0] + b"\0"
