"""What may happen to history, and what a subscription that reads from it is owed.

An entry appears in the step in which its copy ends, and stays until one of the rules in `_vanished` lets
it go. A *reader* is a subscription that starts in history, or that can be parked or replaced. Whenever it
collects and is not catching up, it must have had every event since its start.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

ROUNDING = 0.001  # seconds; stored times are in ms
COLOURS = 3  # what filters select by


def passes(number, colour):
    return colour is None or number % COLOURS == colour


class Entry(NamedTuple):
    fate: int
    number: int  # 0 if the row does not hold its payload
    is_original: bool


class Archive(NamedTuple):
    """One channel's history."""

    path: str
    entries: dict  # (queue, event id) -> Entry
    complete_from: int


class Subscriber(NamedTuple):
    key: str  # of its proxy, which an owner who comes back still has
    parked: bool
    catching_up: bool


@dataclass
class Reader:
    since: float
    owner: object = None  # the stock consumer, which must miss nothing; others start where history does
    colour: int | None = None  # its filter
    had: set = field(default_factory=set)  # event numbers
    consumed: dict = field(default_factory=dict)  # by event number: the entry that says so
    calls: list = field(default_factory=list)  # when each of its owner's began and was answered


class Past:
    def __init__(self, clock, specs, permits, count):
        self._clock = clock
        self._specs = specs
        self._permits = permits
        self._count = count
        self._archives = {}  # by channel id
        self._ended_at = {}  # by (channel, queue, event id): a time before the entry was written
        self._trimmable = set()  # of the same: history has been over its limit since
        self._crowded_write = None  # as `began` in `observe`
        self.disk_was_full = False  # during the batch that is being written
        self.originals = defaultdict(dict)  # by channel and number: the id, and the bounds of its push's time
        self.readers = {}  # by proxy key
        self.had = defaultdict(set)  # by (channel, queue): event numbers

    def entries(self):
        """Each with its time, since an event that is put back and ends again has a new entry."""
        return set(self._ended_at.items())

    def crowded(self, write_began=None):
        """A trim can also choose the rows of a write that has yet to be applied, if there is one."""
        self._trimmable.update(self._ended_at)
        if write_began is not None:
            self._crowded_write = write_began - ROUNDING

    def pushed(self, channel, event_id, event):
        self.originals[channel].setdefault(event.number, (event_id, event.born_at, self._clock.now))

    def observe(self, archives, events, returning, began):
        """`returning` are the channels and ids of copies being put back. No write seen `began` earlier."""
        before, self._archives = self._archives, archives
        for channel, archive in archives.items():
            old = before[channel].entries if channel in before else {}
            if archive.entries is old:
                continue
            for queue, event_id in archive.entries.keys() - old.keys():
                assert self._specs[archive.path].settings["keep"], f"{archive.path} has history with -keep 0"
                self._ended_at[channel, queue, event_id] = began
                if began == self._crowded_write:
                    self._trimmable.add((channel, queue, event_id))
                entry = archive.entries[queue, event_id]
                if entry.number and entry.is_original and not queue:  # nobody wanted it
                    self.pushed(channel, event_id, events[entry.number])
            for queue, event_id in old.keys() - archive.entries.keys():
                self._vanished(archive, (channel, queue, event_id), (channel, event_id) in returning)
        for channel in before.keys() - archives.keys():
            self._ended_at = {key: time for key, time in self._ended_at.items() if key[0] != channel}

    def _vanished(self, archive, key, returning):
        age, path = self._clock.now - self._ended_at.pop(key), archive.path
        if self._permits["remove", path] or self._permits["remove dead", path]:
            self.erased(key[0], key[2])
            for reader in self.readers.values():  # a copy that the erasure has left may come to it again
                reader.consumed = {number: each for number, each in reader.consumed.items() if each != key}
        elif not returning:
            rules = {
                "kept for -keep": age >= self._specs[path].settings["keep"] - ROUNDING,
                "trimmed": key in self._trimmable,
                "gave way": self.disk_was_full,
            }
            rule = next((rule for rule, holds in rules.items() if holds), "")
            assert rule, f"history has lost {key} after {age} s"
            assert archive.complete_from > key[2], f"history has lost {key}, and calls itself complete"
            self._count(rule)

    def erased(self, channel, event_id):
        """No reader is owed it any more."""
        self.originals[channel] = {n: e for n, e in self.originals[channel].items() if e[0] != event_id}

    def overdue(self):
        for key, ended_at in self._ended_at.items():
            if self._clock.now > ended_at + self._specs[self._archives[key[0]].path].settings["keep"]:
                yield f"{key} has outlived -keep"

    # ---- Readers ----

    def caught_up(self, name, key):
        reader = self.readers[key]
        repeats = reader.consumed if reader.owner else reader.had
        assert name.event not in repeats, f"{name} was repeated from history"
        assert passes(name.event, reader.colour), f"{name} has come from history past its filter"
        _, _, latest = self.originals[name.channel].get(name.event, (0, 0, reader.since))
        assert reader.owner or latest >= reader.since - ROUNDING, f"{name} is from before its start"
        self._count("resumed from history" if reader.owner else "started in history")

    def check_gaps(self, subscribers):
        for (channel, _), subscriber in subscribers.items():
            reader = self.readers.get(subscriber.key)
            if reader and not (subscriber.parked or subscriber.catching_up):
                first = 0 if reader.owner else self._archives[channel].complete_from
                for number in self.originals[channel].keys() - reader.had:
                    event_id, earliest, _ = self.originals[channel][number]
                    early = earliest <= reader.since + ROUNDING or event_id < first
                    assert early or not passes(number, reader.colour), (
                        f"{subscriber.key} has a gap: event {number}"
                    )
