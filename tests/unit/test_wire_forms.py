"""Python data, stubs, and the two forms of a stored event."""

import math
import subprocess
import sys

import omniORB
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omniORB import CORBA

from eventservice import wire
from eventservice.stubs import ES, ES__POA
from eventservice.values import Opaque, Struct
from eventservice.wire.opaque import ANY
from tests.harness import orb
from tests.unit import wire_bytes as b

import CosEventComm
import CosEventComm__POA
import CosNotification as Notify

TEXT = st.text(st.characters(), max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=5) | TEXT
DATA = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner) | st.dictionaries(SCALARS, inner)
)


def through_the_store(data, codeset="UTF-8"):
    return wire.to_python(wire.to_any(wire.pack_any(wire.from_python(data, codeset))))


def as_stock(value):
    return omniORB.cdrUnmarshal(CORBA.TC_any, wire.pack_any(value)[1:])


def structured(type_name, body):
    header = Notify.EventHeader(Notify.FixedEventHeader(Notify.EventType("shop", type_name), "name"), [])
    return Notify.StructuredEvent(
        header, [Notify.Property("id", wire.from_python(7))], wire.from_python(body)
    )


@settings(max_examples=100, deadline=None)
@given(DATA, st.sampled_from(["UTF-8", "ISO-8859-1"]))
def test_python_data_comes_back_exactly(data, codeset):
    assert repr(through_the_store(data, codeset)) == repr(data)


@pytest.mark.parametrize(
    "data",
    [2**31, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, "\0", "\ud800", "\ufeffa", -0.0, math.inf, {}, []],
)
def test_edges_of_python_data(data):
    assert repr(through_the_store(data)) == repr(data)


def test_other_orbs_see_natural_types():
    assert as_stock(wire.from_python("日本")).typecode().kind() == CORBA.tk_string
    assert as_stock(wire.from_python("日本", "ISO-8859-1")).typecode().kind() == CORBA.tk_wstring
    assert as_stock(wire.from_python(b"ab")).value() == b"ab"
    dictionary = as_stock(wire.from_python({"id": 7}))
    assert dictionary.typecode().equivalent(Notify._tc_PropertySeq)
    assert [(each.name, each.value.value()) for each in dictionary.value()] == [("id", 7)]


def test_filters_see_a_dict_as_a_struct():
    value = wire.inspect(wire.pack_any(wire.from_python({"id": 2**70})))
    assert isinstance(value, Struct)
    assert (value.names, value.values) == (("id",), (2**70,))


def test_a_corba_any_stays_what_it_is():
    value = wire.from_python(CORBA.Any(Notify._tc_PropertyName, "x"))
    assert as_stock(value).typecode().equal(Notify._tc_PropertyName)
    assert wire.kind_of(value) == CORBA.tk_string._v
    assert wire.repository_id(wire.pack_any(value)) == "IDL:omg.org/CosNotification/PropertyName:1.0"
    assert wire.repository_id(wire.pack_any(wire.from_python("x"))) == ""


def test_data_that_cannot_be_sent_is_named():
    with pytest.raises(TypeError, match="cannot send a set"):
        wire.from_python({"ids": {1}})
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="contains itself"):
        wire.from_python(endless)


def test_the_deepest_list_that_can_be_sent_can_be_read():
    data = 1
    for _ in range(64):
        data = [data]
    assert through_the_store(data) == data
    with pytest.raises(ValueError, match="nested"):
        wire.from_python([data])


def test_an_any_reaches_a_structured_consumer_wrapped_and_is_unwrapped_again():
    event = wire.to_structured(wire.pack_any(wire.from_python("body")))
    event_type = event.header.fixed_header.event_type
    assert (event_type.domain_name, event_type.type_name) == ("", "%ANY")
    assert wire.to_python(event.remainder_of_body) == "body"
    assert wire.to_python(wire.to_any(wire.pack_structured(event))) == "body"


def test_a_structured_event_reaches_a_consumer_of_anys_wrapped_and_is_unwrapped_again():
    payload = wire.pack_structured(structured("order", "body"))
    assert wire.is_structured(payload)
    assert wire.inspect(payload).names == ("header", "filterable_data", "remainder_of_body")
    wrapped = wire.to_any(payload)
    assert as_stock(wrapped).typecode().equal(Notify._tc_StructuredEvent)
    assert as_stock(wrapped).value().filterable_data[0].value.value() == 7
    assert not wire.is_structured(wire.pack_any(wrapped))
    event = wire.to_structured(wire.pack_any(wrapped))
    assert event.header.fixed_header.event_type.type_name == "order"
    assert wire.to_python(event.remainder_of_body) == "body"


