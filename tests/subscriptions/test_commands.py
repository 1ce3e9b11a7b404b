"""essub, and what the other commands and the library do with subscriptions."""

import subprocess
import time
import tomllib
import warnings

import pytest
from omniORB import CORBA

from eventservice.client import IncompleteHistory, connect
from eventservice.stubs import ES
from tests.commands.shell import data, failure, push, sh
from tests.harness import BIN, Channel, Service, free_port, orb, wait_until
from tests.operations.test_http import metrics
from tests.subscriptions.parts import declare, on_both_engines, payloads, row, rows, work


@on_both_engines
def test_one_declared_with_the_service_stopped_collects_from_its_start_and_across_a_kill(stopped):
    stopped.make()
    result = stopped.run("essub", "add", "g/c", "請求%", "--where", "$ > 1")
    assert (result.stdout, result.stderr) == (f"{stopped.url('g/c/請求%')}\n", "")
    reference = sh(stopped, "esgetchnlior -g g -c c --subscription 請求%")
    push(stopped.start(), "g/c", 1, 2, 3)
    stopped.restart()
    assert sh(stopped, "esgetchnlior -g g -c c --subscription 請求%") == reference
    (listed,) = data(stopped, "essub list")
    assert 0 < listed["oldest"] < 120
    wanted = {"channel": "g/c", "name": "請求%", "consumers": 0, "queued": 2, "dead": 0, "where": "$ > 1"}
    assert listed.items() >= wanted.items()
    channel = Channel(stopped, "g/c")
    for text, number in ((result.stdout, 2), (reference, 3)):
        channel.object = orb().string_to_object(text.strip())._narrow(ES.EventChannel)
        assert channel.consumer().pull() == number


def test_the_address_is_the_published_one(stopped):
    stopped.make()
    stopped.set(publish="127.0.0.2:4711,[::1]")
    address = f"corbaloc::127.0.0.2:4711,:[::1]:{stopped.port}/g/c/s\n"
    assert sh(stopped, "essub add g/c s") == address


def test_adding_twice_is_harmless_and_bad_input_changes_nothing(service):
    service.make(), service.make("g/ptp", ptp=True), service.make("g/volatile", persistent=False)
    address = declare(service, options="--from 127.0.0.0/30").address
    assert declare(service, options="--from 127.0.0.0/30").address == address
    before = data(service, "essub list")
    for line, status, words in [
        ("add g/c s --where '$ > 1'", 1, "essub set"),
        ("add g/c t --where '$ >'", 2, "--where"),
        ("add g/c t --from 127.0.0.2", 2, "overlaps"),
        ("add g/c t --from nowhere", 2, "--from"),
        ("add g/c t --since soon", 2, "--since"),
        ("add g/c a/b", 2, "name"),
        ("add g/c ''", 2, "name"),
        ("add g/ptp t", 2, "Point-To-Point"),
        ("add g/volatile t --since 1h", 2, "no history"),
        ("add g/none t", 1, "no such channel"),
        ("add c t", 2, "GROUP/CHANNEL"),
        ("set g/c s", 2, "what to change"),
        ("set g/c s --where '$ >'", 2, "--where"),
        ("set g/c s --since 1h", 2, "esevent replay"),
        ("set g/c s --forget w", 1, "no such worker"),
        ("set g/c t --where TRUE", 1, "no subscription t"),
        ("remove g/c t", 1, "no subscription t"),
        ("list none/*", 1, "no such group"),
    ]:
        assert words in failure(service, f"essub {line}", status)
    assert "no subscription t" in failure(service, "esgetchnlior -g g -c c --subscription t")
    assert "--where" in failure(service, "espull g/c --where '$ >'", 2)
    assert data(service, "essub list") == before


@on_both_engines
def test_set_changes_what_it_collects_and_remove_needs_force_for_a_backlog(service):
    service.make(chkcon="no")
    subscription = declare(service, options="--where '$ < 10'")
    push(service, "g/c", 1, 11)
    sh(service, "essub set g/c s --where '$ > 10'")
    service.restart()
    push(service, "g/c", 2, 12)
    sh(service, "essub set g/c s --where ''")
    push(service, "g/c", 3, 4)
    consumer = subscription.consumer()
    assert [consumer.pull() for _ in range(3)] == [1, 12, 3]
    assert "--force" in failure(service, "essub remove g/c s")
    assert "backlog of 1 event" in sh(service, "essub remove g/c s --force")
    for call in (consumer.try_pull, subscription.consumer):
        with pytest.raises(CORBA.OBJECT_NOT_EXIST):
            call()
    service.restart()
    assert (rows(service), service.ledger()["queued"], service.ledger()["removed"]) == ([], 0, 1)


