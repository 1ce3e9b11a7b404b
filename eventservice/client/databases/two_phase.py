"""Two-phase commit between a session and its databases, and recovery of the branches that a crash leaves.

The databases prepare, the session's commit is the decision, and the databases commit. The service keeps the
decision until it hears that the branch is finished. It hears that only once the database's commit is on the
synchronous standby too: a promoted standby may otherwise have the branch as still prepared.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from eventservice.client import errors
from eventservice.client.databases.branches import Branch, Branches
from eventservice.client.databases.connection import Connection
from eventservice.client.databases.connector import Connector
from eventservice.client.databases.dialect import Owner
from eventservice.client.databases.participant import Participant
from eventservice.client.databases.recovery import RECOVERY_SECONDS
from eventservice.client.link import CLOSE_SECONDS
from eventservice.client.retry import log
from eventservice.client.session import NotCommitted, Received, Session
from eventservice.stubs import ES


class TwoPhaseCommit(Participant):
    def __init__(self, session: Session, connectors: Sequence[Connector]) -> None:
        super().__init__(session, connectors)
        self._databases: list[tuple[Branches, str]] = []  # with their names
        self._prepared: list[tuple[Branches, str, str]] = []  # with each branch's id and role
        self._prepared_as = 0  # the last commit number under which a branch may have been prepared
        self._finished: list[Any] = []  # the last commit's branches, to report with the next
        self._closing = threading.Event()
        # On threads of their own, because a handler may be blocked on a lock that a branch holds.
        self._threads = [
            threading.Thread(target=self._watch, args=[each], name="eventservice recovery", daemon=True)
            for each in connectors
        ]
        for thread in self._threads:
            thread.start()

    # ---- Connecting ----

    def connect(self) -> None:
        if not self._connections:
            self._databases, self._finished = [], []  # this may be another server; recovery will report them
            super().connect()

    def _predecessor(self, connection: Connection) -> Owner:
        return Owner(self._worker, self._session.epoch - 1)

    def _claim(self, connection: Connection) -> None:
        branches = Branches(connection)
        self._databases.append((branches, branches.database))

    def _takes_writes(self, connection: Connection) -> bool:
        with suppress(errors.DatabaseAway), connection.transaction():
            return not Branches(connection).sql.is_read_only()
        return False

    def disconnect(self) -> None:
        self._prepared = []
        super().disconnect()

    def close(self) -> None:
        """Ends with a last round of recovery, so that a worker that stops in good order leaves no branch."""
        self.disconnect()
        self._closing.set()
        for thread in self._threads:
            thread.join(CLOSE_SECONDS)

    def _watch(self, connector: Connector) -> None:
        connection, closing = None, False
        while not closing:
            closing = self._closing.wait(RECOVERY_SECONDS)
            was_connected = connection is not None
            try:
                connection = connection or connector.connect()
                self._fence(connection, self._predecessor(connection))
                self._recovery.finish_abandoned(connection)
            except Exception as error:
                log.info("recovery has to wait: %r", errors.explain(error))
                # The last round gets a new connection.
                closing &= not (was_connected and isinstance(error, errors.DatabaseAway))
                if connection:
                    connection.close()
                connection = None
        if connection:
            connection.close()

    # ---- A commit ----

    def _prepare(self, work: Any) -> None:
        session, self._prepared_as = self._session, work.number
        for place, (branches, name) in enumerate(self._databases):
            branch_id = Branch(session.store_id, session.epoch, work.number, place, session.name).id
            self._prepared.append((branches, branch_id, branches.prepare(branch_id)))
            branches.sql.confirm_commit()
            work.databases = [*work.databases, name]
        # Each standby has confirmed this PREPARE, and with it the COMMIT before it.
        work.finished, self._finished = self._finished, []

    def commit(self, work: Any, max_events: int, wait: float, keep: bool) -> list[Received]:
        """Decide the prepared work, and return the next events."""
        session = self._session
        if not self._in_transaction:
            return session.commit(work, max_events, wait, keep)
        try:
            received = session.commit(work, max_events, 0, keep)  # prepared rows are locked, so do not wait
        except NotCommitted:
            raise
        except BaseException:
            self.disconnect()  # in doubt, so the branches must stay prepared
            raise
        self._in_transaction = False
        if self._end_branches(commit=True):
            # Several connections to one database share its name, and so its decision.
            names = set(work.databases)
            self._finished = [ES.Branch(session.name, session.epoch, work.number, name) for name in names]
        return received

    def may_block_others(self) -> bool:
        with suppress(errors.DatabaseAway):
            return any(branches.may_block_others() for branches, _ in self._databases)
        return True

    def rollback(self) -> None:
        self._end_branches(commit=False)
        super().rollback()

    def _end_branches(self, *, commit: bool) -> bool:
        """False if some are left to recovery."""
        prepared, self._prepared, ended = self._prepared, [], 0
        for branches, branch_id, role in prepared:
            with suppress(errors.DatabaseAway):
                ended += branches.end(branch_id, role, commit=commit)
        if ended < len(prepared):
            self.disconnect()
        return ended == len(prepared)

    def release_number(self) -> None:
        """After the session's rollback: a number under which a branch was prepared is never used again."""
        if self._prepared_as == self._session.number:
            self._session.skip_number()
