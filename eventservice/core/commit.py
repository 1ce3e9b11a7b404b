"""Every write is a Commit: plain data that says what is to happen, whole or not at all."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventservice.core.event import Delivery, PendingEvent
from eventservice.core.queue import Queue
from eventservice.core.records import Branch, Succession
from eventservice.core.schema import Rows
from eventservice.core.timers import Timer, Timers


class Move(NamedTuple):
    """Deliveries go to the tail of another queue: to or from the dead letters or the scheduled events."""

    source: Queue
    deliveries: Sequence[Delivery]
    target: Queue
    due_rank: int = 0  # if they are being scheduled


class SessionStep(NamedTuple):
    """What a numbered commit changes in its session."""

    token: str
    epoch: int
    number: int
    unstored: int  # events that were left out before the commit, since their keys were known
    databases: Sequence[str]
    finished: Sequence[Branch]


class Commit:
    """Its published events have room reserved. What it acks, moves or checkpoints is in flight."""

    # These belong to the `source` channel.
    moves: Sequence[Move] = ()
    updates: Sequence[Delivery] = ()  # to be stored again, with their failure counts
    checkpoint: tuple[Queue, Delivery, bytes] | None = None
    restores: tuple[Queue, Sequence[Delivery], Sequence[bytes]] | None = None  # consumed, but never sent
    expired_keys: Sequence[tuple[bytes, bytes]] = ()  # remembered keys' rows by age
    bequests: Sequence[tuple[Queue, Sequence[Delivery], Succession]] = ()  # of subscribers that have gone
    trimmed: Sequence[bytes] = ()  # rows of history
    erased: Collection[int] = ()  # events to be taken out of history; its own acks are then not recorded
    actor = ""  # who ends its acks, for history

    records: Rows | None = None
    session: SessionStep | None = None
    xid = ""  # if it stores or finishes a prepared transaction
    decided = False  # it can no longer be refused, and if its write fails it keeps all that it holds
    counts_for = ("", 0)  # of a slice: the session and the number of the commit that it is part of
    weight = 0  # see large.py; set when it is submitted
    in_one_piece = False  # it must be applied whole by the time that it is done, however large it is
    grows = False  # as `Store.write` takes it; publishing implies it
    needs_consumer = False  # whatever -chkcon says
    needs_targets = False  # it is refused if filters would drop any of its events
    retried = False  # nobody waits for it, so its acks and moves are tried again if the write fails

    # The outcome.
    done = False
    error: Exception | None = None
    skipped = 0  # published events whose keys were known

    def __init__(
        self,
        publishes: dict[int, Sequence[PendingEvent]],
        source: int = 0,
        acks: Sequence[tuple[Queue, Sequence[Delivery], int]] = (),
    ) -> None:
        """Channels go by id. Each ack names the ledger's state that its deliveries end in."""
        self.publishes = publishes
        self.source = source
        self.acks = acks

    def copy(self) -> "Commit":
        """For one attempt at a commit that may have to be written again."""
        copy = Commit({})
        vars(copy).update(vars(self))
        return copy

    @classmethod
    def of_records(cls, records: Rows, *, grows: bool = False) -> "Commit":
        commit = cls({})
        commit.records, commit.grows = records, grows
        return commit

    @classmethod
    def of_moves(cls, source: int, *moves: Move) -> "Commit":
        commit = cls({}, source)
        commit.moves = moves
        return commit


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