def test_listing_commands_take_a_group_or_all(service):
    for path in ("g/a", "g/b", "h/c"):
        service.make(path)
        declare(service, path=path)
        push(service, path, {"id": 1}, {"id": path})
    service.make("g/volatile", persistent=False).consumer()
    assert [
        (each["channel"], each["name"], each["consumers"]) for each in data(service, "essub list g/*")
    ] == [
        ("g/a", "s", 0),
        ("g/b", "s", 0),
        ("g/volatile", None, 1),
    ]
    assert len(data(service, "essub list *")) == len(sh(service, "essub list").splitlines()) - 1 == 4
    assert [each["channel"] for each in data(service, "esmonitor g/*")] == ["a", "b", "volatile"]
    assert [each["channel"] for each in data(service, "esmonitor g/b")] == ["b"]
    assert [each["channel"] for each in data(service, "esevent list * -n 5")] == [
        *["g/a"] * 2,
        *["g/b"] * 2,
        "h/c",
    ]
    assert "first 2" in service.run("esevent", "list", "g/*", "-n", 2).stderr
    assert "own ids" in failure(service, "esevent show g/* 1", 2)
    assert "no such channel" in failure(service, "esevent remove g/* --all")

    work(service, "g/b", subscription="s")
    result = service.run("esevent", "show", "g/*", "--history", "--where", "$.id == 'g/b'")
    assert result.stdout.startswith("Event 2 of g/b: consumed") and result.stdout.count("Event") == 1
    assert not result.stderr
    assert sh(service, """esevent list g/* --where "$.id == 'g/a'" """).splitlines()[1].split()[:2] == [
        "g/a",
        "2",
    ]


@on_both_engines
@pytest.mark.parametrize("ptp", [True, False])
def test_one_command_replays_exactly_what_one_worker_consumed_lately(service, ptp):
    service.make(ptp=ptp)
    pool = {} if ptp else {"subscription": "s"}
    if not ptp:
        declare(service), declare(service, "other")
    push(service, "g/c", *range(10))
    assert work(service, name="w2", limit=2, **pool) == [0, 1]
    release = time.time()
    for name, events in (("w1", [2, 3]), ("w2", [4, 5]), ("w22", [6, 7]), ("w2", [8]), ("w1", [9])):
        assert work(service, name=name, limit=len(events), **pool) == events
    if not ptp:
        assert work(service, name="w3", subscription="other", limit=5) == [0, 1, 2, 3, 4]
    service.restart()
    assert payloads(service, f"g/c --by w2 --ended-until {release}") == [0, 1]
    assert data(service, "esevent replay g/c --by w2 --ended-since 2h --dry-run")["replayed"] == 5
    assert data(service, f"esevent replay g/c --by w2 --ended-since {release}")["replayed"] == 3
    assert work(service, name="w1", **pool) == [4, 5, 8]
    if not ptp:
        assert work(service, name="w3", subscription="other") == [5, 6, 7, 8, 9]


def test_by_also_takes_the_subscription_or_host_of_a_consumer_with_no_name(service):
    service.make()
    first, second = (declare(service, name).consumer() for name in ("s", "t"))
    push(service, "g/c", 1, 2)
    assert (first.pull(), second.drain()) == (1, [1, 2])
    found = {by: payloads(service, f"g/c --by {by}") for by in ("s", "t", "127.0.0.1", "127.0.0")}
    assert found == {"s": [1], "t": [1, 2], "127.0.0.1": [1, 1, 2], "127.0.0": []}
    sh(service, "esevent replay g/c --by s")
    assert (first.drain(), second.drain()) == ([2, 1], [])


def test_conditions_on_history_never_select_queued_events(service):
    service.make(ptp=True)
    push(service, "g/c", 1, 2)
    work(service, name="w", limit=1)
    for line in ("remove g/c --by w", "remove g/c --ended-since 1h", "list g/c --dead --by w"):
        assert "--history" in failure(service, f"esevent {line}", 2)
    assert "later than" in failure(service, "esevent list g/c --ended-since 1h --ended-until 2h", 2)
    assert data(service, "esevent remove g/c --history --by w")["removed"] == 1
    assert payloads(service, "g/c") == [2]


