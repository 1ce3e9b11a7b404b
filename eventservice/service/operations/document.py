"""The configuration as one document, which essetcnf reads and writes as TOML.

    [service]                      settings
    [groups.NAME]                  settings, and max_clients
    [channels."GROUP/NAME"]        settings, and the flags of esmkchnl
    [channels."GROUP/NAME".subscriptions.NAME]
                                   where and from; or workers, with their filters, if they have made it
    [links.NAME]                   from, to, where, token_file and ca

What a document leaves out stays as it is.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from eventservice.core.broker import MAX_NAME_BYTES, check_name
from eventservice.core.channel.channel import Channel
from eventservice.core.ledger import Ledger
from eventservice.core.records import FACTORY_GROUPS, ChannelRecord, GroupRecord, SubscriptionRecord
from eventservice.core.schema import ChannelKeys, Rows
from eventservice.core.subscription.subscription import UNNAMED
from eventservice.core.subscription.subscriptions import MAX_NAMED, first_rows
from eventservice.errors import CommandError, UsageError
from eventservice.link_targets import MASK, PREFIX, checked_target, masked
from eventservice.service.links import LinkRecord
from eventservice.service.operations.base import Json, check_static_group, exclusive, new_channel
from eventservice.service.operations.linking import Linking, new_link
from eventservice.service.operations.subscribing import check_overlap, checked_fields, with_fields
from eventservice.settings import (
    DEFAULTS,
    FLAG,
    MAX_CLIENTS,
    NOT_NEEDED,
    PERSIST,
    SETTINGS,
    Values,
    check_exposure,
    updated,
)
from eventservice.spelling import nearest

SECTIONS = ("service", "groups", "channels", "links")
LINK_KEYS = ("from", "to", "where", "token_file", "token", "ca")  # a command adds the token from its file
CHANNEL_FLAGS = {"ptp": FLAG, "persist": PERSIST, "tran": FLAG, "autodiscon": FLAG, "ots": FLAG}

Named = dict[str, SubscriptionRecord]


class Documents(Linking):
    def export_configuration(self) -> Json:
        """A factory's channels belong to their clients, and are left out."""
        broker = self._broker
        static = {c.path: c for c in broker.channels.values() if c.static}
        groups = {name: _group_table(record) for name, record in sorted(broker.groups.items())}
        document: Json = {
            "service": DEFAULTS | broker.record.settings,
            "groups": {name: table for name, table in groups.items() if table},
            "channels": {path: self._channel_table(static[path]) for path in sorted(static)},
            "links": {
                name: _link_table(link)
                for name, link in sorted(self._present_links().items())
                if link.source in static
            },
        }
        return {name: section for name, section in document.items() if section}

    def _channel_table(self, channel: Channel) -> Json:
        of_links = {PREFIX + link.name for link in self._links.leaving(channel)}
        named = {
            name: _subscription_table(each)
            for name, each in sorted(self._named_in(channel).items())
            if name not in of_links
        }
        return _flags(channel.record) | channel.record.settings | ({"subscriptions": named} if named else {})

    def _present_links(self) -> dict[str, LinkRecord]:
        """Those that still have their subscriptions."""
        return {
            name: link.changed(where=self._where(link))
            for name, link in self._links.by_name.items()
            if self._links.subscription_of(link)
        }

    def _planned_links(self, plan: "_Plan", sections: Json, paths: set[str]) -> list[LinkRecord]:
        """Those that are new or changed. `paths` are the channels that there will be."""
        links, present = [], self._present_links()
        for name, table in _named_tables(sections, "links"):
            with _within(f"[links.{name}]"):
                link = _link_from(present.get(name) or self._links.by_name.get(name), name, table)
                if link.source not in paths:
                    raise UsageError(
                        f"there is no channel {link.source}; {_cure(link.source, paths, 'add it')}"
                    )
                if link != present.get(name):
                    plan.link(present.get(name), link)
                    links.append(link)
        self._check_room_for(links)
        return links

    def _named_in(self, channel: Channel | None) -> Named:
        named = self._broker.clients_of(channel).subscriptions.by_name if channel else {}
        return {name: each.record for name, each in named.items()}

    @exclusive
    def import_configuration(self, *, document: Json, dry_run: bool = False) -> Json:
        """All or nothing. Returns the difference."""
        with _within("the file"):
            sections = _folded(document, SECTIONS)
        plan = _Plan()
        broker = self._broker
        with _within("[service]"):
            service = replace(broker.record, settings=plan.service(broker.record.settings, sections))
            check_exposure(DEFAULTS | service.settings)
        channels = []
        for path, table in _named_tables(sections, "channels"):
            with _within(f'[channels."{path}"]'):
                existing = broker.channels.get(path)
                old = existing.record if existing else None
                channels.append(plan.channel(path, old, self._named_in(existing), table))
        known = {*FACTORY_GROUPS, *(c.record.group for c in broker.channels.values())}
        known.update(record.group for record in channels)
        groups = []
        for name, table in _named_tables(sections, "groups"):
            with _within(f'[groups."{name}"]'):
                if name not in known:
                    raise UsageError(f"this group has no channel; {_cure(name, known, 'add one to it')}")
                groups.append(plan.group(broker.groups.get(name, GroupRecord(name)), table))
        links = self._planned_links(plan, sections, {*broker.channels, *map(_path, channels)})
        if dry_run:
            broker.check_new([record for record in channels if not record.id], service)
        elif plan.changes:
            broker.configure(
                service=service, groups=groups, channels=channels,
                parts=lambda record: self._subscription_rows(record, plan.named[_path(record)]),
            )  # fmt: skip
            for path, named in plan.named.items():
                self._take_up(broker.channels[path], named)
            for link in links:
                self._store_link(link, broker.channels[link.source])
        return {"changes": plan.changes, "not_needed": sorted(plan.not_needed)}

    def _subscription_rows(self, record: ChannelRecord, named: Named) -> Rows:
        """A new subscription's record in `named` is given its place in the log."""
        channel, rows = self._broker.by_id.get(record.id), Rows()
        ledger, known = channel.ledger if channel else Ledger(), self._named_in(channel)
        for name, each in named.items():
            if name in known:
                rows[ChannelKeys(record.id).subscription(each.id)] = each.encode()
            else:
                named[name] = each.changed(first_id=ledger.next_id)
                rows |= first_rows(named[name], record, ledger)
        return rows

    def _take_up(self, channel: Channel, named: Named) -> None:
        clients = self._broker.clients_of(channel)
        for name, record in named.items():
            if known := clients.subscriptions.by_name.get(name):
                known.take_up(record)
            else:
                clients.start_named(record)


