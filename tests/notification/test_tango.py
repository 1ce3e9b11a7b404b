"""Tango's own device server and client, with the service in the place of their notifd."""

import socket
import subprocess
from pathlib import Path

import pytest

from tests import notify
from tests.harness import Channel, free_port, orb, require, wait_until

PEER = ["/usr/bin/python3", "-I", Path(__file__).with_name("tango_peer.py")]
DEVICE = "test/counter/1"


@pytest.fixture
def start(tmp_path):
    """Starts a Tango program, and returns it once it is ready."""
    require("/usr/lib/python3/dist-packages/tango")
    processes = []

    def start(*arguments):
        output = tmp_path / f"tango{len(processes)}.out"
        with output.open("w") as file:
            processes.append(subprocess.Popen([*PEER, *arguments], stdout=file, stderr=file, env=env))
        wait_until(lambda: "ready" in output.read_text() or processes[-1].poll() is not None)
        assert output.read_text() == "ready\n"
        return processes[-1]

    # A client always tries a database. This port refuses it, and keeps it from the machine's own.
    with socket.socket() as no_database:
        no_database.bind(("127.0.0.1", 0))
        env = {
            "TANGO_HOST": f"127.0.0.1:{no_database.getsockname()[1]}",
            "ORBendPoint": "giop:tcp:127.0.0.1:",
        }
        yield start
        for process in processes:
            process.kill()
            process.wait()


def test_a_device_server_sends_events_again_after_each_crash(service, start, tmp_path):
    factory = orb().object_to_string(service.make().object.MyFactory)
    database = tmp_path / "tango.db"  # the server notes its channel here
    database.write_text(f'Counter/test/DEVICE/Counter: "{DEVICE}"\nCounter/test/DEVICE/notifd: "{factory}"\n')

    def run(count):
        address = f"127.0.0.1:{free_port()}"
        server = start("test", f"-file={database}", "-ORBendPoint", f"giop:tcp:{address}")
        start("client", f"tango://{address}/{DEVICE}#dbase=no", str(count))
        server.kill()

    run(1)
    (key,) = {row["key"] for row in service.admin("channels")} - {"g/c"}
    channel = Channel(service, key)
    # Tango's client leaves "#dbase=no" in its filter, which then never matches. This is its usual filter.
    listener = notify.client("consumer", "push")
    where = f"$domain_name == '{DEVICE}/count' and $event_name == 'change'"
    notify.connect(channel, "consumer", "push", client=listener, where=where)
    for count in (2, 3):
        run(count)
        assert listener.next().remainder_of_body.value().value.value() == [count]
        assert len(channel.object.default_supplier_admin.push_consumers) == 1
    assert [client["role"] for client in channel.clients()].count("consumer") == 4
    assert len(notify.factory(service).get_all_channels()) == 1
