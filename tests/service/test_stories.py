"""The trap and the cure of docs/reference/transactions.md."""

import threading
import time

from omniORB import CORBA

from eventservice.errors import Cause
from tests.harness import refused, wait_until


def open_transactions(service):
    return service.admin("transactions")["open"]


def test_the_trap_waiting_in_pull_uses_up_the_transaction(service, background):
    channel = service.make(ptp=True, ltrntime=4)
    supplier, consumer = channel.supplier(), channel.consumer()
    supplier.begin()  # the first begin is stored, so get that out of the way
    supplier.rollback()

    consumer.begin()
    pulled = background(consumer.pull)
    wait_until(lambda: open_transactions(service)[0]["remaining"] < 2)
    supplier.begin()
    supplier.push("order")
    assert channel.util.get_queue_length() == 0
    assert channel.waiting() == 1
    supplier.commit()
    assert pulled.result() == "order"

    wait_until(lambda: not open_transactions(service))  # the monitor, with no call from the consumer
    with refused(Cause.TRANSACTION_TIMEOUT):
        consumer.commit()
    assert channel.util.get_queue_length() == 1
    consumer.begin()
    assert consumer.try_pull() == "order"


def wait_patiently(consumer, timeouts):
    while True:
        try:
            return consumer.wait()
        except CORBA.COMM_FAILURE as failure:
            assert failure.minor == 0x464A01C1
            timeouts.append(time.monotonic())


def test_the_cure_pull_wait_needs_no_transaction(service, background):
    channel = service.make(ptp=True, ltrntime=2, wtime=1)
    supplier, consumer = channel.supplier(), channel.consumer()
    timeouts = []
    waited = background(wait_patiently, consumer, timeouts)
    wait_until(lambda: len(timeouts) >= 3)  # longer than -ltrntime

    supplier.begin()
    supplier.push("order")
    assert not waited.done()
    supplier.commit()
    waited.result()

    consumer.begin()
    assert consumer.try_pull() == "order"
    assert channel.util.get_queue_length() == 1
    consumer.commit()
    assert channel.util.get_queue_length() == 0


def test_the_cure_holds_among_eight_competitors(service, background):
    channel = service.make(ptp=True, ltrntime=2, wtime=1)
    supplier = channel.supplier()
    got, timeouts, lock = [], [], threading.Lock()

    def consume(consumer):
        while True:
            wait_patiently(consumer, timeouts)
            consumer.begin()
            event = consumer.try_pull()  # never blocks, so None would show that another had taken it
            consumer.commit()
            if event == "stop":
                return
            with lock:
                got.append(event)

    consumers = [background(consume, channel.consumer()) for _ in range(8)]
    wait_until(lambda: len(timeouts) >= 3 * 8)
    for event in [*range(200), *["stop"] * 8]:
        supplier.begin()
        supplier.push(event)
        supplier.commit()
    for consumer in consumers:
        consumer.result()
    assert None not in got
    assert sorted(got) == list(range(200))
    assert channel.ledger()["consumed"] == 208
