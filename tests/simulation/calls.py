"""The calls of clients and operators, made on the real service. Each has a rule of the same name."""

from itertools import count
from math import inf
from pathlib import Path
from types import SimpleNamespace

from eventservice.core.event import PendingEvent
from eventservice.errors import Cause, CommandError, Disconnected, Fenced, NoSuchChannel, Refused
from eventservice.home import Home
from eventservice.service.prepared import LOCAL_ROLLBACK
from eventservice.service.values import (
    UNREACHABLE,
    Constraint,
    Coordinator,
    Failure,
    Handle,
    Request,
    SourceOptions,
    Undelivered,
    key_digest,
)
from tests.simulation.machine import EPOCH
from tests.simulation.state import KEEP, SHARED, WTIME, constraint, share_of
from tests.simulation.views import names_of, number_of


def answer_of(call, *arguments):
    """What it returns, or the name of its refusal."""
    try:
        return call(*arguments)
    except (Refused, CommandError, Disconnected, Fenced, NoSuchChannel) as error:
        refusal = error.__cause__ or error
        if isinstance(refusal, Refused) and refusal.cause is not Cause.NO_SUCH_OBJECT:
            return refusal.cause.name
        return "Fenced" if isinstance(refusal, Fenced) else "GONE"


def _event(number, size, priority, expires, order_key, key, due):
    payload = (b"%d " % number).ljust(size, b".")
    event = PendingEvent(payload, priority or None, EPOCH + expires if expires < inf else 0, key_digest(key))
    event.order_key, event.due_rank = order_key, int((EPOCH + due) * 1000) if due else 0
    return event


class Clients:
    """What clients remember, which outlives the service's restarts."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.keys, self.handles = {}, {}
        self.xids = {}  # of global transactions, by the model's names for them
        self.transaction_ids = {}  # by the client's name: of the latest that an operator has seen open
        self._hosts, self._next_host = {}, count(1)

    def use(self, service):
        self.service, self.broker = service, service._engine.broker
        self.operations = service.operations(Home(Path("/simulated")), running=True)
        self.dispatchers, self.replies = {}, {}
        self.arrivals = {}  # by a client's name and stamp

    def caller(self, name, stamp=None):
        if name not in self._hosts:
            self._hosts[name] = "127.0.{}.{}".format(*divmod(next(self._next_host), 256))
        arrived = self.service.arrival() if stamp is None else self.arrivals[name, stamp]
        return SimpleNamespace(arrived=arrived, address=f"{self._hosts[name]}:{name[1:]}", will_block=bool)

    def transactions(self):
        """As `estran list` shows them, with the model's names in place of xids."""
        listing, names = self.operations.call("transactions", {}), {x: name for name, x in self.xids.items()}
        for row in listing["open"]:
            if not row["xid"]:  # "session w1", or "consumer 7 (ADDRESS:PORT)"
                last = row["client"].split()[-1]
                name = "c" + last.rpartition(":")[2][:-1] if ":" in last else last
                self.transaction_ids[name] = row["id"]
        return {
            kind: {names.get(row["xid"], row["xid"]): row for row in listing[kind] if row["xid"]}
            for kind in ("open", "prepared", "heuristic")
        }

    def break_connection(self, name):
        address = self.caller(name).address
        del self._hosts[name]
        self.service.callers.connection_failed(address)
        self.scheduler.sleep(2.1)

    def waiting(self, call, *arguments, **keywords):
        """An event that a blocked call finds only when its time is up should have woken it."""
        began = self.scheduler.now
        found = call(*arguments, **keywords)
        assert not getattr(found, "ids", found) or self.scheduler.now - began < WTIME, "a call was not woken"
        return found


