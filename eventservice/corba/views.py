"""What a default admin gives for a proxy's id.

All clients share that admin, and a proxy's own reference is all that is needed to take its events. So a
look-up gives a view: an object of the same interface that describes the proxy, and cannot act for its owner.
"""

from typing import Any, ClassVar, NoReturn

from eventservice.corba.endpoints import EndpointReader
from eventservice.corba.kinds import KINDS, Kind, kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.core.notification.qos import Request, Table
from eventservice.core.records import ProxyRecord, token_of
from eventservice.errors import Cause, Refused
from eventservice.orb.operations import served_by
from eventservice.service.values import EndpointId, EndpointView


def view_of(objects: Objects, proxy: ProxyRecord) -> Reference:
    admin = f"{token_of(proxy.key)}.{proxy.admin}" if proxy.admin else token_of(proxy.key)
    return objects.reference(f"{kind_of(proxy).name}-view", f"{admin}.{proxy.id}")


class ViewServant(EndpointReader):
    """It lists filters, but has no get_filter, since whoever has a filter can change it."""

    kind: ClassVar[Kind]

    def endpoint(self) -> EndpointId:
        return "supplier view" if self.kind.role == "supplier" else "consumer view", self.key()

    def view(self) -> EndpointView:
        found = super().view()
        if not isinstance(found.record, ProxyRecord) or kind_of(found.record) is not self.kind:
            raise Refused(Cause.NO_SUCH_OBJECT)
        return found

    def refuse(self, *_: object) -> NoReturn:
        self.view()
        raise Refused(Cause.NOT_OWNER)

    def set_properties(self, request: Request, table: Table) -> None:
        self.refuse()

    def _get_MyType(self) -> Any:
        self.view()
        return self.kind.proxy_type

    def retire(self) -> None:
        """A Tango server disconnects every push supplier that it finds, as left by its earlier runs."""
        self.view()
        self.service.endpoints.retire(self.caller(), self.endpoint())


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
