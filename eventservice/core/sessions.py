"""Sessions: numbered commits across channels, by one holder of a name at a time."""

import hashlib
import heapq
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from eventservice import log
from eventservice.core import clients, consuming, supplying, transactions
from eventservice.core.broker import Broker, Retry
from eventservice.core.calls import interrupt
from eventservice.core.changes import Change, Edit
from eventservice.core.channels import Channel, Proxy
from eventservice.core.decisions import Branch, Verdicts
from eventservice.core.events import LONGEST_REASON, Delivery, Draft
from eventservice.core.failures import Failure, put_back
from eventservice.core.postings import Posting
from eventservice.core.records import SessionRecord
from eventservice.core.storage import SESSIONS
from eventservice.core.transactions import Transaction
from eventservice.errors import Cause, Fenced, NoSuchChannel, Refused

LONGEST_NAME = 64  # bytes; a branch id must fit PostgreSQL's 200
LARGEST_CHECKPOINT = 64 << 10
MOST_SESSIONS = 100_000
OPENINGS_KEPT = 16

_CHECKPOINT_TOO_LARGE = f"a checkpoint holds at most {LARGEST_CHECKPOINT} bytes, whatever -edsize says"
UNSTORABLE = frozenset({Cause.EVENT_TOO_LARGE, Cause.EVENT_TOO_DEEP, Cause.TRANSACTION_TOO_LARGE})
CRASHED = Failure("the worker crashed or was fenced", splits=True)

Send = tuple[Channel, Draft]


class Session:
    def __init__(self, record: SessionRecord, now: float) -> None:
        self.record = record
        self.row_key = SESSIONS + record.token.encode()
        self.reader: Proxy | None = None  # its place among the source's consumers
        self.transaction: Transaction | None = None
        self.sent_ahead = 0
        self.skipped = 0  # events of the last commit whose key was known
        self.on_trial: tuple[Delivery, int] | None = None  # a lone event, and its failures when received
        self.committing: Change | None = None  # every other call waits for this
        self.last_seen = now
        self.peer = ""
        self.cut_off_at: float | None = None  # when its connection broke, if it has not called since
        self.openings: list[tuple[int, int]] = []  # the latest requests that opened it, with their epochs

    @property
    def label(self) -> str:
        return f"session {self.record.name or self.record.token[:8]}"


@dataclass
class Work:
    """ES::Work."""

    number: int
    confirmed: Sequence[int] = ()
    rejected: dict[int, str] = field(default_factory=dict)
    checkpoint: tuple[int, bytes] | None = None
    sent: Sequence[Send] = ()
    sent_ahead: int = 0
    databases: Sequence[str] = ()
    finished: Sequence[Branch] = ()


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:20] if key else b""


def attach_session(broker: Broker, record: SessionRecord) -> Session:
    session = broker.sessions[record.token] = Session(record, broker.now())
    if record.name:
        broker.named_sessions[record.name] = session
    return session


def find(broker: Broker, token: str, epoch: int) -> Session:
    session = broker.sessions.get(token)
    if session is None:
        raise Refused(Cause.NO_SUCH_OBJECT)
    if session.record.epoch != epoch:
        raise Fenced
    session.last_seen = broker.now()
    return session


# ---- Exclusive ----


def opened_by(session: Session, request: int | None) -> int | None:
    """The epoch that this request has opened already."""
    return next((epoch for each, epoch in session.openings if each == request), None)


