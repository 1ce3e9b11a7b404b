"""The service in the test's own process, on a clock that the test moves. For what takes days over IIOP."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from eventservice.admin.admin import Admin
from eventservice.core.event import PendingEvent
from eventservice.core.records import ChannelRecord, GroupRecord
from eventservice.filters import FilterInput
from eventservice.home import Home
from eventservice.service.api import Service
from eventservice.service.monitor import Monitor
from eventservice.service.values import Failure, Request
from eventservice.service.writer import Platform
from eventservice.store.memory import MemoryStore

# A reader for payloads that are numbers in ASCII, so that filters can test them.
NUMBERS = SimpleNamespace(filter_input=lambda payload: FilterInput(int(payload), False))


class Caller:
    def __init__(self, service, address):
        self.arrived, self.address = service.arrival(), address

    def will_block(self):
        pass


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
        self.service.listen(self)
        self.engine = self.service._engine  # tests look at the core's objects, which callers cannot
        self.broker = self.engine.broker

    @property
    def caller(self):
        return Caller(self.service, self.peer)

    def now(self):
        return self.time

    def wall(self):
        return self.clock_offset + self.now()

    def problems(self):
        """What the audit finds."""
        self.engine.run(self.engine.flush)
        return self.service.audit(self.store.scan(b"", b"\xff", 10**9), lambda _: True)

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

    def probe(self, key, asked_at):
        self.probes.append((key, asked_at))

    def _ignore(self, *_):
        pass

    channel_changed = subscription_changed = types_changed = filter_changed = _ignore
    proxy_connected = proxy_closed = _ignore

    def advance(self, seconds):
        """Let time pass, and run each timer at its own deadline."""
        end = self.time + seconds
        while (due := self.engine.run_timers()) <= end:
            self.time = max(self.time, due)
        self.time = end

    def change(self, verb, *arguments, **keywords):
        return self.engine.run_exclusive(verb, *arguments, **keywords)

    def set_quota(self, size):
        self.change(self.broker.configure, service=replace(self.broker.record, settings={"quota": size}))

    def make(self, name, **flags):
        return self.broker.channel(self.service.channels.make(ChannelRecord("g", name, **flags)).path)

    @property
    def channel(self):
        return self.broker.channel("g/c")

    @property
    def clients(self):
        return self.broker.clients_of(self.channel)

    def connect(self, role="consumer", mode="pull", callback="", channel=None, form="sequence", **fields):
        clients = self.broker.clients_of(channel or self.channel)
        proxy = self.change(clients.obtain, role, mode, form, **fields)
        self.service.proxies.connect(self.caller, proxy.record.key, callback)
        return proxy

    def disconnect(self, proxy):
        self.service.proxies.disconnect(self.caller, proxy.record.key)

    def kill(self, proxy):
        """Its connection breaks."""
        Monitor(self.engine).connection_failed(proxy.peer, [proxy])

    def supplier(self, channel=None, **fields):
        return self.connect("supplier", "push", channel=channel, **fields)

    def push(self, supplier, *payloads, priority=None):
        self.publish(supplier, [PendingEvent(each, priority) for each in payloads])

    def publish(self, supplier, events):
        self.service.proxies.push(self.caller, supplier.record.key, events)

    def pull(self, proxy, max_events=1, reply=None):
        return self.service.proxies.pull(self.caller, proxy.record.key, max_events, wait=False, reply=reply)

    def push_consumer(self, **fields):
        """The dispatcher of a new one."""
        return self.service.dispatcher(self.connect(mode="push", callback="IOR:", **fields).record.key)

    def use(self, **parts):
        """Other parts of the platform."""
        self.engine.platform = replace(self.engine.platform, **parts)

    def finish(self, xid, *, commit):
        return self.service.undecided.finish(None, xid, commit=commit)

    def call(self, operation, proxy):
        """An operation of ChannelUtil."""
        getattr(self.service.proxies, operation)(self.caller, proxy.channel.record.token, proxy.record.key)


class Worker:
    """A session's holder. Its handle outlives a restart."""

    def __init__(self, world, name, source="g/c", options=None):
        self._world = world
        self.handle, self._number = world.service.sessions.open(world.caller, name, source, None, options)

    def call(self, operation, *arguments):
        return getattr(self._world.service.sessions, operation)(self._world.caller, self.handle, *arguments)

    @property
    def session(self):
        return self._world.broker.sessions.by_token[self.handle.token]

    def receive(self, max_events):
        """The deliveries that it now holds as well."""
        count = len(self.call("receive", max_events, 0).ids)
        return self.session.participant.held[-count:] if count else []

    def commit(self, confirmed=(), sent=(), xid=None, **request):
        self._number += 1
        return self.call(
            "commit", Request(self._number, [each.id for each in confirmed], **request), sent, xid
        )

    def fail(self):
        self.call("rollback", Failure("it failed", splits=True))

    def postpone(self, delivery, seconds):
        self.call("postpone", delivery.id, seconds)

    def drain(self):
        payloads = []
        while (received := self.call("receive", 1000, 0)).ids:
            payloads += received.payloads
            self.commit(self.session.participant.held)
        return payloads
