"""Gives the parts of an opaque any their names and meanings, for filters and display."""

import struct
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import TypeAlias
from uuid import UUID

from eventservice.values import Enumerator, Formatted, Opaque, Struct, Union, Value
from eventservice.wire import java
from eventservice.wire.descriptors import Choice, Raw, Record
from eventservice.wire.opaque import OpaqueAny
from eventservice.wire.scalars import long_double_to_float
from eventservice.wire.typecode import COLLECTIONS, REFERENCES, VALUETYPES, Kind, Type, parse
from eventservice.wire.valuetypes import Contents, Instance, ValueClass

# The values met so far that may be shown again, by identity.
Seen: TypeAlias = dict[int, Value]
Reader: TypeAlias = Callable[[Raw, Seen], Value]

# The types for Python data that no basic CORBA type holds. python_data.py has their TypeCodes.
DICTIONARY_ID = "IDL:ES/Dictionary:1.0"
PAIR_ID = "IDL:ES/Pair:1.0"
PAIRS_ID = "IDL:ES/Pairs:1.0"
INTEGER_ID = "IDL:ES/BigInteger:1.0"
TEXT_ID = "IDL:ES/Text:1.0"
# These travel as strings. A datetime is also a date, so it comes first.
FORMATTED: dict[str, tuple[type, Callable[[str], object]]] = {
    "IDL:ES/DateTime:1.0": (datetime, datetime.fromisoformat),
    "IDL:ES/Date:1.0": (date, date.fromisoformat),
    "IDL:ES/UUID:1.0": (UUID, UUID),
    "IDL:ES/Decimal:1.0": (Decimal, Decimal),
}

_AS_THEY_ARE = frozenset(
    {Kind.NULL, Kind.VOID, Kind.BOOLEAN, Kind.OCTET, Kind.DOUBLE, Kind.STRING, Kind.WSTRING, Kind.PRINCIPAL}
    | {Kind.SHORT, Kind.USHORT, Kind.LONG, Kind.ULONG, Kind.LONGLONG, Kind.ULONGLONG}
)
_SHARED = Opaque("a value that appears earlier in this event")


def value_of(value: OpaqueAny) -> Value:
    """What the any holds. Never raises."""
    try:
        return read_any(value, {})
    except Exception as error:
        return Opaque(f"unreadable ({type(error).__name__})")


def read_any(value: OpaqueAny, seen: Seen) -> Value:
    head = value._d
    reader = head.reader
    if reader is None:
        reader = head.reader = _Readers().of(head.type)
    found: Value = reader(value._v.raw if type(value._v) is Contents else value._v, seen)
    return found


def _as_it_is(raw: Value, _: Seen) -> Value:
    return raw


class _Readers:
    """Makes one function per type.

    Those for elements, and for members of unions and valuetypes, are made only when data needs them.
    Otherwise a recursive type would never end.
    """

    def __init__(self) -> None:
        self._made: dict[Type, Reader] = {}

    def of(self, declared: Type) -> Reader:
        reader = self._made.get(declared)
        if reader is None:
            reader = self._made[declared] = self._python_type(declared) or self._make(declared.unaliased())
        return reader

    def _python_type(self, declared: Type) -> Reader | None:
        if declared.repository_id in FORMATTED and declared.unaliased().kind is Kind.STRING:
            return lambda raw, _: _formatted(raw, FORMATTED[declared.repository_id][1])
        if not _is_python_type(declared):
            return None
        if declared.repository_id == DICTIONARY_ID:
            return _dictionary
        if declared.repository_id == INTEGER_ID:
            return lambda raw, _: int.from_bytes(raw, signed=True)
        if declared.repository_id == TEXT_ID:
            return lambda raw, _: bytes(raw).decode("utf-8", "surrogatepass")
        return None

    def _make(self, found: Type) -> Reader:
        if found.kind in _AS_THEY_ARE:
            return _as_it_is
        if found.kind in _BY_KIND:
            return _BY_KIND[found.kind]
        if found.kind is Kind.SEQUENCE:
            return self._collection(found.content)
        if found.kind is Kind.ARRAY:
            read_elements = self._collection(found.content)
            return lambda raw, seen: read_elements(raw[0], seen)
        if found.kind in (Kind.STRUCT, Kind.EXCEPT):
            return self._struct(found)
        if found.kind in VALUETYPES or found.kind is Kind.VALUE_BOX:
            return lambda raw, seen: self._value(raw, seen, found.repository_id)
        if found.kind is Kind.ABSTRACT_INTERFACE:
            return lambda raw, seen: _reference(raw._v, seen) if raw._d else self._value(raw._v, seen, "")
        if found.kind is Kind.UNION:
            return self._union(found)
        if found.kind is Kind.ENUM:
            return _enumerator_reader(found)
        if found.kind is Kind.FIXED:
            return lambda raw, _: read_fixed(raw[0], found.scale)
        return lambda _raw, _: Opaque(found.kind.name.lower())

    def _collection(self, element: Type) -> Reader:
        kind = element.unaliased().kind
        if kind is Kind.CHAR:
            return lambda raw, _: list(raw.decode("latin-1"))
        if kind in _AS_THEY_ARE and element.repository_id not in FORMATTED:
            return _as_it_is

        def read(raw: list[Raw], seen: Seen) -> Value:
            if not raw:
                return []
            read_element = self.of(element)
            return [read_element(item, seen) for item in raw]

        return read

    def _struct(self, found: Type) -> Reader:
        name, repository_id, names = found.name, found.repository_id, tuple(found.names)
        readers = [self.of(member) for member in found.members]
        to_convert = [(index, reader) for index, reader in enumerate(readers) if reader is not _as_it_is]
        is_exception = found.kind is Kind.EXCEPT

        def read(raw: Raw, seen: Seen) -> Value:
            values = list(raw.members[: len(names)] if is_exception else raw)
            for index, reader in to_convert:
                values[index] = reader(values[index], seen)
            return Struct(name, repository_id, names, tuple(values))

        if is_exception and found.members and found.members[0].unaliased().kind is Kind.BOOLEAN:
            to_convert.append((0, lambda raw, _: bool(raw)))  # it was read as an octet
        return read

    def _union(self, found: Type) -> Reader:
        read_discriminator = self.of(found.content)
        index_by_label = found.index_by_label()

        def read(raw: Choice, seen: Seen) -> Value:
            index = index_by_label.get(raw._d, found.default_index)
            name = found.names[index] if index >= 0 else None
            value = self.of(found.members[index])(raw._v, seen) if index >= 0 else None
            is_default = raw._d not in index_by_label
            return Union(
                found.name, found.repository_id, read_discriminator(raw._d, seen), is_default, name, value
            )

        return read

    def _value(self, instance: Instance | None, seen: Seen, declared_id: str) -> Value:
        if instance is None:
            return None
        if id(instance) in seen:
            return seen[id(instance)]
        seen[id(instance)] = _SHARED
        of = instance.value_class
        parts = zip(of.members, instance.state, strict=True)
        values = tuple([self.of(member)(part, seen) for member, part in parts])
        value: Value
        if of.type.kind is Kind.VALUE_BOX:
            value = values[0]
        else:
            value = java.natural(Struct(of.type.name, of.type.repository_id, of.names, values), declared_id)
        # Only a value with no others inside is shown twice, or a small graph could unfold to a huge tree.
        if isinstance(value, int | Decimal) or is_flat(of):
            seen[id(instance)] = value
        return value


