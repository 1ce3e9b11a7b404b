"""What the service's calls to push consumers and to pull suppliers have in common."""

import traceback
from typing import Any

from omniORB import CORBA

from eventservice import log, wire
from eventservice.corba import callbacks
from eventservice.corba.forms import CODECS
from eventservice.corba.kinds import kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.core import absence
from eventservice.core.qos import DEFAULT_BATCH
from eventservice.core.settings import Limits
from eventservice.errors import Cause, Refused
from eventservice.service.feeds import Feed

import CosEventComm

RUN_LENGTH = 64  # events held at once for a consumer that has its queue to itself


class Courier:
    """Serves one connection of one client, on a thread of its own so that no client holds up another."""

    def __init__(self, objects: Objects, feed: Feed) -> None:
        self.objects = objects
        self.feed = feed
        self.proxy = feed.proxy
        self.kind = kind_of(feed.record)
        self.codec = CODECS[self.kind.form]
        self._client: Reference = None
        self._checked_under: Limits | None = None

    def run(self) -> None:
        """Work until the proxy closes or its client connects again."""
        while self.feed.current:
            if not self.feed.record.link:
                self.objects.may_call.wait()  # before it takes events
            try:
                self.work()
            except Refused as refusal:
                if refusal.cause is Cause.NOT_ALLOWED:
                    self.feed.missed(absence.UNREACHABLE, str(refusal))
                else:
                    self.feed.pushed_back(str(refusal))
            except Exception:
                if not self.proxy.closed:  # else its channel's rows may have gone from under it
                    log.error("internal_error", trace=traceback.format_exc())
                    self.feed.pushed_back("internal error")

    def work(self) -> None:
        raise NotImplementedError

    def client(self) -> Reference:
        """Its address is checked again after each change of settings."""
        if not self.objects.may_call.is_set():
            self.objects.may_call.wait()
        limits = self.proxy.channel.limits
        if self._checked_under is not limits:
            callback = self.feed.record.callback
            self._client = callbacks.client_of(self.objects, self.proxy, callback, limits.calltime)
            self._checked_under = limits
        return self._client

    def descriptor(self, operation: str) -> Any:
        return wire.opaque_operation(getattr(self.kind.client_interface, f"_d_{operation}"))

    def batch_size(self) -> int:
        return self.proxy.qos.get("MaximumBatchSize", DEFAULT_BATCH)

    def answers(self) -> bool:
        return not callbacks.why_absent(self.objects, self.proxy, self.feed.record.callback)

    def deal_with(self, error: Exception) -> None:
        """Act on an error that says something about the client, rather than about an event."""
        proxy, feed, reason = self.proxy, self.feed, callbacks.describe(error)
        vanished = isinstance(error, CORBA.OBJECT_NOT_EXIST)
        if isinstance(error, CosEventComm.Disconnected) or (vanished and not proxy.durable):
            feed.client_left(f"it raised {reason}")
        elif vanished:
            feed.missed(absence.SUSPENDED, reason)
        elif (
            callbacks.connection_failed(error) and absence.ends_with_connection(proxy) and not self.answers()
        ):
            feed.client_left(absence.CONNECTION_FAILED)
        elif callbacks.unreachable(error):
            feed.missed(absence.UNREACHABLE, reason)
        else:
            feed.pushed_back(reason)
