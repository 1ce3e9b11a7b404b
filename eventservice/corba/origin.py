"""Keeps a copy of a store from acting as its original while the original still runs.

A store remembers where it has been served, in a row that every kind of copy takes along. Entries with
another store id (esbackup gives a new one) or another location (cp does not) were made by its ancestors.
The guard keeps asking at their addresses. Once an ancestor has answered, `Objects.may_call` is clear, and
whatever binds names or calls clients waits for it. That is stored too, and only an operator can undo it.
A peer that does not say who it is holds the copy back only for as long as it is there.
"""

import json
import os
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import omniORB
from omniORB import CORBA

from eventservice import log
from eventservice.corba.ior import tcp_addresses
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.orb import published_addresses
from eventservice.corba.sessions import ServiceServant
from eventservice.core.records import SERVICE_OBJECT
from eventservice.core.schema import SERVED_KEY
from eventservice.errors import Cause, Refused
from eventservice.home import Home
from eventservice.network import is_wildcard, join_address
from eventservice.stubs import ES

POLL_SECONDS = 2
TIMEOUT_SECONDS = 2
GRACE_SECONDS = 10  # an original that is only restarting must not be replaced
START_SECONDS = 3  # how long a start waits for the first check
MAX_HISTORY = 32
MAX_CHANNELS_COMPARED = 20

# An object that exists while the gate is closed. No channel's key has a blank.
WAITING_KEY = "EventService waiting"
UNIDENTIFIED = "?"  # for the store id of a peer that hangs, or whose -allow refuses us


class Served(NamedTuple):
    """An entry of a store's history."""

    address: str
    store_id: str
    location: str = ""
    original: str = ""  # the address at which it met its original, running


