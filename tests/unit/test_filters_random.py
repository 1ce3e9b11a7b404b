"""Seeded random expressions, checked against a plain tree-walking evaluator."""

import collections
import operator
import random
from decimal import Decimal
from fractions import Fraction

from eventservice.filters import InvalidConstraint, compile_constraint
from eventservice.filters.index import GuardIndex
from eventservice.values import Opaque
from tests.unit.filter_events import enumerator, outcome, pairs, struct, structured, union

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
BINDING = {"or": 0, "and": 1, **dict.fromkeys(RELATIONS, 2), "in": 3, "~": 4, "+": 5, "-": 5, "*": 6, "/": 6}
NUMBERS = [0, 1, 2, -3, 7, 0.5, -2.0]
TEXTS = ["", "a", "ab", "it's", "東京"]


def random_tree(rng, kind, depth):
    if rng.random() < 0.04:
        kind = rng.choice(["truth", "number", "text"])  # an occasional type clash
    if kind == "text":
        return rng.choice([("literal", rng.choice(TEXTS)), ("variable", "text")])
    if kind == "number":
        if depth <= 0 or rng.random() < 0.4:
            return rng.choice([("literal", rng.choice(NUMBERS)), ("variable", rng.choice("mn"))])
        return (rng.choice(list(ARITHMETIC)), *(random_tree(rng, kind, depth - 1) for _ in "lr"))
    if depth <= 0:
        return rng.choice([("literal", rng.random() < 0.5), ("exist", "m"), ("variable", "flag")])
    symbol = rng.choice(["and", "or"] * 3 + ["not", "in", "~", *RELATIONS])
    if symbol == "not":
        return (symbol, random_tree(rng, "truth", depth - 1))
    if symbol == "in":
        return (symbol, random_tree(rng, rng.choice(["number", "text"]), depth - 1), ("variable", "list"))
    operands = {"and": "truth", "or": "truth", "~": "text"}.get(symbol) or rng.choice(["number", "text"])
    return (symbol, *(random_tree(rng, operands, depth - 1) for _ in "lr"))


def source(tree, context=0):
    """With the fewest parentheses, so that the parser's precedence is tested too."""
    match tree:
        case "literal", str(text):
            return "'" + text.replace("'", "\\'") + "'"
        case "literal", value:
            return str(value)
        case "variable", name:
            return f"${name}"
        case "exist", name:
            return f"exist ${name}"
        case "not", operand:
            binding, text = 7, f"not {source(operand, 8)}"
        case symbol, left, right:
            binding = BINDING[symbol]
            chains = symbol in ("and", "or", *ARITHMETIC)
            text = f"{source(left, binding if chains else binding + 1)} {symbol} {source(right, binding + 1)}"
    return f"({text})" if binding < context else text


def require(value, kind):
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def evaluate(tree, data):
    match tree:
        case "literal", value:
            return value
        case "variable", name:
            return data[name]
        case "exist", name:
            return name in data
        case "not", operand:
            return not require(evaluate(operand, data), bool)
        case "and", left, right:
            return require(evaluate(left, data), bool) and require(evaluate(right, data), bool)
        case "or", left, right:
            return require(evaluate(left, data), bool) or require(evaluate(right, data), bool)
    symbol, left, right = tree[0], evaluate(tree[1], data), evaluate(tree[2], data)
    if symbol == "in":
        return left in right
    if symbol == "~":
        return require(left, str) in require(right, str)
    if symbol in RELATIONS:
        return RELATIONS[symbol](left, require(right, str if isinstance(left, str) else int | float))
    left, right = (ord(value) if isinstance(value, str) else value for value in (left, right))
    if symbol == "/" and isinstance(left, int) and isinstance(right, int):
        return int(Fraction(left, right))
    return ARITHMETIC[symbol](left, right)


def test_agreement_with_the_reference_evaluator():
    rng = random.Random(1)
    tally = collections.Counter()
    for _ in range(1_500):
        data = {
            "m": rng.choice(NUMBERS),
            "n": rng.choice(NUMBERS),
            "text": rng.choice(TEXTS),
            "flag": rng.random() < 0.5,
            "list": rng.sample(NUMBERS + TEXTS, 5),
        }
        data = {name: value for name, value in data.items() if rng.random() < 0.9}
        tree = random_tree(rng, "truth", rng.randint(1, 4))
        try:
            expected = require(evaluate(tree, data), bool)
        except (KeyError, TypeError, ZeroDivisionError):
            expected = None
        assert outcome(source(tree), structured(data=data)) is expected, (source(tree), data)
        tally[expected] += 1
    assert min(tally[True], tally[False], tally[None]) > 200


def test_no_pair_of_values_makes_an_operator_raise():
    values = [None, True, 0, -(2**63), 1e308, float("nan"), float("inf"), Decimal(0), Decimal("1e30")]
    values += [10**400, [10**400], Decimal("1e2000000000")]
    values += ["", "x", b"", b"x", [], [[]], [float("nan")], pairs({"a": 1}), Opaque("TypeCode")]
    values += [
        struct("Empty"),
        struct("UtcT", "omg.org/TimeBase"),
        struct("UtcT", "omg.org/TimeBase", time=""),
    ]
    values += [enumerator("A", 0), union(None, None, None), union(1.5, "a", [])]
    expressions = [f"$l {symbol} $r" for symbol in BINDING] + [f"$l {symbol} $r > 1" for symbol in ARITHMETIC]
    steps = [".a", ".0", "[0]", "(a)", ".(a)", ".(0)", ".()", "._d", "._length", "._type_id", "._repos_id"]
    expressions += [f"$l{step} < 1.5" for step in steps] + ["not $l", "-$l < 0", "default $l", "A in $l"]
    tests = [compile_constraint([], expression) for expression in expressions]
    subjects = [structured(data={"l": left, "r": right}) for left in values for right in values]
    assert {test(subject) for subject in subjects for test in tests} == {True, False}


def test_the_index_leaves_out_only_tests_that_would_fail():
    constants = ["0", "1", "1.0", "19.99", "TRUE", "'A'", "'1'", "A", str(2**53 + 1)]
    forms = ["$v == X", "$w > 0 and $v == X", "$v == X or $w == 1", "not ($v == X)", "not $v == X", "$v != X"]
    forms += ["($v == X) == FALSE", "($v == X and $w == 2) or $w == 1"]
    tests = [compile_constraint([], form.replace("X", each)) for form in forms for each in constants]
    index = GuardIndex(tests)
    values = [
        None,
        True,
        0,
        1,
        1.0,
        Decimal("19.99"),
        2**53 + 1,
        "A",
        "1",
        enumerator("A", 1),
        [],
        float("nan"),
    ]
    for event in (structured(data={"v": value, "w": 1}) for value in values):
        candidates = index.candidates(event)
        assert {place for place, test in enumerate(tests) if test(event)} <= set(candidates)
        assert len(set(candidates)) == len(candidates) < len(tests)


def test_any_run_of_tokens_compiles_or_is_refused():
    rng = random.Random(2)
    tokens = [*"$$..()[]'\\ 1e-+*/~<²名\0", "==", " or ", " in ", "not ", "exist ", "default ", "_d", "TRUE"]
    subject = structured(data={"e": 1})
    tally = collections.Counter()
    for _ in range(4_000):
        try:
            tally[compile_constraint([], "".join(rng.choices(tokens, k=rng.randint(1, 6))))(subject)] += 1
        except InvalidConstraint:
            tally["refused"] += 1
    assert set(tally) == {True, False, "refused"}
