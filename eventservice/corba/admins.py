"""Supplier and consumer admins, which hand out proxies."""

from typing import Any, ClassVar

from eventservice.corba.endpoints import EndpointServant
from eventservice.corba.kinds import CLIENT_TYPES
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.properties import property_value
from eventservice.corba.views import serve_views, view_of
from eventservice.core.clients import Clients
from eventservice.core.notification.endpoint import Admin
from eventservice.core.proxy import DORMANT, Proxy
from eventservice.core.records import DEFAULT_ADMIN, Form, Mode, Role
from eventservice.errors import Cause, Refused

import CosNotifyChannelAdmin
import CosNotifyChannelAdmin__POA


class AdminServant(EndpointServant[Admin]):
    role: ClassVar[Role]

    def find(self) -> Admin:
        return self.service.find_admin(self.role, self.key())

    def _clients(self, admin: Admin) -> Clients:
        return self.service.broker.clients_of(admin.channel)

    def _get_MyID(self) -> int:
        return self.target().record.id

    def _get_MyChannel(self) -> Reference:
        return self.objects.channel_reference(self.target().channel)

    def _get_MyOperator(self) -> Any:
        return CosNotifyChannelAdmin.OR_OP if self.target().record.either else CosNotifyChannelAdmin.AND_OP

    def destroy(self) -> None:
        self.change(lambda admin: self._clients(admin).destroy_admin(admin))

    def obtain(self, mode: Mode, form: Form) -> tuple[Reference, int]:
        proxy = self.change(
            lambda admin: self._clients(admin).obtain(self.role, mode, form, admin=admin.record.id)
        )
        return self.objects.proxy_reference(proxy), proxy.record.id

    def obtain_numbered(self, mode: Mode, client_type: Any) -> tuple[Reference, int]:
        try:
            return self.obtain(mode, CLIENT_TYPES[client_type])
        except Refused as refusal:
            if refusal.cause is not Cause.TOO_MANY_CLIENTS:
                raise
        name = "MaxSuppliers" if self.role == "supplier" else "MaxConsumers"
        limit = self.target().channel.record.qos.get(name)
        if not limit:  # it was not this property's doing
            raise Refused(Cause.TOO_MANY_CLIENTS)
        raise CosNotifyChannelAdmin.AdminLimitExceeded(
            CosNotifyChannelAdmin.AdminLimit(name, property_value(name, limit))
        )

    def _numbered(self) -> dict[int, Proxy]:
        """CosEvent's proxies and sessions have no id that Notification knows of."""
        members = self.read(lambda admin: self._clients(admin).members(admin))
        return {each.record.id: each for each in members if each.record.form not in ("event", "session")}

    def numbers(self, mode: Mode) -> list[int]:
        """A default admin leaves out dormant push suppliers, of which most are only in the store."""
        return [
            number
            for number, proxy in self._numbered().items()
            if proxy.record.mode == mode
            and (
                proxy.state is not DORMANT or proxy.record.admin or (self.role, mode) != ("supplier", "push")
            )
        ]

    def look_up(self, number: int) -> Reference:
        proxy = self._numbered().get(number)
        if proxy is None:
            raise CosNotifyChannelAdmin.ProxyNotFound()
        if proxy.record.admin == DEFAULT_ADMIN:
            return view_of(self.objects, proxy)
        return self.objects.proxy_reference(proxy)


def _servant_class(role: Role, proxy_role: Role) -> type[AdminServant]:
    """The two admins differ only in the word that their operations have for a proxy."""

    def operations(mode: Mode) -> dict[str, Any]:
        return {
            f"obtain_{mode}_{proxy_role}": lambda self: self.obtain(mode, "event")[0],
            f"obtain_notification_{mode}_{proxy_role}": lambda self, kind: self.obtain_numbered(mode, kind),
            f"_get_{mode}_{proxy_role}s": lambda self: self.numbers(mode),
        }

    members = {"role": role, f"get_proxy_{proxy_role}": AdminServant.look_up}
    skeleton = getattr(CosNotifyChannelAdmin__POA, f"{role.title()}Admin")
    return type(f"{role}-admin", (AdminServant, skeleton), members | operations("push") | operations("pull"))


def serve_admins(objects: Objects) -> None:
    serve_views(objects)
    for servant_class in (_servant_class("consumer", "supplier"), _servant_class("supplier", "consumer")):
        objects.serve(servant_class.__name__, servant_class(objects))
