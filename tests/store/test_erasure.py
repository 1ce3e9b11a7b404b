"""The bytes of events that are gone leave the state folder's files."""

import os
import time
from contextlib import closing

import pytest

from eventservice.client import connect
from eventservice.core.schema import PROBE_KEY
from eventservice.store import lmdb
from eventservice.store.lmdb import LmdbStore
from eventservice.store.rewriting import NewFile
from tests.commands.shell import make_dead_letters, push, sh
from tests.harness import Channel, wait_until
from tests.store.kept import unpack


def files_with(folder, text):
    found = []
    for file in folder.rglob("*"):
        try:
            found += [file.name] * (file.is_file() and text.encode() in file.read_bytes())
        except FileNotFoundError:  # a compaction has renamed it
            return files_with(folder, text)
    return found


def person(name, padding=0):
    return {"name": name, "notes": f"{name} " * padding}


def consume(service, path):
    with connect(service.address) as client:
        return client.process(path, lambda *_: None, name="reader", batch=50, until_idle=0).processed


@pytest.fixture
def quick_rounds(monkeypatch):
    monkeypatch.setattr(lmdb, "MAINTENANCE_SECONDS", 0.01)


@pytest.mark.parametrize("then", ["runs on", "is killed", "was stopped"])
def test_a_removed_event_leaves_every_file(service, then):
    service.make(ptp=True)
    people = [person(name, padding) for padding in (0, 2000) for name in ("Ann Kept", "Bob Secret")]
    make_dead_letters(service, "g/c", *people)
    push(service, "g/c", *people)
    consume(service, "g/c")
    service.restart()  # so that some are in LMDB, and others in the journal
    push(service, "g/c", *people)
    if then == "was stopped":
        service.kill()
    assert sorted(files_with(service.home.path, "Bob Secret")) == ["data.mdb", "journal"]
    for place in ("", "--dead", "--history"):
        assert "2 " in sh(service, f"esevent remove g/c {place} --where \"$.name == 'Bob Secret'\"")
    if then == "is killed":
        service.restart()
    wait_until(lambda: not files_with(service.home.path, "Bob Secret"), 0 if then == "was stopped" else 60)
    assert "Bob Secret" not in service.log
    for place in ("", "--dead", "--history"):
        assert "Ann Kept" in sh(service, f"esevent show g/c {place} --all")


@pytest.mark.parametrize("keep", [0, 3600])
def test_an_event_that_subscribers_have_only_by_their_positions_is_erased(service, keep):
    service.make(keep=keep)
    consume(service, "g/c")
    Channel(service, "g/c").consumer()
    push(service, "g/c", person("Ann Kept"), person("Bob Secret"), person("Bob Secret", 2000))
    assert consume(service, "g/c") == 3
    sh(service, "esevent remove g/c --where \"$.name == 'Bob Secret'\"")
    wait_until(lambda: not files_with(service.home.path, "Bob Secret"))
    assert "Ann Kept" in sh(service, "esevent show g/c --all")


def test_an_overwritten_value_leaves_the_files_when_erasure_is_asked_for(tmp_path, quick_rounds):
    with closing(LmdbStore(tmp_path, pytest.fail)) as store:
        store.write({b"row": b"secret" * 50_000}, grows=True)
        store.write({b"row": b"public"}, grows=False)
        store.erase_deleted_soon()
        wait_until(lambda: not files_with(tmp_path, "secret"))


@pytest.mark.parametrize(("then", "ptp"), [("an hour passes", True), ("it is stopped", False)])
def test_ended_events_with_no_history_leave_every_file(stopped, tmp_path, then, ptp):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time; now = time.time\n"
        f"time.time = lambda: now() + 3500 * os.path.exists('{tmp_path}/later')"
    )
    stopped.env["PYTHONPATH"] = str(tmp_path)
    service = stopped.start()
    service.make(ptp=ptp, keep=0)
    consume(service, "g/c")
    push(service, "g/c", *(person("Bob Secret", n) for n in range(200)))
    assert consume(service, "g/c") == 200
    assert files_with(service.home.path, "Bob Secret")
    if then == "it is stopped":
        service.stop()
    else:
        push(service, "g/c", "x" * 300_000)  # LMDB catches up, as it would within seconds
        (tmp_path / "later").touch()
    wait_until(lambda: not files_with(service.home.path, "Bob Secret"), 0 if then == "it is stopped" else 60)


def test_the_deadline_is_within_the_hour_and_outlives_the_process(tmp_path, quick_rounds, monkeypatch):
    monkeypatch.setattr(lmdb, "MAX_ERASED_AT_CLOSE", 0)
    with closing(LmdbStore(tmp_path, pytest.fail)) as store:
        store.write({b"gone": b"secret", b"kept": b"public"}, grows=True)
        store.write({b"gone": None}, grows=False)
    now = time.time
    with closing(LmdbStore(tmp_path, pytest.fail)) as store:
        time.sleep(0.1)  # ten rounds
        assert files_with(tmp_path, "secret")
        monkeypatch.setattr(time, "time", lambda: now() + 3000)
        wait_until(lambda: not files_with(tmp_path, "secret"))
        assert dict(store.snapshot()) == {b"kept": b"public"}


def test_a_row_that_is_erased_during_a_compaction_gets_another(tmp_path, quick_rounds, monkeypatch):
    def copy_and_erase(new, source, copy=NewFile.start_as_copy):
        copy(new, source)
        if store.get_many([b"second"]) != [None]:
            store.write({b"second": None}, grows=False)
            store.erase_deleted_soon()

    monkeypatch.setattr(NewFile, "start_as_copy", copy_and_erase)
    with closing(LmdbStore(tmp_path, pytest.fail)) as store:
        store.write({b"first": b"secret", b"second": b"secret" * 2000}, grows=True)
        store.write({b"first": None}, grows=False)
        store.erase_deleted_soon()
        wait_until(lambda: not files_with(tmp_path, "secret"))


def test_a_store_that_only_answers_health_checks_is_not_rewritten(tmp_path):
    with closing(LmdbStore(tmp_path, pytest.fail)) as store, (tmp_path / "data.mdb").open() as first:
        store.write({PROBE_KEY: b"\0"}, grows=True)
        store.write({PROBE_KEY: None}, grows=False)
        store.close()
        assert os.path.samestat(os.fstat(first.fileno()), (tmp_path / "data.mdb").stat())


def test_what_an_earlier_release_deleted_is_erased_too(tmp_path, quick_rounds):
    unpack(2, tmp_path)
    with (tmp_path / "store/data.mdb").open() as first, closing(LmdbStore(tmp_path / "store", pytest.fail)):
        wait_until(lambda: os.fstat(first.fileno()).st_nlink == 0)
