"""A constraint: a list of event types and an expression, which must both match."""

from collections.abc import Callable, Iterable, Sequence

from eventservice.filters.index import requiring
from eventservice.filters.limits import InvalidConstraint, check_event_types, check_expression
from eventservice.filters.operators import UNDEFINED
from eventservice.filters.paths import FilterInput, Path

GRAMMARS = ("EXTENDED_TCL", "ETCL", "TCL")


def compile_constraint(
    event_types: Sequence[tuple[str, str]], expression: str
) -> Callable[[FilterInput], bool]:
    """Return a test that never raises and that threads may share, or raise InvalidConstraint.

    `event_types` holds (domain, type) pairs.
    """
    check_event_types(event_types)
    check_expression(expression)
    has_type = compile_event_types(event_types)
    if not expression.strip():
        return has_type or (lambda event: True)

    # Imported here because loading lark would slow the start of every command.
    from eventservice.filters.parser import compile_expression

    evaluate = compile_expression(expression)
    if has_type is None:
        return requiring(lambda event: evaluate(event) is True, evaluate)
    return requiring(lambda event: has_type(event) and evaluate(event) is True, evaluate)


def compile_path(text: str) -> Callable[[FilterInput], object]:
    """Return what finds one part of an event, such as `$.customer`, or None. Raises ValueError."""
    from eventservice.filters.parser import parse

    try:
        check_expression(text)
        path = parse(text)
    except InvalidConstraint as error:
        raise ValueError(text) from error
    if not isinstance(path, Path):
        raise ValueError(text)
    return lambda event: None if (value := event.find(path)) is UNDEFINED else value


def canonical_type(event_type: tuple[str, str]) -> tuple[str, str]:
    """With each spelling of "any domain" and "any type" as a star."""
    domain, name = event_type
    return domain or "*", "*" if name in ("", "%ALL") else name


def compile_event_types(event_types: Iterable[tuple[str, str]]) -> Callable[[FilterInput], bool] | None:
    """Return None when the list admits every event."""
    wanted = set(map(canonical_type, event_types))
    if not wanted or ("*", "*") in wanted:
        return None

    exact: set[tuple[str, str]] = set()
    whole_domains: set[str] = set()
    names_in_any_domain: set[str] = set()
    patterns = []
    for domain, name in wanted:
        if "*" not in domain and "*" not in name:
            exact.add((domain, name))
        elif "*" not in domain and name == "*":
            whole_domains.add(domain)
        elif domain == "*" and "*" not in name:
            names_in_any_domain.add(name)
        else:
            patterns.append((_compile_pattern(domain), _compile_pattern(name)))

    if len(exact) == len(wanted):
        return lambda event: event.event_type in exact

    def has_type(event: FilterInput) -> bool:
        domain, name = event_type = event.event_type
        if domain in whole_domains or name in names_in_any_domain or event_type in exact:
            return True
        for fits_domain, fits_name in patterns:  # noqa: SIM110 (a generator would double the cost)
            if fits_name(name) and fits_domain(domain):
                return True
        return False

    return has_type


def _compile_pattern(pattern: str) -> Callable[[str], bool]:
    if "*" not in pattern:
        return pattern.__eq__
    prefix, *between, suffix = pattern.split("*")
    pieces = [piece for piece in between if piece]
    shortest = len(pattern) - pattern.count("*")

    def fits(text: str) -> bool:
        if len(text) < shortest or not text.startswith(prefix) or not text.endswith(suffix):
            return False
        # The leftmost place for a piece leaves the most room for the rest, so nothing is tried twice.
        start, end = len(prefix), len(text) - len(suffix)
        for piece in pieces:
            start = text.find(piece, start, end)
            if start < 0:
                return False
            start += len(piece)
        return True

    return fits
