"""The ORB's sockets, which it does not expose: finding them, and asking the kernel about them."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from eventservice.core.settings import join_address

ESTABLISHED, CLOSED, CLOSE_WAIT, LISTENING = 1, 7, 8, 10  # Linux's TCP states

_getsockopt = ctypes.PyDLL(None).getsockopt  # keeps the GIL: letting it go would cost a context switch
_TCP_INFO = struct.Struct("=B23xI24xI72xQ8xI52xQQ")
_STATE_AND_RECEIVED = struct.Struct("=B127xQ")
_InfoBuffer = ctypes.c_char * _TCP_INFO.size
_Length = ctypes.c_uint * 1


class TcpInfo(NamedTuple):
    state: int  # 0 if the descriptor is no TCP socket
    segments_unacknowledged: int
    silent_ms: int
    bytes_received: int
    bytes_unsent: int
    bytes_sent: int
    bytes_sent_again: int

    @property
    def bytes_written(self) -> int:
        return self.bytes_unsent + self.bytes_sent - self.bytes_sent_again


def _option(descriptor: int, level: int, name: int) -> ctypes.Array[ctypes.c_char]:
    value = _InfoBuffer()
    _getsockopt(descriptor, level, name, value, _Length(_TCP_INFO.size))
    return value


def tcp_state(descriptor: int) -> int:
    return state_and_bytes_received(descriptor)[0]


def state_and_bytes_received(descriptor: int) -> tuple[int, int]:
    return _STATE_AND_RECEIVED.unpack_from(_option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO))


def tcp_info(descriptor: int) -> TcpInfo:
    return TcpInfo(*_TCP_INFO.unpack_from(_option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO)))


def was_closed_then_reset(descriptor: int) -> bool:
    """That is how a peer's kernel says that the peer closed without reading all that we sent."""
    (error,) = struct.unpack_from("i", _option(descriptor, socket.SOL_SOCKET, socket.SO_ERROR))
    return bool(error == errno.EPIPE)


def tcp_sockets(descriptors: Iterable[int] | None = None) -> Iterator[tuple[socket.socket, str]]:
    """Among these, or all. Each comes with its peer's HOST:PORT, if any, and is lent until the next."""
    for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptors is None else descriptors:
        if not tcp_state(descriptor):
            continue
        try:
            borrowed = socket.socket(fileno=descriptor)
        except OSError:  # closed meanwhile
            continue
        try:
            peer = ""
            with suppress(OSError):
                peer = join_address(*borrowed.getpeername()[:2])
            yield borrowed, peer
        finally:
            borrowed.detach()


def cut(connection: socket.socket) -> None:
    """The ORB then sees the connection fail, and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
