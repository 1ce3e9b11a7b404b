"""A batch of received events on its way to one commit, and the `tx` through which a handler adds to it."""

import secrets
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from omniORB import CORBA

from eventservice import wire
from eventservice.client import errors
from eventservice.client.databases.participant import Participant
from eventservice.client.events import Event
from eventservice.client.link import Link, refuse_if_forked
from eventservice.client.outgoing import OrderKey, Outgoing, milliseconds, outgoing
from eventservice.client.retry import RetryPolicy, log
from eventservice.client.session import MAX_WAIT, NotCommitted, Received, Sender, Session
from eventservice.errors import Cause, Fenced, NoSuchChannel
from eventservice.stubs import ES

# A checkpoint also has to say how many keys were generated before it, if any were.
_KEYS_MADE = "eventservice.keys_made"

MAX_TARGETS = 10_000  # channels that a worker remembers as good to push to
BURY_SECONDS = 5  # how long a worker that must stop looks for the events that it no longer holds

Handler = Callable[[Event, "Transaction"], object]


class OtherService(Protocol):
    """What `connect` returns."""

    link: Link
    sender: Sender


class HandlerFailed(Exception):
    """Its cause is what the handler raised."""

    def __init__(self, event_id: int, channel: str) -> None:
        super().__init__(f"event {event_id} of {channel}")
        self.event_id = event_id


class Abandoned(BaseException):
    """Unwinds a handler whose event is no longer held. `except Exception` must not stop it."""


class StopWorker(BaseException):
    """From a handler: commit the events before this one, give back the rest uncounted, and return."""


class Batch:
    """The work that a session has not yet committed. It is used again for each batch."""

    def __init__(self, session: Session, participant: Participant, source: Any, size: int) -> None:
        self.session = session
        self.participant = participant
        self.source = source  # ES::ChannelInfo
        self.size = size
        self.confirmed: list[Received] = []
        self.rejected: list[Any] = []  # ES::Rejection
        self.sent: list[Outgoing] = []
        self.sent_elsewhere: list[tuple[OtherService, Outgoing]] = []
        shared = session.options.subscription  # the tab keeps it apart from every session's name
        self._subscription = f"\t{shared}" if shared else session.name or secrets.token_hex(12)
        self.handled: list[int] = []  # ids of the events whose handlers ran in the open transaction
        self._targets: set[tuple[Link, str]] = set()  # that were there, and fit, when last asked

    def handle(self, handler: Handler, events: Sequence[Received]) -> None:
        """Call the handler for each event. Those that end up in neither list go back at the commit."""
        self.confirmed, self.rejected, self.sent, self.sent_elsewhere = [], [], [], []
        waiting = deque(events)
        released: set[int] = set()  # these wait in the service for an earlier event of their order key
        while waiting:
            received = waiting.popleft()
            if received.id in released:
                continue
            self.participant.begin()
            self.handled.append(received.id)
            tx = Transaction(self, received)
            try:
                tx._run(handler)
            except StopWorker:
                self.session.retry.request_stop()
                waiting.clear()
            else:
                if tx._outcome is None:
                    self.confirmed.append(received)
                    continue
            self._undo(tx, waiting)
            if isinstance(tx._outcome, str):
                self.rejected.append(ES.Rejection(received.id, tx._outcome))
            elif tx._outcome is not None:
                self.session.remote.call("postpone", received.id, tx._outcome)
                released |= _later_of_its_key(received, events)
                self.rejected = [each for each in self.rejected if each.id not in released]

    def _undo(self, tx: "Transaction", waiting: deque[Received]) -> None:
        """Drop what the handler did for one event."""
        del self.sent[tx._starts[0] :], self.sent_elsewhere[tx._starts[1] :]
        if not self.participant.has_databases:
            return
        # Its rows cannot be told from those of the events before it, so these are handled again.
        self.participant.rollback()
        self.handled = []
        if self.confirmed:
            # Commit them before another event undoes them. On MultiCast, though, what is
            # given back would have to wait behind an event that was put off.
            if self.source.point_to_point or isinstance(tx._outcome, str):
                waiting.clear()
            waiting.extendleft(reversed(self.confirmed))
            self.confirmed, self.sent, self.sent_elsewhere = [], [], []
            self.keep_alive()

    def commit(self, max_events: int = 0, wait: float = 0, checkpoint: Sequence[Any] = ()) -> list[Received]:
        """Commit in the service and the databases, and return the next events."""
        work = self.session.work(self.sent)
        work.confirmed = [received.id for received in self.confirmed]
        work.rejected, work.checkpoint = self.rejected, checkpoint
        self.participant.prepare(work)
        if self.sent_elsewhere:
            self._send_elsewhere()
        self.sent, self.sent_elsewhere = [], []
        received = self.participant.commit(work, max_events, wait)
        self.handled = []
        self.participant.check_escape()  # only now, so that these rows at least are not written twice
        return received

    def bury(self, ids: Sequence[int], reason: str) -> set[int]:
        """After a rollback, make these events dead letters. Returns those that could not be found."""
        left, held = set(ids), set(ids)
        deadline = time.monotonic() + BURY_SECONDS
        while left and time.monotonic() < deadline:
            self.confirmed, self.sent, self.sent_elsewhere = [], [], []
            self.rejected = [ES.Rejection(each, errors.as_reason(reason)) for each in held]
            with suppress(NotCommitted, CORBA.SystemException, Fenced):
                self.commit()
                left -= held
            held = set()
            with suppress(CORBA.SystemException, Fenced, NoSuchChannel):
                if left:  # a timeout, a restart or a refused commit has put them back in the queue
                    held = left & {each.id for each in self.session.receive(self.size, MAX_WAIT)}
            time.sleep(MAX_WAIT / 10 if left else 0)
        return left

    def checkpoint(self, checkpoint: Any) -> None:
        if failure := self.participant.take_back(None, checkpoint=True):
            raise failure
        self.commit(checkpoint=[checkpoint])
        self.handled = [checkpoint.id]
        if self.session.reply_lost:  # the event is back in the queue, and will come with this checkpoint
            raise errors.refusal(Cause.ROLLED_BACK)
        self.participant.begin()

    def keep_alive(self) -> None:
        self.session.remote.call("keep_alive")

    def check_target(self, link: Link, channel: str) -> None:
        """Asks once for each channel. At the commit, it would be too late to tell whose push is at fault."""
        if (link, channel) not in self._targets:
            if not link.service.call("describe", channel).persistent and self.source.persistent:
                raise errors.refusal(Cause.VOLATILE_TARGET)
            if len(self._targets) >= MAX_TARGETS:
                self._targets.clear()
            self._targets.add((link, channel))

    def forget_targets(self) -> bool:
        """One may have been removed, or made anew. False if none was known."""
        known, self._targets = self._targets, set()
        return bool(known)

    def key_prefix(self) -> str:
        """Makes event ids unique among all workers that can send to another service."""
        source = self.source
        if not source.persistent:
            raise ValueError(f"{self.session.source} is volatile, so its ids can repeat; give tx.push a key")
        return str(source.id) if source.point_to_point else f"{source.id}/{self._subscription}"

    def _send_elsewhere(self) -> None:
        """Before the commit here, so that a crash can only repeat them, and their keys absorb that."""
        for service in dict.fromkeys(service for service, _ in self.sent_elsewhere):
            events = [event for each, event in self.sent_elsewhere if each is service]
            service.sender.send(events, RetryPolicy(0))


