"""What is stored about everything but events. Field names are part of the store's format."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

from eventservice.settings import Values

Role = Literal["supplier", "consumer"]  # the client's, not the proxy's
Mode = Literal["push", "pull"]
Form = Literal["event", "any", "structured", "sequence", "session"]  # "event" is plain CosEvent
Properties = dict[str, int]  # QoS and admin properties by their OMG names
ROLES: tuple[Role, ...] = ("supplier", "consumer")
PERSISTENT = 1  # CosNotification's value for both kinds of reliability
DEFAULT_ADMIN = 0  # the id of the admins that all clients share
EventTypes = list[list[str]]  # (domain, type) pairs

# The groups under which commands show the channels that each factory made.
OMNIEVENTS = "omniEvents"
NOTIFICATION = "NotificationService"
FACTORY_GROUPS = (OMNIEVENTS, NOTIFICATION)
# Object keys that no channel can have.
SERVICE_OBJECT = "EventService"
NOTIFICATION_KEYS = (NOTIFICATION, "NotifyEventChannelFactory")
RESERVED_KEYS = (SERVICE_OBJECT, OMNIEVENTS, *NOTIFICATION_KEYS)
DEFAULT_CHANNEL = "notify-default"  # the key of the Notification factory's channel 0


@dataclass(frozen=True)
class Record:
    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()

    def changed(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, which takes ten times as long."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    @classmethod
    def decode(cls, row: bytes) -> Self:
        return cls(**json.loads(row))


@dataclass(frozen=True)
class ServiceRecord(Record):
    store_id: str
    settings: Values = field(default_factory=dict)
    stored_codeset: str = "UTF-8"  # marshalled bytes do not say their own
    last_channel: int = 0


@dataclass(frozen=True)
class GroupRecord(Record):
    name: str
    settings: Values = field(default_factory=dict)
    max_clients: int = 0  # 0 is no limit


@dataclass(frozen=True)
class ChannelRecord(Record):
    group: str
    name: str
    ptp: bool = False
    persistent: bool = True
    tran: bool = False
    autodiscon: bool = False
    id: int = 0
    token: str = ""  # random; in references, so that none reaches a later channel by accident
    stopped: bool = False
    blocked: bool = False
    settings: Values = field(default_factory=dict)
    qos: Properties = field(default_factory=dict)
    only_type: str = ""  # omniEvents' FilterId
    last_node: int = 1  # the newest id of an admin, proxy or subscription; queues 0 and 1 are the channel's
    ots: bool = False  # its proxies take part in global transactions


def new_key(channel: ChannelRecord) -> str:
    """For a proxy or filter. It cannot be guessed, since a reference is all that a caller needs."""
    return f"{channel.token}.{secrets.token_hex(12)}"


def token_of(key: str) -> str:
    """The channel's token, from the key of one of its admins, proxies or filters."""
    return key.partition(".")[0]


@dataclass(frozen=True, kw_only=True)
class EndpointRecord(Record):
    """What admins and proxies share."""

    id: int
    role: Role
    qos: Properties = field(default_factory=dict)
    filters: dict[str, str] = field(default_factory=dict)  # filter id -> filter key
    last_filter: int = 0
    priority_filter: str = ""
    lifetime_filter: str = ""
    event_types: EventTypes = field(default_factory=list)  # offered or subscribed
    selects: bool = False  # subscription_change has been called, so an empty list means no events
    subscription: int = 0  # the named subscription that its consumers attach to


@dataclass(frozen=True, kw_only=True)
class AdminRecord(EndpointRecord):
    either: bool = False  # OR_OP: this admin's filters or the proxy's are enough
    claims: bool = False  # its owner has asked for a Persistent connection, which claims its subscriptions

    @property
    def is_default(self) -> bool:
        """Whether all clients share it. A named subscription has one of its own, with its id."""
        return self.id in (DEFAULT_ADMIN, self.subscription)


