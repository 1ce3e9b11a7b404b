"""Who is calling, whether they may, and whether their connection is still there."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache
from queue import SimpleQueue
from typing import Protocol
from weakref import WeakSet

from eventservice import log
from eventservice.core.proxy import Proxy
from eventservice.core.session import Session
from eventservice.core.settings import Limits, Network, networks
from eventservice.errors import Cause, Refused

Client = Proxy | Session
Networks = tuple[Network, ...]

LOOPBACK = networks("127.0.0.0/8 ::1")


def host_of(address: str) -> str:
    """A port that listens on every address sees IPv4 callers in their IPv6 form."""
    return re.sub(r"^::ffff:(?=\d+\.)", "", address.rpartition(":")[0].strip("[]"))


@lru_cache(4096)
def is_among(address: str, listed: Networks) -> bool:
    """Whether HOST:PORT, with a numeric host, lies in one of the networks."""
    try:
        host = ipaddress.ip_address(host_of(address))
    except ValueError:
        return False
    return any(host in network for network in listed)


def refusal(address: str, action: str = "not_allowed", **fields: str) -> Refused:
    log.warning(action, address=host_of(address), **fields)
    return Refused(Cause.NOT_ALLOWED)


class Undelivered(Enum):
    """Why a pull's events did not reach the client."""

    ABANDONED = "the consumer had cancelled its call or closed its connection"
    UNREAD = "the consumer closed before reading the reply; its message size limit may be too low"
    UNSENDABLE = "the consumer's code set or GIOP version cannot carry the event"
    # With these, the client may have the events after all.
    RESET = "the consumer's connection broke after the reply, so it may not have the event"
    IN_DOUBT = "the consumer closed after an event with text outside Latin-1, which it may not have read"


class PullReply(Protocol):
    undo: Callable[[Undelivered], None] | None  # gives the events back; called with no lock held

    def fit(self, payloads: Sequence[bytes]) -> int:
        """How many of these events the reply can carry. 0 if nobody waits for it any more."""


class Callers:
    def __init__(self) -> None:
        self.current: Callable[[], str] = str  # HOST:PORT of the call on this thread; the ORB sets it
        self.this_machine = LOOPBACK  # with its other addresses, once the ORB has found them
        self.failed: set[str] = set()  # connections that have broken while calls of theirs may still run
        self.failures: SimpleQueue[tuple[str, list[Client]]] = SimpleQueue()  # for the monitor
        self.on_failure: Callable[[], None] = lambda: None  # wakes the monitor
        self.blocked: dict[str, int] = {}  # by connection, how many of its calls wait for events
        self.on_block: Callable[[], None] = lambda: None  # has the ORB watch the current call's connection
        self._clients: dict[str, WeakSet[Client]] = {}

    def is_allowed(self, peer: str, allowed: Networks) -> bool:
        """By -allow. Empty means this machine alone: it can be cleared while the port is still open."""
        return is_among(peer, self.this_machine) or is_among(peer, allowed)

    def admit(self, peer: str, allowed: Networks) -> None:
        if not self.is_allowed(peer, allowed):
            raise refusal(peer)

    def check(self, listed: Networks) -> None:
        """Apply a channel's -supallow or -conallow to the current call. They bind this machine too."""
        if listed and not is_among(peer := self.current(), listed):
            raise refusal(peer)

    def check_either(self, limits: Limits) -> None:
        """For filters, which serve both sides of a channel."""
        if limits.supallow and limits.conallow:
            self.check(limits.supallow + limits.conallow)

    def recheck_consumer(self, allowed: Networks, limits: Limits) -> None:
        """For a consumer whose call was blocked while the settings changed."""
        self.admit(self.current(), allowed)
        self.check(limits.conallow)

    def watch(self, client: Client) -> str:
        """Note that `client` is being used over the current connection, and return that."""
        peer = self.current()
        if client.peer != peer:
            client.peer = peer
            if peer not in self.failed:  # otherwise the failure could be taken for an orderly close
                self._clients.setdefault(peer, WeakSet()).add(client)
        if peer in self.failed:
            self.failures.put((peer, [client]))
            self.on_failure()
        return peer

    def block(self, client: Client) -> str:
        """As `watch`, for a call that is about to wait for events. Follow it with `unblock`."""
        peer = self.watch(client)
        self.blocked[peer] = self.blocked.get(peer, 0) + 1
        self.on_block()
        return peer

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
