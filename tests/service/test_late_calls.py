"""A call belongs to the transaction that was open when it arrived, which has a life of its own."""

from types import SimpleNamespace

import omniORB
import pytest
from omniORB import CORBA

from eventservice.core.clients.session import SourceOptions
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import QUEUED
from eventservice.core.transaction import transaction
from eventservice.errors import Cause, Refused
from eventservice.service.values import Request
from tests import notify
from tests.in_process import NUMBERS, InProcess, Worker

EVENTS = [b"1", b"2", b"3"]


def filtering_world(**flags):
    """Its `meanwhile` runs once, while a filter has let go of the lock."""

    def filter_input(payload):
        meanwhile, world.meanwhile = world.meanwhile, lambda: None
        meanwhile()
        return NUMBERS.filter_input(payload)

    world = InProcess(reader=SimpleNamespace(filter_input=filter_input), tran=True, **flags)
    world.meanwhile = lambda: None
    return world, Worker(world, "reader", options=SourceOptions(constraint="$ > 0"))


def refusal_of(call, *arguments):
    with pytest.raises(Refused) as caught:
        call(*arguments)
    return caught.value.cause


def test_a_slow_push_does_not_join_the_suppliers_next_transaction():
    world, reader = filtering_world()
    supplier = world.supplier()

    def give_up_and_push_again():
        world.call("local_rollback", supplier), world.call("local_begin", supplier)
        world.push(supplier, *EVENTS)

    world.call("local_begin", supplier)
    slow, world.meanwhile = world.caller, give_up_and_push_again
    push = world.service.proxies.push
    assert refusal_of(push, slow, supplier.record.key, [*map(PendingEvent, EVENTS)]) is Cause.ROLLED_BACK
    world.service.proxies.push_refused(slow, supplier.record.key)  # nor does its failure spoil that one
    world.call("local_commit", supplier)
    assert (reader.drain(), world.broker.disk.reserved) == (EVENTS, 0)


def test_a_slow_commit_does_not_commit_the_suppliers_next_transaction():
    world, reader = filtering_world()
    supplier = world.supplier()

    def give_up_and_start_another():
        world.call("local_rollback", supplier), world.call("local_begin", supplier)
        world.push(supplier, b"9")

    world.call("local_begin", supplier)
    world.push(supplier, *EVENTS)
    Worker(world, "other", options=SourceOptions(constraint="$ > 1"))  # so the commit filters again
    world.meanwhile = give_up_and_start_another
    assert refusal_of(world.call, "local_commit", supplier) is Cause.ROLLED_BACK
    world.call("local_rollback", supplier)
    assert reader.drain() == []


def test_a_slow_send_does_not_join_the_sessions_next_transaction():
    world, reader = filtering_world()
    sender = Worker(world, "sender", "")

    def events():
        return [("g/c", PendingEvent(each)) for each in EVENTS]

    def give_up_and_send_again():
        sender.call("rollback", None)
        sender.call("send", events())

    world.meanwhile = give_up_and_send_again
    assert refusal_of(sender.call, "send", events()) is Cause.ROLLED_BACK
    sender.commit(sent_ahead=len(EVENTS))
    assert reader.drain() == EVENTS


@pytest.mark.parametrize("operation", ["pull", "local_commit", "local_rollback", "local_begin"])
def test_a_call_that_was_held_up_leaves_the_consumers_next_transaction_alone(operation):
    world = InProcess(ptp=True, tran=True)
    consumer = world.connect()
    world.push(world.supplier(), *EVENTS)
    world.call("local_begin", consumer)
    late, proxies, key = world.caller, world.service.proxies, consumer.record.key
    world.call("local_rollback", consumer), world.call("local_begin", consumer)
    assert world.pull(consumer) == [b"1"]
    if operation == "pull":
        refusal_of(lambda: proxies.pull(late, key, 1, wait=False))
    elif operation == "local_rollback":
        proxies.local_rollback(late, world.channel.record.token, key)
    else:
        refusal_of(getattr(proxies, operation), late, world.channel.record.token, key)
    assert world.channel.ledger.counts[QUEUED] == 3
    world.call("local_commit", consumer)
    assert Worker(world, "w").drain() == [b"2", b"3"]


def test_a_push_that_times_out_and_is_made_again_is_queued_once(service):
    channel, count = service.make(tran=True), 3000
    for number in range(60):
        notify.consumer(channel, where=f"$n * 2 + 1 > {-number}")
    supplier, events = notify.supplier(channel), [notify.event(each, n=each) for each in range(count)]
    channel.util.local_begin(supplier)
    omniORB.setClientCallTimeout(supplier, 150)
    with pytest.raises((CORBA.TIMEOUT, CORBA.TRANSIENT)):
        supplier.push_structured_events(events)
    omniORB.setClientCallTimeout(supplier, 0)
    channel.util.local_rollback(supplier), channel.util.local_begin(supplier)
    supplier.push_structured_events(events)
    channel.util.local_commit(supplier)
    assert channel.ledger()["queued"] == count


@pytest.mark.parametrize("restart", [False, True])
def test_a_prepare_that_was_rolled_back_does_not_vote_yes_again(restart):
    world = InProcess(ptp=True)
    world.push(world.supplier(), b"job")
    worker = Worker(world, "w")
    request = Request(1, [each.id for each in worker.receive(1)])
    worker.call("commit", request, (), "x")
    assert worker.call("commit", request, (), "x") == 0  # a repeat, as after a lost reply
    assert world.finish("x", commit=False)
    if restart:
        world.restart()
    assert refusal_of(worker.call, "commit", request, (), "x") is Cause.ROLLED_BACK
    assert (worker.call("settle", 1), world.broker.stored.by_xid) == (False, {})
    assert Worker(world, "w").drain() == [b"job"]


@pytest.mark.parametrize(("ending", "outcome"), [("commit", "committed"), ("rollback", "rolled_back")])
def test_a_transaction_spans_proxies_and_its_outcome_is_remembered_for_a_while(ending, outcome):
    world = InProcess(ptp=True, tran=True)
    world.push(world.supplier(), b"job")
    consumer, supplier = world.connect(), world.supplier(world.make("out", ptp=True, tran=True))
    world.call("local_begin", consumer)
    joint, registry = consumer.participant.transaction, world.broker.directory.transactions
    world.engine.run(supplier.participant.join, joint)
    world.push(supplier, *world.pull(consumer))
    assert registry.state_of(joint.id) == "open"
    world.call(f"local_{ending}", consumer)
    left = [Worker(world, name, name).drain() for name in ("g/c", "g/out")]
    assert left == ([[], [b"job"]] if ending == "commit" else [[b"job"], []])

    for seconds, known in (transaction.OUTCOME_SECONDS, outcome), (transaction.OUTCOME_SECONDS, None):
        world.advance(seconds)
        world.call("local_begin", consumer), world.call("local_commit", consumer)
        assert registry.state_of(joint.id) == known


def test_a_transaction_that_timed_out_is_remembered_as_rolled_back():
    world = InProcess(ptp=True, tran=True, settings={"ltrntime": 1})
    world.call("local_begin", supplier := world.supplier())
    number = supplier.participant.transaction.id
    world.advance(2)
    assert world.broker.directory.transactions.state_of(number) == "rolled_back"
