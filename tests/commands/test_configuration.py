"""essetcnf and essetcnfchnl."""

import tomllib

import pytest

from eventservice.errors import Cause
from eventservice.settings import DEFAULTS
from tests.commands.shell import data, failure, sh
from tests.harness import ROOT, Service, refused

SAMPLE = ROOT / "conf/eventservice.toml"


def test_show_set_and_reset(either):
    heading, *lines = sh(either, "essetcnf -d").splitlines()
    assert heading == "EventService -Configuration file information-"
    shown = {label.strip(): value for label, value in (line.split(" :", 1) for line in lines)}
    expected = {"wait time (sec)": "40", "local tran timeout (sec)": "300", "life time (sec)": "0"}
    assert shown.items() >= (expected | {"maximum event data": "1000000"}).items()

    said = sh(either, "essetcnf -s -wtime 5 -2pctime 7 -quota 2G -edinit 10 -sthmax 4")
    assert [line for line in said.splitlines() if "not needed" in line and "-sthmax" in line]
    assert "restart" not in said
    assert "-ltime takes 0-1000000" in failure(either, "essetcnf -s -wtime 6 -ltime -1", status=2)
    assert "-dtime takes 1-600" in failure(either, "essetcnf -s -wtime 6 -dtime 601", status=2)
    assert "-allow" in failure(either, "essetcnf -s -wtime 6 -host 0.0.0.0", status=2)
    changed = {"wtime": 5, "2pctime": 7, "quota": 2 << 30, "port": either.port}
    assert data(either, "essetcnf -d") == DEFAULTS | changed

    assert "restart" in sh(either, "essetcnf -s -publish localhost")
    assert "-port" in sh(either, "essetcnf -r")
    assert data(either, "essetcnf -d") == DEFAULTS


def test_channel_beats_group_beats_service(stopped):
    stopped.make()
    sh(stopped, "essetcnf -s -wtime 1 -ltime 1 -edmax 1")
    sh(stopped, "essetcnfchnl -s -g g -ltime 2 -edmax 2")
    sh(stopped, "essetcnfchnl -s -g g -c c -edmax 3")
    shown = data(stopped, "essetcnfchnl -d -g g -c c")
    assert [(shown[name], shown["sources"][name]) for name in ("chkcon", "wtime", "ltime", "edmax")] == [
        ("yes", "default"), (1, "service"), (2, "group"), (3, "channel"),
    ]  # fmt: skip
    sh(stopped, "essetcnfchnl -s -g g -c c -edmax default")
    assert "(-edmax, from group)" in sh(stopped, "essetcnfchnl -d -g g -c c")
    assert "whole service" in failure(stopped, "essetcnfchnl -s -g g -port 1", status=2)


def test_a_change_is_in_force_at_once_and_survives_a_crash(service):
    supplier = service.make(ptp=True).supplier()
    sh(service, "essetcnf -s -edmax 1")
    supplier.push(1)
    with refused(Cause.CHANNEL_FULL):
        supplier.push(2)
    service.kill()
    assert data(service, "essetcnf -d")["edmax"] == 1


def test_an_export_rebuilds_the_system(either, tmp_path):
    sh(either, "esmkchnl -g 店 -c 注文 a.b -ptp -m 4")
    sh(either, "esmkchnl -g v -c c -persist none -autodiscon -conallow 127.0.0.0/8")
    either.set("店", wtime=3)
    either.set("omniEvents", ltime=9)
    either.set(chkcon="no")
    exported = sh(either, "essetcnf --export")
    assert tomllib.loads(exported)["service"]["wtime"] == 40
    assert "No difference" in sh(either, "essetcnf --import -", input=exported)

    other = Service(tmp_path / "other")
    sh(other, "essetcnf --import -", input=exported)
    assert sh(other, "essetcnf --export") == exported
    assert other.admin("settings")["wtime"]["source"] == "default"


