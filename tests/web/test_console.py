"""An operator's main jobs, in Chromium."""

import re
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from eventservice.client import Keyed, Structured, connect
from tests.harness import require
from tests.web.serving import Web, ok, problem

pytestmark = pytest.mark.xdist_group("browser")  # they share one
expect.set_options(timeout=30_000)

# Offline, and with few processes.
FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --in-process-gpu --disable-software-rasterizer "
    "--disable-site-isolation-trials "
    "--disable-features=RenderDocument,WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI"
)
VIEWPORT = {"width": 1100, "height": 500}
MARKUP = "<img/src=x\tonerror=alert(1)>"


@pytest.fixture(scope="module")
def tab():
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        yield browser.new_page(viewport=VIEWPORT)
        browser.close()


class Operator:
    """One at a browser, who finds things by what they say."""

    def __init__(self, page, web):
        self.page, self.web = page, web

    def sign_in(self, *roles, **limits):
        form = {"token": self.web.token(*roles, **limits)}
        self.page.request.post(f"{self.web.url}/console/sign-in", form=form, max_redirects=0)

    def open(self, address):
        return self.page.goto(f"{self.web.url}/console/{address}")

    def find(self, name, within=None):
        scope = within or self.page.get_by_role("main")
        return scope.get_by_role("button", name=name, exact=True).or_(
            scope.get_by_role("link", name=name, exact=True)
        )

    def press(self, name, within=None):
        with self.page.expect_navigation():
            self.find(name, within).first.click()

    def fill(self, **texts):
        for label, text in texts.items():
            self.page.get_by_label(label.replace("_", " "), exact=True).fill(text)

    def sees(self, *texts):
        for text in texts:
            expect(self.page.get_by_role("main")).to_contain_text(text, use_inner_text=True)

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)


@pytest.fixture
def operator(tab, web):
    """No page may break its content security policy, fail in a script, or ask another host."""
    faults = []

    def note(line):
        if line.type == "error" and not line.text.startswith("Failed to load resource"):
            faults.append(line.text)

    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": note,
        "request": lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url),
    }
    for name, listener in listeners.items():
        tab.on(name, listener)
    yield Operator(tab, web)
    tab.goto(f"{web.url}/console/static/icon.svg")  # keeps its process, and asks for nothing more
    tab.context.clear_cookies()
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    assert not faults


@pytest.fixture
def admin(operator, group):
    """Sees only the test's own group."""
    operator.sign_in("admin", channels=[f"{group}/*"])
    return operator


@pytest.fixture
def client(web):
    with connect(web.service.address) as connected:
        yield connected


def reject(event, tx):
    tx.reject(f"cannot read {MARKUP}")


def test_the_first_page_says_what_is_wrong_and_cures_it(operator, web, client, group):
    (admin := operator).page.goto(web.url)
    admin.fill(Token=web.token("admin", channels=[f"{group}/*"]))
    admin.press("Sign in")
    admin.sees("All is well", "No channels yet")
    full, poisoned = f"{group}/full", f"{group}/poisoned"
    web.service.make(full, edmax=5), web.service.make(poisoned, ptp=True)
    web.service.admin("add_subscription", path=full, name="archive")
    client.push_many(full, range(5)), client.push_many(poisoned, range(3))
    client.process(poisoned, reject, limit=3)
    admin.sees(  # with no reload
        "3 problems",
        f"{full} is full",
        f"Subscription archive of {full} has 5 events and no consumer",
        f"{poisoned} has 3 dead letters",
    )
    admin.press("Double the limit")
    admin.sees("2 problems")
    assert client.push(full, 5)

    admin.press("Redo…")
    admin.sees("This affects 3 dead letters")
    client.push(poisoned, "too late to be counted"), client.process(poisoned, reject, limit=1)
    admin.press("Redo 3 dead letters")
    admin.sees("Redid 3 dead letters")
    assert [web.service.ledger(poisoned)[state] for state in ("queued", "dead")] == [3, 1]

    admin.open("")
    admin.press("End the subscription…")
    admin.press("End the subscription, dropping 6 events")
    admin.sees("Ended the subscription, dropping 6 events")
    assert web.service.admin("subscriptions", path=full) == []


