"""What a session's holder does."""

from collections.abc import Callable, Collection, Container, Sequence
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

from eventservice.core.clients.presence import CONNECTED
from eventservice.core.clients.session import MustCommit, Sends, Session
from eventservice.core.commit import Commit
from eventservice.core.log.entry import SMALL_PAYLOAD
from eventservice.core.queue.delivery import Delivery
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.transaction.stored import Preparer
from eventservice.errors import Cause, Disconnected, Fenced, NoSuchChannel, Refused
from eventservice.service.callers import check
from eventservice.service.engine import Engine
from eventservice.service.links import Links
from eventservice.service.values import (
    Caller,
    Detail,
    Failure,
    Handle,
    Outgoing,
    Received,
    Request,
    SourceOptions,
)

MAX_RECEIVED = 10_000  # events, in one call

T = TypeVar("T")


def check_access(engine: Engine, caller: Caller, name: str) -> None:
    """Only a caller who may read a session's source may fence it, or touch its branches."""
    session = engine.broker.sessions.by_name.get(name)
    if session and (source := engine.broker.channels.get(session.record.source)):
        check(caller, source.limits.conallow)


def _details(taken: Sequence[Delivery]) -> list[Detail]:
    """Empty if none has any."""
    for each in taken:
        if each.order_key or each.replayed:
            return [Detail(each.order_key, bool(each.replayed)) for each in taken]
    return []


