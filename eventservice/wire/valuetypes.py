"""Reads and writes the contents of an any that holds valuetypes or value boxes.

The ORB's own valuetype decoder crashes on a malformed header and drops a derived type's state. A plain
descriptor will not do either, because two things depend on positions in the message:

- A value or repository id that appeared before is sent as an indirection: the distance back to it.
- A value may be cut into chunks, each with its length in front and an end tag after the last.

So these contents are read step by step: we walk their descriptor in Python, and the ORB reads only the
leaves. The result is a graph of Instances. On the way out, ids are written in full, distances are worked out
anew, and only custom values are chunked, as the standard requires.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, Self, TypeAlias

from omniORB import CORBA

from eventservice.orb.descriptors import (
    constructor_of,
    discriminator_of,
    element_of,
    kind_of,
    length_of,
    marshal,
    member_for,
    member_names_of,
    members_of,
    unmarshal,
)
from eventservice.orb.stream import Stream, probe
from eventservice.wire import budget, java
from eventservice.wire import descriptors as d
from eventservice.wire.budget import spend
from eventservice.wire.descriptors import Descriptor, Raw, Record
from eventservice.wire.refusal import TooIntricate, Unsupported, refusal
from eventservice.wire.steps import RUN, Computed, Run, Steps
from eventservice.wire.typecode import COLLECTIONS, INDIRECTION, Kind, Type

MAX_NESTED_COLLECTIONS = 32  # Java's, whose depth no TypeCode bounds

# A value's tag, and its flags.
_NULL, _VALUE = 0, 0x7FFFFF00
_HAS_CODEBASE, _ONE_ID, _ID_LIST, _CHUNKED = 1, 2, 6, 8

_NUMBER_SIZES: dict[int, int] = {
    **dict.fromkeys([Kind.BOOLEAN, Kind.OCTET], 1),
    **dict.fromkeys([Kind.SHORT, Kind.USHORT], 2),
    **dict.fromkeys([Kind.LONG, Kind.ULONG], 4),
    **dict.fromkeys([Kind.DOUBLE, Kind.LONGLONG, Kind.ULONGLONG], 8),
}
# The size and alignment of what a leaf starts with.
_FIRST_SIZES = {**_NUMBER_SIZES, Kind.STRING: 4, Kind.WSTRING: 4, Kind.WCHAR: 1}
_PARTS_PER_STEP = 3
_BYTES_PER_PART = 100
_MEMBERS_PER_STRUCT = 64
_BAD_CHUNKS = "a value's chunks do not match its TypeCode"


@dataclass(eq=False)
class ValueClass:
    """A valuetype or box, compiled."""

    type: Type
    names: tuple[str, ...]
    members: list[Type]
    state: Descriptor
    is_checked: bool = False


class ValueLayout(NamedTuple):
    """Stands in a descriptor where a value lies. The ORB never sees it."""

    declared: ValueClass | None
    find_known: Callable[[str], ValueClass | None]


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    value_class: ValueClass
    # As the header had them, with their terminators; empty if it had none.
    repository_id: bytes
    codebase: bytes
    state: Raw = None


class Stepwise(tuple[Any, ...]):
    """The descriptor that the ORB gets for a `layout` with ValueLayouts in it. It reads to Contents."""

    layout: Descriptor

    def __new__(cls, layout: Descriptor) -> Self:
        start = d.struct_of(probe(), make=partial(_start_reading, layout))
        made = super().__new__(cls, d.union_by_key(start, partial(_finish_reading, layout), default=RUN))
        made.layout = layout
        return made


class Contents(d.ArmKey):
    """What a Stepwise has read. To the ORB it is a union, and also that union's discriminator."""

    def __init__(self, layout: Descriptor, raw: Raw) -> None:
        self.layout = layout
        self.raw = raw
        self._flattened: list[tuple[Descriptor, Raw]] = []  # if threads race to fill it, the first one wins

    def flatten(self) -> Raw:
        if not self._flattened:
            self._flattened.append(_Writer().flatten(self.layout, self.raw))
        descriptor, record = self._flattened[0]
        self.select(descriptor)
        return record

    _v = property(flatten)
    _d = m0 = property(lambda self: self)

    def __call__(self, _: Stream) -> None:
        """The probe in the discriminator calls this as it is written."""


