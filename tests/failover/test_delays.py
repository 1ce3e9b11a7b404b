"""A delay keeps its length across kill -9, a take-over, and a jump of the wall clock."""

import time

from tests.failover.nodes import persist
from tests.harness import wait_until
from tests.notify import event
from tests.placing import Session, WallClock, start_time

HOUR = 3600
DELAY = 4


def push_delayed(service):
    """Returns when the short delay began."""
    service.make(ptp=True)
    supplier = Session(service)
    supplier.push("g/c", "in half an hour", "a", delay=HOUR / 2)
    began = time.monotonic()
    supplier.push("g/c", "delayed", "a", delay=DELAY)
    supplier.push("g/c", "at once", "a")
    return began


def check_delay(service, began):
    worker, arrivals = persist(Session, service, "w", "g/c"), {}
    while "delayed" not in arrivals:
        taken = worker.take(seconds=30)
        assert taken, "the event is late"
        arrivals |= dict.fromkeys(taken, time.monotonic() - began)
    assert list(arrivals) == ["at once", "delayed"] and arrivals["delayed"] >= DELAY
    assert worker.take() == [] and service.ledger()["queued"] == 1


def test_a_delay_spans_kill_9_and_jumps_of_the_clock(stopped):
    clock = WallClock(stopped)
    began = push_delayed(stopped.start())
    clock.set(HOUR)
    wait_until(lambda: "clock_set" in stopped.log)
    stopped.kill()
    clock.set(2 * HOUR)
    check_delay(stopped.start(), began)


def test_a_delay_spans_a_take_over_by_a_node_whose_clock_differs(nodes):
    first, second = WallClock(nodes.a), WallClock(nodes.b)
    second.set(HOUR)
    began = push_delayed(nodes.start().a)
    first.set(-HOUR)
    wait_until(lambda: "clock_set" in nodes.a.log)
    nodes.a.kill()
    check_delay(nodes.b.become("leader"), began)


def test_a_start_time_follows_the_wall_clock(stopped):
    clock = WallClock(stopped)
    stopped.start().make(ptp=True)
    worker = Session(stopped, "w", "g/c")
    for hours in 1, 3:
        worker.push("g/c", event(hours, header=start_time(hours * HOUR)))
    worker.push("g/c", event("also delayed", header=start_time(HOUR // 2)), delay=HOUR)
    worker.push("g/c", event("not before its StartTime", header=start_time(3 * HOUR)), delay=0.001)
    assert worker.take() == []
    clock.set(2 * HOUR)
    assert worker.take(seconds=30) == [1]
    assert worker.take() == []
