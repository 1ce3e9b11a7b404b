"""Keeps the factories, the default channel and static channels bound in a Naming Service (-naming).

One thread makes every call. It compares each name with the current state, so an outage only delays it.
It also checks the names in rotation, and binds again those that were lost or taken.
"""

import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import omniORB
from omniORB import CORBA

from eventservice import log
from eventservice.corba.callbacks import describe, unreachable
from eventservice.corba.ior import Address, tcp_addresses
from eventservice.corba.objects import Objects, Reference
from eventservice.corba.origin import OriginGuard
from eventservice.core.records import DEFAULT_CHANNEL, NOTIFICATION, OMNIEVENTS
from eventservice.network import join_address
from eventservice.stubs import ES, omniEventsCompatible

import CosNaming
import CosNotifyChannelAdmin

CALL_TIMEOUT_MS = 5000
WAIT_SECONDS = 2  # how long a command waits for its names
RETRY_SECONDS = 1
CHECK_SECONDS = 3
NAMES_PER_CHECK = 100  # bounds the idle cost of a service with many channels
# A holder that takes a name this often, each time within FIGHT_SECONDS, keeps it for as long as it answers.
MAX_REBINDS, FIGHT_SECONDS = 3, 600
PAGE = 500

_OMNIEVENTS_FACTORY = OMNIEVENTS, omniEventsCompatible.ChannelFactory._NP_RepositoryId
_NOTIFICATION_FACTORY = NOTIFICATION, CosNotifyChannelAdmin.EventChannelFactory._NP_RepositoryId
_DEFAULT_CHANNEL = DEFAULT_CHANNEL, ES.EventChannel._NP_RepositoryId
# omniNotify's and TAO's. Users bind their own channels to these too, so a holder that answers keeps them.
DEFAULT_CHANNEL_NAMES = ("EventChannel.EventChannel", "NotifyEventChannel")
FIXED_NAMES = {  # by ID.KIND
    "EventChannelFactory": _OMNIEVENTS_FACTORY,
    "NotifyEventChannelFactory": _NOTIFICATION_FACTORY,
    "NotificationService": _NOTIFICATION_FACTORY,
    "ChannelFactory.ChannelFactory": _NOTIFICATION_FACTORY,
    **dict.fromkeys(DEFAULT_CHANNEL_NAMES, _DEFAULT_CHANNEL),
}

Context = CosNaming.NamingContext


class Rival(NamedTuple):
    """The last other holder of a name."""

    addresses: frozenset[Address]
    rebinds: int  # how often the name was taken from it
    at: float


