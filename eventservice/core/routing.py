"""Which queues get an event, and at what rank: filters and QoS, frozen so that they can run outside locks."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from eventservice.core.channels import Admin, Channel, Filter, Proxy
from eventservice.core.events import PLAIN_RANK, Draft
from eventservice.core.queues import SHARED, Queue
from eventservice.core.records import Properties
from eventservice.filters import FilterInput, compile_constraint

# CosNotification's OrderPolicy and DiscardPolicy values.
ANY_ORDER, FIFO_ORDER, PRIORITY_ORDER, DEADLINE_ORDER, LIFO_ORDER = range(5)
TICKS_PER_SECOND = 10_000_000  # TimeBase::TimeT
LONGEST_TIME = (1 << 64) - 1
HIGHEST_PRIORITY = 32767
NEVER = float("inf")  # as a draft's expiry, it beats every default

Test = Callable[[FilterInput], bool]
Rule = tuple[Test, int | None]  # a constraint, and its result in a mapping filter
FindFilter = Callable[[str], Filter | None]


class PayloadReader(Protocol):
    """The core never looks inside a payload itself."""

    def subject(self, payload: bytes) -> FilterInput: ...

    def repository_id(self, payload: bytes) -> str: ...


class Target(NamedTuple):
    queue: Queue
    rank: int = PLAIN_RANK
    expires_at: float = 0
    discard_rank: int = 0  # NEWEST_FIRST stands for the sequence, reversed


NEWEST_FIRST = (1 << 64) - 1


def rules_of(source: Filter) -> list[Rule]:
    record = source.record
    if source.compiled is None or source.compiled[0].constraints is not record.constraints:
        source.compiled = record, [
            (compile_constraint([(d, t) for d, t in each["types"]], each["expression"]), each.get("number"))
            for each in record.constraints.values()
        ]  # fmt: skip
    return source.compiled[1]


def any_of(tests: list[Test]) -> Test:
    return tests[0] if len(tests) == 1 else lambda subject: any(test(subject) for test in tests)


def shares_queue(node: Admin | Proxy) -> bool:
    return node.channel.record.ptp and node.record.role == "consumer"


def attached_filters(node: Admin | Proxy, find: FindFilter) -> dict[str, str]:
    """Filter keys by id. A destroyed filter must cost nobody an event, so it counts as detached; but on a
    shared queue, where its consumer would then take others' events, it stays and matches nothing."""
    return {number: key for number, key in node.record.filters.items() if shares_queue(node) or find(key)}


def _own_test(node: Admin | Proxy, find: FindFilter) -> Test | None:
    """None when the node has no filter, and so passes everything."""
    if not node.record.filters or not (keys := attached_filters(node, find).values()):
        return None
    return any_of([test for source in map(find, keys) if source for test, _ in rules_of(source)])


def test_of(proxy: Proxy, find: FindFilter) -> Test | None:
    """The proxy's filters together with its admin's."""
    own, admins = _own_test(proxy, find), _own_test(proxy.admin, find)
    if proxy.admin.record.either:
        return any_of([own, admins]) if own and admins else None
    if own and admins:
        return lambda subject: admins(subject) and own(subject)
    return own or admins


def best_first(rules: list[Rule]) -> list[int]:
    """The order in which a mapping filter tries its rules: highest result first, then oldest."""
    return sorted(range(len(rules)), key=lambda index: -(rules[index][1] or 0))


class Mapping:
    """A mapping filter whose results are brought within the property's range."""

    def __init__(self, source: Filter, low: int, high: int) -> None:
        def bounded(number: int | None) -> int:
            return min(max(number or 0, low), high)

        rules = rules_of(source)
        self._rules = [(rules[index][0], bounded(rules[index][1])) for index in best_first(rules)]
        self.default = bounded((source.record.default or {}).get("number"))

    def matched(self, subject: FilterInput) -> int | None:
        return next((result for test, result in self._rules if test(subject)), None)


def _mapping(keys: Iterable[str], find: FindFilter, low: int, high: int) -> Mapping | None:
    source = next(filter(None, map(find, filter(None, keys))), None)
    return Mapping(source, low, high) if source else None


def expiry(wall: float, ticks: int) -> float:
    return wall + ticks / TICKS_PER_SECOND if ticks else NEVER


