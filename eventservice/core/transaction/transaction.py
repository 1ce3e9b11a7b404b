"""A transaction, from its beginning to its outcome. Until it is committed or prepared it is only memory.

    OPEN ──> COMMITTING ──> (PREPARED) ──> COMMITTED
      ├──> ROLLBACK_ONLY ─┐      └──────> ROLLED_BACK
      └──> TIMED_OUT <────┘

One that can no longer commit gives back what it holds at once. Proxies and sessions take part in it through
their Participant, and any number can.
"""

from array import array
from collections import Counter, deque
from collections.abc import Sequence
from enum import StrEnum, auto
from itertools import count
from typing import Protocol, TypeVar

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.room import Credit
from eventservice.core.commit import Change, Commit, Work
from eventservice.core.event import PendingEvent
from eventservice.core.queue.delivery import Delivery
from eventservice.core.quota import ROW_BYTES, Quota
from eventservice.core.subscription.backoff import Failure
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.timers import Timer, Timers
from eventservice.errors import Cause, Refused

MAX_TRANSACTION_BYTES = 64 << 20
MAX_UNCOMMITTED_BYTES = 256 << 20  # of all open transactions
# Small transactions may take the total a quarter higher, so that large ones cannot lock them out.
SMALL_TRANSACTION_BYTES = 4 << 20
OUTCOME_SECONDS, LIST_SECONDS = 60, 5  # a finished one's outcome is remembered for at least the first


class State(StrEnum):
    OPEN = auto()
    ROLLBACK_ONLY = auto()
    TIMED_OUT = auto()
    COMMITTING = auto()
    PREPARED = auto()
    COMMITTED = auto()
    ROLLED_BACK = auto()


OPEN, ROLLBACK_ONLY, TIMED_OUT, COMMITTING, PREPARED, COMMITTED, ROLLED_BACK = State


class Party(Protocol):
    """What a transaction needs of a Participant."""

    consumer: Consumer | None
    held: list[Delivery]

    @property
    def label(self) -> str: ...

    @property
    def is_connected(self) -> bool: ...

    def give_back(self, failure: Failure | None) -> None: ...

    def time_out(self) -> None: ...


class Transaction:
    xid = ""  # of a global one

    def __init__(self, number: int, channel: Channel, registry: "Transactions") -> None:
        self.id = number
        self.channel = channel  # whose -ltrntime applies
        self.channels = {channel}  # a global one adds each that it uses
        self._registry = registry
        self.state = OPEN
        self.began_at = registry.now()
        self.deadline = self.began_at + channel.limits.ltrntime
        self.parties: list[Party] = []
        self.events: dict[Channel, list[PendingEvent]] = {}
        self.size = 0  # as its limit counts
        self._charges: dict[Channel, int] = {}

    @property
    def label(self) -> str:
        return ", ".join(party.label for party in self.parties)

    def keep_alive(self) -> None:
        self.deadline = self._registry.now() + self.channel.limits.ltrntime
        self._registry.timer.start(self.deadline)

    def add(
        self,
        channel: Channel,
        events: Sequence[PendingEvent],
        *,
        needs_consumer: bool = False,
        credit: Credit | None = None,
        committing: bool = False,
    ) -> None:
        """Reserve room for routed events, or refuse them all. The caller has checked that it is open."""
        registry, size = self._registry, 0
        for event in events:
            size += len(event.payload) + ROW_BYTES
        if not committing:
            registry.check_room(size, is_small=self.size + size <= SMALL_TRANSACTION_BYTES)
        if credit and self.events:
            credit = credit._replace(spent=self.charged)
        charge = channel.admit(events, needs_consumer=needs_consumer, credit=credit)
        if self.size + size > MAX_TRANSACTION_BYTES or self.state is not OPEN:
            channel.room.release(events)  # if it is not open, making room has aborted it
            raise Refused(Cause.TRANSACTION_TOO_LARGE if self.state is OPEN else Cause.ROLLED_BACK)
        self.events.setdefault(channel, []).extend(events)
        self._charges[channel] = self._charges.get(channel, 0) + charge
        self.size += size
        registry.size += size

    def charged(self, quota: Quota) -> int:
        return sum(size for channel, size in self._charges.items() if quota in channel.room.quotas)

    # ---- Ending it ----

    def commit(self, *, preparing: bool = False) -> Commit:
        """Its work consumes all that its parties hold, and publishes its events."""
        work: Work = ()
        for party in self.parties:
            if party.held and party.consumer:
                work += (party.consumer.ack(party.held, succeeded=not preparing),)
                party.held = []
        for channel, events in self._stop(COMMITTING).items():
            work += (Change(channel.id, events),)
        commit = Commit(*work)
        commit.on_done = self._written
        return commit

    def _written(self, commit: Commit) -> None:
        self.finish(ROLLED_BACK if commit.error else COMMITTED)

    def abort(self, failure: Failure | None = None) -> None:
        """Leave it rollback-only."""
        if self.state is OPEN:
            for channel, events in self._stop(ROLLBACK_ONLY).items():
                channel.room.release(events)
            for party in self.parties:
                party.give_back(failure)

    def rollback(self, failure: Failure | None = None) -> None:
        self.abort(failure)
        if self.state is ROLLBACK_ONLY:
            self.finish(ROLLED_BACK)

    def check_deadline(self) -> None:
        if self.state in (OPEN, ROLLBACK_ONLY) and self._registry.now() >= self.deadline:
            log.warning("transaction_timeout", channel=self.channel.path, client=self.label)
            for party in self.parties:
                party.time_out()
            self.abort()
            self.finish(TIMED_OUT)

    def _stop(self, state: State) -> dict[Channel, list[PendingEvent]]:
        events, self.events, self.state = self.events, {}, state
        self._registry.size -= self.size
        self.size = 0
        return events

    def finish(self, outcome: State) -> None:
        self.state = outcome
        self._registry.forget(self)


