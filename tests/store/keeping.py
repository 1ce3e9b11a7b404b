"""What the programs that made the kept stores share. It runs with the code of the release that wrote them."""

import gzip
import re
import socket
import subprocess

from eventservice.stubs import ES
from tests.postgres import program

# The service believes that it is 2100, so that nothing has expired when a test opens the store.
FUTURE_CLOCK = "import time; now = time.time; time.time = lambda: now() + 73 * 365 * 86400\n"
DEAD_PORT = 11163  # of a push consumer that has died


def hold_dead_port():
    """While the socket is open, the service's calls to that consumer are refused, and reach no stranger."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", DEAD_PORT))
    return held


def work(number, confirmed=(), sent=(), rejected=(), checkpoint=(), databases=()):
    return ES.Work(number, confirmed, rejected, checkpoint, sent, 0, databases, [])


def check_kinds(kinds, keys):
    """Each of the patterns in `kinds` must match a row's key."""
    missing = [kind for kind in kinds if not any(re.match(kind, key, re.DOTALL) for key in keys)]
    assert not missing, missing


def keep_file(file, folder):
    (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))


def keep_database(url, folder):
    dump = subprocess.check_output([program("pg_dump"), "--no-owner", "--inserts", url])
    statements = [line for line in dump.splitlines(keepends=True) if not line.startswith((b"\\", b"--"))]
    (folder / "postgres.sql.gz").write_bytes(gzip.compress(b"".join(statements)))
