"""Prepared transactions as a CORBA client sees them: what is refused at the prepare, and never after it."""

import pytest
from omniORB import CORBA

from eventservice.errors import Cause, CommandError
from eventservice.stubs import ES
from tests.harness import ENGINES, refused, to_any, wait_until
from tests.service.test_full_store import small_disk, use_up  # noqa: F401  (a fixture)


class Session:
    def __init__(self, service, name="worker", source="g/c"):
        self.service = service.object("EventService", ES.Service).full_reference()
        opened = self.service.open_session(name, source)
        self.handle, self.store, self.number = opened.handle, opened.store_id, opened.last_number

    def work(self, confirmed=(), sent=(), databases=()):
        self.number += 1
        outgoing = [ES.Outgoing(channel, "", ES.Event(ES.ANY_FORM, to_any(data))) for channel, data in sent]
        return ES.Work(self.number, [each.id for each in confirmed], [], [], outgoing, 0, list(databases), [])

    def prepare_transfer(self, xid, data="out", target="g/out"):
        work = self.work(self.handle.receive(1, 5000), [(target, data)])
        self.handle.prepare(work, [], xid)
        return work

    def ids(self):
        return sorted(each.xid for each in self.service.list_prepared(self.store))

    def commit(self, xid):
        return self.service.commit_prepared(self.store, xid)

    def rollback(self, xid):
        return self.service.rollback_prepared(self.store, xid, False, "")


def prepare_push(channel, xid, *events):
    supplier = channel.supplier()
    supplier.begin()
    supplier.push(*events)
    channel.util.local_prepare(supplier.proxy, xid)
    return supplier


def prepare_pull(consumer, xid):
    consumer.begin()
    data = consumer.pull()
    consumer.util.local_prepare(consumer.proxy, xid)
    return data


def take_all(consumer):
    consumer.begin()
    events = consumer.drain()
    consumer.commit()
    return events


def push_until_the_disk_is_full(supplier):
    with refused(Cause.DISK_FULL):
        while True:
            supplier.push("x" * 20_000)


def assert_sound(service):
    service.stop()
    service.run("esbackup", "--verify", service.home.path)


def prepare_one_of_each(service, data="out"):
    """A consumer's, a supplier's and a session's. Together they empty g/c, and put two events in g/out."""
    source, target = service.make(ptp=True), service.make("g/out", ptp=True)
    source.supplier().push(1, 2)
    prepare_pull(source.consumer(), "consumer")
    prepare_push(target, "supplier", data)
    session = Session(service)
    session.prepare_transfer("session", data)
    return session


def commit_one_of_each(service, session):
    assert session.ids() == ["consumer", "session", "supplier"]
    assert (service.ledger()["queued"], service.ledger("g/out")["accepted"]) == (2, 0)
    assert [session.commit(xid) for xid in session.ids() * 2] == [True] * 3 + [False] * 3
    assert (service.ledger()["consumed"], service.ledger("g/out")["queued"]) == (2, 2)


@pytest.mark.parametrize("store_url", ENGINES, indirect=True)
def test_it_outlives_the_timeout_fencing_and_a_kill_and_then_commits(service):
    service.set(ltrntime=1)
    session = prepare_one_of_each(service)
    (later := service.make("g/later", ptp=True).supplier()).begin()
    wait_until(lambda: "action=transaction_timeout" in service.log)
    later.rollback()
    successor = Session(service)
    with pytest.raises(ES.Fenced):
        session.handle.ping()
    service.restart()
    assert successor.handle.receive(9, 0) == []
    successor.handle.close()
    commit_one_of_each(service, session)
    service.restart()
    assert (session.ids(), service.ledger("g/out")["queued"]) == ([], 2)


def test_it_commits_on_a_full_disk(stopped, small_disk):  # noqa: F811
    service = stopped.start()
    session = prepare_one_of_each(service, "x" * 900)
    filler = service.make("g/filler", ptp=True)
    supplier = filler.supplier()
    use_up(small_disk)
    push_until_the_disk_is_full(supplier)
    with refused(Cause.DISK_FULL):
        supplier.begin()
        supplier.push("x" * 1_000_000)
        filler.util.local_prepare(supplier.proxy, "too late")
    service.restart()
    commit_one_of_each(service, session)


