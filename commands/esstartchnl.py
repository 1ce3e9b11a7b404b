"""Start channels."""

from eventservice.admin.access import open_admin
from eventservice.home import Home
from eventservice_commands.shared.output import note, say
from eventservice_commands.shared.program import channels_option, command, group_option


@command(example="esstartchnl -g shop -c orders")
@group_option
@channels_option
def main(home: Home, group: str, names: tuple[str, ...]) -> None:
    """Start channels that were stopped."""
    with open_admin(home) as admin:
        for path in admin.switch_channels(group=group, names=names, stopped=False):
            say(f"Started {path}.")
        if not admin.status()["running"]:
            note(f"The service in {home.path} is not running; start it with {home.command('esstart')}")
