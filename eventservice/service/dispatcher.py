"""The service's side of a client that it calls: a push consumer, a pull supplier, or a link."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.channel import Credit
from eventservice.core.commit import Commit
from eventservice.core.consumer import Call, Consumer
from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.notification.qos import DEFAULT_BATCH
from eventservice.core.proxy import CLOSED, Proxy
from eventservice.core.routing import TICKS_PER_SECOND
from eventservice.core.timers import NEVER, Timer
from eventservice.errors import Cause, Disconnected, Refused
from eventservice.service.api import Service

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

    def adjust(self, waiting: int, newest_age: float, subscribers: int) -> None:
        """By how many events the last pause has collected, and whether they were still coming at its end."""
        if waiting <= max(self.steps, 1):
            self.steps = 0
            return
        longest = min(subscribers // 2, MAX_PAUSE_STEPS) if newest_age < STREAMING_SECONDS else 1
        self.steps = max(min(self.steps + 1, longest), 1)
        self._next_trial = 0.0  # one stall of the disk must not end the pauses for long

    def try_it(self, now: float) -> None:
        """A consumer that keeps up with a stream never finds events waiting, so only a trial can tell."""
        if not self.steps and now > self._next_trial:
            self.steps, self._next_trial = 1, now + TRIAL_SECONDS


class Dispatcher:
    """For one connection of a proxy, and one thread at a time. Connecting again makes a new one."""

    def __init__(self, service: Service, proxy: Proxy) -> None:
        self._service = service
        self._runtime = proxy.channel.runtime
        self.proxy = proxy
        self.record = proxy.record
        self.changed = service.platform.signal()  # not empty once anything about the proxy has changed
        self._pause = Pause()
        self._setbacks = 0
        self._taken_at = NEVER  # when it took the events that it is pushing
        self._reconnects = 0
        self._resume: Call | None = None
        self.waits = False  # something will resume it

    def attach(self, resume: Callable[[], None] | None = None) -> None:
        """With `resume` it has no thread of its own. It then never waits, but returns and is resumed."""
        self.proxy.on_change = self._on_change
        if resume:
            self._resume, self._rest_timer = Call(resume, ""), Timer(self._runtime.timers, resume)

    def _on_change(self) -> None:
        if self.changed.empty():
            self.changed.put(None)
        if self._resume:
            self._resume.wake()

    def detach(self) -> None:
        def detach() -> None:
            if self._resume:
                self._rest_timer.stop()
                self._consumer.leave(self._resume)

        self._service.run(detach)

    @property
    def current(self) -> bool:
        return self.proxy.state is not CLOSED and self.proxy.record.connected_at == self.record.connected_at

    @property
    def batch_size(self) -> int:
        return self.proxy.qos.get("MaximumBatchSize", DEFAULT_BATCH)

    @property
    def _consumer(self) -> Consumer:
        assert self.proxy.consumer
        return self.proxy.consumer

    def _forget_changes(self) -> None:
        """Call with the lock held, before looking at the proxy."""
        while not self.changed.empty():
            self.changed.get()

    # ---- Events out ----

    def next(
        self, delivered: Sequence[Delivery], run_length: int, seconds: float = IDLE_SECONDS
    ) -> list[Delivery]:
        """Ack what was delivered, and take the next events. None come if the proxy changes meanwhile.

        A `run_length` of 0 asks for a batch, as the proxy's QoS sets it.
        """
        pause = self._service.run(self._ack, delivered, run_length) if delivered else 0
        if self._resume and delivered and self._consumer.queue.has_ready:
            return []  # so that others get the thread
        if pause and not self._resume:
            self._service.platform.sleep(pause)
        taken = self._service.run(self._take, run_length, seconds)
        if taken is None:
            self.rest(seconds)
        return taken or []

    def _ack(self, delivered: Sequence[Delivery], run_length: int) -> float:
        """Returns the seconds to pause for."""
        channel, queue = self.proxy.channel, self._consumer.queue
        self._answered()
        commit = self._consumer.ack(delivered)
        if len(queue.in_flight) > MAX_UNWRITTEN:
            commit.retried = True
            self._service.commit(commit)
        else:
            self._runtime.defer(commit)
        wanted = run_length or self.batch_size
        discards = channel.discard_above or (channel.router or channel.make_router()).has_bounds
        may_pause = queue.waiting < wanted and channel.max_queued >= ROOMY and not discards
        return self._pause.steps * STREAMING_SECONDS if may_pause else 0

    def _take(self, run_length: int, seconds: float) -> list[Delivery] | None:
        """None if it may not work. It must not then wait for events, and use up others' wake-ups."""
        proxy, consumer = self.proxy, self._consumer
        self._forget_changes()
        waiting = consumer.queue.waiting
        if not self.current or proxy.record.suspended:
            return None
        wanted = run_length or self.batch_size
        pacing = 0 if run_length or wanted == 1 else proxy.qos.get("PacingInterval", 0) / TICKS_PER_SECOND
        try:
            if self._resume:
                taken = self._take_or_listen(self._resume, wanted, pacing)
            else:
                taken = self._service.receive(consumer, self._look, wanted, seconds, pacing=pacing)
            now = self._runtime.now()
            newest_age = self._runtime.wall() - taken[-1].accepted_at if taken else NEVER
            self._pause.adjust(waiting, newest_age, len(proxy.channel.queues))
            if 0 <= now - self._taken_at < STREAMING_SECONDS / 2:
                self._pause.try_it(now)
            self._taken_at = now
            return taken
        except Disconnected:
            return []
        except Refused as refusal:
            if refusal.cause is Cause.CANCELLED:
                return []
            if refusal.cause in HALTS:
                return None
            raise

    def _look(self, max_events: int, peek: bool) -> list[Delivery]:
        consumer = self._consumer
        searching = consumer.selector and consumer.behind  # a filter looks at a page at a time
        if consumer.may_be_blocked and not searching:
            self._service.flush()  # its last acks may be what the next events wait for
            self._service.check_lease()
            if not self.changed.empty():  # it may have been suspended meanwhile
                raise Refused(Cause.CANCELLED)
        return consumer.take(max_events, peek)

    def _take_or_listen(self, resume: Call, wanted: int, pacing: float) -> list[Delivery]:
        """It keeps its thread only while a paced batch fills."""
        consumer = self._consumer
        seconds = pacing if consumer.queue.has_ready else 0
        taken = self._service.receive(consumer, self._look, wanted, seconds, pacing=seconds)
        consumer.leave(resume)  # which wakes the next consumer, if events are left
        if not taken:
            consumer.call = resume
            consumer.listen(resume, watching=False)
            self.waits = not consumer.behind
        return taken

    def settle(
        self,
        delivered: Sequence[Delivery],
        untried: Sequence[Delivery],
        failed: Sequence[Delivery] = (),
        failure: Failure | None = None,
    ) -> None:
        def settle() -> None:
            if delivered or failure:
                self._answered()
            if delivered:
                self._runtime.defer(self._consumer.ack(delivered))
            self._consumer.requeue(failed, failure)
            self._consumer.requeue(untried)

        self._service.run(settle)
        if failure:
            log.warning(
                "delivery_failed",
                channel=self.proxy.channel.path,
                client=self.proxy.label,
                reason=failure.reason,
            )

    # ---- Events in ----

    def has_room(self) -> bool:
        """Whether the channel would take an event now. A pull supplier is asked only then."""

        def try_it() -> bool:
            self._forget_changes()
            if not self.current or self._runtime.stopping or self.proxy.record.suspended:
                return False
            self._service.check_lease()
            self.proxy.channel.admit(probe := [PendingEvent(b"")])
            self.proxy.channel.release(probe)
            return True

        try:
            return self._service.run(try_it)
        except Refused:
            return False

    def accept(self, events: Sequence[PendingEvent]) -> None:
        """Store what a pull supplier has handed over, even if the room or the supplier has gone since."""

        def store() -> None:
            self._service.route(channel, events, self.record.key)
            for event in events:
                if len(event.payload) > channel.limits.edsize:
                    event.rejection = Cause.EVENT_TOO_LARGE.meaning
            channel.reserve(events)
            self._service.commit(Commit({channel.id: events}))

        channel = self.proxy.channel
        self._service.run(store)

    # ---- Links ----

    def far_end(self) -> Proxy:
        """The other proxy of a link."""

        def find() -> Proxy:
            self._forget_changes()
            return self._service.find_proxy(self.record.link, calling=False)

        return self._service.run(find)

    def forward(self, deliveries: Sequence[Delivery], target: Proxy, events: Sequence[PendingEvent]) -> None:
        """Move deliveries over a link in one commit. They are no longer in flight, even if this raises."""

        def move() -> None:
            consumer, channel = self._consumer, target.channel
            for event, delivery in zip(events, deliveries, strict=True):
                event.order_key = delivery.order_key
            try:
                if not target.record.connected_at:
                    raise Refused(Cause.CHANNEL_BLOCKED, "the link's far end is not connected yet")
                self._service.route(channel, events, target.record.key)
                channel.admit(events, credit=Credit(consumer.channel, deliveries))
            except Exception as error:
                too_large = isinstance(error, Refused) and error.cause is Cause.EVENT_TOO_LARGE
                failure = Failure(Cause.EVENT_TOO_LARGE.meaning, splits=True, certain=True)
                consumer.requeue(deliveries, failure if too_large else None)
                if too_large:
                    return
                raise
            commit = consumer.ack(deliveries)
            commit.publishes[channel.id] = events
            self._service.commit(commit)

        self._service.run(move)

    # ---- How the client is doing ----

    def answered(self) -> None:
        self._service.run(self._answered)

    def _answered(self) -> None:
        self._setbacks, self._reconnects = 0, 0
        self.proxy.answered(self._taken_at)

    def may_reconnect(self) -> bool:
        """Whether to call again at once. Each connection that the client closed as idle fails one call."""
        self._reconnects += 1
        return self._reconnects <= MAX_RECONNECTS

    def pushed_back(self, reason: str) -> None:
        """The client is there, but it or the service cannot go on. Waits before the next try."""
        proxy = self.proxy
        if self.current:
            if proxy.link_state or not self._setbacks:
                log.warning("pushed_back", channel=proxy.channel.path, client=proxy.label, reason=reason)
            self._service.run(proxy.answered, self._taken_at)
            self._back_off()

    def missed(self, link_state: str, reason: str) -> None:
        """The client could not be reached. Waits before the next try."""
        self._service.run(
            lambda: self.proxy.missed(link_state, reason, self._runtime.now()) if self.current else None
        )
        self._back_off()

    def client_left(self, reason: str, *, on_purpose: bool = False) -> None:
        end = self._service.disconnect if on_purpose else self._service.reclaim
        self._service.run_exclusive(lambda: end(self.proxy, reason) if self.current else None)

    def _back_off(self) -> None:
        self._setbacks, self._reconnects = self._setbacks + 1, 0
        self.rest(self.proxy.channel.limits.retry_wait(self._setbacks))

    def rest(self, seconds: float) -> None:
        """Sleep until the time is up or something about the proxy changes."""
        seconds = min(seconds, STOPPING_SECONDS) if self._runtime.stopping else seconds
        if self._resume:
            self.detach()
            self._service.run(self._rest_timer.start_in, seconds)
            self.waits = True
        elif self.current:
            with suppress(Empty):
                self.changed.get(timeout=seconds)
