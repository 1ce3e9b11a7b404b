"""A received event that is changed in Python goes on in the IDL type that it came in."""

import copy
import json
import math
import re
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import omniORB
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from omniORB import CORBA

from eventservice import wire
from eventservice.client import Event, Keyed, Structured, connect
from eventservice.client.events import body_of
from eventservice.stubs import ES
from eventservice.wire import editing
from tests.harness import Service, orb
from tests.interop.test_payloads import HIGH_CHARS, NEVER_CARRIED, corpus, ends_of  # noqa: F401  (a fixture)
from tests.unit.test_wire_forms import DATA

import CosNotification as Notify

pytestmark = pytest.mark.xdist_group("typed data")  # they share `samples`


@pytest.fixture(scope="module")
def samples(corpus, tmp_path_factory):  # noqa: F811
    """What the C++ corpus sends, as the library receives it."""
    service = Service(tmp_path_factory.mktemp("typed") / "state")
    try:
        supplier = service.start().make(ptp=True).supplier().proxy
        names = [name for name, outcome in corpus("push", supplier).items() if outcome == "pushed"]
        bodies = []
        with connect(service.address) as client:
            client.process("g/c", lambda event, _: bodies.append(event._body), batch=200, until_idle=0)
    finally:
        service.kill()
    return dict(zip(names, bodies, strict=True))


def forwarded(event):
    """The event as the next Python consumer gets it."""
    body = body_of(event, "UTF-8")
    if event.structured:
        return Event(ES.Event(body._d, wire.to_structured(wire.pack_structured(body._v))))
    return Event(ES.Event(body._d, wire.to_any(wire.pack_any(body._v))))


def received(data):
    return forwarded(Event(body_of(data, "UTF-8")))


def as_stock(event):
    return omniORB.cdrUnmarshal(CORBA.TC_any, wire.pack_any(body_of(event, "UTF-8")._v)[1:])


def test_an_event_that_is_only_read_goes_on_untouched(samples):
    assert len(samples) == 107 - len(NEVER_CARRIED | HIGH_CHARS)
    for name, body in samples.items():
        event = Event(body)
        event.data = copy.deepcopy(event.data)
        assert body_of(event, "UTF-8")._v is body._v, name


def test_cpp_extracts_every_type_after_python_has_written_it(samples, service, corpus, monkeypatch):  # noqa: F811
    """Every part is taken for changed, apart from those that plain data cannot describe."""
    is_same = editing._is_same
    monkeypatch.setattr(
        editing, "_is_same", lambda value, data: isinstance(value, editing.Opaque) and is_same(value, data)
    )
    # These survive only untouched. Sharing is lost because each place is written separately.
    inexact = ("long_double", "signalling", "floats", "full_of_high_bytes", "shared", "abstract")
    names = [name for name in samples if not any(word in name for word in inexact)]
    _, consumer = ends_of(service)
    with connect(service.address) as client:
        for name in names:
            event = Event(samples[name])
            event.data = event.data
            client.push("g/c", event)
    assert corpus("check", consumer, names) == dict.fromkeys(names, "intact")


