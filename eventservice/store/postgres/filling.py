"""Filling an empty system with a copy, in one database transaction."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from eventservice.core.schema import SERVICE_KEY
from eventservice.errors import CommandError
from eventservice.store.format import FORMAT_KEY, seal
from eventservice.store.postgres.candidate import Candidate
from eventservice.store.postgres.database import reported
from eventservice.store.postgres.lease import raise_epoch
from eventservice.store.postgres.migration import set_format


class Filling:
    def __init__(self, candidate: Candidate) -> None:
        self._connection = candidate.connection
        self._table = candidate.system.table

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        self._connection.execute(f"delete from {self._table} where key = any(%b)".encode(), [list(rows)])
        statement = f"copy {self._table} from stdin (format binary)".encode()
        with self._connection.cursor() as cursor, cursor.copy(statement) as copy:
            for key, value in rows.items():
                if value is not None:
                    copy.write_row((key, seal(key, value)))


@contextmanager
def filling(url: str, system_name: str) -> Iterator[Filling]:
    """Nothing is stored unless the block ends well."""
    with closing(Candidate(url, system_name)) as candidate, reported():
        connection, system = candidate.connection, candidate.system
        if not candidate.lock():
            raise CommandError("the system to be filled is in use; stop its nodes with esstop")
        # Any command leaves these two rows behind, even one that only looks.
        others = f"select from {system.table} where key not in (%s, %s) limit 1".encode()
        with connection.transaction():
            raise_epoch(connection, system)
            record = candidate.record()
            if (record and record.settings) or connection.execute(others, [FORMAT_KEY, SERVICE_KEY]).rowcount:
                raise CommandError("the system to be filled is not empty; name another database, or use -M")
            set_format(connection, system)
            yield Filling(candidate)
