"""Starting the ORB, for the service, the library and the commands alike."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import omniORB
from omniORB import CORBA

# Without it, the ORB turns invalid UTF-8 into U+FFFD in silence.
ORB_OPTIONS = ("-ORBvalidateUTF8", "1")
M_PERTURB = -6
START_SECONDS = 1  # for omniORBpy's own thread, which a forked process never gets


def start_orb(*options: str) -> Any:
    """Returns the process's ORB, if it has one already."""
    orb = CORBA.ORB_init(list(options))
    # omniORBpy starts a thread here, which crashes a short program if it first runs after Python has ended.
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and not any(map(is_orb_thread, threading.enumerate())):
        time.sleep(0.0002)
    return orb


def ignore_outside_settings() -> None:
    """Call this before the ORB starts. Those meant for clients could add endpoints or change code sets."""
    for name in [name for name in os.environ if name.startswith("ORB")]:
        del os.environ[name]
    os.environ["OMNIORB_CONFIG"] = os.devnull


def zero_new_memory() -> None:
    """For a process that holds events which some of its peers may not see.

    The ORB never writes a message's padding, so a peer gets whatever its connection's buffer held before.
    With this, glibc zeroes every block over 1 KB that it hands out, as those buffers are.
    """
    ctypes.CDLL(None).mallopt(M_PERTURB, 0xFF)  # it fills them with the complement


def is_orb_thread(thread: threading.Thread) -> bool:
    return isinstance(thread, omniORB.WorkerThread)


def add_omg_stubs_to_path() -> None:
    """The ORB's wheel has them in a folder of their own. It goes last, so an application's copies win."""
    sys.path.append(str(Path(omniORB.__file__).with_name("COS")))
