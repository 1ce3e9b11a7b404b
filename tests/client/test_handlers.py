"""What a handler can do to its database's transaction, through every driver and in both protocols."""

import signal
import sqlite3
import threading
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import psycopg
import psycopg2.extras
import pymysql
import pytest
import sqlalchemy
from sqlalchemy import orm

from eventservice.client import DatabaseUnusable
from tests.client.test_any_database import (  # noqa: F401  (fixtures)
    Paid,
    autocommit,
    bill,
    billed,
    engine_for,
    process,
    reasons,
    run,
    server,
    servers,
    worker,
)
from tests.databases import KINDS, open_url, sql
from tests.harness import wait_until
from tests.mariadb import MariaDB
from tests.postgres import Postgres

# ruff: noqa: F811

pytestmark = pytest.mark.xdist_group("handlers")  # so that each server starts once

# The kind of server, and what `database=` is for a URL.
DB_API = {
    "sqlite3": ("sqlite", lambda url: partial(open_url, url, **autocommit("sqlite"))),
    "PyMySQL": ("mariadb", lambda url: partial(open_url, url, **autocommit("mariadb"))),
    "psycopg": ("postgres", lambda url: partial(open_url, url, **autocommit("postgres"))),
    "psycopg2": ("postgres", lambda url: partial(psycopg2.connect, url)),
    "two-phase": ("two-phase", str),
}
ENGINES = {
    "SQLAlchemy on sqlite3": ("sqlite", engine_for),
    "SQLAlchemy on PyMySQL": ("mariadb", str),
    "SQLAlchemy on psycopg": ("postgres", engine_for),
    "SQLAlchemy on psycopg2": ("postgres", lambda url: url.replace(":", "+psycopg2:", 1)),
}


def through(ways):
    return pytest.mark.parametrize(("kind", "way"), ways.values(), ids=list(ways))


every_way, every_engine = through(DB_API | ENGINES), through(ENGINES)
on_postgres = through({name: way for name, way in (DB_API | ENGINES).items() if way[0] not in KINDS[:2]})
on_mariadb = pytest.mark.parametrize("kind", ["mariadb"])


@pytest.fixture
def url(server):
    url = server.new_database()
    sql(url, "create table paid (id int)", "create table once (id int primary key)")
    sql(url, "insert into once values (0)")
    return url


@pytest.fixture
def work(service, client, process, url, way):
    """Runs the worker, in batches, on these new events."""
    service.set(redeliver=3, backoff=0.01)
    database = way(url)

    def work(handler, *events, batch=9):
        client.push_many("g/in", events)
        return process(handler, database=database, batch=batch)

    return work


def statement(text):
    return lambda tx: run(tx, text)


def fail():
    raise KeyError("the handler's own")


# ---- Ending the transaction ----


def commits(tx, kind):
    """The ways in which this connection can commit."""

    def with_block(tx):
        with tx.database:
            pass

    def and_hide_it(tx):
        try:
            tx.database.commit()
        finally:
            fail()

    found = [lambda tx: tx.database.commit(), statement("commit"), and_hide_it]
    if isinstance(tx.database, sqlalchemy.Connection):
        found.append(lambda tx: tx.database.connection.commit())
    elif kind != "mariadb":  # PyMySQL's only closes
        found.append(with_block)
    if isinstance(tx.database, sqlite3.Connection):
        found.append(lambda tx: tx.database.executescript("select 1"))
    extra = {
        "sqlite": ["end"],
        "mariadb": [
            "truncate once",
            "create table t (id int)",
            "begin",
            "set autocommit = 1",
            "lock table once read",
        ],
    }
    return [*found, *map(statement, extra.get(kind, ["commit and chain", "end; begin"]))]


