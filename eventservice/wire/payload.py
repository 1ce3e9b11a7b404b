"""The stored form of an event: a byte that names its form, then a CDR encapsulation.

Strings in it are in the ORB's native code set, which the bytes do not record. Its padding is zeros, but
0.2.0 left garbage there, so never hash or compare payloads.
"""

from collections.abc import Sequence
from functools import cache

from omniORB import CORBA

import eventservice.stubs  # noqa: F401
from eventservice.orb.descriptors import marshal, unmarshal
from eventservice.orb.stream import clean_marshaller
from eventservice.values import Opaque, Value
from eventservice.wire import budget
from eventservice.wire.contents import value_of
from eventservice.wire.descriptors import Descriptor, Raw
from eventservice.wire.opaque import ANY, Head, OpaqueAny, head_of
from eventservice.wire.operations import opaque_type
from eventservice.wire.refusal import Unsupported, refusal
from eventservice.wire.typecode import Type

import CosNotification
from CosNotification import EventHeader, EventType, FixedEventHeader, StructuredEvent

ANY_FORM = b"\x00"
STRUCTURED_FORM = b"\x01"
ANY_TYPE_NAME = "%ANY"
RECENT_BYTES = 4 << 20

_STRUCTURED_EVENT = opaque_type(CosNotification, "StructuredEvent")
_LAYOUTS = {ANY_FORM: ANY, STRUCTURED_FORM: _STRUCTURED_EVENT}
_marshal_any, _marshal_structured = map(clean_marshaller, _LAYOUTS.values())
# Each any of a structured event may be nested to the full depth by itself. Read as part of the event, it
# lies up to five levels down (event, header, sequence, property, any), which must not count against it.
_LEVELS_ABOVE_A_HEADER_FIELD = 5
Unreadable = CORBA.SystemException
_UNCARRIABLE = (CORBA.BAD_PARAM, CORBA.DATA_CONVERSION, CORBA.MARSHAL)


class _Recent:
    """Events that have just arrived, as the ORB read them. Sending one on then needs no decoding."""

    def __init__(self) -> None:
        # By the payload's identity, which is safe while the entry keeps the payload alive.
        self.newer: dict[int, tuple[bytes, Raw]] = {}
        self.older: dict[int, tuple[bytes, Raw]] = {}
        self._size = 0

    def add(self, payloads: Sequence[bytes], values: Sequence[Raw]) -> None:
        """All that came in one argument of the current call."""
        # A guess at the memory. A sequence of small numbers takes up to ten times as much.
        size = 2 * sum(map(len, payloads)) + 100 * budget.last_spent() + 1000 * len(payloads)
        if size <= RECENT_BYTES:
            if self._size + size > RECENT_BYTES:
                self.forget_old()
            self._size += size
            self.newer.update(zip(map(id, payloads), zip(payloads, values, strict=True), strict=True))

    def forget_old(self) -> None:
        self.newer, self.older, self._size = {}, self.newer, 0


_recent = _Recent()
remember, forget_old = _recent.add, _recent.forget_old


def pack_any(value: OpaqueAny) -> bytes:
    """Raises MARSHAL for what the ORB could read but cannot write, such as a string with a NUL inside."""
    try:
        return ANY_FORM + _marshal_any(value)
    except _UNCARRIABLE as error:
        raise _cannot_write(error) from None


def pack_structured(event: StructuredEvent) -> bytes:
    """The event's anys must be opaque."""
    try:
        return STRUCTURED_FORM + _marshal_structured(event)
    except _UNCARRIABLE as error:
        raise _cannot_write(error) from None


def pack_in_client(form: bytes, content: Raw) -> bytes:
    """With garbage for padding, which the service drops.

    Clearing it takes a callback from C, which would swallow an application's KeyboardInterrupt.
    """
    try:
        return form + marshal(_LAYOUTS[form], content)
    except _UNCARRIABLE as error:
        raise _cannot_write(error) from None


