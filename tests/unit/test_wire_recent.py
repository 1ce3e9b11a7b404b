"""The cache of events that have just arrived."""

import tracemalloc

import pytest
from omniORB import CORBA

from eventservice import wire
from eventservice.wire import budget
from eventservice.wire import payload as payloads
from tests import notify
from tests.harness import orb

import CosNotification


@pytest.fixture(autouse=True)
def _small_and_empty(monkeypatch):
    orb()
    monkeypatch.setattr(payloads, "RECENT_BYTES", 100_000)
    yield
    wire.forget_old(), wire.forget_old()


def arrive(stored):
    """As a push does. Returns the payload's new copy."""
    payload = bytes(bytearray(stored))
    with wire.counting_parts():
        value = payloads.read_arriving(payload)
    wire.remember([payload], [value])
    return payload


def is_remembered(payload):
    return payloads.read(payload) is payloads.read(payload)


@pytest.mark.parametrize(
    ("value", "growth"),
    [
        (lambda: wire.from_python(bytes(5000)), 1.5),
        (lambda: wire.make_any(CORBA._tc_AnySeq, [CORBA.Any(CORBA.TC_null, None)] * 300), 2),
        (lambda: wire.make_any(CORBA._tc_ShortSeq, [1000] * 2500), 11),  # the worst for its size
    ],
    ids=["octets", "many parts", "shorts"],
)
def test_its_memory_is_bounded_and_is_given_back(value, growth):
    stored = wire.pack_any(value())
    tracemalloc.start()
    try:
        assert all(is_remembered(arrive(stored)) for _ in range(60))
        assert tracemalloc.get_traced_memory()[1] < 2 * payloads.RECENT_BYTES * growth
        wire.forget_old(), wire.forget_old()
        assert tracemalloc.get_traced_memory()[0] < payloads.RECENT_BYTES / 2
    finally:
        tracemalloc.stop()


def test_an_event_that_is_too_large_pushes_no_other_out():
    small, large = (arrive(wire.pack_any(wire.from_python(bytes(size)))) for size in (10, 60_000))
    assert (is_remembered(small), is_remembered(large)) == (True, False)


def test_a_payload_at_the_address_of_a_former_one_gives_its_own_data():
    for number in range(2000):
        payload = wire.pack_any(wire.from_python(data := f"{number:1000}"))
        payload = arrive(payload) if number % 3 else payload
        assert wire.to_python(wire.to_any(payload)) == data


def test_a_call_that_broke_off_does_not_make_a_remembered_event_unreadable():
    payload = arrive(wire.pack_any(wire.make_any(CosNotification._tc_StructuredEvent, notify.event(7))))
    budget.start()
    budget.spend(budget.MAX_PARTS)
    assert wire.to_python(wire.to_structured(payload).remainder_of_body) == 7


@pytest.mark.parametrize("persistent", [False, True])
def test_every_form_of_consumer_gets_what_it_would_get_from_the_stored_bytes(service, persistent):
    """The first consumers get the remembered events, and the last ones get them once they are forgotten."""
    channel = service.make(persistent=persistent)
    forms = "sequence", "any", "sequence", "any"
    proxies = [notify.connect(channel, "consumer", "pull", form, where="not (9 in $tags)") for form in forms]
    bodies = [CORBA.Any(CORBA.TC_wstring, "wide"), CORBA.Any(CORBA.TC_float, 0.1), [3, 1], "x" * 9000, None]
    events = [notify.event(body, tags=[2, n], header={"n": n}) for n, body in enumerate(bodies)]
    supplier = notify.supplier(channel)
    supplier.push_structured_events(events)
    notify.connect(channel, "supplier", "push").push_structured_event(events[3])

    def pull_all(batches, anys):
        return repr((batches.pull_structured_events(9), [anys.pull().value() for _ in range(6)]))

    remembered = pull_all(*proxies[:2])
    for _ in range(3):
        supplier.push_structured_events([notify.event(bytes(1_500_000), tags=[9])])
    assert remembered == pull_all(*proxies[2:])
    assert remembered.count("x" * 9000) == 4
