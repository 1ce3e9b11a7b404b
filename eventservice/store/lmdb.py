"""The default store: LMDB, with a journal in front of it.

A commit is appended to the journal and kept in memory, where reads look first. When the journal is full, and
every few seconds, LMDB catches up with all of them in one transaction. Rows that came and went in between
never reach it.

Two kinds of commit go straight to LMDB. One is a large one, for which writing twice would cost more than a
second sync. The other is any commit while the disk is nearly full: the journal takes only what LMDB is sure
to have room for.

Compaction replaces the LMDB file and empties the journal. That gives space back, and erases deleted rows.
"""

import errno
import heapq
import shutil
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import lmdb

from eventservice import log
from eventservice.core.schema import UNMIGRATED_KEY
from eventservice.errors import Cause, CommandError, Refused
from eventservice.ownership import make_folder
from eventservice.store import journal, status
from eventservice.store.datafile import NO_ROOM, DamageError, DataFile, Row, rows_in
from eventservice.store.erasure import Erasure
from eventservice.store.format import FORMAT_VALUE
from eventservice.store.pages import MAX_KEY_SIZE
from eventservice.store.recovery import check_all_pages, damage_message, recover
from eventservice.store.rewriting import NewFile

MAX_JOURNALED_BYTES = 256 << 10  # of one commit
MAINTENANCE_SECONDS = 5.0
FAILED_SYNC_SECONDS = 10.0  # how long a commit whose sync failed waits for the disk to come back
MIN_WASTE = 32 << 20  # the file is compacted when its free pages exceed this plus half of its contents
MAX_ERASED_AT_CLOSE = 64 << 20  # bytes; compacting a larger store would hold a stop up
MAX_ROWS_COPIED_UNDER_LOCK = 5000
MAX_COPY_ROUNDS = 10
COMPACTION_RETRY_SECONDS = 30
REST_PER_COMPACTION_SECOND = 4  # so that a stream of removals does not keep the disk busy with copying
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_FAILURES = (OSError, DamageError, lmdb.Error)


