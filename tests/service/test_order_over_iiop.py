"""Order keys and delays for every kind of consumer, against a service process."""

import random
import threading
import time
from collections import defaultdict
from functools import partial
from itertools import count

import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from tests import notify
from tests.harness import Client, Service, refused, wait_until
from tests.notify import bodies, event, short, ticks
from tests.placing import Session, start_time, values

KEYS, EVENTS, WORKERS = 4, 40, 3
_names = count()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    running = Service(tmp_path_factory.mktemp("ordered") / "state")
    running.set(wtime=1, backoff=0.01, backoffmax=0.02)
    yield running.start()
    running.kill()
    assert "internal_error" not in running.log, running.log


def make(service, **options):
    return service.make(f"g/c{next(_names)}", **options)


class Handler:
    """Fails now and then. An event's body is its number, and its key follows from that."""

    def __init__(self):
        self.done = defaultdict(list)
        self.finished = threading.Event()
        self._random = random.Random(1)

    def __call__(self, numbers):
        """Whether they are to be committed."""
        time.sleep(self._random.random() / 500)  # so that another worker could overtake it
        if self._random.random() < 0.15:
            return False
        for number in numbers:
            self.done[number % KEYS].append(number)
        return True


# Each of these connects a consumer, and returns one turn of its loop.


def local_transactions(channel, handler, where, *, waits=False):
    client = Client(channel.util, notify.consumer(channel, where=where))

    def turn():
        try:
            if waits:
                client.wait()
        except CORBA.SystemException as error:
            assert error.minor == Cause.WAIT_TIMEOUT.minor
            return
        client.begin()
        taken = [each for most in (1, 2) for each in client.proxy.try_pull_structured_events(most)[0]]
        (client.commit if handler(bodies(taken)) else client.rollback)()

    return turn


def sessions(channel, handler, where, *, subscription=""):
    session = Session(channel.service, f"w{next(_names)}", channel.key, subscription, where or "")

    def turn():
        received = session.handle.receive(3, 50)
        if received and handler(values(received)):
            session.commit(received)
        elif len(received) > 1:
            session.handle.postpone(received[0].id, 5)
            session.handle.rollback(False, "")
        elif received:
            session.handle.rollback(True, "it failed")

    return turn


def push_consumers(channel, handler, where, *, form="structured", **qos):
    def push(argument):
        if not handler(bodies(argument if form == "sequence" else [argument])):
            raise CORBA.UNKNOWN

    client = notify.client("consumer", "push", form)
    client.push_structured_event = client.push_structured_events = push
    notify.connect(channel, "consumer", "push", form, client=client, where=where, **qos)
    return handler.finished.wait


KINDS = {
    "local transactions": local_transactions,
    "pull_wait": partial(local_transactions, waits=True),
    "sessions": sessions,
    "push consumers": push_consumers,
    "paced batches": partial(
        push_consumers, form="sequence", MaximumBatchSize=4, PacingInterval=ticks(0.002)
    ),
    "shared subscription": partial(sessions, subscription="pool"),
}


