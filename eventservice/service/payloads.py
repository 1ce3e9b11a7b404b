"""How the core looks into payloads."""

from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from types import ModuleType

from eventservice.filters import FilterInput, StructuredInput


class WirePayloads:
    """Imports the ORB only when a payload is looked at, which most commands never do."""

    @cached_property
    def _wire(self) -> ModuleType:
        return import_module("eventservice.wire")

    def filter_input(self, payload: bytes) -> FilterInput:
        wire = self._wire
        if wire.is_structured(payload):
            with suppress(wire.Unreadable):
                return StructuredInput(
                    wire.to_structured(payload), wire.value_of, partial(wire.inspect, payload)
                )
        return FilterInput(wire.inspect(payload), False)

    def repository_id(self, payload: bytes) -> str:
        return str(self._wire.repository_id(payload))
