"""The cost of an event when every subscriber has a filter of its own."""

from functools import partial

from bench.load import load
from bench.row import Goal, Row, Sides
from bench.stage import Stage
from bench.systems.service import Service

ONE, MANY = "1 subscriber", "1,000 subscribers"


def _filtered(stage: Stage) -> Sides:
    channel = Service(stage).make_channel("events")
    stream = partial(load, "single", stage.seconds, channel=channel, constraint="$site == ")
    return {ONE: partial(stream, subscribers=1), MANY: partial(stream, subscribers=1000)}


_GOALS = (Goal("event_us", 1.3, ONE, at_most=True, side=MANY),)
# A run is long, because the first call to each subscriber also makes its reference.
ROWS = [
    Row("filters", "Persistent, a filter each", "filters", ("rate", "event_us"), _filtered, _GOALS, seconds=4)
]
