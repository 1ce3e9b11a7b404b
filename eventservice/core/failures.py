"""Putting back deliveries that did not succeed: counting, backing off, and dead letters."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from eventservice.core.broker import Broker, Retry
from eventservice.core.changes import Change
from eventservice.core.events import LONGEST_REASON, Delivery

FIRST_RETRY_SECONDS = 1
LAST_RETRY_SECONDS = 60


class Failure(NamedTuple):
    reason: str
    backs_off: bool = False
    splits: bool = False  # a batch is retried singly instead of counted


def back_off(failures: int) -> float:
    return float(min(FIRST_RETRY_SECONDS << min(failures - 1, 16), LAST_RETRY_SECONDS))


def put_back(
    broker: Broker, deliveries: Sequence[Delivery], failure: Failure | None, *, hopeless: bool = False
) -> None:
    """Release one queue's held deliveries. With no failure, nothing is counted against them."""
    if not deliveries:
        return
    queue = deliveries[0].queue
    channel = queue.channel
    if failure is None or channel.removed or queue.id in channel.abandoned:
        for delivery in deliveries:
            queue.release(delivery)
        return

    counted = len(deliveries) == 1 or not failure.splits
    living: list[Delivery] = []
    dying: list[Delivery] = []
    for delivery in deliveries:
        if counted:
            delivery.failures += 1
            delivery.reason = failure.reason[:LONGEST_REASON]
        delivery.solo |= failure.splits
        exhausted = hopeless or 0 < channel.limits.redeliver <= delivery.failures
        (dying if counted and exhausted else living).append(delivery)

    # The living are free before their counts are written. That is safe: changes are written in order,
    # so no later deletion can be undone by this rewrite.
    change = Change()
    change.edits = [(channel, lambda posting: posting.rewrite(living))]
    if dying:
        change.edits = [*change.edits, (channel, lambda p: p.transfer(dying, channel.dead_letters))]
        change.edited = dying
    broker.submit(change)
    for delivery in living:
        if counted and failure.backs_off:
            queue.park(delivery)
            due = broker.now() + back_off(delivery.failures)
            heapq.heappush(broker.retries, Retry(due, id(delivery), delivery))
        else:
            queue.release(delivery)
