"""ES::Service and ES::Session."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from eventservice import wire
from eventservice.corba.events import NO_ANY, check_headers, structured_event
from eventservice.corba.inlets import InletCalls
from eventservice.corba.objects import Reference
from eventservice.corba.servant import Servant
from eventservice.core.event import MAX_ORDER_KEY, PendingEvent
from eventservice.core.notification.qos import Scope
from eventservice.core.records import SERVICE_OBJECT, Branch
from eventservice.errors import Cause, Fenced, NoSuchChannel, Refused
from eventservice.filters import InvalidConstraint, compile_constraint
from eventservice.service.values import (
    Caller,
    Failure,
    Handle,
    Outgoing,
    Request,
    SourceOptions,
    key_digest,
    order_key_of,
)
from eventservice.stubs import ES, ES__POA
from eventservice.wire import packed

import CosNotifyFilter

MAX_KEY_BYTES = 400  # a handle's is shorter
_PACKED = ".:packed"  # ends the key of a packed handle; a quoted name holds no colon
MAX_SHARED_EVENTS = 1000
_NOTHING = ES.ReceivedBulk((), (), (), (), (), (), ())


class _Sent(NamedTuple):
    """As ES::SentBulk."""

    channels: Sequence[str]
    keys: Sequence[str]
    places: Sequence[Any]
    payloads: Sequence[bytes]
    bodies: Sequence[Any]


def _columns(events: Sequence[Any], places: Sequence[Any] = ()) -> _Sent:
    channels, keys = [each.channel for each in events], [each.key for each in events]
    return _Sent(channels, keys, places, (), [each.body for each in events])


def _branch(branch: Any) -> Branch:
    return Branch(branch.session_name, branch.epoch, branch.number, branch.database)


def _request(changes: Any, keep: bool) -> Request:
    work = Request(
        changes.number, changes.confirmed, sent_ahead=changes.sent_ahead, databases=changes.databases
    )
    for rejection in changes.rejected:
        work.rejected[rejection.id] = rejection.reason
    for each in changes.checkpoint[:1]:
        work.checkpoint = each.id, wire.pack_any(each.state)
    work.finished, work.keep = list(map(_branch, changes.finished)), keep
    return work


@lru_cache(1024)
def _parse(key: bytes, store_id: str) -> Handle:
    token, epoch, its_store, name, *_ = [*key.decode("latin-1").split("."), "", "", ""]
    if its_store != store_id:  # a backup knows the session, but not its later commits
        raise Refused(Cause.NO_SUCH_OBJECT)
    return Handle(
        token, int(epoch) if epoch.isdecimal() else 0, unquote(name), key.endswith(_PACKED.encode())
    )


Call = tuple[Caller, Handle]
T = TypeVar("T")


def _next_events(receive: Callable[[Call, int, int], T], call: Call, most: int, wait_ms: int) -> T | None:
    try:
        return receive(call, most, wait_ms) if most else None
    except (Refused, Fenced, NoSuchChannel):
        return None  # an exception would say that the commit had failed


def _sending_nothing(changes: Any) -> Any:
    if changes.sent:
        raise Refused(Cause.BAD_ARGUMENT)
    return changes


class SessionServant(Servant, ES__POA.Session):
    def _call(self) -> Call:
        return self.caller(), _parse(self._object_id()[:MAX_KEY_BYTES], self.service.record.store_id)

    def packed(self) -> Reference:
        return self.objects.reference("session", self.key().removesuffix(_PACKED) + _PACKED)

    def _non_existent(self) -> bool:
        return not self.service.sessions.exists(self.key().partition(".")[0])

    def receive_detailed(self, max_events: int, wait_ms: int) -> tuple[list[Any], list[Any]]:
        return self._receive(self._call(), max_events, wait_ms)

    def receive(self, max_events: int, wait_ms: int) -> list[Any]:
        return self._receive(self._call(), max_events, wait_ms)[0]

    def _receive(self, call: Call, max_events: int, wait_ms: int) -> tuple[list[Any], list[Any]]:
        ids, failures, payloads, details, states, _ = self.service.sessions.receive(
            *call, max_events, wait_ms / 1000
        )
        bodies = map(packed.wrap if call[1].packed else packed.decoded, payloads)
        checkpoints = [wire.to_any(states[each]) if each in states else NO_ANY for each in ids]
        return list(map(ES.Received, ids, failures, bodies, checkpoints)), details

    def bulk_receive_detailed(self, max_events: int, wait_ms: int) -> Any:
        return self._receive_bulk(self._call(), max_events, wait_ms)

    def _receive_bulk(self, call: Call, max_events: int, wait_ms: int) -> Any:
        ids, failures, payloads, details, states, times = self.service.sessions.receive(
            *call, max_events, wait_ms / 1000, topping_up=True
        )
        events = (payloads, ()) if call[1].packed else ((), list(map(packed.decoded, payloads)))
        checkpoints = [ES.Checkpoint(each, wire.to_any(state)) for each, state in states.items()]
        return ES.ReceivedBulk(ids, failures, times, *events, details, checkpoints)

    def give_back(self, ids: Sequence[int]) -> None:
        self.service.sessions.give_back(*self._call(), set(ids))

    def send(self, events: Sequence[Any], places: Sequence[Any] = ()) -> None:
        call = self._call()
        self.service.sessions.send(*call, self._read(call, _columns(events, places)))

    send_placed = send

    def _commit(self, call: Call, changes: Any, sent: Any, xid: str | None = None, keep: bool = False) -> int:
        try:
            request = _request(changes, keep)
        except Exception as error:
            self._refused(call, error)
            raise
        return self.service.sessions.commit(*call, request, self._read(call, sent, keep), xid)

    def commit(self, changes: Any) -> None:
        self._commit(self._call(), changes, _columns(changes.sent))

    def commit_and_count(self, changes: Any) -> int:
        return self._commit(self._call(), changes, _columns(changes.sent))

    def commit_placed(
        self, changes: Any, places: Sequence[Any], max_events: int, wait_ms: int
    ) -> tuple[list[Any], list[Any], int]:
        skipped = self._commit(call := self._call(), changes, _columns(changes.sent, places))
        events, details = _next_events(self._receive, call, max_events, wait_ms) or ([], [])
        return events, details, skipped

    def commit_and_receive(self, changes: Any, max_events: int, wait_ms: int) -> list[Any]:
        return self.commit_placed(changes, (), max_events, wait_ms)[0]

    def bulk_commit_placed(self, changes: Any, sent: Any, keep: bool, max_events: int, wait_ms: int) -> Any:
        self._commit(call := self._call(), _sending_nothing(changes), sent, keep=keep)
        return _next_events(self._receive_bulk, call, max_events, wait_ms) or _NOTHING

    def shared_commit_placed(
        self, number: int, sent_ahead: int, sent: Any, sizes: Sequence[int]
    ) -> list[int]:
        call, request = self._call(), Request(number, sent_ahead=sent_ahead)
        outgoing = self._read(call, sent)
        if len(sizes) == 1:
            return [self.service.sessions.commit(*call, request, outgoing)]
        if sent_ahead or not (all(sizes) and sum(sizes) == len(outgoing) <= MAX_SHARED_EVENTS):
            raise Refused(Cause.BAD_ARGUMENT)
        # The store keeps one count for a commit, to answer a repeat. Each push gets some of its bits.
        shifts = list(accumulate(map(int.bit_length, sizes), initial=0))
        if sent.keys:
            request.in_one_piece, events = True, iter(outgoing)
            for size, shift in zip(sizes, shifts, strict=False):
                for _, event in islice(events, size):
                    event.counts_as = 1 << shift
        skipped = self.service.sessions.commit(*call, request, outgoing)
        return [skipped % (1 << end) >> start for start, end in pairwise(shifts)]

    def prepare(self, changes: Any, places: Sequence[Any], xid: str) -> None:
        self._commit(self._call(), changes, _columns(changes.sent, places), xid)

    def prepare_and_receive(
        self, changes: Any, places: Sequence[Any], xid: str, earlier_xid: str, max_events: int
    ) -> tuple[list[Any], list[Any]]:
        self._prepare(call := self._call(), changes, _columns(changes.sent, places), False, xid, earlier_xid)
        return _next_events(self._receive, call, max_events, 0) or ([], [])

    def bulk_prepare_and_receive(
        self, changes: Any, sent: Any, keep: bool, xid: str, earlier_xid: str, max_events: int
    ) -> Any:
        self._prepare(call := self._call(), _sending_nothing(changes), sent, keep, xid, earlier_xid)
        return _next_events(self._receive_bulk, call, max_events, 0) or _NOTHING

    def _prepare(self, call: Call, changes: Any, sent: Any, keep: bool, xid: str, earlier_xid: str) -> None:
        prepare = partial(self._commit, call, changes, sent, xid, keep)
        if earlier_xid:
            self.service.undecided.commit_during(call[0], earlier_xid, prepare)
        else:
            prepare()

    def _refused(self, call: Call, error: Exception) -> None:
        """A transaction must not commit without what was refused."""
        failure = Failure(f"an event that it sent was refused: {error}", splits=True, certain=True)
        self.service.sessions.rollback(
            *call, None if isinstance(error, NoSuchChannel) else failure, asked=False
        )

    def _read(self, call: Call, sent: _Sent, keep: bool = False) -> Outgoing:
        try:
            return self._outgoing(call[1], sent)
        except Exception as error:
            if not keep:
                self._refused(call, error)
            raise

    def _arrived(self, handle: Handle, sent: _Sent) -> tuple[Sequence[str], Sequence[Any]]:
        """Each event's channel, and its ES::Event."""
        bodies = sent.bodies
        if handle.packed and (bodies or sent.payloads):
            held = self.service.sessions.held_payloads(handle)
            bodies = packed.unpack_arriving(sent.payloads or map(packed.unwrap, bodies), held)
        count = len(sent.payloads) + len(sent.bodies)
        channels = [sent.channels[0]] * count if len(sent.channels) == 1 else sent.channels
        if (
            not len(bodies)
            == len(channels)
            == (len(sent.keys) or count)
            == (len(sent.places) or count)
            == count
        ):
            raise Refused(Cause.BAD_ARGUMENT)
        return channels, bodies

    def _outgoing(self, handle: Handle, sent: _Sent) -> Outgoing:
        channels, bodies = self._arrived(handle, sent)
        events, structured = [], {}
        for channel, body in zip(channels, bodies, strict=True):
            if type(body) is packed.StoredEvent:  # never a structured one
                event = PendingEvent(body.payload)
            elif body._d is ES.ANY_FORM:
                event = PendingEvent(wire.pack_any(body._v))
            else:
                event = structured_event(body._v)
                check_headers([event], partial(self._scope, channel))
                structured[event] = body._v
            events.append(event)
        if structured:  # for filters and -orderby
            wire.remember([event.payload for event in structured], list(structured.values()))
        for event, key in zip(events, sent.keys, strict=False):
            event.key = key_digest(key)
        for event, place in zip(events, sent.places, strict=False):
            if order_key := place.order_key:
                if len(order_key) > MAX_ORDER_KEY:
                    raise Refused(Cause.BAD_ARGUMENT)
                event.order_key = order_key if order_key.isascii() else order_key_of(order_key)
            if place.delay_ms:
                event.due_rank = self.service.rank_after(place.delay_ms / 1000, event.due_rank)
        return list(zip(channels, events, strict=True))

    def _scope(self, channel: str) -> Scope:
        record = self.service.channels.named(channel).record
        return Scope(record, None, record.qos)

    def postpone(self, event_id: int, after_ms: int) -> None:
        self.service.sessions.postpone(*self._call(), event_id, after_ms / 1000)

    def rollback(self, failed: bool, reason: str) -> bool:
        return self.service.sessions.rollback(*self._call(), Failure(reason, splits=True) if failed else None)

    def settle(self, number: int) -> bool:
        return self.service.sessions.settle(*self._call(), number)

    def keep_alive(self) -> None:
        self.service.sessions.keep_alive(*self._call())

    def ping(self) -> None:
        self.service.sessions.ping(*self._call())

    def backlog(self) -> int:
        return self.service.sessions.backlog(*self._call())

    def complete_since_ms(self) -> int:
        return int(self.service.sessions.complete_since(*self._call()) * 1000)

    def close(self) -> None:
        self.service.sessions.close(*self._call())


