"""Finding out whether a pull's reply reached its client, and giving its events back if it may not have.

The ORB reports nothing about a reply, so this goes by three signs:
- Before sending: the call was cancelled, or its connection has closed.
- While sending: the ORB lets go of the result without having written its end, or its send fails.
- After sending: the connection ends with no further call and no goodbye. The kernel then says whether some
  of the reply was left unread.

omniORB clients agree to UTF-8, and then fail on a whole reply if their own code set lacks one character.
Nothing shows that but a closed connection. So an event with a character that the connection has yet to read
goes alone, as a trial.
"""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from eventservice import log
from eventservice.corba import sockets
from eventservice.corba.text import Repertoire
from eventservice.errors import Cause, Refused
from eventservice.orb import operations
from eventservice.orb.requests import current_request
from eventservice.service.values import Undelivered

MIN_MESSAGE_LIMIT = 8000  # bytes; no ORB refuses less
GOODBYE, MIN_REQUEST = 12, 20  # the bytes of a CloseConnection, and of the shortest call
RESET_SECONDS = 0.05  # how long a reset may lag behind the close
SEND_SECONDS = 2  # how long a call waits for the proxy's last reply to leave

Undo = Callable[[Undelivered], None]


class _Thread(threading.local):
    send_failed = False


_thread = _Thread()
_LATIN_1 = Repertoire()
_repertoires: dict[str, Repertoire] = {}  # by connection, once a trial has passed
# By the proxy's key, then by connection. Each proxy's table is replaced whole, so readers need no lock.
_receipts: dict[str, dict[str, "_Receipt"]] = {}
_receipts_lock = threading.Lock()


def track_results(servant_class: Any, operation: str) -> None:
    """The operation's servant must then return what `Reply.send` returns."""
    operations.track_results(servant_class, operation, ("result", "has_event"))


class Reply(operations.TrackedResults):
    """One pull's reply. Make it before the pull, with no lock held."""

    undo: Undo | None = None  # set by whoever takes the events
    result: Any = None
    has_event = False
    _receipt: "_Receipt | None" = None
    _on_trial: frozenset[str] = frozenset()

    def __init__(self, key: str) -> None:
        if not (request := current_request()):  # a client has forwarded our own call back to us
            raise Refused(Cause.WRONG_MODEL)
        self._request = request
        self._key = key
        self._peer = peer = request.peer
        if key in _receipts:
            for receipt in _receipts_of(key):
                (receipt.confirm if receipt.peer == peer else receipt.review)()

    def fit(self, payloads: Sequence[bytes]) -> int:
        """How many of these events it can carry. 0 if nobody waits for it any more."""
        request = self._request
        if not request.wants_reply or request.connection_dying:
            return 0
        repertoire = _repertoires.get(self._peer, _LATIN_1)
        if not repertoire.is_complete:
            for index, payload in enumerate(payloads):
                if characters := repertoire.lacks(payload):
                    if not index:
                        self._on_trial = characters
                    return index or 1
        return len(payloads)

    def send(self, convert: Callable[[Sequence[bytes]], Any], payloads: Sequence[bytes]) -> "Reply":
        """Call this with no lock held, as the servant's last step."""
        undo, request = self.undo, self._request
        assert undo
        try:
            self.result, self.has_event = convert(payloads), True
        except Exception:
            undo(Undelivered.UNSENDABLE)
            raise
        is_large = sum(map(len, payloads)) > MIN_MESSAGE_LIMIT
        receipt = _Receipt(self._key, self._peer, request.socket, self._on_trial, is_large)
        if not receipt.open() or request.connection_dying:
            _give_back(undo, Undelivered.ABANDONED)
            receipt.sent(None)
            raise Refused(Cause.CANCELLED)
        self._receipt = receipt
        _thread.send_failed = False
        return self

    def send_nothing(self, placeholder: Any) -> "Reply":
        self.result = placeholder
        return self

    def __del__(self) -> None:
        receipt, undo = self._receipt, self.undo
        if not (receipt and undo):
            return
        if _thread.send_failed:
            why = Undelivered.UNREAD
        elif not self.was_written:
            why = Undelivered.UNSENDABLE if self._request.wants_reply else Undelivered.ABANDONED
        else:
            receipt.sent(undo)
            return
        _give_back(undo, why)
        receipt.sent(None)


