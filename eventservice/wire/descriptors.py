"""The descriptors from which layouts are built, and the objects that the ORB makes as it reads them."""

import itertools
import threading
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NoReturn, Self, TypeAlias

from eventservice.orb.descriptors import NOTHING as NOTHING
from eventservice.orb.descriptors import STRING as STRING
from eventservice.orb.descriptors import ULONGLONG as ULONGLONG
from eventservice.orb.descriptors import WSTRING as WSTRING
from eventservice.orb.descriptors import Arm, arm, basic, struct, union
from eventservice.orb.descriptors import Descriptor as Descriptor
from eventservice.orb.descriptors import array_of as array_of
from eventservice.orb.descriptors import sequence_of as sequence_of
from eventservice.wire.budget import spend
from eventservice.wire.refusal import Unsupported, refusal
from eventservice.wire.typecode import Kind

# What the marshaller reads and writes for a descriptor: numbers, str, bytes, lists, Records and Choices.
Raw: TypeAlias = Any

SHORT = basic(Kind.SHORT)
USHORT = basic(Kind.USHORT)
LONG = basic(Kind.LONG)
ULONG = basic(Kind.ULONG)
BOOLEAN = basic(Kind.BOOLEAN)
OCTET = basic(Kind.OCTET)


class Record(tuple[Raw, ...]):
    """A struct's members by position. The marshaller fetches them by the names from `member_names`."""

    __slots__ = ()

    def __new__(cls, *members: Raw) -> Self:
        spend(1)
        return tuple.__new__(cls, members)


class Choice:
    """A union's discriminator and value, under the names that the marshaller uses."""

    __slots__ = ("_d", "_v")

    def __init__(self, discriminator: Raw, value: Raw) -> None:
        spend(1)
        self._d = discriminator
        self._v = value


_member_names: list[str] = []
_member_names_lock = threading.Lock()


def member_names(count: int) -> list[str]:
    """m0, m1 and so on, because the real names may be empty, repeated or special to Python."""
    if len(_member_names) < count:
        with _member_names_lock:
            for index in range(len(_member_names), count):
                name = f"m{index}"
                setattr(Record, name, property(itemgetter(index)))
                _member_names.append(name)
    return _member_names[:count]


def struct_of(*members: Descriptor, make: Callable[..., Raw] = Record) -> Descriptor:
    return struct(make, zip(member_names(len(members)), members, strict=True))


def union_of(
    discriminator: Descriptor,
    members: Mapping[Any, Descriptor],
    default: Descriptor = NOTHING,
    make: Callable[[Raw, Raw], Raw] = Choice,
) -> Descriptor:
    return union(make, discriminator, {label: arm(member) for label, member in members.items()}, default)


arms_by_key: dict[int, Arm] = {}
_key_numbers = itertools.count(1)


class ArmKey(int):
    """A discriminator for `union_by_key` that brings its own arm. The arm lasts as long as the key."""

    def __new__(cls, *_: object) -> Self:
        return super().__new__(cls, next(_key_numbers))

    def select(self, member: Descriptor) -> None:
        arms_by_key[int(self)] = arm(member)

    def __del__(self, arms: dict[int, Arm] = arms_by_key) -> None:
        arms.pop(self, None)


def union_by_key(
    discriminator: Descriptor, make: Callable[[Raw, Raw], Raw], default: Descriptor = NOTHING
) -> Descriptor:
    """A union whose member is chosen at run time: the discriminator's constructor returns an ArmKey."""
    return union(make, discriminator, arms_by_key, default)


def refusing(problem: type[Unsupported], reason: str) -> Descriptor:
    """Takes no bytes, and refuses the payload if the data ever leads to it."""

    def refuse(_: None) -> NoReturn:
        raise refusal(problem(reason))

    # No object has this member, so nothing can be written through this descriptor either.
    return struct(refuse, [("refused", NOTHING)])


OCTETS = sequence_of(OCTET)
REFERENCE = struct_of(OCTETS, sequence_of(struct_of(ULONG, OCTETS)))  # its type id, and its profiles
