"""What history keeps, how it gives way, and subscribers that start in it or come back to it."""

from dataclasses import replace

import pytest

from eventservice.core.event import PendingEvent
from eventservice.core.ledger import CONSUMED, DEAD, DISCARDED, EXPIRED, QUEUED, REMOVED
from eventservice.core.proxy import ABSENT, CLOSED
from eventservice.core.records import PERSISTENT
from eventservice.core.session import SourceOptions
from eventservice.errors import Cause, Disconnected, Refused
from tests.in_process import InProcess, Worker

DAY = 86_400
LARGE = bytes(5000)


def entries(world):
    return [entry for bucket in world.channel.history.buckets() for entry in bucket if entry.has_ended]


def configure(world, **settings):
    world.change(world.broker.configure, service=replace(world.broker.record, settings=settings))


def test_each_ending_is_kept_with_its_fate_and_consumer_until_its_time_is_up():
    world = InProcess(settings={"chkcon": "no", "ltime": 100})
    supplier = world.supplier()
    world.push(supplier, b"unwanted" + LARGE)
    eager, _idle = Worker(world, "eager"), Worker(world, "idle")
    world.push(supplier, b"small", LARGE)
    eager.drain()
    world.advance(101)
    world.restart()
    assert [(each.id, each.fate, each.actor) for each in entries(world)] == [
        (1, DISCARDED, ""),
        (2, CONSUMED, "consumer 3 (eager)"), (2, EXPIRED, ""),
        (3, CONSUMED, "consumer 3 (eager)"), (3, EXPIRED, ""),
    ]  # fmt: skip
    assert world.channel.history.payloads(entries(world))[::2] == [b"unwanted" + LARGE, b"small", LARGE]
    assert (world.channel.history.count, world.problems()) == (3, [])
    world.advance(DAY * 1.02)
    assert (world.channel.history.size, world.broker.history_limit.size, world.problems()) == (0, 0, [])


def test_an_old_backlog_is_kept_from_when_it_ended():
    world = InProcess(ptp=True)
    worker, supplier = Worker(world, "w"), world.supplier()
    world.push(supplier, b"old")
    world.advance(3 * DAY)
    worker.drain()
    world.advance(0.9 * DAY)
    assert len(entries(world)) == 1


@pytest.mark.parametrize("limit", ["keepsize", "quota"])
def test_the_oldest_history_gives_way(limit):
    world = InProcess(ptp=True)
    configure(world, **{limit: 50_000})
    worker, supplier = Worker(world, "w"), world.supplier()
    for _ in range(40):
        world.push(supplier, LARGE)
        worker.drain()
        world.advance(0)
    assert [each.id for each in entries(world)] == list(range(32, 41))
    world.push(supplier, *[LARGE] * 9)
    world.advance(0)
    assert len(entries(world)) == {"keepsize": 9, "quota": 0}[limit] and world.problems() == []


def test_on_a_full_disk_history_causes_no_refusal():
    world = InProcess(ptp=True)
    worker, supplier, write = Worker(world, "w"), world.supplier(), world.store.write

    def write_to_a_small_disk(rows, *, grows):
        after = dict(world.store.scan(b"", b"\xff", 10**6)) | rows
        if sum(len(row or b"") for row in after.values()) > 30_000:
            raise Refused(Cause.DISK_FULL)
        write(rows, grows=grows)

    world.store.write = write_to_a_small_disk
    for _ in range(20):
        world.push(supplier, *[LARGE] * 2, *[b"x" * 900] * 10)
        assert len(worker.drain()) == 12
    assert entries(world) and world.problems() == []


@pytest.mark.parametrize("restart_after", [None, 1, 3])
def test_a_subscription_that_starts_in_history_has_no_gap_and_no_repeat(restart_after):
    world = InProcess()
    fast, slow, supplier = Worker(world, "fast"), Worker(world, "slow"), world.supplier()
    payloads = [b"%d" % number + LARGE * (number % 50 == 0) for number in range(900)]
    world.push(supplier, *payloads[:200])
    world.advance(10)
    since = world.wall()
    world.push(supplier, *payloads[200:800])
    fast.commit(fast.receive(200)), slow.commit(slow.receive(100))
    fast.commit(fast.receive(300))
    rejected = fast.receive(5)
    fast.commit(rejected={each.id: "bad" for each in rejected})
    late = Worker(world, "late", options=SourceOptions(since=since))
    for number in range(800, 900, 10):
        world.push(supplier, *payloads[number : number + 10])
        world.service.run_timers(1)
        if number == 800 + 10 * (restart_after or 99):
            world.restart()
    world.advance(1)
    assert late.drain() == payloads[200:]
    assert world.problems() == []


