"""Plain Python data to opaque anys and back."""

from functools import cache
from typing import Any

from omniORB import CORBA, tcInternal

import eventservice.stubs  # noqa: F401
from eventservice.values import Enumerator, Opaque, Struct, Union, Value
from eventservice.wire.contents import DICTIONARY_ID, INTEGER_ID, PAIR_ID, PAIRS_ID, TEXT_ID, value_of
from eventservice.wire.descriptors import Record
from eventservice.wire.layout import MAX_DEPTH
from eventservice.wire.opaque import OpaqueAny, head_of, make_any
from eventservice.wire.typecode import Kind

import CosNotification

_LEVELS_PER_LIST = 2  # the sequence and the any
_LEVELS_PER_DICT = 3  # and the struct between them


def _alias(repository_id: str, content: CORBA.TypeCode) -> CORBA.TypeCode:
    name = repository_id.removeprefix("IDL:ES/").removesuffix(":1.0")
    return tcInternal.createAliasTC(repository_id, name, content)


def _sequence(element: CORBA.TypeCode) -> CORBA.TypeCode:
    return tcInternal.createSequenceTC(0, element)


def _struct(repository_id: str, name: str, *members: object) -> CORBA.TypeCode:
    return tcInternal.createTypeCode((Kind.STRUCT.value, tuple, repository_id, name, *members))


# The manual's page on payloads gives these as IDL.
OCTETS = _sequence(CORBA.TC_octet)
LIST = _sequence(CORBA.TC_any)
# Equivalent to CosNotification::PropertySeq, so a C++ client can extract it as one; shorter without aliases.
_PROPERTY_ID = CosNotification.Property._NP_RepositoryId
DICTIONARY = _alias(
    DICTIONARY_ID,
    _sequence(_struct(_PROPERTY_ID, "Property", "name", CORBA.TC_string._d, "value", CORBA.TC_any._d)),
)
PAIRS = _alias(
    PAIRS_ID, _sequence(_struct(PAIR_ID, "Pair", "key", CORBA.TC_any._d, "value", CORBA.TC_any._d))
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


_heads = cache(_Heads)


def from_python(data: object, codeset: str = "UTF-8") -> OpaqueAny:
    """An any that `to_python` turns back into `data`. `codeset` is the service's, which limits a `string`."""
    return _convert(data, codeset, 0)


def to_python(value: OpaqueAny) -> Any:
    """The any's contents as plain data."""
    return plain(value_of(value))


def plain(value: Value) -> Any:
    """Structs and unions become dicts; enumerators, references and TypeCodes become text."""
    if isinstance(value, list):
        return _list_or_pairs(value)
    if isinstance(value, Struct):
        return dict(zip(_keys(value), map(plain, value.values), strict=True))
    if isinstance(value, Union):
        member = {} if value.name is None else {value.name or "_v": plain(value.value)}
        return {"_d": plain(value.discriminator), **member}
    if isinstance(value, Enumerator):
        return value.name or value.ordinal
    if isinstance(value, Opaque):
        return value.description
    return value


def _keys(value: Struct) -> tuple[str, ...] | range:
    """A TypeCode may leave its member names out; positions then keep the members apart."""
    return value.names if len(set(value.names)) == len(value.names) else range(len(value.names))


def _list_or_pairs(items: list[Value]) -> Any:
    converted = [plain(item) for item in items]
    if items and all(isinstance(item, Struct) and item.repository_id == PAIR_ID for item in items):
        try:
            return {pair["key"]: pair["value"] for pair in converted}
        except (KeyError, TypeError):
            return converted  # someone else's type of that name
    return converted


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
    if isinstance(data, list):
        depth = _deeper(depth, _LEVELS_PER_LIST)
        return OpaqueAny(heads.list, [_convert(item, codeset, depth) for item in data])
    if isinstance(data, dict):
        return _from_dict(data, codeset, _deeper(depth, _LEVELS_PER_DICT))
    if isinstance(data, OpaqueAny):
        return data
    if isinstance(data, CORBA.Any):
        return make_any(data.typecode(), data.value())
    raise TypeError(
        f"cannot send a {type(data).__name__}; use None, a number, str, bytes, list, dict or CORBA.Any"
    )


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
    if _fits(text, codeset):
        return OpaqueAny(heads.string, text)
    if _fits(text, "UTF-16"):
        return OpaqueAny(heads.wstring, text)
    return OpaqueAny(heads.text, text.encode("utf-8", "surrogatepass"))


def _from_dict(data: dict[object, object], codeset: str, depth: int) -> OpaqueAny:
    if all(isinstance(key, str) and _fits(key, codeset) for key in data):
        entries = [Record(key, _convert(item, codeset, depth)) for key, item in data.items()]
        return OpaqueAny(_heads().dictionary, entries)
    pairs = [
        Record(_convert(key, codeset, depth), _convert(item, codeset, depth)) for key, item in data.items()
    ]
    return OpaqueAny(_heads().pairs, pairs)


def _fits(text: str, codeset: str) -> bool:
    if "\0" in text:
        return False
    if text.isascii():
        return True
    try:
        text.encode(codeset)
    except UnicodeEncodeError:
        return False
    return True
