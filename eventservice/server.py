"""The service process: wires the store, the service, the ORB and the admin socket together."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Literal, NoReturn

from eventservice import log
from eventservice.admin import transport
from eventservice.admin.admin import Admin
from eventservice.corba.addresses import guard_callbacks
from eventservice.corba.interceptors import guard_calls, guard_lease
from eventservice.corba.orb import published_addresses, start_orb
from eventservice.corba.origin import OriginGuard
from eventservice.corba.server import CorbaServer
from eventservice.errors import CommandError, Refused
from eventservice.helpers import Helper, Wanted
from eventservice.home import Home
from eventservice.network import is_loopback, join_address, networks, split_address
from eventservice.orb.check import require_fit
from eventservice.service import systemd
from eventservice.service.api import Service
from eventservice.service.log_output import repeats, start_logging
from eventservice.service.tuning import Tuning
from eventservice.service.writer import Platform
from eventservice.settings import Values, check_exposure
from eventservice.store import DurableStore, Lease, open_store
from eventservice.store.scratch import remove_leftovers

if TYPE_CHECKING:
    from eventservice.admin.web import WebServer
    from eventservice.node import Node
    from eventservice.store.postgres.store import PostgresStore

POLL_SECONDS = 0.2  # between looks for a signal, and between a standby's tries for the lock
MAKE_WAY_SECONDS = 2  # for other nodes, after a take-over has failed
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
LEGACY = "ES_LEGACY"  # what a process leaves to the one that replaces it

Ending = Literal["gently", "now", "reload"]
Restart = Callable[[], NoReturn]


class AlreadyRunning(CommandError):
    pass


class Server:
    def __init__(self, home: Home, **overrides: str | int) -> None:
        """Start serving, or standing by. `overrides` stand in for settings."""
        require_fit()
        home.create()
        os.umask(0o077)
        self._home = home
        self._overrides: Values = overrides
        self._endings: SimpleQueue[Ending] = SimpleQueue()
        self._restarting = False
        self._service: Service | None = None
        self._tuning: Tuning | None = None
        self._node: Node | None = None
        self._web: WebServer | None = None
        self._helpers: list[Helper] = []
        self._add_helper("web", self._esweb)
        legacy = json.loads(os.environ.pop(LEGACY, "{}"))
        self._locks: list[int] = legacy.get("locks") or self._lock_folder()
        remove_leftovers(home)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self.stop(gently=True))
        if home.database:
            self._join(legacy.get("settings"))
        else:
            transport.serve(home, self._serve(open_store(home, self._reload), None))
            self._say_started()

    def _lock_folder(self) -> list[int]:
        home = self._home
        if not (service := home.lock("service")):
            other = "give each node its own ES_HOME" if home.database else "use -M"
            raise AlreadyRunning(
                f"a service is already running in {home.path}; stop it with {home.command('esstop')}, "
                f"or {other}"
            )
        self._lock_files = service, home.lock("store", wait=True)
        return [file.fileno() for file in self._lock_files if file]

    # ---- As one of several nodes ----

    def _join(self, earlier_settings: Values | None) -> None:
        """A process that has replaced another waits for the database. A new one does not."""
        from eventservice.node import Node

        node = self._node = Node(self._home, self._overrides, self.stop, self._reload)
        node.settings |= earlier_settings or {}
        if store := None if earlier_settings else node.join():
            self._lead(node, store)
        else:
            check_exposure(node.settings)
            if not earlier_settings:  # now, and not at the take-over; the port may be the leader's till then
                _check_host(str(node.settings["host"]))
            if web := self._open_web(node.settings):
                web.stand_by(node.problem, lambda: networks(node.settings["allow"]))
        transport.serve(self._home, node.call)
        if store:
            self._say_started()
        else:
            node.say_how_it_stands()

    def _lead(self, node: "Node", store: "PostgresStore") -> None:
        node.lead(store.lease, self._serve(store, store.lease))

    def _stand_by(self, node: "Node") -> Ending | None:
        """None once this node serves."""
        while not (store := node.try_to_lead()):
            self._review_helpers()
            if ending := self._next_ending(POLL_SECONDS):
                return ending
        try:
            self._lead(node, store)
        except (CommandError, Refused) as error:
            log.error("start_failed", cause=error)
            node.withdraw()
            return self._next_ending(MAKE_WAY_SECONDS) or "reload"
        self._say_started()
        return None

    # ---- Serving ----

    def _serve(self, store: DurableStore, lease: Lease | None) -> transport.Call:
        """Returns the way in for commands."""
        service = Service(store, self._reload, lease, Platform(outside_clock=store.clock))
        codeset = service.start_serving(self._home)
        settings = service.settings | self._overrides
        check_exposure(settings)
        host, port = str(settings["host"]), int(settings["port"])
        self.address = join_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        self._listening_on = join_address(host, port)

        admin = Admin(service, self._home, self)
        web = self._open_web(settings)
        if not is_loopback(host):
            guard_calls(service)
        if lease:
            guard_lease(service)
        orb = start_orb(host, port, published_addresses(host, port, str(settings["publish"])), codeset)
        guard_callbacks(service)
        self._corba = CorbaServer(orb, service)
        self._service = service
        self._tuning = Tuning(service.active_clients) if settings["tuning"] == "yes" else None
        self.origin = OriginGuard(self._corba.objects, self._home, self.address)
        self._corba.open(self.origin)
        service.start_monitor()
        self._add_helper("links", partial(self._links_program, service))
        if web:
            web.lead(service, admin)
        return admin.call

    def _add_helper(self, name: str, wanted: Wanted) -> None:
        """It starts once commands can connect. One that `_serve` adds runs only on the leader."""
        self._helpers.append(Helper(name, self._home, wanted, self._unpin))

    def _links_program(self, service: Service) -> list[str] | None:
        if service.wants_links_run(held_back=not self._corba.objects.may_call.is_set()):
            return ["eventservice.links", self._home.system, self.address, service.record.stored_codeset]
        return None

    def _esweb(self) -> list[str] | None:
        """On a standby too, from where it passes requests to the leader."""
        settings = self._service.settings if self._service else self._node.settings if self._node else None
        if not (settings and settings["web"]):
            return None
        host, port = split_address(settings["web"])
        options = [
            ("--host", host), ("--port", port), ("-M", self._home.system), ("--cert", settings["webcert"]),
            ("--key", settings["webkey"]), ("--behind-proxy", settings["webproxy"]),
            *(("--idl", file) for file in settings["webidl"].split(",")),
        ]  # fmt: skip
        return ["eventservice_commands.esweb", *(str(word) for each in options if each[1] for word in each)]

    def _review_helpers(self) -> None:
        for helper in self._helpers:
            helper.review()

    def _unpin(self) -> None:
        """A helper, or a process that replaces this one, would inherit the core."""
        if self._tuning:
            self._tuning.move(None)

    def _open_web(self, settings: Values) -> "WebServer | None":
        if settings["http"] and not self._web:
            from eventservice.admin.web import WebServer  # only here: prometheus-client slows the start

            try:
                self._web = WebServer(str(settings["http"]), self._home.system)
            except CommandError as error:
                if not self._node:
                    raise
                log.error("http_unavailable", cause=error)  # that must not prevent a take-over
        return self._web

    def _say_started(self) -> None:
        assert self._service
        channels = len(self._service.channels.all())
        log.info("started", address=self._listening_on, pid=os.getpid(), channels=channels)
        systemd.notify("READY=1", f"STATUS=Listening on {self._listening_on}")

    # ---- Ending ----

    def stop(self, *, gently: bool) -> None:
        self._endings.put("gently" if gently else "now")
        if self._restarting:
            os._exit(0)

    def _reload(self) -> None:
        self._endings.put("reload")

    def _next_ending(self, seconds: float) -> Ending | None:
        with suppress(Empty):
            return self._endings.get(timeout=seconds)
        return None

    def run(self, restart: Restart) -> NoReturn:
        """Serve until told to stop. `restart` replaces the process, when the store has to be loaded anew."""
        ending = self._stand_by(self._node) if self._node and not self._service else None
        # Python runs signal handlers here, but a signal that lands on another thread does not wake this one.
        while not ending:
            self._review_helpers()
            if not (ending := self._next_ending(POLL_SECONDS)) and self._tuning:
                self._tuning.review()
        self._unpin()
        log.info("stopping", how=ending)
        if ending == "reload":  # after STOPPING, systemd would kill the new process for not having exited
            systemd.notify("RELOADING=1", "STATUS=Loading the store anew")
        else:
            systemd.notify("STOPPING=1", "STATUS=Stopping")
        if self._service:
            with suppress(Refused):  # a lost store
                self._service.wind_down(gently=ending == "gently")
        for helper in self._helpers:  # only now, because volatile events drain through them
            helper.end()
        if self._service:
            self._corba.close()
        repeats.close_windows(early=True)
        if ending == "reload":
            self._restart_unless_stopped(restart)
        elif self._service:
            self._service.close()
        log.info("stopped")
        sys.stdout.flush()
        # Shutting the ORB down would answer OBJECT_NOT_EXIST, which clients take as final.
        os._exit(0)

    def _restart_unless_stopped(self, restart: Restart) -> None:
        self._restarting = True
        for number in STOP_SIGNALS:  # a Python handler that had yet to run would be lost
            signal.signal(number, signal.SIG_DFL)
        while ending := self._next_ending(0):
            if ending != "reload":
                return
        # The locks stay held, so esstop and esstart never see a gap. The settings keep -http answering.
        for descriptor in self._locks:
            os.set_inheritable(descriptor, True)
        os.environ[LEGACY] = json.dumps(
            {"locks": self._locks, "settings": self._node and self._node.settings}
        )
        restart()


def _check_host(host: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.bind((host, 0))
    except OSError as error:
        raise CommandError(
            f"cannot listen on {host}: {error.strerror}; give esstart --host an address of this machine"
        ) from error


def log_to(home: Home | None) -> None:
    """The state folder's rotated file, or without one standard error."""
    start_logging(home.log if home else None)
