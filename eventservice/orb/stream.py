"""Lets a descriptor see the ORB's C++ stream: its position, byte order and code sets.

omniORBpy shows none of these, and a `long double`, a `wchar` or a valuetype cannot be read without them.
Its marshaller finds the function for each TCKind in a table, and those for `native` only raise. We replace
them, on first use, with ones that take no bytes and hand over the stream's address.

All reading and writing of values is left to descriptors, because it may throw a C++ exception, which must not
pass through Python.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_bool, c_int, c_size_t, c_uint32, c_void_p, py_object
from functools import cache
from typing import Literal

from eventservice.orb.descriptors import NATIVE, Descriptor, kind_of, marshal, struct
from eventservice.orb.library import address_of, octets, pointer_at

BYTE_SWAP_AT, WRITE_POINTER_AT, WIDE_CODE_SET_AT = 8, 40, 56  # in cdrStream
READ_POSITION_AT, WRITE_POSITION_AT = 48, 56  # in its table of virtual functions
CLEARS_MEMORY_AT, FIRST_BUFFER_AT = 89, 112  # in cdrMemoryStream
_ZEROS = bytes(31)  # for that buffer, after the byte that gives the byte order
CODE_SET_ID_AT = 8  # in omniCodeSet::TCS_W
_UTF_16 = 0x00010109

_position_function = cache(PYFUNCTYPE(c_uint32, c_size_t))
_READ = address_of("_ZN6omniPy20unmarshalPyObjectFnsE")
_WRITE = address_of("_ZN6omniPy18marshalPyObjectFnsE")
_VALIDATE = address_of("_ZN6omniPy15validateTypeFnsE")
_COPY = address_of("_ZN6omniPy15copyArgumentFnsE")


class Stream:
    """Valid only while the ORB is at work on the message that it came from."""

    __slots__ = ("_address",)

    def __init__(self, address: int) -> None:
        self._address = address

    @property
    def is_big_endian(self) -> bool:
        """The byte order of what is being read."""
        return c_bool.from_address(self._address + BYTE_SWAP_AT).value == (sys.byteorder == "little")

    @property
    def has_utf16(self) -> bool:
        """Whether wide text is in UTF-16. This ORB agrees to that only for GIOP 1.2."""
        code_set = pointer_at(self._address + WIDE_CODE_SET_AT).value
        return bool(code_set) and c_uint32.from_address(code_set + CODE_SET_ID_AT).value == _UTF_16

    @property
    def read_position(self) -> int:
        """Only the distance between two positions has a meaning."""
        return self._call(READ_POSITION_AT)

    @property
    def write_position(self) -> int:
        return self._call(WRITE_POSITION_AT)

    @property
    def write_alignment(self) -> int:
        """How far the next byte to be written lies past a multiple of eight."""
        return pointer_at(self._address + WRITE_POINTER_AT).value % 8

    def _call(self, slot: int) -> int:
        function = pointer_at(pointer_at(self._address).value + slot).value
        position: int = _position_function(function)(self._address)
        return position


class _Cleared:
    """A value, after a probe that has the stream clear its buffers."""

    __slots__ = ("value",)
    value: object
    clears = True


def _on_write(address: int, _descriptor: int, value: Callable[[Stream], None] | Literal[True] | None) -> None:
    if value is True:
        octets[address + CLEARS_MEMORY_AT] = 1
        octets[address + FIRST_BUFFER_AT + 1 : address + FIRST_BUFFER_AT + 32] = _ZEROS
    elif value is not None:
        value(Stream(address))


_installed: list[object] = []  # the ORB calls these for as long as the process lives


@cache
def probe() -> Descriptor:
    """A descriptor of no bytes.

    Reading it gives the stream's address. Writing calls the value, unless that is None, with the Stream.
    A call within one process, which only copies its arguments, passes the value on.
    """
    functions = {
        _READ: ctypes.pythonapi.PyLong_FromVoidPtr,
        _WRITE: PYFUNCTYPE(None, c_size_t, c_size_t, py_object)(_on_write),
        _VALIDATE: ctypes.pythonapi.Py_IsInitialized,  # any C function that changes nothing
        _COPY: PYFUNCTYPE(py_object, c_size_t, py_object)(lambda _, value: value),
    }
    _installed.append(functions)
    libc = ctypes.CDLL(None, use_errno=True)
    for table, function in functions.items():
        entry = table + kind_of(NATIVE) * ctypes.sizeof(c_size_t)
        page = c_void_p(entry - entry % mmap.PAGESIZE)
        if libc.mprotect(page, c_size_t(mmap.PAGESIZE), c_int(mmap.PROT_READ | mmap.PROT_WRITE)):
            raise OSError(ctypes.get_errno(), "cannot extend omniORBpy's marshaller")
        c_void_p.from_address(entry).value = ctypes.cast(function, c_void_p).value
    return NATIVE


def clean_marshaller(layout: Descriptor) -> Callable[[object], bytes]:
    """Its padding is zeros. `marshal` leaves there what the memory held, such as bits of other events."""
    cleared = struct(tuple, [("clears", NATIVE), ("value", layout)])

    def marshal_clean(value: object) -> bytes:
        probe()
        holder = _Cleared()
        holder.value = value
        return marshal(cleared, holder)

    return marshal_clean
