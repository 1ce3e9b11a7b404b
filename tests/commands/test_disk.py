"""What esmonitor says of the disk."""

import resource
import shutil

import pytest
from omniORB import CORBA

from eventservice import log
from eventservice.service.operations import disk
from tests.commands.shell import data, sh
from tests.service.test_full_store import small_disk, use_up  # noqa: F401  (a fixture)


def test_free_space_and_a_full_disk_are_shown_before_any_write_fails(stopped, small_disk):  # noqa: F811
    stopped.start().make()
    (row,) = data(stopped, "esmonitor")
    assert (row["disk_free_bytes"], row["disk_problem"]) == (shutil.disk_usage(small_disk).free, "")
    assert "M free." in sh(stopped, "esmonitor")
    use_up(small_disk)
    assert "0B free.\n" in (text := sh(stopped, "esmonitor")) and "The disk is full" in text
    (small_disk / "other").unlink()
    assert "The disk is" not in sh(stopped, "esmonitor")


def test_a_refused_write_is_shown_although_smaller_ones_succeed(service):
    supplier = service.make(ptp=True).supplier()
    size = service.admin("status")["disk_bytes"] + (2 << 20)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (size, size))
    supplier.begin()
    supplier.push(*["x" * 1_000_000] * 8)
    with pytest.raises(CORBA.SystemException):
        supplier.commit()
    service.make("g/small")
    assert data(service, "esmonitor")[0]["disk_problem"] == "full"


def test_a_failed_write_counts_for_a_while(stopped, monkeypatch):
    monkeypatch.setattr(log, "last_error_at", {})
    log.error("write_failed", error="Input/output error")
    assert stopped.admin("status")["disk_problem"] == "failing"
    log.last_error_at["write_failed"] -= disk.RECENT_SECONDS
    assert stopped.admin("status")["disk_problem"] == ""
