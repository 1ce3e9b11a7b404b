"""One run: the real service with random channels, played in rounds and judged by the model.

In a round a few calls race each other, the service's timers and perhaps a fault. The service then comes to
rest, and search.py looks for an order in which the model gives the same answers and the same state.

To add a call, write its rule in one of the *rules.py, make it in calls.py, and pick it in plans.py.
"""

import secrets
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import ceil
from random import Random
from unittest.mock import patch

from eventservice import log
from eventservice.core import schema
from eventservice.core.records import ChannelRecord, GroupRecord
from eventservice.errors import Cause, Refused
from eventservice.filters import FilterInput
from eventservice.service.api import Service
from eventservice.service.monitor import Monitor
from eventservice.service.operations import calls as _calls  # noqa: F401  # or it would load one seed's SIZES
from tests.simulation import views
from tests.simulation.calls import Clients, GlobalCalls, OperatorCalls, ProxyCalls, SessionCalls, answer_of
from tests.simulation.machine import Disk, Killed, Process, Scheduler
from tests.simulation.model import Model
from tests.simulation.plans import call
from tests.simulation.search import UNANSWERED, Round, explain
from tests.simulation.state import COLOURS, CONNECTED, CONTIME, GONE, KEYTIME, LTRNTIME, WTIME, Channel
from tests.simulation.stories import Storyteller

ROUNDS = 150
FAULTS = ("crash", "full", "fail", "break")
LOSING_SEEDS = range(61, 100)  # of each hundred, those in which replies are lost
REST_SECONDS = 6  # after a round's calls; longer than any of the service's own retries
MARGIN_SECONDS = 30  # no round begins this close to a deadline
MAX_STEPS = 20_000  # of a round
# Pages, caches and turns are made small, so that a few events cross their edges.
SIZES = {
    "core.queue.queue.WINDOW": (2, 5, 256),
    "core.queue.queue.PAGES_PER_TURN": (1, 4),
    "core.queue.ordering.MAX_CHAIN": (2, 256),
    "core.queue.ordering.MAX_BLOCKED": (2, 4096),
    "core.queue.ordering.MIN_REFILL": (1, 8),
    "core.queue.cursor.MAX_IN_MEMORY": (2, 256),
    "core.log.log.MAX_CACHED": (2, 6, 512),
    "core.log.log.SHORT_SPAN": (1, 8),
    "core.log.tally.MAX_CACHED": (0, 64),
    "core.channel.retention.TRIM_ROWS": (2, 256),
    "core.channel.schedule.PER_TURN": (1, 2, 500),
    "core.channel.upkeep.PER_TURN": (2, 1000),
    "core.subscription.consumer.PER_TURN": (2, 1000),
    "core.subscription.subscriptions.PER_TURN": (2, 1000),
    "core.subscription.selector.TESTS_PER_TURN": (1, 3, 128),
    "core.subscription.selector.MAX_REMEMBERED": (2, 1024),
    "core.transaction.slices.SLICE_WEIGHT": (1, 3, 1000),
    "core.broker.PURGE_ROWS": (3, 5000),
    "service.dispatcher.MAX_UNWRITTEN": (1, 256),
    "service.engine.TIMERS_PER_TURN": (1, 100),
    "service.operations.moving.SLICE_WEIGHT": (1, 1000),
}
# The model knows nothing of outages or of probing absent clients, and the clock is never set.
TURNED_OFF = {
    "core.clients.presence.Presence._is_probed": lambda it: it._client.is_callback and it.state == CONNECTED,
    "core.subscription.backoff.OUTAGE_STRIKES": 10**6,
    "service.monitor.MAX_SLEEP_SECONDS": 10**6,
}
BATCH_LIMITS = ("WINDOW", "consumer.PER_TURN", "MAX_REMEMBERED", "MAX_CHAIN", "MAX_BLOCKED")
# Where room is short, a fill in small steps would wait for its consumer, which the model does not know of.
ROOMY_SIZES = {
    "core.subscription.fill.ENTRIES_PER_STEP": (1, 3, 256),
    "service.operations.selection.PAGE": (2, 256),
}


