"""What the manual says of a pull whose reply does not arrive."""

from tests.simulation import presence
from tests.simulation.state import overtakes

CAUSES = "ABANDONED", "UNSENDABLE", "UNREAD", "RESET", "IN_DOUBT"  # in the order of the manual's table
MAY_HAVE_ARRIVED = "RESET", "IN_DOUBT"


def lose_reply(m, name, why):
    client = m.clients[name]
    (copies, ticket), client.reply = client.reply, ()
    yield
    if ticket:
        _in_transaction(m, client, copies, ticket, why)
        return
    yield from m.turn()
    subscription, channel = copies[0].subscription, client.channel
    if subscription.ended:  # its backlog has gone with it
        return
    for copy in copies:
        m.count("taken back" if copy.event in channel.events else "taken back without history")
        channel.take_back(copy)
    if why in MAY_HAVE_ARRIVED or (why == "UNSENDABLE" and len(copies) == 1):
        m.count("dead for a lost reply")
        for copy in copies:  # in the same step, or a crash would let them be delivered twice
            channel.bury(copy)
    elif why != "ABANDONED":
        _fail(m, copies)


def _in_transaction(m, client, copies, ticket, why):
    """Once the transaction has ended or failed, that has decided on its events."""
    if client.ticket is not ticket or not set(copies) <= set(client.held):
        return
    m.count("reply lost in a transaction")
    client.held = [each for each in client.held if each not in copies]
    presence.give_back(m, client, copies)
    if why != "ABANDONED":
        _fail(m, copies)
    if why != "ABANDONED" or overtakes(client.held, copies):
        presence.check_deadline(m, client)
        presence.abort(m, client)


def _fail(m, copies):
    """They come again one at a time, and a lone one has a failed delivery."""
    for copy in copies:
        copy.has_failed, copy.rows = True, (copy.rows[0], 1)
        if len(copies) > 1:
            copy.alone_since = copy.alone_since or m.now
        else:
            presence.count_failure(m, copy, is_sure=True)
