"""Finding out whether a pull's reply reached its client, and giving its events back if it may not have.

The ORB reports nothing about a reply, so this goes by three signs:
- Before sending: the call was cancelled, or its connection has closed.
- While sending: the ORB lets go of the result without having written its end, or its send fails.
- After sending: the connection ends with no further call and no goodbye. The kernel then says whether some
  of the reply was left unread.

omniORB clients agree to UTF-8, and then fail on a whole reply if their own code set lacks one character.
Nothing shows that but a closed connection. So an event with a character that the connection has yet to read
goes alone, as a trial. The JDK's ORB fails with no sign at all, so it is not sent what it cannot read.
"""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from eventservice import log
from eventservice.corba import sockets
from eventservice.corba.text import JDK_CONTEXT, LATIN_1, Repertoire, check_for_jdk
from eventservice.errors import Cause, Refused
from eventservice.orb import operations
from eventservice.orb.requests import Request, current_request
from eventservice.service.values import Undelivered
from eventservice.wire.limits import may_be_too_large

GOODBYE, MIN_REQUEST = 12, 20  # the bytes of a CloseConnection, and of the shortest call
RESET_SECONDS = 0.05  # how long a reset may lag behind the close
SEND_SECONDS = 2  # how long a call waits for the proxy's last reply to leave

Undo = Callable[[Undelivered], None]


class _Thread(threading.local):
    send_failed = False


_thread = _Thread()
_repertoires: dict[str, Repertoire] = {}  # by connection, once a trial has passed
_from_jdk: set[str] = set()  # connections, from their first trial on
# By the proxy's key, then by connection. Each proxy's table is replaced whole, so readers need no lock.
_receipts: dict[str, dict[int, "_Receipt"]] = {}
_NO_RECEIPTS: dict[int, "_Receipt"] = {}
_receipts_lock = threading.Lock()


def track_results(servant_class: Any, operation: str) -> None:
    """The operation's servant must then return Results."""
    operations.track_results(servant_class, operation, ("result", "has_event"))


class Results(operations.TrackedResults):
    """Apart from its Reply, which the service sees: a traceback there would put off the `__del__`."""

    def __init__(self, result: Any, reply: "Reply | None" = None) -> None:
        self.result, self.has_event, self._reply = result, bool(reply), reply

    def __del__(self) -> None:
        if self._reply:
            self._reply.sent(self.was_written)


class Reply:
    """One pull's reply. Make it before the pull, with no lock held."""

    undo: Undo | None = None  # set by whoever takes the events
    _on_trial: frozenset[str] = frozenset()

    def __init__(self, key: str) -> None:
        if not (request := current_request()):  # a client has forwarded our own call back to us
            raise Refused(Cause.WRONG_MODEL)
        self._request = request
        self._key = key
        for connection, receipt in _receipts.get(key, _NO_RECEIPTS).items():
            if connection == request.connection and not receipt.on_trial:
                receipt.undo = None  # the client has called again, so it has read the last reply
            else:
                receipt.review()

    def fit(self, payloads: Sequence[bytes]) -> int:
        """How many of these events it can carry. 0 if nobody waits for it any more."""
        request = self._request
        if not request.wants_reply or request.connection_dying:
            return 0
        receipt = _receipts.get(self._key, _NO_RECEIPTS).get(request.connection)
        self._receipt = receipt = receipt or _Receipt(self._key, request)
        repertoire = _repertoires.get(receipt.peer, LATIN_1)
        if not repertoire.is_complete:
            for index, payload in enumerate(payloads):
                if not payload.isascii() and (characters := repertoire.lacks(payload)):
                    if not index:
                        self._begin_trial(characters)
                    return index or 1
        return len(payloads)

    def _begin_trial(self, characters: frozenset[str]) -> None:
        self._on_trial = characters
        if JDK_CONTEXT in self._request.context_ids:
            _from_jdk.add(self._receipt.peer)

    def send(self, convert: Callable[[Sequence[bytes]], Any], payloads: Sequence[bytes]) -> Results:
        """Call this with no lock held, as the servant's last step."""
        undo, receipt = self.undo, self._receipt
        assert undo
        try:
            result = convert(payloads)
            if receipt.peer in _from_jdk:
                check_for_jdk(result)
        except Exception:
            undo(Undelivered.UNSENDABLE)
            raise
        is_large = may_be_too_large(payloads)
        if not receipt.begin(self._on_trial, is_large) or self._request.connection_dying:
            _give_back(undo, Undelivered.ABANDONED)
            receipt.finish(None)
            raise Refused(Cause.CANCELLED)
        _thread.send_failed = False
        return Results(result, self)

    def sent(self, was_written: bool) -> None:
        undo = self.undo
        assert undo
        if _thread.send_failed:
            why = Undelivered.UNREAD
        elif not was_written:
            why = Undelivered.UNSENDABLE if self._request.wants_reply else Undelivered.ABANDONED
        else:
            self._receipt.finish(undo)
            return
        _give_back(undo, why)
        self._receipt.finish(None)


