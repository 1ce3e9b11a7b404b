"""Mutates whole GIOP requests and replies against a service of its own. None may end, hang or spin it.

Usage: python -m tests.fuzz.fuzz_giop ROUNDS [SEED]

A mutated reference can name any host. So everything runs in new namespaces, with only a loopback
interface and no name service.
"""

import os
import random
import socket
import struct
import sys
import tempfile
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import omniORB
from omniORB import CORBA
from omniORB import tcInternal as tv

from eventservice.stubs import ES, omniEventsCompatible
from tests import notify
from tests import raw_giop as giop
from tests.fuzz.payload_check import SEEDS
from tests.harness import Service, cpu_share, orb, to_any, wait_until
from tests.namespaces import unshare

import CosNaming  # noqa: F401  (for the results of its operations)

ISOLATE = """set -e
ip link set lo up
mount --bind /dev/null /etc/resolv.conf
for daemon in /run/nscd /run/systemd; do [ ! -d $daemon ] || mount -t tmpfs none $daemon; done
exec "$@"
"""
ROUNDS_PER_SCENE = 500  # valid calls destroy objects too, so they are made anew
MAX_RESIDENT_BYTES = 1 << 30
NUMBERS = [
    *range(9),
    0x7F,
    0x80,
    0xFF,
    0x100,
    0x2000,
    0xFFFF,
    1 << 24,
    2**31 - 1,
    2**31,
    2**32 - 12,
    2**64 - 1,
]
GARBAGE = [b"\0", b"\xe9", b"\xff\xfe", b"\xed\xa0\x80", b"\xc0\x80", b"%s%n", b"/", b"."]
TEXTS = ["", "TRUE", "$a == 1", "EXTENDED_TCL", "Priority", "MaximumBatchSize", "g/plain", "g/tran", "€", "*"]
PRIMITIVES = {
    tv.tv_short: "h", tv.tv_long: "i", tv.tv_ushort: "H", tv.tv_ulong: "I", tv.tv_boolean: "B",
    tv.tv_octet: "B", tv.tv_longlong: "q", tv.tv_ulonglong: "Q", tv.tv_double: "d",
}  # fmt: skip
STRING = (tv.tv_string, 0)
BUILT_IN = {"_is_a": (STRING,), "_non_existent": (), "_interface": (), "_repository_id": ()}


