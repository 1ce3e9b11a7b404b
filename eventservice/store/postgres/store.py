"""The rows of one system, for its leader. Each call is one statement, and so one round trip."""

import heapq
import struct
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing

import psycopg
from psycopg import pq

from eventservice import log
from eventservice.core.schema import UNMIGRATED_KEY
from eventservice.errors import Cause, Refused
from eventservice.store.format import FORMAT_KEY, FORMAT_VERSION, seal, unseal
from eventservice.store.postgres.database import Connection, System, connect, one_line, reported
from eventservice.store.postgres.lease import LeaderLease
from eventservice.store.postgres.migration import migrate, stored_format

BYTEA, BYTEA_ARRAY = 17, 1001
DISK_FULL, IO_ERROR = b"53100", b"58030"

# FOR SHARE makes a new leader's epoch wait for this write, or this write see that epoch.
_WRITE = """
with ours as (select from eventservice.systems where id = {id} and epoch = {epoch} for share),
deleted as (delete from {table} where key = any($1) and exists (select from ours)),
stored as (
    insert into {table} select * from unnest($2, $3) where exists (select from ours)
    on conflict (key) do update set value = excluded.value
)
select from ours
"""
_GET = "select key, value from {table} where key = any($1)"
_SCAN = (
    "select key, value from {table} where key >= $1 and key < $2 and key <> '{format}' order by key limit $3"
)
_SIZE = "select ''::bytea, int8send(pg_total_relation_size('{table}'))"
_CLOCK = "select ''::bytea, int8send((extract(epoch from clock_timestamp()) * 1e6)::int8)"

_length = struct.Struct(">i").pack


def _array(items: Collection[bytes]) -> bytes:
    """A bytea[] in PostgreSQL's binary form. psycopg's general adapter would cost more than the write."""
    head = struct.pack(">5i", 1, 0, BYTEA, len(items), 1)
    return head + b"".join([_length(len(item)) + item for item in items])


class _Statements:
    """Prepared statements on one connection, straight through libpq, which lets go of the GIL just once."""

    def __init__(self, connection: Connection, statements: dict[bytes, tuple[str, list[int]]]) -> None:
        self.connection = connection
        self._lock = threading.Lock()
        for name, (text, types) in statements.items():
            result = connection.pgconn.prepare(name, text.encode(), types)
            if result.status != pq.ExecStatus.COMMAND_OK:
                raise psycopg.errors.error_from_result(result)

    def run(self, name: bytes, *arguments: bytes) -> pq.abc.PGresult:
        with self._lock:
            return self.connection.pgconn.exec_prepared(
                name, arguments, [1] * len(arguments), result_format=1
            )

    def close(self) -> None:
        with self._lock:
            self.connection.close()


