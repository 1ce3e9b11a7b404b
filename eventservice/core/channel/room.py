"""Whether a channel has room for more events: under its -edmax, and in each quota that covers it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from eventservice.core.commit import Runtime
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import DEAD, QUEUED, Ledger
from eventservice.core.log.tally import Tallies, count
from eventservice.core.queue.delivery import Delivery
from eventservice.core.quota import NEARLY_FULL, Charges, Quota
from eventservice.errors import Cause, Refused

PRESSURE_SECONDS = 0.5  # the least time between reviews of what is filling


class Credit(NamedTuple):
    """What a commit ends. Its new events may use that room, so that workers can drain a full store."""

    source: "Room"
    acked: Sequence[Delivery]
    rejected: Sequence[Delivery] = ()
    spent: Callable[[Quota], int] = lambda _: 0  # the bytes that the commit already adds to a quota


class Room:
    def __init__(self, ledger: Ledger, charges: Charges, tallies: Tallies | None, runtime: Runtime) -> None:
        self._ledger = ledger
        self.charges = charges
        self._tallies = tallies
        self._runtime = runtime
        self.quotas: list[Quota] = []  # the service's, then its group's and its own if those are set
        self.reserved = 0  # events that have been promised room and are not yet committed
        self._reserved_bytes = 0
        self.max_queued = self._edmax = 0  # the first is where pushes are refused
        self.filling = False  # as of the last review of the pressure
        # The longest backlog of a subscription that is in use, or None if every one is.
        self.present_backlog: Callable[[], int | None] = lambda: None
        self._safe_until = 0  # as a next id: no backlog that counts can reach the limit before it

    def configure(self, edmax: int, max_length: int) -> None:
        self._edmax, self.max_queued = edmax, min(edmax, max_length or edmax)
        self.recount()

    def recount(self) -> None:
        """Other subscriptions count now, or one has grown with no push."""
        self._safe_until = 0

    def set_quotas(self, quotas: list[Quota], history: int) -> None:
        for sign, listed in ((-1, self.quotas), (1, quotas)):
            for quota in listed:
                quota.used += sign * self._ledger.size
                quota.reserved += sign * self._reserved_bytes
                quota.history += sign * history
        self.quotas = quotas

    # ---- Reserving ----

    def reserve(self, events: Sequence[PendingEvent]) -> int:
        """Whether there is room or not. Returns the bytes reserved."""
        charges, size = self.charges, 0
        for event in events:
            event.charge = len(event.payload) + charges.event
            if event.targets or event.key:
                event.charge += charges.row * (len(event.targets) + bool(event.key))
            size += event.charge
        self._promise(len(events), size)
        return size

    def release(self, events: Sequence[PendingEvent]) -> None:
        size = 0
        for event in events:
            size += event.charge
        self._promise(-len(events), -size)

    def _promise(self, events: int, size: int) -> None:
        self.reserved += events
        self._reserved_bytes += size
        for quota in self.quotas:
            quota.reserved += size

    # ---- Checking ----

    def is_tight(self) -> bool:
        """Whether what is reserved may not fit."""
        for quota in self.quotas:
            if quota.used + quota.reserved + quota.headroom > quota.limit:
                return True
        return self._ledger.counts[QUEUED] + self.reserved > self.max_queued

    def is_nearly_full(self) -> bool:
        for quota in self.quotas:
            if quota.used >= quota.limit * NEARLY_FULL:
                return bool(self._ledger.size)
        return self._ledger.counts[QUEUED] >= self.max_queued * NEARLY_FULL

    def check(self, size: int, credit: Credit | None, *, leave_headroom: bool = False) -> None:
        """Raise unless what is reserved fits once the commit is applied, or it frees the `size` it adds."""
        while (too_many := self.lacks_places(credit)) or self.short_quota(size, credit, leave_headroom):
            if not self._runtime.make_room():
                self._runtime.pressure.start_in(PRESSURE_SECONDS)
                raise Refused(Cause.CHANNEL_FULL if too_many else Cause.OVER_QUOTA)

    def could_hold(self, events: Sequence[PendingEvent]) -> bool:
        """Whether a push would fit if nothing else were there, not even a subscriber."""
        size = sum(len(each.payload) + self.charges.event for each in events)
        return len(events) <= self.max_queued and all(size <= q.limit - q.headroom for q in self.quotas)

    def lacks_places(self, credit: Credit | None) -> bool:
        ledger, free = self._ledger, self.max_queued - self.reserved
        if ledger.counts[QUEUED] <= free or ledger.next_id + self.reserved <= self._safe_until:
            return False
        counted = self.counted
        self._safe_until = ledger.next_id + self.max_queued - counted
        if counted > free and credit and credit.source is self:
            free += self.freed_by([*credit.acked, *credit.rejected])[0]
        return counted > free

    def short_quota(self, size: int, credit: Credit | None, leave_headroom: bool) -> Quota | None:
        for quota in self.quotas:
            own = credit if credit and credit.acked and quota in credit.source.quotas else None
            headroom = quota.headroom if leave_headroom else 0
            if own:  # in a chain of workers, a busy stage must leave some for an idle one
                headroom = headroom // 2 if self._ledger.counts[QUEUED] else 0
            excess = quota.used + quota.reserved + headroom - quota.limit
            if excess <= 0 or (
                quota is self.quotas[0] and quota.spares(self._ledger.size + self._reserved_bytes)
            ):
                continue
            if not (own and min(excess, size + own.spent(quota)) <= own.source.freed_by(own.acked)[1]):
                return quota
        return None

    @property
    def counted(self) -> int:
        """The queued events that count against its limit. Under -edmax, absent subscriptions' do not."""
        present = self.present_backlog() if self.max_queued == self._edmax else None
        return self._ledger.counts[QUEUED] if present is None else present

    @property
    def free_places(self) -> int:
        """For dead letters that are to be redone."""
        return max(self._edmax - self.reserved - self.counted, 0)

    def freed_by(self, deliveries: Sequence[Delivery]) -> tuple[int, int]:
        """The queued events and the bytes that acking these would be sure to free."""
        events = size = 0
        seen: Counter[int] = Counter()  # a move takes an event from all its queues
        for delivery in deliveries:
            tally = self._tallies.of(delivery) if self._tallies else 1
            seen[delivery.id] += 1
            events += count(tally, QUEUED) == 1
            size += delivery.checkpoint_size + (0 if delivery.span_start else self.charges.row)
            if count(tally, QUEUED) + count(tally, DEAD) == seen[delivery.id]:
                size += self.charges.event + delivery.size
        return events, size
