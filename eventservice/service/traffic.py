"""What clients do through proxies: push, pull and local transactions."""

from collections.abc import Sequence
from copy import copy
from functools import partial

from eventservice import log
from eventservice.core import supplying, transactions
from eventservice.core.changes import Change
from eventservice.core.channels import Channel, Proxy
from eventservice.core.events import Delivery, Draft
from eventservice.core.failures import Failure, put_back
from eventservice.core.transactions import Transaction
from eventservice.errors import Cause, Disconnected, Refused
from eventservice.service.callers import PullReply, Undelivered
from eventservice.service.engine import Engine
from eventservice.service.pacing import linger


def route(engine: Engine, channel: Channel, drafts: Sequence[Draft], supplier: Proxy | None = None) -> bool:
    """Called with the lock held. Returns True if it let go of that, to run filters."""
    routing = channel.routing or engine.broker.routing(channel)
    wall = engine.broker.wall()
    if not routing.looks_inside:
        for draft in drafts:
            routing.route(draft, wall, supplier)
        return False
    with engine.unlocked():
        for draft in drafts:
            routing.route(draft, wall, supplier)
    return True


def push(engine: Engine, key: str, drafts: Sequence[Draft]) -> None:
    """All or nothing."""
    with engine.lock:
        proxy = engine.proxy(key)
        if route(engine, proxy.channel, drafts, proxy):
            proxy = engine.proxy(key)
        if change := supplying.push(engine.broker, proxy, drafts):
            engine.writer.commit(change)


def push_refused(engine: Engine, key: str) -> None:
    """A push has failed, perhaps before it reached the core; its transaction must not commit without it."""
    with engine.lock:
        proxy = engine.broker.proxies.get(key)
        if proxy and proxy.transaction:
            transactions.spoil(engine.broker, proxy.transaction)


def pull(engine: Engine, key: str, most: int, *, wait: bool, reply: PullReply | None = None) -> list[bytes]:
    broker = engine.broker
    with engine.lock:
        proxy = engine.proxy(key)
        if proxy.driven:
            raise Refused(Cause.WRONG_MODEL)
        transactions.cancel_pull(proxy)
        channel = proxy.channel
        look = partial(transactions.pull, broker, proxy, most)
        seconds = channel.limits.wtime if wait else 0
        try:
            if (
                most > 1
                and wait
                and not linger(engine, proxy, most, seconds, partial(transactions.check_pull, broker, proxy))
            ):
                seconds = 0
            taken = engine.wait_for(proxy, look, seconds, proxy)
        except Refused:
            if proxy.transaction and engine.callers.current() in engine.callers.failed:
                transactions.spoil(broker, proxy.transaction, transactions.CONNECTION_FAILED)
            raise
        if not taken:
            if wait:
                raise Refused(Cause.WAIT_TIMEOUT)
            return []
        payloads = channel.payloads(taken)
        if reply:
            count = reply.fit(payloads)
            if count < len(taken):
                _release(engine, proxy.transaction, taken[count:], None)
                del taken[count:], payloads[count:]
            if not count:
                raise Refused(Cause.CANCELLED)
            reply.undo = partial(_undo_pull, engine, proxy, proxy.transaction, taken, payloads)
        if proxy.transaction is None:
            engine.writer.commit(broker.submit(Change((), taken)))
        return payloads


def _release(
    engine: Engine, transaction: Transaction | None, deliveries: list[Delivery], failure: Failure | None
) -> None:
    if transaction:
        leaving = set(deliveries)
        deliveries = [delivery for delivery in transaction.held if delivery in leaving]
        transaction.held = [delivery for delivery in transaction.held if delivery not in leaving]
    put_back(engine.broker, deliveries, failure)


