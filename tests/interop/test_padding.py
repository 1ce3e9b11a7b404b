"""CDR padding must not carry bits of other clients' events, in the store or on the wire."""

from eventservice.client import connect
from eventservice.wire import simple
from tests.interop.raw_giop import RawClient
from tests.unit import wire_bytes as b

# Nearly half of it is padding. The ORB writes these sizes to different kinds of buffer.
PAIRS = b.sequence_type(b.struct_type("Pair", small=b.OCTET, large=b.DOUBLE))
PAIR = b.together(b.number("B", 1), b.number("d", 2.5))
SENT = [b.together(PAIRS, b.ulong(count), *[PAIR] * count) for count in (1, 20, 400)]
SENT += [b.together(b.DOUBLE, b.number("d", 2.5)), b.together(b.BOOLEAN, b.number("B", 1))]


def stored(service):
    return [bytes.fromhex(row["payload"]) for row in service.listing(path="g/c", contents=True)]


def test_padding_is_zeros_in_the_store_and_in_replies(service, monkeypatch):
    channel, other = (service.make(path, ptp=True, persistent=False) for path in ("g/c", "g/other"))

    def use_the_heap():
        with RawClient(service, other.supplier().proxy, "<") as stranger:
            for size in (7, 100, 400, 900, 8000, 30_000):
                stranger.push(b.STRING, b.string("S" * size))
        assert len(other.consumer().drain()) == 6

    for each in SENT:
        use_the_heap()
        with RawClient(service, channel.supplier().proxy, "<") as supplier:
            supplier.push(each)
    assert stored(service) == [b"\0" + b.encapsulation(each) for each in SENT]
    for each in SENT:
        use_the_heap()
        with RawClient(service, channel.consumer().proxy, "<") as consumer:
            assert consumer.call("pull") == b.Stream().write(each).data

    # The library's simple data is stored as it arrives, but not if any of its padding is garbage.
    data = {"a": "bc", "d": [2.5, 2.5, True, b"e", 2**40], "last": None}
    clean = simple.pack(data)
    changed = [clean[:at] + b"S" + clean[at + 1 :] for at in range(len(clean))]
    dirty = [each for each in changed if (found := simple.read(each)) and repr(found.data) == repr(data)]
    assert len(dirty) > 20
    monkeypatch.setattr(simple, "pack", lambda number: dirty[number])
    with connect(service.address) as client:
        client.push_many("g/c", range(len(dirty)))
    assert stored(service) == [clean] * len(dirty)
