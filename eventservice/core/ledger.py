"""Counting events. Each accepted event is in exactly one state, so the ledger always balances."""

import struct
from dataclasses import dataclass, field
from typing import Self

from eventservice.core.schema import LEDGER_ROW, REFCOUNT_ROW, u32

STATES = ("queued", "dead", "consumed", "expired", "discarded", "removed")
QUEUED, DEAD, CONSUMED, EXPIRED, DISCARDED, REMOVED = range(len(STATES))
SEEN = 0x80  # added to a shared event's outcome once any subscriber has consumed it


@dataclass(slots=True)
class Ledger:
    next_id: int = 1  # of events, and of positions in queues
    accepted: int = 0
    size: int = 0  # bytes, as charged against the quota
    counts: list[int] = field(default_factory=lambda: [0] * len(STATES))

    def load(self, row: bytes) -> None:
        self.next_id, self.accepted, self.size, *self.counts = LEDGER_ROW.unpack(row)

    def summary(self) -> dict[str, int]:
        return {"accepted": self.accepted, **dict(zip(STATES, self.counts, strict=True))}


@dataclass(slots=True)
class RefCount:
    """The deliveries of an event that has several subscribers.

    The event is queued while any of them is, then dead while any is. It ends as consumed only if all
    were, so one subscriber's loss always shows.
    """

    queued: int
    dead: int = 0
    outcome: int = CONSUMED
    given_to: frozenset[int] = (
        frozenset()
    )  # the subscriptions that have inherited it, or had a dead letter of it

    def encode(self) -> bytes:
        row = REFCOUNT_ROW.pack(self.queued, self.dead, self.outcome)
        return row + b"".join(map(u32, self.given_to)) if self.given_to else row

    @classmethod
    def decode(cls, row: bytes) -> Self:
        self = cls(*REFCOUNT_ROW.unpack_from(row))
        if tail := row[REFCOUNT_ROW.size :]:
            self.given_to = frozenset(each for (each,) in struct.iter_unpack(">I", tail))
        return self

    def move(self, source: int, target: int, lapsed: bool = False) -> tuple[int, int]:
        """Move one delivery between states. Returns the event's state before and after.

        A delivery has `lapsed` if its subscriber's successor has the event, so that it is no loss.
        """
        before = QUEUED if self.queued else DEAD
        if source == QUEUED:
            self.queued -= 1
        else:
            self.dead -= 1
        if target == QUEUED:
            self.queued += 1
        elif target == DEAD:
            self.dead += 1
        elif target == CONSUMED:
            self.outcome |= SEEN
        elif self.outcome & ~SEEN == CONSUMED and not lapsed:
            self.outcome += target - CONSUMED
        return before, QUEUED if self.queued else DEAD if self.dead else self.outcome & ~SEEN

    @property
    def is_last_chance(self) -> bool:
        """Whether one delivery is left, and no subscriber has got the event."""
        return self.queued == 1 and not self.dead and not self.outcome & SEEN
