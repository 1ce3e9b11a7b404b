"""What `database=` can be, and which way of committing each gets."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from eventservice.client import last_resource
from eventservice.client.commit_table import Xid
from eventservice.client.connector import Connection, Connector
from eventservice.client.errors import DatabaseUnusable
from eventservice.client.recovery import RemoteCoordinator
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Received, Session
from eventservice.client.two_phase import TwoPhaseCommit, database_at

if TYPE_CHECKING:
    from eventservice.client.postgres import Database

_ENGINE_URL = re.compile(r"(mysql|mariadb|sqlite|\w+\+\w+):")


class Engine(Protocol):
    """SQLAlchemy's."""

    def connect(self) -> Any: ...

    def raw_connection(self) -> Any: ...


DatabaseArgument = str | Engine | Callable[[], Any] | Connector


class Participant(Protocol):
    """A worker's databases, if any, as they take part in its session's commits."""

    has_databases: bool

    @property
    def connections(self) -> list[Any]:
        """For the handler."""

    @property
    def broken(self) -> bool:
        """Whether a connection was lost in the last transaction."""

    def connect(self) -> None:
        """Connect and recover, if need be."""

    def begin(self) -> None:
        """Open the databases' transactions, unless they are open."""

    def prepare(self, work: Any) -> None:
        """The handlers are done. Raises RollbackOnly if what they did cannot commit."""

    def commit(self, work: Any, max_events: int, wait: float) -> list[Received]:
        """Commit everywhere. It may return the next events."""

    def rollback(self) -> None: ...

    def release_number(self) -> None:
        """After the session's rollback."""

    def is_outage(self, error: BaseException | None) -> bool:
        """Whether a database, and not the event, is behind this exception or one that led to it.

        It may roll the open transaction back.
        """

    def hangs(self) -> bool:
        """For another thread: whether the worker waits for a database that is not at work for it."""

    def disconnect(self) -> None: ...

    def close(self) -> None: ...


def reach(given: DatabaseArgument) -> tuple[Connector, "Database | None"]:
    """The way to connect to it. A plain PostgreSQL URL can also take part in two-phase commit."""
    if isinstance(given, Connector):
        return given, None
    if isinstance(given, str):
        if _ENGINE_URL.match(given):
            return Connector.for_url(given), None
        postgres = database_at(given)
        return Connector(postgres.open), postgres
    if hasattr(given, "sync_engine"):
        raise TypeError("database= cannot be an AsyncEngine, because handlers are plain functions")
    if hasattr(given, "raw_connection"):
        return Connector(given.connect, from_engine=True), None  # type: ignore[union-attr]
    if callable(given) and not hasattr(given, "cursor"):
        return Connector(given), None
    raise TypeError(
        "database= is a URL, a SQLAlchemy Engine, or a function that returns a new DB-API connection, "
        f"not a {type(given).__name__}"
    )


class Databases:
    """A worker's `database=`."""

    def __init__(self, given: DatabaseArgument | Sequence[DatabaseArgument] | None) -> None:
        several = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        reached = [reach(each) for each in several if each is not None]
        self._connectors = [connector for connector, _ in reached]
        self._postgres = [postgres for _, postgres in reached if postgres]
        self._first: Connection | None = None
        if len(reached) > max(len(self._postgres), 1):
            raise ValueError("several databases need two-phase commit, so each must be a postgresql:// URL")

    def __bool__(self) -> bool:
        return bool(self._connectors)

    def check(self, retry: RetryPolicy) -> None:
        """Wait for the databases. Call it before the session is opened: a refusal must fence nobody."""
        if not all(each.can_prepare(retry) for each in self._postgres):
            if len(self._postgres) > 1:
                raise DatabaseUnusable(
                    "several databases need two-phase commit; set max_prepared_transactions = 100 "
                    "in each one's postgresql.conf, and restart PostgreSQL"
                )
            self._postgres = []
        if self._connectors and not self._postgres:
            self._first = last_resource.first_connection(self._connectors[0], retry)

    def join(self, session: Session) -> Participant:
        if len(self._connectors) == 1 and (not self._postgres or _has_prepared_work(session)):
            return last_resource.LastResourceCommit(session, self._connectors[0], self._first)
        return TwoPhaseCommit(session, self._postgres)

    def close(self) -> None:
        if self._first and not self._first.closed:
            self._first.close()


def _has_prepared_work(session: Session) -> bool:
    """As when the server could not prepare while the name's last holder ran."""
    prepared = session.retry.call(RemoteCoordinator(session.link.service, session.store_id).prepared)
    return any(each.session_name == session.name and Xid.parse(each.xid) for each in prepared)
