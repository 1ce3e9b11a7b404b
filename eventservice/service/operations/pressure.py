"""Telling the operator that a channel is filling, who holds its backlog, and what cures it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from eventservice import log
from eventservice.core.broker import Broker
from eventservice.core.channel.channel import Channel
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.quota import NEARLY_FULL, Quota
from eventservice.service.operations.subscribing import live_consumers
from eventservice.settings import MAX_QUEUED, MAX_QUOTA


class Limit(NamedTuple):
    """A setting and its value, for the service, a group, or a channel."""

    setting: str
    value: int
    group: str = ""
    channel: str = ""

    @property
    def words(self) -> list[str]:
        scope = ["-g", self.group] * bool(self.group) + ["-c", self.channel] * bool(self.channel)
        return ["essetcnfchnl" if scope else "essetcnf", "-s", *scope, f"-{self.setting}", str(self.value)]


Cure = tuple[str, list[str]]  # what a command does, and its words


class Pressure(NamedTuple):
    full: bool
    problem: str
    holder: str
    cures: list[Cure]
    subscription: int | None  # the id of the one that holds the backlog
    higher_limit: Limit | None


class Pressures:
    """Channels at 80% of their length or more. A filling quota is reported for its largest channel."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def on(self, channel: Channel) -> Pressure | None:
        if not channel.ledger.size:
            return None
        filling = None
        for quota in channel.room.quotas:
            if quota.used >= quota.limit * NEARLY_FULL and self._largest.get(quota) is channel:
                filling = quota
        return _pressure_on(self._broker, channel, filling)

    @cached_property
    def _largest(self) -> dict[Quota, Channel]:
        by_size = sorted(self._broker.channels.values(), key=lambda channel: channel.ledger.size)
        return {quota: channel for channel in by_size for quota in channel.room.quotas}


def _pressure_on(broker: Broker, channel: Channel, quota: Quota | None) -> Pressure | None:
    queued, edmax = channel.ledger.counts[QUEUED], channel.room.max_queued
    if queued >= edmax * NEARLY_FULL:
        ours = edmax == channel.limits.edmax  # otherwise a client chose it, and only a client can raise it
        full = channel.room.counted + channel.room.reserved >= edmax
        problem = f"{queued} of {'-edmax' if ours else 'MaxQueueLength'} {edmax} events are queued"
        more = min(max(edmax, queued) * 2, MAX_QUEUED) if ours else 0
        higher = Limit("edmax", more, channel.record.group, channel.record.name) if more > edmax else None
    elif quota:
        used, limit = quota.used, quota.limit
        typical = channel.ledger.size / max(queued + channel.ledger.counts[DEAD], 1)
        full = limit - quota.headroom - used < typical or used >= limit * 0.99
        problem = f"{used} of {limit} bytes are used, {channel.ledger.size} by this channel"
        higher = _more_quota(broker, channel, quota)
    else:
        return None
    holder, cures, subscription = _holder(broker, channel)
    cures += [("Make room, losing nothing", higher.words)] if higher else []
    return Pressure(full, problem, holder, cures, subscription, higher)


def _more_quota(broker: Broker, channel: Channel, quota: Quota) -> Limit | None:
    """Volatile events have a bound of their own, which no setting raises."""
    record, more = channel.record, min(max(quota.limit, quota.used) * 2, MAX_QUOTA)
    if quota is channel.room.quotas[0]:
        return Limit("quota", more) if more > quota.limit == broker.disk.limit else None
    is_own = quota is channel.room.quotas[-1] and "quota" in record.settings
    return Limit("quota", more, record.group, record.name * is_own)


def _holder(broker: Broker, channel: Channel) -> tuple[str, list[Cure], int | None]:
    clients, queued = broker.clients_of(channel), channel.ledger.counts[QUEUED]
    slowest = max(clients.subscriptions.by_id.values(), key=lambda each: each.backlog, default=None)
    if channel.dead_letters.length > queued and queued < channel.room.max_queued * NEARLY_FULL:
        cure = "See them, then redo or remove them", ["esevent", "list", channel.path, "--dead"]
        return f"{channel.dead_letters.length} dead letters hold the room", [cure], None
    group, name = channel.record.group, channel.record.name
    if slowest and slowest.backlog and not channel.record.ptp:
        owner = next(
            (p.label for p in clients.proxies.values() if p.own_subscription is slowest), slowest.label
        )
        cure = (
            "If it will not come back, drop it and its backlog",
            ["esmonitorchnl", "-g", group, "-c", name, "--reclaim", str(slowest.id)],
        )
        return f"{owner} holds {slowest.backlog}", [cure], slowest.id
    if queued:
        named = ", ".join(proxy.label for proxy in live_consumers(clients)[:3])
        cures = [("Start a consumer, such as", ["espull", channel.path])] if channel.record.ptp else []
        holder = f"its consumers are not keeping up: {named}" if named else "no consumer is connected"
        return holder, cures, None
    sooner = Limit("keytime", -(-channel.limits.keytime // 2), group, name)
    return "remembered keys hold the room", [("Forget keys sooner", sooner.words)], None


class PressureLog:
    """Logs when a channel reaches 80%, and again when it is full."""

    def __init__(self, broker: Broker, command_line: Callable[..., str]) -> None:
        self._broker = broker
        self._command_line = command_line
        self._logged: dict[Channel, bool] = {}  # True if it was full

    def review(self) -> None:
        pressures = Pressures(self._broker)
        found = {c: pressure for c in self._broker.channels.values() if (pressure := pressures.on(c))}
        for channel, pressure in found.items():
            if channel not in self._logged or pressure.full > self._logged[channel]:
                cure = "; ".join(
                    f"{purpose}: {self._command_line(*words)}" for purpose, words in pressure.cures
                )
                log.warning(
                    "channel_full" if pressure.full else "channel_filling",
                    channel=channel.path, problem=pressure.problem, holder=pressure.holder, cure=cure,
                )  # fmt: skip
        self._logged = {channel: pressure.full for channel, pressure in found.items()}
