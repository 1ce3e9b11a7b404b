"""The one transaction, for proxies and sessions. It is only memory until its commit is submitted.

Each proxy and session has one Transaction object for its whole life. TRANSITIONS is its state machine.
A transaction that can no longer commit gives back what it holds at once, without waiting for its end.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum, auto
from itertools import count
from operator import attrgetter
from typing import Protocol

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.channel import Channel, Credit
from eventservice.core.commit import Commit
from eventservice.core.consumer import Consumer
from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.quota import ROW_BYTES, Quota
from eventservice.core.timers import Timer, Timers
from eventservice.errors import Cause, Refused

MAX_TRANSACTION_BYTES = 64 << 20
MAX_UNCOMMITTED_BYTES = 256 << 20  # of all open transactions
# Small transactions may take the total a quarter higher, so that large ones cannot lock them out.
SMALL_TRANSACTION_BYTES = 4 << 20

ROLLED_BACK = Failure("the transaction was rolled back", prompt=True)
CONNECTION_FAILED = Failure("the consumer's connection failed", prompt=True)

_charge = attrgetter("charge")


class State(StrEnum):
    IDLE = auto()
    OPEN = auto()
    ROLLBACK_ONLY = auto()
    TIMED_OUT = auto()


class Action(StrEnum):
    BEGIN = auto()
    WORK = auto()  # a push or a pull
    WAIT = auto()  # pull_wait
    COMMIT = auto()
    ROLLBACK = auto()
    ABORT = auto()  # by the service or an operator
    EXPIRE = auto()


IDLE, OPEN, ROLLBACK_ONLY, TIMED_OUT = State
BEGIN, WORK, WAIT, COMMIT, ROLLBACK, ABORT, EXPIRE = Action

# What each action leads to, and the refusal that its caller gets. An action that is not listed does nothing.
TRANSITIONS: dict[tuple[State, Action], tuple[State, Cause | None]] = {
    (IDLE, BEGIN): (OPEN, None),
    (IDLE, WORK): (IDLE, Cause.NO_TRANSACTION),
    (IDLE, COMMIT): (IDLE, Cause.NOTHING_TO_COMMIT),
    (OPEN, BEGIN): (OPEN, Cause.ALREADY_BEGUN),
    (OPEN, COMMIT): (IDLE, None),
    (OPEN, ROLLBACK): (IDLE, None),
    (OPEN, ABORT): (ROLLBACK_ONLY, None),
    (OPEN, EXPIRE): (TIMED_OUT, None),
    (ROLLBACK_ONLY, BEGIN): (ROLLBACK_ONLY, Cause.ALREADY_BEGUN),
    (ROLLBACK_ONLY, WORK): (ROLLBACK_ONLY, Cause.ROLLED_BACK),
    (ROLLBACK_ONLY, COMMIT): (IDLE, Cause.ROLLED_BACK),
    (ROLLBACK_ONLY, ROLLBACK): (IDLE, None),
    (ROLLBACK_ONLY, EXPIRE): (TIMED_OUT, None),
    (TIMED_OUT, BEGIN): (OPEN, None),
    (TIMED_OUT, WORK): (TIMED_OUT, Cause.TRANSACTION_TIMEOUT),
    (TIMED_OUT, WAIT): (IDLE, Cause.TRANSACTION_TIMEOUT),
    (TIMED_OUT, COMMIT): (IDLE, Cause.TRANSACTION_TIMEOUT),
    (TIMED_OUT, ROLLBACK): (IDLE, None),
}


class Owner(Protocol):
    peer: str  # the connection that it last called over; empty once that has closed or failed

    @property
    def label(self) -> str: ...


class OpenTransactions:
    """Those whose clocks run."""

    def __init__(self) -> None:
        self.all: dict[Transaction, None] = {}
        self.size = 0
        self.ids = count(1)

    def abort_disconnected(self) -> bool:
        """Take back the room that suppliers reserved before their connection ended. True if there was any.

        A client may go on over a new connection, so this is done only when someone else lacks the room.
        """
        found = [each for each in self.all if each.size and not each.owner.peer]
        for transaction in found:
            log.warning(
                "transaction_aborted", client=transaction.owner.label, reason="its connection is gone"
            )
            transaction.abort()
        return bool(found)

    def abort_on(self, channel: Channel) -> None:
        for each in list(self.all):
            reads = each.held and each.consumer and each.consumer.channel is channel
            if reads or each.channel is channel or channel in each.events:
                each.abort()


class Transaction:
    channel: Channel  # whose -ltrntime applies

    def __init__(self, owner: Owner, registry: OpenTransactions, timers: Timers, on_timeout: Failure) -> None:
        self.owner = owner
        self._registry = registry
        self._now = timers.now
        self._timer = Timer(timers, self._expire)
        self._on_timeout = on_timeout
        self.state = IDLE
        self.id = 0
        self.began_at = self.deadline = 0.0
        self.consumer: Consumer | None = None  # where it takes events from
        self.held: list[Delivery] = []
        self.events: dict[Channel, list[PendingEvent]] = {}
        self.size = 0  # as its limit counts
        self._charges: defaultdict[Quota, int] = defaultdict(int)
        self.made_dead_letter = False  # by its last rollback

    @property
    def running(self) -> bool:
        """Whether its clock runs."""
        return self.state in (OPEN, ROLLBACK_ONLY)

    def step(self, action: Action) -> None:
        """Follow TRANSITIONS, once a deadline that has passed has had its effect."""
        state = self.state
        if state is not IDLE and state is not TIMED_OUT and self._now() >= self.deadline:
            self._expire()
            state = self.state
        self.state, refusal = TRANSITIONS.get((state, action), (state, None))
        if self.state is IDLE:
            self._registry.all.pop(self, None)
        if refusal:
            raise Refused(refusal)

    def begin(self, channel: Channel) -> None:
        self.step(BEGIN)
        self.channel = channel
        self.id = next(self._registry.ids)
        self._registry.all[self] = None
        self.began_at = self._now()
        self.deadline = self.began_at + channel.limits.ltrntime
        if self.deadline < self._timer.due:
            self._timer.start(self.deadline)

    def keep_alive(self) -> None:
        self.step(WORK)
        self.deadline = self._now() + self.channel.limits.ltrntime
        self._timer.start(self.deadline)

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
        size = 0
        for event in events:
            size += len(event.payload) + ROW_BYTES
        registry = self._registry
        limit = MAX_UNCOMMITTED_BYTES * (1.25 if self.size + size <= SMALL_TRANSACTION_BYTES else 1)
        if registry.size + size > limit and not committing:
            registry.abort_disconnected()
            if registry.size + size > limit:
                raise Refused(Cause.TOO_MUCH_UNCOMMITTED)
        if credit and self.events:
            credit = credit._replace(spent=self.charged(channel.quota))
        channel.admit(events, needs_consumer=needs_consumer, credit=credit)
        if self.size + size > MAX_TRANSACTION_BYTES or self.state is not OPEN:
            channel.release(events)  # if it is not open, making room has aborted it: its connection is gone
            raise Refused(Cause.TRANSACTION_TOO_LARGE if self.state is OPEN else Cause.ROLLED_BACK)
        self.events.setdefault(channel, []).extend(events)
        self._charges[channel.quota] += sum(map(_charge, events))
        self.size += size
        registry.size += size

    def charged(self, quota: Quota) -> int:
        return self._charges[quota]

    def commit(self, acked: Sequence[Delivery] | None = None, *, preparing: bool = False) -> Commit:
        """End it, and return its commit. Given `acked`, the caller settles the other held deliveries."""
        self.step(COMMIT)
        acked = self.held if acked is None else acked
        commit = self.consumer.ack(acked, succeeded=not preparing) if self.consumer and acked else Commit({})
        for channel, events in self.events.items():
            commit.publishes[channel.id] = events
        self._registry.size -= self.size
        self.held, self.events, self.size = [], {}, 0
        self._charges.clear()
        return commit

    def rollback(self, failure: Failure | None = None) -> None:
        self.step(ROLLBACK)
        self._give_back(failure)

    def abort(self, failure: Failure | None = None) -> None:
        """Leave it rollback-only."""
        self.step(ABORT)
        self._give_back(failure)

    def release(self, deliveries: Sequence[Delivery], failure: Failure | None = None) -> bool:
        """Give back those of these deliveries that it still holds. False if there are none."""
        leaving = set(deliveries).intersection(self.held)
        if leaving and self.consumer:
            self.held = [delivery for delivery in self.held if delivery not in leaving]
            self.consumer.requeue([delivery for delivery in deliveries if delivery in leaving], failure)
        return bool(leaving)

    def close(self, failure: Failure | None = None) -> None:
        self.rollback(failure)
        self._timer.stop()

    def _give_back(self, failure: Failure | None) -> None:
        held, events = self.held, self.events
        self._registry.size -= self.size
        self.held, self.events, self.size = [], {}, 0
        self._charges.clear()
        for channel, reserved in events.items():
            channel.release(reserved)
        if held:
            assert self.consumer
            self.made_dead_letter = self.consumer.requeue(held, failure)

    def _expire(self) -> None:
        if not self.running:
            return
        if self._now() < self.deadline:
            self._timer.start(self.deadline)
            return
        self.state = TRANSITIONS[self.state, EXPIRE][0]
        del self._registry.all[self]
        log.warning("transaction_timeout", channel=self.channel.path, client=self.owner.label)
        self._give_back(self._on_timeout)
        if self.consumer:
            self.consumer.interrupt(Refused(Cause.TRANSACTION_TIMEOUT))
