"""The library for asyncio, and pushes that share a commit."""

import asyncio
import contextvars
import signal
import sqlite3
import time
from datetime import UTC, datetime, timedelta

import pytest
from omniORB import CORBA

from eventservice.client import Keyed, NoSuchChannel, aio, connect, errors
from eventservice.client.sender import MAX_OWN_CALLS
from eventservice.errors import Cause
from tests.harness import wait_until

NOW = timedelta(seconds=60)


@pytest.fixture
def run(service, client):
    """Runs `main(service)` on a new loop."""

    def run(main, address=service.address, **options):
        async def connected():
            async with aio.connect(address, **options) as service:
                return await main(service)

        return asyncio.run(connected())

    return run


async def forward(event, tx):
    await tx.push("g/out", event)


def commits(relay):
    return sum(b"commit_placed\0" in request for request in relay.requests)


async def behind_a_held_push(service, relay, pushes):
    """Starts the pushes so that they share one commit. Release the trap to let them go."""
    trap = relay.hold("commit_placed", reply=False)
    first = asyncio.create_task(service.push("g/in", "first"))
    await asyncio.to_thread(trap.wait)
    tasks = [asyncio.create_task(each) for each in pushes]
    await asyncio.sleep(0)
    return trap, [first, *tasks]


# ---- Pushing ----


def test_tasks_share_commits_and_keep_their_order(run, relay, drain):
    async def main(service):
        return await asyncio.gather(*(service.push("g/out", n) for n in range(1500)))

    assert run(main, relay.address) == [True] * 1500
    assert commits(relay) < 100
    assert drain() == list(range(1500))


def test_threads_share_commits(relay, relayed, drain, background):
    traps = [relay.hold("commit_placed", reply=True) for _ in range(MAX_OWN_CALLS + 1)]
    pushes = [background(relayed.push, "g/out", n, key=str(n % 30)) for n in range(60)]
    for trap in traps:
        trap.wait()
    wait_until(lambda: sum(not each.running() for each in pushes) == 0)
    for trap in traps:
        trap.release()
    stored = [n for n, each in enumerate(pushes) if each.result(60)]
    assert commits(relay) < 30
    assert (len(stored), sorted(drain())) == (30, stored)


@pytest.mark.parametrize("fault", ["", "request", "reply", "reply and service"])
def test_each_push_of_a_commit_learns_which_of_its_keys_were_known(service, client, run, relay, drain, fault):
    client.push_many("g/out", [Keyed("old", "a"), Keyed("old", "b")])

    async def main(connection):
        trap, tasks = await behind_a_held_push(
            connection,
            relay,
            [
                connection.push("g/out", 1, key="a"),
                connection.push("g/out", 2, key="c"),
                connection.push_many("g/out", [Keyed(3, "a"), Keyed(4, "b"), 5, Keyed(6, "c")]),
                connection.push("g/in", 7, key="a"),
                connection.push("g/out", 8),
            ],
        )
        loss = fault and relay.hold("commit_placed", reply=fault != "request")
        trap.release()
        if loss:
            await asyncio.to_thread(loss.wait)
            if "service" in fault:
                service.restart()
            loss.cut()
        return await asyncio.gather(*tasks)

    assert run(main, relay.address) == [True, False, True, 1, True, True]
    assert (drain(), drain("g/in")) == (["old", "old", 2, 5, 8], ["first", 7])


def test_a_refused_push_fails_alone(service, client, run, relay, drain):
    service.make("g/full", ptp=True, edmax=1)
    client.push("g/full", 0, key="known")

    async def main(service):
        trap, tasks = await behind_a_held_push(
            service,
            relay,
            [
                service.push("g/out", 1),
                service.push("g/nowhere", 2),
                service.push("g/full", 3),
                service.push("g/full", 4, key="known"),
                service.push("g/out", bytes(2_000_001)),
                service.push_many("g/out", [bytes(1_000_000)] * 3),
                service.push("g/out", 5),
            ],
        )
        trap.release()
        return await asyncio.gather(*tasks[1:], return_exceptions=True)

    one, nowhere, full, known, large, several, five = run(main, relay.address)
    assert (one, type(nowhere), known, several, five) == (True, NoSuchChannel, False, 3, True)
    assert [errors.cause(full), errors.cause(large)] == [Cause.CHANNEL_FULL, Cause.EVENT_TOO_LARGE]
    assert full.completed == large.completed == CORBA.COMPLETED_NO
    assert drain() == [1, *[bytes(1_000_000)] * 3, 5]


