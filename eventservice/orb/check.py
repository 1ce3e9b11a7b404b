"""Tries every intrusion on the omniORB that is loaded, before the service relies on one.

A wrong offset may crash or hang whoever uses it. So the trials run in a forked process, which starts an ORB
of its own on a loopback port, and sends it requests whose every detail it knows.
"""

import faulthandler
import os
import resource
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, NoReturn

import omniORB
from omniORB import ConnectionInfo, PortableServer

from eventservice.errors import CommandError
from eventservice.orb import descriptors, faults, hooks, library, operations, process, requests
from eventservice.orb.stream import Stream, clean_marshaller, probe

SECONDS = 20  # for all the trials, which take a hundredth of one on an idle machine

_REQUEST, _CANCEL = 0, 2  # GIOP's message types
_NO_EXCEPTION, _SYSTEM_EXCEPTION = 0, 2
_KEY, _ID, _CONTEXTS = b"self", 0x01020304, [0x45530001, 0x45530002]
_DATA = b"context."
_OCTET, _LONG = descriptors.basic(10), descriptors.basic(3)


def require_fit() -> None:
    """Call this before the process starts its own ORB."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, the child's status would be too
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _run_trials(writing)
    os.close(writing)
    with open(reading, errors="replace") as pipe:
        report = pipe.read().splitlines()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        ending = "" if status > 0 else ": it hung" if status == -signal.SIGALRM else ": it crashed"
        raise CommandError(
            f"the omniORB {omniORB.coreVersion()} in {os.path.dirname(omniORB.__file__)} failed the check of "
            f"{report[-1] if report else 'its start'}{ending}; install the version of jeteve-omniorb that "
            "eventservice requires, or see docs/internals/orb.md"
        )


def _run_trials(report: int) -> NoReturn:
    """Each trial's subject is reported before it runs, so that the last line names the one that failed."""
    subject, status = "its start", 1
    try:
        _isolate()
        for subject, trial in _TRIALS.items():
            os.write(report, f"{subject}\n".encode())
            trial()
        status = 0
    except Exception as error:
        os.write(report, f"{subject}: {' '.join(str(error).split())}\n".encode())
    finally:
        os._exit(status)


def _isolate() -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(SECONDS)
    process.ignore_outside_settings()


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{what} is {found!r:.80}, not {expected!r}")


# ---- A servant, and calls to it ----


class _Results(operations.TrackedResults):
    number = 7

    def __del__(self) -> None:
        _seen.put(self.was_written)


class _Servant(PortableServer.Servant):  # type: ignore[misc]
    _NP_RepositoryId = "IDL:ES/Check:1.0"

    def look(self, stream: dict[str, bool]) -> None:
        requests.watch_this_connection()
        request = requests.current_request()
        _seen.put(request and _facts(request) | stream)

    def end(self) -> None:
        faults.end_connection()
        _seen.put((request := requests.current_request()) and request.connection_dying)

    def take(self, _text: str) -> None:
        pass

    def track(self) -> _Results:
        return _Results()


_seen: SimpleQueue[Any] = SimpleQueue()
_listening = SimpleNamespace(port=0)


def _facts(request: requests.Request) -> dict[str, object]:
    with socket.socket(fileno=os.dup(request.socket)) as connection:
        port = connection.getpeername()[1]
    return {
        "id": request.identity[1],
        "service contexts": request.context_ids,
        "context's data": request.context(_CONTEXTS[0], 100),
        "wish for a reply": request.wants_reply,
        "connection's end": request.connection_dying,
        "peer": request.peer,
        "socket's peer port": port,
    }


def _stream_facts(address: int) -> dict[str, bool]:
    stream = Stream(address)
    return {"being big-endian": stream.is_big_endian, "having UTF-16": stream.has_utf16}


def _message(kind: int, body: bytes, order: str = ">", *, is_whole: bool = True) -> bytes:
    flags = (order == "<") | (not is_whole) << 1
    return struct.pack(order + "4s4BI", b"GIOP", 1, 2, flags, kind, len(body)) + body


def _request(name: bytes, order: str = ">", *, reply: bool = True, by_profile: bool = False) -> bytes:
    """Its body, in GIOP 1.2. The name must fit in seven bytes."""
    target = struct.pack(order + "HxxII", 1, 0, 0) if by_profile else struct.pack(order + "4xI4s", 4, _KEY)
    contexts = b"".join(struct.pack(order + "II8s", each, 8, _DATA) for each in _CONTEXTS)
    operation = struct.pack(order + "I8sI", 8, name, len(_CONTEXTS))
    return struct.pack(order + "IB3x", _ID, 3 * reply) + target + operation + contexts


class _Client(socket.socket):
    def call(self, body: bytes, order: str = ">") -> int | None:
        """The reply's status, or None if the ORB sends anything else."""
        self.sendall(_message(_REQUEST, body, order))
        return self.answer()

    def answer(self) -> int | None:
        header = self.recv(12, socket.MSG_WAITALL)
        size = struct.unpack_from("=I", header, 8)[0] if header else 0
        return struct.unpack_from("=I", self.recv(size, socket.MSG_WAITALL), 4)[0] if size else None


@contextmanager
def _connected() -> Iterator[_Client]:
    with _Client() as client:
        client.connect(("127.0.0.1", _listening.port))
        yield client


# ---- The trials ----


def _try_symbols() -> None:
    if library.missing:
        raise ValueError(f"it lacks {', '.join(library.missing)}")
    # No thread can be made to fail on purpose.
    if faults.NO_THREAD not in library.file_of(faults.SET_LOG_FUNCTION).read_bytes():
        raise ValueError(f"it never logs {faults.NO_THREAD.decode()!r}")


