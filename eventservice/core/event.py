"""An event before its commit (PendingEvent), and after it in one queue (Delivery). Both are plain data."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

from eventservice.core.ledger import RefCount
from eventservice.core.schema import DAMAGED, DELIVERY_EXTRA, DELIVERY_ROW, HAS_EXTRA, RETRY_ALONE

SMALL_PAYLOAD = 1024  # up to this, a payload stays in memory with its delivery
PLAIN_RANK = 1 << 63  # lower ranks go first
NEWEST_FIRST = (1 << 64) - 1  # as a target's discard rank: use the sequence, reversed
DAMAGED_REASON = "damaged"
MAX_REASON = 500  # characters
MAX_ORDER_KEY = 1024  # characters
# An event from another channel's history, and one whose original is in this channel's.
REPLAYED, COPY = 1, 2


class Target(NamedTuple):
    """Where routing has sent an event."""

    queue_id: int
    rank: int = PLAIN_RANK
    expires_at: float = 0
    discard_rank: int = 0


class SizedTargets(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Target]: ...


class PendingEvent:
    wanted = True  # False if the supplier's own filters dropped it
    rejection = ""  # if set, it is stored as a dead letter with this reason
    order_key = ""
    due_rank = 0  # if it is delayed; see schedule.py
    replayed = 0
    only = 0  # if set, the one subscription that may get it
    router: object = ()  # the one that worked out `targets`
    targets: SizedTargets = ()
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
        "loaded", "not_before", "order_key", "origin", "payload", "pushed_at", "rank", "reason", "refcount",
        "replayed", "retry_alone", "shared", "size",
    )  # fmt: skip

    def __init__(
        self, key: bytes, event_id: int, size: int, accepted_at: float, shared: bool, origin: int,
        payload: bytes | None, expires_at: float = 0, discard_rank: int = 0,
    ) -> None:  # fmt: skip
        self.key = key
        self.id = event_id
        self.size = size
        self.accepted_at = accepted_at  # by this queue
        self.pushed_at = 0.0  # if that was earlier
        self.order_key = ""
        self.not_before = 0  # of a delayed event, or a postponed one that keeps its place; see schedule.py
        self.replayed = 0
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

    @property
    def position_rank(self) -> int:
        return int.from_bytes(self.key[-16:-8])

    @property
    def due_rank(self) -> int:
        """The time that its supplier delayed it to, until it is released. A postponement does not count."""
        return self.not_before if self.rank else 0

    def encode(self) -> bytes:
        reason = self.reason.encode("utf-8", "replace") if self.reason else b""
        extra = b""
        if self.order_key or self.rank or self.pushed_at or self.replayed:
            key = self.order_key.encode("utf-8", "replace")
            extra = DELIVERY_EXTRA.pack(self.rank, self.pushed_at, self.not_before, self.replayed, len(key))
            extra += key
        flags = self.retry_alone | (HAS_EXTRA if extra else 0) | (self.damaged and DAMAGED)
        row = DELIVERY_ROW.pack(
            self.id, self.size, self.accepted_at, self.expires_at, self.discard_rank, self.origin,
            self.failures, self.checkpoint_size, flags, self.shared, len(reason),
        )  # fmt: skip
        # Keeping a small payload here halves the rows of the common case.
        inline = not self.shared and self.size <= SMALL_PAYLOAD
        return b"".join((row, extra, reason, self.payload or b"" if inline else b""))

    @classmethod
    def decode(cls, key: bytes, row: bytes) -> Self:
        (
            event_id, size, accepted_at, expires_at, discard_rank, origin,
            failures, checkpoint_size, flags, shared, reason_size,
        ) = DELIVERY_ROW.unpack_from(row)  # fmt: skip
        self = cls(key, event_id, size, accepted_at, shared, origin, None, expires_at, discard_rank)
        at = DELIVERY_ROW.size
        if flags & HAS_EXTRA:
            self.rank, self.pushed_at, self.not_before, self.replayed, length = DELIVERY_EXTRA.unpack_from(
                row, at
            )
            at += DELIVERY_EXTRA.size + length
            self.order_key = row[at - length : at].decode()
        if reason_size or flags & ~HAS_EXTRA:
            self.reason = row[at : at + reason_size].decode()
            self.retry_alone, self.damaged = bool(flags & RETRY_ALONE), bool(flags & DAMAGED)
        self.failures, self.checkpoint_size = failures, checkpoint_size
        self.payload = row[at + reason_size :] or None
        return self
