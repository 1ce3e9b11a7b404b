"""A Python worker between two C++ programs that know only their own struct."""

import subprocess

from tests import cpp
from tests.examples.test_examples import EXAMPLES, Example, command
from tests.harness import wait_until


def test_cpp_extracts_the_struct_that_python_has_completed(service, tmp_path):
    source = service.make("shop/orders", ptp=True, redeliver=1)
    target = service.make("shop/priced", ptp=True)

    def run(name, *arguments, text=""):
        program = cpp.program(EXAMPLES / f"cpp/{name}.cc", idl=[cpp.ES_IDL, EXAMPLES / "cpp/shop.idl"])
        words = [program, service.address, *arguments]
        return subprocess.run(words, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout

    for number, text in enumerate(["bolt 10\nhinge 2", "unicorn 1", "crane 11", "crane 10"], 1):
        run("order_supplier", source.key, str(number), text=text)
    words = [*command("python", "enricher"), service.address, source.key, target.key, "pricing"]
    enricher = Example(words, tmp_path / "out")
    try:
        wait_until(lambda: source.ledger()["queued"] == 0)
    finally:
        enricher.kill()

    assert run("order_consumer", target.key).splitlines() == [
        "order 1 priced: 10 bolt at 25, 2 hinge at 499, total 1248 (priced by pricing)",
        "order 4 priced: 10 crane at 400000000, total 4000000000 (priced by pricing)",
    ]
    unknown, too_dear = (each["reason"] for each in service.listing(path=source.key, dead=True))
    assert unknown == "no price for unicorn"
    assert "event.data['total'] is a ulong, which cannot hold 4400000000" in too_dear
