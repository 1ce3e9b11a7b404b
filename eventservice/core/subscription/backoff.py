"""What follows a failed delivery: when the event comes again, and whether the failure counts against it.

A dead letter must mean that the event is bad, not that the consumer's database was down. The two look
alike until some other delivery succeeds. So an event that first failed after the last success is only a
*suspect*, and while there are suspects:

- Only one event at a time has its further failures counted. Its waits keep growing from one event to the
  next, so with the default settings an outage costs at most one dead letter in five minutes.
- A queue that is delivered in order waits for that event. Any other queue tries a few more events, and if
  they fail too it is in an *outage*: it pauses, and hands out one probe after each pause.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from eventservice.core.limits import Limits
from eventservice.core.queue.delivery import MAX_REASON, Delivery
from eventservice.core.queue.queue import Queue
from eventservice.core.timers import NEVER, Timer, Timers

OUTAGE_STRIKES = 5  # failures in a row, each of another event; a transaction of several counts as two
PROMPT_RETRIES = 2
QUIET_WAITS = 5  # this many times -backoffmax with nothing left to retry, and earlier failures are forgotten


class Failure(NamedTuple):
    reason: str
    prompt: bool = False  # the first retries come at once
    splits: bool = False  # a batch is retried one event at a time, and not counted
    certain: bool = False  # the service knows that the event is at fault
    final: bool = False  # of a plain pull: a retry would fail too, or might repeat the events


class Backoff:
    """The failures of one subscription."""

    def __init__(self, queue: Queue, timers: Timers, *, in_order: bool) -> None:
        self._queue = queue
        self._timers = timers
        self.in_order = in_order
        self.healthy = False  # the last delivery succeeded
        self.outage = False
        self.paused = False
        self._ever_healthy = False
        self._suspects: dict[bytes, int] = {}  # their failures since the last success, counted or not
        self._accused = b""  # the key of the event whose failures count
        self._rounds = 0  # failures of one accused after another
        self._strikes = 0
        self._pauses = 0
        self._probing = False
        self._failed_at = 0.0
        self._due: dict[bytes, float] = {}  # the deliveries that it has delayed, oldest first
        self._pause = Timer(timers, self._end_pause)

    def succeeded(self) -> None:
        self.healthy = self._ever_healthy = True
        self._forget()

    def _forget(self) -> None:
        self._suspects.clear()
        self._accused = b""
        self._rounds = self._strikes = self._pauses = 0
        if self.outage:
            self.outage = self.paused = False
            self._pause.stop()
            self.resume_all()

    def failed(
        self, deliveries: Sequence[Delivery], failure: Failure, limits: Limits
    ) -> tuple[list[Delivery], list[Delivery]]:
        """Requeue or delay in-flight deliveries.

        Returns those whose rows have to be stored again, and the new dead letters, which stay in flight.
        """
        queue = self._queue
        for delivery in deliveries:
            delivery.retry_alone |= failure.splits
        if failure.splits and len(deliveries) > 1:
            queue.requeue(deliveries)
            return list(deliveries), []

        # -redeliver 1 asks for no second opinion.
        certain = failure.certain or limits.redeliver == 1
        if not certain:
            self._note(deliveries, limits)
        updated: list[Delivery] = []
        dead: list[Delivery] = []
        waits: dict[float, list[Delivery]] = {}
        for position, delivery in enumerate(deliveries):
            key = delivery.key
            counted = certain or not self._suspects or not delivery.failures or key == self._accused
            if counted and self._count(delivery, failure, limits):
                dead.append(delivery)
                continue
            if counted:
                updated.append(delivery)
            wait = self._wait(delivery, failure, limits, counted=counted)
            if wait and len(deliveries) > 1:
                # One of a local transaction's events may be bad. A consumer that blocks until it has several
                # cannot be given them alone, so they also come back in two halves, to be mixed with others.
                delivery.retry_alone = True
                wait *= 2 if position >= len(deliveries) / 2 else 1
            waits.setdefault(wait, []).append(delivery)
        for wait, group in waits.items():
            self._delay(group, wait)
        return updated, dead

    def _count(self, delivery: Delivery, failure: Failure, limits: Limits) -> bool:
        """Returns whether that was its last chance."""
        delivery.failures += 1
        delivery.reason = failure.reason[:MAX_REASON]
        dies = bool(limits.redeliver) and delivery.failures >= limits.redeliver
        if dies:
            self._suspects.pop(delivery.key, None)
        return dies

    def _note(self, deliveries: Sequence[Delivery], limits: Limits) -> None:
        """Update the suspects, the accused, and the outage."""
        now, suspects = self._timers.now(), self._suspects
        if now - self._failed_at > QUIET_WAITS * limits.backoffmax and not any(
            map(self._queue.find, suspects)
        ):
            self._forget()
        self.healthy, self._failed_at = False, now
        fresh = [
            delivery.key
            for delivery in deliveries
            if delivery.key not in suspects and not (delivery.failures and self._ever_healthy)
        ]
        self._strikes += min(len(fresh), 2)
        suspects.update(dict.fromkeys(fresh, 0))
        failing = [delivery.key for delivery in deliveries if delivery.key in suspects]
        for key in failing:
            suspects[key] += 1
        if self._accused not in suspects or not self._queue.find(self._accused):
            suspects.pop(self._accused, None)  # it has expired or been removed
            self._accused = failing[0] if failing else b""
        self._rounds += self._accused in failing

        passed = not self.in_order or deliveries[0].order_key  # by other events, while it waits
        if self._strikes >= OUTAGE_STRIKES and passed and (self._probing or not self.outage):
            self._probing = False
            self._pauses += 1
            if not self.outage:
                self.outage = True
                self._due = dict.fromkeys(self._due, NEVER)
            self._start_pause(limits)

    def _wait(self, delivery: Delivery, failure: Failure, limits: Limits, *, counted: bool) -> float:
        if self.outage:
            return NEVER  # other events make better probes: this one may be bad
        failures = max(delivery.failures, self._suspects.get(delivery.key, 0))
        prompt = PROMPT_RETRIES if failure.prompt else 0
        if failures <= prompt and (counted or delivery.key in self._suspects):
            return 0
        return limits.retry_wait(max(failures, self._rounds if self._suspects else 0) - prompt)

    def _delay(self, deliveries: list[Delivery], wait: float) -> None:
        if not wait:
            self._queue.requeue(deliveries)
            return
        due = self._timers.now() + wait
        for delivery in deliveries:
            self._queue.delay(delivery)
            self._due.pop(delivery.key, None)
            self._due[delivery.key] = due
        Timer(self._timers, partial(self._resume, [each.key for each in deliveries], due)).start(due)

    def _resume(self, keys: list[bytes], due: float) -> None:
        keys = [key for key in keys if self._due.get(key) == due]
        for key in keys:
            del self._due[key]
        self._queue.resume(keys)

    def barrier(self) -> bytes | None:
        """The first event that awaits a retry, and has no order key. That would hold back only its own."""
        waiting = filter(None, map(self._queue.delayed.get, self._due))
        return min((each.key for each in waiting if not each.order_key), default=None)

    def resume_all(self) -> None:
        keys, self._due = self._due, {}
        self._queue.resume(keys)

    # ---- During an outage ----

    def probe_sent(self, limits: Limits) -> None:
        """The next probe may follow after another pause, even if this one never ends."""
        self._probing = True
        self._start_pause(limits)

    def offer_probe(self) -> bool:
        """No other event is ready, so try again the one that failed longest ago. False if there is none."""
        while self._due:
            key = next(iter(self._due))
            del self._due[key]
            if key in self._queue.delayed:
                self._queue.resume([key])
                return True
        return False

    def _start_pause(self, limits: Limits) -> None:
        self.paused = True
        self._pause.stop()
        self._pause.start_in(limits.retry_wait(self._pauses))

    def _end_pause(self) -> None:
        self.paused = False
        self._queue.waiters.wake()
