"""examples/java/SessionResource.java under Bitronix, with PostgreSQL as the other participant."""

from contextlib import ExitStack

import psycopg

from eventservice.stubs import ES
from tests import java
from tests.examples.test_examples import Example
from tests.harness import freeze, wait_until
from tests.postgres import PASSWORD, USER, prepared, query

# PREPARE TRANSACTION runs deferred triggers, so it waits for as long as the test holds this lock.
SCHEMA = """
create table orders (text text);
create function gate() returns trigger language plpgsql
    as 'begin perform pg_advisory_lock_shared(1), pg_advisory_unlock_shared(1); return null; end';
create constraint trigger gate after insert on orders initially deferred for each row execute function gate()
"""
WAITING = "select 1 from pg_stat_activity where datname = current_database() and wait_event = 'advisory'"


def test_bitronix_recovers_a_jvm_that_is_killed_on_either_side_of_its_decision(service, cluster, tmp_path):
    source, target = service.make("shop/orders", ptp=True), service.make("shop/invoices", ptp=True)
    url = cluster.new_database()
    query(url, SCHEMA)
    database = url.rpartition("@")[2]
    jdbc_url = f"jdbc:postgresql://{database}?user={USER}&password={PASSWORD}"
    command = ["env", "-C", tmp_path, *java.command("JtaWorker"), service.address, source.key, target.key]
    supplier = source.supplier()

    def rows():
        return query(url, "select text from orders order by text")

    def in_doubt():
        return source.util.prepared_ids()

    with ExitStack() as stack:

        def start():
            worker = Example([*command, "billing", jdbc_url], tmp_path / "out")
            stack.callback(worker.kill)
            return worker

        def wait_for(condition):
            wait_until(lambda: worker.lines() == [] and condition(), 120)

        gate = stack.enter_context(psycopg.connect(url, autocommit=True))

        # Killed before the decision, with both branches prepared.
        gate.execute("select pg_advisory_lock(1)")
        supplier.push("order 1")
        worker = start()
        wait_for(lambda: gate.execute(WAITING).fetchone())
        worker.kill()
        gate.execute("select pg_advisory_unlock(1)")
        wait_until(lambda: prepared(url))
        [first] = in_doubt()

        # Recovery rolls both back, so the order comes again.
        gate.execute("select pg_advisory_lock(1)")
        worker = start()
        wait_for(lambda: gate.execute(WAITING).fetchone())
        [second] = in_doubt()
        assert second != first
        assert (rows(), prepared(url), target.ledger()["accepted"]) == ([], [], 0)

        # Killed after the decision: the database has committed, and the service has not heard of it.
        freeze(service.process.pid)
        gate.execute("select pg_advisory_unlock(1)")
        wait_for(rows)
        worker.kill()
        service.restart()
        assert (in_doubt(), target.ledger()["accepted"]) == ([second], 0)

        worker = start()
        wait_for(lambda: not in_doubt())
        assert (rows(), target.ledger()["accepted"]) == (["order 1"], 1)

        # The service is killed after the decision, and the JVM lives on.
        gate.execute("select pg_advisory_lock(1)")
        supplier.push("order 2")
        wait_for(lambda: gate.execute(WAITING).fetchone())
        freeze(service.process.pid)
        gate.execute("select pg_advisory_unlock(1)")
        wait_for(lambda: len(rows()) == 2)
        service.restart()
        supplier.push(7, "order 3")
        wait_for(lambda: source.ledger()["queued"] == 0)

        service.object("EventService", ES.Service).full_reference().open_session("billing", "")
        assert worker.process.wait(60) == 1  # fenced

    orders = ["order 1", "order 2", "order 3"]
    invoices = target.consumer()
    invoices.begin()
    assert (rows(), sorted(invoices.drain())) == (orders, [f"invoice for {order}" for order in orders])
    assert (in_doubt(), prepared(url)) == ([], [])
    [letter] = service.listing(path=source.key, dead=True)
    assert letter["reason"] == "an order must be a string"
