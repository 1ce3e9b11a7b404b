"""esevent on history and between channels, and subscribers that are absent."""

import time
from datetime import UTC, datetime

import pytest

from eventservice.client import Keyed, Structured, connect
from tests.commands.shell import data, failure, make_dead_letters, push, sh, terminal
from tests.harness import ENGINES, wait_until


def consume(service, path, name="w", **options):
    events = []
    with connect(service.address) as client:
        client.process(path, lambda event, _: events.append(event), name, 100, until_idle=0, **options)
    return events


def numbers(events):
    return [event.data["n"] for event in events]


def orders(*arguments):
    return [{"n": n, "note": "x" * 2000 * (n % 100 == 7)} for n in range(*arguments)]


def ids(service, line):
    return [row["id"] for row in data(service, f"esevent list {line}")]


def now():
    return datetime.now(UTC).isoformat()


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
def test_consumed_events_are_found_replayed_and_erased(service):
    service.make(ptp=True)
    push(service, "g/c", *orders(300))
    middle = now()
    push(service, "g/c", *orders(300, 600))
    consume(service, "g/c")

    assert ids(service, f"g/c --history --since {middle}") == list(range(301, 601))
    assert ids(service, f"g/c --history --until {middle} --where '$.n > 297'") == [299, 300]
    assert (len(ids(service, "g/c --history")), ids(service, "g/c --history 500 3")) == (100, [3, 500])
    (row,) = data(service, "esevent show g/c --history --where '$.n == 407'")
    assert (row["fate"], row["by"], row["payload"]) == ("consumed", "consumer 2 (w)", orders(407, 408)[0])
    assert row["pushed_at"] <= row["ended_at"] <= time.time()

    replay = f"esevent replay g/c --since {middle} --where '$.n < 450'"
    assert sh(service, f"{replay} --dry-run") == "Would replay 150 events to g/c; nothing was changed.\n"
    for _ in range(2):  # the second time, the first replay is in history too
        assert data(service, replay)["replayed"] == 150
        again = consume(service, "g/c")
        assert [each.data for each in again] == orders(300, 450) and all(each.replayed for each in again)

    service.stop()
    erase = "esevent remove g/c --history --where '$.n == 407'"
    assert [data(service, erase + how)["removed"] for how in (" --dry-run", "", "")] == [3, 3, 0]
    assert data(service, "esmonitor")[0]["history"] == 897
    assert "has no event in history with the id 408" in failure(service, "esevent replay g/c 1 408")
    assert service.ledger()["queued"] == 0


def test_a_replay_on_multicast_reaches_one_subscriber_and_repeats_nothing_that_it_awaits(service):
    service.make(), service.make("g/other", ptp=True)
    consume(service, "g/c", "billing"), consume(service, "g/c", "w1", subscription="shipping")
    push(service, "g/c", *orders(10))
    consume(service, "g/c", "w1", subscription="shipping")
    consume(service, "g/c", "billing", limit=4)

    assert "--consumer ID, --name NAME or --to" in failure(service, "esevent replay g/c --all", 2)
    assert "no subscriber called nobody" in failure(service, "esevent replay g/c --all --name nobody")
    outcome = data(service, "esevent replay g/c --all --name billing")
    assert (outcome["replayed"], outcome["waiting"]) == (4, 6)
    assert numbers(consume(service, "g/c", "billing")) == [*range(4, 10), *range(4)]
    assert consume(service, "g/c", "w1", subscription="shipping") == []
    sh(service, "esevent replay g/c 2 3 --name shipping")
    assert numbers(consume(service, "g/c", "w2", subscription="shipping")) == [1, 2]
    sh(service, "esevent replay g/c --all --to g/other")
    assert numbers(consume(service, "g/other")) == list(range(10))