class Sessions:
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links
        self._lock = engine.lock
        self._broker = engine.broker
        self._sessions = engine.broker.sessions

    def open(
        self,
        caller: Caller,
        name: str,
        source: str,
        request: int | None = None,
        options: SourceOptions | None = None,
    ) -> tuple[Handle, int]:
        """The handle, and the highest commit number that the name has used."""

        def open_it() -> tuple[Handle, int]:
            clients = self._broker.clients_of(self._broker.channel(source)) if source else None
            if clients:
                check(caller, clients.channel.limits.conallow)
                if self._links.has_ended(name):
                    raise Refused(Cause.NO_SUCH_OBJECT)  # it would make the link's subscription anew
            check_access(self._engine, caller, name)
            session, epoch = self._sessions.open(
                name, clients, caller.address, request, options or SourceOptions()
            )
            session.participant.blames = not self._links.owns(name)  # only a link's target judges events
            if epoch == session.record.epoch:
                self._engine.callers.watch(session, caller.address)
            return Handle(session.record.token, epoch, name), session.record.used

        return self._engine.run_exclusive(open_it)

    def exists(self, token: str) -> bool:
        return token in self._sessions.by_token

    def held_payloads(self, handle: Handle) -> Container[bytes | None]:
        """The small ones. It takes no lock, so some may no longer be held."""
        session = self._sessions.by_token.get(handle.token)
        held = session.participant.held if session else ()
        return {each.payload for each in held if each.size <= SMALL_PAYLOAD}

    def _find(self, caller: Caller, handle: Handle) -> Session:
        """Waits for any commit of the session's own, which lets go of the lock."""
        while True:
            session = self._sessions.by_token.get(handle.token)
            if session is None and handle.name not in self._sessions.by_name:
                raise Refused(Cause.NO_SUCH_OBJECT)
            if session is None or session.record.epoch != handle.epoch:
                raise Fenced
            if not session.committing:
                break
            if session.committing.done:
                self._engine.writer.check_unbroken()
                session.committing = None
            else:
                self._engine.commit(session.committing, submit=False)
        if session.reader and session.reader.channel.checks_callers:
            check(caller, session.reader.channel.limits.conallow)
        session.last_seen, session.cut_off_at, session.holder_gone = self._engine.now(), None, False
        self._engine.callers.watch(session, caller.address)
        return session

    def _find_reader(self, caller: Caller, handle: Handle) -> tuple[Session, Consumer]:
        """The session, with its place among its source's consumers."""
        session = self._find(caller, handle)
        while session.reader is None or session.reader.presence.state is not CONNECTED:
            self._engine.with_turn(self._reattach, caller, handle)
            session = self._find(caller, handle)
        session.reader.presence.last_seen = session.last_seen
        assert session.reader.consumer
        return session, session.reader.consumer

    def _reattach(self, caller: Caller, handle: Handle) -> None:
        session = self._find(caller, handle)
        if not session.record.source:
            raise Refused(Cause.WRONG_MODEL)
        if session.reader and session.reader.channel.removed:  # one of the same name is another channel
            raise NoSuchChannel(session.reader.channel.path)
        source = self._broker.channel(session.record.source)
        check(caller, source.limits.conallow)
        self._sessions.reattach(session, self._broker.clients_of(source))

    def _change(self, caller: Caller, handle: Handle, verb: Callable[[Session], T]) -> T:
        return self._engine.run_exclusive(lambda: verb(self._find(caller, handle)))

    # ---- Working ----

    def receive(
        self, caller: Caller, handle: Handle, max_events: int, seconds: float, *, topping_up: bool = False
    ) -> Received:
        if max_events < 1:
            raise Refused(Cause.BAD_ARGUMENT)
        with self._lock:
            session, consumer = self._find_reader(caller, handle)
            channel, count = consumer.channel, min(max_events, MAX_RECEIVED)
            if consumer.call:
                session.cancel_receive()
            try:
                seconds = min(seconds, channel.limits.wtime)
                look = session.top_up if topping_up else session.receive
                taken = self._engine.receive(consumer, look, count, seconds, (session, caller))
            except Disconnected:
                raise NoSuchChannel(channel.path) from None
            except MustCommit:
                taken = []
            ids, failures = [each.id for each in taken], [each.failures for each in taken]
            times = [each.pushed_at for each in taken]
            return Received(
                ids, failures, channel.payloads(taken), _details(taken), channel.checkpoints(taken), times
            )

    def give_back(self, caller: Caller, handle: Handle, ids: Collection[int]) -> None:
        with self._lock:
            session = self._find(caller, handle)
            session.participant.check_arrival(caller.arrived)
            session.give_back(ids)

    def send(self, caller: Caller, handle: Handle, outgoing: Outgoing) -> None:
        with self._lock:
            sends = self._routed(caller, handle, outgoing)
            session = self._find(caller, handle)
            session.participant.check_arrival(caller.arrived)
            session.send(sends)

    def commit(
        self, caller: Caller, handle: Handle, request: Request, outgoing: Outgoing, xid: str | None = None
    ) -> int:
        """Returns how many of the sent events were not stored, since their keys were known.

        With an `xid`, the work is prepared instead.
        """
        with self._lock:
            # A repeat must succeed even if what it sends would now be refused.
            session, sends = self._find(caller, handle), Sends()
            if outgoing and not session.has_committed(request.number):
                sends = self._routed(caller, handle, outgoing, request.keep)
                if session.committing or session.record.epoch != handle.epoch:  # filters let go of the lock
                    session = self._find(caller, handle)
            if not session.has_committed(request.number):
                if request.number > session.record.used:
                    session.participant.check_arrival(caller.arrived)
                if xid is None:
                    self._engine.commit(commit := session.commit(request, sends)[0])
                else:
                    self._engine.writer.wait_for(commit := self._prepare(session, request, sends, xid))
                return commit.skipped
            return session.repeat()

    def _prepare(self, session: Session, request: Request, sends: Sends, xid: str) -> Commit:
        try:
            if request.databases:
                raise Refused(Cause.BAD_ARGUMENT)
            self._broker.stored.check(xid)
        except Refused:
            if request.number > session.record.used:  # a late copy must leave newer work alone
                session.rollback()
            raise
        record = session.record
        by = Preparer(session.label, record.token, record.name, record.epoch, request.number)
        commit, transaction = session.commit(request, sends, preparing=True)
        self._broker.stored.prepare(xid, commit, by, transaction)
        return commit

    def _routed(self, caller: Caller, handle: Handle, outgoing: Outgoing, keep: bool = False) -> Sends:
        sends = Sends()
        try:
            for name, run in groupby(outgoing, key=itemgetter(0)):
                channel = self._broker.channel(name)
                if channel.checks_callers:
                    check(caller, channel.limits.supallow)
                sends.append((channel, events := list(map(itemgetter(1), run))))
                self._engine.route(channel, events)
        except (NoSuchChannel, Refused):
            session = self._find(caller, handle)
            if not (keep or session.participant.is_late(caller.arrived)):
                session.rollback()
            raise
        return sends

    def rollback(
        self, caller: Caller, handle: Handle, failure: Failure | None, *, asked: bool = True
    ) -> bool:
        """Whether the transaction's event became a dead letter. A client that has `asked` is told once."""
        with self._lock:
            participant = (session := self._find(caller, handle)).participant
            if not participant.is_late(caller.arrived):  # otherwise its transaction has ended already
                session.rollback(failure)
            died = participant.made_dead_letter
            participant.made_dead_letter = died and not asked
            self._engine.flush()
            return died

    def postpone(self, caller: Caller, handle: Handle, event_id: int, seconds: float) -> None:
        with self._lock:
            session = self._find(caller, handle)
            session.participant.check_arrival(caller.arrived)
            self._engine.commit(session.postpone(event_id, seconds))

    def settle(self, caller: Caller, handle: Handle, number: int) -> bool:
        return self._change(caller, handle, lambda session: session.settle(number))

    def keep_alive(self, caller: Caller, handle: Handle) -> None:
        with self._lock:
            self._find(caller, handle).keep_alive()

    def ping(self, caller: Caller, handle: Handle) -> None:
        with self._lock:
            self._find(caller, handle)

    def backlog(self, caller: Caller, handle: Handle) -> int:
        with self._lock:
            subscription = self._find_reader(caller, handle)[1].subscription
            return max(subscription.backlog, bool(subscription.barrier))  # more is on its way

    def complete_since(self, caller: Caller, handle: Handle) -> float:
        """When its subscription did start, if history did not reach as far back as it asked."""
        with self._lock:
            return self._find_reader(caller, handle)[1].subscription.record.complete_since

    def close(self, caller: Caller, handle: Handle) -> None:
        self._change(caller, handle, self._sessions.close)
