"""A disk with slow syncs: persistent rates, and whether other callers' writes delay a volatile channel."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from threading import Event
from urllib.request import urlopen

from bench.disk import Disk
from bench.load import load
from bench.row import US, Figures, Goal, Row, Sides
from bench.rows.transfers import make_transfer
from bench.stage import MeasurementError, Stage
from bench.systems.activemq import ACTIVEMQ, ActiveMQ
from bench.systems.service import GROUP, VOLATILE, Service
from eventservice.client import connect
from eventservice.proof.system import free_port

SYNC_SECONDS = 0.002
ALONE, CROWD, CHECKED = "no other caller", "16 clients connect and leave", "/healthz, 100 times a second"


def _slow_service(stage: Stage, sync_seconds: float = SYNC_SECONDS) -> Service:
    disk = Disk(stage)
    disk.slow_down(sync_seconds)
    return Service(stage, disk.variables)


def _checked(measure: Callable[[], Figures], events_a_sync: int) -> Callable[[], Figures]:
    """Fails if a side is too fast to have waited for its syncs."""

    def checked() -> Figures:
        figures = measure()
        if figures["rate"] > events_a_sync / SYNC_SECONDS:
            raise MeasurementError(f"at {figures['rate']:.0f} events/s, some syncs were not slowed")
        return figures

    return checked


def _stream(stage: Stage, suppliers: int) -> Sides:
    channel = _slow_service(stage).make_channel("events")
    return {
        US: _checked(partial(load, "push", stage.seconds, channel=channel, suppliers=suppliers), suppliers)
    }


def _transfer(stage: Stage, batch: int, events_a_second: int, warm_up_events: int) -> Sides:
    count = int(events_a_second * stage.seconds)

    @cache
    def warm_broker() -> ActiveMQ:
        disk = Disk(stage)
        broker = ActiveMQ(stage, disk.variables)
        broker.warm_up(warm_up_events, batch)
        disk.slow_down(SYNC_SECONDS)
        return broker

    return {
        US: _checked(make_transfer(_slow_service(stage), stage.seconds, count, batch), batch),
        ACTIVEMQ: _checked(lambda: warm_broker().transfer(count, batch, stage.seconds), batch),
    }


def _volatile(stage: Stage) -> Sides:
    service, http = _slow_service(stage, 0.005), f"127.0.0.1:{free_port()}"
    channel = service.make_channel("events", *VOLATILE)
    service.make_channel("visited", "-ptp")
    service.command("essetcnf", "-s", "-http", http)
    service.stop()
    service.start()

    def visit(done: Event) -> None:
        with connect(service.address) as client:
            while not done.is_set():
                client.supplier(f"{GROUP}/visited").close()

    def check(done: Event) -> None:
        while not done.wait(0.01):
            urlopen(f"http://{http}/healthz").close()

    def measure(*others: Callable[[Event], None]) -> Figures:
        done = Event()
        with ThreadPoolExecutor(max(len(others), 1)) as pool:
            running = [pool.submit(other, done) for other in others]
            try:
                figures = load("push", stage.seconds, channel=channel, rate=500)
            finally:
                done.set()
        for each in running:
            each.result()
        return figures

    return {ALONE: measure, CROWD: partial(measure, *[visit] * 16), CHECKED: partial(measure, check)}


def _rate(name: str, title: str, prepare: Callable[..., Sides], **options: int) -> Row:
    return Row(f"slow-{name}", title, "slow_rates", ("rate",), partial(prepare, **options), runs=3, seconds=1)


ROWS = [
    _rate("1-1", "Persistent, 1 supplier → 1 push consumer", _stream, suppliers=1),
    _rate("8-1", "Persistent, 8 suppliers → 1 push consumer", _stream, suppliers=8),
    _rate(
        "transfer-1",
        "Exactly-once transfer, 1 per commit",
        _transfer,
        batch=1,
        events_a_second=500,
        warm_up_events=10_000,
    ),
    _rate(
        "transfer-100",
        "Exactly-once transfer, 100 per commit",
        _transfer,
        batch=100,
        events_a_second=20_000,
        warm_up_events=100_000,
    ),
    Row(
        "slow-disk",
        "Volatile, 500 events/s",
        "slow_disk",
        ("median_ms", "p99_ms"),
        _volatile,
        tuple(Goal("median_ms", 1, at_most=True, side=side) for side in (CROWD, CHECKED)),
    ),
]
