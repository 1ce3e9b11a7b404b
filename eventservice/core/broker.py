"""The registry: the service's settings and channels, loaded from the store and found by name."""

import json
import secrets
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from eventservice import log
from eventservice.core import schema
from eventservice.core.channel import Channel
from eventservice.core.clients import Clients, Directory
from eventservice.core.commit import Commit, Runtime
from eventservice.core.committer import Committer
from eventservice.core.history import HistoryLimit
from eventservice.core.large import LargeCommits
from eventservice.core.ledger import DEAD, QUEUED
from eventservice.core.prepared import PreparedTransactions
from eventservice.core.proxy import Proxy
from eventservice.core.quota import MAX_IN_MEMORY, NEARLY_FULL, disk_quota, memory_quota
from eventservice.core.records import (
    FACTORY_GROUPS,
    RESERVED_KEYS,
    AdminRecord,
    ChannelRecord,
    Decision,
    EpochRecord,
    FilterRecord,
    GroupRecord,
    ProxyRecord,
    ServiceRecord,
    SessionRecord,
    Succession,
    token_of,
)
from eventservice.core.routing import PayloadReader
from eventservice.core.schema import SERVICE_KEY, Rows, Store, rows_under, u32
from eventservice.core.sessions import Sessions
from eventservice.core.settings import DEFAULTS, Limits, Network, Values, check_exposure, networks
from eventservice.core.timers import CLOCK_JUMP_SECONDS, NEVER, Timer, Timers
from eventservice.errors import DAMAGE_CURE, Cause, CommandError, NoSuchChannel, Refused, UsageError

MAX_NAME_BYTES = 64
MAX_FACTORY_NAME_BYTES = 255
PURGE_ROWS, PURGE_BYTES = 5000, 16 << 20  # of a removed channel, at one time

_CHANNEL_KEY_SIZE = len(schema.CHANNELS) + 4


