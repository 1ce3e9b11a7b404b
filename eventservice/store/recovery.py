"""Opening a store's folder: creating or migrating the store, checking it, and replaying its journal."""

import errno
import math
import shlex
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import lmdb
import lmdb.verify

from eventservice import log
from eventservice.core.schema import RECORDS, UNMIGRATED_KEY
from eventservice.errors import CommandError
from eventservice.store import datafile, journal, pages, rewriting
from eventservice.store.datafile import NO_ROOM, DamageError, DataFile
from eventservice.store.format import FORMAT_KEY, FORMAT_VERSION, check_format
from eventservice.store.status import Status

# kill -9 can also end a process inside LMDB, and must not cost a large store a slow start. So a store with
# more rows than this has all its pages checked only at the second such death since it was last closed.
MAX_QUICKLY_CHECKED_ROWS = 100_000


def damage_message(folder: Path, cause: object) -> str:
    salvage = shlex.join(["esbackup", "--salvage", str(folder.parent), "DIR"])
    return f"the store in {folder.parent} is damaged: {cause}; restore a backup, or run: {salvage}"


def has_older_format(folder: Path) -> bool:
    """Whether opening the store would migrate it. This changes no file, and LMDB cannot crash it."""
    with suppress(OSError), (folder / datafile.FILE_NAME).open("rb") as file:
        for meta in pages.read_metas(file.fileno())[:1]:
            version, mark = (
                pages.Tree(file.fileno(), meta).value_of(k) for k in (FORMAT_KEY, UNMIGRATED_KEY)
            )
            return bool(mark) or (version.isdigit() and int(version) < FORMAT_VERSION)
    return False


def recover(folder: Path, status: Status) -> tuple[DataFile, journal.Replay, journal.EndMark]:
    """The LMDB file, the rows that it lacks, and the journal's mark. A refused store is left as it is."""
    file = folder / datafile.FILE_NAME
    if file.exists() and file.stat().st_size:
        _check_pages(file, status)
    elif file.exists() or (folder / datafile.LOCK_FILE_NAME).exists() or any(status.position):
        raise CommandError(
            f"the store {file} is damaged: it is empty or missing; "
            f"restore a backup, or remove {folder} to start afresh"
        )
    else:
        _rewrite(folder, None)
        status.set_erase_by(math.inf)

    data = DataFile(file, status)
    with ExitStack() as on_failure:
        on_failure.callback(data.close)
        version, generation = data.read_format()
        if data.env.stat()["entries"] and (version is None or not version.isdigit() or not int(version)):
            raise DamageError("its format version cannot be read, or it is not an event store")
        if check_format(version or b"1") == 1 and generation is None:
            _rewrite(folder, data)
            on_failure.close()
            return recover(folder, status)
        if generation is None:
            raise DamageError("its generation is missing")
        if status.meta[0] == generation and _was_altered(data.meta_record(), status.meta[1]):
            raise DamageError("its meta page has changed")
        data.generation = generation
        mark = data.read_end_mark()
        replay = _replay(folder, generation, mark, status)
        on_failure.pop_all()
    (folder / rewriting.FILE_NAME).unlink(missing_ok=True)
    data.claim_reserve()
    return data, replay, mark or journal.UNUSED


def _was_altered(record: bytes, copy: bytes) -> bool:
    """LMDB's own tools, such as mdb_copy, write a record with another transaction number."""
    return record != copy and record[-8:] == copy[-8:]


def check_all_pages(file: Path) -> list[str]:
    try:
        return list(lmdb.verify.verify(str(file)))  # type: ignore[no-untyped-call]
    except lmdb.verify.VerifyError as error:
        return [str(error)]


def _check_pages(file: Path, status: Status) -> None:
    """Check what every start reads, and everything if LMDB may have crashed the last process."""
    if status.damage:
        raise DamageError(status.damage)
    with file.open("rb") as opened:
        metas = pages.read_metas(opened.fileno())
        if len(metas) < 2:
            raise DamageError("a meta page cannot be read")
        meta, tree = metas[0], pages.Tree(opened.fileno(), metas[0])
        if tree.file_pages <= meta.last_page:  # reading beyond the end of the file would be a SIGBUS
            raise DamageError("it has been cut short")
        for _ in tree.leaves(min(FORMAT_KEY, RECORDS)):
            pass
    if tree.problems:
        raise DamageError(tree.problems[0])
    deaths = status.count_deaths()
    if deaths > 1 or (deaths and meta.entries <= MAX_QUICKLY_CHECKED_ROWS):
        log.warning("checking_store", reason="the last process died as it used the store")
        if problems := check_all_pages(file):
            status.set_damage(f"the last process died as it read the store ({problems[0]})")
            raise DamageError(status.damage)
        status.forget_deaths()
    status.clear_roles()


def _rewrite(folder: Path, format1: DataFile | None) -> None:
    try:
        with closing(rewriting.NewFile(folder)) as new:
            rewriting.write_first_generation(new, folder, format1)
            new.install()
    except (OSError, lmdb.Error) as error:
        code = error.errno if isinstance(error, OSError) else error.code
        if format1 and code in (*NO_ROOM, errno.EIO):  # LMDB reports a short write as EIO
            raise CommandError(
                f"cannot migrate the store in {folder.parent} to format {FORMAT_VERSION} ({error}); "
                f"it is unchanged, and needs {(format1.used >> 20) + 1} MB of free disk space"
            ) from error
        raise


def _replay(folder: Path, generation: int, mark: journal.EndMark | None, status: Status) -> journal.Replay:
    try:
        content = (folder / journal.FILE_NAME).read_bytes()
    except FileNotFoundError:
        raise DamageError("its journal is missing") from None
    known_generation, synced = status.position
    # Another store's generations lie far away.
    if any(
        0 < later - generation < 1 << 40 for later in (known_generation, journal.first_generation(content))
    ):
        raise DamageError("it has gone back to an earlier commit")
    if mark and (fault := mark.fault_in(content)):
        raise DamageError(fault)
    replay = journal.replay(content, generation, synced if known_generation == generation else 0)
    if replay.lost:
        raise DamageError(f"{replay.lost} rows of its journal cannot be read")
    if replay.torn:
        log.warning("journal_tail_dropped", reason="its last commit is incomplete")
    if known_generation != generation and mark != journal.UNUSED:
        log.warning("journal_unchecked", reason="the status file is missing or old, as after a power cut")
    return replay
