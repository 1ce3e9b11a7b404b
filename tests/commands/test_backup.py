"""esbackup, its --verify, and what commands do with a damaged store."""

import os
import resource
import shutil
import signal
import subprocess
import threading
from contextlib import closing

import lmdb
import pytest

from eventservice.admin.access import open_admin
from eventservice.client import Keyed, connect
from eventservice.core.ledger import QUEUED, Ledger
from eventservice.core.schema import BULK, CHANNELS, QUEUE_ROW, u32, u64
from eventservice.home import Home
from eventservice.maintenance.copying import Copy, rows_of
from eventservice.store import open_store
from eventservice.store.format import FORMAT_KEY
from tests.commands.shell import data, failure, make_dead_letters, push, sh, terminal
from tests.harness import BIN, Channel, Service, wait_until

PTP, MULTICAST = u32(1), u32(2)


def opened(home):
    return closing(open_store(home, on_lost=lambda: None))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store, left by kill -9, with dead letters, keys, a checkpoint, shared events and large ones."""
    service = Service(tmp_path_factory.mktemp("original") / "state").start()
    try:
        service.make("g/ptp", ptp=True)
        multicast = service.make("g/multi")
        make_dead_letters(service, "g/ptp", "poison")
        push(service, "g/ptp", Keyed("first", "key"), "x" * 5000, *range(500))
        quick, _slow = multicast.consumer(), multicast.consumer()
        push(service, "g/multi", "a", "b" * 5000, "c")
        quick.pull()

        def stop_halfway(event, tx):
            tx.checkpoint("halfway")
            raise SystemExit

        with connect(service.address) as client, pytest.raises(SystemExit):
            client.process("g/ptp", stop_halfway, name="w")
        service.make("g/gone", ptp=True)
        push(service, "g/gone", "x")
    finally:
        service.kill()
    service.admin("remove_channels", group="g", names=["gone"], force=True)  # its rows are still there
    return service


@pytest.fixture
def filled(original, stopped):
    shutil.rmtree(stopped.home.store)
    shutil.copytree(original.home.store, stopped.home.store)
    stopped.set(port=stopped.port)
    return stopped


def test_a_backup_under_load_has_all_that_was_committed_before(service, tmp_path, background):
    supplier = service.make(ptp=True).supplier()
    done, committed = threading.Event(), [0]

    def supply():
        while not done.is_set():
            supplier.begin()
            supplier.push(*(f"{committed[0] + i}:{'x' * 2000}" for i in range(5)))
            supplier.commit()
            committed[0] += 5

    supplying = background(supply)
    wait_until(lambda: committed[0] >= 1500)  # more than one batch of rows
    before = committed[0]
    made = data(service, f"esbackup {tmp_path}/copy")
    done.set()
    supplying.result()
    assert data(service, f"esbackup --verify {tmp_path}/copy")["ok"]

    copy = Service(tmp_path / "copy").start()
    try:
        assert copy.admin("status")["store_id"] == made["store_id"] != service.admin("status")["store_id"]
        consumer = Channel(copy, "g/c").consumer()
        consumer.begin()
        numbers = [int(text.partition(":")[0]) for text in consumer.drain()]
    finally:
        copy.kill()
    assert numbers == list(range(len(numbers)))
    assert len(numbers) >= before and len(numbers) % 5 == 0


def test_a_backup_of_a_stopped_store_differs_only_in_its_id(filled, tmp_path):
    with terminal(filled, f"esbackup {tmp_path}/copy") as (process, screen):
        wait_until(lambda: screen() is not None and process.poll() is not None)
        assert (process.returncode, "Copying" in screen()) == (0, True)
    with opened(filled.home) as source, opened(Home(tmp_path / "copy")) as copy:
        rows = dict(source.snapshot())
        assert [key for key, _ in rows.items() ^ dict(copy.snapshot()).items()] == [b"rs", b"rs"]
    assert {key[5:6] for key in rows if key.startswith(BULK)} >= {bytes([each]) for each in b"dehklnst"}
    assert "2 channels, 505 queued events, 1 dead letter" in sh(filled, f"esbackup --verify {tmp_path}/copy")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700


def test_refusals(service, tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/letter").write_text("keep")
    assert "not an empty folder" in failure(service, f"esbackup {tmp_path}/used")
    assert "no store" in failure(service, f"esbackup --verify {tmp_path}/used")
    assert [path.name for path in (tmp_path / "used").iterdir()] == ["letter"]
    assert "no store" in failure(service, f"esbackup -M typo {tmp_path}/new")
    assert "in use" in failure(service, f"esbackup --verify {service.home.path}")


def test_a_copy_that_runs_out_of_room_is_removed(service, tmp_path):
    service.make(ptp=True)
    push(service, "g/c", *[b"x" * 1_000_000] * 8)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))

    assert "no room" in failure(service, f"esbackup {tmp_path}/copy", preexec_fn=limit)
    assert list((tmp_path / "copy").iterdir()) == []
    sh(service, f"esbackup {tmp_path}/copy")


def test_ctrl_c_removes_the_copy(service, tmp_path):
    service.make(ptp=True)
    push(service, "g/c", *[b"x" * 1_000_000] * 40)
    process = subprocess.Popen(
        [BIN / "esbackup", tmp_path / "copy"],
        env=service.env,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    while not (tmp_path / "copy/store/data.mdb").exists():
        assert process.poll() is None
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("esbackup: interrupted\n", 1)
    assert list((tmp_path / "copy").iterdir()) == []
    assert service.ledger()["queued"] == 40


def test_a_copy_that_was_cut_off_is_refused(filled, tmp_path):
    target = Home(tmp_path / "copy")
    target.create()
    with opened(target) as store, open_admin(filled.home) as admin:
        copy = Copy(store)
        admin.snapshot(emit=lambda batch: copy.add(rows_of(batch)))
        copy.flush()
    assert "damaged" in failure(filled, f"esbackup --verify {target.path}")
    assert "damaged" in failure(filled, "esstart", env=filled.env | {"ES_HOME": str(target.path)})


def one_longer(row):
    length, *rest = QUEUE_ROW.unpack(row)
    return QUEUE_ROW.pack(length + 1, *rest)


def one_more_queued(row):
    (ledger := Ledger()).load(row)
    ledger.counts[QUEUED] += 1
    return ledger.encode()


@pytest.mark.parametrize(
    ("prefix", "change", "expected"),
    [
        (BULK + PTP + b"l" + u64(9), lambda row: None, "the ledger has 502 queued and the rows 501"),
        (BULK + PTP + b"d" + u32(0), lambda row: None, "the ledger has 1 dead and the rows 0"),
        (BULK + PTP + b"d", lambda row: row[:9], "1 rows are malformed"),
        (BULK + PTP + b"l", lambda row: row[:-1], "1 payloads cannot be read"),
        (BULK + PTP + b"e", lambda row: None, "payloads are missing"),
        (BULK + PTP + b"e", lambda row: row[:2] + b"\xff" * (len(row) - 2), "1 payloads cannot be read"),
        (BULK + PTP + b"s", lambda row: None, "checkpoints are missing"),
        (BULK + PTP + b"t", lambda row: None, "remembered keys"),
        (BULK + MULTICAST + b"n", lambda row: row[:-1] + b"\5", "g/multi: the deliveries do not match"),
        (BULK + MULTICAST + b"h", lambda row: None, "g/multi: history has"),
        (BULK + MULTICAST + b"e", lambda row: row + b"x", "g/multi: payloads are missing"),
        (CHANNELS + PTP + b"g", one_more_queued, "503 accepted and accounts for 504"),
        (CHANNELS + PTP + b"u" + u32(1), one_longer, "queue 1 has 503 events and the rows 502"),
        (b"rt", lambda row: None, "rows belong to no channel"),
    ],
)
def test_verify_finds_a_damaged_row(filled, prefix, change, expected):
    with opened(filled.home) as store:
        key, row = store.scan(prefix, prefix + b"\xff", 1)[0]
        store.write({key: change(row)}, grows=False)
    result = filled.run("esbackup", "--verify", filled.home.path, status=1)
    assert expected in result.stdout
    assert "damaged" in result.stderr


def newer(service):
    with lmdb.open(str(service.home.store), lib_version=0) as store, store.begin(write=True) as transaction:
        transaction.put(FORMAT_KEY, b"99")


def bad_record(service):
    with opened(service.home) as store:
        store.write({CHANNELS + PTP: b"{"}, grows=False)


def in_the_file(change):
    def damage(service):
        file = service.home.store / "data.mdb"
        file.write_bytes(change(file.read_bytes()))

    return damage


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (newer, "format 99"),
        (bad_record, "damaged"),
        (in_the_file(lambda content: content[:20_000]), "damaged"),
        (in_the_file(lambda content: b""), "damaged"),
        (in_the_file(lambda content: b"garbage!" * 4096), "damaged"),
        (in_the_file(lambda content: content[:8192].ljust(len(content), b"\0")), "damaged"),
    ],
    ids=["newer", "record", "cut", "emptied", "garbage", "zeroed"],
)
def test_a_store_that_cannot_be_used_is_refused_and_left_untouched(
    filled, folder, tmp_path, damage, expected
):
    damage(filled)
    before = (filled.home.store / "data.mdb").read_bytes()
    for line in (
        f"esstart --port {filled.port}", "esmonitor", "essetcnf -s -wtime 1", f"esbackup {tmp_path}/copy",
        f"esbackup --verify {filled.home.path}",
    ):  # fmt: skip
        assert expected in failure(filled, line)
    assert (filled.home.store / "data.mdb").read_bytes() == before
    assert not (tmp_path / "copy").exists()


def test_a_damaged_page_among_the_events_fails_the_backup_and_the_check(filled, tmp_path):
    with opened(filled.home) as store:
        key = store.scan(BULK + PTP + b"l", BULK + PTP + b"m", 250)[-1][0]
    file, page = filled.home.store / "data.mdb", resource.getpagesize()
    content = file.read_bytes()
    pages = (content[start : start + page] for start in range(0, len(content), page))
    # A page's flags are at offset 10, and 2 marks a leaf.
    file.write_bytes(b"".join(bytes(page) if key in each and each[10] == 2 else each for each in pages))
    sh(filled, "essetcnf -d")
    # LMDB may print a line of its own as it aborts.
    for arguments in (["--verify", filled.home.path], [tmp_path / "copy"]):
        assert "is damaged" in filled.run("esbackup", *arguments, status=1).stderr.splitlines()[-1]


@pytest.mark.parametrize("options", [[], ["--salvage"]], ids=["backup", "salvage"])
@pytest.mark.parametrize(
    "step", ["eventservice.store.lmdb.LmdbStore.__init__", "eventservice.maintenance.copying.Copy.__init__"]
)
def test_a_copy_that_was_killed_before_its_first_row_is_refused(filled, tmp_path, options, step):
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, {step.rsplit('.', 2)[0]}\n"
        f"def die(*arguments, step={step}, **options):\n"
        f"    os.kill(os.getpid(), 9) if os.path.exists('{tmp_path}/copy') else step(*arguments, **options)\n"
        f"{step} = die\n"
    )
    source, copy = [filled.home.path] * len(options), tmp_path / "copy"
    env = filled.env | {"PYTHONPATH": str(tmp_path)}
    assert filled.run("esbackup", *options, *source, copy, env=env, status=None).returncode
    for line in ("esmonitor", "esstart", f"esbackup --verify {copy}", f"esbackup --salvage {copy} {copy}2"):
        assert "incomplete copy" in failure(filled, line, env=filled.env | {"ES_HOME": str(copy)})
