"""Push consumers beyond the first few dozen, which have no thread of their own."""

import threading

import pytest
from omniORB import CORBA

from eventservice.corba.server import MAX_OWN_THREADS
from tests import notify
from tests.callbacks import PushConsumer
from tests.harness import wait_until
from tests.stock_clients import footprint


@pytest.fixture
def crowded(in_memory):
    idle, consumer = in_memory.make("g/idle"), PushConsumer()._this()
    for _ in range(MAX_OWN_THREADS):
        idle.subscribe(consumer)
    return in_memory


def test_they_get_every_event_in_order_while_many_of_them_are_frozen(crowded):
    channel, threads, thaw = crowded.make(), footprint(crowded)[0], threading.Event()
    frozen = [PushConsumer(lambda _: thaw.wait(60)) for _ in range(20)]
    others = [PushConsumer() for _ in range(200)]
    for consumer in frozen + others:
        channel.subscribe(consumer._this())
    assert footprint(crowded)[0] < threads + 100
    channel.supplier().push(*range(5))
    wait_until(lambda: all(len(each.events) == 5 for each in others))
    thaw.set()
    wait_until(lambda: channel.ledger()["consumed"] == 5)
    assert all(each.offered == list(range(5)) for each in frozen + others)


def test_they_compete_and_are_retried_after_pushing_back(crowded):
    channel, refusals = crowded.make(ptp=True), iter(range(10))

    def react(_):
        if next(refusals, None) is not None:
            raise CORBA.TRANSIENT

    consumers = [PushConsumer(react) for _ in range(5)]
    for consumer in consumers:
        channel.subscribe(consumer._this())
    channel.supplier().push(*range(100))
    wait_until(lambda: channel.ledger()["consumed"] == 100)
    assert sorted(event for each in consumers for event in each.events) == list(range(100))


def test_they_can_be_paced_suspended_and_disconnected(crowded):
    channel, client = crowded.make(), notify.client("consumer", "push", "sequence")
    qos = {"MaximumBatchSize": 10, "PacingInterval": notify.ticks(0.2)}
    proxy = notify.connect(channel, "consumer", "push", "sequence", client=client, **qos)
    proxy.suspend_connection()
    notify.supplier(channel).push_structured_events([notify.event(number) for number in range(12)])
    assert client.calls.empty()
    proxy.resume_connection()
    assert [len(client.next()), len(client.next())] == [10, 2]
    proxy.disconnect_sequence_push_supplier()
    assert client.disconnected.wait(30)