class ServiceServant(InletCalls, ES__POA.Service):
    def full_reference(self) -> Reference:
        return self.objects.reference(SERVICE_OBJECT, "service")

    def store_id(self) -> str:
        return self.service.record.store_id

    def code_set(self) -> str:
        return self.service.record.stored_codeset

    def describe(self, name: str) -> Any:
        record, limits, _, key, _ = self.service.channels.named(name)
        return ES.ChannelInfo(
            self.objects.channel_reference(key), f"{self.store_id()}.{record.token}",
            record.ptp, record.persistent, record.tran, limits.wtime, limits.ltrntime, limits.edsize,
        )  # fmt: skip

    def capacity(self, name: str) -> int:
        return self.service.channels.capacity(name)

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
        handle, last_number = self.service.sessions.open(self.caller(), name, source, request, options)
        # With its name, a handle can be told that it is fenced even after its session has been removed.
        key = f"{handle.token}.{handle.epoch}.{self.store_id()}.{quote(name).replace('.', '%2E')}"
        return ES.OpenedSession(
            self.objects.reference("session", key), self.store_id(), handle.epoch, last_number
        )

    def list_prepared(self, store_id: str) -> list[Any]:
        self._check(store_id)
        now = time.time()
        return [
            ES.Prepared(
                each.xid,
                each.name,
                each.epoch,
                each.number,
                int(max(now - each.prepared_at, 0) * 1000),
            )
            for each in self.service.undecided.listing(self.caller())
        ]

    def commit_prepared(self, store_id: str, xid: str) -> bool:
        self._check(store_id)
        return self.service.undecided.finish(self.caller(), xid, commit=True)

    def rollback_prepared(self, store_id: str, xid: str, failed: bool, reason: str) -> bool:
        self._check(store_id)
        failure = Failure(reason, splits=True) if failed else None
        return self.service.undecided.finish(self.caller(), xid, commit=False, failure=failure)

    def list_heuristics(self, store_id: str) -> list[Any]:
        self._check(store_id)
        return [
            ES.Heuristic(each.xid, each.name, each.committed) for each in self.service.undecided.heuristics()
        ]

    def forget(self, store_id: str, xid: str) -> bool:
        self._check(store_id)
        return self.service.undecided.forget(self.caller(), xid)

    def resolve(self, store_id: str, prepared: Any) -> Any:
        self._check(store_id)
        outcome = self.service.undecided.resolve(self.caller(), _branch(prepared))
        return ES.UNDECIDED if outcome is None else ES.COMMITTED if outcome else ES.ROLLED_BACK

    def unfinished(self, store_id: str) -> list[Any]:
        self._check(store_id)
        return [ES.Branch(*branch) for branch in self.service.undecided.unfinished()]

    def finish(self, store_id: str, finished: Sequence[Any]) -> None:
        self._check(store_id)
        self.service.undecided.finish_branches(self.caller(), list(map(_branch, finished)))

    def _check(self, store_id: str) -> None:
        """Another store on this port would call a committed branch rolled back."""
        if store_id != self.store_id():
            raise Refused(Cause.NO_SUCH_OBJECT)
