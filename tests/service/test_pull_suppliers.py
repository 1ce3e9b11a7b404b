"""Suppliers that the channel polls."""

from omniORB import CORBA

from tests import factory, notify
from tests.callbacks import PullSupplier
from tests.harness import orb, to_any, wait_until

from CosEventComm import Disconnected


def attach(channel, supplier):
    proxy = channel.object.for_suppliers().obtain_pull_consumer()
    proxy.connect_pull_supplier(supplier._this())
    return proxy


def test_polling_goes_on_after_a_kill(service):
    channel = factory.make(service, PullRetryPeriod_ms=10)
    consumer, supplier = channel.consumer(), PullSupplier(1, 2)
    attach(channel, supplier)
    wait_until(lambda: channel.ledger()["accepted"] == 2)
    service.restart()
    supplier.events.append(3)
    assert [consumer.pull() for _ in range(3)] == [1, 2, 3]


def test_the_retry_period_is_the_wait_after_an_empty_answer(service):
    suppliers = PullSupplier(), PullSupplier(), PullSupplier()
    periods = (
        {"PullRetryPeriod": 1000},
        {"PullRetryPeriod_ms": 1_000_000},
        {"PullRetryPeriod_ms": 5, "PullRetryPeriod": 1000},
    )
    for number, (supplier, period) in enumerate(zip(suppliers, periods, strict=True)):
        attach(factory.make(service, f"c{number}", **period), supplier)
    wait_until(lambda: suppliers[2].polls > 50)
    assert [supplier.polls for supplier in suppliers[:2]] == [1, 1]


def test_a_supplier_is_asked_only_for_what_the_channel_can_take(service):
    channel = service.make(edmax=2)
    supplier = PullSupplier(1, 2, 3, 4)
    attach(channel, supplier)
    assert channel.ledger()["accepted"] == supplier.polls == 0  # no consumer would get it
    consumer = channel.consumer()
    wait_until(lambda: channel.ledger()["queued"] == 2)
    assert list(supplier.events) == [3, 4]
    assert [consumer.pull() for _ in range(4)] == [1, 2, 3, 4]


def test_the_channel_goes_on_when_a_supplier_raises_or_dies_inside_pull(service, programs):
    channel = service.make(edsize=1000)
    consumer = channel.consumer()
    stuck = programs.client("stuck-supplier", channel)
    wait_until(lambda: stuck.lines)
    attach(channel, PullSupplier(1, CORBA.UNKNOWN(), "x" * 2000, 2, Disconnected()))
    assert consumer.pull() == 1
    stuck.kill()
    assert consumer.pull() == 2
    wait_until(lambda: [c["state"] for c in channel.clients() if c["role"] == "supplier"] == ["unreachable"])
    assert channel.ledger()["dead"] == 1
    channel.supplier().push(3)
    assert consumer.pull() == 3


def test_a_supplier_without_try_pull_is_asked_with_pull(service):
    class Blocking(PullSupplier):
        def try_pull(self):
            raise CORBA.NO_IMPLEMENT

        def pull(self):
            if not self.events:
                raise Disconnected
            return to_any(self.events.popleft())

    channel = service.make()
    consumer = channel.consumer()
    attach(channel, Blocking(1, 2))
    assert [consumer.pull(), consumer.pull()] == [1, 2]


def test_an_absent_durable_supplier_gives_up_its_place_and_can_come_back(service):
    channel = service.make()
    consumer, supplier = channel.consumer(), PullSupplier()
    proxy = attach(channel, supplier)
    supplier.vanish()
    service.set(contime=1)
    wait_until(lambda: channel.ledger()["suppliers"] == 0)
    proxy.connect_pull_supplier(PullSupplier(1)._this())
    assert consumer.pull() == 1
    assert channel.ledger()["suppliers"] == 1


def test_an_empty_batch_is_an_empty_answer(service):
    channel = factory.make(service, PullRetryPeriod=1000)
    empty_handed = notify.client("supplier", "pull", "sequence")
    for _ in range(3):
        empty_handed.to_give.put([])
    notify.connect(channel, "supplier", "pull", "sequence", client=empty_handed)
    wait_until(lambda: empty_handed.polls)
    clock = PullSupplier()
    attach(factory.make(service, "other", PullRetryPeriod_ms=5), clock)
    wait_until(lambda: clock.polls > 20)
    assert len(empty_handed.polls) == 1


def test_a_reply_of_too_many_parts_is_refused(service):
    class Lavish(PullSupplier):
        def try_pull(self):
            if self.polls:
                return super().try_pull()
            self.polls += 1
            arrays = orb().create_sequence_tc(0, orb().create_array_tc(1, CORBA.TC_octet))
            return CORBA.Any(arrays, [b"x"] * 1_000_000), True

    channel = service.make()
    consumer = channel.consumer()
    attach(channel, Lavish(1))
    assert consumer.pull() == 1
    assert "more than 1000000 parts" in service.log
