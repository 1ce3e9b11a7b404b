"""What callers can do with the core, and the only module that takes its lock.

`run` calls a function with the lock held. `run_exclusive` also has the writer's turn, which any change to
a record needs. The calls that carry events have methods of their own, since they may block.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from importlib import import_module
from itertools import groupby
from operator import itemgetter
from queue import Empty
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.broker import Broker
from eventservice.core.channel import Channel
from eventservice.core.clients import CONNECTION_FAILED, RECLAIMED, Clients
from eventservice.core.commit import Commit
from eventservice.core.consumer import Call, Consumer
from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.ledger import QUEUED
from eventservice.core.notification.endpoint import Admin
from eventservice.core.notification.filter import Filter, Types
from eventservice.core.ordering import overtakes
from eventservice.core.prepared import Prepared, Preparer
from eventservice.core.proxy import ABSENT, CLOSED, CONNECTED, DORMANT, Proxy
from eventservice.core.records import ChannelRecord, ProxyRecord, Role, Succession, token_of
from eventservice.core.routing import TICKS_PER_SECOND, PayloadReader
from eventservice.core.schedule import rank_after
from eventservice.core.session import Sends, Session, SourceOptions, Work
from eventservice.core.timers import NEVER, YIELD_SECONDS, Timers
from eventservice.core.transaction import CONNECTION_FAILED as CONNECTION_FAILURE
from eventservice.core.transaction import IDLE, ROLLED_BACK, WAIT
from eventservice.errors import Cause, Disconnected, Fenced, NoSuchChannel, Refused
from eventservice.filters import FilterInput, StructuredInput
from eventservice.service.callers import Callers, PullReply, Undelivered, is_among
from eventservice.service.writer import Platform, Writer
from eventservice.store import DurableStore, Lease
from eventservice.store.memory import MemoryStore

MAX_RECEIVED = 10_000  # events, by a session in one call
TIMERS_PER_TURN = 100
MAX_ROUTED_UNDER_LOCK = 10_000  # deliveries
STOP_GRACE_SECONDS = 10
STOP_STALL_SECONDS = 1  # a consumer that takes nothing for this long is not waited for

P = ParamSpec("P")
T = TypeVar("T")
Outgoing = Sequence[tuple[str, PendingEvent]]  # each with its channel's name


class Listener(Protocol):
    """Hears of what has changed, on the thread that changed it, once that holds no lock."""

    def channel_changed(self, channel: Channel) -> None:
        """It was made or removed."""

    def proxy_connected(self, proxy: Proxy) -> None: ...

    def proxy_closed(self, channel: Channel, record: ProxyRecord) -> None:
        """Its client is to be told."""

    def probe(self, proxy: Proxy, asked_at: float) -> None:
        """Start a call that asks whether its client is there."""

    def types_changed(self, channel: Channel) -> None:
        """The event types that its clients offer or want may have changed."""

    def filter_changed(self, changed: Filter, types_before: Types) -> None: ...


class Handle(NamedTuple):
    """What a session's holder has."""

    token: str
    epoch: int
    name: str = ""
    packed: bool = False  # events travel in their stored form


class Received(NamedTuple):
    deliveries: list[Delivery]
    payloads: list[bytes]
    checkpoints: dict[int, bytes]  # by event id


class WirePayloads:
    """Imports the ORB only when a payload is looked at, which most commands never do."""

    @cached_property
    def _wire(self) -> ModuleType:
        return import_module("eventservice.wire")

    def filter_input(self, payload: bytes) -> FilterInput:
        wire = self._wire
        if wire.is_structured(payload):
            with suppress(wire.Unreadable):
                return StructuredInput(
                    wire.to_structured(payload), wire.value_of, partial(wire.inspect, payload)
                )
        return FilterInput(wire.inspect(payload), False)

    def repository_id(self, payload: bytes) -> str:
        return str(self._wire.repository_id(payload))


