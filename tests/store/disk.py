"""A disk that records a process's writes and syncs, and fails on request. disk.c runs in that process."""

import atexit
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tests.harness import require

RECORD = struct.Struct("=c15sqq")
WRITE, SYNCED_WRITE, SYNC, RESIZE, CREATE, RENAME = b"w", b"D", b"s", b"t", b"c", b"r"


class Call(NamedTuple):
    kind: bytes
    name: str  # "" is the folder
    number: int  # a write's offset, or the new size
    data: bytes


@cache
def library():
    require("gcc")
    folder = tempfile.mkdtemp(prefix="es-disk-")
    atexit.register(shutil.rmtree, folder)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder}/disk.so", source, "-ldl"], check=True)
    return f"{folder}/disk.so"


class Disk:
    """Watches `folder` in processes that are started with `env`."""

    def __init__(self, folder, scratch):
        self._trace, self._fault = scratch / "disk.trace", scratch / "disk.fault"
        self._trace.touch()
        self.env = {
            "LD_PRELOAD": library(),
            "DISK_FOLDER": str(folder),
            "DISK_TRACE": str(self._trace),
            "DISK_FAULT": str(self._fault),
        }

    @classmethod
    def under(cls, service):
        """From the service's next start on."""
        disk = cls(service.home.store, service.home.path.parent)
        service.env |= disk.env
        return disk

    def calls(self):
        content, offset, calls = self._trace.read_bytes(), 0, []
        while offset + RECORD.size <= len(content):
            kind, name, number, size = RECORD.unpack_from(content, offset)
            offset += RECORD.size + size
            calls.append(Call(kind, name.rstrip(b"\0").decode(), number, content[offset - size : offset]))
        return calls

    def syncs(self, name=None):
        synced = [call.name for call in self.calls() if call.kind in (SYNC, SYNCED_WRITE)]
        return synced.count(name) if name else len(synced)

    @contextmanager
    def failing(self, what):
        """ "writes", "syncs" or "both" fail with EIO; syncs can also be "hanging"."""
        self._fault.write_text(what)
        try:
            yield
        finally:
            self._fault.unlink()
