"""Finishing the commits that a crash has left between the service and a database, in either protocol."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from eventservice.client import errors
from eventservice.client.databases.branches import Branch, Branches, Decision
from eventservice.client.databases.commit_table import CommitTable, Xid
from eventservice.client.databases.connection import Connection
from eventservice.client.databases.postgres import PostgreSQL
from eventservice.client.link import Remote
from eventservice.client.retry import log
from eventservice.client.session import Session
from eventservice.stubs import ES

RECOVERY_SECONDS = 1  # between a worker's rounds of recovery
ABANDONED_SECONDS = 2  # another worker's prepared transaction is looked into once it is this old


class Prepared(NamedTuple):
    """A transaction that the service has prepared."""

    xid: str
    session_name: str
    age: float


class RecoveryCoordinator(Protocol):
    """The service, over the network or through its state folder."""

    def unfinished(self) -> list[Decision]: ...

    def resolve(self, branch: Decision) -> bool | None:
        """Whether to commit. None if the service cannot say."""

    def finish(self, branches: list[Decision]) -> None: ...

    def prepared(self) -> list[Prepared]: ...

    def end_prepared(self, xid: str, *, commit: bool) -> bool:
        """False if it has been ended before. A rollback counts no failure."""


class RemoteCoordinator:
    def __init__(self, service: Remote, store_id: str) -> None:
        self._service = service
        self._store_id = store_id

    def unfinished(self) -> list[Decision]:
        branches = self._service.call("unfinished", self._store_id)
        return [(b.session_name, b.epoch, b.number, b.database) for b in branches]

    def resolve(self, branch: Decision) -> bool | None:
        outcome = self._service.call("resolve", self._store_id, ES.Branch(*branch))
        return None if outcome is ES.UNDECIDED else outcome is ES.COMMITTED

    def finish(self, branches: list[Decision]) -> None:
        self._service.call("finish", self._store_id, [ES.Branch(*branch) for branch in branches])

    def prepared(self) -> list[Prepared]:
        found = self._service.call("list_prepared", self._store_id)
        return [Prepared(each.xid, each.session_name, each.age_ms / 1000) for each in found]

    def end_prepared(self, xid: str, *, commit: bool) -> bool:
        if commit:
            return bool(self._service.call("commit_prepared", self._store_id, xid))
        return bool(self._service.call("rollback_prepared", self._store_id, xid, False, ""))


@dataclass
class Report:
    """Ids of prepared transactions, in the database or in the service, by what recovery did with them."""

    committed: list[str] = field(default_factory=list)
    rolled_back: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    other_store: list[str] = field(default_factory=list)
    other_database: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


def resolve(
    connection: Connection, coordinator: RecoveryCoordinator, store_id: str, prepared: Iterable[Prepared]
) -> Report:
    """End what is prepared in the service as the database decided, and the other way round."""
    report = Report()
    _resolve_prepared(CommitTable(connection), coordinator, prepared, report)
    if branches := _branches(connection):
        _resolve_branches(branches, coordinator, store_id, report)
    return report


def _branches(connection: Connection) -> Branches | None:
    sql = connection.sql
    return Branches(connection) if isinstance(sql, PostgreSQL) and sql.can_prepare else None


def _resolve_prepared(
    table: CommitTable, coordinator: RecoveryCoordinator, prepared: Iterable[Prepared], report: Report
) -> None:
    for each in prepared:
        if not (xid := Xid.parse(each.xid)):
            continue
        try:
            committed = table.outcome(xid) if table.exists() else None
        except errors.DatabaseAway as error:
            report.failed[each.xid] = f"its worker may still be committing ({error})"
            continue
        if committed is None:
            report.other_database.append(each.xid)
        elif coordinator.end_prepared(each.xid, commit=committed):
            (report.committed if committed else report.rolled_back).append(each.xid)


def _resolve_branches(
    branches: Branches, coordinator: RecoveryCoordinator, store_id: str, report: Report
) -> None:
    for branch_id, role in branches.prepared().items():
        if not (branch := Branch.parse(branch_id)):
            continue
        if branch.store_id != store_id:
            report.other_store.append(branch_id)
        elif (commit := coordinator.resolve(branch.decision(branches.database))) is None:
            report.undecided.append(branch_id)
        else:
            try:
                if branches.finish(branch_id, role, commit=commit):
                    (report.committed if commit else report.rolled_back).append(branch_id)
            except errors.BranchUnavailable as error:
                report.failed[branch_id] = str(error)


def forget_decisions(
    connection: Connection, coordinator: RecoveryCoordinator, session_names: set[str] | None = None
) -> bool:
    """Report the branches that are committed for good. False if the standby has yet to confirm some."""
    if not isinstance(connection.sql, PostgreSQL):
        return True
    branches = Branches(connection)
    # In this order: a branch that was decided, and is not prepared a moment later, has been committed.
    decided = {
        each
        for each in coordinator.unfinished()
        if (session_names is None or each[0] in session_names) and each[3] == branches.database
    }
    if decided:
        prepared = filter(None, map(Branch.parse, branches.prepared()))
        decided -= {branch.decision(branches.database) for branch in prepared}
    if decided:
        if not branches.is_replicated():
            return False
        coordinator.finish(sorted(decided))
    return True


class Recovery:
    """A worker's part in it."""

    def __init__(self, coordinator: RecoveryCoordinator, session: Session) -> None:
        self.coordinator = coordinator
        self._session = session
        self._warned: set[str] = set()

    def finish_own(self, connection: Connection) -> Report:
        """On a new connection: what the name's earlier holders, or a lost connection, have left."""
        report = self._resolve(connection, lambda each: each.session_name == self._session.name)
        for xid in report.other_database:
            self.warn(f"{xid} is decided in another database; run estran recover on that one")
        return report

    def finish_abandoned(self, connection: Connection) -> None:
        """One round, for any worker's commits."""
        report = self._resolve(connection, lambda each: each.age >= ABANDONED_SECONDS)
        # Not every name: this may be a clone of the database that other workers use.
        committed = filter(None, map(Branch.parse, report.committed))
        names = {self._session.name, *(branch.session_name for branch in committed)}
        if _branches(connection) and not forget_decisions(connection, self.coordinator, names):
            self.warn("the database's synchronous standby does not confirm commits")

    def _resolve(self, connection: Connection, is_wanted: Callable[[Prepared], bool]) -> Report:
        session, prepared = self._session, filter(is_wanted, self.coordinator.prepared())
        report = resolve(connection, self.coordinator, session.store_id, prepared)
        if report.committed or report.rolled_back:
            log.info("recovered: %r", report)
        for branch_id, why in report.failed.items():
            if (branch := Branch.parse(branch_id)) and branch.session_name == session.name:
                self.warn(f"cannot finish {branch_id}: {why}")
        for branch in map(Branch.parse, report.undecided):
            if branch and branch.session_name == session.name and branch.epoch < session.epoch:
                self.warn(f"the service no longer knows whether {branch.id} committed; finish it by hand")
        return report

    def warn(self, text: str) -> None:
        """Once for each text."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%r", text)
