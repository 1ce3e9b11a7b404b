"""The model's rules for clients that come, fail, fall silent and go."""

from math import inf

from tests.simulation.state import (
    ABSENT,
    CONNECTED,
    CONTIME,
    DOOMED,
    DORMANT,
    GONE,
    LTRNTIME,
    OPEN,
    No,
    Subscription,
    Ticket,
)

COUNTED, SPLITS = "counted", "splits"  # failures. With the second, a batch is retried singly and not counted

# ---- Transactions ----


def begin(m, client):
    client.transaction, client.deadline, client.was_busy = OPEN, m.now + LTRNTIME, True
    client.sent_ahead, client.ticket, client.kept = 0, Ticket(), ()


def give_back(m, client, copies, failure=None):
    if not copies:
        return
    subscription = copies[0].subscription
    for copy in copies:
        copy.holder = ""
    if not failure or subscription.ended:
        return
    suspects = subscription.suspects.setdefault(client.selects and client.name, set())
    suspects.update(copies)
    for copy in copies:
        copy.has_failed, copy.rows = True, (copy.rows[0], 1)
        if failure == SPLITS and len(copies) > 1:
            copy.alone_since = copy.alone_since or m.now
            continue
        # While several events fail, the consumer may be at fault, so only their first failures must count.
        count_failure(m, copy, is_sure=not copy.failures[1] or len(suspects) == 1)


def count_failure(m, copy, *, is_sure):
    (least, most), limit = copy.failures, copy.subscription.channel.settings["redeliver"]
    copy.failures = least + (is_sure or limit == 1), most + 1
    if limit and (copy.failures[0] >= limit or (most + 1 >= limit and m.maybe())):
        m.soon(copy, "dead")
        copy.failures = least, most + 1  # a restart may come first
    else:
        copy.resting, copy.failed_at = True, m.now


def abort(m, client, failure=None):
    """Leave its transaction rollback-only."""
    if client.transaction == OPEN:
        client.transaction = DOOMED
        for channel, event in client.sends:
            channel.reserved.remove(event)
        give_back(m, client, client.held, failure)
        client.held, client.sends = [], []


def rollback(m, client, failure=None):
    check_deadline(m, client)
    abort(m, client, failure)
    if client.is_running:
        stamp(m, client.ticket, "rolled back")
    leave_transaction(client)


def stamp(m, ticket, state):
    ticket.state, ticket.at = state, m.now


def leave_transaction(client):
    client.transaction, client.held, client.sends, client.kept = "", [], [], ()
    client.ended_transactions += 1


def check_deadline(m, client):
    if client.is_running and client.deadline <= m.now:
        abort(m, client, SPLITS if client.kind == "worker" else COUNTED)
        client.transaction = "timed_out"
        stamp(m, client.ticket, "rolled back")
        m.count("timed out")


def abort_global(m, found, failure=None):
    if found.state == OPEN:
        for channel, event in found.sends:
            channel.reserved.remove(event)
        for part in found.parts.values():
            give_back(m, part, part.all_held, failure)
        found.state, found.parts, found.sends = DOOMED, {}, []


def roll_back_global(m, found, failure=None):
    if found.is_running:
        abort_global(m, found, failure)
        found.state = ""


def check_global_deadline(m, found):
    if found.is_running and found.deadline <= m.now:
        roll_back_global(m, found, COUNTED)
        m.count("global timed out")


# ---- Coming and going ----


def enter(m, client, state):
    subscription, was_present = client.subscription, client.state == CONNECTED
    client.state, client.expected = state, state in (CONNECTED, ABSENT)
    if subscription and subscription.kind != "ptp":
        if subscription.present:
            subscription.away = False
        elif was_present:
            subscription.empty_since, subscription.away = m.now, subscription.kind == "own"


def attach(m, client, shared):
    """To the subscription with this name, to the only one, or to a new one of its own."""
    channel = client.channel
    if client.kind != "supplier":
        name = "" if channel.ptp else shared or client.name
        if name not in channel.subscriptions:
            channel.subscriptions[name] = Subscription(channel, name, "own", channel.tick())
        client.subscription = channel.subscriptions[name]
        client.subscription.members.append(client)
    client.in_memory, client.seen, client.readers = True, m.now, client.readers + 1
    enter(m, client, CONNECTED)


