"""Whether anything gets dearer as the backlog grows tenfold."""

from bench.load import load
from bench.row import Figures, Goal, Row, Sides
from bench.stage import Stage, timed
from bench.systems.service import GROUP, Service
from bench.usage import heap_mb

SMALL, LARGE = "100,000 queued", "1,000,000 queued"
_COSTS = ("push_us", "pull_us", "heap_mb", "restart_s")


class Backlog:
    """A service whose one channel holds `size` events before and after each run."""

    def __init__(self, stage: Stage, size: int) -> None:
        self._size = size
        self._head = 0  # the number of the oldest event
        self._events_a_run = int(1000 * stage.seconds)
        self.service = Service(stage)
        self.service.command("essetcnf", "-s", "-edmax", 2 * size)
        self._channel = self.service.make_channel("events", "-ptp")
        load("fill", service=self.service.uri(), target=f"{GROUP}/events", count=size, limit=600)

    def measure(self) -> Figures:
        return self._turn(self._events_a_run) | self.crash()

    def crash(self) -> Figures:
        return {"heap_mb": heap_mb(self.service.pid), "restart_s": timed(self._crash_and_serve)}

    def _turn(self, count: int) -> Figures:
        figures = load("turn", channel=self._channel, head=self._head, backlog=self._size, count=count)
        self._head += count
        return figures

    def _crash_and_serve(self) -> None:
        self.service.kill()
        self.service.start()
        self._turn(1)


def _backlogs(stage: Stage) -> Sides:
    return {SMALL: Backlog(stage, 100_000).measure, LARGE: Backlog(stage, 1_000_000).measure}


_GOALS = (
    *(Goal(cost, 1.5, against=SMALL, at_most=True, side=LARGE) for cost in _COSTS),
    Goal("heap_mb", 100, at_most=True, side=LARGE),
)
ROWS = [Row("backlog", "Persistent Point-To-Point", "backlog", _COSTS, _backlogs, _GOALS)]
