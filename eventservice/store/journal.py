"""The journal: the commits that LMDB does not have yet, each appended with one write and one sync.

Every row is one frame:

    header    generation, row number, the commit's first and end row numbers, kind, key size, value size
    key       and a checksum of the header and the key
    value     and a checksum of the key and the value

Each LMDB commit starts a new generation, whose frames overwrite the file from its start: a sync of blocks
that the file already has is the cheapest there is. Frames of other generations are ignored. Generations start
at a random number, so an event's payload cannot imitate a frame.

A commit is appended only after the one before it was synced. So only the last commit can be torn by a power
cut, and anything wrong before it is damage.

A journal that has lost all its frames would look like one that never had any. So the file ends with a random
*end mark*, which each LMDB commit records, and frames go only before a mark that has been recorded.
"""

import errno
import os
import secrets
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from eventservice.core.schema import u32
from eventservice.errors import Damaged
from eventservice.store.format import CHECKSUM_SIZE, checksum

FILE_NAME = "journal"
# These bound the heap, the time to replay the journal, and the pause while LMDB catches up.
MAX_ROWS = 4096
MAX_BYTES = 8 << 20
GROWTH_STEP = 256 << 10
MARK_SIZE = 16

_HEADER = struct.Struct(">QIIIBHI")
_FRAME_OVERHEAD = _HEADER.size + 2 * CHECKSUM_SIZE
_PUT, _DELETE, _PUT_DAMAGED = range(3)


class SyncError(OSError):
    """The commit may or may not be on the disk."""


class EndMark(NamedTuple):
    offset: int  # and so the room for frames
    content: bytes

    def encode(self) -> bytes:
        return self.offset.to_bytes(8) + self.content

    @classmethod
    def decode(cls, row: bytes) -> "EndMark":
        return cls(int.from_bytes(row[:8]), row[8:])

    def fault_in(self, journal: bytes) -> str:
        """What is wrong with a journal that should have this mark, if anything."""
        end = self.offset + len(self.content)
        if len(journal) < end:
            return f"its journal has been cut short, from {end} bytes to {len(journal)}"
        if journal[self.offset : end] != self.content:
            return "its journal has been overwritten, or is another store's"
        return ""


UNUSED = EndMark(0, b"")  # LMDB has every commit, and the journal may take none


class Journal:
    def __init__(self, file: Path, mark: EndMark) -> None:
        self.mark = mark  # it is on the disk, for the next LMDB commit to record
        self._room = 0  # before the mark that LMDB has
        self._file = os.open(file, os.O_RDWR)
        self._file_size = os.fstat(self._file).st_size
        self._offset = 0
        self.rows = 0
        # None until `restart`, and after a failure: what the file then holds past the offset is unknown.
        self.generation: int | None = None

    def restart(self, generation: int) -> None:
        """After an LMDB commit that has recorded `mark`."""
        self.generation, self.rows, self._offset, self._room = generation, 0, 0, self.mark.offset

    def make_room(self, rows: int, size: int) -> bool:
        """Whether a commit of this many rows, with `size` bytes of keys and values, can be appended."""
        end = self._offset + size + rows * _FRAME_OVERHEAD
        if self.rows + rows > MAX_ROWS or end > MAX_BYTES:
            return False
        if end > self.mark.offset:
            self._grow(min(2 * end, MAX_BYTES))  # in few steps, since each costs an LMDB commit
        return self.generation is not None and end <= self._room

    def _grow(self, room: int) -> None:
        """If the disk allows. The space is written, not just allocated, so later syncs change no metadata."""
        size = max(room, self._file_size) + MARK_SIZE
        size += -size % GROWTH_STEP
        mark = EndMark(size - MARK_SIZE, secrets.token_bytes(MARK_SIZE))
        added = bytes(mark.offset - self._file_size) + mark.content
        with suppress(OSError):
            if os.pwrite(self._file, added, self._file_size) == len(added):
                os.fdatasync(self._file)
                self._file_size, self.mark = size, mark
            else:
                os.ftruncate(self._file, self._file_size)

    def append(self, rows: Mapping[bytes, bytes | None]) -> None:
        """Durable on return. After an OSError other than SyncError, nothing was written."""
        generation, first, end = self.generation, self.rows, self.rows + len(rows)
        parts: list[bytes] = []
        for number, (key, value) in enumerate(rows.items(), first):
            kind = _DELETE if value is None else _PUT_DAMAGED if type(value) is Damaged else _PUT
            value = value or b""
            head = _HEADER.pack(generation, number, first, end, kind, len(key), len(value)) + key
            parts += head, u32(crc32(head)), value, u32(crc32(value, crc32(key)))  # `checksum`, inline
        frames = b"".join(parts)

        self.generation = None
        written = os.pwrite(self._file, frames, self._offset)
        try:
            if written < len(frames):
                raise OSError(errno.EIO, "only part of a write was stored")
            os.fdatasync(self._file)
        except OSError as error:
            with suppress(OSError):  # or a restart would find the commit in the page cache
                os.pwrite(self._file, bytes(written), self._offset)
            raise SyncError(*error.args) from error
        self.generation, self.rows, self._offset = generation, end, self._offset + written

    def empty(self) -> None:
        """Call this only when LMDB has recorded the mark UNUSED."""
        os.ftruncate(self._file, 0)
        self._file_size = 0
        os.fdatasync(self._file)

    def close(self) -> None:
        os.close(self._file)


class Replay(NamedTuple):
    rows: dict[bytes, bytes | None]  # None deletes
    lost: int  # rows that were committed and cannot be found
    torn: bool  # the last commit was incomplete, and is left out
    unconfirmed: bool  # the last commit is complete, but may never have been synced


class _Frame(NamedTuple):
    first: int
    end: int
    key: bytes
    value: bytes | None
    intact: bool


def replay(content: bytes, generation: int, synced: int) -> Replay:
    """Read a journal file, of which at least `synced` rows are known to have been committed."""
    frames = dict(_frames(content, generation))
    synced = max([synced, *(frame.first for frame in frames.values())])
    end = max([synced, *(frame.end for frame in frames.values())])
    torn = not all(number in frames and frames[number].intact for number in range(synced, end))
    committed = synced if torn else end
    found = [frames[number] for number in range(committed) if number in frames]
    return Replay(
        {frame.key: frame.value for frame in found}, committed - len(found), torn, committed > synced
    )


def first_generation(content: bytes) -> int:
    """The generation of the frame at the start of a journal file, or 0 if there is none."""
    generation = int.from_bytes(content[:8])
    return generation if generation and next(_frames(content, generation), None) else 0


def _frames(content: bytes, generation: int) -> Iterator[tuple[int, _Frame]]:
    """Every frame with a sound header, wherever it lies, with its row number."""
    marker, offset = generation.to_bytes(8), 0
    while 0 <= (offset := content.find(marker, offset)) <= len(content) - _FRAME_OVERHEAD:
        header = content[offset : offset + _HEADER.size]
        _, number, first, end, kind, key_size, value_size = _HEADER.unpack(header)
        key_end = offset + _HEADER.size + key_size
        key, value_start = content[offset + _HEADER.size : key_end], key_end + CHECKSUM_SIZE
        if checksum(header, key) != content[key_end:value_start]:
            offset += 1
            continue
        value_end = value_start + value_size
        value, offset = content[value_start:value_end], value_end + CHECKSUM_SIZE
        intact = checksum(key, value) == content[value_end:offset]
        if not intact or kind == _PUT_DAMAGED:
            value = Damaged(value)
        yield number, _Frame(first, end, key, None if kind == _DELETE else value, intact)
