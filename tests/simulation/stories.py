"""Plots of several rounds, for states that calls chosen one by one seldom reach.

A story only chooses calls, and the model judges them as it does any others. It yields the script of each
round, a tuple of scripts that race, CRASH, or a whole Scene. The service may crash in any round, so a
story looks at the model again before each.
"""

from dataclasses import replace
from typing import NamedTuple

from tests.simulation.plans import SOON, Planner, call
from tests.simulation.reply_rules import CAUSES
from tests.simulation.state import GONE, OPEN

CRASH = ()
STORY_RATE = 0.03  # of the rounds in which none is being told
TOLD_TWICE_AS_OFTEN = ("keeping", "delays")


class Scene(NamedTuple):
    scripts: list
    fault: str = ""
    sound_writes: int | None = None  # before those that fail, if that is not left to chance
    at: float = 0  # time passes until then first


class Storyteller(Planner):
    _story = iter(())

    def next_scene(self, m):
        """None unless a story is being told."""
        self._look_at(m, "")
        random, script = self._random, next(self._story, None)
        if script is None:
            stories = {
                "unsubscribing": self._hand_overs,
                "deaths": self._deaths_and_a_return,
                "late calls": self._a_late_call,
                "global": self._a_global_transfer,
                "prepared": self._a_lost_outcome,
                "since": self._a_fill_from_shrinking_history,
                "keeping": self._a_worker_that_keeps,
                "delays": self._timers_whose_writes_fail,
            }
            told = [
                stories[feature] for feature in (*stories, *TOLD_TWICE_AS_OFTEN) if feature in self.features
            ]
            if told and random.random() < STORY_RATE:
                self._story = random.choice(told)(random.choice(list(m.channels)))
            elif self._sometimes("lost replies", 0.2):
                self._story = self._lost_replies(random.choice(list(m.channels)))
            return None
        if isinstance(script, Scene):
            return script
        scripts = list(script) if isinstance(script, tuple) else [script]
        return Scene(scripts, "crash" if script is CRASH or random.random() < 0.05 else "")

    # ---- Parts ----

    def _alive(self, name):
        client = self._m.clients.get(name)
        return client if client and client.state != GONE and self._is_usable(client) else None

    def _connect(self, kind, path):
        yield [call("connect", name := f"c{next(self._names)}", kind, path, "", None)]
        return name

    def _publish(self, path, **traits):
        name = yield from self._connect("supplier", path)
        if self._alive(name):
            events = self._events(**traits) + self._events(**traits)
            yield [call("push", name, events), call("disconnect", name)]

    def _consume(self, name):
        if (client := self._alive(name)) and not client.transaction:
            pull = call("pull", name, self._random.choice([2, 8, 20]), False)
            yield [call("begin", name), pull, call("local_commit", name)] if client.channel.tran else [pull]

    def _leave(self, name):
        if self._alive(name):
            yield [call("disconnect", name)]

    # ---- Stories ----

    def _hand_overs(self, path):
        """One heir gets several backlogs that overlap, and consumes between them."""
        if self._m.channels[path].ptp:
            return
        givers = []
        for _ in range(2):
            givers.append((yield from self._connect("puller", path)))
            yield from self._publish(path)
        heir = yield from self._connect("puller", path)
        for giver in self._random.sample(givers, 2):
            if self._alive(giver) and self._alive(heir):
                yield [call("unsubscribe", path, giver, heir)]
            yield from self._consume(heir)
        yield from self._leave(heir)

    def _deaths_and_a_return(self, path):
        """A consumer fails once or more, perhaps across a restart, and comes back to its proxy."""
        kind = self._random.choice(["puller", "pushed"])
        death, sign = ("kill", "ping") if kind == "puller" else ("unreachable", "answer_probe")
        name = yield from self._connect(kind, path)
        for verb in [*self._random.choices([death, death, death, None], k=self._random.randint(1, 3)), sign]:
            if self._alive(name):
                yield [call(verb, name)] if verb else CRASH

    def _a_late_call(self, path):
        """A supplier gives up on a call, which then turns up during its next transaction."""
        name = (yield from self._connect("supplier", path)) if self._m.channels[path].tran else None
        for _ in range(2):
            if self._alive(name):
                yield [call("local_rollback", name), call("begin", name), call("push", name, self._events())]
        if self._alive(name) and (stamp := self._late(self._alive(name), rate=1)) is not None:
            late = [("local_commit", name, None), ("local_rollback", name), ("push", name, self._events())]
            yield [call(*self._random.choice(late), stamp)]
            yield [call("local_commit", name)] if self._alive(name) else CRASH
        yield from self._leave(name)

    def _lost_replies(self, path):
        """Consumers pull the same events, and lose replies at once or after others have had their turns."""
        random, names = self._random, []
        for _ in range(random.randint(1, 2)):
            names.append((yield from self._connect("puller", path)))
        yield from self._publish(path, ordered=random.random() < 0.5)
        causes, most = random.choice([(CAUSES, 8), (CAUSES, 3), (["UNREAD"], 1)])
        for _ in range(12):
            if not (client := self._alive(name := random.choice(names))):
                continue
            pull = call("pull", name, random.randint(1, most), False)
            if client.channel.tran and client.transaction != OPEN:
                yield [call("local_rollback", name), call("begin", name), pull]
            elif not self._may_lose_reply(client) or random.random() < 0.15:
                yield [pull]
            elif random.random() < 0.2:
                yield from self._meanwhile(client, names)
            else:
                lose = [call("lose_reply", name, random.choice(causes))]
                rivals = [each for each in names if each != name and self._alive(each)]
                # After a crash, an undo and a second pull would look like neither.
                fault = "crash" if random.random() < 0.15 else ""
                scripts = [lose + [pull] * (not fault and random.random() < 0.6)]
                scripts += [[call("pull", each, most, False)] for each in rivals if random.random() < 0.3]
                yield Scene(scripts, fault)
        for name in names:
            yield from self._leave(name)

    def _meanwhile(self, client, names):
        """History is trimmed or erased, or another subscription loses the events."""
        random, channel = self._random, client.channel
        others = [each for each in names if each != client.name and self._alive(each)]
        scenes = [Scene([], at=self._m.now + SOON), [call("remove", channel.path, self._colours(), False)]]
        scenes += [[call("erase_history", channel.path, None)]] * channel.persistent
        yield random.choice(scenes + [[call("disconnect", each)] for each in others])

    def _a_lost_outcome(self, path):
        """A worker prepares, someone may decide, and after a restart the worker asks what happened."""
        random, name, xid = self._random, f"w{next(self._names)}", f"x{next(self._names)}"
        yield [call("open_session", name, path, "", None, 0)]
        if not (self._alive(name) and name in self._clients.handles):
            return
        yield from self._publish(path)
        prepare = self._commit(name, 1, None, 0, self._m.channels[path], self._events(keyed=True), "", xid)
        yield [call("receive", name, 1, self._count(), False), prepare]
        ending = [CRASH, [call("finish", xid, random.random() < 0.4, random.random() < 0.5)]]
        yield from random.choice([ending, ending[::-1], ending[::-1]])
        yield random.choice([[call("settle", name, 1, 1)], [call("commit", *prepare.arguments[:8])]])

    def _a_worker_that_keeps(self, path):
        """As the Python worker does, it commits a part of what it holds, gives some back, and tops up."""
        random, name = self._random, f"w{next(self._names)}"
        yield [call("open_session", name, path, "", None, 0)]
        for turn in range(12):
            if not turn % 6:
                yield from self._publish(path, ordered=random.random() < 0.8)
            if not ((client := self._alive(name)) and name in self._clients.handles):
                return
            top_up = call("receive", name, client.epoch, random.choice([3, 8]), False, True)
            if client.held:
                yield self._with_events_held(client, top_up)
            else:
                yield [call("rollback", name, client.epoch, False)] * bool(client.transaction) + [top_up]

    def _with_events_held(self, client, top_up):
        random, name, epoch = self._random, client.name, client.epoch
        xids = [xid for xid, work in self._m.prepared.items() if work.client is client]
        if xids and random.random() < 0.6:
            return [call("finish", random.choice(xids), random.random() < 0.5, random.random() < 0.5)]
        if random.random() < 0.25:
            return [call("give_back", name, epoch, self._some_of(client.held)), top_up]
        if random.random() < 0.15:
            return [call("rollback", name, epoch, True), top_up, replace(top_up)]
        xid = f"x{next(self._names)}" if self._sometimes("prepared", 0.5) else None
        commit = self._commit_of(client, random.choice(list(self._m.channels.values())), True, xid)
        repeat, rival = call("commit", *commit.arguments[:8]), [self._reopen(client)]
        return random.choice(
            [[commit, top_up]] * 3 + [[commit, top_up, repeat], Scene([[commit]], "fail"), ([commit], rival)]
        )

    def _a_global_transfer(self, path):
        """From two consumers to any channel. One may leave, and each party may decide or ask twice."""
        random, xid, names = self._random, f"g{next(self._names)}", []
        if not (paths := [each for each, channel in self._m.channels.items() if channel.ots]):
            return
        for kind, where in (("puller", paths[0]), ("puller", paths[0]), ("supplier", random.choice(paths))):
            names.append((yield from self._connect(kind, where)))
        yield from self._publish(paths[0])
        if all(map(self._alive, names)):
            yield [call("begin_global", xid, names[0], 0)]
        for name in random.choices(names, k=4):
            if self._alive(name) and xid in self._known_globals():
                yield self._in_global(self._alive(name), xid)
        if random.random() < 0.3:
            yield from self._leave(random.choice(names))
        first = call("prepare_global", xid) if random.random() < 0.7 else call("commit_global", xid, True)
        decision = [call("finish", xid, random.random() < 0.5, False)] * (random.random() < 0.5)
        for script in ([first], decision, None, None):
            if xid in self._m.globals and xid in self._clients.xids:
                yield from [script or self._of_coordinator(xid, set())[0]] + [CRASH] * (random.random() < 0.3)
        for name in names:
            yield from self._leave(name)

    def _timers_whose_writes_fail(self, path):
        """Delayed events fall due, and a new subscription is then filled with them."""
        random, channels = self._random, self._m.channels
        path = (
            path if channels[path].persistent else max(channels, key=lambda each: channels[each].persistent)
        )
        consumer = yield from self._connect("puller", path)
        yield from self._publish(path, delayed=True)
        yield Scene([], "fail", random.choice([0, 0, 0, 1]), self._m.now + SOON)
        if channels[path].persistent and not channels[path].ptp:
            declare = call("declare", path, name := f"s{next(self._names)}", None, self._times[0] - 0.5)
            yield Scene([[declare]], "fail", random.choice([1, 1, 2]))
            if name in self._m.channels[path].subscriptions:
                yield Scene([[call("unsubscribe", path, name, None)]], "fail", random.choice([1, 2]))
        yield from self._consume(consumer)
        yield from self._leave(consumer)

    def _a_fill_from_shrinking_history(self, path):
        if not (
            paths := [each for each, channel in self._m.channels.items() if channel.keep and not channel.ptp]
        ):
            return
        path = path if path in paths else paths[0]
        before = self._m.channels[path].settings.get("keepsize", 1 << 30)
        consumer = yield from self._connect("puller", path)
        yield from self._publish(path)
        yield from self._consume(consumer)
        yield from self._leave(consumer)
        name, since = f"s{next(self._names)}", self._times[0] - 0.5
        shrink = call("set_limit", path, "keepsize", self._random.choice([1, 1, 600]))
        yield [call("declare", path, name, None, since)], [call("see_declared", path, name), shrink]
        yield [call("set_limit", path, "keepsize", before)]
        if name in self._m.channels[path].subscriptions:
            yield [call("unsubscribe", path, name, None)]
