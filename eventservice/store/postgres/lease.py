"""The leader's lease: taking the system's lock, renewing it, and noticing its loss."""

import threading
import time
from collections.abc import Callable

import psycopg

from eventservice import log
from eventservice.store.postgres.database import (
    LOCK_SPACE,
    Connection,
    System,
    connect,
    cut,
    one_line,
    socket_of,
)

# PostgreSQL ends the lock's session when it has been silent this long, which frees the lock of a leader
# that is frozen or cut off. The leader gives up by the same time.
LEASE_SECONDS = 8
HEARTBEAT_SECONDS = 1
WATCH_SECONDS = 0.25
MAX_WRITE_SECONDS = 60  # as when a synchronous standby has gone


def try_lock(connection: Connection, system: System) -> bool:
    """With the lock, the connection must never again be silent for LEASE_SECONDS."""
    query = """select case when pg_try_advisory_lock(%s, %s)
               then set_config('idle_session_timeout', %s, false) end"""
    return bool(connection.execute(query, [LOCK_SPACE, system.id, f"{LEASE_SECONDS}s"]).fetchall()[0][0])


def _writer_name(system: System) -> str:
    return f"eventservice writer {system.id}"


def raise_epoch(locked: Connection, system: System) -> int:
    """No write of a former leader commits after this."""
    # One that is frozen in mid-write could otherwise hold the epoch's row for ever.
    locked.execute(
        """select pg_terminate_backend(pid) from pg_stat_activity
           where application_name = %s and datname = current_database() and usename = current_user""",
        [_writer_name(system)],
    )
    raised = locked.execute(
        """update eventservice.systems set epoch = epoch + 1, leader = null, holder = pg_backend_pid()
           where id = %s returning epoch""",
        [system.id],
    )
    return int(raised.fetchall()[0][0])


class LeaderLease:
    def __init__(self, url: str, locked: Connection, system: System) -> None:
        """Take over, on a connection that holds the lock."""
        self.system = system
        self.valid_until = time.monotonic() + LEASE_SECONDS
        self.writing_since: float | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self.heartbeat = threading.Event()  # set at each beat; a NOTIFY brings one forward
        self.ended = False
        self._url = url
        self._locked = locked
        self._ending = threading.Lock()
        self._sockets = [socket_of(locked)]
        threading.Thread(target=self._watch, name="lease", daemon=True).start()
        try:
            self.epoch = raise_epoch(locked, system)
            locked.execute(f"set application_name = 'eventservice lock'; listen {system.channel}".encode())
        except psycopg.Error:
            self.resign()
            raise
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def connect(self) -> Connection:
        """Another connection, which ends with the lease."""
        connection = connect(self._url, beside=self._locked)
        with self._ending:
            if self.ended:
                connection.close()
            self._sockets.append(socket_of(connection))
        connection.execute("select set_config('application_name', %s, false)", [_writer_name(self.system)])
        return connection

    def lose(self, reason: object) -> None:
        if self._end():
            log.error("store_lost", error=one_line(reason))  # first, or the process may be replaced before it
            self._hang_up()
            self.on_lost()

    def resign(self) -> None:
        if self._end():
            self._hang_up()

    def _end(self) -> bool:
        """False if the lease had ended already."""
        with self._ending:
            if self.ended:
                return False
            self.ended, self.valid_until = True, 0
            return True

    def _hang_up(self) -> None:
        for sock in self._sockets:
            with sock:
                cut(sock)
        self.heartbeat.set()

    def _beat(self) -> None:
        try:
            while not self.ended:
                asked_at = time.monotonic()
                self._locked.execute("select")
                with self._ending:
                    if not self.ended:
                        self.valid_until = asked_at + LEASE_SECONDS
                self.heartbeat.set()
                list(self._locked.notifies(timeout=HEARTBEAT_SECONDS, stop_after=1))
        except (psycopg.Error, OSError) as error:
            self.lose(error)
        finally:
            self._locked.close()

    def _watch(self) -> None:
        while not self.ended:
            now = time.monotonic()
            if now > self.valid_until:
                self.lose(f"the database has not been heard from for {LEASE_SECONDS} s")
            elif now - (self.writing_since or now) > MAX_WRITE_SECONDS:
                self.lose(f"a write has taken {MAX_WRITE_SECONDS} s")
            time.sleep(WATCH_SECONDS)