@every_way
def test_a_commit_is_refused_stops_the_worker_and_is_not_run_again(service, kind, work, billed):
    runs, count, expected = Counter(), 1, []

    def handler(event, tx):
        nonlocal count
        runs[event.data] += 1
        bill(event, tx)
        count = len(ways := commits(tx, kind))
        if event.data % 10 == 1:
            ways[event.data // 10](tx)

    while (first := 5 * len(expected)) < 10 * count:
        with pytest.raises(DatabaseUnusable, match=r"tried to commit.*Now dead letters: events \d+ of g/in"):
            work(handler, first, first + 1, first + 2)
        assert (work(handler), runs[first + 1]) == ((2, 0), 1)
        expected += [first, first + 2]
    assert billed() == expected
    assert ["tried to commit" in reason for reason in reasons(service)] == [True] * count


@every_way
def test_after_a_rollback_or_close_nothing_can_be_committed(service, kind, work, billed):
    def write_again(tx):
        tx.database.rollback()
        run(tx, "insert into paid values (99)")

    misdeeds = {
        1: lambda tx: tx.database.rollback(),
        3: lambda tx: (tx.database.rollback(), fail()),
        5: lambda tx: tx.database.close(),
        7: write_again,
    }
    if kind != "mariadb":  # which takes it for a commit
        misdeeds[9] = statement("rollback")
    runs = Counter()

    def handler(event, tx):
        runs[event.data] += 1
        bill(event, tx)
        misdeeds.get(event.data, lambda _: None)(tx)

    assert work(handler, *range(11)) == (11 - len(misdeeds), len(misdeeds))
    assert ["rolled back or closed" in reason for reason in reasons(service)] == [True] * len(misdeeds)
    assert runs[3] == 1
    with suppress(DatabaseUnusable):
        work(lambda event, tx: (write_again(tx), tx.database.commit(), fail()), 20)
    assert billed() == [each for each in range(11) if each not in misdeeds]


@on_postgres
def test_rows_that_are_committed_after_a_chained_rollback_are_not_written_again(work, url):
    def handler(event, tx):
        run(tx, "rollback and chain")
        bill(event, tx)
        run(tx, "commit")
        fail()

    assert (work(handler, 1), sql(url, "select id from paid")) == ((0, 1), [1])


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_postgresql_that_does_not_sync_is_refused(process):
    with Postgres(fsync="off") as cluster, pytest.raises(DatabaseUnusable, match="fsync = on"):
        process(database=cluster.new_database())


@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_that_is_killed_right_after_its_own_commit_has_written_nothing(
    client, worker, process, billed
):
    client.push("g/in", 1)
    then = "try: tx.database.commit()\n            finally: die()"
    assert worker(then).wait(60) == -signal.SIGKILL
    assert (process(), billed()) == ((1, 0), [1])


@through({name: DB_API[name] for name in ("sqlite3", "psycopg", "two-phase")})
@pytest.mark.parametrize("restart", [False, True], ids=["held", "no longer held"])
def test_rows_that_got_past_the_guard_are_not_written_again(service, url, kind, work, restart):
    def handler(event, tx):
        bill(event, tx)
        if event.data == 2:
            tx.database.set_authorizer(lambda *_: 0) if kind == "sqlite" else run(tx, "close all")
            tx.database.commit()
            if restart:
                service.restart()
            fail()

    with pytest.raises(DatabaseUnusable, match=r"may have committed.*Now dead letters: events 1, 2 of"):
        work(handler, 1, 2, 3)
    assert (work(handler), sql(url, "select id from paid order by id")) == ((1, 0), [1, 2, 3])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_nothing_is_written_after_an_error_has_ended_sqlites_transaction(service, client, process, billed):
    service.set(redeliver=2, backoff=0.01)
    client.push_many("g/in", [1, 2])

    def handler(event, tx):
        bill(event, tx)
        if event.data == 2:
            with suppress(sqlite3.IntegrityError):
                run(tx, "insert or rollback into once values (0)")
            tx.database.executescript("insert into paid values (9)")

    assert (process(handler), billed()) == ((1, 1), [1])


@on_mariadb
@pytest.mark.parametrize("ending", ["raises", "retries", "is refused"])
@pytest.mark.parametrize("engine", ["Aria", "MyISAM"])
def test_an_event_that_wrote_to_a_table_without_transactions_is_not_run_again(
    service, client, url, process, ending, engine
):
    sql(url, f"alter table paid engine={engine}")
    service.make("g/nobody")
    client.push("g/in", 1)

    def handler(event, tx):
        bill(event, tx)
        {"raises": fail, "retries": partial(tx.retry, after=0)}.get(ending, partial(tx.push, "g/nobody", 1))()

    with pytest.raises(DatabaseUnusable, match=r"InnoDB.*paid.*Now dead letters: events 1 of"):
        process(handler)
    assert (process(handler), sql(url, "select id from paid")) == ((0, 0), [1])
    sql(url, "drop table paid")


@on_mariadb
@pytest.mark.parametrize("handling", ["raises", "swallows it", "has a savepoint"])
def test_a_real_deadlock_commits_no_half(service, client, url, process, billed, background, handling):
    service.set(redeliver=3 if handling == "swallows it" else 1, backoff=0.01)
    sql(url, "insert into once values (1)")
    client.push("g/in", 1)
    tries = []

    def deadlock(tx):
        with closing(open_url(url)) as other:
            cursor = other.cursor()
            cursor.execute("insert into once select seq from seq_10_to_99")  # so that it is not the victim
            cursor.execute("select * from once where id = 1 for update")
            run(tx, "select * from once where id = 0 for update")
            waiter = threading.Thread(
                target=cursor.execute, args=["select * from once where id = 0 for update"]
            )
            waiter.start()
            try:
                run(tx, "select * from once where id = 1 for update")
            finally:
                waiter.join()

    def handler(event, tx):
        tries.append(event.failures)
        bill(event, tx)
        if len(tries) > 1:
            return
        if handling == "raises":
            deadlock(tx)
        with pytest.raises(pymysql.OperationalError, match="Deadlock"):
            if handling == "swallows it":
                deadlock(tx)
            with tx.savepoint():
                deadlock(tx)

    assert (process(handler), len(tries), billed()) == ((1, 0), 2, [1])


# ---- Savepoints ----


@every_way
def test_a_savepoint_undoes_rows_and_pushes(work, billed):
    def both(tx, number):
        run(tx, f"insert into paid values ({number})")
        tx.push("g/out", number)

    def handler(event, tx):
        with tx.savepoint():
            both(tx, event.data)
            with pytest.raises(Exception, match=r"(?i)unique|duplicate"), tx.savepoint():
                both(tx, event.data + 1)
                run(tx, "insert into once values (0)")
            with pytest.raises(KeyError), tx.savepoint():
                with tx.savepoint():
                    both(tx, event.data + 2)
                fail()
        both(tx, event.data + 3)

    assert (work(handler, 10, 20), billed()) == ((2, 0), [10, 13, 20, 23])


@pytest.mark.parametrize("kind", ["two-phase"])
def test_a_savepoint_spans_all_databases(client, server, url, process, billed):
    sql(other := server.new_database(), "create table paid (id int)")
    client.push_many("g/in", [1, 2])

    def handler(event, tx):
        with suppress(KeyError), tx.savepoint():
            bill(event, tx)
            tx.databases[1].execute("insert into paid values (%s)", [event.data])
            assert event.data == 2 or fail()

    assert process(handler, database=[url, other]) == (2, 0)
    assert billed() == sql(other, "select id from paid") == [2]


# ---- SQLAlchemy's Session ----


def abandoned(bind, n):
    with orm.Session(bind) as session:
        session.add(Paid(id=n))
        session.commit()
        session.add(Paid(id=n + 1))
        session.flush()


def left_open(bind, n):
    session = orm.Session(bind)
    session.add(Paid(id=n))
    session.commit()
    session.add(Paid(id=n + 1))
    session.flush()
    return session


def rolled_back(bind, n):
    with orm.Session(bind) as session:
        try:
            session.add(Paid(id=n + 1))
            session.execute(sqlalchemy.text("insert into once values (0)"))
        except sqlalchemy.exc.IntegrityError:
            session.rollback()
        session.add(Paid(id=n))
        session.commit()


def failed_flush(bind, n):
    with orm.Session(bind) as session:
        session.add_all([Paid(id=n + 1), Once(id=0)])
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            session.commit()
        session.rollback()
        session.add(Paid(id=n))
        session.commit()


def nested(bind, n):
    with orm.sessionmaker(bind).begin() as session:
        session.add(Paid(id=n))
        with suppress(KeyError), session.begin_nested():
            session.add(Paid(id=n + 1))
            session.flush()
            fail()


def inside_a_reader(bind, n):
    with orm.Session(bind) as reader:
        reader.get(Paid, n)
        abandoned(bind, n)


class Once(Paid.__base__):
    __tablename__ = "once"
    id = orm.mapped_column(sqlalchemy.Integer, primary_key=True, autoincrement=False)


@every_engine
def test_a_session_behaves_as_on_an_engine(server, work, billed):
    uses = [abandoned, left_open, rolled_back, failed_flush, nested, inside_a_reader]
    numbers = range(0, 10 * len(uses), 10)

    def handler(event, tx):
        uses[event.data // 10](tx.database, event.data)
        tx.push("g/out", event)

    plain = server.new_database()
    Paid.metadata.create_all(engine := engine_for(plain, poolclass=sqlalchemy.NullPool))
    sql(plain, "insert into once values (0)")
    for use, number in zip(uses, numbers, strict=True):
        if session := use(engine, number):
            session.close()
    assert work(handler, *numbers) == (len(uses), 0)
    assert billed() == sql(plain, "select id from paid order by id") == list(numbers)


@every_engine
def test_a_session_never_undoes_other_rows_in_silence(service, work, billed):
    def handler(event, tx):
        session = orm.Session(tx.database)
        session.get(Paid, 0)
        if event.data > 2:
            session.add(Paid(id=99))
            session.flush()
        bill(event, tx)
        if event.data % 2:
            session.close()

    assert (work(handler, 1, 2, 3, 4), billed()) == ((2, 2), [1, 2])
    assert ["commit or close the Session" in reason for reason in reasons(service)] == [True, True]


@through({"SQLAlchemy on psycopg": ENGINES["SQLAlchemy on psycopg"]})
def test_a_reading_session_keeps_what_a_function_wrote_and_survives_its_own_error(url, work, billed):
    sql(url, "create function pay(n int) returns void as 'insert into paid values (n)' language sql")

    def handler(event, tx):
        with orm.Session(tx.database) as session:
            session.get(Paid, 0)
            run(tx, "select 1")
            with pytest.raises(sqlalchemy.exc.DataError):
                session.execute(sqlalchemy.text("select 1 / 0"))
            session.rollback()
            session.get(Paid, 0)
            run(tx, f"select pay({event.data})")
        tx.push("g/out", event)

    assert (work(handler, 1), billed()) == ((1, 0), [1])


@every_engine
@pytest.mark.parametrize("place", ["inside", "around", "around, and in use"])
def test_sessions_and_savepoints_combine(work, billed, place):
    def add(session, tx, number):
        session.add(Paid(id=number))
        tx.push("g/out", number)

    def inside(event, tx):
        for number in event.data, event.data + 1:
            with suppress(KeyError), tx.savepoint(), orm.Session(tx.database) as session:
                add(session, tx, number)
                session.commit()
                assert number == event.data or fail()

    def around(event, tx):
        with orm.Session(tx.database) as session:
            for step, ending in enumerate([session.flush, session.commit, session.flush, session.flush]):
                if place != "around":
                    session.get(Paid, -1)
                with suppress(KeyError, sqlalchemy.exc.IntegrityError), tx.savepoint():
                    add(session, tx, event.data + step)
                    session.add_all([Once(id=0)] * (step == 3))
                    ending()
                    assert step < 2 or fail()
                session.commit() if session.is_active else session.rollback()

    assert work(inside if place == "inside" else around, 10, 20) == (2, 0)
    assert billed() == ([10, 20] if place == "inside" else [10, 11, 20, 21])


@every_engine
def test_a_session_goes_on_after_a_checkpoint(work, billed):
    def handler(event, tx):
        with orm.Session(tx.database) as session:
            for step in range(3):
                session.add(Paid(id=step))
                session.commit() if step % 2 else session.flush()
                tx.push("g/out", step)
                tx.checkpoint(step)

    assert (work(handler, "job", batch=1), billed()) == ((1, 0), [0, 1, 2])


# ---- Options of a connection ----


def sqlite_with(url, *pragmas, **attributes):
    connection = open_url(url, detect_types=sqlite3.PARSE_DECLTYPES)
    for pragma in pragmas:
        connection.execute(f"pragma {pragma}")
    for name, value in attributes.items():
        setattr(connection, name, value)
    return connection


def with_odd_loaders(url):
    connection = open_url(url)
    for name in ("text", "bpchar", "int8", "int4", "name"):
        connection.adapters.register_loader(name, psycopg.types.bool.BoolLoader)
    return connection


OPTIONS = {
    "sqlite": [
        partial(sqlite_with, row_factory=lambda _, row: row[0]),
        partial(sqlite_with, row_factory=sqlite3.Row, text_factory=bytes),
    ],
    "mariadb": [
        partial(open_url, cursorclass=pymysql.cursors.SSDictCursor),
        partial(open_url, conv=pymysql.converters.encoders, use_unicode=False),
        partial(open_url, sql_mode="ANSI,NO_BACKSLASH_ESCAPES"),
        partial(open_url, sql_mode="ORACLE"),
        partial(open_url, init_command="set sql_select_limit = 0, sql_safe_updates = 1, max_error_count = 0"),
        partial(open_url, init_command="set completion_type = 'CHAIN'"),
    ],
    "postgres": [
        partial(open_url, row_factory=psycopg.rows.namedtuple_row),
        partial(open_url, row_factory=psycopg.rows.scalar_row),
        partial(open_url, row_factory=psycopg.rows.class_row(Paid)),
        partial(open_url, prepare_threshold=0),
        partial(open_url, cursor_factory=psycopg.RawCursor),
        partial(open_url, options="-c default_transaction_isolation=serializable -c search_path=public"),
        with_odd_loaders,
        partial(psycopg2.connect, cursor_factory=psycopg2.extras.NamedTupleCursor),
        partial(psycopg2.connect, connection_factory=psycopg2.extras.RealDictConnection),
    ],
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_workers_statements_ignore_a_connections_options(service, client, kind, url, process, billed):
    service.set(redeliver=1)
    pool = engine_for(url, pool_size=1)
    ways = [partial(connect, url) for connect in OPTIONS[kind]] + [pool.raw_connection]

    def handler(event, tx):
        bill(event, tx)
        assert event.data % 10 != 1

    for index, database in enumerate(ways):
        client.push_many("g/in", range(10 * index, 10 * index + 3))
        assert process(handler, database=database) == (2, 1), database
    assert billed() == [10 * index + each for index in range(len(ways)) for each in (0, 2)]
    with pool.begin() as connection:  # the pool has its connection back as it was
        connection.execute(sqlalchemy.insert(Paid).values(id=-1))


@on_mariadb
@pytest.mark.parametrize("engine", ["InnoDB", "MEMORY"])
def test_a_handler_may_use_a_temporary_table(service, client, url, process, billed, engine):
    service.set(redeliver=1)
    client.push_many("g/in", range(4))

    def handler(event, tx):
        run(tx, f"create or replace temporary table scratch (id int) engine={engine}")
        run(tx, f"insert into scratch values ({event.data})")
        run(tx, "insert into paid select id from scratch")
        run(tx, f"select * from {'unrelated' if event.data == 1 else 'once'}")
        tx.push("g/out", event)
        assert event.data != 2

    sql(url, "create table unrelated (id int) engine=Aria")
    assert (process(handler), billed()) == ((3, 1), [0, 1, 3])


@on_postgres
@pytest.mark.parametrize("level", ["serializable", "repeatable read"])
def test_a_handler_may_choose_its_isolation_level(service, work, billed, level):
    service.set(redeliver=1)
    in_force = "current_setting('transaction_isolation')"

    def handler(event, tx):
        run(tx, f"set transaction isolation level {level}")
        run(
            tx,
            f"insert into paid select {event.data} where {in_force} = '{level}'",
        )
        tx.push("g/out", event)

    assert (work(handler, 1, 2, 3, batch=2), billed()) == ((3, 0), [1, 2, 3])


# ---- Settings that lose commits ----


def test_mariadb_must_sync_its_logs(service, client, drain):
    with MariaDB(log_bin="binlog") as mariadb:
        url = mariadb.new_database()
        sql(url, "create table paid (id int)")
        client.push_many("g/in", [1, 2])
        process = partial(client.process, "g/in", name="w", database=url, until_idle=0)
        with pytest.raises(DatabaseUnusable, match="set sync_binlog = 1"):
            process(bill)
        sql(url, "set global sync_binlog = 1, global innodb_flush_log_at_trx_commit = 2")
        with pytest.raises(DatabaseUnusable, match="set innodb_flush_log_at_trx_commit = 1"):
            process(bill)
        sql(url, "set global innodb_flush_log_at_trx_commit = 1")

        def meanwhile(event, tx):
            bill(event, tx)
            sql(url, f"set global sync_binlog = {int(event.data == 1)}")

        with pytest.raises(DatabaseUnusable, match="set sync_binlog = 1"):
            process(meanwhile)
        assert sql(url, "select id from paid") == drain() == [1]
        assert [row["failures"] for row in service.listing(path="g/in")] == [0]


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("mode", ["off", "memory", "wal"])
def test_sqlite_gets_a_journal_on_disk(client, url, process, mode):
    client.push("g/in", 1)
    seen = []

    def handler(event, tx):
        seen.extend(tx.database.execute("select * from pragma_journal_mode, pragma_synchronous"))

    process(handler, database=partial(sqlite_with, url, f"journal_mode = {mode}", "synchronous = off"))
    assert seen == [("wal" if mode == "wal" else "delete", 3)]


# ---- Recovery across protocols ----


@pytest.mark.parametrize("kind", ["two-phase"])
@pytest.mark.parametrize("decided", [False, True])
def test_a_worker_without_two_phase_commit_finishes_a_branch(
    client, relay, script, url, process, billed, decided
):
    client.push("g/in", 1)
    trap = relay.hold("commit_placed", reply=decided)
    handler = "lambda event, tx: (tx.database.execute('insert into paid values (1)'), tx.push('g/out', 1))"
    crashed = script(f"service.process('g/in', {handler}, 'w', 1, {url!r})", relay.address)
    trap.wait()
    crashed.kill()
    wait_until(lambda: crashed.poll() is not None)
    assert (process(database=partial(psycopg2.connect, url)), billed()) == ((not decided, 0), [1])
    assert sql(url, "select gid from pg_prepared_xacts") == []
