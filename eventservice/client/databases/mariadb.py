"""MariaDB and MySQL.

The guard is an XA transaction, in which the server refuses COMMIT and every statement that would commit, such
as TRUNCATE. It is never prepared. A connection is marked by a named lock. Each SELECT has a LIMIT, which
overrides the connection's sql_select_limit.
"""

import secrets
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from eventservice.client.databases.dialect import MARK, Dialect, Owner, State
from eventservice.client.databases.drivers import is_driver_error
from eventservice.client.errors import DatabaseUnusable

# A lock timeout, a deadlock, a changed snapshot, and an XA transaction that one of the first two has ended.
_CONFLICTS = frozenset({1205, 1213, 1020, 1613, 1614})
_PASSING = _CONFLICTS | {1021, 1114, 1040, 1053}  # a full disk or table, too many connections, a shutdown
_NO_SAVEPOINTS, _NO_ROLLBACK, _NOT_SUPPORTED, _REFUSED_IN_XA = 1178, 1196, 1235, 1399

_FLUSHES = "@@innodb_flush_log_at_trx_commit"
_DURABILITY = f"select {_FLUSHES}, @@log_bin + 0, @@sync_binlog limit 1"
_WITHOUT_TRANSACTIONS = """
    select concat(table_schema, '.', table_name), engine from information_schema.tables
    where table_type = 'BASE TABLE' and table_schema not in ('mysql', 'sys', 'performance_schema')
    and engine in (select engine from information_schema.engines where transactions = 'NO') limit 1000
"""


def _code(error: BaseException) -> int:
    code = getattr(error, "errno", None) or next(iter(error.args), None)
    return code if is_driver_error(error) and isinstance(code, int) else 0


