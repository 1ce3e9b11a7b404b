"""Group commit. Whoever needs a write and finds none under way writes all that is pending."""

import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from eventservice import log
from eventservice.core import changes, housekeeping
from eventservice.core.broker import Broker
from eventservice.core.changes import Batch, Change
from eventservice.core.events import Delivery
from eventservice.errors import Cause, Refused

# Callers that push in a loop would settle into two groups that take turns. So a leader gives the others of
# the last round this long each to come back, and one sync then serves them all.
GATHER_SECONDS = 0.0001
SMALLEST_CROWD, LARGEST_CROWD = 3, 20


class Writer:
    """Every method is called with the lock held, and may let it go for a while."""

    def __init__(self, broker: Broker, lock: threading.Lock, on_broken: Callable[[], None]) -> None:
        self._broker = broker
        self._lock = lock
        self._on_broken = on_broken
        self._writing: Sequence[Change] = ()
        self._sleepers: list[tuple[Change, threading.Lock]] = []
        self._crowd = 0  # callers that waited for the last write
        self._gathering: SimpleQueue[None] | None = None  # wakes a leader that waits for them
        self._drainers = 0
        self._broken = False

    def commit(self, change: Change) -> None:
        """Wait for a submitted change, and raise if it failed."""
        if not change.done:
            self.wait(change, gather=True)
        if self._broker.crowded:
            self.flush()
        if change.error:
            raise change.error

    def wait(self, change: Change, *, gather: bool = False) -> None:
        while not change.done:
            if self._writing or self._gathering:
                gate = threading.Lock()
                gate.acquire()
                self._sleepers.append((change, gate))
                if self._gathering and len(self._sleepers) + 1 >= self._crowd:
                    self._gathering.put(None)
                self._lock.release()
                gate.acquire()
                self._lock.acquire()
            else:
                missing = self._crowd >= SMALLEST_CROWD and len(self._sleepers) + 1 < self._crowd
                if gather and missing and not self._drainers:
                    self._gather()
                self._lead(keep_lock=self._drainers > 0)

    def _gather(self) -> None:
        complete = self._gathering = SimpleQueue()
        self._lock.release()
        with suppress(Empty):
            complete.get(timeout=GATHER_SECONDS * self._crowd)
        self._lock.acquire()
        self._gathering = None

    def flush(self) -> None:
        """Wait for all that has been submitted so far."""
        housekeeping.discard_excess(self._broker)
        for change in [*self._writing, *self._broker.pending]:
            self.wait(change)

    def drain(self) -> None:
        """Return with nothing pending or being written, as exclusive functions need."""
        self._drainers += 1  # from here on leaders keep the lock, so this cannot starve
        try:
            while self._writing or self._broker.pending:
                self.flush()
        finally:
            self._drainers -= 1
        if self._broken:
            raise Refused(Cause.STORE_UNAVAILABLE)

    def is_removing(self, delivery: Delivery) -> bool:
        return any(delivery in change.leaving for change in self._writing)

    def _lead(self, *, keep_lock: bool) -> None:
        broker = self._broker
        batch = self._writing = broker.pending
        broker.pending = []
        try:
            if self._broken:
                raise Refused(Cause.STORE_UNAVAILABLE)
            self._write(batch, keep_lock)
        except Exception as error:
            # Memory can no longer be trusted, but the store can: load it anew.
            if not isinstance(error, Refused):
                log.error("internal_error", trace=traceback.format_exc())
            self._broken = True
            for change in batch:
                if not change.done:
                    change.error = error if isinstance(error, Refused) else Refused(Cause.OUTCOME_UNKNOWN)
                    change.done = True
            self._on_broken()
        finally:
            self._writing = ()
            self._crowd = min(len(self._sleepers) + 1, LARGEST_CROWD)
            if self._sleepers:
                self._wake_sleepers()

    def _write(self, submitted: Sequence[Change], keep_lock: bool) -> None:
        batch = Batch(self._broker, submitted)
        if not batch.changes:  # with the lock let go, `drain` would spin with nothing to wait for
            return
        try:
            if not keep_lock:
                self._lock.release()
            try:
                self._broker.store.write(batch.rows, grows=batch.grows)
            finally:
                if not keep_lock:
                    self._lock.acquire()
        except Refused as refusal:
            if refusal.cause not in (Cause.DISK_FULL, Cause.WRITE_FAILED):
                raise
            if len(batch.changes) == 1:
                changes.fail(self._broker, batch.changes[0], refusal)
            else:  # each alone, so that those which free room still get through
                for change in batch.changes:
                    self._write([change], keep_lock)
        else:
            batch.apply()

    def _wake_sleepers(self) -> None:
        """Wake those whose change is done, and one of the others to lead the next batch."""
        waiting = [sleeper for sleeper in self._sleepers if not sleeper[0].done]
        for _, gate in waiting[:1]:
            gate.release()
        for change, gate in self._sleepers:
            if change.done:
                gate.release()
        self._sleepers = waiting[1:]
