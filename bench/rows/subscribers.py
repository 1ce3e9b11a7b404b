"""What a plain push costs the service, by the number of subscribers."""

import time
from collections.abc import Callable
from functools import partial

from bench.row import Figures, Goal, Row, Sides
from bench.stage import Stage
from bench.systems.service import GROUP, Service
from bench.usage import cpu_seconds, written_bytes
from eventservice.client import connect

ONE, MANY = "1 subscriber", "1,000 subscribers"
PUSHES_PER_SECOND = 3000


def _subscribers(stage: Stage) -> Sides:
    def side(subscribers: int) -> Callable[[], Figures]:
        service = Service(stage)
        service.make_channel("events")
        client = stage.enter_context(connect(service.address))
        for _ in range(subscribers):
            client.consumer(f"{GROUP}/events")
        return partial(measure, service, partial(client.push, f"{GROUP}/events", bytes(256)))

    def measure(service: Service, push: Callable[[], object]) -> Figures:
        count = int(PUSHES_PER_SECOND * stage.seconds)
        start, spent, written = time.perf_counter(), cpu_seconds(service.pid), written_bytes(service.pid)
        for _ in range(count):
            push()
        return {
            "rate": count / (time.perf_counter() - start),
            "service_us": 1e6 * (cpu_seconds(service.pid) - spent) / count,
            "written": (written_bytes(service.pid) - written) / count,
        }

    return {ONE: side(1), MANY: side(1000)}


_FIGURES = ("rate", "service_us", "written")
_GOALS = tuple(Goal(each, 1.5, ONE, at_most=True, side=MANY) for each in _FIGURES[1:])
ROWS = [Row("subscribers", "Persistent, with no filter", "subscribers", _FIGURES, _subscribers, _GOALS)]
