"""Where log lines go, and how repeats are held back."""

import faulthandler
import logging
import logging.handlers
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path

from eventservice import log
from eventservice.ownership import open_private

FILE_BYTES, OLD_FILES = 10 << 20, 5
BURST, WINDOW_SECONDS = 10, 60
MAX_TOPICS = 10_000


class PrivateFile(logging.handlers.RotatingFileHandler):
    """Mode 0600 whatever the umask, after each rotation too."""

    def __init__(self, path: Path, size: int = FILE_BYTES, *, takes_traces: bool = False) -> None:
        self._takes_traces = takes_traces
        super().__init__(path, maxBytes=size, backupCount=OLD_FILES)

    def _open(self) -> TextIOWrapper:
        descriptor = open_private(self.baseFilename, os.O_WRONLY | os.O_APPEND)
        os.fchmod(descriptor, 0o600)
        file = open(descriptor, "a", encoding="utf-8")  # noqa: SIM115  (the handler closes it)
        if self._takes_traces:
            faulthandler.enable(file, all_threads=False)
        return file


@dataclass(slots=True)
class _Window:
    ends_at: float
    level: int
    lines: int = 0


class Repeats(logging.Handler):
    """Passes on the first BURST lines of a topic in each window, then says how many it left out."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self.output: logging.Handler = logging.NullHandler()
        self._now = now
        self._windows: OrderedDict[tuple[str, str], _Window] = OrderedDict()  # oldest first
        self._totals: Counter[str] = Counter()

    def totals(self) -> Counter[str]:
        """Lines by action since the start, those left out too."""
        return Counter(dict(self._totals))  # dict() copies in one step, while other threads count

    def emit(self, record: logging.LogRecord) -> None:
        topic = (
            record.getMessage().partition(" ")[0].removeprefix("action="),
            getattr(record, "subject", ""),
        )
        self._totals[topic[0]] += 1
        if topic[0] in log.NEVER_LEFT_OUT:
            self.output.handle(record)
            return
        self.close_windows()
        if topic not in self._windows:
            if len(self._windows) >= MAX_TOPICS:
                self._close_oldest()
            self._windows[topic] = _Window(self._now() + WINDOW_SECONDS, record.levelno)
        window = self._windows[topic]
        window.lines += 1
        if window.lines <= BURST:
            self.output.handle(record)

    def close_windows(self, *, early: bool = False) -> None:
        self.acquire()
        try:
            while self._windows and (early or next(iter(self._windows.values())).ends_at <= self._now()):
                self._close_oldest()
        finally:
            self.release()

    def _close_oldest(self) -> None:
        (action, subject), window = self._windows.popitem(last=False)
        if window.lines > BURST:
            text = f"action=repeats_left_out of={action}{subject} count={window.lines - BURST}"
            self.output.handle(logging.LogRecord(log.logger.name, window.level, "", 0, text, None, None))


repeats = Repeats()


def start_logging(path: Path | None) -> None:
    """To a rotated file, or without one to standard error. A fatal signal leaves its trace there too."""
    faulthandler.enable(all_threads=False)  # of many threads it would show only the newest hundred
    repeats.output = PrivateFile(path, takes_traces=True) if path else logging.StreamHandler()
    repeats.output.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", log.TIME_FORMAT))
    log.logger.addHandler(repeats)
    log.logger.setLevel(logging.INFO)

    def report_when_quiet() -> None:
        while True:
            time.sleep(WINDOW_SECONDS / 10)
            repeats.close_windows()

    threading.Thread(target=report_when_quiet, name="log", daemon=True).start()
