"""Durable MultiCast subscribers that do not come back.

Most stock consumers take a new proxy at each start, and never disconnect the old one. So a subscription
that nobody has claimed goes through these steps, and its owner can stop them at any one by coming back:

    absent      its connection has broken, its callback fails, or it has been silent for -contime
    superseded  a consumer of the same kind has connected from the same host since its last call
    parked      two successors are absent too; it stops collecting, so that restarts do not slow pushes down
    replaced    it has been absent for -contime: what it missed before its successor came is dead letters

An owner who comes back to a parked or replaced subscription gets what it lacks from history.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from eventservice.core.proxy import ABSENT, CONNECTED, NEW, Proxy

GENERATIONS_COLLECTING = 2

Kind = tuple[str, str, str]  # host, mode and form
_subscribed_at = attrgetter("record.subscribed_at")


class Step(NamedTuple):
    """What is due for one absent subscriber."""

    proxy: Proxy
    missed_before: int
    heir: Proxy
    park: bool


def kind_of(proxy: Proxy, address: str = "") -> Kind:
    record = proxy.record
    return (address or record.address).rpartition(":")[0], record.mode, record.form


class Lineages:
    """One channel's durable subscribers, by host and kind, oldest first."""

    def __init__(self, present: Collection[Proxy]) -> None:
        """`present` are the channel's connected consumers."""
        self._present = present
        self._by_kind: dict[Kind, SortedKeyList[Proxy, float]] = {}
        self._kinds: dict[Proxy, Kind] = {}
        # Nearly all absent subscribers are parked or have no successor, so a review looks only at these.
        self._changed: dict[Kind, None] = {}
        self._candidates: dict[Kind, dict[Proxy, None]] = {}

    def add(self, proxy: Proxy) -> None:
        if proxy.has_own_subscription and proxy.record.form != "session" and proxy not in self._kinds:
            kind = self._kinds[proxy] = kind_of(proxy)
            self._by_kind.setdefault(kind, SortedKeyList(key=_subscribed_at)).add(proxy)

    def remove(self, proxy: Proxy) -> None:
        if kind := self._kinds.pop(proxy, None):
            self._by_kind[kind].remove(proxy)
            if not self._by_kind[kind]:
                del self._by_kind[kind]
                self._candidates.pop(kind, None)

    def predecessors(self, newcomer: Proxy, address: str) -> list[Proxy]:
        """The latest few that a proxy about to connect may be taking over from."""
        kin = reversed(self._by_kind.get(kind_of(newcomer, address), ())) if newcomer.state is NEW else ()
        return [each for each in islice(kin, GENERATIONS_COLLECTING) if each.state is CONNECTED]

    def steps(self, noted: Iterable[Proxy]) -> Iterator[Step]:
        """What is due, now that these have connected, become absent, or been absent for -contime."""
        for proxy in noted:
            if kind := self._kinds.get(proxy):
                self._changed[kind] = self._candidates.setdefault(kind, {})[proxy] = None
        for kind in list(self._changed):
            due = sorted(filter(_is_candidate, self._candidates.pop(kind, ())), key=_subscribed_at)
            if due:
                self._candidates[kind] = dict.fromkeys(due)
            step = None
            for step in filter(None, map(self._step, due)):
                yield step
            if step is None:  # otherwise look again, since the caller may not have taken every step
                del self._changed[kind]

    def _step(self, proxy: Proxy) -> Step | None:
        record, kind = proxy.record, self._kinds[proxy]
        kin, last_call = self._by_kind[kind], max(record.last_call or proxy.last_call, record.subscribed_at)
        first = kin.bisect_key_right(last_call)  # of its successors
        if first == len(kin):
            return None
        absent = list(islice((p for p in kin.islice(first) if p.state is ABSENT), GENERATIONS_COLLECTING))
        park = len(absent) == GENERATIONS_COLLECTING and bool(proxy.channel.history.keep)
        if record.missed_before and not (proxy.absent_for_long or park):
            return None
        present = (p for p in self._present if self._kinds.get(p) == kind and _subscribed_at(p) > last_call)
        heir = min(present, key=_subscribed_at, default=kin[-1])
        return Step(proxy, record.missed_before or kin[first].record.first_id, heir, park)


def _is_candidate(proxy: Proxy) -> bool:
    """A parked one has nothing due until -contime has passed, and is then noted again."""
    return (
        proxy.state is ABSENT
        and (not proxy.record.resume_from or proxy.absent_for_long)
        and proxy.can_be_replaced
    )
