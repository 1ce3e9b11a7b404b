"""Bringing a system's rows to the current format, in one transaction that a kill simply undoes."""

from eventservice import log
from eventservice.errors import CommandError
from eventservice.store.format import FORMAT_KEY, FORMAT_VALUE, FORMAT_VERSION, check_format, checksum
from eventservice.store.postgres.database import Connection, System

PAGE_ROWS = 5000

_FENCE = "select from eventservice.systems where id = %s and epoch = %s for share"
_READ = "select key, value from {table} where key > %b order by key limit {limit}"
_ADD_CHECKSUMS = """
update {table} set value = value || sums.checksum
from unnest(%b::bytea[], %b::bytea[]) as sums (row_key, checksum) where key = sums.row_key
"""
_SET_FORMAT = "insert into {table} values (%b, %b) on conflict (key) do update set value = excluded.value"


def stored_format(connection: Connection, system: System) -> int | None:
    """None if the system has no rows."""
    query = f"select (select value from {system.table} where key = %b), exists (select from {system.table})"
    version, has_rows = connection.execute(query.encode(), [FORMAT_KEY], binary=True).fetchall()[0]
    return check_format(version or b"") if has_rows else None


def set_format(connection: Connection, system: System) -> None:
    connection.execute(_SET_FORMAT.format(table=system.table).encode(), [FORMAT_KEY, FORMAT_VALUE])


def migrate(connection: Connection, system: System, epoch: int) -> None:
    with connection.transaction():
        if not connection.execute(_FENCE, [system.id, epoch]).rowcount:
            raise CommandError("another node has taken over; try again")
        if (version := stored_format(connection, system)) == FORMAT_VERSION:
            return
        read = _READ.format(table=system.table, limit=PAGE_ROWS).encode()
        after, cursor = b"", connection.cursor(binary=True)
        while sums := {key: checksum(key, value) for key, value in cursor.stream(read, [after])}:
            update = _ADD_CHECKSUMS.format(table=system.table).encode()
            connection.execute(update, [list(sums), list(sums.values())])
            after = max(sums)
        set_format(connection, system)
    if version:
        log.info("store_migrated", format=FORMAT_VERSION)
