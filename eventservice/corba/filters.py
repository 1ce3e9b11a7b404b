"""Filters, mapping filters and their factory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from eventservice import wire
from eventservice.corba.addresses import check_callback
from eventservice.corba.nodes import FILTER, MAPPING_FILTER
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.servant import Servant
from eventservice.corba.updates import Recipient, Updates
from eventservice.core import event_types, filtering
from eventservice.core.channels import Channel, Filter
from eventservice.core.filtering import Constraint, Entry
from eventservice.core.qos import number_of
from eventservice.core.routing import best_first, rules_of
from eventservice.errors import Cause, Refused
from eventservice.filters import GRAMMARS, FilterInput, InvalidConstraint, compile_constraint

import CosNotification
import CosNotifyFilter
import CosNotifyFilter__POA

FILTER_FACTORY = "filter-factory"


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
    filtering.check_size(entries)
    constraints = []
    for entry in entries:
        try:
            constraints.append(Constraint(entry, compile_constraint(entry["types"], entry["expression"])))
        except InvalidConstraint:
            raise CosNotifyFilter.InvalidConstraint(_expression(entry)) from None
    return constraints


@contextmanager
def _finding_constraints() -> Iterator[None]:
    try:
        yield
    except filtering.NotFound as error:
        raise CosNotifyFilter.ConstraintNotFound(error.number) from None


def _check_caller(servant: Servant, channel: Channel) -> None:
    """Filters serve both sides of a channel, so either list will do."""
    limits = channel.limits
    if limits.supallow and limits.conallow:
        servant.engine.callers.check(limits.supallow + limits.conallow)


class FilterFactoryServant(Servant, CosNotifyFilter__POA.FilterFactory):
    def subject(self) -> Channel:
        channel = self.broker.owner_of(self.key())
        _check_caller(self, channel)
        return channel

    def _create(self, kind: str, grammar: str, default: Entry | None) -> Reference:
        if grammar not in GRAMMARS:
            raise CosNotifyFilter.InvalidGrammar()
        with self.engine.exclusive() as broker:
            made = filtering.create(broker, self.subject(), grammar, default)
        return self.objects.reference(kind, made.record.key)

    def create_filter(self, grammar: str) -> Reference:
        return self._create(FILTER, grammar, None)

    def create_mapping_filter(self, grammar: str, default: wire.OpaqueAny) -> Reference:
        return self._create(MAPPING_FILTER, grammar, _result(default))


class ConstraintsServant(Servant):
    """What both kinds of filter do. They differ in what a constraint holds and what a match returns."""

    maps = False

    def __init__(self, objects: Objects, updates: Updates) -> None:
        super().__init__(objects)
        self._updates = updates

    def subject(self) -> Filter:
        source = self.broker.find_filter(self.key())
        if source is None or (source.record.default is not None) != self.maps:
            raise Refused(Cause.NO_SUCH_OBJECT)
        _check_caller(self, source.channel)
        source.last_seen = self.broker.now()
        return source

    def source(self) -> Filter:
        with self.engine.lock:
            return self.subject()

    def info(self, number: int, entry: Entry) -> Any:
        raise NotImplementedError

    def outcome(self, event: FilterInput) -> Any:
        raise NotImplementedError

    @contextmanager
    def _changing(self) -> Iterator[Filter]:
        with _finding_constraints(), self.engine.exclusive() as broker:
            source = self.subject()
            before = event_types.of_filter(source)
            yield source
            record = source.record
            after = event_types.of_filter(source) if broker.find_filter(record.key) else event_types.Types()
            if after != before:
                for node in filtering.users(broker, source):
                    self._updates.review(node.channel)
                for callback in record.callbacks.values():
                    recipient = Recipient(source.channel, "consumer", callback, "consumer", record.key)
                    self._updates.tell(recipient, before, after)

    def add(self, entries: list[Entry]) -> list[Any]:
        constraints = _compiled(entries)
        with self._changing() as source:
            numbers = filtering.edit(self.broker, source, add=constraints)
        return list(map(self.info, numbers, entries))

    def modify(self, removed: list[int], infos: list[Any], entries: list[Entry]) -> None:
        changed = list(zip((info.constraint_id for info in infos), _compiled(entries), strict=True))
        with self._changing() as source:
            filtering.edit(self.broker, source, change=changed, remove=removed)

    def get(self, numbers: list[int]) -> list[Any]:
        with _finding_constraints(), self.engine.lock:
            found = filtering.look_up(self.subject(), numbers)
        return [self.info(*each) for each in found]

    def get_all(self) -> list[Any]:
        return [self.info(int(number), entry) for number, entry in self.source().record.constraints.items()]

    def remove_all(self) -> None:
        with self._changing() as source:
            filtering.edit(self.broker, source, remove=list(map(int, source.record.constraints)))

    def _get_constraint_grammar(self) -> str:
        return self.source().record.grammar

    def destroy(self) -> None:
        with self._changing() as source:
            filtering.destroy(self.broker, source)

    def match(self, data: wire.OpaqueAny) -> Any:
        return self.outcome(FilterInput(wire.value_of(data), structured=False))

    def match_structured(self, event: Any) -> Any:
        return self.outcome(self.broker.payload_reader.subject(wire.pack_structured(event)))

    def match_typed(self, _properties: list[Any]) -> Any:
        self.source()
        raise CosNotifyFilter.UnsupportedFilterableData()


class FilterServant(ConstraintsServant, CosNotifyFilter__POA.Filter):
    get_constraints = ConstraintsServant.get
    get_all_constraints = ConstraintsServant.get_all
    remove_all_constraints = ConstraintsServant.remove_all

    def info(self, number: int, entry: Entry) -> Any:
        return CosNotifyFilter.ConstraintInfo(_expression(entry), number)

    def outcome(self, event: FilterInput) -> bool:
        with self.engine.lock:
            rules = rules_of(self.subject())
        return any(test(event) for test, _ in rules)

    def add_constraints(self, expressions: list[Any]) -> list[Any]:
        return self.add(list(map(_entry, expressions)))

    def modify_constraints(self, removed: list[int], infos: list[Any]) -> None:
        self.modify(removed, infos, [_entry(info.constraint_expression) for info in infos])

    def attach_callback(self, client: Reference) -> int:
        if client is None:
            raise Refused(Cause.BAD_ARGUMENT)
        callback = self.objects.orb.object_to_string(client)
        check_callback(self.objects, self.source().channel, "consumer", callback)
        with self.engine.exclusive() as broker:
            return filtering.add_callback(broker, self.subject(), callback)

    def detach_callback(self, number: int) -> None:
        try:
            with self.engine.exclusive() as broker:
                filtering.remove_callback(broker, self.subject(), number)
        except filtering.NotFound:
            raise CosNotifyFilter.CallbackNotFound() from None

    def get_callbacks(self) -> list[int]:
        return list(map(int, self.source().record.callbacks))


class MappingFilterServant(ConstraintsServant, CosNotifyFilter__POA.MappingFilter):
    maps = True
    get_mapping_constraints = ConstraintsServant.get
    get_all_mapping_constraints = ConstraintsServant.get_all
    remove_all_mapping_constraints = ConstraintsServant.remove_all

    def info(self, number: int, entry: Entry) -> Any:
        return CosNotifyFilter.MappingConstraintInfo(_expression(entry), number, _value(entry))

    def outcome(self, event: FilterInput) -> tuple[bool, wire.OpaqueAny]:
        with self.engine.lock:
            source = self.subject()
            entries, rules = list(source.record.constraints.values()), rules_of(source)
        for index in best_first(rules):
            if rules[index][0](event):
                return True, _value(entries[index])
        return False, self._default()

    def _default(self) -> wire.OpaqueAny:
        return _value(self.source().record.default or {})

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


def serve_filters(objects: Objects, updates: Updates) -> None:
    for channel in objects.engine.broker.channels.values():
        for source in channel.filters.values():
            rules_of(source)  # compiled now, while no caller waits for the lock
    objects.serve(FILTER_FACTORY, FilterFactoryServant(objects))
    objects.serve(FILTER, FilterServant(objects, updates))
    objects.serve(MAPPING_FILTER, MappingFilterServant(objects, updates))
