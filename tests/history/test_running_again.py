"""A command that was cut short finishes its job when it is run again, and repeats nothing."""

import shlex
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from eventservice.client import connect
from eventservice.errors import CommandError
from tests.commands.shell import data, failure, make_dead_letters, push, sh
from tests.harness import BIN, ENGINES, wait_until

COUNT = 6000


def contents(service, path):
    """Consumes them."""
    found = []
    with connect(service.address) as client:
        client.process(path, lambda event, _: found.append(event.data), batch=5000, until_idle=0)
    return found


def start(service, line):
    name, *arguments = shlex.split(line)
    return subprocess.Popen(
        [BIN / name, *arguments],
        env=service.env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )


def cut_short(service, line, how):
    """Run the command until more events have reached g/to, and end it."""
    before = service.ledger("g/to")["accepted"]
    service.set("g/to", edmax=before + COUNT // 4)  # so that it cannot finish early
    with start(service, line) as command:
        wait_until(lambda: service.ledger("g/to")["accepted"] > before)
        if how == "service":
            service.restart()
        else:
            command.send_signal(how)
    assert command.returncode


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
@pytest.mark.parametrize("verb", ["copy", "replay", "espush"])
def test_each_event_arrives_once_whatever_ends_the_command(service, tmp_path, verb):
    service.make(ptp=True), service.make("g/to", ptp=True)
    line = f"esevent {verb} g/c --to g/to --since 1h"
    if verb == "espush":
        (tmp_path / "in").write_text("".join(f"{n}\n\n" for n in range(COUNT)))
        line = f"espush g/to {tmp_path}/in --json"
    else:
        push(service, "g/c", *range(COUNT))
    if verb == "replay":
        contents(service, "g/c")
    for how in (signal.SIGINT, signal.SIGKILL, "service"):
        cut_short(service, line, how)
    push(service, "g/c", "newer")
    service.set("g/to", edmax=3 * COUNT)
    sh(service, line)
    assert contents(service, "g/to") == list(range(COUNT))
    sh(service, line)  # it has finished, so this is a new job
    assert contents(service, "g/to") == [*range(COUNT), *["newer"] * (verb == "copy")]


def unreported(service, method, **arguments):
    """Do the work of a command that is killed just before it can say so."""
    return service.admin(method, path="g/c", job="typed", emit=id, **arguments)


@pytest.mark.parametrize(
    ("method", "to"),
    [("remove_events", {}), ("move_events", {"to": "g/to"}), ("copy_events", {"to": "g/to"})],
)
@pytest.mark.parametrize("selection", [{"ids": [1, 2]}, {}])
def test_ids_that_have_gone_are_no_error_and_newer_events_are_left(service, method, to, selection):
    service.make(ptp=True), service.make("g/to", ptp=True)
    push(service, "g/c", 1, 2)
    unreported(service, method, **to, **selection)
    service.restart()
    push(service, "g/c", "newer")
    assert unreported(service, method, **to, **selection)["earlier"] == 2
    assert contents(service, "g/c") == [1, 2] * (method == "copy_events") + ["newer"]
    assert contents(service, "g/to") == [1, 2] * bool(to)


def test_a_dead_letter_that_has_failed_again_is_not_redone_twice(service):
    service.make(ptp=True)
    make_dead_letters(service, "g/c", 1, 2, 3)
    service.set("g/c", edmax=2)
    assert "1 were left" in failure(service, "esevent redo g/c --all")
    with connect(service.address) as client:
        client.process("g/c", lambda _, tx: tx.reject("still bad"), until_idle=0)
    assert data(service, "esevent redo g/c --all")["redone"] == 1
    assert contents(service, "g/c") == [3]
    assert data(service, "esevent redo g/c --all")["redone"] == 2


def test_an_age_counts_from_the_first_run_and_delayed_events_are_followed(service):
    service.make(ptp=True), service.make("g/to", ptp=True, edmax=1)
    with connect(service.address) as client:
        client.push("g/c", 1), client.push("g/c", 2, delay=1)
    assert unreported(service, "copy_events", to="g/to", since=time.time() - 60)["refused"]
    wait_until(lambda: {row["state"] for row in service.listing(path="g/c")} == {"queued"})
    service.set("g/to", edmax=9)
    unreported(service, "copy_events", to="g/to", since=time.time())
    assert contents(service, "g/to") == [1, 2]


def test_restart_and_a_new_target_begin_again_and_a_dry_run_counts_the_rest(service):
    service.make(ptp=True), service.make("g/to", ptp=True, edmax=2)
    push(service, "g/c", 1, 2, 3)
    line = "esevent copy g/c --to g/to --all"
    failure(service, line)
    assert data(service, f"{line} --dry-run")["copied"] == 1
    assert contents(service, "g/to") == [1, 2]
    assert "without --restart" in failure(service, f"{line} --restart")
    assert contents(service, "g/to") == [1, 2]
    sh(service, "esrmchnl -g g -c to")
    service.make("g/to", ptp=True)
    service.stop()
    assert data(service, line)["copied"] == 3


def test_a_run_that_is_still_at_work_gives_way(service, background):
    service.make(ptp=True), service.make("g/to", ptp=True)
    push(service, "g/c", *range(COUNT))
    runs = [background(unreported, service, "copy_events", to="g/to") for _ in range(3)]
    for run in runs:
        with suppress(CommandError):
            run.result()
    assert contents(service, "g/to") == list(range(COUNT))


def test_a_file_with_a_bad_line_is_not_pushed_in_part(service, tmp_path):
    service.make(ptp=True)
    (tmp_path / "in").write_text("1\n" * 2500 + "{\n")
    assert "line 2501 is not JSON" in failure(service, f"espush g/c {tmp_path}/in --json")
    assert service.ledger()["accepted"] == 0
