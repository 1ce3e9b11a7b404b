"""The model of a service, and what it does by itself: its chores, and a restart.

A rule is a generator. Others may go on at each `yield`; one that yields a function waits until that is true.
Where the manual allows more than one outcome, a rule asks `maybe` or `one_of`, and search.py tries each.
"""

from collections import Counter
from functools import partial
from math import inf

from tests.simulation import history, presence
from tests.simulation.state import CONNECTED, CONTIME, DORMANT, GONE, SERVICE, No


class Model:
    def __init__(self, channels, settings, groups, *, slices, short_turns):
        """With `slices`, any commit may be a large one. With `short_turns`, a batch may end early."""
        self.channels = {each.path: each for each in channels}
        self.settings, self.groups, self.slices = settings, groups, slices
        self.short_turns = short_turns
        self.clients, self.prepared, self.globals = {}, {}, {}
        self.now = 0
        self.ending = []  # (copy, fate): the service holds it, and has yet to write that
        self.applying = []  # the work of large commits
        self.unstored = {}  # copies whose postponement is being written, with what the store says
        self.counts = Counter()
        # Of this round, and set by the search.
        self.disk_full = self.writes_fail = self.at_rest = False
        self.choose = self.spawn = None

    def count(self, what):
        self.counts[what] += 1

    def maybe(self):
        return bool(self.choose(2))

    def one_of(self, options):
        return options[self.choose(len(options))]

    def write(self, needed=True, *, grows=False):
        if needed and grows and self.disk_full:
            history.give_way(self, wholly=True)
            raise No("DISK_FULL")
        if needed and self.writes_fail and self.maybe():
            raise No("WRITE_FAILED")

    def give_way(self):
        """Before a write that may need room."""
        if self.disk_full:
            history.give_way(self, wholly=False)

    def turn(self):
        """No record changes between the slices of a large commit, unless that is stalled."""
        yield lambda: not self.applying or self.writes_fail

    def soon(self, copy, fate):
        copy.holder = SERVICE
        self.ending.append((copy, fate))

    # ---- Chores ----

    def _deadlines(self):
        """What the service is to do by itself, each as (when, kind, action). A kind's are done in order."""
        if self.ending:
            yield 0, "ending", self._end_next
        for client in self.clients.values():
            if client.is_running:
                yield client.deadline, client.name, partial(presence.check_deadline, self, client)
            if client.claimed and not client.claim_stored:
                yield 0, client.name, partial(setattr, client, "claim_stored", True)
            when, verdict = presence.next_verdict(self, client)
            if when < inf:
                # A channel's clients fall asleep in one write, so the search need not try each subset.
                kind = (client.channel.path, "sleep") if verdict is presence.sleep else client.name
                yield when, kind, partial(verdict, self, client)
        for xid, each in self.globals.items():
            if each.is_running:
                yield each.deadline, xid, partial(presence.check_global_deadline, self, each)
        for channel in self.channels.values():
            for when, kind, action in (*self._of_subscriptions(channel), *self._of_events(channel)):
                yield when, (channel.path, kind), action

    def _of_subscriptions(self, channel):
        for each in channel.subscriptions.values():
            if each.kind == "named" and not (each.away or each.present):
                yield each.empty_since + CONTIME, "away", partial(setattr, each, "away", True)
            if each.filling is not None:
                yield 0, ("fill", each.name), partial(self._fill, each)
        for each in channel.ended:
            if not each.copies:
                yield 0, "forget", partial(channel.ended.remove, each)
            elif free := [copy for copy in each.in_order() if not copy.holder]:
                yield 0, ("drain", each.name), partial(self._drain, free[0])

    def _of_events(self, channel):
        delayed, now, ltime = [], self.now, channel.settings["ltime"]
        for subscription in (*channel.subscriptions.values(), channel.nobody):
            delayed += [each for each in subscription.copies if each.due and not each.holder]
            placed = [each for each in subscription.copies if not each.due]
            for copy in placed:
                if copy.not_before:
                    resume = partial(setattr, copy, "not_before", 0)
                    yield copy.not_before, ("postponed", copy.sequence), resume
            # The manual gives no order for expiry. These are by the events' own lifetimes, and by age.
            free = [each for each in placed if not each.holder]
            brief = sorted((each for each in free if each.expires < inf), key=lambda each: each.expires)
            for kind, copies in (("lifetime", brief), ("ltime", free if ltime else ())):
                if copy := next((each for each in copies if channel.expiry(each) <= now), None):
                    yield channel.expiry(copy), (kind, subscription.name), partial(self._expire, copy)
        if first := min((each.place for each in delayed), default=None):
            copies = [each for each in delayed if each.place == first]
            yield copies[0].due, "due", partial(self._release, copies)
        for key, when in channel.keys.items():
            yield when, ("key", key), partial(channel.keys.pop, key)
        if channel.keep < 10_000 and not channel.is_filling:
            for event in channel.events:
                for note in event.notes:
                    yield note.at + channel.keep, "history", partial(channel.trim, event, note)

    def chores(self):
        """The next of each kind that is due, the most overdue first."""
        found = {}
        for when, kind, action in self._deadlines():
            if when <= self.now:
                found.setdefault(kind, (when, action))
        return {kind: action for kind, (_, action) in sorted(found.items(), key=lambda each: each[1][0])}

    def moments(self):
        """The times of its chores, and of whatever else may change the answer to a call."""
        found = {when for when, _, _ in self._deadlines()}
        for channel in self.channels.values():
            times = [when for event in channel.reserved for when in (event.due, event.expires)]
            for copy in (copy for event in channel.events for copy in event.copies):
                times += copy.expires, channel.expiry(copy), copy.event.expires, copy.not_before, copy.due
            found.update(when for when in times if self.now < when < inf)
        return sorted(found)

    def _expire(self, copy):
        if copy.event.order_key:  # its key waits for the write
            self.soon(copy, "expired")
        else:
            copy.subscription.channel.end(copy, "expired", self.now)

    def _end_next(self):
        copy, fate = self.ending.pop(0)
        channel = copy.subscription.channel
        self.count(fate)
        if fate in ("dead", "unwanted"):
            channel.bury(copy)
        elif fate == "passed over":
            channel.end(copy, "discarded", self.now, lapsed=True)
        else:
            channel.end(copy, fate, self.now)

    def _release(self, copies):
        channel, event = copies[0].subscription.channel, copies[0].event
        sequence = channel.tick()
        channel.mark_due(event, sequence, self.now)
        self.count("came due")
        for copy in copies:
            copy.due, copy.sequence, copy.since = 0, sequence, self.now
            if copy.subscription is channel.nobody:
                channel.end(copy, "discarded", self.now)

    def _drain(self, copy):
        """Of a subscription that has ended."""
        subscription, event = copy.subscription, copy.event
        channel, heir = subscription.channel, subscription.heir
        heir = None if heir and heir.ended else heir
        is_last = len(event.copies) == 1 and not event.consumed
        has_it = any(each.subscription is heir for each in event.copies) or any(
            (each.subscription, each.fate) == (heir, "consumed") for each in event.notes
        )
        if heir and heir.collects(event) and not has_it and (is_last or event.id < heir.first_id):
            channel.hand_to(copy, heir, copy.since)
            self.count("inherited")
        elif is_last and subscription.keeps:
            channel.bury(copy)
        else:
            channel.end(copy, "removed", self.now, lapsed=bool(heir))

    def _fill(self, subscription):
        if not subscription.filling:
            subscription.filling = None
            return
        channel, event = subscription.channel, subscription.filling.pop(0)
        ltime = channel.settings["ltime"] if event.position else 0
        if (
            event in channel.events
            and event.replayed != "here"
            and subscription.collects(event)
            and min(event.expires, event.became_due + (ltime or inf)) > self.now
            and not any(note.fate == "moved" for note in event.notes)
        ):
            if event.has_ended:
                channel.revive(event)
            channel.give(event, subscription, event.position or event.id, event.became_due).replayed = True
            self.count("filled")

    # ---- The end of a round, and of a process ----

    def rest(self):
        """Every retry is due. What is known of a failure is lost if its write fails."""
        for client in self.clients.values():
            if client.is_running and self.at_rest:
                client.ticket.was_listed = True
        for channel in self.channels.values():
            for copy in (copy for each in channel.every_subscription for copy in each.copies):
                if copy.failed_at == self.now and self.writes_fail:
                    copy.failures = 0, copy.failures[1]
                if copy.alone_since == self.now and self.writes_fail:
                    copy.alone_since = 0
                copy.resting = False

    def restart(self):
        self.writes_fail = True
        self.rest()
        self.ending, self.disk_full, self.writes_fail = [], False, False
        for copy, not_before in self.unstored.items():
            copy.not_before = not_before
        self.unstored = {}
        self.prepared = {xid: work for xid, work in self.prepared.items() if work.is_stored}
        for client in self.clients.values():
            self._restart_client(client)
        for each in self.globals.values():
            each.state, each.parts, each.sends = "", {}, []
        for channel in self.channels.values():
            self._restart_channel(channel)
        for work in (*self.prepared.values(), *self.applying):
            self._restart_work(work)

    def _restart_client(self, client):
        presence.leave_transaction(client)
        client.ticket, client.reply = None, ()
        if work := client.last_work:
            work.untold, work.skipped_in_memory = work.untold + work.skipped_in_memory, 0
        client.attached = client.committing = client.died = client.missed = client.was_busy = False
        client.claimed, client.seen, client.cut_off = client.claim_stored, self.now, False
        client.doubted = client.kind == "pushed" and client.subscription.kind == "named"
        if not client.channel.persistent:
            client.state, client.reclaimed, client.expected = GONE, False, False
        elif client.state != GONE and (client.state != DORMANT or client.in_memory):
            client.state, client.expected = CONNECTED, True

    def _restart_channel(self, channel):
        if not channel.persistent:
            channel.subscriptions = {
                n: each for n, each in channel.subscriptions.items() if each.kind != "own"
            }
            channel.empty()
        channel.reserved = []
        for each in channel.every_subscription:
            each.empty_since, each.away, each.suspects = self.now, False, {}
            each.members = [client for client in each.members if client.state != GONE]
            each.first_id *= channel.persistent
        for copy in (copy for event in channel.events for copy in event.copies):
            if copy.holder not in self.prepared and not any(copy in work.held for work in self.applying):
                copy.holder = ""

    def _restart_work(self, work):
        work.has_restarted, work.is_finishing = True, False
        for copies in (work.acks, work.rejects, work.kept):
            copies[:] = [each for each in copies if each.subscription.channel.persistent]
        if not work.is_stored:
            work.sends = [each for each in work.sends if each[0].persistent]
        for channel, event in work.sends:
            channel.reserved.append(event)
            event.charge = event.size + 100, event.charge[1] + 350 * len(channel.subscriptions)
        history.note_pressure(self)
