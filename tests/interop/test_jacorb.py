"""Calls and payloads as JacORB writes them. JacORB itself is not run, since Debian has no package of it.

The calls are those that JacORB 3.10 was seen to send. The payloads are built by its source's rules.
The repository ids are those that JDK 8 gives the classes, which is also where JacORB gets them.
"""

from contextlib import ExitStack

import pytest

from eventservice.errors import Cause
from eventservice.wire.typecode import Kind
from tests.harness import refused, wait_until
from tests.interop.raw_giop import RawClient
from tests.interop.test_payloads import ends_of, pulled, pulled_bytes
from tests.raw_giop import NO_EXCEPTION, REQUEST, UTF_8, UTF_16, Connection, Reader, message
from tests.unit import wire_bytes as b

STRING_ID = "IDL:omg.org/CORBA/WStringValue:1.0"
# class Totals { long total; int count; int day; }
TOTALS = "RMI:Totals:127D5AC8E2D5BD4B:EEB798AE1B21C677"
# class Stamped { final int at; int count; }
STAMPED = "RMI:Stamped:8486985D249A6834:22501892AD630003"
# class Person extends Base { String name; Object tag; int age; }, where Base is not Serializable
PERSON = "RMI:Person:36C604413B850DD8:2ECB8B2A167E4B00"
DATE = "RMI:java.util.Date:AC117E28FE36587A:686A81014B597419"
INTEGER = "RMI:java.lang.Integer:47693FFB4FE579F4:12E2A0A4F7818738"
LONG_LONG = b.ulong(Kind.LONGLONG)


def class_type(repository_id, base=b.NULL, name=None, /, **fields):
    """The fields that are not final, in the order of the source. No class is marked as custom."""
    members = (b.together(b.string(field), its_type, b.number("h", 0)) for field, its_type in fields.items())
    name = repository_id.split(":")[1] if name is None else name
    head = b.together(b.string(repository_id), b.string(name), b.number("h", 0), base, b.ulong(len(fields)))
    return b.typecode(Kind.VALUE, head, *members)


def header(repository_id):
    return b.together(b.ulong(0x7FFFFF02), b.string(repository_id))


TOTALS_DATA = b.together(header(TOTALS), b.ulong(2), b.ulong(3), b.number("q", 1000))
TOTALS_TYPE = class_type(TOTALS, total=LONG_LONG, count=b.LONG, day=b.LONG)
STRING_TYPE = class_type(STRING_ID, b.NULL, "java.lang.String", hash=b.LONG)
BASE_TYPE = class_type("RMI:Base:0000000000000000", ignored=b.LONG)


def union_with_default(discriminator, code, name):
    odd_length = b.typecode(Kind.OBJREF, b.string("IDL:I:1.0"), b.string("I"))
    arms = (b.number(code, 1), name, odd_length), (b.number("B", 0), name, b.LONG)
    return b.together(b.union_type("U", discriminator, 1, *arms), b.number(code, 5), b.ulong(6))


CARRIED = {
    "fields in another order": (b.together(TOTALS_TYPE, TOTALS_DATA), {"count": 2, "day": 3, "total": 1000}),
    "String": (b.together(STRING_TYPE, header(STRING_ID), b.octets("東京".encode("utf-16-be"))), "東京"),
    "Integer, whose one field is final": (
        b.together(class_type(INTEGER), header(INTEGER), b.ulong(7)), {"value": 7},
    ),
    "Date, not chunked": (b.together(class_type(DATE), header(DATE), b.raw(b"\1\0"), b.number("q", 5)), 5),
    "base, String and Object": (
        b.together(
            class_type(PERSON, BASE_TYPE, name=STRING_TYPE, tag=b.ANY, age=b.LONG),
            header(PERSON), b.ulong(30), header(STRING_ID), b.octets(b"\0A"), b.LONG, b.ulong(1),
        ),
        {"age": 30, "name": "A", "tag": 1},
    ),
    "union": (union_with_default(b.LONG, "i", "other"), {"_d": 5, "other": 6}),
    "union without names": (union_with_default(b.LONG, "i", ""), {"_d": 5, "_v": 6}),
    "union on a long long": (union_with_default(LONG_LONG, "q", "other"), {"_d": 5, "other": 6}),
}  # fmt: skip

REFUSED = {
    "the TypeCode of Stamped does not describe all of its data; remove its final fields": b.together(
        class_type(STAMPED, count=b.LONG), header(STAMPED), b.ulong(1), b.ulong(2)
    ),
    # With jacorb.compactTypecodes, which leaves names out.
    "the TypeCode of Totals does not describe": b.together(
        b.typecode(
            Kind.VALUE, b.string(TOTALS), b.string(""), b.number("h", 0), b.NULL, b.ulong(3),
            *(b.together(b.string(""), kind, b.number("h", 0)) for kind in (LONG_LONG, b.LONG, b.LONG)),
        ),
        TOTALS_DATA,
    ),
}  # fmt: skip


