"""Temporary copies of a store, for commands that only read and so must not migrate the store itself."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice.ownership import make_file, make_folder


@contextmanager
def _turn(home: Home, flags: int = 0) -> Iterator[None]:
    """To use the scratch folder, which is removed before and after."""
    descriptor = os.open(home.path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        shutil.rmtree(home.scratch, ignore_errors=True)
        try:
            yield
        finally:
            shutil.rmtree(home.scratch, ignore_errors=True)
    finally:
        os.close(descriptor)


def remove_leftovers(home: Home) -> None:
    """Of a command that was killed. They hold events, which may since have been erased."""
    with suppress(BlockingIOError), _turn(home, fcntl.LOCK_NB):
        pass


@contextmanager
def scratch_home(home: Home) -> Iterator[Home]:
    """An empty state folder within `home`. Errors name `home` instead, since this one is gone by then."""
    with _turn(home):
        make_folder(home.scratch)
        try:
            yield Home(home.scratch)
        except CommandError as error:
            error.args = (str(error).replace(str(home.scratch), str(home.path)),)
            raise


def copy_files(home: Home, scratch: Home) -> None:
    """The caller holds the store's lock."""
    make_folder(scratch.store)
    try:
        for name in ("data.mdb", "journal", "status"):
            if (home.store / name).exists():
                make_file(scratch.store / name)
                shutil.copyfile(home.store / name, scratch.store / name)
    except OSError as error:
        raise CommandError(
            f"the store in {home.path} has an older format, and the temporary copy from which to read it "
            f"cannot be made ({error.strerror}); free some disk space, "
            f"or let {home.command('esstart')} migrate it"
        ) from error
