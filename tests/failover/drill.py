"""esprove's two-node trial, with the faults that need root or control of the cluster.

    python -m tests.failover.drill outages --events 100000
    python -m tests.failover.drill promotion --events 100000

It prints its count as JSON, and exits with 1 unless every event arrived exactly once.
"""

import json
import logging
import os
import signal
import sys
import time
from dataclasses import asdict
from itertools import cycle

import click

from eventservice.proof.pair import Place, TwoNodes
from eventservice.proof.plan import Fault
from eventservice.proof.processes import open_scratch
from eventservice.proof.trial import Trial
from tests.failover.replication import Replicated
from tests.operations.network import Machine, Network
from tests.postgres import Postgres

INSIDE = "DRILL_HAS_ITS_OWN_NETWORK"
PREFIXES = ("198.51.100.", "203.0.113.")
BLACK_HOLE = """
table inet cut {{
    chain leaving {{ type filter hook output priority 0; tcp dport {port} drop; }}
    chain coming {{ type filter hook input priority 0; tcp sport {port} drop; }}
}}
"""


class Here(Machine):
    """This process's own namespace, where the database and the clients are."""

    def __init__(self):
        self.enter = []


def outages(scratch, times):
    """Each node is on a machine of its own. One that is cut off from the database still has its clients."""
    network = scratch.cleanup.enter_context(Network(scratch.folder, ""))
    here, machines = Here(), {f"{prefix}2": Machine(network) for prefix in PREFIXES}
    here.run("ip", "link", "set", "lo", "up")
    for machine, prefix in zip(machines.values(), PREFIXES, strict=True):
        here.join(machine, prefix)
    cluster = scratch.cleanup.enter_context(Postgres(listen_addresses="*"))
    with (cluster.data / "pg_hba.conf").open("a") as rules:
        rules.write("host all all samenet md5\n")
    cluster.process.send_signal(signal.SIGHUP)
    url = cluster.new_database().replace("127.0.0.1", f"{PREFIXES[0]}1")
    places = [Place(host, machine.enter) for host, machine in machines.items()]
    system = TwoNodes(scratch, url, places, allow=",".join(f"{prefix}0/24" for prefix in PREFIXES))
    black_hole = BLACK_HOLE.format(port=cluster.port)
    endings = cycle([cluster.kill, cluster.stop])

    def cut_off():
        system.depose(
            lambda node: machines[node.place.host].run("nft", "-f", "-", input=black_hole),
            lambda node: machines[node.place.host].run("nft", "delete table inet cut"),
        )

    def restart():
        next(endings)()
        cluster.start()
        system.settle()

    strikes = {"kill": system.crash, "freeze": system.freeze, "cut-off": cut_off, "database restart": restart}
    return system, [Fault(name, times, strike) for name, strike in strikes.items()]


def promotion(scratch, times):
    """The primary is killed, once, and its synchronous standby is promoted."""
    database = scratch.cleanup.enter_context(Replicated())
    system = TwoNodes(scratch, database.url)

    def promote():
        database.primary.kill()
        database.promote()
        system.settle()

    return system, [Fault("kill", times, system.crash), Fault("promotion", 1, promote)]


@click.command(help=__doc__)
@click.argument("story", type=click.Choice(["outages", "promotion"]))
@click.option("--events", default=100_000)
@click.option("--times", default=4, help="How often each fault falls.")
@click.option("--seed", default=1)
def main(story, events, times, seed):
    if story == "outages" and INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {INSIDE: "1"})
    logging.getLogger("eventservice.client").setLevel(logging.ERROR)
    began = time.monotonic()
    with open_scratch() as scratch:
        system, faults = {"outages": outages, "promotion": promotion}[story](scratch, times)
        trial = Trial(scratch, system, events)
        result = trial.run([*faults, Fault("worker kill", times, trial.kill_worker)], seed)
        system.command("esbackup", "--verify")
    figures = {
        "sent": result.sent,
        **asdict(result.channel),
        "dead": result.dead,
        "faults": result.injections,
    }
    print(json.dumps(figures | {"seconds": round(time.monotonic() - began)}))
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
