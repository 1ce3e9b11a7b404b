"""Two-phase commit with a real PostgreSQL: one test for each point of failure."""

import json
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from omniORB import CORBA

from eventservice.client import DatabaseUnusable, Fenced, connect
from eventservice.client.databases.branches import Branch
from eventservice.client.session import Session
from tests.harness import Service, freeze, wait_until
from tests.postgres import PASSWORD, Postgres, prepared, query


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as cluster:
        yield cluster


def with_table(postgres):
    url = postgres.start().new_database()
    query(url, "create table paid (id int); create table accounts as select 0 as balance")
    return url


@pytest.fixture
def url(postgres):
    return with_table(postgres)


def bill(event, tx):
    tx.database.execute("insert into paid values (%s)", [event.data])
    tx.database.execute("update accounts set balance = balance + 1")
    tx.push("g/out", event)


@pytest.fixture
def billed(service, url, drain):
    """What both the database and g/out hold, once nothing is left in doubt."""

    def billed():
        assert (prepared(url), service.admin("transactions")["in_doubt"]) == ([], [])
        rows = query(url, "select id from paid order by id")
        assert (sorted(drain()), query(url, "select balance from accounts")) == (rows, [len(rows)])
        return rows

    return billed


@pytest.fixture
def worker(script, relay, url):
    """A billing worker in a process of its own, behind the relay."""
    code = """
        def bill(event, tx):
            tx.database.execute("insert into paid values (%s)", [event.data])
            tx.database.execute("update accounts set balance = balance + 1")
            tx.push("g/out", event)
            {then}
        try:
            service.process("g/in", bill, name="w", database={url!r})
        except Fenced:
            print("fenced")
    """
    return lambda then="": script(code.format(url=url, then=then), relay.address)


@pytest.fixture
def crash(service, client, relay, worker, url):
    """Kill a worker after it has prepared event 1: before the service's commit, or after."""

    def crash(*, decided):
        client.push("g/in", 1)
        trap = relay.hold("commit_placed", reply=decided)
        process = worker()
        trap.wait()
        process.kill()
        process.wait()
        relay.close()
        wait_until(lambda: not any(row["held"] for row in service.admin("transactions")["open"]))
        assert len(prepared(url)) == 1

    return crash


@pytest.mark.parametrize("batch", [1, 10])
def test_rows_and_events_commit_together(client, url, billed, batch):
    client.push_many("g/in", range(25))
    assert client.process("g/in", bill, "請求.1'", batch, url, until_idle=0) == (25, 0)
    assert billed() == list(range(25))


def test_a_crash_before_prepare(client, worker, url, billed):
    client.push("g/in", 1)
    assert worker("die()").wait(60) == -signal.SIGKILL
    assert client.process("g/in", bill, name="w", database=url, until_idle=0) == (1, 0)
    assert billed() == [1]


def test_a_crash_after_prepare(service, client, crash, url, billed):
    crash(decided=False)
    assert prepared(url) == [f"es.{service.admin('status')['store_id']}.1.1.0.w"]
    assert client.process("g/in", bill, name="w", database=url, until_idle=0) == (1, 0)
    assert billed() == [1]


def test_a_crash_before_the_databases_commit(service, client, crash, url, billed):
    crash(decided=True)
    service.restart()
    client.push("g/in", 2)
    seen = []

    def handler(event, tx):
        seen.extend(tx.database.execute("select id from paid"))
        bill(event, tx)

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (1, 0)
    assert (seen, billed()) == ([(1,)], [1, 2])


@pytest.mark.parametrize("reply", [False, True], ids=["request", "reply"])
def test_the_services_commit_is_lost(client, relay, relayed, url, billed, reply):
    client.push_many("g/in", [1, 2])
    trap = relay.lose("commit_placed", reply=reply)
    assert relayed.process("g/in", bill, name="w", database=url, until_idle=0) == (2, 0)
    trap.wait()
    assert billed() == [1, 2]


def test_the_database_dies_between_the_decision_and_its_commit(
    client, relay, relayed, postgres, url, billed, background
):
    client.push_many("g/in", [1, 2])
    trap = relay.hold("commit_placed", reply=True)

    def read_then_write(event, tx):
        [(balance,)] = tx.database.execute("select balance from accounts")
        bill(event, tx)
        tx.database.execute("update accounts set balance = %s", [balance + 1])

    work = background(relayed.process, "g/in", read_then_write, name="w", database=url, until_idle=0)
    trap.wait()
    postgres.restart()
    trap.release()
    assert work.result(60) == (2, 0)
    assert billed() == [1, 2]


