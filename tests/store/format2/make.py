"""Makes the stores in this folder. They stand for what users have, so they are never made anew.

It needs the code that wrote format 2. In a checkout of commit 5f030d4, with its environment:

    PYTHONPATH=.:PATH/TO/tests/store .venv/bin/python PATH/TO/THIS/make.py
"""

import json
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from keeping import DEAD_PORT, FUTURE_CLOCK, check_kinds, hold_dead_port, keep_database, keep_file, work
from omniORB import CORBA

from eventservice.store import journal, status
from eventservice.store.format import FORMAT_VERSION
from eventservice.store.lmdb import LmdbStore
from eventservice.stubs import ES
from tests import factory, notify
from tests.callbacks import PushConsumer
from tests.harness import Service, orb, to_any, wait_until
from tests.postgres import Postgres, query

HERE = Path(__file__).parent
# Two states last only for milliseconds. This changes no row; it chooses when the service is slow, and dies.
TIMING = """
import os, signal
from eventservice.core.channel.channel import Channel
from eventservice.core.transaction.large import LargeCommits

clear, step_ended = Channel.clear_abandoned, LargeCommits.step_ended

def clear_only_two(self, limit=1000):
    if self.path != "gone/half":
        return clear(self, limit)
    if self.successions and not vars(self).get("began"):
        self.began = clear(self, 2)
    return 0

def die_after_a_slice(self, commit):
    if commit.decided and commit.publishes:
        os.kill(os.getpid(), signal.SIGKILL)
    step_ended(self, commit)

Channel.clear_abandoned, LargeCommits.step_ended = clear_only_two, die_after_a_slice
"""
CRASHING_CONSUMER = """
import os, sys, types
from tests import notify
from tests.harness import ES, orb

channel = orb().string_to_object(sys.argv[1])._narrow(ES.EventChannel)
print(orb().object_to_string(notify.consumer(types.SimpleNamespace(object=channel))), end="", flush=True)
os.kill(os.getpid(), 9)
"""
ROW_KINDS = (
    rb"rs rg rn rd re rk rx rl.{16}$ rl.{20}$ rc....$ rc....a rc....f rc....p rc....l rc....q "
    rb"rc....h rc....o b....q b....q\x80 b....x....a b....x....e b....x....d b....x....o "
    rb"b....e b....c b....s b....z b....k b....t b....y"
).split()
DAY_MS = 86_400_000
TEN_YEARS_MS = 3650 * DAY_MS
CLAIMED = {"ConnectionReliability": notify.short(1)}
LARGE = "L" * 20_000


def outgoing(path, *events, key=""):
    return [ES.Outgoing(path, key, ES.Event(data=to_any(data))) for data in events]


