"""Turns a checked TypeCode into a descriptor that says only where the bytes lie.

Member names are not used. What the ORB would alter or crash on is read as something simpler: a float as its
bits, a char as an octet, an object reference as the struct that it is on the wire.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from eventservice.orb.descriptors import basic
from eventservice.orb.stream import Stream, probe
from eventservice.wire import descriptors as d
from eventservice.wire import java
from eventservice.wire.budget import spend
from eventservice.wire.descriptors import Choice, Descriptor, Raw, Record
from eventservice.wire.refusal import TooIntricate, Unsupported, refusal
from eventservice.wire.scalars import long_double_layout, wchar_layout
from eventservice.wire.typecode import REFERENCES, VALUETYPES, Kind, ParsedTypeCode, Type
from eventservice.wire.valuetypes import Stepwise, ValueClass, ValueLayout

# The marshaller recurses on the C stack. Recursive types are unrolled to this depth, where they refuse.
MAX_DEPTH = 128
MAX_STEPS = 100_000
_STEPS_PER_VALUETYPE = 10
_STEPS_PER_EXCEPTION = 5
_PARTS_PER_STEP = 4
_ID_BYTES_PER_STEP = 64  # exceptions and values keep copies of their id at each depth
# Structs, arrays and nulls take no bytes of their own, so a small message could make a huge number of them.
# These limit such "free parts": per byte of anything that can repeat, and in addition for a whole any.
_FREE_PARTS_PER_BYTE = 3
_FREE_PARTS_PER_ANY = MAX_DEPTH

_WORDS = {Kind.LONG, Kind.ULONG, Kind.FLOAT, Kind.ENUM}
_SMALL_SIZES = {Kind.SHORT: 2, Kind.USHORT: 2, Kind.BOOLEAN: 1, Kind.CHAR: 1, Kind.OCTET: 1}

TOO_DEEP = d.refusing(TooIntricate, f"the payload is nested more than {MAX_DEPTH} deep")


@dataclass(slots=True, frozen=True)
class _Part:
    descriptor: Descriptor
    least_bytes: int
    free_parts: int = 0


def _never(what: str) -> _Part:
    return _Part(d.refusing(Unsupported, f"{what} cannot be carried"), 1)


_SAME_FOR_EVERY_TYPE = {
    Kind.NULL: _Part(d.NOTHING, 0, 1),
    Kind.VOID: _Part(d.NOTHING, 0, 1),
    Kind.SHORT: _Part(d.SHORT, 2),
    Kind.USHORT: _Part(d.USHORT, 2),
    Kind.LONG: _Part(d.LONG, 4),
    Kind.ULONG: _Part(d.ULONG, 4),
    Kind.LONGLONG: _Part(basic(Kind.LONGLONG), 8),
    Kind.ULONGLONG: _Part(d.ULONGLONG, 8),
    Kind.FLOAT: _Part(d.ULONG, 4),  # widening to a double would quieten a signalling NaN
    Kind.DOUBLE: _Part(basic(Kind.DOUBLE), 8),
    Kind.BOOLEAN: _Part(d.BOOLEAN, 1),
    Kind.CHAR: _Part(d.OCTET, 1),
    Kind.OCTET: _Part(d.OCTET, 1),
    Kind.ENUM: _Part(d.ULONG, 4),
    # Without their bounds, which count the sender's bytes and not those after code set conversion.
    Kind.STRING: _Part(d.STRING, 5),
    Kind.WSTRING: _Part(d.WSTRING, 4),
    Kind.PRINCIPAL: _Part(d.OCTETS, 4),
    Kind.NATIVE: _never("a native type"),
    Kind.LOCAL_INTERFACE: _never("a local interface"),
    **dict.fromkeys(REFERENCES, _Part(d.REFERENCE, 8)),
}


class Compiler:
    """Compiles one TypeCode. `any_at` and `typecode` are the descriptors for those two kinds of member."""

    def __init__(
        self, parsed: ParsedTypeCode, any_at: Callable[[int], Descriptor], typecode: Descriptor
    ) -> None:
        self.steps = 0
        self._holds_values = False
        self._parsed = parsed
        self._any_at = any_at
        self._typecode = typecode
        self._done: dict[tuple[Type, int], _Part] = {}

    def layout(self, depth: int) -> Descriptor:
        """The descriptor for a value that is already `depth` deep in its message."""
        layout = _in_proportion(self._part(self._parsed.root, depth), _FREE_PARTS_PER_ANY)
        return Stepwise(layout) if self._holds_values else layout

    def value_class(self, found: Type, depth: int) -> ValueClass:
        self._count(_STEPS_PER_VALUETYPE + len(found.repository_id) // _ID_BYTES_PER_STEP)
        names, members = java.state(found)
        state = _in_proportion(self._members(members, depth), _FREE_PARTS_PER_BYTE)
        return ValueClass(found, tuple(names), members, d.struct_of(*state))

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TooIntricate(f"a type has more than {MAX_STEPS} parts")
        spend(steps * _PARTS_PER_STEP)

    def _part(self, declared: Type, depth: int) -> _Part:
        self._count(1)
        found = declared.unaliased()
        part = _SAME_FOR_EVERY_TYPE.get(found.kind) or self._done.get((found, depth))
        if part is None:
            part = self._leaf(found) or (
                self._container(found, depth + 1) if depth < MAX_DEPTH else _Part(TOO_DEEP, 4)
            )
            self._done[found, depth] = part
        return part

    def _leaf(self, found: Type) -> _Part | None:
        if found.kind is Kind.TYPECODE:
            return _Part(self._typecode, 4)
        if found.kind is Kind.FIXED:
            size = found.length // 2 + 1
            return _Part(_counted_array(d.OCTET, size), size)
        if found.kind is Kind.LONGDOUBLE:
            return _Part(long_double_layout(), 16)
        if found.kind is Kind.WCHAR:
            return _Part(wchar_layout(), 3)
        if found.kind is Kind.ABSTRACT_INTERFACE:
            self._holds_values = True
            return _Part(d.union_of(d.BOOLEAN, {True: d.REFERENCE}, ValueLayout(None, _java_class)), 5)
        return None

    def _container(self, found: Type, depth: int) -> _Part:
        if found.kind is Kind.ANY:
            return _Part(self._any_at(depth), 4)
        if found.kind is Kind.SEQUENCE:
            return _Part(d.sequence_of(_in_proportion(self._part(found.content, depth), 0), found.length), 4)
        if found.kind is Kind.ARRAY:
            element, length = self._part(found.content, depth), found.length
            descriptor = _counted_array(element.descriptor, length)
            return _Part(descriptor, element.least_bytes * length, element.free_parts * length + 1)
        if found.kind is Kind.UNION:
            return self._union(found, depth)
        if found.kind in VALUETYPES or found.kind is Kind.VALUE_BOX:
            self._holds_values = True
            return _Part(ValueLayout(self.value_class(found, depth), _java_class), 4)
        return self._struct(found, depth)

    def _struct(self, found: Type, depth: int) -> _Part:
        members = self._members(found.members, depth)
        if found.kind is Kind.EXCEPT:
            self._count(_STEPS_PER_EXCEPTION + len(found.repository_id) // _ID_BYTES_PER_STEP)
            descriptor = _exception_layout(found, members.descriptor, self._starts_aligned(found))
        else:
            descriptor = d.struct_of(*members.descriptor)
        return _Part(descriptor, members.least_bytes, members.free_parts + 1)

    def _members(self, members: list[Type], depth: int) -> _Part:
        """One part whose descriptor is the list of the members' descriptors."""
        parts = [self._part(member, depth) for member in members]
        return _Part(
            [part.descriptor for part in parts],
            sum(part.least_bytes for part in parts),
            sum(part.free_parts for part in parts),
        )

    def _starts_aligned(self, found: Type) -> bool:
        return found is self._parsed.root and len(self._parsed.mask) % 4 == 0 and not self._parsed.big_endian

    def _union(self, found: Type, depth: int) -> _Part:
        discriminator = self._part(found.content, depth)
        members = [_in_proportion(self._part(member, depth), 1) for member in found.members]
        default = members[found.default_index] if found.default_index >= 0 else d.NOTHING
        labelled = {label: members[index] for label, index in found.index_by_label().items()}
        return _Part(d.union_of(discriminator.descriptor, labelled, default), discriminator.least_bytes)


