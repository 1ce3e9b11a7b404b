"""What history keeps, how it gives way, and subscribers that start in it or come back to it."""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import count, product
from unittest import mock

import pytest

from eventservice.core.clients.presence import ABSENT, CLOSED, UNREACHABLE
from eventservice.core.clients.session import SourceOptions
from eventservice.core.event import PendingEvent
from eventservice.core.ledger import CONSUMED, DEAD, DISCARDED, EXPIRED, QUEUED, REMOVED
from eventservice.core.records import PERSISTENT
from eventservice.errors import Cause, CommandError, Damaged, Disconnected, Refused
from tests.in_process import NUMBERS, InProcess, Worker

DAY = 86_400
LARGE = bytes(5000)


def entries(world):
    """The notes of how deliveries ended, by event."""
    notes = world.channel.history.notes(range(world.channel.ledger.next_id))
    return [note for event_id in sorted(notes) for note in notes[event_id]]


def configure(world, **settings):
    world.change(world.broker.configure, service=replace(world.broker.record, settings=settings))


def subscription_id(world, name):
    return world.broker.sessions.by_name[name].reader.record.id


def send_delayed(world, payload, seconds):
    event = PendingEvent(payload)
    event.due_rank = world.service.rank_after(seconds)
    world.service.proxies.push(world.caller, world.supplier().record.key, [event])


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
    rows = world.listing(path="g/c", history=True, contents=True)
    assert [bytes.fromhex(row["payload"]) for row in rows[::2]] == [b"unwanted" + LARGE, b"small", LARGE]
    assert (world.channel.history.count, world.problems()) == (3, [])
    world.advance(DAY * 1.02)
    assert (world.channel.history.size, world.channel.room.quotas[0].history, world.problems()) == (0, 0, [])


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
        world.engine.run_timers(1)
        if number == 800 + 10 * (restart_after or 99):
            world.restart()
    world.advance(1)
    assert late.drain() == payloads[200:]
    assert world.problems() == []


@pytest.mark.parametrize("restarts", [False, True])
def test_a_search_by_time_is_right_after_the_clock_has_been_set_back(restarts):
    world = InProcess()
    worker, supplier, start, pushed = Worker(world, "w"), world.supplier(), world.wall(), []
    # It goes back twice, and passes its old time in between.
    for second in [*range(10, 20), *range(5, 25), *range(8)]:
        if restarts:
            world.restart()
        world.clock_offset = start + second
        pushed.append((second, b"%d" % len(pushed)))
        world.push(supplier, pushed[-1][1])
    worker.drain()

    def between(since, until=99):
        return [payload for second, payload in pushed if since <= second < until]

    for since in range(26):
        query = {"since": start + since, "until": start + since + 3}
        rows = world.listing(path="g/c", history=True, contents=True, **query)
        assert [bytes.fromhex(row["payload"]) for row in rows] == between(since, since + 3)
    for since in range(26):
        late = Worker(world, f"from {since}", options=SourceOptions(since=start + since))
        world.advance(0)
        assert late.drain() == between(since)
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

    def letters(self):
        return self.channel.dead_letters.listing(b"", 10**6)


def all_that_comes(world, proxy):
    got = []
    for _ in range(4):
        got += world.drain(proxy)
        world.advance(1)
    return got


def test_a_consumer_that_restarts_all_the_time_refuses_no_push_and_misses_nothing():
    world = Stock(edmax=20, awaytime=600)
    world.change(world.broker.configure, groups=[replace(world.group, max_clients=2)])
    for _ in range(100):
        proxy = world.start()
        world.send(2)
        world.got += world.drain(proxy)
        world.kill(proxy)
        world.send(1)
    proxy = world.start()
    world.advance(5)
    world.restart()
    for _ in range(13):
        world.drain(proxy)
        world.advance(100)
    assert [each.record.id for each in world.clients.proxies.values() if each.consumer] == [proxy.record.id]
    missed = world.channel.payloads(world.letters())
    assert sorted(world.got + missed) == sorted(world.sent)
    counts = world.channel.ledger.counts  # only the first two were missed by no subscription
    assert (counts[CONSUMED], counts[DEAD], counts[REMOVED]) == (2, 100, 198)
    world.admin("redo_events", path="g/c", consumer=proxy.record.id)
    assert world.drain(proxy) == missed[:20] and world.problems() == []


