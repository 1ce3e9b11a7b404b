"""Reading what the service holds, and checking that its parts agree with each other."""

from dataclasses import replace
from functools import lru_cache

from eventservice.maintenance.audit import audit
from eventservice.core import history, ledger, schema
from eventservice.core.event import Delivery
from eventservice.core.schema import rows_under, u64
from eventservice.core.timers import NEVER
from eventservice.service.api import Service
from tests.simulation.model import DEAD, QUEUED, SCHEDULED, CopyId, number_of
from tests.simulation.past import Archive, Entry


def contents(channel, store):
    """Its part of a View. A persistent channel's is read from its rows alone."""
    keys, copies, stamps = channel.keys, {}, {}
    if channel.persistent:
        deliveries = [Delivery.decode(*row) for row in rows_under(store, keys.bulk + b"q")]
    else:
        queues = [queue for queue in channel.all_queues() if queue.length]
        deliveries = [each for queue in queues for each in queue.listing(queue.prefix, queue.length)]
    for delivery in deliveries:
        queue = int.from_bytes(delivery.key[-20:-16])
        place = DEAD if queue == schema.DEAD_LETTERS else SCHEDULED if queue & schema.SCHEDULED else QUEUED
        payload = delivery.payload or store.get_many([keys.payloads + u64(delivery.id)])[0]
        assert payload, f"event {delivery.id} of {channel.path} has lost its payload"
        name = CopyId(channel.id, delivery.origin, number_of(payload))
        assert name not in copies, f"{name} is stored twice"
        copies[name], stamps[name] = (place, b""), (delivery.id, delivery.replayed)
        if delivery.checkpoint_size:
            copies[name] = place, store.get_many([keys.checkpoint(delivery.origin, delivery.id)])[0]
    known = [key for key, _ in rows_under(store, keys.remembered)]
    dated = {key: by_age for by_age, key in rows_under(store, keys.remembered_by_age)} if known else {}
    remembered = {(channel.path, key[len(keys.remembered) :]): dated.get(key) for key in known}
    entries = {}
    for _, row in rows_under(store, keys.history):
        entries |= _entries(row)
    return copies, remembered, stamps, Archive(channel.path, entries, channel.history.complete_from)


@lru_cache(1000)
def _entries(row):
    return {
        (each.origin, each.id): Entry(each.fate, number_of(each.payload or b"0"), each.is_original)
        for each in history.decode(row)
        if each.has_ended
    }


def check_rows(broker, disk):
    problems = audit(broker, disk.rows(), readable=bool)
    assert not problems, problems


def check_reload(broker, disk):
    """A restart would find the records that memory has."""

    def records(broker):
        channels = [channel for channel in broker.channels.values() if channel.persistent]
        return {
            "service": broker.record,
            "channels": {key: channel.record for key, channel in broker.channels.items()},
            "ledgers": {channel.path: channel.ledger for channel in channels},
            "proxies": {k: p.record for k, p in broker.directory.proxies.items() if p.channel.persistent},
            "filters": {k: f.record for k, f in broker.directory.filters.items() if f.channel.persistent},
            # What was skipped on volatile channels is counted only in memory.
            "sessions": {k: replace(s.record, skipped=0) for k, s in broker.sessions.by_token.items()},
            "decisions": broker.sessions.decisions.by_commit,
            "prepared": {xid for xid, each in broker.prepared.by_xid.items() if each.stored},
        }

    loaded = records(Service(disk, on_broken=None).broker)
    for kind, in_memory in records(broker).items():
        assert loaded[kind] == in_memory, f"memory has {in_memory}, and the store {loaded[kind]}"


def check_ledger(channel, copies, stamps):
    queued = {stamps[name][0] for name, (place, _) in copies.items() if place != DEAD}
    dead = {stamps[name][0] for name in copies} - queued
    counts = channel.ledger.counts
    assert (counts[ledger.QUEUED], counts[ledger.DEAD]) == (len(queued), len(dead)), (channel.ledger, copies)
    assert sum(counts) == channel.ledger.accepted and min(counts) >= 0, channel.ledger