@dataclass(frozen=True, kw_only=True)
class ProxyRecord(EndpointRecord):
    key: str
    mode: Mode
    form: Form
    admin: int = 0
    connected_at: float = 0  # 0 until connected
    address: str = ""
    callback: str = ""  # the client's reference
    link: str = ""  # the callback's key, when that is one of our own proxies
    transacted: bool = False  # has called local_begin, so may never again push without
    suspended: bool = False
    wants_updates: bool = True  # of offers or subscriptions
    session: str = ""  # the session's name
    temporary: bool = False  # ends with its client's connection
    dormant_since: float = 0  # wall time, in the row of a dormant client
    constraint: str = ""  # a session's filter
    claimed: bool = False  # its own subscription is never reclaimed


@dataclass(frozen=True)
class SubscriptionRecord(Record):
    """Of a MultiCast channel. An anonymous one has the id of the proxy that it belongs to."""

    id: int
    name: str = ""
    first_id: int = 0  # it has collected the events from this one on

    # These are for a named one.
    declared: bool = False  # by an operator, so that `where` alone says what it collects
    where: str = ""
    addresses: str = ""  # whose consumers attach to it through the channel's own reference
    workers: dict[str, str] = field(default_factory=dict)  # each one's filter, by its name: see Subscription
    narrowed: bool = False  # a worker has given up a filter

    # For one that starts in history.
    since: float = 0
    complete_since: float = 0  # a later time, if history did not reach back
    fill_at: int = 0  # while it is being filled: the next id to look at
    fill_end: int = 0

    # For one that has ended, while its backlog is dealt with.
    ended: bool = False
    reclaimed: bool = False  # so what no consumer got becomes dead letters
    heir: int = 0  # the subscription that gets what it has missed


@dataclass(frozen=True)
class FilterRecord(Record):
    key: str
    grammar: str
    # id -> {"types": EventTypes, "expression": str}; in a mapping filter also a result
    constraints: dict[str, dict[str, Any]] = field(default_factory=dict)
    last_id: int = 0
    callbacks: dict[str, str] = field(default_factory=dict)
    # A mapping filter's default result: {"value": the payload in hex, "number": its value, if an integer}
    default: dict[str, Any] | None = None


@dataclass(frozen=True)
class SessionRecord(Record):
    token: str
    name: str
    epoch: int = 1
    source: str = ""  # the channel's key
    subscription: str = ""  # this and the next are as in ES::SourceOptions
    constraint: str = ""
    used: int = 0  # the highest commit number that is committed or spent
    committed: int = 0
    skipped: int = 0  # events of that commit whose keys were known
    first_epoch: int = 1  # lower ones belonged to an earlier session of this name
    # Its latest commits that named databases, as [epoch, first number, last number]. The list is complete
    # above the number `decided_after`.
    decided: list[list[int]] = field(default_factory=list)
    decided_after: int = 0

    def encode(self) -> bytes:
        """Every commit stores it, and `json` would take a twentieth of a small one's time."""
        texts = _session_texts(self.token, self.name, self.source, self.subscription, self.constraint)
        numbers = self.epoch, self.used, self.committed, self.skipped, self.first_epoch, self.decided_after
        return _SESSION_ROW % (texts, *numbers, self.decided)


_SESSION_ROW = (
    b'%b, "epoch": %d, "used": %d, "committed": %d, "skipped": %d, "first_epoch": %d, "decided_after": %d, '
    b'"decided": %a}'
)


@lru_cache(256)
def _session_texts(*texts: str) -> bytes:
    names = "token", "name", "source", "subscription", "constraint"
    return json.dumps(dict(zip(names, texts, strict=True))).encode().removesuffix(b"}")


@dataclass(frozen=True)
class EpochRecord(Record):
    """What is left of the named sessions that have been removed."""

    highest: int = 0  # new sessions start above this, so that no name repeats an epoch
    forgotten: int = 0  # the highest of those that had commits with databases


@dataclass(frozen=True)
class Decision(Record):
    """A commit whose database branches are not all known to be finished."""

    name: str
    epoch: int
    number: int
    databases: list[str]
    decided_at: float


@dataclass(frozen=True)
class Heuristic(Record):
    """An operator's decision on a prepared transaction, kept until its coordinator has heard of it."""

    xid: str
    committed: bool
    decided_at: float
    name: str  # this and the next are as in Preparer
    coordinator: Sequence[Any]


class Branch(NamedTuple):
    """One database's part in a session's commit."""

    name: str
    epoch: int
    number: int
    database: str
