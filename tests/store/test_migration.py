"""The migration's own guarantees. test_format1.py and test_format2.py check what users find afterwards."""

import json
import tracemalloc
from contextlib import closing

import pytest

from eventservice.core.event import PLAIN_RANK
from eventservice.core.records import Branch, ChannelRecord, ServiceRecord
from eventservice.core.schema import PLACE, SERVICE_KEY, UNMIGRATED_KEY, ChannelKeys, u32, u64
from eventservice.errors import Cause, CommandError, Damaged, Refused
from eventservice.home import Home
from eventservice.maintenance import draft
from eventservice.maintenance.migration import migrate, old
from eventservice.maintenance.repair import salvage
from eventservice.service.api import Service
from eventservice.store.datafile import DataFile
from eventservice.store.format import FORMAT_VALUE
from eventservice.store.lmdb import LmdbStore
from eventservice.store.memory import MemoryStore
from eventservice.store.recovery import has_older_format
from eventservice.store.status import SIZE, Status
from tests.commands.shell import sh
from tests.harness import ENGINES, wait_until
from tests.in_process import Caller, InProcess
from tests.postgres import query
from tests.store.kept import unpack
from tests.store.test_contract import open_postgres


class Recorded(MemoryStore):
    def __init__(self, rows):
        super().__init__()
        super().write(rows, grows=True)
        self.writes = []

    def write(self, rows, *, grows):
        self.writes.append(dict(rows))
        super().write(rows, grows=grows)

    def clock(self):
        return {}

    @property
    def rows(self):
        return dict(self._rows)


def old_rows(version, folder):
    unpack(version, folder)
    with closing(LmdbStore(folder / "store", pytest.fail)) as store:
        return dict(store.snapshot())


def problems(store):
    return Service(store, pytest.fail).audit(store.rows.items(), lambda _: True)


@pytest.fixture
def still_clock(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 4_100_988_180.0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_crash_after_any_write_leads_to_the_same_store(tmp_path, version, still_clock):
    """A write is whole or absent after a kill or a power cut: see test_power_cuts.py."""
    migrate(whole := Recorded(rows := old_rows(version, tmp_path)))
    interrupted = Recorded(rows)
    assert len(whole.writes) > 15
    for write in whole.writes:
        interrupted.write(write, grows=True)
        migrate(resumed := Recorded(interrupted.rows))
        assert resumed.rows == whole.rows
    assert problems(whole) == []


def test_the_size_of_a_step_makes_no_difference(tmp_path, monkeypatch, still_clock):
    migrate(whole := Recorded(rows := old_rows(2, tmp_path)))
    monkeypatch.setattr(draft, "PAGE_ROWS", 3)
    migrate(small := Recorded(rows))
    assert small.rows == whole.rows


@pytest.mark.parametrize("engine", ENGINES)
def test_a_full_disk_stops_it_readers_leave_it_and_a_change_finishes_it(request, stopped, tmp_path, engine):
    url = request.getfixturevalue("cluster").new_database() if engine == "postgres" else ""
    unpack(2, (home := Home(tmp_path / "old")).path, url)
    allowed = iter(range(20))
    with closing(open_postgres(url) if url else LmdbStore(home.store, pytest.fail)) as store:

        def write(rows, *, grows, real=store.write):
            if next(allowed, None) is None:
                raise Refused(Cause.DISK_FULL)
            real(rows, grows=grows)

        store.write = write
        with pytest.raises(CommandError, match="nothing is lost"):
            migrate(store)

    def is_unmigrated():
        if url:
            return bool(query(url, "select 1 from eventservice.rows_1 where key = 'rm'"))
        return has_older_format(home.store)

    env = stopped.env | {"ES_HOME": str(home.path), **({"ES_STORE": url} if url else {})}
    verify = f"esbackup --verify {'' if url else home.path}"
    assert "no order number" in sh(stopped, "esevent list shop/orders --dead", env=env)
    assert "27 channels" in sh(stopped, verify, env=env) and is_unmigrated()
    sh(stopped, "essetcnf -s -wtime 9", env=env)
    assert "27 channels" in sh(stopped, verify, env=env) and not is_unmigrated()


def test_the_format_is_raised_before_any_row_changes(tmp_path):
    unpack(2, tmp_path)
    with closing(LmdbStore(tmp_path / "store", pytest.fail)) as store:
        assert store.get_many([UNMIGRATED_KEY]) == [b""]
    with closing(DataFile(tmp_path / "store/data.mdb", Status(bytearray(SIZE)))) as data:
        assert data.read_format()[0] == FORMAT_VALUE == b"3"


def test_a_migrated_store_costs_one_read(monkeypatch):
    monkeypatch.setattr(Recorded, "scan", None)
    migrate(store := Recorded({SERVICE_KEY: b"{}"}))
    assert store.writes == []


def backlog(count):
    """Of a Point-To-Point channel in format 2."""
    keys = old.OldKeys(new := ChannelKeys(1))
    yield SERVICE_KEY, ServiceRecord("id", last_channel=1).encode()
    yield UNMIGRATED_KEY, b""
    yield new.record, ChannelRecord("g", "c", ptp=True, id=1, token="t").encode()
    yield keys.ledger, old.LEDGER_ROW.pack(count + 1, count, count * 600, count, *[0] * 5)
    yield keys.lengths + u32(1), u64(count)
    for n in range(1, count + 1):
        row = old.DELIVERY_ROW.pack(n, 500, 1e9, 0, 0, 1, 0, 0, 0, False, 0) + b"%500d" % n
        yield keys.deliveries + u32(1) + PLACE.pack(PLAIN_RANK, n), row


def test_memory_does_not_follow_the_backlog(memory_path):
    peaks = []
    for count in (2000, 12_000):
        with closing(LmdbStore(memory_path / str(count), pytest.fail)) as store:
            store.write(dict(backlog(count)), grows=True)
            tracemalloc.start()
            migrate(store)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert Service(store, pytest.fail).audit(store.snapshot(), lambda _: True) == []
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("change", "letter"), [(Damaged, 2), (lambda _: None, 0)], ids=["damaged", "vanished"]
)
def test_a_lost_delivery_becomes_a_dead_letter(change, letter):
    rows = dict(backlog(3))
    key = list(rows)[-2]
    service = Service(store := Recorded(rows | {key: change(rows[key])}), pytest.fail)
    assert service.audit(store.rows.items(), lambda _: True)
    handle, _ = service.sessions.open(caller := Caller(service, "127.0.0.1:1"), "reader", "g/c", None, None)
    assert list(map(int, service.sessions.receive(caller, handle, 10, 0).payloads)) == [1, 3]
    service.sessions.receive(caller, handle, 10, 0)
    engine = service._engine
    engine.run(engine.flush)
    letters = engine.broker.channel("g/c").dead_letters
    assert [(each.id, each.reason) for each in letters.listing(letters.prefix, 10)] == [(letter, "damaged")]


