"""The LMDB file: rows with checksums, and the disk space that is set aside for them.

LMDB copies on write, so even a delete needs free pages. The file is therefore allocated ahead of its contents
by a reserve, which lets consumers drain a store whose disk is full, whoever filled it.
"""

import errno
import os
import resource
import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice, pairwise
from pathlib import Path

import lmdb

from eventservice.errors import Damaged
from eventservice.ownership import make_file
from eventservice.store import pages
from eventservice.store.format import FORMAT_KEY, FORMAT_VALUE, FORMAT_VERSION, seal, unseal
from eventservice.store.journal import EndMark
from eventservice.store.status import READER, WRITER, Status

FILE_NAME, LOCK_FILE_NAME = "data.mdb", "lock.mdb"
GENERATION_KEY = FORMAT_KEY + b":generation"
GENERATION_ROW = struct.Struct(">IQ")  # the format version again, here with a checksum, and the generation
END_MARK_KEY = FORMAT_KEY + b":journal"  # absent in a store that 0.2.0 wrote last

# Mapped once and never resized, because resizing ends every open transaction.
MAP_SIZES = (1 << 42, 1 << 37)  # the second is for kernels with 39-bit addresses
MIN_RESERVE, MAX_RESERVE = 2 << 20, 256 << 20
GROWTH_STEP = 1 << 20
MAX_COPIED_BYTES = 32 << 20  # the most that is set aside for the pages that one commit copies
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Row = tuple[bytes, bytes]


class DamageError(Exception):
    """The store's structure is damaged, and not just a value in it."""


