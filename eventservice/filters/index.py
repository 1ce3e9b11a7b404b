"""Finding the tests that an event may pass, without running them all.

Most constraints require one member to equal a constant, as in `$site == 7 and $severity > 2`. That
requirement is the test's *guard*, and tests are looked up by it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from eventservice.filters.operators import Result, equality_keys
from eventservice.filters.paths import FilterInput

F = TypeVar("F", bound=Callable[[FilterInput], object])


class Guard(NamedTuple):
    path: str
    lookup: Callable[[FilterInput], Result]
    value: Result


def guard_of(test: object) -> Guard | None:
    return getattr(test, "guard", None)


def guarded(test: F, guard: Guard | None) -> F:
    """Mark a function as true only where the guard holds. Unlike a wrapper, that adds no cost to a call."""
    vars(test)["guard"] = guard
    return test


def requiring(test: F, *parts: object) -> F:
    """Mark a function as true only where all these are."""
    return guarded(test, next(filter(None, map(guard_of, parts)), None))


class GuardIndex:
    def __init__(self, tests: Iterable[object]) -> None:
        self._unguarded: list[int] = []
        self._lookups: dict[str, Callable[[FilterInput], Result]] = {}
        self._by_value: defaultdict[tuple[str, object], list[int]] = defaultdict(list)
        for place, test in enumerate(tests):
            if guard := guard_of(test):
                self._lookups[guard.path] = guard.lookup
                for key in equality_keys(guard.value):
                    self._by_value[guard.path, key].append(place)
            else:
                self._unguarded.append(place)

    def candidates(self, event: FilterInput) -> list[int]:
        """The places of the tests that may pass. They must still be run."""
        found = self._unguarded.copy()
        for path, lookup in self._lookups.items():
            for key in equality_keys(lookup(event)):
                found += self._by_value.get((path, key), ())
        return found