class LmdbStore:
    def __init__(self, folder: Path, on_lost: Callable[[], None]) -> None:
        self._folder = folder
        self._on_lost = on_lost
        self._usable = True
        self._writing = threading.Lock()  # taken before `_reading`
        self._compacting = threading.Lock()  # taken before both
        self._reading = threading.RLock()  # held throughout a read, so that it sees whole commits
        self._snapshots: set[lmdb.Transaction[bytes]] = set()
        self._closing = threading.Event()
        self._no_compaction_until = 0.0
        # The last commit, if it went straight to LMDB. Consumers read it next, and so skip its checksums.
        self._cached: Mapping[bytes, bytes | None] = {}
        try:
            make_folder(folder)
            self._status = status.Status.open(folder / status.FILE_NAME)
            self._erasure = Erasure(self._status)
            self._data, replay, mark = recover(folder, self._status)
            self._journal = journal.Journal(folder / journal.FILE_NAME, mark)
            self._pending = replay.rows  # the journal's rows; None is a deleted one
            self._pending_keys: list[bytes] = []  # see `_sorted_keys`
            self._pending_bytes = sum(len(key) + len(value or b"") for key, value in self._pending.items())
            if self._data.read_format()[0] != FORMAT_VALUE:  # older releases refuse it from this commit on
                self._catch_up({UNMIGRATED_KEY: b""})
            elif replay.unconfirmed:  # nobody may act on a commit that a power cut could still undo
                self._catch_up()
        except (DamageError, lmdb.InvalidError, lmdb.VersionMismatchError, lmdb.CorruptedError) as error:
            raise CommandError(damage_message(folder, error)) from error
        except (OSError, lmdb.Error) as error:
            raise CommandError(f"cannot open the store in {folder.parent}: {_reason(error)}") from error
        self._maintainer = threading.Thread(target=self._maintain, name="store", daemon=True)
        self._maintainer.start()

    # ---- Reading ----

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._reading:
            self._check_usable()
            pending, cached = self._pending, self._cached
            others = [key for key in keys if key not in pending and key not in cached]
            try:
                stored = iter(self._data.get_many(others) if others else ())
            except _FAILURES as error:
                raise self._lose(Cause.STORE_UNAVAILABLE, error) from error
            return [
                pending[key] if key in pending else cached[key] if key in cached else next(stored)
                for key in keys
            ]

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Row]:
        with self._reading:
            self._check_usable()
            try:
                stored = self._data.scan(start, stop, limit, skip=self._pending)
            except _FAILURES as error:
                raise self._lose(Cause.STORE_UNAVAILABLE, error) from error
            keys = self._sorted_keys()
            end = stored[-1][0] if stored and len(stored) == limit else stop
            recent = list(islice(self._live(keys[bisect_left(keys, start) : bisect_left(keys, end)]), limit))
        return sorted(stored + recent)[:limit] if recent else stored

    def _sorted_keys(self) -> list[bytes]:
        """Of the journal's rows. They are sorted only when a scan needs them, which a stream seldom does."""
        keys = self._pending_keys
        added = list(islice(reversed(self._pending), len(self._pending) - len(keys)))
        if len(added) * 20 > len(keys):
            keys += added
            keys.sort()
        else:
            for key in added:
                insort(keys, key)
        return keys

    def _live(self, keys: list[bytes]) -> Iterator[Row]:
        return ((key, value) for key in keys if (value := self._pending[key]) is not None)

    def snapshot(self) -> Iterator[Row]:
        with self._writing, self._reading:
            self._check_usable()
            transaction = self._data.env.begin()
            self._snapshots.add(transaction)
            stored = rows_in(transaction, b"\0", None, skip=set(self._pending))
            rows = heapq.merge(stored, list(self._live(self._sorted_keys())))
        try:
            while page := self._next_page(transaction, rows):
                yield from page
        except (DamageError, lmdb.Error) as error:
            raise CommandError(damage_message(self._folder, error)) from error
        finally:
            with self._reading:
                self._snapshots.discard(transaction)
                transaction.abort()

    def _next_page(self, transaction: "lmdb.Transaction[bytes]", rows: Iterator[Row]) -> list[Row]:
        """A few rows at a time, because commits wait for the lock."""
        page, size = [], 0
        with self._reading:
            if transaction not in self._snapshots:
                raise CommandError("the store was closed, or its disk filled up, during the copy; try again")
            with self._data.in_lmdb(status.READER):
                while size < 1 << 16 and (row := next(rows, None)):
                    page.append(row)
                    size += len(row[1]) + 256
        return page

    def _end_snapshots(self) -> None:
        with self._reading:
            while self._snapshots:
                self._snapshots.pop().abort()

    def check_files(self) -> list[str]:
        with self._writing:
            return check_all_pages(self._data.path)

    def clock(self) -> dict[str, float]:
        with suppress(OSError):
            return {f"boot {BOOT_ID.read_text().strip()}": time.clock_gettime(time.CLOCK_BOOTTIME)}
        return {}

    def disk_bytes(self) -> int:
        return sum(file.stat().st_size for file in (self._data.path, self._folder / journal.FILE_NAME))

    # ---- Writing ----

    def set_aside(self, size: int) -> None:
        with self._reading:  # a compaction replaces the file under this lock
            self._data.set_aside = 2 * size  # pages are not full

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        size = len(b"".join(rows))
        if b"" in rows or (size > MAX_KEY_SIZE and max(map(len, rows)) > MAX_KEY_SIZE):
            raise ValueError("LMDB cannot store such a key")  # found now, or it could never catch up
        size += sum(map(len, filter(None, rows.values())))
        with self._writing:
            self._check_usable()
            if not rows:
                return
            try:
                if not self._data.make_room(len(self._pending) + len(rows), self._pending_bytes + size):
                    if self._pending:
                        self._catch_up()
                    self._commit(rows, grows)
                elif size <= MAX_JOURNALED_BYTES and self._journal.make_room(len(rows), size):
                    self._journal.append(rows)
                    self._status.set_position(self._data.generation, self._journal.rows)
                    self._pending_bytes += size
                    with self._reading:
                        self._pending.update(rows)
                else:
                    self._catch_up(rows)
                    self._cached = dict(rows) if size <= journal.MAX_BYTES else {}
            except journal.SyncError as error:
                raise self._cancel_last_commit(error) from error
            except OSError as error:
                raise self._refusal(error) from error
            except (DamageError, lmdb.Error) as error:
                raise self._lose(Cause.OUTCOME_UNKNOWN, error) from error

    def _catch_up(self, more: Mapping[bytes, bytes | None] = {}) -> None:
        """Commit the journal's rows to LMDB, and `more` rows with them."""
        data, committed = self._data, False
        with self._reading:  # a read must not see `more` together with the older values that memory still has
            data.pinned = data.env.begin() if more and self._pending else None
            keys = self._sorted_keys()
        try:
            self._commit({key: self._pending[key] for key in keys} | dict(more), grows=None)
            committed = True
        finally:
            with self._reading:
                if data.pinned:
                    data.pinned.abort()
                    data.pinned = None
                if committed:
                    self._pending, self._pending_keys, self._pending_bytes = {}, [], 0

    def _commit(self, rows: Mapping[bytes, bytes | None], grows: bool | None) -> None:
        with self._reading:
            self._cached = {}
        self._erasure.note_deletions(rows)
        try:
            self._data.commit(rows, self._journal.mark, grows=grows)
        except OSError as error:
            if grows or error.errno not in NO_ROOM or not self._snapshots:
                raise
            self._end_snapshots()  # they keep freed pages from being used, and draining comes first
            self._data.commit(rows, self._journal.mark, grows=grows)
        self._journal.restart(self._data.generation)

    def _empty_journal(self) -> None:
        self._journal.mark = journal.UNUSED
        self._catch_up()
        self._journal.empty()

    def _cancel_last_commit(self, cause: OSError) -> Refused:
        """A second sync could succeed with nothing written. Only a new generation settles the outcome."""
        refusal = self._refusal(cause)
        deadline = time.monotonic() + FAILED_SYNC_SECONDS
        while True:
            try:
                self._catch_up()
                return refusal
            except _FAILURES as error:
                if not isinstance(error, OSError) or time.monotonic() > deadline:
                    return self._lose(Cause.OUTCOME_UNKNOWN, error)
            time.sleep(0.1)

    # ---- Failures ----

    def _check_usable(self) -> None:
        if not self._usable:
            raise Refused(Cause.STORE_UNAVAILABLE)

    def _refusal(self, error: OSError) -> Refused:
        if error.errno in NO_ROOM:
            log.error("disk_full", file=self._data.path, error=_reason(error), cure=Cause.DISK_FULL.cure)
            return Refused(Cause.DISK_FULL)
        log.error("write_failed", file=self._data.path, error=_reason(error))
        return Refused(Cause.WRITE_FAILED, f"{Cause.WRITE_FAILED.meaning} ({_reason(error)})")

    def _lose(self, cause: Cause, error: Exception) -> Refused:
        if isinstance(error, DamageError):
            self._status.set_damage(str(error))  # so that the next start does not run into it again
            log.error("store_damaged", error=damage_message(self._folder, error))
        else:
            log.error("store_lost", file=self._data.path, error=_reason(error))
        self._usable = False
        self._on_lost()
        return Refused(cause)

    # ---- Maintenance ----

    def erase_deleted_soon(self) -> None:
        self._erasure.within(0)

    def erase_if_due(self) -> None:
        """For a process that will not stay for the next round of maintenance."""
        if self._erasure.is_due and self._journal.generation is not None:  # else nothing was written
            self.compact()

    def _maintain(self) -> None:
        used_before = self._data.used
        while not self._closing.wait(MAINTENANCE_SECONDS) and self._usable:
            try:
                with self._writing:
                    if self._snapshots:  # each LMDB commit would now grow the file
                        continue
                    if self._pending:
                        self._catch_up()
                    else:
                        self._data.trim(self._data.reserve)
                    used, waste = self._data.used, self._data.extent - self._data.used
                # While a backlog drains quickly, most of a copy would be wasted.
                worthwhile = waste > MIN_WASTE + used // 2 and used >= used_before * 0.9
                if (worthwhile or self._erasure.is_due) and time.monotonic() >= self._no_compaction_until:
                    began = time.monotonic()
                    self.compact()
                    rest = REST_PER_COMPACTION_SECOND * (time.monotonic() - began)
                    self._no_compaction_until = max(self._no_compaction_until, time.monotonic() + rest)
                used_before = used
            except OSError as error:
                self._refusal(error)
            except (DamageError, lmdb.Error) as error:
                self._lose(Cause.STORE_UNAVAILABLE, error)

    def compact(self) -> None:
        """Replace the LMDB file with a copy that has no free pages. Commits wait only for the last step."""
        with self._compacting, suppress(Refused):  # `on_lost` has been told
            self._compact(self._data)
            with self._writing:
                if self._usable:  # on a tight disk, only now that the old file's space is free
                    self._data.claim_reserve()

    def _compact(self, old: DataFile) -> None:
        try:
            with self._writing:
                self._prepare_copy()
                old.changed = set()
            # Freeing a large file takes long. While it is open here, that happens outside the locks.
            with old.path.open("rb"), closing(NewFile(self._folder)) as new:
                new.start_as_copy(old)
                for _ in range(MAX_COPY_ROUNDS):
                    if len(old.changed) > MAX_ROWS_COPIED_UNDER_LOCK:
                        with self._writing:
                            keys, old.changed = old.changed, set()
                        new.copy_rows(old, keys)
                with self._writing:
                    self._switch_to(new)
        except _FAILURES as error:  # the old file is still whole
            log.warning("compaction_failed", file=old.path, error=_reason(error))
            self._no_compaction_until = time.monotonic() + COMPACTION_RETRY_SECONDS
        finally:
            old.changed = None

    def _prepare_copy(self) -> None:
        data = self._data
        self._settle_journal()  # or the copy would get rows that the journal has deleted
        self._erasure.copy_begins()
        needed = data.used + data.set_aside
        is_tight = shutil.disk_usage(self._folder).free < needed + data.reserve
        if is_tight and data.extent - data.used > data.reserve:  # its free pages can serve as the reserve
            data.trim(0)
        if shutil.disk_usage(self._folder).free <= needed:
            raise OSError(errno.ENOSPC, f"it needs {(needed >> 20) + 1} MB of free disk space")

    def _settle_journal(self) -> None:
        """Empty it for a compaction. Raises Refused if the store is lost."""
        self._check_usable()
        try:
            self._empty_journal()
        except (DamageError, lmdb.Error) as error:  # the journal's generation may have ended
            raise self._lose(Cause.STORE_UNAVAILABLE, error) from error

    def _switch_to(self, new: NewFile) -> None:
        old = self._data
        self._settle_journal()
        new.copy_rows(old, old.changed or ())
        new.finish(old.generation + 1)
        with self._reading:
            if self._snapshots:
                return
            try:
                new.install()
                old.close()
                self._data = DataFile(old.path, self._status)
                self._data.set_aside = old.set_aside
            except _FAILURES as error:  # it is not known which file a power cut would leave
                self._lose(Cause.STORE_UNAVAILABLE, error)
                return
        self._data.claim_reserve()
        self._data.record_generation(old.generation + 1)
        self._journal.restart(self._data.generation)
        self._erasure.copy_installed()
        log.info("store_compacted", before=old.extent, after=self._data.extent)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._maintainer.join()
        self._end_snapshots()
        written = self._journal.generation is not None
        with suppress(OSError):
            self._erasure.note_deletions(self._pending)
        if written and self._erasure.is_owed and self._data.used <= MAX_ERASED_AT_CLOSE:
            self.compact()
        with self._writing:
            if self._usable and written:
                with suppress(*_FAILURES):  # the journal keeps what LMDB does not get
                    self._empty_journal()
                    self._data.trim(self._data.reserve)
                    self._status.forget_deaths()
            with self._reading:
                self._usable = False
                self._data.close()
                self._journal.close()


def _reason(error: Exception) -> object:
    if not (isinstance(error, OSError) and error.strerror):
        return error
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
