"""New connections to an application's database: through a SQLAlchemy Engine, or a DB-API function."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from eventservice.client.dialects import dialect_of, is_driver_error
from eventservice.client.errors import DatabaseAway, DatabaseUnusable, one_line
from eventservice.database_url import check_password_is_quoted

TABLE = "eventservice_commits"
_NOT_NEW = "the function given as database= must return a new connection each time"

# Drivers give no code for a failure to connect, or none that they share. Waiting cures none of these.
_WRONG_SETTINGS = re.compile(
    "authentication failed|no password|pg_hba.conf|does not exist|permission denied|not permitted to log in"
    "|Access denied|Unknown database|not allowed to connect|unable to open database|not a database"
)


def describe(error: BaseException) -> str:
    """The driver's own words. SQLAlchemy adds the statement and its parameters."""
    return one_line(getattr(error, "orig", None) or error)


class Connection:
    """`handle` is what a handler gets. The library's statements go through `sql`, straight to the driver."""

    def __init__(self, handle: Any, *, from_engine: bool) -> None:
        self.handle = handle
        self.closed = False
        self._from_engine = from_engine
        self._driver = handle.connection.dbapi_connection if from_engine else handle
        self._transaction: Any = None  # SQLAlchemy's
        try:
            self._driver.commit()  # what the application has set up on it, such as a search path
            if not (dialect := dialect_of(self._driver)):
                raise DatabaseUnusable("the database must be PostgreSQL, MariaDB, MySQL or SQLite")
            self.sql = dialect
            dialect.set_up()
            self._driver.commit()
        except BaseException:
            with suppress(Exception):
                handle.close()
            raise

    def lend(self, owner: str) -> None:
        """Begin the handler's transaction."""
        if self._from_engine:
            self._transaction = self.handle.begin()  # an ORM Session joins it, and leaves its commit to us
        self.sql.begin_work(owner)
        self.sql.forbid_commit(True)

    @property
    def was_closed(self) -> bool:
        """Whether a handler is known to have closed it. An Engine may then have lent it to someone else."""
        if self._from_engine:
            return bool(self.handle.closed)
        return getattr(self.handle, "closed", False) and getattr(self.handle, "broken", None) is False

    def commit(self) -> None:
        self.sql.forbid_commit(False)
        transaction, self._transaction = self._transaction, None
        (transaction or self._driver).commit()
        self.sql.confirm_commit()

    def rollback(self) -> None:
        self.sql.forbid_commit(False)
        self._transaction = None
        if self.was_closed:
            raise DatabaseAway("the connection to the database was closed")
        if self._from_engine:
            self.handle.rollback()
        self._driver.rollback()

    def close(self) -> None:
        """Open work is rolled back."""
        self.closed = True
        with suppress(Exception):
            self.rollback()
        with suppress(Exception):
            self.sql.tear_down()
        with suppress(Exception):
            if self._from_engine and self.sql.has_server:
                self.handle.invalidate()  # its settings and locks must not go back to the Engine's pool
        with suppress(Exception):
            self.handle.close()


class Connector:
    def __init__(self, connect: Callable[[], Any], *, from_engine: bool = False) -> None:
        self.table = TABLE  # in which the workers record their commits
        self.file: Path | None = None  # if a URL has named one
        self._first: Connection | None = None
        self._connect = connect
        self._from_engine = from_engine

    @classmethod
    def for_url(cls, url: str) -> "Connector":
        """No error quotes the URL, which may hold a password."""
        try:
            import sqlalchemy  # optional, and slow to import
        except ImportError:
            raise DatabaseUnusable("this URL needs SQLAlchemy; install eventservice[sqlalchemy]") from None
        scheme = url.partition(":")[0]
        try:
            if not scheme.startswith("sqlite"):
                check_password_is_quoted(url)
        except ValueError as error:
            raise DatabaseUnusable(str(error)) from None
        try:
            parsed = sqlalchemy.make_url(url)
            if scheme in ("mysql", "mariadb"):
                parsed = parsed.set(drivername="mysql+pymysql")  # this one serves both
            engine = sqlalchemy.create_engine(parsed, poolclass=sqlalchemy.NullPool)
        except ImportError as error:
            wanted = "eventservice[mariadb]" if error.name == "pymysql" else error.name
            raise DatabaseUnusable(f"this URL needs a driver; install {wanted}") from None
        except (ValueError, TypeError, sqlalchemy.exc.SQLAlchemyError):
            raise DatabaseUnusable(
                "that is no database URL; write mariadb://USER@HOST:PORT/NAME or sqlite:///FILE"
            ) from None
        connector = cls(engine.connect, from_engine=True)
        if scheme.startswith("sqlite") and "uri" not in parsed.query:
            if parsed.database in (None, "", ":memory:"):
                raise DatabaseUnusable("this database would end with its connection; write sqlite:///FILE")
            connector.file = Path(str(parsed.database))
        return connector

    def connect(self) -> Connection:
        """Raises DatabaseUnusable if the settings are wrong, and DatabaseAway if waiting may help."""
        first, handle = self._first, None
        try:
            handle = self._connect()
            if first and handle is first.handle and not first.closed:
                raise ValueError(_NOT_NEW)
            if not (self._from_engine or hasattr(handle, "cursor")):
                raise DatabaseUnusable(
                    f"database= returned a {type(handle).__name__}, not a DB-API connection"
                )
            connection = Connection(handle, from_engine=self._from_engine)
        except Exception as error:
            if not (is_driver_error(error) or isinstance(error, OSError)):
                raise
            if first and handle is first.handle:
                raise ValueError(_NOT_NEW) from None
            words = describe(error)
            raise (DatabaseUnusable if _WRONG_SETTINGS.search(words) else DatabaseAway)(words) from None
        self._first = first or connection
        return connection