class _Receipt:
    """Of a proxy's last reply on one connection. It is used again for the next, which saves time."""

    undo: Undo | None = None  # while the events can still be given back
    on_trial: frozenset[str] = frozenset()
    _is_listed = False
    is_refusable = False  # a healthy client may close on it
    _written = -1  # known only if it is refusable, since asking takes time

    def __init__(self, key: str, request: Request) -> None:
        self.peer = request.peer
        self._key = key
        self._connection = request.connection
        self._socket = sockets.Borrowed(fileno=request.socket)
        self._before = b""  # the socket's figures just before the send
        self._lock = threading.Lock()  # held during the send too: the client's next call can overtake it

    def begin(self, on_trial: frozenset[str], is_large: bool) -> bool:
        """Call this before the send, and follow it with `finish`. False if the connection has ended."""
        self._lock.acquire()
        self.on_trial, self.is_refusable = on_trial, is_large or bool(on_trial)
        if not self._is_listed:
            with _receipts_lock:
                _receipts[self._key] = _receipts.get(self._key, _NO_RECEIPTS) | {self._connection: self}
            self._is_listed = True
        self._before = self._socket.sample()
        return self._before[0] == sockets.ESTABLISHED

    def finish(self, undo: Undo | None) -> None:
        """Without `undo`, the send has failed and been dealt with."""
        self.undo = undo
        self._written = self._socket.info.bytes_written if self.is_refusable else -1
        self._lock.release()

    def review(self, seconds: float = SEND_SECONDS, *, is_final: bool = False) -> bool:
        """Decide, if the connection shows what became of the reply. False if that is still being sent."""
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            if not (undo := self.undo) or self._decide(undo) or is_final:
                self.forget()
        finally:
            self._lock.release()
        return True

    def forget(self) -> None:
        self.undo, self._is_listed = None, False
        with _receipts_lock:
            table = _receipts.get(self._key, _NO_RECEIPTS)
            if others := {connection: each for connection, each in table.items() if each is not self}:
                _receipts[self._key] = others
            else:
                _receipts.pop(self._key, None)

    def _decide(self, undo: Undo) -> bool:
        info = self._socket.info
        heard = info.bytes_received - sockets.parse(self._before).bytes_received
        if heard >= MIN_REQUEST:
            if self.on_trial:
                _repertoires[self.peer] = _repertoires.get(self.peer, LATIN_1).with_more(self.on_trial)
            return True
        if info.state == sockets.ESTABLISHED:
            return False
        # After a goodbye the ORB closes the socket unannounced. The kernel counts a FIN as a byte.
        if info.state and heard not in (GOODBYE, GOODBYE + 1) and (why := self._cause_of_end(info)):
            _give_back(undo, why)
        return True

    def _cause_of_end(self, info: sockets.TcpInfo) -> Undelivered | None:
        """None if the client seems to have read the reply before it left."""
        if self.is_refusable or info.segments_unacknowledged:
            deadline = time.monotonic() + RESET_SECONDS
            while self._socket.state == sockets.CLOSE_WAIT and time.monotonic() < deadline:
                time.sleep(RESET_SECONDS / 10)
        if self._socket.state == sockets.CLOSED:
            was_last = info.bytes_written == self._written  # or the unread bytes may be another call's
            unread = info.bytes_unsent or self._socket.was_closed_then_reset()
            return Undelivered.UNREAD if was_last and unread else Undelivered.RESET
        if self._socket.info.segments_unacknowledged:
            return Undelivered.RESET
        return Undelivered.IN_DOUBT if self.on_trial else None


def _give_back(undo: Undo, why: Undelivered) -> None:
    """On a thread of the ORB's, where nobody would see an exception."""
    try:
        undo(why)
    except Exception:
        log.error("internal_error", trace=traceback.format_exc())


def _receipts_on(peer: str) -> list[_Receipt]:
    return [each for table in list(_receipts.values()) for each in table.values() if each.peer == peer]


def settle(key: str) -> None:
    """Give back what the proxy's client has missed. No lock may be held."""
    for receipt in _receipts.get(key, _NO_RECEIPTS).values():
        receipt.review()


def before_commit(key: str) -> None:
    """The transaction's end decides on its events. Only a healthy client's refusal must be seen first."""
    for receipt in _receipts.get(key, _NO_RECEIPTS).values():
        if not receipt.is_refusable:
            receipt.undo = None
        elif not receipt.review(is_final=True):
            raise Refused(Cause.CANCELLED)


def forget_old() -> None:
    """Receipts hold payloads, and a client's next call need not be to the same proxy."""
    for table in list(_receipts.values()):
        for receipt in table.values():
            receipt.review(0)


# ---- What the ORB tells of its connections ----


def send_failed(peer: str) -> None:
    _thread.send_failed = True
    for receipt in _receipts_on(peer):
        receipt.review(0)  # those of its other calls


def connection_failed(peer: str) -> None:
    for receipt in _receipts_on(peer):
        receipt.review()


def connection_closed(peer: str) -> None:
    for receipt in _receipts_on(peer):
        receipt.forget()
    _repertoires.pop(peer, None)
    _from_jdk.discard(peer)
