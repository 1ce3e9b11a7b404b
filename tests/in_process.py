"""The service in the test's own process, on a clock that the test moves. For what takes days over IIOP."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from eventservice.admin.admin import Admin
from eventservice.admin.audit import audit
from eventservice.core.backoff import Failure
from eventservice.core.event import PendingEvent
from eventservice.core.records import ChannelRecord, GroupRecord
from eventservice.core.session import Work
from eventservice.filters import FilterInput
from eventservice.home import Home
from eventservice.service.api import Service
from eventservice.service.writer import Platform
from eventservice.store.memory import MemoryStore

# A reader for payloads that are numbers in ASCII, so that filters can test them.
NUMBERS = SimpleNamespace(filter_input=lambda payload: FilterInput(int(payload), False))


class InProcess:
    def __init__(self, store=None, reader=None, **flags):
        """With the channel g/c, which `flags` describe."""
        self.time, self.clock_offset = 0.0, 1e9
        self.store = store or MemoryStore()
        self._reader = reader
        self.probes = []
        self.peer = "127.0.0.1:1"
        self.restart()
        self.make("c", **flags)

    def restart(self):
        platform = Platform(now=lambda: self.now(), wall=self.wall)
        self.service = Service(self.store, lambda: pytest.fail("it broke"), None, platform, self._reader)
        self.service.callers.current = lambda: self.peer
        self.service.listener = self
        self.broker = self.service.broker

    def now(self):
        return self.time

    def wall(self):
        return self.clock_offset + self.now()

    def problems(self):
        """What the audit finds."""
        self.service.run(self.service.flush)
        return audit(self.broker, self.store.scan(b"", b"\xff", 10**9), lambda _: True)

    def admin(self, method, **arguments):
        return Admin(self.service, Home(Path("unused")), None).call(method, arguments)

    def listing(self, *, limit=100, **query):
        """A row for each delivery, as `esevent list` gets them."""
        rows = []
        self.admin("stream_events", limit=limit, emit=rows.extend, **query)
        return rows

    @property
    def group(self):
        return self.broker.groups.get("g", GroupRecord("g"))

    def probe(self, proxy, asked_at):
        self.probes.append((proxy, asked_at))

    def _ignore(self, *_):
        pass

    channel_changed = proxy_connected = proxy_closed = types_changed = filter_changed = _ignore

    def advance(self, seconds):
        """Let time pass, and run each timer at its own deadline."""
        end = self.time + seconds
        while (due := self.service.run_timers()) <= end:
            self.time = max(self.time, due)
        self.time = end

    def change(self, verb, *arguments, **keywords):
        return self.service.run_exclusive(verb, *arguments, **keywords)

    def set_quota(self, size):
        self.change(self.broker.configure, service=replace(self.broker.record, settings={"quota": size}))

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


class Worker:
    """A session's holder. Its handle outlives a restart."""

    def __init__(self, world, name, source="g/c", options=None):
        self._world = world
        self.handle, self._number = world.service.open_session(name, source, None, options)

    def receive(self, max_events):
        return self._world.service.session_receive(self.handle, max_events, 0).deliveries

    def commit(self, confirmed=(), sent=(), xid=None, **work):
        self._number += 1
        work = Work(self._number, [each.id for each in confirmed], **work)
        self._world.service.session_commit(self.handle, work, sent, xid)

    def fail(self):
        self._world.service.session_rollback(self.handle, Failure("it failed", splits=True))

    def postpone(self, delivery, seconds):
        service = self._world.service
        service.run(lambda: service.commit(service.find_session(self.handle).postpone(delivery.id, seconds)))

    def drain(self):
        payloads = []
        while (received := self._world.service.session_receive(self.handle, 1000, 0)).deliveries:
            payloads += received.payloads
            self.commit(received.deliveries)
        return payloads