def _try_starting() -> None:
    def note_port(event: int, address: str) -> None:
        if event == ConnectionInfo.BIND:
            _listening.port = int(address.rpartition(":")[2])

    faults.survive_garbled_names()
    faults.watch_log(lambda: None)
    # With one thread for each connection, every trial goes the same way each time.
    options = "-ORBendPoint", "giop:tcp:127.0.0.1:", "-ORBmaxServerThreadPerConnection", "1"
    orb = process.start_orb(*options, *faults.LOG_OPTIONS)
    faults.make_transport_lock_recursive()
    hooks.on_connection_event(note_port)
    stream = descriptors.struct(_stream_facts, [("stream", probe())])
    _Servant._omni_skeleton = _Servant
    arguments = {"look": (stream,), "end": (), "take": (descriptors.STRING,)}
    operations.serve(_Servant, {name: (types, (), None) for name, types in arguments.items()})
    operations.serve(_Servant, {"track": ((), (_LONG,), None)})
    operations.track_results(_Servant, "track", ["number"])
    poa = orb.resolve_initial_references("omniINSPOA")
    poa.activate_object_with_id(_KEY, _Servant())
    poa._get_the_POAManager().activate()


def _try_descriptors() -> None:
    def choice(discriminator: int, value: object) -> SimpleNamespace:
        return SimpleNamespace(_d=discriminator, _v=value)

    union = descriptors.union(choice, _OCTET, {1: descriptors.arm(descriptors.STRING)}, descriptors.NOTHING)
    layout = descriptors.array_of(descriptors.sequence_of(union), 1)
    value = [[choice(1, "a"), choice(2, None)]]
    _expect("what was read back", descriptors.unmarshal(layout, descriptors.marshal(layout, value)), value)


def _try_stream() -> None:
    def on_write(stream: Stream) -> None:
        seen.append((stream.write_position, stream.write_alignment, stream.has_utf16))

    seen: list[object] = []
    position = descriptors.struct(lambda address: Stream(address).read_position, [("stream", probe())])
    members = [("a", _LONG), ("b", _OCTET), ("c", position), ("d", _OCTET), ("e", position)]
    layout = descriptors.struct(lambda *parts: parts, members)
    hook = SimpleNamespace(stream=on_write)
    written = descriptors.marshal(layout, SimpleNamespace(a=1, b=2, c=hook, d=3, e=hook))
    _expect("what writing saw", seen, [(9, 1, True), (10, 2, True)])
    _expect("what reading saw", descriptors.unmarshal(layout, written), (1, 2, 9, 3, 10))
    pairs = descriptors.sequence_of(descriptors.struct(tuple, [("a", _OCTET), ("b", _LONG)]))
    descriptors.marshal(descriptors.STRING, "x" * 200)  # leaves garbage behind
    written = clean_marshaller(pairs)([SimpleNamespace(a=0, b=0)] * 20)
    _expect("what padding held", written, struct.pack("<B3xI160x", 1, 20))


def _try_requests() -> None:
    for order, reply in (">", True), ("<", False):
        with _connected() as client:
            client.sendall(_message(_REQUEST, _request(b"look", order, reply=reply), order))
            found, port = _seen.get(), client.getsockname()[1]
        _expect("finding the current request", bool(found), True)
        expected = _ID, _CONTEXTS, _DATA, reply, False, f"127.0.0.1:{port}", port, order == ">", False
        for (what, fact), right in zip(found.items(), expected, strict=True):
            _expect(f"a request's {what}", fact, right)


def _try_tracking() -> None:
    with _connected() as client:
        _expect("the reply's status", client.call(_request(b"track")), _NO_EXCEPTION)
        _expect("a reply that was written", _seen.get(), True)
        client.sendall(_message(_REQUEST, _request(b"track", reply=False)))
        _expect("a reply that was not written", _seen.get(), False)


def _try_ending() -> None:
    with _connected() as client:
        client.call(_request(b"end"))
        _expect("the connection's end", _seen.get(), True)
        _expect("the next message", client.answer(), None)
    with _connected() as client:
        client.call(_request(b"track", by_profile=True))
        _expect("the message after a failed request", client.answer(), None)


def _try_cancelling() -> None:
    with _connected() as client:
        start = _request(b"take") + struct.pack(">I4s", 100, b"part")  # of a string
        cancel = _message(_CANCEL, struct.pack(">I", _ID))
        client.sendall(_message(_REQUEST, start, is_whole=False) + cancel)
        _expect("the next reply's status", client.call(_request(b"track")), _NO_EXCEPTION)


def _try_garbled_name() -> None:
    with _connected() as client:
        _expect("the reply's status", client.call(_request(b"caf\xe9")), _SYSTEM_EXCEPTION)


def _try_transport_lock() -> None:
    for act in library.loaded.pthread_mutex_lock, library.loaded.pthread_mutex_unlock:
        _expect("the outcome of using it twice", [act(faults.transport_lock) for _ in range(2)], [0, 0])


_TRIALS: dict[str, Callable[[], None]] = {
    "its symbols": _try_symbols,
    "its start on a loopback port": _try_starting,
    "its type descriptors": _try_descriptors,
    "the offsets in its streams": _try_stream,
    "its transport lock": _try_transport_lock,
    "the offsets in its requests": _try_requests,
    "the tracking of its replies": _try_tracking,
    "ending a connection": _try_ending,
    "cancelling a request": _try_cancelling,
    "a name that is not UTF-8": _try_garbled_name,
}
