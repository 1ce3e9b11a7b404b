"""What the tests of subscriptions share."""

import pytest

from eventservice.client import connect
from eventservice.stubs import ES
from tests.commands.shell import data, sh
from tests.harness import ENGINES, Channel, orb

on_both_engines = pytest.mark.parametrize("store_url", ENGINES, indirect=True)


def declare(service, name="s", options="", path="g/c"):
    """The subscription as a channel, reached at the address that essub prints."""
    (address,) = sh(service, f"essub add {path} {name} {options}").splitlines()
    channel = Channel(service, path)
    channel.address, channel.object = (
        address,
        orb().string_to_object(address)._unchecked_narrow(ES.EventChannel),
    )
    return channel


def rows(service, path="g/c"):
    return service.admin("subscriptions", path=path)


def row(service, name="s", path="g/c"):
    (found,) = [each for each in rows(service, path) if each["name"] == name]
    return found


def work(service, path="g/c", **options):
    """Run a worker until it has `limit` events, or finds none. Returns their data."""
    got = []
    with connect(service.address) as client:
        options.setdefault("until_idle", None if "limit" in options else 0.1)
        client.process(path, lambda event, tx: got.append(event.data), **options)
    return got


def payloads(service, selection):
    return [each["payload"] for each in data(service, f"esevent show {selection}")]