def test_an_event_is_found_shown_with_its_fates_and_replayed(admin, web, client, group):
    path = f"{group}/news"
    web.service.make(path)
    for name in ("mail", "audit", "late"):
        web.service.admin("add_subscription", path=path, name=name)
    client.push_many(path, [Structured("Shop", "Order", fields={"id": 4700 + n}) for n in range(60)])
    client.process(path, lambda *_: None, name="w1", subscription="mail", batch=60, limit=60)
    client.process(path, reject, subscription="audit", limit=12)

    admin.open(f"channels/{path}/events?place=history")
    expect(admin.page.locator("tbody tr").first).to_contain_text("id: 4759")
    admin.press("Older")
    admin.sees("10 events on this page", "id: 4700")
    admin.fill(Filter="$id ==")
    admin.press("Search")
    admin.sees("The filter is wrong")
    admin.fill(Filter="$id < 4750", Contains="11", Pushed_since="5m")
    admin.press("Search")
    admin.sees("1 event, newest first")
    admin.press("#12")
    admin.sees("IDL:omg.org/CosNotification/StructuredEvent:1.0", "id: 4711")
    for name, fate in (("mail", "consumed"), ("audit", "dead"), ("late", "queued")):
        expect(admin.row(name)).to_contain_text(fate)

    admin.press("Replay…")
    admin.page.get_by_label("To the subscription").select_option(label="mail")
    admin.press("Count them")
    admin.press("Replay 1 event")
    admin.sees("Replayed 1 event")
    again = []
    client.process(path, lambda event, _: again.append(event.data.fields), subscription="mail", until_idle=0)
    assert again == [{"id": 4711}]


def test_a_long_move_shows_its_progress_and_can_be_stopped_and_finished(admin, web, client, group):
    source, target = f"{group}/from", f"{group}/to"
    web.service.make(source, ptp=True)
    # A move waits for the target's consumer, which here takes nothing.
    idle = web.service.make(target, ptp=True, edmax=100).consumer()
    client.push_many(source, range(150))
    admin.open(f"channels/{source}/events")
    for number in (1, 3):
        admin.page.get_by_label(f"Event {number}", exact=True).check()
    admin.press("Remove…")
    admin.press("Remove 2 queued events")
    admin.sees("Removed 2 queued events")

    admin.open(f"channels/{source}/events")
    admin.press("Move…")
    admin.fill(To_the_channel=target)
    admin.press("Count them")
    admin.press("Move 148 queued events")
    expect(admin.page.get_by_role("progressbar")).to_be_visible()
    admin.press("Stop")
    admin.sees(re.compile("It was stopped|refuses the rest"))
    idle.proxy.disconnect_pull_supplier()
    web.service.set(target, edmax=1000)
    admin.press("Do the rest…")
    admin.sees("This continues the run")
    admin.page.get_by_role("button", name=re.compile(r"Move \d+")).click()
    admin.sees(re.compile(r"Moved \d+ queued events"))
    moved = []
    client.process(target, lambda event, _: moved.append(event.data), batch=200, until_idle=0)
    assert moved == [1, *range(3, 150)]


