"""The esweb process: its port, TLS and log."""

import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import uvicorn

from eventservice.errors import CommandError
from eventservice.formats.idl import IdlTypes
from eventservice.home import Home
from eventservice.network import join_address
from eventservice.orb.process import ignore_outside_settings
from eventservice.service.log_output import start_logging
from eventservice.settings import check_tls
from eventservice.web.app import make_app
from eventservice.web.connections import LimitedProtocol
from eventservice.web.console import sign_in
from eventservice.web.gateway import Gateway

IDLE_SECONDS = 75  # longer than the minute for which proxies and clients keep a connection
STOP_SECONDS = 1  # for requests that are under way
BACKLOG = 2048
COLLECT_AFTER = 20_000  # new objects; more than the requests under way have, so most die uncounted
SWITCH_SECONDS = 0.0005  # lets the threads that call the service work while requests are being read


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    cert: str = ""
    key: str = ""
    proxies: str = ""  # addresses and networks, with commas between
    idl: Sequence[str] = ()

    @property
    def url(self) -> str:
        return f"{'https' if self.cert else 'http'}://{join_address(self.host, self.port)}"


class WebServer:
    def __init__(self, home: Home, options: Options) -> None:
        """Checks the options and takes the port. Nothing is answered before `run`."""
        _check_tls(options)
        ignore_outside_settings()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.options = options
        gateway = Gateway(home, IdlTypes(options.idl))
        self.app = make_app(gateway, has_tls=bool(options.cert or options.proxies))
        local = replace(options, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host))
        self.sign_in_address = local.url + self.app.state.console.sign_in_address
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (options.host, options.port),
                family=family,
                backlog=BACKLOG,
                dualstack_ipv6=options.host == "::",
            )
        except OSError as error:
            why = str(error.strerror).partition(" (while")[0]
            raise CommandError(
                f"cannot listen on {options.url}: {why}; choose another host or port"
            ) from None
        self._posted = sign_in.post(home, options.port, self.sign_in_address)

    def run(self) -> None:
        options = self.options
        start_logging(None)
        logging.getLogger(
            "uvicorn.error"
        ).disabled = True  # it reports each bad request, and each stream at a stop
        config = uvicorn.Config(
            self.app,
            loop="uvloop",
            http=LimitedProtocol,
            ws="none",
            log_config=None,
            access_log=False,  # an address may hold a secret
            server_header=False,
            proxy_headers=bool(options.proxies),
            forwarded_allow_ips=options.proxies,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
            ssl_certfile=options.cert or None,
            ssl_keyfile=options.key or None,
        )
        gc.freeze()  # or each full collection would go through all that has been imported
        gc.set_threshold(COLLECT_AFTER)
        sys.setswitchinterval(SWITCH_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again, once it has finished
            signal.signal(number, lambda *_: os._exit(0))  # threads may still be waiting for the service
        uvicorn.Server(config).run([self._socket])


def _check_tls(options: Options) -> None:
    check_tls(
        options.host, ("--cert", options.cert), ("--key", options.key), ("--behind-proxy", options.proxies)
    )
    if options.cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.cert, options.key, password="")
        except OSError as error:
            why = (
                "they must be a pair, in PEM, with no password"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise CommandError(
                f"cannot use the certificate {options.cert} and the key {options.key}: {why}"
            ) from None
