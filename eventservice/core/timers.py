"""The one heap of deadlines. Nothing in the core polls, so an idle channel costs no time."""

import heapq
from collections.abc import Callable, Mapping
from itertools import count

NEVER = float("inf")
RETRY_SECONDS = 1  # after an action has failed
CLOCK_JUMP_SECONDS = 0.05
YIELD_SECONDS = 0.0001  # between the turns of long work, so that other callers get the lock


class Timers:
    def __init__(
        self, now: Callable[[], float], wall: Callable[[], float], on_sooner: Callable[[], None]
    ) -> None:
        """`on_sooner` is called when the first deadline has moved closer."""
        self.now = now
        self.wall = wall
        self._on_sooner = on_sooner
        self._heap: list[tuple[float, int, Timer]] = []  # an entry is stale if its timer has another deadline
        self._order = count()
        self._stale = 0  # entries, at most
        self._wall_offset = self._steady_offset = wall() - now()
        # The name and time of a clock that outlives the process, and is not set with this machine's.
        self.outside_clock: Callable[[], dict[str, float]] = dict
        self.on_clock_set: Callable[[], None] = lambda: None

    def steady(self) -> float:
        """The time that the wall clock would show had it never been set while the service ran."""
        return self.now() + self._steady_offset

    def steady_leads(self) -> dict[str, float]:
        """Its lead over each other clock. These are stored, so that it goes on after a restart."""
        steady = self.steady()
        return {name: steady - time for name, time in self._other_clocks().items()}

    def resume_steady(self, leads: Mapping[str, float]) -> None:
        """From the best clock that is still there. The wall clock always is."""
        name, time = next(each for each in self._other_clocks().items() if each[0] in leads)
        self._steady_offset = time + leads[name] - self.now()

    def _other_clocks(self) -> dict[str, float]:
        return {**self.outside_clock(), "wall": self.wall()}

    def add(self, timer: "Timer") -> None:
        heapq.heappush(self._heap, (timer.due, next(self._order), timer))
        if self._heap[0][2] is timer:
            self._on_sooner()

    def note_stale(self) -> None:
        """A running timer's entry no longer counts. Left in the heap, it would keep its owner alive."""
        self._stale += 1
        if self._stale > len(self._heap) // 2:
            self._heap = [entry for entry in self._heap if entry[0] == entry[2].due]
            heapq.heapify(self._heap)
            self._stale = 0

    def first(self) -> "Timer | None":
        """The running timer with the earliest deadline."""
        heap = self._heap
        while heap and heap[0][0] != heap[0][2].due:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def follow_wall_clock(self) -> None:
        """If the wall clock has been set, have the timers that go by it work out their deadlines again."""
        before, wall, after = self.now(), self.wall(), self.now()  # the thread may be held up in between
        if not before - CLOCK_JUMP_SECONDS <= wall - self._wall_offset <= after + CLOCK_JUMP_SECONDS:
            self._wall_offset = wall - after
            for timer in [timer for due, _, timer in self._heap if timer.by_wall_clock and due == timer.due]:
                timer.start_in(0)
            self.on_clock_set()


class Timer:
    """Runs its action once, at the earliest time that it was started for.

    A deadline that moves later is not worth a change to the heap. So each action checks what is really
    due, and starts its timer again for the rest.
    """

    __slots__ = ("_action", "_timers", "by_wall_clock", "due", "writes_records")

    def __init__(self, timers: Timers, action: Callable[[], object], *, writes_records: bool = False) -> None:
        self._timers = timers
        self._action = action
        self.writes_records = writes_records  # so it needs the writer's turn
        self.by_wall_clock = False
        self.due = NEVER

    def start(self, due: float) -> None:
        if due < self.due:
            self.stop()
            self.due = due
            self._timers.add(self)

    def start_in(self, seconds: float) -> None:
        self.start(self._timers.now() + seconds)

    def start_at_wall(self, wall: float) -> None:
        self.by_wall_clock = True
        self.start_in(wall - self._timers.wall())

    def stop(self) -> None:
        if self.due != NEVER:
            self.due = NEVER
            self._timers.note_stale()

    def fire(self) -> None:
        if self.due == NEVER:  # it was stopped while it waited for the writer's turn
            return
        self.due = NEVER
        try:
            self._action()
        except Exception:
            self.start_in(RETRY_SECONDS)
            raise
