"""SQLite. The guard is an authorizer, which SQLite asks about each statement that it compiles."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

from eventservice.client.databases.dialect import Dialect, Owner, State
from eventservice.client.errors import DatabaseUnusable

_PASSING = frozenset({5, 6, 10, 13})  # busy, locked, an I/O error, a full disk
_ALLOW, _DENY, _IGNORE = 0, 1, 2
_TRANSACTION = 22  # the authorizer's code for BEGIN, COMMIT and ROLLBACK
_LEGACY_TRANSACTION_CONTROL = -1


class SQLite(Dialect):
    no_wait = ""  # `begin` takes the only lock that there is
    has_server = False
    _guarded = False
    _state = State.OPEN

    def set_up(self) -> None:
        connection = self.connection
        if not (hasattr(connection, "set_authorizer") and hasattr(connection, "in_transaction")):
            raise DatabaseUnusable("this driver cannot keep a handler from committing; use sqlite3")
        if hasattr(connection, "autocommit"):  # since Python 3.12
            connection.autocommit = _LEGACY_TRANSACTION_CONTROL
            connection.rollback()
        self._isolation_level = connection.isolation_level
        if self._isolation_level is None:  # or writes after a failed transaction would commit at once
            connection.isolation_level = ""
        files = {name: file for _, name, file in self.rows("pragma database_list")}
        for name in filter(files.get, files):
            self._make_durable('"{}"'.format(name.replace('"', '""')))
        self.schema, self.in_memory = "main.", not files["main"]
        connection.set_authorizer(self._authorize)

    def _make_durable(self, schema: str) -> None:
        self.run(f"pragma {schema}.synchronous = extra")  # anything less can lose a commit in a power cut
        if self.rows(f"pragma {schema}.journal_mode") in ([("off",)], [("memory",)]):
            self.rows(f"pragma {schema}.journal_mode = delete")  # or a kill could leave half a transaction

    def serve(self, owner: Owner) -> None:
        names = [name.replace('"', '""') for _, name, _ in self.rows("pragma database_list")]
        self._can_defer = self.rows("pragma foreign_keys") == [("1",)] and any(
            self.rows(f"""select 1 from "{name}".sqlite_master where sql like '%initially%deferred%'""")
            for name in names
        )

    def tear_down(self) -> None:
        self.connection.set_authorizer(None)
        self.connection.isolation_level = self._isolation_level

    def begin(self) -> None:
        # At once, because a reader that later wants to write fails without waiting.
        if not self.connection.in_transaction:
            self.run("begin immediate")

    # ---- A handler's transaction ----

    def begin_work(self, owner: Owner) -> None:
        self.begin()
        self.run("savepoint eventservice")
        self._guarded, self._state = True, State.OPEN

    def _authorize(self, action: int, verb: str | None, *_: object) -> int:
        if not self._guarded:
            return _ALLOW
        if not self.connection.in_transaction:  # an error has rolled it back
            return _DENY
        if action == _TRANSACTION and verb == "COMMIT":
            self._state = State.COMMIT_REFUSED
            return _DENY
        if action == _TRANSACTION and verb == "ROLLBACK":  # put off until the handler has returned
            self.was_rolled_back = True
            return _IGNORE
        return _ALLOW

    def state(self, errors: Sequence[BaseException]) -> State:
        if self._state is not State.OPEN or self.connection.in_transaction:
            return self._state
        with suppress(Exception):
            self.rows(f"select '{secrets.token_hex(8)}'")  # new text, so that it is compiled
            return State.MAY_HAVE_COMMITTED  # the handler has replaced the authorizer
        return State.ABORTED

    def mark(self) -> bool:
        """Only a commit checks deferred foreign keys, so with those each handler has its own."""
        return not self._can_defer and self.rows("pragma defer_foreign_keys") == [("0",)] and super().mark()

    def end_work(self, update: str) -> int:
        self.run("release savepoint eventservice")  # fails in any other transaction
        return self.run(update)

    def release(self, *, commit: bool) -> None:
        guarded, self._guarded = self._guarded, False
        if guarded and (self.was_rolled_back or not commit):
            self.connection.set_authorizer(self._authorize)  # also drops a cached ROLLBACK that was ignored

    def is_passing(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING
