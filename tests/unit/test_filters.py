"""What expressions mean. In the tables, None stands for a failed evaluation."""

import time
from decimal import Decimal

import pytest

from eventservice.filters import GRAMMARS, FilterInput, compile_constraint
from eventservice.values import Opaque, Struct
from tests.unit.filter_events import (
    alarm,
    enumerator,
    matches,
    outcome,
    pairs,
    struct,
    structured,
    structured_event,
    union,
    untyped,
)


def test_grammar_names():
    assert set(GRAMMARS) == {"EXTENDED_TCL", "ETCL", "TCL"}


@pytest.mark.parametrize("expression", ["", " \t\n"])
def test_an_empty_expression_matches(expression):
    assert matches(expression, alarm()) is True
    assert matches(expression, untyped(None)) is True


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("$severity == 3 OR $severity == 4", True),
        ("$severity == 4 or $severity == 5", False),
        ("true", True),
        ("True AnD NOT false And EXIST $site and 'core' IN $tags", True),
        ("$Severity == 3", None),
        ("'ink' ~ $event_name", True),
        ("$event_name ~ 'ink'", False),
        ("'' ~ $event_name", True),
        ("3 ~ $event_name", None),
        ("'京' ~ $site and $site == '東京' and $site != '大阪'", True),
        ("$.2.0 == 42", True),
        ("$.2.1[2]==30and$.0.0.1=='linkDown'", True),
        ("$.filterable_data(site) == '東京'", True),
        ("$.header.variable_header(Priority) == 2", True),
        ("$.filterable_data[0].name == 'severity'", True),
        ("$remainder_of_body.id == 42", True),
        ("exist $site", True),
        ("exist site", True),
        ("exist $owner", False),
        ("exist $id or exist $.id or exist $.severity", False),
        ("exist $", True),
        ("$owner == 1", None),
        ("$owner != 1", None),
        ("$site > 1", None),
        ("'5' > 3", None),
        ("$tags == $tags", None),
        ("$severity / 0 == 1", None),
        ("$load / 0 == 1", None),
        ("$price / 0 == 1", None),
        ("TRUE or 1/0 == 1", True),
        ("FALSE and 1/0 == 1", False),
        ("1/0 == 1 or TRUE", None),
        ("$severity and TRUE", None),
        ("FALSE or 0", None),
        ("1", None),
        ("TRUE or FALSE and FALSE", True),
        ("1 + 2 * 3 == 7 and 10 - 3 - 2 == 5 and 12 / 3 / 2 == 2", True),
        ("-7 / 2 == -3 and 7 / -2 == -3 and -7 / -2 == 3", True),
        ("1 - -1 == +2 and -$severity == -3 and -(1 + 1) == -2", True),
        ("1.5e1 == 15 and .5 == 5E-1 and 2. == 2 and 007 == 7", True),
        ("18446744073709551615 - 1 == 18446744073709551614", True),
        ("18446744073709551615 == 18446744073709551614", False),
        ("TRUE + TRUE == 2 and TRUE > FALSE", True),
        ("'H' + 1 == 73", True),
        ("'Hi' + 1 == 73", None),
        ("$price == 19.99 and 19.99 == $price and $price * 100 == 1999 and $price + .5 > 20", True),
        ("'abc' < 'abd' and 'Z' < 'a'", True),
        ("$state == RAISED and RAISED == $state and state == RAISED and RAISED == state", True),
        ("$state == CLEARED", False),
        ("$state != CLEARED", True),
        ("$state > CLEARED and ACKED > $state and $state <= 'RAISED'", True),
        ("$state > RAISED", False),
        ("$state > LOST", None),
        ("0 < $state and $state < 2", True),
        ("$severity == RAISED", None),
        ("$state._type_id == 'State'", True),
    ],
)
def test_on_a_structured_event(expression, expected):
    assert outcome(expression, alarm()) is expected


