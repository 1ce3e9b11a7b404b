"""A structured event that is read on demand looks the same to a filter as one that is converted whole."""

import collections
import random

from omniORB import CORBA

from eventservice import wire
from eventservice.filters import FilterInput, StructuredInput, compile_constraint, compile_path
from eventservice.service.payloads import WirePayloads

import CosNotification as CN

# Among them are the names of the header's fields and of the event's own members.
NAMES = ["a", "b", "c", "domain_name", "type_name", "event_name", "filterable_data", "remainder_of_body"]
STEPS = [".a", ".b", ".0", ".1", "[0]", "[1]", "(a)", "(b)", "._length", "._type_id", ".name", ".value"]
STARTS = [*(f"${name}" for name in NAMES), "$", "$header", "$.filterable_data", "$.header.variable_header"]


def random_data(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 1:
        return [random_data(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 2:
        return {name: random_data(rng, depth - 1) for name in rng.sample(NAMES[:5], 3)}
    return rng.choice([None, True, 0, 1, 2.5, "", "a", "東京", b"\0\1"])


def random_any(rng):
    if rng.random() < 0.1:
        return wire.make_any(CN._tc_PropertySeq, [CN.Property("a", CORBA.Any(CORBA.TC_float, 0.5))])
    return wire.from_python(random_data(rng))


def random_payload(rng):
    def fields():  # a name may come twice
        return [CN.Property(name, random_any(rng)) for name in rng.choices(NAMES, k=rng.randrange(5))]

    event_type = CN.EventType(rng.choice(["", "a"]), rng.choice(["", "b", "%ANY"]))
    header = CN.EventHeader(CN.FixedEventHeader(event_type, rng.choice(["", "c"])), fields())
    return wire.pack_structured(CN.StructuredEvent(header, fields(), random_any(rng)))


def test_every_path_and_constraint_gives_the_same():
    rng, tally = random.Random(1), collections.Counter()
    paths = STARTS + [rng.choice(STARTS) + "".join(rng.choices(STEPS, k=n % 2 + 1)) for n in range(150)]
    forms = ["exist {}", "1 in {}", "{} == {}", "{} in {}"]
    expressions = [rng.choice(forms).format(*rng.choices(paths[:60], k=2)) for _ in range(100)]
    questions = [(path, compile_path(path)) for path in paths]
    questions += [(expression, compile_constraint([], expression)) for expression in expressions]
    for _ in range(300):
        payload = random_payload(rng)
        lazy, eager = (
            WirePayloads().filter_input(payload),
            FilterInput(wire.inspect(payload), structured=True),
        )
        assert (type(lazy), lazy.event_type) == (StructuredInput, eager.event_type)
        rng.shuffle(questions)  # what it has converted so far must not matter
        for text, ask in questions:
            expected = ask(eager)
            assert repr(ask(lazy)) == repr(expected), (text, wire.inspect(payload))
            tally[type(expected).__name__] += 1
    assert min(tally[kind] for kind in ("NoneType", "bool", "int", "str", "list", "Struct")) > 100
