"""Block a channel's suppliers."""

import click

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import Several, command, group_option, option_c


@command(example="eschgblock -g shop -c orders -b on")
@group_option
@option_c("names", cls=Several, required=True, metavar="CHANNEL...", help="The channels.")
@click.option(
    "-b", "block", required=True, type=click.Choice(["on", "off"], case_sensitive=False),
    help="Whether pushes are refused.",
)  # fmt: skip
def main(home: Home, group: str, names: tuple[str, ...], block: str) -> None:
    """Block or unblock suppliers. Consumers go on, so a blocked channel drains."""
    with open_admin(home) as admin:
        for path in admin.switch_channels(group=group, names=names, blocked=block == "on"):
            say(f"Blocked {path} for suppliers." if block == "on" else f"Unblocked {path}.")
