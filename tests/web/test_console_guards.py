"""What the console refuses, and its arithmetic. These need no browser."""

import html
import json
import re
import resource

import pytest
from omniORB import CORBA

from eventservice.client import connect
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Session, SourceOptions
from eventservice.web.console import app
from eventservice.web.console.actions import ACTIONS
from eventservice.web.console.jobs import ALL
from eventservice.web.console.trends import HOUR, MAX_POINTS, Trends
from eventservice.web.holders import Holder
from eventservice.web.rights import CALLS, PAGES
from tests.harness import wait_until
from tests.web.samples import ORDER
from tests.web.serving import Web


class Visitor:
    def __init__(self, web, *roles, **limits):
        self.http = web.client(None)
        self.token = web.token(*roles, **limits)
        self.answer = self.http.post("/console/sign-in", data={"token": self.token})

    def get(self, address, **options):
        return self.http.get(
            f"/console/{address.removeprefix('/console/')}", follow_redirects=True, **options
        )

    def post(self, address, headers=None, **form):
        if "csrf" not in form:
            form["csrf"] = hidden(self.get("channels?q=none"), "csrf")
        return self.http.post(f"/console/{address.removeprefix('/console/')}", data=form, headers=headers)


def hidden(page, name):
    return re.search(f'name="{name}" value="(.*?)"', page.text)[1]


def text(page):
    return html.unescape(page.text)


@pytest.fixture
def path(web, group):
    web.service.make(f"{group}/c", ptp=True)
    with connect(web.service.address) as client:
        client.push(f"{group}/c", "a secret")
    return f"{group}/c"


def test_every_page_needs_a_sign_in_and_its_right_from_the_table(web, group, path):
    assert {*app.SHOWN, *app.POSTED_TOO, "sign-out"} == PAGES.keys()
    visitors = {role: Visitor(web, role) for role in ("view", "operate")}
    for page, right in PAGES.items():
        address = page.format(group=group, channel="c", event=1, action="x", verb="x", job="x")
        method = "POST" if page == "sign-out" else "GET"
        assert (
            web.anonymous.request(method, f"/console/{address}")
            .headers["location"]
            .startswith("/console/sign-in")
        )
        for role, visitor in visitors.items():
            answer = visitor.get(address)
            assert (answer.status_code != 403) == Holder("", (role,), "").has(right), (page, role)
            assert "default-src 'none'" in answer.headers["content-security-policy"]
            assert role != "view" or "a secret" not in answer.text
    assert Visitor(web, "supply", "consume").answer.status_code == 403


def test_every_change_needs_its_calls_right_and_channel(web, group, path):
    operator, outsider = Visitor(web, "operate"), Visitor(web, "admin", channels=["other/*"])
    form = {"path": path, "confirm": path, "name": "n", "id": 1, "xid": "x", "setting": "edmax", "value": 1}
    form |= {"roles": "admin", "source": path, "target": "webhook:http://127.0.0.1:9", "to": "other/c"}
    changes = {f"do/{name}": each.call for name, each in ACTIONS.items()}
    changes |= {f"jobs/{name}?before=9": each.call for name, each in ALL.items()}
    for address, call in changes.items():
        refused = [outsider] + [operator] * (not Holder("", ("operate",), "").has(CALLS[call].right))
        for visitor in refused:
            assert visitor.post(address, **form).status_code in (403, 404), address
    assert operator.post(f"channels/{path}/settings", **{"set-edmax": 1}).status_code == 403
    assert (web.service.ledger(path)["queued"], web.service.ledger(path)["edmax"]) == (1, 1_000_000)
    wait_until(lambda: path in operator.get(f"channels?q={group}/").text)
    for address in ("", "channels", "transactions", "links"):
        assert path not in outsider.get(address).text
    for address in ("", "/events", "/events/1", "/settings", "/watch"):
        assert outsider.get(f"channels/{path}{address}").status_code == 403
    assert "Remove…" not in text(operator.get(f"channels/{path}/events"))


def test_the_cookie_is_guarded_and_ends_with_its_token_or_at_signing_out(web):
    leaving, removed = Visitor(web, "view"), Visitor(web, "view")
    cookie = leaving.answer.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and leaving.token not in cookie
    assert leaving.http.get("/v1/channels", headers={"Cookie": cookie}).status_code == 401
    leaving.post("sign-out")
    assert web.anonymous.get("/console/", headers={"Cookie": cookie}).status_code == 303
    assert removed.get("").url.path == "/console/"
    web.service.admin("remove_token", name=removed.token.split(".")[1])
    assert removed.get("").url.path == "/console/sign-in"
    assert leaving.token not in web.log + web.service.log


