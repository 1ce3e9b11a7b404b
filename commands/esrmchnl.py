"""Remove channels."""

import click

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import channels_option, command, group_option


@command(example="esrmchnl -g shop -c orders")
@group_option
@channels_option
@click.option("--force", is_flag=True, help="Remove stored events and dead letters too.")
def main(home: Home, group: str, names: tuple[str, ...], force: bool) -> None:
    """Remove channels with their clients and settings, all of them or none."""
    with open_admin(home) as admin:
        for path in admin.remove_channels(group=group, names=names, force=force):
            say(f"Removed {path}.")
