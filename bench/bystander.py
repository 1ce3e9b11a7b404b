"""A client that pushes to a channel of its own, to show how long other work holds it up."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.row import Figures
from bench.stage import timed, wait_until
from bench.systems.service import GROUP, Service
from bench.usage import cpu_percent
from eventservice.client import connect

QUIET_PERCENT = 30  # of a core; the pushes themselves take about 10


class Bystander:
    def __init__(self, service: Service, pushes_a_second: int) -> None:
        self._service, self._period = service, 1 / pushes_a_second
        service.make_channel("other", "-ptp")

    def during(self, work: Callable[[], object]) -> Figures:
        """Pushes until `work` and its after-effects have ended. `work` must not keep this process busy."""

        def work_and_settle() -> float:
            seconds = timed(work)
            wait_until(lambda: cpu_percent(self._service.pid, 0.25) < QUIET_PERCENT, "a quiet service")
            return seconds

        delays = []
        with connect(self._service.address) as client, ThreadPoolExecutor(1) as pool:
            push = partial(client.push, f"{GROUP}/other", bytes(256))
            push()
            working = pool.submit(work_and_settle)
            while not working.done():
                delays.append(timed(push))
                time.sleep(max(self._period - delays[-1], 0))
        return {
            "answer_s": working.result(),
            "median_ms": 1000 * statistics.median(delays),
            "p99_ms": 1000 * statistics.quantiles(delays, n=100, method="inclusive")[-1],
            "max_ms": 1000 * max(delays),
        }
