"""Debian's omniEvents tools against this service, and this service beside the original."""

import json
import struct
import subprocess
import sys

import pytest

from tests import name_server
from tests.harness import ROOT, Channel, require, wait_until
from tests.namespaces import unshare
from tests.stock_clients import ON_LOOPBACK

RECORD = struct.Struct("=IIIi")  # what `events` writes for a long: seconds, nanoseconds, TCKind, value
TK_LONG = 3

# Each is in docs/how-to/from-omnievents.md.
DIFFERENCES = {
    "an InsName with a slash": ("ok", "InvalidCriteria"),
    "an InsName with a blank": ("ok", "InvalidCriteria"),
    "push before connecting": ("ok", "Disconnected"),
    "nil push supplier connects twice": ("ok", "AlreadyConnected"),
    "push after disconnecting": ("ok", "OBJECT_NOT_EXIST"),
    "push supplier disconnects twice": ("ok", "OBJECT_NOT_EXIST"),
    "try_pull after disconnecting": ("Disconnected", "OBJECT_NOT_EXIST"),
    "a pull consumer beyond MaxNumProxies": ("ok", "IMP_LIMIT"),
    "a pull supplier is first asked with": ("pull", "try_pull"),
}


names = name_server.names


@pytest.fixture
def tool(names):
    require("eventc", "events", "eventf", "rmeventc")
    options = [*ON_LOOPBACK, "-ORBInitRef", f"NameService={names.uri}"]

    def run(*command, succeeds=True, **more):
        result = subprocess.run([*command, *options], capture_output=True, timeout=60, **more)
        assert (result.returncode == 0) == succeeds, result.stderr
        return result

    return run


def records(numbers):
    return b"".join(RECORD.pack(1, 0, TK_LONG, number) for number in numbers)


def recorded(program):
    return [record[-1] for record in RECORD.iter_unpack(program.output.read_bytes())]


def test_the_tools_work_through_the_naming_service_and_across_a_kill(stopped, names, tool, programs):
    names.start()
    stopped.set(naming=names.uri)
    service = stopped.start()
    tool("eventc", "-n", "from.channel", "-i", "Domain.From", "-c", "1000", "-p", "10", "-R", "50")
    tool("eventc", "-n", "to", "-i", "to", "-q", "100000")
    source, target = Channel(service, "Domain.From"), Channel(service, "to")
    tool("eventf", f"corbaname::{names.address}#from.channel", service.url("to"))
    recorder = programs.start("events", service.url("to"), *ON_LOOPBACK)
    wait_until(lambda: target.ledger()["consumers"])

    tool("events", "-s", "-n", "from.channel", input=records(range(2000)))
    wait_until(lambda: target.ledger()["consumed"] == 2000)
    service.restart()
    tool("events", "-s", service.url("Domain.From"), input=records(range(2000, 2064)))
    wait_until(lambda: target.ledger()["consumed"] == 2064)
    assert recorded(recorder) == list(range(2064))

    tool("rmeventc", "-n", "to")
    assert recorder.process.wait(30) == 0  # it exits when it is disconnected
    wait_until(lambda: source.ledger()["consumers"] == 0)
    service.restart()
    assert [row["key"] for row in service.admin("channels")] == ["Domain.From"]


def test_the_tools_report_what_is_refused(service, names, tool):
    names.start()
    for name in ("a", "b"):
        made = tool("eventc", "-v", "-n", name, "-i", name, service.url("omniEvents"))
        assert b"IOR:" in made.stdout
    assert b"InvalidCriteria" in tool("eventc", "-i", "a", service.url("omniEvents"), succeeds=False).stderr
    tool("eventf", service.url("a"), service.url("b"))
    assert b"BAD_PARAM" in tool("eventf", service.url("b"), service.url("a"), succeeds=False).stderr
    service.make()
    assert b"BAD_OPERATION" in tool("rmeventc", service.url("g/c"), succeeds=False).stderr


def test_the_differences_from_the_original_are_the_known_ones(service, tmp_path):
    require("/usr/sbin/omniEvents", "ip")
    survey = [sys.executable, "-m", "tests.interop.omnievents_survey"]
    theirs, ours = (
        json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
        for command in ([*unshare("--net"), *survey, "11169", tmp_path], [*survey, str(service.port)])
    )
    assert {name: (theirs[name], ours[name]) for name in ours if ours[name] != theirs[name]} == DIFFERENCES
