"""The constraint language from end to end, on payloads from Python and from C++."""

import subprocess
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

from eventservice import wire
from tests import notify
from tests.cpp import program
from tests.harness import decodes_unions
from tests.notify import consumer, event, new_filter, supplier

import CosEventComm

HERE = Path(__file__).parent

ON_AN_ALARM = [
    ("", [], True),
    ("", [("Telecom", "Alarm")], True),
    ("TRUE", [("*", "*")], True),
    ("TRUE", [("", "%ALL")], True),
    ("TRUE", [("Telecom", "Other")], False),
    ("$severity == 3", [("Power", "*")], False),
    ("$severity == 3 OR $severity == 4", [], True),
    ("$severity == 2 or $severity == 4", [], False),
    ("true", [], True),
    ("'ink' ~ $event_name", [], True),
    ("$event_name ~ 'ink'", [], False),
    ("$.filterable_data(site) == '東京'", [], True),
    ("$.filterable_data(site) == '大阪'", [], False),
    ("exist $site", [], True),
    ("exist $owner", [], False),
    ("$owner == 'noc'", [], False),
    ("$site > 3", [], False),
    ("$severity / 0 == 1", [], False),
    ("TRUE or 1/0 == 1", [], True),
]
ON_A_REPORT = [
    ("$.items[1] == 20", [], True),
    ("$.items[1] == 10", [], False),
    ("$.items[3] == 0", [], False),
    ("$.items._length == 3", [], True),
    ("'x' in $.tags", [], True),
    ("'y' in $.tags", [], False),
    ("$id == 42", [("", "%ANY")], True),
    ("$id == 42", [("Telecom", "*")], False),
]
ON_IDL_TYPES = [
    ("$.u._d == 2 and $.u.slot == 7 and $.u.(2) == 7", [], True),
    ("$.u._d == 1", [], False),
    ("$.u.label == 'a'", [], False),
    ("$.1[0] == 10 and $._type_id == 'Report'", [], True),
    ("$.state == RAISED and $.state > CLEARED and $.state < ACKED", [], True),
    ("$.state > RAISED", [], False),
]
ON_A_STRUCTURED_REPORT = [
    ("$.2.0 == 0", [], True),
    ("$.2.0 == 1", [], False),
    ("$.remainder_of_body.items[2] == 30", [], True),
    ("$state < RAISED", [("Telecom", "Alarm")], True),
]


@pytest.fixture(scope="module")
def alarms():
    return program(HERE / "alarms.cc", idl=[HERE / "network.idl"])


def check(service, rows, push):
    """Each row has a consumer of its own, on the default admin."""
    channel = service.make()
    outlets = [consumer(channel) for _ in rows]
    for outlet, (expression, event_types, _) in zip(outlets, rows, strict=True):
        outlet.add_filter(new_filter(channel, expression, *event_types))
    push(channel)
    arrived = [outlet.try_pull_structured_events(1)[1] for outlet in outlets]
    assert [(*row[:2], found) for row, found in zip(rows, arrived, strict=True)] == rows


def test_on_a_structured_event(service):
    alarm = event(severity=3, site="東京")
    check(service, ON_AN_ALARM, lambda channel: supplier(channel).push_structured_events([alarm]))


def test_names_with_separators_are_ordinary_text(service):
    rows = [
        ("$event_name == 'sys/tg/1#dbase=no'", [("tango://db:10000/a#b", "x/y:z#1")], True),
        ("'tg/1#' ~ $event_name", [("tango://*", "*#1")], True),
        ("", [("tango://db:10000/a", "x/y:z#1")], False),
    ]
    sent = event(domain="tango://db:10000/a#b", kind="x/y:z#1", name="sys/tg/1#dbase=no")
    check(service, rows, lambda channel: supplier(channel).push_structured_events([sent]))


def test_on_a_python_dict(service):
    def push(channel):
        data = wire.from_python(
            {"id": 42, "items": [10, 20, 30], "tags": ["w", "x"], "to": {"city": "Osaka"}}
        )
        operation = wire.operation_of(CosEventComm.PushConsumer, "push")
        channel.supplier().proxy._obj.invoke("push", operation, (data,))

    check(service, [*ON_A_REPORT, ("$to.city == 'Osaka'", [], True)], push)


def test_on_pythons_dates_and_decimals(service):
    def push(channel):
        data = wire.from_python({"due": date(2027, 3, 1), "amount": Decimal("19.90")})
        operation = wire.operation_of(CosEventComm.PushConsumer, "push")
        channel.supplier().proxy._obj.invoke("push", operation, (data,))

    rows = [("$due == '2027-03-01' and $due < '2027-10'", [], True), ("$amount > 19.95", [], False)]
    check(service, [*rows, ("$amount > 19.5", [], True)], push)


@decodes_unions
def test_on_a_type_from_cpp(service, alarms):
    command = [alarms, "supply-any", service.url("g/c")]
    check(service, ON_A_REPORT + ON_IDL_TYPES, lambda _: subprocess.run(command, check=True))


def test_on_a_structured_event_from_cpp(service, alarms):
    command = [alarms, "supply", service.url("g/c"), "1"]
    check(service, ON_A_STRUCTURED_REPORT, lambda _: subprocess.run(command, check=True))


def test_a_cpp_supplier_feeds_a_filtered_cpp_batch_consumer(service, alarms):
    url = service.url(notify.create(service).key)
    command = [alarms, "consume", url, "$severity >= 3 and $state > RAISED", "4", "20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as receiver:
        try:
            assert receiver.stdout.readline() == "ready\n"
            subprocess.run([alarms, "supply", url, "100"], check=True)
            output = receiver.communicate(timeout=30)[0]
        finally:
            receiver.kill()
    wanted = [str(n) for n in range(100) if n % 5 >= 3 and n % 2]
    assert [line.split() for line in output.splitlines()] == [wanted[n : n + 4] for n in range(0, 20, 4)]
    assert receiver.returncode == 0
