"""One database without two-phase commit: SQLite, MariaDB and a stock PostgreSQL, at each point of failure."""

import json
import re
import shutil
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import cache, partial

import psycopg
import pymysql
import pytest
import sqlalchemy
from sqlalchemy import orm

from eventservice.client import DatabaseUnusable, Fenced, Keyed, connect, gathering
from eventservice.client.databases.connection import Connection, dialect_of
from eventservice.client.databases.sqlite import SQLite
from tests.databases import KINDS, open_url, server_of, sql
from tests.harness import freeze, wait_until
from tests.postgres import PASSWORD, Postgres

pytestmark = pytest.mark.xdist_group("any_database")  # so that each server starts once

every_kind = pytest.mark.parametrize("kind", KINDS)
with_a_server = pytest.mark.parametrize("kind", KINDS[1:])


@pytest.fixture(scope="module")
def servers():
    # In memory if there is room: these tests kill processes, not the machine, and syncs only slow them.
    within = "/dev/shm" if shutil.disk_usage("/dev/shm").free > 1 << 30 else None
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context(server_of(kind, within)))


@pytest.fixture
def kind():
    """For what does not depend on the database."""
    return "sqlite"


@pytest.fixture
def server(servers, kind):
    return servers(kind).start()


@pytest.fixture
def url(server):
    url = server.new_database()
    sql(url, "create table paid (id int)")
    return url


@pytest.fixture
def process(client, url):
    """Runs the worker w on a DB-API connection, until it is idle."""

    def process(handler=None, name="w", client=client, **options):
        options = {"database": partial(open_url, url), "until_idle": 0, **options}
        return client.process("g/in", handler or bill, name, **options)

    return process


def run(tx, statement):
    if isinstance(tx.database, sqlalchemy.Connection):
        tx.database.execute(sqlalchemy.text(statement))
    else:
        tx.database.cursor().execute(statement)


def bill(event, tx):
    run(tx, f"insert into paid values ({event.data})")
    tx.push("g/out", event)


def prepared(service):
    return service.admin("transactions")["prepared"]


def reasons(service):
    return [row["reason"] for row in service.listing(path="g/in", dead=True)]


@pytest.fixture
def billed(service, url, drain):
    """What both the database and g/out hold, once nothing is left prepared."""

    def billed():
        assert prepared(service) == []
        rows = sql(url, "select id from paid order by id")
        assert sorted(drain()) == rows
        return rows

    return billed


@pytest.fixture
def worker(script, relay, url):
    """The worker w in a process of its own, behind the relay."""
    driver = {"sqlite": "sqlite3", "mariadb": "pymysql", "postgresql": "psycopg"}[url.partition(":")[0]]
    parts = sqlalchemy.make_url(url)
    arguments = parts.translate_connect_args(
        username="user", database="dbname" if driver == "psycopg" else "database"
    )
    code = """
        import {driver}
        def bill(event, tx):
            tx.database.cursor().execute(f"insert into paid values ({{event.data}})")
            tx.push("g/out", event)
            {then}
        try:
            service.process("g/in", bill, name="w", database=lambda: {driver}.connect(**{arguments!r}))
        except Fenced:
            print("fenced")
    """
    return lambda then="": script(code.format(driver=driver, arguments=arguments, then=then), relay.address)


# The call that is held, whether the service has run it, and whether the database has committed by then.
POINTS = {
    "before prepare": ("prepare_and_receive", False, False),
    "after prepare": ("prepare_and_receive", True, False),
    "after the decision": ("commit_prepared", False, True),
    "after the commit": ("commit_prepared", True, True),
}


@pytest.fixture
def hold(client, relay):
    """Pushes event 1, and returns a trap that stops its worker at the point."""

    def hold(point):
        client.push("g/in", 1)
        return relay.hold(POINTS[point][0], reply=POINTS[point][1])

    return hold


@pytest.fixture
def crash(hold, worker):
    def crash(point):
        trap, process = hold(point), worker()
        trap.wait()
        process.kill()
        process.wait()
        trap.cut()

    return crash


# ---- Ways to connect ----


def test_sqlite_is_recognised_through_a_driver_of_another_name():
    class DatabaseError(Exception):
        """As sqlcipher3 has its own."""

    class Cursor(sqlite3.Cursor):
        def execute(self, *arguments):
            try:
                return super().execute(*arguments)
            except sqlite3.Error as error:
                raise DatabaseError(*error.args) from None

    class Connection(sqlite3.Connection):
        def cursor(self):
            return Cursor(self)

    DatabaseError.__module__ = "sqlcipher3.dbapi2"
    with closing(Connection(":memory:")) as connection:
        assert isinstance(dialect_of(connection), SQLite)


