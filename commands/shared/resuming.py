"""Pushing a file so that the same command, after an interruption, goes on where it stopped.

The push has a session that is named after the file, and the service stores a session's last commit number
with that commit's events. So each number also says which part of the file its commit holds.
"""

import hashlib
import io
import os
import signal
import stat
from collections.abc import Sequence
from typing import Any

from omniORB import CORBA

from eventservice.client import errors
from eventservice.client.link import Link
from eventservice.client.outgoing import Outgoing
from eventservice.client.retry import RetryPolicy
from eventservice.client.service import PATIENCE_SECONDS
from eventservice.client.session import NotCommitted, Session
from eventservice.errors import Cause, CommandError, Fenced
from eventservice_commands.shared.output import note

# A number is, from its high bits to its low: a serial number, the lines pushed before, the lines it pushes.
_BEFORE_BITS, _COUNT_BITS = 32, 10


def session_name(source: io.BufferedIOBase, *options: object) -> str | None:
    """The same for as long as the file is unchanged. None for a pipe, whose input never comes twice."""
    file = os.fstat(source.fileno())
    if not (stat.S_ISREG(file.st_mode) and file.st_size):
        return None
    identity = file.st_ino, file.st_size, file.st_mtime_ns, source.tell(), options
    return f"espush-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"


class FilePush:
    def __init__(self, link: Link, name: str) -> None:
        """Fences an earlier run that is still alive."""
        self._session = Session(link, name, "", RetryPolicy(PATIENCE_SECONDS))
        last = self._session.number - 1
        rest, count = divmod(last, 1 << _COUNT_BITS)
        self._serial, before = divmod(rest, 1 << _BEFORE_BITS)
        self.done = before + (count if count and self._settle(last) else 0)  # lines that are not blank

    def _settle(self, number: int) -> bool:
        return bool(RetryPolicy(PATIENCE_SECONDS).call(self._session.remote.call, "settle", number))

    def _next_number(self, before: int, count: int) -> int:
        self._serial += 1
        return (self._serial << _BEFORE_BITS | before) << _COUNT_BITS | count

    def send(self, events: Sequence[Outgoing]) -> int:
        """Commit the file's next events, and return how many they are."""
        session = self._session
        session.retry = RetryPolicy(PATIENCE_SECONDS)
        count = min(len(events), (1 << _COUNT_BITS) - 1)  # only --atomic sends more, and that is all or none
        while True:
            session.number = self._next_number(self.done, count)
            try:
                session.send(events)
            except NotCommitted as failure:
                error: Any = failure.error
                if isinstance(error, Fenced):
                    raise CommandError(
                        "the same command was started again, and that run has taken over"
                    ) from None
                passing = errors.is_outage(error) or errors.cause(error) is Cause.ROLLED_BACK
                if not (passing and session.retry.pause(error)):
                    error.completed = CORBA.COMPLETED_NO
                    raise error from None
            else:
                self.done += count
                return len(events)

    def finish(self) -> None:
        """From now on, the same command pushes the whole file again."""
        # The work is done, so nothing here may fail the command: its user would run it again.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            self._settle(self._next_number(0, 0))
        except (CORBA.SystemException, Fenced):
            note("espush: all is pushed, but that may not be on record; to push the file again, touch it")
        self._session.close()
