"""Queued events, dead letters and history: listing, removing and redoing them.

Each call takes the conditions of a Selection as further keywords; without any, it is about all. A change
emits its progress, as shares of the whole, and also takes `job` and `restart`: see jobs.py.
Text that a call emits is a hint on why `where` has matched nothing.
"""

import math
from typing import Any

from eventservice.admin.base import Json, Steps, streamed
from eventservice.admin.jobs import Jobs
from eventservice.admin.selection import PAGE, Selection, runs_of
from eventservice.core.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.event import DAMAGED_REASON, Delivery
from eventservice.core.history import Entry
from eventservice.core.ledger import REMOVED, STATES
from eventservice.core.queue import Queue
from eventservice.core.schedule import seconds_until
from eventservice.core.schema import SCHEDULED


class Browsing(Jobs):
    @streamed
    def stream_events(
        self,
        *,
        path: str,
        limit: int | None,
        dead: bool = False,
        history: bool = False,
        contents: bool = False,
        progress: bool = False,
        **conditions: Any,
    ) -> Steps[bool]:
        """Emit lists of rows, and with `progress` also shares of the work. True if there are more rows.

        There is a row for each delivery, so on MultiCast one for each subscriber. `contents` adds the payload
        and the checkpoint, in hex.
        """
        left = limit
        selection = Selection(self._service, self._home, self._channel(path), **conditions)
        pages = self._ended(selection, contents) if history else _waiting(selection, dead, contents)
        for rows in pages:
            yield rows[:left] or None
            if left is not None and (left := left - len(rows)) < 0:
                return True
            if progress and (share := selection.progress()) is not None:
                yield share
        yield selection.hint()
        return False

    def _ended(self, selection: Selection, contents: bool) -> Steps[None]:
        channel = selection.channel
        for page in selection.in_history():
            entries = [entry for found in page for entry in found.entries]
            rows = [_describe_entry(channel, entry) for entry in entries]
            if not (contents and entries):
                yield rows
                continue
            for run in runs_of(entries, PAGE):
                payloads = self._service.without_lock(channel.history.payloads, entries[run])
                yield [
                    row | {"payload": (payload or b"").hex(), "checkpoint": ""}
                    for row, payload in zip(rows[run], payloads, strict=True)
                ]

    @streamed
    def remove_events(
        self,
        *,
        path: str,
        dead: bool = False,
        history: bool = False,
        dry_run: bool = False,
        **conditions: Any,
    ) -> Steps[Json]:
        """They leave nothing in history. Events that a consumer holds are left."""
        counts = {"removed": 0, "held": 0}
        channel = self._channel(path)
        job = self._begin(channel, channel, dry_run, conditions)
        selection = job.selection
        for ended in selection.in_history() if history else ():
            job.check()
            if ended and not dry_run:
                commit = Commit({}, channel.id)
                commit.erased = {found.event.id for found in ended}
                job.commit(commit, len(ended))
                self._service.store.erase_deleted_soon()
            counts["removed"] += len(ended)
            yield selection.progress()
        for queue, page in () if history else selection.pages(dead):
            job.check()
            free = [delivery for delivery in page if delivery.key not in queue.in_flight]
            if free and not dry_run:
                commit = channel.dispose([(queue, free)], REMOVED)
                commit.erased = {delivery.id for delivery in free}
                job.commit(commit, len(free))
                self._service.store.erase_deleted_soon()
            counts["removed"] += len(free)
            counts["held"] += len(page) - len(free)
            yield selection.progress()
        yield selection.hint()
        return counts | job.earlier

    @streamed
    def redo_events(
        self,
        *,
        path: str,
        consumer: int | None = None,
        name: str | None = None,
        dry_run: bool = False,
        **conditions: Any,
    ) -> Steps[Json]:
        """A dead letter is left if its subscription has ended or the channel is full.

        The subscriber with this id or name gets those of ended subscriptions too, and no other gets any.
        """
        counts = {"redone": 0, "orphaned": 0, "no_room": 0, "skipped": 0}
        channel = self._channel(path)
        subscriber = self._subscriber(channel, consumer, name)
        job = self._begin(channel, channel, dry_run, conditions)
        selection = job.selection
        for dead_letters, page in selection.pages(dead=True):
            job.check()
            heirs = self._broker.clients_of(channel).heirs()
            chosen = heirs.get(subscriber.record.id) if subscriber else None
            wanted = []
            for letter in (each for each in page if each.key not in dead_letters.in_flight):
                if not (queue := heirs.get(letter.origin, chosen)):
                    counts["orphaned"] += 1
                elif subscriber and queue.id != subscriber.record.id:
                    counts["skipped"] += 1
                else:
                    wanted.append((letter, queue))
            room = (
                0 if counts["no_room"] else channel.room_for_redo
            )  # later ones must not overtake those left
            letters = wanted[: max(room - counts["redone"] * dry_run, 0)]
            if letters and not dry_run:
                job.commit(channel.redo(letters), len(letters))
            counts["redone"] += len(letters)
            counts["no_room"] += len(wanted) - len(letters)
            yield selection.progress()
        yield selection.hint()
        return counts | job.earlier


def _waiting(selection: Selection, dead: bool, contents: bool) -> Steps[None]:
    channel = selection.channel
    for queue, page in selection.pages(dead, 1 if contents else PAGE):
        try:
            rows = [_describe(channel, queue, delivery, contents) for delivery in page]
        except LookupError:
            if page[0].key in queue.in_flight:
                continue  # the write that consumes it has removed its payload
            page[0].damaged, page[0].reason = True, DAMAGED_REASON
            rows = [_describe(channel, queue, each, contents) for each in page]
        yield rows


def _describe(channel: Channel, queue: Queue, delivery: Delivery, contents: bool) -> Json:
    if delivery.key in queue.in_flight:
        state = "held"
    elif queue.id & SCHEDULED and (delivery.due_rank or not delivery.pushed_at):
        state = "delayed"
    elif delivery.key in queue.delayed or queue.id & SCHEDULED:
        state = "retry"
    else:
        state = "dead" if queue is channel.dead_letters else "queued"
    due_rank = delivery.position_rank if queue.id & SCHEDULED else delivery.not_before
    due_in = seconds_until(channel.runtime.timers, due_rank) if due_rank else math.inf
    row = {
        "id": delivery.id,
        "state": state,
        "consumer": None if channel.record.ptp else delivery.origin,
        "size": delivery.size,
        "since": delivery.accepted_at,
        "pushed_at": delivery.pushed_at or delivery.accepted_at,
        "due_at": None if due_in == math.inf else channel.runtime.wall() + due_in,
        "expires_at": delivery.expires_at or None,
        "order_key": delivery.order_key or None,
        "replayed": bool(delivery.replayed),
        "failures": delivery.failures,
        "reason": delivery.reason,
    }
    if contents:
        row["payload"] = "" if delivery.damaged else channel.payloads([delivery])[0].hex()
        row["checkpoint"] = (
            "" if delivery.damaged else channel.checkpoints([delivery]).get(delivery.id, b"").hex()
        )
    return row


def _describe_entry(channel: Channel, entry: Entry) -> Json:
    return {
        "id": entry.id,
        "fate": "moved" if entry.was_moved else STATES[entry.fate],
        "consumer": None if channel.record.ptp else entry.origin or None,
        "by": entry.actor or None,
        "size": entry.size,
        "pushed_at": entry.pushed_at,
        "ended_at": entry.ended_at,
        "order_key": entry.order_key or None,
        "replayed": bool(entry.replayed),
    }
