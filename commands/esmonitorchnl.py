"""One channel's clients."""

from collections.abc import Sequence

import click

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import (
    counted,
    duration,
    print_json,
    print_table,
    progress,
    say,
    say_all,
)
from eventservice_commands.shared.overview import Row, advice, headline, print_channels, service_warnings
from eventservice_commands.shared.program import command, group_option, json_option, option_c

HEADINGS = (
    "ID",
    "ROLE",
    "STYLE",
    "ADDRESS",
    "SESSION",
    "STATE",
    "DURABLE",
    "BACKLOG",
    "OLDEST",
    "TRAN",
    "IDLE",
)


@command(example="esmonitorchnl -g shop -c orders\nesmonitorchnl -g shop -c orders --reclaim 2 --to 5")
@group_option
@option_c(required=True)
@click.option("--reclaim", type=int, metavar="ID", help="Remove this client, and its own backlog.")
@click.option("--to", type=int, metavar="ID", help="With --reclaim: hand the backlog to this subscriber.")
@click.option("--dry-run", is_flag=True, help="With --reclaim: only count the backlog.")
@click.option("--tidy", is_flag=True, help="Remove the admins with no proxies, and unattached filters.")
@json_option
def main(
    home: Home,
    group: str,
    channel: str,
    reclaim: int | None,
    to: int | None,
    dry_run: bool,
    tidy: bool,
    as_json: bool,
) -> None:
    """Show a channel's clients and subscriptions: address, state, backlog and its age, and idle time."""
    path = f"{group}/{channel}"
    if reclaim is None and (to is not None or dry_run):
        raise click.UsageError("--to and --dry-run go with --reclaim")
    if tidy:
        if reclaim is not None:
            raise click.UsageError("give --reclaim or --tidy, not both")
        _tidy(home, path, as_json)
        return
    with open_admin(home) as admin:
        clients = admin.clients(path=path)
        if reclaim is not None:
            backlog = next((client["backlog"] for client in clients if client["id"] == reclaim), None)
            with progress("Removing its backlog" if to is None else "Handing over", backlog) as advance:
                count = admin.reclaim(path=path, client_id=reclaim, to=to, dry_run=dry_run, emit=advance)
        (row,) = admin.channels(group=group, names=[channel])
        status = admin.status()
    if as_json and reclaim is not None:
        outcome = {"removed": count} if to is None else {"to": to, "backlog": count}
        print_json({"reclaimed": reclaim} | outcome)
        return
    if as_json:
        print_json(clients)
        return
    if reclaim is None:
        if not status["running"]:
            say(headline(home, status))
        print_channels([row])
        say()
        _print_clients(clients)
        _advise_on_absent(home, group, channel, clients)
    else:
        backlog = f"its backlog of {counted(count, 'event')}" + ("" if to is None else f" to consumer {to}")
        if dry_run:
            say(f"Would reclaim client {reclaim}, and {'remove' if to is None else 'hand'} {backlog}.")
            return
        say(f"Reclaimed client {reclaim}, and {'removed' if to is None else 'handed'} {backlog}.")
        say(f"{path} now holds {row['queued']} of -edmax {row['edmax']} events.")
    say_all(*service_warnings(home, status), *advice(home, [row], at_clients=True))


def _advise_on_absent(home: Home, group: str, channel: str, clients: Sequence[Row]) -> None:
    absent = [client for client in clients if client["absent"] and client["subscriber"] and client["backlog"]]
    if not absent:
        return
    worst = max(absent, key=lambda client: client["backlog"])
    if name := worst["subscription"]:
        address = home.command("esgetchnlior", "-g", group, "-c", channel, "--subscription", name)
        say(f"Subscription {name} has a backlog of {worst['backlog']}, and no consumer.", colour="yellow")
        say(f"  Start its workers, or point a consumer at its reference: {address}")
        return
    fate = "until someone ends it" if worst["claimed"] else "for -awaytime, unless its room is needed"
    say(
        f"Consumer {worst['id']} is absent. Its backlog of {worst['backlog']} is kept {fate}.",
        colour="yellow",
    )
    reclaim = home.command(
        "esmonitorchnl", "-g", group, "-c", channel, "--reclaim", str(worst["id"]), "--to", "ID"
    )
    say(f"  If another consumer has taken its place, hand it over: {reclaim}")


def _tidy(home: Home, path: str, as_json: bool) -> None:
    with open_admin(home) as admin:
        removed = admin.tidy(path=path)
    if as_json:
        print_json(removed)
    else:
        say(f"Removed {counted(removed['admins'], 'admin')} and {counted(removed['filters'], 'filter')}.")


def _print_clients(clients: Sequence[Row]) -> None:
    if clients:
        names = {client["id"]: client["subscription"] for client in clients}
        rows = (_cells(client, names.get(client["member_of"] or client["id"])) for client in clients)
        print_table(HEADINGS, rows, spare=("STYLE", "DURABLE", "TRAN"))
    else:
        say("It has no clients.")


def _cells(client: Row, subscription: str | None) -> list[object]:
    style = "session" if client["form"] == "session" else f"{client['mode']} {client['form']}"
    role, style = ("subscription", "named") if client["subscription"] else (client["role"], style)
    state = client["state"]
    if client["absent"] and state != "absent":
        state = f"absent ({state})"
    durable = (
        "claimed" if client["claimed"] and client["subscriber"] else "yes" if client["durable"] else "no"
    )
    name = " in ".join(filter(None, (client["session"], subscription))) or None
    return [
        client["id"], role, style, client["address"] or None, name, state, durable,
        client["backlog"], duration(client["oldest"]), "open" if client["in_transaction"] else None,
        duration(client["idle"]),
    ]  # fmt: skip
