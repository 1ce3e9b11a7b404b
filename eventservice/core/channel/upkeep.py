"""What a channel removes by itself: expired events and keys, and the excess over a client's bounds."""

from collections.abc import Iterator
from itertools import chain, islice, takewhile

from eventservice import log
from eventservice.core.channel.channel import PER_TURN, Channel
from eventservice.core.channel.routing import ANY_ORDER, DEADLINE_ORDER, LIFO_ORDER, PRIORITY_ORDER
from eventservice.core.commit import Commit
from eventservice.core.ledger import DISCARDED, EXPIRED, QUEUED
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import BY_DISCARD, BY_EXPIRY, end_of
from eventservice.core.timers import NEVER

DISCARDS_PER_TURN = 20_000  # more than a large batch, or its supplier could outrun the bound
TIDY_SECONDS = 0.5  # the least time between looks for expired events and keys


def expire(channel: Channel) -> None:
    """The action of its `expiry_timer`."""
    wall = channel.runtime.wall()
    channel.expiry_timer.start_at_wall(min(_expire_events(channel, wall), _expire_keys(channel, wall)))


def _expire_events(channel: Channel, wall: float) -> float:
    """Returns when to look again."""
    due, left, expiry_of = NEVER, PER_TURN, channel.expiry_of
    for queue in channel.queues.values():
        if not (queue.stored.rows or (channel.limits.ltime and queue.length)):
            continue
        # Expired events may be among those in flight, and may come back.
        soonest = [expiry_of(delivery) for delivery in queue.in_flight.values()]
        expired: list[Delivery] = []
        for listing in _by_expiry(channel, queue, wall, left):
            found = list(takewhile(lambda delivery: expiry_of(delivery) <= wall, listing))
            expired += found
            soonest += map(expiry_of, listing[len(found) : len(found) + 1])
        if expired:
            channel.runtime.defer(Commit(channel.dispose([(queue, expired)], EXPIRED)))
            left -= len(expired)
            if left <= 0:
                return wall
        due = min([due, *soonest])
    return max(due, wall + TIDY_SECONDS)


def _by_expiry(channel: Channel, queue: Queue, wall: float, limit: int) -> Iterator[list[Delivery]]:
    """The first to expire by their own timeouts, and then by -ltime. Only one, unless it has expired."""
    listings = [lambda count: list(islice(queue.by_index(BY_EXPIRY, count), count))]
    for listing in (*listings, queue.oldest) if channel.limits.ltime else listings:
        first = listing(1)
        yield listing(limit) if first and channel.expiry_of(first[0]) <= wall else first


def _expire_keys(channel: Channel, wall: float) -> float:
    """Returns when to look again."""
    prefix, keytime = channel.keys.remembered_by_age, channel.limits.keytime
    rows = channel.store.scan(prefix, end_of(prefix), PER_TURN)
    times = [int.from_bytes(key[len(prefix) :][:8]) / 1000 + keytime for key, _ in rows]
    count = sum(time <= wall for time in times)
    if not count:
        return max(times[0], wall + TIDY_SECONDS) if times else NEVER
    expired = [(key, channel.keys.remembered + key[len(prefix) + 8 :]) for key, _ in rows[:count]]
    channel.runtime.defer(Commit.of_upkeep(channel.id, expired_keys=expired))
    return wall if count == PER_TURN else wall + TIDY_SECONDS


def discard_excess(channel: Channel) -> None:
    """Enforce the bounds that clients have asked for. Events in flight neither count nor go."""
    found = []
    for route in channel.current_router().routes:
        queue = channel.queues[route.queue_id]
        bound = min(filter(None, (route.max_events, channel.discard_above)), default=0)
        if bound and queue.waiting > bound:
            found.append((queue, _to_discard(queue, route.discard, queue.waiting - bound)))
    if channel.discard_above and not found:
        found = _excess_across_queues(channel)
    if count := sum(len(deliveries) for _, deliveries in found):
        log.warning("discarded", channel=channel.path, deliveries=count)
        channel.runtime.defer(Commit(channel.dispose(found, DISCARDED)))


def _excess_across_queues(channel: Channel) -> list[tuple[Queue, list[Delivery]]]:
    """With filters, queues that are each within the bound can exceed it together."""
    queues = channel.queues.values()
    exempt = sum(len(q.in_flight) for q in queues) + channel.schedule.length
    excess = channel.ledger.counts[QUEUED] - exempt - channel.discard_above
    if any(queue.length for queue in channel.abandoned.values()) or excess <= 0:
        return []
    policy = channel.record.qos.get("DiscardPolicy", ANY_ORDER)

    def order(delivery: Delivery) -> tuple[float, int]:
        first = delivery.expires_at or NEVER if policy == DEADLINE_ORDER else delivery.discard_rank
        return first, delivery.sequence

    heads = {queue: _to_discard(queue, policy, excess) for queue in queues}
    ids = (delivery.id for delivery in sorted(chain(*heads.values()), key=order))
    chosen = set(islice(dict.fromkeys(ids), excess))
    return [(queue, [each for each in head if each.id in chosen]) for queue, head in heads.items()]


def _to_discard(queue: Queue, policy: int, count: int) -> list[Delivery]:
    count = min(count, DISCARDS_PER_TURN)
    index = {DEADLINE_ORDER: BY_EXPIRY, PRIORITY_ORDER: BY_DISCARD, LIFO_ORDER: BY_DISCARD}.get(policy)
    ranked = list(islice(queue.by_index(index, count), count)) if index else []
    by_key = {d.key: d for d in chain(ranked, queue.oldest(count) if len(ranked) < count else ())}
    return list(by_key.values())[:count]
