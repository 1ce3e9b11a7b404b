"""What the model knows: events, their copies in subscriptions, and clients. It never looks at the core."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from math import inf

COLOURS = 3  # an event's colour is its number modulo this. A filter is a set of colours, or None for all
SERVICE = "the service"  # as a holder
UNNAMED = "\0"  # with its filter, stands for a worker that has no name
OPEN, DOOMED, TIMED_OUT, ENDING = "open", "rollback_only", "timed_out", "ending"
CONNECTED, ABSENT, DORMANT, GONE = "connected", "absent", "dormant", "gone"
KEEP, SHARED = "keep", "shared"  # manners of a session's commit

# Seconds. They are far apart, so that a round's own length never decides whether one has passed.
WTIME, KEYTIME, LTRNTIME, CONTIME = 4, 2000, 3000, 20_000


class No(Exception):
    """The call is refused, for this cause."""


class Either(tuple):
    """As an answer: the manual allows each of these."""


def constraint(colours):
    return " or ".join(f"$ == {each}" for each in sorted(colours or ()))


def accepts(colours, event):
    return colours is None or event.number % COLOURS in colours


def share_of(number):
    """What an event counts as in a shared commit, which has a push for each colour."""
    return 4 ** (number % COLOURS)


@dataclass(eq=False)
class Event:
    number: int
    size: int
    priority: int = 0
    expires: float = inf
    order_key: str = ""
    key: str = ""
    due: float = 0
    replayed: str = ""  # "here" if its original is in the same channel, or else "elsewhere"
    only: str = ""  # the one subscription that may get it
    counts_as: int = 1  # in its commit's answer, if its key is known
    charge: tuple = (0, 0)  # the least and most bytes that are reserved for it
    # From its commit on.
    id: int = 0
    position: int = 0  # in the order of becoming due; 0 until then
    pushed: float = 0
    became_due: float = 0
    state: str = ""  # in the ledger
    loss: str = ""  # how the first subscription to lose it did
    consumed: list = field(default_factory=list)  # the copies that were
    copies: list = field(default_factory=list)
    notes: list = field(default_factory=list)

    @property
    def has_ended(self):
        return not self.copies


@dataclass(eq=False)
class Note:
    """In history: how one copy ended."""

    fate: str
    subscription: "Subscription"
    at: float
    final: bool
    copy: "Copy"
    must_go: bool = False


@dataclass(eq=False)
class Copy:
    event: Event
    subscription: "Subscription"
    sequence: int
    since: float  # -ltime counts from here
    priority: int = 0
    expires: float = inf
    due: float = 0  # while it is delayed or postponed, and has no place
    not_before: float = 0  # a postponed one that has an order key keeps its place
    replayed: bool = False
    rows: tuple = (1, 1)  # the least and most that it is charged for
    holder: str = ""
    dead: bool = False
    position: int = 0  # of a dead letter: its event's, or the id if that was not yet due
    failures: tuple = (0, 0)  # the least and most that have been counted
    failed_at: float = 0  # when it last went back with a failure
    has_failed: bool = False  # so it may come alone
    alone_since: float = 0  # when it failed in a session's batch, so that it must come alone
    resting: bool = False  # it has failed in this round, so it may still wait for its retry
    checkpoint: bytes = b""

    @property
    def place(self):
        if self.dead:
            return self.position, self.sequence
        return bool(self.due), self.due or -self.priority, self.sequence


def overtakes(going, staying):
    """Whether one would pass an earlier one of its order key."""
    return any(
        first.event.order_key
        and (first.subscription, first.event.order_key) == (second.subscription, second.event.order_key)
        and first.place < second.place
        for first in staying
        for second in going
    )


@dataclass(eq=False)
class Subscription:
    channel: "Channel"
    name: str  # an anonymous one has its owner's
    kind: str  # "own", "named", "ptp", or "nobody" for the delayed events that none wants
    first_id: int = 0
    copies: list = field(default_factory=list)
    members: list = field(default_factory=list)
    declared: bool = False
    where: frozenset | None = None
    workers: dict = field(default_factory=dict)  # their filters
    narrowed: bool = False
    empty_since: float = 0
    away: bool = False
    filling: list | None = None  # the events that `since` has yet to give it
    has_gap: bool = False
    since: float = 0
    ended: bool = False
    keeps: bool = False  # once it has ended, what no consumer got is not to be lost
    heir: "Subscription | None" = None
    suspects: dict = field(default_factory=dict)  # the copies that have failed since the last success

    def collects(self, event):
        if self.kind == "own":
            return accepts(self.members[0].filter, event)
        if self.workers and not self.declared:
            return any(accepts(each, event) for each in self.workers.values())
        return accepts(self.where, event)

    def is_wanted(self, event):
        """By any consumer that it has or expects. With none, events wait for one."""
        stock = [each for each in self.members if each.expected and each.kind != "worker"]
        if self.kind != "named" or (self.declared and not (stock or self.narrowed)):
            return True
        filters = [each.filter or None for each in stock] + list(self.workers.values())
        return not filters or any(accepts(each, event) for each in filters)

    @property
    def present(self):
        return [each for each in self.members if each.state == CONNECTED]

    @property
    def is_strict(self):
        """Whether a retry holds back the events behind it."""
        members = self.present or [each for each in self.members if each.expected]
        is_pool = self.workers and all(each.kind == "worker" for each in members)
        return self.kind == "own" or (self.kind == "named" and not is_pool and len(self.present) < 2)

    @property
    def is_filtered(self):
        if self.kind == "own":
            return self.members[0].filter is not None
        if self.workers and not self.declared:
            return None not in self.workers.values()
        return self.where is not None

    def in_order(self):
        return sorted(self.copies, key=lambda copy: copy.place)


@dataclass(eq=False)
class Client:
    name: str
    kind: str  # "supplier", "puller", "pushed" or "worker"
    channel: "Channel"
    subscription: Subscription | None = None
    filter: frozenset | None = None
    state: str = GONE
    seen: float = 0
    absent_since: float = 0
    spared_until: float = 0  # it is overdue, and may be reclaimed in any round until then
    looked_at: float = 0  # the last round in which it was not
    expected: bool = False  # its filter keeps events for it
    in_memory: bool = True  # if so, it is connected again after a restart
    was_busy: bool = False  # a transaction counts as a sign of life, so `seen` may be too early
    died: bool = False
    claimed: bool = False
    claim_stored: bool = False
    reclaimed: bool = False
    cut_off: bool = False
    doubted: bool = False
    missed: bool = False
    transacted: bool = False
    # Its transaction.
    transaction: str = ""
    deadline: float = inf
    ended_transactions: int = 0
    held: list = field(default_factory=list)
    sends: list = field(default_factory=list)  # (channel, event)
    sent_ahead: int = 0
    ticket: "Ticket | None" = None  # of its latest transaction
    last_puller: "Part | None" = None
    reply: tuple = ()  # of its last pull that took any: the copies, and the ticket of its transaction
    # A worker's session.
    shares: str = ""
    where: frozenset | None = None
    epoch: int = 0
    attached: bool = False
    readers: int = 0  # how many it has had
    committing: bool = False
    used: int = 0
    committed: int = 0
    undone: int = 0
    kept: tuple = ()  # what its transaction began with, left from the one before
    last_work: "Work | None" = None  # of its last commit
    globals: tuple = ()  # the global transactions that it has joined

    @property
    def is_running(self):
        return self.transaction in (OPEN, DOOMED)

    @property
    def is_at_work(self):
        """Its transaction counts as a sign of life. A worker's does not until it has come for events."""
        return self.in_global or (self.is_running and (self.kind != "worker" or self.attached))

    @property
    def in_global(self):
        return any(each.is_running for each in self.globals)

    @property
    def selects(self):
        """Whether its filter runs as it takes events, and not at the push."""
        return self.filter is not None and self.subscription.kind != "own"

    @property
    def is_kept(self):
        """However long it is away."""
        kind = self.subscription.kind
        is_claimed = kind == "own" and (self.claimed or self.kind == "worker")
        return self.channel.persistent and (kind == "ptp" or is_claimed)


