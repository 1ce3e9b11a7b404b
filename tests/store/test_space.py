"""What the store takes of the disk and of the address space, and gives back."""

import random
import resource
import subprocess
import threading
from contextlib import closing

import pytest

from eventservice.client import connect
from eventservice.store import lmdb
from eventservice.store.lmdb import LmdbStore
from tests.harness import BIN, wait_until

MB = 1 << 20


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_space_comes_back_by_itself_after_a_backlog(service):
    service.make("g/kept", ptp=True)
    service.make("g/backlog", ptp=True)
    with connect(service.address) as client:
        for number in range(10):
            client.push_many("g/backlog", [bytes(1_000_000)] * 16)
            client.push("g/kept", number)
        assert size_of(service.home.store) > 150 * MB
        service.run("esevent", "remove", "g/backlog", "--all")
        wait_until(lambda: "action=store_compacted" in service.log, 60)
        assert size_of(service.home.store) < 32 * MB
        client.push("g/kept", 10)
    service.restart()
    assert service.run("espull", "g/kept", "-n", 11).stdout.split() == [str(n) for n in range(11)]


def test_reads_and_writes_go_on_during_compactions(memory_path, background, monkeypatch):
    monkeypatch.setattr(lmdb, "MAX_ROWS_COPIED_UNDER_LOCK", 10)
    monkeypatch.setattr("eventservice.store.journal.MAX_ROWS", 100)
    store, done, expected = LmdbStore(memory_path, pytest.fail), threading.Event(), {}
    dice = random.Random(1)
    expected |= {b"b%05d" % number: dice.randbytes(500) for number in range(10_000)}
    store.write(expected | {b"pair1": b"", b"pair2": b""}, grows=True)

    def write():
        while not done.is_set():
            rows = {
                b"b%05d" % dice.randrange(10_000): dice.choice([None, dice.randbytes(500)]) for _ in range(9)
            }
            rows[b"pair1"] = rows[b"pair2"] = dice.randbytes(8)
            rows[b"pair3"] = rows[b"pair1"] * 40_000 if dice.random() < 0.2 else None  # bypasses the journal
            store.write(rows, grows=True)
            expected.update(rows)

    def read():
        while not done.is_set():
            assert len({value[:8] for _, value in store.scan(b"pair", b"pais", 5)}) == 1
            assert len({value[:8] for value in store.get_many([b"pair1", b"pair2", b"pair3"]) if value}) <= 1

    threads = [background(write), background(read)]
    files = set()
    for _ in range(5):
        before = (memory_path / "data.mdb").stat().st_ino
        store.compact()
        files.add((memory_path / "data.mdb").stat().st_ino != before)
    done.set()
    for thread in threads:
        thread.result(60)
    store.close()
    assert files == {True}
    with closing(LmdbStore(memory_path, pytest.fail)) as store:
        assert dict(store.snapshot()) == {key: value for key, value in expected.items() if value is not None}


def test_a_slow_backup_costs_about_what_is_written_meanwhile(memory_path, monkeypatch):
    monkeypatch.setattr(lmdb, "MAINTENANCE_SECONDS", 0.001)  # as if each commit took seconds
    with closing(LmdbStore(memory_path, pytest.fail)) as store:
        before = {b"b%07d" % number: bytes(300) for number in range(20_000)}
        store.write(before, grows=True)
        snapshot = store.snapshot()
        first, size = next(snapshot), size_of(memory_path)
        for number in range(20_000, 50_000):  # 9 MB
            store.write({b"b%07d" % number: bytes(300), b"rl": b"%d" % number}, grows=True)
        assert size_of(memory_path) - size < 9 * MB * 1.5 + 24 * MB  # the most that is allocated ahead
        assert dict([first, *snapshot]) == before


def test_the_service_and_its_commands_run_in_4_gb_of_address_space(stopped, tmp_path, background):
    def limited(*words):
        command = ["sh", "-c", 'ulimit -v 4194304 && exec "$@"', "sh", BIN / words[0], *words[1:]]
        subprocess.run(command, env=stopped.env, check=True, timeout=120)

    limited("esmkchnl", "-g", "g", "-c", "c", "-persist", "all")
    limited("esstart")
    try:
        assert resource.prlimit(stopped.admin("status")["pid"], resource.RLIMIT_AS)[0] == 4 << 30
        channel = stopped.make()
        consumers = [channel.consumer() for _ in range(500)]
        pulls = [background(consumer.pull) for consumer in consumers]
        wait_until(lambda: channel.waiting() == 500)
        channel.supplier().push("x" * 100_000, "kept")
        assert {len(pull.result(60)) for pull in pulls} == {100_000}
        limited("esbackup", tmp_path / "copy")
        limited("esbackup", "--verify", tmp_path / "copy")
    finally:
        stopped.run("esstop")