def _channel(random, path, is_roomy, has_globals):
    choice = random.choice
    settings = {
        "wtime": WTIME, "ltrntime": LTRNTIME, "contime": CONTIME, "keytime": KEYTIME, "backoff": 0.01,
        "backoffmax": 0.05, "edmax": 1000 if is_roomy else choice([4, 10, 25]),
        "ltime": choice([0, 0, 0, 5000]), "redeliver": choice([0, 1, 2, 3]),
        "chkcon": choice(["yes", "no"]), "awaytime": choice([0, 50_000, 50_000]),
        "keep": choice([0, 500, 10**7, 10**7]),
    }  # fmt: skip
    limits = _limits(random, 0 if is_roomy else 0.15)
    ptp, persistent, tran = (random.random() < rate for rate in (0.25, 0.75, 0.5))
    ots = has_globals and persistent and random.random() < 0.8
    return Channel(path, ptp, persistent, tran or ots, ots, settings | limits)


def _limits(random, rate):
    sizes = {"quota": random.choice([3000, 8000]), "keepsize": random.choice([1500, 4000])}
    return {name: size for name, size in sizes.items() if random.random() < rate}


class World:
    def __init__(self, seed, trace=None):
        """`trace` is given a line for each round, call and log entry."""
        self.random = Random(seed)
        self._trace = trace
        self.scheduler, self.disk = Scheduler(self.random), Disk()
        self.clients = Clients(self.scheduler)
        self._planner = Storyteller(self.random, self.clients, loses_replies=seed % 100 in LOSING_SEEDS)
        self._callers = [
            kind(self.clients) for kind in (ProxyCalls, SessionCalls, GlobalCalls, OperatorCalls)
        ]
        self._errors, self._audited_at = [], -1

    @property
    def counts(self):
        """Of what has happened, to show what the runs have covered."""
        return self.model.counts

    def trace(self, *words):
        if self._trace:
            self._trace(" ".join(map(str, (f"{self.scheduler.now:.3f}", *words))))

    def run(self):
        random = self.random
        is_roomy, max_weight = random.random() < 0.4, random.choice([1, 3, 3000, 3000])
        sizes = {
            name: random.choice(each) for name, each in (SIZES | (ROOMY_SIZES if is_roomy else {})).items()
        }
        sizes["core.transaction.slices.MAX_WEIGHT"] = max_weight
        with ExitStack() as stack:
            stack.enter_context(patch.object(secrets, "token_hex", lambda size: random.randbytes(size).hex()))
            for level in ("info", "warning", "error"):
                stack.enter_context(patch.object(log, level, self._log))
            for name, size in (sizes | TURNED_OFF).items():
                stack.enter_context(patch(f"eventservice.{name}", size))
            self._start()
            stack.callback(self._kill)
            self.trace(
                sorted(self._planner.features), {name.split(".", 2)[2]: n for name, n in sizes.items()}
            )
            short_turns = min(n for name, n in sizes.items() if name.endswith(BATCH_LIMITS)) < 100
            self._set_up(is_roomy, slices=max_weight < 100, short_turns=short_turns)
            self.disk.sync_seconds = random.choice([0, 0.001])
            faults = [each for each in FAULTS if random.random() < 0.6]
            for _ in range(ROUNDS):
                rate = 0.3 if self.model.prepared else 0.15
                self._round(random.choice(faults) if faults and random.random() < rate else "")
            self._clear()
        return self

    def _log(self, action, **fields):
        self.trace("   logs", action, fields)
        if action in ("internal_error", "damaged", "events_lost") and not self.process.dead:
            self._errors.append(fields.get("trace", fields))

    def filter_input(self, payload):
        """As the service's PayloadReader."""
        self.process.preempt(self.random.choice([0, 0, 0.002]))
        return FilterInput(views.number_of(payload) % COLOURS, False)

    def _set_up(self, is_roomy, **traits):
        random, broker = self.random, self.clients.broker
        paths = ["g/a", "g/b", "h/c"][: random.choice([1, 1, 2, 2, 3])]
        channels = [_channel(random, path, is_roomy, "global" in self._planner.features) for path in paths]
        if "lost replies" in self._planner.features:  # only a plain pull has an ack to undo
            channels[0].tran = channels[0].ots = False
        settings, of_group = (_limits(random, 0 if is_roomy else rate) for rate in (0.3, 0.2))
        self.model = Model(channels, settings, {"g": of_group}, **traits)
        records = [
            ChannelRecord(
                *each.path.split("/"),
                each.ptp,
                each.persistent,
                each.tran,
                ots=each.ots,
                settings=dict(each.settings),
            )
            for each in channels
        ]
        self.service._engine.run_exclusive(
            broker.configure,
            service=replace(broker.record, settings=settings | {"keytime": 10**8}),
            groups=[GroupRecord("g", of_group)],
            channels=records,
        )
        self.trace(settings, of_group, *records)
        self.scheduler.now = 100

    # ---- The service's process ----

    def _start(self):
        self.process = process = Process(self.scheduler, self.disk)
        self.disk.full, self.disk.faults = False, []
        self.service = Service(process, lambda: None, None, process.platform, self)
        self.service.start_serving()
        self.clients.use(self.service)
        self.scheduler.spawn(Monitor(self.service._engine).run, "monitor")

    def _kill(self):
        process, engine = self.process, self.service._engine
        process.dead = True
        # Unwinding runs `finally` blocks, which a real crash does not. One would wait for a dead writer.
        engine.commit = engine.flush = engine.writer.commit = engine.writer.flush = lambda *_, **__: (
            process.wait()
        )
        for thread in self.scheduler.threads:
            while thread:
                with suppress(Exception, Killed):
                    thread.throw(Killed)
        self.scheduler.threads.clear()

    def _step(self):
        self.scheduler.step()
        assert not self._errors, self._errors[0]
        process = self.process
        if self._audited_at != self.disk.writes and not (process.writing or process.doomed):
            self._audited_at = self.disk.writes
            problems = self.service.audit(self.disk.rows(), lambda _: True)
            assert not problems, problems

    # ---- Rounds ----

    def _round(self, fault):
        random, scheduler = self.random, self.scheduler
        scheduler.now = ceil(scheduler.now)
        deadlines = self.model.moments()
        is_waiting = random.random() < 0.08 or (
            deadlines and deadlines[0] < scheduler.now + MARGIN_SECONDS * 3
        )
        if is_waiting:
            self._let_time_pass()
            fault = fault or ("fail" if random.random() < 0.3 else "")  # under the commits of its timers
        self.model.now = scheduler.now
        if not is_waiting and (scene := self._planner.next_scene(self.model)):
            if scene.at:
                self._let_time_pass(scene.at)
                self.model.now = scheduler.now
            self._play(scene.scripts, scene.fault, scene.sound_writes)
            return
        most = random.choice([0, 0, 1] if is_waiting else [1, 2] if fault else [1, 1, 2, 2, 3])
        scripts = self._planner.scripts(self.model, fault, most) if most else []
        if is_waiting and any(hasattr(OperatorCalls, each[0].name) for each in scripts):
            scripts = []
        self._play(scripts, fault)

    def _let_time_pass(self, until=0):
        """In one jump, as for a process that was frozen, so that its timers then race the round's calls."""
        random, scheduler = self.random, self.scheduler
        while busy := [
            c
            for c in self.model.clients.values()
            if c.was_busy
            and c.state == CONNECTED
            and c.seen < scheduler.now - 1000 * c.is_running
            and (c.kind != "worker" or c.epoch > 0)
        ]:
            self.model.now = scheduler.now
            if any(when < scheduler.now + MARGIN_SECONDS for when in self.model.moments()):
                break
            self._play([[call("ping", each.name)] for each in busy[:3]], "")
            scheduler.now = ceil(scheduler.now)
        deadlines = self.model.moments()
        first = deadlines[0] if deadlines else scheduler.now
        end = until or random.choice(
            [first - MARGIN_SECONDS - 1, first, scheduler.now + random.choice([2500, 7000, 27_000])]
        )
        end = min(
            [max(end, scheduler.now), *(c.deadline for c in self.model.clients.values() if c.is_running)]
        )
        end = scheduler.now if busy else end  # only past the near deadline, so that they can call first
        for when in deadlines:
            if when - MARGIN_SECONDS <= end < when + MARGIN_SECONDS:
                end = when + MARGIN_SECONDS
        scheduler.now = ceil(end)

    def _make(self, script):
        for each in script:
            caller = next(caller for caller in self._callers if hasattr(caller, each.name))
            answer = answer_of(getattr(caller, each.name), *each.arguments)
            if self.process.broken:  # memory may no longer match the store, so a refusal means nothing
                is_outcome = each.name.endswith("_global") and isinstance(answer, str) and answer.islower()
                if is_outcome or (answer is None and each.name in ("push", "local_commit")):
                    each.answer = answer
                return
            each.answer, each.ended = answer, self.scheduler.steps
            self.trace("  ", each)

    def _play(self, scripts, fault, sound_writes=None):
        random, scheduler, disk = self.random, self.scheduler, self.disk
        self.trace("round", fault, *scripts)
        for name, client in self.model.clients.items():
            if client.kind == "pushed" and client.state != GONE and name not in self.clients.dispatchers:
                self.clients.dispatchers[name] = self.service.dispatcher(self.clients.keys[name])
                self.clients.dispatchers[name].attach()
        disk.full, failures = fault == "full", disk.failures
        if fault in ("fail", "break"):
            cause = Cause.WRITE_FAILED if fault == "fail" else Cause.OUTCOME_UNKNOWN
            sound_writes = random.choice([0, 0, 1, 2, 4]) if sound_writes is None else sound_writes
            disk.faults = [cause] * random.randint(1, 2) + [None] * sound_writes
        threads = [scheduler.spawn(lambda each=each: self._make(each), "client") for each in scripts]
        crashed = self._run_until_rest(threads, random.choice([8, 20, 60]) if fault == "crash" else None)
        self.model.count(fault)
        played = Round(scripts, fault == "full", fault == "fail" and disk.failures > failures, crashed)
        seen = views.of_core(self.clients.broker, self.clients.transactions(), self._colours_of)
        self.trace(
            "   leaves", {key: value for key, value in seen.items() if key[1].startswith(("queue", "dead"))}
        )
        self.model = explain(self.model, played, seen)
        for each in (each for script in scripts for each in script):
            if each.name == "come_back" and each.answer != UNANSWERED:
                del self.clients.keys[each.arguments[0]]
        clients = self.model.clients
        for name in [
            n
            for n, c in clients.items()
            if c.state == GONE and c.kind in ("supplier", "pushed") and not c.held
        ]:
            del clients[name]

    def _run_until_rest(self, threads, crash_within):
        """Returns whether the service crashed."""
        scheduler, disk = self.scheduler, self.disk

        def direct():
            scheduler.wait(lambda: all(each.dead for each in threads))
            scheduler.sleep(0.2)
            disk.full, disk.faults = False, []
            scheduler.sleep(REST_SECONDS)

        director, began = scheduler.spawn(direct, "director"), scheduler.steps
        crash_at = began + self.random.randrange(crash_within) if crash_within else None
        while not director.dead and scheduler.steps != crash_at:
            assert scheduler.steps < began + MAX_STEPS, "the round does not end"
            with suppress(Refused if self.process.broken else ()):
                self._step()
            if self.process.broken and crash_at is None:
                crash_at = scheduler.steps + self.random.randrange(10)
        if crash_at is None:
            return False
        self.trace("   crashes")
        self._kill()
        self._start()
        self._run_until_rest([], None)
        return True

    def _colours_of(self, test):
        return test and frozenset(each for each in range(COLOURS) if test(FilterInput(each, False)))

    def _clear(self):
        """Once the channels are removed, nothing of them may be left."""
        self.model.now = self.scheduler.now = ceil(self.scheduler.now)
        broker = self.clients.broker

        def remove():
            for xid in self.model.prepared:
                self.service.undecided.finish(None, self.clients.xids.get(xid, xid), commit=False)
            self.service._engine.run_exclusive(broker.remove_channels, list(broker.channels.values()))

        self._run_until_rest([self.scheduler.spawn(remove, "operator")], None)
        lasting = (schema.SERVICE_KEY, schema.SESSIONS, schema.UNDONE, schema.CLOCK_KEY, schema.GROUPS)
        lasting += schema.COMMITS, schema.HEURISTICS
        assert not [key for key, _ in self.disk.rows() if not key.startswith(lasting)]
        assert not any(each.used or each.reserved or each.history for each in (broker.disk, broker.memory))


def simulate(seed, trace=None):
    try:
        return World(seed, trace).run()
    except Exception as error:
        error.add_note(f"Replay it with: make simulate SEED={seed}")
        raise