@dataclass(eq=False)
class Ticket:
    """What an operator is told of a local transaction or a session's."""

    state: str = OPEN
    at: float = inf  # when it ended
    was_listed: bool = False  # so the operator knows its id


@dataclass(eq=False)
class Global:
    """A global transaction. Once it is prepared, its work is among the model's prepared work."""

    began: float
    deadline: float
    state: str = OPEN  # empty once it is prepared or has ended
    parts: dict = field(default_factory=dict)  # by the client's name
    sends: list = field(default_factory=list)
    was_ended: bool = False  # by a prepare or a commit
    committed: bool = False
    heuristic: str = ""  # an operator's decision, until it is forgotten

    @property
    def is_running(self):
        return self.state in (OPEN, DOOMED)


@dataclass(eq=False)
class Part:
    """A client in a global transaction. It takes events as the client would, and holds them itself."""

    client: Client
    whole: Global
    held: list = field(default_factory=list)
    # Taken before another transaction used the proxy. The later events of their keys may have to wait.
    earlier: list = field(default_factory=list)
    is_connected: bool = False

    def __getattr__(self, name):
        if name not in ("name", "kind", "channel", "subscription", "filter", "selects", "state"):
            raise AttributeError(name)
        return getattr(self.client, name)

    @property
    def transaction(self):
        return self.whole.state

    @property
    def all_held(self):
        return self.earlier + self.held


