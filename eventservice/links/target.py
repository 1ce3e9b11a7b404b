"""What every kind of target offers a lane, and the ways in which it can fail."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from eventservice.client.session import Received
from eventservice.wire import packed

CONNECT_SECONDS = 5
ANSWER_SECONDS = 15
SLOWEST_BYTES_PER_SECOND = 100_000


class Failure(Exception):
    """The text is for an operator. It holds no secret, and is the same each time that the cause is."""

    def __init__(self, cause: str, *, smaller: bool = False, seconds: float = 0) -> None:
        super().__init__(cause)
        self.smaller = smaller  # a smaller batch may get through
        self.seconds = seconds  # how long the target has asked to be left alone
        self.done = 0  # how many of the batch's first events did arrive


class Outage(Failure):
    """No event is to blame, so they all wait."""


class Rejected(Failure):
    """The target will never take one of the events."""


class Doubted(Rejected):
    """So it says. But a webhook that is broken, or has the wrong key, says that of every event."""


class Stop(Failure):
    """Only an operator can decide how to go on."""


class Position(NamedTuple):
    """ES::LinkPosition."""

    mark: str
    count: int  # type: ignore[assignment]  # the ORB needs this name


class Reached(NamedTuple):
    """A target that is no eventservice has neither of these."""

    channel_id: str = ""
    position: Position | None = None


class Batch(NamedTuple):
    events: Sequence[Received]
    position: Position  # once it has arrived
    upstream: Sequence[str]  # as in ES::LinkBatch


class Target:
    """One thread uses it."""

    max_events = 1

    def open(self) -> Reached:
        """Call this first, and after each failure. No earlier batch can then change the position."""
        raise NotImplementedError

    def send(self, batch: Batch) -> None:
        """A batch with no events only checks that the target is still there."""
        raise NotImplementedError

    def close(self) -> None:
        """Never raises."""


Secret = Callable[[], str]  # gives the token or the signing keys, as they are now


def payloads_of(events: Sequence[Received]) -> list[bytes]:
    return [packed.payload_of(event.body) for event in events]


def seconds_for(size: int) -> float:
    """How long to wait for the answer to a call of so many bytes."""
    return ANSWER_SECONDS + size // SLOWEST_BYTES_PER_SECOND
