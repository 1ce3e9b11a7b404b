"""Mends the faults with which one client's message could hang or crash the service's ORB."""

import codecs
import ctypes
import re
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from threading import get_ident

from eventservice.orb import requests
from eventservice.orb.library import address_of, function, loaded, pointer_at

TASK_AT = 208  # in omniAsyncWorker; 8 further where a mutex is larger, as on ARM
WORKER_STRAND_AT = 56  # in giopWorker
STREAMS_AT = 48  # in giopStrand
INPUT_AT, LINK_AT, MESSAGE_TYPE_AT = 136, 208, 260  # in GIOP_S
_CANCEL_REQUEST = 2
_DYING = 1  # a strand's state
_MUTEX_RECURSIVE = 1

SET_LOG_FUNCTION = "_ZN7omniORB14setLogFunctionEPFvPKcE"
LOG_OPTIONS = ("-ORBtraceLevel", "5")  # no ordinary call logs anything at this level
CANCELLED = b"Received a CancelRequest message."
NO_THREAD = b"Unable to start new thread. "
REQUEST_FAILED = re.compile(
    rb"omniORB: \(\d+\) [-\d :.]+: (Warning: method '.*' raised an |Error: upcall raised)", re.DOTALL
)

_LogFunction = ctypes.CFUNCTYPE(None, c_char_p)
_set_log_function = function(SET_LOG_FUNCTION, None, _LogFunction)
_delete_buffer = function("_ZN4omni17giopStream_Buffer12deleteBufferEPS0_", None, c_size_t)
_WORKER_CLASS = address_of("_ZTVN4omni10giopWorkerE") + 16  # its table of virtual functions
transport_lock = c_void_p.from_address(address_of("_ZN4omni17omniTransportLockE"))

_installed: list[object] = []  # the ORB calls these for as long as the process lives


# ---- Messages that the ORB would handle again for ever ----


def watch_log(on_no_thread: Callable[[], None]) -> None:
    """Call this before the ORB starts with LOG_OPTIONS. Its log is the only hook, and is dropped."""

    def on_message(message: bytes) -> None:
        try:
            if message.endswith(b": %b\n" % CANCELLED):
                _drop_cancel_request()
            elif REQUEST_FAILED.match(message):
                end_connection()
            elif b": " + NO_THREAD in message:
                on_no_thread()
        except SystemError:  # omniORBpy logs its own failures with their exception still set
            pass

    _installed.append(log_function := _LogFunction(on_message))
    _set_log_function(log_function)


def _strand_served() -> int:
    """The connection that this thread of the ORB's is working on, or 0."""
    tasks = (pointer_at(requests.this_thread() + offset).value for offset in (TASK_AT, TASK_AT + 8))
    worker = next((task for task in tasks if task and pointer_at(task).value == _WORKER_CLASS), 0)
    return worker and pointer_at(worker + WORKER_STRAND_AT).value


def end_connection() -> None:
    """Call this on a thread whose request has failed inside the ORB. The connection ends after its reply.

    omniORB would keep the request as its input and fail on it again for ever. A target given as a profile
    or a reference, not as a key, does that.
    """
    if strand := _strand_served():
        c_int.from_address(strand + requests.STRAND_STATE_AT).value = _DYING


def _drop_cancel_request() -> None:
    """Call this on the thread that is handling a CancelRequest.

    After one that ends a partly sent request, as Java's ORB sends, omniORB keeps the message as its input and
    would handle it again for ever.
    """
    if not (strand := _strand_served()):
        return
    streams = strand + STREAMS_AT
    first, last = pointer_at(streams).value, pointer_at(streams + 8).value
    stream = first - LINK_AT
    if first == last and c_int.from_address(stream + MESSAGE_TYPE_AT).value == _CANCEL_REQUEST:
        buffer = pointer_at(stream + INPUT_AT)
        if buffer.value:
            _delete_buffer(buffer.value)
            buffer.value = 0


# ---- A lock that the ORB takes twice ----


def make_transport_lock_recursive() -> None:
    """Call this right after ORB_init, before any connection.

    omniORB holds that lock while it skips a GIOP 1.0 or 1.1 reply that nobody asked for, and takes it again
    if the connection fails meanwhile. Every call of the process would then hang.
    """
    attributes = (ctypes.c_long * 2)()
    loaded.pthread_mutexattr_init(attributes)
    loaded.pthread_mutexattr_settype(attributes, _MUTEX_RECURSIVE)
    loaded.pthread_mutex_init(transport_lock, attributes)


# ---- Names that are not UTF-8 ----

garbled: dict[int, tuple[int, int]] = {}  # by thread, the request that had such a name among its arguments

_ORB_MODULES = re.compile(r"omniORB(\..*)?|.*_idl")


def survive_garbled_names() -> None:
    """omniORBpy makes a str of each operation name and type id, and crashes if that fails.

    So its own decoding gets U+FFFD in place of an error. Everyone else's stays strict.
    """
    codecs.register_error("strict", _replace_for_orb)
    sys.unraisablehook = _report_unraisable


def has_garbled_argument() -> bool:
    """Of the current request. There is no need to ask while `garbled` is empty."""
    identity = garbled.pop(get_ident(), None)
    return bool(identity and (request := requests.current_request()) and request.identity == identity)


def _report_unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """Python 3.13 prints a traceback when the ORB looks up such an exception id. The call fails anyway."""
    if failure.exc_type is not UnicodeDecodeError or "PyDict_GetItemString" not in str(failure.err_msg):
        sys.__unraisablehook__(failure)


def _replace_for_orb(error: UnicodeError) -> tuple[str, int]:
    caller = sys._getframe().f_back  # none on a thread of the ORB's, before or after the servant
    if not isinstance(error, UnicodeDecodeError) or (
        caller and not _ORB_MODULES.fullmatch(caller.f_globals.get("__name__", ""))
    ):
        raise error
    if not caller and (request := requests.current_request()):
        garbled[get_ident()] = request.identity
    return "\ufffd", len(error.object)
