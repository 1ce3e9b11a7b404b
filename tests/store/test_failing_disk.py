"""The service on a disk that counts its syncs, or fails them."""

import threading

import pytest
from omniORB import CORBA

from eventservice.errors import Cause, Refused
from eventservice.store import lmdb
from tests.callbacks import PushConsumer
from tests.harness import refused, wait_until
from tests.store.disk import Disk


@pytest.fixture
def disk(stopped):
    return Disk.under(stopped)


def test_a_commit_is_one_sync(stopped, disk):
    supplier = stopped.start().make(ptp=True).supplier()
    before, before_in_journal = disk.syncs(), disk.syncs("journal")
    supplier.push(*range(300))
    assert disk.syncs("journal") - before_in_journal == 300
    assert disk.syncs() - before < 330  # LMDB catches up every few seconds


def test_failed_writes_are_refused_with_their_cause_and_the_service_goes_on(stopped, disk):
    channel = stopped.start().make()
    consumer, supplier = channel.consumer(), channel.supplier()
    supplier.push("before")
    with disk.failing("both"):
        for event in ("refused", "x" * 1_000_000, "refused too"):
            with refused(Cause.WRITE_FAILED):
                supplier.push(event)
    supplier.push("after")
    assert "Input/output error" in stopped.log and "disk_full" not in stopped.log
    assert stopped.log.count("action=started") == 1
    stopped.restart()
    assert consumer.drain() == ["before", "after"]


def test_a_commit_whose_sync_failed_is_cancelled_and_not_synced_again(stopped, disk, background):
    channel = stopped.start().make()
    consumer, supplier = channel.consumer(), channel.supplier()
    supplier.push("before")
    journal_syncs = disk.syncs("journal")
    with disk.failing("syncs"):
        pushing = background(supplier.push, "refused")
        wait_until(lambda: "action=write_failed" in stopped.log)
        assert not pushing.done()  # its outcome is not known yet
    with pytest.raises(CORBA.TRANSIENT) as caught:
        pushing.result(60)
    assert (caught.value.minor, caught.value.completed) == (Cause.WRITE_FAILED.minor, CORBA.COMPLETED_NO)
    assert disk.syncs("journal") == journal_syncs
    stopped.restart()
    supplier.push("after")
    assert consumer.drain() == ["before", "after"]


def test_a_push_consumer_gets_each_event_once_while_its_acks_cannot_be_written(stopped, disk):
    channel, gate = stopped.start().make(), threading.Event()
    channel.subscribe((consumer := PushConsumer(lambda _: gate.wait(60)))._this())
    supplier = channel.supplier()
    supplier.push(*range(300))
    with disk.failing("writes"):
        gate.set()
        wait_until(lambda: "action=write_failed" in stopped.log and len(consumer.events) > 100)
        with refused(Cause.WRITE_FAILED):
            supplier.push("refused")
    wait_until(lambda: channel.ledger()["consumed"] == 300)
    assert consumer.offered == list(range(300))


def test_a_volatile_channel_goes_on_while_a_connect_waits_for_its_sync(stopped, disk, background):
    channel = stopped.start().make(persistent=False)
    consumer, supplier, writes = channel.consumer(), channel.supplier(), len(disk.calls())
    with disk.failing("hanging"):
        connecting = background(channel.consumer)
        wait_until(lambda: len(disk.calls()) > writes)
        supplier.push(1)
        assert consumer.pull() == 1 and not connecting.done()
    connecting.result(60)


def test_if_the_disk_does_not_come_back_the_outcome_is_unknown(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(5, "Input/output error")

    losses = []
    store = lmdb.LmdbStore(tmp_path, lambda: losses.append(True))
    store.write({b"key": b"old"}, grows=True)
    with monkeypatch.context() as failing:
        failing.setattr(lmdb, "FAILED_SYNC_SECONDS", 0)
        failing.setattr("os.fdatasync", fail)
        failing.setattr(lmdb.DataFile, "commit", fail)
        for cause in (Cause.OUTCOME_UNKNOWN, Cause.STORE_UNAVAILABLE):
            with pytest.raises(Refused) as caught:
                store.write({b"key": b"new"}, grows=True)
            assert caught.value.cause is cause
        store.close()
        store = lmdb.LmdbStore(tmp_path, pytest.fail)  # which needs no write
    assert (losses, store.get_many([b"key"])) == ([True], [b"old"])
    store.close()
