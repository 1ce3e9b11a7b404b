"""The short cut for simple data must agree with the ORB, which is the reference."""

from collections import OrderedDict
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omniORB import CORBA

from eventservice import wire
from eventservice.wire import budget, simple
from eventservice.wire.payload import read_arriving
from tests.harness import orb

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=9)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.binary() | TEXT
SCALARS |= st.decimals() | st.datetimes().map(lambda time: time.replace(fold=0)) | st.dates() | st.uuids()
DATA = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)
ORDER = {"id": 2**40, "who": "顧客", "paid": True, "no": None, "lines": [{"a": 1, "b": 9.5}, []], "z": b"abc"}
DATED = [Decimal("-9.50"), date(2027, 1, 2), Decimal(7)]


@pytest.fixture(autouse=True, scope="module")
def _orb():
    orb()


def by_the_orb(payload):
    """Checks it as the service checks any other payload. Gives the data and the parts that it cost."""
    with wire.counting_parts():
        value = read_arriving(payload)
        parts = budget.MAX_PARTS - budget._budget.left
    wire.pack_any(value)
    return wire.to_python(value), parts


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@settings(max_examples=200, deadline=None)
@given(DATA)
def test_both_ways_give_the_same_bytes_data_and_parts(data):
    ours, theirs = simple.pack(data), wire.pack_any(wire.from_python(data))
    assert ours == theirs and not simple.read(ours).garbage
    assert repr(simple.read(theirs).data) == repr(data)
    by_the_orb(ours)  # a type that is new costs parts of its own
    found = simple.read(ours)
    assert repr(by_the_orb(ours)) == repr((data, found.parts)) == repr((found.data, found.parts))


@pytest.mark.parametrize(
    "data",
    [
        "a\0",
        "\ud800",
        {"a\0": 1},
        {1: 2},
        {"k" * 257: 1},
        2**63,
        -(2**63) - 1,
        [CORBA.Any(CORBA.TC_short, 1)],
        OrderedDict(a=1),
        nested(33),
    ],
    ids=lambda data: ascii(data)[:20],
)
def test_other_data_is_left_to_the_orb(data):
    assert simple.pack(data) is None
    if type(data) is not OrderedDict:
        assert simple.read(wire.pack_any(wire.from_python(data))) is None


def test_the_deepest_simple_data_is_within_the_limit_on_depth():
    payload = simple.pack(nested(simple.MAX_NESTING))
    assert by_the_orb(payload)[0] == simple.read(payload).data == nested(simple.MAX_NESTING)


@pytest.mark.parametrize(
    "data", [ORDER, DATED, "text", b"abcde", True, 7, {"a": 1, "b": 2}], ids=lambda d: type(d)
)
def test_it_reads_no_damaged_payload_that_the_orb_would_refuse_or_read_otherwise(data):
    whole = simple.pack(data)
    damaged = [whole[:end] for end in range(len(whole))] + [whole + bytes(extra) for extra in (1, 2, 3, 4)]
    assert not any(map(simple.read, damaged))
    for at in range(len(whole)):
        for byte in {0, 1, 2, 3, 6, 8, 18, 23, 97, 0xC0, 0xED, 0xFF, whole[at] ^ 1, (whole[at] + 4) % 256}:
            payload = whole[:at] + bytes([byte]) + whole[at + 1 :]
            if found := simple.read(payload):
                assert repr(found.data) == repr(by_the_orb(payload)[0])


def test_the_reference_refuses_a_nul_inside_a_string():
    payload = simple.pack("abc").replace(b"abc", b"a\0c")
    assert simple.read(payload) is None
    with pytest.raises(CORBA.MARSHAL):
        by_the_orb(payload)
