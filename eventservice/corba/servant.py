"""What every servant shares: opaque anys, errors as CORBA exceptions, and who is calling."""

import traceback
from collections.abc import Callable
from time import monotonic
from typing import Any, ClassVar

from omniORB import CORBA

from eventservice import log, wire
from eventservice.corba.caller import OrbCaller
from eventservice.corba.connections import sharing
from eventservice.corba.objects import Objects
from eventservice.corba.text import refuse_if_garbled
from eventservice.errors import AlreadyConnected, Cause, Disconnected, Fenced, NoSuchChannel, Refused
from eventservice.orb.faults import garbled
from eventservice.orb.operations import served_by
from eventservice.orb.requests import current_request
from eventservice.stubs import ES

import CosEventChannelAdmin
import CosEventComm


def system_exception(cause: Cause) -> Any:
    completed = CORBA.COMPLETED_MAYBE if cause is Cause.OUTCOME_UNKNOWN else CORBA.COMPLETED_NO
    return getattr(CORBA, cause.exception)(cause.minor, completed)


def _translated(error: Exception) -> Any:
    match error:
        case Refused():
            return system_exception(error.cause)
        case Disconnected():
            return CosEventComm.Disconnected()
        case AlreadyConnected():
            return CosEventChannelAdmin.AlreadyConnected()
        case Fenced():
            return ES.Fenced()
        case NoSuchChannel():
            return ES.NoSuchChannel(error.name)
        case TypeError() if not current_request():  # a call of ours that a peer has led back to us
            return system_exception(Cause.WRONG_MODEL)
        case CORBA.Exception():
            return error
    log.error("internal_error", trace=traceback.format_exc())
    return CORBA.INTERNAL(0, CORBA.COMPLETED_MAYBE)


def _guarded(operation: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(self: "Servant", *arguments: Any) -> Any:
        try:
            if self.blocked and monotonic() > sharing.next_look:
                sharing.look(self.blocked)
            if garbled:
                refuse_if_garbled()
            return operation(self, *arguments)
        except Exception as error:
            raise _translated(error) from None

    return guarded


class Servant:
    """Comes before the skeleton among a servant's bases."""

    _NP_RepositoryId: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if served_by(cls):
            wire.patch_skeleton(cls)
            # Our own calls, if a client's reference leads back here, reach any method whatever the interface.
            for name in {*served_by(cls), "_non_existent", "offer_change", "subscription_change"}:
                if hasattr(cls, name):
                    setattr(cls, name, _guarded(getattr(cls, name)))

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.service = objects.service
        self.blocked = objects.service.callers.blocked
        self._object_id = objects.object_id

    def key(self) -> str:
        """The object id of the current call."""
        return self._object_id().decode("latin-1")

    def caller(self) -> OrbCaller:
        """Call this first: what happens to its transaction from now on came after the call."""
        return OrbCaller(self.service.arrival())

    def check_exists(self) -> object:
        """Raise if the current call's object has gone."""
        return None

    def _non_existent(self) -> bool:
        try:
            self.check_exists()
        except Refused as refusal:
            if refusal.cause is not Cause.NO_SUCH_OBJECT:
                raise
            return True
        return False
