"""How far the subscriptions of a MultiCast channel have come with each event, for the ledger.

An event is queued while any subscription has it, and then dead while any has a dead letter of it. It ends
as consumed only if none lost it. An event has a tally only from when the first is done with it until the
last is, so a push writes none. The tallies of a bucket of ids share a row, with one number for each.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from eventservice.core.ledger import CONSUMED, DEAD, QUEUED, Ledger
from eventservice.core.schema import BUCKET_BITS, ChannelKeys, Rows, Store, is_sound, u64

# From its lowest bit, a tally has three counts, the state of the first loss, and its place in its bucket.
COUNT_BITS = 18
COUNT = (1 << COUNT_BITS) - 1
UNITS = {QUEUED: 1, DEAD: 1 << COUNT_BITS, CONSUMED: 1 << 2 * COUNT_BITS}
UNFINISHED = UNITS[CONSUMED] - 1
LOSS_SHIFT = 3 * COUNT_BITS
PLACE_SHIFT = LOSS_SHIFT + 3
PLACE_MASK = (1 << BUCKET_BITS) - 1
UNKNOWN = COUNT // 2  # as an audience: others may still need the event, so it never ends
MAX_CACHED = 64  # buckets of a persistent channel
MAX_MIXED = 8192  # outcomes that a channel remembers; more than a reply has events

Bucket = dict[int, int]  # by event id


class Counted(Protocol):
    id: int
    audience: int


E = TypeVar("E", bound=Counted)


def count(tally: int, state: int) -> int:
    return tally // UNITS[state] & COUNT


def encode(bucket: Bucket) -> bytes:
    return struct.pack(f">{len(bucket)}Q", *bucket.values())


def decode(number: int, row: bytes) -> Bucket:
    first = number << BUCKET_BITS
    return {first + (each >> PLACE_SHIFT): each for each in struct.unpack(f">{len(row) // 8}Q", row)}


def new_tally(event_id: int, queued: int) -> int:
    return (event_id & PLACE_MASK) << PLACE_SHIFT | queued


class Tallies:
    def __init__(self, keys: ChannelKeys, store: Store | None, on_damage: Callable[[int], None]) -> None:
        """A volatile channel has no `store`."""
        self.prefix = keys.tallies
        self.store = store
        self._on_damage = on_damage
        self._cached: dict[int, Bucket] = {}
        # For undoing a pull: the last tallies of events that ended with some, but not all, consuming them.
        self.mixed: OrderedDict[int, int] = OrderedDict()
        self.forgotten = 0  # the highest id that has been dropped from those

    def bucket(self, number: int) -> Bucket:
        if number in self._cached or self.store is None:
            return self._cached.get(number, {})
        (row,) = self.store.get_many([self.prefix + u64(number)])
        if row is None or is_sound(row):
            return self.keep(number, decode(number, row or b""))
        self._on_damage(first := number << BUCKET_BITS)
        return {each: new_tally(each, UNKNOWN) for each in range(first, first + PLACE_MASK + 1)}

    def of(self, event: Counted) -> int:
        """Of an event that has not ended."""
        known = self.bucket(event.id >> BUCKET_BITS).get(event.id)
        return known or new_tally(event.id, event.audience or UNKNOWN)

    def keep(self, number: int, bucket: Bucket) -> Bucket:
        self._cached.pop(number, None)
        if bucket or self.store:
            self._cached[number] = bucket
        if self.store and len(self._cached) > MAX_CACHED:
            del self._cached[next(iter(self._cached))]
        return bucket

    def remember(self, mixed: dict[int, int]) -> None:
        self.mixed.update(mixed)
        while len(self.mixed) > MAX_MIXED:
            self.forgotten = max(self.forgotten, self.mixed.popitem(last=False)[0])


class TallyDelta:
    """The tallies as a batch leaves them."""

    def __init__(self, tallies: Tallies) -> None:
        self._tallies = tallies
        self.changed: dict[int, Bucket] = {}
        self._mixed: dict[int, int] = {}

    def _bucket(self, number: int) -> Bucket:
        return self.changed[number] if number in self.changed else self._tallies.bucket(number)

    def _changing(self, number: int) -> Bucket:
        if number not in self.changed:
            self.changed[number] = self._tallies.bucket(number).copy()
        return self.changed[number]

    def of(self, event: Counted) -> int:
        """Of an event that has not ended."""
        return self.stored(event.id) or new_tally(event.id, event.audience or UNKNOWN)

    def stored(self, event_id: int) -> int:
        """0 if it has none."""
        return self._bucket(event_id >> BUCKET_BITS).get(event_id, 0)

    def set(self, event_id: int, tally: int) -> None:
        self._changing(event_id >> BUCKET_BITS)[event_id] = tally

    def outcome(self, event: Counted) -> int:
        """Of an event that was consumed and has ended: its last tally, without its place."""
        if last := self._tallies.mixed.get(event.id):
            return last & (1 << PLACE_SHIFT) - 1
        return UNITS[CONSUMED] * (event.audience if event.id > self._tallies.forgotten else 1)

    def reopen(self, event_id: int) -> int:
        """The empty tally of an event that had ended, and is queued again."""
        if event_id in self._tallies.mixed:
            self._mixed[event_id] = 0
        return new_tally(event_id, 0)

    def is_last_chance(self, event: Counted) -> bool:
        """Whether one delivery of it is left, and no consumer has got it."""
        return self.of(event) & (1 << LOSS_SHIFT) - 1 == UNITS[QUEUED]

    def move(self, events: Iterable[E], source: int, target: int, is_loss: bool, ledger: Ledger) -> list[E]:
        """Move a delivery of each between states, and count the events that this moves. Returns the ended."""
        ended, lone = [], 0
        number, bucket, step = -1, {}, 0
        for event in events:
            if (event_id := event.id) >> BUCKET_BITS != number:
                bucket, step = self._bucket(number := event_id >> BUCKET_BITS), 0
            old = bucket.get(event_id)
            if not old and event.audience == 1 and target > DEAD:  # it never needs a tally
                ended.append(event)
                lone += 1
                continue
            if not step:  # the first change to this bucket, which has to be copied
                bucket, step = self._changing(number), UNITS.get(target, 0) - UNITS[source]
            old = old or new_tally(event_id, event.audience or UNKNOWN)
            new = bucket[event_id] = old + step
            if is_loss and not new >> LOSS_SHIFT & 7:
                new = bucket[event_id] = new | target << LOSS_SHIFT
            if new & COUNT and old & COUNT:
                continue
            after = QUEUED if new & COUNT else DEAD
            if not new & UNFINISHED:
                consumed = count(new, CONSUMED)
                after = new >> LOSS_SHIFT & 7 or (CONSUMED if consumed else target)
                if consumed and (consumed != event.audience or after != CONSUMED):
                    self._mixed[event_id] = new
                del bucket[event_id]
                ended.append(event)
            ledger.move(1, QUEUED if old & COUNT else DEAD, after)
        ledger.move(lone, source, target)
        return ended

    def write(self, rows: Rows) -> None:
        for number, bucket in self.changed.items():
            if bucket != self._tallies.bucket(number):
                rows[self._tallies.prefix + u64(number)] = encode(bucket) or None

    def apply(self) -> None:
        for number, bucket in self.changed.items():
            self._tallies.keep(number, bucket)
        self.changed = {}
        if self._mixed:
            self._tallies.remember(self._mixed)
            self._mixed = {}
