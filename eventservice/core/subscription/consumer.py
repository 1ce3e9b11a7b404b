"""The receiving end of a proxy or session: which events it gets next, and what becomes of them."""

from collections.abc import Callable, Sequence
from functools import partial

from eventservice.core.channel.channel import PER_TURN
from eventservice.core.channel.routing import Test
from eventservice.core.channel.schedule import rank_after, seconds_until
from eventservice.core.commit import Ack, Change, Commit, Move
from eventservice.core.ledger import CONSUMED, DISCARDED, EXPIRED
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.ordering import HeldKeys, last_of_each_key
from eventservice.core.subscription.backoff import Backoff, Failure
from eventservice.core.subscription.selector import Selector
from eventservice.core.subscription.subscription import Subscription
from eventservice.core.timers import Timer
from eventservice.errors import Disconnected

RESERVATION_SECONDS = 5
MAX_BATCH_BYTES = 1_500_000  # leaves a stock omniORB client's 2 MiB room for what is sent with it
ENVELOPE_BYTES = 250  # allowed for what wraps each event in a batch
MAX_BATCH_EVENTS = MAX_BATCH_BYTES // ENVELOPE_BYTES
UNWANTED_REASON = "none of its subscription's filters accepts it any more"


class Call:
    """A consumer's blocked call. How it sleeps and wakes is up to the service."""

    def __init__(self, wake: Callable[[], None], peer: str) -> None:
        self.wake = wake
        self.peer = peer  # the connection that it came over
        self.error: Exception | None = None  # what it must raise instead of going on


