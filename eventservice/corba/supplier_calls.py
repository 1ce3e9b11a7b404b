"""Asking a pull supplier for events, and noticing those that it has let go of but that did not arrive."""

import threading
from collections.abc import Callable
from typing import Any

import omniORB
from omniORB import CORBA

from eventservice import wire
from eventservice.corba.callbacks import describe, unreachable
from eventservice.orb import descriptors, operations
from eventservice.wire.descriptors import struct_of


class _Thread(threading.local):
    connection_broke = False


_thread = _Thread()


def receive_failed() -> None:
    """Call this on a thread whose connection has broken. Its COMM_FAILURE will not say why it failed."""
    _thread.connection_broke = True


class SupplierCall:
    """One pull operation of one supplier, for use on one thread."""

    def __init__(
        self, interface: Any, operation: str, on_loss: Callable[[str, bool], None], *, batches: bool
    ) -> None:
        """`on_loss` is given a reason, and whether it is certain that the supplier let go of an event."""
        self._on_loss = on_loss
        self._operation = operation
        self._batches = batches
        self._decoded: list[Any] = []
        self._reply_began = False
        self._has_lost = False
        stock = wire.operation_of(interface, operation)
        events, *flag = operations.results_of(stock)
        # The ORB drops all that it has decoded when it fails, so constructors note each event as it comes.
        if batches:
            events = descriptors.sequence_of(
                struct_of(descriptors.element_of(events), make=self._decoded.append)
            )
        else:
            events = struct_of(events, make=self._decoded.append)
        self._descriptor = operations.with_results(
            stock, (struct_of(struct_of(make=self._begin), events), *flag)
        )

    def _begin(self) -> None:
        self._reply_began = True

    def fetch(self, supplier: Any, max_events: int) -> list[Any]:
        """The events that arrived. Raises what the call raises, unless a part of its reply came.

        Nothing tells where a bad event ends, so it takes those behind it along. After that has happened
        once, the supplier is asked for one event at a time.
        """
        arguments = (1 if self._has_lost else max_events,) if self._batches else ()
        self._reply_began = _thread.connection_broke = False
        try:
            with wire.counting_parts():
                result = operations.invoker_of(supplier)(self._operation, self._descriptor, arguments)
        except CORBA.SystemException as error:
            # A message over the size limit is refused before its body is looked at.
            answered = self._reply_began or error.minor == omniORB.MARSHAL_MessageSizeExceedLimitOnClient
            if answered or _could_not_reply(error):
                self._has_lost |= not isinstance(error, CORBA.TIMEOUT)
                self._on_loss(describe(error), True)
            elif unreachable(error) and error.completed != CORBA.COMPLETED_NO:
                self._on_loss(describe(error), False)
            if not answered:
                raise
            return self._decoded.copy()
        else:
            has_event = result[1] if self._operation.startswith("try_") else True
            return self._decoded.copy() if has_event else []
        finally:
            self._decoded.clear()


def _could_not_reply(error: Any) -> bool:
    """Whether the supplier's ORB has failed to write the result. The call has no argument to fail on."""
    if isinstance(error, CORBA.COMM_FAILURE):  # omniORB sends a MessageError
        return error.completed != CORBA.COMPLETED_NO and not _thread.connection_broke
    if isinstance(error, CORBA.BAD_PARAM | CORBA.BAD_TYPECODE):
        return bool(error.completed != CORBA.COMPLETED_NO)
    return isinstance(error, CORBA.MARSHAL | CORBA.DATA_CONVERSION) or error.completed == CORBA.COMPLETED_YES
