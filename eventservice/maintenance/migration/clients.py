"""One channel's proxies. Formats 1 and 2 had no subscription: a proxy owned each queue.

catching up, or parked    its subscription is filled from where it stopped
the same, if history no longer reaches that far, or replaced
                          it is reclaimed, so its owner finds its proxy disconnected
a shared subscription     a named one, with its workers' filters
"""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from eventservice.core.event import PLAIN_RANK
from eventservice.core.ledger import Ledger
from eventservice.core.log.history import History
from eventservice.core.log.log import Log
from eventservice.core.records import (
    FACTORY_GROUPS,
    ChannelRecord,
    ProxyRecord,
    SessionRecord,
    SubscriptionRecord,
)
from eventservice.core.schema import (
    PLACE,
    QUEUE_ROW,
    SHARED,
    ChannelKeys,
    Store,
    is_sound,
    rows_under,
    u32,
    u64,
)
from eventservice.core.subscription.subscription import UNNAMED
from eventservice.maintenance.draft import Draft
from eventservice.maintenance.migration.old import OldKeys

Fields = dict[str, Any]

_KEPT = {each.name for each in fields(ProxyRecord)}


def _old_fields(row: bytes) -> Fields | None:
    """None for a damaged row, and for one of format 3."""
    found: Fields = json.loads(row) if is_sound(row) else {}
    return found if found and "constraint" not in found else None


def _proxy(was: Fields) -> ProxyRecord:
    new = {name: value for name, value in was.items() if name in _KEPT}
    new["subscription"], new["claimed"] = was.get("member_of", 0), was.get("claimed", True)
    return ProxyRecord(**new, constraint=next(iter(was.get("constraints", ())), ""))


def _disconnected(was: Fields) -> ProxyRecord:
    since = was.get("dormant_since") or time.time()
    return _proxy(was).changed(connected_at=0, callback="", claimed=False, dormant_since=since)


class OldClients:
    def __init__(self, store: Store, channel_id: int) -> None:
        self._store = store
        self.keys = keys = ChannelKeys(channel_id)
        self.old = OldKeys(keys)
        row, *shared = store.get_many(
            [keys.record, self.old.lengths + u32(SHARED), keys.queue(SHARED).record]
        )
        # Only salvage meets a channel that has no record.
        self.channel = ChannelRecord.decode(row) if row else ChannelRecord("", "", ptp=any(shared))
        found = (_old_fields(row) for _, row in rows_under(store, keys.proxy("")))
        self._proxies = {each["id"]: each for each in found if each}
        self.successions: dict[int, Fields] = {
            int.from_bytes(key[-4:]): json.loads(row) for key, row in rows_under(store, self.old.successions)
        }
        self.heirs = {gone: n for n, each in self._proxies.items() for gone in each.get("inherits", ())}

    # ---- Where their deliveries go ----

    def has_queue(self, number: int) -> bool:
        return number in self._proxies

    def new_key(self, key: bytes) -> bytes:
        return self.keys.bulk + b"d" + key.removeprefix(self.old.deliveries)

    def before_the_fill(self, queue_id: int) -> Iterator[tuple[bytes, bytes]]:
        """The old and new keys of what is left of a queue that was catching up.

        A fill puts each event at its own id. The copies that were made so far have later ones, so they move.
        """
        state = self._proxies.get(queue_id, {}).get("catch_up")
        if not state or state["cursor"] >= state["end"]:
            return
        plain, prefix = (
            self.old.deliveries + u32(queue_id) + u64(PLAIN_RANK),
            self.keys.queue(queue_id).deliveries,
        )
        first = int(state["cursor"]) - sum(1 for _ in rows_under(self._store, plain))
        for sequence, (key, _) in enumerate(rows_under(self._store, plain), first):
            yield (
                key,
                prefix
                + (PLACE.pack(PLAIN_RANK, sequence) if sequence > 0 else u64(PLAIN_RANK - 1) + key[-8:]),
            )

    # ---- Their records ----

    def convert(self, draft: Draft, sessions: Sequence[SessionRecord]) -> None:
        """Call this once the channel's events have been converted."""
        keys = self.keys
        for page in draft.pages(keys.dormant("")):
            for key, row in page:
                if was := _old_fields(row):
                    draft.rows[key] = (_disconnected if was.get("resume_from") else _proxy)(was).encode()
        history = History(Log(keys, self._store, Ledger(), persistent=True))
        for key, part in ((keys.ledger, history.log), (keys.history_totals, history)):
            if stored := draft.get(key):
                part.load(stored)
        for was in self._proxies.values():
            self._convert_proxy(draft, was, history, sessions)
        for number, succession in self.successions.items():
            heir = succession["heir"] if succession["hand_over"] else 0
            ended = SubscriptionRecord(number, ended=True, reclaimed=True, heir=heir)
            draft.rows |= {
                keys.subscription(number): ended.encode(),
                self.old.successions + u32(number): None,
            }
        draft.write()

    def _convert_proxy(
        self, draft: Draft, was: Fields, history: History, sessions: Sequence[SessionRecord]
    ) -> None:
        keys, proxy = self.keys, _proxy(was)
        draft.rows[keys.proxy(proxy.key)] = proxy.encode()
        if self.channel.ptp or proxy.role == "supplier" or proxy.subscription or not proxy.connected_at:
            return
        record = _subscription(was, history)
        if record.ended:
            draft.rows |= {keys.proxy(proxy.key): None, keys.dormant(proxy.key): _disconnected(was).encode()}
        elif name := was.get("subscription"):
            draft.rows[keys.proxy(proxy.key)] = None
            record = record.changed(name=name, workers=self._workers(was, sessions))
        draft.rows[keys.subscription(record.id)] = record.encode()
        if not record.ended and not draft.get(queue_key := keys.queue(record.id).record):
            draft.rows[queue_key] = QUEUE_ROW.pack(0, 0, 0, 0, 0)

    def _workers(self, was: Fields, sessions: Sequence[SessionRecord]) -> dict[str, str]:
        channel = self.channel
        source = channel.name if channel.group in FACTORY_GROUPS else f"{channel.group}/{channel.name}"
        members = (
            each for each in sessions if (each.source, each.subscription) == (source, was["subscription"])
        )
        workers = {each.name or UNNAMED + each.constraint: each.constraint for each in members}
        # It goes on collecting all that it did, also for a worker whose session has been removed.
        unclaimed = {*(was["constraints"] or [""])} - {*workers.values()}
        return workers | {UNNAMED + each: each for each in sorted(unclaimed)}


def _subscription(was: Fields, history: History) -> SubscriptionRecord:
    state = was.get("catch_up") or {}
    since, cursor = state.get("since", 0), int(state.get("cursor") or was.get("resume_from", 0))
    end = history.log.ledger.next_id if was.get("resume_from") else int(state.get("end", 0))
    if not 0 < cursor < end:
        # Format 1 noted only the time at which it began to collect.
        first_id = was.get("first_id") or history.log.first_id_since(was["connected_at"])
        return SubscriptionRecord(was["id"], first_id=first_id)
    has_gap = cursor < history.complete_from
    if has_gap and not since:
        return SubscriptionRecord(was["id"], ended=True, reclaimed=True)
    return SubscriptionRecord(
        was["id"], first_id=cursor, fill_at=cursor, fill_end=end, since=since,
        complete_since=history.lost_until if has_gap else 0,
    )  # fmt: skip
