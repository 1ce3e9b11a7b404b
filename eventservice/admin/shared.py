"""How a command reaches a system in PostgreSQL: through the leader, or by taking the lock if none runs."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from eventservice.admin import transport
from eventservice.admin.operators import is_change, logged_call
from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice.store.postgres.candidate import Candidate
from eventservice.store.postgres.lease import LEASE_SECONDS
from eventservice.store.postgres.relay import NotTaken, ask
from eventservice.store.postgres.store import snapshot

TAKE_OVER_SECONDS = 2 * LEASE_SECONDS


class SharedSystem:
    def __init__(self, home: Home, *, may_lead: bool) -> None:
        self._home = home
        self._may_lead = may_lead
        self._candidate = Candidate(home.database, home.system)
        self._in_this_process: transport.Call | None = None
        self._copy: transport.Call | None = None
        self._cleanup = ExitStack()

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        if method == "snapshot":  # needs no leader, and is too large to relay
            return self.snapshot(**arguments)
        deadline = time.monotonic() + (transport.WAIT_SECONDS if self._may_lead else TAKE_OVER_SECONDS)
        while time.monotonic() < deadline:
            if self._in_this_process:
                return logged_call(self._in_this_process, method, arguments, offline=self._home)
            if (leadership := self._candidate.look()).leader:
                replies = ask(self._candidate, leadership, transport.request_for(method, arguments))
                with suppress(NotTaken), closing(replies):
                    receive = partial(next, replies, b"")
                    result = transport.result_of(receive, arguments, f"the leader {leadership.leader}")
                    self._may_lead = False  # the command's next step may rely on a running service
                    return result
            elif self._may_lead and not is_change(method, arguments) and self._candidate.has_older_format():
                self._copy = self._copy or self._open_copy()
                return self._copy(method, arguments)
            elif not (self._may_lead and self._lead()):
                time.sleep(transport.POLL_SECONDS)
        raise CommandError("no node serves the system that ES_STORE names, or it is busy; try again")

    def _lead(self) -> bool:
        from eventservice.admin.admin import Admin
        from eventservice.service.api import Service

        if store := self._candidate.take(on_lost=lambda: None):
            self._in_this_process = Admin(Service(store, lambda: None, store.lease), self._home, None).call
        return store is not None

    def _open_copy(self) -> transport.Call:
        """For calls that only read. Leading would migrate the system."""
        from eventservice.admin.admin import Admin
        from eventservice.maintenance.copying import Copy
        from eventservice.service.api import Service
        from eventservice.store import open_store
        from eventservice.store.scratch import scratch_home

        scratch = self._cleanup.enter_context(scratch_home(self._home))
        store = self._cleanup.enter_context(closing(open_store(scratch, on_lost=lambda: None)))
        copy = Copy(store)
        copy.add(snapshot(self._home.database, self._candidate.system))
        if record := copy.service_record:
            copy.store_id = record.store_id  # it stands for the system itself
        copy.seal()
        return Admin(Service(store, lambda: None), self._home, None).call

    def snapshot(self, emit: Callable[[Any], None]) -> None:
        from eventservice.maintenance.copying import emit_in_batches

        if not self._candidate.record():
            raise CommandError("the system that ES_STORE names is empty; check ES_STORE and -M")
        emit_in_batches(snapshot(self._home.database, self._candidate.system), emit)

    def close(self) -> None:
        self._cleanup.close()
        self._candidate.close()
