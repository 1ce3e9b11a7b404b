"""One channel's admins, proxies and filters: making them, and removing them when they are done or gone."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from eventservice import log
from eventservice.core.catch_up import CatchUp
from eventservice.core.channel import Channel
from eventservice.core.ledger import QUEUED
from eventservice.core.notification.endpoint import Admin
from eventservice.core.notification.filter import EVERYTHING, Filter, Filters, Types
from eventservice.core.notification.qos import Request, Scope, Table
from eventservice.core.notification.vendors import log_ignored
from eventservice.core.proxy import ABSENT, CLOSED, CONNECTED, DORMANT, NEW, Proxy, Verdict
from eventservice.core.queue import Queue
from eventservice.core.records import (
    DEFAULT_ADMIN,
    ROLES,
    AdminRecord,
    Form,
    Mode,
    ProxyRecord,
    Role,
    Succession,
    new_key,
)
from eventservice.core.schema import DELIVERY_ROW, SCHEDULED, Rows, end_of, is_sound, rows_under
from eventservice.core.succession import Lineages, Step
from eventservice.core.timers import Timer
from eventservice.core.transaction import IDLE, OpenTransactions
from eventservice.errors import AlreadyConnected, Cause, Refused

MAX_PROXIES = 100_000  # of one channel
MAX_ADMINS = 10_000  # of one channel
FORGET_SECONDS = 30 * 86_400  # of silence, after which a supplier or an admin that holds nothing is removed
NO_RETURN = -1  # as a `resume_from`: no history reaches back to it
STEPS_PER_TURN = 20  # of succession
MAX_INHERITED = 2000  # subscriptions whose dead letters one successor gets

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
        self._noted: dict[Proxy, None] = {}  # gathered, so that many share one write
        self._review_timer = Timer(channel.runtime.timers, self._review, writes_records=True)
        self._admin_timer = Timer(channel.runtime.timers, self._forget_admins, writes_records=True)
        self._present: dict[Proxy, None] = {}  # the connected consumers
        self._absent_holder: Proxy | None = None  # the last absent subscriber found to have a backlog
        self._lineages = Lineages(self._present)
        channel.present_backlog = self._present_backlog
        for role in ROLES:
            self.load_admin(AdminRecord(id=DEFAULT_ADMIN, role=role))

    def connected(self, role: Role) -> list[Proxy]:
        return [p for p in self.proxies.values() if p.record.role == role and p.counts]

    def _present_backlog(self) -> int | None:
        """The longest backlog of a subscriber that is there, or None if every queued event is to count."""
        longest = max((proxy.own_backlog for proxy in self._present), default=0)
        if self.channel.record.ptp or longest == self.channel.ledger.counts[QUEUED]:
            return None
        if not self.channel.successions:
            known = [self._absent_holder] if self._absent_holder else []  # so a push need not search
            holders = (p for p in chain(known, self.proxies.values()) if p.state is ABSENT and p.own_backlog)
            self._absent_holder = next(holders, None)
            if not self._absent_holder:
                return None
        return longest

    def heirs(self) -> dict[int, Queue]:
        """By a dead letter's origin, the queue that it goes back to."""
        queues = self.channel.queues
        return {old: queues[p.record.id] for p in self.proxies.values() for old in p.record.inherits} | queues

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
        self._review_timer.stop()
        self._admin_timer.stop()

    def event_types(self, role: Role) -> Types:
        """What the clients in this role offer or want."""
        endpoints = [*self.admins.values(), *self.proxies.values()]
        named = Types().union(*(each.event_types() for each in endpoints if each.record.role == role))
        # Suppliers may hold back what nobody wants, so a consumer that gets everything must say so.
        if role == "consumer" and not all(proxy.test() for proxy in self.proxies.values() if proxy.consumer):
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
            awake = [
                p for p in self.proxies.values() if p.record.role == role and p.state in (NEW, CONNECTED)
            ]
            if (limit and len(awake) >= limit) or (pull_limit and sum(p.pulls for p in awake) >= pull_limit):
                raise Refused(Cause.TOO_MANY_CLIENTS)
        if len(self.proxies) >= MAX_PROXIES:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        fields.setdefault("claimed", form == "session")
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
            record = replace(record, subscribed_at=record.connected_at, first_id=channel.ledger.next_id)
        self._take_id(channel.keys.proxy(record.key), record.encode(), grows=role == "supplier")
        proxy = self.load_proxy(record)
        proxy.refilter()
        return proxy

    def load_proxy(self, record: ProxyRecord) -> Proxy:
        directory, admin = self._directory, self.admins[record.role, record.admin]
        proxy = Proxy(admin, record, directory.filters, directory.transactions, self._present, self._note)
        self.proxies[record.key] = directory.proxies[record.key] = proxy
        self._group[proxy] = None
        if record.connected_at:
            owner = self.with_id(record.member_of) if record.member_of else None
            proxy.connected(owner.consumer if owner else None)
            self._lineages.add(proxy)
        if record.subscription:
            proxy.has_members = lambda: bool(self.members_of(proxy))
        if record.missed_before:
            proxy.mark_absent()
        if record.catch_up:
            CatchUp(proxy, self._lose)
        return proxy

    def with_id(self, number: int) -> Proxy | None:
        return next((proxy for proxy in self.proxies.values() if proxy.record.id == number), None)

    def members_of(self, subscription: Proxy) -> list[Proxy]:
        return [proxy for proxy in self.proxies.values() if proxy.record.member_of == subscription.record.id]

    def check_connect(self, proxy: Proxy, callback: str, address: str) -> None:
        """A durable client that the service cannot reach may connect again, to give its new address."""
        self.channel.check_open()
        if proxy.is_callback and not callback:
            raise Refused(Cause.BAD_ARGUMENT)
        for earlier in self._lineages.predecessors(proxy, address):  # its client may have restarted
            if earlier.is_callback:
                earlier.ask_if_there()
            elif not earlier.peer and earlier.can_be_replaced:
                earlier.mark_absent()
        if proxy.state is NEW:
            self._check_group_limit()
        elif not (proxy.is_callback and proxy.durable and (proxy.link_state or proxy.state is ABSENT)):
            raise AlreadyConnected

    def connect(self, proxy: Proxy, address: str, callback: str = "", link: str = "") -> None:
        """`link` is the key of the proxy that the callback refers to, if that is one of this service's.

        Call `check_connect` first.
        """
        wall = self._runtime.wall()
        changes: dict[str, Any] = {
            "connected_at": wall,
            "address": address,
            "callback": callback,
            "link": link,
        }
        if proxy.state is NEW:
            changes |= {"subscribed_at": wall, "first_id": self.channel.ledger.next_id}
        else:
            changes["claimed"] = True  # its owner has come back to it
        proxy.save(grows=proxy.record.role == "supplier", **changes)
        proxy.connected()
        self._lineages.add(proxy)
        self._note(proxy)
        log.info("connected", channel=self.channel.path, client=proxy.label)
        self._runtime.notices.append(("proxy_connected", proxy))

    def _check_group_limit(self) -> None:
        limit = self.channel.limits.max_clients
        if limit and sum(proxy.counts for proxy in self._group) >= limit:
            raise Refused(Cause.TOO_MANY_CLIENTS)

    def disconnect(
        self,
        proxies: Iterable[Proxy],
        reason: str,
        *,
        tell_clients: bool = False,
        succession: Succession | None = None,
        rows: Rows | None = None,
    ) -> None:
        """End the proxies. Afterwards their backlogs are removed, or follow the `succession`."""
        channel = self.channel
        proxies = [proxy for proxy in proxies if proxy.state is not CLOSED]
        proxies = [m for each in proxies if each.record.subscription for m in self.members_of(each)] + proxies
        if not (channel.persistent or (succession and succession.hand_over)):
            succession = None
        successions = {each.record.id: succession for each in proxies if succession and each.own_backlog}
        stored: Rows = {
            channel.keys.succession(number): each.encode() for number, each in successions.items()
        }
        channel.save_parts({proxy.row_key: None for proxy in proxies} | stored | (rows or {}))
        channel.successions |= successions
        for proxy in dict.fromkeys(proxies):
            backlog = proxy.own_backlog
            self._unload(proxy, tell_client=tell_clients)
            report = log.warning if backlog else log.info
            counts = {"backlog" if succession else "removed": backlog}
            report("disconnected", channel=channel.path, client=proxy.label, reason=reason, **counts)

    def bequeath(
        self, proxy: Proxy, heir: Proxy, reason: str, succession: Succession, rows: Rows | None = None
    ) -> None:
        """End a subscription, and let another have its dead letters."""
        inherits = [*heir.record.inherits, *proxy.record.inherits, proxy.record.id][-MAX_INHERITED:]
        record = replace(heir.record, inherits=inherits)
        rows = {heir.row_key: record.encode(), **(rows or {})}
        self.disconnect([proxy], reason, tell_clients=succession.hand_over, succession=succession, rows=rows)
        heir.record = record

    def _unload(self, proxy: Proxy, *, tell_client: bool) -> None:
        proxy.close()
        self._lineages.remove(proxy)
        del self.proxies[proxy.record.key], self._directory.proxies[proxy.record.key], self._group[proxy]
        if tell_client:
            self._runtime.notices.append(("proxy_closed", self.channel, proxy.record))

    # ---- Silent clients ----

    def _note(self, proxy: Proxy) -> None:
        self._noted[proxy] = None
        self._review_timer.start_in(0.05)

    def _review(self) -> None:
        noted, self._noted = self._noted, {}
        try:
            self._act_on(noted)
        except Refused:  # a write has failed, and the timer will try again
            self._noted |= noted
            raise

    def _act_on(self, noted: Collection[Proxy]) -> None:
        now = self._runtime.now()
        verdicts = {proxy: verdict for proxy in noted for due, verdict in [proxy.verdict()] if due <= now}
        self._put_to_sleep([proxy for proxy in verdicts if verdicts[proxy] is Verdict.SLEEP])
        gone = [proxy for proxy in verdicts if verdicts[proxy] is Verdict.RECLAIM]
        self.disconnect(gone, RECLAIMED, succession=Succession())
        for proxy in noted:
            if proxy.needs_welcome:
                self._welcome_back(proxy)
        for step in list(islice(self._lineages.steps(noted), STEPS_PER_TURN)):
            self._supersede(step)

    def _supersede(self, step: Step) -> None:
        proxy, channel = step.proxy, self.channel
        record, next_id = proxy.record, channel.ledger.next_id
        if proxy.state is not ABSENT:  # its owner came back during the last step's write
            return
        if proxy.absent_for_long:
            succession = Succession(step.heir.record.id, step.missed_before, owner=record.key)
            rows = self._rows_for_return(record, record.resume_from or next_id)
            self.bequeath(proxy, step.heir, f"replaced by {step.heir.label}", succession, rows)
        else:
            proxy.save(
                last_call=record.last_call or proxy.last_call,
                missed_before=step.missed_before,
                resume_from=next_id if step.park else 0,
            )
            proxy.refresh()
        if proxy.record is not record or proxy.state is CLOSED:
            self._note(proxy)  # there may be more

    def _rows_for_return(self, record: ProxyRecord, resume_from: int) -> Rows:
        """What is kept of a subscription that is ended, in case its owner comes back."""
        kept = replace(
            record, resume_from=resume_from, dormant_since=self._runtime.wall(), inherits=[], catch_up={},
            last_call=0, missed_before=0,
        )  # fmt: skip
        return self._forgotten(1) | {self.channel.keys.dormant(record.key): kept.encode()}

    def _welcome_back(self, proxy: Proxy) -> None:
        record = proxy.record
        catch_up = self._catch_up_from(record.resume_from) if record.resume_from else {}
        claimed = record.claimed or proxy.came_back or bool(record.resume_from)
        proxy.save(claimed=claimed, last_call=0, missed_before=0, resume_from=0, catch_up=catch_up)
        proxy.refresh()
        if record.resume_from:
            CatchUp(proxy, self._lose)

    def _catch_up_from(self, cursor: int, since: float = 0, former_id: int = 0) -> dict[str, float]:
        return {"cursor": cursor, "end": self.channel.ledger.next_id, "since": since, "former_id": former_id}

    def catch_up_since(self, wall: float) -> dict[str, float]:
        """For the record of a subscription that is about to be made."""
        history = self.channel.history
        first = max(history.first_id_since(wall, self.channel.ledger.next_id), history.complete_from, 1)
        return self._catch_up_from(first, wall)

    def _lose(self, proxy: Proxy) -> None:
        """End a subscription that history cannot complete, so that its owner learns of the gap."""
        rows = self._rows_for_return(proxy.record, NO_RETURN)
        self.disconnect(
            [proxy], "history lacks what it missed", tell_clients=True, succession=Succession(), rows=rows
        )

    def retire(self, proxy: Proxy) -> None:
        """Free the place of a push supplier that seems dead. If it calls again, it is woken."""
        if proxy.state in (CONNECTED, ABSENT):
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
        """Deletions of dormant rows that are too old, from a random sample of eight for each row added."""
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
            if proxy.state in (ABSENT, DORMANT) and not proxy.is_callback:
                proxy.connected()
            return proxy
        record, keys = self.dormant_record(key), self.channel.keys
        if record.resume_from:
            return self._reinstate(record)
        self._write_bulk({keys.dormant(key): None}, {keys.proxy(key): record.encode()})
        return self.load_proxy(record)

    def _reinstate(self, old: ProxyRecord) -> Proxy:
        """The owner of a replaced subscription has come back. It gets a new one, under the same reference."""
        channel, has_admin = self.channel, (old.role, old.admin) in self.admins
        for queue_id in (old.id, old.id | SCHEDULED):  # its backlog may not have been dealt with yet
            if queue := channel.abandoned.get(queue_id):
                rows_left = rows_under(channel.store, queue.prefix)
                old = old.lacking(DELIVERY_ROW.unpack_from(row)[0] for _, row in rows_left if is_sound(row))
        record = replace(old, id=channel.record.last_node + 1, resume_from=0, claimed=True)
        if has_admin and channel.history.keep and channel.history.complete_from <= old.resume_from:
            record = replace(record, catch_up=self._catch_up_from(old.resume_from, former_id=old.id))
        elif old.mode == "pull":  # unconnected, so that its pulls raise Disconnected
            record = replace(record, connected_at=0, admin=old.admin if has_admin else DEFAULT_ADMIN)
        else:
            raise Refused(Cause.NO_SUCH_OBJECT)
        rows: Rows = {channel.keys.dormant(record.key): None, channel.keys.proxy(record.key): record.encode()}
        channel.save(rows, last_node=record.id)
        proxy = self.load_proxy(record)
        if proxy.is_callback:
            proxy.mark_absent()  # until it answers, so that its owner may give a new address
        if record.connected_at:
            log.info("reinstated", channel=channel.path, client=proxy.label)
            self._runtime.notices.append(("proxy_connected", proxy))
        return proxy