class Base(orm.DeclarativeBase):
    pass


class Paid(Base):
    __tablename__ = "paid"
    id = orm.mapped_column(sqlalchemy.Integer, primary_key=True, autoincrement=False)


def autocommit(kind):
    return {"isolation_level": None} if kind == "sqlite" else {"autocommit": True}


def engine_for(url, **options):
    url = url.replace("mariadb:", "mariadb+pymysql:").replace("postgresql:", "postgresql+psycopg:")
    return sqlalchemy.create_engine(url, **options)


@every_kind
def test_every_way_to_connect_commits_rows_with_events_and_none_without(
    service, client, kind, url, process, billed
):
    service.set(redeliver=1)

    def with_orm(event, tx):
        with orm.Session(tx.database) as session:
            session.add(Paid(id=event.data))
            session.commit()
        tx.push("g/out", event)

    dicts = {
        "mariadb": {"cursorclass": pymysql.cursors.DictCursor},
        "postgres": {"row_factory": psycopg.rows.dict_row},
    }
    ways = [
        (url, bill),
        ([url], bill),
        (engine_for(url), bill),
        (engine_for(url), with_orm),
        (engine_for(url, isolation_level="AUTOCOMMIT"), with_orm),
        (partial(open_url, url), bill),
        (partial(open_url, url, **autocommit(kind), **dicts.get(kind, {})), bill),
    ]
    for index, (database, write) in enumerate(ways):

        def handler(event, tx, write=write):
            write(event, tx)
            if event.data % 10 == 1:
                tx.reject("no")
            assert event.data % 10 != 3

        client.push_many("g/in", range(10 * index, 10 * index + 5))
        assert process(handler, "請求'%", database=database, batch=3) == (3, 2)
    assert billed() == [10 * index + each for index in range(len(ways)) for each in (0, 2, 4)]
    assert sql(url, "select count(*) from eventservice_commits") == [0]


def test_an_engine_in_memory_keeps_its_rows_and_can_commit_afterwards(client, process):
    engine = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    client.push("g/in", 1)
    assert process(database=engine) == (1, 0)
    with engine.begin() as connection:
        connection.execute(sqlalchemy.insert(Paid).values(id=2))
    with engine.connect() as connection:
        assert connection.scalars(sqlalchemy.select(Paid.id)).all() == [1, 2]


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_function_may_set_its_connection_up_but_not_return_a_closed_one(client, url, process):
    sql(url, "create schema shop", "create table shop.paid (id int)")
    only = open_url(url)
    only.execute("set search_path = shop")
    client.push_many("g/in", [1, 2])

    def handler(event, tx):
        bill(event, tx)
        if event.data == 2:
            run(tx, "select pg_terminate_backend(pg_backend_pid())")

    with pytest.raises(ValueError, match="a new connection each time"):
        process(handler, database=lambda: only)
    assert sql(url, "select id from shop.paid") == [1]


# ---- Each point of failure ----


@every_kind
@pytest.mark.parametrize("point", POINTS)
def test_the_worker_is_killed(service, url, crash, process, billed, point):
    crash(point)
    decided = POINTS[point][2]
    assert len(prepared(service)) == (point in ("after prepare", "after the decision"))
    assert sql(url, "select id from paid") == [1] * decided
    assert process() == (not decided, 0)
    assert billed() == [1]


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("failure", ["the call is lost", "the service is killed"])
def test_the_worker_loses_the_service(service, relayed, hold, process, billed, background, point, failure):
    trap = hold(point)
    work = background(process, client=relayed)
    trap.wait()
    if failure == "the service is killed":
        service.restart()
    trap.cut()
    assert (work.result(60), billed()) == ((1, 0), [1])


@with_a_server
@pytest.mark.parametrize("point", ["after prepare", "after the decision"])
def test_the_database_is_killed(service, relayed, server, hold, process, billed, background, point):
    service.set(redeliver=1)
    trap = hold(point)
    work = background(process, client=relayed)
    trap.wait()
    server.kill()
    trap.release()
    server.start()
    assert (work.result(60), billed()) == ((1, 0), [1])


@every_kind
def test_the_databases_commit_or_its_reply_is_lost(service, client, url, process, billed, monkeypatch):
    service.set(redeliver=1)
    client.push_many("g/in", [1, 2])
    commit, armed = Connection.commit, []

    def lose_request(connection):
        connection.handle.close()
        raise ConnectionResetError

    def lose_reply(connection):
        commit(connection)
        lose_request(connection)

    def fail_afterwards(connection):
        commit(connection)
        raise RuntimeError("on a connection that still works")

    def bill_and_arm(event, tx):
        bill(event, tx)
        armed.extend([commits.pop(0)] if commits else [])

    commits = [lose_request, lose_reply, fail_afterwards]
    monkeypatch.setattr(Connection, "commit", lambda self: (armed.pop() if armed else commit)(self))
    assert process(bill_and_arm, batch=1) == (2, 0)
    assert (commits, billed()) == ([], [1, 2])


