"""Debian's omniEvents, the C++ event channel."""

from bench.load import load
from bench.row import Figures
from bench.stage import Stage, run
from eventservice.proof.system import free_port

TUNED = "omniEvents, tuned"
DEFAULTS = "omniEvents, defaults"


def measure_tuned(mode: str, seconds: float, **options: object) -> Figures:
    # It polls its queues, by default every 100 ms. These are the fastest cycles that we found.
    cycle_ns = 5_000_000 if mode == "pull" else 1000
    return _measure(("-c", cycle_ns, "-q", 1_000_000), mode, seconds, **options)


def measure_defaults(mode: str, seconds: float, **options: object) -> Figures:
    # It drops events when its queue overflows, so a window would fill with them and never open again.
    return _measure((), mode, seconds, **options, window=0, patience=0.3)


def _measure(settings: tuple[object, ...], mode: str, seconds: float, **options: object) -> Figures:
    # A daemon for each run, because its polling would take a core from the other side's runs.
    with Stage(seconds) as stage:
        port = free_port()
        stage.serve(port, "/usr/sbin/omniEvents", "-f", "-p", port, "-l", stage.folder())
        channel = run("eventc", "-v", *settings, f"corbaloc::127.0.0.1:{port}/omniEvents").strip()
        return load(mode, seconds, channel=channel, **options)
