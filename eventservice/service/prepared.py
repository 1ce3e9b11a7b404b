"""Finishing what others have left undecided: prepared transactions, and the branches of two-phase commits."""

from collections.abc import Callable, Sequence

from eventservice.core.commit import Commit
from eventservice.core.records import Branch, Heuristic
from eventservice.core.schema import Rows
from eventservice.core.transaction.participant import ROLLED_BACK
from eventservice.core.transaction.stored import StoredWork
from eventservice.errors import Cause, Refused
from eventservice.network import is_among
from eventservice.service.engine import Engine
from eventservice.service.outcomes import Heuristics
from eventservice.service.sessions import check_access
from eventservice.service.values import Caller, Failure, Prepared

LOCAL_ROLLBACK = ROLLED_BACK


class Undecided:
    """An operator is no `caller`, and may finish anything."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stored = engine.broker.stored
        self._sessions = engine.broker.sessions
        self._heuristics = Heuristics(engine)

    def listing(self, caller: Caller) -> list[Prepared]:
        """Those that the caller may finish. Taking the turn waits for any that are being stored."""

        def describe(each: StoredWork) -> Prepared:
            tokens = [channel.record.token for channel in self._stored.channels_of(each)]
            return Prepared(each.xid, each.by.name, each.by.epoch, each.by.number, each.prepared_at, tokens)

        found = self._stored.by_xid.values()
        return self._engine.run_exclusive(
            lambda: [describe(each) for each in found if each.is_prepared and self._may_finish(caller, each)]
        )

    def finish(
        self, caller: Caller | None, xid: str, *, commit: bool, failure: Failure | None = None
    ) -> bool:
        """False if nothing is prepared under this id."""
        with self._engine.lock:
            if ending := self._ending(caller, xid, commit, failure):
                self._engine.writer.wait_for(ending)
            return bool(ending)

    def commit_during(self, caller: Caller, xid: str, call: Callable[[], object]) -> None:
        """As `finish`, but sharing the write of `call`. Each of the two may fail by itself."""
        with self._engine.lock:
            ending = self._ending(caller, xid, commit=True)
        try:
            call()
        finally:
            if ending and not ending.done:
                self._engine.run(self._engine.commit, ending, submit=False)
        if ending and ending.error:
            raise ending.error

    def _ending(
        self, caller: Caller | None, xid: str, commit: bool, failure: Failure | None = None
    ) -> Commit | None:
        if (stored := self.find(xid)) is None:
            return None
        if caller and not self._may_finish(caller, stored):
            raise Refused(Cause.NOT_ALLOWED)
        rows = Rows() if caller else stored.by.heuristic(xid, commit, self._engine.runtime.wall())
        return self._stored.commit(stored, rows) if commit else self._stored.rollback(stored, failure, rows)

    def find(self, xid: str) -> StoredWork | None:
        """With the lock held. It waits for any write that stores or ends this one."""
        if xid not in self._stored.by_xid:
            self._engine.with_turn(lambda: None)  # raises on a former leader, whose memory may be stale
        while (stored := self._stored.by_xid.get(xid)) and stored.writing:
            self._engine.writer.check_unbroken()
            self._engine.commit(stored.writing, submit=False)
        return stored

    def _may_finish(self, caller: Caller, stored: StoredWork) -> bool:
        for channel in self._stored.channels_of(stored):
            listed = channel.limits.conallow if channel.id in stored.sources else channel.limits.supallow
            if listed and not is_among(caller.address, listed):
                return False
        return not stored.by.coordinator

    # ---- Operators' decisions, for clients. Those on global transactions are their coordinators' alone. ----

    def heuristics(self) -> list[Heuristic]:
        return [each for each in self._engine.run_exclusive(self._heuristics.all) if not each.coordinator]

    def forget(self, caller: Caller, xid: str) -> bool:
        with self._engine.lock:
            if found := self._heuristics.get(xid):
                if found.coordinator:
                    raise Refused(Cause.NOT_ALLOWED)
                check_access(self._engine, caller, found.name)
            return self._heuristics.forget(xid)

    # ---- Branches ----

    def resolve(self, caller: Caller | None, branch: Branch) -> bool | None:
        def resolve() -> bool | None:
            self._check(caller, [branch])
            return self._sessions.resolve(branch)

        return self._engine.run_exclusive(resolve)

    def unfinished(self) -> Sequence[Branch]:
        return self._engine.run(self._sessions.decisions.unfinished)

    def finish_branches(self, caller: Caller | None, branches: Sequence[Branch]) -> None:
        def finish() -> None:
            self._check(caller, branches)
            self._sessions.decisions.finish(branches)

        self._engine.run_exclusive(finish)

    def _check(self, caller: Caller | None, branches: Sequence[Branch]) -> None:
        for name in {branch.name for branch in branches} if caller else ():
            assert caller
            check_access(self._engine, caller, name)
