"""Which queues get an event, and at what rank. A Router never changes, so it can run outside the lock."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice
from typing import NamedTuple, Protocol

from eventservice.core.event import MAX_ORDER_KEY, NEWEST_FIRST, PLAIN_RANK, PendingEvent, Target
from eventservice.core.records import Properties
from eventservice.core.timers import NEVER
from eventservice.filters import FilterInput, compile_path
from eventservice.filters.index import GuardIndex
from eventservice.values import Enumerator, Struct, Union

# CosNotification's OrderPolicy and DiscardPolicy values.
ANY_ORDER, FIFO_ORDER, PRIORITY_ORDER, DEADLINE_ORDER, LIFO_ORDER = range(5)
TICKS_PER_SECOND = 10_000_000  # TimeBase::TimeT
MAX_TICKS = (1 << 64) - 1
MAX_PRIORITY = 32767
MAX_KEY_PARTS = 100  # values that agree so far share a key, which only makes their order stricter
STRICT = "all"  # as -orderby, and then as the one order key

Test = Callable[[FilterInput], bool]


class PayloadReader(Protocol):
    """The core never looks inside a payload itself."""

    def filter_input(self, payload: bytes) -> FilterInput: ...

    def repository_id(self, payload: bytes) -> str: ...


def any_of(tests: list[Test]) -> Test:
    return tests[0] if len(tests) == 1 else lambda event: any(test(event) for test in tests)


class MappingRules(NamedTuple):
    """A mapping filter, with its results brought within the property's range."""

    rules: list[tuple[Test, int]]  # best first
    default: int

    def match(self, event: FilterInput) -> int | None:
        return next((result for test, result in self.rules if test(event)), None)


class SupplierRules(NamedTuple):
    """A supplier's own filters and defaults."""

    test: Test | None
    priority: int | None
    timeout: int | None


def expiry(wall: float, ticks: int) -> float:
    """NEVER, unlike 0, overrides a default timeout."""
    return wall + ticks / TICKS_PER_SECOND if ticks else NEVER


def order_key_of(value: object) -> str:
    """The same for the same value, whether it comes as a number or as its text."""
    if value is None:
        return ""
    text = value if type(value) is str else "/".join(filter(None, islice(_parts(value), MAX_KEY_PARTS)))
    if not text.isascii():  # a lone surrogate would not survive the store
        text = text.encode(errors="backslashreplace").decode()
    if len(text) > MAX_ORDER_KEY:
        return text[:100] + hashlib.sha256(text.encode()).hexdigest()
    return text or '""'


def _parts(value: object) -> Iterator[str]:
    """The text of each simple value in it, and "" for each other. Values may be shared, so it may be vast."""
    stack = [value]
    while stack:
        match part := stack.pop():
            case list(inner) | Struct(values=inner):
                stack += reversed(inner[:MAX_KEY_PARTS])
                yield ""
            case Union():
                stack += part.value, part.discriminator
                yield ""
            case Enumerator():
                yield part.name
            case bytes():
                yield part.hex()
            case int() if part.bit_length() > MAX_ORDER_KEY:  # too long for `str`
                yield hex(part)
            case _:
                yield str(part)


class Route:
    """The filters and QoS on the way into one queue."""

    def __init__(
        self,
        queue_id: int,
        qos: Properties,
        test: Test | None = None,
        priorities: MappingRules | None = None,
        lifetimes: MappingRules | None = None,
        *,
        may_follow: bool = True,
    ) -> None:
        self.queue_id = queue_id
        self.test = test
        self.discard = qos.get("DiscardPolicy", ANY_ORDER)
        self.max_events = qos.get("MaxEventsPerConsumer", 0)
        self._order = qos.get("OrderPolicy", PRIORITY_ORDER)
        self._priorities = priorities
        self._lifetimes = lifetimes
        self._priority = qos.get("Priority", priorities.default if priorities else 0)
        self._timeout = qos.get("Timeout", lifetimes.default if lifetimes else 0)
        self._matched_priority: int | None = None
        self._matched_timeout: int | None = None
        self._mapped: dict[tuple[int | None, int | None], Route] = {}
        self.maps = bool(priorities or lifetimes)
        self.reads_payloads = bool(test) or self.maps
        ranked = self._priority or self._timeout or self.discard in (PRIORITY_ORDER, LIFO_ORDER)
        self.follows = may_follow and not (self.reads_payloads or ranked)  # whether it takes broadcasts

    def mapped(self, contents: FilterInput) -> "Route":
        """This route, with what its mapping filters make of an event. Events that match alike share one."""
        priority = self._priorities.match(contents) if self._priorities else None
        timeout = self._lifetimes.match(contents) if self._lifetimes else None
        if (priority, timeout) not in self._mapped:
            route = copy(self)
            route._matched_priority, route._matched_timeout, route._mapped = priority, timeout, {}
            self._mapped[priority, timeout] = route
        return self._mapped[priority, timeout]

    def target(self, priority: int | None, expires_at: float, ordered: bool, wall: float) -> Target:
        # A matching mapping constraint overrides the event's own value, which overrides every default.
        if self._matched_priority is not None:
            priority = self._matched_priority
        elif priority is None:
            priority = self._priority
        if self._matched_timeout is not None:
            expires_at = expiry(wall, self._matched_timeout)
        elif not expires_at:
            expires_at = expiry(wall, self._timeout)
        if expires_at == NEVER:
            expires_at = 0

        rank = PLAIN_RANK
        if ordered:
            pass  # these keep the order of their commits
        elif self._order == DEADLINE_ORDER:
            rank = int(expires_at * 1000) or PLAIN_RANK
        elif self._order != FIFO_ORDER:
            rank -= priority
        discard_rank = {PRIORITY_ORDER: PLAIN_RANK + priority, LIFO_ORDER: NEWEST_FIRST}.get(self.discard, 0)
        return Target(self.queue_id, rank, expires_at, discard_rank)


