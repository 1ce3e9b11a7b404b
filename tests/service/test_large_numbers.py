"""Many subscribers, and many held events, at their real sizes."""

import pytest

from eventservice.core.quota import ROW_BYTES
from eventservice.core.schema import SHARED
from eventservice.core.transaction import transaction
from tests.in_process import InProcess, Worker


def test_a_transactions_size_does_not_grow_with_its_subscribers():
    world, events = InProcess(persistent=False, tran=True), [b"%d" % number for number in range(1400)]
    consumers, supplier = [world.connect() for _ in range(500)], world.supplier()
    assert len(events) * len(consumers) * ROW_BYTES > transaction.MAX_TRANSACTION_BYTES
    world.call("local_begin", supplier)
    world.push(supplier, *events)
    world.call("local_commit", supplier)
    assert {queue.length for queue in world.channel.queues.values()} == {len(events)}
    world.call("local_begin", consumers[-1])
    assert world.pull(consumers[-1], 2000) == events


@pytest.mark.parametrize("persistent", [True, False])
def test_a_listing_has_each_event_once_however_many_are_held(persistent):
    world = InProcess(ptp=True, persistent=persistent)
    world.push(world.supplier(), *[b"event"] * 3000)
    first, second, pages = Worker(world, "first"), Worker(world, "second"), []
    first.receive(700)
    held = {each.id for each in second.receive(2000)}
    first.call("rollback", None)

    queue = world.channel.queues[SHARED]
    while page := queue.listing(pages[-1][-1].key if pages else queue.prefix, 7):
        pages.append(page)
    ids = [each.id for page in pages for each in page]
    assert ids == list(range(ids[0], ids[0] + 3000))

    rows = world.listing(path="g/c", limit=None)
    assert [(row["id"], row["state"] == "held") for row in rows] == [(each, each in held) for each in ids]
