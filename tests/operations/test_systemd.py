"""The unit file, and what the service tells systemd."""

import os
import signal
import socket
import subprocess
import sys
import uuid

import pytest

from tests.harness import BIN, ROOT, require

LOSING_ITS_STORE = """
import os, signal, sys
from eventservice.errors import Cause
from eventservice.home import Home
from eventservice.server import Server

server = Server(Home.locate())
signal.signal(signal.SIGUSR1, lambda *_: server._service.store._lose(Cause.STORE_UNAVAILABLE, OSError()))
print(flush=True)
server.run(lambda: os.execv(sys.executable, sys.orig_argv))
"""


@pytest.fixture
def manager(stopped):
    """Gives the state that the service reports next."""
    name = uuid.uuid4().hex
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(60)
        stopped.env["NOTIFY_SOCKET"] = f"@{name}"
        yield lambda: listener.recv(4096).decode().split("\n")[0]


def test_ready_means_that_clients_can_connect(stopped, manager):
    stopped.process = subprocess.Popen([BIN / "esstart", "--foreground"], env=stopped.env)
    assert manager() == "READY=1"
    socket.create_connection(("127.0.0.1", stopped.port)).close()
    assert stopped.admin("status")["running"]
    stopped.stop()
    assert manager() == "STOPPING=1"


def test_loading_a_lost_store_anew_is_a_reload_not_a_stop(stopped, manager):
    command = [sys.executable, "-c", LOSING_ITS_STORE]
    stopped.process = subprocess.Popen(command, env=stopped.env, stdout=subprocess.PIPE)
    assert manager() == "READY=1"
    stopped.process.stdout.readline()
    stopped.process.send_signal(signal.SIGUSR1)
    assert [manager(), manager()] == ["RELOADING=1", "READY=1"]
    assert stopped.admin("status")["pid"] == stopped.process.pid


def test_a_socket_that_is_gone_does_not_stop_the_service(stopped, tmp_path):
    stopped.env["NOTIFY_SOCKET"] = str(tmp_path / "gone")
    stopped.start().stop()
    assert "action=notify_failed" in stopped.log


def test_a_signal_that_lands_on_another_thread_stops_the_service(service):
    pid = service.process.pid
    os.kill(min({int(thread) for thread in os.listdir(f"/proc/{pid}/task")} - {pid}), signal.SIGTERM)
    assert service.process.wait(30) == 0


def test_the_unit_is_valid_and_hardened(tmp_path):
    require("systemd-analyze")
    unit = tmp_path / "eventservice.service"
    unit.write_text((ROOT / "conf" / unit.name).read_text().replace("/opt/eventservice/bin", str(BIN)))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0, verified.stderr
    assert unit.name not in verified.stderr  # an unknown key is only a warning
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=20", unit]
    rated = subprocess.run(command, capture_output=True, text=True)
    assert rated.returncode == 0, rated.stdout
