"""Plant each bug in a copy of the source, and report whether the seeds of the test suite find it."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.simulation.test_simulation import SEEDS
from tests.simulation.world import simulate

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def finds(bug):
    """The simulation's complaint and seed, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("eventservice", "tests/simulation"):
            shutil.copytree(ROOT / part, Path(folder, part))
        path = Path(folder, "eventservice", bug["file"])
        source = path.read_text()
        if source.count(bug["old"]) != 1:
            sys.exit(f"{bug['file']} has changed; bring this up to date in planted.toml: {bug['name']}")
        path.write_text(source.replace(bug["old"], bug["new"]))
        command = [
            sys.executable,
            "-m",
            "tests.simulation",
            "--first=0",
            f"--runs={SEEDS}",
        ]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not result.returncode:
        return None
    *_, complaint, replay = result.stderr.replace("\n\n", "\n").splitlines()
    if "SEED=" not in replay:
        sys.exit(result.stderr)
    simulate(seed := int(replay.partition("SEED=")[2]))  # it must pass without the bug
    return f"seed {seed}: {complaint[:140]}"


if __name__ == "__main__":
    bugs = tomllib.loads((HERE / "planted.toml").read_text())["bug"]
    bugs = [bug for bug in bugs if all(word in bug["name"] for word in sys.argv[1:])]
    found = newly_missed = 0
    for bug in bugs:
        complaint = finds(bug)
        found += bool(complaint)
        newly_missed += not (complaint or bug.get("missed"))
        print(f"{bug['name']}\n    {complaint or 'MISSED'}", flush=True)
    print(f"found {found} of {len(bugs)}")
    sys.exit(newly_missed > 0)
