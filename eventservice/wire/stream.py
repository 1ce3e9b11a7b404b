"""Lets a descriptor see the ORB's C++ stream: its position, byte order and code sets.

omniORBpy shows none of these, and a `long double`, a `wchar` or a valuetype cannot be read without them.
Its marshaller finds the function for each TCKind in a table, and those for `native` only raise. We replace
them, on first use, with ones that take no bytes and hand over the stream's address.

We only ever look at the stream. All reading and writing is left to descriptors, because it may throw a C++
exception, which must not pass through Python. The offsets are those of omniORB 4.3.3 on 64-bit Linux.
"""

import ctypes
import mmap
import sys
import threading
from collections.abc import Callable, Generator
from ctypes import PYFUNCTYPE, c_bool, c_int, c_size_t, c_uint32, c_void_p, py_object
from functools import cache
from types import GeneratorType
from typing import Any, TypeAlias

import _omnipy

from eventservice.wire import descriptors as d
from eventservice.wire.descriptors import Descriptor, Raw
from eventservice.wire.refusal import Unsupported, refusal
from eventservice.wire.typecode import Kind

_BYTE_SWAP, _WRITE_POINTER, _WIDE_CODE_SET = 8, 40, 56  # in cdrStream
_CURRENT_INPUT_PTR, _CURRENT_OUTPUT_PTR = 48, 56  # in its table of virtual functions
_CODE_SET_ID = 8  # in omniCodeSet::TCS_W
_UTF_16 = 0x00010109

_pointer_at = c_size_t.from_address
_position_function = cache(PYFUNCTYPE(c_uint32, c_size_t))


class Stream:
    """Valid only while the ORB is at work on the message that it came from."""

    __slots__ = ("_address",)

    def __init__(self, address: int) -> None:
        self._address = address

    @property
    def is_big_endian(self) -> bool:
        """The byte order of what is being read."""
        return c_bool.from_address(self._address + _BYTE_SWAP).value == (sys.byteorder == "little")

    @property
    def has_utf16(self) -> bool:
        """Whether wide text is in UTF-16. This ORB agrees to that only for GIOP 1.2."""
        code_set = _pointer_at(self._address + _WIDE_CODE_SET).value
        return bool(code_set) and c_uint32.from_address(code_set + _CODE_SET_ID).value == _UTF_16

    @property
    def read_position(self) -> int:
        """Only the distance between two positions has a meaning."""
        return self._call(_CURRENT_INPUT_PTR)

    @property
    def write_position(self) -> int:
        return self._call(_CURRENT_OUTPUT_PTR)

    @property
    def write_alignment(self) -> int:
        """How far the next byte to be written lies past a multiple of eight."""
        return _pointer_at(self._address + _WRITE_POINTER).value % 8

    def _call(self, slot: int) -> int:
        function = _pointer_at(_pointer_at(self._address).value + slot).value
        position: int = _position_function(function)(self._address)
        return position


def _on_write(address: int, _descriptor: int, value: Callable[[Stream], None] | None) -> None:
    if value is not None:
        value(Stream(address))


_installed: list[object] = []  # the ORB calls these for as long as the process lives


@cache
def probe() -> Descriptor:
    """A descriptor of no bytes.

    Reading it gives the stream's address. Writing calls the value, unless that is None, with the Stream.
    A call within one process, which only copies its arguments, passes the value on.
    """
    functions = {
        "20unmarshalPyObjectFns": ctypes.pythonapi.PyLong_FromVoidPtr,
        "18marshalPyObjectFns": PYFUNCTYPE(None, c_size_t, c_size_t, py_object)(_on_write),
        "15validateTypeFns": PYFUNCTYPE(None)(lambda: None),
        "15copyArgumentFns": PYFUNCTYPE(py_object, c_size_t, py_object)(lambda _, value: value),
    }
    _installed.append(functions)
    library = ctypes.CDLL(_omnipy.__file__, use_errno=True)
    for name, function in functions.items():
        table = ctypes.addressof(c_size_t.in_dll(library, f"_ZN6omniPy{name}E"))
        entry = table + Kind.NATIVE * ctypes.sizeof(c_size_t)
        page = c_void_p(entry - entry % mmap.PAGESIZE)
        if library.mprotect(page, c_size_t(mmap.PAGESIZE), c_int(mmap.PROT_READ | mmap.PROT_WRITE)):
            raise OSError(ctypes.get_errno(), "cannot extend omniORBpy's marshaller")
        c_void_p.from_address(entry).value = ctypes.cast(function, c_void_p).value
    return (Kind.NATIVE.value, "", "")


class _ThisThread(threading.local):
    number = 0  # what the last Computed came to
    run: "Run | None" = None


_thread = _ThisThread()


class Computed:
    """A `long` that is worked out from the stream just before it is written."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[Stream], int]) -> None:
        self._compute = compute

    @staticmethod
    @cache
    def descriptor() -> Descriptor:
        return d.struct_of(probe(), d.LONG)

    def m0(self, stream: Stream) -> None:
        _thread.number = self._compute(stream)

    @property
    def m1(self) -> int:
        return _thread.number


# A generator that reads from the stream. It yields a descriptor, or another generator like itself, and is
# sent what that has read.
Steps: TypeAlias = Generator[Any, Raw, Raw]


class Run(d.ArmKey):
    """Has the ORB read whatever `Steps` ask for, as the arm of a union that changes after each read."""

    _result: Raw
    _stack: list[Steps]

    def begin(self, steps: Steps) -> None:
        """Call it from a constructor, and have the ORB read RUN next."""
        self._stack = [steps]
        _thread.run = self
        self._advance(None)

    def end(self) -> Raw:
        """What the steps returned."""
        _thread.run = None
        return self._result

    def _advance(self, value: Raw) -> None:
        stack = self._stack
        while stack:
            try:
                wanted = stack[-1].send(value)
            except StopIteration as finished:
                stack.pop()
                value = self._result = finished.value
                continue
            except Unsupported as problem:
                raise refusal(problem) from None
            if type(wanted) is not GeneratorType:
                return self.select(wanted)
            stack.append(wanted)
            value = None
        return self.select(d.NOTHING)


def _run_descriptor() -> Descriptor:
    """Descriptors have no loops. This is blocks of 8, 64, 512... steps, each skipped once the run is over."""

    def discard(*_: Raw) -> None:
        return None

    def advance(run: Run, value: Raw) -> None:
        if run._stack:
            run._advance(value)

    is_running = d.struct_of(make=lambda: bool(_thread.run and _thread.run._stack))
    blocks = [d.union_by_key(d.struct_of(make=lambda: _thread.run), advance)]
    for _ in range(10):
        block = d.struct_of(*[blocks[-1]] * 8, make=discard)
        blocks.append(d.union_of(is_running, {True: block}, make=discard))
    return d.struct_of(*blocks, make=discard)


RUN = _run_descriptor()
