"""Builds the function that evaluates each operator from those of its operands."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from eventservice.filters.index import Guard, guarded, requiring
from eventservice.filters.operators import (
    RELATIONS,
    UNDEFINED,
    UTC_TIME_ID,
    Relation,
    Result,
    calculate,
    compare,
)
from eventservice.filters.paths import FilterInput, Path, Step
from eventservice.values import Enumerator, Struct, Union

CURRENT_TIME = "curtime"
_TICKS_FROM_1582_TO_1970 = 122_192_928_000_000_000  # TimeBase counts 100 ns from the Gregorian reform


@dataclass(frozen=True, slots=True)
class Constant:
    value: bool | int | float | str


@dataclass(frozen=True, slots=True)
class Word:
    """A bare identifier: an enumerator's name when it is compared with one, and otherwise `$name`."""

    name: str


Evaluator: TypeAlias = Callable[[FilterInput], Result]


@dataclass(frozen=True, slots=True)
class Calculation:
    """Arithmetic, whose result is never a boolean."""

    evaluate: Evaluator


@dataclass(frozen=True, slots=True)
class LeadingNot:
    """An expression such as `not $h == 5`, whose reading depends on the value after `not`.

    The standard reads it as `(not $h) == 5`, which is a type error unless `$h` is a boolean. For any other
    value we read it as its author meant it: `not ($h == 5)`.
    """

    first: Constant | Word | Path
    standard: "Operand"
    without_not: "Operand"


# Operands stay as data until their operator is known, so that it can choose a faster function.
Operand: TypeAlias = Constant | Word | Path | Calculation | LeadingNot | Evaluator


def evaluator(operand: Operand) -> Evaluator:
    match operand:
        case Constant(value):
            return lambda event: value
        case Word(name):
            return _lookup(Path(name))
        case Path():
            return _lookup(operand)
        case Calculation(evaluate):
            return evaluate
        case LeadingNot():
            first, standard = evaluator(operand.first), evaluator(operand.standard)
            loose = _negation(operand.without_not)
            return lambda event: standard(event) if isinstance(first(event), bool) else loose(event)
    return operand


def grouped(operand: Operand) -> Operand:
    """A `not` reaches no further than the parentheses around it."""
    return evaluator(operand) if isinstance(operand, LeadingNot) else operand


def apply(operator: Callable[..., Operand], left: Operand, *rest: object) -> Operand:
    """Build a binary operator, for both readings if its left operand starts with `not`."""
    if isinstance(left, LeadingNot):
        return LeadingNot(left.first, operator(left.standard, *rest), operator(left.without_not, *rest))
    return operator(left, *rest)


def _cache_key(path: Path) -> str:
    # An interned string is the fastest dict key: its hash is cached and it is compared by address.
    return sys.intern(repr(path))


def _lookup(path: Path) -> Evaluator:
    if path.variable == CURRENT_TIME:
        # Never cached: a queued event may be tested again much later.
        return lambda event: event.navigator.follow(_current_time(), path.steps)
    key = _cache_key(path)

    def lookup(event: FilterInput) -> Result:
        found = event.found
        if key not in found:
            found[key] = event.find(path)
        return found[key]

    return lookup


def _current_time() -> Struct:
    ticks = time.time_ns() // 100 + _TICKS_FROM_1582_TO_1970
    return Struct("UtcT", UTC_TIME_ID, ("time", "inacclo", "inacchi", "tdf"), (ticks, 0, 0, 0))


def short_circuit(operands: Sequence[Operand], stop_at: bool) -> Evaluator:
    """A chain of `or` stops at True, and one of `and` at False. It is a loop, so it may be long."""
    parts = [evaluator(operand) for operand in operands]
    go_on = not stop_at

    def chain(event: FilterInput) -> Result:
        for part in parts:
            value = part(event)
            if value is not go_on:
                return stop_at if value is stop_at else UNDEFINED
        return go_on

    return chain if stop_at else requiring(chain, *parts)


def negation(operand: Operand) -> Operand:
    if isinstance(operand, Constant | Word | Path):
        return LeadingNot(operand, _negation(operand), operand)
    if isinstance(operand, Calculation):
        # Any number stands in for the result, which saves calculating it twice.
        return LeadingNot(Constant(0), _negation(operand), operand)
    return _negation(operand)


