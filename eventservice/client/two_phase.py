"""Two-phase commit between a session and its databases, and recovery of the branches that a crash leaves.

The databases prepare, the session's commit is the decision, and the databases commit. The service keeps the
decision until it hears that the branch is finished. It hears that only once the database's commit is on the
synchronous standby too: a promoted standby may otherwise have the branch as still prepared.
"""

import re
import threading
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from eventservice.client import errors
from eventservice.client.link import CLOSE_SECONDS
from eventservice.client.recovery import (
    RECOVERY_SECONDS,
    Decision,
    RecoveryCoordinator,
    RemoteCoordinator,
    Report,
)
from eventservice.client.retry import log
from eventservice.client.session import NotCommitted, Received, Session
from eventservice.stubs import ES

if TYPE_CHECKING:
    from eventservice.client.postgres import Connection, Database

_ID = re.compile(r"es\.([^.]+)\.(\d{1,19})\.(\d{1,19})\.(\d{1,2})(?:\.(.+)|~([\w=-]+))", re.ASCII)


def database_at(url: str) -> "Database":
    try:
        from eventservice.client.postgres import Database  # psycopg is optional, and slow to import
    except ImportError:
        raise errors.DatabaseUnusable("databases need psycopg; install eventservice[postgres]") from None
    return Database(url)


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

    def decision(self, database: "Database") -> Decision:
        return self.session_name, self.epoch, self.number, database.name


def resolve_branches(
    database: "Database", coordinator: RecoveryCoordinator, store_id: str, report: Report
) -> None:
    """Commit or roll back the store's prepared branches, as the service decided."""
    for branch_id, owner in database.prepared().items():
        if not (branch := Branch.parse(branch_id)):
            continue
        if branch.store_id != store_id:
            report.other_store.append(branch_id)
        elif (commit := coordinator.resolve(branch.decision(database))) is None:
            report.undecided.append(branch_id)
        else:
            try:
                if database.finish(branch_id, owner, commit=commit):
                    (report.committed if commit else report.rolled_back).append(branch_id)
            except errors.BranchUnavailable as error:
                report.failed[branch_id] = str(error)


def forget_decisions(
    database: "Database", coordinator: RecoveryCoordinator, session_names: set[str] | None = None
) -> bool:
    """Report the branches that are committed for good. False if the standby has yet to confirm some."""
    # In this order: a branch that was decided, and is not prepared a moment later, has been committed.
    decided = {
        each
        for each in coordinator.unfinished()
        if each[3] == database.name and (session_names is None or each[0] in session_names)
    }
    if decided:
        decided -= {branch.decision(database) for branch in map(Branch.parse, database.prepared()) if branch}
    if decided:
        if not database.is_replicated():
            return False
        coordinator.finish(sorted(decided))
    return True


