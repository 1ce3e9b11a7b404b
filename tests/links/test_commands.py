"""eslink's checks, and links in the configuration file."""

import tomllib
from urllib.request import urlopen

import pytest
from omniORB import CORBA

from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Session, SourceOptions
from eventservice.errors import CommandError
from eventservice.link_targets import checked_target, masked, read_secret, secret_in
from tests.harness import wait_until

ESWEB = "https://127.0.0.1:1/v1/channels/g/c"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"target": "127.0.0.1:1"}, "a target is corbaloc:"),
        ({"target": "corbaloc:rir:/NameService"}, "a target is corbaloc:"),
        ({"target": "corbaloc::127.0.0.1:99999/g/c"}, "a target is corbaloc:"),
        ({"target": "IOR:01"}, "a target is corbaloc:"),
        ({"target": "webhook:ftp://127.0.0.1/"}, "is not http"),
        ({"target": "webhook:http://me:hush/1@127.0.0.1/"}, "percent-encode"),
        ({"target": "webhook:http://127.0.0.1/a\r\nb"}, "percent-encode"),
        ({"target": "https://127.0.0.1/hook?hush"}, "or webhook:URL"),
        ({"target": ESWEB}, "give --token-file"),
        ({"target": ESWEB, "secret": "hush\nhush"}, "only the token"),
        ({"target": ESWEB, "secret": "hush", "ca": "hush"}, "no certificate"),
        ({"target": "webhook:http://127.0.0.1:1", "secret": "whsec_hush!"}, "must be base64"),
        ({"secret": "hush"}, "takes no token"),
        ({"ca": "hush"}, "stunnel"),
        ({"where": "$.a >"}, "--where"),
        ({"name": "a:b"}, "a link's name"),
        ({"source": "no/such"}, "no such channel"),
        ({"name": "idle"}, "add --replace"),
        ({"name": "idle", "target": "webhook:http://127.0.0.1:1", "replace": True}, "first remove it"),
    ],
)
def test_bad_input_is_refused_with_its_cause(near, name, given, words):
    arguments = {"name": "new", "source": "idle/c", "target": "corbaloc::127.0.0.1:1/g/c"} | given
    with pytest.raises(CommandError, match=words) as caught:
        near.admin("add_link", **arguments)
    assert "hush" not in str(caught.value) + near.log
    assert [row["name"] for row in near.admin("links")] == ["idle"]


def test_targets_and_token_files_as_people_write_them(tmp_path):
    assert checked_target(" CORBALOC:iiop:1.2@[::1]:2809,:b/g/c\r\n") == "corbaloc:iiop:1.2@[::1]:2809,:b/g/c"
    assert checked_target("Webhook:HTTPS://a/%40b") == "webhook:HTTPS://a/%40b"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert secret_in("\r\n token \r\n\r\n".encode(encoding)) == "token"
    assert read_secret(str(tmp_path)) == read_secret(str(tmp_path / "none")) == ""


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://a/services/T0/hush", "https://a/***"),
        ("https://me:hush@a:8/?hush@hush", "https://***@a:8/***"),
        ("https://[::1]?hush", "https://[::1]/***"),
        ("https://a#hush", "https://a/***"),
        ("https://a/", "https://a/"),
    ],
)
def test_of_a_webhooks_url_only_the_server_is_shown(url, shown):
    for scheme in ("webhook:", " Webhook:"):  # the log has it as it was typed
        assert masked(scheme + url) == scheme + shown
    assert masked(ESWEB) == ESWEB


def test_the_service_reads_no_file_for_a_caller_who_could_not(near, hook, name, tmp_path):
    near.make(path := f"{name}/c")
    (private := tmp_path / "private").write_text("not for the caller")
    near.add_link(name, path, f"{hook.url}/v1/channels/g/c", secret="guess", secret_file=str(private))
    assert wait_until(lambda: hook.requests)[0].headers["Authorization"] == "Bearer guess"
    near.await_link(name, "waiting", "204")


def test_a_link_stops_when_its_subscription_is_removed(near, hook, name):
    near.make(path := f"{name}/c")
    near.add_link(name, path, f"webhook:{hook.url}")
    near.await_link(name)
    near.run("essub", "remove", path, f"link:{name}")
    near.await_link(name, "stopped", "subscription was removed")
    with pytest.raises(CORBA.OBJECT_NOT_EXIST):  # as its helper might, a moment too late
        Session(near.client.link, f"link:{name}", path, RetryPolicy(0), SourceOptions(f"link:{name}"))
    near.add_link(name, path, f"webhook:{hook.url}")
    near.client.push(path, 1)
    assert wait_until(hook.taken) == [1]
    near.await_link(name, queued=0)
    near.run("eslink", "remove", name)
    assert near.admin("subscriptions", path=path) == []


