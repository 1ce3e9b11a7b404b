"""The model's state and the core's, each put into the same plain form so that they can be compared.

Reading the core changes nothing in it: what a queue has yet to look at stays unread.
"""

from math import inf

from eventservice.core.event import PLAIN_RANK
from eventservice.core.ledger import CONSUMED, STATES
from eventservice.core.log import tally
from eventservice.core.log.entry import MARK
from eventservice.core.schema import SCHEDULED
from tests.simulation import history, room
from tests.simulation.machine import EPOCH
from tests.simulation.state import DOOMED, DORMANT, GONE, constraint

ALL = 1 << 20
ORPHAN = "?"  # in place of the name of a subscription that has ended


def number_of(payload):
    return int(payload.split(b" ", 1)[0])


def name_of(record):
    """Of a proxy's client. A stock client's port is its number."""
    return record.session or "c" + record.address.rpartition(":")[2]


# ---- The model ----


def _name(subscription):
    return ORPHAN if subscription.ended or subscription.kind == "nobody" else subscription.name


def _copy(copy):
    marks = "h" * bool(copy.holder) + "d" * bool(copy.due and not copy.dead) + "e" * (copy.expires < inf)
    marks += "k" * bool(copy.checkpoint) + "r" * copy.replayed
    return f"{copy.event.number}{marks}{copy.event.order_key}"


def _event(event):
    notes = sorted(f"{each.fate} {_name(each.subscription)}" for each in event.notes)
    return event.number, "" if event.has_ended else event.loss + "+" * bool(event.consumed), notes


def _of_model_channel(channel):
    view = {
        "ledger": {name: channel.ledger[name] for name in ("accepted", *STATES)},
        "reserved": len(channel.reserved),
        "keys": len(channel.keys),
        "settings": (channel.settings["edmax"], channel.settings.get("keepsize"), channel.blocked),
        "log": list(map(_event, channel.events)),
        "dead": [(_copy(c), _name(c.subscription)) for c in sorted(channel.letters, key=lambda c: c.place)],
        "unowned": sorted(_copy(c) for each in (*channel.ended, channel.nobody) for c in each.copies),
    }
    if channel.persistent:
        view["order"] = [each.number for each in channel.in_due_order()]
    for name, each in channel.subscriptions.items():
        view["queue " + name] = list(map(_copy, each.in_order()))
        older = sum(event.id < each.first_id for event in channel.events)
        dead = sum(letter.subscription is each for letter in channel.letters)
        view["subscription " + name] = each.away, each.has_gap, older, dead
        if each.kind == "named":
            view["filters " + name] = (
                constraint(each.where),
                {n: constraint(f) for n, f in each.workers.items()},
            )
    return view


def of_model(m):
    view = {(path, k): v for path, each in m.channels.items() for k, v in _of_model_channel(each).items()}
    view["prepared"] = sorted(m.prepared)
    view["heuristic"] = {
        xid: each.heuristic == "heuristic_commit" for xid, each in m.globals.items() if each.heuristic
    }
    for xid, each in m.globals.items():
        if each.is_running:
            view[xid] = (
                each.state == DOOMED,
                sum(len(p.all_held) for p in each.parts.values()),
                len(each.sends),
            )
    for name, each in m.clients.items():
        if each.state != GONE and (each.state != DORMANT or each.in_memory):
            is_kept = bool(each.subscription) and each.is_kept
            view[name, "expected"] = bool(each.subscription and each.expected)
            view[name] = each.state, is_kept, each.doubted, each.transacted, each.filter
        elif each.state == DORMANT:
            view[name] = "stored away"
        if each.transaction:
            view[name, "transaction"] = each.transaction, [copy.event.number for copy in each.held]
        if each.kind == "worker" and each.epoch > 0:
            view[name, "session"] = each.epoch, each.used, each.committed, constraint(each.where)
    return view


def _lost_notes(channel, log):
    """Those of the model's (event, note) pairs that this log lacks. history.py judges whether it may."""
    kept, lost = list(log), []
    for event in channel.events[::-1] if channel.pressure else ():
        notes = list(kept.pop()[2]) if kept and kept[-1][0] == event.number else []
        for note in event.notes[::-1]:
            if (text := f"{note.fate} {_name(note.subscription)}") in notes:
                notes.remove(text)
            else:
                lost.append((event, note))
    return lost