def open_session(
    broker: Broker, name: str, source: Channel | None, address: str, request: int | None = None
) -> Session:
    if broker.stopping:
        raise Refused(Cause.SERVICE_STOPPING)
    if not name.isprintable() or len(name.encode()) > LONGEST_NAME:
        raise Refused(Cause.BAD_ARGUMENT)
    session = broker.named_sessions.get(name)
    if session is None and len(broker.sessions) >= MOST_SESSIONS:
        raise Refused(Cause.TOO_MANY_CLIENTS)
    # The reader comes first, so that a refusal fences nobody.
    reader = _reader(broker, name, source, address) if source else None
    key = source.key if source else ""
    if session is None:
        record = SessionRecord(secrets.token_hex(12), name, source=key)
        broker.store.write({SESSIONS + record.token.encode(): record.encode()}, grows=False)
        session = attach_session(broker, record)
    else:
        fence(broker, session, CRASHED, source=key)
    session.reader = reader
    if request is not None:
        session.openings = [*session.openings, (request, session.record.epoch)][-OPENINGS_KEPT:]
    return session


def _reader(broker: Broker, name: str, source: Channel, address: str) -> Proxy:
    for proxy in source.proxies.values() if name else ():
        if proxy.record.session == name:
            proxy.dormant = False
            return proxy
    return clients.obtain(
        broker, source, "consumer", "pull", "session",
        connected_at=broker.wall(), address=address, session=name, temporary=not name,
    )  # fmt: skip


def reattach(broker: Broker, session: Session, address: str) -> Proxy:
    """Give a session its reader back, after a restart or a long silence."""
    if not session.record.source:
        raise Refused(Cause.WRONG_MODEL)
    if session.reader and session.reader.channel.removed:  # one of the same name is another channel
        raise NoSuchChannel(session.reader.channel.path)
    source = broker.channel(session.record.source)
    if not (session.record.name or source.record.ptp):
        # Its subscription is gone, and it must not go on as if nothing was missed.
        raise Refused(Cause.NO_SUCH_OBJECT)
    session.reader = _reader(broker, session.record.name, source, address)
    return session.reader


def fence(broker: Broker, session: Session, failure: Failure | None, *, source: str) -> None:
    save(broker, session, epoch=session.record.epoch + 1, source=source)
    if session.transaction:
        log.warning("fenced", client=session.label)
    if session.reader:
        interrupt(session.reader, Fenced())
    transactions.end(broker, session, failure)
    session.peer, session.on_trial, session.cut_off_at = "", None, None


def save(broker: Broker, session: Session, **changes: Any) -> None:
    record = replace(session.record, **changes)
    broker.store.write({session.row_key: record.encode()}, grows=False)
    session.record = record


def settle(broker: Broker, session: Session, number: int) -> bool:
    if number < session.record.committed:
        raise Refused(Cause.STALE_NUMBER)
    if number > session.record.used:
        save(broker, session, used=number)
    rollback(broker, session, None)
    return 0 < number == session.record.committed


def resolve(broker: Broker, branch: Branch) -> bool | None:
    """Whether a prepared branch is to commit. None while its worker may still decide."""
    if branch[:3] in broker.decisions:
        return True
    session = broker.named_sessions.get(branch.name)
    if session and session.record.epoch == branch.epoch and branch.number > session.record.used:
        if session.transaction and not session.transaction.doom and session.cut_off_at is None:
            return None
        save(broker, session, used=branch.number)  # so that "no" stays true
    return False


def give_up_on(broker: Broker, session: Session, reason: str) -> None:
    """The holder seems to have crashed. The session stays, so that one that lives can still settle."""
    session.cut_off_at = None
    if session.transaction:
        transactions.spoil(broker, session.transaction, CRASHED)
    if (reader := session.reader) and reader.record.temporary and not reader.closed:
        clients.close(broker, reader, reason)


def close(broker: Broker, session: Session, reason: str) -> None:
    rollback(broker, session, None)
    reader = session.reader
    if reader and not reader.closed and (reader.record.temporary or reader.channel.record.ptp):
        clients.close(broker, reader, reason)
    if not session.record.name:
        broker.store.write({session.row_key: None}, grows=False)
        del broker.sessions[session.record.token]


# ---- Working ----


def _open_transaction(broker: Broker, session: Session, channel: Channel) -> Transaction:
    if session.transaction is None:
        session.sent_ahead = 0
    return session.transaction or Transaction(broker, session, channel)


