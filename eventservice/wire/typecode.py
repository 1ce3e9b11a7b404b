"""Parses and checks the bytes of a TypeCode from a client. No ORB is involved."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from eventservice.wire.budget import spend
from eventservice.wire.refusal import TooIntricate, Unsupported

MAX_NESTING = 128
MAX_TYPECODE_BYTES = 1 << 20
MAX_FIXED_DIGITS = 31
_PARTS_PER_ENCAPSULATION = 10
INDIRECTION = 0xFFFFFFFF


class Kind(IntEnum):
    """CORBA's TCKind."""

    NULL = 0
    VOID = 1
    SHORT = 2
    LONG = 3
    USHORT = 4
    ULONG = 5
    FLOAT = 6
    DOUBLE = 7
    BOOLEAN = 8
    CHAR = 9
    OCTET = 10
    ANY = 11
    TYPECODE = 12
    PRINCIPAL = 13
    OBJREF = 14
    STRUCT = 15
    UNION = 16
    ENUM = 17
    STRING = 18
    SEQUENCE = 19
    ARRAY = 20
    ALIAS = 21
    EXCEPT = 22
    LONGLONG = 23
    ULONGLONG = 24
    LONGDOUBLE = 25
    WCHAR = 26
    WSTRING = 27
    FIXED = 28
    VALUE = 29
    VALUE_BOX = 30
    NATIVE = 31
    ABSTRACT_INTERFACE = 32
    LOCAL_INTERFACE = 33
    COMPONENT = 34
    HOME = 35
    EVENT = 36


REFERENCES = frozenset({Kind.OBJREF, Kind.COMPONENT, Kind.HOME})
VALUETYPES = frozenset({Kind.VALUE, Kind.EVENT})
STRINGS = frozenset({Kind.STRING, Kind.WSTRING})
COLLECTIONS = frozenset({Kind.SEQUENCE, Kind.ARRAY})
# The kinds whose parameters travel in an encapsulation.
ENCAPSULATED = (
    REFERENCES
    | VALUETYPES
    | COLLECTIONS
    | {Kind.STRUCT, Kind.UNION, Kind.ENUM, Kind.ALIAS, Kind.EXCEPT, Kind.VALUE_BOX}
    | {Kind.NATIVE, Kind.ABSTRACT_INTERFACE, Kind.LOCAL_INTERFACE}
)
_LABEL_FORMATS = {
    Kind.SHORT: "h",
    Kind.LONG: "i",
    Kind.LONGLONG: "q",
    Kind.USHORT: "H",
    Kind.ULONG: "I",
    Kind.ULONGLONG: "Q",
    Kind.ENUM: "I",
    Kind.BOOLEAN: "B",
    Kind.CHAR: "B",
    Kind.OCTET: "B",
}

# What follows the kind: an encapsulation, a string's bound, a fixed's digits and scale, or nothing.
Parameters: TypeAlias = bytes | int | tuple[int, ...] | None


@dataclass(slots=True, eq=False, repr=False)
class Type:
    """One node of a TypeCode. A recursive type is a cycle of these."""

    kind: Kind
    repository_id: str = ""
    name: str = ""
    # A bound, an array's length or a fixed's digits.
    length: int = 0
    scale: int = 0
    # An element, an alias's or box's content, a union's discriminator or a valuetype's base.
    inner: "Type | None" = None
    names: list[str] = field(default_factory=list)
    members: list["Type"] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    default_index: int = -1
    is_custom: bool = False

    @property
    def content(self) -> "Type":
        if self.inner is None:
            raise Unsupported("a type is defined as itself")
        return self.inner

    def unaliased(self) -> "Type":
        found = self
        for _ in range(MAX_NESTING):
            if found.kind is not Kind.ALIAS:
                return found
            spend(1)
            found = found.content
        raise TooIntricate(f"an alias goes through more than {MAX_NESTING} others")

    def index_by_label(self) -> dict[int, int]:
        """Which member each of a union's labels selects. The default member's label is only a filler."""
        indexes: dict[int, int] = {}
        for index, label in enumerate(self.labels):
            if index != self.default_index:
                indexes.setdefault(label, index)
        return indexes

    def is_a(self, other: "Type") -> bool:
        """Whether a value or box of this type may stand where `other` is declared."""
        lineage = [self] if self.kind is Kind.VALUE_BOX else self.lineage()
        return any(each.kind is other.kind and each.repository_id == other.repository_id for each in lineage)

    def lineage(self) -> list["Type"]:
        """A valuetype, then its bases."""
        lineage = [self]
        while (base := lineage[-1].content.unaliased()).kind not in (Kind.NULL, Kind.VOID):
            if base.kind not in VALUETYPES:
                raise Unsupported("a valuetype's base is not a valuetype")
            if len(lineage) > MAX_NESTING:
                raise TooIntricate(f"a valuetype has more than {MAX_NESTING} bases")
            spend(1)
            lineage.append(base)
        return lineage


