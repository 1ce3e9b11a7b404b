"""Links from one service to another, over IIOP."""

import os
import shutil
import signal
import time
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import pytest
from omniORB import CORBA

from eventservice.client import Keyed, Structured
from eventservice.errors import CommandError, Fenced
from eventservice.proof.system import free_port
from eventservice.stubs import ES
from eventservice.wire import packed
from tests.harness import wait_until
from tests.links.sites import carrying
from tests.relay import Relay


@pytest.fixture
def path(name, near, far):
    for site in (near, far):
        site.channel(f"{name}/c")
    return f"{name}/c"


@pytest.fixture
def relay(far):
    with closing(Relay(far.port)) as made:
        yield made


def test_events_arrive_in_order_with_their_types_headers_and_keys(near, far, name, path):
    near.run("eslink", "add", name, "--from", path, "--to", far.url(path))
    events = [
        Keyed(CORBA.Any(CORBA.TC_ushort, 7), order_key="顧客"),
        Keyed(Structured("d", "t", "n", {"f": 1.5}, {"Priority": 3, "own": "x"}, b"\0\1"), order_key=4),
        *(Keyed({"n": n}, order_key=n % 3 or None) for n in range(50)),
    ]
    near.client.push_many(path, events)

    def seen(event):
        type_code = None if event.structured else event._body._v._d.type.kind
        return event.data, event.order_key, type_code

    assert far.take(path, 52, seen) == near.take(path, 52, seen)
    assert near.await_link(name, queued=0).items() >= {"kind": "service", "error": None, "dead": 0}.items()


def test_a_filter_a_pause_and_a_point_to_point_source(near, far, name, path):
    near.channel(source := f"{name}/queue", ptp=True)
    near.add_link(name, source, far.admin("reference", path=path), where="$.n > 1")
    near.client.push_many(source, [{"n": n} for n in range(4)])
    assert far.take(path, 2) == [{"n": 2}, {"n": 3}]

    near.run("eslink", "pause", name)
    near.client.push(source, {"n": 4})
    time.sleep(0.5)  # for what must not happen
    assert (near.await_link(name, "paused")["queued"], far.take(path)) == (3, [])
    near.run("eslink", "resume", name)
    assert far.take(path, 1) == [{"n": 4}]

    near.await_link(name, queued=2)
    near.run("eslink", "remove", name)
    assert near.take(source) == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("reply", [False, True])
def test_a_lost_request_or_reply_neither_loses_nor_doubles(near, far, name, path, relay, reply):
    near.add_link(name, path, f"corbaloc::{relay.address}/{path}")
    near.await_link(name)
    trap = carrying(relay, reply=reply)
    near.client.push_many(path, range(5))
    trap.wait()
    near.client.push(path, 5)
    near.await_link(name, queued=0)
    assert far.take(path) == list(range(6))


def test_a_request_that_arrives_after_the_link_gave_it_up_is_refused(near, far, name, path, relay):
    near.add_link(name, path, f"corbaloc::{relay.address}/{path}")
    near.await_link(name)
    trap = carrying(relay, reply=False, holds=True)
    near.client.push_many(path, range(5))
    trap.wait()
    (batch,) = near.admin("transactions")["prepared"]
    with pytest.raises(CommandError, match="ends this once it reaches its target"):
        near.admin("rollback_prepared", xid=batch["xid"])

    os.kill(near.helper(), signal.SIGKILL)
    near.await_link(name, queued=0)
    trap.release()
    near.client.push(path, 5)
    near.await_link(name, queued=0)
    assert far.take(path) == list(range(6))


def test_a_ticket_serves_once_and_only_until_the_inlet_is_opened_again(far, path):
    service = far.client.link.service

    def deliver(ticket, mark):
        payload = packed.payload_of(packed.wrap(b"x"))
        batch = ES.LinkBatch("a1", ticket, ES.LinkPosition(mark, 1), ["elsewhere"], [payload], [], [""])
        return service.call("deliver", path, batch)

    first = service.call("open_inlet", path, "a1").ticket
    second = deliver(first, "one")
    for stale in (first, ""):
        with pytest.raises(Fenced):
            deliver(stale, "two")
    assert service.call("open_inlet", path, "a1").position.mark == "one"
    with pytest.raises(Fenced):
        deliver(second, "two")
    with pytest.raises(CORBA.BAD_PARAM):
        service.call("open_inlet", path, "a.1")
    assert far.take(path) == [b"x"]


