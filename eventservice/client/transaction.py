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
from eventservice.client.link import Link, is_forked, refuse_if_forked
from eventservice.client.outgoing import OrderKey, Outgoing, milliseconds, outgoing
from eventservice.client.retry import RetryPolicy, log
from eventservice.client.sender import Sender
from eventservice.client.session import MAX_WAIT, NotCommitted, Received, Session, Work
from eventservice.errors import Cause, Fenced, NoSuchChannel
from eventservice.stubs import ES
from eventservice.wire.packed import StoredEvent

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


class Handlers:
    """How a worker calls its handler."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def call(self, tx: "Transaction") -> None:
        try:
            if (result := self._handler(tx._event, tx)) is not None:
                errors.check_finished(result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if is_forked():  # a handler's child, which must leave its parent's connections alone
                raise
            tx._raised = error
        finally:
            tx._end()
        refuse_if_forked()

    def call_all(self, turns: Iterator["Transaction"], *, may_block: bool) -> None:
        """`may_block` is about the iterator."""
        for tx in turns:
            self.call(tx)


class Batch:
    """The events that a session holds, on their way to one commit. It is used again for each batch."""

    def __init__(
        self, session: Session, participant: Participant, source: Any, size: int, limit: float, wait: float
    ) -> None:
        self.session = session
        self.participant = participant
        self.source = source  # ES::ChannelInfo
        self.size = self.window = size  # the second is how many it may hold just now
        self.wait = wait  # seconds, for the next events
        self._limit = limit
        self.processed = self.dead = 0
        self.extended_at = 0.0  # when the running handler was last given more time
        self._in_database = participant.has_databases
        self._prepared_at = 0.0  # when the databases were last ready to commit
        shared = session.options.subscription  # the tab keeps it apart from every session's name
        self._subscription = f"\t{shared}" if shared else session.name or secrets.token_hex(12)
        self.handled: list[int] = []  # ids of the events whose handlers ran in the databases' transaction
        # The channels that were there, and fit, when last asked; with their -edsize.
        self._targets: dict[tuple[Link, str], int] = {}
        self._has_other_services = False  # among those

    def start(self) -> None:
        """Before the first batch."""

    def close(self) -> None:
        """After the last."""

    def note_conflict(self) -> None:
        """The databases' transaction has met a deadlock, or the like."""

    def spare_others(self) -> bool:
        """For another thread: whether the transaction needs more time, for events whose handlers are done."""
        return False

    def wanted(self, ending: int = 0) -> int:
        """How many it may hold, once `ending` more are processed or dead."""
        left = self._limit - self.processed - self.dead - ending
        if left <= 0 or self.session.retry.stopping:
            return 0
        return self.window if self.window <= left else int(left)

    def run(self, handlers: Handlers, events: Sequence[Received]) -> list[Received]:
        """Handle and commit the events, and return the next. Those that do not end go back at the commit."""
        ended: list[Transaction] = []
        waiting = deque(events)
        released: set[int] = set()  # these wait in the service for an earlier event of their order key
        while waiting:
            received = waiting.popleft()
            if received.id in released:
                continue
            tx = Transaction(self, received)
            if self._in_database:
                self.begin(tx)
            handlers.call(tx)
            if tx._outcome is None and tx._ends_simply(False):
                ended.append(tx)
                continue
            try:
                if tx._outcome is not None:
                    tx._take_back()
                tx._conclude()
            except StopWorker:
                self.session.retry.request_stop()
                waiting.clear()
            if self._in_database:
                ended = self._undo(tx, ended, waiting)
            if isinstance(tx._outcome, str):
                ended.append(tx)
            elif tx._outcome is not None:
                self.postpone(tx)
                released |= _later_of_its_key(received, events)
                ended = [each for each in ended if each._received.id not in released]
        following = self.commit(ended, self.wanted(len(ended)), self.wait)
        if self.window < self.size:
            self.window = min(self.window * 2, self.size)
        return following

    def begin(self, tx: "Transaction") -> None:
        self.participant.begin()
        self.handled.append(tx._received.id)

    def postpone(self, tx: "Transaction") -> None:
        self.session.remote.call("postpone", tx._received.id, tx._outcome)

    def _undo(
        self, tx: "Transaction", ended: list["Transaction"], waiting: deque[Received]
    ) -> list["Transaction"]:
        """Drop one event's rows. Returns the events that have still ended."""
        # They cannot be told from those of the events before it, so these are handled again.
        self.participant.rollback()
        self.handled = []
        if confirmed := [each._received for each in ended if each._outcome is None]:
            # Commit them before another event undoes them. On MultiCast, though, what is
            # given back would have to wait behind an event that was put off.
            if self.source.point_to_point or isinstance(tx._outcome, str):
                waiting.clear()
            waiting.extendleft(reversed(confirmed))
            self.keep_alive()
        return [each for each in ended if each._outcome is not None]

    def commit(
        self,
        ended: Sequence["Transaction"],
        max_events: int = 0,
        wait: float = 0,
        keep: bool = False,
        work: Any = None,
        going_on: "Transaction | None" = None,
    ) -> list[Received]:
        """Commit in the service and the databases, and return the next events.

        With these go any `work` that is given, and the pushes so far of a handler that is `going_on`.
        """
        session = self.session
        work = work or Work(session.number, [])
        for tx in ended:
            if tx._outcome is None:
                work.confirmed.append(tx._received.id)
                work.sent += tx._sent
            else:
                work.rejected.append(ES.Rejection(tx._received.id, tx._outcome))
        if going_on:
            work.sent += going_on._sent
        if self._in_database:
            self.participant.prepare(work)
            self._prepared_at = time.monotonic()
        if self._has_other_services:
            self._send_elsewhere([*(tx for tx in ended if tx._outcome is None), going_on], keep)
        received = (self.participant if self._in_database else session).commit(work, max_events, wait, keep)
        self.processed += len(work.confirmed)
        self.dead += len(work.rejected)
        session.retry.reset()
        if self._in_database:
            self.handled = []
            self.participant.check_escape()  # only now, so that these rows at least are not written twice
        return received

    def _send_elsewhere(self, senders: list["Transaction | None"], keep: bool) -> None:
        """Before the commit here, so that a crash can only repeat them, and their keys absorb that."""
        sent = [each for tx in senders if tx for each in tx._sent_elsewhere]
        for service in dict.fromkeys(service for service, _ in sent):
            while True:
                try:
                    service.sender.send([event for each, event in sent if each is service], RetryPolicy(0))
                    break
                except CORBA.SystemException as error:
                    may_wait = keep and (errors.refuses_sends(error) or errors.is_outage(error))
                    if not (may_wait and self.session.on_refusal(error)):
                        raise

    def bury(self, ids: Sequence[int], reason: str) -> set[int]:
        """After a rollback, make these events dead letters. Returns those that could not be found."""
        left, held = set(ids), set(ids)
        deadline = time.monotonic() + BURY_SECONDS
        while left and time.monotonic() < deadline:
            work = self.session.work()
            work.rejected = [ES.Rejection(each, errors.as_reason(reason)) for each in held]
            with suppress(NotCommitted, CORBA.SystemException, Fenced):
                self.commit((), work=work)
                left -= held
            held = set()
            with suppress(CORBA.SystemException, Fenced, NoSuchChannel):
                if left:  # a timeout, a restart or a refused commit has put them back in the queue
                    held = left & {
                        each.id for each in self.session.receive(max(self.size, len(ids)), MAX_WAIT)
                    }
            time.sleep(MAX_WAIT / 10 if left else 0)
        return left

    def checkpoint(self, tx: "Transaction", checkpoint: Any) -> None:
        self.commit_checkpoint([], tx, checkpoint, keep=False)

    def commit_checkpoint(
        self, confirmed: list["Transaction"], tx: "Transaction", checkpoint: Any, *, keep: bool
    ) -> None:
        if failure := self.participant.take_back(None, checkpoint=True):
            raise failure
        work = self.session.work([])
        work.checkpoint = [checkpoint]
        self.commit(confirmed, keep=keep, work=work, going_on=tx)
        tx._sent, tx._sent_elsewhere, self.handled = [], [], [checkpoint.id]
        if self.session.reply_lost:  # the event is back in the queue, and will come with this checkpoint
            raise errors.refusal(Cause.ROLLED_BACK)
        self.participant.begin()

    def keep_alive(self) -> None:
        self.session.remote.call("keep_alive")
        self.extended_at = time.monotonic()

    def knows_target(self, link: Link, event: Outgoing) -> bool:
        """Whether its channel is known to be good, and to take an event of its size."""
        size = len(event.body.payload) if type(event.body) is StoredEvent else 0
        return size <= self._targets.get((link, event.channel), -1)

    def check_target(self, link: Link, channel: str) -> None:
        """At the commit, it would be too late to tell whose push is at fault."""
        target = link.service.call("describe", channel)
        if self.source.persistent and not target.persistent:
            raise errors.refusal(Cause.VOLATILE_TARGET)
        if len(self._targets) >= MAX_TARGETS:
            self._targets.clear()
        self._targets[link, channel] = target.largest_event
        self._has_other_services |= link is not self.session.link

    def forget_targets(self) -> bool:
        """One may have been removed, or made anew. False if none was known."""
        known, self._targets = self._targets, {}
        return bool(known)

    def key_prefix(self) -> str:
        """Makes event ids unique among all workers that can send to another service."""
        source = self.source
        if not source.persistent:
            raise ValueError(f"{self.session.source} is volatile, so its ids can repeat; give tx.push a key")
        return str(source.id) if source.point_to_point else f"{source.id}/{self._subscription}"


