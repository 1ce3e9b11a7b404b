"""ES::Service and ES::Session."""

import time
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any
from urllib.parse import quote, unquote

from eventservice import wire
from eventservice.corba.events import NO_ANY, check_headers, structured_event
from eventservice.corba.objects import Reference
from eventservice.corba.servant import Servant, SingletonServant
from eventservice.core.backoff import Failure
from eventservice.core.broker import Broker
from eventservice.core.event import MAX_ORDER_KEY, PendingEvent
from eventservice.core.notification.qos import Scope
from eventservice.core.records import SERVICE_OBJECT, Branch
from eventservice.core.routing import order_key_of
from eventservice.core.session import Session, SourceOptions, Work, key_digest
from eventservice.errors import Cause, Fenced, NoSuchChannel, Refused
from eventservice.filters import InvalidConstraint, compile_constraint
from eventservice.service.api import Handle, Outgoing
from eventservice.stubs import ES, ES__POA
from eventservice.wire import packed

import CosNotifyFilter

MAX_KEY_BYTES = 400  # a handle's is shorter
_PACKED = ".:packed"  # ends the key of a packed handle; a quoted name holds no colon
_body = attrgetter("body")


def _branch(branch: Any) -> Branch:
    return Branch(branch.session_name, branch.epoch, branch.number, branch.database)


def _work(changes: Any) -> Work:
    work = Work(changes.number, changes.confirmed, sent_ahead=changes.sent_ahead, databases=changes.databases)
    for rejection in changes.rejected:
        work.rejected[rejection.id] = rejection.reason
    for each in changes.checkpoint[:1]:
        work.checkpoint = each.id, wire.pack_any(each.state)
    work.finished = list(map(_branch, changes.finished))
    return work


@lru_cache(1024)
def _parse(key: bytes, store_id: str) -> Handle:
    token, epoch, its_store, name, *_ = [*key.decode("latin-1").split("."), "", "", ""]
    if its_store != store_id:  # a backup knows the session, but not its later commits
        raise Refused(Cause.NO_SUCH_OBJECT)
    return Handle(
        token, int(epoch) if epoch.isdecimal() else 0, unquote(name), key.endswith(_PACKED.encode())
    )


