"""Cutting large work into slices, and storing work as rows."""

import json
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Ack, Change, Move, Work
from eventservice.core.event import PendingEvent, Target
from eventservice.core.ledger import CONSUMED
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import DEAD_LETTERS

# Weights count entries and rows, each about 5 µs of work.
SLICE_WEIGHT, MAX_WEIGHT = 1000, 3000
MOVE_WEIGHT = 4
BYTES_PER_WEIGHT = 4096

_EVENT_FIELDS = ("priority", "expires_at", "wanted", "order_key", "due_rank", "replayed", "only", "rejection")
_event_fields = attrgetter(*_EVENT_FIELDS)


def weight_of(work: Work) -> int:
    weight = 0
    for change in work:
        if events := change.events:  # a lone one cannot be divided
            weight += sum(map(_weight, events)) if len(events) > 1 else 1
        for ack in change.acks:
            weight += len(ack.deliveries)
        if change.moves or change.updates:
            weight += len(change.updates) + MOVE_WEIGHT * sum(len(move.deliveries) for move in change.moves)
    return weight


def _weight(event: PendingEvent) -> int:
    return (len(event.targets) or 1) + event.charge // BYTES_PER_WEIGHT


def slices_of(work: Work) -> Iterator[Change]:
    """All of it but its checkpoints and upkeep, in its order."""
    for change in work:
        channel, events, updates = change.channel, change.events, change.updates
        for at in range(0, len(updates), SLICE_WEIGHT):
            yield Change(channel, updates=updates[at : at + SLICE_WEIGHT])
        for ack in change.acks:
            for at in range(0, len(ack.deliveries), SLICE_WEIGHT):
                yield Change(channel, acks=[ack._replace(deliveries=ack.deliveries[at : at + SLICE_WEIGHT])])
        count = max(SLICE_WEIGHT // MOVE_WEIGHT, 1)
        for move in change.moves:
            for at in range(0, len(move.deliveries), count):
                yield Change(channel, moves=[move._replace(deliveries=move.deliveries[at : at + count])])
        start, weight = 0, 0
        for end, event in enumerate(events, 1):
            weight += _weight(event)
            if weight >= SLICE_WEIGHT or end == len(events):
                yield Change(channel, events[start:end])
                start, weight = end, 0


def is_storable(work: Work) -> bool:
    """Whether it only does what a client's transaction can."""
    return not any(
        change.updates
        or change.upkeep
        or any(ack.fate != CONSUMED for ack in change.acks)
        or any(move.target.id != DEAD_LETTERS for move in change.moves)
        for change in work
    )


def room_for(work: Work) -> int:
    return sum([event.charge for change in work for event in change.events])


def encode(work: Work, **head: Any) -> bytes:
    """A line of JSON, and then the payloads and checkpoints that it gives the sizes of."""
    changes, parts = [], []
    for each in work:
        events, acks, moves, checkpoint = each.events, each.acks, each.moves, each.checkpoint
        change: dict[str, Any] = {"channel": each.channel}
        if events:
            change["events"] = [
                [len(e.payload), len(e.targets), e.key.hex(), *_event_fields(e)] for e in events
            ]
            parts += [event.payload for event in events]
        if acks:
            change["acks"] = [[a.queue.id, a.actor, [d.key.hex() for d in a.deliveries]] for a in acks]
        if moves:
            change["rejected"] = [[m.source.id, {d.key.hex(): d.reason for d in m.deliveries}] for m in moves]
        if checkpoint:
            change["kept"] = [checkpoint[0].id, checkpoint[1].key.hex(), len(checkpoint[2])]
            parts.append(checkpoint[2])
        changes.append(change)
    return b"".join([json.dumps(head | {"work": changes}).encode(), b"\n", *parts])


def head_of(row: bytes) -> dict[str, Any]:
    return dict(json.loads(row.partition(b"\n")[0]))


class Decoder:
    """Reads stored work. That reserves the room of its events, and puts what it ends in flight."""

    def __init__(self, row: bytes, channels: Mapping[int, Channel]) -> None:
        self._row, self._at = row, row.index(b"\n") + 1
        self.head = head_of(row)
        changes = [self._change(each, channels.get(each["channel"])) for each in self.head["work"]]
        self.work: Work = tuple(filter(None, changes))

    def _change(self, stored: dict[str, Any], channel: Channel | None) -> Change | None:
        events = [self._event(*each) for each in stored.get("events", ())]
        state = self._next(stored["kept"][2]) if "kept" in stored else b""
        if channel is None:
            return None
        channel.room.reserve(events)
        if not channel.persistent:  # what it held there has gone with the restart
            return Change(channel.id, events)
        queues = {each.id: each for each in channel.all_queues()}
        acks = [
            Ack(queues[n], _take(queues[n], keys), CONSUMED, by) for n, by, keys in stored.get("acks", ())
        ]
        moves, checkpoint = [], None
        for number, reasons in stored.get("rejected", ()):
            moves.append(Move(queues[number], _take(queues[number], reasons), channel.dead_letters))
            for delivery in moves[-1].deliveries:
                delivery.reason = reasons[delivery.key.hex()]
        if "kept" in stored and (kept := _take(queues[stored["kept"][0]], stored["kept"][1:2])):
            checkpoint = queues[stored["kept"][0]], kept[0], state
        return Change(channel.id, events, acks, moves, checkpoint=checkpoint)

    def _next(self, size: int) -> bytes:
        self._at += size
        return self._row[self._at - size : self._at]

    def _event(self, size: int, rows: int, key: str, *values: Any) -> PendingEvent:
        event = PendingEvent(self._next(size), key=bytes.fromhex(key))
        vars(event).update(zip(_EVENT_FIELDS, values, strict=True))
        event.targets = (Target(0),) * rows  # only to reserve their room: its commit routes it again
        return event


def _take(queue: Queue, keys: Sequence[str]) -> list[Delivery]:
    found = sorted(queue.find_many(map(bytes.fromhex, keys)).values(), key=attrgetter("key"))
    queue.take(found)
    return found