def check_room(broker, overdraft):
    """No limit is exceeded but by the model's overdraft, which lapses when all that is promised fits."""
    channels = broker.channels.values()
    limits = [(c.path, c.ledger.counts[ledger.QUEUED], c.reserved, c.max_queued) for c in channels]
    for each in channels:
        if each.present_backlog() is not None:  # what only absent subscribers hold does not count
            queued = each.ledger.counts[ledger.QUEUED] + each.reserved
            overdraft[each.path] = max(overdraft[each.path], queued - each.max_queued)
    for name, quota in (("disk", broker.disk), ("memory", broker.memory)):
        assert quota.used == sum(c.ledger.size for c in channels if c.quota is quota), quota
        assert quota.reserved >= 0, quota
        limits.append((name, quota.used, quota.reserved, quota.limit))
    for name, used, reserved, limit in limits:
        assert used <= limit + overdraft[name], f"{name} holds {used}, and its limit is {limit}"
        if used + reserved <= limit:
            overdraft[name] = 0


def check_wake_ups(broker):
    """No consumer sleeps next to an event that it could take, unless another is about to look."""

    def sleeps(proxy):
        """A call that waits for a batch to fill is woken by the clock."""
        call, queue = proxy.consumer.call, proxy.consumer.queue
        return call in queue.waiters or (call in queue.watchers and "PacingInterval" not in proxy.qos)

    def will_look(proxy):
        consumer = proxy.consumer
        retries = any(not each.order_key for each in consumer.queue.delayed.values())
        if consumer.backoff.outage or (consumer.backoff.in_order and retries):
            return True  # when its timer runs
        return consumer.call and not sleeps(proxy)

    for clients in broker.clients.values():
        for queue in clients.channel.queues.values():
            if (queue.waiters or queue.watchers) and queue.has_ready:
                readers = [p for p in clients.proxies.values() if p.consumer and p.consumer.queue is queue]
                if any(sleeps(p) and not p.consumer.selector for p in readers):
                    awake = any(map(will_look, readers)) or not _has_unblocked(queue)
                    assert awake, f"a consumer of {clients.channel.path} sleeps while an event is ready"


def _has_unblocked(queue):
    """Whether an event waits that follows no other of its order key."""
    keys = set()
    everything = [
        *queue.in_flight.values(),
        *queue.delayed.values(),
        *queue.ready_after(queue.prefix, queue.length),
    ]
    for each in sorted(everything, key=lambda each: each.key):
        if not (each.order_key in keys or each.key in queue.in_flight or each.key in queue.delayed):
            return True
        keys.update([each.order_key] if each.order_key else ())
    return False


def check_timers(broker, model):
    """What has a deadline has a timer. A later event could otherwise start it, and hide the lapse."""
    for path in model.awaiting_expiry():
        assert broker.channels[path].tidy_timer.due != NEVER, (
            f"nothing will expire the keys or events of {path}"
        )
    for channel in broker.channels.values():
        schedule = channel.schedule
        if any(queue.has_ready for n, queue in schedule.queues.items() if n not in schedule.held_back):
            assert channel.schedule.timer.due != NEVER, (
                f"nothing will release the postponed events of {channel.path}"
            )


def history_is_too_large(broker):
    size = sum(channel.history.size for channel in broker.channels.values())
    return size > max(min(broker.settings["keepsize"], broker.disk.limit - broker.disk.used), 0)


def held(broker):
    """What should be given back once the clients have been silent for long enough."""
    for channel in broker.channels.values():
        if channel.reserved:
            yield f"{channel.path} has room reserved for {channel.reserved} events"
        for queue in channel.all_queues():
            if queue.in_flight:
                yield f"queue {queue.id} of {channel.path} has deliveries in flight"
    for quota in (broker.disk, broker.memory):
        if quota.reserved:
            yield f"{quota.reserved} bytes are reserved"
    if history_is_too_large(broker):
        yield "history is over its limit"
    transactions = broker.directory.transactions
    if transactions.all or transactions.size:
        yield f"{len(transactions.all)} transactions are open, with {transactions.size} bytes"
