"""Writing a new LMDB file: for a new store, to migrate one from format 1, and to give free space back.

The new file is built under another name, synced, and then renamed. So a kill or a power cut at any moment
leaves either the old file or the new one, whole.
"""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

import lmdb

from eventservice.core.schema import UNMIGRATED_KEY
from eventservice.ownership import make_file, open_private
from eventservice.store import datafile, journal
from eventservice.store.datafile import END_MARK_KEY, GENERATION_KEY, DamageError, DataFile, encode_generation
from eventservice.store.format import FORMAT_KEY, FORMAT_VALUE, seal
from eventservice.store.status import COPIER

FILE_NAME = "data.new"
MAP_HEADROOM = 16 << 30  # for the rows that are committed during a copy
MAX_COMMIT_BYTES = 8 << 20  # LMDB keeps a transaction's pages on the heap


class NewFile:
    """Use it with `closing`, which removes the file unless it has been installed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._path.unlink(missing_ok=True)
        self._file = open_private(self._path, os.O_RDWR)
        self._env: lmdb.Environment | None = None

    def start_empty(self, max_bytes: int) -> None:
        size = max_bytes + datafile.map_size_within_limit(MAP_HEADROOM, 32)
        self._env = lmdb.open(str(self._path), size, subdir=False, sync=False, lock=False, lib_version=0)

    def start_as_copy(self, source: DataFile) -> None:
        """Without the free pages. This takes long, and other threads may write to `source` meanwhile."""
        with source.in_lmdb(COPIER):
            source.env.copyfd(self._file, compact=True)
        os.fdatasync(self._file)
        self.start_empty(os.fstat(self._file).st_size)

    def put(self, rows: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Values as they are stored, with their checksums. None deletes."""
        assert self._env
        remaining, size = iter(rows), MAX_COMMIT_BYTES
        while size >= MAX_COMMIT_BYTES:
            size = 0
            with self._env.begin(write=True) as transaction:
                for key, stored in remaining:
                    if stored is None:
                        transaction.delete(key)
                    elif not transaction.put(key, stored, append=True):  # appending fills the pages
                        transaction.put(key, stored)
                    if (size := size + len(stored or b"") + 256) >= MAX_COMMIT_BYTES:
                        break

    def copy_rows(self, source: DataFile, keys: Iterable[bytes]) -> None:
        with source.in_lmdb(COPIER), source.env.begin() as transaction:
            self.put((key, transaction.get(key)) for key in sorted(keys))

    def finish(self, generation: int) -> None:
        """The journal must hold nothing that this file lacks."""
        assert self._env
        self.put(
            [
                (FORMAT_KEY, FORMAT_VALUE),
                (GENERATION_KEY, encode_generation(generation)),
                (END_MARK_KEY, seal(END_MARK_KEY, journal.UNUSED.encode())),
            ]
        )
        extent = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
        self._env.close()
        datafile.cover_last_page(self._file, extent)

    def install(self) -> None:
        self._path.rename(self._path.with_name(datafile.FILE_NAME))
        sync_folder(self._path.parent)

    def close(self) -> None:
        if self._env:
            self._env.close()
        os.close(self._file)
        self._path.unlink(missing_ok=True)


def write_first_generation(new: NewFile, folder: Path, format1: DataFile | None) -> None:
    """Fill `new` with the rows of a format-1 file, or with none, and make an empty journal for it."""
    new.start_empty(2 * format1.used if format1 else 0)
    if format1:
        with format1.in_lmdb(COPIER), format1.env.begin() as transaction:
            new.put(_sealed(transaction))
        new.put([(UNMIGRATED_KEY, seal(UNMIGRATED_KEY, b""))])
    new.finish(generation=secrets.randbits(62) | 1 << 62)
    make_file(folder / journal.FILE_NAME)
    sync_folder(folder)
    sync_folder(folder.parent)


def _sealed(transaction: "lmdb.Transaction[bytes]") -> Iterable[tuple[bytes, bytes]]:
    previous, count = b"", 0
    for key, value in transaction.cursor():
        if key <= previous:
            raise DamageError("its keys are out of order")
        previous, count = key, count + 1
        yield key, seal(key, value)
    if count != transaction.stat()["entries"]:
        raise DamageError("some of its rows cannot be found")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
