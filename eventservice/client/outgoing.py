"""An event on its way to a channel, with its key, order key and delay."""

import math
import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from eventservice.client.events import Event, session_body_of
from eventservice.errors import NoSuchChannel

MAX_ORDER_KEY = 1024
MAX_DELAY_SECONDS = 366 * 86_400
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")  # the ORB cannot carry NUL or half a surrogate pair

OrderKey = str | int | None


class Keyed(NamedTuple):
    """An event for `push_many`, with what `push` takes as arguments."""

    data: Any
    key: str | None = None
    order_key: OrderKey = None
    delay: float | None = None


_SPECIAL = Keyed, Event  # these can bring their own keys


class Outgoing(NamedTuple):
    """The ORB takes this both as an ES::Outgoing and as its ES::Placement."""

    channel: str
    key: str
    body: Any
    order_key: str
    delay_ms: int


_new_outgoing = partial(tuple.__new__, Outgoing)  # its own constructor is written in Python


def outgoing(
    channel: str, data: object, key: str | None, codeset: str, order_key: OrderKey = None, delay: float = 0
) -> Outgoing:
    """A received event keeps its order key, unless it is given another."""
    _check_channel(channel)
    if key is not None and not (isinstance(key, str) and key and not _UNSENDABLE.search(key)):
        raise ValueError(f"a key is valid text that is not empty and holds no NUL, not {key!r}")
    if isinstance(data, Keyed):  # as a tuple, it would be sent whole
        raise TypeError("a Keyed is for push_many; give push the data, and the key as key=")
    if order_key is not None:
        order_key = _checked_order_key(order_key)
    elif isinstance(data, Event):
        order_key = data.order_key
    delay_ms = milliseconds("delay", delay) if delay else 0
    return _new_outgoing((channel, key or "", session_body_of(data, codeset), order_key or "", delay_ms))


def outgoing_many(
    channel: str, events: Iterable[object], codeset: str, order_key: OrderKey, delay: float
) -> list[Outgoing]:
    if isinstance(events, str | bytes | dict):
        raise TypeError("push_many takes a list of events; use push for one")

    _check_channel(channel)
    checked_order_key = "" if order_key is None else _checked_order_key(order_key)
    delay_ms = milliseconds("delay", delay) if delay else 0

    def special(event: Keyed | Event) -> Outgoing:
        data, key, its_order_key, its_delay = event if isinstance(event, Keyed) else Keyed(event)
        its_order_key = order_key if its_order_key is None else its_order_key
        return outgoing(channel, data, key, codeset, its_order_key, delay if its_delay is None else its_delay)

    return [
        special(each)
        if isinstance(each, _SPECIAL)
        else _new_outgoing((channel, "", session_body_of(each, codeset), checked_order_key, delay_ms))
        for each in events
    ]


def milliseconds(name: str, seconds: object) -> int:
    """Rounds up, so that nothing comes early."""
    if not (isinstance(seconds, int | float) and 0 <= seconds <= MAX_DELAY_SECONDS):
        raise ValueError(f"{name} must be from 0 to {MAX_DELAY_SECONDS} seconds, not {seconds!r}")
    return math.ceil(seconds * 1000)


def _check_channel(channel: object) -> None:
    if not isinstance(channel, str):
        raise TypeError(f"a channel is named by a str such as 'shop/orders', not by {channel!r}")
    if _UNSENDABLE.search(channel):
        raise NoSuchChannel(ascii(channel))


def _checked_order_key(given: object) -> str:
    key = str(given) if type(given) is int else given
    if not (isinstance(key, str) and 0 < len(key) <= MAX_ORDER_KEY and not _UNSENDABLE.search(key)):
        raise ValueError(
            f"an order key is a whole number, or 1 to {MAX_ORDER_KEY} characters with no NUL, "
            f"not {given!r:.80}"
        )
    return key
