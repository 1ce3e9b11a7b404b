"""A session: numbered commits across channels, by one holder of a name at a time."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.channel import Channel, Credit
from eventservice.core.clients import CONNECTION_FAILED, Clients
from eventservice.core.commit import Commit, Move, Runtime, SessionStep
from eventservice.core.event import MAX_REASON, Delivery, PendingEvent
from eventservice.core.ordering import overtakes
from eventservice.core.proxy import Proxy
from eventservice.core.records import Branch, SessionRecord, Succession
from eventservice.core.schema import SESSIONS, Rows
from eventservice.core.timers import Timer
from eventservice.core.transaction import IDLE, OPEN, WORK, OpenTransactions, Transaction
from eventservice.errors import Cause, Disconnected, Fenced, Refused

MAX_CHECKPOINT_BYTES = 64 << 10
MAX_DATABASES, MAX_DATABASE_NAME = 16, 255
GRACE_SECONDS = 2  # clients pool connections, so one that breaks need not mean that the holder has crashed

UNSTORABLE = frozenset({Cause.EVENT_TOO_LARGE, Cause.EVENT_TOO_DEEP, Cause.TRANSACTION_TOO_LARGE})
CRASHED = Failure("the worker crashed or was fenced", prompt=True, splits=True)
TIMED_OUT = Failure("the transaction timed out", splits=True)

_id, _pushed_at = attrgetter("id"), attrgetter("pushed_at")

Sends = list[tuple[Channel, list[PendingEvent]]]


@dataclass
class Work:
    """ES::Work, without the events that it sends."""

    number: int
    confirmed: Sequence[int] = ()
    rejected: dict[int, str] = field(default_factory=dict)
    checkpoint: tuple[int, bytes] | None = None
    sent_ahead: int = 0
    databases: Sequence[str] = ()
    finished: Sequence[Branch] = ()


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
    ids = {each.id for each in held}
    for count, each in enumerate(taken):
        if each.id in ids:
            return count
        ids.add(each.id)
    return len(taken)


class Session:
    def __init__(self, record: SessionRecord, runtime: Runtime, transactions: OpenTransactions) -> None:
        self.record = record
        self.row_key = SESSIONS + record.token.encode()
        self._runtime = runtime
        self._transactions = transactions
        self.transaction = Transaction(self, transactions, runtime.timers, TIMED_OUT)
        self.reader: Proxy | None = None  # its place among the source's consumers
        self._source: Clients | None = None
        self.committing: Commit | None = None  # every other call waits for this
        self.peer = ""
        self.last_seen = runtime.now()
        self.cut_off_at: float | None = None  # when its connection broke, if it has not called since
        self.holder_gone = False  # it has closed the session, or crashed
        self.openings: list[tuple[int, int]] = []  # the latest requests that opened it, with their epochs
        self._sent = 0  # events given to the open transaction
        self._grace = Timer(runtime.timers, self._give_up, writes_records=True)

    @property
    def label(self) -> str:
        return f"session {self.record.name or self.record.token[:8]}"

    def save(self, rows: Rows | None = None, **changes: Any) -> None:
        record = replace(self.record, **changes)
        self._runtime.write(Commit.of_records({self.row_key: record.encode(), **(rows or {})}))
        self.record = record

    # ---- Its holder ----

    def read_from(self, source: Clients | None, reader: Proxy | None) -> None:
        if self.reader and self.reader is not reader:
            self.reader.transaction = Transaction(
                self.reader, self._transactions, self._runtime.timers, TIMED_OUT
            )
        self._source, self.reader = source, reader
        self.transaction.consumer = reader.consumer if reader else None
        if reader:
            reader.transaction = self.transaction

    def is_read_by(self, proxy: Proxy) -> bool:
        """Whether that proxy is its place or its shared subscription, or would be after a restart."""
        record = self.record
        if record.source != proxy.channel.key:
            return False
        if proxy.record.subscription:
            return record.subscription == proxy.record.subscription
        shares = bool(record.subscription) and not proxy.channel.record.ptp
        return record.name == proxy.record.session and shares == bool(proxy.record.member_of)

    def fence(self, failure: Failure | None, rows: Rows | None = None, **changes: Any) -> None:
        self.save(rows, epoch=self.record.epoch + 1, **changes)
        if self.transaction.state is not IDLE:
            log.warning("fenced", client=self.label)
        if self.transaction.consumer:
            self.transaction.consumer.interrupt(Fenced())
        self.transaction.rollback(failure)
        self.transaction.made_dead_letter = self.holder_gone = False
        self.peer, self.cut_off_at = "", None

    def connection_failed(self, peer: str) -> None:
        if self.reader:
            self.reader.connection_failed(peer)
        if self.peer == peer:
            self.cut_off_at = self._runtime.now()
            self._grace.start_in(GRACE_SECONDS)

    def _give_up(self) -> None:
        """The holder seems to have crashed. The session stays, so that one that lives can still settle."""
        if self.cut_off_at is None:
            return
        if self._runtime.now() < self.cut_off_at + GRACE_SECONDS:
            self._grace.start(self.cut_off_at + GRACE_SECONDS)
            return
        self.transaction.abort(CRASHED)
        self.cut_off_at, self.peer, self.holder_gone = None, "", True
        if self._source and self.reader and self.reader.record.temporary:
            self._source.disconnect([self.reader], CONNECTION_FAILED, succession=Succession())
        elif self.reader:
            self.reader.mark_absent()

    def leave(self, reason: str) -> None:
        """Roll back, and give up its place. A name's MultiCast subscription stays."""
        self.rollback()
        self.holder_gone = True
        if self._source and self.reader and (self.reader.record.temporary or self.reader.shares_queue):
            self._source.disconnect([self.reader], reason)

    # ---- Working ----

    def receive(self, max_events: int, peek: bool = False) -> list[Delivery]:
        """One look for events."""
        transaction = self.transaction
        consumer = transaction.consumer
        if consumer is None:
            raise Disconnected
        if transaction.state is not IDLE:
            consumer.channel.check_open()
            transaction.step(WORK)
        taken = consumer.take(max_events, peek, bool(transaction.held))
        moved = any(map(_pushed_at, taken))  # only a move can put one event into a queue twice
        if moved and (count := _before_repeat(transaction.held, taken)) < len(taken):
            consumer.requeue(taken[count:])
            del taken[count:]
        if taken:
            if transaction.state is IDLE:
                self._sent = 0
                transaction.begin(consumer.channel)
            transaction.held += taken
            transaction.made_dead_letter = False
        return taken

    def send(self, sends: Sends, credit: Credit | None = None, *, committing: bool = False) -> None:
        """Add routed events to the transaction. A refusal leaves it rollback-only.

        Before the commit it is not known what that will end, so they may use the room of all that is held.
        """
        transaction = self.transaction
        if transaction.state is not IDLE:
            transaction.step(WORK)
        elif sends and self._runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        elif sends:
            self._sent = 0
            transaction.begin(sends[0][0])
        source = transaction.consumer.channel if transaction.consumer and transaction.held else None
        try:
            for channel, events in sends:
                if source and source.persistent and not channel.persistent:
                    raise Refused(Cause.VOLATILE_TARGET)
                credit = credit or (Credit(source, transaction.held) if source else None)
                try:
                    transaction.add(
                        channel, events, needs_consumer=True, credit=credit, committing=committing
                    )
                except Refused:
                    # A repeat of what is already stored must not be reported as refused.
                    fresh = [event for event in events if not (event.key and channel.remembers(event.key))]
                    if len(fresh) == len(events):
                        raise
                    if fresh:
                        transaction.add(
                            channel, fresh, needs_consumer=True, credit=credit, committing=committing
                        )
                self._sent += len(events)
        except Refused as refusal:
            transaction.abort(_blame(refusal))
            raise

    def postpone(self, event_id: int, seconds: float) -> Commit:
        transaction = self.transaction
        if transaction.state is not IDLE:
            transaction.step(WORK)
        delivery = next((each for each in transaction.held if each.id == event_id), None)
        if delivery is None or transaction.consumer is None:
            raise Refused(Cause.ROLLED_BACK)
        commit = transaction.consumer.postpone(delivery, seconds)
        transaction.held.remove(delivery)
        if delivery.order_key:
            transaction.release(
                [d for d in transaction.held if d.order_key == delivery.order_key and d.key > delivery.key]
            )
        return commit

    def keep_alive(self) -> None:
        if self.transaction.state is IDLE:  # a restart has taken it, and its holder had better stop working
            raise Refused(Cause.ROLLED_BACK)
        self.transaction.keep_alive()

    def rollback(self, failure: Failure | None = None) -> None:
        self.cancel_receive()
        self.transaction.rollback(failure)

    def cancel_receive(self) -> None:
        if self.transaction.consumer:
            self.transaction.consumer.interrupt(Refused(Cause.CANCELLED))

    def settle(self, number: int) -> bool:
        if number < self.record.committed:
            raise Refused(Cause.STALE_NUMBER)
        if number > self.record.used:
            self.save(used=number)
        self.rollback()
        return 0 < number == self.record.committed

    def commit(self, work: Work, sends: Sends, *, preparing: bool = False) -> Commit:
        record, transaction = self.record, self.transaction
        if work.number <= record.used:
            # A late copy of an old request must leave newer work alone.
            raise Refused(Cause.STALE_NUMBER if work.number < record.committed else Cause.ROLLED_BACK)
        consumer = transaction.consumer
        if consumer and consumer.call:
            self.cancel_receive()
        held = dict(zip(map(_id, transaction.held), transaction.held, strict=True))
        try:
            acked, rejected, kept = self._validate(work, held, sends)
        except Refused as refusal:
            self.rollback(_blame(refusal))
            raise

        unstored = self._sent - sum(map(len, transaction.events.values())) if transaction.state is OPEN else 0
        commit = transaction.commit(acked, preparing=preparing) if transaction.state is OPEN else Commit({})
        if consumer and (rejected or kept):
            commit.source = consumer.channel.id
            if not preparing:
                consumer.backoff.succeeded()
            for delivery in rejected:
                delivery.reason = work.rejected[delivery.id][:MAX_REASON]
            commit.moves = [Move(consumer.queue, rejected, consumer.channel.dead_letters)] if rejected else ()
            commit.checkpoint = work.checkpoint and (consumer.queue, kept[0], work.checkpoint[1])
        if consumer and held:
            consumer.requeue(list(held.values()))
        commit.needs_consumer = True
        finished = work.finished and [branch for branch in work.finished if branch.name == record.name]
        commit.session = SessionStep(
            record.token, record.epoch, work.number, unstored, work.databases, finished
        )
        self.committing = commit
        return commit

    def _validate(self, work: Work, held: dict[int, Delivery], sends: Sends) -> list[list[Delivery]]:
        """Add the work's events. Takes out of `held`, and returns, what it acks, rejects and checkpoints."""
        transaction = self.transaction
        if transaction.state is not IDLE:
            transaction.step(WORK)
        checkpointed = work.checkpoint[:1] if work.checkpoint else ()
        ids = {*work.confirmed, *work.rejected, *checkpointed}
        if len(ids) != len(work.confirmed) + len(work.rejected) + len(checkpointed):
            raise Refused(Cause.BAD_ARGUMENT)
        if work.databases and (
            not self.record.name
            or len(work.databases) > MAX_DATABASES
            or max(map(len, work.databases)) > MAX_DATABASE_NAME
        ):
            raise Refused(Cause.BAD_ARGUMENT)
        if not held.keys() >= ids or work.sent_ahead != (self._sent if transaction.state is OPEN else 0):
            raise Refused(Cause.ROLLED_BACK)  # a restart or a lost connection has taken part of it
        source = transaction.consumer.channel if transaction.consumer and held else None
        pop = held.pop
        acked, rejected, kept = parts = [
            [*map(pop, work.confirmed)],
            [*map(pop, work.rejected)],
            [*map(pop, checkpointed)],
        ]
        if (held or kept) and overtakes(acked, [*held.values(), *kept]):
            raise Refused(Cause.BAD_ARGUMENT)
        credit = Credit(source, acked, rejected) if source else None
        if source and work.checkpoint:
            self._check_checkpoint(source, len(work.checkpoint[1]), kept[0])
        # What was sent ahead was given the room of all that was held, which may since have been postponed.
        for channel in list(transaction.events) if transaction.consumer else ():
            if source and source.persistent and not channel.persistent:
                raise Refused(Cause.VOLATILE_TARGET)
            channel.check_room(transaction.charged(channel.quota), credit)
        self.send(sends, credit, committing=True)
        return parts

    @staticmethod
    def _check_checkpoint(source: Channel, size: int, delivery: Delivery) -> None:
        if size > MAX_CHECKPOINT_BYTES:
            detail = f"a checkpoint holds at most {MAX_CHECKPOINT_BYTES} bytes, whatever -edsize says"
            raise Refused(Cause.EVENT_TOO_LARGE, detail)
        # One checkpoint may overdraw, so that a worker that takes them can still drain a full store.
        if size > delivery.checkpoint_size and source.quota.used > source.quota.limit + MAX_CHECKPOINT_BYTES:
            raise Refused(Cause.OVER_QUOTA)

    def hold_again(self, delivery: Delivery) -> None:
        """After a checkpoint its event stays held, in a new transaction."""
        transaction, consumer = self.transaction, self.transaction.consumer
        assert consumer
        self._sent = 0
        transaction.begin(consumer.channel)
        transaction.held.append(delivery)
        if consumer.closed:
            transaction.abort()
