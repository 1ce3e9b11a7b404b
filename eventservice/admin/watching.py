"""The state of the service, its channels, their clients and their transactions."""

import os
from collections import Counter
from collections.abc import Sequence

from eventservice.admin.base import Json, Part, Steps, exclusive, streamed, unlocked
from eventservice.admin.disk import disk_status
from eventservice.admin.pressure import Pressure, pressures
from eventservice.core.channel import Channel
from eventservice.core.proxy import ABSENT, DORMANT, NEW, Proxy
from eventservice.core.records import Branch, Succession
from eventservice.core.transaction import OPEN
from eventservice.errors import CommandError


def _is_subscriber(proxy: Proxy) -> bool:
    """Whether it has a backlog of its own."""
    return bool(proxy.consumer) and not proxy.shares_queue


class Watching(Part):
    @unlocked
    def status(self) -> Json:
        running = self._running
        return {
            "running": running is not None,
            "stopping": self._broker.runtime.stopping,
            "pid": running and os.getpid(),
            "address": running and running.address,
            "home": str(self._home.path),
            "store_id": self._broker.record.store_id,
            "codeset": self._broker.record.stored_codeset,
            "stored_bytes": self._broker.disk.used,
            "history_bytes": self._broker.history_limit.size,
            "keepsize": self._broker.history_limit.keepsize,
            "quota": self._broker.disk.limit,
            "disk_bytes": self._service.store.disk_bytes(),
            **disk_status(self._home),
            "copy_of": running.origin.original if running else "",
        }

    def channels(self, *, group: str = "", names: Sequence[str] = ()) -> list[Json]:
        self._service.flush()
        open_on = Counter(transaction.channel for transaction in self._broker.directory.transactions.all)
        chosen = self._channels(group, names) if group else self._broker.channels.values()
        channels = sorted(chosen, key=lambda channel: channel.path)
        filling = pressures(self._broker)
        return [self._describe(channel, open_on[channel], filling.get(channel)) for channel in channels]

    def _describe(self, channel: Channel, open_transactions: int, pressure: Pressure | None) -> Json:
        record = channel.record
        clients = self._broker.clients_of(channel)
        heads = [
            d for q in channel.queues.values() if q.length for d in (*q.oldest(1), *q.in_flight.values())
        ]
        oldest = min((delivery.accepted_at for delivery in heads), default=None)
        absent = [p for p in clients.proxies.values() if p.state is ABSENT and _is_subscriber(p)]
        return {
            "group": record.group,
            "channel": record.name,
            "key": channel.key,
            "state": "stopped" if record.stopped else "blocked" if record.blocked else "started",
            "ptp": record.ptp,
            "persistent": record.persistent,
            "tran": record.tran,
            "autodiscon": record.autodiscon,
            **channel.ledger.summary(),
            "deliveries": sum(map(channel.backlog, channel.queues.values())),
            "delayed": channel.schedule.length,
            "history": channel.history.count,
            "history_bytes": channel.history.size,
            "absent": len(absent),
            "absent_backlog": max((proxy.own_backlog for proxy in absent), default=0),
            "dead_letters": channel.dead_letters.length,
            "max_clients": channel.limits.max_clients,
            "counted": channel.counted,
            "edmax": channel.limits.edmax,
            "bytes": channel.ledger.size,
            "oldest_age": None if oldest is None else max(self._broker.runtime.wall() - oldest, 0),
            "consumers": len(clients.connected("consumer")),
            "suppliers": len(clients.connected("supplier")),
            "transactions": open_transactions,
            "pressure": pressure
            and pressure._asdict()
            | {"cures": [[purpose, self._home.command(*words)] for purpose, words in pressure.cures]},
        }

    def clients(self, *, path: str) -> list[Json]:
        self._service.flush()
        proxies = sorted(
            self._broker.clients_of(self._channel(path)).proxies.values(), key=lambda p: p.record.id
        )
        return [
            self._describe_client(proxy)
            for proxy in proxies
            if proxy.state is not DORMANT or proxy.is_callback
        ]

    def _describe_client(self, proxy: Proxy) -> Json:
        record, consumer = proxy.record, proxy.consumer
        waiting = bool(consumer and consumer.call and not proxy.is_callback)
        if proxy.state is NEW:
            state = "not connected"
        elif proxy.stalled:
            state = "stalled"
        elif proxy.state is ABSENT and not proxy.link_state:
            state = "absent"
        else:
            state = proxy.link_state or (
                "paused" if record.suspended else "waiting" if waiting else "connected"
            )
        return {
            "id": record.id,
            "role": record.role,
            "mode": record.mode,
            "form": record.form,
            "session": record.session,
            "address": record.address,
            "state": state,
            "absent": proxy.state is ABSENT,
            "subscriber": _is_subscriber(proxy),
            "claimed": proxy.durable and not proxy.can_be_replaced,
            "subscription": record.subscription,
            "member_of": record.member_of or None,
            "durable": proxy.durable,
            "backlog": proxy.channel.backlog(consumer.queue) if consumer else None,
            "in_transaction": proxy.transaction.running,
            "connected_at": record.connected_at or None,
            "idle": (0 if waiting else self._broker.runtime.now() - proxy.last_seen)
            if self._running
            else None,
        }

    @streamed
    @exclusive
    def reclaim(
        self, *, path: str, client_id: int, to: int | None = None, dry_run: bool = False
    ) -> Steps[int]:
        """Remove a client, and return the size of its backlog, which is removed or handed `to` another."""
        channel = self._channel(path)
        clients = self._broker.clients_of(channel)
        proxy = self._client(clients, client_id)
        heir = None if to is None else self._client(clients, to)
        if heir and (heir is proxy or not (_is_subscriber(proxy) and _is_subscriber(heir))):
            raise CommandError(
                "--to hands one MultiCast subscription's backlog to another; name two of those"
            )
        if heir and heir.record.resume_from:
            raise CommandError(f"{heir.label} has been superseded, and no longer collects events")
        backlog = proxy.own_backlog
        if dry_run:
            return backlog
        for session in [each for each in self._broker.sessions.by_name.values() if each.is_read_by(proxy)]:
            session.fence(None, source="")
        if heir:
            until = 0 if heir.record.first_id else heir.record.connected_at
            succession = Succession(heir.record.id, heir.record.first_id, hand_over=True, missed_until=until)
            clients.bequeath(proxy, heir, f"handed to {heir.label} by an operator", succession)
        else:
            self._service.disconnect(proxy, "removed by an operator", tell_client=True)
        yield None
        while not channel.removed and (removed := channel.clear_abandoned()):
            self._service.flush()
            yield removed
        self._service.flush()
        return backlog

    @exclusive
    def tidy(self, *, path: str) -> Json:
        """Remove the admins with no proxies, and then the filters that are attached to nothing."""
        clients = self._broker.clients_of(self._channel(path))
        return {"admins": clients.remove_empty_admins(), "filters": clients.filters.remove_unused(0)}

    def transactions(self) -> Json:
        sessions, now, wall = self._broker.sessions, self._broker.runtime.now(), self._broker.runtime.wall()
        return {
            "open": [
                {
                    "id": transaction.id,
                    "channel": transaction.channel.path,
                    "client": transaction.owner.label,
                    "age": now - transaction.began_at,
                    "remaining": max(transaction.deadline - now, 0),
                    "held": len(transaction.held),
                    "pushed": sum(map(len, transaction.events.values())),
                    "rollback_only": transaction.state is not OPEN,
                }
                for transaction in self._broker.directory.transactions.all
            ],
            "prepared": [
                {
                    "xid": each.xid,
                    "name": each.by.name,
                    "client": each.by.label,
                    "epoch": each.by.epoch,
                    "number": each.by.number,
                    "age": wall - each.prepared_at,
                    "channels": [channel.path for channel in self._broker.prepared.channels_of(each)],
                    "held": sum(len(deliveries) for _, deliveries in each.held),
                    "pushed": sum(map(len, each.work.publishes.values())),
                }
                for each in self._broker.prepared.by_xid.values()
                if each.stored
            ],
            "in_doubt": [
                {**branch._asdict(), "age": wall - sessions.decisions.by_commit[branch[:3]].decided_at}
                for branch in sessions.decisions.unfinished()
            ],
        }

    def roll_back(self, *, transaction_id: int) -> None:
        found = [each for each in self._broker.directory.transactions.all if each.id == transaction_id]
        if not found:
            raise CommandError(f"no transaction {transaction_id} is open; estran list shows them")
        found[0].abort()

    @unlocked
    def commit_prepared(self, *, xid: str) -> bool:
        return self._service.finish_prepared(xid, commit=True, by_client=False)

    @unlocked
    def rollback_prepared(self, *, xid: str) -> bool:
        return self._service.finish_prepared(xid, commit=False, by_client=False)

    @exclusive
    def resolve(self, *, branch: list[str | int]) -> bool | None:
        """As ES::Service::resolve, for recovery while the service is down."""
        return self._broker.sessions.resolve(Branch._make(branch))

    @exclusive
    def finish(self, *, branches: list[list[str | int]]) -> None:
        self._broker.sessions.decisions.finish([Branch._make(branch) for branch in branches])
