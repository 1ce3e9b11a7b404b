"""An event before its commit (PendingEvent), and after it in one queue (Delivery). Both are plain data."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from eventservice.core.ledger import RefCount
from eventservice.core.schema import DAMAGED, DELIVERY_ROW, HAS_RANK, RETRY_ALONE, u64

SMALL_PAYLOAD = 1024  # up to this, a payload stays in memory with its delivery
PLAIN_RANK = 1 << 63  # lower ranks go first
NEWEST_FIRST = (1 << 64) - 1  # as a target's discard rank: use the sequence, reversed
DAMAGED_REASON = "damaged"
MAX_REASON = 500  # characters


class Target(NamedTuple):
    """Where routing has sent an event."""

    queue_id: int
    rank: int = PLAIN_RANK
    expires_at: float = 0
    discard_rank: int = 0


class PendingEvent:
    wanted = True  # False if the supplier's own filters dropped it
    rejection = ""  # if set, it is stored as a dead letter with this reason
    router: object = None  # the one that worked out `targets`
    targets: Sequence[Target] = ()
    charge = 0  # the bytes reserved for it

    def __init__(
        self, payload: bytes, priority: int | None = None, expires_at: float = 0, key: bytes = b""
    ) -> None:
        self.payload = payload
        self.priority = priority
        self.expires_at = expires_at  # wall time; 0 is never
        self.key = key  # a digest


class Delivery:
    __slots__ = (
        "accepted_at", "checkpoint_size", "damaged", "discard_rank", "expires_at", "failures", "id", "key",
        "loaded", "origin", "payload", "rank", "reason", "refcount", "retry_alone", "shared", "size",
    )  # fmt: skip

    def __init__(
        self, key: bytes, event_id: int, size: int, accepted_at: float, shared: bool, origin: int,
        payload: bytes | None, expires_at: float = 0, discard_rank: int = 0,
    ) -> None:  # fmt: skip
        self.key = key
        self.id = event_id
        self.size = size
        self.accepted_at = accepted_at
        self.shared = shared  # other queues have the event too
        self.origin = origin  # its queue's id; for a dead letter or a scheduled event, that of its subscriber
        self.payload = payload  # None when it has to be read from the store
        self.expires_at = expires_at
        self.discard_rank = discard_rank  # lowest goes first; 0 leaves it to age
        self.rank = 0  # of a scheduled event: the rank that it gets when it is due
        self.refcount: RefCount | None = None  # on volatile channels; persistent ones keep it in a row
        self.failures = 0
        self.reason = ""  # why its last delivery failed
        self.retry_alone = False  # it was in a batch that failed
        self.checkpoint_size = 0
        self.loaded: bytes | None = None  # a stored payload, between its check and its use
        self.damaged = False  # its contents are lost, so it can only be a dead letter

    @property
    def sequence(self) -> int:
        return int.from_bytes(self.key[-8:])

    @property
    def is_whole(self) -> bool:
        """Whether it can be delivered with no read of the store."""
        return self.payload is not None and not (self.checkpoint_size or self.damaged)

    def encode(self) -> bytes:
        reason = self.reason.encode(errors="replace")
        flags = self.retry_alone | (self.rank and HAS_RANK) | (self.damaged and DAMAGED)
        row = DELIVERY_ROW.pack(
            self.id, self.size, self.accepted_at, self.expires_at, self.discard_rank, self.origin,
            self.failures, self.checkpoint_size, flags, self.shared, len(reason),
        )  # fmt: skip
        if self.rank:
            row += u64(self.rank)
        # Keeping a small payload here halves the rows of the common case.
        inline = not self.shared and self.size <= SMALL_PAYLOAD
        return row + reason + (self.payload or b"") if inline else row + reason

    @classmethod
    def decode(cls, key: bytes, row: bytes) -> Self:
        (
            event_id, size, accepted_at, expires_at, discard_rank, origin,
            failures, checkpoint_size, flags, shared, reason_size,
        ) = DELIVERY_ROW.unpack_from(row)  # fmt: skip
        reason_at = DELIVERY_ROW.size + (8 if flags & HAS_RANK else 0)
        payload_at = reason_at + reason_size
        payload = row[payload_at:] or None
        delivery = cls(key, event_id, size, accepted_at, shared, origin, payload, expires_at, discard_rank)
        delivery.rank = int.from_bytes(row[DELIVERY_ROW.size : reason_at])
        delivery.failures = failures
        delivery.reason = row[reason_at:payload_at].decode()
        delivery.retry_alone = bool(flags & RETRY_ALONE)
        delivery.damaged = bool(flags & DAMAGED)
        delivery.checkpoint_size = checkpoint_size
        return delivery
