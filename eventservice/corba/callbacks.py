"""Calling clients, and reading what their errors mean. No lock is ever held during a call."""

import contextlib
from typing import Any

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.corba.addresses import check_callback
from eventservice.corba.kinds import kind_of
from eventservice.corba.objects import Objects, Reference
from eventservice.core import absence, clients
from eventservice.core.channels import Proxy
from eventservice.errors import Refused

COURTESY_SECONDS = 5  # for calls that carry no event

# With any other minor code, a TRANSIENT is the client's own answer.
NO_CONNECTION = (
    omniORB.TRANSIENT_ConnectFailed,
    omniORB.TRANSIENT_ConnectionClosed,
    omniORB.TRANSIENT_FailedOnForwarded,
    omniORB.TRANSIENT_NoUsableProfile,
)


def client_of(objects: Objects, proxy: Proxy, callback: str, seconds: float) -> Reference:
    """Call this on the thread that will use the reference. 0 seconds is no timeout."""
    objects.may_call.wait()
    check_callback(objects, proxy.channel, proxy.record.role, callback, proxy.record.address)
    callback = wire.prefer_utf8(callback)
    # _narrow could block, and would lose the timeout.
    client = objects.orb.string_to_object(callback)._unchecked_narrow(kind_of(proxy.record).client_interface)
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


def why_absent(objects: Objects, proxy: Proxy, callback: str) -> str:
    """Ask whether the client is there. Empty if it is."""
    try:
        gone = client_of(objects, proxy, callback, COURTESY_SECONDS)._non_existent()
    except Refused as refusal:
        return str(refusal)
    except CORBA.SystemException as error:
        # Any other error is an answer, if only that it does not know the operation.
        return describe(error) if unreachable(error) or isinstance(error, CORBA.OBJECT_NOT_EXIST) else ""
    return "OBJECT_NOT_EXIST" if gone else ""


def probe(objects: Objects, proxy: Proxy) -> None:
    """Note whether the proxy's client is still there, and reclaim it if it has been away too long."""
    engine, record = objects.engine, proxy.record
    asked_at = proxy.probed_at = engine.broker.now()
    reason = why_absent(objects, proxy, record.callback)
    with engine.lock:
        if not absence.probed(engine.broker, proxy, asked_at, reason):
            return
    with contextlib.suppress(Refused), engine.exclusive() as broker:  # else at the next probe
        if absence.probed(broker, proxy, asked_at, reason):
            clients.close(broker, proxy, absence.RECLAIMED)


def say_goodbye(objects: Objects, proxy: Proxy) -> None:
    with contextlib.suppress(CORBA.Exception, Refused):
        client = client_of(objects, proxy, proxy.record.callback, COURTESY_SECONDS)
        getattr(client, kind_of(proxy.record).client_disconnect)()
