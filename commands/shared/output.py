"""Printing. Users' text is escaped, and output is plain unless it goes to a terminal."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click

from eventservice.log import printable

Line = tuple[str, str | None]  # with its colour


def say(text: str = "", *, colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def say_all(*lines: Line) -> None:
    for text, colour in lines:
        say(text, colour=colour)


def note(text: str) -> None:
    """Print on standard error, so that it stays out of a pipe."""
    click.echo(printable(text), err=True)


def print_json(data: object) -> None:
    click.echo(_json(data))


@contextmanager
def json_list(*, wanted: bool) -> Iterator[Callable[[object], None]]:
    """Yields a function that prints the next item of a JSON list."""
    separator = "["

    def add(item: object) -> None:
        nonlocal separator
        click.echo(separator + _json(item), nl=False)
        separator = ",\n"

    yield add
    if wanted:
        click.echo("[]" if separator == "[" else "]")


def _json(data: object) -> str:
    lines = json.dumps(data, indent=2, ensure_ascii=False).split("\n")
    return "\n".join(line if line.isprintable() else _escaped(line) for line in lines)


def _escaped(line: str) -> str:
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Figure(str):
    """Text that a table aligns as it does a number."""


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Numbers go to the right, and None is a dash. Nothing is cut short, so names can be copied."""
    rows = list(rows)
    right = [any(isinstance(row[i], int | Figure) for row in rows) for i in range(len(headings))]
    texts = [[printable("-" if cell is None else str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(_width, column)) for column in zip(*texts, strict=True)]

    def padded(text: str, width: int, to_right: bool) -> str:
        gap = " " * (width - _width(text))
        return gap + text if to_right else text + gap

    return ["  ".join(map(padded, row, widths, right)).rstrip() for row in texts]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], spare: Sequence[str] = ()) -> None:
    """On a terminal that is too narrow, `spare` columns are left out, in that order, until the rest fits."""
    rows = list(rows)
    heading, *lines = table_lines(headings, rows)
    room = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    if spare and 0 < room < max(map(_width, (heading, *lines))):
        kept = [index for index, name in enumerate(headings) if name != spare[0]]
        print_table([headings[i] for i in kept], [[row[i] for i in kept] for row in rows], spare[1:])
        return
    click.echo("\n".join([click.style(heading, bold=True), *lines]))


def print_rows(
    rows: Sequence[Mapping[str, object]], optional: Sequence[str] = (), spare: Sequence[str] = ()
) -> None:
    """A table of cells by heading. An `optional` column is left out while it is empty or 0 in every row."""
    shown = [name for name in rows[0] if name not in optional or any(row[name] for row in rows)]
    print_table(shown, [[row[name] for name in shown] for row in rows], spare)


def duration(seconds: float | None) -> Figure:
    if seconds is None:
        return Figure("-")
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return Figure(f"{int(seconds // length)}{unit}")
    return Figure(f"{max(int(seconds), 0)}s")


def size(count: int) -> Figure:
    for unit, shift in (("T", 40), ("G", 30), ("M", 20), ("K", 10)):
        if count >> shift:
            return Figure(f"{count / (1 << shift):.1f}{unit}")
    return Figure(f"{count}B")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[float], None]]:
    """A bar on standard error, if that is a terminal. Call the result with each amount done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    # What is printed meanwhile goes above the bar, unless it is meant for a pipe.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(escape(printable(label)), total=total)
        yield lambda amount: bar.advance(task, amount)
