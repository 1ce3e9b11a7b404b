import os
import time
from datetime import datetime
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventservice.errors import UsageError
from eventservice.settings import SETTINGS
from eventservice.times import parse_duration, parse_time


@pytest.mark.parametrize(
    ("text", "age"),
    [
        ("0s", 0),
        ("90m", 5400),
        ("1.5h", 5400),
        ("1h30m", 5400),
        (" 2d ", 172_800),
        ("1H", 3600),
        ("1h 30m", 5400),
        ("2 hours ago", 7200),
    ],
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
        ("2026/3/1 9:30", time.mktime((2026, 3, 1, 9, 30, 0, 0, 0, -1))),
        ("1970-01-01 12:30 am UTC", 1800),
        ("1970-01-01 1pm GMT", 13 * 3600),
        ("1970-01-01 09:00:01,5 +0900", 1.5),
        ("19700102T0100Z", 90_000),
        ("1970-W01-5T00Z", 86_400),
        ("1772357400", 1_772_357_400),
        ("1701011200500", 1_701_011_200.5),
        ("@60", 60),
        ("0001-01-01", 0),
        ("99999w", 0),
    ],
)
def test_a_date_is_local_unless_it_has_an_offset(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(
    "text",
    [
        "",
        "90",
        "-5m",
        "5y",
        "yesterday",
        "2026-13-01",
        "1e9s",
        "2026-03-01 09.30",
        "2026-03-01 09:30.5",
        "2026-03-01+09:00",
        "2026-03-01-05:00",
        "2026030109",
        "1701011200000000",
        "01/02/2026",
        "2026-03-01 09:30 CST",
        "2026-03-01 13:00 PM",
        "2026-03-01T09:30+09:75",
        "09:30",
        "P",
    ],
)
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 90m"):
        parse_time(text)


@given(st.datetimes(datetime(1971, 1, 1), datetime(9000, 1, 1)), st.sampled_from("T _"), st.integers(-12, 14))
def test_what_programs_print_is_read_back(moment, separator, hours):
    text = f"{moment.isoformat(separator)}{hours:+03}:00"
    assert parse_time(text) == datetime.fromisoformat(text).timestamp()


@pytest.fixture
def in_berlin():
    with patch.dict(os.environ, TZ="CET-1CEST,M3.5.0,M10.5.0/3"):
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("in_berlin")
def test_a_local_time_at_a_change_of_the_clocks_needs_its_offset():
    with pytest.raises(ValueError, match=r"twice; add the offset \+0200 or \+0100"):
        parse_time("2026-10-25 02:30")
    with pytest.raises(ValueError, match="not at all"):
        parse_time("2026-03-29 02:30")
    assert parse_time("2026-10-25 03:30") - parse_time("2026-10-25 02:30 +0200") == 7200


def test_durations():
    for seconds, texts in {
        5400: ["5400", "5.4e3", "90m", "90 min", "1.5H", "1H30M", "1 hour 30 minutes", "PT1H30M", "PT90M"],
        0.25: [".25", "250ms", "0.25 s"],
        604_800: ["7d", "1W", "P7D"],
    }.items():
        assert list(map(parse_duration, texts)) == [seconds] * len(texts)
    for text in ["", "-1", "nan", "1h30", "1:30", "1,5h", "1.2.3s", "1mo", "P1M", "1y", "5m ago", "1 500s"]:
        with pytest.raises(ValueError, match="not a duration"):
            parse_duration(text)
    for text in ["6M", "1M 2D"]:
        with pytest.raises(ValueError, match="could be months"):
            parse_duration(text)


def test_every_setting_in_seconds_or_bytes_takes_units():
    for setting in SETTINGS.values():
        if setting.unit:
            text, value = {"sec": ("1.1h", 3960), "bytes": ("1.5 MiB", 3 << 19)}[setting.unit]
            assert repr(setting.parse(text)) == repr(value)
            assert setting.parse(str(setting.default)) == setting.default
    assert [SETTINGS["keepsize"].parse(text) for text in ("1.5G", "2gb", "9 B")] == [3 << 29, 2 << 30, 9]


@pytest.mark.parametrize(
    "typed",
    ["keep 1.000", "keep 500ms", "keep 1G", "keep 6M", "wtime 12d", "backoff inf", "edsize 2.000",
     "edsize 1G", "keepsize 1,5G", "keepsize 0.0001K", "quota 8Mbit", "quota 7d", "edmax 5m"],
)  # fmt: skip
def test_a_setting_is_never_rounded_or_guessed(typed):
    name, text = typed.split()
    with pytest.raises(UsageError, match=f"-{name}.*'{text}'"):
        SETTINGS[name].parse(text)
