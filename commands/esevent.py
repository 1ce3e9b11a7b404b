"""Browse stored events and dead letters; redo or remove them."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from eventservice.admin.access import open_admin
from eventservice.errors import CommandError, UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import (
    counted,
    duration,
    json_list,
    note,
    print_json,
    print_table,
    progress,
    say,
)
from eventservice_commands.shared.overview import Row
from eventservice_commands.shared.program import (
    Decorator,
    command,
    group,
    json_option,
    path_argument,
    split_path,
)

if TYPE_CHECKING:
    from eventservice.admin.admin import Admin

LISTED, SHOWN = 100, 10

main = group(
    "Browse a channel's stored events and dead letters, and redo or remove them.",
    example="esevent list shop/orders --dead\nesevent show shop/orders 3 --dead\nesevent redo shop/orders 3",
)


def _selection(*, dead_help: str = "The dead letters, and not the queued events.") -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in (
            json_option,
            click.option("--all", "everything", is_flag=True, help="Every one of them."),
            click.option("--dead", is_flag=True, help=dead_help),
            click.argument("ids", nargs=-1, type=click.IntRange(1), metavar="[ID]..."),
            path_argument,
        ):
            function = option(function)
        return function

    return decorate


def _limit_option(default: int) -> Decorator:
    return click.option(
        "-n", "limit", type=click.IntRange(1), metavar="N", help=f"The first N; {default} by default."
    )


def _check(path: str, ids: Sequence[int], everything: bool, *, changes: bool = False) -> None:
    split_path(path)
    if ids and everything:
        raise UsageError("give ids or --all, not both")
    if changes and not ids and not everything:
        raise UsageError("say which: give the ids that esevent list shows, or --all")


def _kind(dead: bool) -> str:
    return "dead letter" if dead else "queued event"


def _conclude(path: str, dead: bool, count: int, more: bool, as_json: bool) -> None:
    if more:
        note(f"These are the first {count}; -n N or --all gives more.")
    elif not count and not as_json:
        say(f"{path} has no {_kind(dead)}s.")


@command(example="esevent list shop/orders --dead", parent=main, name="list")
@_selection()
@_limit_option(LISTED)
def list_events(
    home: Home, path: str, ids: Sequence[int], dead: bool, everything: bool, as_json: bool, limit: int | None
) -> None:
    """List events, without taking them.

    On MultiCast there is a line for each consumer that has yet to get an event.
    """
    _check(path, ids, everything)
    limit = limit or (None if everything or ids else LISTED)
    rows: list[Row] = []
    with open_admin(home) as admin:
        more = admin.stream_events(path=path, dead=dead, limit=limit, ids=ids, emit=rows.extend)
    if as_json:
        print_json(rows)
    elif rows:
        print_table(("ID", "STATE", "CONSUMER", "BYTES", "AGE", "FAILURES", "REASON"), map(_cells, rows))
    _conclude(path, dead, len(rows), more, as_json)


def _cells(row: Row) -> list[object]:
    age = duration(time.time() - row["since"])
    return [
        row["id"],
        row["state"],
        row["consumer"],
        row["size"],
        age,
        row["failures"],
        row["reason"] or None,
    ]


@command(example="esevent show shop/orders 3", parent=main)
@_selection()
@_limit_option(SHOWN)
def show(
    home: Home, path: str, ids: Sequence[int], dead: bool, everything: bool, as_json: bool, limit: int | None
) -> None:
    """Print events' contents, with member names."""
    from eventservice_commands.shared import payloads

    _check(path, ids, everything)
    limit = limit or (None if everything or ids else SHOWN)
    count = 0

    def take(rows: Sequence[Row]) -> None:
        nonlocal count
        count += len(rows)
        for row in rows:
            parts = {name: payloads.read(row[name]) for name in ("payload", "checkpoint") if row[name]}
            if as_json:
                add({**row, "checkpoint": None} | {name: payloads.as_json(v) for name, v in parts.items()})
                continue
            say(_heading(row))
            for name, value in parts.items():
                for line in payloads.lines(name, value, "  "):
                    say(line)

    with open_admin(home) as admin, json_list(wanted=as_json) as add:
        payloads.start_reader(admin.status()["codeset"])
        more = admin.stream_events(path=path, dead=dead, limit=limit, ids=ids, contents=True, emit=take)
    _conclude(path, dead, count, more, as_json)


def _heading(row: Row) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["since"]))
    text = f"Event {row['id']}: {row['state']}, since {since}, {counted(row['size'], 'byte')}"
    if row["consumer"] is not None:
        text += f", for consumer {row['consumer']}"
    if row["failures"] or row["reason"]:
        text += f", {counted(row['failures'], 'failure')}: {row['reason']}"
    return text


def _progress(
    admin: "Admin", label: str, path: str, dead: bool, ids: Sequence[int]
) -> AbstractContextManager[Callable[[int], None]]:
    group_name, name = split_path(path)
    (row,) = admin.channels(group=group_name, names=[name])
    return progress(label, len(ids) or row["dead_letters" if dead else "deliveries"])


@command(example="esevent redo shop/orders --all", parent=main)
@_selection(dead_help="Implied.")
def redo(home: Home, path: str, ids: Sequence[int], dead: bool, everything: bool, as_json: bool) -> None:
    """Queue dead letters again, at the tail, for the consumers that failed on them."""
    _check(path, ids, everything, changes=True)
    with open_admin(home) as admin, _progress(admin, "Redoing", path, True, ids) as advance:
        counts = admin.redo_events(path=path, ids=ids, emit=advance)
    if as_json:
        print_json(counts)
    else:
        say(f"Queued {counted(counts['redone'], 'dead letter')} again.")
    if counts["no_room"]:
        raise CommandError(
            f"{counts['no_room']} were left because {path} is full; raise -edmax, or let it drain"
        )
    if counts["orphaned"]:
        removal = home.command("esevent", "remove", path, "--dead", *([*map(str, ids)] or ["--all"]))
        raise CommandError(
            f"{counts['orphaned']} were left because their consumer has gone; drop them: {removal}"
        )


@command(example="esevent remove shop/orders 3 4\nesevent remove shop/orders --dead --all", parent=main)
@_selection()
def remove(home: Home, path: str, ids: Sequence[int], dead: bool, everything: bool, as_json: bool) -> None:
    """Remove events for good. The ledger counts them as removed."""
    _check(path, ids, everything, changes=True)
    with open_admin(home) as admin, _progress(admin, "Removing", path, dead, ids) as advance:
        counts = admin.remove_events(path=path, dead=dead, ids=ids, emit=advance)
    if as_json:
        print_json(counts)
    else:
        say(f"Removed {counted(counts['removed'], _kind(dead))}.")
    if counts["held"]:
        raise CommandError(
            f"{counts['held']} were left because a consumer holds them; see {home.command('estran', 'list')}"
        )
