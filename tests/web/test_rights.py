"""Tokens, roles and address lists."""

import asyncio
import re

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from eventservice.client import connect
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Session, SourceOptions
from eventservice.formats.idl import IdlTypes
from eventservice.tokens import ROLES
from eventservice.web.app import make_app
from eventservice.web.gateway import Gateway
from eventservice.web.holders import Holder, Right
from eventservice.web.rights import CALLS, ROUTES
from tests.commands.shell import push
from tests.web.serving import Channel, Web, ok, problem

# Written out, and not taken from the table, so that widening a right has to be done twice.
VIEW = {
    "channels",
    "clients",
    "object_key",
    "paths",
    "reference",
    "settings",
    "subscriptions",
    "transactions",
}
VIEW |= {"survey", "some_channels", "links"}
ALLOWED = {
    "view": VIEW,
    "supply": {"events", "open", "deliver"},
    "consume": {"receive", "commit", "rollback", "extend", "stream"},
    "operate": VIEW
    | {"stream", "stream_events", "find_events", "event_fates", "end_job", "reclaim", "tidy"}
    | {f"{verb}_events" for verb in ("redo", "replay", "move", "copy")}
    | {f"{verb}_subscription" for verb in ("add", "set", "remove")}
    | {"pause_link", "resume_link"},
}
FOR_ALL_ROLES = {"status", "{channel}"}


def test_every_route_is_in_the_table_and_one_that_is_not_is_closed(web):
    app = make_app(Gateway(web.service.home, IdlTypes()))
    routes = {
        f"{method} {route.path}" if route.methods else f"* {route.path}/{{rest:path}}"
        for route in iter_route_contexts(app.routes)
        for method in (route.methods or {"*"}) - {"HEAD"}
    }
    assert routes == set(ROUTES) - {"HEAD /readyz"}  # FastAPI answers HEAD as GET
    assert [route for route, right in ROUTES.items() if " /v1/" in route and Right.PUBLIC in right] == []
    app.get("/new")(lambda: "open")
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=web.url)
    problem(asyncio.run(client.get("/new")), 404)


def test_each_role_gets_through_exactly_its_own_routes(web):
    holders = {role: web.holder(role) for role in ROLES}
    strangers = [web.anonymous, web.client("es.t1." + "x" * 43), web.client("junk")]
    elsewhere = web.holder("admin", channels=["other/*"])
    for route in (route for route in ROUTES if " /v1/" in route):
        method, template = route.split()
        # No route takes this body, so none does anything.
        request = {"method": method, "url": re.sub(r"{\w+}", "x", template), "content": "{"}
        for stranger in strangers:
            problem(answer := stranger.request(**request), 401)
            assert answer.headers["www-authenticate"] == "Bearer"
        for role, holder in holders.items():
            is_allowed = role == "admin" or template.rpartition("/")[2] in ALLOWED[role] | FOR_ALL_ROLES
            assert (holder.request(**request).status_code == 403) != is_allowed, (role, route)
        if "{channel}" in template:
            problem(elsewhere.request(**request), 403)
    problem(web.anonymous.get("/v1/nothing"), 401)
    problem(holders["admin"].get("/v1/admin/status"), 405)


