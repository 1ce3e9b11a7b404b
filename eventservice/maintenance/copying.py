"""Copying a store, from `DurableStore.snapshot` to `Store.write`, whatever their engines are.

The rows pass through the command, so the copy is written with the operator's rights and not the service's.
"""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from eventservice.core.records import ServiceRecord
from eventservice.core.schema import SERVICE_KEY, Rows, is_sound
from eventservice.errors import DAMAGE_CURE, CommandError, Damaged

BATCH_BYTES = 2 << 20  # small enough that encoding one does not hold the service's other threads up
WRITE_BYTES = 16 << 20

# A store that has this row and no service record is refused.
UNFINISHED_KEY = b"unfinished copy"

Batch = list[tuple[str, str, bool]]  # key and value in base64, and whether the value is damaged


def emit_in_batches(rows: Iterable[tuple[bytes, bytes]], emit: Callable[[Batch], None]) -> None:
    batch: Batch = []
    size = 0
    for key, value in rows:
        batch.append((b64encode(key).decode(), b64encode(value).decode(), isinstance(value, Damaged)))
        size += len(key) + len(value) + 100
        if size >= BATCH_BYTES:
            emit(batch)
            batch, size = [], 0
    emit(batch)


def rows_of(batch: Batch) -> list[tuple[bytes, bytes]]:
    return [
        (b64decode(key), (Damaged if damaged else bytes)(b64decode(value))) for key, value, damaged in batch
    ]


class Target(Protocol):
    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None: ...


class Copy:
    """Fills an empty store, which every command and the service refuse until `seal` has returned."""

    def __init__(self, target: Target) -> None:
        self.store_id = secrets.token_hex(8)  # keeps its database branches apart from the original's
        self.size = 0
        self.damaged = 0  # rows
        self._target = target
        self._rows: Rows = {}
        self._written = 0
        self._service_row: bytes | None = None
        target.write({UNFINISHED_KEY: b""}, grows=True)

    def add(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        for key, value in rows:
            self.size += len(key) + len(value)
            self.damaged += isinstance(value, Damaged)
            if key == SERVICE_KEY:
                self._service_row = value
            else:
                self._rows[key] = value
            if self.size - self._written >= WRITE_BYTES:
                self.flush()

    def flush(self) -> None:
        self._target.write(self._rows, grows=True)
        self._rows, self._written = {}, self.size

    @property
    def service_record(self) -> ServiceRecord | None:
        return ServiceRecord.decode(self._service_row) if is_sound(self._service_row) else None

    def seal(self, record: ServiceRecord | None = None) -> None:
        """`record` replaces the one that was added."""
        if not (record := record or self.service_record):
            raise CommandError(f"the store is damaged: its settings cannot be read; {DAMAGE_CURE}")
        row = replace(record, store_id=self.store_id).encode()
        self._rows |= {UNFINISHED_KEY: None, SERVICE_KEY: row}
        self.flush()