def test_links_go_through_an_export_and_an_import(new_site, tmp_path):
    one, other, file = new_site("one"), new_site("other"), tmp_path / "site.toml"
    (key := tmp_path / "key").write_text("hush")
    one.make("g/c")
    one.add_link("old", "g/c", "corbaloc::127.0.0.1:1/old", where="$.n > 1")
    one.run(
        "eslink", "add", "crm", "--from", "g/c", "--to", "webhook:http://127.0.0.1:1/", "--token-file", key
    )
    file.write_text(exported := one.run("essetcnf", "--export").stdout)
    document = tomllib.loads(exported)
    assert "subscriptions" not in document["channels"]["g/c"]
    assert document["links"] == {
        "crm": {"from": "g/c", "to": "webhook:http://127.0.0.1:1/", "token_file": str(key)},
        "old": {"from": "g/c", "to": "corbaloc::127.0.0.1:1/old", "where": "$.n > 1"},
    }

    assert "+ link crm" in other.run("essetcnf", "--import", file).stdout
    assert other.admin("links") == one.admin("links")
    assert other.admin("documents", kind="link")["crm"]["secret"] == "hush"
    key.write_text("hush-again")
    assert "credentials" in (changed := other.run("essetcnf", "--import", file).stdout)
    assert "hush" not in changed + other.home.log.read_text()

    key.unlink()  # a link that exists keeps its secret, and a new one cannot be made
    assert "No difference" in other.run("essetcnf", "--import", file).stdout
    third = new_site("third")
    assert "token_file must name a file" in third.run("essetcnf", "--import", file, status=2).stderr
    assert third.admin("channels") == []

    one.add_link("crm", "g/c", "webhook:http://127.0.0.1:1/?hush", replace=True)
    document = one.admin("export_configuration")
    assert one.admin("import_configuration", document=document)["changes"] == []
    with pytest.raises(CommandError, match="in place of a secret"):
        third.admin("import_configuration", document=document)


def test_a_worker_may_have_a_name_like_a_links_and_no_link_takes_its_work(near, hook, name):
    near.make(path := f"{name}/c")
    own = f"link:{name}"
    session = Session(near.client.link, own, path, RetryPolicy(0), SourceOptions(own))
    near.client.push(path, 1)
    work = session.work()
    work.confirmed = [event.id for event in session.receive(1, 5)]
    session.prepare(work, f"{own}:1", "", 0)
    metrics = f"http://{near.http}/metrics"
    wait_until(lambda: b"eventservice_prepared_transactions 1.0" in urlopen(metrics).read())
    for _ in ("with its prepared transaction", "and without"):
        with pytest.raises(CommandError, match="give the link another name"):
            near.add_link(name, path, f"webhook:{hook.url}")
        near.admin("rollback_prepared", xid=f"{own}:1")


@pytest.mark.parametrize(
    ("target", "text"),
    [("{}/v1/channels/g/c", "hush1\nhush2"), ("webhook:{}", "whsec_hush!")],
    ids=["esweb", "webhook"],
)
def test_a_token_file_that_is_rewritten_wrongly_is_named_and_not_quoted(
    near, hook, name, tmp_path, target, text
):
    near.make(path := f"{name}/c")
    (file := tmp_path / "token").write_text("hush")
    hook.answer = lambda request: 401
    near.add_link(name, path, target.format(hook.url), secret="hush", secret_file=str(file))
    file.write_text(text)
    near.client.push(path, 1)
    near.await_link(name, "waiting", "the token file", queued=1, dead=0)
    assert "hush" not in near.log


def test_a_change_drops_no_key_or_filter_unasked(near, hook, name):
    near.make(path := f"{name}/c")
    near.add_link(name, path, target := f"webhook:{hook.url}", secret="hush")
    with pytest.raises(CommandError, match="add --replace"):
        near.add_link(name, path, target)
    near.admin("set_subscription", path=path, name=f"link:{name}", where="$.n > 1")
    with pytest.raises(CommandError, match="not sent the old one's token"):
        near.admin("import_configuration", document={"links": {name: {"to": f"{target}/elsewhere"}}})
    document = {"links": {name: {"from": path, "to": target}}}
    assert near.admin("import_configuration", document=document)["changes"] == []
