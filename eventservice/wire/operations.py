"""Makes every any in a stub's or skeleton's operations opaque, in copies of their descriptors."""

from functools import cache
from typing import Any

import omniORB

from eventservice.wire import budget
from eventservice.wire.descriptors import Arm, Choice, Descriptor, struct_of
from eventservice.wire.opaque import ANY, TYPECODE
from eventservice.wire.typecode import COLLECTIONS, Kind

_INDIRECT = omniORB.tcInternal.tv__indirect


def patch_skeleton(poa_class: Any) -> None:
    """Make the anys of all operations opaque, for this class and its subclasses only.

    Call it before the first servant is activated: the ORB reads `_omni_op_d` then.
    """
    table = {}
    for name, operation in poa_class._omni_op_d.items():
        arguments, *rest = _opaque_operation(operation)
        table[name] = (tuple(map(_counted, arguments)), *rest)
    poa_class._omni_op_d = table


def _counted(argument: Descriptor) -> Descriptor:
    """Wraps the argument in two constructors that take no bytes. They start and stop the budget."""
    if not _holds_any(argument) or argument[1] is budget.stop_after:
        return argument
    return struct_of(struct_of(make=budget.start), argument, make=budget.stop_after)


def _holds_any(descriptor: Descriptor) -> bool:
    if descriptor is ANY or descriptor is TYPECODE:
        return True
    return isinstance(descriptor, tuple) and any(map(_holds_any, descriptor))


@cache
def operation_of(interface: Any, name: str) -> Descriptor:
    """The operation's descriptor with opaque anys, for `reference._obj.invoke`."""
    return _opaque_operation(getattr(interface, f"_d_{name}"))


def _opaque_operation(descriptor: Descriptor) -> Descriptor:
    arguments, results, exceptions, *rest = descriptor
    return (
        tuple(map(opaque_type, arguments)),
        results and tuple(map(opaque_type, results)),
        exceptions and {name: opaque_type(exception) for name, exception in exceptions.items()},
        *rest,
    )


def opaque_type(descriptor: Descriptor, any_descriptor: Descriptor = ANY) -> Descriptor:
    """A stub's type with opaque anys. Structs and exceptions keep their classes."""

    def convert(part: Descriptor) -> Descriptor:
        return opaque_type(part, any_descriptor)

    def convert_arm(arm: Arm) -> Arm:
        return (arm[0], arm[1], convert(arm[2]))

    if descriptor == Kind.ANY:
        return any_descriptor
    if descriptor == Kind.TYPECODE:
        return TYPECODE  # the stock decoder of TypeCodes is the part that crashes
    # A skeleton may be patched again through a subclass.
    if not isinstance(descriptor, tuple) or descriptor is ANY or descriptor is TYPECODE:
        return descriptor
    kind = descriptor[0]
    if kind == Kind.ALIAS:
        return convert(descriptor[3])
    if kind in COLLECTIONS:
        return (kind, convert(descriptor[1]), descriptor[2])
    if kind in (Kind.STRUCT, Kind.EXCEPT):
        return (*descriptor[:4], *map(convert, descriptor[4:]))
    if kind == Kind.UNION:
        members, default, arms = descriptor[6:]
        return (
            kind,
            Choice,  # a stub's own class takes three times as long to make
            *descriptor[2:6],
            tuple(map(convert_arm, members)),
            default and convert_arm(default),
            {label: convert_arm(arm) for label, arm in arms.items()},
        )
    if kind in (_INDIRECT, Kind.VALUE, Kind.VALUE_BOX):
        raise TypeError("an operation with a recursive type or a valuetype cannot be made opaque")
    return descriptor