RECORD = struct(
    "Record",
    items=[5, 6, 7],
    tags=["x", "y"],
    mixed=["1", 2.0, None, Decimal("0.1"), 2**63 + 1],
    empty=[],
    octets=b"\x01\xff",
    u=union(-2, "slot", 7),
    by_enum=union(enumerator("RAISED", 1), "text", "up"),
    by_char=union("c", "text", "up"),
    by_flag=union(True, "text", "up"),
    fallback=union(9, "other", struct("Other", code=1), is_default=True),
    vacant=union(9, None, None, is_default=True),
    states=[enumerator("CLEARED", 0), enumerator("RAISED", 1)],
    colour=enumerator("RED", 0, "Colour"),
    RED=5,
    nothing=None,
    reference=Opaque("an object reference"),
    wide=Decimal("1234567890123456789012345678901"),
    quoted="it's a \\",
    default=1,
    order=2,
    重要度=3,
    _length=4,
)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("$.items[1] == 6", True),
        ("$.items[3] == 6", None),
        ("$.items._length == 3", True),
        ("$.0[0] == 5", True),
        ("exist $.99 or exist $.items.0 or exist $[0] or exist $.quoted._length", False),
        ("$.octets[1] == 255 and $.octets._length == 2 and 255 in $.octets", True),
        ("256 in $.octets", False),
        ("'x' in $.tags and 'x' in tags", True),
        ("'z' in $.tags", False),
        ("'x' in $.quoted", None),
        ("$.missing in $.tags", None),
        ("$.missing in $.empty", None),
        ("2 in $.mixed and 0.1 in $.mixed and 9223372036854775809 in $.mixed", True),
        ("1 in $.mixed or 9223372036854775808 in $.mixed", False),
        ("RAISED in $.states and 'RAISED' in $.states and $.by_enum._d in $.states", True),
        ("LOST in $.states or LOST in $.empty or $.colour in $.states", False),
        ("RED in $.items and $.colour == RED", True),
        ("$.states[0] < $.states[1]", True),
        ("$.states[0] == $.colour", None),
        ("$.u._d == -2 and $.u.(-2) == 7 and $.u.slot == 7 and $.u.('slot') == 7", True),
        ("exist $.u.(2) or exist $.u.text or exist $.u.() or exist $._d", False),
        ("$.by_enum.(RAISED) == 'up' and $.by_enum.(1) == 'up' and $.by_enum._d == RAISED", True),
        ("$.by_char.('c') == 'up' and $.by_flag.(TRUE) == 'up'", True),
        ("exist $.by_enum.(CLEARED) or exist $.by_char.('d') or exist $.by_flag.(false)", False),
        ("default $.fallback._d and default $.fallback and $.fallback.().code == 1", True),
        ("default $.u._d", False),
        ("default $.vacant._d or exist $.vacant.() or exist $.vacant.(9)", False),
        ("default $.items._d", None),
        ("$._type_id == 'Record' and $.u._repos_id == 'IDL:Net/Port:1.0'", True),
        ("exist $.order._type_id", False),
        ("exist $.nothing and exist $.reference", True),
        ("$.nothing == $.nothing", None),
        ("$.reference == 'an object reference'", None),
        ("$.wide + 1 == 1234567890123456789012345678902", True),
        (r"$.quoted == 'it\'s a \\'", True),
        (r"$.default == 1 and $default == 1 and \default == 1 and $\default == 1", True),
        ("order == 2", True),
        ("$重要度 == 3 and $.重要度 == 3", True),
        (r"$.\_length == 4 and not exist $._length", True),
    ],
)
def test_on_a_struct_in_an_any(expression, expected):
    assert outcome(expression, untyped(RECORD)) is expected


def test_run_time_variables_prefer_the_fixed_header_then_the_variable_header():
    subject = structured(header={"event_name": "x", "a": 1}, data={"a": 2, "header": 3, "curtime": 4})
    assert matches("$event_name == 'linkDown' and $a == 1 and $header == 3 and $curtime.tdf == 0", subject)


def test_the_first_pair_of_a_name_wins():
    assert matches("$a == 1", untyped(pairs({"a": 1}) + pairs({"a": 2})))


@pytest.mark.parametrize("wrap", [untyped, lambda body: structured("", "%ANY", body=body)])
@pytest.mark.parametrize(
    ("content", "expression"),
    [
        (40, "$ == 40 and $type_name == '%ANY' and $domain_name == ''"),
        ("linkDown", "'ink' ~ $"),
        ([1, 2], "2 in $ and $[0] == 1 and $._length == 2"),
        (struct("Order", id=7), "$id == 7 and $.id == 7"),
        (pairs({"id": 7}), "$id == 7 and $.id == 7 and $(id) == 7 and $.(id) == 7 and $('id') == 7"),
        (pairs({"lines": [pairs({"sku": "A"})]}), "$lines[0].sku == 'A' and not exist $sku"),
    ],
)
def test_an_any_reads_the_same_bare_or_wrapped(wrap, content, expression):
    assert matches(expression, wrap(content), [("", "%ANY")])