def test_a_replay_stops_at_a_full_target_and_goes_on_when_it_is_run_again(service):
    service.make(ptp=True), service.make("g/small", ptp=True, edmax=25)
    push(service, "g/c", *orders(40))
    consume(service, "g/c")
    assert failure(service, "esevent replay g/c --all --to g/small").endswith("then run this again")
    first = consume(service, "g/small")
    sh(service, "esevent replay g/c --all --to g/small")
    assert numbers(first + consume(service, "g/small")) == list(range(40))


def test_a_replay_keeps_pace_with_the_targets_consumer(service, background):
    service.make(ptp=True)
    push(service, "g/c", *range(300))
    consume(service, "g/c")
    service.set("g/c", edmax=50)
    pulled = background(sh, service, "espull g/c -n 300")
    wait_until(lambda: any(client["state"] == "waiting" for client in service.admin("clients", path="g/c")))
    sh(service, "esevent replay g/c --all")
    assert pulled.result().split() == [str(n) for n in range(300)]


@pytest.mark.parametrize("verb", ["move", "copy"])
def test_an_event_arrives_with_its_headers_key_priority_and_delay(service, verb):
    service.make(ptp=True), service.make("g/to", ptp=True)
    urgent = Structured("shop", "order", "u", {"n": 1}, {"Priority": 5}, b"body")
    push(service, "g/c", Keyed("first", order_key="k"), Keyed("late", delay=3600), urgent)
    before = data(service, "esevent list g/c")
    assert [(row["state"], row["order_key"]) for row in before[1:]] == [("queued", "k"), ("delayed", None)]
    assert before[2]["due_at"] == pytest.approx(time.time() + 3600, abs=60)
    assert {"DUE", "KEY"} < set(sh(service, "esevent list g/c").split())
    assert "DELAYED" in sh(service, "esmonitor")

    service.stop()
    assert " 3 events to g/to." in sh(service, f"esevent {verb} g/c --to g/to --all")
    service.start()
    assert [(each.data, each.order_key, each.replayed) for each in consume(service, "g/to", limit=2)] == [
        (urgent, None, False),
        ("first", "k", False),
    ]
    assert data(service, "esevent list g/to")[0]["due_at"] == pytest.approx(before[2]["due_at"], abs=1)
    moved = verb == "move"
    assert service.ledger()["queued"] == (0 if moved else 3)
    assert [row["by"] for row in data(service, "esevent list g/c --history")] == ["moved to g/to"] * 3 * moved
    assert data(service, "esevent replay g/c --all")["replayed"] == 0


def test_a_multicast_event_moves_once_from_all_its_subscribers(service):
    service.make(), service.make("g/to", ptp=True)
    consume(service, "g/c", "ahead"), consume(service, "g/c", "behind")
    push(service, "g/c", *orders(600))
    consume(service, "g/c", "ahead", limit=400)
    assert data(service, "esevent move g/c --to g/to --where '$.n != 500'")["moved"] == 599
    assert [each.data for each in consume(service, "g/to")] == orders(500) + orders(501, 600)
    assert ids(service, "g/c") == [501, 501]


def test_dead_letters_move_and_are_selected_like_events(service):
    service.make(ptp=True), service.make("g/to", ptp=True)
    make_dead_letters(service, "g/c", *orders(4))
    assert data(service, "esevent redo g/c --all --dry-run")["redone"] == 4
    assert data(service, "esevent redo g/c --where '$.n == 0'")["redone"] == 1
    assert data(service, "esevent move g/c --dead --to g/to --where '$.n > 1'")["moved"] == 2
    assert (ids(service, "g/c"), ids(service, "g/c --dead")) == ([1], [2])
    assert [(each.data["n"], each.failures) for each in consume(service, "g/to")] == [(2, 0), (3, 0)]


def test_a_move_leaves_what_is_held_and_the_rest_of_its_key(service):
    source, _ = service.make(ptp=True), service.make("g/to", ptp=True)
    push(service, "g/c", *(Keyed(n, order_key=key) for n, key in enumerate("abab")))
    consumer = source.consumer()
    consumer.begin(), consumer.pull()
    assert "2 were left" in failure(service, "esevent move g/c --to g/to --all")
    consumer.rollback()
    sh(service, "esevent move g/c --to g/to --all")
    assert [each.data for each in consume(service, "g/to")] == [1, 3, 0, 2]


