"""An event in the log."""

from typing import Self

from eventservice.core.event import COPY
from eventservice.core.schema import ENTRY_EXTRA, ENTRY_ROW
from eventservice.errors import Damaged

SMALL_PAYLOAD = 1024  # up to this, a payload is in its entry's row, and stays in memory with it

# An entry's flags. The two lowest bits are its `replayed`.
UNWANTED = 4  # its supplier's own filters dropped it
MARK = 8  # it is no event: the delayed event `link` became due here
HAS_EXTRA = 16
DAMAGED = 32
EARLY = 64  # the clock had been set back, so an earlier entry has a later time


class Entry:
    __slots__ = (
        "audience", "broadcast", "due_rank", "expires_at", "flags", "id", "link", "order_key", "payload",
        "position", "pushed_at", "size",
    )  # fmt: skip

    def __init__(
        self, event_id: int, payload: bytes | None, size: int, pushed_at: float, audience: int, flags: int = 0
    ) -> None:
        self.id = event_id
        self.payload = payload  # None if it has a row of its own
        self.size = size
        self.pushed_at = pushed_at
        self.audience = audience  # how many queues got it
        self.flags = flags
        self.broadcast = False
        self.link = 0  # of a broadcast: the id of the one before it
        self.order_key = ""
        self.expires_at = 0.0  # as its supplier asked
        self.due_rank = 0  # if it was delayed; see schedule.py
        self.position = event_id  # in the order of becoming due; 0 until then

    @property
    def replayed(self) -> int:
        return self.flags & 3

    @property
    def damaged(self) -> bool:
        return bool(self.flags & DAMAGED)

    @property
    def is_original(self) -> bool:
        """Whether a pass through the log should deliver it. The others are repeats, or were never wanted."""
        return not (self.replayed == COPY or self.flags & UNWANTED)

    def encode(self) -> bytes:
        flags, key, extra = self.flags, b"", b""
        if self.order_key:
            key = self.order_key.encode("utf-8", "replace")
        if self.expires_at or self.due_rank:
            flags, extra = flags | HAS_EXTRA, ENTRY_EXTRA.pack(self.expires_at, self.due_rank, self.position)
        head = ENTRY_ROW.pack(flags, self.size, self.audience, self.pushed_at, self.link, len(key))
        return b"".join((head, extra, key, self.payload or b""))

    @classmethod
    def decode(cls, event_id: int, row: bytes, broadcast: bool) -> Self:
        if type(row) is Damaged:  # no field can be trusted
            self = cls(event_id, None, max(len(row) - ENTRY_ROW.size, 0), 0, 0, DAMAGED)
            self.broadcast, self.link = broadcast, event_id - 1
            return self
        flags, size, audience, pushed_at, link, key_size = ENTRY_ROW.unpack_from(row)
        self = cls(event_id, None, size, pushed_at, audience, flags & ~HAS_EXTRA)
        self.broadcast, self.link, at = broadcast, link, ENTRY_ROW.size
        if flags & HAS_EXTRA:
            self.expires_at, self.due_rank, self.position = ENTRY_EXTRA.unpack_from(row, at)
            at += ENTRY_EXTRA.size
        if key_size:
            self.order_key = row[at : at + key_size].decode()
        self.payload = row[at + key_size :] or None
        return self
