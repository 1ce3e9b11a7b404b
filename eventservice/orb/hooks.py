"""omniORB's own hooks. They are public, but each acts on every call of the process and cannot be removed."""

from collections.abc import Callable

import omniORB
from omniORB import interceptors


def before_each_request(check: Callable[[], None]) -> None:
    """Call this before the ORB starts. A system exception from `check` refuses the request."""
    interceptors.addServerReceiveRequest(lambda *_: check())


def before_each_request_from(check: Callable[[str], None]) -> None:
    """As `before_each_request`, with the caller's HOST:PORT."""
    interceptors.addServerReceiveRequest(lambda _name, _contexts, peer: check(_peer(peer["address"])), True)


def on_exception_sent(notice: Callable[[str, str], None]) -> None:
    """Call this before the ORB starts. `notice` gets the operation and the exception's repository id."""
    interceptors.addServerSendException(lambda operation, _contexts, exception: notice(operation, exception))


def on_connection_event(notice: Callable[[int, str], None]) -> None:
    """`notice` gets one of omniORB.ConnectionInfo's events and HOST:PORT, on the thread that met it."""
    omniORB.registerConnectionInfoFn(lambda event, _is_error, address, _info: notice(event, _peer(address)))


def never_retry_calls() -> None:
    """By default the ORB retries for ever when a forwarded call fails."""
    omniORB.installTransientExceptionHandler(None, lambda *_: False)


def _peer(address: str) -> str:
    return address.removeprefix("giop:tcp:")
