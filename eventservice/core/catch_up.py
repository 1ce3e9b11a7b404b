"""Filling a MultiCast subscription with the events that were pushed while it did not collect.

Those are in history, or still in other subscribers' queues. They are copied in the order of their ids,
while the subscription's live events are held back in its schedule; then those follow. Its proxy's record
has the cursor, which commits with each step, so a crash causes neither a gap nor a repeat.
"""

from collections.abc import Callable
from dataclasses import replace

from eventservice import log
from eventservice.core.commit import Commit, Move
from eventservice.core.event import COPY, Delivery, PendingEvent
from eventservice.core.history import Entry, decode
from eventservice.core.ledger import CONSUMED, QUEUED
from eventservice.core.proxy import CLOSED, Proxy
from eventservice.core.schedule import HELD_BACK, unless_due
from eventservice.core.schema import SCHEDULED, is_sound, u64
from eventservice.core.timers import Timer

IDS_PER_STEP = 256
BYTES_PER_STEP = 8 << 20
ROOM_SECONDS = 0.1


class CatchUp:
    def __init__(self, proxy: Proxy, on_gap: Callable[[Proxy], None]) -> None:
        """Starts on what `proxy.record.catch_up` says. `on_gap` is for an owner who must miss nothing."""
        assert proxy.consumer
        self._proxy = proxy
        self._channel = proxy.channel
        self._queue = proxy.consumer.queue
        self._on_gap = on_gap
        self._channel.schedule.held_back.add(self._queue.id)
        self._timer = Timer(self._channel.runtime.timers, self._step, writes_records=True)
        self._timer.start_in(0)

    def _step(self) -> None:
        proxy, channel = self._proxy, self._channel
        if proxy.state is CLOSED:
            return
        state = proxy.record.catch_up
        if state["cursor"] >= state["end"]:
            self._release()
        elif self._queue.length > IDS_PER_STEP and not self._has_room():
            self._timer.start_in(ROOM_SECONDS)
        elif state["cursor"] >= channel.history.complete_from:
            self._copy()
        elif not state["since"]:
            self._on_gap(proxy)
        else:
            log.error(
                "history_overtaken", channel=channel.path, client=proxy.label, cure="raise -keep or -keepsize"
            )
            self._write(Commit({}), state | {"cursor": min(channel.history.complete_from, state["end"])})

    def _has_room(self) -> bool:
        """Half of -edmax and of the quota is left to the suppliers."""
        channel = self._channel
        return (
            channel.ledger.counts[QUEUED] < channel.max_queued / 2
            and channel.quota.used < channel.quota.limit / 2
        )

    def _copy(self) -> None:
        channel, state = self._channel, self._proxy.record.catch_up
        start = int(state["cursor"])
        stop = min(start + IDS_PER_STEP, int(state["end"]))
        rows = channel.history.rows_between(start, stop)
        damaged = not all(map(is_sound, rows))
        events, size = [], 0
        for event_id, source in sorted(self._find(rows, start, stop).items()):
            if size > BYTES_PER_STEP:
                stop = event_id
                break
            (payload,) = channel.history.payloads([source])
            if payload is None:
                damaged = True
                continue
            event = PendingEvent(payload)
            event.order_key, event.due_rank = (
                source.order_key,
                unless_due(channel.runtime.timers, source.due_rank),
            )
            event.replayed, event.only = COPY, self._queue.id
            events.append(event)
            size += len(payload)
        if damaged:
            channel.report_damage("history", client=self._proxy.label)
            if not state["since"]:
                self._on_gap(self._proxy)
                return
        (channel.router or channel.make_router()).route(events, channel.runtime.wall())
        events = [event for event in events if event.targets]
        channel.reserve(events)
        self._write(Commit({channel.id: events} if events else {}), state | {"cursor": stop})

    def _find(self, rows: list[bytes], start: int, stop: int) -> dict[int, Entry | Delivery]:
        """By event id: its delivery, or else its entry in these rows."""
        channel, state = self._channel, self._proxy.record.catch_up
        found: dict[int, Entry | Delivery] = {}
        consumed = set()
        for entry in (each for row in rows for each in decode(row) if start <= each.id < stop):
            if entry.fate == CONSUMED and entry.origin == state["former_id"]:
                consumed.add(entry.id)
            elif entry.is_original and entry.pushed_at >= state["since"]:
                found[entry.id] = entry
        for queue in channel.all_queues():
            for each in queue.between(start, stop) if queue.id & ~SCHEDULED != self._queue.id else ():
                if each.replayed != COPY and (each.pushed_at or each.accepted_at) >= state["since"]:
                    found[each.id] = each
        return {event_id: source for event_id, source in found.items() if event_id not in consumed}

    def _release(self) -> None:
        channel = self._channel
        waiting = channel.schedule.queue_for(self._queue.id)
        if waiting.in_flight:  # a write that is tried again may yet add to those held back
            self._timer.start_in(ROOM_SECONDS)
            return
        page = waiting.ready_after(waiting.prefix + u64(HELD_BACK), 4 * IDS_PER_STEP)
        held = [delivery for delivery in page if delivery.position_rank == HELD_BACK]
        waiting.take(held)
        finished = len(held) < 4 * IDS_PER_STEP
        commit = Commit.of_moves(channel.id, Move(waiting, held, self._queue)) if held else Commit({})
        self._write(commit, {} if finished else self._proxy.record.catch_up)
        if finished:
            channel.schedule.held_back.remove(self._queue.id)

    def _write(self, commit: Commit, state: dict[str, float]) -> None:
        proxy = self._proxy
        record = replace(proxy.record, catch_up=state)
        commit.records = {proxy.row_key: record.encode()}
        self._channel.runtime.write(commit)
        proxy.record = record
        if state:
            self._timer.start_in(0)
