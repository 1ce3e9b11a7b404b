"""A lane carries a link's events, one batch at a time. A webhook has several, and any other link has one.

1. It receives a batch, and *prepares* the transaction that consumes it. The events are now held on disk, with
   no timeout. No crash counts against them, before or after.
2. It sends them. An eventservice stores the transaction's id with them, as the link's position.
3. It stores that position at home too, and commits.

After a failure or a restart, the target's position says whether to commit the prepared batch or to roll it
back. A target that keeps no position gets the batch again.
"""

import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from typing import Any

from omniORB import CORBA

from eventservice.admin.transport import Connection
from eventservice.client import errors
from eventservice.client.link import Link
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import NotCommitted, Received, Session, SourceOptions
from eventservice.errors import CommandError, Fenced, NoSuchChannel
from eventservice.home import Home
from eventservice.link_targets import PREFIX
from eventservice.links.target import (
    Batch,
    Doubted,
    Failure,
    Outage,
    Position,
    Reached,
    Rejected,
    Stop,
    Target,
    payloads_of,
)
from eventservice.stubs import ES

Json = dict[str, Any]

IDLE_SECONDS = 2  # between checks of the target, while there is nothing to send
SLOW_SECONDS = 5  # a call that takes longer shows as a failure, though it may yet succeed
GATHER_SECONDS, GATHER_BYTES = 0.2, 1_500_000
# From one batch that is not full to the next. Each costs three syncs, for which the source's suppliers wait.
BATCH_SECONDS = 0.05
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 3
ACCEPT = "eslink resume --accept goes on from here"
_AT_HOME = (CORBA.SystemException, NotCommitted, NoSuchChannel, Fenced, CommandError, OSError)


class Run:
    """What the lanes of a link share."""

    def __init__(self, home: Home, service: Link, name: str, run_id: str) -> None:
        self.home = home
        self.service = service
        self.name = name
        self.id = run_id
        self.ended = threading.Event()
        # By event id. A batch is prepared whole, so what is learnt of single events is committed when they
        # come again: None for one that has arrived, or why it was rejected.
        self.verdicts: dict[int, str | None] = {}
        self.pauses: dict[int, float] = {}  # before the last try of an event that keeps failing


