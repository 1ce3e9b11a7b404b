"""Connections, and the tables that every system in a database shares."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import psycopg

from eventservice.database_url import connection_options
from eventservice.errors import CommandError

Connection = psycopg.Connection[tuple[Any, ...]]

MIN_SERVER_VERSION = 140000  # for idle_session_timeout
LOCK_SPACE = 0x45530001  # the first key of our advisory locks; the second is a system's id, or 0 for set-up
ANSWER_SECONDS = 5

_DEFAULTS = {
    "connect_timeout": "3",
    "target_session_attrs": "read-write",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
}

# Set for the session, so that no reload of the server's settings can weaken them.
_SESSION = """
select set_config('synchronous_commit', case current_setting('synchronous_commit')
         when 'remote_apply' then 'remote_apply' else 'on' end, false),
       set_config('default_transaction_isolation', 'read committed', false),
       set_config('client_min_messages', 'warning', false),
       set_config('statement_timeout', '0', false),
       set_config('lock_timeout', '0', false),
       set_config('idle_session_timeout', '0', false),
       set_config('idle_in_transaction_session_timeout', '60s', false),
       set_config('tcp_keepalives_idle', '10', false),
       set_config('tcp_keepalives_interval', '2', false),
       set_config('enable_seqscan', 'off', false),
       set_config('enable_bitmapscan', 'off', false),
       set_config('jit', 'off', false),
       set_config('plan_cache_mode', 'force_generic_plan', false)
"""

# Commands' requests are unlogged: they mean nothing after a crash, and need not wait for replication.
_SET_UP = """
create schema if not exists eventservice;
create table eventservice.systems (
    id integer generated always as identity primary key,
    name text not null unique,
    epoch bigint not null default 0,
    leader text,  -- null unless the holder of this epoch serves
    holder integer  -- the backend through which it holds the lock
);
create unlogged table eventservice.requests (
    id bigint generated always as identity primary key,
    system integer not null,
    epoch bigint not null,
    asker integer not null default pg_backend_pid(),
    request bytea not null,
    taken boolean not null default false
);
create unlogged table eventservice.replies (
    request bigint references eventservice.requests on delete cascade,
    id bigint generated always as identity,
    reply bytea not null,
    primary key (request, id)
)
"""

# A queue deletes rows all the time, so vacuum starts at a fixed number of dead rows, whatever the backlog.
_ROWS = """
create table {table} (key bytea primary key, value bytea not null)
with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 50000, vacuum_truncate = off);
alter table {table} alter value set storage external
"""


class Unreachable(CommandError):
    """The database may come back."""


def one_line(reason: object) -> str:
    return " ".join(str(reason).split()[:60])


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        cause = one_line(error.diag.message_primary or error)
        raise Unreachable(
            f"cannot use the database: {cause}; check that it runs, its URL (ES_STORE) and the user's rights"
        ) from None


def socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def cut(sock: socket.socket) -> None:
    """Shut the socket down, which wakes any thread that waits for the server."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


@contextmanager
def promptly(connection: Connection) -> Iterator[None]:
    """Limit the block to ANSWER_SECONDS. libpq itself would wait for ever on a frozen server."""
    with reported(), socket_of(connection) as sock:
        timer = threading.Timer(ANSWER_SECONDS, cut, [sock])
        timer.daemon = True
        due = time.monotonic() + ANSWER_SECONDS
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if time.monotonic() < due:
                raise
            raise psycopg.OperationalError(f"no answer within {ANSWER_SECONDS} s") from None
        finally:
            timer.cancel()
            timer.join()


def connect(url: str, *, beside: Connection | None = None) -> Connection:
    """An autocommit connection that never commits asynchronously. `beside` one, it is to the same server."""
    try:
        options: dict[str, Any] = _DEFAULTS | connection_options(url) | {"client_encoding": "UTF8"}
    except ValueError as error:
        raise CommandError(f"cannot use the store's database: {error}") from None
    with reported():
        if beside:
            options |= {"host": beside.info.host, "hostaddr": beside.info.hostaddr, "port": beside.info.port}
        connection = psycopg.connect(autocommit=True, **options)
    if connection.info.server_version < MIN_SERVER_VERSION:
        connection.close()
        raise CommandError("the store's database is too old; use PostgreSQL 14 or later")
    with promptly(connection):
        connection.execute(_SESSION)
    return connection


@dataclass(frozen=True)
class System:
    """One -M system's place in the database."""

    id: int

    @property
    def table(self) -> str:
        return f"eventservice.rows_{self.id}"

    @property
    def channel(self) -> str:
        """For NOTIFY, when a command has a request."""
        return f"eventservice_{self.id}"


def find_system(connection: Connection, name: str) -> System:
    """Makes it, and the shared tables, at first use."""
    try:
        connection.execute("select %s::text", [name])
    except psycopg.errors.UntranslatableCharacter:  # the database's encoding cannot hold it
        name = quote(name)
    query = "select id from eventservice.systems where name = %s"
    with suppress(psycopg.errors.UndefinedTable):
        if row := connection.execute(query, [name]).fetchone():
            return System(row[0])
    with connection.transaction():
        connection.execute("select pg_advisory_xact_lock(%s, 0)", [LOCK_SPACE])
        # Unlike to_regclass, this sees what another node has made since the transaction began.
        tables = "select from pg_tables where schemaname = 'eventservice' and tablename = 'systems'"
        if not connection.execute(tables).rowcount:
            connection.execute(_SET_UP)
        if row := connection.execute(query, [name]).fetchone():
            return System(row[0])
        made = connection.execute("insert into eventservice.systems (name) values (%s) returning id", [name])
        system = System(made.fetchall()[0][0])
        connection.execute(_ROWS.format(table=system.table).encode())
        return system


def drop_system(url: str, name: str) -> None:
    with reported(), connect(url) as connection:
        system = find_system(connection, name)
        with connection.transaction():
            connection.execute(f"drop table {system.table}".encode())
            connection.execute("delete from eventservice.requests where system = %s", [system.id])
            connection.execute("delete from eventservice.systems where id = %s", [system.id])