@every_kind
def test_a_fenced_workers_late_commit_is_waited_for(
    service, relayed, url, hold, process, billed, background, monkeypatch, caplog
):
    # As when the successor may not end the connection.
    for dialect in ("postgres.PostgreSQL", "mariadb.MariaDB"):
        monkeypatch.setattr(f"eventservice.client.databases.{dialect}.end_connections", lambda *_: None)
    trap = hold("after prepare")
    old = background(process, client=relayed, until_idle=None)
    trap.wait()
    relayed.link.service.call("open_session", "w", "")
    new = background(process, database=partial(open_url, url, **{"timeout": 0} if "sqlite" in url else {}))
    wait_until(lambda: "still trying" in caplog.text)
    assert len(prepared(service)) == 1
    trap.release()
    assert (new.result(60), billed()) == ((0, 0), [1])
    assert isinstance(old.exception(60), Fenced)


@with_a_server
@pytest.mark.parametrize("point", ["in the handler", "after prepare"])
def test_a_frozen_workers_commit_can_no_longer_land(client, url, hold, worker, process, billed, point):
    sql(url, "alter table paid add primary key (id)")  # so that its row is in its successor's way
    if point == "in the handler":
        client.push("g/in", 1)
        old = worker("print('holding'); input()")
        assert old.stdout.readline() == "holding\n"
        freeze(old.pid)
    else:
        trap, old = hold(point), worker()
        trap.wait()
        freeze(old.pid)
        trap.release()
    assert process() == (1, 0)
    old.send_signal(signal.SIGCONT)
    assert (old.communicate("\n", 30)[0], billed()) == ("fenced\n", [1])


@pytest.mark.parametrize("point", ["after prepare", "after the decision"])
def test_another_worker_finishes_what_one_that_never_returns_has_left(client, crash, process, billed, point):
    crash(point)
    client.push("g/in", 2)
    process(name="other")
    assert billed() == [1, 2]


def test_another_database_decides_nothing(service, server, url, crash, process, billed, caplog):
    crash("after the decision")
    other = server.new_database()
    assert process(database=other, until_idle=None, stop=StopAfter(caplog, "another database")) == (0, 0)
    assert len(recover(service, other)["other_database"]) == len(prepared(service)) == 1
    assert (process(), billed()) == ((0, 0), [1])


class StopAfter(threading.Event):
    def __init__(self, caplog, words):
        self.is_set = lambda: words in caplog.text


def test_a_server_that_has_since_learnt_to_prepare_still_gets_its_commit_finished(
    service, client, relay, script
):
    with Postgres(max_prepared_transactions=0) as postgres:
        url = postgres.new_database()
        client.push("g/in", 1)
        trap = relay.hold("commit_prepared", reply=False)
        crashed = script(f"service.process('g/in', lambda *_: None, 'w', 1, {url!r})", relay.address)
        trap.wait()
        crashed.kill()
        postgres.settings["max_prepared_transactions"] = 10
        postgres.restart()
        assert client.process("g/in", bill, "w", 1, url, until_idle=0) == (0, 0)
    assert (prepared(service), service.ledger("g/in")["consumed"]) == ([], 1)


@every_kind
def test_a_crash_after_a_checkpoint_keeps_the_rows_before_it(client, url, worker, process, billed):
    client.push("g/in", 1)
    then = "tx.checkpoint('half'); tx.database.cursor().execute('insert into paid values (9)'); die()"
    assert worker(then).wait(60) == -signal.SIGKILL

    def rest(event, tx):
        assert event.checkpoint == "half"
        run(tx, "insert into paid values (2)")
        tx.push("g/out", 2)

    assert (process(rest), billed()) == ((1, 0), [1, 2])


# ---- What handlers do ----


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_constraint_that_fails_at_commit_is_a_failed_delivery(service, client, kind, url, process, billed):
    service.set(redeliver=1)
    sql(
        url,
        "create table known (id int primary key)",
        "insert into known values (1), (3)",
        "drop table paid",
        "create table paid (id int references known deferrable initially deferred)",
    )

    def connect():
        connection = open_url(url)
        if kind == "sqlite":
            connection.execute("pragma foreign_keys = on")
        return connection

    client.push_many("g/in", [1, 2, 3])
    assert (process(database=connect), billed()) == ((2, 1), [1, 3])
    assert "foreign key" in reasons(service)[0].lower()


