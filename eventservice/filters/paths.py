"""An event as filters see it, and the paths that lead to its parts."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from eventservice.filters.operators import UNDEFINED, Result, are_equal, equality_keys
from eventservice.values import Enumerator, Struct, Union, Value

_STRUCTURED_EVENT_ID = "IDL:omg.org/CosNotification/StructuredEvent:1.0"
_UNTYPED = "%ANY"
_HEADER_NAMES = ("domain_name", "type_name", "event_name")


class Step(enum.Enum):
    MEMBER = ".name"
    POSITION = ".2"
    ELEMENT = "[2]"
    PAIR = "(name)"
    LABEL = ".(label)"
    DEFAULT_MEMBER = ".()"
    LENGTH = "._length"
    DISCRIMINATOR = "._d"
    TYPE_NAME = "._type_id"
    REPOSITORY_ID = "._repos_id"


Steps: TypeAlias = tuple[tuple[Step, str | int | None], ...]


@dataclass(frozen=True, slots=True)
class Path:
    """`$variable` and then the steps; without a variable, the steps start at the event."""

    variable: str | None
    steps: Steps = ()


class Navigator:
    """Looks inside one event, and indexes each sequence the first time that it is searched.

    The indexes are keyed by `id`, which is safe while the event keeps its sequences alive.
    """

    __slots__ = ("_elements", "_pairs")

    def __init__(self) -> None:
        self._pairs: dict[int, dict[str, Value]] = {}
        self._elements: dict[int, dict[str | float, list[Value]]] = {}

    def follow(self, value: Result, steps: Steps) -> Result:
        for step, argument in steps:
            if value is UNDEFINED:
                break
            value = self.take(value, step, argument)
        return value

    def take(self, value: Result, step: Step, argument: str | int | None) -> Result:
        match step, value, argument:
            case Step.MEMBER, Struct(), str(name) if name in value.names:
                return value.values[value.names.index(name)]
            case Step.MEMBER, Union(), str(name) if name == value.name:
                return value.value
            case Step.MEMBER | Step.PAIR | Step.LABEL, list(), str(name):
                return self._pairs_in(value).get(name, UNDEFINED)
            case Step.POSITION, Struct(), int(position) if position < len(value.values):
                return value.values[position]
            case Step.ELEMENT, list() | bytes(), int(position) if position < len(value):
                return value[position]
            case Step.LABEL, Union(name=str()), label if _is_selected(value, label):
                return value.value
            case Step.DEFAULT_MEMBER, Union(name=str(), is_default=True), _:
                return value.value
            case Step.LENGTH, list() | bytes(), _:
                return len(value)
            case Step.DISCRIMINATOR, Union(), _:
                return value.discriminator
            case Step.TYPE_NAME, Struct() | Union() | Enumerator(), _:
                return value.type_name or UNDEFINED
            case Step.REPOSITORY_ID, Struct() | Union() | Enumerator(), _:
                return value.repository_id or UNDEFINED
        return UNDEFINED

    def contains(self, sequence: Result, wanted: Result) -> Result:
        keys = equality_keys(wanted)
        if not keys or not isinstance(sequence, list | bytes):
            return UNDEFINED
        elements = self._elements_of(sequence)
        for key in keys:
            for candidate in elements.get(key, ()):
                if are_equal(wanted, candidate):
                    return True
        return False

    def _pairs_in(self, sequence: list[Value]) -> dict[str, Value]:
        pairs = self._pairs.get(id(sequence))
        if pairs is None:
            pairs = {}
            for element in sequence:
                if isinstance(element, Struct) and len(element.values) == 2:
                    name, value = element.values
                    if isinstance(name, str):
                        pairs.setdefault(name, value)
            # Stored only when complete, because another thread may be testing the same event.
            self._pairs[id(sequence)] = pairs
        return pairs

    def _elements_of(self, sequence: list[Value] | bytes) -> dict[str | float, list[Value]]:
        elements = self._elements.get(id(sequence))
        if elements is None:
            elements = {}
            for element in set(sequence) if isinstance(sequence, bytes) else sequence:
                for key in equality_keys(element):
                    elements.setdefault(key, []).append(element)
            self._elements[id(sequence)] = elements
        return elements


def _is_selected(union: Union, label: str | int | None) -> bool:
    return label == union.name or are_equal(union.discriminator, label)


class FilterInput:
    """An event under test. Share one among all filters: each path is then followed only once.

    `value` is a StructuredEvent if `structured`, and otherwise the content of an any.
    """

    __slots__ = ("_content", "_envelope", "_header", "_properties", "event_type", "found", "navigator")

    def __init__(self, value: Value, structured: bool) -> None:
        self.event_type = ("", _UNTYPED)
        self.found: dict[str, Result] = {}  # by the key that the compiler gave to the path
        self.navigator = Navigator()
        # _envelope is the StructuredEvent, _content the value in an any. A structured %ANY event has both.
        self._envelope: Result = UNDEFINED
        self._content: Result = value
        self._header = {"domain_name": "", "type_name": _UNTYPED}
        self._properties: tuple[Value, ...] = ()
        if isinstance(value, Struct) and (structured or value.repository_id == _STRUCTURED_EVENT_ID):
            self._open_envelope(value)

    def _open_envelope(self, event: Struct) -> None:
        # By position, because the TypeCode in an any may omit member names.
        match event.values:
            case (
                Struct(
                    values=(Struct(values=(Struct(values=(str(domain), str(kind))), str(name))), optional)
                ),
                filterable,
                body,
            ):
                self.event_type = (domain, kind)
                self._envelope = event
                self._content = body if kind == _UNTYPED else UNDEFINED
                self._header = dict(zip(_HEADER_NAMES, (domain, kind, name), strict=True))
                self._properties = (optional, filterable)

    def find(self, path: Path) -> Result:
        follow = self.navigator.follow
        if path.variable is not None:
            return follow(self._variable(path.variable), path.steps)
        if not path.steps:
            return self._envelope if self._content is UNDEFINED else self._content
        value = follow(self._envelope, path.steps)
        return follow(self._content, path.steps) if value is UNDEFINED else value

    def _variable(self, name: str) -> Result:
        take = self.navigator.take
        if self._envelope is not UNDEFINED and name in self._header:
            return self._header[name]
        for place in (*self._properties, self._envelope, self._content):
            if place is not UNDEFINED and (value := take(place, Step.MEMBER, name)) is not UNDEFINED:
                return value
        # Last, so that an any's own member called type_name wins over the placeholder "%ANY".
        return self._header.get(name, UNDEFINED)


class StructuredInput(FilterInput):
    """A StructuredEvent as the ORB gives it. Most filters name a few fields, and only those are converted."""

    __slots__ = ("_converted", "_event", "_fields", "_value_of", "_whole")

    def __init__(self, event: Any, value_of: Callable[[Any], Value], whole: Callable[[], Value]) -> None:
        """`value_of` converts one of its anys, and `whole` all of it."""
        fixed = event.header.fixed_header
        self.event_type = fixed.event_type.domain_name, fixed.event_type.type_name
        self.found = {}
        self.navigator = Navigator()
        self._event, self._value_of, self._whole = event, value_of, whole
        self._fields: dict[str | None, Any] = {}
        for each in reversed(event.header.variable_header + event.filterable_data):
            self._fields[each.name] = each.value  # the first of a name counts
        self._converted: dict[str | None, Any] = {}  # by the field's name; None is the whole event

    def find(self, path: Path) -> Result:
        name, converted = path.variable, self._converted
        if name in _HEADER_NAMES:
            value = (*self.event_type, self._event.header.fixed_header.event_name)[_HEADER_NAMES.index(name)]
        elif name in converted and name is not None:
            value = converted[name]
        elif name in self._fields:
            value = converted[name] = self._value_of(self._fields[name])
        else:
            if None not in converted:
                converted[None] = FilterInput(self._whole(), structured=True)
            found: Result = converted[None].find(path)
            return found
        return self.navigator.follow(value, path.steps) if path.steps else value
