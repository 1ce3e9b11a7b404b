"""Events with one order key are handed out in commit order, whoever takes them and whatever fails."""

import random
from collections import defaultdict

import pytest

from eventservice.core.channel.schedule import rank_at
from eventservice.core.clients.session import SourceOptions
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import QUEUED
from eventservice.core.queue import ordering, queue
from eventservice.core.subscription.backoff import Failure
from eventservice.errors import Cause, Refused
from tests.callbacks import PushConsumer
from tests.harness import wait_until
from tests.in_process import NUMBERS, InProcess, Worker
from tests.notify import event, supplier


def send(world, number, key="", **fields):
    pending = PendingEvent(b"%d" % number)
    vars(pending).update(order_key=key, **fields)
    Worker(world, "", "").commit(sent=[("g/c", pending)])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["ptp", "volatile", "shared", "filtered"])
def test_workers_that_fail_and_restart_keep_each_keys_order(monkeypatch, kind, seed):
    for module, name, value in (queue, "WINDOW", 4), (ordering, "MAX_CHAIN", 3), (ordering, "MIN_REFILL", 2):
        monkeypatch.setattr(module, name, value)
    rng = random.Random(seed)
    world = InProcess(
        reader=NUMBERS, ptp=kind != "shared", persistent=kind != "volatile", settings={"redeliver": 0}
    )
    options = SourceOptions("pool", "$ >= 0" if kind == "filtered" else "")
    workers = [Worker(world, f"w{n}", options=options if n or kind == "shared" else None) for n in range(3)]
    keys = ["", *(f"k{n}" for n in range(rng.choice([1, 3, 20])))]
    waiting, key_of, held = defaultdict(list), {}, {worker: [] for worker in workers}

    def finish(worker):
        for delivery in held[worker]:
            number = int(*world.channel.payloads([delivery]))
            assert not key_of[number] or waiting[key_of[number]][0] == number
            waiting[key_of[number]].remove(number)
        worker.commit(held[worker])
        held[worker] = []

    for _ in range(400):
        worker, roll = rng.choice(workers), rng.random()
        if roll < 0.35:
            key_of[number := len(key_of)] = key = rng.choice(keys)
            send(world, number, key, priority=rng.choice([None, 1]))
            waiting[key].append(number)
        elif roll < 0.65:
            held[worker] += worker.receive(rng.choice([1, 2, 9]))
        elif roll < 0.85:
            finish(worker)
        elif roll < 0.9:
            worker.call("rollback", rng.choice([None, Failure("it failed", splits=True)]))
            held[worker] = []
        elif roll < 0.93 and held[worker]:
            worker.postpone(rng.choice(held[worker]), 1)
            held[worker] = list(worker.session.participant.held)
        elif roll < 0.98:
            world.advance(1)
        elif kind != "volatile":
            world.restart()
            held = {worker: [] for worker in workers}
        owners = {(each.order_key, worker) for worker in workers for each in held[worker] if each.order_key}
        assert len(owners) == len(dict(owners))

    for _ in range(200):
        for worker in workers:
            finish(worker)
            held[worker] = worker.receive(50)
        world.advance(1)
    assert not any(waiting.values()) and not world.channel.ledger.counts[QUEUED]
    assert not any(each.chains.members for each in world.channel.queues.values())
    assert world.problems() == []


@pytest.mark.parametrize("ptp", [True, False])
def test_a_retry_holds_back_its_key_alone_and_a_dead_letter_lets_it_go_on(ptp):
    world = InProcess(ptp=ptp, settings={"redeliver": 2})
    worker = Worker(world, "w")
    for number, key in enumerate("aabb"):
        send(world, number, key)
    worker.receive(1)
    worker.fail()
    assert worker.drain() == [b"2", b"3"]
    world.advance(1)
    assert worker.call("receive", 9, 0).payloads[0] == b"0"
    worker.fail()
    assert worker.drain() == [b"1"]


def test_a_postponed_event_holds_back_its_key_across_a_restart():
    world = InProcess(ptp=True)
    worker = Worker(world, "w")
    for number, key in enumerate("aab"):
        send(world, number, key)
    first, _, other = worker.receive(3)
    worker.postpone(first, 900)
    worker.commit([other])
    world.restart()
    assert worker.drain() == []
    world.advance(901)
    assert worker.drain() == [b"0", b"1"]


def test_a_commit_cannot_overtake_an_event_that_it_leaves():
    world = InProcess(ptp=True)
    worker = Worker(world, "w")
    send(world, 0, "a"), send(world, 1, "a")
    with pytest.raises(Refused) as caught:
        worker.commit(worker.receive(2)[1:])
    assert caught.value.cause is Cause.BAD_ARGUMENT
    assert worker.drain() == [b"0", b"1"]


def test_a_stuck_key_costs_bounded_memory():
    world = InProcess(ptp=True)
    stuck, other = Worker(world, "stuck"), Worker(world, "other")
    events = [PendingEvent(b"%d" % number) for number in range(3000)]
    for pending in events:
        pending.order_key = "stuck"
    Worker(world, "", "").commit(sent=[("g/c", pending) for pending in events])
    send(world, -1, "other")
    world.restart()
    held = stuck.receive(1)
    assert other.drain() == [b"-1"]
    assert len(world.channel.queues[1].chains.blocked) < ordering.MAX_CHAIN
    stuck.commit(held)
    assert other.drain() == [pending.payload for pending in events[1:]]


def test_a_delay_keeps_its_length_when_the_clock_is_set_and_a_start_time_follows_the_clock():
    world = InProcess(ptp=True)
    worker = Worker(world, "w")
    send(world, 1, "a", due_rank=world.service.rank_after(100))
    send(world, 2, due_rank=rank_at(world.wall() + 1000))
    send(world, 3, "a")
    world.clock_offset += 3600
    world.advance(1)
    assert worker.drain() == [b"3", b"2"]
    world.restart()
    world.advance(98.9)
    assert worker.drain() == []
    world.clock_offset -= 7200
    world.advance(0.3)
    assert worker.drain() == [b"1"]


def test_orderby_gives_unchanged_suppliers_keys_and_the_header_overrides_it(service):
    channel = service.make(ptp=True, orderby="$customer")
    events = [event(0, customer=7), event(1, header={"OrderKey": "given"}, customer=7), event(2)]
    supplier(channel).push_structured_events(events)
    consumer = channel.consumer()
    consumer.begin()
    keys = []
    while consumer.proxy.try_pull()[1]:
        keys += [each.order_key for each in channel.util.last_details(consumer.proxy)]
    assert keys == ["7", "given", ""]
    assert "a path such as" in service.run("essetcnf", "-s", "-orderby", "$a == 1", status=2).stderr


def test_competing_push_consumers_keep_strict_order(service):
    channel = service.make(ptp=True, orderby="all")
    seen = []
    for _ in range(3):
        channel.subscribe(PushConsumer(seen.append)._this())
    channel.supplier().push(*range(200))
    wait_until(lambda: channel.ledger()["consumed"] == 200)
    assert seen == list(range(200))
