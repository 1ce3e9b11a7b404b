"""Checking a folder's store against its ledgers."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from eventservice.admin.access import open_service
from eventservice.errors import DAMAGE_CURE, CommandError
from eventservice.home import Home
from eventservice_commands.shared.output import counted, print_json, progress, say

if TYPE_CHECKING:
    from eventservice.service.api import Service


def stopped_store(home: Home, cure: str) -> BinaryIO:
    """Lock a folder's store. `cure` ends the error message if the store is in use."""
    home.check_finished()
    if not home.store.is_dir() or not any(home.store.iterdir()):
        raise CommandError(f"there is no store in {home.path}; name a state folder, or a copy of one")
    lock = None if home.holder("service") else home.lock("store")
    if not lock:
        raise CommandError(f"the store in {home.path} is in use; {cure}")
    return lock


@contextmanager
def audited(home: Home) -> Iterator[tuple["Service", list[str]]]:
    from eventservice_commands.shared import payloads

    with (
        stopped_store(home, "stop its service, or verify a copy"),
        open_service(home, must_exist=True, only_reads=True) as service,
    ):
        payloads.start_reader(service.record.stored_codeset)
        with progress("Checking", sum(each["bytes"] for each in service.ledgers()) or None) as advance:
            rows = reporting(service.store.snapshot(), advance)
            problems = service.store.check_files() or service.audit(rows, payloads.is_readable)
        yield service, problems


def verify_folder(home: Home, as_json: bool, name: str) -> None:
    with audited(home) as (service, problems):
        ledgers = service.ledgers()
    totals = {state: sum(ledger[state] for ledger in ledgers) for state in ("queued", "dead")}
    if as_json:
        print_json({"ok": not problems, "channels": len(ledgers), **totals, "problems": problems})
    else:
        for problem in problems:
            say(problem)
    if problems:
        raise CommandError(f"the store in {name} is damaged; {DAMAGE_CURE}")
    if not as_json:
        say(
            f"{name} matches its ledgers: {counted(len(ledgers), 'channel')}, "
            f"{counted(totals['queued'], 'queued event')}, {counted(totals['dead'], 'dead letter')}."
        )


def reporting(
    rows: Iterable[tuple[bytes, bytes]], advance: Callable[[int], None]
) -> Iterator[tuple[bytes, bytes]]:
    for key, value in rows:
        advance(len(key) + len(value))
        yield key, value


def surviving_a_crash(home: Home, work: Callable[[], None]) -> int:
    """Do the work in a child process, since damaged pages can crash LMDB. Returns in both processes."""
    sys.stdout.flush()
    child = os.fork()
    if not child:
        # Ctrl-C reaches both, and a second interrupt would cut the clearing up short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        work()
        return 0
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        raise CommandError(f"the store in {home.path} is damaged: its pages cannot be read; {DAMAGE_CURE}")
    if status < 0:
        raise CommandError(f"its work was ended by {signal.Signals(-status).name}; try again")
    return status
