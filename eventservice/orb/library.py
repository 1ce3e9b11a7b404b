"""The C++ symbols of the loaded omniORB. Calls to them keep the GIL."""

import ctypes
from pathlib import Path
from typing import Any

import _omnipy

loaded = ctypes.PyDLL(_omnipy.__file__)  # which links the ORB and the C library
missing: list[str] = []  # so that the check can name them, where an import would only fail

pointer_at = ctypes.c_size_t.from_address
# All of memory, for what every call reads or writes. An index into it takes a third of ctypes' time.
octets = memoryview((ctypes.c_char * (1 << 60)).from_address(0)).cast("B")
pointers = octets.cast("P")  # by an eighth of the address
_nowhere = (ctypes.c_size_t * 4)()


def address_of(symbol: str) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(loaded, symbol))
    except ValueError:
        missing.append(symbol)
        return ctypes.addressof(_nowhere)


def function(symbol: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)(address_of(symbol))


def file_of(symbol: str) -> Path:
    """The shared library that has it."""
    info = (ctypes.c_size_t * 4)()  # a Dl_info, which starts with the file's name
    loaded.dladdr(ctypes.c_void_p(address_of(symbol)), info)
    return Path(ctypes.string_at(info[0]).decode())
