"""From the key that a call names to the core's object, if the caller may use it. All need the lock."""

from eventservice.core.clients.presence import ABSENT, CLOSED, CONNECTED, DORMANT
from eventservice.core.clients.proxy import Proxy
from eventservice.core.notification.endpoint import Admin
from eventservice.core.records import Role, token_of
from eventservice.errors import Cause, Refused
from eventservice.service.callers import check
from eventservice.service.engine import Engine
from eventservice.service.values import Caller


def find_admin(engine: Engine, caller: Caller, role: Role, key: str) -> Admin:
    number = key.partition(".")[2]
    admin = engine.broker.owner_of(key).admins.all.get((role, int(number))) if number.isdecimal() else None
    if admin is None:
        raise Refused(Cause.NO_SUCH_OBJECT)
    check(caller, admin.channel.limits.allowed(role))
    admin.last_used = engine.now()
    return admin


def find_proxy(engine: Engine, caller: Caller | None, key: str, token: str = "") -> Proxy:
    """A dormant one is woken, which lets go of the lock. There is no `caller` if its own client does not ask.

    With a `token`, the key is an argument to that channel's ChannelUtil.
    """
    proxy = engine.broker.directory.proxies.get(key)
    if (
        proxy is None
        or proxy.presence.state is not CONNECTED
        or (token and proxy.channel.record.token != token)
    ):
        proxy = _wake(engine, key, token)
        if proxy.presence.state is ABSENT and not proxy.is_callback:
            proxy.presence.returned()
    if caller:
        if proxy.channel.checks_callers:
            check(caller, proxy.channel.limits.allowed(proxy.record.role))
        if not proxy.peer or proxy.channel.record.autodiscon or proxy.record.subscription:
            engine.callers.watch(proxy, caller.address)
    proxy.presence.last_seen = engine.now()
    if engine.lease:
        engine.check_lease()
    return proxy


def _wake(engine: Engine, key: str, token: str) -> Proxy:
    broker = engine.broker
    if token and broker.owner_of(token) is not broker.clients.get(token_of(key)):
        raise Refused(Cause.BAD_ARGUMENT)
    proxy = broker.directory.proxies.get(key)
    try:
        while proxy is None or proxy.presence.state in (
            (CLOSED,) if proxy.is_callback else (CLOSED, DORMANT)
        ):
            if key not in broker.directory.proxies:  # look first, so that a stale reference delays nobody
                broker.owner_of(key).dormant.find(key)
            proxy = engine.with_turn(lambda: broker.owner_of(key).wake(key))
    except Refused as refusal:
        if token and refusal.cause is Cause.NO_SUCH_OBJECT:
            raise Refused(Cause.BAD_ARGUMENT) from None
        raise
    return proxy
