"""The process that the power-cut test records: `python -m tests.store.workload FOLDER SEED FIRST`."""

import os
import random
import struct
import sys
from pathlib import Path

from eventservice.store import journal, lmdb, rewriting
from eventservice.store.lmdb import LmdbStore

COMMITS = 120
KILLED_AT = 70  # the process dies between this commit's write and its sync
ACKNOWLEDGED = b"a"  # a record of the trace: this many commits have returned, and the status file's content


def commits(seed):
    """Small and large rows that come and go. Each commit changes the row b"rz", so all states differ."""
    dice = random.Random(seed)
    made = []
    for number in range(COMMITS):
        rows = {b"rz": b"%d" % number}
        for _ in range(60 if number % 25 == 24 else dice.choice([1, 1, 2, 8])):
            size = dice.choice([None, None, 0, 30, 300, 300, 1500, 9000])
            rows[b"b%03d" % dice.randrange(120)] = None if size is None else dice.randbytes(size)
        made.append(rows)
    return made


def main(folder, seed, first):
    journal.MAX_ROWS, journal.GROWTH_STEP, lmdb.MAINTENANCE_SECONDS = 50, 16 << 10, 3600
    lmdb.MAX_JOURNALED_BYTES = 20_000
    store = LmdbStore(folder, sys.exit)
    remaining = list(enumerate(commits(seed)))[first:]

    def acknowledge(count):
        status = (folder / "status").read_bytes()
        with open(os.environ["DISK_TRACE"], "ab") as trace:
            trace.write(struct.pack("=c15sqq", ACKNOWLEDGED, b"", count, len(status)) + status)

    def write(count):
        for _ in range(count):
            number, rows = remaining.pop(0)
            if number == KILLED_AT:
                os.fdatasync = lambda _: os._exit(0)
            store.write(rows, grows=True)
            acknowledge(number + 1)

    def copy_and_write(new, source, copy=rewriting.NewFile.start_as_copy):
        copy(new, source)
        write(10 if remaining else 0)  # closing compacts too

    if first:  # it has shown the unsynced commit to its readers, which counts as acknowledging it
        assert store.get_many([b"rz"]) == [b"%d" % (first - 1)]
    acknowledge(first)
    rewriting.NewFile.start_as_copy = copy_and_write
    write(20)
    store.compact()
    write(len(remaining))
    store.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
