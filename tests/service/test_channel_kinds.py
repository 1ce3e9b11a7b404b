"""What each kind of channel keeps, refuses and counts."""

import pytest
from omniORB import CORBA

from eventservice.core.queue.queue import WINDOW
from eventservice.errors import Cause
from tests.harness import orb, refused, wait_until

import CosEventComm


def counts(channel, *names):
    ledger = channel.ledger()
    return tuple(ledger[name] for name in names)


@pytest.mark.parametrize("persistent", [True, False])
def test_multicast_gives_each_event_to_those_connected_at_the_time(service, persistent):
    channel = service.make(persistent=persistent)
    supplier, early = channel.supplier(), channel.consumer()
    supplier.push(1)
    late = channel.consumer()
    supplier.push(2, "x" * 5000)
    assert early.drain() == [1, 2, "x" * 5000]
    assert counts(channel, "accepted", "consumed", "queued") == (3, 1, 2)
    assert late.drain() == [2, "x" * 5000]
    assert counts(channel, "consumed", "bytes") == (3, 0)


def test_with_no_consumer_multicast_refuses_or_counts(service):
    durable, volatile = service.make("g/durable"), service.make("g/volatile", persistent=False)
    with refused(Cause.NO_CONSUMER):
        durable.supplier().push(1)
    volatile.supplier().push(1)
    assert counts(volatile, "accepted", "discarded") == (1, 1)

    service.set("g/durable", chkcon="no")
    service.set("g/volatile", chkcon="yes")
    durable.supplier().push(1)
    with refused(Cause.NO_CONSUMER):
        volatile.supplier().push(1)
    service.restart()
    assert counts(durable, "accepted", "discarded") == (1, 1)


def test_references_and_a_long_backlog_survive_a_kill(service):
    channel = service.make()
    admin = channel.object.for_consumers()
    supplier, consumer = channel.supplier(), channel.consumer()
    reference = service.admin("reference", path="g/c")
    events = list(range(3 * WINDOW))
    supplier.push(*events)
    assert consumer.pull() == 0
    service.restart()
    assert service.admin("reference", path="g/c") == reference
    assert admin.obtain_pull_supplier() is not None
    supplier.push("after")
    assert consumer.drain() == [*events[1:], "after"]


def test_a_volatile_channel_keeps_only_itself(service):
    channel = service.make(ptp=True, persistent=False)
    supplier = channel.supplier()
    supplier.push("gone")
    service.restart()
    assert channel.util.get_queue_length() == 0
    with refused(Cause.NO_SUCH_OBJECT):
        supplier.push("its proxy too")
    channel.supplier().push("new")
    assert channel.consumer().drain() == ["new"]


def test_a_leaving_subscriber_takes_its_backlog_along(service):
    channel = service.make()
    supplier, consumer = channel.supplier(), channel.consumer()
    supplier.push(*range(2 * WINDOW))
    consumer.proxy.disconnect_pull_supplier()
    service.restart()
    wait_until(lambda: counts(channel, "removed", "bytes") == (2 * WINDOW, 0))


def test_events_expire_but_not_inside_a_transaction(service):
    channel = service.make(ptp=True)
    channel.supplier().push("held", "waiting")
    consumer = channel.consumer()
    consumer.begin()
    consumer.pull()
    service.set("g/c", ltime=1)
    wait_until(lambda: counts(channel, "expired") == (1,))
    assert consumer.try_pull() is None
    consumer.commit()
    assert counts(channel, "consumed", "expired", "queued") == (1, 1, 0)


def test_a_blocked_channel_still_drains_and_a_stopped_one_does_not(service, background):
    channel = service.make()
    supplier, consumer = channel.supplier(), channel.consumer()
    supplier.push("before")
    service.admin("switch_channels", group="g", blocked=True)
    with refused(Cause.CHANNEL_BLOCKED):
        supplier.push("during")
    assert consumer.pull() == "before"

    blocked = background(consumer.pull)
    wait_until(channel.waiting)
    service.admin("switch_channels", group="g", blocked=False, stopped=True)
    for call in (blocked.result, consumer.try_pull, lambda: supplier.push("stopped"), channel.consumer):
        with refused(Cause.CHANNEL_STOPPED):
            call()
    service.admin("switch_channels", group="g", stopped=False)
    supplier.push("after")
    assert consumer.drain() == ["after"]


def test_the_client_limit_spans_the_group(service):
    service.admin("make_channels", group="g", names=["a", "b"], max_clients=2)
    first, second = service.make("g/a"), service.make("g/b")
    supplier = first.supplier()
    second.consumer()
    with refused(Cause.TOO_MANY_CLIENTS):
        first.consumer()
    supplier.proxy.disconnect_push_consumer()
    first.consumer()


def test_a_removed_channel_frees_its_room_and_its_name(service, background):
    channel = service.make(ptp=True)
    supplier, consumer = channel.supplier(), channel.consumer()
    supplier.push("x" * 100_000)
    consumer.begin()
    consumer.pull()
    blocked = background(consumer.pull)
    wait_until(channel.waiting)
    service.admin("remove_channels", group="g", force=True)
    with pytest.raises(CosEventComm.Disconnected):
        blocked.result()
    assert service.admin("status")["stored_bytes"] == 0
    assert orb().string_to_object(service.url("g/c"))._non_existent()

    again = service.make(ptp=True)
    with pytest.raises(CORBA.OBJECT_NOT_EXIST):
        supplier.push("meant for the old one")
    service.restart()
    assert again.ledger()["accepted"] == 0


def test_a_gentle_stop_lets_an_open_transaction_commit(service, background):
    channel = service.make(ptp=True)
    supplier, latecomer = channel.supplier(), channel.supplier()
    supplier.begin()
    supplier.push("in time")
    stopping = background(service.stop)
    wait_until(lambda: "action=stopping" in service.log)
    with refused(Cause.SERVICE_STOPPING):
        wait_until(lambda: latecomer.begin() or latecomer.rollback())
    supplier.commit()
    stopping.result()
    assert channel.ledger()["queued"] == 1


def test_a_thousand_blocked_consumers_are_all_told_of_the_stop(service, background):
    channel = service.make(ptp=True, wtime=600)
    waits = [background(channel.consumer().wait) for _ in range(1000)]
    wait_until(lambda: channel.waiting() == 1000, 120)
    service.stop()
    for wait in waits:
        with refused(Cause.SERVICE_STOPPING):
            wait.result()
