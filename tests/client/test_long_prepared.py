"""A worker's prepared transaction outlives whatever happens to the service, and then commits."""

import sqlite3
from functools import partial

import pytest

from eventservice.client import connect
from eventservice.errors import Cause
from tests.databases import open_url, sql
from tests.failover.conftest import nodes, pair  # noqa: F401  (fixtures)
from tests.harness import refused, wait_until
from tests.service.test_full_store import small_disk, use_up  # noqa: F401  (a fixture)

INVOICE = "x" * 200_000


@pytest.fixture
def url(tmp_path):
    url = f"sqlite:///{tmp_path}/shop.db"
    sql(url, "create table paid (id int)")
    return url


def bill_with_a_slow_commit(address, url, meanwhile):
    """Bills one event, and calls `meanwhile` after the service has prepared, before the database commits."""
    calls = []

    class Slow(sqlite3.Connection):
        def commit(self):
            if calls == ["handler"]:
                calls.append("commit")
                meanwhile()
            super().commit()

    def bill(event, tx):
        calls.append("handler")
        tx.database.execute("insert into paid values (?)", [event.data])
        tx.push("g/out", INVOICE)

    with connect(address) as client:
        client.push("g/in", 1)
        assert client.process("g/in", bill, "w", 1, partial(open_url, url, factory=Slow), 0) == (1, 0)
        invoices = []
        client.process("g/out", lambda event, _: invoices.append(event.data), until_idle=0)
    assert (calls, sql(url, "select id from paid"), invoices) == (["handler", "commit"], [1], [INVOICE])


def test_its_timeout_a_full_disk_and_a_restart(stopped, small_disk, url):  # noqa: F811
    service = stopped.start()
    service.set(**{"2pctime": 2})
    for path in ("g/in", "g/out", "g/filler"):
        service.make(path, ptp=True, ltrntime=1)

    def meanwhile():
        wait_until(lambda: "action=in_doubt" in service.log)  # later than -ltrntime
        with connect(service.address) as client, refused(Cause.DISK_FULL):
            while True:
                client.push("g/filler", bytes(50_000))
        use_up(small_disk)
        service.restart()
        assert len(service.admin("transactions")["prepared"]) == 1
        outlived.append(True)

    outlived = []
    bill_with_a_slow_commit(service.address, url, meanwhile)
    assert outlived and service.admin("transactions")["prepared"] == []


def test_a_take_over(pair, url):  # noqa: F811
    for path in ("g/in", "g/out"):
        pair.a.make(path, ptp=True)
    bill_with_a_slow_commit(f"{pair.a.address},{pair.b.address}", url, pair.a.kill)
    assert pair.b.admin("transactions")["prepared"] == []
