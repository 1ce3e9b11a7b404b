"""Say where the installed IDL is."""

from importlib.resources import files
from pathlib import Path

import click

from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.program import command, json_option


@command(example='omniidl -bcxx -I/usr/share/idl/omniORB -I/usr/share/idl/omniORB/COS "$(esidl)"')
@click.option("--folder", is_flag=True, help="Print the folder, which also holds omniEvents.idl.")
@json_option
def main(home: Home, folder: bool, as_json: bool) -> None:
    """Print the path of ES.idl, from which to build a client's stubs."""
    place = Path(str(files("eventservice.idl")))
    if as_json:
        print_json({"folder": str(place), "files": sorted(map(str, place.glob("*.idl")))})
    else:
        say(str(place if folder else place / "ES.idl"))
