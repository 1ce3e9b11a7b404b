"""Starting the service's ORB."""

import os
import resource
import socket
import threading
from typing import Any

from omniORB import CORBA

from eventservice import wire
from eventservice.corba.connections import Connections
from eventservice.corba.interceptors import watch_exceptions
from eventservice.corba.threads import report_shortage
from eventservice.errors import CommandError
from eventservice.network import is_wildcard, join_address, split_address
from eventservice.orb import faults, hooks, process
from eventservice.service.api import Service
from eventservice.settings import MAX_EVENT_BYTES

# Above the largest -edsize, so that a large event gets IMP_LIMIT; a larger message closes the connection.
MAX_MESSAGE = MAX_EVENT_BYTES + (2 << 20)
CONNECT_TIMEOUT_MS = 5000


def published_addresses(host: str, port: int, publish: str) -> list[str]:
    """Empty when the ORB is to choose one of the machine's addresses."""
    if publish:
        return [join_address(name, given or port) for name, given in map(split_address, publish.split(","))]
    return [] if is_wildcard(host) else [join_address(host, port)]


def start_orb(host: str, port: int, published: list[str], codeset: str) -> Any:
    """The port is bound later, by `listen`."""
    _check_port(host, port)
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    process.ignore_outside_settings()
    process.zero_new_memory()

    options = {
        "endPoint": f"giop:tcp:{join_address('' if host == '0.0.0.0' else host, port)}",
        "endPointPublish": ",".join(f"giop:tcp:{address}" for address in published) or "addr",
        # defaultCharCodeSet must stay unset: as UTF-8 it silently corrupts Shift_JIS.
        "nativeCharCodeSet": codeset,
        "giopMaxMsgSize": MAX_MESSAGE,
        # A pool would let blocked pulls starve every other call.
        "threadPerConnectionUpperLimit": 100_000,
        "threadPerConnectionLowerLimit": 90_000,
        # Java ORBs and TAO make all their calls on one connection, and each blocked one takes a thread.
        "maxServerThreadPoolSize": 100_000,
        "maxServerThreadPerConnection": 100_000,
        "inConScanPeriod": 0,  # the ORB would report its own closing of an idle connection as a failure
        "maxGIOPConnectionPerServer": 10_000,  # one process may host many consumers
        "listenBacklog": 4096,
        "idleThreadTimeout": 1,  # so that a crowd's threads go when it does
        "clientConnectTimeOutPeriod": CONNECT_TIMEOUT_MS,
        "clientTransportRule": "* tcp",  # a client's reference must not lead to a Unix socket
        "verifyObjectExistsAndType": 0,
    }
    words = [word for name, value in options.items() for word in (f"-ORB{name}", str(value))]
    wire.log_orb_refusals()
    watch_exceptions()
    faults.survive_garbled_names()
    faults.watch_log(lambda: report_shortage("threads", "a call has to wait, or a connection was closed"))
    orb = wire.start_orb(*words, *wire.ORB_OPTIONS, *faults.LOG_OPTIONS)
    faults.make_transport_lock_recursive()
    return orb


def _check_port(host: str, port: int) -> None:
    """omniORB would not say why it cannot bind."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise CommandError(
            f"cannot listen on {join_address(host, port)}: {why}; "
            "stop what uses the port, or choose another with essetcnf -s -host HOST -port PORT"
        ) from error


def listen(orb: Any, service: Service, ready: threading.Event) -> None:
    """Bind the port, and tell the service of its connections. None is served until `ready` is set."""

    def hold() -> None:
        ready.wait()  # even with every POA on hold, omniORB answers OBJECT_NOT_EXIST for one not yet made
        service.hold_if_deposed()

    connections = Connections(service.callers, lambda: service.allowed, hold)
    hooks.on_connection_event(connections.on_event)
    try:
        orb.resolve_initial_references("RootPOA")
    except CORBA.INITIALIZE as error:
        raise CommandError("cannot listen; check -host, -port and -publish with essetcnf -d") from error
    connections.start()
