"""The operations that admins and proxies share: QoS, attaching filters, and naming event types."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eventservice.corba.objects import FILTER, MAPPING_FILTER, Reference
from eventservice.corba.properties import QoSServant
from eventservice.corba.updates import to_types
from eventservice.core.notification.qos import Request, Scope, Table
from eventservice.service.values import EndpointId, EndpointView, InvalidType, NotFound

import CosNotification
import CosNotifyComm
import CosNotifyFilter


@contextmanager
def _checking_types() -> Iterator[None]:
    try:
        yield
    except InvalidType as error:
        raise CosNotifyComm.InvalidEventType(CosNotification.EventType(*error.event_type)) from None


class EndpointReader(QoSServant):
    def endpoint(self) -> EndpointId:
        raise NotImplementedError

    def view(self) -> EndpointView:
        return self.service.endpoints.get(self.caller(), self.endpoint())

    def check_exists(self) -> object:
        return self.view()

    def scope(self) -> Scope:
        return self.service.endpoints.scope(self.caller(), self.endpoint())

    def get_all_filters(self) -> list[int]:
        return list(map(int, self.view().filters))

    def _get_MyAdmin(self) -> Reference:
        view = self.view()
        return self.objects.admin_reference(view.channel.record.token, view.admin)


class EndpointServant(EndpointReader):
    def set_properties(self, request: Request, table: Table) -> None:
        self.service.endpoints.set_qos(self.caller(), self.endpoint(), request)

    # ---- FilterAdmin ----

    def add_filter(self, reference: Reference) -> int:
        key = self.objects.key_of(reference, (FILTER,))
        return self.service.endpoints.attach_filter(self.caller(), self.endpoint(), key)

    def remove_filter(self, number: int | None) -> None:
        try:
            self.service.endpoints.detach_filter(self.caller(), self.endpoint(), number)
        except NotFound:
            raise CosNotifyFilter.FilterNotFound() from None

    def remove_all_filters(self) -> None:
        self.remove_filter(None)

    def get_filter(self, number: int) -> Reference:
        key = self.view().filters.get(str(number))
        if key is None:
            raise CosNotifyFilter.FilterNotFound()
        return self.objects.reference(FILTER, key)

    # ---- Mapping filters ----

    def _mapping(self, attribute: str) -> Reference:
        key = self.view().mappings.get(attribute)
        return key and self.objects.reference(MAPPING_FILTER, key)

    def _set_mapping(self, attribute: str, reference: Reference) -> None:
        key = None if reference is None else self.objects.key_of(reference, (MAPPING_FILTER,))
        self.service.endpoints.set_mapping_filter(self.caller(), self.endpoint(), attribute, key)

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
            self.service.endpoints.offer(self.caller(), self.endpoint(), to_types(added), to_types(removed))

    def subscription_change(self, added: list[Any], removed: list[Any]) -> None:
        with _checking_types():
            self.service.endpoints.subscribe(
                self.caller(), self.endpoint(), to_types(added), to_types(removed)
            )