T = TypeVar("T", bound=Transaction)


class Transactions:
    """The unfinished ones by id, and the outcomes of those that have finished lately."""

    def __init__(self, timers: Timers) -> None:
        self.now = timers.now
        self.by_id: dict[int, Transaction] = {}
        self.size = 0  # of the open ones' events
        self.timer = Timer(timers, self._expire)
        self.clock = 0  # counts beginnings and endings; see Participant.check_arrival
        self._ids = count(1)
        self._outcomes: deque[tuple[float, array[int]]] = deque()  # by when they began to be listed

    @property
    def running(self) -> list[Transaction]:
        """Those whose clocks run."""
        return [each for each in self.by_id.values() if each.state in (OPEN, ROLLBACK_ONLY)]

    def running_by_channel(self) -> Counter[Channel]:
        return Counter(channel for each in self.running for channel in each.channels)

    def begin(self, channel: Channel, kind: type[T]) -> T:
        transaction = kind(next(self._ids), channel, self)
        self.by_id[transaction.id] = transaction
        self.timer.start(transaction.deadline)
        return transaction

    def forget(self, transaction: Transaction) -> None:
        """All but its outcome, which takes eight bytes."""
        del self.by_id[transaction.id]
        now, outcomes = self.now(), self._outcomes
        if not outcomes or now - outcomes[-1][0] > LIST_SECONDS:
            outcomes.append((now, array("q")))
            while now - outcomes[0][0] > OUTCOME_SECONDS + LIST_SECONDS:
                outcomes.popleft()
        outcomes[-1][1].append(transaction.id if transaction.state is COMMITTED else -transaction.id)

    def state_of(self, number: int) -> State | None:
        """None if there is no such transaction, or it finished too long ago."""
        if transaction := self.by_id.get(number):
            return transaction.state
        for _, listed in self._outcomes:
            if number in listed or -number in listed:
                return COMMITTED if number in listed else ROLLED_BACK
        return None

    def _expire(self) -> None:
        for transaction in self.running:
            transaction.check_deadline()
            if transaction.state is not TIMED_OUT:
                self.timer.start(transaction.deadline)

    def check_room(self, size: int, *, is_small: bool) -> None:
        limit = MAX_UNCOMMITTED_BYTES * (1.25 if is_small else 1)
        if self.size + size > limit:
            self.abort_disconnected()
            if self.size + size > limit:
                raise Refused(Cause.TOO_MUCH_UNCOMMITTED)

    def abort_disconnected(self) -> bool:
        """Take back the room that suppliers reserved before their connection ended. True if there was any.

        A client may go on over a new connection, so this is done only when someone else lacks the room.
        """
        found = [each for each in self.running if each.size and not any(p.is_connected for p in each.parties)]
        for transaction in found:
            log.warning("transaction_aborted", client=transaction.label, reason="its connection is gone")
            transaction.abort()
        return bool(found)

    def abort_on(self, channel: Channel) -> None:
        for each in self.running:
            reads = any(p.held and p.consumer and p.consumer.channel is channel for p in each.parties)
            if reads or each.channel is channel or channel in each.events:
                each.abort()
