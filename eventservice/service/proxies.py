"""What a proxy's client does: connecting, pushing, pulling, and local transactions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.routing import TICKS_PER_SECOND
from eventservice.core.clients.clients import RECLAIMED
from eventservice.core.clients.presence import ABSENT, CONNECTED, NEW
from eventservice.core.clients.proxy import Proxy
from eventservice.core.commit import Commit
from eventservice.core.event import PendingEvent
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.ordering import overtakes
from eventservice.core.records import ProxyRecord, token_of
from eventservice.core.subscription.consumer import Consumer
from eventservice.core.transaction.participant import CONNECTION_FAILED, ROLLED_BACK, WAIT, Participant
from eventservice.core.transaction.stored import Preparer
from eventservice.core.transaction.transaction import Transaction
from eventservice.errors import Cause, Disconnected, Refused
from eventservice.service.engine import Engine, view_of
from eventservice.service.finding import find_proxy
from eventservice.service.values import Caller, ChannelView, Detail, Failure, PullReply, Undelivered

_facts = attrgetter("order_key", "replayed", "pushed_at")


class Connecting(NamedTuple):
    channel: ChannelView
    needs_thread: bool  # the service will start calling its client
    probe_at: float  # if not 0: first ask whether its client's old address answers, and pass this to `probed`


class Proxies:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = engine.lock
        self._broker = engine.broker

    # ---- Coming and going ----

    def before_connect(self, caller: Caller, key: str) -> Connecting:
        with self._lock:
            proxy = find_proxy(self._engine, caller, key)
            presence = proxy.presence
            # Its owner may have restarted, with no event to show that the old address is dead.
            again = proxy.is_callback and proxy.durable and presence.state in (CONNECTED, ABSENT)
            probe_at = presence.start_probe() if again and not presence.link_state else 0
            return Connecting(view_of(proxy.channel), proxy.is_callback and presence.state is NEW, probe_at)

    def connect(self, caller: Caller, key: str, callback: str = "", link: str = "") -> None:
        """`link` is the callback's object key, if that could be one of this service's proxies."""

        def connect() -> None:
            proxy = find_proxy(self._engine, caller, key)
            clients = self._broker.clients_of(proxy.channel)
            clients.check_connect(proxy, callback)
            far = self._broker.link_for(proxy, link) if link and proxy.is_callback else ""
            clients.connect(proxy, caller.address, callback, far)

        self._engine.run_exclusive(connect)

    def disconnect(self, caller: Caller, key: str) -> None:
        def disconnect() -> None:
            proxy = find_proxy(self._engine, caller, key)
            self._broker.clients_of(proxy.channel).disconnect([proxy], "the client disconnected", tell=True)

        self._engine.run_exclusive(disconnect)

    def suspend(self, caller: Caller, key: str, suspended: bool) -> bool:
        """False if that was so already."""
        return self._engine.run_exclusive(lambda: find_proxy(self._engine, caller, key).suspend(suspended))

    def called_back(self) -> list[str]:
        """The keys of those whose clients the service is to call."""
        with self._lock:
            return [
                key
                for key, p in self._broker.directory.proxies.items()
                if p.is_callback and p.record.callback
            ]

    def peek(self, key: str) -> tuple[ChannelView, ProxyRecord] | None:
        """Without counting as a call of its client's."""
        with self._lock:
            proxy = self._broker.directory.proxies.get(key)
            return (view_of(proxy.channel), proxy.record) if proxy else None

    def probed(self, key: str, asked_at: float, why_absent: str) -> None:
        """Take in a probe's answer, and reclaim the client if it has been away too long."""

        def overdue() -> Proxy | None:
            proxy = self._broker.directory.proxies.get(key)
            return proxy if proxy and proxy.presence.probed(asked_at, why_absent) else None

        def reclaim() -> None:
            if proxy := overdue():
                self._broker.clients_of(proxy.channel).reclaim([proxy], RECLAIMED, dead=True)

        if self._engine.run(overdue):
            with suppress(Refused):  # the next probe tries again
                self._engine.run_exclusive(reclaim)

    # ---- Pushing ----

    def push(self, caller: Caller, key: str, events: Sequence[PendingEvent]) -> None:
        """All or nothing."""
        engine = self._engine
        with self._lock:
            proxy = find_proxy(engine, caller, key)
            if engine.route(proxy.channel, events, key):
                proxy = find_proxy(engine, caller, key)
            proxy.participant.check_arrival(caller.arrived)
            if proxy.participant.transaction:
                engine.callers.watch(proxy, caller.address)  # so that its room can be taken back if it dies
            if commit := proxy.push(events):
                engine.commit(commit)

    def push_refused(self, caller: Caller, key: str) -> None:
        """A push has failed, perhaps before it reached the core. So its transaction must not commit."""
        with self._lock:
            proxy = self._broker.directory.proxies.get(key)
            if proxy and not proxy.participant.is_late(caller.arrived):
                proxy.participant.abort()

    # ---- Pulling ----

    def pull(
        self,
        caller: Caller,
        key: str,
        max_events: int,
        *,
        wait: bool,
        reply: PullReply | None = None,
        join: Callable[[Proxy], Participant] | None = None,  # gives its part in a global transaction
    ) -> list[bytes]:
        with self._lock:
            proxy = find_proxy(self._engine, caller, key)
            if proxy.is_callback:
                raise Refused(Cause.WRONG_MODEL)
            if proxy.consumer is None:
                raise Disconnected
            part = join(proxy) if join else proxy.participant
            if part.is_late(caller.arrived):
                raise Refused(Cause.CANCELLED)
            if taken := self._take(caller, proxy, part, proxy.consumer, max_events, wait):
                return self._hand_over(proxy, part, proxy.consumer, taken, reply)
            if wait:
                raise Refused(Cause.WAIT_TIMEOUT)
            return []

    def _take(
        self, caller: Caller, proxy: Proxy, part: Participant, consumer: Consumer, count: int, wait: bool
    ) -> list[Delivery]:
        pacing = 0.0
        if consumer.call:
            consumer.interrupt(Refused(Cause.CANCELLED))
        if count > 1:
            count = min(count, proxy.scope().in_force("MaximumBatchSize"))
            pacing = proxy.qos.get("PacingInterval", 0) / TICKS_PER_SECOND if wait and count > 1 else 0
        look, seconds = (proxy.pull, proxy.channel.limits.wtime) if wait else (proxy.try_pull, 0)
        if part is not proxy.participant:
            look = partial(look, part=part)
        try:
            return self._engine.receive(consumer, look, count, seconds, (proxy, caller), pacing=pacing)
        except Refused:
            if caller.address in self._engine.callers.failed and not part.is_late(caller.arrived):
                part.abort(CONNECTION_FAILED)
            raise

    def _hand_over(
        self,
        proxy: Proxy,
        part: Participant,
        consumer: Consumer,
        taken: list[Delivery],
        reply: PullReply | None,
    ) -> list[bytes]:
        payloads, transaction = proxy.channel.payloads(taken), part.transaction
        if reply:
            if (count := reply.fit(payloads)) < len(taken):
                (part.release if transaction else consumer.requeue)(taken[count:])
                del taken[count:], payloads[count:]
            if not count:
                raise Refused(Cause.CANCELLED)
            reply.undo = partial(self._undo_pull, proxy, part, transaction, taken, payloads)
        proxy.last_pulled = list(map(_facts, taken))
        if not transaction:
            commit = Commit(consumer.ack(taken))
            commit.in_one_piece = True  # `_undo_pull` may have to reverse it
            self._engine.commit(commit)
        return payloads

    def _undo_pull(
        self,
        proxy: Proxy,
        participant: Participant,
        within: Transaction | None,
        taken: list[Delivery],
        payloads: list[bytes],
        why: Undelivered,
    ) -> None:
        """The pull's reply has not reached the client."""
        in_doubt, failure = why in (Undelivered.IN_DOUBT, Undelivered.RESET), None
        if why is not Undelivered.ABANDONED:
            # A plain pull is at most once, so what its client may have must not come again by itself.
            final = not within and (in_doubt or (why is Undelivered.UNSENDABLE and len(taken) == 1))
            failure = Failure(why.value, prompt=True, splits=True, certain=True, final=final)
        fields = {
            "channel": proxy.channel.path,
            "client": proxy.label,
            "event": taken[0].id,
            "count": len(taken),
        }
        log.warning("reply_in_doubt" if in_doubt else "reply_undelivered", **fields, reason=why.value)
        if within:
            with self._lock:
                released = participant.transaction is within and participant.release(taken, failure)
                if released and (failure or overtakes(participant.held, taken)):
                    participant.abort()
        elif proxy.consumer:
            try:
                self._engine.run_exclusive(proxy.consumer.restore, taken, payloads, failure)
            except Refused as refusal:
                log.error("events_lost", **fields, reason=refusal)

    # ---- ES::ChannelUtil. Each takes the channel's token, and the proxy's key. ----

    def _participant(self, caller: Caller, token: str, key: str) -> tuple[Proxy, Participant]:
        proxy = find_proxy(self._engine, caller, key, token)
        proxy.participant.check_arrival(caller.arrived)
        return proxy, proxy.local_participant()

    def local_begin(self, caller: Caller, token: str, key: str) -> None:
        with self._lock:
            if not self._participant(caller, token, key)[0].begin():
                self._engine.with_turn(
                    lambda: find_proxy(self._engine, caller, key, token).save(transacted=True)
                )
                self._participant(caller, token, key)[0].begin()

    def local_commit(self, caller: Caller, token: str, key: str, xid: str | None = None) -> None:
        """With an `xid`, prepare it instead."""
        stored = self._broker.stored
        with self._lock:
            proxy, participant = self._participant(caller, token, key)
            channel, transaction = proxy.channel, participant.transaction
            if transaction and (events := transaction.events.get(channel)):
                self.route_again(channel, events)
                participant.check_arrival(caller.arrived)
            if xid is None:
                self._engine.commit(participant.commit())
                return
            stored.check(xid)
            commit = participant.commit(preparing=True)
            source, target = (channel.id, 0) if proxy.consumer else (0, channel.id)
            stored.prepare(xid, commit, Preparer(proxy.label, source=source, target=target), transaction)
            self._engine.writer.wait_for(commit)

    def route_again(self, channel: Channel, events: Sequence[PendingEvent]) -> None:
        """Subscribers may have changed since the push, and the write would filter under the lock."""
        router = channel.current_router()
        if router.runs_filters and (stale := [event for event in events if event.router is not router]):
            copies = list(map(copy, stale))  # a second commit call may be reading the events
            self._engine.unlocked(router.route, copies, self._engine.platform.wall())
            for event, routed in zip(stale, copies, strict=True):
                event.router, event.followers, event.targets = routed.router, routed.followers, routed.targets

    def local_rollback(self, caller: Caller, token: str, key: str) -> None:
        with self._lock:
            proxy = find_proxy(self._engine, caller, key, token)
            if not proxy.participant.is_late(caller.arrived):  # otherwise its transaction has ended already
                proxy.local_participant().rollback(ROLLED_BACK)
            self._engine.flush()

    def pull_cancel(self, caller: Caller, token: str, key: str) -> None:
        with self._lock:
            find_proxy(self._engine, caller, key, token).cancel_pull()

    def pull_wait(self, caller: Caller, token: str, key: str) -> None:
        with self._lock:
            try:
                proxy = find_proxy(self._engine, caller, key, token)
            except Refused as refusal:
                if refusal.cause is Cause.BAD_ARGUMENT and token_of(key) == token:
                    raise Disconnected from None  # it was one of this channel's
                raise
            proxy.cancel_pull()
            if proxy.consumer is None:
                raise Disconnected
            wtime = proxy.channel.limits.wtime
            try:
                if not self._engine.receive(
                    proxy.consumer, proxy.pull_wait, 1, wtime, (proxy, caller), peek=True
                ):
                    raise Refused(Cause.WAIT_TIMEOUT)
            except Refused as refusal:
                if refusal.cause is Cause.TRANSACTION_TIMEOUT:
                    proxy.participant.check(WAIT)  # reporting the timeout ends the transaction
                raise

    def last_details(self, caller: Caller, token: str, key: str) -> tuple[list[Detail], list[float]]:
        """With the times of the pushes."""
        with self._lock:
            pulled = find_proxy(self._engine, caller, key, token).last_pulled
            return [Detail(each[0], bool(each[1])) for each in pulled], [each[2] for each in pulled]
