"""Filters and mapping filters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from eventservice.core.notification.filter import Filter
from eventservice.core.records import FilterRecord
from eventservice.errors import Cause, Refused
from eventservice.service.callers import check_either
from eventservice.service.engine import Engine, view_of
from eventservice.service.values import Caller, ChannelView, Constraint, Entry, Types

T = TypeVar("T")


class FilterView(NamedTuple):
    record: FilterRecord
    constraints: dict[int, Constraint]
    best_first: list[Constraint]  # the order in which a mapping filter tries them
    channel: ChannelView


class Filters:
    """A filter is named by its key, and by whether it `maps`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._broker = engine.broker

    def _find(self, caller: Caller, key: str, maps: bool) -> Filter:
        found = self._broker.directory.filters.get(key)
        if found is None or found.is_mapping != maps:
            raise Refused(Cause.NO_SUCH_OBJECT)
        check_either(caller, found.channel.limits)
        found.last_used = self._engine.now()
        return found

    def _change(self, caller: Caller, key: str, maps: bool, verb: Callable[[Filter], T]) -> T:
        return self._engine.run_exclusive(lambda: verb(self._find(caller, key, maps)))

    def create(self, caller: Caller, token: str, grammar: str, default: Entry | None) -> str:
        def create() -> str:
            clients = self._broker.owner_of(token)
            check_either(caller, clients.channel.limits)
            return clients.filters.create(grammar, default).record.key

        return self._engine.run_exclusive(create)

    def get(self, caller: Caller, key: str, maps: bool) -> FilterView:
        with self._engine.lock:
            found = self._find(caller, key, maps)
            return FilterView(
                found.record, found.constraints, found.best_first() if maps else [], view_of(found.channel)
            )

    def look_up(
        self, caller: Caller, key: str, maps: bool, numbers: Sequence[int]
    ) -> list[tuple[int, Entry]]:
        with self._engine.lock:
            return self._find(caller, key, maps).look_up(numbers)

    def edit(
        self,
        caller: Caller,
        key: str,
        maps: bool,
        add: Sequence[Constraint] = (),
        change: Sequence[tuple[int, Constraint]] = (),
        remove: Sequence[int] = (),
    ) -> range:
        """Do all of it or none. Returns the ids of what was added."""
        return self._change(caller, key, maps, lambda found: found.edit(add, change, remove))

    def clear(self, caller: Caller, key: str, maps: bool) -> None:
        self._change(caller, key, maps, Filter.clear)

    def destroy(self, caller: Caller, key: str, maps: bool) -> None:
        self._change(caller, key, maps, lambda it: self._broker.clients_of(it.channel).filters.destroy(it))

    def add_callback(self, caller: Caller, key: str, callback: str) -> int:
        return self._change(caller, key, False, lambda found: found.add_callback(callback))

    def remove_callback(self, caller: Caller, key: str, number: int) -> None:
        self._change(caller, key, False, lambda found: found.remove_callback(number))

    def event_types(self, key: str) -> Types:
        with self._engine.lock:
            found = self._broker.directory.filters.get(key)
            return found.event_types if found else Types()
