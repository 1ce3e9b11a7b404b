"""One run: the real service, random channels and clients, faults, and at the end a drain.

Each seed turns on its own subset of FEATURES and FAULTS, since some bugs show only while others are off.
To add a feature, name it in FEATURES, have a client use it under `sometimes`, and state in the model what
it may do to a copy: as a change in an Intent, or as a rule in `Model._excuse`.
The rules for history, and for the subscriptions that read from it, are in past.py.
"""

import secrets
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

from greenlet import getcurrent

from eventservice import log
from eventservice.admin.admin import Admin
from eventservice.core import large, schema
from eventservice.core.channel.channel import Channel
from eventservice.core.records import ChannelRecord
from eventservice.core.timers import NEVER
from eventservice.errors import Cause
from eventservice.filters import FilterInput
from eventservice.home import Home
from eventservice.service.api import Service
from eventservice.service.monitor import Monitor
from tests.simulation import checks
from tests.simulation.clients import (
    Coordinator,
    Link,
    Meddler,
    Operator,
    Puller,
    PullSupplier,
    PushConsumer,
    StockConsumer,
    Supplier,
    Worker,
)
from tests.simulation.machine import Disk, Killed, Process, Scheduler
from tests.simulation.model import DEAD, Model, View, number_of
from tests.simulation.past import COLOURS, Reader, Subscriber

FEATURES = (
    "broken connections", "cancels", "channel removal", "checkpoints", "databases", "expiry", "filters",
    "keys", "leaving", "lost replies", "pauses", "poison", "postpone", "priorities", "pull_wait", "rejects",
    "removal", "repeats", "rollbacks", "send-ahead", "stops",
    "operator's rollbacks", "pacing", "settings", "early timers", "delays", "order keys", "prepared",
    "shared subscriptions", "since", "replay", "moves", "succession", "session filters", "copies",
)  # fmt: skip
FAULTS = ("crash", "stop", "fill_disk", "fail_writes", "break_store")
# Pages and turns are made small, so that a few events cross their edges.
SIZES = {
    "core.queue.WINDOW": (2, 5, 256),
    "core.ordering.MAX_CHAIN": (2, 256),
    "core.ordering.MIN_REFILL": (1, 8),
    "core.catch_up.IDS_PER_STEP": (3, 256),
    "core.history.TRIM_ROWS": (2, 256),
    "core.channel.PER_TURN": (2, 1000),
    "core.selector.TESTS_PER_TURN": (1, 3, 128),
    "core.selector.MAX_REMEMBERED": (2, 1024),
    "core.large.SLICE_WEIGHT": (1, 3, 1000),
    "core.large.MAX_WEIGHT": (1, 3, 3000, 3000),
    "core.broker.PURGE_ROWS": (3, 5000),
    "service.dispatcher.MAX_UNWRITTEN": (1, 256),
    "admin.browsing.PAGE": (2, 500),
}
BUSY_STEPS = 1500
MAX_STEPS = 100_000
PATIENCE_SECONDS = 300


@dataclass
class Spec:
    """What a channel is made with."""

    name: str
    ptp: bool
    persistent: bool
    tran: bool
    autodiscon: bool
    settings: dict
    discard_above: int
    removing: bool = False

    @classmethod
    def choose(cls, name, random):
        choice = random.choice
        settings = {
            "wtime": 2, "ltrntime": choice([2, 5]), "edmax": choice([3, 8, 25, 25]),
            "ltime": choice([0, 0, 0, 3]), "redeliver": choice([0, 1, 2, 3]), "backoff": 0.1,
            "backoffmax": 1, "contime": choice([2, 2, 600]), "keytime": choice([1, 1, 3]),
            "chkcon": choice(["auto", "no"]), "keep": choice([0, 3, 20, 600, 600]),
        }  # fmt: skip
        ptp, persistent = random.random() < 0.45, random.random() < 0.7
        return cls(
            name,
            ptp,
            persistent,
            random.random() < 0.5,
            random.random() < 0.2,
            settings,
            choice([0, 0, 0, 0, 0, 4]),
        )

    @property
    def path(self):
        return f"g/{self.name}"

    @property
    def has_subscribers(self):
        """Durable ones, each with a queue of its own."""
        return self.persistent and not self.ptp

    @property
    def ltime(self):
        return self.settings["ltime"] or NEVER

    def record(self):
        qos = {"MaxQueueLength": self.discard_above, "RejectNewEvents": False} if self.discard_above else {}
        return ChannelRecord(
            "g",
            self.name,
            self.ptp,
            self.persistent,
            self.tran,
            self.autodiscon,
            settings=self.settings,
            qos=qos,
        )


