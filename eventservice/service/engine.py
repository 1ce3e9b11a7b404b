"""The lock that guards the core, and the ways to work under it. Nothing outside this package gets hold of it.

`run` calls a function with the lock held. `run_exclusive` also has the writer's turn, which any change to
a record needs. The methods after them expect the lock to be held, and may let go of it for a while.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from queue import Empty
from typing import Any, ParamSpec, TypeVar

from eventservice.core.broker import Broker
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.routing import PayloadReader
from eventservice.core.clients.clients import Clients
from eventservice.core.clients.proxy import Proxy
from eventservice.core.clients.session import Session
from eventservice.core.event import PendingEvent
from eventservice.core.loading import load
from eventservice.core.queue.delivery import Delivery
from eventservice.core.subscription.consumer import Call, Consumer
from eventservice.core.timers import NEVER, YIELD_SECONDS, Timers
from eventservice.errors import Cause, Refused
from eventservice.service.callers import Callers, check
from eventservice.service.values import Caller, ChannelView, Listener
from eventservice.service.writer import Platform, Writer
from eventservice.store import DurableStore, Lease
from eventservice.store.memory import MemoryStore

TIMERS_PER_TURN = 100
MAX_ROUTED_UNDER_LOCK = 10_000  # rows
IN_THE_WAY = "reclaimed, since its backlog left no room for a push"

P = ParamSpec("P")
T = TypeVar("T")
Look = Callable[[int, bool], list[Delivery]]  # takes up to so many events, or only peeks


def view_of(channel: Channel) -> ChannelView:
    return ChannelView(channel.record, channel.limits, channel.path, channel.key, channel.static)


def _as_value(argument: object) -> object:
    if isinstance(argument, Proxy):
        return argument.record.key
    return view_of(argument) if isinstance(argument, Channel) else argument


class Engine:
    def __init__(
        self,
        store: DurableStore,
        on_broken: Callable[[], None],
        lease: Lease | None,
        platform: Platform,
        reader: PayloadReader,
    ) -> None:
        self.store = store
        self.platform = platform
        self.reader = reader
        self.lease = lease
        self.now = platform.now
        self.lock = platform.lock()
        self.callers = Callers()
        self.listener: Listener | None = None
        self.on_timer: Callable[[], None] = lambda: None  # the first deadline has moved closer
        self._timers = Timers(platform.now, platform.wall, lambda: self.on_timer())
        self._timers.outside_clock = platform.outside_clock
        self.writer = Writer(store, platform, self.unlocked, on_broken)
        self.commit, self.flush = self.writer.commit, self.writer.flush
        self.broker = Broker(
            store, MemoryStore, reader, self._timers, self.writer.write_now, self.lock.locked
        )
        self.writer.committer = self.broker.committer
        self.runtime = self.broker.runtime
        self.run_exclusive(load, self.broker, store)

    # ---- Taking the lock ----

    def run(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        with self.lock:
            return function(*arguments, **keywords)

    def run_exclusive(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """The listener hears of the changes before this returns."""
        writer, notices = self.writer, []
        try:
            with self.lock:
                try:
                    # An answer from stale memory could roll back a committed branch, so trust no clock.
                    writer.take_turn(confirm=self.lease is not None)
                    deferred = self.broker.committer.last_deferred
                    result = function(*arguments, **keywords)
                finally:
                    writer.end_turn()
                    notices = self._take_notices()
                if self.broker.committer.last_deferred is not deferred:
                    writer.flush()
                return result
        finally:
            self._tell(notices)

    def run_steps(self, steps: Generator[Any, None, T], emit: Callable[[Any], None], *, exclusive: bool) -> T:
        """For long work: each step holds the lock, and what it yields is emitted without.

        `exclusive` is about the first step.
        """
        try:
            while True:
                item = (self.run_exclusive if exclusive else self.run)(next, steps)
                exclusive = False
                if item is not None:
                    emit(item)
                self.platform.sleep(YIELD_SECONDS)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def run_timers(self, limit: int = TIMERS_PER_TURN) -> float:
        """Run some of the timers that are due, and write what they commit. Returns the next deadline."""
        notices = []
        try:
            with self.lock:
                try:
                    self._fire_timers(limit)
                finally:
                    # A timer must not run again before its commit is applied: it would find the same work.
                    self.flush()
                if not self.writer.changing_records:  # else they are that caller's to deliver
                    notices = self._take_notices()
                timer = self._timers.first()
                return timer.due if timer else NEVER
        finally:
            self._tell(notices)

    def _fire_timers(self, limit: int) -> None:
        self._timers.follow_wall_clock()
        now = self.now()
        for _ in range(limit):
            timer = self._timers.first()
            if timer is None or timer.due > now:
                return
            if timer.writes_records:
                self.with_turn(timer.fire)
            else:
                timer.fire()
            if self.broker.committer.pending:
                return

    def _take_notices(self) -> list[list[Any]]:
        notices, self.runtime.notices = self.runtime.notices, []
        return [list(map(_as_value, each)) for each in notices]

    def _tell(self, notices: list[list[Any]]) -> None:
        for name, *arguments in notices if self.listener else ():
            getattr(self.listener, name)(*arguments)

    def check_lease(self) -> None:
        """Another node may have taken over while this process was frozen. Needs no lock."""
        if self.lease and self.now() > self.lease.valid_until:
            raise Refused(Cause.STORE_UNAVAILABLE)

    # ---- With the lock held ----

    def unlocked(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        self.lock.release()
        try:
            return function(*arguments, **keywords)
        finally:
            self.lock.acquire()

    def with_turn(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """For a call that finds, with the lock held, that it has to change a record."""
        if self.writer.keeps_turn:
            return function(*arguments, **keywords)
        return self.unlocked(lambda: self.run_exclusive(function, *arguments, **keywords))

    def route(self, channel: Channel, events: Sequence[PendingEvent], supplier: str = "") -> bool:
        """Work out who gets the events, and make room for them. True if it may have let go of the lock."""
        router = channel.router or channel.current_router()
        is_slow = router.runs_filters or (
            len(events) > 1 and len(events) * len(router.routes) > MAX_ROUTED_UNDER_LOCK
        )
        if is_slow:
            self.unlocked(router.route, events, self.platform.wall(), supplier)
        else:
            router.route(events, self.platform.wall(), supplier)
        return (bool(self.broker.directory.away) and self.make_room(channel, events)) or is_slow

    def make_room(self, channel: Channel, events: Sequence[PendingEvent]) -> bool:
        """Reclaim the absent subscribers whose backlogs leave these events no room. Returns as `route`."""
        gave_way = False
        while (clients := self.broker.in_the_way(channel, events)) and self._give_way(clients):
            self.flush()
            self.unlocked(self.platform.sleep, YIELD_SECONDS)
            channel.route_stale([each for each in events if each.targets])  # they need fewer rows now
            gave_way = True
        return gave_way

    def _give_way(self, clients: Clients) -> bool:
        """Take a step in reclaiming the absent subscribers that fill a channel. False if there is none."""
        if not clients.subscriptions.has_away:
            return False
        if clients.subscriptions.drain():
            return True
        if not clients.in_the_way():
            return False
        self.with_turn(lambda: clients.reclaim(clients.in_the_way(), IN_THE_WAY))
        return True

    def receive(
        self,
        consumer: Consumer,
        look: Look,
        max_events: int,
        seconds: float,
        user: tuple[Proxy | Session, Caller] | None = None,
        *,
        peek: bool = False,
        pacing: float = 0,
    ) -> list[Delivery]:
        """The one way to get events: repeat `look` whenever there may be some, until the time is up.

        `user` is given when this is a client's call; one whose connection has broken takes nothing. With
        `pacing`, the first event waits that long for the batch to fill, and nothing is taken meanwhile.
        """
        if user and self.callers.failed and user[1].address in self.callers.failed:
            raise Refused(Cause.CANCELLED)
        if self.lease:
            self.check_lease()
        taken = [] if pacing else look(max_events, peek)
        if taken or not (seconds > 0 or consumer.behind):
            return taken
        if user:
            self.callers.block(*user)
        wait = _Wait(self, consumer, seconds, user[1] if user else None)
        try:
            return (
                wait.for_batch(look, max_events, pacing)
                if pacing
                else wait.for_events(look, max_events, peek)
            )
        finally:
            consumer.leave(wait.call)
            if user:
                self.callers.unblock(wait.call.peer)
                (user[0].presence if isinstance(user[0], Proxy) else user[0]).last_seen = self.now()


class _Wait:
    """A call that is blocked until there are events."""

    def __init__(self, engine: Engine, consumer: Consumer, seconds: float, caller: Caller | None) -> None:
        self._engine = engine
        self._consumer = consumer
        self._caller = caller
        self._signal = signal = engine.platform.signal()
        self.call = consumer.call = Call(lambda: signal.put(None), caller.address if caller else "")
        self._limits = consumer.channel.limits
        self._seconds = seconds
        self._deadline = engine.now() + seconds
        # Events may come faster than a filter tests them.
        self._give_up = max(self._deadline, engine.now() + self._limits.wtime)

    def for_events(self, look: Look, max_events: int, peek: bool) -> list[Delivery]:
        while self._pause(self._deadline, watching=False):
            if taken := look(max_events, peek):
                return taken
        return []

    def for_batch(self, look: Look, max_events: int, pacing: float) -> list[Delivery]:
        consumer, now = self._consumer, self._engine.now
        due = 0.0  # set while a first event waits for the batch to fill
        while True:
            if not due and look(1, True):
                due = now() + min(pacing, self._seconds)
            if due and (now() >= due or consumer.could_fill(max_events)):
                if taken := look(max_events, False):
                    return taken
                if not consumer.behind:  # other consumers have taken them, or they have expired
                    due = 0
            if not self._pause(due or self._deadline, watching=bool(due)):
                return []

    def _pause(self, until: float, *, watching: bool) -> bool:
        """Until it is worth looking again. False if the time is up."""
        engine, consumer, call = self._engine, self._consumer, self.call
        if consumer.behind and engine.now() < self._give_up:
            self._search_on()
        elif (remaining := until - engine.now()) > 0:
            consumer.listen(call, watching=watching)
            with suppress(Empty):
                engine.unlocked(self._signal.get, timeout=remaining)
        else:
            return False
        if engine.lease:
            engine.check_lease()
        if call.error:
            raise call.error
        if call.peer in engine.callers.failed:
            raise Refused(Cause.CANCELLED)
        if self._caller and consumer.channel.limits is not self._limits:  # it may no longer be allowed
            self._limits = consumer.channel.limits
            engine.callers.admit(call.peer, engine.broker.allowed)
            check(self._caller, self._limits.conallow)
        return True

    def _search_on(self) -> None:
        engine, selector = self._engine, self._consumer.selector
        if selector and (page := selector.next_page()):
            if self._consumer.record(selector, engine.unlocked(selector.test, page)):
                engine.flush()
        else:
            engine.flush()
            engine.unlocked(engine.platform.sleep, YIELD_SECONDS)
