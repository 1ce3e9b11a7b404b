"""Stop channels."""

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import channels_option, command, group_option


@command(example="esstopchnl -g shop -c orders")
@group_option
@channels_option
def main(home: Home, group: str, names: tuple[str, ...]) -> None:
    """Stop channels until esstartchnl. Open transactions roll back; events and clients are kept."""
    with open_admin(home) as admin:
        for path in admin.switch_channels(group=group, names=names, stopped=True):
            say(f"Stopped {path}.")
