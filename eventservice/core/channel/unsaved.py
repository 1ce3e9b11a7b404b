"""Letting consumers in while the disk is full.

Their records would use up the reserve that draining needs. So those that hold no events of their own stay
in memory until there is room. If the service restarts first, such a client has to connect again.
"""

from eventservice.core.commit import Commit, Runtime
from eventservice.core.schema import Rows
from eventservice.core.timers import Timer
from eventservice.errors import Cause, Refused

RETRY_SECONDS = 5


class UnsavedRows:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.rows: Rows = {}
        self.timer = Timer(runtime.timers, self._retry, writes_records=True)

    def write(self, rows: Rows, always: Rows, *, grows: bool, drains: bool) -> None:
        """`drains` says that the rows are of a new client that can only take events, or of its filter.

        They may then wait, and so may later changes to them. The rows in `always` never wait.
        """
        stored = {key for key, row in rows.items() if row is not None}
        may_wait = bool(stored) and (drains or stored <= self.rows.keys())
        if not (may_wait and self.rows):
            # A write that serves draining, such as a disconnect, refers to none of those that wait.
            written = (self.rows if grows else {}) | rows
            try:
                self._write(written | always, grows=grows or may_wait)
            except Refused as refusal:
                if not may_wait or refusal.cause is not Cause.DISK_FULL:
                    raise
            else:
                for key in written:
                    self.rows.pop(key, None)
                return
        self._write(always, grows=False)
        self.rows.update(rows)
        self.timer.start_in(RETRY_SECONDS)

    def _write(self, rows: Rows, *, grows: bool) -> None:
        self._runtime.write(Commit.of_records(rows, grows=grows))

    def _retry(self) -> None:
        try:
            self.write({}, {}, grows=True, drains=False)
        except Refused:
            self.timer.start_in(RETRY_SECONDS)
