"""Filters and mapping filters: their constraints, and who uses them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.routing import MappingRules, Test
from eventservice.core.records import FilterRecord, new_key
from eventservice.core.schema import Rows
from eventservice.core.timers import Timer
from eventservice.errors import Cause, Refused
from eventservice.filters import compile_constraint

MAX_FILTERS = 100_000  # of one channel
MAX_CONSTRAINTS = 1000  # of one filter
MAX_TEXT = 1 << 20  # characters in one filter's constraints
MAX_CALLBACKS = 100  # of one filter
UNUSED_SECONDS = 7 * 86_400

Entry = dict[str, Any]  # a constraint as FilterRecord holds it
Types = frozenset[tuple[str, str]]  # event types, as (domain, type)
EVERYTHING: Types = frozenset({("*", "%ALL")})


def types_of(pairs: Iterable[list[str]]) -> Types:
    return frozenset((domain, name) for domain, name in pairs)


class Constraint(NamedTuple):
    entry: Entry
    test: Test

    @classmethod
    def compile(cls, entry: Entry) -> "Constraint":
        """Needs no lock, and can take long."""
        return cls(entry, compile_constraint([(d, t) for d, t in entry["types"]], entry["expression"]))


class NotFound(Exception):
    """No constraint, callback or attached filter has this id."""

    def __init__(self, number: int) -> None:
        self.number = number


def without(items: dict[str, str], number: int) -> dict[str, str]:
    if str(number) not in items:
        raise NotFound(number)
    return {key: value for key, value in items.items() if key != str(number)}


def check_size(entries: Sequence[Entry]) -> None:
    def size(entry: Entry) -> int:
        types = sum(len(domain) + len(name) + 8 for domain, name in entry["types"])
        return len(entry["expression"]) + len(entry.get("value", "")) + types

    if len(entries) > MAX_CONSTRAINTS or sum(map(size, entries)) > MAX_TEXT:
        raise Refused(Cause.TOO_MANY_CLIENTS, "the filter would have too many or too long constraints")


class FilterUser(Protocol):
    def refilter(self) -> None:
        """One of its filters has changed or gone."""


class Filter:
    def __init__(self, channel: Channel, record: FilterRecord) -> None:
        self.channel = channel
        self.record = record
        self.constraints = {
            int(number): Constraint.compile(entry) for number, entry in record.constraints.items()
        }
        self.users: dict[FilterUser, None] = {}
        self.last_used = channel.runtime.now()

    @property
    def is_mapping(self) -> bool:
        return self.record.default is not None

    @property
    def event_types(self) -> Types:
        return Types().union(
            *(types_of(each["types"]) or EVERYTHING for each in self.record.constraints.values())
        )

    def best_first(self) -> list[Constraint]:
        """The order in which a mapping filter tries its constraints: highest result first, then oldest."""
        return sorted(self.constraints.values(), key=lambda each: -(each.entry.get("number") or 0))

    def mapping(self, low: int, high: int) -> MappingRules:
        def bounded(entry: Entry | None) -> int:
            return min(max(int((entry or {}).get("number") or 0), low), high)

        return MappingRules(
            [(test, bounded(entry)) for entry, test in self.best_first()], bounded(self.record.default)
        )

    def look_up(self, numbers: Sequence[int]) -> list[tuple[int, Entry]]:
        for number in numbers:
            if number not in self.constraints:
                raise NotFound(number)
        return [(number, self.constraints[number].entry) for number in dict.fromkeys(numbers)]

    def edit(
        self,
        add: Sequence[Constraint] = (),
        change: Sequence[tuple[int, Constraint]] = (),
        remove: Sequence[int] = (),
    ) -> range:
        """Do all of it or none. Returns the ids of what was added."""
        self.look_up([*remove, *(number for number, _ in change)])
        added = range(self.record.last_id + 1, self.record.last_id + 1 + len(add))
        constraints = self.constraints | dict([*change, *zip(added, add, strict=True)])
        for number in set(remove):
            del constraints[number]
        entries = {str(number): each.entry for number, each in constraints.items()}
        check_size(list(entries.values()))
        before = self.event_types
        self.save(constraints=entries, last_id=added.stop - 1)
        self.constraints = constraints
        self.changed(before)
        return added

    def clear(self) -> None:
        self.edit(remove=list(self.constraints))

    def add_callback(self, callback: str) -> int:
        if len(self.record.callbacks) >= MAX_CALLBACKS:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        number = self.record.last_id + 1
        self.save(callbacks=self.record.callbacks | {str(number): callback}, last_id=number)
        return number

    def remove_callback(self, number: int) -> None:
        self.save(callbacks=without(self.record.callbacks, number))

    def save(self, *, is_new: bool = False, **changes: Any) -> None:
        record = replace(self.record, **changes)
        rows: Rows = {self.channel.keys.filter(record.key): record.encode()}
        self.channel.save_parts(rows, grows=True, drains=is_new)
        self.record = record

    def changed(self, types_before: Types) -> None:
        for user in list(self.users):
            user.refilter()
        if self.record.callbacks and types_before != self.event_types:
            self.channel.runtime.notices.append(("filter_changed", self.record, types_before))


class Filters:
    """One channel's filters. Any channel's admins and proxies may use them, and find them in `index`."""

    def __init__(self, channel: Channel, index: dict[str, Filter]) -> None:
        self._channel = channel
        self._index = index
        self.by_key: dict[str, Filter] = {}
        self._timer = Timer(channel.runtime.timers, self._remove_stale, writes_records=True)

    def create(self, grammar: str, default: Entry | None = None) -> Filter:
        if len(self.by_key) >= MAX_FILTERS:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        record = FilterRecord(new_key(self._channel.record), grammar, default=default)
        Filter(self._channel, record).save(is_new=True)
        return self.load(record)

    def load(self, record: FilterRecord) -> Filter:
        made = self.by_key[record.key] = self._index[record.key] = Filter(self._channel, record)
        self._timer.start_in(UNUSED_SECONDS)
        return made

    def destroy(self, *filters: Filter) -> None:
        """Their users' records keep their keys; `Endpoint.attached_filters` says what that then means."""
        self._channel.save_parts({self._channel.keys.filter(each.record.key): None for each in filters})
        self._forget(filters)

    def close(self) -> None:
        """The channel has been removed."""
        self._timer.stop()
        self._forget(list(self.by_key.values()))

    def _forget(self, filters: Sequence[Filter]) -> None:
        for each in filters:
            del self.by_key[each.record.key], self._index[each.record.key]
        for each in filters:
            before, each.record = each.event_types, replace(each.record, constraints={})
            each.changed(before)

    def remove_unused(self, seconds: float) -> int:
        """Remove those that have been neither attached nor called for this long, and count them."""
        before = self._channel.runtime.now() - seconds
        unused = [each for each in self.by_key.values() if not each.users and each.last_used <= before]
        if unused:
            self.destroy(*unused)
            log.info("filters_reclaimed", count=len(unused))
        return len(unused)

    def _remove_stale(self) -> None:
        self.remove_unused(UNUSED_SECONDS)
        if self.by_key:
            self._timer.start_in(UNUSED_SECONDS / 7)