class Filler:
    """Each method fills some channels. `saved` gets the references that clients would have saved."""

    def __init__(self, service):
        self.service = service
        self.saved = {}
        self.front = service.object("EventService", ES.Service).full_reference()
        self._supplier, self._number = self.session("supplier", ""), 0

    def session(self, name, source, subscription="", where="", since_ms=0):
        options = ES.SourceOptions(subscription, where, since_ms)
        opened = self.front.open_session_with(name, source, len(self.saved) + 1, options)
        self.saved[name] = opened.handle
        return opened.handle

    def push(self, path, *events, key="", order_key="", delay_ms=0):
        self._number += 1
        places = [ES.Placement(order_key, delay_ms)] * len(events)
        self._supplier.commit_placed(work(self._number, sent=outgoing(path, *events, key=key)), places, 0, 0)

    def consumer(self, name, channel, **options):
        self.saved[name] = notify.consumer(channel, **options)
        return self.saved[name]

    def orders(self):
        self.service.set(wtime=7)
        self.service.make("shop/orders", ptp=True, edmax=5000, backoff=0.001)
        self.service.set("shop", redeliver=3)
        self.push("shop/orders", "done", key="key-1")
        self.push("shop/orders", "D" * 20_000, "poison", "in steps", "failed twice")
        session = self.session("billing", "shop/orders")
        done, large, poison = session.receive(3, 0)
        rejected = [ES.Rejection(poison.id, "no order number")]
        session.commit(work(1, [done.id, large.id], rejected=rejected, databases=["shop@1"]))
        (in_steps,) = session.receive(1, 0)
        for _ in range(2):
            other = self.session("failing", "shop/orders")
            assert len(other.receive(1, 5000)) == 1
            other.rollback(True, "out of stock")
        self.push("shop/orders", "東京", key="鍵")
        self.push("shop/orders", LARGE, *range(300))
        session.commit(work(2, checkpoint=[ES.Checkpoint(in_steps.id, to_any("halfway"))]))

    def order_and_delay(self):
        self.service.make("time/keys", ptp=True)
        for step in ("open", "deposit", "close"):
            for key in ("ann", "bob"):
                self.push("time/keys", f"{key} {step}", order_key=key)

        self.service.make("time/ptp", ptp=True)
        self.push("time/ptp", "postponed", "behind it", order_key="k")
        self.push("time/ptp", "delayed", delay_ms=TEN_YEARS_MS)
        self.push("time/ptp", "ready")
        session = self.session("postponing", "time/ptp")
        session.postpone(session.receive(1, 0)[0].id, TEN_YEARS_MS)

        self.service.make("time/multi")
        first = self.session("first", "time/multi")
        self.session("second", "time/multi")
        self.push("time/multi", "postponed by first")
        self.push("time/multi", "delayed", delay_ms=TEN_YEARS_MS)
        self.push("time/multi", "ready")
        first.postpone(first.receive(1, 0)[0].id, TEN_YEARS_MS)

    def soon_due(self):
        self.service.make("soon/ptp", ptp=True)
        self.consumer("soon", self.service.make("soon/multi"), **CLAIMED)
        for path in ("soon/ptp", "soon/multi"):
            self.push(path, "was delayed", delay_ms=15_000)

    def news(self):
        news = self.service.make("shop/news", backoff=0.001)
        quick = self.consumer("quick", news, **CLAIMED)
        slow = news.consumer()
        self.saved["slow"] = slow.proxy
        picky = self.session("picky", "shop/news")
        address, _, rest = orb().object_to_string(PushConsumer()._this()).partition(b"127.0.0.1\0".hex())
        nowhere = address + (b"127.0.0.1\0" + struct.pack("<H", DEAD_PORT)).hex() + rest[4:]
        self.saved["pushed to"] = news.subscribe(orb().string_to_object(nowhere))
        news.supplier().push("a", "b" * 5000, "c", "d")
        quick.pull_structured_events(1)
        a, b, c = picky.receive(3, 0)
        picky.commit(work(1, [b.id], rejected=[ES.Rejection(a.id, "not for me")]))
        (c,) = picky.receive(1, 0)
        picky.rollback(True, "try again")
        (c,) = picky.receive(1, 5000)
        picky.commit(work(2, checkpoint=[ES.Checkpoint(c.id, to_any("begun"))]))
        self.consumer("late", news, **CLAIMED)
        self.push("shop/news", "e", key="key-e")

        self.service.make("shop/private", keep=0)
        reader = self.session("private reader", "shop/private")
        self.session("private laggard", "shop/private")
        self.push("shop/private", 1, LARGE, 3)
        reader.commit(work(1, [each.id for each in reader.receive(2, 0)]))

    def alarms(self):
        alarms = self.service.make("net/alarms")
        admin, _ = alarms.object.new_for_consumers(notify.NCA.AND_OP)
        self.saved["filter"] = notify.new_filter(alarms, "$n > 0")
        admin.add_filter(self.saved["filter"])
        by_priority = {"OrderPolicy": notify.short(2), "DiscardPolicy": notify.short(2)}
        self.consumer("filtered", alarms, admin=admin, where="$n < 4", **by_priority, **CLAIMED)
        self.consumer("in arrival order", alarms, OrderPolicy=notify.short(1), **CLAIMED)
        # Its filter has changed since it collected its events.
        changed = self.consumer("refiltered", alarms, where="$n == 1", **CLAIMED)
        self.saved["alarm supplier"] = notify.supplier(alarms)
        headers = [{"Priority": notify.short(n), "Timeout": notify.ticks(3600)} for n in range(5)]
        events = [notify.event(n, n=n, header=header) for n, header in enumerate(headers)]
        self.saved["alarm supplier"].push_structured_events(events)
        changed.remove_all_filters()
        changed.add_filter(notify.new_filter(alarms, "$n == 4"))

        urgent = self.service.make("net/urgent", ptp=True)
        notify.supplier(urgent).push_structured_events([*events, notify.event("no lifetime")])

    def shared_subscription(self):
        jobs = self.service.make("shop/jobs")
        red = self.session("red", "shop/jobs", "painters", "$colour == 'red'")
        self.session("green", "shop/jobs", "painters", "$colour == 'green'")
        self.session("blue", "shop/jobs", where="$colour == 'blue'")
        colours = enumerate(("red", "green", "blue", "white") * 3)
        notify.supplier(jobs).push_structured_events([notify.event(n, colour=c) for n, c in colours])
        red.commit(work(1, [red.receive(1, 0)[0].id]))

    def catching_up(self):
        """The copying waits once the channel is half full, and live events wait behind it."""
        self.service.make("past/log", edmax=600)
        live = self.session("live", "past/log")
        for number, start in enumerate((0, 400), 1):
            self.push("past/log", *range(start, start + 400))
            live.commit(work(number, [each.id for each in live.receive(400, 0)]))
        archive = self.session("archive", "past/log", since_ms=1)
        wait_until(lambda: self.service.ledger("past/log")["queued"] == 512)
        archive.commit(work(1, [each.id for each in archive.receive(10, 0)]))
        self.push("past/log", 800, 801)

    def gone_subscribers(self):
        restarts = self.service.make("gone/parked")
        for generation in range(4):  # the first two are parked, and the third has a successor
            command = [sys.executable, "-c", CRASHING_CONSUMER, self.service.url(restarts.key)]
            reference = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
            self.saved[f"generation {generation}"] = orb().string_to_object(reference)
            wait_until(lambda: {client["state"] for client in restarts.clients()} == {"absent"})
            self.push("gone/parked", generation)
        time.sleep(1)  # nothing shows when they are parked, but for the copies that the next push makes
        before = restarts.ledger()["deliveries"]
        self.push("gone/parked", "while parked")
        assert restarts.ledger()["deliveries"] == before + 2

        for name, dead in (("replaced", 5), ("half", 2)):
            channel = self.service.make(f"gone/{name}")
            self.consumer(f"{name} owner", channel)
            self.push(channel.key, 0, 1, 2, LARGE, 4)
            self.consumer(f"{name} heir", channel)
            self.push(channel.key, "for both")
            self.service.set(channel.key, contime=1)
            wait_until(lambda channel=channel, dead=dead: channel.ledger()["dead"] == dead)
            self.service.set(channel.key, contime="default")

        quiet = self.service.make("gone/quiet", ptp=True, contime=1)
        self.saved["dormant supplier"] = quiet.supplier().proxy
        self.consumer("dormant consumer", quiet)
        wait_until(lambda: not quiet.clients())

    def prepared(self):
        """On each kind of channel, a local and a session's transaction that push and that consume."""
        for kind in ("ptp", "multi"):
            source, target = (
                self.service.make(f"xa/{kind}-{end}", ptp=kind == "ptp", tran=True) for end in ("in", "out")
            )
            local = source.consumer()
            self.saved[f"{kind} local"] = local.proxy
            worker = self.session(f"{kind} worker", source.key)
            self.session(f"{kind} reader", target.key)
            self.push(source.key, "one", "two", "three", "four")

            local.begin()
            assert local.pull() == "one"
            source.util.local_prepare(local.proxy, f"{kind} take")
            supplier = target.supplier()
            supplier.begin()
            supplier.push("given", LARGE)
            target.util.local_prepare(supplier.proxy, f"{kind} give")
            supplier.begin()
            supplier.push("never committed")

            done, bad = worker.receive(2, 0)
            sent = outgoing(target.key, "result", key="result-key")
            changes = work(1, [done.id], sent, [ES.Rejection(bad.id, "refused")])
            worker.prepare(changes, [ES.Placement("k", 0)], f"{kind} both")

    def other_channels(self):
        source, target = (self.service.make(f"link/{name}", ptp=True) for name in ("source", "target"))
        out = source.object.for_consumers().obtain_push_supplier()
        into = target.object.for_suppliers().obtain_push_consumer()
        into.connect_push_supplier(out)
        out.connect_push_consumer(into)

        self.service.make("misc/volatile", persistent=False)
        self.service.make("misc/blocked", ptp=True)
        self.service.admin("switch_channels", group="misc", names=["blocked"], blocked=True)
        self.saved["factory channel"] = factory.make(self.service).object

    def forgotten_name(self):
        self.service.set(keytime=1)
        self.front.open_session("removed", "").handle.close()
        time.sleep(3)  # nothing shows when it is removed, but `check_kinds` finds its trace
        self.service.set(keytime="default")

    def die_in_a_large_commit(self):
        self.service.make("big/in", ptp=True)
        out = self.service.make("big/out")
        for number in range(4):
            self.consumer(f"big {number}", out, **CLAIMED)
        self.push("big/in", "split me", "next")
        session = self.session("splitter", "big/in")
        (whole,) = session.receive(1, 0)
        with suppress(CORBA.COMM_FAILURE, CORBA.TRANSIENT):
            session.commit(work(1, [whole.id], outgoing("big/out", *range(800))))
        assert self.service.process.wait(10) == -9


