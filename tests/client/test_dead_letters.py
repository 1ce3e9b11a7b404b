"""Failed deliveries, for sessions, local transactions and push consumers alike."""

import signal
import sys
import time

import pytest
from omniORB import CORBA

from eventservice.client import Structured
from tests.callbacks import PushConsumer
from tests.harness import wait_until

TEN = list(range(1, 11))
NINE = [n for n in TEN if n != 3]


def letters(service, path="g/in"):
    return service.listing(path=path, dead=True)


def redo(service, path="g/in"):
    service.run("esevent", "redo", path, "--dead", "--all")


def reclaim_consumers(service):
    for row in service.admin("clients", path="g/in"):
        service.admin("reclaim", path="g/in", client_id=row["id"])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_handler_that_always_raises_on_event_3(service, client, drain, batch):
    service.set(redeliver=2)
    client.push_many("g/in", TEN)
    tries = []

    def handler(event, tx):
        tx.push("g/out", event)
        if event.data == 3:
            tries.append((event.failures, time.monotonic()))
            raise ValueError("no such customer")

    assert client.process("g/in", handler, name="w", batch=batch, until_idle=0) == (9, 1)
    assert drain() == NINE
    assert [failures for failures, _ in tries] == ([0, 1] if batch == 1 else [0, 0, 1])
    assert tries[-1][1] - tries[-2][1] >= 1
    service.restart()
    [letter] = letters(service)
    assert (letter["failures"], letter["reason"]) == (2, "ValueError: no such customer")
    redo(service)
    assert (drain("g/in"), letters(service)) == ([3], [])
    assert service.ledger("g/in")["consumed"] == 10


def test_a_retry_holds_back_only_its_own_multicast_subscription(service, client, drain):
    service.make("g/news", redeliver=2)
    drain("g/news", "picky"), drain("g/news", "easy")
    client.push_many("g/news", [1, 2])
    calls = []

    def picky(event, tx):
        calls.append(event.data)
        assert event.data != 1

    assert client.process("g/news", picky, name="picky", until_idle=0) == (1, 1)
    assert (calls, drain("g/news", "easy")) == ([1, 1, 2], [1, 2])
    redo(service, "g/news")
    assert (drain("g/news", "picky"), drain("g/news", "easy")) == ([1], [])


def test_reject_is_at_once_and_drops_only_that_events_sends(service, client, drain):
    client.push_many("g/in", TEN)

    def handler(event, tx):
        tx.push("g/out", event)
        if event.data == 3:
            tx.reject("顧客\0なし \udc80")

    assert client.process("g/in", handler, name="w", batch=10, until_idle=0) == (9, 1)
    assert drain() == NINE
    assert [letter["reason"] for letter in letters(service)] == ["顧客 なし ?"]
    service.set("g/in", edmax=1)
    client.push("g/in", "dead letters take no place in the queue")


def deep():
    data = []
    for _ in range(5000):
        data = [data]
    return data


def throw(error):
    raise error


FAULTS = {
    "too large": (lambda tx: tx.push("g/out", bytes(2_000_001)), "-edsize"),
    "larger than a message": (lambda tx: tx.push("g/out", bytes(33_000_000)), "-edsize"),
    "too deep": (lambda tx: tx.push("g/out", deep()), "nested"),
    "bad header": (lambda tx: tx.push("g/out", Structured(header={"StopTime": "soon"})), "quality"),
    "large checkpoint": (lambda tx: tx.checkpoint(bytes(70_000)), "checkpoint"),
    "another server is away": (lambda _: throw(CORBA.TRANSIENT()), "TRANSIENT"),
    "another server has failed": (lambda _: throw(CORBA.COMM_FAILURE()), "COMM_FAILURE"),
    "no database": (lambda tx: tx.database, "pass database="),
}


