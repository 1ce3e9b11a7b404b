"""Run random seeds until one fails or the time is up, or replay one seed with its trace."""

import argparse
import random
import time
from itertools import count

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("--seconds", type=float, default=float("inf"))
parser.add_argument("--seed", type=int)
options = parser.parse_args()

if options.seed is not None:
    simulate(options.seed, print)
else:
    first, deadline, steps = random.randrange(1 << 40), time.monotonic() + options.seconds, 0
    for runs in count(1):
        steps += simulate(first + runs).scheduler.steps
        if (over := time.monotonic() > deadline) or runs % 100 == 0:
            print(f"{runs} runs and {steps} steps have passed", flush=True)
        if over:
            break