def test_a_token_for_some_channels_neither_sees_nor_touches_others(web, worker, group):
    ours, theirs = (Channel(web, worker, path, ptp=True) for path in (f"{group}/c", f"{group}x/c"))
    for channel in (ours, theirs):
        push(web.service, channel.path, 1, 2)
        channel.held = channel.receive()
    limited = web.holder("admin", channels=[f"{group}/*"])

    def call(name, /, **arguments):
        return limited.post(f"/v1/admin/{name}", json=arguments)

    assert [row["group"] for row in ok(limited.get("/v1/channels"))] == [group]
    assert ok(call("paths", path="*"))["result"] == [ours.path]
    assert [row["channel"] for row in ok(call("subscriptions"))["result"]] == [ours.path]
    assert [row["channel"] for row in ok(call("transactions"))["result"]["open"]] == [ours.path]
    assert [*ok(call("survey"))["result"]] == [ours.path]
    for name, rule in CALLS.items():  # any call that needs no arguments
        if rule.narrow:
            assert theirs.path not in call(name).text, name
    ok(call("change_settings", group=group, texts={"wtime": "5"}))
    for name, arguments in [
        ("subscriptions", {"path": f"{group}x/*"}),
        ("channels", {"group": "nowhere"}),
        ("clients", {"path": theirs.path}),
        ("settings", {"group": f"{group}x"}),
        ("move_events", {"path": theirs.path, "to": ours.path}),
        ("move_events", {"path": ours.path, "to": theirs.path}),
        ("remove_channels", {"group": f"{group}x", "force": True}),
        ("change_settings", {"texts": {"wtime": "5"}}),
        ("add_token", {"name": "wide", "sha256": "0" * 64, "roles": ["admin"]}),
        ("export_configuration", {}),
    ]:
        assert "only for" in problem(call(name, **arguments), 403), name
    ours.client = limited
    problem(ours.end(held := ours.receive(), "commit", push=[{"channel": theirs.path, "data": 3}]), 403)
    ok(ours.end(held, "commit"))


@pytest.mark.parametrize(
    ("pattern", "covered", "others"),
    [
        ("nb/*", ["nb/a", "nb/*"], ["nbx/a", "x/nb/a", "*"]),
        ("nb/a.*z*q", ["nb/a.zq", "nb/a.xzqzq"], ["nb/abzq", "nb/a.z", "nb/*"]),
        ("*/" + "*a" * 30, ["g/" + "a" * 40], ["g/" + "a" * 60 + "b"]),
    ],
)
def test_patterns(pattern, covered, others):
    assert list(filter(Holder("t", ("view",), "", (pattern,)).covers, covered + others)) == covered


def test_a_token_for_some_subscriptions_reaches_no_other_events(web, group):
    limited = web.holder("consume", "operate", subscriptions=["mail"])
    news, queue = Channel(web, limited, f"{group}/news"), Channel(web, limited, f"{group}/queue", ptp=True)
    ok(limited.post("/v1/admin/add_subscription", json={"path": news.path, "name": "mail"}))
    push(web.service, news.path, "sale")
    assert news.drain(subscription="mail") == ["sale"]
    for refused in (
        limited.post(f"{news.url}/receive", json={"subscription": "billing"}),
        limited.post(f"{queue.url}/receive", json={"subscription": "mail"}),
        limited.get(f"{news.url}/stream"),
        limited.post("/v1/admin/remove_subscription", json={"path": news.path, "name": "billing"}),
        limited.post("/v1/admin/stream_events", json={"path": news.path, "limit": 1}),
    ):
        assert "subscriptions mail" in problem(refused, 403)


def test_a_token_for_some_subscriptions_sees_no_others(web, group):
    limited = web.holder("operate", subscriptions=["mail"])
    web.service.make(path := f"{group}/c", edmax=5)
    web.service.admin("add_subscription", path=path, name="mail", where="$ < 0")
    web.service.admin("add_subscription", path=path, name="hush", addresses="192.0.2.1")
    push(web.service, path, *range(5))
    calls = {"channels": {}, "some_channels": {"paths": [path]}, "transactions": {}, "links": {}}
    calls |= {"subscriptions": {}, "clients": {"path": path}}

    def shown(client):
        return {name: client.post(f"/v1/admin/{name}", json=body) for name, body in calls.items()}

    with connect(web.service.address) as client:
        session = Session(client.link, "hush-worker", path, RetryPolicy(0), SourceOptions("hush"))
        session.receive(1, 5)
        web.service.admin("add_link", name="hush-link", source=path, target=f"webhook:{web.url}")
        web.service.admin("pause_link", name="hush-link")
        whole, own = shown(web.holder("view")), shown(limited)
        web.service.admin("remove_link", name="hush-link")
    assert [name for name in calls if "hush" not in whole[name].text or "hush" in own[name].text] == []
    assert [row["name"] for row in ok(own["subscriptions"])["result"] if row["channel"] == path] == ["mail"]
    assert [row["subscription"] for row in ok(own["clients"])["result"] if row["subscriber"]] == ["mail"]
    for name, body in (
        ("object_key", {"name": "hush"}),
        ("reference", {"subscription": "hush"}),
        ("set_subscription", {"name": "mail", "addresses": "192.0.2.0/24"}),
    ):
        problem(limited.post(f"/v1/admin/{name}", json={"path": path} | body), 403)
    ok(limited.post("/v1/admin/reference", json={"path": path, "subscription": "mail"}))


