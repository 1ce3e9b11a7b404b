"""Runs the examples of docs/reference/filters.md."""

from pathlib import Path

import pytest

from eventservice.filters import InvalidConstraint, limits
from tests.unit.filter_events import alarm, matches, pairs, untyped

PAGE = (Path(__file__).parents[2] / "docs/reference/filters.md").read_text(encoding="utf-8")


def rows_under(*columns):
    """Each row of the tables with these columns, after the heading of its section."""
    rows = []
    for block in PAGE.split("\n\n"):
        if block.startswith("#"):
            heading = block.lstrip("# ")
        elif block.startswith(f"| {' | '.join(columns)} |"):
            for line in block.splitlines()[2:]:
                rows.append((heading, *(cell.strip(" `") for cell in line.split("|")[1:-1])))
    assert rows
    return rows


def result(expression, subject, event_types=()):
    try:
        return "match" if matches(expression, subject, event_types) else "no match"
    except InvalidConstraint:
        return "invalid"


@pytest.mark.parametrize(("heading", "expression", "expected"), rows_under("Expression", "Result"))
def test_expression(heading, expression, expected):
    order = untyped(pairs({"id": 7, "customer": pairs({"city": "Osaka"})}))
    assert result(expression, order if heading == "A Python dict" else alarm()) == expected


@pytest.mark.parametrize(("heading", "domain", "kind", "expected"), rows_under("Domain", "Type", "Result"))
def test_event_type(heading, domain, kind, expected):
    assert result("", alarm(), [(domain, kind)]) == expected


def test_the_stated_limits_are_the_real_ones():
    assert f"| An expression | {limits.MAX_LENGTH:,} characters" in PAGE
    assert f"| {limits.MAX_DEPTH} levels" in PAGE
    assert f"2<sup>{limits.INTEGER_BOUND.bit_length() - 1}</sup>" in PAGE
