"""Commands' requests to the leader. They pass through the database, so the service needs no port for them.

A request names the epoch that it is meant for, and is taken at most once.
"""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress

import psycopg

from eventservice.store.postgres.candidate import Candidate, Leadership, standbys
from eventservice.store.postgres.database import promptly, reported
from eventservice.store.postgres.lease import LeaderLease

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.002, 0.1

Answer = Callable[[bytes, Callable[[bytes], None]], None]  # gets a request, and a way to send replies

_ASK = """
with asked as (insert into eventservice.requests (system, epoch, request) values (%s, %s, %s) returning id)
select id, pg_notify(%s, '') from asked
"""
_COLLECT = """
with collected as (
    delete from eventservice.replies where (request, id) in (
        select request, id from eventservice.replies where request = %s order by id limit 16)
    returning id, reply)
select reply from collected order by id
"""
_WITHDRAW = "delete from eventservice.requests where id = %s returning taken"
_FORGET_ABANDONED = """
delete from eventservice.requests where system = %s and asker not in (select pid from pg_stat_activity)
"""
_TAKE = """
update eventservice.requests set taken = true where system = %s and epoch = %s and not taken
returning id, request
"""
_REPLY = """
insert into eventservice.replies (request, reply)
select id, %s from eventservice.requests where id = %s for key share
"""


class NotTaken(Exception):
    """The leader went before it had seen the request, which can be made again."""


def ask(candidate: Candidate, leadership: Leadership, request: bytes) -> Generator[bytes, None, None]:
    """The replies, which end only if the leader goes. Closing the iterator withdraws the request."""
    connection, system = candidate.connection, candidate.system
    with promptly(connection):
        number = connection.execute(_ASK, [system.id, leadership.epoch, request, system.channel]).fetchall()[
            0
        ][0]
    pause, awaited = FIRST_POLL_SECONDS, True
    try:
        while True:
            with promptly(connection):
                replies = connection.execute(_COLLECT, [number], binary=True).fetchall()
            yield from (reply for (reply,) in replies)
            if replies:
                pause = FIRST_POLL_SECONDS
            elif not awaited:
                break
            else:
                time.sleep(pause)
                pause = min(pause * 2, LAST_POLL_SECONDS)
                with promptly(connection):
                    stands = connection.execute("select from eventservice.requests where id = %s", [number])
                awaited = bool(stands.rowcount) and candidate.look() == leadership  # else collect once more
    finally:
        if not connection.closed:
            with promptly(connection):
                withdrawn = connection.execute(_WITHDRAW, [number]).fetchall()
    if withdrawn == [(False,)]:
        raise NotTaken


class RequestRelay:
    """The leader's side: takes requests from the database, and stores the replies."""

    def __init__(self, lease: LeaderLease) -> None:
        self._lease = lease
        with reported():
            self._connection = lease.connect()

    def open(self, node: str, answer: Answer) -> None:
        """Tell everybody that this node serves."""
        announce = "update eventservice.systems set leader = %s where id = %s and epoch = %s"
        with promptly(self._connection):
            self._connection.execute(announce, [node, self._lease.system.id, self._lease.epoch])
        threading.Thread(target=self._serve, args=[answer], name="requests", daemon=True).start()

    def standbys(self) -> list[str]:
        with reported():
            return standbys(self._connection, self._lease.system)

    def _serve(self, answer: Answer) -> None:
        lease, connection = self._lease, self._connection
        try:
            while lease.heartbeat.wait() and not lease.ended:
                lease.heartbeat.clear()
                connection.execute(_FORGET_ABANDONED, [lease.system.id])
                for taken in connection.execute(_TAKE, [lease.system.id, lease.epoch]).fetchall():
                    threading.Thread(target=self._answer, args=[answer, *taken], daemon=True).start()
        except (psycopg.Error, RuntimeError) as error:  # a leader that no command can reach must step down
            lease.lose(error)

    def _answer(self, answer: Answer, number: int, request: bytes) -> None:
        def send(reply: bytes) -> None:
            with suppress(psycopg.Error):
                if self._connection.execute(_REPLY, [reply, number]).rowcount:
                    return
            with suppress(psycopg.Error):  # or its command would wait for a reply that cannot be stored
                self._connection.execute(_WITHDRAW, [number])
            raise BrokenPipeError

        answer(request, send)
