"""A forked command must be indistinguishable from one that was started in the ordinary way."""

import os
import signal
from pathlib import Path

import pytest

from tests.fork_server import NO_FORK


@pytest.fixture(autouse=True)
def _forks_allowed(monkeypatch):
    monkeypatch.delenv(NO_FORK, raising=False)


def was_forked(service):
    return "fork_server.py" in Path(f"/proc/{service.process.pid}/cmdline").read_text()


def test_a_forked_service_is_our_child_and_dies_of_kill_9(service):
    assert was_forked(service)
    assert service.admin("status")["pid"] == service.process.pid
    os.kill(service.process.pid, signal.SIGKILL)
    assert service.process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("variable", [NO_FORK, "PYTHONPATH", "LD_PRELOAD"])
def test_a_variable_that_a_fork_would_miss_gets_an_ordinary_start(stopped, variable):
    stopped.env[variable] = ":"
    assert not was_forked(stopped.start())


@pytest.mark.parametrize("words", [["espush", "g/c"], ["espush", "g/none"], ["esmonitor", "--wrong"]])
def test_output_and_status_are_those_of_an_ordinary_start(service, words):
    service.make(ptp=True)
    forked, ordinary = (
        service.run(*words, status=None, input="注文\n", env=service.env | extra)
        for extra in ({}, {NO_FORK: "1"})
    )
    assert vars(forked) == vars(ordinary)
    assert service.ledger()["queued"] == (2 if "g/c" in words else 0)
