"""Calling clients, and reading what their errors mean. No lock is ever held during a call."""

import contextlib
from typing import Any

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.corba.addresses import check_callback
from eventservice.corba.kinds import kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.core.records import ProxyRecord
from eventservice.errors import Refused
from eventservice.service.values import ChannelView

COURTESY_SECONDS = 5  # for calls that carry no event

# With any other minor code, a TRANSIENT is the client's own answer.
NO_CONNECTION = (
    omniORB.TRANSIENT_ConnectFailed,
    omniORB.TRANSIENT_ConnectionClosed,
    omniORB.TRANSIENT_FailedOnForwarded,
    omniORB.TRANSIENT_NoUsableProfile,
)


def client_of(objects: Objects, channel: ChannelView, record: ProxyRecord, seconds: float) -> Reference:
    """Call this on the thread that will use the reference. 0 seconds is no timeout."""
    objects.may_call.wait()
    check_callback(objects, channel, record.role, record.callback, record.address)
    # _narrow could block, and would lose the timeout.
    client = objects.orb.string_to_object(wire.prefer_utf8(record.callback))._unchecked_narrow(
        kind_of(record).client_interface
    )
    omniORB.setClientCallTimeout(client, int(seconds * 1000))
    return client


def describe(error: Any) -> str:
    name = type(error).__name__
    return f"{name} (minor 0x{error.minor:x})" if isinstance(error, CORBA.SystemException) else name


def connection_failed(error: Any) -> bool:
    return isinstance(error, CORBA.COMM_FAILURE) or (
        isinstance(error, CORBA.TRANSIENT) and error.minor in NO_CONNECTION
    )


def unreachable(error: Exception) -> bool:
    return connection_failed(error) or isinstance(error, CORBA.TIMEOUT)


def why_absent(objects: Objects, channel: ChannelView, record: ProxyRecord) -> str:
    """Ask whether the client is there. Empty if it is."""
    try:
        gone = client_of(objects, channel, record, COURTESY_SECONDS)._non_existent()
    except Refused as refusal:
        return str(refusal)
    except CORBA.SystemException as error:
        # Any other error is an answer, if only that it does not know the operation.
        return describe(error) if unreachable(error) or isinstance(error, CORBA.OBJECT_NOT_EXIST) else ""
    return "OBJECT_NOT_EXIST" if gone else ""


def probe(objects: Objects, key: str, asked_at: float) -> None:
    if found := objects.service.proxies.peek(key):
        objects.service.proxies.probed(key, asked_at, why_absent(objects, *found))


def disconnect(objects: Objects, channel: ChannelView, record: ProxyRecord) -> None:
    with contextlib.suppress(CORBA.Exception, Refused):
        getattr(client_of(objects, channel, record, COURTESY_SECONDS), kind_of(record).client_disconnect)()
