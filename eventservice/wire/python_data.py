"""Plain Python data to opaque anys and back."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cache
from itertools import repeat
from typing import Any, TypeAlias

from omniORB import CORBA

import eventservice.stubs  # noqa: F401
from eventservice.orb.descriptors import (
    alias_typecode,
    fixed_typecode,
    sequence_typecode,
    struct_typecode,
    typecode_of,
)
from eventservice.values import Enumerator, Formatted, Opaque, Struct, Union, Value
from eventservice.wire.contents import (
    DICTIONARY_ID,
    FORMATTED,
    INTEGER_ID,
    PAIR_ID,
    PAIRS_ID,
    TEXT_ID,
    value_of,
)
from eventservice.wire.descriptors import Record
from eventservice.wire.layout import MAX_DEPTH
from eventservice.wire.opaque import OpaqueAny, head_of, make_any
from eventservice.wire.scalars import pack_fixed
from eventservice.wire.typecode import MAX_FIXED_DIGITS

import CosNotification

# The elements that each list was made with, by the id of the Value that it was made from.
Elements: TypeAlias = dict[int, tuple[object, ...]]

_ALREADY_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_LEVELS_PER_LIST = 2  # the sequence and the any
_LEVELS_PER_DICT = 3  # and the struct between them


def _alias(repository_id: str, content: CORBA.TypeCode) -> CORBA.TypeCode:
    name = repository_id.removeprefix("IDL:ES/").removesuffix(":1.0")
    return alias_typecode(repository_id, name, content)


# The manual's page on payloads gives these as IDL.
OCTETS = sequence_typecode(CORBA.TC_octet)
LIST = sequence_typecode(CORBA.TC_any)
# Equivalent to CosNotification::PropertySeq, so a C++ client can extract it as one; shorter without aliases.
_PROPERTY_ID = CosNotification.Property._NP_RepositoryId
DICTIONARY = _alias(
    DICTIONARY_ID,
    sequence_typecode(struct_typecode(_PROPERTY_ID, "Property", name=CORBA.TC_string, value=CORBA.TC_any)),
)
PAIRS = _alias(
    PAIRS_ID, sequence_typecode(struct_typecode(PAIR_ID, "Pair", key=CORBA.TC_any, value=CORBA.TC_any))
)
INTEGER = _alias(INTEGER_ID, OCTETS)
TEXT = _alias(TEXT_ID, OCTETS)


class _Heads:
    """Made on first use, because marshalling a TypeCode needs an initialised ORB."""

    def __init__(self) -> None:
        self.none = head_of(CORBA.TC_null)
        self.boolean = head_of(CORBA.TC_boolean)
        self.long = head_of(CORBA.TC_long)
        self.long_long = head_of(CORBA.TC_longlong)
        self.unsigned_long_long = head_of(CORBA.TC_ulonglong)
        self.double = head_of(CORBA.TC_double)
        self.string = head_of(CORBA.TC_string)
        self.wstring = head_of(CORBA.TC_wstring)
        self.octets = head_of(OCTETS)
        self.list = head_of(LIST)
        self.dictionary = head_of(DICTIONARY)
        self.pairs = head_of(PAIRS)
        self.integer = head_of(INTEGER)
        self.text = head_of(TEXT)
        self.formatted = [(of, head_of(_alias(name, CORBA.TC_string))) for name, (of, _) in FORMATTED.items()]


_heads = cache(_Heads)


@cache
def formatted_parsers() -> dict[object, Callable[[str], object]]:
    """The parser of each type in FORMATTED, by the parameters of its TypeCode."""
    return {head._v: FORMATTED[head.type.repository_id][1] for _, head in _heads().formatted}


def from_python(data: object, codeset: str = "UTF-8") -> OpaqueAny:
    """An any that `to_python` turns back into `data`, except that a tuple comes back as a list.

    `codeset` is the service's, which limits a `string`.
    """
    return _convert(data, codeset, 0)


def to_python(value: OpaqueAny) -> Any:
    """The any's contents as plain data."""
    return plain(value_of(value))


