"""Making the sound rows of a damaged store consistent again, and saying what is lost.

Records, deliveries, payloads and checkpoints are kept. Ledgers, lengths, reference counts and indexes only
repeat what those say, so they are worked out anew. Events that are lost count as discarded.
"""

import json
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from eventservice.core import history, large, prepared, schema
from eventservice.core.event import SMALL_PAYLOAD, Delivery
from eventservice.core.ledger import DEAD, DISCARDED, QUEUED, Ledger, RefCount
from eventservice.core.queue.queue import index_keys, keeps_order
from eventservice.core.quota import ROW_BYTES
from eventservice.core.records import (
    AdminRecord,
    ChannelRecord,
    ProxyRecord,
    ServiceRecord,
    new_key,
    token_of,
)
from eventservice.core.schema import (
    BULK,
    CHANNELS,
    DEAD_LETTERS,
    SCHEDULED,
    SHARED,
    ChannelKeys,
    Rows,
    Store,
    end_of,
    rows_under,
    u32,
    u64,
)
from eventservice.maintenance.copying import Copy

SALVAGED = "salvaged"  # the group of channels whose own record is lost
MAX_WRITE_ROWS = 10_000
MAX_LISTED_RANGES = 100


def salvage(rows: Iterable[tuple[bytes, bytes]], store: Store) -> tuple[Copy, dict[str, list[str]]]:
    """Fill an empty store from these rows. Also returns the losses by channel, and the service's under ""."""
    copy, damaged_keys = Copy(store), set()
    for key, value in rows:
        if schema.is_sound(value):
            copy.add([(key, value)])
        else:
            damaged_keys.add(key)
    copy.flush()

    removed = {int.from_bytes(key[-4:]) for key, _ in rows_under(store, schema.TOMBSTONES)}
    ids = {*_channel_ids(store, CHANNELS), *_channel_ids(store, BULK)}
    channels = [_ChannelRepair(store, channel_id) for channel_id in sorted(ids - removed)]
    by_prefix = {prefix: each for each in channels for prefix in (each.keys.record, each.keys.bulk)}

    losses, others = [], 0
    for key in damaged_keys:
        if channel := by_prefix.get(key[: len(BULK) + 4]) or by_prefix.get(key[: len(CHANNELS) + 4]):
            channel.damaged_keys.append(key)
        else:
            others += 1
    if others:
        losses.append(f"{others} rows of groups, sessions, transactions or the service itself are damaged")
    losses += _repair_large_commits(store, damaged_keys)
    if not (service := copy.service_record):
        service = ServiceRecord(copy.store_id)
        losses.append(
            "its settings are lost, and so may be those of groups, and sessions and their decisions"
        )
    found = {"": losses} | dict(channel.run() for channel in channels)
    for key, row in list(rows_under(store, schema.PREPARED)):
        if not prepared.channels_named(row) <= ids:
            store.write({key: None}, grows=False)
            xid = key.removeprefix(schema.PREPARED).decode()
            losses.append(f"the prepared transaction {xid} is rolled back, because a channel of it is lost")
    copy.seal(replace(service, last_channel=max([service.last_channel, *ids, *removed])))
    return copy, {name: lines for name, lines in found.items() if lines}


def _repair_large_commits(store: Store, damaged_keys: set[bytes]) -> list[str]:
    """A decision counts by being there. Without it, the slices that are still to be applied would go."""
    keys = [key for key in damaged_keys if key.startswith(schema.LARGE)]
    row = json.dumps(large.NO_SESSION).encode()
    store.write({key: row for key in keys if len(key) == large.DECISION_KEY_SIZE}, grows=True)
    decisions = [key[: large.DECISION_KEY_SIZE] for key in keys if len(key) > large.DECISION_KEY_SIZE]
    if lost := sum(map(bool, store.get_many(decisions))):
        return [
            f"{lost} parts of a large commit are lost; events that it sent are gone, or consumed ones return"
        ]
    return []


def _channel_ids(store: Store, prefix: bytes) -> Iterator[int]:
    start = prefix
    while rows := store.scan(start, end_of(prefix), 1):
        channel_id = int.from_bytes(rows[0][0][len(prefix) :][:4])
        yield channel_id
        start = end_of(prefix + u32(channel_id))


