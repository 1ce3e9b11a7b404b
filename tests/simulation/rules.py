"""What the manual says that each client's call does. calls.py makes the same calls on the service."""

import itertools
from functools import partial

from tests.simulation import history, presence, room
from tests.simulation.presence import COUNTED, SPLITS
from tests.simulation.state import (
    CONNECTED,
    DOOMED,
    GONE,
    KEEP,
    LTRNTIME,
    OPEN,
    SERVICE,
    SHARED,
    TIMED_OUT,
    UNNAMED,
    Client,
    Either,
    Event,
    No,
    Subscription,
    Work,
    accepts,
    constraint,
    overtakes,
    share_of,
)

# ---- Commits ----


def _may_be_large(m, work):
    return m.slices and len(work.held) + len(work.sends) + len(work.rejects) > 1


def _is_clear(m, work):
    """No other event comes between those of a large commit."""
    busy = {channel for each in m.applying for channel in each.targets}
    return not any(channel in busy for channel, _ in work.sends)


def decide(m, work, *, stored=False):
    """The write that makes a commit happen or fail. It is `stored` even if its channels are volatile."""
    yield lambda: _is_clear(m, work) or m.writes_fail
    targets = [channel for channel, _ in work.sends]
    touched = targets + [each.subscription.channel for each in work.held]
    try:
        if not _is_clear(m, work):
            raise No("WRITE_FAILED")
        for channel in targets:
            room.check_consumer(channel, work.needs_consumer)
        if work.epoch and work.epoch != work.client.epoch:
            raise No("Fenced")
        is_written = stored or any(each.persistent for each in touched) or (m.slices and m.maybe())
        grows = any(each.persistent for each in targets) or bool(targets and m.disk_full and m.maybe())
        m.write(is_written, grows=grows)
    except No:
        room.release(work.sends)
        presence.give_back(m, work.client, work.held)
        presence.stamp(m, work.ticket, "rolled back")
        raise
    presence.stamp(m, work.ticket, "committed")


def _apply_steps(m, work):
    for copy in work.kept:
        copy.checkpoint, copy.rows = work.checkpoint, (1, 1)
    work.kept = []
    while work.rejects or work.acks or work.sends:
        if work.rejects:
            (copy := work.rejects.pop(0)).subscription.channel.bury(copy)
        elif work.acks:
            (copy := work.acks.pop(0)).subscription.channel.end(copy, "consumed", m.now)
        else:
            channel, event = work.sends.pop(0)
            orphaned = room.lacks_consumer(channel, work.needs_consumer)
            if not channel.publish(event, m.now, orphaned=orphaned):
                work.skipped += event.counts_as
                if work.is_stored:  # a prepare has been answered already
                    work.untold += event.counts_as
                elif not channel.persistent:
                    work.skipped_in_memory += event.counts_as
        history.note_pressure(m)
        yield


def apply(m, work, *, in_one_piece=False):
    """A large commit is seen bit by bit, and is finished even after a crash or a failed write."""
    steps = _apply_steps(m, work)
    if in_one_piece or not _may_be_large(m, work):
        list(steps)
        return

    def in_slices():
        yield from steps
        m.applying.remove(work)

    work.targets = {channel for channel, _ in work.sends}
    m.applying.append(work)
    m.spawn(in_slices())
    yield lambda: work not in m.applying or m.writes_fail


def succeeded(client):
    if client.subscription:
        client.subscription.suspects.pop(client.selects and client.name, None)


def prepare(m, work, xid):
    for copy in work.held:
        copy.holder = xid
    m.prepared[xid] = work
    try:
        yield from decide(m, work, stored=True)
    except No:
        del m.prepared[xid]
        raise
    work.is_stored = True
    presence.stamp(m, work.ticket, "prepared")


