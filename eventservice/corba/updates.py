"""Telling clients of changed offers and subscriptions, each on a thread, so that none delays another."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import omniORB
from omniORB import CORBA

from eventservice import log, wire
from eventservice.corba.addresses import check_callback
from eventservice.corba.callbacks import COURTESY_SECONDS, describe
from eventservice.corba.objects import Objects
from eventservice.corba.threads import MAX_COURTESY_THREADS, Pool
from eventservice.core.records import ROLES, FilterRecord, Role, token_of
from eventservice.errors import Refused
from eventservice.service.values import ChannelView, Types

import CosNotification
import CosNotifyComm

GATHERING_SECONDS = 0.05  # a look at a channel visits all its proxies, so many changes share one
REST_PER_LOOK = 10  # and it holds the lock, so on a large channel the looks are further apart


def to_types(sequence: Iterable[Any]) -> Types:
    return frozenset((each.domain_name, each.type_name) for each in sequence)


def from_types(types: Types) -> list[Any]:
    return [CosNotification.EventType(*each) for each in sorted(types)]


class Recipient(NamedTuple):
    token: str  # its channel's
    role: Role
    callback: str
    about: Role  # whose types
    source: str = ""  # the filter's key, for a filter's callback


class Updates:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._guard = threading.Condition()
        self._pool = Pool("updates", objects.may_call, MAX_COURTESY_THREADS)
        self._changed: set[str] = set()  # the channels' tokens
        self._unsent: dict[Recipient, Types] = {}  # the newest types, while a thread is telling it
        self._channels = objects.service.channels
        self._known = {each.record.token: self._types(each.record.token) for each in self._channels.all()}
        threading.Thread(target=self._watch, name="updates", daemon=True).start()

    def _types(self, token: str) -> dict[Role, Types]:
        return {role: self._channels.event_types(token, role) for role in ROLES}

    def review(self, channel: ChannelView) -> None:
        """The channel's types may have changed. Returns at once."""
        with self._guard:
            self._changed.add(channel.record.token)
            self._guard.notify()

    def filter_changed(self, changed: FilterRecord, before: Types) -> None:
        with self._guard:  # notices can overtake each other, so the newest types are read here
            after = self._objects.service.filters.event_types(changed.key)
            for callback in changed.callbacks.values():
                recipient = Recipient(token_of(changed.key), "consumer", callback, "consumer", changed.key)
                self._tell(recipient, before, after)

    def _tell(self, recipient: Recipient, before: Types, after: Types) -> None:
        """Returns at once. Changes that come while a recipient is busy are merged."""
        with self._guard:
            if recipient not in self._unsent:
                self._pool.submit(object(), partial(self._deliver, recipient, before))
            self._unsent[recipient] = after

    def _watch(self) -> None:
        while True:
            with self._guard:
                self._guard.wait_for(lambda: self._changed)
                channels, self._changed = self._changed, set()
            began = time.monotonic()
            while channels:
                self._compare(channels.pop())
            time.sleep(max(GATHERING_SECONDS, (time.monotonic() - began) * REST_PER_LOOK))

    def _compare(self, token: str) -> None:
        known = self._known.pop(token, dict.fromkeys(ROLES, Types()))
        with suppress(Refused):  # the channel has been removed
            now = self._known[token] = self._types(token)
            for about in ROLES:
                for record in self._channels.listeners(token, about) if now[about] != known[about] else ():
                    self._tell(
                        Recipient(token, record.role, record.callback, about), known[about], now[about]
                    )

    def _deliver(self, recipient: Recipient, told: Types) -> None:
        while True:
            with self._guard:
                types = self._unsent[recipient]
                if types == told:
                    del self._unsent[recipient]
                    return
            try:
                self._call(recipient, from_types(types - told), from_types(told - types))
            except (CORBA.NO_IMPLEMENT, CORBA.BAD_OPERATION):
                pass  # how a client says that it has no use for updates
            except (CORBA.Exception, Refused) as error:
                with suppress(Refused):
                    path = self._channels.with_token(recipient.token).path
                    log.info("update_not_delivered", channel=path, reason=describe(error))
            told = types

    def _call(self, recipient: Recipient, added: list[Any], removed: list[Any]) -> None:
        self._objects.may_call.wait()
        check_callback(
            self._objects, self._channels.with_token(recipient.token), recipient.role, recipient.callback
        )
        offers = recipient.about == "supplier"
        interface = CosNotifyComm.NotifyPublish if offers else CosNotifyComm.NotifySubscribe
        client = self._objects.orb.string_to_object(wire.prefer_utf8(recipient.callback))._unchecked_narrow(
            interface
        )
        omniORB.setClientCallTimeout(client, COURTESY_SECONDS * 1000)
        (client.offer_change if offers else client.subscription_change)(added, removed)