def receive(broker: Broker, session: Session, reader: Proxy, most: int) -> list[Delivery]:
    """One look for events."""
    consuming.check_open(broker, reader.channel)
    if session.transaction:
        transactions.check(broker, session.transaction)
    taken = consuming.take(broker, reader, most)
    if taken:
        _open_transaction(broker, session, reader.channel).held += taken
        session.on_trial = (taken[0], taken[0].failures) if len(taken) == 1 else None
    return taken


def send(broker: Broker, session: Session, sends: Sequence[Send], leaving: Sequence[Delivery] = ()) -> None:
    """Add routed drafts to the transaction, whose commit ends `leaving`. A refusal spoils it."""
    if not sends:
        return
    if broker.stopping and session.transaction is None:
        raise Refused(Cause.SERVICE_STOPPING)
    transaction = _open_transaction(broker, session, sends[0][0])
    transactions.check(broker, transaction)
    try:
        for channel, run in groupby(sends, key=lambda each: each[0]):
            _reserve(broker, transaction, channel, [draft for _, draft in run], leaving)
    except Refused as refusal:
        transactions.spoil(broker, transaction, _failure(blame(refusal)))
        raise
    session.sent_ahead += len(sends)


def _check_target(transaction: Transaction, channel: Channel) -> None:
    if not channel.persistent and transaction.held and transaction.held[0].queue.channel.persistent:
        raise Refused(Cause.VOLATILE_TARGET)


def _reserve(
    broker: Broker,
    transaction: Transaction,
    channel: Channel,
    drafts: list[Draft],
    leaving: Sequence[Delivery],
) -> None:
    _check_target(transaction, channel)
    # What the commit frees counts, so that workers can still drain a full store or their own full source.
    freed = transactions.stored_size(transaction.held) - transaction.size
    to_source = leaving and leaving[0].queue.channel is channel
    places = Posting(broker, channel, {}).places_freed(leaving) if to_source else 0
    try:
        size = supplying.reserve(broker, channel, drafts, needs_consumer=True, freed=freed, places=places)
    except Refused:
        # A repeat of what is already stored must not be reported as refused.
        fresh = [draft for draft in drafts if not (draft.key and channel.remembers(draft.key))]
        if len(fresh) == len(drafts):
            raise
        if fresh:
            _reserve(broker, transaction, channel, fresh, leaving)
    else:
        transaction.add(drafts, size)


def blame(refusal: Exception) -> str | None:
    """The reason to count against the held events, if doing their work again would be refused again."""
    return str(refusal) if isinstance(refusal, Refused) and refusal.cause in UNSTORABLE else None


def _failure(reason: str | None) -> Failure | None:
    return None if reason is None else Failure(reason, backs_off=True, splits=True)


def rollback(broker: Broker, session: Session, reason: str | None) -> None:
    """With a reason, the deliveries count as failed."""
    if session.reader:
        transactions.cancel_pull(session.reader)
    transactions.end(broker, session, _failure(reason))


def postpone(broker: Broker, session: Session, event_id: int, seconds: float) -> None:
    held = []
    if transaction := session.transaction:
        transactions.check(broker, transaction)
        held = transaction.held
    delivery = next((each for each in held if each.event.id == event_id), None)
    if delivery is None:
        raise Refused(Cause.ROLLED_BACK)
    held.remove(delivery)
    delivery.queue.park(delivery)
    heapq.heappush(broker.retries, Retry(broker.now() + seconds, id(delivery), delivery))


def take_death_notice(session: Session) -> bool:
    """Whether the event received last has since had its last failed delivery. Says so only once."""
    trial, session.on_trial = session.on_trial, None
    if trial is None:
        return False
    delivery, before = trial
    return 0 < delivery.queue.channel.limits.redeliver <= delivery.failures == before + 1


