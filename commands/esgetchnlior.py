"""Print the reference of a channel, subscription or factory."""

import click

from eventservice.admin.access import open_admin
from eventservice.core.records import NOTIFICATION, OMNIEVENTS
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.program import command, json_option, option_c, option_g
from eventservice_commands.shared.references import reference_of


@command(example="esgetchnlior -g shop -c orders > orders.ior\nesgetchnlior --notification-factory")
@option_g(required=False)
@option_c()
@click.option("--subscription", metavar="NAME", help="This named subscription of the channel.")
@click.option("--notification-factory", is_flag=True, help=f"The factory at the key {NOTIFICATION}.")
@click.option("--omnievents-factory", is_flag=True, help=f"The factory at the key {OMNIEVENTS}.")
@json_option
def main(
    home: Home,
    group: str | None,
    channel: str | None,
    subscription: str | None,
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
    if subscription is not None and not channel:
        raise UsageError("--subscription goes with -g and -c")
    with open_admin(home) as admin:
        reference = reference_of(admin, paths[0], subscription)
    if as_json:
        print_json({"ior": reference})
    else:
        say(reference)
