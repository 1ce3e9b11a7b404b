"""The sixteen kinds of proxy as one table: their interfaces and the names of their operations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eventservice.core.records import Form, Mode, ProxyRecord, Role

import CosEventChannelAdmin__POA
import CosEventComm
import CosNotifyChannelAdmin
import CosNotifyChannelAdmin__POA
import CosNotifyComm


@dataclass(frozen=True)
class Kind:
    role: Role  # the client's
    mode: Mode
    form: Form

    @property
    def name(self) -> str:
        return f"{self.form}-{self.mode}-{self.role}"

    @property
    def ots_name(self) -> str:
        """On a channel with -ots. The service calls its own clients outside any transaction."""
        return self.name if self.is_callback else f"ots-{self.name}"

    @property
    def is_callback(self) -> bool:
        return (self.role == "consumer") == (self.mode == "push")

    @property
    def _proxy_role(self) -> str:
        return "consumer" if self.role == "supplier" else "supplier"

    @property
    def _prefix(self) -> str:
        return self.form if self.form in ("structured", "sequence") else ""

    @property
    def skeleton(self) -> Any:
        module = CosEventChannelAdmin__POA if self.form == "event" else CosNotifyChannelAdmin__POA
        return getattr(module, f"{self._prefix.title()}Proxy{self.mode.title()}{self._proxy_role.title()}")

    @property
    def proxy_type(self) -> Any:
        return getattr(CosNotifyChannelAdmin, f"{self.mode}_{self.form}".upper())

    @cached_property
    def client_interface(self) -> Any:
        module = CosNotifyComm if self._prefix else CosEventComm
        return getattr(module, f"{self._prefix.title()}{self.mode.title()}{self.role.title()}")

    @property
    def connect(self) -> str:
        return _words("connect", "" if self.form == "event" else self.form, self.mode, self.role)

    @property
    def disconnect(self) -> str:
        return _words("disconnect", self._prefix, self.mode, self._proxy_role)

    @property
    def client_disconnect(self) -> str:
        return _words("disconnect", self._prefix, self.mode, self.role)

    @cached_property
    def transfer(self) -> str:
        """The operation that carries events; a pull has a `try_` twin."""
        suffix = {"structured": "structured_event", "sequence": "structured_events"}.get(self.form, "")
        return _words(self.mode, suffix)


def _words(*words: str) -> str:
    return "_".join(filter(None, words))


_FORMS: tuple[Form, ...] = ("event", "any", "structured", "sequence")
_MODES: tuple[Mode, ...] = ("push", "pull")
_ROLES: tuple[Role, ...] = ("consumer", "supplier")
KINDS = {(role, mode, form): Kind(role, mode, form) for form in _FORMS for role in _ROLES for mode in _MODES}
CLIENT_TYPES = {getattr(CosNotifyChannelAdmin, f"{form.upper()}_EVENT"): form for form in _FORMS[1:]}

PROXY_KINDS = tuple(
    kind.name for kind in sorted(KINDS.values(), key=lambda kind: kind.is_callback)
)  # likeliest first
PROXY_KINDS += tuple(kind.ots_name for kind in KINDS.values() if not kind.is_callback)


def kind_of(record: ProxyRecord) -> Kind:
    return KINDS[record.role, record.mode, record.form]
