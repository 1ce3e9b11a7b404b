"""Rebuilding one channel's log, queues and history from the rows that are left."""

import time
from collections import Counter
from itertools import accumulate, groupby

from eventservice.core.event import PLAIN_RANK
from eventservice.core.ledger import DEAD, DISCARDED, QUEUED, Ledger
from eventservice.core.log import history, tally
from eventservice.core.log.entry import EARLY, MARK, SMALL_PAYLOAD, Entry
from eventservice.core.log.log import Log
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.stored import StoredQueue
from eventservice.core.quota import ON_DISK
from eventservice.core.records import ChannelRecord, SubscriptionRecord
from eventservice.core.schema import (
    BUCKET_BITS,
    DEAD_LETTERS,
    HISTORY_TOTALS,
    PLACE,
    SCHEDULED,
    SHARED,
    ChannelKeys,
    by_order_key,
    number_in,
    numbers_under,
    rows_under,
    u64,
)
from eventservice.maintenance.draft import PAGE_ROWS, Draft
from eventservice.maintenance.repair.places import Place

MAX_LISTED_RANGES = 100
UNPLACED = "salvaged; it may have been consumed"


class EventRepair:
    def __init__(self, draft: Draft, keys: ChannelKeys, damaged: list[bytes]) -> None:
        self._draft, self._store, self._keys = draft, draft.store, keys
        self._damaged = damaged
        self._losses: list[str] = []
        self._old, self._ledger = Ledger(), Ledger()
        self._old.load(draft.get(keys.ledger) or self._old.encode())
        self._log = Log(keys, draft.store, self._ledger, persistent=True)
        self._history = history.History(self._log)
        self._entries: dict[int, Entry] = {}  # of the sound events, without their payloads
        self._broadcasts: list[int] = []
        self._lost: set[int] = set()  # the ids of damaged events
        self._holders = {QUEUED: Counter[int](), DEAD: Counter[int]()}  # each event's deliveries
        self._checkpoints: set[bytes] = set()
        self._ended: set[int] = set()
        self._tallies: dict[int, int] = {}
        self._places: dict[int, Place] = {}
        self._first_ids = {
            each.id: each.first_id
            for each in (
                SubscriptionRecord.decode(row) for _, row in rows_under(draft.store, keys.record + b"s")
            )
        }
        for prefix in (keys.record + b"u", keys.bulk + b"d", keys.bulk + b"v"):
            for number in numbers_under(draft.store, prefix):
                self._place(number)
        row = draft.get(keys.record)
        self._record = ChannelRecord.decode(row) if row else ChannelRecord("", "", ptp=SHARED in self._places)
        self.ptp = self._record.ptp

    @property
    def subscriptions(self) -> set[int]:
        """Those that hold events."""
        holding = (number for number, each in self._places.items() if each.length(self._broadcasts))
        return {number & ~SCHEDULED for number in holding} - {DEAD_LETTERS, SHARED}

    def run(self) -> list[str]:
        """Returns the losses."""
        if not self._record.persistent:
            return []
        for derived in (b"i", b"o"):
            self._draft.clear(self._keys.bulk + derived)
        self._read_log()
        self._read_queues()
        self._find_lost_places()
        self._keep_unplaced(self._note_losses())
        self._write_log()
        self._write_history()
        self._pair_remembered_keys()
        self._write_counts()
        return self._losses

    def _place(self, number: int) -> Place:
        if number not in self._places:
            broadcasts = self._old.broadcasts if self._old.accepted else None
            self._places[number] = Place(self._store, self._keys.queue(number), broadcasts)
        return self._places[number]

    def _put(self, key: bytes, row: bytes | None) -> None:
        self._draft.rows[key] = row
        if len(self._draft.rows) >= 10 * PAGE_ROWS:
            self._draft.write()

    # ---- What is there ----

    def _read_log(self) -> None:
        keys, ledger = self._keys, self._ledger
        sizes = {number_in(key): len(row) for key, row in rows_under(self._store, keys.payloads, 10)}
        ledger.next_id = self._old.next_id
        for prefix in (keys.broadcasts, keys.other_entries):
            self._lost |= {number_in(key) for key in self._damaged if key[:-8] == prefix}
            for key, row in rows_under(self._store, prefix):
                entry = Entry.decode(number_in(key), row, prefix == keys.broadcasts)
                ledger.next_id, entry.payload = max(ledger.next_id, entry.id + 1, entry.position + 1), None
                if entry.damaged or (entry.size > SMALL_PAYLOAD and sizes.get(entry.id) != entry.size):
                    self._lost.add(entry.id)
                elif not entry.flags & MARK:
                    self._entries[entry.id] = entry
        self._lost -= self._entries.keys()
        self._broadcasts = [each.id for each in self._entries.values() if each.broadcast]
        for key, row in rows_under(self._store, keys.history):
            self._ended |= {each.id for each in history.decode(key, row) if each.final}
        self._lost -= self._ended
        for key, row in rows_under(self._store, keys.tallies):
            self._tallies |= tally.decode(number_in(key), row)

    def _read_queues(self) -> None:
        steps, lost = [0] * (len(self._broadcasts) + 1), self._lost_broadcasts()
        for number, place in list(self._places.items()):
            place.dropped += sum(map(len, place.parts(lost)))
            for part in place.parts(self._broadcasts):
                steps[part.start] += 1
                steps[part.stop] -= 1
            for key, row in rows_under(self._store, self._keys.queue(number).deliveries):
                self._keep_delivery(number, Delivery.decode(key, row))
        self._holders[QUEUED].update(dict(zip(self._broadcasts, accumulate(steps), strict=False)))

    def _lost_broadcasts(self) -> list[int]:
        ids = sorted(self._lost)
        others = self._store.get_many([self._keys.entry(each, False) for each in ids])
        damaged = set(self._damaged)
        return [
            n
            for n, row in zip(ids, others, strict=True)
            if not (row or self._keys.entry(n, False) in damaged)
        ]

    def _keep_delivery(self, number: int, delivery: Delivery) -> None:
        place, ledger = self._place(number), self._ledger
        checkpoint = self._keys.checkpoint(delivery.origin, delivery.id)
        ledger.next_id = max(ledger.next_id, delivery.sequence + 1)
        is_whole = delivery.id in self._entries and not (
            delivery.checkpoint_size and not self._draft.get(checkpoint)
        )
        if delivery.damaged or not is_whole:
            self._lost.add(delivery.id)
            place.dropped += 1
            self._put(delivery.key, None)
            return
        if delivery.checkpoint_size:
            self._checkpoints.add(checkpoint)
        for key in StoredQueue(number, self._log).index_keys(delivery):
            self._put(key, delivery.key)
        place.rows += 1
        ledger.size += ON_DISK.row + delivery.checkpoint_size
        self._holders[DEAD if number == DEAD_LETTERS else QUEUED][delivery.id] += 1
        if number == DEAD_LETTERS and (self.ptp or delivery.origin in self._first_ids) and delivery.origin:
            self._place(delivery.origin).dead += 1

    def _copies(self, event_id: int) -> int:
        return self._holders[QUEUED][event_id] + self._holders[DEAD][event_id]

    # ---- What has lost its place ----

    def _add_row(self, number: int, delivery: Delivery, rank: int, sequence: int) -> None:
        delivery.key = self._keys.queue(number).deliveries + PLACE.pack(rank, sequence)
        self._put(delivery.key, delivery.encode())
        self._keep_delivery(number, delivery)

    def _is_short(self, entry: Entry) -> bool:
        """Whether it is unfinished, and has fewer deliveries than it should."""
        counts = self._tallies.get(entry.id, entry.audience)
        expected = tally.count(counts, QUEUED) + tally.count(counts, DEAD)
        return (
            entry.id not in self._ended and entry.id not in self._lost and self._copies(entry.id) < expected
        )

    def _find_lost_places(self) -> None:
        """A queue that has lost its position or a span gets a row for each broadcast that it may have had."""
        live = [SHARED] if self.ptp else list(self._first_ids)
        doubtful = {number for number in live if not self._place(number).has_row}
        doubtful |= {number for number, place in self._places.items() if place.lacks_spans}
        if not (
            doubtful or self._old.accepted or self.ptp
        ):  # the records of a whole subscription may have gone
            doubtful = {max([self._record.last_node, *live, *(n & ~SCHEDULED for n in self._places)]) + 1}
        short = [entry for each in self._broadcasts if self._is_short(entry := self._entries[each])]
        notes = self._history.notes({each.id for each in short}) if doubtful else {}
        for number in sorted(doubtful):
            self._draft.write()
            place, had = self._place(number), self._ids_with_rows(number)
            had |= {
                event_id for event_id, found in notes.items() if any(each.origin == number for each in found)
            }
            first = self._first_ids.get(number, 0)
            found = [
                each for each in short if each.id >= first and each.id not in had and not place.holds(each.id)
            ]
            for entry in found:
                self._add_row(number, Delivery(b"", entry, number), PLAIN_RANK, entry.id)
            if found:
                self._losses.append(
                    f"{_name_of(number)} has lost its place; consumed events may have returned"
                )

    def _ids_with_rows(self, number: int) -> set[int]:
        prefixes = (self._keys.queue(each).deliveries for each in (number, number | SCHEDULED, DEAD_LETTERS))
        found = (Delivery.decode(*row) for prefix in prefixes for row in rows_under(self._store, prefix))
        return {each.id for each in found if each.origin == number}

    def _note_losses(self) -> bool:
        """Returns whether deliveries may be missing."""
        if ids := sorted(self._lost - {0}):
            self._losses.append(f"{len(ids)} events are damaged: {_ranges(ids)}")
        if 0 in self._lost:
            self._losses.append("the dead letters that stood for missing events are left out")
        if may_lack := bool(self._entries) and not self._old.accepted:
            self._losses.append("its ledger is lost, so it cannot be told whether events are missing")
        for number, place in self._places.items():
            length = place.length(self._broadcasts) + place.dropped
            missing = 0 if place.old_length is None else place.old_length - length
            if missing > 0:
                self._losses.append(f"{missing} events are missing from {_name_of(number)}")
            elif missing < 0:
                self._losses.append(
                    f"{_name_of(number)} has {-missing} events too many; consumed ones may have returned"
                )
            may_lack |= missing > 0
        held = sum(bool(self._copies(each)) for each in self._entries)
        return may_lack or held + len(ids) < self._old.counts[QUEUED] + self._old.counts[DEAD]

    def _keep_unplaced(self, may_lack: bool) -> None:
        """An event in no queue has lost either its deliveries, or the note that it had ended."""
        known = self._ended | self._lost
        unplaced = [
            each for each in self._entries.values() if not (each.id in known or self._copies(each.id))
        ]
        for entry in unplaced if may_lack else ():
            letter = Delivery(b"", entry, SHARED if self.ptp else 0)
            letter.reason, letter.rank, letter.not_before = UNPLACED, PLAIN_RANK, entry.due_rank
            self._add_row(DEAD_LETTERS, letter, entry.position or entry.id, self._ledger.take_id())
        if unplaced and may_lack:
            self._losses.append(f"{len(unplaced)} events have lost their queues, and are now dead letters")
        self._ended = {each for each in self._ended if not self._copies(each)}
        self._entries = {n: each for n, each in self._entries.items() if n in self._ended or self._copies(n)}
        self._broadcasts = [each for each in self._broadcasts if each in self._entries]

    # ---- Writing it anew ----

    def _write_log(self) -> None:
        keys, entries, link = self._keys, self._entries, 0
        for prefix in (keys.broadcasts, keys.other_entries):
            for key, row in rows_under(self._store, prefix):
                entry = Entry.decode(number_in(key), row, prefix == keys.broadcasts)
                if (entry.link if entry.flags & MARK else entry.id) not in entries:
                    self._put(key, None)
                elif entry.broadcast:  # so that no span is left with a lost event alone in it
                    entry.link, link = link, entry.id
                    self._put(key, entry.encode())
                elif entry.position not in (0, entry.id) and not self._draft.get(
                    keys.entry(entry.position, False)
                ):
                    mark = Entry(entry.position, None, 0, entry.pushed_at, 0, MARK | EARLY)
                    mark.link = entry.id
                    self._put(keys.entry(mark.id, False), mark.encode())
        for key, _ in rows_under(self._store, keys.payloads, 10):
            if number_in(key) not in entries:
                self._put(key, None)
        for key, _ in rows_under(self._store, keys.bulk + b"s", 10):
            if key not in self._checkpoints:
                self._put(key, None)

    def _write_history(self) -> None:
        """Each event that has ended keeps one final note."""
        keys, kept, final = self._keys, self._history, set(self._ended & self._entries.keys())
        kept.load(self._draft.get(keys.history_totals) or bytes(HISTORY_TOTALS.size))
        size, count = sum(self._entries[each].size + history.ROW_OVERHEAD for each in final), len(final)
        for key, row in rows_under(self._store, keys.history):
            notes = history.decode(key, row)
            if not notes:  # an unfinished migration has passed a damaged row on
                self._put(key, None)
                continue
            places = bytearray(row[-len(notes) :])
            for at, note in enumerate(notes):
                if note.final and note.id in final:
                    final.remove(note.id)
                else:
                    places[at] &= ~history.FINAL
            self._put(key, row[: -len(notes)] + places)
            size, kept.sequence = (
                size + len(row) + history.ROW_OVERHEAD,
                max(kept.sequence, number_in(key) + 1),
            )
        if (size, count) != (kept.size, kept.count):
            kept.lost_until = max([time.time(), *(each.pushed_at for each in self._entries.values())])
            self._losses.append(f"its history is incomplete, and has {count} events; it had {kept.count}")
        kept.size, kept.count = size, count
        self._put(keys.history_totals, kept.encode())

    def _pair_remembered_keys(self) -> None:
        """Each key has two rows, and either is enough to make the other."""
        keys, now = self._keys, u64(int(time.time() * 1000))
        dated = {key[len(keys.bulk) + 9 :] for key, _ in rows_under(self._store, keys.remembered_by_age)}
        known = {key[len(keys.remembered) :] for key, _ in rows_under(self._store, keys.remembered)}
        for key in dated - known:
            self._put(keys.remembered + key, b"")
        for key in known - dated:
            self._put(keys.remembered_by_age + now + key, keys.remembered + key)
        self._ledger.size += ON_DISK.row * len(dated | known)

    def _write_counts(self) -> None:
        keys, ledger, old = self._keys, self._ledger, self._old
        self._draft.clear(keys.tallies)
        unfinished = (self._entries[each] for each in sorted(self._entries.keys() - self._ended))
        for number, run in groupby(unfinished, lambda each: each.id >> BUCKET_BITS):
            bucket = {each.id: counts for each in run if (counts := self._count(each))}
            self._put(keys.tallies + u64(number), tally.encode(bucket) or None)
        ledger.counts[DEAD + 1 :] = old.counts[DEAD + 1 :]
        ledger.counts[DISCARDED] += max(old.accepted - sum(ledger.counts), 0)
        ledger.accepted, ledger.broadcasts = sum(ledger.counts), len(self._broadcasts)
        ledger.last_broadcast = max(self._broadcasts, default=0)
        ledger.latest_push = max([old.latest_push, *(each.pushed_at for each in self._entries.values())])
        self._put(keys.ledger, ledger.encode())
        for number, place in self._places.items():
            if place.has_row or place.dead or number == SHARED or place.length(self._broadcasts):
                self._draft.rows |= place.new_rows(self._broadcasts)
        self._draft.write()

    def _count(self, entry: Entry) -> int:
        """Enter an unfinished event in the ledger and its index. Returns its tally, if it needs one."""
        queued, dead = (self._holders[state][entry.id] for state in (QUEUED, DEAD))
        self._ledger.counts[QUEUED if queued else DEAD] += 1
        self._ledger.size += entry.size + ON_DISK.event
        if entry.broadcast and entry.order_key:
            self._put(self._keys.bulk + by_order_key(entry.order_key) + u64(entry.id), b"")
        plain = tally.new_tally(entry.id, entry.audience)
        counts = self._tallies.get(entry.id, plain) & ~tally.UNFINISHED | queued + dead * tally.UNITS[DEAD]
        return 0 if self.ptp or counts == plain else counts


def _name_of(queue_id: int) -> str:
    number = queue_id & ~SCHEDULED
    return {DEAD_LETTERS: "the dead letters", SHARED: "the queue"}.get(
        number, f"the backlog of consumer {number}"
    )


def _ranges(numbers: list[int]) -> str:
    """As in "3, 7-9"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:MAX_LISTED_RANGES]]
    return ", ".join(texts) + (", ..." if runs[MAX_LISTED_RANGES:] else "")
