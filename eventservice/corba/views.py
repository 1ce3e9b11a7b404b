"""What a default admin gives for a proxy's id.

All clients share that admin, and a proxy's own reference is all that is needed to take its events. So a
look-up gives a view: an object of the same interface that describes the proxy, and cannot act for its owner.
"""

from typing import Any, ClassVar, NoReturn

from eventservice.corba.kinds import KINDS, Kind, kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.properties import QoSServant
from eventservice.core.notification.qos import Request, Scope, Table
from eventservice.core.proxy import Proxy
from eventservice.core.records import DEFAULT_ADMIN, token_of
from eventservice.errors import Cause, Refused
from eventservice.orb.operations import served_by


def view_of(objects: Objects, proxy: Proxy) -> Reference:
    record = proxy.record
    return objects.reference(f"{kind_of(record).name}-view", f"{token_of(record.key)}.{record.id}")


class ViewServant(QoSServant[Proxy]):
    kind: ClassVar[Kind]

    def find(self) -> Proxy:
        token, _, number = self.key().partition(".")
        admin = self.service.find_admin(self.kind.role, f"{token}.{DEFAULT_ADMIN}")
        for proxy in self.service.broker.clients_of(admin.channel).members(admin):
            if str(proxy.record.id) == number and kind_of(proxy.record) is self.kind:
                return proxy
        raise Refused(Cause.NO_SUCH_OBJECT)

    def refuse(self, *_: object) -> NoReturn:
        self.target()
        raise Refused(Cause.NOT_OWNER)

    def scope(self) -> Scope:
        return self.read(Proxy.scope)

    def set_properties(self, request: Request, table: Table) -> None:
        self.refuse()

    def _get_MyType(self) -> Any:
        self.target()
        return self.kind.proxy_type

    def _get_MyAdmin(self) -> Reference:
        return self.objects.admin_reference(self.target().admin)

    def get_all_filters(self) -> list[int]:
        """But not get_filter, since whoever has a filter can change it."""
        return list(map(int, self.read(Proxy.attached_filters)))

    def retire(self) -> None:
        """A Tango server disconnects every push supplier that it finds, as left by its earlier runs."""
        self.change(lambda proxy: self.service.broker.clients_of(proxy.channel).retire(proxy))


def serve_views(objects: Objects) -> None:
    for kind in KINDS.values():
        if kind.form != "event":
            operations = served_by(kind.skeleton)
            members: dict[str, Any] = {
                n: ViewServant.refuse for n in operations if not hasattr(ViewServant, n)
            }
            if (kind.role, kind.mode) == ("supplier", "push"):
                members[kind.disconnect] = ViewServant.retire
            name = f"{kind.name}-view"
            objects.serve(name, type(name, (ViewServant, kind.skeleton), members | {"kind": kind})(objects))
