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
from eventservice.corba.supplier_calls import SupplierCall
from eventservice.core.event import PendingEvent
from eventservice.core.limits import Limits
from eventservice.errors import Cause, Refused, cause_of
from eventservice.orb.operations import invoker_of
from eventservice.service.dispatcher import Dispatcher
from eventservice.service.values import CONNECTION_FAILED, SUSPENDED, UNREACHABLE, Failure
from eventservice.wire.limits import may_be_too_large

import CosEventComm

RUN_SECONDS = 0.05  # after which the rest of a run goes back, so that a slow consumer gets nothing stale
# Without PullRetryPeriod_ms, the wait after an empty answer doubles from the first to the last.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 1.0
ROOM_POLL_SECONDS = 0.1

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


class Runner:
    """Works for one connection of a proxy."""

    def __init__(self, objects: Objects, dispatcher: Dispatcher) -> None:
        self.objects = objects
        self.dispatcher = dispatcher
        self.record = dispatcher.record
        self.kind = kind_of(self.record)
        self.codec = CODECS[self.kind.form]
        self._client: Reference = None
        self._checked_under: Limits | None = None

    def run(self) -> None:
        """Work until the proxy closes or its client connects again."""
        self.dispatcher.attach()
        while self.dispatcher.current:
            self.step()

    def step(self) -> None:
        dispatcher = self.dispatcher
        if not self.record.link:
            self.objects.may_call.wait()  # before it takes events
        try:
            if not dispatcher.must_ask():
                self.work()
            elif reason := self.why_absent():
                dispatcher.missed(UNREACHABLE, reason)
            else:
                dispatcher.answered()
        except Refused as refused:
            if refused.cause is Cause.NOT_ALLOWED:
                dispatcher.missed(UNREACHABLE, str(refused))
            else:
                dispatcher.pushed_back(str(refused))
        except Exception:
            if not dispatcher.closed:  # otherwise its channel's rows may have been cleared
                log.error("internal_error", trace=traceback.format_exc())
                dispatcher.pushed_back("internal error")

    def work(self) -> None:
        raise NotImplementedError

    def client(self) -> Reference:
        """Its address is checked again after each change of settings."""
        if not self.objects.may_call.is_set():
            self.objects.may_call.wait()
        channel = self.dispatcher.channel
        if self._checked_under is not channel.limits:
            self._client = callbacks.client_of(self.objects, channel, self.record, channel.limits.calltime)
            self._checked_under = channel.limits
        return self._client

    def why_absent(self) -> str:
        return callbacks.why_absent(self.objects, self.dispatcher.channel, self.record)

    def client_failed(self, error: Exception) -> None:
        """Act on an error that says something about the client, rather than about an event."""
        dispatcher, reason = self.dispatcher, callbacks.describe(error)
        vanished = isinstance(error, CORBA.OBJECT_NOT_EXIST)
        if isinstance(error, CosEventComm.Disconnected) or (vanished and not dispatcher.durable):
            dispatcher.client_left(f"it raised {reason}", on_purpose=not vanished)
        elif vanished:
            dispatcher.missed(SUSPENDED, reason)
        elif callbacks.connection_failed(error) and dispatcher.ends_with_connection and self.why_absent():
            dispatcher.client_left(CONNECTION_FAILED)
        elif callbacks.unreachable(error):
            dispatcher.missed(UNREACHABLE, reason)
        else:
            dispatcher.pushed_back(reason)


