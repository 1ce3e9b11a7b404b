"""The life of the ORB's connections: taking or refusing them, and noticing their end."""

import os
import resource
import socket
import threading
import time
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from queue import Empty, Queue

from omniORB import ConnectionInfo

from eventservice import log, wire
from eventservice.corba import replies, sockets, supplier_calls, threads
from eventservice.corba.addresses import check_connection
from eventservice.corba.refusals import refuse_requests
from eventservice.errors import Cause
from eventservice.orb import requests
from eventservice.service.callers import Callers, Networks, refusal

# A peer that vanishes without a word is noticed after two minutes.
KEEPALIVE_IDLE_SECONDS, KEEPALIVE_INTERVAL_SECONDS, KEEPALIVE_PROBES = 60, 10, 6
SILENT_SECONDS = 180  # for a connection that has sent nothing, or whose address -allow refuses
RESERVED_DESCRIPTORS = 64  # for commands, the log and the store
SPARE_DESCRIPTORS = 4
MAX_REFUSALS = 8  # connections that wait to be told; more are just closed
REFUSAL_SECONDS = 0.25
TICK_SECONDS = 1
LOOK_SECONDS, SHARED_SECONDS = 0.01, 5


class _Sharing(threading.local):
    """Java's ORBs and TAO make all their calls on one connection.

    Behind a blocked call, each would wait for the ORB's next look at that connection. So while such calls
    come, the ORB watches every connection all the time.
    """

    next_look = 0.0  # for this thread
    seen_at = 0.0  # for all

    def look(self, blocked: Container[str]) -> None:
        """On a call's thread, given the connections that have blocked calls."""
        self.next_look = time.monotonic() + LOOK_SECONDS
        if (request := requests.current_request()) and request.peer in blocked:
            _Sharing.seen_at = self.next_look
            requests.watch_all_connections(True)
            requests.watch_this_connection()

    def review(self) -> None:
        if time.monotonic() > self.seen_at + SHARED_SECONDS:
            requests.watch_all_connections(False)


sharing = _Sharing()