def test_work_that_can_never_commit_makes_a_dead_letter(service, client):
    service.set(redeliver=1)
    client.push_many("g/in", list(FAULTS))
    counts = client.process("g/in", lambda event, tx: FAULTS[event.data][0](tx), name="w", until_idle=0)
    assert counts == (0, len(FAULTS))
    for letter, (_, words) in zip(letters(service), FAULTS.values(), strict=True):
        assert words in letter["reason"]
    client.push("g/in", 1)
    client.process("g/in", lambda event, tx: tx.checkpoint(1), name="w", batch=2, until_idle=0)
    assert "needs batch=1" in letters(service)[-1]["reason"]


def test_timeouts_and_crashes_count(service, client, script):
    service.set("g/in", redeliver=1)
    client.push("g/in", "crashes")
    assert script('service.process("g/in", lambda *_: die(), name="w")').wait(60) == -signal.SIGKILL
    wait_until(lambda: letters(service))
    service.set("g/in", ltrntime=1)
    client.push("g/in", "hangs")

    def hang(event, tx):
        wait_until(lambda: len(letters(service)) == 2)

    assert client.process("g/in", hang, name="w", until_idle=0) == (0, 1)
    reasons = [letter["reason"] for letter in letters(service)]
    assert reasons == ["the worker crashed or was fenced", "the transaction timed out"]


def test_a_local_transaction_that_always_rolls_event_3_back(service, client):
    service.set(redeliver=3)
    client.push_many("g/in", TEN)
    consumer, calls = client.consumer("g/in"), []

    def handler(event):
        calls.append(event.data)
        assert event.data != 3

    for _ in range(3):
        with pytest.raises(AssertionError):
            consumer.consume(handler)
    consumer.consume(handler, 7)
    assert calls == [1, 2, 3, 3, *TEN[2:]]
    assert [(row["failures"], row["reason"]) for row in letters(service)] == [
        (3, "the transaction was rolled back")
    ]
    redo(service)
    consumer.consume(lambda event: calls.append(event.data), 1)
    assert (calls[-1], service.ledger("g/in")["consumed"]) == (3, 10)


def test_a_push_consumer_that_always_raises_on_event_3(service, client):
    channel = service.make("g/pushed", ptp=True, redeliver=2)
    times = []

    def react(value):
        if value == 3:
            times.append(time.monotonic())
            raise ValueError

    channel.subscribe((consumer := PushConsumer(react))._this())
    client.push_many("g/pushed", TEN)
    [letter] = wait_until(lambda: letters(service, "g/pushed"))
    assert (consumer.events, letter["failures"]) == (NINE, 2)
    assert "UNKNOWN" in letter["reason"]
    assert times[1] - times[0] >= 1
    consumer.react = lambda _: None
    redo(service, "g/pushed")
    wait_until(lambda: channel.ledger()["consumed"] == 10)
    assert consumer.events == [*NINE, 3]


CONSUMERS = {
    "session": 'service.process("g/in", lambda event, _: print(event.data), name="w", batch=5)',
    "local": """
        consumer = service.consumer("g/in")
        while True:
            try:
                consumer.consume(lambda event: print(event.data))
            except CORBA.SystemException:
                pass
    """,
    "push": """
        import CosEventComm__POA, time
        class Consumer(CosEventComm__POA.PushConsumer):
            def push(self, data):
                print(data.value())
        orb.resolve_initial_references("RootPOA")._get_the_POAManager().activate()
        proxy = service.describe("g/in").channel.for_consumers().obtain_push_supplier()
        proxy.connect_push_consumer(Consumer()._this())
        time.sleep(120)
    """,
}


