"""Asking a pull supplier for events, and keeping what can be kept of a reply that fails to decode."""

from typing import Any, NamedTuple

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.wire.descriptors import struct_of


class Fetched(NamedTuple):
    events: list[Any]  # for a supplier of single events, one or none
    loss: Exception | None  # why the rest of the reply, which the supplier has let go of, could not be read


class SupplierCall:
    """One pull operation of one supplier, for use on one thread."""

    def __init__(self, interface: Any, operation: str, *, batches: bool) -> None:
        self._operation = operation
        self._batches = batches
        self._decoded: list[Any] = []
        self._reply_began = False
        self._has_lost = False
        arguments, (events, *flag), *rest = wire.operation_of(interface, operation)
        # The ORB drops all that it has decoded when it fails, so constructors note each event as it comes.
        if batches:
            kind, event, bound = events
            events = (kind, struct_of(event, make=self._decoded.append), bound)
        else:
            events = struct_of(events, make=self._decoded.append)
        self._descriptor = (arguments, (struct_of(struct_of(make=self._begin), events), *flag), *rest)

    def _begin(self) -> None:
        self._reply_began = True

    def fetch(self, supplier: Any, max_events: int) -> Fetched:
        """Raises what the call raises, unless that came from reading its events.

        Nothing tells where a bad event ends, so it takes those behind it along. After that has happened
        once, the supplier is asked for one event at a time.
        """
        arguments = (1 if self._has_lost else max_events,) if self._batches else ()
        self._reply_began = False
        try:
            with wire.counting_parts():
                result = supplier._obj.invoke(self._operation, self._descriptor, arguments)
        except CORBA.SystemException as error:
            # A message over the size limit is refused before its body is looked at.
            if not (self._reply_began or error.minor == omniORB.MARSHAL_MessageSizeExceedLimitOnClient):
                raise
            self._has_lost |= isinstance(error, CORBA.MARSHAL | CORBA.DATA_CONVERSION | CORBA.IMP_LIMIT)
            return Fetched(self._decoded.copy(), error)
        else:
            has_event = result[1] if self._operation.startswith("try_") else True
            return Fetched(self._decoded.copy() if has_event else [], None)
        finally:
            self._decoded.clear()
