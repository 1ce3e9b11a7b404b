"""Which addresses the ORB may call back.

A reference is checked before it is accepted or used. The ORB can still be led elsewhere, by a
LOCATION_FORWARD or by a name that resolves differently the second time, so each connection that it then
opens is checked too, and cut before anything is sent.
"""

import socket
import threading
from collections.abc import Callable
from functools import partial

import omniORB

from eventservice.corba import sockets
from eventservice.corba.ior import Address, tcp_addresses
from eventservice.corba.objects import Objects
from eventservice.core.records import SERVICE_OBJECT, Role
from eventservice.network import is_among, join_address, networks
from eventservice.orb import hooks
from eventservice.service.api import Service
from eventservice.service.callers import LOOPBACK, Networks, refusal
from eventservice.service.values import ChannelView

MAX_ADDRESSES = 32  # in one reference; each may cost a name look-up
INWARD = LOOPBACK + networks("0.0.0.0 ::")  # these mean the service's machine, whoever names them
REFUSED = "callback_not_allowed"


class _CallingBack(threading.local):
    may_call: Callable[[str], bool] | None = None  # the rule for the reference that this thread last checked


_calling_back = _CallingBack()


def guard_callbacks(service: Service) -> None:
    """Call this once the ORB has started."""
    own = (address.partition("%")[0] for address in omniORB.myIPAddresses())
    service.callers.this_machine = LOOPBACK + networks(" ".join(own))
    hooks.never_retry_calls()


def check_callback(
    objects: Objects, channel: ChannelView, role: Role, callback: str, owner: str = ""
) -> None:
    """Raise Refused(NOT_ALLOWED) unless every address in the reference is allowed. No lock may be held.

    `owner` is the address of the client that gave the reference. Without one, the
    reference has been accepted before, and its own address stands in.
    """
    callers, allowed = objects.service.callers, objects.service.allowed
    listed = channel.limits.supallow if role == "supplier" else channel.limits.conallow
    addresses = tcp_addresses(callback)
    if not 0 < len(addresses) <= MAX_ADDRESSES:
        raise refusal(owner, REFUSED, channel=channel.path, reason=f"it has {len(addresses)} TCP addresses")
    _calling_back.may_call = None
    if not allowed and not listed and (not owner or is_among(owner, callers.this_machine)):
        return
    owner = owner or min(_resolve(min(addresses)), default="")
    may_call = _calling_back.may_call = partial(_may_call, callers.this_machine, allowed, listed, owner)
    # A link between two channels names the service itself.
    ours = tcp_addresses(objects.orb.object_to_string(objects.named_reference(SERVICE_OBJECT, "")))
    for address in addresses - ours:
        targets = _resolve(address)
        if not targets or not all(map(may_call, targets)):
            reason = "it is not allowed" if targets else "its name does not resolve"
            raise refusal(
                join_address(address[0][:255], address[1]), REFUSED, channel=channel.path, reason=reason
            )


def _may_call(this_machine: Networks, allowed: Networks, listed: Networks, owner: str, target: str) -> bool:
    at_home = is_among(owner, this_machine)
    if at_home and is_among(target, this_machine + INWARD):
        return not listed or is_among(owner, listed) or is_among(target, listed)
    in_service = is_among(target, allowed) if allowed else at_home
    return in_service and not is_among(target, INWARD) and (not listed or is_among(target, listed))


def _resolve(address: Address) -> list[str]:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [join_address(str(each[4][0]), address[1]) for each in found]


def check_connection(address: str) -> None:
    """Call this on the thread that has just connected, before it sends anything."""
    may_call = _calling_back.may_call
    if may_call is None or may_call(address):
        return
    refusal(address, REFUSED, reason="an allowed reference led to it")
    # The ORB offers no veto, and does not say which socket it is.
    for connection, peer in sockets.tcp_sockets():
        if peer == address:
            sockets.cut(connection)
