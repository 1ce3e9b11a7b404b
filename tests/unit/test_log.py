import ast
import logging
import os
import re
from types import SimpleNamespace

import pytest

from eventservice import log
from eventservice.service import log_output
from eventservice.service.log_output import BURST, OLD_FILES, WINDOW_SECONDS, PrivateFile, Repeats
from tests.harness import ROOT


@pytest.fixture
def written(caplog):
    state = SimpleNamespace(now=0, lines=[])
    state.repeats = Repeats(lambda: state.now)
    state.repeats.output = SimpleNamespace(handle=lambda record: state.lines.append(record.getMessage()))
    caplog.set_level(logging.INFO, log.logger.name)
    log.logger.addHandler(state.repeats)
    yield state
    log.logger.removeHandler(state.repeats)


def test_users_text_cannot_forge_a_field_or_a_line(written):
    log.info("connected", channel='a" action=x\n\x1b[2J%s', client="注文")
    assert written.lines == [r'action=connected channel="a\" action=x\n\x1b[2J%s" client=注文']


def test_repeats_are_left_out_and_counted(written):
    for number in range(BURST + 25):
        log.warning("dead_letter", channel="g/c", event=number)
    written.repeats.close_windows()
    assert written.lines == [f"action=dead_letter channel=g/c event={number}" for number in range(BURST)]
    written.now = WINDOW_SECONDS
    log.warning("dead_letter", channel="g/c", event=99)
    assert written.lines[BURST:] == [
        "action=repeats_left_out of=dead_letter channel=g/c count=25",
        "action=dead_letter channel=g/c event=99",
    ]
    assert written.repeats.totals() == {"dead_letter": BURST + 26}


def test_a_flood_hides_no_other_channel_client_or_action(written):
    for _ in range(100):
        log.warning("unreachable", channel="g/c", client=1)
    log.warning("unreachable", channel="g/d", client=1)
    log.warning("unreachable", channel="g/c", client=2)
    log.info("reachable", channel="g/c", client=1)
    assert len(written.lines) == BURST + 3


def test_lines_given_straight_to_the_logger_are_limited_too(written):
    for number in range(BURST + 1):
        log.logger.warning("action=payload_refused reason=%s", number)
    written.repeats.close_windows(early=True)
    assert written.lines[BURST:] == ["action=repeats_left_out of=payload_refused count=1"]


def test_memory_is_bounded_and_no_count_is_lost(written, monkeypatch):
    monkeypatch.setattr(log_output, "MAX_TOPICS", 5)
    for address in range(50):
        for _ in range(BURST + 2):
            log.warning("not_allowed", address=address)
    assert sum(line.endswith("count=2") for line in written.lines) == 45
    written.repeats.close_windows(early=True)
    assert sum(line.endswith("count=2") for line in written.lines) == 50


def test_the_file_is_private_and_rotated(tmp_path):
    umask = os.umask(0)
    try:
        file = PrivateFile(tmp_path / "log", size=100)
        for _ in range(100):
            file.handle(logging.makeLogRecord({"msg": "x" * 30}))
        file.close()
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * (OLD_FILES + 1)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= 100


def actions_in_the_code():
    """The words in the first argument of each call of the log."""
    for path in [*(ROOT / "eventservice").rglob("*.py"), *(ROOT / "commands").rglob("*.py")]:
        text = path.read_text()
        # The client library has a logger of its own.
        for node in ast.walk(ast.parse("" if path.is_relative_to(ROOT / "eventservice/client") else text)):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"log\.(info|warning|error)", ast.unparse(node.func)
            ):
                yield from re.findall(r"'(?:action=)?(\w+)", ast.unparse(node.args[0]))


def test_the_manual_lists_every_action():
    table = (
        (ROOT / "docs/reference/monitoring.md").read_text().partition("### Actions")[2].partition("\n#")[0]
    )
    listed = set(re.findall(r"^\| `(\w+)` \|", table, re.M))
    # The code chooses these at run time.
    chosen = {
        "repeats_left_out",
        "crashed",
        "not_allowed",
        "callback_not_allowed",
        "disconnected",
        "unreachable",
        "suspended",
    }
    assert listed == set(actions_in_the_code()) | chosen