def _java_class(repository_id: str) -> ValueClass | None:
    return _compile_java_class(repository_id) if repository_id in java.CLASSES else None


@cache
def _compile_java_class(repository_id: str) -> ValueClass:
    found = java.CLASSES[repository_id].type
    return Compiler(ParsedTypeCode(found, None), lambda _: TOO_DEEP, TOO_DEEP).value_class(found, 0)


def _counted_array(element: Descriptor, length: int) -> Descriptor:
    """Wrapped in a Record, whose constructor charges the array to the budget."""
    return d.struct_of(d.array_of(element, length))


def _in_proportion(part: _Part, allowance: int) -> Descriptor:
    if part.free_parts > part.least_bytes * _FREE_PARTS_PER_BYTE + allowance:
        raise TooIntricate("a type has many more parts than bytes")
    return part.descriptor


class ExceptionBody(Choice):
    """`members` is the same whichever form came."""

    __slots__ = ("members",)

    def __init__(self, first: Raw, rest: Raw, members: tuple[Raw, ...]) -> None:
        super().__init__(first, rest)
        self.members = members

    def with_members(self, changed: list[Raw]) -> "ExceptionBody":
        """A copy in the same form."""
        members = (*changed, *self.members[len(changed) :])  # the layout may end with a probe
        id_parts = len(self._v) - len(members)
        if id_parts < 0:
            return ExceptionBody(members[0], Record(*members[1:]), members)
        return ExceptionBody(self._d, Record(*self._v[:id_parts], *members), members)


