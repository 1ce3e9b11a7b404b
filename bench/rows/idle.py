"""What the service costs while it has nothing to do."""

from functools import partial
from subprocess import DEVNULL

from bench.load import load_command
from bench.row import US, Figures, Goal, Row, Sides
from bench.stage import MeasurementError, Stage, timed, wait_until
from bench.systems.service import GROUP, Service
from bench.usage import cpu_percent, heap_mb, threads
from eventservice.client import connect

MANY = 1000


def _usage(service: Service, seconds: float) -> Figures:
    pid = service.pid
    return {"cpu_percent": cpu_percent(pid, seconds), "heap_mb": heap_mb(pid), "threads": threads(pid)}


def _idle_channels(stage: Stage) -> Sides:
    service = Service(stage)
    service.command("esmkchnl", "-g", GROUP, "-c", *(f"channel{number}" for number in range(MANY)))
    return {US: partial(_usage, service, stage.seconds)}


def _waiting_events(stage: Stage) -> Sides:
    service = Service(stage)
    names = [f"channel{number}" for number in range(10 * MANY)]
    service.command("esmkchnl", "-g", GROUP, "-c", *names, "-ptp")
    with connect(service.address) as client:
        for name in names:
            client.push(f"{GROUP}/{name}", "an event")
    wait_until(lambda: cpu_percent(service.pid, 1) < 5, "the service to settle")
    return {US: partial(_usage, service, stage.seconds)}


def _blocked_consumers(seconds: float) -> Figures:
    with Stage(seconds) as stage:
        service = Service(stage)
        channel = service.make_channel("events", "-ptp")
        command = load_command("block", seconds, channel=channel, consumers=MANY)
        consumers = stage.spawn(*command, stdout=DEVNULL)

        def all_blocked() -> bool:
            if consumers.poll() is not None:
                raise MeasurementError("the consumers ended before the service did")
            # A blocked call holds a thread in the service, and the last to arrive must have settled.
            return threads(service.pid) > MANY and cpu_percent(service.pid, 0.1) < 50

        wait_until(all_blocked, "the consumers to block")
        return _usage(service, seconds) | {"stop_s": timed(service.stop)}


ROWS = [
    Row(
        "idle-channels", "1,000 idle channels", "idle", ("cpu_percent", "heap_mb", "threads"), _idle_channels
    ),
    Row(
        "idle-events",
        "10,000 idle channels, each with an event",
        "idle",
        ("cpu_percent", "heap_mb", "threads"),
        _waiting_events,
        (Goal("cpu_percent", 1, at_most=True),),
    ),
    Row(
        "idle-consumers",
        "1,000 consumers blocked in pull_wait",
        "idle",
        ("cpu_percent", "heap_mb", "threads", "stop_s"),
        lambda stage: {US: partial(_blocked_consumers, stage.seconds)},
        (Goal("cpu_percent", 2, at_most=True), Goal("stop_s", 5, at_most=True)),
    ),
]
