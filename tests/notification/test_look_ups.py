"""What a default admin lists can be looked up, and the result gives no power over the proxy."""

import pytest
from omniORB import CORBA

from eventservice.errors import Cause
from tests import notify
from tests.harness import refused
from tests.notify import FORMS, as_dict, connect, consumer, drain, event, obtain, properties, supplier, types

import CosNotifyChannelAdmin as NCA


def found(channel, role, mode):
    admin, other = getattr(channel.object, f"for_{role}s")(), "supplier" if role == "consumer" else "consumer"
    return [getattr(admin, f"get_proxy_{other}")(number) for number in getattr(admin, f"{mode}_{other}s")]


def test_every_kind_of_proxy_is_described_and_its_reference_is_kept(service):
    channel = service.make()
    for role in ("supplier", "consumer"):
        admin = getattr(channel.object, f"for_{role}s")()
        for mode in ("push", "pull"):
            proxies = [obtain(admin, role, mode, form) for form in FORMS[1:]]
            for proxy, view in zip(proxies, found(channel, role, mode), strict=True):
                proxy.set_qos(properties(Priority=3))
                number = proxy.add_filter(notify.new_filter(channel, "TRUE"))
                assert view._is_a(proxy._NP_RepositoryId) and not view._is_equivalent(proxy)
                assert view.MyType == proxy.MyType and view.MyAdmin._is_equivalent(admin)
                assert as_dict(view.get_qos())["Priority"] == 3 and view.get_all_filters() == [number]


@pytest.mark.parametrize("ptp", [False, True])
def test_a_stranger_cannot_take_confirm_or_end_a_consumers_events(service, ptp):
    channel = service.make(ptp=ptp, tran=True)
    owner = consumer(channel, where="TRUE")
    supplier(channel).push_structured_events([event(1), event(2)])
    (view,) = found(channel, "consumer", "pull")
    service.restart()
    channel.util.local_begin(owner)
    assert notify.bodies(owner.pull_structured_events(1)) == [1]
    for call in (
        lambda: view.try_pull_structured_events(5),
        lambda: view.pull_structured_events(5),
        lambda: view.connect_sequence_pull_consumer(None),
        lambda: view.set_qos(properties(ConnectionReliability=0)),
        lambda: view.subscription_change([], types(("*", "*"))),
        lambda: view.get_filter(1),
        lambda: view.add_filter(notify.new_filter(channel, "FALSE")),
        lambda: view.lifetime_filter,
        view.remove_all_filters,
        view.disconnect_sequence_pull_supplier,
    ):
        with refused(Cause.NOT_OWNER):
            call()
    for name in ("local_begin", "local_commit", "local_rollback", "pull_cancel", "pull_wait"):
        with pytest.raises(CORBA.BAD_PARAM):
            getattr(channel.util, name)(view)
    channel.util.local_rollback(owner)
    channel.util.local_begin(owner)
    assert sorted(drain(owner)) == [1, 2]
    owner.disconnect_sequence_pull_supplier()
    assert view._non_existent()


def test_a_stranger_cannot_redirect_or_pause_a_client_that_the_service_calls(service):
    channel = service.make()
    for role, mode, other in (("consumer", "push", "supplier"), ("supplier", "pull", "consumer")):
        connect(channel, role, mode, client=notify.client(role, mode))
        (view,) = found(channel, role, mode)
        with refused(Cause.NOT_OWNER):
            getattr(view, f"connect_structured_{mode}_{role}")(notify.client(role, mode)._this())
        for name in ("suspend_connection", f"disconnect_structured_{mode}_{other}"):
            with refused(Cause.NOT_OWNER):
                getattr(view, name)()


def test_disconnecting_another_push_supplier_frees_its_place_and_costs_it_nothing(service):
    channel = notify.create(service, {"MaxSuppliers": 2}, Transactional=True)
    outlet, idle, busy = consumer(channel), supplier(channel), supplier(channel)
    channel.util.local_begin(busy)
    busy.push_structured_events([event("in a transaction")])
    with pytest.raises(NCA.AdminLimitExceeded):
        supplier(channel)
    for view in found(channel, "supplier", "push"):
        with refused(Cause.NOT_OWNER):
            view.push_structured_events([event("a stranger's")])
        view.disconnect_sequence_push_consumer()
    assert found(channel, "supplier", "push") == []
    supplier(channel).push_structured_events([event("the successor's")])
    channel.util.local_commit(busy)
    service.restart()
    idle.push_structured_events([event("later")])
    channel.util.local_begin(outlet)
    assert drain(outlet) == ["the successor's", "in a transaction", "later"]
