"""QoS and admin properties as CosNotification passes them, and the operations of QoSAdmin."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from omniORB import CORBA

from eventservice import wire
from eventservice.corba.events import NO_ANY
from eventservice.corba.servant import Servant
from eventservice.core.notification import qos
from eventservice.core.notification.qos import Problem, Range, Request, Scope, Table

import CosNotification

_TYPECODES = {
    "boolean": CORBA.TC_boolean,
    "short": CORBA.TC_short,
    "long": CORBA.TC_long,
    "time": CORBA.TC_ulonglong,
}


def request_of(properties: Iterable[Any]) -> Request:
    return [(each.name, wire.value_of(each.value)) for each in properties]


def property_value(name: str, number: int) -> wire.OpaqueAny:
    return wire.make_any(_TYPECODES[qos.PROPERTIES[name].type], number)


def _range(name: str, limits: Range | None) -> Any:
    low, high = (property_value(name, limit) for limit in limits) if limits else (NO_ANY, NO_ANY)
    return CosNotification.PropertyRange(low, high)


def other_ranges(ranges: dict[str, Range], request: Request) -> list[Any]:
    """What validation answers: the properties that could be set besides those asked about."""
    asked = dict(request)
    return [
        CosNotification.NamedPropertyRange(name, _range(name, limits))
        for name, limits in ranges.items()
        if name not in asked
    ]


def unsupported(problems: list[Problem], table: Table) -> Any:
    exception = CosNotification.UnsupportedAdmin if table is qos.ADMIN else CosNotification.UnsupportedQoS
    return exception(
        [
            CosNotification.PropertyError(getattr(CosNotification, code), name, _range(name, available))
            for code, name, available in problems
        ]
    )


@contextmanager
def refusing(table: Table) -> Iterator[None]:
    try:
        yield
    except qos.Unsupported as error:
        raise unsupported(error.problems, table) from None


class QoSServant(Servant):
    def scope(self) -> Scope:
        raise NotImplementedError

    def set_properties(self, request: Request, table: Table) -> None:
        raise NotImplementedError

    def read_properties(self, table: Table) -> list[Any]:
        listing = self.scope().listing(table)
        return [CosNotification.Property(name, property_value(name, n)) for name, n in listing.items()]

    def write_properties(self, properties: list[Any], table: Table) -> None:
        with refusing(table):
            self.set_properties(request_of(properties), table)

    def get_qos(self) -> list[Any]:
        return self.read_properties(qos.QOS)

    def set_qos(self, properties: list[Any]) -> None:
        self.write_properties(properties, qos.QOS)

    def validate_qos(self, properties: list[Any]) -> list[Any]:
        scope, request = self.scope(), request_of(properties)
        with refusing(qos.QOS):
            scope.check(request, qos.QOS)
        return other_ranges({name: scope.available(name) for name in scope.listing(qos.QOS)}, request)
