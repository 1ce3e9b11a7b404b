"""The operations that admins and proxies share: QoS, attaching filters, and naming event types."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from eventservice.corba.objects import FILTER, MAPPING_FILTER, Reference
from eventservice.corba.properties import QoSServant
from eventservice.corba.updates import to_types
from eventservice.core.notification.endpoint import Endpoint, InvalidType
from eventservice.core.notification.filter import NotFound
from eventservice.core.notification.qos import Request, Scope, Table

import CosNotification
import CosNotifyComm
import CosNotifyFilter

E = TypeVar("E", bound=Endpoint)


@contextmanager
def _checking_types() -> Iterator[None]:
    try:
        yield
    except InvalidType as error:
        raise CosNotifyComm.InvalidEventType(CosNotification.EventType(*error.event_type)) from None


class EndpointServant(QoSServant[E]):
    def scope(self) -> Scope:
        return self.read(Endpoint.scope)

    def set_properties(self, request: Request, table: Table) -> None:
        self.change(Endpoint.set_qos, request)

    # ---- FilterAdmin ----

    def add_filter(self, reference: Reference) -> int:
        return self.change(Endpoint.attach_filter, self.objects.key_of(reference, (FILTER,)))

    def remove_filter(self, number: int) -> None:
        try:
            self.change(Endpoint.detach_filter, number)
        except NotFound:
            raise CosNotifyFilter.FilterNotFound() from None

    def remove_all_filters(self) -> None:
        self.change(Endpoint.detach_filter, None)

    def get_filter(self, number: int) -> Reference:
        key = self.read(Endpoint.attached_filters).get(str(number))
        if key is None:
            raise CosNotifyFilter.FilterNotFound()
        return self.objects.reference(FILTER, key)

    def get_all_filters(self) -> list[int]:
        return list(map(int, self.read(Endpoint.attached_filters)))

    # ---- Mapping filters ----

    def _mapping(self, attribute: str) -> Reference:
        found = self.read(Endpoint.mapping_filter, attribute)
        return found and self.objects.reference(MAPPING_FILTER, found.record.key)

    def _set_mapping(self, attribute: str, reference: Reference) -> None:
        key = None if reference is None else self.objects.key_of(reference, (MAPPING_FILTER,))
        self.change(Endpoint.set_mapping_filter, attribute, key)

    def _get_priority_filter(self) -> Reference:
        return self._mapping("priority_filter")

    def _set_priority_filter(self, reference: Reference) -> None:
        self._set_mapping("priority_filter", reference)

    def _get_lifetime_filter(self) -> Reference:
        return self._mapping("lifetime_filter")

    def _set_lifetime_filter(self, reference: Reference) -> None:
        self._set_mapping("lifetime_filter", reference)

    # ---- NotifyPublish and NotifySubscribe: each skeleton has the one for its role ----

    def offer_change(self, added: list[Any], removed: list[Any]) -> None:
        with _checking_types():
            self.change(Endpoint.offer, to_types(added), to_types(removed))

    def subscription_change(self, added: list[Any], removed: list[Any]) -> None:
        with _checking_types():
            self.change(Endpoint.subscribe, to_types(added), to_types(removed))