class DataFile:
    """One thread at a time may read, and one may write. Failures are OSError, DamageError or lmdb.Error.

    After an OSError nothing has changed, and the file can be used again.
    """

    def __init__(self, file: Path, status: Status) -> None:
        self.path = file
        self._status = status
        self._file = os.open(file, os.O_RDWR)
        try:
            self.env = _open(file)
        except BaseException:
            os.close(self._file)
            raise
        self._page_size: int = self.env.stat()["psize"]
        self._map_size: int = self.env.info()["map_size"]
        self._allocated = os.fstat(self._file).st_size
        self._measure()
        self.set_aside = 0  # bytes beyond the reserve, for the commits of prepared transactions
        self._free_at_start = 0
        self._disk_full = False  # at the last `make_room`
        self.generation = 0
        self.pinned: lmdb.Transaction[bytes] | None = (
            None  # while this is set, reads see it and no later commit
        )
        self.changed: set[bytes] | None = None  # collects the keys of commits while the file is being copied

    def close(self) -> None:
        self.env.close()
        os.close(self._file)

    @contextmanager
    def in_lmdb(self, role: int) -> Iterator[None]:
        """Leaves a sign in the status file if the process dies meanwhile."""
        self._status.content[role] = 1
        try:
            yield
        except lmdb.MapFullError as error:
            raise _map_full() from error
        except (lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.CursorFullError, lmdb.PageFullError,
                lmdb.IncompatibleError, lmdb.BadTxnError) as error:  # fmt: skip
            raise DamageError(str(error)) from error
        finally:
            self._status.content[role] = 0

    # ---- Reading ----

    def read_format(self) -> tuple[bytes | None, int | None]:
        """The value of FORMAT_KEY, and the generation if there is one."""
        with self.in_lmdb(READER), self.env.begin() as transaction:
            version, stored = transaction.get(FORMAT_KEY), transaction.get(GENERATION_KEY)
        return version, None if stored is None else decode_generation(stored)

    def read_end_mark(self) -> EndMark | None:
        with self.in_lmdb(READER), self.env.begin() as transaction:
            return decode_end_mark(transaction.get(END_MARK_KEY))

    @contextmanager
    def _reading(self) -> Iterator["lmdb.Transaction[bytes]"]:
        with (
            self.in_lmdb(READER),
            nullcontext(self.pinned) if self.pinned else self.env.begin() as transaction,
        ):
            yield transaction

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        values: list[bytes | None] = []
        with self._reading() as transaction:
            for key in keys:
                stored = transaction.get(key)
                values.append(None if stored is None else unseal(key, stored))
                if stored is None:
                    _check_order_around(transaction, key)
        return values

    def scan(self, start: bytes, stop: bytes, limit: int, skip: Container[bytes]) -> list[Row]:
        with self._reading() as transaction:
            _check_order_around(transaction, start)
            return list(islice(rows_in(transaction, start, stop, skip), limit))

    # ---- Writing ----

    def commit(self, rows: Mapping[bytes, bytes | None], mark: EndMark, *, grows: bool | None) -> None:
        """Starts the next generation. `grows` is None if `make_room` has agreed to these rows already."""
        generation = self.generation + 1
        try:
            with self.in_lmdb(WRITER), self.env.begin(write=True) as transaction:
                for key, value in rows.items():
                    if value is None:
                        transaction.delete(key)
                    else:
                        transaction.put(key, seal(key, value))
                transaction.put(FORMAT_KEY, FORMAT_VALUE)
                transaction.put(GENERATION_KEY, encode_generation(generation))
                transaction.put(END_MARK_KEY, seal(END_MARK_KEY, mark.encode()))
                used = self._bytes_in(transaction)
                if grows:
                    # Free pages may be scattered, so they do not count towards much that is set aside.
                    scattered = self.extent - self.used if self.set_aside > self.reserve // 2 else 0
                    self._allocate(used + scattered + self.reserve + self.set_aside)
                elif grows is not None and used > self.used:
                    self._allocate(used + self._reserve_to_keep(deletes=None in rows.values()))
        except lmdb.Error as error:
            if error.code <= 0:
                raise
            self.env.begin(write=True).abort()  # raises if the failure was at the commit point, the meta page
            # LMDB reports a write that the full disk cut short as EIO.
            code = errno.ENOSPC if error.code == errno.EIO and self._disk_full else error.code
            raise OSError(code, os.strerror(code)) from error
        if self.changed is not None:
            self.changed.update(rows)
        self._measure()
        if self.extent > self._allocated:
            with suppress(OSError):
                self._allocated = cover_last_page(self._file, self.extent)
        self.record_generation(generation)

    def record_generation(self, generation: int) -> None:
        self.generation = generation
        self._status.set_position(generation, 0)
        self._status.set_meta(generation, self.meta_record())

    def meta_record(self) -> bytes:
        return b"".join(meta.record for meta in pages.read_metas(self._file)[:1])

    # ---- Space ----

    def _bytes_in(self, source: "lmdb.Environment | lmdb.Transaction[bytes]") -> int:
        counts = source.stat()
        return (counts["branch_pages"] + counts["leaf_pages"] + counts["overflow_pages"]) * self._page_size

    def _measure(self) -> None:
        self.used = self._bytes_in(self.env)
        self.extent: int = (self.env.info()["last_pgno"] + 1) * self._page_size  # free pages included
        self.reserve = min(max(self.used // 64, MIN_RESERVE), MAX_RESERVE)

    def make_room(self, rows: int, size: int) -> bool:
        """Whether a commit of this many rows and bytes is sure to fit, with the reserve to spare.

        Free pages within the file do not count: they may be scattered, or in use by a snapshot.
        """
        copied = min(2 * rows * self._page_size, self.used, MAX_COPIED_BYTES)
        spare = self.reserve + self.set_aside
        try:
            self._allocate(self.extent + spare + copied + 3 * size + 64 * rows)  # pages are not full
        except OSError as error:
            self._disk_full = error.errno in NO_ROOM
            return False
        self._disk_full = False
        return True

    def claim_reserve(self) -> None:
        with suppress(OSError):
            self._allocate(self.used + self.reserve + self.set_aside)
        self._free_at_start = self._allocated - self.used

    def _reserve_to_keep(self, *, deletes: bool) -> int:
        """For a commit that serves draining but takes pages. One that takes none is never refused."""
        if deletes:  # such as an event that becomes a dead letter
            return self.reserve // 4
        # Such as a consumer's connect. One process gets only a share, so that a restart lets consumers in
        # even after a flood of connects.
        return max(min(self.reserve, self._free_at_start) - self.reserve // 8, self.reserve // 2)

    def trim(self, spare: int) -> None:
        """Give back what is allocated more than `spare` bytes past the last page and what is set aside."""
        spare += self.set_aside
        if self._allocated > self.extent + spare + GROWTH_STEP:
            os.ftruncate(self._file, self.extent + spare)
            self._allocated = self.extent + spare

    def _allocate(self, needed: int) -> None:
        if needed <= self._allocated:
            return
        if needed > self._map_size:
            raise _map_full()
        wanted = min(needed + -needed % GROWTH_STEP, self._map_size)
        try:
            os.posix_fallocate(self._file, self._allocated, wanted - self._allocated)
        finally:
            self._allocated = os.fstat(self._file).st_size  # a failed call may have allocated a part


def map_size_within_limit(wanted: int, fraction: int) -> int:
    """Under `ulimit -v`, no more than one `fraction`th of the address space."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return (
        wanted
        if limit == resource.RLIM_INFINITY
        else min(wanted, limit // fraction // GROWTH_STEP * GROWTH_STEP)
    )


def _open(file: Path) -> lmdb.Environment:
    make_file(file.with_name(LOCK_FILE_NAME))  # LMDB would leave it to root
    for size in MAP_SIZES:
        # The other half is left for the heap and the threads' stacks.
        size = max(map_size_within_limit(size, 2), file.stat().st_size)
        with suppress(lmdb.MemoryError):
            # lib_version pins the file format, which the environment could otherwise choose.
            return lmdb.open(str(file.parent), map_size=size, mode=0o600, lib_version=0, readahead=False)
    raise OSError(errno.ENOMEM, f"{size >> 20} MB of address space are needed; raise ulimit -v")


def _map_full() -> OSError:
    return OSError(errno.ENOSPC, "the store has used up its address space; raise ulimit -v")


def cover_last_page(file: int, extent: int) -> int:
    """LMDB never writes a page that one commit took and freed, so a whole file could look cut short."""
    size = max(extent, os.fstat(file).st_size)
    os.ftruncate(file, size)
    os.fsync(file)
    return size


def encode_generation(generation: int) -> bytes:
    return seal(GENERATION_KEY, GENERATION_ROW.pack(FORMAT_VERSION, generation))


def decode_generation(stored: bytes) -> int:
    row = unseal(GENERATION_KEY, stored)
    if isinstance(row, Damaged) or len(row) != GENERATION_ROW.size:
        raise DamageError("its generation cannot be read")
    return int(GENERATION_ROW.unpack(row)[1])


def decode_end_mark(stored: bytes | None) -> EndMark | None:
    if not stored:
        return None
    if isinstance(row := unseal(END_MARK_KEY, stored), Damaged):
        raise DamageError("its record of the journal cannot be read")
    return EndMark.decode(row)


def rows_in(
    transaction: "lmdb.Transaction[bytes]", start: bytes, stop: bytes | None, skip: Container[bytes]
) -> Iterator[Row]:
    cursor = transaction.cursor()
    previous = b""
    for key in cursor.iternext(values=False) if cursor.set_range(start) else ():
        if key <= previous:
            raise DamageError("its keys are out of order")
        previous = key
        if stop is not None and key >= stop:
            if cursor.next() and cursor.key() <= key:  # a damaged key must not pass for the range's end
                raise DamageError("its keys are out of order")
            return
        if key not in skip and not key.startswith(FORMAT_KEY):
            value = unseal(key, cursor.value())
            if type(value) is Damaged:
                _check_order_around(transaction, key)  # or the row could never be deleted
            yield key, value


def _check_order_around(transaction: "lmdb.Transaction[bytes]", key: bytes) -> None:
    """A damaged key misleads LMDB's search, which then ends beside that key and misses sound rows."""
    cursor = transaction.cursor()
    above = list(islice(cursor.iternext(values=False), 2)) if cursor.set_range(key) else []
    has_below = cursor.prev() if cursor.set_range(key) else cursor.last()
    below = list(islice(cursor.iterprev(values=False), 2)) if has_below else []
    lower, upper = [*below[::-1], key], [key, *above[1:]] if above[:1] == [key] else [key, *above]
    if any(a >= b for a, b in (*pairwise(lower), *pairwise(upper))):
        raise DamageError("its keys are out of order")
