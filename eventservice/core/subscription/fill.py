"""Starting a subscription in the past: giving it the entries that the log had before it was made.

Each step commits with its place in the subscription's record, so a crash causes neither a gap nor a repeat.
History is not trimmed under it, and the subscription hands out nothing beyond that place.
"""

from eventservice.core.commit import Commit, Gift
from eventservice.core.ledger import QUEUED
from eventservice.core.log.entry import Entry
from eventservice.core.schema import BUCKET_BITS, u64
from eventservice.core.subscription.subscription import Subscription
from eventservice.core.timers import NEVER, Timer

ENTRIES_PER_STEP = 256
BYTES_PER_STEP = 8 << 20  # that its filter reads
ROOM_SECONDS = 0.1


class Fill:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._channel = channel = subscription.channel
        record = subscription.record
        buckets = range(record.first_id >> BUCKET_BITS, (record.fill_end >> BUCKET_BITS) + 1)
        channel.history.pins[record.id] = buckets
        self._timer = Timer(channel.runtime.timers, self.step, writes_records=True)
        self._timer.start_in(0)

    def stop(self) -> None:
        self._timer.stop()
        if self._channel.history.pins.pop(self._subscription.id, None):
            self._channel.history_timer.start_in(0)

    def step(self) -> bool:
        """Whether it got any further."""
        subscription, channel = self._subscription, self._channel
        record = subscription.record
        if record.id not in channel.history.pins or channel.removed:
            return False
        if self._is_crowded() and self._is_ahead():
            self._timer.start_in(ROOM_SECONDS)
            return False
        page = self._next_page()
        at = page[-1].id + 1 if page else record.fill_end
        if not channel.history.is_whole(record.fill_at, at, page):
            channel.report_damage("history", client=subscription.label, event=record.fill_at)
        record = record.changed(fill_at=at) if at < record.fill_end else record.changed(fill_at=0, fill_end=0)
        commit = Commit.of_upkeep(channel.id, gifts=self._gifts(page))
        commit.records = {channel.keys.subscription(record.id): record.encode()}
        commit.grows = True  # the reserve of a full disk is for draining
        channel.runtime.write(commit)
        subscription.record = record
        subscription.queue.waiters.wake()
        if record.fill_end:
            self._timer.start_in(0)
        else:
            self.stop()
            subscription.refresh()
        return True

    def _is_crowded(self) -> bool:
        """Half of -edmax and of each quota is left to the suppliers."""
        room = self._channel.room
        return self._channel.ledger.counts[QUEUED] >= room.max_queued / 2 or any(
            quota.used >= quota.limit / 2 for quota in room.quotas
        )

    def _is_ahead(self) -> bool:
        """Whether its consumers have enough to go on with. Newer events do not count: they wait for this."""
        queue = self._subscription.queue
        first = queue.listing(queue.prefix, ENTRIES_PER_STEP + 1)
        end = queue.stored.plain + u64(self._subscription.record.fill_at)
        return sum(each.key < end for each in first) > ENTRIES_PER_STEP

    def _next_page(self) -> list[Entry]:
        record, size = self._subscription.record, 0
        page = self._channel.log.page(record.fill_at, record.fill_end, ENTRIES_PER_STEP)
        for count, entry in enumerate(page, 1):
            if (size := size + entry.size) > BYTES_PER_STEP:
                return page[:count]
        return page

    def _gifts(self, page: list[Entry]) -> list[Gift]:
        channel, record, wall = self._channel, self._subscription.record, self._channel.runtime.wall()
        # One that has become due since the subscription was made has its mark beyond the range.
        late = [(each, wall) for each in page if each.position >= record.fill_end]
        found = [*channel.log.in_due_order(page), *late]
        notes = channel.history.notes({entry.id for entry, _ in found})
        gifts = []
        for entry, due_at in found:
            is_wanted = entry.is_original and not any(each.was_moved for each in notes.get(entry.id, ()))
            if (
                is_wanted
                and not entry.damaged
                and entry.id >= record.first_id
                and entry.pushed_at >= record.since
            ):
                gifts += self._gift(entry, due_at if entry.position else 0, wall)
        return gifts

    def _gift(self, entry: Entry, due_at: float, wall: float) -> list[Gift]:
        """None if its filter rejects the event, or the event's lifetime has ended."""
        channel, route = self._channel, self._subscription.route
        if route.reads_payloads and (payload := channel.log.payloads([entry])[0]):
            contents = channel.reader.filter_input(payload)
            if route.test and not route.test(contents):
                return []
            route = route.mapped(contents)
        target = route.target(None, entry.expires_at, True, entry.pushed_at)
        lifetime_ends = due_at + channel.limits.ltime if due_at and channel.limits.ltime else NEVER
        return [Gift(entry, target, due_at)] if min(target.expires_at or NEVER, lifetime_ends) > wall else []
