"""CDR written out by hand, in either byte order, so that tests can send what no ORB here would.

A "writer" is a function that takes a Stream and appends to it.
"""

import struct

from eventservice.wire.typecode import Kind


class Stream:
    def __init__(self, order="<", padding=0):
        self.order = order
        self.padding = padding
        self.data = bytearray()

    def align(self, size):
        self.data += bytes([self.padding]) * (-len(self.data) % size)

    def write(self, *writers):
        for writer in writers:
            writer(self)
        return self


def number(code, value):
    def write(stream):
        stream.align(struct.calcsize(code))
        stream.data += struct.pack(stream.order + code, value)

    return write


def ulong(value):
    return number("I", value)


def raw(data):
    return lambda stream: stream.data.extend(data)


def together(*writers):
    return lambda stream: stream.write(*writers)


def octets(data):
    return together(ulong(len(data)), raw(data))


def string(text):
    return octets((text.encode() if isinstance(text, str) else text) + b"\0")


def long_double(high, low):
    def write(stream):
        halves = (low, high) if stream.order == "<" else (high, low)
        stream.write(*(number("Q", half) for half in halves))

    return write


def encapsulation(*writers, order="<", padding=0):
    return bytes(Stream(order, padding).write(number("B", order == "<"), *writers).data)


def typecode(kind, *parameters):
    if not parameters:
        return ulong(kind)
    return lambda stream: stream.write(
        ulong(kind), octets(encapsulation(*parameters, order=stream.order, padding=stream.padding))
    )


def indirection(offset):
    return together(ulong(0xFFFFFFFF), number("i", offset))


def named(name):
    return together(string(f"IDL:{name}:1.0"), string(name))


def struct_type(name, kind=Kind.STRUCT, /, **members):
    fields = (together(string(member), its_type) for member, its_type in members.items())
    return typecode(kind, named(name), ulong(len(members)), *fields)


def sequence_type(element, bound=0):
    return typecode(Kind.SEQUENCE, element, ulong(bound))


def array_type(element, length):
    return typecode(Kind.ARRAY, element, ulong(length))


def alias_type(name, content):
    return typecode(Kind.ALIAS, named(name), content)


def union_type(name, discriminator, default, *arms):
    """Each arm is (the label's writer, a name, a type)."""
    members = (together(label, string(member), its_type) for label, member, its_type in arms)
    return typecode(Kind.UNION, named(name), discriminator, number("i", default), ulong(len(arms)), *members)


def value_type(name, modifier=0, /, **members):
    fields = (together(string(member), its_type, number("h", 1)) for member, its_type in members.items())
    return typecode(Kind.VALUE, named(name), number("h", modifier), NULL, ulong(len(members)), *fields)


def box_type(name, content):
    return typecode(Kind.VALUE_BOX, named(name), content)


NULL, SHORT, LONG, DOUBLE, BOOLEAN, OCTET, ANY, TYPECODE, LONG_DOUBLE, WCHAR = (
    ulong(Kind[name])
    for name in "NULL SHORT LONG DOUBLE BOOLEAN OCTET ANY TYPECODE LONGDOUBLE WCHAR".split()  # noqa: SIM905
)
STRING = together(ulong(Kind.STRING), ulong(0))
WSTRING = together(ulong(Kind.WSTRING), ulong(0))
VALUE_TAG = ulong(0x7FFFFF00)
ONE_AND_A_THIRD = long_double(0x3FFF555555555555, 0x5555555555555555)


def list_type():
    """struct List { sequence<List> rest; }, whose indirection points back at the outermost kind."""
    return struct_type("List", rest=sequence_type(indirection(-76)))