def finish(m, xid, commit, counted, by_operator=True):
    yield lambda: xid not in m.prepared or not m.prepared[xid].is_finishing
    if not (work := m.prepared.get(xid)):
        return False
    work.is_finishing, client, kept = True, work.client, list(work.kept)
    yield lambda: not commit or _is_clear(m, work) or m.writes_fail
    work.is_finishing = False
    if commit and not _is_clear(m, work):
        raise No("WRITE_FAILED")
    m.write()
    del m.prepared[xid]
    presence.spare_owners(m, work)
    presence.stamp(m, work.ticket, "committed" if commit else "rolled back")
    if (found := m.globals.get(xid)) and by_operator:
        found.heuristic = "heuristic_commit" if commit else "heuristic_rollback"
    elif found:
        found.committed = commit
    if not commit:
        _stop_overtaking(m, client, work.held)
        room.release(work.sends)
        client.undone = max(client.undone, work.number)
        for taker, held in work.parts or [(client, work.held)]:
            held = sorted(held, key=lambda each: each.place)
            presence.give_back(m, taker, held, COUNTED if counted and not work.has_restarted else None)
        return True
    is_idle = not (client.transaction or client.committing or work.has_restarted)
    if kept and is_idle and (client.epoch, client.readers) == (work.epoch, work.reader):
        _hold_again(m, client, kept)
    else:
        _stop_overtaking(m, client, kept)
        presence.give_back(m, client, kept)
    yield from apply(m, work)
    return True


def _stop_overtaking(m, client, returning):
    """A worker may have kept later events of their keys when it prepared these."""
    if client.kind == "worker" and overtakes(client.held, returning):
        m.count("kept behind what went back")
        presence.abort(m, client)


# ---- Taking events ----


def _is_held_back(m, subscription):
    """An heir hands out nothing until it has the older events."""
    giving = (each for each in subscription.channel.ended if each.heir is subscription)
    return any(copy.holder not in m.prepared for each in giving for copy in each.copies)


def _offers(m, client, *, peeking=False):
    """The copies that it could take, in order, if it took each."""
    subscription, channel, blocked = client.subscription, client.channel, set()
    if _is_held_back(m, subscription):
        return
    first_missing = next((each.position or each.id for each in subscription.filling or ()), channel.clock + 1)
    for copy in subscription.in_order():
        key = copy.event.order_key
        if copy.due or copy.sequence > first_missing:
            return
        if copy.resting and not (peeking or copy.holder or key in blocked):
            copy.resting = m.maybe()
            if copy.resting and subscription.is_strict and not key and accepts(client.filter, copy.event):
                return
        is_free = not (copy.holder or (copy.resting and not peeking) or copy.not_before)
        is_offered = (
            is_free and key not in blocked and (not client.selects or accepts(client.filter, copy.event))
        )
        if is_offered:
            yield copy
        has_expired = channel.expiry(copy) <= m.now
        is_own = (is_offered or copy in client.held or (has_expired and is_free)) and not client.selects
        is_passed = copy.holder in m.prepared and overtakes(client.held, [copy])  # it has kept a later one
        if key and not (is_own or is_passed):
            blocked.add(key)


def _unwanted(client):
    subscription = client.subscription
    waiting = (each for each in subscription.in_order() if client.selects and not (each.holder or each.due))
    return [c for c in waiting if not (accepts(client.filter, c.event) or subscription.is_wanted(c.event))]


def _in_its_way(m, client, unwanted):
    """How many of them come before the first event that it could take."""
    if not unwanted or client.subscription.filling is not None or _is_held_back(m, client.subscription):
        return 0
    first = next(_offers(m, client, peeking=True), None)
    return sum(not first or each.place < first.place for each in unwanted)


def _pass_over(m, client, is_first):
    """It must deal with the unwanted events in its way. It may look further."""
    unwanted = _unwanted(client)
    must = _in_its_way(m, client, unwanted)
    counts = [must, *range(0 if _may_skip(unwanted) else must, len(unwanted) + 1)]
    unwanted = unwanted[: m.one_of(list(dict.fromkeys([len(unwanted)] * is_first + counts)))]
    unwanted = [each for each in unwanted if not (_may_skip([each]) and m.maybe())]
    for copy in unwanted:
        m.soon(copy, "unwanted" if client.subscription.workers else "passed over")
    return unwanted


def _may_skip(unwanted):
    """One that is not ready may be left until it is."""
    return any(each.resting or each.not_before or each.event.order_key for each in unwanted)


def _comes_alone(m, copy):
    return copy.alone_since or (copy.has_failed and m.maybe())