def test_a_cancelled_push_takes_no_other_with_it(run, relay, drain):
    async def main(service):
        trap, tasks = await behind_a_held_push(service, relay, [service.push("g/out", n) for n in range(3)])
        for cancelled in tasks[0], tasks[2]:
            cancelled.cancel()
            await asyncio.wait([cancelled])
        trap.release()
        return await tasks[1], await tasks[3]

    assert run(main, relay.address) == (True, True)
    assert (drain("g/in"), drain()) == (["first"], [0, 2])  # the first had been sent


def test_in_an_outage_each_push_gives_up_after_its_own_patience(service, run):
    async def main(connection):
        await connection.push("g/out", 0)
        service.kill()
        pushes = [connection.push("g/out", n) for n in range(50)]
        return await asyncio.wait_for(asyncio.gather(*pushes, return_exceptions=True), 10)

    failures = run(main, patience=0.5)
    assert all(map(errors.is_outage, failures))
    assert len(set(map(id, failures))) == 50


# ---- Processing ----


@pytest.mark.parametrize("batch", [None, 7])
def test_handlers_run_in_the_callers_context_and_each_has_its_own_outcome(service, run, drain, batch):
    service.set(backoff=0.01)
    variable, runs = contextvars.ContextVar("caller"), []

    async def handler(event, tx):
        runs.append(event.data)
        assert variable.get() is asyncio.get_running_loop()
        assert abs(datetime.now(UTC) - event.time) < NOW
        await asyncio.sleep(0)
        tx.push("g/out", event)  # counts, though it is not awaited
        with pytest.raises(KeyError), tx.savepoint():
            await tx.push("g/out", "undone")
            raise KeyError
        if event.data == 20:
            await tx.reject("no")
        if event.data == 30 and runs.count(30) == 1:
            cancelled = asyncio.create_task(asyncio.sleep(60))
            cancelled.cancel()
            await cancelled

    async def main(service):
        variable.set(asyncio.get_running_loop())
        await service.push_many("g/in", range(50))
        return await service.process("g/in", handler, "w", batch, until_idle=0)

    assert run(main) == (49, 1)
    assert sorted(drain()) == [n for n in range(50) if n != 20]
    assert batch or sorted(runs) == sorted([*range(50), 30])


def test_a_call_that_fails_unawaited_fails_its_event(service, run, drain):
    service.set(redeliver=1)

    async def handler(event, tx):
        if event.data == "caught":
            with pytest.raises(NoSuchChannel):
                await tx.push("g/nowhere", 1)
        else:
            tx.push("g/nowhere", 1)
        if event.data == "checkpoint":
            await tx.checkpoint(1)
        tx.push("g/out", event)

    async def main(service):
        await service.push_many("g/in", ["unseen", "checkpoint", "caught"])
        return await service.process("g/in", handler, until_idle=0)

    assert (run(main), drain()) == ((1, 2), ["caught"])


def test_a_cancelled_worker_commits_what_is_done_and_counts_nothing(service, client, run, drain):
    client.push_many("g/in", range(40))

    async def main(service):
        reached = asyncio.Event()

        async def handler(event, tx):
            await forward(event, tx)
            if event.data == 25:
                reached.set()
                await asyncio.sleep(60)

        worker = asyncio.create_task(service.process("g/in", handler, "w"))
        await reached.wait()
        worker.cancel()
        await asyncio.wait([worker])
        assert worker.cancelled()
        with pytest.raises(TimeoutError):  # and one that is idle
            await asyncio.wait_for(service.process("g/out", forward, where="FALSE"), 0.1)

    run(main)
    rest = []
    client.process("g/in", lambda event, _: rest.append((event.data, event.failures)), until_idle=0)
    assert (drain(), rest) == (list(range(25)), [(n, 0) for n in range(25, 40)])


