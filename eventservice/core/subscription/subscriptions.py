"""One channel's subscriptions: making them, and dealing with the backlog of those that have ended."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from eventservice.core.channel.channel import PER_TURN, Channel
from eventservice.core.commit import Bequest, Commit
from eventservice.core.ledger import CONSUMED, Ledger
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.records import ChannelRecord, SubscriptionRecord
from eventservice.core.schema import QUEUE_ROW, SCHEDULED, SHARED, ChannelKeys, Rows
from eventservice.core.subscription.fill import Fill
from eventservice.core.subscription.subscription import Subscription
from eventservice.core.timers import Timer
from eventservice.errors import Cause, Refused
from eventservice.network import is_among, networks

MAX_NAMED = 10_000  # of one channel
HELD_SECONDS = 0.5  # between looks at an ended subscription whose events a transaction holds


def first_rows(record: SubscriptionRecord, channel: ChannelRecord, ledger: Ledger) -> Rows:
    keys = ChannelKeys(channel.id)
    queue: Rows = {keys.queue(record.id).record: _at_the_end(ledger)} if channel.persistent else {}
    return {keys.subscription(record.id): record.encode(), **queue}


def _at_the_end(ledger: Ledger) -> bytes:
    return QUEUE_ROW.pack(-ledger.broadcasts, ledger.last_broadcast + 1, 0, 0, 0)


class Subscriptions:
    def __init__(self, channel: Channel, away: set[int]) -> None:
        """It keeps its channel's id in `away` while it has a subscription that is not in use."""
        self._channel = channel
        self._away = away
        self.by_id: dict[int, Subscription] = {}
        self.by_name: dict[str, Subscription] = {}
        self.fills: dict[int, Fill] = {}
        self.ended: dict[int, SubscriptionRecord] = {}  # whose backlogs are being dealt with
        self._holdings: dict[Subscription, set[int]] = {}  # the events that each heir must not get again
        self._in_use: dict[Subscription, None] = {}  # those that are not away
        self._timer = Timer(channel.runtime.timers, self._drain_soon)
        self._step: Commit | None = None  # the last of draining
        self._step_size = 0
        if channel.record.ptp:
            self.load(SubscriptionRecord(SHARED))
        channel.room.present_backlog = self._present_backlog

    def loaded(self) -> None:
        """A queue that has lost its record is dealt with as one whose subscriber has gone."""
        for number in {each & ~SCHEDULED for each in self._channel.abandoned} - self.ended.keys():
            self.load(SubscriptionRecord(number, ended=True, reclaimed=True))
        self.count_heirs()

    def refresh(self) -> None:
        for subscription in self.by_id.values():
            if subscription.is_shared:
                subscription.refresh()

    def for_address(self, address: str) -> Subscription | None:
        listing = (each for each in self.by_name.values() if each.record.addresses)
        return next((each for each in listing if is_among(address, networks(each.record.addresses))), None)

    # ---- Making one: first `new_record`, then store its `rows`, and then `start` it ----

    def new_record(self, number: int, since: float = 0, **fields: Any) -> SubscriptionRecord:
        channel, history = self._channel, self._channel.history
        if channel.record.ptp or (since and not channel.persistent):
            raise Refused(Cause.WRONG_MODEL)
        if fields.get("name") and len(self.by_name) >= MAX_NAMED:
            raise Refused(Cause.TOO_MANY_CLIENTS)
        record = SubscriptionRecord(number, first_id=channel.ledger.next_id, **fields)
        if not since:
            return record
        first = max(channel.log.first_id_since(since), history.complete_from, 1)
        return self._with_gap(
            record.changed(since=since, first_id=first, fill_at=first, fill_end=channel.ledger.next_id)
        )

    def _with_gap(self, record: SubscriptionRecord) -> SubscriptionRecord:
        lost_until = self._channel.history.lost_until
        return record.changed(complete_since=lost_until) if 0 < record.since <= lost_until else record

    def rows(self, record: SubscriptionRecord) -> Rows:
        return first_rows(record, self._channel.record, self._channel.ledger)

    def start(self, record: SubscriptionRecord) -> None:
        if not self._channel.persistent:  # it went on taking events during the write
            record = record.changed(first_id=self._channel.ledger.next_id)
        self.load(self._with_gap(record))  # on a full disk, history may have given way to the write
        self.by_id[record.id].queue.load(_at_the_end(self._channel.ledger))

    def load(self, record: SubscriptionRecord) -> None:
        if record.ended:
            self.ended[record.id] = record
            self._recount()
            self._timer.start_in(0)
            return
        subscription = self.by_id[record.id] = Subscription(self._channel, record, self._note_away)
        self._note_away(subscription)
        if record.name:
            self.by_name[record.name] = subscription
            subscription.refresh()
            self._channel.runtime.notices.append(("subscription_changed", self._channel.path, record.name))
        if record.fill_end:
            self.fills[record.id] = Fill(subscription)

    # ---- Whose backlog counts toward -edmax ----

    def _note_away(self, subscription: Subscription) -> None:
        self._in_use.pop(subscription, None)
        if not subscription.away and subscription.id in self.by_id:
            self._in_use[subscription] = None
        self._recount()

    def _recount(self) -> None:
        (self._away.add if self.has_away else self._away.discard)(self._channel.id)
        self._channel.room.recount()

    @property
    def has_away(self) -> bool:
        return len(self._in_use) < len(self.by_id) or bool(self.ended)

    def _present_backlog(self) -> int | None:
        return max((each.backlog for each in self._in_use), default=0) if self.has_away else None

    # ---- Ending them: store the records that `ending` gives, and then `end` them ----

    def ending(self, subscription: Subscription, *, reclaimed: bool, heir: int = 0) -> SubscriptionRecord:
        keeps = bool(heir) or (reclaimed and self._channel.persistent)
        return SubscriptionRecord(subscription.id, ended=True, reclaimed=keeps, heir=heir)

    def end(self, records: Iterable[SubscriptionRecord]) -> None:
        for record in records:
            subscription = self.by_id.pop(record.id)
            if name := subscription.record.name:
                del self.by_name[name]
                self._channel.runtime.notices.append(("subscription_changed", self._channel.path, name))
            if fill := self.fills.pop(record.id, None):
                fill.stop()
            subscription.close()
            self._note_away(subscription)
            self.load(record)
        self._holdings.clear()
        self.count_heirs()

    def close(self) -> None:
        """The channel has been removed."""
        self.end([self.ending(each, reclaimed=False) for each in self.by_id.values()])
        self.ended.clear()
        self._recount()

    def count_heirs(self) -> None:
        """An heir hands out nothing until it has the older events."""
        waiting = {each.heir for each in self.ended.values() if self._has_free(each.id)}
        for heir in filter(None, map(self.by_id.get, {each.heir for each in self.ended.values()})):
            heir.inheriting = heir.id in waiting
            heir.queue.waiters.wake()

    def _queues_of(self, number: int) -> list[Queue]:
        return list(filter(None, map(self._channel.abandoned.get, (number, number | SCHEDULED))))

    def _has_free(self, number: int) -> bool:
        """Whether any of its backlog is yet to be dealt with, but for what prepared transactions hold."""
        return any(each.waiting or (each.length and not each.prepared) for each in self._queues_of(number))

    def _drain_soon(self) -> None:
        if self._step and self._step.error:
            self._step = None
        self.drain()
        if self.ended:
            self._timer.start_in(HELD_SECONDS)

    def drain(self) -> int:
        """Deal with some deliveries of subscriptions that have ended. Says how many a flush then writes.

        It takes one step at a time. After one that has failed, only its timer goes on.
        """
        if self._step is None or (self._step.done and not self._step.error):
            self._step = self._next_step()
        return 0 if self._step is None or self._step.error else self._step_size

    def _next_step(self) -> Commit | None:
        channel, left = self._channel, PER_TURN
        self.count_heirs()
        bequests: list[Bequest] = []
        emptied = [each for each in self.ended if not any(queue.length for queue in self._queues_of(each))]
        for record in self.ended.values():
            heir = self.by_id.get(record.heir)
            if heir and any(each.heir is heir.queue for each in bequests):
                continue  # the two may have an event in common
            for queue in self._queues_of(record.id):
                if left and (
                    page := [*queue.delayed.values(), *queue.ready_after(queue.prefix, left)][:left]
                ):
                    left -= len(page)
                    bequests.append(self._bequest(queue, page, record.reclaimed, heir))
        if not (bequests or emptied):
            return None
        self._step_size, commit = PER_TURN - left, Commit.of_upkeep(channel.id, bequests=bequests)
        if channel.persistent:
            commit.records = Rows.fromkeys(map(channel.keys.subscription, emptied))
            commit.records |= {q.stored.keys.record: None for each in emptied for q in self._queues_of(each)}
        commit.on_done = partial(self._finish_step, bequests, emptied)
        return channel.runtime.defer(commit)

    def _finish_step(self, bequests: list[Bequest], emptied: list[int], commit: Commit) -> None:
        self._timer.start_in(HELD_SECONDS if commit.error else 0)
        for each in bequests if commit.error else ():
            each.source.requeue(each.deliveries)
        if commit.error:
            return
        for heir, holds in (
            self._holdings.items() if len(self.ended) > 1 else ()
        ):  # two may have the same events
            holds.update(*(each.accepted for each in bequests if each.heir is heir.queue))
        # Only now: a queue whose row is still there must be made to stop following the log.
        for number in emptied:
            self.ended.pop(number, None)
            for queue in self._queues_of(number):
                del self._channel.abandoned[queue.id]
        if emptied:
            self._holdings.clear()
        self._recount()

    def _bequest(self, queue: Queue, page: list[Delivery], keeps: bool, heir: Subscription | None) -> Bequest:
        queue.take(page)
        if heir is None:
            return Bequest(queue, page, keeps)
        if heir not in self._holdings:
            self._holdings[heir] = {each.id for each in heir.with_rows()}
        holds, has = self._holdings[heir], set[int]()
        for event_id, notes in self._channel.history.notes({each.id for each in page}).items():
            has |= {event_id for each in notes if (each.origin, each.fate) == (heir.id, CONSUMED)}
        accepted = {each.id for each in heir.accepting(page) if each.id not in holds} - has
        return Bequest(queue, page, keeps, heir.queue, accepted, heir.record.first_id)
