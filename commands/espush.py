import gc
import io
import marshal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

import click

from eventservice.errors import CommandError, UsageError
from eventservice.home import Home
from eventservice_commands.shared.connection import address_option, is_far, reach, reach_far
from eventservice_commands.shared.output import counted, note
from eventservice_commands.shared.program import command, duration_option, path_argument

if TYPE_CHECKING:
    from eventservice.client.outgoing import Outgoing
    from eventservice_commands.shared.lines import Line

MAX_COMMIT_BYTES = 64 << 20
KEPT_BYTES = 64 << 20  # of a checked file, in memory
EVENT_OVERHEAD_BYTES = 100
LINES_PER_COMMIT = 1000
COLLECT_AFTER = 100_000  # new objects. Parsed lines have no cycles, so looking for any is time lost

T = TypeVar("T")
Checked = tuple[Any, str | None, str | int | None]  # JSON's data or a payload, a key and an order key


@command(example="echo hello | espush shop/orders")
@path_argument
@click.argument("source", metavar="[FILE]", type=click.File("rb"), default="-")
@click.option("--json", "as_json", is_flag=True, help="Each line is a JSON value.")
@click.option("--structured", is_flag=True, help="Each line is a JSON object of a structured event's parts.")
@click.option("--envelope", is_flag=True, help="Each line is a CloudEvent, as espull --envelope prints it.")
@click.option(
    "--idl", type=click.Path(exists=True, dir_okay=False), metavar="FILE", multiple=True,
    help="Types that --type, or an envelope's type, may name.",
)  # fmt: skip
@click.option("--type", "type_name", metavar="NAME", help="The IDL type of the JSON, such as Shop::Order.")
@click.option("--key", metavar="KEY", help="Store the same input only once: events get KEY, KEY#2, KEY#3...")
@click.option(
    "--key-field", metavar="NAME", help="Take each event's key from this member of its JSON object."
)
@click.option(
    "--order-field", metavar="NAME", help="Take each event's order key from this member of its JSON object."
)
@duration_option("--delay", "Offer no event before this wait, such as 90 or 5m.", default="0")
@click.option("--atomic", is_flag=True, help="Push the whole input in one commit, or none of it.")
@click.option("--encoding", metavar="NAME", default="utf-8", help="The input's encoding, if not UTF-8.")
@address_option
def main(
    home: Home,
    path: str,
    source: io.BufferedIOBase,
    as_json: bool,
    structured: bool,
    envelope: bool,
    idl: tuple[str, ...],
    type_name: str | None,
    key: str | None,
    key_field: str | None,
    order_field: str | None,
    delay: float,
    atomic: bool,
    encoding: str,
    address: str | None,
) -> None:
    """Push each line of FILE or standard input as an event. Blank lines are skipped."""
    from eventservice.client import Event
    from eventservice.client.outgoing import outgoing
    from eventservice.wire.packed import StoredEvent, payload_of
    from eventservice_commands.shared import lines, resuming
    from eventservice_commands.shared.forms import Form

    _check_values(key, key_field, delay, encoding)
    form = Form(as_json, structured, envelope, idl, type_name, key_field, order_field)
    keyed = key is not None or key_field is not None
    options = path, as_json, structured, envelope, type_name, order_field, atomic
    job = None if keyed else resuming.session_name(source, *options)
    ordinals = count(1)
    gc.set_threshold(COLLECT_AFTER)

    def event_of(number: int, text: str) -> "Outgoing":
        data, its_key, order_key = form.read(number, text, codeset)
        if key:
            its_key = key if (ordinal := next(ordinals)) == 1 else f"{key}#{ordinal}"
        return outgoing(path, data, its_key, codeset, order_key, delay)

    def check(number: int, text: str) -> Checked:
        """Packing is left until the service has work to do meanwhile, where it cannot fail."""
        if form.always_fits(text, largest):
            return form.read(number, text, codeset)
        event = event_of(number, text)
        if len(payload := payload_of(event.body)) > largest:
            raise lines.BadLine(number, lines.TOO_LONG)
        return payload, event.key or None, event.order_key or None

    def event_of_checked(_: int, checked: Checked) -> "Outgoing":
        data, its_key, order_key = checked
        data = Event(StoredEvent(data)) if type(data) is bytes else data
        return outgoing(path, data, its_key, codeset, order_key, delay)

    with ExitStack() as stack:
        far = stack.enter_context(reach_far(home)) if is_far(home, address) else None
        service = far or (near := stack.enter_context(reach(home, address)))
        codeset = far.codeset if far else near.link.codeset
        largest = service.describe(path).largest_event
        file_push = None
        with _reporting(path, resumable=bool(job)) as tally:
            reads: Iterator[list[Any]] = lines.read_lines(source, encoding, form.longest_line(largest))
            prepare = partial(lines.convert, event_of)
            if atomic:
                reads = _as_one(reads)
            elif job:  # a file that had to be mended halfway would be another file, and start from the top
                reads = stack.enter_context(_spooled(map(partial(lines.convert, check), reads)))
                prepare = partial(lines.convert, event_of_checked)
            if job and far:
                far.resume(job)
            elif job and (file_push := resuming.FilePush(near.link, job)).done:
                note("espush: going on from where an unfinished push of this file stopped")
                reads = iter(()) if atomic else _without(file_push.done, reads)
            for run in map(prepare, reads) if atomic else _prepared_ahead(prepare, reads, is_file=bool(job)):
                tally.push((file_push or service).send, far.keyed(run) if far else run, atomic)
        if unfinished := file_push or far:
            unfinished.finish()