def test_an_outage_makes_no_dead_letter_and_every_view_gives_its_cause(near, far, name, path):
    near.set(path, redeliver=1, ltrntime=1)
    far.set(path, edmax=3)
    near.client.push_many(path, ["before"])
    near.add_link(name, path, far.url(path))
    near.client.push_many(path, range(10))
    cause = near.await_link(name, "waiting", "holds as many events as it may", queued=7)["error"]

    assert f"{name}: {cause}" in near.run("eslink", "list").stdout
    for page, line in (
        ("healthz", f"\nlink {name}: waiting, 7 queued: {cause}\n"),
        ("metrics", f'eventservice_link_error{{cause="{cause}",link="{name}"}} 1.0'),
        ("metrics", f'eventservice_link_queued_events{{link="{name}"}} 7.0'),
    ):
        wait_until(lambda: line in urlopen(f"http://{near.http}/{page}").read().decode())  # noqa: B023
    assert f'action=link_waiting link={name} cause="{cause}"' in near.log
    assert "7 events queued" in near.run("eslink", "remove", name, status=1).stderr

    assert far.take(path, 10) == list(range(10))
    assert near.await_link(name, queued=0)["dead"] == 0


def test_events_wait_for_a_channel_and_then_for_a_subscription(near, far, name):
    near.channel(path := f"{name}/c")
    near.add_link(name, path, far.url(path))
    near.client.push(path, 1)
    near.await_link(name, "waiting", "no such channel")
    far.make(path)
    near.await_link(name, "waiting", "no consumer is connected")
    far.admin("add_subscription", path=path, name="reader")
    assert far.take(path, 1) == [1]


def test_only_an_event_that_is_refused_for_good_becomes_a_dead_letter(near, far, name, path):
    far.set(path, edsize=1000)
    near.add_link(name, path, far.url(path))
    near.client.push_many(path, [*range(20), "x" * 2000, *range(20, 40)], order_key="k")
    assert near.await_link(name, queued=0)["dead"] == 1
    assert far.take(path) == list(range(40))
    assert "larger than -edsize" in near.run("esevent", "list", path, "--dead", "--json").stdout


def test_two_sites_mirror_a_channel_with_no_echo(near, far, name, path):
    near.add_link(name, path, far.url(path))
    pushed = 0
    for step in range(60):  # the way back is added while events flow
        near.client.push(path, f"near {(pushed := pushed + 1)}")
        if step == 20:
            far.add_link(name, path, near.url(path))
            far.client.push_many(path, ["far 1", Structured(header={"Priority": 1}, body="far 2")])
    for site in (near, far, near, far):
        site.await_link(name, queued=0)
    ours = [f"near {n}" for n in range(1, pushed + 1)]
    for site in (near, far):
        found = [getattr(each, "body", each) for each in site.take(path)]
        assert [each for each in found if "near" in each] == ours
        assert sorted(each for each in found if "far" in each) == ["far 1", "far 2"]


def test_a_mirror_has_no_echo_once_one_side_has_moved_to_another_store(near, name, new_site, tmp_path):
    old = new_site("old")
    for site in (near, old):
        site.channel(path := f"{name}/c")
    old.add_link(name, path, near.url(path))
    near.add_link(name, path, old.start().url(path))
    old.client.push(path, "before")
    assert near.take(path, 1) == old.take(path, 1) == ["before"]
    old.await_link(name, queued=0)
    near.admin("pause_link", name=name)  # or it has yet to find that its target is back
    old.run("esbackup", tmp_path / "new")
    old.kill()

    new = new_site("new").start()
    new.client.push(path, "once")
    wait_until(lambda: (row := new.link(name))["error"] or not row["queued"])
    near.add_link(name, path, new.url(path), replace=True)
    near.admin("resume_link", name=name)
    for site in (new, near):
        site.await_link(name, queued=0)
    assert new.take(path) == near.take(path) == ["once"]


