"""A node's or command's connection to a system that it does not lead: sees who leads, and tries to."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from eventservice.core.records import ServiceRecord
from eventservice.core.schema import SERVICE_KEY
from eventservice.errors import DAMAGE_CURE, CommandError, Damaged
from eventservice.store.format import FORMAT_KEY, check_format, unseal
from eventservice.store.postgres.database import (
    LOCK_SPACE,
    Connection,
    System,
    Unreachable,
    connect,
    find_system,
    promptly,
    reported,
)
from eventservice.store.postgres.lease import LEASE_SECONDS, LeaderLease, try_lock
from eventservice.store.postgres.migration import is_unmigrated
from eventservice.store.postgres.store import PostgresStore

_LOOK = """
select epoch, (select leader from pg_locks where locktype = 'advisory' and pid = holder and granted
               and classid = {space} and objid = {id})
from eventservice.systems where id = {id}
"""


class Leadership(NamedTuple):
    epoch: int
    leader: str | None  # None too while a command holds the lock, or a node that does not serve yet


def _standby_name(system: System) -> str:
    return f"es standby {system.id} "  # short, since PostgreSQL keeps only 63 bytes


def standbys(connection: Connection, system: System) -> list[str]:
    """The nodes that have lately asked for the lock."""
    prefix = _standby_name(system)
    found = connection.execute(
        """select application_name from pg_stat_activity
           where datname = current_database() and starts_with(application_name, %s)
           and state_change > now() - make_interval(secs => %s) order by 1""",
        [prefix, LEASE_SECONDS],
    )
    return [name.removeprefix(prefix) for (name,) in found]


class Candidate:
    """Once a method has raised Unreachable, or `take` has succeeded, only `close` is of use."""

    def __init__(self, url: str, system_name: str) -> None:
        self.connection = connect(url)
        self._url = url
        self._lease: LeaderLease | None = None
        with promptly(self.connection):
            self.system = find_system(self.connection, system_name)

    def stand_by_as(self, node: str) -> None:
        with promptly(self.connection):
            name = _standby_name(self.system) + node
            self.connection.execute("select set_config('application_name', %s, false)", [name])

    def look(self) -> Leadership:
        with promptly(self.connection):
            query = _LOOK.format(space=LOCK_SPACE, id=self.system.id)
            return Leadership(*self.connection.execute(query.encode()).fetchall()[0])

    def record(self) -> ServiceRecord | None:
        """None while the system is empty."""
        with promptly(self.connection):
            query = f"select key, value from {self.system.table} where key in (%s, %s)"
            rows: dict[bytes, bytes] = dict(
                self.connection.execute(query.encode(), [FORMAT_KEY, SERVICE_KEY])
            )
        if (row := rows.get(SERVICE_KEY)) is None:
            return None
        if check_format(rows.get(FORMAT_KEY, b"")) > 1:
            row = unseal(SERVICE_KEY, row)
        if not isinstance(row, Damaged):
            with suppress(ValueError, TypeError):
                return ServiceRecord.decode(row)
        raise CommandError(f"the store is damaged; {DAMAGE_CURE}")

    def has_older_format(self) -> bool:
        """Whether `take` would migrate the system."""
        with promptly(self.connection):
            return is_unmigrated(self.connection, self.system)

    def check_durable(self) -> None:
        """Unlike synchronous_commit, a connection cannot set this for itself."""
        with promptly(self.connection):
            if self.connection.execute("show fsync").fetchall() != [("on",)]:
                raise CommandError(
                    "the store's database has fsync off, so a power cut would lose committed events; "
                    "set fsync = on in its postgresql.conf"
                )

    def lock(self) -> bool:
        with promptly(self.connection):
            return try_lock(self.connection, self.system)

    def take(self, on_lost: Callable[[], None]) -> PostgresStore | None:
        """None if another process has the lock."""
        if not self.lock():
            return None
        with reported():
            lease = self._lease = LeaderLease(self._url, self.connection, self.system)
            store = PostgresStore(self._url, lease)
        lease.on_lost = on_lost
        if lease.ended:
            raise Unreachable("the database of ES_STORE went away; try again")
        return store

    def close(self) -> None:
        if self._lease:
            self._lease.resign()
        else:
            self.connection.close()
