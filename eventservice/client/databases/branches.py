"""PostgreSQL's prepared transactions: the branches of two-phase commits."""

import re
import threading
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from eventservice.client.databases.connection import Connection
from eventservice.client.databases.drivers import describe, is_driver_error
from eventservice.client.databases.postgres import LIFT_GUARD, SYNCHRONOUS, PostgreSQL, literal, sqlstate
from eventservice.client.errors import BranchUnavailable, DatabaseAway

BUSY_SECONDS = 0.01
STANDBY_SECONDS = 2  # how long recovery waits for a synchronous standby

_ID = re.compile(r"es\.([^.]+)\.(\d{1,19})\.(\d{1,19})\.(\d{1,2})(?:\.(.+)|~([\w=-]+))", re.ASCII)
_NO_SLOT, _NOT_ALLOWED, _UNKNOWN, _BUSY, _CANCELLED = "53200", "42501", "42704", "55000", "57014"

# A commit waits for the standby only if it has written something. This writes to the WAL alone.
_BARRIER = f"""
    select {SYNCHRONOUS}, pg_logical_emit_message(true, 'eventservice', '')
    where current_setting('synchronous_standby_names') <> ''
"""
_PREPARED = """
    select gid, owner::text from pg_prepared_xacts
    where database = current_database() and gid like 'es.%' order by prepared
"""

Decision = tuple[str, int, int, str]  # ES::Branch: session name, epoch, commit number, database name


class Branch(NamedTuple):
    """One connection's part in one commit."""

    store_id: str
    epoch: int
    number: int
    place: int  # among the worker's databases: ids must be unique in a whole cluster
    session_name: str

    @property
    def id(self) -> str:
        """ASCII, so that a database in any encoding can hold it."""
        name = self.session_name
        suffix = f".{name}" if name.isascii() else f"~{urlsafe_b64encode(name.encode()).decode()}"
        return f"es.{self.store_id}.{self.epoch}.{self.number}.{self.place}{suffix}"

    @classmethod
    def parse(cls, text: str) -> "Branch | None":
        if not (match := _ID.fullmatch(text)):
            return None
        try:
            name = match[5] or urlsafe_b64decode(match[6]).decode()
        except ValueError:
            return None
        return cls(match[1], int(match[2]), int(match[3]), int(match[4]), name)

    def decision(self, database: str) -> Decision:
        return self.session_name, self.epoch, self.number, database


class Branches:
    """On one connection to PostgreSQL."""

    def __init__(self, connection: Connection) -> None:
        assert isinstance(connection.sql, PostgreSQL)
        self.connection = connection
        self.sql = connection.sql

    @cached_property
    def database(self) -> str:
        """Its name, which is the same from every machine, and after a fail-over."""
        with self._outside_transactions():
            name = "current_database() || '@' || system_identifier"
            return self.sql.rows(f"select {name} from pg_control_system()")[0][0]

    def prepare(self, branch_id: str) -> str:
        """End the handler's transaction, and return the role that owns the branch."""
        self.sql.watch_standby()
        try:
            # After an SQL error, PREPARE alone would prepare nothing, and report no error.
            [(role, *_)] = self.sql.rows(
                f"{LIFT_GUARD}; select current_user, {SYNCHRONOUS}; prepare transaction {literal(branch_id)}"
            )
        except Exception as error:
            if sqlstate(error) == _NO_SLOT:  # all of max_prepared_transactions are in use
                raise DatabaseAway(describe(error)) from None
            raise
        self.sql.release(commit=True)
        return role

    def end(self, branch_id: str, role: str, *, commit: bool) -> bool:
        """False if someone else has ended the branch. Raises DatabaseAway."""
        with self._outside_transactions(), self._as_role(role):
            try:
                self.sql.rows(f"{'commit' if commit else 'rollback'} prepared {literal(branch_id)}")
            except Exception as error:
                if sqlstate(error) != _UNKNOWN:
                    raise
                return False
        return True

    def may_block_others(self) -> bool:
        with self._outside_transactions():
            return self.sql.may_block_others()

    # ---- Recovery ----

    def prepared(self) -> dict[str, str]:
        """The role that owns each prepared transaction whose id looks like ours."""
        if self.sql.is_standby:  # it may lag, and a branch that it lacks would pass for committed
            raise DatabaseAway("the database is a standby; use its primary")
        with self._outside_transactions():
            return {row[0]: row[1] for row in self.sql.rows(_PREPARED)}

    def finish(self, branch_id: str, role: str, *, commit: bool) -> bool:
        """As `end`, for a branch that others may be ending too. Raises BranchUnavailable."""
        deadline = time.monotonic() + STANDBY_SECONDS
        while time.monotonic() < deadline:
            try:
                with self._time_limit():
                    return self.end(branch_id, role, commit=commit)
            except DatabaseAway as error:
                state = sqlstate(error.__cause__ or error)
                if state == _NOT_ALLOWED:
                    raise BranchUnavailable(f"{error}; connect as its worker's role") from None
                if state != _BUSY:
                    raise
                time.sleep(BUSY_SECONDS)
        raise BranchUnavailable("another connection is busy with it, and may be waiting for a standby")

    def is_replicated(self) -> bool:
        """Whether all that the server has committed so far would survive a fail-over."""
        try:
            with self._time_limit(), self.connection.transaction():
                self.sql.rows(_BARRIER)
                self.sql.watch_standby()
        except DatabaseAway as error:
            if error.__cause__ and sqlstate(error.__cause__) != _CANCELLED:
                raise
            return False
        return True

    @contextmanager
    def _outside_transactions(self) -> Iterator[None]:
        connection = self.sql.connection
        try:
            connection.autocommit = True
            try:
                yield
            finally:
                with suppress(Exception):  # if the connection is lost, the first error says why
                    connection.autocommit = False
        except Exception as error:
            if is_driver_error(error):
                raise DatabaseAway(describe(error)) from error
            raise

    @contextmanager
    def _as_role(self, role: str) -> Iterator[None]:
        """Only the role that prepared a branch may end it, and a handler may have run SET ROLE."""
        if role == self.sql.role:
            yield
            return
        [(earlier, _)] = self.sql.rows(
            f"select current_setting('role'), set_config('role', {literal(role)}, false)"
        )
        try:
            yield
        finally:
            self.sql.rows(f"select set_config('role', {literal(earlier)}, false)")

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Cancel a statement that takes too long. statement_timeout does not cover a commit's wait."""

        def cancel() -> None:
            with suppress(Exception):
                self.sql.driver.cancel(STANDBY_SECONDS)

        timer = threading.Timer(STANDBY_SECONDS, cancel)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
