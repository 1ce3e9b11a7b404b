"""Counting events. Each accepted event is in exactly one state, so the ledger always balances."""

from dataclasses import dataclass, field

from eventservice.core.schema import LEDGER_ROW

STATES = ("queued", "dead", "consumed", "expired", "discarded", "removed")
QUEUED, DEAD, CONSUMED, EXPIRED, DISCARDED, REMOVED = range(len(STATES))


@dataclass(slots=True)
class Ledger:
    next_id: int = 1  # of events, of positions in the log, and of places in queues
    accepted: int = 0
    size: int = 0  # bytes, as charged against the quota
    broadcasts: int = 0  # ever; a queue that follows the log works out its length from this
    last_broadcast: int = 0
    latest_push: float = 0
    counts: list[int] = field(default_factory=lambda: [0] * len(STATES))

    def load(self, row: bytes) -> None:
        fields = LEDGER_ROW.unpack(row)
        self.next_id, self.accepted, self.size, self.broadcasts, self.last_broadcast = fields[:5]
        self.latest_push, *self.counts = fields[5:]

    def encode(self) -> bytes:
        of_log = self.broadcasts, self.last_broadcast, self.latest_push
        return LEDGER_ROW.pack(self.next_id, self.accepted, self.size, *of_log, *self.counts)

    def copy(self) -> "Ledger":
        return object.__new__(Ledger).assign(self)

    def assign(self, other: "Ledger") -> "Ledger":
        self.next_id, self.accepted, self.size = other.next_id, other.accepted, other.size
        self.broadcasts, self.last_broadcast = other.broadcasts, other.last_broadcast
        self.latest_push, self.counts = other.latest_push, other.counts.copy()
        return self

    def move(self, count: int, before: int, after: int) -> None:
        counts = self.counts
        counts[before] -= count
        counts[after] += count
        if counts[before] < 0:  # damage has hidden that they were counted already
            self.accepted -= counts[before]
            counts[before] = 0

    def take_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def summary(self) -> dict[str, int]:
        return {"accepted": self.accepted, **dict(zip(STATES, self.counts, strict=True))}
