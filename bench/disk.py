"""A disk whose syncs are counted, and can be made slow. disk.c runs in the server's process."""

import mmap

from bench.stage import Stage, build

_SYNCS, _DELAY_US = range(2)


class Disk:
    """Applies to the processes that are started with `variables`. A write that syncs counts as a sync."""

    def __init__(self, stage: Stage) -> None:
        path = stage.folder() / "disk"
        path.write_bytes(bytes(16))
        with path.open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        # LD_PRELOAD cannot hold a blank, so it names only the file.
        library = build("disk.so")
        self.variables = {
            "LD_PRELOAD": library.name,
            "LD_LIBRARY_PATH": str(library.parent),
            "BENCH_DISK": str(path),
        }

    @property
    def syncs(self) -> int:
        return self._shared[_SYNCS]

    def slow_down(self, seconds: float) -> None:
        """Each sync takes this much longer from now on."""
        self._shared[_DELAY_US] = round(seconds * 1e6)
