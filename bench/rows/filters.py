"""The cost of an event when every subscriber has a filter of its own."""

from functools import partial

from bench.load import load
from bench.row import Row, Sides
from bench.stage import Stage
from bench.systems.service import Service


def _filtered(stage: Stage) -> Sides:
    channel = Service(stage).make_channel("events")
    stream = partial(load, "single", stage.seconds, channel=channel, constraint="$site == ")
    return {
        "1 subscriber": partial(stream, subscribers=1),
        "1,000 subscribers": partial(stream, subscribers=1000),
    }


ROWS = [Row("filters", "Persistent, a filter each", "filters", ("rate", "event_us"), _filtered)]