class _Receipt:
    """Of a reply whose events can still be given back, until its connection's next call or its end."""

    __slots__ = (
        "_key",
        "_lock",
        "_on_trial",
        "_received",
        "_refusable",
        "_socket",
        "_undo",
        "_written",
        "peer",
    )

    def __init__(self, key: str, peer: str, socket: int, on_trial: frozenset[str], is_large: bool) -> None:
        self.peer = peer
        self._key = key
        self._socket = socket
        self._on_trial = on_trial
        self._refusable = is_large or bool(on_trial)  # a healthy client may close on it
        self._written = -1  # known only if it is refusable, since asking takes time
        self._undo: Undo | None = None
        # Held during the send too: the client's next call can overtake the sending thread.
        self._lock = threading.Lock()

    def open(self) -> bool:
        """Call this before the send, and follow it with `sent`. False if the connection has ended."""
        key, peer = self._key, self.peer
        self._lock.acquire()
        with _receipts_lock:
            _receipts[key] = {**_receipts[key], peer: self} if key in _receipts else {peer: self}
        state, self._received = sockets.state_and_bytes_received(self._socket)
        return state == sockets.ESTABLISHED

    def sent(self, undo: Undo | None) -> None:
        """Without `undo`, the send has failed and been dealt with."""
        self._undo = undo
        if self._refusable:
            self._written = sockets.tcp_info(self._socket).bytes_written
        self._lock.release()
        if not undo:
            self.drop()

    def confirm(self) -> None:
        """The client has called again on the same connection, so it has read the reply."""
        if self._on_trial:
            self.review()
        self.drop()

    def drop(self) -> None:
        self._undo = None
        with _receipts_lock:
            table = _receipts.get(self._key, {})
            if table.get(self.peer) is not self:
                return
            if len(table) == 1:
                del _receipts[self._key]
            else:
                _receipts[self._key] = {peer: each for peer, each in table.items() if each is not self}

    def review(self, seconds: float = SEND_SECONDS) -> bool:
        """Decide, if the connection shows what became of the reply. False if that is still being sent."""
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            if undo := self._undo:
                info = sockets.tcp_info(self._socket)
                if info.bytes_received - self._received >= MIN_REQUEST:
                    self._passed()
                elif info.state != sockets.ESTABLISHED:
                    if why := self._cause_of_end(info):
                        _give_back(undo, why)
                    self.drop()
        finally:
            self._lock.release()
        return True

    def _passed(self) -> None:
        if self._on_trial:
            _repertoires[self.peer] = _repertoires.get(self.peer, _LATIN_1).with_more(self._on_trial)
        self.drop()

    def _cause_of_end(self, info: sockets.TcpInfo) -> Undelivered | None:
        """None if the client seems to have read the reply before it left."""
        # After a goodbye the ORB closes the socket unannounced. The kernel counts a FIN as a byte.
        if not info.state or info.bytes_received - self._received in (GOODBYE, GOODBYE + 1):
            return None
        if self._refusable or info.segments_unacknowledged:
            deadline = time.monotonic() + RESET_SECONDS
            while sockets.tcp_state(self._socket) == sockets.CLOSE_WAIT and time.monotonic() < deadline:
                time.sleep(RESET_SECONDS / 10)
        if sockets.tcp_state(self._socket) == sockets.CLOSED:
            was_last = info.bytes_written == self._written  # or the unread bytes may be another call's
            unread = info.bytes_unsent or sockets.was_closed_then_reset(self._socket)
            return Undelivered.UNREAD if was_last and unread else Undelivered.RESET
        if sockets.tcp_info(self._socket).segments_unacknowledged:
            return Undelivered.RESET
        return Undelivered.IN_DOUBT if self._on_trial else None


def _give_back(undo: Undo, why: Undelivered) -> None:
    """On a thread of the ORB's, where nobody would see an exception."""
    try:
        undo(why)
    except Exception:
        log.error("internal_error", trace=traceback.format_exc())


def _receipts_of(key: str) -> list[_Receipt]:
    table = _receipts.get(key)
    return list(table.values()) if table else []


def _receipts_on(peer: str) -> list[_Receipt]:
    return [table[peer] for table in list(_receipts.values()) if peer in table]


def settle(key: str) -> bool:
    """Give back what the proxy's client has missed. False if a reply is still being sent. Hold no lock."""
    return not [receipt for receipt in _receipts_of(key) if not receipt.review()]


def before_commit(key: str) -> None:
    if key in _receipts:
        if not settle(key):
            raise Refused(Cause.CANCELLED)
        for receipt in _receipts_of(key):
            receipt.drop()


def forget_old() -> None:
    """Receipts hold payloads, and a client's next call need not be to the same proxy."""
    for key in list(_receipts):
        for receipt in _receipts_of(key):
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
        receipt.drop()
    _repertoires.pop(peer, None)
