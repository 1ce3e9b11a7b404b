"""What the service's exceptions mean for an HTTP client."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from omniORB import CORBA

from eventservice.client import errors
from eventservice.errors import Cause, Fenced, NoSuchChannel
from eventservice.network import is_among, networks
from eventservice.web.admin_link import Json
from eventservice.web.holders import Holder
from eventservice.web.problems import Problem

_STATUSES = {
    Cause.NOT_ALLOWED: 403,
    Cause.EVENT_TOO_LARGE: 413,
    Cause.TRANSACTION_TOO_LARGE: 413,
    Cause.BAD_ARGUMENT: 422,
    Cause.EVENT_TOO_DEEP: 422,
    Cause.UNSUPPORTED_PAYLOAD: 422,
    Cause.UNSUPPORTED_QOS: 422,
    Cause.CHANNEL_FULL: 429,
    Cause.TOO_MANY_CLIENTS: 429,
    Cause.TOO_MUCH_UNCOMMITTED: 429,
    Cause.DISK_FULL: 507,
    Cause.OVER_QUOTA: 507,
}
_networks = lru_cache(1024)(networks)


def problem_of(error: Exception) -> Problem:
    if isinstance(error, NoSuchChannel):
        return Problem(404, f"no such channel {error.name}; GET /v1/channels lists them")
    if isinstance(error, Fenced):
        return Problem(409, "an operator has removed the subscription")
    cause, words = errors.cause(error), errors.explain(error)
    if cause is Cause.NOT_ALLOWED:
        words = "esweb's own address is not allowed; add it to -allow, -supallow or -conallow"
    if isinstance(error, CORBA.TRANSIENT | CORBA.COMM_FAILURE):
        status = 503
    else:
        status = _STATUSES.get(cause, 409) if cause else 422 if errors.is_bad_event(error) else 503
    return Problem(status, words, cause.name if cause else None)


@contextmanager
def as_problems() -> Iterator[None]:
    try:
        yield
    except (CORBA.SystemException, NoSuchChannel, Fenced) as error:
        raise problem_of(error) from None


def check_side(holder: Holder, channels: Json, path: str, setting: str) -> Json:
    """Apply -supallow or -conallow to the client's own address, which the service never sees."""
    channel: Json | None = channels.get(path)
    if channel is None:
        raise problem_of(NoSuchChannel(path))
    if channel[setting] and not is_among(f"{holder.address}:0", _networks(channel[setting])):
        raise Problem(403, f"the -{setting} of {path} does not list {holder.address}", Cause.NOT_ALLOWED.name)
    return channel
