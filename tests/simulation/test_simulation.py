"""The simulation, on fixed seeds. `make simulate` tries new ones."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.world import FAULTS, simulate

SEEDS = 69
# Together they must meet all of these, or a change has made part of the simulation idle.
SEEN = (
    *FAULTS, "push", "pull", "local_commit", "local_rollback", "commit", "settle", "deliver", "finish",
    "kill", "postpone", "postponed in order", "late commit", "repeated commit", "timed out", "woken",
    "came due", "dead", "unwanted", "passed over", "filled", "inherited", "reclaimed for room",
    "reclaimed after -awaytime", "come_back", "trimmed for room", "redo", "remove", "erase_history",
    "transfer", "replay", "set_filter", "set_where", "CHANNEL_FULL", "OVER_QUOTA", "DISK_FULL",
    "WRITE_FAILED", "NO_CONSUMER", "Fenced", "stop_transaction", "was committed", "was rolled back",
    "joined across channels", "global prepared", "global committed", "global rolled_back", "global read_only",
    "global timed out", "global heuristic_commit", "global heuristic_rollback", "forget_global",
    "kept", "kept after a refusal", "kept until its write failed", "kept beside a prepare", "topped up",
    "not topped up", "repeated with events kept", "released with its key", "shared with known keys",
    "taken back", "taken back without history", "dead for a lost reply", "reply lost in a transaction",
)  # fmt: skip


@pytest.mark.timeout(900)  # it takes under a minute on an idle core
def test_the_service_agrees_with_the_model():
    counts = Counter()
    for seed in range(SEEDS):
        counts += simulate(seed).counts
    assert [what for what in SEEN if not counts[what]] == []


def test_a_seed_replays_the_same_run_in_another_process():
    trace = []
    simulate(2)  # which must leave nothing behind
    simulate(3, trace.append)
    command, environment = [sys.executable, "-m", "tests.simulation", "--seed=3"], {"PYTHONHASHSEED": "7"}
    replay = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    assert len(trace) > 300
    assert replay.stdout.splitlines() == trace
