"""A short cut between the commonest Python data and its stored form, faster than the ORB's marshaller.

Simple data is None, bool, int within 64 bits, float, bytes, text with no NUL, Decimal, datetime, date, UUID,
and lists and dicts of these.
Anything else, and anything malformed, is left to the ORB, so nothing is refused here. Text is in UTF-8.
python_data.py chooses the types; tests check that the two ways give the same bytes and data.
"""

import struct
from collections.abc import Iterable
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from eventservice.wire.budget import MAX_PARTS
from eventservice.wire.contents import FORMATTED, read_fixed
from eventservice.wire.payload import ANY_FORM, pack_in_client
from eventservice.wire.python_data import formatted_parsers, from_python
from eventservice.wire.typecode import MAX_FIXED_DIGITS, Kind

MAX_NESTING = 32  # lists and dicts; well within layout.MAX_DEPTH
MAX_NAME = 256  # the length of a dict's key, since keys are cached
MAX_BYTES = 4 * MAX_PARTS  # a part takes at least four bytes, so this bounds the work of one read

_FORMATTED_TYPES = frozenset(of for of, _ in FORMATTED.values())
_START = b"\1\0\0\0"  # of a little-endian encapsulation
_PREFIX = ANY_FORM + _START[:1]
_PADDING = (b"", b"\0\0\0", b"\0\0", b"\0")  # to a multiple of four, by the remainder
_PADDING_BITS = (0, 0xFFFFFF00, 0xFFFF0000, 0xFF000000)  # in the word that it ends
_NULL, _BOOLEAN, _LONG, _LONG_LONG, _DOUBLE, _STRING, _ALIAS = (
    kind.value
    for kind in (Kind.NULL, Kind.BOOLEAN, Kind.LONG, Kind.LONGLONG, Kind.DOUBLE, Kind.STRING, Kind.ALIAS)
)

_ulong = struct.Struct("<I").pack
_boolean = struct.Struct("<I?").pack
_long = struct.Struct("<Ii").pack
_string_start = struct.Struct("<III").pack
# A kind and an eight-byte number, by the position modulo eight: one that starts at 0 needs padding.
_long_long = {0: struct.Struct("<I4xq").pack, 4: struct.Struct("<Iq").pack}
_double = {0: struct.Struct("<I4xd").pack, 4: struct.Struct("<Id").pack}
_long_at = struct.Struct("<i").unpack_from
_EIGHT_BYTES = {_DOUBLE: struct.Struct("<d").unpack_from, _LONG_LONG: struct.Struct("<q").unpack_from}


class _NotSimple(Exception):
    pass


class _TypeCodes(NamedTuple):
    dictionary: bytes
    list: bytes
    octets: bytes


def _by_the_orb(data: object) -> bytes:
    """The any alone. If it holds no eight-byte number, it may be placed at any multiple of four."""
    return pack_in_client(ANY_FORM, from_python(data))[len(ANY_FORM + _START) :]


@cache
def _typecodes() -> _TypeCodes:
    """As the ORB writes them, before the length of an empty sequence."""
    empties: tuple[object, ...] = ({}, [], b"")
    return _TypeCodes(*(_by_the_orb(empty)[:-4] for empty in empties))


def pack(data: object) -> bytes | None:
    """The payload, or None if the data is not simple."""
    out = bytearray(_START)
    try:
        _write(out, (data,), False, _typecodes(), 0)
    except (_NotSimple, UnicodeEncodeError, struct.error):
        return None
    return ANY_FORM + out


@lru_cache(maxsize=1024)
def _packed_name(name: object) -> bytes:
    """A dict's key, with the padding after it."""
    if type(name) is not str or len(name) > MAX_NAME or "\0" in name:
        raise _NotSimple
    text = name.encode() + b"\0"
    return _ulong(len(text)) + text + _PADDING[len(text) & 3]


def _write(out: bytearray, items: Iterable[Any], named: bool, typecodes: _TypeCodes, depth: int) -> None:
    """Writes anys or, if `named`, a dict's items. It is one loop, as a call costs as much as an any."""
    if depth > MAX_NESTING:
        raise _NotSimple
    for item in items:
        if len(out) & 3:
            out += _PADDING[len(out) & 3]
        if named:
            name, item = item
            out += _packed_name(name)
        of = type(item)
        if of is str and "\0" not in item:
            text = item.encode()
            out += _string_start(_STRING, 0, len(text) + 1)
            out += text
            out.append(0)
        elif of is int:
            is_long = -(1 << 31) <= item < 1 << 31
            out += _long(_LONG, item) if is_long else _long_long[len(out) & 7](_LONG_LONG, item)
        elif of is float:
            out += _double[len(out) & 7](_DOUBLE, item)
        elif of is dict:
            out += typecodes.dictionary + _ulong(len(item))
            _write(out, item.items(), True, typecodes, depth + 1)
        elif of is list or of is tuple:
            out += typecodes.list + _ulong(len(item))
            _write(out, item, False, typecodes, depth + 1)
        elif of is bool:
            out += _boolean(_BOOLEAN, item)
        elif item is None:
            out += _ulong(_NULL)
        elif of is bytes:
            out += typecodes.octets + _ulong(len(item))
            out += item
        elif of in _FORMATTED_TYPES:
            out += _by_the_orb(item)
        else:
            raise _NotSimple


