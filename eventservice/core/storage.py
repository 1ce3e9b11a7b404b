"""What the core asks of a store, and where each row lies in it.

A store is an ordered map of bytes with atomic, durable writes. Records are read whole at start; a
channel's bulk rows only ever in pages, so that neither memory nor start-up time follows the backlog.

    r s                            ServiceRecord          r g NAME           GroupRecord
    r n TOKEN                      SessionRecord          r d EPOCH N NAME   Decision
    r t CHANNEL                    a removed channel whose bulk rows are still to be cleared
    r o                            where this store and those it was copied from have been served
    r h                            the health check's probe, written and removed at once
    r c CHANNEL                    ChannelRecord, and under it:
        a ID  AdminRecord    f KEY  FilterRecord    p KEY  ProxyRecord    l  Ledger    q QUEUE  its length
    b CHANNEL                      the bulk rows:
        q QUEUE RANK SEQUENCE      a delivery, with the payload if that is small and not shared
        x QUEUE INDEX VALUE SEQ    an index entry: the delivery's key
        e EVENT                    a payload               c EVENT           Copies of a shared event
        s QUEUE EVENT              a checkpoint            z KEY             ProxyRecord of a dormant client
        k HASH                     a remembered key        t TIME HASH       the same, by age

Numbers are big-endian, so that they sort. Records are JSON.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

Rows = dict[bytes, bytes | None]  # None deletes

u32 = struct.Struct(">I").pack
u64 = struct.Struct(">Q").pack

RECORDS = b"r"
SERVICE_KEY = b"rs"
SERVED_KEY = b"ro"
GROUPS = b"rg"
SESSIONS = b"rn"
DECISIONS = b"rd"
TOMBSTONES = b"rt"
CHANNELS = b"rc"
BULK = b"b"


class Store(Protocol):
    """Reads may run beside one write. Failures are `Refused`:

    DISK_FULL leaves the store whole and usable. After STORE_UNAVAILABLE or OUTCOME_UNKNOWN memory may
    no longer match the store, so the store refuses every later call and the service must load it anew.
    """

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` rows with start <= key < stop, in order."""

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        """All or nothing, and durable on return. Only a write that does not `grow` may use the reserve."""

    def clear(self, start: bytes, stop: bytes, limit: int) -> int:
        """Delete up to `limit` rows of the range, and say how many."""


def end_of(prefix: bytes) -> bytes:
    """The first key after all that start with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


def rows_under(store: Store, prefix: bytes, page: int = 1000) -> Iterator[tuple[bytes, bytes]]:
    start, stop = prefix, end_of(prefix)
    while rows := store.scan(start, stop, page):
        yield from rows
        start = rows[-1][0] + b"\0"
