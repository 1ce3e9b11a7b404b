"""Java objects in an any (`insert_Value`), whose TypeCodes do not say how their data is laid out.

A Java ORB writes an object's fields sorted by name, primitives first, and gives its class the repository id
RMI:NAME:HASH:VERSION. The TypeCode that goes with it is unreliable:

- The JDK's says that a String boxes a `string`, and that a field of type Object is a value. They are a
  `wstring` and an any.
- JacORB's lists fields in the order of the source, and leaves out the final ones.
- Neither describes what a class's own writeObject adds, nor the class of an object in a field of a more
  general type.

So we sort the fields, check them against the hash in the id, and know the JDK's common classes by their ids.
"""

import hashlib
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import islice, product
from operator import itemgetter
from typing import Any, NamedTuple

from eventservice.values import Struct, Value
from eventservice.wire.budget import spend
from eventservice.wire.refusal import Unsupported
from eventservice.wire.typecode import Kind, Type

STRING_ID = "IDL:omg.org/CORBA/WStringValue:1.0"
_CLASS_ID = "RMI:javax.rmi.CORBA.ClassDesc:2BABDA04587ADCCC:CFBF02CF5294176B"
_RMI_ID = re.compile(r"RMI:([^:]{1,1000}):([0-9A-Fa-f]{16})(?::[0-9A-Fa-f]{16})?")
_SIGNATURES = {
    Kind.OCTET: "B",
    Kind.WCHAR: "C",
    Kind.CHAR: "C",
    Kind.DOUBLE: "D",
    Kind.FLOAT: "F",
    Kind.LONG: "I",
    Kind.LONGLONG: "J",
    Kind.SHORT: "S",
    Kind.BOOLEAN: "Z",
}
_SENT_AS_ANY = ("java.lang.Object", "java.io.Serializable", "java.io.Externalizable")
# A field of an interface with no methods has another layout, and a TypeCode does not list methods.
_HAS_METHODS = re.compile(
    r"java\.(lang\.(CharSequence|Comparable|Iterable)|util\.\w*(Collection|List|Set|Map|Queue|Deque))"
)
_MAX_HASH_TRIALS = 81
_MAX_DECIMAL_BITS = 10_000  # converting to decimal takes quadratic time
_ANY = Type(Kind.ANY)


