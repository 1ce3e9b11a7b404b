"""The store of a volatile channel."""

from collections.abc import Mapping, Sequence
from itertools import islice

from sortedcontainers import SortedDict


class MemoryStore:
    def __init__(self) -> None:
        self._rows: SortedDict[bytes, bytes] = SortedDict()

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._rows.get(key) for key in keys]

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        keys = self._rows.irange(start, stop, inclusive=(True, False))
        return [(key, self._rows[key]) for key in islice(keys, limit)]

    def set_aside(self, size: int) -> None:
        pass

    def erase_deleted_soon(self) -> None:
        pass

    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None:
        for key, value in rows.items():
            if value is None:
                self._rows.pop(key, None)
            else:
                self._rows[key] = value