@dataclass(slots=True)
class ParsedTypeCode:
    root: Type
    # The same parameters in little-endian order, with the padding (where senders leave garbage) zeroed.
    canonical: Parameters
    # 0xFF for each byte of the encapsulation that means something, 0 for padding.
    mask: bytes = b""
    big_endian: bool = False


def parse(kind: int, parameters: Parameters) -> ParsedTypeCode:
    """Check a whole TypeCode, or raise Unsupported."""
    if isinstance(parameters, bytes):
        if len(parameters) > MAX_TYPECODE_BYTES:
            raise TooIntricate(f"a TypeCode is longer than {MAX_TYPECODE_BYTES} bytes")
        spend(_PARTS_PER_ENCAPSULATION + len(parameters) // 2)
        # Indirections may point at the outermost kind, so the parser must see it in its place.
        data = struct.pack("<II", kind, len(parameters)) + parameters
        parser = _Parser(data, octet_labels=False)
        try:
            root = parser.typecode()
        except Unsupported:
            if not parser.met_default_label:
                raise
            spend(len(parameters) // 2)
            parser = _Parser(data, octet_labels=True)
            root = parser.typecode()
        return ParsedTypeCode(root, bytes(parser.canonical[8:]), bytes(parser.mask[8:]), parameters[0] == 0)
    root = Type(_known_kind(kind))
    if isinstance(parameters, int):
        root.length = parameters
    elif parameters is not None:
        root.length, root.scale = _checked_fixed(*parameters)
    return ParsedTypeCode(root, parameters)


def _known_kind(number: int) -> Kind:
    if number == INDIRECTION:
        raise Unsupported("a TypeCode refers to another outside itself")
    if number > Kind.EVENT:
        raise Unsupported(f"a TypeCode has the unknown kind {number}")
    return Kind(number)


def _checked_fixed(digits: int, scale: int) -> tuple[int, int]:
    if digits > MAX_FIXED_DIGITS:
        raise Unsupported(f"a fixed-point type has {digits} digits")
    return digits, scale


class _Parser:
    """Reads a TypeCode, and writes its canonical form as it goes.

    Java ORBs write the label of a union's default member as one octet, whatever the discriminator's type.
    `octet_labels` reads that form.
    """

    def __init__(self, data: bytes, octet_labels: bool) -> None:
        self.canonical = bytearray()
        self.mask = bytearray(len(data))
        self.met_default_label = False
        self._data = data
        self._octet_labels = octet_labels
        self._position = 0
        # The innermost encapsulation: alignment counts from its start, and it has its own byte order.
        self._start = self._canonical_start = 0
        self._end = len(data)
        self._order = "<"
        self._nesting = 0
        # By position in the data: each type, and its position in the canonical form.
        self._type_at: dict[int, tuple[Type, int]] = {}
        self._last_length = 0  # where the canonical form has the length of the last encapsulation to end

    def typecode(self) -> Type:
        number = self._number("I")
        position = self._position - 4
        if number == INDIRECTION:
            target = self._type_at.get(position + 4 + self._read("i"))
            if target is None:
                raise Unsupported("an indirection does not point at an earlier part of its TypeCode")
            self._write("i", target[1] - len(self.canonical))
            return target[0]
        found = Type(_known_kind(number))
        self._type_at[position] = found, len(self.canonical) - 4
        if found.kind in STRINGS:
            found.length = self._number("I")
        elif found.kind is Kind.FIXED:
            found.length, found.scale = _checked_fixed(self._number("H"), self._number("h"))
        elif found.kind in ENCAPSULATED:
            self._encapsulation(found)
        return found

    def _encapsulation(self, found: Type) -> None:
        if self._nesting == MAX_NESTING:
            raise TooIntricate(f"a TypeCode is nested more than {MAX_NESTING} deep")
        size = self._number("I")
        outer = self._start, self._canonical_start, self._end, self._order
        if self._position + size > self._end:
            raise Unsupported("a TypeCode is cut short")
        self._start, self._end = self._position, self._position + size
        self._canonical_start = len(self.canonical)
        little_endian = self._read("B")
        if little_endian > 1:
            raise Unsupported("a TypeCode has no valid byte order")
        self._order = "<" if little_endian else ">"
        self._write("B", 1)
        self._nesting += 1
        self._parameters(found)
        self._nesting -= 1
        self._last_length = self._canonical_start - 4
        self._end_encapsulation(padding=self._end - self._position)
        self._position = self._end
        self._start, self._canonical_start, self._end, self._order = outer

    def _end_encapsulation(self, padding: int) -> None:
        self.canonical += bytes(padding)
        struct.pack_into("<I", self.canonical, self._last_length, len(self.canonical) - self._last_length - 4)

    def _parameters(self, found: Type) -> None:
        if found.kind in COLLECTIONS:
            found.inner = self.typecode()
            found.length = self._number("I")
            return
        found.repository_id = self._string()
        found.name = self._string()
        if found.kind in (Kind.ALIAS, Kind.VALUE_BOX):
            found.inner = self.typecode()
        elif found.kind is Kind.ENUM:
            found.names = [self._string() for _ in range(self._number("I"))]
        elif found.kind in (Kind.STRUCT, Kind.EXCEPT):
            for _ in range(self._number("I")):
                self._member(found)
        elif found.kind is Kind.UNION:
            self._union(found)
        elif found.kind in VALUETYPES:
            found.is_custom = self._number("h") == 1
            found.inner = self.typecode()
            for _ in range(self._number("I")):
                self._member(found)
                self._number("h")  # visibility

    def _member(self, found: Type) -> None:
        found.names.append(self._string())
        found.members.append(self.typecode())

    def _union(self, found: Type) -> None:
        found.inner = self.typecode()
        discriminator = found.inner.unaliased().kind
        if discriminator not in _LABEL_FORMATS:
            raise Unsupported(f"a union switches on {discriminator.name.lower()}")
        found.default_index = self._number("i")
        code = _LABEL_FORMATS[discriminator]
        for index in range(self._number("I")):
            if index == found.default_index:
                self._default_member(found, code)
            else:
                found.labels.append(self._number(code))
                self._member(found)
        if found.default_index >= len(found.members):
            raise Unsupported("a union's default is not one of its members")

    def _default_member(self, found: Type, code: str) -> None:
        """Its label means nothing. It is written so that both Java ORBs and the others can read it.

        At a multiple of four the two forms take the same room, unless the discriminator has eight bytes.
        """
        self.met_default_label = True
        label = self._read("B" if self._octet_labels else code)
        if padding := -len(self.canonical) % 4:  # only an encapsulation can end there
            self._end_encapsulation(padding)
        if self._octet_labels and code in "qQ":
            code = "B"
        # A big-endian label may be a zero octet and then garbage.
        self._write(code, label if self._order == "<" and not self._octet_labels else 0)
        found.labels.append(label)
        found.names.append(self._string(terminate=True))
        found.members.append(self.typecode())

    def _number(self, code: str) -> int:
        number = self._read(code)
        self._write(code, number)
        return number

    def _read(self, code: str) -> int:
        size = struct.calcsize("<" + code)
        self._position += -(self._position - self._start) % size
        number: int = struct.unpack_from(self._order + code, self._data, self._claim(size))[0]
        return number

    def _write(self, code: str, number: int) -> None:
        packed = struct.pack("<" + code, number)
        self.canonical += bytes(-(len(self.canonical) - self._canonical_start) % len(packed)) + packed

    def _string(self, terminate: bool = False) -> str:
        """An octet label and an empty name can read as a longer label and no name. `terminate` mends it."""
        size = self._read("I")
        position = self._claim(size)
        text = self._data[position : self._position]
        written = text or b"\0" * terminate
        self._write("I", len(written))
        self.canonical += written
        # Some old ORBs write an empty string with no terminator at all.
        if text and text.find(0) != size - 1:
            raise Unsupported("a name in a TypeCode is not terminated where its length says")
        return text[:-1].decode("latin-1")

    def _claim(self, size: int) -> int:
        position = self._position
        self._position += size
        if self._position > self._end:
            raise Unsupported("a TypeCode is cut short")
        self.mask[position : self._position] = b"\xff" * size
        return position
