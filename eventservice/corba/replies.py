"""Finding out whether a pull's reply reached its client, and giving its events back if it did not.

The ORB reports nothing about a reply, so this goes by four signs:
- Before sending: the call was cancelled, or its connection has closed.
- While sending: the ORB lets go of the result without having written its end, or its send fails.
- After a large reply: the client closes with some of it unread, as an ORB does past its message size limit.
- omniORB clients agree to UTF-8 and then fail on a whole reply if they cannot convert one string. Nothing
  shows that but a closed connection. So an event with text outside Latin-1 goes alone, as a trial, until
  one has passed on that connection.
"""

import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from eventservice import giop, log
from eventservice.corba import sockets
from eventservice.corba.text import exceeds_latin_1
from eventservice.errors import Cause, Refused
from eventservice.service.callers import Undelivered
from eventservice.wire.descriptors import NOTHING, struct_of

MIN_MESSAGE_LIMIT = 8000  # bytes; no ORB refuses less
RESET_SECONDS = 0.05  # how long a reset may lag behind the close
SEND_SECONDS = 2  # how long a call waits for the proxy's last reply to leave
DOUBT_SECONDS = 3  # a client that cannot read a reply closes at once

Undo = Callable[[Undelivered], None]


class _Thread(threading.local):
    send_failed = False


_thread = _Thread()
_proven: set[str] = set()  # connections whose trial has passed
_in_doubt: dict[str, "_Doubt"] = {}  # by the proxy's key


def track_results(servant_class: Any, operation: str) -> None:
    """The operation's servant must then return what `Reply.send` returns."""
    arguments, results, *rest = servant_class._omni_op_d[operation]
    # On the wire a struct is just its members, and the last of these takes no bytes.
    kind, make, *_ = struct_of()
    names = ("result", "has_event")[: len(results)]
    members = [item for member in zip(names, results, strict=True) for item in member]
    servant_class._omni_op_d[operation] = (
        arguments,
        ((kind, make, "", "", *members, "end", NOTHING),),
        *rest,
    )


class Reply:
    """One pull's reply. Make it before the pull, with no lock held."""

    undo: Undo | None = None  # set by whoever takes the events
    result: Any = None
    has_event = False
    _doubt: "_Doubt | None" = None
    _size = 0
    _is_trial = False
    _is_sending = False
    _ends_read = 0

    def __init__(self, key: str) -> None:
        if not (request := giop.current_request()):  # a client has forwarded our own call back to us
            raise Refused(Cause.WRONG_MODEL)
        self._request = request
        self._key = key
        settle(key)

    def fit(self, payloads: Sequence[bytes]) -> int:
        """How many of these events it can carry. 0 if nobody waits for it any more."""
        request = self._request
        if not request.wants_reply or request.connection_dying:
            return 0
        count = len(payloads)
        if not _proven or request.peer not in _proven:
            for index, payload in enumerate(payloads):
                if exceeds_latin_1(payload):
                    count, self._is_trial = index or 1, not index
                    break
        self._size = sum(map(len, payloads[:count]))
        return count

    def send(self, convert: Callable[[Sequence[bytes]], Any], payloads: Sequence[bytes]) -> "Reply":
        """Call this with no lock held, as the servant's last step."""
        undo, request = self.undo, self._request
        assert undo
        try:
            self.result, self.has_event = convert(payloads), True
        except Exception:
            undo(Undelivered.UNSENDABLE)
            raise
        if request.connection_dying or sockets.tcp_state(request.socket) != sockets.ESTABLISHED:
            undo(Undelivered.ABANDONED)
            raise Refused(Cause.CANCELLED)
        if self._is_trial or self._size > MIN_MESSAGE_LIMIT:
            self._doubt = _in_doubt[self._key] = _Doubt(self._key, request, self._is_trial)
        _thread.send_failed, self._is_sending = False, True
        return self

    def send_nothing(self, placeholder: Any) -> "Reply":
        self.result = placeholder
        return self

    @property
    def end(self) -> None:
        """The ORB reads this once as it checks the result, and again when it has written the rest."""
        self._ends_read += 1

    def __del__(self) -> None:
        """The ORB holds the only reference, and drops it on the call's thread when it is done."""
        if not (self._is_sending and self.undo):
            return
        written = not _thread.send_failed and self._ends_read >= 2
        if _thread.send_failed:
            _give_back(self.undo, Undelivered.UNREAD)
        elif not written:
            cancelled = not self._request.wants_reply
            _give_back(self.undo, Undelivered.ABANDONED if cancelled else Undelivered.UNSENDABLE)
        if self._doubt:
            self._doubt.sent(self.undo if written else None)


