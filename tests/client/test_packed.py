"""Packed session handles, on which events travel in their stored form."""

from decimal import Decimal

import pytest
from omniORB import CORBA

from eventservice.client import Structured
from eventservice.errors import Cause
from eventservice.stubs import ES
from eventservice.wire import budget, simple
from tests.harness import refused, to_any

ORDER = {"id": 1, "who": "顧客", "lines": [{"price": 9.5}, {"price": 2}], "note": None}


@pytest.fixture
def front(service, client):
    return service.object("EventService", ES.Service).full_reference()


@pytest.fixture
def send(front):
    handle = front.open_session("", "").handle.packed()

    def send(*payloads):
        sent = [ES.Outgoing("g/out", "", ES.Event(data=to_any(payload))) for payload in payloads]
        handle.commit(ES.Work(1, [], [], [], sent, 0, [], []))

    return send


@pytest.mark.parametrize("name", ["w", ":packed", "w.:packed"])
def test_only_a_packed_handle_gives_the_stored_form(client, front, name):
    client.push("g/in", ORDER)
    plain = front.open_session(name, "g/in").handle
    [event] = plain.packed().packed().receive(1, 0)
    assert event.body.data.value() == simple.pack(ORDER)
    plain.rollback(False, "")
    [event] = plain.receive(1, 0)
    assert [each.name for each in event.body.data.value()] == list(ORDER)


def test_bad_payloads_are_refused_with_their_whole_commit(send, drain):
    good = simple.pack("abc")
    bad = [b"", b"\0", b"\2" + good[1:], good[:-1], good + b"\0", good.replace(b"abc", b"a\0c"), "not octets"]
    for payload in bad:
        with pytest.raises(CORBA.MARSHAL):
            send(good, payload)
    with pytest.raises(CORBA.DATA_CONVERSION):
        send(good.replace(b"abc", b"a\xffc"))
    assert drain() == []
    send(good)
    assert drain() == ["abc"]


def test_the_limit_on_parts_covers_all_the_events_of_a_call(send, drain):
    quarter = simple.pack([None] * (budget.MAX_PARTS // 4))
    with refused(Cause.EVENT_TOO_DEEP):
        send(*[quarter] * 4)
    assert drain() == []


@pytest.mark.parametrize("data", [ORDER, [Decimal("1.5")], {1: 2}, Structured("d", "t", fields={"a": 1})])
def test_an_event_goes_on_whether_or_not_it_was_read(client, drain, data):
    def forward(event, tx):
        tx.push("g/out", event)
        assert event.data == data
        tx.push("g/out", event)

    client.push("g/in", data)
    client.process("g/in", forward, limit=1)
    assert drain() == [data, data]


def test_only_the_very_payload_that_a_session_holds_goes_on_unchecked(client, front, drain):
    client.push("g/in", "abc")
    handle = front.open_session("", "g/in").handle.packed()

    def forward(number, change):
        [event] = handle.receive(1, 1000)
        body = ES.Event(data=to_any(change(event.body.data.value())))
        handle.commit(ES.Work(number, [event.id], [], [], [ES.Outgoing("g/out", "", body)], 0, [], []))

    with pytest.raises(CORBA.MARSHAL):
        forward(1, lambda payload: payload[:-1])
    forward(2, lambda payload: payload)
    assert drain() == ["abc"]


def test_a_structured_event_that_goes_on_unread_keeps_its_priority(client, drain):
    client.push("g/out", "plain")
    client.push("g/in", urgent := Structured(name="urgent", header={"Priority": 5}))
    client.process("g/in", lambda event, tx: tx.push("g/out", event), limit=1)
    assert drain() == [urgent, "plain"]


def test_elements_of_simple_data_that_move_and_change_keep_their_types(client, drain):
    def change(event, tx):
        event.data["lines"].reverse()
        for line in event.data["lines"]:
            line["price"] = 3
        tx.push("g/out", event)

    client.push("g/in", ORDER)
    client.process("g/in", change, limit=1)
    assert repr(drain()) == repr([ORDER | {"lines": [{"price": 3}, {"price": 3.0}]}])


def test_an_application_with_an_orb_in_another_code_set_keeps_its_text(client, script, drain):
    client.push("g/in", {"from": "Zoë"})
    worker = script(
        """service.process("g/in", lambda e, tx: tx.push("g/out", e.data | {"to": "René"}), limit=1)""",
        before='from omniORB import CORBA; CORBA.ORB_init(["-ORBnativeCharCodeSet", "ISO-8859-1"])',
    )
    assert worker.wait() == 0
    assert drain() == [{"from": "Zoë", "to": "René"}]
