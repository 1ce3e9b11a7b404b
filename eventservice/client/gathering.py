"""The default worker: it commits the events that have gathered, and each keeps its own outcome.

With no database, another thread commits while the handlers go on. A database's connection can do only one of
the two at a time, so there the handlers share its transaction, with a savepoint between each and the next.

An event that does not simply end is set apart: those before it are committed, those after it are given back,
and it is then dealt with as a batch of one.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.link import CLOSE_SECONDS, Link, is_forked
from eventservice.client.session import Received, StillHeld
from eventservice.client.transaction import Batch, HandlerFailed, Handlers, StopWorker, Transaction
from eventservice.errors import Cause, Fenced

HOLD_SECONDS = 0.02  # the handlers' time that a worker holds at most
MAX_EVENTS = 500
MAX_EVENTS_WITH_DATABASE = 60  # over 64 savepoints in a transaction slow down all of PostgreSQL's sessions
# Transactions of several events can deadlock where those of one cannot. After one, so many events go singly.
SINGLY_AFTER_CONFLICT = 10_000
LOCK_SECONDS = 4  # how long a commit may keep its locks while it waits for room. Python's sqlite3 waits 5
SPARE_SECONDS = 60  # that done events wait beyond -ltrntime for a handler in their database transaction


class Gatherer(Batch):
    def start(self) -> None:
        self.window = 1  # until it knows how long a handler takes
        self._most = MAX_EVENTS_WITH_DATABASE if self._in_database else MAX_EVENTS
        self._capacity = math.inf  # of the smallest target. A commit with more could never be taken
        if self._in_database:
            self.session.on_refusal = self._wait_for_room
        self._singly_until = 0  # a value of `processed`
        self._calling = threading.Lock()  # held by the thread that commits. It is taken before the next
        self._changed = threading.Condition(threading.Lock())  # guards the rest
        self._waiting: deque[Received] = deque()
        self._current: Transaction | None = None  # whose handler is running
        self._started_at = 0.0  # that handler
        self._done: list[Transaction] = []
        self._seconds = 0.0  # that their handlers took
        self._pushes = 0  # that they made, with a database
        self._apart: Transaction | None = None
        self._interruption: Exception | None = None  # that the other thread has met
        self._is_asleep = False  # the other thread waits with no time limit
        self._is_woken = False  # it has been told to commit, or is at it
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="eventservice committer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)

    def note_conflict(self) -> None:
        self.window, self._singly_until = 1, self.processed + SINGLY_AFTER_CONFLICT

    def check_target(self, link: Link, channel: str) -> None:
        super().check_target(link, channel)
        if self._in_database:
            self._capacity = min(self._capacity, link.service.call("capacity", channel))

    # ---- Handling ----

    def run(self, handlers: Handlers, events: Sequence[Received]) -> list[Received]:
        try:
            if len(events) > 1:
                return self._run_several(handlers, events)
            # With nothing to gather, the other thread has no part in it.
            tx = Transaction(self, events[0])
            if self._in_database:
                self.begin(tx)
            started_at = time.monotonic()
            handlers.call(tx)
            if not tx._ends_simply(False):
                return self._set_apart(tx)
            self._fit_window(1, time.monotonic() - started_at)
            if self._in_database:
                return self.commit([tx], self.wanted(1), self.wait, True)
            return self._commit_in_parts([tx], self.wanted(1))
        except HandlerFailed:
            raise
        except Exception:
            self.window = 1  # so that few handlers run in vain while the trouble lasts
            raise

    def _run_several(self, handlers: Handlers, events: Sequence[Received]) -> list[Received]:
        self._waiting.extend(events)
        try:
            while True:
                handlers.call_all(self._turns(), may_block=self._in_database)
                with self._calling:
                    self._check_interruption()
                    if self._apart:
                        return self._set_apart(self._apart)
                    if self._in_database or not self._may_go_on():
                        return self._finish()
        finally:
            self._current = None
            if not is_forked():  # there, no thread is left to release the lock
                with self._calling:
                    self._waiting.clear()
                    self._done, self._seconds, self._pushes = [], 0, 0
                    self._apart = self._interruption = None

    def _turns(self) -> Iterator[Transaction]:
        """The events to call the handler for. With no database, this never blocks."""
        tx = self._advance(None)
        while tx:
            if self._in_database:
                self.begin(tx)
            yield tx
            has_others = bool(self._done or self._waiting)
            if not tx._ends_simply(has_others):
                self._current, self._apart = None, tx
                return
            tx = self._advance(tx)

    def _advance(self, ended: Transaction | None) -> Transaction | None:
        now = time.monotonic()
        with self._changed:
            self._current = None
            if ended:
                self._done.append(ended)
                self._seconds += now - self._started_at
                if self._in_database:
                    self._pushes += len(ended._sent) + len(ended._sent_elsewhere)
            if not self._may_go_on() or (ended and self._in_database and self._must_commit()):
                return None
            tx = self._current = Transaction(self, self._waiting.popleft())
            self._started_at = now
            if not self._is_woken:
                self._is_woken = bool(self._done) and self._has_enough()
                if self._is_woken or (self._is_asleep and (self._waiting or self._done)):
                    self._is_asleep = False
                    self._changed.notify()
            return tx

    def _may_go_on(self) -> bool:
        return bool(self._waiting) and not (self._interruption or self.session.retry.stopping)

    def _must_commit(self) -> bool:
        fills_target = 2 * self._pushes > self._capacity
        return fills_target or self._seconds >= HOLD_SECONDS or not self.participant.is_marked

    def _has_enough(self) -> bool:
        """To commit one half of what it may hold, while it handles the other."""
        return not self._in_database and (
            2 * len(self._done) >= self.window or 2 * self._seconds >= HOLD_SECONDS
        )

    def _take_done(self) -> list[Transaction]:
        """And fit the window to the time that they took."""
        done, seconds, self._done, self._seconds, self._pushes = self._done, self._seconds, [], 0, 0
        if done:
            self._fit_window(len(done), seconds)
        return done

    def _fit_window(self, count: int, seconds: float) -> None:
        window = min(2 * self.window, self._most) if self.processed >= self._singly_until else 1
        if window * seconds > HOLD_SECONDS * count:
            window = int(HOLD_SECONDS * count / seconds) or 1
        self.window = window

    def spare_others(self) -> bool:
        """Earlier handlers' rows cannot commit while one runs, so the worker times out its event itself."""
        with self._changed:
            tx = self._current
            if not (tx and self._done and self._in_database):
                return False
            seconds = time.monotonic() - max(self._started_at, self.extended_at)
            if times_out := seconds >= self.source.transaction_time and not tx._failure:
                tx._failure = errors.refusal(Cause.TRANSACTION_TIMEOUT)
        if times_out:
            self.session.remote.call("give_back", [tx._received.id])
        return seconds < SPARE_SECONDS

    # ---- Committing. All of these need `_calling` ----

    def _finish(self) -> list[Received]:
        """Commit what is done, give back the rest, and return the next events."""
        done = self._take_done()
        if self._in_database and self._waiting:
            self.window = min(self.window, len(done)) or 1  # more would be fetched in vain again
        self._give_back()
        if self._in_database or not done:
            return self.commit(done, self.wanted(len(done)), self.wait, keep=bool(done))
        return self._commit_in_parts(done, self.wanted(len(done)))

    def _set_apart(self, tx: Transaction) -> list[Received]:
        self._give_back()
        done = self._take_done()
        self.window = max(len(done), 1)  # so that frequent failures do not have many fetched again and again
        if done and self.participant.return_to_mark():
            self._commit_before(done, tx)
        try:
            tx._conclude()
        except StopWorker:
            self.session.retry.request_stop()
        # Events before it whose rows are gone return to the queue with this commit.
        self.participant.rollback()
        self.handled = []
        if isinstance(tx._outcome, int):
            self.postpone(tx)
        ended = [tx] if isinstance(tx._outcome, str) else []
        return self.commit(ended, self.wanted(len(ended)), self.wait)

    def _commit_before(self, done: list[Transaction], tx: Transaction) -> None:
        if self._in_database:
            self.commit(done, keep=True)
            self.participant.finish()  # or the kept event could overtake these
            self.handled = [tx._received.id]
        else:
            self._commit_in_parts(done, 0)
        self._check_still_held()

    def _commit_in_parts(self, done: list[Transaction], max_events: int) -> list[Received]:
        """After a refusal, commit as many as are taken, and wait for room, with no handler run again."""
        count, deadline = len(done), 0.0
        while True:
            try:
                is_last = count >= len(done)
                received = self.commit(done[:count], max_events if is_last else 0, self.wait, True)
            except StillHeld as refusal:
                deadline = deadline or time.monotonic() + self.source.transaction_time
                if errors.lacks_room(refusal.error):
                    self.window, max_events = 1, min(max_events, 1)
                if min(count, len(done)) > 1:
                    count = min(count, len(done)) // 2
                elif self._may_pass(refusal, deadline) and self.session.retry.pause(refusal.error):
                    self.keep_alive()  # another service's refusal does not restart the clock here
                else:
                    self._commit_alone(done)
            else:
                if is_last:
                    return received
                self._check_still_held()
                done, count = done[count:], count * 2

    @staticmethod
    def _may_pass(refusal: StillHeld, deadline: float) -> bool:
        """Not for ever: an operator cannot remove an event while it is held."""
        return errors.is_retryable(refusal.error) and time.monotonic() < deadline

    def _wait_for_room(self, error: Exception) -> bool:
        """A database's transaction cannot commit in parts, so it stays open. False if it must give up."""
        if not errors.is_retryable(error) or self.processed < self._singly_until:
            return False
        if errors.lacks_room(error):
            self.participant.note_lack_of_room()
        seconds = time.monotonic() - self._prepared_at
        # Whoever would make room may need its locks, and a full store may only ever take smaller commits.
        if seconds >= LOCK_SECONDS and (
            seconds >= self.source.transaction_time
            or errors.cause(error) in (Cause.OVER_QUOTA, Cause.DISK_FULL)
            or self.participant.may_block_others()
        ):
            self.note_conflict()
            self.forget_targets()  # one may have been made smaller
            return False
        with suppress(CORBA.SystemException, Fenced):  # the commit will meet the same
            self.keep_alive()
        return self.session.retry.pause(error)

    def _commit_alone(self, done: list[Transaction]) -> None:
        """Have the first refused as a batch of one would be, so that only it can get the blame."""
        others = [each._received.id for each in (*done[1:], self._apart or self._current) if each]
        self.session.remote.call("give_back", others)
        self.commit(done[:1])
        raise errors.refusal(Cause.ROLLED_BACK)  # it was taken after all, but the others have gone back

    def _give_back(self, keeping: int = 0) -> None:
        """The events that wait, but for the first few."""
        with self._changed:
            ids = [self._waiting.pop().id for _ in range(len(self._waiting) - keeping)]
        if ids:
            self.session.remote.call("give_back", ids)

    def _check_still_held(self) -> None:
        if self.session.reply_lost:  # to learn the outcome, the session has rolled back
            raise errors.refusal(Cause.ROLLED_BACK)

    def _check_interruption(self) -> None:
        error, self._interruption = self._interruption, None
        if error and not isinstance(error, StillHeld):
            raise error
        if error:
            self._give_back()  # so that what is done is committed next, in parts

    def checkpoint(self, tx: Transaction, checkpoint: Any) -> None:
        with self._calling:
            self._check_interruption()
            self._give_back()
            with self._changed:
                done = self._take_done()
            if done and not self._in_database:
                self._commit_before(done, tx)
                done = []
            elif done and (failure := tx._try_to_share(checkpoint=True)):
                if self.participant.return_to_mark():
                    self._commit_before(done, tx)
                    self.participant.begin()  # the handler has yet to unwind, and may write as it does
                raise failure
            self.commit_checkpoint(done, tx, checkpoint, keep=self._in_database)

    # ---- The other thread ----

    def _watch(self) -> None:
        while self._sleep():
            with self._calling:
                try:
                    self._commit_meanwhile()
                except Exception as error:
                    self._interruption = error

    def _sleep(self) -> bool:
        """Until there is something to do. False once closed."""
        with self._changed:
            while not self._closed and (seconds := self._due_in()) != 0:
                self._is_asleep, self._is_woken = seconds is None, False
                self._changed.wait(seconds)
            self._is_asleep, self._is_woken = False, True
            return not self._closed

    def _due_in(self) -> float | None:
        """Seconds until it has to act, or None."""
        has_work = self._waiting or (self._done and not self._in_database)
        if not (self._current and has_work) or self._interruption:
            return None
        if self._done and self._has_enough():
            return 0
        return max(self._started_at + HOLD_SECONDS - time.monotonic(), 0)

    def _commit_meanwhile(self) -> None:
        """While a handler runs. A slow one holds up neither the events before it nor those after it."""
        with self._changed:
            if self._due_in() != 0:
                return
            done = [] if self._in_database else self._take_done()
            if time.monotonic() - self._started_at >= HOLD_SECONDS:
                self.window = 1
        self._give_back(keeping=self.window - 1)
        if not done:
            return
        with self._changed:
            holding = len(self._done) + len(self._waiting) + bool(self._current or self._apart)
        try:
            received = self.commit(done, max(self.wanted(len(done)) - holding, 0), keep=True)
        except StillHeld:
            with self._changed:
                self._done[:0] = done
            raise
        self._check_still_held()
        with self._changed:
            self._waiting.extend(received)
