"""A scratch table in the user's database. It has no unique key, so that a duplicate shows."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from eventservice.client.databases.branches import Branch
from eventservice.client.databases.choice import reach
from eventservice.client.databases.connection import Connection
from eventservice.client.databases.connector import Connector
from eventservice.client.databases.drivers import describe, is_driver_error
from eventservice.client.errors import DatabaseAway, DatabaseUnusable
from eventservice.client.retry import RetryPolicy
from eventservice.errors import CommandError
from eventservice.proof.processes import Scratch, wait_for


def connector_for(url: str, table: str) -> Connector:
    """With a commit table of the run's own, so that it can be dropped."""
    connector, _ = reach(url)
    connector.table = f"{table}_commits"
    return connector


def execute(handle: Any, statement: str) -> None:
    """On a SQLAlchemy Connection or a psycopg one."""
    getattr(handle, "exec_driver_sql", handle.execute)(statement)


def literals(invoices: Sequence[str]) -> str:
    """Drivers mark parameters in different ways. Only the trial's own text comes here."""
    return ", ".join("('{}')".format(invoice.replace("'", "''")) for invoice in invoices)


class Table:
    """The workers' names start with its name, which tells this run's prepared transactions from others."""

    def __init__(self, url: str, scratch: Scratch) -> None:
        self.url = url
        self.name = f"esprove_{secrets.token_hex(6)}"
        try:
            self._connector = connector_for(url, self.name)
            _, postgres = reach(url)
            self.two_phase = bool(postgres and postgres.can_prepare(RetryPolicy(0)))
        except (DatabaseUnusable, DatabaseAway) as error:
            raise CommandError(str(error)) from None
        with self._connection("cannot make a scratch table") as connection:
            # Before it is made, so that Ctrl-C at this very moment leaves none.
            scratch.cleanup.callback(wait_for, self._drop, f"a lock to drop the table {self.name}")
            sql = connection.sql
            sql.run(f"create table {self.name} (invoice varchar(200) not null){sql.table_options}")
            connection.commit()

    def rows(self) -> Iterator[str]:
        with (
            self._connection("cannot count the rows") as connection,
            closing(connection.sql.connection.cursor()) as cursor,
        ):
            cursor.execute(f"select invoice from {self.name}")
            for (invoice,) in cursor:
                yield invoice

    def prepared(self) -> list[str]:
        with self._connection("cannot list prepared transactions") as connection:
            return self._branches(connection)

    def _branches(self, connection: Connection) -> list[str]:
        rows = connection.sql.rows("select gid from pg_prepared_xacts") if self.two_phase else []
        connection.rollback()
        return [
            gid for (gid,) in rows if (ours := Branch.parse(gid)) and ours.session_name.startswith(self.name)
        ]

    def _drop(self) -> bool:
        """False while a killed worker's connection is still at work, and may yet prepare."""
        trouble = f"drop the table {self.name} yourself, after any prepared transaction of that name"
        with self._connection(trouble) as connection, suppress(*self._busy_errors()):
            if self.two_phase:
                for branch in self._branches(connection):
                    connection.handle.tpc_rollback(branch)
                connection.sql.run("set lock_timeout = 500")
            for table in (self.name, self._connector.table):
                connection.sql.run(f"drop table if exists {table}")
            connection.commit()
            return True
        return False

    def _busy_errors(self) -> tuple[type[Exception], ...]:
        if not self.two_phase:
            return ()
        from psycopg import errors

        return errors.LockNotAvailable, errors.UndefinedObject, errors.ObjectNotInPrerequisiteState

    @contextmanager
    def _connection(self, trouble: str) -> Iterator[Connection]:
        try:
            with closing(self._connector.connect()) as connection:
                yield connection
        except Exception as error:
            if isinstance(error, DatabaseAway | DatabaseUnusable) or is_driver_error(error):
                raise CommandError(f"{trouble}: {describe(error)}") from None
            raise
