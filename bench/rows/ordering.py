"""What order keys and delays cost."""

from functools import partial

from bench.load import load
from bench.row import Figures, Goal, Row, Sides
from bench.stage import Stage, timed
from bench.systems.service import GROUP, Service
from bench.usage import cpu_seconds, heap_mb

NO_KEYS, FREE, STUCK = "No keys", "No stuck key", "100,000 behind a stuck key"
SMALL, LARGE = "100,000 queued", "1,000,000 queued"
DISTINCT = 10**9  # keys: more than there are events
DAY_MS = 86_400_000
_COSTS = ("heap_mb", "restart_s")
_RATES = ("rate", "service_us")


class Queue:
    """A service with one persistent Point-To-Point channel."""

    def __init__(self, stage: Stage, order_by: str = "") -> None:
        self._seconds = stage.seconds
        self._service = Service(stage)
        self._service.command("essetcnf", "-s", "-edmax", 2_000_000, "-orderby", order_by)
        self._service.make_channel("events", "-ptp")
        self._load = partial(load, service=self._service.uri(), target=f"{GROUP}/events", prefix="key")

    def holding(self, count: int, **placement: int) -> "Queue":
        self._load("place", count=count, batch=1000, prefix="backlog", limit=1200, **placement)
        return self

    def stuck(self) -> "Queue":
        self._load("stick")
        return self

    def rounds(self, batch: int = 100, **options: int) -> Figures:
        before = cpu_seconds(self._service.pid)
        figures = self._load("rounds", self._seconds, batch=batch, count=min(200 * batch, 5000), **options)
        return figures | {"service_us": 1e6 * (cpu_seconds(self._service.pid) - before) / figures["due"]}

    def lateness(self) -> Figures:
        return self._load("due", self._seconds, batch=1, delay_ms=20)

    def crash(self, *, has_ready: bool) -> Figures:
        """The restart ends when an event has been handed out."""

        def restart() -> None:
            self._service.kill()
            self._service.start()
            self._load("stick") if has_ready else self._load("rounds", batch=1, count=1)

        return {"heap_mb": heap_mb(self._service.pid), "restart_s": timed(restart)}


def _keyed(stage: Stage, batch: int) -> Sides:
    keys = {NO_KEYS: 0, "A key each": DISTINCT, "100 keys": 100, "One key": 1}
    return {label: partial(Queue(stage).rounds, batch, keys=count) for label, count in keys.items()}


def _by_member(stage: Stage) -> Sides:
    paths = {NO_KEYS: "", "100 keys": "$customer"}
    return {label: partial(Queue(stage, path).rounds, keys=100, member=1) for label, path in paths.items()}


def _stuck(stage: Stage) -> Sides:
    queues = {FREE: Queue(stage), STUCK: Queue(stage).holding(100_001, keys=1).stuck()}
    return {label: partial(queue.rounds, keys=100) for label, queue in queues.items()}


def _growth(stage: Stage, **placement: int) -> Sides:
    return {
        label: partial(Queue(stage).holding(count, **placement).crash, has_ready="keys" in placement)
        for label, count in {SMALL: 100_000, LARGE: 1_000_000}.items()
    }


def _due(stage: Stage) -> Sides:
    crowded = Queue(stage).holding(100_000, delay_ms=DAY_MS)
    return {"Alone": Queue(stage).lateness, "Among 100,000 delayed": crowded.lateness}


def _cheap(*sides: str) -> tuple[Goal, ...]:
    return tuple(Goal("rate", 0.75, NO_KEYS, side=side) for side in sides)


_CHEAP = _cheap("A key each", "100 keys", "One key")
_FLAT = tuple(Goal(cost, 1.5, SMALL, at_most=True, side=LARGE) for cost in _COSTS)
_PROMPT = tuple(
    Goal("late_p99_ms", 50, at_most=True, side=side) for side in ("Alone", "Among 100,000 delayed")
)
ROWS = [
    Row("order-1", "1 event per commit", "order", _RATES, partial(_keyed, batch=1), _CHEAP),
    Row("order-100", "100 events per commit", "order", _RATES, partial(_keyed, batch=100), _CHEAP),
    Row("order-by", "The same, structured, with -orderby", "order", _RATES, _by_member, _cheap("100 keys")),
    Row("order-stuck", "100 other keys", "order", _RATES, _stuck, (Goal("rate", 0.9, FREE, side=STUCK),)),
    Row("growth-keys", "A key each", "growth", _COSTS, partial(_growth, keys=DISTINCT), _FLAT),
    Row("growth-delayed", "Delayed by a day", "growth", _COSTS, partial(_growth, delay_ms=DAY_MS), _FLAT),
    Row("due", "Delayed by 20 ms", "due", ("late_ms", "late_p99_ms"), _due, _PROMPT, seconds=3),
]
