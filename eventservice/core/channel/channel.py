"""A channel's events: its log, its queues and its ledger."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from eventservice import log
from eventservice.core.channel.room import Credit, Room
from eventservice.core.channel.routing import PayloadReader, Route, Router, SupplierRules
from eventservice.core.channel.schedule import NOBODY, Schedule
from eventservice.core.channel.unsaved import UnsavedRows
from eventservice.core.commit import Ack, Change, Commit, Move, Runtime
from eventservice.core.event import PLAIN_RANK, PendingEvent
from eventservice.core.ledger import DEAD, Ledger
from eventservice.core.limits import Limits
from eventservice.core.log.entry import Entry
from eventservice.core.log.history import History
from eventservice.core.log.log import Log
from eventservice.core.log.tally import Tallies
from eventservice.core.queue.delivery import DAMAGED_REASON, Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.queue.trail import Trail
from eventservice.core.quota import IN_MEMORY, ON_DISK
from eventservice.core.records import FACTORY_GROUPS, ChannelRecord
from eventservice.core.schema import (
    DEAD_LETTERS,
    PLACE,
    SCHEDULED,
    ChannelKeys,
    Rows,
    Store,
    is_sound,
    numbers_under,
)
from eventservice.core.timers import NEVER, Timer
from eventservice.errors import Cause, Refused

PER_TURN = 1000  # deliveries or keys that a timer deals with before other callers get the lock


class Channel:
    limits: Limits
    # Set by its Upkeep, which deals with what expires.
    expiry_timer: Timer
    history_timer: Timer

    def __init__(self, record: ChannelRecord, store: Store, runtime: Runtime, reader: PayloadReader) -> None:
        """`store` has the channel's bulk rows: the service's own if it is persistent, else one in memory."""
        self.record = record
        self.store = store
        self.runtime = runtime
        self.reader = reader
        self.id = record.id
        self.persistent = persistent = record.persistent
        self.static = record.group not in FACTORY_GROUPS
        self.path = f"{record.group}/{record.name}"
        self.key = self.path if self.static else record.name
        self.keys = keys = ChannelKeys(record.id)
        # A volatile channel starts from the time, so that no id repeats after a restart.
        self.ledger = Ledger(1 if persistent else int(runtime.wall() * 1_000_000))
        self.log = Log(keys, store, self.ledger, persistent=persistent)
        self.history = History(self.log)
        # On Point-To-Point an event has one delivery, whose state is its own.
        self.tallies = None if record.ptp else Tallies(keys, store if persistent else None, self._lose_tally)
        self.room = Room(self.ledger, ON_DISK if persistent else IN_MEMORY, self.tallies, runtime)
        self.dead_letters = Queue(DEAD_LETTERS, self.log)
        self.queues: dict[int, Queue] = {}  # of the subscriptions, by id
        self.abandoned: dict[int, Queue] = {}  # their subscriptions have ended, and they are being emptied
        self.schedule = Schedule(record.id, self.queues, self.log, runtime)
        self.unsaved = UnsavedRows(runtime)
        self.trails: WeakSet[Trail] = WeakSet()  # of the operators' commands that are under way
        self.router: Router | None = None  # None after any change that it depends on
        self.discard_above = 0  # a MaxQueueLength that discards instead
        self.checks_callers = False  # whether each call's address matters
        self.removing = self.removed = False
        self.has_damaged_letters = False  # made by this process
        self._missing_found = 0
        self._routes: dict[int, Route] = {}
        self._supplier_rules: dict[str, SupplierRules] = {}

    # ---- Records and settings ----

    def save(self, rows: Rows | None = None, *, grows: bool = False, **changes: Any) -> None:
        """Store the channel's record with these changes, and with it the rows of its parts."""
        record = replace(self.record, **changes)
        self.runtime.write(
            Commit.of_records({self.keys.record: record.encode(), **(rows or {})}, grows=grows)
        )
        self.record = record

    def save_parts(
        self, rows: Rows, *, grows: bool = False, new_id: bool = False, drains: bool = False
    ) -> None:
        """Store rows of its clients. A volatile channel's do not outlive the process.

        With `new_id` they use up the id `last_node + 1`. Even a volatile channel stores that, or after a
        restart an old id would name another client. `drains` is as in UnsavedRows.
        """
        record = replace(self.record, last_node=self.record.last_node + new_id)
        own: Rows = {self.keys.record: record.encode()} if new_id else {}
        self.unsaved.write(rows if self.persistent else {}, own, grows=grows, drains=drains)
        self.record = record

    def configure(self, limits: Limits) -> None:
        """Take up new settings or a new record."""
        self.limits, self.router = limits, None
        self.history.keep = limits.keep if self.persistent else 0
        qos = self.record.qos
        length, rejects = qos.get("MaxQueueLength", 0), qos.get("RejectNewEvents", True)
        self.room.configure(limits.edmax, length if rejects else 0)
        self.discard_above = 0 if rejects else length
        self.checks_callers = bool(self.record.autodiscon or limits.supallow or limits.conallow)
        if self.history.size:
            self.history_timer.start_in(0)
        if self.ledger.size:
            self.expiry_timer.start_in(0)
            self.runtime.pressure.start_in(0)
        if self.schedule.queues:
            self.schedule.timer.start_in(0)

    def close(self) -> None:
        self.removed = True
        self.room.set_quotas([], self.history.size)
        for timer in (self.expiry_timer, self.history_timer, self.schedule.timer, self.unsaved.timer):
            timer.stop()

    # ---- Queues and routes ----

    def unsubscribe(self, queue_id: int) -> None:
        for queue in filter(None, (self.queues.pop(queue_id), self.schedule.queues.pop(queue_id, None))):
            self.abandoned[queue.id] = queue
        if self._routes.pop(queue_id, None):
            self.router = None

    def load_queue(self, queue_id: int, row: bytes) -> None:
        """Call this after the subscriptions have been loaded."""
        owner = queue_id & ~SCHEDULED
        if queue_id == DEAD_LETTERS:
            self.dead_letters.load(row)
        elif owner in self.queues or owner == NOBODY:
            (self.schedule.queue_for(owner) if queue_id & SCHEDULED else self.queues[owner]).load(row)
        else:
            self.abandoned.setdefault(queue_id, Queue(queue_id, self.log)).load(row)

    def check_counts(self) -> None:
        """Call this after loading. Events whose ledger or queue has vanished would never be read."""
        if not self.persistent:
            return
        keys, ledger, queues = self.keys, self.ledger, {each.id: each for each in self.all_queues()}
        if not ledger.accepted and (
            any(each.length for each in queues.values()) or self.store.scan(keys.broadcasts, keys.tallies, 1)
        ):
            raise ValueError(f"the ledger of {self.path} is missing")
        followers = self.queues.values() if ledger.broadcasts or not self.record.ptp else ()
        with_rows = numbers_under(self.store, keys.bulk + b"d") if any(ledger.counts[: DEAD + 1]) else ()
        if not all(each.stored.has_record for each in followers) or not all(
            each in queues and queues[each].length for each in with_rows
        ):
            raise ValueError(f"a queue of {self.path} is missing")

    def all_queues(self) -> list[Queue]:
        return [
            self.dead_letters,
            *self.queues.values(),
            *self.schedule.queues.values(),
            *self.abandoned.values(),
        ]

    def is_live(self, queue: Queue) -> bool:
        owner = queue.id & ~SCHEDULED
        return owner in self.queues or owner == NOBODY

    def backlog(self, queue: Queue) -> int:
        scheduled = self.schedule.queues.get(queue.id)
        return queue.length + (scheduled.length if scheduled else 0)

    def set_route(self, route: Route) -> None:
        if route.queue_id in self.queues:  # its consumers leave after a subscription has ended
            self._routes[route.queue_id] = route
            self.router = None

    def set_supplier_rules(self, key: str, rules: SupplierRules | None) -> None:
        # Open transactions filter their events again for each new router, so make none without need.
        if self._supplier_rules.pop(key, None) or rules:
            self.router = None
        if rules:
            self._supplier_rules[key] = rules

    def current_router(self) -> Router:
        if self.router is None:
            routes, only_type = self._routes.values(), self.record.only_type
            self.router = Router(routes, self._supplier_rules, only_type, self.limits.orderby, self.reader)
        return self.router

    def route_stale(self, events: Sequence[PendingEvent]) -> Router:
        """Route again those whose targets are out of date."""
        router = self.router or self.current_router()
        for event in events:
            if event.router is not router:
                router.route([event], self.runtime.wall())
        return router

    # ---- Admitting events ----

    def check_open(self) -> None:
        """For consumers. While the service stops, only volatile events are still worth handing out."""
        if self.record.stopped:
            raise Refused(Cause.CHANNEL_STOPPED)
        if self.runtime.stopping and (self.persistent or not self.ledger.size):
            raise Refused(Cause.SERVICE_STOPPING)

    def admit(
        self, events: Sequence[PendingEvent], *, needs_consumer: bool = False, credit: Credit | None = None
    ) -> int:
        """Reserve room for all the routed events, or refuse them all. Returns the bytes reserved."""
        record, room = self.record, self.room
        if self.removed:
            raise Refused(Cause.ROLLED_BACK, f"{self.path} was removed")
        if record.stopped or record.blocked or self.removing:
            raise Refused(Cause.CHANNEL_STOPPED if record.stopped or self.removing else Cause.CHANNEL_BLOCKED)
        size = room.reserve(events)
        try:
            if size > self.limits.edsize and self.is_too_large(events):
                raise Refused(Cause.EVENT_TOO_LARGE)
            if room.is_tight():
                room.check(size, credit, leave_headroom=True)
            if not self.queues and (self.limits.chkcon or needs_consumer):
                raise Refused(Cause.NO_CONSUMER)
        except Exception:
            room.release(events)
            raise
        return size

    def is_too_large(self, events: Sequence[PendingEvent]) -> bool:
        return any(len(each.payload) > self.limits.edsize for each in events)

    def remembers(self, key: bytes) -> bool:
        return self.store.get_many([self.keys.remembered + key])[0] is not None

    # ---- Reading ----

    def payloads(self, deliveries: Sequence[Delivery]) -> list[bytes]:
        """Needs no lock while the deliveries are in flight: nobody else can end them."""
        payloads: list[Any] = [each.payload for each in deliveries]
        if None in payloads:
            for place, each in enumerate(deliveries):
                if each.payload is None:
                    payloads[place], each.loaded = (
                        each.loaded or self._sound(*self.log.payloads([each])),
                        None,
                    )
        return payloads

    def checkpoints(self, deliveries: Sequence[Delivery]) -> dict[int, bytes]:
        """By event id, of those that have one."""
        return {each.id: self._sound(self._checkpoint(each)) for each in deliveries if each.checkpoint_size}

    def _checkpoint(self, delivery: Delivery) -> bytes | None:
        return self.store.get_many([self.keys.checkpoint(delivery.origin, delivery.id)])[0]

    def _sound(self, row: bytes | None) -> bytes:
        if not is_sound(row):
            raise LookupError(f"the store has lost a row of {self.path}; check it with esbackup --verify")
        return row

    # ---- Damage ----

    def without_damaged(self, queue: Queue, taken: list[Delivery]) -> list[Delivery]:
        """Read the stored parts of in-flight deliveries. Those that are not sound become dead letters."""
        unread = [each for each in taken if each.payload is None and not each.damaged]
        for each, payload in zip(unread, self.log.payloads(unread), strict=True):
            each.loaded, each.damaged = payload, payload is None
        for each in taken:
            if each.checkpoint_size and not is_sound(self._checkpoint(each)):
                each.damaged = True
        if damaged := [each for each in taken if each.damaged]:
            self._quarantine(queue, damaged)
            return [each for each in taken if not each.damaged]
        return taken

    def account_for_missing(self, queue: Queue) -> None:
        """Make a dead letter, with the id 0, for each delivery that has vanished."""
        missing = []
        for _ in range(min(queue.missing, PER_TURN)):
            self._missing_found += 1
            key = queue.prefix + b"missing" + PLACE.pack(PLAIN_RANK, self._missing_found)
            missing.append(Delivery(key, Entry(0, None, 0, self.runtime.wall(), 0), queue.id))
        queue.take(missing)
        self._quarantine(queue, missing)

    def _quarantine(self, queue: Queue, deliveries: Sequence[Delivery]) -> None:
        for each in deliveries:
            each.damaged, each.reason, each.loaded = True, DAMAGED_REASON, None
        self.has_damaged_letters = True
        self.report_damage("events", event=deliveries[0].id, count=len(deliveries))
        self.runtime.defer(Commit(Change(self.id, moves=[Move(queue, deliveries, self.dead_letters)])))

    def _lose_tally(self, first_id: int) -> None:
        self.report_damage("the count of an event's subscribers", event=first_id)

    def report_damage(self, what: str, **fields: object) -> None:
        cure = "check the disk; esbackup --salvage copies all that can be read, and rebuilds the ledgers"
        log.error("damaged", channel=self.path, what=what, **fields, cure=cure)

    # ---- Ending and moving events that no consumer has ----

    def dispose(
        self,
        found: Iterable[tuple[Queue, Sequence[Delivery]]],
        fate: int,
        actor: str = "",
        lapsed: bool = False,
    ) -> Change:
        """Ends deliveries that are not in flight."""
        acks = [
            Ack(queue, [*{d.key: d for d in listed}.values()], fate, actor, lapsed) for queue, listed in found
        ]
        for ack in acks:
            ack.queue.take(ack.deliveries)
            ack.queue.note_ending(ack.deliveries)
        return Change(self.id, acks=[ack for ack in acks if ack.deliveries])

    def redo(self, letters: Sequence[tuple[Delivery, Queue]]) -> Change:
        """Gives each dead letter to a subscription."""
        assert len(letters) <= self.room.free_places
        self.dead_letters.take(letter for letter, _ in letters)
        self.room.reserved += len(letters)
        moves = [self.schedule.move_into(queue, self.dead_letters, letter) for letter, queue in letters]
        return Change(self.id, moves=moves)

    def expiry_of(self, delivery: Delivery) -> float:
        ltime = self.limits.ltime
        return min(delivery.expires_at or NEVER, delivery.accepted_at + ltime if ltime else NEVER)
