"""QoS and admin properties: one table of what each takes and where it has an effect.

A proxy inherits from its admin, and that from the channel. Asking for the value that is in force always
succeeds, and so does asking for less reliability. Any other is stored only where it would be honoured.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from eventservice.core.channel.routing import (
    ANY_ORDER,
    DEADLINE_ORDER,
    LIFO_ORDER,
    MAX_PRIORITY,
    MAX_TICKS,
    PRIORITY_ORDER,
    TICKS_PER_SECOND,
    expiry,
    order_key_of,
)
from eventservice.core.channel.schedule import rank_at
from eventservice.core.event import PendingEvent
from eventservice.core.notification.vendors import IGNORED
from eventservice.core.records import (
    FACTORY_GROUPS,
    PERSISTENT,
    AdminRecord,
    ChannelRecord,
    Properties,
    ProxyRecord,
)
from eventservice.values import Struct, Value

Level = AdminRecord | ProxyRecord | None  # None is the channel
Request = Sequence[tuple[str, Value]]
Range = tuple[int, int]

DEFAULT_BATCH = 100  # when the service calls the client
MAX_PULL = 10_000
BEST_EFFORT = 0
_MAX_LONG = (1 << 31) - 1
PER_EVENT_ONLY = ("StartTime", "StopTime", "OrderKey")


def _everywhere(_level: Level) -> bool:
    return True


def _channel(level: Level) -> bool:
    return level is None


def _suppliers(level: Level) -> bool:
    return level is None or level.role == "supplier"


def _consumers(level: Level) -> bool:
    return level is None or level.role == "consumer"


def _batches(level: Level) -> bool:
    """A push supplier chooses its own batch size."""
    return not isinstance(level, ProxyRecord) or (
        level.form == "sequence" and (level.role, level.mode) != ("supplier", "push")
    )


def _paced(level: Level) -> bool:
    return _consumers(level) and _batches(level)


@dataclass(frozen=True)
class Property:
    type: Literal["boolean", "short", "long", "time"]
    range: Range
    default: int
    applies: Callable[[Level], bool]
    shapes_queue: bool = False  # the consumers of a shared queue cannot each have their own value


QOS = {
    "EventReliability": Property("short", (0, PERSISTENT), PERSISTENT, _everywhere),
    "ConnectionReliability": Property("short", (0, PERSISTENT), 0, _everywhere),
    "Priority": Property("short", (-MAX_PRIORITY, MAX_PRIORITY), 0, _everywhere, shapes_queue=True),
    "Timeout": Property("time", (0, MAX_TICKS), 0, _everywhere, shapes_queue=True),
    "StartTimeSupported": Property("boolean", (0, 1), True, _suppliers),
    "StopTimeSupported": Property("boolean", (0, 1), True, _suppliers),
    "OrderPolicy": Property("short", (0, DEADLINE_ORDER), PRIORITY_ORDER, _consumers, shapes_queue=True),
    "DiscardPolicy": Property("short", (0, LIFO_ORDER), ANY_ORDER, _consumers, shapes_queue=True),
    "MaxEventsPerConsumer": Property("long", (0, _MAX_LONG), 0, _consumers, shapes_queue=True),
    "MaximumBatchSize": Property("long", (1, _MAX_LONG), DEFAULT_BATCH, _batches),
    "PacingInterval": Property("time", (0, MAX_TICKS), 0, _paced),
    "PointToPoint": Property("boolean", (0, 1), False, _channel),
    "Transactional": Property("boolean", (0, 1), False, _channel),
}
ADMIN = {
    "MaxQueueLength": Property("long", (0, _MAX_LONG), 0, _channel),
    "MaxConsumers": Property("long", (0, _MAX_LONG), 0, _channel),
    "MaxSuppliers": Property("long", (0, _MAX_LONG), 0, _channel),
    "RejectNewEvents": Property("boolean", (0, 1), True, _channel),
}
PROPERTIES = QOS | ADMIN
Table = dict[str, Property]


class Problem(NamedTuple):
    code: str  # the name of a CosNotification::QoSError_code
    name: str
    available: Range | None = None


class Unsupported(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems


def number_of(value: Value, type_name: str) -> int | None:
    """None if the value is of another type. Any integer type will do, and for a time also a UtcT."""
    if type_name == "time" and isinstance(value, Struct) and value.values:
        value = value.values[0]
    return value if isinstance(value, int) and isinstance(value, bool) == (type_name == "boolean") else None


def _fixed(channel: ChannelRecord) -> Properties:
    """What follows from the kind of channel."""
    fixed: Properties = {
        "EventReliability": int(channel.persistent),
        "PointToPoint": channel.ptp,
        "Transactional": channel.tran,
    }
    if not channel.persistent:
        fixed["ConnectionReliability"] = BEST_EFFORT
    return fixed


@dataclass(frozen=True)
class Scope:
    """Where properties are read or set."""

    channel: ChannelRecord
    level: Level
    stored: Properties  # with those that it inherits

    def in_force(self, name: str) -> int:
        default = PROPERTIES[name].default
        level = self.level
        if name == "MaximumBatchSize" and isinstance(level, ProxyRecord):
            default = MAX_PULL if (level.role, level.mode) == ("consumer", "pull") else default
        elif name == "ConnectionReliability" and self.channel.group not in FACTORY_GROUPS:
            default = PERSISTENT
        return _fixed(self.channel).get(name, self.stored.get(name, default))

    def listing(self, table: Table) -> Properties:
        return {name: self.in_force(name) for name, rule in table.items() if rule.applies(self.level)}

    def _obstacle(self, name: str) -> str:
        """Why the property cannot be changed here, if it cannot."""
        rule, level = PROPERTIES[name], self.level
        if not rule.applies(level):
            return "UNSUPPORTED_PROPERTY"
        if name in _fixed(self.channel):
            return "UNAVAILABLE_VALUE"
        for_one_consumer = name == "MaxEventsPerConsumer" or (level and level.role == "consumer")
        return "UNAVAILABLE_PROPERTY" if self.channel.ptp and rule.shapes_queue and for_one_consumer else ""

    def _keeps_more(self, name: str) -> bool:
        """Whether BestEffort is accepted here and changes nothing.

        No client may lower the reliability that an operator gave to the other clients of a static channel.
        """
        level = self.level
        shared = level is None or (isinstance(level, AdminRecord) and level.is_default)
        static = self.channel.group not in FACTORY_GROUPS
        return name == "EventReliability" or (name == "ConnectionReliability" and static and shared)

    def available(self, name: str) -> Range:
        if self._keeps_more(name):
            return BEST_EFFORT, self.in_force(name)
        return (self.in_force(name),) * 2 if self._obstacle(name) else PROPERTIES[name].range

    def available_per_event(self) -> dict[str, Range]:
        return {name: QOS[name].range for name in RANGED} | {
            "EventReliability": (0, int(self.channel.persistent))
        }

    def check(self, request: Request, table: Table) -> Properties:
        """What to store for the request. Raises Unsupported with every problem in it."""
        accepted: Properties = {}
        problems = []
        for name, value in request:
            if name in IGNORED:
                continue
            rule = table.get(name)
            if rule is None:
                known = name in PROPERTIES or name in PER_EVENT_ONLY
                problems.append(Problem("UNSUPPORTED_PROPERTY" if known else "BAD_PROPERTY", name))
            elif (number := number_of(value, rule.type)) is None:
                problems.append(Problem("BAD_TYPE", name))
            elif not rule.range[0] <= number <= rule.range[1]:
                code = "UNSUPPORTED_VALUE" if rule.type == "boolean" else "BAD_VALUE"
                problems.append(Problem(code, name, self.available(name)))
            elif number == BEST_EFFORT and self._keeps_more(name):
                continue
            elif not (obstacle := self._obstacle(name)):
                accepted[name] = number
            elif number != self.in_force(name):
                problems.append(Problem(obstacle, name, self.available(name)))
        if problems:
            raise Unsupported(problems)
        return accepted


def new_channel(group: str, name: str, request: Request) -> ChannelRecord:
    """The record of a channel with these QoS and admin properties."""
    asked = dict(request)
    # Only a persistent channel stores its connections, so one that must do so keeps its events too.
    persistent = (
        number_of(asked.get("EventReliability"), "short") != BEST_EFFORT
        or number_of(asked.get("ConnectionReliability"), "short") == PERSISTENT
    )
    ptp = asked.get("PointToPoint") is True
    tran = asked.get("Transactional") is True or (ptp and persistent)
    record = ChannelRecord(group, name, ptp=ptp, persistent=persistent, tran=tran)
    return replace(record, qos=Scope(record, None, {}).check(request, PROPERTIES))


# ---- The QoS of one event ----

UTC_EPOCH_TICKS = 122_192_928_000_000_000  # TimeBase::UtcT counts from 15 October 1582
RANGED = ("EventReliability", "Priority", "Timeout")
HEADER_FIELDS = frozenset((*RANGED, *PER_EVENT_ONLY))


class EventWithQos(PendingEvent):
    """A structured event whose variable header asks for QoS. What can be applied to it, is."""

    def __init__(self, payload: bytes, fields: Request, wall: float) -> None:
        super().__init__(payload)
        self._faults: list[Problem] = []
        self._needs: list[str] = []  # the fields that not every channel can honour
        for name, value in fields:
            type_name, limits = (
                (QOS[name].type, QOS[name].range) if name in RANGED else ("time", (0, MAX_TICKS))
            )
            if name not in HEADER_FIELDS:
                self._faults.append(
                    Problem("UNSUPPORTED_PROPERTY" if name in PROPERTIES else "BAD_PROPERTY", name)
                )
            elif name == "OrderKey" and isinstance(value, str | int):
                self.order_key = order_key_of(value) if value != "" else ""
            elif (number := number_of(value, type_name)) is None:
                self._faults.append(Problem("BAD_TYPE", name))
            elif not limits[0] <= number <= limits[1]:
                self._faults.append(Problem("BAD_VALUE", name, limits if name in RANGED else None))
            else:
                self._apply(name, number, wall)

    def _apply(self, name: str, number: int, wall: float) -> None:
        if name == "Priority":
            self.priority = number
        elif name == "Timeout":
            self._expire(expiry(wall, number))
        elif name == "StopTime":
            self._expire(max(_wall_time(number), 1))
            self._needs.append(name)
        elif name == "StartTime" and _wall_time(number) > wall:
            self.due_rank = rank_at(_wall_time(number))
            self._needs.append(name)
        elif name == "EventReliability" and number == PERSISTENT:
            self._needs.append(name)

    def _expire(self, when: float) -> None:
        self.expires_at = min(self.expires_at or when, when)

    def check(self, scope: Scope) -> None:
        """Raise Unsupported unless every field would be honoured there."""
        problems = list(self._faults)
        for name in ("StartTime", "StopTime"):
            if name in self._needs and not scope.in_force(f"{name}Supported"):
                problems.append(Problem("UNAVAILABLE_PROPERTY", name))
        if "EventReliability" in self._needs and not scope.channel.persistent:
            problems.append(Problem("UNAVAILABLE_VALUE", "EventReliability", (0, 0)))
        if problems:
            raise Unsupported(problems)


def _wall_time(ticks: int) -> float:
    return (ticks - UTC_EPOCH_TICKS) / TICKS_PER_SECOND