@pytest.mark.parametrize("how", ["asked", "came back", "within -awaytime"])
def test_a_subscription_that_is_claimed_or_not_long_away_is_kept(how):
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
    assert world.clients.proxies[owner.record.key].presence.state is ABSENT
    world.start()
    world.advance(DAY * (6 if how == "within -awaytime" else 20))
    assert world.drain(owner) == world.sent


@pytest.mark.parametrize("reclaimed", [False, True])
def test_an_owner_that_comes_back_late_gets_all_or_is_told(reclaimed):
    world = Stock(awaytime=DAY)
    configure(world, keepsize=1)  # it does not depend on history
    owner = world.start()
    world.send(2)
    world.drain(owner)
    world.kill(owner)
    world.send(3)
    for _ in range(4):
        other = world.start()
        world.send(2)
        world.drain(other)
        world.kill(other)
    world.advance(DAY + (5 if reclaimed else -5))

    if reclaimed:
        with pytest.raises(Disconnected):
            world.drain(owner)
        assert world.channel.payloads(world.letters()) == world.sent[2:5]
    else:
        assert (world.drain(owner), world.letters()) == (world.sent[2:], [])
    assert world.problems() == []


def test_when_the_service_reclaims_a_subscriber_what_nobody_got_is_a_dead_letter():
    world = InProcess()
    _private, named = Worker(world, ""), Worker(world, "named")
    supplier = world.supplier()
    world.push(supplier, b"got")
    named.drain()
    world.change(world.clients.disconnect, [world.broker.sessions.by_name["named"].reader], "it left")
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
    send_delayed(world, b"later", 50)
    new = world.start("127.0.0.3")
    world.send(2)
    assert world.admin("reclaim", path="g/c", client_id=old.record.id, to=new.record.id) == 6
    assert world.drain(new) == world.sent
    world.advance(51)
    assert world.drain(new) == [b"later"] and world.problems() == []


def test_a_damaged_event_spoils_no_row_of_history():
    world = InProcess()
    worker, supplier = Worker(world, "w"), world.supplier()
    world.push(supplier, b"first", b"second", b"third")
    world.restart()
    scan, get_many = world.store.scan, world.store.get_many

    def damage(row):
        return Damaged(row) if row and row.endswith((b"first", b"second")) else row

    with mock.patch.multiple(
        world.store,
        scan=lambda *bounds: [(key, damage(row)) for key, row in scan(*bounds)],
        get_many=lambda keys: list(map(damage, get_many(keys))),
    ):
        assert worker.drain() == [b"third"]
        late = Worker(world, "late", options=SourceOptions(since=1))
        world.advance(1)
        assert late.drain() == [b"third"]


@pytest.mark.parametrize("seconds", [1, 601])
def test_a_push_consumer_that_saved_its_proxy_can_give_its_new_address(seconds):
    world = Stock()
    world.peer = "127.0.0.2:1"
    owner = world.connect(mode="push", callback="IOR:")
    owner.presence.missed(UNREACHABLE, "TRANSIENT", world.now())
    world.advance(1)
    world.connect(mode="push", callback="IOR:")
    world.advance(seconds)
    world.restart()
    proxies, key = world.service.proxies, owner.record.key
    proxies.probed(key, proxies.before_connect(world.caller, key).probe_at, "TRANSIENT")
    proxies.connect(world.caller, key, "IOR:new")
    world.send(2)
    world.advance(1)
    back = world.clients.proxies[owner.record.key]
    assert (back.record.callback, back.own_subscription.backlog, back.claimed) == ("IOR:new", 2, True)


def test_a_backlog_that_nobody_present_waits_for_takes_no_room():
    world = Stock(edmax=10, awaytime=600)
    old = world.start()
    world.kill(old)
    present = world.start()
    for _ in range(300):
        world.send(5)
        world.drain(present)
    assert world.channel.room.free_places == 10
    world.time += 599
    world.drain(present)
    while old.presence.state is not CLOSED or world.channel.abandoned:
        world.engine.run_timers(1)
        world.time += 0.1
        world.send(1)
        world.drain(present)


def test_reclaimed_subscriptions_are_forgotten_in_the_end():
    world = Stock(contime=DAY)
    world.disconnect(world.source)
    for _ in range(30):
        world.kill(world.start())
        world.advance(10 * DAY)
    prefix = world.channel.keys.dormant("")
    assert len(world.store.scan(prefix, prefix + b"\xff", 100)) <= 4


