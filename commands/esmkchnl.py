"""Make channels."""

from collections.abc import Mapping
from typing import Any

import click

from eventservice.admin.access import open_admin
from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice.settings import MAX_CLIENTS, PERSIST
from eventservice_commands.shared.output import counted, note, say
from eventservice_commands.shared.program import Several, command, group_option, option_c
from eventservice_commands.shared.settings import channel_options, report_set, typed_settings

UNIMPLEMENTED = {
    "-ssl": "put stunnel in front of the service",
    "-unit": "every channel of a system shares one store; -M gives a separate one",
    "-dbf": "process(..., database=) joins events to a database's transaction",
    "-w": "choose the code set with essetcnf -s -codeset",
}


@command(
    example="esmkchnl -g shop -c orders invoices -ptp",
    refused={option: f"is not implemented; {cure}" for option, cure in UNIMPLEMENTED.items()},
)
@group_option
@option_c("names", cls=Several, required=True, metavar="CHANNEL...", help="The channels.")
@click.option("-ptp", is_flag=True, help="Point-To-Point: one consumer gets each event. Else all do.")
@click.option(
    "-persist", metavar="all|none", default="all",
    help="What survives a restart: events and connections (the default), or only the channel.",
)  # fmt: skip
@click.option("-tran", is_flag=True, help="Use local transactions. A persistent -ptp channel always does.")
@click.option("-ots", is_flag=True, help="Join callers' global (OMG) transactions. Implies -tran.")
@click.option("-autodiscon", is_flag=True, help="Roll back and reclaim a client whose connection fails.")
@click.option("-notify", is_flag=True, expose_value=False, help="Accepted: every channel has Notification.")
@click.option(
    "-m", "max_clients", metavar="N",
    help="Most suppliers plus consumers in the group; 0 is no limit.",
)  # fmt: skip
@click.option("-pnum", hidden=True)
@click.option("-l", "locale", hidden=True)
@channel_options
def main(
    home: Home,
    group: str,
    names: tuple[str, ...],
    ptp: bool,
    persist: str,
    tran: bool,
    ots: bool,
    autodiscon: bool,
    max_clients: str | None,
    pnum: str | None,
    locale: str | None,
    **settings: str | None,
) -> None:
    """Make channels, all of them or none. They start at once, and with the service."""
    if persist.lower() == "con":
        raise UsageError("-persist con is not implemented; use -persist all or -persist none")
    if pnum not in (None, "1"):
        raise UsageError(
            f"-pnum {pnum} is not implemented; one process serves every channel, so leave it out"
        )
    persistent = PERSIST.take("-persist", persist) == "all"
    limit = None if max_clients is None else int(MAX_CLIENTS.take("-m", max_clients))
    texts = typed_settings(settings)
    with open_admin(home) as admin:
        if locale is not None or texts.keys() & {"host", "port"}:
            texts = _without_service_values(texts, locale, admin.settings())
        groups = {} if limit is None else admin.export_configuration().get("groups", {})
        made = admin.make_channels(
            group=group, names=names, ptp=ptp, persistent=persistent, tran=tran, autodiscon=autodiscon,
            ots=ots, max_clients=limit, texts=texts,
        )  # fmt: skip
        running = admin.status()["running"]
    for name in dict.fromkeys(names):
        say(f"Made {group}/{name}." if name in made else f"{group}/{name} exists already, with these flags.")
    if ots:
        tran = True
        say("A push or pull joins its caller's global transaction, if it has one. -ots implies -tran.")
    if ptp and persistent and not tran:
        tran = True
        say("Persistent -ptp implies -tran.")
    say(
        "Point-To-Point: one consumer gets each event, and events wait for one."
        if ptp
        else "MultiCast: each subscription gets every event; declare one with essub add."
    )
    say("Events are on disk, and survive a restart." if persistent else "Events are lost at a restart.")
    say(
        "Pull is at least once: an event stays until its transaction commits. Push is at least once."
        if tran
        else "Pull is at most once: a consumer that crashes loses what it pulled. Push is at least once."
    )
    report_set(texts, "these channels")
    if limit is not None:
        old = groups.get(group, {}).get("max_clients", 0)
        meaning = (
            f"at most {counted(limit, 'client')} on all its channels" if limit else "no limit on clients"
        )
        before = "It was so already." if old == limit else f"It was {old or 'unlimited'}."
        say(f"Set -m {limit} for group {group}: {meaning}. {before}")
    if not running:
        note(f"The service in {home.path} is not running; start it with {home.command('esstart')}")


def _without_service_values(
    texts: dict[str, str], locale: str | None, service: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """Interstage scripts give each group a code set and an address. Drop those that are the service's own."""
    codeset = service["codeset"]["value"]
    if locale is not None and locale.upper().replace("-", "") != codeset.replace("-", ""):
        raise UsageError(
            f"-l {locale} is not implemented; every channel has {codeset}, which essetcnf -s -codeset changes"
        )
    return {
        name: text
        for name, text in texts.items()
        if name not in ("host", "port") or text.lower() != str(service[name]["value"])
    }
