"""Start the service."""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO, NoReturn, cast

import click

from eventservice import log, supervision
from eventservice.admin.access import open_admin, running_status, store_failure
from eventservice.admin.operators import log_change
from eventservice.admin.transport import POLL_SECONDS, WAIT_SECONDS
from eventservice.errors import CommandError, Refused
from eventservice.home import Home
from eventservice.network import is_wildcard, split_address
from eventservice.ownership import open_private
from eventservice.settings import SETTINGS, Values
from eventservice_commands.shared.documents import read_document, report_import, report_restart
from eventservice_commands.shared.output import note, say, say_all
from eventservice_commands.shared.overview import service_warnings
from eventservice_commands.shared.program import command

if TYPE_CHECKING:
    from eventservice.server import Server

# The detached process answers on standard output with one of these, or with an error message.
READY, BUSY = "ready", "busy"
SILENT_SECONDS = 3
WEB_SECONDS = 10


@command(example="esstart\nesstart --foreground --port 11170 --config site.toml", local=True)
@click.option("--foreground", is_flag=True, help="Stay in this terminal, and log to standard error.")
@click.option("--host", metavar="HOST", help="Listen here, whatever -host says.")
@click.option("--port", metavar="PORT", help="Listen on this port, whatever -port says.")
@click.option("--http", metavar="HOST:PORT", help="Serve metrics here, whatever -http says.")
@click.option("--config", metavar="FILE", help="First apply this file, as essetcnf --import does.")
@click.option("--allow", metavar="ADDRESSES", help="First set -allow: who may call the service.")
@click.option("--publish", metavar="HOST[:PORT],...", help="First set -publish: the addresses in references.")
@click.option("--detached", is_flag=True, hidden=True)
def main(
    home: Home,
    foreground: bool,
    detached: bool,
    config: str | None,
    allow: str | None,
    publish: str | None,
    **given: str | None,
) -> None:
    """Start the service, and return when clients can connect. If it crashes, it is started again.

    With ES_STORE, start one node of that system, and return when it leads or stands by.
    """
    overrides = {name: SETTINGS[name].parse(text) for name, text in given.items() if text is not None}
    stored = {name: text for name, text in (("allow", allow), ("publish", publish)) if text is not None}
    # A process that replaces another must not undo what operators have changed since the start.
    if (config is not None or stored) and not (detached or os.environ.get(supervision.RESTARTED)):
        document = _document(config, stored)
        if not foreground or home.holder("service") is None:  # or it is about to be refused
            _configure(home, document)
    if foreground:
        from eventservice.server import log_to

        log_to(None)
        _server(home, overrides).run(_restart)
    if detached:
        _serve_detached(home, overrides)
    started, status = _start_in_background(home)
    if not _runs_as_asked(status["address"], overrides) or (home.database and "role" not in status):
        other = ", or give each node its own ES_HOME" if home.database else ""
        raise CommandError(
            f"the service is already running at {status['address']}; first {home.command('esstop')}{other}"
        )
    if home.database and not home.is_node_of_its_database():
        raise CommandError(
            f"a node with another ES_STORE is running in {home.path}; first {home.command('esstop')}, "
            "or give each node its own ES_HOME"
        )
    how = "Started" if started else "Already running"
    say(f"{how} at {status['address']}, pid {status['pid']}{_role(status)}.")
    say_all(*service_warnings(home, status))
    if status.get("web"):
        _await_web(home, status["web"])
    if status.get("role") == "standby" and not status["publish"] and status["leader"] != status["address"]:
        note("References will name only one node, until you give them all with essetcnf -s -publish.")


def _await_web(home: Home, address: str) -> None:
    deadline = time.monotonic() + WEB_SECONDS
    host, port = split_address(address)
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((host, port), WEB_SECONDS):
            sign_in = home.command("esweb", "--sign-in")
            return say(f"The HTTP API and the console are at {address}. To sign in: {sign_in}")
        time.sleep(POLL_SECONDS)
    note(f"esweb does not listen at {address} yet; the lines helper_output in {home.log} say why.")