@pytest.mark.parametrize("kind", ["postgres"])
def test_what_postgresql_lets_a_handler_do(service, client, url, process, billed):
    service.set(redeliver=1)
    tenant = f"{url.rpartition('/')[2]}_tenant"
    sql(url, f"create role {tenant}", f"grant all on paid to {tenant}")
    client.push_many("g/in", range(3))

    def handler(event, tx):
        run(tx, "set transaction isolation level serializable")
        run(tx, f"set local role {tenant}; notify billing, '{event.data}'")
        bill(event, tx)
        run(tx, "set local search_path = ''")
        if event.data == 1:
            with suppress(psycopg.Error):
                run(tx, "select 1/0")

    with psycopg.connect(url, autocommit=True) as listener:
        listener.execute("listen billing")
        assert process(handler, database=url) == (2, 1)
        assert [each.payload for each in listener.notifies(timeout=30, stop_after=2)] == ["0", "2"]
    assert (billed(), "swallowed an SQL error" in reasons(service)[0]) == ([0, 2], True)


def test_an_event_that_is_put_off_keeps_its_key_in_order(client, url, process):
    client.push_many("g/in", [Keyed(number, order_key=number % 2) for number in range(6)])
    put_off = [2]

    def handler(event, tx):
        bill(event, tx)
        if event.data in put_off:
            tx.retry(after=put_off.pop() / 10)

    assert process(handler, batch=6) == (6, 0)
    assert sorted(sql(url, "select id from paid order by rowid"), key=lambda n: n % 2) == [0, 2, 4, 1, 3, 5]


# ---- Outages ----


@every_kind
def test_a_lock_timeout_or_a_lost_connection_makes_no_dead_letter(
    service, client, kind, url, process, billed
):
    service.set(redeliver=1)
    client.push_many("g/in", range(4))

    def busy(_):
        error = sqlite3.OperationalError("database is locked")
        error.sqlite_errorcode = sqlite3.SQLITE_BUSY
        raise error

    troubles = {
        "sqlite": [busy] * 2,
        "mariadb": ["signal sqlstate '40001' set mysql_errno = 1213", "kill connection_id()"],
        "postgres": [
            "do $$ begin raise deadlock_detected; end $$",
            "select pg_terminate_backend(pg_backend_pid())",
        ],
    }[kind] * 2
    waiting = dict(enumerate(troubles))

    def handler(event, tx):
        bill(event, tx)
        try:
            if trouble := waiting.pop(event.data, None):
                trouble(tx) if callable(trouble) else run(tx, trouble)
        except Exception as error:
            if event.data < 2:
                raise
            tx.reject(str(error))

    assert (process(handler, database=url), billed()) == ((4, 0), [0, 1, 2, 3])


@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_hung_database_is_not_the_events_fault(service, client, server, process, billed):
    service.set("g/in", redeliver=1, ltrntime=2)
    client.push("g/in", 1)

    def handler(event, tx):
        freeze(server.process.pid)
        threading.Timer(2.5, server.process.send_signal, [signal.SIGCONT]).start()
        bill(event, tx)

    assert (process(handler), billed()) == ((1, 0), [1])


# ---- Databases that cannot serve ----


@with_a_server
def test_without_the_right_to_create_the_table_its_ddl_is_printed(client, kind, url, process, billed):
    user = url.rpartition("/")[2]
    login = "login password" if kind == "postgres" else "identified by"
    sql(url, f"create user {user} {login} 'a'", f"grant all on paid to {user}")
    limited = re.sub("//.*@", f"//{user}:a@", url)
    client.push("g/in", 1)
    for step in ("create table [^;]*", "grant .* to "):
        with pytest.raises(DatabaseUnusable, match="denied") as caught:
            process(database=limited)
        statement = re.search(step, str(caught.value).partition("run this")[2])[0]
        sql(url, statement + user * statement.startswith("grant"))
    assert (process(database=limited), billed()) == ((1, 0), [1])
    assert client.link.service.call("open_session", "w", "").epoch == 2  # the refusals fenced nobody


@pytest.mark.parametrize("kind", ["mariadb"])
@pytest.mark.parametrize("table", ["paid", "eventservice_commits"])
@pytest.mark.parametrize("engine", ["MyISAM", "Aria"])
def test_a_table_without_transactions_stops_the_worker_and_duplicates_nothing(
    client, url, process, billed, table, engine
):
    process()
    sql(url, f"alter table {table} engine={engine}")
    client.push_many("g/in", [1, 2])
    with pytest.raises(DatabaseUnusable, match="InnoDB"):
        process()
    sql(url, f"alter table {table} engine=InnoDB")
    assert (process(), billed()) == ((1 if table == "paid" else 2, 0), [1, 2])