class Targets:
    """An event's targets, made as they are read. An open transaction would else hold an object for each."""

    __slots__ = ("_event", "_routes")

    def __init__(self, routes: Sequence[Route], event: PendingEvent, wall: float) -> None:
        self._routes = routes
        self._event = event.priority, event.expires_at, bool(event.order_key or event.replayed), wall

    def __len__(self) -> int:
        return len(self._routes)

    def __iter__(self) -> Iterator[Target]:
        priority, expires_at, ordered, wall = self._event
        for route in self._routes:
            yield route.target(priority, expires_at, ordered, wall)


class _Routes:
    def __init__(self, routes: list[Route]) -> None:
        self.routes = routes
        self.read_payloads = any(route.reads_payloads for route in routes)
        self._index = GuardIndex(route.test for route in routes)

    def passing(self, contents: FilterInput) -> list[Route]:
        candidates = (self.routes[place] for place in self._index.candidates(contents))
        return [
            route.mapped(contents) if route.maps else route
            for route in candidates
            if not route.test or route.test(contents)
        ]


class Router:
    """A snapshot of a channel's routes. The channel makes a new one after any of them has changed."""

    def __init__(
        self,
        routes: Iterable[Route],
        suppliers: Mapping[str, SupplierRules],
        only_type: str,
        order_by: str,
        reader: PayloadReader,
    ) -> None:
        self.routes = list(routes)
        self._suppliers = dict(suppliers)  # by proxy key
        self._only_type = only_type
        self._reader = reader
        self._strict = order_by == STRICT
        self._find_key = compile_path(order_by) if order_by not in ("", STRICT) else None
        self._prepares = bool(only_type or order_by)
        self.followers = frozenset(route.queue_id for route in self.routes if route.follows)
        self._all = _Routes(self.routes)
        self._others = _Routes([route for route in self.routes if not route.follows])
        tests = self._all.read_payloads or any(rules.test for rules in suppliers.values())
        self.runs_filters = bool(tests or self._find_key)
        self.has_bounds = any(route.max_events for route in self.routes)

    def route(self, events: Iterable[PendingEvent], wall: float, supplier: str = "") -> None:
        """Work out the events' targets. `supplier` is a proxy's key. Needs no lock."""
        rules = self._suppliers.get(supplier)
        for event in events:
            contents = self._prepare(event, rules, wall) if rules or self._prepares else None
            event.router, event.followers, event.targets, listed = self, 0, (), self._all
            if not event.wanted:
                continue
            # A broadcast is the same for all who follow the log. Any other event is a row in each queue.
            expires, is_for_some = 0 < event.expires_at < NEVER, event.only or event.left_out
            if not (event.priority or expires or event.due_rank or is_for_some or event.rejection):
                event.followers, listed = len(self.followers), self._others
            if routes := listed.routes:
                if listed.read_payloads:
                    routes = listed.passing(contents or self._reader.filter_input(event.payload))
                if is_for_some:
                    routes = [route for route in routes if event.may_go_to(route.queue_id)]
                event.targets = Targets(routes, event, wall)

    def _prepare(self, event: PendingEvent, rules: SupplierRules | None, wall: float) -> FilterInput | None:
        """Apply what concerns the event itself. Returns its contents, if that took reading them."""
        contents = None
        if self._only_type and self._reader.repository_id(event.payload) != self._only_type:
            event.wanted = False
        if rules:
            if rules.test and event.wanted:
                contents = self._reader.filter_input(event.payload)
                event.wanted = rules.test(contents)
            if event.priority is None:
                event.priority = rules.priority
            if rules.timeout is not None and not event.expires_at:
                event.expires_at = expiry(wall, rules.timeout)
        if self._strict:  # an event with a key of its own would escape the order
            event.order_key = STRICT
        elif self._find_key and not event.order_key:
            contents = contents or self._reader.filter_input(event.payload)
            event.order_key = order_key_of(self._find_key(contents))
        return contents