def test_signing_in_leads_back_to_a_shared_address_and_nowhere_else(web):
    http, shared = web.client(None), "/console/channels?q=a%26b&sort=dead"
    back = html.unescape(hidden(http.get(shared, follow_redirects=True), "back"))
    for given, expected in ((back, shared), ("//elsewhere.invalid/console/", "/console/")):
        answer = http.post("/console/sign-in", data={"token": f" {web.token('view')}\r\n", "back": given})
        assert answer.headers["location"] == expected
    for wrong in (http.get("/console/sign-in?key=guess"), http.post("/console/sign-in", data={"token": "x"})):
        assert wrong.status_code in (401, 403) and "set-cookie" not in wrong.headers


def test_forms_from_elsewhere_and_other_hosts_are_refused(web, path):
    admin, stop = Visitor(web, "admin"), f"do/stop?path={path}"
    others = hidden(Visitor(web, "admin").get("tokens"), "csrf")
    answers = [admin.post(stop, csrf=csrf) for csrf in ("", others)]
    for header in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        answers += admin.post(stop, header), admin.post("sign-in", header, token=admin.token)
    answers += [admin.get("sign-in", headers={"Host": host}) for host in ("a.invalid", "127.0.0.1.a.invalid")]
    assert {answer.status_code for answer in answers} == {403}
    assert admin.get(stop).status_code == 200 and web.service.ledger(path)["state"] == "started"
    assert admin.post(stop, {"Origin": web.url}).status_code == 303
    assert f"token={admin.token.split('.')[1]} address=127.0.0.1 call=switch_channels" in web.service.log


def test_a_form_that_is_sent_twice_replays_once(web, path):
    with connect(web.service.address) as client:
        client.process(path, lambda *_: None, limit=1)
    operator = Visitor(web, "operate")
    count = operator.get(f"jobs/replay?path={path}&place=history&containing=SECRET")
    for _ in range(2):
        running = operator.post(count.url.raw_path.decode(), once=hidden(count, "once")).headers["location"]
        while "<progress" in (outcome := operator.get(running).text):
            pass
        assert "Replayed 1 event." in outcome
    assert web.service.ledger(path)["queued"] == 1
    assert "SECRET" not in web.service.log


def test_bad_addresses_get_a_page_that_says_why(web, path):
    admin = Visitor(web, "admin")
    for address, status, words in (
        ("nowhere", 404, "no such page"),
        ("static/nothing.js", 404, "no such page"),
        ("channels/no/such", 404, "no channel no/such"),
        ("do/remove-channel", 404, "no channel"),
        ("channels?page=-1", 400, "whole number"),
        (f"channels/{path}/events/{'9' * 30}", 400, "whole number"),
        (f"channels/{path}/events/0", 404, "is not here"),
        (f"channels/{path}/events?since=teatime", 400, "is not a time"),
        (f"channels/{path}/events?since=1h&until=2h", 400, "ends before it begins"),
        (f"channels/{path}/events?where=$.nope==1", 200, "nope"),
        (f"channels/{path}/events?place=moon", 400, "one of these places"),
        (f"jobs/redo?path={path}&place=history", 400, "does not apply"),
        (f"jobs/move?path={path}&to=no/such", 404, "no such channel"),
        (f"jobs/end?path={path}&id=7", 404, "no subscription 7"),
        ("running/gone", 404, "goes on where it stopped"),
    ):
        page = admin.get(address)
        assert (page.status_code, words in text(page).lower()) == (status, True), address


def test_any_payload_can_be_listed_and_shown_within_bounds(web, group):
    path, deep = f"{group}/volatile", 0
    web.service.make(path, ptp=True, persistent=False)
    for _ in range(40):
        deep = [deep]
    shown = [
        (None, "null"),
        (float("nan"), "NaN"),
        (1 << 20_000, "0x1000"),
        ("lone \ud800", "lone \\ud800"),
        (b"\xfe" * 1_000_000, "only its beginning"),
        (deep, "only its beginning"),
        (list(range(20_000)), "only its beginning"),
        ({}, "Dictionary"),
    ]
    with connect(web.service.address) as client:
        client.push_many(path, [data for data, _ in shown])
        client.push(path, "later", delay=600)
    admin = Visitor(web, "admin")
    admin.post(f"channels/{path}/push", data=json.dumps(ORDER), type_name="Shop::Order")
    expected = [*(words for _, words in shown), "Due at", "Shop/Order:1.0"]
    ids = sorted(row["id"] for row in web.service.listing(path=path))
    for number, words in zip(ids, expected, strict=True):
        page = admin.get(f"channels/{path}/events/{number}")
        assert words in text(page) and len(page.text) < 500_000, number
    assert admin.get(f"channels/{path}/events").text.count(f"{path}/events/") == 10
    page, watched = admin.get(f"channels/{path}/watch"), 0
    while f"{path}/events/" in page.text or "behind" in page.text:
        watched += page.text.count(f"{path}/events/")
        page = admin.get(re.search('data-next="(.*?)"', page.text)[1])
    assert watched == 9  # the delayed one is not due


