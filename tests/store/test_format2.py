"""Stores that 0.2.0 left in a crash open whole. format2/make.py says what is in them.

They are checked only as users see them, so that these tests hold for every later format.
"""

import pytest

from eventservice.client import connect
from eventservice.errors import Cause
from eventservice.stubs import ES
from tests import notify
from tests.callbacks import PushConsumer
from tests.harness import ENGINES, Channel, Client, refused, to_any, wait_until
from tests.store.keeping import work
from tests.store.kept import old_system

import CosEventComm

pytestmark = pytest.mark.parametrize("store_url", ENGINES, indirect=True)

LARGE = "L" * 20_000
KINDS = ("ptp", "multi")


@pytest.fixture
def old(tmp_path, store_url):
    with old_system(2, tmp_path / "state", store_url) as system:
        yield system


def bodies(received):
    return [
        (each.body.data if each.body._d == ES.ANY_FORM else each.body.structured.remainder_of_body).value()
        for each in received
    ]


def consume(session, number):
    """All that a session can get now, which it commits."""
    received = session.receive(1000, 0)
    session.commit(work(number, [each.id for each in received]))
    return bodies(received)


def reader(old, path):
    return old.front.open_session("", path).handle


def collect(proxy, count):
    """What a sequence consumer gets, once that is at least `count` events."""
    found = []
    wait_until(lambda: found.extend(notify.drain(proxy)) or len(found) >= count)
    return found


def counts(old, path, *states):
    ledger = old.service.ledger(path)
    return [ledger[state] for state in states]


def send(path, key):
    return ES.Outgoing(path, key, ES.Event(data=to_any(key)))


def check_configuration(old):
    service = old.service
    assert service.admin("status")["store_id"] == old.facts["store_id"]
    channels = {f"{row['group']}/{row['channel']}": row for row in service.admin("channels")}
    assert len(channels) == 27
    assert not channels["misc/volatile"]["persistent"]
    settings = service.admin("settings", group="shop", channel="orders")
    assert [settings[name]["value"] for name in ("wtime", "redeliver", "edmax")] == [7, 3, 5000]
    assert old.saved("factory channel")._narrow(ES.EventChannel).is_alive()
    with refused(Cause.CHANNEL_BLOCKED):
        Channel(service, "misc/blocked").supplier().push("refused")
    Channel(service, "link/source").supplier().push("across")
    wait_until(lambda: counts(old, "link/target", "queued") == [1])
    assert old.front.open_session("removed", "").epoch > 1


def check_point_to_point(old):
    """Its backlog, dead letter, failure count, checkpoint, keys, history and decision."""
    service, store_id = old.service, old.facts["store_id"]
    assert counts(old, "shop/orders", "accepted", "consumed", "dead", "queued") == [307, 2, 1, 304]
    assert [row["reason"] for row in service.listing(path="shop/orders", dead=True)] == ["no order number"]
    ended = [row for row in service.listing(path="shop/orders", history=True) if row["fate"] == "consumed"]
    assert [(row["id"], "billing" in row["by"]) for row in ended] == [(1, True), (2, True)]
    service.run("esevent", "replay", "shop/orders", 1, 2)
    service.run("esevent", "redo", "shop/orders", "--dead", "--all")

    (branch,) = old.front.unfinished(store_id)
    assert (branch.session_name, branch.number, branch.database) == ("billing", 1, "shop@1")
    assert old.front.resolve(store_id, branch) == ES.COMMITTED

    session = old.saved("billing")
    assert session.settle(2)
    sent = [send("shop/orders", key) for key in ("key-1", "鍵", "new")]
    assert session.commit_and_count(work(3, sent=sent)) == 2
    (failed,) = [row for row in service.listing(path="shop/orders") if row["failures"]]
    assert (failed["id"], failed["failures"]) == (5, 2)
    found = []
    for number in range(4, 8):  # an event that has failed comes alone
        received = session.receive(1000, 0)
        found += zip(bodies(received), (each.checkpoint.value() for each in received), strict=True)
        session.commit(work(number, [each.id for each in received]))
    rest = ["failed twice", "東京", LARGE, *range(300), "done", "D" * 20_000, "poison", "new"]
    assert found == [("in steps", "halfway"), *((each, None) for each in rest)]
    assert old.front.open_session("billing", "shop/orders").last_number == 7


