"""esstart, esstop, and the commands that make and switch channels."""

import os
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from eventservice.admin.access import running_status
from eventservice.errors import Cause
from eventservice.stubs import ES
from eventservice.supervision import supervisor_of
from tests.commands.shell import data, failure, push, sh
from tests.harness import free_port, orb, refused, wait_until


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_start_and_stop_wait_and_can_be_repeated(folder):
    assert str(folder.home.path) in sh(folder, "esstop")
    assert "Started" in sh(folder, "esstart")
    assert listens(folder.port)
    pid = folder.admin("status")["pid"]
    assert "Already running" in sh(folder, "esstart")
    assert "already running" in failure(folder, "esstart --foreground")
    assert folder.admin("status")["pid"] == pid
    sh(folder, "esstop")
    assert not listens(folder.port)
    assert folder.home.holder("service") is None
    assert "action=stopped" in folder.home.log.read_text()
    assert folder.home.path.stat().st_mode & 0o777 == 0o700


def test_racing_starts_make_one_service(folder, background):
    outputs = [start.result() for start in [background(sh, folder, "esstart") for _ in range(3)]]
    assert sorted(text.split()[0] for text in outputs) == ["Already", "Already", "Started"]


def test_a_port_in_use_is_the_starts_own_error_and_options_get_round_it(folder):
    with socket.create_server(("127.0.0.1", folder.port)):
        assert f"{folder.address}: Address already in use" in failure(folder, "esstart")
        assert "Address already in use" in failure(folder, "esstart --foreground")
        port = free_port()
        assert f":{port}" in sh(folder, f"esstart --host 127.0.0.1 --port {port}")
    assert listens(port)
    assert f"already running at 127.0.0.1:{port}" in failure(folder, f"esstart --port {folder.port}")
    assert data(folder, "essetcnf -d")["port"] == folder.port


def test_systems_are_independent(folder):
    port = free_port()
    sh(folder, f"essetcnf -M two -s -port {port}")
    sh(folder, "esmkchnl -M two -g g -c c")
    sh(folder, "esstart")
    sh(folder, "esstart -M two")
    assert data(folder, "esmonitor") == []
    sh(folder, "esstop")
    assert listens(port)
    assert len(data(folder, "esmonitor -M two")) == 1


@pytest.mark.parametrize("how", ["", "--foreground"])
def test_the_service_replaces_its_process_to_reload(folder, tmp_path, how):
    """SIGUSR1 stands in for a lost store."""
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "def reload(*_):\n"
        "    import gc\n"
        "    gc.unfreeze()\n"
        "    next(o for o in gc.get_objects() if type(o).__name__ == 'Server')._reload()\n"
        "signal.signal(signal.SIGUSR1, reload)\n"
    )
    port = free_port()
    env = folder.env | {"PYTHONPATH": str(tmp_path), "ES_HOME": folder.home.path.name}
    line = [sys.executable, "-m", "eventservice_commands.esstart", "--port", str(port), *how.split()]
    starter = subprocess.Popen(line, env=env, cwd=tmp_path, stderr=subprocess.DEVNULL)
    pid = wait_until(lambda: running_status(folder.home))["pid"]
    if not how:
        assert starter.wait(30) == 0
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        os.kill(pid, signal.SIGUSR1)
        with pytest.raises((ConnectionResetError, EOFError)):
            while connection.recv(100):
                pass
            raise EOFError
    status = wait_until(lambda: running_status(folder.home))
    assert (status["pid"], status["address"], status["stopping"]) == (pid, f"127.0.0.1:{port}", False)
    sh(folder, "esstop")
    assert starter.wait(30) == 0


def test_esstop_lets_a_transaction_end_unless_told_not_to(service, background):
    supplier = service.make(ptp=True).supplier()
    supplier.begin()
    supplier.push("kept")
    stopping = background(sh, service, "esstop")
    wait_until(lambda: service.admin("status")["stopping"])
    supplier.commit()
    stopping.result()
    assert service.process.poll() == 0

    service.restart()
    supplier.begin()
    supplier.push("rolled back")
    sh(service, "esstop -o off")
    assert "how=now" in service.log
    assert service.ledger()["accepted"] == 1


def test_esstop_ends_a_service_that_has_no_admin_socket(service):
    (service.home.path / "admin.sock").unlink()
    sh(service, "esstop")
    assert service.process.poll() == 0


def test_making_channels(either):
    said = sh(either, "esmkchnl -g shop -c a b -ptp -notify -m 5 -edmax 9")
    assert "implies -tran" in said and "Pull is at least once" in said
    assert "exists already" in sh(either, "esmkchnl -g shop -c a -ptp -tran -persist all")
    assert "at most once" in sh(either, "esmkchnl -g other -c v -persist none -autodiscon")
    assert "-ptp" in failure(either, "esmkchnl -g shop -c new a")
    listed = {row["channel"]: row for row in data(either, "essetcnfchnl -l")}
    assert list(listed) == ["v", "a", "b"]
    assert listed["a"].items() >= {"ptp": True, "tran": True, "persistent": True, "max_clients": 5}.items()
    assert listed["v"].items() >= {"ptp": False, "persistent": False, "autodiscon": True}.items()
    assert either.ledger("shop/b")["edmax"] == 9