class Lane(threading.Thread):
    def __init__(self, run: Run, number: int, make_target: Callable[[Json], Target]) -> None:
        super().__init__(name=f"{PREFIX}{run.name}" + (f":{number}" if number else ""), daemon=True)
        self.has_started = False
        self._run = run
        self._make_target = make_target
        self._error = ""
        self._calling_since: float | None = None
        self._far: Target | None = None
        self._session: Session | None = None
        self._reached = Reached()
        self._count = 0  # of its position
        self._size = 1 << 30  # of a batch; lower while the target refuses one
        self._pause = 0.0

    @property
    def error(self) -> str:
        since = self._calling_since
        return (
            "the target does not answer" if since and time.monotonic() > since + SLOW_SECONDS else self._error
        )

    def run(self) -> None:
        while not self._run.ended.is_set():
            try:
                with closing(Connection(self._run.home)) as self._admin:
                    self._keep_working()
            except Exception as error:
                self._session = None
                self._error = f"at the source, {_explained(error)}"
                self._run.ended.wait(LONGEST_PAUSE / 3)
        if self._far:
            self._far.close()

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._admin.call(method, {"name": self._run.name, "run": self._run.id} | arguments)

    def _keep_working(self) -> None:
        while not self._run.ended.is_set():
            try:
                self._connect()
                while not self._run.ended.is_set():
                    self._carry_batch()
            except Stop as stop:
                self._call("stop_link", cause=str(stop))
                self._run.ended.set()
            except Failure as failure:
                self._wait_after(failure, self._pause)

    def _wait_after(self, failure: Failure, last_pause: float) -> None:
        self._error, self._pause = str(failure), min(max(2 * last_pause, FIRST_PAUSE), LONGEST_PAUSE)
        self._run.ended.wait(min(failure.seconds or self._pause, LONGEST_PAUSE))

    @contextmanager
    def _calling(self) -> Iterator[Target]:
        assert self._far
        self._calling_since = time.monotonic()
        try:
            yield self._far
        finally:
            self._calling_since = None

    # ---- Finding out where it stands ----

    def _connect(self) -> None:
        if not self._session:
            self._open_session()
        # Asked only now, since opening the session has stopped any earlier holder from preparing more.
        link = self._call("link_details", session=self.name)
        self._far = self._far or self._make_target(link)
        if link["target_id"] == "" and not link["position"]["mark"]:  # there is nobody to ask
            self._end_batches(link.pop("batches"), None)
        with self._calling() as target:
            self._reached = reached = target.open()
        own, far = Position(**link["position"]), reached.position or Position("", 0)
        batches = link.get("batches", [])
        accepted = far._asdict() if link["accepts"] and far.mark not in batches else None
        if link["accepts"] or reached.channel_id != link["target_id"]:
            self._call("link_reached", target_id=reached.channel_id, position=accepted)
        if far.mark not in (own.mark, *batches) and not accepted:
            raise Stop(_mismatch(own, far))
        self._end_batches(batches, far)
        self._count, self.has_started = far.count, True

    def _open_session(self) -> None:
        link = self._call("link_details", session=self.name)
        info = self._run.service.service.call("describe", link["source"])
        options = (
            SourceOptions("", link["where"]) if info.point_to_point else SourceOptions(PREFIX + link["name"])
        )
        self._session = Session(self._run.service, self.name, link["source"], RetryPolicy(0), options)

    def _end_batches(self, xids: list[str], far: Position | None) -> None:
        for xid in xids:
            arrived = bool(far and far.mark == xid)
            self._end_batch(xid, arrived, far.count if far and arrived else None)

    def _end_batch(self, xid: str, arrived: bool, count: int | None = None) -> None:
        self._admin.call("end_batch", {"xid": xid, "arrived": arrived, "count": count})

    # ---- Carrying ----

    def _carry_batch(self) -> None:
        assert self._session
        events, next_at = self._receive(), time.monotonic() + BATCH_SECONDS
        if events and events[0].id in self._run.verdicts:
            self._commit_verdicts(events)
            return
        upstream, xid = self._upstream(), f"{self.name}:{secrets.token_hex(8)}" if events else ""
        if events:
            work = self._session.work()
            work.confirmed = [event.id for event in events]
            self._session.prepare(work, xid, "", 0)
        try:
            with self._calling() as target:
                target.send(Batch(events, Position(xid, self._count + len(events)), upstream))
        except Failure as failure:
            if not events:
                raise
            (self._failed_whole if self._reached.position else self._failed_at_one)(events, xid, failure)
            return
        self._error, self._pause = "", 0
        if events:
            self._count += len(events)
            self._end_batch(xid, True, self._count if self._reached.position else None)
            self._run.pauses.pop(events[0].id, None)
            if len(events) >= self._size:
                self._size *= 2
            elif len(events) < target.max_events:
                time.sleep(max(next_at - time.monotonic(), 0))

    def _commit_verdicts(self, events: list[Received]) -> None:
        """Of the first events. The others go back to the queue."""
        assert self._session
        work, verdicts = self._session.work(), self._run.verdicts
        for event in takewhile(lambda event: event.id in verdicts, events):
            self._run.pauses.pop(event.id, None)
            if (reason := verdicts.pop(event.id)) is None:
                work.confirmed.append(event.id)
            else:
                work.rejected.append(ES.Rejection(event.id, errors.as_reason(reason)))
        self._session.commit(work)

    def _receive(self) -> list[Received]:
        assert self._session and self._far
        size = min(self._size, self._far.max_events)
        events = more = self._session.receive(size, IDLE_SECONDS)
        if not 0 < len(events) < size:
            return events
        # A reply holds few events if they are large. A round trip to the target for each reply would crawl.
        size = min(size, self._session.remote.call("backlog"))
        room, deadline = GATHER_BYTES, time.monotonic() + GATHER_SECONDS
        while more and len(events) < size and time.monotonic() < deadline:
            if (room := room - sum(map(len, payloads_of(more)))) <= 0:
                break
            events += (more := self._session.receive(size - len(events), 0))
        return events

    def _upstream(self) -> list[str]:
        """Asked once the events are in hand, so that it names every channel that they may have come from."""
        upstream: list[str] = self._call("link_upstream") if self._reached.position else []
        if self._reached.channel_id in upstream:
            raise Stop(
                "a loop: the target's own events come to this link's source; "
                "remove a link, or mirror only MultiCast channels, and in pairs"
            )
        return upstream

    # ---- After a failed batch. Each of these ends it, and connects again. ----

    def _failed_whole(self, events: list[Received], _: str, failure: Failure) -> None:
        """An eventservice takes all or none. Halving finds the event that it rejects, or what has room."""
        if isinstance(failure, Outage):
            self._error = str(failure)
        self._connect()
        if len(events) > 1 and (isinstance(failure, Rejected) or failure.smaller):
            self._size = len(events) // 2
        elif isinstance(failure, Rejected):
            self._run.verdicts[events[0].id] = str(failure)
        else:
            self._wait_after(failure, self._pause)

    def _failed_at_one(self, events: list[Received], xid: str, failure: Failure) -> None:
        run, failed = self._run, events[failure.done].id
        run.verdicts.update(dict.fromkeys(event.id for event in events[: failure.done]))
        if isinstance(failure, Doubted) and not self._call("link_rejected"):
            failure = Outage(f"{failure}, and may do so to every event; check the receiver and its key")
        if isinstance(failure, Rejected):
            run.verdicts[failed] = str(failure)
        elif isinstance(failure, Outage):  # it waits with the event held, so other lanes take other keys
            self._wait_after(failure, run.pauses.get(failed, 0))
            run.pauses[failed] = self._pause
        self._end_batch(xid, False)
        if isinstance(failure, Stop):
            raise failure
        self._connect()


def _mismatch(own: Position, far: Position) -> str:
    if not far.mark:
        return f"the target was replaced: it has none of the {own.count} events that it was given; {ACCEPT}"
    if far.count < own.count:
        lacking = f"{own.count - far.count} of the {own.count} events that it was given"
        return f"the target was restored from a backup: it lacks {lacking}; {ACCEPT}"
    return (
        f"this service was restored from a backup: the target has events that it would send again; {ACCEPT}"
    )


def _explained(error: Exception) -> str:
    if not isinstance(error, _AT_HOME):
        traceback.print_exception(error)
        return f"the link failed with {type(error).__name__}; see the service's log"
    return errors.explain(error) if isinstance(error, CORBA.SystemException) else str(error)
