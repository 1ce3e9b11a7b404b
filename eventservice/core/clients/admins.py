"""One channel's admins."""

from collections.abc import Callable, Mapping, Sequence

from eventservice import log
from eventservice.core.channel.channel import Channel
from eventservice.core.clients.presence import DORMANT
from eventservice.core.clients.proxy import Proxy
from eventservice.core.notification.endpoint import Admin
from eventservice.core.notification.filter import Filter
from eventservice.core.records import DEFAULT_ADMIN, ROLES, AdminRecord, Role
from eventservice.core.timers import Timer
from eventservice.errors import Cause, Refused

MAX_ADMINS = 10_000  # of one channel
FORGET_SECONDS = 30 * 86_400  # of silence, after which a supplier or an admin that holds nothing is removed


def members(admin: Admin) -> list[Proxy]:
    return [each for each in admin.members.values() if isinstance(each, Proxy)]


class Admins:
    def __init__(
        self, channel: Channel, filters: Mapping[str, Filter], disconnect: Callable[[list[Proxy], str], None]
    ) -> None:
        self._channel = channel
        self._filters = filters
        self._disconnect = disconnect
        self.all: dict[tuple[Role, int], Admin] = {}
        self._timer = Timer(channel.runtime.timers, self._forget, writes_records=True)
        for role in ROLES:
            self.load(AdminRecord(id=DEFAULT_ADMIN, role=role))

    def new(self, role: Role, either: bool, subscription: int) -> Admin:
        channel = self._channel
        channel.check_open()
        if len(self.all) >= MAX_ADMINS:  # many clients make one at each start, and never destroy it
            self.remove(self._idle(channel.limits.contime)[: MAX_ADMINS // 100 + 1])
            if len(self._made()) + len(ROLES) >= MAX_ADMINS:
                raise Refused(Cause.TOO_MANY_CLIENTS)
        record = AdminRecord(
            id=channel.record.last_node + 1, role=role, either=either, subscription=subscription
        )
        rows = {channel.keys.admin(role, record.id): record.encode()}
        channel.save_parts({**rows}, grows=True, new_id=True, drains=role == "consumer")
        return self.load(record)

    def load(self, record: AdminRecord) -> Admin:
        admin = self.all[record.role, record.id] = Admin(self._channel, self._filters, record)
        if not record.is_default:
            self._timer.start_in(FORGET_SECONDS)
        return admin

    def destroy(self, admin: Admin) -> None:
        if admin.record.is_default:
            raise Refused(Cause.WRONG_MODEL, "the default admin holds other clients' proxies")
        self.remove([admin], "its admin was destroyed")

    def remove_empty(self) -> int:
        self.remove(empty := [each for each in self._made() if not each.members])
        return len(empty)

    def remove(self, admins: Sequence[Admin], reason: str = "") -> None:
        """With a `reason`, their clients are told."""
        self._disconnect([proxy for admin in admins for proxy in members(admin)], reason)
        self._channel.save_parts({admin.row_key: None for admin in admins})
        self.unload(admins)
        if admins:
            log.info("admins_removed", channel=self._channel.path, count=len(admins))

    def unload(self, admins: Sequence[Admin]) -> None:
        for admin in admins:
            admin.release_filters()
            del self.all[admin.record.role, admin.record.id]

    def close(self) -> None:
        self.unload(list(self.all.values()))
        self._timer.stop()

    def _made(self) -> list[Admin]:
        """By clients."""
        return [each for each in self.all.values() if not each.record.is_default]

    def _idle(self, seconds: float) -> list[Admin]:
        """Those that have had only dormant proxies, or none, and no call for this long. Longest first."""
        before = self._channel.runtime.now() - seconds

        def is_idle(proxy: Proxy) -> bool:
            return (
                proxy.presence.state is DORMANT
                and not proxy.is_callback
                and proxy.presence.last_seen <= before
            )

        idle = [
            each for each in self._made() if each.last_used <= before and all(map(is_idle, members(each)))
        ]
        return sorted(idle, key=lambda admin: admin.last_used)

    def _forget(self) -> None:
        self.remove(self._idle(FORGET_SECONDS))
        if self._made():
            self._timer.start_in(FORGET_SECONDS / 30)
