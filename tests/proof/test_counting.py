import random

import pytest

from eventservice.proof.plan import LEAD, Fault, max_injections, schedule, segment_length
from eventservice.proof.tally import InvoiceCounter, OrderCounter, Tally, invoice, order, order_key
from eventservice.proof.trial import Result

EXACT = Tally(delivered=3, lost=0, duplicated=0, damaged=0)


def tally(*found, dead=0):
    counter = InvoiceCounter(3)
    for each in found:
        counter.add(invoice(order(each)) if isinstance(each, int) else each)
    return counter.tally(dead)


def test_any_order_of_arrival_is_exact():
    assert tally(3, 1, 2) == EXACT


def test_a_duplicate_does_not_make_up_for_a_loss():
    assert tally(1, 1, 2) == Tally(delivered=2, lost=1, duplicated=1, damaged=0)


def test_only_an_event_that_was_overtaken_within_its_key_is_out_of_order():
    ours, others = ([n for n in range(1, 40) if order_key(n, 2) == key] for key in (0, 1))
    counter = OrderCounter(2)
    for number in [*others, ours[0], ours[3], ours[1], ours[2], ours[4]]:
        counter.add(invoice(order(number)))
    assert counter.out_of_order == 2


def test_a_dead_letter_is_not_lost():
    assert tally(1, 2, dead=1) == Tally(delivered=2, lost=0, duplicated=0, damaged=0)


@pytest.mark.parametrize("found", [0, 4, -1, None, "", order(3), invoice(order(3))[:-1], b"bytes"])
def test_only_the_whole_invoice_of_a_sent_order_counts(found):
    assert tally(1, 2, found) == Tally(delivered=2, lost=1, duplicated=0, damaged=1)


@pytest.mark.parametrize(
    "flaw",
    [
        {"dead": 1},
        {"prepared": 1},
        {"out_of_order": 1},
        {"table": tally(1, 2)},
        {"channel": tally(1, 2, 3, 3)},
        {"channel": tally(1, 2, 3, 4)},
    ],
)
def test_any_flaw_fails_a_run(flaw):
    sound = {
        "sent": 3,
        "dead": 0,
        "channel": EXACT,
        "table": EXACT,
        "prepared": 0,
        "injections": {},
        "batch": 1,
    }
    assert Result(**sound).passed
    assert not Result(**sound | flaw).passed


@pytest.mark.parametrize("events", [12, 101, 248, 300_000])
def test_each_blow_has_work_before_it_and_after_it(events):
    faults = [Fault("worker", min(max_injections(events), 60), print)]
    injections = schedule(faults, events, random.Random(1))
    supplied = LEAD * segment_length(events, len(injections))
    for injection in injections:
        assert injection.at < supplied < injection.supply_during <= injection.supply_after - 2
        supplied = injection.supply_after
    assert len(injections) == faults[0].times
    assert supplied <= events


def test_the_seed_decides_the_schedule():
    faults = [Fault("worker", 5, print), Fault("service", 5, print)]
    first, again, other = (schedule(faults, 10_000, random.Random(seed)) for seed in (1, 1, 2))
    assert first == again != other
