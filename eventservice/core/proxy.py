"""One supplier or consumer of a channel: its pushes, pulls and transactions, and whether it is there."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum, auto

from eventservice import log
from eventservice.core.backoff import Failure
from eventservice.core.commit import Commit
from eventservice.core.consumer import Consumer
from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.ledger import QUEUED
from eventservice.core.notification.endpoint import Admin, Endpoint, any_of
from eventservice.core.notification.filter import Filter
from eventservice.core.quota import NEARLY_FULL
from eventservice.core.records import PERSISTENT, Properties, ProxyRecord
from eventservice.core.routing import MAX_PRIORITY, MAX_TICKS, MappingRules, Route, SupplierRules, Test
from eventservice.core.schema import SHARED
from eventservice.core.timers import NEVER, Timer
from eventservice.core.transaction import (
    CONNECTION_FAILED,
    IDLE,
    ROLLED_BACK,
    WAIT,
    WORK,
    OpenTransactions,
    Transaction,
)
from eventservice.errors import Cause, Disconnected, Refused
from eventservice.filters import compile_constraint

TIMED_OUT = Failure("the transaction timed out", prompt=True)
PROBES_PER_CONTIME = 3
SILENT_CONSUMER_SECONDS = 7 * 86_400

UNREACHABLE, SUSPENDED = "unreachable", "suspended"  # link states; empty while the client answers


class State(StrEnum):
    NEW = auto()  # obtained, and not yet connected
    CONNECTED = auto()
    ABSENT = auto()  # its client seems to have gone, so it holds no place under -m
    DORMANT = auto()  # silent for long, and holding nothing; its next call wakes it
    CLOSED = auto()


NEW, CONNECTED, ABSENT, DORMANT, CLOSED = State
TRANSITIONS = {
    NEW: (CONNECTED, CLOSED),
    CONNECTED: (CONNECTED, ABSENT, DORMANT, CLOSED),  # a durable client may connect again, from a new address
    ABSENT: (CONNECTED, DORMANT, CLOSED),
    DORMANT: (CONNECTED, CLOSED),
    CLOSED: (),
}


class Verdict(StrEnum):
    """What is to be done about a silent client."""

    PROBE = auto()
    MARK_ABSENT = auto()
    REPLACE = auto()  # if it has a successor
    SLEEP = auto()
    RECLAIM = auto()


class Proxy(Endpoint):
    record: ProxyRecord

    def __init__(
        self,
        admin: Admin,
        record: ProxyRecord,
        filters: Mapping[str, Filter],
        transactions: OpenTransactions,
        present: dict["Proxy", None],
        needs_review: Callable[["Proxy"], None],
    ) -> None:
        """A consumer keeps itself in `present` while it is connected.

        `needs_review` is called when its coming, going or silence may call for a change of records.
        """
        super().__init__(admin.channel, filters)
        self.admin = admin
        self.record = record
        self.row_key = self.channel.keys.proxy(record.key)
        self.state = NEW
        # Whether the service calls this client: a push consumer or a pull supplier.
        self.is_callback = (record.role == "consumer") == (record.mode == "push")
        self.pulls = record.role == "consumer" and record.mode == "pull"
        self._runtime = runtime = self.channel.runtime
        self.consumer: Consumer | None = None
        # A session's reader is given the session's.
        self.transaction = Transaction(self, transactions, runtime.timers, TIMED_OUT)
        self.on_change: Callable[[], None] = lambda: None  # wakes the thread that calls its client
        self.has_members: Callable[[], bool] = lambda: False  # for a shared subscription
        self.peer = ""  # the connection that it was last used over, where that matters
        self.last_seen = self.probed_at = runtime.now()
        self.last_call = runtime.wall()  # unless it is a callback, set only when it becomes absent
        self._absent_since = 0.0
        self._died = False  # its absence began with a failure, not with silence
        self.came_back = False  # after it had died, which claims its subscription
        self.last_pulled: Sequence[tuple[str, int]] = ()  # each event's order key and `replayed`
        self.stalled = False  # the process has no thread to call its client on
        self._link_state = ""
        self._isolated = 0  # the last transaction in which `try_pull` kept an event alone
        self._present = present
        self._needs_review = needs_review
        self._timer = Timer(runtime.timers, self._review)
        admin.members[record.key] = self

    @property
    def label(self) -> str:
        record = self.record
        name = record.session or record.subscription or record.address or "not connected"
        return f"{record.role} {record.id} ({name})"

    @property
    def qos(self) -> Properties:
        return self.admin.qos | self.record.qos

    @property
    def durable(self) -> bool:
        if self.record.temporary or not self.channel.persistent:
            return False
        default = PERSISTENT if self.channel.static else None
        named = self.record.session or self.record.subscription
        return bool(named) or self.qos.get("ConnectionReliability", default) == PERSISTENT

    @property
    def shares_queue(self) -> bool:
        return super().shares_queue or bool(self.record.member_of)

    @property
    def counts(self) -> bool:
        """Whether it holds a place under -m. A shared subscription's places are its members'."""
        return self.state is CONNECTED and not self.record.subscription

    @property
    def has_own_subscription(self) -> bool:
        return self.record.role == "consumer" and not self.shares_queue and not self.record.link

    @property
    def can_be_replaced(self) -> bool:
        claimed = self.record.claimed or self.came_back or self.admin.record.claims or not self.channel.static
        return self.has_own_subscription and self.durable and not claimed

    @property
    def own_backlog(self) -> int:
        """A Point-To-Point consumer has none: it shares the channel's."""
        return self.channel.backlog(self.consumer.queue) if self.consumer and not self.shares_queue else 0

    # ---- Its life ----

    def enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state
        if state is CONNECTED and self.record.role == "consumer":
            self._present[self] = None
        else:
            self._present.pop(self, None)

    def connected(self, shared: Consumer | None = None) -> None:
        """Its record says that it is connected. A member of a subscription passes its owner."""
        channel = self.channel
        if self.state is ABSENT:
            self.returned()
        self.enter(CONNECTED)
        self._link_state, self.last_seen, self.last_call = "", self._runtime.now(), self._runtime.wall()
        if self.record.role == "consumer" and not self.consumer:
            if shared:
                self.consumer = Consumer(channel, shared.queue, shared.backoff)
            elif channel.record.ptp:
                self.consumer = Consumer(channel, channel.queues[SHARED], channel.shared_backoff)
            else:
                self.consumer = Consumer(channel, channel.subscribe(self.record.id), None)
                self.consumer.backoff.in_order = not self.record.subscription
            self.transaction.consumer = self.consumer
        if self.consumer:
            self.consumer.label = self.label
        self.refilter()

    def close(self) -> None:
        self.enter(CLOSED)
        self._timer.stop()
        if self.consumer:  # first, so that the rollback makes no dead letters of a backlog that is going
            self.consumer.close()
        if self.transaction.owner is self:
            self.transaction.close(ROLLED_BACK)
        elif self.transaction.held:
            self.transaction.abort()
        self.channel.set_supplier_rules(self.record.key, None)
        self.release_filters()
        del self.admin.members[self.record.key]
        self.admin.last_used = max(self.admin.last_used, self.last_seen)
        self.on_change()

    def refilter(self) -> None:
        super().refilter()
        if self.consumer and self.shares_queue:
            self.consumer.select(self.test())
        self.refresh()

    def refresh(self) -> None:
        if self.record.role == "supplier":
            defaults = self.admin.record.qos | self.record.qos
            rules = SupplierRules(self.test(), defaults.get("Priority"), defaults.get("Timeout"))
            self.channel.set_supplier_rules(self.record.key, None if rules == (None, None, None) else rules)
        elif self.record.resume_from:
            self.channel.drop_route(self.record.id)
        elif self.consumer and not self.shares_queue:
            priorities = self._mapping("priority_filter", -MAX_PRIORITY, MAX_PRIORITY)
            lifetimes = self._mapping("lifetime_filter", 0, MAX_TICKS)
            self.channel.set_route(Route(self.record.id, self.qos, self.test(), priorities, lifetimes))
        self._watch()
        self.wake()

    def wake(self) -> None:
        """Have whatever waits on its behalf look again, because something other than an event has changed."""
        self.on_change()
        if self.consumer and self.is_callback:
            self.consumer.interrupt(Refused(Cause.CANCELLED))
        elif self.consumer and self.consumer.call:
            self.consumer.call.wake()

    def test(self) -> Test | None:
        if self.record.constraints:
            return any_of([compile_constraint([], each) for each in self.record.constraints])
        return super().test()

    def _mapping(self, attribute: str, low: int, high: int) -> MappingRules | None:
        found = self.admin.mapping_filter(attribute) or self.mapping_filter(attribute)
        return found.mapping(low, high) if found else None

    def claim(self) -> None:
        self.save(claimed=True)

    def suspend(self, suspended: bool) -> bool:
        """Pause or resume the service's calls to its client. False if that was so already."""
        if self.state is NEW:
            raise Disconnected
        changed = self.record.suspended != suspended
        self.save(suspended=suspended)
        self.wake()
        return changed

    # ---- Pushing and pulling ----

    def push(self, events: Sequence[PendingEvent]) -> Commit | None:
        """The commit that queues routed events together, or None if its transaction now holds them."""
        if self.state is NEW or self.consumer:
            raise Disconnected
        transaction = self.transaction
        if transaction.state is IDLE and not self.record.transacted:
            if self._runtime.stopping:
                raise Refused(Cause.SERVICE_STOPPING)
            self.channel.admit(events)
            return Commit({self.channel.id: events})
        transaction.step(WORK)
        try:
            transaction.add(self.channel, events)
        except Refused:
            transaction.abort()
            raise
        return None

    def pull(self, max_events: int, peek: bool = False) -> list[Delivery]:
        """One look for events. Without a transaction, the caller must commit what it gets."""
        transaction, consumer = self.transaction, self.consumer
        if consumer is None:
            raise Disconnected
        if self.channel.record.stopped or self._runtime.stopping:
            self.channel.check_open()
        if transaction.state is IDLE and not self.channel.record.tran:
            return consumer.take(max_events, peek)
        transaction.step(WORK)
        taken = consumer.take(max_events, peek, bool(transaction.held))
        if not peek:
            transaction.held += taken
        return taken

    def try_pull(self, max_events: int, peek: bool = False) -> list[Delivery]:
        """As `pull`. Next to an event that is retried alone it finds nothing once, so the client commits."""
        transaction, consumer = self.transaction, self.consumer
        if consumer and transaction.held and self._isolated != transaction.id:
            transaction.step(WORK)
            following = consumer.queue.ready_after(consumer.queue.prefix, 1)
            if any(each.retry_alone for each in (transaction.held[0], *following)):
                self._isolated = transaction.id
                consumer.behind = False
                return []
        return self.pull(max_events, peek)

    def pull_wait(self, max_events: int, peek: bool) -> list[Delivery]:
        """One look on behalf of pull_wait, which needs no transaction."""
        assert self.consumer
        if self.transaction.state is not IDLE:
            self.transaction.step(WAIT)
        return self.consumer.take(max_events, peek, bool(self.transaction.held))

    def local_transaction(self) -> Transaction:
        """For a begin, commit or rollback, each of which cancels a blocked pull."""
        if not self.channel.record.tran:
            raise Refused(Cause.NOT_TRANSACTIONAL)
        if self.is_callback:
            raise Refused(Cause.WRONG_MODEL)
        if self.consumer and self.consumer.call:
            self.consumer.interrupt(Refused(Cause.CANCELLED))
        return self.transaction

    def begin(self) -> bool:
        """False if a supplier's record must first say that it uses transactions."""
        transaction, supplies = self.local_transaction(), self.record.role == "supplier"
        if self._runtime.stopping and supplies:  # consumers may still drain volatile events
            raise Refused(Cause.SERVICE_STOPPING)
        if self._runtime.stopping or self.channel.record.stopped:
            self.channel.check_open()
        if supplies and not self.record.transacted:
            return False
        transaction.begin(self.channel)
        return True

    def cancel_pull(self) -> None:
        if not self.pulls:
            raise Refused(Cause.WRONG_MODEL)
        if self.consumer and self.consumer.call:
            self.consumer.interrupt(Refused(Cause.CANCELLED))

    # ---- Whether its client is there ----

    @property
    def link_state(self) -> str:
        """UNREACHABLE or SUSPENDED while calls to its client fail, unless the client has called since."""
        return self._link_state if self.is_callback or self.last_seen <= self.probed_at else ""

    @property
    def ends_with_connection(self) -> bool:
        """What -autodiscon reclaims: all but a durable subscription. A link has no connection of its own."""
        subscribed = self.durable and self.consumer and not self.shares_queue
        return self.channel.record.autodiscon and not subscribed and not self.record.link

    def answered(self, asked_at: float = NEVER) -> None:
        if self.state is ABSENT and asked_at < self._absent_since:
            return  # its last words before it died, which must not pass for a return
        self.last_seen, self.last_call = self._runtime.now(), self._runtime.wall()
        if self.state is ABSENT:
            self.returned()
        if self._link_state:
            self._link_state = ""
            log.info("reachable", channel=self.channel.path, client=self.label)
            if self.state is DORMANT:
                self.connected()

    def missed(self, link_state: str, reason: str, since: float) -> None:
        """A call to its client has failed. -contime counts from the first such failure."""
        if not self._link_state:
            self.last_seen = since
        if link_state != self._link_state:
            self._link_state = link_state
            log.warning(link_state, channel=self.channel.path, client=self.label, reason=reason)
        self.mark_absent(died=True)
        self._watch()

    def mark_absent(self, *, died: bool = False) -> None:
        self._died |= died and self.state in (CONNECTED, ABSENT)
        if self.state is CONNECTED:
            self.enter(ABSENT)
            self._absent_since = self._runtime.now()
            if not self.is_callback:
                self.last_call = self._runtime.wall() - (self._absent_since - self.last_seen)
            if self.can_be_replaced:
                self._needs_review(self)
            self._watch()

    @property
    def absent_for_long(self) -> bool:
        return (
            self.state is ABSENT and self._runtime.now() >= self._absent_since + self.channel.limits.contime
        )

    @property
    def needs_welcome(self) -> bool:
        """Whether its client has come back, and its record does not say so yet."""
        if self.state is CLOSED:
            return False
        superseded = self.record.missed_before and (self.state is CONNECTED or not self.can_be_replaced)
        return bool(superseded) or (self.came_back and not self.record.claimed)

    def returned(self) -> None:
        """Its absent client has called or answered."""
        if self.can_be_replaced and (self._died or self.record.resume_from):
            self.came_back = True
        self._died, self.last_seen = False, self._runtime.now()
        self.enter(CONNECTED)
        if self.needs_welcome:
            self._needs_review(self)
        self._watch()

    def ask_if_there(self) -> None:
        """Of a client that the service calls. The answer comes to `probed`."""
        self._runtime.notices.append(("probe", self, self.start_probe()))

    def start_probe(self) -> float:
        self._link_state = self.link_state
        self.probed_at = self._runtime.now()
        return self.probed_at

    def probed(self, asked_at: float, why_absent: str) -> bool:
        """Take in a probe's answer, and say whether the client is now to be reclaimed."""
        if self.state is CLOSED or self.last_seen > asked_at:
            return False
        if not why_absent:
            if self._link_state:
                self.on_change()  # it need not wait for the end of its back-off
            self.answered()
            return False
        self.missed(self._link_state or UNREACHABLE, why_absent, asked_at)
        return not self.durable and asked_at - self.last_seen >= self.channel.limits.contime

    def connection_failed(self, peer: str) -> bool:
        """A connection that it had used has broken. Returns whether it is to be reclaimed."""
        consumer = self.consumer
        if consumer and consumer.call and consumer.call.peer == peer:
            consumer.interrupt(Refused(Cause.CANCELLED))
            consumer.unreserve()
            if self.transaction.owner is self:
                self.transaction.abort(CONNECTION_FAILED)
        if self.peer != peer or self.state is CLOSED:
            return False
        self.peer = ""
        if self.is_callback and not self.ends_with_connection:  # it may be reachable over another connection
            if self.state is CONNECTED and not self.record.link:
                self.ask_if_there()
            return False
        self.mark_absent(died=True)
        if self.channel.record.autodiscon:
            self.transaction.rollback(CONNECTION_FAILED)
            if not self.ends_with_connection:
                log.info("connection_failed", channel=self.channel.path, client=self.label)
        return self.ends_with_connection

    def verdict(self) -> tuple[float, Verdict]:
        """What its client's silence will lead to, and when."""
        record, contime = self.record, self.channel.limits.contime
        if self.state in (DORMANT, CLOSED) or record.link:
            return NEVER, Verdict.RECLAIM
        blocked = self.consumer and self.consumer.call and not self.is_callback
        if self.transaction.running or blocked or (record.subscription and self.has_members()):
            self.last_seen = self._runtime.now()
        silent_at = self.last_seen + contime
        if self.state is ABSENT and self.can_be_replaced:
            return self._absent_since + contime, Verdict.REPLACE
        probed = self.is_callback or record.role == "consumer"
        if (
            record.callback
            and probed
            and (not self.durable or (self.is_callback and self.state is CONNECTED))
        ):
            due = max(self.last_seen, self.probed_at) + contime / PROBES_PER_CONTIME
            last_chance = self.link_state and self.probed_at < silent_at
            return min(due, silent_at) if last_chance else due, Verdict.PROBE
        if self.state is NEW or record.temporary:
            return silent_at, Verdict.RECLAIM
        if self.is_callback:
            return silent_at if self._link_state and record.role == "supplier" else NEVER, Verdict.SLEEP
        if record.role == "supplier" or (self.shares_queue and (self.durable or record.session)):
            return silent_at, Verdict.SLEEP
        if self.state is CONNECTED and (self.durable or not self._is_filling()):
            return silent_at, Verdict.MARK_ABSENT
        if self.durable:
            return NEVER, Verdict.RECLAIM
        return silent_at if self._is_filling() else self.last_seen + SILENT_CONSUMER_SECONDS, Verdict.RECLAIM

    def _is_filling(self) -> bool:
        """Whether its backlog takes most of the channel's room."""
        channel, backlog = self.channel, self.own_backlog
        size = channel.ledger.size * backlog / max(channel.ledger.counts[QUEUED], 1)
        return max(backlog / channel.max_queued, size / channel.quota.limit) >= NEARLY_FULL

    def _watch(self) -> None:
        self._timer.start(self.verdict()[0])

    def review_backlog(self) -> None:
        """Its channel is filling, which shortens a silent consumer's time."""
        if self.pulls:
            self._watch()

    def _review(self) -> None:
        due, verdict = self.verdict()
        if due > self._runtime.now():
            self._timer.start(due)
            return
        if verdict is Verdict.PROBE:
            self.ask_if_there()
        elif verdict is Verdict.MARK_ABSENT:
            self.mark_absent()
        else:
            self._needs_review(self)
        self._timer.start_in(self.channel.limits.contime / PROBES_PER_CONTIME)
