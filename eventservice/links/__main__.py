"""Starts and ends lanes as the service's links come and go, and tells it how each link stands."""

import sys
import time
from contextlib import closing
from functools import partial
from typing import NoReturn

from eventservice import wire
from eventservice.admin.transport import Connection
from eventservice.client import ORB_OPTIONS
from eventservice.client.link import Link
from eventservice.client.retry import RetryPolicy
from eventservice.errors import CommandError, UsageError
from eventservice.home import Home
from eventservice.link_targets import WEBHOOK, check_credentials, is_esweb, is_webhook, read_secret
from eventservice.links import webhook
from eventservice.links.corba import CorbaTarget
from eventservice.links.esweb import EswebTarget
from eventservice.links.lane import Json, Lane, Run
from eventservice.links.target import ANSWER_SECONDS, CONNECT_SECONDS, Outage, Target
from eventservice.orb.process import ignore_outside_settings, zero_new_memory

POLL_SECONDS = 0.2


def _target_of(link: Json, standing: webhook.Standing) -> Target:
    target = link["target"]

    def secret() -> str:
        text = str((link["rereads"] and read_secret(link["secret_file"])) or link["secret"])
        try:
            check_credentials(target, text, ca="")  # the HTTP library's own error would quote it
        except UsageError as error:
            raise Outage(f"{error}; rewrite {link['secret_file']}") from None
        return text

    if is_webhook(target):
        url = target.removeprefix(WEBHOOK)
        return webhook.Webhook(url, link["id"], link["source"], secret, link["ca"], standing)
    if is_esweb(target):
        return EswebTarget(target, link["id"], secret, link["ca"])
    return CorbaTarget(target, link["id"])


def _start(run: Run, count: int) -> list[Lane]:
    make_target = partial(_target_of, standing=webhook.Standing())
    lanes = [Lane(run, number, make_target) for number in range(count)]
    for lane in lanes:
        lane.start()
    return lanes


def _report(lanes: list[Lane]) -> tuple[str, str]:
    if error := max(lane.error for lane in lanes):
        return "waiting", error
    return "running" if all(lane.has_started for lane in lanes) else "starting", ""


def main(system: str, address: str, codeset: str) -> NoReturn:
    ignore_outside_settings()
    zero_new_memory()
    options = {
        "nativeCharCodeSet": codeset,  # so that payloads keep their stored form
        "clientCallTimeOutPeriod": ANSWER_SECONDS * 1000,
        "clientConnectTimeOutPeriod": CONNECT_SECONDS * 1000,
        "clientTransportRule": "* tcp",
        "traceLevel": 0,
    }
    wire.start_orb(
        *ORB_OPTIONS, *(word for name, value in options.items() for word in (f"-ORB{name}", str(value)))
    )
    home, service = Home.locate(system or None), Link(address, None, RetryPolicy(ANSWER_SECONDS))
    running: dict[Run, list[Lane]] = {}
    with closing(Connection(home)) as admin:
        while True:
            reports = {run.id: _report(lanes) for run, lanes in running.items()}
            wanted = admin.call("link_runs", {"reports": reports})
            for run, lanes in list(running.items()):
                if run.id not in wanted:
                    run.ended.set()
                if not any(lane.is_alive() for lane in lanes):
                    del running[run]
            busy = {run.name for run in running}  # a link's next run waits until its last has ended
            for run_id, link in wanted.items():
                if link["name"] not in busy:
                    run = Run(home, service, link["name"], run_id)
                    running[run] = _start(run, webhook.LANES if link["is_webhook"] else 1)
            time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except CommandError as error:  # as on a leader that has lost its database
        sys.exit(str(error))