def test_a_fenced_worker_that_wakes_and_prepares_late(client, relay, worker, url, billed, background):
    client.push("g/in", 1)
    # Without its mark, its successor cannot end its connection.
    old = worker("tx.database.execute('reset application_name'); print('holding'); input()")
    assert old.stdout.readline() == "holding\n"
    new = background(client.process, "g/in", bill, name="w", database=url, until_idle=0)
    wait_until(lambda: query(url, "select 1 from pg_locks where not granted"))
    # The old worker prepares, and never hears that it is fenced: only the blocked one can free the row.
    relay.close()
    print(file=old.stdin, flush=True)
    assert new.result(60) == (1, 0)
    assert billed() == [1]


def test_a_frozen_fenced_worker_does_not_block_its_successor(
    service, client, worker, url, billed, background
):
    service.make("g/other", ptp=True)
    client.push("g/in", 1)
    client.push("g/other", 1)
    bystander_holds, done = threading.Event(), threading.Event()
    bystander = background(
        client.process, "g/other", lambda *_: (bystander_holds.set(), done.wait(60)), "w2", 1, url, limit=1
    )
    old = worker("print('holding'); input()")
    assert old.stdout.readline() == "holding\n" and bystander_holds.wait(30)
    freeze(old.pid)
    backends = "select pid from pg_stat_activity where state = 'idle in transaction' and datname = %s"
    before = set(query(url, backends, [url.rpartition("/")[2]]))
    assert background(client.process, "g/in", bill, "w", 1, url, until_idle=0).result(30) == (1, 0)
    after = set(query(url, backends, [url.rpartition("/")[2]]))
    assert (len(before), len(before & after)) == (2, 1)
    done.set()
    old.send_signal(signal.SIGCONT)
    assert old.communicate("\n", 30)[0] == "fenced\n"
    assert (bystander.result(30), billed()) == ((1, 0), [1])


def test_a_fenced_worker_that_hears_of_it_leaves_nothing_prepared(client, url, billed):
    client.push("g/in", 1)

    def overtaken(event, tx):
        bill(event, tx)
        client.link.service.call("open_session", "w", "")

    with pytest.raises(Fenced):
        client.process("g/in", overtaken, name="w", database=url)
    assert billed() == []


@pytest.mark.parametrize("successor", [False, True], ids=["alone", "with a successor"])
def test_a_worker_whose_session_was_removed_opens_another_unless_its_name_is_taken(
    service, client, relay, relayed, url, billed, background, monkeypatch, successor
):
    service.set(keytime=1)
    handles, open_session = [], Session.open
    monkeypatch.setattr(
        Session, "open", lambda self: (open_session(self), handles.append(self.remote.reference))
    )
    silence = relay.hold("receive_detailed", reply=False)
    work = background(relayed.process, "g/in", bill, "w", 1, url, limit=2)
    silence.wait()
    handles[0].close()  # as when the service takes its holder to have crashed
    wait_until(handles[0]._non_existent)
    service.set(keytime=3600)
    if successor:
        client.link.service.call("open_session", "w", "")
    client.push_many("g/in", [1, 2])
    silence.release()
    if successor:
        assert (type(work.exception(60)), billed()) == (Fenced, [])
    else:
        assert (work.result(60), billed()) == ((2, 0), [1, 2])


def test_a_commit_that_loses_to_its_timeout(service, client, relay, relayed, url, billed, background):
    service.set("g/in", ltrntime=1)
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=False)
    work = background(relayed.process, "g/in", bill, name="w", database=url, until_idle=0)
    trap.wait()
    wait_until(lambda: "transaction_timeout" in service.log)
    service.set("g/in", ltrntime=300)
    trap.release()
    assert work.result(60) == (1, 0)
    assert billed() == [1]


