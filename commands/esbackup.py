"""Copy the store, put a copy into PostgreSQL, and check a store against its ledgers."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from eventservice.admin.access import open_admin
from eventservice.errors import Cause, CommandError, Refused, UsageError
from eventservice.home import Home, checked_database
from eventservice_commands.shared.auditing import audited, surviving_a_crash, verify_folder
from eventservice_commands.shared.output import note, print_json, progress, say, size
from eventservice_commands.shared.program import command, json_option

if TYPE_CHECKING:
    from eventservice.admin.copying import Batch, Target

Snapshot = Callable[[Callable[[Any], None]], object]  # gives every row to its argument, in batches


@command(
    example="esbackup /var/backups/events-monday\nesbackup --verify /var/backups/events-monday\n"
    "ES_STORE=postgresql://events@db/events esbackup --restore /var/backups/events-monday"
)
@click.argument("folder", metavar="DIR", type=click.Path(), required=False)
@click.option(
    "--verify", is_flag=True,
    help="Check the copy or stopped state folder in DIR; without DIR, the system that ES_STORE names.",
)  # fmt: skip
@click.option("--restore", is_flag=True, help="Check DIR, then copy it into the empty system in ES_STORE.")
@json_option
def main(home: Home, folder: str | None, verify: bool, restore: bool, as_json: bool) -> int:
    """Copy the store as of one moment into an empty DIR, which then works as ES_HOME.

    The service may be running, or not. A copy of a system in PostgreSQL needs no database.
    With a postgresql:// URL for DIR, the copy fills the empty system there, and works as ES_STORE.
    """
    if folder is None and verify and home.database and not restore:
        _verify_shared(home, as_json)
        return 0
    if not folder:
        raise click.UsageError("DIR is missing or empty; name a folder")
    if "://" in folder:
        if restore:
            raise UsageError("--restore takes a folder as DIR, and the database from ES_STORE")
        shared = replace(home, database=checked_database(folder, "a URL given as DIR"))
        if verify:
            _verify_shared(shared, as_json)
            return 0
        return surviving_a_crash(home, lambda: _back_up_to_database(home, shared, as_json))
    other = Home(Path(folder).absolute())
    if restore:
        if not home.database:
            raise UsageError("--restore needs ES_STORE; without it, use the copy itself as ES_HOME")
        return surviving_a_crash(other, lambda: _restore(other, home, as_json))
    if verify:
        return surviving_a_crash(other, lambda: verify_folder(other, as_json, str(other.path)))
    return surviving_a_crash(home, lambda: _report_copy(home, other, *_back_up(home, other), as_json))


def _report_copy(home: Home, copy: Home, copied: int, store_id: str, as_json: bool) -> None:
    if as_json:
        print_json({"folder": str(copy.path), "bytes": copied, "store_id": store_id})
    else:
        check = copy.command("esbackup", "--verify", copy.path)
        say(f"Copied {size(copied)} to {copy.path}. Check it: {check}")
    if not home.system and (home.path / "systems").is_dir():
        note("Systems made with -M are not in this copy; back each up with its own -M.")


def _copy(snapshot: Snapshot, total: int, target: "Target") -> tuple[int, str]:
    """Returns the bytes copied, and the copy's store id."""
    from eventservice.admin.copying import Copy

    copy, amounts = Copy(target), []

    def take(batch: "Batch") -> None:
        amounts.append(copy.add(batch))
        advance(amounts[-1])

    with progress("Copying", total or None) as advance:
        snapshot(take)
        return sum(amounts), copy.seal()


@contextmanager
def _source(home: Home) -> Iterator[tuple[Snapshot, int]]:
    """With its size, if that is known. PostgreSQL is read beside its leader, and keeps none from starting."""
    if home.database:
        from eventservice.admin.shared import SharedSystem

        with closing(SharedSystem(home, may_lead=False)) as system:
            yield system.snapshot, 0
    elif not (home.path.is_dir() and any(home.path.iterdir())):
        raise CommandError(f"there is no store in {home.path} to back up; check ES_HOME and -M")
    else:
        with open_admin(home) as admin:
            yield lambda emit: admin.snapshot(emit=emit), admin.status()["stored_bytes"]


def _back_up(home: Home, target: Home) -> tuple[int, str]:
    from eventservice.store import open_store

    if target.path.exists() and (not target.path.is_dir() or any(target.path.iterdir())):
        raise CommandError(f"{target.path} is not an empty folder; name a new or empty one")
    with _source(home) as source:
        target.create()
        lock = target.lock("store")
        if not lock or target.store.exists():
            raise CommandError(f"another process is writing to {target.path}; name another folder")
        try:
            with closing(open_store(target, on_lost=lambda: None)) as store:
                return _copy(*source, store)
        except BaseException as error:
            shutil.rmtree(target.store, ignore_errors=True)
            Path(lock.name).unlink()
            refusal = error if isinstance(error, Refused) else error.__cause__
            if isinstance(refusal, Refused) and refusal.cause is Cause.DISK_FULL:
                raise CommandError(f"no room for the copy in {target.path}; name a larger disk") from error
            raise


def _back_up_to_database(home: Home, target: Home, as_json: bool) -> None:
    from eventservice.store.postgres.filling import filling

    with _source(home) as source, filling(target.database, target.system) as store:
        copied, store_id = _copy(*source, store)
    if as_json:
        print_json({"bytes": copied, "store_id": store_id})
    else:
        say(f"Copied {size(copied)} to PostgreSQL. To serve the copy, set ES_STORE to that URL.")


def _restore(source: Home, home: Home, as_json: bool) -> None:
    from eventservice.admin.copying import emit_in_batches
    from eventservice.store.postgres.filling import filling

    with audited(source) as (service, problems):
        if problems:
            raise CommandError(
                f"the store in {source.path} is damaged: {problems[0]}; restore another backup"
            )
        with filling(home.database, home.system) as target:
            snapshot = partial(emit_in_batches, service.store.snapshot())
            copied, store_id = _copy(snapshot, service.broker.disk.used, target)
    if as_json:
        print_json({"folder": str(source.path), "bytes": copied, "store_id": store_id})
    else:
        say(
            f"Copied {size(copied)} from {source.path} to PostgreSQL. Start a node: {home.command('esstart')}"
        )


def _verify_shared(home: Home, as_json: bool) -> None:
    """The rows and the ledgers must be of one moment, so this checks a copy."""
    home.create()
    with TemporaryDirectory(dir=home.path, prefix="verify-") as folder:
        copy = Home(Path(folder))
        _back_up(home, copy)
        verify_folder(copy, as_json, "PostgreSQL")