class Consumer:
    def __init__(self, subscription: Subscription, *, is_worker: bool) -> None:
        self.subscription = subscription
        self.channel = subscription.channel
        self.queue = subscription.queue
        self.is_worker = is_worker
        self.label = ""  # for history
        self._timers = self.channel.runtime.timers
        self.own_backoff: Backoff | None = None  # while it has a filter
        self._held = HeldKeys(self.queue.chains)
        self._test: Test | None = None
        self.wants: Test | None = None
        self.selector: Selector | None = None
        self.call: Call | None = None
        self.behind = False  # the last look for events stopped early, to give other callers their turn
        self.closed = False
        self._reserved: Delivery | None = None  # kept for it by `peek`
        self._reserved_until = 0.0
        self._reservation = Timer(self._timers, self._end_reservation)

    # ---- Its filter, on a shared subscription ----

    @property
    def backoff(self) -> Backoff:
        """With a filter, its failures concern no other consumer. A lone one's do concern its successor."""
        shared = self.subscription.backoff
        return shared if shared.in_order else self.own_backoff or shared

    def select(self, test: Test | None, *, settled: bool = True) -> None:
        """A filter that is not `settled` may yet widen."""
        self.unreserve()
        if self.own_backoff:
            self.own_backoff.resume_all()
        self._test, self.wants = test, test if settled else None
        self.own_backoff = Backoff(self.queue, self._timers, in_order=False) if test else None
        self.subscription.note_filter(self, bool(test))
        self.search_again()
        self.subscription.review()

    def search_again(self) -> None:
        if self.selector:
            self.queue.on_ready.remove(self.selector.on_ready)
        self.selector = None
        if self._test:
            accepts = partial(self._accepts, self._test, self.subscription.wanted)
            self.selector = Selector(self.queue, accepts, self._timers.now)
            self.queue.on_ready.append(self.selector.on_ready)
            if self.call:
                self.call.wake()

    def _accepts(self, test: Test, wanted: Test | None, delivery: Delivery) -> bool | None:
        payload = None if delivery.damaged else self.channel.log.payloads([delivery])[0]
        if payload is None:
            return True  # another consumer has had it, or else taking it makes it a dead letter
        contents = self.channel.reader.filter_input(payload)
        return test(contents) or (None if wanted and not wanted(contents) else False)

    def record(self, selector: Selector, results: dict[bytes, bool | None]) -> bool:
        """Take in a turn of the selector's tests. True if it ends events that no consumer wants."""
        selector.record(results)
        channel, queue = self.channel, self.queue
        keys = [key for key, result in results.items() if result is None and key not in queue.in_flight]
        if selector is not self.selector or not (unwanted := list(queue.find_many(keys).values())):
            return False
        if self.subscription.record.workers:
            queue.take(unwanted)
            for delivery in unwanted:
                delivery.reason = UNWANTED_REASON
            change = Change(channel.id, moves=[Move(queue, unwanted, channel.dead_letters)])
        else:
            change = channel.dispose(
                [(queue, unwanted)], DISCARDED, f"passed over by {self.label}", lapsed=True
            )
        channel.runtime.defer(Commit(change))
        return True

    def close(self) -> None:
        self.closed = True
        self.interrupt(Disconnected())
        self.subscription.note(self, present=False, expected=False)
        self.select(None)

    # ---- Taking events ----

    def take(self, max_events: int, peek: bool = False, continuing: bool = False) -> list[Delivery]:
        """Put the next deliveries in flight. With none, `behind` says whether to look again at once.

        With `peek` one is found but not handed over; a shared queue keeps it for this consumer for a while.
        `continuing` says that its transaction already holds some.
        """
        self._begin_look(continuing)
        if self._reserved or self.selector or self.subscription.backoff.outage or self.queue.unblocking:
            taken = self._take_with_care(max_events, peek, self.backoff.outage and not continuing)
        else:
            taken = self._gather(max_events, peek) if self.queue.waiting > 0 else []
        if peek and taken:
            self._reserve(taken[0])
        return taken

    def _take_with_care(self, max_events: int, peek: bool, probing: bool) -> list[Delivery]:
        queue, reserved = self.queue, self._reserved
        max_events = 1 if probing else max_events
        if not self._may_find(max_events, peek, probing):
            return []
        if reserved and self._hand_over_reserved(reserved, max_events, peek):
            return [reserved]
        taken = self._gather(max_events, peek)
        if reserved and reserved.key not in queue.in_flight:
            queue.waiters.wake()
        if probing and not taken:
            self.behind = self.behind or self.backoff.offer_probe()
        elif probing and not reserved:
            self.backoff.probe_sent(self.channel.limits)
        return taken

    def _begin_look(self, continuing: bool) -> None:
        channel, held = self.channel, self._held
        if self.closed:
            raise Disconnected
        if channel.record.stopped or channel.runtime.stopping:
            channel.check_open()
        self.behind = False
        self.queue.look_at_log()
        if held.last or held.followers:
            (held.refresh if continuing else held.clear)()

    def _may_find(self, max_events: int, peek: bool, probing: bool) -> bool:
        reserved = self._reserved
        if peek and reserved and self.queue.waiters.takers:  # asking again and again must not starve others
            self.unreserve()
            return False
        if not reserved and (self.queue.waiting <= 0 or (probing and self.backoff.paused)):
            return False
        if self.selector and self.selector.must_test(min(max_events, MAX_BATCH_EVENTS), reserved):
            self.behind = True
        if self.queue.unblocking:
            self.queue.note_ending()
        if self.queue.unblocking and self.backoff.in_order:
            self.behind = not self.queue.is_stalled
            return False  # or later events would overtake those that they set free
        return not self.behind

    def _hand_over_reserved(self, reserved: Delivery, max_events: int, peek: bool) -> bool:
        """Or else put it back, to be taken again at once unless it has expired or been overtaken."""
        self._reserved = None
        is_plain = not (
            self.channel.limits.ltime or reserved.expires_at or reserved.order_key or self.selector
        )
        is_plain = is_plain and reserved.is_whole and max_events == 1 and not peek
        if is_plain and not self.queue.has_ready_before(reserved.key):
            return True
        self._put_back(reserved, wake=False)
        self._held.refresh()
        return False

    def _put_back(self, delivery: Delivery, *, wake: bool) -> None:
        if self.selector:
            self.selector.keep(delivery.key)
        self.queue.requeue([delivery], wake=wake)

    def _gather(self, max_events: int, peek: bool) -> list[Delivery]:
        held, source = self._held, self.selector or self.queue
        taken: list[Delivery] = []
        expired: list[Delivery] = []
        size, passed, has_lifetime = 0, 0, self.channel.limits.ltime
        barrier = self._barrier() if self.queue.delayed else self.subscription.barrier
        while len(taken) < max_events and passed < PER_TURN and (delivery := source.take_first(held)):
            cost = delivery.size + delivery.checkpoint_size + ENVELOPE_BYTES
            if (has_lifetime or delivery.expires_at) and self._has_expired(delivery):
                expired.append(delivery)
                passed += 1
            elif (barrier and delivery.key > barrier) or (
                taken and (delivery.retry_alone or size + cost > MAX_BATCH_BYTES)
            ):
                self._put_back(delivery, wake=bool(taken) and self.subscription.is_shared)
                return self._checked(taken, expired, peek, searching=False)
            elif delivery.not_before and self._put_off(delivery):
                passed += 1
                continue
            else:
                taken.append(delivery)
                size += cost
                max_events = 0 if delivery.retry_alone else max_events
            if delivery.order_key and not peek:
                held.add(delivery)
        return self._checked(taken, expired, peek, searching=not taken and self._is_searching(passed))

    def _barrier(self) -> bytes | None:
        """No event beyond this key may be handed out."""
        retry = self.backoff.barrier() if self.backoff.in_order else None
        fill = self.subscription.barrier
        return min(retry, fill) if retry and fill else retry or fill

    def _has_expired(self, delivery: Delivery) -> bool:
        return self.channel.expiry_of(delivery) <= self._timers.wall()

    def _is_searching(self, passed: int) -> bool:
        return passed == PER_TURN or (self.selector.unfinished() if self.selector else self.queue.unread)

    def _checked(
        self, taken: list[Delivery], expired: list[Delivery], peek: bool, searching: bool
    ) -> list[Delivery]:
        """End the expired deliveries, and those whose stored parts are not sound. Returns the rest."""
        channel, queue = self.channel, self.queue
        if expired:
            queue.note_ending(expired)
            channel.runtime.defer(Commit(Change(channel.id, acks=[Ack(queue, expired, EXPIRED)])))
        for each in () if peek else taken:
            if each.payload is None or each.checkpoint_size or each.damaged:
                taken, searching = channel.without_damaged(queue, taken), True
                break
        if not taken:
            self.behind = searching or bool(expired)  # those may have blocked later events of their keys
            if queue.missing:
                channel.account_for_missing(queue)
        return taken

    def _reserve(self, delivery: Delivery) -> None:
        if not self.subscription.is_shared:
            self.queue.requeue([delivery], wake=False)
            return
        self._reserved, self._reserved_until = delivery, self._timers.now() + RESERVATION_SECONDS
        self._reservation.start(self._reserved_until)

    def unreserve(self) -> None:
        if delivery := self._reserved:
            self._reserved = None
            self.queue.requeue([delivery])

    def _end_reservation(self) -> None:
        if self._timers.now() >= self._reserved_until:
            self.unreserve()
        elif self._reserved:
            self._reservation.start(self._reserved_until)

    def could_fill(self, max_events: int) -> bool:
        """Whether waiting would make the next batch no larger. If not, `behind` says whether to look on."""
        self._begin_look(continuing=True)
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
        if not ((queue.chains.members or self.selector) and queue.has_ready):
            return False
        is_stuck = self.selector or not queue.head_is_ready
        # A subscription's only consumer must not get a later event in place of a blocked one.
        could_overtake = self.backoff.in_order and (queue.unread or queue.chains.has_blocked)
        return bool(is_stuck or could_overtake) and any(each.order_key for each in queue.in_flight.values())

    # ---- Settling what it took ----

    def ack(self, deliveries: Sequence[Delivery], *, succeeded: bool = True) -> Change:
        """Consumes them. If that is only being prepared, they have not yet `succeeded`."""
        if succeeded and not self.backoff.healthy:
            self.backoff.succeeded()
        return Change(self.channel.id, (), [Ack(self.queue, deliveries, CONSUMED, self.label)])

    def holds_only(self, deliveries: Sequence[Delivery]) -> None:
        """Its next transaction begins with these."""
        self._held.last = last_of_each_key(deliveries)

    def release(
        self, leaving: Sequence[Delivery], staying: Sequence[Delivery], failure: Failure | None
    ) -> None:
        """As `requeue`, for a part of what it holds. It can take them again behind the rest."""
        last = self._held.last
        keys = {each.order_key for each in leaving if last.get(each.order_key) is each}
        self.requeue(leaving, failure)
        last.update(last_of_each_key(each for each in staying if each.order_key in keys))

    def requeue(self, deliveries: Sequence[Delivery], failure: Failure | None = None) -> bool:
        """With no failure, nothing is counted against them. Returns whether any became a dead letter."""
        channel, queue = self.channel, self.queue
        for delivery in deliveries if self._held.last else ():
            self._held.last.pop(delivery.order_key, None)
        if failure is None or not deliveries or channel.removed or not channel.is_live(queue):
            queue.requeue(deliveries)
            return False
        # They can be taken again before their counts are written. That is safe: commits are written in
        # order, so this update cannot undo a later deletion.
        updated, dead = self.backoff.failed(deliveries, failure, channel.limits)
        moves = [Move(queue, dead, channel.dead_letters)] if dead else []
        channel.runtime.defer(Commit(Change(channel.id, moves=moves, updates=[(queue, d) for d in updated])))
        return bool(dead)

    def restore(
        self, deliveries: Sequence[Delivery], payloads: Sequence[bytes], failure: Failure | None
    ) -> None:
        """Requeue deliveries that were consumed but never reached the client. Needs the writer's turn."""
        channel, queue = self.channel, self.queue
        if channel.removed or not channel.is_live(queue):
            return
        dead = bool(failure and failure.final)  # in the same write, or a crash would let them come again
        for each in deliveries:
            if failure and dead:
                each.failures, each.reason = each.failures + 1, failure.reason
        commit = Commit.of_upkeep(channel.id, restores=(queue, deliveries, payloads, dead))
        (channel.runtime.write if channel.persistent else channel.runtime.defer)(commit)
        if not dead:
            # They rejoin their order keys' chains, so that one that waits for a retry holds back its key.
            queue.requeue(deliveries, wake=False)
            queue.take(deliveries)
            self.requeue(deliveries, failure)

    def postpone(self, delivery: Delivery, seconds: float) -> Change:
        """Offers it again after this long, uncounted."""
        channel, rank = self.channel, rank_after(self._timers, seconds)
        if not delivery.order_key:
            waiting = channel.schedule.queue_for(self.queue.id)
            return Change(channel.id, moves=[Move(self.queue, [delivery], waiting, rank)])
        # It keeps its place, so that it holds back its key.
        delivery.not_before = rank
        self._held.last.pop(delivery.order_key, None)
        if not self._put_off(delivery):
            self.queue.requeue([delivery])
        return Change(channel.id, updates=[(self.queue, delivery)])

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
        self.queue.waiters.add(call, watching=bool(watching or self.selector or self._held.last))

    def leave(self, call: Call) -> None:
        waiters = self.queue.waiters
        if self.call is call:
            self.call = None
        waiters.remove(call)
        if waiters.takers and self.queue.has_ready:
            waiters.wake()

    def interrupt(self, error: Exception) -> None:
        """End its blocked call, if it has one."""
        if call := self.call:
            call.error = error
            self.leave(call)
            call.wake()