def test_channels_and_subscriptions_are_made_changed_and_removed(admin, web, group):
    path = f"{group}/.."  # which a browser would resolve
    admin.open("channels")
    admin.press("Make a channel")
    admin.fill(Name="no slash")
    admin.page.get_by_label("MultiCast").check()
    admin.press("Make the channel")
    admin.sees("GROUP/CHANNEL")
    admin.fill(Name=path)
    admin.press("Make the channel")
    admin.sees("MultiCast", "No subscriptions")

    admin.press("Add a subscription")
    admin.fill(Name="big", Filter="$.total > 100")
    admin.press("Add the subscription")
    admin.press("Change")
    expect(admin.page.get_by_label("Filter")).to_have_value("$.total > 100")
    admin.fill(Filter="$.total > 500")
    admin.press("Save the subscription")
    assert [row["where"] for row in web.service.admin("subscriptions", path=path)] == ["$.total > 500"]

    web.service.set(path, wtime=5, ltime=600)
    admin.press("Settings")
    web.service.set(path, ltime=900)  # a colleague's change, after the form was shown
    admin.fill(Maximum_event_data="many", Wait_time="")
    admin.press("Save the settings")
    admin.sees("Nothing was saved: -edmax takes")
    admin.fill(Maximum_event_data="70")
    admin.press("Save the settings")
    settings = web.service.admin("settings", group=group, channel="..")
    assert {name: each["value"] for name, each in settings.items() if each["source"] == "channel"} == {
        "edmax": 70,
        "ltime": 900,
    }

    admin.press("Block…"), admin.press("Block the channel")
    admin.sees(f"{path} is blocked")
    admin.press("Unblock it")
    assert web.service.ledger(path)["state"] == "started"
    admin.press("Settings"), admin.press("Remove…")
    admin.page.get_by_label("Type the channel's name").fill(path)
    admin.press("Remove the channel")
    admin.sees(f"Removed the channel {path}", "No channels yet")


def test_a_pushed_event_is_seen_live_and_its_text_stays_text(admin, web, client, group):
    name = "<img>%41?#&'"
    path, address = f"{group}/{name}", f"channels/{group}/{quote(name)}"
    web.service.make(path, ptp=True)

    def is_text():
        admin.sees(path, "<img/src=x\\tonerror=alert(1)>")
        assert not admin.page.locator("main img").count()

    admin.open(f"{address}/push")
    admin.fill(Data="{oops")
    admin.press("Push the event")
    admin.sees("is not JSON")
    admin.fill(Data='{"id": 7}')
    admin.press("Push the event")
    admin.sees("Pushed the event", "Latest events", "id: 7")
    client.push_many(path, [Keyed({MARKUP: f"{MARKUP}\u202e"}, order_key=MARKUP)])
    is_text()
    admin.sees("\\u202e")
    seen = []
    client.process(path, lambda event, tx: (seen.append(event.data), reject(event, tx)), limit=2)
    assert seen[0] == {"id": 7}
    admin.press("#2")
    is_text()
    admin.open(f"{address}/events?place=dead&containing={quote(MARKUP)}")
    is_text()


def test_watching_misses_no_event_of_a_burst_or_a_pause(admin, web, client, group):
    path = f"{group}/c"
    web.service.make(path, ptp=True)
    admin.open(f"channels/{path}/watch")
    admin.sees("Waiting for events")
    admin.page.get_by_role("button", name="Live").click()
    client.push_many(path, range(300))
    client.process(path, lambda *_: None, batch=100, limit=100)
    admin.page.get_by_role("button", name="Paused").click()
    admin.sees("#300")
    assert admin.page.locator("tbody code").all_text_contents() == [str(n) for n in range(300)][::-1]
    expect(admin.page.get_by_text("Waiting for events")).to_be_hidden()


def test_a_transaction_in_doubt_is_resolved(operator, web, group):
    channel = web.service.make(f"{group}/c", ptp=True)
    supplier = channel.supplier()
    supplier.begin(), supplier.push("paid")
    channel.util.local_prepare(supplier.proxy, f"{group}-xid")
    web.service.set(**{"2pctime": 1})
    operator.sign_in("admin")
    operator.open("")
    operator.sees("in doubt")
    operator.open(f"channels/{group}/c")
    operator.sees("1 prepared transaction is in doubt")
    web.service.set(**{"2pctime": "default"})
    operator.open("transactions")
    operator.press("Commit…", operator.row(f"{group}-xid"))
    operator.sees("last resort")
    operator.press("Commit it")
    assert channel.ledger()["queued"] == 1


