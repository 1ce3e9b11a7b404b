"""The registry: the service's settings and channels, loaded from the store and found by name."""

import json
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from eventservice import log
from eventservice.core import schema
from eventservice.core.channel.channel import Channel
from eventservice.core.channel.retention import Retention, Sweep
from eventservice.core.channel.routing import PayloadReader
from eventservice.core.channel.upkeep import expire
from eventservice.core.clients.clients import Clients, Directory
from eventservice.core.clients.proxy import Proxy
from eventservice.core.clients.sessions import Sessions
from eventservice.core.commit import Commit, Runtime
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.limits import Limits
from eventservice.core.quota import MAX_IN_MEMORY, Quota
from eventservice.core.records import (
    FACTORY_GROUPS,
    RESERVED_KEYS,
    ChannelRecord,
    GroupRecord,
    ServiceRecord,
    token_of,
)
from eventservice.core.schema import SERVICE_KEY, Rows, Store, rows_under, u32
from eventservice.core.timers import CLOCK_JUMP_SECONDS, NEVER, Timer, Timers
from eventservice.core.transaction.committer import Committer
from eventservice.core.transaction.stored import StoredWorks
from eventservice.core.transaction.transaction import Transactions
from eventservice.errors import Cause, NoSuchChannel, Refused, UsageError
from eventservice.network import Network, networks
from eventservice.settings import DEFAULTS, MAX_QUOTA, Values, check_exposure

MAX_NAME_BYTES = 64
MAX_FACTORY_NAME_BYTES = 255
PURGE_ROWS, PURGE_BYTES = 5000, 16 << 20  # of a removed channel, at one time


def check_name(kind: str, name: str, max_bytes: int = MAX_NAME_BYTES) -> None:
    if not name.isprintable() or not 1 <= len(name.encode()) <= max_bytes or {" ", "/"} & set(name):
        raise UsageError(
            f"a {kind} name is 1 to {max_bytes} bytes of UTF-8 with no blanks or '/', not {name!r}"
        )


