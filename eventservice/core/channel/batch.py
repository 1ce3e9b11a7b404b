"""Turning a channel's part of a batch into rows, and once those are written, into memory."""

import shlex
from collections.abc import Sequence
from copy import copy
from itertools import groupby
from operator import attrgetter

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.log_delta import LogDelta
from eventservice.core.channel.retention import Retention
from eventservice.core.channel.room import PRESSURE_SECONDS
from eventservice.core.channel.routing import Route, Router
from eventservice.core.channel.schedule import NOBODY
from eventservice.core.commit import Bequest, Change, Commit, Gift, Move, Upkeep
from eventservice.core.event import NEWEST_FIRST, PLAIN_RANK, PendingEvent, Target
from eventservice.core.ledger import DEAD, DISCARDED, QUEUED, REMOVED
from eventservice.core.log.entry import Entry
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.delta import QueueDelta
from eventservice.core.queue.queue import Queue
from eventservice.core.queue.trail import Place
from eventservice.core.schema import DEAD_LETTERS, PLACE, SCHEDULED, Rows, u64
from eventservice.core.timers import NEVER
from eventservice.errors import Cause


class ChannelDelta:
    """What a batch does to one channel: `add` its changes, `write` them, and once stored, `apply` them.

    It can then serve the next batch, which saves much of a small commit's time. After a failed write it is
    of no more use.
    """

    def __init__(self, channel: Channel, retention: Retention) -> None:
        self.channel = channel
        self._rows: Rows = {}
        self._log = LogDelta(channel, self._rows, retention)
        self._queues: dict[Queue, QueueDelta] = {}
        self._followed_by: Router | None = None  # the one whose followers are the queues that follow the log
        self._announced = channel.ledger.last_broadcast
        self._is_growing = False
        self._expires_at = NEVER  # when the first new event or key does
        self._checkpoints: list[tuple[Delivery, int]] = []
        self._moved: list[tuple[Delivery, Place]] = []  # that were queued, and still are
        self._filled: set[tuple[Queue, int]] = set()  # the positions of events that have become due

    def add(self, commit: Commit, change: Change) -> None:
        self._log.wall, upkeep = self.channel.runtime.wall(), change.upkeep
        for queue, deliveries, fate, actor, lapsed in change.acks:
            self._withdraw(queue, deliveries, fate, None if upkeep and upkeep.erased else actor, lapsed)
        if change.moves or change.updates or change.checkpoint or upkeep:
            self._rearrange(change)
        if change.events:
            self._publish(commit, change.events)

    def write(self) -> Rows:
        channel = self.channel
        for delta in self._queues.values():
            self._log.ledger.size += delta.write(self._rows, channel.room.charges, channel.persistent)
        if channel.persistent:
            self._log.write()
        return self._rows

    def _delta(self, queue: Queue) -> QueueDelta:
        if not (delta := self._queues.get(queue)):
            delta = self._queues[queue] = QueueDelta(queue)
        return delta

    def _rearrange(self, change: Change) -> None:
        self._is_growing = True
        for move in change.moves:
            self._move(move)
        for queue, delivery in change.updates:
            self._delta(queue).updated[delivery.key] = delivery
        if change.checkpoint:
            self._checkpoint(*change.checkpoint)
        if change.upkeep:
            self._keep_up(change.upkeep)

    def _keep_up(self, upkeep: Upkeep) -> None:
        if upkeep.restores:
            self._restore(*upkeep.restores)
        for by_age, by_key in upkeep.expired_keys:
            self._rows[by_age] = self._rows[by_key] = None
            self._log.ledger.size -= self.channel.room.charges.row
        for bequest in upkeep.bequests:
            self._bequeath(bequest)
        if upkeep.gifts:
            self._give(upkeep.gifts)
        if upkeep.trimmed:
            self._log.history().trim(upkeep.trimmed)
        if upkeep.erased and self.channel.persistent:
            self._log.history().erase(upkeep.erased)

    # ---- New events ----

    def _publish(self, commit: Commit, events: Sequence[PendingEvent]) -> None:
        channel = self.channel
        if commit.decided and not channel.queues and (channel.limits.chkcon or commit.needs_consumer):
            events = list(map(copy, events))  # if the write fails, a consumer may come before the next
            for event in events:  # they cannot be refused
                event.rejection = Cause.NO_CONSUMER.meaning
        router = channel.route_stale(events)
        if router is not self._followed_by:
            self._switch_followers(router)
        if channel.limits.ltime:
            self._expires_at = min(self._expires_at, self._log.wall + channel.limits.ltime)
        self._is_growing = True
        for event in events:
            if event.key and not self._remember(event.key):
                commit.skipped += event.counts_as
            elif event.followers and not event.targets:
                self._log.append(event, event.followers)
            else:
                self._publish_to_rows(event)

    def _switch_followers(self, router: Router) -> None:
        """A queue starts or stops following in the write of the first event that this concerns."""
        channel, self._followed_by = self.channel, router
        for queue in (*channel.queues.values(), *channel.abandoned.values()):
            if (queue.id in router.followers) != bool(queue.stored.cursor.position):
                self._delta(queue).switch(self._log.ledger)

    def _publish_to_rows(self, event: PendingEvent) -> None:
        channel, targets = self.channel, list(event.targets)
        if not event.audience and (
            event.rejection or (event.due_rank and event.wanted and channel.history.keep)
        ):
            is_ordered = bool(event.order_key or event.replayed)
            targets = [Route(NOBODY, {}).target(event.priority, event.expires_at, is_ordered, self._log.wall)]
        entry = self._log.append(event, event.followers + len(targets))
        if not entry.audience:
            self._log.discard(entry)
        for target in targets:
            delivery = self._delivery(entry, target)
            if event.rejection:
                delivery.reason, delivery.position = event.rejection, entry.id
                self._add_dead_letter(delivery)
            else:
                self._add_new(delivery, target, event.due_rank, entry.id)

    def _delivery(self, entry: Entry, target: Target) -> Delivery:
        delivery = Delivery(b"", entry, target.queue_id)
        delivery.expires_at, delivery.discard_rank = target.expires_at, target.discard_rank
        if target.discard_rank == NEWEST_FIRST:
            delivery.discard_rank -= entry.id
        return delivery

    def _add_new(self, delivery: Delivery, target: Target, due_rank: int, sequence: int) -> None:
        if due_rank:
            delivery.rank, delivery.not_before = target.rank, due_rank
            self._add(self.channel.schedule.queue_for(target.queue_id), delivery, due_rank, sequence)
        else:
            self._add(self.channel.queues[target.queue_id], delivery, target.rank, sequence)

    def _add(self, queue: Queue, delivery: Delivery, rank: int, sequence: int) -> None:
        delivery.key, delivery.span_start = queue.prefix + PLACE.pack(rank, sequence), 0
        self._delta(queue).added.append(delivery)
        self._expires_at = min(self._expires_at, self.channel.expiry_of(delivery))

    def _add_dead_letter(self, delivery: Delivery) -> None:
        """Dead letters are kept in the order in which they first became due, which is how they are redone."""
        delivery.expires_at = delivery.discard_rank = 0
        rank = delivery.position or delivery.id
        self._add(self.channel.dead_letters, delivery, rank, self._log.ledger.take_id())
        self._count_dead(delivery.origin, 1)

    def _count_dead(self, origin: int, count: int) -> None:
        if queue := self.channel.queues.get(origin):
            self._delta(queue).dead += count

    def _give(self, gifts: Sequence[Gift]) -> None:
        self._log.add_deliveries([gift.entry for gift in gifts])
        for entry, target, due_at in gifts:
            delivery = self._delivery(entry, target)
            delivery.accepted_at, delivery.replayed = due_at or entry.pushed_at, entry.replayed or 1
            self._add_new(delivery, target, 0 if due_at else entry.due_rank, entry.position or entry.id)
        self.channel.room.recount()

    def _remember(self, key: bytes) -> bool:
        """False if the key is known already."""
        channel = self.channel
        by_key = channel.keys.remembered + key
        if by_key in self._rows or channel.remembers(key):
            return False
        self._rows[by_key] = b""
        self._rows[channel.keys.remembered_by_age + u64(int(self._log.wall * 1000)) + key] = by_key
        self._log.ledger.size += channel.room.charges.row
        self._expires_at = min(self._expires_at, self._log.wall + channel.limits.keytime)
        return True

    # ---- Ending and moving deliveries ----

    def _withdraw(
        self,
        queue: Queue,
        deliveries: Sequence[Delivery],
        state: int,
        actor: str | None,
        lapsed: bool = False,
    ) -> None:
        """Take deliveries out of their queue, into this state of the ledger. No `actor` is no history."""
        self._delta(queue).gone += deliveries
        if state > DEAD and (queue.stored.rows or self._checkpoints):
            for delivery in filter(attrgetter("checkpoint_size"), deliveries):
                self._log.ledger.size -= delivery.checkpoint_size
                self._rows[self.channel.keys.checkpoint(delivery.origin, delivery.id)] = None
        if queue.id != DEAD_LETTERS:
            self._log.move(deliveries, QUEUED, state, actor, lapsed)
            return
        for origin, run in groupby(deliveries, attrgetter("origin")):
            self._log.move(letters := list(run), DEAD, state, actor, lapsed)
            self._count_dead(origin, -len(letters))

    def _move(self, move: Move, reason: str = "", *, in_place: bool = False) -> None:
        """They go to the end of the target, or `in_place` to where they would have been all along."""
        source, deliveries, target, due_rank = move
        dying, owner = target.id == DEAD_LETTERS, target.id & ~SCHEDULED
        if source is target:  # it has become due, and nobody wants it
            self._log.mark_due(copy(deliveries[0]))  # the write may fail
            self._withdraw(source, deliveries, DISCARDED, "")
            return
        self._withdraw(source, deliveries, DEAD if dying else QUEUED, None)
        for old in deliveries:
            new = copy(old)
            new.accepted_at, new.not_before, new.reason = self._log.wall, old.due_rank, reason or old.reason
            if dying:
                self._add_dead_letter(new)
                continue
            if source.id & ~SCHEDULED != owner:
                self._adopt(new, old, owner)
            if due_rank:
                new.rank = old.rank or (PLAIN_RANK if source.id == DEAD_LETTERS else old.key_rank)
                self._add(target, new, due_rank, old.sequence if in_place else self._log.ledger.take_id())
            elif in_place:
                new.accepted_at, new.not_before = old.accepted_at, old.not_before  # -ltime and a retry go on
                self._add(target, new, old.key_rank, old.sequence)
            else:
                sequence = self._next_place(new, target)
                new.rank = new.not_before = 0
                self._add(target, new, old.rank if source.id & SCHEDULED else PLAIN_RANK, sequence)
            if source.id != DEAD_LETTERS:
                self._moved.append((old, (target, new.key)))
                for trail in self.channel.trails or ():
                    trail.watch([old.key])

    def _next_place(self, delivery: Delivery, queue: Queue) -> int:
        """An event that becomes due lies at its position. After a redo, a queue may have it twice."""
        position = self._log.mark_due(delivery)
        if not position or (queue, position) in self._filled:
            return self._log.ledger.take_id()
        self._filled.add((queue, position))
        return position

    def _adopt(self, new: Delivery, old: Delivery, owner: int) -> None:
        """It comes from the dead letters or from another subscription, and starts afresh."""
        new.origin, new.failures, new.reason, new.retry_alone = owner, 0, "", False
        if new.checkpoint_size and owner != old.origin:
            keys = self.channel.keys
            self._rows[keys.checkpoint(owner, new.id)] = self.channel.checkpoints([old])[old.id]
            self._rows[keys.checkpoint(old.origin, old.id)] = None

    def _bequeath(self, bequest: Bequest) -> None:
        source, deliveries, keeps, heir, accepted, first_id = bequest
        if not keeps:
            self._withdraw(source, deliveries, REMOVED, "its subscriber has left")
            return
        channel, others, wanted = self.channel, [], set(accepted)
        heir = heir if heir and channel.is_live(heir) else None
        for each in deliveries:
            assert self._log.tallies  # a Point-To-Point channel's subscription never ends
            is_last = self._log.tallies.is_last_chance(each)
            if heir and each.id in wanted and (is_last or each.id < first_id):
                wanted.remove(each.id)  # after a redo, the backlog may have it twice
                due_rank = each.key_rank if source.id & SCHEDULED else 0
                target = channel.schedule.queue_for(heir.id) if due_rank else heir
                self._move(Move(source, [each], target, due_rank), in_place=True)
            elif is_last:
                self._move(Move(source, [each], channel.dead_letters), "its subscriber went away without it")
            else:
                others.append(each)
        if others:
            self._withdraw(source, others, REMOVED, "its subscriber has gone", lapsed=bool(heir))
        channel.room.recount()

    def _restore(
        self, queue: Queue, deliveries: Sequence[Delivery], payloads: Sequence[bytes], dead: bool
    ) -> None:
        """Undo their acks. The queue gets them as in flight."""
        self._log.restore(deliveries, payloads)
        self.channel.room.recount()
        for delivery in deliveries:
            delivery.checkpoint_size = delivery.span_start = 0
            self._expires_at = min(self._expires_at, self.channel.expiry_of(delivery))
        self._delta(queue).restored = [*self._delta(queue).restored, *deliveries]
        if dead:
            self._move(Move(queue, deliveries, self.channel.dead_letters))

    def _checkpoint(self, queue: Queue, delivery: Delivery, state: bytes) -> None:
        self._rows[self.channel.keys.checkpoint(delivery.origin, delivery.id)] = state
        self._log.ledger.size += len(state) - delivery.checkpoint_size
        self._checkpoints.append((delivery, len(state)))
        stored = self._delta(queue).updated[delivery.key] = copy(delivery)
        stored.checkpoint_size = len(state)

    # ---- Once the rows are stored ----

    def apply(self, crowded: dict[Channel, None]) -> None:
        channel = self.channel
        if self._rows:
            if not channel.persistent:
                channel.store.write(self._rows, grows=False)
            self._rows.clear()
        self._log.apply()
        if self._queues:
            self._apply_to_queues()
        if self._is_growing:
            self._has_grown()
        elif channel.room.filling:
            channel.runtime.pressure.start_in(PRESSURE_SECONDS)
        if channel.discard_above or (channel.router or channel.current_router()).has_bounds:
            crowded[channel] = None

    def _apply_to_queues(self) -> None:
        queues, self._queues = self._queues, {}
        while self._checkpoints:
            delivery, size = self._checkpoints.pop(0)
            delivery.checkpoint_size = size
        for delta in queues.values():
            delta.apply()
            if delta.added and delta.queue.id not in self.channel.queues:
                self._added_aside(delta.queue, delta.added)
        if self._moved or self._filled:
            for trail in self.channel.trails:
                for old, place in self._moved:
                    trail.note(old, place)
            self._moved, self._filled = [], set()

    def _has_grown(self) -> None:
        channel, self._is_growing = self.channel, False
        if channel.log.listeners and channel.ledger.last_broadcast != self._announced:
            channel.log.announce()
        self._announced = channel.ledger.last_broadcast
        if self._expires_at != NEVER:
            channel.expiry_timer.start_at_wall(self._expires_at)
            self._expires_at = NEVER
        if channel.room.filling or channel.room.is_nearly_full():
            channel.runtime.pressure.start_in(PRESSURE_SECONDS)

    def _added_aside(self, queue: Queue, deliveries: list[Delivery]) -> None:
        channel = self.channel
        if queue is channel.dead_letters:
            for letter in deliveries:
                # Not its reason, which may quote the event, and could not be erased from the log.
                log.warning(
                    "dead_letter", channel=channel.path, event=letter.id, consumer=letter.origin,
                    failures=letter.failures, cure=f"esevent list {shlex.quote(channel.path)} --dead",
                )  # fmt: skip
        elif channel.is_live(queue):
            for delivery in deliveries:
                channel.schedule.wake_for(delivery)
