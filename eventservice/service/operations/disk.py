"""The state of the store's disk, found without a write, a lock or a wait."""

import shutil
import time
from typing import Any

from eventservice import log
from eventservice.home import Home

# A write that succeeds proves little: a full disk takes small ones while it refuses a batch.
RECENT_SECONDS = 20
MIN_FREE_BYTES = 1 << 20  # the store grows by this much at a time

# The action that a store logs as it refuses a write, and the name of that problem.
PROBLEMS = {"write_failed": "failing", "disk_full": "full"}


def disk_status(home: Home) -> dict[str, Any]:
    """PostgreSQL does not tell its free space."""
    free = None if home.database else shutil.disk_usage(home.store).free
    since = time.monotonic() - RECENT_SECONDS
    problems = [name for action, name in PROBLEMS.items() if log.last_error_at.get(action, since) > since]
    if free is not None and free < MIN_FREE_BYTES:
        problems.append("full")
    return {"disk_free_bytes": free, "disk_problem": problems[0] if problems else ""}