def test_work_that_cannot_be_prepared_is_a_failed_delivery(service, client, url, billed):
    service.set(redeliver=1)
    query(url, "alter table paid add unique (id) deferrable initially deferred")
    client.push_many("g/in", range(6))

    def handler(event, tx):
        bill(event, tx)
        if event.data == 1:
            with pytest.raises(psycopg.errors.DivisionByZero):
                tx.database.execute("select 1/0")
        elif event.data == 2:
            tx.database.execute("insert into paid values (0)")
        elif event.data == 3:
            tx.database.rollback()
        elif event.data == 4:
            with pytest.raises(psycopg.errors.DivisionByZero), tx.database.transaction():
                tx.database.execute("select 1/0")

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (3, 3)
    assert billed() == [0, 4, 5]
    swallowed, deferred, rolled_back = (row["reason"] for row in service.listing(path="g/in", dead=True))
    assert "swallowed an SQL error" in swallowed
    assert "UniqueViolation" in deferred
    assert "rolled back" in rolled_back


@pytest.mark.parametrize("sql", ["rollback", "rollback; begin", "rollback and chain"])
def test_a_handler_that_ends_the_transaction_in_sql_fails(service, client, url, billed, sql):
    service.set(redeliver=1)
    client.push_many("g/in", [0, 1, 2])

    def handler(event, tx):
        if event.data == 1:
            tx.database.execute(sql)
        bill(event, tx)

    assert client.process("g/in", handler, "w", 10, url, until_idle=0) == (2, 1)
    assert billed() == [0, 2]


def test_an_sql_error_that_the_handler_lets_out_is_a_failed_delivery(service, client, url):
    service.set(redeliver=1)
    client.push("g/in", "no number")
    assert client.process("g/in", bill, name="w", database=url, until_idle=0) == (0, 1)
    assert "InvalidTextRepresentation" in service.listing(path="g/in", dead=True)[0]["reason"]


def test_a_handler_that_costs_its_own_connection_fails(service, client, url, billed):
    service.set(redeliver=1)
    client.push_many("g/in", range(4))

    def handler(event, tx):
        bill(event, tx)
        if event.data == 0:
            tx.database.close()
        elif event.data < 3:
            tx.database.execute("set idle_in_transaction_session_timeout = 1")
            backend = f"select 1 from pg_stat_activity where pid = {tx.database.info.backend_pid}"
            wait_until(lambda: not query(url, backend))
        if event.data != 1:  # which meets the error only when it is prepared
            tx.database.execute("select 1")

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (1, 3)
    assert billed() == [3]


def test_a_hung_database_is_not_the_events_fault_but_a_slow_statement_is(service, client, url, billed):
    service.set("g/in", redeliver=1, ltrntime=2)
    client.push_many("g/in", [1, 2])

    def handler(event, tx):
        if event.data == 1:
            freeze(backend := tx.database.info.backend_pid)
            threading.Timer(3, os.kill, [backend, signal.SIGCONT]).start()
        else:
            while not service.ledger("g/in")["dead"]:
                tx.database.execute("select pg_sleep(1.2)")
        bill(event, tx)

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (1, 1)
    assert billed() == [1]


def test_a_rejected_event_leaves_no_rows(client, url, billed):
    client.push_many("g/in", range(5))

    def handler(event, tx):
        bill(event, tx)
        if event.data == 2:
            tx.reject("no")

    assert client.process("g/in", handler, name="w", batch=5, database=url, until_idle=0) == (4, 1)
    assert billed() == [0, 1, 3, 4]


@pytest.mark.parametrize("ptp", [True, False], ids=["Point-To-Point", "MultiCast"])
def test_an_event_that_is_put_off_leaves_no_rows_and_the_others_go_on(
    service, client, url, billed, drain, ptp
):
    service.make("g/source", ptp=ptp)
    drain("g/source", "w")
    client.push_many("g/source", range(6))

    def handler(event, tx):
        bill(event, tx)
        if event.data in (0, 2, 3):
            tx.retry(after=0 if ptp else 3600)

    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        work = pool.submit(client.process, "g/source", handler, "w", 6, url, stop=stop)
        try:
            wait_until(lambda: service.ledger("g/out")["queued"] == 3)
        finally:
            stop.set()
    assert (work.result(), billed()) == ((3, 0), [1, 4, 5])


def test_a_handler_that_rejects_on_any_error_buries_nothing_in_an_outage(client, postgres, url, billed):
    client.push_many("g/in", [1, "no number", 2, 3])
    troubles = {1: postgres.restart, 2: lambda: None, 3: lambda: None}

    def handler(event, tx):
        try:
            if trouble := troubles.pop(event.data, None):
                trouble()
                tx.database.execute(
                    f"do $$ begin raise {['disk_full', 'deadlock_detected'][event.data % 2]}; end $$"
                )
            bill(event, tx)
        except psycopg.Error as error:
            tx.reject(str(error))

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (3, 1)
    assert billed() == [1, 2, 3]


