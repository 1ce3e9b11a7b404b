"""Clients that make all their calls on one connection, as Java's ORBs and TAO do."""

import pytest

from tests.harness import wait_until
from tests.raw_giop import NO_EXCEPTION, Connection, key_of, request


def block_pulls(channel, connection, consumers):
    for number, consumer in enumerate(consumers):
        connection.write(request(key_of(consumer.proxy), "pull", number=number))
    wait_until(lambda: channel.waiting() == len(consumers), 5)


# The ORB answers _non_existent by itself, and then does not watch the connection until its next look.
@pytest.mark.parametrize("last_call", ["store_id", "_non_existent"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("pulls", [1, 3])
def test_a_puller_that_dies_while_blocked_takes_no_event(service, pulls, persistent, last_call):
    channel = service.make(persistent=persistent)
    supplier, consumers = channel.supplier(), [channel.consumer() for _ in range(pulls)]
    for _ in range(3):
        with Connection(service.port) as connection:
            block_pulls(channel, connection, consumers)
            assert connection.call(b"EventService", last_call, number=9).status == NO_EXCEPTION
        supplier.push(1, 2)
        wait_until(lambda: not channel.waiting() and channel.ledger()["queued"] == 2, 5)
        for each in consumers:
            got = []
            wait_until(lambda each=each, got=got: got.extend(each.drain()) or len(got) >= 2, 5)
            assert sorted(got) == [1, 2]