class Naming(threading.Thread):
    """A name is a key of FIXED_NAMES, a channel's path, or GROUP/CHANNEL/SUBSCRIPTION."""

    def __init__(self, objects: Objects, uri: str, origin: OriginGuard) -> None:
        super().__init__(name="naming", daemon=True)
        self._objects = objects
        self._uri = uri
        self._origin = origin
        self._changed = threading.Condition()
        self._due: dict[str, None] = {}  # an ordered set
        self._busy = False
        self._lagging = False  # commands do not wait until it has caught up
        # The rest belongs to the thread.
        self._down = False
        self._bound: set[str] = set()
        self._refused: set[str] = set()
        self._conceded: set[str] = set()
        self._rivals: dict[str, Rival] = {}
        self._answers: dict[frozenset[Address], bool] = {}  # by a rival's addresses, for one round
        self._rotation: Iterator[str] = iter(())
        self._check_at = time.monotonic() + CHECK_SECONDS

    def open(self) -> None:
        self._add(self._all_names())
        self.start()
        self._wait()

    def update(self, path: str) -> None:
        """Bind or unbind a static channel, or a subscription of one. Waits up to WAIT_SECONDS for that."""
        self._add([path])
        self._wait()

    def bound(self) -> list[Reference]:
        """What some of this service's names now refer to. Empty if the Naming Service is down."""
        found = []
        with suppress(CORBA.SystemException):
            root = _context(self._objects.orb.string_to_object(self._uri))
            for name in self._all_names()[:NAMES_PER_CHECK]:
                with suppress(CORBA.UserException):
                    found.append(root.resolve(_components(name)))
        return found

    def _all_names(self) -> list[str]:
        channels = self._objects.service.channels
        paths = dict.fromkeys(channel.path for channel in channels.all() if channel.static)
        return [
            *FIXED_NAMES,
            *paths,
            *(f"{path}/{name}" for path, name in channels.subscriptions() if path in paths),
        ]

    def _add(self, names: Iterable[str]) -> None:
        with self._changed:
            self._due.update(dict.fromkeys(names))
            self._changed.notify_all()

    def _wait(self) -> None:
        def done() -> bool:
            return self._lagging or not (self._due or self._busy) or not self._objects.may_call.is_set()

        with self._changed:
            if not self._changed.wait_for(done, WAIT_SECONDS):
                self._lagging = True

    # ---- On its own thread ----

    def run(self) -> None:
        swept = False
        while True:
            try:
                root = _context(self._objects.orb.string_to_object(self._uri))
                while True:
                    self._catch_up(root)
                    if self._down:
                        self._down = False
                        log.info("naming_reachable", naming=self._uri)
                    if not swept:
                        self._add(list(self._without_channel(root)))
                        swept = True
                    self._await_work()
            except CORBA.Exception as error:
                if not self._down:
                    log.warning(
                        "naming_unreachable", naming=self._uri, reason=describe(error),
                        cure="start it, or correct -naming; names are bound as soon as it answers",
                    )  # fmt: skip
            except Exception:
                log.error("internal_error", trace=traceback.format_exc())
            self._add(self._all_names())  # it may come back without its data
            with self._changed:
                self._down = self._lagging = True
                self._changed.notify_all()
            time.sleep(RETRY_SECONDS)

    def _await_work(self) -> None:
        """Every CHECK_SECONDS, the next names of the rotation become due."""
        with self._changed:
            self._changed.wait_for(lambda: self._due, self._check_at - time.monotonic())
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_SECONDS
            self._answers.clear()
            names = list(islice(self._rotation, NAMES_PER_CHECK))
            if len(names) < NAMES_PER_CHECK:
                self._rotation = iter(self._all_names())
                names += islice(self._rotation, NAMES_PER_CHECK - len(names))
            self._add([*FIXED_NAMES, *names])

    def _catch_up(self, root: Reference) -> None:
        any_lost = False
        while name := self._next():
            if not self._objects.may_call.is_set():
                self._objects.may_call.wait()
                for state in (self._bound, self._conceded, self._rivals):  # as after a start
                    state.clear()
                self._add(self._all_names())
            try:
                try:
                    lost = self._settle(root, name)
                except CORBA.COMM_FAILURE:  # the first call after the Naming Service has restarted
                    lost = self._settle(root, name)
            except CORBA.UserException as error:
                if name not in self._refused:
                    log.warning("naming_refused", channel=name, reason=describe(error))
                self._refused.add(name)
                continue
            except Exception:
                self._add([name])
                raise
            self._refused.discard(name)
            if lost and not any_lost:  # whatever took one name may have taken the others
                any_lost = True
                self._add(self._all_names())

    def _next(self) -> str:
        with self._changed:
            name = next(iter(self._due), "")
            self._due.pop(name, None)
            self._busy = bool(name)
            if not name:
                self._lagging = False
                self._changed.notify_all()
            return name

    def _settle(self, root: Reference, name: str) -> bool:
        """Bind or unbind one name. True if it had been lost."""
        ours = self._objects.named_reference(*FIXED_NAMES.get(name, (name, ES.EventChannel._NP_RepositoryId)))
        components = _components(name)
        holder = _resolve(root, components)
        is_ours = holder is not None and ours._is_equivalent(holder)
        if name not in FIXED_NAMES and not self._objects.service.channels.exists(name):
            self._bound.discard(name)
            self._conceded.discard(name)
            self._rivals.pop(name, None)
            if is_ours:
                _unbind(root, components)
            return False
        lost = name in self._bound
        if is_ours and lost:
            return False
        if holder is not None and not is_ours and not self._may_take(name, holder):
            return False
        _bind(root, components, ours)  # at first even if it is ours, since -publish may have changed
        self._bound.add(name)
        self._conceded.discard(name)
        if lost:
            log.warning("name_rebound", channel=name, was=_label(self._addresses(holder)) or "unbound")
        return lost

    def _may_take(self, name: str, holder: Reference) -> bool:
        """A newcomer replaces a binding once. If its holder takes it back, the newcomer gives way."""
        addresses, now = self._addresses(holder), time.monotonic()
        if name in DEFAULT_CHANNEL_NAMES:
            return not _answers(holder)
        if name not in self._bound:
            self._rivals[name] = Rival(addresses, MAX_REBINDS, now)
            return True
        rival = self._rivals.get(name)
        settled = rival and now > rival.at + FIGHT_SECONDS and name not in self._conceded
        if not rival or rival.addresses != addresses or settled:
            rival = Rival(addresses, 0, now)
        if addresses not in self._answers:
            self._origin.check()  # the holder may be this store's original, back again
            self._answers[addresses] = _answers(holder)
        if not self._objects.may_call.is_set():
            return False
        if rival.rebinds >= MAX_REBINDS and self._answers[addresses]:
            if name not in self._conceded:
                log.error(
                    "name_conflict", channel=name, holder=_label(addresses),
                    cure="stop that service, or give each its own context: -naming corbaname::HOST#CONTEXT",
                )  # fmt: skip
            self._conceded.add(name)
            return False
        self._rivals[name] = Rival(addresses, rival.rebinds + 1, now)
        return True

    def _addresses(self, reference: Reference) -> frozenset[Address]:
        return frozenset(tcp_addresses(self._objects.orb.object_to_string(reference)))

    def _without_channel(self, root: Reference) -> Iterator[str]:
        """Bound paths that match no channel. Ours among them were removed while the service was down."""
        channels = set(self._all_names())
        for group in _names(root, CosNaming.ncontext):
            with suppress(CORBA.Exception):  # someone else's context may be anywhere, or gone
                names = _names(_context(root.resolve([_component(group)])), CosNaming.nobject)
                yield from (path for name in names if (path := f"{group}/{name}") not in channels)


