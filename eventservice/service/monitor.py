"""The thread that runs the timers, acts on broken connections, and clears removed channels."""

import threading
import traceback
from contextlib import suppress
from queue import Empty

from eventservice import log
from eventservice.core.timers import YIELD_SECONDS
from eventservice.errors import Refused
from eventservice.service.api import Service

MAX_SLEEP_SECONDS = 1  # so that it notices when the wall clock is set


class Monitor(threading.Thread):
    def __init__(self, service: Service) -> None:
        super().__init__(name="monitor", daemon=True)
        self._service = service
        self._wake = service.platform.signal()
        service.on_timer = service.callers.on_failure = lambda: self._wake.put(None)

    def run(self) -> None:
        while True:
            try:
                seconds = self.work()
            except Exception as error:
                if isinstance(error, Refused):
                    log.error("housekeeping_failed", reason=error)
                else:
                    log.error("internal_error", trace=traceback.format_exc())
                self._service.platform.sleep(0.1)
                continue
            with suppress(Empty):
                self._wake.get(timeout=min(max(seconds, YIELD_SECONDS), MAX_SLEEP_SECONDS))

    def work(self) -> float:
        """Returns how long it may sleep."""
        service, broker = self._service, self._service.broker
        while not self._wake.empty():
            self._wake.get()
        while not service.callers.failures.empty():
            service.connection_failed(*service.callers.failures.get())
        due = service.run_timers()
        if broker.tombstones:
            service.run_exclusive(broker.purge, broker.garbage())
        return 0 if broker.tombstones else due - service.platform.now()