def test_a_move_never_goes_where_events_would_be_lost(service):
    service.make(ptp=True), service.make("g/volatile", ptp=True, persistent=False)
    (
        service.make("g/nobody", chkcon="no"),
        service.make("g/picky"),
        service.make("g/tiny", ptp=True, edsize=999),
    )
    consume(service, "g/picky", where="$.n > 7")
    push(service, "g/c", *orders(10))
    for target, words, left in [
        ("g/volatile", "use esevent copy", 10),
        ("g/nobody", "refused", 10),
        ("g/picky", "8 were left because the filters", 8),
        ("g/tiny", "-edsize", 1),
    ]:
        assert words in failure(service, f"esevent move g/c --to {target} --all")
        assert service.ledger()["queued"] == left


def test_a_move_works_at_the_quota(service):
    service.make(ptp=True), service.make("g/to", ptp=True)
    push(service, "g/c", *orders(50))
    service.set(quota=service.ledger()["bytes"])
    assert data(service, "esevent move g/c --to g/to --all")["moved"] == 50


def test_a_wrong_selection_is_refused(stopped):
    stopped.make(ptp=True), stopped.make("g/volatile", persistent=False)
    for line, status, words in [
        ("remove g/c --history", 2, "say which"),
        ("remove g/c --where ' '", 2, "is empty"),
        ("remove g/c --where '$.n =='", 2, "--where: "),
        ("remove g/c --since yesterday", 2, "is not a time"),
        ("list g/c --since 1h --until 2h", 2, "nothing can match"),
        ("list g/c --dead --history", 2, "not both"),
        ("list g/volatile --history", 1, "has no history"),
        ("move g/c --to g/c --all", 2, "another channel"),
        ("copy g/c --to g/volatile --all", 1, "needs a running service"),
        ("replay g/c --all --name a --to g/c", 2, "give one of"),
        ("replay g/c --all --name a", 2, "share one queue"),
        ("redo g/c --all --consumer 2", 2, "share one queue"),
        ("redo g/c --all --consumer 2 --name a", 2, "not both"),
        ("redo g/volatile --all --name a", 1, "no subscriber called a"),
    ]:
        assert words in failure(stopped, f"esevent {line}", status)


def test_a_search_shows_a_bar_and_leaves_users_text_alone(service):
    service.make(ptp=True)
    push(service, "g/c", "[red]a[/blue] :smile:")
    with terminal(service, "esevent show g/c --since 1h --json") as (process, screen):
        wait_until(lambda: screen() and process.poll() is not None)
        assert (process.returncode, "Searching" in screen(), "[red]a[/blue] :smile:" in screen()) == (0, 1, 1)


def test_an_absent_subscriber_is_shown_and_its_backlog_handed_over(service, programs):
    channel = service.make()
    old = programs.client("pull", channel)
    wait_until(channel.waiting)
    old.kill()
    wait_until(lambda: channel.ledger()["absent"])
    push(service, "g/c", 1, 2, 3)
    consume(service, "g/c", "heir")
    gone, heir = (client["id"] for client in channel.clients() if client["role"] == "consumer")
    assert "keeps 3 events for an absent subscriber" in sh(service, "esmonitor")
    shown = sh(service, "esmonitorchnl -g g -c c")
    assert " claimed " in shown and f"--reclaim {gone} --to ID" in shown
    hand_over = f"esmonitorchnl -g g -c c --reclaim {gone} --to {heir}"
    assert "Would reclaim" in sh(service, f"{hand_over} --dry-run")
    assert "handed its backlog of 3 events" in sh(service, hand_over)
    assert [each.data for each in consume(service, "g/c", "heir")] == [1, 2, 3]