class Broker:
    record: ServiceRecord

    def __init__(
        self,
        store: Store,
        memory_store: Callable[[], Store],
        reader: PayloadReader,
        timers: Timers,
        write: Callable[[Commit], None],
        is_locked: Callable[[], bool],
    ) -> None:
        """Call `loading.load` next. `write` is as in Runtime."""
        self._store = store
        self._memory_store = memory_store
        self._reader = reader
        self.settings: Values = {}
        self.allowed: tuple[Network, ...] = ()
        self.groups: dict[str, GroupRecord] = {}
        self.channels: dict[str, Channel] = {}  # by object key
        self.by_id: dict[int, Channel] = {}
        self.clients: dict[str, Clients] = {}  # by the channel's token
        self.directory = Directory(Transactions(timers))
        self.tombstones: list[int] = []  # removed channels whose bulk rows are still to be cleared
        self.disk, self.memory = Quota(), Quota()
        self.on_pressure: Callable[[], None] = lambda: None  # called while channels fill, and once after
        self.committer = Committer(self.by_id, timers, is_locked)
        self.runtime = Runtime(
            now=timers.now, wall=timers.wall, timers=timers, defer=self.committer.defer, write=write,
            make_room=self.directory.transactions.abort_disconnected,
            pressure=Timer(timers, self._review_pressure),
        )  # fmt: skip
        self.sessions = self.committer.sessions = Sessions(self.runtime, self.directory.transactions)
        self.stored = self.committer.stored = StoredWorks(
            self.by_id, self.sessions, self.runtime, self.committer, store.set_aside
        )
        self.retention = self.committer.retention = Retention(self.channels.values(), self.runtime)
        self._group_quotas: dict[tuple[str, bool], Quota] = {}  # by group, and whether it is on disk
        self.steady_leads = {"wall": 0.0}  # as they were loaded
        timers.on_clock_set = self._note_clock
        self.sessions.subscribed = lambda: {p.record.session for p in self.directory.proxies.values()} - {""}

    # ---- Finding things ----

    def channel(self, name: str) -> Channel:
        """By GROUP/CHANNEL, or by a factory channel's own key."""
        group, _, rest = name.partition("/")
        channel = self.channels.get(rest if rest and group in FACTORY_GROUPS else name)
        if channel is None or name not in (channel.key, channel.path):
            raise NoSuchChannel(name)
        return channel

    def clients_of(self, channel: Channel) -> Clients:
        return self.owner_of(channel.record.token)

    def owner_of(self, key: str) -> Clients:
        """From a channel's token, or the key of one of its admins, proxies or filters."""
        clients = self.clients.get(token_of(key))
        if clients is None:
            raise Refused(Cause.NO_SUCH_OBJECT)
        return clients

    def key_in_use(self, name: str) -> bool:
        return name in RESERVED_KEYS or name in self.channels

    def layers(self, group: str, channel: Channel | None = None) -> dict[str, Values]:
        """Settings by where they were made. A later layer overrides an earlier."""
        return {
            "default": DEFAULTS,
            "service": self.record.settings,
            "group": self.groups[group].settings if group in self.groups else {},
            "channel": channel.record.settings if channel else {},
        }

    # ---- Starting ----

    def _note_clock(self) -> None:
        log.warning("clock_set", note="delays keep their length")
        self._save_clock(self.runtime.timers.steady_leads())

    def _save_clock(self, leads: dict[str, float]) -> None:
        self.runtime.defer(Commit.of_records({schema.CLOCK_KEY: json.dumps(leads).encode()}))

    def start_serving(self) -> str:
        """End the proxies that ended with their connections. Returns the code set to serve with."""
        for clients in self.clients.values():
            if temporary := [proxy for proxy in clients.proxies.values() if proxy.record.temporary]:
                clients.reclaim(temporary, "the service restarted")
        leads = self.runtime.timers.steady_leads()
        if any(
            abs(lead - self.steady_leads.get(name, NEVER)) > CLOCK_JUMP_SECONDS
            for name, lead in leads.items()
        ):
            self._save_clock(leads)
        wanted, stored = self.settings["codeset"], self.record.stored_codeset
        if wanted != stored:  # stored payloads are in the old one, and do not say so themselves
            channels = self.channels.values()
            unapplied = self.stored.by_xid or self.stored.applying
            if unapplied or any(each.ledger.counts[QUEUED] or each.ledger.counts[DEAD] for each in channels):
                cure = f"empty every channel and restart to change to {wanted}"
                log.warning("codeset_kept", codeset=stored, cure=cure)
            else:
                while commit := self.retention.giving_way():  # it could not be read any more
                    self.runtime.write(commit)
                self.configure(service=replace(self.record, stored_codeset=wanted))
        return self.record.stored_codeset

    # ---- Settings and channels ----

    def configure(
        self,
        *,
        service: ServiceRecord | None = None,
        groups: Sequence[GroupRecord] = (),
        channels: Sequence[ChannelRecord] = (),
        parts: Callable[[ChannelRecord], Rows] = lambda _: {},  # further rows of each of those channels
    ) -> list[Channel]:
        """Store these records together, or none. Returns the new channels: those without an id."""
        service = service or self.record
        check_exposure(DEFAULTS | service.settings)
        for group in groups:
            check_name("group", group.name)
        changed = [record for record in channels if record.id]
        new = [
            replace(record, id=number, token=secrets.token_hex(6))
            for number, record in enumerate((r for r in channels if not r.id), self.record.last_channel + 1)
        ]
        self.check_new(new, service)
        service = replace(service, last_channel=self.record.last_channel + len(new))

        rows: Rows = {SERVICE_KEY: service.encode()}
        rows.update((schema.GROUPS + group.name.encode(), group.encode()) for group in groups)
        for record in (*changed, *new):
            rows |= {schema.CHANNELS + u32(record.id): record.encode(), **parts(record)}
        self.runtime.write(Commit.of_records(rows, grows=bool(new)))

        everywhere = bool(groups) or service.settings != self.record.settings
        self.record = service
        self.groups.update((group.name, group) for group in groups)
        for record in changed:
            self.by_id[record.id].record = record
            if record.stopped:
                self.clients[record.token].halt(Cause.CHANNEL_STOPPED)
        made = [self.add_channel(record) for record in new]
        touched = made + [self.by_id[record.id] for record in changed]
        self.apply_settings(self.channels.values() if everywhere else touched)
        for channel in made:
            log.info("channel_made", channel=channel.path)
            self.runtime.notices.append(("channel_changed", channel))
        return made

    def check_new(self, records: Sequence[ChannelRecord], service: ServiceRecord) -> None:
        settings = DEFAULTS | service.settings
        paths = set()
        for record in records:
            dynamic = record.group in FACTORY_GROUPS
            check_name("group", record.group)
            check_name("channel", record.name, MAX_FACTORY_NAME_BYTES if dynamic else MAX_NAME_BYTES)
            path = f"{record.group}/{record.name}"
            if path in paths or self.key_in_use(record.name if dynamic else path):
                raise UsageError(f"the name {record.name!r} is taken; choose another")
            paths.add(path)
        for static, setting in ((True, "schmax"), (False, "dchmax")):
            added = sum((record.group not in FACTORY_GROUPS) == static for record in records)
            if added and added + sum(c.static == static for c in self.channels.values()) > settings[setting]:
                raise Refused(Cause.TOO_MANY_CHANNELS, f"-{setting} allows {settings[setting]} channels")

    def add_channel(self, record: ChannelRecord) -> Channel:
        store = self._store if record.persistent else self._memory_store()
        channel = Channel(record, store, self.runtime, self._reader)
        channel.expiry_timer = Timer(self.runtime.timers, partial(expire, channel))
        channel.history_timer = Timer(self.runtime.timers, Sweep(channel))
        self.channels[channel.key] = self.by_id[record.id] = channel
        self.clients[record.token] = Clients(channel, self.directory)
        return channel

    def apply_settings(self, channels: Iterable[Channel]) -> None:
        settings = self.settings = DEFAULTS | self.record.settings
        self.allowed = networks(settings["allow"])
        self.disk.set_limits(settings["quota"], settings["keepsize"])
        self.memory.set_limits(min(settings["quota"], MAX_IN_MEMORY), 0)
        self.stored.configure(settings["2pctime"])
        self.sessions.configure(settings["keytime"], settings["2pctime"])
        for channel in channels:
            group = self.groups.get(channel.record.group)
            layers = self.layers(channel.record.group, channel)
            values = {name: value for layer in layers.values() for name, value in layer.items()}
            durable = channel.static and channel.persistent
            channel.room.set_quotas(self._quotas_of(channel, layers), channel.history.size)
            channel.configure(Limits(values, durable=durable, max_clients=group.max_clients if group else 0))
            self.clients_of(channel).refresh()
        if self.disk.history:
            self.retention.timer.start_in(0)

    def _quotas_of(self, channel: Channel, layers: dict[str, Values]) -> list[Quota]:
        """The service's, and then those of its group and of itself, if they set -quota or -keepsize."""
        quotas = [self.disk if channel.persistent else self.memory]
        shared = self._group_quotas.setdefault((channel.record.group, channel.persistent), Quota())
        for quota, values in ((shared, layers["group"]), (Quota(), layers["channel"])):
            if "quota" in values or "keepsize" in values:
                quotas.append(
                    quota.set_limits(values.get("quota", MAX_QUOTA), values.get("keepsize", MAX_QUOTA))
                )
        return quotas

    def remove_channels(self, channels: Sequence[Channel]) -> None:
        """Remove channels with all that they hold. Their bulk rows are cleared later, by `purge`."""
        for stored in self.stored.by_xid.values():
            if stored.is_prepared and set(self.stored.channels_of(stored)).intersection(channels):
                raise Refused(Cause.PREPARED_WORK)
        rows: Rows = {}
        for channel in channels:
            rows.update((key, None) for key, _ in rows_under(self._store, channel.keys.record))
            if channel.persistent:
                rows[schema.TOMBSTONES + u32(channel.id)] = b""
        staying = {channel.record.group for channel in set(self.channels.values()) - set(channels)}
        emptied = {channel.record.group for channel in channels if channel.static} - staying
        rows.update((schema.GROUPS + name.encode(), None) for name in emptied)
        try:
            for channel in channels:
                channel.removing = True  # a volatile one would go on taking events during the write
            self.runtime.write(Commit.of_records(rows))
        finally:
            for channel in channels:
                channel.removing = False

        for name in emptied:
            self.groups.pop(name, None)
        for channel in channels:
            channel.close()
            self.committer.forget(channel)
            del self.channels[channel.key], self.by_id[channel.id]
            self.clients.pop(channel.record.token).close()
            if channel.persistent:
                self.tombstones.append(channel.id)
            log.info("channel_removed", channel=channel.path, **channel.ledger.summary())
            self.runtime.notices.append(("channel_changed", channel))
        self.runtime.pressure.start_in(0)  # which also wakes the thread that purges

    def garbage(self) -> Rows:
        """Deletions of some of a removed channel's rows, or else of its tombstone. Needs no lock."""
        number, rows, size = u32(self.tombstones[0]), Rows(), 0
        for key, row in rows_under(self._store, schema.BULK + number, page=50):
            rows[key] = None
            size += len(row)
            if len(rows) >= PURGE_ROWS or size >= PURGE_BYTES:
                return rows
        return rows | {schema.TOMBSTONES + number: None}

    def purge(self, garbage: Rows) -> None:
        self.runtime.write(Commit.of_records(garbage))
        if schema.TOMBSTONES + u32(self.tombstones[0]) in garbage:
            del self.tombstones[0]

    # ---- What spans channels ----

    def link_for(self, proxy: Proxy, key: str) -> str:
        """`key` if it is one of this service's proxies that this one can be linked to; empty if another's."""
        try:
            far = self.owner_of(key).wake(key)
        except Refused as refusal:
            if refusal.cause is not Cause.NO_SUCH_OBJECT:
                raise
            return ""  # it may well name one of our channels: the other service may run on a backup
        if far.is_callback or far.record.role == proxy.record.role:
            raise Refused(Cause.BAD_ARGUMENT)

        def flow(linked: Proxy, other: Channel) -> tuple[Channel, Channel]:
            return (linked.channel, other) if linked.record.role == "consumer" else (other, linked.channel)

        feeds: dict[Channel, list[Channel]] = {}
        for linked in self.directory.proxies.values():
            if linked is not proxy and (other := self.clients.get(token_of(linked.record.link))):
                source, target = flow(linked, other.channel)
                feeds.setdefault(source, []).append(target)
        source, target = flow(proxy, far.channel)
        reached = [target]
        for channel in reached:
            if channel is source:
                raise Refused(Cause.LINK_LOOP)
            reached += feeds.pop(channel, [])
        return key

    def in_the_way(self, channel: Channel, events: Sequence[PendingEvent]) -> Clients | None:
        """If these routed events lack only room, the clients of the channel that takes most of it."""
        room, record = channel.room, channel.record
        size = room.reserve(events)
        is_long = room.max_queued < channel.limits.edmax and room.lacks_places(None)
        quota = room.short_quota(size, None, leave_headroom=True)
        room.release(events)
        if not (is_long or quota) or channel.removed or record.stopped or record.blocked:
            return None
        if channel.is_too_large(events) or not room.could_hold(events):
            return None
        covered = (each for each in self.channels.values() if quota in each.room.quotas)
        return self.clients_of(channel if is_long else max(covered, key=lambda each: each.ledger.size))

    def _review_pressure(self) -> None:
        for channel in self.channels.values():
            channel.room.filling = channel.room.is_nearly_full()
        self.on_pressure()
