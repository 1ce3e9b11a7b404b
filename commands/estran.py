import dataclasses
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import click

from eventservice.admin.access import open_admin
from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice_commands.shared.connection import address_option, reach
from eventservice_commands.shared.output import counted, duration, print_json, print_table, say
from eventservice_commands.shared.program import command, group, json_option

if TYPE_CHECKING:
    from eventservice.admin.admin import Admin
    from eventservice.client.two_phase import Decision, RecoveryCoordinator, Report

main = group("List and end open transactions, and finish those in doubt.", example="estran list")


@command(example="estran list", parent=main, name="list")
@json_option
def list_transactions(home: Home, as_json: bool) -> None:
    """Show open transactions, and commits whose database branch is not known to be finished."""
    with open_admin(home) as admin:
        found = admin.transactions()
    if as_json:
        print_json(found)
        return
    if found["open"]:
        print_table(
            ["ID", "CHANNEL", "CLIENT", "AGE", "LEFT", "HELD", "PUSHED", "STATE"],
            [
                [
                    *(row[name] for name in ("id", "channel", "client")),
                    *(duration(row[name]) for name in ("age", "remaining")),
                    *(row[name] for name in ("held", "pushed")),
                    "rollback-only" if row["rollback_only"] else "open",
                ]
                for row in found["open"]
            ],
        )
    else:
        say("No transaction is open.")
    if found["in_doubt"]:
        say()
        print_table(
            ["SESSION", "EPOCH", "COMMIT", "DATABASE", "AGE"],
            [
                [row["name"], row["epoch"], row["number"], row["database"], duration(row["age"])]
                for row in found["in_doubt"]
            ],
        )
        cure = home.command("estran", "recover", "--database", "URL")
        say(f"These are committed here, but in doubt in their database. If no worker returns, run {cure}")
    else:
        say("None is in doubt.")


@command(example="estran rollback 7", parent=main)
@click.argument("transaction_id", metavar="ID", type=click.IntRange(1))
def rollback(home: Home, transaction_id: int) -> None:
    """Roll an open transaction back. Its events return to the queue, with no failure counted."""
    with open_admin(home) as admin:
        admin.roll_back(transaction_id=transaction_id)
    say(f"Rolled back transaction {transaction_id}.")


@command(example="estran recover --database postgresql://billing@db/shop", parent=main)
@click.option("--database", "url", metavar="URL", required=True, help="The PostgreSQL database.")
@click.option(
    "--adopt", metavar="STORE", help="Decide the branches of the store that this one was restored from."
)
@address_option
@json_option
def recover(home: Home, url: str, adopt: str | None, address: str | None, as_json: bool) -> None:
    """Commit or roll back the database's prepared branches, as the service decided."""
    from eventservice.client import errors, two_phase

    try:
        database = two_phase.database_at(url)
    except errors.DatabaseUnusable as error:
        raise CommandError(str(error)) from None
    import psycopg

    try:
        with closing(database):
            database.connect()
            with _coordinator(home, address) as (coordinator, store_id):
                report = two_phase.resolve_branches(database, coordinator, adopt or store_id)
                replicated = two_phase.forget_decisions(database, coordinator)
    except (psycopg.Error, errors.DatabaseAway) as error:
        raise CommandError(f"{errors.one_line(error)}; check --database") from None
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        _print_report(report)
    for branch_id, why in report.failed.items():
        raise CommandError(f"cannot finish {branch_id}: {why}")
    if not replicated:
        raise CommandError(
            "the database's synchronous standby has not confirmed the commits, so their decisions are kept; "
            "run this again when it is back, or has been promoted"
        )


def _print_report(report: "Report") -> None:
    say(f"Committed {len(report.committed)}, rolled back {len(report.rolled_back)}.")
    for branch_id in report.undecided:
        say(
            f"Left {branch_id}: its transaction is still open. If estran list does not show it, the service "
            "no longer knows the outcome; end it with COMMIT PREPARED or ROLLBACK PREPARED."
        )
    stores = [branch_id.split(".")[1] for branch_id in report.other_store]
    for store in dict.fromkeys(stores):
        say(
            f"Left {counted(stores.count(store), 'transaction')} of the store {store}. "
            f"If this one was restored from its backup, and it will never run again, add --adopt {store}"
        )


class _LocalCoordinator:
    def __init__(self, admin: "Admin") -> None:
        self._admin = admin

    def unfinished(self) -> list["Decision"]:
        rows = self._admin.transactions()["in_doubt"]
        return [(row["name"], row["epoch"], row["number"], row["database"]) for row in rows]

    def resolve(self, branch: "Decision") -> bool | None:
        return self._admin.resolve(branch=list(branch))

    def finish(self, branches: list["Decision"]) -> None:
        self._admin.finish(branches=[list(branch) for branch in branches])


@contextmanager
def _coordinator(home: Home, address: str | None) -> Iterator[tuple["RecoveryCoordinator", str]]:
    from eventservice.client.two_phase import RemoteCoordinator

    if address is None:
        with open_admin(home) as admin:
            yield _LocalCoordinator(admin), admin.status()["store_id"]
    else:
        with reach(home, address) as service:
            store_id = service.link.service.call("store_id")
            yield RemoteCoordinator(service.link, store_id), store_id
