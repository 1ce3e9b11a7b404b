"""Puts the service on the network, and keeps the ORB's objects and threads in step with it."""

import threading
import time
from functools import partial
from typing import Any

from eventservice.corba import callbacks
from eventservice.corba.admins import serve_admins
from eventservice.corba.channels import ChannelServant, UtilServant
from eventservice.corba.dispatch import CorbaDispatcher, Poller, Pusher, dispatcher_for
from eventservice.corba.factories import (
    DefaultChannelServant,
    NotificationFactoryServant,
    OmniEventsFactoryServant,
)
from eventservice.corba.filters import serve_filters
from eventservice.corba.naming import Naming
from eventservice.corba.objects import Objects
from eventservice.corba.orb import listen
from eventservice.corba.origin import OriginGuard
from eventservice.corba.proxies import serve_proxies
from eventservice.corba.sessions import ServiceServant, SessionServant
from eventservice.corba.threads import MAX_COURTESY_THREADS, Pool, start_thread
from eventservice.corba.updates import Updates
from eventservice.core.channel import Channel
from eventservice.core.notification.filter import Filter, Types
from eventservice.core.proxy import CLOSED, Proxy
from eventservice.core.records import (
    DEFAULT_CHANNEL,
    NOTIFICATION_KEYS,
    OMNIEVENTS,
    SERVICE_OBJECT,
    ProxyRecord,
)
from eventservice.service.api import Service

MAX_OWN_THREADS = 64  # push consumers beyond these share threads
CLOSING_SECONDS = 2  # a client that does not read its reply must not hold up the stop
EXCEPTION_SECONDS = 0.1  # omniORB counts a call as finished before it has sent the call's exception


class CorbaServer:
    def __init__(self, orb: Any, service: Service) -> None:
        self._service = service
        self._dispatchers: dict[Proxy, CorbaDispatcher] = {}
        self._naming: Naming | None = None
        self._ready = threading.Event()
        listen(orb, service, self._ready)
        objects = self.objects = Objects(orb, service)
        self._pushes = Pool("pushes", objects.may_call)
        self._callbacks = Pool("callbacks", objects.may_call, MAX_COURTESY_THREADS)
        self._updates = Updates(objects)
        serve_proxies(objects)
        serve_admins(objects)
        serve_filters(objects)
        objects.serve("util", UtilServant(objects))
        objects.serve("session", SessionServant(objects))
        objects.serve(SERVICE_OBJECT, ServiceServant(objects))  # for its full reference
        objects.publish(SERVICE_OBJECT, ServiceServant(objects))
        objects.publish(OMNIEVENTS, OmniEventsFactoryServant(objects))
        objects.publish(DEFAULT_CHANNEL, DefaultChannelServant(objects))
        for key in NOTIFICATION_KEYS:
            objects.publish(key, NotificationFactoryServant(objects))
        for channel in service.broker.channels.values():
            self.channel_changed(channel)
        service.listener = self

    def open(self, origin: OriginGuard) -> None:
        connected = [
            proxy for proxy in self._service.broker.directory.proxies.values() if proxy.record.connected_at
        ]
        self.objects.open()
        self._ready.set()
        for proxy in connected:
            self.proxy_connected(proxy)
        if uri := self._service.broker.settings["naming"]:
            self._naming = Naming(self.objects, uri, origin)
        origin.start(self._naming.bound if self._naming else list)
        if self._naming:
            self._naming.open()

    def close(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        closing = threading.Thread(target=self.objects.close, daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS)
        time.sleep(EXCEPTION_SECONDS)
        for dispatcher in list(self._dispatchers.values()):
            if isinstance(dispatcher, Poller):
                dispatcher.fetching.acquire(timeout=max(deadline - time.monotonic(), 0))

    # ---- The service's Listener ----

    def channel_changed(self, channel: Channel) -> None:
        # Notices can overtake each other, so go by what is true now.
        with self.objects.publishing:
            if channel.key in self._service.broker.channels:
                self.objects.publish(channel.key, ChannelServant(self.objects, channel.key))
            elif channel.key != DEFAULT_CHANNEL:
                self.objects.withdraw(channel.key)
        if self._naming and channel.static:
            self._naming.update(channel.path)

    def proxy_connected(self, proxy: Proxy) -> None:
        if proxy.is_callback:
            dispatcher = dispatcher_for(self.objects, proxy)
            if self._dispatchers.setdefault(proxy, dispatcher) is not dispatcher:
                return
            if isinstance(dispatcher, Pusher) and len(self._dispatchers) > MAX_OWN_THREADS:
                self._share(dispatcher)
            else:
                name = f"{proxy.channel.path} {proxy.record.id}"
                start_thread(name, partial(self._dispatch, proxy), partial(setattr, proxy, "stalled", True))

    def _dispatch(self, proxy: Proxy) -> None:
        """One thread for all of a proxy's connections, so that a new one cannot overtake the old."""
        proxy.stalled = False
        self._dispatchers[proxy].run()
        while dispatcher := self._renew(proxy):
            dispatcher.run()

    def _renew(self, proxy: Proxy) -> CorbaDispatcher | None:
        """Its dispatcher has ended. Returns the next, if that is because its client has connected again."""
        if proxy.state is CLOSED:
            del self._dispatchers[proxy]
        else:
            self._dispatchers[proxy] = dispatcher_for(self.objects, proxy)
        return self._dispatchers.get(proxy)

    def _share(self, dispatcher: CorbaDispatcher) -> None:
        dispatcher.attach(partial(self._resume, dispatcher.proxy))
        self._resume(dispatcher.proxy)

    def _resume(self, proxy: Proxy) -> None:
        self._pushes.submit(proxy, partial(self._step, proxy))

    def _step(self, proxy: Proxy) -> None:
        """As `_dispatch`, on a shared thread and without waiting."""
        if not (dispatcher := self._dispatchers.get(proxy)):
            return
        dispatcher.waits = False
        if dispatcher.current:
            dispatcher.step()
            if not dispatcher.waits:
                self._resume(proxy)
        else:
            dispatcher.detach()
            if dispatcher := self._renew(proxy):
                self._share(dispatcher)

    def proxy_closed(self, channel: Channel, record: ProxyRecord) -> None:
        if record.callback:
            self._callbacks.submit(record.key, partial(callbacks.disconnect, self.objects, channel, record))

    def probe(self, proxy: Proxy, asked_at: float) -> None:
        self._callbacks.submit(proxy, partial(callbacks.probe, self.objects, proxy, asked_at))

    def types_changed(self, channel: Channel) -> None:
        self._updates.review(channel)

    def filter_changed(self, changed: Filter, types_before: Types) -> None:
        self._updates.filter_changed(changed, types_before)
