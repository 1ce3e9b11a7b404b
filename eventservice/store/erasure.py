"""When the store's files must be rewritten, so that they no longer hold the bytes of deleted rows.

LMDB leaves those in free pages and in the gaps of live ones, and the journal until it overwrites them. A
compaction leaves neither. The deadline is kept in the status file, so that a restart does not put it off.
"""

import math
import threading
import time
from collections.abc import Mapping

from eventservice.core.schema import PROBE_KEY
from eventservice.store.status import Status

MAX_WAIT_SECONDS = 45 * 60  # leaves the rest of the hour for the copying


class Erasure:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._lock = threading.Lock()
        self._deadline_after_copy = math.inf  # for what is deleted while a compaction runs

    @property
    def is_owed(self) -> bool:
        with self._lock:
            return self._status.erase_by != math.inf

    @property
    def is_due(self) -> bool:
        with self._lock:
            wait = self._status.erase_by - time.time()
        return wait <= 0 or MAX_WAIT_SECONDS < wait < math.inf  # the second if the clock was set back

    def note_deletions(self, rows: Mapping[bytes, bytes | None]) -> None:
        """Call this before they are committed to LMDB. Health checks alone must not cause compactions."""
        if any(value is None and key != PROBE_KEY for key, value in rows.items()):
            was_owed = self.is_owed
            self.within(MAX_WAIT_SECONDS)
            if not was_owed:
                self._status.sync()

    def within(self, seconds: float) -> None:
        deadline = time.time() + seconds
        with self._lock:
            self._deadline_after_copy = min(self._deadline_after_copy, deadline)
            self._status.set_erase_by(min(self._status.erase_by, deadline))

    def copy_begins(self) -> None:
        with self._lock:
            self._deadline_after_copy = math.inf

    def copy_installed(self) -> None:
        with self._lock:
            self._status.set_erase_by(self._deadline_after_copy)