class TwoPhaseCommit:
    """A worker's databases, as one participant in its session's commits. There may be none."""

    def __init__(self, session: Session, databases: Sequence["Database"]) -> None:
        self.databases = databases
        self.has_databases = bool(databases)
        self._session = session
        self._coordinator = RemoteCoordinator(session.link.service, session.store_id)
        self._branch_ids: list[str] = []  # of the open transaction
        self._prepared_as = 0  # the last commit number under which a branch may have been prepared
        self._finished: list[Any] = []  # the last commit's branches, to report with the next
        self._warned: set[str] = set()
        self._closing = threading.Event()
        # On threads of their own, because a handler may be blocked on a lock that a branch holds.
        self._threads = [
            threading.Thread(target=self._watch, args=[each.url], name="eventservice recovery", daemon=True)
            for each in databases
        ]
        for thread in self._threads:
            thread.start()

    @property
    def connections(self) -> list["Connection"]:
        return [database.connection for database in self.databases]

    def connect(self) -> None:
        """A new connection recovers first, so that handlers see the rows of every committed event."""
        for database in self.databases:
            if not database.connected:
                self._finished = []  # this may be another server; recovery will report them
                with database.closing_on_error():
                    database.connect()
                    database.mark_owner(self._worker_id, self._session.epoch)
                    self._recover(database)

    def begin(self) -> None:
        """Open the databases' transactions, unless they are open."""
        if self.databases and not self._branch_ids:
            self.connect()
            session = self._session
            for place, database in enumerate(self.databases):
                branch = Branch(session.store_id, session.epoch, session.number, place, session.name)
                self._branch_ids.append(branch.id)
                database.begin(branch.id)

    def prepare(self, work: Any) -> None:
        if self._branch_ids:
            self._prepared_as = work.number
            for database, branch_id in zip(self.databases, self._branch_ids, strict=True):
                database.prepare(branch_id)
                work.databases.append(database.name)
            # Each standby has confirmed this PREPARE, and with it the COMMIT before it.
            work.finished, self._finished = self._finished, []

    def commit(self, work: Any, max_events: int, wait: float) -> list[Received]:
        """Decide the prepared work, and return the next events."""
        session = self._session
        if not self._branch_ids:
            return session.commit(work, max_events, wait)
        try:
            received = session.commit(work, max_events)  # prepared rows are locked, so do not wait
        except NotCommitted:
            raise
        except BaseException:
            self.disconnect()  # in doubt, so the branches must stay prepared
            raise
        self._branch_ids = []
        # Several connections to one database share its name, and so its decision.
        unfinished = {database.name for database in self.databases if not database.commit()}
        names = set(work.databases) - unfinished
        self._finished = [ES.Branch(session.name, session.epoch, work.number, name) for name in names]
        return received

    def rollback(self) -> None:
        self._branch_ids = []
        for database in self.databases:
            database.rollback()

    def release_number(self) -> None:
        """After the session's rollback: a number under which a branch was prepared is never used again."""
        if self._prepared_as == self._session.number:
            self._session.skip_number()

    def is_outage(self, error: BaseException | None) -> bool:
        return isinstance(error, errors.DatabaseAway) or any(each.is_outage(error) for each in self.databases)

    @property
    def broken(self) -> bool:
        return any(database.broken for database in self.databases)

    def hangs(self) -> bool:
        return any(database.hangs() for database in self.databases)

    def disconnect(self) -> None:
        self._branch_ids = []
        for database in self.databases:
            database.close()

    def close(self) -> None:
        """Ends with a last round of recovery, so that a worker that stops in good order leaves no branch."""
        self.disconnect()
        self._closing.set()
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    @property
    def _worker_id(self) -> str:
        return f"{self._session.store_id}.{self._session.name}"

    def _recover(self, database: "Database") -> Report:
        session = self._session
        if not database.end_fenced(self._worker_id, session.epoch):
            self._warn(f"a fenced worker may hold locks in {database.name}; only its own role can end it")
        resolve_branches(database, self._coordinator, session.store_id, report := Report())
        if report.committed or report.rolled_back:
            log.info("recovered in %s: %r", database.name, report)
        for branch_id, why in report.failed.items():
            if (branch := Branch.parse(branch_id)) and branch.session_name == session.name:
                self._warn(f"cannot finish {branch_id}: {why}")
        for branch in map(Branch.parse, report.undecided):
            if branch and branch.session_name == session.name and branch.epoch < session.epoch:
                self._warn(f"the service no longer knows whether {branch.id} committed; finish it by hand")
        return report

    def _watch(self, url: str) -> None:
        database = database_at(url)
        closing = False
        while not closing:
            closing = self._closing.wait(RECOVERY_SECONDS)
            was_connected = database.connected
            try:
                if not was_connected:
                    database.connect()
                committed = map(Branch.parse, self._recover(database).committed)
                # Not every name: this may be a clone of the database that other workers use.
                names = {self._session.name, *(branch.session_name for branch in committed if branch)}
                if not forget_decisions(database, self._coordinator, names):
                    self._warn(f"the synchronous standby of {database.name} does not confirm commits")
            except Exception as error:
                log.info("recovery in %s has to wait: %r", database.name, errors.explain(error))
                closing &= not (was_connected and database.broken)  # the last round gets a new connection
                database.close()
        database.close()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%r", text)
