"""Prepared transactions across a take-over."""

from tests.failover.nodes import persist
from tests.service.test_prepared_outcomes import commit_one_of_each, prepare_one_of_each


def test_the_new_leader_commits_what_the_old_one_prepared(pair):
    session = prepare_one_of_each(pair.a)
    pair.a.kill()
    pair.b.become("leader")
    persist(session.ids)
    commit_one_of_each(pair.b, session)
    pair.a.start().become("standby")
    pair.b.kill()
    pair.a.become("leader")
    assert (persist(session.ids), pair.a.ledger("g/out")["queued"]) == ([], 2)
