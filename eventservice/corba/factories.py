"""The channel factories of omniEvents and of CosNotification."""

import secrets
from contextlib import suppress
from typing import Any

from omniORB import CORBA

from eventservice import wire
from eventservice.corba.channels import ChannelServant
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.properties import request_of, unsupported
from eventservice.corba.servant import Servant
from eventservice.core.notification import qos
from eventservice.core.notification.vendors import log_ignored
from eventservice.core.records import DEFAULT_CHANNEL, NOTIFICATION, OMNIEVENTS, ChannelRecord, Properties
from eventservice.errors import Cause, Refused, UsageError
from eventservice.service.api import Service
from eventservice.stubs import omniEventsCompatible, omniEventsCompatible__POA

import CosLifeCycle
import CosNotifyChannelAdmin
import CosNotifyChannelAdmin__POA

KEY = [("EventChannel", "object interface")]
TEXTS = ("InsName", "FilterId")
NUMBERS = ("MaxQueueLength", "MaxNumProxies", "PullRetryPeriod_ms", "PullRetryPeriod", "CyclePeriod_ns")
KINDS = dict.fromkeys(TEXTS, CORBA.tk_string._v) | dict.fromkeys(NUMBERS, CORBA.tk_ulong._v)


class OmniEventsFactoryServant(Servant, omniEventsCompatible__POA.ChannelFactory):
    def is_alive(self) -> bool:
        return True

    def supports(self, key: list[Any]) -> bool:
        return [(part.id, part.kind) for part in key] == KEY

    def create_object(self, key: list[Any], criteria: list[Any]) -> Reference:
        if not self.supports(key):
            raise CosLifeCycle.NoFactory(key)
        known = [each for each in criteria if each.name in KINDS]
        if mistyped := [each for each in known if wire.kind_of(each.value) != KINDS[each.name]]:
            raise CosLifeCycle.InvalidCriteria(mistyped)
        values: dict[str, Any] = {each.name: wire.value_of(each.value) for each in known}
        try:
            return self._make(
                values.get("InsName", ""), qos=_qos(values), only_type=values.get("FilterId", "")
            )
        except UsageError:
            raise CosLifeCycle.InvalidCriteria([each for each in known if each.name == "InsName"]) from None

    def create_channel(self, name: str) -> Reference:
        try:
            return self._make(name)
        except UsageError:
            if "/" not in name and self.service.channels.is_taken(name):
                raise omniEventsCompatible.NameAlreadyUsed from None
            raise Refused(Cause.BAD_ARGUMENT) from None

    def join_channel(self, name: str) -> Reference:
        if not self.service.channels.exists(name):
            raise omniEventsCompatible.EventChannelNotFound
        return self.objects.channel_reference(name)

    def _make(self, name: str, **fields: Any) -> Reference:
        record = ChannelRecord(OMNIEVENTS, name or secrets.token_hex(12), **fields)
        return self.objects.channel_reference(self.service.channels.make(record).key)


def _qos(values: dict[str, Any]) -> Properties:
    """Zero leaves a criterion unset."""
    values = {
        "MaxQueueLength": values.get("MaxQueueLength"),
        "MaxNumProxies": values.get("MaxNumProxies"),
        "PullRetryPeriod_ms": values.get("PullRetryPeriod_ms") or values.get("PullRetryPeriod", 0) * 1000,
    }
    discards = {"RejectNewEvents": False} if values["MaxQueueLength"] else {}
    return {name: value for name, value in values.items() if value} | discards


def _make_default_channel(service: Service) -> None:
    if not service.channels.exists(DEFAULT_CHANNEL):
        with suppress(UsageError):  # another call has just made it
            service.channels.make(ChannelRecord(NOTIFICATION, DEFAULT_CHANNEL))


class DefaultChannelServant(ChannelServant):
    """The channel that other services make as they start. Here the first call on it does."""

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects, DEFAULT_CHANNEL)

    def name(self) -> str:
        _make_default_channel(self.service)
        return DEFAULT_CHANNEL

    def _non_existent(self) -> bool:
        return False


class NotificationFactoryServant(Servant, CosNotifyChannelAdmin__POA.EventChannelFactory):
    def create_channel(self, initial_qos: list[Any], initial_admin: list[Any]) -> tuple[Reference, int]:
        # Services differ on which list a property belongs in, so either will do.
        asked_qos = request_of(initial_qos)
        request = [*asked_qos, *request_of(initial_admin)]
        try:
            name = f"notify-{secrets.token_hex(6)}"
            record = qos.new_channel(NOTIFICATION, name, request)
        except qos.Unsupported as error:
            names = dict(asked_qos)
            of_qos = [problem for problem in error.problems if problem.name in names]
            raise unsupported(of_qos or error.problems, qos.QOS if of_qos else qos.ADMIN) from None
        channel = self.service.channels.make(record)
        log_ignored(channel.path, request)
        return self.objects.channel_reference(channel.key), channel.record.id

    def _channels(self) -> dict[int, str]:
        """Their keys, by id."""
        own = (channel for channel in self.service.channels.all() if channel.record.group == NOTIFICATION)
        return {0 if channel.key == DEFAULT_CHANNEL else channel.record.id: channel.key for channel in own}

    def get_all_channels(self) -> list[int]:
        return sorted(self._channels())

    def get_event_channel(self, number: int) -> Reference:
        if number == 0:
            _make_default_channel(self.service)
        channel = self._channels().get(number)
        if channel is None:
            raise CosNotifyChannelAdmin.ChannelNotFound()
        return self.objects.channel_reference(channel)