@pytest.mark.parametrize("kind", [b"q", b"e", b"c", b"y", b"s", b"z"])
def test_damage_stays_visible_and_salvage_clears_it(tmp_path, kind, still_clock):
    rows = old_rows(2, tmp_path)
    keys = [key for key in rows if key[:1] + key[5:6] == b"b" + kind]
    rows |= {key: Damaged(rows[key]) for key in keys[::7]}
    assert problems(Recorded(rows))
    _, losses = salvage(rows.items(), store := Recorded({}))
    assert problems(store) == [] and (losses or kind == b"c")


def test_a_damaged_record_leaves_the_rows_to_salvage():
    rows = dict(backlog(3))
    rows[key] = Damaged(rows[key := old.OldKeys(ChannelKeys(1)).ledger])
    with pytest.raises(CommandError, match="--salvage"):
        migrate(store := Recorded(rows))
    assert store.writes == []
    salvage(rows.items(), store := Recorded({}))
    assert problems(store) == [] and Service(store, pytest.fail).ledgers()[0]["queued"] == 3


def test_a_sound_format_2_store_is_salvaged_whole(tmp_path, still_clock):
    migrated = Service(Recorded(rows := old_rows(2, tmp_path)), pytest.fail)
    assert salvage(rows.items(), store := Recorded({}))[1] == {}
    assert problems(store) == [] and Service(store, pytest.fail).ledgers() == migrated.ledgers()


@pytest.mark.parametrize("lost", [b"l", b"q" + u32(1)], ids=["ledger", "length"])
def test_events_whose_old_counts_have_vanished_are_not_passed_over(lost):
    rows = dict(backlog(3)) | {ChannelKeys(1).record + lost: None}
    with pytest.raises(CommandError, match="is missing"):
        Service(migrated := Recorded(rows), pytest.fail)
    salvage(migrated.rows.items(), store := Recorded({}))
    assert problems(store) == [] and Service(store, pytest.fail).ledgers()[0]["queued"] == 3