class Stock(InProcess):
    """A consumer that takes a new proxy at each start."""

    def __init__(self, **settings):
        super().__init__(settings=settings)
        self.starts, self.sent, self.got = 0, [], []
        self.source = self.supplier()

    def start(self, host="127.0.0.2"):
        self.starts += 1
        self.advance(0.1)
        self.peer = f"{host}:{self.starts}"
        return self.connect()

    def send(self, count=1):
        self.peer, payloads = "127.0.0.1:1", [b"%d" % (len(self.sent) + n) for n in range(count)]
        self.sent += payloads
        self.push(self.source, *payloads)

    def drain(self, proxy):
        self.peer = proxy.peer or "127.0.0.2:9999"
        return self.pull(proxy, 1000)

    def kill(self, proxy):
        self.service.connection_failed(proxy.peer, [proxy])

    def letters(self):
        return self.channel.dead_letters.listing(b"", 10**6)


def test_a_consumer_that_restarts_all_the_time_costs_nothing_and_misses_nothing():
    world = Stock(edmax=20)
    world.change(world.broker.configure, groups=[replace(world.group, max_clients=2)])
    for _ in range(100):
        proxy = world.start()
        world.send(2)
        world.got += world.drain(proxy)
        world.kill(proxy)
        world.send(1)
        assert len(world.channel.router.routes) <= 4
    proxy = world.start()
    world.advance(5)
    world.restart()
    for _ in range(7):
        world.drain(proxy)
        world.advance(100)
    assert [each.record.id for each in world.clients.proxies.values() if each.consumer] == [proxy.record.id]
    letters, heirs = world.letters(), world.clients.heirs()
    assert sorted(world.got + world.channel.payloads(letters)) == sorted(world.sent)
    assert world.channel.ledger.counts[REMOVED] == 0
    world.service.run(
        lambda: world.service.commit(world.channel.redo([(d, heirs[d.origin]) for d in letters[:20]]))
    )
    assert len(world.drain(proxy)) == 20 and world.problems() == []


@pytest.mark.parametrize("how", ["asked", "came back", "another host", "no successor"])
def test_a_subscription_that_is_claimed_or_has_no_successor_is_kept(how):
    world = Stock()
    owner = world.start()
    if how == "asked":
        world.change(owner.set_qos, [("ConnectionReliability", PERSISTENT)])
    if how == "came back":
        world.kill(owner)
        world.drain(owner)
    world.advance(1)
    world.restart()
    world.send(3)
    world.advance(601)
    assert world.clients.proxies[owner.record.key].state is ABSENT
    if how != "no successor":
        world.start("127.0.0.3" if how == "another host" else "127.0.0.2")
    world.advance(DAY * 2)
    assert world.drain(owner) == world.sent


@pytest.mark.parametrize("restarts", [1, 4], ids=["replaced", "parked"])
@pytest.mark.parametrize("trimmed", [False, True])
def test_an_owner_that_comes_back_late_gets_all_or_is_told(restarts, trimmed):
    world = Stock()
    owner = world.start()
    world.send(2)
    world.drain(owner)
    world.kill(owner)
    world.send(3)
    for number in range(restarts):
        other = world.start()
        world.send(2)
        world.drain(other)
        if number < restarts - 1:
            world.kill(other)
    world.advance(601 if restarts == 1 else 1)
    assert (owner.state is CLOSED, len(world.letters())) == ((True, 3) if restarts == 1 else (False, 0))
    world.send(2)
    world.drain(other)
    if trimmed:
        configure(world, keepsize=1)
        world.advance(1)

    def all_that_comes():
        got = []
        for _ in range(3):
            got += world.drain(owner)
            world.advance(1)
        return got

    if trimmed:
        with pytest.raises(Disconnected):
            all_that_comes()
    else:
        assert all_that_comes() == world.sent[2:]
    assert world.problems() == []


def test_when_the_service_reclaims_a_subscriber_what_nobody_got_is_a_dead_letter():
    world = InProcess()
    _private, named = Worker(world, ""), Worker(world, "named")
    supplier = world.supplier()
    world.push(supplier, b"got")
    named.drain()
    world.change(world.service.disconnect, world.broker.sessions.by_name["named"].reader, "it left")
    _another = Worker(world, "")
    world.push(supplier, b"got by nobody")
    world.restart()
    world.change(world.broker.start_serving)
    world.advance(1)
    counts = world.channel.ledger.counts
    assert (counts[QUEUED], counts[DEAD], counts[REMOVED]) == (0, 1, 1)
    assert world.channel.payloads(world.channel.dead_letters.listing(b"", 9)) == [b"got by nobody"]
    assert world.problems() == []


def test_an_operator_hands_a_backlog_over():
    world = Stock()
    old = world.start()
    world.send(3)
    delayed = PendingEvent(b"later")
    delayed.due_rank = world.service.rank_after(50)
    Worker(world, "", "").commit(sent=[("g/c", delayed)])
    new = world.start("127.0.0.3")
    world.send(2)
    assert world.admin("reclaim", path="g/c", client_id=old.record.id, to=new.record.id) == 6
    assert sorted(world.drain(new)) == sorted(world.sent)
    world.advance(51)
    assert world.drain(new) == [b"later"] and world.problems() == []
