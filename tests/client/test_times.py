import time

import pytest

from eventservice.times import parse_time


@pytest.mark.parametrize(
    ("text", "age"), [("0s", 0), ("90m", 5400), ("1.5h", 5400), ("1h30m", 5400), (" 2d ", 172_800)]
)
def test_an_age_counts_back_from_now(text, age):
    before = time.time()
    assert before - age <= parse_time(text) <= time.time() - age


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1970-01-02T00:00Z", 86_400),
        ("1970-01-02t09:00:00.5+09:00", 86_400.5),
        ("2026-03-01 09:30", time.mktime((2026, 3, 1, 9, 30, 0, 0, 0, -1))),
        ("2026-03-01", time.mktime((2026, 3, 1, 0, 0, 0, 0, 0, -1))),
        ("0001-01-01", 0),
        ("99999w", 0),
    ],
)
def test_a_date_is_local_unless_it_has_an_offset(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "90", "-5m", "5y", "yesterday", "2026-13-01", "９m", "1e9s"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 90m"):
        parse_time(text)
