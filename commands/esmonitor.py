"""The state of every channel."""

from collections.abc import Sequence
from typing import Any

import click

from eventservice.admin.access import open_admin
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say, say_all
from eventservice_commands.shared.overview import (
    advice,
    headline,
    keep_showing,
    print_channels,
    service_warnings,
)
from eventservice_commands.shared.program import (
    command,
    complete_path,
    duration_option,
    json_option,
    option_g,
    split_path,
)

# --json prints a list of channels, so each row repeats these.
SERVICE_FIELDS = ("leader", "standbys", "disk_free_bytes", "disk_problem", "copy_of")


@command(example="esmonitor\nesmonitor --watch")
@click.argument("path", metavar="[GROUP/CHANNEL]", default="*", shell_complete=complete_path)
@option_g(required=False, help="Only this group.")
@click.option("--watch", is_flag=True, help="Keep showing rates and trends, until Ctrl-C.")
@duration_option("--interval", "How often --watch looks.", default="1", least=0.1, most=3600)
@json_option
def main(home: Home, path: str, group: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Show each channel's state and ledger, and what to do about one in trouble. It takes 'GROUP/*' too."""
    if group and path != "*":
        raise UsageError("give -g or GROUP/CHANNEL, not both")
    group, name = (group or "", "*") if path == "*" else split_path(path)

    def look() -> tuple[dict[str, Any], Sequence[dict[str, Any]]]:
        with open_admin(home) as admin:
            return admin.status(), admin.channels(group=group, names=[] if name == "*" else [name])

    if watch:
        if as_json:
            raise UsageError("--watch has no JSON form; call esmonitor --json as often as you need")
        keep_showing(home, look, interval)
        return
    status, channels = look()
    if as_json:
        service = {name: status[name] for name in SERVICE_FIELDS if name in status}
        print_json([row | service for row in channels])
        return
    say(headline(home, status))
    if channels:
        print_channels(channels)
    say_all(*service_warnings(home, status), *advice(home, channels))
