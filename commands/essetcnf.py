"""The service's settings, and the whole configuration as a file."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from eventservice.admin.access import open_admin
from eventservice.core.settings import SETTINGS
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.program import command, json_option
from eventservice_commands.shared.settings import (
    CHANNEL_FLAGS,
    choose_action,
    print_settings,
    report_not_needed,
    report_set,
    service_options,
    typed_settings,
)

if TYPE_CHECKING:
    from eventservice.admin.access import AdminCalls

MAX_FILE_BYTES = 16 << 20


@command(
    example="essetcnf -s -wtime 5 -edmax 3000\nessetcnf -d\nessetcnf --import site.toml --dry-run",
    refused=CHANNEL_FLAGS,
)
@click.option("-d", "-mcd", "display", is_flag=True, help="Show the settings.")
@click.option("-s", "change", is_flag=True, help="Set those that follow, all or none. 'default' unsets one.")
@click.option("-r", "reset", is_flag=True, help="Reset the service's settings to their defaults.")
@click.option("--export", is_flag=True, help="Print all settings, channels and subscriptions as TOML.")
@click.option(
    "--import", "file", type=click.File("rb"), metavar="FILE", help="Apply such a file, all or none."
)
@click.option("--dry-run", is_flag=True, help="With --import, only show the difference.")
@click.option(
    "--independent", is_flag=True,
    help="Let this copy bind names and call clients even while its original runs, from now on.",
)  # fmt: skip
@json_option
@service_options
def main(
    home: Home,
    display: bool,
    change: bool,
    reset: bool,
    export: bool,
    file: BinaryIO | None,
    dry_run: bool,
    independent: bool,
    as_json: bool,
    **settings: str | None,
) -> None:
    """Show or change the service's settings, whether it runs or not."""
    texts = typed_settings(settings)
    actions = {"-d": display, "-s": change, "-r": reset, "--export": export, "--import": file}
    choose_action(actions | {"--independent": independent}, texts)
    if dry_run and not file:
        raise UsageError("--dry-run goes with --import; nothing was changed")
    if as_json and (change or reset or independent):
        raise UsageError("--json goes with -d, --export or --import; nothing was changed")
    document = _read(file) if file else {}
    with open_admin(home) as admin:
        before = admin.settings()
        if display:
            _display(before, as_json)
        elif export:
            _export(admin.export_configuration(), as_json)
        elif file:
            _report_import(admin.import_configuration(document=document, dry_run=dry_run), dry_run, as_json)
        elif independent:
            admin.make_independent()
            say("This service now binds its names and calls its clients, whichever other service runs.")
        elif reset:
            admin.reset_settings()
            say("Reset the service's settings to their defaults.")
        else:
            admin.change_settings(texts=texts)
            report_set(texts, "the service")
        if not (display or export or as_json):
            _report_restart(home, admin, before)


def _display(settings: Mapping[str, Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({name: entry["value"] for name, entry in settings.items()})
    else:
        say("EventService -Configuration file information-")
        print_settings(settings, with_sources=False)


def _export(document: Mapping[str, Any], as_json: bool) -> None:
    import tomli_w

    if as_json:
        print_json(document)
    else:
        click.echo(tomli_w.dumps(document).encode(), nl=False)


def _read(file: BinaryIO) -> dict[str, Any]:
    import tomllib

    content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{file.name} is over {MAX_FILE_BYTES >> 20} MiB; name a configuration file")
    if not content.strip():  # as a failed export leaves it
        raise UsageError(f"{file.name} is empty; essetcnf --export shows the form")
    try:
        # Dates are the only TOML values that JSON lacks; as text, they are refused like any bad value.
        return dict(json.loads(json.dumps(tomllib.loads(content.decode("utf-8-sig")), default=str)))
    except UnicodeDecodeError:
        raise UsageError(f"{file.name} is not UTF-8, as TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cure = 'text and values with units need quotes, as in keep = "7d"; essetcnf --export shows the form'
        raise UsageError(f"{file.name} is not TOML: {error}; {cure}") from None


def _report_import(outcome: Mapping[str, Any], dry_run: bool, as_json: bool) -> None:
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


def _report_restart(home: Home, admin: "AdminCalls", before: Mapping[str, Mapping[str, Any]]) -> None:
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
