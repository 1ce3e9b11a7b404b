"""Calls to one service: its addresses, call timeouts, and exceptions with readable text.

Every call goes to an address that the application gave, whatever the service's references say. So a client
works through a tunnel, and can leave a frozen node that still accepts connections.
"""

import os
import re
from functools import cache
from typing import Any, NamedTuple

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.client import errors
from eventservice.client.retry import RetryPolicy
from eventservice.errors import Cause, Fenced, NoSuchChannel
from eventservice.orb.descriptors import marshal, unmarshal
from eventservice.orb.operations import invoker_of
from eventservice.stubs import ES
from eventservice.wire import descriptors as d
from eventservice.wire.ior import IIOP_PROFILE, IOR, TAG_INTERNET_IOP, stringified

DEFAULT_PORT = 11169
CLOSE_SECONDS = 3  # how long closing waits for a peer that does not answer
MAX_MESSAGE_BYTES = 32 << 20  # above the largest -edsize

# No endpoint: the ORB listens only once something asks for a POA, and this library never does.
ORB_OPTIONS = (
    *("-ORBnativeCharCodeSet", "UTF-8"),
    *("-ORBmaxGIOPConnectionPerServer", "10000"),  # by default, a sixth blocked call would wait its turn
    *("-ORBgiopMaxMsgSize", str(MAX_MESSAGE_BYTES)),
    *wire.ORB_OPTIONS,
)

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
_TAG_ALTERNATE_IIOP_ADDRESS = 3

_first_pid = cache(os.getpid)


def is_forked() -> bool:
    """A forked child shares its parent's sockets and commit numbers, so it must use neither."""
    return os.getpid() != _first_pid()


def refuse_if_forked() -> None:
    if os.getpid() != _first_pid():
        raise RuntimeError(
            "eventservice.client cannot be used in a process that was forked after connect(); "
            "fork before the first connect(), or use multiprocessing's spawn method"
        )


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(text: str) -> list[Address]:
    addresses = []
    for part in text.split(","):
        match = _ADDRESS.fullmatch(part.strip())
        if not match or not 0 < (port := int(match["port"] or DEFAULT_PORT)) < 1 << 16:
            raise ValueError(f"{text!r} is not an address; write HOST:PORT, or several with commas between")
        addresses.append(Address(match["ipv6"] or match["host"], port))
    return addresses


def readdressed(ior: str, address: Address) -> str:
    """The same object, with its code sets, at this one address."""
    type_id, profiles = unmarshal(IOR, bytes.fromhex(ior.removeprefix("IOR:")))
    major, minor, _, _, key, components = unmarshal(IIOP_PROFILE, dict(profiles)[TAG_INTERNET_IOP])
    components = [each for each in components if each[0] != _TAG_ALTERNATE_IIOP_ADDRESS]
    profile = marshal(IIOP_PROFILE, d.Record(major, minor, *address, key, components))
    return stringified(type_id, [d.Record(TAG_INTERNET_IOP, profile)])


class Link:
    """One service, at whichever of its addresses answers."""

    def __init__(self, address: str, timeout: float | None, retry: RetryPolicy) -> None:
        self.addresses = parse_addresses(address)
        self.current = self.addresses[0]
        self.timeout = timeout or (60 if len(self.addresses) == 1 else 10)
        self.orb = wire.start_orb(*ORB_OPTIONS)
        bare = Remote(self, ES.Service, None)
        self.service = Remote(self, ES.Service, retry.call(bare.call, "full_reference"))
        self.codeset: str = retry.call(self.service.call, "code_set")

    def fail_over(self, address: Address) -> None:
        if self.current == address:  # else another thread has moved on already
            self.current = self.addresses[(self.addresses.index(address) + 1) % len(self.addresses)]


class Remote:
    """An object of the service. With no reference, the one at its well-known key."""

    def __init__(self, link: Link, interface: Any, reference: Any, timeout: float | None = None) -> None:
        self.reference = reference
        self._link = link
        self._interface = interface
        self._timeout = timeout or link.timeout
        self._invokers: dict[Address, Any] = {}

    def with_timeout(self, seconds: float) -> "Remote":
        return Remote(self._link, self._interface, self.reference, seconds)

    def call(self, operation: str, *arguments: Any) -> Any:
        refuse_if_forked()
        address = self._link.current
        invoke = self._invokers.get(address) or self._bind(address)
        try:
            return invoke(operation, wire.operation_of(self._interface, operation), arguments)
        except ES.Fenced:
            raise Fenced("another worker has opened this session's name, or an operator removed it") from None
        except ES.NoSuchChannel as error:
            raise NoSuchChannel(error.name) from None
        except CORBA.SystemException as error:
            raise self._explained(error, address) from None

    def _explained(self, error: Any, address: Address) -> Exception:
        if isinstance(error, CORBA.TIMEOUT):
            words = f"the service at {address} did not answer within {self._timeout:g} s"
            error = errors.refusal(Cause.CALL_TIMEOUT, words, error.completed)
        elif cause := errors.cause(error):
            error._info = f"{cause.meaning}; {cause.cure}"
        elif errors.is_outage(error):
            error._info = (
                f"cannot reach the service at {address}; check the address, or start it with esstart"
            )
        if errors.is_outage(error):
            self._link.fail_over(address)
        explained: Exception = error
        return explained

    def _bind(self, address: Address) -> Any:
        orb = self._link.orb
        if self.reference is None:
            text = f"corbaloc::1.2@{address}/EventService"
        else:
            text = readdressed(orb.object_to_string(self.reference), address)
        target = orb.string_to_object(text)._unchecked_narrow(self._interface)
        omniORB.setClientCallTimeout(target, int(self._timeout * 1000))
        invoke = self._invokers[address] = invoker_of(target)
        return invoke
