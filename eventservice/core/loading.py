"""Reading a store's records into a Broker. No event is read."""

import json
import secrets
import struct
from collections import defaultdict
from collections.abc import Callable

from eventservice.core import schema
from eventservice.core.broker import Broker
from eventservice.core.channel.channel import Channel
from eventservice.core.commit import Commit
from eventservice.core.records import (
    AdminRecord,
    ChannelRecord,
    Decision,
    EpochRecord,
    FilterRecord,
    GroupRecord,
    ProxyRecord,
    ServiceRecord,
    SessionRecord,
    SubscriptionRecord,
)
from eventservice.core.schema import SERVICE_KEY, Store, is_sound, rows_under
from eventservice.errors import DAMAGE_CURE, CommandError

_PART_AT = len(schema.CHANNELS) + 4  # in the key of a row under a channel's

Found = dict[bytes, dict[bytes, bytes]]  # rows by their kind, and then by key


def holds_a_system(store: Store) -> bool:
    """False if the store is empty. Raises if it holds anything else."""
    if store.get_many([SERVICE_KEY]) != [None]:
        return True
    if store.scan(b"\0", b"\xff", 1):
        raise CommandError(f"the store is damaged or is not an event store; {DAMAGE_CURE}")
    return False


def load(broker: Broker, store: Store) -> None:
    if not holds_a_system(store):
        broker.runtime.write(Commit.of_records({SERVICE_KEY: ServiceRecord(secrets.token_hex(8)).encode()}))
    try:
        found = _read(store)
        _load_service(broker, found)
        _load_channels(broker, found)
        broker.stored.load(found[schema.STORED_WORK])
        broker.apply_settings(())
    except (ValueError, TypeError, LookupError, struct.error) as error:
        raise CommandError(f"the store has a damaged record ({error}); {DAMAGE_CURE}") from error
    broker.runtime.notices.clear()


def _read(store: Store) -> Found:
    """The kind of a row under a channel's is one letter, and of any other two."""
    found: Found = defaultdict(dict)
    for key, row in rows_under(store, schema.RECORDS):
        if not is_sound(row) and key != schema.PROBE_KEY:
            raise ValueError(f"{key!r} fails its checksum")
        found[(key.startswith(schema.CHANNELS) and key[_PART_AT : _PART_AT + 1]) or key[:2]][key] = row
    return found


def _load_service(broker: Broker, found: Found) -> None:
    sessions = broker.sessions
    broker.record = ServiceRecord.decode(found[SERVICE_KEY][SERVICE_KEY])
    broker.groups = {each.name: each for each in map(GroupRecord.decode, found[schema.GROUPS].values())}
    broker.tombstones = [int.from_bytes(key[-4:]) for key in found[schema.TOMBSTONES]]
    for row in found[schema.SESSIONS].values():
        sessions.load(SessionRecord.decode(row))
    for key, row in found[schema.UNDONE].items():
        if session := sessions.by_token.get(key[len(schema.UNDONE) :].decode()):
            session.undone = int.from_bytes(row)
    for row in found[schema.DECISIONS].values():
        sessions.decisions.load(Decision.decode(row))
    for row in found[schema.EPOCHS_KEY].values():
        sessions.epochs = EpochRecord.decode(row)
    for row in found[schema.CLOCK_KEY].values():
        broker.steady_leads = json.loads(row)
        broker.runtime.timers.resume_steady(broker.steady_leads)


def _load_channels(broker: Broker, found: Found) -> None:
    def each_of(kind: bytes, take: Callable[[Channel, bytes, bytes], object]) -> None:
        for key, row in found[kind].items():
            take(broker.by_id[int.from_bytes(key[len(schema.CHANNELS) : _PART_AT])], key[_PART_AT + 1 :], row)

    def take_subscription(channel: Channel, _: bytes, row: bytes) -> None:
        of(channel).subscriptions.load(record := SubscriptionRecord.decode(row))
        of(channel).load_default_admin(record)

    of = broker.clients_of
    for row in found[schema.CHANNELS].values():
        broker.add_channel(ChannelRecord.decode(row))
    # Each kind needs those before it, of every channel.
    each_of(b"g", lambda channel, _, row: channel.log.load(row))
    each_of(b"y", lambda channel, _, row: channel.history.load(row))
    broker.apply_settings(broker.channels.values())
    each_of(b"a", lambda channel, _, row: of(channel).admins.load(AdminRecord.decode(row)))
    each_of(b"f", lambda channel, _, row: of(channel).filters.load(FilterRecord.decode(row)))
    each_of(b"s", take_subscription)
    each_of(b"u", lambda channel, number, row: channel.load_queue(int.from_bytes(number), row))
    each_of(b"p", lambda channel, _, row: of(channel).load_proxy(ProxyRecord.decode(row)))
    for clients in broker.clients.values():
        clients.channel.check_counts()
        clients.channel.configure(clients.channel.limits)
        clients.subscriptions.loaded()
        for admin in clients.admins.all.values():
            admin.refilter()