def _out_of_bounds(m, seen):
    for path, channel in m.channels.items():
        least, most = room.size_of(channel)
        if not least <= (size := seen["measures"][path, "size"]) <= most:
            yield f"{path} is charged {size} bytes, but the model says {least} to {most}"
        least, most = room.total(each.charge for each in channel.reserved)
        if not least <= (size := seen["measures"][path, "reserved"]) <= most:
            yield f"{path} has {size} bytes reserved, but the model says {least} to {most}"
        for name, subscription in channel.subscriptions.items():
            counts = seen["measures"][path, name]
            for copy, measured in zip(subscription.in_order(), counts, strict=True):
                failures, alone, not_before, priority = measured
                if not bool(copy.alone_since) <= alone <= copy.has_failed:
                    yield f"{_copy(copy)} in {name} is {'' if alone else 'not '}to be retried alone"
                if not copy.failures[0] <= failures <= copy.failures[1]:
                    yield f"{_copy(copy)} in {name} has failed {failures} times, and not {copy.failures}"
                if (copy.not_before > m.now) != (not_before > m.now) and not copy.due:
                    yield f"{_copy(copy)} in {name} is postponed to {not_before}, and not {copy.not_before}"
                if priority != copy.priority:
                    yield f"{_copy(copy)} in {name} has the priority {priority}, and not {copy.priority}"


def _unlike(first, second):
    """Of two lists, without the start and the end that they share."""
    if not (isinstance(first, list) and isinstance(second, list)):
        return first, second
    for end in (0, -1):
        while len(first) > 1 and len(second) > 1 and first[end] == second[end]:
            first, second = (each[:-1] if end else each[1:] for each in (first, second))
    return first, second


def _distance(first, second):
    if isinstance(first, dict) and isinstance(second, dict):
        return sum(_distance(first.get(key), second.get(key)) for key in {**first, **second})
    if isinstance(first, list) and isinstance(second, list) and first != second:
        return 1 + len(set(map(repr, first)) ^ set(map(repr, second)))
    return abs(first - second) if type(first) is type(second) is int else int(first != second)


def differences(m, seen):
    """How far the model is from what was seen, and in what."""
    broken = history.trim(
        m, {each: _lost_notes(each, seen[path, "log"]) for path, each in m.channels.items()}
    )
    view = of_model(m)
    if not (
        keys := [key for key in {**view, **seen} if key != "measures" and view.get(key) != seen.get(key)]
    ):
        broken += _out_of_bounds(m, seen)
        return len(broken), broken
    texts = ["{} is {}, but the model says {}".format(k, *_unlike(seen.get(k), view.get(k))) for k in keys]
    return len(broken) + sum(_distance(seen.get(key), view.get(key)) for key in keys), texts + broken


# ---- The core ----


def names_of(clients):
    """Of a channel's subscriptions, by id."""
    owners = {p.own_subscription: name_of(p.record) for p in clients.proxies.values() if p.own_subscription}
    return {
        number: owners.get(each, each.record.name) for number, each in clients.subscriptions.by_id.items()
    }


