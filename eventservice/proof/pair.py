"""Two nodes of a throw-away system in PostgreSQL, as the system under test."""

import secrets
import signal
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

from eventservice.admin.access import running_status
from eventservice.home import Home
from eventservice.proof.processes import Scratch, wait_for
from eventservice.proof.system import HOST, command_child, free_port
from eventservice.store.postgres.database import drop_system

# Used in turn: a frozen leader wakes while its clients still wait for it, or after they have given up.
LINGER_SECONDS = (0, 4)


class Place(NamedTuple):
    host: str = HOST
    enter: Sequence[str] = ()  # a prefix, such as nsenter, that runs a command there


class Node:
    def __init__(self, scratch: Scratch, home: Home, place: Place, port: int) -> None:
        self.place = place
        self.address = f"{place.host}:{port}"
        self._home = home
        options = "--foreground", "--host", place.host, "--port", str(port)
        self.process = command_child(f"the node {self.address}", home, "esstart", *options, enter=place.enter)
        scratch.cleanup.callback(self.process.kill)

    def role(self) -> str:
        """Empty unless it leads, or knows who does."""
        self.process.running()
        status = running_status(self._home)
        return status["role"] if status and status["leader"] else ""


class TwoNodes:
    def __init__(
        self, scratch: Scratch, url: str, places: Sequence[Place] = (Place(), Place()), allow: str = ""
    ) -> None:
        system = f"esprove-{secrets.token_hex(4)}"
        self._homes = [Home(scratch.folder / name / "systems" / system, system, url) for name in ("a", "b")]
        drop_system(url, system)  # so that trouble with the database is reported as such
        scratch.cleanup.callback(drop_system, url, system)
        ports = free_port(), free_port()
        self._nodes = [Node(scratch, *each) for each in zip(self._homes, places, ports, strict=True)]
        self._lingering = cycle(LINGER_SECONDS)
        self.address = ",".join(node.address for node in self._nodes)
        self.command("essetcnf", "-s", "-publish", self.address, "-allow", allow)
        for node in self._nodes:
            node.process.start()
        self.settle()

    def command(self, name: str, *arguments: str) -> str:
        return command_child(name, self._homes[0], name, *arguments).run()

    def check(self) -> None:
        for node in self._nodes:
            node.process.running()

    def settle(self) -> None:
        """Wait until one node leads and the other stands by."""

        def settled() -> bool:
            roles = {node.role(): node for node in self._nodes}
            if done := roles.keys() == {"leader", "standby"}:
                self._nodes = [roles["leader"], roles["standby"]]
            return done

        wait_for(settled, "one node to lead and the other to stand by")

    def depose(self, fail: Callable[[Node], object], repair: Callable[[Node], object]) -> None:
        """Make the leader fail, and repair it once the other node has taken over."""
        self.settle()
        leader, standby = self._nodes
        fail(leader)
        wait_for(lambda: standby.role() == "leader", "the standby to take over")
        repair(leader)
        self.settle()

    def crash(self) -> None:
        self.depose(lambda node: node.process.kill(), lambda node: node.process.start())

    def freeze(self) -> None:
        def wake(node: Node) -> None:
            time.sleep(next(self._lingering))
            node.process.send_signal(signal.SIGCONT)

        self.depose(lambda node: node.process.send_signal(signal.SIGSTOP), wake)
