"""Stored events and dead letters: listing, removing and redoing them."""

from collections.abc import Iterator, Sequence

from eventservice.admin.base import Json, Part, Steps, streamed, unlocked
from eventservice.core.channel import Channel
from eventservice.core.event import DAMAGED_REASON, PLAIN_RANK, Delivery
from eventservice.core.ledger import REMOVED
from eventservice.core.queue import Queue
from eventservice.core.schema import POSITION, SCHEDULED
from eventservice.errors import CommandError

PAGE = 500

Page = tuple[Queue, list[Delivery]]  # may be empty, and is valid only until the next yield


class Browsing(Part):
    @unlocked
    def events(
        self, *, path: str, dead: bool = False, limit: int = 100, ids: Sequence[int] = ()
    ) -> list[Json]:
        """A row for each delivery, so on MultiCast one for each subscriber that has yet to get the event."""
        found: list[Json] = []
        self.stream_events(path=path, dead=dead, limit=limit, ids=ids, emit=found.extend)
        return found

    @streamed
    def stream_events(
        self, *, path: str, dead: bool, limit: int | None, ids: Sequence[int], contents: bool = False
    ) -> Steps[bool]:
        """Emit lists of rows; `contents` adds payload and checkpoint, in hex. True if there are more."""
        left = limit
        self._service.flush()
        channel = self._channel(path)
        for queue, page in self._pages(channel, dead, ids, 1 if contents else PAGE):
            try:
                rows = [_describe(channel, queue, delivery, contents) for delivery in page[:left]]
            except LookupError:
                if page[0].key in queue.in_flight:
                    continue  # the write that consumes it has removed its payload
                page[0].damaged, page[0].reason = True, DAMAGED_REASON
                rows = [_describe(channel, queue, each, contents) for each in page[:left]]
            yield rows or None
            if len(rows) < len(page):
                return True
            left = left and left - len(rows)
        return False

    @streamed
    def remove_events(self, *, path: str, dead: bool = False, ids: Sequence[int] = ()) -> Steps[Json]:
        """Without ids, all. Events that a consumer holds are left. Emits how many each step dealt with."""
        counts = {"removed": 0, "held": 0}
        channel = self._channel(path)
        for queue, page in self._pages(channel, dead, ids):
            free = [delivery for delivery in page if delivery.key not in queue.in_flight]
            if free:
                commit = channel.dispose([(queue, free)], REMOVED)
                commit.erased = {delivery.id for delivery in free}
                self._service.commit(commit)
            counts["removed"] += len(free)
            counts["held"] += len(page) - len(free)
            yield len(page) or None
        return counts

    @streamed
    def redo_events(self, *, path: str, ids: Sequence[int] = ()) -> Steps[Json]:
        """Without ids, all. A dead letter is left if its subscription has ended or the channel is full."""
        counts = {"redone": 0, "orphaned": 0, "no_room": 0}
        channel = self._channel(path)
        for queue, page in self._pages(channel, True, ids):
            free = [letter for letter in page if letter.key not in queue.in_flight]
            heirs = self._broker.clients_of(channel).heirs()
            wanted = [(letter, heirs[letter.origin]) for letter in free if letter.origin in heirs]
            if letters := wanted[: channel.room_for_redo]:
                self._service.commit(channel.redo(letters))
            counts["redone"] += len(letters)
            counts["orphaned"] += len(free) - len(wanted)
            counts["no_room"] += len(wanted) - len(letters)
            yield len(page) or None
        return counts

    def _pages(self, channel: Channel, dead: bool, ids: Sequence[int], size: int = PAGE) -> Iterator[Page]:
        """The deliveries that are there at the start. An id that is not there fails before any is given."""
        queues = (
            [channel.dead_letters] if dead else [*channel.queues.values(), *channel.schedule.queues.values()]
        )
        newest = channel.ledger.next_id
        if not ids:
            for queue in queues:
                yield from _scan(channel, queue, newest, size)
            return

        keys: dict[Queue, list[bytes]] = {}
        missing = set(ids)
        for queue in queues:
            # Most lie at the position of their id. Those with a priority, or moved, must be looked for.
            direct = (
                queue.find(queue.prefix + POSITION.pack(PLAIN_RANK, n))
                for n in sorted(set(ids))
                if n < newest
            )
            found = {each.id: each.key for each in direct if each and each.id == each.sequence}
            wanted = set(ids) - found.keys()
            for _, page in _scan(channel, queue, newest, PAGE) if wanted else ():
                found |= {each.id: each.key for each in page if each.id in wanted}
                yield queue, []
            keys[queue] = list(found.values())
            missing -= found.keys()
        if missing:
            listing = self._home.command("esevent", "list", channel.path, *["--dead"] * dead)
            kind = "dead letter" if dead else "queued event"
            raise CommandError(f"{channel.path} has no {kind} {min(missing)}; see which it has: {listing}")
        for queue, listed in keys.items():
            for start in range(0, len(listed), size):
                if not channel.removed:
                    yield queue, list(filter(None, map(queue.find, listed[start : start + size])))


def _scan(channel: Channel, queue: Queue, newest: int, size: int) -> Iterator[Page]:
    cursor = queue.prefix
    while not channel.removed and (page := queue.listing(cursor, size)):
        cursor = page[-1].key
        page = [delivery for delivery in page if delivery.sequence < newest]
        if not (page or queue.indexed):  # it has one rank only, so the rest is newer too
            break
        yield queue, page


def _describe(channel: Channel, queue: Queue, delivery: Delivery, contents: bool) -> Json:
    if delivery.key in queue.in_flight:
        state = "held"
    elif delivery.key in queue.delayed or queue.id & SCHEDULED:
        state = "retry"
    else:
        state = "dead" if queue is channel.dead_letters else "queued"
    row = {
        "id": delivery.id,
        "state": state,
        "consumer": None if channel.record.ptp else delivery.origin,
        "size": delivery.size,
        "since": delivery.accepted_at,
        "expires_at": delivery.expires_at or None,
        "failures": delivery.failures,
        "reason": delivery.reason,
    }
    if contents and delivery.damaged:
        row |= {"payload": "", "checkpoint": ""}
    elif contents:
        row |= {
            "payload": channel.payloads([delivery])[0].hex(),
            "checkpoint": channel.checkpoints([delivery])[0].hex(),
        }
    return row