@dataclass(eq=False)
class Work:
    """What a commit does."""

    client: Client | None
    acks: list = field(default_factory=list)
    sends: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    kept: list = field(default_factory=list)  # the copy that gets the checkpoint
    checkpoint: bytes = b""
    needs_consumer: bool = False
    skipped: int = 0  # what the events with known keys count as
    skipped_in_memory: int = 0  # of that, in volatile channels
    untold: int = 0  # of that, what a repeat's answer may lack
    ticket: Ticket = field(default_factory=Ticket)
    parts: list = field(default_factory=list)  # of a global one: (client, its acks)
    targets: set = field(default_factory=set)  # while it is applied in slices
    # Of one that is prepared.
    number: int = 0
    epoch: int = 0
    reader: int = 0
    is_stored: bool = False
    is_finishing: bool = False
    has_restarted: bool = False

    @property
    def held(self):
        return [*self.rejects, *self.kept, *self.acks]


class Channel:
    def __init__(self, path, ptp, persistent, tran, ots, settings):
        self.path, self.ptp, self.persistent, self.tran, self.ots = path, ptp, persistent, tran, ots
        self.settings = settings
        self.keep = settings["keep"] if persistent else 0
        self.nobody = Subscription(self, "", "nobody")
        self.subscriptions = {"": Subscription(self, "", "ptp")} if ptp else {}
        self.stopped = self.blocked = False
        self.clock = 0
        self.lost_id, self.lost_until = 0, -inf  # of the latest event that history lacks
        self.pressure = []  # whenever history did not fit in this round: (excess, own size, the channels)
        self.was_filling = False  # in this round
        self.empty()

    def empty(self):
        self.events, self.letters, self.ended, self.reserved = [], [], [], []
        self.keys = {}  # when each is forgotten
        self.ledger = Counter()
        for each in (self.nobody, *self.subscriptions.values()):
            each.copies = []

    def tick(self):
        self.clock += 1
        return self.clock

    @property
    def every_subscription(self):
        return [*self.subscriptions.values(), *self.ended, self.nobody]

    @property
    def is_filling(self):
        return any(each.filling is not None for each in self.subscriptions.values())

    def expiry(self, copy):
        return min(copy.expires, copy.since + (self.settings["ltime"] or inf))

    # ---- New events ----

    def audience(self, event):
        found = self.subscriptions.values()
        return [each for each in found if each.collects(event) and event.only in ("", each.name)]

    def rows_for(self, event, subscription):
        """A copy that nothing sets apart needs no row."""
        if event.priority or event.expires < inf or event.due or event.only or subscription.is_filtered:
            return 1, 1
        return 0, int(any(each.filter is not None for each in subscription.members))

    def publish(self, event, now, *, orphaned=False):
        """False if its key is known. An `orphaned` one lacks a consumer, and can no longer be refused."""
        self.reserved.remove(event)
        if event.key in self.keys:
            return False
        if event.key:
            self.keys[event.key] = now + KEYTIME
        event.id, event.pushed, event.became_due = self.tick(), now, now
        event.position = 0 if event.due else event.id
        self.events.append(event)
        self.ledger["accepted"] += 1
        audience = self.audience(event)
        is_kept = orphaned or (event.due and self.keep)
        for each in audience or [self.nobody]:
            copy = self.give(event, each, event.id, now)
            copy.priority = (
                0 if event.order_key or event.replayed or each.filling is not None else event.priority
            )
            copy.rows = self.rows_for(event, each) if audience else (1, 1)
        if orphaned:
            self.bury(copy)
        elif not (audience or is_kept):
            self.end(copy, "discarded", now)
        return True

    def mark_due(self, event, sequence, now):
        if not event.position:
            event.position, event.became_due = sequence, now

    def give(self, event, subscription, sequence, since):
        due = 0 if event.position else event.due
        copy = Copy(
            event, subscription, sequence, since, 0, event.expires, due, replayed=bool(event.replayed)
        )
        event.copies.append(copy)
        subscription.copies.append(copy)
        self._count(event, "queued")
        return copy

    # ---- What becomes of a copy ----

    def _lift(self, copy):
        (self.letters if copy.dead else copy.subscription.copies).remove(copy)
        copy.holder, copy.rows, copy.not_before, copy.resting = "", (1, 1), 0, False

    def bury(self, copy):
        self._lift(copy)
        copy.dead, copy.sequence, copy.expires = True, self.tick(), inf
        copy.position = copy.event.position or copy.event.id
        self.letters.append(copy)
        self._recount(copy.event)

    def hand_to(self, copy, subscription, since):
        """A dead letter, or a copy of a subscription that has ended. It starts afresh."""
        not_before = copy.not_before
        self._lift(copy)
        copy.not_before = not_before
        copy.dead, copy.subscription, copy.since = False, subscription, since
        copy.failures, copy.has_failed, copy.alone_since = (0, 0), False, 0
        subscription.copies.append(copy)
        self._recount(copy.event)

    def end(self, copy, fate, now, *, lapsed=False, erased=False):
        """One that has `lapsed` is no loss: its subscription did not want it, or another has it."""
        event, subscription = copy.event, copy.subscription
        self._lift(copy)
        event.copies.remove(copy)
        counted = "removed" if fate == "moved" else fate
        if fate == "consumed":
            event.consumed.append(copy)
        elif not lapsed:
            event.loss = event.loss or counted
        self._recount(event, event.loss or ("consumed" if event.consumed else counted))
        if erased:
            self.erase(event)
        elif self.keep or self.is_filling:
            event.notes.append(Note(fate, subscription, now, event.has_ended, copy))
        elif event.has_ended:
            self.lose(event)

    def take_back(self, copy):
        """It was consumed, and is now as if it had never been. History may have lost its event meanwhile."""
        event, subscription = copy.event, copy.subscription
        if event not in self.events:
            insort(self.events, event, key=lambda each: each.id)
        event.consumed = [each for each in event.consumed if each is not copy]
        event.notes = [each for each in event.notes if each.copy is not copy]
        for note in event.notes:
            note.final = False
        event.copies.append(copy)
        subscription.copies.append(copy)
        self._recount(event)

    def _recount(self, event, outcome=""):
        waits = "dead" if all(each.dead for each in event.copies) else "queued"
        self._count(event, outcome if event.has_ended else waits)

    def _count(self, event, state):
        self.ledger[event.state] -= 1
        self.ledger[state] += 1
        event.state = state

    # ---- History ----

    def erase(self, event):
        event.notes = []
        if event.has_ended and event in self.events:
            self.events.remove(event)

    def lose(self, event):
        self.erase(event)
        self.lost_id, self.lost_until = max(self.lost_id, event.id), max(self.lost_until, event.pushed)

    def trim(self, event, note):
        event.notes.remove(note)
        if note.final:
            self.lose(event)

    def revive(self, event):
        """An event of history is accepted again."""
        event.state, event.loss, event.consumed = "", "", []
        self.ledger["accepted"] += 1
        for note in event.notes:
            note.final = False

    def in_due_order(self):
        return sorted(self.events, key=lambda event: event.position or event.id)
