"""A session: numbered commits across channels, by one holder of a name at a time."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.room import Credit
from eventservice.core.clients.clients import CONNECTION_FAILED, Clients
from eventservice.core.clients.proxy import Proxy
from eventservice.core.commit import Change, Commit, Move, Runtime, SessionStep
from eventservice.core.event import PendingEvent
from eventservice.core.queue.delivery import MAX_REASON, Delivery
from eventservice.core.queue.ordering import overtakes
from eventservice.core.records import Branch, SessionRecord
from eventservice.core.schema import SESSIONS, Rows
from eventservice.core.subscription.backoff import Failure
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.subscription.subscription import Subscription
from eventservice.core.timers import Timer
from eventservice.core.transaction.participant import WORK, Participant
from eventservice.core.transaction.transaction import OPEN, Transaction, Transactions
from eventservice.errors import Cause, Disconnected, Fenced, Refused

MAX_CHECKPOINT_BYTES = 64 << 10
MAX_DATABASES, MAX_DATABASE_NAME = 16, 255
GRACE_SECONDS = 2  # clients pool connections, so one that breaks need not mean that the holder has crashed

UNSTORABLE = frozenset({Cause.EVENT_TOO_LARGE, Cause.EVENT_TOO_DEEP, Cause.TRANSACTION_TOO_LARGE})
CRASHED = Failure("the worker crashed or was fenced", prompt=True, splits=True)
TIMED_OUT = Failure("the transaction timed out", splits=True)

_id = attrgetter("id")

Sends = list[tuple[Channel, list[PendingEvent]]]
Named = tuple[list[Delivery], list[Delivery], list[Delivery]]  # what a commit acks, rejects and keeps


@dataclass
class Request:
    """ES::Work, without the events that it sends."""

    number: int
    confirmed: Sequence[int] = ()
    rejected: dict[int, str] = field(default_factory=dict)
    checkpoint: tuple[int, bytes] | None = None
    sent_ahead: int = 0
    databases: Sequence[str] = ()
    finished: Sequence[Branch] = ()
    keep: bool = False  # the events that it does not mention stay held, and after a refusal all do
    in_one_piece: bool = False  # slices would lose its events' `counts_as`


class MustCommit(Exception):
    """The next event cannot join those that the session holds, so waiting would be in vain."""


class SourceOptions(NamedTuple):
    """ES::SourceOptions."""

    subscription: str = ""
    constraint: str = ""
    since: float = 0


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:20] if key else b""


def _blame(refusal: Refused) -> Failure | None:
    """A failure of the held events, if doing their work again would be refused again."""
    return Failure(str(refusal), splits=True, certain=True) if refusal.cause in UNSTORABLE else None


def _before_repeat(held: Sequence[Delivery], taken: Sequence[Delivery]) -> int:
    """How many can join the transaction. A commit names events by id, so it cannot hold one id twice."""
    ids = {*map(_id, held), *map(_id, taken)}
    if len(ids) == len(held) + len(taken):
        return len(taken)
    ids = {each.id for each in held}
    for count, each in enumerate(taken):
        if each.id in ids:
            return count
        ids.add(each.id)
    return len(taken)


class Session:
    def __init__(self, record: SessionRecord, runtime: Runtime, transactions: Transactions) -> None:
        self.record = record
        self.row_key = SESSIONS + record.token.encode()
        self._runtime = runtime
        self._transactions = transactions
        self.participant = Participant(self, transactions, TIMED_OUT)
        self.reader: Proxy | None = None  # its place among the source's consumers
        self._source: Clients | None = None
        self.committing: Commit | None = None  # every other call waits for this
        self.undone = 0  # the number of its last commit that was prepared, and then rolled back
        self.peer = ""
        self.relayed_for = ""  # the client for which esweb holds it; the connection says nothing of that one
        self.last_seen = runtime.now()
        self.cut_off_at: float | None = None  # when its connection broke, if it has not called since
        self.holder_gone = False  # it has closed the session, or crashed
        self.openings: list[tuple[int, int]] = []  # the latest requests that opened it, with their epochs
        self._sent = 0  # events given to the open transaction
        self._unstored = 0  # of those, the ones that were left out, as `Commit.skipped` counts them
        self._kept: set[int] = set()  # the ids that the open transaction took over from the one before
        # By commit number: the events of prepared work, which the events that it kept must not overtake.
        self.undecided: dict[int, list[Delivery]] = {}
        self._grace = Timer(runtime.timers, self._give_up, writes_records=True)

    @property
    def label(self) -> str:
        return f"session {self.record.name or self.relayed_for or self.record.token[:8]}"

    def save(self, rows: Rows | None = None, **changes: Any) -> None:
        record = replace(self.record, **changes)
        self._runtime.write(Commit.of_records({self.row_key: record.encode(), **(rows or {})}))
        self.record = record

    # ---- Its holder ----

    def read_from(self, source: Clients | None, reader: Proxy | None) -> None:
        if self.reader and self.reader is not reader:
            self.reader.participant = Participant(self.reader, self._transactions, TIMED_OUT)
        self._source, self.reader = source, reader
        self.participant.consumer = reader.consumer if reader else None
        if reader:
            reader.participant = self.participant
        if reader and reader.consumer and self.relayed_for:
            reader.record = reader.record.changed(address=self.relayed_for)
            reader.consumer.label = reader.label

    def reads(self, subscription: Subscription, owner: str) -> bool:
        """Whether it does, or would after a restart. `owner` names the session that owns it, if any."""
        record, name = self.record, subscription.record.name
        is_its = record.subscription == name and bool(name or (owner and owner == record.name))
        return record.source == subscription.channel.key and is_its

    def fence(self, failure: Failure | None, rows: Rows | None = None, **changes: Any) -> None:
        self.save(rows, epoch=self.record.epoch + 1, **changes)
        participant = self.participant
        if participant.transaction:
            log.warning("fenced", client=self.label)
        if participant.consumer:
            participant.consumer.interrupt(Fenced())
        participant.rollback(failure)
        participant.made_dead_letter = self.holder_gone = False
        self.peer, self.cut_off_at = "", None

    def connection_failed(self, peer: str) -> None:
        if self.reader:
            self.reader.connection_failed(peer)
        if self.peer == peer:
            self.cut_off_at = self._runtime.now()
            self._grace.start_in(GRACE_SECONDS)

    def _give_up(self) -> None:
        """The holder seems to have crashed. The session stays, so that one that lives can still settle."""
        if self.relayed_for and (transaction := self.participant.transaction):
            transaction.check_deadline()  # its receipt is good until then, at any esweb
            if self.participant.running:
                self._grace.start(transaction.deadline)
            else:
                self.leave("its receipt has timed out")
            return
        if self.cut_off_at is None:
            return
        if self._runtime.now() < self.cut_off_at + GRACE_SECONDS:
            self._grace.start(self.cut_off_at + GRACE_SECONDS)
            return
        self.participant.abort(CRASHED)
        self.cut_off_at, self.peer, self.holder_gone = None, "", True
        if self._source and self.reader and self.reader.record.temporary:
            self._source.reclaim([self.reader], CONNECTION_FAILED)
        elif self.reader:
            self.reader.presence.mark_absent()

    def leave(self, reason: str) -> None:
        """Roll back, and give up its place. A name's MultiCast subscription stays."""
        self.rollback()
        self.holder_gone = True
        if self._source and self.reader and (self.reader.record.temporary or self.reader.shares_queue):
            self._source.disconnect([self.reader], reason)

    # ---- Working ----

    def _transaction(self, channel: Channel) -> Transaction:
        """The open one. It begins with the first event that is received or sent."""
        if self.participant.transaction:
            return self.participant.working()
        self._sent, self._unstored, self._kept = 0, 0, set()
        transaction = self.participant.begin(channel)
        if self.relayed_for:
            self._grace.start(transaction.deadline)
        return transaction

    def receive(self, max_events: int, peek: bool = False) -> list[Delivery]:
        """One look for events."""
        participant = self.participant
        consumer = participant.consumer
        if consumer is None:
            raise Disconnected
        if participant.transaction:
            consumer.channel.check_open()
            participant.check(WORK)
        taken = consumer.take(max_events, peek, bool(participant.held))
        may_repeat = consumer.queue.stored.rows  # only a move can put one event into a queue twice
        if may_repeat and (count := _before_repeat(participant.held, taken)) < len(taken):
            consumer.requeue(taken[count:])
            del taken[count:]
        if taken:
            if not participant.transaction:
                self._transaction(consumer.channel)
            if self.undecided and not participant.held:  # the queue itself holds their keys back again
                self.undecided = {}
            participant.held += taken
            participant.made_dead_letter = False
        return taken

    def top_up(self, max_events: int, peek: bool = False) -> list[Delivery]:
        """As `receive`, but it adds none that is to be retried alone, or to go before one that it holds."""
        held = self.participant.held[:]
        taken = self.receive(max_events, peek)
        if held and taken and (taken[0].retry_alone or overtakes(held, taken)):
            self.participant.release(taken)
            raise MustCommit
        return taken

    def give_back(self, ids: Collection[int]) -> None:
        keys, leaving = set(), []
        for each in sorted(self.participant.held, key=attrgetter("key")):
            if each.id in ids or (each.order_key and each.order_key in keys):
                keys.add(each.order_key)
                leaving.append(each)
        self.participant.release(leaving)

    def keep_behind(self, returned: Sequence[Delivery]) -> None:
        """What it has kept must not overtake these, which have gone back to the queue."""
        if overtakes(self.participant.held, returned):
            self.participant.abort()

    def send(self, sends: Sends, credit: Credit | None = None, *, committing: bool = False) -> None:
        """Add routed events to the transaction. A refusal leaves it rollback-only.

        Before the commit it is not known what that will end, so they may use the room of all that is held.
        """
        participant = self.participant
        if sends and self._runtime.stopping and not participant.transaction:
            raise Refused(Cause.SERVICE_STOPPING)
        if not (sends or participant.transaction):
            return
        transaction = self._transaction(sends[0][0]) if sends else participant.working()
        source = participant.consumer.channel if participant.consumer and participant.held else None
        credit = credit or (Credit(source.room, participant.held) if source else None)
        try:
            for channel, events in sends:
                _check_target(source, channel)
                self._unstored += _add(transaction, channel, events, credit, committing)
                self._sent += len(events)
        except Refused as refusal:
            if not committing:  # else the commit rolls back
                participant.abort(_blame(refusal))
            raise

    def postpone(self, event_id: int, seconds: float) -> Commit:
        participant = self.participant
        if participant.transaction:
            participant.check(WORK)
        delivery = next((each for each in participant.held if each.id == event_id), None)
        if delivery is None or participant.consumer is None:
            raise Refused(Cause.ROLLED_BACK)
        change = participant.consumer.postpone(delivery, seconds)
        participant.held.remove(delivery)
        if delivery.order_key:
            participant.release(
                [d for d in participant.held if d.order_key == delivery.order_key and d.key > delivery.key]
            )
            participant.consumer.holds_only(participant.held)
        return Commit(change)

    def keep_alive(self) -> None:
        if not self.participant.transaction:  # a restart has taken it, and its holder had better stop working
            raise Refused(Cause.ROLLED_BACK)
        self.participant.working().keep_alive()

    def rollback(self, failure: Failure | None = None) -> None:
        self.cancel_receive()
        self.participant.rollback(failure)

    def cancel_receive(self) -> None:
        if self.participant.consumer:
            self.participant.consumer.interrupt(Refused(Cause.CANCELLED))

    def has_committed(self, number: int) -> bool:
        """Whether that was its last commit, and has not been rolled back after its prepare."""
        return 0 < number == self.record.committed != self.undone

    def repeat(self) -> int:
        """Its last commit has come again, so what it has received since went into a reply that was lost."""
        if self._kept and self.participant.transaction:
            self.cancel_receive()
            self.give_back({*map(_id, self.participant.held)} - self._kept)
        else:
            self.rollback()
        return self.record.skipped

    def settle(self, number: int) -> bool:
        if number < self.record.committed:
            raise Refused(Cause.STALE_NUMBER)
        if number > self.record.used:
            self.save(used=number)
        self.rollback()
        return self.has_committed(number)

    def commit(
        self, request: Request, sends: Sends, *, preparing: bool = False
    ) -> tuple[Commit, Transaction | None]:
        record, participant = self.record, self.participant
        if request.number <= record.used:
            # A late copy of an old request must leave newer work alone.
            raise Refused(Cause.STALE_NUMBER if request.number < record.committed else Cause.ROLLED_BACK)
        consumer = participant.consumer
        if consumer and consumer.call:
            self.cancel_receive()
        held = {each.id: each for each in participant.held}
        try:
            acked, rejected, kept = self._validate(request, held, sends)
        except Refused as refusal:
            self._refuse(refusal, request.keep)
            raise

        if preparing and request.keep and held:
            self.undecided[request.number] = [*acked, *rejected, *kept]
        commit, unstored = Commit(), 0
        if transaction := participant.transaction:
            unstored = self._unstored
            participant.held = acked
            commit = participant.commit(preparing=preparing)
        if consumer and (rejected or kept):
            if not preparing:
                consumer.backoff.succeeded()
            commit.work = (_set_aside(consumer, request, rejected, kept), *commit.work)
        if consumer and held:
            (self.hold_again if request.keep else consumer.requeue)(list(held.values()))
        commit.needs_consumer, commit.in_one_piece = True, request.in_one_piece
        finished = request.finished and [branch for branch in request.finished if branch.name == record.name]
        commit.session = SessionStep(
            record.token, record.epoch, request.number, unstored, request.databases, finished
        )
        self.committing = commit
        return commit, transaction

    def _refuse(self, refusal: Refused, keep: bool) -> None:
        spared: list[Delivery] = []
        if keep:
            spared, self.participant.held = self.participant.held, []
        self.rollback(_blame(refusal))
        if spared:
            self.hold_again(spared)

    def _validate(self, request: Request, held: dict[int, Delivery], sends: Sends) -> Named:
        """Add the events that it sends. Takes those that it names out of `held`."""
        participant = self.participant
        transaction = participant.working() if participant.transaction else None
        if request.databases and not self._may_name(request.databases):
            raise Refused(Cause.BAD_ARGUMENT)
        source = participant.consumer.channel if participant.consumer and held else None
        acked, rejected, kept = parts = _take_named(request, held)
        if request.sent_ahead != (self._sent if transaction else 0):
            raise Refused(Cause.ROLLED_BACK)  # a restart or a lost connection has taken part of it
        if held or kept or self.undecided:
            self._check_order(acked, kept, [*held.values()], request.keep)
        credit = Credit(source.room, acked, rejected) if source else None
        if source and request.checkpoint:
            _check_checkpoint(source, len(request.checkpoint[1]), kept[0])
        if transaction and transaction.events and participant.consumer:
            _check_sent_ahead(transaction, source, credit)
        self.send(sends, credit, committing=True)
        return parts

    def _check_order(
        self, acked: list[Delivery], kept: list[Delivery], left: list[Delivery], keep: bool
    ) -> None:
        """No event may end before an earlier one of its key, or stay held while that goes back."""
        earlier = chain(left, kept, *self.undecided.values())
        if overtakes(acked, earlier) or (not keep and overtakes(kept, left)):
            raise Refused(Cause.BAD_ARGUMENT)

    def _may_name(self, databases: Sequence[str]) -> bool:
        is_small = len(databases) <= MAX_DATABASES and max(map(len, databases)) <= MAX_DATABASE_NAME
        return is_small and bool(self.record.name)

    def hold_again(self, deliveries: list[Delivery]) -> None:
        """A checkpoint's event, and those that a commit keeps, stay held in a new transaction."""
        participant = self.participant
        assert participant.consumer
        if not participant.transaction:
            self._transaction(participant.consumer.channel)
        elif participant.state is not OPEN:  # it has failed while the checkpoint was being written
            participant.consumer.requeue(deliveries)
            return
        participant.held += deliveries
        self._kept = {*map(_id, participant.held)}
        participant.consumer.holds_only(participant.held)
        if participant.consumer.closed:
            participant.abort()


