"""Channels, as their clients see them. A named subscription's key stands for its channel too."""

from eventservice.core.clients.clients import Clients
from eventservice.core.ledger import QUEUED
from eventservice.core.notification.qos import Request, Scope, Table
from eventservice.core.records import DEFAULT_ADMIN, ROLES, AdminRecord, ChannelRecord, ProxyRecord, Role
from eventservice.errors import Cause, NoSuchChannel, Refused
from eventservice.service.callers import check
from eventservice.service.engine import Engine, view_of
from eventservice.service.values import Caller, ChannelView, Types


class Channels:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._broker = engine.broker

    def _find(self, key: str, caller: Caller | None = None, *roles: Role) -> tuple[Clients, int]:
        """With the id of the subscription that the key names, or 0."""
        broker, (group, *rest) = self._broker, key.split("/", 2)
        try:
            channel = broker.channel(f"{group}/{rest[0]}") if len(rest) == 2 else broker.channels[key]
            clients = broker.clients_of(channel)
            number = clients.subscriptions.by_name[rest[1]].id if len(rest) == 2 else 0
        except (KeyError, NoSuchChannel):
            raise Refused(Cause.NO_SUCH_OBJECT) from None
        for role in roles if caller else ():
            assert caller
            check(caller, channel.limits.allowed(role))
        return clients, number

    # ---- Finding them ----

    def get(self, key: str) -> ChannelView:
        with self._engine.lock:
            return view_of(self._find(key)[0].channel)

    def exists(self, key: str) -> bool:
        try:
            return bool(self.get(key))
        except Refused:
            return False

    def named(self, name: str) -> ChannelView:
        """By GROUP/CHANNEL, or by a factory channel's own key."""
        with self._engine.lock:
            return view_of(self._broker.channel(name))

    def capacity(self, name: str) -> int:
        with self._engine.lock:
            return self._broker.channel(name).room.max_queued

    def with_token(self, token: str) -> ChannelView:
        with self._engine.lock:
            return view_of(self._broker.owner_of(token).channel)

    def all(self) -> list[ChannelView]:
        with self._engine.lock:
            return list(map(view_of, self._broker.channels.values()))

    def subscriptions(self) -> list[tuple[str, str]]:
        """The path of the channel, and the name, of each named one."""
        with self._engine.lock:
            return [
                (c.channel.path, name)
                for c in self._broker.clients.values()
                for name in c.subscriptions.by_name
            ]

    def is_taken(self, key: str) -> bool:
        with self._engine.lock:
            return self._broker.key_in_use(key)

    # ---- Making and changing them ----

    def make(self, record: ChannelRecord) -> ChannelView:
        """For a factory."""
        if self._engine.runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        return view_of(self._engine.run_exclusive(self._broker.configure, channels=[record])[0])

    def destroy(self, caller: Caller, key: str) -> None:
        def destroy() -> None:
            clients, subscription = self._find(key, caller, *ROLES)
            if clients.channel.static or subscription:
                raise Refused(Cause.STATIC_CHANNEL)
            self._broker.remove_channels([clients.channel])

        self._engine.run_exclusive(destroy)

    def scope(self, key: str) -> Scope:
        with self._engine.lock:
            return self._find(key)[0].scope()

    def set_properties(self, caller: Caller, key: str, request: Request, table: Table) -> None:
        self._engine.run_exclusive(lambda: self._find(key, caller, *ROLES)[0].set_qos(request, table))

    # ---- Their admins. Each is returned with its channel's token. ----

    def new_admin(self, caller: Caller, key: str, role: Role, either: bool) -> tuple[str, AdminRecord]:
        def make() -> tuple[str, AdminRecord]:
            clients, subscription = self._find(key, caller, role)
            admin = clients.admins.new(role, either, subscription if role == "consumer" else 0)
            return clients.channel.record.token, admin.record

        return self._engine.run_exclusive(make)

    def admins(self, key: str, role: Role) -> tuple[str, dict[int, AdminRecord]]:
        """Those that were got through this key, by the ids that their clients see."""
        with self._engine.lock:
            clients, subscription = self._find(key)
            wanted = role, subscription if role == "consumer" else 0
            found = (each.record for each in clients.admins.all.values())
            own = {
                DEFAULT_ADMIN if r.is_default else r.id: r
                for r in found
                if (r.role, r.subscription) == wanted
            }
            return clients.channel.record.token, own

    def default_admin(self, key: str, role: Role) -> tuple[str, AdminRecord]:
        with self._engine.lock:
            clients, subscription = self._find(key)
            admin = clients.admins.all[role, subscription if role == "consumer" else DEFAULT_ADMIN]
            return clients.channel.record.token, admin.record

    # ---- What they hold, by token ----

    def queue_length(self, token: str) -> int:
        with self._engine.lock:
            self._engine.flush()  # push consumers' acks may be waiting
            return self._broker.owner_of(token).channel.ledger.counts[QUEUED]

    def connected(self, token: str, role: Role) -> list[ProxyRecord]:
        with self._engine.lock:
            return [proxy.record for proxy in self._broker.owner_of(token).connected(role)]

    def event_types(self, token: str, role: Role) -> Types:
        with self._engine.lock:
            return self._broker.owner_of(token).event_types(role)

    def listeners(self, token: str, role: Role) -> list[ProxyRecord]:
        with self._engine.lock:
            return self._broker.owner_of(token).listeners(role)
