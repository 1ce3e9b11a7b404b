"""Sessions: numbered commits across channels, by one holder of a name at a time.

A commit that names databases is also their decision in a two-phase commit.
"""

import hashlib
import secrets
from collections.abc import Callable, Sequence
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
from eventservice.core.proxy import CLOSED, Proxy
from eventservice.core.records import Branch, Decision, EpochRecord, SessionRecord, Succession
from eventservice.core.schema import EPOCHS_KEY, SESSIONS, Rows, decision_key
from eventservice.core.timers import Timer
from eventservice.core.transaction import IDLE, OPEN, WORK, OpenTransactions, Transaction
from eventservice.errors import Cause, Disconnected, Fenced, Refused

MAX_NAME_BYTES = 64  # a branch id must fit PostgreSQL's 200
MAX_CHECKPOINT_BYTES = 64 << 10
MAX_SESSIONS = 100_000
MAX_DATABASES, MAX_DATABASE_NAME = 16, 255
OPENINGS_KEPT = 16
DECIDED_RANGES_KEPT = 64
GRACE_SECONDS = 2  # clients pool connections, so one that breaks need not mean that the holder has crashed
IDLE_KEYTIMES = 30  # how much longer than -keytime a name is kept if its holder may still need it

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

    def save(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        self._runtime.write(Commit.of_records({self.row_key: record.encode()}))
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

    def fence(self, failure: Failure | None, **changes: Any) -> None:
        self.save(epoch=self.record.epoch + 1, **changes)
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


class Sessions:
    """All sessions, and the decisions of their two-phase commits."""

    def __init__(self, runtime: Runtime, transactions: OpenTransactions) -> None:
        self._runtime = runtime
        self._transactions = transactions
        self.by_token: dict[str, Session] = {}
        self.by_name: dict[str, Session] = {}
        self.decisions: dict[tuple[str, int, int], Decision] = {}  # by name, epoch and number
        self.epochs = EpochRecord()
        self.subscribed: Callable[[], set[str]] = set  # the names that have a MultiCast subscription
        self._keytime = self._in_doubt_after = 0.0
        self._staged: dict[str, tuple[SessionRecord, dict[tuple[str, int, int], Decision]]] = {}
        self._warned: set[tuple[str, int, int]] = set()
        self._idle_timer = Timer(runtime.timers, self._remove_idle, writes_records=True)
        self._doubt_timer = Timer(runtime.timers, self._warn_of_doubt)

    def configure(self, keytime: float, in_doubt_after: float) -> None:
        self._keytime, self._in_doubt_after = keytime, in_doubt_after
        if self.by_token:
            self._idle_timer.start_in(0)
        if self.decisions:
            self._doubt_timer.start_in(0)

    def load(self, record: SessionRecord) -> Session:
        if record.decided_after is None:
            record = replace(record, decided_after=record.committed)
        session = self.by_token[record.token] = Session(record, self._runtime, self._transactions)
        if record.name:
            self.by_name[record.name] = session
        return session

    # ---- Opening and removing ----

    def open(
        self, name: str, source: Clients | None, address: str, request: int | None, options: SourceOptions
    ) -> tuple[Session, int]:
        """The session and its holder's epoch. A repeat of a `request` gets the same, and fences nobody."""
        session = self.by_name.get(name)
        if session and request is not None and (epoch := dict(session.openings).get(request)):
            return session, epoch
        if self._runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        if any(
            not each.isprintable() or len(each.encode()) > MAX_NAME_BYTES
            for each in (name, options.subscription)
        ):
            raise Refused(Cause.BAD_ARGUMENT)
        if session is None and len(self.by_token) >= MAX_SESSIONS:
            self._remove(
                sorted(self._holding_nothing(), key=lambda each: each.last_seen)[: MAX_SESSIONS // 100 + 1]
            )
            if len(self.by_token) >= MAX_SESSIONS:
                raise Refused(Cause.TOO_MANY_CLIENTS)
        # The reader comes first, so that a refusal fences nobody.
        reader = self._reader(name, source, address, options) if source else None
        key = source.channel.key if source else ""
        reading: dict[str, Any] = {
            "source": key,
            "subscription": options.subscription,
            "constraint": options.constraint,
        }
        if session is None:
            first = self.epochs.highest + 1
            record = SessionRecord(
                secrets.token_hex(12), name, first, first_epoch=first, decided_after=0, **reading
            )
            self._runtime.write(
                Commit.of_records({SESSIONS + record.token.encode(): record.encode()}, grows=not key)
            )
            session = self.load(record)
            self._idle_timer.start_in(self._keytime)
        else:
            session.fence(CRASHED, **reading)
            session.last_seen = self._runtime.now()
        session.read_from(source, reader)
        if request is not None:
            session.openings = [*session.openings, (request, session.record.epoch)][-OPENINGS_KEPT:]
        return session, session.record.epoch

    def _reader(self, name: str, source: Clients, address: str, options: SourceOptions) -> Proxy:
        channel, wall = source.channel, self._runtime.wall()
        if options.since and (channel.record.ptp or not channel.persistent):
            raise Refused(Cause.WRONG_MODEL)

        def obtain(**fields: Any) -> Proxy:
            if options.since and not fields.get("member_of"):
                fields["catch_up"] = source.catch_up_since(options.since)
            return source.obtain("consumer", "pull", "session", connected_at=wall, address=address, **fields)

        def filter_by(proxy: Proxy, constraints: list[str]) -> Proxy:
            if constraints != proxy.record.constraints:
                proxy.save(constraints=constraints)
                proxy.refilter()
            return proxy

        constraints = [options.constraint] if options.constraint else []
        shared = None
        if options.subscription and not channel.record.ptp:
            shared = next(
                (p for p in source.proxies.values() if p.record.subscription == options.subscription), None
            )
            shared = shared or obtain(subscription=options.subscription, constraints=constraints)
        member_of = shared.record.id if shared else 0
        own = (
            p for p in source.proxies.values() if p.record.session == name and p.record.member_of == member_of
        )
        if reader := next(own, None) if name else None:
            filter_by(source.wake(reader.record.key), constraints)
        else:
            reader = obtain(session=name, temporary=not name, member_of=member_of, constraints=constraints)
        if shared:  # it collects what any of its workers wants, also for one that is away
            wanted = {options.constraint} | {
                each.record.constraint
                for each in self.by_token.values()
                if each.is_read_by(shared) and not (name and each.record.name == name)
            }
            filter_by(source.wake(shared.record.key), sorted(wanted) if all(wanted) else [])
        return reader

    def reattach(self, session: Session, source: Clients) -> None:
        """Give a session its reader back, after a restart or a long silence."""
        record = session.record
        if session.reader and session.reader.state is not CLOSED:
            source.wake(session.reader.record.key)
        elif not (record.name or record.subscription or source.channel.record.ptp):
            # Its subscription is gone, and it must not go on as if it had missed nothing.
            raise Refused(Cause.NO_SUCH_OBJECT)
        else:
            options = SourceOptions(record.subscription, record.constraint)
            session.read_from(source, self._reader(record.name, source, session.peer, options))

    def close(self, session: Session) -> None:
        session.leave("the session was closed")
        if not session.record.name:
            self._remove([session])

    def _holding_nothing(self) -> list[Session]:
        in_use = self.subscribed() | {name for name, _, _ in self.decisions}
        return [
            session
            for session in self.by_token.values()
            if not (session.transaction.running or session.committing or session.record.name in in_use)
            and (session.reader is None or session.reader.state is CLOSED)
        ]

    def _remove_idle(self) -> None:
        def is_overdue(session: Session) -> bool:
            record = session.record
            done = not record.name or (session.holder_gone and not record.decided)
            return now - session.last_seen >= self._keytime * (1 if done else IDLE_KEYTIMES)

        now = self._runtime.now()
        overdue = [session for session in self._holding_nothing() if is_overdue(session)]
        self._remove(overdue[:1000])
        if self.by_token:
            self._idle_timer.start_in(0.01 if len(overdue) > 1000 else max(self._keytime / 10, 0.5))

    def _remove(self, sessions: Sequence[Session]) -> None:
        """A later session of the same name gets a higher epoch, so old handles stay fenced."""
        named = [session.record for session in sessions if session.record.name]
        epochs = EpochRecord(
            max([self.epochs.highest, *(record.epoch for record in named)]),
            max([self.epochs.forgotten, *(r.epoch for r in named if r.decided or r.decided_after)]),
        )
        rows: Rows = {session.row_key: None for session in sessions}
        self._runtime.write(Commit.of_records(rows | ({EPOCHS_KEY: epochs.encode()} if named else {})))
        self.epochs = epochs
        for session in sessions:
            session.transaction.close()
            del self.by_token[session.record.token]
            self.by_name.pop(session.record.name, None)

    # ---- A numbered commit's way through the batch ----

    def refusal(self, step: SessionStep) -> Exception | None:
        """Its session may have been fenced, settled or removed while it waited."""
        session = self.by_token.get(step.token)
        if session is None or step.epoch != session.record.epoch:
            return Fenced() if session else Refused(Cause.NO_SUCH_OBJECT)
        return Refused(Cause.ROLLED_BACK) if step.number <= session.record.used else None

    def stage(self, step: SessionStep, skipped: int, rows: Rows) -> None:
        session, number = self.by_token[step.token], step.number
        record = session.record.changed(used=number, committed=number, skipped=skipped)
        decisions = self._without(step.finished) if step.finished else {}
        if step.databases:
            key = record.name, step.epoch, number
            decisions[key] = Decision(*key, list(step.databases), self._runtime.wall())
            record = _with_decided(record)
        rows[session.row_key] = record.encode()
        if decisions:
            rows.update(_rows_of(decisions))
        self._staged[step.token] = record, decisions

    def count_skipped(self, token: str, number: int, count: int, rows: Rows | None = None) -> None:
        """A slice of a large commit has met known keys. With `rows` this is staged, and else applied."""
        session = self.by_token.get(token)
        if session and session.record.committed == number:
            record = session.record.changed(skipped=session.record.skipped + count)
            if rows is None:
                session.record = record
            else:
                rows.setdefault(session.row_key, record.encode())  # the session's next commit may be there

    def finish(self, commit: Commit) -> None:
        """The commit has been applied, or has failed."""
        step = commit.session
        assert step
        staged = self._staged.pop(step.token, None)
        if session := self.by_token.get(step.token):
            session.committing = None
        if commit.error or not (session and staged):
            return
        session.record = staged[0]
        if session.record.skipped != commit.skipped:  # volatile channels are counted after the write
            session.record = replace(session.record, skipped=commit.skipped)
        if staged[1]:
            self._apply(staged[1])
        if commit.checkpoint:
            session.hold_again(commit.checkpoint[1])

    # ---- Two-phase commit ----

    def resolve(self, branch: Branch) -> bool | None:
        """Whether a prepared branch is to commit. None while its worker may decide, or if it is not known."""
        name, epoch, number, _ = branch
        if (name, epoch, number) in self.decisions:
            return True
        session = self.by_name.get(name)
        if session is None or epoch < session.record.first_epoch:
            return self._forgotten(branch) if epoch <= self.epochs.forgotten else False
        record = session.record
        # A database that lost its last commits has branches prepared again that were reported finished.
        if any(each == epoch and first <= number <= last for each, first, last in record.decided):
            return True
        if number <= (record.decided_after or 0):
            return self._forgotten(branch)
        if record.epoch == epoch and number > record.used:
            if session.committing or (session.transaction.state is OPEN and session.cut_off_at is None):
                return None
            session.save(used=number)  # so that "no" stays true
        return False

    def _forgotten(self, branch: Branch) -> bool | None:
        log.error(
            "decision_forgotten", session=branch.name, epoch=branch.epoch, number=branch.number,
            cure="see whether its events were consumed, and commit or roll back the branch by hand",
        )  # fmt: skip
        return None

    def unfinished(self) -> list[Branch]:
        return [Branch(*key, name) for key, decision in self.decisions.items() for name in decision.databases]

    def finish_branches(self, finished: Sequence[Branch]) -> None:
        decisions = self._without(finished)
        self._runtime.write(Commit.of_records(_rows_of(decisions)))
        self._apply(decisions)

    def _without(self, finished: Sequence[Branch]) -> dict[tuple[str, int, int], Decision]:
        changed: dict[tuple[str, int, int], Decision] = {}
        for name, epoch, number, database in finished:
            key = name, epoch, number
            if decision := changed.get(key) or self.decisions.get(key):
                changed[key] = replace(
                    decision, databases=[each for each in decision.databases if each != database]
                )
        return changed

    def _apply(self, decisions: dict[tuple[str, int, int], Decision]) -> None:
        for key, decision in decisions.items():
            if decision.databases:
                self.decisions[key] = decision
                self._doubt_timer.start_at_wall(decision.decided_at + self._in_doubt_after)
            else:
                self.decisions.pop(key, None)

    def _warn_of_doubt(self) -> None:
        late = set()
        for key, decision in self.decisions.items():
            if (due := decision.decided_at + self._in_doubt_after) > self._runtime.wall():
                self._doubt_timer.start_at_wall(due)
                continue
            late.add(key)
            if key not in self._warned:
                log.warning(
                    "in_doubt", session=decision.name, epoch=decision.epoch, number=decision.number,
                    cure="restart the worker, or run: estran recover --database URL",
                )  # fmt: skip
        self._warned = late


def _with_decided(record: SessionRecord) -> SessionRecord:
    """Add the record's last commit to those that it knows to have been decisions."""
    ranges, number = record.decided, record.committed
    if ranges and ranges[-1][0] == record.epoch and ranges[-1][2] == number - 1:
        return replace(record, decided=[*ranges[:-1], [record.epoch, ranges[-1][1], number]])
    after = ranges[0][2] if len(ranges) >= DECIDED_RANGES_KEPT else record.decided_after
    ranges = [*ranges, [record.epoch, number, number]][-DECIDED_RANGES_KEPT:]
    return replace(record, decided=ranges, decided_after=after)


def _rows_of(decisions: dict[tuple[str, int, int], Decision]) -> Rows:
    return {decision_key(*key): each.encode() if each.databases else None for key, each in decisions.items()}