def _later_of_its_key(event: Received, events: Sequence[Received]) -> set[int]:
    if not (key := event.detail.order_key):
        return set()
    ids = [each.id for each in events if each.detail.order_key == key]
    return set(ids[ids.index(event.id) + 1 :])


class Transaction:
    """What a handler does through this commits together with its event."""

    _outcome: str | int | None = None  # a reason to reject, or milliseconds to put it off
    _lost: Exception | None = None  # why the event is no longer held
    _raised: BaseException | None = None  # by the handler
    _failure: Exception | None = None  # why what it did cannot commit
    _rejected_over: BaseException | None = None  # what the handler was handling when it rejected
    _too_large = False  # it has pushed an event that is over its channel's -edsize
    _returned = False
    _keys_made = _savepoints = 0

    def __init__(self, batch: Batch, received: Received) -> None:
        self._batch = batch
        self._received = received
        event_id, failures, body, checkpoint, detail, pushed_at = received
        self._event = event = Event(body, event_id, failures, detail, pushed_at)
        self._sent: list[Outgoing] = []
        self._sent_elsewhere: list[tuple[OtherService, Outgoing]] = []
        if checkpoint is not None:
            saved = event.checkpoint = wire.to_python(checkpoint)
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
        if service:
            self._add(service, self._outgoing(service, channel, data, key, order_key, delay))
            return
        self._check_open()
        link = self._batch.session.link
        event = outgoing(channel, data, key, link.codeset, order_key, delay)
        if self._batch.knows_target(link, event):
            self._sent.append(event)
        else:
            self._add(None, event)

    def _link_of(self, service: OtherService | None) -> Link:
        return service.link if service else self._batch.session.link

    def _outgoing(
        self,
        service: OtherService | None,
        channel: str,
        data: object,
        key: str | None,
        order_key: OrderKey,
        delay: float,
    ) -> Outgoing:
        self._check_open()
        link = self._link_of(service)
        if key is None and link is not self._batch.session.link:
            key = f"{self._batch.key_prefix()}/{self._event.id}/{self._keys_made}"
            self._keys_made += 1
        return outgoing(channel, data, key, link.codeset, order_key, delay)

    def _add(self, service: OtherService | None, event: Outgoing) -> None:
        batch, link = self._batch, self._link_of(service)
        if not batch.knows_target(link, event):
            self._check_target(link, event.channel)
            self._too_large |= not batch.knows_target(link, event)
        if service and link is not batch.session.link:
            self._sent_elsewhere.append((service, event))
        else:
            self._sent.append(event)

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """If the block raises, its rows and its pushes are undone."""
        self._check_open()
        sent, elsewhere, too_large = len(self._sent), len(self._sent_elsewhere), self._too_large
        self._savepoints += 1
        try:
            with self._batch.participant.savepoint():
                yield
        except BaseException:
            # Its generated keys stay spent, so that later pushes have the same ones on every try.
            del self._sent[sent:], self._sent_elsewhere[elsewhere:]
            self._too_large = too_large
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
        self._commit_checkpoint(self._checkpoint_of(state), state)

    def _checkpoint_of(self, state: object) -> Any:
        self._check_open()
        if self._batch.size != 1:
            raise ValueError("tx.checkpoint needs batch=1, or no batch= at all")
        if self._outcome is not None:
            raise ValueError("an event that is rejected or put off cannot take a checkpoint")
        saved = {_KEYS_MADE: self._keys_made, "state": state} if self._keys_made else state
        return ES.Checkpoint(self._event.id, wire.from_python(saved, self._batch.session.link.codeset))

    def _commit_checkpoint(self, checkpoint: Any, state: object) -> None:
        self._check_open()
        if self._savepoints:
            raise ValueError("tx.checkpoint commits, so it cannot be inside tx.savepoint()")
        event = self._event  # an async handler may return meanwhile
        self._or_abandon(self._batch.checkpoint, self, checkpoint)
        event.checkpoint = state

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
        if self._failure:  # its event has timed out, and only the earlier handlers' events are still held
            raise Abandoned
        self._or_abandon(self._batch.keep_alive)

    # ---- After its handler ----

    def _end(self) -> None:
        self._returned = True
        del self._event  # its data would wait for the commit too, and keep the garbage collector busy

    def _ends_simply(self, has_others: bool) -> bool:
        """Whether it can be committed with others. If so, a later handler's failure leaves its rows alone."""
        in_database = self._batch._in_database
        if in_database or self._raised or self._lost:
            self._take_back()
            if self._raised or self._failure:
                return False
        if self._outcome is not None:
            return isinstance(self._outcome, str) and not in_database
        if not (in_database or self._too_large):
            return True
        return not (has_others and self._try_to_share())

    def _try_to_share(self, *, checkpoint: bool = False) -> Exception | None:
        """Why its work would spoil a commit that it shares with others, if it would."""
        participant = self._batch.participant
        if checkpoint:
            self._failure = participant.take_back(None, checkpoint=True) or self._failure
        if self._too_large and not self._failure:
            self._failure = errors.refusal(Cause.EVENT_TOO_LARGE)
        if participant.has_databases and not self._failure:
            self._failure = participant.mark()
        return self._failure

    def _take_back(self) -> None:
        if self._lost:
            raise self._lost
        if isinstance(self._raised, Exception | Abandoned | None):
            self._failure = self._batch.participant.take_back(self._raised) or self._failure

    def _conclude(self) -> None:
        """Raises unless its event is to be confirmed, or has an `_outcome`."""
        raised, failure = self._raised, self._failure
        if not isinstance(raised, Exception | Abandoned | None):
            self._outcome = None
            raise raised
        is_excused = isinstance(raised, Abandoned) or (raised and self._batch.participant.is_outage(raised))
        if isinstance(failure, errors.RolledBack) and not is_excused and (raised or self._outcome is None):
            # It went on outside its transaction, so running it again may repeat what it did there.
            self._outcome = f"{failure}, and raised {errors.explain(raised)}" if raised else str(failure)
            log.warning(
                "event %d of %s failed: %s", self._received.id, self._batch.session.source, self._outcome
            )
        elif failure and isinstance(raised, Abandoned):
            raise failure
        elif raised:
            raise HandlerFailed(self._received.id, self._batch.session.source) from raised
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
