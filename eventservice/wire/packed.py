"""Events on a packed session handle, where each travels in its stored form, as an any of octets.

The service then sends an event without decoding it, and a client decodes only the events that it reads.
"""

from collections.abc import Container, Iterable
from functools import cache
from typing import Any

from omniORB import CORBA

from eventservice.orb.descriptors import marshal
from eventservice.stubs import ES
from eventservice.wire import budget, simple
from eventservice.wire import descriptors as d
from eventservice.wire.opaque import OpaqueAny, head_of
from eventservice.wire.payload import (
    ANY_FORM,
    STRUCTURED_FORM,
    is_structured,
    pack_in_client,
    read,
    read_arriving,
)
from eventservice.wire.python_data import OCTETS
from eventservice.wire.refusal import Unsupported, refusal

_octets_head = cache(lambda: head_of(OCTETS))


class StoredEvent:
    """An ES::Event that is decoded from its payload on first use."""

    __slots__ = ("_content", "payload")

    def __init__(self, payload: bytes) -> None:
        self.payload = payload
        self._content = None

    @property
    def _d(self) -> Any:
        return _form(self.payload)

    @property
    def _v(self) -> Any:
        if self._content is None:
            self._content = read(self.payload)
        return self._content


def _form(payload: bytes) -> Any:
    return ES.STRUCTURED_FORM if is_structured(payload) else ES.ANY_FORM


def decoded(payload: bytes) -> Any:
    """The ES::Event for a handle that is not packed."""
    return d.Choice(_form(payload), read(payload))


@cache
def can_pack(codeset: str = "UTF-8") -> bool:
    """Whether this process's ORB writes text in a payload as a service with this code set does."""
    sample = "\N{EURO SIGN}\N{CJK UNIFIED IDEOGRAPH-9867}"
    try:
        narrow, wide = marshal(d.STRING, sample), marshal(d.WSTRING, sample)
    except CORBA.DATA_CONVERSION:
        return False
    is_utf8 = narrow.endswith(f"{sample}\0".encode())
    return bool(codeset == "UTF-8" and is_utf8 and wide.endswith(sample.encode("utf-16-le")))


def payload_of(event: Any) -> bytes:
    """The stored form of an ES::Event, for a client."""
    if type(event) is StoredEvent:
        return event.payload
    return pack_in_client(ANY_FORM if event._d is ES.ANY_FORM else STRUCTURED_FORM, event._v)


def wrap(payload: bytes) -> Any:
    """The ES::Event that carries a payload."""
    return d.Choice(ES.ANY_FORM, OpaqueAny(_octets_head(), payload))


def unwrap(event: Any) -> bytes:
    payload = event._v._v if event._d is ES.ANY_FORM else None
    if type(payload) is not bytes:
        raise refusal(Unsupported("an event on a packed handle is not an any of octets"))
    return payload


def unpack_arriving(payloads: Iterable[bytes], stored: Container[bytes | None] = ()) -> list[Any]:
    """What a client has sent in one call, with the checks and the limit of a call that is not packed.

    An any that is among the `stored` payloads has passed them already, so forwarding it costs no decoding.
    """
    with budget.counting_parts():
        return [
            StoredEvent(each) if stored and each in stored and not is_structured(each) else _checked(each)
            for each in payloads
        ]


def _checked(payload: bytes) -> Any:
    if can_pack() and (found := simple.read(payload)) and not found.garbage:
        budget.spend(found.parts)
        return StoredEvent(payload)
    content = read_arriving(payload)
    return d.Choice(_form(payload), content)
