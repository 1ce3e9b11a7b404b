"""ES::Service and ES::Session."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from eventservice import wire
from eventservice.corba.forms import NO_ANY, any_draft, check_headers, structured_draft
from eventservice.corba.objects import Reference
from eventservice.corba.references import channel_reference
from eventservice.corba.servant import Servant
from eventservice.core import decisions, sessions
from eventservice.core.catalog import SERVICE_OBJECT
from eventservice.core.decisions import Branch
from eventservice.core.qos import Place
from eventservice.core.sessions import Work
from eventservice.errors import Cause, Fenced, NoSuchChannel, Refused
from eventservice.service.sessions import Holder, Outgoing, Received
from eventservice.stubs import ES, ES__POA

T = TypeVar("T")


def _branch(branch: Any) -> Branch:
    return Branch(branch.session_name, branch.epoch, branch.number, branch.database)


def _received(event: Received) -> Any:
    if wire.is_structured(event.payload):
        body = ES.Event(ES.STRUCTURED_FORM, wire.to_structured(event.payload))
    else:
        body = ES.Event(ES.ANY_FORM, wire.to_any(event.payload))
    checkpoint = wire.to_any(event.checkpoint) if event.checkpoint else NO_ANY
    return ES.Received(event.id, event.failures, body, checkpoint)


def _work(changes: Any) -> Work:
    return Work(
        changes.number,
        changes.confirmed,
        {rejection.id: rejection.reason for rejection in changes.rejected},
        next(((each.id, wire.pack_any(each.state)) for each in changes.checkpoint), None),
        sent_ahead=changes.sent_ahead,
        databases=changes.databases,
        finished=[_branch(branch) for branch in changes.finished],
    )


class SessionServant(Servant, ES__POA.Session):
    def _holder(self) -> Holder:
        token, _, rest = self.key().partition(".")
        epoch, _, store_id = rest.partition(".")
        if store_id != self.broker.record.store_id:  # a backup knows the session, but not its later commits
            raise Refused(Cause.NO_SUCH_OBJECT)
        return Holder(self.engine, token, int(epoch) if epoch.isdecimal() else 0)

    def subject(self) -> object:
        if self.key().partition(".")[0] not in self.broker.sessions:
            raise Refused(Cause.NO_SUCH_OBJECT)
        return self

    def receive(self, most: int, wait_ms: int) -> list[Any]:
        return [_received(event) for event in self._holder().receive(most, wait_ms / 1000)]

    def send(self, events: Sequence[Any]) -> None:
        holder = self._holder()
        holder.send(self._read(holder, self._outgoing, events))

    def commit(self, changes: Any) -> None:
        self._commit(self._holder(), changes)

    def commit_and_count(self, changes: Any) -> int:
        holder = self._holder()
        self._commit(holder, changes)
        return holder.skipped()

    def postpone(self, event_id: int, after_ms: int) -> None:
        self._holder().postpone(event_id, after_ms / 1000)

    def commit_and_receive(self, changes: Any, most: int, wait_ms: int) -> list[Any]:
        holder = self._holder()
        self._commit(holder, changes)
        try:
            return [_received(event) for event in holder.receive(most, wait_ms / 1000)]
        except (Refused, Fenced, NoSuchChannel):
            return []  # an exception would say that the commit had failed

    def _commit(self, holder: Holder, changes: Any) -> None:
        holder.commit(self._read(holder, _work, changes), self._read(holder, self._outgoing, changes.sent))

    def _read(self, holder: Holder, convert: Callable[[Any], T], argument: Any) -> T:
        """A transaction must not commit without what was refused."""
        try:
            return convert(argument)
        except NoSuchChannel:
            holder.rollback(None, asked=False)
            raise
        except Exception as error:
            holder.rollback(f"an event that it sent was refused: {error}", asked=False)
            raise

    def _outgoing(self, events: Sequence[Any]) -> list[Outgoing]:
        outgoing = []
        for event in events:
            body = event.body
            if body._d is ES.ANY_FORM:
                draft = any_draft(body._v)
            else:
                draft = structured_draft(body._v)
                check_headers([draft], partial(self._place, event.channel))
            if event.key:
                draft.key = sessions.key_digest(event.key)
            outgoing.append((event.channel, draft))
        return outgoing

    def _place(self, channel: str) -> Place:
        return Place.of(self.broker.channel(channel))

    def rollback(self, failed: bool, reason: str) -> bool:
        return self._holder().rollback(reason if failed else None)

    def settle(self, number: int) -> bool:
        return self._holder().settle(number)

    def keep_alive(self) -> None:
        self._holder().keep_alive()

    def ping(self) -> None:
        self._holder().ping()

    def backlog(self) -> int:
        return self._holder().backlog()

    def close(self) -> None:
        self._holder().close()


class ServiceServant(Servant, ES__POA.Service):
    def full_reference(self) -> Reference:
        return self.objects.named_reference(SERVICE_OBJECT, self._NP_RepositoryId)

    def store_id(self) -> str:
        return self.broker.record.store_id

    def code_set(self) -> str:
        return self.broker.record.stored_codeset

    def describe(self, name: str) -> Any:
        channel = self.broker.channel(name)
        record, limits = channel.record, channel.limits
        return ES.ChannelInfo(
            channel_reference(self.objects, channel), f"{self.broker.record.store_id}.{record.token}",
            record.ptp, record.persistent, record.tran, limits.wtime, limits.ltrntime, limits.edsize,
        )  # fmt: skip

    def open_session(self, name: str, source: str) -> Any:
        return self.open_session_once(name, source, None)

    def open_session_once(self, name: str, source: str, request: int | None) -> Any:
        callers = self.engine.callers
        with self.engine.exclusive() as broker:
            channel = broker.channel(source) if source else None
            if channel:
                callers.check(channel.limits.conallow)
            self._check_access(name)
            session = broker.named_sessions.get(name)
            if not (session and (epoch := sessions.opened_by(session, request))):
                session = sessions.open_session(broker, name, channel, callers.current(), request)
                callers.watch(session)
                epoch = session.record.epoch
            record, store_id = session.record, broker.record.store_id
        handle = self.objects.reference("session", f"{record.token}.{epoch}.{store_id}")
        return ES.OpenedSession(handle, store_id, epoch, record.used)

    def resolve(self, store_id: str, prepared: Any) -> Any:
        self._check_store(store_id)
        with self.engine.exclusive() as broker:
            self._check_access(prepared.session_name)
            verdict = sessions.resolve(broker, _branch(prepared))
        return ES.UNDECIDED if verdict is None else ES.COMMITTED if verdict else ES.ROLLED_BACK

    def unfinished(self, store_id: str) -> list[Any]:
        self._check_store(store_id)
        with self.engine.lock:
            return [ES.Branch(*branch) for branch in decisions.unfinished(self.broker)]

    def finish(self, store_id: str, finished: Sequence[Any]) -> None:
        self._check_store(store_id)
        with self.engine.exclusive() as broker:
            for name in {branch.session_name for branch in finished}:
                self._check_access(name)
            decisions.finish(broker, [_branch(branch) for branch in finished])

    def _check_store(self, store_id: str) -> None:
        """Another store on this port would call a committed branch rolled back."""
        if store_id != self.broker.record.store_id:
            raise Refused(Cause.NO_SUCH_OBJECT)

    def _check_access(self, name: str) -> None:
        """Only a caller who may read a session's source may fence it, or touch its branches."""
        session = self.broker.named_sessions.get(name)
        if session and (source := self.broker.channels.get(session.record.source)):
            self.engine.callers.check(source.limits.conallow)