class Mutator:
    """Writes valid messages, and then damages them."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.endpoints = []  # ports and keys that references lead to

    def value(self, cdr, descriptor):
        """Of a type in omniORBpy's stubs."""
        pick = self.chance.choice
        kind = descriptor[0] if isinstance(descriptor, tuple) else descriptor
        if kind in PRIMITIVES:
            cdr.put(PRIMITIVES[kind], pick((0, 1, 1, 2)))
        elif kind == tv.tv_string:
            cdr.string(pick(TEXTS))
        elif kind == tv.tv_wstring:
            cdr.octets(pick(TEXTS).encode("utf-16-be"))
        elif kind == tv.tv_any:
            self.any(cdr)
        elif kind == tv.tv_objref:
            self.reference(cdr, descriptor[1])
        elif kind == tv.tv_alias:
            self.value(cdr, descriptor[3])
        elif kind == tv.tv_enum:
            cdr.put("I", self.chance.randrange(len(descriptor[3])))
        elif kind == tv.tv_sequence:
            cdr.put("I", length := pick((0, 1, 1, 2)))
            for _ in range(length):
                self.value(cdr, descriptor[1])
        elif kind in (tv.tv_struct, tv.tv_except):
            for member in descriptor[5::2]:
                self.value(cdr, member)
        elif kind == tv.tv_union:
            label, _, member = pick(descriptor[6])
            self.value(cdr.put("I", label._v), member)
        elif kind == tv.tv_TypeCode:
            cdr.put("I", tv.tv_short)
        else:
            raise NotImplementedError(descriptor)

    def any(self, cdr):
        match self.chance.randrange(4):
            case 0:
                cdr.put("Ih", tv.tv_short, 3)
            case 1:
                self.value(cdr.put("II", tv.tv_string, 0), STRING)
            case 2:
                cdr.put("I", tv.tv_objref).octets(cdr.encapsulation().string("IDL:a:1.0").string("a"))
                self.reference(cdr, "IDL:a:1.0")
            case 3:
                cdr.align(4).raw(self.chance.choice(SEEDS)[4:])

    def reference(self, cdr, type_id):
        port, key = self.chance.choice(self.endpoints)
        cdr.reference(type_id, port, key, self.chance.choice((0, 1, 2, 2)))

    def contexts(self, cdr):
        """Code sets, bidirectional GIOP, the sender's run time, compression, and one of no meaning."""
        code_sets = cdr.encapsulation().put("II", self.chance.choice((giop.UTF_8, giop.LATIN_1)), giop.UTF_16)
        listen_points = cdr.encapsulation().put("I", 1).string("127.0.0.1").put("H", self.endpoints[0][0])
        others = [(5, listen_points), (6, cdr.encapsulation().reference("", 1)), (7, b"\1"), (99, b"")]
        cdr.tagged([(1, code_sets), *self.chance.sample(others, self.chance.choice((0, 0, 1, 3)))])

    def target(self, cdr, key):
        """In one of the three forms of GIOP 1.2."""
        form = self.chance.choice((0,) * 20 + (1, 2))
        cdr.put("H", form)
        if form == 0:
            cdr.octets(key)
        elif form == 1:
            profile = cdr.encapsulation().put("BB", 1, 0).string("127.0.0.1").put("H", 1).octets(key)
            cdr.put("I", 0).octets(profile)
        else:
            cdr.put("I", 0).reference("", 1, key)

    def request(self, key, operation, arguments):
        pick = self.chance.choice
        minor, order = pick((0, 1, 2, 2, 2)), pick("<<>")
        number = self.chance.randrange(1 << 32)  # never used twice: see test_a_stray_fragment_is_survived

        def call(cdr):
            if minor == 2:
                self.target(cdr.put("IBBBB", number, pick((3, 3, 3, 1, 0)), 0, 0, 0), key)
                self.contexts(cdr.string(operation))
                cdr.align(8 if arguments else 1)
            else:
                self.contexts(cdr)
                cdr.put("IB", number, 1).octets(key).string(operation).octets(b"user")
            for argument in arguments:
                self.value(cdr, argument)

        def locate(cdr):
            self.target(cdr.put("I", number), key) if minor == 2 else cdr.put("I", number).octets(key)

        kind, write = pick(
            [(giop.REQUEST, call)] * 20
            + [(giop.LOCATE_REQUEST, locate), (self.chance.randrange(8), lambda cdr: cdr.put("I", number))]
        )
        return self.damaged(giop.message(kind, write, minor, order), number)

    def reply(self, results, number, minor):
        status = self.chance.choice((giop.NO_EXCEPTION,) * 3 + tuple(range(1, 6)))

        def write(cdr):
            if minor == 2:
                self.contexts(cdr.put("II", number, status))
                cdr.align(8)
            else:
                self.contexts(cdr)
                cdr.put("II", number, status)
            if status == giop.NO_EXCEPTION:
                for result in results:
                    self.value(cdr, result)
            elif status == giop.USER_EXCEPTION:
                names = ("CosEventComm/Disconnected", "CosNaming/NamingContext/CannotProceed")
                self.reference(cdr.string(f"IDL:omg.org/{self.chance.choice(names)}:1.0"), "")
            elif status == giop.SYSTEM_EXCEPTION:
                name = self.chance.choice(("TRANSIENT", "NO_IMPLEMENT", "OBJECT_NOT_EXIST", "COMM_FAILURE"))
                cdr.string(f"IDL:omg.org/CORBA/{name}:1.0").put("II", 0, 1)
            elif status == giop.NEEDS_ADDRESSING:
                cdr.put("H", self.chance.randrange(3))
            else:
                self.reference(cdr, "IDL:other:1.0")

        return self.damaged(giop.message(giop.REPLY, write, minor, self.chance.choice("<<>")), number)

    def damaged(self, cdr, number):
        chance, data, minor = self.chance, cdr.data, cdr.data[5]
        for _ in range(chance.choice((0, 1, 1, 1, 2, 4))):
            at = chance.randrange(len(data))
            match chance.randrange(8):
                case 0:
                    data[at] = chance.randrange(256)
                case 1 | 2:
                    garbage = chance.choice(GARBAGE)[: len(data) - at]
                    data[at : at + len(garbage)] = garbage
                case 3 if at >= 12:
                    data[at : at + chance.choice((1, 4, 999))] = chance.randbytes(chance.choice((0, 4, 9000)))
                    struct.pack_into(cdr.order + "I", data, 8, len(data) - 12)
                case _:
                    at, size = chance.choice(cdr.fields)
                    order = "little" if cdr.order == "<" else "big"
                    old = int.from_bytes(data[at : at + size], order)
                    new = chance.choice((old + 1, old - 1, chance.choice(NUMBERS), chance.choice(NUMBERS)))
                    data[at : at + size] = (new % 256**size).to_bytes(size, order)
        if chance.random() < 0.15 and len(data) > 24:
            at = chance.randrange(16, len(data)) & chance.choice((~7, ~7, ~0))
            data, rest = data[:at], data[at:]
            data[6] |= 2
            struct.pack_into(cdr.order + "I", data, 8, len(data) - 12)
            kind = chance.choice((giop.FRAGMENT,) * 5 + (giop.CANCEL,))
            head = ("I", number) if minor == 2 else ("",)
            data += giop.message(kind, lambda more: more.put(*head).raw(rest), minor, cdr.order).data
        return bytes(data)


