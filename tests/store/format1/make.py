"""Makes the stores in this folder. They stand for what users have, so they are never made anew.

It needs the code that wrote format 1. In a checkout of commit cfe3882, with its environment:

    PYTHONPATH=.:PATH/TO/tests/store .venv/bin/python PATH/TO/THIS/make.py
"""

import json
import tempfile
from pathlib import Path

import lmdb
from keeping import FUTURE_CLOCK, check_kinds, keep_database, keep_file, work

from eventservice.core.storage import FORMAT_VERSION
from eventservice.stubs import ES
from tests import factory, notify
from tests.harness import Service, orb, to_any, wait_until
from tests.postgres import Postgres, query

HERE = Path(__file__).parent
ROW_KINDS = (
    rb"format rs rg rn rd rt rh rc....$ rc....a rc....f rc....p rc....l rc....q "
    rb"b....q b....x....a b....x....e b....x....d b....e b....c b....s b....z b....k b....t"
).split()


def outgoing(data, key=""):
    return ES.Outgoing("shop/orders", key, ES.Event(data=to_any(data)))


def fill(service):
    """Returns the references that clients would have saved."""
    saved = {}
    service.set(wtime=7)
    service.make("shop/orders", ptp=True, edmax=5000)
    service.set("shop", redeliver=3)
    front = service.object("EventService", ES.Service).full_reference()
    session = saved["session"] = front.open_session("billing", "shop/orders").handle
    first = [outgoing("done", "key-1"), outgoing("poison"), outgoing("in steps"), outgoing("東京", "鍵")]
    session.commit(work(1, sent=[*first, outgoing("L" * 20_000), *map(outgoing, range(300))]))
    done, poison = session.receive(2, 0)
    rejected = [ES.Rejection(poison.id, "no order number")]
    session.commit(work(2, [done.id], rejected=rejected, databases=["shop@1"]))
    (in_steps,) = session.receive(1, 0)
    session.commit(work(3, checkpoint=[ES.Checkpoint(in_steps.id, to_any("halfway"))]))

    news = service.make("shop/news")
    quick, slow = news.consumer(), news.consumer()
    news.supplier().push("a", "b" * 5000, "c")
    quick.pull()
    saved |= {"quick": quick.proxy, "slow": slow.proxy}

    alarms = service.make("net/alarms")
    admin, _ = alarms.object.new_for_consumers(notify.NCA.AND_OP)
    saved["filter"] = notify.new_filter(alarms, "$n > 0")
    admin.add_filter(saved["filter"])
    saved["filtered"] = notify.consumer(
        alarms, admin=admin, where="$n < 4", OrderPolicy=notify.short(2), DiscardPolicy=notify.short(2)
    )
    saved["alarm supplier"] = notify.supplier(alarms)
    headers = [{"Priority": notify.short(n), "Timeout": notify.ticks(3600)} for n in range(5)]
    saved["alarm supplier"].push_structured_events(
        [notify.event(n, n=n, header=header) for n, header in enumerate(headers)]
    )

    source, target = service.make("link/source", ptp=True), service.make("link/target", ptp=True)
    out = source.object.for_consumers().obtain_push_supplier()
    into = target.object.for_suppliers().obtain_push_consumer()
    into.connect_push_supplier(out)
    out.connect_push_consumer(into)

    service.make("misc/volatile", persistent=False)
    service.make("misc/blocked", ptp=True)
    service.admin("switch_channels", group="misc", names=["blocked"], blocked=True)
    saved["factory channel"] = factory.make(service).object

    quiet = service.make("misc/quiet", ptp=True, contime=1)
    saved["dormant"] = quiet.supplier().proxy
    wait_until(lambda: not quiet.clients())

    transacted = service.make("misc/tran", ptp=True, tran=True).supplier()
    transacted.begin()
    transacted.push("committed")
    transacted.commit()
    transacted.begin()
    transacted.push("never committed")

    service.make("misc/gone", ptp=True).supplier().push("removed with its channel")
    return {name: orb().object_to_string(reference) for name, reference in saved.items()}


def crash(folder, url=""):
    service = Service(folder / ("postgres" if url else "lmdb"), url)
    service.env["PYTHONPATH"] = str(folder)
    service.start()
    try:
        facts = {"references": fill(service), "port": service.port}
        facts["store_id"] = service.admin("status")["store_id"]
        service.admin("remove_channels", group="misc", names=["gone"], force=True)
    finally:
        service.kill()  # before the removed channel's rows are cleared
    return service, facts


def main(folder):
    assert FORMAT_VERSION == 1
    orb()
    (folder / "sitecustomize.py").write_text(FUTURE_CLOCK)
    facts = {}

    # The health check's row lasts only from one commit to the next, so it is put there by hand.
    service, facts["lmdb"] = crash(folder)
    with lmdb.open(str(service.home.store), lib_version=0) as store, store.begin(write=True) as rows:
        rows.put(b"rh", b"\0")
        check_kinds(ROW_KINDS, [key for key, _ in rows.cursor()])
    keep_file(service.home.store / "data.mdb", HERE)

    with Postgres() as cluster:
        url = cluster.new_database()
        _, facts["postgres"] = crash(folder, url)
        query(url, r"insert into eventservice.rows_1 values ('rh', '\x00')")
        check_kinds(ROW_KINDS, query(url, "select key from eventservice.rows_1"))
        keep_database(url, HERE)
    (HERE / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
