"""Answering requests with an exception, on a connection that the ORB is not to see."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from eventservice.errors import Cause

MAX_KEPT = 1 << 16  # bytes of a message; its request id comes early

_REQUEST, _REPLY, _LOCATE_REQUEST, _LOCATE_REPLY, _CLOSE = 0, 1, 3, 4, 5  # GIOP's message types
_OBJECT_HERE, _SYSTEM_EXCEPTION, _COMPLETED_NO = 1, 2, 1


def refuse_requests(connection: socket.socket, seconds: float, why: Callable[[], Cause | None]) -> None:
    """Until the peer is silent for `seconds`, or `why` has no cause. Then close, so that it may try anew."""
    connection.settimeout(seconds)
    with connection, suppress(OSError, struct.error), connection.makefile("rb") as incoming:
        minor = 0
        with suppress(TimeoutError):
            while True:
                magic, _major, minor, flags, kind, size = struct.unpack("4s4B4s", incoming.read(12))
                if magic != b"GIOP" or minor > 2 or kind == _CLOSE:
                    return
                order = "<" if flags & 1 else ">"
                body = _read_start(incoming, struct.unpack(order + "I", size)[0])
                if kind == _LOCATE_REQUEST:  # a request follows, whose reply can name the cause
                    here = body[:4] + struct.pack(order + "I", _OBJECT_HERE)
                    connection.sendall(_message(minor, order, _LOCATE_REPLY, here))
                elif kind == _REQUEST:
                    if not (cause := why()):
                        break
                    connection.sendall(_message(minor, order, _REPLY, _exception(minor, order, body, cause)))
                    if cause is Cause.OVERLOADED:  # its descriptor is needed
                        break
        connection.sendall(_message(minor, ">", _CLOSE, b""))


def _read_start(incoming: BinaryIO, size: int) -> bytes:
    """The start of a message's body. The rest is skipped."""
    start = incoming.read(min(size, MAX_KEPT))
    size -= len(start)
    while size and (skipped := incoming.read(min(size, MAX_KEPT))):
        size -= len(skipped)
    return start


def _exception(minor: int, order: str, request: bytes, cause: Cause) -> bytes:
    word, at = struct.Struct(order + "I"), 0
    if minor < 2:  # service contexts come before the request's id
        at = 4
        for _ in range(word.unpack_from(request)[0]):
            at += 8 + _padded(word.unpack_from(request, at + 4)[0])
    (request_id,) = word.unpack_from(request, at)
    header = (0, request_id, _SYSTEM_EXCEPTION) if minor < 2 else (request_id, _SYSTEM_EXCEPTION, 0)
    name = f"IDL:omg.org/CORBA/{cause.exception}:1.0\0".encode()
    return struct.pack(
        f"{order}4I{_padded(len(name))}s2I", *header, len(name), name, cause.minor, _COMPLETED_NO
    )


def _padded(size: int) -> int:
    return size + -size % 4


def _message(minor: int, order: str, kind: int, body: bytes) -> bytes:
    return struct.pack(order + "4s4BI", b"GIOP", 1, minor, order == "<", kind, len(body)) + body