def test_a_mirror_has_no_echo_once_one_side_is_rebuilt_empty(near, far, name, path):
    near.add_link(name, path, far.url(path))
    near.client.push(path, "before")
    near.await_link(name, queued=0)
    near.admin("pause_link", name=name)  # or it has yet to find that its target is another
    far.admin("remove_channels", group=name, names=["c"], force=True)
    far.channel(path)
    far.add_link(name, path, near.url(path))
    far.client.push(path, "once")
    wait_until(lambda: (row := far.link(name))["error"] or not row["queued"])

    near.admin("resume_link", name=name)
    near.await_link(name, "stopped", "replaced")
    near.admin("resume_link", name=name, accept=True)
    for site in (far, near):
        site.await_link(name, queued=0)
    assert (near.take(path), far.take(path)) == (["before", "once"], ["once"])


def test_a_link_onwards_holds_up_a_new_link_only_until_it_has_reached_its_target(near, far, name, path):
    far.channel(last := f"{name}/last")
    far.add_link(name, path, far.url(last))
    far.await_link(name)
    far.admin("pause_link", name=name)
    near.add_link(name, path, far.url(path))
    near.client.push(path, 1)
    near.await_link(name, "waiting", f"its own link {name} has yet to reach its target", queued=1)
    far.admin("resume_link", name=name)
    assert far.take(last, 1) == [1]
    far.admin("pause_link", name=name)
    near.client.push(path, 2)
    assert far.take(path, 2) == [1, 2]


def test_a_volatile_source_that_dies_with_a_batch_on_its_way_goes_on(far, name, new_site, relay):
    near = new_site("near")
    near.channel(path := f"{name}/c", persistent=False)
    far.channel(path)
    near.add_link(name, path, f"corbaloc::{relay.address}/{path}")
    near.start().await_link(name)
    trap = carrying(relay, reply=True, holds=True)
    near.client.push_many(path, range(3))
    trap.wait()
    near.kill()
    trap.cut()
    near.start().client.push(path, "delayed", order_key="k", delay=0.3)
    near.client.push(path, 3, order_key="k")
    assert sorted(map(str, far.take(path, 5))) == ["0", "1", "2", "3", "delayed"]
    near.await_link(name, queued=0, dead=0)
    assert far.ledger(path)["accepted"] == 5


@pytest.mark.parametrize("ring", ["itself", "three", "queues"])
def test_any_other_loop_stops_a_link_before_an_event_comes_back(near, far, name, ring):
    sites = {"itself": [near], "three": [near, far, far], "queues": [near, far]}[ring]
    stops = [(site, f"{name}/c{number}") for number, site in enumerate(sites)]
    for site, path in stops:
        site.channel(path, ptp=ring == "queues")
    links = [(site, f"{name}{number}") for number, site in enumerate(sites)]
    for (site, link), (_, path), (other, target) in zip(links, stops, stops[1:] + stops[:1], strict=True):
        site.add_link(link, path, other.url(target))
    near.client.push(stops[0][1], "once")
    wait_until(lambda: any("a loop" in (site.link(link)["error"] or "") for site, link in links))
    assert near.ledger(stops[0][1])["accepted"] == 1


