"""The state of the service, its channels, their clients and their transactions."""

import os
from collections import Counter
from collections.abc import Sequence

from eventservice.admin.base import Json, Part, Steps, exclusive, streamed, unlocked
from eventservice.admin.disk import disk_status
from eventservice.admin.pressure import Pressure, pressures
from eventservice.core.channel import Channel
from eventservice.core.proxy import DORMANT, NEW, Proxy
from eventservice.core.records import Branch
from eventservice.core.transaction import OPEN
from eventservice.errors import CommandError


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
            "dead_letters": channel.dead_letters.length,
            "max_clients": channel.limits.max_clients,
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
    def reclaim(self, *, path: str, client_id: int) -> Steps[int]:
        """Remove a client with its backlog, and return the size of that."""
        channel = self._channel(path)
        proxies = self._broker.clients_of(channel).proxies.values()
        proxy = next((each for each in proxies if each.record.id == client_id), None)
        if proxy is None:
            listing = self._home.command(
                "esmonitorchnl", "-g", channel.record.group, "-c", channel.record.name
            )
            raise CommandError(f"{path} has no client {client_id}; see which it has: {listing}")
        backlog = proxy.own_backlog
        session = self._broker.sessions.by_name.get(proxy.record.session)
        if session and session.record.source == channel.key:
            session.fence(None, source="")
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
            "in_doubt": [
                {**branch._asdict(), "age": wall - sessions.decisions[branch[:3]].decided_at}
                for branch in sessions.unfinished()
            ],
        }

    def roll_back(self, *, transaction_id: int) -> None:
        found = [each for each in self._broker.directory.transactions.all if each.id == transaction_id]
        if not found:
            raise CommandError(f"no transaction {transaction_id} is open; estran list shows them")
        found[0].abort()

    @exclusive
    def resolve(self, *, branch: list[str | int]) -> bool | None:
        """As ES::Service::resolve, for recovery while the service is down."""
        return self._broker.sessions.resolve(Branch._make(branch))

    @exclusive
    def finish(self, *, branches: list[list[str | int]]) -> None:
        self._broker.sessions.finish_branches([Branch._make(branch) for branch in branches])