def test_errors_that_an_event_causes_are_not_taken_for_an_outage(service, client, url, billed, monkeypatch):
    monkeypatch.setattr("eventservice.client.worker.MAX_DISCONNECT_SECONDS", 0)
    service.set(redeliver=1)
    statements = {
        "65535": (f"select array[{','.join(['%s'] * 65_536)}]", [1] * 65_536),
        "read-only": ("set transaction read only; insert into paid values (0)",),
        "out_of_memory": ("do $$ begin raise out_of_memory; end $$",),
        "No such file": ("copy paid from '/nonexistent'",),
        "terminating": ("select pg_terminate_backend(pg_backend_pid())",),
    }
    client.push_many("g/in", [each for number, words in enumerate(statements) for each in (words, number)])

    def handler(event, tx):
        if event.data in statements:
            tx.database.execute(*statements[event.data])
        bill(event, tx)

    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (5, 5)
    reasons = [row["reason"] for row in service.listing(path="g/in", dead=True)]
    assert [words for words, reason in zip(statements, reasons, strict=True) if words not in reason] == []
    assert billed() == [0, 1, 2, 3, 4]


def test_a_database_that_is_read_only_or_out_of_slots_is_waited_for(service, client, background, caplog):
    service.set(redeliver=1)
    client.push("g/in", 1)
    with Postgres(max_prepared_transactions=1) as small:
        url = with_table(small)
        query(url, "begin; prepare transaction 'other'")
        alter = f"alter database {url.rpartition('/')[2]} set default_transaction_read_only = "
        query(small.url(), alter + "on")
        work = background(client.process, "g/in", bill, "w", 1, url, until_idle=0)
        wait_until(lambda: "read-only" in caplog.text)
        query(small.url(), alter + "off")
        wait_until(lambda: "max_prepared_transactions" in caplog.text)
        query(url, "rollback prepared 'other'")
        assert (work.result(30), query(url, "select id from paid")) == ((1, 0), [1])


@pytest.fixture
def app_url(url):
    """A login that is no superuser, and may act as a tenant, who alone may write."""
    name = url.rpartition("/")[2]
    query(
        url,
        f"create role {name}_tenant; grant all on paid, accounts to {name}_tenant;"
        f"create role {name} login noinherit password 'a' in role {name}_tenant",
    )
    return re.sub("//.*@", f"//{name}:a@", url)


@pytest.mark.parametrize("scope", ["local", "session"])
def test_a_handler_may_change_its_role(client, app_url, billed, scope):
    client.push_many("g/in", range(20))
    login = app_url.rpartition("/")[2]
    seen = []

    def handler(event, tx):
        tx.database.row_factory = psycopg.rows.dict_row
        seen.append(tx.database.execute("select current_user").fetchone()["current_user"])
        tx.database.execute(f"set {scope} role {login}_tenant")
        bill(event, tx)

    assert client.process("g/in", handler, name="w", database=app_url, until_idle=0) == (20, 0)
    assert billed() == list(range(20))
    assert seen == [login] + [login if scope == "local" else f"{login}_tenant"] * 19


def test_recovery_finishes_a_branch_of_a_role_that_the_handler_took(
    service, client, relay, script, app_url, billed
):
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=True)
    code = f"""
        def handler(event, tx):
            tx.database.execute("set local role {app_url.rpartition("/")[2]}_tenant")
            tx.database.execute("insert into paid values (1); update accounts set balance = 1")
            tx.push("g/out", event)
        service.process("g/in", handler, name="w", database={app_url!r})
    """
    worker = script(code, relay.address)
    trap.wait()
    worker.kill()
    worker.wait()
    recover(service, app_url)
    assert billed() == [1]


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_any_encoding_serves_any_name(service, client, relay, script, postgres, encoding):
    query(postgres.start().url(), f"create database {encoding} encoding {encoding} template template0")
    url, name = postgres.url(encoding.lower()), "請求" * 10
    query(url, "create table paid (text text)")
    client.push_many("g/in", ["é", "ü"])
    trap = relay.hold("commit_placed", reply=True)
    handler = 'lambda event, tx: tx.database.execute("insert into paid values (%s)", [event.data])'
    code = f'print(tuple(service.process("g/in", {handler}, {name!r}, 1, {url!r}, until_idle=0)))'
    crashed = script(code, relay.address)
    trap.wait()
    crashed.kill()
    assert script(code).stdout.read() == "(1, 0)\n"
    assert query(f"{url}?client_encoding=utf8", "select text from paid order by 1") == ["é", "ü"]
    assert (prepared(url), service.admin("transactions")["in_doubt"]) == ([], [])


