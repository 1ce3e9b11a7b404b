"""Sessions whose commits end with a known outcome."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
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

_FAILURES = CORBA.SystemException, NoSuchChannel, Fenced
_NOTHING = ES.SentBulk((), (), (), (), ())
_OUTGOING = opaque_type(ES, "OutgoingSeq")
_PACKED_BYTES = 64  # at most, beside its channel, key and payload
_PLACEMENT_BYTES = 24  # at most, beside its order key


class SourceOptions(NamedTuple):
    """ES::SourceOptions."""

    subscription: str = ""
    constraint: str = ""
    since_ms: int = 0


class Received(NamedTuple):
    """One event of an ES::ReceivedBulk."""

    id: int
    failures: int
    body: Any
    checkpoint: Any  # an any, or None
    detail: Any
    time: float  # of its push, in seconds since 1970


_new_received = partial(tuple.__new__, Received)  # its own constructor is written in Python
_NO_STATES, _NO_DETAILS = repeat(None), repeat(NO_DETAIL)


class Work:
    """ES::Work."""

    checkpoint: Sequence[Any] = ()
    databases: Sequence[str] = ()
    finished: Sequence[Any] = ()
    sent_ahead = 0

    def __init__(self, number: int, sent: Sequence[Outgoing]) -> None:
        self.number = number
        self.sent = sent
        self.confirmed: list[int] = []
        self.rejected: list[Any] = []


class NotCommitted(Exception):
    """The commit did not happen and never will, and the session holds nothing."""

    def __init__(self, error: Exception) -> None:
        super().__init__(errors.explain(error))
        self.error = error


class StillHeld(NotCommitted):
    """What the commit sends was refused. As it was asked to, the session still holds its events."""


class CannotShare(Exception):
    """These pushes do not fit one message. Nothing was sent."""


def _raise_still_held(error: Exception) -> bool:
    raise StillHeld(error) from None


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
        # Hears that what a commit with `keep` sends was refused. If it returns, the same commit is tried
        # again: after False, for the last time, and without `keep`.
        self.on_refusal: Callable[[Exception], bool] = _raise_still_held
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
        """For the next commit."""
        return Work(self.number, sent)

    def receive(self, max_events: int, wait: float) -> list[Received]:
        return self._received(self.remote.call("bulk_receive_detailed", max_events, int(wait * 1000)))

    def commit(self, work: Any, max_events: int = 0, wait: float = 0, keep: bool = False) -> list[Received]:
        """Commit, and receive up to `max_events`. Any exception but NotCommitted leaves it in doubt.

        With `keep`, the events that the work does not mention stay held, unless this sets `reply_lost`.
        """
        return self._commit_work("bulk_commit_placed", work, keep, max_events, int(wait * 1000))

    def prepare(
        self, work: Any, xid: str, earlier_xid: str, max_events: int, keep: bool = False
    ) -> list[Received]:
        """As `commit`, but the work takes effect only once it is committed by its `xid`.

        `earlier_xid` is committed too, unless this raises or sets `reply_lost`.
        """
        return self._commit_work("bulk_prepare_and_receive", work, keep, xid, earlier_xid, max_events)

    def send(self, events: Sequence[Outgoing]) -> int:
        """Commit the events, and return how many were stored. Raises as `commit` does."""
        return len(events) - self.send_together(events, [len(events)])[0]

    def send_together(self, events: Sequence[Outgoing], sizes: Sequence[int]) -> Sequence[int]:
        """As `send`, for several pushes of these sizes. Returns how many of each were not stored."""
        number = self._take_number()
        try:
            ahead, sent = self._send_ahead(events, len(sizes) == 1)
            arguments = ("shared_commit_placed", number, ahead, sent, sizes)
            skipped: Sequence[int] = self.remote.call(*arguments)
        except _FAILURES as error:
            self._settle(number, error)
            try:  # a harmless repeat, to learn which keys were known
                has_keys = any(event.key for event in events)
                skipped = self.retry.call(self.remote.call, *arguments) if has_keys else [0] * len(sizes)
            except CORBA.SystemException as unanswered:
                unanswered.completed = CORBA.COMPLETED_YES
                raise
        return skipped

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

    def _received(self, bulk: Any) -> list[Received]:
        if not (ids := bulk.ids):
            return []
        bodies = bulk.bodies or map(packed.StoredEvent, bulk.payloads)
        states = map({each.id: each.state for each in bulk.states}.get, ids) if bulk.states else _NO_STATES
        rows = zip(ids, bulk.failures, bodies, states, bulk.about or _NO_DETAILS, bulk.pushed)  # noqa: B905
        return [*map(_new_received, rows)]

    def _take_number(self) -> int:
        self.number += 1
        self.reply_lost = False
        self.committed_at = time.monotonic()
        return self.number - 1

    def _commit_work(self, operation: str, work: Any, keep: bool, *arguments: object) -> list[Received]:
        self._take_number()
        events, work.sent = work.sent, ()
        while True:
            try:
                work.sent_ahead, sent = self._send_ahead(events) if events else (0, _NOTHING)
                return self._received(self.remote.call(operation, work, sent, keep, *arguments))
            except _FAILURES as error:
                if not (keep and errors.refuses_sends(error)):
                    self._settle(work.number, error)
                    return []
                keep = self.on_refusal(error)  # a refusal has not spent the number

    def _send_ahead(self, events: Sequence[Outgoing], allowed: bool = True) -> tuple[int, Any]:
        """Send what does not fit the commit's message. Returns how many, and an ES::SentBulk of the rest."""
        sent, size = _bulk(events, self._is_packed)
        if size <= MESSAGE_BYTES:
            return 0, sent
        *ahead, last = _messages(events, _wrapped_size if self._is_packed else _size)
        if ahead and not allowed:
            raise CannotShare
        for run in ahead:
            self.remote.call("send_placed", _wrapped(run) if self._is_packed else run, _placements(run))
        return len(events) - len(last), _bulk(last, self._is_packed)[0] if ahead else sent

    def _settle(self, number: int, error: Any) -> None:
        """Raises NotCommitted unless the commit that raised `error` happened."""
        if isinstance(error, Fenced) or errors.is_gone(error) or not self._has_committed(number, error):
            raise NotCommitted(error) from None
        self.reply_lost = True

    def _has_committed(self, number: int, error: Any) -> bool:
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


