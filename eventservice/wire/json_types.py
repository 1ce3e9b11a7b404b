"""The IDL types that JSON loses, noted beside it by path, so that the JSON can become the same any again.

A note holds a TypeCode and none of the data, which may be edited or removed on its way.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from functools import lru_cache

from omniORB import CORBA

from eventservice.orb.descriptors import marshal
from eventservice.orb.stream import clean_marshaller
from eventservice.wire.contents import DICTIONARY_ID, INTEGER_ID, PAIRS_ID, TEXT_ID
from eventservice.wire.descriptors import Choice, Raw
from eventservice.wire.editing import Old
from eventservice.wire.from_json import JsonEditor
from eventservice.wire.opaque import ANY, TYPECODE, OpaqueAny, head_in
from eventservice.wire.python_data import from_python
from eventservice.wire.typecode import COLLECTIONS, Kind, Parameters, Type
from eventservice.wire.valuetypes import Contents

_PYTHON_TYPES = (DICTIONARY_ID, INTEGER_ID, PAIRS_ID, TEXT_ID)
_WIDE_INTEGERS = (Kind.LONGLONG, Kind.ULONGLONG)


def notes_on(value: OpaqueAny, path: str) -> Iterator[tuple[str, str]]:
    """For this any and each within it, unless its JSON alone would be given the same type."""
    head, raw = value._d, value._v
    if not _is_plain(head.type, raw):
        yield path, _note(head._d, head._v)
    if type(raw) is not Contents:
        yield from _notes_within(head.type, raw, path)


def _is_plain(held: Type, raw: Raw) -> bool:
    if held.unaliased().kind is Kind.ANY:  # the any inside has the same path, and stands in for it
        return True
    if held.kind in _WIDE_INTEGERS:
        return from_python(raw)._d.type.kind is held.kind
    if held.kind is Kind.DOUBLE:
        return math.isfinite(raw)
    if held.kind in (Kind.STRING, Kind.SEQUENCE):
        return not held.length and (held.kind is Kind.STRING or held.content.kind is Kind.ANY)
    return held.kind in (Kind.NULL, Kind.BOOLEAN, Kind.LONG) or held.repository_id in _PYTHON_TYPES


@lru_cache(256)
def _note(kind: int, parameters: Parameters) -> str:
    return b64encode(clean_marshaller(TYPECODE)(Choice(kind, parameters))).decode()


def _notes_within(declared: Type, raw: Raw, path: str) -> Iterator[tuple[str, str]]:
    """Its paths are those that an Editor gives."""
    found = declared.unaliased()
    if found.kind is Kind.ANY:
        yield from notes_on(raw, path)
    elif declared.repository_id in (DICTIONARY_ID, PAIRS_ID) and found.kind is Kind.SEQUENCE:
        for entry in raw if declared.repository_id == DICTIONARY_ID else ():
            yield from _notes_within(found.content.unaliased().members[1], entry[1], f"{path}[{entry[0]!r}]")
    elif found.kind in COLLECTIONS and not isinstance(
        items := raw[0] if found.kind is Kind.ARRAY else raw, bytes
    ):
        for index, item in enumerate(items):
            yield from _notes_within(found.content, item, f"{path}[{index}]")
    elif found.kind is Kind.STRUCT:
        for name, member, item in zip(found.names, found.members, raw, strict=True):
            yield from _notes_within(member, item, f"{path}[{name!r}]")
    elif found.kind is Kind.UNION and (at := found.index_by_label().get(raw._d, found.default_index)) >= 0:
        yield from _notes_within(found.members[at], raw._v, f"{path}[{found.names[at] or '_v'!r}]")


def with_noted_types(data: object, notes: Mapping[str, str], codeset: str, path: str) -> OpaqueAny:
    """Raises ValueError, naming the part that does not fit its type."""
    try:
        return _NotedEditor(codeset, notes).any(None, data, path)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


class _NotedEditor(JsonEditor):
    def __init__(self, codeset: str, notes: Mapping[str, str]) -> None:
        super().__init__(codeset, {})
        self._notes = notes

    def any(self, old: Old | None, data: object, path: str) -> OpaqueAny:
        if path in self._notes:
            try:
                head = head_in(b64decode(self._notes[path], validate=True))
            except (ValueError, TypeError, CORBA.SystemException):
                raise ValueError(f"the type that is given for {path} is no TypeCode") from None
            try:
                marshal(ANY, made := OpaqueAny(head, self.part(head.type, None, data, path)))
            except CORBA.SystemException:
                raise ValueError(f"{path} has a type that cannot be made from JSON") from None
            return made
        if isinstance(data, dict):
            data = {key: self.any(None, item, f"{path}[{key!r}]") for key, item in data.items()}
        elif isinstance(data, list):
            data = [self.any(None, item, f"{path}[{index}]") for index, item in enumerate(data)]
        return super().any(None, data, path)
