"""Offers and subscriptions, and how clients hear of them."""

import pytest

from eventservice.core.notification import endpoint
from eventservice.errors import Cause
from tests import notify
from tests.harness import refused
from tests.notify import connect, constraint, consumer, new_filter, pairs, supplier, types

import CosNotifyChannelAdmin as NCA
import CosNotifyComm
import CosNotifyFilter as NF

A, B, C, EVERYTHING = ("d", "a"), ("d", "b"), ("d", "c"), ("*", "%ALL")


@pytest.fixture
def channel(service):
    return service.make()


def listener(channel, role):
    client = notify.client(role, "push")
    return client, connect(channel, role, "push", client=client)


def test_consumers_hear_of_changes_in_what_all_suppliers_offer(channel):
    (client, outlet), (deaf, its_outlet) = listener(channel, "consumer"), listener(channel, "consumer")
    assert its_outlet.obtain_offered_types(NCA.NONE_NOW_UPDATES_OFF) == []
    first, second = supplier(channel), supplier(channel)
    first.offer_change(types(A, B), [])
    assert client.next_update() == ([A, B], [])
    channel.service.restart()
    second.offer_change(types(B), [])
    channel.object.default_supplier_admin.offer_change(types(C), [])
    assert client.next_update() == ([C], [])
    first.disconnect_sequence_push_consumer()
    assert client.next_update() == ([], [A])
    assert pairs(outlet.obtain_offered_types(NCA.ALL_NOW_UPDATES_ON)) == [B, C]
    assert its_outlet.obtain_offered_types(NCA.NONE_NOW_UPDATES_ON) == [] and deaf.updates.empty()
    second.offer_change([], types(B))
    assert client.next_update() == deaf.next_update() == ([], [B])


def test_suppliers_hear_of_subscriptions_and_of_filters_types(channel):
    client, inlet = listener(channel, "supplier")
    outlet = consumer(channel)
    assert client.next_update() == ([EVERYTHING], [])
    outlet.subscription_change(types(A), [])
    assert client.next_update() == ([A], [EVERYTHING])

    made = new_filter(channel, "TRUE", B)
    outlet.add_filter(made)
    assert client.next_update() == ([B], [])
    made.add_constraints([constraint("", C)])
    assert client.next_update() == ([C], [])
    assert pairs(inlet.obtain_subscription_types(NCA.ALL_NOW_UPDATES_ON)) == [A, B, C]
    made.destroy()
    assert client.next_update() == ([], [B, C])


def test_a_reclaimed_suppliers_offers_are_withdrawn(channel):
    client, _ = listener(channel, "consumer")
    inlet, number = channel.object.for_suppliers().obtain_notification_push_consumer(NCA.ANY_EVENT)
    inlet.offer_change(types(A), [])
    assert client.next_update() == ([A], [])
    channel.service.run("esmonitorchnl", "-g", "g", "-c", "c", "--reclaim", number)
    assert client.next_update() == ([], [A])


def test_a_frozen_client_holds_nobody_up_and_then_hears_the_sum(channel):
    (frozen, _), (lively, _) = listener(channel, "consumer"), listener(channel, "consumer")
    frozen.thawed.clear()
    inlet = supplier(channel)
    for added, removed in [([A], []), ([B], []), ([C], [B])]:
        inlet.offer_change(types(*added), types(*removed))
        assert lively.next_update() == (added, removed)
        assert frozen.called.wait(30)
    assert frozen.updates.empty()
    frozen.thawed.set()
    assert sorted([frozen.next_update(), frozen.next_update()]) == [([A], []), ([C], [])]


def test_a_filter_tells_its_callbacks(channel):
    made = new_filter(channel, "", A)
    leaving, staying = notify.client("supplier", "push"), notify.client("supplier", "push")
    one, two = made.attach_callback(leaving._this()), made.attach_callback(staying._this())
    channel.service.restart()
    assert made.get_callbacks() == [one, two]
    (info,) = made.add_constraints([constraint("", A, B)])
    assert leaving.next_update() == staying.next_update() == ([B], [])
    made.detach_callback(one)
    with pytest.raises(NF.CallbackNotFound):
        made.detach_callback(one)
    made.modify_constraints([info.constraint_id], [])
    assert staying.next_update() == ([], [B]) and leaving.updates.empty()
    with refused(Cause.BAD_ARGUMENT):
        made.attach_callback(None)


def test_a_proxy_can_be_a_filters_callback(channel):
    client, _ = listener(channel, "supplier")
    made = new_filter(channel, "", A)
    made.attach_callback(notify.obtain(channel.object.for_consumers(), "consumer", "pull", "any"))
    made.add_constraints([constraint("", B)])
    assert client.next_update() == ([B], [])


def test_event_types_are_bounded(channel):
    inlet = supplier(channel)
    with pytest.raises(CosNotifyComm.InvalidEventType):
        inlet.offer_change(types(A, ("d", "x" * endpoint.MAX_TYPE_LENGTH)), [])
    with refused(Cause.TOO_MANY_CLIENTS):
        inlet.offer_change(types(*(("d", str(n)) for n in range(endpoint.MAX_TYPES + 1))), [])
    assert consumer(channel).obtain_offered_types(NCA.ALL_NOW_UPDATES_OFF) == []
