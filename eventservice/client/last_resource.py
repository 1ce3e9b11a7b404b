"""Exactly once into one database that need not be able to prepare: it is the "last resource".

The service prepares, the database commits the handler's rows together with the worker's row in the commit
table, and the service commits. That row is the decision. After a crash, recovery reads it for each
transaction that the service still has prepared.
"""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from typing import Any

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.commit_table import CommitTable, Xid, worker_id
from eventservice.client.connector import Connection, Connector, describe
from eventservice.client.dialects import Dialect
from eventservice.client.link import CLOSE_SECONDS, refuse_if_forked
from eventservice.client.recovery import (
    RECOVERY_SECONDS,
    Prepared,
    Probe,
    RecoveryCoordinator,
    RemoteCoordinator,
    Report,
)
from eventservice.client.retry import RetryPolicy, log
from eventservice.client.session import NotCommitted, Received, Session
from eventservice.errors import Fenced

ABANDONED_SECONDS = 2  # another worker's prepared transaction is looked into once it is this old
LINGER_SECONDS = 0.005  # how long a decision waits for the next prepare to carry it
SHORT_OF_ROOM_SECONDS = 60  # after a refusal for lack of room, no prepare carries one for this long
_NO_ROLLBACK = (
    "the handler wrote to a table whose engine has no transactions, such as MyISAM or Aria, so a retry "
    "would write its rows again; use: alter table NAME engine=InnoDB"
)


def first_connection(connector: Connector, retry: RetryPolicy) -> Connection:
    """Wait for the database, and make sure that it can serve. Raises DatabaseAway if `retry` gives up."""
    while True:
        try:
            with ExitStack() as on_error:
                connection = on_error.enter_context(closing(connector.connect()))
                CommitTable(connection, connector.table).set_up()
                on_error.pop_all()
                return connection
        except errors.DatabaseAway as error:
            if not retry.pause(error):
                raise


def resolve_prepared(
    table: CommitTable, coordinator: RecoveryCoordinator, prepared: Iterable[Prepared], report: Report
) -> None:
    """Commit or roll back the service's prepared transactions, as this database decided."""
    for each in prepared:
        if not (xid := Xid.parse(each.xid)):
            continue
        try:
            committed = table.outcome(xid) if table.exists() else None
        except errors.DatabaseAway as error:
            report.failed[each.xid] = f"its worker may still be committing ({error})"
            continue
        if committed is None:
            report.other_database.append(each.xid)
        elif coordinator.end_prepared(each.xid, commit=committed):
            (report.committed if committed else report.rolled_back).append(each.xid)


class _Finisher(threading.Thread):
    """Tells the service of a decision while the worker goes on.

    A busy worker's next prepare does that instead, which saves a call and a sync.
    """

    def __init__(self, coordinator: RecoveryCoordinator, retry: RetryPolicy) -> None:
        super().__init__(name="eventservice finisher", daemon=True)
        self._coordinator = coordinator
        self._retry = retry
        self.xid = ""  # decided, and not known to be committed in the service
        self.lock = threading.Lock()  # held by whoever is telling the service
        self._due = math.inf
        self._wake = threading.Event()
        self._asleep = self._closing = False
        self.start()

    def finish(self, xid: str, *, at_once: bool) -> None:
        with self.lock:
            self.xid, self._due = xid, time.monotonic() + (0 if at_once else LINGER_SECONDS)
            if at_once or self._asleep:
                self._wake.set()

    def run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(None if self._asleep else LINGER_SECONDS)
            self._wake.clear()
            with self.lock:
                closing = self._closing
                if self.xid and (closing or time.monotonic() >= self._due):
                    self._due = math.inf
                    with suppress(Exception):  # `wait` tries again, and raises
                        self._commit()
                self._asleep = not self.xid or self._due == math.inf

    def wait(self) -> None:
        with self.lock:
            if self.xid:
                self._retry.call(self._commit)

    def _commit(self) -> None:
        self._coordinator.end_prepared(self.xid, commit=True)
        self.xid = ""

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self.join(CLOSE_SECONDS)


