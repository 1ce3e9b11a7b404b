"""Commands on a leader, a standby, and a machine with no service."""

import json
import subprocess
import sys

import pytest

from eventservice.core.schema import SERVICE_KEY
from eventservice.store.format import FORMAT_KEY
from tests.harness import BIN, wait_until
from tests.postgres import PASSWORD, query


def test_esstart_says_which_role_and_esstop_stops_only_its_own_node(nodes):
    a, b, lone = nodes.a, nodes.b, nodes.lone
    assert "No node" in lone.run("esmonitor").stdout
    assert "as the leader" in a.run("esstart", *a.options).stdout
    assert f"as a standby; {a.address} leads" in b.run("esstart", *b.options).stdout
    assert b.run("esstart").stdout.startswith("Already running")
    for node in (a, b):
        with open(f"/proc/{node.home.holder('service')}/cmdline") as title:
            assert PASSWORD not in title.read()
    assert "not running" in lone.run("esstop").stdout
    b.run("esstop")
    assert (a.role, b.role) == ("leader", None)
    b.run("esstart", *b.options)
    a.run("esstop")
    b.become("leader")

    forgetful = {name: value for name, value in a.env.items() if name != "ES_STORE"}
    assert "set ES_STORE" in a.run("esstart", env=forgetful, status=1).stderr
    assert not a.home.store.exists()


def test_commands_work_from_anywhere(pair):
    a, b, lone = pair.a, pair.b, pair.lone
    del b.env["ES_STORE"]  # as in an operator's shell, beside a service that systemd started
    b.run("esmkchnl", "-g", "g", "-c", "c", "-ptp")
    lone.run("essetcnf", "-s", "-wtime", "7")
    assert a.admin("settings")["wtime"]["value"] == 7
    b.run("espush", "g/c", input="one\n")
    lone.run("espush", "g/c", input="".join(f"{number}\n" for number in range(1500)))
    assert b.run("espull", "g/c", "-n", "1").stdout == "one\n"
    assert len(json.loads(lone.run("esevent", "list", "g/c", "-n", "2000", "--json").stdout)) == 1500
    assert "no such channel" in b.run("esrmchnl", "-g", "g", "-c", "other", status=1).stderr
    assert f"Leader {a.address}, pid {a.process.pid}; standing by: {b.address};" in b.run("esmonitor").stdout
    (row,) = json.loads(lone.run("esmonitor", "--json").stdout)
    assert (row["queued"], row["leader"]) == (1500, a.address)

    reference = b.run("esgetchnlior", "-g", "g", "-c", "c").stdout
    a.stop()
    b.become("leader").stop()
    assert lone.run("esgetchnlior", "-g", "g", "-c", "c").stdout == reference
    assert query(pair.url, "select count(*) from eventservice.requests") == [0]


def test_a_request_that_a_lost_leader_never_took_is_made_again(nodes, background):
    nodes.a.start().freeze()
    making = background(nodes.lone.run, "esmkchnl", "-g", "g", "-c", "c")
    wait_until(lambda: query(nodes.url, "select count(*) from eventservice.requests") == [1])
    nodes.a.kill()
    making.result()
    assert nodes.lone.ledger()["accepted"] == 0


def test_systems_in_one_database_have_a_leader_each(nodes):
    a, b = nodes.a.start(), nodes.b
    assert "as the leader" in b.run("esstart", "-M", "other", *b.options).stdout
    a.make("g/first")
    nodes.lone.run("esmkchnl", "-M", "other", "-g", "g", "-c", "second")
    for words, expected in (((), ("first", a.address)), (("-M", "other"), ("second", b.address))):
        (row,) = json.loads(nodes.lone.run("esmonitor", "--json", *words).stdout)
        assert (row["channel"], row["leader"]) == expected


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("mysql://user:s3cret@127.0.0.1:{port}/db", "must start with postgresql://"),
        ("postgresql://tester:s3cret-wrong@127.0.0.1:{port}/postgres", "authentication failed"),
        ("postgresql://tester:s3cret@127.0.0.1:{closed}/postgres", "refused"),
        ("postgresql://tester:s3cret/x@127.0.0.1:{port}/postgres", "%2F"),
        ("postgresql://tester:x@s3cret@127.0.0.1:{port}/postgres", "%40"),
        ("postgresql://tester:s3cret%zz@127.0.0.1:{port}/postgres", "no database URL"),
        ("postgresql://127.0.0.1:s3cret/postgres", "not a number"),
    ],
)
def test_a_wrong_url_is_an_error_that_keeps_the_password(stopped, cluster, url, words):
    stopped.env |= {"ES_STORE": url.format(port=cluster.port, closed=stopped.port), "ES_DEBUG": "1"}
    (line,) = stopped.run("esstart", status=1).stderr.splitlines()
    assert words in line
    assert "s3cret" not in line + "".join(log.read_text() for log in stopped.home.path.glob("*.log"))


