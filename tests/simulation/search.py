"""Judging a round: is there an order of its calls' steps in which the model does just what the service did?

Every answer must be the model's, and so must everything that is left in the channels. The search tries the
plainest order first. It then departs from the orders that it has tried by one more choice: in turn from the
plainest, and from the one that came closest. To break off what is under way counts as two departures.
"""

import pickle
from dataclasses import dataclass
from heapq import heappop, heappush

from tests.simulation import global_rules, history, operator_rules, reply_rules, rules, views
from tests.simulation.state import Either, No

MAX_STEPS = 2000  # of one order
SET_UP_STEPS = 10  # what copying the model and comparing it cost
MAX_WORK = 200_000  # steps of all the orders of a round
RULES = rules, global_rules, operator_rules, reply_rules
UNANSWERED = "unanswered"  # the service died first


@dataclass
class Call:
    name: str
    arguments: tuple
    answer: object = UNANSWERED
    ended: float = float("inf")  # a step

    def __repr__(self):
        return f"{self.name}{self.arguments} -> {self.answer}"


@dataclass
class Round:
    scripts: list  # lists of calls. The scripts run at once, and the calls of each in turn
    disk_full: bool = False
    writes_fail: bool = False
    crashed: bool = False


class Mismatch(Exception):
    """With how far the order got, and what differs."""


class Task:
    def __init__(self, steps, *, is_script):
        self.steps, self.is_script = steps, is_script
        self.ready = None


class Attempt:
    """One order. `choices` are its first ones; after those it takes the first option of each."""

    def __init__(self, model, played, choices):
        self.m, self._round, self._choices = model, played, choices
        self.widths = []  # how many options each choice had
        self.interrupting = set()  # the choices whose other options break off what is under way
        self.steps = 0
        self._owed = sum(call.answer != UNANSWERED for script in played.scripts for call in script)
        scripts = sorted(played.scripts, key=lambda script: script[0].ended)
        self._tasks = [Task(self._script(each), is_script=True) for each in scripts]
        self._will_crash, self._last = played.crashed, None
        model.choose, model.spawn = (
            self._choose,
            lambda steps: self._tasks.insert(0, Task(steps, is_script=False)),
        )
        model.disk_full, model.writes_fail, model.at_rest = played.disk_full, played.writes_fail, False

    def _choose(self, count):
        if count == 1:
            return 0
        self.widths.append(count)
        return self._choices[len(self.widths) - 1] if len(self.widths) <= len(self._choices) else 0

    def _script(self, calls):
        for index, call in enumerate(calls):
            if index:
                yield
            rule = next(getattr(each, call.name) for each in RULES if hasattr(each, call.name))
            try:
                answer = yield from rule(self.m, *call.arguments)
                self.m.count(call.name)
            except No as refusal:
                self.m.count(answer := refusal.args[0])
            if call.answer != UNANSWERED:
                if call.answer not in (answer if isinstance(answer, Either) else [answer]):
                    raise Mismatch(self._owed, f"{call}, but the model says {answer}")
                self._owed -= 1

    def _options(self):
        options = {each: each for each in self._tasks if not each.ready or each.ready()} | self.m.chores()
        if self._last in options:
            options = {self._last: options[self._last]} | options
        if self._will_crash and not self._owed:
            options["crash"] = self._crash
        return options

    def _crash(self):
        self._will_crash = False
        self._tasks = [each for each in self._tasks if not each.is_script]
        self.m.restart()
        for task in self._tasks:  # large commits are finished before the service serves
            list(task.steps)
        self._tasks = []

    def run(self, seen):
        m = self.m
        while self.steps < MAX_STEPS:
            self.steps += 1
            if options := self._options():
                if len(options) > 1 and self._last in options:
                    self.interrupting.add(len(self.widths))
                self._last = m.one_of(list(options))
                self._step(options[self._last])
                history.note_pressure(m)
            elif m.at_rest:
                break
            else:
                m.at_rest = True
                m.rest()
        if self._tasks or options:
            raise Mismatch(self._owed, "the model does not come to rest")
        m.rest()
        distance, differences = views.differences(m, seen)
        if differences:
            raise Mismatch(-1 / distance, "\n".join(differences))
        m.choose = m.spawn = None

    def _step(self, action):
        if not isinstance(action, Task):
            action()
            return
        try:
            action.ready = next(action.steps)
        except StopIteration:
            self._tasks.remove(action)


def explain(model, played, seen):
    """Returns the model as the round leaves it."""
    before, nearest = pickle.dumps(model), None
    # Each order is the choices of one that was tried, and a later choice with another option.
    plainest, closest, tried, work = [(0, 0, 0, (), 0, 0)], [], set(), 0
    while plainest and work < MAX_WORK:
        *_, cost, choices, at, option = heappop(closest if closest and len(tried) % 2 else plainest)
        choices = (*choices, *[0] * (at - len(choices)), option) if option else ()
        if choices in tried:
            continue
        attempt = Attempt(pickle.loads(before) if tried else model, played, choices)
        tried.add(choices)
        try:
            attempt.run(seen)
        except Mismatch as mismatch:
            distance = mismatch.args[0]
            nearest = min(nearest or mismatch.args, mismatch.args, key=lambda each: each[0])
        else:
            attempt.m.counts["orders tried"] += len(tried)
            return attempt.m
        work += attempt.steps + SET_UP_STEPS
        for at in range(len(choices), len(attempt.widths)):
            dearer = cost + 1 + (at in attempt.interrupting)
            for option in range(1, attempt.widths[at]):
                heappush(plainest, (dearer, len(tried), dearer, choices, at, option))
                heappush(closest, (distance, dearer, len(tried), dearer, choices, at, option))
    how_many = f"the first {len(tried)}" if plainest else f"all {len(tried)}"
    raise AssertionError(f"none of {how_many} orders explains {played}\nIn the nearest, {nearest[1]}")