class _Doubt:
    """About a reply that its client may turn out not to have read."""

    def __init__(self, key: str, request: giop.Request, is_trial: bool) -> None:
        self.peer = request.peer
        self.sent_at = math.inf
        self._key = key
        self._socket = request.socket
        self._is_trial = is_trial
        self._written = 0
        self._undo: Undo | None = None
        # Held during the send too: the client's next call can overtake the sending thread.
        self._lock = threading.Lock()
        self._lock.acquire()

    def sent(self, undo: Undo | None) -> None:
        """Without `undo`, the send has failed and been dealt with."""
        info = sockets.tcp_info(self._socket)
        self._undo, self._written, self.sent_at = undo, info.bytes_written, time.monotonic()
        self._lock.release()
        if not undo or info.state != sockets.ESTABLISHED:
            self.settle()

    def settle(self, *, closed_in_order: bool = False) -> bool:
        """False if the reply is still being sent."""
        if not self._lock.acquire(timeout=SEND_SECONDS):
            return False
        try:
            undo, self._undo = self._undo, None
            if undo and not closed_in_order:
                self._judge(undo)
            if _in_doubt.get(self._key) is self:
                _in_doubt.pop(self._key, None)
        finally:
            self._lock.release()
        return True

    def _judge(self, undo: Undo) -> None:
        info = sockets.tcp_info(self._socket)
        if info.state == sockets.ESTABLISHED or info.bytes_written != self._written:  # it has called again
            if self._is_trial:
                _proven.add(self.peer)
            return
        deadline = time.monotonic() + RESET_SECONDS
        while sockets.tcp_state(self._socket) == sockets.CLOSE_WAIT and time.monotonic() < deadline:
            time.sleep(RESET_SECONDS / 10)
        if sockets.was_closed_then_reset(self._socket) or (
            info.state == sockets.CLOSED and info.bytes_unsent
        ):
            _give_back(undo, Undelivered.UNREAD)
        elif sockets.tcp_state(self._socket) == sockets.CLOSED:
            _give_back(undo, Undelivered.RESET)
        elif self._is_trial:
            _give_back(undo, Undelivered.IN_DOUBT)


def _give_back(undo: Undo, why: Undelivered) -> None:
    """On a thread of the ORB's, where nobody would see an exception."""
    try:
        undo(why)
    except Exception:
        log.error("internal_error", trace=traceback.format_exc())


def settle(key: str) -> bool:
    """Decide on the proxy's last reply. False if that is still being sent. No lock may be held."""
    doubt = _in_doubt.get(key)
    return not doubt or doubt.settle()


def before_commit(key: str) -> None:
    if not settle(key):
        raise Refused(Cause.CANCELLED)


def forget_old() -> None:
    for doubt in list(_in_doubt.values()):
        if time.monotonic() - doubt.sent_at > DOUBT_SECONDS:
            doubt.settle()


# ---- What the ORB tells of its connections ----


def send_failed() -> None:
    _thread.send_failed = True


def connection_failed(peer: str) -> None:
    for doubt in list(_in_doubt.values()):
        if doubt.peer == peer:
            doubt.settle()


def connection_closed(peer: str) -> None:
    for doubt in list(_in_doubt.values()):
        if doubt.peer == peer:
            doubt.settle(closed_in_order=True)
    _proven.discard(peer)
