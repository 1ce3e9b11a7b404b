"""examples/cpp/recorder.cc at each point of failure. The test stops it there with SQLite's own locks."""

import re
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests import cpp
from tests.examples.test_examples import EXAMPLES, Example
from tests.harness import freeze, require, wait_until


class Recorder:
    def __init__(self, service, folder):
        require("/usr/include/sqlite3.h")
        self.channel = service.make(ptp=True, ltrntime=1)
        self.file = folder / "events.db"
        program = cpp.program(EXAMPLES / "cpp/recorder.cc", flags=["-lsqlite3"])
        self.words = [program, service.address, self.channel.key, self.file]
        self.start()
        wait_until(self.channel.waiting)
        self.database = sqlite3.connect(self.file, isolation_level=None, timeout=30)

    def start(self):
        self.example = Example(self.words, self.file.with_suffix(".out"))

    def rows(self):
        return [text for (text,) in self.database.execute("select text from events")]

    def stop_before_its_commit(self):
        """Until `database` rolls back: a reader keeps a writer from committing."""
        self.database.execute("begin")
        self.rows()
        self.channel.supplier().push("order")
        wait_until(self.channel.util.prepared_ids)
        # The prepare's reply may still be on its way. SQLite locks this byte when it begins to commit.
        committing = re.compile(rf"WRITE +{self.example.process.pid} \S+ {1 << 30} ")
        wait_until(lambda: committing.search(Path("/proc/locks").read_text()))

    def check_recorded_once(self):
        wait_until(lambda: self.channel.ledger()["consumed"])
        assert (self.rows(), self.channel.util.prepared_ids()) == (["order"], [])
        assert self.channel.ledger()["queued"] == 0


@pytest.fixture
def recorder(service, tmp_path):
    recorder = Recorder(service, tmp_path)
    with closing(recorder.database):
        yield recorder
    recorder.example.kill()


def test_a_timeout_before_the_prepare_rolls_the_database_back(service, recorder):
    recorder.database.execute("begin immediate")
    recorder.channel.supplier().push("order")
    wait_until(lambda: "action=transaction_timeout" in service.log)
    recorder.database.rollback()
    recorder.check_recorded_once()


def test_the_databases_commit_may_take_longer_than_the_timeout(service, recorder):
    recorder.stop_before_its_commit()
    later = recorder.channel.supplier()
    later.begin()
    wait_until(lambda: "action=transaction_timeout" in service.log)
    recorder.database.rollback()
    recorder.check_recorded_once()
    assert service.log.count("action=transaction_timeout") == 1


def test_killed_before_the_decision_it_rolls_back_only_its_own_transaction(recorder):
    recorder.stop_before_its_commit()
    recorder.example.kill()
    recorder.database.rollback()
    other = recorder.channel.supplier()
    other.begin()
    recorder.channel.util.local_prepare(other.proxy, "someone else's")
    assert recorder.rows() == []
    recorder.start()
    wait_until(recorder.rows)
    assert recorder.channel.util.rollback_prepared("someone else's")
    recorder.check_recorded_once()


@pytest.mark.parametrize("killed_too", [False, True])
def test_when_the_service_is_killed_after_the_decision_it_commits(service, recorder, killed_too):
    recorder.stop_before_its_commit()
    freeze(service.process.pid)
    recorder.database.rollback()
    wait_until(recorder.rows)
    if killed_too:
        recorder.example.kill()
    service.restart()
    if killed_too:
        assert len(recorder.channel.util.prepared_ids()) == 1
        recorder.start()
    recorder.check_recorded_once()


def test_a_second_recorder_on_one_file_is_refused(recorder):
    result = subprocess.run(recorder.words, capture_output=True, text=True, timeout=30)
    assert (result.returncode, "is another recorder running?" in result.stderr) == (1, True)