class _ChannelRepair:
    def __init__(self, store: Store, channel_id: int) -> None:
        self.keys = ChannelKeys(channel_id)
        self.damaged_keys: list[bytes] = []
        self._store = store
        self._id = channel_id
        self._losses: list[str] = []
        self._rows: Rows = {}
        self._ledger = Ledger()
        self._lengths: Counter[int] = Counter()
        self._lost_ids: set[int] = set()
        self._dropped: Counter[int] = Counter()  # by queue: the deliveries of those events
        self._shared: defaultdict[int, RefCount] = defaultdict(lambda: RefCount(0))
        self._referred_to: set[bytes] = set()  # the keys of payloads and checkpoints

    def run(self) -> tuple[str, list[str]]:
        keys = self.keys
        old_lengths = {int.from_bytes(k[-4:]): int.from_bytes(v) for k, v in self._under(keys.record + b"q")}
        for derived in (keys.record + b"q", keys.bulk + b"x", keys.refcounts):
            for key, _ in self._under(derived):
                self._put(key, None)
        self._flush()
        for key, row in self._under(keys.bulk + b"q"):
            self._keep_delivery(key, Delivery.decode(key, row))
        self._repair_history()
        for prefix in (keys.payloads, keys.bulk + b"s"):
            for key, _ in rows_under(self._store, prefix, page=10):
                if key not in self._referred_to:
                    self._put(key, None)
        self._pair_remembered_keys()
        self._note_losses(old_lengths)
        record = self._repair_records()
        if record.persistent:
            self._write_counts()
        self._flush()
        return f"{record.group}/{record.name}", self._losses

    def _under(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return rows_under(self._store, prefix)

    def _get(self, key: bytes) -> bytes | None:
        return self._store.get_many([key])[0]

    def _put(self, key: bytes, row: bytes | None) -> None:
        self._rows[key] = row
        if len(self._rows) >= MAX_WRITE_ROWS:
            self._flush()

    def _flush(self) -> None:
        self._store.write(self._rows, grows=True)
        self._rows = {}

    # ---- Events ----

    def _keep_delivery(self, key: bytes, delivery: Delivery) -> None:
        queue_id, ledger = self._queue_of(key), self._ledger
        ledger.next_id = max(ledger.next_id, delivery.sequence + 1)
        parts = [self.keys.checkpoint(delivery.origin, delivery.id)] if delivery.checkpoint_size else []
        if delivery.shared or delivery.size > SMALL_PAYLOAD:
            parts.append(self.keys.payloads + u64(delivery.id))
        if delivery.damaged or None in self._store.get_many(parts):
            self._lost_ids.add(delivery.id)
            self._dropped[queue_id] += 1
            self._put(key, None)
            return
        self._referred_to.update(parts)
        self._lengths[queue_id] += 1
        for index_key in index_keys(keeps_order(queue_id), self.keys.queue(queue_id)[1], delivery):
            self._put(index_key, key)
        ledger.size += (
            ROW_BYTES + delivery.checkpoint_size + delivery.size * (delivery.id not in self._shared)
        )
        if not delivery.shared:
            ledger.counts[DEAD if queue_id == DEAD_LETTERS else QUEUED] += 1
        elif queue_id == DEAD_LETTERS:
            self._shared[delivery.id].dead += 1
        else:
            self._shared[delivery.id].queued += 1

    def _queue_of(self, key: bytes) -> int:
        return int.from_bytes(key[len(self.keys.bulk) + 1 :][:4])

    def _repair_history(self) -> None:
        """Keep the rows whose payloads are there, and that no queued event shares."""
        keys, size, count, sequence = self.keys, 0, 0, 0
        for key, row in self._under(keys.history):
            entries = history.decode(row)
            finals = [each for each in entries if each.flags & history.FINAL]
            owned = [keys.payloads + u64(each.id) for each in finals if each.payload is None]
            sequence = max(sequence, int.from_bytes(key[-8:]) + 1)
            self._ledger.next_id = max(self._ledger.next_id, *(each.id + 1 for each in entries))
            if None in self._store.get_many(owned) or self._referred_to.intersection(owned):
                self._put(key, None)
                continue
            self._referred_to.update(owned)
            size, count = size + history.totals(row)[0], count + len(finals)
        old = self._get(keys.history_totals)
        if not (old or size):
            return
        old_size, old_count, old_sequence, complete_from = (
            schema.HISTORY_TOTALS.unpack(old) if old else (0,) * 4
        )
        if old_size != size:  # no subscriber may resume across the gap
            ledger = self._get(keys.ledger)
            complete_from = max(self._ledger.next_id, schema.LEDGER_ROW.unpack(ledger)[0] if ledger else 0)
            self._losses.append(f"its history is incomplete, and has {count} events; it had {old_count}")
        row = schema.HISTORY_TOTALS.pack(size, count, max(sequence, old_sequence), complete_from)
        self._put(keys.history_totals, row)

    def _pair_remembered_keys(self) -> None:
        """Each key has two rows, and either is enough to make the other."""
        keys = self.keys
        dated = {
            keys.remembered + key[len(keys.bulk) + 9 :] for key, _ in self._under(keys.remembered_by_age)
        }
        known = {key for key, _ in self._under(keys.remembered)}
        for key in dated - known:
            self._put(key, b"")
        for key in known - dated:
            self._put(
                keys.remembered_by_age + u64(int(time.time() * 1000)) + key[len(keys.remembered) :], key
            )
        self._ledger.size += ROW_BYTES * len(dated | known)

    def _note_losses(self, old_lengths: dict[int, int]) -> None:
        for key in self.damaged_keys:
            if key.startswith(self.keys.bulk + b"q"):
                self._lost_ids.add(int.from_bytes(key[-8:]))
                self._dropped[self._queue_of(key)] += 1
        if ids := sorted(self._lost_ids - {0}):
            self._losses.append(f"{len(ids)} events are damaged: {_ranges(ids)}")
        if 0 in self._lost_ids:
            self._losses.append("the dead letters that stood for missing events are left out")
        for queue_id, length in old_lengths.items():
            missing = length - self._lengths[queue_id] - self._dropped[queue_id]
            where = {DEAD_LETTERS: "the dead letters", SHARED: "the queue"}.get(
                queue_id & ~SCHEDULED, f"the backlog of consumer {queue_id & ~SCHEDULED}"
            )
            if missing > 0:
                self._losses.append(f"{missing} events are missing from {where}")
            elif missing < 0:
                self._losses.append(
                    f"{where} has {-missing} events too many; consumed ones may have returned"
                )
        if records := sum(
            key.startswith((self.keys.record, self.keys.dormant(""))) for key in self.damaged_keys
        ):
            self._losses.append(f"{records} records of its settings, clients, filters or counts are damaged")

    def _write_counts(self) -> None:
        ledger, old = self._ledger, Ledger()
        if row := self._get(self.keys.ledger):
            old.load(row)
        elif ledger.next_id > 1:
            self._losses.append("its ledger is lost, so it cannot be told whether events are missing")
        for event_id, count in self._shared.items():
            ledger.counts[QUEUED if count.queued else DEAD] += 1
            self._put(self.keys.refcounts + u64(event_id), count.encode())
        ledger.counts[DEAD + 1 :] = old.counts[DEAD + 1 :]
        ledger.counts[DISCARDED] += max(old.accepted - sum(ledger.counts), 0)
        fields = max(ledger.next_id, old.next_id), sum(ledger.counts), ledger.size, *ledger.counts
        self._put(self.keys.ledger, schema.LEDGER_ROW.pack(*fields))
        for queue_id, length in self._lengths.items():
            self._put(self.keys.queue(queue_id)[2], u64(length))

    # ---- Records ----

    def _repair_records(self) -> ChannelRecord:
        keys = self.keys
        admins = {(a.role, a.id) for a in (AdminRecord.decode(v) for _, v in self._under(keys.record + b"a"))}
        proxies = [ProxyRecord.decode(row) for _, row in self._under(keys.proxy(""))]
        subscriptions = {queue_id & ~SCHEDULED for queue_id in self._lengths} - {DEAD_LETTERS}
        if row := self._get(keys.record):
            record = ChannelRecord.decode(row)
        else:
            token = token_of(proxies[0].key) if proxies else secrets.token_hex(6)
            record = ChannelRecord(
                SALVAGED, f"channel-{self._id}", SHARED in subscriptions, id=self._id, token=token
            )
            self._losses.append("its name and settings are lost")
        used = [record.last_node, *subscriptions, *(proxy.id for proxy in proxies), *(n for _, n in admins)]
        record = replace(record, last_node=max(used))
        self._put(keys.record, record.encode())

        filters = {key[len(keys.filter("")) :].decode() for key, _ in self._under(keys.filter(""))}
        for proxy in proxies:
            if proxy.member_of and proxy.member_of not in {each.id for each in proxies}:
                self._put(keys.proxy(proxy.key), None)
            elif proxy.admin and (proxy.role, proxy.admin) not in admins:
                self._put(keys.proxy(proxy.key), replace(proxy, admin=0).encode())
                self._losses.append(f"client {proxy.id} has lost its admin, with that admin's filters")
            if any(token_of(key) == record.token and key not in filters for key in proxy.filters.values()):
                self._losses.append(f"client {proxy.id} has lost a filter")
        # Without a subscriber, the service would remove these events.
        for queue_id in sorted(subscriptions - {SHARED} - {proxy.id for proxy in proxies}):
            self._put(keys.succession(queue_id), None)
            name = f"{SALVAGED}-{self._id}-{queue_id}"
            proxy = ProxyRecord(
                id=queue_id, role="consumer", key=new_key(record), mode="pull", form="session", session=name,
                connected_at=time.time(),
            )  # fmt: skip
            self._put(keys.proxy(proxy.key), proxy.encode())
            self._losses.append(f"consumer {queue_id} is lost; its backlog waits for the name {name}")
        return record


def _ranges(numbers: list[int]) -> str:
    """As in "3, 7-9"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:MAX_LISTED_RANGES]]
    return ", ".join(texts) + (", ..." if runs[MAX_LISTED_RANGES:] else "")
