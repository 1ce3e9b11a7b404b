"""What a batch does to a channel's log: new entries, and the ledger, tallies and history of the old ones."""

from collections.abc import Sequence

from eventservice.core.channel.channel import Channel
from eventservice.core.channel.retention import Retention
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import CONSUMED, DEAD, DISCARDED, QUEUED
from eventservice.core.log.entry import EARLY, MARK, SMALL_PAYLOAD, UNWANTED, Entry
from eventservice.core.log.history import HistoryDelta, delete_entry
from eventservice.core.log.tally import COUNT, LOSS_SHIFT, UNITS, TallyDelta, count, new_tally
from eventservice.core.queue.delivery import Delivery
from eventservice.core.schema import Rows, by_order_key, u64
from eventservice.core.timers import NEVER


class LogDelta:
    def __init__(self, channel: Channel, rows: Rows, retention: Retention) -> None:
        self._channel = channel
        self._rows = rows
        self._retention = retention
        self.wall = 0.0  # of the change that is being added
        # A volatile channel has no write that could fail.
        self.ledger = channel.ledger.copy() if channel.persistent else channel.ledger
        self.tallies = TallyDelta(channel.tallies) if channel.tallies else None
        self._history = HistoryDelta(channel.history, rows)
        self._changes_history = False
        self._size = channel.ledger.size
        self._added: list[Entry] = []  # those that memory is to hold
        self._ended: list[int] = []
        self._marked: dict[int, int] = {}  # the positions of the delayed events that become due

    def history(self) -> HistoryDelta:
        self._changes_history = True
        return self._history

    # ---- Entries ----

    def append(self, event: PendingEvent, audience: int) -> Entry:
        ledger, payload = self.ledger, event.payload
        entry = Entry(
            ledger.next_id, payload, len(payload), self.wall, audience, self._stamp() | event.replayed
        )
        entry.order_key = event.order_key
        ledger.next_id += 1
        ledger.accepted += 1
        if event.followers:
            entry.broadcast, entry.link, ledger.last_broadcast = True, ledger.last_broadcast, entry.id
            ledger.broadcasts += 1
            self._begin(entry, QUEUED)
        else:
            entry.flags |= 0 if event.wanted else UNWANTED
            entry.expires_at = 0 if event.expires_at == NEVER else event.expires_at
            entry.due_rank, entry.position = event.due_rank, 0 if event.due_rank else entry.id
            if event.rejection and self.tallies:
                self.tallies.set(entry.id, new_tally(entry.id, audience * UNITS[DEAD]))
            self._begin(entry, DEAD if event.rejection else QUEUED)
        self._store(entry)
        return entry

    def _stamp(self) -> int:
        """The flags that a new entry's time calls for."""
        if self.wall < self.ledger.latest_push:
            return EARLY
        self.ledger.latest_push = self.wall
        return 0

    def _store(self, entry: Entry) -> None:
        if self._channel.persistent:
            if entry.size > SMALL_PAYLOAD:
                self._rows[self._channel.keys.payloads + u64(entry.id)], entry.payload = entry.payload, None
            self._rows[self._channel.keys.entry(entry.id, entry.broadcast)] = entry.encode()
        if entry.broadcast or not self._channel.persistent:
            self._added.append(entry)

    def _begin(self, event: Entry | Delivery, state: int) -> None:
        self.ledger.counts[state] += 1
        self.ledger.size += event.size + self._channel.room.charges.event
        if event.order_key and event.broadcast:
            self._index(event, b"")

    def _index(self, event: Entry | Delivery, row: bytes | None) -> None:
        self._rows[self._channel.keys.bulk + by_order_key(event.order_key) + u64(event.id)] = row
        self.ledger.size += (
            -self._channel.room.charges.index_entry if row is None else self._channel.room.charges.index_entry
        )

    def mark_due(self, delivery: Delivery) -> int:
        """Give a delayed event its position in the log. Returns it if this batch made it, or else 0."""
        if delivery.position:
            return 0
        if delivery.id not in self._marked:
            entry = (
                self._channel.log.get([(delivery.id, False)]).get(delivery.id)
                if self._channel.persistent
                else None
            )
            if entry and entry.position:  # for another subscription, in an earlier batch
                delivery.position = entry.position
                return 0
            position = self._marked[delivery.id] = self.ledger.take_id()
            if entry:
                self._mark(entry, position, self.wall, self._stamp())
                self._rows[self._channel.keys.entry(entry.id, False)] = entry.encode()
        delivery.position = self._marked[delivery.id]
        return delivery.position

    def _mark(self, entry: Entry, position: int, wall: float, flags: int) -> None:
        mark = Entry(position, None, 0, wall, 0, MARK | flags)
        mark.link, entry.position = entry.id, position
        self._rows[self._channel.keys.entry(position, False)] = mark.encode()

    # ---- The states of events ----

    def discard(self, entry: Entry) -> None:
        """No subscription wants it, so it goes straight to history."""
        self.ledger.move(1, QUEUED, DISCARDED)
        deliveries = [Delivery(b"", entry, 0)]
        self._end(deliveries, deliveries, DISCARDED, "")

    def move(
        self, deliveries: Sequence[Delivery], source: int, target: int, actor: str | None, lapsed: bool
    ) -> None:
        """Deliveries of one subscription change state. With an `actor`, history notes their end."""
        if source == target or not deliveries:
            return
        ended = deliveries if target > DEAD else ()
        if self.tallies and deliveries[0].id:  # the id 0 stands for an event that has vanished
            ended = self.tallies.move(
                deliveries, source, target, target > CONSUMED and not lapsed, self.ledger
            )
        else:
            self.ledger.move(len(deliveries), source, target)
        self._end(deliveries, ended, target, actor)

    def _end(
        self, deliveries: Sequence[Delivery], ended: Sequence[Delivery], fate: int, actor: str | None
    ) -> None:
        """The `ended` among these deliveries were the last of their events."""
        channel, history, finals = self._channel, self._channel.history, set()
        noted = actor is not None and (history.pins or (history.keep and not self._retention.suspended))
        for each in ended:
            self._ended.append(each.id)
            self.ledger.size -= each.size + channel.room.charges.event
            if each.order_key and each.broadcast:
                self._index(each, None)
            if noted and not each.damaged:
                finals.add(each)
            elif channel.persistent:
                position = self._delete(each)
                if actor is not None:
                    self.history().lose(each.id, position, each.pushed_at)
        if noted:
            self.history().note(deliveries, finals, fate, actor or "", self.wall)

    def _delete(self, each: Delivery) -> int:
        """Returns its position."""
        position = each.position or self._marked.get(each.id, 0)
        if not position and (entry := self._channel.log.get([(each.id, False)]).get(each.id)):
            position = entry.position  # it may have become due for another subscription
        size = SMALL_PAYLOAD + 1 if each.damaged else each.size  # its size may not be known
        delete_entry(self._channel.log, self._rows, each.id, each.broadcast, size, position)
        return position

    def add_deliveries(self, entries: Sequence[Entry]) -> None:
        """Each gets one more. One that had ended is counted as accepted again."""
        ended = self.history().revive({each.id for each in entries})
        for entry in entries:
            if entry.id in ended:
                self.ledger.accepted += 1
            self._add_delivery(entry, has_ended=entry.id in ended)

    def _add_delivery(self, event: Entry | Delivery, *, has_ended: bool, change: int = 0) -> None:
        if has_ended:
            self._begin(event, QUEUED)
        if self.tallies:
            tally = (self.tallies.reopen(event.id) if has_ended else self.tallies.of(event)) + change
            if not (has_ended or tally & COUNT):
                self.ledger.counts[DEAD] -= 1
                self.ledger.counts[QUEUED] += 1
            self.tallies.set(event.id, tally + 1)

    def restore(self, deliveries: Sequence[Delivery], payloads: Sequence[bytes]) -> None:
        """Undo the consuming of these."""
        counts, ids = self.ledger.counts, {each.id for each in deliveries}
        if self._channel.persistent:
            self.history().revive(ids, deliveries[0].origin)
        there = self._channel.log.get((each.id, each.broadcast) for each in deliveries)
        for each, payload in zip(deliveries, payloads, strict=True):
            tally = self.tallies.stored(each.id) if self.tallies else 0
            outcome = self.tallies.outcome(each) if self.tallies and not tally else 0
            if not tally:
                state = outcome >> LOSS_SHIFT or CONSUMED
                if not counts[state]:  # a loss has been forgotten, so take the likeliest
                    state = max(range(CONSUMED, len(counts)), key=counts.__getitem__)
                counts[state] -= 1
            change = outcome - UNITS[CONSUMED] * bool(count(tally or outcome, CONSUMED))
            self._add_delivery(each, has_ended=not tally, change=change)
            if each.id not in there:
                self._store_again(each, payload)

    def _store_again(self, delivery: Delivery, payload: bytes) -> None:
        """Its entry has gone, with the mark of when it became due."""
        entry = delivery.to_entry(payload)
        entry.expires_at = delivery.expires_at
        if self._channel.persistent and delivery.position not in (0, delivery.id):
            entry.due_rank = int(delivery.accepted_at * 1000)
            self._mark(entry, delivery.position, delivery.accepted_at, EARLY)
        self._store(entry)

    # ---- Finishing ----

    def write(self) -> None:
        """Of a persistent channel."""
        if self.ledger.size < 0:  # the size of a damaged event is a guess
            self.ledger.size = 0
        self._rows[self._channel.keys.ledger] = self.ledger.encode()
        if self.tallies and self.tallies.changed:
            self.tallies.write(self._rows)
        if self._changes_history:
            self._history.write_totals()

    def apply(self) -> None:
        channel = self._channel
        growth, self._size = self.ledger.size - self._size, self.ledger.size
        for quota in channel.room.quotas:
            quota.used += growth
        if channel.persistent:
            channel.ledger.assign(self.ledger)
            self._retention.count(channel, self._history.apply() if self._changes_history else 0)
            self._changes_history = False
        if self._marked:
            self._marked = {}
        if self._added:
            channel.log.add(self._added)
            self._added = []
        if self._ended:
            channel.log.forget(self._ended)
            self._ended = []
        if self.tallies and self.tallies.changed:
            self.tallies.apply()