@pytest.mark.parametrize(
    ("model", "persistent"), [("competing", False), ("filtered", True), ("subscriber", True)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_failing_consumers_keep_each_keys_order(service, background, kind, model, persistent):
    ptp = model != "subscriber" and kind != "shared subscription"
    channel = make(service, ptp=ptp, persistent=persistent, tran=True, redeliver=0, orderby="$customer")
    handler = Handler()

    def work(turn):
        while not handler.finished.is_set():
            turn()

    filters = {"competing": [None] * WORKERS, "filtered": ["$odd", "not $odd", None], "subscriber": [None]}
    workers = [background(work, KINDS[kind](channel, handler, where)) for where in filters[model]]
    supplier = notify.supplier(channel)
    events = [
        event(n, header={"Priority": short(n % 7)}, customer=n % KEYS, odd=n % 3 == 1) for n in range(EVENTS)
    ]
    for start in range(0, EVENTS, 10):
        supplier.push_structured_events(events[start : start + 10])
    try:
        wait_until(lambda: channel.ledger()["consumed"] == EVENTS or any(each.done() for each in workers))
    finally:
        handler.finished.set()
    assert [each.exception() for each in workers if each.done() and each.exception()] == []
    assert handler.done == {key: list(range(key, EVENTS, KEYS)) for key in range(KEYS)}


def keyed(number, key="a", **header):
    return event(number, header={"OrderKey": key, **header})


@pytest.mark.parametrize("persistent", [True, False], ids=["persistent", "volatile"])
def test_a_blocked_pull_is_woken_when_its_key_is_let_go(service, background, persistent):
    channel = make(service, ptp=True, persistent=persistent, wtime=30)
    holder, puller = Session(service, "", channel.key), notify.connect(channel, "consumer", "pull")
    util = Client(channel.util, puller)
    if persistent:
        util.begin()
    notify.supplier(channel).push_structured_events([keyed(0), keyed(1)])
    held = holder.handle.receive(1, 0)
    pulled = background(puller.pull_structured_event)
    wait_until(channel.waiting)
    holder.commit(held)
    assert bodies([pulled.result(10)]) == [1]
    assert [each.order_key for each in channel.util.last_details(puller)] == ["a"]


def test_an_expired_or_discarded_event_lets_its_key_go_on(service):
    channel = make(service)
    plain, bounded = notify.consumer(channel), notify.consumer(channel, MaxEventsPerConsumer=2)
    events = [keyed(0, Timeout=ticks(0.001)), keyed(1), keyed(2, Timeout=ticks(0.001)), keyed(3), keyed(4)]
    notify.supplier(channel).push_structured_events(events)
    wait_until(lambda: channel.ledger()["queued"] == 3)
    assert (notify.drain(plain), notify.drain(bounded)) == ([1, 3, 4], [3, 4])


def test_a_redone_dead_letter_goes_to_the_end_of_its_key(service):
    channel = make(service, ptp=True, redeliver=1)
    worker, other = Session(service, "", channel.key), Session(service, "", channel.key)
    notify.supplier(channel).push_structured_events([keyed(number) for number in range(3)])
    worker.handle.receive(1, 0)
    assert worker.handle.rollback(True, "it is bad")
    held = worker.handle.receive(1, 0)
    service.run("esevent", "redo", channel.key, "--all")
    assert other.take() == []
    worker.commit(held)
    assert values(held) + other.take() == [1, 2, 0]


@pytest.mark.parametrize("persistent", [True, False], ids=["persistent", "volatile"])
def test_a_delayed_event_joins_its_key_and_every_subscriber_when_it_is_due(service, persistent):
    channel = make(service, persistent=persistent)
    pushed = notify.client("consumer", "push")
    notify.connect(channel, "consumer", "push", client=pushed)
    puller, worker = notify.consumer(channel), Session(service, "", channel.key, "pool")
    began = time.monotonic()
    notify.supplier(channel).push_structured_events([keyed(0, **start_time(0.3)), keyed(1)])
    assert bodies([pushed.next(), pushed.next()]) == [1, 0]
    assert time.monotonic() - began >= 0.3
    worker.push(channel.key, keyed(2))
    assert notify.drain(puller) == worker.take() == [1, 0, 2]


def test_a_delay_does_not_count_against_ltime(service):
    channel = make(service, ptp=True, ltime=1)
    worker = Session(service, "", channel.key)
    worker.push(channel.key, "late", delay=1.2)
    assert wait_until(lambda: worker.take(seconds=1)) == ["late"]


def test_a_key_or_a_delay_past_its_limit_is_refused(service):
    channel = make(service, ptp=True)
    worker = Session(service, "", channel.key)
    for place in {"order_key": "k" * 1025}, {"delay": 11 * 366 * 86_400}:
        with refused(Cause.BAD_ARGUMENT):
            worker.push(channel.key, 0, **place)
    worker.push(channel.key, 1, "顧" * 1024)
    assert [each.order_key for each in worker.handle.receive_detailed(9, 0)[1]] == ["顧" * 1024]
