"""When a push consumer's thread pauses to let events collect."""

from dataclasses import replace

from eventservice.service.dispatcher import Dispatcher
from tests.in_process import InProcess

GAP = 0.0003  # seconds between a supplier's events


class Stream:
    def __init__(self, *, waits_for_consumer):
        self.world = world = InProcess(persistent=False)
        self.stalled = waits_for_consumer
        self.pauses = 0
        self._supplier = world.supplier()
        self._dispatcher = Dispatcher(world.service, world.connect(mode="push", callback="IOR:", form="any"))
        self._taken = []
        world.service.platform = replace(world.service.platform, sleep=self._pause)

    def _push(self):
        self.world.time += GAP
        self.world.push(self._supplier, b"event")

    def _pause(self, seconds):
        self.pauses += 1
        for _ in range(0 if self.stalled else int(seconds / GAP)):
            self._push()

    def deliver(self, runs):
        """Returns the length of each run."""
        lengths = []
        for _ in range(runs):
            self._push()
            self._taken = self._dispatcher.next(self._taken, 64, 0)
            lengths.append(len(self._taken))
        return lengths


def test_a_stream_is_delivered_in_runs_again_soon_after_a_stall():
    stream = Stream(waits_for_consumer=False)
    assert stream.deliver(5)[-1] == 4
    stream.stalled = True
    assert stream.deliver(1) == [1]
    stream.stalled = False
    assert stream.deliver(3)[-1] == 4


def test_a_supplier_that_waits_for_its_consumer_is_seldom_delayed():
    stream = Stream(waits_for_consumer=True)
    assert set(stream.deliver(1000)) == {1}
    assert 0 < stream.pauses < 10