class World:
    def __init__(self, seed, trace=None):
        """`trace` is given a line for each call, fault and log entry."""
        self.random = random = Random(seed)
        self._trace = trace
        self.counts = Counter()  # of what has happened, to show what the runs have covered
        self.scheduler, self.disk = Scheduler(random), Disk()
        share = random.choice([0.3, 0.6, 0.9])
        self.features = {feature for feature in FEATURES if random.random() < share}
        self.specs = {f"g/{name}": Spec.choose(name, random) for name in "abc"[: random.randint(1, 3)]}
        self.model = Model(self.scheduler, self.disk, self.specs, self._look, self.count, self.trace)
        self.supplier_pause = random.choice([0, 0.3, 1])
        self.clients = []
        self.openings = {}  # by a session's token: each holder's epoch, and the model's step when it knew
        self.starts = {}  # by a session's name: the time in history that it asks to start at, and its filter
        self.teams = {}  # by a persistent channel's id: the queue of its shared subscription
        self.paused = self.draining = self.over = False
        self._peers = count(1)
        self._stored = {}  # the contents of persistent channels, as of the last write that was applied
        self._read_at = self._audited_at = -1  # counts of writes
        self._errors = []

    def count(self, what):
        self.counts[what] += 1

    def trace(self, *words):
        if self._trace:
            who = getattr(getcurrent(), "name", "")
            self._trace(" ".join(map(str, (self.scheduler.steps, f"{self.scheduler.now:.3f}", who, *words))))

    def new_peer(self):
        # Each on a host of its own, so that only a StockConsumer has successors.
        return "127.0.{}.{}:1".format(*divmod(next(self._peers), 256))

    def after(self, spec):
        return [other for other in self.specs.values() if other.name > spec.name]

    def made(self, channel):
        if channel.record.ptp:
            self.model.subscribed((channel.id, schema.SHARED), channel.path)

    def subscribed(self, queue, spec, colour, *, durable):
        channel = self.service.broker.channels.get(spec.path)
        if channel and channel.id == queue[0] and not spec.removing:
            self.model.subscribed(queue, spec.path, colour, durable=durable)

    # ---- Running ----

    def run(self):
        random, scheduler = self.random, self.scheduler
        with ExitStack() as stack:
            stack.enter_context(patch.object(secrets, "token_hex", lambda size: random.randbytes(size).hex()))
            for level in ("info", "warning", "error"):
                stack.enter_context(patch.object(log, level, self._log))
            for name, sizes in SIZES.items():
                stack.enter_context(patch(f"eventservice.{name}", random.choice(sizes)))
            for name in ("dispose", "redo"):
                stack.enter_context(patch.object(Channel, name, self._after_a_look(getattr(Channel, name))))
            stack.callback(self._end_threads)
            self._set_up()
            director = scheduler.spawn(self._direct, "director")
            while not director.dead:
                scheduler.step()
                self._check()
        return self

    def _after_a_look(self, verb):
        """A volatile event can change twice in one step, and the second change would hide the first."""

        def looking(channel, *arguments):
            if not channel.persistent and channel.ledger.size and not self.process.dead:
                self.model.observe()
            return verb(channel, *arguments)

        return looking

    def _end_threads(self):
        self._kill()
        self.over = True
        self._trace = None
        for thread in self.scheduler.threads:
            while thread:
                with suppress(Exception, Killed):
                    thread.throw()

    def _log(self, action, **fields):
        self.count(action)
        self.trace("logs", action, fields)
        if action in ("internal_error", "damaged") and not self.process.dead:
            self._errors.append(fields.get("trace", fields))

    def _set_up(self):
        random = self.random
        self._load()
        service, broker = self.service, self.service.broker
        settings = {"quota": random.choice([3000, 8000, 1 << 30, 1 << 30]), "keytime": 2}
        settings["keepsize"] = random.choice([3000, 1 << 30, 1 << 30])
        service.run_exclusive(broker.configure, service=replace(broker.record, settings=settings))
        for spec in self.specs.values():
            self.made(service.make_channel(spec.record()))
            consumers = [Puller, Puller, PushConsumer, Worker, Worker] + [Link] * 4 * bool(self.after(spec))
            kinds = [
                Supplier,
                *random.choices([Supplier, Worker, PullSupplier], [1, 3, 1], k=random.randint(0, 2)),
            ]
            for kind in kinds + random.choices(consumers, k=random.randint(1, 3)):
                self._add(kind, spec)
            if spec.has_subscribers and "succession" in self.features:
                self._add(StockConsumer, spec)
        self._add(Operator, None)
        self._add(Meddler, None)
        if "prepared" in self.features:
            self._add(Coordinator, None)
        self.trace(sorted(self.features), settings, *self.specs.values())
        self.trace(*(f"{client.name}:{client.spec.name}" for client in self.clients if client.spec))

    def _add(self, kind, spec):
        self.clients.append(client := kind(self, spec))
        client.thread = self.scheduler.spawn(client.run, client.name)

    def _load(self):
        self.process = process = Process(self.scheduler, self.disk)
        disk = self.disk
        before = disk.full, disk.faults, disk.write_began
        disk.full, disk.faults = False, []
        self.service = service = Service(process, lambda: None, None, process.platform, self)
        service.callers.current = lambda: getattr(getcurrent(), "peer", "")
        service.run_exclusive(service.broker.start_serving)
        disk.full, disk.faults, disk.write_began = before
        self.admin = Admin(service, Home(Path("/simulated")), None)
        self._read_at = self._audited_at = -1
        process.on_write, self.model.is_writing = self._hurry_timers, lambda: process.writing
        monitor = Monitor(service)

        def watch():
            with suppress(Killed):
                monitor.run()

        self.scheduler.spawn(watch, "monitor")

    def await_slices(self):
        """A large commit may be answered while a slice awaits its retry. The model hears of it later."""
        process, under_way = self.process, self.service.broker.committer.large
        if stalled := [each for each in under_way.all if each.decided and each.whole.done]:
            self.count("answered before its last slice")
            process.wait(lambda: not any(each.decided for each in stalled))
        if process.broken and large.MAX_WEIGHT < 100:
            process.wait()

    def _hurry_timers(self, rows):
        """Setting the wall clock makes timers run early. The worst moment for that is during a write."""
        if self.paused or self.draining:
            return
        hurried = "early timers" in self.features and self.random.random() < 0.3
        for channel in self.service.broker.channels.values():
            # Few writes store a key, so each of those is tried, in every run.
            if hurried or any(
                row == b"" and key.startswith(channel.keys.remembered) for key, row in rows.items()
            ):
                channel.tidy_timer.start_in(0)
                channel.schedule.timer.start_in(0)

    def _kill(self):
        process = self.process
        process.dead = True
        # Unwinding runs `finally` blocks, which a real crash does not. One would wait for a dead writer.
        writer = self.service._writer
        writer.commit = writer.flush = lambda *_, **__: process.wait()

    def filter_input(self, payload):
        """As the service's PayloadReader."""
        self.process.preempt()
        return FilterInput(number_of(payload) % COLOURS, False)

    # ---- After each step ----

    def _look(self):
        broker, process = self.service.broker, self.process
        if self._read_at != self.disk.writes and not (process.writing or process.broken):
            self._read_at = self.disk.writes
            self._stored = {}
        view = View.empty()
        for channel in broker.channels.values():
            if not (channel.persistent and channel.id in self._stored):
                self._stored[channel.id] = checks.contents(
                    channel, self.disk if channel.persistent else channel.store
                )
                checks.check_ledger(channel, *self._stored[channel.id][::2])
            copies, keys, stamps, archive = self._stored[channel.id]
            view.paths[channel.id] = channel.path
            view.copies.update(copies)
            view.keys.update(keys)
            view.stamps.update(stamps)
            view.queues.update((channel.id, queue) for queue in channel.queues)
            if channel.persistent:
                view.archives[channel.id] = archive
                for key, proxy in broker.clients_of(channel).proxies.items():
                    if (record := proxy.record).id in channel.queues:
                        subscriber = Subscriber(key, bool(record.resume_from), bool(record.catch_up))
                        view.subscribers[channel.id, record.id] = subscriber
                        self._note_reader(record, subscriber)
        for token, each in broker.sessions.by_token.items():
            view.commits[token], view.filters[token] = each.record.committed, each.record.constraint
        return view

    def _note_reader(self, record, subscriber):
        """A subscription that starts in history may begin to fill before its client's call returns."""
        if subscriber.catching_up and record.session in self.starts:
            since, colour = self.starts[record.session]
            self.model.past.readers.setdefault(record.key, Reader(since, colour=colour))

    def _check(self):
        assert not self._errors, self._errors[0]
        assert self.scheduler.steps < MAX_STEPS, "the run does not end"
        process, broker = self.process, self.service.broker
        if process.broken and self.random.random() < 0.1:
            self._kill()
        if process.dead:
            self._load()
            self.model.restarted()
        self.model.observe()
        # What a write of unknown outcome has trimmed shows only after the restart.
        self.disk.was_full &= bool(self.service._writer._writing) or self.process.broken
        if checks.history_is_too_large(self.service.broker):
            self.model.past.crowded(self.disk.write_began if self.process.writing else None)
        if process.dead:
            return
        if process.broken:
            self.model.reads_fail = True
            return
        checks.check_room(broker, self.model.overdraft)
        checks.check_wake_ups(broker)
        checks.check_timers(broker, self.model)
        # A queue counts a delivery that is being put back before its row is written.
        if self._audited_at != self.disk.writes and not (process.writing or self.model.returning):
            self._audited_at = self.disk.writes
            checks.check_rows(broker, self.disk)

    # ---- The course of a run ----

    def _direct(self):
        random, scheduler = self.random, self.scheduler
        faults = [fault for fault in FAULTS if random.random() < 0.5]
        step_seconds, self.disk.sync_seconds = random.choice([0.005, 0.02]), random.choice([0, 0.02, 0.2])
        left = BUSY_STEPS
        while left > 0:
            scheduler.step_seconds = step_seconds
            steps = random.randrange(300)
            left -= steps
            self._wait_steps(steps)
            if random.random() < 0.15:
                self._lull()
            elif faults:
                fault = random.choice(faults)
                self.trace("causes", fault)
                self.count(fault)
                getattr(self, fault)()
        self._drain()

    def _wait_steps(self, steps):
        end = self.scheduler.steps + steps
        self.scheduler.wait(lambda: self.scheduler.steps >= end)

    def _eventually(self, complaints):
        deadline = self.scheduler.now + PATIENCE_SECONDS
        while complaint := next(iter(complaints()), None):
            assert self.scheduler.now < deadline, f"{PATIENCE_SECONDS} s after the last fault, {complaint}"
            self.scheduler.sleep(0.7)

    def _stop_faults(self):
        self.scheduler.step_seconds, self.disk.full, self.disk.faults = 0.0001, False, []
        self.scheduler.wait(lambda: not (self.process.doomed or self.process.dead))

    def _unfinished(self):
        prepared = [f"{xid} is still prepared" for xid in self.service.broker.prepared.by_xid]
        return [*checks.held(self.service.broker), *self.model.overdue(), *prepared]

    def _lull(self):
        """The clients fall silent, wherever they are. The service must come to rest by itself."""
        self.trace("begins a lull")
        self._stop_faults()
        self.paused = True
        self._eventually(self._unfinished)
        self.service.run_exclusive(checks.check_reload, self.service.broker, self.disk)
        self.paused = False

    def _drain(self):
        """With no more faults or new events, consumers get everything, and nothing is left behind."""
        self._lull()
        self.trace("begins the drain")
        self.draining = True
        for spec in self.specs.values():  # the others may have filters, or have left
            self._add(Puller, spec)
        copies, owed = self.model.copies, self.model.subscriptions
        self._eventually(
            lambda: (
                f"{name} is undelivered" for name in copies if name[:2] in owed and copies[name].place != DEAD
            )
        )
        self.over = True
        self._eventually(
            lambda: (f"{each.name} is still in a call" for each in self.clients if not each.thread.dead)
        )
        self._eventually(self._unfinished)

        service, broker = self.service, self.service.broker
        owed.clear()
        self.model.permits.update(("remove channel", path) for path in self.specs)
        service.run_exclusive(broker.remove_channels, list(broker.channels.values()))
        service.run_exclusive(broker.sessions.decisions.finish, broker.sessions.decisions.unfinished())
        self.scheduler.now += 100  # a session's name is kept for 30 times -keytime
        self._eventually(self._leftovers)

    def _leftovers(self):
        yield from checks.held(self.service.broker)
        for key, _ in self.disk.rows():
            if key not in (schema.SERVICE_KEY, schema.EPOCHS_KEY):
                yield f"the row {key} is left"
        if timer := self.service.broker.runtime.timers.first():
            yield f"a timer still runs: {timer._action}"

    # ---- Faults ----

    def crash(self):
        self._kill()
        self.scheduler.now += self.random.choice([0, 0, 3])

    def stop(self):
        with suppress(Killed):
            service, process = self.service, self.process
            with suppress(Exception if process.broken else ()):
                service.wind_down(gently=self.random.random() < 0.5)
            service.close()
            self._kill()

    def fill_disk(self):
        self.disk.full = True
        self._wait_steps(self.random.randrange(200))
        self.disk.full = False

    def fail_writes(self):
        self.disk.faults = self.random.choices([Cause.WRITE_FAILED, None], k=self.random.randint(1, 8))

    def break_store(self):
        self.disk.faults = [self.random.choice([Cause.OUTCOME_UNKNOWN] * 3 + [Cause.STORE_UNAVAILABLE])]


def simulate(seed, trace=None):
    try:
        return World(seed, trace).run()
    except Exception as error:
        error.add_note(f"Replay it with: make simulate SEED={seed}")
        raise
