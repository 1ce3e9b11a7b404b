"""One channel's clients."""

from collections.abc import Sequence

import click

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import counted, duration, print_json, print_table, progress, say
from eventservice_commands.shared.overview import Row, advice, headline, print_channels, service_warnings
from eventservice_commands.shared.program import command, group_option, json_option, option_c

HEADINGS = ("ID", "ROLE", "STYLE", "ADDRESS", "SESSION", "STATE", "DURABLE", "BACKLOG", "TRAN", "IDLE")


@command(example="esmonitorchnl -g shop -c orders\nesmonitorchnl -g shop -c orders --reclaim 2")
@group_option
@option_c(required=True)
@click.option("--reclaim", type=int, metavar="ID", help="Remove this client, and its own backlog.")
@click.option("--tidy", is_flag=True, help="Remove the admins with no proxies, and unattached filters.")
@json_option
def main(home: Home, group: str, channel: str, reclaim: int | None, tidy: bool, as_json: bool) -> None:
    """Show a channel's clients: address, backlog, and time since each was last heard from."""
    path = f"{group}/{channel}"
    if tidy:
        if reclaim is not None:
            raise click.UsageError("give --reclaim or --tidy, not both")
        _tidy(home, path, as_json)
        return
    with open_admin(home) as admin:
        clients = admin.clients(path=path)
        if reclaim is not None:
            backlog = next((client["backlog"] for client in clients if client["id"] == reclaim), None)
            with progress("Removing its backlog", backlog) as advance:
                removed = admin.reclaim(path=path, client_id=reclaim, emit=advance)
        (row,) = admin.channels(group=group, names=[channel])
        status = admin.status()
    if as_json:
        print_json(clients if reclaim is None else {"reclaimed": reclaim, "removed": removed})
        return
    if reclaim is None:
        if not status["running"]:
            say(headline(home, status))
        print_channels([row])
        say()
        _print_clients(clients)
    else:
        say(f"Reclaimed client {reclaim}, and removed its backlog of {counted(removed, 'event')}.")
        say(f"{path} now holds {row['queued']} of -edmax {row['edmax']} events.")
    for line, colour in (*service_warnings(home, status), *advice(home, [row], at_clients=True)):
        say(line, colour=colour)


def _tidy(home: Home, path: str, as_json: bool) -> None:
    with open_admin(home) as admin:
        removed = admin.tidy(path=path)
    if as_json:
        print_json(removed)
    else:
        say(f"Removed {counted(removed['admins'], 'admin')} and {counted(removed['filters'], 'filter')}.")


def _print_clients(clients: Sequence[Row]) -> None:
    if clients:
        print_table(HEADINGS, map(_cells, clients), spare=("STYLE", "DURABLE", "TRAN"))
    else:
        say("It has no clients.")


def _cells(client: Row) -> list[object]:
    style = "session" if client["form"] == "session" else f"{client['mode']} {client['form']}"
    return [
        client["id"], client["role"], style, client["address"] or None, client["session"] or None,
        client["state"], "yes" if client["durable"] else "no", client["backlog"],
        "open" if client["in_transaction"] else None, duration(client["idle"]),
    ]  # fmt: skip
