"""A subscription: a queue in a channel's log, what it collects, and the consumers that are attached to it.

An *anonymous* one belongs to one proxy, whose filters run at the push. A *named* one outlives its consumers,
and so does the one that a Point-To-Point channel has. Those two are shared: their consumers compete, and
each one's filter runs when it takes events.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Protocol

from eventservice.core.channel.channel import Channel
from eventservice.core.channel.routing import FIFO_ORDER, MappingRules, Route, Test, any_of
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.records import Properties, SubscriptionRecord
from eventservice.core.schema import is_sound, rows_under, u64
from eventservice.core.subscription.backoff import Backoff
from eventservice.core.timers import Timer
from eventservice.filters import compile_constraint

UNNAMED = "\0"  # with its filter, stands for the name of a worker that has none


@lru_cache(1024)
def test_of(constraint: str) -> Test:
    return compile_constraint([], constraint)


class Member(Protocol):
    is_worker: bool  # a session, whose filter is in the subscription's record
    wants: Test | None  # None if it takes everything, or has yet to say what it takes
    own_backoff: Backoff | None

    @property
    def backoff(self) -> Backoff: ...

    def search_again(self) -> None: ...


class Subscription:
    def __init__(
        self, channel: Channel, record: SubscriptionRecord, on_away: Callable[["Subscription"], None]
    ):
        """`on_away` is called when `away` changes."""
        self.channel = channel
        self.record = record
        self.id = record.id
        self.is_shared = channel.record.ptp or bool(record.name)
        self.queue = channel.queues[record.id] = Queue(record.id, channel.log)
        self.backoff = Backoff(self.queue, channel.runtime.timers, in_order=not self.is_shared)
        self.present: dict[Member, None] = {}
        self.expected: dict[Member, None] = {}  # those, and the ones that have not been absent for long
        self.selecting: dict[Member, None] = {}  # those that have filters
        self.wanted: Test | None = None  # whether any consumer wants an event; None lets all wait for one
        self._wishes: set[Test | str | None] = set()  # what that was made of
        self.away = False  # so its backlog does not count toward -edmax
        self.inheriting = False  # a backlog is being handed to it
        self.route = Route(record.id, {})
        self.refresh: Callable[[], None] = self._route_shared  # an anonymous one's proxy replaces this
        self._on_away = on_away
        self._empty_since = channel.runtime.now()
        self._away_timer = Timer(channel.runtime.timers, self._review_away)
        if record.name:
            self._away_timer.start_in(channel.limits.contime)

    @property
    def label(self) -> str:
        return f"subscription {self.id}" + (f" ({self.record.name})" if self.record.name else "")

    @property
    def backlog(self) -> int:
        return self.channel.backlog(self.queue)

    @property
    def barrier(self) -> bytes | None:
        """While older events are still being put into its queue, the last key that may be handed out."""
        if self.inheriting:
            return self.queue.prefix
        return self.queue.stored.plain + u64(self.record.fill_at - 1) if self.record.fill_end else None

    def close(self) -> None:
        self._away_timer.stop()
        self.channel.unsubscribe(self.id)

    # ---- What it collects ----

    def collect(
        self,
        qos: Properties,
        test: Test | None,
        priorities: MappingRules | None = None,
        lifetimes: MappingRules | None = None,
    ) -> None:
        if self.record.fill_end:  # an urgent event must not stand in front of the barrier
            qos = qos | {"OrderPolicy": FIFO_ORDER}
        # A filtered consumer has to hear of each new event, which only a row lets it do.
        self.route = Route(self.id, qos, test, priorities, lifetimes, may_follow=not self.selecting)
        self.channel.set_route(self.route)

    def _route_shared(self) -> None:
        record = self.record
        constraints = {record.where} if record.declared or not record.workers else {*record.workers.values()}
        test = any_of([test_of(each) for each in sorted(constraints)]) if all(constraints) else None
        self.collect(self.channel.record.qos, test)

    def accepting(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Of another subscription's deliveries, those that pass its filter."""
        test, channel = self.route.test, self.channel
        if test is None:
            return list(deliveries)
        payloads = (channel.log.payloads([each])[0] for each in deliveries)
        pairs = zip(deliveries, payloads, strict=True)
        return [each for each, payload in pairs if payload and test(channel.reader.filter_input(payload))]

    def with_rows(self) -> Iterator[Delivery]:
        """Its deliveries that have rows. All that it was given from before its start are among them."""
        channel = self.channel
        letters = channel.dead_letters if self.queue.stored.dead else None
        for queue in filter(None, (self.queue, channel.schedule.queues.get(self.id), letters)):
            for key, row in rows_under(channel.store, queue.prefix):
                if is_sound(row) and (each := Delivery.decode(key, row)).origin == self.id:
                    yield each

    def with_worker(self, name: str, constraint: str, is_known: Callable[[str], bool]) -> SubscriptionRecord:
        """Its record once this worker has started. Only a worker's own next start replaces its filter.

        A name that the service no longer `is_known` by is dropped, and its filter is kept.
        """
        workers, earlier = {}, self.record.workers.get(name, constraint)
        for each, its_filter in (self.record.workers | {name: constraint}).items():
            workers[each if each and (each == name or is_known(each)) else UNNAMED + its_filter] = its_filter
        return self.record.changed(workers=workers, narrowed=self.record.narrowed or earlier != constraint)

    def take_up(self, record: SubscriptionRecord) -> None:
        """Once it is stored."""
        self.record = record
        self.refresh()
        self.review()

    # ---- Its consumers ----

    def note(self, member: Member, *, present: bool, expected: bool) -> None:
        """It has come or gone, or its filter has changed."""
        if member in self.present:
            self._empty_since = self.channel.runtime.now()
        for members, belongs in ((self.present, present), (self.expected, expected)):
            members.pop(member, None)
            if belongs:
                members[member] = None
        if not self.channel.record.ptp:
            self._review_away()
        self.review()

    def review(self) -> None:
        """What its consumers do depends on each other."""
        if self.record.name:
            is_pool = self.record.workers and all(each.is_worker for each in self.present or self.expected)
            self.backoff.in_order = not is_pool and len(self.present) < 2
            self._review_wanted()
        if self.queue.delayed and self.present:
            # Nobody would end the outage of a back-off that is out of use, or wait for its retries.
            in_use = {each.backoff for each in self.present}
            for backoff in (self.backoff, *(each.own_backoff for each in self.selecting)):
                if backoff and backoff not in in_use:
                    backoff.resume_all()
            self.queue.waiters.wake()  # a retry may no longer hold back the rest

    def _review_wanted(self) -> None:
        record = self.record
        wishes: set[Test | str | None] = {each.wants for each in self.expected if not each.is_worker}
        if wishes or record.narrowed or not record.declared:
            wishes.update(record.workers.values())
        if wishes != self._wishes:  # otherwise nobody need test the backlog again
            tests = [test_of(each) if isinstance(each, str) else each for each in wishes if each]
            self._wishes, self.wanted = wishes, any_of(tests) if wishes and all(wishes) else None
            for member in self.selecting:
                member.search_again()

    def note_filter(self, member: Member, has_filter: bool) -> None:
        followed = not self.selecting
        self.selecting.pop(member, None)
        if has_filter:
            self.selecting[member] = None
        if followed != (not self.selecting):
            self.refresh()

    def _review_away(self) -> None:
        """A named one is given -contime for its next consumer to come."""
        runtime = self.channel.runtime
        due = self._empty_since + (self.channel.limits.contime if self.record.name else 0)
        away = not self.present and (self.away or runtime.now() >= due)
        if not (away or self.present):
            self._away_timer.start(due)
        if away != self.away:
            self.away = away
            self._on_away(self)
