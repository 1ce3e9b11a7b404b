"""Calls over the state folder's Unix socket: a line of JSON each way.

A request is [method, arguments], and for a change [method, arguments, operator].
A call with an `emit` argument gets a line for each thing emitted, before the line with its result.
"""

import json
import os
import socket
import struct
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from eventservice import log
from eventservice.admin import operators
from eventservice.admin.operators import Call as Call
from eventservice.errors import CommandError, UsageError
from eventservice.home import Home
from eventservice.ownership import give_to_owner

SOCKET_NAME = "admin.sock"
WAIT_SECONDS = 60  # for a store that another process holds
POLL_SECONDS = 0.02
SEND_TIMEOUT_SECONDS = 300  # a suspended command must not keep a snapshot of the store open for ever

_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@contextmanager
def _socket_path(home: Home) -> Iterator[str]:
    """A socket's path may be only 107 bytes, and the state folder's any length."""
    folder = os.open(home.path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)


class ServiceGone(CommandError):
    """The call may have been carried out, wholly or in part."""


class _CallerGone(Exception):
    pass


def answer(call: Call, request: bytes, send_line: Callable[[bytes], object], peer_user: str = "") -> None:
    """`send_line` raises OSError once the caller has gone. `peer_user` overrides the user in the request."""

    def send(reply: dict[str, Any]) -> None:
        try:
            send_line(json.dumps(reply).encode() + b"\n")
        except OSError:
            raise _CallerGone from None

    with suppress(_CallerGone):
        try:
            method, arguments, *claimed = json.loads(request)
            operator = {"user": "unknown"} | (claimed[0] if claimed else {})
            operators.requester.set(operator | {"user": peer_user or operator["user"]})
            if "emit" in arguments:
                arguments["emit"] = lambda item: send({"item": item})
            send({"result": operators.logged_call(call, method, arguments)})
        except _CallerGone:
            raise
        except CommandError as error:
            send({"error": str(error), "usage": isinstance(error, UsageError)})
        except Exception as error:
            log.error("internal_error", trace=traceback.format_exc())
            send({"error": f"the service failed with {error!r}; its log has the details"})


def request_for(method: str, arguments: dict[str, Any]) -> bytes:
    request = [method, arguments | {"emit": True} if "emit" in arguments else arguments]
    if operators.is_change(method, arguments):
        request.append(operators.current_operator())
    return json.dumps(request).encode() + b"\n"


def result_of(receive_line: Callable[[], bytes], arguments: dict[str, Any], callee: str) -> Any:
    while (line := receive_line()).endswith(b"\n"):
        reply = json.loads(line)
        if "error" in reply:
            raise (UsageError if reply.get("usage") else CommandError)(reply["error"])
        if "result" in reply:
            return reply["result"]
        arguments["emit"](reply["item"])
    raise ServiceGone(f"{callee} went away before it answered; try again")


def serve(home: Home, call: Call) -> None:
    listener = socket.socket(socket.AF_UNIX)
    with _socket_path(home) as path:
        with suppress(FileNotFoundError):
            os.unlink(path)
        listener.bind(path)
    give_to_owner(home.path / SOCKET_NAME)
    listener.listen(128)

    def serve_connection(connection: socket.socket) -> None:
        def send_line(line: bytes) -> None:
            try:
                connection.settimeout(SEND_TIMEOUT_SECONDS)
                connection.sendall(line)
                connection.settimeout(None)
            except OSError:
                connection.shutdown(socket.SHUT_RDWR)  # or a suspended command would hang when it resumes
                raise

        with suppress(OSError), connection, connection.makefile("rb") as requests:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
            user = operators.user_name(_PEER_CREDENTIALS.unpack(credentials)[1])
            for request in requests:
                if request.endswith(b"\n"):  # a partial line means that the command died
                    answer(call, request, send_line, user)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=serve_connection, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads: keep the socket alive
                time.sleep(0.1)

    threading.Thread(target=accept, name="admin", daemon=True).start()


class Connection:
    def __init__(self, home: Home, timeout: float | None = None) -> None:
        """Raises OSError if no service listens."""
        self._home = home
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with _socket_path(home) as path:
                self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._socket.settimeout(timeout)
        self._replies = self._socket.makefile("rb")

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        with suppress(ConnectionError):
            self._socket.sendall(request_for(method, arguments))
        return result_of(self._receive_line, arguments, f"the service in {self._home.path}")

    def _receive_line(self) -> bytes:
        with suppress(ConnectionError):
            return self._replies.readline()
        return b""

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
