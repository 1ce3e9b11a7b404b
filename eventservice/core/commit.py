"""Work says what is to happen to channels, and never changes. A Commit is one attempt to write it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventservice.core.event import PendingEvent, Target
from eventservice.core.log.entry import Entry
from eventservice.core.queue.delivery import Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.records import Branch
from eventservice.core.schema import Rows
from eventservice.core.timers import Timer, Timers


class Ack(NamedTuple):
    queue: Queue
    deliveries: Sequence[Delivery]
    fate: int  # the state of the ledger that they end in
    actor: str = ""  # for history
    lapsed: bool = False  # they are no loss to the subscription, which does not want them or has them


class Move(NamedTuple):
    """Deliveries go to the tail of another queue: to or from the dead letters or the scheduled events."""

    source: Queue
    deliveries: Sequence[Delivery]
    target: Queue
    due_rank: int = 0  # if they are being scheduled


class Gift(NamedTuple):
    """An event of the log goes to a subscription that started after its push."""

    entry: Entry
    target: Target
    due_at: float  # 0 if it is not yet due


class Bequest(NamedTuple):
    """Deliveries of a subscription that has gone."""

    source: Queue
    deliveries: Sequence[Delivery]
    keeps: bool  # those that no consumer has got go to the heir, or else to the dead letters
    heir: Queue | None = None
    accepted: Collection[int] = ()  # the events that the heir would take
    heir_first_id: int = 0


class Upkeep(NamedTuple):
    """What only the service itself or an operator does to a channel."""

    # Consumed, but never sent: with their payloads, and whether they become dead letters.
    restores: tuple[Queue, Sequence[Delivery], Sequence[bytes], bool] | None = None
    expired_keys: Sequence[tuple[bytes, bytes]] = ()  # the two rows of each remembered key
    bequests: Sequence[Bequest] = ()
    gifts: Sequence[Gift] = ()
    trimmed: Sequence[bytes] = ()  # rows of history
    erased: Collection[int] = ()  # events to be taken out of history; the change's acks are then not noted


@dataclass(slots=True)  # in place of a tuple, which is slower to make and to read
class Change:
    """To one channel. Its events have room reserved, and the deliveries that it ends are in flight."""

    channel: int
    events: Sequence[PendingEvent] = ()
    acks: Sequence[Ack] = ()
    moves: Sequence[Move] = ()
    updates: Sequence[tuple[Queue, Delivery]] = ()  # to be stored with their failure counts
    checkpoint: tuple[Queue, Delivery, bytes] | None = None
    upkeep: Upkeep | None = None

    @property
    def held(self) -> list[tuple[Queue, Sequence[Delivery]]]:
        held = [(ack.queue, ack.deliveries) for ack in self.acks] + [move[:2] for move in self.moves]
        return held + ([(self.checkpoint[0], [self.checkpoint[1]])] if self.checkpoint else [])


Work = tuple[Change, ...]  # done whole or not at all; what it ends comes before what it publishes


class SessionStep(NamedTuple):
    """What a numbered commit changes in its session."""

    token: str
    epoch: int
    number: int
    unstored: int  # events that were left out before the commit, since their keys were known
    databases: Sequence[str]
    finished: Sequence[Branch]


class Commit:
    records: Rows | None = None  # written with the work
    session: SessionStep | None = None
    checks: Work = ()  # it is refused if this would be, as well as its own work
    on_done: Callable[["Commit"], None] | None = None  # called once it has been applied, or has failed
    decided = False  # it can no longer be refused, and if its write fails it keeps all that it holds
    counts_for = ("", 0)  # of a slice: the session and the number of the commit that it is part of
    weight = 0  # see slices.py; set when it is submitted
    in_one_piece = False  # it must be applied whole by the time that it is done, however large it is
    grows = False  # as `Store.write` takes it; publishing implies it
    needs_consumer = False  # whatever -chkcon says
    needs_targets = False  # it is refused if filters would drop any of its events
    retried = False  # nobody waits for it, so its acks and moves are tried again if the write fails

    # The outcome.
    done = False
    error: Exception | None = None
    skipped = 0  # published events whose keys were known

    def __init__(self, *work: Change) -> None:
        self.work: Work = work

    def finish(self) -> None:
        self.done = True
        if self.on_done:
            self.on_done(self)

    @classmethod
    def of_records(cls, records: Rows, *, grows: bool = False) -> "Commit":
        commit = cls()
        commit.records, commit.grows = records, grows
        return commit

    @classmethod
    def of_upkeep(cls, channel: int, **parts: Any) -> "Commit":
        return cls(Change(channel, upkeep=Upkeep(**parts)))


@dataclass(kw_only=True)
class Runtime:
    """What the core's objects get from outside themselves: the time, and ways to commit and to report."""

    now: Callable[[], float]  # monotonic, for timeouts
    wall: Callable[[], float]  # for lifetimes, which outlive a restart
    timers: Timers
    defer: Callable[[Commit], Commit]  # submits a commit that nobody waits for
    write: Callable[[Commit], None]  # returns once a commit is applied, or raises; needs the writer's turn
    make_room: Callable[[], bool]  # rolls back the transactions of vanished suppliers; True if there were any
    pressure: Timer  # to be started when a channel or a quota may be nearly full
    # Calls for the service's Listener, as its method's name and arguments. They run once the lock is free.
    notices: list[tuple[Any, ...]] = field(default_factory=list)
    stopping: bool = False
