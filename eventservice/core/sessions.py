"""All sessions: opening them, removing the idle ones, and taking their commits through a batch."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from eventservice.core.clients import Clients
from eventservice.core.commit import Commit, Runtime, SessionStep
from eventservice.core.decisions import Changes, Decisions, rows_of, with_decided
from eventservice.core.proxy import CLOSED, Proxy
from eventservice.core.records import Branch, Decision, EpochRecord, ProxyRecord, SessionRecord
from eventservice.core.schema import EPOCHS_KEY, SESSIONS, Rows
from eventservice.core.session import CRASHED, Session, SourceOptions
from eventservice.core.timers import Timer
from eventservice.core.transaction import OpenTransactions
from eventservice.errors import Cause, Fenced, Refused

MAX_NAME_BYTES = 64  # a branch id must fit PostgreSQL's 200
MAX_SESSIONS = 100_000
OPENINGS_KEPT = 16
IDLE_KEYTIMES = 30  # how much longer than -keytime a name is kept if its holder may still need it

Refiltered = dict[Proxy, ProxyRecord]  # the records that proxies are to get, with other constraints


def _rows_of(refiltered: Refiltered) -> Rows:
    return {
        proxy.row_key: record.encode() for proxy, record in refiltered.items() if proxy.channel.persistent
    }


def _refilter(refiltered: Refiltered) -> None:
    """Once their rows are stored."""
    for proxy, record in refiltered.items():
        proxy.record = record
        proxy.refilter()


class Sessions:
    def __init__(self, runtime: Runtime, transactions: OpenTransactions) -> None:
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
        if record.decided_after is None:
            record = replace(record, decided_after=record.committed)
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
        if self._runtime.stopping:
            raise Refused(Cause.SERVICE_STOPPING)
        if any(
            not each.isprintable() or len(each.encode()) > MAX_NAME_BYTES
            for each in (name, options.subscription)
        ):
            raise Refused(Cause.BAD_ARGUMENT)
        if session is None and len(self.by_token) >= MAX_SESSIONS:
            self._remove(
                sorted(self._holding_nothing(), key=lambda each: each.last_seen)[: MAX_SESSIONS // 100 + 1]
            )
            if len(self.by_token) >= MAX_SESSIONS:
                raise Refused(Cause.TOO_MANY_CLIENTS)
        # The reader comes first, so that a refusal fences nobody.
        reader, refiltered = self._reader(name, source, address, options) if source else (None, {})
        # Filters change in the write that fences, or a holder that stays would miss events that it wants.
        rows = _rows_of(refiltered)
        key = source.channel.key if source else ""
        reading: dict[str, Any] = {
            "source": key,
            "subscription": options.subscription,
            "constraint": options.constraint,
        }
        if session is None:
            first = self.epochs.highest + 1
            record = SessionRecord(
                secrets.token_hex(12), name, first, first_epoch=first, decided_after=0, **reading
            )
            rows[SESSIONS + record.token.encode()] = record.encode()
            self._runtime.write(Commit.of_records(rows, grows=not key))
            session = self.load(record)
            self._idle_timer.start_in(self._keytime)
        else:
            session.fence(CRASHED, rows, **reading)
            session.last_seen = self._runtime.now()
        _refilter(refiltered)
        session.read_from(source, reader)
        if request is not None:
            session.openings = [*session.openings, (request, session.record.epoch)][-OPENINGS_KEPT:]
        return session, session.record.epoch

    def _reader(
        self, name: str, source: Clients, address: str, options: SourceOptions
    ) -> tuple[Proxy, Refiltered]:
        channel, wall = source.channel, self._runtime.wall()
        if options.since and (channel.record.ptp or not channel.persistent):
            raise Refused(Cause.WRONG_MODEL)

        def obtain(**fields: Any) -> Proxy:
            if options.since and not fields.get("member_of"):
                fields["catch_up"] = source.catch_up_since(options.since)
            return source.obtain("consumer", "pull", "session", connected_at=wall, address=address, **fields)

        def filter_by(proxy: Proxy, constraints: list[str]) -> None:
            if constraints != proxy.record.constraints:
                refiltered[proxy] = replace(proxy.record, constraints=constraints)

        refiltered: Refiltered = {}
        constraints = [options.constraint] if options.constraint else []
        shared = None
        if options.subscription and not channel.record.ptp:
            shared = next(
                (p for p in source.proxies.values() if p.record.subscription == options.subscription), None
            )
            shared = shared or obtain(subscription=options.subscription, constraints=constraints)
        member_of = shared.record.id if shared else 0
        own = (
            p for p in source.proxies.values() if p.record.session == name and p.record.member_of == member_of
        )
        if reader := next(own, None) if name else None:
            filter_by(source.wake(reader.record.key), constraints)
        else:
            reader = obtain(session=name, temporary=not name, member_of=member_of, constraints=constraints)
        if shared:  # it collects what any of its workers wants, also for one that is away
            wanted = {options.constraint} | {
                each.record.constraint
                for each in self.by_token.values()
                if each.is_read_by(shared) and not (name and each.record.name == name)
            }
            filter_by(source.wake(shared.record.key), sorted(wanted) if all(wanted) else [])
        return reader, refiltered

    def reattach(self, session: Session, source: Clients) -> None:
        """Give a session its reader back, after a restart or a long silence."""
        record = session.record
        if session.reader and session.reader.state is not CLOSED:
            source.wake(session.reader.record.key)
        elif not (record.name or record.subscription or source.channel.record.ptp):
            # Its subscription is gone, and it must not go on as if it had missed nothing.
            raise Refused(Cause.NO_SUCH_OBJECT)
        else:
            options = SourceOptions(record.subscription, record.constraint)
            reader, refiltered = self._reader(record.name, source, session.peer, options)
            source.channel.save_parts(_rows_of(refiltered))
            _refilter(refiltered)
            session.read_from(source, reader)

    def close(self, session: Session) -> None:
        session.leave("the session was closed")
        if not session.record.name:
            self._remove([session])

    def _holding_nothing(self) -> list[Session]:
        in_use = self.subscribed() | {name for name, _, _ in self.decisions.by_commit}
        return [
            session
            for session in self.by_token.values()
            if not (session.transaction.running or session.committing or session.record.name in in_use)
            and (session.reader is None or session.reader.state is CLOSED)
        ]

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
        self._runtime.write(Commit.of_records(rows | ({EPOCHS_KEY: epochs.encode()} if named else {})))
        self.epochs = epochs
        for session in sessions:
            session.transaction.close()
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
        if session := self.by_token.get(step.token):
            session.committing = None
        if commit.error or not (session and staged):
            return
        session.record = staged[0]
        if session.record.skipped != commit.skipped:  # volatile channels are counted after the write
            session.record = replace(session.record, skipped=commit.skipped)
        if staged[1]:
            self.decisions.apply(staged[1])
        if commit.checkpoint:
            session.hold_again(commit.checkpoint[1])

    # ---- For those who recover databases ----

    def resolve(self, branch: Branch) -> bool | None:
        return self.decisions.resolve(branch, self.by_name.get(branch.name), self.epochs.forgotten)
