"""The ORB's sockets, which it does not expose: finding them, and asking the kernel about them."""

import errno
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from eventservice.network import join_address

ESTABLISHED, CLOSED, CLOSE_WAIT, LISTENING = 1, 7, 8, 10  # Linux's TCP states

_TCP_INFO = struct.Struct("=B23xI24xI72xQ8xI52xQQ")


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


class Borrowed(socket.socket):
    """A descriptor that stays the ORB's. Make it with `fileno=`."""

    __slots__ = ()

    def __del__(self) -> None:
        self.detach()

    def dup(self) -> socket.socket:  # type: ignore[override]
        """Unlike this one, the copy closes its descriptor."""
        return socket.socket(fileno=os.dup(self.fileno()))

    def sample(self) -> bytes:
        """The kernel's figures, not yet parsed. The first byte is the state."""
        try:
            return self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # closed, or not TCP
            return bytes(_TCP_INFO.size)

    @property
    def state(self) -> int:
        return self.sample()[0]

    @property
    def info(self) -> TcpInfo:
        return parse(self.sample())

    def was_closed_then_reset(self) -> bool:
        """That is how a peer's kernel says that the peer closed without reading all that we sent."""
        with suppress(OSError):
            return self.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.EPIPE
        return False


def parse(sample: bytes) -> TcpInfo:
    return TcpInfo(*_TCP_INFO.unpack(sample.ljust(_TCP_INFO.size, b"\0")))  # an old kernel's is shorter


def tcp_sockets(descriptors: Iterable[int] | None = None) -> Iterator[tuple[Borrowed, str]]:
    """Among these, or all. Each comes with its peer's HOST:PORT, if any."""
    for descriptor in map(int, os.listdir("/proc/self/fd")) if descriptors is None else descriptors:
        try:
            borrowed = Borrowed(fileno=descriptor)
        except OSError:  # closed, or no socket
            continue
        if borrowed.state:
            peer = ""
            with suppress(OSError):
                peer = join_address(*borrowed.getpeername()[:2])
            yield borrowed, peer


def cut(connection: socket.socket) -> None:
    """The ORB then sees the connection fail, and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
