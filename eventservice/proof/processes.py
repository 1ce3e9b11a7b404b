"""Processes, threads and a scratch folder that do not outlive the run, however it ends."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from eventservice.errors import CommandError

T = TypeVar("T")

TIMEOUT_SECONDS = 120
PR_SET_PDEATHSIG = 1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Scratch(NamedTuple):
    folder: Path
    cleanup: ExitStack  # for what has to go before the folder does


@contextmanager
def open_scratch(prefix: str = "esprove-") -> Iterator[Scratch]:
    """SIGTERM and SIGHUP act as Ctrl-C inside it, and no signal interrupts the clean-up."""

    def ignore_signals() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(number: int, frame: FrameType | None) -> None:
        ignore_signals()
        raise KeyboardInterrupt

    with ExitStack() as cleanup:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as nohup leaves it
                cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix=prefix))
        try:
            yield Scratch(Path(folder), cleanup)
        finally:
            ignore_signals()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    caught: list[int] = []
    earlier = [signal.signal(number, lambda number, _: caught.append(number)) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, earlier, strict=True):
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise CommandError(f"gave up after waiting {TIMEOUT_SECONDS} s for {what}")
        time.sleep(0.005)


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """On a daemon thread, which an executor does not offer: a failed run must not wait for it."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class Child:
    """A module's main() in a process that can be killed and started again.

    Start it on the main thread: the kernel kills it when the thread that started it ends.
    """

    def __init__(
        self,
        name: str,
        log: Path,
        env: Mapping[str, str],
        module: str,
        *arguments: str,
        enter: Sequence[str] = (),
    ) -> None:
        """`enter` is a command that replaces itself with the rest, as nsenter does."""
        self._name = name
        self._log = log
        self._env = env
        # -P keeps the user's current folder off the import path.
        self._command = [*enter, sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments]
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, *more_arguments: str, output: int | None = None) -> None:
        # Ctrl-C inside Popen would leave a process that nothing would kill.
        with self._log.open("wb") as log, _signals_deferred():
            # A session of its own, so that Ctrl-C reaches only the parent, which then cleans up.
            self._process = subprocess.Popen(
                [*self._command, *more_arguments],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log if output is None else output,
                stderr=log,
                start_new_session=True,
            )

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def send_signal(self, number: int) -> None:
        assert self._process
        self._process.send_signal(number)

    def terminate(self) -> None:
        """SIGTERM, and wait for it to exit."""
        assert self._process
        process = self._process
        process.terminate()
        wait_for(lambda: process.poll() is not None, f"{self._name} to leave on SIGTERM")
        if process.returncode != -signal.SIGTERM:  # which only means that Python was still starting
            self.running()

    def running(self) -> bool:
        """False once it has succeeded. Raises if it has failed."""
        assert self._process
        status = self._process.poll()
        if status:
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise CommandError(f"{self._name} ended by itself with status {status}: {last_line}")
        return status is None

    def run(self) -> str:
        """Run it to its end, and return what it printed."""
        self.start()
        try:
            wait_for(lambda: not self.running(), self._name)
        finally:
            self.kill()
        return self._log.read_text()


if __name__ == "__main__":  # a Child. Given PID MODULE ARGUMENT..., it runs MODULE and dies with its parent
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):  # else the parent died before prctl took effect
        del sys.argv[:2]
        importlib.import_module(sys.argv[0]).main()