def keys_of(rows, name):
    records = (ChannelRecord.decode(row) for key, row in rows.items() if key[:2] == b"rc" and len(key) == 6)
    return ChannelKeys(next(each.id for each in records if each.name == name))


def settled(rows, path):
    """The channel, once the migrated service has done what it does by itself."""
    service = Service(store := Recorded(rows), pytest.fail)
    engine = service._engine
    clients = engine.broker.clients_of(channel := engine.broker.channel(path))
    wait_until(lambda: engine.run_timers() and not clients.subscriptions.ended)
    engine.run(engine.flush)
    assert service.audit(store.rows.items(), lambda _: True) == []
    return channel, clients


def test_a_parked_subscriber_that_history_cannot_complete_is_disconnected(tmp_path, still_clock):
    rows = old_rows(2, tmp_path)
    totals = old.OldKeys(keys_of(rows, "parked")).history_totals
    channel, clients = settled(rows | {totals: old.HISTORY_TOTALS.pack(0, 0, 100, 1000)}, "gone/parked")
    assert len(channel.queues) == 2 and channel.dead_letters.length == 2  # the events that only they had
    assert [each.connected_at for each in clients.dormant.all()] == [0, 0]


def test_a_backlog_that_was_being_handed_over_reaches_its_heir(tmp_path, still_clock):
    rows = old_rows(2, tmp_path)
    (key,) = (each for each in rows if each.startswith(old.OldKeys(keys_of(rows, "half")).successions))
    rows[key] = rows[key].replace(b'"hand_over": false', b'"hand_over": true')
    channel, _ = settled(rows, "gone/half")
    (heir,) = channel.queues.values()
    assert ([each.id for each in heir.listing(heir.prefix, 10)], heir.stored.dead) == ([3, 4, 5, 6], 2)


def test_prepared_work_keeps_its_event_in_a_queue_that_was_catching_up(tmp_path, still_clock):
    rows = old_rows(2, tmp_path)
    keys = keys_of(rows, "log")
    key, row = [each for each in rows.items() if each[0].startswith(old.OldKeys(keys).deliveries)][5]
    head = {"by": ["x"], "prepared_at": 1, "actor": "x", "needs_consumer": False, "publishes": []}
    head |= {"source": int.from_bytes(keys.record[-4:]), "queue": int.from_bytes(key[6:10])}
    rows[old.PREPARED + b"x"] = json.dumps(head | {"acked": [key.hex()]}).encode() + b"\n"
    broker = Service(Recorded(rows), pytest.fail)._engine.broker
    (held,) = broker.channel("past/log").queues[head["queue"]].in_flight.values()
    assert held.id == old.decode_delivery(key, row)[0].id > held.sequence


def test_a_session_of_format_1_does_not_know_its_earlier_commits(tmp_path, still_clock):
    engine = Service(Recorded(old_rows(1, tmp_path)), pytest.fail)._engine
    branches = [Branch("billing", 1, number, "shop@1") for number in (2, 3, 4)]
    outcomes = [engine.run_exclusive(engine.broker.sessions.resolve, each) for each in branches]
    assert outcomes == [True, None, False]


@pytest.mark.parametrize("joined_late", [False, True])
def test_an_heir_of_format_1_gets_what_was_pushed_before_it_connected(tmp_path, joined_late):
    rows = old_rows(1, tmp_path)
    keys = keys_of(rows, "news")
    proxies = {key: json.loads(row) for key, row in rows.items() if key.startswith(keys.proxy(""))}
    quick, slow = sorted((p for p in proxies.values() if p["role"] == "consumer"), key=lambda p: p["id"])
    # Only the slow one still has the first event. Note that a consumer got it, as format 2 would.
    refcount = old.OldKeys(keys).refcounts + u64(1)
    rows[refcount] = rows[refcount][:-1] + bytes([rows[refcount][-1] | old._SEEN])
    if joined_late:
        second = min(key for key in rows if key.startswith(old.OldKeys(keys).deliveries + u32(quick["id"])))
        quick["connected_at"] = old.decode_delivery(second, rows[second])[0].pushed_at
        rows[keys.proxy(quick["key"])] = json.dumps(quick).encode()
    world = InProcess(Recorded(rows))
    world.admin("reclaim", path="shop/news", client_id=slow["id"], to=quick["id"])
    assert [each["id"] for each in world.listing(path="shop/news")] == [1, 2, 3][not joined_late :]
    assert world.problems() == []