class ProxyCalls:
    def __init__(self, clients):
        self._clients = clients

    @property
    def _service(self):
        return self._clients.service

    def _on(self, name, stamp=None):
        return self._clients.caller(name, stamp), self._clients.keys[name]

    def _local(self, verb, name, stamp, *arguments):
        caller, key = self._on(name, stamp)
        try:
            verb(caller, key.partition(".")[0], key, *arguments)
        except Refused as refusal:  # that is how ChannelUtil says that the proxy has gone
            raise Disconnected if refusal.cause is Cause.BAD_ARGUMENT else refusal from None

    def connect(self, name, kind, path, shared, colours):
        service, caller = self._service, self._clients.caller(name)
        role, mode = "supplier" if kind == "supplier" else "consumer", "pull" if kind == "puller" else "push"
        token, admin = service.channels.default_admin(f"{path}/{shared}" if shared else path, role)
        key = service.endpoints.obtain(caller, role, f"{token}.{admin.id}", mode, "sequence").key
        self._clients.keys[name] = key
        if colours is not None:
            self.set_filter(name, colours)
        service.proxies.connect(caller, key, f"IOR:{name}" if kind == "pushed" else "")

    def disconnect(self, name):
        self._service.proxies.disconnect(*self._on(name))

    def set_filter(self, name, colours):
        service, (caller, key) = self._service, self._on(name)
        attached = list(service.endpoints.get(caller, ("proxy", key)).filters.values())
        if colours is None:
            service.endpoints.detach_filter(caller, ("proxy", key), None)
            return
        found = (
            attached[0] if attached else service.filters.create(caller, key.partition(".")[0], "TCL", None)
        )
        added = [Constraint.compile({"types": [], "expression": constraint(colours)})] if colours else []
        old = list(service.filters.get(caller, found, False).constraints)
        service.filters.edit(caller, found, False, added, remove=old)
        if not attached:
            service.endpoints.attach_filter(caller, ("proxy", key), found)

    def ping(self, name):
        if name in self._clients.keys:
            caller, key = self._on(name)
            self._service.endpoints.get(caller, ("proxy", key))
        else:
            record = self._clients.broker.sessions.by_name[name].record
            self._service.sessions.backlog(
                self._clients.caller(name), Handle(record.token, record.epoch, name)
            )

    def pause(self):
        self._clients.scheduler.sleep(0.002)

    def kill(self, name):
        self.ping(name)
        self._clients.break_connection(name)

    def come_back(self, name):
        try:
            return self._service.proxies.pull(*self._on(name), 1, wait=False)
        except (Refused, Disconnected) as error:
            return error.cause.name if isinstance(error, Refused) else "Disconnected"

    def push(self, name, specs, stamp=None):
        self._service.proxies.push(*self._on(name, stamp), [_event(*each) for each in specs])

    def pull(self, name, count, wait):
        clients, reply = self._clients, SimpleNamespace(fit=len)
        found = clients.waiting(self._service.proxies.pull, *self._on(name), count, wait=wait, reply=reply)
        if found:
            clients.replies[name] = reply
        return list(map(number_of, found))

    def lose_reply(self, name, why):
        self._clients.replies.pop(name).undo(Undelivered[why])

    def begin(self, name):
        self._local(self._service.proxies.local_begin, name, None)

    def local_commit(self, name, xid=None, stamp=None):
        self._local(self._service.proxies.local_commit, name, stamp, xid)

    def local_rollback(self, name, stamp=None):
        self._local(self._service.proxies.local_rollback, name, stamp)

    def finish(self, xid, commit, counted):
        xid, failure = self._clients.xids.get(xid, xid), LOCAL_ROLLBACK if counted else None
        return self._service.undecided.finish(None, xid, commit=commit, failure=failure)

    # ---- A push consumer's dispatcher ----

    def _dispatcher(self, name):
        return self._clients.dispatchers[name]

    def deliver(self, name, count, wait):
        dispatcher, deadline = self._dispatcher(name), self._clients.scheduler.now + WTIME * wait
        while True:  # it gets nothing whenever its proxy changes
            seconds = max(deadline - self._clients.scheduler.now, 0)
            found = dispatcher.outbox.next(count, seconds)
            assert not (found and wait) or self._clients.scheduler.now < deadline, (
                "a dispatcher was not woken"
            )
            is_over = self._clients.scheduler.now >= deadline and dispatcher.changed.empty()
            if found or is_over or dispatcher.closed or dispatcher.must_ask():
                return list(map(number_of, found))

    def settle_push(self, name, delivered, failed):
        self._dispatcher(name).outbox.settle(delivered, failed, Failure("it raised") if failed else None)

    def unreachable(self, name):
        self.settle_push(name, 0, 0)
        self._dispatcher(name).missed(UNREACHABLE, "it is down")

    def answer_probe(self, name):
        self._dispatcher(name).called_at = self._clients.scheduler.now
        self._dispatcher(name).answered()


