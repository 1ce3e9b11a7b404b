"""Subscriptions: declaring, listing, changing and ending them."""

from collections import Counter

from eventservice.core.broker import check_name
from eventservice.core.clients.clients import Clients
from eventservice.core.clients.presence import CONNECTED
from eventservice.core.clients.proxy import Proxy
from eventservice.core.records import SubscriptionRecord
from eventservice.core.subscription.subscription import UNNAMED, Subscription, test_of
from eventservice.errors import CommandError, UsageError
from eventservice.filters import InvalidConstraint
from eventservice.network import networks
from eventservice.service.operations.base import Json, Part, Steps, exclusive, streamed
from eventservice.settings import NETWORKS


def checked_fields(where: str | None, addresses: str | None) -> Json:
    """For a subscription's record, of those that are given."""
    fields: Json = {}
    if where is not None:
        try:
            test_of(where)
        except InvalidConstraint as error:
            raise UsageError(f"--where: {error}") from None
        fields["where"] = where.strip()
    if addresses is not None:
        fields["addresses"] = NETWORKS.take("--from", addresses)
    return fields


def with_fields(record: SubscriptionRecord, fields: Json) -> SubscriptionRecord:
    """With a `where` it is declared, and no longer collects whatever its workers want."""
    if "where" in fields and not record.declared:
        record = record.changed(declared=True, narrowed=True)
    return record.changed(**fields)


def check_overlap(records: list[SubscriptionRecord]) -> None:
    """Of one channel's named subscriptions."""
    listed = sorted(
        ((each.version, each, record.name) for record in records for each in networks(record.addresses)),
        key=lambda each: (each[0], each[1].network_address, -each[1].num_addresses),
    )
    outer = listed[:1]
    for version, network, name in listed[1:]:
        if version != outer[0][0] or not network.overlaps(outer[0][1]):
            outer = [(version, network, name)]
        elif name != outer[0][2]:
            raise UsageError(f"--from: {network} of {name} overlaps {outer[0][1]} of {outer[0][2]}")


def oldest_age(subscription: Subscription) -> float | None:
    queue = subscription.queue
    heads = [*queue.oldest(1), *queue.in_flight.values()] if queue.length else []
    oldest = min((delivery.accepted_at for delivery in heads), default=None)
    return None if oldest is None else max(subscription.channel.runtime.wall() - oldest, 0)


def is_missing(proxy: Proxy) -> bool:
    """A worker, or a named subscription's consumer, of which there is only the record."""
    comes_anew = proxy.record.form == "session" or proxy.record.subscription
    return bool(comes_anew) and proxy.presence.state is CONNECTED and not proxy.presence.is_attached


def live_consumers(clients: Clients) -> list[Proxy]:
    return [proxy for proxy in clients.connected("consumer") if not is_missing(proxy)]


def attached_consumers(clients: Clients) -> Counter[Subscription]:
    proxies = clients.proxies.values()
    return Counter(p.consumer.subscription for p in proxies if p.consumer and p.presence.is_attached)


