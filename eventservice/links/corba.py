"""A target that is given as a CORBA reference. What answers there decides which guarantee it gets."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.client.link import CLOSE_SECONDS, Address, Link
from eventservice.client.retry import RetryPolicy
from eventservice.corba.ior import object_key, tcp_addresses
from eventservice.errors import cause_of
from eventservice.links import inlet
from eventservice.links.target import (
    ANSWER_SECONDS,
    Batch,
    Failure,
    Outage,
    Reached,
    Rejected,
    Target,
    payloads_of,
    seconds_for,
)
from eventservice.orb.operations import invoker_of
from eventservice.stubs import ES
from eventservice.wire.limits import may_be_too_large

import CosEventChannelAdmin as Cos
import CosNotifyChannelAdmin as Notify

FAIL_OVER_SECONDS = 0.3  # enough to try each address of a service
MAX_CUTS = 3
ABOUT_THE_EVENT = (CORBA.MARSHAL, CORBA.DATA_CONVERSION, CORBA.BAD_PARAM, CORBA.BAD_TYPECODE, CORBA.BAD_QOS)


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except CORBA.Exception as error:
        raise Outage(_explained(error)) from None


def _explained(error: Exception) -> str:
    name = type(error).__name__
    match error:
        case CORBA.TIMEOUT():
            return "the target does not answer"
        case CORBA.TRANSIENT(minor=omniORB.TRANSIENT_ConnectFailed):
            return "cannot connect to the target"
        case CORBA.COMM_FAILURE():
            return "the connection to the target broke"
        case CORBA.OBJECT_NOT_EXIST():
            return "the target has no such channel, or has dropped the link's proxy"
        case CORBA.BAD_PARAM(minor=omniORB.BAD_PARAM_BadURIOther | omniORB.BAD_PARAM_BadSchemeSpecificPart):
            return "the target's reference is malformed, or its name is not bound"
        case CORBA.SystemException() if cause := cause_of(error.minor):
            return f"at the target, {cause.meaning}; {cause.cure}"
        case CORBA.SystemException():
            return f"the target raised {name} (minor 0x{error.minor:x})"
    return f"the target raised {name}"


class CorbaTarget(Target):
    def __init__(self, reference: str, link: str) -> None:
        self._reference = reference
        self._link = link
        self._found: Target | None = None

    def open(self) -> Reached:
        """After a failure it looks anew, since a name may have been bound to another channel."""
        if isinstance(self._found, _Service) and not self._reference.startswith("corbaname:"):
            return self._found.open()  # which moves on to the service's next address
        if self._found:
            with suppress(Outage):
                return self._found.open()
            self.close()
        with _as_outage():
            channel = omniORB.orb.string_to_object(self._reference)
            if CORBA.is_nil(channel):
                raise Outage("the target's reference is nil")
            is_ours = channel._is_a(ES.EventChannel._NP_RepositoryId)
        self._found = _Service(channel, self._link) if is_ours else _OtherChannel(channel)
        self.max_events = self._found.max_events
        return self._found.open()

    def send(self, batch: Batch) -> None:
        assert self._found
        self._found.send(batch)

    def close(self) -> None:
        if self._found:
            self._found.close()
        self._found = None


class _Service(Target):
    """A channel of another eventservice."""

    max_events = inlet.MAX_EVENTS

    def __init__(self, channel: Any, link: str) -> None:
        reference = omniORB.orb.object_to_string(channel)
        addresses = ",".join(str(Address(*each)) for each in sorted(tcp_addresses(reference)))
        # A subscription's reference, GROUP/CHANNEL/NAME, serves suppliers as its channel's does.
        self._channel = "/".join(object_key(reference).decode(errors="replace").split("/")[:2])
        self._link, self._ticket = link, ""
        with inlet.as_failures():
            self._service = Link(addresses, ANSWER_SECONDS, RetryPolicy(FAIL_OVER_SECONDS))

    def open(self) -> Reached:
        reached, self._ticket = inlet.open_inlet(self._service, self._channel, self._link)
        return reached

    def send(self, batch: Batch) -> None:
        self._ticket = inlet.deliver(
            self._service, self._channel, self._link, self._ticket, batch.position, batch.upstream,
            payloads_of(batch.events), [event.detail.order_key for event in batch.events],
        )  # fmt: skip


class _OtherChannel(Target):
    """Any CosEvent channel. A Notification channel gets structured events as such, and another in anys."""

    max_events = 100  # after a crash, it gets up to so many again

    def __init__(self, channel: Any) -> None:
        with _as_outage():
            self._has_structured = channel._is_a(Notify.EventChannel._NP_RepositoryId)
            if not (self._has_structured or channel._is_a(Cos.EventChannel._NP_RepositoryId)):
                raise Outage("the target is not an event channel")
        self._channel = channel._unchecked_narrow(Cos.EventChannel)
        self._proxies: dict[bool, Any] = {}  # by whether it takes structured events
        self._cuts = 0, 0  # an event's id, and how often in a row its push has broken the connection

    def open(self) -> Reached:
        """With new proxies, since the channel may have restarted."""
        self.close()
        with _as_outage():
            self._proxy(structured=False)
        return Reached()

    def _proxy(self, *, structured: bool) -> Any:
        if structured not in self._proxies:
            if structured:
                admin = self._channel._unchecked_narrow(Notify.EventChannel)._get_default_supplier_admin()
                made, _ = admin.obtain_notification_push_consumer(Notify.STRUCTURED_EVENT)
                proxy = self._proxies[True] = _in_utf8(made, Notify.StructuredProxyPushConsumer)
                proxy.connect_structured_push_supplier(None)
            else:
                made = self._channel.for_suppliers().obtain_push_consumer()
                proxy = self._proxies[False] = _in_utf8(made, Cos.ProxyPushConsumer)
                proxy.connect_push_supplier(None)
        return self._proxies[structured]

    def send(self, batch: Batch) -> None:
        with _as_outage():
            if not batch.events and self._proxy(structured=False)._non_existent():
                raise CORBA.OBJECT_NOT_EXIST
        for done, (event, payload) in enumerate(zip(batch.events, payloads_of(batch.events), strict=True)):
            try:
                self._push(event.id, payload)
            except Failure as failure:
                failure.done = done
                raise

    def _push(self, event_id: int, payload: bytes) -> None:
        structured = self._has_structured and wire.is_structured(payload)
        with _as_outage():
            proxy = self._proxy(structured=structured)
        interface, name, convert = (
            (Notify.StructuredProxyPushConsumer, "push_structured_event", wire.to_structured)
            if structured
            else (Cos.ProxyPushConsumer, "push", wire.to_any)
        )
        omniORB.setClientCallTimeout(proxy, int(seconds_for(len(payload)) * 1000))
        try:
            invoker_of(proxy)(name, wire.operation_of(interface, name), (convert(payload),))
        except ABOUT_THE_EVENT as error:
            raise Rejected(f"the target refused it with {type(error).__name__}") from None
        except CORBA.Exception as error:
            if isinstance(error, CORBA.COMM_FAILURE) and may_be_too_large([payload]):
                self._note_cut(event_id, proxy)
            raise Outage(_explained(error)) from None

    def _note_cut(self, event_id: int, proxy: Any) -> None:
        with _as_outage():
            if not proxy._non_existent():
                self._cuts = event_id, self._cuts[1] + 1 if self._cuts[0] == event_id else 1
                if self._cuts[1] >= MAX_CUTS:
                    raise Rejected(
                        "the target cuts the connection at it; its message size limit may be too low"
                    )

    def close(self) -> None:
        while self._proxies:
            structured, proxy = self._proxies.popitem()
            omniORB.setClientCallTimeout(proxy, CLOSE_SECONDS * 1000)
            with suppress(CORBA.Exception):
                getattr(proxy, f"disconnect_{'structured_' if structured else ''}push_consumer")()


def _in_utf8(proxy: Any, interface: Any) -> Any:
    orb = omniORB.orb
    return orb.string_to_object(wire.prefer_utf8(orb.object_to_string(proxy)))._unchecked_narrow(interface)
