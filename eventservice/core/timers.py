"""The one heap of deadlines. Nothing in the core polls, so an idle channel costs no time."""

import heapq
from collections.abc import Callable
from itertools import count

NEVER = float("inf")
RETRY_SECONDS = 1  # after an action has failed
CLOCK_JUMP_SECONDS = 0.05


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
        self.on_clock_set: Callable[[], None] = lambda: None

    def steady(self) -> float:
        """The time that the wall clock would show had it never been set while the service ran."""
        return self.now() + self._steady_offset

    @property
    def steady_lead(self) -> float:
        """Over the wall clock. It is stored, so that the steady clock goes on after a restart."""
        return self._steady_offset - self._wall_offset

    @steady_lead.setter
    def steady_lead(self, seconds: float) -> None:
        self._steady_offset = self._wall_offset + seconds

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
        offset = self.wall() - self.now()
        if abs(offset - self._wall_offset) > CLOCK_JUMP_SECONDS:
            self._wall_offset = offset
            self.on_clock_set()
            for timer in [timer for due, _, timer in self._heap if timer.by_wall_clock and due == timer.due]:
                timer.start_in(0)


class Timer:
    """Runs its action once, at the earliest time that it was started for.

    A deadline that moves later is not worth a change to the heap. So each action checks what is really
    due, and starts its timer again for the rest.
    """

    __slots__ = ("_action", "_timers", "by_wall_clock", "due", "writes_records")

    def __init__(self, timers: Timers, action: Callable[[], None], *, writes_records: bool = False) -> None:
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
        self.due = NEVER
        try:
            self._action()
        except Exception:
            self.start_in(RETRY_SECONDS)
            raise
