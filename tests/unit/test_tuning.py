"""Pinning a busy service to one core. The share of a core that it gets depends on the machine's load, so
these tests supply that figure, and look at what happens to real threads."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.harness import Service, wait_until

CORES = os.sched_getaffinity(0)
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="there is only one core to run on")

ALWAYS_BUSY = """
from importlib.metadata import entry_points
from eventservice.service import tuning
tuning.BUSY = 0
entry_points(group="console_scripts")["esstart"].load()()
"""


@pytest.fixture
def start(tmp_path):
    services = []

    def start(tuning):
        services.append(service := Service(tmp_path / tuning))
        service.set(tuning=tuning)
        service.process = subprocess.Popen(
            [sys.executable, "-c", ALWAYS_BUSY, "--foreground"], env=service.env
        )
        wait_until(service._answers)
        channel = service.make(persistent=False)
        return service, [channel.supplier() for _ in range(4)]

    yield start
    for service in services:
        service.kill()


def placements(service):
    """The sets of cores that its threads may run on."""
    found = set()
    for thread in os.listdir(f"/proc/{service.process.pid}/task"):
        with suppress(ProcessLookupError):
            found.add(frozenset(os.sched_getaffinity(int(thread))))
    return found


def test_a_service_with_several_busy_clients_is_pinned_and_let_go_unless_tuning_is_off(start):
    (untuned, others), (tuned, suppliers) = start("no"), start("yes")

    def pinned():
        for supplier in others + suppliers:
            supplier.push("event")
        assert placements(untuned) == {frozenset(CORES)}
        return [len(cores) for cores in placements(tuned)] == [1]

    for _ in range(2):
        wait_until(pinned)
        wait_until(lambda: placements(tuned) == {frozenset(CORES)})


MADE_UP_LOAD = """
import os, resource, threading, types
from eventservice.service import tuning

first, second = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {first, second})
(other := threading.Thread(target=threading.Event().wait, daemon=True)).start()
clock = types.SimpleNamespace(now=0, spent=0, idle={first: 1, second: 1}, clients=0)
tuning.time = types.SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.spent)
tuning._idle_seconds = lambda: clock.idle
tuner = tuning.Tuning(lambda since: clock.clients)

def after(used, idle, clients=8):
    '''The cores and the policy of another thread after a second with these shares.'''
    clock.now, clock.spent, clock.clients = clock.now + 1, clock.spent + used, clients
    clock.idle = {core: clock.idle[core] + share for core, share in zip((first, second), idle)}
    tuner.review()
    return os.sched_getaffinity(other.native_id), os.sched_getscheduler(other.native_id)

FREE = {first, second}, os.SCHED_OTHER
assert after(1, (0.1, 0.5)) == FREE  # it has no earlier figures to compare with
assert after(1, (0.1, 0.5)) == ({second}, os.SCHED_OTHER)
"""
STORIES = {
    "it has a core to itself": "assert after(0.95, (1, 0)) == ({second}, os.SCHED_BATCH)",
    "it leaves a rival": "assert after(0.5, (1, 0)) == ({first}, os.SCHED_OTHER)",
    "it stays when all are busy": "assert after(0.5, (0.2, 0)) == ({second}, os.SCHED_OTHER)",
    "its clients become few": "after(0.95, (1, 0)); assert after(1, (1, 0), clients=3) == FREE",
    "its work becomes light": "assert after(0.1, (1, 0.9)) == FREE",
    "it runs out of descriptors": """
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
after(0, (1, 1))
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
assert after(0, (1, 1)) == FREE
""",
    "an operator moves it": "os.sched_setaffinity(0, {first}); assert after(0, (1, 1))[0] == {first}",
}


@pytest.mark.parametrize("story", STORIES)
def test_where_a_pinned_service_goes_when(story):
    subprocess.run([sys.executable, "-c", MADE_UP_LOAD + STORIES[story]], check=True)