def scrubbed(payload: bytes) -> bytes:
    """With zeros for padding, even if 0.2.0 stored it or `pack_in_client` made it."""
    return (pack_structured if payload[0] else pack_any)(read(payload))


def is_structured(payload: bytes) -> bool:
    return payload[0] == STRUCTURED_FORM[0]


def read(payload: bytes) -> Raw:
    """The any or the StructuredEvent, whichever was stored."""
    if known := _recent.newer.get(id(payload)) or _recent.older.get(id(payload)):
        budget.stop()  # as in `_read`
        return known[1]
    return _read(_STRUCTURED_EVENT if payload[0] else ANY, payload)


def read_arriving(payload: bytes) -> Raw:
    """As `read`, for bytes from a client. The caller counts parts."""
    layout = _LAYOUTS.get(payload[:1])
    if layout is None or len(payload) < 2:
        raise refusal(Unsupported("a packed event is neither an any nor a structured event"))
    budget.values_so_far().clear()  # positions in another payload mean nothing in this one
    return unmarshal(layout, payload[1:])


def to_any(payload: bytes) -> OpaqueAny:
    """The event as a consumer of anys gets it. A structured event that only wraps an any is unwrapped."""
    if not payload[0]:
        value: OpaqueAny = read(payload)
        return value
    event = _structured_as_any(payload)
    header, _, remainder_of_body = event._v
    (_, type_name), _ = header[0]
    return remainder_of_body if type_name == ANY_TYPE_NAME else event


def to_structured(payload: bytes) -> StructuredEvent:
    """The event as a structured consumer gets it.

    An any becomes the body of a "%ANY" event, unless it holds a StructuredEvent, which is unwrapped.
    """
    if payload[0]:
        return read(payload)
    value = to_any(payload)
    if _holds_structured_event(value):
        return unmarshal(_STRUCTURED_EVENT, marshal(value._d.layout, value._v))
    header = EventHeader(FixedEventHeader(EventType("", ANY_TYPE_NAME), ""), [])
    return StructuredEvent(header, [], value)


def inspect(payload: bytes) -> Value:
    """The contents of the any, or the Struct of the StructuredEvent. Never raises."""
    try:
        return value_of(_structured_as_any(payload) if payload[0] else to_any(payload))
    except (CORBA.SystemException, IndexError) as error:
        return Opaque(f"unreadable ({type(error).__name__})")


def repository_id(payload: bytes) -> str:
    """The id of the outermost TypeCode of what `to_any` gives, or "" if its kind has none."""
    return to_any(payload)._d.type.repository_id


def _read(layout: Descriptor, payload: bytes) -> Raw:
    budget.stop()  # a call that broke off on this thread may have left it running
    return unmarshal(layout, payload[1:])


def _structured_as_any(payload: bytes) -> OpaqueAny:
    head = _structured_head()
    return OpaqueAny(head, _read(head.layout, payload))


def _holds_structured_event(value: OpaqueAny) -> bool:
    found = value._d.type.unaliased()
    return found.repository_id == StructuredEvent._NP_RepositoryId and _same_shape(
        found, _structured_head().type
    )


def _same_shape(found: Type, expected: Type) -> bool:
    """Anyone can put the standard's repository id on a type of their own."""
    found, expected = found.unaliased(), expected.unaliased()
    return (
        found.kind is expected.kind
        and len(found.members) == len(expected.members)
        and all(map(_same_shape, found.members, expected.members))
        and (expected.inner is None or _same_shape(found.content, expected.inner))
    )


@cache
def _structured_head() -> Head:
    return head_of(CosNotification._tc_StructuredEvent, -_LEVELS_ABOVE_A_HEADER_FIELD)


def _cannot_write(error: CORBA.SystemException) -> Exception:
    return refusal(Unsupported(f"the payload cannot be written again: {error}"))
