"""Calling push consumers and pull suppliers, and moving events over links. Each has a thread of its own."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from typing import Any

from omniORB import CORBA

from eventservice import log, wire
from eventservice.corba import callbacks
from eventservice.corba.events import CODECS, stored_event
from eventservice.corba.kinds import kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.replies import MIN_MESSAGE_LIMIT
from eventservice.corba.supplier_calls import SupplierCall
from eventservice.core.backoff import Failure
from eventservice.core.clients import CONNECTION_FAILED
from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.proxy import CLOSED, SUSPENDED, UNREACHABLE, Proxy
from eventservice.core.settings import Limits
from eventservice.errors import Cause, Refused, cause_of
from eventservice.orb.operations import invoker_of
from eventservice.service.callers import is_among, refusal
from eventservice.service.dispatcher import Dispatcher

import CosEventComm

RUN_LENGTH = 64  # events taken at once for a consumer that has its queue to itself
RUN_SECONDS = 0.05  # after which the rest of a run goes back, so that a slow consumer gets nothing stale
# Without PullRetryPeriod_ms, the wait after an empty answer doubles from the first to the last.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 1.0
ROOM_POLL_SECONDS = 0.1
LINK_POLL_SECONDS = 1  # a pulling link waits on its far end, where it hears nothing of its own proxy

ABOUT_THE_CLIENT = (
    CORBA.COMM_FAILURE,
    CORBA.IMP_LIMIT,
    CORBA.NO_RESOURCES,
    CORBA.OBJECT_NOT_EXIST,
    CORBA.TIMEOUT,
    CORBA.TRANSIENT,
    CosEventComm.Disconnected,
)
# What another event service says of one event, where waiting would not help.
ABOUT_THE_EVENT = (
    Cause.EVENT_TOO_LARGE,
    Cause.EVENT_TOO_DEEP,
    Cause.UNSUPPORTED_PAYLOAD,
    Cause.UNSUPPORTED_QOS,
)


class CorbaDispatcher(Dispatcher):
    def __init__(self, objects: Objects, proxy: Proxy) -> None:
        super().__init__(objects.service, proxy)
        self.objects = objects
        self.kind = kind_of(self.record)
        self.codec = CODECS[self.kind.form]
        self._client: Reference = None
        self._checked_under: Limits | None = None

    def run(self) -> None:
        """Work until the proxy closes or its client connects again."""
        self.attach()
        while self.current:
            self.step()

    def step(self) -> None:
        if not self.record.link:
            self.objects.may_call.wait()  # before it takes events
        try:
            self.work()
        except Refused as refused:
            if refused.cause is Cause.NOT_ALLOWED:
                self.missed(UNREACHABLE, str(refused))
            else:
                self.pushed_back(str(refused))
        except Exception:
            if self.proxy.state is not CLOSED:  # otherwise its channel's rows may have been cleared
                log.error("internal_error", trace=traceback.format_exc())
                self.pushed_back("internal error")

    def work(self) -> None:
        raise NotImplementedError

    def client(self) -> Reference:
        """Its address is checked again after each change of settings."""
        if not self.objects.may_call.is_set():
            self.objects.may_call.wait()
        limits = self.proxy.channel.limits
        if self._checked_under is not limits:
            self._client = callbacks.client_of(self.objects, self.proxy.channel, self.record, limits.calltime)
            self._checked_under = limits
        return self._client

    def answers(self) -> bool:
        return not callbacks.why_absent(self.objects, self.proxy.channel, self.record)

    def client_failed(self, error: Exception) -> None:
        """Act on an error that says something about the client, rather than about an event."""
        reason = callbacks.describe(error)
        vanished = isinstance(error, CORBA.OBJECT_NOT_EXIST)
        if isinstance(error, CosEventComm.Disconnected) or (vanished and not self.proxy.durable):
            self.client_left(f"it raised {reason}", on_purpose=not vanished)
        elif vanished:
            self.missed(SUSPENDED, reason)
        elif callbacks.connection_failed(error) and self.proxy.ends_with_connection and not self.answers():
            self.client_left(CONNECTION_FAILED)
        elif callbacks.unreachable(error):
            self.missed(UNREACHABLE, reason)
        else:
            self.pushed_back(reason)


class Pusher(CorbaDispatcher):
    def work(self) -> None:
        # On Point-To-Point another consumer could use what this one is not yet working on.
        run_length = 0 if self.kind.form == "sequence" else 1 if self.proxy.shares_queue else RUN_LENGTH
        descriptor = wire.operation_of(self.kind.client_interface, self.kind.transfer)
        taken: Sequence[Delivery] = ()
        while taken := self.next(taken, run_length):
            if not self._deliver(descriptor, taken, 1 if run_length else len(taken)):
                return

    def _deliver(self, descriptor: Any, taken: Sequence[Delivery], step: int) -> bool:
        """Push them, `step` at a call. Unless all arrive, this settles them itself and returns False."""
        operation, argument, done = self.kind.transfer, self.codec.argument, 0
        try:
            payloads = self.proxy.channel.payloads(taken)
            invoke = invoker_of(self.client())
            until = time.monotonic() + RUN_SECONDS
            while True:
                invoke(operation, descriptor, (argument(payloads[done : done + step]),))
                done += step
                if done == len(taken):
                    return True
                if not self.changed.empty() or time.monotonic() > until:
                    break
        except CORBA.Exception as error:
            self._push_failed(error, taken[:done], taken[done : done + step], taken[done + step :])
            return False
        except Exception:
            self.settle(taken[:done], taken[done:])
            raise
        self.settle(taken[:done], taken[done:])
        return False

    def _push_failed(
        self,
        error: Exception,
        delivered: Sequence[Delivery],
        failed: Sequence[Delivery],
        untried: Sequence[Delivery],
    ) -> None:
        self.settle(delivered, ())
        cause = cause_of(error.minor) if isinstance(error, CORBA.SystemException) else None
        if cause in ABOUT_THE_EVENT or not (cause or isinstance(error, ABOUT_THE_CLIENT)):
            certain = bool(cause) or isinstance(error, CORBA.DATA_CONVERSION)
            failure = Failure(f"push raised {callbacks.describe(error)}", splits=True, certain=certain)
            self.settle((), untried, failed, failure)
        elif callbacks.connection_failed(error) and self.may_reconnect():
            self.settle((), [*failed, *untried])
        elif self._was_too_large(error, failed):
            reason = "the consumer cut the connection; its message size limit may be too low"
            self.settle((), untried, failed, Failure(reason, splits=True))
        else:
            self.settle((), [*failed, *untried])
            self.client_failed(error)

    def _was_too_large(self, error: Exception, failed: Sequence[Delivery]) -> bool:
        """An ORB refuses a message beyond its limit by closing the connection, and then answers again."""
        size = sum(delivery.size for delivery in failed)
        return callbacks.connection_failed(error) and size > MIN_MESSAGE_LIMIT and self.answers()


class Poller(CorbaDispatcher):
    """Asks with try_pull: an event handed to a blocked pull that has timed out would be lost."""

    def __init__(self, objects: Objects, proxy: Proxy) -> None:
        super().__init__(objects, proxy)
        self._pull, self._try_pull = (
            SupplierCall(self.kind.client_interface, name, self._lost, batches=self.kind.form == "sequence")
            for name in (self.kind.transfer, f"try_{self.kind.transfer}")
        )
        self._only_blocks = False  # the supplier has no try_pull
        self._interval = FIRST_POLL_SECONDS
        self.fetching = threading.Lock()  # held while an event may be neither the supplier's nor stored

    def work(self) -> None:
        try:
            with self.fetching:
                fetched = self.has_room() and self._fetch()
        except CORBA.Exception as error:
            if isinstance(error, CORBA.NO_IMPLEMENT) and not self._only_blocks:
                self._only_blocks = True
            elif not (callbacks.connection_failed(error) and self.may_reconnect()):
                self.client_failed(error)
            return
        if fetched:
            self._interval = FIRST_POLL_SECONDS
        else:
            self._interval = min(self._interval * 2, LAST_POLL_SECONDS)
            self.rest(self.proxy.qos.get("PullRetryPeriod_ms", 0) / 1000 or self._interval)

    def _fetch(self) -> bool:
        if self._only_blocks:
            client = callbacks.client_of(self.objects, self.proxy.channel, self.record, seconds=0)
            events = self._pull.fetch(client, self.batch_size)
        else:
            events = self._try_pull.fetch(self.client(), self.batch_size)
        self.answered()
        if events:
            self._keep(self._decoded(events))
        return bool(events)

    def _keep(self, events: list[PendingEvent]) -> None:
        """The supplier has let go of these, so they wait out a full disk or a lack of consumers."""
        waiting = deque([events])
        while waiting and (events := waiting.popleft()) and not self.proxy.channel.removed:
            try:
                self.accept(events)
            except Refused:
                if len(events) > 1:
                    waiting.extend([event] for event in events)
                else:
                    waiting.appendleft(events)
                    time.sleep(ROOM_POLL_SECONDS)

    def _decoded(self, events: list[Any]) -> list[PendingEvent]:
        """One at a time, so that a bad event does not take the rest of its batch with it."""
        decoded = []
        for event in events:
            try:
                decoded += self.codec.events([event] if self.kind.form == "sequence" else event)
            except CORBA.SystemException as error:
                self._lost(callbacks.describe(error), True)
        return decoded

    def _lost(self, reason: str, is_certain: bool) -> None:
        fields = {"channel": self.proxy.channel.path, "client": self.proxy.label, "reason": reason}
        if not is_certain:
            log.warning("pull_in_doubt", **fields)
            return
        log.error("pulled_event_refused", **fields)
        # This note stands for the event in the ledger and in history, as discarded. Nobody is sent it.
        note = PendingEvent(
            wire.pack_any(wire.from_python(f"an event of a pull supplier was lost: {reason}"))
        )
        note.wanted = False
        self._keep([note])


class Link(CorbaDispatcher):
    """Two of our own proxies connected to each other. Events cross in one commit, not by a call."""

    _run_length = RUN_LENGTH

    def work(self) -> None:
        try:
            if self.kind.role == "consumer":
                self._carry(self, None)
            elif (far := self.far_end()).consumer and not self.proxy.record.suspended:
                self._carry(Dispatcher(self.objects.service, far), self.proxy)
            else:
                self.rest(LINK_POLL_SECONDS)
        except Refused as refused:
            if refused.cause is not Cause.NO_SUCH_OBJECT:
                raise
            self.client_failed(CORBA.OBJECT_NOT_EXIST())

    def _carry(self, source: Dispatcher, target: Proxy | None) -> None:
        """Without a target, to the far end, which is looked up late: it may go dormant during the wait."""
        taken = source.next((), self._run_length, LINK_POLL_SECONDS)
        if not taken:
            return
        try:
            target = target or self.far_end()
            self._check_maker(source.proxy, target)
            events = [stored_event(payload) for payload in source.proxy.channel.payloads(taken)]
        except Exception:
            source.settle((), taken)
            raise
        if not self.current or self.proxy.record.suspended:
            source.settle((), taken)
            return
        try:
            source.forward(taken, target, events)
        except Refused:
            self._run_length = 1  # the target may have room for some, and never for all
            if len(taken) == 1:
                raise
        else:
            self._run_length = min(self._run_length * 2, RUN_LENGTH)
            self.answered()

    def _check_maker(self, source: Proxy, target: Proxy) -> None:
        """A link consumes and supplies in the name of the client that connected it."""
        service, maker = self.objects.service, self.record.address
        service.callers.admit(maker, service.broker.allowed)
        for listed in (source.channel.limits.conallow, target.channel.limits.supallow):
            if listed and not is_among(maker, listed):
                raise refusal(maker)


def dispatcher_for(objects: Objects, proxy: Proxy) -> CorbaDispatcher:
    return (Link if proxy.record.link else Pusher if proxy.record.role == "consumer" else Poller)(
        objects, proxy
    )