def _start_reading(layout: Descriptor, address: int) -> "Contents | _Reader":
    if isinstance(address, Contents):  # a call within one process is copying it
        return address
    reader = _Reader(Stream(address))
    reader.run.begin(reader.whole(layout))
    return reader


def _finish_reading(layout: Descriptor, reader: "Contents | _Reader", _: None) -> Contents:
    if isinstance(reader, Contents):
        return reader
    contents = Contents(layout, reader.run.end())
    if budget.is_arriving():
        contents.flatten()  # now, so that the work is counted
    if reader.shares_with_earlier_any:
        # It is stored with its own copy of what it shares, which must be readable under its own TypeCode.
        descriptor = Stepwise(layout)
        try:
            contents = unmarshal(descriptor, marshal(descriptor, contents))
        except CORBA.SystemException:
            raise refusal(Unsupported("a value is shared by anys of different types; send copies")) from None
    return contents


def _number_size(layout: Descriptor) -> int:
    """0 for anything but a number."""
    return _NUMBER_SIZES.get(kind_of(layout), 0)


class _Reader:
    """Does what the ORB's marshaller does with a descriptor, but knows about values and chunks."""

    def __init__(self, stream: Stream) -> None:
        self.run = Run()
        self.shares_with_earlier_any = False
        self._stream = stream
        self._start = stream.read_position
        self._earlier = budget.values_so_far()
        self._level = 0  # how many chunked values we are inside
        self._ended_level = 0  # if not 0, an end tag has closed this level and all inside it
        self._chunk_end: int | None = None
        self._collections = 0

    def whole(self, layout: Descriptor) -> Steps:
        return (yield self._read(layout))

    def _read(self, layout: Descriptor) -> Descriptor | Steps:
        """What to yield in order to read this."""
        spend(_PARTS_PER_STEP)
        if type(layout) is ValueLayout:
            return self._value(layout)
        if type(layout) is Stepwise:
            return self._inner_any(layout.layout)
        kind = kind_of(layout)
        if kind == Kind.STRUCT:
            return self._struct(layout)
        if kind == Kind.UNION:
            return self._union(layout)
        if kind in COLLECTIONS:
            return self._collection(layout)
        return (
            self._leaf_in_chunk(layout, _FIRST_SIZES[kind])
            if self._level and kind in _FIRST_SIZES
            else layout
        )

    def _inner_any(self, layout: Descriptor) -> Steps:
        return Contents(layout, (yield self._read(layout)))

    def _struct(self, layout: Descriptor) -> Steps:
        members = []
        for member in members_of(layout):
            members.append((yield self._read(member)))
        return constructor_of(layout)(*members)

    def _union(self, layout: Descriptor) -> Steps:
        discriminator = yield self._read(discriminator_of(layout))
        return constructor_of(layout)(discriminator, (yield self._read(member_for(layout, discriminator))))

    def _collection(self, layout: Descriptor) -> Steps:
        element, count = element_of(layout), length_of(layout)
        if kind_of(layout) == Kind.SEQUENCE:
            bound, count = count, (yield self._read(d.ULONG))
            if 0 < bound < count:
                raise Unsupported("a sequence is longer than its bound")
        size = _number_size(element)
        items: Any = bytearray() if element == d.OCTET else []
        while (left := count - len(items)) > 0:
            if not size:
                items.append((yield self._read(element)))
                continue
            if self._level:
                left = min(left, (yield self._chunk_with(size)) // size)
            items += yield d.array_of(element, left)
        return bytes(items) if element == d.OCTET else items

    # ---- Values ----

    def _value(self, layout: ValueLayout) -> Steps:
        tag = yield self._tag() if self._level else d.ULONG
        if tag == _NULL:
            return None
        if tag == INDIRECTION:
            return self._shared(layout, (yield self._read(d.LONG)))
        position = self._stream.read_position - 4
        is_chunked = bool(tag & _CHUNKED)
        if tag & ~0xF != _VALUE or tag & _ID_LIST == 4 or (self._level and not is_chunked):
            raise Unsupported("a value has an invalid tag")
        codebase = (yield self._name()) if tag & _HAS_CODEBASE else b""
        repository_id = b""
        if tag & _ID_LIST:
            repository_id = yield self._id_list() if tag & _ID_LIST == _ID_LIST else self._name()
        of = self._class_of(layout, repository_id[:-1].decode("latin-1"), is_chunked)
        instance = self._earlier[position] = Instance(of, repository_id, codebase)

        self._level += is_chunked
        self._collections += of.type.is_custom
        if self._collections > MAX_NESTED_COLLECTIONS:
            raise TooIntricate(f"Java collections are nested more than {MAX_NESTED_COLLECTIONS} deep")
        instance.state = yield self._read(of.state)
        if of.type.is_custom:
            java.check_custom_state(of.type, dict(zip(of.names, instance.state, strict=True)))
        self._collections -= of.type.is_custom
        if is_chunked:
            yield self._end_tag()
        return instance

    def _class_of(self, layout: ValueLayout, repository_id: str, is_chunked: bool) -> ValueClass:
        declared = layout.declared
        declared_id = declared.type.repository_id if declared else ""
        if known := layout.find_known(repository_id or declared_id):
            return known
        if not declared or repository_id not in ("", declared_id):
            name = java.class_name(repository_id or declared_id)
            raise Unsupported(
                f"the TypeCode does not describe {name or 'a value'}; "
                "declare it as its own type, and use an array in place of a collection"
            )
        if declared.type.is_custom:
            raise Unsupported(
                f"{java.class_name(declared_id)} marshals itself, so its TypeCode does not describe it; "
                "send its data as plain fields, a struct or an array"
            )
        if budget.is_arriving():
            if not declared.is_checked:
                java.check_described(declared.type)
                declared.is_checked = True
            # Java ORBs do not chunk a plain object. This is the class of an IDL struct, in the IDL's order.
            if is_chunked and not self._level and java.is_from_java(declared.type):
                raise java.written_by_helper(declared_id)
        return declared

    def _shared(self, layout: ValueLayout, distance: int) -> Instance:
        instance: Instance = self._target(distance, Instance)
        actual, declared = instance.value_class.type, layout.declared
        spend(len(actual.repository_id) // _BYTES_PER_PART)
        # A Java TypeCode does not list the interfaces that a class implements.
        if declared and not actual.is_a(declared.type) and not java.is_java(actual.repository_id):
            raise Unsupported("a shared value is not of the type that its TypeCode gives")
        self.shares_with_earlier_any |= self._stream.read_position - 4 + distance < self._start
        return instance

    def _target(self, distance: int, expected: type) -> Any:
        """What lies this far from the number that has just been read."""
        target = self._earlier.get(self._stream.read_position - 4 + distance) if distance < -4 else None
        if not isinstance(target, expected):
            raise Unsupported("an indirection does not point at an earlier value or repository id")
        return target

    def _name(self) -> Steps:
        """A repository id or a codebase URL."""
        length = yield d.ULONG
        if length == INDIRECTION:
            name = self._target((yield d.LONG), bytes)
        else:
            position = self._stream.read_position - 4
            name = self._earlier[position] = yield d.array_of(d.OCTET, length)
        spend(_PARTS_PER_STEP + len(name) // _BYTES_PER_PART)
        if name.find(0) != len(name) - 1 or not name:
            raise Unsupported("a value's repository id is not terminated where its length says")
        return name

    def _id_list(self) -> Steps:
        """Gives the first id, which is the value's own. The others are its bases'."""
        count = yield d.ULONG
        if count == INDIRECTION:
            return self._target((yield d.LONG), list)[0]
        position, ids = self._stream.read_position - 4, []
        for _ in range(count):
            ids.append((yield self._name()))
        if not ids:
            raise Unsupported("a value has an empty list of repository ids")
        self._earlier[position] = ids
        return ids[0]

    # ---- Chunks ----

    def _left_in_chunk(self) -> int:
        left = 0 if self._chunk_end is None else self._chunk_end - self._stream.read_position
        if left < 0:
            raise Unsupported(_BAD_CHUNKS)
        return left

    def _after_chunk(self) -> Steps:
        """Skips the padding that is left of this chunk, and gives the next long."""
        spend(_PARTS_PER_STEP)
        if self._ended_level:
            raise Unsupported(_BAD_CHUNKS)
        if padding := self._left_in_chunk():
            yield d.array_of(d.OCTET, padding)
        word = yield d.LONG
        self._chunk_end = self._stream.read_position + word if 0 < word < _VALUE else None
        return word

    def _chunk_with(self, size: int) -> Steps:
        """Moves to a chunk that has at least this many bytes left, and gives their number."""
        while (left := self._left_in_chunk()) < size:
            if not 0 <= (yield self._after_chunk()) < _VALUE:
                raise Unsupported(_BAD_CHUNKS)
        return left

    def _leaf_in_chunk(self, layout: Descriptor, size: int) -> Steps:
        if self._left_in_chunk() < size:
            yield self._chunk_with(size)
        return (yield layout)

    def _tag(self) -> Steps:
        """A null or an indirection lies inside a chunk, and the header of a value between two."""
        while self._left_in_chunk() < 4:
            word = yield self._after_chunk()
            if self._chunk_end is None:
                return word
        tag = yield d.ULONG
        if tag not in (_NULL, INDIRECTION):
            raise Unsupported(_BAD_CHUNKS)
        return tag

    def _end_tag(self) -> Steps:
        """One tag may end several nested values. It is the negated level of the outermost."""
        while not self._ended_level:
            if self._left_in_chunk() >= 4 or not -self._level <= (word := (yield self._after_chunk())) <= 0:
                raise Unsupported(_BAD_CHUNKS)
            self._ended_level = -word
        if self._ended_level == self._level:
            self._ended_level = 0
        self._level -= 1


class _Written(threading.local):
    def __init__(self) -> None:
        self.tags: dict[int, int] = {}  # where each shared value of the any being written starts, by number


_written = _Written()
_Parts: TypeAlias = Iterator[tuple[Descriptor, Raw]]


class _Writer:
    """Turns Contents into one flat run of leaves, which the ORB writes."""

    def __init__(self) -> None:
        self._layouts: list[Descriptor] = []
        self._values: list[Raw] = []
        self._tag_index: dict[Instance, int] = {}
        self._shared: dict[int, int] = {}  # from a tag's index to the value's number
        self._level = 0
        self._chunk: list[tuple[Descriptor, Raw]] | None = None

    def flatten(self, layout: Descriptor, raw: Raw) -> tuple[Descriptor, Raw]:
        pending: list[_Parts] = [iter([(layout, raw)])]
        while pending:
            for part in pending[-1]:
                if (inner := self._parts(*part)) is not None:
                    pending.append(inner)
                    break
            else:
                pending.pop()
        for index, number in self._shared.items():
            self._layouts[index] = d.struct_of(d.ULONG, probe())
            self._values[index] = Record(self._values[index], partial(_note_tag, number))
        layouts, values = self._layouts, self._values
        while True:  # a struct can have only as many members as Record has names, so nest them
            starts = range(0, len(layouts), _MEMBERS_PER_STRUCT)
            layouts = [d.struct_of(*layouts[at : at + _MEMBERS_PER_STRUCT]) for at in starts] or [
                d.struct_of()
            ]
            values = [Record(*values[at : at + _MEMBERS_PER_STRUCT]) for at in starts] or [Record()]
            if len(layouts) == 1:
                return layouts[0], values[0]

    def _parts(self, layout: Descriptor, raw: Raw) -> _Parts | None:
        """Adds a leaf, or gives the parts of anything else."""
        spend(1)
        if type(layout) is ValueLayout:
            return self._value(raw)
        if type(layout) is Stepwise:
            return iter([(raw.layout, raw.raw)])
        kind = kind_of(layout)
        if kind == Kind.STRUCT:
            return (
                (member, getattr(raw, name))
                for name, member in zip(member_names_of(layout), members_of(layout), strict=True)
            )
        if kind == Kind.UNION:
            return iter([(discriminator_of(layout), raw._d), (member_for(layout, raw._d), raw._v)])
        if kind in COLLECTIONS:
            if kind == Kind.SEQUENCE:
                self._add_state(d.ULONG, len(raw))
            if not _number_size(element_of(layout)) or not raw:
                return zip(repeat(element_of(layout)), raw)
            self._add_state(d.array_of(element_of(layout), len(raw)), raw)
        elif kind not in (Kind.NULL, Kind.NATIVE):
            self._add_state(layout, raw)
        return None

    def _value(self, instance: Instance | None) -> _Parts:
        if instance is None:
            self._add_state(d.ULONG, _NULL)
            return
        if instance in self._tag_index:
            number = self._shared.setdefault(self._tag_index[instance], len(self._shared))
            self._add_state(d.ULONG, INDIRECTION)
            self._add_state(Computed.descriptor(), Computed(partial(_distance_to_tag, number)))
            return
        is_chunked = self._level > 0 or instance.value_class.type.is_custom
        flags = _CHUNKED * is_chunked | _ONE_ID * bool(instance.repository_id) | bool(instance.codebase)
        self._chunk = None
        self._tag_index[instance] = len(self._layouts)
        self._add(d.ULONG, _VALUE | flags)
        for name in filter(None, (instance.codebase, instance.repository_id)):
            self._add(d.OCTETS, name)
        self._level += is_chunked
        yield instance.value_class.state, instance.state
        if is_chunked:
            self._chunk = None
            self._add(d.LONG, -self._level)
            self._level -= 1

    def _add_state(self, layout: Descriptor, raw: Raw) -> None:
        if self._level:
            if self._chunk is None:
                self._chunk = []
                self._add(Computed.descriptor(), Computed(partial(_chunk_length, self._chunk)))
            self._chunk.append((layout, raw))
        self._add(layout, raw)

    def _add(self, layout: Descriptor, raw: Raw) -> None:
        if isinstance(raw, str | bytes | list):
            spend(
                len(raw) // _BYTES_PER_PART
            )  # an indirection to an earlier any is small, but its copy is not
        self._layouts.append(layout)
        self._values.append(raw)


def _note_tag(number: int, stream: Stream) -> None:
    _written.tags[number] = stream.write_position - 4


def _distance_to_tag(number: int, stream: Stream) -> int:
    return _written.tags[number] - stream.write_position


def _chunk_length(leaves: list[tuple[Descriptor, Raw]], stream: Stream) -> int:
    """The bytes that the ORB is about to write for these, after the length itself."""
    position = start = (stream.write_alignment + 3) // 4 * 4 + 4
    for layout, raw in leaves:
        kind = kind_of(layout)
        if kind == Kind.ARRAY:
            alignment = _number_size(element_of(layout))
            size = alignment * len(raw)
        elif kind == Kind.WSTRING:
            mark = 2 if raw else 0
            alignment, size = 4, 4 + mark + len(raw.encode("utf-16-le", "surrogatepass"))
        elif kind == Kind.WCHAR:
            alignment, size = 1, 3
        else:
            alignment = size = _number_size(layout) or 4  # else a Computed
        position += -position % alignment + size
    return position - start
