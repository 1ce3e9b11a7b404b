"""What every store engine must do."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eventservice.errors import Damaged
from eventservice.store.datafile import DataFile
from eventservice.store.lmdb import LmdbStore
from eventservice.store.memory import MemoryStore
from eventservice.store.postgres.candidate import Candidate
from tests.harness import ENGINES, wait_until

EVERYTHING = b"\0", b"\xff" * 9
keys = st.lists(st.sampled_from([b"\0", b"a", b"\x80", b"\xff"]), min_size=1, max_size=3).map(b"".join)
writes = st.dictionaries(keys, st.none() | st.binary(max_size=8), max_size=6)


def lost():
    pytest.fail("the store was lost")


def open_postgres(url):
    candidate = Candidate(url, "")
    return wait_until(lambda: candidate.take(lost))


@pytest.fixture(params=ENGINES)
def reopen(request, tmp_path):
    """Opens a durable store, after closing the one that it gave before."""
    url = request.param == "postgres" and request.getfixturevalue("cluster").new_database()
    opened = []

    def open_again():
        if opened:
            opened.pop().close()
        opened.append(open_postgres(url) if url else LmdbStore(tmp_path / "store", lost))
        return opened[0]

    yield open_again
    opened.pop().close()


def check_against_a_dict(store, history, start, stop, limit):
    store.write(dict.fromkeys(dict(store.scan(*EVERYTHING, 10_000))), grows=False)
    model = {}
    for rows in history:
        store.write(rows, grows=True)
        model = {key: value for key, value in (model | rows).items() if value is not None}
        assert store.get_many([*rows, start, start]) == [model.get(key) for key in [*rows, start, start]]
    chosen = [row for row in sorted(model.items()) if start <= row[0] < stop][:limit]
    assert store.scan(start, stop, limit) == chosen
    store.write(dict.fromkeys(dict(chosen)), grows=False)
    assert store.scan(*EVERYTHING, 10_000) == sorted(model.items() - set(chosen))


cases = st.tuples(st.lists(writes, max_size=4), keys, keys, st.integers(1, 6))
quick = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@quick
@given(cases)
def test_the_memory_store_is_an_ordered_map(case):
    check_against_a_dict(MemoryStore(), *case)


def test_a_durable_store_is_an_ordered_map(reopen, monkeypatch):
    monkeypatch.setattr(
        "eventservice.store.journal.MAX_ROWS", 5
    )  # so that rows are in LMDB, the journal or both
    store = reopen()
    quick(given(cases)(lambda case: check_against_a_dict(store, *case)))()


def test_rows_are_there_after_reopening(reopen):
    rows = {b"empty": b"", b"large": bytes(range(256)) * 20_000}
    reopen().write(rows, grows=True)
    assert dict(reopen().snapshot()) == rows


def test_a_read_sees_a_large_commit_whole_or_not_at_all(tmp_path, monkeypatch):
    store, seen = LmdbStore(tmp_path, lost), []
    for value in (b"in LMDB", b"in the journal"):
        store.write({b"count": value}, grows=True)

    def commit_and_read(data, rows, mark, *, grows, commit=DataFile.commit):
        commit(data, rows, mark, grows=grows)
        seen.extend([store.scan(*EVERYTHING, 9), store.get_many([b"count", b"large"])])

    monkeypatch.setattr(DataFile, "commit", commit_and_read)
    store.write(rows := {b"count": b"new", b"large": bytes(1 << 20)}, grows=True)
    assert seen == [[(b"count", b"in the journal")], [b"in the journal", None]]
    assert dict(store.scan(*EVERYTHING, 9)) == rows
    store.close()


def test_a_snapshot_is_of_one_moment(reopen):
    store = reopen()
    before = {b"%05d" % number: b"old" for number in range(5000)}
    store.write(before, grows=True)
    snapshot = store.snapshot()
    first = next(snapshot)
    store.write({b"04998": None, b"04999": b"new", b"later": b"new"}, grows=True)
    assert [first, *snapshot] == sorted(before.items())


def test_a_damaged_value_stays_damaged_when_it_is_copied(reopen):
    reopen().write({b"bad": Damaged(b"pay 900"), b"good": b"pay 100"}, grows=True)
    store = reopen()
    for values in (
        store.get_many([b"bad", b"good"]),
        dict(store.scan(*EVERYTHING, 9)).values(),
        dict(store.snapshot()).values(),
    ):
        assert [(type(value), value) for value in values] == [(Damaged, b"pay 900"), (bytes, b"pay 100")]
