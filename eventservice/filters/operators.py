"""What the operators do with each type of value. None of them raises."""

import decimal
import enum
import operator
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Final, TypeAlias

from eventservice.filters.limits import INTEGER_BOUND
from eventservice.values import Enumerator, Struct, Value


class Undefined(enum.Enum):
    """The result of a missing field, a type clash or an arithmetic fault.

    It is a value because missing fields are routine, and an exception costs several comparisons.
    """

    UNDEFINED = enum.auto()


UNDEFINED: Final = Undefined.UNDEFINED
Result: TypeAlias = "Value | Undefined"
Relation: TypeAlias = Callable[[Any, Any], bool]

UTC_TIME_ID = "IDL:omg.org/TimeBase/UtcT:1.0"
RELATIONS: dict[str, Relation] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

_MAX_FLOAT = int(sys.float_info.max)
_NUMBER: Final = (int, float, Decimal)
_FIXED = decimal.Context(prec=31)  # the precision of IDL's `fixed`


def compare(relation: Relation, left: Result, right: Result) -> bool | Undefined:
    if isinstance(left, str) and isinstance(right, str):
        return relation(left, right)
    if isinstance(left, _NUMBER) and isinstance(right, _NUMBER):
        if isinstance(left, Decimal) and isinstance(right, float):
            left = float(left)  # so that the fixed-point 19.99 equals the literal 19.99
        elif isinstance(left, float) and isinstance(right, Decimal):
            right = float(right)
        return relation(left, right)
    if isinstance(left, Enumerator):
        return _compare_enumerator(relation, left, right, relation)
    if isinstance(right, Enumerator):
        return _compare_enumerator(relation, right, left, lambda a, b: relation(b, a))
    if isinstance(left, Struct) and isinstance(right, Struct):
        return compare(relation, _utc_ticks(left), _utc_ticks(right))
    return UNDEFINED


def _compare_enumerator(
    relation: Relation, enumerator: Enumerator, other: Result, oriented: Relation
) -> bool | Undefined:
    if isinstance(other, Enumerator) and other.repository_id == enumerator.repository_id:
        return oriented(enumerator.ordinal, other.ordinal)
    if type(other) is int:
        return oriented(enumerator.ordinal, other)
    if isinstance(other, str) and relation in (operator.eq, operator.ne):
        return relation(enumerator.name, other)
    if isinstance(other, str) and other in enumerator.members:
        return oriented(enumerator.ordinal, enumerator.members.index(other))
    return UNDEFINED


def _utc_ticks(struct: Struct) -> int | Undefined:
    if struct.repository_id == UTC_TIME_ID and struct.values and isinstance(struct.values[0], int):
        return struct.values[0]
    return UNDEFINED


def are_equal(left: Result, right: Result) -> bool:
    return compare(operator.eq, left, right) is True


def equality_keys(value: Result) -> tuple[str | float, ...]:
    """Hash keys such that two equal values share at least one; none for a value that cannot be compared."""
    if isinstance(value, str):
        return (value,)
    if isinstance(value, _NUMBER):
        return (float(min(max(value, -_MAX_FLOAT), _MAX_FLOAT)),)  # a larger integer would overflow
    if isinstance(value, Enumerator):
        return (value.name, value.ordinal)
    if isinstance(value, Struct) and (ticks := _utc_ticks(value)) is not UNDEFINED:
        return (ticks,)
    return ()


def _divide_toward_zero(dividend: int, divisor: int) -> int:
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


_Operation: TypeAlias = Callable[[Any, Any], Value]
# For integers, for floats, for fixed-point numbers.
_ARITHMETIC: dict[str, tuple[_Operation, _Operation, _Operation]] = {
    "+": (operator.add, operator.add, _FIXED.add),
    "-": (operator.sub, operator.sub, _FIXED.subtract),
    "*": (operator.mul, operator.mul, _FIXED.multiply),
    "/": (_divide_toward_zero, operator.truediv, _FIXED.divide),
}


def calculate(symbol: str, left: Result, right: Result) -> Result:
    left, right = _as_number(left), _as_number(right)
    if left is UNDEFINED or right is UNDEFINED:
        return UNDEFINED
    on_integers, on_floats, on_fixed = _ARITHMETIC[symbol]
    try:
        if isinstance(left, float) or isinstance(right, float):
            return on_floats(float(left), float(right))
        if isinstance(left, Decimal) or isinstance(right, Decimal):
            return on_fixed(left, right)
        result = on_integers(left, right)
    except ArithmeticError:
        return UNDEFINED
    return result if isinstance(result, int) and abs(result) < INTEGER_BOUND else UNDEFINED


def _as_number(value: Result) -> int | float | Decimal | Undefined:
    if isinstance(value, _NUMBER):
        return value
    if isinstance(value, str) and len(value) == 1:
        return ord(value)
    return UNDEFINED
