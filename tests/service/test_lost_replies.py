"""A pull whose reply does not reach the consumer."""

import socket
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from eventservice.stubs import ES
from tests import cpp, notify
from tests.harness import ENGINES, ROOT, orb, refused, wait_until
from tests.raw_giop import (
    CANCEL,
    CLOSE,
    FRAGMENT,
    LATIN_1,
    MESSAGE_ERROR,
    NO_EXCEPTION,
    SYSTEM_EXCEPTION,
    Connection,
    Server,
    key_of,
    message,
    reply,
    request,
)

CODE_SETS = ["-Wl,--no-as-needed", "-lomniCodeSets4"]
WIDE = CORBA.Any(CORBA.TC_wstring, "wide")


def counts(channel):
    ledger = channel.ledger()
    return ledger["queued"], ledger["dead"], ledger["consumed"]


def pull_batch(service, proxy, **options):
    """On a new connection. How many events came, or None if the call failed."""
    with Connection(service.port) as connection:
        got = connection.call(
            key_of(proxy), "try_pull_structured_events", lambda c: c.put("I", 100), **options
        )

        return got.body.number() if got and got.status == NO_EXCEPTION else None


def stock_pull(proxy, *options, util=None):
    """What a C++ consumer with omniORB's defaults prints: each event's name, and each failure."""
    program = cpp.program(ROOT / "tests/interop/batch_consumer.cc", flags=CODE_SETS)
    references = [orb().object_to_string(each) for each in (proxy, util) if each]
    command = [program, *references, *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()


def is_read(connection):
    """Whether the service has read all that was sent to it."""
    ours = f":{connection.getsockname()[1]:04X}"
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return all(row[4].endswith(":00000000") for row in rows if row[2].endswith(ours))


def push_numbered(channel, bodies):
    events = [notify.event(body, name=str(number)) for number, body in enumerate(bodies)]
    notify.supplier(channel).push_structured_events(events)


@pytest.mark.parametrize("text", ["5 €", "日本語" * 10_000, ["a", ["😀"]]], ids=["euro", "long", "nested"])
def test_a_latin_1_consumer_misses_only_the_event_that_it_cannot_read(service, text):
    channel = service.make()
    proxy = notify.consumer(channel)
    push_numbered(channel, [text if number in (40, 70) else "café" for number in range(100)])
    lines = stock_pull(proxy)
    assert lines == ["DATA_CONVERSION" if number in (40, 70) else str(number) for number in range(100)]
    assert counts(channel) == (0, 2, 98)


@pytest.mark.parametrize(
    ("code_set", "unread"),
    [("ISO-8859-1", [0, 2]), ("ISO-8859-15", [2]), ("windows-1252", []), ("UTF-8", [])],
)
def test_what_a_stock_client_cannot_read_is_a_dead_letter(service, code_set, unread):
    channel = service.make()
    proxy, supplier = channel.consumer().proxy, channel.supplier()
    for text in "5 €", "plain", "O’Brien", "last":
        supplier.push(text)
    lines = stock_pull(proxy, "-ORBnativeCharCodeSet", code_set)
    assert lines == ["DATA_CONVERSION" if number in unread else "event" for number in range(4)]
    service.restart()
    assert counts(channel) == (0, len(unread), 4 - len(unread))


def test_a_character_that_was_read_vouches_for_no_other(service):
    channel = service.make()
    proxy = notify.consumer(channel)
    push_numbered(channel, ["€", "a", "€", "’", "b"])
    assert stock_pull(proxy, "-ORBnativeCharCodeSet", "ISO-8859-15") == [*"012", "DATA_CONVERSION", "4"]
    assert counts(channel) == (0, 1, 4)


def test_a_consumer_that_reads_any_text_soon_gets_whole_batches(service):
    channel = service.make()
    proxy = notify.consumer(channel)
    push_numbered(channel, ["€", "a"] * 50)
    assert [len(proxy.try_pull_structured_events(100)[0]) for _ in range(3)] == [1, 99, 0]


def test_binary_data_and_wide_text_are_no_trial(service):
    channel = service.make()
    proxy = notify.consumer(channel)
    lookalike = CORBA.Any(CORBA._tc_OctetSeq, "€\0".encode())
    push_numbered(channel, [lookalike, CORBA.Any(CORBA.TC_wstring, "€"), "a", "€", "b"])
    assert stock_pull(proxy) == ["0", "1", "2", "DATA_CONVERSION", "4"]


def test_a_commit_does_not_consume_what_the_consumer_could_not_read(service):
    channel = service.make(tran=True, redeliver=2)
    proxy = notify.consumer(channel)
    push_numbered(channel, ["a", "b", "€", "c"])
    lines = stock_pull(proxy, util=channel.util)
    assert [line for line in lines if line.isdecimal()] == ["0", "1", "3"]
    assert lines.count("TRANSACTION_ROLLEDBACK") == 2
    assert counts(channel) == (0, 1, 3)


def test_a_batch_over_the_consumers_size_limit_is_not_lost(service):
    channel = service.make(redeliver=2)
    proxy = notify.consumer(channel)
    push_numbered(channel, ["x" * (400_000 if number == 5 else 20_000) for number in range(10)])
    got = [line for line in stock_pull(proxy, "-ORBgiopMaxMsgSize", "100000") if line.isdecimal()]
    assert got in (list("012346789"), []), "which of the two depends on when the consumer closes"
    assert counts(channel) == (0, 10 - len(got), len(got))


def test_a_reset_after_a_large_reply_neither_loses_nor_repeats_its_events(service):
    channel = service.make()
    proxy = notify.consumer(channel)
    push_numbered(channel, ["x" * 5000] * 2)
    with Connection(service.port) as connection:
        connection.write(request(key_of(proxy), "pull_structured_events", lambda cdr: cdr.put("I", 2)))
        wait_until(lambda: len(connection.recv(20_000, socket.MSG_PEEK)) > 10_000)
    assert notify.drain(proxy) == []
    assert counts(channel) == (0, 2, 0)


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
@pytest.mark.parametrize(
    ("bad", "options"),
    [(WIDE, {"minor": 1}), (WIDE, {"minor": 0}), ("€", {"code_set": LATIN_1})],
    ids=["GIOP 1.1", "GIOP 1.0", "Latin-1"],
)
def test_an_event_that_cannot_be_sent_becomes_a_dead_letter_alone(service, bad, options):
    channel = service.make()
    proxy = notify.consumer(channel)
    push_numbered(channel, ["a" * 2000, "b", bad, "c"])
    assert [pull_batch(service, proxy, **options) for _ in range(6)] in (
        [None, 1, 1, None, 1, 0],
        [2, None, 1, 0, 0, 0],
    )
    assert counts(channel) == (0, 1, 3)
    assert "action=reply_undelivered" in service.log


@pytest.mark.parametrize("persistent", [True, False])
def test_a_failed_reply_leaves_shared_events_whole_and_in_order(service, persistent):
    channel = service.make(persistent=persistent)
    early, unlucky, late = (notify.consumer(channel) for _ in range(3))
    bodies = ["a" * 2000, "b", "wide", "c"]
    push_numbered(channel, [WIDE if body == "wide" else body for body in bodies])
    assert notify.drain(early) == bodies
    assert notify.bodies(late.try_pull_structured_events(2)[0]) == bodies[:2]
    assert pull_batch(service, unlucky, minor=1) is None
    assert counts(channel) == (4, 0, 0)
    if persistent:
        service.restart()
    assert (notify.drain(unlucky), notify.drain(late)) == (bodies, bodies[2:])
    assert counts(channel) == (0, 0, 4)


def test_a_transaction_cannot_commit_after_a_failed_reply(service):
    channel = service.make(tran=True)
    proxy = notify.consumer(channel)
    push_numbered(channel, ["a", WIDE])
    channel.util.local_begin(proxy)
    assert pull_batch(service, proxy, minor=1) is None
    with refused(Cause.ROLLED_BACK):
        channel.util.local_commit(proxy)
    assert counts(channel) == (2, 0, 0)


def test_a_sessions_commit_leaves_what_a_failed_reply_held(service):
    channel = service.make()
    session = service.object("EventService", ES.Service).full_reference().open_session("s", "g/c").handle
    push_numbered(channel, [WIDE])
    with Connection(service.port) as connection:
        assert connection.call(key_of(session), "receive", lambda c: c.put("II", 1, 0), minor=1) is None
    session.commit(ES.Work(1, [], [], [], [], 0, [], []))
    assert counts(channel) == (1, 0, 0)


@pytest.mark.parametrize("tran", [False, True])
@pytest.mark.parametrize("ending", ["cancel", "one-way", "goodbye", "close"])
def test_an_abandoned_pull_takes_nothing(service, ending, tran):
    channel = service.make(ptp=True, persistent=tran, tran=tran)
    consumer = channel.consumer()
    if tran:
        consumer.begin()
    with Connection(service.port) as connection:
        connection.write(request(key_of(consumer.proxy), "pull", one_way=ending == "one-way"))
        wait_until(channel.waiting)
        if ending == "cancel":
            connection.write(message(CANCEL, lambda cdr: cdr.put("I", 1)))
            assert connection.call(b"EventService", "store_id", number=2).status == NO_EXCEPTION
        elif ending == "goodbye":
            connection.write(message(CLOSE))
        if ending in ("goodbye", "close"):
            connection.shutdown(socket.SHUT_RDWR)
        channel.supplier().push("order")
        wait_until(lambda: not channel.waiting())
        if tran:
            with pytest.raises(CORBA.TRANSACTION_ROLLEDBACK) if ending == "close" else nullcontext():
                consumer.commit()
        wait_until(lambda: counts(channel) == (1, 0, 0))
    other = channel.consumer()
    if tran:
        other.begin()
    assert other.pull() == "order"


@pytest.mark.parametrize("minor", [0, 1])
def test_a_cancelled_pull_takes_nothing_before_giop_1_2(service, minor):
    channel = service.make()
    consumer = channel.consumer()
    with Connection(service.port) as connection:
        connection.write(request(key_of(consumer.proxy), "pull", minor=minor))
        wait_until(channel.waiting)
        connection.write(message(CANCEL, lambda cdr: cdr.put("I", 1), minor))
        wait_until(lambda: is_read(connection))
        channel.supplier().push("order")
        assert connection.answer().exception == ("TRANSIENT", Cause.CANCELLED.minor)
    assert consumer.drain() == ["order"]


def test_a_connection_that_breaks_during_a_long_reply_loses_nothing(service):
    channel = service.make(edsize=20_000_000)
    consumer = channel.consumer()
    channel.supplier().push("x" * 16_000_000)
    with Connection(service.port) as connection:
        connection.write(request(key_of(consumer.proxy), "pull"))
        connection.recv(1)
        assert counts(channel) == (0, 0, 1), "the consume is on disk before the reply goes"
    wait_until(lambda: counts(channel) == (1, 0, 0))
    service.restart()
    assert len(consumer.pull()) == 16_000_000


@pytest.mark.parametrize("body", ["a", "x" * 100_000], ids=["small", "large"])
def test_an_event_that_was_read_does_not_come_again_when_its_consumer_dies(service, body):
    channel = service.make()
    consumer = channel.consumer()
    channel.supplier().push(body)
    with Connection(service.port) as connection:
        assert connection.call(key_of(consumer.proxy), "pull").status == NO_EXCEPTION
    assert consumer.try_pull() is None
    assert counts(channel) == (0, 0, 1)


@pytest.mark.parametrize("ending", ["goodbye", "another call", "stop", "close"])
def test_a_trial_is_in_doubt_until_its_own_connection_answers_for_it(service, ending):
    channel = service.make()
    consumer = channel.consumer()
    channel.supplier().push("€")
    with Connection(service.port) as connection:
        assert connection.call(key_of(consumer.proxy), "pull").status == NO_EXCEPTION
        assert consumer.try_pull() is None  # over another connection
        if ending == "goodbye":
            connection.write(message(CLOSE))
        elif ending == "another call":
            assert connection.call(b"EventService", "store_id", number=2).status == NO_EXCEPTION
        elif ending == "stop":
            service.stop()
            service.restart()
    wait_until(lambda: consumer.try_pull() is None and (ending != "close" or counts(channel) == (0, 1, 0)))
    assert counts(channel) == ((0, 1, 0) if ending == "close" else (0, 0, 1))


@pytest.mark.parametrize("autodiscon", [False, True])
def test_a_small_reply_that_was_left_unread_is_a_dead_letter(service, autodiscon):
    channel = service.make(ptp=True, persistent=False, autodiscon=autodiscon)
    consumer = channel.consumer()
    channel.supplier().push("order")
    with Connection(service.port) as connection:
        connection.write(request(key_of(consumer.proxy), "pull"))
        connection.recv(1, socket.MSG_PEEK)
    wait_until(lambda: counts(channel) == (0, 1, 0))
    assert "action=reply_in_doubt" in service.log


# ---- The other way: a pull supplier's reply that the service cannot read ----

BAD_EVENTS = {
    "invalid UTF-8": lambda cdr: cdr.structured_event(b"caf\xe9"),
    "a surrogate": lambda cdr: cdr.structured_event(b"\xed\xa0\x80"),
    "an unknown type": lambda cdr: cdr.string("d").string("t").string("n").put("III", 0, 0, 99),
    "over the size limit": lambda cdr: cdr.structured_event("x" * 33_000_000),
}


def in_fragments(whole, number):
    """As ORBs send a long reply."""
    first, rest = whole[:4096], whole[4096:]
    if not rest:
        return whole
    first[6] |= 2
    first[8:12] = (len(first) - 12).to_bytes(4, "little")
    return first + message(FRAGMENT, lambda cdr: cdr.put("I", number).raw(rest)).data


@pytest.mark.parametrize("bad", BAD_EVENTS)
def test_a_pull_suppliers_events_before_an_unreadable_one_are_kept(service, bad):
    waiting = ["a", "b", None, "c", None, "d"]

    def hand_over(operation, number, _minor):
        if operation != "try_pull_structured_events":
            return reply(number, NO_EXCEPTION).data
        count = min(server.current.arguments.number(), 3)
        batch, waiting[:] = waiting[:count], waiting[count:]

        def write(cdr):
            cdr.put("I", len(batch))
            for text in batch:
                cdr.structured_event(text) if text else BAD_EVENTS[bad](cdr)
            cdr.put("B", bool(batch))

        return in_fragments(reply(number, NO_EXCEPTION, write).data, number)

    channel = service.make()
    consumer = notify.consumer(channel)
    with Server(hand_over) as server:
        proxy = notify.obtain(channel.object.for_suppliers(), "supplier", "pull", "sequence")
        proxy.connect_sequence_pull_supplier(server.reference())
        wait_until(lambda: channel.ledger()["queued"] == 4, 10)
    assert notify.drain(consumer) == ["a", "b", "c", "d"]
    assert service.log.count("action=pulled_event_refused") == channel.ledger()["discarded"] == 2


def supplying(text):
    return lambda cdr: cdr.put("II", 18, 0).string(text or "").put("B", bool(text))


def raising(name, completed):
    return lambda cdr: cdr.string(f"IDL:omg.org/CORBA/{name}:1.0").put("II", 0, completed)


YES, NO, MAYBE = range(3)
FAILED_REPLIES = {
    "omniORB cannot write it": (lambda number: message(MESSAGE_ERROR).data, 1),
    "Java cannot write it": (lambda n: reply(n, SYSTEM_EXCEPTION, raising("DATA_CONVERSION", NO)).data, 1),
    "a bad result": (lambda n: reply(n, SYSTEM_EXCEPTION, raising("BAD_PARAM", MAYBE)).data, 1),
    "a failure after the call": (lambda n: reply(n, SYSTEM_EXCEPTION, raising("NO_MEMORY", YES)).data, 1),
    "half a reply": (lambda n: reply(n, NO_EXCEPTION, supplying("x" * 50_000)).data[:30_000], 1),
    "a cut": (lambda number: None, 0),
    "silence": (lambda number: b"", 0),
}


@pytest.mark.parametrize("failure", FAILED_REPLIES)
def test_a_pull_suppliers_event_that_fails_in_transit_is_logged_and_counted(service, failure):
    fail, lost = FAILED_REPLIES[failure]
    waiting = ["a", fail, "b"]

    def hand_over(operation, number, _minor):
        event = waiting.pop(0) if waiting and operation == "try_pull" else None
        return event(number) if event is fail else reply(number, NO_EXCEPTION, supplying(event)).data

    channel = service.make(calltime=1)
    consumer = channel.consumer()
    with Server(hand_over, idle_seconds=0.5 if failure == "half a reply" else None) as server:
        proxy = channel.object.for_suppliers().obtain_pull_consumer()
        proxy.connect_pull_supplier(server.reference())
        assert [consumer.pull(), consumer.pull()] == ["a", "b"]
        logged = [
            service.log.count(f"action={action}") for action in ("pulled_event_refused", "pull_in_doubt")
        ]
        assert logged == [lost, 1 - lost]
    ledger = channel.ledger()
    assert (ledger["accepted"], ledger["discarded"], ledger["consumed"]) == (2 + lost, lost, 2)
