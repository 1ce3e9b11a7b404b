"""The service in the test's own process, on a clock that the test moves. For what takes days over IIOP."""

import pytest

from eventservice.core.event import PendingEvent
from eventservice.core.records import ChannelRecord
from eventservice.service.api import Service
from eventservice.service.writer import Platform
from eventservice.store.memory import MemoryStore


class InProcess:
    def __init__(self, store=None, reader=None, **flags):
        """With the channel g/c, which `flags` describe."""
        self.time = 0.0
        self.store = store or MemoryStore()
        self._reader = reader
        self.probes = []
        self.peer = "127.0.0.1:1"
        self.restart()
        self.make("c", **flags)

    def restart(self):
        platform = Platform(now=lambda: self.now(), wall=lambda: 1e9 + self.now())
        self.service = Service(self.store, lambda: pytest.fail("it broke"), None, platform, self._reader)
        self.service.callers.current = lambda: self.peer
        self.service.listener = self
        self.broker = self.service.broker

    def now(self):
        return self.time

    def probe(self, proxy, asked_at):
        self.probes.append((proxy, asked_at))

    def _ignore(self, *_):
        pass

    channel_changed = proxy_connected = proxy_closed = puller_added = types_changed = filter_changed = _ignore

    def advance(self, seconds):
        """Let time pass, and run each timer at its own deadline."""
        end = self.time + seconds
        while (due := self.service.run_timers()) <= end:
            self.time = max(self.time, due)
        self.time = end

    def change(self, verb, *arguments, **keywords):
        return self.service.run_exclusive(verb, *arguments, **keywords)

    def make(self, name, **flags):
        return self.service.make_channel(ChannelRecord("g", name, **flags))

    @property
    def channel(self):
        return self.broker.channel("g/c")

    @property
    def clients(self):
        return self.broker.clients_of(self.channel)

    def connect(self, role="consumer", mode="pull", callback="", channel=None, form="sequence", **fields):
        clients = self.broker.clients_of(channel or self.channel)
        proxy = self.change(clients.obtain, role, mode, form, **fields)
        self.service.connect(proxy.record.key, callback, "")
        return proxy

    def supplier(self, channel=None, **fields):
        return self.connect("supplier", "push", channel=channel, **fields)

    def push(self, supplier, *payloads, priority=None):
        self.service.push(supplier.record.key, [PendingEvent(each, priority) for each in payloads])

    def pull(self, proxy, max_events=1):
        return self.service.pull(proxy.record.key, max_events, wait=False)

    def call(self, operation, proxy):
        """An operation of ChannelUtil."""
        getattr(self.service, operation)(proxy.channel.record.token, proxy.record.key)
