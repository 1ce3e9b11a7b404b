"""The system under test."""

import os
import random
import socket
from collections.abc import Sequence
from typing import Protocol

from eventservice.admin.access import running_status
from eventservice.home import Home
from eventservice.proof.processes import Child, Scratch, wait_for

HOST = "127.0.0.1"
# Below the ports that the kernel gives to clients, so that none of them takes ours during a restart.
PORTS = range(12_000, 32_000)

_ports_given: set[int] = set()


class System(Protocol):
    """What a trial needs of the system under test. Only the faults know how to break it."""

    address: str  # for eventservice.client.connect

    def command(self, name: str, *arguments: str) -> str:
        """Run one of the es* commands on it, and return the output."""

    def check(self) -> None:
        """Raise if a process has ended that no fault killed."""


class SingleService:
    """One service process with the default store, running until the scratch folder goes."""

    def __init__(self, scratch: Scratch) -> None:
        self.home = Home(scratch.folder / "state")
        port = free_port()
        self.address = f"{HOST}:{port}"
        self._process = command_child("the service", self.home, "esstart", "--foreground", f"--port={port}")
        scratch.cleanup.callback(self._process.kill)
        self._start()

    def command(self, name: str, *arguments: str) -> str:
        return command_child(name, self.home, name, *arguments).run()

    def _start(self) -> None:
        self._process.start()
        wait_for(self._serves, "the service to start")

    def check(self) -> None:
        self._process.running()

    def crash(self) -> None:
        """kill -9, and return once clients can connect again."""
        self._process.kill()
        self._start()

    def _serves(self) -> bool:
        self.check()
        return running_status(self.home) is not None


def command_child(name: str, home: Home, command: str, *arguments: str, enter: Sequence[str] = ()) -> Child:
    # No ES_* variable of the user's may lead to a real system.
    env = {variable: value for variable, value in os.environ.items() if not variable.startswith("ES_")}
    env |= {"ES_HOME": str(home.root), "ES_STORE": home.database}
    system = ["-M", home.system] if home.system else []
    log = home.root.with_name(f"{home.root.name}-{command}.log")
    return Child(name, log, env, f"eventservice_commands.{command}", *arguments, *system, enter=enter)


def free_port() -> int:
    """Never the same twice: an ORB keeps its connection to a dead service, and would fail on a new one."""
    while True:
        port = random.SystemRandom().choice(PORTS)
        if port in _ports_given:
            continue
        _ports_given.add(port)
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            continue
        return port