def _is_python_type(declared: Type) -> bool:
    """Whether this is a Dictionary, BigInteger or Text in shape as well as in name."""
    if declared.kind is not Kind.ALIAS or declared.content.kind is not Kind.SEQUENCE:
        return False
    element = declared.content.content.unaliased()
    if declared.repository_id == DICTIONARY_ID:
        kinds = [member.unaliased().kind for member in element.members]
        return element.kind is Kind.STRUCT and kinds == [Kind.STRING, Kind.ANY]
    return declared.repository_id in (INTEGER_ID, TEXT_ID) and element.kind is Kind.OCTET


def is_flat(of: ValueClass) -> bool:
    """Whether it can hold no other valuetype."""
    return not any(map(_may_hold_values, of.members))


def _may_hold_values(declared: Type) -> bool:
    found = declared.unaliased()
    if found.kind in COLLECTIONS:
        found = found.content.unaliased()
    return found.kind in (Kind.ANY, Kind.ABSTRACT_INTERFACE) or found.inner is not None or bool(found.members)


def _enumerator_reader(found: Type) -> Reader:
    members = tuple(found.names)

    def read(ordinal: int, _: Seen) -> Value:
        name = members[ordinal] if ordinal < len(members) else ""
        return Enumerator(found.name, found.repository_id, name, ordinal, members)

    return read


def _dictionary(raw: list[Record], seen: Seen) -> Value:
    names = tuple([entry[0] for entry in raw])
    return Struct("Dictionary", DICTIONARY_ID, names, tuple([read_any(e[1], seen) for e in raw]))


def _formatted(raw: str, parse: Callable[[str], object]) -> Value:
    text = Formatted(raw)
    text.parse = parse
    return text


def read_fixed(raw: bytes, scale: int) -> Value:
    digits, sign = raw.hex()[:-1], raw.hex()[-1]
    if not digits.isdigit():
        return Opaque("a malformed fixed-point number")
    return Decimal((sign == "d", tuple(map(int, digits)), -scale))


def _float(bits: int, _: Seen) -> Value:
    number: float = struct.unpack("<f", bits.to_bytes(4, "little"))[0]
    return number


def _reference(raw: Record, _: Seen) -> Value:
    type_id, profiles = raw
    return Opaque(f"a reference to {type_id[:-1].decode('latin-1') or 'an object'}") if profiles else None


def _typecode(raw: Choice, _: Seen) -> Value:
    found = parse(raw._d, raw._v).root
    return Opaque(f"the TypeCode of {found.repository_id or found.kind.name.lower()}")


_BY_KIND: dict[Kind, Reader] = {
    Kind.ANY: read_any,
    Kind.FLOAT: _float,
    Kind.LONGDOUBLE: lambda raw, _: long_double_to_float(*raw[1:]),
    Kind.CHAR: lambda raw, _: chr(raw),
    Kind.WCHAR: lambda raw, _: str(raw._v),
    Kind.TYPECODE: _typecode,
    **dict.fromkeys(REFERENCES, _reference),
}