def test_failing_writes_do_not_make_the_trimming_of_history_spin():
    world = InProcess(ptp=True)
    worker = Worker(world, "w")
    world.push(world.supplier(), LARGE)
    worker.drain()
    configure(world, keepsize=1)
    with mock.patch.object(world.store, "write", side_effect=Refused(Cause.WRITE_FAILED)):
        world.engine.run_timers()
        assert world.engine.run_timers() > world.now()
    world.advance(2)
    assert world.channel.history.size == 0


def test_an_owner_that_comes_back_gets_a_delayed_event_from_behind_newer_ones():
    world = Stock()
    owner = world.start()
    send_delayed(world, b"delayed", 5)
    world.send(2)
    world.drain(owner)
    world.kill(owner)
    world.send(2)
    world.start()
    world.advance(601)
    assert all_that_comes(world, owner) == [*world.sent[2:], b"delayed"]


def test_a_session_that_is_handed_one_event_twice_holds_one_copy_at_a_time():
    world = Stock()
    gone, heir = Worker(world, "gone"), Worker(world, "heir")
    world.send(2)
    gone.commit(rejected={each.id: "bad" for each in gone.receive(2)})
    world.admin("reclaim", path="g/c", client_id=subscription_id(world, "gone"))
    world.admin("redo_events", path="g/c", name="heir")
    assert (heir.drain(), world.problems()) == (world.sent * 2, [])


def test_an_event_that_comes_due_during_a_catch_up_arrives_though_a_write_fails():
    world = InProcess()
    supplier, _first = world.supplier(), Worker(world, "first")
    world.push(supplier, b"old")
    late = Worker(world, "late", options=SourceOptions(since=1))
    event = PendingEvent(b"delayed")
    event.due_rank = world.service.rank_after(0)
    world.service.proxies.push(world.caller, supplier.record.key, [event])
    with mock.patch.object(world.store, "write", side_effect=Refused(Cause.WRITE_FAILED)):
        world.engine.run(world.channel.schedule.timer.fire)
        world.engine.run(world.engine.flush)
    world.advance(10)
    assert late.drain() == [b"old", b"delayed"]


def test_a_move_leaves_an_event_that_one_subscriber_postpones_meanwhile():
    world = InProcess()
    target = world.make("target", ptp=True)
    first, _second = Worker(world, "first"), Worker(world, "second")
    world.push(world.supplier(), b"event")
    (held,), route = first.receive(1), world.engine.route

    def postpone_and_route(*arguments):
        world.engine.unlocked(first.postpone, held, 60)
        route(*arguments)

    with mock.patch.object(world.engine, "route", postpone_and_route):
        outcome = world.admin("move_events", path="g/c", to="g/target", emit=id)
    assert (outcome["queued"], outcome["held"], target.ledger.accepted) == (0, 1, 0)


def test_a_reply_from_just_before_a_consumer_died_does_not_claim_its_subscription():
    world = Stock()
    proxy = world.connect(mode="push", callback="IOR:", form="event")
    outbox = world.service.dispatcher(proxy.record.key).outbox
    world.send(2)
    outbox.next(1, 0)
    world.advance(0.01)
    world.service.proxies.probed(proxy.record.key, world.change(proxy.presence.start_probe), "COMM_FAILURE")
    outbox.next(1, 0)
    assert (proxy.presence.state, proxy.claimed) == (ABSENT, False)
    outbox.next(1, 0)  # but an answer to a later push does
    assert proxy.claimed


def test_a_move_leaves_an_event_whose_delivery_changed_place_meanwhile():
    world = InProcess()
    target, worker, _other = world.make("to", ptp=True), Worker(world, "w"), Worker(world, "other")
    world.push(world.supplier(), b"first", b"second")
    (received,) = worker.receive(1)
    steps = count()

    def postpone_after_both_queues_were_read(_seconds):
        if next(steps) == 1:
            worker.postpone(received, 60)

    world.engine.platform = replace(world.engine.platform, sleep=postpone_after_both_queues_were_read)
    outcome = world.admin("move_events", path="g/c", to="g/to")
    assert (outcome["queued"], outcome["held"]) == (1, 1)
    assert (world.channel.ledger.counts[QUEUED], target.ledger.counts[QUEUED], world.problems()) == (1, 1, [])


