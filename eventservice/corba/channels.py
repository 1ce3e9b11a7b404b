"""A channel's own servant, and its ES::ChannelUtil."""

from functools import lru_cache
from typing import Any

from eventservice.corba import replies
from eventservice.corba.kinds import PROXY_KINDS
from eventservice.corba.objects import FILTER_FACTORY, Objects, Reference
from eventservice.corba.properties import QoSServant
from eventservice.corba.servant import Servant
from eventservice.core.clients import Clients
from eventservice.core.ledger import QUEUED
from eventservice.core.notification import qos
from eventservice.core.records import DEFAULT_ADMIN, ROLES, Role
from eventservice.core.transaction import ROLLED_BACK
from eventservice.errors import Cause, Refused
from eventservice.stubs import ES, ES__POA
from eventservice.wire.descriptors import Record
from eventservice.wire.ior import stringified
from eventservice.wire.operations import taking_references_as_data

import CosNotifyChannelAdmin

# Not bases in ES.idl, so that a program can link its stubs together with omniEvents' own.
OMNIEVENTS_BASES = ("IDL:omni/omniEvents/EventChannel:1.0", "IDL:omg.org/FT/PullMonitorable:1.0")

MAX_CACHED_PROFILE = 1000  # bytes

_PROXY_KIND = {
    ("supplier", "push"): ES.PROXY_PUSH_CONSUMER,
    ("supplier", "pull"): ES.PROXY_PULL_CONSUMER,
    ("consumer", "push"): ES.PROXY_PUSH_SUPPLIER,
    ("consumer", "pull"): ES.PROXY_PULL_SUPPLIER,
}


class ChannelServant(QoSServant[Clients], ES__POA.EventChannel):
    def __init__(self, objects: Objects, name: str) -> None:
        super().__init__(objects)
        self._name = name

    def find(self) -> Clients:
        return self.service.find_channel(self._name)

    def _check_caller(self, *roles: Role) -> None:
        limits = self.target().channel.limits
        for role in roles:
            self.service.callers.check(limits.allowed(role))

    def _is_a(self, repository_id: str) -> bool:
        return repository_id in OMNIEVENTS_BASES  # the ORB asks only about what the skeleton is not

    def is_alive(self) -> bool:
        return not self.target().channel.record.stopped

    def create_util(self, _util_type: object) -> Reference:
        return self.objects.reference("util", self.target().channel.record.token)

    def destroy(self) -> None:
        self._check_caller(*ROLES)
        if self.target().channel.static:
            raise Refused(Cause.STATIC_CHANNEL)
        self.change(lambda clients: self.service.broker.remove_channels([clients.channel]))

    def _get_MyFactory(self) -> Reference:
        self.target()
        return self.objects.factory_reference()

    def _get_default_filter_factory(self) -> Reference:
        return self.objects.reference(FILTER_FACTORY, self.target().channel.record.token)

    # ---- Properties ----

    def scope(self) -> qos.Scope:
        return self.read(Clients.scope)

    def set_properties(self, request: qos.Request, table: qos.Table) -> None:
        self._check_caller(*ROLES)
        self.change(Clients.set_qos, request, table)

    def get_admin(self) -> list[Any]:
        return self.read_properties(qos.ADMIN)

    def set_admin(self, properties: list[Any]) -> None:
        self.write_properties(properties, qos.ADMIN)

    # ---- Admins ----

    def _new_admin(self, role: Role, operator: Any) -> tuple[Reference, int]:
        self._check_caller(role)
        admin = self.change(Clients.new_admin, role, operator == CosNotifyChannelAdmin.OR_OP)
        return self.objects.admin_reference(admin), admin.record.id

    def _admin(self, role: Role, number: int) -> Reference:
        admin = self.target().admins.get((role, number))
        if admin is None:
            raise CosNotifyChannelAdmin.AdminNotFound()
        return self.objects.admin_reference(admin)

    def _admin_numbers(self, role: Role) -> list[int]:
        return self.read(lambda clients: [number for of_role, number in clients.admins if of_role == role])

    def for_consumers(self) -> Reference:
        return self._admin("consumer", DEFAULT_ADMIN)

    def for_suppliers(self) -> Reference:
        return self._admin("supplier", DEFAULT_ADMIN)

    _get_default_consumer_admin = for_consumers
    _get_default_supplier_admin = for_suppliers

    def new_for_consumers(self, operator: Any) -> tuple[Reference, int]:
        return self._new_admin("consumer", operator)

    def new_for_suppliers(self, operator: Any) -> tuple[Reference, int]:
        return self._new_admin("supplier", operator)

    def get_consumeradmin(self, number: int) -> Reference:
        return self._admin("consumer", number)

    def get_supplieradmin(self, number: int) -> Reference:
        return self._admin("supplier", number)

    def get_all_consumeradmins(self) -> list[int]:
        return self._admin_numbers("consumer")

    def get_all_supplieradmins(self) -> list[int]:
        return self._admin_numbers("supplier")


