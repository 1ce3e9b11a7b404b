"""Events as applications see them, and as the ORB carries them."""

from dataclasses import dataclass, field
from typing import Any

from omniORB import CORBA

from eventservice import wire
from eventservice.stubs import ES

from CosNotification import EventHeader, EventType, FixedEventHeader, Property, StructuredEvent

# The standard's types for these header fields, which a plain number would not get.
_HEADER_TYPES = {"Priority": CORBA.TC_short, "Timeout": CORBA.TC_ulonglong}
_UNREAD: Any = object()
NO_DETAIL = ES.Detail("", False)


@dataclass
class Structured:
    """The parts of a CosNotification::StructuredEvent."""

    domain: str = ""
    type: str = ""
    name: str = ""
    fields: dict[str, Any] = field(default_factory=dict)  # the filterable data
    header: dict[str, Any] = field(default_factory=dict)  # the variable header
    body: Any = None


class Event:
    """A received event. Its payload is read only when `data` is asked for."""

    __slots__ = ("_body", "_data", "_detail", "checkpoint", "failures", "id")

    def __init__(self, body: Any, event_id: int = 0, failures: int = 0, detail: Any = NO_DETAIL) -> None:
        self._body = body
        self._data = _UNREAD
        self._detail = detail
        self.id = event_id
        self.failures = failures
        self.checkpoint: Any = None

    @property
    def structured(self) -> bool:
        return self._body._d is ES.STRUCTURED_FORM

    @property
    def order_key(self) -> str | None:
        return self._detail.order_key or None

    @property
    def replayed(self) -> bool:
        """Whether it has come again, from history."""
        return bool(self._detail.replayed)

    @property
    def data(self) -> Any:
        if self._data is _UNREAD:
            self._data = (_parts if self.structured else wire.to_python)(self._body._v)
        return self._data

    def __repr__(self) -> str:
        return f"Event(id={self.id}, data={self.data!r})"


def body_of(data: object, codeset: str) -> Any:
    """The ES::Event for anything that can be pushed."""
    if isinstance(data, Event):
        return data._body
    if isinstance(data, Structured):
        return ES.Event(ES.STRUCTURED_FORM, _structured_event(data, codeset))
    return ES.Event(ES.ANY_FORM, wire.from_python(data, codeset))


def _parts(event: Any) -> Structured:
    def by_name(properties: list[Any]) -> dict[str, Any]:
        return {each.name: wire.to_python(each.value) for each in properties}

    fixed = event.header.fixed_header
    return Structured(
        fixed.event_type.domain_name,
        fixed.event_type.type_name,
        fixed.event_name,
        by_name(event.filterable_data),
        by_name(event.header.variable_header),
        wire.to_python(event.remainder_of_body),
    )


def _structured_event(parts: Structured, codeset: str) -> Any:
    def header_value(name: str, value: object) -> wire.OpaqueAny:
        if name not in _HEADER_TYPES or isinstance(value, CORBA.Any):
            return wire.from_python(value, codeset)
        try:
            return wire.make_any(_HEADER_TYPES[name], value)
        except CORBA.BAD_PARAM:
            raise ValueError(f"{name} must be a whole number within its range, not {value!r}") from None

    for name in (parts.domain, parts.type, parts.name, *parts.fields, *parts.header):
        if not isinstance(name, str) or "\0" in name:
            raise ValueError(f"the names in a structured event are text with no NUL, not {name!r}")
    header = EventHeader(
        FixedEventHeader(EventType(parts.domain, parts.type), parts.name),
        [Property(name, header_value(name, value)) for name, value in parts.header.items()],
    )
    fields = [Property(name, wire.from_python(value, codeset)) for name, value in parts.fields.items()]
    return StructuredEvent(header, fields, wire.from_python(parts.body, codeset))
