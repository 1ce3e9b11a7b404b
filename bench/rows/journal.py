"""What the journal costs and saves: syncs, the delay while LMDB catches up, and a start that replays it."""

from bench.disk import Disk
from bench.load import load
from bench.row import US, Figures, Goal, Row, Sides
from bench.rows.backlog import LARGE, Backlog
from bench.stage import Stage
from bench.systems.service import GROUP, Service
from eventservice.client import connect
from eventservice.store import journal, status

COMMITS = 5000


def _position(service: Service) -> tuple[int, int]:
    """LMDB's generation, which each catch-up raises, and the rows in the journal."""
    return status.Status(bytearray((service.store / status.FILE_NAME).read_bytes())).position


def _syncs(stage: Stage) -> Sides:
    disk = Disk(stage)
    service = Service(stage, disk.variables)
    service.make_channel("events", "-ptp")

    def measure() -> Figures:
        with connect(service.address) as client:
            before = disk.syncs
            for _ in range(COMMITS):
                client.push(f"{GROUP}/events", bytes(256))
            return {"syncs": (disk.syncs - before) / COMMITS}

    return {US: measure}


def _delay(stage: Stage) -> Sides:
    service = Service(stage)
    channel = service.make_channel("events")
    with connect(service.address) as client:  # a subscriber that stays away, so every event reaches LMDB
        client.process(f"{GROUP}/events", lambda event, tx: None, name="away", until_idle=0)

    def measure() -> Figures:
        before = _position(service)[0]
        figures = load("push", stage.seconds, channel=channel, rate=500)
        return figures | {"catch_ups": _position(service)[0] - before}

    return {US: measure}


def _restart(stage: Stage) -> Sides:
    backlog = Backlog(stage, 1_000_000)
    service = backlog.service
    service.make_channel("filler", "-ptp")

    def measure() -> Figures:
        with connect(service.address) as client:
            while (rows := _position(service)[1]) < journal.MAX_ROWS * 0.97:
                client.push_many(f"{GROUP}/filler", [bytes(3000)] * 20)
        return backlog.crash() | {"journal_rows": rows}

    return {LARGE: measure}


ROWS = [
    Row("journal-syncs", "One supplier", "journal", ("syncs",), _syncs, (Goal("syncs", 1.01, at_most=True),)),
    Row(
        "journal-delay",
        "500 events/s, all of which reach LMDB",
        "journal",
        ("median_ms", "p99_ms", "catch_ups"),
        _delay,
        (Goal("p99_ms", 2, at_most=True),),
        seconds=6,
    ),
    Row(
        "journal-restart",
        "A full journal",
        "journal",
        ("restart_s", "heap_mb", "journal_rows"),
        _restart,
        (Goal("restart_s", 1, at_most=True, side=LARGE), Goal("heap_mb", 100, at_most=True, side=LARGE)),
    ),
]
