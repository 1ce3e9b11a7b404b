"""Giving an older system checksums and the current format version, in one transaction that a kill undoes."""

from eventservice.core.schema import UNMIGRATED_KEY
from eventservice.errors import CommandError
from eventservice.store.format import FORMAT_KEY, FORMAT_VALUE, FORMAT_VERSION, check_format, checksum, seal
from eventservice.store.postgres.database import Connection, System

PAGE_ROWS = 5000

_FENCE = "select from eventservice.systems where id = %s and epoch = %s for share"
_READ = "select key, value from {table} where key > %b order by key limit {limit}"
_ADD_CHECKSUMS = """
update {table} set value = value || sums.checksum
from unnest(%b::bytea[], %b::bytea[]) as sums (row_key, checksum) where key = sums.row_key
"""
_PUT = "insert into {table} values (%b, %b) on conflict (key) do update set value = excluded.value"


def stored_format(connection: Connection, system: System) -> int | None:
    """None if the system has no rows."""
    query = f"select (select value from {system.table} where key = %b), exists (select from {system.table})"
    version, has_rows = connection.execute(query.encode(), [FORMAT_KEY], binary=True).fetchall()[0]
    return check_format(version or b"") if has_rows else None


def set_format(connection: Connection, system: System) -> None:
    connection.execute(_PUT.format(table=system.table).encode(), [FORMAT_KEY, FORMAT_VALUE])


def migrate(connection: Connection, system: System, epoch: int) -> None:
    with connection.transaction():
        if not connection.execute(_FENCE, [system.id, epoch]).rowcount:
            raise CommandError("another node has taken over; try again")
        if (version := stored_format(connection, system)) == FORMAT_VERSION:
            return
        if version == 1:
            _add_checksums(connection, system)
        if version:
            mark = [UNMIGRATED_KEY, seal(UNMIGRATED_KEY, b"")]
            connection.execute(_PUT.format(table=system.table).encode(), mark)
        set_format(connection, system)


def _add_checksums(connection: Connection, system: System) -> None:
    read = _READ.format(table=system.table, limit=PAGE_ROWS).encode()
    after, cursor = b"", connection.cursor(binary=True)
    while sums := {key: checksum(key, value) for key, value in cursor.stream(read, [after])}:
        update = _ADD_CHECKSUMS.format(table=system.table).encode()
        connection.execute(update, [list(sums), list(sums.values())])
        after = max(sums)


def is_unmigrated(connection: Connection, system: System) -> bool:
    if (stored_format(connection, system) or FORMAT_VERSION) < FORMAT_VERSION:
        return True
    query = f"select from {system.table} where key = %b"
    return bool(connection.execute(query.encode(), [UNMIGRATED_KEY]).rowcount)
