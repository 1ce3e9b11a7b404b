"""Descriptors that run Python code in the middle of the ORB's reading and writing."""

import threading
from collections.abc import Callable, Generator
from functools import cache
from types import GeneratorType
from typing import Any, TypeAlias

from eventservice.orb.stream import Stream, probe
from eventservice.wire import descriptors as d
from eventservice.wire.descriptors import Descriptor, Raw
from eventservice.wire.refusal import Unsupported, refusal


class _ThisThread(threading.local):
    number = 0  # what the last Computed came to
    run: "Run | None" = None


_thread = _ThisThread()


class Computed:
    """A `long` that is worked out from the stream just before it is written."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[Stream], int]) -> None:
        self._compute = compute

    @staticmethod
    @cache
    def descriptor() -> Descriptor:
        return d.struct_of(probe(), d.LONG)

    def m0(self, stream: Stream) -> None:
        _thread.number = self._compute(stream)

    @property
    def m1(self) -> int:
        return _thread.number


# A generator that reads from the stream. It yields a descriptor, or another generator like itself, and is
# sent what that has read.
Steps: TypeAlias = Generator[Any, Raw, Raw]


class Run(d.ArmKey):
    """Has the ORB read whatever `Steps` ask for, as the arm of a union that changes after each read."""

    _result: Raw
    _stack: list[Steps]

    def begin(self, steps: Steps) -> None:
        """Call it from a constructor, and have the ORB read RUN next."""
        self._stack = [steps]
        _thread.run = self
        self._advance(None)

    def end(self) -> Raw:
        """What the steps returned."""
        _thread.run = None
        return self._result

    def _advance(self, value: Raw) -> None:
        stack = self._stack
        while stack:
            try:
                wanted = stack[-1].send(value)
            except StopIteration as finished:
                stack.pop()
                value = self._result = finished.value
                continue
            except Unsupported as problem:
                raise refusal(problem) from None
            if type(wanted) is not GeneratorType:
                return self.select(wanted)
            stack.append(wanted)
            value = None
        return self.select(d.NOTHING)


def _run_descriptor() -> Descriptor:
    """Descriptors have no loops. This is blocks of 8, 64, 512... steps, each skipped once the run is over."""

    def discard(*_: Raw) -> None:
        return None

    def advance(run: Run, value: Raw) -> None:
        if run._stack:
            run._advance(value)

    is_running = d.struct_of(make=lambda: bool(_thread.run and _thread.run._stack))
    blocks = [d.union_by_key(d.struct_of(make=lambda: _thread.run), advance)]
    for _ in range(10):
        block = d.struct_of(*[blocks[-1]] * 8, make=discard)
        blocks.append(d.union_of(is_running, {True: block}, make=discard))
    return d.struct_of(*blocks, make=discard)


RUN = _run_descriptor()
