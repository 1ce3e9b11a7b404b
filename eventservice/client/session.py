"""Sessions whose commits end with a known outcome, and the pool of them behind `push`."""

import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.events import NO_DETAIL
from eventservice.client.link import CLOSE_SECONDS, MAX_MESSAGE_BYTES, Link, Remote, is_forked
from eventservice.client.outgoing import Outgoing
from eventservice.client.retry import RetryPolicy
from eventservice.errors import Cause, Fenced, NoSuchChannel
from eventservice.orb.descriptors import marshal
from eventservice.stubs import ES
from eventservice.wire import packed
from eventservice.wire.operations import opaque_type

MESSAGE_BYTES = 1_800_000  # an application's own ORB may allow no more than 2 MiB
MAX_WAIT = 0.5  # seconds that one call waits for events: Python sees a signal only between calls
IDLE_SECONDS = 1  # after this long, a pooled session is checked before it is used

_OUTGOING = opaque_type(ES, "OutgoingSeq")
_PACKED_BYTES = 64  # at most, beside its channel, key and payload
_PLACEMENT_BYTES = 24  # at most, beside its order key


class SourceOptions(NamedTuple):
    """ES::SourceOptions."""

    subscription: str = ""
    constraint: str = ""
    since_ms: int = 0


class Received(NamedTuple):
    """An ES::Received with its ES::Detail."""

    id: int
    failures: int
    body: Any
    checkpoint: Any
    detail: Any


class NotCommitted(Exception):
    """The commit did not happen and never will, and the session holds nothing."""

    def __init__(self, error: Exception) -> None:
        super().__init__(errors.explain(error))
        self.error = error


class Session:
    """One ES::Session. An empty name makes it private, and with an empty source it only sends."""

    def __init__(
        self, link: Link, name: str, source: str, retry: RetryPolicy, options: SourceOptions | None = None
    ) -> None:
        self.link = link
        self.name = name
        self.source = source
        self.options = options or SourceOptions()
        self.retry = retry
        self.dead = 0  # events whose last failed delivery was here
        self.reply_lost = False  # the last commit happened, but what it held has gone back to the queue
        self.committed_at = 0.0
        self._is_packed = packed.can_pack(link.codeset)
        self.open()

    def open(self) -> None:
        """Take a new epoch, which fences the name's former holder."""
        arguments = self.name, self.source, secrets.randbits(64), self.options
        opened = self.retry.call(self.link.service.call, "open_session_with", *arguments)
        self.remote = Remote(self.link, ES.Session, opened.handle, self.link.timeout + MAX_WAIT)
        if self._is_packed:
            handle = self.retry.call(self.remote.call, "packed")
            self.remote = Remote(self.link, ES.Session, handle, self.link.timeout + MAX_WAIT)
        self.store_id: str = opened.store_id
        self.epoch: int = opened.epoch
        self.number: int = opened.last_number + 1  # of the next commit

    def work(self, sent: Sequence[Outgoing] = ()) -> Any:
        """An ES::Work for the next commit."""
        return ES.Work(self.number, [], [], [], sent, 0, [], [])

    def receive(self, max_events: int, wait: float) -> list[Received]:
        return self._received(*self.remote.call("receive_detailed", max_events, int(wait * 1000)))

    def commit(self, work: Any, max_events: int = 0, wait: float = 0) -> list[Received]:
        """Commit, and receive up to `max_events`. Any exception but NotCommitted leaves it in doubt."""
        reply = self._commit("commit_placed", work, max_events, int(wait * 1000))
        return self._received(*reply[:2]) if reply else []

    def send(self, events: Sequence[Outgoing]) -> int:
        """Commit the events, and return how many were stored. Raises as `commit` does."""
        work = self.work(events)
        reply = self._commit("commit_placed", work, 0, 0)
        if self.reply_lost and any(event.key for event in events):
            try:  # a harmless repeat, to learn how many keys were known
                reply = self.retry.call(self.remote.call, "commit_placed", work, (), 0, 0)
            except CORBA.SystemException as error:
                error.completed = CORBA.COMPLETED_YES
                raise
        return len(events) - (reply[2] if reply else 0)

    def prepare(self, work: Any, xid: str, earlier_xid: str, max_events: int) -> list[Received]:
        """As `commit`, but the work takes effect only once it is committed by its `xid`.

        `earlier_xid` is committed too, unless this raises or sets `reply_lost`.
        """
        reply = self._commit("prepare_and_receive", work, xid, earlier_xid, max_events)
        return self._received(*reply) if reply else []

    def rollback_prepared(self, xid: str, reason: str) -> None:
        """The delivery counts as failed."""
        arguments = self.store_id, xid, True, errors.as_reason(reason)
        self.retry.call(self.link.service.call, "rollback_prepared", *arguments)

    def rollback(self, reason: str | None = None) -> None:
        """With a reason, the delivery counts as failed."""
        text = errors.as_reason(reason or "")
        self.dead += self.retry.call(self.remote.call, "rollback", reason is not None, text)

    def skip_number(self) -> None:
        """Give up the next commit's number, so that recovery rolls back whatever was prepared under it."""
        self.number += 1
        self.retry.call(self.remote.call, "settle", self.number - 1)

    def close(self) -> None:
        """Never raises: a service that cannot be told ends the session by itself."""
        if not is_forked():
            with suppress(CORBA.SystemException, Fenced):
                self.remote.with_timeout(CLOSE_SECONDS).call("close")

    def _received(self, events: Sequence[Any], details: Sequence[Any]) -> list[Received]:
        return [
            Received(
                event.id,
                event.failures,
                packed.StoredEvent(packed.unwrap(event.body)) if self._is_packed else event.body,
                event.checkpoint,
                detail,
            )
            for event, detail in zip(events, details or repeat(NO_DETAIL), strict=False)
        ]

    def _commit(self, operation: str, work: Any, *arguments: object) -> Any:
        """The operation's result, or None if the commit happened but its reply was lost."""
        self.number += 1
        self.reply_lost = False
        self.committed_at = time.monotonic()
        try:
            *ahead, work.sent = (
                _messages(_packed(work.sent), _packed_size)
                if self._is_packed
                else _messages(work.sent, _size)
            )
            for events in ahead:
                self.remote.call("send_placed", events, _placements(events))
                work.sent_ahead += len(events)
            return self.remote.call(operation, work, _placements(work.sent), *arguments)
        except (CORBA.SystemException, NoSuchChannel, Fenced) as error:
            if isinstance(error, Fenced) or errors.is_gone(error) or not self._settle(work.number, error):
                raise NotCommitted(error) from None
        self.reply_lost = True
        return None

    def _settle(self, number: int, error: Any) -> bool:
        """Ask whether the commit that raised `error` happened."""
        try:
            self.rollback(errors.explain(error) if errors.is_bad_event(error) else None)
            return bool(self.retry.call(self.remote.call, "settle", number))
        except CORBA.SystemException as unanswered:
            if isinstance(error, NoSuchChannel) or error.completed == CORBA.COMPLETED_NO:
                if errors.is_gone(unanswered):
                    return False
                raise error from None
            unanswered.completed = CORBA.COMPLETED_MAYBE
            raise unanswered from None


