"""-naming and -publish: how clients find the service's objects."""

import re
import signal
import subprocess

import pytest

from eventservice.corba.ior import tcp_addresses
from eventservice.stubs import ES
from tests import factory, name_server
from tests.harness import BIN, Service, free_port, freeze, orb, require, wait_until
from tests.namespaces import unshare

import CosNaming
import CosNotifyChannelAdmin

names = name_server.names


@pytest.fixture
def named(stopped, names):
    stopped.set(naming=names.uri)
    return stopped


def test_factories_and_static_channels_are_bound(named, names):
    names.start()
    named.make("early/c")
    named.start()
    named.run("esmkchnl", "-g", "受注", "-c", "東京", "a.b")
    for name, key in (("early/c", "early/c"), ("受注/東京", "受注/東京"), (r"受注/a\.b", "受注/a.b")):
        assert names.find(name)._is_equivalent(named.object(key, ES.EventChannel))
    by_corbaname = orb().string_to_object(f"corbaname::{names.address}#early/c")
    assert by_corbaname.is_alive()
    assert names.find("EventChannelFactory").supports(factory.KEY)
    for name in ("NotifyEventChannelFactory", "NotificationService", "ChannelFactory.ChannelFactory"):
        assert (
            names.find(name)._narrow(CosNotifyChannelAdmin.EventChannelFactory).get_all_channels() is not None
        )
    factory.make(named)
    assert names.find("made") is names.find("omniEvents") is None


def test_removal_unbinds_only_what_is_ours(named, names):
    names.start()
    named.start()
    for path in ("g/a", "g/b", "h/taken", "h/東京", "h/kept"):
        named.make(path)
    foreign = names.find("EventChannelFactory")
    names.root.rebind(names.root.to_name("h/taken"), foreign)
    named.admin("remove_channels", group="g", names=["a"])
    assert names.find("g/a") is None and names.find("g/b")
    named.admin("remove_channels", group="g")
    assert names.find("g") is None

    named.stop()
    named.admin("remove_channels", group="h", names=["taken", "東京"])
    named.start()
    wait_until(lambda: names.find("h/東京") is None)
    assert names.find("h/taken")._is_equivalent(foreign) and names.find("h/kept")


def test_a_name_that_cannot_be_bound_does_not_stop_the_others(named, names):
    names.start()
    named.start()
    names.root.bind([CosNaming.NameComponent("g", "")], names.find("EventChannelFactory"))
    named.make("g/c")
    named.make("h/c")
    assert names.find("h/c")
    assert "action=naming_refused channel=g/c" in named.log


def test_with_the_naming_service_down_it_starts_warns_once_and_keeps_trying(named, names):
    named.start()
    named.make("g/c")
    names.start()
    wait_until(lambda: "action=naming_reachable" in named.log)
    assert names.find("g/c") and names.find("EventChannelFactory")
    assert named.log.count("action=naming_unreachable") == 1

    names.kill()
    names.start(data="lost")
    named.make("g/d")
    wait_until(lambda: names.find("g/c") and names.find("g/d") and names.find("EventChannelFactory"))


def test_a_frozen_naming_service_holds_up_no_command(named, names):
    names.start()
    named.start()
    freeze(names.process.pid)
    named.run("esmkchnl", "-g", "g", "-c", *range(100), timeout=60)
    names.process.send_signal(signal.SIGCONT)
    wait_until(lambda: all(names.find(f"g/{number}") for number in range(100)))


def test_a_lost_or_taken_name_is_bound_again(named, names):
    names.start()
    named.start()
    paths = ("g/unbound", "g/taken", "g/nil", "gone/c", "destroyed/c")
    for path in paths:
        named.make(path)
    root, name = names.root, names.root.to_name
    root.unbind(name("g/unbound"))
    root.rebind(name("g/taken"), orb().string_to_object(f"corbaloc::127.0.0.1:{free_port()}/other"))
    root.rebind(name("g/nil"), None)
    root.unbind(name("gone"))
    root.unbind(name("destroyed/c"))
    names.find("destroyed")._narrow(CosNaming.NamingContext).destroy()
    root.rebind(name("NotificationService"), root)
    for path in (*paths, "NotificationService"):
        wait_until(lambda path=path: f"action=name_rebound channel={path} " in named.log, what=path)
        assert names.find(path)._is_equivalent(named.object(path, ES.EventChannel))


def test_of_two_services_with_the_same_names_the_first_keeps_them_while_it_runs(named, names, tmp_path):
    names.start()
    first = named.start().make().object
    other = Service(tmp_path / "other")
    other.set(naming=names.uri)
    second = other.make().object
    try:
        other.start()
        wait_until(lambda: f"action=name_conflict channel=g/c holder={named.address}" in other.log)
        assert names.find("g/c")._is_equivalent(first)
        assert named.log.count(f"action=name_rebound channel=g/c was={other.address}") == 1
        named.kill()
        wait_until(lambda: names.find("g/c")._is_equivalent(second))
    finally:
        other.kill()


def references(service):
    channel = service.make()
    made = factory.create(factory.factory_of(service))
    return [made, channel.object.for_consumers(), channel.consumer().proxy, channel.util]


def test_publish_sets_the_address_in_every_reference(stopped):
    stopped.set(publish="localhost")
    for reference in references(stopped.start()):
        assert tcp_addresses(orb().object_to_string(reference)) == {("localhost", stopped.port)}


def test_with_two_published_addresses_clients_use_the_one_that_answers(stopped):
    dead = free_port()
    stopped.set(publish=f"127.0.0.1:{dead},127.0.0.1")
    for reference in references(stopped.start()):
        assert tcp_addresses(orb().object_to_string(reference)) == {
            ("127.0.0.1", dead),
            ("127.0.0.1", stopped.port),
        }
        assert not reference._non_existent()


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
def test_a_wildcard_never_appears_in_a_reference(stopped, wildcard):
    require("ip")
    assert "wildcard" in stopped.run("essetcnf", "-s", "-publish", f"[{wildcard}]", status=2).stderr
    stopped.set(host=wildcard, allow="192.0.2.0/24")
    stopped.make()
    script = 'ip link set lo up && ip address add 192.0.2.1/24 dev lo && exec "$0" --foreground'
    stopped.process = subprocess.Popen(
        [*unshare("--net"), "sh", "-c", script, BIN / "esstart"], env=stopped.env
    )
    wait_until(stopped._answers)
    (reference,) = re.findall(r"IOR:\w+", stopped.run("esgetchnlior", "-g", "g", "-c", "c").stdout)
    hosts = {host for host, _ in tcp_addresses(reference)}
    assert hosts and hosts <= {"192.0.2.1", "127.0.0.1", "::1"}


def test_a_corbaname_keeps_a_systems_names_in_one_context(stopped, names):
    names.start().root.bind_new_context([CosNaming.NameComponent("site", "")])
    stopped.set(naming=f"corbaname::{names.address}#site")
    stopped.start().make()
    wait_until(lambda: names.find("site/g/c") and names.find("site/EventChannelFactory"))
    assert names.find("g") is None
