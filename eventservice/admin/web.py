"""The -http port: /metrics, /healthz and /readyz, and nothing that changes anything."""

import socket
import socketserver
import sys
import threading
import traceback
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from eventservice import log
from eventservice.admin.admin import Admin
from eventservice.admin.health import Recent, link_lines
from eventservice.admin.metrics import FRESH_SECONDS, Figures, Vitals
from eventservice.errors import CommandError, Refused
from eventservice.network import join_address, split_address
from eventservice.service.api import Service
from eventservice.service.callers import Callers, Networks

MAX_CONNECTIONS = 64
TEXT = "text/plain; charset=utf-8"


class WebServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: str, system: str) -> None:
        """Bind the port. Nothing is answered before `stand_by` or `lead`."""
        host, port = split_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port or 0), _Handler)
        except OSError as error:
            raise CommandError(
                f"cannot serve -http on {address}: {error.strerror}; "
                "stop what uses the port, or choose another with essetcnf -s -http HOST:PORT"
            ) from error
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        self._callers = Callers()
        self._thread = threading.Thread(target=self.serve_forever, args=(3600,), name="http", daemon=True)
        self.obstacle: Callable[[], str] = lambda: "standby"  # to a push; empty if there is none
        self.vitals = Vitals(system)
        self.well: Callable[[], str] = lambda: "standby"  # /healthz, when there is no problem
        self.registry = CollectorRegistry()
        self.registry.register(self.vitals)
        ProcessCollector(registry=self.registry)

    def stand_by(self, problem: Callable[[], str], allowed: Callable[[], Networks]) -> None:
        self.vitals.problem = problem
        self._answer(allowed)

    def lead(self, service: Service, admin: Admin) -> None:
        self._callers = service.callers
        health = admin.health
        self.obstacle, self.vitals.problem, self.vitals.leading = health.obstacle, health.problem, True
        self.registry.register(Figures(admin))
        links = Recent(lambda: link_lines(admin.call("links", {})), FRESH_SECONDS)
        self.well = lambda: "ok" + (links.get() or "")
        self._answer(lambda: service.allowed)

    def _answer(self, allowed: Callable[[], Networks]) -> None:
        self._allowed = allowed
        if not self._thread.is_alive():
            self._thread.start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Apply -allow and the limit on connections, before a thread is started for the request."""
        try:
            # This machine is always allowed. A standby's `admit` cannot tell, since it asks the ORB.
            if client_address[0] != request.getsockname()[0]:
                self._callers.admit(join_address(*client_address[:2]), self._allowed())
        except Refused:
            return False
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # an OSError is a client that hung up
            log.error("internal_error", trace=traceback.format_exc())


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 10
    wbufsize = 1 << 16  # one write, or a process that ends between two leaves headers with no body

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(self.server.registry), content_type)
            case "/healthz":
                problem = self.server.vitals.problem()
                self._judge(problem, "" if problem else self.server.well())
            case "/readyz":
                self._judge(self.server.obstacle(), "ok")
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"there are only /metrics, /healthz and /readyz\n")

    do_HEAD = do_GET

    def _judge(self, problem: str, well: str) -> None:
        status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
        self._reply(status, f"{problem or well}\n".encode())

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = TEXT) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def version_string(self) -> str:
        return "eventservice"

    def log_message(self, format: str, *arguments: Any) -> None:
        """Scrapes are not worth a line each."""