def _take_named(request: Request, held: dict[int, Delivery]) -> Named:
    kept = request.checkpoint[:1] if request.checkpoint else ()
    try:
        return [*map(held.pop, request.confirmed)], [*map(held.pop, request.rejected)], [*map(held.pop, kept)]
    except KeyError:  # it names one twice, or else one that a restart or a lost connection has taken
        ids = [*request.confirmed, *request.rejected, *kept]
        raise Refused(Cause.BAD_ARGUMENT if len(set(ids)) < len(ids) else Cause.ROLLED_BACK) from None


def _check_target(source: Channel | None, target: Channel) -> None:
    if source and source.persistent and not target.persistent:
        raise Refused(Cause.VOLATILE_TARGET)


def _add(
    transaction: Transaction,
    channel: Channel,
    events: list[PendingEvent],
    credit: Credit | None,
    committing: bool,
) -> int:
    """Returns what the events that it leaves out count as."""
    try:
        transaction.add(channel, events, needs_consumer=True, credit=credit, committing=committing)
    except Refused:
        # A repeat of what is already stored must not be reported as refused.
        fresh = [event for event in events if not (event.key and channel.remembers(event.key))]
        if len(fresh) == len(events):
            raise
        if fresh:
            transaction.add(channel, fresh, needs_consumer=True, credit=credit, committing=committing)
        return sum(each.counts_as for each in events) - sum(each.counts_as for each in fresh)
    return 0


