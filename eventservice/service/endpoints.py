"""Admins and proxies: obtaining them, and their QoS, filters and event types."""

from collections.abc import Callable
from typing import TypeVar

from eventservice.core.clients.admins import members
from eventservice.core.clients.presence import ABSENT, CONNECTED, DORMANT
from eventservice.core.notification.endpoint import Endpoint
from eventservice.core.notification.qos import Request, Scope
from eventservice.core.records import Form, Mode, ProxyRecord, Role
from eventservice.errors import Cause, Refused
from eventservice.service.engine import Engine, view_of
from eventservice.service.finding import find_admin, find_proxy
from eventservice.service.values import Caller, EndpointId, EndpointView, Types

T = TypeVar("T")
MAPPINGS = ("priority_filter", "lifetime_filter")


class Endpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._broker = engine.broker

    def _find(self, caller: Caller, endpoint: EndpointId) -> Endpoint:
        kind, key = endpoint
        if kind == "proxy":
            return find_proxy(self._engine, caller, key)
        role: Role = "supplier" if kind.startswith("supplier") else "consumer"
        if kind == role:
            return find_admin(self._engine, caller, role, key)
        admin_key, _, number = key.rpartition(".")
        admin = find_admin(self._engine, caller, role, admin_key if "." in admin_key else f"{admin_key}.0")
        for proxy in members(admin) if admin.record.is_default else ():
            if str(proxy.record.id) == number:
                return proxy
        raise Refused(Cause.NO_SUCH_OBJECT)

    def _change(self, caller: Caller, endpoint: EndpointId, verb: Callable[[Endpoint], T]) -> T:
        return self._engine.run_exclusive(lambda: verb(self._find(caller, endpoint)))

    def get(self, caller: Caller, endpoint: EndpointId) -> EndpointView:
        with self._engine.lock:
            found = self._find(caller, endpoint)
            named = self._broker.clients_of(found.channel).subscriptions.by_id.get(found.record.subscription)
            mappings = {name: each.record.key for name in MAPPINGS if (each := found.mapping_filter(name))}
            return EndpointView(
                found.record, found.admin.record, view_of(found.channel), named.record.name if named else "",
                found.attached_filters(), mappings,
            )  # fmt: skip

    def scope(self, caller: Caller, endpoint: EndpointId) -> Scope:
        with self._engine.lock:
            return self._find(caller, endpoint).scope()

    def set_qos(self, caller: Caller, endpoint: EndpointId, request: Request) -> None:
        self._change(caller, endpoint, lambda found: found.set_qos(request))

    def attach_filter(self, caller: Caller, endpoint: EndpointId, key: str) -> int:
        return self._change(caller, endpoint, lambda found: found.attach_filter(key))

    def detach_filter(self, caller: Caller, endpoint: EndpointId, number: int | None) -> None:
        """None detaches all."""
        self._change(caller, endpoint, lambda found: found.detach_filter(number))

    def set_mapping_filter(
        self, caller: Caller, endpoint: EndpointId, attribute: str, key: str | None
    ) -> None:
        self._change(caller, endpoint, lambda found: found.set_mapping_filter(attribute, key))

    def offer(self, caller: Caller, endpoint: EndpointId, added: Types, removed: Types) -> None:
        self._change(caller, endpoint, lambda found: found.offer(added, removed))

    def subscribe(self, caller: Caller, endpoint: EndpointId, added: Types, removed: Types) -> None:
        self._change(caller, endpoint, lambda found: found.subscribe(added, removed))

    def want_updates(self, caller: Caller, key: str, wanted: bool) -> None:
        self._change(caller, ("proxy", key), lambda found: found.save(wants_updates=wanted))

    def retire(self, caller: Caller, view: EndpointId) -> None:
        """Free the place of a push supplier that seems dead. If it calls again, it is woken."""

        def retire(found: Endpoint) -> None:
            clients = self._broker.clients_of(found.channel)
            own = (p for p in members(found.admin) if p is found and p.presence.state in (CONNECTED, ABSENT))
            clients.put_to_sleep(list(own))

        self._change(caller, view, retire)

    # ---- An admin's own ----

    def obtain(self, caller: Caller, role: Role, key: str, mode: Mode, form: Form) -> ProxyRecord:
        def obtain(admin: Endpoint) -> ProxyRecord:
            return (
                self._broker.clients_of(admin.channel).obtain(role, mode, form, admin=admin.record.id).record
            )

        return self._change(caller, (role, key), obtain)

    def proxies_of(self, caller: Caller, role: Role, key: str) -> list[tuple[ProxyRecord, bool]]:
        """Each with whether it is dormant."""
        with self._engine.lock:
            admin = find_admin(self._engine, caller, role, key)
            return [(proxy.record, proxy.presence.state is DORMANT) for proxy in members(admin)]

    def destroy(self, caller: Caller, role: Role, key: str) -> None:
        self._change(
            caller, (role, key), lambda it: self._broker.clients_of(it.channel).admins.destroy(it.admin)
        )
