"""The model's rules for room: -edmax, the quotas, and what gives way.

The manual does not fix every byte. So a size is a pair, its least and its most, and a call is refused for
certain only if the least does not fit.
"""

from math import inf

from tests.simulation import presence
from tests.simulation.state import ABSENT, No


def total(pairs):
    pairs = list(pairs)
    return sum(least for least, _ in pairs), sum(most for _, most in pairs)


def _prices(channel):
    """Of an event, a row, and an entry in an index."""
    return (100, 100, 0) if channel.persistent else (400, 350, 200)


def _of_copy(copy):
    (_, row, index), state = _prices(copy.subscription.channel), len(copy.checkpoint)
    indexes = bool(copy.priority) + (copy.expires < inf) + bool(copy.event.order_key)
    return state + copy.rows[0] * row, state + copy.rows[1] * (row + index * indexes)


def size_of(channel):
    price, row, index = _prices(channel)
    least = most = row * len(channel.keys)
    for event in channel.events:
        if event.copies:
            rows = total(map(_of_copy, event.copies))
            least += event.size + price + rows[0]
            most += event.size + price + rows[1] + index * bool(event.order_key)
    return least, most


def _price(channel, event):
    price, row, _ = _prices(channel)
    rows = total(channel.rows_for(event, each) for each in channel.audience(event))
    return tuple(event.size + price + row * (each + bool(event.key)) for each in rows)


def quotas_of(m, channel):
    """Each as its settings and the channels that it covers: the service's, the group's and its own."""
    alike = [each for each in m.channels.values() if each.persistent == channel.persistent]
    group = channel.path.partition("/")[0]
    in_group = [each for each in alike if each.path.startswith(group)]
    return [(m.settings, alike), (m.groups.get(group, {}), in_group), (channel.settings, [channel])]


def _claimed(channels):
    return total([*map(size_of, channels), *(e.charge for each in channels for e in each.reserved)])


def counted(channel):
    """The queued events that count toward -edmax."""
    everyone = channel.subscriptions.values()
    if channel.ended or any(each.away for each in everyone):
        return max((len(each.copies) for each in everyone if not each.away), default=0)
    return channel.ledger["queued"]


def _lacks_places(channel, leaving):
    free = channel.settings["edmax"] - len(channel.reserved)
    if channel.ledger["queued"] <= free:
        return False
    own = (each for each in leaving if each.subscription.channel is channel)
    return counted(channel) > free + sum(sum(not c.dead for c in each.event.copies) == 1 for each in own)


def _freed(acks):
    ending = {each.event for each in acks if all(copy in acks for copy in each.event.copies)}
    sizes = (each.size + _prices(acks[0].subscription.channel)[0] for each in ending)
    return total([*map(_of_copy, acks), *((each, each) for each in sizes)])


def short_quota(m, channel, sends, acks=()):
    """The channels of a quota that what is reserved does not fit. `sends` may use the room of `acks`."""
    for settings, covered in quotas_of(m, channel):
        if (limit := settings.get("quota")) is None:
            continue
        claimed, own = _claimed(covered), _claimed([channel])
        added = total(event.charge for target, event in sends if target in covered)
        freed = _freed(acks) if acks and acks[0].subscription.channel in covered else (-1, -1)
        verdicts = [
            claimed[side] > limit
            and not (settings is m.settings and own[side] <= limit * 0.05 and claimed[side] <= limit * 1.1)
            and min(claimed[side] - limit, added[side]) > freed[1 - side]
            for side in (0, 1)
        ]
        if verdicts[0] or (verdicts[1] and m.maybe()):
            return covered
    return None


def reserve(channel, events):
    for event in events:
        event.charge = _price(channel, event)
    channel.reserved += events


def release(sends):
    for channel, event in sends:
        channel.reserved.remove(event)


def check(m, channel, sends, acks=(), rejects=()):
    """Suppliers whose connections have gone lose their room first."""
    while (is_long := _lacks_places(channel, [*acks, *rejects])) or short_quota(m, channel, sends, acks):
        vanished = [each for each in m.clients.values() if each.cut_off and each.sends]
        deserted = [
            each
            for each in m.globals.values()
            if each.sends and not any(p.is_connected for p in each.parts.values())
        ]
        if not (vanished or deserted):
            raise No("CHANNEL_FULL" if is_long else "OVER_QUOTA")
        for client in vanished:
            presence.abort(m, client)
        for each in deserted:
            presence.abort_global(m, each)


def admit(m, channel, events, *, needs_consumer=False, earlier=(), acks=(), rejects=()):
    """Reserve room for all the events, or refuse them all. Returns them as sends."""
    if channel.stopped or channel.blocked:
        raise No("CHANNEL_STOPPED" if channel.stopped else "CHANNEL_BLOCKED")
    sends = [(channel, each) for each in events]
    reserve(channel, events)
    try:
        check(m, channel, [*earlier, *sends], acks, rejects)
        check_consumer(channel, needs_consumer)
    except No:
        release(sends)
        raise
    return sends


def lacks_consumer(channel, needs_consumer):
    return not channel.subscriptions and (needs_consumer or channel.settings["chkcon"] == "yes")


def check_consumer(channel, needs_consumer):
    if lacks_consumer(channel, needs_consumer):
        raise No("NO_CONSUMER")


def make_room(m, channel, events):
    """While the events lack quota, reclaim the absent subscribers that take most of it."""
    while any(each.ended or any(s.away for s in each.subscriptions.values()) for each in m.channels.values()):
        reserve(channel, events)
        covered = short_quota(m, channel, sends := [(channel, each) for each in events])
        release(sends)
        if not covered or channel.stopped or channel.blocked or not _could_hold(m, channel, events):
            return
        floor = max(size_of(each)[0] for each in covered)
        largest = m.one_of([each for each in covered if size_of(each)[1] >= floor])
        if _is_emptying(largest):
            yield lambda largest=largest: not _is_emptying(largest)
            continue
        if not _in_the_way(m, largest):
            return
        yield from m.turn()
        m.write(largest.persistent)
        for client in _in_the_way(m, largest):
            presence.reclaim(m, client)
        m.count("reclaimed for room")
        yield  # they may fit before its backlog has gone, since they need no rows for it


def _could_hold(m, channel, events):
    size = sum(each.size + _prices(channel)[0] for each in events)
    limit = min(settings.get("quota", inf) for settings, _ in quotas_of(m, channel))
    return len(events) <= channel.settings["edmax"] and size <= limit


def _is_emptying(channel):
    return any(not copy.holder for each in channel.ended for copy in each.copies)


def _in_the_way(m, channel):
    everyone = channel.subscriptions.values()
    owners = [each.members[0] for each in everyone if each.kind == "own"]
    spare = [c.subscription for c in owners if c.state == ABSENT and presence.may_be_reclaimed(m, c)]
    longest = max((len(each.copies) for each in spare), default=0)
    kept = max((len(each.copies) for each in everyone if each not in spare), default=0)
    return [each.members[0] for each in spare if len(each.copies) == longest > kept]