def holds_a_system(store: Store) -> bool:
    """False if the store is empty. Raises if it holds anything else."""
    if store.get_many([SERVICE_KEY]) != [None]:
        return True
    if store.scan(b"\0", b"\xff", 1):
        raise CommandError(f"the store is damaged or is not an event store; {DAMAGE_CURE}")
    return False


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
        """Call `load` next. `write` is as in Runtime."""
        self._store = store
        self._memory_store = memory_store
        self._reader = reader
        self.settings: Values = {}
        self.allowed: tuple[Network, ...] = ()
        self.groups: dict[str, GroupRecord] = {}
        self.channels: dict[str, Channel] = {}  # by object key
        self._by_id: dict[int, Channel] = {}
        self.clients: dict[str, Clients] = {}  # by the channel's token
        self.directory = Directory()
        self.tombstones: list[int] = []  # removed channels whose bulk rows are still to be cleared
        self.disk, self.memory = disk_quota(), memory_quota()
        self.on_pressure: Callable[[], None] = lambda: None  # called while channels fill, and once after
        self.committer = Committer(self._by_id, timers, is_locked)
        self.runtime = Runtime(
            now=timers.now, wall=timers.wall, timers=timers, defer=self.committer.defer, write=write,
            make_room=self.directory.transactions.abort_disconnected,
            pressure=Timer(timers, self._review_pressure),
        )  # fmt: skip
        self.sessions = self.committer.sessions = Sessions(self.runtime, self.directory.transactions)
        self.prepared = self.committer.prepared = PreparedTransactions(
            self._by_id, self.sessions, self.runtime, store.set_aside
        )
        self.committer.large = LargeCommits(
            self._by_id,
            self.sessions,
            timers,
            self.committer.enqueue,
            self.committer.fail,
            self.prepared.set_aside,
        )
        self.history_limit = self.committer.history_limit = HistoryLimit(
            lambda: (channel.history for channel in self.channels.values()), self.disk, self.runtime
        )
        self._steady_leads = {"wall": 0.0}  # as they were loaded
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

    # ---- Loading. No event is read. ----

    def load(self) -> None:
        if not holds_a_system(self._store):
            self.runtime.write(Commit.of_records({SERVICE_KEY: ServiceRecord(secrets.token_hex(8)).encode()}))
        try:
            self._load_records()
        except (ValueError, TypeError, LookupError, struct.error) as error:
            raise CommandError(f"the store has a damaged record ({error}); {DAMAGE_CURE}") from error
        self.runtime.notices.clear()

    def _load_records(self) -> None:
        parts: list[tuple[bytes, int, bytes, bytes]] = []
        prepared, large = [], {}
        for key, row in rows_under(self._store, schema.RECORDS):
            if not schema.is_sound(row) and key != schema.PROBE_KEY:
                raise ValueError(f"{key!r} fails its checksum")
            if key.startswith(schema.CHANNELS) and (part := key[_CHANNEL_KEY_SIZE:]):
                parts.append(
                    (part[:1], int.from_bytes(key[len(schema.CHANNELS) : _CHANNEL_KEY_SIZE]), part, row)
                )
            elif key.startswith(schema.CHANNELS):
                self._add_channel(ChannelRecord.decode(row))
            elif key.startswith(schema.GROUPS):
                group = GroupRecord.decode(row)
                self.groups[group.name] = group
            elif key.startswith(schema.SESSIONS):
                self.sessions.load(SessionRecord.decode(row))
            elif key.startswith(schema.DECISIONS):
                self.sessions.decisions.load(Decision.decode(row))
            elif key.startswith(schema.TOMBSTONES):
                self.tombstones.append(int.from_bytes(key[-4:]))
            elif key == schema.EPOCHS_KEY:
                self.sessions.epochs = EpochRecord.decode(row)
            elif key.startswith(schema.PREPARED):
                prepared.append((key[len(schema.PREPARED) :].decode(), row))
            elif key.startswith(schema.LARGE):
                large[key] = row
            elif key == schema.CLOCK_KEY:
                self._steady_leads = json.loads(row)
                self.runtime.timers.resume_steady(self._steady_leads)
            elif key == SERVICE_KEY:
                self.record = ServiceRecord.decode(row)
        self._apply_settings(self.channels.values())
        # Each kind needs those before it in the alphabet, of every channel: admins, filters, proxies, queues.
        # A shared subscription's members come after it, as their ids are higher.
        parts.sort(key=lambda each: (each[0], each[0] == b"p" and ProxyRecord.decode(each[3]).id))
        with_totals = {channel_id for kind, channel_id, _, _ in parts if kind == b"h"}
        for kind, channel_id, part, row in parts:
            channel = self._by_id[channel_id]
            clients = self.clients_of(channel)
            if kind == b"a":
                clients.load_admin(AdminRecord.decode(row))
            elif kind == b"f":
                clients.filters.load(FilterRecord.decode(row))
            elif kind == b"l":
                channel.ledger.load(row)
                channel.quota.used += channel.ledger.size
                if channel_id not in with_totals and any(channel.ledger.counts[DEAD + 1 :]):
                    channel.history.complete_from = channel.ledger.next_id  # format 1 kept no history
            elif kind == b"h":
                channel.history.load(row)
                self.history_limit.size += channel.history.size
            elif kind == b"o":
                channel.successions[int.from_bytes(part[1:])] = Succession.decode(row)
            elif kind == b"p":
                clients.load_proxy(ProxyRecord.decode(row))
            elif kind == b"q":
                channel.load_queue(int.from_bytes(part[1:]), int.from_bytes(row))
        for clients in self.clients.values():
            clients.channel.check_counts()
            clients.channel.configure(clients.channel.limits)
            for admin in clients.admins.values():
                admin.refilter()
        for xid, row in prepared:
            self.prepared.load(xid, row)
        self.committer.large.load(large)
        self._apply_settings(())

    def _note_clock(self) -> None:
        log.warning("clock_set", note="delays keep their length")
        self._save_clock(self.runtime.timers.steady_leads())

    def _save_clock(self, leads: dict[str, float]) -> None:
        self.runtime.defer(Commit.of_records({schema.CLOCK_KEY: json.dumps(leads).encode()}))

    def start_serving(self) -> str:
        """End the proxies that ended with their connections. Returns the code set to serve with."""
        for clients in self.clients.values():
            if temporary := [proxy for proxy in clients.proxies.values() if proxy.record.temporary]:
                clients.disconnect(temporary, "the service restarted", succession=Succession())
        leads = self.runtime.timers.steady_leads()
        if any(
            abs(lead - self._steady_leads.get(name, NEVER)) > CLOCK_JUMP_SECONDS
            for name, lead in leads.items()
        ):
            self._save_clock(leads)
        wanted, stored = self.settings["codeset"], self.record.stored_codeset
        if wanted != stored:  # stored payloads are in the old one, and do not say so themselves
            channels = self.channels.values()
            unapplied = self.prepared.by_xid or any(each.decided for each in self.committer.large.all)
            if unapplied or any(each.ledger.counts[QUEUED] or each.ledger.counts[DEAD] for each in channels):
                cure = f"empty every channel and restart to change to {wanted}"
                log.warning("codeset_kept", codeset=stored, cure=cure)
            else:
                while commit := self.history_limit.giving_way():  # it could not be read any more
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
        rows.update((schema.CHANNELS + u32(record.id), record.encode()) for record in (*changed, *new))
        self.runtime.write(Commit.of_records(rows, grows=bool(new)))

        everywhere = bool(groups) or service.settings != self.record.settings
        self.record = service
        self.groups.update((group.name, group) for group in groups)
        for record in changed:
            self._by_id[record.id].record = record
            if record.stopped:
                self.clients[record.token].halt(Cause.CHANNEL_STOPPED)
        made = [self._add_channel(record) for record in new]
        touched = made + [self._by_id[record.id] for record in changed]
        self._apply_settings(self.channels.values() if everywhere else touched)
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

    def _add_channel(self, record: ChannelRecord) -> Channel:
        store, quota = (self._store, self.disk) if record.persistent else (self._memory_store(), self.memory)
        channel = Channel(record, store, quota, self.runtime, self._reader)
        self.channels[channel.key] = self._by_id[record.id] = channel
        self.clients[record.token] = Clients(channel, self.directory)
        return channel

    def _apply_settings(self, channels: Iterable[Channel]) -> None:
        settings = self.settings = DEFAULTS | self.record.settings
        self.allowed = networks(settings["allow"])
        self.disk.set_limit(settings["quota"])
        self.memory.set_limit(min(settings["quota"], MAX_IN_MEMORY))
        self.history_limit.keepsize = settings["keepsize"]
        if self.history_limit.size:
            self.history_limit.timer.start_in(0)
        self.prepared.configure(settings["2pctime"])
        self.sessions.configure(settings["keytime"], settings["2pctime"])
        for channel in channels:
            group = self.groups.get(channel.record.group)
            layers = self.layers(channel.record.group, channel).values()
            values = {name: value for layer in layers for name, value in layer.items()}
            durable = channel.static and channel.persistent
            channel.configure(Limits(values, durable=durable, max_clients=group.max_clients if group else 0))
            self.clients_of(channel).refresh()

    def remove_channels(self, channels: Sequence[Channel]) -> None:
        """Remove channels with all that they hold. Their bulk rows are cleared later, by `purge`."""
        for prepared in self.prepared.by_xid.values():
            if prepared.stored and set(self.prepared.channels_of(prepared)).intersection(channels):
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
            self.history_limit.size -= channel.history.size
            del self.channels[channel.key], self._by_id[channel.id]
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

    def _review_pressure(self) -> None:
        for clients in self.clients.values():
            channel, quota = clients.channel, clients.channel.quota
            channel.filling = bool(channel.ledger.size) and (
                channel.ledger.counts[QUEUED] >= channel.max_queued * NEARLY_FULL
                or quota.used >= quota.limit * NEARLY_FULL
            )
            for proxy in clients.proxies.values() if channel.filling else ():
                proxy.review_backlog()
        self.on_pressure()
