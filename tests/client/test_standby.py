"""Commits with a database whose synchronous standby is cut off, and later promoted."""

from functools import partial

import psycopg
import psycopg2
import pytest

from tests.failover.replication import Replicated
from tests.harness import wait_until
from tests.postgres import prepared, query

WAITING = "from pg_stat_activity where wait_event = 'SyncRep'"


@pytest.fixture
def cluster():
    """Its role cancels slow statements, hides warnings, and does not itself ask to wait for the standby."""
    with Replicated() as cluster:
        cluster.primary_url = cluster.primary.url(cluster.url.rpartition("/")[2])
        query(
            cluster.primary_url,
            """create table paid (id int);
            alter role current_user set statement_timeout = 500;
            alter role current_user set client_min_messages = error""",
        )
        yield cluster


def bill(event, tx):
    tx.database.cursor().execute("insert into paid values (%s)", [event.data])
    tx.push("g/out", event)


def fail_over(cluster):
    cluster.primary.kill()
    cluster.standby.start()
    url = cluster.standby.url()
    query(url, "alter system set synchronous_standby_names = ''")
    query(url, "select pg_reload_conf()")
    query(url, "select pg_promote(false)")
    wait_until(lambda: query(url, "select pg_is_in_recovery()") == [False])
    return cluster.standby.url(cluster.url.rpartition("/")[2])


def test_a_commit_that_the_standby_missed_is_made_again(
    service, client, relay, relayed, cluster, background, drain
):
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=False)
    work = background(relayed.process, "g/in", bill, "w", 1, cluster.url, limit=1)
    trap.wait()
    cluster.standby.kill()
    trap.release()
    assert work.result(60) == (1, 0)
    assert query(cluster.primary_url, "select id from paid") == [1]
    refusal = service.run("estran", "recover", "--database", cluster.url, status=1).stderr
    assert "standby has not confirmed" in refusal and len(service.admin("transactions")["in_doubt"]) == 1

    promoted = fail_over(cluster)
    assert (query(promoted, "select id from paid"), len(prepared(promoted))) == ([], 1)
    assert client.process("g/in", bill, "w", 1, cluster.url, until_idle=0) == (0, 0)
    assert (query(promoted, "select id from paid"), drain()) == ([1], [1])
    assert (prepared(promoted), service.admin("transactions")["in_doubt"]) == ([], [])


def test_recovery_refuses_a_standby(service, cluster):
    standby = cluster.standby.url(cluster.url.rpartition("/")[2])
    assert "use its primary" in service.run("estran", "recover", "--database", standby, status=1).stderr


def test_nothing_is_decided_or_counted_until_the_standby_has_the_branch(
    service, client, cluster, background, drain
):
    service.set("g/in", redeliver=1, ltrntime=2)
    client.push("g/in", 1)
    cluster.standby.kill()
    tries = []

    def handler(event, tx):
        tries.append(event.failures)
        tx.database.execute("set local synchronous_commit = off")
        bill(event, tx)

    work = background(client.process, "g/in", handler, "w", 1, cluster.url, until_idle=0)
    overdue = f"select pg_cancel_backend(pid) {WAITING} and query_start < now() - interval '3 s'"
    wait_until(lambda: query(cluster.primary_url, overdue))
    wait_until(lambda: len(tries) > 1)
    assert service.ledger("g/out")["accepted"] == 0

    promoted = fail_over(cluster)
    assert (work.result(60), set(tries)) == ((1, 0), {0})
    assert (query(promoted, "select id from paid"), drain(), prepared(promoted)) == ([1], [1], [])


@pytest.mark.parametrize("driver", [psycopg, psycopg2], ids=["psycopg", "psycopg2"])
def test_without_two_phase_commit_the_service_commits_only_what_the_standby_has(
    service, client, relay, relayed, cluster, background, drain, driver
):
    service.set("g/in", redeliver=1, ltrntime=2)
    client.push_many("g/in", [1, 2])
    trap = relay.hold("prepare_and_receive", reply=True)
    connect = partial(driver.connect, cluster.url, target_session_attrs="read-write")
    work = background(relayed.process, "g/in", bill, "w", 1, connect, until_idle=0)
    trap.wait()
    cluster.standby.kill()
    trap.release()
    wait_until(lambda: query(cluster.primary_url, f"select pg_cancel_backend(pid) {WAITING}"))
    wait_until(lambda: query(cluster.primary_url, "select id from paid") == [1])
    wait_until(lambda: query(cluster.primary_url, f"select 1 {WAITING}"))
    assert service.ledger("g/out")["accepted"] == 0

    promoted = fail_over(cluster)
    assert work.result(60) == (2, 0)
    assert (query(promoted, "select id from paid order by id"), drain()) == ([1, 2], [1, 2])
