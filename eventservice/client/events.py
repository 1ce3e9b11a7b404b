"""Events as applications see them, and as the ORB carries them."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from omniORB import CORBA

from eventservice import wire
from eventservice.stubs import ES
from eventservice.wire import simple
from eventservice.wire.descriptors import Choice
from eventservice.wire.packed import StoredEvent, can_pack, payload_of

from CosNotification import EventHeader, EventType, FixedEventHeader, Property, StructuredEvent

# The standard's types for these header fields, which a plain number would not get.
HEADER_TYPES = {"Priority": CORBA.TC_short, "Timeout": CORBA.TC_ulonglong}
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

    __slots__ = ("_body", "_data", "_detail", "_editable", "_time", "checkpoint", "failures", "id")

    def __init__(
        self,
        body: Any,
        event_id: int = 0,
        failures: int = 0,
        detail: Any = NO_DETAIL,
        time: float | None = None,
    ) -> None:
        self._body = body
        self._data: Any = None
        self._editable: simple.Reader | wire.Editable | _EditableParts | None = None
        self._detail = detail
        self._time = time  # None leaves it to the detail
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
    def time(self) -> datetime | None:
        """When it was pushed, by the service's clock."""
        seconds = self._time or getattr(self._detail, "time", None)
        return datetime.fromtimestamp(seconds, UTC) if seconds else None

    @property
    def data(self) -> Any:
        """Changes to it are sent, in the original IDL type, when the event is pushed."""
        if self._editable is None:
            self._read()
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        if self._editable is None:
            self._read()
        self._data = data

    def _read(self) -> None:
        body = self._body
        found = simple.read(body.payload) if type(body) is StoredEvent else None
        self._editable = editable = found or (_EditableParts if self.structured else wire.Editable)(body._v)
        self._data = editable.data

    def _body_to_send(self, codeset: str) -> Any:
        body, editable = self._body, self._editable
        if editable is None:
            return body
        if isinstance(editable, simple.Reader):
            if simple.pack(self._data) == body.payload:
                return body
            editable = wire.Editable(body._v, editable)
        content = editable.with_data(self._data, codeset, "event.data")
        return body if content is body._v else Choice(body._d, content)

    def __repr__(self) -> str:
        return f"Event(id={self.id}, data={self.data!r})"


def body_of(data: object, codeset: str) -> Any:
    """The ES::Event for anything that can be pushed."""
    if isinstance(data, Event):
        return data._body_to_send(codeset)
    if isinstance(data, Structured):
        return Choice(ES.STRUCTURED_FORM, _structured_event(data, codeset))
    return Choice(ES.ANY_FORM, wire.from_python(data, codeset))


def session_body_of(data: object, codeset: str) -> Any:
    """As `body_of`, but in the stored form if a session sends that."""
    if not can_pack(codeset):
        return body_of(data, codeset)
    if type(data) is Event:
        body = data._body_to_send(codeset)
    elif payload := simple.pack(data):
        return StoredEvent(payload)
    else:
        body = body_of(data, codeset)
    return body if type(body) is StoredEvent else StoredEvent(payload_of(body))


class _EditableParts:
    """As wire.Editable, for a structured event."""

    def __init__(self, event: Any) -> None:
        self._event = event
        self._fields = {each.name: wire.Editable(each.value) for each in event.filterable_data}
        self._header = {each.name: wire.Editable(each.value) for each in event.header.variable_header}
        self._body = wire.Editable(event.remainder_of_body)
        fixed = event.header.fixed_header
        self.data = Structured(
            fixed.event_type.domain_name,
            fixed.event_type.type_name,
            fixed.event_name,
            {name: each.data for name, each in self._fields.items()},
            {name: each.data for name, each in self._header.items()},
            self._body.data,
        )

    def with_data(self, data: object, codeset: str, path: str) -> Any:
        if not isinstance(data, Structured):
            raise TypeError(f"{path} is a Structured, which cannot be set to a {type(data).__name__}")

        def edited(part: str, given: dict[str, Any], olds: dict[str, wire.Editable]) -> dict[str, Any]:
            return given | {
                name: old.with_data(given[name], codeset, f"{path}.{part}[{name!r}]", is_member=True)
                for name, old in olds.items()
                if name in given
            }

        fields, header = (
            edited("fields", data.fields, self._fields),
            edited("header", data.header, self._header),
        )
        body = self._body.with_data(data.body, codeset, f"{path}.body", is_member=True)
        event = _structured_event(replace(data, fields=fields, header=header, body=body), codeset)
        event.filterable_data = _with_repeats(self._event.filterable_data, event.filterable_data)
        header_fields = _with_repeats(self._event.header.variable_header, event.header.variable_header)
        event.header.variable_header = header_fields
        return event


def _with_repeats(original: list[Any], edited: list[Any]) -> list[Any]:
    """A dict shows only the last property of a name. The others stay for as long as it does."""
    last = {each.name: each for each in original}
    if len(last) == len(original):
        return edited
    new = {each.name: each for each in edited}
    kept = [new[each.name] if each is last[each.name] else each for each in original if each.name in new]
    return kept + [each for each in edited if each.name not in last]


def _structured_event(parts: Structured, codeset: str) -> Any:
    def header_value(name: str, value: object) -> wire.OpaqueAny:
        if name not in HEADER_TYPES or isinstance(value, CORBA.Any | wire.OpaqueAny):
            return wire.from_python(value, codeset)
        try:
            return wire.make_any(HEADER_TYPES[name], value)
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
