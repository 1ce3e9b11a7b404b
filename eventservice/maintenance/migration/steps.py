"""The order of the migration. Each step can be repeated, and leaves rows of format 3 as they are."""

import json
from hashlib import blake2b
from typing import Any

from eventservice.core.records import SessionRecord
from eventservice.core.schema import (
    PROBE_KEY,
    RECORDS,
    SESSIONS,
    STORED_WORK,
    UNMIGRATED_KEY,
    Store,
    end_of,
    is_sound,
    rows_under,
)
from eventservice.core.transaction.slices import head_of
from eventservice.core.transaction.stored import HEAD_KEY_SIZE, Preparer
from eventservice.errors import DAMAGE_CURE, CommandError
from eventservice.maintenance.draft import Draft, channel_ids
from eventservice.maintenance.migration import old
from eventservice.maintenance.migration.clients import OldClients
from eventservice.maintenance.migration.events import Events


def convert(store: Store) -> None:
    for key, row in rows_under(store, RECORDS, 50):
        # No release could load it. Salvage knows best what is lost if the rows stay as they are.
        if not is_sound(row) and key not in (PROBE_KEY, UNMIGRATED_KEY):
            raise CommandError(f"the store has a damaged record ({key!r} fails its checksum); {DAMAGE_CURE}")
    draft = Draft(store)
    sessions = _convert_sessions(draft)
    _convert_stored_work(draft)
    held = _held_keys(store)
    for channel_id in channel_ids(store):
        clients = OldClients(store, channel_id)
        Events(draft, clients, held).convert()
        clients.convert(draft, sessions)  # last, since their old records say where the events go
    draft.rows[UNMIGRATED_KEY] = None
    draft.write()


def _convert_sessions(draft: Draft) -> list[SessionRecord]:
    sessions = []
    for page in draft.pages(SESSIONS):
        for key, row in page:
            sessions.append(record := SessionRecord.decode(row))
            if json.loads(row).get("decided_after") is None:  # format 1 kept no list of decisions
                draft.rows[key] = record.changed(decided_after=record.committed).encode()
    return sessions


def _convert_stored_work(draft: Draft) -> None:
    """This comes before the events move, since it works out where they will be."""
    for ((key, row),) in draft.pages(old.PREPARED, 1):
        head, xid = head_of(row), key.removeprefix(old.PREPARED)
        fields = {"xid": xid.decode(), "by": head["by"], "prepared_at": head["prepared_at"], "decided": False}
        new_key = STORED_WORK + blake2b(xid, digest_size=8).hexdigest().encode()
        draft.rows |= {key: None, new_key: _work(draft.store, row, fields)}
    for ((key, row),) in draft.pages(old.LARGE, 1):
        if len(key) == HEAD_KEY_SIZE:
            token, number = json.loads(row)
            slices = draft.store.scan(key + b"\0", end_of(key), 1)
            head = {"xid": "", "by": Preparer(token=token, number=number), "prepared_at": 0, "decided": True}
            head |= {"needs_consumer": any(head_of(each)["needs_consumer"] for _, each in slices), "work": []}
            new = json.dumps(head).encode() + b"\n"
        else:
            new = _work(draft.store, row, {})
        draft.rows |= {key: None, STORED_WORK + key.removeprefix(old.LARGE): new}


def _work(store: Store, row: bytes, fields: dict[str, Any]) -> bytes:
    """An old row has a line of JSON, the payloads, and then any checkpoint."""
    head, rest = head_of(row), row.partition(b"\n")[2]
    targets, size = iter(head.get("targets", ())), 0
    work: list[dict[str, Any]] = []
    for channel_id, events in head["publishes"]:
        work.append({"channel": channel_id, "events": [[e[0], next(targets, 0), *e[1:]] for e in events]})
        size += sum(each[0] for each in events)
    if head["source"]:
        work.insert(0, _ending(store, head, len(rest) - size))
    fields = fields | {"needs_consumer": head["needs_consumer"], "work": work}
    return b"".join((json.dumps(fields).encode(), b"\n", rest[size:], rest[:size]))


def _ending(store: Store, head: dict[str, Any], checkpoint_size: int) -> dict[str, Any]:
    """What the work does to the channel that it reads."""
    change: dict[str, Any] = {"channel": head["source"]}
    if "queue" not in head:
        return change
    acked, rejected, kept = (head.get(each, ()) for each in ("acked", "rejected", "kept"))
    clients, queue = OldClients(store, head["source"]), head["queue"]
    new = {each: clients.new_key(bytes.fromhex(each)).hex() for each in (*acked, *rejected, *kept)}
    new |= {was.hex(): key.hex() for was, key in clients.before_the_fill(queue) if was.hex() in new}
    if acked:
        change["acks"] = [[queue, head["actor"], [new[each] for each in acked]]]
    if rejected:
        change["rejected"] = [[queue, {new[each]: reason for each, reason in rejected.items()}]]
    if kept:
        change["kept"] = [queue, new[kept[0]], checkpoint_size]
    return change


def _held_keys(store: Store) -> set[bytes]:
    """Of the deliveries that stored work ends."""
    held: list[str] = []
    for _, row in rows_under(store, STORED_WORK, 1):
        for change in head_of(row)["work"]:
            for *_, keys in (*change.get("acks", ()), *change.get("rejected", ())):
                held += keys
            held += change.get("kept", ())[1:2]
    return set(map(bytes.fromhex, held))