class SessionServant(Servant[Session], ES__POA.Session):
    def _handle(self) -> Handle:
        return _parse(self._object_id()[:MAX_KEY_BYTES], self.service.broker.record.store_id)

    def packed(self) -> Reference:
        return self.objects.reference("session", self.key().removesuffix(_PACKED) + _PACKED)

    def find(self) -> Session:
        return self.service.find_session(self._handle())

    def _non_existent(self) -> bool:
        return self.key().partition(".")[0] not in self.service.broker.sessions.by_token

    def receive_detailed(self, max_events: int, wait_ms: int) -> tuple[list[Any], list[Any]]:
        return self._receive(self._handle(), max_events, wait_ms)

    def receive(self, max_events: int, wait_ms: int) -> list[Any]:
        return self._receive(self._handle(), max_events, wait_ms)[0]

    def _receive(
        self, handle: Handle, max_events: int, wait_ms: int, *, again: bool = False
    ) -> tuple[list[Any], list[Any]]:
        taken, payloads, checkpoints = self.service.session_receive(
            handle, max_events, wait_ms / 1000, again=again
        )
        body_of, received, details = packed.wrap if handle.packed else packed.decoded, [], []
        for each, payload in zip(taken, payloads, strict=True):
            checkpoint = wire.to_any(checkpoints[each.id]) if each.id in checkpoints else NO_ANY
            received.append(ES.Received(each.id, each.failures, body_of(payload), checkpoint))
            if each.order_key or each.replayed:
                details = taken  # a Delivery has the members of an ES::Detail
        return received, details

    def send(self, events: Sequence[Any], places: Sequence[Any] = ()) -> None:
        handle = self._handle()
        try:
            outgoing = self._outgoing(handle, events, places)
        except Exception as error:
            self._refused(handle, error)
            raise
        self.service.session_send(handle, outgoing)

    send_placed = send

    def _commit(
        self, handle: Handle, changes: Any, places: Sequence[Any] = (), xid: str | None = None
    ) -> int:
        try:
            work, outgoing = _work(changes), self._outgoing(handle, changes.sent, places)
        except Exception as error:
            self._refused(handle, error)
            raise
        return self.service.session_commit(handle, work, outgoing, xid)

    def commit(self, changes: Any) -> None:
        self._commit(self._handle(), changes)

    def commit_and_count(self, changes: Any) -> int:
        return self._commit(self._handle(), changes)

    def prepare(self, changes: Any, places: Sequence[Any], xid: str) -> None:
        self._commit(self._handle(), changes, places, xid)

    def prepare_and_receive(
        self, changes: Any, places: Sequence[Any], xid: str, earlier_xid: str, max_events: int
    ) -> tuple[list[Any], list[Any]]:
        prepare = partial(self._commit, handle := self._handle(), changes, places, xid)
        if earlier_xid:
            self.service.commit_prepared_during(earlier_xid, prepare)
        else:
            prepare()
        return self._receive_next(handle, max_events, 0)

    def commit_placed(
        self, changes: Any, places: Sequence[Any], max_events: int, wait_ms: int
    ) -> tuple[list[Any], list[Any], int]:
        skipped = self._commit(handle := self._handle(), changes, places)
        return *self._receive_next(handle, max_events, wait_ms), skipped

    def _receive_next(self, handle: Handle, max_events: int, wait_ms: int) -> tuple[list[Any], list[Any]]:
        try:
            return self._receive(handle, max_events, wait_ms, again=True) if max_events else ([], [])
        except (Refused, Fenced, NoSuchChannel):
            return [], []  # an exception would say that the commit had failed

    def commit_and_receive(self, changes: Any, max_events: int, wait_ms: int) -> list[Any]:
        return self.commit_placed(changes, (), max_events, wait_ms)[0]

    def _refused(self, handle: Handle, error: Exception) -> None:
        """A transaction must not commit without what was refused."""
        failure = Failure(f"an event that it sent was refused: {error}", splits=True, certain=True)
        self.service.session_rollback(
            handle, None if isinstance(error, NoSuchChannel) else failure, asked=False
        )

    def _outgoing(self, handle: Handle, events: Sequence[Any], places: Sequence[Any]) -> Outgoing:
        if places and len(places) != len(events):
            raise Refused(Cause.BAD_ARGUMENT)
        bodies = list(map(_body, events))
        if bodies and handle.packed:
            bodies = packed.unpack_arriving(bodies)
        outgoing, structured = [], {}
        for each, body in zip(events, bodies, strict=True):
            if body._d is ES.ANY_FORM:
                event = PendingEvent(packed.payload_of(body))
            else:
                event = structured_event(body._v)
                check_headers([event], partial(self._scope, each.channel))
                structured[event] = body._v
            if each.key:
                event.key = key_digest(each.key)
            outgoing.append((each.channel, event))
        if structured:  # for filters and -orderby
            wire.remember([event.payload for event in structured], list(structured.values()))
        for (_, event), place in zip(outgoing, places, strict=False):
            if order_key := place.order_key:
                if len(order_key) > MAX_ORDER_KEY:
                    raise Refused(Cause.BAD_ARGUMENT)
                event.order_key = order_key if order_key.isascii() else order_key_of(order_key)
            if place.delay_ms:
                event.due_rank = self.service.rank_after(place.delay_ms / 1000, event.due_rank)
        return outgoing

    def _scope(self, channel: str) -> Scope:
        record = self.service.broker.channel(channel).record
        return Scope(record, None, record.qos)

    def postpone(self, event_id: int, after_ms: int) -> None:
        self.read(lambda session: self.service.commit(session.postpone(event_id, after_ms / 1000)))

    def rollback(self, failed: bool, reason: str) -> bool:
        return self.service.session_rollback(self._handle(), Failure(reason, splits=True) if failed else None)

    def settle(self, number: int) -> bool:
        return self.change(Session.settle, number)

    def keep_alive(self) -> None:
        self.read(Session.keep_alive)

    def ping(self) -> None:
        self.target()

    def backlog(self) -> int:
        _, consumer = self.service.run(self.service.find_reader, self._handle())
        channel, queue = consumer.channel, consumer.queue
        catching_up = queue.id in channel.schedule.held_back  # first, since its end adds to the queue
        return max(self.service.run(channel.backlog, queue), int(catching_up))

    def close(self) -> None:
        self.change(self.service.broker.sessions.close)


