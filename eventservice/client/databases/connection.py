"""One connection to an application's database, which the library lends to handlers."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from eventservice.client.databases.dialect import Dialect, Owner, State
from eventservice.client.databases.drivers import describe, driver_of, is_driver_error
from eventservice.client.databases.mariadb import MariaDB
from eventservice.client.databases.postgres import PostgreSQL
from eventservice.client.databases.savepoints import Savepoints, SessionSavepoints
from eventservice.client.databases.sqlite import SQLite
from eventservice.client.errors import (
    DatabaseAway,
    DatabaseUnusable,
    Escaped,
    RollbackOnly,
    RolledBack,
    chain,
)

_ABORTED = "the handler swallowed an SQL error that ended its transaction; catch it outside tx.savepoint()"
_ROLLED_BACK = "the handler rolled back or closed tx.database"
_COMMIT_REFUSED = (
    "the handler tried to commit tx.database or to end its transaction, as commit(), `with tx.database:`, "
    "executescript(), and DDL or TRUNCATE on MariaDB do. That was refused, and none of its rows are stored"
)
_COMMITTED = "the handler ended the transaction of tx.database itself, and may have committed rows"


def dialect_of(connection: Any) -> Dialect:
    """Asks the database, because a connection may be any driver's."""
    driver = driver_of(connection)
    try:
        [(version,)] = driver.rows("select version() limit 1")
        return (PostgreSQL if "PostgreSQL" in version else MariaDB)(driver)
    except Exception as error:
        if not is_driver_error(error):
            raise
        # SQLite has no version(), and could not answer another question while its file is locked.
        if "sqlite" in type(error).__module__ or "no such function" in str(error):
            return SQLite(driver)
        raise DatabaseUnusable("the database must be PostgreSQL, MariaDB, MySQL or SQLite") from None
    finally:
        connection.rollback()  # raises if the connection is lost


class Connection:
    """`handle` is what a handler gets. The library's statements go through `sql`, straight to the driver."""

    def __init__(self, handle: Any, table: str, *, from_engine: bool) -> None:
        self.handle = handle
        self.table = table  # in which workers record their commits
        self.closed = False
        self._from_engine = from_engine
        self._dbapi = handle.connection.dbapi_connection if from_engine else handle
        self._transaction: Any = None  # SQLAlchemy's
        self._numbers = count()
        self._failure: BaseException | None = None  # that a savepoint could not undo
        try:
            self._dbapi.commit()  # what the application has set up on it, such as a search path
            self.sql = dialect_of(self._dbapi)
            self.sql.set_up()
            self._dbapi.commit()
            if from_engine and not self.sql.in_memory:
                handle.detach()  # its settings and locks must not go back to the Engine's pool
            self._savepoints = SessionSavepoints(self.sql, handle) if from_engine else Savepoints(self.sql)
        except BaseException:
            with suppress(Exception):
                handle.close()
            raise

    @property
    def was_closed(self) -> bool:
        """Whether a handler is known to have closed it."""
        return bool(self.handle.closed) if self._from_engine else self.sql.driver.was_closed

    @contextmanager
    def transaction(self) -> Iterator[Dialect]:
        """For the library's own statements. If the database fails them, it is away."""
        try:
            self.sql.begin()
            yield self.sql
            self.commit()
        except BaseException as error:
            with suppress(Exception):
                self.rollback()
            if is_driver_error(error) or isinstance(error, OSError):
                raise DatabaseAway(describe(error)) from error
            raise

    def ping(self) -> None:
        """Raises DatabaseAway if the connection is lost."""
        with self.transaction() as sql:
            sql.rows("select 1")

    # ---- A handler's transaction ----

    def lend(self, owner: Owner) -> None:
        self._failure, self.sql.has_mark, self.sql.was_rolled_back = None, False, False
        # An Engine's listeners run at begin(). On SQLite they may send BEGIN, and elsewhere must follow it.
        if self.sql.has_server:
            self.sql.begin_work(owner)
        if self._from_engine:
            self._transaction = self.handle.begin()
        if not self.sql.has_server:
            self.sql.begin_work(owner)
        self._savepoints.start()

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        name = f"eventservice_{next(self._numbers)}"
        self._savepoints.begin(name)
        try:
            yield
        except BaseException as error:
            try:
                self._savepoints.undo(name)
            except Exception:  # the error took the whole transaction with it
                self._failure = self._failure or error
            raise
        try:
            self._savepoints.release(name)
        except Exception as error:
            self._failure = self._failure or error
            raise

    def take_back(self, raised: BaseException | None, *, checkpoint: bool) -> None:
        """After a handler. Raises Escaped if it tried to commit, and RollbackOnly if its work cannot."""
        errors = chain(raised) + chain(self._failure) if raised or self._failure else []
        if raised and self.sql.has_mark:  # first, since `state` may return to the mark, which ends later ones
            with suppress(Exception):
                self._savepoints.abandon()
        try:
            state = self.sql.state(errors)
            if state is State.OPEN and not (errors or self.sql.was_rolled_back or self.was_closed):
                self._savepoints.settle(checkpoint=checkpoint)
                return
        except RollbackOnly:
            raise
        except Exception as error:
            if not self.was_closed:
                raise RollbackOnly(f"{type(error).__name__}: {describe(error)}") from self._failure or error
            state = State.ROLLED_BACK
        if state is State.MAY_HAVE_COMMITTED:
            raise Escaped(_COMMITTED, has_rows=True) from raised
        if state is State.COMMIT_REFUSED:
            raise Escaped(_COMMIT_REFUSED, has_rows=False) from raised
        if state is State.ROLLED_BACK or self.sql.was_rolled_back or self.was_closed:
            raise RolledBack(_ROLLED_BACK)
        if state is State.ABORTED or self._failure:
            raise RollbackOnly(_ABORTED) from self._failure

    def return_to_mark(self) -> bool:
        try:
            self._savepoints.abandon()
            self._failure = None
            if self._transaction and self.sql.was_rolled_back:  # SQLAlchemy takes its own for ended
                self.handle.rollback()
                self._transaction = self.handle.begin()
            return self.sql.return_to_mark()
        except Exception:  # the transaction has ended, or its connection
            return False

    def commit(self) -> None:
        transaction, self._transaction = self._transaction, None
        if transaction:
            self.sql.release(commit=True)
            transaction.commit()
        else:
            self.sql.commit(self._dbapi)
        self.sql.confirm_commit()

    def rollback(self) -> None:
        self._transaction = None
        self.sql.release(commit=False)
        self._dbapi.rollback()
        if self.was_closed:
            raise DatabaseAway("the connection to the database was closed")
        if self._from_engine:
            self.handle.rollback()

    def close(self) -> None:
        """Open work is rolled back."""
        self.closed = True
        for step in (self.rollback, self.sql.tear_down, self.handle.close):
            with suppress(Exception):
                step()