def test_another_type_under_the_standard_id_is_not_unwrapped():
    impostor = b.struct_type("omg.org/CosNotification/StructuredEvent", a=b.LONG, b=b.LONG, c=b.ANY)
    event = wire.to_structured(b"\0" + b.encapsulation(impostor, b.ulong(1), b.ulong(2), b.NULL))
    assert wire.to_python(event.remainder_of_body) == {"a": 1, "b": 2, "c": None}


@pytest.mark.parametrize("payload", [b"", b"\0", b"\1\1\0", b"\0\1\0\0\0\x63\0\0\0"])
def test_inspecting_a_damaged_payload_does_not_raise(payload):
    assert isinstance(wire.inspect(payload), Opaque)


def leaves(descriptor):
    if isinstance(descriptor, dict):
        descriptor = tuple(descriptor.values())
    if descriptor is ANY or not isinstance(descriptor, tuple):
        return [descriptor]
    return [leaf for part in descriptor for leaf in leaves(part)]


def test_patching_reaches_every_any_and_leaves_the_shared_stubs_alone():
    class Session(ES__POA.Session):
        pass

    def stock_anys(descriptor):
        return sum(type(leaf) is int and leaf == CORBA.tk_any._v for leaf in leaves(descriptor))

    wire.patch_skeleton(Session)
    once = Session._omni_op_d
    wire.patch_skeleton(Session)
    assert len(leaves(Session._omni_op_d["commit"][0])) == len(leaves(once["commit"][0]))
    assert stock_anys(Session._omni_op_d) == 0
    assert stock_anys(ES__POA.Session._omni_op_d["commit"]) > 0
    assert stock_anys(ES.Session._d_commit) > 0
    assert stock_anys(wire.operation_of(Notify.QoSAdmin, "set_qos")[2]) == 0


@pytest.mark.parametrize("name", b.SAMPLES)
def test_a_call_within_one_process_copies_the_payload_whole(name):
    payloads = []

    class Consumer(CosEventComm__POA.PushConsumer):
        def push(self, value):
            payloads.append(wire.pack_any(value))

    wire.patch_skeleton(Consumer)
    writer, expected = b.SAMPLES[name]
    value = wire.to_any(wire.pack_any(wire.to_any(b"\0" + b.encapsulation(writer, order=">"))))
    Consumer()._this()._obj.invoke("push", wire.operation_of(CosEventComm.PushConsumer, "push"), (value,))
    assert wire.plain(wire.inspect(payloads[0])) == expected


LATIN_1_APPLICATION = """
import sys
from omniORB import CORBA
from eventservice import wire
import CosEventComm

orb = CORBA.ORB_init(["-ORBnativeCharCodeSet", "ISO-8859-1"])
consumer = orb.string_to_object(sys.argv[1])
for data in {"名": "日本"}, CORBA.Any(CORBA.TC_string, "日本"):
    operation = wire.operation_of(CosEventComm.PushConsumer, "push")
    consumer._obj.invoke("push", operation, (wire.from_python(data),))
"""


def test_an_application_whose_orb_is_latin_1_can_send_any_text():
    values = []

    class Consumer(CosEventComm__POA.PushConsumer):
        def push(self, value):
            values.append(wire.to_python(value))

    wire.patch_skeleton(Consumer)
    reference = orb().object_to_string(Consumer()._this())
    subprocess.run([sys.executable, "-c", LATIN_1_APPLICATION, reference], check=True, timeout=60)
    assert values == [{"名": "日本"}, "日本"]


WATCHED_SERVER = """
import logging
logging.basicConfig(format="%(message)s")
from omniORB import CORBA
from eventservice import wire
import CosEventComm__POA

wire.log_orb_refusals()
orb = CORBA.ORB_init(["-ORBendPoint", "giop:tcp:127.0.0.1:"])
class Consumer(CosEventComm__POA.PushConsumer):
    pass
wire.patch_skeleton(Consumer)
orb.resolve_initial_references("RootPOA")._get_the_POAManager().activate()
print(orb.object_to_string(Consumer()._this()), flush=True)
input()
"""


def test_a_push_that_the_orb_refuses_by_itself_is_logged_and_ours_only_once():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WATCHED_SERVER], text=True, **pipes) as server:
        consumer = orb().string_to_object(server.stdout.readline().strip())
        for kind in 99, CORBA.tk_long._v:  # an unknown kind; a long that is missing
            with pytest.raises(CORBA.MARSHAL):
                consumer._obj.invoke("push", ((CORBA.TC_ulong._d,), (), None), (kind,))
        _, log = server.communicate("\n", timeout=60)
    assert [line for line in log.splitlines() if "payload_refused" in line] == [
        'action=payload_refused reason="a TypeCode has the unknown kind 99"',
        'action=payload_refused reason="the ORB met MARSHAL in push"',
    ]
