"""Limits on what a channel holds."""

import tracemalloc
from contextlib import suppress

import pytest
from omniORB import CORBA

from eventservice.core.clients.session import key_digest
from eventservice.core.event import PendingEvent
from eventservice.core.transaction import transaction
from eventservice.errors import Cause, Refused
from tests.callbacks import PullSupplier
from tests.harness import freeze, refused, to_any, wait_until
from tests.in_process import InProcess, Worker

import CosNotification
import CosNotifyChannelAdmin


@pytest.mark.parametrize(("priority", "charge"), [(None, 100), (1, 100 + 50 * 100)], ids=["plain", "urgent"])
def test_the_quota_counts_a_subscriber_only_if_it_needs_a_row(priority, charge):
    world = InProcess()
    for _ in range(50):
        world.connect()
    world.push(world.supplier(), bytes(7), priority=priority)
    assert world.broker.disk.used == 7 + charge


def test_an_event_that_a_pull_supplier_has_handed_over_is_stored_even_beyond_the_quota(service):
    service.set(quota=5000)
    channel = service.make(ptp=True)
    supplier = PullSupplier(*[str(number) * 2000 for number in range(5)])
    channel.object.for_suppliers().obtain_pull_consumer().connect_pull_supplier(supplier._this())
    wait_until(lambda: len(supplier.events) == 2)
    service.stop()
    assert (channel.ledger()["queued"], len(supplier.events)) == (3, 2)


def test_a_dead_consumer_that_fills_max_queue_length_is_named_and_reclaimed(service):
    service.set(contime=2)
    factory = service.object("NotificationService", CosNotifyChannelAdmin.EventChannelFactory)
    longest = CosNotification.Property("MaxQueueLength", CORBA.Any(CORBA.TC_long, 10))
    channel, _ = factory.create_channel([], [longest])
    channel.for_consumers().obtain_pull_supplier().connect_pull_consumer(None)
    proxy = channel.for_suppliers().obtain_push_consumer()
    proxy.connect_push_supplier(None)
    for number in range(10):
        proxy.push(to_any(number))
    wait_until(lambda: "10 of MaxQueueLength 10" in service.log)

    def is_taken():
        with suppress(CORBA.IMP_LIMIT):
            proxy.push(to_any("room again"))
            return True

    wait_until(is_taken)
    assert service.admin("channels")[0]["dead"] == 10


def test_what_a_pull_supplier_hands_over_beyond_edsize_is_a_dead_letter(service):
    channel = service.make()
    consumers = channel.consumer(), channel.consumer()
    supplier = PullSupplier("x" * 2_050_000, 1)
    channel.object.for_suppliers().obtain_pull_consumer().connect_pull_supplier(supplier._this())
    assert [consumer.pull() for consumer in consumers] == [1, 1]
    service.restart()
    assert (channel.ledger()["dead"], channel.ledger()["dead_letters"]) == (1, 2)
    assert "-edsize" in service.listing(path="g/c", dead=True)[0]["reason"]
    service.run("esevent", "redo", "g/c", "--dead", "--all")
    assert [len(consumer.pull()) for consumer in consumers] == [2_050_000] * 2


def test_a_link_into_a_volatile_channel_is_held_to_the_quota(service):
    service.set(quota=100_000)
    source, target = service.make(ptp=True), service.make("g/v", ptp=True, persistent=False)
    into = target.object.for_suppliers().obtain_push_consumer()
    into.connect_push_supplier(None)
    source.subscribe(into)
    supplier = source.supplier()
    supplier.push(*["x" * 10_000] * 8)
    wait_until(lambda: not source.ledger()["queued"])  # the source has the same quota
    supplier.push(*["x" * 10_000] * 7)
    wait_until(lambda: "action=pushed_back" in service.log)
    assert 80_000 < target.ledger()["bytes"] <= 100_000


def test_a_link_to_several_subscribers_drains_a_store_that_suppliers_have_filled(service):
    service.set(quota="1M")
    source, target = service.make(ptp=True), service.make("g/out")
    consumers, supplier, sent = [target.consumer() for _ in range(3)], source.supplier(), []
    for size in (50_000, 1000, 0):
        with refused(Cause.OVER_QUOTA):
            while True:
                supplier.push("x" * size)
                sent.append(size)
    into = target.object.for_suppliers().obtain_push_consumer()
    into.connect_push_supplier(None)
    source.subscribe(into)
    for size in sent:
        assert [len(consumer.pull()) for consumer in consumers] == [size] * 3
        assert service.admin("status")["stored_bytes"] <= 1 << 20


def at_quota(size, *, ptp=True):
    world = InProcess(ptp=ptp)
    world.set_quota(size)
    return world


