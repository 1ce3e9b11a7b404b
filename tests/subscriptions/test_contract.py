"""What a subscription does for the consumers that attach to it, over IIOP."""

import subprocess

import pytest
from omniORB import CORBA

from eventservice.client import Keyed, connect
from eventservice.errors import Cause
from tests import notify
from tests.callbacks import PushConsumer
from tests.commands.shell import data, failure, push, sh
from tests.harness import BIN, Channel, orb, refused, wait_until
from tests.name_server import names  # noqa: F401  (a fixture)
from tests.operations.network import Machine, Network, Program, ServiceOn
from tests.service.test_full_store import fill, small_disk, use_up  # noqa: F401  (a fixture)
from tests.subscriptions.parts import declare, on_both_engines, payloads, row, rows, work

import CosEventComm

# ---- A subscription's reference is an event channel ----


@on_both_engines
@pytest.mark.parametrize("persistent", [True, False])
def test_a_disconnect_detaches_and_the_subscription_goes_on_collecting(service, persistent):
    service.make(persistent=persistent)
    subscription = declare(service)
    supplier, first = subscription.supplier(), subscription.consumer()
    supplier.push(1, 2)
    assert (first.pull(), row(service)["consumers"]) == (1, 1)
    first.proxy.disconnect_pull_supplier()
    supplier.push(3)
    assert (row(service)["consumers"], row(service)["queued"]) == (0, 2)
    proxy = subscription.subscribe((second := PushConsumer())._this())
    wait_until(lambda: second.events == [2, 3])
    proxy.disconnect_push_supplier()
    supplier.push(4)
    service.restart()
    push(service, "g/c", 5)
    assert subscription.consumer().drain() == [4] * persistent + [5]


def test_a_client_cannot_destroy_it_or_its_channel(service):
    service.make()
    with refused(Cause.STATIC_CHANNEL):
        declare(service).object.destroy()


def test_a_successor_gets_at_once_and_in_order_what_a_killed_consumer_held(service, programs):
    service.make(backoff=600, backoffmax=600)
    address = declare(service).address
    push(service, "g/c", *range(100))
    stuck = programs.client("consume", address, "hang")
    wait_until(lambda: stuck.numbers)
    stuck.kill()
    successor = programs.client("consume", address)
    wait_until(lambda: len(successor.numbers) >= 100)
    assert (successor.numbers, row(service)["consumers"]) == (list(range(100)), 1)


@pytest.mark.parametrize("visited", [False, True])
def test_a_lone_consumers_retry_is_not_overtaken_even_after_a_visit_by_espull(service, visited):
    def fail_once(_value):
        if len(consumer.offered) == 1:
            raise CORBA.UNKNOWN

    service.make(backoff=0.2)
    subscription = declare(service)
    if visited:
        sh(service, "espull g/c --subscription s --idle 0")
    push(service, "g/c", 1, 2, 3)
    subscription.subscribe((consumer := PushConsumer(fail_once))._this())
    wait_until(lambda: len(consumer.events) == 3)
    assert consumer.offered == [1, 1, 2, 3]


@on_both_engines
def test_several_consumers_compete_and_keep_order_keys(service):
    service.make(tran=True)
    subscription = declare(service)
    push(service, "g/c", *(Keyed(f"{key}{n}", order_key=key) for key, n in ("a1", "a2", "b1", "b2")))
    first, second, third = consumers = [subscription.consumer() for _ in range(3)]
    for each in consumers:
        each.begin()
    assert [each.try_pull() for each in consumers] == ["a1", "b1", None]
    first.rollback()
    second.commit()
    assert [third.pull() for _ in range(3)] == ["a1", "a2", "b2"]
    third.commit()
    assert service.ledger()["consumed"] == 4


def test_it_is_found_through_the_naming_service(stopped, names, programs):  # noqa: F811
    stopped.set(naming=names.start().uri)
    stopped.make()
    declare(stopped, "early"), declare(stopped, "gone")
    declare(stopped.start(), "late")
    push(stopped, "g/c", 1, 2)
    for name in ("early", "late"):
        consumer = programs.client("consume", f"corbaname::{names.address}#g/c.{name}")
        wait_until(lambda consumer=consumer: consumer.numbers == [1, 2])
    reference = orb().string_to_object(sh(stopped, "esgetchnlior -g g -c c --subscription late").strip())
    assert names.find("g/c.late")._is_equivalent(reference)
    sh(stopped, "essub remove g/c late --force")
    wait_until(lambda: names.find("g/c.late") is None)
    stopped.stop()
    sh(stopped, "essub remove g/c gone --force")
    stopped.start()
    wait_until(lambda: names.find("g/c.gone") is None)
    sh(stopped, "esrmchnl -g g --force")
    wait_until(lambda: names.find("g/c.early") is None)


