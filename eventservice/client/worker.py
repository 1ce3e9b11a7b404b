"""The loop behind `service.process`: receive, handle, commit, and carry on after whatever can pass."""

import math
import threading
import time
import warnings
from contextlib import ExitStack, suppress
from typing import NamedTuple

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.gathering import Gatherer
from eventservice.client.job import Job
from eventservice.client.link import CLOSE_SECONDS, Link, is_forked
from eventservice.client.retry import log
from eventservice.client.session import MAX_WAIT, NotCommitted, Received, Session, SourceOptions
from eventservice.client.transaction import Batch, HandlerFailed, Handlers
from eventservice.errors import Cause, Fenced, NoSuchChannel

HEARTBEAT_SECONDS = 0.25
PROBES_PER_TRANSACTION = 4  # of the databases, in each -ltrntime
# An event that breaks its database connection on every try for this long, while the server accepts each new
# one, is itself the cause.
MAX_DISCONNECTS, MAX_DISCONNECT_SECONDS = 3, 60


class Counts(NamedTuple):
    processed: int
    dead: int


class Heartbeat(threading.Thread):
    """During a batch, shows that the worker lives, and keeps a hung database from using up -ltrntime."""

    def __init__(self, batch: Batch, keep_alive: bool) -> None:
        super().__init__(name="eventservice heartbeat", daemon=True)
        self.busy_since: float | None = None
        self._batch = batch
        self._probe_interval = batch.source.transaction_time / PROBES_PER_TRANSACTION
        self._keep_alive = keep_alive
        self._closing = threading.Event()
        self.start()

    def run(self) -> None:
        batch, probed_at = self._batch, 0.0
        while not self._closing.wait(HEARTBEAT_SECONDS):
            since, now = self.busy_since, time.monotonic()
            if since is None or now - since < HEARTBEAT_SECONDS:
                continue
            extend = self._keep_alive
            if not extend and now - max(since, probed_at) >= self._probe_interval:
                probed_at = now
                extend = batch.participant.hangs()
            with suppress(CORBA.SystemException, Fenced):  # the worker's next call raises the same
                if extend:
                    batch.keep_alive()
                else:
                    batch.session.remote.call("keep_alive" if batch.spare_others() else "ping")

    def close(self) -> None:
        self._closing.set()
        self.join(CLOSE_SECONDS)