def test_a_consumer_needs_the_role_supply_to_push_in_its_commit(web, group):
    channel = Channel(web, web.holder("consume"), f"{group}/c", ptp=True)
    push(web.service, channel.path, 1)
    refused = channel.end(channel.receive(), "commit", push=[{"channel": channel.path, "data": 2}])
    assert "supply" in problem(refused, 403)


def test_a_token_stops_working_at_once_and_its_name_does_not_revive_it(web, group):
    old = web.holder("view", name=group)
    ok(old.get("/v1/channels"))
    web.service.admin("remove_token", name=group)
    problem(old.get("/v1/channels"), 401)
    ok(web.holder("view", name=group).get("/v1/channels"))
    problem(old.get("/v1/channels"), 401)


def test_a_refusal_is_logged_with_the_name_and_never_the_secret(web, group):
    token = web.token("view", name=group)
    problem(web.client(token, "127.0.0.9").post("/v1/admin/tokens"), 403)
    for wrong in (token + "x", token * 2):
        problem(web.client(wrong, "127.0.0.9").get("/v1/channels"), 401)
    assert re.findall("token_refused address=127.0.0.9 (.*)", web.log) == [
        f"token={group} status=403",
        f"token={group} status=401",
        "token=- status=401",
    ]
    assert token.rpartition(".")[2] not in web.log


def test_the_address_lists_apply_to_the_http_client(web, worker, group):
    token, lists = web.token("admin"), {"supallow": "127.0.0.1,127.0.0.2", "conallow": "127.0.0.1,127.0.0.3"}
    channel = Channel(web, worker, f"{group}/c", ptp=True, **lists)
    supplier, consumer = web.client(token, "127.0.0.2"), web.client(token, "127.0.0.3")
    consumer.headers["X-Forwarded-For"] = "127.0.0.2"  # only a proxy is believed
    ok(supplier.post(f"{channel.url}/events", json=1))
    assert "-supallow" in problem(consumer.post(f"{channel.url}/events", json=2), 403)
    assert "-conallow" in problem(supplier.post(f"{channel.url}/receive"), 403)
    assert "-conallow" in problem(supplier.get(f"{channel.url}/stream"), 403)
    commit = f"/v1/receipts/{ok(consumer.post(f'{channel.url}/receive'))['receipt']}/commit"
    assert "-supallow" in problem(
        consumer.post(commit, json={"push": [{"channel": channel.path, "data": 3}]}), 403
    )
    ok(consumer.post(commit))
    web.service.set(channel.path, supallow="127.0.0.2")
    assert "esweb's own address" in problem(supplier.post(f"{channel.url}/events", json=4), 403)
    assert channel.ledger()["accepted"] == 1


def test_behind_a_proxy_the_lists_apply_to_the_client_that_it_names(web, worker, group):
    channel = Channel(web, worker, f"{group}/c", ptp=True, supallow="127.0.0.1,127.0.0.2,192.0.2.7")
    with Web(web.service, "--behind-proxy", "127.0.0.2") as behind:
        token = web.token("supply")
        for source, forwarded, status in [
            ("127.0.0.2", "192.0.2.7", 200),
            ("127.0.0.2", "192.0.2.7, 192.0.2.8", 403),
            ("127.0.0.3", "192.0.2.7", 403),
        ]:
            request = {"json": 1, "headers": {"X-Forwarded-For": forwarded}}
            assert behind.client(token, source).post(f"{channel.url}/events", **request).status_code == status
        # The console answers to another name only for what the proxy has received over TLS.
        for source, scheme, status in (("2", "https", 200), ("2", "http", 403), ("3", "https", 403)):
            headers = {"Host": "es.example", "X-Forwarded-Proto": scheme}
            answer = behind.client(None, f"127.0.0.{source}").get("/console/sign-in", headers=headers)
            assert answer.status_code == status
