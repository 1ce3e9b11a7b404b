"""Stringified object references, as plain data."""

from collections.abc import Sequence

import omniORB
from omniORB import CORBA

from eventservice.orb.descriptors import marshal, unmarshal
from eventservice.orb.stream import clean_marshaller
from eventservice.wire import descriptors as d
from eventservice.wire.descriptors import Record

TAG_INTERNET_IOP = 0
TAG_CODE_SETS = 1
TAG_OTS_POLICY, TAG_INV_POLICY = 31, 32
_ADAPTS, _SHARED = 3, 1  # it takes calls with or without a transaction, and joins the caller's own
_UTF_8 = 0x05010001

_TAGGED = d.sequence_of(d.struct_of(d.ULONG, d.OCTETS))
# The type id, and the profiles.
IOR = d.struct_of(d.STRING, _TAGGED)
# The major and minor version, host, port, object key and components.
IIOP_PROFILE = d.struct_of(d.OCTET, d.OCTET, d.STRING, d.USHORT, d.OCTETS, _TAGGED)
# For char and for wchar: the native code set, and those that the ORB can convert from.
_CODE_SETS = d.struct_of(*[d.ULONG, d.sequence_of(d.ULONG)] * 2)


def stringified(type_id: str, profiles: Sequence[Record]) -> str:
    return f"IOR:{marshal(IOR, Record(type_id, profiles)).hex()}"


def transactional(reference: str) -> str:
    """One of our own references, with the components that ask for the caller's transaction."""
    type_id, ((tag, profile), *others) = unmarshal(IOR, bytes.fromhex(reference.removeprefix("IOR:")))
    *address, components = unmarshal(IIOP_PROFILE, profile)
    for policy, value in ((TAG_OTS_POLICY, _ADAPTS), (TAG_INV_POLICY, _SHARED)):
        components.append(Record(policy, clean_marshaller(d.USHORT)(value)))
    profile = clean_marshaller(IIOP_PROFILE)(Record(*address, components))
    return stringified(type_id, [Record(tag, profile), *others])


def prefer_utf8(reference: str) -> str:
    """The same reference, changed so that our ORB calls it in UTF-8 if its own ORB offers that.

    The standard has a UTF-8 caller do so. omniORB picks the other side's native code set instead. For the JDK
    that is Latin-1, in which Japanese cannot be sent.
    """
    if omniORB.nativeCharCodeSet() != "UTF-8" or not reference.startswith("IOR:"):
        return reference
    try:
        type_id, profiles = unmarshal(IOR, bytes.fromhex(reference.removeprefix("IOR:")))
        changed = [Record(tag, _profile(data) if tag == TAG_INTERNET_IOP else data) for tag, data in profiles]
        return stringified(type_id, changed)
    except CORBA.SystemException:  # such as IIOP 1.0, which has no components
        return reference


def _profile(data: bytes) -> bytes:
    *address, components = unmarshal(IIOP_PROFILE, data)
    changed = [Record(tag, _code_sets(body) if tag == TAG_CODE_SETS else body) for tag, body in components]
    profile: bytes = marshal(IIOP_PROFILE, Record(*address, changed))
    return profile


def _code_sets(data: bytes) -> bytes:
    _, conversions, *wide = unmarshal(_CODE_SETS, data)
    return marshal(_CODE_SETS, Record(_UTF_8, conversions, *wide)) if _UTF_8 in conversions else data