def check_multicast(old):
    """Each subscriber has its own place, dead letter, failure count and checkpoint."""
    service, everything = old.service, ["a", "b" * 5000, "c", "d", "e"]
    assert reader(old, "").commit_and_count(work(1, sent=[send("shop/news", "key-e")]))
    assert notify.drain(old.saved("quick")) == everything[1:]
    assert Client(None, old.saved("slow")).drain() == everything
    assert notify.drain(old.saved("late")) == ["e"]

    def states():
        return [client["state"] for client in Channel(service, "shop/news").clients()]

    wait_until(lambda: "unreachable" in states())
    old.saved("pushed to").connect_push_consumer((consumer := PushConsumer())._this())
    wait_until(lambda: len(consumer.events) >= 5)
    assert consumer.events == everything

    picky = old.saved("picky")
    (begun,) = picky.receive(1, 0)
    assert (bodies([begun]), begun.failures, begun.checkpoint.value()) == (["c"], 1, "begun")
    picky.commit(work(3, [begun.id]))
    assert [row["reason"] for row in service.listing(path="shop/news", dead=True)] == ["not for me"]
    service.run("esevent", "redo", "shop/news", "--dead", "--all")
    assert consume(picky, 4) == ["d", "e", "a"]
    assert notify.drain(old.saved("quick")) == []
    wait_until(lambda: counts(old, "shop/news", "queued", "dead") == [0, 0])

    assert consume(old.saved("private reader"), 2) == [3]
    assert consume(old.saved("private laggard"), 1) == [1, LARGE, 3]
    assert service.listing(path="shop/private", history=True) == []


def check_order_and_delay(old):
    one, other = (reader(old, "time/keys") for _ in range(2))
    assert bodies(one.receive(1, 0)) == ["ann open"]
    assert consume(other, 1) == ["bob open", "bob deposit", "bob close"]
    one.rollback(False, "")
    received, details = other.receive_detailed(10, 0)
    assert bodies(received) == ["ann open", "ann deposit", "ann close"]
    assert {each.order_key for each in details} == {"ann"}

    assert consume(old.saved("postponing"), 1) == ["ready"]
    assert counts(old, "time/ptp", "queued") == [3]
    assert consume(old.saved("first"), 1) == ["ready"]
    assert consume(old.saved("second"), 1) == ["postponed by first", "ready"]
    assert counts(old, "time/multi", "queued") == [2]


def check_filters_and_priorities(old):
    (info,) = old.saved("filter").get_all_constraints()
    assert info.constraint_expression.constraint_expr == "$n > 0"
    assert all(row["expires_at"] for row in old.service.listing(path="net/alarms"))
    names = "filtered", "in arrival order", "refiltered"
    assert [notify.drain(old.saved(name)) for name in names] == [[3, 2, 1], [0, 1, 2, 3, 4], [1]]
    old.saved("alarm supplier").push_structured_events([notify.event(n, n=n) for n in (0, 2, 4)])
    assert [notify.drain(old.saved(name)) for name in names] == [[2], [0, 2, 4], [4]]
    assert consume(reader(old, "net/urgent"), 1) == [4, 3, 2, 1, 0, "no lifetime"]


def check_shared_subscription(old):
    jobs = notify.supplier(Channel(old.service, "shop/jobs"))
    jobs.push_structured_events([notify.event(c, colour=c) for c in ("red", "green", "blue", "white")])
    assert consume(old.saved("red"), 2) == [4, 8, "red"]
    assert consume(old.saved("blue"), 1) == [2, 6, 10, "blue"]
    options = ES.SourceOptions("painters", "$colour == 'green'", 0)
    green = old.front.open_session_with("green", "shop/jobs", 1000, options).handle
    assert consume(green, 1) == [1, 5, 9, "green"]
    assert counts(old, "shop/jobs", "queued", "dead") == [0, 0]


def check_catching_up(old):
    found = []
    with connect(old.service.address) as client:
        client.push("past/log", 802)
        client.process("past/log", lambda event, _: found.append(event.data), "archive", 100, limit=793)
    assert found == list(range(10, 803))
    assert consume(old.saved("live"), 3) == [800, 801, 802]
    assert counts(old, "past/log", "queued") == [0]


