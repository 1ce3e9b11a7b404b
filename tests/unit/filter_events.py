"""Events for the tests of the constraint language."""

from decimal import Decimal

from eventservice.filters import FilterInput, compile_constraint
from eventservice.values import Enumerator, Struct, Union


def struct(type_name, module="Net", /, **members):
    return Struct(type_name, f"IDL:{module}/{type_name}:1.0", tuple(members), tuple(members.values()))


def pairs(mapping):
    return [struct("Property", name=name, value=value) for name, value in mapping.items()]


def enumerator(name, ordinal, type_name="State"):
    return Enumerator(type_name, f"IDL:Net/{type_name}:1.0", name, ordinal, ("CLEARED", "RAISED", "ACKED"))


def union(discriminator, name, value, is_default=False):
    return Union("Port", "IDL:Net/Port:1.0", discriminator, is_default, name, value)


def structured_event(domain="Telecom", kind="CommunicationsAlarm", header=None, data=None, body=None):
    event_type = struct("EventType", domain_name=domain, type_name=kind)
    fixed = struct("FixedEventHeader", event_type=event_type, event_name="linkDown")
    return struct(
        "StructuredEvent",
        "omg.org/CosNotification",
        header=struct("EventHeader", fixed_header=fixed, variable_header=pairs(header or {})),
        filterable_data=pairs(data or {}),
        remainder_of_body=body,
    )


def structured(*event_type, **parts):
    return FilterInput(structured_event(*event_type, **parts), structured=True)


def untyped(value):
    return FilterInput(value, structured=False)


def alarm():
    """The example event of docs/reference/filters.md."""
    data = {
        "severity": 3,
        "site": "東京",
        "load": 0.75,
        "price": Decimal("19.99"),
        "acked": False,
        "state": enumerator("RAISED", 1),
        "tags": ["core", "fibre"],
        "rack-id": 12,
        "port": union(2, "slot", 7),
    }
    return structured(header={"Priority": 2}, data=data, body=struct("Link", id=42, hops=[10, 20, 30]))


def matches(expression, subject, event_types=()):
    return compile_constraint(event_types, expression)(subject)


def outcome(expression, subject):
    """True, False, or None for a failure, which neither the expression nor its negation matches."""
    if matches(expression, subject):
        return True
    return False if matches(f"not ({expression})", subject) else None