def test_a_branch_id_with_an_unencoded_name_is_recovered(service, url):
    branch_id = f"es.{service.admin('status')['store_id']}.1.1.0.請求"
    assert Branch.parse(branch_id).session_name == "請求"
    query(url, f"begin; prepare transaction '{branch_id}'")
    report = recover(service, url)
    assert report["rolled_back"] + report["undecided"] == [branch_id]


def test_a_crash_after_a_checkpoint_keeps_the_rows_before_it(client, script, url, billed):
    client.push("g/in", "job")
    code = f"""
        def handler(event, tx):
            database = tx.database
            for step in range(event.checkpoint or 0, 4):
                database.execute("insert into paid values (%s)", [step])
                database.execute("update accounts set balance = balance + 1")
                tx.push("g/out", step)
                if step == 2 and not event.failures:
                    die()
                tx.checkpoint(step + 1)
        service.process("g/in", handler, name="w", database={url!r}, until_idle=0)
    """
    assert script(code).wait(60) == -signal.SIGKILL
    assert query(url, "select id from paid order by id") == [0, 1]
    assert script(code).wait(60) == 0
    assert billed() == [0, 1, 2, 3]


def test_outages_and_serialization_errors_dead_letter_nothing(service, client, postgres, url, billed):
    service.set(redeliver=1)
    client.push_many("g/in", ["killed", "stopped", "swallowed", "at prepare", "serialization"])
    troubled, restarts = set(), []

    def handler(event, tx):
        tx.database.execute("insert into paid values (%s)", [event.id])
        tx.database.execute("update accounts set balance = balance + 1")
        tx.push("g/out", event.id)
        if event.data in troubled:
            return
        troubled.add(event.data)
        if event.data == "serialization":
            tx.database.execute("do $$ begin raise serialization_failure; end $$")
        for restart in restarts:
            restart.join()
        postgres.stop() if event.data == "stopped" else postgres.kill()
        restarts.append(threading.Timer(0.1, postgres.start))
        restarts[-1].start()
        try:
            if event.data != "at prepare":
                tx.database.execute("select 1")
        except psycopg.Error as error:
            if event.data != "swallowed":
                raise RuntimeError("the application's own exception") from error

    postgres.stop()
    restarts.append(threading.Timer(0.3, postgres.start))
    restarts[0].start()
    assert client.process("g/in", handler, name="w", database=url, until_idle=0) == (5, 0)
    assert billed() == [1, 2, 3, 4, 5]


def test_two_databases_commit_together_or_not_at_all(service, client, postgres, url, billed):
    service.set(redeliver=1)
    other = with_table(postgres)
    query(other, "alter table paid add unique (id) deferrable initially deferred")
    query(other, "insert into paid values (2)")
    client.push_many("g/in", [1, 2, 3])

    def handler(event, tx):
        bill(event, tx)
        tx.databases[1].execute("insert into paid values (%s)", [event.data])

    assert client.process("g/in", handler, name="w", database=[url, other], until_idle=0) == (2, 1)
    assert (billed(), prepared(other)) == ([1, 3], [])
    assert query(other, "select id from paid order by id") == [1, 2, 3]