def _look(m, client, count, topping_up):
    taken, held = [], list(client.held) * topping_up
    for copy in _offers(m, client):
        if client.channel.expiry(copy) <= m.now:
            m.soon(copy, "expired")
            client.held.append(copy)
            continue
        is_repeat = client.kind == "worker" and any(
            copy.event is each.event for each in (*client.held, *taken)
        )
        if is_repeat or (taken and (_comes_alone(m, copy) or _comes_alone(m, taken[0]))):
            break
        if taken and m.short_turns and m.maybe():
            break
        if held and (_comes_alone(m, copy) or overtakes(held, [copy])):
            m.count("not topped up")
            taken = [] if taken and m.maybe() else taken
            break
        taken.append(copy)
        if len(taken) == count:
            break
    client.held = [each for each in client.held if each.holder != SERVICE]
    for copy in taken:
        copy.holder = client.name
    return taken


def _awaits_a_key(m, subscription):
    """Where consumers do not compete, no event passes a key whose first event is being ended."""
    return subscription.is_strict and any(
        fate in ("expired", "passed over") and copy.event.order_key and copy.subscription is subscription
        for copy, fate in m.ending
    )


def take(m, client, count, wait, check, *, topping_up=False):
    """`check` raises if the call may not go on."""
    for turn in itertools.count():
        if _awaits_a_key(m, client.subscription):
            if m.writes_fail and not wait and m.maybe():
                check()
                return []
            yield lambda: not _awaits_a_key(m, client.subscription)
        check()
        if client.channel.stopped:
            raise No("CHANNEL_STOPPED")
        before = len(m.ending)
        if client.selects and not _pass_over(m, client, not turn):
            yield  # its filter runs outside the lock
            check()
        if len(m.ending) == before and (taken := _look(m, client, count, topping_up)):
            return taken
        if ending := [copy for copy, _ in m.ending[before:]]:
            yield lambda ending=ending: m.writes_fail or not any(copy in ending for copy, _ in m.ending)
        elif not wait or m.at_rest or (topping_up and client.held and any(_offers(m, client, peeking=True))):
            return []
        else:
            yield partial(_is_woken, m, client, (client.state, client.transaction), _unwanted(client))


def _is_woken(m, client, state, seen):
    """`seen` are the unwanted events that it has chosen to leave."""
    if m.at_rest or state != (client.state, client.transaction) or any(_offers(m, client, peeking=True)):
        return True
    unwanted = _unwanted(client)
    return not _may_skip(unwanted) and (_in_its_way(m, client, unwanted) or set(unwanted) - set(seen))


def may_find_nothing(m, held, subscription):
    """Beside an event that has failed, so that its client commits."""
    return held and any(each.has_failed for each in (held[0], *subscription.copies)) and m.maybe()


def _numbers(copies):
    return [each.event.number for each in copies]


# ---- Proxies ----


def connect(m, name, kind, path, shared, colours):
    channel = m.channels[path]
    yield from m.turn()
    if shared and shared not in channel.subscriptions:
        raise No("GONE")
    if channel.stopped:
        raise No("CHANNEL_STOPPED")
    m.give_way()
    m.write(grows=kind == "supplier" or (channel.persistent and not (shared or channel.ptp)))
    client = m.clients[name] = Client(name, kind, channel, filter=colours)
    presence.attach(m, client, shared)
    for other in client.subscription.members if shared else ():
        other.doubted |= other.kind == "pushed" and other is not client


def disconnect(m, name):
    client = m.clients[name]
    yield from m.turn()
    yield from presence.call(m, client)
    yield
    if client.state == GONE:
        return Either([None, "GONE"])
    m.write(client.channel.persistent)
    presence.leave(m, client)
    return None


def set_filter(m, name, colours):
    client = m.clients[name]
    yield from presence.call(m, client)
    yield from m.turn()
    if client.state == GONE:
        return Either([None, "GONE"])  # it may have gone just after the change
    m.write(client.channel.persistent)
    client.filter = colours
    return None


def ping(m, name):
    client = m.clients[name]
    if client.kind == "worker":
        yield from _reattach(m, client, client.epoch)
    else:
        yield from presence.call(m, client)


def pause(_):
    yield


def kill(m, name):
    """It makes a last call, and its connection breaks."""
    client = m.clients[name]
    yield from ping(m, name)
    yield
    if client.kind == "worker":
        presence.check_deadline(m, client)
        presence.abort(m, client, SPLITS)
        presence.mark_absent(m, client)
        return
    client.cut_off = True
    presence.mark_absent(m, client, died=True)
    is_named = client.subscription and client.subscription.kind == "named"
    if is_named:
        presence.check_deadline(m, client)
        presence.abort(m, client, COUNTED)
    for found in m.globals.values():
        if (part := found.parts.get(name)) and part.is_connected:
            part.is_connected = False
            if is_named:
                presence.check_global_deadline(m, found)
                presence.abort_global(m, found, COUNTED)