def test_watching_says_where_events_have_gone_and_keeps_to_conallow(web, group):
    path, operator = f"{group}/volatile", Visitor(web, "operate")
    web.service.make(path, ptp=True, persistent=False)
    first = operator.get(f"channels/{path}/watch").text
    with connect(web.service.address) as client:
        client.push_many(path, ["first-one", "second-one"])
        client.process(path, lambda *_: None, batch=1, limit=1)
    later = operator.get(re.search('data-next="(.*?)"', first)[1]).text
    assert "may be missing" not in first and "may be missing" in later and "second-one" in later
    web.service.set(path, conallow="192.0.2.1")
    assert operator.get(f"channels/{path}/watch").status_code == 403


def test_a_limited_token_is_offered_only_what_it_may_do(web, group):
    web.service.make(path := f"{group}/c")
    for name in ("mine", "theirs"):
        web.service.admin("add_subscription", path=path, name=name)
    page = text(Visitor(web, "operate", subscriptions=["mine"]).get(f"channels/{path}"))
    assert "name=mine" in page and not re.search("theirs|/events|/watch|jobs/end", page)
    admin = Visitor(web, "admin", channels=[f"{group}/*"])
    assert "add-link" not in admin.get("links").text and "of a quota" not in admin.get("").text


def test_a_name_with_blanks_at_its_ends_is_not_taken_for_another(web, group):
    channel, admin = web.service.make(path := f"{group}/c", tran=True), Visitor(web, "admin")
    with connect(web.service.address) as client:
        for name in ("mail", "mail "):
            Session(client.link, f"{group}{len(name)}", path, RetryPolicy(0), SourceOptions(name))
    assert admin.post(f"do/change-subscription?path={path}&name=mail+", where="$ > 1").status_code == 303
    rows = web.service.admin("subscriptions", path=path)
    assert {row["name"]: row["where"] for row in rows} == {"mail": None, "mail ": "$ > 1"}

    for xid in (group, f"{group} "):
        (supplier := channel.supplier()).begin()
        supplier.push(2)
        channel.util.local_prepare(supplier.proxy, xid)
    admin.post(f"do/commit?xid={group}+")
    left = [row["xid"] for row in web.service.admin("transactions")["prepared"] if path in row["channels"]]
    web.service.admin("rollback_prepared", xid=group)
    assert left == [group]


def test_each_quota_is_doubled_where_it_is_set_and_a_full_disk_is_reported(service):
    supplier = service.make("g/-c", ptp=True).supplier()
    supplier.push(*["x" * 10_000] * 17)
    with Web(service) as web:
        admin = Visitor(web, "admin")
        for scope, whose in (("g/-c", "its"), ("g", "its group's"), ("", "the service's")):
            service.set(scope, quota="200K")
            button = f'action="([^"]*)">(?:<input[^>]*>|\\s)*<button[^>]*>Double {whose} quota'
            found = wait_until(lambda button=button: re.search(button, text(admin.get(""))))
            assert admin.post(found[1]).status_code == 303
            group, _, channel = scope.partition("/")
            assert service.admin("settings", group=group, channel=channel)["quota"]["value"] == 400 << 10
            service.set(scope, quota="default")

        size = service.admin("status")["disk_bytes"] + (2 << 20)
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (size, size))
        supplier.begin(), supplier.push(*["x" * 1_000_000] * 8)
        with pytest.raises(CORBA.SystemException):
            supplier.commit()
        assert "The disk is full" in admin.get("").text


def test_rates_are_averages_and_a_days_backlog_stays_small():
    trends = Trends()
    for now in range(1000, 1000 + 24 * HOUR, 5):
        trends.add({"g/rising": [3 * now, now, 0, 0], "g/idle": [7, 7, 0, 0]}, now)
    assert trends.rates == {"g/rising": (3, 2)}
    chart = trends.chart("g/rising")
    points = [tuple(map(float, each.split(","))) for each in chart.points.split()]
    assert (chart.end - chart.start, chart.top) == (HOUR, 100_000)
    assert MAX_POINTS / 4 < len(points) <= MAX_POINTS
    for x, y in points:
        assert 100 - y == pytest.approx((chart.start + x * HOUR / 100) / 1000, abs=0.2)
    assert trends.chart("g/idle").points == "0.0,12.5 100.0,12.5"
    trends.add({"g/rising": [1, 1, 0, 0]}, chart.end + 5)  # made anew
    assert trends.rates == {}
