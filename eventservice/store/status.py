"""The status file: what the last process knew about the store, for the next one to check the store against.

It is written through a memory map and seldom synced, so it costs a commit next to nothing. After kill -9 it
is exact. After a power cut it may be out of date, but it never claims more than is on the disk. An entry that
fails its checksum counts as absent.
"""

import mmap
import os
import struct
from pathlib import Path

from eventservice.errors import Damaged
from eventservice.ownership import open_private
from eventservice.store.format import CHECKSUM_SIZE, checksum, unseal

FILE_NAME = "status"
SIZE = 512

# Offsets. Each of the first three bytes is 1 while a thread is inside LMDB in that role.
READER, WRITER, COPIER = range(3)
_DEATHS, _POSITION, _META, _DAMAGE, _ERASE_BY = 3, 8, 32, 192, 448
_MAX_DAMAGE_TEXT = 250

_POSITION_FIELDS = struct.Struct(">QI")
_TIME = struct.Struct(">d")


class Status:
    def __init__(self, content: mmap.mmap | bytearray) -> None:
        self.content = content

    @classmethod
    def open(cls, file: Path) -> "Status":
        with open(open_private(file, os.O_RDWR), "r+b") as opened:
            os.posix_fallocate(opened.fileno(), 0, SIZE)
            return cls(mmap.mmap(opened.fileno(), SIZE))

    @property
    def position(self) -> tuple[int, int]:
        """LMDB's generation, and how many rows of the journal had been synced in it. Zeros if unknown."""
        entry = self._get(_POSITION)
        return _POSITION_FIELDS.unpack(entry) if entry else (0, 0)

    def set_position(self, generation: int, rows: int) -> None:
        self._put(_POSITION, _POSITION_FIELDS.pack(generation, rows))

    @property
    def meta(self) -> tuple[int, bytes]:
        """A generation, and a copy of LMDB's meta record for it. The original has no checksum."""
        entry = self._get(_META)
        return int.from_bytes(entry[:8]), entry[8:]

    def set_meta(self, generation: int, record: bytes) -> None:
        self._put(_META, generation.to_bytes(8) + record)

    @property
    def damage(self) -> str:
        """What was found, if the store must not be opened again."""
        return self._get(_DAMAGE).decode(errors="replace")

    def set_damage(self, text: str) -> None:
        self._put(_DAMAGE, text.encode()[:_MAX_DAMAGE_TEXT])

    @property
    def erase_by(self) -> float:
        """When deleted rows are due to leave the files: infinity if there are none, 0 if unknown."""
        entry = self._get(_ERASE_BY)
        return float(_TIME.unpack(entry)[0]) if entry else 0

    def set_erase_by(self, wall: float) -> None:
        self._put(_ERASE_BY, _TIME.pack(wall))

    def sync(self) -> None:
        assert isinstance(self.content, mmap.mmap)
        self.content.flush()

    def count_deaths(self) -> int:
        """0 unless the last process died inside LMDB; then how many have, since `forget_deaths`."""
        if not any(self.content[:_DEATHS]):
            return 0
        self.content[_DEATHS] = min(self.content[_DEATHS] + 1, 255)
        return self.content[_DEATHS]

    def clear_roles(self) -> None:
        self.content[:_DEATHS] = bytes(_DEATHS)

    def forget_deaths(self) -> None:
        self.content[_DEATHS] = 0

    def _get(self, offset: int) -> bytes:
        end = offset + 1 + self.content[offset] + CHECKSUM_SIZE
        entry = unseal(b"status", bytes(self.content[offset + 1 : end]))
        return b"" if isinstance(entry, Damaged) else entry

    def _put(self, offset: int, entry: bytes) -> None:
        stored = b"%c%b%b" % (len(entry), entry, checksum(b"status", entry))
        self.content[offset : offset + len(stored)] = stored
