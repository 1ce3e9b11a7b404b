"""Events as lines of text: what espush reads, and espull writes."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeVar

from eventservice.client import Event, Structured
from eventservice.client.events import HEADER_TYPES, body_of
from eventservice.formats import json_data
from eventservice.wire import kind_of
from eventservice.wire.json_types import notes_on, with_noted_types

READ_BYTES = 1 << 20
TOO_LONG = "is longer than an event may be; shorten it, or raise -edsize"

_UNDECODED = re.compile("[\udc80-\udcff]")
_PARTS = {
    "domain": str,
    "type": str,
    "name": str,
    "fields": dict,
    "header": dict,
    "body": object,
    "types": dict,
}

Line = tuple[int, str]
T = TypeVar("T")


class BadLine(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"line {number} {problem}")


def read_lines(source: io.BufferedIOBase, encoding: str, max_length: int) -> Iterator[list[Line]]:
    """The lines that are not blank, in runs that end whenever more input would have to be waited for."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), True)
    not_text = f"is not {encoding} text; give the input's encoding with --encoding"
    unfinished = io.StringIO()
    count, ended = 0, False
    while not ended:
        data = source.read1(READ_BYTES)
        ended = not data
        try:
            *texts, rest = (decoder.decode(data, ended) + "\n" * ended).split("\n")
        except UnicodeError:
            raise BadLine(count + 1, f"or a later one {not_text}") from None
        if texts:
            texts[0], unfinished = unfinished.getvalue() + texts[0], io.StringIO()
        unfinished.write(rest)
        lines = list(enumerate(map(str.removeprefix, texts, repeat("\ufeff")), count + 1))
        count += len(texts)
        if not _is_text("".join(texts)) or max(map(len, texts), default=0) > max_length:
            for number, text in lines:
                if len(text) > max_length or not _is_text(text):
                    raise BadLine(number, TOO_LONG if len(text) > max_length else not_text)
        if lines := [line for line in lines if line[1].strip()]:
            yield lines
        if unfinished.tell() > max_length:
            raise BadLine(count + 1, TOO_LONG)


def _is_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not _UNDECODED.search(text))


def convert(function: Callable[[int, Any], T], run: list[tuple[int, Any]]) -> list[tuple[int, T]]:
    """Apply the function to each line. A ValueError becomes a BadLine."""
    converted = []
    for number, text in run:
        try:
            converted.append((number, function(number, text)))
        except ValueError as error:
            raise BadLine(number, f"cannot be pushed: {error}") from None
    return converted


_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False).encode


def parse_json(number: int, text: str) -> Any:
    try:
        return json_data.parse_json(text, "; write one value on each line")
    except json_data.BadJson as error:
        raise BadLine(number, str(error)) from None


def parse_structured(number: int, text: str, codeset: str = "UTF-8") -> Structured:
    parts = parse_json(number, text)
    if not isinstance(parts, dict):
        raise BadLine(number, f"is not a JSON object; a structured event has {', '.join(_PARTS)}")
    given: dict[str, Any] = {}
    for name, value in parts.items():
        part = name.strip().lower()
        if part not in _PARTS or part in given:
            raise BadLine(number, f"has {name!r}; a structured event has, once each, {', '.join(_PARTS)}")
        if not isinstance(value, _PARTS[part]):
            raise BadLine(number, f"needs {'text' if _PARTS[part] is str else 'an object'} for {name!r}")
        given[part] = value
    notes = given.pop("types", None)
    event = Structured(**given)
    return _with_types(event, notes, codeset) if notes else event


def _with_types(event: Structured, notes: dict[str, str], codeset: str) -> Structured:
    def typed(data: object, path: str) -> object:
        is_noted = any(noted.startswith(path) for noted in notes)
        return with_noted_types(data, notes, codeset, path) if is_noted else data

    try:
        return replace(
            event,
            fields={name: typed(data, f"fields[{name!r}]") for name, data in event.fields.items()},
            header={name: typed(data, f"header[{name!r}]") for name, data in event.header.items()},
            body=typed(event.body, "body"),
        )
    except ValueError as error:
        raise ValueError(f"{error}; correct it, or use --envelope, which carries any event") from None


def types_in(event: Event) -> dict[str, str]:
    """The IDL types in a structured event that its JSON does not show."""
    raw = body_of(event, "UTF-8")._v
    anys = {f"fields[{each.name!r}]": each.value for each in raw.filterable_data}
    for each in raw.header.variable_header:
        if each.name not in HEADER_TYPES or kind_of(each.value) != HEADER_TYPES[each.name].kind()._v:
            anys[f"header[{each.name!r}]"] = each.value
    anys["body"] = raw.remainder_of_body
    return dict(note for path, value in anys.items() for note in notes_on(value, path))


def line_of(data: Any, *, as_json: bool, for_terminal: bool, types: dict[str, str] | None = None) -> str:
    """Text as it is, if espush would read it back the same and a terminal would only show it; else JSON."""
    if isinstance(data, str) and not as_json and data.strip():
        unsafe = not data.isprintable() and (for_terminal or re.search("[\0\n\r\ud800-\udfff]", data))
        if not unsafe:
            return data
    if isinstance(data, Structured):
        data = vars(data) | {"types": types} if types else vars(data)
    return json_line(data)


def json_line(data: object) -> str:
    try:  # most data needs no fitting, which takes as long as encoding
        line = _encode_json(data)
        # JSON escapes all of ASCII's control characters but DEL, and `isprintable` is slow on long text.
        if "\x7f" not in line if line.isascii() else line.isprintable():
            return line
    except (TypeError, ValueError):
        pass
    plain = json_data.fit_to_json(data)
    line = _encode_json(plain)
    return line if line.isprintable() else json.dumps(plain)