def _packed(events: Sequence[Outgoing]) -> list[Outgoing]:
    return [
        Outgoing(channel, key, packed.wrap(packed.payload_of(body)), order_key, delay_ms)
        for channel, key, body, order_key, delay_ms in events
    ]


def _placements(events: Sequence[Outgoing]) -> Sequence[Outgoing]:
    return events if any(event.order_key or event.delay_ms for event in events) else ()


def _size(events: Sequence[Outgoing]) -> int:
    try:
        return len(marshal(_OUTGOING, events))
    except CORBA.DATA_CONVERSION:  # text that this ORB can send, but not measure in its own code set
        return len(events) * MESSAGE_BYTES if len(events) > 1 else 0


def _packed_size(events: Sequence[Outgoing]) -> int:
    return sum(_PACKED_BYTES + 4 * len(each.channel + each.key) + len(each.body._v._v) for each in events)


def _messages(
    events: Sequence[Outgoing], measure: Callable[[Sequence[Outgoing]], int]
) -> Iterator[Sequence[Outgoing]]:
    """Cut the events into runs that each fit a message."""
    size = measure(events) + sum(_PLACEMENT_BYTES + 4 * len(each.order_key) for each in _placements(events))
    if size > MESSAGE_BYTES and len(events) > 1:
        step = max(len(events) * MESSAGE_BYTES // (2 * size), 1)
        for start in range(0, len(events), step):
            yield from _messages(events[start : start + step], measure)
    elif size > MAX_MESSAGE_BYTES - MESSAGE_BYTES:
        raise errors.refusal(Cause.EVENT_TOO_LARGE)
    else:
        yield events


class Sender:
    """Pushes outside a transaction, with a private session for each thread that sends at the same moment."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: list[Session] = []
        weakref.finalize(self, _close_all, self._idle)  # also runs at exit

    def send(self, events: Sequence[Outgoing], retry: RetryPolicy) -> int:
        """Store the events once, however often the call has to be made. Returns how many were stored."""
        while True:
            pooled = self._borrow(retry)
            session = pooled or Session(self._link, "", "", retry)
            try:
                return session.send(events)
            except NotCommitted as failure:
                error: Any = failure.error
                interrupted = errors.is_outage(error) or errors.cause(error) is Cause.ROLLED_BACK
                if pooled and errors.is_gone(error):
                    session.committed_at = 0  # so that _borrow checks it, and drops it
                elif not (interrupted and retry.pause(error)):
                    error.completed = CORBA.COMPLETED_NO
                    raise error from None
            finally:
                self._idle.append(session)

    def _borrow(self, retry: RetryPolicy) -> Session | None:
        """The service ends idle sessions. Finding that out during a commit could leave it in doubt."""
        while True:
            try:
                session = self._idle.pop()
            except IndexError:
                return None
            session.retry = retry
            try:
                if time.monotonic() - session.committed_at > IDLE_SECONDS:
                    retry.call(session.remote.call, "ping")
            except CORBA.OBJECT_NOT_EXIST:
                continue
            except CORBA.SystemException as error:
                self._idle.append(session)
                error.completed = CORBA.COMPLETED_NO  # no event has been sent
                raise
            return session

    def close(self) -> None:
        _close_all(self._idle)


def _close_all(sessions: list[Session]) -> None:
    with suppress(IndexError):
        while True:
            sessions.pop().close()
