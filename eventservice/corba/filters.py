"""Filters, mapping filters and their factory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from eventservice import wire
from eventservice.corba.addresses import check_callback
from eventservice.corba.objects import FILTER, FILTER_FACTORY, MAPPING_FILTER, Objects, Reference
from eventservice.corba.servant import Servant
from eventservice.core.notification.qos import number_of
from eventservice.errors import Cause, Refused
from eventservice.filters import GRAMMARS, FilterInput, InvalidConstraint
from eventservice.service.filters import FilterView
from eventservice.service.values import Caller, Constraint, Entry, NotFound, check_size

import CosNotification
import CosNotifyFilter
import CosNotifyFilter__POA


def _entry(expression: Any) -> Entry:
    types = [[each.domain_name, each.type_name] for each in expression.event_types]
    return {"types": types, "expression": expression.constraint_expr}


def _expression(entry: Entry) -> Any:
    types = [CosNotification.EventType(*each) for each in entry["types"]]
    return CosNotifyFilter.ConstraintExp(types, entry["expression"])


def _result(value: wire.OpaqueAny) -> Entry:
    return {"value": wire.pack_any(value).hex(), "number": number_of(wire.value_of(value), "time")}


def _value(entry: Entry) -> wire.OpaqueAny:
    return wire.to_any(bytes.fromhex(entry["value"]))


def _compiled(entries: Sequence[Entry]) -> list[Constraint]:
    """No lock may be held: this can take long."""
    check_size(entries)
    constraints = []
    for entry in entries:
        try:
            constraints.append(Constraint.compile(entry))
        except InvalidConstraint:
            raise CosNotifyFilter.InvalidConstraint(_expression(entry)) from None
    return constraints


@contextmanager
def _finding_constraints() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise CosNotifyFilter.ConstraintNotFound(error.number) from None


class FilterFactoryServant(Servant, CosNotifyFilter__POA.FilterFactory):
    def check_exists(self) -> object:
        return self.service.channels.with_token(self.key())

    def _create(self, kind: str, grammar: str, default: Entry | None) -> Reference:
        if grammar not in GRAMMARS:
            raise CosNotifyFilter.InvalidGrammar()
        return self.objects.reference(
            kind, self.service.filters.create(self.caller(), self.key(), grammar, default)
        )

    def create_filter(self, grammar: str) -> Reference:
        return self._create(FILTER, grammar, None)

    def create_mapping_filter(self, grammar: str, default: wire.OpaqueAny) -> Reference:
        return self._create(MAPPING_FILTER, grammar, _result(default))


class ConstraintsServant(Servant):
    """What both kinds of filter do. They differ in what a constraint holds and what a match returns."""

    maps = False

    def _filter(self) -> tuple[Caller, str, bool]:
        return self.caller(), self.key(), self.maps

    def view(self) -> FilterView:
        return self.service.filters.get(*self._filter())

    def check_exists(self) -> object:
        return self.view()

    def info(self, number: int, entry: Entry) -> Any:
        raise NotImplementedError

    def outcome(self, event: FilterInput) -> Any:
        raise NotImplementedError

    def add(self, entries: list[Entry]) -> list[Any]:
        return list(
            map(self.info, self.service.filters.edit(*self._filter(), add=_compiled(entries)), entries)
        )

    def modify(self, removed: list[int], infos: list[Any], entries: list[Entry]) -> None:
        changed = list(zip((info.constraint_id for info in infos), _compiled(entries), strict=True))
        with _finding_constraints():
            self.service.filters.edit(*self._filter(), change=changed, remove=removed)

    def get(self, numbers: list[int]) -> list[Any]:
        with _finding_constraints():
            return [self.info(*each) for each in self.service.filters.look_up(*self._filter(), numbers)]

    def get_all(self) -> list[Any]:
        return [self.info(number, each.entry) for number, each in self.view().constraints.items()]

    def remove_all(self) -> None:
        self.service.filters.clear(*self._filter())

    def _get_constraint_grammar(self) -> str:
        return self.view().record.grammar

    def destroy(self) -> None:
        self.service.filters.destroy(*self._filter())

    def match(self, data: wire.OpaqueAny) -> Any:
        return self.outcome(FilterInput(wire.value_of(data), structured=False))

    def match_structured(self, event: Any) -> Any:
        return self.outcome(self.service.reader.filter_input(wire.pack_structured(event)))

    def match_typed(self, _properties: list[Any]) -> Any:
        self.view()
        raise CosNotifyFilter.UnsupportedFilterableData()


class FilterServant(ConstraintsServant, CosNotifyFilter__POA.Filter):
    get_constraints = ConstraintsServant.get
    get_all_constraints = ConstraintsServant.get_all
    remove_all_constraints = ConstraintsServant.remove_all

    def info(self, number: int, entry: Entry) -> Any:
        return CosNotifyFilter.ConstraintInfo(_expression(entry), number)

    def outcome(self, event: FilterInput) -> bool:
        return any(each.test(event) for each in self.view().constraints.values())

    def add_constraints(self, expressions: list[Any]) -> list[Any]:
        return self.add(list(map(_entry, expressions)))

    def modify_constraints(self, removed: list[int], infos: list[Any]) -> None:
        self.modify(removed, infos, [_entry(info.constraint_expression) for info in infos])

    def attach_callback(self, client: Reference) -> int:
        if client is None:
            raise Refused(Cause.BAD_ARGUMENT)
        callback = self.objects.orb.object_to_string(client)
        check_callback(self.objects, self.view().channel, "consumer", callback, self.caller().address)
        return self.service.filters.add_callback(self.caller(), self.key(), callback)

    def detach_callback(self, number: int) -> None:
        try:
            self.service.filters.remove_callback(self.caller(), self.key(), number)
        except NotFound:
            raise CosNotifyFilter.CallbackNotFound() from None

    def get_callbacks(self) -> list[int]:
        return list(map(int, self.view().record.callbacks))


class MappingFilterServant(ConstraintsServant, CosNotifyFilter__POA.MappingFilter):
    maps = True
    get_mapping_constraints = ConstraintsServant.get
    get_all_mapping_constraints = ConstraintsServant.get_all
    remove_all_mapping_constraints = ConstraintsServant.remove_all

    def info(self, number: int, entry: Entry) -> Any:
        return CosNotifyFilter.MappingConstraintInfo(_expression(entry), number, _value(entry))

    def outcome(self, event: FilterInput) -> tuple[bool, wire.OpaqueAny]:
        for entry, test in self.view().best_first:
            if test(event):
                return True, _value(entry)
        return False, self._default()

    def _default(self) -> wire.OpaqueAny:
        return _value(self.view().record.default or {})

    def _get_default_value(self) -> wire.OpaqueAny:
        return self._default()

    def _get_value_type(self) -> Any:
        return self._default()._d  # an opaque any's TypeCode, as the ORB can write it

    def _entries(self, pairs: list[tuple[Any, wire.OpaqueAny]]) -> list[Entry]:
        kind = wire.kind_of(self._default())
        for expression, value in pairs:
            if wire.kind_of(value) != kind:
                raise CosNotifyFilter.InvalidValue(expression, value)
        return [_entry(expression) | _result(value) for expression, value in pairs]

    def add_mapping_constraints(self, pairs: list[Any]) -> list[Any]:
        return self.add(self._entries([(pair.constraint_expression, pair.result_to_set) for pair in pairs]))

    def modify_mapping_constraints(self, removed: list[int], infos: list[Any]) -> None:
        self.modify(removed, infos, self._entries([(i.constraint_expression, i.value) for i in infos]))


def serve_filters(objects: Objects) -> None:
    objects.serve(FILTER_FACTORY, FilterFactoryServant(objects))
    objects.serve(FILTER, FilterServant(objects))
    objects.serve(MAPPING_FILTER, MappingFilterServant(objects))
