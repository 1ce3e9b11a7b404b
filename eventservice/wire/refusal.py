"""Why a payload cannot be carried, and how its sender and the log hear of it."""

import threading

from omniORB import CORBA

from eventservice import log
from eventservice.errors import Cause
from eventservice.orb import hooks


class Unsupported(Exception):
    """The payload is malformed, or would not come back as it went in."""

    cause = Cause.UNSUPPORTED_PAYLOAD


class TooIntricate(Unsupported):
    """The payload would cost out of proportion to its size."""

    cause = Cause.EVENT_TOO_DEEP


class _Thread(threading.local):
    has_logged = False


_thread = _Thread()
_DECODING_ERRORS = {CORBA.MARSHAL._NP_RepositoryId, CORBA.DATA_CONVERSION._NP_RepositoryId}


def refusal(problem: Unsupported) -> Exception:
    """Log the problem, and give the system exception to raise.

    Raised from a descriptor's constructor, it stops the ORB's decoding and goes to the caller as it is.
    """
    log.warning("payload_refused", reason=problem)
    _thread.has_logged = True
    exception: Exception = getattr(CORBA, problem.cause.exception)(problem.cause.minor, CORBA.COMPLETED_NO)
    return exception


def log_orb_refusals() -> None:
    """Also log the pushes that the ORB turns down by itself, such as invalid UTF-8. Call before ORB_init."""
    hooks.on_exception_sent(_exception_sent)


def _exception_sent(operation: str, exception_id: str) -> None:
    has_logged, _thread.has_logged = _thread.has_logged, False
    if (
        exception_id in _DECODING_ERRORS
        and not has_logged
        and operation.startswith(("push", "send", "commit"))
    ):
        name = exception_id.removeprefix("IDL:omg.org/CORBA/").removesuffix(":1.0")
        refusal(Unsupported(f"the ORB met {name} in {operation}"))
        _thread.has_logged = False