def test_a_wrapped_any_keeps_its_structured_paths():
    subject = structured("", "%ANY", body=struct("Order", id=7))
    assert matches("$.remainder_of_body.id == 7 and $.2.0 == 7", subject)


def test_a_member_of_an_any_hides_the_implied_type_name():
    assert matches("$type_name == 'Order'", untyped(struct("Own", type_name="Order")), [("", "%ANY")])


def test_an_any_that_holds_a_structured_event_is_structured():
    subject = untyped(structured_event(data={"severity": 3}))
    assert matches("$severity == 3", subject, [("Telecom", "CommunicationsAlarm")])
    assert not matches("", subject, [("", "%ANY")])


def test_a_struct_that_only_claims_to_be_a_structured_event_is_untyped():
    impostor = Struct("StructuredEvent", structured_event().repository_id, ("header",), (1,))
    assert matches("$.header == 1", untyped(impostor), [("", "%ANY")])


def test_curtime_is_read_anew_for_an_event_that_waits(monkeypatch):
    unix_epoch = 122_192_928_000_000_000
    due = struct("UtcT", "omg.org/TimeBase", time=unix_epoch + 50, inacclo=0, inacchi=0, tdf=0)
    subject = structured(data={"due": due})
    tests = [
        compile_constraint([], text) for text in ("$curtime > $due", f"$curtime.time > {unix_epoch + 50}")
    ]
    monkeypatch.setattr(time, "time_ns", lambda: 5_000)
    assert [test(subject) for test in tests] == [False, False]
    monkeypatch.setattr(time, "time_ns", lambda: 5_100)
    assert [test(subject) for test in tests] == [True, True]


def test_filters_that_share_a_subject_follow_a_path_once(monkeypatch):
    followed = []
    find = FilterInput.find
    monkeypatch.setattr(FilterInput, "find", lambda self, path: followed.append(path) or find(self, path))
    subject = alarm()
    assert [n for n in range(9) if matches(f"not exist $owner and $severity == {n}", subject)] == [3]
    assert [path.variable for path in followed] == ["owner", "severity"]


def test_a_constraint_remembers_nothing_of_earlier_events():
    test = compile_constraint([], "$a == 1 and 1 in $b")
    events = [{"a": 1, "b": [1]}, {"a": 2, "b": [1]}, {"a": 1, "b": [2]}, {}, {"a": 1.0, "b": [1]}]
    assert [test(structured(data=data)) for data in events] == [True, False, False, False, True]


def test_an_alarm_probes_filter_passes_every_severity_but_five():
    expression = "($e == 3) OR (NOT $h == 5)"
    passed = [h for h in range(1, 7) if matches(expression, structured(data={"e": 1, "h": h}))]
    assert passed == [1, 2, 3, 4, 6]
    assert matches(expression, structured(data={"e": 3, "h": 5}))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("not $severity > 3", True),
        ("not $severity == 3 or FALSE", False),
        ("not $severity * 2 + 1 == 8", True),
        ("not ($severity + 1) == 4", False),
        ("not -$severity == 3", True),
        ("not 'edge' in $tags", True),
        ("not 'ink' ~ $event_name", False),
        ("not $state == CLEARED", True),
        ("not $owner == 'noc'", None),
        ("(not $severity) == 4", None),
        ("not $severity", None),
        # Before a boolean, the standard's reading holds.
        ("not $acked == 5", False),
        ("not $acked + 1 == 2", True),
        ("not ($severity == 4) + 1 == 2", True),
    ],
)
def test_not_before_a_value_that_is_no_boolean_negates_the_comparison(expression, expected):
    assert outcome(expression, alarm()) is expected


def test_nested_negations_are_each_evaluated_once():
    expression = "TRUE"
    for _ in range(24):
        expression = f"not (1 + ({expression})) == 1"
    assert matches(expression, alarm())
