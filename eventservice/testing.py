"""A throw-away service for an application's own tests."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from eventservice.client import Service, connect

__all__ = ["local_service"]


@contextmanager
def local_service(*channels: str) -> Iterator[Service]:
    """A connection to a new service with these Point-To-Point channels, each written GROUP/CHANNEL.

    The service is a real one, on a free loopback port and in a temporary folder. It ignores ES_HOME and
    ES_STORE. It and its folder go when the block ends, or when this process dies.
    """
    for channel in channels:
        if not isinstance(channel, str) or channel.count("/") != 1:
            raise ValueError(f"a channel is written GROUP/CHANNEL, not {channel!r}")
    # -P keeps the current folder off the import path. In a session of its own, the keeper outlives
    # a kill of this process's group, and can clean up.
    command = [
        sys.executable,
        "-P",
        "-m",
        "eventservice.proof.keeper",
        str(os.getpid()),
        json.dumps(channels),
    ]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    ) as keeper:
        try:
            assert keeper.stdout
            answer = json.loads(keeper.stdout.readline() or "{}")
            if "refused" in answer:
                raise ValueError(answer["refused"])
            if "address" not in answer:
                raise RuntimeError(f"the service did not start: {answer.get('failed', 'see standard error')}")
            with connect(answer["address"]) as service:
                yield service
        finally:
            keeper.terminate()
