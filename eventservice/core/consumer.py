"""The receiving end of a proxy or session: which events it gets next, and what becomes of them."""

from collections.abc import Callable, Sequence
from functools import partial

from eventservice.core.backoff import Backoff, Failure
from eventservice.core.channel import PER_TURN, Channel
from eventservice.core.commit import Commit, Move
from eventservice.core.event import Delivery
from eventservice.core.ledger import CONSUMED, EXPIRED
from eventservice.core.ordering import HeldKeys
from eventservice.core.queue import Queue
from eventservice.core.routing import Test
from eventservice.core.schedule import rank_after, seconds_until
from eventservice.core.selector import Selector
from eventservice.core.timers import Timer
from eventservice.errors import Disconnected

RESERVATION_SECONDS = 5
MAX_BATCH_BYTES = 1_500_000  # leaves a stock omniORB client's 2 MiB room for what is sent with it
ENVELOPE_BYTES = 250  # allowed for what wraps each event in a batch
MAX_BATCH_EVENTS = MAX_BATCH_BYTES // ENVELOPE_BYTES


class Call:
    """A consumer's blocked call. How it sleeps and wakes is up to the service."""

    def __init__(self, wake: Callable[[], None], peer: str) -> None:
        self.wake = wake
        self.peer = peer  # the connection that it came over
        self.error: Exception | None = None  # what it must raise instead of going on


