"""The operations of ES::Service that other services' links call."""

from typing import Any

from eventservice.corba.events import any_event, check_headers, structured_event
from eventservice.corba.servant import Servant
from eventservice.core.event import MAX_ORDER_KEY, PendingEvent
from eventservice.core.notification.qos import Scope
from eventservice.errors import Cause, Refused
from eventservice.service.inlets import Batch, NotYet
from eventservice.service.links import Position
from eventservice.service.values import order_key_of
from eventservice.stubs import ES
from eventservice.wire import packed


def _event(body: Any, order_key: str) -> PendingEvent:
    if len(order_key) > MAX_ORDER_KEY:
        raise Refused(Cause.BAD_ARGUMENT)
    if type(body) is packed.StoredEvent:  # simple data, which is never structured
        event = PendingEvent(body.payload)
    else:
        event = any_event(body._v) if body._d is ES.ANY_FORM else structured_event(body._v)
    if order_key:
        event.order_key = order_key if order_key.isascii() else order_key_of(order_key)
    return event


class InletCalls(Servant):
    def open_inlet(self, channel: str, link: str) -> Any:
        channel_id, ticket, position = self.service.inlets.open(self.caller(), channel, link)
        return ES.OpenedInlet(channel_id, ticket, ES.LinkPosition(position.mark, position.count))

    def deliver(self, channel: str, given: Any) -> str:
        caller, record = self.caller(), self.service.channels.named(channel).record
        bodies = [*packed.unpack_arriving(given.payloads), *given.bodies]
        if len(given.order_keys) != len(bodies):
            raise Refused(Cause.BAD_ARGUMENT)
        events = list(map(_event, bodies, given.order_keys))
        check_headers(events, lambda: Scope(record, None, record.qos))
        position = Position(given.position.mark, given.position.count)
        try:
            return self.service.inlets.deliver(
                caller, channel, Batch(given.link, given.ticket, position, list(given.upstream)), events
            )
        except NotYet as error:
            raise ES.NotYet(str(error)) from None