@pytest.mark.parametrize("small_disk", [24], indirect=True)
def test_a_large_one_commits_on_a_full_disk(stopped, small_disk):  # noqa: F811
    """It needs more than the store's own reserve."""
    channel = stopped.start().make(ptp=True)
    events = [f"{number:1000000}" for number in range(5)]
    prepare_push(channel, "x", *events)
    supplier = stopped.make("g/filler", ptp=True).supplier()
    use_up(small_disk)
    push_until_the_disk_is_full(supplier)
    stopped.restart()
    push_until_the_disk_is_full(supplier)
    assert channel.util.commit_prepared("x")
    assert take_all(channel.consumer()) == events


def test_it_commits_whatever_limits_and_states_have_been_set_since(service):
    session = prepare_one_of_each(service, "x" * 1000)
    service.set(quota="1K")
    service.set("g/out", edmax=1, edsize=10)
    for removal in ({"names": ["c"]}, {"names": ["out"]}, {}):
        with pytest.raises(CommandError, match="prepared"):
            service.admin("remove_channels", group="g", force=True, **removal)
    service.run("eschgblock", "-g", "g", "-c", "c", "out", "-b", "on")
    service.run("esstopchnl", "-g", "g")
    commit_one_of_each(service, session)


@pytest.mark.parametrize("restart", [False, True])
def test_a_rollback_gives_back_the_events_and_the_room(service, restart):
    session = prepare_one_of_each(service)
    service.set("g/out", edmax=2)
    if restart:
        service.restart()
    assert [session.rollback(xid) for xid in session.ids() * 2] == [True] * 3 + [False] * 3
    assert not session.commit("session")
    assert [each.body.data.value() for each in session.handle.receive(9, 0)] == [1, 2]
    session.handle.commit(session.work(sent=[("g/out", "a"), ("g/out", "b")]))
    assert service.ledger("g/out")["accepted"] == 2


@pytest.mark.parametrize(
    ("persistent", "commit", "restart"),
    [(True, True, False), (True, True, True), (True, False, True), (False, True, True)],
)
def test_a_subscriber_may_leave_while_its_pull_is_prepared(service, persistent, commit, restart):
    channel = service.make(tran=True, persistent=persistent)
    leaver, stayer = channel.consumer(), channel.consumer()
    channel.supplier().push(1, 2)
    prepare_pull(leaver, "x")
    leaver.proxy.disconnect_pull_supplier()
    if restart:
        service.restart()
    util = service.object("g/c", ES.EventChannel).create_util(ES.CHANNEL_UTIL)._narrow(ES.ChannelUtil)
    assert util.prepared_ids() == ["x"]
    assert (util.commit_prepared if commit else util.rollback_prepared)("x")
    if persistent or not restart:
        assert take_all(stayer) == [1, 2]
    wait_until(lambda: channel.ledger()["queued"] == 0)
    assert_sound(service)


@pytest.mark.parametrize("restart", [False, True])
def test_events_go_to_those_who_subscribe_at_the_commit(service, restart):
    channel = service.make(tran=True)
    leaver = channel.consumer()
    prepare_push(channel, "x", 1, 2).proxy.disconnect_push_consumer()
    leaver.proxy.disconnect_pull_supplier()
    newcomer = channel.consumer()
    if restart:
        service.restart()
    assert channel.util.commit_prepared("x")
    assert take_all(newcomer) == [1, 2]


def test_an_operator_cannot_take_away_what_it_holds(service):
    session = prepare_one_of_each(service)
    assert "2 were left" in service.run("esevent", "remove", "g/c", "--all", status=1).stderr
    commit_one_of_each(service, session)


def test_a_proxy_goes_on_after_a_prepare_and_its_later_calls_leave_that_alone(service):
    channel = service.make(ptp=True, redeliver=1)
    supplier, consumer = prepare_push(channel, "late", "late"), channel.consumer()
    with refused(Cause.NOTHING_TO_COMMIT):
        supplier.commit()
    supplier.rollback()
    supplier.begin(), supplier.push(1, 2), supplier.commit()
    assert prepare_pull(consumer, "first") == 1
    consumer.rollback()
    assert take_all(consumer) == [2]
    assert channel.util.commit_prepared("late") and channel.util.rollback_prepared("first")
    assert take_all(consumer) == ["late"]
    assert channel.ledger()["dead"] == 1  # the rollback counted


