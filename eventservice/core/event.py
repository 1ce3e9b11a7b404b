"""An event before its commit. Afterwards it is an entry in the log."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

PLAIN_RANK = 1 << 63  # lower ranks go first
NEWEST_FIRST = (1 << 64) - 1  # as a target's discard rank: use the sequence, reversed
MAX_ORDER_KEY = 1024  # characters
# An event from another channel's history, and one whose original is in this channel's.
REPLAYED, COPY = 1, 2


class Target(NamedTuple):
    """A queue that gets a row for an event."""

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
    left_out: Collection[int] = ()  # the subscriptions that must not
    router: object = ()  # the one that worked out the next two
    followers = 0  # queues that get it by following the log
    targets: SizedTargets = ()  # the others that get it
    counts_as = 1  # in its commit's `skipped`, if its key is known
    charge = 0  # the bytes reserved for it

    def __init__(
        self, payload: bytes, priority: int | None = None, expires_at: float = 0, key: bytes = b""
    ) -> None:
        self.payload = payload
        self.priority = priority
        self.expires_at = expires_at  # wall time; 0 is never
        self.key = key  # a digest

    def may_go_to(self, queue_id: int) -> bool:
        return self.only in (0, queue_id) and queue_id not in self.left_out

    @property
    def audience(self) -> int:
        return self.followers + len(self.targets)
