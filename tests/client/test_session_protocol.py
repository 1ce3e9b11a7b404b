"""The rules of ES::Session, over the plain stubs."""

import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from eventservice.stubs import ES
from tests.harness import refused, to_any, wait_until


@pytest.fixture
def front(service, client):
    client.push_many("g/in", ["a", "b", "c"])
    return service.object("EventService", ES.Service).full_reference()


@pytest.fixture
def session(front):
    return front.open_session("w", "g/in").handle


def out(data, channel="g/out", key=""):
    return ES.Outgoing(channel, key, ES.Event(data=to_any(data)))


def work(number, confirmed=(), sent=(), *, rejected=(), checkpoint=(), ahead=0, databases=(), finished=()):
    return ES.Work(number, confirmed, rejected, checkpoint, sent, ahead, databases, finished)


def seen(events):
    return [(event.body.data.value(), event.failures) for event in events]


def test_a_commit_confirms_what_it_lists_and_returns_the_rest_in_order(session, drain):
    _, b, _ = session.receive(10, 0)
    assert session.backlog() == 3
    following = session.commit_and_receive(work(1, [b.id], [out(1), out("d", "g/in")]), 10, 0)
    assert (seen(following), drain()) == ([("a", 0), ("c", 0), ("d", 0)], [1])


def test_a_refused_commit_does_nothing_and_counts_nothing(service, session, drain):
    service.make("g/full", ptp=True, edmax=1)
    service.make("g/news")
    service.make("g/volatile", ptp=True, persistent=False)
    cases = {"g/full": Cause.CHANNEL_FULL, "g/news": Cause.NO_CONSUMER, "g/volatile": Cause.VOLATILE_TARGET}
    for channel, cause in cases.items():
        [event] = session.receive(1, 0)
        with refused(cause):
            session.commit(work(1, [event.id], [out(1, key="k"), out(2, channel), out(3, channel)]))
    session.send([out(1, "g/volatile")])
    [event] = session.receive(1, 0)
    with refused(Cause.VOLATILE_TARGET):
        session.commit(work(1, [event.id], ahead=1))
    [event] = session.receive(1, 0)
    with refused(Cause.BAD_ARGUMENT):
        session.commit(work(1, [event.id, event.id]))
    with refused(Cause.ROLLED_BACK):
        session.commit(work(1, [event.id]))
    assert seen(session.commit_and_receive(work(1, [], [out(4, key="k")]), 1, 0)) == [("a", 0)]
    assert drain() == [4]


def test_a_commit_can_be_repeated_or_asked_about_across_a_restart(service, front, session, drain):
    assert not session.settle(0)
    first = work(5, [session.receive(1, 0)[0].id], [out(1)])
    assert seen(session.commit_and_receive(first, 1, 0)) == [("b", 0)]
    assert seen(session.commit_and_receive(first, 1, 0)) == [("b", 0)]
    service.restart()
    session.commit(first)
    assert (session.settle(5), session.settle(6)) == (True, False)
    service.restart()
    [held] = session.receive(1, 0)
    with refused(Cause.ROLLED_BACK):
        session.commit(work(6, [], [out("spent")]))
    with refused(Cause.STALE_NUMBER):
        session.commit(work(4, [], [out("stale")]))
    session.commit(work(7, [held.id]))  # those two left this transaction alone
    with refused(Cause.STALE_NUMBER):
        session.settle(5)
    assert (drain(), front.open_session("w", "").last_number) == ([1], 7)


def test_a_restart_cannot_halve_a_commit(service, session, drain):
    session.send([out(1)])
    service.restart()
    with refused(Cause.ROLLED_BACK):
        session.keep_alive()
    session.send([out(2)])
    with refused(Cause.ROLLED_BACK):
        session.commit(work(1, ahead=2))
    assert drain() == []


def test_opening_a_name_fences_durably_and_ends_a_blocked_receive(service, front, session, background):
    session.receive(10, 0)
    blocked = background(session.receive, 1, 30_000)
    wait_until(lambda: service.admin("clients", path="g/in")[0]["state"] == "waiting")
    with pytest.raises(ES.NoSuchChannel):
        front.open_session("w", "g/nowhere")
    opened = front.open_session("w", "g/in")
    assert isinstance(blocked.exception(30), ES.Fenced)
    assert (opened.epoch, seen(opened.handle.receive(10, 0))) == (2, [("a", 0)])  # the batch comes singly
    service.restart()
    for call in (lambda: session.commit(work(1)), lambda: session.settle(1), session.close, session.backlog):
        with pytest.raises(ES.Fenced):
            call()
    assert opened.handle.backlog() == 3


def test_a_failed_event_backs_off_while_later_ones_pass(service, session):
    service.set(redeliver=2)
    session.receive(1, 0)
    assert not session.rollback(True, "first")
    session.commit(work(1, [event.id for event in session.receive(10, 0)]))
    assert seen(session.receive(10, 30_000)) == [("a", 1)]
    assert (session.rollback(True, "second"), session.rollback(True, "nothing is held")) == (True, False)
    assert [row["reason"] for row in service.listing(path="g/in", dead=True)] == ["second"]


def test_the_clock_starts_at_a_send_and_a_checkpoint_restarts_it(service, session):
    def remaining():
        return [row["remaining"] for row in service.admin("transactions")["open"]]

    [event] = session.receive(1, 0)
    service.set(ltrntime=5000)
    session.commit(work(1, checkpoint=[ES.Checkpoint(event.id, to_any("half"))]))
    assert remaining()[0] > 300
    session.rollback(False, "")
    assert session.receive(1, 0)[0].checkpoint.value() == "half"
    session.rollback(False, "")
    service.set(ltrntime=1)
    session.send([out(1)])
    wait_until(lambda: not remaining())
    with refused(Cause.TRANSACTION_TIMEOUT):
        session.commit(work(2, ahead=1))