def change(event, path, value):
    *parents, last = path
    part = event.data
    for key in parents:
        part = part[key]
    part[last] = value


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("struct_of_every_alignment", ["text"], "九"),
        ("struct_of_every_alignment", ["f"], -0.5),
        ("struct_of_every_alignment", ["c"], "z"),
        ("struct_nested", ["path"], [{"x": 7, "y": 8}] * 3),
        ("struct_nested", ["shade"], "RED"),
        ("struct_with_fixed", ["amount"], Decimal("-0.05")),
        ("struct_with_wide_text", ["initial"], "本"),
        ("struct_with_long_double", ["before"], 2),
        ("arrays", ["cells", 1, 2], -9),
        ("empty_member_names", [1], 5),
        ("union_recursive", ["sum", 1], {"_d": 1, "sum": [{"_d": 0, "number": 4}]}),
        ("any_in_struct", ["content", "number"], 0),
        ("any_in_struct", ["content"], "another kind"),
        ("exception_number_first", ["code"], 404),
        ("exception_string_first", ["why"], "mended"),
        ("exception_short_first", ["code"], 3),
        ("reference_in_struct", ["source"], None),
        ("boxes_null", ["second"], 6),
        ("boxes_shared", ["first"], 6),
        ("values_null", ["first"], {"name": "new", "weight": 1.0}),
        ("values_shared_across_a_double", ["second", "name"], "only this one"),
        ("values_in_a_cycle", ["number"], 9),
        ("values_in_a_cycle", ["next", "number"], 9),
        ("value_holding_any_and_box", ["tag"], None),
    ],
)
def test_a_change_arrives_in_the_same_type(samples, name, path, value):
    before = Event(samples[name]).data
    change(event := Event(samples[name]), path, value)
    arrived = forwarded(event)
    assert arrived.data == event.data != before
    assert arrived._body._v._d._v == samples[name]._v._d._v  # the TypeCode's bytes
    assert Event(samples[name]).data == before


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("struct", ["note"], "x", "is a struct Point, which has no member 'note'; it has x, y"),
        ("struct", ["x"], 1 << 31, "['x'] is a long, which cannot hold 2147483648"),
        ("struct", ["x"], 1.0, "cannot be set to a float"),
        ("struct", ["x"], True, "cannot be set to a bool"),
        ("struct_nested", ["path", 1], {"x": 1}, "['path'][1] is a struct Point, and lacks its member 'y'"),
        ("struct_nested", ["shade"], "PINK", "enum Colour, which cannot hold 'PINK'"),
        ("struct_of_every_alignment", ["text"], "a\0", "cannot hold"),
        ("struct_of_every_alignment", ["text"], None, "cannot be set to a NoneType"),
        ("struct_of_every_alignment", ["c"], "é", "cannot hold"),
        ("struct_of_every_alignment", ["f"], 1e39, "cannot hold"),
        ("struct_of_every_alignment", ["d"], (1 << 53) + 1, "cannot hold"),
        ("struct_with_wide_text", ["initial"], "𠀀", "cannot hold"),
        ("struct_with_fixed", ["amount"], Decimal("0.125"), "fixed<9, 2>, which cannot hold"),
        ("struct_with_fixed", ["amount"], Decimal("1e999999"), "cannot hold"),
        ("struct_with_fixed", ["amount"], math.nan, "cannot hold"),
        ("struct_with_long_double", ["number"], 1.0, "cannot be set to 1.0"),
        ("arrays", ["labels"], ["one"], "holds exactly 2 elements, not 1"),
        ("sequence_bounded", [slice(0, 0)], [0], "holds at most 3 elements, not 4"),
        ("union_on_enum", ["_d"], "RED", "'RED' selects only the member 'number'"),
        ("any_in_struct", ["content", "extra"], 1, "struct Tree, which has no member 'extra'"),
        ("reference_in_struct", ["source"], "IOR:00", "cannot be set to 'IOR:00'"),
    ],
)
def test_what_does_not_fit_is_named(samples, name, path, value, message):
    change(event := Event(samples[name]), path, value)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        body_of(event, "UTF-8")


def test_data_may_be_replaced_within_its_type(samples):
    event = Event(samples["string_bounded"])
    event.data = "xy"
    assert (as_stock(event).value(), as_stock(event).typecode().length()) == ("xy", 5)
    event.data = "uvwxyz"
    with pytest.raises(ValueError, match="string<5>"):
        as_stock(event)
    event = Event(samples["struct_recursive"])
    event.data["children"].append(event.data)
    with pytest.raises(ValueError, match="contains itself"):
        as_stock(event)


def test_elements_that_move_and_change_keep_the_types_in_their_anys():
    types = {"a": CORBA.TC_octet, "b": CORBA.TC_short, "c": CORBA.TC_ulonglong}
    properties = [Notify.Property(name, CORBA.Any(of, 1)) for name, of in types.items()]
    event = received(CORBA.Any(Notify._tc_PropertySeq, properties))
    event.data = [each for each in reversed(event.data) if each["name"] != "a"]
    for each in event.data:
        each["value"] = 300
    event.data.append(Notify.Property("d", CORBA.Any(CORBA.TC_float, 0.5)))
    assert [
        (each.name, each.value.typecode().kind(), each.value.value()) for each in as_stock(event).value()
    ] == [
        ("c", CORBA.tk_ulonglong, 300),
        ("b", CORBA.tk_short, 300),
        ("d", CORBA.tk_float, 0.5),
    ]


def test_references_that_look_alike_are_not_mixed_up():
    references = [orb().string_to_object(f"corbaloc::127.0.0.1:1/{key}") for key in "ab"]
    event = received(CORBA.Any(orb().create_sequence_tc(0, CORBA.TC_Object), references))
    event.data.reverse()
    assert list(map(orb().object_to_string, as_stock(event).value())) == [
        orb().object_to_string(each) for each in reversed(references)
    ]


