"""Prepared transactions: a commit that is stored instead of applied, until it is finished by its id.

Everything that could refuse it is checked when it is prepared. From then on it keeps the room of the events
that it publishes, and those that it ends stay in flight. Loading restores both.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.channel import Channel
from eventservice.core.commit import Commit, Move, Runtime
from eventservice.core.consumer import Consumer
from eventservice.core.event import Delivery, PendingEvent, Target
from eventservice.core.ledger import CONSUMED
from eventservice.core.queue import Queue
from eventservice.core.schema import PREPARED
from eventservice.core.sessions import Sessions
from eventservice.core.timers import NEVER, Timer
from eventservice.core.transaction import IDLE, MAX_UNCOMMITTED_BYTES
from eventservice.errors import Cause, Refused

MAX_XID_BYTES = 300  # it is part of a key in the store
MAX_PREPARED = 100_000
_EVENT_FIELDS = ("priority", "expires_at", "wanted", "order_key", "due_rank", "replayed", "only", "rejection")
_event_fields, _position, _targets = attrgetter(*_EVENT_FIELDS), attrgetter("key"), attrgetter("targets")


class Preparer(NamedTuple):
    label: str
    token: str = ""  # this and the next three are a session's
    name: str = ""
    epoch: int = 0
    number: int = 0
    source: int = 0  # a local transaction's channel, which lists it even if it holds nothing there
    target: int = 0


@dataclass
class Prepared:
    xid: str
    by: Preparer
    prepared_at: float
    work: Commit  # never submitted itself
    size: int  # of its row
    consumer: Consumer | None = None  # that took what it ends; not known after a restart
    writing: Commit | None = None  # the commit that is storing or finishing it
    stored: bool = False
    failure: Failure | None = None  # of the rollback that is being written
    warned: bool = field(default=False, init=False)

    @property
    def source(self) -> int:
        return self.work.source or self.by.source

    @property
    def held(self) -> list[tuple[Queue, Sequence[Delivery]]]:
        work = self.work
        held = [(queue, deliveries) for queue, deliveries, _ in work.acks]
        held += [(move.source, move.deliveries) for move in work.moves]
        return held + ([(work.checkpoint[0], [work.checkpoint[1]])] if work.checkpoint else [])


class PreparedTransactions:
    def __init__(
        self,
        channels: Mapping[int, Channel],
        sessions: Sessions,
        runtime: Runtime,
        set_aside: Callable[[int], None],
    ) -> None:
        self._channels = channels
        self._sessions = sessions
        self._runtime = runtime
        self.by_xid: dict[str, Prepared] = {}
        self._size = 0
        self._set_aside = set_aside
        self._room = 0  # that their commits, and large ones, will need in the store
        self._warn_after = 0.0
        self._timer = Timer(runtime.timers, self._warn)

    def configure(self, warn_after: float) -> None:
        self._warn_after = warn_after
        if self.by_xid:
            self._timer.start_in(0)

    def channels_of(self, prepared: Prepared) -> list[Channel]:
        ids = {prepared.source: (), prepared.by.target: (), **prepared.work.publishes}
        return list(filter(None, map(self._channels.get, ids)))

    def _count(self, prepared: Prepared, sign: int) -> None:
        """A commit writes the events again, before the store can reuse the prepared row's space."""
        self._size += sign * prepared.size
        if prepared.work.publishes:
            self.set_aside(sign * room_for(prepared.work))

    def set_aside(self, more: int) -> None:
        self._room += more
        self._set_aside(self._room)

    # ---- Preparing ----

    def check(self, xid: str) -> None:
        """Call this before the transaction is ended."""
        if not (xid.isprintable() and 0 < len(xid.encode()) <= MAX_XID_BYTES) or xid in self.by_xid:
            raise Refused(Cause.BAD_ARGUMENT)
        if len(self.by_xid) >= MAX_PREPARED or self._size > MAX_UNCOMMITTED_BYTES:
            raise Refused(Cause.TOO_MUCH_UNCOMMITTED)

    def prepare(self, xid: str, work: Commit, by: Preparer, consumer: Consumer | None) -> Commit:
        """The commit that stores `work`. If it fails, what the work holds is given back."""
        prepared = self.by_xid[xid] = Prepared(xid, by, self._runtime.wall(), work, 0, consumer)
        row = encode_work(work, by=by, prepared_at=prepared.prepared_at)
        prepared.size = len(row)
        self._count(prepared, 1)
        commit = prepared.writing = Commit.of_records(
            {PREPARED + xid.encode(): row}, grows=bool(work.publishes)
        )
        commit.xid, commit.session, work.session = xid, work.session, None
        return commit

    def work_to_check(self, commit: Commit) -> Commit | None:
        """The work that this commit is about to store, which may still be refused."""
        prepared = self.by_xid[commit.xid]
        return None if prepared.stored else prepared.work

    # ---- Finishing ----

    def commit(self, prepared: Prepared) -> Commit:
        commit = prepared.writing = prepared.work.copy()
        commit.xid, commit.records = prepared.xid, {PREPARED + prepared.xid.encode(): None}
        commit.decided = True
        return commit

    def rollback(self, prepared: Prepared, failure: Failure | None) -> Commit:
        commit = prepared.writing = Commit.of_records({PREPARED + prepared.xid.encode(): None})
        commit.xid, prepared.failure = prepared.xid, failure
        return commit

    def finish(self, commit: Commit) -> None:
        """One of the three commits above has been applied, or has failed."""
        prepared = self.by_xid[commit.xid]
        prepared.writing = None
        if prepared.stored == bool(commit.error):  # it is stored now, or stays so
            prepared.stored = True
            if self._timer.due == NEVER:  # else it is set for an older one
                self._timer.start_at_wall(prepared.prepared_at + self._warn_after)
            return
        del self.by_xid[prepared.xid]
        self._count(prepared, -1)
        if commit.source or commit.publishes:
            self._committed(prepared)
            return
        for channel_id, events in prepared.work.publishes.items():
            if channel := self._channels.get(channel_id):
                channel.release(events)
        held = [delivery for _, deliveries in prepared.held for delivery in deliveries]
        if prepared.consumer:
            died = prepared.consumer.requeue(sorted(held, key=lambda each: each.key), prepared.failure)
            if died and (session := self._sessions.by_token.get(prepared.by.token)):
                session.transaction.made_dead_letter = True
        elif held:
            prepared.held[0][0].requeue(held)

    def _committed(self, prepared: Prepared) -> None:
        consumer, checkpoint = prepared.consumer, prepared.work.checkpoint
        if consumer and prepared.work.source:
            consumer.backoff.succeeded()
        if not checkpoint:
            return
        session = self._sessions.by_token.get(prepared.by.token)
        is_holder = (
            session and session.record.epoch == prepared.by.epoch and session.transaction.consumer is consumer
        )
        if (
            session
            and consumer
            and is_holder
            and session.transaction.state is IDLE
            and not session.committing
        ):
            session.hold_again(checkpoint[1])
        else:
            checkpoint[0].requeue([checkpoint[1]])

    def _warn(self) -> None:
        for prepared in self.by_xid.values():
            if (due := prepared.prepared_at + self._warn_after) > self._runtime.wall():
                self._timer.start_at_wall(due)
            elif not prepared.warned:
                prepared.warned = True
                log.warning(
                    "in_doubt", xid=prepared.xid, client=prepared.by.label,
                    cure="restart its worker or transaction manager, or see: estran list",
                )  # fmt: skip

    # ---- Loading, once the queues have been ----

    def load(self, xid: str, row: bytes) -> None:
        work, head = decode_work(row, self._channels)
        prepared = Prepared(xid, Preparer(*head["by"]), head["prepared_at"], work, len(row), stored=True)
        self.by_xid[xid] = prepared
        self._count(prepared, 1)


