"""The library's own statements on an application's connection, whatever options that has.

Statements carry no parameters, because each driver marks them in its own way. Values come back as text.
"""

from collections.abc import Callable, Mapping
from contextlib import closing
from importlib import import_module
from typing import Any

from eventservice.client.errors import one_line

Row = tuple[str, ...]


def is_driver_error(error: BaseException) -> bool:
    """By the names that DB-API and SQLAlchemy give their classes."""
    return any(each.__name__ in ("DatabaseError", "InterfaceError") for each in type(error).__mro__)


def describe(error: BaseException) -> str:
    """The driver's own words. SQLAlchemy adds the statement and its parameters."""
    return one_line(getattr(error, "orig", None) or error)


def _text(value: object, encoding: str = "utf-8") -> str:
    """NULL is empty."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(encoding)
    return "" if value is None else str(value)


class Driver:
    """Any DB-API driver. A subclass knows how to get a cursor that ignores the connection's factories."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._its_cursor_class = getattr(connection, "cursor_factory", None)

    def cursor(self) -> Any:
        return self.connection.cursor()

    def rows(self, statement: str) -> list[Row]:
        with closing(self.cursor()) as cursor:
            cursor.execute(statement)
            found = cursor.fetchall() if cursor.description else []
        return [tuple(map(_text, row.values() if isinstance(row, Mapping) else row)) for row in found]

    def run(self, statement: str) -> int:
        """Returns how many rows it changed."""
        with closing(self.cursor()) as cursor:
            cursor.execute(statement)
            return int(cursor.rowcount)

    def watch_statements(self, watch: Callable[[object], None]) -> None:
        """Have the connection's cursors show their statements, if the driver lets it choose their class."""
        if isinstance(base := self._cursor_class(), type):

            class Cursor(base):  # type: ignore[valid-type,misc]
                def execute(self, query: object, *arguments: Any, **options: Any) -> Any:
                    watch(query)
                    return super().execute(query, *arguments, **options)

                def executemany(self, query: object, *arguments: Any, **options: Any) -> Any:
                    watch(query)
                    return super().executemany(query, *arguments, **options)

            self.connection.cursor_factory = Cursor

    def stop_watching(self) -> None:
        if self._cursor_class():
            self.connection.cursor_factory = self._its_cursor_class

    def _cursor_class(self) -> object:
        return self._its_cursor_class

    def cancel(self, timeout: float) -> None:
        """For another thread: cancel the statement that is under way."""
        self.connection.cancel()

    @property
    def was_closed(self) -> bool:
        """Whether the connection is known to have been closed on purpose, and not lost."""
        return False


class _Psycopg(Driver):
    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._module = import_module("psycopg")

    def cursor(self) -> Any:
        return self._module.Cursor(self.connection, row_factory=self._module.rows.tuple_row)

    def rows(self, statement: str) -> list[Row]:
        """Of several statements, the last that returns rows. They bypass the connection's loaders.

        This runs for each event, so it spares a cursor, and the round trip of a separate BEGIN.
        """
        psycopg = self._module
        connection, pgconn = self.connection, self.connection.pgconn
        if pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE and not connection.autocommit:
            if connection.isolation_level is connection.read_only is connection.deferrable is None:
                statement = f"begin; {statement}"
            else:
                self.run("")  # psycopg begins it with those options
        encoding = connection.info.encoding.replace("ascii", "utf-8")  # SQL_ASCII takes any bytes
        with connection.lock:
            pgconn.send_query(statement.encode(encoding))
            results = connection.wait(psycopg.generators.execute(pgconn))
        for result in results:
            if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, encoding)
        result = next((each for each in reversed(results) if each.nfields), results[0])
        return [
            tuple([_text(result.get_value(row, column), encoding) for column in range(result.nfields)])
            for row in range(result.ntuples)
        ]

    def run(self, statement: str) -> int:
        with self.cursor() as cursor:
            return int(cursor.execute(statement, prepare=False).rowcount)

    def cancel(self, timeout: float) -> None:
        self.connection.cancel_safe(timeout=timeout)

    @property
    def was_closed(self) -> bool:
        return bool(self.connection.closed and not self.connection.broken)


class _Psycopg2(Driver):
    def cursor(self) -> Any:
        return self.connection.cursor(cursor_factory=import_module("psycopg2.extensions").cursor)

    def _cursor_class(self) -> object:
        return self._its_cursor_class or import_module("psycopg2.extensions").cursor

    @property
    def was_closed(self) -> bool:
        return bool(self.connection.closed == 1)  # 2 if it was lost


class _PyMySQL(Driver):
    def cursor(self) -> Any:
        return self.connection.cursor(import_module("pymysql.cursors").Cursor)

    @property
    def was_closed(self) -> bool:
        return bool(getattr(self.connection, "_closed", False))


class _Sqlite3(Driver):
    def cursor(self) -> Any:
        cursor = self.connection.cursor()
        cursor.row_factory = None
        return cursor

    @property
    def was_closed(self) -> bool:
        try:
            self.connection.total_changes  # noqa: B018  (it raises once the connection is closed)
        except self.connection.ProgrammingError:
            return True
        return False


_BY_PACKAGE = {"psycopg": _Psycopg, "psycopg2": _Psycopg2, "pymysql": _PyMySQL, "sqlite3": _Sqlite3}


def driver_of(connection: Any) -> Driver:
    """A pool or a tracer may have wrapped the connection. Its cursors know the real one."""
    with closing(connection.cursor()) as cursor:
        real = getattr(cursor, "connection", connection)
    for each in type(real).__mro__:
        if driver := _BY_PACKAGE.get(each.__module__.partition(".")[0]):
            return driver(real)
    return Driver(connection)
