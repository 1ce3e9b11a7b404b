"""The links that leave this service: their records, and what their helper process last said of them."""

import math
import secrets
from dataclasses import dataclass, field

from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.records import Record
from eventservice.core.schema import SHARED
from eventservice.core.subscription.subscription import Subscription
from eventservice.link_targets import link_of
from eventservice.service.documents import decoded, document_key, read_documents
from eventservice.service.engine import Engine

LINK, POSITION = "link", "link position"  # the kinds of document


@dataclass(frozen=True)
class LinkRecord(Record):
    name: str
    id: str  # random; the target keeps this link's position under it
    source: str  # GROUP/CHANNEL
    target: str
    channel: str = ""  # the source's token, since a later channel of its name is another
    subscription: int = SHARED
    where: str = ""
    secret: str = field(default="", repr=False)
    secret_file: str = ""  # where the secret came from
    rereads: bool = False  # that file was on this machine, so it is read again at each connect
    ca: str = ""
    paused: bool = False
    stopped: str = ""  # why it waits for an operator
    accepts: bool = False  # an operator has told it to go on from wherever the target is
    target_id: str | None = None  # ES::ChannelInfo's; empty if it is no eventservice, and None until known
    may_reject: int = 0  # how many more events a webhook's 400 or 422 can make dead letters


@dataclass(frozen=True)
class Position(Record):
    """How far a link has come. Both of its ends store one, and they agree unless a batch is on its way."""

    mark: str = ""  # the last batch's random id
    count: int = 0  # of all the events delivered


@dataclass
class Run:
    """A link's work since the service started, or since an operator last changed it."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: str = "starting"
    error: str = ""
    calling_at: float = -math.inf  # just before its latest call to the target
    reached_at: float = -math.inf  # likewise, for the latest that has shown its `target_id` to be right


class Links:
    """Every method needs the lock, and those that write need the turn."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.runs: dict[str, Run] = {}
        self._have_run: set[str] = set()  # names, those of removed links too
        self.heard_at = engine.now()  # from the helper process
        self.held_back = False  # the store is a copy of one that still runs, and must not send its events
        self.by_name = {name: LinkRecord(**each) for name, each in read_documents(engine.store, LINK).items()}

    def run_of(self, name: str) -> Run:
        self._have_run.add(name)
        return self.runs.setdefault(name, Run())

    def owns(self, session: str) -> bool:
        return link_of(session) in self.by_name

    def has_ended(self, session: str) -> bool:
        """Its link or the link's subscription was removed, which the helper process may not know yet."""
        link = self.by_name.get(name := link_of(session))
        return name in self._have_run and not (link and self.subscription_of(link))

    def save(self, link: LinkRecord) -> None:
        self._write({document_key(LINK, link.name): link.encode()})
        self.by_name[link.name] = link

    def remove(self, name: str) -> None:
        self._write({document_key(kind, name): None for kind in (LINK, POSITION)})
        del self.by_name[name]
        self.runs.pop(name, None)

    def position(self, name: str) -> Position:
        (row,) = self._engine.store.get_many([document_key(POSITION, name)])
        return Position(**decoded(POSITION, row)) if row else Position()

    def save_position(self, name: str, position: Position) -> None:
        self._write({document_key(POSITION, name): position.encode()})

    def _write(self, rows: dict[bytes, bytes | None]) -> None:
        self._engine.runtime.write(Commit.of_records(rows))

    def subscription_of(self, link: LinkRecord) -> Subscription | None:
        """None if it has been removed, or its channel has."""
        broker = self._engine.broker
        channel = broker.channels.get(link.source)
        if channel is None or channel.record.token != link.channel:
            return None
        return broker.clients_of(channel).subscriptions.by_id.get(link.subscription)

    def leaving(self, channel: Channel) -> list[LinkRecord]:
        """The links that have subscriptions of their own on a channel."""
        own = (link for link in self.by_name.values() if link.channel == channel.record.token)
        return [] if channel.record.ptp else [link for link in own if self.subscription_of(link)]
