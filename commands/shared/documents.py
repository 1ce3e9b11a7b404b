"""Configuration files: reading one, and saying what it has changed."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice.settings import SETTINGS
from eventservice_commands.shared.credentials import add_tokens
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.settings import report_not_needed

if TYPE_CHECKING:
    from eventservice.admin.access import AdminCalls

MAX_FILE_BYTES = 16 << 20


def read_document(file: BinaryIO) -> dict[str, Any]:
    import tomllib

    content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{file.name} is over {MAX_FILE_BYTES >> 20} MiB; name a configuration file")
    if not content.strip():  # as a failed export leaves it
        raise UsageError(f"{file.name} is empty; essetcnf --export shows the form")
    try:
        # Dates are the only TOML values that JSON lacks; as text, they are refused like any bad value.
        document = dict(json.loads(json.dumps(tomllib.loads(content.decode("utf-8-sig")), default=str)))
    except UnicodeDecodeError:
        raise UsageError(f"{file.name} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cure = 'text and values with units need quotes, as in keep = "7d"; essetcnf --export shows the form'
        raise UsageError(f"{file.name} is not TOML: {error}; {cure}") from None
    add_tokens(document)
    return document


def report_import(outcome: Mapping[str, Any], dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(outcome)
        return
    for change in outcome["changes"]:
        if change["key"] is None:
            keys = ", ".join(f"{key} = {_shown(value)}" for key, value in change["new"].items())
            say(f"+ {change['scope']}: {keys}", colour="green")
        else:
            old, new = (_shown(change[side]) for side in ("old", "new"))
            say(f"~ {change['scope']}: {change['key']} {old} -> {new}", colour="yellow")
    report_not_needed(outcome["not_needed"])
    if not outcome["changes"]:
        say("No difference.")
    else:
        say("Nothing was changed: this is a dry run." if dry_run else "Applied.")


def _shown(value: object) -> str:
    return "default" if value is None else json.dumps(value, ensure_ascii=False)


def report_restart(home: Home, admin: "AdminCalls", before: Mapping[str, Mapping[str, Any]]) -> None:
    late = [
        f"-{name}"
        for name, entry in admin.settings().items()
        if SETTINGS[name].needs_restart and entry["value"] != before[name]["value"]
    ]
    if late and admin.status()["running"]:
        restart = f"{home.command('esstop')}; {home.command('esstart')}"
        say(f"{', '.join(late)}: in force after a restart: {restart}")
    elif late:
        say(f"{', '.join(late)}: in force from the next start or restart.")
    if "-codeset" in late:
        say("-codeset waits for a start at which no channel holds events.")
