"""The simulation, on fixed seeds. `make simulate` tries new ones."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.world import FAULTS, simulate

GROUPS, SEEDS_PER_GROUP = 2, 72
# Each group must meet all of these, or a change has made part of the simulation idle.
SEEN = (
    *FAULTS, "local commit", "session commit", "pushed", "forwarded", "restored", "filtered out",
    "key known", "expired", "discarded", "dead letter", "redone", "came due", "removed", "unsubscribed",
    "channel removed", "volatile", "dormant", "fenced", "transaction_timeout", "took effect unanswered",
    "told True", "told False", "CHANNEL_FULL", "OVER_QUOTA", "DISK_FULL", "WRITE_FAILED",
    "kept in order", "prepared and finished", "session prepared", "finished by another",
    "shared a subscription", "postponed in order", "in history", "kept for -keep", "trimmed", "gave way",
    "started in history", "replayed", "moved", "replaced", "succeeded", "copied", "filtered session",
    "filtered member",
)  # fmt: skip


@pytest.mark.parametrize("group", range(GROUPS))
def test_the_service_agrees_with_the_model(group):
    counts = Counter()
    for seed in range(group * SEEDS_PER_GROUP, (group + 1) * SEEDS_PER_GROUP):
        counts += simulate(seed).counts
    assert [what for what in SEEN if not counts[what]] == []


def test_a_seed_replays_the_same_run_in_another_process():
    trace = []
    simulate(3, trace.append)
    command, environment = [sys.executable, "-m", "tests.simulation", "--seed=3"], {"PYTHONHASHSEED": "7"}
    replay = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    assert len(trace) > 500
    assert replay.stdout.splitlines() == trace