def come_back(m, name):
    """To a proxy that has ended."""
    yield
    return "Disconnected" if m.clients[name].reclaimed else "NO_SUCH_OBJECT"


def _check_open(m, client):
    presence.check_deadline(m, client)
    if client.transaction != OPEN:
        causes = {"": "NO_TRANSACTION", DOOMED: "ROLLED_BACK", TIMED_OUT: "TRANSACTION_TIMEOUT"}
        raise No(causes[client.transaction])


def _is_late(client, stamp):
    """`stamp` is how many transactions the client had ended when the call arrived, or None if that is now."""
    return stamp is not None and stamp != client.ended_transactions


def push(m, name, specs, stamp=None):
    client, events = m.clients[name], [Event(*each) for each in specs]
    yield from presence.call(m, client)
    yield from room.make_room(m, client.channel, events)
    yield
    if _is_late(client, stamp):
        raise No("ROLLED_BACK")
    if not (client.transaction or client.transacted):
        work = Work(client, sends=room.admit(m, client.channel, events))
        yield from decide(m, work)
        yield from apply(m, work)
        return
    _check_open(m, client)
    try:
        client.sends += room.admit(m, client.channel, events)
    except No:
        presence.abort(m, client)
        raise


def pull(m, name, count, wait):
    client = m.clients[name]
    yield from presence.call(m, client)

    def check():
        if client.state == GONE:
            raise No("GONE")
        if client.channel.tran and not client.channel.stopped:
            _check_open(m, client)

    check()
    if not wait and may_find_nothing(m, client.held, client.subscription):
        return []
    client.last_puller = None
    taken = yield from take(m, client, count, wait, check)
    if client.channel.tran:
        client.held += taken
    elif taken:
        succeeded(client)
        yield from decide(m, work := Work(client, list(taken)))
        yield from apply(m, work, in_one_piece=True)
    if wait and not taken:
        raise No("WAIT_TIMEOUT")
    if taken:
        client.reply = taken, client.ticket if client.channel.tran else None
    return _numbers(taken)


def begin(m, name):
    client = m.clients[name]
    yield from presence.call(m, client)
    if client.channel.stopped:
        raise No("CHANNEL_STOPPED")
    if client.kind == "supplier" and not client.transacted:
        yield from m.turn()
        m.write(client.channel.persistent)
        client.transacted = True
        yield
    presence.check_deadline(m, client)
    if client.is_running:
        raise No("ALREADY_BEGUN")
    client.ended_transactions += 1
    presence.begin(m, client)


def local_commit(m, name, xid=None, stamp=None):
    client = m.clients[name]
    yield from presence.call(m, client)
    if client.sends:
        yield
    if _is_late(client, stamp):
        m.count("late commit")
        raise No("ROLLED_BACK")
    if not client.transaction:
        raise No("NOTHING_TO_COMMIT")
    try:
        _check_open(m, client)
    except No:
        presence.rollback(m, client)
        raise
    work = Work(client, client.held, client.sends, ticket=client.ticket)
    presence.leave_transaction(client)
    if xid:
        return (yield from prepare(m, work, xid))
    if work.acks:
        succeeded(client)
    yield from decide(m, work)
    return (yield from apply(m, work))


def local_rollback(m, name, stamp=None):
    client = m.clients[name]
    yield from presence.call(m, client)
    if not _is_late(client, stamp):
        presence.rollback(m, client, COUNTED)


# ---- Push consumers ----


def _answered(m, client):
    if client.state != GONE:
        presence.heard_from(m, client)
        client.doubted = False


def _delivered(m, client, count):
    arrived, client.held = client.held[:count], client.held[count:]
    for copy in arrived:
        m.soon(copy, "consumed")
    if arrived:
        _answered(m, client)
        succeeded(client)
    return arrived


def deliver(m, name, count, wait):
    """Its last events have arrived, and its dispatcher takes the next."""
    client = m.clients[name]
    has_acks = bool(client.held)
    keys = {each.event.order_key for each in _delivered(m, client, len(client.held))} - {""}
    yield
    subscription = client.subscription
    m.write(has_acks)  # it may wait for them

    def is_blocked():
        ending = {copy.event.order_key for copy, _ in m.ending if copy.subscription is subscription}
        return any(
            not each.holder and each.event.order_key in keys & ending
            for each in subscription.in_order()
            if not each.due
        )

    if subscription.is_strict and not (m.writes_fail or client.selects):
        yield lambda: not is_blocked()

    def check():
        if client.state == GONE or client.doubted:
            raise No

    try:
        client.held = yield from take(m, client, count, wait, check)
    except No:
        return []
    return _numbers(client.held)


