"""A client and a pull supplier that speak GIOP by hand, in any version and byte order."""

import socket
import struct
import threading
from contextlib import suppress

from omniORB import CORBA

from tests.harness import orb
from tests.unit import wire_bytes as b

UTF_8, UTF_16 = 0x05010001, 0x00010109
REQUEST, REPLY = 0, 1


def after_octets(ior, position, then=0):
    """The next 4-aligned position after a string and `then` more bytes."""
    end = position + 4 + int.from_bytes(ior[position : position + 4], "little") + then
    return end + -end % 4


def first_profile(reference):
    """The IOR's bytes, and where the body of its first profile starts: order, version, host, port, key."""
    ior = bytearray.fromhex(orb().object_to_string(reference).removeprefix("IOR:"))
    return ior, after_octets(ior, 4) + 12


def object_key(reference):
    ior, profile = first_profile(reference)
    key = after_octets(ior, profile + 4, then=2)
    return bytes(ior[key + 4 : key + 4 + int.from_bytes(ior[key : key + 4], "little")])


def message(kind, minor, order, *writers):
    header = b.together(b.raw(b"GIOP" + bytes([1, minor, order == "<", kind])), b.ulong(0))
    data = b.Stream(order, padding=0xAA).write(header, *writers).data
    struct.pack_into(order + "I", data, 8, len(data) - 12)
    return data


def read_message(file):
    """The body of one of the service's messages, which are little-endian. Empty if it hung up."""
    return file.read(int.from_bytes(file.read(12)[8:], "little"))


def align_8(stream):
    stream.align(8)


class RawClient:
    """Calls one object of the test's own service. It asks for UTF-8 and UTF-16 unless told not to."""

    def __init__(self, service, proxy, order, minor=2, code_sets=True):
        self.order = order
        self.minor = minor
        self.code_sets = code_sets
        self.key = object_key(proxy)
        self.socket = socket.create_connection(("127.0.0.1", service.port), timeout=30)
        self.replies = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replies.close()
        self.socket.close()

    def push(self, *writers):
        self.call("push", *writers)

    def call(self, operation, *writers):
        """Gives the bytes of the results, or raises the system exception of the reply."""
        code_sets = b.encapsulation(b.ulong(UTF_8), b.ulong(UTF_16), order=self.order)
        contexts = b.together(b.ulong(1), b.ulong(1), b.octets(code_sets)) if self.code_sets else b.ulong(0)
        target = b.together(b.octets(self.key), b.string(operation))
        if self.minor == 2:
            header = [b.ulong(1), b.raw(b"\3\0\0\0"), b.number("H", 0), target, contexts]
            header += [align_8] if writers else []
        else:
            header = [contexts, b.ulong(1), b.raw(b"\1\0\0\0"), target, b.octets(b"")]
        self.socket.sendall(message(REQUEST, self.minor, self.order, *header, *writers))
        reply = read_message(self.replies)
        if not reply:
            raise CORBA.COMM_FAILURE
        if struct.unpack_from("<I", reply, 4 if self.minor == 2 else 8)[0]:
            name = reply[16:].split(b":")[1].rpartition(b"/")[2].decode()
            minor, completed = struct.unpack("<II", reply[-8:])
            raise getattr(CORBA, name)(minor, CORBA.completion_status._item(completed))
        return reply[12:]


class RawPullSupplier:
    """Answers try_pull with each of these anys in turn, and then with none."""

    def __init__(self, order, minor, anys):
        self.order = order
        self.minor = minor
        self.anys = list(anys)
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        code_sets = b.encapsulation(b.ulong(UTF_8), b.ulong(0), b.ulong(UTF_16), b.ulong(0))
        host, port = self._listener.getsockname()
        profile = b.encapsulation(
            b.raw(bytes([1, self.minor])), b.string(host), b.number("H", port),
            b.octets(b"key"), b.ulong(1), b.ulong(1), b.octets(code_sets),
        )  # fmt: skip
        type_id = b.string("IDL:omg.org/CosEventComm/PullSupplier:1.0")
        return orb().string_to_object(
            f"IOR:{b.encapsulation(type_id, b.ulong(1), b.ulong(0), b.octets(profile)).hex()}"
        )

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):  # the test is over
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError), connection, connection.makefile("rb") as requests:
            while request := read_message(requests):
                results = [b.number("B", 0)]  # for _non_existent
                if b"try_pull" in request:
                    results = (
                        [self.anys.pop(0), b.number("B", 1)] if self.anys else [b.NULL, b.number("B", 0)]
                    )
                if self.minor == 2:
                    header = [b.ulong(int.from_bytes(request[:4], "little")), b.ulong(0), b.ulong(0)]
                else:  # the request's id follows its one service context, if it has that
                    at = after_octets(request, 8) if request[0] else 4
                    header = [b.ulong(0), b.ulong(int.from_bytes(request[at : at + 4], "little")), b.ulong(0)]
                connection.sendall(message(REPLY, self.minor, self.order, *header, *results))
