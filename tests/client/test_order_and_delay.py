"""Order keys, delays, shared subscriptions, filters and history, as the library and the shell offer them."""

import json
import threading
import time
from datetime import datetime, timedelta

import pytest

from eventservice.client import Fenced, Keyed, connect
from tests.harness import wait_until


def ignore(event, tx):
    pass


@pytest.fixture
def taken(client):
    """Consumes a channel, and returns each event's data and order key."""

    def taken(channel="g/in", **options):
        found = []

        def note(event, _):
            found.append((event.data, event.order_key))

        client.process(channel, note, batch=1000, until_idle=0, **options)
        return found

    return taken


def test_every_way_to_give_an_order_key(service, client, taken):
    client.push("g/in", 1, order_key="請求")
    client.push("g/in", 2)
    client.push_many("g/in", [3, Keyed(4, order_key=0), Keyed(5, "key")], order_key="many")
    service.run("espush", "g/in", "--json", "--order-field", "c", input='{"c": 7}\n')
    service.run("espush", "g/in", "--structured", "--order-field", "c", input='{"fields": {"c": "s"}}\n')
    assert sorted(key or "" for _, key in taken()) == ["", "0", "7", "many", "many", "s", "請求"]


def test_a_forwarded_event_keeps_its_order_key_unless_given_another(client, taken):
    client.push("g/in", 1, order_key="a")

    def handler(event, tx):
        tx.push("g/out", event)
        tx.push("g/out", event, order_key="b")
        tx.push("g/out", event.data)

    client.process("g/in", handler, limit=1)
    assert taken("g/out") == [(1, "a"), (1, "b"), (1, None)]


def test_order_keys_and_delays_survive_a_commit_of_several_messages(client, taken):
    events = [Keyed(bytes(400_000), order_key=number, delay=0.001) for number in range(8)]
    client.push_many("g/in", events)
    assert sorted(key for _, key in taken()) == list("01234567")


def test_an_event_that_is_put_off_holds_back_its_key_alone_and_a_rejected_one_does_not(client, drain):
    names = ["a1", "b1", "a2", "b2", "a3", "b3", "c1"]
    client.push_many("g/in", [Keyed(name, order_key=name[0]) for name in names])
    calls = []

    def handler(event, tx):
        calls.append(event.data)
        tx.push("g/out", event.data)
        if event.data == "a2" and calls.count("a2") == 1:
            tx.retry(after=0.3)
        elif event.data == "b2":
            tx.reject("no")

    assert client.process("g/in", handler, batch=10, until_idle=0) == (6, 1)
    out = drain()
    assert (sorted(out[:4]), out[4:]) == (["a1", "b1", "b3", "c1"], ["a2", "a3"])
    assert sorted(calls) == sorted([*names, "a2"])


def test_a_delayed_event_is_never_early(service, client):
    client.push("g/out", "tx.push")
    pushes = {
        "push": lambda: client.push("g/in", "push", delay=0.5),
        "push_many": lambda: client.push_many("g/in", ["push_many"], delay=0.5),
        "Keyed": lambda: client.push_many("g/in", [Keyed("Keyed", delay=0.5)]),
        "tx.push": lambda: client.process("g/out", lambda e, tx: tx.push("g/in", e, delay=0.5), limit=1),
        "espush": lambda: service.run("espush", "g/in", "--delay", 0.5, input="espush\n"),
    }
    waits = {}
    for name, push in pushes.items():
        began = time.time()
        push()
        assert client.process("g/in", ignore, limit=1) == (1, 0)
        waits[name] = time.time() - began
    assert {name: wait for name, wait in waits.items() if wait < 0.5} == {}


def test_a_consumers_event_knows_its_order_key_also_after_later_pulls(client, relay, relayed):
    client.push_many("g/in", [Keyed(1, order_key="a"), 2, Keyed(3, order_key="b"), 4, 5])
    with relayed.consumer("g/in") as consumer, consumer.transaction():
        events = [consumer.pull() for _ in range(3)]
    assert [(event.order_key, event.replayed) for event in events] == [
        ("a", False),
        (None, False),
        ("b", False),
    ]
    relay.requests.clear()
    relayed.consumer("g/in").consume(lambda event: None, limit=2)
    assert not any(b"last_details" in request for request in relay.requests)


def test_workers_of_one_subscription_share_its_events(service, client, taken, background):
    service.make("g/news")
    for name in ("billing", "audit"):
        taken("g/news", name=f"{name}1", subscription=name)
    client.push_many("g/news", range(2))
    both_at_work, seen = threading.Barrier(2, timeout=30), []

    def handler(event, tx):
        seen.append(event.data)
        both_at_work.wait()

    pool = [
        background(client.process, "g/news", handler, name, subscription="billing", until_idle=0)
        for name in ("billing1", "billing2")
    ]
    assert ([each.result(60) for each in pool], sorted(seen)) == ([(1, 0), (1, 0)], [0, 1])
    assert taken("g/news", name="audit2", subscription="audit") == [(0, None), (1, None)]