def test_from_attaches_those_that_come_through_the_channel(tmp_path):
    """Each Program is a new process, which knows only the channel's own address."""
    listed, unlisted = "198.51.100.2", "203.0.113.2"
    with Network(tmp_path, "") as network:
        home, machines = Machine(network), {host: Machine(network) for host in (listed, unlisted)}
        for host, machine in machines.items():
            home.join(machine, host.removesuffix("2"))
        service = ServiceOn(home, tmp_path / "state")
        service.set(host="198.51.100.1", allow=f"{listed},{unlisted}")
        service.make()
        sh(service, "essub add g/c s --from 198.51.100.0/24")

        def start(host):
            program = Program(machines[host], host, f"198.51.100.1:{service.port}")
            program("c = channel('g/c'); servant = PushConsumer()")
            return program

        service.start()
        start(unlisted)("c.supplier().push(1, 2)")
        assert start(unlisted)("c.consumer().drain()") == []
        assert start(listed)("c.consumer().pull()") == 1
        service.kill()
        service.start()
        successor = start(listed)
        successor("c.subscribe(servant._this())")
        wait_until(lambda: successor("servant.events") == [2])
        assert [each["name"] for each in rows(service)] == ["s", None]
        sh(service, "essub add g/c other")
        assert "overlaps" in failure(service, f"essub set g/c other --from {listed}", 2)
        sh(service, f"essub set g/c other --from {unlisted}")
        start(unlisted)("c.supplier().push(3)")
        assert start(unlisted)("c.consumer().drain()") == [3]


# ---- Filters ----


@on_both_engines
def test_what_no_attached_consumer_wants_is_passed_over(service):
    service.make()
    subscription = declare(service)
    low, high = (notify.consumer(subscription, where=where) for where in ("$n < 2", "$n > 3"))
    notify.supplier(subscription).push_structured_events([notify.event(n, n=n) for n in range(6)])
    assert notify.drain(high) == [4, 5]
    assert notify.drain(low) == [0, 1]
    wait_until(lambda: not row(service)["queued"])
    assert [service.ledger()[state] for state in ("consumed", "discarded", "dead")] == [4, 2, 0]


def test_forgetting_a_worker_narrows_the_subscription_and_loses_nothing(service):
    service.make()
    for name, where in (("red", "$ < 10"), ("green", "$ > 10")):
        work(service, name=name, subscription="s", where=where)
    push(service, "g/c", 1, 11)
    sh(service, "essub set g/c s --forget red")
    assert work(service, name="green", subscription="s", where="$ > 10") == [11]
    assert payloads(service, "g/c --dead") == [1]
    assert row(service)["workers"] == [{"name": "green", "where": "$ > 10"}]


# ---- Anonymous subscriptions ----


def absent_consumer(service, programs):
    """The proxy of a pull consumer that has been killed."""
    before = sum(each["absent"] for each in service.admin("clients", path="g/c"))
    program = programs.client("pull", service.url("g/c"))
    proxy = program.proxy
    wait_until(Channel(service, "g/c").waiting)
    program.kill()
    wait_until(lambda: sum(each["absent"] for each in service.admin("clients", path="g/c")) > before)
    return proxy


@on_both_engines
def test_an_absent_one_is_kept_until_awaytime_and_its_own_events_become_dead_letters(service, programs):
    channel = service.make(awaytime=0, contime=1)
    proxy = absent_consumer(service, programs)
    push(service, "g/c", "only its")
    other = channel.consumer()
    push(service, "g/c", "shared")
    assert other.pull() == "shared"
    other.proxy.disconnect_pull_supplier()
    service.restart()
    wait_until(lambda: service.ledger()["absent"])
    assert row(service, None)["queued"] == 2
    service.set("g/c", awaytime=1)
    wait_until(lambda: not (rows(service) or service.ledger()["queued"]))
    assert payloads(service, "g/c --dead") == ["only its"]
    with pytest.raises(CosEventComm.Disconnected):
        proxy.pull()