class _Plan:
    """Turns tables into records, and notes how those differ from the present ones."""

    def __init__(self) -> None:
        self.changes: list[Json] = []
        self.not_needed: set[str] = set()
        self.named: dict[str, Named] = {}  # by channel: the subscriptions that are new or changed

    def service(self, old: Values, sections: Json) -> Values:
        table = _folded(sections.get("service", {}), SETTINGS | NOT_NEEDED)
        values = self._settings(old, table, per_channel=False)
        self._compare("service", DEFAULTS | old, DEFAULTS | values)
        # An export lists the defaults too, and importing it must not pin them.
        return {name: value for name, value in values.items() if name in old or value != DEFAULTS[name]}

    def group(self, old: GroupRecord, table: object) -> GroupRecord:
        keys = _folded(table, {*SETTINGS, *NOT_NEEDED, "max_clients"})
        most = MAX_CLIENTS.take("max_clients", _text(keys.pop("max_clients", old.max_clients)))
        record = replace(old, settings=self._settings(old.settings, keys), max_clients=int(most))
        self._compare(f"group {old.name}", _group_table(old), _group_table(record))
        return record

    def channel(self, path: str, old: ChannelRecord | None, named: Named, table: object) -> ChannelRecord:
        group, slash, name = path.partition("/")
        if not slash:
            raise UsageError('name a channel with its group, in quotes: [channels."GROUP/CHANNEL"]')
        check_name("group", group)
        check_name("channel", name)
        check_static_group(group)
        keys = _folded(table, {*SETTINGS, *NOT_NEEDED, *CHANNEL_FLAGS, "subscriptions"})
        subscriptions = _named_tables({"subscriptions": keys.pop("subscriptions", {})}, "subscriptions")
        given = {
            flag: kind.take(flag, _text(keys.pop(flag)))
            for flag, kind in CHANNEL_FLAGS.items()
            if flag in keys
        }
        flags: Json = _flags(old or ChannelRecord(group, name)) | given
        record = new_channel(group, name, persistent=flags.pop("persist") == "all", **flags)
        if record.tran and given.get("tran") is False:
            raise UsageError("an ots channel or a persistent ptp channel always has tran; leave tran out")
        if old and (differing := [flag for flag in given if given[flag] != _flags(old)[flag]]):
            raise CommandError(
                f"the channel exists and differs in {', '.join(differing)}; remove it with esrmchnl first"
            )
        record = old or record
        record = replace(record, settings=self._settings(record.settings, keys))
        if old:
            self._compare(f"channel {path}", old.settings, record.settings)
        else:
            self._add(f"channel {path}", _flags(record) | record.settings)
        return self._subscriptions(record, named, subscriptions)

    def _subscriptions(
        self, channel: ChannelRecord, old: Named, tables: list[tuple[str, object]]
    ) -> ChannelRecord:
        """Returns the channel's record, which has given ids to the new ones."""
        path = _path(channel)
        changed = self.named[path] = {}
        if tables and channel.ptp:
            raise UsageError("a Point-To-Point channel is one subscription already; leave out the others")
        if len(old.keys() | dict(tables)) > MAX_NAMED:
            raise UsageError(f"a channel can have {MAX_NAMED} named subscriptions")
        for name, table in tables:
            scope = f"subscription {name} of {path}"
            with _within(f"the subscription {name!r}"):
                keys = _folded(table, ("where", "from", "workers"))
                fields = checked_fields(*(_text(keys[k]) if k in keys else None for k in ("where", "from")))
                workers = _workers(keys.get("workers", []))
                if name not in old:
                    channel = replace(channel, last_node=channel.last_node + 1)
                    changed[name] = _new_subscription(channel.last_node, name, fields, workers)
                    self._add(scope, _subscription_table(changed[name]))
                elif (record := with_fields(old[name], fields)) != old[name]:
                    changed[name] = record
                    self._compare(scope, _declaration(old[name]), _declaration(record))
        check_overlap(list((old | changed).values()))
        return channel

    def link(self, old: LinkRecord | None, new: LinkRecord) -> None:
        """Changes are printed and logged, so a secret only says that it has changed."""

        def shown(link: LinkRecord) -> Json:
            table = _link_table(link)
            return table | {"ca": f"{link.ca.count('BEGIN')} certificates"} if link.ca else table

        scope, before = f"link {new.name}", len(self.changes)
        if old is None:
            self._add(scope, shown(new))
            return
        self._compare(scope, shown(old), shown(new))
        if len(self.changes) == before:
            self._compare(scope, {"credentials": "old"}, {"credentials": "new"})

    def _add(self, scope: str, table: Json) -> None:
        self.changes.append({"scope": scope, "key": None, "old": None, "new": table})

    def _settings(self, old: Values, table: Json, *, per_channel: bool = True) -> Values:
        self.not_needed.update(table.keys() & NOT_NEEDED.keys())
        return updated(old, {name: _text(value) for name, value in table.items()}, per_channel=per_channel)

    def _compare(self, scope: str, old: Values, new: Values) -> None:
        self.changes += [
            {"scope": scope, "key": key, "old": old.get(key), "new": new.get(key)}
            for key in old | new
            if old.get(key) != new.get(key)
        ]