class Worker:
    def __init__(self, link: Link, job: Job, handlers: Handlers) -> None:
        self._link = link
        self._job = job
        self._handlers = handlers
        self._channel, self._until_idle, self._retry = job.channel, job.until_idle, job.retry
        self._wait = min(self._until_idle / 2, MAX_WAIT)
        self._disconnects: tuple[int, list[float]] = (0, [])  # an event's id, and when its connection broke

    def run(self) -> Counts:
        job, databases = self._job, self._job.databases
        cleanup, batch = ExitStack(), None
        cleanup.callback(databases.close)
        try:
            databases.check(self._retry)
            if self._open(job.name, job.options):
                self._participant = databases.join(self._session)
                batch = self._batch = (Batch if job.batch else Gatherer)(
                    self._session, self._participant, self._source, job.batch or 1, job.limit, self._wait
                )
                batch.start()
                self._heartbeat = Heartbeat(batch, job.keep_alive)
                for each in (self._participant, self._session, self._heartbeat, batch):
                    cleanup.callback(each.close)
                self._warn_of_gap(job.options.since_ms)
                try:
                    self._loop()
                except errors.Escaped as escape:
                    raise self._stop_for(escape) from escape.__cause__
        except errors.DatabaseAway:
            if not self._retry.stopping:
                raise
        except CORBA.SystemException as error:
            if not (self._retry.stopping and errors.is_retryable(error)):
                raise
        finally:
            if not is_forked():
                cleanup.close()
        return Counts(batch.processed, batch.dead) if batch else Counts(0, 0)

    def _open(self, name: str, options: SourceOptions) -> bool:
        while not self._retry.stopping:
            try:
                self._source = self._link.service.call("describe", self._channel)
                if options.since_ms and self._source.point_to_point:
                    raise ValueError(
                        f"{self._channel} is Point-To-Point, so it has no subscription to start in history; "
                        "use esevent replay"
                    )
                self._session = Session(self._link, name, self._channel, self._retry, options)
                return True
            except CORBA.SystemException as error:
                if not (errors.is_retryable(error) and self._retry.pause(error)):
                    raise
        return False

    def _warn_of_gap(self, since_ms: int) -> None:
        """Before any event is handled, so that a caller who makes this an error has consumed nothing."""
        complete_ms = since_ms and self._retry.call(self._session.remote.call, "complete_since_ms")
        if complete_ms >= since_ms > 0:
            warnings.warn(errors.IncompleteHistory(self._channel, complete_ms / 1000), stacklevel=4)

    def _loop(self) -> None:
        interrupted = session_gone = False
        while self._batch.wanted():
            try:
                if interrupted:
                    self._resume(reopen=session_gone)
                    session_gone = False
                self._work()
                return
            except Exception as failure:
                if is_forked():
                    raise
                interrupted = True
                try:
                    self._give_back(failure)
                except CORBA.OBJECT_NOT_EXIST as error:
                    # The service ends a session that has long been silent. A subscriber would miss events.
                    session_gone = errors.is_gone(error) and self._source.point_to_point
                    if not (session_gone and self._retry.call(self._has_same_channel)):
                        raise error from None
                    self._retry.pause(error)

    def _work(self) -> None:
        """Handle batches until there is a reason to return, or something fails."""
        received: list[Received] = []
        busy_at = time.monotonic()
        while wanted := self._batch.wanted():
            self._heartbeat.busy_since = None
            if not received:
                self._participant.connect()  # first, so that no event is held through a database's outage
                received = self._session.receive(wanted, self._wait)
            if received:
                self._heartbeat.busy_since = time.monotonic()
                received = self._batch.run(self._handlers, received)
            elif self._until_idle < math.inf and self._session.remote.call("backlog"):
                # Not idle: events are held by others, put off, or waiting out a back-off.
                time.sleep(max(MAX_WAIT / 10 - self._wait, 0))
            elif time.monotonic() - busy_at >= self._until_idle:
                return
            else:
                self._retry.reset()
                continue
            busy_at = time.monotonic()

    def _give_back(self, failure: Exception) -> None:
        """Roll back, and count a failed delivery only if an event is to blame. Raises what will not pass."""
        self._participant.rollback()
        if isinstance(failure, errors.Escaped):
            raise failure
        batch = self._batch
        error, retryable, failed = self._judge(failure)
        batch.handled = []
        timed_out = errors.cause(error) is Cause.TRANSACTION_TIMEOUT
        if not (retryable or failed or timed_out):
            raise error
        if failed or timed_out:
            what = failure if isinstance(failure, HandlerFailed) else f"an event of {self._channel}"
            trace = error if isinstance(failure, HandlerFailed) else None
            log.warning("%s failed: %r", what, errors.explain(error), exc_info=trace)
        self._session.rollback(errors.explain(error) if failed else None)
        batch.dead, self._session.dead = batch.dead + self._session.dead, 0
        if errors.lacks_room(error):
            batch.window = 1
            self._participant.note_lack_of_room()
        if self._participant.is_conflict(error):
            batch.note_conflict()
        if retryable:
            self._retry.pause(error)

    def _judge(self, failure: Exception) -> tuple[Exception, bool, bool]:
        """The error behind it, whether the same work may succeed later, and whether an event is to blame."""
        error = failure.error if isinstance(failure, NotCommitted) else failure
        if isinstance(failure, HandlerFailed) and isinstance(failure.__cause__, Exception):
            error = failure.__cause__
            # An outage that a handler reports is another server's: after one of ours, no event is held.
            retryable = errors.is_temporary_refusal(error) or self._is_database_outage(
                failure.event_id, error
            )
            return error, retryable, not retryable
        if isinstance(error, errors.RollbackOnly):
            first = next(iter(self._batch.handled), 0)
            retryable = self._is_database_outage(first, error)
            return error, retryable, not retryable
        self._disconnects = (0, [])
        if errors.is_bad_target(error):  # the next tx.push to it will raise, in the handler that is at fault
            return error, self._batch.forget_targets(), False
        retryable = errors.is_retryable(error) or self._participant.is_outage(error)
        return error, retryable, not retryable and errors.is_bad_event(error)

    def _stop_for(self, escape: errors.Escaped) -> Exception:
        """Make sure that no worker runs the events again unasked, and say what happened."""
        handled = self._batch.handled
        ids = set(handled if escape.has_rows else handled[-1:])
        left = self._batch.bury(sorted(ids), str(escape))
        words = str(escape)
        for which, fate in (
            (ids - left, "Now dead letters"),
            (left, "Not held any more, so check the rows of"),
        ):
            if which:
                words += f". {fate}: events {', '.join(map(str, sorted(which)))} of {self._channel}"
        return errors.DatabaseUnusable(words)

    def _is_database_outage(self, event_id: int, error: Exception) -> bool:
        if not self._participant.is_outage(error):
            return False
        if not self._participant.broken:
            return True
        if self._disconnects[0] != event_id:
            self._disconnects = (event_id, [])
        times = self._disconnects[1]
        times.append(time.monotonic())
        return len(times) < MAX_DISCONNECTS or times[-1] - times[0] < MAX_DISCONNECT_SECONDS

    def _resume(self, *, reopen: bool) -> None:
        if not self._has_same_channel():
            raise Fenced(f"{self._channel} was made anew; start the worker again")
        if reopen:
            self._participant.disconnect()  # the connections are marked with the old epoch
            self._session.open()
        self._participant.release_number()

    def _has_same_channel(self) -> bool:
        """Event ids and commit numbers mean something else in another channel, or another store."""
        try:
            return bool(self._link.service.call("describe", self._channel).id == self._source.id)
        except NoSuchChannel:
            if self._link.service.call("store_id") == self._session.store_id:
                raise
            return False