def plain(value: Value, elements: Elements | None = None) -> Any:
    """Structs and unions become dicts; enumerators, references and TypeCodes become text."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if isinstance(value, list):
        return _list_or_pairs(value, elements)
    if isinstance(value, Struct):
        return dict(zip(member_keys(value.names), map(plain, value.values, repeat(elements)), strict=True))
    if isinstance(value, Union):
        member = {} if value.name is None else {value.name or "_v": plain(value.value, elements)}
        return {"_d": plain(value.discriminator), **member}
    if isinstance(value, Enumerator):
        return value.name or value.ordinal
    if isinstance(value, Opaque):
        return value.description
    if isinstance(value, Formatted):
        try:
            return value.parse(value)
        except (ValueError, ArithmeticError):
            return str(value)
    return value


def member_keys(names: tuple[str, ...]) -> tuple[str, ...] | range:
    """A TypeCode may leave its member names out; positions then keep the members apart."""
    return names if len(set(names)) == len(names) else range(len(names))


def _list_or_pairs(items: list[Value], elements: Elements | None) -> Any:
    converted = list(map(plain, items, repeat(elements)))
    if items and all(isinstance(item, Struct) and item.repository_id == PAIR_ID for item in items):
        with suppress(KeyError, TypeError):  # someone else's type of that name
            return {_as_key(pair["key"]): pair["value"] for pair in converted}
    if elements is not None:
        elements[id(items)] = tuple(converted)
    return converted


def _as_key(data: object) -> object:
    return tuple(map(_as_key, data)) if isinstance(data, list) else data


def _convert(data: object, codeset: str, depth: int) -> OpaqueAny:
    heads = _heads()
    if isinstance(data, str):
        return _from_text(data, codeset)
    if isinstance(data, bytes):
        return OpaqueAny(heads.octets, data)
    if data is None:
        return OpaqueAny(heads.none, None)
    if isinstance(data, bool):
        return OpaqueAny(heads.boolean, data)
    if isinstance(data, int):
        return _from_integer(data)
    if isinstance(data, float):
        return OpaqueAny(heads.double, data)
    if isinstance(data, list | tuple):
        depth = _deeper(depth, _LEVELS_PER_LIST)
        return OpaqueAny(heads.list, [_convert(item, codeset, depth) for item in data])
    if isinstance(data, dict):
        return _from_dict(data, codeset, _deeper(depth, _LEVELS_PER_DICT))
    if isinstance(data, OpaqueAny):
        return data
    if isinstance(data, CORBA.Any):
        return make_any(data.typecode(), data.value())
    return _from_object(data)


def _from_object(data: object) -> OpaqueAny:
    if isinstance(data, Decimal) and (typecode := _fixed_type(data)):
        return OpaqueAny(head_of(typecode), pack_fixed(data, typecode.fixed_digits(), typecode.fixed_scale()))
    for of, head in _heads().formatted:
        if isinstance(data, of):
            return OpaqueAny(head, as_text(data))
    name = type(data).__name__
    if typecode := typecode_of(data):
        try:
            return make_any(typecode, data)
        except (CORBA.BAD_PARAM, CORBA.MARSHAL) as error:
            raise ValueError(
                f"cannot send this {name}: a member does not fit its IDL type ({error})"
            ) from None
    raise TypeError(
        f"cannot send a {name}; use None, a number, str, bytes, list, tuple, dict, Decimal, datetime, date, "
        "UUID, a CORBA.Any or an instance of a class that omniidl made"
    )


def as_text(data: object) -> str:
    """For the types in FORMATTED."""
    return data.isoformat() if isinstance(data, date) else str(data)


def _fixed_type(number: Decimal) -> CORBA.TypeCode | None:
    """None if no `fixed` holds it exactly."""
    _, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return None
    scale = max(-exponent, 0)
    length = max(len(digits) + max(exponent, 0), scale)
    return fixed_typecode(length, scale) if length <= MAX_FIXED_DIGITS else None


def _deeper(depth: int, levels: int) -> int:
    if depth + levels > MAX_DEPTH:
        raise ValueError("cannot send data that is nested this deeply, or that contains itself")
    return depth + levels


def _from_integer(number: int) -> OpaqueAny:
    heads = _heads()
    if -(1 << 31) <= number < 1 << 31:
        head = heads.long
    elif -(1 << 63) <= number < 1 << 63:
        head = heads.long_long
    elif 0 <= number < 1 << 64:
        head = heads.unsigned_long_long
    else:
        return OpaqueAny(heads.integer, number.to_bytes(number.bit_length() // 8 + 1, signed=True))
    return OpaqueAny(head, number)


def _from_text(text: str, codeset: str) -> OpaqueAny:
    heads = _heads()
    if fits(text, codeset):
        return OpaqueAny(heads.string, text)
    if fits(text, "UTF-16"):
        return OpaqueAny(heads.wstring, text)
    return OpaqueAny(heads.text, text.encode("utf-8", "surrogatepass"))


def _from_dict(data: dict[object, object], codeset: str, depth: int) -> OpaqueAny:
    if all(isinstance(key, str) and fits(key, codeset) for key in data):
        entries = [Record(key, _convert(item, codeset, depth)) for key, item in data.items()]
        return OpaqueAny(_heads().dictionary, entries)
    pairs = [
        Record(_convert(key, codeset, depth), _convert(item, codeset, depth)) for key, item in data.items()
    ]
    return OpaqueAny(_heads().pairs, pairs)


def fits(text: str, codeset: str) -> bool:
    if "\0" in text:
        return False
    if text.isascii():
        return True
    try:
        text.encode(codeset)
    except UnicodeEncodeError:
        return False
    return True
