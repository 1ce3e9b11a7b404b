"""A session's filter changes together with its holder, or not at all."""

from itertools import count
from unittest import mock

import pytest

from eventservice.core.clients.session import SourceOptions
from eventservice.errors import Cause, Refused
from tests.in_process import NUMBERS, InProcess, Worker


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("ptp", "subscription"), [(True, ""), (False, ""), (False, "team")])
def test_a_failed_open_leaves_the_holder_its_filter(ptp, subscription, restart):
    def open_with(constraint):
        return Worker(world, "w", options=SourceOptions(subscription, constraint))

    for good_writes in count():
        world = InProcess(ptp=ptp, reader=NUMBERS)
        holder, wanted = open_with("$ == 1"), b"1"
        outcomes = [mock.DEFAULT] * good_writes + [Refused(Cause.WRITE_FAILED)]
        with mock.patch.object(world.store, "write", wraps=world.store.write, side_effect=outcomes):
            try:
                holder, wanted = open_with("$ == 2"), b"2"
            except Refused as refusal:
                assert refusal.cause is Cause.WRITE_FAILED
        if restart:
            world.restart()
        world.push(world.supplier(), b"1", b"2")
        assert holder.drain() == [wanted]
        if wanted == b"2":
            break
