"""Links to webhooks."""

import json
import os
import signal
import threading
import time
from email.utils import formatdate
from urllib.request import urlopen

import pytest
from standardwebhooks import Webhook

from eventservice.client import Keyed
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Session, SourceOptions
from tests.harness import wait_until

KEY, NEXT_KEY = "whsec_" + "c2VjcmV0" * 4, "whsec_" + "bmV4dCBr" * 4


@pytest.fixture
def path(name, near):
    near.make(f"{name}/c")
    return f"{name}/c"


def test_it_gets_signed_cloud_events_and_no_view_shows_a_secret(near, hook, name, path, tmp_path):
    (key_file := tmp_path / "key").write_bytes(f"\N{BOM}{KEY}\r\n\r\n".encode())
    url = f"webhook:{hook.url.replace('://', '://me:hush%2F1@')}/hush4/hook?code=hush2"
    hook.answer = lambda request: 401
    shown = near.run("eslink", "add", name, "--from", path, "--to", url, "--token-file", key_file).stdout
    near.client.push(path, {"city": "東京"}, order_key="k")
    near.await_link(name, "waiting", "401 Unauthorized", queued=1, dead=0)

    first = hook.requests[0]
    event = Webhook(KEY).verify(first.body, dict(first.headers))
    expected = {"specversion": "1.0", "source": f"/channels/{path}", "partitionkey": "k"}
    assert event.items() >= (expected | {"data": {"city": "東京"}}).items()
    assert "time" in event
    assert first.headers["Content-Type"] == "application/cloudevents+json"
    assert (first.path, first.headers["Authorization"]) == ("/hush4/hook?code=hush2", "Basic bWU6aHVzaC8x")

    for command in (["eslink", "list"], ["eslink", "list", "--json"], ["essetcnf", "--export"]):
        shown += near.run(*command).stdout
    shown += near.log + "".join(
        urlopen(f"http://{near.http}/{p}").read().decode() for p in ("metrics", "healthz")
    )
    assert f"{hook.server_port}/***" in shown and "hush" not in shown and KEY[6:] not in shown

    key_file.write_text(f"{KEY}\n{NEXT_KEY}\n")  # both sign, while the receiver changes over
    hook.answer = lambda request: 204 if " " in request.headers["webhook-signature"] else 401
    near.await_link(name, queued=0)
    last = hook.requests[-1]
    assert Webhook(NEXT_KEY).verify(last.body, dict(last.headers)) == event
    assert last.headers["webhook-id"] == first.headers["webhook-id"]


def test_a_changed_link_keeps_its_backlog_and_what_is_left_out(near, hook, name, path):
    hook.answer = lambda request: 204 if request.path == "/new?code=hush3" else 503
    near.admin("add_link", name=name, source=path, target=f"webhook:{hook.url}/old", secret=KEY)
    near.client.push(path, 1)
    near.await_link(name, "waiting", "503", queued=1)
    near.admin("set_link", name=name, target=f"webhook:{hook.url}/new?code=hush3", secret=NEXT_KEY)
    near.await_link(name, queued=0)
    near.admin("set_link", name=name, where="$ > 2")
    near.client.push_many(path, [2, 3])
    near.await_link(name, queued=0)
    assert set(hook.taken()) == {1, 3}
    last = hook.requests[-1]
    assert Webhook(NEXT_KEY).verify(last.body, dict(last.headers))["data"] == 3
    assert "hush3" not in near.log and NEXT_KEY not in near.log


