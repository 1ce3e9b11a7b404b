import sys
from typing import TYPE_CHECKING

import click

from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.connection import address_option, reach
from eventservice_commands.shared.output import note
from eventservice_commands.shared.program import command, path_argument

if TYPE_CHECKING:
    from eventservice.client import Event, Transaction

BATCH = 100


class _CannotWrite(BaseException):
    """No event is to blame for that, and an Exception would count against one."""


@command(example="espull shop/orders -n 10")
@path_argument
@click.option("-n", "limit", metavar="N", type=click.IntRange(0), help="Leave after N events.")
@click.option(
    "--idle", metavar="SECONDS", type=click.FloatRange(0), help="Leave when none comes for so long."
)
@click.option(
    "--name", metavar="NAME", help="Keep a subscription of this name, which collects events meanwhile."
)
@click.option("--json", "as_json", is_flag=True, help="Print every event as JSON, also text.")
@address_option
def main(
    home: Home,
    path: str,
    limit: int | None,
    idle: float | None,
    name: str | None,
    as_json: bool,
    address: str | None,
) -> None:
    """Print events, a line each, and wait for more. An event is consumed once its line has been written."""
    from omniORB import CORBA

    from eventservice.client.service import check_name
    from eventservice_commands.shared.lines import line_of

    try:
        check_name(name)
    except ValueError as error:
        raise UsageError(f"--name: {error}") from None
    output, for_terminal = sys.stdout.buffer, sys.stdout.isatty()
    written = 0

    def write(event: "Event", _: "Transaction") -> None:
        nonlocal written
        line = line_of(event.data, as_json=as_json, for_terminal=for_terminal)
        try:
            output.write(f"{line}\n".encode())
            output.flush()
        except OSError as error:
            raise _CannotWrite(error) from None
        written += 1

    with reach(home, address) as service:
        while True:
            try:
                left = None if limit is None else max(limit - written, 0)
                service.process(path, write, name, BATCH, until_idle=idle, limit=left, keep_alive=True)
                return
            except _CannotWrite as failure:
                raise failure.args[0] from None
            except CORBA.OBJECT_NOT_EXIST:
                note("espull: the subscription was lost, and events may be missed; --name keeps one")