class Connections:
    def __init__(self, callers: Callers, allowed: Callable[[], Networks], hold: Callable[[], None]) -> None:
        """`hold` returns when a new connection may be served."""
        self._callers = callers
        self._allowed = allowed
        self._hold = hold
        self._port = 0
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._spares: list[int] = []
        self._refused: Queue[socket.socket] = Queue()
        self._exhausted = False
        self._keep_spares()

    def start(self) -> None:
        """Call this once the ORB listens."""
        for listener, _ in sockets.tcp_sockets():
            if listener.state == sockets.LISTENING and self._is_ours(listener):
                _keep_alive(listener)  # accepted sockets inherit it
        threading.Thread(target=self._run, name="connections", daemon=True).start()

    def on_event(self, event: int, peer: str) -> None:
        """The ORB calls this on the thread that met the event."""
        if event == ConnectionInfo.BIND:
            self._port = int(peer.rpartition(":")[2])
        elif event == ConnectionInfo.ACCEPTED_CONNECTION:
            self._hold()
            self._callers.connection_closed(peer)
            self._accepted(peer)
        elif event == ConnectionInfo.CONNECTED:
            check_connection(peer)
            self._connected(peer)
        elif event == ConnectionInfo.SEND_FAILED:
            replies.send_failed(peer)
        elif event == ConnectionInfo.RECV_FAILED:
            supplier_calls.receive_failed()
            replies.connection_failed(peer)  # first, since the failure may end the consumer's subscription
            self._callers.connection_failed(peer)
        elif event == ConnectionInfo.CLOSED:
            self._callers.connection_closed(peer)
            replies.connection_closed(peer)

    # ---- At the process's limits. Out of descriptors, the ORB's accept loop would spin in silence ----

    def _accepted(self, peer: str) -> None:
        free, short = self._first_free_descriptor()
        if short or not threads.has_headroom(threads.CONNECTION_HEADROOM):
            threads.report_shortage("descriptors" if short else "threads", "a connection was refused")
            _with_newest(peer, free, self._turn_away)
        elif not self._callers.is_allowed(peer, self._allowed()):
            _with_newest(peer, free, partial(self._keep_out, peer))

    def _connected(self, peer: str) -> None:
        free, short = self._first_free_descriptor()
        if short:
            threads.report_shortage("descriptors", "a call to a client was put off")
            _with_newest(peer, free, sockets.cut)
        else:
            _with_newest(peer, free, _keep_alive)

    def _first_free_descriptor(self) -> tuple[int, bool]:
        """Its number, and whether only the reserve is left."""
        limit = _descriptor_limit()
        try:
            os.close(free := os.dup(self._null))
        except OSError:
            return limit, True
        return free, self._exhausted or free >= limit - min(RESERVED_DESCRIPTORS, limit // 4)

    def _turn_away(self, connection: socket.socket) -> None:
        if self._refused.qsize() < MAX_REFUSALS:
            self._refused.put(self._take_from_orb(connection))
        else:
            sockets.cut(connection)

    def _keep_out(self, peer: str, connection: socket.socket) -> None:
        """The ORB's parser has faults, so it sees nothing from an address that -allow refuses."""

        def why() -> Cause | None:
            return None if self._callers.is_allowed(peer, self._allowed()) else refusal(peer).cause

        arguments = self._take_from_orb(connection), SILENT_SECONDS, why
        with suppress(RuntimeError):  # no thread, so it is just closed
            threading.Thread(target=refuse_requests, args=arguments, name="refused", daemon=True).start()

    def _take_from_orb(self, connection: socket.socket) -> socket.socket:
        """The ORB finds a dead descriptor in its place."""
        try:
            ours = connection.dup()
            os.dup2(self._null, connection.fileno(), inheritable=False)
        except OSError:
            sockets.cut(connection)
            raise
        return ours

    def _keep_spares(self) -> None:
        """Should even the reserve run out, as when the limit is lowered, these let us accept and refuse."""
        with suppress(OSError):
            while len(self._spares) < SPARE_DESCRIPTORS:
                self._spares.append(os.dup(self._null))
        self._exhausted = self._first_free_descriptor()[0] == _descriptor_limit()
        while self._exhausted and self._spares:
            os.close(self._spares.pop())

    # ---- On its own thread ----

    def _run(self) -> None:
        next_tick, next_sweep = 0.0, time.monotonic() + SILENT_SECONDS
        while True:
            try:
                with suppress(Empty):
                    refused = self._refused.get(timeout=TICK_SECONDS)
                    refuse_requests(refused, REFUSAL_SECONDS, lambda: Cause.OVERLOADED)
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + TICK_SECONDS
                    self._keep_spares()
                    threads.start_delayed_threads()
                    replies.forget_old()
                    wire.forget_old()
                    sharing.review()
                if now >= next_sweep:
                    next_sweep = now + SILENT_SECONDS
                    self._close_strangers()
            except OSError:  # out of descriptors, which the log has already
                pass
            except Exception:
                log.error("internal_error", trace=traceback.format_exc())

    def _close_strangers(self) -> None:
        """Clients' idle connections stay open, since closing one would look like the client's crash."""
        for connection, peer in sockets.tcp_sockets():
            info = connection.info
            is_silent = peer and info.silent_ms >= SILENT_SECONDS * 1000 and self._is_ours(connection)
            if is_silent and not (info.bytes_received and self._callers.is_allowed(peer, self._allowed())):
                sockets.cut(connection)

    def _is_ours(self, connection: socket.socket) -> bool:
        return bool(connection.getsockname()[1] == self._port)


def _descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _with_newest(peer: str, first_free: int, act: Callable[[socket.socket], None]) -> None:
    """Act on the connection just made. It got the lowest descriptor that was free, so that is close by."""
    nearby = range(first_free + 1, first_free + RESERVED_DESCRIPTORS)
    for descriptors in range(first_free - 1, 0, -1), nearby:
        for connection, its_peer in sockets.tcp_sockets(descriptors):
            if its_peer == peer:
                with suppress(OSError):
                    act(connection)
                return


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
    # Keep-alive rests while sent data waits for its acknowledgement.
    seconds = KEEPALIVE_IDLE_SECONDS + KEEPALIVE_INTERVAL_SECONDS * KEEPALIVE_PROBES
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