@pytest.mark.parametrize("kind", ["mariadb"])
def test_wrong_settings_are_named_without_the_password(client, url, process, tmp_path):
    (tmp_path / "text").write_text("no database " * 100)
    for bad, words in [
        (url.replace(PASSWORD, f"{PASSWORD}x"), "Access denied"),
        (f"{url}x", "Unknown database"),
        (url.replace(PASSWORD, f"x@{PASSWORD}"), "%40"),
        (url.replace("://", ":/"), "no database URL"),
        (f"mysql://user:{PASSWORD}/shop", "no database URL"),
        (f"sqlite:///{tmp_path}/absent/shop.db", "unable to open"),
        (f"sqlite:///{tmp_path}/text", "not a database"),
        ("sqlite://", "sqlite:///FILE"),
        (lambda: None, "not a DB-API connection"),
    ]:
        with pytest.raises(DatabaseUnusable, match=words) as caught:
            process(database=bad)
        assert PASSWORD not in str(caught.value)
    with pytest.raises(TypeError, match="a function that returns"):
        process(database=sqlite3.connect(":memory:"))
    with pytest.raises(ValueError, match="several databases"):
        process(database=[url, url])


# ---- estran ----


def recover(service, url, *options):
    return json.loads(service.run("estran", "recover", "--database", url, "--json", *options).stdout)


@pytest.mark.parametrize(
    ("kind", "way"), [("sqlite", "running"), ("mariadb", "stopped"), ("postgres", "by address")]
)
@pytest.mark.parametrize("point", ["after prepare", "after the decision"])
def test_estran_recovers(service, url, crash, billed, way, point):
    crash(point)
    [row] = prepared(service)
    if way == "stopped":
        service.kill()
    report = recover(service, url, *["--address", service.address] * (way == "by address"))
    if way == "stopped":
        service.restart()
    decided = POINTS[point][2]
    assert report["committed" if decided else "rolled_back"] == [row["xid"]]
    assert (billed(), service.ledger("g/in")["queued"]) == ([1] * decided, not decided)


@with_a_server
def test_estran_leaves_a_commit_that_can_still_happen(
    service, relayed, url, hold, process, billed, background
):
    trap = hold("after prepare")
    work = background(process, client=relayed)
    trap.wait()
    assert "still be committing" in service.run("estran", "recover", "--database", url, status=1).stderr
    trap.release()
    assert (work.result(60), billed()) == ((1, 0), [1])


@pytest.mark.parametrize("verb", ["commit", "rollback"])
def test_an_operator_can_end_a_prepared_transaction(service, crash, tmp_path, verb):
    crash("after prepare")
    [row] = prepared(service)
    assert row["xid"] in service.run("estran", "list").stdout
    absent = f"sqlite:///{tmp_path}/typo.db"
    assert "does not exist" in service.run("estran", "recover", "--database", absent, status=1).stderr
    service.run("estran", verb, row["xid"])
    assert "nothing is prepared" in service.run("estran", verb, row["xid"], status=1).stderr
    queued = [service.ledger(path)["queued"] for path in ("g/in", "g/out")]
    assert queued == ([0, 1] if verb == "commit" else [1, 0])


# ---- The default worker, whose handlers share a transaction ----


