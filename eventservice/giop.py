"""What the ORB knows about the request that this thread is serving, and omniORBpy does not tell.

It is read from the ORB's C++ objects. The offsets are those of omniORB 4.3.3 on 64-bit Linux, which is one
reason why the ORB's version is pinned. Nothing here lets go of the GIL.
"""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint8

import _omnipy

library = ctypes.PyDLL(_omnipy.__file__)  # which links the ORB

# fmt: off
_CURRENT_CALL, _CALL_HANDLE = 8, 112  # in omniCurrent and omniCallDescriptor
_BYTE_SWAP, _STRAND, _PROTOCOL, _REQUEST_ID, _REPLY_WANTED = 16, 96, 112, 200, 420  # in GIOP_S
_MINOR_VERSION = 209  # in giopStreamImpl
_CONNECTION, _STRAND_STATE = 88, 304  # in giopStrand
_SOCKET, _PEER = 40, 104  # in tcpConnection
# fmt: on

_this_thread = ctypes.PYFUNCTYPE(c_size_t)(("_ZN11omni_thread4selfEv", library))
_thread_value = ctypes.PYFUNCTYPE(c_size_t, c_size_t, c_uint)(("_ZN11omni_thread9get_valueEj", library))
_current_key = c_uint.in_dll(library, "_ZN11omniCurrent10thread_keyE")
_pointer = c_size_t.from_address


class Request:
    """Valid only on its own thread, until the ORB lets go of the call's results."""

    __slots__ = ("_strand", "_stream")

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._strand = _pointer(stream + _STRAND).value

    @property
    def identity(self) -> tuple[int, int]:
        return self._strand, c_uint.from_address(self._stream + _REQUEST_ID).value

    @property
    def version(self) -> tuple[int, int]:
        return 1, c_uint8.from_address(_pointer(self._stream + _PROTOCOL).value + _MINOR_VERSION).value

    @property
    def big_endian(self) -> bool:
        return c_bool.from_address(self._stream + _BYTE_SWAP).value == (sys.byteorder == "little")

    @property
    def wants_reply(self) -> bool:
        """False for a request sent one-way, and after a CancelRequest over GIOP 1.2."""
        return c_bool.from_address(self._stream + _REPLY_WANTED).value

    @property
    def connection_dying(self) -> bool:
        """The ORB has met a close, a CloseConnection or a protocol error. It would still try to reply."""
        return bool(c_int.from_address(self._strand + _STRAND_STATE).value)

    @property
    def socket(self) -> int:
        return c_int.from_address(_pointer(self._strand + _CONNECTION).value + _SOCKET).value

    @property
    def peer(self) -> str:
        """HOST:PORT."""
        address = c_char_p.from_address(_pointer(self._strand + _CONNECTION).value + _PEER).value or b""
        return address.decode().removeprefix("giop:tcp:")


def current_request() -> Request | None:
    """Known from the decoding of its arguments on. None in an interceptor, and for a call in this process."""
    if (
        (thread := _this_thread())
        and (current := _thread_value(thread, _current_key))
        and (call := _pointer(current + _CURRENT_CALL).value)
        and (handle := _pointer(call + _CALL_HANDLE).value)
        and (stream := _pointer(handle).value)
    ):
        return Request(stream)
    return None
