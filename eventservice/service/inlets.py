"""Where a link from another service arrives.

An inlet stores the link's position in the same write as each batch, and keeps it for as long as the channel
lasts. So a link can always learn whether its last batch arrived. A batch needs the inlet's current *ticket*,
which changes at each use. Opening the inlet takes a new one, so a batch that is still on its way by then can
never arrive.
"""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Change, Commit
from eventservice.core.event import PendingEvent
from eventservice.core.schema import Rows
from eventservice.errors import Cause, Fenced, Refused
from eventservice.service.callers import check
from eventservice.service.documents import decoded, document_key, read_documents
from eventservice.service.engine import Engine
from eventservice.service.links import LinkRecord, Links, Position
from eventservice.service.values import Caller

INLET = "inlet"  # the kind of document. Its name is the channel's token, a dot, and the link's id
MAX_INLETS = 1000  # of one channel
MAX_EVENTS = 6000  # in a batch, which is written in one piece
MAX_UPSTREAM, MAX_ID = 256, 100
SILENT_SECONDS = 60  # after which a link is taken to have gone, when looking for loops


class NotYet(Exception):
    """The text says what the channel is waiting for."""


class Batch(NamedTuple):
    link: str
    ticket: str
    position: Position  # once it has arrived
    upstream: Sequence[str]  # the ids of the channels whose events the link may carry, its source first


@dataclass
class _Inlet:
    heard_at: float
    upstream: Sequence[str] = ()
    ticket: str = ""
    new_since: float | None = None  # its origin is new, and may be where one of the channel's own links leads

    def new_ticket(self) -> str:
        self.ticket = secrets.token_hex(8)
        return self.ticket