class Pusher(Runner):
    def work(self) -> None:
        outbox, in_batches = self.dispatcher.outbox, self.kind.form == "sequence"
        descriptor = wire.operation_of(self.kind.client_interface, self.kind.transfer)
        while payloads := outbox.next(0 if in_batches else outbox.run_length):
            if not self._deliver(descriptor, payloads, len(payloads) if in_batches else 1):
                return

    def _deliver(self, descriptor: Any, payloads: Sequence[bytes], step: int) -> bool:
        """Push them, `step` at a call. Unless all arrive, this settles them itself and returns False."""
        operation, argument, done = self.kind.transfer, self.codec.argument, 0
        outbox, changed = self.dispatcher.outbox, self.dispatcher.changed
        try:
            invoke = invoker_of(self.client())
            until = time.monotonic() + RUN_SECONDS
            while True:
                invoke(operation, descriptor, (argument(payloads[done : done + step]),))
                done += step
                if done == len(payloads):
                    return True
                if not changed.empty() or time.monotonic() > until:
                    break
        except CORBA.Exception as error:
            outbox.confirm(done)
            self._push_failed(error, payloads[done : done + step])
            return False
        except Exception:
            outbox.settle(done)
            raise
        outbox.settle(done)
        return False

    def _push_failed(self, error: Exception, failed: Sequence[bytes]) -> None:
        outbox = self.dispatcher.outbox
        cause = cause_of(error.minor) if isinstance(error, CORBA.SystemException) else None
        if cause in ABOUT_THE_EVENT or not (cause or isinstance(error, ABOUT_THE_CLIENT)):
            certain = bool(cause) or isinstance(error, CORBA.DATA_CONVERSION)
            failure = Failure(f"push raised {callbacks.describe(error)}", splits=True, certain=certain)
            outbox.settle(0, len(failed), failure)
        elif callbacks.connection_failed(error) and self.dispatcher.may_reconnect():
            outbox.settle(0)
        elif callbacks.connection_failed(error) and may_be_too_large(failed) and not self.why_absent():
            reason = "the consumer cut the connection; its message size limit may be too low"
            outbox.settle(0, len(failed), Failure(reason, splits=True))
        else:
            outbox.settle(0)
            self.client_failed(error)


class Poller(Runner):
    """Asks with try_pull: an event handed to a blocked pull that has timed out would be lost."""

    def __init__(self, objects: Objects, dispatcher: Dispatcher) -> None:
        super().__init__(objects, dispatcher)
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
                fetched = self.dispatcher.inbox.has_room() and self._fetch()
        except CORBA.Exception as error:
            if isinstance(error, CORBA.NO_IMPLEMENT) and not self._only_blocks:
                self._only_blocks = True
            elif not (callbacks.connection_failed(error) and self.dispatcher.may_reconnect()):
                self.client_failed(error)
            return
        if fetched:
            self._interval = FIRST_POLL_SECONDS
        else:
            self._interval = min(self._interval * 2, LAST_POLL_SECONDS)
            self.dispatcher.rest(self.dispatcher.qos("PullRetryPeriod_ms") / 1000 or self._interval)

    def _fetch(self) -> bool:
        if self._only_blocks:
            client = callbacks.client_of(self.objects, self.dispatcher.channel, self.record, seconds=0)
            events = self._pull.fetch(client, self.dispatcher.batch_size)
        else:
            events = self._try_pull.fetch(self.client(), self.dispatcher.batch_size)
        self.dispatcher.answered()
        if events:
            self._keep(self._decoded(events))
        return bool(events)

    def _keep(self, events: list[PendingEvent]) -> None:
        """The supplier has let go of these, so they wait out a full disk or a lack of consumers."""
        waiting = deque([events])
        while waiting and (events := waiting.popleft()):
            try:
                self.dispatcher.inbox.accept(events)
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
        fields = self.dispatcher.where | {"reason": reason}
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


class Linker(Runner):
    def work(self) -> None:
        try:
            self.dispatcher.link.carry(stored_event)
        except Refused as refused:
            if refused.cause is not Cause.NO_SUCH_OBJECT:
                raise
            self.client_failed(CORBA.OBJECT_NOT_EXIST())


def runner_for(objects: Objects, key: str) -> Runner | None:
    """None if the proxy has gone, or its client is not called."""
    if not (dispatcher := objects.service.dispatcher(key)):
        return None
    record = dispatcher.record
    return (Linker if record.link else Pusher if record.role == "consumer" else Poller)(objects, dispatcher)
