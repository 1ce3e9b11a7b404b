"""Settings and channels."""

from collections.abc import Sequence
from dataclasses import replace

from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.records import FACTORY_GROUPS, ChannelRecord, GroupRecord
from eventservice.errors import CommandError
from eventservice.service.operations.base import Json, Part, check_static_group, exclusive, new_channel
from eventservice.settings import SETTINGS, updated

FLAGS = {"ptp": "-ptp", "persistent": "-persist", "tran": "-tran", "autodiscon": "-autodiscon", "ots": "-ots"}


class Configuring(Part):
    def settings(self, *, group: str = "", channel: str = "") -> dict[str, Json]:
        """Each effective value, with where it comes from."""
        found = self._channel(f"{group}/{channel}") if channel else None
        if group and not found:
            self._check_group(group)
        layers = self._broker.layers(group, found)
        entries = {
            name: {"value": value, "source": source}
            for source, layer in layers.items()
            for name, value in layer.items()
            if not group or SETTINGS[name].per_channel
        }
        if found:
            entries["chkcon"]["value"] = "yes" if found.limits.chkcon else "no"
        return entries

    def _check_group(self, group: str) -> None:
        if group not in FACTORY_GROUPS:  # those take settings for channels that are yet to be made
            self._channels(group, [])

    @exclusive
    def change_settings(self, *, texts: dict[str, str], group: str = "", channel: str = "") -> None:
        """All or nothing. `texts` holds values as they were typed."""
        broker = self._broker
        if not group:
            values = updated(broker.record.settings, texts, per_channel=False)
            broker.configure(service=replace(broker.record, settings=values))
        elif channel:
            record = self._channel(f"{group}/{channel}").record
            values = updated(record.settings, texts, per_channel=True)
            broker.configure(channels=[replace(record, settings=values)])
        else:
            self._check_group(group)
            old = broker.groups.get(group, GroupRecord(group))
            values = updated(old.settings, texts, per_channel=True)
            broker.configure(groups=[replace(old, settings=values)])

    @exclusive
    def reset_settings(self) -> None:
        broker = self._broker
        broker.configure(service=replace(broker.record, settings={}))

    @exclusive
    def make_channels(
        self,
        *,
        group: str,
        names: Sequence[str],
        ptp: bool = False,
        persistent: bool = True,
        tran: bool = False,
        autodiscon: bool = False,
        ots: bool = False,
        max_clients: int | None = None,
        texts: dict[str, str] | None = None,
    ) -> list[str]:
        """Returns the names that are new. One that exists with other flags fails them all."""
        check_static_group(group)
        wanted = [
            new_channel(group, name, ptp, persistent, tran, autodiscon, ots) for name in dict.fromkeys(names)
        ]
        broker = self._broker
        records = [
            replace(record, settings=updated(record.settings, texts or {}, per_channel=True))
            for record in map(self._existing_or, wanted)
        ]
        groups = []
        if max_clients is not None:
            groups = [replace(broker.groups.get(group, GroupRecord(group)), max_clients=max_clients)]
        broker.configure(groups=groups, channels=records)
        return [record.name for record in records if not record.id]

    def _existing_or(self, wanted: ChannelRecord) -> ChannelRecord:
        channel = self._broker.channels.get(f"{wanted.group}/{wanted.name}")
        differing = [FLAGS[f] for f in FLAGS if channel and getattr(channel.record, f) != getattr(wanted, f)]
        if channel and differing:
            raise CommandError(
                f"{channel.path} exists and differs in {', '.join(differing)}; remove it with esrmchnl first"
            )
        return channel.record if channel else wanted

    @exclusive
    def remove_channels(self, *, group: str, names: Sequence[str] = (), force: bool = False) -> list[str]:
        broker = self._broker
        channels = self._channels(group, names)
        for channel in channels:
            stored = channel.ledger.counts[QUEUED] + channel.ledger.counts[DEAD]
            if stored and not force:
                raise CommandError(f"{channel.path} holds {stored} events; consume them, or add --force")
        broker.remove_channels(channels)
        return [channel.path for channel in channels]

    @exclusive
    def switch_channels(
        self,
        *,
        group: str,
        names: Sequence[str] = (),
        stopped: bool | None = None,
        blocked: bool | None = None,
    ) -> list[str]:
        broker = self._broker
        channels = self._channels(group, names)
        records = [
            replace(
                channel.record,
                stopped=channel.record.stopped if stopped is None else stopped,
                blocked=channel.record.blocked if blocked is None else blocked,
            )
            for channel in channels
        ]
        broker.configure(channels=records)
        return [channel.path for channel in channels]
