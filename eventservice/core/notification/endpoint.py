"""What admins and proxies share: QoS, attached filters, and the event types that they offer or want."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.routing import Test, any_of
from eventservice.core.channel.upkeep import discard_excess
from eventservice.core.notification.filter import Filter, Types, types_of, without
from eventservice.core.notification.qos import QOS, Request, Scope, number_of
from eventservice.core.notification.vendors import log_ignored
from eventservice.core.records import PERSISTENT, AdminRecord, Properties, ProxyRecord
from eventservice.core.schema import Rows
from eventservice.errors import Cause, Refused
from eventservice.filters.constraint import canonical_type, compile_event_types

MAX_ATTACHED = 10_000  # filters of one admin or proxy
MAX_TYPES = 10_000  # event types of one admin or proxy
MAX_TYPE_LENGTH = 1024  # characters of the domain and type together


class InvalidType(Exception):
    def __init__(self, event_type: tuple[str, str]) -> None:
        self.event_type = event_type


def _changed(types: Types, added: Types, removed: Types) -> list[list[str]]:
    """For a record. Removing a whole domain, or a type of every domain, removes all that it covers."""
    for event_type in added:
        if sum(map(len, event_type)) > MAX_TYPE_LENGTH:
            raise InvalidType(event_type)
    gone = set(map(canonical_type, removed))
    kept = {each for each in types if gone.isdisjoint(product(*((p, "*") for p in canonical_type(each))))}
    if len(kept | added) > MAX_TYPES:
        raise Refused(Cause.TOO_MANY_CLIENTS, f"an admin or proxy may name {MAX_TYPES} event types")
    return sorted(map(list, kept | added))


def _has_everything(types: Types) -> bool:
    return ("*", "*") in map(canonical_type, types)


class Endpoint:
    record: AdminRecord | ProxyRecord
    row_key: bytes
    admin: "Admin"  # an admin's is itself

    def __init__(self, channel: Channel, filters: Mapping[str, Filter]) -> None:
        self.channel = channel
        self._all_filters = filters
        self._used: list[Filter] = []
        self._type_test: Test | None = None

    @property
    def qos(self) -> Properties:
        """With what it inherits."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Its QoS, or its channel's settings, have changed."""
        raise NotImplementedError

    def claim(self) -> None:
        """Its owner wants its subscriptions kept, however long it is away."""
        raise NotImplementedError

    def refilter(self) -> None:
        """Its filters or subscribed types have changed."""
        record = self.record
        self._type_test = None
        if record.selects:
            self._type_test = (
                compile_event_types(types_of(record.event_types)) if record.event_types else any_of([])
            )
        keys = (*record.filters.values(), record.priority_filter, record.lifetime_filter)
        self.release_filters()
        self._used = [self._all_filters[key] for key in keys if key in self._all_filters]
        for used in self._used:
            used.users[self] = None

    def release_filters(self) -> None:
        for used in self._used:
            used.users.pop(self, None)
            used.last_used = self.channel.runtime.now()
        self.channel.runtime.notices.append(("types_changed", self.channel))

    def save(self, *, grows: bool = False, **changes: Any) -> None:
        record: Any = replace(self.record, **changes)
        if record != self.record:
            self.channel.save_parts({self.row_key: record.encode()}, grows=grows)
            self.record = record

    # ---- QoS ----

    def scope(self) -> Scope:
        return Scope(self.channel.record, self.record, self.qos)

    def set_qos(self, request: Request) -> None:
        """Set all of the request or none."""
        accepted = self.scope().check(request, QOS)
        if number_of(dict(request).get("ConnectionReliability"), "short") == PERSISTENT:
            self.claim()
        if accepted:
            self.save(qos=self.record.qos | accepted)
            self.refresh()
            owner = f"{type(self).__name__.lower()} {self.record.id}"
            log.info("qos_set", channel=self.channel.path, on=owner, **accepted)
            discard_excess(self.channel)
        log_ignored(self.channel.path, request)

    # ---- Filters ----

    @property
    def shares_queue(self) -> bool:
        return self.record.role == "consumer" and (self.channel.record.ptp or bool(self.record.subscription))

    def attached_filters(self) -> dict[str, str]:
        """Filter keys by id.

        A destroyed filter counts as detached, so that nobody loses an event by it. But on a shared queue its
        consumer would then take other consumers' events, so there it stays and matches nothing.
        """
        filters = self.record.filters
        return {n: key for n, key in filters.items() if self.shares_queue or key in self._all_filters}

    def _existing_filters(self) -> list[Filter]:
        return [self._all_filters[key] for key in self.record.filters.values() if key in self._all_filters]

    def own_test(self) -> Test | None:
        """None when it has no filter, and so passes everything."""
        if not self.attached_filters():
            return None
        return any_of([each.test for used in self._existing_filters() for each in used.constraints.values()])

    @property
    def is_settled(self) -> bool:
        """False while it passes nothing because a filter is still empty, or has been destroyed."""
        filters = self._existing_filters()
        is_blank = self.record.selects and not self.record.event_types
        return (
            len(filters) == len(self.record.filters) and all(f.constraints for f in filters) and not is_blank
        )

    def test(self) -> Test | None:
        """What a proxy passes: by its own and its admin's filters, or with none, by the subscribed types."""
        admin = self.admin
        own, admins = self.own_test(), admin.own_test()
        if own and admins:
            return any_of([own, admins]) if admin.record.either else lambda e: admins(e) and own(e)
        if own or admins:
            # By the standard, the side with no filter passes everything, and under OR_OP that is enough.
            return None if admin.record.either and not self.channel.limits.lonefilter else own or admins
        if isinstance(self.record, ProxyRecord) and self.record.form in ("event", "session"):
            return None  # these clients cannot subscribe, and did not choose their admin's types
        return (self if self.record.selects else admin)._type_test

    def mapping_filter(self, attribute: str) -> Filter | None:
        """`attribute` is priority_filter or lifetime_filter."""
        return self._all_filters.get(getattr(self.record, attribute))

    def attach_filter(self, key: str) -> int:
        if self._usable(key).is_mapping:
            raise Refused(Cause.BAD_ARGUMENT)
        filters, number = self.attached_filters(), self.record.last_filter + 1
        if len(filters) >= MAX_ATTACHED:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        self.save(filters=filters | {str(number): key}, last_filter=number, grows=True)
        self.refilter()
        return number

    def detach_filter(self, number: int | None) -> None:
        """None detaches all."""
        self.save(filters={} if number is None else without(self.record.filters, number))
        self.refilter()

    def set_mapping_filter(self, attribute: str, key: str | None) -> None:
        if key is not None:
            if self.shares_queue and self.channel.record.ptp:
                raise Refused(Cause.WRONG_MODEL)
            if (self._usable(key).record.default or {}).get("number") is None:
                raise Refused(Cause.BAD_ARGUMENT)
        changes: dict[str, Any] = {attribute: key or ""}
        self.save(**changes)
        self.refilter()

    def _usable(self, key: str) -> Filter:
        """One of this service's filters, which will outlive a restart if this does."""
        found = self._all_filters.get(key)
        if found is None or (self.channel.persistent and not found.channel.persistent):
            raise Refused(Cause.BAD_ARGUMENT)
        return found

    # ---- Event types ----

    def event_types(self) -> Types:
        named = types_of(self.record.event_types)
        if self.record.role == "supplier":
            return named
        return named.union(*(used.event_types for used in self._existing_filters()))

    def offer(self, added: Types, removed: Types) -> None:
        self.save(event_types=_changed(types_of(self.record.event_types), added, removed), grows=bool(added))
        self.channel.runtime.notices.append(("types_changed", self.channel))

    def subscribe(self, added: Types, removed: Types) -> None:
        """subscription_change, with TAO's rules.

        Each starts with every type, until it names one. A proxy follows its admin until its first change,
        which starts from the admin's types. The admin's later changes are then made to it as well.
        """
        admin, types = self.admin, types_of(self.record.event_types)
        if not self.record.selects and admin.record.selects:
            inherited = types_of(admin.record.event_types)
            types |= Types() if _has_everything(inherited) else inherited
        # Single types cannot be taken out of "every type".
        if not (added or (removed and (self.record.selects or types)) or _has_everything(removed)):
            return
        changes = {self: _changed(types, added, removed)}
        passed_on = added, removed
        if admin.record.is_default:  # all clients share it, and one must not undo another's choice
            passed_on = Types() if _has_everything(added) else added, Types()
        for member in admin.members.values() if self is admin else ():
            if member.record.selects:
                changes[member] = _changed(types_of(member.record.event_types), *passed_on)
        records = {each: replace(each.record, event_types=new, selects=True) for each, new in changes.items()}
        if records := {each: record for each, record in records.items() if record != each.record}:
            rows: Rows = {each.row_key: record.encode() for each, record in records.items()}
            self.channel.save_parts(rows, grows=bool(added))
            for each, record in records.items():
                each.record = record
            self.refilter()


class Admin(Endpoint):
    """A group of proxies, which inherit its QoS and filters."""

    record: AdminRecord

    def __init__(self, channel: Channel, filters: Mapping[str, Filter], record: AdminRecord) -> None:
        super().__init__(channel, filters)
        self.record = record
        self.admin = self
        self.row_key = channel.keys.admin(record.role, record.id)
        self.members: dict[str, Endpoint] = {}  # its proxies, by key
        self.last_used = channel.runtime.now()

    @property
    def qos(self) -> Properties:
        return self.channel.record.qos | self.record.qos

    def claim(self) -> None:
        self.save(claims=True)

    def refresh(self) -> None:
        for member in self.members.values():
            member.refresh()

    def refilter(self) -> None:
        super().refilter()
        for member in self.members.values():
            member.refilter()