def test_what_jacorb_sends_is_read_rightly_after_a_kill(service):
    supplier, consumer = ends_of(service)
    with RawClient(service, supplier, ">") as sender:
        for writer, _ in CARRIED.values():
            sender.push(writer)
    service.restart()
    assert {name: pulled(consumer) for name in CARRIED} == {name: case[1] for name, case in CARRIED.items()}


@pytest.mark.parametrize("extra", [b"", b"four"], ids=["one alignment", "the other"])
def test_fields_go_out_in_the_order_that_jacorb_reads(service, extra):
    supplier, consumer = ends_of(service)
    wrapper = b.struct_type("S", before=b.sequence_type(b.OCTET), totals=TOTALS_TYPE)
    with RawClient(service, supplier, ">") as sender:
        sender.push(wrapper, b.octets(extra), TOTALS_DATA)
    reply = pulled_bytes(service, consumer)
    count_at = reply.rindex(TOTALS.encode()) + len(TOTALS) + 1
    count_at += -count_at % 4
    assert reply[count_at : count_at + 8] == b"\2\0\0\0\3\0\0\0"
    assert reply.endswith((1000).to_bytes(8, "little") + b"\1")


def test_a_class_that_its_typecode_does_not_describe_is_refused_by_name(service):
    supplier, _ = ends_of(service)
    with RawClient(service, supplier, ">") as sender:
        for reason, writer in REFUSED.items():
            with refused(Cause.UNSUPPORTED_PAYLOAD):
                sender.push(writer)
            wait_until(lambda reason=reason: reason in service.log, 5, what=reason)
    assert service.ledger()["accepted"] == 0


class JacOrb(ExitStack):
    """Its connections: one for each list of addresses, with code sets named only in the first request."""

    def __init__(self):
        super().__init__()
        self._connections = {}

    def call(self, target, operation, arguments=lambda cdr: None):
        addresses, minor, key = target
        is_first = addresses not in self._connections
        if is_first:
            self._connections[addresses] = self.enter_context(Connection(addresses[0][1]))

        def write(cdr):
            contexts = [(1, cdr.encapsulation().put("II", UTF_8, UTF_16))] if is_first else []
            if minor:
                cdr.put("IBBBBH", 0, 3, 0, 0, 0, 0).octets(key).string(operation).tagged(contexts).align(8)
            else:
                padding = [(0x4A414301, bytes(4))] if contexts else []
                cdr.tagged(contexts + padding).put("IB", 0, 1).octets(key).string(operation).octets(b"")
            arguments(cdr)

        self._connections[addresses].write(message(REQUEST, write, minor, ">"))
        answer = self._connections[addresses].answer()
        assert answer.status == NO_EXCEPTION
        return answer.body

    def obtain(self, target, operation):
        result = self.call(target, operation)
        result.octets()
        profile = Reader(result.tagged()[0][1], "<", 2)
        minor, address, key = profile.number("B"), address_in(profile), profile.octets()
        alternates = [address_in(Reader(data, "<", 1)) for tag, data in profile.tagged() if tag == 3]
        return (address, *alternates), minor, key


def address_in(reader):
    return reader.octets()[:-1].decode(), reader.number("H")


def test_text_is_intact_after_an_address_with_no_version(service):
    consumer = service.make().consumer()
    channel = (("127.0.0.1", service.port),), 0, b"g/c"
    with JacOrb() as client:
        client.call(
            channel, "_is_a", lambda cdr: cdr.string("IDL:omg.org/CosEventChannelAdmin/EventChannel:1.0")
        )
        proxy = client.obtain(client.obtain(channel, "for_suppliers"), "obtain_push_consumer")
        client.call(proxy, "connect_push_supplier", lambda cdr: cdr.string("").tagged([]))
        client.call(proxy, "push", lambda cdr: cdr.put("II", Kind.STRING, 0).string("東京"))
        client.call(
            proxy, "push", lambda cdr: cdr.put("II", Kind.WSTRING, 0).octets("大阪".encode("utf-16-be"))
        )
    assert consumer.drain() == ["東京", "大阪"]


def test_a_session_opens_after_an_address_with_no_version(service):
    channel, bare = service.make(ptp=True), ((("127.0.0.1", service.port),), 0, b"EventService")
    name, source = (text.encode("utf-16-be") for text in ("名前", "g/c"))
    with JacOrb() as client:
        full = client.obtain(bare, "full_reference")
        client.call(full, "open_session", lambda cdr: cdr.octets(name).octets(source))
        assert "名前" in str(channel.clients())
