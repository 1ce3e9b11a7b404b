"""When a push consumer's thread pauses to let events collect."""

import pytest

from tests.in_process import InProcess


class Stream:
    def __init__(self, subscribers=1):
        self.world = world = InProcess(persistent=False)
        self.gap = 0.0003  # seconds between the supplier's events
        self.stalled = False  # so nothing comes during a pause
        self.burst = 0  # if set, this many come early in a pause, and then no more
        self.pauses = []
        for _ in range(subscribers - 1):
            world.connect()
        self._supplier = world.supplier()
        self._outbox = world.push_consumer(form="any").outbox
        world.use(sleep=self._pause)

    def _push(self):
        self.world.time += self.gap
        self.world.push(self._supplier, b"event")

    def _pause(self, seconds):
        self.pauses.append(seconds)
        if self.burst:
            self.world.push(self._supplier, *[b"event"] * self.burst)
            self.world.time += seconds * 1.1
            return
        for _ in range(0 if self.stalled else int(seconds / self.gap)):
            self._push()

    def deliver(self, runs):
        """Returns the length of each run."""
        lengths = []
        for _ in range(runs):
            if not (self.burst and self.pauses):
                self._push()
            lengths.append(len(self._outbox.next(64, 0)))
        return lengths


def test_a_stream_is_delivered_in_runs_again_soon_after_a_stall():
    stream = Stream()
    assert stream.deliver(5)[-1] == 4
    stream.stalled = True
    assert stream.deliver(1) == [1]
    stream.stalled = False
    assert stream.deliver(3)[-1] == 4


def test_a_supplier_that_waits_for_its_consumer_is_seldom_delayed():
    stream = Stream(subscribers=8)
    stream.stalled = True
    assert set(stream.deliver(1000)) == {1}
    assert 0 < sum(stream.pauses) < 0.01


@pytest.mark.parametrize(("subscribers", "longest"), [(1, 0.001), (4, 0.002), (50, 0.004)])
def test_the_pause_grows_with_the_subscribers_and_ends_when_the_stream_slows(subscribers, longest):
    stream = Stream(subscribers)
    stream.deliver(10)
    assert max(stream.pauses) == longest
    stream.gap = 0.002 if subscribers < 8 else 0.003
    stream.deliver(2)
    stream.pauses.clear()
    assert (stream.deliver(10), stream.pauses) == ([1] * 10, [])


def test_a_burst_does_not_lengthen_the_pause():
    stream = Stream(subscribers=8)
    stream.burst = 6
    stream.deliver(20)
    assert set(stream.pauses[1:]) == {0.001}  # the first is a trial


def test_a_crowd_gets_runs_from_a_stream_that_its_own_wake_ups_have_slowed():
    stream = Stream(subscribers=8)
    stream.gap = 0.001
    assert stream.deliver(5)[-1] >= 4