def test_a_decision_is_kept_until_each_branch_is_finished(service, front, session):
    def branch(number, database="one"):
        return ES.Branch("w", 1, number, database)

    store = front.store_id()
    [event] = session.receive(1, 0)
    assert front.resolve(store, branch(1)) == ES.UNDECIDED
    session.commit(work(1, [event.id], databases=["one", "two"]))
    session.commit(work(2, finished=[branch(1)]))
    front.open_session("other", "").handle.commit(work(1, finished=[branch(1, "two")]))
    assert front.resolve(store, branch(3)) == ES.ROLLED_BACK
    service.restart()
    with refused(Cause.ROLLED_BACK):
        session.commit(work(3, databases=["one"]))
    assert front.resolve(store, branch(1, "two")) == ES.COMMITTED
    for call, *arguments in (
        (front.resolve, branch(4)),
        (front.finish, [branch(1, "two")]),
        (front.unfinished,),
    ):
        with refused(Cause.NO_SUCH_OBJECT):
            call("another store", *arguments)
    assert [each.database for each in front.unfinished(store)] == ["two"]
    front.finish(store, front.unfinished(store))
    service.restart()
    assert front.unfinished(store) == []


def test_private_and_send_only_sessions(service, front):
    sender = front.open_session("", "").handle
    with refused(Cause.WRONG_MODEL):
        sender.receive(1, 0)
    with refused(Cause.BAD_ARGUMENT):
        sender.commit(work(1, databases=["needs a name"]))
    sender.close()
    with pytest.raises(CORBA.OBJECT_NOT_EXIST):
        sender.commit(work(1))
    for name in ("x" * 65, "line\nbreak"):
        with refused(Cause.BAD_ARGUMENT):
            front.open_session(name, "")


def test_a_caller_who_may_not_read_the_source_cannot_touch_its_session(service, front, session):
    [event] = session.receive(1, 0)
    service.set("g/in", conallow="192.0.2.0/24")
    branch = ES.Branch("w", 1, 1, "db")
    for call, *arguments in (
        (front.open_session, "w", ""),
        (front.resolve, front.store_id(), branch),
        (front.finish, front.store_id(), [branch]),
        (session.commit, work(1, [event.id])),
    ):
        with refused(Cause.NOT_ALLOWED):
            call(*arguments)


def test_a_late_copy_of_an_opening_fences_neither_its_sender_nor_a_successor(front):
    first = front.open_session_once("w", "g/in", 1).handle
    [event] = first.receive(1, 0)
    assert front.open_session_once("w", "g/in", 1).epoch == 1
    first.commit(work(1, [event.id]))
    successor = front.open_session_once("w", "g/in", 2).handle
    with pytest.raises(ES.Fenced):
        front.open_session_once("w", "g/in", 1).handle.ping()
    assert successor.backlog() == 2


def test_only_what_a_commit_ends_makes_room_in_its_source(service, session):
    service.set("g/in", edmax=3)
    a, *_ = session.receive(3, 0)
    with refused(Cause.CHANNEL_FULL):
        session.commit(work(1, [a.id], [out(1, "g/in"), out(2, "g/in")]))
    a, b, _ = session.receive(3, 0)
    session.commit(work(2, [a.id], [out(1, "g/in"), out(2, "g/in")], rejected=[ES.Rejection(b.id, "no")]))
    assert session.backlog() == 3


@pytest.mark.parametrize("persistent", [True, False])
def test_on_multicast_only_the_last_subscriber_makes_room(service, client, front, persistent):
    service.make("g/news", edmax=1, persistent=persistent)
    one, other = (front.open_session(name, "g/news").handle for name in ("one", "other"))
    client.push("g/news", "x")
    with refused(Cause.CHANNEL_FULL):
        one.commit(work(1, [one.receive(1, 0)[0].id], [out(1, "g/news")]))
    other.commit(work(1, [other.receive(1, 0)[0].id]))
    one.commit(work(2, [one.receive(1, 0)[0].id], [out(1, "g/news")]))
    assert service.ledger("g/news")["queued"] == 1


def test_a_commit_counts_the_events_whose_key_was_known(service, session, drain):
    assert session.commit_and_count(work(1, [], [out(1, key="a"), out(2, key="a"), out(3)])) == 1
    session.send([out(4, key="a"), out(5, key="b")])
    second = work(2, [], [out(6, key="b"), out(7, key="c")], ahead=2)
    assert (session.commit_and_count(second), session.commit_and_count(second)) == (2, 2)
    assert session.commit_and_count(work(3)) == 0
    service.make("g/full", ptp=True, edmax=1)
    counts = [session.commit_and_count(work(number, [], [out(8, "g/full", "k")])) for number in (4, 5)]
    assert (counts, drain()) == ([0, 1], [1, 3, 5, 7])


def test_a_postponed_event_leaves_the_transaction_and_comes_again_uncounted(session):
    a, b, c = session.receive(3, 0)
    session.postpone(a.id, 3_600_000)
    session.postpone(b.id, 100)
    with refused(Cause.ROLLED_BACK):
        session.postpone(a.id, 0)
    session.commit(work(1, [c.id]))
    assert (seen(session.receive(3, 10_000)), session.backlog()) == ([("b", 0)], 2)