def test_removing_stored_events_needs_force(service):
    service.make("g/empty")
    service.make(ptp=True)
    push(service, "g/c", "x")
    assert "--force" in failure(service, "esrmchnl -g g")
    assert len(service.admin("channels")) == 2
    sh(service, "esrmchnl -g g --force")
    assert service.admin("channels") == []


def test_blocking_and_stopping(service):
    channel = service.make(ptp=True, persistent=False)
    supplier, consumer = channel.supplier(), channel.consumer()
    supplier.push(1, 2)
    sh(service, "eschgblock -g g -c c -b on")
    with refused(Cause.CHANNEL_BLOCKED):
        supplier.push(3)
    assert consumer.pull() == 1
    sh(service, "eschgblock -g g -c c -b off")
    sh(service, "esstopchnl -g g")
    with refused(Cause.CHANNEL_STOPPED):
        consumer.pull()
    assert "esstartchnl -g g -c c" in sh(service, "esmonitorchnl -g g -c c")
    sh(service, "esstartchnl -g g -c c")
    supplier.push(4)
    assert consumer.drain() == [2, 4]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"publish": "localhost,127.0.0.1:12", "codeset": "ISO-8859-1"},
        {"host": "0.0.0.0", "allow": "127.0.0.1"},
    ],
)
def test_references_are_the_same_while_the_service_is_down(stopped, settings):
    stopped.set(**settings)
    stopped.make("店/注文")
    lines = ["-g 店 -c 注文", "--notification-factory", "--omnievents-factory"]
    with socket.create_server(("127.0.0.1", stopped.port)):
        down = [sh(stopped, f"esgetchnlior {line}").strip() for line in lines]
    stopped.start()
    assert [data(stopped, f"esgetchnlior {line}")["ior"] for line in lines] == down
    if not settings:
        references = [orb().string_to_object(text) for text in down]
        assert references[0]._narrow(ES.EventChannel).for_consumers()
        for reference in references:
            assert not reference._non_existent()
        assert references[1].get_all_channels() is not None
        assert references[2]._is_a("IDL:omni/omniEvents/EventChannelFactory:1.0")


# ---- After a crash ----


@pytest.fixture
def supervised(folder):
    """Started in the background, and leaving no core files."""
    sh(folder, "esstart", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)))
    yield folder
    sh(folder, "esstop -o off")


def crash(service):
    """Returns once the supervisor has logged it."""
    pid = wait_until(lambda: running_status(service.home))["pid"]
    os.kill(pid, signal.SIGSEGV)
    wait_until(
        lambda: f"action=crashed process=service pid={pid} signal=SIGSEGV" in service.home.log.read_text()
    )


def has_ended(service):
    return service.home.holder("service") is None and supervisor_of(service.home, "service") is None


def test_a_crash_costs_a_restart_and_a_log_line(supervised):
    supervised.make(ptp=True)
    push(supervised, "g/c", "before")
    crash(supervised)
    assert "Already running" in sh(supervised, "esstart")
    push(supervised, "g/c", "after")
    assert sh(supervised, "espull g/c -n 2").split() == ["before", "after"]
    assert supervised.home.log.read_text().count("call=start") == 1


def test_esstop_ends_a_service_that_keeps_crashing(supervised):
    for _ in range(3):
        crash(supervised)
    assert re.findall(r"restart_in=(\S+)", supervised.home.log.read_text()) == ["0.25", "0.5", "1.0"]
    assert "Stopped" in sh(supervised, "esstop")
    assert has_ended(supervised) and not listens(supervised.port)


@pytest.mark.parametrize("victim", ["service", "supervisor"])
def test_kill_9_is_final(supervised, victim):
    home = supervised.home
    os.kill(home.holder("service") if victim == "service" else supervisor_of(home, "service"), signal.SIGKILL)
    wait_until(lambda: has_ended(supervised))
    assert "action=crashed" not in home.log.read_text()
    assert "Started" in sh(supervised, "esstart")


def test_a_crash_during_the_start_is_the_starts_own_error(folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, resource, sys\n"
        "if sys.orig_argv[3:5] == ['eventservice_commands.esstart', '--detached']:\n"
        "    resource.setrlimit(resource.RLIMIT_CORE, (0, 0)), os.abort()\n"
    )
    assert "status 134" in failure(folder, "esstart", env=folder.env | {"PYTHONPATH": str(tmp_path)})
    assert has_ended(folder)