@pytest.mark.parametrize("style", CONSUMERS)
def test_an_event_too_large_for_its_consumer(service, client, script, drain, style):
    service.set(redeliver=1)
    client.push_many("g/in", [1, "x" * 300_000, 2])
    options = ["-ORBendPoint", "giop:tcp:127.0.0.1:", "-ORBgiopMaxMsgSize", "100000", "-ORBtraceLevel", "0"]
    consumer = script(CONSUMERS[style], before=f"from omniORB import CORBA; orb = CORBA.ORB_init({options})")
    wait_until(lambda: (row := service.ledger("g/in"))["dead"] and not row["queued"])
    consumer.kill()
    assert consumer.stdout.read().split() == ["1", "2"]
    assert letters(service)[0]["reason"]
    reclaim_consumers(service)
    redo(service)
    assert drain("g/in") == ["x" * 300_000]


# GIOP 1.0 has no code set but ISO-8859-1.
LATIN_1_CONSUMER = """
import sys, time
from omniORB import CORBA
from eventservice.stubs import ES
import CosEventComm__POA

class Consumer(CosEventComm__POA.PushConsumer):
    def push(self, data):
        print(data.value())

orb = CORBA.ORB_init(["-ORBendPoint", "giop:tcp:127.0.0.1:", "-ORBmaxGIOPVersion", "1.0"])
channel = orb.string_to_object(sys.argv[1])._narrow(ES.EventChannel)
if sys.argv[2] == "push":
    orb.resolve_initial_references("RootPOA")._get_the_POAManager().activate()
    channel.for_consumers().obtain_push_supplier().connect_push_consumer(Consumer()._this())
    time.sleep(120)
util = channel.create_util(ES.CHANNEL_UTIL)._narrow(ES.ChannelUtil)
proxy = channel.for_consumers().obtain_pull_supplier()
proxy.connect_pull_consumer(None)
while True:
    util.local_begin(proxy)
    try:
        print(proxy.pull().value())
        util.local_commit(proxy)
    except CORBA.SystemException:
        util.local_rollback(proxy)
"""


@pytest.mark.parametrize("style", ["local", "push"])
def test_text_that_a_consumers_code_set_cannot_hold(service, client, spawn, drain, style):
    service.set(redeliver=1)
    client.push_many("g/in", [1, "日本語", 2])
    consumer = spawn(sys.executable, "-uc", LATIN_1_CONSUMER, service.url("g/in"), style)
    wait_until(lambda: (row := service.ledger("g/in"))["dead"] and not row["queued"])
    consumer.kill()
    assert consumer.stdout.read().split() == ["1", "2"]
    assert {"local": "code set", "push": "DATA_CONVERSION"}[style] in letters(service)[0]["reason"]
    reclaim_consumers(service)
    redo(service)
    assert drain("g/in") == ["日本語"]


# omniORBpy always picks UTF-8 if it is offered, so this worker strikes it from its handle's code sets.
LATIN_1_WORKER = """
import struct, sys
from omniORB import CORBA
from eventservice.stubs import ES

orb = CORBA.ORB_init([])
utf_8, latin_1 = (struct.pack("I", code_set).hex() for code_set in (0x05010001, 0x00010001))
session = orb.string_to_object(sys.argv[1].replace(utf_8, latin_1))._narrow(ES.Session)
number = lost = 0
while session.backlog():
    try:
        events, lost = session.receive(5, 100), 0
    except CORBA.COMM_FAILURE:
        lost += 1
        session.rollback(lost > 1, "its reply never arrives")
        continue
    print(*(event.body.data.value() for event in events))
    number += 1
    session.commit(ES.Work(number, [event.id for event in events], [], [], [], 0, [], []))
"""


def test_text_that_a_workers_code_set_cannot_hold(service, client, spawn, drain):
    service.set(redeliver=1)
    client.push_many("g/in", [1, "日本語", 2])
    handle = client.link.service.call("open_session", "w", "g/in").handle
    worker = spawn(sys.executable, "-uc", LATIN_1_WORKER, client.link.orb.object_to_string(handle))
    assert (worker.stdout.read().split(), worker.wait()) == (["1", "2"], 0)
    assert [row["reason"] for row in letters(service)] == ["its reply never arrives"]
    redo(service)
    assert drain("g/in", "w") == ["日本語"]