def room_for(work: Commit) -> int:
    return sum(event.charge for events in work.publishes.values() for event in events)


def encode_work(work: Commit, **head: Any) -> bytes:
    """A transaction's commit as a row: a line of JSON, then the payloads, then the checkpoint."""
    publishes: list[Any] = []
    head.update(actor=work.actor, needs_consumer=work.needs_consumer, source=work.source, publishes=publishes)
    parts = []
    for channel_id, events in work.publishes.items():
        publishes.append([channel_id, [[len(e.payload), e.key.hex(), *_event_fields(e)] for e in events]])
        parts += [event.payload for event in events]
        head.setdefault("targets", []).extend(map(len, map(_targets, events)))
    for queue, deliveries, _ in work.acks:
        head["queue"] = queue.id
        head.setdefault("acked", []).extend(map(bytes.hex, map(_position, deliveries)))
    for move in work.moves:
        head["queue"] = move.source.id
        head.setdefault("rejected", {}).update({each.key.hex(): each.reason for each in move.deliveries})
    if work.checkpoint:
        queue, kept, state = work.checkpoint
        head["queue"], head["kept"] = queue.id, [kept.key.hex()]
        parts.append(state)
    return b"".join([json.dumps(head).encode(), b"\n", *parts])


def decode_work(row: bytes, channels: Mapping[int, Channel]) -> tuple[Commit, dict[str, Any]]:
    """The commit and its JSON. Reserves the room of its events, and puts those that it ends in flight."""
    at = row.index(b"\n") + 1
    head = json.loads(row[:at])

    def next_bytes(size: int) -> bytes:
        nonlocal at
        at += size
        return row[at - size : at]

    work = Commit({})
    work.actor, work.needs_consumer = head["actor"], head["needs_consumer"]
    counts = iter(head.get("targets", ()))  # older rows have none
    for channel_id, described in head["publishes"]:
        events = [_event(next_bytes(size), next(counts, 0), *rest) for size, *rest in described]
        if channel_id in channels:
            channels[channel_id].reserve(events)
            work.publishes[channel_id] = events
    source = channels.get(head["source"])
    if (
        source and source.persistent and "queue" in head
    ):  # a volatile channel's events have gone with the restart
        work.source = source.id
        queue = next(each for each in source.all_queues() if each.id == head["queue"])

        def take(keys: Any) -> list[Delivery]:
            found = list(filter(None, (queue.find(bytes.fromhex(key)) for key in keys)))
            queue.take(found)
            return found

        work.acks = [(queue, take(head.get("acked", ())), CONSUMED)]
        if rejected := take(head.get("rejected", ())):
            for delivery in rejected:
                delivery.reason = head["rejected"][delivery.key.hex()]
            work.moves = [Move(queue, rejected, source.dead_letters)]
        if kept := take(head.get("kept", ())):
            work.checkpoint = queue, kept[0], row[at:]
    return work, head


def channels_named(row: bytes) -> set[int]:
    head = json.loads(row.partition(b"\n")[0])
    return {head["source"], *(channel_id for channel_id, _ in head["publishes"])} - {0}


@lru_cache
def _unrouted(count: int) -> Sequence[Target]:
    """Stands in for so many targets while room is reserved. The commit routes its events again."""
    return (Target(0),) * count


def _event(payload: bytes, targets: int, key: str, *values: Any) -> PendingEvent:
    event = PendingEvent(payload, key=bytes.fromhex(key))
    vars(event).update(zip(_EVENT_FIELDS, values, strict=True))
    event.targets = _unrouted(targets)
    return event
