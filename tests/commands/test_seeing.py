"""esmonitor, esmonitorchnl and esevent."""

import re
import signal

import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from eventservice.home import Home
from eventservice_commands.shared.overview import Trends
from tests.commands.shell import data, failure, make_dead_letters, push, sh, terminal
from tests.harness import Channel, refused, wait_until

import CosNotification


def suggestions(text):
    return re.findall(r": (es\w+ .*)$", text, re.MULTILINE)


@pytest.mark.parametrize("system", ["", "-M two "])
def test_three_commands_find_and_cure_a_full_channel(folder, system):
    sh(folder, f"essetcnf {system}-s -port {folder.port}")
    sh(folder, f"esmkchnl {system}-g 店 -c '注文;$x' -edmax 10")
    sh(folder, f"esstart {system}")
    home = Home(folder.home.path / "systems/two") if system else folder.home
    channel = Channel(folder, "店/注文;$x")
    diligent, _absent, supplier = channel.consumer(), channel.consumer(), channel.supplier()
    supplier.push(*range(1, 11))
    assert len(diligent.drain()) == 10
    with refused(Cause.CHANNEL_FULL):
        supplier.push(11)
    wait_until(lambda: "action=channel_full" in home.log.read_text())

    overview = sh(folder, f"esmonitor {system}")
    assert re.search(r"is full: 10 of -edmax 10 .* consumer 3 \(127.0.0.1:\d+\) holds 10", overview)
    clients = sh(folder, suggestions(overview)[0])
    assert re.search(r"^ 3 +consumer .*127.0.0.1:\d+ .* yes +10 ", clients, re.MULTILINE)
    cure = suggestions(clients)[0]
    assert "10 events" in sh(folder, cure)
    assert cure in home.log.read_text()

    supplier.push(11)
    assert diligent.drain() == [11]
    (row,) = data(folder, f"esmonitor {system}")
    assert (row["removed"], row["consumed"], row["queued"], row["pressure"]) == (10, 1, 0, None)


def test_a_full_store_can_be_cured_without_loss(service):
    service.set(quota=5000)
    supplier = service.make(ptp=True).supplier()
    with refused(Cause.OVER_QUOTA):
        supplier.push(*["x" * 400] * 20)
    overview = sh(service, "esmonitor")
    assert "is full" in overview and "no consumer is connected" in overview
    sh(service, suggestions(overview)[-1])
    supplier.push("x" * 400)


def test_the_ledger_is_shown_with_the_service_up_or_down(service):
    channel = service.make(ptp=True)
    make_dead_letters(service, "g/c", "poison")
    push(service, "g/c", 1, 2, 3)
    consumer = channel.consumer()
    consumer.begin()
    consumer.pull()
    consumer.commit()
    consumer.begin()
    expected = {"group": "g", "channel": "c", "accepted": 4, "consumed": 1, "queued": 2, "dead": 1}
    (row,) = data(service, "esmonitor")
    assert row.items() >= (expected | {"transactions": 1}).items()
    assert row["oldest_age"] > 0
    assert [
        c["in_transaction"] for c in data(service, "esmonitorchnl -g g -c c") if c["form"] == "event"
    ] == [True]
    assert "no client 99" in failure(service, "esmonitorchnl -g g -c c --reclaim 99")
    service.kill()
    assert data(service, "esmonitor")[0].items() >= expected.items()
    text = sh(service, "esmonitor")
    assert f"{service.home.path} is not running" in text
    assert re.search(r"g/c +started +4 +1 +2 +1 ", text)
    assert "\x1b" not in text
    assert "bad\\x1b[2J" in sh(service, suggestions(text)[-1])


def test_watch_redraws_until_ctrl_c_and_outlives_the_service(service):
    service.make(ptp=True)
    with terminal(service, "esmonitor --watch --interval 0.1") as (process, screen):
        wait_until(lambda: "g/c" in screen())
        push(service, "g/c", *range(137))
        wait_until(lambda: re.search(r"█ +0 +137 ", screen()))
        service.kill()
        wait_until(lambda: "not running" in screen())
        process.send_signal(signal.SIGINT)
        wait_until(lambda: screen() and process.poll() is not None)
        assert process.returncode == 0
        assert "\x1b[?1049l" in screen()  # the terminal is given back


def test_a_narrow_terminal_does_without_the_least_telling_columns(stopped):
    stopped.make("warehouse/orders")
    with terminal(stopped, "esmonitor", columns=80) as (_, screen):
        row = wait_until(lambda: re.search(r"warehouse/orders.*(?=\r\n)", screen()))[0]
        assert len(row) <= 80
        assert "QUEUED" in screen() and "EXPIRED" not in screen()
    assert "EXPIRED" in sh(stopped, "esmonitor")


