"""The thread that runs the timers, acts on broken connections, and clears removed channels."""

import threading
import traceback
from contextlib import suppress
from queue import Empty

from eventservice import log
from eventservice.core.clients.clients import CONNECTION_FAILED
from eventservice.core.clients.proxy import Proxy
from eventservice.core.timers import YIELD_SECONDS
from eventservice.errors import Refused
from eventservice.service.callers import Client
from eventservice.service.engine import Engine

MAX_SLEEP_SECONDS = 1  # so that it notices when the wall clock is set


class Monitor(threading.Thread):
    def __init__(self, engine: Engine) -> None:
        super().__init__(name="monitor", daemon=True)
        self._engine = engine
        self._wake = engine.platform.signal()
        engine.on_timer = engine.callers.on_failure = lambda: self._wake.put(None)

    def run(self) -> None:
        while True:
            try:
                seconds = self.work()
            except Exception as error:
                if isinstance(error, Refused):
                    log.error("housekeeping_failed", reason=error)
                else:
                    log.error("internal_error", trace=traceback.format_exc())
                self._engine.platform.sleep(0.1)
                continue
            with suppress(Empty):
                self._wake.get(timeout=min(max(seconds, YIELD_SECONDS), MAX_SLEEP_SECONDS))

    def work(self) -> float:
        """Returns how long it may sleep."""
        engine, broker = self._engine, self._engine.broker
        while not self._wake.empty():
            self._wake.get()
        while not engine.callers.failures.empty():
            self.connection_failed(*engine.callers.failures.get())
        due = engine.run_timers()
        if broker.tombstones:
            engine.run_exclusive(broker.purge, broker.garbage())
        return 0 if broker.tombstones else due - engine.platform.now()

    def connection_failed(self, peer: str, users: list[Client]) -> None:
        def reclaim(proxy: Proxy) -> None:
            if not proxy.channel.removed:
                self._engine.broker.clients_of(proxy.channel).reclaim([proxy], CONNECTION_FAILED, dead=True)

        with self._engine.lock:
            # All hear of it first, since reclaiming may fail.
            for user in [each for each in users if each.connection_failed(peer)]:
                if isinstance(user, Proxy):
                    self._engine.with_turn(reclaim, user)