class _ChannelReader:
    def __init__(self, clients):
        self._clients, self._channel = clients, clients.channel
        self._names = names_of(clients)
        self._queues = {each: self._read(each) for each in self._channel.all_queues()}
        self._waiting = {each.id: each for listed in self._queues.values() for each in listed}
        log = self._channel.log
        if log.persistent:
            self._page = log.page(0, log.ledger.next_id, ALL)
        else:
            self._page = sorted(log._cached.values(), key=lambda each: each.id)
        self._entries = [each for each in self._page if not each.flags & MARK]
        payloads = zip(self._entries, log.payloads(self._entries), strict=True)
        self._numbers = {entry.id: number_of(payload) for entry, payload in payloads}

    def _read(self, queue):
        found = queue.stored.read(queue.prefix, ALL)[0]
        assert len(found) == queue.length, f"a queue has {len(found)} events, and counts {queue.length}"
        return found

    def _copy(self, queue, each):
        marks = "h" * (each.key in queue.in_flight) + "d" * bool(queue.id & SCHEDULED)
        marks += "e" * bool(each.expires_at) + "k" * bool(each.checkpoint_size) + "r" * bool(each.replayed)
        return f"{self._numbers.get(each.id)}{marks}{each.order_key}"

    def _event(self, entry, notes):
        progress, tallies = "", self._channel.tallies
        if tallies and entry.id in self._waiting:
            value = tallies.of(self._waiting[entry.id])
            loss = value >> tally.LOSS_SHIFT & 7
            progress = (STATES[loss] if loss else "") + "+" * bool(tally.count(value, CONSUMED))
        texts = (
            f"{'moved' if each.was_moved else STATES[each.fate]} {self._names.get(each.origin, ORPHAN)}"
            for each in notes.get(entry.id, ())
        )
        return self._numbers[entry.id], progress, sorted(texts)

    def view(self, measures):
        channel, dead = self._channel, self._channel.dead_letters
        notes = channel.history.notes(self._numbers.keys()) if channel.persistent else {}
        unowned = [q for q in self._queues if q is not dead and q.id & ~SCHEDULED not in self._names]
        view = {
            "ledger": channel.ledger.summary(),
            "reserved": channel.room.reserved,
            "keys": len(
                channel.store.scan(channel.keys.remembered, channel.keys.remembered + b"\xff" * 21, ALL)
            ),
            "settings": (
                channel.limits.edmax,
                channel.record.settings.get("keepsize"),
                channel.record.blocked,
            ),
            "log": [self._event(each, notes) for each in self._entries],
            "dead": [(self._copy(dead, d), self._names.get(d.origin, ORPHAN)) for d in self._queues[dead]],
            "unowned": sorted(self._copy(queue, each) for queue in unowned for each in self._queues[queue]),
        }
        measures[channel.path, "size"] = channel.ledger.size
        measures[channel.path, "reserved"] = channel.room._reserved_bytes
        if channel.persistent:
            view["order"] = [self._numbers[each.id] for each, _ in channel.log.in_due_order(self._page)]
        for number, name in self._names.items():
            each = self._clients.subscriptions.by_id[number]
            record, queues = each.record, filter(None, (each.queue, channel.schedule.queues.get(number)))
            found = [(queue, delivery) for queue in queues for delivery in self._queues[queue]]
            view["queue " + name] = [self._copy(*pair) for pair in found]
            measures[channel.path, name] = [
                (d.failures, d.retry_alone, d.not_before / 1000 - EPOCH, PLAIN_RANK - (d.rank or d.key_rank))
                for _, d in found
            ]
            older = sum(entry.id < record.first_id for entry in self._entries)
            view["subscription " + name] = (
                each.away,
                bool(record.complete_since),
                older,
                each.queue.stored.dead,
            )
            if record.name:
                view["filters " + name] = record.where, record.workers
        return view


def _transaction(view, name, participant):
    if participant.transaction:
        held = participant.held
        payloads = participant.consumer.channel.log.payloads(held) if held else []
        view[name, "transaction"] = str(participant.state), list(map(number_of, payloads))


def of_core(broker, transactions, colours_of):
    """`colours_of` says which a filter's test passes."""
    view = {"measures": {}, "prepared": sorted(transactions["prepared"])}
    view["heuristic"] = {xid: row["committed"] for xid, row in transactions["heuristic"].items()}
    view |= {xid: (r["rollback_only"], r["held"], r["pushed"]) for xid, r in transactions["open"].items()}
    for clients in broker.clients.values():
        found = _ChannelReader(clients).view(view["measures"])
        view |= {(clients.channel.path, key): value for key, value in found.items()}
        for each in clients.dormant.all():
            if each.connected_at and each.subscription in (0, *clients.subscriptions.by_id):
                view[name_of(each)] = "stored away"
    for proxy in broker.directory.proxies.values():
        record, presence = proxy.record, proxy.presence
        if record.connected_at:
            is_kept, colours = bool(proxy.consumer and proxy.claimed), colours_of(proxy.test())
            view[name_of(record)] = str(presence.state), is_kept, presence.doubted, record.transacted, colours
            expected = proxy.consumer.subscription.expected if proxy.consumer else ()
            view[name_of(record), "expected"] = proxy.consumer in expected
            if not record.session:
                _transaction(view, name_of(record), proxy.participant)
    for name, session in broker.sessions.by_name.items():
        record = session.record
        _transaction(view, name, session.participant)
        if record.source:
            view[name, "session"] = record.epoch, record.used, record.committed, record.constraint
    return view
