"""The TCP addresses in a stringified reference. omniORBpy has no call that lists them."""

import struct

from eventservice.network import join_address

TAG_INTERNET_IOP = 0
TAG_MULTIPLE_COMPONENTS = 1
TAG_ALTERNATE_IIOP_ADDRESS = 3

Address = tuple[str, int]


class Encapsulation:
    """Reading past its end raises struct.error, at the next number if not before."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._order = ">"
        if self.number("B"):
            self._order = "<"

    def number(self, code: str) -> int:
        size = struct.calcsize(code)
        start = self._at + -self._at % size
        self._at = start + size
        return int(struct.unpack_from(self._order + code, self._data, start)[0])

    def octets(self) -> bytes:
        length = self.number("I")
        self._at += length
        return self._data[self._at - length : self._at]

    def address(self) -> Address:
        return self.octets().partition(b"\0")[0].decode("latin-1"), self.number("H")

    def reference(self) -> tuple[bytes, list[tuple[int, bytes]]]:
        """Its repository id and profiles."""
        return self.octets(), self.tagged()

    def tagged(self) -> list[tuple[int, bytes]]:
        return [(self.number("I"), self.octets()) for _ in range(self.number("I"))]


def endpoints_apart(reference: str) -> list[str]:
    """What to publish in place of this reference's address, if it has only one: that address twice.

    JacORB settles code sets once for each connection, and after a plain `corbaloc` it has none. It shares a
    connection only among references with the same list of addresses, so these get one of their own.
    """
    address, *others = tcp_addresses(reference)
    return [] if others else [f"giop:tcp:{join_address(*address)}"] * 2


def object_key(reference: str) -> bytes:
    """That of its first TCP profile."""
    ior = Encapsulation(bytes.fromhex(reference.removeprefix("IOR:")))
    ior.octets()  # the repository id
    profile = Encapsulation(next(data for tag, data in ior.tagged() if tag == TAG_INTERNET_IOP))
    profile.number("B"), profile.number("B"), profile.address()
    return profile.octets()


def tcp_addresses(reference: str) -> set[Address]:
    """Those of every profile, with their alternates. Empty if the reference is malformed."""
    found = set()
    try:
        components = []
        for tag, data in Encapsulation(bytes.fromhex(reference.removeprefix("IOR:"))).reference()[1]:
            if tag == TAG_INTERNET_IOP:
                profile = Encapsulation(data)
                version = profile.number("B"), profile.number("B")
                found.add(profile.address())
                profile.octets()  # the object key
                components += profile.tagged() if version > (1, 0) else []
            elif tag == TAG_MULTIPLE_COMPONENTS:
                components += Encapsulation(data).tagged()
        found |= {
            Encapsulation(data).address() for tag, data in components if tag == TAG_ALTERNATE_IIOP_ADDRESS
        }
    except struct.error:
        return set()
    # A reference for Unix sockets or TLS alone has a profile with port 0.
    return {address for address in found if address[1]}
