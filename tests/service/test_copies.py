"""A copy of a store that is served beside its original, or in its place."""

import shutil
from contextlib import closing

import pytest
from omniORB import CORBA

from eventservice.core.schema import SERVED_KEY
from eventservice.store import open_store
from eventservice.stubs import ES
from tests import name_server, notify
from tests.callbacks import PullSupplier, PushConsumer
from tests.commands.shell import data, sh
from tests.harness import Channel, Service, freeze, wait_until

names = name_server.names


@pytest.fixture
def copy_of(tmp_path):
    """Copies a service's store, and gives the copy another port. It is not started."""
    copies = []

    def copy(source, how="esbackup"):
        folder = tmp_path / f"copy{len(copies)}"
        if how == "cp":
            shutil.copytree(source.home.store, folder / "store")
        else:
            source.run("esbackup", folder)
        made = Service(folder)
        if how == "older":  # from an older release: no history, and the original's port as a setting
            with closing(open_store(made.home, on_lost=pytest.fail)) as store:
                store.write({SERVED_KEY: None}, grows=False)
            made.set(port=source.port)
            made.options = ["--port", str(made.port)]
        copies.append(made)
        return made

    yield copy
    for each in copies:
        each.kill()
        assert "internal_error" not in each.log, each.log


def original_of(service):
    return service.admin("status")["copy_of"]


def holds(service, names, name="g/c"):
    found = names.find(name)
    return found is not None and found._is_equivalent(service.object(name, ES.EventChannel))


def not_yet(_):
    raise CORBA.TRANSIENT()


def with_undelivered_event(service):
    """A push consumer that has yet to get "old". The channel is left stopped."""
    channel, consumer = service.make(ptp=True), PushConsumer(not_yet)
    supplier = channel.supplier()
    supplier.begin()
    supplier.push("old")
    supplier.commit()
    channel.subscribe(consumer._this())
    wait_until(lambda: consumer.offered)
    service.admin("switch_channels", group="g", names=["c"], stopped=True)
    wait_until(lambda: service.listing(path="g/c")[0]["state"] != "held")
    consumer.react = lambda _: None
    return consumer


@pytest.mark.parametrize(
    ("store_url", "how"),
    [("lmdb", "esbackup"), ("lmdb", "cp"), ("lmdb", "older"), ("postgres", "esbackup")],
    indirect=["store_url"],
)
def test_a_copy_beside_its_original_calls_no_client_until_it_is_independent(service, copy_of, how):
    consumer, supplier, leaver = with_undelivered_event(service), PullSupplier(), PushConsumer()
    other = service.make("g/other")
    other.subscribe(leaver._this())
    other.object.for_suppliers().obtain_pull_consumer().connect_pull_supplier(supplier._this())
    service.admin("switch_channels", group="g", stopped=True)
    copy = copy_of(service, how).start()
    assert f"action=original_running address={service.address}" in copy.log
    polls = supplier.polls
    copy.admin("switch_channels", group="g", stopped=False)
    for command in ("esstart", "esmonitor"):
        assert f"a copy of the service at {service.address}" in sh(copy, command)
    copy.admin("remove_channels", group="g", names=["other"], force=True)
    assert data(copy, "esmonitor")[0]["copy_of"] == service.address
    assert (consumer.events, supplier.polls, leaver.goodbyes) == ([], polls, 0)

    sh(copy, "essetcnf --independent")
    wait_until(lambda: consumer.events == ["old"] and leaver.goodbyes == 1)
    copy.restart()
    assert original_of(copy) == original_of(service) == ""


def test_a_copy_sends_no_type_updates(service, copy_of):
    listener = notify.client("consumer", "push")
    notify.connect(service.make(), "consumer", "push", client=listener)
    copy = copy_of(service).start()
    notify.supplier(Channel(copy, "g/c")).offer_change(notify.types(("a", "b")), [])
    sh(copy, "esmonitor")
    assert listener.updates.empty()
    copy.admin("make_independent")
    assert listener.next_update()[0] == notify.pairs(notify.types(("a", "b")))


