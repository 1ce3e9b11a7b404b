"""What both ways to commit with a database need for recovery: the service's part, and a report."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from eventservice.client.link import Remote
from eventservice.stubs import ES

RECOVERY_SECONDS = 1  # between a worker's rounds of recovery
PROBE_SECONDS = 0.25

Decision = tuple[str, int, int, str]  # ES::Branch: session name, epoch, commit number, database name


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


class Probe:
    """Asks a database a question on a thread of its own, because the question can hang too."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask = ask
        self._thread: threading.Thread | None = None

    def succeeds(self) -> bool:
        """False also if the answer is late."""
        yes = threading.Event()

        def ask() -> None:
            if self._ask():
                yes.set()

        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=ask, name="eventservice probe", daemon=True)
            self._thread.start()
        return yes.wait(PROBE_SECONDS)
