"""A service's part in a system in PostgreSQL: standing by, and answering commands in either role."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from eventservice import log
from eventservice.admin import transport
from eventservice.admin.shared import SharedSystem
from eventservice.corba.orb import published_addresses
from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice.network import is_wildcard, join_address
from eventservice.service import systemd
from eventservice.settings import DEFAULTS, Values
from eventservice.store.postgres.candidate import Candidate
from eventservice.store.postgres.database import ANSWER_SECONDS
from eventservice.store.postgres.lease import LeaderLease
from eventservice.store.postgres.relay import RequestRelay
from eventservice.store.postgres.store import PostgresStore

JOIN_SECONDS = 10  # how long a start waits for a lock that a command holds, before it stands by


class Node:
    def __init__(
        self, home: Home, overrides: Values, stop: Callable[..., None], on_lost: Callable[[], None]
    ) -> None:
        self.settings = DEFAULTS | overrides  # as last seen while standing by
        self._home = home
        self._overrides = overrides
        self._stop = stop
        self._on_lost = on_lost
        self._stopping = False
        self._candidate: Candidate | None = None
        self._leader: str | None = None
        self._trouble = ""
        self._heard_at = time.monotonic()
        self._said = ""
        self._leading: tuple[LeaderLease, transport.Call] | None = None

    @property
    def name(self) -> str:
        host = self.settings["host"]
        return join_address(socket.gethostname() if is_wildcard(host) else host, self.settings["port"])

    def join(self) -> PostgresStore | None:
        """The first try, at which trouble is an error. None if this node is to stand by."""
        deadline = time.monotonic() + JOIN_SECONDS
        while not (store := self._try()) and not self._leader and time.monotonic() < deadline:
            time.sleep(transport.POLL_SECONDS)
        self._home.mark_as_node()
        return store

    def try_to_lead(self) -> PostgresStore | None:
        try:
            if store := self._try():
                return store
        except CommandError as error:
            self.withdraw()
            self._leader, self._trouble = None, str(error)
        self.say_how_it_stands()
        return None

    def _try(self) -> PostgresStore | None:
        candidate = self._candidate = self._candidate or Candidate(self._home.database, self._home.system)
        candidate.check_durable()
        record = candidate.record()
        self.settings = DEFAULTS | (record.settings if record else {}) | self._overrides
        if not (store := candidate.take(self._on_lost)):
            candidate.stand_by_as(self.name)
        self._leader = None if store else candidate.look().leader
        self._trouble, self._heard_at = "", time.monotonic()
        return store

    def say_how_it_stands(self) -> None:
        """Once for each change."""
        behind = f" behind {self._leader}" if self._leader else ""
        state = "Waiting for the database" if self._trouble else f"Standing by{behind}"
        if state != self._said:
            self._said = state
            if self._trouble:
                log.warning("store_unreachable", error=self._trouble)
            else:
                log.info("standing_by", address=self.name, leader=self._leader or "", pid=os.getpid())
            systemd.notify("READY=1", f"STATUS={state}")

    def problem(self) -> str:
        """Empty only while another node serves, and this one could take over."""
        silent = self._leader and time.monotonic() - self._heard_at > ANSWER_SECONDS
        if self._trouble or silent:
            return "the database cannot be reached"
        return "" if self._leader else "no node leads"

    def withdraw(self) -> None:
        """Give up the lock, or the asking for it."""
        if self._candidate:
            self._candidate.close()
        self._candidate = None

    def lead(self, lease: LeaderLease, call: transport.Call) -> None:
        """Called once clients can connect."""
        relay = RequestRelay(lease)

        def answer(method: str, arguments: dict[str, Any]) -> Any:
            result = call(method, arguments)
            return result | self._nodes(relay.standbys()) if method == "status" else result

        relay.open(self.name, partial(transport.answer, answer))
        self._leading = lease, answer

    def _nodes(self, standbys: list[str]) -> dict[str, Any]:
        """`addresses` are for a client on any node's machine."""
        host, port, publish = (self.settings[name] for name in ("host", "port", "publish"))
        own = published_addresses(host, port, "")
        others = published_addresses(host, port, publish) if publish else [self.name, *standbys]
        return {"leader": self.name, "standbys": standbys, "addresses": list(dict.fromkeys(own + others))}

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """For this node's own socket."""
        call = self._leading[1] if self._leading and time.monotonic() < self._leading[0].valid_until else None
        if method == "stop":
            self._stopping = True
            return self._stop(**arguments)
        if method == "own_status":
            if call:
                return call("status", {}) | {"role": "leader"}
            return {
                "role": "standby", "running": False, "leader": self._leader, "problem": self._trouble,
                "pid": os.getpid(), "address": self.name, "stopping": self._stopping,
                "publish": self.settings["publish"], "web": self.settings["web"],
            }  # fmt: skip
        if call:
            return call(method, arguments)
        with closing(SharedSystem(self._home, may_lead=False)) as system:
            return system.call(method, arguments)