def test_espull_and_the_library_attach_by_name(service):
    service.make()
    declare(service)
    push(service, "g/c", 1, 2, 3, 4, 5)
    assert sh(service, "espull g/c --subscription s -n 2") == "1\n2\n"
    with connect(service.address) as client:
        with client.consumer("g/c", subscription="s") as consumer:
            assert consumer.pull().data == 3
        with pytest.raises(CORBA.OBJECT_NOT_EXIST, match="essub add"):
            client.consumer("g/c", subscription="t")
    assert sh(service, "espull g/c --subscription s --where '$ > 4' -n 1") == "5\n"
    assert work(service, subscription="s") == [4]
    assert sh(service, "espull g/c --since 1h --where '$ < 3' --idle 0.1") == "1\n2\n"


@on_both_engines
@pytest.mark.parametrize("keep", [0, 1])
def test_since_says_when_history_does_not_reach_back(service, keep):
    service.make(keep=keep)
    result = service.run("essub", "add", "g/c", "s", "--since", "1h")
    assert not result.stderr  # nothing has been lost yet
    push(service, "g/c", "lost")
    work(service, subscription="s")
    wait_until(lambda: not service.ledger()["history"])
    after = time.time()
    push(service, "g/c", "kept")
    for line in (["essub", "add", "g/c", "t"], ["espull", "g/c", "-n", 1]):
        result = service.run(*line, "--since", "1h")
        assert "does not reach back" in result.stderr and len(result.stderr.splitlines()) == 1
        assert len(result.stdout.splitlines()) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(IncompleteHistory):
        work(service, name="w", since="1h")
    with pytest.warns(IncompleteHistory) as caught:
        assert work(service, name="w", since="1h") == ["kept"]
    assert caught[0].filename.endswith("parts.py") and after - 60 < caught[0].message.complete_since <= after


def test_since_is_quiet_when_history_reaches_back(service):
    service.make(keep=1)
    declare(service)
    push(service, "g/c", "lost")
    work(service, subscription="s")
    wait_until(lambda: not service.ledger()["history"])
    service.set("g/c", keep=3600)
    since = time.time()
    push(service, "g/c", "kept")
    with warnings.catch_warnings(action="error"):
        assert work(service, since=since) == ["kept"]


def test_espull_says_why_it_is_kept_waiting(service, tmp_path):
    service.make(ptp=True)
    push(service, "g/c", "hello")
    sh(service, "esstopchnl -g g -c c")
    with (errors := tmp_path / "errors").open("w") as file:
        words = [BIN / "espull", "g/c", "-n", "1"]
        with subprocess.Popen(words, env=service.env, stdout=subprocess.PIPE, stderr=file) as espull:
            try:
                assert "stopped" in wait_until(errors.read_text)
            finally:
                sh(service, "esstartchnl -g g -c c")
            assert espull.stdout.read() == b"hello\n"
    assert len(errors.read_text().splitlines()) == 1


# ---- The configuration ----


def imported(service, tmp_path, text, options=""):
    (tmp_path / "site.toml").write_text(text)
    return f"essetcnf --import {tmp_path}/site.toml {options}"