class ServiceServant(SingletonServant, ES__POA.Service):
    def full_reference(self) -> Reference:
        return self.objects.reference(SERVICE_OBJECT, "service")

    def store_id(self) -> str:
        return self.service.broker.record.store_id

    def code_set(self) -> str:
        return self.service.broker.record.stored_codeset

    def describe(self, name: str) -> Any:
        channel = self.read(Broker.channel, name)
        record, limits = channel.record, channel.limits
        return ES.ChannelInfo(
            self.objects.channel_reference(channel), f"{self.store_id()}.{record.token}",
            record.ptp, record.persistent, record.tran, limits.wtime, limits.ltrntime, limits.edsize,
        )  # fmt: skip

    def open_session(self, name: str, source: str) -> Any:
        return self.open_session_once(name, source, None)

    def open_session_once(self, name: str, source: str, request: int | None) -> Any:
        return self._open(name, source, request, SourceOptions())

    def open_session_with(self, name: str, source: str, request: int, options: Any) -> Any:
        try:
            compile_constraint([], options.constraint)
        except InvalidConstraint:
            raise CosNotifyFilter.InvalidConstraint(
                CosNotifyFilter.ConstraintExp([], options.constraint)
            ) from None
        chosen = SourceOptions(options.subscription, options.constraint.strip(), options.since_ms / 1000)
        return self._open(name, source, request, chosen)

    def _open(self, name: str, source: str, request: int | None, options: SourceOptions) -> Any:
        handle, last_number = self.service.open_session(name, source, request, options)
        # With its name, a handle can be told that it is fenced even after its session has been removed.
        key = f"{handle.token}.{handle.epoch}.{self.store_id()}.{quote(name).replace('.', '%2E')}"
        return ES.OpenedSession(
            self.objects.reference("session", key), self.store_id(), handle.epoch, last_number
        )

    def list_prepared(self, store_id: str) -> list[Any]:
        self._check(store_id, [])
        now = time.time()
        return [
            ES.Prepared(
                each.xid,
                each.by.name,
                each.by.epoch,
                each.by.number,
                int(max(now - each.prepared_at, 0) * 1000),
            )
            for each in self.service.list_prepared()
        ]

    def commit_prepared(self, store_id: str, xid: str) -> bool:
        self._check(store_id, [])
        return self.service.finish_prepared(xid, commit=True)

    def rollback_prepared(self, store_id: str, xid: str, failed: bool, reason: str) -> bool:
        self._check(store_id, [])
        return self.service.finish_prepared(
            xid, commit=False, failure=Failure(reason, splits=True) if failed else None
        )

    def resolve(self, store_id: str, prepared: Any) -> Any:
        self._check(store_id, [prepared])
        outcome = self.change(lambda broker: broker.sessions.resolve(_branch(prepared)))
        return ES.UNDECIDED if outcome is None else ES.COMMITTED if outcome else ES.ROLLED_BACK

    def unfinished(self, store_id: str) -> list[Any]:
        self._check(store_id, [])
        branches = self.read(lambda broker: broker.sessions.decisions.unfinished())
        return [ES.Branch(*branch) for branch in branches]

    def finish(self, store_id: str, finished: Sequence[Any]) -> None:
        self._check(store_id, finished)
        self.change(lambda broker: broker.sessions.decisions.finish([_branch(branch) for branch in finished]))

    def _check(self, store_id: str, branches: Sequence[Any]) -> None:
        if (
            store_id != self.store_id()
        ):  # another store on this port would call a committed branch rolled back
            raise Refused(Cause.NO_SUCH_OBJECT)
        for name in {branch.session_name for branch in branches}:
            self.service.check_session_access(name)