@taking_references_as_data
class UtilServant(Servant[Clients], ES__POA.ChannelUtil):
    """Proxies come to it as plain data. Having the ORB build a reference would cost as much as the call."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects)
        self._known_key = lru_cache(4096)(self._find_key)

    def _key_of(self, proxy: Record) -> str:
        """Empty unless it is one of this service's."""
        profiles = proxy[1]
        is_usual = len(profiles) == 1 and len(profiles[0][1]) <= MAX_CACHED_PROFILE
        return self._known_key(profiles[0]) if is_usual else self._find_key(*profiles)

    def _find_key(self, *profiles: Record) -> str:
        return self.objects.key_of(self.objects.orb.string_to_object(stringified("", profiles)), PROXY_KINDS)

    def find(self) -> Clients:
        return self.service.broker.owner_of(self.key())

    def local_begin(self, proxy: Record) -> None:
        self.service.local_begin(self.key(), self._key_of(proxy))

    def local_commit(self, proxy: Record, xid: str | None = None) -> None:
        key = self._key_of(proxy)
        replies.before_commit(key)
        self.service.local_commit(self.key(), key, xid)

    local_prepare = local_commit

    def commit_prepared(self, xid: str) -> bool:
        self.target()
        return self.service.finish_prepared(xid, commit=True)

    def rollback_prepared(self, xid: str) -> bool:
        self.target()
        return self.service.finish_prepared(xid, commit=False, failure=ROLLED_BACK)

    def prepared_ids(self) -> list[str]:
        channel, channels_of = self.target().channel, self.service.broker.prepared.channels_of
        return [each.xid for each in self.service.list_prepared() if channel in channels_of(each)]

    def last_details(self, proxy: Record) -> list[Any]:
        found = self.service.run(self.service.find_proxy, self._key_of(proxy), self.key())
        return [ES.Detail(order_key, bool(replayed)) for order_key, replayed in found.last_pulled]

    def local_rollback(self, proxy: Record) -> None:
        self.service.local_rollback(self.key(), self._key_of(proxy))

    def pull_wait(self, proxy: Record) -> None:
        self.service.pull_wait(self.key(), self._key_of(proxy))

    def pull_cancel(self, proxy: Record) -> None:
        self.service.pull_cancel(self.key(), self._key_of(proxy))

    def get_queue_length(self) -> int:
        self.service.run(self.service.flush)  # push consumers' acks may be waiting
        return self.target().channel.ledger.counts[QUEUED]

    def get_consumer_count(self) -> int:
        return len(self.read(Clients.connected, "consumer"))

    def get_supplier_count(self) -> int:
        return len(self.read(Clients.connected, "supplier"))

    def get_proxys(self, wanted: Any) -> list[Any]:
        records = [proxy.record for role in ROLES for proxy in self.read(Clients.connected, role)]
        return [
            ES.ProxyData(kind, record.address, int(record.connected_at), None)
            for record in sorted(records, key=lambda record: record.id)
            if wanted in (kind := _PROXY_KIND[record.role, record.mode], ES.ALL_PROXYS)
        ]
