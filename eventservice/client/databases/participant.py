"""What both protocols do with a worker's databases: connect, fence, recover, and recognise an outage."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from eventservice.client import errors
from eventservice.client.databases.commit_table import Xid, worker_id
from eventservice.client.databases.connection import Connection
from eventservice.client.databases.connector import Connector
from eventservice.client.databases.dialect import Dialect, Owner
from eventservice.client.databases.drivers import describe
from eventservice.client.databases.recovery import Recovery, RemoteCoordinator
from eventservice.client.link import refuse_if_forked
from eventservice.client.session import Received, Session

PROBE_SECONDS = 0.25
_NO_ROLLBACK = (
    "the handler wrote to a table whose engine has no transactions, so a retry would write its rows again; "
    "use `alter table NAME engine=InnoDB` on {}"
)


class _Probe:
    """Asks a question on a thread of its own, because the question can hang too."""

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


class Participant:
    """A worker's databases, as they take part in its session's commits. This class alone serves for none."""

    def __init__(self, session: Session, connectors: Sequence[Connector] = ()) -> None:
        self.has_databases = bool(connectors)
        self.broken = False  # a connection was lost in the last transaction
        self.is_marked = False  # another handler may share the transaction
        self._session = session
        self._connectors = connectors
        self._connections: list[Connection] = []  # to all of the databases, or to none
        self._dialects: list[Dialect] = []  # of the last connections
        self._recovery = Recovery(RemoteCoordinator(session.link.service, session.store_id), session)
        self._worker = worker_id(session.store_id, session.name)
        self._in_transaction = False
        self._waiting = False  # for a database, in a statement that is not the handler's
        self._escape: errors.Escaped | None = None  # to raise once the transaction has ended
        self._probe = _Probe(self._is_at_work)

    @property
    def handles(self) -> list[Any]:
        """The connections, as the handler gets them."""
        refuse_if_forked()
        if self.has_databases and not self._connections:
            raise errors.DatabaseAway("the connection to the database was lost")
        return [connection.handle for connection in self._connections]

    @property
    def _owner(self) -> Owner:
        return Owner(self._worker, self._session.epoch)

    # ---- What a protocol adds ----

    def _predecessor(self, connection: Connection) -> Owner | None:
        """Whose connections a new one is to end."""
        return None

    def _claim(self, connection: Connection) -> None:
        """On a new connection, once the name's earlier commits are finished."""

    def _takes_writes(self, connection: Connection) -> bool:
        return True

    def _prepare(self, work: Any) -> None:
        """Make the open transactions ready to commit."""

    def commit(self, work: Any, max_events: int, wait: float, keep: bool) -> list[Received]:
        """Commit everywhere. It may return the next events."""
        return self._session.commit(work, max_events, wait, keep)

    def finish(self) -> None:
        """Wait until the last commit has taken effect in the service."""

    def note_lack_of_room(self) -> None:
        """The service has refused a commit for that."""

    def may_block_others(self) -> bool:
        """While a commit waits: False if nobody is waiting for its locks."""
        return True

    def release_number(self) -> None:
        """After the session's rollback."""

    # ---- Connecting ----

    def connect(self) -> None:
        """Between transactions. Recovery comes first, so that handlers see every committed event's rows."""
        if self._connections or not self.has_databases:
            return
        self.broken = False
        with ExitStack() as on_error:
            opened = [on_error.enter_context(closing(self._open(each))) for each in self._connectors]
            for connection in opened:
                self._take_over(connection)
            on_error.pop_all()
        self._connections, self._dialects = opened, [connection.sql for connection in opened]

    def _open(self, connector: Connector) -> Connection:
        try:
            return connector.connect()
        except errors.DatabaseUnusable as error:  # it served before, so someone may be at work on it
            raise errors.DatabaseAway(str(error)) from None

    def _take_over(self, connection: Connection) -> None:
        self._fence(connection, self._predecessor(connection))
        for xid, why in self._recovery.finish_own(connection).failed.items():
            if Xid.parse(xid):  # the worker's row must keep that decision
                raise errors.DatabaseAway(f"cannot finish an earlier commit: {why}")
        self._claim(connection)
        with connection.transaction() as sql:
            sql.serve(self._owner)

    def _fence(self, connection: Connection, predecessor: Owner | None) -> None:
        """A frozen or cut-off predecessor holds its locks for as long as its connection lasts."""
        try:
            if predecessor:
                with connection.transaction() as sql:
                    sql.end_connections(predecessor)
        except errors.DatabaseAway as error:
            connection.ping()
            self._recovery.warn(f"cannot end a fenced worker's connection, which may hold locks: {error}")

    def disconnect(self) -> None:
        """Open work is rolled back; a prepared branch stays."""
        connections, self._connections, self._in_transaction = self._connections, [], False
        for connection in connections:
            connection.close()
        self._note_lasting_writes(connections)

    def close(self) -> None:
        self.disconnect()

    # ---- The handlers' transaction ----

    def begin(self) -> None:
        """Open the databases' transactions, unless they are open."""
        if self._in_transaction or not self.has_databases:
            return
        self._waiting = True
        try:
            self.connect()
            try:
                for connection in self._connections:
                    connection.lend(self._owner)
            except Exception as error:
                self.disconnect()
                if isinstance(error, errors.DatabaseUnusable):
                    raise
                raise errors.DatabaseAway(describe(error)) from None
        finally:
            self._waiting = False
        self._in_transaction, self.is_marked = True, False

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        with ExitStack() as stack:
            for connection in self._connections:
                stack.enter_context(connection.savepoint())
            yield

    def take_back(
        self, raised: BaseException | None, *, checkpoint: bool = False
    ) -> errors.RollbackOnly | None:
        """After a handler: why its work cannot commit, if it cannot. Raises Escaped."""
        found = None
        for connection in self._connections if self._in_transaction else ():
            try:
                connection.take_back(raised, checkpoint=checkpoint)
            except errors.RollbackOnly as error:
                found = found or error
        return found

    def mark(self) -> errors.RollbackOnly | None:
        """After a handler whose work is to be kept: set a savepoint, or say why that work cannot commit."""
        connections = self._connections
        try:
            for connection in connections:  # all of them first, while each can still return to its last mark
                connection.sql.check_constraints()
            self.is_marked = False
            self.is_marked = all(each.sql.mark() for each in connections)
        except Exception as error:
            failure = errors.RollbackOnly(f"{type(error).__name__}: {error}")
            failure.__cause__ = error
            return failure
        return None

    def return_to_mark(self) -> bool:
        """Undo the last handler's work. False if the transaction has to be rolled back whole."""
        return not self.has_databases or (
            self._in_transaction
            and self.is_marked
            and all(each.return_to_mark() for each in self._connections)
        )

    def prepare(self, work: Any) -> None:
        """The handlers are done. Raises RollbackOnly if what they did cannot commit."""
        if not self._in_transaction:
            return
        try:
            self._prepare(work)
            self._note_lasting_writes(self._connections)
        except (errors.DatabaseAway, errors.DatabaseUnusable):
            raise
        except Exception as error:  # a deferred constraint, for one
            raise errors.RollbackOnly(f"{type(error).__name__}: {error}") from error

    def rollback(self) -> None:
        """Raises Escaped if rows stay."""
        if self._in_transaction:
            self._in_transaction = False
            try:
                for connection in self._connections:
                    connection.rollback()
            except Exception:
                self.broken = connection.sql.has_server and not connection.was_closed
                self.disconnect()
            self._note_lasting_writes(self._connections)
        self.check_escape()

    def _note_lasting_writes(self, connections: list[Connection]) -> None:
        for connection in connections:
            if tables := connection.sql.lasting_writes():
                self._escape = errors.Escaped(_NO_ROLLBACK.format(tables), has_rows=True)

    def check_escape(self) -> None:
        """Raises Escaped if the last transaction wrote rows that no rollback can undo."""
        escape, self._escape = self._escape, None
        if escape:
            raise escape

    # ---- Telling an outage from a bad event ----

    def is_outage(self, error: BaseException | None) -> bool:
        """Whether a database, and not the event, is behind this exception or one that led to it.

        It rolls the open transaction back. Drivers share no error codes for a lost connection, so the test
        for that is whether the database still takes a write.
        """
        if isinstance(error, errors.DatabaseAway):
            return True
        chain = errors.chain(error)
        if any(dialect.is_overrun(each) for dialect in self._dialects for each in chain):
            return False
        self.rollback()
        if not all(map(self._takes_writes, self._connections)):
            self.broken = True
            self.disconnect()
        if any([dialect.adapt(chain) for dialect in self._dialects]):  # noqa: C419  (each must hear of it)
            return True
        return self.broken or any(dialect.is_passing(each) for dialect in self._dialects for each in chain)

    def is_conflict(self, error: BaseException) -> bool:
        return any(dialect.is_conflict(each) for dialect in self._dialects for each in errors.chain(error))

    def hangs(self) -> bool:
        """For another thread: whether the worker waits for a database that is not at work for its handler."""
        connections = self._connections
        if self._waiting or not connections:
            return self.has_databases
        return any(each.sql.may_be_waiting() for each in connections) and not self._probe.succeeds()

    def _is_at_work(self) -> bool:
        for connector, connection in zip(self._connectors, self._connections, strict=False):
            try:
                if connection.sql.may_be_waiting():
                    with closing(connector.connect()) as other, other.transaction():
                        if connection.sql.is_stalled(other.sql):
                            return False
            except errors.DatabaseAway:
                return False
            except Exception:  # a refusal is an answer too
                continue
        return True
