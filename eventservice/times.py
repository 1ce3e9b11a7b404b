"""Reading the durations and times that users type. What could mean two things is refused.

No library is used, since those that take these forms also guess: "1.2.3s" is 0, and "09.30" is 09:00:00.3.
"""

import re
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

_UNITS = {
    name: Decimal(seconds)
    for seconds, names in (
        ("0.001", "ms msec millisecond milliseconds"),
        ("1", "s sec secs second seconds"),
        ("60", "m min mins minute minutes"),
        ("3600", "h hr hrs hour hours"),
        ("86400", "d day days"),
        ("604800", "w week weeks"),
    )
    for name in names.split()
}
_PART = re.compile(r"(\d{1,12}(?:\.\d{1,9})?|\.\d{1,9})\s*([A-Za-z]+)\s*")
_ISO_DURATION = re.compile(r"P((?:[\d.]+[WD])*)(?:T((?:[\d.]+[HMS])+))?")

# Without the @, only from 2001 to 2033: ten digits that start with a 2 may be a date and an hour.
_UNIX_SECONDS = re.compile(r"(?:@\d{1,11}|1\d{9})(?:\.\d+)?")
_UNIX_MILLISECONDS = re.compile(r"@?1\d{12}")
_DATE_AND_TIME = re.compile(
    r"""
    (?: (?P<year>\d{4}) (?P<mark>[-/]) (?P<month>\d\d?) (?P=mark) (?P<day>\d\d?)
      | (?P<compact> \d{8} | \d{4}-W\d\d(?:-\d)? | \d{4}W\d\d\d? ) )
    (?: (?: \s+ | [^\dZ+-]\s* )  # after a date, a sign starts an offset
        (?P<clock> \d\d?:\d\d (?: :\d\d (?:[.,]\d+)? )? | \d{6} (?:[.,]\d+)? | \d{4} | \d\d | \d(?=\s*[AP]M) )
        (?: \s* (?P<half>[AP]M) )?
        (?: \s* (?P<offset> Z | UTC | GMT | [+-]\d\d (?: :?[0-5]\d ){0,2} ) )?
    )?
    """,
    re.VERBOSE,
)


class Ambiguous(ValueError):
    """The text could mean two things, and the message says how to write each."""


def parse_duration(text: str) -> float:
    """Seconds, never negative, from a number of them or from text such as 1h30m. Raises ValueError."""
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    if (with_units := _with_units(text.strip())) is None:
        raise ValueError(
            f"{text!r} is not a duration; write seconds, or use ms, s, m, h, d or w, as in 1h30m"
        )
    return with_units


def _with_units(text: str) -> float | None:
    if iso := _ISO_DURATION.fullmatch(text.upper()):
        text = f"{iso[1]}{iso[2] or ''}".lower()
    if not re.fullmatch(f"(?:{_PART.pattern})+", text):
        return None
    parts = _PART.findall(text)
    units = [unit.lower() for _, unit in parts]
    if not _UNITS.keys() >= set(units):
        return None
    # After hours, or as the only thing before seconds, an M can only be minutes.
    if any(unit == "M" for _, unit in parts) and "h" not in units[: units.index("m")] and units != ["m", "s"]:
        raise Ambiguous(f"the M in {text!r} could be months; write m for minutes, or count in d for days")
    return float(sum(Decimal(count) * _UNITS[unit.lower()] for count, unit in parts))


def parse_time(text: str) -> float:
    """Seconds since 1970, never negative, from a date and time, a Unix time, or an age such as 90m.

    A time without an offset is local time. Raises ValueError.
    """
    text = text.strip()
    if (age := _with_units(text[:-3] if text.lower().endswith(" ago") else text)) is not None:
        return max(time.time() - age, 0)
    if _UNIX_SECONDS.fullmatch(text):
        return float(text.removeprefix("@"))
    if _UNIX_MILLISECONDS.fullmatch(text):
        return int(text.removeprefix("@")) / 1000
    try:
        written = _DATE_AND_TIME.fullmatch(text.upper())
        if not written:
            raise ValueError
        moment = datetime.fromisoformat(_as_iso(written))
        if moment.year < 1969:  # the C library may not know the offset
            return 0
        first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time; write ISO 8601, such as 2026-03-01T09:30, "
            "or an age in s, m, h, d or w, such as 90m"
        ) from None
    if first != second and written["clock"]:
        offsets = (time.strftime("%z", time.localtime(each)) for each in sorted((first, second)))
        how = "twice" if first < second else "not at all"
        raise Ambiguous(
            f"the clocks change at {text!r}, so that time comes {how}; add the offset {' or '.join(offsets)}"
        )
    return max(first, 0)


def _as_iso(written: re.Match[str]) -> str:
    date = written["compact"] or f"{written['year']}-{written['month']:0>2}-{written['day']:0>2}"
    if not (clock := written["clock"]):
        return date
    hour, rest = (clock[:1], clock[1:]) if clock[1:2] in ("", ":") else (clock[:2], clock[2:])
    if written["half"]:
        if not 1 <= int(hour) <= 12:
            raise ValueError
        hour = str(int(hour) % 12 + 12 * (written["half"] == "PM"))
    offset = "Z" if written["offset"] in ("UTC", "GMT") else written["offset"] or ""
    return f"{date}T{hour:0>2}{rest}{offset}"


def history_gap(channel: str, complete_since: float) -> str:
    """What to tell a caller whose `since` lies further back than history reaches."""
    start = datetime.fromtimestamp(complete_since).astimezone().isoformat(timespec="seconds")
    return (
        f"the history of {channel} does not reach back that far, so events up to {start} may be missing; "
        "see -keep and -keepsize"
    )
