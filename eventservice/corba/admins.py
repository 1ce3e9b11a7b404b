"""Supplier and consumer admins, which hand out proxies."""

from typing import Any, ClassVar

from eventservice.corba.endpoints import EndpointServant
from eventservice.corba.kinds import CLIENT_TYPES
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.properties import property_value
from eventservice.corba.views import serve_views, view_of
from eventservice.core.records import DEFAULT_ADMIN, Form, Mode, ProxyRecord, Role
from eventservice.errors import Cause, Refused
from eventservice.service.values import EndpointId

import CosNotifyChannelAdmin
import CosNotifyChannelAdmin__POA


class AdminServant(EndpointServant):
    role: ClassVar[Role]

    def endpoint(self) -> EndpointId:
        return self.role, self.key()

    def _get_MyID(self) -> int:
        admin = self.view().admin
        return DEFAULT_ADMIN if admin.is_default else admin.id

    def _get_MyChannel(self) -> Reference:
        view = self.view()
        key = f"{view.channel.path}/{view.subscription}" if view.subscription else view.channel.key
        return self.objects.channel_reference(key)

    def _get_MyOperator(self) -> Any:
        return CosNotifyChannelAdmin.OR_OP if self.view().admin.either else CosNotifyChannelAdmin.AND_OP

    def destroy(self) -> None:
        self.service.endpoints.destroy(self.caller(), self.role, self.key())

    def obtain(self, mode: Mode, form: Form) -> tuple[Reference, int]:
        proxy = self.service.endpoints.obtain(self.caller(), self.role, self.key(), mode, form)
        return self.objects.proxy_reference(proxy), proxy.id

    def obtain_numbered(self, mode: Mode, client_type: Any) -> tuple[Reference, int]:
        try:
            return self.obtain(mode, CLIENT_TYPES[client_type])
        except Refused as refusal:
            if refusal.cause is not Cause.TOO_MANY_CLIENTS:
                raise
        name = "MaxSuppliers" if self.role == "supplier" else "MaxConsumers"
        limit = self.view().channel.record.qos.get(name)
        if not limit:  # it was not this property's doing
            raise Refused(Cause.TOO_MANY_CLIENTS)
        raise CosNotifyChannelAdmin.AdminLimitExceeded(
            CosNotifyChannelAdmin.AdminLimit(name, property_value(name, limit))
        )

    def _numbered(self) -> list[tuple[ProxyRecord, bool]]:
        """CosEvent's proxies and sessions have no id that Notification knows of."""
        members = self.service.endpoints.proxies_of(self.caller(), self.role, self.key())
        return [each for each in members if each[0].form not in ("event", "session")]

    def numbers(self, mode: Mode) -> list[int]:
        """A default admin leaves out dormant push suppliers, of which most are only in the store."""
        hides = (self.role, mode) == ("supplier", "push")
        return [
            p.id
            for p, dormant in self._numbered()
            if p.mode == mode and not (dormant and hides and not p.admin)
        ]

    def look_up(self, number: int) -> Reference:
        proxy = next((each for each, _ in self._numbered() if each.id == number), None)
        if proxy is None:
            raise CosNotifyChannelAdmin.ProxyNotFound()
        return (
            view_of(self.objects, proxy)
            if self.view().admin.is_default
            else self.objects.proxy_reference(proxy)
        )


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
