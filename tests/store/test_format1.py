"""Stores that the first release left in a crash open whole. format1/make.py says what is in them."""

import os
import resource
import subprocess

import psycopg
import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from eventservice.stubs import ES
from tests import notify
from tests.harness import BIN, ENGINES, Channel, Client, Service, refused, to_any, wait_until
from tests.postgres import query
from tests.store.kept import old_system, unpack


@pytest.fixture
def old(tmp_path, store_url):
    with old_system(1, tmp_path / "state", store_url) as system:
        yield system


def check_configuration(old):
    service = old.service
    assert service.admin("status")["store_id"] == old.facts["store_id"]
    channels = {f"{row['group']}/{row['channel']}": row for row in service.admin("channels")}
    assert set(channels) == {
        "shop/orders", "shop/news", "net/alarms", "link/source", "link/target", "omniEvents/made",
        "misc/volatile", "misc/blocked", "misc/quiet", "misc/tran",
    }  # fmt: skip
    assert not channels["misc/volatile"]["persistent"]
    assert channels["misc/blocked"]["state"] == "blocked"
    settings = service.admin("settings", group="shop", channel="orders")
    assert [settings[name]["value"] for name in ("wtime", "redeliver", "edmax")] == [7, 3, 5000]
    assert old.saved("factory channel")._narrow(ES.EventChannel).is_alive()


def check_session(old):
    """Its events in order, its dead letter, checkpoint, keys and decision."""
    service, store_id = old.service, old.facts["store_id"]
    ledger = service.ledger("shop/orders")
    assert [ledger[state] for state in ("accepted", "consumed", "dead", "queued")] == [305, 1, 1, 303]
    (letter,) = service.listing(path="shop/orders", dead=True)
    assert letter["reason"] == "no order number"
    service.run("esevent", "redo", "shop/orders", "--dead", "--all")

    front = old.front
    (branch,) = front.unfinished(store_id)
    assert (branch.session_name, branch.number, branch.database) == ("billing", 2, "shop@1")
    assert front.resolve(store_id, branch) == ES.COMMITTED

    session = old.saved("session")
    assert session.settle(3)
    sent = [ES.Outgoing("shop/orders", key, ES.Event(data=to_any(key))) for key in ("key-1", "鍵", "new")]
    session.commit(ES.Work(4, [], [], [], sent, 0, [], []))
    events = session.receive(1000, 0)
    expected = ["in steps", "東京", "L" * 20_000, *range(300), "poison", "new"]
    assert [event.body.data.value() for event in events] == expected
    assert events[0].checkpoint.value() == "halfway"
    assert front.open_session("billing", "shop/orders").last_number == 4


def check_subscriptions(old):
    assert Client(None, old.saved("quick")).drain() == ["b" * 5000, "c"]
    assert Client(None, old.saved("slow")).drain() == ["a", "b" * 5000, "c"]
    assert old.service.ledger("shop/news")["consumed"] == 3


def check_filters(old):
    (info,) = old.saved("filter").get_all_constraints()
    assert info.constraint_expression.constraint_expr == "$n > 0"
    assert all(row["expires_at"] for row in old.service.listing(path="net/alarms"))
    assert notify.drain(old.saved("filtered")) == [3, 2, 1]  # by priority
    old.saved("alarm supplier").push_structured_events([notify.event(n, n=n) for n in (0, 2, 4)])
    assert notify.drain(old.saved("filtered")) == [2]


def check_other_clients(old):
    service = old.service
    old.saved("dormant").push(to_any("awake"))
    assert service.ledger("misc/quiet")["queued"] == 1

    Channel(service, "link/source").supplier().push("across")
    wait_until(lambda: service.ledger("link/target")["queued"] == 1)

    consumer = Channel(service, "misc/tran").consumer()
    consumer.begin()
    assert consumer.drain() == ["committed"]
    consumer.commit()

    with refused(Cause.CHANNEL_BLOCKED):
        Channel(service, "misc/blocked").supplier().push("refused")
    with pytest.raises(CORBA.OBJECT_NOT_EXIST):
        Channel(service, "misc/gone").supplier()


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
def test_everything_in_a_format_1_store_is_found(old):
    old.service.start()
    check_configuration(old)
    check_session(old)
    check_subscriptions(old)
    check_filters(old)
    check_other_clients(old)
    old.service.stop()
    old.service.run("esbackup", "--verify", *[] if old.service.home.database else [old.service.home.path])


def test_a_migration_in_postgresql_that_is_killed_is_done_again(cluster, tmp_path):
    url = cluster.new_database()
    unpack(1, None, url)
    query(
        url, "insert into eventservice.rows_1 select 'a' || int4send(n), '' from generate_series(1, 6000) n"
    )
    everything = "select key || value from eventservice.rows_1 order by key"
    before = query(url, everything)
    with psycopg.connect(url) as obstacle:  # holds the migration up in its second page of rows
        obstacle.execute("select from eventservice.rows_1 where key = 'rs' for update")
        env = os.environ | {"ES_HOME": str(tmp_path / "killed"), "ES_STORE": url}
        with subprocess.Popen([BIN / "esmkchnl", "-g", "g", "-c", "c"], env=env) as migrating:
            wait_until(lambda: query(url, "select 1 from pg_locks where not granted"))
            migrating.kill()
    assert query(url, everything) == before
    query(url, "delete from eventservice.rows_1 where key < 'b'")
    assert "310 queued events" in Service(tmp_path / "state", url).run("esbackup", "--verify").stdout


def test_a_format_1_system_is_backed_up_without_being_migrated(cluster, stopped, tmp_path):
    url = cluster.new_database()
    unpack(1, None, url)
    stopped.run("esbackup", tmp_path / "copy", env=stopped.env | {"ES_STORE": url})
    assert "310 queued events" in stopped.run("esbackup", "--verify", tmp_path / "copy").stdout
    assert query(url, "select value from eventservice.rows_1 where key = 'format'") == [b"1"]


def test_without_room_to_migrate_the_store_is_left_in_format_1(stopped, tmp_path):
    unpack(1, folder := tmp_path / "old")
    before = (folder / "store/data.mdb").read_bytes()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    env = stopped.env | {"ES_HOME": str(folder)}
    assert "MB of free disk space" in stopped.run("esstart", env=env, preexec_fn=limit, status=1).stderr
    assert "temporary copy" in stopped.run("esmonitor", env=env, preexec_fn=limit, status=1).stderr
    assert (folder / "store/data.mdb").read_bytes() == before
    assert not (folder / "store/data.new").exists()
