"""Bounds the work of decoding what a client sends.

Size is a poor measure of that work: one byte can decode to three nested structs. So it is counted in parts,
each about a microsecond and a hundred bytes of memory. Only what arrives from a client is counted, because
an event that has been accepted must always be readable again.
"""

import threading
from typing import Any, TypeVar

from eventservice.wire.refusal import TooIntricate, refusal

T = TypeVar("T")

MAX_PARTS = 1_000_000


class _Budget(threading.local):
    left: int | None = None
    values: dict[int, Any] | None = None
    spent = 0  # by the last argument that was counted


_budget = _Budget()


def start() -> None:
    _budget.left, _budget.values = MAX_PARTS, {}


def stop() -> None:
    _budget.left = _budget.values = None


def is_arriving() -> bool:
    """Whether this thread is decoding what a client sent, and not a stored event."""
    return _budget.left is not None


def values_so_far() -> dict[int, Any]:
    """The valuetypes and their ids in the arriving message, by position. A later any may point at them."""
    return {} if _budget.values is None else _budget.values


def stop_after(_started: None, argument: T) -> T:
    """A struct constructor that stops the count once its second member, an argument, has been decoded."""
    _budget.spent = MAX_PARTS - (_budget.left or 0)
    _budget.left = _budget.values = None
    return argument


def last_spent() -> int:
    return _budget.spent


def spend(parts: int) -> None:
    left = _budget.left
    if left is not None:
        if left < parts:
            stop()
            raise refusal(TooIntricate(f"a call's payloads have more than {MAX_PARTS} parts"))
        _budget.left = left - parts


class counting_parts:
    """A context, for a call that brings events in."""

    def __enter__(self) -> None:
        start()

    def __exit__(self, *_: object) -> None:
        stop_after(None, None)
