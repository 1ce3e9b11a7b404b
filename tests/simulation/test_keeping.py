"""A worker that commits a part of what it holds, gives some back, and asks for more."""

from types import SimpleNamespace

import pytest

from eventservice.core.event import PendingEvent
from eventservice.core.transaction import slices
from eventservice.errors import Cause, Refused
from eventservice.service.values import Request
from tests.in_process import Worker
from tests.simulation.test_waiting import Story


def publish(story, *payloads):
    """Each has its first letter as its order key."""
    events = [PendingEvent(each) for each in payloads]
    for event in events:
        event.order_key = event.payload[:1].decode()
    story.publish(story.supplier(), events)


def holding(*payloads, **flags):
    story = Story(**flags)
    worker = Worker(story, "w")
    publish(story, *payloads)
    return story, worker, worker.receive(len(payloads))


def refusal(call, *arguments, **keywords):
    with pytest.raises(Refused) as caught:
        call(*arguments, **keywords)
    return caught.value.cause


def top_up(story, worker, seconds=0):
    return story.service.sessions.receive(story.caller, worker.handle, 10, seconds, topping_up=True).payloads


def test_an_event_that_was_given_back_comes_again_before_later_ones():
    story, worker, (_, *rest) = holding(b"a1", b"a2", b"b1")
    worker.call("give_back", {each.id for each in rest})
    assert top_up(story, worker) == [b"a2", b"b1"]


def test_what_a_reply_could_not_carry_comes_before_later_events():
    story = Story(tran=True)
    consumer = story.connect()
    publish(story, b"a1", b"a2", b"b1")
    story.call("local_begin", consumer)
    assert story.pull(consumer, 3, SimpleNamespace(fit=lambda _: 1)) == [b"a1"]
    assert story.pull(consumer, 3) == [b"a2", b"b1"]


def test_a_repeated_commit_still_keeps_and_gives_back_only_what_came_with_its_reply():
    story, worker, (first, second) = holding(b"a1", b"a2")
    publish(story, b"a3")
    for _ in range(2):
        worker.call("commit", Request(1, [first.id], keep=True), ())
        assert worker.session.participant.held == [second]
        assert top_up(story, worker) == [b"a3"]


@pytest.mark.parametrize("kind", ["small", "large", "prepared"])
def test_a_kept_event_goes_back_too_if_the_write_fails(kind, monkeypatch):
    story, worker, (first, second) = holding(b"a1", b"a2")
    if kind == "large":
        monkeypatch.setattr(slices, "MAX_WEIGHT", 0)
    story.disk.faults = [Cause.WRITE_FAILED, *[None] * (kind == "large")]
    xid = "x" if kind == "prepared" else None
    assert refusal(worker.commit, [first], xid=xid, keep=True) is Cause.WRITE_FAILED
    assert refusal(worker.commit, [second]) is Cause.ROLLED_BACK
    assert worker.drain() == [b"a1", b"a2"]


def test_a_kept_event_cannot_be_confirmed_before_a_prepared_one_of_its_key():
    story, worker, (first, second, other) = holding(b"a1", b"a2", b"b1")
    worker.commit([first], xid="x", keep=True)
    worker.commit([other], keep=True)
    assert refusal(worker.commit, [second], keep=True) is Cause.BAD_ARGUMENT
    story.finish_prepared("x", commit=True)
    worker.commit([second])
    assert story.channel.ledger.summary()["consumed"] == 3


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_kept_event_goes_back_with_a_prepared_one_of_its_key(checkpoints):
    story, worker, (first, second) = holding(b"a1", b"a2")
    work = {"checkpoint": (first.id, b"state")} if checkpoints else {"confirmed": [first]}
    worker.commit(**work, xid="x", keep=True)
    story.finish_prepared("x", commit=checkpoints)
    assert refusal(worker.commit, [second]) is Cause.ROLLED_BACK
    assert worker.drain() == [b"a1", b"a2"]


def test_a_checkpoints_event_has_its_place_among_the_kept_ones():
    story, worker, (first, _) = holding(b"a1", b"a2")
    worker.commit(checkpoint=(first.id, b"state"), keep=True)
    publish(story, b"a3")
    assert top_up(story, worker) == [b"a3"]
    worker.call("give_back", {first.id})
    assert top_up(story, worker) == [b"a1", b"a2", b"a3"]


def test_a_checkpoint_cannot_hold_an_event_while_an_earlier_one_of_its_key_goes_back():
    _, worker, (_, second) = holding(b"a1", b"a2")
    assert refusal(worker.commit, checkpoint=(second.id, b"state")) is Cause.BAD_ARGUMENT
    assert worker.drain() == [b"a1", b"a2"]


def test_an_operator_can_stop_what_was_kept_while_a_checkpoint_is_written():
    story, worker, (first, _) = holding(b"a1", b"b1")

    def stop():
        story.scheduler.wait(lambda: worker.session.committing)
        story.admin("roll_back", transaction_id=worker.session.participant.transaction.id)

    checkpoint = story.spawn(lambda: worker.commit(checkpoint=(first.id, b"state"), keep=True))
    story.finish(checkpoint, story.spawn(stop))
    worker.call("rollback", None)
    received = worker.call("receive", 10, 0)
    assert (received.payloads, received.checkpoints) == ([b"a1", b"b1"], {first.id: b"state"})


def test_workers_do_not_wait_to_top_up_behind_an_event_that_must_come_alone():
    story, failing, _ = holding(b"a1", b"b1", ptp=True)
    workers, got = [Worker(story, name) for name in "xy"], []
    publish(story, b"c1", b"d1")
    for worker in workers:
        worker.receive(1)
    failing.fail()
    story.finish(*(story.spawn(lambda w=each: got.append(top_up(story, w, 5))) for each in workers))
    assert (got, story.scheduler.now) == ([[], []], pytest.approx(0, abs=1))


def test_a_checkpoints_event_makes_no_room_for_what_is_sent_with_it():
    _, worker, (held,) = holding(b"a1", settings={"edmax": 1})
    work = {"sent": [("g/c", PendingEvent(b"next"))], "keep": True}
    assert refusal(worker.commit, checkpoint=(held.id, b"state"), **work) is Cause.CHANNEL_FULL
    worker.commit([held], **work)
    assert worker.drain() == [b"next"]