def test_a_dry_run_shows_what_an_import_does_and_nothing_else_is_touched(either):
    either.make("keep/me", ltime=5)
    either.make("g/c", edmax=7, wtime=8)
    file = '[service]\nwtime = 2\n[channels."g/c"]\nedmax = "default"\n[channels."g/new"]\nptp = true\n'
    before = either.admin("export_configuration")
    *planned, last = sh(either, "essetcnf --import - --dry-run", input=file).splitlines()
    assert planned == [
        "~ service: wtime 40 -> 2",
        "~ channel g/c: edmax 7 -> default",
        '+ channel g/new: ptp = true, persist = "all", tran = true, autodiscon = false, ots = false',
    ]
    assert "dry run" in last
    assert either.admin("export_configuration") == before
    assert sh(either, "essetcnf --import -", input=file).splitlines() == [*planned, "Applied."]
    after = either.admin("export_configuration")
    assert after["service"] == before["service"] | {"wtime": 2}
    assert after["channels"]["keep/me"] == before["channels"]["keep/me"]
    assert after["channels"]["g/c"]["wtime"] == 8


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("wtme = 1", "in [service], there is no key 'wtme'; did you mean 'wtime'?"),
        ("wtime = 0", "-wtime takes 1-1000000"),
        ("wtime = 2024-01-01", "-wtime takes 1-1000000"),
        ("wtime = 1\nWTIME = 2", "twice"),
        ("wtime 1", "line 5"),
        ("schmax = 1", "-schmax"),
        ('host = "0.0.0.0"', "-allow"),
        ("[channel.x]", "did you mean 'channels'?"),
        ("[channels.g.c]", "GROUP/CHANNEL"),
        ('[channels."g/a b"]', "no blanks"),
        ('[channels."g/d"]\npersistent = true', "did you mean 'persist'?"),
        ('[channels."g/d"]\nptp = 3', "ptp takes true or false"),
        ('[channels."g/d"]\nptp = true\ntran = false', "always has tran"),
        ('[channels."g/d"]\nport = 1', "whole service"),
        ('[channels."old/c"]\nptp = true', "differs in ptp"),
        ("[groups.olt]\nwtime = 1", "did you mean 'old'?"),
        ("[[groups]]", "must be a table"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(stopped, rest, expected):
    stopped.make("old/c")
    before = stopped.admin("export_configuration")
    file = f'[channels."g/c"]\nptp = true\n[service]\nltime = 3\n{rest}\n'
    for line in ["essetcnf --import -"] + ["essetcnf --import - --dry-run"] * ("schmax" in rest):
        message = failure(stopped, line, status=None, input=file)
        assert expected in message
    assert stopped.admin("export_configuration") == before


def test_the_sample_as_windows_saves_it_and_with_every_comment_in_use(stopped, tmp_path):
    saved = tmp_path / "saved.toml"
    saved.write_text(SAMPLE.read_text().replace("ptp =", "PTP ="), encoding="utf-8-sig", newline="\r\n")
    sh(stopped, f"essetcnf --import {saved}")
    assert "No difference" in sh(stopped, f"essetcnf --import {SAMPLE}")
    assert (stopped.ledger("demo/events")["ptp"], data(stopped, "essetcnf -d")["port"]) == (
        True,
        stopped.port,
    )

    saved.write_text(SAMPLE.read_text(), encoding="utf-16")
    assert "UTF-8" in failure(stopped, f"essetcnf --import {saved}", status=2)

    assert "is empty" in failure(stopped, "essetcnf --import -", status=2, input="")

    lines = SAMPLE.read_text().splitlines()
    file = "\n".join(
        line.removeprefix("# ") if " = " in line or line[:3] == "# [" else line for line in lines
    )
    sh(stopped, "essetcnf --import -", input=file)
    assert stopped.ledger("demo/prices")["edmax"] == 50_000
    assert data(stopped, "essetcnf -d")["allow"] == "192.0.2.7/32,198.51.100.0/24"
