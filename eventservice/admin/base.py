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
    """Marks a method that changes records. A long call may change them only before its first yield."""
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
        if service.broker.committer.large.applying:  # a crash has cut it short, and the turn finishes it
            service.run_exclusive(lambda: None)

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
        if found := clients.with_id(client_id):
            return found
        raise self._client_error(clients.channel, f"has no client {client_id}; see which it has")

    def _subscriber(self, channel: Channel, number: int | None, name: str | None) -> Proxy | None:
        """The owner of the MultiCast subscription with this id or name, if either is given."""
        if channel.record.ptp and (number, name) != (None, None):
            raise UsageError(f"the consumers of {channel.path} share one queue; leave out the consumer")
        clients = self._broker.clients_of(channel)
        if name is not None:
            named = (p for p in clients.proxies.values() if name in (p.record.session, p.record.subscription))
            numbers = {proxy.record.member_of or proxy.record.id for proxy in named if proxy.consumer}
            if len(numbers) != 1:
                how_many = "several subscribers" if numbers else "no subscriber"
                raise self._client_error(channel, f"has {how_many} called {name}; see their ids")
            number = numbers.pop()
        if number is None:
            return None
        proxy = self._client(clients, self._client(clients, number).record.member_of or number)
        if not proxy.consumer or proxy.record.resume_from:
            raise self._client_error(
                channel, f"has {proxy.label}, which does not collect events; see who does"
            )
        return proxy

    def _client_error(self, channel: Channel, problem: str) -> CommandError:
        listing = self._home.command("esmonitorchnl", "-g", channel.record.group, "-c", channel.record.name)
        return CommandError(f"{channel.path} {problem}: {listing}")

    def _no_such(self, kind: str, name: str) -> CommandError:
        listing = self._home.command("essetcnfchnl", "-l")
        return CommandError(f"no such {kind} {name} in {self._home.path}; {listing} lists the channels")
