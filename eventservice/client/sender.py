"""Pushes outside a transaction. Those in flight together share a commit, each with its own result."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.link import Link, refuse_if_forked
from eventservice.client.outgoing import Outgoing
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import CannotShare, NotCommitted, Session
from eventservice.errors import Cause, NoSuchChannel

IDLE_SECONDS = 1  # after this long, a pooled session is checked before it is used
THREAD_IDLE_SECONDS = 0.1  # a new thread costs several pushes, but Python cannot exit while one is left
MAX_SHARED_EVENTS = 1000  # the service's limit
# So many threads make their own calls, whose commits the service syncs together. A lone push then goes
# through no other thread, and a few threads do not fall into two groups that wait for each other's syncs.
MAX_OWN_CALLS = 8


class _Push(NamedTuple):
    events: Sequence[Outgoing]
    deadline: float  # when its patience ends
    result: Future[int]


class Sender:
    """It has a private session for each commit that is under way."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: list[Session] = []
        self._lock = threading.Lock()
        self._submitted = threading.Condition(self._lock)
        self._own_calls = [None] * MAX_OWN_CALLS  # tokens: a list's pop and append need no lock
        self._closing = False
        self._queue: deque[_Push] = deque()
        self._thread: threading.Thread | None = None  # that serves the queue
        weakref.finalize(self, _close_all, self._idle)  # also runs at exit

    def push(self, events: Sequence[Outgoing], patience: float) -> int:
        """As `send`, but it may share its commit."""
        try:
            self._own_calls.pop()
        except IndexError:
            pass
        else:
            try:
                return len(events) - self._commit(events, [len(events)], RetryPolicy(patience))[0]
            finally:
                self._own_calls.append(None)
        return self.submit(events, patience).result()

    def submit(self, events: Sequence[Outgoing], patience: float) -> Future[int]:
        """These are stored in the order of the calls. One can be cancelled until its commit begins."""
        refuse_if_forked()
        push = _Push(events, time.monotonic() + patience, Future())
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="eventservice sender")
                thread.start()
                self._thread = thread
            self._queue.append(push)
            self._submitted.notify()
        return push.result

    def send(self, events: Sequence[Outgoing], retry: RetryPolicy) -> int:
        """Store the events once, however often the call has to be made. Returns how many were stored."""
        return len(events) - self._commit(events, [len(events)], retry)[0]

    def close(self) -> None:
        """Waits for the pushes that have been submitted."""
        if (thread := self._thread) and thread.is_alive():  # in a forked child it is not
            with self._lock:
                self._closing = True
                self._submitted.notify()
            thread.join()
        _close_all(self._idle)

    # ---- Sharing ----

    def _serve(self) -> None:
        while pushes := self._take():
            self._share(pushes)

    def _take(self) -> list[_Push]:
        taken: list[_Push] = []
        with self._lock:
            queue, room = self._queue, MAX_SHARED_EVENTS
            self._submitted.wait_for(lambda: queue or self._closing, THREAD_IDLE_SECONDS)
            while queue and (not taken or len(queue[0].events) <= room):
                if (push := queue.popleft()).result.set_running_or_notify_cancel():
                    taken.append(push)
                    room -= len(push.events)
            if not taken:
                self._thread, self._closing = None, False
        return taken

    def _share(self, pushes: list[_Push]) -> None:
        """Give each its result. After a refusal, each half goes by itself, until the culprits are alone."""
        while pushes:
            events = [event for push in pushes for event in push.events]
            retry = RetryPolicy(min(push.deadline for push in pushes) - time.monotonic())
            try:
                skipped = self._commit(events, [len(push.events) for push in pushes], retry)
            except Exception as error:
                pushes = self._after_failure(pushes, error)
            else:
                for push, count in zip(pushes, skipped, strict=True):
                    push.result.set_result(len(push.events) - count)
                return

    def _after_failure(self, pushes: list[_Push], error: Exception) -> list[_Push]:
        """Returns those to try again."""
        stored_nothing = (
            isinstance(error, CannotShare | NoSuchChannel)
            or getattr(error, "completed", None) == CORBA.COMPLETED_NO
        )
        again = []
        if stored_nothing and errors.is_outage(error):
            now = time.monotonic()
            again = [push for push in pushes if push.deadline > now]
            pushes = [push for push in pushes if push.deadline <= now]
        elif stored_nothing and len(pushes) > 1:
            self._share(pushes[: len(pushes) // 2])
            return pushes[len(pushes) // 2 :]
        for push in pushes:
            push.result.set_exception(_own_copy(error) if len(pushes) > 1 else error)
        return again

    # ---- One commit ----

    def _commit(self, events: Sequence[Outgoing], sizes: Sequence[int], retry: RetryPolicy) -> Sequence[int]:
        """Returns how many events of each push were not stored."""
        while True:
            pooled = self._borrow(retry)
            session = pooled or self._open(retry)
            try:
                return session.send_together(events, sizes)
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

    def _open(self, retry: RetryPolicy) -> Session:
        try:
            return Session(self._link, "", "", retry)
        except CORBA.SystemException as error:
            error.completed = CORBA.COMPLETED_NO  # no event has been sent
            raise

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


def _own_copy(error: Exception) -> Exception:
    """Callers that raised one exception would add to each other's tracebacks."""
    return copy(error) if isinstance(error, CORBA.SystemException) else error


def _close_all(sessions: list[Session]) -> None:
    with suppress(IndexError):
        while True:
            sessions.pop().close()