class Consumer:
    def __init__(self, channel: Channel, queue: Queue, shared: Backoff | None) -> None:
        """`shared` is the queue's own back-off, if it competes for that queue's events."""
        self.channel = channel
        self.queue = queue
        self.label = ""  # for history
        self._timers = channel.runtime.timers
        self._shared = shared
        self.backoff = shared or Backoff(queue, self._timers, in_order=True)
        self._held = HeldKeys(queue.chains)
        self.selector: Selector | None = None
        self.call: Call | None = None
        self.behind = False  # the last look for events stopped early, to give other callers their turn
        self.closed = False
        self._reserved: Delivery | None = None  # kept for it by `peek`
        self._reserved_until = 0.0
        self._reservation = Timer(self._timers, self._end_reservation)

    def select(self, test: Test | None) -> None:
        """Set its filter on a shared queue. Its failures then concern no other consumer."""
        self.unreserve()
        if self.selector:
            self.queue.on_ready.remove(self.selector.on_ready)
            self.backoff.resume_all()
        assert self._shared
        self.selector, self.backoff = None, self._shared
        if test:
            self.selector = Selector(
                self.queue, lambda delivery: self._passes(test, delivery), self._timers.now
            )
            self.queue.on_ready.append(self.selector.on_ready)
            self.backoff = Backoff(self.queue, self._timers, in_order=False)

    def _passes(self, test: Test, delivery: Delivery) -> bool:
        if delivery.damaged:
            return True  # taking it makes it a dead letter
        try:
            (payload,) = self.channel.payloads([delivery])
        except LookupError:
            return True  # another consumer has had it; if it is lost instead, taking it will say so
        return test(self.channel.reader.filter_input(payload))

    def close(self) -> None:
        self.closed = True
        self.interrupt(Disconnected())
        if self._shared:
            self.select(None)
        else:
            self.channel.unsubscribe(self.queue)

    # ---- Taking events ----

    def take(self, max_events: int, peek: bool = False, continuing: bool = False) -> list[Delivery]:
        """Put the next deliveries in flight. With none, `behind` says whether to look again at once.

        With `peek` one is found but not handed over; a shared queue keeps it for this consumer for a while.
        `continuing` says that its transaction already holds some.
        """
        queue, channel, backoff, reserved = self.queue, self.channel, self.backoff, self._reserved
        if self.closed:
            raise Disconnected
        if channel.record.stopped or channel.runtime.stopping:
            channel.check_open()
        self.behind = False
        if peek and reserved and queue.waiters:  # asking again and again must not starve the others
            self.unreserve()
            return []
        held = self._held if queue.indexed else None
        if held and (held.last or held.followers):
            (held.refresh if continuing else held.clear)()
        probing = backoff.outage and not continuing
        if probing:
            max_events = 1
        if not reserved and (queue.length == len(queue.in_flight) or (probing and backoff.paused)):
            return []
        if self.selector and self.selector.must_test(min(max_events, MAX_BATCH_EVENTS), reserved):
            self.behind = True
            return []
        if reserved:
            self._reserved = None
            simple = max_events == 1 and not (peek or self.selector or channel.limits.ltime or queue.indexed)
            if simple and reserved.is_whole and not queue.has_ready_before(reserved.key):
                return [reserved]
            # No waiter is woken: it is taken again below, unless it has expired or been overtaken.
            if self.selector:
                self.selector.keep(reserved.key)
            queue.requeue([reserved], wake=False)
            if held:
                held.refresh()

        taken: list[Delivery] = []
        expired: list[Delivery] = []
        source, size, put_off = self.selector or queue, 0, 0
        barrier = backoff.barrier() if backoff.in_order and queue.delayed else None
        lifetime, whole = channel.limits.ltime, True
        while len(taken) < max_events and not self.behind and (delivery := source.take_first(held)):
            size += delivery.size + delivery.checkpoint_size + ENVELOPE_BYTES
            is_full = taken and (delivery.retry_alone or size > MAX_BATCH_BYTES)
            if (lifetime or delivery.expires_at) and channel.expiry_of(delivery) <= self._timers.wall():
                expired.append(delivery)
                size -= delivery.size + delivery.checkpoint_size + ENVELOPE_BYTES
                self.behind = len(expired) == PER_TURN
            elif is_full or (barrier and delivery.key > barrier):
                queue.requeue([delivery], wake=not backoff.in_order)
                break
            elif delivery.not_before and self._put_off(delivery):
                size -= delivery.size + delivery.checkpoint_size + ENVELOPE_BYTES
                put_off += 1
                self.behind = put_off == PER_TURN
                continue
            else:
                taken.append(delivery)
                if delivery.payload is None or delivery.checkpoint_size or delivery.damaged:
                    whole = False
                if delivery.retry_alone:
                    max_events = 0
            if held and delivery.order_key and not peek:
                held.add(delivery)

        if expired:
            channel.runtime.defer(Commit({}, channel.id, [(queue, expired, EXPIRED)]))
        if channel.persistent and not (whole or peek):
            taken = channel.without_damaged(queue, taken)
            self.behind = self.behind or not taken
        elif not taken and queue.missing:
            channel.account_for_missing(queue)
        if reserved and reserved.key not in queue.in_flight:
            queue.wake()
        if not taken:
            searching = self.selector.unfinished() if self.selector else queue.unread and not barrier
            searching = searching or bool(expired)  # they may have blocked later events of their keys
            self.behind = self.behind or searching or (probing and backoff.offer_probe())
            return taken
        if probing and not reserved:
            backoff.probe_sent(channel.limits)
        if peek and self._shared:
            self._reserved, self._reserved_until = taken[0], self._timers.now() + RESERVATION_SECONDS
            if self._reserved_until < self._reservation.due:
                self._reservation.start(self._reserved_until)
        elif peek:
            queue.requeue(taken, wake=False)
        return taken

    def could_fill(self, max_events: int) -> bool:
        """Whether waiting would make the next batch no larger. If not, `behind` says whether to look on."""
        if self.closed:
            raise Disconnected
        self.channel.check_open()
        self.behind = False
        queue, reserved = self.queue, self._reserved
        missing = min(max_events, MAX_BATCH_EVENTS) - bool(reserved)
        if self.backoff.outage or (reserved and reserved.retry_alone):
            return True
        if self.selector:
            full = self.selector.has(missing)
            self.behind = not full and self.selector.unfinished()
            return full
        return queue.waiting - len(queue.delayed) >= missing or any(
            first.retry_alone for first in queue.ready_after(queue.prefix, 1)
        )

    @property
    def may_be_blocked(self) -> bool:
        """Whether its next events may be waiting for events of their keys that are in flight."""
        queue = self.queue
        # A subscription's only consumer must not get a later event in place of a blocked one.
        could_overtake = self.backoff.in_order and (queue.unread or queue.chains.has_blocked)
        return (
            queue.indexed
            and queue.has_ready
            and bool(self.selector or could_overtake or not queue.head_is_ready)
            and any(each.order_key for each in queue.in_flight.values())
        )

    def unreserve(self) -> None:
        if delivery := self._reserved:
            self._reserved = None
            self.queue.requeue([delivery])

    def _end_reservation(self) -> None:
        if self._timers.now() >= self._reserved_until:
            self.unreserve()
        elif self._reserved:
            self._reservation.start(self._reserved_until)

    # ---- Settling what it took ----

    def ack(self, deliveries: Sequence[Delivery], *, succeeded: bool = True) -> Commit:
        """The commit that consumes them. If that is only being prepared, they have not yet `succeeded`."""
        if succeeded and not self.backoff.healthy:
            self.backoff.succeeded()
        commit = Commit({}, self.channel.id, [(self.queue, deliveries, CONSUMED)])
        commit.actor = self.label
        return commit

    def requeue(self, deliveries: Sequence[Delivery], failure: Failure | None = None) -> bool:
        """With no failure, nothing is counted against them. Returns whether any became a dead letter."""
        channel = self.channel
        for delivery in deliveries if self._held.last else ():
            self._held.last.pop(delivery.order_key, None)
        if failure is None or not deliveries or channel.removed or not channel.is_live(self.queue):
            self.queue.requeue(deliveries)
            return False
        # They can be taken again before their counts are written. That is safe: commits are written in
        # order, so this update cannot undo a later deletion.
        updated, dead = self.backoff.failed(deliveries, failure, channel.limits)
        commit = Commit.of_moves(
            channel.id, *([Move(self.queue, dead, channel.dead_letters)] if dead else [])
        )
        commit.updates = updated
        channel.runtime.defer(commit)
        return bool(dead)

    def restore(
        self, deliveries: Sequence[Delivery], payloads: Sequence[bytes], failure: Failure | None
    ) -> None:
        """Requeue deliveries that were consumed but never reached the client. Needs the writer's turn."""
        channel = self.channel
        if channel.removed or not channel.is_live(self.queue):
            return
        commit = Commit({}, channel.id)
        commit.restores = self.queue, deliveries, payloads
        self.queue.restore(
            deliveries
        )  # first, or another consumer could read their rows before they are applied
        try:
            (channel.runtime.write if channel.persistent else channel.runtime.defer)(commit)
        except Exception:
            self.queue.remove(deliveries)
            raise
        self.requeue(deliveries, failure)

    def postpone(self, delivery: Delivery, seconds: float) -> Commit:
        """The commit that offers it again after this long, uncounted."""
        channel, rank = self.channel, rank_after(self._timers, seconds)
        if not delivery.order_key:
            waiting = channel.schedule.queue_for(self.queue.id)
            return Commit.of_moves(channel.id, Move(self.queue, [delivery], waiting, rank))
        # It keeps its place, so that it holds back its key.
        delivery.not_before = rank
        self._held.last.pop(delivery.order_key, None)
        if not self._put_off(delivery):
            self.queue.requeue([delivery])
        commit = Commit({}, channel.id)
        commit.updates = [delivery]
        return commit

    def _put_off(self, delivery: Delivery) -> bool:
        """Delay an in-flight delivery until its `not_before`. False if that has come."""
        seconds = seconds_until(self._timers, delivery.not_before)
        if seconds > 0:
            self.queue.delay(delivery)
            Timer(self._timers, partial(self.queue.resume, [delivery.key])).start_in(seconds)
        return seconds > 0

    # ---- Its blocked call ----

    def listen(self, call: Call, *, watching: bool) -> None:
        """Have the call woken, once, when there may be an event. A watcher uses up no other's wake-up."""
        self.queue.waiters.pop(call, None)  # it may have gained a filter
        (self.queue.watchers if watching or self.selector or self._held.last else self.queue.waiters)[
            call
        ] = None

    def leave(self, call: Call) -> None:
        queue = self.queue
        if self.call is call:
            self.call = None
        queue.waiters.pop(call, None)
        queue.watchers.pop(call, None)
        if queue.waiters and queue.has_ready:
            queue.wake()

    def interrupt(self, error: Exception) -> None:
        """End its blocked call, if it has one."""
        if call := self.call:
            call.error = error
            self.leave(call)
            call.wake()