def _text(terminated: bytes) -> str:
    text = terminated[:-1].decode()
    if terminated[-1] or "\0" in text:
        raise _NotSimple
    return text


@lru_cache(maxsize=1024)
def _name_in(packed: bytes) -> tuple[str, bool]:
    """The reverse of `_packed_name`, and whether the padding holds garbage."""
    if not 4 < (end := 4 + _long_at(packed)[0]) <= 4 + MAX_NAME:
        raise _NotSimple
    return _text(packed[4:end]), any(packed[end:])


class Reader:
    """What `read` found in a payload."""

    __slots__ = ("_bytes", "_typecodes", "_words", "data", "garbage", "lists", "parts")

    def __init__(self, encapsulation: bytes) -> None:
        self._bytes = encapsulation
        self._words = memoryview(encapsulation + _PADDING[len(encapsulation) & 3]).cast("I")
        self._typecodes = _typecodes()
        self.garbage = self._words[0] >> 8  # not 0 if any padding is not
        self.parts = 0  # as budget.py counts them
        self.lists: list[tuple[object, ...]] = []  # what each list held, in the order in which they end
        [self.data], end = self._read(len(_START), 1, False, 0)
        if end != len(encapsulation):
            raise _NotSimple

    def _read(self, at: int, count: int, named: bool, depth: int) -> tuple[Any, int]:
        """A list of `count` anys or, if `named`, a dict; and the position after it."""
        if depth > MAX_NESTING:
            raise _NotSimple
        self.parts += count * 2 if named else count
        data, words, (dictionary, sequence, octets) = self._bytes, self._words, self._typecodes
        found: Any = {} if named else []
        value: object
        garbage = 0
        for _ in range(count):
            if at & 3:
                garbage |= words[at >> 2] & _PADDING_BITS[at & 3]
                at = (at | 3) + 1
            if named:
                name, padding = _name_in(data[at : (at := (at + 7 + words[at >> 2]) & ~3)])
                garbage |= padding
            kind = words[at >> 2]
            if kind == _STRING:
                bound, length = words[(at >> 2) + 1], words[(at >> 2) + 2]
                value = data[at + 12 : (at := at + 12 + length) - 1].decode()
                if bound or not length or data[at - 1] or "\0" in value:
                    raise _NotSimple
            elif kind == _LONG:
                value, at = _long_at(data, at + 4)[0], at + 8
            elif kind in _EIGHT_BYTES:
                garbage |= 0 if at & 7 else words[(at >> 2) + 1]
                at = (at + 19) & ~7
                [value] = _EIGHT_BYTES[kind](data, at - 8)
            elif kind == _ALIAS and data[at : (end := at + len(dictionary))] == dictionary:
                value, at = self._read(end + 4, words[end >> 2], True, depth + 1)
            elif kind == _BOOLEAN:
                value, at = (False, True)[data[at + 4]], at + 5
            elif kind == _NULL:
                value, at = None, at + 4
            elif data[at : (end := at + len(sequence))] == sequence:
                items, at = self._read(end + 4, words[end >> 2], False, depth + 1)
                self.lists.append(tuple(value := items))
            elif data[at : (end := at + len(octets))] == octets:
                at = end + 4 + words[end >> 2]
                value = data[end + 4 : at]
            else:
                value, at = self._formatted_or_fixed(kind, at)
            if named:
                found[name] = value
            else:
                found.append(value)
        if len(found) < count:  # a name was repeated
            raise _NotSimple
        self.garbage |= garbage
        return found, at

    def _formatted_or_fixed(self, kind: int, at: int) -> tuple[object, int]:
        data, parameter, start = self._bytes, self._words[(at >> 2) + 1], at + 8
        if kind == _ALIAS and (parse := formatted_parsers().get(data[start : (start := start + parameter)])):
            end = start + 4 + self._words[start >> 2]
            return parse(_text(data[start + 4 : end])), end
        scale, digits = divmod(parameter, 1 << 16)
        if kind == Kind.FIXED and max(scale, 1) <= digits <= MAX_FIXED_DIGITS:
            end = start + digits // 2 + 1
            self.parts += 2  # its TypeCode's parameters, and its digits
            if isinstance(number := read_fixed(data[start:end], scale), Decimal):
                return number, end
        raise _NotSimple


def read(payload: bytes) -> Reader | None:
    """None unless the payload is simple data, whole and well formed."""
    if len(payload) > MAX_BYTES or not payload.startswith(_PREFIX):
        return None
    try:
        return Reader(payload[1:])
    except (_NotSimple, IndexError, ValueError, ArithmeticError, struct.error):
        return None
