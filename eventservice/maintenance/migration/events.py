"""One channel's events. Each becomes an entry that is no broadcast, and each delivery a row of its own."""

import time
from collections.abc import Container, Iterator
from itertools import groupby

from eventservice.core.event import PLAIN_RANK
from eventservice.core.ledger import CONSUMED, DEAD, QUEUED, Ledger
from eventservice.core.log.entry import DAMAGED, EARLY, SMALL_PAYLOAD, Entry
from eventservice.core.log.history import FINAL, ROW_OVERHEAD, History, bucket_in
from eventservice.core.log.log import Log
from eventservice.core.log.tally import LOSS_SHIFT, PLACE_MASK, UNITS, Tallies, TallyDelta, new_tally
from eventservice.core.queue.delivery import DAMAGED_REASON, Delivery
from eventservice.core.queue.stored import StoredQueue
from eventservice.core.quota import ON_DISK
from eventservice.core.schema import (
    BUCKET_BITS,
    DEAD_LETTERS,
    HISTORY_ROW,
    HISTORY_TOTALS,
    PLACE,
    QUEUE_ROW,
    SCHEDULED,
    end_of,
    is_sound,
    number_in,
    numbers_under,
    rows_under,
    u32,
    u64,
)
from eventservice.errors import Damaged
from eventservice.maintenance.draft import Draft
from eventservice.maintenance.migration import old
from eventservice.maintenance.migration.clients import OldClients

HISTORY_PAGE = 50  # rows, of up to 128 KB


