"""One channel's admins, proxies and filters: making them, and removing them when they are done or gone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eventservice import log
from eventservice.core.channel import Channel
from eventservice.core.notification.endpoint import Admin
from eventservice.core.notification.filter import EVERYTHING, Filter, Filters, Types
from eventservice.core.notification.qos import Request, Scope, Table
from eventservice.core.notification.vendors import log_ignored
from eventservice.core.proxy import CLOSED, CONNECTED, DORMANT, NEW, Proxy, Verdict
from eventservice.core.records import (
    DEFAULT_ADMIN,
    ROLES,
    AdminRecord,
    Form,
    Mode,
    ProxyRecord,
    Role,
    new_key,
)
from eventservice.core.schema import Rows, end_of, is_sound, rows_under
from eventservice.core.timers import Timer
from eventservice.core.transaction import IDLE, OpenTransactions
from eventservice.errors import AlreadyConnected, Cause, Refused

MAX_PROXIES = 100_000  # of one channel
MAX_ADMINS = 10_000  # of one channel
FORGET_SECONDS = 30 * 86_400  # of silence, after which a supplier or an admin that holds nothing is removed

RECLAIMED = "reclaimed after its silence"
CONNECTION_FAILED = "its connection failed"


@dataclass
class Directory:
    """What the clients of all channels have in common."""

    proxies: dict[str, Proxy] = field(default_factory=dict)  # by key
    by_group: dict[str, dict[Proxy, None]] = field(default_factory=dict)
    filters: dict[str, Filter] = field(default_factory=dict)  # by key
    transactions: OpenTransactions = field(default_factory=OpenTransactions)


class Clients:
    def __init__(self, channel: Channel, directory: Directory) -> None:
        self.channel = channel
        self._directory = directory
        self._runtime = channel.runtime
        self._group = directory.by_group.setdefault(channel.record.group, {})
        self.proxies: dict[str, Proxy] = {}
        self.admins: dict[tuple[Role, int], Admin] = {}
        self.filters = Filters(channel, directory.filters)
        self._lonefilter = False  # the setting that its proxies' tests were made with
        self._silent: dict[Proxy, None] = {}  # gathered, so that many share one write
        self._silent_timer = Timer(channel.runtime.timers, self._settle_silent, writes_records=True)
        self._admin_timer = Timer(channel.runtime.timers, self._forget_admins, writes_records=True)
        for role in ROLES:
            self.load_admin(AdminRecord(id=DEFAULT_ADMIN, role=role))

    def connected(self, role: Role) -> list[Proxy]:
        return [p for p in self.proxies.values() if p.record.role == role and p.state is CONNECTED]

    # ---- The channel as a whole ----

    def refresh(self) -> None:
        before, self._lonefilter = self._lonefilter, self.channel.limits.lonefilter
        for proxy in self.proxies.values():
            (proxy.refilter if before != self._lonefilter and proxy.admin.record.either else proxy.refresh)()

    def scope(self) -> Scope:
        return Scope(self.channel.record, None, self.channel.record.qos)

    def set_qos(self, request: Request, table: Table) -> None:
        """Set all of the request or none."""
        channel = self.channel
        if accepted := self.scope().check(request, table):
            channel.save(qos=channel.record.qos | accepted)
            channel.configure(channel.limits)
            self.refresh()
            log.info("qos_set", channel=channel.path, on="channel", **accepted)
            channel.discard_excess()
        log_ignored(channel.path, request)

    def halt(self, cause: Cause) -> None:
        """End the transactions and the blocked calls on the channel."""
        self._directory.transactions.abort_on(self.channel)
        for proxy in self.proxies.values():
            if proxy.consumer:
                proxy.consumer.interrupt(Refused(cause))

    def close(self) -> None:
        """The channel has been removed. Under -discon even dormant clients are told."""
        channel = self.channel
        for proxy in list(self.proxies.values()):
            self._unload(proxy, tell_client=channel.limits.discon)
        for _, row in rows_under(channel.store, channel.keys.dormant("")) if channel.limits.discon else ():
            if is_sound(row):
                self._runtime.notices.append(("proxy_closed", channel, ProxyRecord.decode(row)))
        self._directory.transactions.abort_on(channel)
        for admin in self.admins.values():
            admin.release_filters()
        self.filters.close()
        self._silent_timer.stop()
        self._admin_timer.stop()

    def event_types(self, role: Role) -> Types:
        """What the clients in this role offer or want."""
        endpoints = [*self.admins.values(), *self.proxies.values()]
        named = Types().union(*(each.event_types() for each in endpoints if each.record.role == role))
        # Suppliers may hold back what nobody wants, so a consumer that gets everything must say so.
        if role == "consumer" and not all(proxy.test() for proxy in self.connected(role)):
            return named | EVERYTHING
        return named

    def listeners(self, role: Role) -> list[ProxyRecord]:
        """The clients to tell of a change in what those in this role offer or want."""
        records = (proxy.record for proxy in self.proxies.values())
        return [r for r in records if r.role != role and r.callback and r.wants_updates and r.form != "event"]

    def _take_id(self, row_key: bytes, row: bytes, *, grows: bool) -> None:
        """Use up the id `last_node + 1`, and store the row of the admin or proxy that has it.

        Even a volatile channel stores the id, or after a restart an old one would name another client.
        """
        self.channel.save({row_key: row}, grows=grows, last_node=self.channel.record.last_node + 1)

    # ---- Admins ----

    def new_admin(self, role: Role, either: bool) -> Admin:
        channel = self.channel
        channel.check_open()
        if len(self.admins) >= MAX_ADMINS:  # many clients make one at each start, and never destroy it
            self._remove_admins(self._idle_admins(channel.limits.contime)[: MAX_ADMINS // 100 + 1])
        if len(self.admins) >= MAX_ADMINS:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        record = AdminRecord(id=channel.record.last_node + 1, role=role, either=either)
        self._take_id(channel.keys.admin(role, record.id), record.encode(), grows=role == "supplier")
        return self.load_admin(record)

    def load_admin(self, record: AdminRecord) -> Admin:
        admin = self.admins[record.role, record.id] = Admin(self.channel, self._directory.filters, record)
        if record.id != DEFAULT_ADMIN:
            self._admin_timer.start_in(FORGET_SECONDS)
        return admin

    def destroy_admin(self, admin: Admin) -> None:
        if admin.record.id == DEFAULT_ADMIN:
            raise Refused(Cause.WRONG_MODEL, "the default admin holds other clients' proxies")
        self.disconnect(self.members(admin), "its admin was destroyed", tell_clients=True)
        self._remove_admins([admin])

    def remove_empty_admins(self) -> int:
        empty = [
            each for each in self.admins.values() if each.record.id != DEFAULT_ADMIN and not each.members
        ]
        self._remove_admins(empty)
        return len(empty)

    def members(self, admin: Admin) -> list[Proxy]:
        return [self.proxies[key] for key in admin.members]

    def _idle_admins(self, seconds: float) -> list[Admin]:
        """Those that have had only dormant proxies, or none, and no call for this long. Longest first."""
        before = self._runtime.now() - seconds
        idle = [
            admin
            for admin in self.admins.values()
            if admin.record.id != DEFAULT_ADMIN
            and admin.last_used <= before
            and all(
                p.state is DORMANT and not p.is_callback and p.last_seen <= before
                for p in self.members(admin)
            )
        ]
        return sorted(idle, key=lambda admin: admin.last_used)

    def _forget_admins(self) -> None:
        self._remove_admins(self._idle_admins(FORGET_SECONDS))
        if len(self.admins) > len(ROLES):
            self._admin_timer.start_in(FORGET_SECONDS / 30)

    def _remove_admins(self, admins: Sequence[Admin]) -> None:
        self.disconnect([proxy for admin in admins for proxy in self.members(admin)], RECLAIMED)
        self.channel.save_parts({admin.row_key: None for admin in admins})
        for admin in admins:
            admin.release_filters()
            del self.admins[admin.record.role, admin.record.id]
        if admins:
            log.info("admins_removed", channel=self.channel.path, count=len(admins))

    # ---- Proxies ----

    def obtain(self, role: Role, mode: Mode, form: Form, **fields: Any) -> Proxy:
        channel = self.channel
        channel.check_open()
        if len(self.proxies) >= MAX_PROXIES:
            dormant = [
                proxy for proxy in self.proxies.values() if proxy.state is DORMANT and not proxy.is_callback
            ]
            self.disconnect(sorted(dormant, key=lambda p: p.last_seen)[: MAX_PROXIES // 100 + 1], RECLAIMED)
        limit = channel.record.qos.get("MaxSuppliers" if role == "supplier" else "MaxConsumers")
        pull_limit = (role, mode) == ("consumer", "pull") and channel.record.qos.get(
            "MaxNumProxies"
        )  # omniEvents'
        if limit or pull_limit:
            awake = [p for p in self.proxies.values() if p.record.role == role and p.state is not DORMANT]
            if (limit and len(awake) >= limit) or (pull_limit and sum(p.pulls for p in awake) >= pull_limit):
                raise Refused(Cause.TOO_MANY_CLIENTS)
        if len(self.proxies) >= MAX_PROXIES:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        record = ProxyRecord(
            id=channel.record.last_node + 1,
            key=new_key(channel.record),
            role=role,
            mode=mode,
            form=form,
            **fields,
        )
        if record.connected_at:
            self._check_group_limit()
        self._take_id(channel.keys.proxy(record.key), record.encode(), grows=role == "supplier")
        proxy = self.load_proxy(record)
        proxy.refilter()
        return proxy

    def load_proxy(self, record: ProxyRecord) -> Proxy:
        directory, admin = self._directory, self.admins[record.role, record.admin]
        proxy = Proxy(admin, record, directory.filters, directory.transactions, self._note_silent)
        self.proxies[record.key] = directory.proxies[record.key] = proxy
        self._group[proxy] = None
        if record.connected_at:
            proxy.connected()
        if proxy.pulls:
            self._runtime.notices.append(("puller_added",))
        return proxy

    def check_connect(self, proxy: Proxy, callback: str) -> None:
        """A durable client that the service cannot reach may connect again, to give its new address."""
        self.channel.check_open()
        if proxy.is_callback and not callback:
            raise Refused(Cause.BAD_ARGUMENT)
        if proxy.state is NEW:
            self._check_group_limit()
        elif not (proxy.is_callback and proxy.durable and proxy.link_state):
            raise AlreadyConnected

    def connect(self, proxy: Proxy, address: str, callback: str = "", link: str = "") -> None:
        """`link` is the key of the proxy that the callback refers to, if that is one of this service's."""
        self.check_connect(proxy, callback)
        grows = proxy.record.role == "supplier"
        proxy.save(
            connected_at=self._runtime.wall(), address=address, callback=callback, link=link, grows=grows
        )
        proxy.connected()
        log.info("connected", channel=self.channel.path, client=proxy.label)
        self._runtime.notices.append(("proxy_connected", proxy))

    def _check_group_limit(self) -> None:
        limit = self.channel.limits.max_clients
        if limit and sum(proxy.state is CONNECTED for proxy in self._group) >= limit:
            raise Refused(Cause.TOO_MANY_CLIENTS)

    def disconnect(self, proxies: Iterable[Proxy], reason: str, *, tell_clients: bool = False) -> None:
        """End the proxies. Their subscriptions' backlogs are removed afterwards."""
        proxies = [proxy for proxy in proxies if proxy.state is not CLOSED]
        self.channel.save_parts({proxy.row_key: None for proxy in proxies})
        for proxy in proxies:
            backlog = proxy.own_backlog
            self._unload(proxy, tell_client=tell_clients)
            report = log.warning if backlog else log.info
            report(
                "disconnected", channel=self.channel.path, client=proxy.label, reason=reason, removed=backlog
            )

    def _unload(self, proxy: Proxy, *, tell_client: bool) -> None:
        proxy.close()
        del self.proxies[proxy.record.key], self._directory.proxies[proxy.record.key], self._group[proxy]
        if tell_client:
            self._runtime.notices.append(("proxy_closed", self.channel, proxy.record))

    # ---- Silent clients ----

    def _note_silent(self, proxy: Proxy) -> None:
        self._silent[proxy] = None
        self._silent_timer.start_in(0.05)

    def _settle_silent(self) -> None:
        now = self._runtime.now()
        verdicts = {
            proxy: verdict for proxy in self._silent for due, verdict in [proxy.verdict()] if due <= now
        }
        self._silent = {}
        self._put_to_sleep([proxy for proxy in verdicts if verdicts[proxy] is Verdict.SLEEP])
        self.disconnect([proxy for proxy in verdicts if verdicts[proxy] is Verdict.RECLAIM], RECLAIMED)

    def retire(self, proxy: Proxy) -> None:
        """Free a push supplier's place for someone who takes it for dead. If it is not, it loses nothing."""
        if proxy.state is CONNECTED:
            self._put_to_sleep([proxy])

    def _put_to_sleep(self, proxies: list[Proxy]) -> None:
        """Free their places, and their memory unless the service calls them or something refers to them."""
        channel, wall = self.channel, self._runtime.wall()
        leaving = []
        for proxy in proxies:
            proxy.enter(DORMANT)  # before the write, so that a call that comes meanwhile waits to wake it
            log.info("dormant", channel=channel.path, client=proxy.label)
            record = proxy.record
            in_use = proxy.is_callback or proxy.transaction.state is not IDLE
            if not (in_use or record.admin or record.filters or record.event_types):
                leaving.append(proxy)
        bulk = self._forgotten(len(leaving))
        for proxy in leaving:
            if proxy.record.form != "session":  # its session obtains another when it needs one
                bulk[channel.keys.dormant(proxy.record.key)] = replace(
                    proxy.record, dormant_since=wall
                ).encode()
        self._write_bulk(bulk, {proxy.row_key: None for proxy in leaving})
        for proxy in leaving:
            self._unload(proxy, tell_client=False)

    def _forgotten(self, added: int) -> Rows:
        """Deletions of dormant rows that are too old. Looking at more than are added keeps them few."""
        channel, before = self.channel, self._runtime.wall() - FORGET_SECONDS
        prefix, anywhere = channel.keys.dormant(""), channel.keys.dormant(new_key(channel.record))
        rows = channel.store.scan(anywhere, end_of(prefix), 8 * added) if added else []
        rows += channel.store.scan(prefix, anywhere, 8 * added - len(rows)) if len(rows) < 8 * added else []
        return {
            key: None
            for key, row in rows
            if is_sound(row) and 0 < ProxyRecord.decode(row).dormant_since <= before
        }

    def _write_bulk(self, bulk: Rows, records: Rows) -> None:
        self.channel.save_parts(bulk | records)
        if not self.channel.persistent:
            self.channel.store.write(bulk, grows=False)

    def dormant_record(self, key: str) -> ProxyRecord:
        (row,) = self.channel.store.get_many([self.channel.keys.dormant(key[:100])])
        if not is_sound(row):
            if row is not None:
                self.channel.report_damage("a dormant client")
            raise Refused(Cause.NO_SUCH_OBJECT)
        return replace(ProxyRecord.decode(row), dormant_since=0)

    def wake(self, key: str) -> Proxy:
        """The proxy with this key, brought back if it is dormant."""
        if proxy := self.proxies.get(key):
            if proxy.state is DORMANT and not proxy.is_callback:
                proxy.connected()
            return proxy
        record, keys = self.dormant_record(key), self.channel.keys
        self._write_bulk({keys.dormant(key): None}, {keys.proxy(key): record.encode()})
        return self.load_proxy(record)
