"""Giving freed memory back."""

import subprocess
import sys

FREE_WHILE_BUSY = """
import os
from bench.usage import heap_mb
from eventservice.service import tuning

tuning.IDLE = 0  # so that it is always busy
tuner = tuning.Tuning(lambda _: 0)
tuner.review()
blocks = [b"x" * 100_000 for _ in range(200)]
del blocks[:-1]
before = heap_mb(os.getpid())
tuner.review()
print(before - heap_mb(os.getpid()))
"""


def test_a_service_that_is_never_idle_gives_freed_heap_back():
    freed = subprocess.run([sys.executable, "-c", FREE_WHILE_BUSY], capture_output=True, check=True).stdout
    assert float(freed) > 15
