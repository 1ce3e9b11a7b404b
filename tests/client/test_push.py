"""connect, push and push_many."""

import signal
from pathlib import Path

import pytest
from omniORB import CORBA

from eventservice.client import Keyed, NoSuchChannel, Structured, connect
from eventservice.errors import Cause
from tests.harness import free_port, freeze, orb, refused, wait_until

VALUES = [
    *("text", "日本語", "", "a\0b", b"\0\xff", 7, -(2**70), 1.5, True, None, [], {}),
    {"id": 7, "lines": [{"sku": "é", "price": 1.25}], 3: b"x"},
    Structured("telecom", "alarm", "linkDown", {"site": "東京"}, {"Priority": 0}, {"port": 3}),
]


def test_data_comes_back_as_it_was_pushed_also_when_forwarded(client, drain):
    client.push_many("g/in", VALUES)
    client.process("g/in", lambda event, tx: tx.push("g/out", event), name="w", batch=5, until_idle=0)
    assert repr(drain()) == repr(VALUES)


def test_a_latin_1_service_carries_any_text(stopped):
    stopped.set(codeset="ISO-8859-1")
    stopped.start().make("g/in", ptp=True)
    found = []
    with connect(stopped.address) as client:
        client.push_many("g/in", ["é", {"名": "日本語"}])
        client.process("g/in", lambda event, _: found.append(event.data), until_idle=0)
    assert found == ["é", {"名": "日本語"}]


def test_a_structured_priority_goes_first(client, drain):
    client.push_many("g/out", [Structured(name="plain"), Structured(name="urgent", header={"Priority": 5})])
    assert [event.name for event in drain()] == ["urgent", "plain"]


def test_keys_are_per_channel_and_outlast_consumption_and_a_restart(service, client, drain):
    assert client.push_many("g/out", [Keyed(1, "k"), Keyed(2, "k"), 3, Keyed(4, "鍵")]) == 3
    assert client.push("g/in", 5, key="k") is True
    assert drain() == [1, 3, 4]
    service.restart()
    assert client.push("g/out", 6, key="k") is False
    assert (client.push_many("g/out", []), client.push_many("g/in", [6, 7])) == (0, 2)
    assert (drain(), drain("g/in")) == ([], [5, 6, 7])


@pytest.mark.parametrize("reply", [False, True], ids=["request", "reply"])
def test_what_a_push_returns_is_right_when_its_call_is_lost(relay, relayed, drain, reply):
    for keys, stored in ("a", 1), ("a", 0), ("abc", 2):
        trap = relay.lose("commit_placed", reply=reply)
        assert relayed.push_many("g/out", [Keyed(key, key) for key in keys]) == stored
        trap.wait()
    assert drain() == ["a", "b", "c"]


def test_keys_and_idle_senders_are_forgotten_after_keytime(service, client, relay, relayed):
    service.set(keytime=1)
    relayed.push("g/out", 1, key="k")
    wait_until(lambda: relayed.push("g/out", 1, key="k"))
    wait_until(relayed.sender._idle[0].remote.reference._non_existent)
    relay.lose("commit_placed", reply=False)  # on the old session, nobody could say what became of this
    relayed.push("g/out", 2)
    assert service.ledger("g/out")["queued"] == 3


@pytest.mark.parametrize("ending", ["", "del service", "service.link.orb.destroy()"])
def test_a_script_that_does_not_close_leaves_only_what_may_be_resumed(service, client, script, ending):
    service.make("g/news")
    program = script(f"""
        service.push("g/out", 1)
        print(service.link.orb.object_to_string(service.sender._idle[0].remote.reference))
        service.supplier("g/in"), service.consumer("g/in"), service.consumer("g/news")
        service.consumer("g/out").reference
        {ending}
    """)
    handle = orb().string_to_object(program.stdout.readline().strip())
    assert program.wait(60) == 0
    if "destroy" not in ending:
        assert handle._non_existent()
        assert [len(service.admin("clients", path=f"g/{name}")) for name in ("in", "news", "out")] == [
            0,
            1,
            1,
        ]


def test_a_script_may_exit_while_daemon_threads_wait(service, client, script):
    program = script("""
        import threading
        threading.excepthook = lambda _: os._exit(1)
        for _ in range(3):
            threading.Thread(target=service.consumer("g/in").wait, daemon=True).start()
        input()
    """)
    wait_until(lambda: [row["state"] for row in service.admin("clients", path="g/in")] == ["waiting"] * 3)
    program.communicate("\n", 30)
    assert program.returncode == 0


def test_many_are_stored_together_or_not_at_all(service, client, drain):
    service.set("g/out", edmax=3)
    with refused(Cause.CHANNEL_FULL):
        client.push_many("g/out", [Keyed(1, "k"), 2, 3, 4])
    client.push_many("g/out", [Keyed(1, "k"), 2, 3])
    client.push("g/out", 1, key="k")  # a repeat needs no room
    assert drain() == [1, 2, 3]


def test_a_commit_larger_than_a_message_survives_a_restart_in_its_middle(service, relay, relayed, background):
    trap = relay.hold("commit_placed", reply=False)
    pushed = background(relayed.push_many, "g/out", [bytes([n]) * 1_000_000 for n in range(5)])
    trap.wait()
    service.restart()
    trap.release()
    pushed.result(60)
    assert service.ledger("g/out")["accepted"] == 5


