"""Each change that an operator makes is logged, with the user who made it."""

import os
import pwd
import shlex

import pytest

from eventservice.admin import operators
from tests.commands.shell import push, sh
from tests.harness import ENGINES, Service, wait_until

USER = pwd.getpwuid(os.geteuid()).pw_name


def changes(service):
    """The fields of each logged change: first those made with the service down."""
    lines = (service.home.log.read_text() + service.log).splitlines()
    return [
        dict(field.split("=", 1) for field in shlex.split(line)[3:])
        for line in lines
        if " INFO action=admin_change " in line
    ]


def made_by(service, sudo_user):
    return [change for change in changes(service) if change.get("sudo_user") == sudo_user]


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
def test_changes_are_logged_and_looks_are_not(either, tmp_path):
    (tmp_path / "site.toml").write_text("[service]\nwtime = 7")
    either.env["SUDO_USER"] = "alice"
    for line in (
        "esmkchnl -g g -c a b -ptp", "essetcnfchnl -s -g g -c a -edmax 5", "esevent list g/a", "esmonitor",
        f"essetcnf --import {tmp_path}/site.toml --dry-run", f"essetcnf --import {tmp_path}/site.toml",
        "esrmchnl -g g -c b",
    ):  # fmt: skip
        sh(either, line)
    made, changed, imported, removed = logged = made_by(either, "alice")
    assert {(change["user"], change["outcome"]) for change in logged} == {(USER, "done")}
    assert (made["call"], made["group"], made["names"], made["ptp"]) == ("make_channels", "g", "a,b", "true")
    assert (changed["channel"], changed["texts"]) == ("a", "edmax=5")
    assert '"key": "wtime", "old": 40, "new": 7' in imported["result"]
    assert (removed["call"], removed["result"]) == ("remove_channels", "g/b")
    assert either.home.log.stat().st_mode & 0o777 == 0o600


def test_start_stop_and_removed_events_are_logged(stopped):
    stopped.env["SUDO_USER"] = "alice"
    stopped.start().make(ptp=True)
    push(stopped, "g/c", 1, 2, 3)
    sh(stopped, "esevent remove g/c --all")
    sh(stopped, "esstop")
    assert [(each["call"], each["outcome"], each.get("result")) for each in made_by(stopped, "alice")] == [
        ("start", "done", None),
        ("remove_events", "begun", None),
        ("remove_events", "done", "removed=3 held=0"),
        ("stop", "begun", None),
    ]


def test_the_limit_on_repeats_spares_changes(service):
    service.make()
    for number in range(1, 31):
        service.set("g/c", edmax=number)
    assert [each["texts"] for each in changes(service)[-30:]] == [f"edmax={n}" for n in range(1, 31)]


def test_the_socket_names_the_user_whatever_the_command_says(service, monkeypatch):
    monkeypatch.setattr(operators, "current_operator", lambda: {"user": "other", "sudo_user": "a\nb user=c"})
    service.set(wtime=5)
    assert (changes(service)[-1]["user"], changes(service)[-1]["sudo_user"]) == (USER, "a\\nb user=c")


def test_no_password_is_logged(either):
    url = "postgresql://me:hunter2@db/shop"
    either.run("essetcnf", "-s", "-naming", url, status=2)
    assert changes(either)[-1]["outcome"] == "failed"
    either.run("esmkchnl", "-g", "g", "-c", "password=hunter2")
    assert changes(either)[-1]["names"] == "password=..."
    assert "hunter2" not in str(changes(either))


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
def test_the_leader_logs_changes_that_come_through_the_database(service, store_url, tmp_path):
    other = Service(tmp_path / "other", store_url)
    other.options = ["--port", str(other.port)]
    sh(other, "esmkchnl -g g -c direct", env=other.env | {"SUDO_USER": "alice"})
    other.start()
    try:
        wait_until(lambda: "action=standing_by" in other.log)
        sh(other, "esmkchnl -g g -c relayed", env=other.env | {"SUDO_USER": "bob"})
    finally:
        other.kill()
    for sudo_user, name in (("alice", "direct"), ("bob", "relayed")):
        (change,) = made_by(service, sudo_user)
        assert (change["user"], change["host"], change["names"]) == (USER, os.uname().nodename, name)


def test_the_log_keeps_no_value_from_a_where(either):
    either.make(ptp=True)
    where = r"$.mail == 'ann\'s@example.com' or $.card.no2 == 4111.25 or $name == Smith"
    either.run("esevent", "remove", "g/c", "--where", where)
    assert {each["where"] for each in changes(either) if "where" in each} == {
        "$.mail == ? or $.card.no2 == ? or $name == ?"
    }
    either.run("esevent", "remove", "g/c", "--where", '$.name == "O\'Brien 7"', status=2)
    assert "Brien" not in str(changes(either))