class MariaDB(Dialect):
    table_options = " engine=InnoDB"
    _xid = ""  # of the handler's transaction
    _kept = ""  # the tables that its rollback could not undo

    def set_up(self) -> None:
        if callable(autocommit := getattr(self.connection, "autocommit", None)):
            autocommit(False)  # also for when the driver reconnects
        self.run("set autocommit = 0, completion_type = 0")
        [(schema, version)] = self.rows("select database(), version() limit 1")
        self.schema = f"`{schema.replace('`', '``')}`." if schema else ""
        self._has_blocks = "MariaDB" in version  # BEGIN NOT ATOMIC, outside stored programs
        if not self._has_blocks:
            self.run("/*!80029 set xa_detach_on_prepare = off */")  # or MySQL refuses temporary tables
        self._check_durability()
        self._aria_syncs = self._status("Aria_transaction_log_syncs")

    def _check_durability(self) -> None:
        """A connection cannot set these for itself."""
        [(flushes, has_binary_log, syncs)] = self.rows(_DURABILITY)
        self._has_binary_log = has_binary_log == "1"
        wrong = ["innodb_flush_log_at_trx_commit"] * (flushes not in ("1", "3"))
        # After a crash, the server rolls back the commits that its binary log lacks.
        wrong += ["sync_binlog"] * (self._has_binary_log and syncs != "1")
        if wrong:
            cure = " and ".join(f"{name} = 1" for name in wrong)
            raise DatabaseUnusable(
                f"the database can lose committed rows in a crash; set {cure}, "
                "with SET GLOBAL and in the server's option file"
            )

    def serve(self, owner: Owner) -> None:
        self.rows(f"select get_lock('{owner}', 2) limit 1")  # waits for a connection that has just been ended

    def end_connections(self, owner: Owner) -> None:
        [(holder,)] = self.rows(f"select nullif(is_used_lock('{owner}'), connection_id()) limit 1")
        if holder:
            self.run(f"kill {int(holder)}")

    # ---- A handler's transaction ----

    def begin_work(self, owner: Owner) -> None:
        xid = secrets.token_hex(16)
        try:
            self.run(f"xa start '{xid}'")
        except Exception as error:
            if _code(error) == _NOT_SUPPORTED:
                raise DatabaseUnusable(f"the server must support XA transactions: {error}") from None
            raise
        self._xid = xid
        # The server refuses a rollback in the same words as a commit, but it is no reason to stop.
        self.put_off_rollbacks()

    def state(self, errors: Sequence[BaseException]) -> State:
        if any(_code(error) == _REFUSED_IN_XA and "ACTIVE" in str(error) for error in errors):
            return State.COMMIT_REFUSED
        return State.OPEN

    def mark(self) -> bool:
        release = [f"release savepoint {MARK}"] if self.has_mark else []
        try:
            self.run(self._together(*release, f"savepoint {MARK}"))
        except Exception as error:
            if _code(error) != _NO_SAVEPOINTS:  # the transaction has used an Aria table
                raise
            return False
        self.has_mark = True
        return True

    def return_to_mark(self) -> bool:
        return not self._cannot_undo(f"rollback to savepoint {MARK}")

    def end_work(self, update: str) -> int:
        # SET GLOBAL can end durability at any time. A replica must not repeat the test on its own setting.
        if not self._has_binary_log and (count := self.run(f"{update} and {_FLUSHES} in (1, 3)")):
            return count
        self._check_durability()
        return self.run(update)

    def commit(self, connection: Any) -> None:
        if self._xid:
            self.release(commit=True)  # which leaves the driver nothing to commit
        else:
            connection.commit()

    def _together(self, *statements: str) -> str:
        """Runs those that it cannot send in one round trip with the last. Returns what is left to run."""
        if self._has_blocks:
            return f"begin not atomic {'; '.join(statements)}; end"
        for statement in statements[:-1]:
            self.run(statement)
        return statements[-1]

    def release(self, *, commit: bool) -> None:
        xid, self._xid = self._xid, ""
        if not xid:
            return
        self.allow_rollbacks()
        if commit:
            try:
                self.run(self._together(f"xa end '{xid}'", f"xa commit '{xid}' one phase"))
            except Exception:
                with suppress(Exception):  # a commit that has failed leaves nothing to roll back
                    self.run(f"xa rollback '{xid}'")
                raise
            return
        with suppress(Exception):  # after a deadlock, it has ended already
            self.run(f"xa end '{xid}'")
        if self._cannot_undo(f"xa rollback '{xid}'"):
            # A temporary table with such an engine brings the same warning, and does no harm.
            self._kept = self._tables(aria=not self._has_temporary_tables() or self._aria_was_written())

    # ---- Tables without transactions ----

    def lasting_writes(self) -> str:
        """The server tells of them only at a rollback. Before a commit, one that undoes nothing will do."""
        if not self._xid:
            kept, self._kept = self._kept, ""
            return kept
        check = "savepoint eventservice_check", "rollback to savepoint eventservice_check"
        try:
            # This warning also comes for any temporary table that was made or dropped.
            warned = self._cannot_undo(self._together(*check))
        except Exception as error:
            if _code(error) != _NO_SAVEPOINTS:
                raise
            # The transaction has read or written an Aria table.
            return self._tables(others=False) if self._aria_was_written() else ""
        return self._tables() if warned and not self._has_temporary_tables() else ""

    def _cannot_undo(self, rollback: str) -> bool:
        with closing(self.driver.cursor()) as cursor:
            cursor.execute(rollback)
            if (count := getattr(cursor, "warning_count", None)) is not None:
                return bool(count)
        return any(int(code) == _NO_ROLLBACK for _, code, _ in self.rows("show warnings limit 64"))

    def _tables(self, *, aria: bool = True, others: bool = True) -> str:
        found = self.rows(_WITHOUT_TRANSACTIONS)
        return ", ".join(name for name, engine in found if (aria if engine == "Aria" else others))

    def _has_temporary_tables(self) -> bool:
        return self._status("Com_create_temporary_table") != "0"

    def _aria_was_written(self) -> bool:
        """By anyone, since this was last asked."""
        before, self._aria_syncs = self._aria_syncs, self._status("Aria_transaction_log_syncs")
        return before != self._aria_syncs

    def _status(self, name: str) -> str:
        found = self.rows(f"show session status like '{name}'")
        return found[0][1] if found else "0"

    def is_passing(self, error: BaseException) -> bool:
        return _code(error) in _PASSING

    def is_conflict(self, error: BaseException) -> bool:
        return _code(error) in _CONFLICTS