@on_both_engines
def test_named_subscriptions_are_exported_and_imported(service, tmp_path):
    source = Service(tmp_path / "source").start()
    try:
        source.make(), source.make("g/volatile", persistent=False)
        declare(source, options="--where '$ > 1' --from 192.0.2.0/24"), declare(source, path="g/volatile")
        work(source, name="red", subscription="the pool", where="$ == 1")
        work(source, subscription="the pool", where="$ == 2")
        work(source, name="anonymous")
        text = "[channels" + sh(source, "essetcnf --export").partition("[channels")[2]
    finally:
        source.kill()
    channels = tomllib.loads(text)["channels"]
    assert channels["g/c"]["subscriptions"] == {
        "s": {"where": "$ > 1", "from": "192.0.2.0/24"},
        "the pool": {"workers": [{"where": "$ == 2"}, {"name": "red", "where": "$ == 1"}]},
    }
    assert "+ subscription s of g/c" in sh(service, imported(service, tmp_path, text, "--dry-run"))
    assert rows(service, "*") == []
    sh(service, imported(service, tmp_path, text))
    push(service, "g/c", 1, 2, 3)
    push(service, "g/volatile", 4)
    assert Channel(service, "g/volatile/s").consumer().drain() == [4]
    service.restart()
    assert sh(service, imported(service, tmp_path, text)) == "No difference.\n"
    assert data(service, "essetcnf --export")["channels"] == channels

    more = '[channels."g/c".subscriptions]\ns = {where = "$ > 4"}\nlate = {}'
    sh(service, imported(service, tmp_path, more))
    push(service, "g/c", 4, 5)
    service.restart()
    assert row(service)["from"] == "192.0.2.0/24"
    got = {name: work(service, subscription=name) for name in ("s", "the pool", "late")}
    assert got == {"s": [2, 3, 5], "the pool": [1, 2], "late": [4, 5]}
    assert len({each["id"] for each in rows(service)}) == 3


def test_one_bad_subscription_fails_a_whole_import(service, tmp_path):
    service.make()
    declare(service, options="--from 192.0.2.0/24")
    before = sh(service, "essetcnf --export")
    good = '[service]\nwtime = 7\n[channels."g/new".subscriptions.t]\n'
    for bad, words in [
        ('[channels."g/c".subscriptions.t]\nwhere = "$ >"', "'t'"),
        ('[channels."g/c".subscriptions.t]\nfrom = ["192.0.2.7"]', "overlaps"),
        ('[channels."g/c".subscriptions.t]\nwher = "TRUE"', "did you mean 'where'"),
        ('[channels."g/c".subscriptions.t]\nworkers = "red"', "workers"),
        ('[channels."g/c".subscriptions.""]', "name"),
        ('[channels."g/c"]\nsubscriptions = ["t"]', "table"),
        ('[channels."g/p"]\nptp = true\nsubscriptions.t = {}', "Point-To-Point"),
    ]:
        assert words in failure(service, imported(service, tmp_path, good + bad), 2)
    assert sh(service, "essetcnf --export") == before


# ---- Seeing them ----


def test_monitors_and_metrics_show_each_backlog_and_its_age(stopped):
    stopped.http = free_port()
    stopped.set(http=f"127.0.0.1:{stopped.http}")
    service = stopped.start()
    channel = service.make()
    declare(service)
    consumers = [channel.consumer() for _ in range(3)]
    push(service, "g/c", 1, 2, 3)
    for consumer in consumers:
        consumer.pull()
    with connect(service.address) as client:
        client.process("g/c", lambda event, tx: tx.reject("bad"), subscription="s", limit=1)
    for name, attached, dead in (("s", 0, 1), ("", 3, 0)):
        found = metrics(service, group="g", channel="c", subscription=name)
        assert 0 < found.pop("subscription_oldest_event_age_seconds") < 120
        assert found == {
            "subscription_queued_events": 2,
            "subscription_consumers": attached,
            "subscription_dead_letters": dead,
        }
    clients = data(service, "esmonitorchnl -g g -c c")
    assert [(each["subscription"], each["backlog"], each["oldest"] > 0) for each in clients] == [
        ("s", 2, True),
        *[("", 2, True)] * 3,
    ]
    text = sh(service, "esmonitorchnl -g g -c c")
    assert "BACKLOG  OLDEST" in text and "Subscription s has a backlog of 2, and no consumer." in text


@pytest.mark.parametrize("ptp", [True, False])
@pytest.mark.parametrize("with_the_service", [False, True])
def test_a_pool_of_dead_workers_is_not_shown_as_connected(service, ptp, with_the_service):
    def shown():
        states = {each["state"] for each in service.admin("clients", path="g/c")}
        return (
            service.ledger()["consumers"],
            sum(each["consumers"] for each in rows(service)),
            states - {"absent"},
        )

    service.make(ptp=ptp)
    words = [BIN / "espull", "g/c", "--subscription", "s", "--name"]
    workers = [subprocess.Popen([*words, name], env=service.env) for name in ("w1", "w2")]
    try:
        wait_until(lambda: shown()[:2] == (2, 2))
        if with_the_service:
            service.kill()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if not with_the_service:
        wait_until(lambda: shown() == (0, 0, set()))
    service.restart()
    assert shown() == (0, 0, set())
