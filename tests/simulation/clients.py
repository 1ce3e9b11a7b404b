"""The simulated clients. Each makes random calls, and tells the model what it asked for and was told."""

from contextlib import contextmanager, suppress
from functools import partial

from greenlet import getcurrent

from eventservice.core.subscription.backoff import Failure
from eventservice.core.event import Delivery
from eventservice.core.notification.filter import Constraint
from eventservice.core.records import Branch
from eventservice.core.channel.routing import TICKS_PER_SECOND
from eventservice.core.schema import SHARED
from eventservice.core.clients.session import Session, SourceOptions, Work
from eventservice.core.timers import NEVER
from eventservice.errors import Cause, CommandError, Disconnected, Fenced, NoSuchChannel, Refused
from eventservice.service.api import Service
from eventservice.service.callers import Undelivered
from eventservice.service.dispatcher import Dispatcher
from tests.simulation.machine import EPOCH, Killed
from tests.simulation.model import COMMITTED, DEAD, GONE, SCHEDULED, Intent, Pledge, number_of
from tests.simulation.past import COLOURS, Reader


class Lost(Exception):
    """The service ended during the call."""


REFUSALS = (Refused, Disconnected, Fenced, NoSuchChannel, CommandError)
FAILURES = (*REFUSALS, Lost)
DISK_FAULTS = (Cause.WRITE_FAILED, Cause.STORE_UNAVAILABLE, Cause.DISK_FULL)
CONSTRAINTS = [Constraint.compile({"types": [], "expression": f"$ == {n}"}) for n in range(COLOURS)]


def cause_of(error):
    return getattr(error.__cause__ if isinstance(error, CommandError) else error, "cause", None)


def finish_prepared(service, xid, commit):
    if not service.finish_prepared(xid, commit=commit):
        raise Refused(Cause.NOTHING_TO_COMMIT)


class Client:
    """`act` is called again and again, until the run is over."""

    def __init__(self, world, spec):
        self.world, self.spec = world, spec
        self.model, self.random, self.scheduler = world.model, world.random, world.scheduler
        self.name = f"{type(self).__name__.lower()}{len(world.clients)}"
        self.peer = world.new_peer()

    def run(self):
        while not self.world.over:
            try:
                self.act()
            except FAILURES as error:
                self.failed(error)
                self.scheduler.sleep(self.random.choice([0.01, 0.3, 0.6]))
            self.dawdle()

    def act(self):
        raise NotImplementedError

    def failed(self, error):
        pass

    def sometimes(self, feature, rate):
        """True at this rate, in runs that have the feature, until the faults stop."""
        return feature in self.world.features and not self.world.draining and self.random.random() < rate

    def dawdle(self):
        """A long pause lets a transaction time out, or a proxy go dormant."""
        self.scheduler.sleep(self.random.uniform(0, 4) if self.sometimes("pauses", 0.03) else 0)

    def meanwhile(self, function, *arguments):
        """Call it on another thread, and return that."""

        def run():
            with suppress(*FAILURES):
                function(*arguments)

        return self.scheduler.spawn(run, f"{self.name}+")

    def call(self, function, *arguments, intent=None, **keywords):
        """Call `function(service, ...)`, as a thread of the service would."""
        world = self.world
        if world.paused and function not in (
            finish_prepared,
            Service.list_prepared,
        ):  # nothing else would ever end one
            self.scheduler.wait(lambda: not world.paused)
        process, intent = world.process, intent or Intent()
        getcurrent().peer = self.peer
        world.trace("calls", getattr(function, "__name__", ""), *intent.events, *intent.changes)
        self.model.begin(intent)
        history, failures = self.model.past.entries() if world.disk.full else set(), world.disk.failures
        try:
            result = function(world.service, *arguments, **keywords)
            if intent.events or intent.changes:
                world.await_slices()
        except BaseException as error:
            world.trace("gets", cause_of(error) or type(error))
            if cause_of(error) is Cause.OUTCOME_UNKNOWN:
                self.scheduler.wait(lambda: process.dead)
            if process.dead and isinstance(error, Exception | Killed):
                raise Lost from None
            assert not isinstance(error.__cause__, LookupError), error  # a command has reported damage
            if isinstance(error, REFUSALS):
                world.count(getattr(cause_of(error), "name", type(error).__name__))
                self.model.end(intent, succeeded=False)
            if cause_of(error) is Cause.DISK_FULL and world.disk.failures == failures:
                assert not history & self.model.past.entries(), "history has not given way on a full disk"
            raise
        world.trace("returns")
        self.model.end(intent, succeeded=True)
        return result

    def change(self, function, *arguments):
        return self.call(lambda service: service.run_exclusive(function, service, *arguments))

    def new_events(self, path, *, keyed=False):
        random, events = self.random, []
        for _ in range(random.choice([1, 1, 2, 4])):
            event = self.model.new_event(path, size=random.choice([10, 10, 300, 1100]))
            if self.sometimes("delays", 0.2):
                event.due = self.scheduler.now + random.uniform(0.1, 2)
            if self.sometimes("order keys", 0.5):
                event.order_key = random.choice("xy")
            elif self.sometimes("priorities", 0.3):
                event.priority = random.choice([-1, 1, 2])
            if self.sometimes("expiry", 0.3):
                event.expires_at = self.scheduler.now + random.uniform(0, 3)
            if keyed and self.sometimes("keys", 0.4):
                event.key = random.choice("abc")
            event.poison = self.sometimes("poison", 0.15)
            events.append(event)
        return events

    def fails_on(self, names):
        poisoned = any(self.model.events[name.event].poison for name in names)
        return (poisoned and not self.world.draining) or self.sometimes("rollbacks", 0.15)

    @contextmanager
    def preparing(self, work):
        """Yields a pledge, which is dropped unless it has been marked as stored."""
        step = self.model.step
        pledge = Pledge(f"xid{step}", work, step)
        self.model.pledges[pledge.xid] = pledge
        for event in work.events:
            event.prepared = True
        try:
            yield pledge
        finally:
            if not pledge.stored:
                self.model.pledges.pop(pledge.xid, None)

    def finish(self, pledge):
        """Commit or roll it back, as the first to try has decided. Others may be doing so too."""
        model, work = self.model, pledge.work
        if pledge.commit is None:
            pledge.commit = pledge.stored and self.random.random() < 0.8
        while True:
            # Once another has finished it, a replay may bring an event back under the same name.
            there = {name for name, copy in model.copies.items() if copy.arrived < pledge.made}
            held = [change for change in work.changes if change[0] in there]
            intent = Intent(work.events, held) if pledge.commit else Intent()
            intent = pledge.attempts.setdefault(self.world.process, intent)
            try:
                self.call(finish_prepared, pledge.xid, pledge.commit, intent=intent)
                pledge.answered += 1
                self.world.count("prepared and finished")
                break
            except Lost:
                self.scheduler.sleep(0)
            except Refused as refusal:
                if refusal.cause is Cause.NOTHING_TO_COMMIT:
                    break
                assert refusal.cause in DISK_FAULTS, f"finishing {pledge.xid} was refused: {refusal}"
                self.scheduler.sleep(0.1)
        attempts = pledge.attempts.values()
        assert max(pledge.answered, sum(bool(each.happened) for each in attempts)) <= 1, (
            f"{pledge.xid} has ended twice"
        )
        ended = intent.calls or intent.happened or len(attempts) > 1
        assert ended or not pledge.stored, f"{pledge.xid} was prepared, and is gone"
        assert not any(pledge.holds(name) and name in model.copies for name, _ in held), (
            f"{pledge.xid} has committed, and its events are still there"
        )
        model.pledges.pop(pledge.xid, None)

    def break_connection(self):
        callers, peer, self.peer = self.world.service.callers, self.peer, self.world.new_peer()
        self.world.count("connection failed")
        callers.connection_failed(peer)