def test_the_far_side_remembers_through_any_outage_and_a_restore_is_noticed(near, name, new_site, tmp_path):
    far = new_site("far")
    far.set(keytime=1)
    far.channel(path := f"{name}/c")
    near.channel(path)
    near.add_link(name, path, far.url(path))
    near.client.push_many(path, range(3))
    near.await_link(name, "waiting", "cannot connect")
    far.start()
    near.await_link(name, queued=0)
    far.kill()
    shutil.copytree(far.home.store, tmp_path / "backup")  # so it keeps its store id, unlike esbackup's
    far.start()

    # The reply is lost, and the link stays away for longer than the far side keeps keys and sessions.
    with closing(Relay(far.port)) as relay:
        near.add_link(name, path, f"corbaloc::{relay.address}/{path}", replace=True)
        near.await_link(name)
        trap = carrying(relay, reply=True, holds=True)
        near.client.push_many(path, range(3, 5))
        trap.wait()
    trap.cut()
    near.await_link(name, "waiting", queued=2)
    time.sleep(2)
    near.add_link(name, path, far.url(path), replace=True)
    near.await_link(name, queued=0)
    assert far.ledger(path)["accepted"] == 5

    far.kill()
    shutil.rmtree(far.home.store)
    shutil.copytree(tmp_path / "backup", far.home.store)
    far.start()
    near.await_link(name, "stopped", "restored from a backup: it lacks 2 of the 5 events")
    near.client.push(path, 5)
    near.admin("resume_link", name=name)
    near.await_link(name, "stopped", queued=1)
    near.run("eslink", "resume", name, "--accept")
    assert far.take(path, 4) == [0, 1, 2, 5]
    near.await_link(name, queued=0)
    near.run("esevent", "replay", path, "--name", f"link:{name}", "--where", "$ == 3 or $ == 4")
    assert far.take(path, 2) == [3, 4]

    near.await_link(name, queued=0)
    far.admin("remove_channels", group=name, names=["c"])
    far.channel(path)
    near.await_link(name, "stopped", "replaced: it has none of the 6 events")


def test_a_copy_sends_nothing_beside_its_original_and_stops_once_it_replaces_it(
    far, name, new_site, tmp_path
):
    original = new_site("original")
    original.channel(path := f"{name}/c")
    far.channel(path)
    original.add_link(name, path, far.url(path))
    assert original.link(name)["state"] == "down"
    original.start().client.push(path, 1)
    original.await_link(name, queued=0)
    original.admin("pause_link", name=name)
    original.client.push(path, 2)
    original.run("esbackup", tmp_path / "copy")
    original.admin("resume_link", name=name)
    assert far.take(path, 2) == [1, 2]

    copy = new_site("copy")
    copy.admin("resume_link", name=name)
    copy.start().await_link(name, "down", "a copy of one that still runs")
    assert not copy.helper()
    helper = original.helper()
    original.kill()
    wait_until(
        lambda: (
            not Path(f"/proc/{helper}/cmdline").exists() or not Path(f"/proc/{helper}/cmdline").read_bytes()
        )
    )
    copy.admin("make_independent")
    copy.await_link(name, "stopped", "this service was restored from a backup", queued=1)
    assert far.ledger(path)["accepted"] == 2


def test_text_crosses_between_code_sets(near, name, new_site):
    latin = new_site("latin")
    latin.set(codeset="ISO-8859-1")
    for site in (near, latin):
        site.channel(f"{name}/in", ptp=True)
        site.channel(f"{name}/out", ptp=True)
    latin.add_link(name, f"{name}/out", near.url(f"{name}/in"))
    near.add_link(name, f"{name}/out", latin.url(f"{name}/in"))
    latin.start().client.push(f"{name}/out", "café")
    near.client.push_many(f"{name}/out", ["東京", "café"])
    assert near.take(f"{name}/in", 1) == latin.take(f"{name}/in", 1) == ["café"]
    assert near.await_link(name, queued=0)["dead"] == 1


def test_removing_a_link_whose_batch_is_on_its_way_takes_force(near, far, name, path, relay):
    near.channel(source := f"{name}/queue", ptp=True)
    near.add_link(name, source, f"corbaloc::{relay.address}/{path}")
    near.await_link(name)
    trap = carrying(relay, reply=False, holds=True)
    near.client.push(source, 1)
    trap.wait()
    assert "may have arrived" in near.run("eslink", "remove", name, status=1).stderr
    near.add_link(name, source, f"corbaloc::127.0.0.1:{free_port()}/{path}", replace=True)
    assert "may have arrived" in near.run("eslink", "remove", name, status=1).stderr
    near.run("eslink", "remove", name, "--force")
    trap.cut()
    assert (near.admin("transactions")["prepared"], near.take(source)) == ([], [1])