def heard_from(m, client):
    """Coming back to the same proxy after its death claims a subscription."""
    if client.state == ABSENT and client.died and client.kind != "worker" and client.subscription:
        client.claimed |= client.channel.persistent and client.subscription.kind == "own"
    client.seen, client.was_busy, client.in_memory = m.now, client.is_running or client.in_global, True
    client.died = client.cut_off = client.missed = False
    enter(m, client, CONNECTED)


def call(m, client):
    """What any call on a proxy does first."""
    if client.state == DORMANT:
        yield from m.turn()
        m.write(client.channel.persistent and not client.in_memory)
        m.count("woken")
    if client.state == GONE:
        raise No("GONE")
    heard_from(m, client)


def mark_absent(m, client, *, died=False):
    client.died |= died
    if client.state == CONNECTED:
        client.absent_since = m.now
        enter(m, client, ABSENT)


def detach(m, client):
    """Its proxy ends. A subscription of its own must have been ended first."""
    enter(m, client, GONE)
    if client.kind == "worker":
        client.attached = False
        if client.held:
            abort(m, client)
    elif client.kind != "pushed":  # that one's call is still under way
        rollback(m, client, COUNTED)
    if client.subscription and not client.subscription.ended:
        client.subscription.members.remove(client)


def end(m, subscription, *, keeps=False, heir=None):
    channel = subscription.channel
    del channel.subscriptions[subscription.name]
    channel.ended.append(subscription)
    subscription.ended, subscription.keeps, subscription.heir = True, keeps or bool(heir), heir
    for client in subscription.members:
        detach(m, client)


def leave(m, client, *, keeps=False):
    if client.subscription and client.subscription.kind == "own":
        end(m, client.subscription, keeps=keeps)
    else:
        detach(m, client)


def may_be_reclaimed(m, client):
    subscription = client.subscription
    is_held = subscription.kind == "own" and any(each.holder in m.prepared for each in subscription.copies)
    return not (client.is_kept or is_held)


def reclaim(m, client):
    client.reclaimed = client.subscription.kind == "own"
    for each in client.globals if client.reclaimed else ():
        abort_global(m, each)
    leave(m, client, keeps=client.channel.persistent)


# ---- Silence ----


def next_verdict(m, client):
    """When its silence next has an effect, and the function that has it."""
    subscription, silent_at = client.subscription, client.seen + CONTIME
    if client.state in (DORMANT, GONE) or (client.is_at_work and client.state == CONNECTED):
        return inf, None
    may_sleep = client.kind == "worker" or (client.kind == "puller" and client.channel.persistent)
    if not subscription or (subscription.kind != "own" and may_sleep):
        return inf if client.is_at_work else silent_at, sleep
    if client.state == CONNECTED:
        return inf if client.kind == "pushed" else silent_at, mark_absent
    if subscription.kind == "named" and client.expected:
        return client.absent_since + CONTIME, _stop_expecting
    if not may_be_reclaimed(m, client):
        return inf, None
    if _away_until(client) <= m.now < client.spared_until and client.looked_at < m.now:
        return m.now, _time_may_be_up
    return max(_away_until(client), client.spared_until), _time_is_up


def _away_until(client):
    return min(client.seen, client.absent_since) + (client.channel.settings["awaytime"] or inf)


def spare_owners(m, work):
    """One whose -awaytime has passed while it had this prepared work goes soon after, but not at once."""
    own = [each.subscription for each in work.held if each.subscription.kind == "own"]
    for owner in (client for each in own for client in each.members):
        if owner.state == ABSENT and _away_until(owner) <= m.now:
            owner.spared_until = m.now + CONTIME


def _time_may_be_up(m, client):
    client.looked_at = m.now
    if m.maybe():
        _time_is_up(m, client)


def sleep(m, client):
    enter(m, client, DORMANT)
    client.in_memory = bool(client.transaction) and (client.kind != "worker" or client.attached)
    client.in_memory |= client.kind != "worker" and client.filter is not None
    client.in_memory |= m.writes_fail and client.channel.persistent and m.maybe()
    if not client.in_memory:
        client.died = False
        if client.kind == "worker":
            detach(m, client)


def _stop_expecting(_, client):
    client.expected = False


def _time_is_up(m, client):
    m.count("reclaimed after -awaytime")
    reclaim(m, client)