# Name: (an any's TypeCode and value, what to_python gives).
SAMPLES = {
    "struct": (
        together(
            struct_type("Mixed", o=OCTET, d=DOUBLE, s=SHORT, text=STRING, big=LONG_DOUBLE),
            number("B", 1), number("d", 2.5), number("h", -3), string("four"), ONE_AND_A_THIRD,
        ),
        {"o": 1, "d": 2.5, "s": -3, "text": "four", "big": 4 / 3},
    ),
    "union": (
        together(
            union_type("U", SHORT, 0, (number("h", 0), "other", STRING), (number("h", -2), "n", LONG)),
            number("h", -2), number("i", 7),
        ),
        {"_d": -2, "n": 7},
    ),
    "enum_without_id": (
        together(typecode(Kind.ENUM, string(""), string(""), ulong(2), string("a"), string("b")), ulong(1)),
        "b",
    ),
    "recursive": (together(list_type(), ulong(1), ulong(0)), {"rest": [{"rest": []}]}),
    "anys": (together(sequence_type(ANY), ulong(2), LONG, number("i", -1), STRING, string("x")), [-1, "x"]),
    "array": (together(array_type(SHORT, 2), number("h", 1), number("h", 2)), [1, 2]),
    "typecode": (together(TYPECODE, list_type()), "the TypeCode of IDL:List:1.0"),
    "principal": (together(ulong(Kind.PRINCIPAL), octets(b"who")), b"who"),
    "wchar": (together(WCHAR, raw(b"\x02\x65\xe5")), "日"),
    "wchar_with_mark": (together(WCHAR, raw(b"\x04\xff\xfe\xe5\x65")), "日"),
    "wstring": (together(WSTRING, octets("\ufeff日𠀀".encode("utf-16-be"))), "日𠀀"),
    "exception": (
        together(struct_type("E", Kind.EXCEPT, n=SHORT), string("IDL:E:1.0"), number("h", 5)),
        {"n": 5},
    ),
    "component": (together(typecode(Kind.COMPONENT, named("C")), string(""), ulong(0)), None),
    "abstract_reference": (
        together(
            typecode(Kind.ABSTRACT_INTERFACE, named("A")),
            number("B", 1), string("IDL:A:1.0"), ulong(1), ulong(99), octets(b"profile"),
        ),
        "a reference to IDL:A:1.0",
    ),
    "shared_boxes": (
        together(
            sequence_type(box_type("B", LONG)), ulong(3), VALUE_TAG, ulong(5), indirection(-12), ulong(0),
        ),
        [5, 5, None],
    ),
    "repeated_value_ids": (
        together(
            sequence_type(value_type("V", text=STRING)), ulong(2),
            ulong(0x7FFFFF02), string("IDL:V:1.0"), string("a"),
            ulong(0x7FFFFF02), indirection(-32), string("b"),
        ),
        [{"text": "a"}, {"text": "b"}],
    ),
    "shared_across_text": (
        together(sequence_type(box_type("B", STRING)), ulong(2), VALUE_TAG, string("日"), indirection(-16)),
        ["日", "日"],
    ),
    "nested_chunks_with_one_end_tag": (
        together(
            value_type("V", a=SHORT, b=LONG, inner=box_type("B", LONG)), ulong(0x7FFFFF08),
            ulong(2), number("h", 1), ulong(4), ulong(2),
            ulong(0x7FFFFF08), ulong(4), ulong(3), number("i", -1),
        ),
        {"a": 1, "b": 2, "inner": 3},
    ),
    "value_with_codebase": (
        together(box_type("B", LONG), ulong(0x7FFFFF03), string("file:/lib/"), string("IDL:B:1.0"), ulong(1)),
        1,
    ),
    "java_list": (
        together(
            typecode(Kind.ABSTRACT_INTERFACE, named("A")), number("B", 0),
            ulong(0x7FFFFF0A), string("RMI:java.util.LinkedList:AC117E28FE36587A:0C29535D4A608822"),
            ulong(9), raw(b"\1\1"), ulong(2), number("B", 0),
            ulong(0x7FFFFF0A), string("RMI:java.lang.Short:5298DAC6A8FB8DA7:684D37133460DA52"),
            ulong(2), number("h", 7), number("i", -2),
            ulong(12), number("B", 0), indirection(-88), number("i", -1),
        ),
        [7, 7],
    ),
    "largest_numbers": (
        together(sequence_type(ulong(Kind.ULONGLONG)), ulong(1), number("Q", 2**64 - 1)),
        [2**64 - 1],
    ),
    "long_double": (together(LONG_DOUBLE, long_double(0x4200800000000000, 0)), 1.5 * 2.0**513),
    "chunked_value_with_id_list": (
        together(
            value_type("V", 3, n=LONG),
            ulong(0x7FFFFF0E), ulong(2), string("IDL:V:1.0"), string("IDL:Base:1.0"),
            ulong(4), ulong(9), number("i", -1),
        ),
        {"n": 9},
    ),
}  # fmt: skip
