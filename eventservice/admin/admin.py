"""The admin object. Arguments and results are JSON, so that it works the same through a socket."""

import struct
from typing import Any

from eventservice.admin.base import Json
from eventservice.admin.browsing import Browsing
from eventservice.admin.configuring import Configuring
from eventservice.admin.copying import Copying
from eventservice.admin.document import Documents
from eventservice.admin.references import FACTORY_TYPES, reference_text
from eventservice.admin.watching import Watching
from eventservice.errors import CommandError, Refused


class Admin(Configuring, Documents, Watching, Browsing, Copying):
    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        try:
            return getattr(self, method)(**arguments)
        except Refused as refusal:
            raise CommandError(str(refusal)) from refusal
        except (struct.error, UnicodeDecodeError, LookupError) as error:
            if isinstance(error, KeyError | IndexError):
                raise
            raise CommandError(
                f"the store in {self._home.path} is damaged ({error}); restore a backup"
            ) from error

    def reference(self, *, path: str) -> str:
        """Of a channel, or of a factory by its key. With the service down, the caller starts the ORB."""
        return reference_text(path if path in FACTORY_TYPES else self._channel(path).key)

    def own_status(self) -> Json:
        """A standby passes `status` on to the leader, but answers this itself."""
        return self.status()

    def make_independent(self) -> None:
        if not self._running:
            raise CommandError(f"the service is not running; first {self._home.command('esstart')}")
        self._running.origin.make_independent()

    def stop(self, *, gently: bool) -> None:
        if self._running:
            self._running.stop(gently=gently)
