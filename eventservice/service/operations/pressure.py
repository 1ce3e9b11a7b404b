"""Telling the operator that a channel is filling, who holds its backlog, and what cures it."""

from collections.abc import Callable
from typing import NamedTuple

from eventservice import log
from eventservice.core.broker import Broker
from eventservice.core.channel.channel import Channel
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.quota import NEARLY_FULL, Quota
from eventservice.core.settings import MAX_QUEUED, MAX_QUOTA
from eventservice.service.operations.subscribing import live_consumers


class Pressure(NamedTuple):
    full: bool
    problem: str
    holder: str
    cures: list[tuple[str, list[str]]]  # what each command does, and its words


def pressures(broker: Broker) -> dict[Channel, Pressure]:
    """Channels at 80% of their length or more. A filling quota is reported for its largest channel."""
    holding = [channel for channel in broker.channels.values() if channel.ledger.size]
    by_size = sorted(holding, key=lambda channel: channel.ledger.size)
    largest = {quota: channel for channel in by_size for quota in channel.room.quotas}
    filling = {
        channel: quota for quota, channel in largest.items() if quota.used >= quota.limit * NEARLY_FULL
    }
    return {c: pressure for c in holding if (pressure := _pressure_on(broker, c, filling.get(c)))}


def _pressure_on(broker: Broker, channel: Channel, quota: Quota | None) -> Pressure | None:
    queued, edmax = channel.ledger.counts[QUEUED], channel.room.max_queued
    where = ["-g", channel.record.group, "-c", channel.record.name]
    if queued >= edmax * NEARLY_FULL:
        ours = edmax == channel.limits.edmax  # otherwise a client chose it, and only a client can raise it
        full = channel.room.counted + channel.room.reserved >= edmax
        problem = f"{queued} of {'-edmax' if ours else 'MaxQueueLength'} {edmax} events are queued"
        more = min(max(edmax, queued) * 2, MAX_QUEUED) if ours else 0
        more_room = ["essetcnfchnl", "-s", *where, "-edmax", str(more)] if more > edmax else []
    elif quota:
        used, limit = quota.used, quota.limit
        typical = channel.ledger.size / max(queued + channel.ledger.counts[DEAD], 1)
        full = limit - quota.headroom - used < typical or used >= limit * 0.99
        problem = f"{used} of {limit} bytes are used, {channel.ledger.size} by this channel"
        more_room = _more_quota(broker, channel, quota)
    else:
        return None
    holder, cures = _holder(broker, channel, where)
    return Pressure(
        full, problem, holder, cures + [("Make room, losing nothing", more_room)] * bool(more_room)
    )


def _more_quota(broker: Broker, channel: Channel, quota: Quota) -> list[str]:
    """The command that raises it. Volatile events have a bound of their own, which no setting raises."""
    record, more = channel.record, min(max(quota.limit, quota.used) * 2, MAX_QUOTA)
    if quota is channel.room.quotas[0]:
        return ["essetcnf", "-s", "-quota", str(more)] if more > quota.limit == broker.disk.limit else []
    is_own = quota is channel.room.quotas[-1] and "quota" in record.settings
    return ["essetcnfchnl", "-s", "-g", record.group, *["-c", record.name] * is_own, "-quota", str(more)]


def _holder(broker: Broker, channel: Channel, where: list[str]) -> tuple[str, list[tuple[str, list[str]]]]:
    clients, queued = broker.clients_of(channel), channel.ledger.counts[QUEUED]
    slowest = max(clients.subscriptions.by_id.values(), key=lambda each: each.backlog, default=None)
    if channel.dead_letters.length > queued and queued < channel.room.max_queued * NEARLY_FULL:
        cure = "See them, then redo or remove them", ["esevent", "list", channel.path, "--dead"]
        return f"{channel.dead_letters.length} dead letters hold the room", [cure]
    if slowest and slowest.backlog and not channel.record.ptp:
        owner = next(
            (p.label for p in clients.proxies.values() if p.own_subscription is slowest), slowest.label
        )
        cure = (
            "If it will not come back, drop it and its backlog",
            ["esmonitorchnl", *where, "--reclaim", str(slowest.id)],
        )
        return f"{owner} holds {slowest.backlog}", [cure]
    if queued:
        named = ", ".join(proxy.label for proxy in live_consumers(clients)[:3])
        cures = [("Start a consumer, such as", ["espull", channel.path])] if channel.record.ptp else []
        return f"its consumers are not keeping up: {named}" if named else "no consumer is connected", cures
    half = str(-(-channel.limits.keytime // 2))
    return "remembered keys hold the room", [
        ("Forget keys sooner", ["essetcnfchnl", "-s", *where, "-keytime", half])
    ]


class PressureLog:
    """Logs when a channel reaches 80%, and again when it is full."""

    def __init__(self, broker: Broker, command_line: Callable[..., str]) -> None:
        self._broker = broker
        self._command_line = command_line
        self._logged: dict[Channel, bool] = {}  # True if it was full

    def review(self) -> None:
        found = pressures(self._broker)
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
