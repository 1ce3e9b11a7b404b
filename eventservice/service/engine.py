"""The broker with its lock and writer, and the ways in which callers wait on it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from eventservice.core import clients
from eventservice.core.broker import Broker, Listener, Surroundings
from eventservice.core.calls import Call
from eventservice.core.channels import Proxy
from eventservice.core.loading import load
from eventservice.errors import Cause, Refused
from eventservice.filters import FilterInput
from eventservice.service.callers import Callers, User
from eventservice.service.writer import Writer
from eventservice.store import DurableStore, Lease
from eventservice.store.memory import MemoryStore

T = TypeVar("T")


class WirePayloads:
    """Imports the ORB only when a payload is looked at, which most commands never do."""

    def subject(self, payload: bytes) -> FilterInput:
        from eventservice import wire

        return FilterInput(wire.inspect(payload), wire.is_structured(payload))

    def repository_id(self, payload: bytes) -> str:
        from eventservice import wire

        return wire.repository_id(payload)


class Engine:
    def __init__(
        self, store: DurableStore, on_broken: Callable[[], None], lease: Lease | None = None
    ) -> None:
        """`on_broken` must arrange for the store to be loaded anew; until then every write is refused."""
        self.store = store
        self.lease = lease
        self.broker = load(Surroundings(store, MemoryStore, time.monotonic, time.time, WirePayloads()))
        self.lock = threading.Lock()
        self.writer = Writer(self.broker, self.lock, on_broken)
        self.callers = Callers()
        self.listener: Listener | None = None

    @contextmanager
    def exclusive(self) -> Iterator[Broker]:
        """Run the core's exclusive functions. The listener hears of them before this returns."""
        broker = self.broker
        notices = []
        try:
            with self.lock:
                self.writer.drain()
                if self.lease:
                    # An answer from stale memory could roll back a committed branch, so trust no clock.
                    self.store.write({}, grows=False)
                try:
                    yield broker
                finally:
                    notices, broker.notices = broker.notices, []
                self.writer.drain()
        finally:
            if self.listener:
                for notice in notices:
                    notice(self.listener)

    def clients_since(self, moment: float) -> int:
        """Takes no lock: the thread that asks must stay free to hear of a stop."""
        return sum(proxy.last_seen >= moment for proxy in list(self.broker.proxies.values()))

    def check_lease(self) -> None:
        """Another node may have taken over while this process was frozen."""
        if self.lease and time.monotonic() > self.lease.valid_until:
            raise Refused(Cause.STORE_UNAVAILABLE)

    def hold_if_deposed(self) -> None:
        """For a caller that cannot be refused. The process is about to be replaced."""
        while self.lease and time.monotonic() > self.lease.valid_until:
            time.sleep(0.1)

    # ---- The rest is called with the lock held, and may let it go for a while ----

    def proxy(self, key: str) -> Proxy:
        """The proxy that a client is calling."""
        broker = self.broker
        proxy = broker.proxies.get(key) or self.revive(key)
        channel = proxy.channel
        if channel.minds_callers:
            limits = channel.limits
            self.callers.check(limits.supallow if proxy.record.role == "supplier" else limits.conallow)
            if channel.record.autodiscon:
                self.callers.watch(proxy)
        proxy.last_seen = broker.now()
        if self.lease and proxy.last_seen > self.lease.valid_until:
            raise Refused(Cause.STORE_UNAVAILABLE)
        proxy.dormant = False
        return proxy

    def revive(self, key: str) -> Proxy:
        clients.dormant_row(self.broker, key)  # first, so that a stale reference holds nobody up
        self.writer.drain()
        return clients.revive(self.broker, key)

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def breathe(self) -> None:
        """Between the turns of long work: write what is pending, and let other callers in."""
        self.writer.flush()
        with self.unlocked():
            time.sleep(0.0001)

    def wait_for(
        self,
        proxy: Proxy,
        look: Callable[[], T],
        seconds: float,
        user: User | None = None,
        *,
        only_watching: bool = False,
    ) -> T:
        """Repeat `look` whenever there may be an event, until it finds one or the time is up.

        `user` is given when this is a client's call. One whose connection has broken takes nothing.
        """
        callers = self.callers
        if user and callers.failed and callers.current() in callers.failed:
            raise Refused(Cause.CANCELLED)
        if self.lease:
            self.check_lease()
        found = look()
        if found or not (seconds > 0 or proxy.behind):
            return found

        now = self.broker.now
        deadline = now() + seconds
        signal: SimpleQueue[None] = SimpleQueue()
        call = Call(proxy, partial(signal.put, None))
        limits = proxy.channel.limits
        give_up = max(deadline, now() + limits.wtime)  # events may come faster than a filter tests them
        try:
            call.peer = callers.watch(user) if user else ""
            while not found:
                if proxy.behind and now() < give_up:
                    if not (proxy.selection and proxy.selection.test_some(self.unlocked)):
                        self.breathe()
                elif (remaining := deadline - now()) > 0:
                    call.listen(only_watching)
                    self._sleep(signal, remaining)
                else:
                    break
                if self.lease:
                    self.check_lease()
                if call.error:
                    raise call.error
                if call.peer in callers.failed:
                    raise Refused(Cause.CANCELLED)
                if user and proxy.channel.limits is not limits:  # its address may no longer be allowed
                    limits = proxy.channel.limits
                    callers.check_again(self.broker.allowed, limits)
                found = look()
            return found
        finally:
            call.leave()
            if user:
                proxy.last_seen = now()

    def pause(self, proxy: Proxy, seconds: float) -> None:
        """Sleep through events, until the time is up or something about the proxy changes."""
        signal: SimpleQueue[None] = SimpleQueue()
        call = Call(proxy, partial(signal.put, None))
        self._sleep(signal, seconds)
        call.leave()

    def _sleep(self, signal: SimpleQueue[None], seconds: float) -> None:
        self.lock.release()
        try:
            signal.get(timeout=seconds)
        except Empty:
            pass
        finally:
            self.lock.acquire()
