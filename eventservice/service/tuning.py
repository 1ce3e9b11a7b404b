"""Speed and memory tuning that changes how the process uses the machine. `-tuning no` turns it all off.

Only one thread runs Python at a time, so a second core adds little, while every hand-over of the GIL
between cores costs an interrupt and a cold cache. With eight busy clients that nearly halves the rate, so
the threads are then pinned to one core.
"""

import ctypes
import gc
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MIN_CLIENTS = 4  # with fewer, the second core gains more than it costs
IDLE, BUSY = 0.05, 0.3  # these and the next two are shares of a core
WORTH_MOVING = 0.4
NEARLY_ALONE = 0.85
# At Python's first threshold of 700, every batch of events would start several collections. At its second of
# 10, one would then stop all calls for 0.1 s during a large fan-out. The third keeps full ones as rare.
GC_THRESHOLDS = (20_000, 0, 60)
TRIM_AFTER_THREADS = 50  # have ended
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
KEPT_HEAP = 32 << 20  # of free memory while busy; else each copy of a large event would fault in new pages
TRIM_SECONDS = 5  # while busy; the gaps in the heap would otherwise add up
SMALL_STACK = 2 << 20  # as glibc gives threads on x86-64 under `ulimit -s unlimited`


class Pin(NamedTuple):
    core: int
    alone: bool  # nothing else wants the core, so a woken thread need not preempt the running one


def _choose(pin: Pin | None, used: float, idle: dict[int, float]) -> Pin:
    """Given the share of a core that the service used, and the share that each core was idle."""
    ours = {core: share + used * (pin is not None and core == pin.core) for core, share in idle.items()}
    best = max(ours, key=ours.__getitem__)
    if pin and pin.core in ours and ours[best] - ours[pin.core] < WORTH_MOVING:
        return Pin(pin.core, ours[pin.core] >= NEARLY_ALONE)
    return Pin(best, alone=False)


def _idle_seconds() -> dict[int, float]:
    """By core, since the machine started."""
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()[1:]]
    tick = os.sysconf("SC_CLK_TCK")
    return {int(row[0][3:]): (int(row[4]) + int(row[5])) / tick for row in rows if row[0].startswith("cpu")}


class Tuning:
    def __init__(self, active_clients: Callable[[float], int]) -> None:
        """`active_clients` counts those that have called since a monotonic time."""
        self._active_clients = active_clients
        # An operator's choice of cores or of scheduling policy is respected.
        self._allowed = os.sched_getaffinity(0)
        self._default_policy = os.sched_getscheduler(0) == os.SCHED_OTHER
        self._pin: Pin | None = None
        self._last: tuple[float, float, dict[int, float]] = time.monotonic(), time.process_time(), {}
        self._most_threads = 0
        self._busy, self._next_trim = False, 0.0
        self._libc = ctypes.CDLL(None)
        self._libc.mallopt(M_ARENA_MAX, 1)  # glibc trims only its main arena fully
        self._libc.mallopt(M_TRIM_THRESHOLD, KEPT_HEAP)
        self._libc.mallopt(M_MMAP_THRESHOLD, KEPT_HEAP // 2)
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            self._shrink_stacks()
        gc.freeze()  # what has been loaded stays, so the collector need not walk it again
        gc.set_threshold(*GC_THRESHOLDS)

    def _shrink_stacks(self) -> None:
        """Each client has a thread. With the usual 8 MB stacks, `ulimit -v` of 4 GB would admit only 200."""
        attributes = (ctypes.c_long * 32)()  # larger than any pthread_attr_t
        self._libc.pthread_attr_init(attributes)
        self._libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(SMALL_STACK))
        self._libc.pthread_setattr_default_np(attributes)

    def review(self) -> None:
        """Call a few times a second."""
        was_busy, self._busy = self._busy, self._review_cores() >= IDLE
        if was_busy and (not self._busy or time.monotonic() > self._next_trim):
            self._libc.malloc_trim(0)
            self._next_trim = time.monotonic() + TRIM_SECONDS
        threads = os.stat("/proc/self/task").st_nlink
        if threads <= self._most_threads - TRIM_AFTER_THREADS:  # glibc would keep what they had used
            gc.collect()
            self._libc.malloc_trim(0)
            self._most_threads = 0
        self._most_threads = max(self._most_threads, threads)

    def _review_cores(self) -> float:
        """Returns the share of a core that the process has used since the last review."""
        then, spent_then, idle_then = self._last
        now, spent = time.monotonic(), time.process_time()
        used = (spent - spent_then) / (now - then)
        idle_now, pin = {}, None
        if used >= BUSY and self._active_clients(then) >= MIN_CLIENTS:
            with suppress(OSError):  # a sandbox may hide the cores' figures
                idle_now = _idle_seconds()
        if (current := os.sched_getaffinity(0)) != ({self._pin.core} if self._pin else self._allowed):
            self._allowed = current  # an operator has moved the process since
        cores = self._allowed & idle_now.keys() & idle_then.keys()
        if len(cores) > 1 and any(idle_now.values()):  # some sandboxes report only zeros
            idle = {core: (idle_now[core] - idle_then[core]) / (now - then) for core in cores}
            pin = _choose(self._pin, used, idle)
        self.move(pin)
        self._last = now, spent, idle_now
        return used

    def move(self, pin: Pin | None) -> None:
        """None unpins. New threads inherit from those that start them."""
        if pin == self._pin:
            return
        moved: set[str] = set()
        with suppress(OSError):  # out of descriptors: the next review tries again
            # A thread can be started by one that has yet to move.
            while threads := set(os.listdir("/proc/self/task")) - moved:
                for thread in threads:
                    self._move_thread(int(thread), pin)
                moved |= threads
            self._pin = pin

    def _move_thread(self, thread: int, pin: Pin | None) -> None:
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setaffinity(thread, {pin.core} if pin else self._allowed)
            if self._default_policy:
                policy = os.SCHED_BATCH if pin and pin.alone else os.SCHED_OTHER
                os.sched_setscheduler(thread, policy, os.sched_param(0))
