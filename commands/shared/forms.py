"""What a line of espush's input is: text, JSON, an IDL type, a structured event or a CloudEvent."""

from collections.abc import Sequence
from typing import Any

from eventservice import wire
from eventservice.errors import UsageError
from eventservice.formats.cloudevents import from_cloud_event
from eventservice.formats.idl import IdlTypes
from eventservice.wire.simple import MAX_NESTING
from eventservice_commands.shared.lines import parse_json, parse_structured

TEXT_PER_BYTE = 16  # typed data is longer as JSON: it repeats members' names, and spells octets out
BYTES_PER_CHARACTER = 300  # at most, of plain JSON once it is stored: each {} has a TypeCode


class Form:
    def __init__(
        self,
        as_json: bool,
        structured: bool,
        envelope: bool,
        idl: Sequence[str],
        type_name: str | None,
        key_field: str | None,
        order_field: str | None,
    ) -> None:
        if structured and envelope:
            raise UsageError("give --structured or --envelope, not both")
        if idl and type_name is None and not envelope:
            raise UsageError("--idl needs --type, with a name such as Shop::Order")
        self._structured, self._envelope, self._type = structured, envelope, type_name
        self._is_typed = structured or envelope or type_name is not None
        self._is_json = as_json or self._is_typed
        self._key_field, self._order_field = key_field, order_field
        for option, field in (("--key-field", key_field), ("--order-field", order_field)):
            if field is not None and not self._is_json:
                raise UsageError(f"{option} needs --json or --structured")
        self._types = IdlTypes(idl)
        try:
            if type_name is not None:
                self._types.check(type_name)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def longest_line(self, largest_event: int) -> int:
        return largest_event * TEXT_PER_BYTE if self._is_typed else largest_event

    def always_fits(self, text: str, largest_event: int) -> bool:
        """Whether a line that can be read is sure to make a valid event."""
        is_plain = not self._is_typed and self._order_field is None
        is_flat = text.count("[") + text.count("{") <= MAX_NESTING
        return is_plain and is_flat and (len(text) + 1) * BYTES_PER_CHARACTER <= largest_event

    def read(self, number: int, text: str, codeset: str) -> tuple[Any, str | None, str | int | None]:
        """The data, the key and the order key."""
        key = order_key = None
        if self._structured:
            data: Any = parse_structured(number, text, codeset)
            members = data.fields
            if self._type:
                data.body = self._types.convert(self._type, data.body, codeset)
        else:
            data = members = parse_json(number, text) if self._is_json else text
            if self._envelope:
                data, key, order_key, _ = from_cloud_event(data, self._types, self._type, codeset)
            elif self._type:
                data = self._types.convert(self._type, data, codeset)
        if self._key_field is not None:
            key = _member(members, self._key_field, "--key-field")
        if self._order_field is not None:
            order_key = _member(members, self._order_field, "--order-field")
        return data, key, order_key


def _member(data: object, name: str, option: str) -> str:
    value = data.get(name) if isinstance(data, dict) else None
    if isinstance(value, wire.OpaqueAny):  # a field that has been given its type
        value = wire.to_python(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{option} needs a member {name!r} that is text or a whole number")
    return str(value)
