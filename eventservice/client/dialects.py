"""What differs between databases: how to hold a transaction, which errors pass, and how to end a connection.

Statements carry no parameters, because each driver marks them in its own way. Every value in them is a
number or hexadecimal text of the library's own making.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, ClassVar

from eventservice.client.errors import DatabaseAway, RollbackOnly
from eventservice.client.retry import log

ENDED_BY_HANDLER = "the handler swallowed an SQL error, or ended the database's transaction itself"

# PostgreSQL's SQLSTATE prefixes of errors that pass: a lost connection, a serialization failure, a deadlock,
# a lock timeout, a full disk or other shortage, too many connections, a shutdown, an I/O error.
POSTGRES_OUTAGES = ("080", "40001", "40P01", "55P03", "53000", "53100", "53300", "57P", "580")
# These end the connection, but it was the handler that overran a limit on its transaction's time.
POSTGRES_OVERRUNS = ("25P03", "25P04")
# Make this transaction wait for the disk and the synchronous standby, and report a wait that is cancelled.
POSTGRES_SYNCHRONOUS = """
    set_config('client_min_messages', 'warning', true),
    set_config('synchronous_commit', case current_setting('synchronous_commit')
        when 'remote_apply' then 'remote_apply' else 'on' end, true)
"""


def is_cancelled_standby_wait(notice: Any) -> bool:
    """PostgreSQL reports such a commit as a success, with only this warning."""
    return bool(notice.source_function == "SyncRepWaitForLSN")


class Dialect:
    """Standard SQL, on one DB-API connection."""

    table_options: ClassVar[str] = ""
    no_wait: ClassVar[str] = " for update nowait"
    has_server: ClassVar[bool] = True

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.schema = ""  # with its dot; a handler may change the default one
        self._commit_forbidden = False
        self._shadowed: dict[str, Any] = {}

    def rows(self, statement: str) -> list[tuple[Any, ...]]:
        """As tuples, whatever row factory the application has set."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
            found = cursor.fetchall() if cursor.description else []
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in found]

    def run(self, statement: str) -> int:
        """Returns how many rows it changed."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
            return int(cursor.rowcount)

    def set_up(self) -> None:
        """Turn autocommit off, and make commits durable."""

    def tear_down(self) -> None:
        """Undo `set_up` where it would be in the way of the connection's next user."""

    def begin(self) -> None:
        """DB-API opens a transaction by itself."""

    def begin_work(self, owner: str) -> None:
        """Begin a handler's transaction, so that `end_work` can tell whether it is still the same one."""
        self.begin()
        self.run("savepoint eventservice")

    def end_work(self, owner: str, update: str) -> int:
        """Take the transaction back from the handler, and run the update. Raises RollbackOnly."""
        try:
            self.run("release savepoint eventservice")
        except Exception as error:
            raise RollbackOnly(ENDED_BY_HANDLER) from error
        return self.write(update)

    def write(self, statement: str) -> int:
        """As `run`, and the transaction's commit is to be durable."""
        return self.run(statement)

    def confirm_commit(self) -> None:
        """Raises DatabaseAway if the commit that has just returned may yet be lost."""

    def forbid_commit(self, forbidden: bool) -> None:
        """Rows that a handler committed by itself would be written again when its event is retried."""

        def refuse() -> None:
            raise RollbackOnly("a handler must not commit tx.database; its rows commit with its event")

        attributes = getattr(self.connection, "__dict__", {})  # a driver written in C has none
        if forbidden and not self._commit_forbidden:
            self._shadowed = {"commit": attributes["commit"]} if "commit" in attributes else {}
            attributes["commit"] = refuse
        elif self._commit_forbidden and not forbidden:
            attributes.pop("commit", None)
            attributes.update(self._shadowed)
        self._commit_forbidden = forbidden

    def wrote_for_good(self) -> bool:
        """Whether the open transaction has changed a table that cannot roll back."""
        return False

    def mark_owner(self, owner: str) -> None:
        """Let `end_connections` find this connection."""

    def end_connections(self, owner: str) -> None:
        """End the owner's other connections, and so their locks."""

    def is_passing(self, error: BaseException) -> bool:
        """Whether the same statements may succeed later, as after a deadlock."""
        return False

    def is_overrun(self, error: BaseException) -> bool:
        """Whether the server ended the connection because the handler took too long."""
        return False


