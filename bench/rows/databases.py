"""A Python worker that writes a row for each event exactly once, beside the database's own commit rate."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from bench.row import US, Figures, Goal, Row, Sides
from bench.stage import Stage
from bench.systems.service import GROUP, Service
from eventservice.client import Event, Transaction, connect
from tests.databases import open_url, server_of, sql
from tests.postgres import Postgres

ALONE, TWO_PHASE = "the database alone", "two-phase commit"
TITLES = {"sqlite": "SQLite", "mariadb": "MariaDB", "postgres": "PostgreSQL"}


def _insert(connection: Any, number: int) -> None:
    connection.cursor().execute(f"insert into paid values ({number})")


def _alone(url: str, batch: int, count: int) -> Figures:
    sql(url, "delete from paid")
    with closing(open_url(url)) as connection:
        start = time.perf_counter()
        for number in range(1, count + 1):
            _insert(connection, number)
            if number % batch == 0:
                connection.commit()
        return {"rate": count / (time.perf_counter() - start)}


def _worker(service: Service, url: str, database: str | Callable[[], Any], batch: int, count: int) -> Figures:
    """It is timed from its first event to its last, and so without connecting."""
    sql(url, "delete from paid")
    times = []

    def handler(event: Event, tx: Transaction) -> None:
        if event.data in (0, count):
            times.append(time.perf_counter())
        _insert(tx.database, event.data)

    with connect(service.address) as client:
        client.push_many(f"{GROUP}/orders", range(count + 1))
        client.process(f"{GROUP}/orders", handler, "billing", batch, database, until_idle=0)
    rows = sql(url, "select id from paid")
    distinct = len(set(rows))
    losses = {"due": count + 1, "lost": count + 1 - distinct, "repeated": len(rows) - distinct}
    return {"rate": count / (times[-1] - times[0]), **losses}


def _sides(stage: Stage, kind: str, batch: int) -> Sides:
    folder = stage.folder()  # on the same disk as the service's store
    folder.chmod(0o711)
    # The same PostgreSQL serves both ways: a function as `database` never uses two-phase commit.
    url = stage.enter_context(
        Postgres(folder) if kind == "postgres" else server_of(kind, folder)
    ).new_database()
    sql(url, "create table paid (id int)")
    service = Service(stage)
    service.make_channel("orders", "-ptp")
    count = batch * max(int(stage.seconds * (600 if batch == 1 else 100)), 1)
    sides: Sides = {US: partial(_worker, service, url, partial(open_url, url), batch, count)}
    if kind == "postgres":
        sides[TWO_PHASE] = partial(_worker, service, url, url, batch, count)
    return sides | {ALONE: partial(_alone, url, batch, count)}


ROWS = [
    Row(
        f"database-{kind}-{batch}",
        f"{title}, {batch} per commit",
        "databases",
        ("rate",),
        partial(_sides, kind=kind, batch=batch),
        (Goal("rate", 1, TWO_PHASE),) if kind == "postgres" and batch == 1 else (),
    )
    for kind, title in TITLES.items()
    for batch in (1, 100)
]
