"""Run random seeds until one fails or the time is up, or replay one seed with its trace."""

import argparse
import random
import time
from itertools import count

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
parser.add_argument("--seed", type=int, help="the one to replay")
parser.add_argument("--first", type=int, default=random.randrange(1 << 40), help="the seed to start from")
parser.add_argument("--runs", type=int)
parser.add_argument("--seconds", type=float, default=float("inf"))
options = parser.parse_args()

if options.seed is not None:
    simulate(options.seed, print)
else:
    deadline, steps = time.monotonic() + options.seconds, 0
    for runs, seed in enumerate(count(options.first), 1):
        steps += simulate(seed).scheduler.steps
        over = runs == options.runs or time.monotonic() > deadline
        if over or runs % 100 == 0:
            print(f"{runs} runs and {steps} steps have passed", flush=True)
        if over:
            break