class Events:
    """Every write has the ledger and the counts that go with its rows."""

    def __init__(self, draft: Draft, clients: OldClients, held: Container[bytes]) -> None:
        """Stored work will look for the deliveries that it has `held` under those keys."""
        self._draft = draft
        self._store = draft.store
        self._clients = clients
        self._held = held
        self._keys, self._old = clients.keys, clients.old
        self._ledger = Ledger()
        self._log = Log(self._keys, self._store, self._ledger, persistent=True)
        self._history = History(self._log)
        self._tallies = self._no_tallies()
        self._queues: dict[int, StoredQueue] = {}  # those that the next write changes
        self._inherited: set[tuple[int, int]] = set()  # in the next write: an event, and its heir

    def convert(self) -> None:
        draft = self._draft
        self._convert_counts()
        for page in draft.pages(self._old.history, HISTORY_PAGE):
            endings = {key: old.Ending.decode(row) for key, row in page if is_sound(row)}
            self._fetch_payloads(
                [each for ending in endings.values() for each, final in ending.entries if final]
            )
            for key, row in page:
                self._convert_ending(key, row, endings.get(key))
            self._add_counts()
        for queue_id in numbers_under(self._store, self._old.deliveries):
            self._convert_queue(queue_id)
        draft.clear(self._old.indexes)
        draft.clear(self._old.refcounts)
        self._date_the_gap()

    # ---- Counts ----

    def _convert_counts(self) -> None:
        draft, ledger, history = self._draft, self._ledger, self._history
        if row := draft.get(self._keys.ledger):
            ledger.load(row)
            history.load(draft.get(self._keys.history_totals) or bytes(HISTORY_TOTALS.size))
            return
        if row := draft.get(self._old.ledger):
            ledger.next_id, ledger.accepted, ledger.size, *ledger.counts = old.LEDGER_ROW.unpack(row)
        else:  # if it has events, loading will see that it has accepted none
            ledger.next_id = max(self._used_ids(), default=0) + 1
        if row := draft.get(self._old.history_totals):
            _, history.count, history.sequence, history.complete_from = old.HISTORY_TOTALS.unpack(row)
        elif any(ledger.counts[CONSUMED:]):  # format 1 kept no history
            history.complete_from = ledger.next_id
        for key, row in rows_under(self._store, self._old.lengths):
            self._queue(int.from_bytes(key[-4:])).offset = int.from_bytes(row)
            draft.rows[key] = None
        if ledger.next_id > 1 or self._queues or draft.get(self._old.ledger):
            draft.rows |= {self._old.ledger: None, self._old.history_totals: None}
            self._add_counts()
        draft.write()

    def _used_ids(self) -> Iterator[int]:
        yield from (
            number_in(key) for key, row in rows_under(self._store, self._old.deliveries) if is_sound(row)
        )
        for key, _ in rows_under(self._store, self._old.history, HISTORY_PAGE):
            yield bucket_in(key) + 1 << old.BUCKET_BITS

    def _queue(self, queue_id: int) -> StoredQueue:
        if queue_id not in self._queues:
            queue = self._queues[queue_id] = StoredQueue(queue_id, self._log)
            queue.load(self._draft.get(queue.keys.record) or bytes(QUEUE_ROW.size))
        return self._queues[queue_id]

    def _no_tallies(self) -> TallyDelta:
        return TallyDelta(Tallies(self._keys, self._store, lambda _: None))

    def _add_counts(self) -> None:
        rows, history = self._draft.rows, self._history
        rows[self._keys.ledger] = self._ledger.encode()
        rows[self._keys.history_totals] = history.encode()
        for queue in self._queues.values():
            counts = max(queue.offset, 0), 0, 0, queue.rows, queue.dead
            rows[queue.keys.record] = QUEUE_ROW.pack(*counts) if any(counts) else None
        self._tallies.write(rows)
        self._tallies, self._queues, self._inherited = self._no_tallies(), {}, set()

    def _date_the_gap(self) -> None:
        """The old totals do not say when the last event that history lacks was pushed. The next one does."""
        history = self._history
        if history.complete_from and not history.lost_until:
            later = self._log.page(history.complete_from, self._ledger.next_id, 1)
            history.lost_until = (later and later[0].pushed_at) or time.time()
            self._add_counts()
            self._draft.write()

    # ---- The log ----

    def _fetch_payloads(self, events: list[Entry] | list[Delivery]) -> None:
        small = (each for each in events if each.payload is None and each.size <= SMALL_PAYLOAD)
        self._draft.fetch(self._keys.payloads + u64(each.id) for each in small)

    def _add_entry(self, entry: Entry) -> None:
        draft, key = self._draft, self._keys.payloads + u64(entry.id)
        if entry.payload is None and entry.size <= SMALL_PAYLOAD:
            if is_sound(payload := draft.get(key)):
                entry.payload = payload
            else:
                entry.flags |= DAMAGED
            draft.rows[key] = None
        draft.rows[self._keys.entry(entry.id, False)] = entry.encode()
        self._ledger.latest_push = max(self._ledger.latest_push, entry.pushed_at)

    def _convert_ending(self, key: bytes, row: bytes, ending: old.Ending | None) -> None:
        history = self._history
        self._draft.rows[key] = None
        history.sequence = max(history.sequence, number_in(key) + 1) if ending else history.sequence + 1
        if ending is None:  # nothing says which events it had, or when
            self._add_notes(0, history.sequence - 1, Damaged(bytes(len(row))))
            history.lost_until = time.time()
        elif ending.fate > DEAD:  # the others only helped to find an event that had moved
            entries = sorted(ending.entries, key=lambda each: each[0].id)
            for bucket, group in groupby(entries, lambda each: each[0].id >> BUCKET_BITS):
                run = list(group)
                head = ending.ended_at, run[0][0].pushed_at, ending.origin, ending.fate, len(ending.actor)
                places = bytes(entry.id & PLACE_MASK | final * FINAL for entry, final in run)
                self._add_notes(bucket, number_in(key), HISTORY_ROW.pack(*head) + ending.actor + places)
            for entry in (entry for entry, final in entries if final):
                self._add_entry(entry)
                history.size += entry.size + ROW_OVERHEAD

    def _add_notes(self, bucket: int, sequence: int, row: bytes) -> None:
        self._draft.rows[self._keys.history + PLACE.pack(bucket, sequence)] = row
        self._history.size += len(row) + ROW_OVERHEAD

    def _point_at_entry(self, delivery: Delivery, shared: bool, state: int) -> None:
        """The first of an event's deliveries makes its entry and its tally."""
        row = self._draft.get(self._keys.entry(delivery.id, False))
        if row is None:
            entry = delivery.to_entry(delivery.payload)
            entry.flags = delivery.replayed if delivery.pushed_at else EARLY
            entry.due_rank, entry.position = delivery.due_rank, 0 if delivery.due_rank else entry.id
            entry.audience = self._add_tally(entry.id, shared, state)
            self._ledger.size += ON_DISK.event
            self._add_entry(entry)
        elif not (entry := Entry.decode(delivery.id, row, False)).pushed_at and is_sound(row):
            # The first one was damaged.
            entry.pushed_at, entry.order_key = delivery.pushed_at, delivery.order_key
            self._draft.rows[self._keys.entry(entry.id, False)] = entry.encode()
        delivery.audience, delivery.position = entry.audience, entry.position

    def _refcount(self, event_id: int) -> old.RefCount | None:
        row = self._draft.get(self._old.refcounts + u64(event_id))
        return old.RefCount.decode(row) if is_sound(row) else None

    def _add_tally(self, event_id: int, shared: bool, state: int) -> int:
        """Returns the event's audience: 0 if that is not known, so that it never ends."""
        counts = self._refcount(event_id) if shared else old.RefCount(1 - state, state, False, 0, set())
        if not counts or counts.queued + counts.dead >= UNITS[DEAD]:
            return 0
        others = (
            counts.dead * UNITS[DEAD] + counts.was_consumed * UNITS[CONSUMED] + (counts.loss << LOSS_SHIFT)
        )
        if others and not self._clients.channel.ptp:
            self._tallies.set(event_id, new_tally(event_id, counts.queued + others))
        return counts.queued + counts.dead + counts.was_consumed

    # ---- The queues ----

    def _convert_queue(self, queue_id: int) -> None:
        draft, prefix = self._draft, self._old.deliveries + u32(queue_id)
        moves = self._clients.before_the_fill(queue_id)
        move = next(moves, None)
        for page in draft.pages(prefix):
            draft.rows.update((key, None) for key, _ in page)
            # Only a damaged key has another length. Its queue's length tells of the loss.
            found = [
                self._decode(queue_id, key, row) for key, row in page if len(key) == len(prefix) + PLACE.size
            ]
            self._fetch_payloads([each for each, _ in found])
            draft.fetch(self._keys.entry(each.id, False) for each, _ in found)
            draft.fetch(self._old.refcounts + u64(each.id) for each, shared in found if shared)
            moved = {}
            while move and move[0] <= page[-1][0]:
                moved[move[0]], move = move[1], next(moves, None)
            for delivery, shared in found:
                delivery.key = moved.get(delivery.key) or self._clients.new_key(delivery.key)
                self._convert_delivery(queue_id, delivery, shared)
            self._add_counts()

    def _decode(self, queue_id: int, key: bytes, row: bytes) -> tuple[Delivery, bool]:
        if is_sound(row):
            return old.decode_delivery(key, row)
        # No field can be trusted. Unless the event has been moved, its id is in the key.
        event_id, origin, get = number_in(key), queue_id & ~SCHEDULED, self._draft.get
        if not 0 < event_id < self._ledger.next_id:
            event_id = 0
        inline = min(len(row[old.DELIVERY_ROW.size :]), SMALL_PAYLOAD)
        size = len(get(self._keys.payloads + u64(event_id)) or b"") or inline
        if known := get(self._keys.entry(event_id, False)):
            size = Entry.decode(event_id, known, False).size
        delivery = Delivery(key, Entry(event_id, None, size, 0, 1), origin)
        delivery.damaged, delivery.reason, delivery.accepted_at = True, DAMAGED_REASON, time.time()
        delivery.checkpoint_size = len(get(self._keys.checkpoint(origin, event_id)) or b"")
        delivery.rank = PLAIN_RANK if queue_id & SCHEDULED else 0
        return delivery, get(self._old.refcounts + u64(event_id)) is not None

    def _convert_delivery(self, queue_id: int, delivery: Delivery, shared: bool) -> None:
        source = target = self._queue(queue_id)
        if is_held_back := queue_id & SCHEDULED and delivery.key_rank == old.HELD_BACK:
            delivery.rank = delivery.not_before = 0
        if delivery.id:  # the id 0 stands for an event that has vanished
            self._point_at_entry(delivery, shared, DEAD if queue_id == DEAD_LETTERS else QUEUED)
        if queue_id == DEAD_LETTERS:
            self._place_dead_letter(delivery, delivery.sequence)
        elif self._was_missed(delivery, shared):
            self._tallies.move([delivery], QUEUED, DEAD, False, self._ledger)
            delivery.reason, delivery.not_before = "its subscriber went away without it", delivery.due_rank
            delivery.expires_at = delivery.discard_rank = 0
            self._place_dead_letter(delivery, self._ledger.take_id())
            target = self._queue(DEAD_LETTERS)
        elif is_held_back:
            target = self._queue(queue_id & ~SCHEDULED)
            delivery.key = target.plain + u64(self._ledger.take_id())
        source.offset -= 1
        target.offset += 1
        target.rows += 1
        self._draft.rows[delivery.key] = delivery.encode()
        self._draft.rows.update(dict.fromkeys(target.index_keys(delivery), delivery.key))

    def _was_missed(self, delivery: Delivery, shared: bool) -> bool:
        """Whether it is left of a replaced subscription, and was to become a dead letter for the heir."""
        succession = self._clients.successions.get(delivery.origin)
        if not succession or succession["hand_over"] or delivery.key in self._held:
            return False
        if succession.get("missed_until") and shared:
            return bool(delivery.pushed_at < succession["missed_until"])
        return delivery.id < succession["missed_before"] or self._tallies.is_last_chance(delivery)

    def _place_dead_letter(self, letter: Delivery, sequence: int) -> None:
        prefix = self._keys.queue(DEAD_LETTERS).deliveries + u64(letter.id)
        letter.key = prefix + u64(sequence)
        if (heir := self._clients.heirs.get(letter.origin)) and not self._has_had(heir, letter.id, prefix):
            self._inherited.add((letter.id, heir))
            if letter.checkpoint_size:
                key = self._keys.checkpoint(letter.origin, letter.id)
                self._draft.rows |= {self._keys.checkpoint(heir, letter.id): self._draft.get(key), key: None}
            letter.origin = heir
        if letter.origin and (self._clients.channel.ptp or self._clients.has_queue(letter.origin)):
            self._queue(letter.origin).dead += 1

    def _has_had(self, heir: int, event_id: int, prefix: bytes) -> bool:
        """Several subscribers may have left it one event. Only the first of those letters becomes its own."""
        refcount = self._refcount(event_id)
        if refcount is None:
            return False
        letters = self._store.scan(prefix, end_of(prefix), refcount.queued + refcount.dead)
        origins = {Delivery.decode(key, row).origin for key, row in letters if is_sound(row)}
        return heir in refcount.given_to | origins or (event_id, heir) in self._inherited
