"""The state of the service, its channels, their clients and their transactions."""

import os
from collections import Counter
from collections.abc import Sequence

from eventservice.admin.base import Emit, Json, Part, ignore
from eventservice.admin.disk import disk_status
from eventservice.core import absence, admins, decisions, filtering, housekeeping, sessions, transactions
from eventservice.core.channels import Channel, Proxy
from eventservice.core.pressure import Pressure, pressures
from eventservice.errors import CommandError


class Watching(Part):
    def status(self) -> Json:
        running = self._running
        return {
            "running": running is not None,
            "stopping": self._broker.stopping,
            "pid": running and os.getpid(),
            "address": running and running.address,
            "home": str(self._home.path),
            "store_id": self._broker.record.store_id,
            "codeset": self._broker.record.stored_codeset,
            "stored_bytes": self._broker.room.stored,
            "quota": self._broker.room.quota,
            "disk_bytes": self._engine.store.disk_bytes(),
            **disk_status(self._home),
            "copy_of": running.origin.original if running else "",
        }

    def channels(self, *, group: str = "", names: Sequence[str] = ()) -> list[Json]:
        with self._engine.lock:
            self._engine.writer.flush()
            open_on = Counter(transaction.channel for transaction in self._broker.transactions)
            chosen = self._channels(group, names) if group else self._broker.channels.values()
            channels = sorted(chosen, key=lambda channel: channel.path)
            filling = pressures(self._broker)
            return [self._describe(channel, open_on[channel], filling.get(channel)) for channel in channels]

    def _describe(self, channel: Channel, open_transactions: int, pressure: Pressure | None) -> Json:
        record = channel.record
        group = self._broker.groups.get(record.group)
        heads = [d for q in channel.queues.values() if q.length for d in (*q.oldest(1), *q.held.values())]
        oldest = min((delivery.event.accepted_at for delivery in heads), default=None)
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
            "deliveries": sum(queue.length for queue in channel.queues.values()),
            "dead_letters": channel.dead_letters.length,
            "max_clients": group.max_clients if group else 0,
            "edmax": channel.limits.edmax,
            "bytes": channel.ledger.size,
            "oldest_age": None if oldest is None else max(self._broker.wall() - oldest, 0),
            "consumers": len(channel.clients("consumer")),
            "suppliers": len(channel.clients("supplier")),
            "transactions": open_transactions,
            "pressure": pressure
            and pressure._asdict()
            | {"cures": [[purpose, self._home.command(*words)] for purpose, words in pressure.cures]},
        }

    def clients(self, *, path: str) -> list[Json]:
        with self._engine.lock:
            self._engine.writer.flush()
            working = {transaction.reader for transaction in self._broker.transactions}
            proxies = sorted(self._channel(path).proxies.values(), key=lambda proxy: proxy.record.id)
            shown = [proxy for proxy in proxies if not proxy.dormant or proxy.driven]
            return [self._describe_client(proxy, proxy in working) for proxy in shown]

    def _describe_client(self, proxy: Proxy, in_transaction: bool) -> Json:
        record = proxy.record
        waiting = proxy.call is not None and not proxy.driven
        if not record.connected_at:
            state = "not connected"
        else:
            state = proxy.trouble or ("paused" if record.suspended else "waiting" if waiting else "connected")
        return {
            "id": record.id,
            "role": record.role,
            "mode": record.mode,
            "form": record.form,
            "session": record.session,
            "address": record.address,
            "state": state,
            "durable": proxy.durable,
            "backlog": proxy.queue.length if proxy.queue else None,
            "in_transaction": in_transaction,
            "connected_at": record.connected_at or None,
            "idle": (0 if waiting else self._broker.now() - proxy.last_seen) if self._running else None,
        }

    def reclaim(self, *, path: str, client_id: int, emit: Emit = ignore) -> int:
        """Remove a client with its backlog, and return the size of that."""
        with self._engine.exclusive() as broker:
            channel = self._channel(path)
            proxy = next((p for p in channel.proxies.values() if p.record.id == client_id), None)
            if proxy is None:
                listing = self._home.command(
                    "esmonitorchnl", "-g", channel.record.group, "-c", channel.record.name
                )
                raise CommandError(f"{path} has no client {client_id}; see which it has: {listing}")
            queue, backlog = proxy.subscription, proxy.own_backlog
            absence.reclaim(broker, proxy)
        with self._engine.lock:
            while queue and not channel.removed and queue.unheld:
                removed = housekeeping.empty(broker, queue, housekeeping.PER_TURN)
                self._engine.breathe()
                self._tell(emit, removed)
        return backlog

    def tidy(self, *, path: str) -> Json:
        """Remove the admins with no proxies, and then the filters that are attached to nothing."""
        with self._engine.exclusive() as broker:
            channel = self._channel(path)
            return {
                "admins": admins.reclaim(broker, channel),
                "filters": filtering.reclaim(broker, 0, channel),
            }

    def transactions(self) -> Json:
        broker = self._broker
        with self._engine.lock:
            return {
                "open": [
                    {
                        "id": transaction.id,
                        "channel": transaction.channel.path,
                        "client": transaction.owner.label,
                        "age": broker.now() - transaction.began_at,
                        "remaining": max(transaction.deadline - broker.now(), 0),
                        "held": len(transaction.held),
                        "pushed": len(transaction.drafts),
                        "rollback_only": transaction.doom is not None,
                    }
                    for transaction in sorted(broker.transactions, key=lambda each: each.began_at)
                ],
                "in_doubt": [
                    {**branch._asdict(), "age": broker.wall() - broker.decisions[branch[:3]].decided_at}
                    for branch in decisions.unfinished(broker)
                ],
            }

    def roll_back(self, *, transaction_id: int) -> None:
        with self._engine.exclusive() as broker:
            found = [each for each in broker.transactions if each.id == transaction_id]
            if not found:
                raise CommandError(f"no transaction {transaction_id} is open; estran list shows them")
            transactions.spoil(broker, found[0])

    def resolve(self, *, branch: list[str | int]) -> bool | None:
        """As ES::Service::resolve, for recovery while the service is down."""
        with self._engine.exclusive() as broker:
            return sessions.resolve(broker, decisions.Branch._make(branch))

    def finish(self, *, branches: list[list[str | int]]) -> None:
        with self._engine.exclusive() as broker:
            decisions.finish(broker, [decisions.Branch._make(branch) for branch in branches])