class Subscribing(Part):
    def subscriptions(self, *, path: str = "*") -> list[Json]:
        """Of the channels that `path` names. That of a Point-To-Point channel is among them."""
        self._engine.flush()
        return [
            row for channel in self._matching(path) for row in self._rows(self._broker.clients_of(channel))
        ]

    def _rows(self, clients: Clients) -> list[Json]:
        channel = clients.channel
        consumers = [proxy for proxy in clients.proxies.values() if proxy.consumer]
        attached = attached_consumers(clients)
        owners = {proxy.own_subscription: proxy for proxy in consumers}
        rows = []
        for each in clients.subscriptions.by_id.values():
            record, owner = each.record, owners.get(each)
            rows.append({
                "channel": channel.path,
                "name": record.name or None,
                "id": record.id,
                "consumers": attached[each] if self._running else 0,
                "queued": each.backlog,
                "oldest": oldest_age(each),
                "dead": each.queue.stored.dead,
                "where": (owner.record.constraint if owner else record.where) or None,
                "from": record.addresses or None,
                "owner": owner and (owner.record.session or owner.record.address),
                "kept": owner.claimed if owner else True,
                "declared": record.declared,
                "workers": [
                    {"name": None if name.startswith(UNNAMED) else name, "where": where or None}
                    for name, where in record.workers.items()
                ],
                "complete_since": record.complete_since or None,
            })  # fmt: skip
        return rows

    def object_key(self, *, path: str, name: str | None = None) -> str:
        """Of a channel, or of its subscription with this name."""
        channel = self._channel(path)
        return channel.key if name is None else f"{channel.path}/{self._named(path, name).record.name}"

    def add_subscription(
        self, *, path: str, name: str, where: str = "", since: float | None = None, addresses: str = ""
    ) -> Json:
        """Returns once it has its events from `since`, or has to wait for room."""
        is_new = self._engine.with_turn(self._declare, path, name, where, since, addresses)
        while (found := self._named(path, name)).record.fill_end:
            fills = self._broker.clients_of(found.channel).subscriptions.fills
            if not self._engine.with_turn(fills[found.id].step):
                break
        return {"new": is_new, "id": found.id, "complete_since": found.record.complete_since or None}

    def _declare(self, path: str, name: str, where: str, since: float | None, addresses: str) -> bool:
        """False if it exists, just as asked for."""
        channel, fields = self._channel(path), checked_fields(where, addresses)
        clients = self._broker.clients_of(channel)
        if channel.record.ptp:
            raise UsageError(f"{path} is Point-To-Point, so it is one subscription already")
        if since and not channel.persistent:
            raise UsageError(f"{path} is volatile, so it has no history; leave out --since")
        if existing := clients.subscriptions.by_name.get(name):
            if existing.record.changed(declared=True, **fields) != existing.record:
                raise CommandError(f"{path} has a subscription {name} already; change it with essub set")
            return False
        check_name("subscription", name)
        others = [each.record for each in clients.subscriptions.by_name.values()]
        check_overlap([*others, SubscriptionRecord(0, name, **fields)])
        clients.subscribe(name, since or 0, declared=True, **fields)
        return True

    @exclusive
    def set_subscription(
        self,
        *,
        path: str,
        name: str,
        where: str | None = None,
        addresses: str | None = None,
        forget: str | None = None,
    ) -> None:
        """`forget` drops a worker's filter; "" drops those of the workers with no name."""
        found = self._named(path, name)
        record = with_fields(found.record, checked_fields(where, addresses))
        if forget is not None:
            kept = {
                n: f
                for n, f in record.workers.items()
                if not (n == forget if forget else n.startswith(UNNAMED))
            }
            if kept == record.workers:
                raise CommandError(f"{name} has no such worker; essub list --json shows them")
            record = record.changed(workers=kept, narrowed=True)
        named = self._broker.clients_of(found.channel).subscriptions.by_name.values()
        check_overlap([record, *(each.record for each in named if each is not found)])
        found.channel.save({found.channel.keys.subscription(record.id): record.encode()})
        found.take_up(record)

    @streamed
    @exclusive
    def remove_subscription(self, *, path: str, name: str, force: bool = False) -> Steps[int]:
        """Returns the size of its backlog."""
        found = self._named(path, name)
        if found.backlog and not force:
            raise CommandError(f"{name} has {found.backlog} events queued; consume them, or add --force")
        return (yield from self._end(found, None))

    @streamed
    @exclusive
    def reclaim(
        self, *, path: str, client_id: int, to: int | None = None, dry_run: bool = False
    ) -> Steps[int]:
        """Remove a client or a subscription. Returns the size of its backlog, which may be handed `to`."""
        clients = self._broker.clients_of(self._channel(path))
        found, heir = (self._subscription_with(clients, each) for each in (client_id, to))
        if to is not None and (not (found and heir) or found is heir):
            raise CommandError(
                "--to hands one MultiCast subscription's backlog to another; name two of those"
            )
        if heir and heir.record.fill_end:  # it would get some events twice
            raise CommandError(f"{heir.label} is still getting events from history; let it catch up first")
        if dry_run:
            return found.backlog if found else 0
        if found:
            return (yield from self._end(found, heir))
        proxy = self._client(clients, client_id)
        session = self._broker.sessions.by_name.get(proxy.record.session)
        if session and session.record.source == clients.channel.key and session.reader in (None, proxy):
            session.fence(None, source="")
        clients.disconnect([proxy], "removed by an operator", tell=True)
        return 0

    def _subscription_with(self, clients: Clients, number: int | None) -> Subscription | None:
        """None if this is the id of a client that has no subscription of its own."""
        found = (
            None if number is None or clients.channel.record.ptp else clients.subscriptions.by_id.get(number)
        )
        if number is not None and not found:
            self._client(clients, number)
        return found

    def _end(self, found: Subscription, heir: Subscription | None) -> Steps[int]:
        clients, backlog = self._broker.clients_of(found.channel), found.backlog
        owner = next((p.record.session for p in clients.proxies.values() if p.own_subscription is found), "")
        for session in [each for each in self._broker.sessions.by_token.values() if each.reads(found, owner)]:
            session.fence(None, source="")
        reason = f"handed to {heir.label} by an operator" if heir else "removed by an operator"
        clients.unsubscribe(found, reason, heir.id if heir else 0)
        yield None
        while not found.channel.removed and (removed := clients.subscriptions.drain()):
            self._engine.flush()
            yield removed
        self._engine.flush()
        return backlog

    def _named(self, path: str, name: str) -> Subscription:
        found = self._broker.clients_of(self._channel(path)).subscriptions.by_name.get(name)
        if found is None:
            listing = self._home.command("essub", "list", path)
            raise CommandError(f"{path} has no subscription {name}; see which it has: {listing}")
        return found