class Route:
    """The way into one queue."""

    def __init__(self, queue: Queue, qos: Properties, proxy: Proxy | None, find: FindFilter) -> None:
        self.queue = queue
        self.order = qos.get("OrderPolicy", PRIORITY_ORDER)
        self.discard = qos.get("DiscardPolicy", ANY_ORDER)
        self.bound = qos.get("MaxEventsPerConsumer", 0)
        self.test = test_of(proxy, find) if proxy else None
        nodes = (proxy.admin.record, proxy.record) if proxy else ()  # an admin's mapping filter comes first
        self.priorities = _mapping(
            (n.priority_filter for n in nodes), find, -HIGHEST_PRIORITY, HIGHEST_PRIORITY
        )
        self.lifetimes = _mapping((n.lifetime_filter for n in nodes), find, 0, LONGEST_TIME)
        self.priority = qos.get("Priority", self.priorities.default if self.priorities else 0)
        self.timeout = qos.get("Timeout", self.lifetimes.default if self.lifetimes else 0)
        self.looks_inside = bool(self.test or self.priorities or self.lifetimes)
        self.plain = not (
            self.looks_inside or self.priority or self.timeout or self.discard in (PRIORITY_ORDER, LIFO_ORDER)
        )

    def target(self, draft: Draft, subject: FilterInput | None, wall: float) -> Target:
        # A matching mapping constraint beats the event's own value, which beats every default.
        priority = self.priority if draft.priority is None else draft.priority
        expires_at = draft.expires_at or expiry(wall, self.timeout)
        if subject and self.priorities and (matched := self.priorities.matched(subject)) is not None:
            priority = matched
        if subject and self.lifetimes and (matched := self.lifetimes.matched(subject)) is not None:
            expires_at = expiry(wall, matched)
        if expires_at == NEVER:
            expires_at = 0

        rank = PLAIN_RANK
        if self.order == DEADLINE_ORDER:
            rank = int(expires_at * 1000) or PLAIN_RANK
        elif self.order != FIFO_ORDER:
            rank -= priority
        discard_rank = {PRIORITY_ORDER: PLAIN_RANK + priority, LIFO_ORDER: NEWEST_FIRST}.get(self.discard, 0)
        return Target(self.queue, rank, expires_at, discard_rank)


class Routing:
    """A snapshot of a channel's routes. The channel drops it whenever one of them changes."""

    def __init__(self, channel: Channel, find: FindFilter, reader: PayloadReader) -> None:
        qos = channel.record.qos
        if channel.record.ptp:  # its consumers' filters run as they take events: see selection.py
            self.routes = [Route(channel.queues[SHARED], qos, None, find)]
        else:
            self.routes = [Route(p.queue, p.qos, p, find) for p in channel.proxies.values() if p.queue]
        self._reader = reader
        self._only_type = channel.record.only_type
        self._plain_targets = [Target(route.queue) for route in self.routes]
        self._plain = all(route.plain for route in self.routes)
        self._consumers_look = any(route.looks_inside for route in self.routes)
        self._screens = {
            proxy: Screen(test, defaults.get("Priority"), defaults.get("Timeout"))
            for proxy in channel.proxies.values()
            if proxy.record.role == "supplier"
            for test, defaults in [(test_of(proxy, find), proxy.admin.record.qos | proxy.record.qos)]
            if test or "Priority" in defaults or "Timeout" in defaults
        }
        self.looks_inside = self._consumers_look or any(screen.test for screen in self._screens.values())

        self.discard_above = 0 if qos.get("RejectNewEvents", True) else qos.get("MaxQueueLength", 0)
        self.discards = bool(self.discard_above) or any(route.bound for route in self.routes)

    def route(self, draft: Draft, wall: float, supplier: Proxy | None = None) -> None:
        """Work out the draft's targets. Reads no state that can change."""
        subject = None
        if self._only_type and self._reader.repository_id(draft.payload) != self._only_type:
            draft.wanted = False
        if self._screens and supplier and (screen := self._screens.get(supplier)):
            if screen.test and draft.wanted:
                subject = self._reader.subject(draft.payload)
                draft.wanted = screen.test(subject)
            if draft.priority is None:
                draft.priority = screen.priority
            if screen.timeout is not None and not draft.expires_at:
                draft.expires_at = expiry(wall, screen.timeout)
        draft.routing = self
        if not draft.wanted:
            draft.targets = []
        elif self._plain and not draft.priority and not draft.expires_at:
            draft.targets = self._plain_targets
        elif self._consumers_look:
            seen = subject or self._reader.subject(draft.payload)
            draft.targets = [r.target(draft, seen, wall) for r in self.routes if not r.test or r.test(seen)]
        else:
            draft.targets = [route.target(draft, None, wall) for route in self.routes]


class Screen(NamedTuple):
    """A supplier's own filters and defaults."""

    test: Test | None
    priority: int | None
    timeout: int | None
