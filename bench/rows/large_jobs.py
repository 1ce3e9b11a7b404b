"""How long a large job on one channel delays the pushes to another."""

import json
from collections.abc import Callable
from functools import partial
from subprocess import PIPE

from bench.bystander import Bystander
from bench.load import load, load_command
from bench.row import Figures, Goal, Row, Sides
from bench.stage import MeasurementError, Stage, timed
from bench.systems.service import GROUP, Service
from eventservice.client import connect

EVENTS, BATCH, SUBSCRIBERS = 100_000, 1000, 500
FEW, MANY = "10,000 held", "100,000 held"
NAME = "jobs"
CHANNEL, NAMED = f"{GROUP}/{NAME}", ("-g", GROUP, "-c", NAME)


class Jobs:
    """Each job first makes the events that it needs, unless the job before it has left them."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._service = Service(stage)
        self._bystander = Bystander(self._service, 200)
        self._service.make_channel(NAME, "-ptp")

    def send(self) -> Figures:
        return self._measure(partial(self._fill, EVENTS, atomic=1), queued=EVENTS)

    def roll_back(self) -> Figures:
        return self._measure(partial(self._hold(EVENTS), "rollback"))

    def confirm(self) -> Figures:
        return self._measure(partial(self._hold(EVENTS), "confirm"), queued=-EVENTS)

    def reject(self) -> Figures:
        return self._measure(partial(self._hold(EVENTS), "reject"), queued=-EVENTS, dead=EVENTS)

    def redo(self) -> Figures:
        if not self._counts()["dead"]:
            self._hold(EVENTS)("reject")
        return self._command("esevent", "redo", CHANNEL, "--all", queued=EVENTS, dead=-EVENTS)

    def remove_events(self) -> Figures:
        self._top_up(EVENTS)
        return self._command("esevent", "remove", CHANNEL, "--all", queued=-EVENTS)

    def remove_channel(self) -> Figures:
        self._top_up(EVENTS)
        figures = self._command("esrmchnl", *NAMED, "--force", queued=-EVENTS)
        self._service.make_channel(NAME, "-ptp")
        return figures

    def remove_subscriber(self) -> Figures:
        self._subscribe(1)
        self._top_up(EVENTS)
        (subscriber,) = json.loads(self._service.command("esmonitorchnl", *NAMED, "--json"))
        figures = self._command("esmonitorchnl", *NAMED, "--reclaim", subscriber["id"], queued=-EVENTS)
        self._remake("-ptp")
        return figures

    def fan_out(self) -> Figures:
        self._subscribe(SUBSCRIBERS)
        numbers = "\n".join(map(str, range(BATCH)))
        push = partial(self._service.command, "espush", CHANNEL, "--json", "--atomic", stdin=numbers)
        return self._measure(push, queued=BATCH * SUBSCRIBERS)

    def listing(self, held: int) -> Callable[[], Figures]:
        def list_all() -> None:
            listed = self._service.command("esevent", "list", CHANNEL, "--all", "--json").count('"id"')
            if listed != held:
                raise MeasurementError(f"{listed} events were listed, not {held}")

        self._hold(held)
        return lambda: {"answer_s": timed(list_all)}

    def _command(self, name: str, *arguments: object, **changes: int) -> Figures:
        return self._measure(partial(self._service.command, name, *arguments), **changes)

    def _measure(self, job: Callable[[], object], *, queued: int = 0, dead: int = 0) -> Figures:
        """Fails unless the job changes the channel's counts by this much."""
        before = self._counts()
        figures = self._bystander.during(job)
        due = {"queued": before["queued"] + queued, "dead": before["dead"] + dead}
        if (found := self._counts()) != due:
            raise MeasurementError(f"the job left {found}, not {due}")
        return figures

    def _counts(self) -> dict[str, int]:
        """Each subscriber's copy counts as queued. A removed channel has none."""
        rows = json.loads(self._service.command("esmonitor", "--json"))
        ours = [row for row in rows if row["channel"] == NAME]
        return {"queued": sum(row["deliveries"] for row in ours), "dead": sum(row["dead"] for row in ours)}

    def _fill(self, count: int, **options: int) -> None:
        load("fill", service=self._service.uri(), target=CHANNEL, count=count, **options)

    def _top_up(self, count: int) -> None:
        self._fill(count - self._counts()["queued"])

    def _hold(self, count: int) -> Callable[[str], None]:
        """Takes events into one transaction. Returns the function that ends it in the named way."""
        self._top_up(count)
        command = load_command("hold", service=self._service.uri(), source=CHANNEL, count=count, limit=600)
        holder = self._stage.spawn(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        assert holder.stdout
        if not holder.stdout.readline():
            raise MeasurementError(f"could not hold the events: {holder.communicate()[1]}")

        def end(way: str) -> None:
            if errors := holder.communicate(way)[1]:
                raise MeasurementError(f"could not {way}: {errors}")

        return end

    def _remake(self, *flags: str) -> None:
        self._service.command("esrmchnl", *NAMED, "--force")
        self._service.make_channel(NAME, *flags)

    def _subscribe(self, count: int) -> None:
        """Makes the channel MultiCast, with durable subscribers that stay away."""
        self._remake()
        with connect(self._service.address) as client:
            for number in range(count):
                client.process(CHANNEL, lambda _event, _tx: None, f"subscriber-{number}", until_idle=0)


def _row(name: str, title: str, jobs: dict[str, Callable[[Jobs], Figures]]) -> Row:
    def prepare(stage: Stage) -> Sides:
        shared = Jobs(stage)
        return {label: partial(job, shared) for label, job in jobs.items()}

    goals = tuple(Goal("max_ms", 50, at_most=True, side=label) for label in jobs)
    return Row(f"jobs-{name}", title, "jobs", ("max_ms", "p99_ms", "answer_s"), prepare, goals, runs=3)


def _listings(stage: Stage) -> Sides:
    return {label: Jobs(stage).listing(held) for label, held in {FEW: EVENTS // 10, MANY: EVENTS}.items()}


ROWS = [
    _row(
        "commits",
        "100,000 events",
        {
            "one commit sends them": Jobs.send,
            "one rollback returns them": Jobs.roll_back,
            "one commit rejects them": Jobs.reject,
            "`esevent redo --all`": Jobs.redo,
            "one commit confirms them": Jobs.confirm,
        },
    ),
    _row(
        "removals",
        "100,000 queued",
        {
            "`esevent remove --all`": Jobs.remove_events,
            "their channel is removed": Jobs.remove_channel,
            "their subscriber is removed": Jobs.remove_subscriber,
        },
    ),
    _row("fan-out", "500 subscribers", {"one commit sends 1,000 integers": Jobs.fan_out}),
    Row(
        "list-held",
        "`esevent list --all --json`",
        "list_held",
        ("answer_s",),
        _listings,
        (Goal("answer_s", 10, FEW, at_most=True, side=MANY),),
        runs=3,
    ),
]