def _flags(record: ChannelRecord) -> Json:
    persist = "all" if record.persistent else "none"
    return {flag: persist if flag == "persist" else getattr(record, flag) for flag in CHANNEL_FLAGS}


def _path(record: ChannelRecord) -> str:
    return f"{record.group}/{record.name}"


def _declaration(record: SubscriptionRecord) -> Json:
    where = {"where": record.where} if record.declared else {}
    return where | ({"from": record.addresses} if record.addresses else {})


def _subscription_table(record: SubscriptionRecord) -> Json:
    workers = [
        ({} if name.startswith(UNNAMED) else {"name": name}) | {"where": where}
        for name, where in sorted(record.workers.items())
    ]
    return _declaration(record) | ({} if record.declared else {"workers": workers})


def _workers(listed: object) -> dict[str, str]:
    """Their filters, as in a subscription's record. An import changes none that exists."""
    if not isinstance(listed, list):
        raise UsageError("workers must be a list of tables; essetcnf --export shows the form")
    workers = {}
    for table in listed:
        keys = _folded(table, ("name", "where"))
        where = _text(keys.get("where", ""))
        checked_fields(where, None)
        workers[_text(keys.get("name", "")) or UNNAMED + where] = where
    return workers


def _new_subscription(number: int, name: str, fields: Json, workers: dict[str, str]) -> SubscriptionRecord:
    if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):  # as workers may name one
        raise UsageError(f"a name is 1 to {MAX_NAME_BYTES} bytes of printable text")
    declared = "where" in fields or not workers
    return SubscriptionRecord(number, name, declared=declared, workers=workers, **fields)