def settle_push(m, name, delivered, failed):
    """So many have arrived, the next so many have raised, and the rest were not tried."""
    client = m.clients[name]
    _delivered(m, client, delivered)
    if failed:
        _answered(m, client)
    presence.give_back(m, client, client.held[:failed], COUNTED)
    presence.give_back(m, client, client.held[failed:])
    client.held = []
    yield


def unreachable(m, name):
    client = m.clients[name]
    yield from settle_push(m, name, 0, 0)
    if client.state != GONE:
        client.seen, client.missed = client.seen if client.missed else m.now, True
        client.doubted = client.subscription.kind == "named"
        presence.mark_absent(m, client, died=True)


def answer_probe(m, name):
    yield
    _answered(m, m.clients[name])


# ---- Sessions ----


def subscribe(m, channel, name, since, **fields):
    m.write(grows=True)
    made = channel.subscriptions[name] = Subscription(channel, name, "named", channel.tick(), **fields)
    made.empty_since = m.now
    start_in_history(made, since)


def start_in_history(subscription, since):
    channel, subscription.since = subscription.channel, since
    if since:
        found = [
            each for each in channel.in_due_order() if each.pushed >= since and each.id > channel.lost_id
        ]
        subscription.filling, subscription.has_gap = found, channel.lost_until >= since
        subscription.first_id = min((each.id for each in found), default=subscription.first_id)


def _place(m, client, colours, since):
    """Give a worker its reader, and if need be the subscription."""
    channel = client.channel
    if client.shares and client.shares not in channel.subscriptions:
        subscribe(m, channel, client.shares, since, workers={client.name: colours})
        yield
    if client.state == GONE:
        if channel.stopped:
            raise No("CHANNEL_STOPPED")
        m.give_way()
        m.write(grows=not (client.shares or channel.ptp))
        client.filter = colours
        presence.attach(m, client, client.shares)
        if not client.shares:
            start_in_history(client.subscription, since)
    else:
        presence.heard_from(m, client)
    yield


def _take_up(m, client, colours):
    client.filter, client.attached = colours, True
    if client.shares:
        subscription = client.subscription
        subscription.narrowed |= subscription.workers.get(client.name, colours) != colours
        subscription.workers[client.name] = colours
        for name in [
            each for each in subscription.workers if each in m.clients and not m.clients[each].epoch
        ]:
            colours = subscription.workers.pop(name)  # its opening failed, so only its filter is kept
            subscription.workers[UNNAMED + constraint(colours)] = colours


def open_session(m, name, path, shared, colours, since):
    yield from m.turn()
    client = m.clients.setdefault(name, Client(name, "worker", m.channels[path], shares=shared))
    yield from _place(m, client, colours, since)
    m.write()
    client.epoch, client.where = client.epoch + 1, colours
    presence.rollback(m, client, SPLITS)
    _take_up(m, client, colours)
    return client.used


def _check_holder(client, epoch):
    if client.epoch != epoch:
        raise No("Fenced")


def _reattach(m, client, epoch):
    _check_holder(client, epoch)
    if not client.attached or client.state != CONNECTED:
        yield from m.turn()
        _check_holder(client, epoch)
        if not client.attached:
            yield from _place(m, client, client.where, 0)
            m.write(client.filter != client.where or bool(client.shares))
            _take_up(m, client, client.where)
    presence.heard_from(m, client)


def close_session(m, name, epoch):
    client = m.clients[name]
    yield from m.turn()
    _check_holder(client, epoch)
    presence.rollback(m, client)
    if client.attached and client.subscription.kind != "own":
        yield
        m.write(client.channel.persistent)
        presence.detach(m, client)


def receive(m, name, epoch, count, wait, topping_up=False):
    client = m.clients[name]
    yield from _reattach(m, client, epoch)

    def check():
        _check_holder(client, epoch)
        if client.state == GONE:
            raise No("GONE")
        if client.transaction and not client.channel.stopped:
            _check_open(m, client)

    if taken := (yield from take(m, client, count, wait, check, topping_up=topping_up)):
        if not client.transaction:
            presence.begin(m, client)
        m.count("topped up" if topping_up and client.held else "received")
        client.held += taken
    return [(each.event.number, each.checkpoint, each.event.order_key, each.replayed) for each in taken]


