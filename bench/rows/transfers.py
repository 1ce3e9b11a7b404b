"""Exactly-once transfer from one persistent queue to another, beside ActiveMQ."""

from functools import cache, partial

from bench.load import load
from bench.row import FROM_PYTHON, US, Figures, Goal, Row, Sides
from bench.rows.python_data import Run, octets
from bench.stage import Stage
from bench.systems.activemq import ACTIVEMQ, ActiveMQ
from bench.systems.service import GROUP, Service


def make_transfer(service: Service, seconds: float, count: int, batch: int) -> partial[Figures]:
    for name in ("source", "target"):
        service.make_channel(name, "-ptp")
    ends = {"source": f"{GROUP}/source", "target": f"{GROUP}/target"}
    return partial(load, "transfer", seconds, service=service.uri(), count=count, batch=batch, **ends)


def _transfer(
    stage: Stage, batch: int, events_a_second: int, python_a_second: int, warm_up_events: int
) -> Sides:
    """The two rates size the backlogs. A side that is faster just finishes early."""
    count = int(events_a_second * stage.seconds)

    @cache
    def warm_broker() -> ActiveMQ:
        broker = ActiveMQ(stage, {})
        broker.warm_up(warm_up_events, batch)
        return broker

    return {
        US: make_transfer(Service(stage), stage.seconds, count, batch),
        FROM_PYTHON: partial(Run(stage, octets, int(python_a_second * stage.seconds)).process, batch),
        ACTIVEMQ: lambda: warm_broker().transfer(count, batch, stage.seconds),
    }


ROWS = [
    Row(
        "transfer-1",
        "Exactly-once transfer, 1 per commit",
        "rates",
        ("rate",),
        partial(_transfer, batch=1, events_a_second=5000, python_a_second=2000, warm_up_events=40_000),
        (Goal("rate", 2, ACTIVEMQ), Goal("rate", 1.5, ACTIVEMQ, side=FROM_PYTHON)),
    ),
    Row(
        "transfer-100",
        "Exactly-once transfer, 100 per commit",
        "rates",
        ("rate",),
        partial(_transfer, batch=100, events_a_second=20_000, python_a_second=20_000, warm_up_events=100_000),
        (Goal("rate", 3, ACTIVEMQ), Goal("rate", 3, ACTIVEMQ, side=FROM_PYTHON)),
    ),
]