@pytest.mark.parametrize("reply", [False, True], ids=["request", "reply"])
def test_a_push_without_a_key_is_stored_once_when_its_call_is_lost(relay, relayed, drain, reply):
    trap = relay.lose("commit_placed", reply=reply)
    relayed.push("g/out", "once")
    trap.wait()
    assert drain() == ["once"]


def test_a_push_that_cannot_be_settled_says_that_it_may_have_happened(service, client, relay, background):
    trap = relay.hold("commit_placed", reply=True)
    with connect(relay.address, patience=0.2) as impatient:
        pushed = background(impatient.push, "g/out", 1)
        trap.wait()
        relay.close()
        assert pushed.exception(30).completed == CORBA.COMPLETED_MAYBE


def test_refusals_name_their_cause(service, client):
    service.make("g/news")
    service.set("g/news", chkcon="no")
    with pytest.raises(CORBA.BAD_OPERATION, match=r"no consumer is connected.*-ptp"):
        client.push("g/news", 1)
    with pytest.raises(NoSuchChannel, match="g/nowhere"):
        client.push("g/nowhere", 1)
    for size in (2_000_001, 40_000_000):
        with refused(Cause.EVENT_TOO_LARGE):
            client.push("g/out", bytes(size))
    with pytest.raises(TypeError, match="cannot send a set"):
        client.push("g/out", {1})
    with pytest.raises(TypeError, match="use push for one"):
        client.push_many("g/out", "text")
    for key in ("", 7):
        with pytest.raises(ValueError, match="a key is"):
            client.push("g/out", 1, key=key)
    with pytest.raises(ValueError, match="Priority"):
        client.push("g/out", Structured(header={"Priority": "high"}))
    assert service.ledger("g/out")["accepted"] == 0


@pytest.mark.parametrize("address", ["", "host:port", "host:70000", "a:1,", "corbaloc::a:1/x"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        connect(address)


def test_an_absent_service_is_named():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(CORBA.TRANSIENT, match=f"cannot reach the service at {address}"):
        connect(address, patience=0)


def test_the_next_address_takes_over_from_a_dead_or_frozen_one(service, relay, client, drain):
    with connect(f"127.0.0.1:{free_port()},{relay.address},{service.address}", timeout=1) as roaming:
        roaming.push("g/out", 1)
        trap = relay.hold("commit_placed", reply=True)
        roaming.push("g/out", 2)
        trap.wait()
    assert drain() == [1, 2]


def test_the_orbs_timeout_is_comm_failure_01(service, client):
    with connect(service.address, timeout=1) as hasty:
        supplier = hasty.supplier("g/out")
        freeze(service.process.pid)
        try:
            with pytest.raises(CORBA.COMM_FAILURE) as caught:
                supplier.push(1)
        finally:
            service.process.send_signal(signal.SIGCONT)
    assert caught.value.minor == 0x464A0101


def test_threads_share_a_connection(client, drain, background):
    for pushed in [background(client.push, "g/out", n) for n in range(40)]:
        pushed.result(60)
    assert sorted(drain()) == list(range(40))


def test_it_works_with_an_applications_own_orb(client, script, drain):
    program = script(
        """
        service.push_many("g/in", ["日本語", {"名": 1}, *[bytes(900_000)] * 3])
        service.process("g/in", lambda event, tx: tx.push("g/out", event), batch=10, until_idle=0)
        """,
        before="from omniORB import CORBA; CORBA.ORB_init([])",
    )
    assert program.wait(60) == 0
    assert drain() == ["日本語", {"名": 1}, *[bytes(900_000)] * 3]


def test_it_opens_no_port_loads_no_server_and_blocks_on_many_calls_at_once(service, client, script):
    program = script("""
        import threading
        for _ in range(8):
            threading.Thread(target=service.consumer("g/in").wait, daemon=True).start()
        service.push("g/out", 1)
        print([name for name in ("lmdb", "psycopg", "eventservice.core") if name in sys.modules])
        input()
    """)
    assert program.stdout.readline() == "[]\n"
    wait_until(lambda: [row["state"] for row in service.admin("clients", path="g/in")] == ["waiting"] * 8)
    own = {str(file.readlink()) for file in Path(f"/proc/{program.pid}/fd").iterdir()}
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    established = "01"
    assert {row[3] for row in rows if f"socket:[{row[9]}]" in own} == {established}


def test_a_forked_child_is_refused_and_leaves_its_parents_work_alone(client, script, drain):
    parent = script("""
        supplier = service.supplier("g/out")

        def in_child(call):
            if not os.fork():
                try:
                    call()
                except RuntimeError as error:
                    print("forked" in str(error))
                finally:
                    service.close()
                    os._exit(0)
            os.wait()

        service.push("g/in", "before")
        in_child(lambda: service.push("g/out", "child"))
        in_child(lambda: connect(str(service.link.current)))
        service.process("g/in", lambda _, tx: in_child(lambda: tx.push("g/out", "child")), limit=1)
        service.push("g/out", "after")
        supplier.push("still connected")
    """)
    assert (parent.stdout.read().split(), parent.wait()) == (["True"] * 3, 0)
    assert drain() == ["after", "still connected"]