class OriginGuard:
    def __init__(self, objects: Objects, home: Home, address: str) -> None:
        """Call this before the ORB takes calls. `address` is where this service listens."""
        self.original = ""  # the address at which it answers
        self._objects = objects
        self._service = objects.service
        self._home = home
        self._store_id = self._service.record.store_id
        self._location = _location(home)
        self._addresses = {address} | _addresses_in([objects.named_reference(SERVICE_OBJECT, "")])
        self._saved = self._service.store.get_many([SERVED_KEY])[0]
        self._history: list[Served] = []
        with suppress(ValueError, TypeError):  # a damaged history must not prevent the start
            self._history = [Served(*entry) for entry in json.loads(self._saved or "[]")]
        self._lock = threading.Lock()
        self._checked = threading.Event()
        self._answered_at = 0.0
        # A copy made with cp has the original's store id, so only this object tells the processes apart.
        self._own_key = f"EventService {secrets.token_hex(8)}"
        self._leads_here: set[str] = set()
        self._publish(self._own_key)
        self._publish(WAITING_KEY)

    def start(self, bound: Callable[[], Iterable[Reference]]) -> None:
        """`bound` gives what the Naming Service now has under this service's names."""
        threading.Thread(target=self._watch, args=[bound], name="origin", daemon=True).start()
        self._checked.wait(START_SECONDS)

    def check(self) -> None:
        """Ask at the ancestors' addresses now, and open or close the gate."""
        with self._lock:
            if met := self._met():
                self._set_original(met)
            elif answering := self._ask_all({entry.address for entry in self._ancestors()}):
                self._answered_at = time.monotonic()
                known = [address for address, id_ in answering.items() if id_ != UNIDENTIFIED]
                self._set_original(min(known or answering))
                self._note_met(min(known, default=""))
            elif not self.original or time.monotonic() > self._answered_at + GRACE_SECONDS:
                self._set_original("")

    def make_independent(self) -> None:
        """Forget the ancestors for good."""
        with self._lock:
            self._history = [entry for entry in self._history if entry not in self._ancestors()]
            self._note_met("")
            self._save()
            self._set_original("")

    def _watch(self, bound: Callable[[], Iterable[Reference]]) -> None:
        while True:
            try:
                if not self._checked.is_set():
                    self._extend_history(bound)
                self.check()
                with self._lock, suppress(Refused):  # if the store refuses, the next round tries again
                    try:
                        self._save()
                    finally:
                        self._checked.set()
                    if self._met() or not self._ancestors():
                        return
            except Exception:
                log.error("internal_error", trace=traceback.format_exc())
            time.sleep(POLL_SECONDS)

    def _set_original(self, address: str) -> None:
        if address and not self.original:
            log.warning(
                "original_running", address=address,
                effect="this store is a copy of that one, so this service binds no name and calls no client",
                cure=f"to replace it, or to run both: {self._home.command('essetcnf', '--independent')}",
            )  # fmt: skip
        elif self.original and not address:
            log.info("copy_active", address=self.original)
        self.original = address
        if address:
            self._objects.may_call.clear()
            self._publish(WAITING_KEY)
        else:
            with self._objects.publishing:
                self._objects.withdraw(WAITING_KEY)
            self._objects.may_call.set()

    def _publish(self, key: str) -> None:
        with self._objects.publishing:
            self._objects.publish(key, ServiceServant(self._objects))

    # ---- The history ----

    def _ancestors(self) -> list[Served]:
        return [entry for entry in self._history if not self._is_own(entry)]

    def _is_own(self, entry: Served) -> bool:
        return (entry.store_id, entry.location) == (self._store_id, self._location)

    def _met(self) -> str:
        """By id alone, since a container's host name changes. A backup of this store starts afresh."""
        return max((each.original for each in self._history if each.store_id == self._store_id), default="")

    def _note_met(self, address: str) -> None:
        self._history = [
            each._replace(original=address) if self._is_own(each) else each for each in self._history
        ]

    def _older_ids(self) -> set[str]:
        return {entry.store_id for entry in self._history} - {self._store_id}

    def _extend_history(self, bound: Callable[[], Iterable[Reference]]) -> None:
        """Add this service's addresses, and any original that the history does not lead to."""
        with self._lock:
            found = {}
            if not self._history:  # older releases kept none, so go by the settings and the names
                host, port, publish = (self._service.settings[n] for n in ("host", "port", "publish"))
                local = join_address("localhost" if is_wildcard(host) else host, port)
                found = self._ask_all(
                    {local, *published_addresses(host, port, publish), *_addresses_in(bound())}
                )
                found = {address: id_ for address, id_ in found.items() if id_ != UNIDENTIFIED}
            elif older := self._older_ids():  # the original may have moved since the backup
                found = self._ask_all(_addresses_in(bound()))
                found = {address: id_ for address, id_ in found.items() if id_ in older}
            new = [Served(*each) for each in found.items()]
            new += [
                Served(address, self._store_id, self._location, self._met())
                for address in sorted(self._addresses)
            ]
            self._history = [*(entry for entry in self._history if entry not in new), *new][-MAX_HISTORY:]

    def _save(self) -> None:
        row = json.dumps(self._history).encode()
        if row != self._saved:
            self._service.write({SERVED_KEY: row})
            self._saved = row

    # ---- Asking other services ----

    def _ask_all(self, addresses: set[str]) -> dict[str, str]:
        """The addresses at which a possible original answers, each with its store id."""
        asked = list(addresses - self._leads_here)
        with ThreadPoolExecutor(MAX_HISTORY) as pool:
            answers = (pool.map if len(asked) > 1 else map)(self._ask, asked)
            return {address: id_ for address, id_ in zip(asked, answers, strict=True) if id_}

    def _ask(self, address: str) -> str:
        if not (endpoint := _endpoint(address)):
            return ""
        for _ in range(2):  # a connection that the peer has closed fails once
            try:
                return self._identify(address, partial(self._object_at, endpoint))
            except CORBA.SystemException as error:
                # A PostgreSQL leader that froze and was replaced hangs too, and must not stop its successor.
                hangs = isinstance(error, CORBA.TIMEOUT) and not self._home.database
                # At a published address behind NAT, it may be this service's own -allow that refuses.
                refuses = error.minor == Cause.NOT_ALLOWED.minor and address not in self._addresses
                if hangs or refuses:
                    return UNIDENTIFIED
        return ""

    def _identify(self, address: str, object_at: Callable[[str], Reference]) -> str:
        if not object_at(self._own_key)._non_existent():
            self._leads_here.add(address)
            return ""
        service = object_at(SERVICE_OBJECT)
        store_id: str = service.store_id()
        if store_id in self._older_ids():
            return store_id
        # Any other relative may have replaced an ancestor. If it waits, it may be waiting for this service.
        related = store_id == self._store_id or self._shares_a_channel(service)
        return store_id if related and object_at(WAITING_KEY)._non_existent() else ""

    def _shares_a_channel(self, service: Reference) -> bool:
        """A channel's token is random, so only a copy has the same."""
        for channel in self._service.channels.all()[:MAX_CHANNELS_COMPARED]:
            with suppress(ES.NoSuchChannel):
                if service.full_reference().describe(channel.key).id.endswith(f".{channel.record.token}"):
                    return True
        return False

    def _object_at(self, endpoint: str, key: str) -> Reference:
        reference = self._objects.orb.string_to_object(f"corbaloc::1.2@{endpoint}/{quote(key)}")
        reference = reference._unchecked_narrow(ES.Service)
        omniORB.setClientCallTimeout(reference, TIMEOUT_SECONDS * 1000)
        return reference


def _location(home: Home) -> str:
    """Differs between a store and a copy of its files. The nodes of one system share it."""
    if home.database:
        return f"postgresql:{urlsplit(home.database).path}:{home.system}"
    return f"{os.uname().nodename}:{home.store.stat().st_ino}"


def _addresses_in(references: Iterable[Reference]) -> set[str]:
    texts = (omniORB.orb.object_to_string(reference) for reference in references)
    return {join_address(*address) for text in texts for address in tcp_addresses(text)}


def _endpoint(address: str) -> str:
    """The address as a number, or empty if nothing listens there.

    omniORB serves a call in-process if the address is spelled like one that it publishes, and a copy keeps
    its original's -publish. So this uses a spelling that nobody publishes.
    """
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), TIMEOUT_SECONDS) as connection:
            peer = ip_address(connection.getpeername()[0].partition("%")[0])
    except (OSError, UnicodeError):
        return ""
    return f"{int(peer):#x}:{port}" if peer.version == 4 else f"[{peer.exploded}]:{port}"