@pytest.mark.parametrize("kind", [*KINDS, "two-phase"])
@pytest.mark.parametrize("through", ["driver", "engine"])
def test_each_handler_of_a_transaction_has_its_own_outcome(
    unhurried, service, client, url, process, billed, kind, through
):
    service.set(backoff=0.01)
    service.set("g/out", edsize=1000)
    client.push_many("g/in", range(160))
    runs, commits = Counter(), set()

    def swallow(tx):
        with suppress(Exception):
            run(tx, "insert into absent values (1)")
        if kind in ("sqlite", "mariadb"):  # there the transaction could go on
            raise RuntimeError

    def leave_a_session_open(tx):
        orm.Session(tx.database).execute(sqlalchemy.text("insert into absent values (1)"))

    troubles = {
        20: lambda tx: 1 / 0,
        40: lambda tx: run(tx, "insert into absent values (1)"),
        60: swallow,
        80: lambda tx: tx.reject("no"),
        100: lambda tx: tx.retry(after=0),
        120: lambda tx: tx.push("g/out", bytes(2000)),
        140: leave_a_session_open if through == "engine" else swallow,
    }

    def handler(event, tx):
        runs[event.data] += 1
        commits.add(tx._batch.session.number)
        if through == "engine" and event.data % 2:
            with orm.Session(tx.database) as session:
                session.execute(sqlalchemy.text(f"insert into paid values ({event.data})"))
                session.commit()
            tx.push("g/out", event)
        else:
            bill(event, tx)
        if runs[event.data] == 1 and event.data in troubles:
            troubles[event.data](tx)

    engine = url.replace("postgresql:", "postgresql+psycopg:")
    database = engine if through == "engine" else url if kind == "two-phase" else partial(open_url, url)
    assert process(handler, database=database) == (159, 1)
    assert billed() == [n for n in range(160) if n != 80]
    assert sorted(n for n in runs if runs[n] > 1) == [20, 40, 60, 100, 120, 140]
    assert len(commits) < 60


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_deferred_constraint_fails_only_its_event(unhurried, service, client, url, process, billed):
    service.set(redeliver=1)
    sql(url, "alter table paid add unique (id) deferrable initially deferred")
    client.push_many("g/in", [*range(20), 3, *range(20, 40)])
    runs = []
    assert process(lambda event, tx: (runs.append(event.id), bill(event, tx))) == (40, 1)
    assert (billed(), len(runs)) == (list(range(40)), 41)


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize(
    "statement",
    [
        "set local search_path = nowhere",
        "set local timezone = 'Asia/Tokyo'",
        "create temp table scratch (n int) on commit drop",
        "SET LOCAL shop.tenant = 'a'",
        "select set_config('shop.tenant', 'a', true)",
        "select pg_advisory_xact_lock(1)",
    ],
)
def test_what_lasts_until_the_commit_does_not_reach_the_next_handler(
    unhurried, service, client, process, billed, statement
):
    service.set(redeliver=1)
    client.push_many("g/in", range(30))

    def handler(event, tx):
        bill(event, tx)
        assert tx.database.execute("show timezone").fetchone() != ("Asia/Tokyo",)
        assert tx.database.execute("select current_setting('shop.tenant', true)").fetchone() != ("a",)
        assert not tx.database.execute("select 1 from pg_locks where locktype = 'advisory'").fetchall()
        if event.data > 10:
            run(tx, statement) if event.data % 2 else tx.database.cursor().executemany(statement, [()])

    assert (process(handler), billed()) == ((30, 0), list(range(30)))


@with_a_server
def test_after_a_deadlock_each_event_has_its_own_transaction(unhurried, client, url, process, billed, kind):
    client.push_many("g/in", range(40))
    deadlock = {
        "postgres": "do $$ begin raise deadlock_detected; end $$",
        "mariadb": "signal sqlstate '40001' set mysql_errno = 1213",
    }
    pending, commits = [deadlock[kind]], {}

    def handler(event, tx):
        bill(event, tx)
        commits[event.data] = tx._batch.session.number
        if event.data == 20 and pending:
            run(tx, pending.pop())

    assert (process(handler), billed()) == ((40, 0), list(range(40)))
    assert len({commits[n] for n in range(20)}) < 10
    assert len({commits[n] for n in range(20, 40)}) == 20


def test_a_slow_handler_gives_back_the_events_after_it(service, client, process, billed):
    client.push_many("g/in", range(60))
    taken = []

    def handler(event, tx):
        bill(event, tx)
        if event.data == 40:
            client.process("g/in", lambda event, _: taken.append(event.data), limit=19)

    assert (process(handler), billed(), taken) == ((41, 0), list(range(41)), list(range(41, 60)))


class Biller:
    """Counts its runs. At its first, event 40 has more to do, in a transaction that others share."""

    def __init__(self, trouble):
        self.runs, self._commits, self._trouble = Counter(), {}, trouble

    def __call__(self, event, tx):
        self.runs[event.data] += 1
        self._commits.setdefault(event.data, tx._batch.session.number)
        bill(event, tx)
        if event.data == 40 and self.runs[40] == 1:
            self._trouble(tx)

    @property
    def repeated(self):
        assert self._commits[39] == self._commits[40]
        return sorted(n for n, count in self.runs.items() if count > 1)


@pytest.fixture
def shared(unhurried, client, url, kind, process):
    """Runs the default worker on 50 events."""
    client.push_many("g/in", range(50))
    return partial(process, database=url if kind == "two-phase" else partial(open_url, url))


in_both_protocols = pytest.mark.parametrize("kind", ["sqlite", "postgres", "two-phase"])