class SessionCalls:
    def __init__(self, clients):
        self._clients = clients

    def _call(self, verb, name, epoch, *arguments, stamp=None, **keywords):
        clients = self._clients
        caller, handle = clients.caller(name, stamp), clients.handles[name]._replace(epoch=epoch)
        return getattr(clients.service.sessions, verb)(caller, handle, *arguments, **keywords)

    def _held(self, name):
        return [each.id for each in self._clients.broker.sessions.by_name[name].participant.held]

    def open_session(self, name, path, shared, colours, since):
        clients, options = self._clients, SourceOptions(shared, constraint(colours), since and EPOCH + since)
        clients.handles[name], used = clients.service.sessions.open(
            clients.caller(name), name, path, None, options
        )
        return used

    def close_session(self, name, epoch):
        self._call("close", name, epoch)

    def receive(self, name, epoch, count, wait, topping_up=False):
        found = self._clients.waiting(
            self._call, "receive", name, epoch, count, WTIME * wait, topping_up=topping_up
        )
        details = found.details or [("", False)] * len(found.ids)
        return [
            (number_of(payload), found.checkpoints.get(event_id, b""), *detail)
            for event_id, payload, detail in zip(found.ids, found.payloads, details, strict=True)
        ]

    def give_back(self, name, epoch, indexes, stamp=None):
        ids = {each for index, each in enumerate(self._held(name)) if index in indexes}
        self._call("give_back", name, epoch, ids | {-1}, stamp=stamp)  # one that it does not hold is ignored

    def send(self, name, epoch, path, specs, stamp=None):
        self._call("send", name, epoch, [(path, _event(*each)) for each in specs], stamp=stamp)

    def commit(self, name, epoch, number, verdicts, sent_ahead, path, specs, manner="", xid=None, stamp=None):
        held = self._held(name)
        verdicts = "a" * len(held) if verdicts is None else verdicts
        ids = held + [-1 - each for each in range(len(verdicts))]  # it may have lost them, as to a timeout
        acks, rejects, kept = (
            [i for i, v in zip(ids, verdicts, strict=False) if v == each] for each in "ark"
        )
        checkpoint = (kept[0], b"state %d" % number) if kept else None
        request = Request(number, acks, dict.fromkeys(rejects, "it is bad"), checkpoint, sent_ahead)
        request.keep, request.in_one_piece = manner == KEEP, manner == SHARED
        outgoing = [(path, _event(*each)) for each in specs]
        for _, event in outgoing if manner == SHARED else ():
            event.counts_as = share_of(number_of(event.payload))
        return self._call("commit", name, epoch, request, outgoing, xid, stamp=stamp)

    def settle(self, name, epoch, number):
        return self._call("settle", name, epoch, number)

    def rollback(self, name, epoch, failed, stamp=None):
        self._call(
            "rollback", name, epoch, Failure("it raised", splits=True) if failed else None, stamp=stamp
        )

    def keep_alive(self, name, epoch):
        self._call("keep_alive", name, epoch)

    def postpone(self, name, epoch, index, due):
        event_id = [*self._held(name), *[-1] * (index + 1)][index]
        self._call("postpone", name, epoch, event_id, due - self._clients.scheduler.now)


