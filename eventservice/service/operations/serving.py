"""What esweb asks for its own use. It polls for all its clients at once, so none of them costs a thread."""

import secrets
from base64 import b64encode
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import Empty
from typing import Any

from eventservice.core.channel.channel import Channel
from eventservice.core.log.entry import MARK, Entry
from eventservice.core.queue.queue import Queue
from eventservice.core.schema import SHARED
from eventservice.core.subscription.consumer import Call
from eventservice.errors import CommandError, NoSuchChannel
from eventservice.service.operations.base import Json, exclusive, unlocked
from eventservice.service.operations.named import NamedDocuments
from eventservice.service.operations.tap import keep_tapping, tapped
from eventservice.service.operations.tokens import KIND

WAIT_SECONDS = 0.05  # for activity; not every change ends the wait
PAGE = 256  # ids
PAGE_BYTES = 256 << 10  # of payloads, beyond the first
VOLATILE_REACH = 10_000  # ids; a volatile log can be read only by trying each


class Serving(NamedDocuments):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._run = secrets.token_hex(8)
        self._waits: dict[str, Call] = {}  # by watcher

    @unlocked
    def admission(self, *, tokens: list[str], paths: Sequence[str]) -> Json:
        """Of these tokens and channels, those that exist. `run` changes with each start or take-over."""
        self._engine.check_lease()
        channels = {}
        for path in paths:
            if channel := self._channel_or_none(path):  # its record and limits are only ever replaced whole
                channels[path] = {
                    "token": channel.record.token,
                    "ptp": channel.record.ptp,
                    "supallow": ",".join(map(str, channel.limits.supallow)),
                    "conallow": ",".join(map(str, channel.limits.conallow)),
                }
        return {
            "run": self._run,
            "codeset": self._broker.record.stored_codeset,
            "tokens": self._documents_named(KIND, tokens),
            "channels": channels,
        }

    def _channel_or_none(self, path: str) -> Channel | None:
        with suppress(NoSuchChannel):
            return self._broker.channel(path)
        return None

    def activity(
        self,
        *,
        queues: Sequence[Sequence[str]],
        logs: Sequence[str],
        known: Json | None = None,
        watcher: str = "",
    ) -> Json:
        """For each channel and subscription, None if no event is ready, or else counts that show a change.

        For each log, the id that its next entry will get; 0 if the channel has gone.
        If the answer is `known` already, it first waits a moment for events, or for the watcher's `end_wait`.
        """
        channels = [*map(self._channel_or_none, logs)]
        for channel in filter(None, channels):
            keep_tapping(channel)
        found = [self._queue(*each) for each in queues]
        answer = {
            "queues": [_readiness(*each) if each else [] for each in found],
            "logs": [channel.ledger.next_id if channel else 0 for channel in channels],
        }
        if answer != known:
            return answer
        signal = self._engine.platform.signal()
        call = self._waits[watcher] = Call(lambda: signal.put(None), "")
        with suppress(Empty), ExitStack() as stack:
            stack.callback(self._waits.pop, watcher, None)
            for _, queue in filter(None, found):
                queue.waiters.add(call, watching=True)
                stack.callback(queue.waiters.remove, call)
            for channel in filter(None, channels):
                channel.log.listeners[call.wake] = None
                stack.callback(lambda log: log.listeners.pop(call.wake, None), channel.log)
            self._engine.unlocked(signal.get, timeout=WAIT_SECONDS)
        return self.activity(queues=queues, logs=logs)

    def end_wait(self, *, watcher: str) -> None:
        if call := self._waits.get(watcher):
            call.wake()

    def _queue(self, path: str, name: str) -> tuple[Channel, Queue] | None:
        if not (channel := self._channel_or_none(path)):
            return None
        subscriptions = self._broker.clients_of(channel).subscriptions
        found = subscriptions.by_id.get(SHARED) if channel.record.ptp else subscriptions.by_name.get(name)
        return (channel, found.queue) if found else None

    @unlocked
    def read_log(self, *, path: str, start: int, stop: int) -> Json:
        """The first events that became due from the position `start` to before `stop`, ended or not.

        None stands where some may be missing. `next` is where to go on.
        """
        channel = self._channel(path)
        page, stop = _page(channel, start, stop)
        delayed = channel.log.get((each.link, False) for each in page if each.flags & MARK)
        # Dead letters and moves use up ids too. Only history knows that an id with no entry was no event's.
        history = channel.history
        whole_from = (
            max(history.complete_from, history.due_from) if channel.persistent and history.keep else stop
        )
        due: list[Entry | None] = []
        size = 0
        for entry in page:
            due += [None] * (start < min(entry.id, whole_from))
            start = entry.id + 1
            event = delayed.get(entry.link) if entry.flags & MARK else entry
            if not event or event.damaged:
                due.append(None)
            elif event.position == entry.id and event.is_original:
                due.append(event)
                if (size := size + event.size) >= PAGE_BYTES:
                    stop = start
                    break
        due += [None] * (start < min(stop, whole_from))
        payloads = iter(channel.log.payloads([*filter(None, due)]))
        return {"next": stop, "events": [each and _row(each, next(payloads)) for each in due]}

    def relay_session(self, *, token: str, holder: str) -> None:
        """esweb has opened this session for the holder of an HTTP token."""
        if session := self._broker.sessions.by_token.get(token):
            session.relayed_for = f"token:{holder}"
            if session.reader and not session.reader.channel.removed:
                session.read_from(self._broker.clients_of(session.reader.channel), session.reader)

    @exclusive
    def session_outcome(self, *, store_id: str, token: str, number: int, leave: bool) -> bool | None:
        """Whether a session has committed this number or a later one. None if that is no longer known.

        With `leave` it rolls back and gives up its place among the consumers, so that "no" is final. Unlike
        `settle` and `close`, this spares the work of a later number, and the session stays for -keytime.
        """
        self._engine.flush()
        session = self._broker.sessions.by_token.get(token)
        if not session or session.record.name or store_id != self._broker.record.store_id:
            return None
        if session.committing and not session.committing.done:
            raise CommandError("the commit is still being written; try again")
        committed = session.record.committed >= number
        if leave and not (committed and session.participant.transaction):
            session.leave("its HTTP client is done")
        return committed


def _readiness(channel: Channel, queue: Queue) -> list[int] | None:
    counts = [channel.ledger.next_id, queue.length, len(queue.in_flight), len(queue.delayed)]
    return counts if queue.has_ready or queue.delayed else None  # in an outage, a look sends the probe


def _page(channel: Channel, start: int, stop: int) -> tuple[list[Entry], int]:
    """The first entries in this range of ids, and the id that it has read up to."""
    if channel.persistent and not channel.log.tap:
        page = channel.log.page(start, stop, PAGE)
        return page, page[-1].id + 1 if len(page) == PAGE else stop
    first = max(start, stop - VOLATILE_REACH)
    if channel.persistent and (stored := channel.log.page(start, first, 1)):
        first = stored[0].id
    ids = range(first, min(stop, first + PAGE))
    found = channel.log.find(ids) | tapped(channel, ids)
    return [found[each] for each in sorted(found)], ids.stop


def _row(event: Entry, payload: bytes | None) -> list[Any] | None:
    if not payload:
        return None
    return [event.position, event.id, event.pushed_at, event.order_key, b64encode(payload).decode()]
