"""Reading and changing many rows with few calls to the store."""

from collections.abc import Iterable, Iterator
from itertools import islice

from eventservice.core.schema import BULK, CHANNELS, TOMBSTONES, Rows, Store, numbers_under, rows_under

PAGE_ROWS = 500


class Draft:
    """The rows of the next write. `get` sees them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.rows: Rows = {}
        self._read: Rows = {}

    def fetch(self, keys: Iterable[bytes]) -> None:
        """Read these now, in one call."""
        if unread := [key for key in keys if key not in self._read]:
            self._read.update(zip(unread, self.store.get_many(unread), strict=True))

    def get(self, key: bytes) -> bytes | None:
        if key in self.rows:
            return self.rows[key]
        self.fetch([key])
        return self._read[key]

    def write(self) -> None:
        if self.rows:
            self.store.write(self.rows, grows=True)
        self.rows, self._read = {}, {}

    def pages(self, prefix: bytes, most: int = 0) -> Iterator[list[tuple[bytes, bytes]]]:
        """The rows under a prefix. What the caller makes of each page is written before the next."""
        size = min(most or PAGE_ROWS, PAGE_ROWS)
        rows = rows_under(self.store, prefix, size)
        while page := list(islice(rows, size)):
            yield page
            self.write()

    def clear(self, prefix: bytes) -> None:
        for page in self.pages(prefix):
            self.rows.update((key, None) for key, _ in page)


def channel_ids(store: Store) -> list[int]:
    """Of the channels that have any row, and have not been removed."""
    found = {*numbers_under(store, CHANNELS), *numbers_under(store, BULK)}
    return sorted(found - {*numbers_under(store, TOMBSTONES)})
