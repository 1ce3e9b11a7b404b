"""Text that the ORB, or a client's ORB, cannot take."""

import re
from collections.abc import Iterator
from typing import Any

import omniORB
from omniORB import CORBA

from eventservice import log, wire
from eventservice.errors import Cause, Refused
from eventservice.orb.faults import has_garbled_argument
from eventservice.wire.typecode import Kind


def refuse_if_garbled() -> None:
    """Call this before a servant acts on its arguments."""
    if has_garbled_argument():
        log.warning("argument_refused", reason="a type id or a string is not UTF-8")
        raise Refused(Cause.BAD_ARGUMENT)


# ---- Text outside Latin-1 ----

_MAX_SCANNED = 16_000  # bytes; decoding a larger payload is usually faster than scanning it
_CHARACTER = rb"(?:[\x01-\x7f]|[\xc2-\xf4][\x80-\xbf]{1,3}+)"
# A character above U+00FF, then more text or the string's end. Binary data seldom matches.
_LIKELY_TEXT = re.compile(rb"[\xc4-\xf4][\x80-\xbf]{1,3}+(?:%b{16}|%b*+\0)" % (_CHARACTER, _CHARACTER))
_FIRST_256 = frozenset(map(chr, range(256)))
_NONE: frozenset[str] = frozenset()
_BEYOND_8_BITS = "\u2600"  # no 8-bit code set has a character from here up


class Repertoire:
    """The characters that a client is known to read in a `string`. It never changes."""

    def __init__(self, known: frozenset[str] = _FIRST_256) -> None:
        self._known = known
        self.is_complete = max(known) >= _BEYOND_8_BITS

    def with_more(self, characters: frozenset[str]) -> "Repertoire":
        return Repertoire(self._known | characters)

    def lacks(self, payload: bytes) -> frozenset[str]:
        """The other characters in the event's strings."""
        if len(payload) <= _MAX_SCANNED and (
            not _LIKELY_TEXT.search(payload) or self._known.issuperset(payload.decode(errors="ignore"))
        ):
            return _NONE
        # A wstring is stored as UTF-16, and every client can read it.
        narrow = (text for text in _texts(payload) if text.encode(errors="ignore") in payload)
        return frozenset("".join(narrow)) - self._known


LATIN_1 = Repertoire()


def _texts(payload: bytes) -> Iterator[str]:
    """Those that are not ASCII."""
    parts: list[Any] = [wire.to_structured(payload)]
    while parts:
        part = parts.pop()
        if isinstance(part, str):
            if not part.isascii():
                yield part
        elif isinstance(part, tuple):
            parts += part
        elif isinstance(part, list):
            parts += part if part and not isinstance(part[0], int | float) else ()
        elif hasattr(part, "_v"):
            parts.append(part._v)
        elif hasattr(part, "_NP_RepositoryId"):
            parts += vars(part).values()


# ---- The JDK's ORB, and those derived from it ----

JDK_CONTEXT = 0x4E454F00  # the service context in which each of their requests gives the ORB's version
# They keep an any of these kinds as a Latin-1 stream, whatever code set has been agreed.
_STREAMED = (Kind.STRUCT, Kind.UNION, Kind.SEQUENCE, Kind.ARRAY, Kind.EXCEPT)


def check_for_jdk(result: Any) -> None:
    """Raise as that ORB would on reading this any, structured event or batch. It would not tell us."""
    if isinstance(result, wire.OpaqueAny):
        kind = wire.kind_of(result)
        if kind == Kind.ANY:
            check_for_jdk(result._v)
        elif kind in _STREAMED and LATIN_1.lacks(wire.pack_any(result)):
            raise CORBA.DATA_CONVERSION(omniORB.DATA_CONVERSION_CannotMapChar, CORBA.COMPLETED_NO)
    elif isinstance(result, list):
        for event in result:
            check_for_jdk(event)
    else:
        fields = (field.value for field in (*result.header.variable_header, *result.filterable_data))
        check_for_jdk([*fields, result.remainder_of_body])
