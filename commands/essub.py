"""Declare, list, change and remove subscriptions."""

from collections.abc import Sequence
from urllib.parse import quote

import click

from eventservice.admin.access import open_admin
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice.network import join_address
from eventservice.times import history_gap
from eventservice_commands.shared.output import counted, duration, note, print_json, print_rows, progress, say
from eventservice_commands.shared.overview import Row
from eventservice_commands.shared.program import (
    command,
    complete_path,
    group,
    json_option,
    path_argument,
    split_path,
    time_option,
)
from eventservice_commands.shared.references import reference_of

main = group(
    "Declare, list, change and remove subscriptions. One collects events while its consumers are away.",
    example="essub add shop/news billing\nessub list 'shop/*'",
)

name_argument = click.argument("name", metavar="NAME")
where_option = click.option("--where", metavar="CONSTRAINT", help="Collect only the events that match.")
from_option = click.option(
    "--from", "addresses", metavar="ADDRESSES",
    help="Attach the channel's own consumers from these addresses and networks.",
)  # fmt: skip


@command(
    example="essub add shop/news billing\nessub add shop/news audit --where '$.total > 100' --since 2h",
    parent=main,
)
@path_argument
@name_argument
@where_option
@time_option("--since", "Start in history: ISO 8601, or an age such as 90m.")
@from_option
def add(
    home: Home, path: str, name: str, where: str | None, since: float | None, addresses: str | None
) -> None:
    """Declare a subscription on a MultiCast channel, and print the address to give its consumers."""
    from eventservice.corba.ior import tcp_addresses

    split_path(path)
    since = None if since is None else max(since, 1)  # 0 would mean now
    with open_admin(home) as admin:
        endpoints = sorted(tcp_addresses(reference_of(admin, path)))
        made = admin.add_subscription(
            path=path, name=name, where=where or "", since=since, addresses=addresses or ""
        )
        key = admin.object_key(path=path, name=name)
    say(f"corbaloc:{','.join(f':{join_address(*each)}' for each in endpoints)}/{quote(key)}")
    if not made["new"]:
        note(f"{path} has this subscription already{', so --since has no effect' if since else ''}.")
    elif made["complete_since"]:
        note(f"essub: {history_gap(path, made['complete_since'])}")


@command(example="essub list\nessub list 'shop/*' --json", parent=main, name="list")
@click.argument("path", metavar="[GROUP/CHANNEL]", default="*", shell_complete=complete_path)
@json_option
def list_subscriptions(home: Home, path: str, as_json: bool) -> None:
    """List the subscriptions of a channel, of 'GROUP/*' or of all, with the anonymous ones."""
    if path != "*":
        split_path(path)
    with open_admin(home) as admin:
        rows: Sequence[Row] = admin.subscriptions(path=path)
    if as_json:
        print_json(rows)
    elif rows:
        print_rows(list(map(_cells, rows)), optional=("OWNER", "FROM", "WHERE"))
    else:
        say("There are no subscriptions.")


def _cells(row: Row) -> dict[str, object]:
    filters = {each["where"] for each in row["workers"]}
    of_workers = None if row["declared"] or None in filters else " or ".join(sorted(filters))
    return {
        "CHANNEL": row["channel"],
        "NAME": row["name"],
        "ID": row["id"],
        "CONSUMERS": row["consumers"],
        "QUEUED": row["queued"],
        "OLDEST": duration(row["oldest"]),
        "DEAD": row["dead"],
        "OWNER": row["owner"],
        "FROM": row["from"],
        "WHERE": row["where"] or of_workers or None,
    }


@command(
    example="essub set shop/news billing --where '$.total > 500'\nessub set shop/news billing --forget w2",
    parent=main,
    name="set",
    refused={"--since": "goes with essub add; esevent replay gives a subscription earlier events"},
)
@path_argument
@name_argument
@where_option
@from_option
@click.option("--forget", metavar="WORKER", help="Drop the filter of this worker; '' is those with no name.")
def set_subscription(
    home: Home, path: str, name: str, where: str | None, addresses: str | None, forget: str | None
) -> None:
    """Change a subscription. An empty --where or --from takes that away."""
    split_path(path)
    if (where, addresses, forget) == (None, None, None):
        raise UsageError("say what to change: --where, --from or --forget")
    with open_admin(home) as admin:
        admin.set_subscription(path=path, name=name, where=where, addresses=addresses, forget=forget)
    say(f"Changed the subscription {name} of {path}.")


@command(example="essub remove shop/news billing", parent=main)
@path_argument
@name_argument
@click.option("--force", is_flag=True, help="Even if it has a backlog, which is removed.")
def remove(home: Home, path: str, name: str, force: bool) -> None:
    """End a subscription, and disconnect its consumers."""
    split_path(path)
    with open_admin(home) as admin, progress("Removing its backlog", None) as advance:
        backlog = admin.remove_subscription(path=path, name=name, force=force, emit=advance)
    lost = f", and its backlog of {counted(backlog, 'event')}" if backlog else ""
    say(f"Removed the subscription {name} of {path}{lost}.")
