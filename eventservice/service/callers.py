"""Who is calling, whether they may, and whether their connection is still there."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol
from weakref import WeakSet

from eventservice import log
from eventservice.core.limits import Limits
from eventservice.errors import Cause, Refused
from eventservice.network import Network, host_of, is_among, networks
from eventservice.service.values import Caller

Networks = tuple[Network, ...]

LOOPBACK = networks("127.0.0.0/8 ::1")


class Client(Protocol):
    """Whatever has to hear of the end of the connection that it is used over."""

    peer: str

    def connection_failed(self, peer: str) -> object: ...


def refusal(address: str, action: str = "not_allowed", **fields: str) -> Refused:
    log.warning(action, address=host_of(address), **fields)
    return Refused(Cause.NOT_ALLOWED)


def check(caller: Caller, listed: Networks) -> None:
    """Apply a channel's -supallow or -conallow. They bind this machine too."""
    if listed and not is_among(caller.address, listed):
        raise refusal(caller.address)


def check_either(caller: Caller, limits: Limits) -> None:
    """For filters, which serve both sides of a channel."""
    if limits.supallow and limits.conallow:
        check(caller, limits.supallow + limits.conallow)


class Callers:
    def __init__(self) -> None:
        self.this_machine = LOOPBACK  # with its other addresses, once the ORB has found them
        self.failed: set[str] = set()  # connections that have broken while calls of theirs may still run
        self.failures: SimpleQueue[tuple[str, list[Client]]] = SimpleQueue()  # for the monitor
        self.on_failure: Callable[[], None] = lambda: None  # wakes the monitor
        self.blocked: dict[str, int] = {}  # by connection, how many of its calls wait for events
        self._clients: dict[str, WeakSet[Client]] = {}

    def is_allowed(self, peer: str, allowed: Networks) -> bool:
        """By -allow. Empty means this machine alone: it can be cleared while the port is still open."""
        return is_among(peer, self.this_machine) or is_among(peer, allowed)

    def admit(self, peer: str, allowed: Networks) -> None:
        if not self.is_allowed(peer, allowed):
            raise refusal(peer)

    def watch(self, client: Client, peer: str) -> None:
        """Note that `client` is being used over this connection."""
        if client.peer != peer:
            client.peer = peer
            if peer not in self.failed:  # otherwise the failure could be taken for an orderly close
                self._clients.setdefault(peer, WeakSet()).add(client)
        if peer in self.failed:
            self.failures.put((peer, [client]))
            self.on_failure()

    def block(self, client: Client, caller: Caller) -> None:
        """As `watch`, for a call that is about to wait for events. Follow it with `unblock`."""
        self.watch(client, peer := caller.address)
        self.blocked[peer] = self.blocked.get(peer, 0) + 1
        caller.will_block()

    def unblock(self, peer: str) -> None:
        self.blocked[peer] -= 1
        if not self.blocked[peer]:
            del self.blocked[peer]

    # The ORB calls these on its own threads, so they take no lock.

    def connection_failed(self, peer: str) -> None:
        self.failed.add(peer)
        if clients := self._clients.pop(peer, None):
            self.failures.put((peer, list(clients)))
            self.on_failure()

    def connection_closed(self, peer: str) -> None:
        self.failed.discard(peer)
        for client in self._clients.pop(peer, ()):
            if client.peer == peer:
                client.peer = ""
