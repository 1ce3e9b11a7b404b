"""The benchmark's slow disk must see every way to sync, or it would flatter a server that uses another."""

import os
import sys

import pytest

from bench.disk import Disk
from bench.stage import Stage, run
from tests.harness import require

DELAY = 0.05
PROGRAM = """
import os, sys, time
plain, dsync, sync = (os.open(sys.argv[1], os.O_RDWR | os.O_CREAT | f) for f in (0, os.O_DSYNC, os.O_SYNC))
start = time.monotonic()
eval(sys.argv[2])
print(time.monotonic() - start)
"""


@pytest.mark.parametrize(
    ("call", "syncs"),
    [
        ("os.write(plain, b'a'), os.pwrite(plain, b'a', 0), os.pwritev(plain, [b'a'], 0)", 0),
        ("os.fsync(plain), os.fdatasync(plain)", 2),
        ("os.write(dsync, b'a'), os.pwrite(dsync, b'a', 0), os.pwrite(sync, b'a', 0)", 3),
        ("os.writev(dsync, [b'a', b'b']), os.pwritev(dsync, [b'a', b'b'], 0)", 2),
        pytest.param(
            "os.pwritev(plain, [b'a', b'b'], 0, os.RWF_DSYNC), os.pwritev(dsync, [b'a'], 0, os.RWF_SYNC)",
            2,
            marks=pytest.mark.skipif(not hasattr(os, "RWF_DSYNC"), reason="this Python lacks pwritev2"),
        ),
    ],
)
@pytest.mark.xdist_group("bench_disk")  # they build one file
def test_each_sync_is_counted_once_and_delayed(call, syncs):
    require("gcc")
    require("make")
    with Stage(0) as stage:
        disk = Disk(stage)
        disk.slow_down(DELAY)
        took = run(
            sys.executable, "-c", PROGRAM, stage.folder() / "file", call, env=os.environ | disk.variables
        )
        assert disk.syncs == syncs
        assert float(took) >= syncs * DELAY