def test_an_unusable_database_is_named_before_anyone_is_fenced(client, url):
    with Postgres(max_prepared_transactions=0) as stock:
        for bad, words in [
            ([url, stock.url()], "set max_prepared_transactions"),
            (url.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
            (f"{url}x", "does not exist"),
            (url.replace("://", ":/"), "no database URL"),
        ]:
            with pytest.raises(DatabaseUnusable, match=words) as caught:
                client.process("g/in", bill, name="w", database=bad)
            assert PASSWORD not in str(caught.value)
    assert client.link.service.call("open_session", "w", "").epoch == 1


# ---- estran ----


def recover(service, url, *options):
    return json.loads(service.run("estran", "recover", "--database", url, "--json", *options).stdout)


@pytest.mark.parametrize("way", ["running", "stopped", "by address"])
def test_estran_commits_what_was_decided(service, crash, postgres, url, billed, way):
    service.set(**{"2pctime": 1})
    crash(decided=True)
    listing = service.run("estran", "list").stdout
    assert url.rpartition("/")[2] in listing and "estran recover --database URL" in listing
    if way == "running":
        wait_until(lambda: "action=in_doubt" in service.log)
        assert recover(service, with_table(postgres))["committed"] == []  # and the decision must stay
    service.kill()
    stored = b"".join(file.read_bytes() for file in service.home.path.rglob("*") if file.is_file())
    assert PASSWORD.encode() not in stored
    if way != "stopped":
        service.restart()
    options = ["--address", service.address] if way == "by address" else []
    assert len(recover(service, url, *options)["committed"]) == 1
    if way == "stopped":
        service.restart()
    assert billed() == [1]


def test_estran_leaves_an_open_branch_and_its_rollback_is_final(
    service, client, relay, relayed, url, billed, background
):
    query(url, "begin; prepare transaction 'of another program'")
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=False)
    work = background(relayed.process, "g/in", bill, name="w", database=url, until_idle=0)
    trap.wait()
    assert len(recover(service, url)["undecided"]) == 1
    [row] = json.loads(service.run("estran", "list", "--json").stdout)["open"]
    assert "session w" in service.run("estran", "list").stdout
    service.run("estran", "rollback", row["id"])
    recover(service, url)
    assert prepared(url) == ["of another program"]
    query(url, "rollback prepared 'of another program'")
    trap.release()
    assert work.result(60) == (1, 0)
    assert billed() == [1]
    assert "estran list" in service.run("estran", "rollback", 999, status=1).stderr
    refusal = service.run("estran", "recover", "--database", f"{url}x", status=1).stderr
    assert "does not exist" in refusal and PASSWORD not in refusal and refusal.count("\n") == 1


def test_a_restored_backup_leaves_older_branches_to_estran(service, crash, url, tmp_path):
    crash(decided=True)
    old_store = service.admin("status")["store_id"]
    service.run("esbackup", tmp_path / "restored")
    service.kill()
    shutil.rmtree(service.home.store)
    restored = Service(tmp_path / "restored").start()
    try:
        with connect(restored.address) as client:
            assert client.process("g/in", bill, name="w", database=url, until_idle=0) == (0, 0)
        assert f"--adopt {old_store}" in restored.run("estran", "recover", "--database", url).stdout
        assert len(recover(restored, url, "--adopt", old_store)["committed"]) == 1
        assert (query(url, "select id from paid"), prepared(url)) == ([1], [])
    finally:
        restored.kill()


@pytest.mark.parametrize("other_store", ["empty", "backup"])
def test_another_store_on_the_same_port_decides_nothing(
    service, client, relay, relayed, url, billed, background, tmp_path, other_store
):
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=True)

    def handler(event, tx):
        if other_store == "backup":  # it knows the session, but not this commit
            service.run("esbackup", tmp_path / "other")
        bill(event, tx)

    work = background(relayed.process, "g/in", handler, name="w", database=url)
    trap.wait()
    other = Service(tmp_path / "other")
    other.set(port=service.port)
    service.kill()
    try:
        other.start()
        trap.cut()
        assert isinstance(work.exception(60), CORBA.OBJECT_NOT_EXIST)
    finally:
        other.kill()
    service.start()
    assert (len(recover(service, url)["committed"]), billed()) == (1, [1])


def test_a_decision_outlives_all_its_branches_in_one_database(service, client, relay, script, url):
    query(
        url, "create role a login password 'a'; create role b login password 'b'; grant all on paid to a, b"
    )
    urls = [re.sub("//.*@", f"//{role}:{role}@", url) for role in "ab"]
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=True)
    code = f"""
        def handler(event, tx):
            for place, database in enumerate(tx.databases):
                database.execute("insert into paid values (%s)", [place])
        service.process("g/in", handler, name="w", database={urls!r})
    """
    worker = script(code, relay.address)
    trap.wait()
    worker.kill()
    worker.wait()
    for each in reversed(urls):  # a role can finish only its own branch
        service.run("estran", "recover", "--database", each, status=None)
    assert query(url, "select id from paid order by id") == [0, 1]
    assert service.admin("transactions")["in_doubt"] == []