def _bulk(events: Sequence[Outgoing], is_packed: bool) -> tuple[Any, float]:
    """An ES::SentBulk, and a bound on its size."""
    channels, keys, bodies, order_keys, delays = zip(*events)  # noqa: B905  (a keyword slows the call)
    count = len(channels)
    if channels.count(channels[0]) == count:
        channels = channels[:1]
    keys = keys if any(keys) else ()
    places = events if any(order_keys) or any(delays) else ()
    if not is_packed:
        return ES.SentBulk(channels, keys, places, (), bodies), math.inf
    payloads = [*map(packed.payload_of, bodies)]
    text = "".join(channels + keys + order_keys)
    size = sum(map(len, payloads)) + (_PACKED_BYTES + _PLACEMENT_BYTES) * count + 4 * len(text)
    return ES.SentBulk(channels, keys, places, payloads, ()), size


def _wrapped(events: Sequence[Outgoing]) -> list[Outgoing]:
    return [each._replace(body=packed.wrap(packed.payload_of(each.body))) for each in events]


def _placements(events: Sequence[Outgoing]) -> Sequence[Outgoing]:
    return events if any(event.order_key or event.delay_ms for event in events) else ()


def _size(events: Sequence[Outgoing]) -> int:
    try:
        return len(marshal(_OUTGOING, events))
    except CORBA.DATA_CONVERSION:  # text that this ORB can send, but not measure in its own code set
        return len(events) * MESSAGE_BYTES if len(events) > 1 else 0


def _wrapped_size(events: Sequence[Outgoing]) -> int:
    return sum(
        _PACKED_BYTES + 4 * len(each.channel + each.key) + len(packed.payload_of(each.body))
        for each in events
    )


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