def _link_table(link: LinkRecord) -> Json:
    token_file = link.secret and (link.secret_file or MASK)
    table = {"from": link.source, "to": masked(link.target), "where": link.where, "token_file": token_file}
    return {key: value for key, value in (table | {"ca": link.ca}).items() if value}


def _link_from(old: LinkRecord | None, name: str, table: object) -> LinkRecord:
    """What the table leaves out or masks stays as it is."""
    given = {key: _text(value) for key, value in _folded(table, LINK_KEYS).items()}
    keys = (_link_table(old) if old else {}) | given
    if not keys.keys() >= {"from", "to"}:
        raise UsageError("a link needs from and to")
    target, token_file = keys["to"], keys.get("token_file", "")
    if old and target == masked(old.target):
        target = old.target
    elif MASK in target:
        raise UsageError(f"to has {MASK} in place of a secret; write the whole URL")
    keeps_secret = "token" not in keys and token_file
    if keeps_secret and not (old and token_file == _link_table(old).get("token_file")):
        raise UsageError("token_file must name a file that this command can read")
    if old and keeps_secret and checked_target(target) != old.target:
        raise UsageError("a new target is not sent the old one's token; give a token_file that can be read")
    secret = old.secret if old and keeps_secret else keys.get("token", "")
    secret_file = "" if token_file == MASK else token_file
    link = new_link(
        old, name, keys["from"], target, keys.get("where", ""), secret, secret_file, keys.get("ca", "")
    )
    return link.changed(rereads=old.rereads) if old and keeps_secret else link


def _group_table(record: GroupRecord) -> Json:
    return ({"max_clients": record.max_clients} if record.max_clients else {}) | record.settings


def _text(value: Any) -> str:
    """A TOML value as it would be typed after an option."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _table(value: object) -> Json:
    if not isinstance(value, dict):
        raise UsageError("this must be a table of keys; essetcnf --export shows the form")
    return value


def _named_tables(sections: Json, name: str) -> list[tuple[str, object]]:
    with _within(f"[{name}]"):
        return list(_table(sections.get(name, {})).items())


def _folded(table: object, known: Collection[str]) -> Json:
    """With keys in lower case, all of them known."""
    folded: Json = {}
    for key, value in _table(table).items():
        if key.lower() not in known:
            raise UsageError(
                f"there is no key {key!r}; {_cure(key, known, 'essetcnf --export shows the form')}"
            )
        if key.lower() in folded:
            raise UsageError(f"{key.lower()} is given twice; give it once")
        folded[key.lower()] = value
    return folded


def _cure(word: str, known: Collection[str], otherwise: str) -> str:
    meant = nearest(word, known)
    return f"did you mean {meant!r}?" if meant else otherwise


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise type(error)(f"in {place}, {error}") from None
