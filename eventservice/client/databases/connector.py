"""New connections to an application's database: through a SQLAlchemy Engine, or a DB-API function."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eventservice.client.databases.connection import Connection
from eventservice.client.databases.drivers import describe, is_driver_error
from eventservice.client.errors import DatabaseAway, DatabaseUnusable
from eventservice.database_url import check_password_is_quoted

TABLE = "eventservice_commits"
_NOT_NEW = "the function given as database= must return a new connection each time"

# Drivers give no code for a failure to connect, or none that they share. Waiting cures none of these.
_WRONG_SETTINGS = re.compile(
    "authentication failed|no password|pg_hba.conf|does not exist|permission denied|not permitted to log in"
    "|Access denied|Unknown database|not allowed to connect|unable to open database|not a database"
)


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
            connection = Connection(handle, self.table, from_engine=self._from_engine)
        except Exception as error:
            if not (is_driver_error(error) or isinstance(error, OSError)):
                raise
            if first and handle is first.handle:
                raise ValueError(_NOT_NEW) from None
            words = describe(error)
            raise (DatabaseUnusable if _WRONG_SETTINGS.search(words) else DatabaseAway)(words) from None
        self._first = first or connection
        return connection
