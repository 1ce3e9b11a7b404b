"""The table in an application's database that says which of a worker's commits happened.

Each worker has one row, which holds the number of its last commit. The worker updates the row in the
handler's transaction *before* the service prepares, and so holds the row's lock until that transaction ends.
Whoever gets the lock later reads a final answer, even if the worker was only frozen or its commit was slow.
"""

import hashlib
import re
import secrets
from typing import NamedTuple

from eventservice.client.databases.connection import Connection
from eventservice.client.databases.dialect import Owner
from eventservice.client.errors import DatabaseAway, DatabaseUnusable
from eventservice.errors import Fenced

_XID = re.compile(r"es\.([0-9a-f]{32})\.([0-9a-f]{16})\.(\d{1,18})\.(\d{1,18})", re.ASCII)
_COLUMNS = (
    "worker char(32) primary key, token char(16) not null, "
    "epoch bigint not null, last_commit bigint not null, version bigint not null"
)


def worker_id(store_id: str, session_name: str) -> str:
    return hashlib.sha256(f"{store_id}.{session_name}".encode()).hexdigest()[:32]


class Xid(NamedTuple):
    """The id under which the service prepares a commit. It says where to find the decision."""

    worker: str
    token: str  # random, and made with the row: it tells this database from any other
    epoch: int
    number: int

    def __str__(self) -> str:
        return f"es.{self.worker}.{self.token}.{self.epoch}.{self.number}"

    @classmethod
    def parse(cls, text: str) -> "Xid | None":
        match = _XID.fullmatch(text)
        return cls(match[1], match[2], int(match[3]), int(match[4])) if match else None

    def numbered(self, number: int) -> "Xid":
        return Xid(self.worker, self.token, self.epoch, number)


class CommitTable:
    """On one connection. Except for `record`, each method is a transaction, and raises DatabaseAway."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._sql = connection.sql
        self._transaction = connection.transaction
        self.name = f"{connection.sql.schema}{connection.table}"

    # ---- Setting up ----

    def exists(self) -> bool:
        """False also if it may not be read."""
        columns = "worker, token, epoch, last_commit, version"
        try:
            with self._transaction():
                self._sql.rows(f"select {columns} from {self.name} where 1 = 0")
        except DatabaseAway as away:
            if self._sql.is_passing(away.__cause__ or away):
                raise
            self.connection.ping()
            return False
        return True

    def set_up(self) -> None:
        """Create the table if need be, and make sure that it can be written and rolled back."""
        create = f"create table if not exists {self.name} ({_COLUMNS}){self._sql.table_options}"
        try:
            if not self.exists():
                try:
                    with self._transaction():
                        self._sql.run(create)
                except DatabaseAway:
                    if not self.exists():  # else another worker has just made it
                        raise
            self._try_out()
        except DatabaseAway as away:
            error = away.__cause__
            if not error or self._sql.is_passing(error) or re.search("read.?only", str(away), re.IGNORECASE):
                raise
            self.connection.ping()
            raise DatabaseUnusable(
                f"cannot use the table {self.name}: {away}. Have the database's owner run this: {create}; "
                f"grant select, insert, update, delete on {self.name} to the worker's user"
            ) from None

    def _try_out(self) -> None:
        trial = Xid(secrets.token_hex(16), secrets.token_hex(8), 0, 0)
        with self._transaction():
            self._insert(trial)
            self._sql.run(self._touch(trial))
            self.connection.rollback()
            self._sql.begin()
            if self._row(trial.worker):
                self._sql.run(f"delete from {self.name} where {_key(trial)}")
                raise DatabaseUnusable(
                    f"a rollback does not undo a write to {self.name}; "
                    "turn autocommit off, and give the table an engine with transactions, such as InnoDB"
                )

    # ---- A worker's row ----

    def last_owner(self, worker: str, epoch: int) -> Owner | None:
        with self._transaction():
            last = self._row(worker)
        if last and last.epoch > epoch:
            raise Fenced("another worker has opened this session's name")
        return Owner(worker, last.epoch) if last else None

    def claim(self, worker: str, epoch: int) -> Xid:
        """Take the row over, and return its last commit. No earlier commit may still be prepared."""
        with self._transaction():
            if not self._row(worker):
                self._insert(Xid(worker, secrets.token_hex(8), epoch, 0))
            last = self._row(worker, lock=True)
            if not last or last.epoch > epoch:
                raise Fenced("another worker has opened this session's name")
            if last.epoch < epoch:
                last = last._replace(epoch=epoch, number=0)
            self._sql.write(self._touch(last, f", epoch = {epoch}, last_commit = {last.number}"))
        return last

    def record(self, xid: Xid) -> None:
        """End the handler's work by adding the decision to its transaction."""
        update = f"{self._touch(xid, f', last_commit = {xid.number}')} and epoch = {xid.epoch}"
        if self._sql.end_work(update) != 1:
            raise DatabaseAway(f"the worker's row in {self.name} was taken over or deleted")

    def is_writable(self, xid: Xid) -> bool:
        """Tries a write, and rolls back whatever was open."""
        try:
            self.connection.rollback()
            self._sql.begin()
            self._sql.run(self._touch(xid))
            self.connection.rollback()
        except Exception:
            return False
        return True

    def remove(self, xid: Xid) -> None:
        with self._transaction():
            self._sql.run(f"delete from {self.name} where {_key(xid)} and epoch = {xid.epoch}")

    # ---- Recovery ----

    def outcome(self, xid: Xid) -> bool | None:
        """Whether the commit happened. None if it is another database's. Raises while it can still happen."""
        with self._transaction():
            last = self._row(xid.worker, lock=True)
            if not last or last.token != xid.token:
                return None
            # A write of our own commits only once what we have read is on disk, and on the standby.
            self._sql.write(self._touch(xid))
        return last == xid

    def _row(self, worker: str, *, lock: bool = False) -> Xid | None:
        select = f"select token, epoch, last_commit from {self.name} where worker = '{worker}' limit 1"
        rows = self._sql.rows(select + (self._sql.no_wait if lock else ""))
        for token, epoch, number in rows:
            return Xid(worker, token, int(epoch), int(number))
        return None

    def _insert(self, xid: Xid) -> None:
        self._sql.run(
            f"insert into {self.name} (worker, token, epoch, last_commit, version) "
            f"values ('{xid.worker}', '{xid.token}', {xid.epoch}, {xid.number}, 0)"
        )

    def _touch(self, xid: Xid, changes: str = "") -> str:
        return f"update {self.name} set version = version + 1{changes} where {_key(xid)}"


def _key(xid: Xid) -> str:
    return f"worker = '{xid.worker}' and token = '{xid.token}'"
