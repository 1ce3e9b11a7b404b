"""What 1,000,000 events in history cost, and how fast they are searched."""

import json
import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from bench.bystander import Bystander
from bench.load import load
from bench.row import Figures, Goal, Row, Sides
from bench.stage import MeasurementError, Stage, timed, wait_until
from bench.systems.service import GROUP, Service
from bench.usage import heap_mb
from eventservice.client import connect

EVENTS, BATCH, RECENT = 1_000_000, 5000, 100
WITH, WITHOUT = "1,000,000 in history", "-keep 0"
ORDERS = f"{GROUP}/orders"


class Consumed:
    """A service whose channel has consumed EVENTS small events."""

    def __init__(self, stage: Stage) -> None:
        self.service = Service(stage)
        self.service.make_channel("orders", "-ptp")
        self.bystander = Bystander(self.service, 100)
        self._pass_through(range(EVENTS - RECENT))
        self._recently = datetime.now(UTC).isoformat()
        self._pass_through(range(EVENTS - RECENT, EVENTS))
        if (kept := _in_history(self.service)) != EVENTS:
            raise MeasurementError(f"history has {kept} events")

    def _pass_through(self, ids: range) -> None:
        with connect(self.service.address) as client:
            for start in range(0, len(ids), BATCH):
                client.push_many(ORDERS, [{"id": n, "currency": "EUR"} for n in ids[start : start + BATCH]])
                client.process(ORDERS, lambda _event, _tx: None, "billing", BATCH, until_idle=0)

    def since(self) -> Figures:
        return {"answer_s": timed(partial(self._search, RECENT, "--since", self._recently))}

    def where(self) -> Figures:
        figures = self.bystander.during(partial(self._search, 1, "--where", "$.id == 4711"))
        return figures | {"rate": EVENTS / figures["answer_s"]}

    def _search(self, expected: int, *selection: str) -> None:
        rows = json.loads(self.service.command("esevent", "list", ORDERS, "--history", "--json", *selection))
        if len(rows) != expected:
            raise MeasurementError(f"{selection} found {len(rows)} events, not {expected}")


def _search(stage: Stage) -> Sides:
    consumed = Consumed(stage)
    idle = partial(consumed.bystander.during, partial(time.sleep, 5))
    return {"--since": consumed.since, "--where": consumed.where, "no search": idle}


def _in_history(service: Service) -> int:
    return sum(row["history"] for row in json.loads(service.command("esmonitor", "--json")))


def _services(stage: Stage) -> dict[str, Service]:
    """History is filled by expiry, which is the quickest way."""
    full, without = Service(stage), Service(stage)
    without.command("essetcnf", "-s", "-keep", 0)
    full.make_channel("old", "-ptp")
    full.command("essetcnfchnl", "-s", "-g", GROUP, "-c", "old", "-ltime", 1)
    load("fill", service=full.uri(), target=f"{GROUP}/old", count=EVENTS, limit=600)
    wait_until(lambda: _in_history(full) == EVENTS, "the events to expire")
    return {WITH: full, WITHOUT: without}


def _size(stage: Stage) -> Sides:
    def measure(service: Service) -> Figures:
        """The heap is taken after a start, so that it does not show the batches that filled the store."""
        service.kill()
        restart = timed(service.start) + timed(partial(service.command, "espush", ORDERS, stdin="an event"))
        return {"heap_mb": heap_mb(service.pid), "restart_s": restart, "store_mb": service.store_mb()}

    services = _services(stage)
    for service in services.values():
        service.make_channel("orders", "-ptp")
    return {label: partial(measure, service) for label, service in services.items()}


def _rates(stage: Stage, mode: str, flags: tuple[str, ...], options: dict[str, object]) -> Sides:
    return {
        label: partial(load, mode, stage.seconds, channel=service.make_channel("events", *flags), **options)
        for label, service in _services(stage).items()
    }


def _rate(name: str, title: str, mode: str, *flags: str, **options: Any) -> Row:
    prepare = partial(_rates, mode=mode, flags=flags, options=options)
    goals = (Goal("rate", 0.9, WITHOUT, side=WITH),)
    return Row(f"history-{name}", title, "history_rates", ("rate",), prepare, goals)


ROWS = [
    _rate("8-1", "8 suppliers → 1 push consumer", "push", suppliers=8),
    _rate("batch", "Batches of 100 structured events", "batch", batch=100),
    _rate("cycle", "pull_wait / begin / pull / commit", "cycle", "-ptp"),
    Row(
        "history-64k",
        "64 KB events",
        "history_rates",
        ("rate",),
        partial(_rates, mode="push", flags=(), options={"size": 64_000}),
    ),
    Row(
        "history-size",
        "Persistent Point-To-Point",
        "history_size",
        ("heap_mb", "restart_s", "store_mb"),
        _size,
        tuple(Goal(cost, 1.2, WITHOUT, at_most=True, side=WITH) for cost in ("heap_mb", "restart_s")),
    ),
    Row(
        "history-search",
        "1,000,000 in history",
        "history_search",
        ("answer_s", "rate", "median_ms", "p99_ms", "max_ms"),
        _search,
        (
            Goal("answer_s", 0.5, at_most=True, side="--since"),
            Goal("rate", 50_000, side="--where"),
            Goal("p99_ms", 20, at_most=True, side="--where"),
        ),
        runs=3,
    ),
]
