import fcntl
import os
import select
import socket
import stat
import sys
import termios
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from eventservice.errors import UsageError
from eventservice.home import Home
from eventservice_commands.shared.connection import address_option, is_far, reach, reach_far
from eventservice_commands.shared.output import note
from eventservice_commands.shared.program import command, duration_option, path_argument, time_option

if TYPE_CHECKING:
    from eventservice.client import Event, Service, Transaction
    from eventservice.client.retry import RetryPolicy

BATCH = 100  # with ES_SERVER
POLL_MS = 100
MAX_PAUSE = 0.01


class _Output:
    """Standard output. A line counts as delivered only once it has left the pipe.

    A reader such as `head` takes all that a pipe holds, and drops what it does not need. So the pipe never
    holds more than one line.
    """

    def __init__(self) -> None:
        self._fd = sys.stdout.fileno()
        self._unread_request = 0  # the ioctl that counts unread bytes; 0 for a file or terminal
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLOUT)
        mode = os.fstat(self._fd).st_mode
        if stat.S_ISFIFO(mode):
            self._unread_request = termios.FIONREAD
            with suppress(OSError):  # a pipe of one page is writable only when empty, so poll waits for that
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, 1)
        elif stat.S_ISSOCK(mode):  # some shells and runtimes make their pipes of socket pairs
            with socket.socket(fileno=os.dup(self._fd)) as duplicate:
                self._unread_request = termios.TIOCOUTQ if duplicate.family == socket.AF_UNIX else 0

    def deliver(self, line: bytes, give_up: Callable[[], bool]) -> bool:
        """False if `give_up` came true first. Raises BrokenPipeError if the reader left the line unread."""
        while line:
            try:
                line = line[os.write(self._fd, line) :]
            except BlockingIOError:
                self._poll.poll()
        pause = 0.0
        while self._unread_request:
            reader_left = self._has_error(POLL_MS)
            if not int.from_bytes(fcntl.ioctl(self._fd, self._unread_request, bytes(4))):
                # A socket also looks empty when its reader has left without reading.
                if self._unread_request == termios.FIONREAD or not self._has_error(0):
                    break
                reader_left = True
            if reader_left:
                raise BrokenPipeError
            if give_up():
                return False
            time.sleep(pause)
            pause = min(pause * 2 + 1e-5, MAX_PAUSE)
        return True

    def _has_error(self, wait_ms: int) -> bool:
        return any(flags & select.POLLERR for _, flags in self._poll.poll(wait_ms))


@command(example="espull shop/orders -n 10")
@path_argument
@click.option("-n", "limit", metavar="N", type=click.IntRange(0), help="Leave after N events.")
@duration_option("--idle", "Leave when none comes for so long, such as 2 or 5m.")
@click.option(
    "--name", metavar="NAME", help="Keep a subscription of this name, which collects events meanwhile."
)
@click.option(
    "--subscription", metavar="NAME", help="Share this named subscription with its other consumers."
)
@click.option("--where", metavar="CONSTRAINT", help="Only the events that match a filter.")
@time_option("--since", "Start a new subscription in history: ISO 8601, or an age such as 90m.")
@click.option("--json", "as_json", is_flag=True, help="Print every event as JSON, also text.")
@click.option("--envelope", is_flag=True, help="Print CloudEvents, which espush --envelope takes unaltered.")
@address_option
def main(
    home: Home,
    path: str,
    limit: int | None,
    idle: float | None,
    name: str | None,
    subscription: str | None,
    where: str | None,
    since: float | None,
    as_json: bool,
    envelope: bool,
    address: str | None,
) -> None:
    """Print events, a line each, and wait for more. An event is consumed once its line has been read."""
    from omniORB import CORBA

    from eventservice.client.errors import IncompleteHistory, check_constraint
    from eventservice.client.job import check_name
    from eventservice.client.transaction import StopWorker
    from eventservice.formats.cloudevents import cloud_event
    from eventservice_commands.shared.lines import json_line, line_of, types_in

    for option, check, value in (
        ("--name", check_name, name),
        ("--subscription", check_name, subscription),
        ("--where", check_constraint, where),
    ):
        try:
            check(value)
        except ValueError as error:
            raise UsageError(f"{option}: {error.__context__ or error}") from None
    warnings.simplefilter("always", IncompleteHistory)
    warnings.showwarning = lambda message, *_, **__: note(f"espull: {message}")
    output, for_terminal = _Output(), sys.stdout.isatty()
    written = 0
    write_error: OSError | None = None

    def write(event: "Event", tx: "Transaction | RetryPolicy", shown: dict[str, Any] | None = None) -> None:
        nonlocal written, write_error
        if envelope:
            line = json_line(shown or cloud_event(event, path, exact=True))
        else:
            types = types_in(event) if event.structured and not for_terminal else None
            line = line_of(event.data, as_json=as_json, for_terminal=for_terminal, types=types)
        try:
            if output.deliver(f"{line}\n".encode(), lambda: tx.stopping):
                written += 1
                return
        except OSError as error:
            write_error = error
        raise StopWorker

    def check_source(is_ptp: bool) -> None:
        if since is not None and is_ptp:
            raise UsageError(f"--since needs a MultiCast channel; for {path}, use esevent replay")
        if is_far(home, address) and not is_ptp and (name or not subscription):
            raise UsageError(f"with ES_SERVER, the MultiCast channel {path} needs --subscription, not --name")

    def pull(service: "Service") -> None:
        start = since
        while True:
            try:
                left = None if limit is None else max(limit - written, 0)
                service.process(
                    path, write, name, None, None, idle, limit=left, keep_alive=True,
                    subscription=subscription, where=where, since=start,
                )  # fmt: skip
                return
            except CORBA.OBJECT_NOT_EXIST:
                start = None  # or it would print the same events again
                if not subscription:
                    note("espull: the subscription was lost, and events may be missed; --name keeps one")

    if is_far(home, address):
        with reach_far(home) as far:
            check_source(far.describe(path).point_to_point)
            start = None if since is None else max(since, 1)  # 0 would mean now
            far.pull(path, write, BATCH, limit, idle, subscription=subscription, where=where, since=start)
    else:
        with reach(home, address) as service:
            check_source(since is not None and service.describe(path).point_to_point)
            pull(service)
    if write_error:
        raise write_error