@pytest.mark.parametrize("verb", ["move", "copy"])
def test_a_transfer_leaves_an_event_that_the_target_stops_wanting_meanwhile(verb):
    world = InProcess(ptp=True, reader=NUMBERS)
    target, commit = world.make("to"), world.engine.commit
    Worker(world, "w", "g/to")
    world.push(world.supplier(), b"1", b"2", b"3")

    def set_a_filter_and_commit(work):
        world.engine.commit = commit
        world.engine.unlocked(Worker, world, "w", "g/to", SourceOptions(constraint="$ != 2"))
        commit(work)

    world.engine.commit = set_a_filter_and_commit
    outcome = world.admin(f"{verb}_events", path="g/c", to="g/to")
    assert (outcome["queued"], outcome["unwanted"], outcome["refused"]) == (2, 1, None)
    assert (target.ledger.accepted, target.room.reserved) == (2, 0)
    assert Worker(world, "w", "g/to").drain() == [b"1", b"3"]
    assert Worker(world, "source").drain() == ([b"2"] if verb == "move" else [b"1", b"2", b"3"])
    assert world.problems() == []


@pytest.mark.parametrize("verb", ["move", "remove"])
def test_a_delayed_event_arrives_though_it_came_due_during_an_operators_failed_write(verb):
    world = InProcess(ptp=True)
    world.make("to", ptp=True)
    worker = Worker(world, "w")
    send_delayed(world, b"delayed", 5)

    def fail_slowly(rows, *, grows):
        world.time += 6
        world.engine.run(world.channel.schedule.timer.fire)
        raise Refused(Cause.WRITE_FAILED)

    options = {"to": "g/to"} if verb == "move" else {"dead": False}
    with mock.patch.object(world.store, "write", fail_slowly), suppress(CommandError, Refused):
        world.admin(f"{verb}_events", path="g/c", **options)
    assert world.time == 6
    world.advance(1)
    assert worker.drain() == [b"delayed"]


def assert_due_at(world, due, take):
    world.advance(due - 1 - world.time)
    assert take() == []
    world.advance(2)
    assert (take(), world.problems()) == ([b"delayed"], [])


def test_a_delayed_event_that_nobody_wants_enters_history_when_it_is_due():
    world = Stock(chkcon="no")
    send_delayed(world, b"delayed", 100)
    late = Worker(world, "late")

    def replay():
        world.admin("replay_events", path="g/c", name="late")
        return late.drain()

    assert_due_at(world, 100, replay)


@pytest.mark.parametrize(
    ("way", "ending"), [("since", "unwanted"), *product(["since", "replay"], ["removed", "dead"])]
)
def test_an_event_from_history_is_not_early(ending, way):
    world = Stock(chkcon="no")
    gone = [] if ending == "unwanted" else [world.start()]
    send_delayed(world, b"delayed", 100)
    world.send(1)
    world.change(world.clients.reclaim if ending == "dead" else world.clients.disconnect, gone, "")
    world.advance(1)
    world.restart()
    if ending == "dead" and way == "replay":  # a dead letter enters history when it is moved away
        world.make("other", ptp=True)
        world.admin("move_events", path="g/c", to="g/other", dead=True)
    late = Worker(world, "late", options=SourceOptions(since=1 if way == "since" else 0))
    if way == "replay":
        world.admin("replay_events", path="g/c", name="late", ids=[1, 2])
    world.advance(1)
    assert late.drain() == world.sent
    assert_due_at(world, 100, late.drain)


def test_an_owner_that_comes_back_gets_no_event_early():
    world = Stock()
    owner = world.start()
    world.kill(owner)
    send_delayed(world, b"delayed", 1000)
    world.start()
    world.advance(700)
    assert (owner.presence.state, all_that_comes(world, owner)) == (ABSENT, [])
    assert_due_at(world, 1000, lambda: world.drain(owner))


@pytest.mark.parametrize("verb", ["redo", "move", "copy"])
def test_a_dead_letter_is_not_early(verb):
    world = Stock()
    world.make("other", ptp=True)
    gone = world.start()
    send_delayed(world, b"delayed", 100)
    world.change(world.clients.reclaim, [gone], "")
    world.advance(1)
    world.restart()
    worker = Worker(world, "w", "g/c" if verb == "redo" else "g/other")
    where = {"name": "w"} if verb == "redo" else {"to": "g/other", "dead": True}
    world.admin(f"{verb}_events", path="g/c", **where)
    (row,) = world.listing(path=where.get("to", "g/c"))
    assert (row["state"], row["reason"]) == ("delayed", "")
    assert_due_at(world, 100, worker.drain)


