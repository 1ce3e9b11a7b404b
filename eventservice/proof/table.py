"""A scratch table in the user's database. It has no unique key, so that a duplicate shows."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from eventservice.client.errors import DatabaseUnusable, one_line
from eventservice.client.retry import RetryPolicy
from eventservice.client.two_phase import Branch, database_at
from eventservice.errors import CommandError
from eventservice.proof.processes import Scratch, wait_for


class Table:
    """Its name is also the worker's, which tells this run's prepared transactions from anyone else's."""

    def __init__(self, url: str, scratch: Scratch) -> None:
        self.url = url
        self.name = f"esprove_{secrets.token_hex(6)}"
        try:
            self._database = database_at(url)
            self._database.check(RetryPolicy(0))
        except DatabaseUnusable as error:
            raise CommandError(str(error)) from None
        with self._connection("cannot make a scratch table") as connection:
            # Before it is made, so that Ctrl-C at this very moment leaves none.
            scratch.cleanup.callback(wait_for, self._drop, f"a lock to drop the table {self.name}")
            connection.execute(f"create table {self.name} (invoice text not null)")

    def rows(self) -> Iterator[str]:
        with self._connection("cannot count the rows") as connection:
            for (invoice,) in connection.cursor().stream(f"select invoice from {self.name}"):
                yield invoice

    def prepared(self) -> list[str]:
        with self._connection("cannot list prepared transactions") as connection:
            return self._branches(connection)

    def _branches(self, connection: Any) -> list[str]:
        ids = [gid for (gid,) in connection.execute("select gid from pg_prepared_xacts")]
        return [
            gid for gid in ids if (branch := Branch.parse(gid)) and branch.session_name.startswith(self.name)
        ]

    def _drop(self) -> bool:
        """False while a killed worker's connection is still at work, and may yet prepare."""
        from psycopg import errors

        busy = errors.LockNotAvailable, errors.UndefinedObject, errors.ObjectNotInPrerequisiteState
        trouble = f"drop the table {self.name} yourself, after any prepared transaction of that name"
        with self._connection(trouble) as connection, suppress(*busy):
            for branch in self._branches(connection):
                connection.tpc_rollback(branch)
            connection.execute("set lock_timeout = 500")
            connection.execute(f"drop table if exists {self.name}")
            return True
        return False

    @contextmanager
    def _connection(self, trouble: str) -> Iterator[Any]:
        import psycopg

        try:
            with self._database.open() as connection:
                yield connection
        except psycopg.Error as error:
            raise CommandError(f"{trouble}: {one_line(error)}") from None
