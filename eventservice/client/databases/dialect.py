"""What differs between databases: how to guard a transaction, which errors pass, how to end a connection.

Rows that a handler committed by itself would be written again when its event is retried. So each dialect has
the database itself refuse a commit while a handler has the connection, whatever the driver.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from eventservice.client.databases.drivers import Driver

MARK = "eventservice_event"


class Owner(NamedTuple):
    """One holder of a session's name. It marks that worker's connections."""

    worker: str
    epoch: int

    def __str__(self) -> str:
        return f"eventservice {self.worker} {self.epoch}"


class State(Enum):
    """What a handler has left of its transaction."""

    OPEN = auto()
    ABORTED = auto()  # by an SQL error, or with its connection
    ROLLED_BACK = auto()
    COMMIT_REFUSED = auto()
    MAY_HAVE_COMMITTED = auto()  # the handler got past the guard


class Dialect(ABC):
    """On one connection."""

    table_options: ClassVar[str] = ""
    no_wait: ClassVar[str] = " for update nowait"
    has_server: ClassVar[bool] = True

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.connection = driver.connection
        self.rows, self.run = driver.rows, driver.run
        self.schema = ""  # with its dot; a handler may change the default one
        self.has_mark = False  # in the handlers' transaction
        self.was_rolled_back = False  # a handler has asked for that, and it was put off
        self.in_memory = False  # the database ends with this connection

    # ---- The connection ----

    @abstractmethod
    def set_up(self) -> None:
        """Turn autocommit off, and make commits durable. Raises DatabaseUnusable if they cannot be."""

    def serve(self, owner: Owner) -> None:  # noqa: B027
        """Get ready for handlers, and let `end_connections` find this connection."""

    def tear_down(self) -> None:  # noqa: B027
        """Undo what would be in the way of the connection's next user."""

    def end_connections(self, owner: Owner) -> None:  # noqa: B027
        """End the other connections of that owner, and so their locks."""

    # ---- The library's transactions ----

    def begin(self) -> None:  # noqa: B027
        """DB-API opens a transaction by itself."""

    def write(self, statement: str) -> int:
        """As `run`, and the transaction's commit is to be durable."""
        return self.run(statement)

    def confirm_commit(self) -> None:  # noqa: B027
        """Raises DatabaseAway if the commit that has just returned may yet be lost."""

    # ---- A handler's transaction ----

    @abstractmethod
    def begin_work(self, owner: Owner) -> None:
        """Begin a transaction that the handler cannot commit."""

    @abstractmethod
    def state(self, errors: Sequence[BaseException]) -> State:
        """After each handler, with what it raised. For an open transaction, it should cost no round trip."""

    def put_off_rollbacks(self) -> None:
        """Until `allow_rollbacks`, a handler's rollback() is only noted."""
        with suppress(AttributeError):  # a driver written in C
            self.connection.rollback = self._note_rollback

    def allow_rollbacks(self) -> None:
        getattr(self.connection, "__dict__", {}).pop("rollback", None)

    def _note_rollback(self) -> None:
        self.was_rolled_back = True

    def check_constraints(self) -> None:  # noqa: B027
        """Raises if those that are deferred would fail the commit."""

    def mark(self) -> bool:
        """Set the savepoint between two handlers, or move it. False if no other may follow this one."""
        if self.has_mark:
            self.run(f"release savepoint {MARK}")
        self.run(f"savepoint {MARK}")
        self.has_mark = True
        return True

    def return_to_mark(self) -> bool:
        """False if that has left some of the last handler's work."""
        self.run(f"rollback to savepoint {MARK}")
        return True

    @abstractmethod
    def end_work(self, update: str) -> int:
        """Run the update as the transaction's last statement. Raises if it cannot commit."""

    def release(self, *, commit: bool) -> None:  # noqa: B027
        """Lift the guard, if it is set. The driver's commit or rollback follows."""

    def commit(self, connection: Any) -> None:
        """`connection` may be a pool's or a tracer's wrapper around this one."""
        self.release(commit=True)
        connection.commit()

    def lasting_writes(self) -> str:
        """Before a commit or after a rollback: the tables that may have changed and cannot roll back."""
        return ""

    # ---- Outages ----

    @abstractmethod
    def is_passing(self, error: BaseException) -> bool:
        """Whether the same statements may succeed later, as after a deadlock."""

    def is_conflict(self, error: BaseException) -> bool:
        """Whether it comes from another transaction's locks or writes."""
        return False

    def is_overrun(self, error: BaseException) -> bool:
        """Whether the server ended the connection because the handler took too long."""
        return False

    def adapt(self, errors: Sequence[BaseException]) -> bool:
        """If the way in which the transaction began is to blame, begin the next one differently."""
        return False

    def may_be_waiting(self) -> bool:
        """For another thread: False if no statement is under way."""
        return self.has_server

    def may_block_others(self) -> bool:
        """False if nobody is waiting for a lock of this connection, or of a prepared transaction."""
        return True

    def is_stalled(self, other: "Dialect") -> bool:
        """Asks, on the other connection, whether the server is not at work on this one's statement."""
        return False
