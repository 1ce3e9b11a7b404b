"""One connection to PostgreSQL, as a participant in two-phase commit."""

import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import pq, sql

from eventservice.client.dialects import (
    ENDED_BY_HANDLER,
    POSTGRES_OUTAGES,
    POSTGRES_OVERRUNS,
    POSTGRES_SYNCHRONOUS,
    is_cancelled_standby_wait,
)
from eventservice.client.errors import (
    BranchUnavailable,
    DatabaseAway,
    DatabaseUnusable,
    RollbackOnly,
    chain,
    one_line,
)
from eventservice.client.link import refuse_if_forked
from eventservice.client.recovery import Probe
from eventservice.client.retry import RetryPolicy
from eventservice.database_url import connection_options

Connection = psycopg.Connection[Any]

BUSY_SECONDS = 0.01
STANDBY_SECONDS = 2  # how long recovery waits for a synchronous standby

# Unless the URL says otherwise, notice within half a minute that the server has vanished.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_UNDECODABLE = {b"SQL_ASCII", b"EUC_TW"}  # client encodings in which psycopg cannot give text as str

# Setting this inside a transaction has no effect. But the server reports each change of it, so its return
# to "off" shows that the handler has ended the transaction.
_MARKER = "default_transaction_read_only"

# A commit waits for the standby only if it has written something. This writes to the WAL alone.
_BARRIER = f"""
    select {POSTGRES_SYNCHRONOUS}, pg_logical_emit_message(true, 'eventservice', '')
    where current_setting('synchronous_standby_names') <> ''
"""
_PREPARED = """
    select gid, owner::text from pg_prepared_xacts
    where database = current_database() and gid like 'es.%' order by prepared
"""
# Behind a connection pooler the pids differ, and the lock would mark a backend that others use.
_MARK_OWNER = """
    select pg_advisory_lock_shared({0}, {2}), pg_advisory_lock_shared({1}, {3}) where pg_backend_pid() = {4}
"""
_END_FENCED = """
    set local role none;
    select pg_terminate_backend(pid) from pg_locks
    where locktype = 'advisory' and objsubid = 2 and classid in ({0}, {1})
    and database = (select oid from pg_database where datname = current_database())
    group by pid having count(*) = 2 and array_agg(objid::int order by classid) < array[{2}, {3}]
"""
_STALLED = """
    select from pg_stat_activity where pid = {}
    and (wait_event = 'SyncRep' or state like 'idle%' and state_change < now() - interval '0.1 s')
"""


def _rows(connection: Connection, statement: str, *values: object) -> list[tuple[Any, ...]]:
    """The first result's rows, whatever factories a handler has set. Values are bound here, at `{}`."""
    cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row)
    cursor.execute(sql.SQL(statement).format(*values), prepare=False)
    return cursor.fetchall() if cursor.rownumber is not None else []


def _lock_keys(worker: str, epoch: int) -> tuple[int, ...]:
    """Keys for two advisory locks: two ascending hashes of the worker, then the two halves of the epoch."""
    digest = hashlib.sha256(worker.encode()).digest()
    first, second = (int.from_bytes(digest[start : start + 4]) >> 2 for start in (0, 4))
    return first, second | 1 << 30, *divmod(epoch, 1 << 31)


