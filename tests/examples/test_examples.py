"""The programs in examples/, in both languages, through real kills."""

import subprocess
import sys
from functools import cache

import pytest

from eventservice.client import connect
from tests.cpp import program
from tests.harness import ROOT, wait_until

EXAMPLES = ROOT / "examples"


@cache
def command(language, name):
    if language == "cpp":
        return [program(EXAMPLES / f"cpp/{name}.cc")]
    return [sys.executable, EXAMPLES / f"python/{name}.py"]


class Example:
    def __init__(self, words, output):
        self._output = output
        with output.open("ab") as file:
            self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=file, encoding="utf-8")

    def feed(self, lines):
        self.process.stdin.writelines(f"{line}\n" for line in lines)
        self.process.stdin.flush()

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0

    def lines(self):
        assert not self.process.poll()
        return self._output.read_text("utf-8").split("\n")[:-1]

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(params=["cpp", "python"])
def run(request, service, tmp_path):
    started = []

    def start(name, *arguments):
        words = [*command(request.param, name), service.address, *arguments]
        started.append(Example(words, tmp_path / f"{name}.out"))
        return started[-1]

    yield start
    for example in started:
        example.kill()


def test_nothing_committed_is_lost_when_the_service_is_killed_in_mid_stream(service, run):
    channel = service.make("shop/orders", ptp=True)
    orders = [f"order {number}" for number in range(1500)]
    consumer, supplier = run("consumer", "shop/orders"), run("supplier", "shop/orders")
    for start in range(0, len(orders), 500):
        supplier.feed(orders[start : start + 500])
        wait_until(lambda start=start: len(set(consumer.lines())) > start)
        service.restart()
    supplier.finish()
    wait_until(lambda: channel.ledger()["queued"] == 0, 90)

    assert supplier.lines()[-1] == "committed 1500"
    assert list(dict.fromkeys(consumer.lines())) == orders
    assert channel.ledger()["accepted"] % 10 == 0  # only whole transactions
    assert channel.ledger()["dead"] == 0


def test_the_consumer_waits_for_longer_than_a_transaction_may_last(service, run):
    channel = service.make("店/注文", ptp=True, wtime=1, ltrntime=2)
    consumer = run("consumer", "店/注文")
    wait_until(channel.waiting)
    with pytest.raises(subprocess.TimeoutExpired):
        consumer.process.wait(2.5)
    supplier = run("supplier", "店/注文")
    supplier.feed(["注文 1"])
    supplier.finish()
    wait_until(lambda: channel.ledger()["consumed"])
    assert consumer.lines() == ["注文 1"]


def test_the_worker_bills_each_order_once_whatever_is_killed(service, run):
    source, target = service.make("shop/orders", ptp=True), service.make("shop/invoices", ptp=True)
    arguments = "worker", "shop/orders", "shop/invoices", "billing"
    orders = [f"order {number}" for number in range(9000)]
    invoices = []
    with connect(service.address) as client:
        client.push("shop/orders", 7)
        worker = run(*arguments)
        for turn, start in enumerate(range(0, len(orders), 1500)):
            client.push_many("shop/orders", orders[start : start + 1500])
            wait_until(lambda start=start: source.ledger()["consumed"] > start)
            if turn % 2:
                service.restart()
            else:
                worker.kill()
                worker = run(*arguments)
        wait_until(lambda: source.ledger()["queued"] == 0, 90)
        client.process(target.key, lambda event, _: invoices.append(event.data), batch=1000, until_idle=0)

    assert worker.process.poll() is None
    assert invoices == [f"invoice for {order}" for order in orders]
    [letter] = service.listing(path="shop/orders", dead=True)
    assert letter["reason"] == "an order must be a string"


def test_a_missing_channel_is_named_as_the_cause(service):
    result = subprocess.run([*command("cpp", "consumer"), service.address, "no/such"], capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"no such channel; make it with esmkchnl\n")


def test_a_call_that_times_out_is_tried_again(service):
    channel = service.make(ptp=True)
    words = [*command("cpp", "consumer"), service.address, channel.key, "-ORBclientCallTimeOutPeriod", "2000"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as consumer:
        try:
            assert consumer.stderr.readline() == "TIMEOUT; trying again\n"
            channel.supplier().push("late")
            assert consumer.stdout.readline() == "late\n"
        finally:
            consumer.kill()
