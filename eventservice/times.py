"""Reading a point in time that a user has typed."""

import re
import time
from datetime import datetime

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_PART = r"(\d{1,12}(?:\.\d{1,9})?)([smhdw])"


def parse_time(text: str) -> float:
    """Seconds since 1970, never negative, from ISO 8601 or an age such as 90m or 1h30m.

    A time without an offset is local time. Raises ValueError.
    """
    text = text.strip()
    if re.fullmatch(f"(?:{_PART})+", text, re.ASCII):
        age = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_PART, text))
        return max(time.time() - age, 0)
    try:
        moment = datetime.fromisoformat(text.upper())
        return moment.timestamp() if moment.year >= 1970 and moment.timestamp() > 0 else 0
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time; write ISO 8601, such as 2026-03-01T09:30, "
            "or an age in s, m, h, d or w, such as 90m"
        ) from None