def test_dead_letters_whose_subscriber_has_gone_are_redone_for_another(service):
    channel = service.make(redeliver=1)
    consume(service, "g/c", "gone")
    push(service, "g/c", 1, 2)
    with connect(service.address) as client:
        client.process("g/c", lambda *_: 1 / 0, "gone", until_idle=0)
    (gone,) = (client["id"] for client in channel.clients() if client["session"] == "gone")
    sh(service, f"esmonitorchnl -g g -c c --reclaim {gone}")
    consume(service, "g/c", "heir")
    assert "--consumer ID or --name NAME" in failure(service, "esevent redo g/c --all")
    assert sh(service, "esevent redo g/c --all --name heir") == "Queued 2 dead letters again.\n"
    assert [each.data for each in consume(service, "g/c", "heir")] == [1, 2]


def test_a_where_that_matches_nothing_names_what_no_event_has(service):
    service.make(ptp=True), service.make("g/to", ptp=True)
    push(service, "g/c", {"name": "Ann"}, {"name": "Bob", "home": {"city": "Oslo"}})
    for verb, where, hint in [
        ("list", "$.name == Ann", "it is written 'Ann'"),
        ("remove", "$.name == 'Eve' and $.home.City == Oslo", "has $.home.City; check"),
        ("copy --to g/to", "$nmae == 'Ann'", "has $nmae; check"),
        ("list", "name == 'Eve' and $.home.city == 'Rome' and $curtime.time > 0", ""),
        ("list", "$.name == 'Ann' or $.other == 1", ""),
        ("list --dead", "$.other == 1", ""),
    ]:
        said = service.run("esevent", *verb.split(), "g/c", "--where", where, "--json").stderr
        assert hint in said if hint else not said


def test_commands_take_durations_with_units(service, tmp_path):
    service.make(ptp=True)
    assert sh(service, "espull g/c --idle 10ms") == ""
    sh(service, "espush g/c --delay 5m", input="x")
    (row,) = data(service, "esevent list g/c --since '1H 30m'")
    assert row["due_at"] - row["pushed_at"] == pytest.approx(300, abs=1)
    assert "from 0.1 to 3600 seconds" in failure(service, "esmonitor --interval 2h", 2)
    (tmp_path / "site.toml").write_text('[service]\nkeep = "7d"\nkeepsize = "1.5G"')
    sh(service, f"essetcnf --import {tmp_path}/site.toml")
    assert data(service, "essetcnf -d").items() >= {"keep": 604_800, "keepsize": 3 << 29}.items()
    (tmp_path / "site.toml").write_text("[service]\nkeep = 7d")
    assert 'as in keep = "7d"' in failure(service, f"essetcnf --import {tmp_path}/site.toml", 2)


@pytest.mark.parametrize(("verb", "ptp"), [("copy", True), ("move", True), ("move", False)])
def test_a_delayed_event_keeps_the_place_in_its_key_that_it_took_when_it_came_due(service, verb, ptp):
    service.make(ptp=ptp), service.make("g/to", ptp=True, edmax=1)
    consume(service, "g/c")
    push(service, "g/c", Keyed("cancel", order_key="k", delay=0.01), Keyed("payment", order_key="k"))
    wait_until(lambda: not service.ledger()["delayed"])
    push(service, "g/c", Keyed("refund", order_key="k"))
    arrived = []
    for status in (1, 1, 0):  # the target takes one at a time
        sh(service, f"esevent {verb} g/c --to g/to --all", status=status)
        arrived += [each.data for each in consume(service, "g/to")]
    assert arrived == ["payment", "cancel", "refund"]


def test_dead_letters_move_in_the_order_of_their_pushes_however_often_they_have_died(service):
    service.make(ptp=True), service.make("g/to", ptp=True)
    make_dead_letters(service, "g/c", *(Keyed(each, order_key="k") for each in ("open", "deposit", "close")))
    sh(service, "esevent redo g/c 1")
    with connect(service.address) as client:
        client.process("g/c", lambda _, tx: tx.reject("again"), until_idle=0)
    sh(service, "esevent move g/c --dead --to g/to --all")
    assert [each.data for each in consume(service, "g/to")] == ["open", "deposit", "close"]
