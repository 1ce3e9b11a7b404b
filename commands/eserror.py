"""Explain a minor code."""

import re

import click

from eventservice.errors import INTERSTAGE, INTERSTAGE_ALTERNATE, Cause, CommandError, UsageError, cause_of
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, print_table, say
from eventservice_commands.shared.program import command, json_option

VENDORS = {0x4F4D0: "the OMG's standard codes", 0x41540: "omniORB's codes"}


@command(example="eserror 0x464a01c5\neserror c1\neserror --all")
@click.argument("code", required=False)
@click.option("--all", "everything", is_flag=True, help="List every code.")
@json_option
def main(home: Home, code: str | None, everything: bool, as_json: bool) -> None:
    """Explain a minor code: in hex or decimal, by its last two digits (c5), or by its name in ES.idl."""
    if everything == (code is not None):
        raise UsageError("give a minor code, such as 0x464a01c5, or --all")
    if code is None:
        if as_json:
            print_json([_describe(cause) for cause in Cause])
        else:
            rows = [(f"{cause.minor:#010x}", cause.exception, cause.meaning) for cause in Cause]
            print_table(("MINOR", "EXCEPTION", "MEANING"), rows)
        return
    cause = _find(code.strip())
    if as_json:
        print_json(_describe(cause))
    else:
        say(f"{cause.exception} {cause.minor:#010x} ({cause.minor}), ES::MINOR_{cause.name}")
        say(f"Cause: {cause.meaning}.")
        say(f"Cure: {cause.cure}.")
        if cause.minor & ~0xFF == INTERSTAGE:
            say(f"Interstage also writes it as {INTERSTAGE_ALTERNATE | cause.minor & 0xFF:#010x}.")


def _find(code: str) -> Cause:
    if named := Cause.__members__.get(code.upper().removeprefix("ES::").removeprefix("MINOR_")):
        return named
    match = re.fullmatch(r"(0x)?([0-9a-f]{1,10})", code.lower())
    if not match:
        raise UsageError(f"a minor code is hex or decimal, such as 0x464a01c5, not {code!r}")
    marked, digits = match.groups()
    # Our own codes in bare hex can look decimal, and no code is valid both ways.
    readings = [int(digits, 16)]
    if digits.isdigit() and not marked:
        readings.append(int(digits))
    if len(digits) == 2:
        readings.append(INTERSTAGE | readings[0])
    for minor in readings:
        if cause := cause_of(minor):
            return cause
    for minor in readings:
        if vendor := VENDORS.get(minor >> 12):
            raise CommandError(
                f"{minor:#010x} is one of {vendor}, so an ORB raised it and not the service; "
                "check the address, and with esmonitor that the service runs"
            )
    raise CommandError(f"{code} is not a minor code of this service; eserror --all lists them")


def _describe(cause: Cause) -> dict[str, object]:
    return {
        "minor": cause.minor,
        "hex": f"{cause.minor:#010x}",
        "name": f"MINOR_{cause.name}",
        "exception": cause.exception,
        "meaning": cause.meaning,
        "cure": cause.cure,
    }