def give_back(m, name, epoch, indexes, stamp=None):
    client = m.clients[name]
    _check_holder(client, epoch)
    if _is_late(client, stamp):
        raise No("ROLLED_BACK")
    _release(m, client, [copy for index, copy in enumerate(client.held) if index in indexes])
    yield


def _release(m, client, copies):
    """With the later ones of their order keys."""
    leaving = [each for each in client.held if each in copies or overtakes([each], copies)]
    client.held = [each for each in client.held if each not in leaving]
    presence.give_back(m, client, leaving)
    if len(leaving) > len(copies):
        m.count("released with its key")


def _open_transaction(m, client):
    if not client.transaction:
        presence.begin(m, client)
    _check_open(m, client)


def _send(m, client, target, events, acks, rejects=()):
    """Returns the events that it leaves out."""

    def admit(events):
        return room.admit(
            m, target, events, needs_consumer=True, earlier=client.sends, acks=acks, rejects=rejects
        )

    _check_target(client, target)
    try:
        sends = admit(events)
    except No:  # a repeat of what is stored already is not refused
        fresh = [each for each in events if each.key not in target.keys]
        if len(fresh) == len(events):
            raise
        sends = admit(fresh) if fresh else []
    client.sends += sends
    client.sent_ahead += len(events)
    return [each for each in events if (target, each) not in sends]


def _check_target(client, target):
    if client.held and client.channel.persistent and not target.persistent:
        raise No("VOLATILE_TARGET")


def _route(m, client, epoch, target, events, *, keep=False):
    _check_holder(client, epoch)
    try:
        yield from room.make_room(m, target, events)
    except No:
        if not keep:
            presence.rollback(m, client)
        raise
    yield
    _check_holder(client, epoch)


def send(m, name, epoch, path, specs, stamp=None):
    client, events = m.clients[name], [Event(*each) for each in specs]
    yield from _route(m, client, epoch, m.channels[path], events)
    if _is_late(client, stamp):
        raise No("ROLLED_BACK")
    _open_transaction(m, client)
    try:
        _send(m, client, m.channels[path], events, client.held)
    except No:
        presence.abort(m, client)
        raise


def _work_of(m, client, verdicts, sent_ahead, target, events, keep):
    """`verdicts` has a letter for each held event: ack, reject, keep with a checkpoint, or leave."""
    if client.transaction:
        _check_open(m, client)
    verdicts = "a" * len(client.held) if verdicts is None else verdicts
    if len(verdicts.rstrip("l")) > len(client.held) or sent_ahead != client.sent_ahead * bool(
        client.transaction
    ):
        raise No("ROLLED_BACK")
    pairs = list(zip(client.held, verdicts.ljust(len(client.held), "l"), strict=False))
    acks, rejects, kept, left = ([copy for copy, each in pairs if each == letter] for letter in "arkl")
    undecided = [copy for work in m.prepared.values() if work.client is client for copy in work.held]
    if overtakes(acks, kept + left + undecided):
        m.count("confirmed out of order" if overtakes(acks, kept + left) else "confirmed before the prepared")
        raise No("BAD_ARGUMENT")
    if not keep and overtakes(kept, left):
        raise No("BAD_ARGUMENT")
    for channel in dict.fromkeys(channel for channel, _ in client.sends) if client.attached else ():
        _check_target(client, channel)
        room.check(m, channel, client.sends, acks, rejects)
    skipped = client.sent_ahead - len(client.sends) if client.transaction else 0
    if events:
        _open_transaction(m, client)
        skipped += sum(each.counts_as for each in _send(m, client, target, events, acks, rejects))
    return Work(client, acks, client.sends, rejects, kept, needs_consumer=True, skipped=skipped), left


def _hold_again(m, client, copies):
    """In a new transaction. If that has failed already, they go back as the rest of it did."""
    if not client.transaction:
        presence.begin(m, client)
    if client.transaction != OPEN:
        presence.give_back(m, client, copies)
        return
    for copy in copies:
        copy.holder = client.name
    client.held += copies
    client.kept = tuple(client.held)
    if client.state == GONE:
        presence.abort(m, client)


