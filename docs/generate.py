"""Writes the reference pages that come from the code's tables: `python docs/generate.py`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from eventservice.errors import INTERSTAGE, Cause
from eventservice.settings import NOT_NEEDED, SETTINGS, Setting


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _settings(settings: Iterable[Setting]) -> str:
    rows = [
        (
            f"`-{setting.name}`",
            setting.help + " Needs a restart." * setting.needs_restart,
            f"`{setting.default}`" if setting.default != "" else "empty",
            setting.kind.accepts,
        )
        for setting in settings
    ]
    return _table(("Option", "Meaning", "Default", "Values"), rows)


def settings_page() -> str:
    return f"""# Settings

<!-- Written by docs/generate.py from eventservice/settings.py. -->

`essetcnf -s` sets the service's values, and `essetcnfchnl -s` sets those of a group or channel. A channel's
value overrides its group's, which overrides the service's. The value `default` unsets an option.

A change is in force when the command returns, unless its row says that it needs a restart. Settings can also
be kept in a [configuration file](../how-to/configure.md).
[Durations and sizes](commands.md#durations-sizes-and-times) take units.

## For the service, a group or a channel

{_settings(setting for setting in SETTINGS.values() if setting.per_channel)}

## For the service only

{_settings(setting for setting in SETTINGS.values() if not setting.per_channel)}

## Accepted and not needed

Interstage scripts pass these to size tables and thread pools, which grow on demand here, or to ask for
what the service does anyway. Their values are checked and then ignored.

{_table(("Option", "Values"), [(f"`-{name}`", each.kind.accepts) for name, each in NOT_NEEDED.items()])}
"""


def _errors(causes: Iterable[Cause]) -> str:
    rows = [(f"`{c.minor:#010x}`", c.exception, f"`{c.name}`", c.meaning, c.cure) for c in causes]
    return _table(("Minor", "Exception", "Name", "Cause", "What to do"), rows)


def errors_page() -> str:
    return f"""# Errors

<!-- Written by docs/generate.py from eventservice/errors.py. -->

The service refuses a call with a CORBA system exception whose minor code names the cause. The completion
status is `COMPLETED_NO` unless the outcome is unknown. `ES.idl` declares each code as `ES::MINOR_`
followed by its name, and `eserror CODE` explains one.

## Codes shared with Interstage

Interstage also has a `0x464a09xx` form of each. The client library and `eserror` understand both.

{_errors(cause for cause in Cause if cause.minor & ~0xFF == INTERSTAGE)}

## This service's own codes

{_errors(cause for cause in Cause if cause.minor & ~0xFF != INTERSTAGE)}
"""


PAGES = {"reference/settings.md": settings_page, "reference/errors.md": errors_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parent / name).write_text(page(), encoding="utf-8")
