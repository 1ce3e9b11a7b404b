"""What must hold for any bytes that arrive as an any. Both fuzzers use it."""

from omniORB import CORBA

from eventservice import wire
from eventservice.orb.descriptors import unmarshal
from eventservice.wire.opaque import ANY
from tests.unit import wire_bytes

SEEDS = [
    wire_bytes.encapsulation(writer, order=order)
    for writer, _ in wire_bytes.SAMPLES.values()
    for order in "<>"
]


def check(encapsulation):
    """Either it is refused, or it can be stored, read back and shown. Returns whether it was accepted."""
    try:
        with wire.counting_parts():  # as when it arrives, which is checked more than a stored event
            value = unmarshal(ANY, encapsulation)
        payload = wire.pack_any(value)
    except CORBA.SystemException as error:
        # UNKNOWN is how the ORB reports a Python exception. Only its own UTF-16 decoder may cause one.
        assert not isinstance(error, CORBA.UNKNOWN) or may_hold_a_wstring(encapsulation), error
        return False
    shown = repr(wire.value_of(value))
    assert repr(wire.inspect(payload)) == shown
    assert "unreadable (" not in shown or "UnicodeDecodeError" in shown
    assert len(wire.pack_any(wire.to_any(payload))) == len(payload)
    wire.to_python(value)
    wire.pack_structured(wire.to_structured(payload))
    return True


def may_hold_a_wstring(encapsulation):
    return any(sign in encapsulation for sign in (b"\x1b\0\0\0", b"\0\0\0\x1b", b"WStringValue"))
