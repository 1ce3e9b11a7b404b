"""PostgreSQL, through any driver.

The guard is a cursor WITH HOLD. PostgreSQL runs its query at COMMIT, and this one fails, which rolls the
transaction back. A handler can still roll back, so the connection's later transactions are read-only.
A transaction is marked by its application_name, which also works behind a connection pooler.
"""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from eventservice.client.databases.dialect import MARK, Dialect, Owner, State
from eventservice.client.errors import DatabaseAway, DatabaseUnusable

# SQLSTATE prefixes of errors that pass: a lost connection, a serialization failure, a deadlock,
# a lock timeout, a full disk or other shortage, too many connections, a shutdown, an I/O error.
_OUTAGES = ("080", "40001", "40P01", "55P03", "53000", "53100", "53300", "57P", "580")
_CONFLICTS = ("40001", "40P01", "55P03")
# These end the connection, but it was the handler that overran a limit on its transaction's time.
_OVERRUNS = ("25P03", "25P04")
_LEVELS = ("read committed", "repeatable read", "serializable")
_ACTIVE, _IN_TRANSACTION = 1, 2  # libpq's transaction states

# Make this transaction wait for the disk and the synchronous standby, and report a wait that is cancelled.
SYNCHRONOUS = """
    set_config('client_min_messages', 'warning', true),
    set_config('synchronous_commit', case current_setting('synchronous_commit')
        when 'remote_apply' then 'remote_apply' else 'on' end, true)
"""
_REFUSAL = "a handler must not commit"
_GUARD = f"declare eventservice_guard cursor with hold for select current_setting('{_REFUSAL}')"
LIFT_GUARD = "close eventservice_guard"  # fails in any other transaction than the one that was guarded
# Overrides the connection's own read-only default, but not one that the database's operator has set.
_READ_WRITE = """
    set transaction read write; set local default_transaction_read_only to default;
    select set_config('transaction_read_only', current_setting('default_transaction_read_only'), true)
"""
# What a handler can leave in the transaction for the next to notice, as by SET LOCAL or ON COMMIT DROP.
_CONTEXT = """
    select concat_ws(' ', current_user, pg_my_temp_schema() = 0, current_setting('search_path'),
        current_setting('timezone'), current_setting('statement_timeout'), current_setting('lock_timeout'))
"""
# PostgreSQL cannot list an application's own settings, or cheaply its locks. So statements are read too.
_LASTS = re.compile(r"set\s+(?:local|constraints)\b|set_config|lock\s+table\b|_xact_lock")
_BLOCKED = """
    select 1 from pg_catalog.pg_locks
    where not granted and pg_catalog.pg_blocking_pids(pid) && array[0, pg_catalog.pg_backend_pid()]
"""  # 0 stands for any prepared transaction
_CHECK_CONSTRAINTS = """
    savepoint eventservice_check; set constraints all immediate;
    rollback to savepoint eventservice_check; release savepoint eventservice_check
"""
_SETTINGS = """
    select coalesce(quote_ident(current_schema()) || '.', ''), current_user, pg_backend_pid(),
        current_setting('transaction_isolation'), current_setting('max_prepared_transactions'),
        current_setting('synchronous_standby_names'), pg_is_in_recovery()::int
"""


def literal(text: str) -> str:
    return "E'{}'".format(text.replace("\\", "\\\\").replace("'", "''"))


