"""Choosing the calls of a round, from what the model says that there is."""

from dataclasses import replace
from itertools import count
from math import inf

from tests.simulation import history
from tests.simulation.reply_rules import CAUSES
from tests.simulation.search import Call
from tests.simulation.state import COLOURS, CONNECTED, GONE, KEEP, OPEN, SHARED

# Each seed has its own subset, since some bugs show only while others are off.
FEATURES = (
    "filters", "priorities", "lifetimes", "delays", "order keys", "keys", "large payloads", "rollbacks",
    "prepared", "late calls", "deaths", "leaving", "named", "since", "postponing", "checkpoints", "rejects",
    "send-ahead", "reopening", "waiting", "unsubscribing", "redo", "removal", "transfers", "replay",
    "settings", "stopping", "global", "keeping", "sharing",
)  # fmt: skip
SOON = 1000  # seconds
MAX_CONSUMERS = 4  # of a channel
MAX_EVENTS = 40  # that a channel holds, after which no operator adds to them
MAX_COPIES = 100  # with more, the search would not find the one at which a fault has stopped a command


def call(name, *arguments):
    return Call(name, arguments)


class Planner:
    def __init__(self, random, clients, *, loses_replies):
        self._random, self._clients = random, clients
        share = random.choice([0.3, 0.6, 0.9])
        self.features = {each for each in FEATURES if random.random() < share}
        self.features |= {"lost replies"} if loses_replies else set()
        self._supply = random.choice([1, 2, 4])
        self._numbers, self._names = count(1), count(1)
        self._dues, self._times = set(), []
        self._commits = {}  # each worker's last

    def _sometimes(self, feature, rate=0.3):
        return feature in self.features and self._random.random() < rate

    def _colours(self, rate=0.4):
        colours = self._random.sample(range(COLOURS), self._random.randint(1, COLOURS - 1))
        return frozenset(colours) if self._sometimes("filters", rate) else None

    def _due(self, within=6000):
        """No two are the same, or which comes first would hang on a millisecond."""
        while (due := self._m.now + self._random.randrange(200, within)) in self._dues:
            pass
        self._dues.add(due)
        return due

    def _events(self, *, keyed=False, ordered=False, delayed=False):
        random, due = self._random, self._due(SOON if delayed else 6000)
        return [
            (
                next(self._numbers),
                random.choice([700, 1500]) if self._sometimes("large payloads") else 20,
                random.choice([-1, 1, 2]) if self._sometimes("priorities", 0.2) else 0,
                self._due() if self._sometimes("lifetimes", 0.2) else inf,
                random.choice("AAB") if ordered or self._sometimes("order keys", 0.6) else "",
                random.choice("xyz") if keyed and self._sometimes("keys", 0.5) else "",
                due if delayed or self._sometimes("delays", 0.2) else 0,
            )
            for _ in range(random.choice([1, 1, 2, 3, 5]))
        ]

    def _since(self, channel):
        may = channel.persistent and not channel.ptp and self._sometimes("since", 0.6)
        return self._random.choice([self._times[0], self._random.choice(self._times)]) - 0.5 if may else 0

    def _xid(self):
        return f"x{next(self._names)}" if self._sometimes("prepared") else None

    def _waits(self):
        return not self._fault and self._sometimes("waiting")

    def _count(self):
        return self._random.choice([1, 1, 2, 3, 8])

    # ---- A round ----

    def _look_at(self, m, fault):
        self._m, self._fault = m, fault
        self._times.append(m.now)
        self._note_arrivals()

    def scripts(self, m, fault, most):
        """Up to so many, mostly about one channel, and each by another client."""
        random = self._random
        self._look_at(m, fault)
        channel = random.choice(list(m.channels.values()))
        if random.random() < 0.15 and (script := self._command(channel)):
            return [script]
        if script := self._stop_transaction():
            return [script]
        scripts, busy = [], set()
        if most > 1 and random.random() < (0.25 if m.slices else 0.05):
            return self._crowd(channel)[:most]
        for _ in range(most):
            if random.random() < 0.15:
                channel = random.choice(list(m.channels.values()))
            scripts += self._next(channel, busy)
        scripts = [each for each in scripts if each]
        # The model learns only at the end of a round how much history has given way.
        readers = [
            each for each in scripts if each[0].name in ("declare", "open_session") and each[0].arguments[-1]
        ]
        return readers[:1] if readers and (self._fault == "full" or history.is_limited(m)) else scripts

    def _crowd(self, channel):
        """All who can publish to it at once."""
        scripts = []
        for name, client in self._m.clients.items():
            if client.kind == "supplier" and client.channel is channel and client.state != GONE:
                verb = ("local_commit", name) if client.transaction else ("push", name, self._events())
                scripts.append([call(*verb)])
            elif client.kind == "worker" and client.epoch > 0 and name in self._clients.handles:
                sent_ahead, events = client.sent_ahead * bool(client.transaction), self._events(keyed=True)
                scripts.append([self._commit(name, client.epoch, None, sent_ahead, channel, events)])
        return self._random.sample(scripts, len(scripts))

    def _note_arrivals(self):
        for name, client in self._m.clients.items():
            if client.transaction == OPEN:
                self._clients.arrivals[name, client.ended_transactions] = self._clients.service.arrival()

    def _late(self, client, rate=0.15):
        """The stamp of a call that arrived during an earlier transaction, if it is to make one."""
        stamps = [
            s for name, s in self._clients.arrivals if name == client.name and s < client.ended_transactions
        ]
        return (
            stamps[-1]
            if stamps and client.transaction == OPEN and self._sometimes("late calls", rate)
            else None
        )

    def _next(self, channel, busy):
        random, m = self._random, self._m
        here = [each for each in m.clients.values() if each.channel is channel and self._is_usable(each)]
        consumers = sum(each.kind != "supplier" for each in here)
        if len(here) - consumers < 2 and random.random() < (0.05 if len(here) > consumers else 0.7):
            return [[call("connect", f"c{next(self._names)}", "supplier", channel.path, "", None)]]
        if consumers < MAX_CONSUMERS and random.random() < (0.12 if consumers else 0.6):
            return [self._new_consumer(channel, busy)]
        if (xids := self._known_globals()) and random.random() < (0.12 if len(xids) > 1 else 0.04):
            return self._of_coordinator(random.choice(xids), busy)
        if m.prepared and random.random() < 0.12:
            return [
                [
                    call(
                        "finish",
                        random.choice(list(m.prepared)),
                        random.random() < 0.6,
                        random.random() < 0.5,
                    )
                ]
            ]
        if "operator" not in busy and random.random() < 0.1:
            busy.add("operator")
            return [self._change(channel, busy)]
        if not (here := [each for each in here if each.name not in busy]):
            return []
        weights = [self._weight(each) for each in here]
        (client,) = random.choices(here, weights)
        busy.update([client.name, client.shares])
        return self._of_client(client)

    def _weight(self, client):
        """How likely it is to call next."""
        if client.kind == "supplier":
            return self._supply
        if client.state != CONNECTED:
            return 0.3
        return 4 if client.held or client.subscription.copies else 1

    def _is_usable(self, client):
        if client.kind == "worker":
            return client.epoch >= 0 and not (
                client.subscription and client.subscription.ended and client.shares
            )
        return (
            client.state != GONE
            or bool(client.held)
            or (client.kind == "puller" and client.name in self._clients.keys)
        )

    def _new_consumer(self, channel, busy):
        random, kind = self._random, self._random.choice(["puller", "pushed", "worker"])
        named = [
            name for name, each in channel.subscriptions.items() if each.kind == "named" and name not in busy
        ]
        shared = random.choice(named) if named and random.random() < 0.7 else ""
        busy.add(shared)
        if self._fault == "full":
            kind = "puller"
        if kind != "worker":
            colours = None if self._fault == "full" else self._colours()
            return [call("connect", f"c{next(self._names)}", kind, channel.path, shared, colours)]
        if not (shared or channel.ptp) and self._sometimes("named", 0.5):
            shared = f"s{next(self._names)}"
        name = f"w{next(self._names)}"
        script = [call("open_session", name, channel.path, shared, self._colours(0.7), self._since(channel))]
        if script[0].arguments[-1] and self._fault in ("", "crash"):  # it works while it is being filled
            script += [
                call("receive", name, 1, self._count(), False),
                self._commit(name, 1, None, 0, channel, []),
            ]
        return script

    def _of_client(self, client):
        name, may_change = client.name, self._fault != "full"
        if client.kind == "worker":
            return self._of_worker(client)
        if self._may_lose_reply(client) and self._sometimes("lost replies", 0.5):
            return [[call("lose_reply", name, self._random.choice(CAUSES))]]
        if client.state == GONE and client.kind == "puller":
            return [[] if self._fault else [call("come_back", name)]]
        if client.state != GONE and self._sometimes("leaving", 0.04) and client.kind != "pushed":
            return [[call("disconnect", name)]]
        if client.kind == "pushed":
            return [self._of_pushed(client)]
        if client.kind == "puller" and may_change and self._sometimes("filters", 0.08):
            return [
                [
                    call(
                        "set_filter",
                        name,
                        self._random.choice([self._colours(1), self._colours(), frozenset()]),
                    )
                ]
            ]
        if self._sometimes("deaths", 0.1):
            return [[call("kill", name)]]
        if client.channel.ots and self._random.random() < (0.05 if client.is_running else 0.5):
            return [self._in_global(client)]
        return self._of_stock(client)

    def _may_lose_reply(self, client):
        """Not where the manual is silent: on a checkpoint, a reclaimed subscription, or an event that a
        subscription's `since` would have found if history had not lost it.
        """
        if not client.reply or self._fault in ("fail", "break") or client.subscription.keeps:
            return False
        channel, copies = client.channel, client.reply[0]
        lost = [each.event for each in copies if each.event not in channel.events]
        starts = [each for each in channel.subscriptions.values() if each.since]
        was_missed = any(s.since <= e.pushed and e.id < s.first_id for s in starts for e in lost)
        return not (was_missed or any(each.checkpoint for each in copies))

    def _of_stock(self, client):
        random, name = self._random, client.name
        supplies = client.kind == "supplier"
        work = (
            call("push", name, self._events())
            if supplies
            else call("pull", name, self._count(), self._waits())
        )
        if (
            not client.channel.tran
            or random.random() < 0.03
            or (supplies and not client.transacted and int(name[1:]) % 2)
        ):
            return [[work]]
        if not client.transaction:
            script = [call("begin", name), work]
            is_whole = random.random() < 0.4 and (supplies or not work.arguments[-1])
            return [script + [call("local_commit", name, self._xid())] * is_whole]
        if (stamp := self._late(client)) is not None:
            late = [call("local_commit", name, None, stamp), call("local_rollback", name, stamp)]
            return [[random.choice(late + [call("push", name, self._events(), stamp)] * supplies)]]
        if client.sends and self._sometimes("late calls", 0.4):  # it gives up on its commit
            first = [call("local_commit", name, None, client.ended_transactions)]
            path = client.channel.path  # a change of settings makes the commit run its filters again
            first[:0] = [call("set_limit", path, "edmax", client.channel.settings["edmax"])] * (
                not self._fault
            )
            return [first, [call("pause"), call("local_rollback", name), call("begin", name), work]]
        if self._sometimes("rollbacks"):
            return [[call("local_rollback", name)]]
        return [[work if random.random() < 0.3 else call("local_commit", name, self._xid())]]

    def _of_pushed(self, client):
        random, name, held = self._random, client.name, len(client.held)
        if client.state == GONE or (held and self._sometimes("rollbacks")):
            delivered = random.randint(0, held)
            return [call("settle_push", name, delivered, min(held - delivered, random.randint(0, 2)))]
        if self._sometimes("deaths", 0.12):
            return [call("unreachable", name)]
        if client.doubted and not held and random.random() < 0.8:
            return [call("answer_probe", name)]
        return [call("deliver", name, self._count(), self._waits())]

    # ---- Global transactions ----

    def _known_globals(self):
        """Those that await their coordinator, and the latest that has ended."""
        known = {xid: each for xid, each in self._m.globals.items() if xid in self._clients.xids}
        waiting = [
            x for x, each in known.items() if each.is_running or each.heuristic or x in self._m.prepared
        ]
        return waiting + [xid for xid in known if xid not in waiting][-1:]

    def _in_global(self, client, xid=None):
        random, script = self._random, []
        known = self._known_globals()
        running = [each for each in known if self._m.globals[each].is_running]
        xid = xid or random.choice([*running, *running, None] if random.random() < 0.9 else [*known, None])
        if not xid:
            xid = f"g{next(self._names)}"
            script.append(call("begin_global", xid, client.name, random.choice([0, 0, 300, 5000])))
        if client.kind == "supplier":
            return [*script, call("push_global", xid, client.name, self._events())]
        return [*script, call("pull_global", xid, client.name, self._count(), self._waits())]

    def _of_coordinator(self, xid, busy):
        """Its call may race a repeat, an operator, or a client that is late."""
        random, m = self._random, self._m
        found = m.globals[xid]
        prepare, forget = call("prepare_global", xid), call("forget_global", xid)
        commit, one_phase = call("commit_global", xid, False), call("commit_global", xid, True)
        rollback = call("rollback_global", xid)
        choices = [[prepare], [commit], [one_phase], [rollback], [forget], [call("forget_heuristic", xid)]]
        if found.is_running:
            choices += [[prepare], [prepare], [prepare, commit], [one_phase], [one_phase]] * 2
        elif xid in m.prepared:
            choices += [
                [commit],
                [commit],
                [rollback],
                [call("finish", xid, random.random() < 0.5, False)],
            ] * 2
        scripts = [[replace(c) for c in each] for each in random.choices(choices, k=random.choice([1, 1, 2]))]
        late = [p.client for p in found.parts.values() if p.state != GONE and p.name not in busy]
        if late and len(scripts) == 1 and random.random() < 0.3:
            client = random.choice(late)
            busy.update([client.name])
            scripts.append(self._in_global(client, xid))
        return scripts

    # ---- Workers ----

    def _commit(self, name, epoch, verdicts, sent_ahead, target, events, *more):
        number = self._commits[name].arguments[2] + 1 if name in self._commits else 1
        self._commits[name] = call(
            "commit", name, epoch, number, verdicts, sent_ahead, target.path, events, *more
        )
        return self._commits[name]

    def _reopen(self, client):
        colours = self._colours(0.8) if self._random.random() < 0.6 else client.where
        return call("open_session", client.name, client.channel.path, client.shares, colours, 0)

    def _of_worker(self, client):
        random, name, epoch = self._random, client.name, client.epoch
        if name not in self._clients.handles or not epoch:
            return [[] if self._fault == "full" else [self._reopen(client)]]
        if self._sometimes("reopening", 0.25 if client.shares else 0.1) and self._fault != "full":
            is_racing = client.held and random.random() < 0.5
            return [[self._reopen(client)], [self._work(client)] * bool(is_racing)]
        if (last := self._commits.get(name)) and self._sometimes("late calls", 0.15):
            settle, again = (
                call("settle", name, epoch, last.arguments[2]),
                call("commit", *last.arguments[:8]),
            )
            return [random.choice([[settle], [again], [settle, again]])]
        if self._sometimes("deaths", 0.06):
            return [[call("kill", name)]]
        if self._sometimes("leaving", 0.04):
            return [[call("close_session", name, epoch)]]
        if random.random() < (0.2 if client.transaction else 0.8):
            topping_up = self._sometimes("keeping", 0.7)
            return [[call("receive", name, epoch, self._count(), self._waits(), topping_up)]]
        return [[self._work(client)]]

    def _work(self, client):
        random, name, epoch, stamp = self._random, client.name, client.epoch, self._late(client)
        target = random.choice([client.channel, *self._m.channels.values()])
        if client.transaction and self._sometimes("rollbacks", 0.25):
            return call("rollback", name, epoch, random.random() < 0.7, stamp)
        if client.held and self._fault != "fail" and self._sometimes("postponing", 0.2):
            return call("postpone", name, epoch, random.randrange(len(client.held)), self._due())
        if self._sometimes("send-ahead", 0.2):
            return call("send", name, epoch, target.path, self._events(keyed=True), stamp)
        if random.random() < 0.03:
            return call("keep_alive", name, epoch)
        if client.held and self._sometimes("keeping", 0.15):
            return call("give_back", name, epoch, self._some_of(client.held), stamp)
        if not client.transaction and self._sometimes("sharing", 0.6):
            return self._commit(name, epoch, "", 0, target, self._events(keyed=True), SHARED)
        return self._commit_of(client, target, self._sometimes("keeping", 0.6), self._xid(), stamp)

    def _some_of(self, held):
        return sorted(set(self._random.choices(range(len(held)), k=self._random.randint(1, 2))))

    def _commit_of(self, client, target, keep, xid, stamp=None):
        random, held = self._random, client.held
        done = random.randint(0, len(held)) if keep else len(held)
        verdicts = [random.choice("rl") if self._sometimes("rejects") else "a" for _ in range(done)]
        if verdicts and self._sometimes("checkpoints"):
            verdicts[-1] = "k"
        events = self._events(keyed=True) if not held or random.random() < 0.5 else []
        sent_ahead = client.sent_ahead * bool(client.transaction)
        work = "".join(verdicts), sent_ahead, target, events
        return self._commit(client.name, client.epoch, *work, KEEP * keep, xid, stamp)

    # ---- Operators ----

    def _stop_transaction(self):
        """One that is open, or has ended so lately that the service must still know how."""
        clients = [each for each in self._m.clients.values() if each.ticket and each.ticket.was_listed]
        ended = [each for each in clients if self._m.now - 30 < each.ticket.at < inf]
        chosen = ended or [each for each in clients if each.is_running]
        if chosen and self._sometimes("stopping", 0.15 if ended else 0.02):
            return [call("stop_transaction", self._random.choice(chosen).name)]
        return []

    def _change(self, channel, busy):
        """Of a record."""
        random, path = self._random, channel.path
        names = [name for name in channel.subscriptions if name and name not in busy]
        named = [channel.subscriptions[name] for name in names if channel.subscriptions[name].kind == "named"]
        if self._sometimes("settings", 0.15) or channel.blocked:
            edmax = (
                random.choice([4, 10, 25]) if channel.settings["edmax"] < 100 else channel.settings["edmax"]
            )
            return [
                call("block", path, not channel.blocked)
                if channel.blocked or random.random() < 0.3
                else call("set_limit", path, "edmax", edmax)
            ]
        if names and self._sometimes("unsubscribing"):
            name, heir = random.choice(names), random.choice(names)
            busy.update([name, *(c.name for c in self._m.clients.values() if c.shares == name)])
            return [call("unsubscribe", path, name, None if heir == name else heir)]
        if named and self._sometimes("filters", 0.4):
            found = random.choice(named)
            workers = [each for each in found.workers if each in self._m.clients and each not in busy]
            if workers and random.random() < 0.5:
                return [call("forget", path, found.name, random.choice(workers))]
            return [call("set_where", path, found.name, self._colours(0.7))]
        if "named" in self.features and not channel.ptp and len(named) < 2:
            return [call("declare", path, f"s{next(self._names)}", self._colours(), self._since(channel))]
        return []

    def _command(self, channel):
        """About events."""
        random, path, colours = self._random, channel.path, self._colours(0.5)
        other = random.choice(list(self._m.channels.values()))
        name = random.choice(["", *channel.subscriptions])
        dead, has_room = bool(channel.letters) and random.random() < 0.5, len(other.events) < MAX_EVENTS
        if self._fault and sum(len(each.copies) for each in channel.events) > MAX_COPIES:
            return []
        if channel.letters and self._sometimes("redo", 0.6):
            return [call("redo", path, colours, name)]
        if other is not channel and has_room and self._sometimes("transfers"):
            moves = (other.persistent or not channel.persistent) and random.random() < 0.5
            return [call("transfer", path, other.path, colours, dead, moves)]
        if (
            channel.keep
            and has_room
            and (other is not channel or name or channel.ptp)
            and self._sometimes("replay")
        ):
            return [call("replay", path, other.path, name if other is channel else "", colours)]
        if self._sometimes("removal", 0.15):
            is_past = channel.persistent and random.random() < 0.3
            return [call("erase_history", path, colours) if is_past else call("remove", path, colours, dead)]
        return []