def test_a_copy_that_has_met_its_original_stays_passive_until_it_is_independent(stopped, names, copy_of):
    stopped.set(naming=names.start().uri)
    consumer = with_undelivered_event(stopped.start())
    copy = copy_of(stopped).start()
    copy.admin("switch_channels", group="g", stopped=False)
    copy.make("g/new")
    stopped.kill()
    for _ in range(2):
        copy.kill()
        assert original_of(copy.start()) == stopped.address
    assert "--independent" in sh(copy, "esmonitor")
    assert names.find("g/new") is None and not consumer.events and "copy_active" not in copy.log

    sh(copy, "essetcnf --independent")
    wait_until(lambda: holds(copy, names) and holds(copy, names, "g/new") and consumer.events == ["old"])
    copy.restart()
    assert original_of(copy) == ""


def test_a_restored_copy_gives_way_when_the_original_returns(stopped, names, copy_of):
    stopped.set(naming=names.start().uri)
    consumer = with_undelivered_event(stopped.start())
    copy = copy_of(stopped)
    stopped.kill()
    copy.start().admin("switch_channels", group="g", stopped=False)
    wait_until(lambda: holds(copy, names) and consumer.events == ["old"])

    stopped.start()
    wait_until(lambda: original_of(copy) == stopped.address)
    supplier = Channel(copy, "g/c").supplier()
    supplier.begin()
    supplier.push("late")
    supplier.commit()
    assert "a copy of" in sh(copy, "esmonitor")
    assert holds(stopped, names) and consumer.events == ["old"] and not original_of(stopped)


@pytest.mark.parametrize(("how", "same_port"), [("esbackup", True), ("cp", True), ("esbackup", False)])
def test_a_restore_serves_at_once(stopped, names, copy_of, how, same_port):
    stopped.set(naming=names.start().uri)
    consumer = with_undelivered_event(stopped.start())
    copy = copy_of(stopped, how)
    stopped.stop()
    if same_port:
        copy.port, copy.address = stopped.port, stopped.address
        copy.set(port=copy.port)
    copy.start().admin("switch_channels", group="g", stopped=False)
    assert holds(copy, names) and "original_running" not in copy.log
    wait_until(lambda: consumer.events == ["old"])


def test_a_copy_of_a_copy_knows_both(service, copy_of):
    first = copy_of(service).start()
    second, third = copy_of(first), copy_of(first)
    first.kill()
    assert original_of(second.start()) == service.address
    service.kill()
    first.start().admin("make_independent")
    assert (original_of(first), original_of(third.start())) == ("", first.address)


def test_a_copy_waits_for_an_original_that_hangs_or_has_the_same_published_address(stopped, copy_of):
    stopped.set(publish=stopped.address)
    first, copy = copy_of(stopped.start()), copy_of(stopped)
    assert original_of(first.start()) == stopped.address
    first.kill()
    freeze(stopped.process.pid)
    copy.start()
    wait_until(lambda: original_of(copy) == stopped.address)
    stopped.kill()  # it never said who it was
    wait_until(lambda: original_of(copy) == "")


def test_whoever_serves_at_the_originals_address_counts_only_if_it_replaces_it(service, copy_of, tmp_path):
    service.make("店/注文")
    copy, restored, parent = (copy_of(service) for _ in range(3))
    service.kill()
    at_its_port = ["--port", str(service.port)]

    def original_beside(other):
        other.options = at_its_port
        other.start()
        try:
            return original_of(copy.start())
        finally:
            copy.kill()
            other.kill()

    assert original_beside(Service(tmp_path / "unrelated")) == ""
    assert original_beside(restored) == service.address

    descendant = copy_of(parent.start())
    descendant.options = at_its_port
    assert original_of(descendant.start()) == parent.address
    parent.restart()
    assert original_of(parent) == ""


def test_the_names_lead_a_copy_without_history_to_its_original(stopped, names, copy_of):
    stopped.set(naming=names.start().uri)
    stopped.start().make()
    copy = copy_of(stopped, "older")
    copy.set(port=copy.port)
    assert original_of(copy.start()) == stopped.address
    assert holds(stopped, names)
