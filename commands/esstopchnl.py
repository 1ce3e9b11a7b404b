"""Stop channels."""

import click

from eventservice.admin.access import open_admin
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import channels_option, command, group_option


@command(example="esstopchnl -g shop -c orders")
@group_option
@channels_option
@click.option(
    "-o", "orderly", type=click.Choice(["on", "off"], case_sensitive=False), default="off", metavar="off",
    help="Accepted: a stop is always immediate.",
)  # fmt: skip
def main(home: Home, group: str, names: tuple[str, ...], orderly: str) -> None:
    """Stop channels until esstartchnl. Open transactions roll back; events and clients are kept."""
    if orderly == "on":
        raise UsageError(
            "-o on is not implemented; leave it out, since a stop keeps the events,"
            " or drain the channel first with eschgblock -b on"
        )
    with open_admin(home) as admin:
        for path in admin.switch_channels(group=group, names=names, stopped=True):
            say(f"Stopped {path}.")