def check_gone_subscribers(old):
    """Parked, superseded, replaced, half replaced and dormant."""
    Channel(old.service, "gone/parked").supplier().push("new")
    for generation in range(4):
        expected = [*range(generation, 4), "while parked", "new"]
        assert collect(old.saved(f"generation {generation}"), len(expected)) == expected

    for name in ("replaced", "half"):
        wait_until(lambda name=name: counts(old, f"gone/{name}", "dead") == [5])
        old.service.run("esevent", "redo", f"gone/{name}", "--dead", "--all")
        assert notify.drain(old.saved(f"{name} heir")) == ["for both", 0, 1, 2, LARGE, 4]

    old.saved("dormant supplier").push(to_any("awake"))
    consumer = Client(Channel(old.service, "gone/quiet").util, old.saved("dormant consumer"))
    consumer.begin()
    assert notify.drain(consumer.proxy) == ["awake"]
    consumer.commit()


def check_large_commit(old):
    assert old.saved("splitter").settle(1)
    assert consume(old.saved("splitter"), 2) == ["next"]
    for number in range(4):
        assert collect(old.saved(f"big {number}"), 800) == list(range(800))
    assert counts(old, "big/out", "accepted", "consumed") == [800, 800]


def finish_prepared(old, commit):
    """Returns what each kind's worker and reader can then get."""
    store_id = old.facts["store_id"]
    xids = [f"{kind} {what}" for kind in KINDS for what in ("give", "both", "take")]
    assert sorted(each.xid for each in old.front.list_prepared(store_id)) == sorted(xids)
    for kind in KINDS:
        assert consume(old.saved(f"{kind} reader"), 1) == []
        assert old.saved(f"{kind} worker").settle(1)
    for xid in xids:
        if commit:
            assert old.front.commit_prepared(store_id, xid)
        else:
            assert old.front.rollback_prepared(store_id, xid, False, "")
    local = Client(Channel(old.service, "xa/multi-in").util, old.saved("multi local"))
    local.begin()
    found = {"multi local": local.drain()}
    local.commit()
    names = [f"{kind} {role}" for kind in KINDS for role in ("worker", "reader")]
    return found | {name: consume(old.saved(name), 2) for name in names}


def check_prepared(old):
    sent = ["given", LARGE, "result"]
    assert finish_prepared(old, commit=True) == {
        "ptp worker": ["four"],
        "ptp reader": sent,
        "multi local": ["two", "three", "four"],
        "multi worker": ["three", "four"],
        "multi reader": sent,
    }
    for kind in KINDS:
        assert [row["reason"] for row in old.service.listing(path=f"xa/{kind}-in", dead=True)] == ["refused"]
        assert old.saved(f"{kind} worker").commit_and_count(
            work(3, sent=[send(f"xa/{kind}-out", "result-key")])
        )


def test_everything_in_a_format_2_store_is_found(old):
    old.service.start()
    check_configuration(old)
    check_point_to_point(old)
    check_multicast(old)
    check_order_and_delay(old)
    check_filters_and_priorities(old)
    check_shared_subscription(old)
    check_catching_up(old)
    check_gone_subscribers(old)
    check_large_commit(old)
    check_prepared(old)
    old.service.stop()
    old.service.run("esbackup", "--verify", *[] if old.service.home.database else [old.service.home.path])


def test_prepared_work_is_rolled_back_and_replaced_owners_find_themselves_disconnected(old):
    old.service.start()
    everything = ["one", "two", "three", "four"]
    assert finish_prepared(old, commit=False) == {
        "ptp worker": everything,
        "ptp reader": [],
        "multi local": everything,
        "multi worker": everything,
        "multi reader": [],
    }
    for name in ("replaced", "half"):
        with pytest.raises(CosEventComm.Disconnected):
            old.saved(f"{name} owner").try_pull_structured_events(1)


def test_two_hours_after_the_crash_lifetimes_and_delays_have_run_out(old, tmp_path):
    later = old.facts["last_push"] + 7200
    (tmp_path / "sitecustomize.py").write_text(
        f"import time; now = time.time; lead = {later} - now(); time.time = lambda: now() + lead"
    )
    old.service.env["PYTHONPATH"] = str(tmp_path)
    old.service.start()
    wait_until(lambda: counts(old, "net/alarms", "queued", "expired") == [0, 5])
    assert consume(reader(old, "net/urgent"), 1) == ["no lifetime"]
    assert collect(old.saved("soon"), 1) == ["was delayed"]
    assert bodies(reader(old, "soon/ptp").receive(10, 5000)) == ["was delayed"]
    assert consume(old.saved("postponing"), 1) == ["ready"]
