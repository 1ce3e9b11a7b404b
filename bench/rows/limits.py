"""The rates that the ORB and the disk allow, whatever the service does."""

import sys
import time
from functools import partial

import lmdb

from bench.load import load
from bench.row import Figures, Row, Sides
from bench.stage import Stage
from eventservice.proof.system import free_port

BACKLOG = 7500  # events, as in the transfer rows


def _commit_rate(database: lmdb.Environment, seconds: float) -> Figures:
    first = number = database.stat()["entries"]
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        with database.begin(write=True) as transaction:
            transaction.put(number.to_bytes(8), bytes(256))
        number += 1
    return {"calls": (number - first) / elapsed}


def _move_rate(database: lmdb.Environment, seconds: float) -> Figures:
    """The least that a transfer must write: a head, a tail and a counter."""
    moves, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        with database.begin(write=True) as transaction:
            head = transaction.cursor()
            head.first()
            number, event = int.from_bytes(head.key()), head.value()
            head.delete()
            transaction.put((number + BACKLOG).to_bytes(8), event)
            transaction.put(b"counter", number.to_bytes(8))
        moves += 1
    return {"calls": moves / elapsed}


def _limits(stage: Stage) -> Sides:
    port = free_port()
    stage.serve(port, sys.executable, "-m", "bench.systems.idle_servant", port)
    servant = f"corbaloc::127.0.0.1:{port}/idle"
    database = stage.enter_context(lmdb.open(str(stage.folder()), map_size=1 << 36))
    queue = stage.enter_context(lmdb.open(str(stage.folder()), map_size=1 << 36))
    with queue.begin(write=True) as transaction:
        for number in range(BACKLOG):
            transaction.put(number.to_bytes(8), bytes(256))
    return {
        "a push to a Python servant that does nothing": partial(
            load, "calls", stage.seconds, consumer=servant
        ),
        "a synced LMDB commit of one event": partial(_commit_rate, database, stage.seconds),
        "a synced LMDB commit that moves one event": partial(_move_rate, queue, stage.seconds),
    }


ROWS = [Row("limits", "One caller", "limits", ("calls",), _limits, seconds=1)]
