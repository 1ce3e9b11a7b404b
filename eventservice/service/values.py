"""What crosses the service's boundary. None of it changes, and none of it leads back into the core."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Literal, NamedTuple, Protocol

from eventservice.core.channel.routing import order_key_of as order_key_of
from eventservice.core.clients.clients import CONNECTION_FAILED as CONNECTION_FAILED
from eventservice.core.clients.presence import SUSPENDED as SUSPENDED
from eventservice.core.clients.presence import UNREACHABLE as UNREACHABLE
from eventservice.core.clients.session import Request as Request
from eventservice.core.clients.session import SourceOptions as SourceOptions
from eventservice.core.clients.session import key_digest as key_digest
from eventservice.core.event import PendingEvent
from eventservice.core.limits import Limits
from eventservice.core.notification.endpoint import InvalidType as InvalidType
from eventservice.core.notification.filter import Constraint as Constraint
from eventservice.core.notification.filter import Entry as Entry
from eventservice.core.notification.filter import NotFound as NotFound
from eventservice.core.notification.filter import Types as Types
from eventservice.core.notification.filter import check_size as check_size
from eventservice.core.records import AdminRecord, ChannelRecord, FilterRecord, ProxyRecord, Role
from eventservice.core.subscription.backoff import Failure as Failure

Outgoing = Sequence[tuple[str, PendingEvent]]  # each with its channel's name
# An admin by its role, or a proxy; and its key. A view is a default admin's proxy, by that admin and its id.
EndpointId = tuple[Literal["supplier", "consumer", "proxy", "supplier view", "consumer view"], str]


class Caller(Protocol):
    """Who makes a call. It is valid for as long as that call lasts."""

    arrived: int  # what `Service.arrival` said as the call came in

    @property
    def address(self) -> str:
        """HOST:PORT, which also names its connection."""

    def will_block(self) -> None:
        """From now on, a break of its connection has to cancel the call at once."""


class ChannelView(NamedTuple):
    record: ChannelRecord
    limits: Limits
    path: str
    key: str  # of its object
    static: bool


class EndpointView(NamedTuple):
    """An admin or a proxy."""

    record: AdminRecord | ProxyRecord
    admin: AdminRecord
    channel: ChannelView
    subscription: str  # the name of the one that it attaches consumers to, if any
    filters: dict[str, str]  # their keys, by id
    mappings: dict[str, str]  # the keys of its priority_filter and lifetime_filter


class Handle(NamedTuple):
    """What a session's holder has."""

    token: str
    epoch: int
    name: str = ""
    packed: bool = False  # events travel in their stored form


class Detail(NamedTuple):
    """ES::Detail."""

    order_key: str
    replayed: bool


class Received(NamedTuple):
    """The lists run side by side. `details` is empty if no event has any."""

    ids: list[int]
    failures: list[int]
    payloads: list[bytes]
    details: list[Detail]
    checkpoints: dict[int, bytes]  # by event id
    times: list[float]  # of their pushes


class Prepared(NamedTuple):
    xid: str
    name: str  # this and the next two are its session's
    epoch: int
    number: int
    prepared_at: float
    channels: list[str]  # their tokens


class Coordinator(NamedTuple):
    """Of a global transaction. It is stored with the prepared work."""

    name: str  # for operators
    recovery: str  # the reference at which to ask for the outcome; empty if it gave none
    channel: str  # the token of the first that was used. This and the rest decide which addresses are allowed
    role: Role
    address: str  # of the client that named it


class Undelivered(Enum):
    """Why a pull's events did not reach the client."""

    ABANDONED = "the consumer had cancelled its call or closed its connection"
    UNREAD = "the consumer closed before reading the reply; its message size limit may be too low"
    UNSENDABLE = "the consumer's code set or GIOP version cannot carry the event"
    # With these, the client may have the events after all.
    RESET = "the consumer's connection broke after the reply, so it may not have the event"
    IN_DOUBT = "the consumer closed after an event with text outside Latin-1, which it may not have read"


class PullReply(Protocol):
    undo: Callable[[Undelivered], None] | None  # gives the events back

    def fit(self, payloads: Sequence[bytes]) -> int:
        """How many of these events the reply can carry. 0 if nobody waits for it any more."""


class Listener(Protocol):
    """Hears of what has changed, on the thread that changed it, once that holds no lock."""

    def channel_changed(self, channel: ChannelView) -> None:
        """It was made or removed."""

    def subscription_changed(self, path: str, name: str) -> None:
        """A named one was made or removed."""

    def proxy_connected(self, key: str) -> None: ...

    def proxy_closed(self, channel: ChannelView, record: ProxyRecord) -> None:
        """Its client is to be told."""

    def probe(self, key: str, asked_at: float) -> None:
        """Start a call that asks whether this proxy's client is there."""

    def types_changed(self, channel: ChannelView) -> None:
        """The event types that its clients offer or want may have changed."""

    def filter_changed(self, changed: FilterRecord, types_before: Types) -> None: ...