def _document(config: str | None, texts: dict[str, str]) -> dict[str, Any]:
    """The file, with the command line's settings in place of its own: they are checked together."""
    for name, text in texts.items():
        SETTINGS[name].parse(text)  # here, so that an error does not blame the file
    document: dict[str, Any] = {}
    if config is not None:
        with click.open_file(config, "rb") as file:
            document = read_document(cast(BinaryIO, file))
    section = next((name for name in document if name.lower() == "service"), "service")
    if isinstance(table := document.get(section, {}), dict):
        document[section] = {key: value for key, value in table.items() if key.lower() not in texts} | texts
    return document


def _configure(home: Home, document: dict[str, Any]) -> None:
    with open_admin(home) as admin:
        before = admin.settings()
        if (outcome := admin.import_configuration(document=document))["changes"]:
            report_import(outcome, dry_run=False, as_json=False)
            if admin.status()["running"]:
                report_restart(home, admin, before)


def _runs_as_asked(address: str, overrides: Values) -> bool:
    host, port = split_address(address)
    asked = str(overrides.get("host", host))
    return overrides.get("port", port) == port and (asked == host or is_wildcard(asked))


def _role(status: dict[str, Any]) -> str:
    if status.get("role") != "standby":
        return ", as the leader" if "role" in status else ""
    if status["problem"]:
        return f", as a standby that waits: {status['problem']}"
    return f", as a standby; {status['leader']} leads" if status["leader"] else ", as a standby"


def _server(home: Home, overrides: Values) -> "Server":
    from eventservice.server import Server

    try:
        server = Server(home, **overrides)
    except Refused as refusal:
        raise store_failure(home, refusal) from refusal
    if not os.environ.get(supervision.RESTARTED):
        log_change("start", "done", {"overrides": overrides})
    return server


def _restart() -> NoReturn:
    os.environ[supervision.RESTARTED] = "1"
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _start_in_background(home: Home) -> tuple[bool, dict[str, Any]]:
    """Returns whether this call started the service, and its status."""
    home.create()
    deadline = time.monotonic() + WAIT_SECONDS
    started = False
    while not (status := running_status(home)) or status["stopping"]:
        if started:
            raise CommandError(f"the service ended as soon as it had started; see {home.log}")
        if time.monotonic() > deadline:
            raise CommandError(
                f"a service holds {home.path} and does not answer; end it with {home.command('esstop')}"
            )
        if home.holder("service") is None and supervision.supervisor_of(home, "service") is None:
            started = _launch(home)
        else:  # it is on its way up or down, or has crashed
            time.sleep(POLL_SECONDS)
    return started, status


def _launch(home: Home) -> bool:
    """False if another service got there first."""
    crashes = home.path / "stderr.log"  # for what the ORB or the interpreter prints as it dies
    service = [sys.executable, "-P", "-m", "eventservice_commands.esstart", "--detached", *sys.argv[1:]]
    with open(crashes, "ab", opener=open_private) as errors:
        process = subprocess.Popen(
            supervision.command_for(home, "service", service),
            env={**os.environ, "ES_HOME": str(home.root)},
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True,
        )  # fmt: skip
    assert process.stdout
    try:
        if not select.select([process.stdout], [], [], SILENT_SECONDS)[0]:
            holder = home.holder("store")
            if holder not in (None, home.holder("service")):
                note(f"Waiting for process {holder}, which has the store open.")
        answer = process.stdout.readline().decode().strip()
    except KeyboardInterrupt:
        process.terminate()
        raise
    if answer == READY:
        return True
    if not answer:  # it has crashed, which the operator is to hear of
        process.terminate()
    status = process.wait()
    if answer == BUSY or status == supervision.TAKEN:
        return False
    raise CommandError(answer or f"the service ended with status {status} as it started; see {crashes}")


def _serve_detached(home: Home, overrides: Values) -> NoReturn:
    from eventservice.server import AlreadyRunning, log_to

    os.chdir("/")
    log_to(home)
    try:
        server = _server(home, overrides)
    except AlreadyRunning:
        _answer(BUSY)
        os._exit(1)
    except (CommandError, OSError) as error:
        log.error("start_failed", cause=error)
        _answer(str(error))
        os._exit(1)
    _answer(READY)
    server.run(_restart)


def _answer(text: str) -> None:
    """Report to the waiting esstart, once. After a restart in place, the pipe has no reader."""
    with suppress(BrokenPipeError):
        os.write(1, f"{log.printable(text)}\n".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


if __name__ == "__main__":
    main()