def _check_values(key: str | None, key_field: str | None, delay: float, encoding: str) -> None:
    from eventservice.client.outgoing import milliseconds

    if key == "" or (key and key_field is not None):
        raise UsageError("give either --key, not empty, or --key-field")
    try:
        milliseconds("--delay", delay)
    except ValueError as error:
        raise UsageError(str(error)) from None
    try:
        "".encode(encoding)
    except LookupError:
        raise UsageError(f"--encoding does not know {encoding!r}; try utf-16, cp932 or latin-1") from None


@contextmanager
def _reporting(path: str, *, resumable: bool) -> Iterator["_Tally"]:
    """Whatever stops the push, say how far it came."""
    from omniORB import CORBA

    from eventservice.client import errors
    from eventservice_commands.shared import lines

    tally = _Tally()
    try:
        yield tally
    except lines.BadLine as error:
        raise CommandError(f"{error} ({tally})") from None
    except (CORBA.SystemException, KeyboardInterrupt) as error:
        outcome = str(tally)
        if tally.last_sent > tally.last_line and getattr(error, "completed", None) != CORBA.COMPLETED_NO:
            outcome += f" for certain, and perhaps up to line {tally.last_sent}"
        interrupted = isinstance(error, KeyboardInterrupt)
        problem = "interrupted" if interrupted else f"{path}: {errors.explain(error)}"
        cure = "; run this again to push the rest" if resumable else ""
        raise CommandError(f"{problem} ({outcome}){cure}") from None
    finally:
        if skipped := tally.pushed - tally.stored:
            note(f"espush: skipped {skipped} of {counted(tally.pushed, 'event')}: {path} knows the key")


@dataclass
class _Tally:
    """How much of the input has been pushed."""

    pushed: int = 0
    stored: int = 0
    last_line: int = 0
    last_sent: int = 0

    def __str__(self) -> str:
        if not self.pushed:
            return "pushed nothing"
        return f"pushed {counted(self.stored, 'event')}, up to line {self.last_line}"

    def push(
        self, send: Callable[[list["Outgoing"]], int], run: list[tuple[int, "Outgoing"]], atomic: bool
    ) -> None:
        """Unless it is `atomic`, push as much of the run as fits."""
        from omniORB import CORBA

        self.last_sent = run[-1][0]
        try:
            self.stored += send([event for _, event in run])
        except (CORBA.IMP_LIMIT, CORBA.NO_RESOURCES):
            if atomic or len(run) == 1:
                raise
            self.push(send, run[: len(run) // 2], atomic)
            self.push(send, run[len(run) // 2 :], atomic)
        else:
            self.pushed, self.last_line = self.pushed + len(run), self.last_sent


@contextmanager
def _spooled(runs: Iterator[list[Any]]) -> Iterator[Iterator[list[Any]]]:
    """Takes all of them before it gives the first. As objects, they would need ten times the room."""
    from tempfile import SpooledTemporaryFile

    with SpooledTemporaryFile(KEPT_BYTES) as spool:
        sizes = []
        for run in runs:
            try:
                sizes.append(spool.write(marshal.dumps(run)))
                spool.flush()
            except OSError as error:
                with suppress(OSError):  # it tries the write again
                    spool.close()
                raise CommandError(
                    f"cannot keep the checked lines: {error.strerror}; set TMPDIR to a folder with room"
                ) from None
        spool.seek(0)
        yield (marshal.loads(spool.read(size)) for size in sizes)


def _without(count: int, runs: Iterator[list[T]]) -> Iterator[list[T]]:
    """Without their first `count` items."""
    for run in runs:
        if len(run) > count:
            yield run[count:]
        count = max(count - len(run), 0)


def _prepared_ahead(
    prepare: Callable[[list["Line"]], T], reads: Iterator[list["Line"]], *, is_file: bool
) -> Iterator[T]:
    """Lines that have been read are prepared while the service commits earlier ones."""
    ahead: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1) as thread:
        for read in reads:
            for start in range(0, len(read), LINES_PER_COMMIT):
                ahead.append(thread.submit(prepare, read[start : start + LINES_PER_COMMIT]))
            while len(ahead) > (1 if is_file else 0):  # a pipe's next line may be long in coming
                yield ahead.popleft().result()
        if ahead:
            yield ahead.pop().result()


def _as_one(runs: Iterator[list["Line"]]) -> Iterator[list["Line"]]:
    """The whole input as one run. It stops reading once the service would be sure to refuse that."""
    whole, size = [], 0
    for run in runs:
        whole += run
        size += sum(len(text) + EVENT_OVERHEAD_BYTES for _, text in run)
        if size > MAX_COMMIT_BYTES:
            raise CommandError("the input is too large for one commit; use --key instead of --atomic")
    if whole:
        yield whole