def _label(addresses: Iterable[Address]) -> str:
    return ",".join(sorted(join_address(*address) for address in addresses))


def _answers(holder: Reference) -> bool:
    omniORB.setClientCallTimeout(holder, CALL_TIMEOUT_MS)
    for _ in range(2):  # a connection that the peer has closed fails once
        try:
            return not holder._non_existent()
        except CORBA.SystemException as error:
            if not (unreachable(error) or isinstance(error, CORBA.OBJECT_NOT_EXIST)):
                return True  # a refusal is an answer too
    return False


def _resolve(root: Reference, components: list[Reference]) -> Reference:
    """None if the name is not bound, or its group's context has been destroyed."""
    with suppress(Context.NotFound, CORBA.OBJECT_NOT_EXIST):
        return root.resolve(components)
    return None


def _bind(root: Reference, components: list[Reference], reference: Reference) -> None:
    try:
        root.rebind(components, reference)
    except Context.NotFound:
        with suppress(Context.AlreadyBound):
            root.bind_new_context(components[:1])
        root.rebind(components, reference)
    except CORBA.OBJECT_NOT_EXIST:
        root.rebind_context(components[:1], root.new_context())
        root.rebind(components, reference)


def _unbind(root: Reference, components: list[Reference]) -> None:
    """The group's context goes too, once it is empty."""
    with suppress(Context.NotFound, Context.NotEmpty):
        root.unbind(components)
        _context(root.resolve(components[:1])).destroy()
        root.unbind(components[:1])


def _context(reference: Reference) -> Reference:
    if reference is None:
        raise CORBA.INV_OBJREF()
    context = reference._unchecked_narrow(Context)
    omniORB.setClientCallTimeout(context, CALL_TIMEOUT_MS)
    return context


def _components(name: str) -> list[Reference]:
    if name in FIXED_NAMES:
        identifier, _, kind = name.partition(".")
        return [CosNaming.NameComponent(identifier, kind)]
    group, *rest = name.split("/", 2)
    return [_component(group), _component(*rest)]  # a subscription's name is the kind


def _component(name: str, kind: str = "") -> Reference:
    """A corbaloc reference carries only Latin-1, so a name goes as UTF-8 bytes, as C++ clients send it."""
    return CosNaming.NameComponent(*(each.encode().decode("latin-1") for each in (name, kind)))


def _names(context: Reference, binding_type: object) -> Iterator[str]:
    """Those of a context's names that `_component` could have made."""
    bindings, iterator = context.list(PAGE)
    if iterator is not None:
        omniORB.setClientCallTimeout(iterator, CALL_TIMEOUT_MS)
        while page := iterator.next_n(PAGE)[1]:
            bindings += page
        iterator.destroy()
    for binding in bindings:
        part = binding.binding_name[-1]
        if binding.binding_type == binding_type and "/" not in part.id:
            with suppress(UnicodeError):
                yield "/".join(filter(None, (part.id, part.kind))).encode("latin-1").decode()
