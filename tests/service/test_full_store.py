"""A store at its limits: the quota, and a disk that is really full."""

import random
import shutil
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from omniORB import CORBA

from eventservice.client import connect
from eventservice.errors import Cause, CommandError, Refused
from eventservice.store.lmdb import LmdbStore
from tests.callbacks import PushConsumer
from tests.harness import refused, wait_until
from tests.namespaces import unshare


@pytest.fixture
def small_disk(request, stopped, tmp_path):
    """The store on a tmpfs, of 8 MB unless parametrized. It lasts as long as the process that mounted it."""
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    megabytes = getattr(request, "param", 8)
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
    command = [*unshare("--mount"), "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        disk = Path(f"/proc/{holder.pid}/root{mount_point}")
        shutil.move(stopped.home.store, disk / "store")
        stopped.home.store.symlink_to(disk / "store")
        yield disk


def fill(supplier, size, cause):
    """Push until refused, and return what was accepted."""
    accepted = []
    with refused(cause):
        for number in count():
            supplier.push(event := f"{number:{size}}")
            accepted.append(event)
    assert accepted
    return accepted


def fill_store(store):
    """Write until refused, and return the keys."""
    keys = []
    with pytest.raises(Refused):
        for number in count():
            store.write({b"%06d" % number: bytes(900)}, grows=True)
            keys.append(b"%06d" % number)
    return keys


def use_up(disk):
    with suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_at_the_quota_pushes_are_refused_until_consumers_drain(service):
    service.set(quota="200K")
    channel = service.make()
    consumer, supplier = channel.consumer(), channel.supplier()
    for _ in range(2):
        accepted = fill(supplier, 1000, Cause.OVER_QUOTA)
        assert consumer.drain() == accepted


@pytest.mark.parametrize("size", [900, 300_000])
def test_on_a_full_disk_nothing_is_lost_and_consumers_can_drain(stopped, small_disk, size):
    service = stopped.start()
    channel = service.make()
    consumer, supplier = channel.consumer(), channel.supplier()
    accepted = fill(supplier, size, Cause.DISK_FULL)
    use_up(small_disk)
    service.restart()
    with refused(Cause.DISK_FULL):
        supplier.push("x" * 1_500_000)
    assert consumer.drain() == accepted
    assert fill(supplier, size, Cause.DISK_FULL) == consumer.drain()
    assert "action=disk_full" in service.log


def test_when_others_fill_the_disk_a_new_consumer_can_still_drain(stopped, small_disk):
    channel = stopped.start().make(ptp=True)
    supplier = channel.supplier()
    use_up(small_disk)
    accepted = fill(supplier, 900, Cause.DISK_FULL)
    consumer = PushConsumer()
    channel.subscribe(consumer._this())
    wait_until(lambda: channel.ledger()["queued"] == 0)
    assert consumer.events == accepted
    with pytest.raises(CORBA.NO_RESOURCES):
        supplier.push("x" * 1_900_000)
    (small_disk / "other").unlink()
    supplier.push("x" * 1_900_000)


def test_a_file_whose_last_pages_were_never_written_is_not_taken_for_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr("eventservice.store.datafile.DataFile.make_room", lambda *_: False)
    monkeypatch.setattr("eventservice.store.datafile.DataFile._allocate", lambda *_: None)
    store = LmdbStore(tmp_path, pytest.fail)
    dice = random.Random(77)  # with 4 KiB pages, its fourth commit takes a last page and frees it again
    expected = {}
    for _ in range(4):
        rows = {b"%06d" % dice.randrange(300): dice.choice([None, None, bytes(900)]) for _ in range(200)}
        store.write(rows, grows=False)
        expected |= rows
    store.close()
    store = LmdbStore(tmp_path, pytest.fail)
    assert store.get_many(list(expected)) == list(expected.values())
    store.close()


def test_no_flood_of_connects_keeps_a_full_disk_from_being_drained(stopped, small_disk):
    service = stopped.start()
    channel = service.make()
    consumer, supplier = channel.consumer(), channel.supplier()
    work = service.make("g/work", ptp=True)
    work.supplier().push(*range(10))
    flooded = service.make("g/flooded", ptp=True)
    accepted = fill(supplier, 900, Cause.DISK_FULL)
    use_up(small_disk)
    with refused(Cause.DISK_FULL):
        for _ in range(20_000):
            flooded.supplier()
    for _ in range(2000):  # as from a consumer in a restart loop
        flooded.consumer()
    with connect(service.address) as client:
        for _ in range(500):
            client.consumer("g/flooded").close()
    for number in range(3):
        (new := work.consumer()).begin()
        assert new.pull() == number
        new.commit()
    assert service.run("espull", "g/work", "-n", 3).stdout.split() == ["3", "4", "5"]
    service.restart()
    assert service.run("espull", "g/work", "-n", 4).stdout.split() == ["6", "7", "8", "9"]
    assert consumer.drain() == accepted
    service.run("esrmchnl", "-g", "g", "-c", "flooded")
    supplier.push("room again")


def test_a_backup_gives_way_to_draining(small_disk):
    store = LmdbStore(small_disk / "own", pytest.fail)
    keys = fill_store(store)
    use_up(small_disk)
    snapshot = store.snapshot()
    next(snapshot)
    for key in keys:
        store.write({key: None}, grows=False)
    with pytest.raises(CommandError, match="disk filled up"):
        list(snapshot)
    store.close()


def test_a_drained_store_gives_its_space_back_even_on_a_full_disk(small_disk):
    (small_disk / "store/data.mdb").unlink()  # so that this test's store has the whole disk
    store = LmdbStore(small_disk / "own", pytest.fail)
    keys = fill_store(store)
    use_up(small_disk)
    store.write(dict.fromkeys(keys[1:]), grows=False)
    store.compact()
    assert shutil.disk_usage(small_disk).free > 1 << 20
    assert list(store.snapshot()) == [(keys[0], bytes(900))]
    store.close()


@pytest.mark.parametrize("size", [900, 30_000])
@pytest.mark.parametrize("limit", ["quota", "disk"])
def test_history_takes_no_room_from_events(stopped, small_disk, limit, size):
    stopped.set(quota="1M" if limit == "quota" else "1G")
    service, cause = stopped.start(), Cause.OVER_QUOTA if limit == "quota" else Cause.DISK_FULL
    service.make(ptp=True, keep=0)
    batch = [bytes(size)] * (90_000 // size)

    def drain():
        client.process("g/c", lambda *_: None, "w", batch=100, until_idle=0)

    def capacity():
        with refused(cause):
            while True:
                client.push_many("g/c", batch)
        queued = service.ledger()["queued"]
        drain()
        return queued

    with connect(service.address, patience=0) as client:
        capacity()  # the store's file has now been through a fill
        without = capacity()
        service.set("g/c", keep=86_400)
        for _ in range(3 * without // len(batch) // 4):  # three times what fits
            client.push_many("g/c", batch * 4)
            drain()
        assert service.ledger()["history"]
        assert capacity() >= without * (1 if limit == "quota" else 0.9)
