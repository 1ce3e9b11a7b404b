"""What the opaque any carries and refuses, from bytes written by hand."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import omniORB
import pytest
from omniORB import CORBA

from eventservice import wire
from eventservice.errors import Cause
from eventservice.orb.descriptors import unmarshal
from eventservice.wire import budget, descriptors, opaque
from eventservice.wire.layout import MAX_DEPTH
from eventservice.wire.typecode import Kind
from tests.harness import refused
from tests.unit import wire_bytes as b

import CosNotification

MALFORMED, TOO_DEEP = Cause.UNSUPPORTED_PAYLOAD, Cause.EVENT_TOO_DEEP


def received(*writers, **options):
    return wire.to_any(b"\0" + b.encapsulation(*writers, **options))


def stored(value):
    return wire.to_any(wire.pack_any(value))


def stock(value):
    """Decoded by omniORBpy itself, as an independent check on what we write."""
    return omniORB.cdrUnmarshal(CORBA.TC_any, wire.pack_any(value)[1:]).value()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("name", b.SAMPLES)
def test_either_byte_order_is_stored_and_read(name, order):
    writer, expected = b.SAMPLES[name]
    value = received(writer, order=order, padding=0xAA)
    assert wire.to_python(value) == expected
    assert wire.to_python(stored(value)) == expected


@pytest.mark.parametrize("name", ["struct", "union", "recursive", "array", "enum_without_id"])
def test_big_endian_is_stored_as_the_little_endian_sender_would_have_written_it(name):
    writer, _ = b.SAMPLES[name]
    payload = wire.pack_any(received(writer, order=">", padding=0xAA))[1:]
    assert payload == b.encapsulation(writer)


def test_sharing_is_kept_and_not_invented():
    values = b.sequence_type(b.value_type("Shared", n=b.LONG))
    five = b.together(b.VALUE_TAG, b.ulong(5))
    first, again, separate = stock(received(values, b.ulong(3), five, b.indirection(-12), five))
    assert first is again
    assert first is not separate


@pytest.mark.parametrize("with_id", [True, False], ids=["standard", "omniORB 4.2"])
@pytest.mark.parametrize(
    ("first_type", "first", "expected"),
    [
        (b.LONG, b.number("i", -4), -4),
        (b.STRING, b.string("same size"), "same size"),
        (b.SHORT, b.number("h", 0), 0),
        (b.OCTET, b.number("B", 200), 200),
        (b.BOOLEAN, b.number("B", 1), True),
    ],
)
def test_an_exception_keeps_the_form_that_it_came_in(with_id, first_type, first, expected):
    its_id = [b.string("IDL:E:1.0")] if with_id else []
    parts = [b.struct_type("E", Kind.EXCEPT, first=first_type, last=b.LONG), *its_id, first, b.ulong(8)]
    value = stored(received(*parts))
    assert repr(wire.to_python(value)) == repr({"first": expected, "last": 8})
    assert len(wire.pack_any(value)) == 1 + len(b.encapsulation(*parts))


def nested(wrap, innermost, depth):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def doubling_type(levels):
    """Each level has two members of the level below, the second by indirection: 2**levels parts, no bytes."""

    def level(inner):
        data = b.Stream().write(inner).data
        aligned = b.together(lambda stream: stream.align(4), b.raw(data))
        return b.struct_type("S", a=aligned, b=b.indirection(-len(data) - 12))

    return nested(level, b.struct_type("Empty"), levels)


REFUSALS = {
    "unknown kind": (MALFORMED, b.ulong(99)),
    "outermost indirection": (MALFORMED, b.indirection(-8)),
    "indirection out of an inner any": (MALFORMED, b.sequence_type(b.ANY), b.ulong(1), b.indirection(-28)),
    "indirection out of a TypeCode value": (MALFORMED, b.TYPECODE, b.sequence_type(b.indirection(-20))),
    "indirection to itself": (MALFORMED, b.sequence_type(b.indirection(-4))),
    "empty encapsulation": (MALFORMED, b.ulong(Kind.STRUCT), b.octets(b"")),
    "no byte order": (MALFORMED, b.ulong(Kind.STRUCT), b.octets(b"\7" * 40)),
    "more members than bytes": (MALFORMED, b.typecode(Kind.STRUCT, b.named("S"), b.ulong(0xFFFFFFFF))),
    "unterminated name": (MALFORMED, b.typecode(Kind.OBJREF, b.octets(b"id"), b.string("x"))),
    "union on a double": (MALFORMED, b.union_type("U", b.DOUBLE, -1)),
    "default beyond the members": (MALFORMED, b.union_type("U", b.LONG, 1, (b.ulong(0), "a", b.LONG))),
    "fixed too long": (MALFORMED, b.ulong(Kind.FIXED), b.number("H", 60000), b.number("h", 0)),
    "native": (MALFORMED, b.typecode(Kind.NATIVE, b.named("N"))),
    "local interface": (MALFORMED, b.typecode(Kind.LOCAL_INTERFACE, b.named("L"))),
    "custom value": (MALFORMED, b.value_type("V", 1), b.ulong(0x7FFFFF08)),
    "value behind an abstract interface": (
        MALFORMED, b.typecode(Kind.ABSTRACT_INTERFACE, b.named("A")), b.number("B", 0), b.VALUE_TAG,
    ),
    "truncation": (
        MALFORMED, b.value_type("V", n=b.LONG), b.ulong(0x7FFFFF0E), b.ulong(2), b.string("IDL:More:1.0"),
        b.string("IDL:V:1.0"), b.ulong(8), b.ulong(1), b.ulong(2), b.number("i", -1),
    ),
    "value with an id that is not text": (
        MALFORMED, b.value_type("V"), b.ulong(0x7FFFFF02), b.string(b"I\x95L:V:1.0"),
    ),
    "value with an empty list of ids": (MALFORMED, b.value_type("V"), b.ulong(0x7FFFFF0E), b.ulong(0)),
    "id that points at a value": (
        MALFORMED, b.sequence_type(b.value_type("V")), b.ulong(2), b.VALUE_TAG, b.ulong(0x7FFFFF02),
        b.indirection(-12),
    ),
    "shared value of another type": (
        MALFORMED, b.struct_type("S", a=b.box_type("A", b.LONG), b=b.box_type("B", b.STRING)),
        b.VALUE_TAG, b.ulong(5), b.indirection(-12),
    ),
    "number cut by a chunk's end": (
        MALFORMED, b.value_type("V", a=b.LONG, b=b.LONG), b.ulong(0x7FFFFF08), b.ulong(6), b.ulong(1),
        b.ulong(2), b.number("i", -1),
    ),
    "chunk with more than the TypeCode says": (
        MALFORMED, b.value_type("V", a=b.LONG), b.ulong(0x7FFFFF08), b.ulong(8), b.ulong(1), b.ulong(2),
        b.number("i", -1),
    ),
    "end tag before the last member": (
        MALFORMED, b.value_type("V", a=b.box_type("B", b.LONG), b=b.LONG), b.ulong(0x7FFFFF08),
        b.ulong(0x7FFFFF08), b.ulong(4), b.ulong(1), b.number("i", -1), b.ulong(4), b.ulong(2),
    ),
    "half a surrogate pair": (MALFORMED, b.WCHAR, b.raw(b"\x02\xd8\x00")),
    "exception with another id": (
        MALFORMED, b.struct_type("E", Kind.EXCEPT, n=b.LONG), b.string("IDL:F:1.0"), b.ulong(1),
    ),
    "alias of itself": (TOO_DEEP, b.alias_type("A", b.indirection(-40))),
    "deep TypeCode": (TOO_DEEP, nested(b.sequence_type, b.LONG, MAX_DEPTH + 1), b.ulong(0)),
    "200,000 anys": (TOO_DEEP, b.ANY, b.raw(b"\x0b\0\0\0" * 200_000), b.NULL),
    "200,000 links": (TOO_DEEP, b.list_type(), b.raw(b"\1\0\0\0" * 200_000), b.ulong(0)),
    "sequence of nothing": (TOO_DEEP, b.sequence_type(b.NULL), b.ulong(0xFFFFFFFF)),
    "array of empty structs": (TOO_DEEP, b.array_type(b.struct_type("Empty"), 0xFFFFFFFF)),
    "exponential type": (TOO_DEEP, doubling_type(60)),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_has_our_minor_code_and_a_log_line(name, caplog):
    cause, *writers = REFUSALS[name]
    logger = logging.getLogger("eventservice.service")
    logger.addHandler(caplog.handler)
    try:
        with refused(cause):
            received(*writers)
    finally:
        logger.removeHandler(caplog.handler)
    assert "action=payload_refused reason=" in caplog.text


def test_a_long_double_is_read_in_either_format():
    assert wire.to_python(stored(received(b.LONG_DOUBLE, b.ONE_AND_A_THIRD, order=">"))) == 4 / 3
    x86 = b.long_double(0x3FFF, 0xC000000000000000)
    assert wire.to_python(stored(received(b.LONG_DOUBLE, x86))) == 1.5


def test_what_could_be_read_but_not_written_is_refused_when_packed():
    value = received(b.STRING, b.string("a\0b"))
    with refused(MALFORMED):
        wire.pack_any(value)


def test_the_deepest_any_survives_as_a_header_field():
    value = received(*[b.ANY] * MAX_DEPTH, b.LONG, b.ulong(7))
    with refused(TOO_DEEP):
        received(*[b.ANY] * (MAX_DEPTH + 1), b.LONG, b.ulong(7))
    event = wire.to_structured(wire.pack_any(wire.from_python(None)))
    event.header.fixed_header.event_type.type_name = "deep"
    event.header.variable_header = [CosNotification.Property("field", value)]
    header = wire.to_python(wire.to_any(wire.pack_structured(event)))["header"]
    assert header["variable_header"] == [{"name": "field", "value": 7}]


def test_a_graph_of_shared_values_does_not_unfold():
    both = b.value_type("Both", left=b.indirection(-68), right=b.indirection(-92))
    links = [b.indirection(-16 - 12 * level) for level in range(100)]
    value = stored(received(both, *[b.VALUE_TAG] * 101, b.ulong(0), b.ulong(0), *links))
    assert repr(wire.to_python(value)).count("appears earlier") == 100


def numbered_type(index):
    member = (b.LONG, b.ulong(index)) if index % 2 else (b.STRING, b.string(str(index)))
    return b.struct_type("Same", **{f"m{index}": member[0]}), member[1]


def numbered_value(index):
    return {f"m{index}": index if index % 2 else str(index)}


def test_garbage_in_padding_does_not_make_new_layouts():
    heads = {id(received(*numbered_type(1), padding=padding)._d) for padding in range(256)}
    assert len(heads) == 1


def test_a_full_cache_forgets_without_harming_events_in_hand_or_stored(monkeypatch):
    monkeypatch.setattr(opaque, "CACHE_BYTES", 100_000)
    in_hand = received(*numbered_type(0))
    payload = wire.pack_any(received(*numbered_type(1)))
    for index in range(2, 1000):
        assert wire.to_python(received(*numbered_type(index))) == numbered_value(index)
    gc.collect()
    assert len(descriptors.arms_by_key) < 200  # the layouts in memory, cached or in use
    assert wire.to_python(stored(in_hand)) == numbered_value(0)
    assert wire.to_python(wire.to_any(payload)) == numbered_value(1)


def test_threads_share_a_cache_that_keeps_emptying(monkeypatch):
    monkeypatch.setattr(opaque, "CACHE_BYTES", 20_000)

    def carry(start):
        for index in range(start, start + 200):
            assert wire.to_python(stored(received(*numbered_type(index % 50)))) == numbered_value(index % 50)
            assert wire.to_python(stored(received(b.SAMPLES["shared_boxes"][0]))) == [5, 5, None]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(carry, range(8)))


def test_a_budget_left_running_does_not_stop_a_stored_event(monkeypatch):
    payload = wire.pack_any(wire.from_python([1, 2, 3]))
    monkeypatch.setattr(budget, "MAX_PARTS", 1)
    budget.start()
    assert wire.to_python(wire.to_any(payload)) == [1, 2, 3]


def test_values_as_omniorbpy_chunks_them():
    """Its own marshaller writes them and reads them back, as an independent check."""
    inner = b.value_type("Inner", d=b.DOUBLE, text=b.STRING)
    outer = b.value_type("Outer", o=b.OCTET, inners=b.sequence_type(inner), rest=b.sequence_type(b.DOUBLE))
    inners = [b.ulong(1), b.VALUE_TAG, b.number("d", 2.5), b.string("four")]
    value = received(
        outer, b.VALUE_TAG, b.number("B", 1), *inners, b.ulong(3000), *[b.number("d", 0.5)] * 3000
    )
    theirs = omniORB.cdrUnmarshal(CORBA.TC_any, wire.pack_any(value)[1:])
    theirs.value().inners *= 2
    chunked = omniORB.cdrMarshal(CORBA.TC_any, theirs)
    assert b"\xff\xff\x7f" in chunked and chunked.endswith(b"\xff" * 4)
    back = stock(wire.to_any(b"\0" + chunked))
    first, again = back.inners
    assert again is first
    assert (back.o, first.d, first.text, back.rest) == (1, 2.5, "four", [0.5] * 3000)


def test_copies_of_what_anys_share_count_against_the_budget():
    box = b.box_type("B", b.sequence_type(b.OCTET))

    def sharing(count):
        stream = b.Stream().write(
            b.number("B", 1), b.sequence_type(b.ANY), b.ulong(1 + count), box, b.VALUE_TAG
        )
        tag = len(stream.data) - 4
        stream.write(b.octets(bytes(1_000_000)))
        for _ in range(count):
            stream.write(box, b.ulong(0xFFFFFFFF))
            stream.write(b.number("i", tag - len(stream.data)))
        with wire.counting_parts():
            return unmarshal(opaque.ANY, bytes(stream.data))

    assert wire.to_python(stored(sharing(2))) == [bytes(1_000_000)] * 3
    with refused(TOO_DEEP):
        sharing(200)


def test_an_exception_is_not_misread_when_its_typecode_has_the_other_byte_order():
    little_endian = b.Stream().write(b.struct_type("E", Kind.EXCEPT, n=b.SHORT)).data[8:]
    with refused(MALFORMED):
        received(
            b.ulong(Kind.EXCEPT), b.octets(little_endian), b.string("IDL:E:1.0"), b.number("h", 5), order=">"
        )