class ProxyClient(Client):
    role, mode = "consumer", "pull"
    key = ""  # of its proxy
    queue = None  # (channel, queue), once it is connected
    colour = None  # its filter
    ready = False  # False until it knows how its last change to the proxy ended
    leaving = False
    troubled = False  # its transaction may be left open

    @property
    def token(self):
        return self.key.partition(".")[0]

    def act(self):
        if self.leaving:
            self.leave()
        elif not self.ready:
            self.set_up()
        elif self.sometimes("leaving", 0.03):
            self.leave()
        elif self.role == "consumer" and self.sometimes("filters", 0.03):
            self.set_up()
        else:
            self.work()

    def work(self):
        raise NotImplementedError

    def failed(self, error):
        self.troubled = True
        if self.key and cause_of(error) in (Cause.NO_SUCH_OBJECT, Cause.BAD_ARGUMENT):
            owed = self.model.subscriptions.get(self.queue) if self.queue and not self.spec.ptp else None
            assert not (owed and owed.durable and self.role == "consumer"), f"{self.name} has lost its proxy"
            self.key, self.queue, self.ready, self.leaving = "", None, False, False
        elif isinstance(error, Disconnected):
            self.leaving = True

    def set_up(self):
        self.ready = False
        if not self.key:
            self.key = self.change(self._obtain).record.key
        self.call(self._connect)
        colour = self.random.randrange(COLOURS) if self.sometimes("filters", 0.5) else None
        if owed := not self.spec.ptp and self.role == "consumer" and self.model.subscriptions.get(self.queue):
            owed.since = NEVER
        proxy = self.change(self._set_filter, colour if self.role == "consumer" else None)
        self.queue = proxy.channel.id, SHARED if self.spec.ptp else proxy.record.id
        if proxy.qos.get("PacingInterval"):
            self.may_reserve()
        if self.role == "consumer" and not self.spec.ptp:
            self.world.subscribed(self.queue, self.spec, colour, durable=self.spec.persistent)
        self.colour, self.ready = colour if self.spec.ptp else None, True

    def _obtain(self, service):
        clients = service.broker.clients_of(service.broker.channel(self.spec.path))
        return clients.obtain(self.role, self.mode, "sequence")

    def _connect(self, service):
        proxy = service.run(service.find_proxy, self.key)
        if not proxy.record.connected_at:
            service.connect(self.key, "IOR:" if proxy.is_callback else "", "")

    def _set_filter(self, service, colour):
        proxy = service.find_proxy(self.key)
        if self.role == "consumer" and self.sometimes("pacing", 0.5):
            proxy.set_qos([("MaximumBatchSize", 3), ("PacingInterval", TICKS_PER_SECOND // 5)])
        proxy.detach_filter(None)
        if colour is not None:
            made = service.broker.clients_of(proxy.channel).filters.create("EXTENDED_TCL")
            made.edit(add=[CONSTRAINTS[colour]])
            proxy.attach_filter(made.record.key)
        return proxy

    def leave(self):
        self.leaving = True
        if self.role == "consumer" and not self.spec.ptp:
            self.model.subscriptions.pop(self.queue, None)
        self.change(lambda service: service.disconnect(service.find_proxy(self.key), "it has left"))
        self.key, self.queue, self.ready, self.leaving = "", None, False, False

    def may_reserve(self):
        if self.spec.ptp:
            self.model.peekers.setdefault(self.queue, set()).add(self.name)

    def local(self, operation, intent=None):
        return self.call(operation, self.token, self.key, intent=intent)

    @contextmanager
    def transaction(self):
        """Commits the intent that it yields, or rolls back."""
        if self.troubled:
            self.local(Service.local_rollback)
            self.troubled = False
        self.local(Service.local_begin)
        intent, deadline = Intent(), self.scheduler.now + self.spec.settings["ltrntime"]
        yield intent
        self.dawdle()
        held = [name for name, _ in intent.changes]
        if self.fails_on(held):
            self.local(Service.local_rollback)
            self.model.rolled_back(held)
        elif self.spec.persistent and self.sometimes("prepared", 0.4):
            self.commit_in_two_phases(intent)
        else:
            late = self.scheduler.now > deadline
            self.local(Service.local_commit, intent)
            assert not late, "a transaction has committed after -ltrntime"
            self.world.count("local commit")

    def commit_in_two_phases(self, intent):
        with self.preparing(intent) as pledge:
            try:
                self.call(Service.local_commit, self.token, self.key, pledge.xid)
                pledge.stored = True
                self.dawdle()
            except FAILURES:
                self.troubled = True
            self.finish(pledge)


class Supplier(ProxyClient):
    role, mode = "supplier", "push"

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.transacted = spec.tran and self.random.random() < 0.5

    def work(self):
        if self.world.draining:
            self.scheduler.wait(lambda: self.world.over)
        elif self.transacted:
            with self.transaction() as intent:
                for _ in range(self.random.randint(1, 2)):
                    intent.events += self.push(in_transaction=True)
                if self.sometimes("broken connections", 0.1):
                    self.world.service.callers.connection_closed(self.peer)
        else:
            self.push(in_transaction=False)
        self.scheduler.sleep(self.random.random() * self.world.supplier_pause)

    def push(self, *, in_transaction):
        events = self.new_events(self.spec.path)
        intent = None if in_transaction else Intent(events)
        self.call(Service.push, self.key, [event.pending() for event in events], intent=intent)
        return events


class Reply:
    """A pull's reply, which tells the model of the events as soon as they are taken."""

    undo = None

    def __init__(self, client, intent):
        self._client, self._intent = client, intent
        self.copies = {}

    def fit(self, payloads):
        client = self._client
        client.find_queue()
        names = client.model.handed(client.name, client.queue, payloads, client.colour)
        count = client.random.randrange(len(names)) if client.sometimes("lost replies", 0.1) else len(names)
        self.copies = {name: client.model.copies[name] for name in names[:count]}
        self._intent.changes += [(name, GONE) for name in self.copies]
        return count


class Puller(ProxyClient):
    def find_queue(self):
        pass

    def work(self):
        if self.sometimes("broken connections", 0.05):
            self.meanwhile(self.break_connection)
        if self.sometimes("cancels", 0.05):
            self.meanwhile(self.local, Service.pull_cancel)
        if not self.spec.tran:
            intent = Intent()
            self.pull(intent, intent)
            return
        if self.sometimes("pull_wait", 0.5):
            self.may_reserve()
            self.local(Service.pull_wait)
            self.dawdle()
        with self.transaction() as intent:
            for _ in range(self.random.randint(1, 2)):
                self.pull(intent, None)

    def pull(self, intent, commits):
        reply, wait, process = Reply(self, intent), self.random.random() < 0.7, self.world.process
        limit = self.random.choice([1, 1, 3, 8])
        payloads = self.call(Service.pull, self.key, limit, wait=wait, reply=reply, intent=commits)
        assert [number_of(payload) for payload in payloads] == [name.event for name in reply.copies]
        if not payloads:
            self.scheduler.sleep(0.2)
        elif self.sometimes("lost replies", 0.2) and process is self.world.process:
            self.call(self._undo, reply, process, plain=bool(commits))
            if not commits:
                intent.changes = [change for change in intent.changes if change[0] not in reply.copies]

    def _undo(self, _, reply, process, *, plain):
        model, why = self.model, self.random.choice(list(Undelivered))
        if process.dead:
            raise Lost
        if plain:
            model.returning |= reply.copies
            for copy in reply.copies.values():
                copy.condemned |= why not in (Undelivered.ABANDONED, Undelivered.UNREAD)
        losses = self.world.counts["events_lost"]
        reply.undo(why)
        model.observe()
        if process.broken:
            process.wait()
        missing = [name for name in reply.copies if model.returning.pop(name, None)]
        reported = self.world.counts["events_lost"] > losses
        assert not missing or reported or self.queue not in model.subscriptions, (
            f"{missing} were not put back"
        )


class StockConsumer(Puller):
    """Dies without a word. Then it takes a new proxy, or goes back to one that it had."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.host, self.former = self.peer.partition(":")[0], []

    def act(self):
        replaced = [key for key in self.former if key not in self.world.service.broker.directory.proxies]
        if self.leaving:  # first, since the model has forgotten what this proxy is owed
            self.leave()
        elif self.ready and replaced and self.random.random() < 0.5:
            self.die(replaced[-1])
        elif self.ready and self.sometimes("succession", 0.4):
            self.die(self.random.choice([self.key, *self.former[:1], "", "", ""]))
        elif self.ready:
            self.work()
        else:
            self.set_up()

    def set_up(self):
        if not self.key:
            self.key = self.change(self._obtain).record.key
        reader = self.model.past.readers.setdefault(self.key, Reader(NEVER, self))
        self.call(self._connect)
        reader.since, self.ready = self.scheduler.now, True
        self.find_queue()

    def find_queue(self):
        """One that is reinstated has a new queue."""
        proxy = self.world.service.broker.directory.proxies.get(self.key)
        if proxy and proxy.consumer:
            self.queue = proxy.channel.id, proxy.record.id

    def call(self, *arguments, **keywords):
        reader, began = self.model.past.readers.get(self.key), self.scheduler.now
        result = super().call(*arguments, **keywords)
        if reader:
            reader.calls.append((began, self.scheduler.now))
        return result

    def die(self, next_key):
        self.break_connection()
        self.scheduler.sleep(self.random.choice([0, 0, 0.1, 1]))
        self.former = [key for key in (*self.former, self.key) if key != next_key]
        self.key, self.queue, self.troubled, self.ready = next_key, None, self.spec.tran, bool(next_key)

    def break_connection(self):
        super().break_connection()
        self.peer = f"{self.host}:{self.model.step}"

    def failed(self, error):
        self.queue = None
        super().failed(error)

    def leave(self):
        self.find_queue()
        self.model.past.readers.pop(self.key, None)
        super().leave()


class PushConsumer(ProxyClient):
    """Stands for the thread that calls a push consumer, and for the consumer too."""

    mode = "push"

    def work(self):
        if self.sometimes("leaving", 0.05):
            leaver = self.meanwhile(self.leave)
            try:
                self.call(self._dispatch, self.key, self.queue)
            finally:
                self.scheduler.wait(lambda: leaver.dead)
        else:
            self.call(self._dispatch, self.key, self.queue)

    def _dispatch(self, service, key, queue):
        dispatcher = Dispatcher(service, service.run(service.find_proxy, key))
        dispatcher.attach()
        taken, process = (), self.world.process
        while taken := dispatcher.next(taken, self.random.choice([0, 1, 4]), 1):
            try:
                payloads = dispatcher.proxy.channel.payloads(taken)
            except LookupError:
                assert dispatcher.proxy.channel.removed
                return
            names = self.model.handed(self.name, queue, payloads, self.colour)
            process.wait(seconds=self.random.choice([0, 0, 0.2]))
            if not self.deliver(dispatcher, taken, names):
                return

    def deliver(self, dispatcher, taken, names):
        """Whether all have arrived, and are to be acked with the next call for events."""
        done = next((n for n, name in enumerate(names) if self.fails_on([name])), len(names))
        for name in names[:done]:
            if name in self.model.copies:
                self.model.copies[name].delivered = True
        if done < len(names):
            failure = Failure("push raised", splits=True)
            dispatcher.settle(taken[:done], taken[done + 1 :], taken[done : done + 1], failure)
            self.model.rolled_back(names[done:])
        elif self.world.paused or self.random.random() < 0.3:
            dispatcher.settle(taken, ())
        else:
            return True
        return False


class Link(PushConsumer):
    """Moves events into a later channel, so that links make no loop."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.far = Supplier(world, self.random.choice(world.after(spec)))

    def work(self):
        if not self.far.ready:
            try:
                self.far.set_up()
            except FAILURES as error:
                self.far.failed(error)
                self.scheduler.sleep(0.1)
                return
        super().work()

    def deliver(self, dispatcher, taken, names):
        service, model = self.world.service, self.model
        try:
            target = service.run(service.find_proxy, self.far.key, calling=False)
        except Refused as refusal:
            self.far.failed(refusal)
            dispatcher.settle((), taken)
            return False
        events = [model.new_event(self.far.spec.path, size=model.events[name.event].size) for name in names]
        for event, name in zip(events, names, strict=True):
            event.order_key = model.events[name.event].order_key
        intent, pending = Intent(events, [(name, GONE) for name in names]), [e.pending() for e in events]
        model.begin(intent)
        try:
            dispatcher.forward(taken, target, pending)
        except Refused as refusal:
            if refusal.cause is Cause.OUTCOME_UNKNOWN:
                raise
            model.end(intent, succeeded=False)
            # With several subscribers at either end a move needs room, so a full store needs an operator.
            fans_out = len(target.channel.queues) > 1 or any(delivery.shared for delivery in taken)
            grows = refusal.cause is Cause.OVER_QUOTA and fans_out
            self.leaving |= grows and self.world.draining
            dispatcher.rest(0.3)
        else:
            self.world.await_slices()
            model.end(intent, succeeded=True)
            self.world.count("forwarded")
        return False


class PullSupplier(ProxyClient):
    role = "supplier"

    def work(self):
        if self.world.draining:
            self.scheduler.wait(lambda: self.world.over)
            return
        events = self.new_events(self.spec.path)
        for event in events:
            event.forced = True
        self.call(self._poll, events, intent=Intent(events))
        self.scheduler.sleep(self.random.random() * self.world.supplier_pause)

    def _poll(self, service, events):
        dispatcher = Dispatcher(service, service.run(service.find_proxy, self.key))
        if not dispatcher.has_room():
            raise Refused(Cause.CHANNEL_FULL)
        dispatcher.accept([event.pending() for event in events])


class Worker(Client):
    """Holds a session. Two that share a name fence each other."""

    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.reads = self.random.random() < 0.7
        self.session = f"{spec.name}-{self.reads}" if self.random.random() < 0.85 else ""
        self.subscription = "team" if self.reads and self.sometimes("shared subscriptions", 0.7) else ""
        if self.subscription and self.session:
            self.session = f"{spec.name}-member{self.random.randrange(3)}"
        self.late = self.reads and spec.has_subscribers and self.sometimes("since", 0.6)
        self.filters = self.reads and "session filters" in world.features
        self.colours = {}  # its filter, by handle
        self.handle = self.queue = None
        self.number = 0
        self.held = {}  # CopyId by the event's id in its channel
        self.finished = []  # branches to report with the next commit
        self.troubled = False  # its transaction may be left open, or rollback-only
        self.last = None  # a commit whose outcome it has yet to learn: its number and intent

    def act(self):
        if not self.handle:
            self.open()
        elif self.last:
            self.settle(*self.last)
            self.last = None
        elif self.world.draining and not self.reads:
            self.scheduler.wait(lambda: self.world.over)
        elif self.sometimes("leaving", 0.02) or self.would_strand_events():
            self.change(lambda service: service.broker.sessions.close(service.find_session(self.handle)))
            self.handle = None
        elif self.session and self.sometimes("session filters", 0.05):
            self.open()
        else:
            self.work()

    def would_strand_events(self):
        """A shared subscription may have collected events for filters that are gone."""
        return self.world.draining and self.subscription and self.colours[self.handle] is not None

    def failed(self, error):
        self.held, self.troubled = {}, True
        if isinstance(error, Fenced | NoSuchChannel) or cause_of(error) is Cause.NO_SUCH_OBJECT:
            self.handle = self.last = None
            self.scheduler.sleep(self.random.uniform(0, 2))

    def open(self):
        self.held, source = {}, self.spec.path if self.reads else ""
        colour = (
            self.random.randrange(COLOURS) if self.reads and self.sometimes("session filters", 0.7) else None
        )
        options = SourceOptions(self.subscription)
        if self.late:
            self.session, self.subscription = self.name, ""
            if self.name not in self.world.starts:
                self.scheduler.sleep(self.random.uniform(0, 10))
                self.world.starts[self.name] = self.scheduler.now - self.random.uniform(0, 10), colour
            since, colour = self.world.starts[self.name]
            options = SourceOptions(since=EPOCH + since)
        if colour is not None:
            options = options._replace(constraint=f"$ == {colour}")
        self.handle, self.number = self.call(Service.open_session, self.session, source, None, options)
        self.colours[self.handle] = colour
        self.world.openings.setdefault(self.handle.token, []).append((self.handle.epoch, self.model.step))

    def verb(self, verb, *arguments):
        return lambda service: verb(service.find_session(self.handle), *arguments)

    def work(self):
        random = self.random
        if self.troubled:
            self.call(Service.session_rollback, self.handle, None)
            self.troubled = False
        if self.reads and not self.held:
            self.held = self.receive(self.handle)
            if not self.held:
                return
        if not self.reads:
            self.scheduler.sleep(random.random() * self.world.supplier_pause)
        if self.reads and self.sometimes("cancels", 0.1):  # a call that the client has given up on
            self.meanwhile(self.receive, self.handle)
        ahead = self.outgoing() if self.sometimes("send-ahead", 0.4) else []
        if ahead:
            self.call(Service.session_send, self.handle, [(e.path, e.pending()) for e in ahead])
        if self.held and self.sometimes("postpone", 0.15):
            self.postpone(random.choice(list(self.held)))
        if self.sometimes("broken connections", 0.05):
            self.break_connection()
        self.dawdle()
        if self.held and self.sometimes("pauses", 0.2):
            self.call(lambda service: service.run(self.verb(Session.keep_alive), service))
        if self.fails_on(self.held.values()):
            self.held = {}
            self.call(Service.session_rollback, self.handle, Failure("the handler raised", splits=True))
        else:
            self.commit(ahead, self.outgoing())

    def receive(self, handle):
        received = self.call(Service.session_receive, handle, self.random.choice([1, 1, 3]), 1)
        reader = self.world.service.broker.sessions.by_token[handle.token].reader
        queue = reader.channel.id, reader.consumer.queue.id
        if queue not in self.model.subscriptions and not self.spec.ptp:
            named = bool(self.session or self.subscription)
            self.world.subscribed(queue, self.spec, None, durable=named and self.spec.persistent)
        if self.subscription and self.spec.persistent and not self.spec.ptp:
            assert self.world.teams.setdefault(queue[0], queue) == queue, "members do not share one queue"
            self.world.count("shared a subscription")
        colour = self.colours[handle]
        if self.filters and not self.spec.ptp and (owed := self.model.subscriptions.get(queue)):
            owed.members, owed.shared = owed.members or {}, bool(self.subscription)
            owed.members.setdefault(handle.token, (colour, self.model.step))
        competes = self.spec.ptp or self.subscription  # else its backlog may be from an earlier filter
        names = self.model.handed(self.name, queue, received.payloads, colour if competes else None)
        if names and colour is not None:
            self.world.count("filtered session" if self.spec.ptp or not competes else "filtered member")
        for name, delivery in zip(names, received.deliveries, strict=True):
            checkpoint = received.checkpoints.get(delivery.id, b"")
            copy = self.model.copies[name]
            assert checkpoint == copy.checkpoint, f"{name} came with the wrong checkpoint"
            assert delivery.failures < copy.handed, f"{name} has more failures than deliveries"
        return {delivery.id: name for delivery, name in zip(received.deliveries, names, strict=True)}

    def outgoing(self):
        if self.world.draining:
            return []
        specs = [
            self.random.choice(list(self.world.specs.values()))
            for _ in range(self.random.choice([0, 1, 1, 2]))
        ]
        allowed = [spec for spec in specs if spec.persistent or not (self.reads and self.spec.persistent)]
        return [event for spec in allowed for event in self.new_events(spec.path, keyed=True)[:2]]

    def postpone(self, event_id):
        ids, name, seconds = list(self.held), self.held[event_id], self.random.uniform(0, 2)
        copy, events = self.model.copies.get(name), self.model.events
        # One with an order key keeps its place, and the later ones of its key go back with it.
        order_key, later = events[name.event].order_key, ids[ids.index(event_id) + 1 :]
        followers = [n for n in later if order_key and events[self.held[n].event].order_key == order_key]
        released = [self.held.pop(n) for n in (event_id, *followers)]

        def postpone(service):
            session = service.find_session(self.handle)
            keys = [each.key for each in session.transaction.held if each.id == event_id]
            commit = session.postpone(event_id, seconds)
            copy.due = due = self.scheduler.now + seconds
            for each in released:
                self.model.copies[each].holder = ""
            service.commit(commit)
            if order_key and name in self.model.copies:  # else its channel may have been removed
                copy.not_before = max(copy.not_before, due)
                (row,) = self.world.disk.get_many(keys)
                assert not row or Delivery.decode(keys[0], row).not_before, f"a restart would hurry {name}"
                self.world.count("postponed in order")

        intent = Intent([], [] if order_key else [(name, SCHEDULED)])
        self.call(lambda service: service.run(postpone, service), intent=intent)

    def commit(self, ahead, events):
        self.number += 1
        held, self.held = self.held, {}
        work = Work(self.number, confirmed=[], sent_ahead=len(ahead), finished=self.finished)
        intent, kept = Intent(ahead + events), {}
        for event_id, name in held.items():
            if not kept and self.sometimes("checkpoints", 0.25):
                work.checkpoint, kept = (event_id, f"{self.model.step} done".encode()), {event_id: name}
                intent.changes.append((name, work.checkpoint[1]))
            elif self.sometimes("rejects", 0.15):
                work.rejected[event_id] = "it is bad"
                intent.changes.append((name, DEAD))
            elif not self.sometimes("rollbacks", 0.1):
                work.confirmed.append(event_id)
                intent.changes.append((name, GONE))
        if self.sometimes("prepared", 0.4):
            self.prepare(work, events, intent)
            return
        if self.session and self.sometimes("databases", 0.4):
            work.databases = ["db"]
        self.submit(work, events, intent)
        self.world.count("session commit")
        self.held = kept

    def prepare(self, work, events, intent):
        """It may go on with other events, and leave this to the coordinator."""
        numbered = Intent()
        with self.preparing(intent) as pledge:
            try:
                self.submit(work, events, numbered, pledge.xid)
            finally:
                assert numbered.happened or not pledge.stored, f"{pledge.xid} was refused, and is listed"
                pledge.stored = bool(numbered.happened)
        self.world.count("session prepared")
        if self.random.random() < 0.5:
            self.dawdle()
            self.finish(pledge)

    def submit(self, work, events, intent, xid=None):
        number, handle = work.number, self.handle
        intent.changes.append(((handle.token, number), COMMITTED))
        keyed = sum(bool(event.key) for event in intent.events or events) + work.sent_ahead * bool(xid)
        self.last, answers = (number, intent), []

        def send():
            outgoing = [(event.path, event.pending()) for event in events]
            skipped = self.call(Service.session_commit, handle, work, outgoing, xid, intent=intent)
            assert skipped <= keyed, "an event with no key was skipped"
            for epoch, step in self.world.openings[handle.token]:
                assert epoch <= handle.epoch or step > intent.happened, "a fenced holder has committed"

        def ask(question):
            answers.append(question())

        # An impatient client repeats its call or settles, and a recovery asks about the branch.
        branch, others = Branch(self.session, handle.epoch, number, "db"), []
        if self.sometimes("repeats", 0.2):
            others.append(self.meanwhile(send))
        if self.sometimes("repeats", 0.1):
            others.append(self.meanwhile(ask, partial(self.change, self.verb(Session.settle, number))))
        if work.databases and self.random.random() < 0.5:
            others.append(self.meanwhile(ask, partial(self.resolve, branch)))
        try:
            send()
        except FAILURES:
            self.scheduler.wait(lambda: all(thread.dead for thread in others))
            if work.databases:
                with suppress(*FAILURES):
                    answers.append(self.resolve(branch))
            self._check_answers(answers, intent)
            raise
        if others:
            self.scheduler.wait(lambda: all(thread.dead for thread in others))
        self._check_answers(answers, intent)
        self.last, self.finished = None, [branch] if work.databases else []

    def _check_answers(self, answers, intent):
        for answer in answers:
            self.world.count(f"told {answer}")
            assert answer in (None, bool(intent.happened)), f"a client was told {answer} of {intent}"

    def resolve(self, branch):
        return self.change(lambda service: service.broker.sessions.resolve(branch))

    def settle(self, number, intent):
        self._check_answers([self.change(self.verb(Session.settle, number))], intent)


class Coordinator(Client):
    """Finds prepared transactions by listing them, and finishes them by their ids."""

    def run(self):
        super().run()
        while self.model.pledges or any(not c.thread.dead for c in self.world.clients if c is not self):
            with suppress(*FAILURES):
                self.act()

    def act(self):
        self.scheduler.sleep(self.random.uniform(0, 1))
        pledges = self.model.pledges
        known = [pledge for pledge in pledges.values() if pledge.stored]
        listed = {each.xid for each in self.call(Service.list_prepared)}
        assert listed <= pledges.keys(), f"{listed - pledges.keys()} should not be prepared"
        for pledge in known:
            assert pledge.xid in listed or pledge.commit is not None, f"{pledge.xid} is not listed"
        for xid in sorted(listed):
            if pledge := pledges.get(xid):
                pledge.stored = True
                self.finish(pledge)
                self.world.count("finished by another")


class Operator(Client):
    def __init__(self, world, spec):
        super().__init__(world, spec)
        self.transferred = set()

    def act(self):
        world, random = self.world, self.random
        self.scheduler.sleep(random.uniform(0, 1.5))
        spec = random.choice(list(world.specs.values()))
        if spec.path not in world.service.broker.channels or spec.removing:
            self.replace_channel(spec)
        elif world.draining:
            self.switch(spec, stopped=False, blocked=False)
            self.admin("remove dead", spec, "remove_events", path=spec.path, dead=True)
            self.change(self._reclaim_strays, spec)
        elif self.sometimes("channel removal", 0.1):
            self.replace_channel(spec)
        elif self.sometimes("stops", 0.2):
            self.switch(spec, **{random.choice(["stopped", "blocked"]): True})
            self.switch(spec, stopped=False, blocked=False)
        elif self.sometimes("removal", 0.2):
            dead = random.random() < 0.5
            self.admin("remove dead" if dead else "remove", spec, "remove_events", path=spec.path, dead=dead)
        elif self.sometimes("moves", 0.4) and spec.persistent:
            self.move(spec)
        elif self.sometimes("copies", 0.4) and len(world.specs) > 1:
            self.copy(spec)
        elif self.sometimes("replay", 0.4) and spec.persistent:
            self.replay(spec)
        elif random.random() < 0.3:
            rows, query = [], {"path": spec.path, "dead": False, "limit": 9, "ids": [], "contents": True}
            self.admin("list", spec, "stream_events", emit=rows.extend, **query)
            assert all(bytes.fromhex(row["payload"]) for row in rows), f"a listing reports damage: {rows}"
        elif not (spec.has_subscribers and "succession" in world.features):
            self.admin("redo", spec, "redo_events", path=spec.path)
        elif ids := self.model.redone_once(spec.path):
            self.admin("redo", spec, "redo_events", path=spec.path, ids=ids)

    def move(self, spec):
        copies = [copy for copy in self.model.copies.values() if copy.event.path == spec.path]
        redone = {copy.id for copy in copies if copy.redone or copy.place == DEAD}
        ids = {copy.event.number: copy.id for copy in copies if copy.id not in redone}
        if targets := self.targets(spec):
            self.transfer("move_events", spec, ids, self.random.choice(targets))

    def copy(self, spec):
        model, dead = self.model, self.random.random() < 0.3
        to = self.random.choice([path for path in self.world.specs if path != spec.path])
        fresh = [each for each in model.copyable(spec.path, dead).items() if each[0] not in self.transferred]
        ids = dict(fresh[-3:])  # the newest, which may still be delayed
        if not ids:
            return
        self.transferred.update(ids)
        model.copying = dict.fromkeys(ids, (to, dead))
        try:
            told = self.admin(
                "copy", spec, "copy_events", path=spec.path, to=to, dead=dead, ids=[*ids.values()]
            )
        finally:
            model.copying = {}
        assert told["queued"] == len(model.arrived & ids.keys()), f"a copy of {ids} has reported {told}"
        assert not told["unreadable"], f"a copy of {ids} has reported damage"
        left_out = dict(ids.items() & model.copyable(spec.path, dead).items()).keys() - model.arrived
        assert told["refused"] or len(left_out) <= told["unwanted"], f"a copy has left out {left_out}: {told}"

    def replay(self, spec):
        channel, present = self.world.service.broker.channel(spec.path), self.model.copies
        ended = {event_id for (number, _, event_id), _ in self.model.past.entries() if number == channel.id}
        busy = {name.event for name in (*present, *self.model.returning)}
        originals = self.model.past.originals[channel.id]
        ids = {
            number: each[0] for number, each in originals.items() if each[0] in ended and number not in busy
        }
        others = [queue for queue in channel.queues if not self.model.reader_of((channel.id, queue))]
        if others and "lost replies" not in self.world.features:  # which could put the original back
            consumer = None if spec.ptp else self.random.choice(others)
            self.transfer("replay_events", spec, ids, spec.path, consumer=consumer)
        elif targets := self.targets(spec):
            self.transfer("replay_events", spec, ids, self.random.choice(targets))

    def targets(self, spec):
        return [path for path, each in self.world.specs.items() if each.persistent and each is not spec]

    def transfer(self, method, spec, ids, to, **options):
        """`ids` are by event number. The model tells copies apart by number, so each event goes only once."""
        numbers = [number for number in ids if number not in self.transferred][:3]
        self.transferred.update(numbers)
        self.model.transfers = dict.fromkeys(numbers, to)
        options = options or {"to": to}
        try:
            if numbers:
                self.admin(method, spec, method, path=spec.path, ids=[ids[n] for n in numbers], **options)
        finally:
            self.model.transfers = {}

    def admin(self, verb, spec, method, **arguments):
        def command(_):
            process = self.world.process
            self.model.permits[verb, spec.path] += 1
            try:
                return self.world.admin.call(method, arguments)
            finally:
                if (self.model.transfers or self.model.copying) and not process.dead:
                    self.world.await_slices()

        try:
            return self.call(command)
        finally:
            self.model.permits[verb, spec.path] = 0

    def switch(self, spec, **flags):
        self.admin("switch", spec, "switch_channels", group="g", names=[spec.name], **flags)

    def replace_channel(self, spec):
        spec.removing = True
        for queue, subscription in list(self.model.subscriptions.items()):
            if subscription.path == spec.path:
                del self.model.subscriptions[queue]
        if spec.path in self.world.service.broker.channels:
            self.admin("remove channel", spec, "remove_channels", group="g", names=[spec.name], force=True)
        channel = self.call(Service.make_channel, spec.record())
        spec.removing = False
        self.world.made(channel)

    def _reclaim_strays(self, service, spec):
        """Subscriptions that no client knows of would hold their room for ever."""
        proxies = service.broker.clients_of(service.broker.channel(spec.path)).proxies.values()
        for proxy in [proxy for proxy in proxies if proxy.consumer]:
            known = any(getattr(client, "key", "") == proxy.record.key for client in self.world.clients)
            if not (known or proxy.record.session or proxy.record.subscription):
                self.model.subscriptions.pop((proxy.channel.id, proxy.record.id), None)
                service.disconnect(proxy, "an operator has reclaimed it")


class Meddler(Client):
    """A busy operator, whose calls change no event but start timers and end transactions."""

    def act(self):
        random = self.random
        self.scheduler.sleep(random.uniform(0, 2 if self.world.draining else 0.3))
        if self.sometimes("settings", 1):
            spec, texts = random.choice(list(self.world.specs.values())), {"wtime": random.choice("12")}
            self.command("change_settings", texts=texts, group="g", channel=spec.name)
        if self.sometimes("operator's rollbacks", 0.2) and (found := self.command("transactions")["open"]):
            self.command("roll_back", transaction_id=random.choice(found)["id"])

    def command(self, method, **arguments):
        return self.call(lambda _: self.world.admin.call(method, arguments))