@pytest.mark.parametrize("side", ["supplier", "consumer"])
def test_what_local_prepare_refuses(service, side):
    channel = service.make(ptp=True, ltrntime=1, edsize=100)
    channel.supplier().push(1)
    client = getattr(channel, side)()

    def begin():
        client.begin()
        client.push(2) if side == "supplier" else client.pull()

    def prepare(xid):
        channel.util.local_prepare(client.proxy, xid)

    with refused(Cause.NOTHING_TO_COMMIT):
        prepare("x")
    begin()
    wait_until(lambda: "action=transaction_timeout" in service.log)
    with refused(Cause.TRANSACTION_TIMEOUT):
        prepare("x")
    service.set("g/c", ltrntime=300)

    prepare_push(channel, "taken", 3)
    begin()
    for xid in ("", "x" * 301, "注" * 200, "a\nb", "taken"):
        with refused(Cause.BAD_ARGUMENT):
            prepare(xid)
    with pytest.raises(CORBA.BAD_PARAM):
        service.make("g/other", ptp=True).util.local_prepare(client.proxy, "x")
    prepare("注" * 100)  # those refusals left it open

    client.begin()
    service.restart()
    with refused(Cause.NOTHING_TO_COMMIT):
        prepare("x")
    plain = service.make("g/plain")
    with refused(Cause.NOT_TRANSACTIONAL):
        plain.util.local_prepare(getattr(plain, side)().proxy, "x")
    assert (sorted(channel.util.prepared_ids()), plain.util.prepared_ids()) == (["taken", "注" * 100], [])
    assert [channel.util.commit_prepared(xid) for xid in ("x", "", "注" * 100)] == [False, False, True]


def test_a_refused_push_cannot_be_prepared(service):
    channel = service.make(ptp=True, edmax=1)
    (supplier := channel.supplier()).begin()
    with refused(Cause.CHANNEL_FULL):
        supplier.push(1, 2)
    with refused(Cause.ROLLED_BACK):
        channel.util.local_prepare(supplier.proxy, "x")
    assert channel.util.prepared_ids() == []


def test_a_transaction_that_has_done_nothing_can_be_prepared_and_found_again(service):
    channel = service.make(ptp=True)
    prepare_push(channel, "empty")
    service.restart()
    assert channel.util.prepared_ids() == ["empty"]
    assert channel.util.commit_prepared("empty")


def test_what_a_sessions_prepare_refuses(service):
    service.make(ptp=True).supplier().push(1, 2)
    service.make("g/out", ptp=True, edmax=1), service.make("g/unheard")
    session = Session(service)
    first = session.prepare_transfer("x")
    session.handle.prepare(first, [], "x")  # a repeat
    assert session.handle.settle(first.number)
    for cause, xid, target in [
        (Cause.BAD_ARGUMENT, "x", "g/c"),
        (Cause.CHANNEL_FULL, "y", "g/out"),
        (Cause.NO_CONSUMER, "y", "g/unheard"),
    ]:
        with refused(cause):
            session.prepare_transfer(xid, target=target)
        assert not session.handle.settle(session.number)
    with pytest.raises(ES.NoSuchChannel):
        session.prepare_transfer("y", target="no/such")
    with refused(Cause.BAD_ARGUMENT):
        session.handle.prepare(session.work(databases=["d"]), [], "y")
    late = session.work(sent=[("g/c", 3)])
    assert not session.handle.settle(late.number)
    with refused(Cause.ROLLED_BACK):
        session.handle.prepare(late, [], "y")
    with pytest.raises(CORBA.OBJECT_NOT_EXIST):
        session.service.commit_prepared("another store", "x")
    successor = Session(service)
    with pytest.raises(ES.Fenced):
        session.handle.prepare(session.work(), [], "y")

    [found] = successor.service.list_prepared(successor.store)
    assert (found.xid, found.session_name, found.number) == ("x", "worker", first.number)
    assert [(each.body.data.value(), each.failures) for each in successor.handle.receive(9, 0)] == [(2, 0)]
