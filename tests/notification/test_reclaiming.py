"""Filters, admins, suppliers and sessions that go by themselves, after weeks or at a limit."""

import pytest

from eventservice.core.clients import admins, decisions, sessions
from eventservice.core.event import PendingEvent
from eventservice.core.notification import filter as filters
from eventservice.core.records import Branch
from eventservice.core.schema import rows_under
from eventservice.errors import Cause, Fenced, Refused
from eventservice.service.values import Request
from tests.in_process import InProcess

DAY = 86_400


@pytest.fixture
def world():
    return InProcess(ptp=True)


def stored(world):
    world.restart()
    return world.clients


def test_a_filter_goes_a_week_after_its_last_use(world):
    attached, _forgotten = (world.change(world.clients.filters.create, "TCL").record.key for _ in range(2))
    admin = world.clients.admins.all["consumer", 0]
    world.change(admin.attach_filter, attached)

    def left_after(days):
        world.advance(days * DAY)
        return list(world.clients.filters.by_key)

    assert len(left_after(6.9)) == 2
    assert left_after(1.2) == [attached]
    world.change(admin.detach_filter, None)
    assert left_after(6.9) == [attached]
    assert left_after(1.2) == []
    assert not stored(world).filters.by_key


def test_at_the_limit_no_filter_makes_way(world, monkeypatch):
    monkeypatch.setattr(filters, "MAX_FILTERS", 1)
    made = world.change(world.clients.filters.create, "TCL")
    world.advance(world.channel.limits.contime)
    with pytest.raises(Refused):
        world.change(world.clients.filters.create, "TCL")
    assert list(stored(world).filters.by_key) == [made.record.key]


def new_admin(world, role="consumer"):
    return world.change(world.clients.admins.new, role, False, 0).record.id


def test_at_the_limit_an_admin_that_holds_nothing_makes_way(world, monkeypatch):
    monkeypatch.setattr(admins, "MAX_ADMINS", 5)
    busy, _unused, exited = new_admin(world), new_admin(world), new_admin(world, "supplier")
    world.connect(mode="push", callback="IOR:", admin=busy)
    world.supplier(admin=exited)
    with pytest.raises(Refused):
        new_admin(world)  # their owners may be about to use them
    world.advance(world.channel.limits.contime + 1)
    made = [new_admin(world), new_admin(world)]
    assert sorted(number for _, number in stored(world).admins.all) == [0, 0, busy, *made]


def test_suppliers_and_admins_that_hold_nothing_go_after_a_month(world):
    world.supplier(admin=new_admin(world, "supplier"))
    forgotten, returning = world.supplier(), world.supplier()
    world.advance(29 * DAY)
    world.push(returning, b"still known")
    world.advance(2 * DAY)
    world.supplier()
    world.advance(DAY)
    assert len(stored(world).admins.all) == 2 and not world.clients.proxies
    assert len(list(rows_under(world.store, world.channel.keys.dormant("")))) == 2
    world.push(returning, b"and again")
    with pytest.raises(Refused) as caught:
        world.push(forgotten, b"lost")
    assert caught.value.cause is Cause.NO_SUCH_OBJECT


def open_session(world, name, source):
    return world.service.sessions.open(world.caller, name, source)[0]


def send(world, handle, number, **work):
    outgoing = [("g/c", PendingEvent(b"event"))]
    return world.service.sessions.commit(world.caller, handle, Request(number, **work), outgoing)


def test_at_the_limit_a_session_that_holds_nothing_makes_way_and_stays_fenced(world, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 3)
    world.make("news")
    subscriber = open_session(world, "subscriber", "g/news")
    in_doubt = open_session(world, "in doubt", "")
    send(world, in_doubt, 1, databases=["db"])
    for _ in range(3):
        old = open_session(world, "pod-1", "")
    for number in range(2, 10):
        world.time += 1
        open_session(world, f"pod-{number}", "")
    world.restart()
    new = open_session(world, "pod-1", "")
    assert new.epoch > old.epoch
    assert set(world.broker.sessions.by_name) == {"subscriber", "in doubt", "pod-1"}
    with pytest.raises(Fenced):
        send(world, old, 1)
    send(world, subscriber, 1)


def test_idle_sessions_go_by_themselves(world):
    sessions = world.broker.sessions
    open_session(world, "", "")
    open_session(world, "silent", "g/c")
    open_session(world, "closed", "g/c")
    world.change(sessions.close, sessions.by_name["closed"])
    world.advance(0.9 * DAY)
    assert len(sessions.by_token) == 3
    world.advance(0.3 * DAY)
    assert [each.record.name for each in sessions.by_token.values()] == ["silent"]
    world.advance(30 * DAY)
    world.restart()
    assert not world.broker.sessions.by_token and not world.clients.proxies


def test_a_commit_that_is_forgotten_is_never_called_rolled_back(world, monkeypatch):
    monkeypatch.setattr(decisions, "DECIDED_RANGES_KEPT", 2)
    handle = open_session(world, "w", "")

    def outcomes(*numbers):
        return [world.change(world.broker.sessions.resolve, Branch("w", 1, n, "db")) for n in numbers]

    def commit(*numbers):
        for number in numbers:
            send(world, handle, number, databases=["db"])
            world.change(world.broker.sessions.decisions.finish, [Branch("w", 1, number, "db")])

    commit(1, 2, 4)
    world.restart()
    assert outcomes(1, 2, 3, 4, 5) == [True, True, False, True, False]
    commit(6)
    assert outcomes(1, 2, 3, 4, 5, 6) == [None, None, False, True, False, True]
    world.advance(32 * DAY)
    assert not world.broker.sessions.by_token
    assert outcomes(6) == [None]