@pytest.mark.parametrize("kind", [*KINDS, "two-phase"])
@pytest.mark.parametrize("through", ["driver", "engine"])
def test_a_handlers_rollback_undoes_only_its_own_rows(service, url, shared, billed, through):
    def roll_back(tx):
        tx.database.rollback()
        run(tx, "insert into paid values (99)")

    handler = Biller(roll_back)
    assert shared(handler, **({"database": engine_for(url)} if through == "engine" else {})) == (49, 1)
    assert (billed(), handler.repeated) == ([n for n in range(50) if n != 40], [])
    assert "rolled back" in reasons(service)[0]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_rollback_in_sql_loses_no_row(client, kind, shared, billed):
    handler = Biller(lambda tx: run(tx, "rollback"))

    def twice(event, tx):
        handler(event, tx)
        if event.data == 45:  # SQLite has the statement in its cache by now
            run(tx, "rollback")

    assert shared(twice) == (48, 2)
    assert billed() == [n for n in range(50) if n not in (40, 45)]
    assert bool(handler.repeated) == (kind == "postgres")


def test_an_event_that_is_too_deep_fails_only_its_sender(shared, billed):
    handler = Biller(lambda tx: tx.push("g/out", json.loads("[" * 200 + "]" * 200)))
    assert (shared(handler), billed(), handler.repeated) == ((50, 0), list(range(50)), [40])


@in_both_protocols
def test_a_handler_that_overruns_times_out_alone(service, client, shared, billed):
    service.set(ltrntime=1)
    taken = []

    def overrun(_tx):
        def put_back(event, tx):
            taken.append(event.data)
            tx.retry(after=0)
            stop.set()

        client.process("g/in", put_back, stop=(stop := threading.Event()))
        time.sleep(0.5)

    assert shared(handler := Biller(overrun)) == (50, 0)
    assert (billed(), handler.repeated, taken) == (list(range(50)), [40], [40])


def test_a_handler_that_has_timed_out_alone_cannot_ask_for_more_time(service, client, shared, billed):
    service.set(ltrntime=1)
    went_on = []

    def overrun(tx):
        wait_until(lambda: tx._failure)
        with suppress(Exception):
            tx.keep_alive()
        went_on.append(True)

    assert shared(handler := Biller(overrun)) == (50, 0)
    assert (billed(), handler.repeated, went_on) == (list(range(50)), [40], [])


def test_a_handler_that_hangs_does_not_hold_the_others_for_ever(service, client, shared, billed, monkeypatch):
    service.set(ltrntime=1)
    monkeypatch.setattr(gathering, "SPARE_SECONDS", 0.5)
    taken = []
    hang = Biller(lambda _: client.process("g/in", lambda event, _: taken.append(event.data), limit=19))
    assert shared(hang) == (31, 0)
    assert (billed(), sorted(taken), hang.repeated) == (list(range(31)), list(range(31, 50)), [])


def until_it_waits(caplog):
    wait_until(lambda: "still trying" in caplog.text)


@pytest.mark.parametrize("kind", [*KINDS, "two-phase"])
def test_a_commit_waits_for_room_with_no_handler_run_again(service, shared, billed, background, caplog):
    service.set("g/out", edmax=45)
    work = background(shared, handler := Biller(lambda _: None))
    until_it_waits(caplog)
    service.set("g/out", edmax=50)
    assert (work.result(60), billed(), handler.repeated) == ((50, 0), list(range(50)), [])


def test_a_commit_never_gathers_more_than_its_target_can_take(service, client, shared, background):
    service.set("g/out", edmax=7)
    work, found = background(shared, handler := Biller(lambda _: None)), []
    client.process("g/out", lambda event, _: found.append(event.data), limit=50)
    assert (work.result(60), found, handler.runs.total()) == ((50, 0), list(range(50)), 50)


def test_a_commit_waits_for_room_in_another_service(service, url, shared, background, caplog):
    service.make("g/far", ptp=True)
    service.set("g/far", edmax=1)
    with connect(service.address) as other:
        other.push("g/far", "in the way")
        work = background(shared, handler := Biller(lambda tx: tx.push("g/far", 1, service=other)))
        until_it_waits(caplog)
        service.set("g/far", edmax=2)
        assert (work.result(60), handler.repeated) == ((50, 0), [])
    assert (service.ledger("g/far")["queued"], sql(url, "select count(*) from paid")) == (2, [50])


