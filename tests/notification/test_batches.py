"""Batches: what they cost, when they leave, and what becomes of one that fails."""

import threading

import pytest
from omniORB import CORBA

from tests import notify
from tests.harness import wait_until
from tests.notify import bodies, connect, consumer, drain, event, supplier, ticks
from tests.store.disk import Disk

import CosNotifyChannelAdmin as NCA

HOUR = ticks(3600)


def numbered(*numbers):
    return [event(n, n=n) for n in numbers]


def subscribe(channel, client, **options):
    return connect(channel, "consumer", "push", "sequence", client=client, **options)


def reacting(react):
    """A sequence push consumer that runs `react` inside each call."""

    class Reacting(type(notify.client("consumer", "push", "sequence"))):
        def push_structured_events(self, events):
            self.calls.put(bodies(events))
            react(bodies(events))

    return Reacting()


def test_a_pushed_batch_is_one_commit_of_the_store(stopped):
    disk = Disk.under(stopped)
    service = stopped.start()
    channel = service.make()
    consumer(channel), consumer(channel, where="$n > 5")
    inlet = supplier(channel)
    before = disk.syncs("journal")
    inlet.push_structured_events(numbered(*range(500)))
    assert disk.syncs("journal") == before + 1
    service.restart()
    assert channel.ledger()["queued"] == 500


@pytest.mark.parametrize("interval", [0, 3600])
@pytest.mark.parametrize("ptp", [False, True])
def test_a_failed_batch_is_retried_singly_and_uncounted(service, ptp, interval):
    def choke(batch):
        if 1 in batch:
            raise CORBA.BAD_PARAM()

    channel, client = service.make(ptp=ptp, redeliver=1), reacting(choke)
    subscribe(channel, client, MaximumBatchSize=3, PacingInterval=ticks(interval))
    inlet = supplier(channel)
    inlet.push_structured_events(numbered(0, 1, 2))
    assert [client.next() for _ in range(4)] == [[0, 1, 2], [0], [1], [2]]
    inlet.push_structured_events(numbered(3, 4, 5))
    assert client.next() == [3, 4, 5]
    wait_until(lambda: channel.ledger()["consumed"] == 5)
    assert channel.ledger()["dead"] == 1


@pytest.mark.parametrize("ptp", [False, True])
def test_a_batch_is_settled_though_its_admin_goes_during_the_call(service, ptp):
    channel, go_on = service.make(ptp=ptp), threading.Event()
    client = reacting(lambda _: go_on.wait(30))
    admin, _ = channel.object.new_for_consumers(NCA.AND_OP)
    subscribe(channel, client, admin=admin)
    supplier(channel).push_structured_events(numbered(0, 1))
    assert client.next() == [0, 1]
    admin.destroy()
    go_on.set()
    wait_until(lambda: channel.ledger()["consumed"] == 2, 10)


def test_only_matching_events_fill_a_batch_on_point_to_point(service, background):
    channel = service.make(ptp=True, persistent=False)
    client = notify.client("consumer", "push", "sequence")
    subscribe(channel, client, where="$n > 0", MaximumBatchSize=3, PacingInterval=HOUR)
    puller, inlet = consumer(channel, where="$n < 0", PacingInterval=HOUR), supplier(channel)
    pulling = background(puller.pull_structured_events, 3)
    witness = consumer(channel, where="$n == 0")
    for n in (1, 2, 3):
        inlet.push_structured_events(numbered(n, -n, *[0] * 300))
        assert len(drain(witness)) == 300
    assert (bodies(client.next()), bodies(pulling.result(30))) == ([1, 2, 3], [-1, -2, -3])


def test_pacing_starts_afresh_when_the_waiting_events_have_gone(service):
    channel, client = service.make(), notify.client("consumer", "push", "sequence")
    subscribe(channel, client, MaximumBatchSize=2, PacingInterval=ticks(2))
    inlet = supplier(channel)
    inlet.push_structured_events([event(0, header={"Timeout": ticks(0.3)})])
    wait_until(lambda: channel.ledger()["expired"] == 1)
    threading.Event().wait(2)  # nothing shows that the first interval has ended
    for n in (1, 2):
        inlet.push_structured_events(numbered(n))
    assert bodies(client.next()) == [1, 2]
