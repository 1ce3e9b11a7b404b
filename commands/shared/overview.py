"""The state of the service and its channels as text: once, or repeatedly with rates and trends."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice.log import printable
from eventservice_commands.shared.output import (
    Figure,
    Line,
    counted,
    duration,
    print_rows,
    say,
    size,
    table_lines,
)

Row = Mapping[str, Any]
Look = Callable[[], tuple[Row, Sequence[Row]]]  # the service's status, and its channels

TREND_LENGTH = 10
BARS = "▁▂▃▄▅▆▇█"
HEADINGS = ("CHANNEL", "STATE", "IN/S", "IN", "OUT/S", "QUEUED", "BACKLOG", "DEAD", "OLDEST")
COLOURS = {"full": "red", "filling": "yellow", "stopped": "yellow", "blocked": "yellow"}
_WHEN_ANY = ("DELAYED", "HISTORY", "ABSENT")  # columns that are left out while all are 0
_LOSSES = ("EXPIRED", "DISCARDED", "REMOVED")


def path_of(row: Row) -> str:
    return f"{row['group']}/{row['channel']}"


def state_of(row: Row) -> str:
    if row["state"] == "started" and row["pressure"]:
        return "full" if row["pressure"]["full"] else "filling"
    return str(row["state"])


def _cells(row: Row) -> dict[str, object]:
    return {
        "CHANNEL": path_of(row),
        "STATE": state_of(row),
        **{column: row[column.lower()] for column in ("ACCEPTED", "CONSUMED", "QUEUED", "DEAD", *_LOSSES)},
        "OLDEST": duration(row["oldest_age"]),
        "TRAN": row["transactions"],
        "SUP": row["suppliers"],
        "CON": row["consumers"],
        "SIZE": size(row["bytes"]),
        **{column: row[column.lower()] for column in _WHEN_ANY},
    }


def print_channels(channels: Sequence[Row]) -> None:
    rows = [_cells(row) for row in channels]
    all_zero = [name for name in (*_LOSSES, "TRAN") if not any(row[name] for row in rows)]
    print_rows(rows, _WHEN_ANY, spare=[*all_zero, "SUP", "SIZE", *_WHEN_ANY])


def headline(home: Home, status: Row) -> str:
    stored, quota, disk = (size(status[name]) for name in ("stored_bytes", "quota", "disk_bytes"))
    history = f", {size(status['history_bytes'])} of history" if status.get("history_bytes") else ""
    use = f"{stored} of {quota} stored{history}, {disk} on disk"
    if status.get("disk_free_bytes") is not None:
        use += f", {size(status['disk_free_bytes'])} free"
    if "leader" in status:
        standbys = ", ".join(status["standbys"]) or "none"
        return f"Leader {status['leader']}, pid {status['pid']}; standing by: {standbys}; {use}."
    if status["running"]:
        return f"Running at {status['address']}, pid {status['pid']}; {use}."
    idle = "No node of the system in ES_STORE is" if home.database else f"The service in {home.path} is not"
    return f"{idle} running; {use}. Start it: {home.command('esstart')}"


def service_warnings(home: Home, status: Row) -> Iterator[Line]:
    if status.get("disk_problem") == "full":
        cure = "Free some space, or let consumers drain it."
        yield f"The disk is full, and the store refuses writes. {cure}", "red"
    elif status.get("disk_problem"):
        yield "The disk is failing, and the store refuses writes. The log has the error.", "red"
    if original := status.get("copy_of"):
        waits = "It binds no name and calls no client until it is made independent."
        yield f"This is a copy of the service at {original}. {waits}", "yellow"
        yield (
            f"  To replace it, or if they share no clients: {home.command('essetcnf', '--independent')}",
            None,
        )


def advice(home: Home, channels: Sequence[Row], *, at_clients: bool = False) -> Iterator[Line]:
    """What to do about each channel in trouble. A command ends its line, so that it is easy to copy."""
    if not channels:
        example = home.command("esmkchnl", "-g", "GROUP", "-c", "NAME", "-ptp")
        yield f"There are no channels. Make one: {example}", None
    for row in channels:
        path, where = path_of(row), ("-g", row["group"], "-c", row["channel"])
        clients = home.command("esmonitorchnl", *where)
        if pressure := row["pressure"]:
            how, colour = ("full", "red") if pressure["full"] else ("filling", "yellow")
            yield f"{path} is {how}: {pressure['problem']}; {pressure['holder']}.", colour
            if not at_clients:
                yield f"  See its clients: {clients}", None
            yield from ((f"  {purpose}: {line}", None) for purpose, line in pressure["cures"])
        if row["state"] == "stopped" and (pressure or at_clients):
            yield f"{path} is stopped. Start it: {home.command('esstartchnl', *where)}", "yellow"
        if row["state"] == "blocked" and at_clients:
            yield f"{path} is blocked. Open it: {home.command('eschgblock', *where, '-b', 'off')}", "yellow"
        if row["absent_backlog"] and not (pressure or at_clients):
            backlog = counted(row["absent_backlog"], "event")
            yield f"{path} keeps {backlog} for an absent subscriber: {clients}", "yellow"
        if row["dead_letters"]:
            listing = home.command("esevent", "list", path, "--dead")
            yield f"{path} has {counted(row['dead_letters'], 'dead letter')}: {listing}", "yellow"


class Sample(NamedTuple):
    time: float
    accepted: int
    consumed: int
    queued: int


def sparkline(values: Sequence[float]) -> str:
    """Only zero is drawn at the lowest height."""
    top = max(values, default=0)
    return "".join(BARS[value > 0 and 1 + int(value / top * (len(BARS) - 2))] for value in values)


class Trends:
    def __init__(self) -> None:
        self._samples: dict[str, deque[Sample]] = {}

    def rows(self, channels: Sequence[Row], now: float) -> list[list[object]]:
        """Take a sample of each channel, and give its cells."""
        self._samples = {
            row["key"]: self._samples.get(row["key"], deque(maxlen=TREND_LENGTH + 1)) for row in channels
        }
        return [self._row(row, now) for row in channels]

    def _row(self, row: Row, now: float) -> list[object]:
        samples = self._samples[row["key"]]
        if samples and row["accepted"] < samples[-1].accepted:  # made anew, or volatile and restarted
            samples.clear()
        samples.append(Sample(now, row["accepted"], row["consumed"], row["queued"]))
        incoming = [(b.accepted - a.accepted) / (b.time - a.time) for a, b in pairwise(samples)]
        outgoing = [(b.consumed - a.consumed) / (b.time - a.time) for a, b in pairwise(samples)]
        backlog = [sample.queued for sample in samples][-TREND_LENGTH:]
        return [
            path_of(row), state_of(row), _latest(incoming), sparkline(incoming).rjust(TREND_LENGTH),
            _latest(outgoing), row["queued"], sparkline(backlog).rjust(TREND_LENGTH), row["dead"],
            duration(row["oldest_age"]),
        ]  # fmt: skip


def _latest(rates: Sequence[float]) -> Figure:
    if not rates:
        return Figure("-")
    return Figure(f"{rates[-1]:.1f}" if 0 < rates[-1] < 10 else round(rates[-1]))


def _frames(home: Home, look: Look, interval: float) -> Iterator[list[Line]]:
    trends = Trends()
    status, channels = look()  # a wrong group or a damaged store ends the command here
    while True:
        # Those in trouble come first, since a screen may not hold them all.
        channels = sorted(channels, key=lambda row: not row["pressure"])
        heading, *rows = table_lines(HEADINGS, trends.rows(channels, time.monotonic()))
        yield [
            (f"{time.strftime('%H:%M:%S')} {headline(home, status)}", None),
            *service_warnings(home, status),
            *advice(home, [row for row in channels if row["pressure"]][:3] or channels[:1]),
            (heading, "bold"),
            *zip(rows, (COLOURS.get(state_of(row)) for row in channels), strict=True),
        ]
        while True:
            time.sleep(interval)
            try:
                status, channels = look()
                break
            except CommandError as error:
                yield [(str(error), "red")]


def keep_showing(home: Home, look: Look, interval: float) -> None:
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty():
            _redraw(_frames(home, look, interval))
        else:
            for frame in _frames(home, look, interval):
                for text, _ in frame:
                    say(text)
                say()


def _redraw(frames: Iterator[list[Line]]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, screen=True) as live:
        for frame in frames:
            lines = [Text(printable(text), colour or "") for text, colour in frame[: live.console.height]]
            live.update(Text("\n").join(lines), refresh=True)
