"""Simulated threads, clock and disk. Every choice comes from one seeded generator.

A thread runs until it takes the lock, waits, sleeps or writes. That is one *step*.
"""

from queue import Empty

from greenlet import getcurrent, greenlet

from eventservice.core.timers import NEVER
from eventservice.errors import Cause, Refused
from eventservice.service.writer import Platform
from eventservice.store.memory import MemoryStore

EPOCH = 1e9  # the wall time at which a run starts


class Killed(BaseException):
    """Unwinds a thread out of a service process that has ended."""


class Thread(greenlet):
    def __init__(self, run, name):
        super().__init__(run)
        self.name = name
        self.ready = None  # what it waits for, if not only for the time
        self.wake_at = 0.0
        self.stalled_until = 0  # a step; other threads go first until then


class Scheduler:
    def __init__(self, random):
        self.random = random
        self.now = 0.0
        self.steps = 0
        self.threads = []
        self.step_seconds = 0.0  # the most that a step takes
        self._stall_rate = random.choice([0, 0.02, 0.1])
        self._stickiness = random.choice([0, 0.5, 0.8])
        self._main = getcurrent()
        self._last = None

    def spawn(self, run, name):
        thread = Thread(run, name)
        thread.parent = self._main
        self.threads.append(thread)
        return thread

    def wait(self, ready=None, seconds=NEVER):
        """Let other threads run until `ready()` or the time is up."""
        thread = getcurrent()
        if thread is not self._main:
            thread.ready, thread.wake_at = ready, self.now + seconds
            self._main.switch()

    def sleep(self, seconds=0.0):
        self.wait(None, seconds)

    def step(self):
        random = self.random
        self.now += random.random() * self.step_seconds
        while not (able := [t for t in self.threads if t.wake_at <= self.now or (t.ready and t.ready())]):
            self.now = min(thread.wake_at for thread in self.threads)
            assert self.now != NEVER, "every thread waits for another"
        self.steps += 1
        able = [thread for thread in able if thread.stalled_until < self.steps] or able
        if self._last not in able or random.random() >= self._stickiness:
            self._last = random.choice(able)
        thread = self._last
        thread.switch()
        if thread.dead:
            self.threads.remove(thread)
        elif random.random() < self._stall_rate:
            thread.stalled_until = self.steps + random.randrange(60)


class Process:
    """One life of the service: its lock, its signals, and its handle on the disk."""

    def __init__(self, scheduler, disk):
        self.scheduler = scheduler
        self.disk = disk
        self.dead = False
        self.broken = False  # a write's outcome is unknown, so the store refuses everything
        self.doomed = False  # it is broken, or will be when the write under way returns
        self.writing = None  # the thread whose rows can be read, and are not yet applied to memory
        self.lock_holder = None
        self.platform = Platform(
            now=lambda: scheduler.now,
            wall=lambda: EPOCH + scheduler.now,
            sleep=lambda seconds: self.wait(seconds=seconds),
            lock=lambda: Lock(self),
            signal=lambda: Signal(self),
            thread_id=lambda: id(getcurrent()),
        )

    def wait(self, ready=bool, seconds=NEVER):
        if not self.dead:
            assert self.lock_holder is not getcurrent(), "a thread blocks while it holds the lock"
            self.scheduler.wait(lambda: self.dead or ready(), seconds)
        if self.dead:
            raise Killed

    def preempt(self, seconds):
        if self.lock_holder is not getcurrent():
            self.wait(seconds=seconds)

    # ---- The store ----

    def get_many(self, keys):
        self._check_usable()
        return self.disk.get_many(keys)

    def scan(self, start, stop, limit):
        self._check_usable()
        return self.disk.scan(start, stop, limit)

    def set_aside(self, size):
        pass

    def erase_deleted_soon(self):
        pass

    def write(self, rows, *, grows):
        disk, random = self.disk, self.scheduler.random
        self.wait(seconds=random.random() * disk.sync_seconds)
        self._check_usable()
        if disk.full and grows:
            raise Refused(Cause.DISK_FULL)
        fault = disk.faults.pop() if disk.faults else None
        self.doomed = fault not in (None, Cause.WRITE_FAILED)
        if fault is None or (fault is Cause.OUTCOME_UNKNOWN and random.random() < 0.5):
            disk.write(rows, grows=grows)
            self.writing = getcurrent()
            self.wait(seconds=random.random() * disk.sync_seconds)
        if fault:
            disk.failures += 1
            self.broken = self.doomed
            raise Refused(fault)

    def close(self):
        pass

    def _check_usable(self):
        if self.broken:
            raise Refused(Cause.STORE_UNAVAILABLE)


class Disk(MemoryStore):
    def __init__(self):
        super().__init__()
        self.writes = 0
        self.sync_seconds = 0.0
        self.full = False
        self.failures = 0
        self.faults = []  # the causes that the next writes fail with

    def write(self, rows, *, grows):
        super().write(rows, grows=grows)
        self.writes += 1

    def rows(self, prefix=b""):
        return self.scan(prefix, prefix + b"\xff", None)


class Lock:
    def __init__(self, process):
        self._process = process

    def locked(self):
        return self._process.lock_holder is not None

    def acquire(self):
        process = self._process
        process.wait(lambda: process.lock_holder is None)
        process.lock_holder = getcurrent()
        if process.writing is getcurrent():
            process.writing = None

    def release(self, *_):
        assert self._process.dead or self._process.lock_holder is getcurrent()
        self._process.lock_holder = None

    __enter__, __exit__ = acquire, release


class Signal:
    def __init__(self, process):
        self._process = process
        self._count = 0

    def empty(self):
        return not self._count

    def put(self, _):
        self._count += 1

    def get(self, timeout=NEVER):
        if not self._count:
            self._process.wait(lambda: self._count, timeout)
        if not self._count:
            raise Empty
        self._count -= 1
