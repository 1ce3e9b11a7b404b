"""The servants of all proxies. Each kind is this one class under its own operation names."""

from typing import Any, ClassVar

from eventservice.corba import callbacks
from eventservice.corba.addresses import check_callback
from eventservice.corba.forms import CODECS, Codec, check_headers
from eventservice.corba.interceptors import decoding, pass_key_first
from eventservice.corba.kinds import KINDS, PROXY_KINDS, Kind
from eventservice.corba.nodes import NodeServant
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.properties import other_ranges, refusing, request_of
from eventservice.corba.references import admin_reference
from eventservice.corba.replies import Reply, track_results
from eventservice.corba.threads import require_callback_thread
from eventservice.corba.updates import Updates, from_types
from eventservice.core import clients, event_types, headers, qos
from eventservice.core.calls import wake_all
from eventservice.core.channels import Proxy
from eventservice.core.records import Role
from eventservice.errors import Cause, Refused
from eventservice.service import traffic

import CosNotifyChannelAdmin
from CosNotifyChannelAdmin import ALL_NOW_UPDATES_OFF, ALL_NOW_UPDATES_ON, NONE_NOW_UPDATES_ON


class ProxyServant(NodeServant):
    kind: ClassVar[Kind]
    codec: ClassVar[Codec]

    def subject(self) -> Proxy:
        return self.engine.proxy(self.key())

    def connect(self, client: Reference) -> None:
        engine = self.engine
        with engine.lock:
            proxy = self.subject()
        if client is not None and proxy.driven and proxy.durable and proxy.counted and not proxy.trouble:
            callbacks.probe(self.objects, proxy)  # its owner may have restarted with no event to show it
        callback = "" if client is None else self.objects.orb.object_to_string(client)
        if callback:
            check_callback(self.objects, proxy.channel, proxy.record.role, callback)
        if proxy.driven and not proxy.record.connected_at:
            require_callback_thread()
        link = self.objects.key_of(client, PROXY_KINDS)
        with self.changing() as proxy:
            clients.connect(
                self.broker, proxy, address=engine.callers.current(), callback=callback, link=link
            )

    def disconnect(self) -> None:
        with self.changing() as proxy:
            clients.close(self.broker, proxy, "the client disconnected", tell_client=True)

    def accept(self, key: str, argument: Any) -> None:
        drafts = self.codec.drafts(argument)
        if self.codec.has_headers:
            check_headers(drafts, self.place)
        traffic.push(self.engine, key, drafts)
        decoding.push = None

    def hand_over(self, most: int = 1, *, wait: bool = True) -> Reply:
        reply = Reply(key := self.key())
        if payloads := traffic.pull(self.engine, key, self._batch(most), wait=wait, reply=reply):
            return reply.send(self.codec.argument, payloads)
        return reply.send_nothing(self.codec.nothing)

    def try_hand_over(self, most: int = 1) -> Reply:
        return self.hand_over(most, wait=False)

    def _batch(self, most: int) -> int:
        if most < 1:
            raise Refused(Cause.BAD_ARGUMENT)
        return most if most == 1 else min(most, qos.LARGEST_PULL, self.place().in_force("MaximumBatchSize"))

    # ---- What only Notification's skeletons have ----

    def _get_MyType(self) -> Any:
        self.place()
        return self.kind.proxy_type

    def _get_MyAdmin(self) -> Reference:
        with self.engine.lock:
            admin = self.subject().admin
        return admin_reference(self.objects, admin)

    def _suspend(self, suspended: bool, if_already: Any) -> None:
        with self.engine.exclusive() as broker:
            proxy = self.subject()
            if not proxy.record.connected_at:
                raise CosNotifyChannelAdmin.NotConnected()
            if proxy.record.suspended == suspended:
                raise if_already()
            broker.save(proxy, suspended=suspended)
            wake_all([proxy])

    def suspend_connection(self) -> None:
        self._suspend(True, CosNotifyChannelAdmin.ConnectionAlreadyInactive)

    def resume_connection(self) -> None:
        self._suspend(False, CosNotifyChannelAdmin.ConnectionAlreadyActive)

    def _obtain_types(self, role: Role, mode: Any) -> list[Any]:
        wants_updates = mode in (ALL_NOW_UPDATES_ON, NONE_NOW_UPDATES_ON)
        with self.engine.exclusive() as broker:
            proxy = self.subject()
            if proxy.record.wants_updates != wants_updates:
                broker.save(proxy, wants_updates=wants_updates)
            if mode not in (ALL_NOW_UPDATES_ON, ALL_NOW_UPDATES_OFF):
                return []
            return from_types(event_types.of_channel(broker, proxy.channel, role))

    def obtain_offered_types(self, mode: Any) -> list[Any]:
        return self._obtain_types("supplier", mode)

    def obtain_subscription_types(self, mode: Any) -> list[Any]:
        return self._obtain_types("consumer", mode)

    def validate_event_qos(self, properties: list[Any]) -> list[Any]:
        place, request = self.place(), request_of(properties)
        with refusing(qos.QOS):
            headers.HeadedDraft(b"", request, self.broker.wall()).check(place)
        return other_ranges(headers.available(place), request)


def _servant_class(kind: Kind) -> type[ProxyServant]:
    members: dict[str, Any] = {
        "kind": kind,
        "codec": CODECS[kind.form],
        kind.connect: ProxyServant.connect,
        kind.disconnect: ProxyServant.disconnect,
    }
    if not kind.driven and kind.role == "supplier":
        members[kind.transfer] = ProxyServant.accept
    elif not kind.driven:
        members[kind.transfer] = ProxyServant.hand_over
        members[f"try_{kind.transfer}"] = ProxyServant.try_hand_over
    return type(kind.name, (ProxyServant, kind.skeleton), members)


def serve_proxies(objects: Objects, updates: Updates) -> None:
    for kind in KINDS.values():
        servant_class = _servant_class(kind)
        if not kind.driven and kind.role == "supplier":
            pass_key_first(objects, servant_class, kind.transfer)
        elif not kind.driven:
            track_results(servant_class, kind.transfer)
            track_results(servant_class, f"try_{kind.transfer}")
        objects.serve(kind.name, servant_class(objects, updates))
