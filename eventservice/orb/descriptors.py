"""Making and taking apart omniORBpy's private type descriptors, the tuples that steer its C++ marshaller.

The marshaller trusts a descriptor's shape completely, and only this module knows those shapes.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any, TypeAlias

import _omnipy
from omniORB import CORBA, findTypeCode
from omniORB import tcInternal as tc

Descriptor: TypeAlias = Any
Arm: TypeAlias = tuple[object, str, Descriptor]
Make: TypeAlias = Callable[..., Any]  # the ORB calls it with the parts that it has read

# To and from a CDR encapsulation. Their public forms take only a TypeCode.
marshal: Callable[[Descriptor, Any], bytes] = _omnipy.cdrMarshal
unmarshal: Callable[[Descriptor, bytes], Any] = _omnipy.cdrUnmarshal


def basic(kind: int) -> Descriptor:
    """For a TCKind that has no parameters."""
    return int(kind)


NOTHING = basic(tc.tv_null)
# The alias keeps it off the marshaller's fast path for sequences, which fails on numbers from 2**63 up.
ULONGLONG = (tc.tv_alias, "", "", tc.tv_ulonglong)
STRING = (tc.tv_string, 0)
WSTRING = (tc.tv_wstring, 0)
NATIVE = (tc.tv_native, "", "")
OBJECT = CORBA._d_Object


def struct(make: Make, members: Iterable[tuple[str, Descriptor]]) -> Descriptor:
    """To write one, the ORB fetches each member as an attribute of that name."""
    return (tc.tv_struct, make, "", "", *(item for member in members for item in member))


def sequence_of(element: Descriptor, bound: int = 0) -> Descriptor:
    return (tc.tv_sequence, element, bound)


def array_of(element: Descriptor, length: int) -> Descriptor:
    return (tc.tv_array, element, length)


def arm(member: Descriptor) -> Arm:
    return (None, "value", member)


def union(make: Make, discriminator: Descriptor, arms: dict[Any, Arm], default: Descriptor) -> Descriptor:
    """The ORB looks at `arms` anew each time. To write one, it fetches the attributes `_d` and `_v`."""
    return (tc.tv_union, make, "", "", discriminator, -1, (), arm(default), arms)


# ---- Their parts ----

constructor_of = itemgetter(1)  # of a struct or union
member_names_of = itemgetter(slice(4, None, 2))
members_of = itemgetter(slice(5, None, 2))
discriminator_of = itemgetter(4)
element_of, length_of = itemgetter(1), itemgetter(2)  # a sequence's length is its bound


def kind_of(descriptor: Descriptor) -> int:
    """Its TCKind, with aliases resolved."""
    kind: int = descriptor if isinstance(descriptor, int) else descriptor[0]
    return kind_of(descriptor[3]) if kind == tc.tv_alias else kind


def member_for(union: Descriptor, discriminator: object) -> Descriptor:
    return union[8].get(discriminator, union[7])[2]


def substitute(descriptor: Descriptor, by_kind: Mapping[int, Descriptor], make_union: Make) -> Descriptor:
    """A copy of a stub's type, with other descriptors for some basic kinds. Structs keep their classes."""

    def convert(part: Descriptor) -> Descriptor:
        return substitute(part, by_kind, make_union)

    def convert_arm(old: Arm) -> Arm:
        return (old[0], old[1], convert(old[2]))

    if not isinstance(descriptor, tuple):
        return by_kind.get(descriptor, descriptor) if isinstance(descriptor, int) else descriptor
    if any(descriptor is each for each in by_kind.values()):  # it has been through here before
        return descriptor
    kind = descriptor[0]
    if kind == tc.tv_alias:
        return convert(descriptor[3])
    if kind in (tc.tv_sequence, tc.tv_array):
        return (kind, convert(descriptor[1]), descriptor[2])
    if kind in (tc.tv_struct, tc.tv_except):
        return (*descriptor[:4], *map(convert, descriptor[4:]))
    if kind == tc.tv_union:
        members, default, arms = descriptor[6:]
        return (
            kind,
            make_union,
            *descriptor[2:6],
            tuple(map(convert_arm, members)),
            default and convert_arm(default),
            {label: convert_arm(each) for label, each in arms.items()},
        )
    if kind in (tc.tv__indirect, tc.tv_value, tc.tv_value_box):
        raise TypeError("an operation with a recursive type or a valuetype cannot be made opaque")
    return descriptor


def contains(descriptor: Descriptor, part: Descriptor) -> bool:
    if descriptor is part:
        return True
    return isinstance(descriptor, tuple) and any(contains(each, part) for each in descriptor)


# ---- Stubs and TypeCodes ----


def of_stub(module: Any, name: str) -> Descriptor:
    """The descriptor of a type in an IDL module, or of an operation in an interface."""
    return getattr(module, f"_d_{name}")


def of_typecode(typecode: CORBA.TypeCode) -> Descriptor:
    return typecode._d


def typecode_of(data: object) -> CORBA.TypeCode | None:
    """Of an instance of a class that omniidl has made, or of an enumerator."""
    repository_id = getattr(data, "_parent_id", None) or getattr(type(data), "_NP_RepositoryId", None)
    return findTypeCode(repository_id) if isinstance(repository_id, str) else None


# The public ways to make a TypeCode need a running ORB, or register its type for the whole process.
alias_typecode, fixed_typecode = tc.createAliasTC, tc.createFixedTC


def sequence_typecode(element: CORBA.TypeCode) -> CORBA.TypeCode:
    return tc.createSequenceTC(0, element)


def struct_typecode(repository_id: str, name: str, /, **members: CORBA.TypeCode) -> CORBA.TypeCode:
    _, _, _, _, *pairs = struct(tuple, zip(members, map(of_typecode, members.values()), strict=True))
    return tc.createTypeCode((tc.tv_struct, tuple, repository_id, name, *pairs))