def test_one_subscribers_postponement_does_not_reorder_a_key_in_history():
    world = InProcess(settings={"orderby": "all"})
    first = Worker(world, "first")
    world.push(world.supplier(), b"1", b"2")
    first.postpone(*first.receive(1), 100)
    world.admin("reclaim", path="g/c", client_id=subscription_id(world, "first"))
    late = Worker(world, "late", options=SourceOptions(since=1))
    world.advance(1)
    assert late.drain() == [b"1", b"2"]


@pytest.mark.parametrize("how", ["one redo", "a redo after each", "hand-overs"])
def test_an_heir_gets_an_event_once_however_many_ended_subscriptions_missed_it(how):
    world = Stock()
    gone = [world.start() for _ in range(2)]
    world.send(2)
    heir, got = world.start(), []
    for proxy in gone:
        if how == "hand-overs":
            world.admin("reclaim", path="g/c", client_id=proxy.record.id, to=heir.record.id)
        else:
            world.change(world.clients.reclaim, [proxy], "")
            world.advance(1)
        if how == "a redo after each" or proxy is gone[-1]:
            world.admin("redo_events", path="g/c", consumer=heir.record.id)
        got += world.drain(heir)
    assert got == world.sent
    fate = CONSUMED if how == "hand-overs" else REMOVED  # the first to be reclaimed lost its copies
    assert (world.channel.ledger.counts[fate], world.letters(), world.problems()) == (2, [], [])


@pytest.mark.parametrize("edmax", [1000, 60], ids=["in one run", "in several"])
def test_a_redo_gives_an_event_once_and_removes_its_other_letters(edmax):
    world = Stock(edmax=edmax)
    workers = {name: Worker(world, name) for name in ("gone", "chosen", "gone too")}
    for _ in range(4):  # so that some event's letters lie on two pages
        world.send(50)
        for worker in workers.values():
            worker.commit(rejected={each.id: "bad" for each in worker.receive(50)})
    for name in ("gone", "gone too"):
        world.admin("reclaim", path="g/c", client_id=subscription_id(world, name))
    got = []
    for _ in range(4):
        world.admin("redo_events", path="g/c", name="chosen")
        got += workers["chosen"].drain()
    assert (got, world.letters(), world.problems()) == (world.sent, [], [])
    assert world.channel.ledger.counts[CONSUMED] == 200


def test_a_redo_for_one_subscriber_gives_it_its_own_letters_and_the_orphans():
    world = Stock()
    gone, chosen, other = (Worker(world, name) for name in ("gone", "chosen", "other"))
    world.send(3)
    for worker, failing in ((gone, (1, 2)), (chosen, (2,)), (other, (3,))):
        received = worker.receive(3)
        worker.commit([d for d in received if d.id not in failing], rejected=dict.fromkeys(failing, "bad"))
    world.admin("reclaim", path="g/c", client_id=subscription_id(world, "gone"))
    counts = world.admin("redo_events", path="g/c", consumer=subscription_id(world, "chosen"))
    assert counts == {"redone": 3, "orphaned": 0, "no_room": 0, "skipped": 1}
    chosen.commit(rejected={each.id: "bad again" for each in chosen.receive(3)})
    world.admin("redo_events", path="g/c")
    assert (chosen.drain(), other.drain(), world.problems()) == (world.sent[:2], world.sent[2:], [])


def lines_run(action):
    """A measure of cost that no other process disturbs."""
    lines, before = count(), sys.gettrace()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return next(lines)


def test_absent_subscribers_add_nothing_to_the_cost_of_a_push_or_a_connect():
    def refuse(world):
        with pytest.raises(Refused):
            world.send()

    def costs(absent):
        world = Stock(edmax=5)
        for _ in range(absent):
            world.kill(world.start())
        connect = lines_run(lambda: (world.kill(world.start()), world.advance(1)))
        present = world.start()
        world.advance(1)
        world.send(5)
        refusal = lines_run(lambda: refuse(world))
        world.drain(present)
        world.send(1)
        assert world.channel.ledger.counts[QUEUED] > 5
        return lines_run(world.send), refusal, connect

    assert all(many < 1.1 * few for many, few in zip(costs(200), costs(10), strict=True))
