"""The private descriptors of operations: changing those that a servant class serves, and calling with one."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, TypeAlias

from eventservice.orb import descriptors
from eventservice.orb.descriptors import Descriptor, Make

Operation: TypeAlias = tuple[Any, ...]  # its arguments, results and exceptions, and perhaps more

# A reference's function for calls. That takes the operation's name, an Operation and a tuple of arguments.
invoker_of: Callable[[Any], Callable[[str, Operation, tuple[Any, ...]], Any]] = attrgetter("_obj.invoke")


def object_id_function(orb: Any) -> Callable[[], bytes]:
    """POACurrent's get_object_id, without the Python method around it."""
    function: Callable[[], bytes] = orb.resolve_initial_references("POACurrent")._obj.get_object_id
    return function


def results_of(operation: Operation) -> tuple[Descriptor, ...]:
    results: tuple[Descriptor, ...] = operation[1]
    return results


def with_results(operation: Operation, results: Iterable[Descriptor]) -> Operation:
    return (operation[0], tuple(results), *operation[2:])


def map_arguments(operation: Operation, convert: Callable[[Descriptor], Descriptor]) -> Operation:
    return (tuple(map(convert, operation[0])), *operation[1:])


def map_types(operation: Operation, convert: Callable[[Descriptor], Descriptor]) -> Operation:
    arguments, results, exceptions, *rest = operation
    return (
        tuple(map(convert, arguments)),
        results and tuple(map(convert, results)),
        exceptions and {name: convert(exception) for name, exception in exceptions.items()},
        *rest,
    )


# ---- Servant classes. Change one before its first servant is activated: the ORB reads its table then ----


def served_by(servant_class: Any) -> dict[str, Operation]:
    """Empty unless it derives from a skeleton."""
    return getattr(servant_class, "_omni_op_d", {})


def serve(servant_class: Any, operations: dict[str, Operation]) -> None:
    """Add or replace these, for this class and its subclasses only."""
    servant_class._omni_op_d = served_by(servant_class) | operations


def add_first_argument(servant_class: Any, name: str, make: Make) -> None:
    """It takes no bytes, so `make` runs before the ORB decodes the others."""
    arguments, *rest = served_by(servant_class)[name]
    serve(servant_class, {name: ((descriptors.struct(make, ()), *arguments), *rest)})


class TrackedResults:
    """What a servant returns from an operation that has been through `track_results`.

    The ORB holds the only reference, and drops it on the call's thread when it is done. So `__del__` is the
    place to ask `was_written`.
    """

    _ends_read = 0

    @property
    def end(self) -> None:
        """The ORB reads this once as it checks the results, and again when it has written the rest."""
        self._ends_read += 1

    @property
    def was_written(self) -> bool:
        return self._ends_read >= 2


def track_results(servant_class: Any, name: str, attributes: Iterable[str]) -> None:
    """The operation then returns TrackedResults, with its results in the first of these attributes."""
    operation = served_by(servant_class)[name]
    # On the wire a struct is just its members, and the last of these takes no bytes.
    members = [*zip(attributes, results_of(operation), strict=False), ("end", descriptors.NOTHING)]
    serve(servant_class, {name: with_results(operation, [descriptors.struct(tuple, members)])})
