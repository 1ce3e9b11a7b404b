"""eventservice.testing, as an application's tests use it."""

import os
import signal
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from eventservice.client import NoSuchChannel
from eventservice.testing import local_service
from tests.harness import wait_until


def program(code):
    return sys.executable, "-uc", f"from eventservice.testing import local_service\n{textwrap.dedent(code)}"


def drain(service, channel):
    found = []
    service.process(channel, lambda event, _: found.append(event.data), until_idle=0)
    return found


def test_a_handler_can_be_tested_and_the_next_service_starts_empty():
    with local_service("shop/orders", "shop/invoices", "bank/orders") as service:
        service.push_many("shop/orders", [1, 2])
        service.push("bank/orders", "left over")
        service.process("shop/orders", lambda event, tx: tx.push("shop/invoices", -event.data), until_idle=0)
        assert drain(service, "shop/invoices") == [-1, -2]
    with local_service("bank/orders") as service:
        assert drain(service, "bank/orders") == []
        with pytest.raises(NoSuchChannel):
            service.push("shop/orders", 1)


def test_several_run_at_once_and_outlive_the_threads_that_started_them():
    managers = [local_service("g/c") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        services = list(pool.map(lambda manager: manager.__enter__(), managers))
    try:
        for number, service in enumerate(services):
            service.push("g/c", number)
        assert [drain(service, "g/c") for service in services] == [[0], [1], [2]]
    finally:
        for manager in managers:
            manager.__exit__(None, None, None)


def test_it_ignores_the_users_system_and_leaves_nothing_after_a_failed_test(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as database:
        sandbox.env["ES_STORE"] = f"postgresql://127.0.0.1:{database.getsockname()[1]}/events"
        code = """
            import signal
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with local_service("g/c") as service:
                print(service.push("g/c", 1))
                raise SystemExit(7)
        """
        assert sandbox.run(*program(code), status=7) == ("True\n", "")
        database.setblocking(False)
        with pytest.raises(BlockingIOError):
            database.accept()


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_it_goes_when_the_tests_process_group_is_killed(sandbox, moment):
    code = "with local_service('g/c'): print('running'); input()"
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w"):
        test = sandbox.start(*program(code), stdin=stdin, start_new_session=True)
        if moment == "running":
            assert test.stdout.readline() == "running\n"
        wait_until(lambda: any("esstart" in line for line in sandbox.processes()))
        os.killpg(test.pid, signal.SIGKILL)
        wait_until(lambda: not sandbox.processes())
    sandbox.check_nothing_is_left()
    assert test.stderr.read() == ""


@pytest.mark.parametrize("channel", ["orders", "a/b/c", "shop/", "shop/a\0b", ["shop/orders"]])
def test_a_bad_channel_name_is_refused(channel):
    with pytest.raises(ValueError, match=r"channel"), local_service(channel):
        pass


def test_a_service_that_cannot_start_says_why(sandbox):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with local_service("g/c"):
            pass
    """
    _, errors = sandbox.run(*program(code), status=1)
    assert "RuntimeError: the service did not start" in errors
    assert "esstart: " in errors