def _refuse(m, client, keep):
    """What it has sent is dropped. With `keep`, all that it holds stays held."""
    spared = client.held * keep
    client.held = [] if keep else client.held
    presence.rollback(m, client)
    if spared:
        m.count("kept after a refusal")
        _hold_again(m, client, spared)


def _skipped(work):
    """A stalled commit has yet to meet some keys, and a restart forgets what volatile channels met."""
    most = work.skipped + sum(event.counts_as for _, event in work.sends if event.key)
    return Either(range(work.skipped - work.untold, most + 1))


def _repeat(m, client):
    """It changes nothing, but that the events of a lost reply go back."""
    m.count("repeated with events kept" if client.kept else "repeated commit")
    if client.kept:
        _release(m, client, [each for each in client.held if each not in client.kept])
    else:
        presence.rollback(m, client)
    return _skipped(client.last_work)


def commit(m, name, epoch, number, verdicts, sent_ahead, path, specs, manner="", xid=None, stamp=None):
    """In the `manner` KEEP it goes on holding what it leaves. A SHARED one counts each push by itself."""
    client, events, keep = m.clients[name], [Event(*each) for each in specs], manner == KEEP
    for event in events if manner == SHARED else ():
        event.counts_as = share_of(event.number)
    _check_holder(client, epoch)
    if number == client.committed != client.undone:
        return _repeat(m, client)
    if events:
        yield from _route(m, client, epoch, m.channels[path], events, keep=keep)
    if number <= client.used or _is_late(client, stamp):
        raise No("STALE_NUMBER" if number < client.committed else "ROLLED_BACK")
    try:
        work, left = _work_of(m, client, verdicts, sent_ahead, m.channels[path], events, keep)
    except No:
        _refuse(m, client, keep)
        raise
    if client.transaction:
        work.ticket = client.ticket
        presence.leave_transaction(client)
    work.number, work.epoch, work.checkpoint = number, epoch, b"state %d" % number
    work.reader = client.readers
    if keep and left:
        m.count("kept beside a prepare" if xid else "kept")
        _hold_again(m, client, left)
    else:
        presence.give_back(m, client, left)
    yield from _write(m, work, xid)
    if xid:
        return work.skipped
    if work.kept:
        _hold_again(m, client, list(work.kept))
    yield from apply(m, work, in_one_piece=manner == SHARED)
    if manner == SHARED and work.skipped > 1:
        m.count("shared with known keys")
    return _skipped(work)


def _write(m, work, xid):
    client = work.client
    if work.held and not xid:
        succeeded(client)
    client.committing = True
    try:
        yield from prepare(m, work, xid) if xid else decide(m, work, stored=True)
    except No:
        if client.held:
            m.count("kept until its write failed")
        presence.abort(m, client)
        raise
    finally:
        client.committing = False
    client.used, client.committed, client.last_work = work.number, work.number, work


def settle(m, name, epoch, number):
    client = m.clients[name]
    yield from m.turn()
    _check_holder(client, epoch)
    if number < client.committed:
        raise No("STALE_NUMBER")
    m.write(number > client.used)
    client.used = max(client.used, number)
    presence.rollback(m, client)
    return number == client.committed != client.undone


def rollback(m, name, epoch, failed, stamp=None):
    client = m.clients[name]
    _check_holder(client, epoch)
    if not _is_late(client, stamp):
        presence.rollback(m, client, SPLITS if failed else None)
    yield


def keep_alive(m, name, epoch):
    client = m.clients[name]
    _check_holder(client, epoch)
    if not client.transaction:
        raise No("ROLLED_BACK")
    _check_open(m, client)
    client.deadline = m.now + LTRNTIME
    yield


def postpone(m, name, epoch, index, due):
    client = m.clients[name]
    _check_holder(client, epoch)
    if client.transaction:
        _check_open(m, client)
    if index >= len(client.held):
        raise No("ROLLED_BACK")
    if (copy := client.held[index]).event.order_key:  # it keeps its place
        _release(m, client, [copy])
        m.unstored[copy], copy.not_before, copy.rows = copy.not_before, due, (copy.rows[0], 1)
        yield
        del m.unstored[copy]
        m.count("postponed in order")
        return
    client.held.remove(copy)
    yield from decide(m, Work(client, [copy]))
    copy.holder, copy.due, copy.sequence, copy.rows = "", due, client.channel.tick(), (1, 1)
