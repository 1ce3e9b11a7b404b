"""Durable MultiCast subscribers that do not come back.

Most stock consumers take a new proxy at each start, and never disconnect the old one. So a subscription
that nobody has claimed goes through these steps, and its owner can stop them at any one by coming back:

    absent      its connection has broken, its callback fails, or it has been silent for -contime
    superseded  a consumer of the same kind has connected from the same host since its last call
    parked      two successors are absent too; it stops collecting, so that restarts do not slow pushes down
    replaced    it has been absent for -contime: what it missed before its successor came is dead letters

An owner who comes back to a parked or replaced subscription gets what it lacks from history.
"""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from eventservice.core.proxy import ABSENT, CONNECTED, NEW, Proxy

GENERATIONS_COLLECTING = 2


class Step(NamedTuple):
    """What is due for one absent subscriber."""

    proxy: Proxy
    missed_before: int
    heir: Proxy
    park: bool


def kind_of(proxy: Proxy, address: str = "") -> tuple[str, str, str]:
    record = proxy.record
    return (address or record.address).rpartition(":")[0], record.mode, record.form


class Lineages:
    """One channel's durable subscribers, by host and kind, oldest first."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[str, str, str], dict[Proxy, None]] = {}
        self._kinds: dict[Proxy, tuple[str, str, str]] = {}

    def add(self, proxy: Proxy) -> None:
        if proxy.has_own_subscription and proxy.record.form != "session" and proxy not in self._kinds:
            self._kinds[proxy] = kind_of(proxy)
            self._by_kind.setdefault(kind_of(proxy), {})[proxy] = None

    def remove(self, proxy: Proxy) -> None:
        if kind := self._kinds.pop(proxy, None):
            del self._by_kind[kind][proxy]
            if not self._by_kind[kind]:
                del self._by_kind[kind]

    def predecessors(self, newcomer: Proxy, address: str) -> Iterable[Proxy]:
        """The latest few that a proxy about to connect may be taking over from."""
        kin = reversed(self._by_kind.get(kind_of(newcomer, address), {})) if newcomer.state is NEW else ()
        return [
            each
            for each, _ in zip(kin, range(GENERATIONS_COLLECTING), strict=False)
            if each.state is CONNECTED
        ]

    def steps(self) -> Iterator[Step]:
        for kin in self._by_kind.values():
            # Most may be parked, with nothing due until -contime has passed. So that test comes first.
            due = {
                each
                for each in kin
                if (not each.record.resume_from or each.absent_for_long)
                and each.state is ABSENT
                and each.can_be_replaced
            }
            members = sorted(kin, key=attrgetter("record.subscribed_at")) if due else []
            for index, proxy in enumerate(members):
                if proxy in due and (step := _step(proxy, members, index)):
                    yield step


def _step(proxy: Proxy, members: list[Proxy], index: int) -> Step | None:
    record = proxy.record
    last_call = record.last_call or proxy.last_call
    later = [each for each in members[index + 1 :] if each.record.subscribed_at > last_call]
    if not later:
        return None
    heir = next((each for each in later if each.state is CONNECTED), later[-1])
    absent = sum(each.state is ABSENT for each in later)
    park = absent >= GENERATIONS_COLLECTING and bool(proxy.channel.history.keep)
    if record.missed_before and not (proxy.absent_for_long or park):
        return None
    return Step(proxy, record.missed_before or later[0].record.first_id, heir, park)
