"""A quick, seeded run of the GIOP fuzzer. `make fuzz-giop` runs it for long."""

import ast
import subprocess
import sys

from tests.harness import ROOT, require
from tests.namespaces import unshare

ROUNDS = 1000


def test_mutated_requests_and_replies_leave_the_service_running():
    require("ip", "mount")
    unshare("--net")
    command = [sys.executable, "-m", "tests.fuzz.fuzz_giop", str(ROUNDS), "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr[-20_000:]
    outcomes = ast.literal_eval(result.stdout)
    assert min(outcomes[each] for each in ("success", "exception", "no reply", "replies")) > ROUNDS / 50