def _parse_id(repository_id: str) -> tuple[str, int] | None:
    """A Java class's name and hash. The hash is 0 for an interface or a class that is not Serializable."""
    if repository_id in (STRING_ID, _CLASS_ID):
        return "java.lang.String" if repository_id == STRING_ID else "java.lang.Class", 1
    found = _RMI_ID.fullmatch(repository_id)
    if not found:
        return None
    return re.sub(r"\\U([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), found[1]), int(found[2], 16)


def class_name(repository_id: str) -> str:
    """The name of a Java class, or the start of any other id."""
    return (_parse_id(repository_id) or (repository_id[:1000],))[0]


def is_java(repository_id: str) -> bool:
    return _parse_id(repository_id) is not None


def is_from_java(found: Type) -> bool:
    """Whether a Java ORB made this TypeCode from a class. One compiled from IDL has an IDL name."""
    parsed = _parse_id(found.repository_id)
    return parsed is not None and found.kind is Kind.VALUE and found.name in (parsed[0], "")


def state(found: Type) -> tuple[list[str], list[Type]]:
    """The names and types of what a value or box really holds, in the order of its data."""
    if found.kind is Kind.VALUE_BOX:
        if class_name(found.repository_id) == "[Ljava.lang.Object;":
            return [""], [_sequence(_ANY)]
        return [""], [found.content]
    fields = [field for each in reversed(found.lineage()) for field in _own_fields(each)]
    return [name for name, _ in fields], [member for _, member in fields]


def _own_fields(found: Type) -> list[tuple[str, Type]]:
    fields = list(zip(found.names, found.members, strict=True))
    known = CLASSES.get(found.repository_id)
    if not is_from_java(found) or (known and known.type is found):
        return fields
    if not _hash_in_id(found):
        return []  # JacORB lists base classes that are not Serializable
    fields = [(name, _ANY if class_name(of.repository_id) in _SENT_AS_ANY else of) for name, of in fields]
    return sorted(fields, key=_field_order)


def _field_order(field: tuple[str, Type]) -> tuple[bool, str]:
    return field[1].kind not in _SIGNATURES, field[0]


def _hash_in_id(found: Type) -> int:
    return (_parse_id(found.repository_id) or ("", 0))[1]


def check_described(found: Type) -> None:
    """Raise Unsupported unless `state` is sure to be all that a value of this type holds."""
    for each in found.lineage() if found.kind is not Kind.VALUE_BOX else ():
        fields = list(zip(each.names, each.members, strict=True))
        spend(len(fields))
        if is_from_java(each):
            if _hash_in_id(each) and not _matches_hash(each):
                raise Unsupported(
                    f"the TypeCode of {class_name(each.repository_id)} does not describe all of its data; "
                    "remove its final fields and writeObject, or send an IDL struct"
                )
        elif each.repository_id.startswith("RMI:") and fields != sorted(fields, key=_field_order):
            raise Unsupported(
                f"the TypeCode of {class_name(each.repository_id)} has its members out of Java's order; "
                "send an IDL struct"
            )


def _matches_hash(found: Type) -> bool:
    """The hash covers the base's hash, whether there is a writeObject, and each field's name and type."""
    fields = sorted(zip(found.names, found.members, strict=True), key=lambda field: field[0])
    names = [name for name, _ in fields]
    choices = [_signatures(member) for _, member in fields]
    if not all(choices) or not "".join(names).isascii():
        return all(names)  # the hash cannot be worked out, but the order of the fields can
    start = _hash_in_id(found.content).to_bytes(8) + (1).to_bytes(4)
    for signatures in islice(product(*choices), _MAX_HASH_TRIALS):
        spend(len(fields))
        texts = [
            text.encode(errors="replace") for pair in zip(names, signatures, strict=True) for text in pair
        ]
        data = start + b"".join((len(text) & 0xFFFF).to_bytes(2) + text for text in texts)
        digest = hashlib.sha1(data, usedforsecurity=False).digest()
        if int.from_bytes(digest[:8], "little") == _hash_in_id(found):
            return True
    return False


def _signatures(member: Type) -> list[str]:
    """The JVM's names for the Java types that this may stand for. Empty if the TypeCode does not say."""
    if member.kind in _SIGNATURES:
        return [_SIGNATURES[member.kind]]
    if member.kind is Kind.ANY:
        return [_signature(name) for name in _SENT_AS_ANY]
    if member.kind not in (Kind.VALUE, Kind.VALUE_BOX, Kind.OBJREF, Kind.ABSTRACT_INTERFACE):
        raise written_by_helper(member.repository_id or member.kind.name.lower())
    parsed = _parse_id(member.repository_id)
    if not parsed:
        return []
    name, its_hash = parsed
    is_interface = not its_hash and member.kind in (Kind.VALUE, Kind.VALUE_BOX) and not name.startswith("[")
    if is_interface and name not in _SENT_AS_ANY and not _HAS_METHODS.fullmatch(name):
        raise Unsupported(
            f"a field has the type {name}, which has no fixed layout; declare it as its own class"
        )
    return [_signature(name)]


def _signature(name: str) -> str:
    return (name if name.startswith("[") else f"L{name};").replace(".", "/")


def written_by_helper(repository_id: str) -> Unsupported:
    return Unsupported(
        f"{class_name(repository_id)} is an IDL type sent as a Java object; insert it with its Helper class"
    )


# ---- The JDK's own classes ----


class KnownClass(NamedTuple):
    type: Type
    # What filters and Python clients see, given the members by name.
    show: Callable[[dict[str, Any]], Value] | None


CLASSES: dict[str, KnownClass] = {}


def natural(value: Struct, declared_id: str) -> Value:
    """A collection as a list, a number as a number, and so on."""
    known = CLASSES.get(value.repository_id)
    # An Integer or the like stays a struct where the TypeCode describes it as one.
    if not known or not known.show or (declared_id == value.repository_id and not known.type.is_custom):
        return value
    return known.show(dict(zip(value.names, value.values, strict=True)))


def check_custom_state(found: Type, values: dict[str, Any]) -> None:
    """Refuse the forms of a known class that its description here does not fit."""
    if values["format"] != 1 or ("size" in values and values["size"] != len(values["elements"])):
        raise Unsupported(
            f"{found.name} comes in a form that JDK 8 does not write; send an array or a struct"
        )


def _sequence(element: Type) -> Type:
    return Type(Kind.SEQUENCE, inner=element)


def _box(repository_id: str, content: Type) -> Type:
    CLASSES[repository_id] = KnownClass(Type(Kind.VALUE_BOX, repository_id, inner=content), None)
    return CLASSES[repository_id].type


def _class(
    suffix: str, show: Callable[[dict[str, Any]], Value] | None = None, /, **members: Kind | Type
) -> Type:
    repository_id = f"RMI:{suffix}"
    found = Type(
        Kind.VALUE,
        repository_id,
        class_name(repository_id),
        inner=Type(Kind.NULL),
        names=list(members),
        members=[Type(member) if isinstance(member, Kind) else member for member in members.values()],
        is_custom="format" in members,
    )
    CLASSES[repository_id] = KnownClass(found, show)
    return found


def _big_integer(members: dict[str, Any]) -> Value:
    magnitude = members["magnitude"]
    return members["signum"] * int.from_bytes(magnitude) if isinstance(magnitude, bytes) else None


def _big_decimal(members: dict[str, Any]) -> Value:
    unscaled = members["intVal"]
    if not isinstance(unscaled, int) or unscaled.bit_length() > _MAX_DECIMAL_BITS:
        return Struct("java.math.BigDecimal", "", ("intVal", "scale"), (unscaled, members["scale"]))
    sign, digits, _ = Decimal(unscaled).as_tuple()
    return Decimal((sign, digits, -members["scale"]))


def _map(members: dict[str, Any]) -> Value:
    """With text keys it is a struct, so that a filter can say `$.key`."""
    entries: list[Struct] = members["entries"]
    keys = tuple(entry.values[0] for entry in entries)
    if all(isinstance(key, str) for key in keys):
        return Struct("Map", "", tuple(map(str, keys)), tuple(entry.values[1] for entry in entries))
    return list(entries)


def _describe_the_jdk() -> None:
    """Each class's serialized form. The ids pin the versions that these are true for."""
    int32, int64 = Kind.LONG, Kind.LONGLONG
    # Before what a writeObject writes: the stream format's version, and whether the fields come first.
    custom: dict[str, Kind | Type] = {"format": Kind.OCTET, "has_fields": Kind.BOOLEAN}
    an_object = Type(Kind.ABSTRACT_INTERFACE)
    objects = _sequence(an_object)
    entries = _sequence(Type(Kind.STRUCT, names=["key", "value"], members=[an_object, an_object]))

    string = _box(STRING_ID, Type(Kind.WSTRING))
    _box("RMI:[Ljava.lang.String;:071DA8BE7F971128:A0F0A4387A3BB342", _sequence(string))
    arrays = {
        letter: _box(f"RMI:[{letter}:0000000000000000", _sequence(Type(kind)))
        for kind, letter in _SIGNATURES.items()
        if kind is not Kind.CHAR
    }
    _class(_CLASS_ID.removeprefix("RMI:"), codebase=string, repid=string)
    _class("java.util.UUID:490BEC8DF99B38F3:BC9903F7986D852F", leastSigBits=int64, mostSigBits=int64)
    for name, kind in {
        "Boolean:FE070D6A7BD7419A:CD207280D59CFAEE": Kind.BOOLEAN,
        "Byte:AE902D8AD76BAB65:9C4E6084EE50F51C": Kind.OCTET,
        "Character:6E7752E546758DEF:348B47D96B1A2678": Kind.WCHAR,
        "Double:4AF63CD72B6DCDE2:80B3C24A296BFB04": Kind.DOUBLE,
        "Float:66049C907D651DD4:DAEDC9A2DB3CF0EC": Kind.FLOAT,
        "Integer:47693FFB4FE579F4:12E2A0A4F7818738": int32,
        "Long:205F6CCF002E6E90:3B8BE490CC8F23DF": int64,
        "Short:5298DAC6A8FB8DA7:684D37133460DA52": Kind.SHORT,
    }.items():
        _class(f"java.lang.{name}", itemgetter("value"), value=kind)

    for name in (
        "util.Date:AC117E28FE36587A:686A81014B597419",
        "sql.Date:0D0968E8226272D3:14FA46683F356697",
        "sql.Time:0D0968E8226272D3:74894A0DD932C471",
    ):
        _class(f"java.{name}", itemgetter("time"), **custom, time=int64)
    _class(
        "java.sql.Timestamp:007085C19B3A13FB:2618D5C80153BF65",
        lambda members: members["time"] + members["nanos"] // 1_000_000,
        **custom,
        time=int64,
        nanos=int32,
    )

    unused = dict.fromkeys(["bitCount", "bitLength", "firstNonzeroByteNum", "lowestSetBit"], int32)
    integer = _class(
        "java.math.BigInteger:E2F79B6E7A470003:8CFC9F1FA93BFB1D",
        _big_integer,
        **custom,
        **unused,
        signum=int32,
        magnitude=arrays["B"],
    )
    _class(
        "java.math.BigDecimal:6D8CBB8394200D6B:54C71557F981284F",
        _big_decimal,
        **custom,
        scale=int32,
        intVal=integer,
    )

    hashed = {"capacity": int32, "loadFactor": Kind.FLOAT}
    collections: dict[str, dict[str, Any]] = {
        "ArrayList:F655154F32815380:7881D21D99C7619D": {"size": int32},
        "LinkedList:AC117E28FE36587A:0C29535D4A608822": {},
        "HashSet:AC117E28FE36587A:BA44859596B8B734": hashed,
        "LinkedHashSet:0D0968E8226272D3:D86CD75A95DD2A1E": hashed,
        "TreeSet:AC117E28FE36587A:DD98509395ED875B": {"comparator": an_object},
    }
    for name, before in collections.items():
        _class(f"java.util.{name}", itemgetter("elements"), **custom, **before, elements=objects)

    comparator = Type(Kind.VALUE, "RMI:java.util.Comparator:0000000000000000", inner=Type(Kind.NULL))
    hash_map = {"loadFactor": Kind.FLOAT, "threshold": int32, "buckets": int32, "entries": entries}
    maps: dict[str, dict[str, Any]] = {
        "HashMap:86573568A211C011:0507DAC1C31660D1": hash_map,
        "LinkedHashMap:270C8B54BD45D440:34C04E5C106CC0FB": {**hash_map, "accessOrder": Kind.BOOLEAN},
        "TreeMap:DFCF7074211742CC:0CC1F63E2D256AE6": {"comparator": comparator, "entries": entries},
    }
    for name, members in maps.items():
        _class(f"java.util.{name}", _map, **custom, **members)


_describe_the_jdk()
