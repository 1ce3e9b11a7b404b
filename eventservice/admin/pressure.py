"""Telling the operator that a channel is filling, who holds its backlog, and what cures it."""

from collections.abc import Callable
from typing import NamedTuple

from eventservice import log
from eventservice.core.broker import Broker
from eventservice.core.channel import Channel
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.quota import NEARLY_FULL
from eventservice.core.settings import MAX_QUEUED, MAX_QUOTA


class Pressure(NamedTuple):
    full: bool
    problem: str
    holder: str
    cures: list[tuple[str, list[str]]]  # what each command does, and its words


def pressures(broker: Broker) -> dict[Channel, Pressure]:
    """Channels at 80% of their length or more. A filling quota is reported for its largest channel."""
    holding = [channel for channel in broker.channels.values() if channel.ledger.size]
    by_size = sorted(holding, key=lambda channel: channel.ledger.size)
    largest = {channel.persistent: channel for channel in by_size}.values()
    return {c: pressure for c in holding if (pressure := _pressure_on(broker, c, largest=c in largest))}


def _pressure_on(broker: Broker, channel: Channel, *, largest: bool) -> Pressure | None:
    queued, edmax = channel.ledger.counts[QUEUED], channel.max_queued
    used, quota = channel.quota.used, channel.quota.limit
    where = ["-g", channel.record.group, "-c", channel.record.name]
    if queued >= edmax * NEARLY_FULL:
        ours = edmax == channel.limits.edmax  # otherwise a client chose it, and only a client can raise it
        full = channel.counted + channel.reserved >= edmax
        problem = f"{queued} of {'-edmax' if ours else 'MaxQueueLength'} {edmax} events are queued"
        more = min(max(edmax, queued) * 2, MAX_QUEUED) if ours else 0
        more_room = ["essetcnfchnl", "-s", *where, "-edmax", str(more)] if more > edmax else []
    elif used >= quota * NEARLY_FULL and largest:
        typical = channel.ledger.size / max(queued + channel.ledger.counts[DEAD], 1)
        full = quota - channel.quota.headroom - used < typical or used >= quota * 0.99
        problem = f"{used} of {quota} bytes are used, {channel.ledger.size} by this channel"
        more = min(max(quota, used) * 2, MAX_QUOTA)
        # Volatile events have a bound of their own, which no setting raises.
        more_room = ["essetcnf", "-s", "-quota", str(more)] if more > quota == broker.disk.limit else []
    else:
        return None

    clients = broker.clients_of(channel)
    slowest = max(clients.proxies.values(), key=lambda proxy: proxy.own_backlog, default=None)
    if channel.dead_letters.length > queued and queued < edmax * NEARLY_FULL:
        holder = f"{channel.dead_letters.length} dead letters hold the room"
        cures = [("See them, then redo or remove them", ["esevent", "list", channel.path, "--dead"])]
    elif slowest and slowest.own_backlog:
        holder = f"{slowest.label} holds {slowest.own_backlog}"
        reclaim = ["esmonitorchnl", *where, "--reclaim", str(slowest.record.id)]
        cures = [("If it will not come back, drop it and its backlog", reclaim)]
    elif queued:
        consumers = clients.connected("consumer")
        named = ", ".join(proxy.label for proxy in consumers[:3])
        holder = f"its consumers are not keeping up: {named}" if consumers else "no consumer is connected"
        cures = [("Start a consumer, such as", ["espull", channel.path])] if channel.record.ptp else []
    else:
        holder = "remembered keys hold the room"
        half = str(-(-channel.limits.keytime // 2))
        cures = [("Forget keys sooner", ["essetcnfchnl", "-s", *where, "-keytime", half])]
    if more_room:
        cures.append(("Make room, losing nothing", more_room))
    return Pressure(full, problem, holder, cures)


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