def _exception_layout(exception: Type, members: list[Descriptor], id_is_next: bool) -> Descriptor:
    """An exception in an any, with its repository id before its members or, from omniORB 4.2, without.

    The marshaller cannot look ahead. So we read as much as the first member would take, and see whether that
    is how the id begins. Either form goes out as it came in. `id_is_next` says that an id would start at the
    very next byte, in little-endian order.
    """
    text = exception.repository_id.encode("latin-1") + b"\0"
    first = exception.members[0].unaliased().kind if members else Kind.NULL
    if first is Kind.STRING:
        return _after_string(exception.repository_id, members)
    if first in _WORDS:
        return _after_number(members[0], len(text), text, members)
    if first in _SMALL_SIZES and id_is_next:
        size = _SMALL_SIZES[first]
        whole = len(text).to_bytes(4, "little") + text
        start = int.from_bytes(whole[:size], "little", signed=first is Kind.SHORT)
        members = [*members, d.struct_of(probe(), make=_refuse_big_endian)]
        # A boolean is read as an octet here, or every length would look like TRUE.
        return _after_number(d.OCTET if size == 1 else members[0], start, whole[size:], members)
    return _after_number(d.ULONG, len(text), text, members, id_is_required=True)


def _refuse_big_endian(address: int | None) -> Record:
    """The guess took the TypeCode's byte order for the message's, which it need not be."""
    if address and Stream(address).is_big_endian:
        raise refusal(Unsupported("an exception's TypeCode is not in the byte order of its message"))
    return Record(None)


def _after_string(repository_id: str, members: list[Descriptor]) -> Descriptor:
    def make(first: str, rest: Record) -> ExceptionBody:
        return ExceptionBody(first, rest, rest if first == repository_id else (first, *rest))

    return d.union_of(d.STRING, {repository_id: d.struct_of(*members)}, d.struct_of(*members[1:]), make)


def _after_number(
    number: Descriptor, start: int, rest_of_id: bytes, members: list[Descriptor], id_is_required: bool = False
) -> Descriptor:
    reason = "an exception does not start with its repository id"

    def check(found: bytes) -> Record:
        if found != rest_of_id:
            raise refusal(Unsupported(reason))
        return Record(found)

    def make(first: int, rest: Record) -> ExceptionBody:
        return ExceptionBody(first, rest, rest[1:] if first == start else (first, *rest))

    with_id = d.struct_of(d.struct_of(d.array_of(d.OCTET, len(rest_of_id)), make=check), *members)
    without_id = d.refusing(Unsupported, reason) if id_is_required else d.struct_of(*members[1:])
    return d.union_of(number, {start: with_id}, without_id, make)