def test_only_es_store_needs_psycopg(stopped):
    script = (
        "import sys; sys.modules['psycopg'] = None; from eventservice_commands.esstart import main; main()"
    )
    command = [sys.executable, "-c", script, "--foreground"]
    env = stopped.env | {"ES_STORE": "postgresql:///events"}
    assert (
        "install eventservice[postgres]"
        in subprocess.run(command, env=env, capture_output=True, text=True).stderr
    )
    stopped.process = subprocess.Popen(command, env=stopped.env)
    wait_until(stopped._answers)


@pytest.mark.parametrize("words", [["esstart"], ["esmonitor", "-M"], ["essetcnf", "--import"]])
def test_a_url_in_the_wrong_place_is_not_quoted_with_its_password(stopped, words):
    for url in ("postgresql://tester:s3cret@127.0.0.1/db", "postgres://127.0.0.1/db?password=s3cret"):
        result = subprocess.run([BIN / words[0], *words[1:], url], env=stopped.env, capture_output=True)
        assert result.returncode in (1, 2)
        assert b"s3cret" not in result.stdout + result.stderr


def test_a_second_node_in_one_folder_is_told_to_take_its_own(nodes):
    a = nodes.a.start()
    for words in (nodes.b.options, ["--host", "127.0.0.2", *a.options], ["--foreground", *nodes.b.options]):
        assert "its own ES_HOME" in a.run("esstart", *words, status=1).stderr
    assert "Already running" in a.run("esstart", "--host", "127.0.0.1", *a.options).stdout


def test_a_standby_that_could_never_listen_is_refused_at_once(nodes):
    nodes.a.set(allow="127.0.0.1")
    nodes.a.start()
    refusal = nodes.b.run("esstart", "--host", "198.51.100.9", *nodes.b.options, status=1).stderr
    assert "cannot listen on 198.51.100.9" in refusal


def test_a_system_in_a_newer_format_is_refused_and_left_alone(nodes):
    rows = "select key || value from eventservice.rows_1 order by key"
    change = "update eventservice.rows_1 set value = %s where key = %s"
    query(nodes.url, change, [b"999", FORMAT_KEY])
    query(nodes.url, change, [b'{"store_id": "1", "novelty": 1}', SERVICE_KEY])
    before = query(nodes.url, rows)
    for words in (["esstart", *nodes.a.options], ["esmonitor"], ["esbackup", "--verify"]):
        assert "upgrade eventservice" in nodes.a.run(*words, status=1).stderr
    assert query(nodes.url, rows) == before


def test_a_command_meant_for_the_database_leaves_the_folders_own_service_alone(service, cluster):
    service.make(ptp=True)
    env = service.env | {"ES_STORE": cluster.new_database()}
    for words in (["esrmchnl", "-g", "g"], ["espush", "g/c"]):
        assert "unset ES_STORE" in service.run(*words, env=env, input="one\n", status=1).stderr
    assert service.ledger()["accepted"] == 0
    assert "Stopped" in service.run("esstop", env=env).stdout


def test_a_command_goes_to_the_database_that_it_names_and_not_to_its_folders_node(nodes, cluster):
    a = nodes.a.start().become("leader")
    elsewhere = a.env | {"ES_STORE": cluster.new_database()}
    a.run("esmkchnl", "-g", "g", "-c", "other", env=elsewhere)
    assert "another ES_STORE" in a.run("esstart", env=elsewhere, status=1).stderr
    a.run("esmkchnl", "-g", "g", "-c", "same", env=a.env | {"ES_STORE": f"{nodes.url}?connect_timeout=9"})
    assert [row["channel"] for row in a.admin("channels")] == ["same"]
    assert "other" in a.run("esmonitor", env=elsewhere).stdout


def test_no_node_serves_from_a_database_that_does_not_sync(nodes, own_cluster):
    query(nodes.url, "alter system set fsync = off")
    own_cluster.restart()
    assert "set fsync = on" in nodes.a.run("esstart", status=1).stderr
