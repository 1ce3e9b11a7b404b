"""Reading a call's CosTransactions::PropagationContext. Its closing any is never decoded."""

import struct
from typing import NamedTuple

from eventservice import log
from eventservice.corba.ior import TAG_INTERNET_IOP, Address, Encapsulation
from eventservice.errors import Cause, Refused
from eventservice.network import join_address
from eventservice.orb.requests import current_request
from eventservice.wire.descriptors import Record
from eventservice.wire.ior import stringified

TRANSACTION_SERVICE = 0  # the id of the service context
MAX_BYTES = 64 << 10
MAX_REFERENCE_BYTES = 8 << 10  # these are kept in memory, with the otid
MAX_TID_BYTES = 128  # as in XA
_TK_STRUCT = 15
_COORDINATOR = "IDL:omg.org/CosTransactions/Coordinator:1.0"
_TYPE_ID = b"CosTransactions/PropagationContext:"


class Identity(NamedTuple):
    """The otid alone will not do: JacORB leaves it empty."""

    address: Address
    key: bytes  # of its Coordinator
    format: int
    tid: bytes


class Propagated(NamedTuple):
    identity: Identity
    timeout: int
    profiles: list[tuple[int, bytes]]  # of its Coordinator

    @property
    def coordinator(self) -> str:
        return stringified(_COORDINATOR, [Record(*each) for each in self.profiles])

    @property
    def address(self) -> str:
        host, port = self.identity.address
        return log.printable(join_address(host[:255], port))

    @property
    def name(self) -> str:
        """For operators."""
        return f"{self.address}/{self.identity.tid[:MAX_TID_BYTES].hex()}".removesuffix("/")


def context_data() -> bytes | None:
    """Of the current call, if that is made in a transaction."""
    request = current_request()
    return request.context(TRANSACTION_SERVICE, MAX_BYTES + 1) if request else None


def parse(data: bytes) -> Propagated:
    try:
        if len(data) <= MAX_BYTES and data[:1] in (b"\0", b"\1"):
            return _read(_past_typecode(data))
    except (struct.error, LookupError):
        pass
    raise Refused(Cause.BAD_CONTEXT)


def _past_typecode(data: bytes) -> Encapsulation:
    """The specification has the bare struct. JacORB sends an any of it."""
    stream = Encapsulation(data)
    is_any = stream.number("I") == _TK_STRUCT and _TYPE_ID in stream.octets()
    return stream if is_any else Encapsulation(data)


def _read(stream: Encapsulation) -> Propagated:
    timeout, (_, profiles), _terminator = stream.number("I"), stream.reference(), stream.reference()
    format_id, _qualifier_length, tid = stream.number("i"), stream.number("i"), stream.octets()
    parents, _kind_of_any = stream.number("I"), stream.number("I")
    if parents:
        # A Resource would hear only of the top-level outcome, and so commit a child's work that was undone.
        raise Refused(Cause.NESTED_TRANSACTION)
    if len(tid) + sum(len(data) for _, data in profiles) > MAX_REFERENCE_BYTES:
        raise Refused(Cause.BAD_CONTEXT)
    profile = Encapsulation(dict(reversed(profiles))[TAG_INTERNET_IOP])
    profile.number("B"), profile.number("B")  # its version
    identity = Identity(profile.address(), profile.octets(), format_id, tid)
    return Propagated(identity, timeout, profiles)
