"""Print the reference of a channel or factory."""

from typing import TYPE_CHECKING

import click

from eventservice.admin.access import open_admin
from eventservice.core.records import NOTIFICATION, OMNIEVENTS
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.program import command, json_option, option_c, option_g

if TYPE_CHECKING:
    from eventservice.admin.access import AdminCalls


@command(example="esgetchnlior -g shop -c orders > orders.ior\nesgetchnlior --notification-factory")
@option_g(required=False)
@option_c()
@click.option("--notification-factory", is_flag=True, help=f"The factory at the key {NOTIFICATION}.")
@click.option("--omnievents-factory", is_flag=True, help=f"The factory at the key {OMNIEVENTS}.")
@json_option
def main(
    home: Home,
    group: str | None,
    channel: str | None,
    notification_factory: bool,
    omnievents_factory: bool,
    as_json: bool,
) -> None:
    """Print a reference. It is the same whether the service runs or not, and outlives restarts."""
    paths = [NOTIFICATION] * notification_factory + [OMNIEVENTS] * omnievents_factory
    if group and channel:
        paths.append(f"{group}/{channel}")
    if len(paths) != 1 or bool(group) != bool(channel):
        raise UsageError("give -g with -c, or --notification-factory, or --omnievents-factory")
    with open_admin(home) as admin:
        if not admin.status()["running"]:
            _start_orb_as_the_service_would(admin)
        reference = admin.reference(path=paths[0])
    if as_json:
        print_json({"ior": reference})
    else:
        say(reference)


def _start_orb_as_the_service_would(admin: "AdminCalls") -> None:
    """It publishes the service's address but listens on a free port, since the service's may be in use."""
    from eventservice.corba.orb import published_addresses, start_orb

    settings = {name: entry["value"] for name, entry in admin.settings().items()}
    host, port = settings["host"], settings["port"]
    holds_events = any(row["queued"] or row["dead"] for row in admin.channels())
    codeset = admin.status()["codeset"] if holds_events else settings["codeset"]
    if published := published_addresses(host, port, settings["publish"]):
        start_orb("127.0.0.1", 0, published, codeset)
    else:  # the ORB chooses one of the machine's addresses
        start_orb(host, 0, [f":{port}"], codeset)