class PostgreSQL(Dialect):
    """A transaction is marked by its application_name, which also works behind a connection pooler."""

    _wait_cancelled = False

    def set_up(self) -> None:
        if getattr(self.connection, "autocommit", False):
            self.connection.autocommit = False
        if hasattr(self.connection, "add_notice_handler"):
            self.connection.add_notice_handler(self._on_notice)
        [(self.schema, self._role)] = self.rows(
            "select coalesce(quote_ident(current_schema()) || '.', ''), quote_ident(current_user)"
        )

    def begin_work(self, owner: str) -> None:
        # Not a savepoint, after which the handler could not choose its isolation level.
        self.run(f"set local application_name = '{owner}'; set local eventservice.owner = '{owner}'")

    def end_work(self, owner: str, update: str) -> int:
        # Deferred constraints and triggers run now, under the handler's role and before the service prepares.
        still_ours = f"current_setting('eventservice.owner', true) = '{owner}'"
        first = f"set constraints all immediate; set local role {self._role}"
        try:
            changed = self.write(f"{first}; {update} and {still_ours}")
        except Exception as error:
            if _sqlstate(error) == "25P02":
                raise RollbackOnly(ENDED_BY_HANDLER) from None
            raise
        if not (changed or self.rows(f"select 1 where {still_ours}")):
            raise RollbackOnly(ENDED_BY_HANDLER)
        return changed

    def write(self, statement: str) -> int:
        self._wait_cancelled = False
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(f"{statement} returning {POSTGRES_SYNCHRONOUS}")
            while cursor.rowcount < 0 and cursor.nextset():  # some drivers start at the first statement
                pass
            return int(cursor.rowcount)

    def confirm_commit(self) -> None:
        if self._wait_cancelled:
            raise DatabaseAway("the database's synchronous standby has not confirmed a commit")

    def _on_notice(self, notice: Any) -> None:
        self._wait_cancelled |= is_cancelled_standby_wait(notice)

    def end_connections(self, owner: str) -> None:
        self.rows(
            f"select pg_terminate_backend(pid) from pg_stat_activity where application_name = '{owner}'"
        )

    def is_passing(self, error: BaseException) -> bool:
        return _sqlstate(error).startswith(POSTGRES_OUTAGES)

    def is_overrun(self, error: BaseException) -> bool:
        return _sqlstate(error) in POSTGRES_OVERRUNS


def _sqlstate(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


class MariaDB(Dialect):
    """Also MySQL. A connection is marked by a named lock."""

    table_options = " engine=InnoDB"
    # A full disk or table, too many connections, a shutdown, a lock timeout, a deadlock, a changed snapshot.
    _PASSING = frozenset({1021, 1114, 1040, 1053, 1205, 1213, 1020})
    _NO_ROLLBACK = 1196

    def set_up(self) -> None:
        self.run("set autocommit = 0")
        [(schema, flushes)] = self.rows("select database(), @@innodb_flush_log_at_trx_commit")
        self.schema = f"`{schema.replace('`', '``')}`." if schema else ""
        if flushes not in (1, 3):  # a connection cannot set it for itself
            log.warning(
                "the database can lose committed rows in a crash; set innodb_flush_log_at_trx_commit = 1"
            )

    def wrote_for_good(self) -> bool:
        # The server says so only in a warning on a rollback, and one that undoes nothing will do.
        self.run("savepoint eventservice_check")
        with closing(self.connection.cursor()) as cursor:
            cursor.execute("rollback to savepoint eventservice_check")
            if getattr(cursor, "warning_count", None) == 0:
                return False
        return any(code == self._NO_ROLLBACK for _, code, _ in self.rows("show warnings"))

    def mark_owner(self, owner: str) -> None:
        self.rows(f"select get_lock('{owner}', 2)")  # waits for a connection that has just been ended

    def end_connections(self, owner: str) -> None:
        [(holder,)] = self.rows(f"select nullif(is_used_lock('{owner}'), connection_id())")
        if holder:
            self.run(f"kill {int(holder)}")

    def is_passing(self, error: BaseException) -> bool:
        code = getattr(error, "errno", None) or next(iter(error.args), None)
        return is_driver_error(error) and isinstance(code, int) and code in self._PASSING


class SQLite(Dialect):
    no_wait = ""  # `begin` takes the only lock that there is
    has_server = False
    _PASSING = frozenset({5, 6, 10, 13})  # busy, locked, an I/O error, a full disk
    _AUTHORIZE_TRANSACTION, _LEGACY_TRANSACTION_CONTROL = 22, -1

    def set_up(self) -> None:
        if hasattr(self.connection, "autocommit"):  # since Python 3.12
            self.connection.autocommit = self._LEGACY_TRANSACTION_CONTROL
            self.connection.rollback()
        self._isolation_level = getattr(self.connection, "isolation_level", "")
        if self._isolation_level is None:  # or writes after a handler's rollback would commit at once
            self.connection.isolation_level = ""
        self.run("pragma synchronous = extra")  # anything less can lose a commit in a power cut
        self.schema = "main."
        with suppress(AttributeError):
            self.connection.set_authorizer(self._authorize)

    def tear_down(self) -> None:
        self.connection.set_authorizer(None)
        self.connection.isolation_level = self._isolation_level

    def _authorize(self, action: int, verb: str | None, *_: object) -> int:
        """1 denies the statement."""
        return int(self._commit_forbidden and action == self._AUTHORIZE_TRANSACTION and verb == "COMMIT")

    def begin(self) -> None:
        # At once, because a reader that later wants to write fails without waiting.
        if not getattr(self.connection, "in_transaction", False):
            self.run("begin immediate")

    def is_passing(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in self._PASSING


def is_driver_error(error: BaseException) -> bool:
    """By the names that DB-API and SQLAlchemy give their classes."""
    return any(each.__name__ in ("DatabaseError", "InterfaceError") for each in type(error).__mro__)


def dialect_of(connection: Any) -> Dialect | None:
    """Asks the database, because a connection may be any driver's, or wrapped."""
    try:
        try:
            version = str(Dialect(connection).rows("select version()")[0][0])
            return (PostgreSQL if "PostgreSQL" in version else MariaDB)(connection)
        except Exception as error:
            connection.rollback()  # raises if the connection is lost
            if not is_driver_error(error):
                raise
            # SQLite has no version(), and could not answer another question while its file is locked.
            is_sqlite = "sqlite" in type(error).__module__ or "no such function" in str(error)
            return SQLite(connection) if is_sqlite else None
    finally:
        connection.rollback()
