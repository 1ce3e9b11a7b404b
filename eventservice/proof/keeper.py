"""The process that owns the service of `eventservice.testing`, and removes it however its parent ends.

Its arguments are the parent's process id and a JSON list of channels. It answers with a line of JSON.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress

from eventservice.admin.access import open_admin
from eventservice.errors import CommandError, UsageError
from eventservice.proof.processes import Scratch, open_scratch
from eventservice.proof.system import SingleService

MAX_STARTS = 3
POLL_SECONDS = 0.1


def _start(scratch: Scratch) -> SingleService:
    for _ in range(MAX_STARTS - 1):
        with suppress(CommandError):  # a parallel test may have taken the port since it was found free
            return SingleService(scratch)
    return SingleService(scratch)


def _answer(**answer: str) -> None:
    with suppress(BrokenPipeError):
        os.write(1, f"{json.dumps(answer)}\n".encode())


def keep(parent: int, channels: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent stops us with it, even if it ignores it itself
    try:
        with open_scratch("eventservice-test-") as scratch:
            service = _start(scratch)
            with open_admin(service.home) as admin:
                for channel in channels:
                    group, _, name = channel.partition("/")
                    admin.make_channels(group=group, names=[name], ptp=True)
            _answer(address=service.address)
            while os.getppid() == parent:
                time.sleep(POLL_SECONDS)
    except UsageError as error:
        _answer(refused=str(error))
    except (CommandError, OSError) as error:
        _answer(failed=str(error))
    except KeyboardInterrupt:  # what open_scratch makes of SIGTERM
        pass


if __name__ == "__main__":
    keep(int(sys.argv[1]), json.loads(sys.argv[2]))
