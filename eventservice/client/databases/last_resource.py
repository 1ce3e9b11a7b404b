"""Exactly once into one database that need not be able to prepare: it is the "last resource".

The service prepares, the database commits the handler's rows together with the worker's row in the commit
table, and the service commits. That row is the decision. After a crash, recovery reads it for each
transaction that the service still has prepared.
"""

import math
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.databases.commit_table import CommitTable, Xid
from eventservice.client.databases.connection import Connection
from eventservice.client.databases.connector import Connector
from eventservice.client.databases.dialect import Owner
from eventservice.client.databases.drivers import describe
from eventservice.client.databases.participant import Participant
from eventservice.client.databases.recovery import RECOVERY_SECONDS, RecoveryCoordinator, RemoteCoordinator
from eventservice.client.link import CLOSE_SECONDS
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Received, Session
from eventservice.errors import Fenced

LINGER_SECONDS = 0.005  # how long a decision waits for the next prepare to carry it
SHORT_OF_ROOM_SECONDS = 60  # after a refusal for lack of room, no prepare carries one for this long


def first_connection(connector: Connector, retry: RetryPolicy) -> Connection:
    """Wait for the database, and make sure that it can serve. Raises DatabaseAway if `retry` gives up."""
    while True:
        try:
            with ExitStack() as on_error:
                connection = on_error.enter_context(closing(connector.connect()))
                CommitTable(connection).set_up()
                on_error.pop_all()
                return connection
        except errors.DatabaseAway as error:
            if not retry.pause(error):
                raise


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


class LastResourceCommit(Participant):
    def __init__(self, session: Session, connector: Connector, first: Connection | None) -> None:
        super().__init__(session, [connector])
        self._first = first  # open, and not yet used
        self._last = Xid(self._worker, "", 0, 0)  # what the worker's row says
        self._recover_at = self._short_of_room_until = 0.0
        self._finisher = _Finisher(self._recovery.coordinator, session.retry)

    @property
    def _table(self) -> CommitTable:
        if not self._connections:
            raise errors.DatabaseAway("the connection to the database was lost")
        return CommitTable(self._connections[0])

    # ---- Connecting ----

    def connect(self) -> None:
        """Recovery shares the worker's connection, because an application may be able to give only one."""
        if not self._connections:
            super().connect()
        elif time.monotonic() >= self._recover_at and not self._in_transaction:
            self._recover_at = time.monotonic() + RECOVERY_SECONDS
            self._finisher.wait()
            try:
                with suppress(CORBA.NO_PERMISSION):
                    self._recovery.finish_abandoned(self._connections[0])
            except errors.DatabaseAway:
                self.disconnect()
                raise

    def _open(self, connector: Connector) -> Connection:
        first, self._first = self._first, None
        if first:
            return first
        with ExitStack() as on_error:
            connection = on_error.enter_context(closing(super()._open(connector)))
            CommitTable(connection).set_up()
            on_error.pop_all()
        return connection

    def _predecessor(self, connection: Connection) -> Owner | None:
        epoch = self._session.epoch
        # With no row, the name's last holder may still have been in two-phase commit.
        return CommitTable(connection).last_owner(self._worker, epoch) or Owner(self._worker, epoch - 1)

    def _claim(self, connection: Connection) -> None:
        self._last = CommitTable(connection).claim(self._worker, self._session.epoch)

    def _takes_writes(self, connection: Connection) -> bool:
        return CommitTable(connection).is_writable(self._last)

    def close(self) -> None:
        """A worker that stops in good order leaves nothing prepared, and no row."""
        self._recovery.coordinator = RemoteCoordinator(
            self._session.link.service.with_timeout(CLOSE_SECONDS), self._session.store_id
        )
        self._finisher.close()
        if self._in_transaction or self._finisher.xid:
            self.disconnect()
        with suppress(errors.DatabaseAway, errors.DatabaseUnusable, CORBA.SystemException, Fenced):
            if self._last.token:
                super().connect()
            self._table.remove(self._last)
        self.disconnect()

    # ---- A commit ----

    def _prepare(self, work: Any) -> None:
        try:
            self._table.record(self._last.numbered(work.number))
        except errors.DatabaseAway:
            self.disconnect()
            raise

    def commit(self, work: Any, max_events: int, wait: float, keep: bool) -> list[Received]:
        session, finisher = self._session, self._finisher
        if not self._in_transaction:
            finisher.wait()  # commits must stay in order
            return session.commit(work, max_events, wait, keep)
        xid = self._last.numbered(work.number)
        may_carry = time.monotonic() >= self._short_of_room_until
        try:
            if not may_carry:  # until it is committed, the last one takes room for what it ends too
                finisher.wait()
            with finisher.lock:
                received = session.prepare(work, str(xid), finisher.xid, max_events, keep)
                finisher.xid = finisher.xid if session.reply_lost else ""
            finisher.wait()  # the row is about to lose the last decision
            self._in_transaction, self._waiting = False, True
            self._decide(xid, has_next=may_carry and bool(received))
        except BaseException:
            self.disconnect()  # the next connection finishes whatever is prepared
            raise
        finally:
            self._waiting = False
        if work.checkpoint:  # its event is held again only at the service's commit
            self.finish()
        return received

    def finish(self) -> None:
        self._finisher.wait()

    def note_lack_of_room(self) -> None:
        self._short_of_room_until = time.monotonic() + SHORT_OF_ROOM_SECONDS

    def may_block_others(self) -> bool:
        with suppress(Exception):
            return self._connections[0].sql.may_block_others()
        # The failure may have ended the transaction, whose commit could then seem to succeed.
        raise errors.DatabaseAway("the database has failed while its commit waited for room")

    def _decide(self, xid: Xid, *, has_next: bool) -> None:
        """Commit in the database, and have the service follow."""
        table = self._table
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
        while not self._connections:
            try:
                self._session.retry.call(self.connect)
            except errors.DatabaseAway as error:
                if not self._session.retry.pause(error):
                    raise