def _later_of_its_key(event: Received, events: Sequence[Received]) -> set[int]:
    if not (key := event.detail.order_key):
        return set()
    ids = [each.id for each in events if each.detail.order_key == key]
    return set(ids[ids.index(event.id) + 1 :])


class Transaction:
    """What a handler does through this commits together with its event."""

    def __init__(self, batch: Batch, received: Received) -> None:
        self._batch = batch
        self._event = event = Event(received.body, received.id, received.failures, received.detail)
        self._starts = len(batch.sent), len(batch.sent_elsewhere)  # where this event's sends begin
        self._outcome: str | int | None = None  # a reason to reject, or milliseconds to put it off
        self._lost: Exception | None = None  # why the event is no longer held
        self._rejected_over: BaseException | None = None  # what the handler was handling then
        self._returned = False
        self._keys_made = self._savepoints = 0
        if received.checkpoint._v is not None:
            saved = event.checkpoint = wire.to_python(received.checkpoint)
            if isinstance(saved, dict) and _KEYS_MADE in saved:
                self._keys_made, event.checkpoint = saved[_KEYS_MADE], saved["state"]

    def push(
        self,
        channel: str,
        data: object,
        key: str | None = None,
        *,
        order_key: OrderKey = None,
        delay: float = 0,
        service: OtherService | None = None,
    ) -> None:
        """Queue an event at commit. With `service`, on a channel of that other service."""
        self._check_open()
        batch = self._batch
        if service is None or service.link is batch.session.link:
            event = outgoing(channel, data, key, batch.session.link.codeset, order_key, delay)
            self._check_target(batch.session.link, channel)
            batch.sent.append(event)
            return
        if key is None:
            key = f"{batch.key_prefix()}/{self._event.id}/{self._keys_made}"
            self._keys_made += 1
        event = outgoing(channel, data, key, service.link.codeset, order_key, delay)
        self._check_target(service.link, channel)
        batch.sent_elsewhere.append((service, event))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """If the block raises, its rows and its pushes are undone."""
        self._check_open()
        batch = self._batch
        starts = len(batch.sent), len(batch.sent_elsewhere)
        self._savepoints += 1
        try:
            with batch.participant.savepoint():
                yield
        except BaseException:
            # Its generated keys stay spent, so that later pushes have the same ones on every try.
            del batch.sent[starts[0] :], batch.sent_elsewhere[starts[1] :]
            raise
        finally:
            self._savepoints -= 1

    @property
    def database(self) -> Any:
        """The first, or only, database's connection. What is done on it commits with the event."""
        return self.databases[0]

    @property
    def databases(self) -> list[Any]:
        if connections := self._batch.participant.handles:
            return connections
        raise ValueError("this worker has no database; pass database= to process()")

    @property
    def stopping(self) -> bool:
        """Whether the worker has been asked to stop, by a signal or by `stop`."""
        return self._batch.session.retry.stopping

    def checkpoint(self, state: object) -> None:
        """Commit the work so far. If the event comes again, it has `state` as its checkpoint."""
        self._check_open()
        if self._batch.size != 1:
            raise ValueError("tx.checkpoint needs batch=1")
        if self._savepoints:
            raise ValueError("tx.checkpoint commits, so it cannot be inside tx.savepoint()")
        if self._outcome is not None:
            raise ValueError("an event that is rejected or put off cannot take a checkpoint")
        saved = {_KEYS_MADE: self._keys_made, "state": state} if self._keys_made else state
        checkpoint = ES.Checkpoint(self._event.id, wire.from_python(saved, self._batch.session.link.codeset))
        self._or_abandon(self._batch.checkpoint, checkpoint)
        self._event.checkpoint = state

    def reject(self, reason: str) -> None:
        """Make the event a dead letter. What the handler sent or wrote for it is dropped."""
        self._check_open()
        self._outcome = errors.as_reason(str(reason))
        self._rejected_over = sys.exception()

    def retry(self, *, after: float) -> None:
        """Offer the event again in `after` seconds, uncounted. What the handler sent or wrote is dropped."""
        self._check_open()
        self._outcome = milliseconds("after", after)

    def keep_alive(self) -> None:
        """Start the transaction's clock (-ltrntime) again."""
        self._check_open()
        self._or_abandon(self._batch.keep_alive)

    def _run(self, handler: Handler) -> None:
        raised = None
        try:
            if (result := handler(self._event, self)) is not None:
                errors.check_finished(result)
        except (Exception, Abandoned) as error:
            raised = error
        finally:
            self._returned = True
        if self._lost:
            raise self._lost
        failure = self._batch.participant.take_back(raised)
        is_excused = isinstance(raised, Abandoned) or (raised and self._batch.participant.is_outage(raised))
        if isinstance(failure, errors.RolledBack) and not is_excused and (raised or self._outcome is None):
            # It went on outside its transaction, so running it again may repeat what it did there.
            self._outcome = f"{failure}, and raised {errors.explain(raised)}" if raised else str(failure)
            log.warning(
                "event %d of %s failed: %s", self._event.id, self._batch.session.source, self._outcome
            )
        elif raised:
            raise HandlerFailed(self._event.id, self._batch.session.source) from raised
        elif failure and self._outcome is None:
            raise failure
        # A handler that rejects on any database error must not make dead letters during an outage.
        if isinstance(self._outcome, str) and self._batch.participant.is_outage(cause := self._rejected_over):
            raise errors.DatabaseAway(errors.one_line(cause) if cause else "the connection was lost")

    def _check_target(self, link: Link, channel: str) -> None:
        try:
            self._batch.check_target(link, channel)
        except CORBA.SystemException as error:
            if not (errors.is_retryable(error) or errors.is_gone(error)):
                raise
            self._lost = error  # the handler must not take an outage for its event's fault
            raise Abandoned from error

    def _check_open(self) -> None:
        refuse_if_forked()
        if self._lost:
            raise Abandoned
        if self._returned:
            raise errors.refusal(Cause.NO_TRANSACTION, "tx can be used only until its handler returns")

    def _or_abandon(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            self._lost = error
            raise Abandoned from error
