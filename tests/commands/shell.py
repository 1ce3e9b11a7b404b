"""Running commands, and reading what they print."""

import fcntl
import json
import os
import pty
import shlex
import signal
import struct
import subprocess
import termios
import threading
from contextlib import contextmanager

from eventservice.client import connect
from tests.harness import BIN


def sh(service, line, **options):
    """The standard output of a command that must succeed."""
    return service.run(*shlex.split(line), **options).stdout


def data(service, line):
    return json.loads(sh(service, f"{line} --json"))


def failure(service, line, status=1, **options):
    """The one line of a command that must fail."""
    result = service.run(*shlex.split(line), status=status, **options)
    (message,) = result.stderr.splitlines()
    assert "unexpected" not in message
    return message


def push(service, path, *events):
    with connect(service.address) as client:
        client.push_many(path, list(events))


def make_dead_letters(service, path, *events):
    """The channel must have nothing else queued."""
    push(service, path, *events)
    left, done = list(events), threading.Event()

    def reject(event, tx):
        tx.reject("bad\x1b[2J")
        left.pop()
        if not left:
            done.set()

    with connect(service.address) as client:
        client.process(path, reject, name="w", stop=done)


@contextmanager
def terminal(service, line, columns=120):
    """A command on a pseudo-terminal: its process, and a function that gives all that it has drawn."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))
    name, *arguments = shlex.split(line)
    env = {key: value for key, value in service.env.items() if key not in ("COLUMNS", "LINES")}
    process = subprocess.Popen(
        [BIN / name, *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=env | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    os.set_blocking(ours, False)
    drawn = bytearray()

    def screen():
        try:
            while True:
                drawn.extend(os.read(ours, 65536))
        except BlockingIOError:
            return drawn.decode(errors="replace")

    try:
        yield process, screen
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
