"""An event that awaits a retry on a shared subscription, when the consumer that failed on it has gone."""

import pytest

from eventservice.core.subscription.selector import Selector
from eventservice.service.values import SourceOptions
from tests.in_process import NUMBERS, InProcess, Worker

PAYLOADS = [b"%d" % each for each in range(20)]


def stock_consumer(world, constraint):
    number = world.clients.subscriptions.by_name["team"].id
    return world.connect(subscription=number, constraint=constraint)


@pytest.mark.parametrize("leave", [InProcess.kill, InProcess.disconnect])
def test_a_lone_filtered_consumer_gets_its_predecessors_retry_first(leave):
    world = InProcess(reader=NUMBERS, tran=True)
    world.admin("add_subscription", path="g/c", name="team")
    world.push(world.supplier(), *PAYLOADS)
    for _ in range(3):  # the first retries come at once
        consumer = stock_consumer(world, "$ >= 0")
        world.call("local_begin", consumer)
        assert world.pull(consumer) == PAYLOADS[:1]
        leave(world, consumer)
    consumer = stock_consumer(world, "$ >= 0")
    world.call("local_begin", consumer)
    assert world.pull(consumer) == []
    world.advance(2)
    assert world.pull(consumer) == PAYLOADS[:1]


@pytest.mark.parametrize("ptp", [False, True])
@pytest.mark.parametrize("earlier_filter", ["", "$ >= 0"])
def test_what_a_dead_workers_outage_held_back_goes_to_another(ptp, earlier_filter):
    world = InProcess(reader=NUMBERS, ptp=ptp)
    failing = Worker(world, "w1", options=SourceOptions("team", earlier_filter))
    world.push(world.supplier(), *PAYLOADS)
    while failing.receive(1):
        failing.fail()
    world.kill(failing.session)
    world.advance(5)
    other, got = Worker(world, "w2", options=SourceOptions("team", "$ >= 0")), []
    for _ in range(10):
        got += other.drain()
        world.advance(10)
    assert sorted(got, key=int) == PAYLOADS


def test_a_worker_that_comes_or_goes_makes_no_other_search_the_backlog_again(monkeypatch):
    world = InProcess(reader=NUMBERS)
    idle, other = (Worker(world, f"w{n}", options=SourceOptions("team", f"$ == {n}")) for n in (1, 2))
    world.push(world.supplier(), *[b"2"] * 500)
    assert idle.drain() == []
    pages, test = [], Selector.test
    monkeypatch.setattr(Selector, "test", lambda self, page: pages.append(page) or test(self, page))
    world.kill(other.session)
    world.advance(5)
    assert (idle.drain(), pages) == ([], [])
