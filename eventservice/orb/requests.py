"""Facts about the request that this thread serves, and about its connection. omniORBpy shows none of them."""

from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, string_at

from eventservice.orb.library import address_of, function, octets, pointer_at, pointers

CURRENT_CALL_AT = 8  # in omniCurrent
CALL_HANDLE_AT = 112  # in omniCallDescriptor
STRAND_AT, REQUEST_ID_AT, REPLY_WANTED_AT = 96, 200, 420  # in GIOP_S
CONTEXT_COUNT_AT, CONTEXTS_AT = 428, 440  # likewise
CONTEXT_LENGTH_AT, CONTEXT_DATA_AT = 12, 24  # in IOP::ServiceContext
CONNECTION_AT, STRAND_STATE_AT = 88, 304  # in giopStrand
SOCKET_AT, PEER_AT = 40, 104  # in tcpConnection
_CONTEXT_SIZE = 32
_NOW_IF_SELECTABLE = 2

this_thread = function("_ZN11omni_thread4selfEv", c_size_t)
_thread_value = function("_ZN11omni_thread9get_valueEj", c_size_t, c_size_t, c_uint)
_current_key = c_uint.from_address(address_of("_ZN11omniCurrent10thread_keyE"))
_set_selectable = function("_ZN4omni13tcpConnection13setSelectableEib", None, c_size_t, c_int, c_bool)
_watches_all = c_bool.from_address(address_of("_ZN4omni13orbParameters24connectionWatchImmediateE"))
_int_at = c_int.from_address


class Request:
    """Valid only on its own thread, until the ORB lets go of the call's results."""

    __slots__ = ("_strand", "_stream", "connection")

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._strand = strand = pointers[(stream + STRAND_AT) >> 3]
        self.connection = pointers[(strand + CONNECTION_AT) >> 3]  # unique until its CLOSED event

    @property
    def identity(self) -> tuple[int, int]:
        return self._strand, c_uint.from_address(self._stream + REQUEST_ID_AT).value

    @property
    def wants_reply(self) -> bool:
        """False for a request sent one-way, and after a CancelRequest over GIOP 1.2."""
        return octets[self._stream + REPLY_WANTED_AT] != 0

    @property
    def context_ids(self) -> list[int]:
        """Of its service contexts."""
        count = c_uint.from_address(self._stream + CONTEXT_COUNT_AT).value
        first = pointer_at(self._stream + CONTEXTS_AT).value
        return [c_uint.from_address(first + index * _CONTEXT_SIZE).value for index in range(count)]

    def context(self, wanted: int, limit: int) -> bytes | None:
        """Up to `limit` bytes of its service context with this id, if it has one."""
        if wanted not in (ids := self.context_ids):
            return None
        entry = pointer_at(self._stream + CONTEXTS_AT).value + ids.index(wanted) * _CONTEXT_SIZE
        length = c_uint.from_address(entry + CONTEXT_LENGTH_AT).value
        return string_at(pointer_at(entry + CONTEXT_DATA_AT).value, min(length, limit))

    @property
    def connection_dying(self) -> bool:
        """After a close, a protocol error or a CancelRequest before GIOP 1.2. The ORB would still reply."""
        return _int_at(self._strand + STRAND_STATE_AT).value != 0

    @property
    def socket(self) -> int:
        return _int_at(self.connection + SOCKET_AT).value

    @property
    def peer(self) -> str:
        """HOST:PORT."""
        address = c_char_p.from_address(self.connection + PEER_AT).value or b""
        return address.decode().removeprefix("giop:tcp:")


def current_request() -> Request | None:
    """Known from the decoding of its arguments on. None in an interceptor, and for a call in this process."""
    if (
        (thread := this_thread())
        and (current := _thread_value(thread, _current_key))
        and (call := pointers[(current + CURRENT_CALL_AT) >> 3])
        and (handle := pointers[(call + CALL_HANDLE_AT) >> 3])
        and (stream := pointers[handle >> 3])
    ):
        return Request(stream)
    return None


def watch_this_connection() -> None:
    """Call this before the current request blocks.

    During a call the ORB looks at its connection only every 50 ms. The client's death, a CancelRequest or
    another call would go unnoticed for that long.
    """
    if request := current_request():
        _set_selectable(request.connection, _NOW_IF_SELECTABLE, False)


def watch_all_connections(watch: bool) -> None:
    """omniORB offers this only as a start-up option. It makes every call half as costly again."""
    _watches_all.value = watch
