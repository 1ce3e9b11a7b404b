"""An application's connection to one event service."""

import os
import threading
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from eventservice.client.databases.choice import DatabaseArgument, Databases
from eventservice.client.errors import check_constraint, check_handler
from eventservice.client.link import Link
from eventservice.client.outgoing import Keyed, OrderKey, Outgoing, outgoing
from eventservice.client.proxies import Consumer, Supplier
from eventservice.client.retry import RetryPolicy
from eventservice.client.session import Sender, SourceOptions
from eventservice.client.transaction import Handler
from eventservice.client.worker import Counts, Worker
from eventservice.times import parse_time

MAX_NAME_BYTES = 64
MAX_BATCH = 10_000
MAX_TIME = 1 << 38  # seconds since 1970; after the year 9999
PATIENCE_SECONDS = 30


def connect(
    address: str = "127.0.0.1:11169", *, patience: float = PATIENCE_SECONDS, timeout: float | None = None
) -> "Service":
    """Connect to HOST:PORT, or to whichever of "H1:P1,H2:P2" serves.

    This call and each push keep trying for `patience` seconds while the service is away. `timeout` is how
    long one call may take, beyond its wait for events.
    """
    return Service(Link(address, timeout, RetryPolicy(patience)), patience)


def check_name(name: str | None) -> None:
    if name is not None and not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise ValueError(f"a name is 1 to {MAX_NAME_BYTES} bytes of printable text, not {name!r}")


def _since_ms(since: str | float | datetime | None) -> int:
    if since is None:
        return 0
    if isinstance(since, str):
        since = parse_time(since)
    elif isinstance(since, datetime):
        since = since.timestamp()
    if not (isinstance(since, int | float) and abs(since) < MAX_TIME):
        raise ValueError(f"since is a datetime, seconds since 1970, or text such as '90m', not {since!r}")
    return max(int(since * 1000), 1)  # 0 would mean now


class Service:
    """Threads may share one."""

    def __init__(self, link: Link, patience: float = PATIENCE_SECONDS) -> None:
        self.link = link
        self.sender = Sender(link)
        self._patience = patience
        self._clients: list[Supplier | Consumer] = []

    def push(
        self,
        channel: str,
        data: object,
        key: str | None = None,
        *,
        order_key: OrderKey = None,
        delay: float = 0,
    ) -> bool:
        """Store one event, once. If the channel remembers `key`, nothing is stored and this is False.

        Events with one `order_key` are consumed in order. No consumer gets the event for `delay` seconds.
        """
        return bool(self.send([outgoing(channel, data, key, self.link.codeset, order_key, delay)]))

    def push_many(
        self, channel: str, events: Iterable[object], *, order_key: OrderKey = None, delay: float = 0
    ) -> int:
        """Push all the events in one commit, or none, and return how many were stored.

        `Keyed(data, key, order_key, delay)` gives one event its own.
        """
        if isinstance(events, str | bytes | dict):
            raise TypeError("push_many takes a list of events; use push for one")
        codeset = self.link.codeset

        def one(event: object) -> Outgoing:
            if not isinstance(event, Keyed):
                return outgoing(channel, event, None, codeset, order_key, delay)
            its_order_key = order_key if event.order_key is None else event.order_key
            its_delay = delay if event.delay is None else event.delay
            return outgoing(channel, event.data, event.key, codeset, its_order_key, its_delay)

        sent = list(map(one, events))
        return self.send(sent) if sent else 0

    def send(self, events: Sequence[Outgoing]) -> int:
        """Commit the events, and return how many were stored."""
        return self.sender.send(events, RetryPolicy(self._patience))

    def describe(self, channel: str) -> Any:
        """The channel's ES::ChannelInfo. Raises NoSuchChannel."""
        return RetryPolicy(self._patience).call(self.link.service.call, "describe", channel)

    def process(
        self,
        channel: str,
        handler: Handler,
        name: str | None = None,
        batch: int = 1,
        database: DatabaseArgument | Sequence[str] | None = None,
        until_idle: float | None = None,
        *,
        limit: int | None = None,
        stop: threading.Event | None = None,
        keep_alive: bool = False,
        subscription: str | None = None,
        where: str | None = None,
        since: str | float | datetime | None = None,
    ) -> Counts:
        """Call `handler(event, tx)` for each event, and commit what it did exactly once.

        Returns after `until_idle` seconds with nothing to do, once `limit` events are processed or dead,
        when `stop` is set, or on SIGTERM or Ctrl-C. With `keep_alive`, a handler may outlast -ltrntime.

        On MultiCast, workers that give one `subscription` compete for its events, and a new subscription
        starts in history at `since`. `where` is a constraint in the filter language.
        """
        databases = Databases(database)
        check_handler(handler)
        check_name(name)
        check_name(subscription)
        check_constraint(where)
        options = SourceOptions(subscription or "", where or "", _since_ms(since))
        if databases and name is None:
            raise ValueError("a worker with a database needs name=, by which its work is recovered")
        if not (isinstance(batch, int) and 1 <= batch <= MAX_BATCH):
            raise ValueError(f"batch must be from 1 to {MAX_BATCH}, not {batch!r}")
        if min(until_idle or 0, limit or 0) < 0:
            raise ValueError("until_idle and limit cannot be negative")
        retry = RetryPolicy(stop=stop, who=f"the worker on {channel!r}")
        with retry.stopping_on_signals():
            worker = Worker(self.link, channel, handler, batch, limit, until_idle, retry)
            return worker.run(name or "", options, databases, keep_alive)

    def supplier(self, channel: str, *, structured: bool = False) -> Supplier:
        self._clients.append(supplier := Supplier(self.link, channel, structured))
        return supplier

    def consumer(
        self,
        channel: str,
        *,
        structured: bool = False,
        keep: str | os.PathLike[str] | None = None,
        where: str | None = None,
        subscription: str | None = None,
    ) -> Consumer:
        """With `subscription`, it attaches to that named subscription, which must exist.

        With `keep`, the proxy's reference is saved in that file, and a later call resumes from it.
        """
        check_constraint(where)
        check_name(subscription)
        if keep and subscription:
            raise ValueError("a named subscription keeps its events by itself; leave out keep=")
        consumer = Consumer(self.link, channel, structured, Path(keep) if keep else None, where, subscription)
        self._clients.append(consumer)
        return consumer

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()
        self.sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
