"""What one batch does to one channel: its rows, its ledger, and then its queues."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from eventservice import log
from eventservice.core.channels import Channel
from eventservice.core.events import PLAIN_RANK, SMALL_PAYLOAD, Delivery, Draft, Event, place
from eventservice.core.ledger import CONSUMED, DEAD, DISCARDED, QUEUED, ROW_BYTES, Copies
from eventservice.core.queues import DEAD_LETTERS, Queue
from eventservice.core.routing import NEWEST_FIRST
from eventservice.core.storage import Rows, u64

if TYPE_CHECKING:
    from eventservice.core.broker import Broker


class Posting:
    """On a persistent channel, memory is left alone until `apply`: a failed write needs no undoing."""

    __slots__ = ("added", "broker", "channel", "copies", "gone", "ledger", "rows", "size_before", "wall")

    def __init__(self, broker: "Broker", channel: Channel, rows: Rows) -> None:
        self.broker = broker
        self.channel = channel
        self.rows = rows
        self.ledger = channel.ledger.copy() if channel.persistent else channel.ledger
        self.size_before = self.ledger.size
        self.wall = broker.wall()
        self.added: list[Delivery] = []
        self.gone: list[Delivery] = []
        self.copies: dict[int, Copies] = {}

    def accept(self, draft: Draft) -> None:
        channel, ledger = self.channel, self.ledger
        if draft.key and not self._remember(draft.key):
            draft.known = True
            return
        if draft.routing is not channel.routing:
            self.broker.routing(channel).route(draft, self.wall)
        ledger.accepted += 1
        targets = draft.targets
        if not targets:
            ledger.counts[DISCARDED] += 1
            return

        payload, sequence = draft.payload, ledger.next_id
        event = Event(sequence, len(payload), self.wall, len(targets) > 1, payload)
        ledger.next_id += 1
        ledger.counts[QUEUED] += 1
        ledger.size += event.size + ROW_BYTES * len(targets)
        if not channel.persistent:
            if event.shared:
                event.copies = Copies(len(targets))
        elif not event.inline:
            self.rows[channel.payload_key(sequence)] = payload
            if event.shared:
                self.copies[sequence] = Copies(len(targets))
            if event.size > SMALL_PAYLOAD:
                event.payload = None
        for queue, rank, expires_at, discard_rank in targets:
            if discard_rank == NEWEST_FIRST:
                discard_rank -= sequence
            delivery = Delivery(queue, queue.prefix + place(rank, sequence), event, expires_at, discard_rank)
            self.added.append(delivery)
            if channel.persistent:
                self.rows[delivery.key] = delivery.encode()
            if rank != PLAIN_RANK or expires_at or discard_rank:
                queue.indexed = True
                self.rows.update(dict.fromkeys(delivery.index_keys(), delivery.key))

    def settle(self, deliveries: Sequence[Delivery], fate: int) -> None:
        """End deliveries for good."""
        self._load_copies(deliveries)
        for delivery in deliveries:
            self._withdraw(delivery, fate)
            self.ledger.size -= ROW_BYTES + delivery.checkpoint_size
            if delivery.checkpoint_size:
                self.rows[self.channel.checkpoint_key(delivery)] = None

    def restore(self, deliveries: Sequence[Delivery], payloads: Sequence[bytes]) -> None:
        """Put consumed deliveries back in their old places. Exclusive, or their rows could be read early."""
        channel, ledger = self.channel, self.ledger
        for delivery, payload in zip(deliveries, payloads, strict=True):
            event = delivery.event
            before = CONSUMED
            if event.shared:
                if channel.persistent:
                    (row,) = channel.store.get_many([self._copies_key(event.id)])
                    self.copies[event.id] = Copies.decode(row) if row else Copies(0)
                copies = event.copies or self.copies[event.id]
                before = QUEUED if copies.queued else DEAD if copies.dead else copies.ending
                copies.queued += 1
            if not ledger.counts[before]:  # its other copies ended otherwise, and that record has gone
                before = max(range(CONSUMED, len(ledger.counts)), key=ledger.counts.__getitem__)
            ledger.counts[before] -= 1
            ledger.counts[QUEUED] += 1
            ledger.size += ROW_BYTES + (event.size if before > DEAD else 0)
            if channel.persistent and not event.inline:
                self.rows[channel.payload_key(event.id)] = payload
            delivery.checkpoint_size = 0
            self.rows.update(dict.fromkeys(delivery.index_keys(), delivery.key))
        self.added += deliveries
        self.rewrite(deliveries)

    def places_freed(self, deliveries: Sequence[Delivery]) -> int:
        """How many of these are their event's last queued delivery. Changes nothing."""
        self._load_copies(deliveries)
        events = [delivery.event for delivery in deliveries]
        return sum(not each.shared or (each.copies or self.copies[each.id]).queued == 1 for each in events)

    def transfer(self, deliveries: Sequence[Delivery], queue: Queue) -> None:
        """Move deliveries to the tail of another queue: into the dead letters, or back out."""
        dying = queue.id == DEAD_LETTERS
        self._load_copies(deliveries)
        for old in deliveries:
            self._withdraw(old, DEAD if dying else QUEUED)
            event = Event(old.event.id, old.event.size, self.wall, old.event.shared, old.event.payload)
            event.copies = old.event.copies
            new = Delivery(queue, queue.prefix + place(PLAIN_RANK, self.ledger.next_id), event)
            self.ledger.next_id += 1
            new.origin, new.checkpoint_size = old.origin, old.checkpoint_size
            if dying:
                new.failures, new.reason = old.failures, old.reason
            self.added.append(new)
            self.rewrite([new])

    def rewrite(self, deliveries: Sequence[Delivery]) -> None:
        if self.channel.persistent:
            self.rows.update((delivery.key, delivery.encode()) for delivery in deliveries)

    def checkpoint(self, delivery: Delivery, state: bytes) -> None:
        """The caller sets the delivery's checkpoint_size once the change has succeeded."""
        before = delivery.checkpoint_size
        self.rows[self.channel.checkpoint_key(delivery)] = state
        self.ledger.size += len(state) - before
        delivery.checkpoint_size = len(state)
        self.rewrite([delivery])
        delivery.checkpoint_size = before

    def forget(self, entries: Sequence[tuple[bytes, bytes]]) -> None:
        """Drop remembered keys, given their rows by age."""
        for by_age, by_key in entries:
            self.rows[by_age] = self.rows[by_key] = None
            self.ledger.size -= ROW_BYTES

    def close(self) -> None:
        """Add the counters to a persistent channel's rows."""
        self.rows[self.channel.row_key + b"l"] = self.ledger.encode()
        for event_id, copies in self.copies.items():
            self.rows[self._copies_key(event_id)] = copies.encode() if copies.queued or copies.dead else None
        lengths: dict[Queue, int] = {}
        for deliveries, step in (self.added, 1), (self.gone, -1):
            for delivery in deliveries:
                lengths[delivery.queue] = lengths.get(delivery.queue, delivery.queue.length) + step
        for queue, length in lengths.items():
            self.rows[queue.length_key] = u64(length) if length else None

    def apply(self) -> None:
        channel = self.channel
        if channel.persistent:
            channel.ledger = self.ledger
            self.broker.room.stored += self.ledger.size - self.size_before
        else:
            self.broker.room.in_memory += self.ledger.size - self.size_before
            if self.rows:
                channel.store.write(self.rows, grows=False)
        for delivery in self.gone:
            queue = delivery.queue
            del queue.held[delivery.key]
            queue.length -= 1
        for delivery in self.added:
            queue = delivery.queue
            queue.length += 1
            queue.offer(delivery)
            if queue.waiters or queue.choosers:
                queue.wake()
            if queue is channel.dead_letters:
                log.warning(
                    "dead_letter", channel=channel.path, event=delivery.event.id, consumer=delivery.origin,
                    failures=delivery.failures, reason=delivery.reason,
                )  # fmt: skip
        if (channel.routing or self.broker.routing(channel)).discards:
            self.broker.crowded.add(channel)

    def _withdraw(self, delivery: Delivery, target: int) -> None:
        """Take a delivery out of its queue, and count its event's new state."""
        channel, event, queue = self.channel, delivery.event, delivery.queue
        self.gone.append(delivery)
        if channel.persistent:
            self.rows[delivery.key] = None
        if queue.indexed:
            self.rows.update(dict.fromkeys(delivery.index_keys()))
        before, after = DEAD if queue.id == DEAD_LETTERS else QUEUED, target
        if event.shared:
            before, after = (event.copies or self.copies[event.id]).move(before, after)
        if before != after:
            self.ledger.counts[before] -= 1
            self.ledger.counts[after] += 1
            if after > DEAD:
                self.ledger.size -= event.size
                if channel.persistent and not event.inline:
                    self.rows[channel.payload_key(event.id)] = None

    def _load_copies(self, deliveries: Sequence[Delivery]) -> None:
        if self.channel.persistent:
            ids = [d.event.id for d in deliveries if d.event.shared and d.event.id not in self.copies]
            if ids:
                rows = self.channel.read([self._copies_key(event_id) for event_id in ids])
                self.copies.update(zip(ids, map(Copies.decode, rows), strict=True))

    def _copies_key(self, event_id: int) -> bytes:
        return self.channel.bulk + b"c" + u64(event_id)

    def _remember(self, key: bytes) -> bool:
        """False if the key is known already."""
        channel = self.channel
        by_key = channel.bulk + b"k" + key
        if by_key in self.rows or channel.remembers(key):
            return False
        self.rows[by_key] = b""
        self.rows[channel.bulk + b"t" + u64(int(self.wall * 1000)) + key] = by_key
        self.ledger.size += ROW_BYTES
        channel.keys_due = min(channel.keys_due, self.wall)
        return True