def _undo_pull(
    engine: Engine,
    proxy: Proxy,
    transaction: Transaction | None,
    taken: list[Delivery],
    payloads: list[bytes],
    why: Undelivered,
) -> None:
    """The pull's reply has not reached the client."""
    channel, queue = proxy.channel, taken[0].queue
    failure = None if why is Undelivered.ABANDONED else Failure(why.value, splits=True)
    fields = {"channel": channel.path, "client": proxy.label, "event": taken[0].event.id, "count": len(taken)}
    in_doubt = why is Undelivered.IN_DOUBT
    log.warning("reply_in_doubt" if in_doubt else "reply_undelivered", **fields, reason=why.value)
    if transaction:
        with engine.lock:
            if proxy.transaction is transaction:
                _release(engine, transaction, taken, failure)
                if failure:
                    transactions.spoil(engine.broker, transaction)
    elif not in_doubt:  # a plain pull is at most once
        try:
            with engine.exclusive() as broker:
                if channel.removed or channel.queues.get(queue.id) is not queue:
                    return
                change = Change()
                change.edits = [(channel, lambda posting: posting.restore(taken, payloads))]
                broker.submit(change)
                engine.writer.drain()
                if change.error:
                    raise change.error
                held = [found for delivery in taken if (found := queue.find(delivery.key))]
                for delivery in held:
                    queue.hold(delivery)
                if why is Undelivered.RESET:
                    put_back(broker, held, Failure(why.value), hopeless=True)
                else:
                    put_back(broker, held, failure, hopeless=why is Undelivered.UNSENDABLE)
        except Refused as refusal:
            log.error("events_lost", **fields, reason=refusal)


def _member(engine: Engine, channel_token: str, key: str) -> Proxy:
    """A proxy that a client has passed to this channel's ChannelUtil."""
    if engine.broker.owner_of(channel_token) is engine.broker.by_token.get(key.partition(".")[0]):
        try:
            return engine.proxy(key)
        except Refused as refusal:
            if refusal.cause is not Cause.NO_SUCH_OBJECT:
                raise
    raise Refused(Cause.BAD_ARGUMENT)


def begin(engine: Engine, channel_token: str, key: str) -> None:
    with engine.lock:
        proxy = _member(engine, channel_token, key)
        if transactions.needs_marking(proxy):
            engine.writer.drain()
            proxy = _member(engine, channel_token, key)
        transactions.begin(engine.broker, proxy)


def commit(engine: Engine, channel_token: str, key: str) -> None:
    with engine.lock:
        proxy = _member(engine, channel_token, key)
        if (transaction := proxy.transaction) and transaction.drafts:
            _route_again(engine, proxy.channel, transaction.drafts)
            if proxy.transaction is not transaction:  # a later call has ended it meanwhile
                raise Refused(Cause.ROLLED_BACK if transaction.doom else Cause.NOTHING_TO_COMMIT)
        engine.writer.commit(transactions.commit(engine.broker, proxy))


def _route_again(engine: Engine, channel: Channel, drafts: Sequence[Draft]) -> None:
    """Subscribers may have changed since the push, and the write would run their filters under the lock."""
    routing = engine.broker.routing(channel)
    if routing.looks_inside and (stale := [draft for draft in drafts if draft.routing is not routing]):
        copies = list(map(copy, stale))  # a second commit call may be reading the drafts
        route(engine, channel, copies)
        for draft, routed in zip(stale, copies, strict=True):
            draft.routing, draft.targets = routed.routing, routed.targets


def rollback(engine: Engine, channel_token: str, key: str) -> None:
    with engine.lock:
        transactions.rollback(engine.broker, _member(engine, channel_token, key))
        engine.writer.flush()


def _puller(engine: Engine, channel_token: str, key: str) -> Proxy:
    proxy = _member(engine, channel_token, key)
    if not proxy.pulls:
        raise Refused(Cause.WRONG_MODEL)
    transactions.cancel_pull(proxy)
    return proxy


def pull_cancel(engine: Engine, channel_token: str, key: str) -> None:
    with engine.lock:
        _puller(engine, channel_token, key)


def pull_wait(engine: Engine, channel_token: str, key: str) -> None:
    broker = engine.broker
    with engine.lock:
        try:
            proxy = _puller(engine, channel_token, key)
        except Refused as refusal:
            if refusal.cause is Cause.BAD_ARGUMENT and key.partition(".")[0] == channel_token:
                raise Disconnected from None  # it was one of this channel's
            raise
        look = partial(transactions.pull_wait, broker, proxy)
        try:
            if not engine.wait_for(proxy, look, proxy.channel.limits.wtime, proxy):
                raise Refused(Cause.WAIT_TIMEOUT)
        except Refused as refusal:
            if refusal.cause is Cause.TRANSACTION_TIMEOUT:
                transactions.end_if_timed_out(broker, proxy)
            raise