def test_keys_go_side_by_side_each_in_order_and_a_failing_one_holds_up_no_other(near, hook, name, path):
    together, healed = threading.Barrier(4, timeout=30), threading.Event()

    def answer(request):
        key, number = request.event["data"]
        if key == "bad":
            return 204 if healed.is_set() else 500
        if number == 0:
            together.wait()
        return 204

    hook.answer = answer
    near.add_link(name, path, f"webhook:{hook.url}")
    keys = ["bad", *"abcd"]
    near.client.push_many(path, [Keyed([key, n], order_key=key) for n in range(10) for key in keys])
    near.await_link(name, "waiting", "500", queued=10)
    healed.set()
    near.await_link(name, queued=0, dead=0)
    for key in keys:
        assert [n for its_key, n in hook.taken() if its_key == key] == list(range(10))
    assert len({request.headers["webhook-id"] for request in hook.requests}) == 50


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_holds_back_every_key(near, hook, name, path, as_date):
    times = []

    def answer(request):
        times.append(time.time())
        if len(times) > 1:
            return 204
        return 429, {"Retry-After": formatdate(times[0] + 2, usegmt=True) if as_date else "1"}

    hook.answer = answer
    near.add_link(name, path, f"webhook:{hook.url}")
    near.client.push(path, 1, order_key="a")
    near.await_link(name, "waiting", "429 Too Many Requests, with Retry-After")
    near.client.push(path, 2, order_key="b")
    near.await_link(name, queued=0)
    assert sorted(hook.taken()) == [1, 2] and times[1] - times[0] >= 1


def test_what_each_status_means(near, hook, name, path):
    hook.answer = lambda request: (307, {"Location": f"{hook.url}/elsewhere"})
    near.add_link(name, path, f"webhook:{hook.url}/hook")
    near.client.push_many(path, [413, 204, 422, 400, 204], order_key="k")
    near.await_link(name, "waiting", "follows no redirect", queued=5)
    hook.answer = lambda request: request.event["data"]
    near.await_link(name, queued=0, dead=3)
    assert {request.path for request in hook.requests} == {"/hook"}
    letters = json.loads(near.run("esevent", "list", path, "--dead", "--json").stdout)
    assert [letter["reason"][:23] for letter in letters] == [
        f"the target answered {n}" for n in (413, 422, 400)
    ]

    near.client.push(path, 410)
    near.await_link(name, "stopped", "410 Gone", queued=1)
    hook.answer = lambda request: 204
    near.admin("resume_link", name=name)
    near.await_link(name, queued=0, dead=3)


def test_a_receiver_that_rejects_everything_is_an_outage_across_restarts(new_site, hook):
    near = new_site("near")
    near.make(path := "g/c")
    near.add_link("a", path, f"webhook:{hook.url}")
    near.start()
    for dead in (0, 5):  # before it has taken any event, and after
        hook.answer = lambda request: 400
        near.client.push_many(path, range(30))
        near.await_link("a", "waiting", "check the receiver", queued=30 - dead, dead=dead)
        near.kill()
        hook.requests.clear()
        near.start()
        wait_until(lambda: len(hook.requests) > 16)
        near.await_link("a", "waiting", "check the receiver", queued=30 - dead, dead=dead)
        hook.answer = lambda request: 204
        near.await_link("a", queued=0, dead=dead)


@pytest.mark.parametrize("ending", ["fenced", "timed out"])
def test_a_helper_that_dies_before_it_prepares_counts_against_no_event(new_site, hook, ending):
    near = new_site("near")
    near.make(path := "g/c", redeliver=1, ltrntime=1 if ending == "timed out" else 60)
    near.add_link("a", path, f"webhook:{hook.url}")
    near.admin("pause_link", name="a")
    near.start().client.push(path, 1)
    dying = Session(near.client.link, "link:a", path, RetryPolicy(0), SourceOptions("link:a"))
    assert dying.receive(1, 5)
    if ending == "fenced":  # as by the next helper
        Session(near.client.link, "link:a", path, RetryPolicy(0), SourceOptions("link:a"))
    wait_until(lambda: not near.admin("transactions")["open"])
    assert [row["failures"] for row in near.listing(path=path)] == [0]


def test_neither_a_slow_answer_nor_a_kill_counts_against_an_event(near, hook, name, path):
    near.set(path, redeliver=1, ltrntime=1)
    release = threading.Event()
    hook.answer = lambda request: release.wait(30) and 204
    near.add_link(name, path, f"webhook:{hook.url}")
    near.client.push(path, "slow")
    wait_until(lambda: hook.requests)
    os.kill(near.helper(), signal.SIGKILL)
    wait_until(lambda: len(hook.requests) == 2)
    time.sleep(1.2)
    release.set()
    near.await_link(name, queued=0, dead=0)
    assert len(hook.requests) == 2
