"""A channel's events: its queues, its ledger, what it admits, and what it removes by itself."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

from eventservice import log
from eventservice.core.backoff import Backoff
from eventservice.core.commit import Commit, Move, Runtime
from eventservice.core.event import DAMAGED_REASON, PLAIN_RANK, SMALL_PAYLOAD, Delivery, PendingEvent
from eventservice.core.history import History
from eventservice.core.ledger import DEAD, DISCARDED, EXPIRED, QUEUED, REMOVED, Ledger, RefCount
from eventservice.core.queue import Queue, Trail
from eventservice.core.quota import Quota
from eventservice.core.records import FACTORY_GROUPS, ChannelRecord, Succession
from eventservice.core.routing import (
    ANY_ORDER,
    DEADLINE_ORDER,
    LIFO_ORDER,
    PRIORITY_ORDER,
    PayloadReader,
    Route,
    Router,
    SupplierRules,
)
from eventservice.core.schedule import Schedule
from eventservice.core.schema import (
    BY_DISCARD,
    BY_EXPIRY,
    DEAD_LETTERS,
    DELIVERY_ROW,
    POSITION,
    SCHEDULED,
    SHARED,
    ChannelKeys,
    Rows,
    Store,
    end_of,
    is_sound,
    u64,
)
from eventservice.core.settings import Limits
from eventservice.core.timers import NEVER, Timer
from eventservice.errors import Cause, Refused

PER_TURN = 1000  # deliveries or keys that a timer deals with before other callers get the lock
DISCARDS_PER_TURN = 20_000  # more than a large batch, or its supplier could outrun the bound
UNKNOWN_COUNT = 1 << 30
TIDY_SECONDS = 0.5  # the least time between looks for expired events and keys


class Credit(NamedTuple):
    """What a commit ends. Its new events may use that room, so that workers can drain a full store."""

    source: "Channel"
    acked: Sequence[Delivery]
    rejected: Sequence[Delivery] = ()
    spent: int = 0  # bytes that the commit already adds to the source's quota


class Channel:
    limits: Limits

    def __init__(
        self, record: ChannelRecord, store: Store, quota: Quota, runtime: Runtime, reader: PayloadReader
    ) -> None:
        """`store` has the channel's bulk rows: the service's own if it is persistent, else one in memory."""
        self.record = record
        self.store = store
        self.quota = quota
        self.runtime = runtime
        self.reader = reader
        self.id = record.id
        self.persistent = record.persistent
        self.static = record.group not in FACTORY_GROUPS
        self.path = f"{record.group}/{record.name}"
        self.key = self.path if self.static else record.name
        self.keys = ChannelKeys(record.id)
        # A volatile channel starts from the time, so that no id repeats after a restart.
        self.ledger = Ledger(1 if record.persistent else int(runtime.wall() * 1_000_000))
        self.reserved = 0  # events that have been promised room and are not yet committed
        self._reserved_bytes = 0
        self.dead_letters = self._new_queue(DEAD_LETTERS)
        self.queues: dict[int, Queue] = {}  # of the subscriptions, by id
        self.schedule = Schedule(record.id, self.queues, self._new_queue, runtime)
        self.history = History(record.id, self.keys, store, runtime)
        self.successions: dict[int, Succession] = {}  # by the id of an abandoned queue
        self.present_backlog: Callable[[], int | None] = lambda: None  # set by Clients
        self.abandoned: dict[int, Queue] = {}  # their subscribers have left, and they are being emptied
        self.trails: WeakSet[Trail] = WeakSet()  # of the operators' commands that are under way
        self.router: Router | None = None  # None after any change that it depends on
        self.max_queued = 0  # where pushes are refused
        self.discard_above = 0  # a MaxQueueLength that discards instead
        self.checks_callers = False  # whether each call's address matters
        self.filling = False  # as of the last review of the pressure
        self.removing = self.removed = False
        self.has_damaged_letters = False  # made by this process
        self._missing_found = 0
        self.tidy_timer = Timer(runtime.timers, self._tidy)
        self._routes: dict[int, Route] = {}
        self._supplier_rules: dict[str, SupplierRules] = {}
        self.shared_backoff = (
            Backoff(self.subscribe(SHARED), runtime.timers, in_order=False) if record.ptp else None
        )

    # ---- Records and settings ----

    def save(self, rows: Rows | None = None, *, grows: bool = False, **changes: Any) -> None:
        """Store the channel's record with these changes, and with it the rows of its parts."""
        record = replace(self.record, **changes)
        parts = rows if rows and self.persistent else {}
        self.runtime.write(Commit.of_records({self.keys.record: record.encode(), **parts}, grows=grows))
        self.record = record

    def save_parts(self, rows: Rows, *, grows: bool = False) -> None:
        """Store the rows of admins, proxies or filters. A volatile channel's do not outlive the process."""
        self.runtime.write(Commit.of_records(rows if self.persistent else {}, grows=grows))

    def configure(self, limits: Limits) -> None:
        """Take up new settings or a new record."""
        self.limits, self.router = limits, None
        self.history.configure(limits.keep if self.persistent else 0)
        qos = self.record.qos
        length, rejects = qos.get("MaxQueueLength", 0), qos.get("RejectNewEvents", True)
        self.max_queued = min(limits.edmax, length) if length and rejects else limits.edmax
        self.discard_above = 0 if rejects else length
        self.checks_callers = bool(self.record.autodiscon or limits.supallow or limits.conallow)
        if self.record.ptp:  # its consumers' filters run as they take events: see selector.py
            self.set_route(Route(SHARED, qos))
        if self.ledger.size:
            self.tidy_timer.start_in(0)
            self.runtime.pressure.start_in(0)
        if self.schedule.queues:
            self.schedule.timer.start_in(0)

    def close(self) -> None:
        self.removed = True
        self.quota.used -= self.ledger.size
        self.quota.reserved -= self._reserved_bytes
        self.tidy_timer.stop()
        self.schedule.timer.stop()
        self.history.timer.stop()

    # ---- Subscriptions ----

    def _new_queue(self, queue_id: int) -> Queue:
        return Queue(queue_id, self.keys, self.store, self.ledger, self._stand_in, persistent=self.persistent)

    def subscribe(self, queue_id: int) -> Queue:
        """The caller then sets the queue's route."""
        queue = self.queues[queue_id] = self._new_queue(queue_id)
        return queue

    def unsubscribe(self, queue: Queue) -> None:
        del self.queues[queue.id]
        self.drop_route(queue.id)
        self.schedule.held_back.discard(queue.id)
        self.abandon(queue)
        if scheduled := self.schedule.queues.pop(queue.id, None):
            self.abandon(scheduled)

    def abandon(self, queue: Queue) -> None:
        if not self.removed:  # else its rows are purged with the channel's
            self.abandoned[queue.id] = queue
            self.tidy_timer.start_in(0)

    def load_queue(self, queue_id: int, length: int) -> None:
        """Call this after the subscriptions have been loaded."""
        if queue_id & SCHEDULED and queue_id ^ SCHEDULED in self.queues:
            queue: Queue | None = self.schedule.queue_for(queue_id ^ SCHEDULED)
        else:
            queue = self.dead_letters if queue_id == DEAD_LETTERS else self.queues.get(queue_id)
        if queue is None:
            self.abandon(queue := self._new_queue(queue_id))
        queue.load(length)

    def check_counts(self) -> None:
        """Call this after loading. Events whose ledger or length has vanished would never be read."""
        holds_events = bool(self.ledger.counts[QUEUED] or self.ledger.counts[DEAD])
        for queue in self.all_queues():
            if queue.length and not self.ledger.accepted:
                raise ValueError(f"the ledger of {self.path} is missing")
            if holds_events and not queue.length and self.store.scan(queue.prefix, end_of(queue.prefix), 1):
                raise ValueError(f"the length of a queue of {self.path} is missing")

    def all_queues(self) -> list[Queue]:
        return [
            self.dead_letters,
            *self.queues.values(),
            *self.schedule.queues.values(),
            *self.abandoned.values(),
        ]

    def is_live(self, queue: Queue) -> bool:
        return queue is self.dead_letters or queue.id & ~SCHEDULED in self.queues

    def backlog(self, queue: Queue) -> int:
        scheduled = self.schedule.queues.get(queue.id)
        return queue.length + (scheduled.length if scheduled else 0)

    def set_route(self, route: Route) -> None:
        self._routes[route.queue_id] = route
        self.router = None

    def drop_route(self, queue_id: int) -> None:
        if self._routes.pop(queue_id, None):
            self.router = None

    def set_supplier_rules(self, key: str, rules: SupplierRules | None) -> None:
        # Open transactions filter their events again for each new router, so make none without need.
        if self._supplier_rules.pop(key, None) or rules:
            self.router = None
        if rules:
            self._supplier_rules[key] = rules

    def make_router(self) -> Router:
        self.router = Router(
            self._routes.values(),
            self._supplier_rules,
            self.record.only_type,
            self.limits.orderby,
            self.reader,
        )
        return self.router

    def wants_all(self, events: Sequence[PendingEvent]) -> bool:
        """Whether each has a queue to go to. Those whose targets are out of date are routed again."""
        router = self.router or self.make_router()
        router.route([each for each in events if each.router is not router], self.runtime.wall())
        return all(each.targets for each in events)

    # ---- Admitting events ----

    def check_open(self) -> None:
        """For consumers. While the service stops, only volatile events are still worth handing out."""
        if self.record.stopped:
            raise Refused(Cause.CHANNEL_STOPPED)
        if self.runtime.stopping and (self.persistent or not self.ledger.size):
            raise Refused(Cause.SERVICE_STOPPING)

    def admit(
        self, events: Sequence[PendingEvent], *, needs_consumer: bool = False, credit: Credit | None = None
    ) -> None:
        """Reserve room for all the routed events, or refuse them all."""
        record, quota = self.record, self.quota
        if self.removed:
            raise Refused(Cause.ROLLED_BACK, f"{self.path} was removed")
        if record.stopped or record.blocked or self.removing:
            raise Refused(Cause.CHANNEL_STOPPED if record.stopped or self.removing else Cause.CHANNEL_BLOCKED)
        size, largest = self.reserve(events)
        try:
            if largest > self.limits.edsize:
                raise Refused(Cause.EVENT_TOO_LARGE)
            queued = self.ledger.counts[QUEUED] + self.reserved
            if queued > self.max_queued or quota.used + quota.reserved + quota.headroom > quota.limit:
                self.check_room(size, credit, self._headroom(credit))
            if not self.queues and (self.limits.chkcon or needs_consumer):
                raise Refused(Cause.NO_CONSUMER)
        except Exception:
            self.release(events)
            raise

    def reserve(self, events: Sequence[PendingEvent]) -> tuple[int, int]:
        """Whether there is room or not. Returns the bytes reserved, and the size of the largest payload."""
        quota, size, largest = self.quota, 0, 0
        for event in events:
            rows = (len(event.targets) or 1) + bool(event.key)
            event.charge = len(event.payload) + quota.event_bytes + quota.row_bytes * rows
            size += event.charge
            if len(event.payload) > largest:
                largest = len(event.payload)
        if not self.removed:
            self.reserved += len(events)
            self._reserved_bytes += size
            quota.reserved += size
        return size, largest

    def _headroom(self, credit: Credit | None) -> int:
        """The bytes to leave free. In a chain of workers, a busy stage must leave some for an idle one."""
        if not (credit and credit.acked and credit.source.quota is self.quota):
            return self.quota.headroom
        return self.quota.headroom // 2 if self.ledger.counts[QUEUED] else 0

    def check_room(self, size: int, credit: Credit | None, headroom: int = 0) -> None:
        """Raise unless what is reserved fits once the commit is applied, or it frees the `size` it adds."""
        while cause := self._lack_of_room(size, credit, headroom):
            if not self.runtime.make_room():
                self.runtime.pressure.start_in(TIDY_SECONDS)
                raise Refused(cause)

    def _lack_of_room(self, size: int, credit: Credit | None, headroom: int) -> Cause | None:
        quota = self.quota
        excess = self.ledger.counts[QUEUED] + self.reserved - self.max_queued
        if excess > 0:
            excess = self.counted + self.reserved - self.max_queued
        if excess > 0 and not (
            credit and credit.source is self and excess <= self.freed_by([*credit.acked, *credit.rejected])[0]
        ):
            return Cause.CHANNEL_FULL
        excess = quota.used + quota.reserved + headroom - quota.limit
        if excess > 0 and not (
            credit
            and credit.source.quota is quota
            and min(excess, size + credit.spent) <= credit.source.freed_by(credit.acked)[1]
        ):
            return Cause.OVER_QUOTA
        return None

    @property
    def counted(self) -> int:
        """The queued events that count against its limit. Under -edmax, absent subscribers' do not."""
        present = self.present_backlog() if self.max_queued == self.limits.edmax else None
        return self.ledger.counts[QUEUED] if present is None else present

    def freed_by(self, deliveries: Sequence[Delivery]) -> tuple[int, int]:
        """The queued events and the bytes that acking these would be sure to free."""
        if self.removed:  # its room has been given back already
            return 0, 0
        stored = self.refcounts([each.id for each in deliveries if each.shared and not each.refcount])
        events = size = 0
        seen: Counter[int] = Counter()  # a move takes an event from all its queues
        for delivery in deliveries:
            refcount = delivery.refcount or stored.get(delivery.id) or RefCount(1)
            seen[delivery.id] += 1
            events += refcount.queued == 1
            size += self.quota.row_bytes + delivery.checkpoint_size
            if refcount.queued + refcount.dead == seen[delivery.id]:
                size += self.quota.event_bytes + delivery.size
        return events, size

    def release(self, events: Sequence[PendingEvent]) -> None:
        """Give back the room that `admit` reserved."""
        self.reserved -= len(events)
        for event in () if self.removed else events:
            self._reserved_bytes -= event.charge
            self.quota.reserved -= event.charge

    # ---- Reading ----

    def payloads(self, deliveries: Sequence[Delivery]) -> list[bytes]:
        """Needs no lock while the deliveries are in flight: nobody else can end them."""
        payloads = list(map(attrgetter("payload"), deliveries))
        if None not in payloads:
            return payloads
        for place, each in enumerate(deliveries):
            if each.payload is None:
                payloads[place] = each.loaded or self._read([self.keys.payloads + u64(each.id)])[0]
                each.loaded = None
        return payloads

    def checkpoints(self, deliveries: Sequence[Delivery]) -> dict[int, bytes]:
        """By event id, of those that have one."""
        found = {}
        for each in filter(attrgetter("checkpoint_size"), deliveries):
            (found[each.id],) = self._read([self.keys.checkpoint(each.origin, each.id)])
        return found

    def refcounts(self, event_ids: Sequence[int]) -> dict[int, RefCount]:
        rows = (
            self.store.get_many([self.keys.refcounts + u64(each) for each in event_ids]) if event_ids else ()
        )
        found = {}
        for event_id, row in zip(event_ids, rows, strict=True):
            if is_sound(row):
                found[event_id] = RefCount.decode(row)
            else:  # other subscribers may still need the payload, so it is never freed
                self.report_damage("the count of an event's subscribers", event=event_id)
                found[event_id] = RefCount(UNKNOWN_COUNT, UNKNOWN_COUNT)
        return found

    def remembers(self, key: bytes) -> bool:
        return self.store.get_many([self.keys.remembered + key])[0] is not None

    def _read(self, keys: list[bytes]) -> list[bytes]:
        rows = [row for row in self.store.get_many(keys) if is_sound(row)]
        if len(rows) != len(keys):
            raise LookupError(f"the store has lost a row of {self.path}; check it with esbackup --verify")
        return rows

    # ---- Damage ----

    def without_damaged(self, queue: Queue, taken: list[Delivery]) -> list[Delivery]:
        """Read the stored parts of in-flight deliveries. Those that are not sound become dead letters."""
        unread = [each for each in taken if each.payload is None and not each.damaged]
        rows = self.store.get_many([self.keys.payloads + u64(each.id) for each in unread]) if unread else ()
        for each, row in zip(unread, rows, strict=True):
            each.loaded, each.damaged = (row, False) if is_sound(row) else (None, True)
        for each in taken:
            if each.checkpoint_size:
                each.damaged |= not is_sound(
                    *self.store.get_many([self.keys.checkpoint(each.origin, each.id)])
                )
        if damaged := [each for each in taken if each.damaged]:
            self._quarantine(queue, damaged)
            return [each for each in taken if not each.damaged]
        return taken

    def account_for_missing(self, queue: Queue) -> None:
        """Make a dead letter, with the id 0, for each delivery whose row has vanished."""
        missing = []
        for _ in range(min(queue.missing, PER_TURN)):
            self._missing_found += 1
            key = queue.prefix + b"missing" + POSITION.pack(PLAIN_RANK, self._missing_found)
            missing.append(Delivery(key, 0, 0, self.runtime.wall(), False, queue.id, None))
        queue.take(missing)
        self._quarantine(queue, missing)

    def _quarantine(self, queue: Queue, deliveries: Sequence[Delivery]) -> None:
        for each in deliveries:
            each.damaged, each.reason, each.loaded = True, DAMAGED_REASON, None
        self.has_damaged_letters = True
        self.report_damage("events", event=deliveries[0].id, count=len(deliveries))
        self.runtime.defer(Commit.of_moves(self.id, Move(queue, deliveries, self.dead_letters)))

    def _stand_in(self, queue_id: int, key: bytes, row: bytes) -> Delivery:
        """No field of a damaged row can be trusted. Unless the event has been moved, its id is in the key."""
        event_id, origin = int.from_bytes(key[-8:]), queue_id & ~SCHEDULED
        payload, refcount, checkpoint = self.store.get_many(
            [
                self.keys.payloads + key[-8:],
                self.keys.refcounts + key[-8:],
                self.keys.checkpoint(origin, event_id),
            ]
        )
        size = len(payload) if payload else min(len(row[DELIVERY_ROW.size :]), SMALL_PAYLOAD)
        delivery = Delivery(key, event_id, size, self.runtime.wall(), refcount is not None, origin, None)
        delivery.damaged, delivery.reason, delivery.checkpoint_size = (
            True,
            DAMAGED_REASON,
            len(checkpoint or b""),
        )
        delivery.rank = PLAIN_RANK if queue_id & SCHEDULED else 0
        return delivery

    def report_damage(self, what: str, **fields: object) -> None:
        cure = "check the disk; esbackup --salvage copies all that can be read, and rebuilds the ledgers"
        log.error("damaged", channel=self.path, what=what, **fields, cure=cure)

    # ---- Ending and moving events that no consumer has ----

    def dispose(
        self, found: Iterable[tuple[Queue, Sequence[Delivery]]], outcome: int, actor: str = ""
    ) -> Commit:
        """The commit that ends deliveries which are not in flight."""
        acks = [
            (queue, list({d.key: d for d in listed}.values()), outcome) for queue, listed in found if listed
        ]
        for queue, deliveries, _ in acks:
            queue.take(deliveries)
        commit = Commit({}, self.id, acks)
        commit.actor = actor
        return commit

    @property
    def room_for_redo(self) -> int:
        return max(self.limits.edmax - self.reserved - self.counted, 0)

    def redo(self, letters: Sequence[tuple[Delivery, Queue]]) -> Commit:
        """The commit that gives each dead letter to a subscription."""
        assert len(letters) <= self.room_for_redo
        self.dead_letters.take(letter for letter, _ in letters)
        self.reserved += len(letters)
        return Commit.of_moves(
            self.id, *(self.schedule.move_into(queue, self.dead_letters, letter) for letter, queue in letters)
        )

    def clear_abandoned(self, limit: int = PER_TURN) -> int:
        """Deal with some deliveries of subscribers that have left, and say how many."""
        found, bequests = [], []
        left = limit
        for queue in list(self.abandoned.values()):
            if not queue.length:
                del self.abandoned[queue.id]
            elif left and (page := [*queue.delayed.values(), *queue.ready_after(queue.prefix, left)][:left]):
                left -= len(page)
                if succession := self.successions.get(queue.id & ~SCHEDULED):
                    queue.take(page)
                    bequests.append((queue, page, succession))
                else:
                    found.append((queue, page))
        commit = self.dispose(found, REMOVED, "its subscriber has left")
        commit.bequests = bequests
        done = [each for each in self.successions if not {each, each | SCHEDULED} & self.abandoned.keys()]
        for queue_id in done:
            del self.successions[queue_id]
        if self.persistent:
            commit.records = {self.keys.succession(queue_id): None for queue_id in done}
        if found or bequests or commit.records:
            self.runtime.defer(commit)
        return limit - left

    def expiry_of(self, delivery: Delivery) -> float:
        ltime = self.limits.ltime
        return min(delivery.expires_at or NEVER, delivery.accepted_at + ltime if ltime else NEVER)

    def _tidy(self) -> None:
        wall = self.runtime.wall()
        if self.clear_abandoned() == PER_TURN:
            due = wall
        else:
            due = min(self._expire_events(wall), self._expire_keys(wall), NEVER)
            due = min(due, wall + TIDY_SECONDS) if self.abandoned else due
        self.tidy_timer.start_at_wall(due)

    def _expire_events(self, wall: float) -> float:
        """Returns when to look again."""
        due, left = NEVER, PER_TURN
        for queue in self.queues.values():
            if not (queue.length and (queue.indexed or self.limits.ltime)):
                continue
            # Expired events may be among those in flight, and may come back.
            soonest = [self.expiry_of(delivery) for delivery in queue.in_flight.values()]
            expired: list[Delivery] = []
            for listing in self._by_expiry(queue, wall, left):
                found = list(takewhile(lambda delivery: self.expiry_of(delivery) <= wall, listing))
                expired += found
                soonest += map(self.expiry_of, listing[len(found) : len(found) + 1])
            if expired:
                self.runtime.defer(self.dispose([(queue, expired)], EXPIRED))
                left -= len(expired)
                if left <= 0:
                    return wall
            due = min([due, *soonest])
        return max(due, wall + TIDY_SECONDS)

    def _by_expiry(self, queue: Queue, wall: float, limit: int) -> Iterator[list[Delivery]]:
        """The first to expire by their own timeouts, and then by -ltime. Only one, unless it has expired."""
        listings = [lambda count: list(islice(queue.by_index(BY_EXPIRY, count), count))]
        for listing in (*listings, queue.oldest) if self.limits.ltime else listings:
            first = listing(1)
            yield listing(limit) if first and self.expiry_of(first[0]) <= wall else first

    def _expire_keys(self, wall: float) -> float:
        """Returns when to look again."""
        prefix, keytime = self.keys.remembered_by_age, self.limits.keytime
        rows = self.store.scan(prefix, end_of(prefix), PER_TURN)
        times = [int.from_bytes(key[len(prefix) :][:8]) / 1000 + keytime for key, _ in rows]
        count = sum(time <= wall for time in times)
        if not count:
            return max(times[0], wall + TIDY_SECONDS) if times else NEVER
        commit = Commit({}, self.id)
        commit.expired_keys = [
            (key, self.keys.remembered + key[len(prefix) + 8 :]) for key, _ in rows[:count]
        ]
        self.runtime.defer(commit)
        return wall if count == PER_TURN else wall + TIDY_SECONDS

    def discard_excess(self) -> None:
        """Enforce the bounds that clients have asked for. Events in flight neither count nor go."""
        found = []
        for route in (self.router or self.make_router()).routes:
            queue = self.queues[route.queue_id]
            bound = min(filter(None, (route.max_events, self.discard_above)), default=0)
            if bound and queue.waiting > bound:
                found.append((queue, _to_discard(queue, route.discard, queue.waiting - bound)))
        if self.discard_above and not found:
            found = self._excess_across_queues()
        if count := sum(len(deliveries) for _, deliveries in found):
            log.warning("discarded", channel=self.path, deliveries=count)
            self.runtime.defer(self.dispose(found, DISCARDED))

    def _excess_across_queues(self) -> list[tuple[Queue, list[Delivery]]]:
        """With filters, queues that are each within the bound can exceed it together."""
        queues = self.queues.values()
        exempt = sum(len(q.in_flight) for q in queues) + self.schedule.length
        excess = self.ledger.counts[QUEUED] - exempt - self.discard_above
        if any(queue.length for queue in self.abandoned.values()) or excess <= 0:
            return []
        policy = self.record.qos.get("DiscardPolicy", ANY_ORDER)

        def order(delivery: Delivery) -> tuple[float, int]:
            first = delivery.expires_at or NEVER if policy == DEADLINE_ORDER else delivery.discard_rank
            return first, delivery.sequence

        heads = {queue: _to_discard(queue, policy, excess) for queue in queues}
        ids = (delivery.id for delivery in sorted(chain(*heads.values()), key=order))
        chosen = set(islice(dict.fromkeys(ids), excess))
        return [(queue, [each for each in head if each.id in chosen]) for queue, head in heads.items()]


def _to_discard(queue: Queue, policy: int, count: int) -> list[Delivery]:
    count = min(count, DISCARDS_PER_TURN)
    index = {DEADLINE_ORDER: BY_EXPIRY, PRIORITY_ORDER: BY_DISCARD, LIFO_ORDER: BY_DISCARD}.get(policy)
    ranked = list(islice(queue.by_index(index, count), count)) if index else []
    by_key = {d.key: d for d in chain(ranked, queue.oldest(count) if len(ranked) < count else ())}
    return list(by_key.values())[:count]