def sqlstate(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


class _Notices:
    """PostgreSQL reports a cancelled wait for the standby as a success, with only a warning."""

    def __init__(self, passed_on: Any) -> None:
        self.wait_cancelled = False
        self.passed_on = passed_on

    def on_notice(self, notice: Any) -> None:
        self.wait_cancelled |= notice.source_function == "SyncRepWaitForLSN"

    def append(self, notice: object) -> None:
        """Other drivers give only translated text. A false alarm merely has the commit checked again."""
        self.wait_cancelled = True
        self.passed_on.append(notice)
        if isinstance(self.passed_on, list):
            del self.passed_on[:-50]  # as psycopg2 does


class PostgreSQL(Dialect):
    _read_only_by_default = False
    _work = _owner = _level = ""
    _levels_tried = 0
    _leaves_traces = False  # a statement in the handlers' transaction has effects that last until its end

    def set_up(self) -> None:
        connection = self.connection
        if getattr(connection, "autocommit", False):
            connection.autocommit = False
        for name in ("read_only", "readonly"):
            if getattr(connection, name, None) is False:  # or the driver would begin each one READ WRITE
                setattr(connection, name, None)
        [(self.schema, self.role, backend, level, slots, standbys, recovering)] = self.rows(_SETTINGS)
        self._info = getattr(connection, "info", None)
        self._backend = int(backend)
        # A pooler gives its own process id, and lends the backend to others between transactions.
        self._is_direct = getattr(self._info, "backend_pid", None) == self._backend
        self._levels = _LEVELS[_LEVELS.index(level) :] if level in _LEVELS else _LEVELS
        self.can_prepare, self.is_standby = slots != "0", recovering == "1"
        self.notices = _Notices(getattr(connection, "notices", None))
        if hasattr(connection, "add_notice_handler"):
            connection.add_notice_handler(self.notices.on_notice)
        elif standbys and self.notices.passed_on is None:
            raise DatabaseUnusable(
                "this driver does not report a commit that the synchronous standby has missed; use psycopg"
            )

    def serve(self, owner: Owner) -> None:
        if self.is_read_only():
            raise DatabaseAway("the database is read-only, or a standby")
        if self.rows("show fsync") != [("on",)]:
            raise DatabaseUnusable("a power cut could lose this database's commits; set fsync = on")
        self._context = self.rows(_CONTEXT.replace("pg_my_temp_schema() = 0", "true"))
        self._can_defer = bool(self.rows("select 1 from pg_catalog.pg_trigger where tgdeferrable limit 1"))
        self.driver.watch_statements(self._on_statement)
        if self._is_direct:
            self.run("set default_transaction_read_only = on")
            self._read_only_by_default = True

    def _on_statement(self, statement: object) -> None:
        if _LASTS.search(str(statement).lower()):
            self._leaves_traces = True

    def is_read_only(self) -> bool:
        return self.rows("show transaction_read_only") == [("on",)]

    def tear_down(self) -> None:
        self.driver.stop_watching()
        if self._read_only_by_default:
            self.run("reset default_transaction_read_only")
            self.connection.commit()

    def end_connections(self, owner: Owner) -> None:
        """Those of earlier epochs too."""
        self.rows(
            "set local role none; select pg_terminate_backend(pid) from pg_stat_activity where "
            f"substring(application_name from '^eventservice {owner.worker} ([0-9]+)$')::numeric "
            f"<= {owner.epoch}"
        )

    # ---- The library's transactions ----

    def begin(self) -> None:
        if self._read_only_by_default:
            self.rows(_READ_WRITE)

    def write(self, statement: str) -> int:
        changed = len(self.rows(f"{statement} returning {SYNCHRONOUS}"))
        self.watch_standby()
        return changed

    def watch_standby(self) -> None:
        """Until `confirm_commit`."""
        self.notices.wait_cancelled = False
        if self.notices.passed_on is not None:
            self.connection.notices = self.notices

    def confirm_commit(self) -> None:
        if self.notices.passed_on is not None:
            self.connection.notices = self.notices.passed_on
        cancelled, self.notices.wait_cancelled = self.notices.wait_cancelled, False
        if cancelled:
            raise DatabaseAway("the database's synchronous standby has not confirmed a commit")

    # ---- A handler's transaction ----

    def begin_work(self, owner: Owner) -> None:
        self._owner, self._work, self._leaves_traces = str(owner), secrets.token_hex(8), False
        statements = [
            self._level and f"set transaction isolation level {self._level}",
            _READ_WRITE if self._read_only_by_default else "",
            f"set local application_name = '{owner}'",
            f"set local eventservice.open = '{self._work}'",
            f"set eventservice.committed = '{self._work}'",  # outlasts the transaction only if that commits
            _GUARD,
        ]
        self.rows("; ".join(filter(None, statements)))

    def state(self, errors: Sequence[BaseException]) -> State:
        if any(_REFUSAL in str(error) for error in errors):
            return State.COMMIT_REFUSED
        if self._status() == _IN_TRANSACTION and self._reported("application_name") == self._owner:
            return State.OPEN
        try:
            if self._is_marked("open"):
                return State.OPEN
            found = State.ROLLED_BACK if self._is_direct else State.MAY_HAVE_COMMITTED
        except Exception as error:
            if sqlstate(error) != "25P02":
                raise
            if self._has_returned_to_mark():  # so this is still the same transaction
                return State.ABORTED
            # The read-only error is what a write meets after the handler's rollback.
            found = State.ROLLED_BACK if "25006" in map(sqlstate, errors) else State.ABORTED
        self.allow_rollbacks()
        self.connection.rollback()
        if self._is_marked("committed"):
            return State.MAY_HAVE_COMMITTED
        return State.ABORTED if any(map(self.is_passing, errors)) else found

    def _has_returned_to_mark(self) -> bool:
        with suppress(Exception):
            return self.has_mark and self.return_to_mark()
        return False

    def check_constraints(self) -> None:
        if self._can_defer:
            self.run(_CHECK_CONSTRAINTS)

    def mark(self) -> bool:
        if self._leaves_traces:
            return False
        self.put_off_rollbacks()  # one would undo the earlier handlers' rows
        release = f"release savepoint {MARK}; " if self.has_mark else ""
        context = self.rows(f"{release}savepoint {MARK}; {_CONTEXT}")
        self.has_mark = True
        return context == self._context

    def _is_marked(self, mark: str) -> bool:
        return self.rows(f"select current_setting('eventservice.{mark}', true)") == [(self._work,)]

    def _status(self) -> int | None:
        return getattr(self._info, "transaction_status", None)

    def _reported(self, setting: str) -> object:
        return self._info and self._info.parameter_status(setting)

    def end_work(self, update: str) -> int:
        # Deferred constraints and triggers run now, under the handler's role and before the service prepares.
        role = f"select set_config('role', {literal(self.role)}, true)"
        return self.write(f"{LIFT_GUARD}; set constraints all immediate; {role}; {update}")

    def release(self, *, commit: bool) -> None:
        self.allow_rollbacks()
        if commit:
            self._levels_tried = 0

    # ---- Outages ----

    def is_passing(self, error: BaseException) -> bool:
        return sqlstate(error).startswith(_OUTAGES)

    def is_conflict(self, error: BaseException) -> bool:
        return sqlstate(error) in _CONFLICTS

    def is_overrun(self, error: BaseException) -> bool:
        return sqlstate(error) in _OVERRUNS

    def adapt(self, errors: Sequence[BaseException]) -> bool:
        """After the guard's query, a handler can only SET the isolation level that is already in force.

        The error does not say which one it asked for, so try each that is no weaker than the connection's.
        """
        if not any(sqlstate(error) == "25001" and "ISOLATION LEVEL" in str(error) for error in errors):
            return False
        levels = self._levels
        self._level = levels[levels.index(self._level or levels[0]) - 1]
        self._levels_tried = (self._levels_tried + 1) % len(levels)
        return self._levels_tried > 0

    def may_be_waiting(self) -> bool:
        with suppress(Exception):  # the worker may be closing the connection
            return self._status() in (_ACTIVE, None)
        return True

    def may_block_others(self) -> bool:
        return bool(self.rows(_BLOCKED))

    def is_stalled(self, other: Dialect) -> bool:
        stalled = "wait_event = 'SyncRep' or state like 'idle%' and state_change < now() - interval '0.1 s'"
        return self._is_direct and bool(
            other.rows(f"select 1 from pg_stat_activity where pid = {self._backend} and ({stalled})")
        )
