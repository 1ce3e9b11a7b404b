"""Events as each form of client passes them, to and from stored payloads."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eventservice import wire
from eventservice.core.event import PendingEvent
from eventservice.core.notification.qos import HEADER_FIELDS, EventWithQos, Scope, Unsupported
from eventservice.core.records import Form
from eventservice.errors import Cause, Refused

import CosNotification

NO_ANY = wire.from_python(None)


def any_event(data: Any) -> PendingEvent:
    return PendingEvent(wire.pack_any(data))


def structured_event(event: Any) -> PendingEvent:
    """Where a supplier can still be refused, follow this with `check_headers`."""
    payload, header = wire.pack_structured(event), event.header.variable_header
    fields = header and [
        (each.name, wire.value_of(each.value)) for each in header if each.name in HEADER_FIELDS
    ]
    return EventWithQos(payload, fields, time.time()) if fields else PendingEvent(payload)


def check_headers(events: Sequence[PendingEvent], find_scope: Callable[[], Scope]) -> None:
    """Refuse events that ask for a QoS which they would not get."""
    if with_qos := [event for event in events if isinstance(event, EventWithQos)]:
        scope = find_scope()
        try:
            for event in with_qos:
                event.check(scope)
        except Unsupported:
            raise Refused(Cause.UNSUPPORTED_QOS) from None


def stored_event(payload: bytes) -> PendingEvent:
    """An event that moves on from another channel."""
    return (
        structured_event(wire.to_structured(payload))
        if wire.is_structured(payload)
        else PendingEvent(payload)
    )


class Codec(NamedTuple):
    events: Callable[[Any], list[PendingEvent]]  # from an operation's argument
    argument: Callable[[Sequence[bytes]], Any]  # from payloads: exactly one, but for sequences
    nothing: Any  # what try_pull returns with no event
    has_headers: bool = True


_ANY = Codec(
    lambda data: [PendingEvent(wire.pack_any(data))],
    lambda payloads: wire.to_any(payloads[0]),
    NO_ANY,
    has_headers=False,
)
_NO_HEADER = CosNotification.EventHeader(
    CosNotification.FixedEventHeader(CosNotification.EventType("", ""), ""), []
)

CODECS: dict[Form, Codec] = {
    "event": _ANY,
    "any": _ANY,
    "structured": Codec(
        lambda event: [structured_event(event)],
        lambda payloads: wire.to_structured(payloads[0]),
        CosNotification.StructuredEvent(_NO_HEADER, [], NO_ANY),
    ),
    "sequence": Codec(
        lambda events: [structured_event(event) for event in events],
        lambda payloads: [wire.to_structured(payload) for payload in payloads],
        [],
    ),
}
