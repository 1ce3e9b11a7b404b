"""What may happen to events, in terms of what clients have asked for and been told.

After each step the model is shown every stored *copy*: one event in one subscription. Each change must be

- *excused* by a rule, such as "its lifetime is over" (see `_excuse`), or
- *claimed* by an `Intent`: a call that is under way, with the changes that it asks for.

A call that succeeds must find all of its changes, made in one step unless commits are being sliced. One that
is refused claims none. One that a crash cuts off must find all or none.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from eventservice.core import catch_up, large, ledger
from eventservice.core.event import COPY, PendingEvent
from eventservice.core.quota import disk_quota, memory_quota
from eventservice.core.schema import DEAD_LETTERS, SHARED
from eventservice.core.clients.session import key_digest
from eventservice.core.timers import NEVER
from tests.simulation.machine import EPOCH
from tests.simulation.past import ROUNDING, Past, passes

# Where a copy can be. Each is also the change that takes it there.
QUEUED, SCHEDULED, DEAD = "queued", "scheduled", "dead"
# Other changes. That of a checkpoint is its new bytes.
ADDED, GONE, COMMITTED = "added", "gone", "committed"
# The rules that can explain a copy's end, by its fate in history. A call can claim only a consumed one.
FATES = {
    ledger.CONSUMED: ("pushed",),
    ledger.EXPIRED: ("expired",),
    ledger.DISCARDED: ("discarded",),
    ledger.REMOVED: ("unsubscribed", "succeeded", "moved"),
    None: ("removed", "channel removed"),
}


class CopyId(NamedTuple):
    channel: int
    queue: int
    event: int

    def __repr__(self):
        return f"event {self.event} in queue {self.channel}.{self.queue}"


class View(NamedTuple):
    """What the service holds."""

    copies: dict  # CopyId -> (place, checkpoint)
    keys: dict  # (channel's path, digest) -> what tells when it was stored
    commits: dict  # a session's token -> the number of its last commit
    queues: set  # (channel, queue) of the subscriptions
    stamps: dict  # CopyId -> (the event's id, its `replayed`)
    archives: dict  # by the id of a persistent channel
    subscribers: dict  # by (channel, queue), on persistent MultiCast channels
    paths: dict  # by a channel's id
    filters: dict  # a session's token -> its constraint

    @classmethod
    def empty(cls):
        return cls({}, {}, {}, set(), {}, {}, {}, {}, {})


def number_of(payload):
    return int(payload.partition(b" ")[0])


@dataclass(repr=False)
class Event:
    number: int
    path: str
    born: int  # a step
    born_at: float
    size: int
    priority: int = 0
    expires_at: float = NEVER
    key: str = ""
    order_key: str = ""
    due: float = 0  # if it is delayed
    poison: bool = False  # consumers fail on it
    prepared: bool = False  # so it can no longer be refused for lack of a consumer
    forced: bool = False  # a pull supplier has let go of it, so it may overdraw

    def __repr__(self):
        notable = {name: value for name, value in vars(self).items() if value and value != NEVER}
        return (
            f"Event({' '.join(f'{name}={value}' for name, value in notable.items() if 'born' not in name)})"
        )

    @property
    def payload(self):
        return f"{self.number} ".encode().ljust(self.size, b".")

    @property
    def key_id(self):
        return self.path, key_digest(self.key)

    def pending(self):
        expires_at = 0 if self.expires_at == NEVER else EPOCH + self.expires_at
        event = PendingEvent(self.payload, self.priority or None, expires_at, key_digest(self.key))
        event.order_key, event.due_rank = self.order_key, self.due and math.ceil((EPOCH + self.due) * 1000)
        return event

    def passes(self, colour):
        return passes(self.number, colour)


@dataclass
class Copy:
    event: Event
    id: int  # in its channel
    arrived: int  # the step at which it last joined its queue
    priority: int
    may_expire_at: float
    expired_at: float  # -ltime counts from some moment of the call, so there are two bounds
    place: str = QUEUED
    checkpoint: bytes = b""
    due: float = 0  # of a delayed or postponed one
    handed: int = 0  # times that a consumer has had it
    out: bool = False  # a consumer may hold it, or it may be backing off
    holder: str = ""  # the consumer that had it last
    not_before: float = 0  # it was postponed, and keeps its place in its key's order
    redone: bool = False
    delivered: bool = False  # to a push consumer, whose ack is written later
    condemned: bool = False  # one failure is enough to make it a dead letter
    discardable: bool = False  # its channel has been over its MaxQueueLength


@dataclass
class Subscription:
    """It is owed every event that passes its filter and whose commit began after the step `since`."""

    path: str
    since: float
    colour: int | None = None
    durable: bool = True
    # If sessions filter it instead. By token: a colour, and a step since which the session has had it.
    members: dict | None = None
    shared: bool = False

    def wants(self, event, began):
        """Of an event whose commit began at this step. None if it may get it or not."""
        if self.since >= began:
            return None
        if self.members is None:
            return event.passes(self.colour)
        answers = [event.passes(colour) for colour, since in self.members.values() if since < began]
        # A shared one also collects for members that the model does not know of.
        return any(answers) or (False if answers and not self.shared else None)


@dataclass(eq=False)
class Intent:
    events: list = field(default_factory=list)  # to be published
    changes: list = field(default_factory=list)  # (a CopyId or a session's token and number, the change)
    began: int = 0
    calls: int = 0  # under way; a repeat shares the intent
    happened: int = 0  # the step at which it did

    def covers(self, change):
        if change.what == ADDED:  # one with an excuse is from history or another channel, not from this call
            return not change.excuse and any(event.number == change.subject.event for event in self.events)
        return change.step >= self.began and (change.subject, change.what) in self.changes


@dataclass(eq=False)
class Pledge:
    """A prepared transaction, from the call that prepares it until someone is told that it has ended."""

    xid: str
    work: Intent  # what its commit does
    made: int  # a step
    stored: bool = False  # False until that is known
    commit: bool | None = None  # the decision, once someone has begun to finish it
    attempts: dict = field(default_factory=dict)  # the intent of those in each life of the service
    answered: int = 0  # times that a caller was told that it had finished it

    def holds(self, name):
        """None while that is not known."""
        what = next((what for subject, what in self.work.changes if subject == name), None)
        if what is None:
            return False
        return (self.stored and (self.commit is None or (self.commit and what == GONE))) or None


class Change(NamedTuple):
    subject: tuple
    what: str | bytes
    step: int
    excuse: str


class Model:
    def __init__(self, scheduler, disk, specs, look, count, trace):
        """`specs` are by path. `look` returns the current View, and `count` tallies what is seen."""
        self._clock = scheduler
        self._disk = disk
        self._specs = specs
        self._look = look
        self._count = count
        self._trace = trace
        self._view = self._before = View.empty()
        self._looks = 0  # the model's steps: a call that returns takes a look of its own
        self._intents = []
        self._unclaimed = []
        self._key_stored = {}  # the time before which its event cannot have been stored, and after which
        self._key_forgotten = {}  # the step
        self._stored = {}  # by event number: the step at which it was first seen
        self.events = {}
        self.copies = {}
        self.subscriptions = {}  # by (channel, queue). Nothing is owed to one that is not here.
        self.pledges = {}  # by xid
        self.permits = Counter()  # (verb, channel's path) of operators' calls that are under way
        self.past = Past(scheduler, specs, self.permits, count)
        self.transfers = {}  # by event number: the path that an operator is moving or replaying it to
        self.copying = {}  # the same for a copy, with whether it is of a dead letter
        self.arrived = set()  # the numbers of the events that either has brought
        self._refiltered = 0  # the step at which a session last got another filter
        self._replaced = {}  # by (channel, queue): readers whose subscriptions the service has ended
        self._owners = {}  # by (channel, queue): the stock consumers
        self._lost = set()  # those of them that history has failed
        self.returning = {}  # consumed copies whose replies were lost, by CopyId
        self.peekers = {}  # by (channel, queue): clients for which pull_wait or pacing may keep a copy
        self.is_writing = bool  # whether the disk has rows that the view does not show yet
        self.reads_fail = False  # so a call may take events and then fail to hand them over
        self.overdraft = Counter()  # what may exceed a limit: bytes by quota, and events by path

    @property
    def step(self):
        self._looks += 1
        return self._looks

    def new_event(self, path, **fields):
        number = len(self.events) + 1
        event = self.events[number] = Event(number, path, self.step, self._clock.now, **fields)
        return event

    def subscribed(self, queue, path, colour=None, *, durable=True):
        self.subscriptions[queue] = Subscription(path, self.step, colour, durable)

    def is_prepared(self, name):
        """Whether a prepared transaction holds this copy. None while that is not known."""
        answers = [pledge.holds(name) for pledge in self.pledges.values()]
        return True in answers or (None if None in answers else False)

    # ---- Changes ----

    def observe(self, *, restarted=False):
        view, before = self._look(), self._view
        if view == before:
            return
        self._view, self._before, step = view, before, self.step
        self.past.disk_was_full = self._disk.was_full
        returning = {(name.channel, copy.id) for name, copy in self.returning.items()}
        self.past.observe(view.archives, self.events, returning, self._disk.write_began - ROUNDING)
        for queue in view.subscribers.keys() - before.subscribers.keys():
            if (reader := self.reader_of(queue)) and reader.owner:  # `check_gaps` says what it is owed
                self._owners[queue] = reader.owner
                self.subscriptions[queue] = Subscription(view.archives[queue[0]].path, NEVER)
        for queue, subscription in list(self.subscriptions.items()):
            if queue not in view.queues:
                excused = not subscription.durable or self.permits["remove channel", subscription.path]
                assert excused or self._was_replaced(queue), f"the subscription {queue} has ended by itself"
                del self.subscriptions[queue]
        for token, number in view.commits.items():
            if number != before.commits.get(token, 0):
                self._unclaimed.append(Change((token, number), COMMITTED, step, ""))
        for token, _ in view.filters.items() ^ before.filters.items():
            self._refiltered = step
            for subscription in self.subscriptions.values():
                (subscription.members or {}).pop(token, None)
        self._observe_keys(view, before, step, restarted)
        inherited = self._inherited(step)
        for name in before.copies | view.copies:
            if name in inherited:
                continue
            old, new = before.copies.get(name), view.copies.get(name)
            if old is None:
                self._added(name, new, step)
            elif new is None:
                self._changed(name, GONE, step, restarted)
                del self.copies[name]
            elif old != new:
                for was, now in zip(old, new, strict=True):
                    if was != now:
                        self._changed(name, now, step, restarted)
        self._note_crowding()
        self._check_unclaimed()
        self.past.check_gaps(view.subscribers)

    def reader_of(self, queue):
        subscriber = self._view.subscribers.get(queue) or self._before.subscribers.get(queue)
        return self.past.readers.get(subscriber.key) if subscriber else None

    def _was_replaced(self, queue):
        """A stock consumer's may end once it is silent and has a successor, or if history has failed it."""
        reader, archive = self.reader_of(queue), self._view.archives[queue[0]]
        if not (reader and reader.owner):
            return False
        self._replaced[queue] = reader
        self._count("replaced")
        if self._before.subscribers[queue].catching_up and archive.complete_from:
            self._lost.add(reader.owner)
            return True
        last_call = max((began for began, ended in reader.calls if ended < self._disk.write_began), default=0)
        silent = self._clock.now - last_call >= self._specs[archive.path].settings["contime"] - ROUNDING
        return silent and any(other[0] == queue[0] and other > queue for other in self._view.subscribers)

    def redone_once(self, path):
        """The ids of the dead letters that a redo would not put next to another copy of their event."""
        copies = [(name, c) for name, c in (self.copies | self.returning).items() if c.event.path == path]
        stock = Counter(c.id for name, c in copies if name[:2] in self._replaced or self.reader_of(name[:2]))
        return sorted({copy.id for _, copy in copies if copy.place == DEAD and stock[copy.id] < 2})

    def copyable(self, path, dead):
        """Ids by event number. A redo ends the lifetime and priority of only some of an event's copies."""
        copies = {name: copy for name, copy in self.copies.items() if copy.event.path == path}
        redone = {copy.id for copy in copies.values() if copy.redone}
        return {
            name.event: copy.id
            for name, copy in copies.items()
            if (copy.place == DEAD) == dead
            and (dead or name[:2] in self._view.queues)
            and copy.id not in redone
        }

    def _inherited(self, step):
        """A redo gives a replaced subscription's dead letters to its successor. Returns old and new names."""
        view, before, names = self._view, self._before, set()
        for old in before.copies.keys() - view.copies.keys() if self._replaced else ():
            copy = self.copies[old]
            if old[:2] in self._replaced and copy.place == DEAD and self.permits["redo", copy.event.path]:
                for new in view.copies.keys() - before.copies.keys():
                    if (new.channel, new.event) == (old.channel, old.event):
                        assert new.queue > old.queue, f"{old} was given to an earlier subscription"
                        self.copies[new] = self.copies.pop(old)
                        self._changed(new, view.copies[new][0], step, False)
                        self.past.had[new[:2]].add(new.event)
                        self._count("inherited")
                        names |= {old, new}
        return names

    def _observe_keys(self, view, before, step, restarted):
        # A key may expire in a write of unknown outcome, and be stored again as the restart applies a slice.
        for key, _ in before.keys.items() - view.keys.items():
            spec, self._key_forgotten[key] = self._specs[key[0]], step
            wiped = (restarted and not spec.persistent) or self.permits["remove channel", key[0]]
            age = self._clock.now - self._key_stored.pop(key)
            assert wiped or age >= spec.settings["keytime"] - ROUNDING, f"a key was forgotten after {age} s"
        fresh = {key for key, _ in view.keys.items() - before.keys.items()}
        for key in fresh:
            senders = [e for intent in self._intents for e in intent.events if e.key and e.key_id == key]
            assert senders, "a key is remembered that no call has sent"
            self._key_stored[key] = min(event.born_at for event in senders)
        added = view.copies.keys() - before.copies.keys() - self.returning.keys()
        # An event that nobody wanted at its push is first seen when it comes from history.
        for number in {name.event for name in added if not view.stamps[name][1]}:
            if (event := self.events[number]).key and number not in self._stored:
                assert event.key_id in fresh, f"event {number} was stored though its key was known"
                fresh.remove(event.key_id)

    def _came_again(self, name, state, step):
        """From history or from another channel, as a new event. Returns it, and the rule that explains it."""
        view, began, replayed = self._view, self._disk.write_began, self._view.stamps[name][1]
        path, subscriber = view.paths[name.channel], self._before.subscribers.get(name[:2])
        event = replace(self.events[name.event], path=path, key="", prepared=False)
        copied_to, was_dead = self.copying.get(name.event, ("", False))
        if replayed or was_dead:
            event.expires_at, event.priority = NEVER, 0
        if state[0] != SCHEDULED:
            assert self._clock.now >= event.due, f"{name} has come again before it is due"
            event.due = 0
        if replayed == COPY and subscriber and subscriber.catching_up:
            self.past.caught_up(name, subscriber.key)
            return replace(event, forced=True), "caught up"
        self.arrived.add(name.event)
        if copied_to == path:
            self._count("copied")
            return event, "copied"
        assert self.transfers.get(name.event) == path, f"nothing explains that {name} has come again"
        if not replayed:
            # A copy that a catch-up has made is another event, with an id of its own.
            ids = {n: (n.channel, stamp[0]) for n, stamp in (self._before.stamps | view.stamps).items()}
            gone = {ids[n] for n in ids.keys() - view.copies.keys() if n.event == name.event}
            left = [n for n, (place, _) in view.copies.items() if ids[n] in gone and place != DEAD]
            assert gone and not left, f"{name} was moved, and is still in its former channel: {left}"
        self._count("replayed" if replayed else "moved in")
        return replace(event, born_at=began if replayed == COPY else event.born_at), "transferred"

    def _added(self, name, state, step):
        self._trace("sees", name, ADDED)
        event, excuse, (event_id, replayed) = self.events[name.event], "", self._view.stamps[name]
        again = replayed or self._stored.setdefault(name.event, step) < step
        if again and name not in self.returning:
            event, excuse = self._came_again(name, state, step)
        self._stored.setdefault(name.event, step)
        subscriber = self._view.subscribers.get(name[:2])
        self.past.had[name[:2]].add(name.event)
        if reader := self.reader_of(name[:2]):
            reader.had.add(name.event)
            reader.consumed.pop(name.event, None)
        if replayed != COPY and name.queue != DEAD_LETTERS and name not in self.returning:
            self.past.pushed(name.channel, event_id, event)
        subscription, ltime = self.subscriptions.get(name[:2]), self._specs[event.path].ltime
        if copy := self.returning.pop(name, None):
            self._count("restored")
        else:
            expiries = (min(event.expires_at, time + ltime) for time in (event.born_at, self._clock.now))
            copy = Copy(event, event_id, step, event.priority, *expiries)
            self._unclaimed.append(Change(name, ADDED, step, excuse))
            copy.due = event.due
            decided = event.prepared or large.MAX_WEIGHT < 100  # before its last subscriber left
            place = DEAD if decided and name.queue == DEAD_LETTERS else SCHEDULED if event.due else QUEUED
            waits = state == (SCHEDULED, b"") and (excuse or (subscriber and subscriber.catching_up))
            assert state == (place, b"") or waits, f"{name} began as {state}"
        copy.place, copy.checkpoint = state
        event = copy.event
        self.copies[name] = copy
        refiltered = subscription and subscription.members is not None and self._refiltered > event.born
        if copy.handed or event.forced:
            self.overdraft[event.path] += 1
            self._overdraw(event, event.size, events=1, rows=1)
        elif not subscription or subscription.since > event.born or refiltered:  # no room was reserved for it
            self._overdraw(event, rows=1)
        self._overdraw(
            event,
            indexes=bool(event.priority)
            + (event.expires_at != NEVER)
            + (copy.place == SCHEDULED)
            + bool(event.order_key),
        )

    def _overdraw(self, event, size=0, *, events=0, rows=0, indexes=0):
        name, costs = (
            ("disk", disk_quota()) if self._specs[event.path].persistent else ("memory", memory_quota())
        )
        self.overdraft[name] += (
            size + events * costs.event_bytes + rows * costs.row_bytes + indexes * costs.index_bytes
        )

    def _changed(self, name, what, step, restarted):
        copy = self.copies[name]
        fate, allowed = self._fate(name, copy) if what == GONE else (None, None)
        excuse = self._excuse(name, copy, what, restarted, allowed)
        self._count(excuse or "claimed")
        self._trace("sees", name, what, excuse)
        if allowed is None or fate == ledger.CONSUMED:
            self._unclaimed.append(Change(name, what, step, excuse))
        else:
            assert excuse, f"nothing explains that {name} has the fate {fate} in history"
        if what == GONE and (self._was_moved(name) or (not fate and self._erasing(copy.event.path))):
            self.past.erased(name.channel, copy.id)
        if what in (GONE, DEAD) and (reader := self.reader_of(name[:2]) or self._replaced.get(name[:2])):
            if fate == ledger.CONSUMED:
                reader.consumed[name.event] = (*name[:2], copy.id)
            elif (
                name[:2] in self._replaced
                and excuse in ("succeeded", "orphaned")
                and not self._has_again(name, reader)
            ):
                reader.had.discard(name.event)
        if isinstance(what, bytes):
            copy.checkpoint = what
            self._overdraw(copy.event, len(what))
            return
        self._overdraw(copy.event, indexes=what == SCHEDULED or bool(what == QUEUED and copy.event.order_key))
        copy.redone |= copy.place == DEAD  # which ends the event's own lifetime and priority
        if what == QUEUED:
            copy.arrived, copy.out = step, False
            own = NEVER if copy.redone else copy.event.expires_at
            copy.expired_at = min(own, self._clock.now + self._specs[copy.event.path].ltime)
        if what == QUEUED and copy.place == DEAD:
            copy.priority = copy.handed = 0
        copy.place = what

    def _erasing(self, path):
        return self.permits["remove", path] or self.permits["remove dead", path]

    def _has_again(self, name, reader):
        """Whether the reader's owner has come back, and has had this event from history."""
        queues = [queue for queue in self._view.subscribers if self.reader_of(queue) is reader]
        return any(name.event in self.past.had[queue] for queue in queues)

    def _fate(self, name, copy):
        """What history says of an ended copy, and the rules that fit that. None if any may."""
        archive = self._view.archives.get(name.channel)
        if not (archive and self._specs[archive.path].settings["keep"]):
            return None, None
        entry = archive.entries.get((name.queue, copy.id))
        left_out = self._disk.was_full and archive.complete_from > copy.id
        if not entry and (left_out or self._erasing(archive.path)):
            return None, None
        assert not entry or entry.number in (0, name.event), f"history has another payload for {name}"
        fate = entry and entry.fate
        self._count("in history")
        return fate, FATES[fate]

    def _has_succeeded(self, name):
        """Whether a successor has had it. After a gap that its owner knows of, any subscriber will do."""
        if (reader := self._replaced.get(name[:2])) is None:
            return False
        others = [q for q, had in self.past.had.items() if q[0] == name.channel and name.event in had]
        others.remove(name[:2])
        left = self._owners.keys() - self.subscriptions.keys() - self._replaced.keys()  # on purpose
        gap = reader.owner in self._lost or any(
            q > name[:2] and self._owners[q] is reader.owner for q in left
        )
        return any(gap or self._owners.get(q) is reader.owner for q in others)

    def _was_moved(self, name):
        added = self._view.copies.keys() - self._before.copies.keys() if name.event in self.transfers else ()
        return any(other.event == name.event and other.channel != name.channel for other in added)

    def _excuse(self, name, copy, what, restarted=False, allowed=None):
        """Why this may happen to the copy though no client's call asks for it. Empty if it may not."""
        path, now = copy.event.path, self._clock.now
        spec, live = self._specs[path], copy.place != DEAD
        if self.pledges and self.is_prepared(name):
            rules = {"volatile": restarted and not spec.persistent}
        elif what == GONE:
            rules = {
                "volatile": restarted and not spec.persistent,
                "channel removed": self.permits["remove channel", path],
                "pushed": copy.delivered,
                "unsubscribed": live
                and name[:2] not in self.subscriptions
                and name[:2] not in self._replaced,
                "succeeded": live and self._has_succeeded(name),
                "moved": self._was_moved(name),
                "expired": live
                and now >= max(copy.may_expire_at, copy.due * (copy.place == SCHEDULED)) - ROUNDING,
                "discarded": copy.discardable and (live or self.permits["redo", path]),
                "removed": self.permits["remove" if live else "remove dead", path],
            }
        elif what == DEAD:
            rules = {
                "dead letter": copy.condemned or 0 < spec.settings["redeliver"] <= copy.handed,
                "orphaned": name[:2] not in self.subscriptions,
            }
        elif what == QUEUED:
            rules = {
                "redone": not live and self.permits["redo", path],
                "came due": copy.place == SCHEDULED and now >= copy.due - ROUNDING,
            }
        elif what == SCHEDULED:
            rules = {"redone before it is due": not live and self.permits["redo", path] and copy.event.due}
        else:
            rules = {}
        return next((rule for rule, holds in rules.items() if holds and (not allowed or rule in allowed)), "")

    def _note_crowding(self):
        for path, spec in self._specs.items():
            if spec.discard_above:
                held = [c for c in (self.copies | self.returning).values() if c.event.path == path]
                coming = [e for intent in self._intents for e in intent.events if e.path == path]
                if (
                    len({copy.id for copy in held})
                    + len(coming)
                    - sum(e.number in self._stored for e in coming)
                    > spec.discard_above
                ):
                    for copy in held:
                        copy.discardable = True

    def _check_unclaimed(self):
        waiting = []
        for change in self._unclaimed:
            if any(intent.covers(change) for intent in self._intents):
                waiting.append(change)
            else:
                assert change.excuse, f"nothing explains {change}"
        self._unclaimed = waiting

    # ---- Calls ----

    def begin(self, intent):
        intent.calls += 1
        if not intent.happened and intent not in self._intents:
            intent.began = self.step
            self._intents.append(intent)
            self._note_crowding()

    def end(self, intent, *, succeeded):
        self.observe()
        intent.calls -= 1
        if intent in self._intents and (succeeded or not intent.calls):
            if succeeded:
                self._claim(intent)
            self._intents.remove(intent)
            self._check_unclaimed()

    def restarted(self):
        """The service has been loaded again. Decide what became of the calls that were under way."""
        self.observe(restarted=True)

        def stored(subject, what, *_):
            return what == COMMITTED or subject.channel in self._view.archives

        self._unclaimed = [change for change in self._unclaimed if stored(*change)]
        sent = [intent.events for intent in self._intents]
        for intent in self._intents:
            intent.events = [event for event in intent.events if self._specs[event.path].persistent]
            intent.changes = [change for change in intent.changes if stored(*change)]
        # Two may name one copy, if one has lost it to a timeout. So those with proof of their own go first.
        for own in (True, False):
            for intent in self._intents:
                found = [change for change in self._unclaimed if intent.covers(change)]
                whole = {(change.subject, change.what) for change in found} >= set(intent.changes)
                proofs = [change.what for change in found if not change.excuse]
                if set(proofs) - {GONE, SCHEDULED, DEAD} if own else proofs and whole:
                    self._count("took effect unanswered")
                    self._claim(intent)
        for intent, events in zip(self._intents, sent, strict=True):
            intent.calls, intent.events = 0, events  # a late repeat may still publish the volatile ones
        self._intents.clear()
        self._check_unclaimed()
        self.returning.clear()
        self.reads_fail = False
        for copy in self.copies.values():
            # A postponement that keeps its place may have been stored, though its call had no answer.
            copy.out = bool(copy.event.order_key) and copy.place == QUEUED and copy.due > self._clock.now
            copy.delivered = False

    def _claim(self, intent):
        found = {}
        for change in self._unclaimed:
            if intent.covers(change):
                found.setdefault((change.subject, change.what), change)
        for subject, what in intent.changes:
            moot = what != COMMITTED and subject[:2] not in self.subscriptions
            assert (subject, what) in found or moot, f"a call succeeded without {what}: {subject}"
        steps = {change.step for change in found.values() if change.what != GONE or not change.excuse}
        assert len(steps) <= 1 or large.MAX_WEIGHT < 100, f"a commit was not atomic: {list(found.values())}"
        for event in intent.events:
            self._check_published(
                event,
                intent,
                {name[:2] for name, what in found if what == ADDED and name.event == event.number},
            )
        self._unclaimed = [change for change in self._unclaimed if change not in found.values()]
        intent.happened = min(steps, default=self.step)

    def _check_published(self, event, intent, queues):
        spec = self._specs[event.path]
        known = event.key_id in self._view.keys or self._key_forgotten.get(event.key_id, 0) > event.born
        if event.key and known and not queues:
            self._count("key known")
            return
        # These can come and go within one step.
        fleeting = spec.discard_above or min(event.expires_at, event.born_at + spec.ltime) <= self._clock.now
        for queue, subscription in self.subscriptions.items():
            wanted = subscription.wants(event, intent.began) if subscription.path == event.path else None
            if wanted:
                assert queue in queues or (fleeting and not spec.persistent), f"{queue} has not got {event}"
            elif wanted is False:
                self._count("filtered out")
                assert queue not in queues, f"{event} has passed the filter of {queue}"

    # ---- Consumers ----

    def handed(self, consumer, queue, payloads, colour=None):
        """A consumer has just been given these. `colour` is its filter on a shared queue."""
        self.observe()
        names = [CopyId(*queue, number_of(payload)) for payload in payloads]
        now = self._clock.now + ROUNDING
        self._trace("is handed", names)
        for name, payload in zip(names, payloads, strict=True):
            copy = self.copies.get(name)
            assert copy and copy.place == QUEUED and not copy.delivered, f"{name} was delivered as {copy}"
            assert not self.is_prepared(name), f"{name} was delivered while a prepared transaction held it"
            assert now >= max(copy.not_before, copy.event.due), f"{name} was delivered early"
            self._check_order_key(consumer, name, copy)
            assert payload == copy.event.payload, f"the payload of {name} has changed"
            assert copy.event.passes(colour), f"{name} has passed its consumer's filter"
            assert self._clock.now < copy.expired_at + ROUNDING, f"{name} was delivered after it had expired"
            overtaken = [
                other
                for other, each in self.copies.items()
                if other[:2] == queue
                and each.place == QUEUED
                and (-each.priority, each.arrived) < (-copy.priority, copy.arrived)
                and each.event.passes(colour)
                and not self._may_wait(other, each)
                and not (each.event.order_key and self._may_be_blocked(other, each, names, colour))
            ]
            kept = {self.copies[other].event.order_key or other for other in overtaken}  # one blocks its key
            assert len(kept) <= len(self.peekers.get(queue, ())), f"{name} overtook {overtaken}"
            copy.out, copy.holder, copy.condemned = True, consumer, False
            copy.handed += 1
        return names

    def _may_wait(self, name, copy):
        """Whether later events may be handed out before it."""
        gone = self._excuse(name, copy, GONE) or name.event in self.transfers
        return copy.out or copy.not_before or gone or self.reads_fail or self.is_prepared(name) is not False

    def _may_be_blocked(self, name, copy, batch, colour):
        """By another event of its key. One in this batch blocks nothing, unless the consumer has a filter."""
        for other, each in self._of_key(name, copy):
            if each.delivered and name.queue != SHARED and not self._disk.failures:
                continue  # its only consumer is done with it
            if colour is not None or (other not in batch and self._may_wait(other, each)):
                return True
        return False

    def _of_key(self, name, copy):
        """The other queued events of its order key."""
        wanted = name[:2], copy.event.order_key, QUEUED
        for other, each in self.copies.items() if copy.event.order_key else ():
            if other != name and (other[:2], each.event.order_key, each.place) == wanted:
                yield other, each

    def _check_order_key(self, consumer, name, copy):
        """All earlier events of its key have ended, or are with the same consumer."""
        for other, each in self._of_key(name, copy):
            with_it = each.out and each.holder == consumer and not self.is_prepared(other)
            ending = other.event in self.transfers or any((other, GONE) in i.changes for i in self._intents)
            # One whose reply was lost had let the next go ahead. It is back only to become a dead letter.
            ended = (ending and self.is_writing()) or (each.condemned and each.out)
            assert each.arrived >= copy.arrived or with_it or ended or self._excuse(other, each, GONE), (
                f"{name} came before {other}"
            )
            self._count("kept in order")

    def rolled_back(self, names):
        """These come again before later ones, unless their queue is shared or they have order keys."""
        for name in names:
            if (copy := self.copies.get(name)) and name.queue != SHARED:
                copy.out = bool(copy.event.order_key or self._excuse(name, copy, DEAD))

    def awaiting_expiry(self):
        """The paths of the channels that hold a key, or an event whose lifetime has yet to end."""
        now = self._clock.now + ROUNDING
        mortal = [
            c
            for c in self.copies.values()
            if c.place == QUEUED and now < c.may_expire_at < NEVER and c.expired_at < NEVER
        ]
        return sorted({path for path, _ in self._view.keys} | {copy.event.path for copy in mortal})

    def overdue(self):
        """What the service has yet to do by itself."""
        behind = [queue for queue, subscriber in self._view.subscribers.items() if subscriber.catching_up]
        for queue in behind:  # it may wait for room, but only while its subscriber has enough to read
            ready = sum(name[:2] == queue and copy.place == QUEUED for name, copy in self.copies.items())
            if ready <= catch_up.IDS_PER_STEP:
                yield f"{queue} has not caught up"
        for name, copy in self.copies.items():
            if (copy.place == SCHEDULED and name[:2] not in behind) or copy.delivered:
                yield f"{name} is still {copy.place}"
            elif copy.place == QUEUED and (
                copy.expired_at < self._clock.now or name[:2] not in self._view.queues
            ):
                yield f"{name} has outlived its lifetime or its subscriber"
        yield from self.past.overdue()
        for path, _ in sorted(self._view.keys):
            yield f"a key of {path} has outlived -keytime"
