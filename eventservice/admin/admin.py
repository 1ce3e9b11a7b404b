"""The admin object. Arguments and results are JSON, so that it works the same through a socket."""

import struct
from typing import Any

from eventservice.admin.base import Json, unlocked
from eventservice.admin.browsing import Browsing
from eventservice.admin.configuring import Configuring
from eventservice.admin.copying import Copying
from eventservice.admin.document import Documents
from eventservice.admin.moving import Moving
from eventservice.admin.watching import Watching
from eventservice.core.records import NOTIFICATION, OMNIEVENTS
from eventservice.errors import CommandError, Refused

FACTORY_TYPES = {
    NOTIFICATION: "IDL:omg.org/CosNotifyChannelAdmin/EventChannelFactory:1.0",
    OMNIEVENTS: "IDL:omni/omniEvents/EventChannelFactory:1.0",
}


class Admin(Configuring, Documents, Watching, Browsing, Moving, Copying):
    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Run the named method, with the lock or the turn that it needs."""
        method, service = getattr(self, name), self._service
        mode = getattr(method, "mode", "")
        try:
            if mode == "unlocked":
                return method(**arguments)
            return (service.run_exclusive if mode == "exclusive" else service.run)(method, **arguments)
        except Refused as refusal:
            raise CommandError(str(refusal)) from refusal
        except (struct.error, UnicodeDecodeError, LookupError) as error:
            if isinstance(error, KeyError | IndexError):
                raise
            raise CommandError(
                f"the store in {self._home.path} is damaged ({error}); restore a backup"
            ) from error

    @unlocked
    def reference(self, *, path: str) -> str:
        """Of a channel, or of a factory by its key.

        With the service down, the caller must have started the ORB with the service's addresses and code set.
        """
        from eventservice.stubs import ES
        from eventservice.wire import start_orb

        key = path if path in FACTORY_TYPES else self._channel(path).key
        orb = start_orb()
        poa = orb.resolve_initial_references("omniINSPOA")
        repository_id = FACTORY_TYPES.get(key, ES.EventChannel._NP_RepositoryId)
        return str(orb.object_to_string(poa.create_reference_with_id(key.encode(), repository_id)))

    @unlocked
    def own_status(self) -> Json:
        """A standby passes `status` on to the leader, but answers this itself."""
        return self.status()

    @unlocked
    def make_independent(self) -> None:
        if not self._running:
            raise CommandError(f"the service is not running; first {self._home.command('esstart')}")
        self._running.origin.make_independent()

    @unlocked
    def stop(self, *, gently: bool) -> None:
        if self._running:
            self._running.stop(gently=gently)
