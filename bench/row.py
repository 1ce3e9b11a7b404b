"""What a row of the benchmark is."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.stage import Stage

Figures = dict[str, float]
# The things that a row compares, by label. Calling one makes one run of it.
Sides = dict[str, Callable[[], Figures]]

US = "eventservice"
FROM_PYTHON = f"{US}, from Python"


@dataclass(frozen=True)
class Goal:
    """A bound on one side's median, or on its ratio to the median of the side `against`."""

    figure: str
    bound: float
    against: str | None = None
    at_most: bool = False
    side: str = US


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    table: str  # the marker in docs/reference/performance.md under which it is shown, if that page has it
    figures: tuple[str, ...]  # the ones worth showing
    prepare: Callable[[Stage], Sides]
    goals: tuple[Goal, ...] = ()
    runs: int = 5
    seconds: float = 1.5
    by_default: bool = True