class Inlets:
    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine = engine
        self._links = links

    @cached_property
    def _by_channel(self) -> dict[str, dict[str, _Inlet]]:
        """By the channel's token, and then by the link's id."""
        found: dict[str, dict[str, _Inlet]] = {}
        for name, document in read_documents(self._engine.store, INLET).items():
            token, _, link = name.partition(".")
            found.setdefault(token, {})[link] = _Inlet(self._engine.now(), document["upstream"])
        return found

    def id_of(self, channel: Channel) -> str:
        """As in ES::ChannelInfo."""
        return f"{self._engine.broker.record.store_id}.{channel.record.token}"

    def _channel(self, caller: Caller, name: str) -> Channel:
        channel = self._engine.broker.channel(name)
        check(caller, channel.limits.supallow)
        return channel

    def open(self, caller: Caller, name: str, link: str) -> tuple[str, str, Position]:
        """The channel's id, a ticket, and the link's position, which only that ticket can change."""
        engine = self._engine

        def open_it() -> tuple[str, str, Position]:
            channel = self._channel(caller, name)
            if not (link.isascii() and link.isalnum() and len(link) <= MAX_ID):
                raise Refused(Cause.BAD_ARGUMENT)
            self._forget_removed_channels()
            inlets = self._by_channel.setdefault(channel.record.token, {})
            if link not in inlets and len(inlets) >= MAX_INLETS:
                raise Refused(Cause.TOO_MANY_CLIENTS)
            ticket = inlets.setdefault(link, _Inlet(engine.now())).new_ticket()
            engine.flush()  # a batch that came with the old ticket
            engine.writer.check_unbroken()
            (row,) = engine.store.get_many([_key(channel.record.token, link)])
            return self.id_of(channel), ticket, Position(**decoded(INLET, row)["position"] if row else {})

        return engine.run_exclusive(open_it)

    def _forget_removed_channels(self) -> None:
        removed = self._by_channel.keys() - self._engine.broker.clients.keys()
        rows: Rows = {_key(token, link): None for token in removed for link in self._by_channel[token]}
        self._engine.runtime.write(Commit.of_records(rows))
        for token in removed:
            del self._by_channel[token]

    def deliver(self, caller: Caller, name: str, batch: Batch, events: Sequence[PendingEvent]) -> str:
        """Store all the events or none, and return the next ticket. With no events, it is a sign of life."""
        texts = (batch.position.mark, *batch.upstream)
        if not 0 < len(batch.upstream) <= MAX_UPSTREAM or max(map(len, texts)) > MAX_ID:
            raise Refused(Cause.BAD_ARGUMENT)
        if len(events) > MAX_EVENTS:
            raise Refused(Cause.TRANSACTION_TOO_LARGE)
        engine = self._engine
        with engine.lock:
            engine.check_lease()
            channel = self._channel(caller, name)
            if events:
                self._route(channel, batch.upstream[0], events)
            inlet = self._by_channel.get(channel.record.token, {}).get(batch.link)
            if not (inlet and batch.ticket and batch.ticket == inlet.ticket):
                raise Fenced
            self._check_origin(channel, inlet, batch.upstream[0])
            inlet.upstream, inlet.heard_at = batch.upstream, engine.now()
            if (unsure := self._may_lead_back(channel, inlet)) and events:
                raise NotYet(f"its own link {unsure} has yet to reach its target, and might lead back here")
            ticket = inlet.new_ticket()
            if events:
                engine.commit(self._commit(channel, batch, events))
            return ticket

    def _check_origin(self, channel: Channel, inlet: _Inlet, origin: str) -> None:
        """A restored or moved store gives its channels new ids, and the way back has to learn them first."""
        for link in self._links.leaving(channel):
            if link.target_id != origin and link.target_id in inlet.upstream[:1]:
                raise NotYet(
                    f"its own link {link.name} has not reached this store yet, and may lead back here"
                )
        if origin not in inlet.upstream[:1]:
            inlet.new_since = self._engine.now()

    def _may_lead_back(self, channel: Channel, inlet: _Inlet) -> str:
        """The name of a link whose target is not known. A new origin may be that target, rebuilt."""
        for link in self._links.leaving(channel):
            if link.target_id is None:
                return link.name
            if inlet.new_since is not None and link.target_id not in ("", inlet.upstream[0]):
                run = self._links.runs.get(link.name)
                if not run or run.reached_at <= inlet.new_since:
                    return link.name
        inlet.new_since = None
        return ""

    def _route(self, channel: Channel, origin: str, events: Sequence[PendingEvent]) -> None:
        """They are kept out of the subscriptions that lead back to where they came from."""
        engine = self._engine
        while True:  # until no link has been added meanwhile, and none is being added
            left_out = self._leading_back(channel, origin)
            for event in events:
                event.left_out = left_out
            engine.route(channel, events)
            while engine.writer.changing_records:
                engine.with_turn(lambda: None)
            if left_out == self._leading_back(channel, origin):
                break
        if left_out and left_out >= channel.queues.keys():
            raise Refused(Cause.NO_CONSUMER)

    def _leading_back(self, channel: Channel, origin: str) -> set[int]:
        return {link.subscription for link in self._links.leaving(channel) if link.target_id == origin}

    def _commit(self, channel: Channel, batch: Batch, events: Sequence[PendingEvent]) -> Commit:
        if self._engine.runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        channel.admit(events, needs_consumer=True)
        commit = Commit(Change(channel.id, events))
        document = {"position": vars(batch.position), "upstream": batch.upstream}
        commit.records = {_key(channel.record.token, batch.link): json.dumps(document).encode()}
        commit.needs_consumer = commit.in_one_piece = True  # a stored slice would forget what it leaves out
        return commit

    def upstream_of(self, link: LinkRecord, channel: Channel) -> list[str]:
        """For a batch of one of this service's own links. Needs the lock."""
        since = self._engine.now() - SILENT_SECONDS
        found = [self.id_of(channel)]
        for inlet in self._by_channel.get(channel.record.token, {}).values():
            is_left_out = not channel.record.ptp and link.target_id in inlet.upstream[:1]
            if inlet.heard_at > since and not is_left_out:
                found += inlet.upstream
        return list(dict.fromkeys(found))[:MAX_UPSTREAM]


def _key(token: str, link: str) -> bytes:
    return document_key(INLET, f"{token}.{link}")
