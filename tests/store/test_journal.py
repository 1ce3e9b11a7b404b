"""Telling a torn tail from damage, in a store that kill -9 or a power cut has left."""

import shutil
from contextlib import closing

import pytest

from eventservice.errors import CommandError, Damaged
from eventservice.store.lmdb import LmdbStore
from eventservice.store.salvage import Remains
from eventservice.store.status import Status

ROWS = {b"first": b"one" * 300, b"middle": b"two" * 300, b"last": b"three" * 300}


@pytest.fixture
def crashed(tmp_path):
    """A store whose journal holds a commit for each of ROWS."""
    with closing(LmdbStore(tmp_path / "live", pytest.fail)) as store:
        store.write({b"first": None}, grows=False)  # the first commit after opening goes to LMDB
        for key, value in ROWS.items():
            store.write({key: value}, grows=True)
        return shutil.copytree(tmp_path / "live", tmp_path / "store")


def spoil(folder, text, *, power_cut):
    journal = folder / "journal"
    assert text in journal.read_bytes()
    journal.write_bytes(journal.read_bytes().replace(text, bytes(len(text)), 1))
    if power_cut:
        (folder / "status").unlink()


def rows_in(folder):
    with closing(LmdbStore(folder, pytest.fail)) as store:
        return {key: "damaged" if isinstance(value, Damaged) else value for key, value in store.snapshot()}


@pytest.mark.parametrize("text", [b"last", b"three"])
def test_a_torn_last_commit_is_dropped_and_never_returns(crashed, text):
    spoil(crashed, text, power_cut=True)
    with closing(LmdbStore(crashed, pytest.fail)) as store:
        store.write({b"first": None}, grows=False)
    assert rows_in(crashed) == {b"middle": ROWS[b"middle"]}


@pytest.mark.parametrize(("key", "power_cut"), [(b"first", True), (b"middle", True), (b"last", False)])
def test_a_damaged_value_in_a_synced_commit_is_reported_and_the_rest_kept(crashed, key, power_cut):
    spoil(crashed, ROWS[key][:20], power_cut=power_cut)
    assert rows_in(crashed) == ROWS | {key: "damaged"}
    assert rows_in(crashed) == ROWS | {key: "damaged"}  # also once LMDB has it


@pytest.mark.parametrize(("key", "power_cut"), [(b"first", True), (b"middle", True), (b"last", False)])
def test_a_row_that_is_lost_from_a_synced_commit_stops_the_store(crashed, key, power_cut):
    spoil(crashed, key, power_cut=power_cut)
    with pytest.raises(CommandError, match=r"1 rows of its journal cannot be read.*esbackup --salvage"):
        rows_in(crashed)


def test_a_missing_journal_stops_the_store(crashed):
    (crashed / "journal").unlink()
    with pytest.raises(CommandError, match="journal is missing"):
        rows_in(crashed)


def test_a_key_that_lmdb_cannot_take_never_enters_the_journal(crashed):
    with closing(LmdbStore(crashed, pytest.fail)) as store, pytest.raises(ValueError, match="key"):
        store.write({bytes(512): b""}, grows=True)
    assert rows_in(crashed) == ROWS


@pytest.mark.parametrize("status", ["missing", "stale"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"", "cut short"),
        (lambda content: content[:1000], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: bytes(len(content)), "overwritten"),
        (None, "journal is missing"),
    ],
    ids=["emptied", "cut", "one-byte", "zeroed", "missing"],
)
def test_a_journal_that_has_lost_its_commits_is_noticed_without_the_status_file(
    crashed, status, change, cause
):
    journal = crashed / "journal"
    journal.write_bytes(change(journal.read_bytes())) if change else journal.unlink()
    if status == "missing":
        (crashed / "status").unlink()
    else:
        stale = Status.open(crashed / "status")
        stale.set_position(stale.position[0], 0)
    with pytest.raises(CommandError, match=f"{cause}.*esbackup --salvage"):
        rows_in(crashed)
    (problem,) = salvage_problems(crashed)
    assert cause in problem and "commits may be lost" in problem


def salvage_problems(folder):
    remains = Remains(folder)
    list(remains.rows())
    return remains.problems


def test_without_the_status_file_nobody_claims_that_the_journal_is_whole(crashed, caplog):
    assert salvage_problems(crashed) == []
    (crashed / "status").unlink()
    assert "status file is missing" in salvage_problems(crashed)[0]
    assert rows_in(crashed) == ROWS
    assert "action=journal_unchecked" in caplog.text


def test_a_store_that_was_closed_needs_no_status_file(crashed, caplog):
    with closing(LmdbStore(crashed, pytest.fail)) as store:
        store.write(ROWS, grows=True)
    (crashed / "status").unlink()
    assert (salvage_problems(crashed), rows_in(crashed), caplog.text) == ([], ROWS, "")
