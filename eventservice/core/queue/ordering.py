"""Order keys: of the events that share one, only the first is ready, and the rest are blocked behind it.

A queue reads its rows in order, so the first event that it meets with a key is that key's head. Each key
with an event in memory has a *chain*: its events from the head on, with no gap. A queue keeps
only so many blocked events. It passes over the rest, and finds them again through the index of order keys.
So memory follows the events in use, and neither the number of keys nor the backlog behind a stuck one.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from heapq import heappush
from operator import attrgetter

from eventservice.core.queue.delivery import Delivery

MAX_CHAIN = 256  # events in memory of one key
MAX_BLOCKED = 4096  # and of all its keys
MIN_REFILL = 8

_position = attrgetter("key")


def overtakes(going: Iterable[Delivery], staying: Iterable[Delivery]) -> bool:
    """Whether an event would end before an earlier one of its key."""
    firsts = {each.order_key: each.key for each in sorted(staying, key=_position, reverse=True)}
    return any(each.order_key and firsts.get(each.order_key, each.key) < each.key for each in going)


def last_of_each_key(deliveries: Iterable[Delivery]) -> dict[str, Delivery]:
    keyed = sorted((each for each in deliveries if each.order_key), key=_position)
    return {each.order_key: each for each in keyed}


class Chains:
    def __init__(
        self,
        is_waiting: Callable[[bytes], bool],
        read: Callable[[str, bytes, int], list[Delivery]],
    ) -> None:
        """`read` gives up to so many of a key's events after a position, of those that were passed over."""
        self.blocked: dict[bytes, Delivery] = {}  # by position: the members that wait, other than heads
        self._is_waiting = is_waiting
        self._read = read
        self.members: dict[str, list[Delivery]] = {}
        self._cut_short: set[str] = set()  # keys with events that were passed over

    @property
    def has_blocked(self) -> bool:
        return bool(self.blocked or self._cut_short)

    def join(self, delivery: Delivery, waiting: bool) -> Delivery | None:
        """Add an event to its key's chain, unless it is there already. Returns the head from before, if any.

        If it is `waiting` and not the head, it is now blocked or passed over.
        """
        order_key, key = delivery.order_key, delivery.key
        members = self.members.get(order_key)
        if members is None:
            self.members[order_key] = [delivery]
            return None
        head = members[0]
        if key > members[-1].key:
            crowded = len(members) >= MAX_CHAIN or len(self.blocked) >= MAX_BLOCKED
            if crowded or order_key in self._cut_short:
                self._cut_short.add(order_key)
                return head
            members.append(delivery)
        else:
            index = bisect_left(members, key, key=_position)
            members[index : index + (members[index].key == key)] = [delivery]
        if waiting and key > head.key:
            self.blocked[key] = delivery
        return head

    def leave(self, order_key: str, gone: Sequence[Delivery]) -> Delivery | None:
        """Take ended events out of their chain. Returns its new head, if that was blocked."""
        members = self.members.get(order_key)
        if members is None:
            return None
        last = members[-1].key
        if members[: len(gone)] == gone:
            del members[: len(gone)]
        else:
            for delivery in gone:
                index = bisect_left(members, delivery.key, key=_position)
                if index < len(members) and members[index].key == delivery.key:
                    del members[index]
        if not members and order_key in self._cut_short:
            self._extend(order_key, members, last)
        if not members:
            del self.members[order_key]
            return None
        return self.blocked.pop(members[0].key, None)

    def _extend(self, order_key: str, members: list[Delivery], after: bytes) -> None:
        limit = max(min(MAX_CHAIN, MAX_BLOCKED - len(self.blocked)), MIN_REFILL)
        found = self._read(order_key, after, limit)
        members += found
        self.blocked.update((each.key, each) for each in found if self._is_waiting(each.key))
        if len(found) < limit:
            self._cut_short.remove(order_key)

    def cut(self, delivery: Delivery) -> None:
        """Forget this event and the later ones of its key. The queue will read them again."""
        if members := self.members.get(delivery.order_key):
            index = bisect_left(members, delivery.key, key=_position)
            for each in members[index:]:
                self.blocked.pop(each.key, None)
            del members[index:]
            if not members:
                del self.members[delivery.order_key]
                self._cut_short.discard(delivery.order_key)

    def follower(self, delivery: Delivery) -> bytes | None:
        """The position of the next event of its key, if that is blocked."""
        members = self.members.get(delivery.order_key, [])
        if delivery.order_key in self._cut_short and members[-1] is delivery:
            self._extend(delivery.order_key, members, delivery.key)
        if len(members) < 2:
            return None
        index = 1 if members[0] is delivery else bisect_left(members, delivery.key, key=_position) + 1
        follows = index < len(members) and members[index - 1].key == delivery.key
        return members[index].key if follows and members[index].key in self.blocked else None


class HeldKeys:
    """The order keys that one consumer holds. It may also take the events that are blocked behind its own."""

    def __init__(self, chains: Chains) -> None:
        self._chains = chains
        self.last: dict[str, Delivery] = {}
        self.followers: list[bytes] = []  # a heap of positions

    def add(self, delivery: Delivery) -> None:
        self.last[delivery.order_key] = delivery
        if key := self._chains.follower(delivery):
            heappush(self.followers, key)

    def refresh(self) -> None:
        self.followers = sorted(filter(None, map(self._chains.follower, self.last.values())))

    def clear(self) -> None:
        self.last, self.followers = {}, []
