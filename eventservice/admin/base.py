"""What the parts of the admin object share."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, TypeVar

from eventservice.core.channel import Channel
from eventservice.core.clients import Clients
from eventservice.core.proxy import Proxy
from eventservice.core.records import FACTORY_GROUPS, ChannelRecord
from eventservice.errors import CommandError, NoSuchChannel, UsageError
from eventservice.home import Home
from eventservice.service.api import Service

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

Json = dict[str, Any]
Emit = Callable[[Any], None]  # takes a long call's results as they come; it may block, or raise
# A long call is a generator. Other callers get the lock at each yield, and what is not None is emitted.
Steps = Generator[Any, None, T]


def exclusive(method: F) -> F:
    """Marks a method that changes records. Of a long call, only the first step may."""
    method.mode = "exclusive"  # type: ignore[attr-defined]
    return method


def unlocked(method: F) -> F:
    """Marks a method that runs without the service's lock."""
    method.mode = "unlocked"  # type: ignore[attr-defined]
    return method


def streamed(method: Callable[..., Steps[T]]) -> Callable[..., T]:
    """Turns a long call's generator into a method that takes `emit`."""

    @unlocked
    def run(self: "Part", *, emit: Emit = lambda _: None, **arguments: Any) -> T:
        return self._service.run_steps(method(self, **arguments), emit, exclusive=hasattr(method, "mode"))

    return run


def check_static_group(group: str) -> None:
    if group in FACTORY_GROUPS:
        raise UsageError(f"the group {group} holds a factory's channels; choose another name")


def new_channel(
    group: str, name: str, ptp: bool, persistent: bool, tran: bool, autodiscon: bool
) -> ChannelRecord:
    return ChannelRecord(group, name, ptp, persistent, tran or (ptp and persistent), autodiscon)


class Origin(Protocol):
    original: str  # HOST:PORT of the running service whose store this one is a copy of, or empty

    def make_independent(self) -> None: ...


class Running(Protocol):
    """What only a running service knows or can do."""

    address: str  # HOST:PORT at which a client on this machine reaches it

    @property
    def origin(self) -> Origin: ...

    def stop(self, *, gently: bool) -> None:
        """Returns at once."""


class Part:
    """Its public methods are called through `Admin.call`, which runs them with the service's lock held."""

    def __init__(self, service: Service, home: Home, running: Running | None) -> None:
        self._service = service
        self._broker = service.broker
        self._home = home
        self._running = running

    def _channel(self, path: str) -> Channel:
        try:
            return self._broker.channel(path)
        except NoSuchChannel:
            raise self._no_such("channel", path) from None

    def _channels(self, group: str, names: Sequence[str]) -> list[Channel]:
        """Without names, the whole group."""
        if names:
            return [self._channel(f"{group}/{name}") for name in dict.fromkeys(names)]
        channels = [channel for channel in self._broker.channels.values() if channel.record.group == group]
        if not channels:
            raise self._no_such("group", group)
        return channels

    def _client(self, clients: Clients, client_id: int) -> Proxy:
        found = next((each for each in clients.proxies.values() if each.record.id == client_id), None)
        if found is None:
            record = clients.channel.record
            listing = self._home.command("esmonitorchnl", "-g", record.group, "-c", record.name)
            raise CommandError(
                f"{clients.channel.path} has no client {client_id}; see which it has: {listing}"
            )
        return found

    def _no_such(self, kind: str, name: str) -> CommandError:
        listing = self._home.command("essetcnfchnl", "-l")
        return CommandError(f"no such {kind} {name} in {self._home.path}; {listing} lists the channels")
