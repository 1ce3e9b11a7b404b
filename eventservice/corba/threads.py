"""Threads for calls to clients, started so that the process never runs out.

The limit may come from systemd, a container, a ulimit or memory, so it is found by trying.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from eventservice import log
from eventservice.errors import Cause, Refused

# Threads that must still be free. Calls to clients give way to connections, and those to commands.
CALLBACK_HEADROOM, CONNECTION_HEADROOM = 16, 3
TRIAL_THREADS = 32  # while their number grows, so that one trial covers many
TRIAL_SECONDS = 1  # how long a trial's result is believed
MAX_COURTESY_THREADS = 200  # in a pool for calls that carry no event
POOL_THREADS = 16  # not counting those that are held up
HELD_UP_SECONDS = 0.1
IDLE_SECONDS = 2

Job = Callable[[], None]

_libc = ctypes.PyDLL(None)  # keeps the GIL, which a busy service would be slow to give back


class _Headroom:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ceiling = 0  # as many threads as this could run at the last trial
        self._is_limit = False  # and no more
        self._valid_until = 0.0

    def has(self, threads: int) -> bool:
        with self._lock:
            running = os.stat("/proc/self/task").st_nlink - 2
            is_stale = time.monotonic() > self._valid_until
            if is_stale or (running + threads > self._ceiling and not self._is_limit):
                wanted = threads + 2 if is_stale else TRIAL_THREADS
                started = _try_threads(wanted)
                self._ceiling, self._is_limit = running + started, started < wanted
                self._valid_until = time.monotonic() + TRIAL_SECONDS
            return running + threads <= self._ceiling


def _try_threads(wanted: int) -> int:
    """How many of these can run at once. They are bare POSIX threads, which need no turn at the GIL."""
    gate = (ctypes.c_long * 4)()  # a sem_t
    _libc.sem_init(gate, 0, 0)
    started = []
    for _ in range(wanted):
        thread = ctypes.c_ulong()
        if _libc.pthread_create(ctypes.byref(thread), None, _libc.sem_wait, gate):
            break
        started.append(thread)
    for _ in started:
        _libc.sem_post(gate)
    for thread in started:
        _libc.pthread_join(thread, None)
    return len(started)


has_headroom = _Headroom().has


def report_shortage(resource: str, effect: str) -> None:
    is_threads = resource == "threads"
    limit = "TasksMax or ulimit -u" if is_threads else "LimitNOFILE or ulimit -n"
    cure = f"raise {limit}, or end clients that are not needed"
    log.error("out_of_threads" if is_threads else "out_of_descriptors", effect=effect, cure=cure)


def require_callback_thread() -> None:
    """Refuse a client that the service would have to call, while it could not."""
    if not has_headroom(CALLBACK_HEADROOM):
        report_shortage("threads", "a push consumer or pull supplier was refused")
        raise Refused(Cause.OVERLOADED)


class _Start(NamedTuple):
    name: str
    job: Job
    on_delay: Job

    def attempt(self) -> bool:
        if has_headroom(CALLBACK_HEADROOM):
            try:
                threading.Thread(target=self.job, name=self.name, daemon=True).start()
            except RuntimeError:
                return False
            return True
        return False


_delayed: deque[_Start] = deque()


def start_thread(name: str, job: Job, on_delay: Job = lambda: None) -> None:
    """Now, or as soon as the process has room. Until then `on_delay` is called about once a second."""
    start = _Start(name, job, on_delay)
    if not start.attempt():
        on_delay()
        _delayed.append(start)


def start_delayed_threads() -> None:
    """Call this about once a second, always from the same thread."""
    while _delayed and _delayed[0].attempt():
        _delayed.popleft()
    if waiting := list(_delayed):
        report_shortage("threads", f"{len(waiting)} threads for calls to clients wait to start")
        for start in waiting:
            start.on_delay()


class Pool:
    """Calls many clients on a few threads: thousands would spend their time competing for the GIL.

    A thread that a client holds up is replaced by two, so that even a crowd of frozen clients is soon passed.
    Idle threads end.
    """

    def __init__(self, name: str, may_work: threading.Event, max_threads: int = sys.maxsize) -> None:
        self._name = name
        self._may_work = may_work  # while it is clear every thread is held up, and more would not help
        self._max_threads = max_threads
        self._lock = threading.Lock()
        self._ready: SimpleQueue[Hashable] = SimpleQueue()
        self._submitted: dict[Hashable, Job] = {}  # not yet begun
        self._running: dict[Hashable, float] = {}  # since when
        self._threads = 0
        self._allowed = POOL_THREADS
        self._has_work = threading.Event()
        start_thread(f"{name} pool", self._supervise)

    def submit(self, key: Hashable, job: Job) -> None:
        """Never blocks. Jobs with one key run one at a time, and a newer one replaces one that waits."""
        with self._lock:
            if key not in self._submitted and key not in self._running:
                self._ready.put(key)
            self._submitted[key] = job
        if not self._has_work.is_set():
            self._has_work.set()

    def _supervise(self) -> None:
        while self._has_work.wait() and self._may_work.wait():
            self._has_work.clear()
            with self._lock:
                long_ago = time.monotonic() - HELD_UP_SECONDS
                held_up = sum(began < long_ago for began in self._running.values())
                self._allowed = min(POOL_THREADS + 2 * held_up, self._max_threads)
                wanted = min(self._allowed, len(self._running) + self._ready.qsize()) - self._threads
                if not self._ready.empty():
                    self._has_work.set()
            for _ in range(wanted):
                self._count_thread(1)
                if not _Start(self._name, self._serve, lambda: None).attempt():
                    self._count_thread(-1)
                    report_shortage("threads", f"{self._name} wait for a thread")
                    break
            time.sleep(HELD_UP_SECONDS / 10)

    def _count_thread(self, change: int) -> None:
        with self._lock:
            self._threads += change

    def _serve(self) -> None:
        with suppress(Empty):
            while self._threads <= self._allowed:
                self._run(self._ready.get(timeout=IDLE_SECONDS))
        self._count_thread(-1)
        self._has_work.set()  # in case some came as it ended

    def _run(self, key: Hashable) -> None:
        with self._lock:
            job = self._submitted.pop(key)
            self._running[key] = time.monotonic()
        try:
            job()
        except Exception:
            log.error("internal_error", trace=traceback.format_exc())
        with self._lock:
            del self._running[key]
            if key in self._submitted:
                self._ready.put(key)