def test_each_commit_has_its_own_time_to_wait_for_room(service, client, process, monkeypatch):
    service.make("g/far", ptp=True)
    for path in ("g/out", "g/far"):
        service.set(path, edmax=1)
        client.push(path, "in the way")
    client.push_many("g/in", ["g/out", "g/far"])
    monkeypatch.setattr(gathering, "LOCK_SECONDS", 1)
    runs = []

    def make_room(_error):
        client.process(runs[-1], lambda *_: None, limit=1)
        time.sleep(1 if len(runs) == 1 else 0)
        return True

    def handler(event, tx):
        runs.append(event.data)
        tx.push(event.data, 1, service=other if event.data == "g/far" else None)
        tx._batch.session.retry.pause = make_room

    with connect(service.address) as other:
        assert (process(handler), runs) == ((2, 0), ["g/out", "g/far"])


@in_both_protocols
def test_a_commit_that_waits_for_room_gives_way_to_whoever_needs_its_locks(
    service, url, kind, shared, billed, background, caplog, monkeypatch
):
    monkeypatch.setattr(gathering, "LOCK_SECONDS", 1 if kind == "sqlite" else 0)
    service.set("g/out", edmax=45)
    work = background(shared, handler := Biller(lambda _: None))
    until_it_waits(caplog)
    runs = handler.runs.total()  # nobody has been in its way so far
    sql(url, "create index by_id on paid (id)")
    wait_until(lambda: service.ledger("g/out")["queued"] == 45)
    service.set("g/out", edmax=50)
    assert (work.result(60), billed(), runs) == ((50, 0), list(range(50)), 50)


@in_both_protocols
def test_a_commit_that_waits_for_room_can_be_stopped(service, url, shared, billed, background, caplog):
    service.set("g/out", edmax=45)
    work = background(shared, stop=(stop := threading.Event()))
    until_it_waits(caplog)
    stop.set()
    assert list(range(work.result(60).processed)) == billed()
    assert {row["failures"] for row in service.listing(path="g/in")} == {0}


def test_a_deferred_key_in_sqlite_fails_only_its_event(unhurried, service, client, url, process, billed):
    service.set(redeliver=1)
    sql(url, "create table known (id int primary key)")
    sql(url, "create table owed (id int references known deferrable initially deferred)")
    client.push_many("g/in", range(30))
    runs = []

    def database():
        (connection := open_url(url)).execute("pragma foreign_keys = on")
        return connection

    def handler(event, tx):
        runs.append(event.data)
        bill(event, tx)
        if event.data == 20:
            run(tx, "insert into owed values (1)")

    assert process(handler, database=database).processed == 29
    assert (billed(), runs) == ([n for n in range(30) if n != 20], list(range(30)))


@pytest.mark.parametrize("kind", ["postgres"])
@pytest.mark.parametrize("trouble", ["constraint", "session"])
def test_a_checkpoint_that_cannot_commit_spares_earlier_events(
    unhurried, service, client, url, process, billed, trouble
):
    service.set(redeliver=1)
    sql(url, "alter table paid add unique (id) deferrable initially deferred")
    client.push_many("g/in", range(30))
    runs = []

    def handler(event, tx):
        runs.append(event.data)
        if event.data == 20 and trouble == "session":  # this undoes the rows of the earlier handlers too
            session = orm.Session(tx.database, join_transaction_mode="rollback_only")
            session.connection()
            session.rollback()
        bill(event, tx)
        if event.data == 20:
            if trouble == "constraint":
                bill(event, tx)
            tx.checkpoint("half")

    process(handler, database=url.replace("postgresql:", "postgresql+psycopg:"))
    assert billed() == [n for n in range(30) if n != 20 or trouble == "session"]
    assert trouble == "session" or runs == list(range(30))


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_forked_child_that_exits_leaves_the_transaction_alone(client, url, script, billed):
    client.push_many("g/in", range(15))
    code = f"""
        import psycopg
        from eventservice.client import gathering
        gathering.HOLD_SECONDS = 60

        def handler(event, tx):
            tx.database.execute("insert into paid values (%s)", [event.data])
            tx.push("g/out", event)
            if event.data in (10, 14):
                print(os.waitpid(os.fork() or sys.exit(), 0)[1])

        print(*service.process("g/in", handler, "w", database=lambda: psycopg.connect({url!r}), limit=15))
    """
    assert script(code).communicate(timeout=60)[0] == "0\n0\n15 0\n"
    assert billed() == list(range(15))


@pytest.mark.parametrize("batch", [None, 10])
def test_a_session_that_rolls_back_all_loses_no_earlier_rows(unhurried, client, url, process, billed, batch):
    client.push_many("g/in", range(20))

    def handler(event, tx):
        if event.data == 12:
            session = orm.Session(tx.database, join_transaction_mode="rollback_only")
            session.connection()
            session.rollback()
        bill(event, tx)

    assert (process(handler, database=url, batch=batch), billed()) == ((20, 0), list(range(20)))
