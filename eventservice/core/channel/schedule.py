"""Events that are not yet due. Each subscription has a second queue for them, where the rank is the time.

A delay is measured on a steady clock, which does not follow when the wall clock is set, so that no event
comes early. A StartTime is a time of day, and does follow it.
"""

import math
from collections.abc import Mapping
from itertools import takewhile

from eventservice.core.commit import Change, Commit, Move, Runtime
from eventservice.core.log.log import Log
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import SCHEDULED, u64
from eventservice.core.timers import Timer, Timers
from eventservice.errors import Cause, Refused

# A rank is milliseconds of steady time, or of wall time plus BY_WALL_CLOCK.
BY_WALL_CLOCK = 1 << 62
MAX_DELAY_SECONDS = 10 * 366 * 86_400
PER_TURN = 500
NOBODY = 0  # its schedule has the events that nobody wants, so that history learns when they were due
IN_FLIGHT_SECONDS = 0.1  # between looks at a queue whose events a commit holds


def rank_after(timers: Timers, seconds: float, not_before: int = 0) -> int:
    if not 0 <= seconds <= MAX_DELAY_SECONDS:
        raise Refused(Cause.BAD_ARGUMENT)
    if not_before and seconds_until(timers, not_before) > seconds:
        return not_before
    return math.ceil((timers.steady() + seconds) * 1000)


def rank_at(wall: float) -> int:
    return BY_WALL_CLOCK + math.ceil(wall * 1000)


def seconds_until(timers: Timers, rank: int) -> float:
    if rank >= BY_WALL_CLOCK:
        return (rank - BY_WALL_CLOCK) / 1000 - timers.wall()
    return rank / 1000 - timers.steady()


def unless_due(timers: Timers, rank: int) -> int:
    """The rank, or 0 if its time has come."""
    return rank if rank and seconds_until(timers, rank) > 0 else 0


class Schedule:
    def __init__(
        self, channel_id: int, subscriptions: Mapping[int, Queue], log: Log, runtime: Runtime
    ) -> None:
        self._channel_id = channel_id
        self._subscriptions = subscriptions
        self._log = log
        self._runtime = runtime
        self.queues: dict[int, Queue] = {}  # by the id of the subscription that their events wait for
        self.timer = Timer(runtime.timers, self._release_due)
        self._last: Move | None = None  # of an event that has become due

    @property
    def length(self) -> int:
        return sum(queue.length for queue in self.queues.values())

    def queue_for(self, subscription: int) -> Queue:
        if subscription not in self.queues:
            self.queues[subscription] = Queue(subscription | SCHEDULED, self._log)
        return self.queues[subscription]

    def move_into(self, subscription: Queue, source: Queue, delivery: Delivery) -> Move:
        """A delivery that is not yet due goes to the subscription's scheduled events."""
        due_rank = unless_due(self._runtime.timers, delivery.due_rank)
        return Move(
            source, [delivery], self.queue_for(subscription.id) if due_rank else subscription, due_rank
        )

    def wake_for(self, delivery: Delivery) -> None:
        self.timer.by_wall_clock = True
        self.timer.start_in(seconds_until(self._runtime.timers, delivery.key_rank))

    def _release_due(self) -> None:
        """All copies of an event go in one commit, so that every queue and the log agree on the order."""
        queues = [queue for queue in self.queues.values() if queue.length]
        if any(queue.in_flight for queue in queues):  # they come back if their commit fails
            self.timer.start_in(IN_FLIGHT_SECONDS)
        if self._last and self._last.deliveries[0].key in self._last.source.in_flight:
            return  # its write has failed, and later events must not overtake it
        moves = []
        for start in (0, BY_WALL_CLOCK):
            for queue, delivery in self._due(queues, start):
                queue.take([delivery])
                moves.append(Move(queue, [delivery], self._subscriptions.get(delivery.origin, queue)))
        self._last = moves[-1] if moves else None
        if moves:
            commit = Commit(Change(self._channel_id, moves=moves))
            commit.in_one_piece = True
            self._runtime.defer(commit)

    def _due(self, queues: list[Queue], start: int) -> list[tuple[Queue, Delivery]]:
        """The first that are due of those whose ranks are on one clock, in order."""
        timers, most = self._runtime.timers, PER_TURN // max(len(queues), 1) + 1
        found, last = [], b"\xff"
        for queue in queues:
            for count in (1, min(32, most), most):  # read no more than may be due
                page = queue.ready_after(queue.prefix + u64(start), count)
                page = [each for each in page if each.key_rank < start + BY_WALL_CLOCK]
                due = list(takewhile(lambda each: seconds_until(timers, each.key_rank) <= 0, page))
                if len(due) < count:
                    break
            if page and (len(due) < len(page) or len(due) == most):
                self.wake_for(page[min(len(due), most - 1)])
            if len(due) == most:  # it may have more that come before other queues' later ones
                last = min(last, due[-1].key[-16:])
            found += [(queue, each) for each in due]
        return sorted((each for each in found if each[1].key[-16:] <= last), key=lambda e: e[1].key[-16:])