class Service:
    def __init__(
        self,
        store: DurableStore,
        on_broken: Callable[[], None],
        lease: Lease | None = None,
        platform: Platform | None = None,
        reader: PayloadReader | None = None,
    ) -> None:
        """`on_broken` must arrange for the store to be loaded again; until then every write is refused."""
        self.store = store
        self.platform = platform = platform or Platform()
        self.reader = reader or WirePayloads()
        self.callers = Callers()
        self.listener: Listener | None = None
        self.on_timer: Callable[[], None] = lambda: None  # the first deadline has moved closer
        self._lease = lease
        self._now = platform.now
        self._lock = platform.lock()
        self._timers = Timers(platform.now, platform.wall, lambda: self.on_timer())
        self._timers.outside_clock = platform.outside_clock
        self._writer = Writer(store, platform, self._unlocked, on_broken)
        self.broker = Broker(
            store, MemoryStore, self.reader, self._timers, self._writer.write_now, self._lock.locked
        )
        self._writer.committer = self.broker.committer
        self._runtime = self.broker.runtime
        self._proxies = self.broker.directory.proxies
        self.run_exclusive(self.broker.load)

    # ---- Taking the lock ----

    def run(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        with self._lock:
            return function(*arguments, **keywords)

    def run_exclusive(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """The listener hears of the changes before this returns."""
        writer, notices = self._writer, []
        try:
            with self._lock:
                try:
                    # An answer from stale memory could roll back a committed branch, so trust no clock.
                    writer.take_turn(confirm=self._lease is not None)
                    deferred = self.broker.committer.last_deferred
                    result = function(*arguments, **keywords)
                finally:
                    writer.end_turn()
                    notices, self._runtime.notices = self._runtime.notices, []
                if self.broker.committer.last_deferred is not deferred:
                    writer.flush()
                return result
        finally:
            self._tell(notices)

    def run_steps(self, steps: Generator[Any, None, T], emit: Callable[[Any], None], *, exclusive: bool) -> T:
        """For long work: each step holds the lock, and what it yields is emitted without.

        `exclusive` is about the first step.
        """
        try:
            while True:
                item = (self.run_exclusive if exclusive else self.run)(next, steps)
                exclusive = False
                if item is not None:
                    emit(item)
                self.platform.sleep(YIELD_SECONDS)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _unlocked(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        self._lock.release()
        try:
            return function(*arguments, **keywords)
        finally:
            self._lock.acquire()

    def _with_turn(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """For a call that finds, with the lock held, that it has to change a record."""
        if self._writer.keeps_turn:
            return function(*arguments, **keywords)
        return self._unlocked(lambda: self.run_exclusive(function, *arguments, **keywords))

    def _tell(self, notices: list[tuple[Any, ...]]) -> None:
        for name, *arguments in notices if self.listener else ():
            getattr(self.listener, name)(*arguments)

    # ---- For functions that `run` calls. All but the finders may let go of the lock for a while. ----

    def without_lock(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._unlocked(function, *arguments, **keywords)

    def commit(self, commit: Commit) -> None:
        self._writer.commit(commit)

    def flush(self) -> None:
        assert self._lock.locked()
        self._writer.flush()

    def find_channel(self, key: str) -> Clients:
        assert self._lock.locked()
        if key not in self.broker.channels:
            raise Refused(Cause.NO_SUCH_OBJECT)
        return self.broker.clients_of(self.broker.channels[key])

    def find_admin(self, role: Role, key: str) -> Admin:
        assert self._lock.locked()
        number = key.partition(".")[2]
        admin = self.broker.owner_of(key).admins.get((role, int(number))) if number.isdecimal() else None
        if admin is None:
            raise Refused(Cause.NO_SUCH_OBJECT)
        self.callers.check(admin.channel.limits.allowed(role))
        admin.last_used = self._now()
        return admin

    def find_filter(self, key: str) -> Filter:
        assert self._lock.locked()
        found = self.broker.directory.filters.get(key)
        if found is None:
            raise Refused(Cause.NO_SUCH_OBJECT)
        self.callers.check_either(found.channel.limits)
        found.last_used = self._now()
        return found

    def find_proxy(self, key: str, token: str = "", *, calling: bool = True) -> Proxy:
        """A dormant one is woken, which lets go of the lock. `calling` is whether its own client asks.

        With a `token`, the key is an argument to that channel's ChannelUtil.
        """
        assert self._lock.locked()
        proxy = self._proxies.get(key)
        if proxy is None or proxy.state is not CONNECTED or (token and proxy.channel.record.token != token):
            proxy = self._wake(key, token)
            if proxy.state is ABSENT and not proxy.is_callback:
                proxy.returned()
        channel = proxy.channel
        if channel.checks_callers and calling:
            self.callers.check(channel.limits.allowed(proxy.record.role))
        if calling and (not proxy.peer or channel.record.autodiscon):
            self.callers.watch(proxy)
        proxy.last_seen = self._now()
        if self._lease:
            self.check_lease()
        return proxy

    def _wake(self, key: str, token: str) -> Proxy:
        if token and self.broker.owner_of(token) is not self.broker.clients.get(token_of(key)):
            raise Refused(Cause.BAD_ARGUMENT)
        proxy = self._proxies.get(key)
        try:
            while (
                proxy is None or proxy.state is CLOSED or (proxy.state is DORMANT and not proxy.is_callback)
            ):
                if key not in self._proxies:  # look first, so that a stale reference delays nobody
                    self.broker.owner_of(key).dormant_record(key)
                proxy = self._with_turn(lambda: self.broker.owner_of(key).wake(key))
        except Refused as refusal:
            if token and refusal.cause is Cause.NO_SUCH_OBJECT:
                raise Refused(Cause.BAD_ARGUMENT) from None
            raise
        return proxy

    def route(self, channel: Channel, events: Sequence[PendingEvent], supplier: str = "") -> None:
        router = channel.router or channel.make_router()
        if router.runs_filters or len(events) * len(router.routes) > MAX_ROUTED_UNDER_LOCK:
            self._unlocked(router.route, events, self.platform.wall(), supplier)
        else:
            router.route(events, self.platform.wall(), supplier)

    def receive(
        self,
        consumer: Consumer,
        look: Callable[[int, bool], list[Delivery]],
        max_events: int,
        seconds: float,
        *,
        user: Proxy | Session | None = None,
        peek: bool = False,
        pacing: float = 0,
    ) -> list[Delivery]:
        """The one way to get events: repeat `look` whenever there may be some, until the time is up.

        `user` is given when this is a client's call; one whose connection has broken takes nothing. With
        `pacing`, the first event waits that long for the batch to fill, and nothing is taken meanwhile.
        """
        callers, now = self.callers, self._now
        if user and callers.failed and callers.current() in callers.failed:
            raise Refused(Cause.CANCELLED)
        if self._lease:
            self.check_lease()
        taken = [] if pacing else look(max_events, peek)
        if taken or not (seconds > 0 or consumer.behind):
            return taken

        signal = self.platform.signal()
        call = consumer.call = Call(lambda: signal.put(None), callers.block(user) if user else "")
        limits = consumer.channel.limits
        deadline = now() + seconds
        give_up = max(deadline, now() + limits.wtime)  # events may come faster than a filter tests them
        batch_due = 0.0  # set while a first event waits for the batch to fill
        try:
            while True:
                if pacing and not batch_due and look(1, True):
                    batch_due = now() + min(pacing, seconds)
                if batch_due and (now() >= batch_due or consumer.could_fill(max_events)):
                    if taken := look(max_events, False):
                        return taken
                    if not consumer.behind:  # other consumers have taken them, or they have expired
                        batch_due = 0
                if consumer.behind and now() < give_up:
                    self._catch_up(consumer)
                elif (remaining := (batch_due or deadline) - now()) > 0:
                    consumer.listen(call, watching=bool(batch_due))
                    with suppress(Empty):
                        self._unlocked(signal.get, timeout=remaining)
                else:
                    return []
                if self._lease:
                    self.check_lease()
                if call.error:
                    raise call.error
                if call.peer in callers.failed:
                    raise Refused(Cause.CANCELLED)
                if user and consumer.channel.limits is not limits:  # its address may no longer be allowed
                    limits = consumer.channel.limits
                    callers.recheck_consumer(self.broker.allowed, limits)
                if not pacing and (taken := look(max_events, peek)):
                    return taken
        finally:
            consumer.leave(call)
            if user:
                callers.unblock(call.peer)
                user.last_seen = now()

    def _catch_up(self, consumer: Consumer) -> None:
        selector = consumer.selector
        if selector and (page := selector.next_page()):
            selector.record(self._unlocked(selector.test, page))
        else:
            self._writer.flush()
            self._unlocked(self.platform.sleep, YIELD_SECONDS)

    # ---- Proxies ----

    def make_channel(self, record: ChannelRecord) -> Channel:
        """For a factory."""
        if self._runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        return self.run_exclusive(self.broker.configure, channels=[record])[0]

    def connect(self, key: str, callback: str, link: str) -> None:
        """`link` is the callback's object key, if that could be one of this service's proxies."""

        def connect() -> None:
            proxy = self.find_proxy(key)
            clients = self.broker.clients_of(proxy.channel)
            clients.check_connect(proxy, callback, self.callers.current())
            far = self.broker.link_for(proxy, link) if link and proxy.is_callback else ""
            clients.connect(proxy, self.callers.current(), callback, far)

        self.run_exclusive(connect)

    def push(self, key: str, events: Sequence[PendingEvent]) -> None:
        """All or nothing."""
        with self._lock:
            proxy = self.find_proxy(key)
            router = proxy.channel.router
            if router and len(events) == 1 and not router.runs_filters:
                router.route(events, self.platform.wall(), key)
            else:
                self.route(proxy.channel, events, key)
                proxy = self.find_proxy(key)
            if proxy.transaction.state is not IDLE:
                self.callers.watch(proxy)  # so that its room can be taken back if it dies
            if commit := proxy.push(events):
                self._writer.commit(commit)

    def push_refused(self, key: str) -> None:
        """A push has failed, perhaps before it reached the core. So its transaction must not commit."""
        with self._lock:
            if proxy := self._proxies.get(key):
                proxy.transaction.abort()

    def pull(self, key: str, max_events: int, *, wait: bool, reply: PullReply | None = None) -> list[bytes]:
        with self._lock:
            proxy = self.find_proxy(key)
            consumer, channel, pacing = proxy.consumer, proxy.channel, 0.0
            if proxy.is_callback:
                raise Refused(Cause.WRONG_MODEL)
            if consumer is None:
                raise Disconnected
            if consumer.call:
                consumer.interrupt(Refused(Cause.CANCELLED))
            if max_events > 1:
                max_events = min(max_events, proxy.scope().in_force("MaximumBatchSize"))
                pacing = (
                    proxy.qos.get("PacingInterval", 0) / TICKS_PER_SECOND if wait and max_events > 1 else 0
                )
            look, seconds = (proxy.pull, channel.limits.wtime) if wait else (proxy.try_pull, 0)
            try:
                taken = self.receive(consumer, look, max_events, seconds, user=proxy, pacing=pacing)
            except Refused:
                if self.callers.failed and self.callers.current() in self.callers.failed:
                    proxy.transaction.abort(CONNECTION_FAILURE)
                raise
            if not taken:
                if wait:
                    raise Refused(Cause.WAIT_TIMEOUT)
                return []
            payloads = channel.payloads(taken)
            transaction = proxy.transaction
            number = 0 if transaction.state is IDLE else transaction.id
            if reply:
                if (count := reply.fit(payloads)) < len(taken):
                    (transaction.release if number else consumer.requeue)(taken[count:])
                    del taken[count:], payloads[count:]
                if not count:
                    raise Refused(Cause.CANCELLED)
                reply.undo = partial(self._undo_pull, proxy, number, taken, payloads)
            keyed = consumer.queue.indexed or taken[0].replayed or taken[-1].replayed
            proxy.last_pulled = [(each.order_key, each.replayed) for each in taken] if keyed else ()
            if not number:
                commit = consumer.ack(taken)
                commit.in_one_piece = True  # `_undo_pull` may have to reverse it
                self._writer.commit(commit)
            return payloads

    def _undo_pull(
        self,
        proxy: Proxy,
        transaction_id: int,
        taken: list[Delivery],
        payloads: list[bytes],
        why: Undelivered,
    ) -> None:
        """The pull's reply has not reached the client."""
        in_doubt = why in (Undelivered.IN_DOUBT, Undelivered.RESET)
        failure = None
        if why is not Undelivered.ABANDONED:
            # A plain pull is at most once, so what its client may have must not come again by itself.
            final = not transaction_id and (in_doubt or why is Undelivered.UNSENDABLE)
            splits = not (final and in_doubt)
            failure = Failure(why.value, prompt=True, splits=splits, certain=True, final=final)
        fields = {
            "channel": proxy.channel.path,
            "client": proxy.label,
            "event": taken[0].id,
            "count": len(taken),
        }
        log.warning("reply_in_doubt" if in_doubt else "reply_undelivered", **fields, reason=why.value)
        if transaction_id:
            with self._lock:
                transaction = proxy.transaction
                released = transaction.id == transaction_id and transaction.release(taken, failure)
                if released and (failure or overtakes(transaction.held, taken)):
                    transaction.abort()
        elif proxy.consumer:
            try:
                self.run_exclusive(proxy.consumer.restore, taken, payloads, failure)
            except Refused as refusal:
                log.error("events_lost", **fields, reason=refusal)

    def local_begin(self, token: str, key: str) -> None:
        with self._lock:
            proxy = self.find_proxy(key, token)
            if proxy.begin():
                return
            self._with_turn(lambda: self.find_proxy(key, token).save(transacted=True))
            self.find_proxy(key, token).begin()

    def local_commit(self, token: str, key: str, xid: str | None = None) -> None:
        """With an `xid`, prepare it instead."""
        with self._lock:
            proxy = self.find_proxy(key, token)
            transaction = proxy.local_transaction()
            if events := transaction.events.get(proxy.channel):
                number = transaction.id
                self._route_again(proxy.channel, events)
                if transaction.id != number:  # later calls have ended it meanwhile, and begun another
                    raise Refused(Cause.ROLLED_BACK)
            if xid is None:
                self._writer.commit(transaction.commit())
                return
            self.broker.prepared.check(xid)
            work = transaction.commit(preparing=True)
            source, target = (proxy.channel.id, 0) if proxy.consumer else (0, proxy.channel.id)
            by = Preparer(proxy.label, source=source, target=target)
            self._writer.commit(self.broker.prepared.prepare(xid, work, by, proxy.consumer))

    def _route_again(self, channel: Channel, events: Sequence[PendingEvent]) -> None:
        """Subscribers may have changed since the push, and the write would filter under the lock."""
        router = channel.router or channel.make_router()
        if router.runs_filters and (stale := [event for event in events if event.router is not router]):
            copies = list(map(copy, stale))  # a second commit call may be reading the events
            self.route(channel, copies)
            for event, routed in zip(stale, copies, strict=True):
                event.router, event.targets = routed.router, routed.targets

    def local_rollback(self, token: str, key: str) -> None:
        with self._lock:
            self.find_proxy(key, token).local_transaction().rollback(ROLLED_BACK)
            self._writer.flush()

    def pull_cancel(self, token: str, key: str) -> None:
        with self._lock:
            self.find_proxy(key, token).cancel_pull()

    def pull_wait(self, token: str, key: str) -> None:
        with self._lock:
            try:
                proxy = self.find_proxy(key, token)
            except Refused as refusal:
                if refusal.cause is Cause.BAD_ARGUMENT and token_of(key) == token:
                    raise Disconnected from None  # it was one of this channel's
                raise
            proxy.cancel_pull()
            if proxy.consumer is None:
                raise Disconnected
            try:
                if not self.receive(
                    proxy.consumer, proxy.pull_wait, 1, proxy.channel.limits.wtime, user=proxy, peek=True
                ):
                    raise Refused(Cause.WAIT_TIMEOUT)
            except Refused as refusal:
                if refusal.cause is Cause.TRANSACTION_TIMEOUT:
                    proxy.transaction.step(WAIT)  # reporting the timeout ends the transaction
                raise

    # ---- Sessions ----

    def open_session(
        self, name: str, source: str, request: int | None, options: SourceOptions | None = None
    ) -> tuple[Handle, int]:
        """The handle, and the highest commit number that the name has used."""

        def open_it() -> tuple[Handle, int]:
            clients = self.broker.clients_of(self.broker.channel(source)) if source else None
            if clients:
                self.callers.check(clients.channel.limits.conallow)
            self.check_session_access(name)
            session, epoch = self.broker.sessions.open(
                name, clients, self.callers.current(), request, options or SourceOptions()
            )
            if epoch == session.record.epoch:
                self.callers.watch(session)
            return Handle(session.record.token, epoch, name), session.record.used

        return self.run_exclusive(open_it)

    def check_session_access(self, name: str) -> None:
        """Only a caller who may read a session's source may fence it, or touch its branches."""
        session = self.broker.sessions.by_name.get(name)
        if session and (source := self.broker.channels.get(session.record.source)):
            self.callers.check(source.limits.conallow)

    def find_session(self, handle: Handle, *, again: bool = False) -> Session:
        """Waits for any commit of the session's own, which lets go of the lock. `again`: in the same call."""
        assert self._lock.locked()
        while True:
            session = self.broker.sessions.by_token.get(handle.token)
            if session is None and handle.name not in self.broker.sessions.by_name:
                raise Refused(Cause.NO_SUCH_OBJECT)
            if session is None or session.record.epoch != handle.epoch:
                raise Fenced
            if not session.committing:
                break
            if session.committing.done:  # only a write that broke the service leaves it so
                raise Refused(Cause.STORE_UNAVAILABLE)
            self._writer.commit(session.committing, submit=False)
        if session.reader and session.reader.channel.checks_callers:
            self.callers.check(session.reader.channel.limits.conallow)
        session.last_seen, session.cut_off_at, session.holder_gone = self._now(), None, False
        if not again or self.callers.failed:
            self.callers.watch(session)
        return session

    def find_reader(self, handle: Handle, *, again: bool = False) -> tuple[Session, Consumer]:
        """The session, with its place among its source's consumers."""
        session = self.find_session(handle, again=again)
        while session.reader is None or session.reader.state is not CONNECTED:
            self._with_turn(self._reattach, handle)
            session = self.find_session(handle)
        session.reader.last_seen = session.last_seen
        assert session.reader.consumer
        return session, session.reader.consumer

    def _reattach(self, handle: Handle) -> None:
        session = self.find_session(handle)
        if not session.record.source:
            raise Refused(Cause.WRONG_MODEL)
        if session.reader and session.reader.channel.removed:  # one of the same name is another channel
            raise NoSuchChannel(session.reader.channel.path)
        source = self.broker.channel(session.record.source)
        self.callers.check(source.limits.conallow)
        self.broker.sessions.reattach(session, self.broker.clients_of(source))

    def session_receive(
        self, handle: Handle, max_events: int, seconds: float, *, again: bool = False
    ) -> Received:
        if max_events < 1:
            raise Refused(Cause.BAD_ARGUMENT)
        with self._lock:
            session, consumer = self.find_reader(handle, again=again)
            channel, seconds = consumer.channel, min(seconds, consumer.channel.limits.wtime)
            if consumer.call:
                session.cancel_receive()
            try:
                taken = self.receive(
                    consumer, session.receive, min(max_events, MAX_RECEIVED), seconds, user=session
                )
            except Disconnected:
                raise NoSuchChannel(channel.path) from None
            return Received(taken, channel.payloads(taken), channel.checkpoints(taken))

    def session_send(self, handle: Handle, outgoing: Outgoing) -> None:
        with self._lock:
            sends = self._routed(handle, outgoing)
            self.find_session(handle).send(sends)

    def session_commit(self, handle: Handle, work: Work, outgoing: Outgoing, xid: str | None = None) -> int:
        """Returns how many of the sent events were not stored, since their keys were known.

        With an `xid`, the work is prepared instead.
        """
        with self._lock:
            # A repeat must succeed even if what it sends would now be refused.
            session, sends = self.find_session(handle), Sends()
            if outgoing and not 0 < work.number == session.record.committed:
                sends = self._routed(handle, outgoing)
                if session.committing or session.record.epoch != handle.epoch:  # filters let go of the lock
                    session = self.find_session(handle)
            if not 0 < work.number == session.record.committed:
                commit = (
                    session.commit(work, sends) if xid is None else self._prepare(session, work, sends, xid)
                )
                self._writer.commit(commit)
                return commit.skipped
            if not work.checkpoint:  # the events received with it went into a reply that was lost
                session.rollback()
            return session.record.skipped

    def _prepare(self, session: Session, work: Work, sends: Sends, xid: str) -> Commit:
        try:
            if work.databases:
                raise Refused(Cause.BAD_ARGUMENT)
            self.broker.prepared.check(xid)
        except Refused:
            if work.number > session.record.used:  # a late copy must leave newer work alone
                session.rollback()
            raise
        record = session.record
        by = Preparer(session.label, record.token, record.name, record.epoch, work.number)
        commit = session.commit(work, sends, preparing=True)
        session.committing = self.broker.prepared.prepare(xid, commit, by, session.transaction.consumer)
        return session.committing

    def _routed(self, handle: Handle, outgoing: Outgoing) -> Sends:
        sends = Sends()
        try:
            for name, run in groupby(outgoing, key=itemgetter(0)):
                channel = self.broker.channel(name)
                if channel.checks_callers:
                    self.callers.check(channel.limits.supallow)
                sends.append((channel, events := list(map(itemgetter(1), run))))
                self.route(channel, events)
        except (NoSuchChannel, Refused):
            self.find_session(handle).rollback()
            raise
        return sends

    def session_rollback(self, handle: Handle, failure: Failure | None, *, asked: bool = True) -> bool:
        """Whether the transaction's event became a dead letter. A client that has `asked` is told once."""
        with self._lock:
            session = self.find_session(handle)
            session.rollback(failure)
            died = session.transaction.made_dead_letter
            session.transaction.made_dead_letter = died and not asked
            self._writer.flush()
            return died

    # ---- Prepared transactions ----

    def list_prepared(self) -> list[Prepared]:
        """Those that the caller may finish. Taking the turn waits for any that are being stored."""
        return self.run_exclusive(
            lambda: [
                each
                for each in self.broker.prepared.by_xid.values()
                if each.stored and self._may_finish(each)
            ]
        )

    def finish_prepared(
        self, xid: str, *, commit: bool, failure: Failure | None = None, by_client: bool = True
    ) -> bool:
        """False if nothing is prepared under this id."""
        with self._lock:
            if ending := self._ending(xid, commit, failure, by_client):
                self._writer.commit(ending)
            return bool(ending)

    def commit_prepared_during(self, xid: str, call: Callable[[], object]) -> None:
        """As `finish_prepared`, but sharing the write of `call`. Each of the two may fail by itself."""
        with self._lock:
            if ending := self._ending(xid, commit=True):
                self.broker.committer.submit(ending)
        try:
            call()
        finally:
            if ending and not ending.done:
                self.run(self._writer.commit, ending, submit=False)
        if ending and ending.error:
            raise ending.error

    def _ending(
        self, xid: str, commit: bool, failure: Failure | None = None, by_client: bool = True
    ) -> Commit | None:
        registry = self.broker.prepared
        if xid not in registry.by_xid:
            self._with_turn(lambda: None)  # raises on a former leader, whose memory may be stale
        while (prepared := registry.by_xid.get(xid)) and prepared.writing:
            if prepared.writing.done:  # only a write that broke the service leaves it so
                raise Refused(Cause.STORE_UNAVAILABLE)
            self._writer.commit(prepared.writing, submit=False)
        if prepared is None:
            return None
        if by_client and not self._may_finish(prepared):
            raise Refused(Cause.NOT_ALLOWED)
        return registry.commit(prepared) if commit else registry.rollback(prepared, failure)

    def _may_finish(self, prepared: Prepared) -> bool:
        for channel in self.broker.prepared.channels_of(prepared):
            listed = channel.limits.conallow if channel.id == prepared.source else channel.limits.supallow
            if listed and not is_among(self.callers.current(), listed):
                return False
        return True

    # ---- The service as a whole ----

    def rank_after(self, seconds: float, not_before: int = 0) -> int:
        """For an event that is to be delayed. Needs no lock."""
        return rank_after(self._timers, seconds, not_before)

    def check_lease(self) -> None:
        """Another node may have taken over while this process was frozen. Needs no lock."""
        if self._lease and self._now() > self._lease.valid_until:
            raise Refused(Cause.STORE_UNAVAILABLE)

    def hold_if_deposed(self) -> None:
        """For a caller that cannot be refused. The process is about to be replaced."""
        while self._lease and self._now() > self._lease.valid_until:
            self.platform.sleep(0.1)

    def active_clients(self, since: float) -> int:
        """Takes no lock: the thread that asks must stay free to hear of a stop."""
        return sum(proxy.last_seen >= since for proxy in list(self._proxies.values()))

    def connection_failed(self, peer: str, users: Sequence[Proxy | Session]) -> None:
        with self._lock:
            for user in users:
                if user.connection_failed(peer) and isinstance(user, Proxy):
                    self._with_turn(self.reclaim, user, CONNECTION_FAILED)

    def disconnect(self, proxy: Proxy, reason: str, *, tell_client: bool = False) -> None:
        """For `run_exclusive`."""
        if proxy.state is not CLOSED:
            self.broker.clients_of(proxy.channel).disconnect([proxy], reason, tell_clients=tell_client)

    def reclaim(self, proxy: Proxy, reason: str) -> None:
        """As `disconnect`, for a client that has gone without a word. What nobody else gets is kept."""
        if proxy.state is not CLOSED:
            self.broker.clients_of(proxy.channel).disconnect([proxy], reason, succession=Succession())

    def probed(self, proxy: Proxy, asked_at: float, why_absent: str) -> None:
        """Take in a probe's answer, and reclaim the client if it has been away too long."""

        def reclaim() -> None:
            if proxy.probed(asked_at, why_absent):
                self.reclaim(proxy, RECLAIMED)

        if self.run(proxy.probed, asked_at, why_absent):
            with suppress(Refused):  # the next probe tries again
                self.run_exclusive(reclaim)

    def run_timers(self, limit: int = TIMERS_PER_TURN) -> float:
        """Run some of the timers that are due, and write what they commit. Returns the next deadline."""
        notices = []
        try:
            with self._lock:
                try:
                    self._timers.follow_wall_clock()
                    now = self._now()
                    for _ in range(limit):
                        timer = self._timers.first()
                        if timer is None or timer.due > now:
                            break
                        if timer.writes_records:
                            self._with_turn(timer.fire)
                        else:
                            timer.fire()
                        if self.broker.committer.pending:
                            break
                finally:
                    # A timer must not run again before its commit is applied: it would find the same work.
                    self._writer.flush()
                if not self._writer.changing_records:  # else they are that caller's to deliver
                    notices, self._runtime.notices = self._runtime.notices, []
                timer = self._timers.first()
                return timer.due if timer else NEVER
        finally:
            self._tell(notices)

    def wind_down(self, *, gently: bool) -> None:
        """Refuse new work. Gently, first give transactions time to end and volatile events to drain."""
        transactions, large = self.broker.directory.transactions.all, self.broker.committer.large
        with self._lock:
            self._runtime.stopping = True
            for proxy in self._proxies.values():
                proxy.wake()
            deadline = self._now() + (STOP_GRACE_SECONDS if gently else 0)
            last_undelivered, progressed_at = 0, self._now()
            while (now := self._now()) < deadline:
                self._writer.flush()
                if (undelivered := sum(map(_undelivered, self.broker.clients.values()))) != last_undelivered:
                    last_undelivered, progressed_at = undelivered, now
                working = large.unanswered or any(each.events or each.held for each in transactions)
                if not working and not (undelivered and now - progressed_at < STOP_STALL_SECONDS):
                    break
                self._unlocked(self.platform.sleep, 0.02)
            for transaction in list(transactions):
                transaction.abort()
            for proxy in self._proxies.values():
                if proxy.consumer:
                    proxy.consumer.interrupt(Refused(Cause.SERVICE_STOPPING))

    def close(self) -> None:
        """Write what is pending, and keep the lock and the turn for good."""
        self._lock.acquire()
        with suppress(Refused):
            self._writer.take_turn(confirm=False)
            self._writer.flush()
            self.store.close()


def _undelivered(clients: Clients) -> int:
    """Volatile events that have a consumer, and stored ones that are on their way to one."""
    channel = clients.channel
    if channel.persistent:
        return sum(len(queue.in_flight) for queue in channel.queues.values())
    queued = channel.ledger.counts[QUEUED]
    return queued if queued and clients.connected("consumer") else 0
