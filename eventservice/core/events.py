"""An event on its way in (Draft), once accepted (Event), and in one queue (Delivery)."""

import struct
from typing import TYPE_CHECKING

from eventservice.core.ledger import Copies
from eventservice.core.storage import u64

if TYPE_CHECKING:
    from eventservice.core.channels import Channel
    from eventservice.core.queues import Queue
    from eventservice.core.routing import Routing, Target

SMALL_PAYLOAD = 1024  # up to this, a payload stays in memory with its delivery
PLAIN_RANK = 1 << 63  # lower ranks go first
LONGEST_REASON = 500

# Indexes give a queue's other orders. A plain delivery is in none of them.
BY_AGE, BY_EXPIRY, BY_DISCARD = b"a", b"e", b"d"

place = struct.Struct(">QQ").pack  # rank and sequence: the end of a delivery's key
read_place = struct.Struct(">QQ").unpack


class Draft:
    """A pushed event that is not yet committed."""

    __slots__ = (
        "channel",
        "charge",
        "expires_at",
        "key",
        "known",
        "payload",
        "priority",
        "routing",
        "targets",
        "wanted",
    )
    channel: "Channel"
    charge: int  # bytes; it and the channel are set when room is reserved

    def __init__(
        self, payload: bytes, priority: int | None = None, expires_at: float = 0, key: bytes = b""
    ) -> None:
        self.payload = payload
        self.priority = priority
        self.expires_at = expires_at  # wall time; 0 is never
        self.key = key  # a digest
        self.known = False  # True if its key kept it from being stored
        self.wanted = True  # False if the supplier's side filtered it out
        self.routing: Routing | None = None  # what `targets` was worked out from
        self.targets: list[Target] = []


class Event:
    __slots__ = ("accepted_at", "copies", "id", "payload", "shared", "size")

    def __init__(self, event_id: int, size: int, accepted_at: float, shared: bool, payload: bytes | None):
        self.id = event_id
        self.size = size
        self.accepted_at = accepted_at
        self.shared = shared
        self.payload = payload  # None when it has to be read from the store
        self.copies: Copies | None = None  # on volatile channels; persistent ones keep it in a row

    @property
    def inline(self) -> bool:
        """Whether the payload lies in the delivery's row, which halves the rows of the common case."""
        return not self.shared and self.size <= SMALL_PAYLOAD


class Delivery:
    __slots__ = (
        "checkpoint_size", "discard_rank", "event", "expires_at", "failures", "key", "origin", "queue",
        "reason", "solo",
    )  # fmt: skip
    _ROW = struct.Struct(">QIddQIII??H")

    def __init__(
        self, queue: "Queue", key: bytes, event: Event, expires_at: float = 0, discard_rank: int = 0
    ) -> None:
        self.queue = queue
        self.key = key
        self.event = event
        self.expires_at = expires_at
        self.discard_rank = discard_rank  # lowest goes first; 0 leaves it to age
        self.origin = queue.id  # differs for a dead letter: the queue that it came from
        self.failures = 0
        self.checkpoint_size = 0
        self.solo = False  # was in a batch that failed, so is offered alone
        self.reason = ""  # why its last delivery failed

    @property
    def sequence(self) -> int:
        return int.from_bytes(self.key[-8:])

    def index_keys(self) -> list[bytes]:
        rank, sequence = read_place(self.key[-16:])
        prefix = self.queue.index_prefix
        keys = []
        if rank != PLAIN_RANK:
            keys.append(prefix + BY_AGE + u64(sequence))
        if self.expires_at:
            keys.append(prefix + BY_EXPIRY + place(int(self.expires_at * 1000), sequence))
        if self.discard_rank:
            keys.append(prefix + BY_DISCARD + place(self.discard_rank, sequence))
        return keys

    def encode(self) -> bytes:
        event = self.event
        reason = self.reason.encode(errors="replace")
        head = self._ROW.pack(
            event.id, event.size, event.accepted_at, self.expires_at, self.discard_rank, self.origin,
            self.failures, self.checkpoint_size, self.solo, event.shared, len(reason),
        )  # fmt: skip
        return head + reason + (event.payload or b"") if event.inline else head + reason

    @classmethod
    def decode(cls, queue: "Queue", key: bytes, row: bytes) -> "Delivery":
        (
            event_id, size, accepted_at, expires_at, discard_rank, origin,
            failures, checkpoint_size, solo, shared, reason_size,
        ) = cls._ROW.unpack_from(row)  # fmt: skip
        payload_at = cls._ROW.size + reason_size
        event = Event(event_id, size, accepted_at, shared, row[payload_at:] or None)
        delivery = cls(queue, key, event, expires_at, discard_rank)
        delivery.origin = origin
        delivery.failures = failures
        delivery.checkpoint_size = checkpoint_size
        delivery.solo = solo
        delivery.reason = row[cls._ROW.size : payload_at].decode()
        return delivery
