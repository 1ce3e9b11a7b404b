"""What a process uses, as Linux reports it."""

import time
from pathlib import Path


def heap_mb(pid: int) -> float:
    return _status(pid, "RssAnon") * 1024 / 1e6


def threads(pid: int) -> int:
    return _status(pid, "Threads")


def cpu_seconds(pid: int) -> float:
    clock = ~pid << 3 | 2  # as clock_getcpuclockid(3), which Python lacks; /proc counts only in 10 ms
    return time.clock_gettime(clock)


def written_bytes(pid: int) -> int:
    """To files and pipes."""
    return _status(pid, "wchar", "io")


def cpu_percent(pid: int, seconds: float) -> float:
    """The share of one core that the process uses over the next `seconds`."""
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (cpu_seconds(pid) - before) / seconds


def _status(pid: int, field: str, file: str = "status") -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return int(fields[field].split()[0])