def _negation(operand: Operand) -> Evaluator:
    evaluate = evaluator(operand)

    def negate(event: FilterInput) -> Result:
        value = evaluate(event)
        return not value if isinstance(value, bool) else UNDEFINED

    return negate


def comparison(left: Operand, symbol: str, right: Operand) -> Evaluator:
    relation = RELATIONS[symbol]
    if isinstance(left, Path) and left.variable != CURRENT_TIME and isinstance(right, Constant):
        guard = Guard(_cache_key(left), _lookup(left), right.value) if symbol == "==" else None
        return guarded(_path_against_constant(left, relation, right), guard)
    evaluate_left, evaluate_right = evaluator(left), evaluator(right)
    left_word = left.name if isinstance(left, Word) else None
    right_word = right.name if isinstance(right, Word) else None

    def compare_operands(event: FilterInput) -> Result:
        left_value = evaluate_left(event)
        if right_word and isinstance(left_value, Enumerator):
            return compare(relation, left_value, right_word)
        right_value = evaluate_right(event)
        if left_word and isinstance(right_value, Enumerator):
            return compare(relation, left_word, right_value)
        return compare(relation, left_value, right_value)

    return compare_operands


def _path_against_constant(path: Path, relation: Relation, constant: Constant) -> Evaluator:
    """The commonest test, such as `$severity == 3`, with the look-up and the type rules inlined."""
    key = _cache_key(path)
    wanted = constant.value
    wanted_type = type(wanted)

    def compare_path(event: FilterInput) -> Result:
        found = event.found
        if key not in found:
            found[key] = event.find(path)
        value = found[key]
        if type(value) is wanted_type:
            return relation(value, wanted)
        return UNDEFINED if value is UNDEFINED else compare(relation, value, wanted)

    return compare_path


def membership(element: Operand, sequence: Operand) -> Evaluator:
    evaluate_element, evaluate_sequence = evaluator(element), evaluator(sequence)
    word = element.name if isinstance(element, Word) else None

    def is_member(event: FilterInput) -> Result:
        values = evaluate_sequence(event)
        if word and isinstance(values, list) and values and isinstance(values[0], Enumerator):
            return event.navigator.contains(values, word)
        wanted = evaluate_element(event)
        if word and wanted is UNDEFINED and values == []:
            return False  # an empty sequence does not show its element type, which may be an enum
        return event.navigator.contains(values, wanted)

    return is_member


def substring(part: Operand, whole: Operand) -> Evaluator:
    evaluate_part, evaluate_whole = evaluator(part), evaluator(whole)

    def is_inside(event: FilterInput) -> Result:
        inner, outer = evaluate_part(event), evaluate_whole(event)
        return inner in outer if isinstance(inner, str) and isinstance(outer, str) else UNDEFINED

    return is_inside


def arithmetic(first: Operand, rest: Sequence[tuple[str, Operand]]) -> Calculation:
    evaluate_first = evaluator(first)
    operations = [(symbol, evaluator(operand)) for symbol, operand in rest]

    def fold(event: FilterInput) -> Result:
        value = evaluate_first(event)
        for symbol, evaluate in operations:
            value = calculate(symbol, value, evaluate(event))
        return value

    return Calculation(fold)


def signed(sign: str, operand: Operand) -> Operand:
    if isinstance(operand, Constant) and not isinstance(operand.value, str):
        return Constant(-operand.value if sign == "-" else +operand.value)
    return arithmetic(Constant(0), [(sign, operand)])


def existence(operand: Operand) -> Evaluator:
    evaluate = evaluator(operand)
    return lambda event: evaluate(event) is not UNDEFINED


def default_test(path: Path) -> Evaluator:
    if path.steps and path.steps[-1][0] is Step.DISCRIMINATOR:
        path = Path(path.variable, path.steps[:-1])
    evaluate = evaluator(path)

    def has_default_member(event: FilterInput) -> Result:
        union = evaluate(event)
        if not isinstance(union, Union):
            return UNDEFINED
        return union.is_default and union.name is not None

    return has_default_member