class Database:
    """Between `begin` and `prepare` the connection is the handler's. Otherwise it is in autocommit."""

    def __init__(self, url: str) -> None:
        try:
            given = connection_options(url)
        except ValueError as error:
            raise DatabaseUnusable(str(error)) from None
        self.url = url
        self.name = ""  # the same from every machine, and after a fail-over
        self._options: dict[str, Any] = _CONNECTION_DEFAULTS | given
        if "," in given.get("host", ""):
            self._options.setdefault("target_session_attrs", "read-write")
        self._connection: Connection | None = None
        self._backend = 0
        self._role = ""
        self._branch: tuple[str, str] | None = None  # the id and owner of what `prepare` left
        self._wait_cancelled = False
        self._probe = Probe(self._is_at_work)

    # ---- Connecting ----

    def open(self, **overrides: Any) -> Connection:
        """A new connection, on which each statement commits by itself."""
        connection = psycopg.connect(autocommit=True, **self._options | overrides)
        if connection.pgconn.parameter_status(b"client_encoding") not in _UNDECODABLE:
            return connection
        connection.close()
        self._options["client_encoding"] = "UTF8"
        return self.open(**overrides)

    def can_prepare(self, retry: RetryPolicy) -> bool:
        """Waits for the server, and raises DatabaseAway if `retry` gives up."""
        conninfo = psycopg.conninfo.make_conninfo(**self._options).encode()
        while True:
            was_up = pq.PGconn.ping(conninfo) == pq.Ping.OK
            try:
                with self.open(target_session_attrs="any") as connection:  # a fail-over may be under way
                    [(slots,)] = connection.execute("show max_prepared_transactions")
                break
            except psycopg.OperationalError as error:
                if was_up and pq.PGconn.ping(conninfo) == pq.Ping.OK:
                    raise DatabaseUnusable(one_line(error)) from None
                if not retry.pause(error):
                    raise DatabaseAway(one_line(error)) from None
        return bool(int(slots))

    @property
    def connected(self) -> bool:
        return self._connection is not None and not self._connection.closed

    @property
    def connection(self) -> Connection:
        refuse_if_forked()
        if self._connection is None:
            raise DatabaseAway("the connection to the database was lost")
        return self._connection

    def connect(self) -> None:
        self.close()
        connection = self._connection = self.open()
        self._backend = connection.info.backend_pid
        connection.add_notice_handler(self._on_notice)
        [(self.name, self._role, is_standby)] = _rows(
            connection,
            "select current_database() || '@' || system_identifier, current_user, pg_is_in_recovery() "
            "from pg_control_system()",
        )
        if is_standby:
            raise DatabaseAway("the database is a standby; use its primary")

    def close(self) -> None:
        """Open work is rolled back; a prepared branch stays."""
        connection, self._connection, self._branch = self._connection, None, None
        if connection:
            connection.close()

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For statements of our own: if the server fails them, it is away."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, psycopg.OperationalError):
                raise DatabaseAway(one_line(error)) from None
            raise

    def mark_owner(self, worker: str, epoch: int) -> None:
        """Let a successor find this connection."""
        _rows(self.connection, _MARK_OWNER, *_lock_keys(worker, epoch), self._backend)

    def end_fenced(self, worker: str, epoch: int) -> bool:
        """End the connections of the worker's earlier epochs, and so their locks. False if not allowed."""
        try:
            _rows(self.connection, _END_FENCED, *_lock_keys(worker, epoch))
        except psycopg.errors.InsufficientPrivilege:
            return False
        return True

    # ---- A worker's branch ----

    def begin(self, branch_id: str) -> None:
        connection = self.connection
        connection.autocommit = False
        connection.tpc_begin(branch_id)  # from now on, psycopg refuses a handler's commit() and rollback()
        connection.execute(f"set local {_MARKER} = on")

    def prepare(self, branch_id: str) -> None:
        """On return, the branch is on disk here and on the synchronous standby."""
        connection = self.connection
        # In any other state PostgreSQL answers PREPARE with no error, and with nothing prepared.
        if (
            connection.info.transaction_status != pq.TransactionStatus.INTRANS
            or connection.info.parameter_status(_MARKER) == "off"
        ):
            raise RollbackOnly(ENDED_BY_HANDLER)
        self._wait_cancelled = False
        try:
            # Not tpc_prepare, which would take a second round trip.
            statement = f"select current_user, {POSTGRES_SYNCHRONOUS}; prepare transaction {{}}"
            self._branch = branch_id, _rows(connection, statement, branch_id)[0][0]
        except psycopg.errors.OutOfMemory as error:  # all of max_prepared_transactions are in use
            raise DatabaseAway(one_line(error)) from None
        except psycopg.Error as error:  # a deferred constraint, for one
            raise RollbackOnly(f"{type(error).__name__}: {error}") from error
        self._leave_transaction()
        if self._wait_cancelled:
            raise DatabaseAway("the database's synchronous standby has not confirmed a prepared transaction")

    def commit(self) -> bool:
        """Commit the prepared branch. False if that is left to recovery."""
        branch, self._branch = self._branch, None
        with suppress(psycopg.Error):
            if branch and self._finish(*branch, commit=True):
                return True
        self.close()
        return False

    def rollback(self) -> None:
        """Roll back the open or prepared branch, if any. If that fails, it is left to recovery."""
        branch, self._branch = self._branch, None
        if self.connected:
            try:
                if branch:
                    self._finish(*branch, commit=False)
                elif not self.connection.autocommit:
                    self._leave_transaction()
            except psycopg.Error:
                self.close()

    def _leave_transaction(self) -> None:
        self.connection.tpc_rollback()  # after PREPARE this sends nothing, and only resets psycopg's state
        self.connection.autocommit = True

    def _on_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        self._wait_cancelled |= is_cancelled_standby_wait(notice)

    # ---- Telling an outage from a bad event ----

    @property
    def broken(self) -> bool:
        """Whether the connection was lost, and not closed on purpose."""
        return self._connection is not None and self._connection.broken

    def is_outage(self, error: BaseException | None) -> bool:
        """Whether the database, and not the event, is behind this exception or one that led to it."""
        states = {each.sqlstate or "" for each in chain(error) if isinstance(each, psycopg.Error)}
        if states.intersection(POSTGRES_OVERRUNS):
            return False
        if "25006" in states and self.connected and self.connection.info.parameter_status(_MARKER) != "off":
            self.close()  # the database is read-only, and only a new connection will see that change
            return True
        return self.broken or any(state.startswith(POSTGRES_OUTAGES) for state in states)

    def hangs(self) -> bool:
        """For another thread: whether the worker waits for a server that is not at work on its statement."""
        connection = self._connection
        if connection is None:  # it is connecting
            return True
        if connection.info.transaction_status != pq.TransactionStatus.ACTIVE:
            return False
        return not self._probe.succeeds()

    def _is_at_work(self) -> bool:
        with suppress(psycopg.Error), self.open() as other:
            return not _rows(other, _STALLED, self._backend)
        return False

    # ---- Recovery ----

    def prepared(self) -> dict[str, str]:
        """The owner of each prepared transaction whose id looks like ours."""
        return dict(_rows(self.connection, _PREPARED))

    def finish(self, branch_id: str, owner: str, *, commit: bool) -> bool:
        """False if someone else has ended the branch. Raises BranchUnavailable."""
        deadline = time.monotonic() + STANDBY_SECONDS
        while time.monotonic() < deadline:
            try:
                with self._time_limit():
                    return self._finish(branch_id, owner, commit=commit)
            except psycopg.errors.InsufficientPrivilege as error:
                raise BranchUnavailable(
                    f"{error.diag.message_primary}; connect as its worker's role"
                ) from None
            except psycopg.errors.ObjectNotInPrerequisiteState:  # someone else is ending it now
                time.sleep(BUSY_SECONDS)
        raise BranchUnavailable("another connection is busy with it, and may be waiting for a standby")

    def is_replicated(self) -> bool:
        """Whether all that the server has committed so far would survive a fail-over."""
        self._wait_cancelled = False
        with suppress(psycopg.errors.QueryCanceled), self._time_limit():
            _rows(self.connection, _BARRIER)
            return not self._wait_cancelled
        return False

    def _finish(self, branch_id: str, owner: str, *, commit: bool) -> bool:
        connection = self.connection
        try:
            with self._as_role(owner):
                (connection.tpc_commit if commit else connection.tpc_rollback)(branch_id)
        except psycopg.errors.UndefinedObject:
            return False
        return True

    @contextmanager
    def _as_role(self, role: str) -> Iterator[None]:
        """Only the role that prepared a branch may end it, and a handler may have run SET ROLE."""
        if role == self._role:
            yield
            return
        switch = "select current_setting('role'); select set_config('role', {}, false)"
        [(earlier,)] = _rows(self.connection, switch, role)
        try:
            yield
        finally:
            _rows(self.connection, switch, earlier)

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Cancel a statement that takes too long. statement_timeout does not cover a commit's wait."""
        connection = self.connection

        def cancel() -> None:
            with suppress(psycopg.Error):
                connection.cancel_safe(timeout=STANDBY_SECONDS)

        timer = threading.Timer(STANDBY_SECONDS, cancel)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
