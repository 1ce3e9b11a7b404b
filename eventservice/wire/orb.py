"""Starting the ORB, for the service, the library and the commands alike."""

import threading
import time
from typing import Any

import omniORB
from omniORB import CORBA

# Without it, the ORB turns invalid UTF-8 into U+FFFD in silence.
ORB_OPTIONS = ("-ORBvalidateUTF8", "1")
START_SECONDS = 1  # for omniORBpy's own thread, which a forked process never gets


def start_orb(*options: str) -> Any:
    """Returns the process's ORB, if it has one already."""
    orb = CORBA.ORB_init(list(options))
    # omniORBpy starts a thread here, which crashes a short program if it first runs after Python has ended.
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and omniORB.WorkerThread not in map(type, threading.enumerate()):
        time.sleep(0.0002)
    return orb