def _check_sent_ahead(transaction: Transaction, source: Channel | None, credit: Credit | None) -> None:
    """It was given the room of all that was held, which may since have been postponed."""
    for channel in list(transaction.events):
        _check_target(source, channel)
        channel.room.check(0, credit and credit._replace(spent=transaction.charged))


def _check_checkpoint(source: Channel, size: int, delivery: Delivery) -> None:
    if size > MAX_CHECKPOINT_BYTES:
        detail = f"a checkpoint holds at most {MAX_CHECKPOINT_BYTES} bytes, whatever -edsize says"
        raise Refused(Cause.EVENT_TOO_LARGE, detail)
    # One checkpoint may overdraw, so that a worker that takes them can still drain a full store.
    is_over = any(quota.used > quota.limit + MAX_CHECKPOINT_BYTES for quota in source.room.quotas)
    if size > delivery.checkpoint_size and is_over:
        raise Refused(Cause.OVER_QUOTA)


def _set_aside(
    consumer: Consumer, request: Request, rejected: list[Delivery], kept: list[Delivery]
) -> Change:
    """What a commit does with the events that it names and does not consume."""
    channel, queue = consumer.channel, consumer.queue
    for delivery in rejected:
        delivery.reason = request.rejected[delivery.id][:MAX_REASON]
    moves = [Move(queue, rejected, channel.dead_letters)] if rejected else []
    return Change(
        channel.id, moves=moves, checkpoint=request.checkpoint and (queue, kept[0], request.checkpoint[1])
    )