class GlobalCalls:
    """As the servants in corba/ots/ make them."""

    def __init__(self, clients):
        self._clients = clients

    @property
    def _ots(self):
        return self._clients.service.ots

    def _on(self, name):
        return self._clients.caller(name), self._clients.keys[name]

    def _id(self, xid):
        return self._clients.xids.get(xid, "")

    def begin_global(self, xid, name, timeout):
        self._ots.before_join(*self._on(name))
        self._clients.xids[xid] = self._ots.begin(*self._on(name), timeout)

    def push_global(self, xid, name, specs):
        try:
            self._ots.push(*self._on(name), self._id(xid), [_event(*each) for each in specs])
        except (Refused, Disconnected):
            self._ots.abort(self._id(xid))
            raise

    def pull_global(self, xid, name, count, wait):
        found = self._clients.waiting(self._ots.pull, *self._on(name), self._id(xid), count, wait=wait)
        return list(map(number_of, found))

    def prepare_global(self, xid):
        return self._ots.prepare(self._id(xid), Coordinator("it", "", "", "supplier", "")).name.lower()

    def commit_global(self, xid, one_phase):
        return self._ots.commit(self._id(xid), one_phase=one_phase).name.lower()

    def rollback_global(self, xid):
        return self._ots.rollback(self._id(xid)).name.lower()

    def forget_global(self, xid):
        self._ots.forget(self._id(xid))

    def forget_heuristic(self, xid):
        return self._clients.operations.call("forget_heuristic", {"xid": self._id(xid)})


class OperatorCalls:
    def __init__(self, clients):
        self._clients = clients

    def _run(self, command, colours=None, **arguments):
        where = {"where": constraint(colours)} if colours else {}
        return self._clients.operations.call(command, arguments | where)

    def _id(self, path, name):
        broker = self._clients.broker
        ids = {each: number for number, each in names_of(broker.clients_of(broker.channel(path))).items()}
        return ids.get(name, 1 << 30) if name else None

    def declare(self, path, name, colours, since):
        self._run("add_subscription", colours, path=path, name=name, since=since and EPOCH + since)

    def see_declared(self, path, name):
        while (path, name) not in self._clients.service.channels.subscriptions():
            self._clients.scheduler.sleep(0.0005)

    def set_where(self, path, name, colours):
        self._run("set_subscription", path=path, name=name, where=constraint(colours))

    def forget(self, path, name, worker):
        self._run("set_subscription", path=path, name=name, forget=worker)

    def unsubscribe(self, path, name, heir):
        if name.startswith("s") and not heir:
            self._run("remove_subscription", path=path, name=name, force=True)
        else:
            self._run("reclaim", path=path, client_id=self._id(path, name), to=self._id(path, heir))

    def set_limit(self, path, name, value):
        group, channel = path.split("/")
        self._run("change_settings", texts={name: str(value)}, group=group, channel=channel)

    def block(self, path, blocked):
        group, channel = path.split("/")
        self._run("switch_channels", group=group, names=[channel], blocked=blocked)

    def stop_transaction(self, name):
        try:
            return self._run("roll_back", transaction_id=self._clients.transaction_ids[name])
        except CommandError as error:
            return str(error).partition(" is ")[2].removesuffix(" already")

    def remove(self, path, colours, dead):
        return self._run("remove_events", colours, path=path, dead=dead)["removed"]

    def erase_history(self, path, colours):
        return self._run("remove_events", colours, path=path, history=True)["removed"]

    def redo(self, path, colours, name):
        return self._run("redo_events", colours, path=path, consumer=self._id(path, name))["redone"]

    def transfer(self, path, to, colours, dead, moves):
        return self._run("move_events" if moves else "copy_events", colours, path=path, to=to, dead=dead)[
            "queued"
        ]

    def replay(self, path, to, name, colours):
        to = None if to == path else to
        return self._run("replay_events", colours, path=path, to=to, consumer=self._id(path, name))["queued"]