class LastResourceCommit:
    """A worker's one database, as a participant in its session's commits."""

    has_databases = True

    def __init__(self, session: Session, connector: Connector, first: Connection | None) -> None:
        self.broken = False
        self._session = session
        self._connector = connector
        self._first = first  # open, and not yet used
        self._coordinator = RemoteCoordinator(session.link.service, session.store_id)
        self._worker = worker_id(session.store_id, session.name)
        self._table: CommitTable | None = None
        self._last = Xid(self._worker, "", 0, 0)  # what the worker's row says
        self._dialect: Dialect | None = None  # of the last connection
        self._in_transaction = False
        self._wrote_for_good = False
        self._waiting = False  # for the database, in a statement that is not the handler's
        self._recover_at = self._short_of_room_until = 0.0
        self._probe = Probe(self._answers)
        self._finisher = _Finisher(self._coordinator, session.retry)

    @property
    def connections(self) -> list[Any]:
        return [self._connected().connection.handle]

    def _connected(self) -> CommitTable:
        refuse_if_forked()
        if self._table is None:
            raise errors.DatabaseAway("the connection to the database was lost")
        return self._table

    # ---- Connecting and recovering ----

    def connect(self) -> None:
        """Between transactions. Also finishes what other workers have left."""
        if self._table is None:
            self._table = self._open()
        elif time.monotonic() >= self._recover_at and not self._in_transaction:
            self._recover_at = time.monotonic() + RECOVERY_SECONDS
            self._finisher.wait()
            abandoned = [each for each in self._coordinator.prepared() if each.age >= ABANDONED_SECONDS]
            with suppress(CORBA.NO_PERMISSION):
                self._recover(self._table, abandoned)

    def _open(self) -> CommitTable:
        """The row holds one decision, so the name's prepared work has to be finished before it is used."""
        session, self.broken = self._session, False
        first, self._first = self._first, None
        try:
            table = CommitTable(first or self._connector.connect(), self._connector.table)
        except errors.DatabaseUnusable as error:  # it served before, so someone may be at work on it
            raise errors.DatabaseAway(str(error)) from None
        try:
            if not first:
                table.set_up()
            table.end_predecessor(self._worker, session.epoch)
            ours = [each for each in self._coordinator.prepared() if each.session_name == session.name]
            report = self._recover(table, ours)
            for why in report.failed.values():
                raise errors.DatabaseAway(f"cannot finish an earlier commit: {why}")
            for xid in report.other_database:
                log.warning("%s is decided in another database; run estran recover on that one", xid)
            self._last = table.claim(self._worker, session.epoch)
        except BaseException:
            table.connection.close()
            raise
        self._dialect = table.connection.sql
        return table

    def _recover(self, table: CommitTable, prepared: list[Prepared]) -> Report:
        resolve_prepared(table, self._coordinator, prepared, report := Report())
        if report.committed or report.rolled_back:
            log.info("recovered: %r", report)
        return report

    def disconnect(self) -> None:
        table, self._table, self._in_transaction = self._table, None, False
        if table:
            table.connection.close()

    def close(self) -> None:
        """A worker that stops in good order leaves nothing prepared, and no row."""
        self._coordinator = RemoteCoordinator(
            self._session.link.service.with_timeout(CLOSE_SECONDS), self._session.store_id
        )
        self._finisher.close()
        if self._in_transaction or self._finisher.xid:
            self.disconnect()
        with suppress(errors.DatabaseAway, errors.DatabaseUnusable, CORBA.SystemException, Fenced):
            if self._table is None and self._last.token:
                self._table = self._open()
            self._connected().remove(self._last)
        self.disconnect()

    # ---- A commit ----

    def begin(self) -> None:
        if self._in_transaction:
            return
        self._waiting = True
        try:
            self.connect()
            try:
                self._connected().connection.lend(self._last.owner)
            except Exception as error:
                self.disconnect()
                raise errors.DatabaseAway(describe(error)) from None
        finally:
            self._waiting = False
        self._in_transaction = True

    def prepare(self, work: Any) -> None:
        if not self._in_transaction:
            return
        table = self._connected()
        if table.connection.was_closed:
            raise errors.RollbackOnly("the handler closed tx.database")
        try:
            table.record(self._last.numbered(work.number))
            self._wrote_for_good = table.connection.sql.wrote_for_good()
        except errors.DatabaseAway:
            self.disconnect()
            raise
        except errors.RollbackOnly:
            raise
        except Exception as error:  # a deferred constraint, for one
            raise errors.RollbackOnly(f"{type(error).__name__}: {error}") from error

    def commit(self, work: Any, max_events: int, wait: float) -> list[Received]:
        session, finisher = self._session, self._finisher
        if not self._in_transaction:
            finisher.wait()  # commits must stay in order
            return session.commit(work, max_events, wait)
        xid = self._last.numbered(work.number)
        may_carry = time.monotonic() >= self._short_of_room_until
        try:
            if not may_carry:  # until it is committed, the last one takes room for what it ends too
                finisher.wait()
            with finisher.lock:
                received = session.prepare(work, str(xid), finisher.xid, max_events)
                finisher.xid = finisher.xid if session.reply_lost else ""
            finisher.wait()  # the row is about to lose the last decision
            self._in_transaction, self._waiting = False, True
            self._decide(xid, has_next=may_carry and bool(received))
        except BaseException as error:
            if isinstance(error, NotCommitted) and errors.lacks_room(error.error):
                self._short_of_room_until = time.monotonic() + SHORT_OF_ROOM_SECONDS
            self.disconnect()  # the next connection finishes whatever is prepared
            raise
        finally:
            self._waiting = False
        if work.checkpoint:  # its event is held again only once the service has committed
            self._finisher.wait()
        if self._wrote_for_good:  # only now, so that these rows at least are not written twice
            raise errors.DatabaseUnusable(_NO_ROLLBACK)
        return received

    def _decide(self, xid: Xid, *, has_next: bool) -> None:
        """Commit in the database, and have the service follow."""
        table = self._connected()
        try:
            table.connection.commit()
        except Exception as error:
            refused = not (isinstance(error, errors.DatabaseAway) or self.is_outage(error))
            # Even an error that seems to be a refusal can follow a commit. Only the row knows.
            if refused and table.outcome(xid) is False:
                reason = f"{type(error).__name__}: {describe(error)}"
                self._session.rollback()  # the next events, which are not to blame
                self._session.rollback_prepared(str(xid), reason)
                raise errors.RollbackOnly(reason) from error
            self._reconnect()
            if self._last != xid:
                raise errors.DatabaseAway(describe(error)) from None
        else:
            self._last = xid
            self._finisher.finish(str(xid), at_once=not has_next)

    def _reconnect(self) -> None:
        self.disconnect()
        while self._table is None:
            try:
                self._table = self._session.retry.call(self._open)
            except errors.DatabaseAway as error:
                if not self._session.retry.pause(error):
                    raise

    def rollback(self) -> None:
        if not (self._in_transaction and self._table):
            return
        self._in_transaction = False
        connection, wrote_for_good = self._table.connection, False
        try:
            wrote_for_good = not connection.was_closed and connection.sql.wrote_for_good()
            connection.rollback()
        except Exception:
            self.broken = connection.sql.has_server and not connection.was_closed
            self.disconnect()
        if wrote_for_good:
            raise errors.DatabaseUnusable(_NO_ROLLBACK)

    def release_number(self) -> None:
        """Nothing to do: a number that the service has not prepared was never committed here."""

    # ---- Telling an outage from a bad event ----

    def is_outage(self, error: BaseException | None) -> bool:
        """Drivers share no error codes, so the test is whether the database still takes a write."""
        chain = errors.chain(error)
        if isinstance(error, errors.DatabaseAway):
            return True
        if self._dialect and any(map(self._dialect.is_overrun, chain)):
            return False
        self.rollback()
        if self._table and not self._table.is_writable(self._last):
            self.broken = True
            self.disconnect()
        return self.broken or bool(self._dialect and any(map(self._dialect.is_passing, chain)))

    def hangs(self) -> bool:
        """For another thread: whether the worker waits for a database that is not at work for its handler."""
        table = self._table
        if self._waiting or table is None:
            return True
        return table.connection.sql.has_server and not self._probe.succeeds()

    def _answers(self) -> bool:
        try:
            self._connector.connect().close()
        except errors.DatabaseAway:
            return False
        except Exception:  # a refusal is an answer too
            return True
        return True
