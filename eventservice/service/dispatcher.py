"""The service's side of a client that it calls: a push consumer, a pull supplier, or a link."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from queue import Empty

from eventservice import log
from eventservice.core.channel.room import Credit
from eventservice.core.channel.routing import TICKS_PER_SECOND
from eventservice.core.clients.presence import CLOSED
from eventservice.core.clients.proxy import Proxy
from eventservice.core.commit import Change, Commit
from eventservice.core.event import PendingEvent
from eventservice.core.notification.qos import DEFAULT_BATCH
from eventservice.core.queue.delivery import Delivery
from eventservice.core.subscription.consumer import Call, Consumer
from eventservice.core.timers import NEVER, Timer
from eventservice.errors import Cause, Disconnected, Refused
from eventservice.network import is_among
from eventservice.service.callers import refusal as not_allowed
from eventservice.service.engine import Engine, view_of
from eventservice.service.finding import find_proxy
from eventservice.service.values import ChannelView, Failure

RUN_LENGTH = 64  # events taken at once for a consumer that has its queue to itself
LINK_POLL_SECONDS = 1  # a pulling link waits on its far end, where it hears nothing of its own proxy
IDLE_SECONDS = 3600
STOPPING_SECONDS = 0.1  # the longest rest while the service stops, when volatile events have to drain
STREAMING_SECONDS = 0.001  # events that come closer together than this are a stream
MAX_PAUSE_STEPS = 4
TRIAL_SECONDS = 0.05  # between tries at streaming, which only delay a supplier that waits for its consumer
ROOMY = 1000  # events; a shorter channel could overflow while a run builds
MAX_UNWRITTEN = 256  # acks share other callers' writes; this bounds the repeats after a crash
MAX_RECONNECTS = 3  # after each answer or wait
HALTS = (Cause.CHANNEL_STOPPED, Cause.SERVICE_STOPPING)


class Pause:
    """Lets a stream's events collect. Waking a thread for each one costs more than its push."""

    def __init__(self) -> None:
        self.steps = 0  # of STREAMING_SECONDS; 0 while there is no stream
        self._next_trial = 0.0
        self._is_crowd = False

    def adjust(self, waiting: int, newest_age: float, subscribers: int) -> None:
        """By how many events the last pause has collected, and whether they were still coming at its end."""
        # Each event that wakes a crowd slows its supplier, so a crowd's stream begins at a lower rate.
        self._is_crowd = subscribers >= 2 * MAX_PAUSE_STEPS
        gap = 2 if self._is_crowd else 1  # steps
        if waiting <= max(self.steps // gap, 1):
            self.steps = 0
            return
        longest = min(subscribers // 2, MAX_PAUSE_STEPS) if newest_age < STREAMING_SECONDS else 1
        self.steps = max(min(self.steps + 1, longest), 1)
        self._next_trial = 0.0  # one stall of the disk must not end the pauses for long

    def try_it(self, now: float, since_last: float) -> None:
        """A consumer that keeps up with a stream never finds events waiting, so only a trial can tell."""
        steps, gap = (MAX_PAUSE_STEPS, 1.5) if self._is_crowd else (1, 0.5)
        if not self.steps and now > self._next_trial and 0 <= since_last < gap * STREAMING_SECONDS:
            self.steps, self._next_trial = steps, now + steps * TRIAL_SECONDS


class Dispatcher:
    """For one connection of a proxy, and one thread at a time. Connecting again makes a new one.

    It is the waiting, and the record of how the client is doing. Outbox, Inbox and Link move the events.
    """

    def __init__(self, engine: Engine, proxy: Proxy) -> None:
        self._engine = engine
        self._proxy = proxy
        self.record = proxy.record
        self.changed = engine.platform.signal()  # not empty once anything about the proxy has changed
        self.waits = False  # something will resume it
        self.resume: Call | None = None
        self.called_at = NEVER  # when it began the call to its client that is under way
        self._setbacks = self._reconnects = 0
        self.inbox = Inbox(engine, proxy, self)
        self.link = Link(engine, proxy, self)

    @cached_property
    def outbox(self) -> "Outbox":
        """Only a consumer has one."""
        return Outbox(self._engine, self._proxy, self)

    def attach(self, resume: Callable[[], None] | None = None) -> None:
        """With `resume` it has no thread of its own. It then never waits, but returns and is resumed."""
        self._proxy.on_change = self._on_change
        if resume:
            self.resume, self._rest_timer = Call(resume, ""), Timer(self._engine.runtime.timers, resume)

    def _on_change(self) -> None:
        if self.changed.empty():
            self.changed.put(None)
        if self.resume:
            self.resume.wake()

    def detach(self) -> None:
        with self._engine.lock:
            if self.resume and self._proxy.consumer:
                self._rest_timer.stop()
                self._proxy.consumer.leave(self.resume)

    def forget_changes(self) -> None:
        """Call with the lock held, before looking at the proxy."""
        while not self.changed.empty():
            self.changed.get()

    # ---- Its proxy ----

    @property
    def current(self) -> bool:
        return not self.closed and self._proxy.record.connected_at == self.record.connected_at

    @property
    def closed(self) -> bool:
        return self._proxy.presence.state is CLOSED

    @property
    def channel(self) -> ChannelView:
        return view_of(self._proxy.channel)

    @property
    def where(self) -> dict[str, str]:
        """For the log."""
        return {"channel": self._proxy.channel.path, "client": self._proxy.label}

    @property
    def durable(self) -> bool:
        return self._proxy.durable

    @property
    def ends_with_connection(self) -> bool:
        return self._proxy.ends_with_connection

    def qos(self, name: str, default: int = 0) -> int:
        return self._proxy.qos.get(name, default)

    @property
    def batch_size(self) -> int:
        return self.qos("MaximumBatchSize", DEFAULT_BATCH)

    def set_stalled(self, stalled: bool) -> None:
        """Whether the process has no thread to call its client on."""
        self._proxy.stalled = stalled

    # ---- How the client is doing ----

    def must_ask(self) -> bool:
        """Whether its client has to answer before it gets events. Then call `answered` or `missed`."""
        if self._proxy.presence.doubted:
            self._engine.run(self.forget_changes)
            self.called_at = self._engine.now()
        return self._proxy.presence.doubted

    def answered(self) -> None:
        self._engine.run(self.note_answer)

    def note_answer(self) -> None:
        """With the lock held."""
        self._setbacks, self._reconnects = 0, 0
        self._proxy.presence.answered(self.called_at)

    def may_reconnect(self) -> bool:
        """Whether to call again at once. Each connection that the client closed as idle fails one call."""
        self._reconnects += 1
        return self._reconnects <= MAX_RECONNECTS

    def pushed_back(self, reason: str) -> None:
        """The client is there, but it or the service cannot go on. Waits before the next try."""
        presence = self._proxy.presence
        if self.current:
            if presence.link_state or not self._setbacks:
                log.warning("pushed_back", **self.where, reason=reason)
            self._engine.run(presence.answered, self.called_at)
            self._back_off()

    def missed(self, link_state: str, reason: str) -> None:
        """The client could not be reached. Waits before the next try."""
        with self._engine.lock:
            if self.current:
                self._proxy.presence.missed(link_state, reason, self._engine.now())
        self._back_off()

    def client_left(self, reason: str, *, on_purpose: bool = False) -> None:
        def end() -> None:
            if self.current:
                clients = self._engine.broker.clients_of(self._proxy.channel)
                if on_purpose:
                    clients.disconnect([self._proxy], reason)
                else:
                    clients.reclaim([self._proxy], reason, dead=True)

        self._engine.run_exclusive(end)
        if self.current:  # it has prepared work
            self._back_off()

    def _back_off(self) -> None:
        self._setbacks, self._reconnects = self._setbacks + 1, 0
        self.rest(self._proxy.channel.limits.retry_wait(self._setbacks))

    def rest(self, seconds: float) -> None:
        """Sleep until the time is up or something about the proxy changes."""
        seconds = min(seconds, STOPPING_SECONDS) if self._engine.runtime.stopping else seconds
        if self.resume:
            self.detach()
            self._engine.run(self._rest_timer.start_in, seconds)
            self.waits = True
        elif self.current:
            with suppress(Empty):
                self.changed.get(timeout=seconds)


class _Part:
    def __init__(self, engine: Engine, proxy: Proxy, dispatcher: Dispatcher) -> None:
        self._engine = engine
        self._proxy = proxy
        self._dispatcher = dispatcher


class Outbox(_Part):
    """The events on their way to a push consumer. Each `next` or `settle` deals with the last ones."""

    taken: Sequence[Delivery] = ()

    def __init__(self, engine: Engine, proxy: Proxy, dispatcher: Dispatcher) -> None:
        super().__init__(engine, proxy, dispatcher)
        assert proxy.consumer
        self._consumer = proxy.consumer
        self._pause = Pause()

    @property
    def run_length(self) -> int:
        """A consumer that competes takes only what it is about to work on."""
        return (
            1
            if self._proxy.channel.record.ptp or len(self._consumer.subscription.present) > 1
            else RUN_LENGTH
        )

    def next(self, run_length: int, seconds: float = IDLE_SECONDS) -> list[bytes]:
        """Ack the last events, and take the next. None come if the proxy changes meanwhile.

        A `run_length` of 0 asks for a batch, as the proxy's QoS sets it.
        """
        engine, dispatcher = self._engine, self._dispatcher
        delivered, self.taken = self.taken, ()
        pause = engine.run(self._ack, delivered, run_length) if delivered else 0
        if dispatcher.resume and delivered and self._consumer.queue.has_ready:
            return []  # so that others get the thread
        if pause and not dispatcher.resume:
            engine.platform.sleep(pause)
        taken = engine.run(self._take, run_length, seconds)
        if taken is None:
            dispatcher.rest(seconds)
        self.taken = taken or ()
        try:
            return self._proxy.channel.payloads(self.taken)
        except Exception:
            self.settle(0)
            raise

    def _ack(self, delivered: Sequence[Delivery], run_length: int) -> float:
        """Returns the seconds to pause for."""
        channel, queue = self._proxy.channel, self._consumer.queue
        self._dispatcher.note_answer()
        commit = Commit(self._consumer.ack(delivered))
        if len(queue.in_flight) > MAX_UNWRITTEN:
            commit.retried = True
            self._engine.commit(commit)
        else:
            channel.runtime.defer(commit)
        wanted = run_length or self._dispatcher.batch_size
        discards = channel.discard_above or channel.current_router().has_bounds
        may_pause = queue.waiting < wanted and channel.room.max_queued >= ROOMY and not discards
        return self._pause.steps * STREAMING_SECONDS if may_pause else 0

    def _take(self, run_length: int, seconds: float) -> list[Delivery] | None:
        """None if it may not work. It must not then wait for events, and use up others' wake-ups."""
        proxy, dispatcher = self._proxy, self._dispatcher
        dispatcher.forget_changes()
        if not dispatcher.current or proxy.record.suspended:
            return None
        if proxy.presence.doubted:
            return []
        waiting, wanted = self._consumer.queue.waiting, run_length or dispatcher.batch_size
        pacing = 0 if run_length or wanted == 1 else dispatcher.qos("PacingInterval") / TICKS_PER_SECOND
        try:
            if dispatcher.resume:
                taken = self._take_or_listen(dispatcher.resume, wanted, pacing)
            else:
                taken = self._engine.receive(self._consumer, self._look, wanted, seconds, pacing=pacing)
        except Disconnected:
            return []
        except Refused as refusal:
            if refusal.cause in (Cause.CANCELLED, *HALTS):
                return None if refusal.cause in HALTS else []
            raise
        now = self._engine.now()
        newest_age = self._engine.platform.wall() - taken[-1].accepted_at if taken else NEVER
        self._pause.adjust(waiting, newest_age, len(proxy.channel.queues))
        self._pause.try_it(now, now - dispatcher.called_at)
        dispatcher.called_at = now
        return taken

    def _look(self, max_events: int, peek: bool) -> list[Delivery]:
        consumer = self._consumer
        searching = consumer.selector and consumer.behind  # a filter looks at a page at a time
        consumer.queue.look_at_log()
        if consumer.may_be_blocked and not searching:
            self._engine.flush()  # its last acks may be what the next events wait for
            self._engine.check_lease()
            if not self._dispatcher.changed.empty():  # it may have been suspended meanwhile
                raise Refused(Cause.CANCELLED)
        return consumer.take(max_events, peek)

    def _take_or_listen(self, resume: Call, wanted: int, pacing: float) -> list[Delivery]:
        """It keeps its thread only while a paced batch fills."""
        consumer = self._consumer
        seconds = pacing if consumer.queue.has_ready else 0
        taken = self._engine.receive(consumer, self._look, wanted, seconds, pacing=seconds)
        consumer.leave(resume)  # which wakes the next consumer, if events are left
        if not taken:
            consumer.call = resume
            consumer.listen(resume, watching=False)
            self._dispatcher.waits = not consumer.behind
        return taken

    def settle(self, delivered: int, failed: int = 0, failure: Failure | None = None) -> None:
        """So many of the last events have arrived, and the next so many have not. The rest were not tried."""
        taken, self.taken = self.taken, ()
        with self._engine.lock:
            if delivered or failure:
                self._dispatcher.note_answer()
            if delivered:
                self._engine.runtime.defer(Commit(self._consumer.ack(taken[:delivered])))
            self._consumer.requeue(taken[delivered : delivered + failed], failure)
            self._consumer.requeue(taken[delivered + failed :])
        if failure:
            log.warning("delivery_failed", **self._dispatcher.where, reason=failure.reason)

    def confirm(self, delivered: int) -> None:
        """So many of the last events have arrived. The others stay taken."""
        self.taken, rest = self.taken[:delivered], self.taken[delivered:]
        self.settle(delivered)
        self.taken = rest


class Inbox(_Part):
    """The events that come from a pull supplier."""

    def has_room(self) -> bool:
        """Whether the channel would take an event now. A pull supplier is asked only then."""
        engine, channel, probe = self._engine, self._proxy.channel, [PendingEvent(b"")]
        with engine.lock, suppress(Refused):
            self._dispatcher.forget_changes()
            if self._dispatcher.current and not (engine.runtime.stopping or self._proxy.record.suspended):
                engine.check_lease()
                engine.make_room(channel, probe)
                channel.admit(probe)
                channel.room.release(probe)
                return True
        return False

    def accept(self, events: Sequence[PendingEvent]) -> None:
        """Store what it has handed over, even if the room or the supplier has gone since."""
        channel = self._proxy.channel
        with self._engine.lock:
            for event in events:
                if len(event.payload) > channel.limits.edsize:
                    event.rejection = Cause.EVENT_TOO_LARGE.meaning
            if not channel.removed:
                self._engine.route(channel, events, self._proxy.record.key)
                channel.room.reserve(events)
                self._engine.commit(Commit(Change(channel.id, events)))


class Link(_Part):
    """Two of our own proxies connected to each other. Events cross in one commit, not by a call."""

    _run_length = RUN_LENGTH

    def carry(self, to_event: Callable[[bytes], PendingEvent]) -> None:
        """Wait for some events, and move them."""
        if self._proxy.record.role == "consumer":
            self._carry(self._dispatcher.outbox, None, to_event)
        elif (far := self._far_end()).consumer and not self._proxy.record.suspended:
            self._carry(Dispatcher(self._engine, far).outbox, self._proxy, to_event)
        else:
            self._dispatcher.rest(LINK_POLL_SECONDS)

    def _far_end(self) -> Proxy:
        with self._engine.lock:
            self._dispatcher.forget_changes()
            return find_proxy(self._engine, None, self._proxy.record.link)

    def _carry(self, source: Outbox, target: Proxy | None, to_event: Callable[[bytes], PendingEvent]) -> None:
        """Without a target, to the far end, which is looked up late: it may go dormant during the wait."""
        if not (payloads := source.next(self._run_length, LINK_POLL_SECONDS)):
            return
        try:
            target = target or self._far_end()
            self._check_maker(source._proxy, target)
            events = list(map(to_event, payloads))
        except Exception:
            source.settle(0)
            raise
        if not self._dispatcher.current or self._proxy.record.suspended:
            source.settle(0)
            return
        taken, source.taken = source.taken, ()
        try:
            self._engine.run(self._forward, source._consumer, taken, target, events)
        except Refused:
            self._run_length = 1  # the target may have room for some, and never for all
            if len(taken) == 1:
                raise
        else:
            self._run_length = min(self._run_length * 2, RUN_LENGTH)
            self._dispatcher.answered()

    def _check_maker(self, source: Proxy, target: Proxy) -> None:
        """A link consumes and supplies in the name of the client that connected it."""
        maker = self._proxy.record.address
        self._engine.callers.admit(maker, self._engine.broker.allowed)
        for listed in (source.channel.limits.conallow, target.channel.limits.supallow):
            if listed and not is_among(maker, listed):
                raise not_allowed(maker)

    def _forward(
        self, consumer: Consumer, taken: Sequence[Delivery], target: Proxy, events: list[PendingEvent]
    ) -> None:
        """They are no longer in flight, even if this raises."""
        channel = target.channel
        for event, delivery in zip(events, taken, strict=True):
            event.order_key = delivery.order_key
        try:
            if not target.record.connected_at:
                raise Refused(Cause.CHANNEL_BLOCKED, "the link's far end is not connected yet")
            self._engine.route(channel, events, target.record.key)
            channel.admit(events, credit=Credit(consumer.channel.room, taken))
        except Exception as error:
            too_large = isinstance(error, Refused) and error.cause is Cause.EVENT_TOO_LARGE
            failure = Failure(Cause.EVENT_TOO_LARGE.meaning, splits=True, certain=True)
            consumer.requeue(taken, failure if too_large else None)
            if too_large:
                return
            raise
        self._engine.commit(Commit(consumer.ack(taken), Change(channel.id, events)))
