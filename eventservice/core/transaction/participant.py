"""A proxy's or session's part in its current transaction, and Interstage's rules for each call on it."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Protocol

from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.queue.delivery import Delivery
from eventservice.core.subscription.backoff import Failure
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.transaction.transaction import (
    OPEN,
    ROLLBACK_ONLY,
    TIMED_OUT,
    State,
    Transaction,
    Transactions,
)
from eventservice.errors import Cause, Refused

ROLLED_BACK = Failure("the transaction was rolled back", prompt=True)
CONNECTION_FAILED = Failure("the consumer's connection failed", prompt=True)


class Action(StrEnum):
    BEGIN = auto()
    WORK = auto()  # a push or a pull
    WAIT = auto()  # pull_wait
    COMMIT = auto()


BEGIN, WORK, WAIT, COMMIT = Action

# By the state of its transaction, if it has one: the refusal, and whether that ends its part in it.
REFUSALS: dict[tuple[State | None, Action], tuple[Cause, bool]] = {
    (None, WORK): (Cause.NO_TRANSACTION, False),
    (None, COMMIT): (Cause.NOTHING_TO_COMMIT, False),
    (OPEN, BEGIN): (Cause.ALREADY_BEGUN, False),
    (ROLLBACK_ONLY, BEGIN): (Cause.ALREADY_BEGUN, False),
    (ROLLBACK_ONLY, WORK): (Cause.ROLLED_BACK, False),
    (ROLLBACK_ONLY, COMMIT): (Cause.ROLLED_BACK, True),
    (TIMED_OUT, WORK): (Cause.TRANSACTION_TIMEOUT, False),
    (TIMED_OUT, WAIT): (Cause.TRANSACTION_TIMEOUT, True),
    (TIMED_OUT, COMMIT): (Cause.TRANSACTION_TIMEOUT, True),
}


class Owner(Protocol):
    peer: str  # the connection that it last called over; empty once that has closed or failed

    @property
    def label(self) -> str: ...


class Participant:
    def __init__(self, owner: Owner, registry: Transactions, on_timeout: Failure) -> None:
        self.owner = owner
        self._registry = registry
        self._on_timeout = on_timeout
        self.transaction: Transaction | None = None
        self.consumer: Consumer | None = None  # where it takes events from
        self.held: list[Delivery] = []
        self.made_dead_letter = False  # by its last rollback
        self.blames = True  # a failure counts against the events that it holds
        self._changed_at = 0  # on the registry's clock: when its client last began or ended a transaction

    @property
    def label(self) -> str:
        return self.owner.label

    @property
    def is_connected(self) -> bool:
        return bool(self.owner.peer)

    @property
    def state(self) -> State | None:
        return self.transaction.state if self.transaction else None

    @property
    def running(self) -> bool:
        """Whether its transaction's clock runs."""
        return self.state in (OPEN, ROLLBACK_ONLY)

    def is_late(self, arrived: int) -> bool:
        """A call belongs to the transaction that was open when it arrived. Its client may since have given
        up on it, and gone on to another.
        """
        return self._changed_at > arrived

    def check_arrival(self, arrived: int) -> None:
        if self._changed_at > arrived:
            raise Refused(Cause.ROLLED_BACK)

    def note_change(self) -> None:
        self._changed_at = self._registry.clock = self._registry.clock + 1

    def check(self, action: Action) -> None:
        """Raise if the action is not allowed, once a deadline that has passed has had its effect."""
        if transaction := self.transaction:
            transaction.check_deadline()
        if refusal := REFUSALS.get((transaction.state if transaction else None, action)):
            if refusal[1]:
                self.rollback()
            raise Refused(refusal[0])

    def working(self) -> Transaction:
        self.check(WORK)
        assert self.transaction
        return self.transaction

    def begin(self, channel: Channel) -> Transaction:
        self.check(BEGIN)
        return self.join(self._registry.begin(channel, Transaction))

    def join(self, transaction: Transaction) -> Transaction:
        self.transaction = transaction
        transaction.parties.append(self)
        return transaction

    def commit(self, *, preparing: bool = False) -> Commit:
        self.check(COMMIT)
        assert self.transaction
        commit = self.transaction.commit(preparing=preparing)
        self._leave(self.transaction)
        return commit

    def rollback(self, failure: Failure | None = None) -> None:
        self.note_change()
        if transaction := self.transaction:
            transaction.check_deadline()
            transaction.rollback(failure)
            self._leave(transaction)

    def _leave(self, transaction: Transaction) -> None:
        for party in transaction.parties:
            assert isinstance(party, Participant)
            party.transaction = None
            party.note_change()

    def abort(self, failure: Failure | None = None) -> None:
        """Leave its transaction rollback-only."""
        if self.transaction:
            self.transaction.check_deadline()
            self.transaction.abort(failure)

    def release(self, deliveries: Sequence[Delivery], failure: Failure | None = None) -> bool:
        """Give back those of these deliveries that it still holds. False if there are none."""
        leaving = set(deliveries).intersection(self.held)
        if leaving and self.consumer:
            self.held = [delivery for delivery in self.held if delivery not in leaving]
            self.consumer.release([each for each in deliveries if each in leaving], self.held, failure)
        return bool(leaving)

    # ---- For its transaction ----

    def give_back(self, failure: Failure | None) -> None:
        held, self.held = self.held, []
        if held:
            assert self.consumer
            self.made_dead_letter = self.consumer.requeue(held, failure if self.blames else None)

    def time_out(self) -> None:
        self.give_back(self._on_timeout)
        if self.consumer:
            self.consumer.interrupt(Refused(Cause.TRANSACTION_TIMEOUT))