def test_the_default_awaytime_is_a_week(stopped):
    assert data(stopped, "essetcnf -d")["awaytime"] == 7 * 86_400


def test_named_claimed_and_prepared_ones_are_never_reclaimed(service, tmp_path):
    channel = service.make(tran=True)
    declare(service)
    with connect(service.address) as client:
        client.consumer("g/c", keep=tmp_path / "kept")
    prepared, _unclaimed = channel.consumer(), channel.consumer()
    push(service, "g/c", 1, 2)
    prepared.begin()
    prepared.pull()
    channel.util.local_prepare(prepared.proxy, "xid")
    *kept, _ = (each["id"] for each in rows(service))
    service.set("g/c", contime=1, awaytime=1)
    wait_until(lambda: len(rows(service)) < 4)
    assert [(each["id"], each["queued"]) for each in rows(service)] == [(number, 2) for number in kept]


# ---- History and quotas ----


@on_both_engines
def test_redo_gives_a_keys_events_in_the_order_of_becoming_due(service):
    service.make()
    declare(service)
    push(service, "g/c", Keyed("cancel", order_key="k", delay=0.3), Keyed("payment", order_key="k"))
    with connect(service.address) as client:
        client.process("g/c", lambda event, tx: tx.reject("bad"), subscription="s", limit=2)
    sh(service, "esevent redo g/c --all")
    assert work(service, subscription="s") == ["payment", "cancel"]


@on_both_engines
@pytest.mark.parametrize("scope", ["-g g", "-g g -c c"])
def test_a_group_or_channel_has_its_own_quota(service, scope):
    full, sibling, other = (service.make(path) for path in ("g/c", "g/d", "h/c"))
    for path in ("g/c", "g/d", "h/c"):
        declare(service, path=path)
    sh(service, f"essetcnfchnl -s {scope} -quota 50K")
    service.restart()
    assert 30 < len(fill(full.supplier(), 1000, Cause.OVER_QUOTA)) < 50
    other.supplier().push("x" * 100_000)
    if scope == "-g g":
        with refused(Cause.OVER_QUOTA):
            sibling.supplier().push("x" * 10_000)
    else:
        sibling.supplier().push("x" * 100_000)
    assert f"essetcnfchnl -s {scope} -quota" in sh(service, "esmonitor")


def test_a_nearly_empty_channel_takes_events_while_another_has_filled_the_quota(service):
    service.set(quota="200K")
    hog, other = service.make(), service.make("h/c")
    declare(service), declare(service, path="h/c")
    fill(hog.supplier(), 1000, Cause.OVER_QUOTA)
    other.supplier().push("x" * 2000)


@pytest.mark.parametrize("scope", ["essetcnf -s", "essetcnfchnl -s -g g", "essetcnfchnl -s -g g -c c"])
def test_history_is_trimmed_from_the_channel_that_has_the_most(service, scope):
    for path, count in (("g/small", 5), ("g/c", 2000)):
        service.make(path, ptp=True)
        push(service, path, *["x" * 500] * count)
        work(service, path, limit=count, batch=500)
    sh(service, f"{scope} -keepsize 400K")
    wait_until(lambda: service.ledger()["history_bytes"] <= 400 << 10)
    assert service.ledger()["history"] and service.ledger("g/small")["history"] == 5


def test_on_a_full_disk_espull_gets_its_events_or_says_why_not(stopped, small_disk, tmp_path):  # noqa: F811
    service = stopped.start()
    service.make()
    declare(service)
    push(service, "g/c", "hello")
    use_up(small_disk)
    fill(Channel(service, "g/c").supplier(), 1, Cause.DISK_FULL)
    words = [BIN / "espull", "g/c", "-n", "1", "--subscription", "new", "--since", "1h"]
    with (
        (errors := tmp_path / "errors").open("w") as file,
        subprocess.Popen(words, env=service.env, stdout=subprocess.PIPE, stderr=file) as espull,
    ):
        try:
            assert "disk is full" in wait_until(errors.read_text)
            (small_disk / "other").unlink()
            assert espull.communicate(timeout=60)[0] == b"hello\n"
        finally:
            espull.kill()
