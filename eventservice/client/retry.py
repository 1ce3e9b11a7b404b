"""How long to keep trying, and when to stop."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from omniORB import CORBA

from eventservice.client import errors

log = logging.getLogger("eventservice.client")

T = TypeVar("T")

FIRST_PAUSE = 0.02
MAX_PAUSE = 0.5
REMINDER_SECONDS = 60


class Stop(Protocol):
    """An Event of threading or of asyncio."""

    def is_set(self) -> bool: ...


class RetryPolicy:
    """Retries with growing pauses, until failures have lasted for `seconds` or a stop is requested."""

    _stop_requested = False  # not an Event: setting one in a signal handler can deadlock
    _deadline = 0.0  # until the first failure

    def __init__(self, seconds: float = math.inf, stop: Stop | None = None, who: str = "a call") -> None:
        self._who = who  # for the log
        self._seconds = seconds
        self._stop = stop

    @property
    def stopping(self) -> bool:
        return self._stop_requested or (self._stop is not None and self._stop.is_set())

    def request_stop(self) -> None:
        self._stop_requested = True

    def reset(self) -> None:
        """Call after a success."""
        self._deadline = 0.0

    def pause(self, error: BaseException) -> bool:
        """Wait before another try. False if there is to be none."""
        now = time.monotonic()
        if not self._deadline:
            self._remind_at: dict[object, float] = {}  # by kind of error
            self._pause, self._deadline = FIRST_PAUSE, now + self._seconds
        if self.stopping or now >= self._deadline:
            return False
        # The start of a database's message names the trouble; its end may differ each time.
        kind = (
            str(error)[:30] if isinstance(error, errors.DatabaseAway) else errors.cause(error) or type(error)
        )
        if self._pause == MAX_PAUSE and now >= self._remind_at.get(kind, 0):
            why = errors.explain(error)
            log.warning("%s is still trying: %r", self._who, why, extra={"obstacle": why})
            self._remind_at[kind] = now + REMINDER_SECONDS
        time.sleep(self._pause)
        self._pause = min(self._pause * 2, MAX_PAUSE)
        return True

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Make a call that is safe to repeat, through any outage."""
        while True:
            try:
                return function(*arguments)
            except CORBA.SystemException as error:
                if not (errors.is_outage(error) and self.pause(error)):
                    raise

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """The first SIGTERM or SIGINT asks for a stop. A second has its usual effect."""
        earlier: dict[int, Any] = {}

        def restore() -> None:
            for number, handler in earlier.items():
                signal.signal(number, handler)

        def on_signal(_number: int, _frame: object) -> None:
            self.request_stop()
            restore()

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    earlier[number] = signal.signal(number, on_signal)
        try:
            yield
        finally:
            restore()