def operations_of(reference):
    skeleton = omniORB.skeletonMapping[type(reference)._NP_RepositoryId]
    return {name: operation[0] for name, operation in skeleton._omni_op_d.items()} | BUILT_IN


def results_by_operation():
    tables = (getattr(skeleton, "_omni_op_d", {}) for skeleton in omniORB.skeletonMapping.values())
    wanted = ("pull", "try_pull", "resolve", "list", "next_n", "bind_new_context")
    found = {name: op[1] for table in tables for name, op in table.items() if name.startswith(wanted)}
    return found | {"_non_existent": (tv.tv_boolean,)}


class Fuzzer:
    def __init__(self, service, seed):
        self.service = service
        self.requests, self.replies = Mutator(seed), Mutator(-seed)
        self.results = results_by_operation()
        self.recent = deque(maxlen=12)
        self.outcomes = Counter()
        self.client = giop.Server(self.answer, idle_seconds=0.05)

    def answer(self, operation, number, minor):
        data = self.replies.reply(self.results.get(operation, ()), number, minor)
        self.recent.append(f"reply to {operation}: {data[:2000].hex()}")
        self.outcomes["replies"] += 1
        return data

    def start(self):
        self.requests.endpoints = self.replies.endpoints = [(self.client.port, b"key")]
        self.service.set(wtime=1, naming=f"corbaloc::1.2@127.0.0.1:{self.client.port}/NameService")
        self.service.start()

    def set_scene(self):
        """One object of each interface, and clients that the service calls."""
        service = self.service
        for row in service.admin("channels"):
            if row["key"] not in ("g/plain", "g/tran"):
                service.object(row["key"], ES.EventChannel).destroy()
        tran = service.make("g/tran", tran=True)
        service.make("g/plain", ptp=True, persistent=False)
        channel = notify.create(service)
        root = service.object("EventService", ES.Service).full_reference()
        objects = [
            root, root.open_session("fuzz", "g/tran").handle, notify.factory(service), channel.object,
            tran.util, tran.supplier().proxy, channel.object.for_consumers(), channel.object.for_suppliers(),
            channel.object.default_filter_factory, notify.new_filter(channel, "TRUE"),
            notify.new_mapping(channel, to_any(1), {"TRUE": to_any(2)}),
            service.object("omniEvents", omniEventsCompatible.ChannelFactory),
        ]  # fmt: skip
        for role, mode in ("consumer", "pull"), ("supplier", "push"):
            objects += [notify.connect(channel, role, mode, form) for form in notify.FORMS]
        for role, mode in ("consumer", "push"), ("supplier", "pull"):
            for form in notify.FORMS * 4:
                proxy = notify.obtain(getattr(channel.object, f"for_{role}s")(), role, mode, form)
                connect = f"connect_{mode}_{role}" if form == "event" else f"connect_{form}_{mode}_{role}"
                getattr(proxy, connect)(
                    self.client.reference(minor=self.requests.chance.choice((0, 1, 2, 2)))
                )
            objects += [proxy, notify.obtain(getattr(channel.object, f"for_{role}s")(), role, mode, "event")]
        keys = [giop.key_of(each) for each in objects]
        own = [(service.port, key) for key in keys]
        self.requests.endpoints = self.replies.endpoints = [(self.client.port, b"key")] * len(own) + own
        channel.supplier().push("event")
        return [(key, list(operations_of(each).items())) for key, each in zip(keys, objects, strict=True)]

    def send(self, scene):
        chance, data = self.requests.chance, b""
        for _ in range(chance.choice((1, 1, 1, 2, 4))):
            key, operations = chance.choice(scene)
            operation, arguments = chance.choice(operations)
            if operation != "destroy" or chance.random() < 0.1:
                data += self.requests.request(key, operation, arguments)
        self.recent.append(f"request: {data[:2000].hex()}")
        outcome = "no reply"
        with giop.Connection(self.service.port, timeout=30) as connection, suppress(OSError):
            connection.sendall(data)
            if chance.random() < 0.7:
                connection.shutdown(socket.SHUT_WR)  # else a message that is cut short leaves it waiting
            connection.settimeout(0.01)
            if got := connection.answer():
                outcome = "exception" if got.status else "success"
        self.outcomes[outcome] += 1

    def check(self):
        service = self.service
        assert service.process.poll() is None, f"the service ended with status {service.process.poll()}"
        with giop.Connection(service.port) as connection:
            assert connection.call(b"EventService", "store_id").status == giop.NO_EXCEPTION
        pages = int(Path(f"/proc/{service.process.pid}/statm").read_text().split()[1])
        assert pages * os.sysconf("SC_PAGE_SIZE") < MAX_RESIDENT_BYTES
        assert "internal_error" not in service.log and "Traceback" not in service.log
        service.ledger("g/tran")

    def run(self, rounds):
        self.start()
        for _ in range(0, rounds, ROUNDS_PER_SCENE):
            scene = wait_until(self._try_scene)
            for _ in range(ROUNDS_PER_SCENE):
                self.send(scene)
            self.check()
        wait_until(lambda: cpu_share(self.service) < 0.05, what="the service to stop spinning")
        self.service.restart()  # on whatever it has stored
        time.sleep(0.5)
        self.check()

    def _try_scene(self):
        """A late mutated call may still take an object away."""
        assert self.service.process.poll() is None
        with suppress(CORBA.OBJECT_NOT_EXIST):
            return self.set_scene()


def main(rounds, seed=None):
    seed = seed or random.randrange(1, 1 << 30)
    network = os.readlink("/proc/self/ns/net")
    if os.environ.setdefault("OUTER_NETWORK", network) == network:
        command = [sys.executable, "-m", "tests.fuzz.fuzz_giop", str(rounds), str(seed)]
        os.execvp("unshare", [*unshare("--net"), "--mount", "sh", "-c", ISOLATE, "sh", *command])
    print("seed", seed, file=sys.stderr)
    orb()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Service(Path(folder, "state")), seed)
        try:
            fuzzer.run(rounds)
        except BaseException:
            log = fuzzer.service.log
            trouble = max(log.find("Fatal Python"), log.find("internal_error"), log.find("Traceback"))
            print(
                *fuzzer.recent,
                log[max(trouble - 200, 0) :][:12000] if trouble >= 0 else log[-1000:],
                sep="\n",
                file=sys.stderr,
            )
            raise
        finally:
            fuzzer.service.kill()
    print(dict(fuzzer.outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