def crash(folder, url=""):
    service = Service(folder / ("postgres" if url else "lmdb"), url)
    service.env["PYTHONPATH"] = str(folder)
    service.start()
    try:
        facts = {"port": service.port, "store_id": service.admin("status")["store_id"]}
        filler = Filler(service)
        filler.forgotten_name()
        filler.orders()
        filler.order_and_delay()
        filler.news()
        filler.alarms()
        filler.shared_subscription()
        filler.catching_up()
        filler.gone_subscribers()
        filler.prepared()
        filler.other_channels()
        filler.soon_due()
        facts["last_push"] = service.listing(path="soon/ptp")[0]["pushed_at"]
        filler.die_in_a_large_commit()
    finally:
        service.kill()
    facts["references"] = {name: orb().object_to_string(each) for name, each in filler.saved.items()}
    return service, facts


def main(folder):
    assert FORMAT_VERSION == 2
    orb()
    (folder / "sitecustomize.py").write_text(FUTURE_CLOCK + TIMING)
    facts = {}

    service, facts["lmdb"] = crash(folder)
    store = service.home.store
    assert status.Status.open(store / status.FILE_NAME).position[1], "the journal has no commit"
    for name in ("data.mdb", journal.FILE_NAME, status.FILE_NAME):
        keep_file(store / name, HERE)
    with closing(LmdbStore(store, print)) as opened:
        check_kinds(ROW_KINDS, [key for key, _ in opened.snapshot()])

    with Postgres() as cluster:
        url = cluster.new_database()
        _, facts["postgres"] = crash(folder, url)
        check_kinds(ROW_KINDS, query(url, "select key from eventservice.rows_1"))
        keep_database(url, HERE)
    (HERE / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, hold_dead_port():
        main(Path(temporary))