def refusal_of(call, *arguments):
    with pytest.raises(Refused) as caught:
        call(*arguments)
    return caught.value.cause


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("ending", ["checkpoint", "rejected", "released"])
def test_only_what_a_commit_consumes_makes_room_for_what_it_sends(ending, ahead):
    world = at_quota(25_000)
    world.make("out", ptp=True)
    world.push(world.supplier(), bytes(10_000), bytes(10_000))
    worker = Worker(world, "w")

    def forward(ending):
        (held,) = worker.receive(1)
        ends = {"checkpoint": (held.id, b"state"), "rejected": {held.id: "bad"}, "confirmed": [held]}
        sent = [("g/out", PendingEvent(bytes(10_000)))]
        if ahead:
            worker.call("send", sent)
        worker.commit(
            sent=[] if ahead else sent,
            sent_ahead=int(ahead),
            **{name: ends[name] for name in ends if name == ending},
        )

    assert refusal_of(forward, ending) is Cause.OVER_QUOTA
    forward("confirmed")
    assert (world.broker.disk.used, world.broker.disk.reserved) == (20_200, 0)


def test_a_worker_that_enlarges_events_can_drain_a_full_store():
    world = at_quota(1 << 20)
    world.make("out", ptp=True)
    supplier, worker, last = world.supplier(), Worker(world, "w"), Worker(world, "last", "g/out")
    for _ in range(3):
        with pytest.raises(Refused, match=Cause.OVER_QUOTA.meaning):
            while True:
                world.push(supplier, bytes(100))
        worker.commit(worker.receive(1), [("g/out", PendingEvent(bytes(800)))])
        assert world.broker.disk.used <= 1 << 20
        assert last.drain() == [bytes(800)]


def fill(world, size):
    supplier = world.supplier()
    for each in (size, 1):
        with suppress(Refused):
            while True:
                world.push(supplier, bytes(each))


def enlarge(worker, target):
    (held,) = worker.receive(1)
    worker.commit([held], [(target, PendingEvent(bytes(held.size + 100)))])


def test_the_first_worker_of_a_chain_leaves_room_for_the_second():
    world = at_quota(1 << 20)
    for name in ("middle", "end"):
        world.make(name, ptp=True)
    first, second = Worker(world, "first"), Worker(world, "second", "g/middle")
    fill(world, 5000)
    with suppress(Refused):
        while True:
            enlarge(first, "g/middle")
    enlarge(second, "g/end")
    assert Worker(world, "last", "g/end").drain() == [bytes(5200)]


def test_room_that_was_reserved_stays_when_a_worker_uses_the_headroom():
    world = at_quota(1 << 20)
    for name in ("idle", "out"):
        world.make(name, ptp=True)
    sender = Worker(world, "sender", "g/idle")
    sender.call("send", [("g/out", PendingEvent(b"sent ahead"))])
    fill(world, 5000)
    enlarge(Worker(world, "w"), "g/out")
    sender.commit(sent_ahead=1)
    assert Worker(world, "last", "g/out").drain() == [bytes(5100), b"sent ahead"]


def test_events_of_several_subscribers_can_be_moved_in_a_full_store():
    world = at_quota(50_000, ptp=False)
    world.connect(), world.connect(), world.make("out", ptp=True)
    fill(world, 5000)
    queued = world.channel.ledger.accepted
    assert world.admin("move_events", path="g/c", to="g/out")["queued"] == queued > 9


@pytest.mark.parametrize("subscribers", [1, 4])
@pytest.mark.parametrize("kind", [{}, {"priority": 5}, {"key": True}], ids=["plain", "urgent", "keyed"])
def test_volatile_events_are_charged_what_they_cost(kind, subscribers):
    world = InProcess(persistent=False)
    supplier = world.supplier()
    for _ in range(subscribers):
        world.connect()
    tracemalloc.start()
    for number in range(3000):
        key = key_digest(str(number)) if "key" in kind else b""
        world.publish(supplier, [PendingEvent(b"%20d" % number, kind.get("priority"), 0, key)])
    heap, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.6 < heap / world.broker.memory.used <= 1


def test_suppliers_that_died_inside_transactions_hold_nobody_up(service, programs):
    channel = service.make(ptp=True, edmax=1000)
    doomed = programs.client("supply", channel, 0, 10_000_000, 10_000_000)
    wait_until(lambda: any(each["pushed"] for each in service.admin("transactions")["open"]))
    freeze(doomed.process.pid)
    supplier = channel.supplier()
    service.set("g/c", edmax=1)
    with refused(Cause.CHANNEL_FULL):
        supplier.push("its owner is there, so the room stays reserved")
    doomed.kill()

    def is_taken():
        with suppress(CORBA.IMP_LIMIT):
            supplier.push("now")
            return True

    wait_until(is_taken)
    assert "action=transaction_aborted" in service.log


def test_large_open_transactions_leave_room_for_small_ones_and_for_commits(monkeypatch):
    monkeypatch.setattr(transaction, "MAX_UNCOMMITTED_BYTES", 40_000)
    monkeypatch.setattr(transaction, "SMALL_TRANSACTION_BYTES", 5000)
    world = InProcess(ptp=True, tran=True)

    def begin_and_push(size):
        world.call("local_begin", supplier := world.supplier())
        world.push(supplier, bytes(size))

    begin_and_push(39_000)
    world.peer = "127.0.0.1:2"
    assert refusal_of(begin_and_push, 20_000) is Cause.TOO_MUCH_UNCOMMITTED
    begin_and_push(4000)
    world.push(world.supplier(), bytes(20_000))
    Worker(world, "", "").commit(sent=[("g/c", PendingEvent(bytes(20_000)))])
    world.service.callers.connection_closed("127.0.0.1:1")
    begin_and_push(20_000)
