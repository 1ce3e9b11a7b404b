"""espush and espull."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import pytest

from eventservice.client import Structured
from eventservice_commands.shared.lines import BadLine, line_of, parse_json, parse_structured
from tests.harness import BIN, free_port, wait_until

pytestmark = pytest.mark.usefixtures("client")


def push(service, data, *options, path="g/out", status=0):
    data = data.encode() if isinstance(data, str) else data
    return service.run("espush", path, *options, input=data, text=False, status=status).stderr.decode()


def consumers(service, path):
    return service.ledger(path)["consumers"]


def test_files_as_people_save_them(service, drain):
    push(service, "\ufeffone\r\n\r\n  \r\n二 \rthree")
    push(service, "one\r\n二 \r\nthree\r\n".encode("utf-16"), "--encoding", "UTF-16")
    assert drain() == ["one", "二 ", "three"] * 2
    for encoding in ("cp932", "utf-16"):
        assert "--encoding" in push(service, "one\n二\n".encode(encoding), status=1)
    assert drain() == []


def test_json_and_structured_events_make_the_round_trip(service, client):
    alarm = {
        "domain": "d",
        "type": "t",
        "name": "n",
        "fields": {"a": 1},
        "header": {"Priority": 0},
        "body": [1],
    }
    push(service, '\ufeff{"id": 7, "to": "東京"}\r\n"text"\n', "--json")
    push(service, json.dumps(alarm).replace("domain", "Domain"), "--structured")
    lines = service.run("espull", "g/out", "-n", 3, "--json").stdout.splitlines()
    assert [json.loads(line) for line in lines] == [{"id": 7, "to": "東京"}, "text", alarm]


def test_espull_prints_one_line_for_each_event_and_takes_only_n(service, client):
    client.push_many("g/out", ["a\tb", "two\nlines", "", b"\xff", {"x": float("nan")}, "left"])
    printed = service.run("espull", "g/out", "-n", 5, "--address", service.address).stdout
    assert printed == 'a\tb\n"two\\nlines"\n""\n{"hex": "ff"}\n{"x": "NaN"}\n'
    assert service.run("espull", "g/out", "--idle", 0).stdout == "left\n"


def test_a_terminal_gets_no_control_characters():
    for data in ("\x1b[2J", "\x9b2J", {"\u202e": "\udc80"}, Structured(name="\x9b")):
        assert line_of(data, as_json=False, for_terminal=True).isprintable()


def test_espull_prints_a_long_integer_as_espush_reads_it_whatever_is_beside_it():
    for number, text in (1 - 10**4300, "-" + "9" * 4300), (10**4300, f'"{10**4300:#x}"'):
        for neighbour in (0, b""):
            assert line_of([number, neighbour], as_json=True, for_terminal=False).startswith(f"[{text}, ")


def test_an_interrupted_espush_says_what_it_pushed(service, spawn):
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    pusher = spawn(BIN / "espush", "g/out", stderr=subprocess.PIPE, preexec_fn=heed)
    for count in (1, 2):
        print("x", file=pusher.stdin, flush=True)
        wait_until(lambda n=count: service.ledger("g/out")["accepted"] == n)
    pusher.send_signal(signal.SIGINT)
    assert pusher.wait(30) == 1
    assert pusher.stderr.read() in (
        "espush: interrupted (pushed 2 events, up to line 2)\n",
        "espush: interrupted (pushed 1 event, up to line 1 for certain, and perhaps up to line 2)\n",
    )


def test_keys(service, drain):
    assert push(service, "a\na\n", "--key", "file") == ""
    assert "skipped 2 of 3 events" in push(service, "a\n\na\nb\n", "--key", "file")
    lines = '{"id": 1}\n{"id": 2}\n{"id": "1"}\n'
    assert "skipped 1 of 3 events" in push(service, lines, "--json", "--key-field", "id")
    assert drain() == ["a", "a", "b", {"id": 1}, {"id": 2}]


def test_bad_input_names_its_line_and_what_was_pushed(service, drain):
    cases = [
        ("1\n" * 1000 + "{\n", ["--json"], "line 1001 is not JSON", "pushed 1000 events, up to line 1000"),
        ("1\n" * 1001 + "{", ["--json", "--atomic"], "line 1002 is not JSON", "pushed nothing"),
        ('{"typo": 1}', ["--structured"], "line 1 has 'typo'", "domain, type"),
        ('\n{"x": 1}', ["--json", "--key-field", "id"], "line 2", "member 'id'"),
        ('\n{"total": 12345678901234567.89}', ["--json"], "line 2 holds 12345678901234567.89", "as a string"),
        ("x" * 3_000_000, [], "line 1 is longer", "-edsize"),
    ]
    for text, options, *words in cases:
        message = push(service, text, *options, status=1)
        assert all(each in message for each in words) and message.count("\n") == 1, message
    assert len(drain()) == 1000


def test_json_arrives_as_it_was_written_or_is_refused():
    exact = "[0.1, 12.50, 1E2, -0.0, 0e999, 5e-324, 1.7976931348623157e308, 123456789012345678901234567890]"
    assert parse_json(1, exact) == json.loads(exact)
    changed = ["1e400", "-1e400", "1e-400", "9007199254740993.0", "0.10000000000000001", f"1e{'9' * 30}"]
    for text in [*changed, '{"a": 1, "a": 2}']:
        with pytest.raises(BadLine, match="line 7"):
            parse_structured(7, f'{{"body": [{text}]}}')


def test_what_cannot_be_reached_is_named(service):
    service.make("g/news")
    assert "-ptp" in push(service, "x", path="g/news", status=1)
    assert f"no such channel g/typo in {service.home.path}" in push(service, "", path="g/typo", status=1)
    assert "cannot reach" in push(service, "x", "--address", f"127.0.0.1:{free_port()}", status=1)
    service.kill()
    assert f"{service.home.path} is not running" in service.run("espull", "g/out", status=1).stderr


def test_both_stream_through_a_restart(service, spawn):
    service.make("g/news")
    pull = spawn(BIN / "espull", "g/news", "--name", "tail")
    tail = spawn(BIN / "espull", "g/out")
    wait_until(lambda: consumers(service, "g/news") and consumers(service, "g/out"))
    pushers = {pull: spawn(BIN / "espush", "g/news"), tail: spawn(BIN / "espush", "g/out")}
    for count, text in enumerate(("before", "after"), 1):
        for reader, pusher in pushers.items():
            print(text, file=pusher.stdin, flush=True)
            assert reader.stdout.readline() == f"{text}\n"
        wait_until(
            lambda n=count: service.ledger("g/news")["consumed"] == service.ledger("g/out")["consumed"] == n
        )
        if text == "before":
            service.restart()
    pull.terminate()
    assert (pull.wait(30), consumers(service, "g/news")) == (0, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_espull_leaves_no_subscription(service, spawn, number):
    service.make("g/news")
    pull = spawn(BIN / "espull", "g/news")
    wait_until(lambda: consumers(service, "g/news"))
    pull.send_signal(number)
    wait_until(lambda: not consumers(service, "g/news"))


def test_espull_subscribes_again_after_a_restart_and_says_so(service, client, spawn):
    service.make("g/news")
    pull = spawn(BIN / "espull", "g/news", "-n", "1", stderr=subprocess.PIPE)
    wait_until(lambda: [row["state"] for row in service.admin("clients", path="g/news")] == ["waiting"])
    service.restart()
    wait_until(lambda: consumers(service, "g/news"))
    client.push("g/news", "x")
    output, notes = pull.communicate(timeout=30)
    assert output == "x\n" and "may be missed" in notes


def test_what_espull_cannot_write_stays_queued_and_uncounted(service, client):
    client.push("g/out", "x")
    with open("/dev/full", "w") as full:
        result = service.run(
            "espull", "g/out", status=1, capture_output=False, stdout=full, stderr=subprocess.PIPE
        )
    assert "No space left" in result.stderr
    assert [row["failures"] for row in service.listing(path="g/out")] == [0]


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_slow_head_consumes_only_its_line(service, client, spawn, drain, kind):
    client.push_many("g/out", map(str, range(1000)))
    reading, writing = os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())
    pull = spawn(BIN / "espull", "g/out", stdout=writing)
    os.close(writing)
    wait_until(lambda: service.admin("transactions")["open"])
    time.sleep(0.3)  # enough to commit many batches, were it not to wait
    assert service.ledger("g/out")["consumed"] == 0
    head = spawn("head", "-1", stdin=reading)
    os.close(reading)
    assert (head.stdout.read(), pull.wait(30)) == ("0\n", 1)
    assert drain() == list(map(str, range(1, 1000)))


def test_espull_stops_on_a_signal_while_its_reader_stalls(service, client, spawn, drain):
    client.push_many("g/out", ["read", "unread", "unwritten"])
    pull = spawn(BIN / "espull", "g/out")
    assert pull.stdout.readline() == "read\n"
    pull.terminate()
    assert (pull.wait(30), drain()) == (0, ["unread", "unwritten"])


def test_a_reader_that_stalls_gets_each_line_once(service, client, spawn):
    service.set("g/out", ltrntime=1)
    lines = [f"{number} {'x' * 4000}" for number in range(60)]  # more than a pipe holds
    client.push_many("g/out", lines)
    pull = spawn(BIN / "espull", "g/out", "-n", "60")
    first = pull.stdout.readline()
    time.sleep(2)
    assert (first + pull.stdout.read()).splitlines() == lines


def test_espush_pushes_as_much_as_fits_unless_it_is_atomic(service):
    channel = service.make(ptp=True, edmax=5)
    lines = "".join(f"{number}\n" for number in range(1, 9))
    assert "pushed nothing" in service.run("espush", "g/c", "--atomic", input=lines, status=1).stderr
    assert "pushed 5 events, up to line 5" in service.run("espush", "g/c", input=lines, status=1).stderr
    consumer = channel.consumer()
    consumer.begin()
    assert consumer.drain() == ["1", "2", "3", "4", "5"]


def test_a_file_with_any_line_that_cannot_be_stored_pushes_nothing(service, tmp_path):
    service.make("g/c", ptp=True, edsize=10_000)
    file, good = tmp_path / "lines", '{"k": "a"}\n' * 1500
    for bad, options in [
        ("[" * 200 + "]" * 200, []),
        (f"[{'{},' * 3000}1]", []),
        ('{"k": ""}', ["--order-field", "k"]),
    ]:
        file.write_text(good + bad)
        said = service.run("espush", "g/c", str(file), "--json", *options, status=1).stderr
        assert "line 1501" in said and "pushed nothing" in said


@pytest.mark.parametrize("room", [1 << 30, 1 << 20], ids=["room", "no room"])
def test_a_file_that_is_too_long_for_memory_is_pushed_whole_or_not_at_all(service, spawn, tmp_path, room):
    service.make("g/c", ptp=True)
    (file := tmp_path / "lines").write_text(text := "".join(f"{n:x>50000}\n" for n in range(60)))
    code = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); "
        "from eventservice_commands import espush; espush.KEPT_BYTES = 1000; espush.main()"
    )
    push = spawn(sys.executable, "-c", code, "g/c", str(file), stderr=subprocess.PIPE)
    fits = room > len(text)
    assert ("set TMPDIR" in push.communicate(timeout=60)[1], push.returncode) == (not fits, not fits)
    assert service.run("espull", "g/c", "--idle", "0").stdout == text * fits