def keep_alive(broker: Broker, session: Session) -> None:
    transaction = session.transaction
    if transaction is None:  # a restart has taken it, and its holder had better stop working
        raise Refused(Cause.ROLLED_BACK)
    transactions.check(broker, transaction)
    transaction.deadline = broker.now() + transaction.channel.limits.ltrntime


def is_repeat(broker: Broker, session: Session, work: Work) -> bool:
    """Whether this is the last commit again. Events received with it went into a lost reply."""
    if not 0 < work.number == session.record.committed:
        return False
    if not work.checkpoint:
        rollback(broker, session, None)
    return True


def commit(broker: Broker, session: Session, work: Work) -> Change:
    if work.number <= session.record.used:
        # A late copy of an old request must leave newer work alone.
        raise Refused(Cause.STALE_NUMBER if work.number < session.record.committed else Cause.ROLLED_BACK)
    if session.reader:
        transactions.cancel_pull(session.reader)
    try:
        held = _validate(broker, session, work)
        verdicts = Verdicts(broker, [each for each in work.finished if each.name == session.record.name])
        if work.databases:
            verdicts.decide(session.record, work.number, work.databases)
    except Refused as refusal:
        rollback(broker, session, blame(refusal))
        raise

    transaction = transactions.detach(broker, session)
    change = Change(transaction.drafts if transaction else (), [held.pop(id_) for id_ in work.confirmed])
    change.needs_consumer = True
    rejected = [held.pop(id_) for id_ in work.rejected]
    kept = [held.pop(work.checkpoint[0])] if work.checkpoint else []
    if rejected or kept:
        change.edited = rejected + kept
        change.edits = [(change.edited[0].queue.channel, _edit(work, rejected, kept))]
    put_back(broker, list(held.values()), None)
    record = replace(session.record, used=work.number, committed=work.number)
    change.rows = {session.row_key: record.encode(), **verdicts.rows()}

    def then(done: Change) -> None:
        session.committing = None
        if done.error is None:
            session.record = record
            session.skipped = session.sent_ahead - sum(not d.known for d in done.drafts) if transaction else 0
            verdicts.apply()
            if work.checkpoint:
                kept[0].checkpoint_size = len(work.checkpoint[1])
                _open_transaction(broker, session, kept[0].queue.channel).held += kept

    change.then = then
    session.committing = change
    return broker.submit(change)


def _validate(broker: Broker, session: Session, work: Work) -> dict[int, Delivery]:
    """Add the work's events to the transaction, and return what that holds, by event id."""
    transaction = session.transaction
    if transaction:
        transactions.check(broker, transaction)
    held = {delivery.event.id: delivery for delivery in transaction.held} if transaction else {}
    named = [*work.confirmed, *work.rejected, *(work.checkpoint or ())[:1]]
    if len(set(named)) != len(named) or (work.databases and not session.record.name):
        raise Refused(Cause.BAD_ARGUMENT)
    if not held.keys() >= set(named) or work.sent_ahead != (session.sent_ahead if transaction else 0):
        raise Refused(Cause.ROLLED_BACK)  # a restart or a lost connection has taken part of it
    if work.checkpoint and len(work.checkpoint[1]) > LARGEST_CHECKPOINT:
        raise Refused(Cause.EVENT_TOO_LARGE, _CHECKPOINT_TOO_LARGE)
    if transaction and transaction.drafts:  # they may have been sent before anything was received
        for channel in {draft.channel for draft in transaction.drafts}:
            _check_target(transaction, channel)
    send(broker, session, work.sent, [held[id_] for id_ in (*work.confirmed, *work.rejected)])
    return held


def _edit(work: Work, rejected: list[Delivery], kept: list[Delivery]) -> Edit:
    for delivery in rejected:
        delivery.reason = work.rejected[delivery.event.id][:LONGEST_REASON]

    def edit(posting: Posting) -> None:
        posting.transfer(rejected, posting.channel.dead_letters)
        if work.checkpoint:
            posting.checkpoint(kept[0], work.checkpoint[1])

    return edit