def test_a_database_and_checkpoints(service, run, drain, tmp_path):
    service.set(backoff=0.01)

    def database():
        connection = sqlite3.connect(tmp_path / "shop.db")
        connection.execute("create table if not exists paid (id int primary key)")
        return connection

    async def handler(event, tx):
        if event.data == 5 and not event.checkpoint:
            tx.database.cursor().execute("insert into paid values (-5)")
            await tx.checkpoint("half")
            raise RuntimeError("after the checkpoint")
        try:
            async with tx.savepoint():
                tx.push("g/out", event)
                tx.database.execute("insert into paid values (?)", [event.data])
        except sqlite3.IntegrityError:
            cursor = await tx.database.execute("select count(*) from paid where id = ?", [event.data])
            assert await cursor.fetchone() == (1,)
        with pytest.raises(sqlite3.OperationalError):
            await tx.database.execute("select absent").fetchone()
        await tx.database.run_sync(lambda connection: connection.execute("select 1").close())

    async def main(service):
        await service.push_many("g/in", [*range(10), 3])
        return await service.process("g/in", handler, "w", database=database, until_idle=0)

    assert run(main) == (11, 0)
    assert sorted(drain()) == list(range(10))
    assert [n for (n,) in database().execute("select id from paid order by id")] == [-5, *range(10)]


def test_sigterm_stops_every_worker_in_good_order(client, script):
    client.push("g/in", 1)
    program = script("""
        import asyncio
        from eventservice.client import aio

        async def handler(event, tx):
            os.kill(os.getpid(), signal.SIGTERM)

        async def main():
            async with aio.connect(str(service.link.current)) as s:
                print(await asyncio.gather(s.process("g/out", handler), s.process("g/in", handler)))

        asyncio.run(main())
        print(signal.getsignal(signal.SIGTERM))
    """)
    counts = "[Counts(processed=0, dead=0), Counts(processed=1, dead=0)]"
    assert program.communicate(timeout=60)[0] == f"{counts}\n{signal.SIG_DFL}\n"


# ---- Local transactions ----


def test_suppliers_and_consumers(service, run):
    channel = service.make("g/tran", ptp=True, tran=True)
    seen = []

    async def handler(event):
        seen.append((event.data, abs(datetime.now(UTC) - event.time) < NOW))

    async def main(service):
        supplier, consumer = await service.supplier("g/tran"), await service.consumer("g/tran")
        waiting = asyncio.create_task(consumer.consume(handler))
        await asyncio.to_thread(wait_until, channel.waiting)
        waiting.cancel()
        await asyncio.wait([waiting])
        with pytest.raises(KeyError):
            async with supplier.transaction():
                await supplier.push("undone")
                raise KeyError
        async with supplier.transaction():
            await supplier.push("kept")
        await consumer.consume(handler, limit=1)

    run(main)
    assert (seen, channel.ledger()["queued"]) == ([("kept", True)], 0)


def test_an_event_has_the_time_of_its_push(service, client):
    before = datetime.now(UTC)
    client.push_many("g/in", [1, 2])
    after, times = datetime.now(UTC), []
    service.restart()
    with connect(service.address) as again:
        again.process("g/in", lambda event, _: times.append(event.time), limit=1)
        again.consumer("g/in").consume(lambda event: times.append(event.time), limit=1)
    assert before <= times[0] == times[1] <= after


def test_a_task_group_that_fails_in_a_handler_does_not_stop_the_worker(service, client, run):
    """Before Python 3.13, it leaves its task marked as cancelled."""
    service.set(redeliver=1)
    client.push_many("g/in", [1, 0, 2])

    async def divide(n):
        return 1 / n

    async def handler(event, _):
        async with asyncio.TaskGroup() as group:
            group.create_task(divide(event.data))

    assert run(lambda service: service.process("g/in", handler, until_idle=0)) == (2, 1)


def test_handlers_that_never_wait_let_other_tasks_run(unhurried, client, run):
    client.push_many("g/in", range(400))

    async def main(service):
        stop = asyncio.Event()

        async def handler(event, _):
            if event.data >= 200:
                asyncio.get_running_loop().call_soon(stop.set)
                time.sleep(0.01)

        return await service.process("g/in", handler, stop=stop, until_idle=0)

    assert run(main).processed in (201, 202)


def test_a_checkpoint_that_is_not_awaited_commits_before_a_rejection(service, client, drain):
    client.push("g/in", 1)

    async def handler(event, tx):
        await tx.push("g/out", "kept")
        tx.keep_alive()  # so that the checkpoint has to wait its turn
        tx.checkpoint("half")
        tx.reject("no")

    async def main():
        async with aio.connect(service.address) as connected:
            return await connected.process("g/in", handler, limit=1)

    assert (asyncio.run(main()), drain()) == ((0, 1), ["kept"])
