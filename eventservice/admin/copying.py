"""Copying a store, from `DurableStore.snapshot` to `Store.write`, whatever their engines are.

The rows pass through the command, so the copy is written with the operator's rights and not the service's.
"""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from eventservice.admin.base import Emit, Part, unlocked
from eventservice.core.records import ServiceRecord
from eventservice.core.schema import SERVICE_KEY, Rows
from eventservice.errors import Damaged

BATCH_BYTES = 2 << 20  # small enough that encoding one does not hold the service's other threads up
WRITE_BYTES = 16 << 20

# A store that has this row and no service record is refused.
UNFINISHED_KEY = b"unfinished copy"

Batch = list[tuple[str, str, bool]]  # key and value in base64, and whether the value is damaged


def emit_in_batches(rows: Iterable[tuple[bytes, bytes]], emit: Emit) -> None:
    batch: Batch = []
    size = 0
    for key, value in rows:
        batch.append((b64encode(key).decode(), b64encode(value).decode(), isinstance(value, Damaged)))
        size += len(key) + len(value) + 100
        if size >= BATCH_BYTES:
            emit(batch)
            batch, size = [], 0
    emit(batch)


class Copying(Part):
    @unlocked
    def snapshot(self, *, emit: Emit) -> None:
        """Emit every row as of one moment."""
        emit_in_batches(self._service.store.snapshot(), emit)


class Target(Protocol):
    def write(self, rows: Mapping[bytes, bytes | None], *, grows: bool) -> None: ...


class Copy:
    """Fills an empty store, which every command and the service refuse until `seal` has returned."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._rows: Rows = {}
        self._unwritten = 0
        self._service_row = b""
        target.write({UNFINISHED_KEY: b""}, grows=True)

    def add(self, batch: Batch) -> int:
        """Returns the bytes taken."""
        rows = {b64decode(key): (Damaged if bad else bytes)(b64decode(value)) for key, value, bad in batch}
        size = sum(map(len, rows)) + sum(map(len, rows.values()))
        self._service_row = rows.pop(SERVICE_KEY, self._service_row)
        self._rows.update(rows)
        self._unwritten += size
        if self._unwritten >= WRITE_BYTES:
            self._target.write(self._rows, grows=True)
            self._rows, self._unwritten = {}, 0
        return size

    def seal(self) -> str:
        """Returns the copy's own store id, which keeps its database branches apart from the original's."""
        record = replace(ServiceRecord.decode(self._service_row), store_id=secrets.token_hex(8))
        self._target.write(self._rows | {UNFINISHED_KEY: None, SERVICE_KEY: record.encode()}, grows=True)
        return record.store_id
