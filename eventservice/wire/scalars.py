"""`long double`, `wchar` and `fixed`, the basic types that we do not leave to omniORBpy."""

import math
from decimal import Decimal
from functools import cache

from eventservice.orb.descriptors import basic
from eventservice.orb.stream import Stream, probe
from eventservice.wire import descriptors as d
from eventservice.wire.descriptors import Choice, Descriptor, Raw, Record
from eventservice.wire.refusal import Unsupported, refusal
from eventservice.wire.typecode import Kind

_BIAS = 0x3FFF
_EXPONENT_MASK = 0x7FFF
_QUAD_FRACTION_BITS = 112
# Binary exponents within this distance of zero (1e-38 to 1e38) count as everyday numbers.
_EVERYDAY = 128

_ORDER_BY_MARK = {b"": "utf-16-be", b"\xfe\xff": "utf-16-be", b"\xff\xfe": "utf-16-le"}
_NOT_ONE_UNIT = "a wchar is not one UTF-16 unit"


@cache
def long_double_layout() -> Descriptor:
    """Gives (None, low half, high half). The ORB orders the bytes of each half, and we order the halves."""

    def make(address: int | None, first: int, second: int) -> Record:
        if address and Stream(address).is_big_endian:
            return Record(None, second, first)
        return Record(None, first, second)

    return d.struct_of(probe(), d.ULONGLONG, d.ULONGLONG, make=make)


def long_double_to_float(low: int, high: int) -> float:
    """The nearest float, for filters and display."""
    if _is_x87(low, high):
        negative, exponent, significand, bits = high >> 15 & 1, high & _EXPONENT_MASK, low, 63
    else:
        negative, exponent, bits = high >> 63, high >> 48 & _EXPONENT_MASK, _QUAD_FRACTION_BITS
        significand = (high << 64 | low) & ((1 << bits) - 1) | 1 << bits
    if exponent == _EXPONENT_MASK and significand != 1 << bits:
        return math.nan
    try:
        size = math.ldexp(significand, exponent - _BIAS - bits)
    except OverflowError:
        size = math.inf
    return -size if negative else size


def _is_everyday(sign_and_exponent: int) -> bool:
    return abs((sign_and_exponent & _EXPONENT_MASK) - _BIAS) <= _EVERYDAY


def _is_x87(low: int, high: int) -> bool:
    """omniORB on x86 sends the processor's 80-bit format and six bytes of padding, not IEEE's 128 bits."""
    has_exponent = abs((high & _EXPONENT_MASK) - _BIAS) <= 1100
    return low >> 63 == 1 and has_exponent and not _is_everyday(high >> 48)


def pack_fixed(number: Decimal, digits: int, scale: int) -> Record | None:
    """None unless it fits without rounding."""
    if not number.is_finite() or (number and not -scale <= number.adjusted() < digits - scale):
        return None
    numerator, denominator = number.as_integer_ratio()
    units, rest = divmod(abs(numerator) * 10 ** max(scale, 0), denominator * 10 ** max(-scale, 0))
    sign = "d" if numerator < 0 else "c"
    return None if rest else Record(bytes.fromhex(f"{units:0{digits // 2 * 2 + 1}}{sign}"))


class _Writing:
    """The discriminator of a wchar that has been read. Its one member is the probe's."""

    m0 = None


_WRITING = _Writing()


def wchar(character: str) -> Choice:
    return Choice(_WRITING, character)


@cache
def wchar_layout() -> Descriptor:
    """A union whose discriminator takes no bytes, because we read a wchar ourselves but the ORB writes it.

    On the wire it is a length and then UTF-16. Once read, `_v` is the character.
    """

    def choose(address: int | None) -> object:
        if address and not Stream(address).has_utf16:
            raise refusal(Unsupported("a wchar needs GIOP 1.2 and a full reference, which agree on UTF-16"))
        return "reading" if address else _WRITING

    def make(form: object, read: Raw) -> Choice:
        try:
            return wchar(read if form is _WRITING else read._v[-2:].decode(_ORDER_BY_MARK[read._v[:-2]]))
        except (KeyError, UnicodeDecodeError):
            raise refusal(Unsupported(_NOT_ONE_UNIT)) from None

    by_size = {size: d.array_of(d.OCTET, size) for size in (2, 4)}
    forms = {
        "reading": d.union_of(d.OCTET, by_size, d.refusing(Unsupported, _NOT_ONE_UNIT)),
        _WRITING: basic(Kind.WCHAR),
    }
    return d.union_of(d.struct_of(probe(), make=choose), forms, make=make)