def test_rates_and_trends():
    row = {"key": "g/c", "group": "g", "channel": "c", "state": "started", "pressure": None, "dead": 0}
    trends = Trends()

    def sample(now, accepted, consumed):
        counts = {"accepted": accepted, "consumed": consumed, "queued": accepted - consumed}
        return [str(cell).strip() for cell in trends.rows([row | counts | {"oldest_age": 0}], now)[0][2:7]]

    assert sample(0, 0, 0) == ["-", "", "-", "0", "▁"]
    assert sample(2, 100, 1) == ["50", "█", "0.5", "99", "▁█"]
    assert sample(4, 300, 300) == ["100", "▅█", "150", "0", "▁█▁"]
    assert sample(6, 5, 0) == ["-", "", "-", "5", "█"]


def test_show_prints_member_names_and_takes_nothing(service):
    supplier = service.make(ptp=True).supplier()
    error = CosNotification.PropertyError(
        CosNotification.BAD_VALUE,
        "注文\x1b[2J\x9b",
        CosNotification.PropertyRange(CORBA.Any(CORBA.TC_double, float("inf")), CORBA.Any(CORBA.TC_long, 7)),
    )
    supplier.push(CORBA.Any(CosNotification._tc_PropertyError, error))
    push(service, "g/c", {"blob": b"0123456789" * 300, "items": [1, {"a": None}], "big": 1 << 20_000})
    service.kill()
    assert sh(service, "esevent show g/c 1").splitlines()[1:] == [
        "  payload: PropertyError",
        "    code: BAD_VALUE",
        '    name: "注文\\u001b[2J\\x9b"',
        "    available_range: PropertyRange",
        "      low_val: Infinity",
        "      high_val: 7",
    ]
    assert "000000  30 31 32 33" in sh(service, "esevent show g/c")
    first, second = data(service, "esevent show g/c")
    assert first["payload"]["name"] == "注文\x1b[2J\x9b"
    assert second["payload"] == {
        "blob": {"hex": (b"0123456789" * 300).hex()}, "items": [1, {"a": None}], "big": hex(1 << 20_000),
    }  # fmt: skip
    assert service.ledger()["queued"] == 2


def test_show_reads_text_in_the_stores_code_set(stopped):
    stopped.set(codeset="ISO-8859-1")
    stopped.start().make(ptp=True)
    push(stopped, "g/c", "café")
    assert data(stopped, "esevent show g/c")[0]["payload"] == "café"


def test_list_and_remove(service):
    consumer = service.make(ptp=True).consumer()
    push(service, "g/c", *range(1, 1201))
    consumer.begin()
    consumer.pull()
    first = service.run("esevent", "list", "g/c")
    assert (len(first.stdout.splitlines()), "--all" in first.stderr) == (101, True)
    listed = data(service, "esevent list g/c --all")
    assert [row["id"] for row in listed] == list(range(1, 1201))
    assert [row["state"] for row in listed[:2]] == ["held", "queued"]

    assert "no queued event 5000" in failure(service, "esevent remove g/c 2 5000")
    assert "Removed 2 " in sh(service, "esevent remove g/c 2 1100")
    assert [row["id"] for row in data(service, "esevent list g/c -n 2")] == [1, 3]
    assert "holds them" in failure(service, "esevent remove g/c --all")
    consumer.commit()
    assert service.ledger().items() >= {"queued": 0, "consumed": 1, "removed": 1199}.items()


def test_redo_queues_what_fits_at_the_tail(service):
    consumer = service.make(ptp=True).consumer()
    make_dead_letters(service, "g/c", "a", "b", "c", "d")
    push(service, "g/c", "later")
    ids = [row["id"] for row in data(service, "esevent list g/c --dead")]
    assert data(service, f"esevent show g/c {ids[1]} --dead")[0]["payload"] == "b"
    sh(service, f"esevent redo g/c {ids[1]}")
    assert data(service, f"esevent show g/c {ids[1]}")[0]["payload"] == "b"
    service.set("g/c", edmax=3)
    assert "2 were left" in failure(service, "esevent redo g/c --all")
    sh(service, "esevent remove g/c --dead --all")
    consumer.begin()
    assert consumer.drain() == ["later", "b", "a"]
    consumer.commit()
    assert service.ledger().items() >= {"dead": 0, "consumed": 3, "removed": 2}.items()


def test_a_dead_letter_whose_subscriber_has_gone_is_left(service):
    service.make(tran=True, redeliver=1)
    consumer = Channel(service, "g/c").consumer()
    push(service, "g/c", "x")
    consumer.begin()
    consumer.pull()
    consumer.rollback()
    wait_until(lambda: service.ledger()["dead"])
    consumer.proxy.disconnect_pull_supplier()
    sh(service, suggestions(failure(service, "esevent redo g/c --all"))[0])
    assert service.ledger()["removed"] == 1
