"""Prices the orders of a C++ program, exactly once. They go on as the Shop::Order of ../cpp/shop.idl.

It needs no stubs: each event brings its own type.

usage: enricher.py HOST:PORT SOURCE TARGET NAME
"""

import sys

from eventservice.client import Event, Transaction, connect

PRICES = {"bolt": 25, "hinge": 499, "crane": 400_000_000}  # cents

address, source, target, name = sys.argv[1:]


def price(event: Event, tx: Transaction) -> None:
    order = event.data  # a dict
    if unknown := [line["article"] for line in order["lines"] if line["article"] not in PRICES]:
        tx.reject(f"no price for {unknown[0]}")  # a dead letter
        return
    for line in order["lines"]:
        line["price"] = PRICES[line["article"]]
    order["total"] = sum(line["price"] * line["quantity"] for line in order["lines"])
    order["status"] = "PRICED"
    order["note"] = f"priced by {name}"
    tx.push(target, event)  # the event, not the dict; this raises if a value does not fit its IDL type


with connect(address) as service:
    print(service.process(source, price, name=name))
