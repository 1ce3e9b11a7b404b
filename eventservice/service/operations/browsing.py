"""Queued events, dead letters and history: listing, removing and redoing them.

Each call takes the conditions of a Selection as further keywords; without any, it is about all. A change
emits its progress, as shares of the whole, and also takes `job` and `restart`: see jobs.py.
Text that a call emits is a hint on why `where` has matched nothing.
"""

import math
from dataclasses import replace
from typing import Any

from eventservice.core.channel.channel import Channel
from eventservice.core.channel.schedule import seconds_until
from eventservice.core.commit import Commit, Upkeep
from eventservice.core.ledger import REMOVED, STATES
from eventservice.core.log.entry import Entry
from eventservice.core.log.history import Note
from eventservice.core.queue.delivery import DAMAGED_REASON, Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import SCHEDULED
from eventservice.core.subscription.subscription import Subscription
from eventservice.service.operations.base import Json, Steps, streamed
from eventservice.service.operations.jobs import Jobs
from eventservice.service.operations.selection import PAGE, Selection, runs_of

REDONE_ALREADY = "another dead letter of it was redone"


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
        selection = Selection(self._engine, self._home, self._channel(path), **conditions)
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
            ended = [
                (found.event, note) for found in page for note in found.notes if selection.has_note(note)
            ]
            entries, rows = [entry for entry, _ in ended], [describe_ended(channel, *each) for each in ended]
            if not (contents and entries):
                yield rows
                continue
            for run in runs_of(entries, PAGE):
                payloads = self._engine.unlocked(channel.log.payloads, entries[run])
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
                job.commit(
                    Commit.of_upkeep(channel.id, erased={found.event.id for found in ended}), len(ended)
                )
                self._engine.store.erase_deleted_soon()
            counts["removed"] += len(ended)
            yield selection.progress()
        for queue, page in () if history else selection.pages(dead):
            job.check()
            free = [delivery for delivery in page if delivery.key not in queue.in_flight]
            if free and not dry_run:
                erasure = Upkeep(erased={delivery.id for delivery in free})
                job.commit(
                    Commit(replace(channel.dispose([(queue, free)], REMOVED), upkeep=erasure)), len(free)
                )
                self._engine.store.erase_deleted_soon()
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

        The subscriber with this id or name also gets those of ended subscriptions that its filter accepts.
        No other gets any then. It gets each event once, and the further letters of that event are removed.
        """
        counts = {"redone": 0, "orphaned": 0, "no_room": 0, "skipped": 0}
        channel = self._channel(path)
        subscriber = self._subscriber(channel, consumer, name)
        job = self._begin(channel, channel, dry_run, conditions)
        selection = job.selection
        given: set[int] = set()  # by the last page that gave any: an event's letters lie side by side
        for dead_letters, page in selection.pages(dead=True):
            job.check()
            free = [each for each in page if each.key not in dead_letters.in_flight]
            wanted = _with_queues(channel, free, subscriber, counts)
            room = 0 if counts["no_room"] else channel.room.free_places  # none may overtake those left
            firsts, repeats = _split_repeats(wanted, given) if subscriber else (wanted, [])
            letters = firsts[: max(room - counts["redone"] * dry_run, 0)]
            before, given = given, {letter.id for letter, _ in letters} or given
            repeats = [each for each in repeats if each.id in given or each.id in before]
            if (count := len(letters) + len(repeats)) and not dry_run:
                removal = channel.dispose([(dead_letters, repeats)], REMOVED, REDONE_ALREADY, lapsed=True)
                job.commit(Commit(channel.redo(letters), removal), count)
            counts["redone"] += count
            counts["no_room"] += len(wanted) - count
            yield selection.progress()
        yield selection.hint()
        return counts | job.earlier


def _with_queues(
    channel: Channel, letters: list[Delivery], subscriber: Subscription | None, counts: dict[str, int]
) -> list[tuple[Delivery, Queue]]:
    """The dead letters that can be redone, each with the queue that it goes to. The others are counted."""
    orphans = [each for each in letters if each.origin not in channel.queues]
    adopted = {each.id for each in subscriber.accepting(orphans)} if subscriber else set()
    wanted = []
    for letter in letters:
        queue = channel.queues.get(
            letter.origin, subscriber.queue if subscriber and letter.id in adopted else None
        )
        if queue and not (subscriber and queue is not subscriber.queue):
            wanted.append((letter, queue))
        else:
            counts["skipped" if subscriber else "orphaned"] += 1
    return wanted


def _split_repeats(
    wanted: list[tuple[Delivery, Queue]], given: set[int]
) -> tuple[list[tuple[Delivery, Queue]], list[Delivery]]:
    """One letter of each event that has not been given, and the rest. Its own may have a checkpoint."""
    chosen: dict[int, Delivery] = {}
    for letter, queue in wanted:
        if letter.id not in given and (letter.id not in chosen or letter.origin == queue.id):
            chosen[letter.id] = letter
    # The id 0 stands for any event that has vanished.
    repeats = {each.key: each for each, _ in wanted if each.id and chosen.get(each.id) is not each}
    return [pair for pair in wanted if pair[0].key not in repeats], list(repeats.values())


def _waiting(selection: Selection, dead: bool, contents: bool) -> Steps[None]:
    channel = selection.channel
    for queue, page in selection.pages(dead, 1 if contents else PAGE):
        try:
            rows = [describe(channel, queue, delivery, contents) for delivery in page]
        except LookupError:
            if page[0].key in queue.in_flight:
                continue  # the write that consumes it has removed its payload
            page[0].damaged, page[0].reason = True, DAMAGED_REASON
            rows = [describe(channel, queue, each, contents) for each in page]
        yield rows


def describe(channel: Channel, queue: Queue, delivery: Delivery, contents: bool) -> Json:
    if delivery.key in queue.in_flight:
        state = "held"
    elif queue.id & SCHEDULED and delivery.due_rank:
        state = "delayed"
    elif delivery.key in queue.delayed or queue.id & SCHEDULED:
        state = "retry"
    else:
        state = "dead" if queue is channel.dead_letters else "queued"
    due_rank = delivery.key_rank if queue.id & SCHEDULED else delivery.not_before
    due_in = seconds_until(channel.runtime.timers, due_rank) if due_rank else math.inf
    row = {
        "id": delivery.id,
        "state": state,
        "consumer": None if channel.record.ptp else delivery.origin,
        "size": delivery.size,
        "since": delivery.accepted_at,
        "pushed_at": delivery.pushed_at,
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


def describe_ended(channel: Channel, entry: Entry | Delivery, note: Note) -> Json:
    return {
        "id": entry.id,
        "fate": "moved" if note.was_moved else STATES[note.fate],
        "consumer": None if channel.record.ptp else note.origin or None,
        "by": note.actor or None,
        "size": entry.size,
        "pushed_at": entry.pushed_at,
        "ended_at": note.ended_at,
        "order_key": entry.order_key or None,
        "replayed": bool(entry.replayed),
    }
