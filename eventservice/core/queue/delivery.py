"""An event in one queue. It is plain data, and points at its entry in the log."""

from typing import Self

from eventservice.core.log.entry import DAMAGED, EARLY, Entry
from eventservice.core.schema import DELIVERY_ROW, number_in

DAMAGED_REASON = "damaged"
MAX_REASON = 500  # characters
RETRY_ALONE, BROADCAST = 1, 2  # with DAMAGED, the flags of its row


class Delivery:
    # What most deliveries never change.
    expires_at = 0.0
    discard_rank = 0  # lowest goes first; 0 leaves it to age
    rank = 0  # of a scheduled event: the rank that it gets when it is due
    not_before = 0  # of a delayed event, or a postponed one that keeps its place; see schedule.py
    failures = 0
    reason = ""  # why its last delivery failed
    retry_alone = False  # it was in a batch that failed
    checkpoint_size = 0
    loaded: bytes | None = None  # a stored payload, between its check and its use
    damaged = False  # its contents are lost, so it can only be a dead letter

    def __init__(self, key: bytes, entry: Entry, origin: int, span_start: int = 0) -> None:
        self.key = key
        self.id = entry.id
        self.size = entry.size
        self.audience = entry.audience
        self.broadcast = entry.broadcast
        self.position = entry.position
        self.payload = entry.payload  # None when it has to be read
        self.order_key = entry.order_key
        self.replayed = entry.flags & 3
        self.pushed_at = self.accepted_at = entry.pushed_at  # the second is when it entered this queue
        self.origin = origin  # its queue's id; for a dead letter or a scheduled event, its subscription's
        # If it was read from the log, it stands for the ids from this one up to its own. See cursor.py.
        self.span_start = span_start
        if entry.flags & DAMAGED:
            self.damaged, self.reason = True, DAMAGED_REASON

    @property
    def sequence(self) -> int:
        return number_in(self.key)

    @property
    def key_rank(self) -> int:
        return number_in(self.key[:-8])

    @property
    def is_whole(self) -> bool:
        """Whether it can be delivered with no read of the store."""
        return self.payload is not None and not (self.checkpoint_size or self.damaged)

    @property
    def due_rank(self) -> int:
        """The time that its supplier delayed it to, until it is released. A postponement does not count."""
        return self.not_before if self.rank else 0

    def to_entry(self, payload: bytes | None) -> Entry:
        entry = Entry(self.id, payload, self.size, self.pushed_at, self.audience, self.replayed | EARLY)
        entry.broadcast, entry.order_key = self.broadcast, self.order_key
        return entry

    def encode(self) -> bytes:
        key = self.order_key.encode("utf-8", "replace")
        flags = self.retry_alone * RETRY_ALONE | self.broadcast * BROADCAST | self.damaged * DAMAGED
        row = DELIVERY_ROW.pack(
            self.id, self.size, self.audience, self.position, self.pushed_at, self.accepted_at,
            self.expires_at, self.discard_rank, self.rank, self.not_before, self.origin, self.failures,
            self.checkpoint_size, flags, self.replayed, len(key),
        )  # fmt: skip
        return row + key + self.reason.encode("utf-8", "replace")

    @classmethod
    def decode(cls, key: bytes, row: bytes) -> Self:
        self = object.__new__(cls)
        (
            self.id, self.size, self.audience, self.position, self.pushed_at, self.accepted_at,
            self.expires_at, self.discard_rank, self.rank, self.not_before, self.origin, self.failures,
            self.checkpoint_size, flags, self.replayed, key_size,
        ) = DELIVERY_ROW.unpack_from(row)  # fmt: skip
        self.key, self.payload, self.span_start = key, None, 0
        self.retry_alone, self.broadcast = bool(flags & RETRY_ALONE), bool(flags & BROADCAST)
        self.damaged = bool(flags & DAMAGED)
        at = DELIVERY_ROW.size + key_size
        self.order_key, self.reason = row[DELIVERY_ROW.size : at].decode(), row[at:].decode()
        return self
