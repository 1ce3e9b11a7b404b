"""Server-sent events, and what many waiting clients cost."""

import json
import resource
import selectors
import socket
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from eventservice.client import connect
from tests.commands.shell import push
from tests.harness import FULL_SIZE, wait_until
from tests.web.serving import Channel, ok, problem

WAITERS = 1000 if FULL_SIZE else 200  # of each kind


@contextmanager
def stream(channel, last=None):
    """Its messages, each as a dict of its fields. The first, which has only an id, has come."""

    def messages(lines):
        fields = {}
        for line in lines:
            if line:
                name, _, value = line.partition(": ")
                fields[name] = json.loads(value) if name == "data" else value
            else:
                yield fields
                fields = {}

    headers = {} if last is None else {"Last-Event-ID": last}
    with channel.client.stream("GET", f"{channel.url}/stream", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        found = messages(response.iter_lines())
        channel.first_id = next(found)["id"]
        yield found


def data_of(messages, count):
    return [each["data"]["data"] for each in islice(messages, count)]


def test_a_stream_consumes_nothing_and_resumes_with_no_gap(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True)
    push(web.service, channel.path, "before")
    with stream(channel):
        pass
    push(web.service, channel.path, *range(600))
    with stream(channel, channel.first_id) as messages:
        assert data_of(messages, 299) == [*range(299)]
        last = next(messages)["id"]
    assert channel.drain() == ["before", *range(600)]
    with stream(channel, last) as messages:
        ok(channel.push(json="live"))
        assert data_of(messages, 301) == [*range(300, 600), "live"]
    problem(worker.get(f"{channel.url}/stream", headers={"Last-Event-ID": "-1"}), 400)


def test_a_delayed_event_comes_once_when_it_is_due(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True)
    with stream(channel) as messages, connect(web.service.address) as client:
        client.push(channel.path, "never", delay=3600)
        client.push(channel.path, "soon", delay=0.2)
        assert data_of(messages, 1) == ["soon"]
        client.push(channel.path, "next")
    with stream(channel, "0") as messages:
        assert data_of(messages, 2) == ["soon", "next"]


def test_it_says_when_a_delayed_event_has_been_trimmed(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True, keep=1)
    with connect(web.service.address) as client:
        client.push(channel.path, "delayed", delay=0.2)
        client.push(channel.path, "seen")
    wait_until(lambda: not channel.ledger()["delayed"])
    push(web.service, channel.path, "later")
    with stream(channel, "0") as messages:
        seen = next(messages)
    assert seen["data"]["data"] == "seen"
    for _ in ("seen", "delayed"):
        ok(channel.end(channel.receive(), "commit"))
    wait_until(lambda: not channel.ledger()["history"])
    with stream(channel, seen["id"]) as messages:
        assert next(messages).get("event") == "gap"
        assert data_of(messages, 1) == ["later"]


def test_it_says_when_history_does_not_reach(web, worker, group):
    for name, options in [("short", {"keep": 0}), ("volatile", {"persistent": False})]:
        channel = Channel(web, worker, f"{group}/{name}", ptp=True, **options)
        push(web.service, channel.path, "gone")
        channel.drain()
        push(web.service, channel.path, "there")
        for last in ("0", "999"):
            with stream(channel, last) as messages:
                assert next(messages)["event"] == "gap"
                assert data_of((each for each in messages if "event" not in each), 1) == ["there"]


def test_with_no_history_it_shows_live_events_that_have_ended_at_once(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", persistent=False)
    web.service.admin("add_subscription", path=channel.path, name="choosy", where="$ > 9")
    with stream(channel) as messages:
        push(web.service, channel.path, *range(5))
        assert data_of(messages, 5) == [*range(5)]
    assert channel.ledger()["discarded"] == 5


def test_each_gap_is_told_in_its_place_and_a_dead_letter_is_none(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True, keep=0)
    push(web.service, channel.path, *range(5))
    for number in range(5):
        held = channel.receive()
        if number % 2:
            ok(channel.end(held, "commit"))
    with stream(channel, "0") as messages:
        assert [each.get("event") or each["data"]["data"] for each in islice(messages, 5)] == [
            0, "gap", 2, "gap", 4,
        ]  # fmt: skip
    channel = Channel(web, worker, f"{group}/history", ptp=True)
    push(web.service, channel.path, "bad")
    ok(channel.end(channel.receive(), "commit", reject=[{"id": 1}]))
    push(web.service, channel.path, "good")
    with stream(channel, "0") as messages:
        assert data_of(messages, 2) == ["bad", "good"]


def test_a_removed_token_gets_nothing_more(web, group, background):
    channel = Channel(web, web.holder("consume", name=group), f"{group}/c", ptp=True)
    with stream(channel) as messages:
        waiting = background(channel.client.post, f"{channel.url}/receive", json={"wait": 30})
        wait_until(lambda: channel.ledger()["consumers"])
        web.service.admin("remove_token", name=group)
        push(web.service, channel.path, "secret")
        assert list(messages) == []
    problem(waiting.result(), 401)


def status_of(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def ask(web, channel, request, body=""):
    connection = socket.create_connection(("127.0.0.1", web.port))
    method, route = request.split()
    head = (
        f"{method} {channel.url}/{route} HTTP/1.1\r\nAuthorization: {channel.client.headers['authorization']}"
    )
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def read_until(connections, text):
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, bytearray())
        while selector.get_map():
            ready = selector.select(60)
            assert ready
            for key, _ in ready:
                key.data.extend(part := key.fileobj.recv(1 << 16))
                assert part and b"problem+json" not in key.data, key.data
                if text in key.data:
                    selector.unregister(key.fileobj)


def test_waiting_receivers_and_streams_cost_no_thread_each(web, worker, group):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    channels = [Channel(web, worker, f"{group}/c{number}", ptp=True) for number in range(WAITERS // 10)]
    with ExitStack() as stack:
        receivers = [stack.enter_context(ask(web, c, "POST receive", '{"wait": 60}')) for c in channels * 10]
        streams = [stack.enter_context(ask(web, channel, "GET stream")) for channel in channels * 10]
        read_until(streams, b"id: 0")
        wait_until(lambda: all(row["consumers"] for row in web.service.admin("channels", group=group)))
        threads = [status_of(each.process, "Threads") for each in (web, web.service)]
        print("threads of esweb and the service:", threads, "kB:", status_of(web.process, "VmRSS"))
        assert max(threads) < 60
        for channel in channels:
            ok(channel.push(content='"news"\n' * 10, headers={"Content-Type": "application/x-ndjson"}))
        read_until(receivers + streams, b'"news"')


def test_a_stream_that_is_not_read_costs_no_growing_memory(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True)

    def push_megabytes(count):
        with stream(channel) as messages:  # one that is read shows that esweb has had its chance
            push(web.service, channel.path, *["x" * 100_000] * 10 * count)
            assert sum(1 for _ in islice(messages, 10 * count))
        return status_of(web.process, "VmRSS") >> 10

    with ExitStack() as stack:
        read_until([stack.enter_context(ask(web, channel, "GET stream")) for _ in range(4)], b"id: 0")
        before = push_megabytes(8)  # more than the kernel takes
        assert push_megabytes(20) - before < 15