class PostgresStore:
    def __init__(self, url: str, lease: LeaderLease) -> None:
        self.lease = lease
        self._url = url
        names = {"table": lease.system.table, "id": lease.system.id, "epoch": lease.epoch}
        names["format"] = FORMAT_KEY.decode()
        ranged = [BYTEA, BYTEA, psycopg.postgres.types["int8"].oid]
        self._writer = _Statements(lease.connect(), {b"write": (_WRITE.format(**names), [BYTEA_ARRAY] * 3)})
        self._reader = _Statements(
            lease.connect(),
            {
                b"get": (_GET.format(**names), [BYTEA_ARRAY]),
                b"scan": (_SCAN.format(**names), ranged),
                b"clock": (_CLOCK, []),
                b"size": (_SIZE.format(**names), []),
            },
        )
        self._writer.connection.add_notice_handler(self._check_notice)
        migrate(self._writer.connection, lease.system, lease.epoch)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found = dict(self._read(b"get", _array(keys)))
        return [unseal(key, found[key]) if key in found else None for key in keys]

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        return [(key, unseal(key, row)) for key, row in self._read(b"scan", start, stop, limit.to_bytes(8))]

    def set_aside(self, size: int) -> None:
        """PostgreSQL has no way to reserve disk space."""

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        lease = self.lease
        if time.monotonic() > lease.valid_until:
            raise self._lose(Cause.STORE_UNAVAILABLE, "the lease has run out")
        stored = {key: seal(key, value) for key, value in rows.items() if value is not None}
        deleted = [key for key, value in rows.items() if value is None]
        lease.writing_since = time.monotonic()
        try:
            result = self._writer.run(b"write", _array(deleted), _array(stored), _array(stored.values()))
        except psycopg.Error as error:
            raise self._lose(Cause.OUTCOME_UNKNOWN, error) from None
        finally:
            lease.writing_since = None

        if result.status != pq.ExecStatus.TUPLES_OK:
            # Only a plain ERROR says that nothing was committed; a FATAL may come after the commit.
            surely = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"ERROR"
            state = result.error_field(pq.DiagnosticField.SQLSTATE)
            if surely and state == IO_ERROR:
                log.error("write_failed", error=one_line(result.get_error_message()))
                raise Refused(Cause.WRITE_FAILED)
            if surely and state == DISK_FULL:
                log.error("disk_full", error=one_line(result.get_error_message()))
                raise Refused(Cause.DISK_FULL)
            raise self._lose(
                Cause.STORE_UNAVAILABLE if surely else Cause.OUTCOME_UNKNOWN, result.get_error_message()
            )
        if not result.ntuples:
            raise self._lose(Cause.STORE_UNAVAILABLE, "another node has taken over")
        if lease.ended:
            raise Refused(Cause.OUTCOME_UNKNOWN)

    def snapshot(self) -> Iterator[tuple[bytes, bytes]]:
        return snapshot(self._url, self.lease.system)

    def erase_deleted_soon(self) -> None:
        """The files are the database's own, and only its operator can rewrite them all."""

    def check_files(self) -> list[str]:
        return []  # they are the database's own

    def clock(self) -> dict[str, float]:
        return {"database": int.from_bytes(self._read(b"clock")[0][1]) / 1e6}

    def disk_bytes(self) -> int:
        return int.from_bytes(self._read(b"size")[0][1])

    def close(self) -> None:
        self.lease.resign()
        self._writer.close()
        self._reader.close()

    def _read(self, statement: bytes, *arguments: bytes) -> list[tuple[bytes, bytes]]:
        try:
            result = self._reader.run(statement, *arguments)
        except psycopg.Error as error:
            raise self._lose(Cause.STORE_UNAVAILABLE, error) from None
        if result.status != pq.ExecStatus.TUPLES_OK:
            raise self._lose(Cause.STORE_UNAVAILABLE, result.get_error_message())
        value = result.get_value
        return [(value(row, 0) or b"", value(row, 1) or b"") for row in range(result.ntuples)]

    def _check_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A cancelled wait for the synchronous standby is reported as success, with only this warning.
        if notice.source_function == "SyncRepWaitForLSN":
            self.lease.lose(notice.message_primary)

    def _lose(self, cause: Cause, reason: object) -> Refused:
        self.lease.lose(reason)
        return Refused(cause)


def snapshot(url: str, system: System) -> Iterator[tuple[bytes, bytes]]:
    """Every row as of one moment. Needs no lease, and so leaves migration to whoever opens the copy."""
    with reported(), closing(connect(url)) as connection, connection.cursor(binary=True) as cursor:
        connection.execute("begin isolation level repeatable read read only")
        version = stored_format(connection, system) or FORMAT_VERSION
        connection.execute("set local idle_in_transaction_session_timeout = 0")  # the reader may be slow
        stored = cursor.stream(f"select key, value from {system.table} order by key".encode())
        rows = (
            (key, unseal(key, value) if version > 1 else value) for key, value in stored if key != FORMAT_KEY
        )
        yield from heapq.merge(rows, [(UNMIGRATED_KEY, b"")] if version < FORMAT_VERSION else [])
