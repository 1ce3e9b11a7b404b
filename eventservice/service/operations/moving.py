"""Queuing stored events again: replaying them from history, and moving or copying them to another channel.

Payloads go as they are stored, a chunk in each commit. A move's commit also ends the chunk in its source.
The first refusal ends the work, so that running it again keeps the order.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from eventservice.core.channel.channel import Channel
from eventservice.core.channel.room import Credit
from eventservice.core.channel.routing import MAX_PRIORITY
from eventservice.core.channel.schedule import unless_due
from eventservice.core.commit import Change, Commit
from eventservice.core.event import COPY, PLAIN_RANK, REPLAYED, PendingEvent
from eventservice.core.ledger import CONSUMED, DEAD, QUEUED, REMOVED
from eventservice.core.log.entry import Entry
from eventservice.core.log.history import MOVED_TO
from eventservice.core.log.tally import count
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.queue.trail import Place
from eventservice.core.quota import NEARLY_FULL
from eventservice.core.schema import SCHEDULED
from eventservice.core.subscription.subscription import Subscription
from eventservice.core.transaction.slices import SLICE_WEIGHT
from eventservice.errors import Cause, CommandError, Refused, UsageError
from eventservice.service.engine import Engine
from eventservice.service.operations.base import Json, Steps, streamed
from eventservice.service.operations.jobs import Job, Jobs
from eventservice.service.operations.selection import PAGE, Found, deliveries_at, runs_of

POLL_SECONDS = 0.02
MAX_IDLE_POLLS = 100  # after which a target's consumers are no longer waited for
SMALLER_MAY_PASS = (Cause.CHANNEL_FULL, Cause.OVER_QUOTA, Cause.EVENT_TOO_LARGE)


class Moving(Jobs):
    """Each call takes a job's arguments as further keywords, and returns a Transfer's outcome."""

    @streamed
    def move_events(
        self, *, path: str, to: str, dead: bool = False, dry_run: bool = False, **conditions: Any
    ) -> Steps[Json]:
        source, target = self._channel(path), self._other(path, to)
        if source.persistent and not target.persistent:
            raise CommandError(f"{to} is volatile, so a restart would lose what was moved; use esevent copy")
        job = self._begin(source, target, dry_run, conditions)
        selection = job.selection
        pages = selection.in_queue_order(dead) if source.record.ptp else selection.each_once(dead)
        return (yield from Transfer(self._engine, job, target, dry_run, moves=True).run(pages))

    @streamed
    def copy_events(
        self, *, path: str, to: str, dead: bool = False, dry_run: bool = False, **conditions: Any
    ) -> Steps[Json]:
        source, target = self._channel(path), self._other(path, to)
        job = self._begin(source, target, dry_run, conditions)
        pages = job.selection.each_once(dead, after=job.record.turn)
        return (yield from Transfer(self._engine, job, target, dry_run).run(pages))

    @streamed
    def replay_events(
        self,
        *,
        path: str,
        to: str | None = None,
        consumer: int | None = None,
        name: str | None = None,
        dry_run: bool = False,
        **conditions: Any,
    ) -> Steps[Json]:
        """For the channel `to`, or for the subscriber with this id or name."""
        source = self._channel(path)
        target = source if to is None else self._target(to)
        job = self._begin(source, target, dry_run, conditions)
        selection = job.selection
        if not (to or source.record.ptp) and (consumer, name) == (None, None):
            name = selection.by  # back to whoever ended them
        subscriber = self._subscriber(source, consumer, name)
        if not (subscriber or to or source.record.ptp):
            raise UsageError(
                f"{path} is MultiCast, so say who gets them: --consumer ID, --name NAME or --to G/C"
            )
        transfer = Transfer(self._engine, job, target, dry_run, only=subscriber)
        transfer.counts |= {"skipped": 0, "waiting": 0}

        def is_wanted(found: Found) -> bool:
            is_original = isinstance(found.event, Entry) and found.event.is_original
            if not (
                selection.ids or selection.by or (is_original and not all(n.was_moved for n in found.notes))
            ):
                transfer.counts["skipped"] += 1
            elif subscriber and _may_still_get(subscriber, found):
                transfer.counts["waiting"] += 1
            else:
                return True
            return False

        pages = selection.in_history(job.record.turn)
        outcome = yield from transfer.run(list(filter(is_wanted, page)) for page in pages)
        return outcome | {"gap": selection.has_gap}

    def _other(self, path: str, to: str) -> Channel:
        if self._channel(to) is self._channel(path):
            raise UsageError("--to must name another channel; esevent redo queues dead letters again")
        return self._target(to)

    def _target(self, path: str) -> Channel:
        target = self._channel(path)
        if not (target.persistent or self._running):
            start = self._home.command("esstart")
            raise CommandError(f"{path} is volatile, so it needs a running service; first {start}")
        return target


def _may_still_get(subscriber: Subscription, found: Found) -> bool:
    """Whether the event has ended only for others, so that a replay would give it to this one twice."""
    record = subscriber.record
    return found.event.id >= record.first_id and not any(
        each.final or each.origin == record.id for each in found.notes
    )


class Item(NamedTuple):
    found: Found
    event: PendingEvent


class Transfer:
    def __init__(
        self,
        engine: Engine,
        job: Job,
        target: Channel,
        dry_run: bool,
        *,
        moves: bool = False,
        only: Subscription | None = None,
    ) -> None:
        self._engine = engine
        self._job, self._selection = job, job.selection
        self._source, self._target = job.selection.channel, target
        self._dry_run = dry_run
        self._moves = moves
        self._only = only.id if only else 0
        # An event is left if a consumer holds it, no subscriber wants it, or its payload is lost.
        self.counts = {"queued": 0, "held": 0, "unwanted": 0, "unreadable": job.record.unreadable}
        self._unreadable = [-1] * job.record.unreadable  # their turns, where they are known
        self._last_id = 0
        self._held_keys: set[str] = set()  # order keys whose later events must stay behind a held one
        self._consumed, self._idle_polls = 0, 0

    def run(self, pages: Iterable[list[Found]]) -> Steps[Json]:
        """Returns the counts, the id of the last event queued, and why the target refused, if it did."""
        refused = None
        try:
            self._check_target()
            for page in pages:
                for run in runs_of([found.event for found in page], PAGE):
                    items = self._route(page[run])
                    # A job's commit is written in one piece, so it must stay small however many subscribe.
                    most = SLICE_WEIGHT // (len(self._target.queues) or 1)
                    size = max(min(self._target.room.max_queued // 10, most), 1)
                    for start in range(0, len(items), size):
                        yield from self._leave_room()
                        self._send(items[start : start + size])
                yield self._selection.progress()
            yield self._selection.hint()
        except Refused as refusal:
            if refusal.cause in (Cause.STORE_UNAVAILABLE, Cause.OUTCOME_UNKNOWN):
                raise
            refused = str(refusal)
        if self._source.removed:
            raise CommandError(f"{self._source.path} was removed after {self.counts['queued']} events")
        return self.counts | {"last_id": self._last_id or None, "refused": refused} | self._job.earlier

    def _check_target(self) -> None:
        try:
            self._target.admit([], needs_consumer=True)
        except Refused as refusal:
            if refusal.cause not in SMALLER_MAY_PASS:  # consumers, or the move itself, may make room
                raise

    def _route(self, page: Sequence[Found]) -> list[Item]:
        payloads = self._engine.unlocked(self._source.log.payloads, [found.event for found in page])
        items = []
        for found, payload in zip(page, payloads, strict=True):
            if payload and not found.event.damaged:
                items.append(Item(found, self._pending(found, payload)))
            elif found.notes or not self._has_ended(found):
                self.counts["unreadable"] += 1
                self._unreadable.append(found.turn)
        events, engine = [item.event for item in items], self._engine
        if self._dry_run:  # which must not reclaim a subscriber to make room
            engine.unlocked(self._target.current_router().route, events, engine.platform.wall())
        else:
            engine.route(self._target, events)
        return self._wanted(items)

    def _has_ended(self, found: Found) -> bool:
        """Or is about to: the write that consumes an event removes its rows while it is still in flight."""
        places = map(self._selection.trail.follow, found.places)
        return all(key in queue.in_flight or not queue.find(key) for queue, key in places)

    def _wanted(self, items: list[Item]) -> list[Item]:
        wanted = [item for item in items if item.event.audience]
        self.counts["unwanted"] += len(items) - len(wanted)
        return wanted

    def _pending(self, found: Found, payload: bytes) -> PendingEvent:
        stored, event = found.event, PendingEvent(payload)
        event.order_key, event.only = stored.order_key, self._only
        event.due_rank = unless_due(self._source.runtime.timers, stored.due_rank)
        if not isinstance(stored, Delivery):
            event.replayed = COPY if self._target is self._source else REPLAYED
            return event
        event.replayed, event.expires_at = stored.replayed and REPLAYED, stored.expires_at
        rank = stored.key_rank if found.places[0][0] is not self._source.dead_letters else PLAIN_RANK
        if found.places[0][0].id & SCHEDULED:
            event.due_rank, rank = rank, stored.rank
        if 0 < abs(PLAIN_RANK - rank) <= MAX_PRIORITY:
            event.priority = PLAIN_RANK - rank
        return event

    def _leave_room(self) -> Iterator[float | None]:
        """While its consumers are at work, do not fill the target: its suppliers would be refused."""
        target, engine = self._target, self._engine
        while (
            not (self._dry_run or target.removed)
            and target.ledger.counts[QUEUED] >= target.room.max_queued * (NEARLY_FULL - 0.1)
            and engine.broker.clients_of(target).connected("consumer")
        ):
            consumed = sum(target.ledger.counts[CONSUMED:])
            if consumed != self._consumed:
                self._consumed, self._idle_polls = consumed, 0
            if self._idle_polls == MAX_IDLE_POLLS:
                return
            self._idle_polls += 1
            engine.unlocked(engine.platform.sleep, POLL_SECONDS)
            yield self._selection.progress()

    def _send(self, items: list[Item]) -> None:
        """Commit them. If the target has room for only some, commit those, in order, and then raise."""
        if self._source.removed:
            return
        self._job.check()
        leaving: dict[Queue, list[Delivery]] = {}
        if self._moves:
            items = self._free(items, leaving)
        if items and not self._dry_run:
            events, source = [item.event for item in items], self._source
            credit = Credit(source.room, [each for listed in leaving.values() for each in listed])
            try:
                self._target.admit(events, needs_consumer=True, credit=credit if leaving else None)
            except Refused as refusal:
                if len(items) == 1 or refusal.cause not in SMALLER_MAY_PASS:
                    raise
                self._send(items[: len(items) // 2])
                self._send(items[len(items) // 2 :])
                return
            actor = MOVED_TO + self._target.path
            ending = [source.dispose(leaving.items(), REMOVED, actor)] if leaving else []
            commit = Commit(*ending, Change(self._target.id, events))
            commit.needs_consumer = commit.needs_targets = True
            try:
                self._job.commit(commit, len(items), **self._progress(items[-1].found.turn))
            except Refused:
                if all(event.audience for event in events):
                    raise
                self._send(self._wanted(items))  # the target's filters have changed meanwhile
                return
        self.counts["queued"] += len(items)
        self._last_id = items[-1].found.event.id if items else self._last_id

    def _progress(self, turn: int) -> dict[str, int]:
        if self._moves:  # what is left in the source says it all
            return {}
        return {"turn": turn, "unreadable": bisect(self._unreadable, turn)}

    def _free(self, items: list[Item], leaving: dict[Queue, list[Delivery]]) -> list[Item]:
        """Those still in the source that no consumer holds. Adds their deliveries to `leaving`."""
        trail = self._selection.trail
        located = [list(map(trail.follow, item.found.places)) for item in items]
        current, free = deliveries_at(place for places in located for place in places), []
        for item, known in zip(items, located, strict=True):
            places = [(queue, key) for queue, key in known if key in current]
            order_key = item.found.event.order_key
            if places and (order_key in self._held_keys or self._is_busy(places, current[places[0][1]])):
                self.counts["held"] += 1
                self._held_keys.update([order_key] if order_key else ())
            elif places:
                free.append(item)
                for queue, key in places:
                    leaving.setdefault(queue, []).append(current[key])
        return free

    def _is_busy(self, places: list[Place], delivery: Delivery) -> bool:
        source = self._source
        # One that has changed place may have another due time than its item.
        if any(key in queue.in_flight or self._selection.trail.is_new(key) for queue, key in places):
            return True
        # A delivery that has died or been redone since it was found would stay behind.
        state = DEAD if places[0][0] is source.dead_letters else QUEUED
        return bool(source.tallies and len(places) < count(source.tallies.of(delivery), state))
