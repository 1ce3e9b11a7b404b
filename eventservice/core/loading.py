"""Building the broker from a store's records. No event is read."""

import secrets
import struct

from eventservice.core import storage
from eventservice.core.broker import Broker, Surroundings
from eventservice.core.catalog import attach_channel
from eventservice.core.channels import Admin, Channel, Filter
from eventservice.core.clients import attach_proxy
from eventservice.core.ledger import Ledger
from eventservice.core.queues import DEAD_LETTERS, Queue
from eventservice.core.records import (
    AdminRecord,
    ChannelRecord,
    Decision,
    FilterRecord,
    GroupRecord,
    ProxyRecord,
    ServiceRecord,
    SessionRecord,
)
from eventservice.core.sessions import attach_session
from eventservice.core.storage import SERVICE_KEY, Store, rows_under
from eventservice.errors import CommandError

_CHANNEL_KEY_SIZE = len(storage.CHANNELS) + 4


def holds_a_system(store: Store) -> bool:
    """False if the store is empty. Raises if it holds anything else."""
    if store.get_many([SERVICE_KEY]) != [None]:
        return True
    if store.scan(b"\0", b"\xff", 1):
        raise CommandError("the store is damaged or is not an event store; restore a backup")
    return False


def load(surroundings: Surroundings) -> Broker:
    store = surroundings.store
    if not holds_a_system(store):
        first = ServiceRecord(store_id=secrets.token_hex(8))
        store.write({SERVICE_KEY: first.encode()}, grows=False)
    try:
        return _load_records(surroundings)
    except (ValueError, TypeError, LookupError, struct.error) as error:
        raise CommandError(f"the store has a damaged record ({error}); restore a backup") from error


def _load_records(surroundings: Surroundings) -> Broker:
    store = surroundings.store
    broker = Broker(surroundings, ServiceRecord.decode(store.get_many([SERVICE_KEY])[0] or b""))
    channels: dict[bytes, Channel] = {}
    for key, row in rows_under(store, storage.RECORDS):
        if key.startswith(storage.CHANNELS):
            owner, part = key[:_CHANNEL_KEY_SIZE], key[_CHANNEL_KEY_SIZE:]
            if part:
                _load_part(broker, channels[owner], part, row)
            else:
                channels[owner] = attach_channel(broker, ChannelRecord.decode(row))
        elif key.startswith(storage.GROUPS):
            group = GroupRecord.decode(row)
            broker.groups[group.name] = group
        elif key.startswith(storage.SESSIONS):
            attach_session(broker, SessionRecord.decode(row))
        elif key.startswith(storage.DECISIONS):
            decision = Decision.decode(row)
            broker.decisions[decision.name, decision.epoch, decision.number] = decision
        elif key.startswith(storage.TOMBSTONES):
            broker.tombstones.add(int.from_bytes(key[-4:]))
    broker.apply_settings()
    return broker


def _load_part(broker: Broker, channel: Channel, part: bytes, row: bytes) -> None:
    """Parts come in the order of their keys: admins before proxies, proxies before their queues."""
    match part[:1]:
        case b"a":
            admin = AdminRecord.decode(row)
            channel.admins[admin.role, admin.id] = Admin(channel, admin)
        case b"f":
            record = FilterRecord.decode(row)
            channel.filters[record.key] = Filter(channel, record, broker.now())
        case b"l":
            channel.ledger = Ledger.decode(row)
            broker.room.stored += channel.ledger.size
        case b"p":
            attach_proxy(broker, channel, ProxyRecord.decode(row))
        case b"q":
            queue_id = int.from_bytes(part[1:])
            queue = channel.dead_letters if queue_id == DEAD_LETTERS else channel.queues.get(queue_id)
            if queue is None:
                queue = channel.abandoned[queue_id] = Queue(channel, queue_id)
            queue.found_in_store(int.from_bytes(row))
