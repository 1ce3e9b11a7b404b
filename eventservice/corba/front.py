"""Puts the engine on the network, and keeps the ORB's objects and threads in step with it."""

import threading
import time
from functools import partial
from typing import Any

from eventservice.corba import callbacks
from eventservice.corba.channels import ChannelServant
from eventservice.corba.couriers import Courier
from eventservice.corba.links import Link
from eventservice.corba.naming import Naming
from eventservice.corba.notification import serve_notification
from eventservice.corba.objects import Objects
from eventservice.corba.omnievents import FactoryServant
from eventservice.corba.orb import listen, watch_calls_closely
from eventservice.corba.origin import OriginGuard
from eventservice.corba.poller import Poller
from eventservice.corba.pusher import Pusher
from eventservice.corba.sessions import ServiceServant, SessionServant
from eventservice.corba.threads import CallbackPool, start_thread
from eventservice.corba.util import UtilServant
from eventservice.core.catalog import SERVICE_OBJECT
from eventservice.core.channels import Channel, Proxy
from eventservice.core.records import OMNIEVENTS
from eventservice.service.engine import Engine
from eventservice.service.feeds import Feed
from eventservice.service.heap import trim_after_crowds

STALLED = "stalled"  # a client's state while the process has no thread to call it on
CLOSING_SECONDS = 2  # a client that does not read its reply must not hold up the stop
EXCEPTION_SECONDS = 0.1  # omniORB counts a call as finished before it has sent the call's exception


class Front:
    def __init__(self, orb: Any, engine: Engine) -> None:
        self._engine = engine
        self._couriers: dict[Proxy, Courier] = {}
        self._pool = CallbackPool()
        self._naming: Naming | None = None
        self._ready = threading.Event()
        listen(orb, engine, self._ready)
        objects = self.objects = Objects(orb, engine)
        self._updates = serve_notification(objects)
        objects.serve("util", UtilServant(objects))
        objects.serve("session", SessionServant(objects))
        objects.publish(SERVICE_OBJECT, ServiceServant(objects))
        objects.publish(OMNIEVENTS, FactoryServant(objects))
        for channel in engine.broker.channels.values():
            self.channel_changed(channel)
        engine.listener = self
        engine.broker.on_puller = watch_calls_closely
        if any(proxy.pulls for proxy in engine.broker.proxies.values()):
            watch_calls_closely()

    def open(self, origin: OriginGuard) -> None:
        connected = [proxy for proxy in self._engine.broker.proxies.values() if proxy.record.connected_at]
        self.objects.open()
        self._ready.set()
        for proxy in connected:
            self.proxy_connected(proxy)
        threading.Thread(target=trim_after_crowds, name="heap", daemon=True).start()
        if uri := self._engine.broker.settings["naming"]:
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
        for courier in list(self._couriers.values()):
            if isinstance(courier, Poller):
                courier.fetching.acquire(timeout=max(deadline - time.monotonic(), 0))

    def probe(self, proxy: Proxy) -> None:
        self._pool.submit((proxy, "probe"), partial(callbacks.probe, self.objects, proxy))

    # ---- core.broker.Listener ----

    def channel_changed(self, channel: Channel) -> None:
        # Notices can overtake each other, so go by what is true now.
        with self.objects.publishing:
            if channel.key in self._engine.broker.channels:
                self.objects.publish(channel.key, ChannelServant(self.objects, channel.key))
            else:
                self.objects.withdraw(channel.key)
        if self._naming and channel.static:
            self._naming.update(channel.path)

    def proxy_connected(self, proxy: Proxy) -> None:
        if proxy.driven:
            courier = self._courier_for(proxy)
            if self._couriers.setdefault(proxy, courier) is courier:
                name = f"{proxy.channel.path} {proxy.record.id}"
                start_thread(name, partial(self._drive, proxy), partial(setattr, proxy, "trouble", STALLED))

    def proxy_closed(self, proxy: Proxy, tell_client: bool) -> None:
        self._updates.review(proxy.channel)
        if tell_client and proxy.record.callback:
            self._pool.submit((proxy, "goodbye"), partial(callbacks.say_goodbye, self.objects, proxy))

    def _drive(self, proxy: Proxy) -> None:
        """One thread for all of a proxy's connections, so that a new one cannot overtake the old."""
        if proxy.trouble == STALLED:
            proxy.trouble = ""
        while not proxy.closed:
            self._couriers[proxy].run()
            self._couriers[proxy] = self._courier_for(proxy)
        del self._couriers[proxy]

    def _courier_for(self, proxy: Proxy) -> Courier:
        feed = Feed(self._engine, proxy)
        if feed.record.link:
            return Link(self.objects, feed)
        return (Pusher if feed.record.role == "consumer" else Poller)(self.objects, feed)
