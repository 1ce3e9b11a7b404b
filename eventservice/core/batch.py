"""Turning a channel's part of a batch into rows, and once those are written, into memory."""

import math
from collections.abc import Sequence
from copy import copy

from eventservice import log
from eventservice.core.channel import TIDY_SECONDS, Channel
from eventservice.core.commit import Commit, Move
from eventservice.core.event import NEWEST_FIRST, PLAIN_RANK, SMALL_PAYLOAD, Delivery, PendingEvent, Target
from eventservice.core.history import FINAL, UNWANTED, HistoryDelta, HistoryLimit
from eventservice.core.ledger import CONSUMED, DEAD, DISCARDED, QUEUED, REMOVED, SEEN, RefCount
from eventservice.core.queue import Place, Queue
from eventservice.core.quota import NEARLY_FULL
from eventservice.core.records import ProxyRecord, Succession
from eventservice.core.schedule import HELD_BACK
from eventservice.core.schema import (
    DEAD_LETTERS,
    LEDGER_ROW,
    POSITION,
    SCHEDULED,
    Rows,
    is_sound,
    u64,
)
from eventservice.errors import Cause


class ChannelDelta:
    """What a batch does to one channel. It works on a copy of the ledger, and changes memory in `apply`."""

    def __init__(
        self, channel: Channel, commits: Sequence[Commit], rows: Rows, recording: bool = False
    ) -> None:
        """Add the rows of the commits' parts on this channel to `rows`. History may be `recording`."""
        self._channel = channel
        self._rows = rows
        self._wall = channel.runtime.wall()
        ledger = channel.ledger
        self._next_id, self._accepted, self._size = ledger.next_id, ledger.accepted, ledger.size
        self._counts = ledger.counts.copy()
        self._added: dict[Queue, list[Delivery]] = {}
        self._gone: dict[Queue, list[Delivery]] = {}
        self._moved: list[tuple[Delivery, Place]] = []  # that were queued, and still are
        self._refcounts: dict[int, RefCount] = {}  # the stored ones that it changes
        self._checkpoints: list[tuple[Delivery, int]] = []
        self._tidy_at = math.inf  # when the first new event or key expires
        self._recording = recording and bool(channel.history.keep)
        self._history_delta: HistoryDelta | None = None

        for commit in commits:
            if commit.source == channel.id:
                for queue, deliveries, outcome in commit.acks:
                    self._withdraw(queue, deliveries, outcome, None if commit.erased else commit.actor)
                if commit.erased or commit.bequests or not commit.acks or commit.moves or commit.checkpoint:
                    self._edit(commit)
            for event in commit.publishes.get(channel.id, ()):
                if event.key and not self._remember(event.key):
                    commit.skipped += 1
                else:
                    if (
                        commit.decided
                        and not channel.queues
                        and (channel.limits.chkcon or commit.needs_consumer)
                    ):
                        event.rejection = Cause.NO_CONSUMER.meaning  # it cannot be refused
                    self._publish(event)
        if not channel.persistent:
            return
        self._size = max(self._size, 0)  # the size of a damaged event is a guess
        if self._recording and channel.history.complete_from and not channel.history.sequence:
            self._history.write_totals()  # a store of format 1 does not yet say where history starts
        rows[channel.keys.ledger] = LEDGER_ROW.pack(self._next_id, self._accepted, self._size, *self._counts)
        for event_id, refcount in self._refcounts.items():
            row = refcount.encode()
            rows[channel.keys.refcounts + u64(event_id)] = row if refcount.queued or refcount.dead else None
        for queue in self._added | self._gone:
            length = queue.length + len(self._added.get(queue, ())) - len(self._gone.get(queue, ()))
            rows[queue.length_key] = u64(length) if length else None

    @property
    def _history(self) -> HistoryDelta:
        if self._history_delta is None:
            self._history_delta = HistoryDelta(
                self._channel.history, self._rows, self._wall, recording=self._recording
            )
        return self._history_delta

    def _edit(self, commit: Commit) -> None:
        """The rarer parts of a commit."""
        for move in commit.moves:
            self._move(move)
        if self._channel.persistent:
            self._rows.update((delivery.key, delivery.encode()) for delivery in commit.updates)
        if commit.checkpoint:
            self._checkpoint(*commit.checkpoint[1:])
        if commit.restores:
            self._restore(*commit.restores)
        for by_age, by_key in commit.expired_keys:
            self._rows[by_age] = self._rows[by_key] = None
            self._size -= self._channel.quota.row_bytes
        for bequest in commit.bequests:
            self._bequeath(*bequest)
        if commit.trimmed:
            self._history.trim(commit.trimmed)
        if commit.erased and self._channel.persistent:
            self._history.erase(commit.erased)

    def _publish(self, event: PendingEvent) -> None:
        channel, rows = self._channel, self._rows
        if event.router is not channel.router:
            (channel.router or channel.make_router()).route([event], self._wall)
        self._accepted += 1
        targets = event.targets or ([Target(DEAD_LETTERS)] if event.rejection else ())
        if not targets:
            self._discard(event)
            return

        event_id, size, shared = self._next_id, len(event.payload), len(targets) > 1
        self._next_id += 1
        self._counts[DEAD if event.rejection else QUEUED] += 1
        self._size += size + channel.quota.event_bytes + channel.quota.row_bytes * len(targets)
        payload: bytes | None = event.payload
        refcount = None
        if shared:
            refcount = RefCount(0, len(targets)) if event.rejection else RefCount(len(targets))
        if channel.persistent and (shared or size > SMALL_PAYLOAD):
            rows[channel.keys.payloads + u64(event_id)] = payload
            payload = payload if size <= SMALL_PAYLOAD else None
            if refcount:
                self._refcounts[event_id], refcount = refcount, None
        for queue_id, rank, expires_at, discard_rank in targets:
            if discard_rank == NEWEST_FIRST:
                discard_rank -= event_id
            delivery = Delivery(
                b"", event_id, size, self._wall, shared, queue_id, payload, expires_at, discard_rank
            )
            delivery.refcount = refcount
            delivery.order_key, delivery.replayed = event.order_key, event.replayed
            if event.due_rank:
                delivery.rank, delivery.not_before = rank, event.due_rank
            if event.rejection:
                delivery.reason = event.rejection
                self._append(channel.dead_letters, delivery, PLAIN_RANK)
                continue
            queue = channel.queues[queue_id]
            if event.due_rank or (queue_id in channel.schedule.held_back and not event.only):
                queue = channel.schedule.queue_for(queue_id)
                delivery.rank, rank = rank, event.due_rank or HELD_BACK
            delivery.key = queue.prefix + POSITION.pack(rank, event_id)
            self._added.setdefault(queue, []).append(delivery)
            if channel.persistent:
                rows[delivery.key] = delivery.encode()
            if rank != PLAIN_RANK or expires_at or discard_rank or event.order_key:
                self._index(queue, delivery)

    def _discard(self, event: PendingEvent) -> None:
        """No subscription wants it, so it goes straight to history."""
        self._counts[DISCARDED] += 1
        if self._channel.persistent:
            ended = Delivery(b"", self._next_id, len(event.payload), self._wall, False, 0, event.payload)
            ended.order_key, ended.replayed = event.order_key, event.replayed
            if event.due_rank:
                ended.rank, ended.not_before = PLAIN_RANK, event.due_rank
            self._next_id += 1
            if self._recording and ended.size > SMALL_PAYLOAD:
                self._rows[self._channel.keys.payloads + u64(ended.id)] = event.payload
            self._history.add([(ended, FINAL | (0 if event.wanted else UNWANTED))], DISCARDED, "")

    def _move(self, move: Move, reason: str = "") -> None:
        source, deliveries, target, due_rank = move
        dying = target.id == DEAD_LETTERS
        if source.id & ~SCHEDULED != target.id & ~SCHEDULED:
            deliveries = self._without_repeats(move)
        self._withdraw(source, deliveries, DEAD if dying else QUEUED, "")
        for old in deliveries:
            new = copy(old)
            new.pushed_at, new.accepted_at = old.pushed_at or old.accepted_at, self._wall
            new.not_before, rank = old.due_rank, PLAIN_RANK
            if due_rank:
                new.rank, rank = old.rank or old.position_rank, due_rank
            elif not dying:
                new.rank, new.not_before, rank = 0, 0, old.rank if source.id & SCHEDULED else rank
            if source.id == DEAD_LETTERS or not (dying or due_rank or source.id & SCHEDULED):
                new.failures, new.reason, new.retry_alone = 0, "", False
            new.origin, new.reason = old.origin if dying else target.id & ~SCHEDULED, reason or new.reason
            if new.checkpoint_size and new.origin != old.origin:
                keys = self._channel.keys
                self._rows[keys.checkpoint(new.origin, new.id)] = self._channel.checkpoints([old])[old.id]
                self._rows[keys.checkpoint(old.origin, old.id)] = None
            self._append(target, new, rank)
            if DEAD_LETTERS not in (source.id, target.id):
                self._moved.append((old, (target, new.key)))
                for trail in self._channel.trails or ():
                    trail.watch([old.key])

    def _without_repeats(self, move: Move) -> list[Delivery]:
        """Several subscribers may leave one event to the same heir. Remove all its copies but the first."""
        self._read_refcounts(move.deliveries)
        kept = []
        for each in move.deliveries:
            refcount = each.refcount or self._refcounts.get(each.id) or RefCount(1)
            owner = each.origin if move.target.id == DEAD_LETTERS else move.target.id & ~SCHEDULED
            if owner != each.origin and owner in refcount.given_to:
                self._withdraw(move.source, [each], REMOVED, f"consumer {owner} has had it", lapsed=True)
            else:
                refcount.given_to |= {owner}
                kept.append(each)
        return kept

    def _bequeath(self, queue: Queue, deliveries: Sequence[Delivery], succession: Succession) -> None:
        """Deal with the backlog of a subscriber that has gone, so that no event is lost unseen."""
        channel = self._channel
        if succession.owner:
            key = channel.keys.dormant(succession.owner)
            if is_sound(row := self._rows.get(key) or channel.store.get_many([key])[0]):
                self._rows[key] = ProxyRecord.decode(row).lacking(each.id for each in deliveries).encode()
        self._read_refcounts(deliveries)
        kept: list[Delivery] = []
        others: list[Delivery] = []
        for each in deliveries:
            refcount = each.refcount or self._refcounts.get(each.id) or RefCount(1)
            missed = each.id < succession.missed_before or refcount.is_last_chance
            if succession.missed_until and each.shared:  # format 1 did not note that an event was consumed
                missed = (each.pushed_at or each.accepted_at) < succession.missed_until
            (kept if missed else others).append(each)
        heir = channel.queues.get(succession.heir) if succession.hand_over else None
        if heir and queue.id & SCHEDULED:
            for each in kept:
                due_rank = 1 if each.position_rank == HELD_BACK else each.position_rank
                self._move(Move(queue, [each], channel.schedule.queue_for(heir.id), due_rank))
        elif kept:
            reason = "" if heir else "its subscriber went away without it"
            self._move(Move(queue, kept, heir or channel.dead_letters), reason=reason)
        if others:
            self._withdraw(queue, others, REMOVED, "its subscriber has gone", lapsed=bool(succession.heir))

    def _append(self, queue: Queue, delivery: Delivery, rank: int) -> None:
        """Give a delivery a new position, after all others of its rank."""
        delivery.key = queue.prefix + POSITION.pack(rank, self._next_id)
        self._next_id += 1
        if queue.id == DEAD_LETTERS:
            delivery.expires_at = delivery.discard_rank = 0
        self._added.setdefault(queue, []).append(delivery)
        if self._channel.persistent:
            self._rows[delivery.key] = delivery.encode()
        self._index(queue, delivery)

    def _index(self, queue: Queue, delivery: Delivery) -> None:
        for key in queue.index_keys(delivery):
            queue.indexed = True
            self._rows[key] = delivery.key
            self._size += self._channel.quota.index_bytes
        if delivery.expires_at:
            self._tidy_at = min(self._tidy_at, delivery.expires_at)

    def _read_refcounts(self, deliveries: Sequence[Delivery]) -> None:
        unread = [d.id for d in deliveries if d.shared and not d.refcount and d.id not in self._refcounts]
        self._refcounts |= self._channel.refcounts(unread)

    def _withdraw(
        self,
        queue: Queue,
        deliveries: Sequence[Delivery],
        state: int,
        actor: str | None,
        *,
        lapsed: bool = False,
    ) -> None:
        """Take deliveries out of their queue, into this state of the ledger. No `actor` is no history."""
        channel, rows, counts = self._channel, self._rows, self._counts
        quota, persistent = channel.quota, channel.persistent
        # A move is noted on MultiCast, where a subscription that catches up has to find the event by its id.
        noted = persistent and actor is not None and (state > DEAD or not channel.record.ptp)
        ended: dict[int, list[tuple[Delivery, int]]] = {}  # by origin, which dead letters differ in
        self._gone.setdefault(queue, []).extend(deliveries)
        for delivery in deliveries:
            if persistent:
                rows[delivery.key] = None
            if queue.indexed:
                for key in queue.index_keys(delivery):
                    rows[key] = None
                    self._size -= quota.index_bytes
            if state > DEAD:
                self._size -= quota.row_bytes + delivery.checkpoint_size
                if delivery.checkpoint_size:
                    rows[channel.keys.checkpoint(delivery.origin, delivery.id)] = None
            before, after = DEAD if queue.id == DEAD_LETTERS else QUEUED, state
            if delivery.shared:
                if not delivery.refcount and delivery.id not in self._refcounts:
                    self._read_refcounts(deliveries)
                before, after = (delivery.refcount or self._refcounts[delivery.id]).move(
                    before, after, lapsed
                )
            if counts[before]:
                counts[before] -= 1
            else:  # damage hid that it was shared, so its event has been counted twice
                self._accepted += 1
            counts[after] += 1
            if after > DEAD:
                self._size -= delivery.size + quota.event_bytes
                has_payload_row = persistent and (delivery.shared or delivery.size > SMALL_PAYLOAD)
                if has_payload_row and (delivery.damaged or not (noted and self._recording)):
                    rows[channel.keys.payloads + u64(delivery.id)] = None
            if noted:
                flags = FINAL if after > DEAD and not delivery.damaged else 0
                ended.setdefault(delivery.origin, []).append((delivery, flags))
        for each in ended.values():
            self._history.add(each, state, actor or "")

    def _restore(self, queue: Queue, deliveries: Sequence[Delivery], payloads: Sequence[bytes]) -> None:
        """Undo their acks. The queue already counts them, as in flight."""
        channel, rows, counts = self._channel, self._rows, self._counts
        self._gone.setdefault(queue, [])  # so that its length is written
        if channel.persistent:
            self._history.erase({delivery.id for delivery in deliveries}, queue.id)
        for delivery, payload in zip(deliveries, payloads, strict=True):
            before = CONSUMED
            if delivery.shared:
                if not delivery.refcount:
                    (row,) = channel.store.get_many([channel.keys.refcounts + u64(delivery.id)])
                    self._refcounts |= channel.refcounts([delivery.id]) if row else {delivery.id: RefCount(0)}
                refcount = delivery.refcount or self._refcounts[delivery.id]
                before = QUEUED if refcount.queued else DEAD if refcount.dead else refcount.outcome & ~SEEN
                refcount.queued += 1
            if not counts[before]:
                # Another subscriber's copy ended in another state, and the row that said which is gone.
                before = max(range(CONSUMED, len(counts)), key=counts.__getitem__)
            counts[before] -= 1
            counts[QUEUED] += 1
            self._size += channel.quota.row_bytes + (delivery.size + channel.quota.event_bytes) * (
                before > DEAD
            )
            delivery.checkpoint_size = 0
            if channel.persistent:
                rows[delivery.key] = delivery.encode()
                if delivery.shared or delivery.size > SMALL_PAYLOAD:
                    rows[channel.keys.payloads + u64(delivery.id)] = payload
            self._index(queue, delivery)
            self._tidy_at = min(self._tidy_at, channel.expiry_of(delivery))

    def _checkpoint(self, delivery: Delivery, state: bytes) -> None:
        self._rows[self._channel.keys.checkpoint(delivery.origin, delivery.id)] = state
        self._size += len(state) - delivery.checkpoint_size
        self._checkpoints.append((delivery, len(state)))
        if self._channel.persistent:
            stored = copy(delivery)
            stored.checkpoint_size = len(state)
            self._rows[stored.key] = stored.encode()

    def _remember(self, key: bytes) -> bool:
        """False if the key is known already."""
        channel = self._channel
        by_key = channel.keys.remembered + key
        if by_key in self._rows or channel.remembers(key):
            return False
        self._rows[by_key] = b""
        self._rows[channel.keys.remembered_by_age + u64(int(self._wall * 1000)) + key] = by_key
        self._size += channel.quota.row_bytes
        self._tidy_at = min(self._tidy_at, self._wall + channel.limits.keytime)
        return True

    def apply(self, crowded: dict[Channel, None], limit: HistoryLimit) -> None:
        channel = self._channel
        ledger, quota = channel.ledger, channel.quota
        quota.used += self._size - ledger.size
        ledger.next_id, ledger.accepted, ledger.size = self._next_id, self._accepted, self._size
        ledger.counts = self._counts
        if self._rows and not channel.persistent:
            channel.store.write(self._rows, grows=False)
        if self._history_delta:
            limit.size += self._history_delta.apply()
        if limit.size and limit.size > min(limit.keepsize, limit.disk.limit - limit.disk.used):
            limit.timer.start_in(0)
        for delivery, size in self._checkpoints:
            delivery.checkpoint_size = size
        for queue, deliveries in self._added.items():
            queue.put(deliveries)
            if queue.id not in channel.queues:
                self._added_aside(queue, deliveries)
        # Last, since this may read a key's next events from the store, and would find the new ones there.
        for queue, deliveries in self._gone.items():
            queue.remove(deliveries)
        for trail in channel.trails if self._moved else ():
            for old, place in self._moved:
                trail.note(old, place)

        if self._added and channel.limits.ltime:
            self._tidy_at = min(self._tidy_at, *(channel.expiry_of(each[0]) for each in self._added.values()))
        if self._tidy_at != math.inf:
            channel.tidy_timer.start_at_wall(self._tidy_at)
        if (
            channel.filling
            or ledger.counts[QUEUED] >= channel.max_queued * NEARLY_FULL
            or quota.used >= quota.limit * NEARLY_FULL
        ):
            channel.runtime.pressure.start_in(TIDY_SECONDS)
        if channel.discard_above or (channel.router or channel.make_router()).has_bounds:
            crowded[channel] = None

    def _added_aside(self, queue: Queue, deliveries: list[Delivery]) -> None:
        channel = self._channel
        if queue is channel.dead_letters:
            for letter in deliveries:
                log.warning(
                    "dead_letter", channel=channel.path, event=letter.id, consumer=letter.origin,
                    failures=letter.failures, reason=letter.reason,
                )  # fmt: skip
        elif channel.is_live(queue):
            for delivery in deliveries:
                channel.schedule.wake_for(delivery)
        else:
            channel.abandon(queue)  # its subscriber left while the commit waited
