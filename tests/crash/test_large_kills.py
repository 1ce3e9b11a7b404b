"""kill -9 while a large commit is half applied."""

import pytest

from eventservice.client import connect
from tests.harness import ENGINES, wait_until

EVENTS, SUBSCRIBERS = 20_000, 3


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
def test_a_restart_finishes_a_large_commit_and_its_repeat_adds_nothing(service, background):
    channel = service.make()
    consumers = [channel.consumer() for _ in range(SUBSCRIBERS)]
    with connect(service.address) as client:
        for before in range(0, 10 * EVENTS, EVENTS):
            pushing = background(client.push_many, "g/c", range(EVENTS))
            seen = wait_until(lambda before=before: channel.ledger()["accepted"] - before)
            service.restart()
            assert pushing.result(60) == EVENTS
            ledger, total = channel.ledger(), before + EVENTS
            assert (ledger["accepted"], ledger["deliveries"]) == (total, total * SUBSCRIBERS)
            if seen < EVENTS / 2:
                break
        else:
            pytest.fail("every kill came too late")
    assert [consumers[0].pull() for _ in range(3)] == [0, 1, 2]