def test_a_link_is_added_and_its_outage_is_reported(operator, web, client, group):
    path = f"{group}/c"
    web.service.make(path)
    operator.sign_in("admin")
    operator.open("links")
    operator.press("Add a link")
    operator.fill(Name=group, From_the_channel=path, To=f"webhook:{web.url}/v1/refuses", Token="kept-secret")
    operator.press("Add the link")
    client.push(path, 1)
    operator.open(f"channels/{path}")
    operator.sees(re.compile(f"The link {group} (cannot deliver|has stopped)"), "It keeps 1 event")
    assert "no consumer" not in operator.page.content()
    operator.press("Change…")
    operator.fill(Filter="$ > 0", To=f"webhook:{web.url}/v1/other?key=kept-secret")
    operator.press("Save the link")
    operator.sees("give its token too")
    operator.fill(Token="kept-secret")
    operator.press("Save the link")
    operator.press("Change", operator.row(path))
    operator.fill(Filter="$ > 5")  # with the target left as it is shown, masked
    operator.press("Save the link")
    for text in (f"{web.url}/***", "$ > 5"):
        expect(operator.row(path)).to_contain_text(text)
    operator.open(f"channels/{path}")
    operator.press("See the link")
    assert "kept-secret" not in operator.page.content() + web.service.log
    web.service.admin("pause_link", name=group)
    operator.open(f"channels/{path}")
    operator.press("Resume it")
    operator.sees(f"Resumed the link {group}")
    operator.open("links")
    operator.press("Remove…", operator.row(path))
    operator.sees("1 event left to send")
    operator.press("Remove the link")
    assert group not in [row["name"] for row in web.service.admin("links")]


def test_a_token_is_made_shown_once_and_removed(operator, web, group):
    operator.sign_in("admin")
    operator.open("do/add-token?roles=admin")  # an address chooses nothing
    operator.fill(Name=group, Only_these_channels=f"{group}/*")
    operator.page.get_by_label("See counts").check()
    operator.press("Make the token")
    holder = web.client(operator.page.locator("#secret").inner_text())
    assert ok(holder.get("/v1/channels")) == []
    assert [row["roles"] for row in web.service.admin("tokens") if row["name"] == group] == [["view"]]
    operator.open("tokens")
    assert f"es.{group}." not in operator.page.content()
    operator.press("Remove…", operator.row(f"{group}/*"))
    operator.press("Remove the token")
    problem(holder.get("/v1/channels"), 401)


def test_it_is_used_by_keyboard_in_the_dark_and_on_a_phone(admin, web, client, group):
    page, path = admin.page, f"{group}/{'long' * 16}"
    web.service.make(path, ptp=True)
    client.push(path, {"text": "long" * 99})
    admin.open("")
    admin.sees("1 problem")
    page.keyboard.press("/"), page.keyboard.type("LONG")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    admin.find(path).focus()
    client.push(path, 2)
    expect(admin.row(path).get_by_role("cell", name="2", exact=True)).to_be_visible()
    with page.expect_navigation():
        page.keyboard.press("Enter")  # the update has left the focus where it was
    admin.sees("Backlog", "Ledger")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.get_by_label("Switch between light and dark").click()
    page.set_viewport_size({"width": 360, "height": 700})
    for address in ("", "channels", *(f"channels/{path}{tab}" for tab in ("", "/events", "/events/1"))):
        admin.open(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
        assert page.get_by_role("banner").bounding_box()["height"] < 110, address
    assert background() != light
    page.set_viewport_size(VIEWPORT)


def test_the_owner_signs_in_by_an_address_and_pages_outlast_the_service(operator, stopped):
    stopped.make(ptp=True)
    with Web(stopped) as web:
        address = stopped.run("esweb", "--sign-in").stdout.strip()
        assert address in web.log
        operator.page.goto(address)
        operator.sees("The service is unavailable")
        assert "key" not in operator.page.url
        stopped.start()
        operator.sees("All is well", "g/c")
        stopped.kill()
        operator.sees("What you see is out of date", "g/c")
        stopped.start()
        expect(operator.page.get_by_role("alert")).to_have_count(0)
    operator.sees("The console does not answer")
    assert "no esweb is running" in stopped.run("esweb", "--sign-in", status=1).stderr
