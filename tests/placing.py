"""A plain ES::Session client that uses order keys and delays, and a wall clock that a test can set."""

import random
import time
from pathlib import Path

from eventservice.stubs import ES
from tests.harness import to_any
from tests.notify import ticks

import CosNotification

UTC_EPOCH = 12_219_292_800  # TimeBase::UtcT counts from 1582
SHIFT_THE_CLOCK = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: float(offset.read_text()) + real()
"""


def start_time(seconds):
    """A header for an event that is due this long from now."""
    return {"StartTime": ticks(UTC_EPOCH + time.time() + seconds)}


class Session:
    def __init__(self, service, name="", source="", subscription="", where=""):
        options = ES.SourceOptions(subscription, where, 0)
        factory = service.object("EventService", ES.Service).full_reference()
        opened = factory.open_session_with(name, source, random.getrandbits(64), options)
        self.handle, self._number = opened.handle, opened.last_number

    def commit(self, confirmed=(), sent=(), places=()):
        self._number += 1
        work = ES.Work(self._number, [each.id for each in confirmed], [], [], list(sent), 0, [], [])
        self.handle.commit_placed(work, list(places), 0, 0)

    def push(self, channel, data, order_key="", delay=0):
        structured = isinstance(data, CosNotification.StructuredEvent)
        body = ES.Event(ES.STRUCTURED_FORM, data) if structured else ES.Event(ES.ANY_FORM, to_any(data))
        self.commit(
            sent=[ES.Outgoing(channel, "", body)], places=[ES.Placement(order_key, int(delay * 1000))]
        )

    def take(self, max_events=100, seconds=0):
        """Receive and commit. Returns the events' values."""
        received = self.handle.receive(max_events, int(seconds * 1000))
        self.commit(received)
        return values(received)


def values(received):
    bodies = (each.body._v for each in received)
    return [getattr(body, "remainder_of_body", body).value() for body in bodies]


class WallClock:
    """Of a service that has yet to be started. As when a machine's clock is set, its other clocks go on.

    libfaketime cannot do this: when it leaves the monotonic clock alone, Python's sleep fails.
    """

    def __init__(self, service):
        folder = Path(f"{service.home.path}.clock")
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(SHIFT_THE_CLOCK)
        self._file = folder / "offset"
        self.set(0)
        service.env["PYTHONPATH"] = str(folder)

    def set(self, seconds_ahead):
        draft = self._file.with_suffix(".new")
        draft.write_text(str(seconds_ahead))
        draft.replace(self._file)