def test_a_pool_sends_an_event_to_another_service_once_whichever_worker_retries_it(service, client, taken):
    service.make("g/news")
    taken("g/news", name="w1", subscription="billing")
    client.push("g/news", 1)

    def handler(event, tx):
        tx.push("g/out", event, service=other, order_key="k")
        if not fenced:  # the push above is made, and then the commit here fails
            fenced.append(client.link.service.call("open_session", "w1", ""))

    fenced = []
    with connect(service.address) as other:
        with pytest.raises(Fenced):
            client.process("g/news", handler, "w1", subscription="billing")
        assert client.process("g/news", handler, "w2", subscription="billing", until_idle=0) == (1, 0)
    assert taken("g/out") == [(1, "k")]


def test_where_filters_a_worker(service, client, taken):
    service.make("g/news")
    taken("g/news", name="w", where="$ > 2")
    client.push_many("g/news", range(5))
    assert taken("g/news", name="w", where="$ > 2") == [(3, None), (4, None)]


@pytest.mark.parametrize("structured", [False, True])
def test_where_filters_a_consumer_and_is_replaced_when_it_resumes(service, client, tmp_path, structured):
    service.make("g/news")
    found = []
    for where in ("$.n > 1", "$.n == 0", None):
        with client.consumer(
            "g/news", keep=tmp_path / "proxy", where=where, structured=structured
        ) as consumer:
            client.push_many("g/news", [{"n": number} for number in range(3)])
            events = [
                event.data.body if structured else event.data for event in iter(consumer.try_pull, None)
            ]
            found.append([event["n"] for event in events])
    assert found == [[2], [0], [0, 1, 2]]


def test_a_kept_consumer_is_not_reclaimed(service, client, script, tmp_path):
    service.make("g/news")
    file = tmp_path / "proxy"
    code = f"service.consumer('g/news', keep={str(file)!r}); service.consumer('g/news'); die()"
    script(code).wait(60)
    client.push("g/news", "missed")
    service.set(contime=1, awaytime=1)
    wait_until(lambda: len(service.admin("subscriptions", path="g/news")) < 2)
    (left,) = service.admin("subscriptions", path="g/news")
    assert (left["kept"], left["queued"]) == (True, 1)
    event = client.consumer("g/news", keep=file).try_pull()
    assert (event.data, event.replayed) == ("missed", False)


def test_a_file_may_hold_a_cosevent_proxy(service, client, tmp_path):
    service.make("g/news")
    (file := tmp_path / "proxy").write_text(client.consumer("g/news").reference)
    client.push("g/news", 1)
    assert client.consumer("g/news", keep=file).pull().data == 1


def test_a_worker_is_not_idle_while_history_is_being_searched_for_it(service, client, taken):
    service.make("g/news")
    taken("g/news", name="absent")
    client.push_many("g/news", [{"n": n} for n in range(20_000)])
    seen = []
    client.process("g/news", lambda e, _: seen.append(e.data), until_idle=0, since="1h", where="$n == 19999")
    assert seen == [{"n": 19_999}]


def test_a_new_subscription_starts_in_history(service, client, taken):
    service.make("g/news")
    taken("g/news", name="first")
    client.push("g/news", "older")
    time.sleep(0.01)
    between = datetime.now()
    time.sleep(0.01)
    client.push("g/news", "newer")
    taken("g/news", name="first")
    seen = []
    client.process("g/news", lambda e, _: seen.append((e.data, e.replayed)), "w", until_idle=0, since=between)
    client.push("g/news", "live")
    client.process("g/news", lambda e, _: seen.append((e.data, e.replayed)), "w", until_idle=0, since="1h")
    assert seen == [("newer", True), ("live", False)]
    assert service.run("espull", "g/news", "--since", "90m", "--idle", 0).stdout == "older\nnewer\nlive\n"


def test_bad_arguments_are_named(service, client):
    for words, call in [
        ("order key", lambda: client.push("g/in", 1, order_key="")),
        ("order key", lambda: client.push("g/in", 1, order_key="x" * 1025)),
        ("order key", lambda: client.push("g/in", 1, order_key=1.5)),
        ("delay", lambda: client.push("g/in", 1, delay=-1)),
        ("delay", lambda: client.push("g/in", 1, delay=float("nan"))),
        ("delay", lambda: client.push("g/in", 1, delay=timedelta(1))),
        ("not a valid constraint", lambda: client.process("g/in", ignore, where="$.a ==")),
        ("not a valid constraint", lambda: client.consumer("g/in", where="$.a ==")),
        ("not a time", lambda: client.process("g/in", ignore, since="yesterday")),
        ("esevent replay", lambda: client.process("g/in", ignore, since="1h")),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    for words, status, command in [
        ("--since", 2, ["espull", "g/in", "--since", "soon"]),
        ("esevent replay", 2, ["espull", "g/in", "--since", "1h"]),
        ("--delay", 2, ["espush", "g/in", "--delay", "nan"]),
        ("needs --json", 2, ["espush", "g/in", "--order-field", "c"]),
        ("line 1", 1, ["espush", "g/in", "--json", "--order-field", "c"]),
    ]:
        assert words in service.run(*command, status=status, input=json.dumps({"d": 1})).stderr
    assert service.ledger("g/in")["accepted"] == 0
