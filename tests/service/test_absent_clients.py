"""Who is kept and who is reclaimed when clients fall silent, or their connections fail."""

from pathlib import Path

from eventservice.core.clients.clients import RECLAIMED
from eventservice.core.clients.presence import CLOSED, UNREACHABLE
from eventservice.errors import Cause
from tests import factory
from tests.callbacks import PullConsumer, PushConsumer
from tests.harness import refused, wait_until
from tests.in_process import InProcess
from tests.stock_clients import states


def test_only_absent_consumers_that_are_not_durable_are_reclaimed(service, programs):
    durable, made, volatile = service.make(), factory.make(service), service.make("g/v", persistent=False)
    for channel in (durable, made, volatile):
        channel.subscribe(PushConsumer()._this())
        gone = PullConsumer()
        callbacks = PullConsumer()._this(), None, gone._this()  # the second cannot be probed
        for callback in callbacks:
            channel.consumer(callback)
        gone.vanish()
        programs.consumer(channel).kill()
        never_connected = channel.object.for_consumers().obtain_pull_supplier()
    durable.supplier().push(1)
    service.set(contime=1)
    wait_until(lambda: states(made) == states(volatile) == ["connected", "connected", "absent"])
    wait_until(lambda: states(durable) == ["connected"] + ["absent"] * 3 + ["unreachable"])
    assert service.log.count(RECLAIMED) == 7
    with refused(Cause.NO_SUCH_OBJECT):
        never_connected.connect_pull_consumer(None)


def test_a_silent_pull_consumer_holds_up_no_supplier_and_loses_nothing(service):
    service.set(edmax=10)
    channel = factory.make(service)
    silent, supplier = channel.consumer(), channel.supplier()
    supplier.push(*range(10))
    service.set(contime=1)
    wait_until(lambda: states(channel)[0] == "absent")
    supplier.push(*range(10, 20))
    assert silent.drain() == list(range(20))


def test_the_log_and_esmonitor_name_who_holds_the_backlog(service):
    channel = service.make(edmax=10)
    channel.consumer()
    supplier = channel.supplier()
    cure = f"--reclaim {channel.clients()[0]['id']}"
    for count, action in ((8, "channel_filling"), (2, "channel_full")):
        supplier.push(*range(count))
        line = wait_until(lambda action=action: service.log.partition(f"action={action}")[2])
        assert cure in line
    shown = service.run("esmonitor")
    assert cure in " ".join((shown.stdout + shown.stderr).split())


def test_a_channel_that_accepts_pushes_is_not_called_full(service):
    channel = service.make(edmax=5)
    channel.consumer()
    supplier = channel.supplier()
    supplier.push(*range(5))
    assert channel.ledger()["pressure"]["full"]
    service.set(contime=1)
    wait_until(lambda: not channel.ledger()["pressure"]["full"])
    supplier.push(5)


def test_a_silent_supplier_gives_up_its_place_but_not_its_reference(service):
    service.admin("make_channels", group="g", names=["c"], ptp=True, max_clients=1)
    channel = service.make(ptp=True)
    first = channel.supplier()
    with refused(Cause.TOO_MANY_CLIENTS):
        channel.supplier()
    volatile = service.make("h/c", ptp=True, persistent=False)
    other = volatile.supplier()
    service.set(contime=1)
    wait_until(lambda: channel.ledger()["suppliers"] == volatile.ledger()["suppliers"] == 0)
    service.set(contime=600)
    other.push(1)
    channel.supplier().push(1)
    service.restart()
    first.push(2)
    assert channel.ledger()["queued"] == 2


def test_autodiscon_reclaims_all_but_a_durable_subscription(service, programs):
    durable = service.make(autodiscon=True)
    volatile = service.make("g/v", persistent=False, autodiscon=True)
    plain = service.make("g/p", persistent=False)
    for channel in (plain, durable, volatile):
        doomed = [programs.consumer(channel), programs.client("pull", channel)]
        wait_until(channel.waiting)
        for program in doomed:
            program.kill()
    wait_until(lambda: states(volatile) == [])
    assert len(states(durable)) == len(states(plain)) == 2


def test_autodiscon_rolls_back_a_killed_suppliers_transaction(service, programs):
    channel = service.make(ptp=True, autodiscon=True)
    supplier = programs.client("supply", channel, 0, 10_000_000, 10_000_000)
    wait_until(lambda: any(each["pushed"] for each in service.admin("transactions")["open"]))
    supplier.kill()
    wait_until(lambda: channel.clients() == [])
    assert service.admin("transactions")["open"] == []
    assert channel.ledger()["accepted"] == 0


def test_autodiscon_reclaims_a_consumer_that_a_push_cannot_reach(service, programs):
    channel = service.make(persistent=False, autodiscon=True)
    idle = ("-ORBoutConScanPeriod", 1, "-ORBscanGranularity", 1)
    consumer = programs.consumer(channel, *idle)
    descriptors = Path(f"/proc/{consumer.process.pid}/fd")
    connected = len([*descriptors.iterdir()])
    wait_until(lambda: len([*descriptors.iterdir()]) < connected)
    assert states(channel) == ["connected"]  # an idle connection that is closed has not failed
    consumer.kill()
    channel.supplier().push(1)
    wait_until(lambda: states(channel) == [])


# ---- With a clock that the test moves ----


def test_a_pull_consumer_without_a_callback_has_a_week():
    world = InProcess(persistent=False)
    proxy = world.connect()
    world.advance(7 * 86_400 - 1)
    assert world.clients.proxies
    world.advance(2)
    assert proxy.presence.state is CLOSED


def test_contime_counts_from_the_first_failure_and_ends_with_a_probe():
    world = InProcess(persistent=False)
    proxy = world.connect(mode="push", callback="IOR:")
    times = []
    while proxy.presence.state is not CLOSED:
        world.advance(1)
        if world.probes:
            times.append(world.probes.pop()[1])
            world.service.proxies.probed(proxy.record.key, times[-1], "" if world.time < 500 else "TRANSIENT")
    assert times == [200, 400, 600, 800, 1000, 1200]


def test_a_probe_that_fails_after_a_sign_of_life_counts_for_nothing():
    world = InProcess(persistent=False)
    proxy = world.connect(mode="push", callback="IOR:")
    proxy.presence.missed(UNREACHABLE, "TRANSIENT", since=0)
    world.time = 1001
    proxy.presence.answered()
    world.service.proxies.probed(proxy.record.key, 1000, "TIMEOUT")
    assert proxy.presence.state is not CLOSED and not proxy.presence.link_state


def test_a_consumer_that_has_died_and_come_back_is_kept_however_often_it_was_missed():
    world = InProcess(settings={"awaytime": 100})
    proxy = world.connect()
    world.kill(proxy), world.kill(proxy)
    world.engine.run(proxy.presence.mark_absent)
    world.pull(proxy)
    world.advance(1000)
    assert proxy.record.claimed and proxy.presence.state is not CLOSED