def test_a_python_dict_takes_any_change():
    event = received({"n": 1, "small": CORBA.Any(CORBA.TC_short, 1), "gone": 0, "list": [1], "of": {1: 2}})
    event.data.update(n=1 << 70, small=2, note="x")
    event.data["list"].append({"a": None})
    event.data["of"][(1, 2)] = 3
    del event.data["gone"]
    assert forwarded(event).data == event.data
    assert as_stock(event).value()[1].value.typecode().kind() == CORBA.tk_short
    event.data[7] = "a key that is not text"
    assert forwarded(event).data == event.data


MEMBERS = (
    DATA.filter(lambda data: "nan" not in repr(data))
    | st.decimals(allow_nan=False)
    | st.dates()
    | st.datetimes()
    | st.uuids()
)


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(MEMBERS, MEMBERS)
@example(Decimal("1E-40"), Decimal("1.5"))
@example(0.5, (1 << 60) + 1)
@example({1: 2}, {})
def test_any_python_value_may_replace_any_other_in_a_dict(old, new):
    event = received({"value": old})
    event.data["value"] = new
    arrived = forwarded(event).data["value"]
    assert arrived == new


def test_a_structured_event_keeps_the_types_of_its_parts():
    body = Notify.EventType("shop", "order")
    event = received(Structured("d", "t", "n", {"n": CORBA.Any(CORBA.TC_ushort, 1)}, {"Priority": 1}, body))
    event._body._v.filterable_data.insert(0, Notify.Property("n", wire.from_python("hidden")))
    event.data.name = "renamed"
    event.data.fields.update(n=2, added=True)
    event.data.header["Priority"] = 5
    event.data.body["type_name"] = "invoice"
    arrived = forwarded(event)
    assert arrived.data == event.data
    raw = arrived._body._v
    values = [each.value for each in (*raw.filterable_data, *raw.header.variable_header)]
    assert [each._d.type.kind.name for each in values] == ["STRING", "USHORT", "BOOLEAN", "SHORT"]
    assert raw.remainder_of_body._d.type.repository_id == body._NP_RepositoryId


@pytest.mark.parametrize(
    "data",
    [
        *map(Decimal, ["19.90", "-0.001", "0", "1" * 31, "1" * 32, "1E-40", "-Infinity", "NaN"]),
        datetime(2027, 1, 2, 3, 4, 5, 6),
        datetime(2027, 1, 2, tzinfo=timezone(timedelta(hours=9))),
        date(1, 1, 1),
        UUID(int=7),
        {date(2027, 1, 2): [Decimal("1.50")], (1, ("a",)): None},
    ],
    ids=repr,
)
def test_pythons_own_types_come_back_as_they_were(data):
    assert repr(received(data).data) == repr(data)


def test_they_can_be_changed_too():
    event = received({"on": date(2027, 1, 1), "amount": Decimal("1.5")})
    event.data.update(on=date(2028, 1, 1), amount=Decimal("1000.125"))
    assert forwarded(event).data == event.data
    assert received((1, ("a",))).data == [1, ["a"]]


def test_instances_of_generated_classes_go_as_their_idl_type():
    for data, typecode in [
        (Notify.EventType("shop", "order"), Notify._tc_EventType),
        (Notify.BAD_VALUE, Notify._tc_QoSError_code),
        (ES.Event(ES.ANY_FORM, CORBA.Any(CORBA.TC_long, 1)), ES._tc_Event),
        (ES.NoSuchChannel("x"), ES._tc_NoSuchChannel),
    ]:
        assert received(data)._body._v._d.type.repository_id == typecode.id()
    with pytest.raises(ValueError, match="cannot send this EventType"):
        received(Notify.EventType("shop", 7))


def test_commands_show_dates_as_text(service):
    service.make(ptp=True)
    data = {
        "at": datetime(2027, 1, 2, tzinfo=UTC),
        "amount": Decimal("19.90"),
        "by": {date(2027, 1, 2): UUID(int=7)},
    }
    with connect(service.address) as client:
        client.push("g/c", data)
        with pytest.raises(TypeError, match="push_many"):
            client.push("g/c", Keyed(data, "key"))
    assert "2027-01-02T00:00:00+00:00" in service.run("esevent", "show", "g/c", 1).stdout
    assert json.loads(service.run("espull", "g/c", "-n", 1).stdout) == {
        "at": "2027-01-02T00:00:00+00:00",
        "amount": "19.90",
        "by": {"2027-01-02": "00000000-0000-0000-0000-000000000007"},
    }
