"""All sessions: opening them, removing the idle ones, and taking their commits through a batch."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from eventservice.core.clients.clients import Clients
from eventservice.core.clients.decisions import Changes, Decisions, rows_of, with_decided
from eventservice.core.clients.presence import CLOSED
from eventservice.core.clients.proxy import Proxy
from eventservice.core.clients.session import CRASHED, Session, SourceOptions
from eventservice.core.commit import Commit, Runtime, SessionStep
from eventservice.core.records import Branch, Decision, EpochRecord, SessionRecord
from eventservice.core.schema import EPOCHS_KEY, SESSIONS, UNDONE, Rows, u64
from eventservice.core.subscription.subscription import UNNAMED
from eventservice.core.timers import Timer
from eventservice.core.transaction.stored import Preparer, StoredWork
from eventservice.core.transaction.transaction import Transactions
from eventservice.errors import Cause, Fenced, Refused

MAX_NAME_BYTES = 64  # a branch id must fit PostgreSQL's 200
MAX_SESSIONS = 100_000
OPENINGS_KEPT = 16
EVICTED_AT_ONCE = 50
IDLE_KEYTIMES = 30  # how much longer than -keytime a name is kept if its holder may still need it


class Place:
    """A session's reader. Its filter changes in the write that fences the former holder, who would else miss
    events that it wants: store `rows`, and then call `take_up`.
    """

    def __init__(
        self,
        source: Clients,
        name: str,
        address: str,
        options: SourceOptions,
        is_known: Callable[[str], bool],
    ):
        channel, (wanted, constraint, since) = source.channel, options
        if since and (channel.record.ptp or not channel.persistent):
            raise Refused(Cause.WRONG_MODEL)
        shared = self._shared = None
        if wanted and not channel.record.ptp:
            workers = {name or UNNAMED + constraint: constraint}
            shared = source.subscriptions.by_name.get(wanted) or source.subscribe(
                wanted, since, workers=workers
            )
            self._shared = shared, shared.with_worker(name, constraint, is_known)
        number = shared.id if shared else 0
        own = (
            p for p in source.proxies.values() if (p.record.session, p.record.subscription) == (name, number)
        )
        if found := next(own, None) if name else None:
            self.reader = found
            found.presence.connected()
        else:
            self.reader = source.obtain(
                "consumer", "pull", "session", since, connected_at=channel.runtime.wall(), address=address,
                session=name, temporary=not name, subscription=number, constraint=constraint,
            )  # fmt: skip
        self._record = self.reader.record.changed(constraint=constraint)

    def rows(self) -> Rows:
        channel, rows = self.reader.channel, Rows()
        if self._record != self.reader.record and channel.persistent:
            rows[self.reader.row_key] = self._record.encode()
        if self._shared and self._shared[1] != self._shared[0].record:
            rows[channel.keys.subscription(self._shared[1].id)] = self._shared[1].encode()
        return rows

    def take_up(self) -> Proxy:
        if self._record != self.reader.record:
            self.reader.record = self._record
            self.reader.refilter()
        if self._shared and self._shared[1] != self._shared[0].record:
            self._shared[0].take_up(self._shared[1])
        return self.reader


class Sessions:
    def __init__(self, runtime: Runtime, transactions: Transactions) -> None:
        self._runtime = runtime
        self._transactions = transactions
        self.by_token: dict[str, Session] = {}
        self.by_name: dict[str, Session] = {}
        self.decisions = Decisions(runtime)
        self.epochs = EpochRecord()
        self.subscribed: Callable[[], set[str]] = set  # the names that have a MultiCast subscription
        self._keytime = 0.0
        self._staged: dict[str, tuple[SessionRecord, Changes]] = {}
        self._idle_timer = Timer(runtime.timers, self._remove_idle, writes_records=True)

    def configure(self, keytime: float, in_doubt_after: float) -> None:
        self._keytime = keytime
        if self.by_token:
            self._idle_timer.start_in(0)
        self.decisions.configure(in_doubt_after)

    def load(self, record: SessionRecord) -> Session:
        session = self.by_token[record.token] = Session(record, self._runtime, self._transactions)
        if record.name:
            self.by_name[record.name] = session
        return session

    # ---- Opening and removing ----

    def open(
        self, name: str, source: Clients | None, address: str, request: int | None, options: SourceOptions
    ) -> tuple[Session, int]:
        """The session and its holder's epoch. A repeat of a `request` gets the same, and fences nobody."""
        session = self.by_name.get(name)
        if session and request is not None and (epoch := dict(session.openings).get(request)):
            return session, epoch
        self._check_opening(name, options, is_new=session is None)
        # The reader comes first, so that a refusal fences nobody.
        place = Place(source, name, address, options, self.by_name.__contains__) if source else None
        rows = place.rows() if place else {}
        key = source.channel.key if source else ""
        reading = {"source": key, "subscription": options.subscription, "constraint": options.constraint}
        if session is None:
            session = self._create(name, rows, reading)
        else:
            session.fence(CRASHED, rows, **reading)
            session.last_seen = self._runtime.now()
        session.read_from(source, place.take_up() if place else None)
        if request is not None:
            session.openings = [*session.openings, (request, session.record.epoch)][-OPENINGS_KEPT:]
        return session, session.record.epoch

    def _check_opening(self, name: str, options: SourceOptions, *, is_new: bool) -> None:
        if self._runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        if not all(
            each.isprintable() and len(each.encode()) <= MAX_NAME_BYTES for each in (name, options[0])
        ):
            raise Refused(Cause.BAD_ARGUMENT)
        if is_new and len(self.by_token) >= MAX_SESSIONS:
            self._remove(self._holding_nothing()[: MAX_SESSIONS // 100 + 1])
            if len(self.by_token) >= MAX_SESSIONS:
                raise Refused(Cause.TOO_MANY_CLIENTS)

    def _create(self, name: str, rows: Rows, reading: dict[str, Any]) -> Session:
        """On a full disk, a consumer takes the room of sessions whose holders have gone."""
        while True:
            first = self.epochs.highest + 1
            record = SessionRecord(secrets.token_hex(12), name, first, first_epoch=first, **reading)
            rows_with_it = rows | {SESSIONS + record.token.encode(): record.encode()}
            try:
                self._runtime.write(Commit.of_records(rows_with_it, grows=not record.source))
                break
            except Refused as refusal:
                gone = [
                    each for each in self._holding_nothing() if each.holder_gone and not each.record.decided
                ]
                if not (gone and record.source and refusal.cause is Cause.DISK_FULL):
                    raise
                self._remove(gone[:EVICTED_AT_ONCE])
        self._idle_timer.start_in(self._keytime)
        return self.load(record)

    def reattach(self, session: Session, source: Clients) -> None:
        """Give a session its reader back, after a restart or a long silence."""
        record = session.record
        if session.reader and session.reader.presence.state is not CLOSED:
            source.wake(session.reader.record.key)
        elif not (record.name or record.subscription or source.channel.record.ptp):
            # Its subscription is gone, and it must not go on as if it had missed nothing.
            raise Refused(Cause.NO_SUCH_OBJECT)
        else:
            options = SourceOptions(record.subscription, record.constraint)
            place = Place(source, record.name, session.peer, options, self.by_name.__contains__)
            self._runtime.write(Commit.of_records(place.rows()))
            session.read_from(source, place.take_up())

    def close(self, session: Session) -> None:
        session.leave("the session was closed")
        if not session.record.name:
            self._remove([session])

    def _holding_nothing(self) -> list[Session]:
        """The longest silent first."""
        in_use = self.subscribed() | {name for name, _, _ in self.decisions.by_commit}
        found = [
            session
            for session in self.by_token.values()
            if not (session.participant.running or session.record.name in in_use)
            and (session.committing is None or session.committing.done)
            and (session.reader is None or session.reader.presence.state is CLOSED)
        ]
        return sorted(found, key=lambda session: session.last_seen)

    def _remove_idle(self) -> None:
        def is_overdue(session: Session) -> bool:
            record = session.record
            done = not record.name or (session.holder_gone and not record.decided)
            return now - session.last_seen >= self._keytime * (1 if done else IDLE_KEYTIMES)

        now = self._runtime.now()
        overdue = [session for session in self._holding_nothing() if is_overdue(session)]
        self._remove(overdue[:1000])
        if self.by_token:
            self._idle_timer.start_in(0.01 if len(overdue) > 1000 else max(self._keytime / 10, 0.5))

    def _remove(self, sessions: Sequence[Session]) -> None:
        """A later session of the same name gets a higher epoch, so old handles stay fenced."""
        named = [session.record for session in sessions if session.record.name]
        epochs = EpochRecord(
            max([self.epochs.highest, *(record.epoch for record in named)]),
            max([self.epochs.forgotten, *(r.epoch for r in named if r.decided or r.decided_after)]),
        )
        rows: Rows = {session.row_key: None for session in sessions}
        rows |= {UNDONE + session.record.token.encode(): None for session in sessions if session.undone}
        self._runtime.write(Commit.of_records(rows | ({EPOCHS_KEY: epochs.encode()} if named else {})))
        self.epochs = epochs
        for session in sessions:
            session.participant.rollback()
            del self.by_token[session.record.token]
            self.by_name.pop(session.record.name, None)

    # ---- A numbered commit's way through the batch ----

    def refusal(self, step: SessionStep) -> Exception | None:
        """Its session may have been fenced, settled or removed while it waited."""
        session = self.by_token.get(step.token)
        if session is None or step.epoch != session.record.epoch:
            return Fenced() if session else Refused(Cause.NO_SUCH_OBJECT)
        return Refused(Cause.ROLLED_BACK) if step.number <= session.record.used else None

    def stage(self, step: SessionStep, skipped: int, rows: Rows) -> None:
        session, number = self.by_token[step.token], step.number
        record = session.record.changed(used=number, committed=number, skipped=skipped)
        decisions = self.decisions.without(step.finished) if step.finished else {}
        if step.databases:
            key = record.name, step.epoch, number
            decisions[key] = Decision(*key, list(step.databases), self._runtime.wall())
            record = with_decided(record)
        rows[session.row_key] = record.encode()
        if decisions:
            rows.update(rows_of(decisions))
        self._staged[step.token] = record, decisions

    def count_skipped(self, token: str, number: int, count: int, rows: Rows | None = None) -> None:
        """A slice of a large commit has met known keys. With `rows` this is staged, and else applied."""
        session = self.by_token.get(token)
        if session and session.record.committed == number:
            record = session.record.changed(skipped=session.record.skipped + count)
            if rows is None:
                session.record = record
            else:
                rows.setdefault(session.row_key, record.encode())  # the session's next commit may be there

    def finish(self, commit: Commit) -> None:
        """The commit has been applied, or has failed."""
        step = commit.session
        assert step
        staged = self._staged.pop(step.token, None)
        session = self.by_token.get(step.token)
        if commit.error and session and session.record.epoch == step.epoch:
            session.participant.abort()  # what it has kept must not overtake what has gone back
        if commit.error or not (session and staged):
            return
        session.record = staged[0]
        if session.record.skipped != commit.skipped:  # volatile channels are counted after the write
            session.record = replace(session.record, skipped=commit.skipped)
        if staged[1]:
            self.decisions.apply(staged[1])
        if commit.work and (checkpoint := commit.work[0].checkpoint):
            session.hold_again([checkpoint[1]])

    # ---- Its prepared work ----

    def undoing(self, by: Preparer) -> Rows:
        """The row that keeps a rolled-back prepare from passing for a commit."""
        session = self.by_token.get(by.token)
        return (
            {UNDONE + by.token.encode(): u64(by.number)}
            if session and by.number >= session.record.committed
            else {}
        )

    def finished(self, stored: StoredWork, *, committed: bool, made_dead_letter: bool = False) -> None:
        session = self.by_token.get(stored.by.token)
        undecided = session.undecided.pop(stored.by.number, []) if session else []
        if session and not committed:
            session.keep_behind(undecided)
            session.undone = max(session.undone, stored.by.number)
            session.participant.made_dead_letter |= made_dead_letter
        for queue, delivery, _ in filter(None, (each.checkpoint for each in stored.work if committed)):
            is_holder = session and session.record.epoch == stored.by.epoch
            is_idle = (
                session
                and not session.participant.transaction
                and (not session.committing or session.committing.done)
            )
            if session and is_holder and is_idle and session.participant.consumer in stored.consumers:
                session.hold_again([delivery])
            else:
                queue.requeue([delivery])
                if session and undecided:
                    session.keep_behind([delivery])

    # ---- For those who recover databases ----

    def resolve(self, branch: Branch) -> bool | None:
        return self.decisions.resolve(branch, self.by_name.get(branch.name), self.epochs.forgotten)
