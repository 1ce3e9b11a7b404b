"""How a command reaches the admin object, whether the service runs or not."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Any, cast

from eventservice.admin.operators import logged_call
from eventservice.admin.transport import POLL_SECONDS, WAIT_SECONDS, Call, Connection
from eventservice.errors import DAMAGE_CURE, CommandError, Refused
from eventservice.home import Home

if TYPE_CHECKING:
    from eventservice.admin.admin import Admin
    from eventservice.service.api import Service


class _Stub:
    def __init__(self, call: Call) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Any:
        return lambda **arguments: self._call(method, arguments)


def running_status(home: Home) -> dict[str, Any] | None:
    """The status of this folder's running service, with its `role` on PostgreSQL. Never opens the store."""
    with suppress(OSError, CommandError), closing(Connection(home, WAIT_SECONDS)) as connection:
        return dict(connection.call("own_status", {}))
    return None


@contextmanager
def open_admin(home: Home) -> Iterator["Admin"]:
    """The running service's admin object, or else one in this process. Pass arguments by keyword."""
    home.create()
    deadline = time.monotonic() + WAIT_SECONDS
    # Neither the socket nor the lock is available while the service starts or stops, or another command runs.
    while time.monotonic() < deadline:
        try:
            connection = Connection(home)
        except (FileNotFoundError, ConnectionRefusedError):
            if home.database:
                from eventservice.admin.shared import SharedSystem

                with closing(SharedSystem(home, may_lead=True)) as system:
                    yield cast("Admin", _Stub(system.call))
                return
            if lock := home.lock("store"):
                with lock, _in_this_process(home) as call:
                    yield cast("Admin", _Stub(call))
                return
            time.sleep(POLL_SECONDS)
        else:
            with closing(connection):
                if home.database and not home.node_mark.exists():
                    raise CommandError(
                        f"the service in {home.path} uses that folder's store; "
                        f"unset ES_STORE, or first {home.command('esstop')}"
                    )
                yield cast("Admin", _Stub(connection.call))
            return
    raise CommandError(f"another process holds the store in {home.path} and does not answer; try again")


@contextmanager
def _in_this_process(home: Home) -> Iterator[Call]:
    from eventservice.admin.admin import Admin

    with open_service(home) as service:
        yield partial(logged_call, Admin(service, home, None).call, offline=home)


@contextmanager
def open_service(home: Home, *, must_exist: bool = False) -> Iterator["Service"]:
    """The store, loaded in this process. The caller holds its lock."""
    from eventservice.core.broker import holds_a_system
    from eventservice.service.api import Service
    from eventservice.store import open_store

    lost = Event()
    try:
        with closing(open_store(home, on_lost=lost.set)) as store:
            if must_exist and not holds_a_system(store):
                raise CommandError(f"the store in {home.path} is empty; restore another backup")
            yield Service(store, on_broken=lambda: None)
    except (CommandError, Refused) as error:
        if not lost.is_set():
            raise
        raise store_failure(home, error) from error


def store_failure(home: Home, error: BaseException) -> CommandError:
    """Report the root cause: the outer error only tells a client to call again."""
    while error.__cause__:
        error = error.__cause__
    return CommandError(f"the store in {home.path} failed ({error}); if it is damaged, {DAMAGE_CURE}")
