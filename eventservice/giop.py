"""Reaching into omniORB's C++ objects: for facts about the current request, and to mend some of its faults.

The offsets are those of omniORB 4.3.3 on 64-bit Linux, which is one reason why the ORB's version is pinned.
Nothing here lets go of the GIL.
"""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint8

import _omnipy

library = ctypes.PyDLL(_omnipy.__file__)  # which links the ORB

_CURRENT_CALL, _CALL_HANDLE = 8, 112  # in omniCurrent and omniCallDescriptor
_BYTE_SWAP, _STRAND, _PROTOCOL, _REQUEST_ID, _REPLY_WANTED = 16, 96, 112, 200, 420  # in GIOP_S
_MINOR_VERSION = 209  # in giopStreamImpl
_CONNECTION, _STRAND_STATE = 88, 304  # in giopStrand
_SOCKET, _PEER = 40, 104  # in tcpConnection
_TASK = 208, 216  # in omniAsyncWorker
_WORKER_STRAND, _STREAMS = 56, 48  # in giopWorker and giopStrand
_AS_GIOP_STREAM, _INPUT, _LINK, _MESSAGE_TYPE = 8, 136, 208, 260  # in GIOP_S
_CANCEL_REQUEST = 2
_DYING = 1  # a strand's state
_MUTEX_RECURSIVE = 1

_this_thread = ctypes.PYFUNCTYPE(c_size_t)(("_ZN11omni_thread4selfEv", library))
_thread_value = ctypes.PYFUNCTYPE(c_size_t, c_size_t, c_uint)(("_ZN11omni_thread9get_valueEj", library))
_current_key = c_uint.in_dll(library, "_ZN11omniCurrent10thread_keyE")
_release_input = ctypes.PYFUNCTYPE(None, c_size_t, c_size_t)(
    ("_ZN4omni10giopStream18releaseInputBufferEPNS_17giopStream_BufferE", library)
)
_set_selectable = ctypes.PYFUNCTYPE(None, c_size_t, c_int, c_bool)(
    ("_ZN4omni13tcpConnection13setSelectableEib", library)
)
_NOW_IF_SELECTABLE = 2
# omniORB offers this only as a start-up option. It makes every call half as costly again.
watch_all_connections = c_bool.in_dll(library, "_ZN4omni13orbParameters24connectionWatchImmediateE")
_WORKER_CLASS = ctypes.addressof(c_size_t.in_dll(library, "_ZTVN4omni10giopWorkerE")) + 16  # its vtable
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
        """After a close, a protocol error or a CancelRequest before GIOP 1.2. The ORB would still reply."""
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


def watch_this_connection() -> None:
    """Call this before the current request blocks.

    During a call the ORB looks at its connection only every 50 ms. The client's death, a CancelRequest or
    another call would go unnoticed for that long.
    """
    if request := current_request():
        _set_selectable(_pointer(request._strand + _CONNECTION).value, _NOW_IF_SELECTABLE, False)


def _strand_served() -> int:
    """The connection that this thread of the ORB's is working on, or 0."""
    # Where a thread keeps its task depends on the size of a mutex, and so on the processor.
    tasks = (_pointer(_this_thread() + offset).value for offset in _TASK)
    worker = next((task for task in tasks if task and _pointer(task).value == _WORKER_CLASS), 0)
    return worker and _pointer(worker + _WORKER_STRAND).value


def end_connection() -> None:
    """Call this on a thread whose request has failed inside the ORB. The connection ends after its reply.

    omniORB would keep the request as its input and fail on it again for ever. A target given as a profile
    or a reference, not as a key, does that.
    """
    if strand := _strand_served():
        c_int.from_address(strand + _STRAND_STATE).value = _DYING


def drop_cancel_request() -> None:
    """Call this on the thread that is handling a CancelRequest.

    After one that ends a partly sent request, as Java's ORB sends, omniORB keeps the message as its input and
    would handle it again for ever.
    """
    if not (strand := _strand_served()):
        return
    streams = strand + _STREAMS
    first, last = _pointer(streams).value, _pointer(streams + 8).value
    stream = first - _LINK
    if first == last and c_int.from_address(stream + _MESSAGE_TYPE).value == _CANCEL_REQUEST:
        buffer = _pointer(stream + _INPUT)
        if buffer.value:
            _release_input(stream + _AS_GIOP_STREAM, buffer.value)
            buffer.value = 0


def make_transport_lock_recursive() -> None:
    """Call this right after ORB_init, before any connection.

    omniORB holds that lock while it skips a GIOP 1.0 or 1.1 reply that nobody asked for, and takes it again
    if the connection fails meanwhile. Every call of the process would then hang.
    """
    attributes = (ctypes.c_long * 2)()
    library.pthread_mutexattr_init(attributes)
    library.pthread_mutexattr_settype(attributes, _MUTEX_RECURSIVE)
    library.pthread_mutex_init(ctypes.c_void_p.in_dll(library, "_ZN4omni17omniTransportLockE"), attributes)
