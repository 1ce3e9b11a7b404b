"""Reads an expression by grammar.lark. Each rule is compiled as it is reduced, so nothing recurses."""

import functools
import math
import re
from importlib import resources
from typing import Any, TypeAlias, cast

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from eventservice.filters import closures
from eventservice.filters.closures import Constant, Evaluator, Operand, Word
from eventservice.filters.limits import INTEGER_BOUND, invalid_at
from eventservice.filters.paths import Path, Step

_PathStep: TypeAlias = tuple[Step, str | int | None]

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_IMPLICIT_MEMBERS = {
    "_length": Step.LENGTH,
    "_d": Step.DISCRIMINATOR,
    "_type_id": Step.TYPE_NAME,
    "_repos_id": Step.REPOSITORY_ID,
}
_HINTS = {
    "'": "a string has no closing quote",
    '"': "strings take single quotes, but there is a double quote",
    "=": "equality is '==', but there is a single '='",
}


def compile_expression(expression: str) -> Evaluator:
    return closures.evaluator(parse(expression))


def parse(expression: str) -> Operand:
    try:
        return cast(Operand, _parser().parse(expression))
    except UnexpectedCharacters as error:
        cause = _HINTS.get(error.char, f"unexpected {error.char!r}")
        raise invalid_at(error.pos_in_stream or 0, cause) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            raise invalid_at(len(expression), "the expression ends too early") from None
        raise invalid_at(_offset(error.token), f"unexpected {error.token[:40]!r}") from None


def names_in(expression: str) -> dict[str, Any]:
    """The paths and bare words of a valid expression, by their text."""
    nodes = _parser(compiling=False).parse(expression).find_pred(lambda node: node.data in ("path", "word"))
    places = sorted((node.meta.start_pos, node.meta.end_pos) for node in nodes)
    return {text: parse(text) for text in {expression[start:end]: None for start, end in places}}


@functools.cache
def _parser(*, compiling: bool = True) -> Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    options: dict[str, Any] = {"transformer": _Rules()} if compiling else {"propagate_positions": True}
    return Lark(grammar, parser="lalr", lexer="contextual", **options)


@v_args(inline=True)
class _Rules(Transformer[Token, Operand]):
    """One method for each rule of the grammar. It has no state, so threads share the parser."""

    def disjunction(self, *operands: Operand) -> Operand:
        return closures.short_circuit(operands, stop_at=True)

    def conjunction(self, *operands: Operand) -> Operand:
        return closures.short_circuit(operands, stop_at=False)

    def sum(self, first: Operand, *symbols_and_operands: Any) -> Operand:
        symbols = map(str, symbols_and_operands[::2])
        rest = list(zip(symbols, symbols_and_operands[1::2], strict=True))
        return closures.apply(closures.arithmetic, first, rest)

    product = sum

    def comparison(self, left: Operand, symbol: Token, right: Operand) -> Operand:
        return closures.apply(closures.comparison, left, str(symbol), right)

    def membership(self, element: Operand, sequence: Operand) -> Operand:
        return closures.apply(closures.membership, element, sequence)

    def substring(self, part: Operand, whole: Operand) -> Operand:
        return closures.apply(closures.substring, part, whole)

    def grouped(self, operand: Operand) -> Operand:
        return closures.grouped(operand)

    def negated(self, operand: Operand) -> Operand:
        return closures.negation(operand)

    def signed(self, sign: Token, operand: Operand) -> Operand:
        return closures.signed(str(sign), operand)

    def existence(self, operand: Operand) -> Operand:
        return closures.existence(operand)

    def default_test(self, path: Path) -> Operand:
        return closures.default_test(path)

    def number(self, token: Token) -> Constant:
        return Constant(_integer(token) if token.isdigit() else _float(token))

    def string(self, token: Token) -> Constant:
        return Constant(_text(token))

    def true(self, _: Token) -> Constant:
        return Constant(True)

    def false(self, _: Token) -> Constant:
        return Constant(False)

    def word(self, token: Token) -> Word:
        return Word(_text(token))

    def path(self, root: Token, *steps: _PathStep) -> Path:
        return Path(root[1:].removeprefix("\\") or None, steps)

    def member(self, name: Token) -> _PathStep:
        implicit = _IMPLICIT_MEMBERS.get(str(name))
        return (implicit, None) if implicit else (Step.MEMBER, _text(name))

    def position(self, digits: Token) -> _PathStep:
        return Step.POSITION, _integer(digits)

    def element(self, digits: Token) -> _PathStep:
        return Step.ELEMENT, _integer(digits)

    def pair(self, name: Token) -> _PathStep:
        return Step.PAIR, _text(name)

    def text_label(self, label: Token) -> _PathStep:
        return Step.LABEL, _text(label)

    def number_label(self, sign: Token | None, digits: Token) -> _PathStep:
        return Step.LABEL, -_integer(digits) if sign == "-" else _integer(digits)

    def boolean_label(self, label: Constant) -> _PathStep:
        return Step.LABEL, bool(label.value)

    def default_member(self) -> _PathStep:
        return Step.DEFAULT_MEMBER, None


def _offset(token: Token) -> int:
    return token.start_pos or 0


def _integer(token: Token) -> int:
    digits = token.lstrip("0") or "0"
    # The length is tested first because converting a long run of digits takes quadratic time.
    if len(digits) > len(str(INTEGER_BOUND)) or int(digits) >= INTEGER_BOUND:
        raise invalid_at(_offset(token), "an integer is too large")
    return int(digits)


def _float(token: Token) -> float:
    value = float(token)
    if math.isinf(value):
        raise invalid_at(_offset(token), "a number is too large")
    return value


def _text(token: Token) -> str:
    """The text of a string or of an identifier, without quotes and escapes."""
    if token.type != "STRING":
        return str(token).removeprefix("\\")

    def unescape(escape: re.Match[str]) -> str:
        if escape[1] not in "\\'":
            raise invalid_at(_offset(token) + 1 + escape.start(), "a backslash must precede \\ or '")
        return escape[1]

    return _ESCAPE.sub(unescape, token[1:-1])
