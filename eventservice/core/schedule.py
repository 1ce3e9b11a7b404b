"""Events that are not yet due. Each subscription has a second queue for them, where the rank is the time.

A delay is measured on a steady clock, which does not follow when the wall clock is set, so that no event
comes early. A StartTime is a time of day, and does follow it.
"""

import math
from collections.abc import Callable, Mapping
from itertools import takewhile

from eventservice.core.commit import Commit, Move, Runtime
from eventservice.core.event import Delivery
from eventservice.core.queue import Queue
from eventservice.core.schema import SCHEDULED, u64
from eventservice.core.timers import Timer, Timers
from eventservice.errors import Cause, Refused

# A rank is milliseconds of steady time, or of wall time plus BY_WALL_CLOCK.
HELD_BACK = 1 << 61  # live events of a subscription that is still catching up from history
BY_WALL_CLOCK = 1 << 62
MAX_DELAY_SECONDS = 10 * 366 * 86_400
PER_TURN = 1000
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
    return math.inf if rank == HELD_BACK else rank / 1000 - timers.steady()


def unless_due(timers: Timers, rank: int) -> int:
    """The rank, or 0 if its time has come."""
    return rank if rank and seconds_until(timers, rank) > 0 else 0


class Schedule:
    def __init__(
        self,
        channel_id: int,
        subscriptions: Mapping[int, Queue],
        new_queue: Callable[[int], Queue],
        runtime: Runtime,
    ) -> None:
        self._channel_id = channel_id
        self._subscriptions = subscriptions
        self._new_queue = new_queue
        self._runtime = runtime
        self.queues: dict[int, Queue] = {}  # by the id of the subscription that their events wait for
        self.held_back: set[int] = set()  # subscriptions whose new events are to wait here
        self.timer = Timer(runtime.timers, self._release_due)

    @property
    def length(self) -> int:
        return sum(queue.length for queue in self.queues.values())

    def queue_for(self, subscription: int) -> Queue:
        if subscription not in self.queues:
            self.queues[subscription] = self._new_queue(subscription | SCHEDULED)
        return self.queues[subscription]

    def move_into(self, subscription: Queue, source: Queue, delivery: Delivery) -> Move:
        """A delivery that is not yet due goes to the subscription's scheduled events."""
        due_rank = unless_due(self._runtime.timers, delivery.due_rank)
        return Move(
            source, [delivery], self.queue_for(subscription.id) if due_rank else subscription, due_rank
        )

    def wake_for(self, delivery: Delivery) -> None:
        self.timer.by_wall_clock = True
        self.timer.start_in(seconds_until(self._runtime.timers, delivery.position_rank))

    def _is_due(self, delivery: Delivery) -> bool:
        return seconds_until(self._runtime.timers, delivery.position_rank) <= 0

    def _release_due(self) -> None:
        moves, left = [], PER_TURN
        for subscription, queue in self.queues.items():
            if queue.in_flight:  # they come back if their commit fails
                self.timer.start_in(IN_FLIGHT_SECONDS)
            for start in (0, BY_WALL_CLOCK) if queue.length else ():
                due: list[Delivery] = []
                for count in (1, 32, left + 1):  # read no more than may be due
                    page = queue.ready_after(queue.prefix + u64(start), count)
                    due = list(takewhile(self._is_due, page[:left]))
                    if len(due) < count:
                        break
                if len(due) < len(page):
                    self.wake_for(page[len(due)])
                if due:
                    queue.take(due)
                    moves.append(
                        Move(queue, due, queue, HELD_BACK)  # they must not pass what comes from history
                        if subscription in self.held_back
                        else Move(queue, due, self._subscriptions[subscription])
                    )
                    left -= len(due)
        if moves:
            self._runtime.defer(Commit.of_moves(self._channel_id, *moves))
