"""Two-phase commit. A session's commit that names databases is also the decision that their branches commit.

A decision is kept until each of its branches has been reported finished.
"""

from collections.abc import Sequence
from dataclasses import replace

from eventservice import log
from eventservice.core.clients.session import Session
from eventservice.core.commit import Commit, Runtime
from eventservice.core.records import Branch, Decision, SessionRecord
from eventservice.core.schema import Rows, decision_key
from eventservice.core.timers import Timer
from eventservice.core.transaction.transaction import OPEN

DECIDED_RANGES_KEPT = 64

Key = tuple[str, int, int]  # a session's name and epoch, and the number of its commit
Changes = dict[Key, Decision]  # one that has no databases left is to be removed


class Decisions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.by_commit: dict[Key, Decision] = {}
        self._in_doubt_after = 0.0
        self._warned: set[Key] = set()
        self._doubt_timer = Timer(runtime.timers, self._warn_of_doubt)

    def configure(self, in_doubt_after: float) -> None:
        self._in_doubt_after = in_doubt_after
        if self.by_commit:
            self._doubt_timer.start_in(0)

    def load(self, decision: Decision) -> None:
        self.by_commit[decision.name, decision.epoch, decision.number] = decision

    def resolve(self, branch: Branch, session: Session | None, forgotten_epoch: int) -> bool | None:
        """Whether a prepared branch is to commit. None while its worker may decide, or if it is not known."""
        name, epoch, number, _ = branch
        if (name, epoch, number) in self.by_commit:
            return True
        if session is None or epoch < session.record.first_epoch:
            return self._forgotten(branch) if epoch <= forgotten_epoch else False
        record = session.record
        # A database that lost its last commits has branches prepared again that were reported finished.
        if any(each == epoch and first <= number <= last for each, first, last in record.decided):
            return True
        if number <= record.decided_after:
            return self._forgotten(branch)
        if record.epoch == epoch and number > record.used:
            if (session.committing and not session.committing.done) or (
                session.participant.state is OPEN and session.cut_off_at is None
            ):
                return None
            session.save(used=number)  # so that "no" stays true
        return False

    def _forgotten(self, branch: Branch) -> bool | None:
        log.error(
            "decision_forgotten", session=branch.name, epoch=branch.epoch, number=branch.number,
            cure="see whether its events were consumed, and commit or roll back the branch by hand",
        )  # fmt: skip
        return None

    def unfinished(self) -> list[Branch]:
        return [Branch(*key, name) for key, decision in self.by_commit.items() for name in decision.databases]

    def finish(self, finished: Sequence[Branch]) -> None:
        decisions = self.without(finished)
        self._runtime.write(Commit.of_records(rows_of(decisions)))
        self.apply(decisions)

    def without(self, finished: Sequence[Branch]) -> Changes:
        changed: Changes = {}
        for name, epoch, number, database in finished:
            key = name, epoch, number
            if decision := changed.get(key) or self.by_commit.get(key):
                changed[key] = replace(
                    decision, databases=[each for each in decision.databases if each != database]
                )
        return changed

    def apply(self, decisions: Changes) -> None:
        for key, decision in decisions.items():
            if decision.databases:
                self.by_commit[key] = decision
                self._doubt_timer.start_at_wall(decision.decided_at + self._in_doubt_after)
            else:
                self.by_commit.pop(key, None)

    def _warn_of_doubt(self) -> None:
        late = set()
        for key, decision in self.by_commit.items():
            if (due := decision.decided_at + self._in_doubt_after) > self._runtime.wall():
                self._doubt_timer.start_at_wall(due)
                continue
            late.add(key)
            if key not in self._warned:
                log.warning(
                    "in_doubt", session=decision.name, epoch=decision.epoch, number=decision.number,
                    cure="restart the worker, or run: estran recover --database URL",
                )  # fmt: skip
        self._warned = late


def with_decided(record: SessionRecord) -> SessionRecord:
    """Add the record's last commit to those that it knows to have been decisions."""
    ranges, number = record.decided, record.committed
    if ranges and ranges[-1][0] == record.epoch and ranges[-1][2] == number - 1:
        return replace(record, decided=[*ranges[:-1], [record.epoch, ranges[-1][1], number]])
    after = ranges[0][2] if len(ranges) >= DECIDED_RANGES_KEPT else record.decided_after
    ranges = [*ranges, [record.epoch, number, number]][-DECIDED_RANGES_KEPT:]
    return replace(record, decided=ranges, decided_after=after)


def rows_of(decisions: Changes) -> Rows:
    return {decision_key(*key): each.encode() if each.databases else None for key, each in decisions.items()}
