"""Whether other callers' writes delay a volatile channel when a sync takes 5 ms."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from urllib.request import urlopen

from bench.load import load
from bench.row import Figures, Goal, Row, Sides
from bench.stage import Stage
from bench.systems.service import GROUP, VOLATILE, Service
from eventservice.client import connect
from eventservice.proof.system import free_port
from tests.store.disk import Disk

ALONE, CROWD, CHECKED = "no other caller", "16 clients connect and leave", "/healthz, 100 times a second"


def _prepare(stage: Stage) -> Sides:
    service, http = Service(stage), f"127.0.0.1:{free_port()}"
    channel = service.make_channel("events", *VOLATILE)
    service.make_channel("visited", "-ptp")
    service.command("essetcnf", "-s", "-http", http)
    service.stop()
    disk = Disk(service.store, stage.folder())
    service.start(disk.env)
    stage.enter_context(disk.failing("late"))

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


ROWS = [
    Row(
        "slow-disk",
        "Volatile, 500 events/s",
        "slow_disk",
        ("median_ms", "p99_ms"),
        _prepare,
        tuple(Goal("median_ms", 1, at_most=True, side=side) for side in (CROWD, CHECKED)),
    )
]
