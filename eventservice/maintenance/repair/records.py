"""Making a channel's records fit each other, and the queues that are left."""

import secrets
import time

from eventservice.core.records import (
    AdminRecord,
    ChannelRecord,
    ProxyRecord,
    SubscriptionRecord,
    new_key,
    token_of,
)
from eventservice.core.schema import QUEUE_ROW, ChannelKeys, rows_under
from eventservice.maintenance.draft import Draft

SALVAGED = "salvaged"  # the group of channels whose own record is lost


def repair_records(
    draft: Draft, channel_id: int, ptp: bool, queues: set[int], losses: list[str]
) -> ChannelRecord:
    """`queues` are the ids of the MultiCast subscriptions that hold events. Adds to `losses`."""
    keys, store = ChannelKeys(channel_id), draft.store
    admins, filters, proxy_rows, subscription_rows = (dict(rows_under(store, each)) for each in keys.clients)
    proxies = [ProxyRecord.decode(row) for row in proxy_rows.values()]
    subscriptions = {each.id: each for each in map(SubscriptionRecord.decode, subscription_rows.values())}
    if row := draft.get(keys.record):
        record = ChannelRecord.decode(row)
    else:
        token = token_of(proxies[0].key) if proxies else secrets.token_hex(6)
        record = ChannelRecord(SALVAGED, f"channel-{channel_id}", ptp, id=channel_id, token=token)
        losses.append("its name and settings are lost")
    endpoints = [*proxies, *map(AdminRecord.decode, admins.values())]
    used = [record.last_node, *queues, *subscriptions, *(each.id for each in endpoints)]
    record = record.changed(last_node=max(used))
    draft.rows[keys.record] = record.encode()

    for proxy in proxies:
        if proxy.admin not in (0, proxy.subscription) and keys.admin(proxy.role, proxy.admin) not in admins:
            draft.rows[keys.proxy(proxy.key)] = proxy.changed(admin=0).encode()
            losses.append(f"client {proxy.id} has lost its admin, with that admin's filters")
        if any(
            token_of(key) == record.token and keys.filter(key) not in filters
            for key in proxy.filters.values()
        ):
            losses.append(f"client {proxy.id} has lost a filter")
    if not ptp:
        named = {each.subscription for each in endpoints} - {0}
        owned = {p.id for p in proxies if p.role == "consumer" and p.connected_at and not p.subscription}
        for number in sorted({*queues, *subscriptions, *named, *owned}):
            known = subscriptions.get(number) or SubscriptionRecord(number)
            losses += _repair_subscription(draft, record, known, number in named, number in owned)
    draft.write()
    return record


def _repair_subscription(
    draft: Draft, channel: ChannelRecord, record: SubscriptionRecord, is_named: bool, has_owner: bool
) -> list[str]:
    keys, losses = ChannelKeys(channel.id), []
    name = f"{SALVAGED}-{channel.id}-{record.id}"
    if is_named and not (record.name or record.ended):
        record = record.changed(name=name)
        losses.append(f"subscription {record.id} has lost its name and filters, and is now {name}")
    elif not (record.name or record.ended or has_owner):
        proxy = ProxyRecord(
            id=record.id, role="consumer", key=new_key(channel), mode="pull", form="session", session=name,
            connected_at=time.time(), claimed=True,
        )  # fmt: skip
        draft.rows[keys.proxy(proxy.key)] = proxy.encode()
        losses.append(f"consumer {record.id} is lost; its backlog waits for the name {name}")
    draft.rows[keys.subscription(record.id)] = record.encode()
    if channel.persistent and not draft.get(key := keys.queue(record.id).record):
        draft.rows[key] = bytes(QUEUE_ROW.size)
    return losses
