"""What clients do through sessions."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from eventservice.core import sessions, transactions
from eventservice.core.channels import Proxy
from eventservice.core.events import Draft
from eventservice.core.sessions import Send, Session, Work
from eventservice.errors import Cause, Disconnected, NoSuchChannel, Refused
from eventservice.service.engine import Engine
from eventservice.service.traffic import route

MOST_RECEIVED = 10_000

Outgoing = tuple[str, Draft]  # the channel's name


class Received(NamedTuple):
    id: int
    failures: int
    payload: bytes
    checkpoint: bytes


class Holder:
    """One call by the holder of a session's epoch."""

    def __init__(self, engine: Engine, token: str, epoch: int) -> None:
        self._engine = engine
        self._broker = engine.broker
        self._token = token
        self._epoch = epoch

    def receive(self, most: int, seconds: float) -> list[Received]:
        if most < 1:
            raise Refused(Cause.BAD_ARGUMENT)
        engine = self._engine
        with engine.lock:
            session, reader = self._reading()
            channel = reader.channel
            transactions.cancel_pull(reader)
            look = partial(sessions.receive, self._broker, session, reader, min(most, MOST_RECEIVED))
            try:
                taken = engine.wait_for(reader, look, min(seconds, channel.limits.wtime), session)
            except Disconnected:
                raise NoSuchChannel(channel.path) from None
            return [
                Received(delivery.event.id, delivery.failures, payload, channel.checkpoint(delivery))
                for delivery, payload in zip(taken, channel.payloads(taken), strict=True)
            ]

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        with self._engine.lock:
            sends = self._routed(outgoing)
            sessions.send(self._broker, self._session(), sends)

    def commit(self, work: Work, outgoing: Sequence[Outgoing]) -> None:
        with self._engine.lock:
            if sessions.is_repeat(self._broker, self._session(), work):
                return
            work.sent = self._routed(outgoing)
            session = self._session()  # routing may have let go of the lock
            if not sessions.is_repeat(self._broker, session, work):
                self._engine.writer.commit(sessions.commit(self._broker, session, work))

    def rollback(self, reason: str | None, *, asked: bool = True) -> bool:
        """Only a client that has `asked` hears the answer, so only it uses up the news of a dead letter."""
        with self._engine.lock:
            session = self._session()
            sessions.rollback(self._broker, session, reason)
            died = asked and sessions.take_death_notice(session)
            self._engine.writer.flush()
            return died

    def skipped(self) -> int:
        with self._engine.lock:
            return self._session().skipped

    def postpone(self, event_id: int, seconds: float) -> None:
        with self._engine.lock:
            sessions.postpone(self._broker, self._session(), event_id, seconds)

    def keep_alive(self) -> None:
        with self._engine.lock:
            sessions.keep_alive(self._broker, self._session())

    def ping(self) -> None:
        with self._engine.lock:
            self._session()

    def backlog(self) -> int:
        with self._engine.lock:
            queue = self._reading()[1].queue
            return queue.length if queue else 0

    def settle(self, number: int) -> bool:
        with self._engine.exclusive() as broker:
            return sessions.settle(broker, self._session(), number)

    def close(self) -> None:
        with self._engine.exclusive() as broker:
            sessions.close(broker, self._session(), "the session was closed")

    def _session(self) -> Session:
        """The session, once any commit of its own has been settled."""
        session = sessions.find(self._broker, self._token, self._epoch)
        while session.committing:
            if session.committing.done:  # only a write that broke the engine leaves it so
                raise Refused(Cause.STORE_UNAVAILABLE)
            self._engine.writer.wait(session.committing)
            session = sessions.find(self._broker, self._token, self._epoch)
        if session.reader and session.reader.channel.minds_callers:
            self._engine.callers.check(session.reader.channel.limits.conallow)
        session.cut_off_at = None
        self._engine.callers.watch(session)
        return session

    def _reading(self) -> tuple[Session, Proxy]:
        session = self._session()
        if session.reader is None or session.reader.closed:
            self._engine.writer.drain()
            session = self._session()
        reader = session.reader
        if reader is None or reader.closed:
            reader = sessions.reattach(self._broker, session, session.peer)
        self._engine.callers.check(reader.channel.limits.conallow)
        reader.last_seen, reader.dormant = session.last_seen, False
        return session, reader

    def _routed(self, outgoing: Sequence[Outgoing]) -> list[Send]:
        sends: list[Send] = []
        try:
            for name, run in groupby(outgoing, key=itemgetter(0)):
                channel = self._broker.channel(name)
                self._engine.callers.check(channel.limits.supallow)
                drafts = [draft for _, draft in run]
                route(self._engine, channel, drafts)
                sends += [(channel, draft) for draft in drafts]
        except (NoSuchChannel, Refused):
            sessions.rollback(self._broker, self._session(), None)
            raise
        return sends
