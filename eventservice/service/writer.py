"""Group commit. One thread at a time has the *turn*, and writes all pending commits with one sync.

A caller that needs a write and finds the turn free takes it, so a lone caller hands nothing to another
thread. A caller that changes records keeps the turn from its first check to its last change of memory.
No other batch can then come between the two, while calls that need no write go on.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from eventservice import log
from eventservice.core.commit import Commit
from eventservice.core.schema import Rows, Store
from eventservice.core.timers import YIELD_SECONDS
from eventservice.core.transaction.committer import Committer
from eventservice.errors import Cause, Refused

# Callers that push in a loop would settle into two groups that take turns. So a leader gives the others of
# the last round this long each to come back, and one sync then serves them all.
GATHER_SECONDS = 0.0001
MIN_CROWD, MAX_CROWD = 3, 20

Signal = SimpleQueue[None]


@dataclass(frozen=True)
class Platform:
    """The clocks and the ways to block. The simulation passes its own."""

    now: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time
    outside_clock: Callable[[], dict[str, float]] = dict  # as in Timers
    sleep: Callable[[float], None] = time.sleep
    lock: Callable[[], threading.Lock] = threading.Lock
    signal: Callable[[], Signal] = SimpleQueue
    thread_id: Callable[[], int] = threading.get_ident


def _grows(commit: Commit) -> bool:
    """One that is decided took its room when it was stored."""
    for change in () if commit.decided else commit.work:
        if change.events:
            return True
    return commit.grows


class Writer:
    """Every method is called with the lock held, and may let it go for a while through `unlocked`."""

    committer: Committer

    def __init__(
        self, store: Store, platform: Platform, unlocked: Callable[..., Any], on_broken: Callable[[], None]
    ) -> None:
        self._store = store
        self._platform = platform
        self._unlocked = unlocked
        self._on_broken = on_broken
        self._broken = False
        self._busy = False  # some thread has the turn
        self._keeper: int | None = None  # that thread, if it is changing records
        self._claimants: deque[Signal] = deque()  # wait to change records
        self._writing: Sequence[Commit] = ()
        self._sleepers: list[tuple[Commit, Signal]] = []
        self._crowd = 0  # callers that waited for the last write
        self._gathering: Signal | None = None  # wakes a leader that waits for them

    def commit(self, commit: Commit, *, submit: bool = True) -> None:
        """Wait until the commit is applied, and raise if it failed. Without `submit`, only wait."""
        if submit:
            self.committer.submit(commit)
        while not commit.done:
            if not self._busy:
                self._busy = True
                try:
                    if submit and self._crowd >= MIN_CROWD and len(self._sleepers) + 1 < self._crowd:
                        self._gather()
                    self._write()
                finally:
                    self._busy = False
                    if self._sleepers or self._claimants:
                        self._pass_turn()
            elif self.keeps_turn:
                self._write()
            else:
                self._sleepers.append((commit, signal := self._platform.signal()))
                if self._gathering and len(self._sleepers) + 1 >= self._crowd:
                    self._gathering.put(None)
                self._unlocked(signal.get)
        if self.committer.stored.applying and self.keeps_turn:
            self._finish_large()
        if submit and self.committer.crowded:  # its caller must not outrun a bound that discards
            self.flush()
        if submit and commit.error:
            raise commit.error

    def wait_for(self, commit: Commit) -> None:
        """As `commit`, for one that stored work has taken on."""
        self.commit(commit, submit=False)
        if self.committer.crowded:
            self.flush()
        if commit.error:
            raise commit.error

    def check_unbroken(self) -> None:
        if self._broken:
            raise Refused(Cause.STORE_UNAVAILABLE)

    def flush(self) -> None:
        """Wait for all that has been submitted so far."""
        with suppress(Refused):  # a store that cannot be read must not make a stored commit look refused
            self.committer.discard_excess()
        for commit in [*self._writing, *self.committer.pending]:
            self.commit(commit, submit=False)

    # ---- Changing records ----

    @property
    def keeps_turn(self) -> bool:
        return self._keeper == self._platform.thread_id()

    @property
    def changing_records(self) -> bool:
        return self._keeper is not None

    def take_turn(self, *, confirm: bool) -> None:
        """Then write what is pending. `confirm` writes even nothing, to see that the store is ours."""
        assert not self.keeps_turn
        if self._busy:
            self._claimants.append(signal := self._platform.signal())
            self._unlocked(signal.get)
        self._busy, self._keeper = True, self._platform.thread_id()
        if confirm:
            self.committer.pending.append(Commit())
        for commit in self.committer.pending + self.committer.stored.unanswered:
            self.commit(commit, submit=False)
        self._finish_large()
        self.check_unbroken()

    def _finish_large(self) -> None:
        """No record may change between the slices of a large commit."""
        while self.committer.stored.is_applying:
            self._write(deciding=False)

    def write_now(self, commit: Commit) -> None:
        """`Runtime.write`. What has come since `take_turn` is left for later, since it may depend on this."""
        assert self.keeps_turn, "a record can be changed only with the writer's turn"
        if commit.records or commit.work:
            self._write([commit])
        if commit.error:
            raise commit.error

    def end_turn(self) -> None:
        self._busy, self._keeper = False, None
        self._pass_turn()

    # ---- With the turn ----

    def _gather(self) -> None:
        complete = self._gathering = self._platform.signal()
        with suppress(Empty):
            self._unlocked(complete.get, timeout=GATHER_SECONDS * self._crowd)
        self._gathering = None

    def _write(
        self, commits: Sequence[Commit] | None = None, *, trying: bool = False, deciding: bool = True
    ) -> Refused | None:
        """Write these commits, or else the next of those that are pending, as one batch.

        If it is only `trying`, a write that leaves the store whole fails no commit; its refusal is returned.
        """
        committer, outer, refused = self.committer, self._writing, None
        if commits is None:
            if committer.stored.running and committer.stored.has_slices:
                # A volatile slice has no write during which others could get the lock.
                self._unlocked(self._platform.sleep, YIELD_SECONDS)
            commits = committer.next_batch(deciding=deciding)
        self._writing = outer or commits
        try:
            self.check_unbroken()
            rows: Rows = {}
            staged, deltas = committer.stage(commits, rows)
            try:
                if staged:
                    self._unlocked(self._store.write, rows, grows=any(map(_grows, staged)))
            except Refused as refusal:
                if refusal.cause in (Cause.STORE_UNAVAILABLE, Cause.OUTCOME_UNKNOWN):
                    raise
                refused = refusal
                if not trying:
                    self._write_refused(staged, refusal)
            else:
                committer.apply(staged, deltas)
        except Exception as error:
            self._break(commits, error)
        self._writing = outer
        self._wake_sleepers()
        return refused

    def _wake_sleepers(self) -> None:
        self._crowd = min(len(self._sleepers) + 1, MAX_CROWD)
        if self._sleepers:
            for commit, signal in self._sleepers:
                if commit.done:
                    signal.put(None)
            self._sleepers = [sleeper for sleeper in self._sleepers if not sleeper[0].done]

    def _write_refused(self, commits: Sequence[Commit], refusal: Refused) -> None:
        """On a full disk history gives way. Then each commit goes alone, so those that free room pass."""
        committer, history = self.committer, self.committer.retention
        full = refusal.cause is Cause.DISK_FULL
        while full and (trim := history.giving_way()) and not self._write([trim], trying=True):
            if not self._write([commit for commit in commits if not commit.done], trying=True):
                return
        history.suspended = True
        for commit in commits:
            if not commit.done and (error := self._write([commit], trying=True) if full else refusal):
                committer.fail(commit, error)
        history.suspended = False

    def _break(self, commits: Sequence[Commit], error: Exception) -> None:
        """Memory may no longer match the store, so refuse every write until the store is loaded again."""
        if not isinstance(error, Refused):
            log.error("internal_error", trace=traceback.format_exc())
            error = Refused(Cause.OUTCOME_UNKNOWN)
        for commit in commits:
            if not commit.done:
                commit.error, commit.done = error, True
        self.committer.stored.abandon(error)
        if not self._broken:
            self._broken = True
            self._on_broken()

    def _pass_turn(self) -> None:
        if self._claimants:
            self._busy = True
            self._claimants.popleft().put(None)
        elif self._sleepers:
            self._sleepers.pop(0)[1].put(None)
