"""Plain Python data through the library and the shell commands."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from bench.row import US, Figures, Row, Sides
from bench.stage import Stage
from bench.systems.service import GROUP, Service
from bench.usage import cpu_seconds
from eventservice.client import Event, Transaction, connect

SOURCE, TARGET, NEWS = f"{GROUP}/source", f"{GROUP}/target", f"{GROUP}/news"
BATCH = 100


def order(number: int) -> dict[str, object]:
    lines = [{"sku": f"A-{line}", "count": line + 1, "price": 9.5 + line} for line in range(5)]
    return {"id": number, "customer": "Ada Lovelace", "paid": True, "lines": lines}


def octets(number: int) -> bytes:
    return number.to_bytes(256)


def long_text(number: int) -> str:
    return f"{number:x>64000}"


class Run:
    """One way to move `count` events. Each run leaves the queues empty, and checks what came out."""

    def __init__(self, stage: Stage, make: Callable[[int], object], count: int) -> None:
        self._service = Service(stage)
        for name in ("source", "target"):
            self._service.make_channel(name, "-ptp")
        self._service.make_channel("news")
        self._client = stage.enter_context(connect(self._service.address))
        self._events = list(map(make, range(count)))
        self._file = stage.folder() / "events.jsonl"

    def push(self) -> Figures:
        def work() -> None:
            for event in self._events:
                self._client.push(SOURCE, event)

        return self._timed(work) | self._losses(self._drain(SOURCE))

    def pull(self) -> Figures:
        """From MultiCast, because a persistent Point-To-Point channel needs a transaction."""
        found: list[object] = []
        with closing(self._client.consumer(NEWS)) as consumer:
            self._fill(NEWS)
            figures = self._timed(lambda: found.extend(consumer.pull().data for _ in self._events))
        return figures | self._losses(found)

    def push_many(self) -> Figures:
        return self._timed(self._fill) | self._losses(self._drain(SOURCE))

    def process(self, batch: int = BATCH) -> Figures:
        def forward(event: Event, tx: Transaction) -> None:
            tx.push(TARGET, event.data)

        self._fill()
        work = partial(self._client.process, SOURCE, forward, "worker", batch, limit=len(self._events))
        return self._timed(work) | self._losses(self._drain(TARGET))

    def espush(self) -> Figures:
        self._file.write_text("".join(f"{json.dumps(event)}\n" for event in self._events))
        work = partial(self._service.command, "espush", SOURCE, self._file, "--json")
        return self._timed(work) | self._losses(self._drain(SOURCE))

    def espull(self) -> Figures:
        self._fill()
        command = "espull", SOURCE, "--json", "-n", len(self._events)
        work = partial(self._service.command_to, self._file, *command)
        return self._timed(work) | self._losses(list(map(json.loads, self._file.read_text().splitlines())))

    def _fill(self, channel: str = SOURCE) -> None:
        for start in range(0, len(self._events), BATCH):
            self._client.push_many(channel, self._events[start : start + BATCH])

    def _drain(self, channel: str) -> list[object]:
        found: list[object] = []
        self._client.process(channel, lambda event, _: found.append(event.data), batch=BATCH, until_idle=0)
        return found

    def _timed(self, work: Callable[[], object]) -> Figures:
        start, spent = time.perf_counter(), cpu_seconds(self._service.pid)
        work()
        return {
            "rate": len(self._events) / (time.perf_counter() - start),
            "service_us": 1e6 * (cpu_seconds(self._service.pid) - spent) / len(self._events),
        }

    def _losses(self, found: list[object]) -> Figures:
        due, distinct = set(map(repr, self._events)), set(map(repr, found))
        return {"due": len(due), "lost": len(due - distinct), "repeated": len(found) - len(distinct)}


def _row(
    name: str, title: str, way: Callable[[Run], Figures], make: Callable[[int], object], per_second: int
) -> Row:
    def prepare(stage: Stage) -> Sides:
        return {US: partial(way, Run(stage, make, int(per_second * stage.seconds)))}

    return Row(f"python-{name}", title, "python", ("rate", "service_us"), prepare, runs=3, seconds=1)


ROWS = [
    _row("push", "Orders through `push`, one at a time", Run.push, order, 1500),
    _row("pull", "Orders through `consumer.pull`, one at a time", Run.pull, order, 1500),
    _row("push-many", "Orders through `push_many`, 100 per commit", Run.push_many, order, 10_000),
    _row("process", "Orders through `process`, 100 per commit", Run.process, order, 6000),
    _row("espush", "Orders through `espush --json`", Run.espush, order, 20_000),
    _row("espull", "Orders through `espull` to a file", Run.espull, order, 20_000),
    _row("push-many-64k", "64 KB texts through `push_many`, 100 per commit", Run.push_many, long_text, 1000),
    _row("espush-64k", "64 KB texts through `espush --json`", Run.espush, long_text, 1000),
    _row("espull-64k", "64 KB texts through `espull` to a file", Run.espull, long_text, 1000),
]
