"""The service: values in, values out. Its parts are by subject, and each call is given its Caller."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from eventservice.core.channel.routing import PayloadReader
from eventservice.core.channel.schedule import rank_after
from eventservice.core.clients.clients import Clients
from eventservice.core.commit import Commit
from eventservice.core.ledger import QUEUED
from eventservice.core.records import ServiceRecord
from eventservice.core.schema import Rows
from eventservice.errors import Cause, Refused
from eventservice.home import Home
from eventservice.maintenance.migration import migrate
from eventservice.service.callers import Networks
from eventservice.service.channels import Channels
from eventservice.service.dispatcher import Dispatcher
from eventservice.service.endpoints import Endpoints
from eventservice.service.engine import Engine
from eventservice.service.filters import Filters
from eventservice.service.global_transactions import GlobalTransactions
from eventservice.service.inlets import Inlets
from eventservice.service.links import Links
from eventservice.service.monitor import Monitor
from eventservice.service.payloads import WirePayloads
from eventservice.service.prepared import Undecided
from eventservice.service.proxies import Proxies
from eventservice.service.sessions import Sessions
from eventservice.service.values import Listener
from eventservice.service.writer import Platform
from eventservice.settings import Values
from eventservice.store import DurableStore, Lease

if TYPE_CHECKING:
    from eventservice.service.operations.calls import Operations

STOP_GRACE_SECONDS = 10
STOP_STALL_SECONDS = 1  # a consumer that takes nothing for this long is not waited for


class Service:
    def __init__(
        self,
        store: DurableStore,
        on_broken: Callable[[], None],
        lease: Lease | None = None,
        platform: Platform | None = None,
        reader: PayloadReader | None = None,
    ) -> None:
        """`on_broken` must arrange for the store to be loaded again; until then every write is refused."""
        migrate(store)
        self.store = store
        self.reader = reader or WirePayloads()
        self._engine = engine = Engine(store, on_broken, lease, platform or Platform(), self.reader)
        self._broker = engine.broker
        self._transactions = engine.broker.directory.transactions
        self.callers = engine.callers
        self.check_lease = engine.check_lease
        self.channels = Channels(engine)
        self.endpoints = Endpoints(engine)
        self.filters = Filters(engine)
        self._links = Links(engine)
        self.inlets = Inlets(engine, self._links)
        self.proxies = Proxies(engine)
        self.sessions = Sessions(engine, self._links)
        self.undecided = Undecided(engine)
        self.ots = GlobalTransactions(engine, self.proxies, self.undecided)

    def arrival(self) -> int:
        """For a Caller. A call belongs to the transaction that was open when it arrived."""
        return self._transactions.clock

    def dispatcher(self, key: str) -> Dispatcher | None:
        """For a proxy whose client the service calls. None if it has gone, or is not such a proxy."""
        with self._engine.lock:
            proxy = self._broker.directory.proxies.get(key)
            return Dispatcher(self._engine, proxy) if proxy and proxy.is_callback else None

    def operations(self, home: Home, *, running: bool) -> "Operations":
        """What operators' commands ask for."""
        from eventservice.service.operations.calls import Operations

        return Operations(self._engine, home, running).with_links(self._links, self.inlets)

    # ---- What it is. These are replaced whole, and need no lock. ----

    @property
    def record(self) -> ServiceRecord:
        return self._broker.record

    @property
    def settings(self) -> Values:
        return self._broker.settings

    @property
    def allowed(self) -> Networks:
        return self._broker.allowed

    @property
    def stopping(self) -> bool:
        return self._engine.runtime.stopping

    def damaged_channel(self) -> str:
        """The path of one that has damaged events among its dead letters, if any."""
        channels = list(self._broker.channels.values())
        return next(
            (each.path for each in channels if each.has_damaged_letters and each.dead_letters.length), ""
        )

    def active_clients(self, since: float) -> int:
        """Takes no lock: the thread that asks must stay free to hear of a stop."""
        return sum(p.presence.last_seen >= since for p in list(self._broker.directory.proxies.values()))

    def wants_links_run(self, *, held_back: bool) -> bool:
        """Takes no lock, as above."""
        self._links.held_back = held_back
        return bool(self._links.by_name) and not held_back

    def rank_after(self, seconds: float, not_before: int = 0) -> int:
        """For an event that is to be delayed."""
        return rank_after(self._engine.runtime.timers, seconds, not_before)

    def write(self, rows: Rows, *, grows: bool = False) -> None:
        """Store rows that the core does not read. They join other callers' writes."""
        self._engine.run(self._engine.commit, Commit.of_records(rows, grows=grows))

    def audit(self, rows: Iterable[tuple[bytes, bytes]], readable: Callable[[bytes], bool]) -> list[str]:
        """What is wrong, given every row of its store. Nothing else may use the service meanwhile."""
        from eventservice.maintenance.audit import audit

        return audit(self._broker, rows, readable)

    def ledgers(self) -> list[dict[str, int]]:
        """Each channel's counts, and the bytes that it holds."""
        with self._engine.lock:
            return [c.ledger.summary() | {"bytes": c.ledger.size} for c in self._broker.channels.values()]

    # ---- Its life ----

    def start_serving(self, home: Home | None = None) -> str:
        """End the proxies that ended with their connections. Returns the code set to serve with."""
        if home:
            from eventservice.service.operations.pressure import PressureLog

            self._broker.on_pressure = PressureLog(self._broker, home.command).review
        return self._engine.run_exclusive(self._broker.start_serving)

    def listen(self, listener: Listener) -> None:
        self._engine.listener = listener

    def start_monitor(self) -> None:
        Monitor(self._engine).start()

    def hold_if_deposed(self) -> None:
        """For a caller that cannot be refused. The process is about to be replaced."""
        engine = self._engine
        while engine.lease and engine.now() > engine.lease.valid_until:
            engine.platform.sleep(0.1)

    def wind_down(self, *, gently: bool) -> None:
        """Refuse new work. Gently, first give transactions time to end and volatile events to drain."""
        proxies = self._broker.directory.proxies.values()
        with self._engine.lock:
            self._engine.runtime.stopping = True
            for proxy in proxies:
                proxy.wake()
            if gently:
                self._let_work_finish()
            for transaction in self._transactions.running:
                transaction.abort()
            for proxy in proxies:
                if proxy.consumer:
                    proxy.consumer.interrupt(Refused(Cause.SERVICE_STOPPING))

    def _let_work_finish(self) -> None:
        engine = self._engine
        deadline, last_undelivered, progressed_at = engine.now() + STOP_GRACE_SECONDS, 0, engine.now()
        while (now := engine.now()) < deadline:
            engine.flush()
            if (undelivered := sum(map(_undelivered, self._broker.clients.values()))) != last_undelivered:
                last_undelivered, progressed_at = undelivered, now
            holding = any(
                each.events or any(p.held for p in each.parties) for each in self._transactions.running
            )
            is_draining = undelivered and now - progressed_at < STOP_STALL_SECONDS
            if not (holding or self._broker.stored.unanswered or is_draining):
                return
            engine.unlocked(engine.platform.sleep, 0.02)

    def close(self) -> None:
        """Write what is pending, and keep the lock and the turn for good."""
        self._engine.lock.acquire()
        with suppress(Refused):
            self._engine.writer.take_turn(confirm=False)
            self._engine.flush()
            self.store.close()


def _undelivered(clients: Clients) -> int:
    """Volatile events that have a consumer, and stored ones that are on their way to one."""
    channel = clients.channel
    if channel.persistent:
        return sum(len(queue.in_flight) for queue in channel.queues.values())
    queued = channel.ledger.counts[QUEUED]
    return queued if queued and clients.connected("consumer") else 0
